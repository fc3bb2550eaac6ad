/* Listeners, streams, closing, error handlers and wakeup. */
#include "harness.h"

#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/wait.h>

static ucp_conn_request_h waiting;
static ucp_listener_attr_t server = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};

static void accepted(ucp_ep_h ep, void *place) { *(ucp_ep_h *)place = ep; }
static void asked(ucp_conn_request_h request, void *place) { *(ucp_conn_request_h *)place = request; }

static ucs_status_t listen_at(in_port_t port, uint64_t handler, ucp_listener_h *listener)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = port, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler,
                                    {(struct sockaddr *)&address, sizeof address}, {accepted, &b.ep}, {asked, &waiting}};
    ucs_status_t status = ucp_listener_create(b.worker, &params, listener);
    return status ? status : ucp_listener_query(*listener, &server);
}

static void dial(struct seen *errors)
{
    ucp_ep_params_t params = {
        UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_ERR_HANDLER |
            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        .sockaddr = {(struct sockaddr *)&server.sockaddr, sizeof(struct sockaddr_in)},
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_error, errors}};
    OK(ucp_ep_create(a.worker, &params, &a.ep));
}

static in_port_t port_of(struct sockaddr_storage address)
{
    struct sockaddr_in ip;
    return ((struct sockaddr_in *)memcpy(&ip, &address, sizeof ip))->sin_port;
}

CASE(a_listener_accepts_and_the_streams_meet)
{
    ucp_request_param_t all = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    ucp_listener_h listener, second;
    struct seen errors = {0};
    char got[6];
    size_t length;

    open_side(&a, NULL);
    open_side(&b, NULL);
    EQUAL(listen_at(0, 0, &listener), UCS_ERR_INVALID_PARAM);
    OK(listen_at(0, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, &listener));
    EQUAL(listen_at(port_of(server.sockaddr), UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER, &second), UCS_ERR_BUSY);
    dial(&errors);
    void *send = ucp_stream_send_nbx(a.ep, "early", 6, &plain);
    UNTIL(b.ep);
    ucp_listener_destroy(listener);
    OK(finish(ucp_stream_recv_nbx(b.ep, got, 6, &length, &all)));
    CHECK(finish(send) == UCS_OK && !strcmp(got, "early"));
    CHECK(ucp_ep_query(a.ep, &attr) == UCS_OK && port_of(attr.remote_sockaddr) == port_of(server.sockaddr));

    OK(finish(ucp_ep_close_nb(b.ep, UCP_EP_CLOSE_MODE_FLUSH)));
    UNTIL(errors.calls);
    EQUAL(errors.status, UCS_ERR_CONNECTION_RESET);
    OK(finish(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE)));
}

CASE(a_server_sees_who_calls_and_decides)
{
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    struct seen errors = {0};
    ucp_listener_h listener;
    char got;

    open_side(&a, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 77});
    open_side(&b, NULL);
    OK(listen_at(0, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, &listener));
    dial(&errors);
    void *send = ucp_tag_send_nbx(a.ep, "r", 1, 1, &plain);
    UNTIL(waiting);
    OK(ucp_conn_request_query(waiting, &attr));
    CHECK(attr.client_id == 77 && attr.client_address.ss_family == AF_INET);
    OK(ucp_listener_reject(listener, waiting));
    UNTIL(errors.calls);
    CHECK(errors.status == UCS_ERR_REJECTED && finish(send) == UCS_ERR_REJECTED);
    ucp_ep_destroy(a.ep);

    waiting = NULL;
    dial(&errors);
    UNTIL(waiting);
    OK(ucp_ep_create(b.worker, &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = waiting}, &b.ep));
    OK(finish(ucp_tag_send_nbx(b.ep, "a", 1, 1, &plain)));
    OK(finish(ucp_tag_recv_nbx(a.worker, &got, 1, 1, ALL_BITS, &plain)));
    CHECK(got == 'a' && errors.calls == 1);

    ucp_listener_destroy(listener);
    dial(&errors);
    UNTIL(errors.calls == 2);
    EQUAL(errors.status, UCS_ERR_UNREACHABLE);
}

CASE(streams_give_whole_elements_and_can_be_polled)
{
    struct seen seen = {0};
    ucp_request_param_t words = on_length(&seen);
    ucp_stream_poll_ep_t ready[2];
    char *data = pattern(LARGE, 1), *got = pattern(LARGE, 2);
    size_t length;

    open_pair();
    CHECK(ucp_ep_modify_nb(b.ep, &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &seen}) == NULL);
    CHECK(ucp_stream_recv_data_nb(b.ep, &length) == NULL && ucp_stream_worker_poll(b.worker, ready, 2, 0) == 0);
    words.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    words.datatype = ucp_dt_make_contig(4);
    void *receive = ucp_stream_recv_nbx(b.ep, got, 100, &length, &words);
    OK(finish(ucp_stream_send_nb(a.ep, data, 10, ucp_dt_make_contig(1), NULL, 0)));
    UNTIL(ucp_stream_recv_request_test(receive, &length) == UCS_OK);
    CHECK(finish(receive) == UCS_OK && length == 8 && seen.info.length == 8 && !memcmp(got, data, 8));

    UNTIL(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 1);
    CHECK(ready[0].ep == b.ep && ready[0].user_data == &seen);
    void *rest = ucp_stream_recv_data_nb(b.ep, &length);
    CHECK(length == 2 && !memcmp(rest, data + 8, 2));
    ucp_stream_data_release(b.ep, rest);

    void *send = ucp_stream_send_nbx(a.ep, data, LARGE, &plain);
    OK(finish(ucp_stream_recv_nb(b.ep, got, LARGE, ucp_dt_make_contig(1), NULL, &length, UCP_STREAM_RECV_FLAG_WAITALL)));
    CHECK(finish(send) == UCS_OK && !memcmp(got, data, LARGE));
}

