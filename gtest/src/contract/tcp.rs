//! What only `tcp` must get right: routes, ports, silence, and a peer's bytes as input.

use std::{
    fs::File,
    io::{Read, Write},
    net::TcpListener,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use nix::sched::{CloneFlags, setns};
use ucs::{Settings, Status};
use uct::{Access, Caps, Identity, Iface};

use super::{
    buffer::Buffer,
    net::{End, Net},
    node::{Contact, Seen, State},
    op::{Call, Op},
    socket::{assert_names, knock, tcp_listener},
};
use crate::harness::{
    Patience, config, hide_send_queues,
    netns::{self, ip},
    pattern, skip,
};

cases![
    a_drain_looks_at_every_socket,
    a_kernel_that_hides_its_send_queue_neither_hangs_nor_fools_a_flush,
    a_registration_that_ends_stops_a_put,
    a_registration_that_ends_fails_a_get,
    malformed_frames_fail_only_their_endpoint,
    a_peer_that_reads_no_replies_is_dropped,
    listeners_keep_to_the_port_range,
    a_silent_host_is_dead,
    a_peer_that_only_stops_reading_is_alive,
    a_close_leaves_every_accepted_message_to_the_kernel,
    routes_are_ranked_and_each_rail_keeps_to_its_link,
];

fn a_kernel_that_hides_its_send_queue_neither_hangs_nor_fools_a_flush() {
    hide_send_queues();
    let (mut net, a, b) = Net::pair(Caps::empty());
    let spin_alone = |net: &mut Net| (0..1000).for_each(|_| _ = net[a].step());
    (0..5).for_each(|number| _ = net.try_send(a, number).unwrap());
    let token = net[a].try_post(|iface, token| iface.flush(a.ep, token)).unwrap();
    spin_alone(&mut net);
    assert!(net.seen(a).in_flight.contains(&token), "nobody has confirmed the messages");
    net.finish(a, token).unwrap();
    net.expect(b, 0..5);

    let may_exit = |net: &mut Net, end: End| net[end].with(|iface| iface.prepare_exit(false));
    net.try_send(a, 5).unwrap();
    assert!(!may_exit(&mut net, a));
    spin_alone(&mut net);
    assert!(!may_exit(&mut net, a), "nobody has confirmed the last message");
    net.until("both to be ready", |net| (may_exit(net, a) & may_exit(net, b)).then_some(()));
    net.expect(b, [5]);
}

fn a_drain_looks_at_every_socket() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (c, d) = net.connect(a, b);
    // Progress favours a busy socket, and after many polls in vain skips most calls.
    for idle_polls in [0, 5000, 5001] {
        for number in 0..100 {
            net.send(a, [number]);
            net.expect(b, [number]);
        }
        (0..idle_polls).for_each(|_| _ = net[b].progress());
        net.send(c, [0]);
        let token = net.post(c, |iface, token| iface.flush(c.ep, token)).unwrap();
        let step = |net: &mut Net| net[c].step();
        net.drive("a flush", step, |net| net.seen(c).completed.remove(&token)).unwrap();
        let mut seen = Seen::default();
        seen.add(d.ep, State::Open);
        while net[b].with(|iface| iface.drain(&mut seen)) > 0 {}
        assert_eq!(seen.messages.len(), 1);
    }
}

/// Starts a transfer that is longer than the kernel's buffers, and ends its registration.
fn interrupted(op: Op) -> (Net, End, ucs::Result<u64>) {
    const LEN: usize = 64 << 20;
    let (mut net, a, b) = Net::pair(Caps::empty());
    let mut target = net.targets(a, b, LEN, Access::all()).remove(0);
    let local = Buffer::local(&*net[a].md, LEN);
    local.write(LEN - 4, b"ours");
    target.buffer.write(LEN - 4, b"late");
    let token = net.call(a, op, &Call::rma(&local, 0..LEN, target.at(0))).unwrap();
    net.until("the target to start", |net| (net[b].progress() > 0).then_some(()));
    target.buffer.deregister();
    let result = net.finish(a, token);
    assert_ne!(local.read(LEN - 4..LEN), b"late");
    net.send(a, 0..10);
    net.expect(b, 0..10);
    assert_eq!(target.buffer.read(LEN - 4..LEN), b"late");
    (net, a, result)
}

