/* One-sided communication: puts, gets and epochs. */
#include "window.h"

void on_every_flavour(void (*behaviour)(struct window))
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

/* Nothing is put until the target has tested once. Under MPI_MODE_NOCHECK a barrier vouches for the post. */
WINDOW_TEST(an_exposure_lasts_until_its_origin_completes)
{
    MPI_Group world, origin, target;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &previous, &origin);
    MPI_Group_incl(world, 1, &next, &target);
    for (long round = 1; round <= 4; round++) {
        int mode = round > 2 ? MPI_MODE_NOCHECK : 0, ended = true;
        MPI_Win_post(origin, mode, window.handle);
        MPI_Win_test(window.handle, &ended);
        CHECK(!ended);
        MPI_Barrier(WORLD);
        MPI_Win_start(target, mode, window.handle);
        MPI_Put(&round, 1, MPI_LONG, next, window.bases[next], 1, MPI_LONG, window.handle);
        MPI_Win_complete(window.handle);
        if (round % 2) MPI_Win_wait(window.handle);
        else while (!ended) MPI_Win_test(window.handle, &ended);
        CHECK(window.mine[0] == round);
    }
    MPI_Group_free(&target);
    MPI_Group_free(&origin);
    MPI_Group_free(&world);
}

/* More than the btl lets into flight. */
WINDOW_TEST(many_requests_are_outstanding_at_once)
{
    enum { MOST = 1500 };
    int count = brief ? 100 : MOST;
    static MPI_Request requests[MOST];
    long *out = patterned(count * sizeof(long), rank), *back = calloc(count, sizeof(long));
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.handle);
    for (int i = 0; i < count; i++) {
        MPI_Rput(&out[i], 1, MPI_LONG, next, word(window, next, i), 1, MPI_LONG, window.handle, &requests[i]);
    }
    for (int i = 0; i < count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    MPI_Win_flush(next, window.handle);
    for (int i = 0; i < count; i++) {
        MPI_Rget(&back[i], 1, MPI_LONG, next, word(window, next, i), 1, MPI_LONG, window.handle, &requests[i]);
    }
    for (int i = 0; i < count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    CHECK(has_pattern(back, count * sizeof(long), rank));
    MPI_Win_unlock(next, window.handle);
    free(back);
    free(out);
}

WINDOW_TEST(flush_all_covers_targets_locked_one_by_one)
{
    char *out = patterned(BYTES, rank), *back = calloc(BYTES, 1);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.handle);
    MPI_Put(out, BYTES, MPI_BYTE, next, window.bases[next], BYTES, MPI_BYTE, window.handle);
    MPI_Win_flush_all(window.handle);
    memset(out, 0, BYTES);
    MPI_Get(back, BYTES, MPI_BYTE, next, window.bases[next], BYTES, MPI_BYTE, window.handle);
    MPI_Win_flush_local_all(window.handle);
    CHECK(has_pattern(back, BYTES, rank));
    MPI_Win_unlock(next, window.handle);
    free(back);
    free(out);
}

WINDOW_TEST(a_subarray_meets_plain_words)
{
    long grid[8][8], back[8][8] = {{0}};
    MPI_Datatype inner;
    MPI_Type_create_subarray(2, (int[]){8, 8}, (int[]){6, 6}, (int[]){1, 1}, MPI_ORDER_C, MPI_LONG, &inner);
    MPI_Type_commit(&inner);
    for (int i = 0; i < 64; i++) grid[i / 8][i % 8] = i;
    MPI_Win_fence(0, window.handle);
    MPI_Put(grid, 1, inner, next, window.bases[next], 36, MPI_LONG, window.handle);
    MPI_Win_fence(0, window.handle);
    MPI_Get(back, 1, inner, next, window.bases[next], 36, MPI_LONG, window.handle);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window.handle);
    for (int i = 0; i < 36; i++) CHECK(window.mine[i] == grid[1 + i / 6][1 + i % 6]);
    for (int i = 0; i < 64; i++) CHECK(back[i / 8][i % 8] == (i / 8 % 7 && i % 8 % 7 ? i : 0));
    MPI_Type_free(&inner);
}

static void a_dynamic_window_takes_many_regions(void)
{
    enum { REGIONS = 100, APART = 1 << 17 };
    char *memory = calloc(REGIONS, APART), mark = rank + 1;
    MPI_Aint mine, theirs;
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; i < REGIONS; i++) MPI_Win_attach(window, memory + i * APART, 1);
    MPI_Get_address(memory, &mine);
    MPI_Sendrecv(&mine, 1, MPI_AINT, previous, 0, &theirs, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Win_fence(0, window);
    for (int i = 0; i < REGIONS; i++) MPI_Put(&mark, 1, MPI_CHAR, next, theirs + i * APART, 1, MPI_CHAR, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < REGIONS; i++) {
        CHECK(memory[i * APART] == (char)(previous + 1));
        MPI_Win_detach(window, memory + i * APART);
    }
    MPI_Win_free(&window);
    free(memory);
}

/* The halves get the same context, and make their windows at the same time. */
static void disjoint_communicators_have_windows_of_their_own(void)
{
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    for (int round = 0; round < (brief ? 2 : 30); round++) {
        int *mine, first = -1;
        MPI_Win window;
        MPI_Barrier(WORLD);
        MPI_Win_allocate(sizeof(int), 1, MPI_INFO_NULL, half, &mine, &window);
        *mine = rank;
        MPI_Win_fence(0, window);
        MPI_Get(&first, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        CHECK(first == rank % 2);
        MPI_Win_free(&window);
    }
    MPI_Comm_free(&half);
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
    TEST(an_exposure_lasts_until_its_origin_completes),
    TEST(many_requests_are_outstanding_at_once),
    TEST(flush_all_covers_targets_locked_one_by_one),
    TEST(a_subarray_meets_plain_words),
    TEST(a_dynamic_window_takes_many_regions),
    TEST(disjoint_communicators_have_windows_of_their_own),
    TEST(requests_complete_one_operation),
    TEST(strided_data_reaches_a_window),
    TEST(a_shared_window_is_plain_memory),
    {0},
};
