/* Each call that takes a buffer, in each of its forms, between each two types of memory.
   These cases need nothing of the mock, so the GPU kit runs them on a real driver. */
#include "cuda.h"

#define BYTES ucp_dt_make_contig(1)
#define LONGEST 300000

static char *data, *stale;
/* The buffer that holds `data`, and the one that must come to hold it. */
static char *from, *to;
static ucs_memory_type_t from_type, to_type;
static size_t length;

static void between_types(void (*move)(void))
{
    const ucs_memory_type_t pairs[][2] = {{CUDA, CUDA}, {HOST, CUDA}, {CUDA, HOST}, {MANAGED, CUDA}, {CUDA, MANAGED}};
    const size_t lengths[] = {8, 5000, LONGEST};
    if (!data) {
        data = pattern(LONGEST, 1), stale = pattern(LONGEST, 2);
        open_pair();
    }
    for (size_t i = 0; i < 5 * 3; i++) {
        from_type = pairs[i / 3][0], to_type = pairs[i / 3][1], length = lengths[i % 3];
        from = placed(from_type, data, length), to = placed(to_type, stale, length);
        move();
        if (!holds(to_type, to, data, length)) {
            fprintf(stderr, "%zu bytes from %s to %s\n", length, ucs_memory_type_names[from_type],
                    ucs_memory_type_names[to_type]);
            fail(__FILE__, __LINE__, "the bytes have arrived", "");
        }
        release(from_type, from), release(to_type, to);
    }
}

static void both(ucs_status_ptr_t receive, ucs_status_ptr_t send)
{
    OK(finish(receive));
    OK(finish(send));
}

static void tags(void)
{
    both(ucp_tag_recv_nbx(b.worker, to, length, 1, ALL_BITS, &plain), ucp_tag_send_nbx(a.ep, from, length, 1, &plain));
}

static void older_tags(void)
{
    both(ucp_tag_recv_nb(b.worker, to, length / 4, ucp_dt_make_contig(4), 1, ALL_BITS, NULL),
         ucp_tag_send_sync_nb(a.ep, from, length / 8, ucp_dt_make_contig(8), 1, NULL));
}

static void tags_in_own_requests(void)
{
    _Alignas(16) char storage[2][512];
    void *receive = storage[0] + 512, *send = storage[1] + 512;
    OK(ucp_tag_recv_nbr(b.worker, to, length, BYTES, 1, ALL_BITS, receive));
    ucs_status_t status = ucp_tag_send_nbr(a.ep, from, length, BYTES, 1, send);
    UNTIL(status != UCS_INPROGRESS || (status = ucp_request_check_status(send)) != UCS_INPROGRESS);
    OK(status);
    UNTIL((status = ucp_request_check_status(receive)) != UCS_INPROGRESS);
    OK(status);
}

static void probed_tags(void)
{
    ucs_status_ptr_t send = arrive(from, length, 1);
    ucp_tag_message_h message = ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 1, NULL);
    both(ucp_tag_msg_recv_nbx(b.worker, to, length, message, &plain), send);
}

/* Each list has an entry in host memory between two that may be on the GPU, and an empty one. */
static void lists(void)
{
    char middle[2];
    ucp_dt_iov_t sent[] = {{from, 3}, {data + 3, 1}, {NULL, 0}, {from + 4, length - 4}};
    ucp_dt_iov_t room[] = {{to, 5}, {middle, 2}, {to + 7, length - 7}}, rest = {to + 5, 2};
    ucp_request_param_t iov = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    both(ucp_tag_recv_nbx(b.worker, room, 3, 1, ALL_BITS, &iov), ucp_tag_send_nbx(a.ep, sent, 4, 1, &iov));
    both(ucp_tag_recv_nbx(b.worker, &rest, 1, 1, ALL_BITS, &iov), ucp_tag_send_nbx(a.ep, middle, 2, 1, &plain));
}

CASE(tagged_messages_take_gpu_memory)
{
    between_types(tags);
    between_types(older_tags);
    between_types(tags_in_own_requests);
    between_types(probed_tags);
    between_types(lists);
}

static void streams(void)
{
    size_t got;
    ucp_request_param_t all = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    both(ucp_stream_recv_nbx(b.ep, to, length, &got, &all), ucp_stream_send_nb(a.ep, from, length, BYTES, NULL, 0));
}

CASE(streams_take_gpu_memory) { between_types(streams); }

static int handled;
static ucs_status_ptr_t fetch;

static ucs_status_t fetch_it(void *arg, const void *header, size_t header_length, void *payload, size_t size,
                             const ucp_am_recv_param_t *param)
{
    (void)arg, (void)param;
    CHECK(header_length == 2 && !memcmp(header, "hi", 2) && size == length);
    fetch = ucp_am_recv_data_nbx(b.worker, payload, to, size, &plain);
    handled = 1;
    return UCS_OK;
}

static void active_messages(void)
{
    ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = fetch_it};
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    ucs_status_ptr_t send = ucp_am_send_nbx(a.ep, 0, "hi", 2, from, length, &plain);
    for (handled = 0; !handled;)
        step();
    both(fetch, send);
}

