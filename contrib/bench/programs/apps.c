/* The seconds for one step of a pattern that applications have, through the UCX C API. Every payload is written by its
 * sender and checked by its receiver. */
#include "ucp.h"

#include "loops.h"

#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>

static ucp_context_h context;
/* Numbers the payloads, so that one left over from an earlier step does not pass for a new one. */
static long serial;

/* Unlike a benchmark's buffers, an application's seldom start on a cache line. */
static char *from_malloc(size_t len)
{
    char *bytes = malloc(len + 1);
    MUST(bytes);
    return memset(bytes, 0x3f, len);
}

static void finish_now(request_t request) { finish(&peer, &request); }

/* Tells the other rank that it is its turn. */
static void pass_turn(void) { send_now(&serial, sizeof serial); }

static void await_turn(void)
{
    long theirs;
    receive_now(&theirs, sizeof theirs);
    MUST(theirs == serial);
}

/* call: an active message with a header and a reply endpoint, whose handler sends the answer. */

enum { QUESTION = 3, ANSWER };
static struct {
    long serial, method;
} header;

static void send_active(ucp_ep_h ep, unsigned id, unsigned flags)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags | UCP_AM_SEND_FLAG_EAGER};
    header.serial = serial, header.method = id;
    write_payload(out, serial + id);
    request_t request = ucp_am_send_nbx(ep, id, &header, sizeof header, out, size, &param);
    MUST(!UCS_PTR_IS_ERR(request));
    /* The buffers stay as they are until the other rank has responded. */
    if (request)
        ucp_request_free(request);
}

static ucs_status_t on_active(void *arg, const void *head, size_t head_len, void *data, size_t len,
                              const ucp_am_recv_param_t *param)
{
    const long id = (intptr_t)arg, expected[] = {serial, id};
    MUST(head_len == sizeof expected && !memcmp(head, expected, sizeof expected) && len == size);
    read_payload(data, serial + id);
    if (id == QUESTION)
        send_active(param->reply_ep, ANSWER, 0);
    serial++;
    return UCS_OK;
}

static void set_handler(void)
{
    intptr_t id = rank ? QUESTION : ANSWER;
    ucp_am_handler_param_t param = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                  UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                    .id = id,
                                    .flags = UCP_AM_FLAG_WHOLE_MSG,
                                    .cb = on_active,
                                    .arg = (void *)id};
    MUST(ucp_worker_set_am_recv_handler(peer.worker, &param) == UCS_OK);
}

static void calls(long count)
{
    /* The server may have answered its first question before it gets here. */
    static long end;
    for (end += count; serial < end;) {
        if (rank == 0)
            send_active(peer.ep, QUESTION, UCP_AM_SEND_FLAG_REPLY);
        for (long open = serial; serial == open;)
            ucp_worker_progress(peer.worker);
    }
}

/* unexpected: a batch of messages, each with its own tag, that has arrived before the first receive is posted. */

enum { BATCH = 64, FIRST_TAG = 0x100 };

static void unexpected(long count)
{
    request_t requests[BATCH];
    for (; count--; serial++) {
        if (rank)
            await_turn();
        for (int i = 0; i < BATCH; i++)
            if (rank) {
                finish_now(ucp_tag_recv_nbx(peer.worker, in, size, FIRST_TAG + i, -1, &plain));
                read_payload(in, serial + i);
            } else {
                write_payload(out + i * size, serial + i);
                requests[i] = ucp_tag_send_nbx(peer.ep, out + i * size, size, FIRST_TAG + i, &plain);
            }
        pass_turn();
        if (rank)
            continue;
        for (int i = 0; i < BATCH; i++)
            finish_now(requests[i]);
        await_turn();
    }
}

/* strided: a ping-pong of a generic datatype that takes every other block of its buffer. */

enum { BLOCK = 64, STRIDE = 2 * BLOCK, WORDS = BLOCK / sizeof(long) };
static ucp_request_param_t as_strided = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};

static void *start_pack(void *arg, const void *bytes, size_t count) { return (void)arg, (void)count, (void *)bytes; }
static void *start_unpack(void *arg, void *bytes, size_t count) { return start_pack(arg, bytes, count); }
static size_t packed_size(void *state) { return (void)state, size; }
static void end_packing(void *state) { (void)state; }

static inline void move_blocks(char *blocks, size_t offset, char *packed, size_t len, int packs)
{
    for (size_t part; len; offset += part, packed += part, len -= part) {
        char *block = blocks + offset / BLOCK * STRIDE + offset % BLOCK;
        char *to = packs ? packed : block, *from = packs ? block : packed;
        part = BLOCK - offset % BLOCK < len ? BLOCK - offset % BLOCK : len;
        part == BLOCK ? memcpy(to, from, BLOCK) : memcpy(to, from, part);
    }
}

static size_t pack(void *state, size_t offset, void *packed, size_t room)
{
    size_t len = size - offset < room ? size - offset : room;
    move_blocks(state, offset, packed, len, 1);
    return len;
}

