/* The loops of `rucx perftest -t tag_lat` and `-t tag_bw`, for 8 bytes, through the C API.
 * Usage: c-api ROUND_TRIPS MESSAGES. It forks its peer, and pins the two to CPUs 0 and 1. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { WINDOW = 32 };
static const ucp_request_param_t plain;
static ucp_worker_h worker;
static ucp_ep_h ep;
static long out, in;
static int serves;

static void *send_one(void) { return ucp_tag_send_nbx(ep, &out, sizeof out, 1, &plain); }
static void *receive_one(void) { return ucp_tag_recv_nbx(worker, &in, sizeof in, 1, -1, &plain); }

static void finish(void *request)
{
    ucs_status_t status;
    if (!request)
        return;
    MUST(UCS_PTR_IS_PTR(request));
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    MUST(status == UCS_OK);
    ucp_request_free(request);
}

static void ping_pong(long count)
{
    while (count--) {
        finish(serves ? receive_one() : send_one());
        finish(serves ? send_one() : receive_one());
    }
}

static void flood(long count)
{
    void *window[WINDOW] = {0}, *request;
    unsigned oldest = 0;

    while (count--) {
        if ((request = serves ? receive_one() : send_one())) {
            window[oldest++ % WINDOW] = request;
            finish(window[oldest % WINDOW]);
            window[oldest % WINDOW] = NULL;
        }
    }
    for (int i = 0; i < WINDOW; i++)
        finish(window[i]);
    finish(serves ? send_one() : receive_one());
}

static double microseconds(void (*loop)(long), long count)
{
    struct timespec start, end;
    loop(count / 10);
    clock_gettime(CLOCK_MONOTONIC, &start);
    loop(count);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count;
}

int main(int argc, char **argv)
{
    static char peer[4096];
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_ep_params_t to_peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)peer};
    ucp_context_h context;
    ucp_address_t *address;
    size_t length;
    cpu_set_t cpu;
    int sockets[2], status = 0;

    MUST(argc == 3 && !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    serves = fork() == 0;
    CPU_ZERO(&cpu);
    CPU_SET(serves, &cpu);
    MUST(!sched_setaffinity(0, sizeof cpu, &cpu) && !ucp_init(&features, NULL, &context));
    MUST(!ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    MUST(!ucp_worker_get_address(worker, &address, &length) && write(sockets[serves], address, length) > 0);
    MUST(read(sockets[serves], peer, sizeof peer) > 0 && !ucp_ep_create(worker, &to_peer, &ep));
    ucp_worker_release_address(worker, address);

    double latency = microseconds(ping_pong, atol(argv[1])) / 2, rate = 1 / microseconds(flood, atol(argv[2]));
    if (!serves)
        printf("latency %.4f us\nrate %.4f M/s\n", latency, rate);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return !serves && (wait(&status) < 0 || status);
}
