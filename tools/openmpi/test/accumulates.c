/* One-sided communication: accumulates, fetches and swaps. */
#include <complex.h>
#include <sched.h>

#include "window.h"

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

/*
 * Applies `op` at the next rank in three ways: to one element by a fetch, to an array by a fetch, and to an array
 * without one. Each must give what MPI_Reduce_local does, and touch nothing beyond its elements.
 */
static void compare_with_local(struct window window, MPI_Datatype type, MPI_Op op, const void *start, const void *operand)
{
    enum { COUNT = 3, ALL = 2 * COUNT + 1, WIDEST = 32 };
    _Alignas(16) char before[(ALL + 1) * WIDEST] = {0}, operands[ALL * WIDEST] = {0};
    _Alignas(16) char expected[sizeof before], after[sizeof before] = {0}, fetched[sizeof before] = {0};
    MPI_Aint lower, extent, base = window.bases[next];
    MPI_Type_get_extent(type, &lower, &extent);
    for (int i = 0; i <= ALL; i++) memcpy(before + i * extent, start, extent);
    for (int i = 0; i < ALL; i++) memcpy(operands + i * extent, operand, extent);
    memcpy(expected, before, sizeof before);
    if (op == MPI_REPLACE) memcpy(expected, operands, ALL * extent);
    else MPI_Reduce_local(operands, expected, ALL, type, op);

    MPI_Put(before, ALL + 1, type, next, base, ALL + 1, type, window.handle);
    MPI_Win_flush(next, window.handle);
    MPI_Fetch_and_op(operands, fetched, type, next, base, op, window.handle);
    MPI_Get_accumulate(operands, COUNT, type, fetched + extent, COUNT, type, next, base + extent, COUNT, type, op,
                       window.handle);
    MPI_Accumulate(operands, COUNT, type, next, base + (1 + COUNT) * extent, COUNT, type, op, window.handle);
    MPI_Get_accumulate(NULL, 0, type, after, ALL + 1, type, next, base, ALL + 1, type, MPI_NO_OP, window.handle);
    MPI_Win_flush(next, window.handle);
    CHECK(!memcmp(after, expected, sizeof after));
    memset(before + (1 + COUNT) * extent, 0, sizeof before - (1 + COUNT) * extent);
    CHECK(!memcmp(fetched, before, sizeof fetched));
}

/* The values are static so that their padding is zero. */
#define COMPARE(c_type, type, ops, start_value, operand_value)                                        \
    do {                                                                                              \
        static const c_type start = start_value, operand = operand_value;                             \
        for (int i = 0; i < COUNT_OF(ops); i++) compare_with_local(window, type, ops[i], &start, &operand); \
    } while (0)
#define PAIR(c_type) struct { c_type value; int index; }
#define OF(value, index) {value, index}

WINDOW_TEST(every_type_takes_each_of_its_operations)
{
    const MPI_Op integer[] = {MPI_MIN, MPI_MAX, MPI_SUM, MPI_PROD, MPI_BXOR, MPI_BAND, MPI_BOR, MPI_REPLACE};
    const MPI_Op real[] = {MPI_MIN, MPI_MAX, MPI_SUM, MPI_PROD, MPI_REPLACE}, field[] = {MPI_SUM, MPI_PROD};
    const MPI_Op logical[] = {MPI_LAND, MPI_LOR, MPI_LXOR}, located[] = {MPI_MINLOC, MPI_MAXLOC, MPI_REPLACE};
    if (brief && rank != 0) return;
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.handle);
    COMPARE(signed char, MPI_SIGNED_CHAR, integer, -3, 5);
    COMPARE(MPI_Aint, MPI_AINT, integer, -3, 5);
    COMPARE(long double, MPI_LONG_DOUBLE, real, -3, 0.5);
    COMPARE(PAIR(short), MPI_SHORT_INT, located, OF(3, 1), OF(5, 2));
    if (!brief) {
        COMPARE(unsigned char, MPI_UNSIGNED_CHAR, integer, 200, 1);
        COMPARE(short, MPI_SHORT, integer, -3, 5);
        COMPARE(unsigned short, MPI_UNSIGNED_SHORT, integer, 60000, 1);
        COMPARE(int, MPI_INT, integer, -3, 5);
        COMPARE(int, MPI_INT, logical, 0, 5);
        COMPARE(int, MPI_INTEGER, integer, -3, 5);
        COMPARE(unsigned, MPI_UNSIGNED, integer, -3, 5);
        COMPARE(long, MPI_LONG, integer, -3, 5);
        COMPARE(unsigned long long, MPI_UNSIGNED_LONG_LONG, integer, -3, 5);
        COMPARE(MPI_Count, MPI_COUNT, integer, -3, 5);
        COMPARE(bool, MPI_C_BOOL, logical, true, false);
        COMPARE(float, MPI_FLOAT, real, -3, 0.5);
        COMPARE(double, MPI_DOUBLE, real, -3, 0.5);
        COMPARE(float complex, MPI_C_FLOAT_COMPLEX, field, 1 + 2 * I, 3 * I);
        COMPARE(double complex, MPI_C_DOUBLE_COMPLEX, field, 1 + 2 * I, 3 * I);
        COMPARE(long double complex, MPI_C_LONG_DOUBLE_COMPLEX, field, 1 + 2 * I, 3 * I);
        COMPARE(PAIR(int), MPI_2INT, located, OF(3, 1), OF(5, 2));
        COMPARE(PAIR(long), MPI_LONG_INT, located, OF(3, 1), OF(5, 2));
        COMPARE(PAIR(double), MPI_DOUBLE_INT, located, OF(3, 1), OF(5, 2));
        COMPARE(PAIR(long double), MPI_LONG_DOUBLE_INT, located, OF(3, 1), OF(5, 2));
    }
    MPI_Win_unlock(next, window.handle);
}

