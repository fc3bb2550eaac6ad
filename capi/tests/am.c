/* Active messages. */
#include "harness.h"

static char *data, *got;
static struct {
    int calls;
    size_t lengths[8];
    uint64_t attr;
    void *data;
    ucp_ep_h reply;
} last;
static ucs_status_t verdict;

static void handle(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t callback, uint32_t flags)
{
    ucp_am_handler_param_t param = {
        UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
            UCP_AM_HANDLER_PARAM_FIELD_ARG,
        id, flags, callback, &last};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

static ucs_status_ptr_t send_am(ucp_ep_h ep, unsigned id, size_t length, uint32_t flags)
{
    char header[] = "header";
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    ucs_status_ptr_t request = ucp_am_send_nbx(ep, id, header, sizeof header, data, length, &param);
    explicit_bzero(header, sizeof header);
    return request;
}

static ucs_status_t note(void *arg, const void *header, size_t header_length, void *payload,
                         size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(arg == &last && header_length == 7 && !strcmp(header, "header"));
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV || !memcmp(payload, data, length));
    last.lengths[last.calls++] = length;
    last.attr = param->recv_attr;
    last.data = payload;
    last.reply = param->reply_ep;
    return verdict;
}

static ucs_status_t older(void *arg, void *payload, size_t length, ucp_ep_h reply, unsigned flags)
{
    (void)reply, (void)flags;
    CHECK(arg == &last && !memcmp(payload, data, length));
    last.lengths[last.calls++] = length;
    return UCS_OK;
}

static void begin(void)
{
    data = pattern(LARGE, 1);
    got = pattern(LARGE, 2);
    open_pair();
}

CASE(both_kinds_of_handler_get_whole_messages_in_order)
{
    const size_t lengths[] = {LARGE, 3, 70000, 0, 9, 200000};
    begin();
    OK(ucp_worker_set_am_handler(b.worker, 0, older, &last, UCP_AM_FLAG_WHOLE_MSG));
    handle(b.worker, 1, note, 0);
    /* The older handler cannot fetch, so a rendezvous for it holds back what follows. */
    void *sends[] = {
        send_am(a.ep, 0, lengths[0], UCP_AM_SEND_FLAG_RNDV),
        send_am(a.ep, 1, lengths[1], 0),
        send_am(a.ep, 0, lengths[2], UCP_AM_SEND_FLAG_RNDV),
        ucp_am_send_nb(a.ep, 0, data, lengths[3], ucp_dt_make_contig(1), NULL, 0),
        send_am(a.ep, 1, lengths[4], UCP_AM_SEND_FLAG_RNDV),
        ucp_am_send_nb(a.ep, 0, data, lengths[5], ucp_dt_make_contig(1), NULL, 0),
    };
    UNTIL(last.calls == 6);
    for (int i = 0; i < 6; i++)
        CHECK(finish(sends[i]) == UCS_OK && last.lengths[i] == lengths[i]);
}

/* The async thread can send a request and take its answer between two progress calls. */
CASE(a_handler_set_after_a_completion_gets_the_message_behind_it)
{
    begin();
    handle(b.worker, 1, note, 0);
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    void *receive = ucp_tag_recv_nbx(b.worker, got, 8, 1, ALL_BITS, &plain);
    void *sends[] = {ucp_tag_send_nbx(a.ep, data, 8, 1, &plain), send_am(a.ep, 2, 3, 0), send_am(a.ep, 1, 4, 0)};
    for (int i = 0; i < 100; i++)
        ucp_worker_progress(a.worker), usleep(1000);
    OK(finish(receive));
    handle(b.worker, 2, note, 0);
    /* A program that sleeps must not miss it either. */
    while (!last.calls)
        if (!ucp_worker_progress(b.worker))
            OK(ucp_worker_wait(b.worker));
    UNTIL(last.calls == 2 || last.lengths[0] != 3);
    CHECK(last.lengths[0] == 3 && last.lengths[1] == 4);
    for (int i = 0; i < 3; i++)
        OK(finish(sends[i]));
}

static struct seen fetched;

static ucs_status_t fetch_at_once(void *arg, const void *header, size_t header_length, void *payload,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    ucp_request_param_t options = on_length(&fetched);
    note(arg, header, header_length, payload, length, param);
    void *request = ucp_am_recv_data_nbx(b.worker, payload, got, length, &options);
    CHECK(UCS_PTR_IS_PTR(request) && fetched.calls == 0);
    ucp_request_release(request);
    return UCS_OK;
}

