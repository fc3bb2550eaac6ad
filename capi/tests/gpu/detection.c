/* How the type of a buffer is found, what that costs, and what a failing driver does. */
#include "cuda.h"

#include <sys/mman.h>

#define QUESTIONS driver_count("cuPointerGetAttributes")

static void message(const void *from, void *to, size_t length, const ucp_request_param_t *param)
{
    ucs_status_ptr_t receive = ucp_tag_recv_nbx(b.worker, to, length, 1, ALL_BITS, param);
    OK(finish(ucp_tag_send_nbx(a.ep, from, length, 1, param)));
    OK(finish(receive));
}

static char *pages(void *at, size_t length)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED_NOREPLACE : 0);
    char *start = mmap(at, length, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(start != MAP_FAILED && (!at || start == at));
    return start;
}

static uint64_t memory_types(void)
{
    ucp_context_attr_t attr = {UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(a.context, &attr));
    return attr.memory_types;
}

CASE(a_program_without_cuda_never_maps_the_driver)
{
    char *mapped = pages(NULL, LARGE), on_stack[8] = "1234567";
    open_pair();
    message(on_stack, mapped, 8, &plain);
    message(pattern(LARGE, 1), mapped, LARGE, &plain);
    struct region it = expose(mapped, LARGE, UNKNOWN);
    EQUAL(it.attr.mem_type, HOST);
    OK(ucp_get(a.ep, on_stack, 8, it.address, it.key));
    withdraw(it);
    CHECK(memory_types() & 1 << CUDA);
    CHECK(!has_driver());
    load_driver();
    CHECK(has_driver());
}

CASE(a_driver_that_comes_after_the_first_messages_is_noticed)
{
    char got[8], *mapped = pages(NULL, 4096);
    open_pair();
    for (int i = 0; i < 100; i++)
        message(mapped, got, 8, &plain);
    char *device = placed(CUDA, "1234567", 8);
    message(device, got, 8, &plain);
    CHECK(!memcmp(got, "1234567", 8));
}

CASE(the_queries_name_gpu_memory)
{
    ucp_request_attr_t attr = {UCP_REQUEST_ATTR_FIELD_MEM_TYPE};
    open_pair();
    EQUAL(memory_types(), 1 << HOST | 1 << CUDA | 1 << MANAGED);
    for (ucs_memory_type_t type = HOST; type <= MANAGED; type++) {
        char *room = placed(type, "1234567", 8);
        ucs_status_ptr_t receive = ucp_tag_recv_nbx(b.worker, room, 8, 1, ALL_BITS, &plain);
        OK(ucp_request_query(receive, &attr));
        EQUAL(attr.mem_type, type);
        ucp_request_cancel(b.worker, receive);
        EQUAL(finish(receive), UCS_ERR_CANCELED);
        release(type, room);
    }
    char printed[512];
    FILE *stream = fmemopen(printed, sizeof printed, "w");
    ucp_mem_print_info("4K,cuda-managed", a.context, stream);
    ucp_mem_print_info("4K,rocm", a.context, stream);
    fclose(stream);
    CHECK(strstr(printed, "type: cuda-managed") && strstr(printed, "no rocm memory"));
}

CASE(settings_that_forbid_gpu_memory_give_an_error)
{
    setenv("UCX_TLS", "^cuda,ib", 1);
    char *device = placed(CUDA, "1234567", 8);
    open_pair();
    EQUAL(memory_types(), 1 << HOST);
    EQUAL(finish(ucp_tag_send_nbx(a.ep, device, 8, 1, &plain)), UCS_ERR_UNSUPPORTED);
    EQUAL(finish(ucp_tag_recv_nbx(b.worker, device, 8, 1, ALL_BITS, &plain)), UCS_ERR_UNSUPPORTED);
}

/* The questions that a short send from `b` takes. It must need no request. */
static long long questions(const char *buffer, ucp_request_param_t param)
{
    ucp_request_param_t all = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    char got[8];
    size_t length;
    OK(ucp_ep_flush(b.ep));
    long long before = QUESTIONS;
    CHECK(ucp_stream_send_nbx(b.ep, buffer, 8, &param) == NULL);
    long long asked = QUESTIONS - before;
    OK(finish(ucp_stream_recv_nbx(a.ep, got, 8, &length, &all)));
    CHECK(!memcmp(got, "1234567", 8));
    return asked;
}