fn a_registration_that_ends_stops_a_put() {
    let (mut net, a, ..) = interrupted(Op::PutZcopy);
    let token = net.post(a, |iface, token| iface.flush(a.ep, token)).unwrap();
    assert_eq!(net.finish(a, token).unwrap_err().status(), Status::RemoteAccess);
    net.flush(a);
}

fn a_registration_that_ends_fails_a_get() {
    assert_eq!(interrupted(Op::GetZcopy).2.unwrap_err().status(), Status::RemoteAccess);
}

/// A bare socket that `to` has accepted, by way of a greeting that `from` makes for it.
fn impostor(net: &mut Net, from: End, to: End) -> (File, End) {
    if config().name == "tcp_tls" {
        skip("a relayed greeting opens nothing");
    }
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut contact = net[to].contact.clone();
    let mut socket = knock(&contact);
    contact.address[9..11].copy_from_slice(&relay.local_addr().unwrap().port().to_le_bytes());
    let call = net.start_connect(from, &contact).unwrap();
    net.linger();
    let mut greeting = [0; 32];
    relay.accept().unwrap().0.read_exact(&mut greeting).unwrap();
    net[from].close(call.ep);
    socket.write_all(&greeting).unwrap();
    (socket, net.accepted(to))
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn malformed_frames_fail_only_their_endpoint() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    for (frame, cause) in [
        (&[0][..], "unknown kind"),
        (&[1 | 1 << 60], "too long"),
        (&[4 | 9 << 8, 0, 0, 0, 0], "unknown atomic"),
        (&[7 | 8 << 16, 0], "no get asked for"),
        (&[8, 0], "no request"),
    ] {
        let (mut socket, end) = impostor(&mut net, a, b);
        socket.write_all(&words(frame)).unwrap();
        let error = net.failure(end);
        assert_eq!(error.status(), Status::Protocol);
        assert_names(&error, &[cause, "127.0.0.1"]);
    }
    net.send(a, 0..10);
    net.expect(b, 0..10);
}

fn a_peer_that_reads_no_replies_is_dropped() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let target = net.targets(a, b, 8192, Access::all()).remove(0);
    let (mut socket, end) = impostor(&mut net, a, b);
    let gets = words(&[3 | 8192 << 16, target.key.words[0], target.at(0).address]).repeat(100);
    let error = net.until("the flood to end", |net| {
        let _dropped_by_now = socket.write_all(&gets);
        net.failed(end)
    });
    assert_names(&error, &["more requests"]);
}

fn listeners_keep_to_the_port_range() {
    netns::enter().unwrap_or_else(|why| skip(why));
    let mut net = Net::new(Caps::empty(), &[("TCP_PORT_RANGE", "7000-7001")], false);
    let ends = [Net::FIRST, net.add(false)];
    assert_eq!(ends.map(|end| tcp_listener(&net[end].contact).port()), [7000, 7001]);
    let third = net[Net::FIRST].md.open_iface(&Identity::random().unwrap());
    assert_names(&third.err().unwrap(), &["UCX_TCP_PORT_RANGE=7000-7001"]);
}

fn impatient_pair() -> (Net, End, End) {
    Net::new(Caps::empty(), &config().impatient(), false).with_peer(false)
}

fn a_silent_host_is_dead() {
    netns::enter().unwrap_or_else(|why| skip(why));
    let (mut net, sender, idler) = impatient_pair();
    ip("link set lo down");
    net.send(sender, [0]);
    for end in [sender, idler] {
        let error = net.failure(end);
        assert_eq!(error.status(), Status::TimedOut, "{error}");
    }
}

fn a_peer_that_only_stops_reading_is_alive() {
    let (mut net, a, b) = impatient_pair();
    let count = net.fill(a, 0);
    let end = Instant::now() + Duration::from_secs(6);
    net.drive("time to pass", |net| net[a].step(), |_| (Instant::now() > end).then_some(()));
    net.expect(b, 0..count);
    assert!(net.failed(a).is_none());
}

