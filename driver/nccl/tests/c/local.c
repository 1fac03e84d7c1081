/* What one process can show, on connections to itself. */
#include "rig.h"

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>

static int count_entries(const char *path) {
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

void properties(void) {
    int count = 0;
    OK(net->devices(&count));
    CHECK(count >= 1 && !strcmp(net->name, "Portcullis"));
    struct { struct properties_v11 it; int guard; } old = {.guard = 77};
    struct properties_v12 new;
    OK(load(11)->properties(0, &old.it));
    OK(load(12)->properties(0, &new));
    CHECK(old.guard == 77 && !strcmp(old.it.name, new.name) && old.it.guid == new.guid);
    CHECK(new.speed > 0 && new.port >= 1 && new.max_receives == MAX_PARTS && new.fused_count == 1);
    CHECK(new.max_point_to_point == 1 << 30 && old.it.max_collective == 1 << 30 && old.it.max_multi_request == 1);
    CHECK(new.registration_is_global && new.rail == -1 && new.plane == -1);
    struct { struct properties_v8 it; int guard; } v8 = {.guard = 88};
    OK(load(8)->properties(0, &v8.it));
    CHECK(v8.guard == 88 && v8.it.guid == new.guid && v8.it.speed == new.speed && v8.it.max_receives == MAX_PARTS);
    for (int version = 9; version <= 10; version++) {
        struct { struct properties_v9 it; int guard; } v9 = {.guard = 99};
        OK(load(version)->properties(0, &v9.it));
        CHECK(v9.guard == 99 && v9.it.speed == new.speed && v9.it.fused_count == 1 && v9.it.max_collective == 1 << 30);
    }
    CHECK(!is_over_tcp || new.pointers == HOST);
    /* Soft-RoCE is no PCI device, and cannot reach a GPU. */
    CHECK(strncmp(new.name, "rxe", 3) || (!new.pci_path && new.pointers == HOST));

    /* Communicators share the adapter, and the last one's end leaves nothing open. */
    int files = count_entries("/proc/self/fd");
    void *second;
    OK(net->init(&second, 2, NULL, keep_log, NULL));
    struct link link = link_ring();
    OK(net->finalize(second));
    unlink_ring(link);
    OK(net->finalize(context));
    CHECK(count_entries("/proc/self/fd") == files);
    OK(net->init(&context, 3, NULL, keep_log, NULL));
}

static void exchange(struct link link, unsigned seed) {
    struct memory out = allocate(link.sender, 100, HOST), in = allocate(link.receiver, 100, HOST);
    void *send, *receive;
    fill(out.view, 100, seed);
    OK(try_receive(&in, 0, 100, &receive));
    OK(start_send(&out, 0, 100, 0, &send));
    OK(finish(receive, NULL));
    OK(finish(send, NULL));
    CHECK(holds(in.view, 100, seed) && !flush(&in, 0, 100));
    release(out);
    release(in);
}

void many_connections(void) {
    enum { COUNT = 300 };
    struct link links[COUNT];
    for (int index = 0; index < COUNT; index++) links[index] = link_ring();
    for (int index = 0; index < COUNT; index++) exchange(links[index], index);
    for (int index = 0; index < COUNT; index++) unlink_ring(links[index]);
}

void full_groups(void) {
    enum { SENDS = MAX_REQUESTS * MAX_PARTS, SLOT = 16 };
    struct link link = link_ring();
    struct memory out = allocate(link.sender, SENDS * SLOT, CUDA), in = allocate(link.receiver, SENDS * SLOT, CUDA);
    void *receives[MAX_REQUESTS], *sends[SENDS], *extra, *data[MAX_PARTS], *regions[MAX_PARTS];
    size_t rooms[MAX_PARTS];
    int tags[MAX_PARTS], got[MAX_PARTS];
    OK(try_send(&out, 0, 1, 0, &extra));
    CHECK(!extra);
    for (int group = 0; group < MAX_REQUESTS; group++) {
        for (int part = 0; part < MAX_PARTS; part++) {
            data[part] = in.data + (group * MAX_PARTS + part) * SLOT;
            rooms[part] = SLOT, tags[part] = 100 + part, regions[part] = in.region;
        }
        OK(net->receive(link.receiver, MAX_PARTS, data, rooms, tags, regions, NULL, &receives[group]));
        CHECK(receives[group]);
    }
    OK(try_receive(&in, 0, 1, &extra));
    CHECK(!extra && !flush(&in, 0, 0));
    REFUSED(net->flush(link.receiver, 1, data, &(int){1}, regions, &extra), INTERNAL_ERROR, "32 requests in flight");
    for (int count = 0; count < SENDS; count++) {
        int index = count ^ 3, part = index % MAX_PARTS;
        fill(out.view + index * SLOT, part, index);
        OK(start_send(&out, index * SLOT, part, 100 + part, &sends[index]));
    }
    for (int index = 0; index < SENDS; index++) {
        int part = index % MAX_PARTS;
        if (part == 0) OK(finish(receives[index / MAX_PARTS], got));
        CHECK(got[part] == part && holds(in.view + index * SLOT, part, index));
    }
    OK(try_receive(&in, 0, 1, &receives[0]));
    OK(try_send(&out, 0, 1, 0, &extra));
    CHECK(!extra);
    for (int index = 0; index < SENDS; index++) OK(finish(sends[index], NULL));
    release(out);
    release(in);
    unlink_ring(link);
}

static void *proxy(void *seed) {
    for (int round = 0; round < 10; round++) {
        struct link link = link_ring();
        exchange(link, (uintptr_t)seed + round);
        unlink_ring(link);
    }
    return NULL;
}

void threads(void) {
    pthread_t proxies[3];
    for (uintptr_t index = 0; index < 3; index++) CHECK(!pthread_create(&proxies[index], NULL, proxy, (void *)(index * 100)));
    for (int index = 0; index < 3; index++) pthread_join(proxies[index], NULL);
}

void flush_settings(void) {
    static const struct { const char *value; int reads; } cases[] = {{"", 1}, {"auto", 1}, {"read", 1}, {"off", 0}};
    for (unsigned index = 0; index < sizeof cases / sizeof *cases; index++) {
        OK(net->finalize(context));
        setenv("PORTCULLIS_FLUSH", cases[index].value, 1);
        OK(net->init(&context, 1, NULL, keep_log, NULL));
        struct link link = link_ring();
        struct memory memory = allocate(link.receiver, 4096, CUDA);
        void *request = flush(&memory, 4095, 1);
        CHECK(!flush(&memory, 0, 0));
        CHECK(!!request == cases[index].reads);
        if (request) OK(finish(request, NULL));
        release(memory);
        unlink_ring(link);
    }
}