CASE(a_stated_host_type_or_a_memh_spares_the_driver)
{
    char *device = placed(CUDA, "1234567", 8), *mapped = strcpy(pages(NULL, 4096), "1234567");
    open_pair();
    struct region on_gpu = expose(device, 8, UNKNOWN), on_host = expose(mapped, 4096, UNKNOWN);
    ucp_request_param_t host = {UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = HOST},
                        gpu_memh = {UCP_OP_ATTR_FIELD_MEMH, .memh = on_gpu.memh},
                        host_memh = {UCP_OP_ATTR_FIELD_MEMH, .memh = on_host.memh};

    EQUAL(questions(mapped, plain), 1);
    EQUAL(questions(mapped, host), 0);
    EQUAL(questions(mapped, host_memh), 0);
    /* A copy may ask whether its context still lives, and the first one sets that context up. */
    questions(device, plain);
    long long for_the_copy = questions(device, gpu_memh);
    EQUAL(questions(device, plain), for_the_copy + 1);
    /* A handle that does not hold the buffer tells nothing of it. */
    EQUAL(questions(device, host_memh), for_the_copy + 1);
    withdraw(on_gpu), withdraw(on_host);
}

/* "Unknown" has a number of its own in each of several releases of UCX. */
CASE(any_other_stated_type_leaves_it_to_the_driver)
{
    const ucs_memory_type_t types[] = {CUDA, MANAGED, UNKNOWN, 5, 9};
    char *data = pattern(16, 1), *device = placed(CUDA, data, 16);
    open_pair();
    for (int i = 0; i < 5; i++) {
        char got = 0;
        message(device + i, &got, 1, &(ucp_request_param_t){UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = types[i]});
        EQUAL(got, data[i]);
    }
}

CASE(a_buffer_that_runs_past_its_allocation_is_refused)
{
    char *device = placed(CUDA, pattern(4096, 1), 4096);
    open_pair();
    EQUAL(finish(ucp_tag_send_nbx(a.ep, device, 64 << 20, 1, &plain)), UCS_ERR_INVALID_PARAM);
    EQUAL(finish(ucp_tag_recv_nbx(b.worker, device, 64 << 20, 1, ALL_BITS, &plain)), UCS_ERR_INVALID_PARAM);
}

CASE(a_freed_device_address_may_become_host_memory)
{
    char *first = pattern(LARGE, 1), *second = pattern(LARGE, 2), *got = pattern(LARGE, 3);
    open_pair();
    char *device = placed(CUDA, first, LARGE);
    message(device, got, LARGE, &plain);
    CHECK(!memcmp(got, first, LARGE));
    release(CUDA, device);

    char *host = memcpy(pages(device, LARGE), second, LARGE);
    long long copies = driver_count("copies");
    message(host, got, 8, &plain);
    message(host, got, LARGE, &plain);
    CHECK(!memcmp(got, second, LARGE));
    EQUAL(driver_count("copies"), copies);
}

CASE(a_failed_copy_fails_its_call)
{
    uint64_t word = 0;
    open_pair();
    struct region it = expose(&word, 8, HOST);
    char *device = placed(CUDA, &word, 8);
    OK(finish(arrive("1234567", 8, 1)));
    driver_faults("cuMemcpyAsync=LAUNCH_FAILED");
    CHECK(finish(ucp_tag_recv_nbx(b.worker, device, 8, 1, ALL_BITS, &plain)) < UCS_OK);
    CHECK(ucp_atomic_fadd64(a.ep, 1, it.address, it.key, (uint64_t *)device) < UCS_OK);
    CHECK(finish(ucp_stream_send_nbx(a.ep, device, 8, &plain)) < UCS_OK);
    withdraw(it);
}

static void *start_pack(void *context, const void *buffer, size_t count)
{
    (void)count;
    CHECK(buffer == context);
    return context;
}

static void *start_unpack(void *context, void *buffer, size_t count) { return start_pack(context, buffer, count); }
static size_t packed_size(void *state) { return (void)state, 1; }
static void end(void *state) { (void)state; }

static size_t pack(void *state, size_t offset, void *room, size_t most)
{
    (void)offset, (void)most;
    *(char *)room = holds(CUDA, state, "1234567", 8) ? 'y' : 'n';
    return 1;
}

static ucs_status_t unpack(void *state, size_t offset, const void *bytes, size_t length)
{
    (void)state, (void)offset;
    return length == 1 && *(const char *)bytes == 'y' ? UCS_OK : UCS_ERR_IO_ERROR;
}

CASE(a_generic_datatype_is_left_to_reach_its_own_gpu_buffer)
{
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end};
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = CUDA};
    char *device = placed(CUDA, "1234567", 8);
    open_pair();
    OK(ucp_dt_create_generic(&ops, device, &param.datatype));
    message(device, device, 1 << 30, &param);
    ucp_dt_destroy(param.datatype);
}
