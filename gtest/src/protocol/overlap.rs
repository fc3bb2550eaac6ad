//! Calls that overlap a close, a deadline or the stand-in's work. The engine alone decides these.

use std::time::{Duration, Instant};

use ucp::{Am, AmId, Endpoint, Handle, Listener, Status, Tag};

use super::{
    cancel::with_stopped_peer,
    site::{LARGE, Site, blank, mapped, pair, send, status},
};
use crate::harness::{Buffer, patience, readable, source};

cases![
    a_dial_that_overlaps_a_disconnect_loses_no_byte,
    a_connect_that_overlaps_a_disconnect_and_a_reply_loses_no_byte,
    a_message_that_comes_between_probe_and_arm_wakes,
    a_flush_does_not_wait_for_a_closed_endpoint_to_connect,
    a_flush_after_the_peers_close_fails_if_writes_were_unflushed,
    a_refusal_outlives_a_flush_that_timed_out,
    a_forced_close_lets_the_peer_give_offers_back,
    a_forced_close_does_not_wait_long_for_a_stopped_peer,
];

/// How long a forced close waits for the answers to its RTS frames.
const GRACE: Duration = Duration::from_millis(100);

fn introduce(site: &mut Site, client: &Handle, server: &Handle) -> (Listener, [Endpoint; 2]) {
    let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let near = client.dial(listener.address()).unwrap();
    let far = server.accept(site.until("a client", || listener.try_incoming())).unwrap();
    site.passes(&near, &far);
    (listener, [near, far])
}

fn a_dial_that_overlaps_a_disconnect_loses_no_byte() {
    for steps in 0..4 {
        // Without the stand-in, the verdict arrives while the lanes' messages wait for progress.
        let mut site = Site::new(&[("ASYNC_PROGRESS", "wireup")]);
        let (client, server) = (site.add(), site.add());
        let (listener, [old_near, old_far]) = introduce(&mut site, &client, &server);
        let near = client.dial(listener.address()).unwrap();
        let request = site.until("a client", || listener.try_incoming());
        site.ok(old_far.close());
        site.failure(&old_near);
        site.linger();
        let closed = old_near.abort();
        (0..steps).for_each(|_| _ = site.step());
        let far = server.accept(request).unwrap();
        let sent = [far.stream_send("hello"), near.stream_send("howdy")];
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(site.ok(near.stream_recv_all(blank(5))).1, b"hello");
        assert_eq!(site.ok(far.stream_recv_all(blank(5))).1, b"howdy");
        site.all_ok(sent);
        site.ok(closed);
    }
}

fn a_connect_that_overlaps_a_disconnect_and_a_reply_loses_no_byte() {
    let (mut site, ab, ba) = pair(&[("ASYNC_PROGRESS", "wireup")]);
    let (a, b) = (ab.handle().clone(), ba.handle().clone());
    site.worker(&b).on_am(AmId(1), |_, _| {});
    let near = a.connect(&b.address().unwrap()).unwrap();
    let early = [near.am_send(Am::new(AmId(1)).with_reply(), &[], "?"), near.stream_send("first")];
    // The new endpoint waits for the answer to a disconnect, and the channel is opened meanwhile.
    let closed = ba.abort();
    let far = b.connect(&a.address().unwrap()).unwrap();
    site.all_ok(early);
    site.all_ok([closed, far.flush()]);
    site.ok(near.stream_send("later"));
    assert_eq!(site.ok(far.stream_recv_all(blank(5))).1, b"first");
}

fn a_message_that_comes_between_probe_and_arm_wakes() {
    let (mut site, ab, ba) = pair(&[]);
    let mut sleeper = site.take(ba.handle());
    site.until("a quiet worker", || (sleeper.progress() == 0).then_some(()));
    assert_eq!(sleeper.tag_probe(Tag(8)), None);
    site.ok(send(&ab, 8));
    site.until("the stand-in to take the message", || sleeper.tag_probe(Tag(8)));
    assert!(!sleeper.arm().unwrap() || readable(sleeper.signal(), patience()));
}

fn a_flush_does_not_wait_for_a_closed_endpoint_to_connect() {
    let (mut site, own, address, _peer) = with_stopped_peer();
    for forced in [false, true] {
        let endpoint = own.connect(&address).unwrap();
        let before = own.flush();
        assert!(!before.is_done());
        site.ok(if forced { endpoint.abort() } else { endpoint.close() });
        site.all_ok([before, own.flush()]);
    }
}

fn a_flush_after_the_peers_close_fails_if_writes_were_unflushed() {
    for is_flushed in [true, false] {
        let mut site = Site::new(&[]);
        let (client, server) = (site.add(), site.add());
        let (_listener, [near, far]) = introduce(&mut site, &client, &server);
        // A put by IPC would have arrived when it ends.
        let region = mapped(&server, Buffer::Host(vec![0; 8]));
        site.ok(near.import(region.key()).unwrap().put(0, source(vec![1; 8])));
        if is_flushed {
            site.ok(near.flush());
        }
        site.ok(far.close());
        site.failure(&near);
        let outcome = site.wait(near.flush()).result.map_err(|error| error.status());
        assert_eq!(outcome, if is_flushed { Ok(()) } else { Err(Status::ConnectionReset) });
    }
}

fn a_refusal_outlives_a_flush_that_timed_out() {
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        let region = mapped(endpoint.handle(), blank(8));
        let stale = region.key().to_vec();
        drop(region);
        link.send(&stale);
        site.note(link);
    });
    let (remote, own) = (endpoint.import(&site.note(&mut peer.link)).unwrap(), endpoint.handle());
    peer.pause();
    site.ok(remote.put(0, source(vec![1; 8])));
    assert_eq!(status(site.wait(own.flush_timeout(GRACE / 5))), Status::TimedOut);
    peer.resume();
    site.linger();
    assert_eq!(status(site.wait(own.flush())), Status::RemoteAccess);
    site.ok(own.flush());
    peer.link.send(b"done");
    peer.join(|| site.step());
}

fn a_forced_close_lets_the_peer_give_offers_back() {
    // On a busy machine the grace can pass first, which proves nothing.
    let in_time = (0..50).any(|_| {
        let (mut site, ab, ba) = pair(&[]);
        let (own, unreceived) = (ab.handle().clone(), send(&ab, LARGE));
        site.until("the RTS", || ba.handle().tag_probe(Tag(LARGE as u64)));
        let start = Instant::now();
        site.ok(ab.abort());
        if start.elapsed() >= GRACE {
            return false;
        }
        assert_eq!(status(site.wait(unreceived)), Status::Canceled);
        site.linger();
        site.ok(send(&ba, 8));
        site.expect(&own, 8);
        true
    });
    assert!(in_time, "the peer never gave the RTS back");
}

fn a_forced_close_does_not_wait_long_for_a_stopped_peer() {
    let (mut site, endpoint, peer) = Site::with_process(&[("CLOSE_TIMEOUT", "inf")], |link| {
        let _connected = Site::over(link, &[]);
        link.recv();
    });
    let unreceived = send(&endpoint, LARGE);
    site.ok(endpoint.flush());
    peer.pause();
    let start = Instant::now();
    site.ok(endpoint.abort());
    assert!(start.elapsed() >= GRACE);
    assert_eq!(status(site.wait(unreceived)), Status::Canceled);
}
