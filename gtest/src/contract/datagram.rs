//! What `ud_verbs` and `srd` promise beyond the contract, under the mock's faults.

use std::time::Duration;

use ucs::{SpanMut, Status};
use uct::{Access, Caps, Identity, Refused};

use super::{
    buffer::Buffer,
    net::{End, Net},
    node::{Contact, Node, Seen, State},
    op::{Call, Op},
};
use crate::harness::{
    Patience, Process, address_handles, assert_same, config, is_slow, pattern, readable, scaled,
    set_faults, skip,
};

cases![
    order_survives_every_fault_at_once,
    late_copies_of_a_connect_make_no_endpoint,
    many_senders_overrun_one_receiver,
    a_low_memlock_limit_only_slows_it,
    control_alone_resends_and_acknowledges,
    an_idle_connection_lives_on_and_hardly_ticks,
    a_dropped_interface_fails_its_peers_at_once,
    former_peers_give_back_their_address_handles,
    silence_is_explained,
    a_dead_peer_is_explained,
    a_stopped_queue_pair_is_revived_or_explained,
    ud_on_efa_is_not_revived,
    a_link_that_comes_back_loses_nothing,
    a_bad_key_is_explained_and_spares_the_endpoint,
];

fn is_ud() -> bool {
    config().transport == "ud_verbs"
}

/// Whether the device may be one that waits without limit for a receive buffer.
fn device_retries() -> bool {
    !is_ud() && (!config().is_mock() || config().profile == Some("efa-gen1"))
}

fn pair(settings: &[(&str, &str)]) -> (Net, End, End) {
    Net::new(Caps::AM_BCOPY, settings, false).with_peer(false)
}

fn exchange(net: &mut Net, a: End, b: End, count: usize) {
    for first in (0..count).step_by(50) {
        net.send(a, first..first + 50);
        net.send(b, first..first + 50);
    }
    for end in [a, b] {
        net.expect(end, 0..count.next_multiple_of(50));
        net.flush(end);
    }
}

/// Proves that the case has lost or bounced a message, unless the device retries by itself.
#[track_caller]
fn assert_resent(net: &mut Net, end: End) {
    assert!(net[end].with(|iface| iface.retransmits()) > 0 || device_retries());
}

#[track_caller]
fn assert_says(error: &ucs::Error, words: &[&str]) {
    let (text, host, device) = (error.to_string(), ucs::log::host_name(), &config().devices()[0]);
    for word in words.iter().chain(&[Contact::NAME, &host, device, "GID", "QP 0x"]) {
        assert!(text.contains(word), "{word:?} is missing from: {text}");
    }
}

fn order_survives_every_fault_at_once() {
    set_faults("loss=0.2,dup=0.2,reorder=0.5,rnr=0.5,seed=3");
    let (mut net, a, b) = pair(&[]);
    exchange(&mut net, a, b, scaled(1000));
    assert_resent(&mut net, a);
}

fn late_copies_of_a_connect_make_no_endpoint() {
    set_faults("dup=1,reorder=0.5");
    let (mut net, mut a, mut b) = pair(&[]);
    for _ in 0..scaled(50) {
        net[b].close(b.ep);
        net[a].close(a.ep);
        (a, b) = net.connect(a, b);
    }
    net.linger();
    assert_eq!(net.seen(b).eps.len(), 1);
    exchange(&mut net, a, b, 50);
}

/// Together the windows exceed the receive queue, which drops or bounces the rest.
fn many_senders_overrun_one_receiver() {
    let (mut net, a, b) = pair(&[("UD_TIMEOUT", "inf")]);
    let pairs: Vec<_> = (0..48).map(|_| net.connect(a, b)).collect();
    for &(near, _) in &pairs {
        for number in 0..16 {
            net.drive("room to send", |net| net[a].step(), |net| net.try_send(near, number).ok());
        }
    }
    if !is_ud() && !device_retries() {
        let bounced = |net: &mut Net| (net[a].with(|it| it.retransmits()) > 0).then_some(());
        net.drive("a bounce", |net| net[a].step(), bounced);
    }
    pairs.iter().for_each(|&(_, far)| net.expect(far, 0..16));
    // A real device may deliver so slowly that the receiver keeps up.
    if config().is_mock() {
        assert_resent(&mut net, a);
    }
}

