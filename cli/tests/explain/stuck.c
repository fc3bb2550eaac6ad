/* A process for `rucx status` to ask. Usage: stuck NAME PEER STEP...
 * It swaps addresses with PEER through files, and takes the steps in turn. The last one never ends,
 * or ends the process. The file NAME.ready appears when the process has come that far. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(3)))

static const ucp_request_param_t plain;
static const char *name;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h ep;
static char buffer[4 << 20];

static char *path(const char *base, const char *suffix)
{
    char *text;
    MUST(asprintf(&text, "%s.%s", base, suffix) > 0);
    return text;
}

static void save(const char *suffix, const void *bytes, size_t len)
{
    FILE *file = fopen(path(name, "new"), "w");
    MUST(file && fwrite(bytes, 1, len, file) == len && !fclose(file) && !rename(path(name, "new"), path(name, suffix)));
}

static void await_file(const char *file)
{
    while (access(file, R_OK))
        usleep(2000);
}

static void ready(void) { save("ready", "", 0); }

static void block(void)
{
    for (ready();;)
        pause();
}

static void progress(void)
{
    if (!ucp_worker_progress(worker))
        usleep(200);
}

static void finish(ucs_status_ptr_t request)
{
    MUST(!UCS_PTR_IS_ERR(request));
    while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
        progress();
}

static void block_in_callback(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data) { block(); }
static void *start_pack(void *self, const void *from, size_t count) { return buffer; }
static size_t packed_size(void *state) { return 8; }
static size_t block_in_pack(void *state, size_t offset, void *to, size_t most) { return block(), 0; }
static void *start_unpack(void *self, void *to, size_t count) { return buffer; }
static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t len) { return UCS_OK; }
static void end_pack(void *state) {}

static void open_worker(const char *peer)
{
    ucp_params_t params = {UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP};
    ucp_worker_params_t named = {UCP_WORKER_PARAM_FIELD_NAME, .name = getenv("WORKER") ?: name};
    ucp_address_t *address;
    size_t len;

    MUST(!ucp_init(&params, NULL, &context) && !ucp_worker_create(context, &named, &worker));
    MUST(!ucp_worker_get_address(worker, &address, &len));
    save("address", address, len);
    await_file(path(peer, "address"));
    MUST(read(open(path(peer, "address"), O_RDONLY), buffer, sizeof buffer) > 0);
    MUST(!ucp_ep_create(worker, &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)buffer}, &ep));
    finish(ucp_tag_send_nbx(ep, buffer, 8, 1000, &plain));
    finish(ucp_tag_recv_nbx(worker, buffer, 8, 1000, -1, &plain));
}

/* Shows descriptors that look like a mailbox. Its bell is a pipe, or else that file. */
static void forge(const char *version, const char *bell, const char *answer)
{
    uint64_t head[] = {0, 1, strlen(answer)};
    int ends[2], letter;

    MUST(!pipe(ends));
    sprintf(buffer, "rucx-status-%s-%d", version, strcmp(bell, "pipe") ? open(bell, O_RDONLY) : ends[0]);
    letter = memfd_create(buffer, 0);
    MUST(write(letter, head, sizeof head) > 0 && write(letter, answer, head[2]) > 0);
    block();
}

static void step(const char *text)
{
    char verb[16];
    unsigned long tag = 0, len = 8, count = 1;

    sscanf(text, "%15[a-z]:%lu:%lu:%lu", verb, &tag, &len, &count);
#define IS(word) (!strcmp(verb, word))
    if (IS("recv")) {
        while (count--)
            MUST(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, buffer, len, tag++, -1, &plain)));
    } else if (IS("send")) {
        while (count--)
            MUST(!UCS_PTR_IS_ERR(ucp_tag_send_nbx(ep, buffer, len, tag, &plain)));
    } else if (IS("sync")) {
        while (count--)
            MUST(UCS_PTR_IS_PTR(ucp_tag_send_sync_nbx(ep, buffer, len, tag, &plain)));
    } else if (IS("read")) {
        MUST(UCS_PTR_IS_PTR(ucp_stream_recv_nbx(ep, buffer, len, &len, &plain)));
    } else if (IS("flush")) {
        MUST(UCS_PTR_IS_PTR(ucp_ep_flush_nbx(ep, &plain)));
    } else if (IS("close")) {
        finish(ucp_ep_close_nbx(ep, &plain));
    } else if (IS("go")) {
        ready();
        await_file(path(name, "go"));
    } else if (IS("fork") || IS("clone")) {
        pid_t child = IS("fork") ? fork() : syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        while (!child)
            pause();
        save("child", buffer, sprintf(buffer, "%d", child));
    } else if (IS("spin")) {
        for (ready();;)
            ucp_worker_progress(worker);
    } else if (IS("poll")) {
        for (ready();;)
            progress();
    } else if (IS("probe")) {
        for (ready(); !ucp_tag_probe_nb(worker, tag, -1, 0, &(ucp_tag_recv_info_t){0});)
            progress();
    } else if (IS("sleep")) {
        for (ready();;)
            MUST(ucp_worker_progress(worker) || !ucp_worker_wait(worker));
    } else if (IS("compute")) {
        for (ready();;)
            continue;
    } else if (IS("callback")) {
        ucp_tag_recv_nbx(worker, buffer, 8, tag, -1,
                         &(ucp_request_param_t){UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv = block_in_callback});
        for (;;)
            progress();
    } else if (IS("pack")) {
        ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, block_in_pack, unpack, end_pack};
        ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE};
        MUST(!ucp_dt_create_generic(&ops, NULL, &param.datatype));
        finish(ucp_tag_send_nbx(ep, buffer, 1, 1, &param));
    } else if (IS("leave")) {
        ucp_worker_destroy(worker);
        exit(0);
    } else {
        MUST(IS("block"));
        block();
    }
}

int main(int count, char **words)
{
    name = words[1];
    if (!strcmp(words[2], "forge"))
        forge(words[3], words[4], words[5]);
    open_worker(words[2]);
    for (int at = 3; at < count; at++)
        step(words[at]);
    return 3;
}
