/* Puts, gets and atomics, against a model of the target's memory. Operations on one cell are kept apart by a fence or
 * a flush, so their outcome is defined. */
#include "calls.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

struct access {
    uint64_t address;
    ucp_rkey_h key;
    /* It takes no request, and the next flush ends it. */
    bool implicit;
    struct op *next_implicit;
    ucp_atomic_op_t opcode;
    size_t width;
    bool fetches;
    uint64_t operand, reply, earlier;
    unsigned char expected[];
};

static struct op *implicit_ops;

static ucs_status_ptr_t call_flush(struct op *op, ucp_request_param_t *param)
{
    return op->style & OLDER ? ucp_ep_flush_nb(op->end->ep, 0, older_sent) : ucp_ep_flush_nbx(op->end->ep, param);
}

static ucs_status_ptr_t call_worker_flush(struct op *op, ucp_request_param_t *param)
{
    return op->style & OLDER ? ucp_worker_flush_nb(op->side->worker, 0, older_sent) : ucp_worker_flush_nbx(op->side->worker, param);
}

static struct op *start_flush(struct end *end)
{
    bool whole = one_in(3);
    struct op *op = new_op(end, PLAIN, whole ? call_worker_flush : call_flush, CALLBACK | OLDER | OWN_REQUEST | NO_IMM | FREE_IN_CALLBACK, 0);
    /* UCX may end a flush at once all the same. */
    op->spared = NO_IMM;
    name(op, whole ? "flushes its worker" : "flushes");
    post(op);
    return op;
}

static void flush(struct end *end)
{
    struct op *op = start_flush(end);
    UNTIL(op->done);
    for (struct op **link = &implicit_ops, *it; (it = *link);) {
        struct op **next = &((struct access *)it->more)->next_implicit;
        if (it->end != end) {
            link = next;
            continue;
        }
        *link = *next;
        if (!it->done)
            finish(it, op->status);
    }
    for (struct region *region = end->peer->side->regions, *last = region + 1; region <= last; region++)
        for (size_t cell = 0; cell < CELLS; cell++)
            if (region->users[cell] == end) {
                expect(!memcmp(region->bytes + cell * CELL, region->model + cell * CELL, CELL), op, "the target's memory is right");
                region->users[cell] = NULL;
            }
}

static void fence(struct side *side)
{
    if (strict)
        return MUST(ucp_worker_fence(side->worker));
    /* UCX's fence is this flush, but makes progress only on its own worker, and would wait for ever for the target. */
    ucs_status_ptr_t request = ucp_worker_flush_nbx(side->worker, &(ucp_request_param_t){0});
    if (UCS_PTR_IS_PTR(request)) {
        UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
        ucp_request_free(request);
    }
}

static void look_through(struct end *end, size_t index)
{
    struct region *region = &end->peer->side->regions[index];
    void *local;
    bool is_mapped = ucp_rkey_ptr(end->keys[index], (uintptr_t)region->bytes + 8, &local) == UCS_OK;
    /* Whether UCX has one depends on its transport. */
    if (is_mapped ? memcmp(local, region->bytes + 8, CELL) : strict)
        say("! %s has no pointer to region %zu", end->name, index);
}

static ucp_rkey_h key_to(struct end *end, size_t index)
{
    if (!end->keys[index]) {
        /* UCX can unpack a key only once it knows the peer's transports. */
        if (end->introduced)
            flush(end);
        MUST(ucp_ep_rkey_unpack(end->ep, end->peer->side->regions[index].key, &end->keys[index]));
        look_through(end, index);
    }
    return end->keys[index];
}

/* Takes a cell for an operation, and gives the model of the bytes that it reaches. */
static unsigned char *aim(struct end *end, struct access *access, size_t length, size_t alignment)
{
    size_t index = below(2), cell = below(CELLS);
    struct region *region = &end->peer->side->regions[index];
    access->key = key_to(end, index);
    if (region->users[cell] == end && !one_in(4))
        fence(end->side);
    else if (region->users[cell])
        flush(region->users[cell]);
    region->users[cell] = end;
    size_t offset = cell * CELL + (one_in(2) ? 0 : below(CELL - length + 1) / alignment * alignment);
    access->address = (uintptr_t)region->bytes + offset;
    return region->model + offset;
}

