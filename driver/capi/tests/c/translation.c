/* Arguments and results cross the boundary intact. */
#include <complex.h>
#include <limits.h>
#include <unistd.h>

#include "check.h"

static void an_event_carries_every_field(void)
{
    static int32_t inbox[8], five[4] = {5, 5, 5, 5};
    ptl_handle_me_t handle;
    ptl_pt_index_t index;
    open_interface();
    ptl_me_t entry = entry_over(inbox, 20);
    entry.match_id = peer;
    entry.match_bits = 0xab00;
    entry.ignore_bits = 0xff;
    OK(PtlPTAlloc(interface, 0, queue, 31, &index));
    OK(PtlMEAppend(interface, 31, &entry, PTL_OVERFLOW_LIST, &entry, &handle));
    meet();
    if (side == 0) {
        ptl_handle_md_t md = bind_memory(five, sizeof five, 0);
        OK(PtlAtomic(md, 0, 16, PTL_ACK_REQ, peer, 31, 0xabcd, 8, five, 0x1122334455667788, PTL_MAX, PTL_INT32_T));
        ptl_event_t ack = expect(PTL_EVENT_ACK);
        CHECK(ack.user_ptr == five && ack.mlength == 12 && ack.remote_offset == 8);
        EQUAL(ack.ptl_list, PTL_OVERFLOW_LIST);
        return;
    }
    ptl_event_t event = expect(PTL_EVENT_ATOMIC);
    CHECK(event.start == &inbox[2] && event.user_ptr == &entry && event.pt_index == 31);
    CHECK(event.hdr_data == 0x1122334455667788 && event.match_bits == 0xabcd && event.uid == getuid());
    CHECK(event.rlength == 16 && event.mlength == 12 && event.remote_offset == 8);
    CHECK(event.initiator.phys.nid == peer.phys.nid && event.initiator.phys.pid == peer.phys.pid);
    CHECK(event.atomic_operation == PTL_MAX && event.atomic_type == PTL_INT32_T);
    CHECK(inbox[1] == 0 && inbox[4] == 5 && inbox[5] == 0);
    OK(PtlMESearch(interface, 31, &entry, PTL_SEARCH_DELETE, inbox));
    event = expect(PTL_EVENT_ATOMIC_OVERFLOW);
    CHECK(event.start == &inbox[2] && event.user_ptr == inbox);
}

static void all_four_interfaces_share_an_address_and_count_their_users(void)
{
    ptl_handle_ni_t handles[4], theirs[4], again;
    ptl_process_t id;
    open_interface();
    for (int i = 0; i < 4; i++) {
        unsigned kind = (i & 1 ? PTL_NI_MATCHING : PTL_NI_NO_MATCHING) | (i & 2 ? PTL_NI_LOGICAL : PTL_NI_PHYSICAL);
        OK(PtlNIInit(PTL_IFACE_DEFAULT, kind, PTL_PID_ANY, NULL, NULL, &handles[i]));
        OK(PtlNIInit(PTL_IFACE_DEFAULT, kind, PTL_PID_ANY, NULL, NULL, &again));
        CHECK(PtlHandleIsEqual(handles[i], again) && (i == 0 || !PtlHandleIsEqual(handles[i - 1], again)));
        OK(PtlNIFini(again));
        OK(PtlGetPhysId(handles[i], &id));
        CHECK(id.phys.nid == self.phys.nid && id.phys.pid == self.phys.pid && id.phys.pid != 0);
    }
    trade(handles, theirs, sizeof handles);
    CHECK(!memcmp(handles, theirs, sizeof handles));
}

