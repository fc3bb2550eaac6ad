//! Cancelling, and deadlines.

use std::time::{Duration, Instant};

use ucp::{Atomic, Canceled, Region, Request, Rights, Status, Tag, TagMatch};

use super::site::{
    LARGE, Site, blank, data, each_protocol, needs_peers, pair, payload, send, status,
};
use crate::harness::{Link, Process, assert_same, config, cpu_time, scaled, skip};

cases![
    a_cancelled_receive_takes_no_message,
    a_matched_receive_is_too_late,
    a_send_that_nobody_receives_is_given_up,
    a_cancel_that_races_its_match_has_one_outcome,
    a_queued_send_is_withdrawn,
    many_are_cancelled_in_any_order,
    a_connect_meets_its_deadline,
    a_flush_meets_its_deadline,
    a_close_meets_its_deadline,
];

const SOON: Duration = Duration::from_millis(50);

fn a_cancelled_receive_takes_no_message() {
    let (mut site, ab, ba) = pair(&[]);
    let mut receives = [Tag(8).into(), TagMatch::ANY].map(|it| ba.handle().tag_recv(it, blank(8)));
    let mut read = ba.stream_recv(blank(8));
    assert_eq!([receives[0].cancel(), receives[1].cancel(), read.cancel()], [Canceled::Now; 3]);
    site.passes(&ab, &ba);
    site.ok(ab.stream_send("hello"));
    assert_eq!(site.ok(ba.stream_recv_all(blank(5))).1, b"hello");
    assert_eq!(receives.map(|it| status(site.wait(it))), [Status::Canceled; 2]);
    assert_eq!(site.wait(read).buf, [0; 8]);
}

fn many_are_cancelled_in_any_order() {
    fn cancel_all<T, B>(post: impl Fn() -> Request<T, B>) {
        let (count, start) = (scaled(60_000), cpu_time());
        let mut requests: Vec<_> = (0..count).map(|_| post()).collect();
        let posted = cpu_time();
        let mut cancel = |number: usize| requests[number * 7919 % count].cancel();
        assert!((0..count).all(|number| cancel(number) == Canceled::Now));
        // With a search for each, it would be hundreds of times.
        assert!(cpu_time() - posted < 40 * (posted - start), "{:?}", cpu_time() - posted);
    }
    if config().name != "posix" {
        skip("it lies above the transports");
    }
    let (mut site, ab, ba) = pair(&[]);
    cancel_all(|| ba.handle().tag_recv(Tag(1), blank(8)));
    cancel_all(|| ba.stream_recv(blank(8)));
    // These stay queued behind the first, which uses up the credit.
    let _absent = site.take(ba.handle());
    let _first = ab.stream_send(data(2 * LARGE));
    cancel_all(|| ab.tag_send(Tag(1), "queued"));
    drop(ab.abort());
}

fn a_matched_receive_is_too_late() {
    let (mut site, ab, ba) = pair(&[]);
    let sent = send(&ab, LARGE);
    site.until("a probe", || ba.handle().tag_probe(TagMatch::ANY));
    let mut received = ba.handle().tag_recv(TagMatch::ANY, blank(LARGE));
    assert_eq!(received.cancel(), Canceled::TooLate);
    assert_same(&site.ok(received).1, &payload(LARGE), "the message");
    site.ok(sent);
}

fn a_send_that_nobody_receives_is_given_up() {
    let (mut site, ab, ba) = pair(&[]);
    let mut sent = send(&ab, 4 * LARGE);
    site.until("a probe", || ba.handle().tag_probe(TagMatch::ANY));
    assert_ne!(sent.cancel(), Canceled::TooLate);
    assert_eq!(status(site.wait(sent)), Status::Canceled);
    assert_eq!(ba.handle().tag_probe(TagMatch::ANY), None);
    site.passes(&ab, &ba);
}

