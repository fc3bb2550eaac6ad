/* Mapped memory, puts, gets and atomics. */
#include "harness.h"

#include <sys/mman.h>

/* Memory of `b`, with the key that `a` has to it. */
static struct {
    ucp_mem_h memh;
    ucp_rkey_h key;
    char *bytes;
    uint64_t address;
} region;

static void map(void *address, size_t length, unsigned flags)
{
    ucp_mem_map_params_t params = {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address, .length = length, .flags = flags};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    void *packed;
    size_t size;

    OK(ucp_mem_map(b.context, &params, &region.memh));
    OK(ucp_mem_query(region.memh, &attr));
    CHECK(attr.length >= length);
    region.address = (uintptr_t)(region.bytes = attr.address);
    OK(ucp_rkey_pack(b.context, region.memh, &packed, &size));
    CHECK(size <= 1024);
    char *copy = malloc(size + 1);
    OK(ucp_ep_rkey_unpack(a.ep, memcpy(copy + 1, packed, size), &region.key));
    ucp_rkey_buffer_release(packed);
    free(copy);
}

static void unmap(void)
{
    ucp_rkey_destroy(region.key);
    OK(ucp_mem_unmap(b.context, region.memh));
}

/* Runs a body on the program's own memory, and then on allocated memory. */
static void on_both_kinds(size_t length, void (*body)(void))
{
    open_pair();
    for (int allocate = 0; allocate < 2; allocate++) {
        map(allocate ? NULL : memset(pattern(length, 0), 0, length), length, allocate ? UCP_MEM_MAP_ALLOCATE : 0);
        body();
        unmap();
    }
}

static void nothing(void)
{
    OK(ucp_put_nbi(a.ep, NULL, 0, region.address, region.key));
    CHECK(ucp_get_nbx(a.ep, NULL, 0, 0, NULL, &plain) == NULL);
}

CASE(an_empty_mapping_has_a_key) { on_both_kinds(0, nothing); }

/* The blocking calls make no progress on `b`, which serves them all the same. */
static void transfer(void)
{
    char *data = pattern(LARGE, 1), *got = pattern(LARGE, 2);
    CHECK(ucp_put_nbi(a.ep, data, LARGE - 8, region.address, region.key) >= 0);
    OK(ucp_put(a.ep, data + LARGE - 8, 8, region.address + LARGE - 8, region.key));
    OK(ucp_ep_flush(a.ep));
    CHECK(!memcmp(region.bytes, data, LARGE));

    CHECK(ucp_get_nbi(a.ep, got, LARGE - 8, region.address, region.key) >= 0);
    OK(ucp_get(a.ep, got + LARGE - 8, 8, region.address + LARGE - 8, region.key));
    OK(finish(ucp_worker_flush_nb(a.worker, 0, NULL)));
    CHECK(!memcmp(got, data, LARGE));

    OK(finish(ucp_put_nb(a.ep, "new", 4, region.address, region.key, NULL)));
    OK(ucp_worker_fence(a.worker));
    OK(finish(ucp_get_nb(a.ep, got, 4, region.address, region.key, NULL)));
    CHECK(!strcmp(got, "new"));
    EQUAL(ucp_put(a.ep, data, 8, region.address + LARGE - 4, region.key), UCS_ERR_INVALID_ADDR);
}

CASE(a_flush_completes_puts_and_gets) { on_both_kinds(LARGE, transfer); }

static void get_then_add(void)
{
    char *got = pattern(LARGE, 2);
    uint64_t word;
    memcpy(region.bytes, pattern(LARGE, 1), LARGE);
    CHECK(ucp_get_nbi(a.ep, got, LARGE, region.address, region.key) >= 0);
    OK(ucp_worker_fence(a.worker));
    OK(finish(ucp_atomic_fetch_nb(a.ep, UCP_ATOMIC_FETCH_OP_FADD, 0, &word, 8, region.address, region.key, NULL)));
    CHECK(!memcmp(got, region.bytes, LARGE));
}

CASE(an_atomic_after_a_fence_completes_earlier_gets) { on_both_kinds(LARGE, get_then_add); }