fn a_low_memlock_limit_only_slows_it() {
    set_faults("memlock=64k");
    let mut node = Node::new(&config().settings(&[]), false);
    let contact = node.contact.clone();
    let (ep, len) =
        node.with(|it| (it.connect(contact.peer()).unwrap(), it.attr().limits.am_bcopy));
    node.seen().add(ep, State::Connecting);
    let (mut patience, mut sent) = (Patience::new("200 messages"), 0);
    while node.seen().messages.len() < 200 {
        let mut pack = |mut out: SpanMut<'_>| _ = out.copy_from(pattern(sent, len)[..].into());
        if sent < 200 && node.with(|it| it.am_bcopy(ep, 0, len..=len, &mut pack)).is_ok() {
            sent += 1;
        } else {
            patience.note(node.step());
        }
    }
    for (number, message) in node.seen().messages.iter().enumerate() {
        assert_same(&message.data, &pattern(number as u64, len), number);
    }
}

fn control_alone_resends_and_acknowledges() {
    let (mut net, a, b) = pair(&[("KEEPALIVE_INTERVAL", "5ms")]);
    set_faults("loss=0.3,rnr=0.7");
    (0..8).for_each(|number| _ = net.try_send(a, number).unwrap());
    let token = net[a].try_post(|iface, token| iface.flush(a.ep, token)).unwrap();
    let step = |net: &mut Net| [a, b].map(|end| net[end].control()).is_empty();
    net.drive("a flush", step, |net| net.seen(a).completed.remove(&token)).unwrap();
    net.expect(b, 0..8);
}

fn an_idle_connection_lives_on_and_hardly_ticks() {
    let ticks = |net: &mut Net, end: End, limit| {
        net[end].with(|iface| readable(iface.control_fd().unwrap(), limit))
    };
    let (mut net, a, b) = pair(&[("UD_TIMEOUT", "inf"), ("KEEPALIVE_INTERVAL", "100s")]);
    let lone = net.add(false);
    exchange(&mut net, a, b, 50);
    let rests = (0..50).any(|_| {
        net.linger();
        !ticks(&mut net, a, Duration::from_millis(600))
    });
    assert!(rests && !ticks(&mut net, lone, Duration::ZERO));

    let timeout = if is_slow() { 3000 } else { 300 };
    let (mut net, a, b) = pair(&[("UD_TIMEOUT", &format!("{timeout}ms"))]);
    (0..timeout / 10).for_each(|_| net.linger());
    exchange(&mut net, a, b, 50);
}

fn a_dropped_interface_fails_its_peers_at_once() {
    let (mut net, a, b) = pair(&[("UD_TIMEOUT", "inf"), ("KEEPALIVE_INTERVAL", "inf")]);
    net.linger();
    net.remove(a);
    assert_eq!(net.failure(b).status(), Status::ConnectionReset);
}

/// On the mock each process is a port of its own, and so takes a handle of its own.
fn former_peers_give_back_their_address_handles() {
    const PEERS: u64 = 48;
    if is_slow() {
        skip("it starts too many processes for this machine");
    }
    let mut net = Net::new(Caps::AM_BCOPY, &[], false);
    let mut most = address_handles();
    for _ in 0..PEERS {
        let mut peer = Process::spawn(|link| {
            let mut net = Net::new(Caps::AM_BCOPY, &[], false);
            let end = net.connect_over(link, false);
            net.expect(end, 0..3);
            net.failure(end);
        });
        let end = net.connect_over(&mut peer.link, true);
        net.send(end, 0..3);
        net.flush(end);
        net[end].close(end.ep);
        peer.join(|| net.step());
        net.linger();
        most = most.max(address_handles());
    }
    let left = address_handles();
    assert!(most > 0 && left <= PEERS / 2, "{left} handles are left of at most {most}");
}

fn silence_is_explained() {
    let (mut net, a, _) = pair(&[("UD_TIMEOUT", "200ms")]);
    set_faults("blackhole=all");
    let error = net.failure(a);
    // On a slow machine, SRD's device gives up first.
    if !is_ud() && error.cause().contains("vendor code 13") {
        return assert_says(&error, &["stopped answering"]);
    }
    assert_says(&error, &["security group"]);
    assert_eq!(error.status(), Status::TimedOut, "{error}");
}

