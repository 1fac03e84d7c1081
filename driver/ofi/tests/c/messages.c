/* Sends and receives. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

static char out[300000], in[sizeof out];

/* Returns once all that `a` has sent has arrived. */
static void settle(void)
{
    OK(fi_trecv(b.ep, NULL, 0, NULL, 0, 99, 0, &b));
    OK(fi_tinject(a.ep, NULL, 0, 0, 99));
    completion(&b, &b);
}

static void look(uint64_t tag, void *context, size_t room, uint64_t flags)
{
    struct fi_msg_tagged message = {&(struct iovec){in, room}, NULL, 1, 0, tag, 0, context, 0};
    OK(fi_trecvmsg(b.ep, &message, flags));
}

static void a_claimed_message_is_nobody_elses(void)
{
    struct fi_context claim;
    memset(out, 7, sizeof out);
    OK(fi_tsenddata(a.ep, out, sizeof out, NULL, 1ull << 63, 0, 5, out));
    settle();
    look(5, &claim, 0, FI_PEEK | FI_CLAIM);
    struct fi_cq_tagged_entry seen = completion(&b, &claim);
    CHECK(seen.len == sizeof out && seen.data == 1ull << 63 && seen.flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA));
    look(5, in, 0, FI_PEEK);
    failure(&b, in, FI_ENOMSG, "no such message");
    look(5, &claim, 100, FI_CLAIM);
    struct fi_cq_err_entry cut = failure(&b, &claim, FI_ETRUNC, "longer");
    CHECK(cut.len == 100 && cut.olen == sizeof out - 100 && cut.tag == 5 && in[99] == 7 && in[100] == 0);
    completion(&a, out);
}

/* The long message lands after the short ones behind it, and the buffer is not released before that. */
static void a_multi_receive_buffer_is_released_by_its_last_completion(void)
{
    const size_t sizes[] = {10, sizeof in - 100, 50};
    for (int is_expected = 0; is_expected < 2; is_expected++) {
        struct fi_msg room = {&(struct iovec){in, sizeof in}, NULL, 1, FI_ADDR_UNSPEC, in, 0};
        if (is_expected) OK(fi_recvmsg(b.ep, &room, FI_MULTI_RECV));
        for (int i = 0; i < 3; i++) OK(fi_senddata(a.ep, out, sizes[i], NULL, i, 0, out));
        if (!is_expected) settle(), OK(fi_recvmsg(b.ep, &room, FI_MULTI_RECV));
        const size_t offsets[] = {0, sizes[0], sizes[0] + sizes[1]};
        for (int i = 0; i < 3; i++) {
            struct fi_cq_tagged_entry entry = completion(&b, in);
            CHECK(entry.buf == in + offsets[entry.data] && entry.len == sizes[entry.data]);
            CHECK(!!(entry.flags & FI_MULTI_RECV) == (i == 2));
            completion(&a, out);
        }
    }
}

/* The message has matched, and may still be landing. */
static void a_cancelled_multi_receive_buffer_is_released_after_its_messages(void)
{
    struct fi_msg room = {&(struct iovec){in, sizeof in}, NULL, 1, FI_ADDR_UNSPEC, in, 0};
    OK(fi_send(a.ep, out, sizeof in / 2, NULL, 0, out));
    settle();
    OK(fi_recvmsg(b.ep, &room, FI_MULTI_RECV));
    OK(fi_cancel(&b.ep->fid, in));
    struct fi_cq_tagged_entry entry = completion(&b, in);
    CHECK(entry.len == sizeof in / 2 && !(entry.flags & FI_MULTI_RECV));
    CHECK(failure(&b, in, FI_ECANCELED, "").flags & FI_MULTI_RECV);
    completion(&a, out);
}

static void injected_messages_outlive_their_buffers_and_the_overflow_space(void)
{
    enum { COUNT = 1200, SIZE = 16000 };
    for (int i = 0; i < COUNT; i++) {
        ssize_t outcome;
        memcpy(out, &i, sizeof i);
        while ((outcome = fi_tinject(a.ep, out, SIZE, 0, i == COUNT - 1)) == -FI_EAGAIN) {}
        OK(outcome);
    }
    for (int turn = 0; turn < COUNT; turn++) {
        int i = (turn + COUNT - 1) % COUNT;
        OK(fi_trecv(b.ep, in, SIZE, NULL, 0, turn == 0, 0, in));
        CHECK(completion(&b, in).len == SIZE && !memcmp(in, &i, sizeof i));
    }
}

