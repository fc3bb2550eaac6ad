//! A scope outlasts every operation on what it borrows.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Wake},
};

use ucp::{Status, Tag, Worker};

use crate::{
    common::on_each_transport,
    pair::Pair,
    tracked::{LIVE, Ledger, assert_intact},
};

const LONG: usize = 1 << 20;

#[test]
fn a_scope_waits_for_leaked_requests() {
    on_each_transport(|context| {
        let mut pair = Pair::new(context);
        let (data, mut room) = (vec![7; LONG], vec![0; LONG]);
        let (echoed, _sent) =
            (pair.b.tag_recv(Tag(1), vec![0; LONG]), pair.to_a.tag_send(Tag(2), data.clone()));
        pair.a.scope(|scope| {
            mem::forget(pair.to_b.tag_send(Tag(1), scope.lend(&data)));
            mem::forget(scope.tag_recv(Tag(2), scope.lend(&mut room)));
        });
        assert!(room == data);
        drop(data);
        assert!(pair.wait(echoed).buf == room);
    });
}

#[test]
fn a_scope_drops_the_buffers_of_dropped_requests_before_it_ends() {
    on_each_transport(|context| {
        let (mut pair, ledger) = (Pair::new(context), Ledger::default());
        let received = pair.b.tag_recv(Tag(1), vec![0; LONG]);
        pair.a.scope(|scope| {
            drop(pair.to_b.tag_send_sync(Tag(1), scope.lend(ledger.buffer(LONG))));
            drop(scope.tag_recv(Tag(2), scope.lend(ledger.buffer(LONG))));
        });
        assert_eq!(ledger.live(), 0);
        assert!(pair.wait(received).buf == vec![LIVE; LONG]);
    });
}

#[test]
fn a_panic_ends_what_would_never_end() {
    on_each_transport(|context| {
        let (mut pair, ledger) = (Pair::new(context), Ledger::default());
        let (data, mut room) = (ledger.buffer(LONG), ledger.buffer(8));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pair.a.scope(|scope| {
                let _unmatched = pair.to_b.tag_send_sync(Tag(1), scope.lend(&*data));
                let _unsent = scope.tag_recv(Tag(2), scope.lend(&mut *room));
                resume_unwind(Box::new(41))
            })
        }));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&41));
        drop((data, room));

        let mut late = pair.b.tag_recv(Tag(1), vec![0; LONG]);
        // The forced close may have cut the connection to `b`.
        let mut third = Worker::new(context).unwrap();
        let to_a = third.connect(&pair.a.address().unwrap()).unwrap();
        third.wait(to_a.tag_send(Tag(2), "too late")).result.unwrap();
        assert_eq!(pair.wait(pair.a.tag_recv(Tag(2), vec![0; 8])).buf, b"too late");
        late.cancel();
        let late = pair.wait(late);
        assert!(late.result.is_err());
        assert_intact(&late.buf);
        ledger.audit();
    });
}

#[test]
fn a_waker_that_panics_cannot_cut_a_scope_short_or_leak_events() {
    struct Faulty;
    impl Wake for Faulty {
        fn wake(self: Arc<Self>) {
            resume_unwind(Box::new(42))
        }
    }
    on_each_transport(|context| {
        let (mut pair, mut room) = (Pair::new(context), [0; 8]);
        let (mut first, waker) = (pair.a.tag_recv(Tag(4), vec![]), Arc::new(Faulty).into());
        assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
        let behind = pair.a.tag_recv(Tag(3), vec![0; 6]);
        let _sent = (pair.to_a.tag_send(Tag(4), ""), pair.to_a.tag_send(Tag(3), "behind"));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pair.a.scope(|scope| mem::forget(scope.tag_recv(Tag(2), scope.lend(&mut room))));
        }));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&42));
        assert_eq!(pair.wait(behind).buf, b"behind");
        let _sent = pair.to_a.tag_send(Tag(2), "too late");
        assert_eq!(pair.wait(pair.a.tag_recv(Tag(2), vec![0; 8])).buf, b"too late");
        assert_eq!(room, [0; 8]);
    });
}

#[test]
fn another_worker_refuses_a_loan() {
    on_each_transport(|context| {
        let (mut pair, mut room) = (Pair::new(context), [0; 8]);
        pair.a.scope(|scope| {
            let done = pair.b.tag_recv(Tag(1), scope.lend(&mut room)).try_take().unwrap();
            assert_eq!(done.result.unwrap_err().status(), Status::InvalidParam);
        });
    });
}
