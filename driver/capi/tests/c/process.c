/* Threads, aborts and forks. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>
#include <valgrind/valgrind.h>

#include "check.h"

enum { THREADS = 4, ROUNDS = 100 };

static atomic_int started;
static ptl_handle_ct_t counter;

static void start(pthread_t threads[THREADS], void *(*work)(void *))
{
    for (long i = 0; i < THREADS; i++) EQUAL(pthread_create(&threads[i], NULL, work, (void *)i), 0);
    while (started < THREADS) sched_yield();
}

static void join(pthread_t threads[THREADS])
{
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void *draw_tickets(void *unused)
{
    started++;
    for (long round = 0, last = -1; round < ROUNDS; round++) {
        long words[2] = {1, 0};
        ptl_md_t descriptor = {words, sizeof words, PTL_MD_EVENT_CT_REPLY, PTL_EQ_NONE, PTL_CT_NONE};
        ptl_handle_md_t md;
        ptl_ct_event_t count;
        OK(PtlCTAlloc(interface, &descriptor.ct_handle));
        OK(PtlMDBind(interface, &descriptor, &md));
        OK(PtlFetchAtomic(md, 8, md, 0, 8, peer, 0, 0, 0, NULL, 0, PTL_SUM, PTL_INT64_T));
        OK(PtlCTWait(descriptor.ct_handle, 1, &count));
        CHECK(count.success == 1 && words[1] > last);
        last = words[1];
        OK(PtlMDRelease(md));
        OK(PtlCTFree(descriptor.ct_handle));
    }
    return unused;
}

static void threads_share_an_interface(void)
{
    static long tickets;
    pthread_t threads[THREADS];
    open_interface();
    append(entry_over(&tickets, sizeof tickets));
    meet();
    start(threads, draw_tickets);
    for (int i = 0; i < THREADS * ROUNDS; i++) expect(PTL_EVENT_FETCH_ATOMIC);
    join(threads);
    OK(PtlAtomicSync());
    EQUAL(tickets, THREADS * ROUNDS);
}

static int wait_in_one_of_four_ways(long way)
{
    ptl_event_t event;
    ptl_ct_event_t count;
    unsigned which;
    switch (way) {
    case 0: return PtlEQWait(queue, &event);
    case 1: return PtlEQPoll(&queue, 1, PTL_TIME_FOREVER, &event, &which);
    case 2: return PtlCTWait(counter, 1, &count);
    default: return PtlCTPoll(&counter, &(ptl_size_t){1}, 1, 600000, &count, &which);
    }
}

static void *wait_for_abort(void *way)
{
    started++;
    EQUAL(wait_in_one_of_four_ways((long)way), PTL_ABORTED);
    return NULL;
}

static void an_abort_ends_present_and_later_waits(void)
{
    pthread_t threads[THREADS];
    open_interface();
    OK(PtlCTAlloc(interface, &counter));
    start(threads, wait_for_abort);
    meet();
    PtlAbort();
    join(threads);
    for (long way = 0; way < 4; way++) EQUAL(wait_in_one_of_four_ways(way), PTL_ABORTED);
    OK(PtlCTFree(counter));

    PtlFini();
    open_interface();
    EQUAL(PtlEQPoll(&queue, 1, 1, &(ptl_event_t){0}, &(unsigned){0}), PTL_EQ_EMPTY);
}

static void *wait_for_the_end(void *way)
{
    started++;
    int code = wait_in_one_of_four_ways((long)way);
    CHECK(code == PTL_ARG_INVALID || code == PTL_NO_INIT);
    return NULL;
}

static void closing_the_library_under_waiters_ends_their_waits(void)
{
    pthread_t threads[THREADS];
    open_interface();
    OK(PtlCTAlloc(interface, &counter));
    start(threads, wait_for_the_end);
    meet();
    PtlFini();
    join(threads);
}

static void *open_and_close(void *way)
{
    unsigned kind = (long)way % 2 ? PTL_NI_MATCHING : PTL_NI_NO_MATCHING;
    started++;
    for (int round = 0; round < 5; round++) {
        ptl_handle_ni_t ni;
        ptl_handle_ct_t ct;
        OK(PtlInit());
        OK(PtlNIInit(PTL_IFACE_DEFAULT, kind | PTL_NI_PHYSICAL, PTL_PID_ANY, NULL, NULL, &ni));
        OK(PtlCTAlloc(ni, &ct));
        OK(PtlCTFree(ct));
        OK(PtlNIFini(ni));
        PtlFini();
    }
    return NULL;
}

static void threads_open_and_close_at_once(void)
{
    pthread_t threads[THREADS];
    start(threads, open_and_close);
    join(threads);
}

/* A child must abandon its copy of the parent's library, so it alone is not checked for leaks. */
static pid_t fork_with_library(void)
{
    pid_t child = fork();
    if (child == 0) VALGRIND_CLO_CHANGE("--leak-check=no");
    return child;
}

static void reap(pid_t child)
{
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static void transfers_go_on_after_a_fork(void)
{
    enum { SIZE = 300000 };
    static char out[SIZE], in[SIZE];
    open_interface();
    ptl_me_t entry = entry_over(in, SIZE);
    entry.options |= PTL_ME_EVENT_COMM_DISABLE;
    append(entry);
    ptl_handle_md_t md = bind_memory(out, SIZE, 0);
    for (int round = 0; round < 4; round++) {
        /* The child outlives the transfer, so the parent's writes meet copy-on-write pages. */
        int gate[2], size = round % 2 ? SIZE : 100;
        EQUAL(pipe(gate), 0);
        fill(out, SIZE, 50);
        pid_t child = fork_with_library();
        if (child == 0) {
            close(gate[1]);
            EQUAL(read(gate[0], &(char){0}, 1), 0);
            CHECK(is_filled(out, SIZE, 50));
            every_call_finds_no_library(interface);
            exit(0);
        }
        fill(out, size, round);
        meet();
        OK(PtlPut(md, 0, size, PTL_ACK_REQ, peer, 0, 0, 0, NULL, 0));
        expect(PTL_EVENT_ACK);
        meet();
        CHECK(is_filled(in, size, round));
        close(gate[1]);
        reap(child);
    }
}

static void a_forked_child_opens_an_interface_of_its_own(void)
{
    static char inbox[8];
    open_interface();
    append(entry_over(inbox, sizeof inbox));
    ptl_process_t parent = self;
    pid_t child = fork_with_library();
    if (child == 0) {
        open_interface();
        CHECK(self.phys.pid != parent.phys.pid);
        OK(PtlPut(bind_memory("child", 6, 0), 0, 6, PTL_ACK_REQ, parent, 0, 0, 0, NULL, 0));
        expect(PTL_EVENT_ACK);
        PtlFini();
        exit(0);
    }
    expect(PTL_EVENT_PUT);
    CHECK(!strcmp(inbox, "child"));
    reap(child);
}

const struct test process_tests[] = {
    TEST(threads_share_an_interface),
    TEST(an_abort_ends_present_and_later_waits),
    TEST(closing_the_library_under_waiters_ends_their_waits),
    TEST(threads_open_and_close_at_once),
    TEST(transfers_go_on_after_a_fork),
    TEST(a_forked_child_opens_an_interface_of_its_own),
    {0},
};