/* The origin, the result and the target each have gaps of their own. */
WINDOW_TEST(accumulates_take_derived_datatypes)
{
    enum { COUNT = 70 };
    long values[2 * COUNT], fetched[4 * COUNT] = {0};
    MPI_Datatype every[5];
    for (int stride = 2; stride < 5; stride++) {
        MPI_Type_vector(COUNT, 1, stride, MPI_LONG, &every[stride]);
        MPI_Type_commit(&every[stride]);
    }
    for (int i = 0; i < 2 * COUNT; i++) values[i] = i;
    MPI_Aint base = window.bases[next];
    MPI_Request request;
    MPI_Win_lock_all(0, window.handle);
    MPI_Accumulate(values, 1, every[2], next, base, 1, every[3], MPI_REPLACE, window.handle);
    MPI_Rget_accumulate(values, COUNT, MPI_LONG, fetched, 1, every[4], next, base, 1, every[3], MPI_SUM, window.handle,
                        &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < 4 * COUNT; i++) CHECK(fetched[i] == (i % 4 ? 0 : i / 2));
    MPI_Accumulate(values, 1, every[2], next, base, 1, every[3], MPI_SUM, window.handle);
    MPI_Win_unlock_all(window.handle);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 3 * COUNT; i++) CHECK(window.mine[i] == (i % 3 ? 0 : i / 3 * 5));
    for (int stride = 2; stride < 5; stride++) MPI_Type_free(&every[stride]);
}

/* The owner of the word takes part, and reaches it without the btl. */
WINDOW_TEST(contended_fetches_and_swaps_lose_nothing)
{
    long rounds = brief ? 10 : 200, one = 1, found;
    MPI_Win_lock_all(0, window.handle);
    for (int round = 0; round < rounds; round++) {
        MPI_Fetch_and_op(&one, &found, MPI_LONG, 0, word(window, 0, 0), MPI_SUM, window.handle);
        MPI_Win_flush(0, window.handle);
        for (long guess = -1; guess != found;) {
            guess = found;
            long more = guess + 1;
            MPI_Compare_and_swap(&more, &guess, &found, MPI_LONG, 0, word(window, 0, 1), window.handle);
            MPI_Win_flush(0, window.handle);
        }
    }
    MPI_Win_unlock_all(window.handle);
    MPI_Barrier(WORLD);
    CHECK(rank != 0 || (window.mine[0] == rounds * ranks && window.mine[1] == rounds * ranks));
}

/* Rank 0 leaves MPI straight after its accumulate. Rank 1 then needs the lock that it took, and writes to it. */
WINDOW_TEST(a_rank_outside_mpi_holds_nobody_up)
{
    long one = 1, found = 0;
    MPI_Win_lock_all(0, window.handle);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Accumulate(&one, 1, MPI_LONG, 1, window.bases[1], 1, MPI_LONG, MPI_SUM, window.handle);
        while (!*(volatile long *)window.mine) sched_yield();
    } else if (rank == 1) {
        while (!found) {
            MPI_Fetch_and_op(NULL, &found, MPI_LONG, 1, window.bases[1], MPI_NO_OP, window.handle);
            MPI_Win_flush(1, window.handle);
        }
        MPI_Accumulate(&found, 1, MPI_LONG, 0, window.bases[0], 1, MPI_LONG, MPI_SUM, window.handle);
    }
    MPI_Win_unlock_all(window.handle);
    CHECK(rank > 1 || window.mine[0] == 1);
}

const struct test accumulate_tests[] = {
    TEST(accumulates_from_every_rank_add_up),
    TEST(tickets_are_unique_and_one_swap_wins),
    TEST(every_type_takes_each_of_its_operations),
    TEST(accumulates_take_derived_datatypes),
    TEST(contended_fetches_and_swaps_lose_nothing),
    TEST(a_rank_outside_mpi_holds_nobody_up),
    {0},
};
