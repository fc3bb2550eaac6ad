/* How closes end, and the order in which receives from a stream do. */
#include "harness.h"

#include <arpa/inet.h>

static const ucp_request_param_t force = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
static struct sockaddr_in client_address;

/* Lets a send go on, with no progress call. */
static void send_unwatched(ucs_status_ptr_t request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request)
        ucp_request_free(request);
}

static void accept_client(ucp_conn_request_h request, void *errors)
{
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_CONN_REQUEST | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .conn_request = request, .err_handler = {on_error, errors}};
    OK(ucp_conn_request_query(request, &attr));
    memcpy(&client_address, &attr.client_address, sizeof client_address);
    OK(ucp_ep_create(b.worker, &params, &b.ep));
}

/* Connects `a` to a listener of `b`, from `local` unless that is NULL. */
static ucs_status_t meet(struct seen *errors, struct sockaddr_in *local)
{
    struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t listening = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                       {(struct sockaddr *)&any_port, sizeof any_port}, .conn_handler = {accept_client, errors}};
    ucp_listener_attr_t server = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_ep_params_t params = {
        UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR | (local ? UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR : 0),
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {(struct sockaddr *)&server.sockaddr, sizeof any_port},
        .local_sockaddr = {(struct sockaddr *)local, sizeof *local}};
    ucp_listener_h listener;

    OK(ucp_listener_create(b.worker, &listening, &listener));
    OK(ucp_listener_query(listener, &server));
    b.ep = NULL;
    ucs_status_t status = ucp_ep_create(a.worker, &params, &a.ep);
    UNTIL(status || b.ep);
    ucp_listener_destroy(listener);
    return status;
}

CASE(a_client_calls_from_its_local_address)
{
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK + 2)}};
    struct seen errors = {0};
    int holder = socket(AF_INET, SOCK_STREAM, 0);

    open_side(&a, NULL);
    open_side(&b, NULL);
    OK(meet(&errors, &local));
    EQUAL(client_address.sin_addr.s_addr, local.sin_addr.s_addr);

    CHECK(!bind(holder, (struct sockaddr *)&local, sizeof local));
    CHECK(!getsockname(holder, (struct sockaddr *)&local, &(socklen_t){sizeof local}));
    EQUAL(meet(&errors, &local), UCS_ERR_BUSY);
    close(holder);
    OK(meet(&errors, &local));
    EQUAL(client_address.sin_port, local.sin_port);
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
}

CASE(the_peer_hears_of_a_flushing_close_in_its_next_progress)
{
    open_side(&a, NULL);
    open_side(&b, NULL);
    for (int messages = 0; messages < 4; messages++) {
        struct seen errors = {0};
        char got[4];
        void *receives[4];
        OK(meet(&errors, NULL));
        OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
        for (int i = 0; i < messages; i++) {
            receives[i] = ucp_tag_recv_nbx(b.worker, &got[i], 1, 1, ALL_BITS, &plain);
            send_unwatched(ucp_tag_send_nbx(a.ep, "m", 1, 1, &plain));
        }
        ucp_ep_destroy(a.ep);
        ucp_worker_progress(b.worker);
        CHECK(errors.calls == 1 && errors.status == UCS_ERR_CONNECTION_RESET);
        for (int i = 0; i < messages; i++)
            OK(finish(receives[i]));
        ucp_ep_destroy(b.ep);
    }
}

CASE(a_forced_close_ends_at_once_and_so_do_its_stream_receives)
{
    struct seen reads[2] = {0};
    char got[2] = {0};
    size_t length;

    open_pair();
    void *send = arrive(pattern(LARGE, 1), LARGE, 1), *receives[2];
    for (int i = 0; i < 2; i++) {
        ucp_request_param_t param = on_length(&reads[i]);
        receives[i] = ucp_stream_recv_nbx(a.ep, &got[i], 1, &length, &param);
    }
    /* The first gets its byte while `a` makes no call. */
    send_unwatched(ucp_stream_send_nbx(b.ep, "x", 1, &plain));
    while (__atomic_load_n(&got[0], __ATOMIC_RELAXED) != 'x')
        usleep(1000);

    CHECK(!ucp_ep_close_nbx(a.ep, &force));
    CHECK(reads[0].calls == 1 && reads[0].status == UCS_OK && reads[0].info.length == 1);
    CHECK(reads[1].calls == 1 && reads[1].status == UCS_ERR_CANCELED);
    ucp_request_free(receives[0]);
    ucp_request_free(receives[1]);
    EQUAL(finish(send), UCS_ERR_CANCELED);
    EQUAL(reads[0].calls + reads[1].calls, 2);
}