static void atomics(void)
{
    const struct {
        ucp_atomic_op_t op;
        uint64_t operand, brought, after;
    } steps[] = {
        {UCP_ATOMIC_OP_ADD, 12, 0, 12},   {UCP_ATOMIC_OP_AND, 6, 0, 4},    {UCP_ATOMIC_OP_OR, 3, 0, 7},
        {UCP_ATOMIC_OP_XOR, 5, 0, 2},     {UCP_ATOMIC_OP_CSWAP, 1, 9, 2},  {UCP_ATOMIC_OP_CSWAP, 2, 9, 9},
        {UCP_ATOMIC_OP_SWAP, 0, 0, 0},
    };
    const uint64_t at = region.address, guard = 0xa5a5a5a500000000;
    volatile uint64_t *word = (uint64_t *)region.bytes;
    uint64_t before, reply;
    uint32_t half;

    for (size_t size = 4; size <= 8; size += 4) {
        for (size_t i = 0; i < ucs_static_array_size(steps); i++) {
            uint64_t operand = steps[i].operand, high = size == 4 ? guard : 0;
            ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                         .datatype = ucp_dt_make_contig(size), .reply_buffer = &reply};
            before = *word;
            reply = high | steps[i].brought;
            void *request = ucp_atomic_op_nbx(a.ep, steps[i].op, &operand, 1, at, region.key, &param);
            explicit_bzero(&operand, sizeof operand);
            CHECK(finish(request) == UCS_OK && reply == (high | before) && *word == steps[i].after);
        }
    }

    OK(ucp_atomic_add64(a.ep, 6, at, region.key));
    OK(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_XOR, 3, 4, at + 8, region.key));
    OK(ucp_worker_flush(a.worker));
    CHECK(word[0] == 6 && word[1] == 3);
    CHECK(ucp_atomic_fadd32(a.ep, 1, at, region.key, &half) == UCS_OK && half == 6);
    CHECK(ucp_atomic_cswap64(a.ep, 7, 20, at, region.key, &reply) == UCS_OK && reply == 7);
    CHECK(ucp_atomic_swap32(a.ep, 30, at, region.key, &half) == UCS_OK && half == 20);

    /* Open MPI lets go of the request, and reads the reply after a flush. */
    void *request = ucp_atomic_fetch_nb(a.ep, UCP_ATOMIC_FETCH_OP_FOR, 1, &reply, 8, at, region.key, NULL);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    usleep(50000);
    OK(finish(ucp_ep_flush_nb(a.ep, 0, NULL)));
    CHECK(reply == 30 && *word == 31);
    EQUAL(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_ADD, 1, 2, at, region.key), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_atomic_post(a.ep, UCP_ATOMIC_POST_OP_LAST, 1, 8, at, region.key), UCS_ERR_INVALID_PARAM);
}

CASE(atomics_of_every_generation) { on_both_kinds(16, atomics); }

CASE(a_heap_at_a_fixed_address_is_reached_by_pointer)
{
    const size_t length = 1 << 20;
    char *place = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucp_mem_advise_params_t advice = {7, place, length, UCP_MADV_WILLNEED};
    void *local;
    int order;

    open_pair();
    /* As Open MPI 5 does, the program holds the place until it is mapped. */
    map(place, length, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED | UCP_MEM_MAP_NONBLOCK);
    CHECK(region.bytes == place);
    OK(ucp_mem_advise(b.context, region.memh, &advice));
    advice.length++;
    EQUAL(ucp_mem_advise(b.context, region.memh, &advice), UCS_ERR_INVALID_PARAM);
    strcpy(place + 100, "here");
    EQUAL(ucp_rkey_ptr(region.key, region.address + 100, &local) == UCS_OK, !!shares_memory());
    CHECK(!shares_memory() || !strcmp(local, "here"));
    CHECK(ucp_rkey_ptr(region.key, region.address + 2 * length, &local) != UCS_OK);

    typeof(region) heap = region;
    map(NULL, 8, UCP_MEM_MAP_ALLOCATE);
    CHECK(ucp_rkey_compare(a.worker, heap.key, heap.key, &(ucp_rkey_compare_params_t){0}, &order) == UCS_OK && !order);
    CHECK(ucp_rkey_compare(a.worker, heap.key, region.key, &(ucp_rkey_compare_params_t){0}, &order) == UCS_OK && order);
    unmap();
    region = heap;
    unmap();
}