static ucs_status_ptr_t call_put(struct op *op, ucp_request_param_t *param)
{
    struct access *it = op->more;
    void *start = op->buffer.start;
    return it->implicit       ? UCS_STATUS_PTR(ucp_put_nbi(op->end->ep, start, op->length, it->address, it->key))
           : op->style & OLDER ? ucp_put_nb(op->end->ep, start, op->length, it->address, it->key, older_sent)
                               : ucp_put_nbx(op->end->ep, start, op->buffer.count, it->address, it->key, param);
}

static ucs_status_ptr_t call_get(struct op *op, ucp_request_param_t *param)
{
    struct access *it = op->more;
    void *start = op->buffer.start;
    return it->implicit       ? UCS_STATUS_PTR(ucp_get_nbi(op->end->ep, start, op->length, it->address, it->key))
           : op->style & OLDER ? ucp_get_nb(op->end->ep, start, op->length, it->address, it->key, older_sent)
                               : ucp_get_nbx(op->end->ep, start, op->buffer.count, it->address, it->key, param);
}

static void transfer(struct end *end, bool gets)
{
    size_t length = 1 + some_length() % CELL;
    struct access access = {.implicit = one_in(5)};
    unsigned char *model = aim(end, &access, length, 1);
    unsigned styles = access.implicit ? 0 : gets ? ANY_STYLE & ~LET_GO : ANY_STYLE;
    struct op *op = new_op(end, gets ? GETS : SENDS, gets ? call_get : call_put, styles, sizeof access + length);
    struct access *it = op->more;
    *it = access;
    give_buffer(op, gets ? memcpy(it->expected, model, length) : some_noise(length), length,
                access.implicit || op->style & OLDER ? 1 : 3);
    if (!gets)
        memcpy(model, op->bytes, length);
    op->insists = !gets && length <= 32 && op->buffer.layout <= ELEMENTS;
    if (access.implicit)
        it->next_implicit = implicit_ops, implicit_ops = op;
    name(op, "%s%s", gets ? "gets" : "puts", access.implicit ? " without a request" : "");
    post(op);
}

static uint64_t apply(unsigned char *model, const struct access *it)
{
    uint64_t word = 0, operand = it->operand;
    memcpy(&word, model, it->width);
    uint64_t results[] = {[UCP_ATOMIC_OP_ADD] = word + operand, [UCP_ATOMIC_OP_SWAP] = operand,
                          [UCP_ATOMIC_OP_CSWAP] = word == operand ? it->reply : word, [UCP_ATOMIC_OP_AND] = word & operand,
                          [UCP_ATOMIC_OP_OR] = word | operand, [UCP_ATOMIC_OP_XOR] = word ^ operand};
    memcpy(model, &results[it->opcode], it->width);
    return word;
}

static ucs_status_ptr_t call_atomic(struct op *op, ucp_request_param_t *param)
{
    static const ucp_atomic_post_op_t posted[] = {[UCP_ATOMIC_OP_ADD] = UCP_ATOMIC_POST_OP_ADD, [UCP_ATOMIC_OP_AND] = UCP_ATOMIC_POST_OP_AND,
                                                  [UCP_ATOMIC_OP_OR] = UCP_ATOMIC_POST_OP_OR, [UCP_ATOMIC_OP_XOR] = UCP_ATOMIC_POST_OP_XOR};
    struct access *it = op->more;
    if (op->style & OLDER && it->fetches)
        return ucp_atomic_fetch_nb(op->end->ep, (int)it->opcode, it->operand, &it->reply, it->width, it->address, it->key, older_sent);
    if (op->style & OLDER)
        return UCS_STATUS_PTR(ucp_atomic_post(op->end->ep, posted[it->opcode], it->operand, it->width, it->address, it->key));
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | (it->fetches ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0);
    param->datatype = ucp_dt_make_contig(it->width);
    param->reply_buffer = &it->reply;
    return ucp_atomic_op_nbx(op->end->ep, it->opcode, &it->operand, 1, it->address, it->key, param);
}

