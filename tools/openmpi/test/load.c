/* Many messages, and very large ones. */
#include "check.h"

static void unexpected_messages_arrive_in_order(void)
{
    int count = brief ? 5000 : 100000;
    int *values = malloc(count * sizeof(int));
    MPI_Request *requests = malloc(count * sizeof(MPI_Request));
    if (rank == 1) {
        for (int i = 0; i < count; i++) {
            values[i] = i;
            MPI_Isend(&values[i], 1, MPI_INT, 0, i % 5, WORLD, &requests[i]);
        }
        MPI_Send(NULL, 0, MPI_INT, 0, 99, WORLD);
    } else if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_INT, 1, 99, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) MPI_Irecv(&values[i], 1, MPI_INT, 1, MPI_ANY_TAG, WORLD, &requests[i]);
    }
    for (int i = 0; rank < 2 && i < count; i++) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        CHECK(values[i] == i);
    }
    free(requests);
    free(values);
}

static void many_long_sends_wait_for_the_last(void)
{
    enum { COUNT = 400, SIZE = 5000 };
    static MPI_Request requests[COUNT];
    char *buffer = patterned(SIZE, rank);
    for (int tag = 0; rank == 0 && tag < COUNT; tag++) MPI_Isend(buffer, SIZE, MPI_BYTE, 1, tag, WORLD, &requests[tag]);
    for (int tag = COUNT - 1; rank < 2 && tag >= 0; tag--) {
        if (rank == 0) MPI_Wait(&requests[tag], MPI_STATUS_IGNORE);
        else MPI_Recv(memset(buffer, 0, SIZE), SIZE, MPI_BYTE, 0, tag, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(buffer, SIZE, 0));
    }
    free(buffer);
}

/* A figure of /proc/self/status, in KiB. */
static long kibibytes(const char *name)
{
    char line[256];
    long value = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) {
        if (!strncmp(line, name, strlen(name))) value = atol(line + strlen(name));
    }
    fclose(status);
    CHECK(value >= 0);
    return value;
}

/* Each message has a buffer of its own. One in 1,000 is large enough for malloc to map and unmap it. */
static void stream_from_fresh_buffers(int count)
{
    enum { WINDOW = 50 };
    for (int first = 0; first < count; first += WINDOW) {
        char *buffers[WINDOW];
        int sizes[WINDOW];
        MPI_Request requests[WINDOW];
        for (int i = 0; i < WINDOW; i++) {
            sizes[i] = (first + i) % 1000 ? 8 * i : 300000;
            buffers[i] = rank == 0 ? patterned(sizes[i], first + i) : malloc(sizes[i] + 1);
            if (rank == 0) MPI_Isend(buffers[i], sizes[i], MPI_BYTE, 1, 0, WORLD, &requests[i]);
            else MPI_Irecv(buffers[i], sizes[i], MPI_BYTE, 0, 0, WORLD, &requests[i]);
        }
        for (int i = 0; i < WINDOW; i++) {
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
            CHECK(has_pattern(buffers[i], sizes[i], first + i));
            free(buffers[i]);
        }
    }
}

static void fresh_buffers_leave_pinned_memory_flat(void)
{
    if (rank > 1) return;
    stream_from_fresh_buffers(2000);
    long before = kibibytes("VmPin:") + kibibytes("VmLck:");
    stream_from_fresh_buffers(brief ? 5000 : 1000000);
    long after = kibibytes("VmPin:") + kibibytes("VmLck:");
    printf("rank %d had %ld KiB pinned, and has %ld\n", rank, before, after);
    CHECK(after <= before + 1024); /* The cache keeps a few of the large ones, which malloc puts on its heap. */
}

/* On an adapter, tools/test-c counts the registrations that this makes. */
static void one_buffer_goes_back_and_forth(void)
{
    enum { SIZE = 128 << 10 };
    char *buffer = patterned(SIZE, rank);
    for (int turn = 0; rank < 2 && turn < 40; turn++) {
        if (turn % 2 == rank) MPI_Send(buffer, SIZE, MPI_BYTE, 1 - rank, 0, WORLD);
        else MPI_Recv(memset(buffer, 0, SIZE), SIZE, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(buffer, SIZE, 0));
    }
    free(buffer);
}

/* 80 MB, where the receiver's overflow blocks hold 64 MiB. A second round finds the blocks in use again. */
static void short_messages_outnumber_the_overflow_blocks(void)
{
    enum { COUNT = 20000, SIZE = 4000 };
    char *buffer = patterned(SIZE, rank);
    for (int round = 0; round < 2; round++) {
        for (int tag = 0; rank == 0 && tag < COUNT; tag++) MPI_Send(buffer, SIZE, MPI_BYTE, 1, tag, WORLD);
        MPI_Barrier(WORLD);
        for (int tag = 0; rank == 1 && tag < COUNT; tag++) {
            MPI_Status status;
            MPI_Recv(memset(buffer, 0, SIZE), SIZE, MPI_BYTE, 0, MPI_ANY_TAG, WORLD, &status);
            CHECK(status.MPI_TAG == tag && has_pattern(buffer, SIZE, 0));
        }
    }
    free(buffer);
}

/* More than 15 bits can count. The last is received first. */
static void each_of_many_long_sends_gives_its_own_data(void)
{
    enum { COUNT = 33000 };
    static MPI_Request requests[COUNT];
    static int values[COUNT];
    for (int i = 0; rank == 0 && i < COUNT; i++) {
        values[i] = i;
        MPI_Issend(&values[i], 1, MPI_INT, 1, i == COUNT - 1, WORLD, &requests[i]);
    }
    for (int turn = 0; rank < 2 && turn < COUNT; turn++) {
        int i = (turn + COUNT - 1) % COUNT;
        if (rank == 0) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        else MPI_Recv(&values[i], 1, MPI_INT, 0, i == COUNT - 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(values[i] == i);
    }
}

/* The root's blocks overlap, each a word after the last. So they must be packed, yet take little memory. */
static void a_broadcast_passes_2_gib(void)
{
    enum { BLOCKS = 2049, BLOCK = 1 << 20 };
    char *buffer = rank == 0 ? patterned(BLOCK + 8 * BLOCKS, 0) : malloc((size_t)BLOCKS * BLOCK);
    MPI_Datatype blocks;
    MPI_Type_vector(BLOCKS, BLOCK / 8, rank == 0 ? 1 : BLOCK / 8, MPI_INT64_T, &blocks);
    MPI_Type_commit(&blocks);
    MPI_Bcast(buffer, 1, blocks, 0, WORLD);
    for (size_t i = 0; rank != 0 && i < BLOCKS; i++) CHECK(has_pattern(buffer + i * BLOCK, BLOCK, 8 * i));
    MPI_Type_free(&blocks);
    free(buffer);
}

const struct test load_tests[] = {
    TEST(unexpected_messages_arrive_in_order),
    TEST(many_long_sends_wait_for_the_last),
    TEST(one_buffer_goes_back_and_forth),
    TEST(fresh_buffers_leave_pinned_memory_flat),
    {0},
};

const struct test large_tests[] = {
    TEST(short_messages_outnumber_the_overflow_blocks),
    TEST(each_of_many_long_sends_gives_its_own_data),
    TEST(a_broadcast_passes_2_gib),
    {0},
};