fn a_close_leaves_every_accepted_message_to_the_kernel() {
    // The kernel's buffer stays small, or grows past what a process may ask for.
    for sizes in ["4096 16384 65536", "4096 16384 4194304", "4096 12000000 12000000"] {
        netns::enter().unwrap_or_else(|why| skip(why));
        std::fs::write("/proc/sys/net/ipv4/tcp_wmem", sizes).unwrap_or_else(|error| skip(error));
        let (mut net, a, b) = Net::pair(Caps::empty());
        let (len, mut count) = (net.attr.limits.am_bcopy, 0);
        let mut send = || net[a].with(|iface| iface.am_bcopy(a.ep, 1, len..=len, &mut |_| {}));
        while send().is_ok() {
            count += 1;
        }
        net[a].close(a.ep);
        net.try_send(b, 0).unwrap();
        net.failure(b);
        assert_eq!(net[b].seen().messages.len(), count, "with buffers of {sizes}");
    }
}

/// An interface on a device of the current network namespace, once that has a carrier.
fn open(device: &str) -> (Box<dyn Iface>, Contact) {
    let (identity, mut patience) = (Identity::random().unwrap(), Patience::new("a carrier"));
    loop {
        if let Ok(md) = config().component().open(device, &Settings::default()) {
            let iface = md.open_iface(&identity).unwrap();
            let address = iface.address();
            return (iface, Contact { identity, address });
        }
        patience.note(false);
    }
}

fn routes_are_ranked_and_each_rail_keeps_to_its_link() {
    let new_host = || {
        netns::enter().unwrap_or_else(|why| skip(why));
        File::open("/proc/thread-self/ns/net").unwrap()
    };
    let inner = "link add inner type veth peer name end; address add 172.17.0.1/16 dev inner;
        link set inner up; link set end up";
    let (far, near) = (new_host(), new_host());
    let far_path = format!("/proc/{}/fd/{}", std::process::id(), far.as_raw_fd());
    let rails = |last| {
        ip(&format!(
            "address add 10.1.0.{last}/24 dev four; address add fd01::{last}/64 dev six nodad;
             link set four up; link set six up; {inner}"
        ));
        ["four", "six", "inner", "lo"]
    };
    for name in ["four", "six"] {
        ip(&format!("link add {name} type veth peer name {name} netns {far_path}"));
    }
    let devices = rails(1);
    let found = config().component().devices(&Settings::default()).unwrap();
    let four = found.iter().find(|device| device.name == "four").unwrap();
    assert_names(four.fault.as_ref().unwrap(), &["no carrier"]);
    setns(&far, CloneFlags::CLONE_NEWNET).unwrap();
    let mut theirs = rails(2).map(open);
    setns(&near, CloneFlags::CLONE_NEWNET).unwrap();
    let mut ours = devices.map(open);

    let nearest = |from: &(Box<dyn Iface>, _)| -> Vec<_> {
        (0..4).filter(|&to| matches!(from.0.reach(theirs[to].1.peer()), Ok(0))).collect()
    };
    assert_eq!(ours.each_ref().map(nearest), [vec![0], vec![1], vec![], vec![]]);
    assert_names(&ours[3].0.reach(theirs[3].1.peer()).unwrap_err(), &["loopback"]);
    for ((ours, _), (theirs, contact)) in ours.iter_mut().zip(&mut theirs).take(2) {
        let (mut seen, mut accepted) = (Seen::default(), Seen::default());
        let (ep, mut patience) = (ours.connect(contact.peer()).unwrap(), Patience::new("a call"));
        seen.add(ep, State::Connecting);
        while matches!(seen.eps[&ep], State::Connecting) {
            ours.control(&mut seen);
            theirs.control(&mut accepted);
            patience.note(false);
        }
        ours.am_short(ep, 1, 0, pattern(0, 8000)[..].into()).unwrap();
        while accepted.messages.is_empty() {
            patience.note(theirs.progress(&mut accepted) > 0);
        }
    }
    let counters = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    for rail in ["four:", "six:"] {
        let sent = counters.split_whitespace().skip_while(|&word| word != rail).nth(9);
        assert!(sent.unwrap().parse::<usize>().unwrap() > 8000, "{counters}");
    }
}
