/* NCCL's network plugin interface, versions 8 to 12, as far as these tests use it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INTERNAL_ERROR = 3, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { HOST = 1, CUDA = 2, DMA_BUF = 4 };
enum { LEVEL_WARN = 2, LEVEL_INFO = 3 };
enum { HANDLE_SIZE = 128, MAX_REQUESTS = 32, MAX_PARTS = 8 };

#define PROPERTIES(most_fused)                                                                     \
    char *name, *pci_path;                                                                         \
    uint64_t guid;                                                                                 \
    int pointers, registration_is_global, force_flush, speed, port;                                \
    float latency;                                                                                 \
    int max_connections, max_receives, offload_type, offload_version;                              \
    int fused_count, fused[most_fused];                                                            \
    size_t max_point_to_point, max_collective;

struct properties_v8 {
    char *name, *pci_path;
    uint64_t guid;
    int pointers, registration_is_global, speed, port;
    float latency;
    int max_connections, max_receives, offload_type, offload_version;
};
struct properties_v9 { PROPERTIES(4) };
struct properties_v11 { PROPERTIES(4) int max_multi_request; };
struct properties_v12 { PROPERTIES(8) int max_multi_request; int16_t rail, plane; };

typedef void logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

struct plugin {
    const char *name;
    int (*init)(void **context, uint64_t communicator, void *config, logger *log, void *profiler);
    int (*devices)(int *count);
    int (*properties)(int device, void *properties);
    int (*listen)(void *context, int device, void *handle, void **listener);
    int (*connect)(void *context, int device, void *handle, void **sender, void **offload);
    int (*accept)(void *listener, void **receiver, void **offload);
    int (*reg)(void *connection, void *data, size_t size, int type, void **region);
    int (*reg_dma_buf)(void *connection, void *data, size_t size, int type, uint64_t offset, int file, void **region);
    int (*dereg)(void *connection, void *region);
    int (*send)(void *sender, void *data, size_t size, int tag, void *region, void *profile, void **request);
    int (*receive)(void *receiver, int count, void **data, size_t *sizes, int *tags, void **regions,
                   void **profiles, void **request);
    int (*flush)(void *receiver, int count, void **data, int *sizes, void **regions, void **request);
    int (*test)(void *request, int *done, int *sizes);
    int (*close_send)(void *sender);
    int (*close_receive)(void *receiver);
    int (*close_listen)(void *listener);
    void *get_device_memory, *receive_consumed, *make_virtual_device;
    int (*finalize)(void *context);
    void *set_attributes;
};

/* The versions before 11 differ in the arguments of four functions. */
#define LEGACY(init_arguments, connect_arguments, send_arguments, receive_arguments)               \
    const char *name;                                                                              \
    int (*init) init_arguments, (*devices)(int *), (*properties)(int, void *);                     \
    int (*listen)(int, void *, void **), (*connect) connect_arguments;                             \
    int (*accept)(void *, void **, void **), (*reg)(void *, void *, size_t, int, void **);         \
    int (*reg_dma_buf)(void *, void *, size_t, int, uint64_t, int, void **);                       \
    int (*dereg)(void *, void *), (*send) send_arguments, (*receive) receive_arguments;            \
    int (*flush)(void *, int, void **, int *, void **, void **), (*test)(void *, int *, int *);    \
    int (*close_send)(void *), (*close_receive)(void *), (*close_listen)(void *);                  \
    void *get_device_memory, *receive_consumed;

struct plugin_v8 {
    LEGACY((logger *), (int, void *, void **, void **), (void *, void *, int, int, void *, void **),
           (void *, int, void **, int *, int *, void **, void **))
};
struct plugin_v9 {
    LEGACY((logger *), (int, void *, void **, void **), (void *, void *, size_t, int, void *, void **),
           (void *, int, void **, size_t *, int *, void **, void **))
    void *make_virtual_device;
};
struct plugin_v10 {
    LEGACY((logger *, void *), (int, void *, void *, void **, void **), (void *, void *, size_t, int, void *, void *, void **),
           (void *, int, void **, size_t *, int *, void **, void **, void **))
    void *make_virtual_device;
};
