/* Bad input gets its return code, and leaves the interface usable. */
#include <unistd.h>

#include "check.h"

static char memory[256];

/* Somewhere to put results. */
static ptl_handle_any_t made;
static ptl_event_t event;
static ptl_ct_event_t count;
static ptl_process_t id;
static ptl_size_t size;
static unsigned number;
static int value;

static void still_works(void)
{
    ptl_me_t entry = entry_over(memory, 8);
    entry.match_bits = 77;
    entry.options |= PTL_ME_EVENT_COMM_DISABLE;
    append(entry);
    meet();
    OK(PtlPut(bind_memory("usable", 7, 0), 0, 7, PTL_ACK_REQ, peer, 0, 77, 0, NULL, 0));
    expect(PTL_EVENT_ACK);
    meet();
    CHECK(!strcmp(memory, "usable"));
}

/* Every call on an interface, a queue, a counter, a descriptor or an entry, with all else in order. */
static void interface_calls_return(ptl_handle_ni_t ni, int code)
{
    ptl_me_t me = entry_over(memory, 8);
    ptl_le_t le = {memory, 8, PTL_CT_NONE, PTL_UID_ANY, PTL_LE_OP_PUT};
    EQUAL(PtlNIFini(ni), code);
    EQUAL(PtlNIStatus(ni, PTL_SR_DROP_COUNT, &value), code);
    EQUAL(PtlSetMap(ni, 1, &self), code);
    EQUAL(PtlGetMap(ni, 1, &id, &size), code);
    EQUAL(PtlGetUid(ni, &number), code);
    EQUAL(PtlGetId(ni, &id), code);
    EQUAL(PtlGetPhysId(ni, &id), code);
    EQUAL(PtlPTAlloc(ni, 0, PTL_EQ_NONE, PTL_PT_ANY, &number), code);
    EQUAL(PtlPTDisable(ni, 0), code);
    EQUAL(PtlPTEnable(ni, 0), code);
    EQUAL(PtlPTFree(ni, 0), code);
    EQUAL(PtlMDBind(ni, &(ptl_md_t){memory, 8, 0, PTL_EQ_NONE, PTL_CT_NONE}, &made), code);
    EQUAL(PtlMEAppend(ni, 0, &me, PTL_PRIORITY_LIST, NULL, &made), code);
    EQUAL(PtlLEAppend(ni, 0, &le, PTL_PRIORITY_LIST, NULL, &made), code);
    EQUAL(PtlMESearch(ni, 0, &me, PTL_SEARCH_ONLY, NULL), code);
    EQUAL(PtlLESearch(ni, 0, &le, PTL_SEARCH_ONLY, NULL), code);
    EQUAL(PtlCTAlloc(ni, &made), code);
    EQUAL(PtlEQAlloc(ni, 8, &made), code);
    EQUAL(PtlStartBundle(ni), code);
    EQUAL(PtlEndBundle(ni), code);
}

static void queue_calls_return(ptl_handle_eq_t eq, int code)
{
    EQUAL(PtlEQGet(eq, &event), code);
    EQUAL(PtlEQWait(eq, &event), code);
    EQUAL(PtlEQPoll(&eq, 1, PTL_TIME_FOREVER, &event, &number), code);
    EQUAL(PtlEQFree(eq), code);
}

static void counter_calls_return(ptl_handle_ct_t ct, int code)
{
    ptl_ct_event_t one = {1, 0};
    EQUAL(PtlCTGet(ct, &count), code);
    EQUAL(PtlCTWait(ct, 1, &count), code);
    EQUAL(PtlCTPoll(&ct, &(ptl_size_t){1}, 1, PTL_TIME_FOREVER, &count, &number), code);
    EQUAL(PtlCTSet(ct, one), code);
    EQUAL(PtlCTInc(ct, one), code);
    EQUAL(PtlTriggeredCTInc(ct, one, ct, 1), code);
    EQUAL(PtlTriggeredCTSet(ct, one, ct, 1), code);
    EQUAL(PtlCTCancelTriggered(ct), code);
    EQUAL(PtlCTFree(ct), code);
}