fn a_dead_peer_is_explained() {
    let mut net = Net::new(Caps::AM_BCOPY, &config().impatient(), false);
    let mut peer = Process::spawn(|link| {
        let mut net = Net::new(Caps::AM_BCOPY, &[], false);
        net.connect_over(link, false);
        net.note(link);
    });
    let a = net.connect_over(&mut peer.link, true);
    peer.kill();
    let words: &[_] = if is_ud() { &["UCX_UD_TIMEOUT"] } else { &["send", "vendor code 9"] };
    assert_eq!(
        net.failure(a).status(),
        if is_ud() { Status::TimedOut } else { Status::Unreachable }
    );
    assert_says(&net.failure(a), &[words, &["probably gone"]].concat());
}

fn a_stopped_queue_pair_is_revived_or_explained() {
    let (mut net, a, b) = pair(&config().impatient());
    if is_ud() && !config().is_efa() {
        set_faults("qp_error=0.01,seed=5");
        exchange(&mut net, a, b, scaled(1000));
        return assert_resent(&mut net, a);
    }
    set_faults("qp_error=1");
    net.try_send(a, 0).unwrap();
    let token = net[a].try_post(|iface, token| iface.flush(a.ep, token)).unwrap();
    assert_says(&net.failure(a), &["the queue pair has stopped"]);
    assert!(net.finish(a, token).is_err());
    assert_eq!(net.try_send(a, 1), Err(Refused::Failed));
    let contact = net[b].contact.clone();
    assert!(net.start_connect(a, &contact).is_err());
}

/// EFA's provider cannot reuse a queue pair that was reset with requests outstanding.
fn ud_on_efa_is_not_revived() {
    if is_ud() {
        skip("this configuration has no EFA");
    }
    let ud = uct::components().into_iter().find(|it| it.name() == "ud_verbs").unwrap();
    let md = ud.open(&config().device(), &config().settings(&[("UD_TIMEOUT", "inf")])).unwrap();
    let (identity, mut seen) = (Identity::random().unwrap(), Seen::default());
    let mut iface = md.open_iface(&identity).unwrap();
    let contact = Contact { identity, address: iface.address() };
    set_faults("qp_error=1");
    let ep = iface.connect(contact.peer()).unwrap();
    seen.add(ep, State::Connecting);
    let mut patience = Patience::new("the endpoint to fail");
    while !matches!(seen.eps[&ep], State::Failed(_)) {
        patience.note(iface.progress(&mut seen) > 0);
    }
    assert!(iface.connect(contact.peer()).is_err());
}

fn a_link_that_comes_back_loses_nothing() {
    if !is_ud() {
        skip("the device gives up on a peer by itself");
    }
    let (mut net, a, b) = pair(&[]);
    set_faults("port=down");
    let next = net.fill(a, 0);
    net.linger();
    set_faults("");
    net.send(a, next..100);
    net.expect(b, 0..100);
}

fn a_bad_key_is_explained_and_spares_the_endpoint() {
    let (mut net, a, b) = Net::pair(Caps::GET_ZCOPY | Caps::PUT_BCOPY);
    let (local, target) = (Buffer::local(&*net[a].md, 8), net.targets(a, b, 8, Access::all()));
    let call = Call::rma(&local, 0..8, target[0].at(4));
    let token = net.call(a, Op::GetZcopy, &call).unwrap();
    assert_says(&net.finish(a, token).unwrap_err(), &["RDMA read", "vendor code 7", "key"]);
    // A write without a token fails the flush behind it, and no other.
    let flush = |net: &mut Net| net.post(a, |iface, token| iface.flush(a.ep, token)).unwrap();
    net.send(a, [0]);
    let before = flush(&mut net);
    net.call(a, Op::PutBcopy, &call).unwrap();
    let flushes = [before, flush(&mut net), flush(&mut net)];
    assert_eq!(flushes.map(|token| net.finish(a, token).is_ok()), [true, false, true]);
    net.expect(b, [0]);
    exchange(&mut net, a, b, 50);
}
