/* One process of a pair. Each job has a new payload, which is written before the clock starts and checked after it
 * stops. Rank 0 sends, gets and copies. */
#include "bench.h"

#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>

#define OK(call) succeed(#call, call)

enum { TAG = 1, MAX_BLOB = 16384 };

static int rank, peer, yields;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static const ucp_request_param_t plain;
static uint64_t seed;
static struct result result;

static void succeed(const char *what, ucs_status_t status)
{
    if (status == UCS_OK)
        return;
    fprintf(stderr, "rank %d: %s failed: %s\n", rank, what, ucs_status_string(status));
    _exit(1);
}

static void progress(void)
{
    if (!ucp_worker_progress(worker) && yields)
        sched_yield();
}

static void finish(void **request)
{
    ucs_status_t status;
    if (!UCS_PTR_IS_PTR(*request)) {
        succeed("posting an operation", UCS_PTR_STATUS(*request));
        return;
    }
    while ((status = ucp_request_check_status(*request)) == UCS_INPROGRESS)
        progress();
    succeed("an operation", status);
    ucp_request_free(*request);
    *request = NULL;
}

/* Trades a message with the other rank outside the library, and serves that rank meanwhile. */
static void trade(const void *ours, size_t len, void *theirs, size_t room)
{
    ssize_t got;
    MUST(len <= room && send(peer, ours, len, MSG_NOSIGNAL) == (ssize_t)len);
    while ((got = recv(peer, theirs, room, MSG_DONTWAIT)) < 0 && (errno == EAGAIN || errno == EINTR))
        for (int i = 0; i < (yields ? 1 : 16); i++)
            progress();
    MUST(got > 0);
}

static void meet(void)
{
    char byte = 0;
    trade(&byte, 1, &byte, 1);
}

static void connect_ranks(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    static char theirs[MAX_BLOB];
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
    ucp_address_t *ours;
    size_t len;

    OK(ucp_init(&params, NULL, &context));
    OK(ucp_worker_create(context, &single, &worker));
    OK(ucp_worker_get_address(worker, &ours, &len));
    trade(ours, len, theirs, sizeof theirs);
    ucp_worker_release_address(worker, ours);
    OK(ucp_ep_create(worker, &to, &ep));
    void *flush = ucp_ep_flush_nbx(ep, &plain);
    finish(&flush);
    meet();
}

static int core_of(int cpu)
{
    char path[96];
    int first = cpu;
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%d", &first) != 1)
        first = cpu;
    if (file)
        fclose(file);
    return first;
}

/* Gives this thread one of the last two cores that the process may use. The threads that the driver and the library
 * have started by now stay free, so that they need not wait for this one. */
static void pin(void)
{
    cpu_set_t set;
    int cpus[2], found = 0;
    MUST(!sched_getaffinity(0, sizeof set, &set));
    for (int cpu = CPU_SETSIZE - 1; cpu >= 0 && found < 2; cpu--)
        if (CPU_ISSET(cpu, &set) && (!found || core_of(cpu) != core_of(cpus[0])))
            cpus[found++] = cpu;
    if (found < 2) {
        yields = 1;
        return;
    }
    CPU_ZERO(&set);
    CPU_SET(cpus[rank], &set);
    if (sched_setaffinity(0, sizeof set, &set))
        perror("the benchmark is not pinned");
}

enum role { SOURCE, TARGET };

/* Buffers last from job to job, as an application's do. A source has this job's payload in its first `len` bytes. */
static char *buffer(enum role role, enum place place, size_t len)
{
    static char *buffers[2][PLACES];
    MUST(len <= SPAN);
    if (!buffers[role][place])
        buffers[role][place] = allocate(place, SPAN);
    if (role == SOURCE)
        fill(place, buffers[role][place], len, seed);
    return buffers[role][place];
}

static void start_clock(void)
{
    /* No message of this job may arrive before both have read the counts. */
    result.counts = read_counts();
    meet();
    result.seconds = now();
}

static void stop_clock(void)
{
    result.seconds = now() - result.seconds;
    meet();
    struct counts before = result.counts;
    result.counts = read_counts();
    result.counts.calls -= before.calls, result.counts.bytes_ipc -= before.bytes_ipc;
    for (int i = 0; i < MAX_FUNCTIONS; i++)
        result.counts.by_function[i] -= before.by_function[i];
}

static void *post_send(const char *data, size_t len) { return ucp_tag_send_nbx(ep, data, len, TAG, &plain); }

static void *post_receive(char *room, size_t len) { return ucp_tag_recv_nbx(worker, room, len, TAG, -1, &plain); }

