/* Usage: cases [PART_OF_A_NAME] */
#include "harness.h"

#include <sched.h>
#include <sys/wait.h>

static struct {
    const char *name;
    void (*run)(void);
} cases[256];
static int case_count;
static void *buffers[128];
static int buffer_count;

struct side a, b;
const ucp_request_param_t plain;
int requests_made, requests_cleaned;

void add_case(const char *name, void (*run)(void))
{
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void fail(const char *file, int line, const char *what, const char *more)
{
    fprintf(stderr, "%s:%d: failed: %s%s\n", file, line, what, more);
    _exit(1);
}

void equal(const char *file, int line, const char *what, long long left, long long right)
{
    char values[64];
    if (left != right) {
        snprintf(values, sizeof values, " (%lld and %lld)", left, right);
        fail(file, line, what, values);
    }
}

static void init_request(void *request)
{
    *(struct own *)request = (struct own){.initialised = 1};
    __sync_fetch_and_add(&requests_made, 1);
}

static void clean_request(void *request)
{
    EQUAL(((struct own *)request)->initialised, 1);
    requests_cleaned++;
}

void open_side(struct side *side, const ucp_worker_params_t *params)
{
    ucp_params_t context = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                    UCP_FEATURE_WAKEUP | UCP_FEATURE_STREAM | UCP_FEATURE_AM,
        .request_size = sizeof(struct own),
        .request_init = init_request,
        .request_cleanup = clean_request,
    };
    OK(ucp_init(&context, NULL, &side->context));
    OK(ucp_worker_create(side->context, params ? params : &(ucp_worker_params_t){0}, &side->worker));
}

void close_side(struct side *side)
{
    if (side->worker) {
        ucp_worker_destroy(side->worker);
        ucp_cleanup(side->context);
    }
    *side = (struct side){0};
}

void connect_to(struct side *side, const struct side *peer)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;
    size_t length;

    /* As in MPI, the address comes back unaligned and is freed right after the call. */
    OK(ucp_worker_get_address(peer->worker, &address, &length));
    char *copy = malloc(length + 1);
    params.address = memcpy(copy + 1, address, length);
    ucp_worker_release_address(peer->worker, address);
    OK(ucp_ep_create(side->worker, &params, &side->ep));
    free(copy);
}

void open_pair(void)
{
    open_side(&a, NULL);
    open_side(&b, NULL);
    connect_to(&a, &b);
    connect_to(&b, &a);
}

void step(void)
{
    unsigned events = a.worker ? ucp_worker_progress(a.worker) : 0;
    if (events + (b.worker ? ucp_worker_progress(b.worker) : 0) == 0)
        usleep(20);
}

ucs_status_t finish(ucs_status_ptr_t request)
{
    ucs_status_t status;
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

ucs_status_ptr_t arrive(const void *data, size_t length, ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    ucs_status_ptr_t send = ucp_tag_send_nbx(a.ep, data, length, tag, &plain);
    UNTIL(ucp_tag_probe_nb(b.worker, tag, ALL_BITS, 0, &info));
    return send;
}

static void sent(void *request, ucs_status_t status, void *user_data)
{
    struct seen *seen = user_data;
    EQUAL(ucp_request_check_status(request), status);
    seen->calls++;
    seen->status = status;
}

static void got_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *seen)
{
    sent(request, status, seen);
    ((struct seen *)seen)->info = *info;
}

static void got_length(void *request, ucs_status_t status, size_t length, void *seen)
{
    sent(request, status, seen);
    ((struct seen *)seen)->info.length = length;
}

#define WITH(member, callback)                                                        \
    (ucp_request_param_t) {                                                           \
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,     \
        .cb.member = callback, .user_data = seen                                      \
    }

ucp_request_param_t on_send(struct seen *seen) { return WITH(send, sent); }
ucp_request_param_t on_tag(struct seen *seen) { return WITH(recv, got_tag); }
ucp_request_param_t on_length(struct seen *seen) { return WITH(recv_stream, got_length); }

void on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    struct seen *seen = arg;
    CHECK(ep);
    seen->calls++;
    seen->status = status;
}

char *pattern(size_t length, int seed)
{
    char *bytes = buffers[buffer_count++] = malloc(length + 1);
    for (size_t i = 0; i < length; i++)
        bytes[i] = (char)(i + i / 251 + seed);
    return bytes;
}

static FILE *log_file;

void capture_log(void)
{
    char path[32];

    CHECK((log_file = tmpfile()));
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(log_file));
    setenv("UCX_LOG_FILE", path, 1);
}

int has_logged(const char *text)
{
    char said[8000] = "";

    CHECK(pread(fileno(log_file), said, sizeof said - 1, 0) >= 0);
    return strstr(said, text) != NULL;
}

int shares_memory(void)
{
    return !getenv("UCX_TLS") || strstr(getenv("UCX_TLS"), "posix");
}

static int passed, failed;
static pid_t children[sizeof cases / sizeof *cases];

static void wait_for_a_case(void)
{
    int status, i = 0;
    pid_t child = wait(&status);

    CHECK(child > 0);
    while (children[i] != child)
        i++;
    children[i] = 0;
    status ? failed++ : passed++;
    if (status)
        fprintf(stderr, "FAILED %s (%s)\n", cases[i].name, WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "a check");
}

/* JOBS says how many cases run at once. */
int main(int argc, char **argv)
{
    int jobs = getenv("JOBS") ? atoi(getenv("JOBS")) : 1, started = 0;

    for (int i = 0; i < case_count; i++) {
        if (argc > 1 && !strstr(cases[i].name, argv[1]))
            continue;
        CHECK((children[i] = fork()) >= 0);
        if (children[i] == 0) {
            alarm(60);
            cases[i].run();
            close_side(&a);
            close_side(&b);
            EQUAL(requests_cleaned, requests_made);
            while (buffer_count)
                free(buffers[--buffer_count]);
            exit(0);
        }
        if (++started - passed - failed >= jobs)
            wait_for_a_case();
    }
    while (passed + failed < started)
        wait_for_a_case();
    printf("%d passed, %d failed, 0 skipped\n", passed, failed);
    return failed || !passed;
}
