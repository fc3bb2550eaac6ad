/* Streams. A receive that waits for all its bytes has a defined length. Others are repeated until a drawn number of
 * bytes has come, and only that number is compared. */
#include "calls.h"

struct reading {
    struct op *previous;
};

static ucs_status_ptr_t call_send(struct op *op, ucp_request_param_t *param)
{
    struct buffer *buffer = &op->buffer;
    return op->style & OLDER ? ucp_stream_send_nb(op->end->ep, buffer->start, buffer->count, buffer->datatype, older_sent, 0)
                             : ucp_stream_send_nbx(op->end->ep, buffer->start, buffer->count, param);
}

static ucs_status_ptr_t call_receive(struct op *op, ucp_request_param_t *param)
{
    struct buffer *buffer = &op->buffer;
    size_t *length = &op->info.length;
    ucs_status_ptr_t result = op->style & OLDER
        ? ucp_stream_recv_nb(op->end->ep, buffer->start, buffer->count, buffer->datatype, older_got_bytes, length, op->flags)
        : ucp_stream_recv_nbx(op->end->ep, buffer->start, buffer->count, length, param);
    /* If the bytes were there, UCX returns whatever status its request's memory held. */
    return !strict && *length && UCS_PTR_IS_ERR(result) ? NULL : result;
}

static bool has_ended(const struct op *op)
{
    return !op || op->done || (!(op->style & CALLBACK) && ucp_request_check_status(op->request) != UCS_INPROGRESS);
}

static void receive_ended(struct op *op)
{
    expect(has_ended(((struct reading *)op->more)->previous), op, "receives end in the order of their posting");
    expect(op->status != UCS_OK || (op->info.length && op->info.length % op->buffer.element == 0), op, "it gets whole elements");
}

static void write_to(struct end *end, size_t length)
{
    struct op *op = new_op(end->peer, SENDS, call_send, ANY_STYLE, 0);
    give_buffer(op, noise + end->written, length, 4);
    op->insists = length <= 32 && op->buffer.layout <= ELEMENTS;
    /* With this flag and no datatype, UCX sends nothing. */
    op->spared = op->buffer.layout == BYTES ? NO_IMM : 0;
    end->written += length;
    name(op, "writes");
    post(op);
}

static struct op *new_receive(struct end *end, size_t room, unsigned flags, unsigned styles)
{
    struct op *op = new_op(end, BYTES_RECEIVE, call_receive, styles & ~LET_GO, sizeof(struct reading));
    give_buffer(op, noise + end->read, room, 4);
    op->flags = flags;
    /* UCX leaves such a request in progress for ever if the bytes are there. */
    op->spared = NO_IMM;
    op->ended = receive_ended;
    ((struct reading *)op->more)->previous = end->last_read;
    end->last_read = op;
    name(op, "reads");
    return op;
}

static void read_all(struct end *end, size_t length)
{
    struct op *op = new_receive(end, length, UCP_STREAM_RECV_FLAG_WAITALL, ANY_STYLE);
    end->read += length;
    post(op);
}

/* One receive of what has come, or the library's own buffer if `borrows`. */
static void read_some(struct end *end, size_t most, bool borrows)
{
    if (borrows) {
        void *data;
        size_t length;
        UNTIL((data = ucp_stream_recv_data_nb(end->ep, &length)));
        must("ucp_stream_recv_data_nb", UCS_PTR_IS_ERR(data) ? UCS_PTR_STATUS(data) : UCS_OK);
        if (!has_ended(end->last_read))
            say("! %s borrows bytes before an earlier receive has ended", end->name);
        must("the borrowed bytes", length <= most && !memcmp(data, noise + end->read, length) ? UCS_OK : UCS_ERR_IO_ERROR);
        ucp_stream_data_release(end->ep, data);
        end->read += length;
        return;
    }
    struct op *op = new_receive(end, most, 0, ANY_STYLE);
    op->silent = true;
    op->insists = op->buffer.layout == BYTES;
    post(op);
    UNTIL(op->done);
    must(op->name, op->status);
    end->read += op->info.length;
}

static bool is_listed(struct end *end)
{
    ucp_stream_poll_ep_t listed[COUNT(ends)];
    for (ssize_t count = ucp_stream_worker_poll(end->side->worker, listed, COUNT(listed), 0); count-- > 0;)
        if (listed[count].ep == end->ep)
            return listed[count].user_data == end;
    return false;
}

/* Reads all that has been written, and one more write. */
static void catch_up(struct end *end)
{
    size_t length = 1 + some_length() % 20000 + (end->read > end->written ? end->read - end->written : 0);
    bool borrows = one_in(3), polls = one_in(3);
    write_to(end, length);
    if (polls && end->read + length == end->written)
        UNTIL(is_listed(end));
    say("%s catches up with %zu bytes", end->name, end->written - end->read);
    branch_off();
    while (end->read < end->written)
        read_some(end, end->written - end->read, borrows);
    rejoin();
}

void stream_step(void)
{
    struct end *end = some_end();
    size_t length = some_length() % 80000, choice = below(8);
    if (choice < 4)
        write_to(end, length);
    else if (choice < 7)
        read_all(end, length + 1);
    else
        catch_up(end);
}

void stream_drain(void)
{
    for (size_t i = 0; i < end_count; i++) {
        struct end *end = ends[i];
        if (end->read > end->written)
            write_to(end, end->read - end->written);
        if (end->read < end->written)
            read_all(end, end->written - end->read);
        end->read = end->written = below(1000);
    }
}

struct op *stream_starve(struct end *end)
{
    struct op *op = new_receive(end, 1 + below(100), PICK(unsigned, 0, UCP_STREAM_RECV_FLAG_WAITALL), CALLBACK | OLDER | NO_IMM);
    post(op);
    return op;
}
