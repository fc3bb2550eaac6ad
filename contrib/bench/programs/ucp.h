/* Tagged messages through the UCX C API. The loader decides whether rucx or UCX carries them. */
#include "common.h"

#include <ucp/api/ucp.h>

typedef struct {
    ucp_worker_h worker;
    ucp_ep_h ep;
} link_t;
/* NULL once it has finished. */
typedef void *request_t;

static const ucp_request_param_t plain;

static inline ucp_context_h open_context_with(uint64_t features, int for_threads)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = features,
                           .mt_workers_shared = for_threads};
    ucp_context_h context;
    MUST(ucp_init(&params, NULL, &context) == UCS_OK);
    return context;
}

static inline ucp_context_h open_context(int for_threads) { return open_context_with(UCP_FEATURE_TAG, for_threads); }

static inline ucp_worker_h open_worker_in(ucp_context_h context, ucs_thread_mode_t mode)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    ucp_worker_h worker;
    MUST(ucp_worker_create(context, &params, &worker) == UCS_OK);
    return worker;
}

static inline ucp_worker_h open_worker(ucp_context_h context) { return open_worker_in(context, UCS_THREAD_MODE_SERIALIZED); }

/* Connects to the worker that does the same at the other end of `socket`, or with -1 to `worker` itself. */
static inline link_t join(ucp_worker_h worker, int socket)
{
    char theirs[MAX_ADDRESS];
    ucp_address_t *ours;
    size_t len;
    link_t link = {.worker = worker};

    MUST(ucp_worker_get_address(worker, &ours, &len) == UCS_OK && len <= sizeof theirs);
    if (socket >= 0)
        swap(socket, ours, len, theirs, sizeof theirs);
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = socket < 0 ? ours : (void *)theirs};
    MUST(ucp_ep_create(worker, &to, &link.ep) == UCS_OK);
    ucp_worker_release_address(worker, ours);
    return link;
}

static inline void post_send(const link_t *link, request_t *request, const void *data, size_t len)
{
    *request = ucp_tag_send_nbx(link->ep, data, len, 1, &plain);
}

static inline void post_receive(const link_t *link, request_t *request, void *room, size_t len)
{
    *request = ucp_tag_recv_nbx(link->worker, room, len, 1, -1, &plain);
}

/* With `yields`, it leaves the CPU to others while nothing happens. */
static inline void await(const link_t *link, request_t *request, int yields)
{
    ucs_status_t status;
    if (!*request)
        return;
    MUST(UCS_PTR_IS_PTR(*request));
    while ((status = ucp_request_check_status(*request)) == UCS_INPROGRESS)
        if (!ucp_worker_progress(link->worker) && yields)
            sched_yield();
    MUST(status == UCS_OK);
    ucp_request_free(*request);
    *request = NULL;
}

static inline void finish(const link_t *link, request_t *request) { await(link, request, 0); }

/* Ends both ranks without the time that closing takes. */
static inline void leave(int socket)
{
    meet(socket);
    _exit(rank == 0 && await_children());
}
