/* Prints what two RoCE devices do in each case, a line each. The lines must be the same on the mock and on Soft-RoCE. */
#include "rig.h"

#include <sys/mman.h>

static void rc_send_sizes(void)
{
    static const int sizes[] = {0, 1, 1024, 1025, 65536, 65537, SIZE};
    connect_pair(IBV_QPT_RC);
    for (int i = 0; i < 7; i++) {
        receive(i, SIZE);
        post(request(i, i % 2 ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, sizes[i]));
        completions(&a, 1), completions(&b, 1), SHOW(matching(0));
    }
}

static void rc_gather_and_scatter(void)
{
    connect_pair(IBV_QPT_RC);
    struct ibv_sge from[] = {part(&a, 0, 10), part(&a, 10, 70000), part(&a, 70010, 90)};
    struct ibv_sge to[] = {part(&b, 100000, 3), part(&b, 100003, 66000), part(&b, 166003, 9000)};
    struct ibv_send_wr *wr = request(1, IBV_WR_SEND, 0);
    wr->sg_list = from, wr->num_sge = 3;
    NEED(!receive_list(2, to, 3));
    post(wr);
    completions(&a, 1), completions(&b, 1), SHOW(matching(100000));
}

static void rc_inline_is_copied_at_once(void)
{
    connect_pair(IBV_QPT_RC);
    struct ibv_send_wr *wr = request(1, IBV_WR_SEND, INLINE);
    wr->send_flags |= IBV_SEND_INLINE, wr->sg_list->lkey = 0;
    post(wr);
    a.bytes[5] = 0;
    receive(2, 100);
    completions(&a, 1), completions(&b, 1), SHOW(b.bytes[5]);
    wr->sg_list->length = 600;
    SHOW(try_post(wr) != 0);
}

static void rc_unsignalled(void)
{
    connect_pair(IBV_QPT_RC);
    for (int i = 0; i < 3; i++) {
        struct ibv_send_wr *wr = request(i, IBV_WR_RDMA_WRITE, 8);
        wr->send_flags = i == 2 ? IBV_SEND_SIGNALED : 0;
        post(wr);
    }
    completions(&a, 1), quiet(&a), quiet(&b);
}

static void rc_write_and_read(void)
{
    connect_pair(IBV_QPT_RC);
    receive(9, 1);
    post(request(1, IBV_WR_RDMA_WRITE_WITH_IMM, 200000));
    completions(&a, 1), completions(&b, 1), SHOW(matching(0));
    post(request(2, IBV_WR_RDMA_READ, 400000));
    completions(&a, 1), SHOW(matching(0));
}

static void rc_empty_write_needs_no_key(void)
{
    connect_pair(IBV_QPT_RC);
    struct ibv_send_wr *wr = request(1, IBV_WR_RDMA_WRITE, 0);
    wr->wr.rdma.rkey = 0, wr->wr.rdma.remote_addr = 0;
    post(wr);
    completions(&a, 1);
}

static void rc_atomics(void)
{
    static const uint64_t operands[][2] = {{40, 0}, {2, 0}, {41, 7}, {42, 9}};
    connect_pair(IBV_QPT_RC);
    for (int i = 0; i < 4; i++) {
        struct ibv_send_wr *wr = request(i, i < 2 ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP, 8);
        wr->wr.atomic.compare_add = operands[i][0], wr->wr.atomic.swap = operands[i][1];
        post(wr);
        completions(&a, 1), SHOW(*(uint64_t *)a.bytes), SHOW(*(uint64_t *)b.bytes);
    }
}