static void triggered_calls_return(ptl_handle_md_t md, ptl_handle_ct_t ct, int code)
{
    EQUAL(PtlTriggeredPut(md, 0, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0, ct, 1), code);
    EQUAL(PtlTriggeredGet(md, 0, 8, peer, 0, 0, 0, NULL, ct, 1), code);
    EQUAL(PtlTriggeredAtomic(md, 0, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0, PTL_SUM, PTL_DOUBLE, ct, 1), code);
    EQUAL(PtlTriggeredFetchAtomic(md, 0, md, 8, 8, peer, 0, 0, 0, NULL, 0, PTL_SUM, PTL_DOUBLE, ct, 1), code);
    EQUAL(PtlTriggeredSwap(md, 0, md, 8, 8, peer, 0, 0, 0, NULL, 0, memory, PTL_CSWAP, PTL_DOUBLE, ct, 1), code);
}

static void descriptor_calls_return(ptl_handle_md_t md, ptl_handle_ct_t ct, int code)
{
    EQUAL(PtlPut(md, 0, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0), code);
    EQUAL(PtlGet(md, 0, 8, peer, 0, 0, 0, NULL), code);
    EQUAL(PtlAtomic(md, 0, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0, PTL_SUM, PTL_DOUBLE), code);
    EQUAL(PtlFetchAtomic(md, 0, md, 8, 8, peer, 0, 0, 0, NULL, 0, PTL_SUM, PTL_DOUBLE), code);
    EQUAL(PtlSwap(md, 0, md, 8, 8, peer, 0, 0, 0, NULL, 0, memory, PTL_CSWAP, PTL_DOUBLE), code);
    triggered_calls_return(md, ct, code);
    EQUAL(PtlMDRelease(md), code);
}

static void entry_calls_return(ptl_handle_me_t entry, int code)
{
    EQUAL(PtlMEUnlink(entry), code);
    EQUAL(PtlLEUnlink(entry), code);
}

enum { INTERFACE, QUEUE, COUNTER, DESCRIPTOR, ENTRY, KINDS };

static void make_one_of_each(ptl_handle_any_t handles[KINDS])
{
    handles[INTERFACE] = interface;
    OK(PtlEQAlloc(interface, 8, &handles[QUEUE]));
    OK(PtlCTAlloc(interface, &handles[COUNTER]));
    handles[DESCRIPTOR] = bind_memory(memory, sizeof memory, 0);
    handles[ENTRY] = append(entry_over(memory, 8));
}

/* Offers `handle` to the calls of every kind but `own_kind`. */
static void is_refused(ptl_handle_any_t handle, int own_kind, ptl_handle_ct_t good_counter, int code)
{
    if (own_kind != INTERFACE) interface_calls_return(handle, code);
    if (own_kind != QUEUE) queue_calls_return(handle, code);
    if (own_kind != COUNTER) counter_calls_return(handle, code);
    if (own_kind != DESCRIPTOR) descriptor_calls_return(handle, good_counter, code);
    if (own_kind != ENTRY) entry_calls_return(handle, code);
}

void every_call_finds_no_library(ptl_handle_any_t handle)
{
    is_refused(handle, KINDS, handle, PTL_NO_INIT);
    EQUAL(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_MATCHING | PTL_NI_PHYSICAL, PTL_PID_ANY, NULL, NULL, &made), PTL_NO_INIT);
    EQUAL(PtlNIHandle(handle, &made), PTL_NO_INIT);
    EQUAL(PtlAtomicSync(), PTL_NO_INIT);
    PtlAbort();
    PtlFini();
}

static void calls_before_init_and_after_fini_are_refused(void)
{
    ptl_handle_any_t handles[KINDS];
    every_call_finds_no_library(0);
    open_interface();
    make_one_of_each(handles);
    PtlFini();
    for (int kind = 0; kind < KINDS; kind++) every_call_finds_no_library(handles[kind]);
    OK(PtlInit());
    for (int kind = 0; kind < KINDS; kind++) is_refused(handles[kind], KINDS, handles[COUNTER], PTL_ARG_INVALID);
    PtlFini();
    open_interface();
    still_works();
}

