/* Two workers of one process pass tagged 8-byte messages back and forth: one at a time, or with any argument in bursts.
 * It runs on any libucp. */
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { WARM_UP = 1000, MESSAGES = 4000, BURST = 40, TAG = 5 };

static ucp_worker_h workers[2];
static ucp_ep_h endpoints[2];
static long turns;

/* Waits for a request of worker `side`. The other worker runs only if that is not enough. */
static inline void finish(void *request, int side)
{
    if (request == NULL)
        return;
    MUST(!UCS_PTR_IS_ERR(request));
    ucs_status_t status;
    for (;;) {
        turns++;
        ucp_worker_progress(workers[side]);
        if ((status = ucp_request_check_status(request)) != UCS_INPROGRESS)
            break;
        ucp_worker_progress(workers[!side]);
    }
    MUST(status == UCS_OK);
    ucp_request_free(request);
}

/* The same with no progress if it has ended already. */
static inline void settle(void *request, int side)
{
    if (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_OK)
        ucp_request_free(request);
    else
        finish(request, side);
}

static inline __attribute__((always_inline)) void exchange(uint64_t count)
{
    const ucp_request_param_t plain = {.op_attr_mask = 0};
    for (uint64_t number = 0; number < count; number++) {
        int from = number % 2;
        uint64_t sent = number, got = ~number;
        void *receive = ucp_tag_recv_nbx(workers[!from], &got, sizeof got, TAG, UINT64_MAX, &plain);
        finish(ucp_tag_send_nbx(endpoints[from], &sent, sizeof sent, TAG, &plain), from);
        finish(receive, !from);
        MUST(got == sent);
    }
}

static inline __attribute__((always_inline)) void exchange_bursts(uint64_t count)
{
    const ucp_request_param_t plain = {.op_attr_mask = 0};
    for (uint64_t first = 0; first < count; first += BURST) {
        int from = first / BURST % 2;
        uint64_t sent[BURST], got[BURST];
        void *sends[BURST], *receives[BURST];
        for (int i = 0; i < BURST; i++) {
            sent[i] = first + i, got[i] = ~sent[i];
            receives[i] = ucp_tag_recv_nbx(workers[!from], &got[i], sizeof *got, TAG, UINT64_MAX, &plain);
        }
        /* With nothing between them, they are close enough for a batch even under valgrind. */
        for (int i = 0; i < BURST; i++)
            sends[i] = ucp_tag_send_nbx(endpoints[from], &sent[i], sizeof *sent, TAG, &plain);
        for (int i = 0; i < BURST; i++)
            settle(sends[i], from);
        for (int i = 0; i < BURST; i++) {
            settle(receives[i], !from);
            MUST(got[i] == sent[i]);
        }
    }
}

__attribute__((noinline, noclone)) void measured(int in_bursts)
{
    in_bursts ? exchange_bursts(MESSAGES) : exchange(MESSAGES);
}

int main(int argc, char **argv)
{
    (void)argv;
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    MUST(ucp_init(&features, NULL, &context) == UCS_OK);
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    for (int side = 0; side < 2; side++)
        MUST(ucp_worker_create(context, &single, &workers[side]) == UCS_OK);
    for (int side = 0; side < 2; side++) {
        ucp_address_t *address;
        size_t length;
        MUST(ucp_worker_get_address(workers[!side], &address, &length) == UCS_OK);
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
        MUST(ucp_ep_create(workers[side], &to, &endpoints[side]) == UCS_OK);
        ucp_worker_release_address(workers[!side], address);
    }
    exchange(WARM_UP);
    if (argc > 1)
        exchange_bursts(WARM_UP);
    turns = 0;
    measured(argc > 1);
    printf("%d messages in %ld turns of progress\n", MESSAGES, turns);
    fflush(stdout);
    _Exit(0);
}
