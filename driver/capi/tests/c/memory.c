/* The program owns its memory: it may describe all of it, scatter it, and remap it between transfers. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

/* Inline, copied and read in place. */
static const size_t sizes[] = {8, 3000, 1 << 20};

static void *map_at(void *address, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    void *mapped = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

/* Side 0 puts from `buffer` and gets the bytes back changed. The offsets locate it on each side. */
static void round_trip(ptl_handle_md_t md, char *buffer, size_t size, ptl_size_t local, ptl_size_t remote, int seed)
{
    meet();
    if (side == 0) {
        fill(buffer, size, seed);
        OK(PtlPut(md, local, size, PTL_ACK_REQ, peer, 0, 0, remote, NULL, 0));
        EQUAL(expect(PTL_EVENT_ACK).mlength, size);
        meet();
        OK(PtlGet(md, local, size, peer, 0, 0, remote, NULL));
        expect(PTL_EVENT_REPLY);
        CHECK(is_filled(buffer, size, seed + 100));
    } else {
        EQUAL(expect(PTL_EVENT_PUT).start, buffer);
        CHECK(is_filled(buffer, size, seed));
        fill(buffer, size, seed + 100);
        meet();
        expect(PTL_EVENT_GET);
    }
}

static void all_of_memory_follows_a_remapped_address(void)
{
    open_interface();
    ptl_handle_md_t everything = bind_memory(NULL, PTL_SIZE_MAX, 0);
    append(entry_over(NULL, PTL_SIZE_MAX));
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        char *mine = map_at(NULL, sizes[i]), *theirs;
        trade(&mine, &theirs, sizeof mine);
        for (int round = 0; round < 3; round++) {
            round_trip(everything, mine, sizes[i], (ptl_size_t)mine, (ptl_size_t)theirs, round);
            map_at(mine, sizes[i]);
        }
        munmap(mine, sizes[i]);
    }
}

static void a_new_descriptor_sees_the_new_pages_of_an_old_address(void)
{
    open_interface();
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        char *mine = map_at(NULL, sizes[i]);
        for (int round = 0; round < 3; round++) {
            ptl_handle_md_t md = bind_memory(mine, sizes[i], 0);
            ptl_handle_me_t entry = append(entry_over(mine, sizes[i]));
            round_trip(md, mine, sizes[i], 0, 0, round);
            OK(PtlMDRelease(md));
            OK(PtlMEUnlink(entry));
            map_at(mine, sizes[i]);
        }
        munmap(mine, sizes[i]);
    }
}

static void read_only_memory_can_be_sent(void)
{
    open_interface();
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        char *buffer = map_at(NULL, sizes[i]);
        if (side == 0) {
            fill(buffer, sizes[i], i);
            EQUAL(mprotect(buffer, sizes[i], PROT_READ), 0);
            meet();
            OK(PtlPut(bind_memory(buffer, sizes[i], 0), 0, sizes[i], PTL_ACK_REQ, peer, 0, 0, 0, NULL, 0));
            expect(PTL_EVENT_ACK);
        } else {
            ptl_handle_me_t entry = append(entry_over(buffer, sizes[i]));
            meet();
            expect(PTL_EVENT_PUT);
            CHECK(is_filled(buffer, sizes[i], i));
            OK(PtlMEUnlink(entry));
        }
    }
}

static void vectors_gather_and_scatter(void)
{
    open_interface();
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        /* The two sides cut the message at different places, and store its tail before its head. */
        size_t size = sizes[i], head = side ? size / 3 : size - 1, tail = size - head;
        char *whole = malloc(size), *stored = calloc(size, 1);
        ptl_iovec_t pieces[] = {{stored + tail, head}, {NULL, 0}, {stored, tail}};
        if (side == 0) {
            fill(whole, size, i);
            memcpy(stored + tail, whole, head);
            memcpy(stored, whole + head, tail);
            ptl_handle_md_t md = bind_memory(pieces, 3, PTL_IOVEC);
            meet();
            OK(PtlPut(md, 0, size, PTL_ACK_REQ, peer, 0, i, 0, NULL, 0));
            expect(PTL_EVENT_ACK);
            memset(stored, 0, size);
            OK(PtlGet(md, 0, size, peer, 0, i, 0, NULL));
            expect(PTL_EVENT_REPLY);
            OK(PtlMDRelease(md));
        } else {
            ptl_me_t entry = entry_over(pieces, 3);
            entry.options |= PTL_IOVEC;
            entry.match_bits = i;
            ptl_handle_me_t me = append(entry);
            meet();
            expect(PTL_EVENT_PUT);
            expect(PTL_EVENT_GET);
            OK(PtlMEUnlink(me));
        }
        memcpy(whole, stored + tail, head);
        memcpy(whole + head, stored, tail);
        CHECK(is_filled(whole, size, i));
        free(whole);
        free(stored);
    }
}

