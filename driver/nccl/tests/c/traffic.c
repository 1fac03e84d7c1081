/* Traffic between processes, driven as NCCL's proxy drives it: one loop that never waits. */
#include "rig.h"

enum { STEPS = 8 };

/* One direction of a connection, with a window of STEPS slots. */
struct stream {
    struct memory memory;
    void *requests[STEPS];
    unsigned posted, received, done;
};

static size_t size_of_step(unsigned step, size_t slot) { return step % 5 == 4 ? 0 : (step * 7919 + 1) % slot; }

static void advance_sender(struct stream *it, unsigned steps, unsigned seed) {
    size_t slot = it->memory.size / STEPS;
    if (it->posted < steps && it->posted < it->done + STEPS) {
        size_t offset = it->posted % STEPS * slot, size = size_of_step(it->posted, slot);
        fill(it->memory.view + offset, size, seed + it->posted);
        OK(try_send(&it->memory, offset, size, 0, &it->requests[it->posted % STEPS]));
        it->posted += it->requests[it->posted % STEPS] != NULL;
    }
    int done = 0, size = -1;
    if (it->done < it->posted) OK(net->test(it->requests[it->done % STEPS], &done, &size));
    if (done) CHECK((size_t)size == size_of_step(it->done++, slot));
}

static void advance_receiver(struct stream *it, unsigned steps, unsigned seed) {
    size_t slot = it->memory.size / STEPS;
    if (it->posted < steps && it->posted < it->done + STEPS) {
        OK(try_receive(&it->memory, it->posted % STEPS * slot, slot, &it->requests[it->posted % STEPS]));
        CHECK(it->requests[it->posted++ % STEPS]);
    }
    int done = 0, size = -1;
    if (it->received < it->posted) OK(net->test(it->requests[it->received % STEPS], &done, &size));
    if (done) {
        CHECK((size_t)size == size_of_step(it->received, slot));
        void *request = flush(&it->memory, it->received % STEPS * slot, size);
        CHECK((request != NULL) == (size > 0 && !is_over_tcp));
        it->requests[it->received++ % STEPS] = request;
    }
    if (it->done == it->received) return;
    done = 1;
    if (it->requests[it->done % STEPS]) OK(net->test(it->requests[it->done % STEPS], &done, NULL));
    if (!done) return;
    CHECK(holds(it->memory.view + it->done % STEPS * slot, size_of_step(it->done, slot), seed + it->done));
    it->done++;
}

void ring(void) {
    enum { CHANNELS = 4, LENGTH = 30, SLOT = 16384 };
    struct link links[CHANNELS];
    struct stream out[CHANNELS] = {0}, in[CHANNELS] = {0};
    for (int channel = 0; channel < CHANNELS; channel++) {
        links[channel] = link_ring();
        out[channel].memory = allocate(links[channel].sender, STEPS * SLOT, CUDA);
        in[channel].memory = allocate(links[channel].receiver, STEPS * SLOT, CUDA);
    }
    for (unsigned done = 0; done < 2 * CHANNELS * LENGTH;) {
        done = 0;
        for (int channel = 0; channel < CHANNELS; channel++) {
            advance_sender(&out[channel], LENGTH, 1000 * rank + 100 * channel);
            advance_receiver(&in[channel], LENGTH, 1000 * ((rank + ranks - 1) % ranks) + 100 * channel);
            done += out[channel].done + in[channel].done;
        }
    }
    for (int channel = 0; channel < CHANNELS; channel++) {
        release(out[channel].memory);
        release(in[channel].memory);
        unlink_ring(links[channel]);
    }
}

void sizes(void) {
    enum { LARGEST = 64 << 20, SLACK = 64 };
    static const int lengths[] = {0, 1, 7, 64, 513, 4096, 8193, 65537, 1 << 20, LARGEST};
    struct link link = link_ring();
    struct memory memory = allocate(rank ? link.receiver : link.sender, LARGEST + SLACK, CUDA);
    for (unsigned index = 0; index < sizeof lengths / sizeof *lengths; index++) {
        int length = lengths[index], reported = -1;
        void *request;
        if (rank == 0) {
            fill(memory.view, length + SLACK, index);
            OK(start_send(&memory, 0, length, 0, &request));
        } else {
            OK(try_receive(&memory, 0, length + index % 2 * SLACK, &request));
        }
        OK(finish(request, &reported));
        CHECK(reported == length && holds(memory.view, length, index));
        CHECK(rank == 0 || !memcmp(memory.view + length, (char[SLACK]){0}, SLACK));
    }
    release(memory);
    unlink_ring(link);
}

/* As when a communicator is aborted: memory goes first, then the connection, and nothing is tested. */
void closing_in_flight(void) {
    enum { SIZE = 1 << 17 };
    struct link spared = link_ring();
    void *request, *other;
    for (int closer = 0; closer < 2; closer++) {
        struct link link = link_ring();
        struct memory memory = allocate(rank ? link.receiver : link.sender, SIZE, CUDA);
        for (int step = 0; step < (rank ? 8 : 4); step++)
            OK(rank ? try_receive(&memory, 0, SIZE, &request) : start_send(&memory, 0, SIZE, 0, &request));
        barrier();
        if (rank != closer)
            REFUSED(rank ? finish(request, NULL) : start_send(&memory, 0, 0, -1, &request), REMOTE_ERROR,
                    "has closed the connection");
        release(memory);
        unlink_ring(link);
    }
    OK(try_receive(&(struct memory){.connection = spared.receiver}, 0, 0, &request));
    OK(start_send(&(struct memory){.connection = spared.sender}, 0, 0, 0, &other));
    OK(finish(request, NULL));
    OK(finish(other, NULL));
    unlink_ring(spared);
}

/* Prints MiB/s for messages of 1 MiB, from the first send until the last has ended, as ib_write_bw does. */
void bandwidth(void) {
    enum { SIZE = 1 << 20, COUNT = 200 };
    struct link link = link_ring();
    struct memory memory = allocate(rank ? link.receiver : link.sender, SIZE, HOST);
    if (rank == 0) fill(memory.view, SIZE, 1);
    void *requests[STEPS];
    barrier();
    double start = seconds();
    for (int posted = 0, ended = 0; ended < COUNT;) {
        if (posted < COUNT && posted < ended + STEPS) {
            void **request = &requests[posted % STEPS];
            OK(rank ? try_receive(&memory, 0, SIZE, request) : try_send(&memory, 0, SIZE, 0, request));
            posted += *request != NULL;
        }
        int done = 0;
        if (ended < posted) OK(net->test(requests[ended % STEPS], &done, NULL));
        ended += done;
    }
    if (rank == 0) printf("%.2f\n", COUNT / (seconds() - start));
    CHECK(holds(memory.view, SIZE, 1));
    release(memory);
    unlink_ring(link);
}