CASE(a_completed_send_needs_no_more_calls_and_closing_outlasts_the_peer)
{
    char got = 0;
    open_pair();
    ucp_ep_h first = b.ep;
    connect_to(&b, &a);
    OK(finish(ucp_tag_send_nbx(a.ep, "m", 1, 1, &plain)));
    close_side(&a);
    OK(finish(ucp_tag_recv_nbx(b.worker, &got, 1, 1, ALL_BITS, &plain)));
    EQUAL(got, 'm');
    OK(finish(ucp_disconnect_nb(first)));
    ucp_ep_destroy(b.ep);
}

CASE(a_forced_close_cancels_what_is_unfinished)
{
    ucp_request_param_t force = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    open_pair();
    void *send = arrive(pattern(LARGE, 1), LARGE, 1);
    OK(finish(ucp_ep_close_nbx(a.ep, &force)));
    EQUAL(finish(send), UCS_ERR_CANCELED);
}

static void close_on_error(void *seen, ucp_ep_h ep, ucs_status_t status)
{
    on_error(seen, ep, status);
    CHECK(finish(ucp_tag_send_nbx(ep, "x", 1, 1, &plain)) == status);
    ucp_ep_destroy(ep);
}

CASE(a_killed_peer_fails_its_endpoint_once)
{
    static char address[4096];
    struct seen errors = {0};
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = (ucp_address_t *)address, .err_handler = {close_on_error, &errors}};
    int pipe_ends[2];

    CHECK(!pipe(pipe_ends));
    pid_t peer = fork();
    if (peer == 0) {
        ucp_address_t *own;
        size_t length;
        alarm(60);
        open_side(&b, NULL);
        OK(ucp_worker_get_address(b.worker, &own, &length));
        CHECK(write(pipe_ends[1], own, length) > 0);
        pause();
    }
    CHECK(read(pipe_ends[0], address, sizeof address) > 0);
    open_side(&a, NULL);
    OK(ucp_ep_create(a.worker, &params, &a.ep));
    OK(ucp_ep_flush(a.ep));
    void *send = ucp_tag_send_nbx(a.ep, pattern(LARGE, 1), LARGE, 1, &plain);
    void *receive = ucp_tag_recv_nbx(a.worker, address, 1, 0, 0, &plain);
    CHECK(!kill(peer, SIGKILL) && waitpid(peer, NULL, 0) == peer);
    EQUAL(finish(send), UCS_ERR_CONNECTION_RESET);
    UNTIL(errors.calls);
    step();
    CHECK(errors.calls == 1 && errors.status == UCS_ERR_CONNECTION_RESET);
    EQUAL(ucp_request_check_status(receive), UCS_INPROGRESS);
}

static int readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds);
}

/* Arms `b` once everything that connecting stirred up has settled. */
static void settle(int fd)
{
    OK(ucp_ep_flush(a.ep));
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK && !readable(fd, 100));
}

CASE(a_message_wakes_an_armed_worker)
{
    ucp_tag_recv_info_t info;
    int fd;

    open_pair();
    OK(ucp_worker_get_efd(b.worker, &fd));
    settle(fd);
    void *send = ucp_tag_send_nbx(a.ep, "w", 1, 1, &plain);
    EQUAL(readable(fd, 30000), 1);
    UNTIL(ucp_tag_probe_nb(b.worker, 1, ALL_BITS, 0, &info));
    OK(finish(send));
}

CASE(a_worker_joins_the_programs_epoll_set)
{
    struct epoll_event event;
    int set = epoll_create1(0);

    open_side(&a, NULL);
    open_side(&b, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                                         .event_fd = set, .user_data = &b});
    connect_to(&a, &b);
    settle(set);
    OK(ucp_worker_signal(b.worker));
    CHECK(epoll_wait(set, &event, 1, 30000) == 1 && event.data.ptr == &b);
    EQUAL(ucp_worker_arm(b.worker), UCS_ERR_BUSY);
}

static int signalled;

static void *signal_later(void *worker)
{
    usleep(200000);
    __atomic_store_n(&signalled, 1, __ATOMIC_SEQ_CST);
    OK(ucp_worker_signal(worker));
    return NULL;
}

CASE(a_waiting_worker_sleeps_until_a_signal)
{
    pthread_t thread;
    int wakeups = 0;

    open_side(&a, NULL);
    CHECK(!pthread_create(&thread, NULL, signal_later, a.worker));
    for (; !__atomic_load_n(&signalled, __ATOMIC_SEQ_CST); wakeups++) {
        OK(ucp_worker_wait(a.worker));
        ucp_worker_progress(a.worker);
    }
    CHECK(!pthread_join(thread, NULL) && wakeups < 10);
}
