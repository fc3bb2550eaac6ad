/* Active messages. Each has an id and a handler of its own, whose conduct is drawn before it is sent. */
#include "calls.h"

enum conduct {
    /* Takes the payload within the handler, or keeps it and does so a few progress calls later. */
    FETCH, FETCH_LATER,
    /* Leaves the payload, likewise. */
    DROP, RELEASE_LATER,
    /* Returns an error for a rendezvous. */
    REFUSE,
    NO_HANDLER,
};

struct message {
    unsigned id, delay;
    enum conduct conduct;
    bool older_handler, persistent, reenters, handled;
    const unsigned char *header;
    size_t header_length;
    ucp_ep_h ep;
    /* The receiver's half, the message before it, and the one that its handler sends back. */
    struct op *receive, *previous, *answer;
};

struct arrival {
    struct op *send;
    void *kept;
};

static struct message *message_of(const struct op *send)
{
    return send->more;
}

static ucs_status_ptr_t call_send(struct op *op, ucp_request_param_t *param)
{
    struct message *it = op->more;
    struct buffer *buffer = &op->buffer;
    if (op->style & OLDER)
        return ucp_am_send_nb(it->ep, it->id, buffer->start, buffer->count, buffer->datatype, older_sent, op->flags);
    if (!(op->flags & UCP_AM_SEND_FLAG_COPY_HEADER))
        return ucp_am_send_nbx(it->ep, it->id, it->header, it->header_length, buffer->start, buffer->count, param);
    unsigned char header[it->header_length + 1];
    memcpy(header, it->header, it->header_length);
    ucs_status_ptr_t result = ucp_am_send_nbx(it->ep, it->id, header, it->header_length, buffer->start, buffer->count, param);
    explicit_bzero(header, sizeof header);
    return result;
}

static ucs_status_ptr_t call_fetch(struct op *op, ucp_request_param_t *param)
{
    struct arrival *it = op->more;
    return ucp_am_recv_data_nbx(op->side->worker, it->kept, op->buffer.start, op->buffer.count, param);
}

static void copy(struct op *receive, const void *data, size_t length)
{
    fill(&receive->buffer, data, length);
    receive->info.length = length;
    finish(receive, UCS_OK);
}

static void use_kept(struct op *receive)
{
    struct arrival *it = receive->more;
    struct message *message = message_of(it->send);
    if (!it->kept || (message->delay && message->delay--))
        return;
    receive->tick = NULL;
    if (message->conduct == FETCH_LATER && !message->older_handler)
        return post(receive);
    if (message->conduct == FETCH_LATER)
        copy(receive, it->kept, it->send->length);
    else
        finish(receive, UCS_OK);
    ucp_am_data_release(receive->side->worker, it->kept);
}

static ucs_status_t handle(void *arg, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param)
{
    struct op *send = arg;
    struct message *message = send->more;
    struct op *receive = message->receive;
    struct arrival *it = receive->more;
    bool rendezvous = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    bool may_keep = rendezvous || param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA;
    ucp_ep_h reply_ep = param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? param->reply_ep : NULL;

    expect(!message->handled, send, "its handler runs once");
    expect(!message->previous || message_of(message->previous)->handled, send, "handlers run in the order of the sends");
    message->handled = true;
    if (message->reenters && strict)
        ucp_worker_progress(receive->side->worker);
    expect(header_length == message->header_length && (!header_length || !memcmp(header, message->header, header_length)),
           send, "the header is right");
    must("the length of an active message", length == send->length ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED);
    expect(may_keep || !message->persistent, send, "PERSISTENT_DATA lets the handler keep the payload");
    expect(rendezvous || !may_keep || !length || (uintptr_t)data % receive->side->am_alignment == 0, send, "the payload is aligned");
    bool is_forced = length && send->flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV);
    snprintf(receive->remark, sizeof receive->remark, "%s%s", !is_forced ? "" : rendezvous ? ", rendezvous" : ", eager",
             !reply_ep ? "" : reply_ep == receive->end->ep ? ", from the paired endpoint" : ", from another endpoint");
    if (message->answer) {
        must("an endpoint to reply on", reply_ep ? UCS_OK : UCS_ERR_NO_ELEM);
        message_of(message->answer)->ep = reply_ep;
        post(message->answer);
    }

    if (may_keep && (message->conduct == FETCH_LATER || message->conduct == RELEASE_LATER)) {
        it->kept = data;
        return UCS_INPROGRESS;
    }
    receive->tick = NULL;
    if (message->conduct > FETCH_LATER) {
        finish(receive, UCS_OK);
    } else if ((may_keep || strict) && !message->older_handler) {
        it->kept = data;
        post(receive);
    } else {
        copy(receive, data, length);
    }
    return message->conduct == REFUSE && rendezvous ? UCS_ERR_REJECTED : UCS_OK;
}

