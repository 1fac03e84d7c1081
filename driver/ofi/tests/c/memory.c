/* Reads, writes, atomics, fences, and work that waits for a counter. */
#include "rig.h"

enum { KEY = 3, WORDS = 50000 };
static uint64_t local[WORDS], target[WORDS];

static struct fid_mr *offer(void)
{
    struct fid_mr *region;
    memset(target, 0, sizeof target);
    OK(fi_mr_reg(b.domain, target, sizeof target, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &region, NULL));
    return region;
}

static void a_fenced_send_follows_a_long_write(void)
{
    struct fid_mr *region = offer();
    memset(local, 1, sizeof local);
    OK(fi_recv(b.ep, NULL, 0, NULL, 0, &a));
    OK(fi_recv(b.ep, NULL, 0, NULL, 0, &b));
    OK(fi_writedata(a.ep, local, sizeof local, NULL, 42, 0, 0, KEY, local));
    OK(fi_sendmsg(a.ep, &(struct fi_msg){.context = &a, .data = 1}, FI_FENCE | FI_REMOTE_CQ_DATA));
    OK(fi_injectdata(a.ep, NULL, 0, 2, 0));
    struct fi_cq_tagged_entry written = completion(&b, NULL);
    CHECK(written.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && written.data == 42);
    CHECK(completion(&b, &a).data == 1 && completion(&b, &b).data == 2 && !memcmp(local, target, sizeof local));
    CHECK(fi_cntr_read(b.remote) == 1);
    OK(fi_close(&region->fid));
}

static void a_wrong_key_fails_only_its_own_operation(void)
{
    struct fid_mr *region = offer();
    OK(fi_write(a.ep, local, sizeof local, NULL, 0, 0, KEY + 1, local));
    failure(&a, local, FI_EACCES, "no memory under that key");
    OK(fi_read(a.ep, local, 8, NULL, 0, sizeof target - 7, KEY, local));
    failure(&a, local, FI_EACCES, "less memory");
    OK(fi_read(a.ep, local, 8, NULL, 0, sizeof target - 8, KEY, local));
    CHECK(completion(&a, local).flags == (FI_RMA | FI_READ));
    OK(fi_close(&region->fid));
}

static void each_element_is_compared_with_its_own_value(void)
{
    struct fid_mr *region = offer();
    uint64_t values[] = {5, 6, 7}, compared[] = {0, 1, 0}, old[] = {9, 9, 9};
    OK(fi_compare_atomic(a.ep, values, 3, NULL, compared, NULL, old, NULL, 0, 0, KEY, FI_UINT64, FI_CSWAP, old));
    completion(&a, old);
    CHECK(old[0] == 0 && old[1] == 0 && old[2] == 0);
    OK(fi_inject_atomic(a.ep, values, 3, 0, 0, KEY, FI_UINT64, FI_SUM));
    OK(fi_fetch_atomic(a.ep, NULL, 3, NULL, old, NULL, 0, 0, KEY, FI_UINT64, FI_ATOMIC_READ, old));
    CHECK(completion(&a, old).flags == (FI_ATOMIC | FI_READ) && old[0] == 10 && old[1] == 6 && old[2] == 14);
    OK(fi_close(&region->fid));
}

/* `b` makes no call after it has queued its work. */
static void a_remote_write_starts_deferred_work_unless_that_is_cancelled(void)
{
    struct fid_mr *region = offer();
    struct iovec word = {target, 8};
    struct fi_op_tagged sends[3];
    struct fi_deferred_work work[3];
    for (int i = 0; i < 3; i++) {
        sends[i] = (struct fi_op_tagged){b.ep, {&word, NULL, 1, 0, i, 0, NULL, 0}, 0};
        work[i] = (struct fi_deferred_work){
            .threshold = i ? 1 : 2, .triggering_cntr = b.remote, .completion_cntr = b.done, .op_type = FI_OP_TSEND, .op.tagged = &sends[i]};
        OK(fi_control(&b.domain->fid, FI_QUEUE_WORK, &work[i]));
    }
    OK(fi_control(&b.domain->fid, FI_CANCEL_WORK, &work[1]));
    for (uint64_t round = 1, echo; round <= 2; round++) {
        OK(fi_trecv(a.ep, &echo, 8, NULL, 0, 0, ~0ull, &echo));
        OK(fi_inject_write(a.ep, &round, 8, 0, 0, KEY));
        CHECK(completion(&a, &echo).tag == (round == 1 ? 2 : 0) && echo == round);
    }
    OK(fi_cntr_wait(b.done, 2, TIMEOUT));
    CHECK(fi_cq_read(b.cq, local, 1) == -FI_EAGAIN && fi_control(&b.domain->fid, FI_CANCEL_WORK, &work[0]) == -FI_ENOENT);

    struct fi_triggered_context never = {FI_TRIGGER_THRESHOLD, .trigger.threshold = {b.remote, 9}};
    OK(fi_sendmsg(b.ep, &(struct fi_msg){.context = &never}, FI_TRIGGER));
    OK(fi_cancel(&b.ep->fid, &never));
    failure(&b, &never, FI_ECANCELED, "cancelled");
    OK(fi_close(&region->fid));
}

static void cancelled_work_takes_no_room(void)
{
    struct fi_op_cntr add = {b.done, 1};
    struct fi_deferred_work never = {.threshold = 2, .triggering_cntr = b.remote, .op_type = FI_OP_CNTR_ADD, .op.cntr = &add};
    struct fi_deferred_work kept = never;
    kept.threshold = 1;
    OK(fi_control(&b.domain->fid, FI_QUEUE_WORK, &kept));
    for (int i = 0; i <= 1 << 20; i++) {
        OK(fi_control(&b.domain->fid, FI_QUEUE_WORK, &never));
        OK(fi_control(&b.domain->fid, FI_CANCEL_WORK, &never));
    }
    OK(fi_cntr_add(b.remote, 2));
    CHECK(fi_cntr_read(b.done) == 1);
}

const struct test memory_tests[] = {
    TEST(cancelled_work_takes_no_room),
    TEST(a_fenced_send_follows_a_long_write),
    TEST(a_wrong_key_fails_only_its_own_operation),
    TEST(each_element_is_compared_with_its_own_value),
    TEST(a_remote_write_starts_deferred_work_unless_that_is_cancelled),
    {0},
};