static void handles_of_the_wrong_kind_are_refused(void)
{
    ptl_handle_any_t handles[KINDS], nonsense[] = {0, PTL_INVALID_HANDLE, PTL_EQ_NONE, PTL_CT_NONE, 0xdeadbeef};
    open_interface();
    make_one_of_each(handles);
    for (int kind = 0; kind < KINDS; kind++) {
        is_refused(handles[kind], kind, handles[COUNTER], PTL_ARG_INVALID);
        if (kind != COUNTER) triggered_calls_return(handles[DESCRIPTOR], handles[kind], PTL_ARG_INVALID);
        OK(PtlNIHandle(handles[kind], &made));
        CHECK(PtlHandleIsEqual(made, interface));
    }
    for (int i = 0; i < COUNT_OF(nonsense); i++) {
        is_refused(nonsense[i], KINDS, handles[COUNTER], PTL_ARG_INVALID);
        INVALID(PtlNIHandle(nonsense[i], &made));
    }
    INVALID(PtlLEUnlink(handles[ENTRY]));
    INVALID(PtlMDBind(interface, &(ptl_md_t){memory, 8, 0, PTL_INVALID_HANDLE, PTL_CT_NONE}, &made));
    INVALID(PtlMDBind(interface, &(ptl_md_t){memory, 8, 0, PTL_EQ_NONE, PTL_INVALID_HANDLE}, &made));
    still_works();
}

static void freed_handles_are_refused_after_their_place_is_reused(void)
{
    ptl_handle_any_t old[KINDS], new[KINDS];
    open_interface();
    make_one_of_each(old);
    OK(PtlEQFree(old[QUEUE]));
    OK(PtlCTFree(old[COUNTER]));
    OK(PtlMDRelease(old[DESCRIPTOR]));
    OK(PtlMEUnlink(old[ENTRY]));
    make_one_of_each(new);
    for (int kind = QUEUE; kind < KINDS; kind++) {
        is_refused(old[kind], KINDS, new[COUNTER], PTL_ARG_INVALID);
        INVALID(PtlNIHandle(old[kind], &made));
    }
    INVALID(PtlMDBind(interface, &(ptl_md_t){memory, 8, 0, old[QUEUE], PTL_CT_NONE}, &made));
    INVALID(PtlMDBind(interface, &(ptl_md_t){memory, 8, 0, PTL_EQ_NONE, old[COUNTER]}, &made));
    INVALID(PtlPTAlloc(interface, 0, old[QUEUE], PTL_PT_ANY, &number));
    still_works();
}

static void handles_of_another_interface_are_refused(void)
{
    ptl_handle_ni_t other;
    ptl_handle_ct_t counters[2];
    open_interface();
    OK(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_NO_MATCHING | PTL_NI_PHYSICAL, PTL_PID_ANY, NULL, NULL, &other));
    OK(PtlCTAlloc(interface, &counters[0]));
    OK(PtlCTAlloc(other, &counters[1]));
    INVALID(PtlMDBind(other, &(ptl_md_t){memory, 8, 0, queue, PTL_CT_NONE}, &made));
    INVALID(PtlPTAlloc(other, 0, queue, PTL_PT_ANY, &number));
    INVALID(PtlTriggeredCTInc(counters[0], (ptl_ct_event_t){1, 0}, counters[1], 1));
    triggered_calls_return(bind_memory(memory, 16, 0), counters[1], PTL_ARG_INVALID);
    OK(PtlNIFini(other));
    interface_calls_return(other, PTL_ARG_INVALID);
    counter_calls_return(counters[1], PTL_ARG_INVALID);
    still_works();
}

