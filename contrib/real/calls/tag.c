/* Tagged messages. A model of matching tells which calls have a defined outcome, and which operations will end. */
#include "calls.h"

#define ALL (~(ucp_tag_t)0)
/* A message that either library sends within one call. */
#define SHORT 32

struct tagged {
    ucp_tag_t tag, mask;
    bool sync;
    /* The other half, once the model has matched them. */
    struct op *match;
    ucp_tag_message_h claimed;
};

struct list {
    struct op *ops[128];
    size_t count;
};

static struct queues {
    struct list posted, unexpected, claimed;
} queues[COUNT(sides)];

static struct tagged *tagged(const struct op *op)
{
    return op->more;
}

static struct queues *queues_of(const struct end *from)
{
    return &queues[from->peer->side - sides];
}

static struct op *take(struct list *list, size_t index)
{
    struct op *op = list->ops[index];
    memmove(&list->ops[index], &list->ops[index + 1], (--list->count - index) * sizeof op);
    return op;
}

/* The index of the first that matches, or the count. A send's mask is all ones. */
static size_t find(const struct list *list, ucp_tag_t tag, ucp_tag_t mask)
{
    size_t index = 0;
    while (index < list->count && (tagged(list->ops[index])->tag ^ tag) & mask & tagged(list->ops[index])->mask)
        index++;
    return index;
}

static void match(struct op *send, struct op *receive)
{
    tagged(send)->match = receive;
    tagged(receive)->match = send;
    receive->bytes = send->bytes;
}

static ucp_tag_t some_tag(void)
{
    return below(3) | below(2) << 40 | below(2) << 63;
}

static ucp_tag_t some_mask(void)
{
    return PICK(ucp_tag_t, ALL, ALL, ALL, 0, 3, 1ul << 63, ALL << 2, 0xffff0000ffffffff);
}

