/* Calls that answer at once: queries, names, mappings, and arguments that both libraries must refuse. */
#include "calls.h"

#include <sys/mman.h>

static void status_strings(void)
{
    for (int status = UCS_ERR_LAST; status <= UCS_INPROGRESS + 1; status++)
        if (status > -30 || status % 20 == 0)
            say("status %d is \"%s\"", status, ucs_status_string(status));
}

static ucp_worker_attr_t about(ucp_worker_h worker)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_NAME | UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    MUST(ucp_worker_query(worker, &attr));
    return attr;
}

static void workers(void)
{
    ucp_worker_attr_t first = about(sides[0].worker), second = about(sides[1].worker);
    say("unnamed workers have %s, and thread modes %d and %d", strcmp(first.name, second.name) ? "two names" : "one name",
        first.thread_mode, second.thread_mode);
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_NAME,
                                  .name = PICK(const char *, "reader", "", "a name that is longer than the 31 bytes that fit", "caf\xe9")};
    ucp_worker_h worker;
    MUST(ucp_worker_create(context, &params, &worker));
    say("a worker is called \"%s\"", about(worker).name);
    ucp_worker_destroy(worker);
}

static void endpoints(void)
{
    struct end *end = some_end(), *other = some_end();
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA}, others = attr;
    MUST(ucp_ep_query(end->ep, &attr));
    MUST(ucp_ep_query(other->ep, &others));
    say("%s has its user data: %d, and the name of %s: %d", end->name, attr.user_data == end, other->name, !strcmp(attr.name, others.name));
    attr.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    say("%s is asked for its sockets: status %d", end->name, ucp_ep_query(end->ep, &attr));
    ucp_ep_params_t params = {.field_mask = PICK(uint64_t, UCP_EP_PARAM_FIELD_USER_DATA, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS), .user_data = end};
    say("%s modifies field %#lx: status %d", end->name, params.field_mask, UCS_PTR_STATUS(ucp_ep_modify_nb(end->ep, &params)));
    params.field_mask = 0;
    say("an endpoint to nowhere: status %d", ucp_ep_create(end->side->worker, &params, &(ucp_ep_h){0}));
}

static void mappings(void)
{
    const size_t span = 1 << 20;
    unsigned flags = PICK(unsigned, 0, UCP_MEM_MAP_ALLOCATE, UCP_MEM_MAP_ALLOCATE) | PICK(unsigned, 0, 0, UCP_MEM_MAP_FIXED) |
                     PICK(unsigned, 0, 0, UCP_MEM_MAP_NONBLOCK, UCP_MEM_MAP_SYMMETRIC_RKEY) | PICK(unsigned, 0, 0, 0, UCP_MEM_MAP_LOCK);
    /* Far below where the kernel puts what it is free to place. */
    char *pages = mmap((void *)(0x200000000000 + below(1000) * 4 * span), span, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    bool is_free = flags & UCP_MEM_MAP_ALLOCATE && !one_in(4);
    if (is_free)
        munmap(pages, span);
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_FLAGS | (one_in(12) ? 0 : UCP_MEM_MAP_PARAM_FIELD_LENGTH),
        .address = PICK(char *, pages, pages, pages, is_free && !(flags & UCP_MEM_MAP_FIXED) ? pages : pages + 100, flags & UCP_MEM_MAP_FIXED ? pages : NULL),
        .length = PICK(size_t, 0, 1, 4096, 30000),
        .flags = flags,
    };
    ucp_mem_h memh;
    ucs_status_t status = ucp_mem_map(context, &params, &memh);
    say("mapping %zu bytes at %p, %s, with fields %#lx and flags %#x: status %d", params.length, params.address,
        is_free ? "free" : "taken", params.field_mask, flags, status);
    if (status == UCS_OK) {
        ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE};
        MUST(ucp_mem_query(memh, &attr));
        const char *place = !attr.address ? "at NULL" : attr.address == params.address ? "there" : "elsewhere";
        /* Only some of UCX's allocators take a hint. */
        if (!strict && is_free && params.address && params.length)
            place = "there";
        say("it lies %s, is long enough: %d, and has type %d", place, attr.length >= params.length, attr.mem_type);
        ucp_mem_advise_params_t advice = {.field_mask = PICK(uint64_t, 7, 7, 7, 3), .address = attr.address,
                                          .length = one_in(3) ? attr.length + 1 : params.length, .advice = below(3)};
        say("advice %d with fields %#lx: status %d", advice.advice, advice.field_mask, ucp_mem_advise(context, memh, &advice));
        if (params.length)
            memset(attr.address, 1, params.length);
        MUST(ucp_mem_unmap(context, memh));
    }
    if (!is_free)
        munmap(pages, span);
}

static void datatypes(void)
{
    struct buffer buffer;
    make_buffer(&buffer, some_length(), 4);
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER | UCP_DATATYPE_ATTR_FIELD_COUNT,
                                .buffer = buffer.start, .count = buffer.count};
    MUST(ucp_dt_query(buffer.datatype, &attr));
    say("%zu bytes in layout %d pack to %zu", buffer.length, buffer.layout, attr.packed_size);
    free(buffer.memory);
}

static void refusals(void)
{
    struct end *end = some_end();
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID};
    say("a handler without a function: status %d", ucp_worker_set_am_recv_handler(end->side->worker, &handler));
    say("a listener without an address: status %d", ucp_listener_create(end->side->worker, &(ucp_listener_params_t){0}, &(ucp_listener_h){0}));
}

void fact_step(void)
{
    PICK(typeof(&fact_step), status_strings, workers, endpoints, endpoints, mappings, mappings, mappings, mappings, datatypes, refusals)();
}