CASE(an_allocation_takes_its_hint_if_the_place_is_free)
{
    char *place = mmap((void *)0x200000000000, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    open_pair();
    place[0] = 7;
    map(place, 5000, UCP_MEM_MAP_ALLOCATE);
    CHECK(region.bytes != place && place[0] == 7);
    unmap();
    munmap(place, 1 << 20);
    map(place, 5000, UCP_MEM_MAP_ALLOCATE);
    CHECK(region.bytes == place);
    OK(ucp_put(a.ep, "x", 1, region.address, region.key));
    CHECK(ucp_ep_flush(a.ep) == UCS_OK && place[0] == 'x');
    unmap();
}

CASE(an_empty_mapping_lies_at_null)
{
    open_pair();
    map(pattern(8, 0), 0, 0);
    CHECK(!region.bytes);
    unmap();
}

CASE(a_key_to_the_contexts_own_memory_gives_a_pointer)
{
    void *local;
    open_side(&b, NULL);
    OK(ucp_worker_create(b.context, &(ucp_worker_params_t){0}, &a.worker));
    connect_to(&a, &a);
    map(pattern(100, 0), 100, 0);
    CHECK(ucp_rkey_ptr(region.key, region.address + 5, &local) == UCS_OK && local == region.bytes + 5);
    EQUAL(ucp_rkey_ptr(region.key, region.address + 101, &local), UCS_ERR_INVALID_ADDR);
    unmap();
}

CASE(atomics_that_must_end_at_once_do_so_in_time)
{
    uint64_t one = 1, earlier = 0;
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL,
                                 .datatype = ucp_dt_make_contig(8), .reply_buffer = &earlier};
    ucs_status_ptr_t result;

    open_pair();
    map(NULL, 8, UCP_MEM_MAP_ALLOCATE);
    CHECK(!ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, region.address, region.key, &param));
    OK(ucp_worker_fence(a.worker));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    UNTIL((result = ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, region.address, region.key, &param)) == NULL ||
          !shares_memory());
    EQUAL(UCS_PTR_STATUS(result), shares_memory() ? UCS_OK : UCS_ERR_NO_RESOURCE);
    OK(ucp_ep_flush(a.ep));
    CHECK(earlier == !!shares_memory() && *(uint64_t *)region.bytes == 1 + earlier);
    unmap();
}

/* NIXL posts a transfer's pieces in this way, and takes the flush's word for all of them. */
CASE(a_flush_fails_if_a_get_whose_request_was_freed_is_refused)
{
    char *into = pattern(2 * LARGE, 1);

    open_pair();
    map(pattern(LARGE, 2), LARGE, 0);
    OK(finish(ucp_get_nbx(a.ep, into, 8, region.address, region.key, &plain)));
    OK(ucp_mem_unmap(b.context, region.memh));
    for (size_t length = 8; length <= LARGE; length *= 128) {
        ucs_status_ptr_t request = ucp_get_nbx(a.ep, into, length, region.address, region.key, &plain);
        if (UCS_PTR_IS_ERR(request))
            continue;
        ucp_request_free(request);
        EQUAL(finish(ucp_ep_flush_nbx(a.ep, &plain)), UCS_ERR_INVALID_ADDR);
        OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    }
    ucp_rkey_destroy(region.key);
}

#define PIECES 5
static const size_t lengths[PIECES] = {1, 70000, 0, 4096, LARGE / 4};

/* The pieces lie one after another in `local`, and in reverse order at the peer. */
struct sgl {
    void *buffers[PIECES];
    uint64_t addresses[PIECES];
    size_t rooms[PIECES];
    ucp_rkey_h keys[PIECES];
    ucp_dt_local_sgl_t local;
    ucp_dt_remote_sgl_t remote;
    ucp_request_param_t param;
};

static void scatter(struct sgl *it, char *local)
{
    for (size_t i = 0, offset = 0; i < PIECES; offset += lengths[i++]) {
        it->buffers[i] = local + offset;
        it->addresses[i] = region.address + LARGE - offset - lengths[i];
        it->rooms[i] = lengths[i];
        it->keys[i] = region.key;
    }
    it->local = (ucp_dt_local_sgl_t){UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS, it->buffers, lengths};
    it->remote = (ucp_dt_remote_sgl_t){
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        it->addresses, it->rooms, it->keys};
    it->param = (ucp_request_param_t){
        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT,
        .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &it->remote, .remote_count = PIECES};
}

