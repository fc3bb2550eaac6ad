//! Closing, dropping and dying.

use uct::{Access, Caps, Refused};

use super::{
    buffer::Buffer,
    net::{End, Net},
    node::Contact,
    op::{Call, Op},
};
use crate::{Link, Process, assert_same, pattern, scaled, skip, subject};

cases![
    a_close_fails_the_peer_after_its_flushed_messages,
    a_close_ends_every_token_and_then_is_silent,
    a_close_leaves_other_endpoints_alone,
    a_sever_doubts_every_put_that_is_missing_and_none_that_is_old,
    a_reused_id_gets_nothing_of_the_old_connection,
    a_dropped_interface_touches_no_buffer,
    flushed_messages_outlive_their_sender,
    a_death_fails_only_that_peers_endpoint,
    a_flush_of_messages_needs_no_running_peer,
];

fn impatient(needs: Caps) -> Net {
    Net::new(needs, &subject().impatient(), false)
}

fn a_close_fails_the_peer_after_its_flushed_messages() {
    let (mut net, a, b) = impatient(Caps::AM_BCOPY | Caps::CONNECT_TO_IFACE).with_peer(false);
    net.seen(b).reluctant = true;
    net.send(a, 0..100);
    net.flush(a);
    net[a].close(a.ep);
    net.failure(b);
    net.expect(b, 0..100);
    for number in 0..3 {
        assert_eq!(net.try_send(b, number), Err(Refused::Failed));
    }
    assert_eq!(net.post(b, |iface, token| iface.flush(b.ep, token)), Err(Refused::Failed));
    net.linger();
}

/// Posts as much of each kind as fits without progress. Returns the buffer that gets write.
fn load(net: &mut Net, a: End, b: End) -> Buffer {
    const LEN: usize = 1 << 18;
    let [from, into] = [(); 2].map(|()| Buffer::local(&*net[a].md, LEN));
    let ops = net.claimed(&[Op::GetZcopy, Op::GetBcopy, Op::PutZcopy, Op::AmZcopy, Op::AmBcopy]);
    let has_rma = !Op::AM.contains(&ops[0]);
    let targets = if has_rma { net.targets(a, b, LEN, Access::all()) } else { vec![] };
    targets.iter().for_each(|target| target.buffer.write(0, &pattern(1, LEN)));
    for &op in ops.iter().cycle().take(scaled(200)) {
        let local = if Op::GET.contains(&op) { &into } else { &from };
        let remote = targets.first().map(|target| target.at(0));
        let call = Call { remote, ..Call::am(0, &[0; 8], local, 0..op.room(&net.attr).min(LEN)) };
        let posted = net[a].try_post(|iface, token| op.post(iface, a.ep, &call, token));
        assert!(matches!(posted, Ok(_) | Err(Refused::Full)), "{op:?}: {posted:?}");
    }
    let _maybe_full = net[a].try_post(|iface, token| iface.flush(a.ep, token));
    into
}

fn assert_left_alone(net: &mut Net, buffer: &Buffer) {
    buffer.write(0, &[0xee; 1 << 18]);
    net.linger();
    assert_same(&buffer.read(0..1 << 18), &[0xee; 1 << 18], "a buffer that was given back");
}

fn a_close_ends_every_token_and_then_is_silent() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    if net.has(Caps::AM_BCOPY) {
        net.send(b, 0..3);
    }
    let into = load(&mut net, a, b);
    net[a].close(a.ep);
    // The peer takes no part: ending the tokens must not depend on it.
    let ended = |net: &mut Net| net.seen(a).in_flight.is_empty().then_some(());
    net.drive("the tokens of a closed endpoint", |net| net[a].step(), ended);
    assert_left_alone(&mut net, &into);
}

fn a_close_leaves_other_endpoints_alone() {
    let (mut net, a, b) = Net::pair(Caps::AM_BCOPY);
    let (near, far) = net.connect(a, b);
    net.send(near, 0..50);
    net.fill(a, 0);
    net[a].close(a.ep);
    net[b].close(b.ep);
    net.send(near, 50..scaled(2000));
    net.expect(far, 0..scaled(2000));
    net.flush(near);
}