static void stream(const struct job *job)
{
    int slots = window(job);
    size_t size = job->size, len = slots * size;
    char *bytes = rank == 0 ? buffer(SOURCE, job->from, len) : buffer(TARGET, job->to, len);
    void *requests[MAX_WINDOW] = {0};

    start_clock();
    for (long step = 0; step < job->steps; step++) {
        int slot = step % slots;
        finish(&requests[slot]);
        if (rank == 1)
            requests[slot] = post_receive(bytes + slot * size, size);
        if (job->test == LONE)
            meet();
        if (rank == 0)
            requests[slot] = post_send(bytes + slot * size, size);
    }
    for (int slot = 0; slot < slots; slot++)
        finish(&requests[slot]);
    stop_clock();
    MUST(rank == 0 || holds(job->to, bytes, len, seed, 0));
}

static void ping_pong(const struct job *job)
{
    char *in = buffer(TARGET, job->to, job->size), *out = rank == 0 ? buffer(SOURCE, job->from, job->size) : in;

    start_clock();
    for (long step = 0; step < job->steps; step++) {
        void *received = post_receive(in, job->size);
        if (rank == 1)
            finish(&received);
        void *sent = post_send(out, job->size);
        finish(&sent);
        finish(&received);
    }
    stop_clock();
    MUST(holds(job->to, in, job->size, seed, 0));
}

/* A mapped buffer, with the address and key of the other rank's. */
struct region {
    char *bytes;
    ucp_mem_h memh;
    uint64_t theirs;
    ucp_rkey_h key;
};

static struct region expose(char *bytes)
{
    struct region region = {.bytes = bytes};
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = bytes, .length = SPAN};
    static char theirs[MAX_BLOB];
    void *packed;
    size_t size;

    OK(ucp_mem_map(context, &params, &region.memh));
    OK(ucp_rkey_pack(context, region.memh, &packed, &size));
    trade(packed, size, theirs, sizeof theirs);
    trade(&region.bytes, sizeof region.bytes, &region.theirs, sizeof region.theirs);
    ucp_rkey_buffer_release(packed);
    OK(ucp_ep_rkey_unpack(ep, theirs, &region.key));
    return region;
}

/* Each stride is prime to GETS, so it visits every block. A gap follows each, so that no two gets can be joined. */
static size_t block(int get, int stride, size_t size) { return get * stride % GETS * 2 * size; }

static void scatter(const struct job *job)
{
    enum { HERE = 389, THERE = 617 };
    static struct region region;
    static void *requests[GETS];
    size_t size = job->size;
    char *bytes = buffer(rank == 0 ? TARGET : SOURCE, DEVICE, GETS * 2 * size);
    if (!region.bytes)
        region = expose(bytes);
    ucp_request_param_t param = {.op_attr_mask = job->test == SCATTER_MEMH ? UCP_OP_ATTR_FIELD_MEMH : 0, .memh = region.memh};

    start_clock();
    for (long step = 0; rank == 0 && step < job->steps; step++) {
        for (int i = 0; i < GETS; i++)
            requests[i] = ucp_get_nbx(ep, bytes + block(i, HERE, size), size, region.theirs + block(i, THERE, size), region.key, &param);
        for (int i = 0; i < GETS; i++)
            finish(&requests[i]);
    }
    stop_clock();
    for (int i = 0; rank == 0 && i < GETS; i++)
        MUST(holds(DEVICE, bytes + block(i, HERE, size), size, seed, block(i, THERE, size)));
}

static void bare(const struct job *job)
{
    int slots = window(job);
    size_t size = job->size, len = slots * size;
    if (rank == 1)
        return;
    char *from = buffer(SOURCE, job->from, len), *to = buffer(TARGET, job->to, len);

    double start = now();
    for (long step = 0; step < job->steps; step++)
        start_copy(to + step % slots * size, from + step % slots * size, size);
    finish_copies();
    result.seconds = now() - start;
    MUST(holds(job->to, to, len, seed, 0));
}

/* The figures would be another library's if the loader had preferred one of the host's. */
static void check_library(const char *folder)
{
    Dl_info loaded;
    MUST(dladdr(dlsym(RTLD_NEXT, "ucp_worker_create"), &loaded));
    if (strncmp(loaded.dli_fname, folder, strlen(folder))) {
        fprintf(stderr, "%s was loaded, which is not in %s\n", loaded.dli_fname, folder);
        _exit(1);
    }
}

void serve(int own_rank, int conductor, int other, const char *libraries)
{
    static void (*const tests[])(const struct job *) = {
        [STREAM] = stream, [LONE] = stream, [PING_PONG] = ping_pong, [SCATTER] = scatter, [SCATTER_MEMH] = scatter, [BARE] = bare};
    struct job job;

    rank = own_rank, peer = other;
    check_library(libraries);
    start_context();
    yields = is_mock();
    connect_ranks();
    if (!is_mock())
        pin();
    while (read(conductor, &job, sizeof job) == sizeof job) {
        result = (struct result){0};
        seed++;
        tests[job.test](&job);
        MUST(write(conductor, &result, sizeof result) == sizeof result);
    }
}
