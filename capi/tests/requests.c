/* The life of a request, as both MPIs rely on it. */
#include "harness.h"

#include <pthread.h>
#include <sched.h>

CASE(the_callers_bytes_are_set_up_once_and_survive_reuse)
{
    char byte;
    open_pair();
    for (int round = 0; round < 3; round++) {
        struct own *own = ucp_tag_recv_nbx(b.worker, &byte, 1, 1, ALL_BITS, &plain);
        CHECK(own->initialised == 1 && own->mark == round);
        own->mark++;
        ucp_request_cancel(b.worker, own);
        EQUAL(finish(own), UCS_ERR_CANCELED);
    }
    EQUAL(requests_made, 1);
}

CASE(a_callers_own_request_tells_the_outcome_whatever_the_call_returned)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_tag_recv_info_t info;
    char got[8];

    open_pair();
    OK(ucp_context_query(b.context, &attr));
    EQUAL(attr.request_size % 16, 0);
    /* Waiting, matched at once, and truncated at once. */
    for (int round = 0; round < 3; round++) {
        char *storage = memset(malloc(attr.request_size + 1), 0xa5, attr.request_size + 1);
        ucp_request_param_t param = {UCP_OP_ATTR_FIELD_REQUEST, .request = storage + attr.request_size};
        if (round > 0)
            OK(finish(arrive("hello", 6, 7)));
        ucp_tag_recv_nbx(b.worker, got, round == 2 ? 2 : 8, 0, 0, &param);
        if (round == 0)
            OK(finish(ucp_tag_send_nbx(a.ep, "hello", 6, 7, &plain)));
        UNTIL(ucp_request_test(param.request, &info) != UCS_INPROGRESS);
        EQUAL(ucp_request_check_status(param.request), round == 2 ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK);
        CHECK(info.sender_tag == 7 && info.length == 6 && *(char *)param.request == (char)0xa5);
        free(storage);
    }
    EQUAL(requests_cleaned, 0);
}

CASE(allocated_requests_serve_the_older_calls)
{
    ucp_tag_recv_info_t info;
    char got[4];

    open_pair();
    void *send = ucp_request_alloc(a.worker), *receive = ucp_request_alloc(b.worker);
    OK(ucp_tag_recv_nbr(b.worker, got, 1, ucp_dt_make_contig(4), 3, ALL_BITS, receive));
    if (ucp_tag_send_nbr(a.ep, "abc", 2, ucp_dt_make_contig(2), 3, send) == UCS_INPROGRESS)
        UNTIL(ucp_request_is_completed(send));
    UNTIL(ucp_tag_recv_request_test(receive, &info) == UCS_OK);
    CHECK(info.length == 4 && !strcmp(got, "abc"));
    ucp_request_free(send);
    ucp_request_free(receive);
    CHECK(ucp_request_alloc(b.worker) == receive);
}

static int older_calls;

static void free_at_once(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    CHECK(status == UCS_OK && info->length == 2);
    older_calls++;
    ucp_request_release(request);
}

CASE(a_receive_that_matches_at_once_calls_back_only_if_it_returns_a_request)
{
    struct seen seen = {0};
    ucp_request_param_t param = on_tag(&seen);
    ucp_tag_recv_info_t info = {0};
    char got[2];

    open_pair();
    OK(finish(arrive("x", 2, 1)));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.tag_info = &info;
    CHECK(ucp_tag_recv_nbx(b.worker, got, 2, 1, ALL_BITS, &param) == NULL);
    CHECK(seen.calls == 0 && info.sender_tag == 1 && info.length == 2);

    OK(finish(arrive("x", 2, 2)));
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    void *request = ucp_tag_recv_nbx(b.worker, got, 2, 2, ALL_BITS, &param);
    CHECK(UCS_PTR_IS_PTR(request) && seen.calls == 1 && seen.info.sender_tag == 2);
    OK(finish(request));

    OK(finish(arrive("x", 2, 3)));
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nb(b.worker, got, 2, ucp_dt_make_contig(1), 3, ALL_BITS, free_at_once)));
    EQUAL(older_calls, 1);
}

CASE(mpichs_receive_from_any_source_is_called_back_later)
{
    struct seen seen = {0};
    ucp_request_param_t param = on_tag(&seen);
    char got[2];

    open_pair();
    OK(finish(arrive("x", 2, 1)));
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    void *request = ucp_tag_recv_nbx(b.worker, got, 2, 1, 0xffff0000ffffffff, &param);
    EQUAL(seen.calls, 0);
    ucp_request_cancel(b.worker, request);
    CHECK(finish(request) == UCS_OK && seen.calls == 1 && seen.info.length == 2);
}

CASE(a_send_never_calls_back_within_its_call)
{
    struct seen seen = {0};
    ucp_request_param_t param = on_send(&seen);

    open_pair();
    OK(ucp_ep_flush(a.ep));
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    void *request = ucp_tag_send_nbx(a.ep, "x", 1, 1, &param);
    CHECK(UCS_PTR_IS_PTR(request) && seen.calls == 0);
    EQUAL(ucp_worker_arm(a.worker), UCS_ERR_BUSY);
    OK(finish(request));
    EQUAL(seen.calls, 1);
}