CASE(a_rendezvous_is_fetched_at_once_or_later_or_dropped)
{
    const size_t lengths[] = {1, LARGE};
    begin();
    handle(b.worker, 1, fetch_at_once, 0);
    handle(b.worker, 2, note, 0);
    for (int i = 0; i < 2; i++) {
        size_t length = lengths[i];
        fetched.calls = last.calls = 0;
        OK(finish(send_am(a.ep, 1, length, UCP_AM_SEND_FLAG_RNDV)));
        UNTIL(fetched.calls);
        CHECK(fetched.status == UCS_OK && fetched.info.length == length && !memcmp(got, data, length));

        verdict = UCS_INPROGRESS;
        void *send = send_am(a.ep, 2, length, UCP_AM_SEND_FLAG_RNDV);
        UNTIL(last.calls == 2);
        CHECK(last.attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
        OK(finish(ucp_am_recv_data_nbx(b.worker, last.data, memset(got, 0, length), length, &plain)));
        CHECK(finish(send) == UCS_OK && !memcmp(got, data, length));

        send = send_am(a.ep, 2, length, UCP_AM_SEND_FLAG_RNDV);
        UNTIL(last.calls == 3);
        ucp_am_data_release(b.worker, last.data);
        OK(finish(send));

        verdict = UCS_OK;
        OK(finish(send_am(a.ep, 2, length, UCP_AM_SEND_FLAG_RNDV)));
    }
}

CASE(a_handler_can_keep_aligned_data)
{
    void *kept[2];
    size_t length = 0;
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.length = &length};

    data = pattern(100, 1);
    open_side(&a, NULL);
    open_side(&b, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 512});
    connect_to(&a, &b);
    handle(b.worker, 65535, note, UCP_AM_FLAG_PERSISTENT_DATA);
    verdict = UCS_INPROGRESS;
    for (int i = 0; i < 2; i++) {
        OK(finish(send_am(a.ep, 65535, 100, 0)));
        UNTIL(last.calls > i);
        kept[i] = last.data;
        CHECK(last.attr == UCP_AM_RECV_ATTR_FLAG_DATA && (uintptr_t)kept[i] % 512 == 0);
    }
    CHECK(!memcmp(kept[0], data, 100));
    ucp_am_data_release(b.worker, kept[0]);
    got = pattern(100, 2);
    CHECK(ucp_am_recv_data_nbx(b.worker, kept[1], got, 100, &param) == NULL);
    CHECK(length == 100 && !memcmp(got, data, 100));
}

CASE(a_reply_needs_no_endpoint_of_ones_own)
{
    data = pattern(8, 1);
    open_side(&a, NULL);
    open_side(&b, NULL);
    connect_to(&a, &b);
    handle(a.worker, 1, note, 0);
    handle(b.worker, 1, note, 0);
    OK(finish(send_am(a.ep, 1, 8, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(last.calls == 1);
    CHECK(last.attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
    OK(finish(send_am(last.reply, 1, 4, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(last.calls == 2);
    CHECK(last.lengths[1] == 4 && last.reply == a.ep);
}

static ucs_status_t make_progress(void *arg, const void *header, size_t header_length, void *payload,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    int calls = last.calls;
    void *sends[] = {send_am(a.ep, 2, 1, 0), send_am(a.ep, 2, 300000, UCP_AM_SEND_FLAG_EAGER)};
    UNTIL(last.calls == calls + 2);
    CHECK(finish(sends[0]) == UCS_OK && finish(sends[1]) == UCS_OK);
    return note(arg, header, header_length, payload, length, param);
}

CASE(a_message_stays_in_place_while_its_handler_makes_progress)
{
    begin();
    handle(b.worker, 1, make_progress, 0);
    handle(b.worker, 2, note, 0);
    OK(finish(send_am(a.ep, 1, 100, 0)));
    UNTIL(last.calls == 3);
    OK(finish(send_am(a.ep, 1, 300000, UCP_AM_SEND_FLAG_EAGER)));
    UNTIL(last.calls == 6);
    CHECK(last.lengths[2] == 100 && last.lengths[5] == 300000);
}

CASE(bad_active_messages_are_refused)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    begin();
    OK(ucp_worker_query(a.worker, &attr));
    CHECK(attr.max_am_header >= 8100);
    EQUAL(finish(ucp_am_send_nbx(a.ep, 1, data, attr.max_am_header + 1, NULL, 0, &plain)), UCS_ERR_INVALID_PARAM);
    EQUAL(finish(send_am(a.ep, 65536, 1, 0)), UCS_ERR_INVALID_PARAM);
    EQUAL(finish(send_am(a.ep, 1, 1, UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV)), UCS_ERR_INVALID_PARAM);
}

static ucs_status_t fetch_eager(void *arg, const void *header, size_t header_length, void *payload,
                                size_t length, const ucp_am_recv_param_t *param)
{
    note(arg, header, header_length, payload, length, param);
    OK(finish(ucp_am_recv_data_nbx(b.worker, payload, got, length, &plain)));
    CHECK(!memcmp(got, data, length));
    return UCS_OK;
}

/* Java's binding does this, whatever flags the handler is given. */
CASE(a_handler_may_fetch_an_eager_payload)
{
    const size_t lengths[] = {0, 1, 100, 5000, 200000};
    begin();
    handle(b.worker, 1, fetch_eager, 0);
    for (int i = 0; i < 5; i++) {
        OK(finish(send_am(a.ep, 1, lengths[i], UCP_AM_SEND_FLAG_EAGER)));
        UNTIL(last.calls > i);
    }
}

CASE(a_sender_hears_why_its_rendezvous_was_refused)
{
    const ucs_status_t verdicts[] = {UCS_ERR_NO_MEMORY, UCS_ERR_CANCELED, UCS_ERR_ENDPOINT_TIMEOUT, UCS_OK};
    begin();
    handle(b.worker, 1, note, 0);
    for (int i = 0; i < 4; i++) {
        verdict = verdicts[i];
        EQUAL(finish(send_am(a.ep, 1, 1000, UCP_AM_SEND_FLAG_RNDV)), verdict);
    }
    EQUAL(finish(send_am(a.ep, 2, 1000, UCP_AM_SEND_FLAG_RNDV)), UCS_ERR_INVALID_PARAM);
}
