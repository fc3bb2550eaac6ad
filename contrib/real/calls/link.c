/* Pairs of endpoints: each way to make them, and each way to close them. */
#include "calls.h"

#include <arpa/inet.h>
#include <unistd.h>

struct end *ends[16];
size_t end_count;

struct end *some_end(void)
{
    return ends[below(end_count)];
}

static void failed(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    struct end *end = arg;
    end->errors++;
    end->error = status;
}

static struct end *new_end(struct side *side, bool handles_errors)
{
    static int made;
    struct end *end = ends[end_count++] = calloc(1, sizeof *end);
    *end = (struct end){.side = side, .peer = end, .handles_errors = handles_errors};
    snprintf(end->name, sizeof end->name, "%c%d", side->name, made++ % 100);
    return end;
}

static void create(struct end *end, ucp_ep_params_t params)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_USER_DATA | UCP_EP_PARAM_FIELD_FLAGS;
    params.user_data = end;
    if (end->handles_errors) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = (ucp_err_handler_t){failed, end};
    }
    MUST(ucp_ep_create(end->side->worker, &params, &end->ep));
}

static void connect_by_address(struct end *end, unsigned flags)
{
    ucp_address_t *address;
    size_t length;
    MUST(ucp_worker_get_address(end->peer->side->worker, &address, &length));
    create(end, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address, .flags = flags});
    ucp_worker_release_address(end->peer->side->worker, address);
}

static void asked(ucp_conn_request_h request, void *place)
{
    *(ucp_conn_request_h *)place = request;
}

static struct sockaddr_in loopback(void)
{
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static struct sockaddr_in free_port(void)
{
    struct sockaddr_in address = loopback();
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(probe, (struct sockaddr *)&address, sizeof address) || getsockname(probe, (struct sockaddr *)&address, &(socklen_t){sizeof address}))
        must("finding a free port", UCS_ERR_IO_ERROR);
    close(probe);
    return address;
}

static void dial(struct end *client, ucp_listener_h listener, ucp_conn_request_h *request)
{
    ucp_listener_attr_t server = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_conn_request_attr_t caller = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    struct sockaddr_in local = free_port();
    MUST(ucp_listener_query(listener, &server));
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | PICK(uint64_t, 0, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR),
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | PICK(unsigned, 0, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID),
        .sockaddr = {(struct sockaddr *)&server.sockaddr, sizeof local},
        .local_sockaddr = {(struct sockaddr *)&local, sizeof local},
    };
    *request = NULL;
    create(client, params);
    UNTIL(*request);
    caller.field_mask |= params.flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID ? UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID : 0;
    MUST(ucp_conn_request_query(*request, &caller));
    struct sockaddr_in *from = (struct sockaddr_in *)&caller.client_address;
    say("%s calls from %s%s with id %lu", client->name, inet_ntoa(from->sin_addr),
        params.field_mask & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR && from->sin_port == local.sin_port ? " and its own port," : "",
        caller.client_id);
}

static ucs_status_ptr_t call_close(struct op *op, ucp_request_param_t *param)
{
    ucs_status_ptr_t result = !(op->style & OLDER) ? ucp_ep_close_nbx(op->end->ep, param)
                              : ucp_ep_close_nb(op->end->ep, op->flags ? UCP_EP_CLOSE_MODE_FORCE : UCP_EP_CLOSE_MODE_FLUSH);
    /* UCX fails a flushing close whose peer has left, though nothing is lost. */
    if (!strict && op->end->errors && UCS_PTR_STATUS(result) == UCS_ERR_CONNECTION_RESET)
        return NULL;
    if (op->flags)
        snprintf(op->remark, sizeof op->remark, UCS_PTR_IS_PTR(result) ? ", with a request" : ", at once");
    return result;
}

static struct op *start_close(struct end *end, bool forced)
{
    for (size_t i = 0; i < COUNT(end->keys); i++)
        if (end->keys[i])
            ucp_rkey_destroy(end->keys[i]);
    struct op *op = new_op(end, PLAIN, call_close, one_in(2) ? OLDER : CALLBACK, 0);
    op->flags = forced ? UCP_EP_CLOSE_FLAG_FORCE : 0;
    name(op, "closes");
    post(op);
    return op;
}