static void a_peer_that_receives_nothing_holds_up_no_other(void)
{
    struct end other;
    fi_addr_t address;
    open_end(&other);
    CHECK(fi_av_insert(a.av, other.name, 1, &address, 0, NULL) == 1);
    /* This nearly fills the receiver's room and the sender's, and the further tries fill the rest. */
    for (int count = 0; count < 5000;) count += fi_tinject(a.ep, out, 16000, 0, 1) == 0;
    for (int i = 0; i < 10000; i++) fi_tinject(a.ep, out, 16000, 0, 1), fi_cq_read(b.cq, NULL, 0);
    OK(fi_trecv(other.ep, in, sizeof in, NULL, FI_ADDR_UNSPEC, 2, 0, in));
    OK(fi_tinject(a.ep, out, 16000, address, 2));
    CHECK(completion(&other, in).len == 16000);
    close_end(&other);
    close_end(&b);
    open_end(&b);
}

/* The sender's domain is closed first, by the same thread. */
static void a_first_inject_needs_no_receive(void)
{
    OK(fi_tinject(a.ep, out, 12 << 10, 0, 1));
}

enum { PAST_THE_OVERFLOW = 1200 };

static void inject_past_the_overflow_space(struct end *end)
{
    for (int i = 0; i < PAST_THE_OVERFLOW; i++) {
        while (fi_tinject(end->ep, out, 16000, 0, i) == -FI_EAGAIN) {}
    }
}

static void injected_messages_outlive_exit(void)
{
    int injected[2], status;
    OK(pipe(injected));
    pid_t child = fork();
    if (child == 0) {
        struct end end;
        open_end(&end);
        CHECK(fi_av_insert(end.av, b.name, 1, NULL, 0, NULL) == 1);
        inject_past_the_overflow_space(&end);
        CHECK(write(injected[1], "", 1) == 1);
        exit(0);
    }
    CHECK(read(injected[0], in, 1) == 1);
    for (int i = 0; i < PAST_THE_OVERFLOW; i++) {
        OK(fi_trecv(b.ep, in, sizeof in, NULL, FI_ADDR_UNSPEC, i, 0, in));
        completion(&b, in);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void ends_that_have_flooded_each_other_can_exit(void)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(TIMEOUT / 1000);
        open_end(&a), open_end(&b);
        CHECK(fi_av_insert(a.av, b.name, 1, NULL, 0, NULL) == 1 && fi_av_insert(b.av, a.name, 1, NULL, 0, NULL) == 1);
        inject_past_the_overflow_space(&a);
        inject_past_the_overflow_space(&b);
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

enum { THREADS = 3, ROUNDS = 200 };

static void *send_rounds(void *thread)
{
    for (long round = 0; round < ROUNDS; round++) {
        while (fi_tinject(a.ep, &round, sizeof round, 0, (uintptr_t)thread) == -FI_EAGAIN) {}
    }
    return NULL;
}

static void threads_share_an_endpoint(void)
{
    pthread_t threads[THREADS];
    long next[THREADS] = {0}, value;
    for (uintptr_t i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, send_rounds, (void *)i));
    for (int i = 0; i < THREADS * ROUNDS; i++) {
        OK(fi_trecv(b.ep, &value, sizeof value, NULL, FI_ADDR_UNSPEC, 0, ~0ull, &value));
        uint64_t thread = completion(&b, &value).tag;
        CHECK(value == next[thread]++);
    }
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
}

/* tools/test-ofi also runs this with no helper thread. */
static void a_read_of_no_entries_makes_progress(void)
{
    in[0] = 0;
    for (char number = 1; number <= 2; number++) {
        OK(fi_trecv(b.ep, in, 1, NULL, 0, 5, 0, in));
        OK(fi_tinject(a.ep, &number, 1, 0, 5));
        while (*(volatile char *)in != number) fi_cq_read(a.cq, NULL, 0), fi_cq_read(b.cq, NULL, 0);
    }
    CHECK(completion(&b, in).len == 1 && completion(&b, in).len == 1);
}

const struct test message_tests[] = {
    TEST(a_read_of_no_entries_makes_progress),
    TEST(a_claimed_message_is_nobody_elses),
    TEST(a_multi_receive_buffer_is_released_by_its_last_completion),
    TEST(a_cancelled_multi_receive_buffer_is_released_after_its_messages),
    TEST(injected_messages_outlive_their_buffers_and_the_overflow_space),
    TEST(a_peer_that_receives_nothing_holds_up_no_other),
    TEST(a_first_inject_needs_no_receive),
    TEST(injected_messages_outlive_exit),
    TEST(ends_that_have_flooded_each_other_can_exit),
    TEST(threads_share_an_endpoint),
    {0},
};
