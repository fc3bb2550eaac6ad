/* What all operations share: their options, their requests and callbacks, and their lines in the transcript. */
#include "calls.h"

#include <stdarg.h>

/* Those of this round, in the order of their making. */
static struct op *ops[1024];
static size_t op_count, settled;
/* The one whose call is running. */
static struct op *posting;

static unsigned some_style(unsigned allowed)
{
    unsigned style = (one_in(3) ? 0 : CALLBACK) | (one_in(3) ? HINTS : 0) | (one_in(8) ? MEMH : 0) |
                     PICK(unsigned, 0, 0, 0, 0, NO_IMM, NO_IMM, FORCE_IMM) |
                     PICK(unsigned, 0, 0, 0, 0, 0, OWN_REQUEST, OWN_REQUEST, FREE_IN_CALLBACK, FREE_EARLY, RELEASE_EARLY);
    if (one_in(5) && allowed & OLDER)
        style = OLDER | (style & OWN_REQUEST && allowed & OLDER_REQUEST ? OWN_REQUEST : CALLBACK | (style & (LET_GO | FREE_IN_CALLBACK)));
    style &= allowed;
    return style & CALLBACK ? style : style & ~(FREE_IN_CALLBACK | RELEASE_EARLY);
}

struct op *new_op(struct end *end, enum kind kind, call_t *call, unsigned styles, size_t more)
{
    must("room for an operation", op_count < COUNT(ops) ? UCS_OK : UCS_ERR_EXCEEDS_LIMIT);
    struct op *op = ops[op_count++] = malloc(sizeof *op);
    *op = (struct op){.kind = kind, .side = end->side, .end = end, .call = call, .more = calloc(1, more)};
    op->style = some_style(styles);
    if (op->style & HINTS)
        op->hints = PICK(unsigned, UCP_OP_ATTR_FLAG_FAST_CMPL, UCP_OP_ATTR_FLAG_MULTI_SEND, UCP_OP_ATTR_FIELD_MEMORY_TYPE);
    if (op->style & OWN_REQUEST)
        op->storage = memset(malloc(request_size), 0xee, request_size);
    return op;
}

void give_buffer(struct op *op, const unsigned char *bytes, size_t room, unsigned layouts)
{
    make_buffer(&op->buffer, room, layouts);
    op->bytes = bytes;
    op->length = room;
    if (op->kind == SENDS)
        fill(&op->buffer, bytes, room);
    if (op->style & MEMH && op->buffer.layout <= ELEMENTS && room) {
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                       .address = op->buffer.start, .length = room};
        MUST(ucp_mem_map(context, &params, &op->memh));
    }
}

void name(struct op *op, const char *format, ...)
{
    static const char *const layouts[] = {"bytes", "in elements", "in pieces", "generic"};
    char *what;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&what, format, arguments) < 0)
        abort();
    va_end(arguments);
    snprintf(op->name, sizeof op->name, "%s %s (%zu %s, style %#x, flags %#x)", op->end->name, what, op->buffer.length,
             layouts[op->buffer.layout], op->style, op->flags | op->hints);
    free(what);
}

void expect(bool holds, const struct op *op, const char *rule)
{
    if (!holds)
        say("! %s: broken: %s", op->name, rule);
}

void finish(struct op *op, ucs_status_t status)
{
    expect(!op->done, op, "it ends once");
    op->done = true;
    op->status = status;
    if (op->kind == SENDS)
        memset(op->buffer.memory, 0, op->buffer.size);
    else if (op->kind != PLAIN && status == UCS_OK)
        expect(holds(&op->buffer, op->bytes, op->kind == GETS ? op->length : op->info.length), op, "the payload is right");
    else if (op->kind != PLAIN)
        expect(guards_hold(&op->buffer), op, "it stays within its buffer");
    if (op->ended)
        op->ended(op);
}

static void called(struct op *op, void *request, ucs_status_t status)
{
    expect(op->callbacks++ == 0, op, "it calls back once");
    expect(!(op->style & FREE_EARLY) || op == posting, op, "a freed request does not call back");
    expect(op != posting || op->kind == TAG_RECEIVE || !strict, op, "only a tag receive calls back within its call");
    expect(ucp_request_check_status(request) == status, op, "the request has the callback's status");
    if (!op->done)
        finish(op, status);
    if (op->style & FREE_IN_CALLBACK && (op != posting || op->kind == TAG_RECEIVE))
        ucp_request_free(request);
    else if (op == posting)
        op->style &= ~FREE_IN_CALLBACK;
    if (op->style & (FREE_IN_CALLBACK | RELEASE_EARLY))
        op->request = NULL;
}

static void sent(void *request, ucs_status_t status, void *op)
{
    called(op, request, status);
}

static void got_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *op)
{
    ((struct op *)op)->info = *info;
    called(op, request, status);
}

static void got_bytes(void *request, ucs_status_t status, size_t length, void *op)
{
    ((struct op *)op)->info.length = length;
    called(op, request, status);
}

static struct op *owner(void *request)
{
    for (size_t i = 0; i < op_count; i++)
        if (ops[i]->request == request)
            return ops[i];
    must("a callback for a known request", posting ? UCS_OK : UCS_ERR_NO_ELEM);
    return posting;
}

void older_sent(void *request, ucs_status_t status)
{
    sent(request, status, owner(request));
}

void older_got_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    got_tag(request, status, info, owner(request));
}

void older_got_bytes(void *request, ucs_status_t status, size_t length)
{
    got_bytes(request, status, length, owner(request));
}