static ucs_status_t put_scattered(struct sgl *it)
{
    return finish(ucp_put_nbx(a.ep, &it->local, PIECES, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &it->param));
}

static void scattered(void)
{
    struct sgl put, get;

    scatter(&put, pattern(LARGE, 1));
    scatter(&get, pattern(LARGE, 2));
    OK(put_scattered(&put));
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    OK(finish(ucp_get_nbx(a.ep, &get.local, PIECES, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &get.param)));
    for (int i = 0; i < PIECES; i++) {
        CHECK(!memcmp((char *)put.addresses[i], put.buffers[i], lengths[i]));
        CHECK(!memcmp(get.buffers[i], put.buffers[i], lengths[i]));
    }
}

CASE(an_sgl_puts_and_gets_each_piece_in_its_place) { on_both_kinds(LARGE, scattered); }

static void badly_scattered(void)
{
    const size_t twice[PIECES] = {1, 1, 1, 1, 2};
    char *bytes = memset(pattern(LARGE, 0), 7, LARGE);
    struct sgl it;

#define REFUSED(change, status) (scatter(&it, bytes), change, EQUAL(put_scattered(&it), status))
    REFUSED(it.rooms[4]--, UCS_ERR_INVALID_PARAM);
    REFUSED(it.keys[4] = NULL, UCS_ERR_INVALID_PARAM);
    REFUSED(it.addresses[4] = region.address + LARGE - 1, UCS_ERR_INVALID_ADDR);
    REFUSED(it.param.remote_count--, UCS_ERR_INVALID_PARAM);
    REFUSED(it.param.op_attr_mask &= ~UCP_OP_ATTR_FIELD_REMOTE, UCS_ERR_INVALID_PARAM);
    REFUSED(it.remote.rkeys = NULL, UCS_ERR_INVALID_PARAM);
    REFUSED(it.local.field_mask &= ~UCP_DT_LOCAL_SGL_FIELD_LENGTHS, UCS_ERR_INVALID_PARAM);
    REFUSED((it.local.field_mask |= UCP_DT_LOCAL_SGL_FIELD_COUNTS, it.local.counts = twice), UCS_ERR_UNSUPPORTED);
    EQUAL(finish(ucp_tag_send_nbx(a.ep, &it.local, PIECES, 0, &it.param)), UCS_ERR_INVALID_PARAM);
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    CHECK(!memchr(region.bytes, 7, LARGE));
}

CASE(an_sgl_with_one_bad_piece_moves_nothing) { on_both_kinds(LARGE, badly_scattered); }

CASE(an_sgl_calls_back_once_with_the_failure_of_a_piece_though_its_request_is_released)
{
    struct seen seen = {0};
    struct sgl it;

    open_pair();
    map(pattern(LARGE, 1), LARGE, 0);
    scatter(&it, pattern(LARGE, 2));
    OK(ucp_mem_unmap(b.context, region.memh));
    it.param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    it.param.cb = on_send(&seen).cb;
    it.param.user_data = &seen;
    void *request = ucp_get_nbx(a.ep, &it.local, PIECES, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &it.param);
    CHECK(UCS_PTR_IS_PTR(request));
    ucp_request_cancel(a.worker, request);
    ucp_request_release(request);
    UNTIL(seen.calls);
    EQUAL(finish(ucp_ep_flush_nbx(a.ep, &plain)), UCS_ERR_INVALID_ADDR);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_INVALID_ADDR);
    ucp_rkey_destroy(region.key);
}

CASE(a_device_counter_counts_atomics_and_no_list_is_made)
{
    ucp_request_param_t word = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};
    ucp_context_attr_t attr = {UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE};
    ucp_device_counter_params_t where = {0};
    ucp_device_mem_list_params_t params = {0};
    ucp_device_local_mem_list_h list;
    uint64_t three = 3;

    open_pair();
    OK(ucp_context_query(b.context, &attr));
    map(pattern(attr.device_counter_size, 1), attr.device_counter_size, 0);
    OK(ucp_device_counter_init(b.worker, &where, region.bytes));
    OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &three, 1, region.address, region.key, &word)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    EQUAL(ucp_device_counter_read(b.worker, &where, region.bytes), 3);
    EQUAL(ucp_device_local_mem_list_create(&params, &list), UCS_ERR_UNSUPPORTED);
    unmap();
}