CASE(free_suppresses_the_callback_and_release_keeps_it)
{
    struct seen freed = {0}, released = {0};
    ucp_request_param_t first = on_tag(&freed), second = on_tag(&released);
    char got[2] = {0};

    open_pair();
    ucp_request_free(ucp_tag_recv_nbx(b.worker, &got[0], 1, 1, ALL_BITS, &first));
    ucp_request_release(ucp_tag_recv_nbx(b.worker, &got[1], 1, 1, ALL_BITS, &second));
    OK(finish(ucp_tag_send_nbx(a.ep, "p", 1, 1, &plain)));
    OK(finish(ucp_tag_send_nbx(a.ep, "q", 1, 1, &plain)));
    UNTIL(released.calls);
    CHECK(freed.calls == 0 && !memcmp(got, "pq", 2));

    /* Both are back in the pool. */
    int made = requests_made;
    ucp_tag_recv_nbx(b.worker, got, 1, 1, ALL_BITS, &plain);
    ucp_tag_recv_nbx(b.worker, got, 1, 1, ALL_BITS, &plain);
    EQUAL(requests_made, made);
}

CASE(a_request_that_is_released_twice_is_not_handed_out_twice)
{
    static char got;
    open_side(&a, NULL);
    void *request = ucp_tag_recv_nbx(a.worker, &got, 1, 1, ALL_BITS, &plain);
    ucp_request_cancel(a.worker, request);
    ucp_request_release(request);
    ucp_request_release(request);
    /* Nor after it has served an operation that ended within its call. */
    ucp_request_param_t at_once = {UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    EQUAL(UCS_PTR_STATUS(ucp_tag_recv_nbx(a.worker, &got, 1, 1, ALL_BITS, &at_once)), UCS_ERR_NO_RESOURCE);
    ucp_request_release(request);
    request = ucp_tag_recv_nbx(a.worker, &got, 1, 1, ALL_BITS, &plain);
    CHECK(ucp_tag_recv_nbx(a.worker, &got, 1, 1, ALL_BITS, &plain) != request);
}

CASE(cancel_ends_only_an_unmatched_receive)
{
    struct seen seen = {0};
    ucp_request_param_t param = on_tag(&seen);
    char text[128], got;
    ucp_request_attr_t attr = {
        UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        .debug_string = text, .debug_string_size = sizeof text};

    open_pair();
    void *receive = ucp_tag_recv_nbx(b.worker, &got, 1, 0x5a, ALL_BITS, &param);
    OK(ucp_request_query(receive, &attr));
    CHECK(attr.status == UCS_INPROGRESS && strstr(text, "0x5a") && strstr(text, "length 1 in host memory"));
    ucp_request_cancel(b.worker, receive);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_cancel(b.worker, receive);
    CHECK(seen.calls == 1 && finish(receive) == UCS_ERR_CANCELED);

    void *send = ucp_tag_send_sync_nbx(a.ep, "y", 1, 0x5a, &plain);
    ucp_request_cancel(a.worker, send);
    OK(finish(ucp_tag_recv_nbx(b.worker, &got, 1, 0x5a, ALL_BITS, &plain)));
    CHECK(finish(send) == UCS_OK && got == 'y');
}

CASE(a_forced_immediate_operation_does_it_or_nothing)
{
    ucp_request_param_t now = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    ucp_tag_recv_info_t info;
    char got = 0;

    open_pair();
    EQUAL(UCS_PTR_STATUS(ucp_tag_recv_nbx(b.worker, &got, 1, 0, 0, &now)), UCS_ERR_NO_RESOURCE);
    EQUAL(UCS_PTR_STATUS(ucp_tag_send_nbx(a.ep, pattern(LARGE, 0), LARGE, 1, &now)), UCS_ERR_NO_RESOURCE);
    UNTIL(ucp_tag_send_nbx(a.ep, "z", 1, 2, &now) == NULL);
    UNTIL(ucp_tag_recv_nbx(b.worker, &got, 1, 0, 0, &now) == NULL);
    CHECK(got == 'z' && !ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
}

enum { THREADS = 4, ROUNDS = 300 };

struct echo {
    long tag, value;
    int rounds;
};

static void post_echo(struct echo *echo);

/* Frees its request, sends and posts a receive, all from within a callback. */
static void echo_back(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg)
{
    struct echo *echo = arg;
    CHECK(status == UCS_OK && info->length == sizeof echo->value);
    ucp_request_free(request);
    void *send = ucp_tag_send_nbx(b.ep, &echo->value, sizeof echo->value, echo->tag, &plain);
    if (UCS_PTR_IS_PTR(send))
        ucp_request_free(send);
    if (++echo->rounds < ROUNDS)
        post_echo(echo);
}

static void post_echo(struct echo *echo)
{
    ucp_request_param_t param = {
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv = echo_back, .user_data = echo};
    ucp_tag_recv_nbx(b.worker, &echo->value, sizeof echo->value, echo->tag, ALL_BITS, &param);
}

static void *ping(void *arg)
{
    struct echo *echo = arg;
    post_echo(echo);
    for (long round = 0, back; round < ROUNDS; round++) {
        OK(finish(ucp_tag_send_nbx(a.ep, &round, sizeof round, echo->tag, &plain)));
        OK(finish(ucp_tag_recv_nbx(a.worker, &back, sizeof back, echo->tag, ALL_BITS, &plain)));
        EQUAL(back, round);
    }
    return NULL;
}

CASE(threads_share_workers_and_callbacks_call_in_again)
{
    ucp_worker_params_t multi = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_MULTI};
    struct echo echoes[THREADS];
    pthread_t threads[THREADS];

    open_side(&a, &multi);
    open_side(&b, &multi);
    connect_to(&a, &b);
    connect_to(&b, &a);
    for (int i = 0; i < THREADS; i++) {
        echoes[i] = (struct echo){.tag = i};
        CHECK(!pthread_create(&threads[i], NULL, ping, &echoes[i]));
    }
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_join(threads[i], NULL) && echoes[i].rounds == ROUNDS);
}
