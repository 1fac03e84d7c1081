/* One-sided communication. Each behaviour is tried on allocated, created and dynamic windows. */
#include "check.h"

enum { WORDS = 40000, BYTES = WORDS * sizeof(long) };

struct window {
    MPI_Win handle;
    long *mine;
    MPI_Aint *bases; /* where each rank's words begin */
};

static void on_every_flavour(void (*behaviour)(struct window))
{
    for (int flavour = 0; flavour < 3; flavour++) {
        struct window window = {.bases = calloc(ranks, sizeof(MPI_Aint))};
        long *owned = malloc(BYTES);
        window.mine = owned;
        if (flavour == 0) MPI_Win_allocate(BYTES, 1, MPI_INFO_NULL, WORLD, &window.mine, &window.handle);
        if (flavour == 1) MPI_Win_create(owned, BYTES, 1, MPI_INFO_NULL, WORLD, &window.handle);
        if (flavour == 2) {
            MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window.handle);
            MPI_Win_attach(window.handle, owned, BYTES);
            MPI_Get_address(owned, &window.bases[rank]);
            MPI_Allgather(MPI_IN_PLACE, 1, MPI_AINT, window.bases, 1, MPI_AINT, WORLD);
        }
        memset(window.mine, 0, BYTES);
        MPI_Barrier(WORLD);
        behaviour(window);
        MPI_Barrier(WORLD);
        if (flavour == 2) MPI_Win_detach(window.handle, owned);
        MPI_Win_free(&window.handle);
        free(window.bases);
        free(owned);
    }
}

/* Defines a test that runs the block after it on each flavour of `window`. */
#define WINDOW_TEST(name)                                \
    static void name##_on(struct window window);         \
    static void name(void) { on_every_flavour(name##_on); } \
    static void name##_on(struct window window)

WINDOW_TEST(a_fence_completes_puts_and_gets)
{
    for (int size = 8; size <= BYTES; size *= 200) {
        char *out = patterned(size, rank + size), *back = malloc(size);
        MPI_Win_fence(0, window.handle);
        MPI_Put(out, size, MPI_BYTE, next, window.bases[next], size, MPI_BYTE, window.handle);
        MPI_Win_fence(0, window.handle);
        CHECK(has_pattern(window.mine, size, previous + size));
        MPI_Get(back, size, MPI_BYTE, next, window.bases[next], size, MPI_BYTE, window.handle);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);
        CHECK(has_pattern(back, size, rank + size));
        free(back);
        free(out);
    }
}

WINDOW_TEST(post_and_start_pair_up)
{
    MPI_Group world, origin, target;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &previous, &origin);
    MPI_Group_incl(world, 1, &next, &target);
    for (long round = 1; round <= 5; round++) {
        MPI_Win_post(origin, 0, window.handle);
        MPI_Win_start(target, 0, window.handle);
        MPI_Put(&round, 1, MPI_LONG, next, window.bases[next], 1, MPI_LONG, window.handle);
        MPI_Win_complete(window.handle);
        MPI_Win_wait(window.handle);
        CHECK(window.mine[0] == round);
    }
    MPI_Group_free(&target);
    MPI_Group_free(&origin);
    MPI_Group_free(&world);
}

WINDOW_TEST(an_exclusive_lock_loses_no_update)
{
    enum { ROUNDS = 5 };
    for (int round = 0; round < ROUNDS; round++) {
        long value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle);
        MPI_Get(&value, 1, MPI_LONG, 0, window.bases[0], 1, MPI_LONG, window.handle);
        MPI_Win_flush(0, window.handle);
        value++;
        MPI_Put(&value, 1, MPI_LONG, 0, window.bases[0], 1, MPI_LONG, window.handle);
        MPI_Win_unlock(0, window.handle);
    }
    MPI_Barrier(WORLD);
    CHECK(rank != 0 || window.mine[0] == ROUNDS * ranks);
}