/* The payload of this form is in host memory, whatever it was sent from. */
static ucs_status_t pass_it_on(void *arg, void *payload, size_t size, ucp_ep_h reply, unsigned flags)
{
    (void)arg, (void)reply, (void)flags;
    EQUAL(size, length);
    release(to_type, to);
    to = placed(to_type, payload, size);
    handled = 1;
    return UCS_OK;
}

static void older_active_messages(void)
{
    handled = 0;
    OK(ucp_worker_set_am_handler(b.worker, 1, pass_it_on, NULL, UCP_AM_FLAG_WHOLE_MSG));
    OK(finish(ucp_am_send_nb(a.ep, 1, from, length, BYTES, NULL, 0)));
    UNTIL(handled);
}

CASE(active_messages_take_gpu_memory)
{
    between_types(active_messages);
    between_types(older_active_messages);
}

static int form;

static void flush_and_withdraw(struct region region)
{
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    withdraw(region);
}

static void put(void)
{
    struct region it = expose(to, length, UNKNOWN);
    EQUAL(it.attr.mem_type, to_type);
    if (form == 0)
        OK(finish(ucp_put_nbx(a.ep, from, length, it.address, it.key, &plain)));
    else if (form == 1)
        CHECK(ucp_put_nbi(a.ep, from, length, it.address, it.key) >= UCS_OK);
    else
        OK(ucp_put(a.ep, from, length, it.address, it.key));
    flush_and_withdraw(it);
}

static void get(void)
{
    struct region it = expose(from, length, from_type);
    if (form == 0)
        OK(finish(ucp_get_nbx(a.ep, to, length, it.address, it.key, &plain)));
    else if (form == 1)
        CHECK(ucp_get_nbi(a.ep, to, length, it.address, it.key) >= UCS_OK);
    else
        OK(ucp_get(a.ep, to, length, it.address, it.key));
    flush_and_withdraw(it);
}

CASE(puts_and_gets_take_gpu_memory)
{
    for (form = 0; form < 3; form++) {
        between_types(put);
        between_types(get);
    }
}

CASE(gpu_memory_can_be_allocated_and_has_no_pointer)
{
    static const char zeros[4096];
    void *pointer;
    open_pair();
    load_driver();
    for (ucs_memory_type_t type = CUDA; type <= MANAGED; type++) {
        struct region it = expose(NULL, sizeof zeros, type);
        CHECK(it.attr.mem_type == type && it.attr.length == sizeof zeros);
        CHECK(holds(type, it.attr.address, zeros, sizeof zeros));
        OK(ucp_put(a.ep, "hello", 5, it.address + 9, it.key));
        OK(ucp_ep_flush(a.ep));
        CHECK(holds(type, (char *)it.attr.address + 9, "hello", 5));
        EQUAL(ucp_rkey_ptr(it.key, it.address, &pointer), UCS_ERR_UNREACHABLE);
        withdraw(it);
    }
}

CASE(the_operand_and_reply_of_an_atomic_may_be_on_the_gpu)
{
    uint64_t word = 5, three = 3, eight = 8, nine = 9;
    open_pair();
    struct region it = expose(&word, 8, HOST);
    char *operand = placed(CUDA, &three, 8), *reply = placed(CUDA, &nine, 8);
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(8), .reply_buffer = reply};

    OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, operand, 1, it.address, it.key, &param)));
    CHECK(word == 8 && holds(CUDA, reply, &(uint64_t){5}, 8));
    /* The stated type is the operand's, and the reply buffer brings the value to store. */
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE, param.memory_type = HOST;
    OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_CSWAP, &eight, 1, it.address, it.key, &param)));
    CHECK(word == 5 && holds(CUDA, reply, &eight, 8));
    OK(ucp_atomic_cswap64(a.ep, 5, 7ull << 32 | 6, it.address, it.key, (uint64_t *)reply));
    CHECK(word == (7ull << 32 | 6) && holds(CUDA, reply, &(uint64_t){5}, 8));
    OK(finish(ucp_atomic_fetch_nb(a.ep, UCP_ATOMIC_FETCH_OP_FADD, 1, reply + 4, 4, it.address, it.key, NULL)));
    CHECK(holds(CUDA, reply, (uint32_t[]){5, 6}, 8));
    withdraw(it);

    /* Only an adapter can run one on the GPU's own word. */
    it = expose(operand, 8, UNKNOWN);
    EQUAL(ucp_atomic_fadd64(a.ep, 1, it.address, it.key, &word), UCS_ERR_UNSUPPORTED);
    CHECK(holds(CUDA, operand, &three, 8));
    withdraw(it);
}

CASE(a_short_gpu_buffer_can_be_forced_to_end_within_its_call)
{
    ucp_request_param_t forced = {UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    ucs_status_ptr_t outcome, busy = UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE);
    data = pattern(LARGE, 1);
    from = placed(CUDA, data, LARGE), to = placed(CUDA, pattern(100, 2), 100);
    open_pair();
    UNTIL((outcome = ucp_tag_send_nbx(a.ep, from, 100, 1, &forced)) != busy);
    CHECK(outcome == NULL);
    UNTIL((outcome = ucp_tag_recv_nbx(b.worker, to, 100, 1, ALL_BITS, &forced)) != busy);
    CHECK(outcome == NULL && holds(CUDA, to, data, 100));
    CHECK(ucp_tag_send_nbx(a.ep, from, LARGE, 1, &forced) == busy);
}