static ucs_status_t handle_older(void *send, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags)
{
    ucp_am_recv_param_t param = {.reply_ep = reply_ep};
    param.recv_attr = (reply_ep ? UCP_AM_RECV_ATTR_FIELD_REPLY_EP : 0) | (flags & UCP_CB_PARAM_FLAG_DATA ? UCP_AM_RECV_ATTR_FLAG_DATA : 0);
    return handle(send, NULL, 0, data, length, &param);
}

static void set_handler(struct op *send)
{
    struct message *it = send->more;
    ucp_worker_h worker = send->end->peer->side->worker;
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = it->id,
        .flags = UCP_AM_FLAG_WHOLE_MSG | (it->persistent ? UCP_AM_FLAG_PERSISTENT_DATA : 0),
        .cb = handle,
        .arg = send,
    };
    MUST(it->older_handler ? ucp_worker_set_am_handler(worker, it->id, handle_older, send, param.flags)
                           : ucp_worker_set_am_recv_handler(worker, &param));
}

static struct op *new_message(struct end *from, bool is_answer)
{
    static const char *const conducts[] = {"fetches", "fetches later", "drops", "releases later", "refuses"};
    static unsigned next_id;
    /* Retrying needs progress, which a handler must not make. */
    struct op *send = new_op(from, SENDS, call_send, is_answer ? ANY_STYLE & ~FORCE_IMM : ANY_STYLE, sizeof(struct message));
    struct message *it = send->more;
    size_t length = some_length();
    give_buffer(send, some_noise(length), length, 4);
    /* With this flag UCX takes any datatype for bytes. */
    send->spared = send->buffer.layout == BYTES ? 0 : NO_IMM;
    *it = (struct message){.id = next_id++, .ep = from->ep, .delay = below(4), .persistent = one_in(3), .reenters = one_in(6)};
    it->conduct = PICK(enum conduct, FETCH, FETCH, FETCH, FETCH_LATER, FETCH_LATER, DROP, RELEASE_LATER, REFUSE);
    if (!is_answer && one_in(25))
        it->conduct = NO_HANDLER;
    send->flags = one_in(3) ? UCP_AM_SEND_FLAG_REPLY : 0;
    if (send->style & OLDER) {
        it->older_handler = one_in(2);
    } else {
        it->header_length = PICK(size_t, 0, 0, 1, 8, 24, below(300), below(4000));
        it->header = some_noise(it->header_length);
        send->flags |= PICK(unsigned, 0, 0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV) | PICK(unsigned, 0, UCP_AM_SEND_FLAG_COPY_HEADER);
    }
    /* The sender's status must not depend on which protocol the library picks. */
    bool is_forced = send->style & OLDER || (length && send->flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV));
    if (it->conduct >= REFUSE && !is_forced)
        it->conduct = DROP;
    send->insists = length + it->header_length <= 32 && send->buffer.layout <= ELEMENTS && !(send->flags & ~UCP_AM_SEND_FLAG_EAGER);
    name(send, "sends message %u with a header of %zu", it->id, it->header_length);
    if (it->conduct == NO_HANDLER)
        return send;

    bool fetches = it->conduct <= FETCH_LATER;
    /* Only its callback tells the length. */
    struct op *receive = it->receive = new_op(from->peer, fetches ? BYTES_RECEIVE : PLAIN, call_fetch,
                                              NO_IMM | HINTS | MEMH | OWN_REQUEST, sizeof(struct arrival));
    receive->style |= CALLBACK;
    /* No longer than the message, since UCX reports the buffer's length for a rendezvous. */
    give_buffer(receive, send->bytes, fetches ? length : 0, 4);
    ((struct arrival *)receive->more)->send = send;
    receive->tick = use_kept;
    name(receive, "%s message %u", conducts[it->conduct], it->id);
    set_handler(send);
    if (!is_answer) {
        it->previous = from->last_am;
        from->last_am = send;
    }
    if (!is_answer && send->flags & UCP_AM_SEND_FLAG_REPLY)
        it->answer = new_message(from->peer, true);
    return send;
}

void am_step(void)
{
    post(new_message(some_end(), false));
}