WINDOW_TEST(accumulates_from_every_rank_add_up)
{
    long *values = malloc(BYTES), *old = malloc(BYTES);
    for (int i = 0; i < WORDS; i++) values[i] = i;
    MPI_Win_fence(0, window.handle);
    MPI_Accumulate(values, WORDS, MPI_LONG, 0, window.bases[0], WORDS, MPI_LONG, MPI_SUM, window.handle);
    MPI_Win_fence(0, window.handle);
    if (rank == 1) {
        MPI_Get_accumulate(values, WORDS, MPI_LONG, old, WORDS, MPI_LONG, 0, window.bases[0], WORDS, MPI_LONG,
                           MPI_SUM, window.handle);
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);
    for (long i = 0; rank == 0 && i < WORDS; i++) CHECK(window.mine[i] == i * (ranks + 1));
    for (long i = 0; rank == 1 && i < WORDS; i++) CHECK(old[i] == i * ranks);
    free(old);
    free(values);
}

WINDOW_TEST(tickets_are_unique_and_one_swap_wins)
{
    long zero = 0, one = 1, mark = rank + 1, ticket, found;
    MPI_Win_lock_all(0, window.handle);
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, window.bases[0], MPI_SUM, window.handle);
    MPI_Compare_and_swap(&mark, &zero, &found, MPI_LONG, 0, window.bases[0] + sizeof(long), window.handle);
    MPI_Win_unlock_all(window.handle);
    long totals[2] = {ticket, found == 0};
    MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_LONG, MPI_SUM, WORLD);
    CHECK(totals[0] == ranks * (ranks - 1) / 2 && totals[1] == 1);
}

WINDOW_TEST(requests_complete_one_operation)
{
    long out = 100 + rank, back = 0;
    MPI_Request request;
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.handle);
    MPI_Rput(&out, 1, MPI_LONG, next, window.bases[next], 1, MPI_LONG, window.handle, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_flush(next, window.handle);
    MPI_Rget(&back, 1, MPI_LONG, next, window.bases[next], 1, MPI_LONG, window.handle, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(back == out);
    MPI_Win_unlock(next, window.handle);
}

WINDOW_TEST(strided_data_reaches_a_window)
{
    enum { COUNT = 50 };
    long values[2 * COUNT];
    MPI_Datatype strided;
    MPI_Type_vector(COUNT, 1, 2, MPI_LONG, &strided);
    MPI_Type_commit(&strided);
    for (int i = 0; i < 2 * COUNT; i++) values[i] = i;
    MPI_Win_fence(0, window.handle);
    MPI_Put(values, 1, strided, next, window.bases[next], COUNT, MPI_LONG, window.handle);
    MPI_Put(values, COUNT, MPI_LONG, next, window.bases[next] + COUNT * sizeof(long), 1, strided, window.handle);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);
    for (int i = 0; i < COUNT; i++) CHECK(window.mine[i] == 2 * i && window.mine[COUNT + 2 * i] == i);
    MPI_Type_free(&strided);
}

static void a_shared_window_is_plain_memory(void)
{
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint size;
    int *mine, *first, unit, leader = rank;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Win_allocate_shared(sizeof(int), 1, MPI_INFO_NULL, host, &mine, &window);
    *mine = rank + 1;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, 0, &size, &unit, &first);
    MPI_Bcast(&leader, 1, MPI_INT, 0, host);
    CHECK(*first == leader + 1);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

const struct test window_tests[] = {
    TEST(a_fence_completes_puts_and_gets),
    TEST(post_and_start_pair_up),
    TEST(an_exclusive_lock_loses_no_update),
    TEST(accumulates_from_every_rank_add_up),
    TEST(tickets_are_unique_and_one_swap_wins),
    TEST(requests_complete_one_operation),
    TEST(strided_data_reaches_a_window),
    TEST(a_shared_window_is_plain_memory),
    {0},
};
