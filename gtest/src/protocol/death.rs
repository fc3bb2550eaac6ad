//! Peers that die, and peers that only seem to.

use std::time::Duration;

use ucp::{Atomic, Endpoint, EndpointState, Region, Rights, Status, Tag, TagMatch};

use super::site::{
    Extra, LARGE, Site, blank, data, eager_data, expose, payload, send, two_processes,
};
use crate::harness::{Link, Process, assert_same, config, skip, source};

cases![
    a_death_ends_every_request_of_that_peer_alone,
    an_idle_peers_death_wakes_a_sleeper,
    a_death_inside_a_fragmented_message_fails_its_receive,
    a_death_inside_a_rendezvous_fails_its_receive,
    an_offer_from_the_dead_is_never_half_received,
    a_death_leaves_no_silent_gap_among_messages,
    a_goodbye_is_enough_without_a_hang_up,
    a_restarted_peer_is_reached_at_once,
    connecting_to_the_dead_fails,
    a_busy_peer_is_not_dead,
    a_stopped_peer_is_not_dead,
];

fn with_process(extra: Extra<'_>, role: fn(&mut Link)) -> (Site, Endpoint, Process) {
    Site::with_process(&[&config().impatient(), extra].concat(), role)
}

fn as_peer(link: &mut Link, extra: Extra<'_>) -> (Site, Endpoint) {
    Site::over(link, &[&config().impatient(), extra].concat())
}

fn idle(link: &mut Link) {
    let _connected = as_peer(link, &[]);
    link.recv();
}

fn a_death_ends_every_request_of_that_peer_alone() {
    let (mut site, doomed, mut peer) = with_process(&[], |link| {
        let (_site, endpoint) = as_peer(link, &[]);
        let region = Region::map(endpoint.handle().context(), vec![0; 8], Rights::all()).unwrap();
        link.send(region.key());
        link.recv();
    });
    let (own, third) = (doomed.handle().clone(), site.add());
    let (near, far) = site.join(&own, &third);
    let (remote, pid) = (doomed.import(&peer.link.recv()).unwrap(), peer.pid().to_string());
    peer.pause();
    let unmatched = own.tag_recv(Tag(1), blank(1));
    let sends = [send(&doomed, LARGE), doomed.tag_send_sync(Tag(1), source(vec![1]))];
    let (read, added) = (doomed.stream_recv(blank(1)), remote.fetch(0, Atomic::Add(1_u32)));
    let flushed = doomed.flush();
    site.linger();
    peer.kill();
    let mut errors = Vec::from(sends.map(|sent| site.wait(sent).result.unwrap_err()));
    errors.extend([site.wait(read).result.unwrap_err(), site.wait(added).result.unwrap_err()]);
    errors.extend([site.wait(flushed).result.unwrap_err(), site.failure(&doomed)]);
    errors.push(site.wait(send(&doomed, 8)).result.unwrap_err());
    for error in errors {
        assert!(error.status() != Status::Canceled && error.cause().contains(&pid), "{error:?}");
    }
    assert!(matches!(doomed.info().unwrap().state, EndpointState::Failed(_)));
    site.ok(doomed.close());
    site.passes(&near, &far);
    site.ok(send(&far, 1));
    site.ok(unmatched);
    site.ok(own.flush());
    assert_eq!(site.failures.borrow().len(), 1);
}

/// The peer dies while it waits for the answer to its goodbye, so its transport tells nobody.
fn a_goodbye_is_enough_without_a_hang_up() {
    if config().transport != "ud_verbs" {
        skip("its device or its kernel reports a peer that has gone");
    }
    let stay = |link: &mut Link| {
        let (mut site, endpoint) = Site::over(link, &[("CLOSE_TIMEOUT", "200ms")]);
        link.send(site.failure(&endpoint).cause().as_bytes());
    };
    let leave = |link: &mut Link| {
        let connected = Site::over(link, &[("CLOSE_TIMEOUT", "inf")]);
        link.recv();
        drop(connected);
        link.recv();
    };
    let [mut stayer, mut leaver] = two_processes([stay, leave]);
    stayer.pause();
    leaver.link.send(b"leave");
    std::thread::sleep(Duration::from_secs(1));
    leaver.kill();
    stayer.resume();
    let cause = String::from_utf8(stayer.link.recv()).unwrap();
    assert!(cause.contains("has destroyed its worker"), "{cause}");
}

fn an_idle_peers_death_wakes_a_sleeper() {
    let (mut site, endpoint, peer) = with_process(&[], idle);
    let read = endpoint.stream_recv(blank(1));
    site.linger();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(150));
            peer.kill();
        });
        assert!(site.worker(endpoint.handle()).wait(read).result.is_err());
    });
}

/// With these, a message moves only while both owners make progress.
const FRAGMENTS: Extra<'_> = &[("RNDV_THRESH", "inf"), ("ASYNC_PROGRESS", "wireup")];
const COPIES: Extra<'_> = &[("RNDV_SCHEME", "am"), ("ASYNC_PROGRESS", "wireup")];
const HUGE: usize = 16 * LARGE;

/// Starts to send more than any queue holds, and makes progress only when told to.
fn send_slowly(link: &mut Link, extra: Extra<'_>) {
    let (mut site, endpoint) = as_peer(link, extra);
    let _sent = endpoint.tag_send(Tag(1), source(vec![1; HUGE]));
    loop {
        link.recv();
        site.step();
        link.send(b"stepped");
    }
}