fn a_sever_doubts_every_put_that_is_missing_and_none_that_is_old() {
    const OLD: usize = 21;
    const PUTS: usize = 50;
    let (mut net, a, b) = Net::pair(Caps::SEVER | Caps::PUT_BCOPY);
    let (local, target) = (Buffer::plain(1), net.targets(a, b, PUTS, Access::all()).remove(0));
    local.write(0, &[1]);
    target.buffer.write(0, &[0; PUTS]);
    let landed = || target.buffer.read(0..PUTS).iter().take_while(|&&byte| byte == 1).count();
    for byte in 0..PUTS {
        if byte == OLD {
            net.until("the old puts to be confirmed", |net| {
                (net[a].with(|iface| iface.writes_in_doubt(a.ep)) == 0).then_some(())
            });
            assert_eq!(landed(), OLD);
        }
        net.call(a, Op::PutBcopy, &Call::rma(&local, 0..1, target.at(byte))).unwrap();
    }
    let token = net[a].sever(a.ep);
    let in_doubt = net.finish(a, token).unwrap() as usize;
    assert!((PUTS - landed()..=PUTS - OLD).contains(&in_doubt), "{in_doubt}, {}", landed());
}

fn a_reused_id_gets_nothing_of_the_old_connection() {
    let (mut net, mut a, mut b) = Net::pair(Caps::AM_BCOPY);
    for round in 0..scaled(100) {
        for (from, to) in [(a, b), (b, a)] {
            net.send(from, [round]);
            net.expect(to, [round]);
        }
        for end in [a, b] {
            (1000..1005).for_each(|number| _ = net.try_send(end, number));
        }
        net[a].close(a.ep);
        net[b].close(b.ep);
        (a, b) = net.connect(a, b);
    }
    assert!(a.ep.0 < 64 && b.ep.0 < 64, "ids are not reused: {a:?}, {b:?}");
}

fn a_dropped_interface_touches_no_buffer() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    net.needs_peers();
    net.claimed(&Op::GET);
    let into = load(&mut net, a, b);
    net.remove(a);
    assert_left_alone(&mut net, &into);
}

/// A case's interface, connected to that of a new process.
fn with_process(role: fn(&mut Link)) -> (Net, End, Process) {
    let mut net = impatient(Caps::AM_BCOPY);
    net.needs_peers();
    let mut peer = Process::spawn(role);
    let end = net.connect_over(&mut peer.link, true);
    (net, end, peer)
}

fn as_peer(link: &mut Link) -> (Net, End) {
    let mut net = impatient(Caps::AM_BCOPY);
    let end = net.connect_over(link, false);
    (net, end)
}

fn flushed_messages_outlive_their_sender() {
    let (mut net, a, mut peer) = with_process(|link| {
        let (mut net, b) = as_peer(link);
        net.send(b, 0..11);
        net.flush(b);
        link.send(b"flushed");
        link.recv();
    });
    // Unread bytes at the dying side are what makes a kernel throw its unsent ones away.
    if subject().host_answers() {
        peer.link.recv();
    } else {
        net.note(&mut peer.link);
    }
    net.try_send(a, 0).unwrap();
    peer.kill();
    let _may_notice_the_death = net.try_send(a, 1);
    net.expect(a, 0..11);
}

fn a_death_fails_only_that_peers_endpoint() {
    let (mut net, a, mut peer) = with_process(|link| {
        let (mut net, b) = as_peer(link);
        link.send(b"connected");
        link.recv();
        net.fill(b, 0);
        link.send(b"busy");
        link.recv();
    });
    let third = net.add(false);
    let (near, far) = net.connect(a, third);
    net.note(&mut peer.link);
    // With progress on this side, the peer might never run out of room.
    peer.link.send(b"fill");
    peer.link.recv();
    let mut next = net.fill(a, 0);
    let _maybe_full = net[a].try_post(|iface, token| iface.flush(a.ep, token));
    peer.kill();
    let error = net.until("the death to be noticed", |net| {
        // Without a socket beside it, only a send can tell.
        if !net.has(Caps::CONNECT_TO_IFACE) && net.try_send(a, next).is_ok() {
            next += 1;
        }
        net.failed(a)
    });
    assert!(error.cause().contains(Contact::NAME), "the error does not name the peer: {error}");
    assert_eq!(net.try_send(a, 0), Err(Refused::Failed));
    net.until("the tokens of a failed endpoint", |net| {
        net.seen(a).in_flight.is_empty().then_some(())
    });
    let arrived = net.seen(a).messages.len();
    net.expect(a, 0..arrived);
    net[a].close(a.ep);
    for (from, to) in [(near, far), (far, near)] {
        net.send(from, 0..scaled(1000));
        net.expect(to, 0..scaled(1000));
    }
}

fn a_flush_of_messages_needs_no_running_peer() {
    if !subject().host_answers() {
        skip("only the peer's process can answer");
    }
    let (mut net, a, mut peer) = with_process(|link| {
        let (mut net, b) = as_peer(link);
        link.recv();
        net.expect(b, 0..6);
    });
    peer.pause();
    net.send(a, 0..6);
    net.flush(a);
    peer.resume();
    peer.link.send(b"read them");
    peer.join(|| net.step());
}