static ucs_status_t unpack(void *state, size_t offset, const void *packed, size_t len)
{
    MUST(offset + len <= size);
    move_blocks(state, offset, (char *)packed, len, 0);
    return UCS_OK;
}

static void make_datatype(void)
{
    static const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end_packing};
    MUST(size % BLOCK == 0 && ucp_dt_create_generic(&ops, NULL, &as_strided.datatype) == UCS_OK);
}

static void strided(long count)
{
    const long blocks = size / BLOCK;
    for (long leg = 0; leg < 2 * count; leg++, serial++) {
        long wrong = 0;
        if (leg % 2 == rank) {
            for (long block = 0; block < blocks; block++)
                for (int word = 0; word < WORDS; word++)
                    ((long *)(out + block * STRIDE))[word] = serial + block;
            finish_now(ucp_tag_send_nbx(peer.ep, out, 1, FIRST_TAG, &as_strided));
        } else {
            finish_now(ucp_tag_recv_nbx(peer.worker, in, 1, FIRST_TAG, -1, &as_strided));
            for (long block = 0; block < blocks; block++)
                for (int word = 0; word < WORDS; word++)
                    wrong |= ((long *)(in + block * STRIDE))[word] ^ (serial + block);
        }
        MUST(!wrong);
    }
}

/* sync: synchronous sends, each of which waits for its receive. */
static void synchronous(long count)
{
    for (; count--; serial++)
        if (rank) {
            receive_now(in, size);
            read_payload(in, serial);
        } else {
            write_payload(out, serial);
            finish_now(ucp_tag_send_sync_nbx(peer.ep, out, size, 1, &plain));
        }
}

/* halo: both ranks write, swap and read. */
static void halo(long count)
{
    for (; count--; serial++) {
        request_t receive;
        post_receive(&peer, &receive, in, size);
        write_payload(out, serial + rank);
        send_now(out, size);
        finish_now(receive);
        read_payload(in, serial + !rank);
    }
}

/* gets, puts: rank 0 reaches scattered slots of memory that rank 1 has allocated itself, and then flushes. */

enum { PIECES = 32, SLOTS = 256 };
static char *slots;
static ucp_rkey_h rkey;

static void expose_slots(int socket)
{
    struct {
        char *slots, key[MAX_ADDRESS];
    } ours = {from_malloc(SLOTS * size), {0}}, theirs;
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = ours.slots,
                                   .length = SLOTS * size};
    ucp_mem_h memory;
    void *key;
    size_t len;

    MUST(ucp_mem_map(context, &params, &memory) == UCS_OK);
    MUST(ucp_rkey_pack(context, memory, &key, &len) == UCS_OK && len <= sizeof ours.key);
    memcpy(ours.key, key, len);
    swap(socket, &ours, sizeof ours, &theirs, sizeof theirs);
    MUST(ucp_ep_rkey_unpack(peer.ep, theirs.key, &rkey) == UCS_OK);
    slots = rank ? ours.slots : theirs.slots;
}

/* In rank 1's memory. An odd factor keeps the slots of a step distinct. */
static char *slot(int piece) { return slots + (serial * PIECES + piece) * 101 % SLOTS * size; }

static void scattered(long count, int puts)
{
    request_t requests[PIECES];
    for (; count--; serial++) {
        if (puts != rank)
            for (int i = 0; i < PIECES; i++)
                write_payload(rank ? slot(i) : out + i * size, serial + i);
        if (rank) {
            pass_turn();
            await_turn();
        } else {
            await_turn();
            for (int i = 0; i < PIECES; i++)
                requests[i] = puts ? ucp_put_nbx(peer.ep, out + i * size, size, (uintptr_t)slot(i), rkey, &plain)
                                   : ucp_get_nbx(peer.ep, in + i * size, size, (uintptr_t)slot(i), rkey, &plain);
            finish_now(ucp_ep_flush_nbx(peer.ep, &plain));
            for (int i = 0; i < PIECES; i++)
                finish_now(requests[i]);
            pass_turn();
        }
        if (puts == rank)
            for (int i = 0; i < PIECES; i++)
                read_payload(rank ? slot(i) : in + i * size, serial + i);
    }
}

static void scattered_gets(long count) { scattered(count, 0); }
static void scattered_puts(long count) { scattered(count, 1); }

/* crowded: a ping-pong, with a thread that computes beside each rank on its CPU. */
static void *compute_forever(void *arg)
{
    while (now() > 0)
        ;
    return arg;
}

/* rare_progress: a sender that computes, and calls progress only now and then. */
static void rare_progress(long count)
{
    const double interval = 200e-6;
    for (; count--; serial++) {
        if (rank) {
            receive_now(in, size);
            read_payload(in, serial);
            continue;
        }
        request_t send;
        write_payload(out, serial);
        post_send(&peer, &send, out, size);
        while (UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS) {
            for (double end = now() + interval; now() < end;)
                ;
            ucp_worker_progress(peer.worker);
        }
        finish_now(send);
    }
    rank ? pass_turn() : await_turn();
}

/* alltoall8: eight ranks on the two CPUs, which yield when idle, each send a message to every other. */