CASE(stream_receives_end_in_order)
{
    struct seen first = {0};
    ucp_request_param_t param = on_length(&first);
    ucp_stream_poll_ep_t listed;
    char got[2] = {0};
    size_t length;

    open_pair();
    void *receive = ucp_stream_recv_nbx(b.ep, &got[0], 1, &length, &param);
    send_unwatched(ucp_stream_send_nbx(a.ep, "xyz", 3, &plain));
    while (__atomic_load_n(&got[0], __ATOMIC_RELAXED) != 'x')
        usleep(1000);

    /* Until the program has heard of the first byte, it is told of no other. */
    EQUAL(ucp_stream_worker_poll(b.worker, &listed, 1, 0), 0);
    CHECK(!ucp_stream_recv_data_nb(b.ep, &length));
    OK(finish(ucp_stream_recv_nbx(b.ep, &got[1], 1, &length, &plain)));
    CHECK(first.calls == 1 && got[1] == 'y');
    CHECK(ucp_stream_worker_poll(b.worker, &listed, 1, 0) == 1 && listed.ep == b.ep);
    OK(finish(receive));
}

CASE(a_backlog_of_stream_bytes_is_taken_in_pieces)
{
    char *bytes = pattern(LARGE, 1), *piece;
    size_t length;

    open_pair();
    OK(finish(ucp_stream_send_nbx(a.ep, bytes, LARGE, &plain)));
    for (size_t taken = 0; taken < LARGE; taken += length) {
        UNTIL((piece = ucp_stream_recv_data_nb(b.ep, &length)));
        CHECK(!UCS_PTR_IS_ERR(piece) && length <= 256 << 10 && !memcmp(piece, bytes + taken, length));
        ucp_stream_data_release(b.ep, piece);
    }
}

CASE(no_loopback_pairs_two_endpoints_of_one_worker)
{
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    struct seen errors = {0};
    ucp_address_t *address;
    ucp_ep_h eps[4];
    size_t length;
    char got;

    open_side(&a, NULL);
    OK(ucp_worker_get_address(a.worker, &address, &length));
    params.address = address;
    params.err_handler = (ucp_err_handler_t){on_error, &errors};
    for (int i = 0; i < 4; i++) {
        OK(ucp_ep_create(a.worker, &params, &eps[i]));
        OK(finish(ucp_stream_send_nbx(eps[i], &"0123"[i], 1, &plain)));
    }
    ucp_worker_release_address(a.worker, address);
    for (int i = 0; i < 4; i++) {
        OK(finish(ucp_stream_recv_nbx(eps[i], &got, 1, &length, &plain)));
        EQUAL(got, '0' + (i ^ 1));
    }

    /* Like any endpoint made from an address, it leads to the worker also once its partner has closed. */
    ucp_ep_destroy(eps[0]);
    OK(finish(ucp_tag_send_nbx(eps[1], "t", 1, 1, &plain)));
    OK(finish(ucp_tag_recv_nbx(a.worker, &got, 1, 1, ALL_BITS, &plain)));
    CHECK(got == 't' && !errors.calls);
}

static ucs_status_t note_reply_ep(void *place, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *param)
{
    (void)header, (void)header_length, (void)data, (void)length;
    *(ucp_ep_h *)place = param->reply_ep;
    return UCS_OK;
}

CASE(endpoints_that_are_made_again_at_once_are_paired)
{
    ucp_request_param_t reply = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY};
    ucp_ep_h reply_ep;
    ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                      .cb = note_reply_ep, .arg = &reply_ep};
    open_pair();
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    /* The new endpoints meet the connection at each stage of its disconnect. */
    for (int round = 0; round < 32; round++) {
        reply_ep = NULL;
        send_unwatched(ucp_am_send_nbx(a.ep, 0, NULL, 0, NULL, 0, &reply));
        UNTIL(reply_ep);
        CHECK(reply_ep == b.ep);
        OK(finish(ucp_ep_close_nbx((round & 1 ? a : b).ep, &plain)));
        OK(finish(ucp_ep_close_nbx((round & 1 ? b : a).ep, round & 2 ? &force : &plain)));
        for (int turn = 0; turn < round / 8; turn++)
            ucp_worker_progress(((round / 4 + turn) & 1 ? a : b).worker);
        connect_to(&a, &b);
        connect_to(&b, &a);
    }
}

/* UCXX's blocking progress sleeps once for each of its requests, even those that have ended. */
CASE(a_sleeper_with_an_endpoint_that_handles_errors_wakes_at_each_keepalive)
{
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER};
    ucp_address_t *address;
    size_t length;

    setenv("UCX_KEEPALIVE_INTERVAL", "10ms", 1);
    open_side(&a, NULL);
    OK(ucp_worker_get_address(a.worker, &address, &length));
    params.address = address;
    OK(ucp_ep_create(a.worker, &params, &a.ep));
    ucp_worker_release_address(a.worker, address);
    OK(finish(ucp_ep_flush_nbx(a.ep, &plain)));
    for (int i = 0; i < 20; i++) {
        while (ucp_worker_progress(a.worker))
            continue;
        OK(ucp_worker_wait(a.worker));
    }
}