static void a_logical_interface_speaks_in_ranks(void)
{
    static long double complex product = 1 + 2 * I, operands[2] = {3 * I, 0};
    ptl_process_t map[2], id;
    ptl_handle_le_t entry;
    ptl_pt_index_t index;
    ptl_size_t ranks;
    open_interface();
    map[side] = self;
    map[!side] = peer;
    OK(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_NO_MATCHING | PTL_NI_LOGICAL, PTL_PID_ANY, NULL, NULL, &interface));
    EQUAL(PtlGetMap(interface, 1, &id, &ranks), PTL_NO_SPACE);
    OK(PtlSetMap(interface, 2, map));
    EQUAL(PtlSetMap(interface, 2, map), PTL_IGNORED);
    OK(PtlGetMap(interface, 1, &id, &ranks));
    CHECK(ranks == 2 && id.phys.pid == map[0].phys.pid);
    OK(PtlGetId(interface, &id));
    EQUAL(id.rank, side);
    OK(PtlEQAlloc(interface, 8, &queue));
    OK(PtlPTAlloc(interface, 0, queue, PTL_PT_ANY, &index));
    ptl_le_t le = {&product, sizeof product, PTL_CT_NONE, PTL_UID_ANY, PTL_LE_OP_PUT | PTL_LE_OP_GET};
    OK(PtlLEAppend(interface, index, &le, PTL_PRIORITY_LIST, NULL, &entry));
    expect(PTL_EVENT_LINK);
    meet();
    if (side == 1) {
        ptl_handle_md_t md = bind_memory(operands, sizeof operands, 0);
        INVALID(PtlGet(md, 0, 8, (ptl_process_t){.rank = 2}, 0, 0, 0, NULL));
        OK(PtlFetchAtomic(md, 32, md, 0, 32, (ptl_process_t){.rank = 0}, 0, 0, 0, NULL, 0, PTL_PROD,
                          PTL_LONG_DOUBLE_COMPLEX));
        expect(PTL_EVENT_REPLY);
        CHECK(operands[1] == 1 + 2 * I);
    } else {
        EQUAL(expect(PTL_EVENT_FETCH_ATOMIC).initiator.rank, 1);
        CHECK(product == -6 + 3 * I);
    }
    OK(PtlLEUnlink(entry));
}

static void limits_are_granted_lowered_or_defaulted(void)
{
    ptl_ni_limits_t desired = {.max_cts = 2, .max_entries = INT_MAX, .max_atomic_size = LONG_MAX}, actual;
    ptl_handle_ct_t counter;
    OK(PtlInit());
    OK(PtlNIInit(PTL_IFACE_DEFAULT, PTL_NI_MATCHING | PTL_NI_PHYSICAL, PTL_PID_ANY, &desired, &actual, &interface));
    CHECK(actual.max_cts == 2 && actual.max_entries >= 1000000 && actual.max_triggered_ops >= 1000000);
    CHECK(actual.max_atomic_size >= 32 && actual.max_atomic_size < LONG_MAX && actual.max_volatile_size >= 32);
    OK(PtlCTAlloc(interface, &counter));
    OK(PtlCTAlloc(interface, &counter));
    EQUAL(PtlCTAlloc(interface, &counter), PTL_NO_SPACE);
}

static void a_bundle_of_triggers_runs_in_threshold_order(void)
{
    static int64_t target = 1, words[4] = {10, 0, 99, 0}, eleven = 11;
    ptl_handle_ct_t gate;
    open_interface();
    ptl_me_t entry = entry_over(&target, sizeof target);
    entry.options |= PTL_ME_EVENT_COMM_DISABLE;
    append(entry);
    ptl_handle_md_t md = bind_memory(words, sizeof words, 0);
    OK(PtlCTAlloc(interface, &gate));
    meet();
    OK(PtlTriggeredSwap(md, 24, md, 16, 8, peer, 0, 0, 0, NULL, 0, &eleven, PTL_CSWAP, PTL_INT64_T, gate, 7));
    eleven = 0;
    OK(PtlTriggeredFetchAtomic(md, 8, md, 0, 8, peer, 0, 0, 0, NULL, 0, PTL_SUM, PTL_INT64_T, gate, 2));
    OK(PtlTriggeredCTSet(gate, (ptl_ct_event_t){7, 0}, gate, 2));
    OK(PtlTriggeredCTInc(gate, (ptl_ct_event_t){1, 0}, gate, 1));
    OK(PtlStartBundle(interface));
    OK(PtlCTInc(gate, (ptl_ct_event_t){1, 0}));
    OK(PtlEndBundle(interface));
    expect(PTL_EVENT_REPLY);
    expect(PTL_EVENT_REPLY);
    meet();
    CHECK(words[1] == 1 && words[3] == 11 && target == 99);
}

