/* Makes versions 8 to 10 look like the later ones, as NCCL does, so that every test can run through them. */
#include "rig.h"

static const struct plugin_v8 *v8;
static const struct plugin_v9 *v9;
static const struct plugin_v10 *v10;

static int init(void **context, uint64_t, void *, logger *log, void *profiler) {
    *context = NULL;
    return v8 ? v8->init(log) : v9 ? v9->init(log) : v10->init(log, profiler);
}

static int finalize(void *) { return SUCCESS; }

static int listen_on(void *, int device, void *handle, void **listener) {
    return (v8 ? v8->listen : v9 ? v9->listen : v10->listen)(device, handle, listener);
}

static int connect_to(void *, int device, void *handle, void **sender, void **offload) {
    if (v10) return v10->connect(device, &(int){-1}, handle, sender, offload);
    return (v8 ? v8->connect : v9->connect)(device, handle, sender, offload);
}

static int send_from(void *sender, void *data, size_t size, int tag, void *region, void *profile, void **request) {
    if (v10) return v10->send(sender, data, size, tag, region, profile, request);
    return v9 ? v9->send(sender, data, size, tag, region, request) : v8->send(sender, data, size, tag, region, request);
}

static int receive_into(void *receiver, int count, void **data, size_t *sizes, int *tags, void **regions, void **profiles,
                        void **request) {
    if (v10) return v10->receive(receiver, count, data, sizes, tags, regions, profiles, request);
    if (v9) return v9->receive(receiver, count, data, sizes, tags, regions, request);
    int narrow[MAX_PARTS];
    for (int part = 0; part < count && part < MAX_PARTS; part++) narrow[part] = sizes[part];
    return v8->receive(receiver, count, data, narrow, tags, regions, request);
}

#define ADAPTED(old)                                                                                               \
    (struct plugin) {                                                                                              \
        .name = old->name, .init = init, .devices = old->devices, .properties = old->properties,                   \
        .listen = listen_on, .connect = connect_to, .accept = old->accept, .reg = old->reg,                        \
        .reg_dma_buf = old->reg_dma_buf, .dereg = old->dereg, .send = send_from, .receive = receive_into,          \
        .flush = old->flush, .test = old->test, .close_send = old->close_send,                                     \
        .close_receive = old->close_receive, .close_listen = old->close_listen, .finalize = finalize,              \
    }

const struct plugin *adapt(int version, const void *table) {
    static struct plugin adapted;
    v8 = version == 8 ? table : NULL, v9 = version == 9 ? table : NULL, v10 = version == 10 ? table : NULL;
    adapted = v8 ? ADAPTED(v8) : v9 ? ADAPTED(v9) : ADAPTED(v10);
    return &adapted;
}