static void null_pointers_are_refused(void)
{
    ptl_handle_any_t handles[KINDS];
    ptl_me_t me = entry_over(memory, 8), nowhere = entry_over(NULL, 8);
    open_interface();
    make_one_of_each(handles);
    ptl_handle_any_t ct = handles[COUNTER], md = handles[DESCRIPTOR];
    INVALID(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_MATCHING | PTL_NI_LOGICAL, PTL_PID_ANY, NULL, NULL, NULL));
    INVALID(PtlNIStatus(interface, PTL_SR_DROP_COUNT, NULL));
    INVALID(PtlNIHandle(queue, NULL));
    INVALID(PtlGetUid(interface, NULL));
    INVALID(PtlGetId(interface, NULL));
    INVALID(PtlGetPhysId(interface, NULL));
    INVALID(PtlPTAlloc(interface, 0, queue, PTL_PT_ANY, NULL));
    INVALID(PtlMDBind(interface, NULL, &made));
    INVALID(PtlMDBind(interface, &(ptl_md_t){memory, 8, 0, PTL_EQ_NONE, PTL_CT_NONE}, NULL));
    INVALID(PtlMDBind(interface, &(ptl_md_t){NULL, 8, 0, PTL_EQ_NONE, PTL_CT_NONE}, &made));
    INVALID(PtlMDBind(interface, &(ptl_md_t){NULL, 2, PTL_IOVEC, PTL_EQ_NONE, PTL_CT_NONE}, &made));
    INVALID(PtlMDBind(interface, &(ptl_md_t){&(ptl_iovec_t){NULL, 8}, 1, PTL_IOVEC, PTL_EQ_NONE, PTL_CT_NONE}, &made));
    INVALID(PtlMEAppend(interface, 0, NULL, PTL_PRIORITY_LIST, NULL, &made));
    INVALID(PtlMEAppend(interface, 0, &me, PTL_PRIORITY_LIST, NULL, NULL));
    INVALID(PtlMEAppend(interface, 0, &nowhere, PTL_PRIORITY_LIST, NULL, &made));
    INVALID(PtlMESearch(interface, 0, NULL, PTL_SEARCH_ONLY, NULL));
    INVALID(PtlCTAlloc(interface, NULL));
    INVALID(PtlCTGet(ct, NULL));
    INVALID(PtlCTWait(ct, 1, NULL));
    INVALID(PtlCTPoll(NULL, &size, 1, 0, &count, &number));
    INVALID(PtlCTPoll(&ct, NULL, 1, 0, &count, &number));
    INVALID(PtlCTPoll(&ct, &size, 1, 0, NULL, &number));
    INVALID(PtlCTPoll(&ct, &size, 1, 0, &count, NULL));
    INVALID(PtlEQAlloc(interface, 8, NULL));
    INVALID(PtlEQGet(queue, NULL));
    INVALID(PtlEQWait(queue, NULL));
    INVALID(PtlEQPoll(NULL, 1, 0, &event, &number));
    INVALID(PtlEQPoll(&queue, 1, 0, NULL, &number));
    INVALID(PtlEQPoll(&queue, 1, 0, &event, NULL));
    INVALID(PtlSwap(md, 0, md, 8, 8, peer, 0, 0, 0, NULL, 0, NULL, PTL_CSWAP, PTL_DOUBLE));
    INVALID(PtlPut(bind_memory(NULL, PTL_SIZE_MAX, 0), 0, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0));
    OK(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_NO_MATCHING | PTL_NI_LOGICAL, PTL_PID_ANY, NULL, NULL, &made));
    INVALID(PtlSetMap(made, 2, NULL));
    OK(PtlSetMap(made, 1, &self));
    INVALID(PtlGetMap(made, 1, NULL, &size));
    INVALID(PtlGetMap(made, 1, &id, NULL));
    INVALID(PtlLEAppend(made, 0, NULL, PTL_PRIORITY_LIST, NULL, &number));
    INVALID(PtlLESearch(made, 0, NULL, PTL_SEARCH_ONLY, NULL));
    still_works();
}

static void unknown_options_are_refused(void)
{
    ptl_handle_ni_t lists;
    open_interface();
    OK(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_NO_MATCHING | PTL_NI_PHYSICAL, PTL_PID_ANY, NULL, NULL, &lists));
    OK(PtlPTAlloc(lists, 0, PTL_EQ_NONE, 0, &number));
    for (unsigned bit = 1; bit; bit <<= 1) {
        ptl_me_t me = {memory, 8, PTL_CT_NONE, PTL_UID_ANY, bit, peer, 0, 0, 0};
        ptl_le_t le = {memory, 8, PTL_CT_NONE, PTL_UID_ANY, bit};
        ptl_md_t md = {memory, 8, bit, PTL_EQ_NONE, PTL_CT_NONE};
        unsigned kind = (PTL_NI_MATCHING | PTL_NI_PHYSICAL) ^ bit;
        INVALID(PtlNIInit(PTL_IFACE_DEFAULT, kind, PTL_PID_ANY, NULL, NULL, &made));
        if (bit & ~PTL_PT_ALLOC_OPTIONS_MASK) INVALID(PtlPTAlloc(interface, bit, queue, PTL_PT_ANY, &number));
        if (bit & ~PTL_MD_OPTIONS_MASK) INVALID(PtlMDBind(interface, &md, &made));
        if (bit & ~PTL_ME_APPEND_OPTIONS_MASK) INVALID(PtlMEAppend(interface, 0, &me, PTL_PRIORITY_LIST, NULL, &made));
        if (bit & ~PTL_ME_APPEND_OPTIONS_MASK) INVALID(PtlMESearch(interface, 0, &me, PTL_SEARCH_ONLY, NULL));
        if (bit & ~PTL_LE_APPEND_OPTIONS_MASK) INVALID(PtlLEAppend(lists, 0, &le, PTL_PRIORITY_LIST, NULL, &made));
    }
    ptl_me_t me = entry_over(memory, 8);
    INVALID(PtlMEAppend(interface, 0, &me, 2, NULL, &made));
    INVALID(PtlMESearch(interface, 0, &me, 2, NULL));
    INVALID(PtlMEAppend(lists, 0, &me, PTL_PRIORITY_LIST, NULL, &made));
    INVALID(PtlNIStatus(interface, PTL_SR_LAST, &value));
    INVALID(PtlPut(bind_memory(memory, 8, 0), 0, 8, 4, peer, 0, 0, 0, NULL, 0));
    still_works();
}