static void rc_misaligned_atomic(void)
{
    connect_pair(IBV_QPT_RC);
    struct ibv_send_wr *wr = request(1, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    wr->wr.atomic.remote_addr += 4;
    /* A provider may refuse it at once, or leave that to the responder. */
    int refused = try_post(wr) != 0;
    struct ibv_wc wc;
    for (int waited = 0; !refused && waited < PATIENCE_MS; waited++, usleep(1000))
        refused = ibv_poll_cq(a.cq, 1, &wc) == 1 && wc.status == IBV_WC_REM_INV_REQ_ERR;
    SHOW(refused);
}

static void rc_bad_rkey_fails_both_ends(void)
{
    connect_pair(IBV_QPT_RC);
    receive(9, 8);
    struct ibv_send_wr *wr = request(1, IBV_WR_RDMA_WRITE, 8);
    wr->wr.rdma.rkey ^= 0x100000;
    post(wr);
    completions(&a, 1), completions(&b, 1), state(&a), state(&b), SHOW(matching(0));
    wr = request(2, IBV_WR_SEND, 8);
    wr->send_flags = 0;
    post(wr);
    completions(&a, 1);
}

static void rc_write_past_the_region(void)
{
    connect_pair(IBV_QPT_RC);
    struct ibv_send_wr *wr = request(1, IBV_WR_RDMA_WRITE, 16);
    wr->wr.rdma.remote_addr += SIZE - 8;
    post(wr);
    completions(&a, 1), SHOW(matching(SIZE - 8));
}

static void rc_region_without_the_right(void)
{
    connect_pair(IBV_QPT_RC);
    struct ibv_mr *mr = ibv_reg_mr(b.pd, b.bytes, SIZE, IBV_ACCESS_REMOTE_READ);
    for (int i = 0; i < 2; i++) {
        struct ibv_send_wr *wr = request(i, i ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, 8);
        wr->wr.rdma.rkey = mr->rkey;
        post(wr);
        completions(&a, 1);
    }
    NEED(!ibv_dereg_mr(mr));
}

static void rc_qp_without_the_right(void)
{
    options.b_access = IBV_ACCESS_REMOTE_READ;
    connect_pair(IBV_QPT_RC);
    post(request(1, IBV_WR_RDMA_WRITE, 8));
    completions(&a, 1), SHOW(matching(0));
}

static void rc_bad_lkey(void)
{
    options.any_error = 1;
    connect_pair(IBV_QPT_RC);
    struct ibv_send_wr *wr = request(1, IBV_WR_RDMA_WRITE, 8);
    wr->sg_list->lkey ^= 0x100000;
    post(wr);
    completions(&a, 1), state(&a), state(&b);
}

static void rc_receive_too_small(void)
{
    options.any_error = 1;
    connect_pair(IBV_QPT_RC);
    receive(8, 10), receive(9, 100);
    post(request(1, IBV_WR_SEND, 11));
    completions(&a, 1), completions(&b, 2), state(&a), state(&b);
}

static void rc_waits_for_a_receive(void)
{
    connect_pair(IBV_QPT_RC);
    post(request(1, IBV_WR_SEND, 8)), post(request(2, IBV_WR_RDMA_WRITE, 100));
    quiet(&a), SHOW(matching(0));
    receive(9, 8);
    completions(&a, 2), completions(&b, 1), SHOW(matching(0));
}

static void rc_gives_up_on_a_receive(void)
{
    options.rnr_retry = 2;
    connect_pair(IBV_QPT_RC);
    post(request(1, IBV_WR_SEND, 8)), post(request(2, IBV_WR_SEND, 8));
    completions(&a, 2), state(&a), state(&b);
}

static void rc_peer_is_gone(void)
{
    connect_pair(IBV_QPT_RC);
    NEED(!ibv_destroy_qp(b.qp));
    b.qp = NULL;
    post(request(1, IBV_WR_RDMA_WRITE, 8)), post(request(2, IBV_WR_RDMA_WRITE, 8));
    completions(&a, 2), state(&a);
}

static void rc_peer_is_late(void)
{
    create(&a, IBV_QPT_RC), create(&b, IBV_QPT_RC), bring_up(&a);
    post(request(1, IBV_WR_RDMA_WRITE, 8));
    usleep(10000);
    bring_up(&b);
    completions(&a, 1), SHOW(matching(0));
}

static void rc_error_flushes_and_reset_revives(void)
{
    connect_pair(IBV_QPT_RC);
    receive(1, 8), receive(2, 8);
    NEED(!move(&b, IBV_QPS_ERR, 0));
    completions(&b, 2);
    NEED(!move(&b, IBV_QPS_RESET, 0));
    bring_up(&b), receive(4, 8), post(request(5, IBV_WR_SEND, 8));
    completions(&a, 1), completions(&b, 1);
}

static void rc_builder(void)
{
    connect_pair(IBV_QPT_RC);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
    receive(9, 8);
    ibv_wr_start(qp);
    /* Soft-RoCE's provider takes data for inline only with the flag. */
    qp->wr_id = 1, qp->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    ibv_wr_send(qp), ibv_wr_set_inline_data(qp, a.bytes, 5);
    qp->wr_id = 2, qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.bytes + 100), ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.bytes, 3000);
    SHOW(ibv_wr_complete(qp));
    completions(&a, 2), completions(&b, 1), SHOW(matching(0)), SHOW(matching(100));
    ibv_wr_start(qp), ibv_wr_send(qp), ibv_wr_set_inline_data(qp, a.bytes, 5), ibv_wr_abort(qp);
    quiet(&a);
}