fn a_cancel_that_races_its_match_has_one_outcome() {
    const LEN: usize = 150_000;
    each_protocol(|site, ab, ba| {
        for round in 0..scaled(40) {
            let mut sent = send(ab, LEN);
            (0..round % 4).for_each(|_| _ = site.step());
            let post = || ba.handle().tag_recv(TagMatch::ANY, blank(LEN));
            let early = (round % 8 < 4).then(post);
            (0..round / 8).for_each(|_| _ = site.step());
            let answer = sent.cancel();
            let received = early.unwrap_or_else(post);
            let outcome = site.wait(sent).result.map_err(|error| error.status());
            let marker = send(ab, 1);
            let (info, room) = site.ok(received);
            if outcome.is_ok() {
                assert_ne!(answer, Canceled::Now);
                assert_same(&room[..info.len], &payload(LEN), "a message that was not cancelled");
                site.expect(ba.handle(), 1);
            } else {
                assert_ne!(answer, Canceled::TooLate);
                assert_eq!((outcome, info.len), (Err(Status::Canceled), 1));
            }
            site.ok(marker);
        }
    });
}

/// Hands out its address, and then receives the lengths that it is told.
fn receiver(link: &mut Link) {
    let mut site = Site::new(&[]);
    let own = site.add();
    link.send(&own.address().unwrap());
    site.note(link).into_iter().for_each(|len| site.expect(&own, len.into()));
}

/// A worker, and the address of a stopped process.
pub fn with_stopped_peer() -> (Site, ucp::Handle, Vec<u8>, Process) {
    needs_peers();
    let mut site = Site::new(&[]);
    let (own, mut peer) = (site.add(), Process::spawn(receiver));
    let address = peer.link.recv();
    peer.pause();
    (site, own, address, peer)
}

fn a_queued_send_is_withdrawn() {
    let (mut site, own, address, mut peer) = with_stopped_peer();
    let endpoint = own.connect(&address).unwrap();
    let [first, mut second, third] = [1, 2, 3].map(|len| send(&endpoint, len));
    let mut flushed = endpoint.flush();
    assert_eq!([second.cancel(), flushed.cancel()], [Canceled::Now; 2]);
    assert_eq!([status(site.wait(second)), status(site.wait(flushed))], [Status::Canceled; 2]);
    peer.resume();
    site.all_ok([first, third]);
    peer.link.send(&[1, 3]);
    peer.join(|| site.step());
}

fn a_connect_meets_its_deadline() {
    let (mut site, own, address, mut peer) = with_stopped_peer();
    let start = Instant::now();
    let endpoint = own.connect_timeout(&address, SOON).unwrap();
    assert_eq!(status(site.wait(send(&endpoint, 1))), Status::TimedOut);
    assert!(start.elapsed() >= SOON);
    peer.resume();
    let again = own.connect(&address).unwrap();
    site.ok(send(&again, 2));
    peer.link.send(&[2]);
    peer.join(|| site.step());
}

fn a_flush_meets_its_deadline() {
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        let region = Region::map(endpoint.handle().context(), vec![0; 8], Rights::all()).unwrap();
        link.send(region.key());
        site.note(link);
    });
    let remote = endpoint.import(&peer.link.recv()).unwrap();
    peer.pause();
    // No device offers a 32-bit atomic, so this one needs the peer's process.
    let added = remote.update(0, Atomic::Add(1_u32));
    for flushed in [endpoint.flush_timeout(SOON), endpoint.handle().flush_timeout(SOON)] {
        assert_eq!(status(site.wait(flushed)), Status::TimedOut);
    }
    peer.resume();
    site.all_ok([added, endpoint.flush_timeout(Duration::MAX)]);
    assert_eq!(site.ok(remote.fetch(0, Atomic::Add(0_u32))).0, 1);
    peer.link.send(b"done");
    peer.join(|| site.step());
}

fn a_close_meets_its_deadline() {
    let (mut site, ab, _ba) = pair(&config().impatient());
    let (unheard, start) = (send(&ab, LARGE), Instant::now());
    assert_eq!(status(site.wait(ab.close_timeout(SOON))), Status::TimedOut);
    assert!(start.elapsed() >= SOON);
    assert!(site.wait(unheard).result.is_err());
}