static void introduce(struct end *client, struct end *server)
{
    struct sockaddr_in address = loopback();
    ucp_conn_request_h request;
    ucp_listener_h listener;
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&address, sizeof address},
        .conn_handler = {asked, &request},
    };
    MUST(ucp_listener_create(server->side->worker, &params, &listener));
    if (one_in(4)) {
        dial(client, listener, &request);
        MUST(ucp_listener_reject(listener, request));
        UNTIL(client->errors);
        say("%s is rejected: status %d", client->name, client->error);
        start_close(client, true);
        settle();
        client->errors = 0;
    }
    dial(client, listener, &request);
    create(server, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request});
    ucp_listener_destroy(listener);
    client->introduced = server->introduced = true;
}

void open_link(void)
{
    enum { ADDRESS, LISTENER, LOOPBACK } way = PICK(int, ADDRESS, ADDRESS, ADDRESS, ADDRESS, LISTENER, LISTENER, LOOPBACK);
    size_t first = below(side_count), second = one_in(7) ? first : (first + 1 + below(side_count - 1)) % side_count;
    struct end *one = new_end(&sides[first], way == LISTENER || (way == ADDRESS && one_in(3)));
    if (way == LOOPBACK) {
        say("%s leads to itself", one->name);
        /* UCX counts such an endpoint too when it pairs those with NO_LOOPBACK, so a second keeps the count even. */
        connect_by_address(one, 0);
        return connect_by_address(one, 0);
    }
    struct end *other = new_end(&sides[second], one->handles_errors);
    one->peer = other, other->peer = one;
    say("%s and %s meet by %s", one->name, other->name, way == LISTENER ? "a listener" : "address");
    if (way == LISTENER)
        return introduce(one, other);
    connect_by_address(one, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
    for (size_t turns = below(2) * below(20); turns; turns--)
        progress(&sides[turns % side_count]);
    connect_by_address(other, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
}

static void forget(struct end *end)
{
    for (size_t i = 0; i < end_count; i++)
        if (ends[i] == end)
            ends[i] = ends[--end_count];
}

void close_link(bool last)
{
    struct end *end = some_end(), *peer = end->peer;
    bool forced = end->handles_errors && one_in(2);
    if (end->errors + peer->errors)
        say("! %s and %s have failed while open: status %d and %d", end->name, peer->name, end->error, peer->error);
    /* UCX's close does not wait for wireup, which would be cut short at the peer. */
    tag_exchange(end), settle();
    tag_exchange(peer), settle();
    if (forced && last && one_in(2))
        tag_abandon(end);
    for (size_t count = forced ? 0 : below(4); count; count--)
        tag_exchange(end);
    struct op *read = one_in(3) ? stream_starve(end) : NULL;
    /* In UCX, the peer's answer to the close may end it first. */
    if (read && end->introduced && !forced)
        read->silent = true;
    if (end->introduced && one_in(3))
        stream_starve(peer);
    struct op *close = start_close(end, forced);
    reap();
    if (read && forced)
        expect(read->done, read, "a forced close ends it at once");
    if (end->introduced && !forced) {
        while (!close->done && strict && peer->side != end->side)
            progress(end->side);
        UNTIL(close->done);
        progress(peer->side);
        expect(peer->errors, close, "the peer hears of it in its next progress call");
    }
    if (end->introduced) {
        UNTIL(peer->errors);
        say("%s hears of the close: status %d", peer->name, peer->error);
    }
    if (read) {
        UNTIL(read->done);
        expect(read->status < UCS_OK, read, "a close fails it");
    }
    settle();
    if (peer != end)
        start_close(peer, peer->handles_errors && (!end->introduced || one_in(2)));
    settle();
    if (end->errors || peer->errors > 1)
        say("! the error handlers of %s and %s ran %d and %d times", end->name, peer->name, end->errors, peer->errors);
    forget(end), forget(peer);
}