fn dies_inside_a_message(extra: Extra<'_>, role: fn(&mut Link)) {
    let (mut site, endpoint, mut peer) = with_process(extra, role);
    let room = std::rc::Rc::new(expose(endpoint.handle(), HUGE));
    let received = endpoint.handle().tag_recv(Tag(1), room.clone());
    site.until("the first byte", || {
        peer.link.send(b"step");
        peer.link.recv();
        let mut first = [0];
        room.read(0, &mut first).unwrap();
        (first != [0]).then_some(())
    });
    peer.kill();
    assert!(site.wait(received).result.is_err());
    assert_eq!(endpoint.handle().info().unwrap().unexpected_bytes, 0);
}

fn a_death_inside_a_fragmented_message_fails_its_receive() {
    dies_inside_a_message(FRAGMENTS, |link| send_slowly(link, FRAGMENTS));
}

fn a_death_inside_a_rendezvous_fails_its_receive() {
    dies_inside_a_message(COPIES, |link| send_slowly(link, COPIES));
}

fn an_offer_from_the_dead_is_never_half_received() {
    let (mut site, endpoint, peer) = with_process(&[], |link| {
        let (mut site, endpoint) = as_peer(link, &[]);
        let _sends = [
            endpoint.tag_send(Tag(8), eager_data(8)),
            send(&endpoint, LARGE),
            send(&endpoint, LARGE + 1),
        ];
        site.note(link);
    });
    let own = endpoint.handle();
    let claimed = site.until("a claim", || own.tag_claim(Tag(LARGE as u64 + 1)));
    peer.kill();
    assert!(site.wait(claimed.receive(blank(LARGE + 1))).result.is_err());
    site.failure(&endpoint);
    site.expect(own, 8);
    // The other RTS is gone, or fails the receive that takes it.
    if own.tag_probe(TagMatch::ANY).is_some() {
        assert!(site.wait(own.tag_recv(TagMatch::ANY, blank(LARGE))).result.is_err());
    }
}

fn a_death_leaves_no_silent_gap_among_messages() {
    let (mut site, endpoint, peer) = with_process(&[], |link| {
        let (mut site, endpoint) = as_peer(link, &[]);
        let buffers = [data(LARGE), eager_data(8), data(LARGE + 1), data(LARGE + 2)];
        let _sends = buffers.map(|it| endpoint.tag_send(Tag(it.len() as u64), it));
        site.note(link);
    });
    let own = endpoint.handle();
    site.until("the last RTS", || own.tag_probe(Tag(LARGE as u64 + 2)));
    peer.kill();
    site.failure(&endpoint);
    let lost = site.wait(own.tag_recv(TagMatch::ANY, blank(LARGE))).result.unwrap_err();
    assert!(lost.cause().contains("peer"), "{lost}");
    site.expect(own, 8);
    assert_eq!(own.tag_probe(TagMatch::ANY), None);
}

fn a_restarted_peer_is_reached_at_once() {
    let (mut site, old, peer) = with_process(&[], idle);
    peer.kill();
    let mut peer = Process::spawn(|link| {
        let (mut site, endpoint) = as_peer(link, &[]);
        site.expect(endpoint.handle(), LARGE);
    });
    let new = site.meet(old.handle(), &mut peer.link);
    drop(send(&old, 8));
    site.ok(send(&new, LARGE));
    peer.join(|| site.step());
    site.failure(&old);
}

fn connecting_to_the_dead_fails() {
    super::site::needs_peers();
    let mut site = Site::new(&config().impatient());
    let (own, gone) = (site.add(), site.add());
    let address = gone.address().unwrap();
    drop(site.take(&gone));
    let outcome = own.connect(&address).and_then(|it| site.wait(send(&it, 8)).result);
    let error = outcome.unwrap_err();
    assert!(error.cause().contains(&std::process::id().to_string()), "{error}");
}

/// Leaves the peer alone for longer than any timeout, with a flood waiting for it.
fn survives(stopped: bool) {
    let (mut site, endpoint, mut peer) = with_process(&[], |link| {
        let (mut site, endpoint) = as_peer(link, &[]);
        link.recv();
        let got = site.ok(endpoint.stream_recv_all(blank(2 * LARGE))).1;
        assert_same(&got, &payload(2 * LARGE), "the stream");
        site.note(link);
    });
    if stopped {
        peer.pause();
    }
    let sent = endpoint.stream_send(data(2 * LARGE));
    let (timeout, mut read) =
        (endpoint.handle().context().settings().ud_timeout, endpoint.stream_recv(blank(1)));
    let ended = site.worker(endpoint.handle()).wait_timeout(&mut read, timeout.mul_f32(1.3));
    assert!(ended.is_none(), "{:?}", ended.unwrap().result);
    peer.resume();
    peer.link.send(b"wake up");
    site.ok(sent);
    peer.link.send(b"done");
    peer.join(|| site.step());
}

fn a_busy_peer_is_not_dead() {
    survives(false);
}

fn a_stopped_peer_is_not_dead() {
    if config().transport == "ud_verbs" {
        skip("only the peer's process can answer");
    }
    survives(true);
}
