#include "cuda.h"

#include <dlfcn.h>

static void *driver;

static void *symbol(const char *name)
{
    void *found = dlsym(driver, name);
    if (!found)
        fail(__FILE__, __LINE__, "the driver lacks ", name);
    return found;
}

/* A device pointer is passed as any other, and 0 is success. */
#define CU(name, types, ...) EQUAL(((int(*) types)symbol(#name))(__VA_ARGS__), 0)

void load_driver(void)
{
    void *context;
    if (driver)
        return;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
    CU(cuInit, (unsigned), 0);
    CU(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
    CU(cuCtxSetCurrent, (void *), context);
}

int has_driver(void)
{
    void *found = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (found)
        dlclose(found);
    return found != NULL;
}

long long driver_count(const char *name)
{
    return ((long long (*)(const char *))symbol("cumock_count"))(name);
}

void driver_faults(const char *faults) { CU(cumock_set_faults, (const char *), faults); }

char *placed(ucs_memory_type_t type, const void *bytes, size_t length)
{
    void *buffer;
    if (type == HOST)
        return memcpy(malloc(length), bytes, length);
    load_driver();
    if (type == CUDA)
        CU(cuMemAlloc_v2, (void **, size_t), &buffer, length);
    else
        CU(cuMemAllocManaged, (void **, size_t, unsigned), &buffer, length, 1);
    /* From pageable memory, the copy may still be under way when its call returns. */
    CU(cuMemcpyHtoD_v2, (void *, const void *, size_t), buffer, bytes, length);
    CU(cuStreamSynchronize, (void *), NULL);
    return buffer;
}

void release(ucs_memory_type_t type, void *buffer)
{
    if (type == HOST)
        free(buffer);
    else
        CU(cuMemFree_v2, (void *), buffer);
}

int holds(ucs_memory_type_t type, const void *buffer, const void *bytes, size_t length)
{
    if (type == HOST)
        return !memcmp(buffer, bytes, length);
    char *copy = malloc(length);
    CU(cuMemcpyDtoH_v2, (void *, const void *, size_t), copy, buffer, length);
    int same = !memcmp(copy, bytes, length);
    free(copy);
    return same;
}

struct region expose(void *address, size_t length, ucs_memory_type_t stated)
{
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                       UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .address = address, .length = length,
                                   .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE, .memory_type = stated};
    struct region region = {
        .attr = {UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE}};
    void *packed;
    size_t size;

    OK(ucp_mem_map(b.context, &params, &region.memh));
    OK(ucp_mem_query(region.memh, &region.attr));
    region.address = (uintptr_t)region.attr.address;
    OK(ucp_rkey_pack(b.context, region.memh, &packed, &size));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &region.key));
    ucp_rkey_buffer_release(packed);
    return region;
}

void withdraw(struct region region)
{
    ucp_rkey_destroy(region.key);
    OK(ucp_mem_unmap(b.context, region.memh));
}
