/* The few calls of the CUDA driver that the benchmark makes. A device pointer is passed as any other. */
#include "bench.h"

#include <dlfcn.h>

enum { STREAM_NON_BLOCKING = 1, ATTRIBUTE_COMPUTE_MODE = 20 };

/* Those that a library may call for each message. Others show only in the total. */
const char *const counted_functions[MAX_FUNCTIONS] = {
    "cuPointerGetAttribute", "cuPointerGetAttributes", "cuPointerSetAttribute", "cuMemGetAddressRange",
    "cuCtxGetCurrent", "cuCtxGetDevice", "cuCtxGetId", "cuCtxSetFlags", "cuCtxPushCurrent", "cuCtxPopCurrent",
    "cuDeviceGet", "cuDeviceGetUuid", "cuDeviceGetAttribute", "cuDevicePrimaryCtxGetState", "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease", "cuThreadExchangeStreamCaptureMode", "cuMemcpyAsync", "cuMemcpyDtoDAsync",
    "cuMemcpyBatchAsync", "cuEventCreate", "cuEventRecord", "cuEventQuery", "cuEventSynchronize", "cuStreamQuery",
    "cuStreamSynchronize", "cuLaunchHostFunc", "cuIpcGetMemHandle", "cuIpcOpenMemHandle", "cuIpcCloseMemHandle",
};

static void *stream;
static int (*copy_async)(void *to, const void *from, size_t len, void *stream);

static void *driver(void)
{
    static void *library;
    if (!library && !(library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL))) {
        fprintf(stderr, "cannot load the CUDA driver: %s\n", dlerror());
        _exit(1);
    }
    return library;
}

static void *symbol(const char *name)
{
    void *found = dlsym(driver(), name);
    if (!found) {
        fprintf(stderr, "the CUDA driver lacks %s\n", name);
        _exit(1);
    }
    return found;
}

static void succeed(const char *function, int status)
{
    const char *name = NULL;
    if (!status)
        return;
    ((int (*)(int, const char **))symbol("cuGetErrorName"))(status, &name);
    fprintf(stderr, "%s failed: %s (%d)\n", function, name ? name : "unknown", status);
    _exit(1);
}

#define CU(name, types, ...) succeed(#name, ((int(*) types)symbol(#name))(__VA_ARGS__))

int is_mock(void) { return dlsym(driver(), "cumock_count") != NULL; }

void start_driver(void) { CU(cuInit, (unsigned), 0); }

static int first_device(void)
{
    int device;
    start_driver();
    CU(cuDeviceGet, (int *, int), &device, 0);
    return device;
}

void start_context(void)
{
    void *context;
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, first_device());
    CU(cuCtxSetCurrent, (void *), context);
    CU(cuStreamCreate, (void **, unsigned), &stream, STREAM_NON_BLOCKING);
    copy_async = symbol("cuMemcpyAsync");
}

void describe_gpu(void)
{
    char name[256];
    size_t bytes;
    int device = first_device(), count, version, mode;
    CU(cuDeviceGetCount, (int *), &count);
    CU(cuDriverGetVersion, (int *), &version);
    CU(cuDeviceGetName, (char *, int, int), name, sizeof name, device);
    CU(cuDeviceTotalMem_v2, (size_t *, int), &bytes, device);
    CU(cuDeviceGetAttribute, (int *, int, int), &mode, ATTRIBUTE_COMPUTE_MODE, device);
    printf("name %s\nmebibytes %zu\ndevices %d\ncuda %d.%d\nshared %s\nmock %s\n", name, bytes / MIB, count, version / 1000,
           version % 1000 / 10, mode ? "no" : "yes", is_mock() ? "yes" : "no");
}

char *allocate(enum place place, size_t len)
{
    void *buffer;
    if (place == DEVICE)
        CU(cuMemAlloc_v2, (void **, size_t), &buffer, len);
    else if (place == PINNED)
        CU(cuMemAllocHost_v2, (void **, size_t), &buffer, len);
    else
        MUST(!posix_memalign(&buffer, 4096, len));
    return buffer;
}

/* Not pinned, so that all pinned memory that the mock counts is the library's. */
static uint64_t bounce[4 * MIB / 8];

/* It differs from every other word of its payload, and from the same word under any other seed. */
static inline uint64_t word(uint64_t seed, size_t offset) { return offset * 0x9e3779b97f4a7c15 + seed; }

void fill(enum place place, char *buffer, size_t len, uint64_t seed)
{
    for (size_t at = 0, part; at < len; at += part) {
        part = len - at < sizeof bounce ? len - at : sizeof bounce;
        uint64_t *words = place == DEVICE ? bounce : (uint64_t *)(buffer + at);
        for (size_t i = 0; i < part / 8; i++)
            words[i] = word(seed, at + i * 8);
        if (place == DEVICE)
            CU(cuMemcpyHtoD_v2, (void *, const void *, size_t), buffer + at, bounce, part);
    }
    /* From pageable memory, a copy may still be under way when its call returns. */
    if (place == DEVICE)
        CU(cuStreamSynchronize, (void *), NULL);
}

int holds(enum place place, const char *buffer, size_t len, uint64_t seed, size_t offset)
{
    uint64_t difference = 0;
    for (size_t at = 0, part; at < len; at += part) {
        part = len - at < sizeof bounce ? len - at : sizeof bounce;
        const uint64_t *words = place == DEVICE ? bounce : (const uint64_t *)(buffer + at);
        if (place == DEVICE)
            CU(cuMemcpyDtoH_v2, (void *, const void *, size_t), bounce, buffer + at, part);
        for (size_t i = 0; i < part / 8; i++)
            difference |= words[i] ^ word(seed, offset + at + i * 8);
    }
    return !difference;
}

void start_copy(char *to, const char *from, size_t len) { succeed("cuMemcpyAsync", copy_async(to, from, len, stream)); }

void finish_copies(void) { CU(cuStreamSynchronize, (void *), stream); }

struct counts read_counts(void)
{
    struct counts counts = {0};
    uint64_t (*count)(const char *) = dlsym(driver(), "cumock_count");
    if (!count)
        return counts;
    counts.calls = count("calls"), counts.bytes_ipc = count("bytes_ipc"), counts.pinned_peak = count("pinned_peak");
    for (int i = 0; i < MAX_FUNCTIONS && counted_functions[i]; i++)
        counts.by_function[i] = count(counted_functions[i]);
    return counts;
}
