/* Each fault gets NCCL's code for it, and a logged cause. */
#include "rig.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

static int connect_to(char *handle) {
    void *sender = NULL;
    int code;
    while ((code = net->connect(context, 0, handle, &sender, NULL)) == SUCCESS && !sender) {}
    return code;
}

static void bad_handles(void) {
    char handle[HANDLE_SIZE] = {0};
    void *listener, *receiver;
    REFUSED(connect_to(handle), INTERNAL_ERROR, "the handle is damaged");
    fill((unsigned char *)handle, sizeof handle, 1);
    REFUSED(connect_to(handle), INTERNAL_ERROR, "the handle is damaged");
    REFUSED(net->listen(context, 99, handle, &listener), INTERNAL_ERROR, "no device 99");
    REFUSED(net->properties(-1, handle), INTERNAL_ERROR, "no device -1");
    OK(net->listen(context, 0, handle, &listener));
    OK(net->accept(listener, &receiver, NULL));
    CHECK(!receiver);
    OK(net->close_listen(listener));
    REFUSED(connect_to(handle), REMOTE_ERROR, "its listener is closed");
}

void bad_input(void) {
    bad_handles();
    struct link link = link_ring();
    struct memory out = allocate(link.sender, 4096, HOST), in = allocate(link.receiver, 4096, HOST);
    void *send, *receive, *region;
    fill(out.view, 4096, 1);

    OK(try_receive(&in, 0, 100, &receive));
    REFUSED(start_send(&out, 0, 101, 0, &send), INVALID_USAGE, "101 bytes with tag 0 is larger than its receive of 100");
    REFUSED(finish(receive, NULL), INVALID_USAGE, "sent 101 bytes to a receive of 100");
    CHECK(!memcmp(in.view, (char[101]){0}, 101));

    REFUSED(try_send(&out, 4000, 97, 0, &send), INTERNAL_ERROR, "outside the memory");
    REFUSED(try_receive(&in, 4096, 1, &receive), INTERNAL_ERROR, "outside the memory");
    REFUSED(try_send(&in, 0, 1, 0, &send), INTERNAL_ERROR, "only receives");
    REFUSED(net->send(link.sender, out.data, 1, 0, NULL, NULL, &send), INTERNAL_ERROR, "memory handle is null");
    REFUSED(net->receive(link.receiver, 9, &region, &in.size, &rank, &region, NULL, &receive), INTERNAL_ERROR, "1 to 8");
    REFUSED(net->test(NULL, &(int){0}, NULL), INTERNAL_ERROR, "request is null");
    REFUSED(net->reg(link.sender, out.data, 1, 77, &region), INTERNAL_ERROR, "not a type of memory");
    REFUSED(net->reg(link.sender, (void *)4096, 4096, CUDA, &region), SYSTEM_ERROR, "nvidia-peermem");
    int file = memfd_create("no dma-buf", 0);
    REFUSED(net->reg_dma_buf(link.sender, out.data, 4096, CUDA, 0, file, &region), SYSTEM_ERROR, "dma-buf");
    close(file);

    /* The connection has survived all that. Memory that is only sent from may be read-only. */
    static const char text[] = "still here";
    struct memory constant = {.data = (unsigned char *)text, .connection = link.sender};
    OK(net->reg(link.sender, constant.data, sizeof text, HOST, &constant.region));
    REFUSED(net->receive(link.receiver, 1, (void **)&constant.data, &(size_t){1}, &rank, &constant.region, NULL, &receive),
            INTERNAL_ERROR, "read-only");
    OK(try_receive(&in, 0, 100, &receive));
    OK(start_send(&constant, 0, sizeof text, 0, &send));
    OK(finish(send, NULL));
    OK(finish(receive, NULL));
    CHECK(!strcmp((char *)in.view, text));
    REFUSED(finish(send, NULL), INTERNAL_ERROR, "ended already");
    OK(net->dereg(link.sender, constant.region));
    release(out);
    release(in);
    unlink_ring(link);
}

/* Rank 1 is killed while a receive waits for it and a send is under way. */
void peer_dies(void) {
    enum { SIZE = 4 << 20 };
    struct link link = link_ring();
    struct memory out = allocate(link.sender, SIZE, HOST), in = allocate(link.receiver, SIZE, HOST);
    void *send, *receive;
    OK(try_receive(&in, 0, SIZE, &receive));
    if (rank == 0) OK(start_send(&out, 0, SIZE, 0, &send));
    barrier();
    if (rank == 1) raise(SIGKILL);
    REFUSED(finish(receive, NULL), REMOTE_ERROR, "test: the peer (pid");
    int code = finish(send, NULL);
    CHECK(code == REMOTE_ERROR || code == SUCCESS);
    REFUSED(try_send(&out, 0, 1, 0, &send), REMOTE_ERROR, "isend: the peer (pid");
    REFUSED(try_receive(&in, 0, 1, &receive), REMOTE_ERROR, "irecv: the peer (pid");
    release(out);
    release(in);
    unlink_ring(link);
}

static unsigned seed;

/* Both ranks stream until rank 1 is killed. */
static void stream_until_death(void) {
    enum { SIZE = 200000 };
    struct link link = link_ring();
    struct memory out = allocate(link.sender, SIZE, HOST), in = allocate(link.receiver, SIZE, HOST);
    fill(out.view, SIZE, 3);
    barrier();
    if (rank == 1) {
        timer_t timer;
        OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer));
        OK(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1 + rand_r(&seed) % 100000000}, NULL));
    }
    int code;
    void *send, *receive;
    while (!(code = try_receive(&in, 0, SIZE, &receive)) && !(code = start_send(&out, 0, SIZE, 0, &send)) &&
           !(code = finish(send, NULL)) && !(code = finish(receive, NULL))) {}
    CHECK(rank == 0 && code == REMOTE_ERROR && was_warned("the peer (pid"));
    /* A dying process loses its registered memory before its sockets, and the adapter may say so first. */
    CHECK(was_warned("its process died"));
    release(out);
    release(in);
    unlink_ring(link);
}

void peers_die_at_seeded_moments(void) {
    for (seed = 0; seed < 3; seed++) run(2, 12, 1, stream_until_death);
}

/* As a data loader's worker might, a child calls on its parent's connections, closes them, and exits. */
void forked_child(void) {
    struct link link = link_ring();
    struct memory out = allocate(link.sender, 4096, HOST), in = allocate(link.receiver, 4096, HOST);
    void *send, *receive;
    fill(out.view, 4096, 1);
    pid_t child = fork();
    if (child == 0) {
        REFUSED(try_receive(&in, 0, 4096, &receive), INTERNAL_ERROR, "forked child");
        REFUSED(try_send(&out, 0, 4096, 0, &send), INTERNAL_ERROR, "forked child");
    } else {
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        OK(try_receive(&in, 0, 4096, &receive));
        OK(start_send(&out, 0, 4096, 0, &send));
        OK(finish(send, NULL));
        OK(finish(receive, NULL));
        CHECK(holds(in.view, 4096, 1));
    }
    release(out);
    release(in);
    unlink_ring(link);
    /* The child can make connections of its own. */
    unlink_ring(link_ring());
}