static void a_volatile_buffer_is_free_on_return(void)
{
    /* Enough to fill every queue on the way, and the first is sent before the connection exists. */
    enum { PUTS = 1500 };
    static long inbox[PUTS];
    long word;
    ptl_ct_event_t count;
    open_interface();
    ptl_me_t entry = entry_over(inbox, sizeof inbox);
    entry.options |= PTL_ME_EVENT_COMM_DISABLE | PTL_ME_EVENT_CT_COMM;
    OK(PtlCTAlloc(interface, &entry.ct_handle));
    append(entry);
    ptl_handle_md_t md = bind_memory(&word, sizeof word, PTL_MD_VOLATILE);
    meet();
    for (word = 0; word < PUTS; word++) {
        OK(PtlPut(md, 0, sizeof word, PTL_NO_ACK_REQ, peer, 0, 0, word * sizeof word, NULL, 0));
    }
    OK(PtlCTWait(entry.ct_handle, PUTS, &count));
    for (int i = 0; i < PUTS; i++) EQUAL(inbox[i], i);
}

/* In a child of side 1: offers all of memory, and names a part of it that is inaccessible. */
static void offer_a_hole(size_t size)
{
    char *hole = map_at(NULL, size);
    EQUAL(mprotect(hole, size, PROT_NONE), 0);
    EQUAL(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}), 0);
    open_interface();
    append(entry_over(NULL, PTL_SIZE_MAX));
    trade(&hole, &(char *){0}, sizeof hole);
    /* Only now has it read all that side 0 sent it, which its parent would otherwise find. */
    OK(PtlPut(bind_memory(NULL, 0, 0), 0, 0, PTL_NO_ACK_REQ, peer, 0, 0, 0, NULL, 0));
    alarm(60);
    for (;;) pause();
}

static void inaccessible_memory_faults_its_owner_and_fails_the_operation(void)
{
    for (int i = 0; i < 2 * COUNT_OF(sizes); i++) {
        size_t size = sizes[i / 2];
        if (side == 1) {
            int status;
            pid_t child = fork();
            if (child == 0) offer_a_hole(size);
            EQUAL(waitpid(child, &status, 0), child);
            CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
        } else {
            ptl_event_t event;
            ptl_size_t hole;
            open_interface();
            ptl_handle_md_t md = bind_memory(map_at(NULL, size), size, 0);
            append(entry_over(NULL, 0));
            trade(&(char *){0}, &hole, sizeof hole);
            expect(PTL_EVENT_PUT);
            if (i % 2) OK(PtlGet(md, 0, size, peer, 0, 0, hole, NULL));
            else OK(PtlPut(md, 0, size, PTL_ACK_REQ, peer, 0, 0, hole, NULL, 0));
            OK(PtlEQWait(queue, &event));
            EQUAL(event.ni_fail_type, PTL_NI_UNDELIVERABLE);
            PtlFini();
        }
        meet();
    }
}

const struct test memory_tests[] = {
    TEST(all_of_memory_follows_a_remapped_address),
    TEST(a_new_descriptor_sees_the_new_pages_of_an_old_address),
    TEST(read_only_memory_can_be_sent),
    TEST(inaccessible_memory_faults_its_owner_and_fails_the_operation),
    TEST(vectors_gather_and_scatter),
    TEST(a_volatile_buffer_is_free_on_return),
    {0},
};
