//! Every request, region, endpoint and worker may be dropped or leaked at any point.
//!
//! The tests that leak have `leak` in their names, so that valgrind can check the rest for leaks.

use std::{
    any::Any,
    cell::RefCell,
    mem,
    pin::Pin,
    rc::Rc,
    task::{self, Waker},
};

use ucp::{
    Am, AmId, AmMessage, Atomic, Iov, Region, RemoteRegion, Request, Rights, Status, Tag, TagMatch,
};

use crate::{
    common::on_each_transport,
    pair::Pair,
    tracked::{LIVE, Ledger, Tracked, assert_intact},
};

const TAG: Tag = Tag(5);
const AM: AmId = AmId(5);
/// Short, fragmented, and rendezvous longer than any ring.
const SIZES: [usize; 3] = [8, 20_000, 600_000];

#[derive(Clone, Copy, Debug)]
enum Op {
    TagSend,
    SyncSend,
    IovSend,
    AmSend,
    StreamSend,
    Put,
    TagRecv,
    IovRecv,
    ClaimedRecv,
    AmRecv,
    StreamRecv,
    Get,
    Fetch,
    Flush,
}

use Op::*;

const OPS: [Op; 14] = [
    TagSend,
    SyncSend,
    IovSend,
    AmSend,
    StreamSend,
    Put,
    TagRecv,
    IovRecv,
    ClaimedRecv,
    AmRecv,
    StreamRecv,
    Get,
    Fetch,
    Flush,
];

/// A request of any type.
trait Erased {
    fn poll_once(&mut self);
    fn cancel_it(&mut self);
    fn has_ended(&self) -> bool;
}

impl<T, B> Erased for Request<T, B> {
    fn poll_once(&mut self) {
        drop(Pin::new(self).poll(&mut task::Context::from_waker(Waker::noop())));
    }

    fn cancel_it(&mut self) {
        self.cancel();
    }

    fn has_ended(&self) -> bool {
        self.is_done()
    }
}

/// Checks what the other half received, if that has a request.
type Check = Option<Box<dyn FnOnce()>>;
type Inbox = Rc<RefCell<Vec<AmMessage<'static>>>>;

/// Worker `a` posts the operation under test, and `b` does the other half.
struct Rig {
    pair: Pair,
    ledger: Ledger,
    inboxes: [Inbox; 2],
    region: Region<Box<Tracked>>,
    remote: RemoteRegion,
}

impl Rig {
    fn new(context: &ucp::Context) -> Self {
        let (mut pair, inboxes) = (Pair::new(context), [Inbox::default(), Inbox::default()]);
        for (worker, inbox) in [&mut pair.a, &mut pair.b].into_iter().zip(inboxes.clone()) {
            worker.on_am(AM, move |_, message| inbox.borrow_mut().push(message.keep()));
        }
        let region =
            Region::map(context, Ledger::default().buffer(SIZES[2]), Rights::all()).unwrap();
        let remote = pair.to_b.import(region.key()).unwrap();
        Self { pair, ledger: Ledger::default(), inboxes, region, remote }
    }

    fn next_am(&mut self, side: usize) -> AmMessage<'static> {
        self.pair.until(|_| !self.inboxes[side].borrow().is_empty());
        self.inboxes[side].borrow_mut().remove(0)
    }

    /// Posts both halves, and returns `a`'s.
    fn post(&mut self, op: Op, len: usize) -> (Box<dyn Erased>, Check) {
        fn checked<T: 'static>(mut request: Request<T, Vec<u8>>) -> Check {
            Some(Box::new(move || match request.try_take() {
                Some(done) if done.result.is_ok() => assert_intact(&done.buf),
                _ => {}
            }))
        }
        let (buf, data, room) = (self.ledger.buffer(len), vec![LIVE; len], vec![0; len]);
        let halves = || Iov(vec![self.ledger.buffer(len / 2), self.ledger.buffer(len / 2)]);
        let Pair { a, b, to_a, to_b } = &self.pair;
        match op {
            TagRecv | IovRecv | ClaimedRecv => drop(to_a.tag_send(TAG, data)),
            AmRecv => drop(to_a.am_send(Am::new(AM).rendezvous(), &[], data)),
            StreamRecv => drop(to_a.stream_send(data)),
            _ => {}
        }
        let request: Box<dyn Erased> = match op {
            TagSend => return (Box::new(to_b.tag_send(TAG, buf)), checked(b.tag_recv(TAG, room))),
            SyncSend => {
                return (Box::new(to_b.tag_send_sync(TAG, buf)), checked(b.tag_recv(TAG, room)));
            }
            IovSend => {
                return (Box::new(to_b.tag_send(TAG, halves())), checked(b.tag_recv(TAG, room)));
            }
            StreamSend => {
                return (Box::new(to_b.stream_send(buf)), checked(to_a.stream_recv_all(room)));
            }
            AmSend => {
                let request = to_b.am_send(AM, b"header", buf);
                return (Box::new(request), checked(self.next_am(1).receive(room)));
            }
            Put => Box::new(self.remote.put(0, buf)),
            TagRecv => Box::new(a.tag_recv(TAG, buf)),
            IovRecv => Box::new(a.tag_recv(TAG, halves())),
            ClaimedRecv => {
                self.pair.until(|pair| pair.a.tag_probe(TAG).is_some());
                Box::new(self.pair.a.tag_claim(TAG).unwrap().receive(buf))
            }
            AmRecv => Box::new(self.next_am(0).receive(buf)),
            StreamRecv => Box::new(to_b.stream_recv_all(buf)),
            Get => Box::new(self.remote.get(0, buf)),
            Fetch => Box::new(self.remote.fetch(0, Atomic::Or(0_u64))),
            Flush => Box::new(to_b.flush()),
        };
        (request, None)
    }

    /// Lets everything that can still move do so, and throws away what nobody received.
    fn drain(&mut self) {
        self.pair.settle();
        for (worker, endpoint) in [(&self.pair.a, &self.pair.to_b), (&self.pair.b, &self.pair.to_a)]
        {
            while worker.tag_claim(TagMatch::ANY).is_some() {}
            assert_intact(&endpoint.stream_take().unwrap());
        }
        let mut bytes = vec![0; self.region.size()];
        self.region.read(0, &mut bytes).unwrap();
        assert_intact(&bytes);
    }
}