enum { RANKS = 8 };
static ucp_ep_h eps[RANKS];

/* Sends each rank its `len` bytes of `ours`, and receives each rank's into `theirs`. */
static void exchange(const void *ours, void *theirs, size_t len)
{
    request_t requests[2][RANKS] = {0};
    for (int step = 1; step < RANKS; step++) {
        int from = (rank + RANKS - step) % RANKS;
        requests[0][step] = ucp_tag_recv_nbx(peer.worker, (char *)theirs + from * len, len, from, -1, &plain);
    }
    for (int step = 1; step < RANKS; step++) {
        int to = (rank + step) % RANKS;
        requests[1][step] = ucp_tag_send_nbx(eps[to], (char *)ours + to * len, len, rank, &plain);
    }
    for (int i = 0; i < 2 * RANKS; i++)
        await(&peer, &requests[i / RANKS][i % RANKS], 1);
}

static long share_with_all(long count)
{
    long ours[RANKS], theirs[RANKS] = {count};
    for (int to = 0; to < RANKS; to++)
        ours[to] = count;
    exchange(ours, theirs, sizeof count);
    return theirs[0];
}

static void all_to_all(long count)
{
    for (; count--; serial++) {
        for (int to = 0; to < RANKS; to++)
            write_payload(out + to * size, serial + rank * RANKS + to);
        exchange(out, in, size);
        for (int from = 0; from < RANKS; from++)
            if (from != rank)
                read_payload(in + from * size, serial + from * RANKS + rank);
    }
}

static int run_all_to_all(void)
{
    struct {
        pthread_barrier_t barrier;
        char addresses[RANKS][MAX_ADDRESS];
    } *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    ucp_address_t *address;
    size_t len;
    int socket;

    MUST(board != MAP_FAILED && !pthread_barrierattr_init(&shared));
    MUST(!pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    MUST(!pthread_barrier_init(&board->barrier, &shared, RANKS));
    end_with_failing_child();
    for (int next = 1; next < RANKS && rank == 0; next++)
        rank = fork_with_socket(&socket) ? 0 : next;
    pin(rank % 2);

    peer.worker = open_worker(open_context(0));
    MUST(ucp_worker_get_address(peer.worker, &address, &len) == UCS_OK && len <= MAX_ADDRESS);
    memcpy(board->addresses[rank], address, len);
    pthread_barrier_wait(&board->barrier);
    for (int other = 0; other < RANKS; other++) {
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)board->addresses[other]};
        MUST(other == rank || ucp_ep_create(peer.worker, &to, &eps[other]) == UCS_OK);
    }
    out = from_malloc(RANKS * size), in = from_malloc(RANKS * size);
    report(measure(all_to_all, share_with_all));
    pthread_barrier_wait(&board->barrier);
    _exit(rank == 0 && await_children());
}

static const struct shape {
    const char *name;
    void (*loop)(long);
    /* The messages or pieces that the figure is for one of, and the buffers of `size` bytes that they need. */
    int parts, buffers;
    uint64_t features;
} shapes[] = {
    {"call", calls, 1, 1, UCP_FEATURE_AM},
    {"unexpected", unexpected, BATCH, BATCH, 0},
    {"strided", strided, 2, STRIDE / BLOCK, 0},
    {"multi", touched_ping_pong, 2, 1, 0},
    {"sync", synchronous, 1, 1, 0},
    {"halo", halo, 1, 1, 0},
    {"gets", scattered_gets, PIECES, PIECES, UCP_FEATURE_RMA},
    {"puts", scattered_puts, PIECES, PIECES, UCP_FEATURE_RMA},
    {"crowded", touched_ping_pong, 2, 1, 0},
    {"one_cpu", touched_ping_pong, 2, 1, 0},
    {"rare_progress", rare_progress, 1, 1, 0},
};

int main(int argc, char **argv)
{
    const struct shape *shape = shapes;
    pthread_t thread;

    read_arguments(argc, argv);
    /* Where threads share a CPU, a figure must span many time slices. */
    if (is_test("alltoall8") || is_test("crowded") || is_test("one_cpu"))
        length *= 10;
    /* A scheduler that is short of CPUs may put both ranks on one, so that they never run at once. */
    if (is_test("one_cpu"))
        cpus[1] = cpus[0];
    if (is_test("alltoall8"))
        return run_all_to_all();
    while (!is_test(shape->name))
        MUST(++shape < shapes + sizeof shapes / sizeof *shapes);

    int socket = become_pair();
    context = open_context_with(UCP_FEATURE_TAG | shape->features, 0);
    peer = join(open_worker_in(context, is_test("multi") ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE), socket);
    out = from_malloc(shape->buffers * size), in = from_malloc(shape->buffers * size);
    if (shape->features & UCP_FEATURE_AM)
        set_handler();
    if (shape->features & UCP_FEATURE_RMA)
        expose_slots(socket);
    if (is_test("strided"))
        make_datatype();
    if (is_test("crowded"))
        MUST(!pthread_create(&thread, NULL, compute_forever, NULL));
    report(measure(shape->loop, share) / shape->parts);
    leave(socket);
}
