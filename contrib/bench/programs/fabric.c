/* The seconds for one tagged message through the libfabric provider that FI_PROVIDER names. */
#include "common.h"

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>

typedef struct {
    struct fid_ep *ep;
    struct fid_cq *cq;
    fi_addr_t address;
    size_t max_inject;
} link_t;
/* True while it is in flight. */
typedef int request_t;

static void progress(const link_t *link)
{
    struct fi_cq_entry entries[16];
    ssize_t count = fi_cq_read(link->cq, entries, 16);
    MUST(count > 0 || count == -FI_EAGAIN);
    while (count-- > 0)
        *(request_t *)entries[count].op_context = 0;
}

static inline int must_retry(const link_t *link, ssize_t result)
{
    MUST(result == 0 || result == -FI_EAGAIN);
    if (result)
        progress(link);
    return result != 0;
}

static inline void post_send(const link_t *link, request_t *request, const void *data, size_t len)
{
    *request = len > link->max_inject;
    while (must_retry(link, *request ? fi_tsend(link->ep, data, len, NULL, link->address, 1, request)
                                     : fi_tinject(link->ep, data, len, link->address, 1)))
        ;
}

static inline void post_receive(const link_t *link, request_t *request, void *room, size_t len)
{
    *request = 1;
    while (must_retry(link, fi_trecv(link->ep, room, len, NULL, FI_ADDR_UNSPEC, 1, 0, request)))
        ;
}

static inline void finish(const link_t *link, request_t *request)
{
    while (*request)
        progress(link);
}

#include "loops.h"

static link_t join(const char *provider, int socket)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    char ours[MAX_ADDRESS], theirs[MAX_ADDRESS] = "";
    size_t len = sizeof ours;
    link_t link;

    hints->caps = FI_TAGGED;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup(provider);
    const char *host = strcmp(provider, "shm") ? "127.0.0.1" : NULL;
    MUST(!fi_getinfo(FI_VERSION(1, 17), host, NULL, host ? FI_SOURCE : 0, hints, &info));
    MUST(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    MUST(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
    MUST(!fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &link.cq, NULL));
    MUST(!fi_endpoint(domain, info, &link.ep, NULL) && !fi_ep_bind(link.ep, &av->fid, 0));
    MUST(!fi_ep_bind(link.ep, &link.cq->fid, FI_SEND | FI_RECV) && !fi_enable(link.ep));
    MUST(!fi_getname(&link.ep->fid, ours, &len));
    swap(socket, ours, len, theirs, sizeof theirs);
    MUST(fi_av_insert(av, theirs, 1, &link.address, 0, NULL) == 1);
    link.max_inject = info->tx_attr->inject_size;
    return link;
}

int main(int argc, char **argv)
{
    read_arguments(argc, argv);
    MUST(getenv("FI_PROVIDER"));
    int socket = become_pair();
    peer = join(getenv("FI_PROVIDER"), socket);
    report(measure_messages());
    meet(socket);
    /* This removes its file from /dev/shm. */
    fi_close(&peer.ep->fid);
    _exit(rank == 0 && await_children());
}
