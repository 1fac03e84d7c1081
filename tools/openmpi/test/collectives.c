/* Collectives, which Open MPI builds from messages. */
#include <complex.h>

#include "check.h"

static const int counts[] = {1, 7, 64, 1000, 40000};

static void broadcasts_come_from_every_root(void)
{
    for (int root = 0; root < ranks; root++) {
        for (int i = 0; i < COUNT_OF(counts); i++) {
            int size = 8 * counts[i];
            char *buffer = patterned(size, rank == root ? root + i : 999);
            MPI_Bcast(buffer, size, MPI_BYTE, root, WORLD);
            CHECK(has_pattern(buffer, size, root + i));
            free(buffer);
        }
    }
}

static void reductions_combine_every_rank(void)
{
    for (int i = 0; i < COUNT_OF(counts); i++) {
        int count = counts[i], root = i % ranks;
        double *mine = malloc(count * sizeof(double)), *all = malloc(count * sizeof(double));
        for (int j = 0; j < count; j++) mine[j] = j + rank;
        MPI_Allreduce(mine, all, count, MPI_DOUBLE, MPI_SUM, WORLD);
        for (int j = 0; j < count; j++) CHECK(all[j] == j * ranks + ranks * (ranks - 1) / 2);
        MPI_Reduce(mine, all, count, MPI_DOUBLE, MPI_MAX, root, WORLD);
        for (int j = 0; rank == root && j < count; j++) CHECK(all[j] == j + ranks - 1);
        MPI_Allreduce(MPI_IN_PLACE, mine, count, MPI_DOUBLE, MPI_MIN, WORLD);
        for (int j = 0; j < count; j++) CHECK(mine[j] == j);
        free(all);
        free(mine);
    }
}

static void reductions_know_every_kind_of_number(void)
{
    unsigned bits = 1u << rank % 32;
    int truth = rank + 1;
    long double wide = 0.5L;
    double complex turn = I, expected = 1;
    MPI_Allreduce(MPI_IN_PLACE, &bits, 1, MPI_UNSIGNED, MPI_BOR, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &truth, 1, MPI_INT, MPI_LAND, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &turn, 1, MPI_C_DOUBLE_COMPLEX, MPI_PROD, WORLD);
    for (int i = 0; i < ranks; i++) expected *= I;
    CHECK(bits == (ranks < 32 ? (1u << ranks) - 1 : ~0u) && truth == 1 && wide == 0.5L * ranks && turn == expected);
}

static void gather_and_scatter_keep_rank_order(void)
{
    for (int i = 0; i < COUNT_OF(counts); i++) {
        int size = counts[i], root = i % ranks;
        char *mine = patterned(size, rank), *all = calloc(ranks, size);
        MPI_Gather(mine, size, MPI_BYTE, all, size, MPI_BYTE, root, WORLD);
        for (int j = 0; rank == root && j < ranks; j++) CHECK(has_pattern(all + j * size, size, j));
        memset(mine, 0, size);
        MPI_Scatter(all, size, MPI_BYTE, mine, size, MPI_BYTE, root, WORLD);
        CHECK(has_pattern(mine, size, rank));
        MPI_Allgather(mine, size, MPI_BYTE, all, size, MPI_BYTE, WORLD);
        for (int j = 0; j < ranks; j++) CHECK(has_pattern(all + j * size, size, j));
        free(all);
        free(mine);
    }
}

static void collectives_take_strided_data_and_work_in_place(void)
{
    int *all = calloc(ranks, 2 * sizeof(int)), mine[3] = {rank, -1, rank + 100}, root = ranks - 1;
    MPI_Datatype ends;
    MPI_Type_vector(2, 1, 2, MPI_INT, &ends);
    MPI_Type_commit(&ends);
    MPI_Gather(mine, 1, ends, all, 2, MPI_INT, root, WORLD);
    for (int j = 0; rank == root && j < ranks; j++) CHECK(all[2 * j] == j && all[2 * j + 1] == j + 100);
    mine[0] = mine[2] = 0;
    MPI_Scatter(all, 2, MPI_INT, mine, 1, ends, root, WORLD);
    CHECK(mine[0] == rank && mine[1] == -1 && mine[2] == rank + 100);
    MPI_Bcast(mine, 1, ends, root, WORLD);
    CHECK(mine[0] == root && mine[1] == -1 && mine[2] == root + 100);

    MPI_Request request;
    mine[2] = rank;
    MPI_Ibcast(mine, 1, ends, root, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(mine[1] == -1 && mine[2] == root);

    int word = all[rank] = rank + 7;
    MPI_Gather(rank == root ? MPI_IN_PLACE : &word, 1, MPI_INT, all, 1, MPI_INT, root, WORLD);
    for (int j = 0; rank == root && j < ranks; j++) CHECK(all[j] == j + 7);
    word = 0;
    MPI_Scatter(all, 1, MPI_INT, rank == root ? MPI_IN_PLACE : &word, 1, MPI_INT, root, WORLD);
    CHECK(rank == root || word == rank + 7);
    word = 1;
    MPI_Reduce(rank == root ? MPI_IN_PLACE : &word, &word, 1, MPI_INT, MPI_SUM, root, WORLD);
    CHECK(rank != root || word == ranks);
    MPI_Type_free(&ends);

    MPI_Type_contiguous(0, MPI_INT, &ends);
    MPI_Type_commit(&ends);
    MPI_Bcast(mine, 1, ends, root, WORLD);
    MPI_Type_free(&ends);
    free(all);
}

static void all_to_all_transposes(void)
{
    int *out = malloc(ranks * sizeof(int)), *in = malloc(ranks * sizeof(int));
    for (int j = 0; j < ranks; j++) out[j] = rank * ranks + j;
    MPI_Alltoall(out, 1, MPI_INT, in, 1, MPI_INT, WORLD);
    for (int j = 0; j < ranks; j++) CHECK(in[j] == j * ranks + rank);
    free(in);
    free(out);
}

static void nonblocking_collectives_overlap(void)
{
    int one = 1, sum, word = rank == 1 ? 42 : 0;
    MPI_Request requests[3];
    MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[0]);
    MPI_Ibcast(&word, 1, MPI_INT, 1, WORLD, &requests[1]);
    MPI_Ibarrier(WORLD, &requests[2]);
    MPI_Waitall(3, requests, (MPI_Status[3]){0});
    CHECK(sum == ranks && word == 42);
}

static void communicators_stay_apart(void)
{
    for (int round = 0; round < (brief ? 3 : 30); round++) {
        int one = 1, members;
        MPI_Comm half;
        MPI_Comm_split(WORLD, rank % 2, -rank, &half);
        MPI_Allreduce(&one, &members, 1, MPI_INT, MPI_SUM, half);
        CHECK(members == (ranks + 1 - rank % 2) / 2);
        MPI_Barrier(half);
        MPI_Comm_free(&half);
    }
}

const struct test collective_tests[] = {
    TEST(broadcasts_come_from_every_root),
    TEST(reductions_combine_every_rank),
    TEST(reductions_know_every_kind_of_number),
    TEST(gather_and_scatter_keep_rank_order),
    TEST(collectives_take_strided_data_and_work_in_place),
    TEST(all_to_all_transposes),
    TEST(nonblocking_collectives_overlap),
    TEST(communicators_stay_apart),
    {0},
};
