/* Usage: client KIND KIND
 *
 * Two processes move buffers of those kinds (host, cuda, managed, pool or vmm) through libucp, by tagged messages, puts
 * and gets, and check every byte. The buffers of each size are freed and allocated again, at the same addresses. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define MUST(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define CU(call) MUST((call) == CUDA_SUCCESS)
#define GRANULE (2u << 20)

static int side, channel;
static const char *kind;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static const ucp_request_param_t plain;

/* Also a barrier. The peer may need this worker's progress before it comes. */
static void *swap(const void *ours, size_t length)
{
    static char theirs[65536];
    MUST(send(channel, ours, length, 0) == (ssize_t)length);
    ssize_t got;
    while ((got = recv(channel, theirs, sizeof theirs, MSG_DONTWAIT)) < 0)
        ucp_worker_progress(worker);
    MUST(got > 0);
    return theirs;
}

static void finish(ucs_status_ptr_t request)
{
    MUST(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    MUST(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

static int is(const char *name)
{
    return !strcmp(kind, name);
}

static size_t granules(size_t length)
{
    return (length + GRANULE - 1) / GRANULE * GRANULE;
}

static void *allocate(size_t length)
{
    CUdeviceptr address = 0;
    if (is("host")) {
        address = (CUdeviceptr)malloc(length);
    } else if (is("cuda")) {
        CU(cuMemAlloc(&address, length));
    } else if (is("managed")) {
        CU(cuMemAllocManaged(&address, length, CU_MEM_ATTACH_GLOBAL));
    } else if (is("pool")) {
        CU(cuMemAllocAsync(&address, length, NULL));
    } else if (is("vmm")) {
        CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        CUmemAllocationProp wanted = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = access.location};
        CUmemGenericAllocationHandle handle;
        CU(cuMemCreate(&handle, granules(length), &wanted, 0));
        CU(cuMemAddressReserve(&address, granules(length), 0, 0, 0));
        CU(cuMemMap(address, granules(length), 0, handle, 0));
        CU(cuMemSetAccess(address, granules(length), &access, 1));
        CU(cuMemRelease(handle));
    }
    MUST(address);
    return (void *)address;
}

static void release(void *buffer, size_t length)
{
    if (is("host")) {
        free(buffer);
    } else if (is("vmm")) {
        CU(cuMemUnmap((CUdeviceptr)buffer, granules(length)));
        CU(cuMemAddressFree((CUdeviceptr)buffer, granules(length)));
    } else {
        CU(cuMemFree((CUdeviceptr)buffer));
    }
}

static void copy(void *to, const void *from, size_t length)
{
    CU(cuMemcpy((CUdeviceptr)to, (CUdeviceptr)from, length));
    CU(cuStreamSynchronize(NULL));
}

/* The writer fills its buffer with the next pattern. */
static unsigned char *prepare(void *buffer, size_t length, int writer)
{
    static unsigned round;
    unsigned char *pattern = malloc(length);
    round++;
    for (size_t index = 0; index < length; index++)
        pattern[index] = index % 251 + round;
    if (side == writer)
        copy(buffer, pattern, length);
    swap("", 1);
    return pattern;
}

/* Both buffers must hold the pattern. */
static void verify(void *buffer, size_t length, unsigned char *pattern)
{
    swap("", 1);
    unsigned char *found = malloc(length);
    copy(found, buffer, length);
    MUST(!memcmp(found, pattern, length));
    free(found), free(pattern);
}

static void exchange(size_t length)
{
    void *buffer = allocate(length), *packed;
    for (int sender = 0; sender < 2; sender++) {
        unsigned char *pattern = prepare(buffer, length, sender);
        finish(side == sender ? ucp_tag_send_nbx(ep, buffer, length, 1, &plain)
                              : ucp_tag_recv_nbx(worker, buffer, length, 1, -1, &plain));
        verify(buffer, length, pattern);
    }

    ucp_mem_h memh;
    ucp_rkey_h rkey;
    size_t packed_length;
    ucp_mem_map_params_t mapping = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = buffer,
        .length = length,
    };
    MUST(ucp_mem_map(context, &mapping, &memh) == UCS_OK);
    MUST(ucp_rkey_pack(context, memh, &packed, &packed_length) == UCS_OK);
    MUST(ucp_ep_rkey_unpack(ep, swap(packed, packed_length), &rkey) == UCS_OK);
    uint64_t remote = *(uint64_t *)swap(&buffer, sizeof buffer);
    for (int writer = 0; writer < 2; writer++) {
        unsigned char *pattern = prepare(buffer, length, writer);
        if (side == 0) {
            finish(writer == 0 ? ucp_put_nbx(ep, buffer, length, remote, rkey, &plain)
                               : ucp_get_nbx(ep, buffer, length, remote, rkey, &plain));
            finish(ucp_ep_flush_nbx(ep, &plain));
        }
        verify(buffer, length, pattern);
    }
    ucp_rkey_destroy(rkey);
    ucp_rkey_buffer_release(packed);
    swap("", 1);
    MUST(ucp_mem_unmap(context, memh) == UCS_OK);
    release(buffer, length);
}

int main(int count, char **arguments)
{
    int ends[2], status = 0;
    MUST(count == 3 && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    side = !fork();
    channel = ends[side], kind = arguments[1 + side];
    close(ends[!side]);
    alarm(60);

    CUcontext gpu;
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&gpu, 0));
    CU(cuCtxSetCurrent(gpu));

    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    ucp_address_t *address;
    size_t length;
    MUST(ucp_init(&features, NULL, &context) == UCS_OK);
    MUST(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    MUST(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = swap(address, length)};
    MUST(ucp_ep_create(worker, &peer, &ep) == UCS_OK);

    const size_t sizes[] = {8, 8, 5000, 5000, 300001, 300001, 5 << 20, 5 << 20};
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++)
        exchange(sizes[index]);

    finish(ucp_ep_close_nbx(ep, &plain));
    swap("", 1);
    ucp_worker_release_address(worker, address);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    MUST(side == 1 || (wait(&status) > 0 && status == 0));
    return 0;
}