static void transitions(void)
{
    create(&a, IBV_QPT_RC), create(&b, IBV_QPT_RC);
    SHOW(move(&a, IBV_QPS_RTR, 0));
    SHOW(move(&a, IBV_QPS_INIT, IBV_QP_PORT));
    SHOW(move(&a, IBV_QPS_INIT, IBV_QP_QKEY));
    SHOW(move(&a, IBV_QPS_INIT, 0));
    SHOW(move(&a, IBV_QPS_RTS, 0));
    SHOW(move(&a, IBV_QPS_RTR, IBV_QP_MIN_RNR_TIMER));
    state(&a);
    SHOW(move(&a, IBV_QPS_RTR, 0));
    SHOW(move(&a, IBV_QPS_RTS, IBV_QP_TIMEOUT));
    SHOW(move(&a, IBV_QPS_RTS, 0));
    SHOW(move(&a, IBV_QPS_INIT, 0));
    state(&a);
}

static void srq_limit(void)
{
    options.srq = 1;
    connect_pair(IBV_QPT_RC);
    receive(7, 8), receive(8, 8), receive(9, 8);
    NEED(!ibv_modify_srq(b.srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
    post(request(1, IBV_WR_SEND, 8)), post(request(2, IBV_WR_SEND, 8));
    completions(&a, 2), completions(&b, 2), async_event(b.srq);
    NEED(!move(&b, IBV_QPS_ERR, 0));
    quiet(&b);
}

static void one_event_per_arming(void)
{
    connect_pair(IBV_QPT_RC);
    for (int i = 0; i < 3; i++)
        receive(i, 8);
    post(request(1, IBV_WR_SEND, 8));
    completions(&a, 1), completions(&b, 1), cq_event(0);
    NEED(!ibv_req_notify_cq(b.cq, 0));
    post(request(2, IBV_WR_SEND, 8)), post(request(3, IBV_WR_SEND, 8));
    cq_event(1), completions(&b, 2), cq_event(0);
    struct ibv_cq *cq;
    void *context;
    NEED(!fcntl(b.channel->fd, F_SETFL, O_NONBLOCK));
    SHOW(ibv_get_cq_event(b.channel, &cq, &context) == -1 && errno == EAGAIN);
}

static void solicited_events(void)
{
    connect_pair(IBV_QPT_RC);
    receive(8, 8), receive(9, 8);
    NEED(!ibv_req_notify_cq(b.cq, 1));
    post(request(1, IBV_WR_SEND, 8));
    completions(&b, 1), cq_event(0);
    struct ibv_send_wr *wr = request(2, IBV_WR_SEND, 8);
    wr->send_flags |= IBV_SEND_SOLICITED;
    post(wr);
    cq_event(1);
}

static void cq_overrun(void)
{
    options.cqe = 3;
    connect_pair(IBV_QPT_RC);
    NEED(b.cq->cqe < DEPTH);
    for (int i = 0; i <= b.cq->cqe; i++)
        receive(i, 8), post(request(i, IBV_WR_SEND, 8));
    async_event(b.cq);
}

static void ud_prefix(void)
{
    connect_pair(IBV_QPT_UD);
    receive(9, 1064), post(request(1, IBV_WR_SEND_WITH_IMM, 1024));
    completions(&a, 1), completions(&b, 1), SHOW(matching(40));
    SHOW(b.bytes[20]), SHOW(b.bytes[29]);
    SHOW(!memcmp(b.bytes + 32, a.gid.gid.raw + 12, 4)), SHOW(!memcmp(b.bytes + 36, b.gid.gid.raw + 12, 4));
    receive(8, 40), post(request(2, IBV_WR_SEND, 0));
    completions(&a, 1), completions(&b, 1);
}

static void ud_drops_silently(void)
{
    connect_pair(IBV_QPT_UD);
    post(request(1, IBV_WR_SEND, 1));
    completions(&a, 1), quiet(&b);
    receive(9, 100);
    struct ibv_send_wr *wr = request(2, IBV_WR_SEND, 2);
    wr->wr.ud.remote_qkey++;
    post(wr);
    wr = request(3, IBV_WR_SEND, 3);
    wr->wr.ud.remote_qpn += 1000;
    post(wr), post(request(4, IBV_WR_SEND, 4));
    completions(&a, 3), completions(&b, 1);
}

static void refusals(void)
{
    struct ibv_ah_attr local = {.port_num = 1};
    struct ibv_gid_entry gid;
    struct ibv_port_attr port;
    void *read_only = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    create(&a, IBV_QPT_RC);
    struct ibv_qp_init_attr init = {.send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 513}};
    SHOW(ibv_reg_mr(a.pd, a.bytes, 8, IBV_ACCESS_REMOTE_WRITE) ? 0 : errno);
    SHOW(ibv_reg_mr(a.pd, read_only, 8, IBV_ACCESS_LOCAL_WRITE) ? 0 : errno);
    munmap(read_only, 4096);
    SHOW(ibv_reg_mr(a.pd, read_only, 8, 0) ? 0 : errno);
    SHOW(ibv_create_ah(a.pd, &local) ? 0 : errno);
    SHOW(ibv_create_cq(a.context, 32768, NULL, NULL, 0) ? 0 : errno);
    SHOW(ibv_create_qp(a.pd, &init) ? 0 : errno);
    SHOW(ibv_query_gid_ex(a.context, 1, 100, &gid, 0));
    SHOW(ibv_query_port(a.context, 2, &port));
    SHOW(ibv_destroy_cq(a.cq));
    SHOW(ibv_dealloc_pd(a.pd));
}

static void run(struct ibv_device **devices, const char *title, void (*body)(void))
{
    options = (struct options){.cqe = 64, .rnr_retry = 7, .b_access = ALL};
    printf("%s:", title);
    open_end(&a, devices[0]), open_end(&b, devices[1]);
    body();
    close_end(&a), close_end(&b);
    printf("\n");
}

int main(void)
{
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    NEED(devices && count >= 2);
    setvbuf(stdout, NULL, _IOLBF, 0);
#define RUN(body) run(devices, #body, body)
    RUN(rc_send_sizes);
    RUN(rc_gather_and_scatter);
    RUN(rc_inline_is_copied_at_once);
    RUN(rc_unsignalled);
    RUN(rc_write_and_read);
    RUN(rc_empty_write_needs_no_key);
    RUN(rc_atomics);
    RUN(rc_misaligned_atomic);
    RUN(rc_bad_rkey_fails_both_ends);
    RUN(rc_write_past_the_region);
    RUN(rc_region_without_the_right);
    RUN(rc_qp_without_the_right);
    RUN(rc_bad_lkey);
    RUN(rc_receive_too_small);
    RUN(rc_waits_for_a_receive);
    RUN(rc_gives_up_on_a_receive);
    RUN(rc_peer_is_gone);
    RUN(rc_peer_is_late);
    RUN(rc_error_flushes_and_reset_revives);
    RUN(rc_builder);
    RUN(transitions);
    RUN(srq_limit);
    RUN(one_event_per_arming);
    RUN(solicited_events);
    RUN(cq_overrun);
    RUN(ud_prefix);
    RUN(ud_drops_silently);
    RUN(refusals);
    ibv_free_device_list(devices);
    return 0;
}