static ucs_status_ptr_t call_send(struct op *op, ucp_request_param_t *param)
{
    struct buffer *buffer = &op->buffer;
    ucp_tag_t tag = tagged(op)->tag;
    if (!(op->style & OLDER))
        return (tagged(op)->sync ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(op->end->ep, buffer->start, buffer->count, tag, param);
    if (!op->storage)
        return (tagged(op)->sync ? ucp_tag_send_sync_nb : ucp_tag_send_nb)(op->end->ep, buffer->start, buffer->count,
                                                                           buffer->datatype, tag, older_sent);
    ucs_status_t status = ucp_tag_send_nbr(op->end->ep, buffer->start, buffer->count, buffer->datatype, tag, param->request);
    return status == UCS_INPROGRESS ? param->request : UCS_STATUS_PTR(status);
}

static ucs_status_ptr_t call_receive(struct op *op, ucp_request_param_t *param)
{
    ucp_worker_h worker = op->side->worker;
    struct buffer *buffer = &op->buffer;
    struct tagged *it = tagged(op);
    if (it->claimed && op->style & OLDER)
        return ucp_tag_msg_recv_nb(worker, buffer->start, buffer->count, buffer->datatype, it->claimed, older_got_tag);
    if (it->claimed)
        return ucp_tag_msg_recv_nbx(worker, buffer->start, buffer->count, it->claimed, param);
    if (!(op->style & OLDER))
        return ucp_tag_recv_nbx(worker, buffer->start, buffer->count, it->tag, it->mask, param);
    if (!op->storage)
        return ucp_tag_recv_nb(worker, buffer->start, buffer->count, buffer->datatype, it->tag, it->mask, older_got_tag);
    MUST(ucp_tag_recv_nbr(worker, buffer->start, buffer->count, buffer->datatype, it->tag, it->mask, param->request));
    return param->request;
}

static void send_ended(struct op *op)
{
    expect(!tagged(op)->sync || op->status != UCS_OK || tagged(op)->match, op, "a synchronous send waits for its receive");
}

static struct op *new_send(struct end *from, ucp_tag_t tag, size_t length, bool sync, unsigned styles)
{
    struct op *op = new_op(from, SENDS, call_send, sync ? styles : styles | OLDER_REQUEST, sizeof(struct tagged));
    *tagged(op) = (struct tagged){tag, ALL, sync};
    give_buffer(op, some_noise(length), length, 4);
    op->insists = length <= SHORT && !sync && op->buffer.layout <= ELEMENTS;
    op->ended = send_ended;
    name(op, "%s tag %#lx", sync ? "sends in sync" : "sends", tag);
    return op;
}

static void send_tag(struct end *from, ucp_tag_t tag, size_t length, bool sync)
{
    struct queues *at = queues_of(from);
    struct op *op = new_send(from, tag, length, sync, ANY_STYLE);
    size_t index = find(&at->posted, tag, ALL);
    if (index < at->posted.count)
        match(op, take(&at->posted, index));
    else
        at->unexpected.ops[at->unexpected.count++] = op;
    post(op);
}

static struct op *new_receive(struct end *from, const struct op *send, unsigned styles)
{
    struct op *op = new_op(from->peer, TAG_RECEIVE, call_receive, styles & ~LET_GO, sizeof(struct tagged));
    size_t room = send && !one_in(6) ? send->length + PICK(size_t, 0, 0, 1, 100) : one_in(2) ? 20000 : some_length();
    give_buffer(op, NULL, room, 4);
    return op;
}

static void receive_tag(struct end *from, ucp_tag_t tag, ucp_tag_t mask)
{
    struct queues *at = queues_of(from);
    size_t index = find(&at->unexpected, tag, mask);
    struct op *send = index < at->unexpected.count ? take(&at->unexpected, index) : NULL;
    struct op *op = new_receive(from, send, ANY_STYLE | OLDER_REQUEST);
    *tagged(op) = (struct tagged){tag, mask};
    op->insists = send && send->length <= SHORT && !tagged(send)->sync && send->buffer.layout <= ELEMENTS;
    /* UCX loses a longer message to such a receive. */
    op->spared = send && !op->insists ? FORCE_IMM : 0;
    name(op, "receives tag %#lx under %#lx", tag, mask);
    if (send)
        match(send, op);
    else
        at->posted.ops[at->posted.count++] = op;
    post(op);
}

static void probe(struct end *from, ucp_tag_t tag, ucp_tag_t mask, bool claims)
{
    struct queues *at = queues_of(from);
    size_t index = find(&at->unexpected, tag, mask);
    ucp_tag_recv_info_t info = {0};
    ucp_tag_message_h message;
    UNTIL((message = ucp_tag_probe_nb(from->peer->side->worker, tag, mask, claims, &info)) || index == at->unexpected.count);
    say("%s probes tag %#lx under %#lx: %s, tag %#lx, %zu bytes", from->peer->name, tag, mask, message ? "found" : "none",
        info.sender_tag, info.length);
    if (claims && index < at->unexpected.count) {
        struct op *send = at->claimed.ops[at->claimed.count++] = take(&at->unexpected, index);
        tagged(send)->claimed = message;
    }
}

static void receive_claimed(struct end *from)
{
    struct list *claimed = &queues_of(from)->claimed;
    struct op *send = take(claimed, below(claimed->count));
    struct op *op = new_receive(from, send, ANY_STYLE);
    tagged(op)->claimed = tagged(send)->claimed;
    op->spared = FORCE_IMM;
    op->insists = send->length <= SHORT && !tagged(send)->sync && send->buffer.layout <= ELEMENTS;
    name(op, "receives the probed tag %#lx", tagged(send)->tag);
    match(send, op);
    post(op);
}

static void cancel(struct end *from)
{
    struct list *posted = &queues_of(from)->posted;
    struct op *op = take(posted, below(posted->count));
    expect(op->request, op, "a receive waits for its message");
    if (op->request)
        ucp_request_cancel(op->side->worker, op->request);
    reap();
    expect(op->done, op, "a cancel ends it at once");
}

/* It has no effect on a send. */
static void cancel_send(struct end *from)
{
    struct list *unexpected = &queues_of(from)->unexpected;
    struct op *op = unexpected->ops[below(unexpected->count)];
    if (op->request && !(op->style & LET_GO))
        ucp_request_cancel(op->side->worker, op->request);
}

void tag_step(void)
{
    struct end *from = sides[below(side_count)].tag_source;
    if (!from)
        return;
    struct queues *at = queues_of(from);
    size_t choice = below(12);
    if (choice < 5)
        send_tag(from, some_tag(), some_length(), one_in(4));
    else if (choice < 9)
        receive_tag(from, some_tag(), some_mask());
    else if (choice < 11 && at->claimed.count && one_in(2))
        receive_claimed(from);
    else if (choice < 11)
        probe(from, some_tag(), some_mask(), one_in(2));
    else if (at->posted.count)
        cancel(from);
    else if (at->unexpected.count)
        cancel_send(from);
}

void tag_drain(void)
{
    for (struct side *side = sides; side < sides + side_count; side++) {
        struct end *from = side->tag_source;
        struct queues *at = &queues[side - sides];
        while (at->claimed.count)
            receive_claimed(from);
        while (at->unexpected.count)
            receive_tag(from, tagged(at->unexpected.ops[below(at->unexpected.count)])->tag, some_mask());
        while (at->posted.count)
            one_in(3) ? cancel(from) : send_tag(from, tagged(at->posted.ops[0])->tag, some_length(), one_in(4));
        side->tag_source = NULL;
    }
}

void tag_exchange(struct end *from)
{
    receive_tag(from, 7, ALL);
    send_tag(from, 7, below(200), false);
}

struct op *tag_abandon(struct end *from)
{
    bool sync = one_in(2);
    struct op *op = new_send(from, 9, sync ? some_length() : 3 << 20, sync, CALLBACK | NO_IMM | OWN_REQUEST);
    ucp_tag_recv_info_t info;
    post(op);
    UNTIL(ucp_tag_probe_nb(from->peer->side->worker, 9, ALL, 0, &info));
    return op;
}
