/* Point-to-point messages. */
#include "check.h"

/* On both sides of every size at which Open MPI or Portcullis changes its protocol. */
static const int sizes[] = {0, 1, 8, 63, 200, 2048, 4095, 4096, 4097, 8193, 32769, 65537, (1 << 20) + 3};

typedef int (*send_function)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static int received(const MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

/* Passes a message around the ring, with its receive posted before it is sent, or after it has come. */
static void pass(send_function send, int size, bool expected)
{
    char *out = patterned(size, rank), *in = calloc(size + 1, 1);
    MPI_Request sending, receiving;
    MPI_Status status;
    if (expected) {
        MPI_Irecv(in, size + 1, MPI_BYTE, previous, 7, WORLD, &receiving);
        MPI_Barrier(WORLD);
    }
    send(out, size, MPI_BYTE, next, 7, WORLD, &sending);
    if (!expected) {
        MPI_Probe(previous, 7, WORLD, &status);
        CHECK(received(&status) == size);
        MPI_Irecv(in, size + 1, MPI_BYTE, previous, 7, WORLD, &receiving);
    }
    MPI_Wait(&receiving, &status);
    MPI_Wait(&sending, MPI_STATUS_IGNORE);
    CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == 7 && received(&status) == size);
    CHECK(has_pattern(in, size, previous) && in[size] == 0);
    free(in);
    free(out);
}

static void every_mode_delivers_every_size(void)
{
    int room = 4 << 20;
    void *buffer = malloc(room);
    MPI_Buffer_attach(buffer, room);
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        for (int expected = 0; expected < 2; expected++) {
            pass(MPI_Isend, sizes[i], expected);
            pass(MPI_Issend, sizes[i], expected);
            pass(MPI_Ibsend, sizes[i], expected);
        }
        pass(MPI_Irsend, sizes[i], true);
    }
    MPI_Buffer_detach(&buffer, &room);
    free(buffer);
}

static void blocking_sends_of_64_mib_arrive(void)
{
    int size = 64 << 20;
    if (rank > 1) return;
    char *buffer = rank == 0 ? patterned(size, 5) : calloc(size, 1);
    if (rank == 0) {
        MPI_Send(buffer, size, MPI_BYTE, 1, 0, WORLD);
        memset(buffer, 0, size);
    } else {
        MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Recv(buffer, size, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(has_pattern(buffer, size, 5));
    if (rank == 1) MPI_Ssend(buffer, size, MPI_BYTE, 0, 0, WORLD);
    free(buffer);
}

static void a_synchronous_send_waits_for_its_receive(void)
{
    int value = -1, done;
    MPI_Request request;
    MPI_Issend(&rank, 1, MPI_INT, next, 0, WORLD, &request);
    MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&value, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(value == previous);

    MPI_Irecv(&value, 1, MPI_INT, previous, 1, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Ssend(&ranks, 1, MPI_INT, next, 1, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(value == ranks);
}

static void persistent_requests_repeat(void)
{
    int out, in;
    MPI_Request requests[2];
    MPI_Recv_init(&in, 1, MPI_INT, previous, 0, WORLD, &requests[0]);
    MPI_Send_init(&out, 1, MPI_INT, next, 0, WORLD, &requests[1]);
    for (int round = 0; round < 20; round++) {
        out = round * ranks + rank;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, (MPI_Status[2]){0});
        CHECK(in == round * ranks + previous);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

static void a_rank_sends_to_itself(void)
{
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        char *out = patterned(sizes[i], i), *in = malloc(sizes[i] + 1);
        MPI_Sendrecv(out, sizes[i], MPI_BYTE, rank, 0, in, sizes[i], MPI_BYTE, rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, sizes[i], i));
        free(in);
        free(out);
    }
}

static void wildcards_keep_each_senders_order(void)
{
    enum { EACH = 40 };
    for (int i = 0; rank != 0 && i < EACH; i++) MPI_Send(&i, 1, MPI_INT, 0, i % 3, WORLD);
    if (rank != 0) return;
    int *seen = calloc(ranks, sizeof(int));
    for (int i = 0; i < EACH * (ranks - 1); i++) {
        int value;
        MPI_Status status;
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(value == seen[status.MPI_SOURCE]++ && status.MPI_TAG == value % 3);
    }
    free(seen);
}

static void receives_match_in_the_order_posted(void)
{
    int in[4];
    MPI_Request requests[4];
    for (int i = 0; i < 4; i++) {
        MPI_Irecv(&in[i], 1, MPI_INT, i & 1 ? previous : MPI_ANY_SOURCE, i & 2 ? MPI_ANY_TAG : 9, WORLD, &requests[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < 4; i++) MPI_Send(&i, 1, MPI_INT, next, 9, WORLD);
    MPI_Waitall(4, requests, (MPI_Status[4]){0});
    for (int i = 0; i < 4; i++) CHECK(in[i] == i);
}

static void a_matched_probe_takes_its_message(void)
{
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        char *out = patterned(sizes[i], rank), *in = malloc(sizes[i] + 1);
        int found;
        MPI_Request request;
        MPI_Message message;
        MPI_Status status;
        MPI_Isend(out, sizes[i], MPI_BYTE, next, i, WORLD, &request);
        MPI_Mprobe(MPI_ANY_SOURCE, i, WORLD, &message, &status);
        CHECK(status.MPI_SOURCE == previous && received(&status) == sizes[i]);
        MPI_Iprobe(MPI_ANY_SOURCE, i, WORLD, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
        MPI_Mrecv(in, sizes[i], MPI_BYTE, &message, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, sizes[i], previous));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(in);
        free(out);
    }
}

static void a_cancelled_receive_takes_nothing(void)
{
    int cancelled, untouched = -1, value;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&untouched, 1, MPI_INT, previous, 0, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    MPI_Barrier(WORLD);
    MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &value, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(cancelled && untouched == -1 && value == previous);
}

static void derived_datatypes_skip_their_gaps(void)
{
    for (int count = 3; count < 50000; count *= 25) {
        int *out = malloc(2 * count * sizeof(int)), *in = calloc(3 * count, sizeof(int));
        MPI_Datatype second, third;
        MPI_Type_vector(count, 1, 2, MPI_INT, &second);
        MPI_Type_vector(count, 1, 3, MPI_INT, &third);
        MPI_Type_commit(&second);
        MPI_Type_commit(&third);
        for (int i = 0; i < 2 * count; i++) out[i] = i + rank;
        MPI_Sendrecv(out, 1, second, next, 0, in, 1, third, previous, 0, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < 3 * count; i++) CHECK(in[i] == (i % 3 ? 0 : i / 3 * 2 + previous));
        MPI_Type_free(&second);
        MPI_Type_free(&third);
        free(in);
        free(out);
    }
}

const struct test message_tests[] = {
    TEST(every_mode_delivers_every_size),
    TEST(blocking_sends_of_64_mib_arrive),
    TEST(a_synchronous_send_waits_for_its_receive),
    TEST(persistent_requests_repeat),
    TEST(a_rank_sends_to_itself),
    TEST(wildcards_keep_each_senders_order),
    TEST(receives_match_in_the_order_posted),
    TEST(a_matched_probe_takes_its_message),
    TEST(a_cancelled_receive_takes_nothing),
    TEST(derived_datatypes_skip_their_gaps),
    {0},
};