/// Applies `fate` to every kind of request, at several moments of its life. `fate` returns how
/// many buffers have been leaked so far.
fn each_request(fate: impl Fn(Box<dyn Erased>, &Ledger) -> usize) {
    on_each_transport(|context| {
        let mut rig = Rig::new(context);
        for (op, len) in OPS.into_iter().flat_map(|op| SIZES.map(|len| (op, len))) {
            for steps in [0, 1, 3] {
                println!("{op:?} of {len} bytes after {steps} steps");
                let (request, check) = rig.post(op, len);
                (0..steps).for_each(|_| rig.pair.step());
                let leaked = fate(request, &rig.ledger);
                rig.pair.until(|_| rig.ledger.live() == leaked);
                rig.pair.settle();
                check.into_iter().for_each(|check| check());
                rig.drain();
                rig.ledger.audit();
            }
        }
    });
}

#[test]
fn a_dropped_request_frees_its_buffer_only_after_the_last_use() {
    each_request(|request, _| {
        drop(request);
        0
    });
}

#[test]
fn a_future_may_be_dropped_after_a_poll() {
    each_request(|mut request, _| {
        request.poll_once();
        0
    });
}

#[test]
fn a_request_may_be_dropped_while_it_is_being_cancelled() {
    each_request(|mut request, _| {
        request.cancel_it();
        0
    });
}

#[test]
fn a_leaked_request_keeps_its_buffer() {
    each_request(|request, ledger| {
        let live = ledger.live();
        mem::forget(request);
        live
    });
}

/// Takes apart both sides of each operation in mid-flight, in each rotation of their parts.
fn each_teardown(leak_one: bool) {
    on_each_transport(|context| {
        for (round, op) in OPS.into_iter().cycle().take(2 * OPS.len()).enumerate() {
            let mut rig = Rig::new(context);
            let (request, check) = rig.post(op, SIZES[2]);
            (0..round % 3).for_each(|_| rig.pair.step());
            let Rig { pair: Pair { a, b, to_a, to_b }, ledger, inboxes, region, remote } = rig;
            let mut parts: Vec<Box<dyn Any>> = vec![
                Box::new(request),
                Box::new((to_b, remote)),
                Box::new(a),
                Box::new(region),
                Box::new((to_a, inboxes, check)),
                Box::new(b),
            ];
            println!("{op:?}, round {round}");
            parts.rotate_left(round % 6);
            if round >= OPS.len() {
                parts.reverse();
            }
            if leak_one {
                mem::forget(parts.remove(0));
            }
            drop(parts);
            assert!(leak_one || ledger.live() == 0, "a buffer outlived its worker and its request");
            ledger.audit();
        }
    });
}

#[test]
fn everything_may_be_dropped_in_any_order() {
    each_teardown(false);
}

#[test]
fn anything_may_be_leaked_while_the_rest_is_dropped() {
    each_teardown(true);
}

#[test]
fn dropping_the_worker_ends_every_request() {
    on_each_transport(|context| {
        for op in OPS {
            let mut rig = Rig::new(context);
            let (request, _check) = rig.post(op, SIZES[2]);
            let handle = rig.pair.a.handle();
            drop(rig.pair.a);
            assert!(request.has_ended(), "{op:?}");
            let late = handle.tag_recv(TAG, vec![1, 2]).try_take().unwrap();
            assert_eq!(
                (late.result.unwrap_err().status(), late.buf),
                (Status::Canceled, vec![1, 2])
            );
        }
    });
}

#[test]
fn a_dropped_region_is_out_of_its_peers_reach() {
    on_each_transport(|context| {
        let (mut pair, ledger) = (Pair::new(context), Ledger::default());
        for steps in 0..3 {
            let region = Region::map(context, ledger.buffer(SIZES[2]), Rights::all()).unwrap();
            let remote = pair.to_b.import(region.key()).unwrap();
            let (put, get) =
                (remote.put(0, vec![LIVE; SIZES[2]]), remote.get(0, vec![0; SIZES[2]]));
            (0..steps).for_each(|_| pair.step());
            drop(region);
            assert_eq!(ledger.live(), 0);
            drop(pair.wait(put));
            assert_intact(&pair.wait(get).buf);
            let stale = pair.wait(remote.get(0, vec![0; 8]));
            assert_eq!(stale.result.unwrap_err().status(), Status::RemoteAccess);
            ledger.audit();
        }
    });
}

#[test]
fn a_buffer_may_use_the_worker_from_its_destructor() {
    struct Noisy(Vec<u8>, ucp::Endpoint);
    impl AsRef<[u8]> for Noisy {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Noisy {
        fn drop(&mut self) {
            drop(self.1.tag_send(Tag(9), "dropped"));
        }
    }
    on_each_transport(|context| {
        let mut pair = Pair::new(context);
        drop(pair.to_b.tag_send_sync(TAG, Box::new(Noisy(vec![1], pair.to_b.clone()))));
        assert_eq!(pair.wait(pair.b.tag_recv(TAG, vec![0])).buf, [1]);
        assert_eq!(pair.wait(pair.b.tag_recv(Tag(9), vec![0; 7])).buf, b"dropped");
    });
}