static void atomic_ended(struct op *op)
{
    struct access *it = op->more;
    if (it->fetches) {
        expect(it->reply == it->earlier, op, "it fetches the earlier value");
        snprintf(op->remark, sizeof op->remark, ", fetched %#lx", it->reply);
    }
}

static void atomic(struct end *end)
{
    struct access access = {.width = PICK(size_t, 4, 8), .opcode = below(UCP_ATOMIC_OP_LAST)};
    unsigned char *model = aim(end, &access, access.width, access.width);
    access.fetches = access.opcode == UCP_ATOMIC_OP_SWAP || access.opcode == UCP_ATOMIC_OP_CSWAP || one_in(2);
    memcpy(&access.operand, access.opcode == UCP_ATOMIC_OP_CSWAP && one_in(2) ? model : some_noise(8), access.width);
    memcpy(&access.reply, some_noise(8), access.width);
    access.earlier = apply(model, &access);
    unsigned styles = CALLBACK | OLDER | NO_IMM | FORCE_IMM | FREE_IN_CALLBACK | (access.fetches ? OWN_REQUEST : 0);
    struct op *op = new_op(end, PLAIN, call_atomic, styles, sizeof access);
    *(struct access *)op->more = access;
    op->insists = !access.fetches;
    op->ended = atomic_ended;
    name(op, "runs atomic %d on %zu bytes", access.opcode, access.width);
    post(op);
}

void rma_step(void)
{
    struct end *end = some_end();
    size_t choice = below(10);
    if (choice < 6)
        transfer(end, choice < 3);
    /* UCX emulates no atomics for an endpoint that handles errors. */
    else if (choice < 9 && !end->handles_errors)
        atomic(end);
    else
        start_flush(end);
}

void rma_drain(void)
{
    for (struct side *side = sides; side < sides + side_count; side++)
        for (size_t cell = 0; cell < 2 * CELLS; cell++)
            if (side->regions[cell / CELLS].users[cell % CELLS])
                flush(side->regions[cell / CELLS].users[cell % CELLS]);
}

static atomic_bool serving;

static void *serve(void *side)
{
    while (serving)
        if (!ucp_worker_progress(((struct side *)side)->worker))
            usleep(50);
    return NULL;
}

/* The oldest calls make progress only on their own worker, so a thread makes the target's. */
void rma_blocking(void)
{
    struct end *end = some_end();
    struct side *target = end->peer->side;
    if (target == end->side || target->mode == UCS_THREAD_MODE_SINGLE || end->handles_errors)
        return;
    size_t index = below(2), length = 16 + some_length() % CELL;
    struct region *region = &target->regions[index];
    ucp_rkey_h key = key_to(end, index);
    settle();
    uint64_t address = (uintptr_t)region->bytes, wide;
    uint32_t narrow;
    pthread_t thread;
    serving = true;
    pthread_create(&thread, NULL, serve, target);
    MUST(ucp_put(end->ep, some_noise(length), length, address, key));
    MUST(ucp_ep_flush(end->ep));
    MUST(ucp_atomic_fadd64(end->ep, below(1000), address, key, &wide));
    MUST(ucp_atomic_swap32(end->ep, 5, address + 8, key, &narrow));
    say("%s blocks, and fetches %#lx and %#x", end->name, wide, narrow);
    MUST(ucp_atomic_cswap32(end->ep, 5, 6, address + 8, key, &narrow));
    MUST(ucp_atomic_add32(end->ep, narrow, address + 8, key));
    MUST(ucp_worker_flush(end->side->worker));
    MUST(ucp_get(end->ep, region->model, length, address, key));
    serving = false;
    pthread_join(thread, NULL);
    memcpy(&narrow, region->model + 8, sizeof narrow);
    say("%s blocks, and gets %#x%s", end->name, narrow, memcmp(region->model, region->bytes, length) ? " ! among wrong bytes" : "");
}
