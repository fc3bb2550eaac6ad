//! What the verbs transports tell a user who has another path: which status, how soon, and which
//! writes may be lost.

use std::time::{Duration, Instant};

use ucs::{Error, Status};
use uct::{Access, Armed, Atomic, AtomicOp, Caps, Refused, Width};

use super::{
    buffer::{Buffer, Target},
    net::{End, Net},
    node::State,
    op::{Call, Op},
    verbs::assert_says,
};
use crate::harness::{config, count, readable, set_faults, skip};

cases![
    only_unacknowledged_writes_are_in_doubt,
    a_write_whose_acknowledgement_is_lost_is_in_doubt,
    a_queue_pair_that_has_failed_still_counts,
    a_dead_device_ends_a_sever_and_then_rests,
    puts_on_a_device_that_dies_later_are_not_in_doubt,
    a_port_that_goes_down_fails_the_impatient_at_once,
    silence_exhausts_the_patience,
    a_receiver_that_is_not_ready_costs_no_patience,
    silence_on_the_only_path_is_no_verdict,
    the_address_follows_the_port,
    a_call_to_a_dropped_interface_is_unreachable,
];

const PATIENCE: Duration = Duration::from_millis(200);

fn is_rc() -> bool {
    config().transport == "rc_verbs"
}

/// A connection, and 200 words at its far end.
struct Writer {
    net: Net,
    a: End,
    target: Target,
    ones: Buffer,
    next: usize,
}

impl Writer {
    fn new() -> Self {
        set_faults("");
        let net = Net::new(Caps::SEVER, &[("RC_TIMEOUT", "20ms")], false);
        let (net, a, b) = net.with_peer(false);
        let target = net.targets(a, b, 1600, Access::all()).remove(0);
        target.buffer.write(0, &[0; 1600]);
        let ones = Buffer::local(&*net[a].md, 8);
        ones.write(0, &1_u64.to_ne_bytes());
        Self { net, a, target, ones, next: 0 }
    }

    /// Sets the next words to 1, with every kind of write that counts.
    fn write(&mut self, words: usize) {
        let (net, a) = (&mut self.net, self.a);
        let ops = net.claimed(&[Op::PutShort, Op::PutBcopy]);
        for word in self.next..self.next + words {
            let at = self.target.at(8 * word);
            if word % 16 == 2 && net.has(Caps::ATOMIC_BASIC) {
                let add = Atomic::new(AtomicOp::Add, Width::U64, 1);
                net.post(a, |iface, _| iface.atomic(a.ep, add, at, None)).unwrap();
            } else {
                net.call(a, ops[word % ops.len()], &Call::rma(&self.ones, 0..8, at)).unwrap();
            }
        }
        self.next += words;
    }

    /// Posts requests of the kinds that do not count.
    fn distract(&mut self) {
        let call = Call::rma(&self.ones, 0..8, self.target.at(1592));
        self.net.call(self.a, Op::PutZcopy, &call).unwrap();
        self.net.send(self.a, 0..3);
    }

    fn land(&mut self) {
        let want = 1_u64.to_ne_bytes().repeat(self.next);
        self.net.until("the writes", |_| {
            (self.target.buffer.read(0..want.len()) == want).then_some(())
        });
        self.net.linger();
    }

    fn in_doubt(&mut self) -> usize {
        self.net[self.a].with(|iface| iface.writes_in_doubt(self.a.ep))
    }

    fn sever(&mut self) -> u64 {
        let (bound, a) = (self.in_doubt() as u64, self.a);
        let token = self.net[a].sever(a.ep);
        let lost = self.net.finish(a, token).unwrap();
        assert!(lost <= bound, "{lost} writes are in doubt, after a bound of {bound}");
        self.net.until("the other tokens", |net| net.seen(a).in_flight.is_empty().then_some(()));
        lost
    }
}

fn only_unacknowledged_writes_are_in_doubt() {
    let mut it = Writer::new();
    it.write(45);
    it.land();
    set_faults("blackhole=all");
    it.write(3);
    it.distract();
    it.write(4);
    assert_eq!(it.sever(), 7);
}