/* Fields outside the mask hold garbage. */
static ucs_status_ptr_t try(struct op *op, unsigned style)
{
    ucp_request_param_t param;
    memset(&param, 0xee, sizeof param);
    param.op_attr_mask = op->hints | (style & NO_IMM ? UCP_OP_ATTR_FLAG_NO_IMM_CMPL : 0) |
                         (style & FORCE_IMM ? UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL : 0);
#define SET(field, bit, value) (param.op_attr_mask |= UCP_OP_ATTR_FIELD_##bit, param.field = value)
    if (op->hints & UCP_OP_ATTR_FIELD_MEMORY_TYPE)
        param.memory_type = UCS_MEMORY_TYPE_HOST;
    if (op->flags)
        SET(flags, FLAGS, op->flags);
    if (op->buffer.layout != BYTES)
        SET(datatype, DATATYPE, op->buffer.datatype);
    if (op->memh)
        SET(memh, MEMH, op->memh);
    if (op->storage)
        SET(request, REQUEST, (char *)op->storage + request_size);
    if (op->kind == TAG_RECEIVE)
        SET(recv_info.tag_info, RECV_INFO, &op->info);
    if (op->kind == BYTES_RECEIVE)
        SET(recv_info.length, RECV_INFO, &op->info.length);
    if (style & CALLBACK) {
        SET(user_data, USER_DATA, op);
        SET(cb.send, CALLBACK, sent);
        if (op->kind == TAG_RECEIVE)
            param.cb.recv = got_tag;
        if (op->kind == BYTES_RECEIVE)
            param.cb.recv_stream = got_bytes;
    }
    struct op *outer = posting;
    posting = op;
    ucs_status_ptr_t result = op->call(op, &param);
    posting = outer;
    return result;
}

void post(struct op *op)
{
    ucs_status_ptr_t result, refused = UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE);
    op->style &= strict ? ~0u : ~op->spared;
    SPIN_UNTIL((result = try(op, op->style)) != refused || !op->insists || !strict);
    if (op->style & FORCE_IMM) {
        expect(!UCS_PTR_IS_PTR(result) || !strict, op, "FORCE_IMM_CMPL gives no request");
        if (result == refused)
            result = try(op, op->style & ~FORCE_IMM);
    }
    if (!UCS_PTR_IS_PTR(result) || result == UCS_STATUS_PTR(UCS_INPROGRESS)) {
        expect(!op->callbacks, op, "without a request there is no callback");
        expect(!(op->style & NO_IMM) || result, op, "NO_IMM_CMPL gives a request");
        op->style &= ~CALLBACK;
        if (!UCS_PTR_IS_PTR(result) && !op->done)
            finish(op, UCS_PTR_STATUS(result));
    } else if (op->done && op->style & FREE_IN_CALLBACK) {
        return;
    } else if (op->style & FREE_EARLY) {
        ucp_request_free(result);
        op->done = true;
    } else if (op->style & RELEASE_EARLY) {
        op->request = op->done ? NULL : result;
        ucp_request_release(result);
    } else {
        expect(!op->storage || result == (char *)op->storage + request_size, op, "it uses the caller's request");
        op->request = result;
    }
}

static void look_at(struct op *op)
{
    ucp_tag_recv_info_t info = op->info;
    ucs_status_t status = op->kind == TAG_RECEIVE     ? ucp_tag_recv_request_test(op->request, &info)
                          : op->kind == BYTES_RECEIVE && !op->done ? ucp_stream_recv_request_test(op->request, &info.length)
                                                      : ucp_request_check_status(op->request);
    if (status == UCS_INPROGRESS)
        return;
    expect(op->callbacks == !!(op->style & CALLBACK), op, "a request that has ended has called back");
    expect(!op->done || status == op->status, op, "a request keeps its status");
    if (op->storage)
        memset(op->storage, 0xee, request_size);
    else
        ucp_request_free(op->request);
    op->request = NULL;
    if (!op->done) {
        op->info = info;
        finish(op, status);
    }
}

void reap(void)
{
    for (size_t i = 0; i < op_count; i++) {
        if (ops[i]->tick && !ops[i]->done)
            ops[i]->tick(ops[i]);
        if (ops[i]->request && !(ops[i]->style & RELEASE_EARLY))
            look_at(ops[i]);
    }
}

void name_unfinished(void)
{
    for (size_t i = 0; i < op_count; i++)
        expect(ops[i]->done, ops[i], "it ends");
}

static void write_line(const struct op *op)
{
    char outcome[64];
    /* A receive that fails within its call tells nothing more. */
    bool is_told = op->status == UCS_OK || (op->status == UCS_ERR_MESSAGE_TRUNCATED && op->style & (NO_IMM | OLDER));
    int length = snprintf(outcome, sizeof outcome, "status %d", op->status);
    if (op->kind == TAG_RECEIVE && is_told)
        sprintf(outcome + length, ", tag %#lx, %zu bytes", op->info.sender_tag, op->info.length);
    if (op->kind == BYTES_RECEIVE && is_told)
        sprintf(outcome + length, ", %zu bytes", op->info.length);
    say("#%zu %s: %s%s", settled++, op->name, op->style & FREE_EARLY ? "freed" : outcome, op->remark);
}

void settle(void)
{
    for (size_t i = 0; i < op_count; i++)
        UNTIL(ops[i]->done);
    reap();
    for (size_t i = 0; i < op_count; i++) {
        struct op *op = ops[i];
        if (!op->silent)
            write_line(op);
        /* Nothing tells when the library lets go of a freed request's buffer. */
        if (op->style & FREE_EARLY)
            continue;
        if (op->memh)
            MUST(ucp_mem_unmap(context, op->memh));
        free(op->buffer.memory), free(op->storage), free(op->more), free(op);
    }
    op_count = 0;
    for (size_t i = 0; i < end_count; i++)
        ends[i]->last_am = ends[i]->last_read = NULL;
}
