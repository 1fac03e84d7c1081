/* Point-to-point messages at the edges of what MPI allows. */
#include "check.h"

/* No bytes, a message that is sent from a copy, and one that is fetched. */
static const int sizes[] = {0, 100, 100000};

static void every_bit_of_a_tag_matches(void)
{
    int *bound, is_set;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &is_set);
#ifdef OPEN_MPI
    CHECK(*bound == INT32_MAX);
#endif
    int tags[33] = {[31] = *bound, [32] = 0};
    for (int bit = 0; bit < 31; bit++) tags[bit] = 1 << bit <= *bound ? 1 << bit : *bound - bit;
    for (int wildcard = 0; wildcard < 2; wildcard++) {
        for (int i = 0; i < COUNT_OF(tags); i++) MPI_Send(&i, 1, MPI_INT, next, tags[i], WORLD);
        for (int turn = 0; turn < COUNT_OF(tags); turn++) {
            int i = wildcard ? turn : COUNT_OF(tags) - 1 - turn, value;
            MPI_Status status;
            MPI_Recv(&value, 1, MPI_INT, previous, wildcard ? MPI_ANY_TAG : tags[i], WORLD, &status);
            CHECK(value == i && status.MPI_TAG == tags[i] && status.MPI_SOURCE == previous);
        }
    }
}

/* Communicators of one rank use up the contexts cheaply. Those that all ranks share are 4,096 apart. */
static void distant_communicators_stay_apart(void)
{
    enum { LAST = 8192 };
    static MPI_Comm all[LAST + 1];
    for (int i = 0; i <= LAST; i++) MPI_Comm_dup(i % 4096 ? MPI_COMM_SELF : WORLD, &all[i]);
    for (int i = 0; i <= LAST; i += 4096) MPI_Send(&i, 1, MPI_INT, next, 0, all[i]);
    for (int i = LAST; i >= 0; i -= 4096) {
        int value;
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, all[i], MPI_STATUS_IGNORE);
        CHECK(value == i);
    }
    for (int i = 0; i <= LAST; i++) MPI_Comm_free(&all[i]);
}

