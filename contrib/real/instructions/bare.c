/* The least that a program can do to send 8 bytes over SRD and see them complete. */
#include <infiniband/efadv.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { MESSAGES = 2000, BURST = 200, QKEY = 7 };

static struct ibv_qp *open_qp(struct ibv_pd *pd)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 2 * BURST, NULL, NULL, 0);
    MUST(cq);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_DRIVER,
        .cap = {.max_send_wr = BURST, .max_recv_wr = BURST, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = 8},
    };
    struct ibv_qp *qp = efadv_create_driver_qp(pd, &init, EFADV_QP_DRIVER_TYPE_SRD);
    MUST(qp);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
    return qp;
}

__attribute__((noinline, noclone)) void measured(struct ibv_qp *qp, struct ibv_ah *ah, uint32_t to, uint64_t first)
{
    uint64_t message;
    struct ibv_sge sge = {.addr = (uintptr_t)&message, .length = sizeof message};
    struct ibv_send_wr *bad, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
        .wr.ud = {.ah = ah, .remote_qpn = to, .remote_qkey = QKEY},
    };
    struct ibv_cq *cq = qp->send_cq;
    struct ibv_wc wc;
    for (uint64_t number = first; number < first + BURST; number++) {
        wr.wr_id = message = number;
        MUST(!ibv_post_send(qp, &wr, &bad));
        while (ibv_poll_cq(cq, 1, &wc) == 0) {
        }
        MUST(wc.status == IBV_WC_SUCCESS);
    }
}

int main(void)
{
    static uint64_t inbox[BURST];
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    MUST(pd);
    struct ibv_mr *mr = ibv_reg_mr(pd, inbox, sizeof inbox, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_ah_attr path = {.is_global = 1, .port_num = 1};
    MUST(mr && !ibv_query_gid(context, 1, 0, &path.grh.dgid));
    struct ibv_ah *ah = ibv_create_ah(pd, &path);
    MUST(ah);
    struct ibv_qp *sender = open_qp(pd), *receiver = open_qp(pd);

    for (int first = 0; first < MESSAGES; first += BURST) {
        for (int slot = 0; slot < BURST; slot++) {
            struct ibv_sge sge = {.addr = (uintptr_t)&inbox[slot], .length = sizeof *inbox, .lkey = mr->lkey};
            struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
            MUST(!ibv_post_recv(receiver, &wr, &bad));
        }
        measured(sender, ah, receiver->qp_num, first);
        struct ibv_wc wc;
        for (int left = BURST; left > 0;) {
            int count = ibv_poll_cq(receiver->recv_cq, 1, &wc);
            MUST(count == 0 || (count == 1 && wc.status == IBV_WC_SUCCESS && wc.byte_len == 8));
            left -= count;
        }
    }
    printf("%d messages\n", MESSAGES);
}
