/* Two RoCE devices with a queue pair each, and ways to print what they do. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SIZE = 1 << 20, DEPTH = 16, QKEY = 0x1234, INLINE = 64, PATIENCE_MS = 10000, QUIET_MS = 150 };
enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

#define NEED(x) ((x) ? (void)0 : (printf(" FAILED at line %d: %s (errno %d)\n", __LINE__, #x, errno), exit(1)))
#define SHOW(x) printf(" %s=%ld", #x, (long)(x))

struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct ibv_ah *ah; /* towards the other end */
    struct ibv_gid_entry gid;
    unsigned char *bytes;
};

/* `a` sends, and starts with a pattern in its buffer; `b` starts with zeros. */
static struct end a, b;

/* What a case may change before it connects. */
static struct options {
    int srq, cqe, rnr_retry, b_access;
    /* Prints only whether a completion failed, where Soft-RoCE's status is not the specification's. */
    int any_error;
} options;

static void open_end(struct end *end, struct ibv_device *device)
{
    struct ibv_gid_entry gids[16];
    *end = (struct end){0};
    NEED(end->context = ibv_open_device(device));
    NEED(end->pd = ibv_alloc_pd(end->context));
    NEED(end->channel = ibv_create_comp_channel(end->context));
    NEED(end->bytes = aligned_alloc(4096, SIZE));
    for (int i = 0; i < SIZE; i++)
        end->bytes[i] = end == &a ? i % 251 + 1 : 0;
    NEED(end->mr = ibv_reg_mr(end->pd, end->bytes, SIZE, ALL));
    for (ssize_t i = ibv_query_gid_table(end->context, gids, 16, 0); i-- > 0;)
        if (gids[i].gid_type == IBV_GID_TYPE_ROCE_V2 && gids[i].gid.raw[0] == 0)
            end->gid = gids[i];
    NEED(end->gid.port_num == 1);
}

static void close_end(struct end *end)
{
    NEED(!end->qp || !ibv_destroy_qp(end->qp));
    NEED(!end->srq || !ibv_destroy_srq(end->srq));
    NEED(!end->cq || !ibv_destroy_cq(end->cq));
    NEED(!end->ah || !ibv_destroy_ah(end->ah));
    NEED(!ibv_dereg_mr(end->mr) && !ibv_dealloc_pd(end->pd));
    NEED(!ibv_destroy_comp_channel(end->channel) && !ibv_close_device(end->context));
    free(end->bytes);
}

static void create(struct end *end, enum ibv_qp_type type)
{
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = DEPTH, .max_sge = 1}};
    NEED(end->cq = ibv_create_cq(end->context, end == &b ? options.cqe : 64, end, end->channel, 0));
    if (end == &b && options.srq)
        NEED(end->srq = ibv_create_srq(end->pd, &srq));
    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .qp_type = type, .cap = {DEPTH, DEPTH, 3, 3, INLINE},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = end->pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | (type == IBV_QPT_RC ? IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ : 0),
    };
    NEED(end->qp = ibv_create_qp_ex(end->context, &init));
}

static struct ibv_ah_attr towards_peer(struct end *end)
{
    struct ibv_global_route grh = {.dgid = (end == &a ? b : a).gid.gid, .sgid_index = end->gid.gid_index, .hop_limit = 64};
    return (struct ibv_ah_attr){.grh = grh, .is_global = 1, .port_num = 1};
}

/* Moves to a state with the attributes that it requires, but for the bits in `flip`. */
static int move(struct end *end, enum ibv_qp_state state, int flip)
{
    static const int rc[IBV_QPS_ERR + 1] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
    };
    static const int ud[IBV_QPS_ERR + 1] = {[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, [IBV_QPS_RTS] = IBV_QP_SQ_PSN};
    struct ibv_qp_attr attr = {
        .qp_state = state, .port_num = 1, .qkey = QKEY, .qp_access_flags = end == &b ? options.b_access : ALL,
        .ah_attr = towards_peer(end), .path_mtu = IBV_MTU_1024, .dest_qp_num = (end == &a ? b : a).qp->qp_num,
        .rq_psn = 0xfffffe, .sq_psn = 0xfffffe, .max_dest_rd_atomic = 4, .max_rd_atomic = 4, .min_rnr_timer = 12,
        .retry_cnt = 6, .rnr_retry = options.rnr_retry, .timeout = 15,
    };
    return ibv_modify_qp(end->qp, &attr, (IBV_QP_STATE | (end->qp->qp_type == IBV_QPT_RC ? rc : ud)[state]) ^ flip);
}

static void bring_up(struct end *end)
{
    NEED(!move(end, IBV_QPS_INIT, 0) && !move(end, IBV_QPS_RTR, 0) && !move(end, IBV_QPS_RTS, 0));
}