static void a_poll_says_which_and_times_out(void)
{
    ptl_handle_ct_t counters[2];
    ptl_handle_eq_t queues[2];
    ptl_size_t tests[2] = {1, 3};
    ptl_ct_event_t count;
    ptl_event_t event;
    unsigned which;
    open_interface();
    OK(PtlCTAlloc(interface, &counters[0]));
    OK(PtlCTAlloc(interface, &counters[1]));
    EQUAL(PtlCTPoll(counters, tests, 2, 2, &count, &which), PTL_CT_NONE_REACHED);
    OK(PtlCTSet(counters[1], (ptl_ct_event_t){4, 0}));
    OK(PtlCTPoll(counters, tests, 2, 0, &count, &which));
    CHECK(which == 1 && count.success == 4 && count.failure == 0);

    OK(PtlEQAlloc(interface, 4, &queues[0]));
    queues[1] = queue;
    EQUAL(PtlEQGet(queue, &event), PTL_EQ_EMPTY);
    EQUAL(PtlEQPoll(queues, 2, 2, &event, &which), PTL_EQ_EMPTY);
    ptl_me_t entry = entry_over(NULL, 0);
    OK(PtlMESearch(interface, 0, &entry, PTL_SEARCH_ONLY, NULL));
    OK(PtlEQPoll(queues, 2, 0, &event, &which));
    CHECK(which == 1 && event.type == PTL_EVENT_SEARCH && event.ni_fail_type == PTL_NI_NO_MATCH);
    for (int i = 0; i < 2000; i++) OK(PtlMESearch(interface, 0, &entry, PTL_SEARCH_ONLY, NULL));
    EQUAL(PtlEQGet(queue, &event), PTL_EQ_DROPPED);
    OK(PtlEQGet(queue, &event));
}

static void unlinking_a_spent_entry_says_what_became_of_it(void)
{
    static char inbox[8];
    open_interface();
    ptl_me_t once = entry_over(inbox, 8), filled = entry_over(inbox, 8);
    once.options |= PTL_ME_USE_ONCE;
    once.ct_handle = PTL_INVALID_HANDLE;
    filled.options |= PTL_ME_MANAGE_LOCAL;
    filled.min_free = 1;
    ptl_handle_me_t first = append(once), second = append(filled);
    ptl_handle_md_t md = bind_memory("message", 8, 0);
    meet();
    for (int i = 0; i < 2; i++) OK(PtlPut(md, 0, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0));
    for (int i = 0; i < 2; i++) expect(PTL_EVENT_PUT);
    INVALID(PtlMEUnlink(first));
    INVALID(PtlMEUnlink(second));

    ptl_me_t overflow = entry_over(inbox, 8);
    OK(PtlMEAppend(interface, 0, &overflow, PTL_OVERFLOW_LIST, NULL, &first));
    meet();
    OK(PtlPut(md, 0, 8, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0));
    expect(PTL_EVENT_PUT);
    EQUAL(PtlMEUnlink(first), PTL_IN_USE);
    filled.options |= PTL_ME_LOCAL_INC_UH_RLENGTH;
    second = append(filled);
    expect(PTL_EVENT_PUT_OVERFLOW);
    OK(PtlMEUnlink(second));
    INVALID(PtlMEUnlink(second));
    OK(PtlMEUnlink(first));
}

static void the_first_put_to_a_peer_has_left_when_its_call_returns(void)
{
    static char inbox[8];
    open_interface();
    append(entry_over(inbox, sizeof inbox));
    meet();
    for (int to_self = 0; to_self < 2; to_self++) {
        ptl_handle_md_t md = bind_memory("first", 6, 0);
        if (side == 0) OK(PtlPut(md, 0, 6, PTL_NO_ACK_REQ, to_self ? self : peer, 0, 0, 0, NULL, 0));
        OK(PtlMDRelease(md));
    }
    expect(PTL_EVENT_PUT);
}

const struct test translation_tests[] = {
    TEST(an_event_carries_every_field),
    TEST(all_four_interfaces_share_an_address_and_count_their_users),
    TEST(a_logical_interface_speaks_in_ranks),
    TEST(limits_are_granted_lowered_or_defaulted),
    TEST(a_bundle_of_triggers_runs_in_threshold_order),
    TEST(a_poll_says_which_and_times_out),
    TEST(unlinking_a_spent_entry_says_what_became_of_it),
    TEST(the_first_put_to_a_peer_has_left_when_its_call_returns),
    {0},
};