static void truncate_message(int size, int room, bool expected)
{
    char *out = patterned(size, rank), *in = calloc(size, 1);
    int class, count;
    MPI_Request sending, receiving;
    MPI_Status status;
    if (expected) MPI_Irecv(in, room, MPI_BYTE, previous, 0, WORLD, &receiving);
    MPI_Barrier(WORLD);
    MPI_Isend(out, size, MPI_BYTE, next, 0, WORLD, &sending);
    if (!expected) {
        MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in, room, MPI_BYTE, previous, 0, WORLD, &receiving);
    }
    MPI_Error_class(MPI_Wait(&receiving, &status), &class);
    MPI_Get_count(&status, MPI_BYTE, &count);
    CHECK(class == MPI_ERR_TRUNCATE && count == room && has_pattern(in, room, previous));
    for (int i = room; i < size; i++) CHECK(in[i] == 0);
    CHECK(MPI_Wait(&sending, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    free(in);
    free(out);
}

static void truncation_completes_both_ends(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 1; i < COUNT_OF(sizes); i++) {
        for (int expected = 0; expected < 2; expected++) {
            truncate_message(sizes[i], 0, expected);
            truncate_message(sizes[i], 40, expected);
            truncate_message(sizes[i], sizes[i] - 1, expected);
        }
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void probed_messages_need_no_status_and_outlive_their_communicator(void)
{
    enum { COUNT = COUNT_OF(sizes) };
    char *out = patterned(sizes[COUNT - 1], rank), *in = malloc(sizes[COUNT - 1]);
    MPI_Comm copy;
    MPI_Request sending[COUNT], receiving;
    MPI_Message messages[COUNT];
    MPI_Comm_dup(WORLD, &copy);
    for (int i = 0; i < COUNT; i++) MPI_Isend(out, sizes[i], MPI_BYTE, next, 0, copy, &sending[i]);
    for (int i = 0; i < COUNT; i++) {
        for (int found = false; !found;) MPI_Improbe(previous, 0, copy, &found, &messages[i], MPI_STATUS_IGNORE);
    }
    MPI_Comm_free(&copy);
    for (int i = COUNT - 1; i >= 0; i--) {
        int count;
        MPI_Status status;
        MPI_Imrecv(memset(in, 0, sizes[i]), sizes[i], MPI_BYTE, &messages[i], &receiving);
        MPI_Wait(&receiving, &status);
        MPI_Get_count(&status, MPI_BYTE, &count);
        CHECK(count == sizes[i] && status.MPI_SOURCE == previous && has_pattern(in, count, previous));
    }
    MPI_Waitall(COUNT, sending, (MPI_Status[COUNT]){0});
    free(in);
    free(out);
}

static MPI_Datatype at_address(void *bytes, int size)
{
    MPI_Aint address;
    MPI_Datatype type;
    MPI_Get_address(bytes, &address);
    MPI_Type_create_hindexed(1, &size, &address, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

typedef int (*send_function)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static void every_mode_sends_from_absolute_addresses(void)
{
    const send_function modes[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    int room = 1 << 20;
    void *attached = malloc(room);
    MPI_Buffer_attach(attached, room);
    for (int i = 1; i < COUNT_OF(sizes); i++) {
        char *out = patterned(sizes[i], rank), *in = malloc(sizes[i]);
        MPI_Datatype from = at_address(out, sizes[i]), into = at_address(in, sizes[i]);
        for (int mode = 0; mode < COUNT_OF(modes); mode++) {
            MPI_Request request;
            memset(in, 0, sizes[i]);
            modes[mode](MPI_BOTTOM, 1, from, next, 0, WORLD, &request);
            if (mode >= 3) MPI_Start(&request);
            MPI_Recv(MPI_BOTTOM, 1, into, previous, 0, WORLD, MPI_STATUS_IGNORE);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            if (mode >= 3) MPI_Request_free(&request);
            CHECK(has_pattern(in, sizes[i], previous));
        }
        MPI_Type_free(&from);
        MPI_Type_free(&into);
        free(in);
        free(out);
    }
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

/* Each is started again before the last has been received, and there is room for just one round. */
static void persistent_buffered_sends_repeat(void)
{
    enum { STARTS = 3, COUNT = 5000 };
    static int out[2 * COUNT], in[COUNT];
    int room = STARTS * (sizeof in + MPI_BSEND_OVERHEAD);
    void *attached = malloc(room);
    MPI_Datatype strided;
    MPI_Type_vector(COUNT, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Buffer_attach(attached, room);
    for (int stride = 1; stride <= 2; stride++) {
        MPI_Request request;
        MPI_Bsend_init(out, stride == 1 ? COUNT : 1, stride == 1 ? MPI_INT : strided, next, 0, WORLD, &request);
        for (int start = 0; start < STARTS; start++) {
            for (int i = 0; i < 2 * COUNT; i++) out[i] = i + start;
            MPI_Start(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        MPI_Barrier(WORLD);
        for (int start = 0; start < STARTS; start++) {
            MPI_Recv(in, COUNT, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < COUNT; i++) CHECK(in[i] == i * stride + start);
        }
        MPI_Request_free(&request);
        MPI_Barrier(WORLD);
    }
    MPI_Buffer_detach(&attached, &room);
    MPI_Type_free(&strided);
    free(attached);
}

/* Rank 1 receives only after a collective of several rounds, which rank 0 must advance from within its send. */
static void a_blocking_send_advances_collectives(void)
{
    int one = 1, sum = 0, value = rank;
    MPI_Comm copy;
    MPI_Request requests[2];
    MPI_Comm_idup(WORLD, &copy, &requests[0]);
    MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[1]);
    if (rank == 0) MPI_Ssend(&value, 1, MPI_INT, 1, 0, WORLD);
    MPI_Waitall(2, requests, (MPI_Status[2]){0});
    if (rank == 1) MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(sum == ranks && (rank != 1 || value == 0));
    MPI_Comm_free(&copy);
}

const struct test edge_tests[] = {
    TEST(every_bit_of_a_tag_matches),
    TEST(distant_communicators_stay_apart),
    TEST(truncation_completes_both_ends),
    TEST(probed_messages_need_no_status_and_outlive_their_communicator),
    TEST(every_mode_sends_from_absolute_addresses),
    TEST(persistent_buffered_sends_repeat),
    TEST(a_blocking_send_advances_collectives),
    {0},
};