static void invalid_atomics_and_ranges_are_refused(void)
{
    open_interface();
    ptl_handle_md_t md = bind_memory(memory, 64, 0);
    const int pairs[][2] = {{PTL_BOR, PTL_FLOAT}, {PTL_LAND, PTL_LONG_DOUBLE}, {PTL_MIN, PTL_DOUBLE_COMPLEX},
                            {PTL_SWAP, PTL_INT8_T}, {PTL_OP_LAST, PTL_INT8_T}, {PTL_SUM, PTL_DATATYPE_LAST}};
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        INVALID(PtlAtomic(md, 0, 16, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0, pairs[i][0], pairs[i][1]));
        INVALID(PtlFetchAtomic(md, 0, md, 16, 16, peer, 0, 0, 0, NULL, 0, pairs[i][0], pairs[i][1]));
    }
    INVALID(PtlSwap(md, 0, md, 16, 8, peer, 0, 0, 0, NULL, 0, memory, PTL_SUM, PTL_DOUBLE));
    INVALID(PtlSwap(md, 0, md, 16, 8, peer, 0, 0, 0, NULL, 0, memory, PTL_MSWAP, PTL_DOUBLE));
    INVALID(PtlSwap(md, 0, md, 16, 8, peer, 0, 0, 0, NULL, 0, memory, PTL_CSWAP_LT, PTL_FLOAT_COMPLEX));
    INVALID(PtlSwap(md, 0, md, 16, 16, peer, 0, 0, 0, NULL, 0, memory, PTL_CSWAP, PTL_DOUBLE));
    INVALID(PtlPut(md, 60, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0));
    INVALID(PtlGet(md, PTL_SIZE_MAX, 8, peer, 0, 0, 0, NULL));
    INVALID(PtlPut(md, 8, PTL_SIZE_MAX, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0));
    static char large[1 << 20];
    ptl_handle_md_t fleeting = bind_memory(large, 1 << 20, PTL_MD_VOLATILE);
    INVALID(PtlPut(fleeting, 0, 1 << 20, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0));
    INVALID(PtlEQPoll(&queue, 0, 0, &event, &number));
    still_works();
}

static void the_log_names_the_call_and_the_cause(void)
{
    char text[2000] = "";
    FILE *log = tmpfile();
    int terminal = dup(2);
    setenv("PORTCULLIS_LOG", "warn", 1);
    dup2(fileno(log), 2);
    int early = PtlCTAlloc(0, &made), init = PtlInit();
    int unknown = PtlNIInit(PTL_IFACE_DEFAULT, 0x105, PTL_PID_ANY, NULL, NULL, &made);
    dup2(terminal, 2);
    CHECK(early == PTL_NO_INIT && init == PTL_OK && unknown == PTL_ARG_INVALID);
    CHECK(pread(fileno(log), text, sizeof text - 1, 0) > 0);
    CHECK(strstr(text, "PtlCTAlloc") && strstr(text, "PtlInit") && strstr(text, "PtlNIInit") && strstr(text, "0x105"));
}

const struct test input_tests[] = {
    TEST(calls_before_init_and_after_fini_are_refused),
    TEST(handles_of_the_wrong_kind_are_refused),
    TEST(freed_handles_are_refused_after_their_place_is_reused),
    TEST(handles_of_another_interface_are_refused),
    TEST(null_pointers_are_refused),
    TEST(unknown_options_are_refused),
    TEST(invalid_atomics_and_ranges_are_refused),
    TEST(the_log_names_the_call_and_the_cause),
    {0},
};
