/* MPI_THREAD_MULTIPLE. */
#include <pthread.h>

#include "window.h"

enum { THREADS = 3 };

/* Each thread's argument is its number. */
static void on_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, body, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static int rounds(void) { return brief ? 20 : 200; }

static void *exchange_on_own_tag(void *argument)
{
    int tag = (int)(intptr_t)argument;
    for (int round = 0; round < rounds(); round++) {
        int size = round % 4 ? 24 : 20000;
        char *out = patterned(size, tag + round), *in = malloc(size);
        MPI_Sendrecv(out, size, MPI_BYTE, next, tag, in, size, MPI_BYTE, previous, tag, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, size, tag + round));
        free(in);
        free(out);
    }
    return NULL;
}

static void threads_exchange_at_once(void) { on_threads(exchange_on_own_tag); }

/* A send is freed while another thread may be completing it. Any thread may take any message, by a matched probe. */
static void *free_sends_and_probe(void *unused)
{
    static const int seven = 7;
    for (int round = 0; round < rounds(); round++) {
        int value = 0;
        MPI_Request request;
        MPI_Message message;
        MPI_Issend(&seven, 1, MPI_INT, next, 0, WORLD, &request);
        MPI_Request_free(&request);
        MPI_Mprobe(previous, 0, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&value, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        CHECK(value == seven);
    }
    return unused;
}

static void threads_free_requests_and_share_probes(void) { on_threads(free_sends_and_probe); }

static struct window shared;

static void *count_and_echo(void *argument)
{
    MPI_Aint own = word(shared, next, 1 + (intptr_t)argument);
    for (long round = 1; round <= rounds(); round++) {
        long one = 1, ticket, back = 0;
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, word(shared, 0, 0), MPI_SUM, shared.handle);
        MPI_Put(&round, 1, MPI_LONG, next, own, 1, MPI_LONG, shared.handle);
        MPI_Win_flush_all(shared.handle);
        MPI_Get(&back, 1, MPI_LONG, next, own, 1, MPI_LONG, shared.handle);
        MPI_Win_flush(next, shared.handle);
        CHECK(back == round);
    }
    return NULL;
}

WINDOW_TEST(threads_share_an_epoch)
{
    shared = window;
    MPI_Win_lock_all(0, window.handle);
    on_threads(count_and_echo);
    MPI_Win_unlock_all(window.handle);
    MPI_Barrier(WORLD);
    CHECK(rank != 0 || window.mine[0] == rounds() * THREADS * ranks);
}

static void *lock_own_target(void *argument)
{
    int target = (int)(intptr_t)argument;
    for (int round = 0; target < ranks && round < rounds(); round++) {
        long one = 1;
        MPI_Win_lock(MPI_LOCK_SHARED, target, 0, shared.handle);
        MPI_Accumulate(&one, 1, MPI_LONG, target, word(shared, target, 0), 1, MPI_LONG, MPI_SUM, shared.handle);
        MPI_Win_flush_all(shared.handle);
        MPI_Win_unlock(target, shared.handle);
    }
    return NULL;
}

WINDOW_TEST(threads_lock_different_targets)
{
    shared = window;
    on_threads(lock_own_target);
    MPI_Barrier(WORLD);
    CHECK(rank >= THREADS || window.mine[0] == rounds() * ranks);
}

const struct test thread_tests[] = {
    TEST(threads_exchange_at_once),
    TEST(threads_free_requests_and_share_probes),
    TEST(threads_share_an_epoch),
    TEST(threads_lock_different_targets),
    {0},
};