fn a_write_whose_acknowledgement_is_lost_is_in_doubt() {
    let mut it = Writer::new();
    it.write(5);
    it.land();
    set_faults("acks=lost");
    it.write(1);
    it.land();
    assert_eq!(it.sever(), 1);
}

fn a_queue_pair_that_has_failed_still_counts() {
    let mut it = Writer::new();
    it.write(40);
    it.land();
    set_faults("qp_error=once");
    let a = it.a;
    it.net[a].with(|iface| iface.cork(a.ep));
    let call = Call::rma(&it.ones, 0..8, it.target.at(1592));
    for _ in 0..3 {
        it.net[a].try_post(|iface, token| Op::PutBcopy.post(iface, a.ep, &call, token)).unwrap();
    }
    it.net[a].with(|iface| iface.uncork(a.ep));
    // SRD has one queue pair for all peers, which cannot be revived.
    let status = if is_rc() { Status::Io } else { Status::NoDevice };
    assert_eq!(it.net.failure(a).status(), status);
    it.net.linger();
    assert_eq!(it.sever(), 3);
}

fn a_dead_device_ends_a_sever_and_then_rests() {
    let mut it = Writer::new();
    let (a, contact) = (it.a, it.net[it.a].contact.clone());
    let (other, _) = it.net.connect(a, a);
    it.write(20);
    it.net.flush(a);
    set_faults("blackhole=all");
    it.write(5);
    set_faults("adapter=dead");
    assert_eq!(it.sever(), 5);
    let error = it.net.failure(other);
    assert_eq!(error.status(), Status::NoDevice);
    assert_says(&error, &["fatal"]);
    it.net.linger();
    let node = &mut it.net[a];
    assert_eq!((node.progress(), node.arm()), (0, Armed::Yes));
    assert!(!node.has_event(Duration::ZERO) && !node.wants_control());
    let reach = node.with(|iface| iface.reach(contact.peer()));
    assert_eq!(reach.unwrap_err().status(), Status::NoDevice);
}

/// Only `control` runs between the two, as while a program computes.
fn puts_on_a_device_that_dies_later_are_not_in_doubt() {
    let mut it = Writer::new();
    let a = it.a;
    it.write(12);
    let end = Instant::now() + Duration::from_millis(300);
    while Instant::now() < end {
        it.net[a].with(|iface| readable(iface.control_fd().unwrap(), Duration::from_millis(20)));
        it.net[a].control();
    }
    set_faults("adapter=dead");
    assert_eq!(it.sever(), 0);
}

/// Connects with a patience from the start.
fn connect_impatiently(net: &mut Net, a: End, b: End) -> (End, End) {
    let contacts = [a, b].map(|end| net[end].contact.clone());
    if !is_rc() {
        let near = net.start_connect(a, &contacts[1]).unwrap();
        net[a].with(|iface| iface.set_patience(near.ep, PATIENCE));
        return (net.connected(near).unwrap(), net.accepted(b));
    }
    let ((near, ours), (far, theirs)) = (net.create_ep(a), net.create_ep(b));
    net[a].with(|iface| iface.set_patience(near.ep, PATIENCE));
    net.connect_ep(near, &contacts[1], &theirs);
    net.connect_ep(far, &contacts[0], &ours);
    (near, far)
}

/// The error of a new endpoint that has a patience.
fn impatient_call(net: &mut Net, a: End, b: End) -> Error {
    let contact = net[b].contact.clone();
    let call = net.start_connect(a, &contact).unwrap();
    net[a].with(|iface| iface.set_patience(call.ep, PATIENCE));
    net.failure(call)
}

fn a_port_that_goes_down_fails_the_impatient_at_once() {
    set_faults("");
    let (mut net, a, b) = Net::new(Caps::empty(), &[("RC_TIMEOUT", "inf")], false).with_peer(false);
    let (idle, _) = connect_impatiently(&mut net, a, b);
    net.linger();
    set_faults("port=down");
    let error = net.failure(idle);
    assert_eq!(error.status(), Status::NoDevice);
    assert_says(&error, &["is DOWN"]);
    let contact = net[b].contact.clone();
    let reach = net[a].with(|iface| iface.reach(contact.peer())).map_err(|error| error.status());
    let refusal = if is_rc() {
        assert_eq!(reach, Err(Status::NoDevice));
        net[a].with(|iface| iface.create_ep()).unwrap_err()
    } else {
        assert_eq!(reach, Ok(u8::MAX));
        impatient_call(&mut net, a, b)
    };
    assert_eq!(refusal.status(), Status::NoDevice);
    set_faults("");
    for (near, far) in [(a, b), connect_impatiently(&mut net, a, b)] {
        net.send(near, 0..50);
        net.expect(far, 0..50);
    }
}