static void connect_pair(enum ibv_qp_type type)
{
    struct ibv_ah_attr path = towards_peer(&a);
    create(&a, type);
    create(&b, type);
    bring_up(&a);
    bring_up(&b);
    if (type == IBV_QPT_UD)
        NEED(a.ah = ibv_create_ah(a.pd, &path));
}

static struct ibv_sge part(struct end *end, int offset, int length)
{
    return (struct ibv_sge){(uintptr_t)end->bytes + offset, length, end->mr->lkey};
}

static int receive_list(int id, struct ibv_sge *list, int count)
{
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list, .num_sge = count}, *bad;
    return b.srq ? ibv_post_srq_recv(b.srq, &wr, &bad) : ibv_post_recv(b.qp, &wr, &bad);
}

static void receive(int id, int length)
{
    struct ibv_sge sge = part(&b, 0, length);
    NEED(!receive_list(id, &sge, 1));
}

/* A signalled request from the start of a's buffer to the start of b's. It is valid until the next is made. */
static struct ibv_send_wr *request(int id, enum ibv_wr_opcode opcode, int length)
{
    static struct ibv_sge sge;
    static struct ibv_send_wr wr;
    sge = part(&a, 0, length);
    wr = (struct ibv_send_wr){.wr_id = id, .sg_list = &sge, .num_sge = length > 0, .opcode = opcode,
                              .send_flags = IBV_SEND_SIGNALED, .imm_data = htonl(77)};
    if (a.ah)
        wr.wr.ud = (typeof(wr.wr.ud)){a.ah, b.qp->qp_num, QKEY};
    else if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        wr.wr.atomic = (typeof(wr.wr.atomic)){(uintptr_t)b.bytes, 0, 0, b.mr->rkey};
    else
        wr.wr.rdma = (typeof(wr.wr.rdma)){(uintptr_t)b.bytes, b.mr->rkey};
    return &wr;
}

static int try_post(struct ibv_send_wr *wr)
{
    struct ibv_send_wr *bad = NULL;
    int error = ibv_post_send(a.qp, wr, &bad);
    NEED(!error || bad == wr);
    return error;
}

static void post(struct ibv_send_wr *wr)
{
    NEED(!try_post(wr));
}

static const char *name(struct end *end)
{
    return end == &a ? "a" : "b";
}

/* Waits for completions, and prints the fields that each defines. */
static void completions(struct end *end, int count)
{
    for (int waited = 0; count > 0;) {
        struct ibv_wc wc;
        int got = ibv_poll_cq(end->cq, 1, &wc);
        NEED(got >= 0 && waited < PATIENCE_MS);
        if (!got) {
            usleep(1000);
            waited++;
            continue;
        }
        count--;
        NEED(wc.qp_num == end->qp->qp_num);
        printf(" [%s %d %s", name(end), (int)wc.wr_id, wc.status && options.any_error ? "error" : ibv_wc_status_str(wc.status));
        if (!wc.status)
            SHOW(wc.opcode);
        if (!wc.status && (wc.opcode & IBV_WC_RECV || wc.opcode == IBV_WC_RDMA_READ))
            SHOW(wc.byte_len);
        if (!wc.status && wc.opcode & IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM)
            SHOW(ntohl(wc.imm_data));
        if (!wc.status && wc.opcode & IBV_WC_RECV && a.ah)
            SHOW(wc.wc_flags & IBV_WC_GRH), SHOW(wc.src_qp == a.qp->qp_num);
        printf("]");
    }
}

static void quiet(struct end *end)
{
    struct ibv_wc wc;
    usleep(QUIET_MS * 1000);
    printf(" [%s has %d more]", name(end), ibv_poll_cq(end->cq, 1, &wc));
}

static int readable(int fd, int ms)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, ms);
}

static void cq_event(int expected)
{
    struct ibv_cq *cq;
    void *context;
    int ready = readable(b.channel->fd, expected ? PATIENCE_MS : QUIET_MS);
    SHOW(ready);
    if (ready) {
        NEED(!ibv_get_cq_event(b.channel, &cq, &context) && cq == b.cq && context == &b);
        ibv_ack_cq_events(cq, 1);
    }
}

static void async_event(void *element)
{
    struct ibv_async_event event;
    NEED(readable(b.context->async_fd, PATIENCE_MS) && !ibv_get_async_event(b.context, &event));
    printf(" <%s>", ibv_event_type_str(event.event_type));
    SHOW((void *)event.element.qp == element);
    ibv_ack_async_event(&event);
}

static void state(struct end *end)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    usleep(QUIET_MS * 1000);
    NEED(!ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init));
    printf(" %s.state=%d", name(end), attr.qp_state);
}

/* How many bytes at b's `offset` equal a's first. */
static int matching(int offset)
{
    int count = 0;
    while (offset + count < SIZE && b.bytes[offset + count] == a.bytes[count])
        count++;
    return count;
}
