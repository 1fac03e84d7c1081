/* Stands in for libcuda.so.1. All memory is GPU 3's, and the test sets what that GPU can do. */
#include <stdint.h>

enum { INVALID_VALUE = 1, OWNER = 3 };

int flush_options, current_device, flush_result, flushes;

int cuPointerGetAttribute(int *ordinal, int attribute, uint64_t address) {
    *ordinal = OWNER;
    return attribute == 9 && address ? 0 : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = flush_options;
    return attribute == 117 && device == OWNER ? 0 : INVALID_VALUE;
}

int cuCtxGetDevice(int *device) {
    *device = current_device;
    return 0;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    if (target != 0 || scope != 100) return INVALID_VALUE;
    flushes += flush_result == 0;
    return flush_result;
}
