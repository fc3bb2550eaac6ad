//! A peer that is killed in the middle of a transfer between device buffers.

use std::time::{Duration, Instant};

use ucp::{Endpoint, Request, Tag};

use super::{Way, inject, needs, way};
use crate::{
    harness::{Buffer, Link, Process, assert_same, config},
    protocol::site::{Site, blank, data, mapped, payload},
};

cases![
    a_receiver_is_killed_inside_a_message,
    a_sender_is_killed_inside_a_message,
    an_owner_is_killed_inside_a_put_and_a_get,
    a_peer_is_killed_inside_its_put_and_its_get,
    gets_by_ipc_end_soon_after_their_owner_is_killed,
];

/// More than any window holds.
const LEN: usize = 40 << 20;

/// With no stand-in, each side moves only when it is stepped.
fn settings() -> Vec<(&'static str, &'static str)> {
    [&config().impatient()[..], &[("ASYNC_PROGRESS", "wireup")]].concat()
}

/// The copies of IPC need nobody's steps, so on the mock they are made to outlast the kill.
fn hold_copies_with_peers() {
    if way() == Way::Ipc && config().has_mock_gpu() {
        inject("copies=held");
    }
}

/// Connects, has `post` start something, and then takes a step whenever it is told to.
fn victim<T>(link: &mut Link, post: impl FnOnce(&Endpoint, &mut Link) -> T) {
    let (mut site, endpoint) = Site::over(link, &settings());
    let _under_way = post(&endpoint, link);
    loop {
        link.recv();
        site.step();
        link.send(b"stepped");
    }
}

/// Lets both sides take a few steps, and kills the peer. Until then, `is_open` must hold.
fn kill_midway(site: &mut Site, mut peer: Process, is_open: impl Fn() -> bool) {
    for _ in 0..3 {
        site.step();
        peer.link.send(b"step");
        peer.link.recv();
    }
    site.step();
    peer.pause();
    assert!(is_open() || !config().has_mock_gpu(), "the transfer has ended before the kill");
    peer.kill();
    if config().has_mock_gpu() {
        inject("");
    }
}

/// A copy from the peer's memory may still succeed, but never with other bytes.
fn assert_whole_or_failed<T>(site: &mut Site, request: Request<T, Buffer>) {
    let done = site.wait(request);
    println!("it has ended with {:?}", done.result.as_ref().map(drop));
    if done.result.is_ok() {
        assert_same(&done.buf, &payload(LEN), "what was read from the dead");
    }
}

/// The death is reported, and GPU memory still moves to others.
fn assert_survives(site: &mut Site, endpoint: &Endpoint) {
    site.failure(endpoint);
    let third = site.add();
    let (near, far) = site.join(endpoint.handle(), &third);
    site.passes(&near, &far);
    site.passes(&far, &near);
}

fn a_receiver_is_killed_inside_a_message() {
    let (mut site, endpoint, peer) = Site::with_process(&settings(), |link| {
        victim(link, |endpoint, _| {
            let received = endpoint.handle().tag_recv(Tag(1), blank(LEN));
            hold_copies_with_peers();
            received
        });
    });
    let sent = endpoint.tag_send(Tag(1), data(LEN));
    kill_midway(&mut site, peer, || !sent.is_done());
    assert!(site.wait(sent).result.is_err() || !config().has_mock_gpu());
    assert_survives(&mut site, &endpoint);
}

fn a_sender_is_killed_inside_a_message() {
    let (mut site, endpoint, peer) = Site::with_process(&settings(), |link| {
        victim(link, |endpoint, _| endpoint.tag_send(Tag(1), data(LEN)));
    });
    let room = blank(LEN);
    let message = site.until("the RTS", || endpoint.handle().tag_claim(Tag(1)));
    hold_copies_with_peers();
    let received = message.receive(room);
    kill_midway(&mut site, peer, || !received.is_done());
    assert_whole_or_failed(&mut site, received);
    assert_survives(&mut site, &endpoint);
}

fn an_owner_is_killed_inside_a_put_and_a_get() {
    let (mut site, endpoint, mut peer) = Site::with_process(&settings(), |link| {
        victim(link, |endpoint, link| {
            let region = mapped(endpoint.handle(), data(LEN));
            link.send(region.key());
            region
        });
    });
    let (from, to, remote) = (data(LEN), blank(LEN), endpoint.import(&peer.link.recv()).unwrap());
    hold_copies_with_peers();
    let (get, put) = (remote.get(0, to), remote.put(0, from));
    kill_midway(&mut site, peer, || !get.is_done() || !put.is_done());
    assert_whole_or_failed(&mut site, get);
    drop(site.wait(put));
    assert_survives(&mut site, &endpoint);
    assert!(site.wait(remote.get(0, blank(100_000))).result.is_err(), "the dead have answered");
}

fn a_peer_is_killed_inside_its_put_and_its_get() {
    let (mut site, endpoint, mut peer) = Site::with_process(&settings(), |link| {
        victim(link, |endpoint, link| {
            let (from, to, remote) =
                (data(LEN), blank(LEN), endpoint.import(&link.recv()).unwrap());
            hold_copies_with_peers();
            (remote.get(0, to), remote.put(0, from))
        });
    });
    let region = mapped(endpoint.handle(), data(LEN));
    peer.link.send(region.key());
    kill_midway(&mut site, peer, || true);
    assert_survives(&mut site, &endpoint);
    // The put had the bytes that were there already.
    assert_same(&region.unmap(), &payload(LEN), "the region");
}

/// With default settings, an idle lane on an adapter would not notice for much longer.
fn gets_by_ipc_end_soon_after_their_owner_is_killed() {
    needs(Way::Ipc);
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (_site, endpoint) = Site::over(link, &[]);
        let region = mapped(endpoint.handle(), data(4096));
        link.send(region.key());
        link.recv();
    });
    let remote = endpoint.import(&peer.link.recv()).unwrap();
    site.ok(remote.get(0, blank(4096)));
    site.linger();
    peer.kill();
    let killed = Instant::now();
    while site.wait(remote.get(0, blank(4096))).result.is_ok() {
        assert!(killed.elapsed() < Duration::from_secs(15), "the dead go on answering");
    }
    site.failure(&endpoint);
}