fn silence_exhausts_the_patience() {
    set_faults("");
    let (mut net, a, b) = Net::new(Caps::empty(), &[("RC_TIMEOUT", "inf")], false).with_peer(false);
    let (near, far) = connect_impatiently(&mut net, a, b);
    net.send(near, 0..3);
    net.expect(far, 0..3);
    // An idle endpoint has nothing unanswered, and earlier quiet does not count.
    wait(&mut net, 2 * PATIENCE);
    set_faults("blackhole=all");
    let start = Instant::now();
    net.send(near, 3..4);
    let error = net.failure(near);
    assert_eq!(error.status(), Status::TimedOut, "{error}");
    assert!(start.elapsed() > PATIENCE / 3, "it gave up after {:?}", start.elapsed());
    if !is_rc() {
        assert_eq!(impatient_call(&mut net, a, b).status(), Status::TimedOut);
    }
    // Where the device bounces, the verdict does not wait for its own retries.
    assert!(config().name != "srd" || error.cause().contains("200ms"), "{error}");
}

fn wait(net: &mut Net, time: Duration) {
    let end = Instant::now() + time;
    net.until("time to pass", |_| (Instant::now() > end).then_some(()));
}

fn a_receiver_that_is_not_ready_costs_no_patience() {
    if config().transport == "ud_verbs" {
        skip("no device answers for a receiver on UD");
    }
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (near, far) = connect_impatiently(&mut net, a, b);
    set_faults("rnr=1");
    let (before, sent) = (count("refusals"), net.fill(near, 0));
    wait(&mut net, 3 * PATIENCE);
    assert!(count("refusals") > before);
    set_faults("");
    net.expect(far, 0..sent);
    assert_eq!(net.failed(near).map(|error| error.to_string()), None);
}

/// `TimedOut` would say that the peer has been silent for all of `UCX_UD_TIMEOUT`.
fn silence_on_the_only_path_is_no_verdict() {
    if config().transport != "srd" {
        skip("only SRD has both a device that gives up, and no other lane beside it");
    }
    let (mut net, a, _) = Net::pair(Caps::empty());
    set_faults("blackhole=all");
    net.send(a, 0..1);
    assert_eq!(net.failure(a).status(), Status::ConnectionReset);
}

fn the_address_follows_the_port() {
    if !config().is_roce() {
        skip("the mock changes only a RoCE port's address");
    }
    let (mut net, a, b) = Net::pair(Caps::empty());
    let old = net[a].contact.address.clone();
    set_faults("gids=none");
    net.linger();
    assert!(matches!(net.seen(a).eps[&a.ep], State::Open));
    set_faults("subnet=1");
    assert_eq!([a, b].map(|end| net.failure(end).status()), [Status::NoDevice; 2]);
    assert_eq!(net.try_send(a, 0), Err(Refused::Failed));
    for end in [a, b] {
        let node = &mut net[end];
        node.contact.address = node.with(|iface| iface.address());
    }
    assert_ne!(net[a].contact.address, old);
    let (near, far) = net.connect(a, b);
    net.send(near, 0..50);
    net.expect(far, 0..50);
}

fn a_call_to_a_dropped_interface_is_unreachable() {
    if config().transport != "srd" {
        skip("only EFA says that a queue pair does not exist");
    }
    let (mut net, a, b) = Net::pair(Caps::empty());
    let contact = net[b].contact.clone();
    net.linger();
    net.remove(b);
    assert_eq!(net.failure(a).status(), Status::ConnectionReset);
    let call = net.start_connect(a, &contact).unwrap();
    assert_eq!(net.failure(call).status(), Status::Unreachable);
}
