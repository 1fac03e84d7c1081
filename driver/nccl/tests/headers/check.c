/* Holds the tests' own account of the interface to NCCL's headers. It passes if it compiles. */
#include "net.h"

#include "../c/interface.h"

#define SAME(ours, theirs, our_field, their_field)                                                  \
    _Static_assert(offsetof(struct ours, our_field) == offsetof(theirs, their_field) &&             \
                       sizeof(((struct ours *)0)->our_field) == sizeof(((theirs *)0)->their_field), \
                   #theirs "." #their_field);

#define PROPERTIES_V8(o, t)                                                                             \
    _Static_assert(sizeof(struct o) == sizeof(t), #t);                                                  \
    SAME(o, t, name, name) SAME(o, t, pci_path, pciPath) SAME(o, t, guid, guid)                         \
    SAME(o, t, pointers, ptrSupport) SAME(o, t, registration_is_global, regIsGlobal)                    \
    SAME(o, t, speed, speed) SAME(o, t, port, port) SAME(o, t, latency, latency)                        \
    SAME(o, t, max_connections, maxComms) SAME(o, t, max_receives, maxRecvs)                            \
    SAME(o, t, offload_type, netDeviceType) SAME(o, t, offload_version, netDeviceVersion)
#define PROPERTIES_V9(o, t)                                                                             \
    PROPERTIES_V8(o, t) SAME(o, t, force_flush, forceFlush) SAME(o, t, fused_count, vProps.ndevs)       \
    SAME(o, t, fused, vProps.devs) SAME(o, t, max_point_to_point, maxP2pBytes) SAME(o, t, max_collective, maxCollBytes)

PROPERTIES_V8(properties_v8, ncclNetProperties_v8_t)
PROPERTIES_V9(properties_v9, ncclNetProperties_v9_t)
PROPERTIES_V9(properties_v9, ncclNetProperties_v10_t)
PROPERTIES_V9(properties_v11, ncclNetProperties_v11_t)
PROPERTIES_V9(properties_v12, ncclNetProperties_v12_t)

#define TABLE(o, t)                                                                                     \
    _Static_assert(sizeof(struct o) == sizeof(t), #t);                                                  \
    SAME(o, t, init, init) SAME(o, t, devices, devices) SAME(o, t, properties, getProperties)           \
    SAME(o, t, listen, listen) SAME(o, t, connect, connect) SAME(o, t, accept, accept)                  \
    SAME(o, t, reg, regMr) SAME(o, t, reg_dma_buf, regMrDmaBuf) SAME(o, t, dereg, deregMr)              \
    SAME(o, t, send, isend) SAME(o, t, receive, irecv) SAME(o, t, flush, iflush) SAME(o, t, test, test) \
    SAME(o, t, close_send, closeSend) SAME(o, t, close_receive, closeRecv) SAME(o, t, close_listen, closeListen)

TABLE(plugin_v8, ncclNet_v8_t)
TABLE(plugin_v9, ncclNet_v9_t)
TABLE(plugin_v10, ncclNet_v10_t)
TABLE(plugin, ncclNet_v11_t)
TABLE(plugin, ncclNet_v12_t)

/* The calls whose arguments differ from version to version, made as legacy.c makes them. */
void call(ncclNet_v8_t *v8, ncclNet_v9_t *v9, ncclNet_v10_t *v10, void *any, void **out, int *ints, size_t *sizes) {
    v8->init(NULL), v9->init(NULL), v10->init(NULL, NULL);
    v8->listen(0, any, out), v9->listen(0, any, out), v10->listen(0, any, out);
    v8->connect(0, any, out, NULL), v9->connect(0, any, out, NULL), v10->connect(0, NULL, any, out, NULL);
    v8->isend(any, any, 0, 0, any, out), v9->isend(any, any, 0, 0, any, out), v10->isend(any, any, 0, 0, any, any, out);
    v8->irecv(any, 1, out, ints, ints, out, out), v9->irecv(any, 1, out, sizes, ints, out, out);
    v10->irecv(any, 1, out, sizes, ints, out, out, out);
}
