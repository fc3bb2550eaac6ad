use super::isolated;
use super::rig::*;

#[test]
fn a_buffer_changed_in_flight_is_noticed() {
    for (profile, kind) in [("ib", RC), ("efa", SRD)] {
        isolated(profile, "", &["changed in flight"], || {
            // With no receive, the send is read again however soon the thread first takes it.
            let (a, b) = pair(kind);
            a.post(1, wr::SEND, 1000);
            a.bytes()[500] = 1;
            b.receive(2, 0, 1000);
            assert_eq!((a.wait().status, b.wait().status, b.bytes()[500]), (0, 0, 1));
        });
    }
}

#[test]
fn an_overrun_cq_is_dead() {
    isolated("roce", "", &["CQ overrun"], || {
        let mut a = End::new(0, RC);
        a.cq = ibv_create_cq(a.context, 2, 0, Handle::NULL, 0);
        a.qp = a.create_qp(RC, 1, Handle::NULL).unwrap();
        a.connect(a.address());
        (0..3).for_each(|id| a.post(id, wr::RDMA_WRITE, 0));
        assert_eq!((a.async_event(), a.poll().is_err()), (event::CQ_ERR, true));
    });
}

#[test]
fn a_stale_registration_is_noticed_on_both_sides() {
    isolated("efa", "", &["a peer used", "stale registration"], || {
        let (a, b) = pair(SRD);
        assert_eq!(a.outcome(wr::RDMA_WRITE, 8), DONE);
        map(b.buffer);
        assert_eq!(a.outcome(wr::RDMA_WRITE, 8).0, status::REM_ACCESS_ERR);
        // Registering the new memory does not make the old key good.
        ibv_reg_mr(a.pd, map(a.buffer), SIZE, 1);
        assert_eq!(a.outcome(wr::RDMA_WRITE, 8), (status::LOC_PROT_ERR, 5));
    });
}

#[test]
fn regions_that_share_a_page_outlive_each_other() {
    isolated("ib", "", &[], || {
        let (a, _b) = pair(RC);
        ibv_dereg_mr(ibv_reg_mr(a.pd, a.buffer + SIZE - 8, 8, 0));
        assert_eq!(a.outcome(wr::RDMA_WRITE, 8), DONE);
    });
}

#[test]
fn what_a_request_uses_must_outlive_it() {
    isolated("efa", "", &["still uses the AH", "no longer"], || {
        let (a, _b) = pair(SRD);
        a.post(1, wr::SEND, 8);
        ibv_destroy_ah(a.ah);
        assert_eq!(a.wait().vendor_err, 4);
        let (a, b) = pair(UD);
        b.receive(1, 0, 100);
        ibv_dereg_mr(b.mr);
        a.post(2, wr::SEND, 8);
        assert_eq!(b.wait().status, status::LOC_PROT_ERR);
    });
}

#[test]
fn a_datagram_is_at_most_the_mtu() {
    isolated("roce", "", &["limit of 1024"], || {
        assert_eq!(pair(UD).0.outcome(wr::SEND, 1025).0, status::LOC_LEN_ERR)
    });
}

#[test]
fn unsignalled_sends_keep_their_slots_until_a_later_completion_is_polled() {
    isolated("ib", "", &[], || {
        let (a, _b) = pair(RC);
        let silent = [(wr::RDMA_WRITE, 0, 8); DEPTH as usize];
        assert_eq!(a.batch(0, &silent[1..]), 0);
        assert_eq!(a.outcome(wr::RDMA_WRITE, 8), DONE);
        assert_eq!(a.batch(0, &silent), 0);
        assert!(a.poll().unwrap().is_none());
        assert_eq!(a.batch(0, &silent[..1]), libc::ENOMEM);
    });
}

#[test]
fn objects_go_in_order_and_once() {
    isolated(
        "ib",
        "",
        &["still uses", "not a live QP", "leaks 1 PDs, 1 MRs", "no device is open"],
        || {
            let a = End::new(0, RC);
            assert_eq!(
                [ibv_destroy_cq(a.cq), ibv_destroy_qp(a.qp), ibv_destroy_qp(a.qp)],
                [libc::EBUSY, 0, libc::EINVAL]
            );
            assert_eq!([ibv_close_device(a.context), ibv_dealloc_pd(a.pd)], [0, libc::EINVAL]);
        },
    );
}

#[test]
fn an_unacknowledged_event_would_hang() {
    isolated("ib", "qp_error=1", &["would hang"], || {
        let (a, _b) = pair(RC);
        a.post(1, wr::SEND, 8);
        query(|out| ibv_get_async_event(a.context, out)).unwrap();
        assert_eq!(ibv_destroy_qp(a.qp), 0);
    });
}

#[test]
fn a_ud_receive_needs_room_for_the_prefix() {
    isolated("ib", "", &[], || {
        let (a, b) = pair(UD);
        b.receive(1, 0, 47);
        assert_eq!((a.outcome(wr::SEND, 8), b.wait().status), (DONE, status::LOC_LEN_ERR));
    });
}
