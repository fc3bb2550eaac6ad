//! The limit on memory for data that nobody has asked for.

use std::time::Duration;

use ucp::{Endpoint, Generic, Request, Tag};

use super::{
    am::{ID, Inbox},
    site::{Site, is_rendezvous, needs_peers, pair, payload, send},
};
use crate::harness::{assert_same, config, scaled, skip};

cases![
    a_flood_of_tags_stays_at_the_sender,
    a_flood_of_stream_bytes_stays_at_the_sender,
    a_stream_receive_without_a_bound_lets_the_sender_go_on,
    a_flood_of_active_messages_waits_for_an_absent_owner,
    a_very_long_payload_is_never_eager,
    what_a_flood_leaves_behind_lets_the_worker_sleep,
];

const LEN: usize = 8000;
const BUDGET: &[(&str, &str)] = &[("MAX_UNEXPECTED", "64K"), ("RNDV_THRESH", "1M")];

fn count() -> usize {
    scaled(1000).max(400)
}

fn held(at: &Endpoint) -> usize {
    at.handle().info().unwrap().unexpected_bytes
}

/// Posts 8 MB, most of it after the receiver's word has got back.
fn flood(
    site: &mut Site,
    from: &Endpoint,
    to: &Endpoint,
    post: impl Fn() -> Request<(), Vec<u8>>,
) -> Vec<Request<(), Vec<u8>>> {
    let mut sends: Vec<_> = (0..20).map(|_| post()).collect();
    site.until("the budget to be spent", || (held(to) > 64 << 10).then_some(()));
    // This follows the receiver's word on the same lane.
    let _sent = send(to, 8);
    site.expect_as(from.handle(), Tag(8).into(), 8);
    while sends.len() < count() {
        sends.extend((0..10).map(|_| post()));
        site.step();
    }
    site.linger();
    assert!(held(to) < count() * LEN / 4, "the receiver holds {} bytes", held(to));
    assert!(!sends[sends.len() - 1].is_done(), "the last send went past the budget");
    sends
}

/// Checks that eager sends are back, now that the receiver has caught up.
fn recovers(site: &mut Site, ab: &Endpoint, ba: &Endpoint) {
    assert_eq!(held(ba), 0);
    site.passes(ba, ab);
    site.ok(send(ab, LEN));
    site.expect(ba.handle(), LEN);
}

fn a_flood_of_tags_stays_at_the_sender() {
    let (mut site, ab, ba) = pair(BUDGET);
    let sends = flood(&mut site, &ab, &ba, || send(&ab, LEN));
    // The lane is still read: a later message that is asked for gets past the flood.
    site.ok(send(&ab, 8));
    site.expect_as(ba.handle(), Tag(8).into(), 8);
    (0..sends.len()).for_each(|_| site.expect(ba.handle(), LEN));
    site.all_ok(sends);
    recovers(&mut site, &ab, &ba);
}

fn a_flood_of_stream_bytes_stays_at_the_sender() {
    let (mut site, ab, ba) = pair(BUDGET);
    let sends = flood(&mut site, &ab, &ba, || ab.stream_send(payload(LEN)));
    let all = site.ok(ba.stream_recv_all(vec![0; sends.len() * LEN])).1;
    assert_same(&all, &payload(LEN).repeat(sends.len()), "the stream");
    site.all_ok(sends);
    recovers(&mut site, &ab, &ba);
}

fn a_stream_receive_without_a_bound_lets_the_sender_go_on() {
    let (mut site, ab, ba) = pair(BUDGET);
    let sends = flood(&mut site, &ab, &ba, || ab.stream_send(payload(LEN)));
    // Unread messages keep the receiver past its budget when the stream's bytes are taken.
    let _unread: Vec<_> = (0..1100).map(|_| send(&ab, 64)).collect();
    site.ok(ba.stream_recv_all(vec![0; LEN]));
    let rest = ba.stream_recv_all(Generic(Vec::new()));
    let left = (sends.len() - 1) * LEN;
    site.all_ok(sends);
    // This follows the last bytes. On `self` the close is the receiver's too, and would drop them.
    site.ok(send(&ab, 8));
    site.expect_as(ba.handle(), Tag(8).into(), 8);
    site.ok(ab.close());
    assert_eq!(site.wait(rest).partial, Some(left));
}

fn a_flood_of_active_messages_waits_for_an_absent_owner() {
    needs_peers();
    let (mut site, ab, ba) = pair(BUDGET);
    let inbox = Inbox::open(&mut site, ba.handle());
    let absent = site.take(ba.handle());
    let sends = flood(&mut site, &ab, &ba, || ab.am_send(ID, &[], payload(LEN)));
    site.put(absent);
    (0..sends.len()).for_each(|_| _ = inbox.expect(&mut site, &[], LEN));
    site.all_ok(sends);
    recovers(&mut site, &ab, &ba);
}

fn a_very_long_payload_is_never_eager() {
    const LONGEST: usize = 128 << 20;
    let (_site, ab, _ba) = pair(&[("RNDV_THRESH", "inf")]);
    assert_eq!([LONGEST, LONGEST + 1].map(|len| is_rendezvous(&ab, len)), [false, true]);
}

fn what_a_flood_leaves_behind_lets_the_worker_sleep() {
    if config().transport != "posix" {
        skip("one transport without timers of its own shows it");
    }
    let (mut site, ab, ba) = pair(&[("MAX_UNEXPECTED", "1M")]);
    let _sends: Vec<_> = (0..140).map(|_| send(&ab, LEN)).collect();
    site.until("the budget to be spent", || (held(&ba) > 1 << 20).then_some(()));
    (0..120).for_each(|_| site.expect(ba.handle(), LEN));
    site.linger();
    let worker = site.worker(ba.handle());
    let sleeps = |_| {
        while worker.progress() > 0 {}
        !worker.sleep(Some(Duration::from_millis(600))).unwrap()
    };
    assert!((0..30).any(sleeps), "something wakes the worker again and again");
}
