//! Flow control, and the budget for data that nobody has asked for.

use std::time::{Duration, Instant};

use ucp::{Am, Done, Endpoint, Protocol, Request, Rights, Tag, TagMatch};

use super::{
    am::{ID, Inbox},
    log::Log,
    rma::Exposed,
    site::{
        LARGE, Site, blank, data, is_rendezvous, needs_eager_tags, needs_peers, pair, payload,
        protocols, send,
    },
};
use crate::harness::{Buffer, Process, assert_same, config, heap, patience, readable, skip};

cases![
    a_flood_of_tags_stays_at_the_sender,
    a_flood_of_stream_bytes_stays_at_the_sender,
    a_flood_of_active_messages_waits_for_an_absent_owner,
    a_flood_of_active_messages_waits_for_its_handler,
    one_very_long_eager_message_keeps_to_the_budget,
    blocking_sends_past_the_budget_finish_with_one_warning,
    the_budget_gives_way_to_a_sleeper_a_prober_and_a_reader,
    an_eager_active_message_gets_past_a_backlog,
    long_payloads_leave_room_for_short_ones,
    a_send_that_ucx_would_buffer_ends_unreceived,
    such_sends_fill_the_budget_though_nobody_waits,
    a_receive_on_another_worker_is_a_wait,
    senders_that_are_held_for_long_get_one_warning,
    a_flood_does_not_hold_up_another_peer,
    accesses_pass_a_backlog_unless_a_fence_forbids_it,
    a_close_outwaits_a_receiver_that_keeps_its_credit,
    a_close_needs_no_receives_for_long_sends,
    a_new_endpoint_leaves_the_order_of_a_backlog_alone,
    a_long_active_message_arrives_between_lone_completions,
    a_peer_that_never_answered_is_owed_no_goodbye,
    a_flood_stays_off_the_heap,
    a_flood_that_nobody_waits_for_lets_both_sides_sleep,
    unreceived_messages_are_named_once,
];

const LEN: usize = 8000;
/// Ten times the budget.
const COUNT: usize = 80;
const BUDGET: &[(&str, &str)] = &[("MAX_UNEXPECTED", "64K")];
/// The budget, a window as wide, and the message that overdraws each.
const MOST: usize = (128 << 10) + 3 * LEN;

type Sent = Request<(), Buffer>;

fn held(at: &Endpoint) -> usize {
    at.handle().info().unwrap().unexpected_bytes
}

/// Drives the workers for long enough that a budget would have given way.
fn outlast_a_stall(site: &mut Site) {
    let end = Instant::now() + Duration::from_millis(250);
    site.until("time to pass", || (Instant::now() > end).then_some(()));
    site.linger();
}

/// Posts a flood, and checks that most of it stays at the sender.
fn flood(site: &mut Site, to: &Endpoint, post: impl Fn() -> Sent) -> Vec<Sent> {
    needs_peers();
    let sends: Vec<_> = (0..COUNT).map(|_| post()).collect();
    site.until("the first to leave", || sends[3].is_done().then_some(()));
    outlast_a_stall(site);
    assert!(held(to) <= MOST, "the receiver holds {} bytes", held(to));
    let left = sends.iter().filter(|sent| sent.is_done()).count();
    assert!(left * LEN <= MOST, "{left} messages have left");
    sends
}

fn flood_of_tags(site: &mut Site, from: &Endpoint, to: &Endpoint) -> Vec<Sent> {
    needs_eager_tags();
    flood(site, to, || send(from, LEN))
}

/// Checks that sends end unreceived again, now that the receiver has caught up.
fn recovers(site: &mut Site, ab: &Endpoint, ba: &Endpoint) {
    assert_eq!(held(ba), 0);
    site.ok(send(ab, LEN));
    site.expect(ba.handle(), LEN);
    site.passes(ba, ab);
}

fn a_flood_of_tags_stays_at_the_sender() {
    let (mut site, ab, ba) = pair(BUDGET);
    let sends = flood_of_tags(&mut site, &ab, &ba);
    assert!(ba.handle().info().unwrap().unexpected_messages * LEN <= MOST);
    (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
    site.all_ok(sends);
    recovers(&mut site, &ab, &ba);
}

fn a_flood_of_stream_bytes_stays_at_the_sender() {
    let (mut site, ab, ba) = pair(BUDGET);
    let sends = flood(&mut site, &ba, || ab.stream_send(data(LEN)));
    let all = site.ok(ba.stream_recv_all(blank(COUNT * LEN))).1;
    assert_same(&all, &payload(LEN).repeat(COUNT), "the stream");
    site.all_ok(sends);
    recovers(&mut site, &ab, &ba);
}

fn a_flood_of_active_messages_waits_for_an_absent_owner() {
    let (mut site, ab, ba) = pair(BUDGET);
    let inbox = Inbox::open(&mut site, ba.handle());
    let absent = site.take(ba.handle());
    let sends = flood(&mut site, &ba, || ab.am_send(ID, &[], data(LEN)));
    site.put(absent);
    (0..COUNT).for_each(|_| assert!(inbox.expect(&mut site, &[], LEN), "it is not eager"));
    site.all_ok(sends);
    recovers(&mut site, &ab, &ba);
}

fn a_flood_of_active_messages_waits_for_its_handler() {
    let (mut site, ab, ba) = pair(BUDGET);
    let sends = flood(&mut site, &ba, || ab.am_send(ID, b"early", data(LEN)));
    let inbox = Inbox::open(&mut site, ba.handle());
    (0..COUNT).for_each(|_| _ = inbox.expect(&mut site, b"early", LEN));
    site.all_ok(sends);
    recovers(&mut site, &ab, &ba);
}

fn one_very_long_eager_message_keeps_to_the_budget() {
    needs_peers();
    let (mut site, ab, ba) = pair(&[BUDGET[0], ("RNDV_THRESH", "inf")]);
    assert!(!is_rendezvous(&ab, usize::MAX / 2));
    let sent = send(&ab, 3 << 20);
    site.until("it to begin", || (held(&ba) > 64 << 10).then_some(()));
    outlast_a_stall(&mut site);
    assert!(held(&ba) < 1200 << 10 && !sent.is_done(), "{} bytes", held(&ba));
    site.expect(ba.handle(), 3 << 20);
    site.ok(sent);
    recovers(&mut site, &ab, &ba);
}

/// Each side makes blocking sends, and then blocking receives, at its own pace.
fn send_then_receive(site: &mut Site, sides: [&Endpoint; 2], count: usize, len: usize) {
    let mut ranks = sides.map(|side| (side, 1, Some(send(side, len)), None));
    site.until("both sides to finish", || {
        for (side, posted, sent, received) in &mut ranks {
            sent.take_if(|it| it.try_take().map(|done| done.result.unwrap()).is_some());
            let check = |done: Done<_, Buffer>| assert_same(&done.buf, &payload(len), "a message");
            received.take_if(|it: &mut Request<_, _>| it.try_take().map(check).is_some());
            if sent.is_none() && received.is_none() && *posted < 2 * count {
                *posted += 1;
                match *posted <= count {
                    true => *sent = Some(send(side, len)),
                    false => *received = Some(side.handle().tag_recv(TagMatch::ANY, blank(len))),
                }
            }
        }
        ranks.iter().all(|(.., sent, received)| sent.is_none() && received.is_none()).then_some(())
    });
}

fn blocking_sends_past_the_budget_finish_with_one_warning() {
    let log = Log::new();
    let (mut site, ab, ba) = pair(&[BUDGET, &log.at("warn")].concat());
    send_then_receive(&mut site, [&ab, &ba], 10 * COUNT, 1000);
    // One side may finish first, and then make room for the other.
    let text = log.text();
    assert!(matches!(text.matches("UCX_MAX_UNEXPECTED").count(), 1 | 2), "{text}");
    recovers(&mut site, &ab, &ba);
}

fn the_budget_gives_way_to_a_sleeper_a_prober_and_a_reader() {
    let (mut site, ab, ba) = pair(BUDGET);
    for way in ["sleep", "doze", "probe", "read"] {
        let mut sends = flood_of_tags(&mut site, &ab, &ba);
        sends.push(if way == "read" { ab.stream_send(data(8)) } else { send(&ab, 8) });
        match way {
            "probe" => drop(site.until("a probe", || ba.handle().tag_probe(Tag(8)))),
            "read" => drop(site.ok(ba.stream_recv_all(blank(8)))),
            // The receive is posted by another task, while the worker's driver is asleep.
            "doze" => {
                let worker = site.worker(ba.handle());
                while worker.progress() > 0 || !worker.arm().unwrap() {}
                let received = ba.handle().tag_recv(Tag(8), blank(8));
                assert!(readable(worker.signal(), patience()), "nothing wakes the driver");
                site.ok(received);
            }
            // The sender's stand-in does the rest.
            _ => drop(site.worker(ba.handle()).wait(ba.handle().tag_recv(Tag(8), blank(8)))),
        }
        (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
        (way == "probe").then(|| site.expect(ba.handle(), 8));
        site.all_ok(sends);
    }
}

fn an_eager_active_message_gets_past_a_backlog() {
    let (mut site, ab, ba) = pair(BUDGET);
    let inbox = Inbox::open(&mut site, ba.handle());
    let mut sends = flood_of_tags(&mut site, &ab, &ba);
    for len in [100, 1 << 20] {
        sends.push(ab.am_send(Am::new(ID).eager(), &[], data(len)));
        assert!(inbox.expect(&mut site, &[], len), "{len} bytes came as a rendezvous");
    }
    assert_eq!(ba.handle().info().unwrap().unexpected_messages, COUNT, "it has overtaken them");
    (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
    site.all_ok(sends);
}

fn long_payloads_leave_room_for_short_ones() {
    const LONG: usize = 30_000;
    let (mut site, ab, ba) = pair(&[("MAX_UNEXPECTED", "8M")]);
    if is_rendezvous(&ab, LONG) {
        skip("its long payloads all go by rendezvous");
    }
    needs_peers();
    let sends: Vec<_> = (0..400).map(|_| send(&ab, LONG)).collect();
    site.ok(send(&ab, 512));
    let all = || (ba.handle().info().unwrap().unexpected_messages == 401).then_some(());
    site.until("all to be announced", all);
    // The share, and one window.
    assert!(held(&ba) < 6 << 20, "{} bytes", held(&ba));
    site.expect_as(ba.handle(), Tag(512).into(), 512);
    (0..400).for_each(|_| site.expect(ba.handle(), LONG));
    site.all_ok(sends);
    site.passes(&ba, &ab);
    site.ok(send(&ab, LONG));
    site.expect(ba.handle(), LONG);
}

/// Where a rendezvous copies, UCX is eager up to more than 500 KB.
const BUFFERED: usize = 500_000;

fn pair_that_offers_what_ucx_buffers() -> (Site, Endpoint, Endpoint) {
    let (site, ab, ba) = pair(&[("MAX_UNEXPECTED", "8M")]);
    let reading = [Protocol::RendezvousGet, Protocol::RendezvousIpc, Protocol::RendezvousGpuDirect];
    let reads = protocols(&ab).iter().any(|it| reading.contains(&it.protocol));
    if reads || !is_rendezvous(&ab, BUFFERED) {
        skip("such a payload is eager here, or is read by UCX too");
    }
    (site, ab, ba)
}

fn a_send_that_ucx_would_buffer_ends_unreceived() {
    const LONG: usize = BUFFERED;
    let (mut site, ab, ba) = pair_that_offers_what_ucx_buffers();
    // The first fits the budget, which gives way to the last because both sides wait.
    site.ok(send(&ab, LONG));
    send_then_receive(&mut site, [&ab, &ba], 20, LONG);
    site.expect(ba.handle(), LONG);
    // A receive may come while the payload is being fetched.
    let sent = send(&ab, LONG);
    site.until("a probe", || ba.handle().tag_probe(TagMatch::ANY));
    site.expect(ba.handle(), LONG);
    site.ok(sent);
    let sent = ab.tag_send_sync(Tag(LONG as u64), data(LONG));
    outlast_a_stall(&mut site);
    assert!(!sent.is_done(), "a synchronous send has ended unmatched");
    site.expect(ba.handle(), LONG);
    site.ok(sent);
    recovers(&mut site, &ab, &ba);
}

fn such_sends_fill_the_budget_though_nobody_waits() {
    needs_peers();
    let (mut site, ab, ba) = pair_that_offers_what_ucx_buffers();
    (0..12).for_each(|_| _ = site.ok(send(&ab, BUFFERED)));
    let sends: Vec<_> = (0..12).map(|_| send(&ab, BUFFERED)).collect();
    outlast_a_stall(&mut site);
    assert!(held(&ba) < 7200 << 10, "{} bytes leave short messages no room", held(&ba));
    (0..24).for_each(|_| site.expect(ba.handle(), BUFFERED));
    site.all_ok(sends);
}

fn a_receive_on_another_worker_is_a_wait() {
    let (mut site, ab, ba) = pair(BUDGET);
    let control = site.add_in(ba.handle().context());
    let sends = flood_of_tags(&mut site, &ab, &ba);
    let _done = control.tag_recv(TagMatch::ANY, blank(8));
    site.all_ok(sends);
    (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
}

fn senders_that_are_held_for_long_get_one_warning() {
    needs_posix();
    let log = Log::new();
    let (mut site, ab, ba) = pair(&[BUDGET, &log.at("warn")].concat());
    let (sends, start) = (flood_of_tags(&mut site, &ab, &ba), Instant::now());
    site.until("a warning", || {
        std::thread::sleep(Duration::from_millis(10));
        log.text().contains("UCX_MAX_UNEXPECTED").then_some(())
    });
    assert!(start.elapsed() > Duration::from_secs(5) && held(&ba) <= MOST);
    (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
    site.all_ok(sends);
    assert_eq!(log.text().lines().count(), 1, "{}", log.text());
}

fn a_flood_does_not_hold_up_another_peer() {
    let (mut site, ab, ba) = pair(BUDGET);
    let _sends = flood_of_tags(&mut site, &ab, &ba);
    let (other, inbox) = (site.add(), Inbox::open(&mut site, ba.handle()));
    let (cb, _bc) = site.join(&other, ba.handle());
    for _ in 0..COUNT {
        site.ok(cb.am_send(ID, &[], data(LEN)));
        inbox.expect(&mut site, &[], LEN);
    }
    assert!(held(&ba) <= MOST, "the budget had to give way");
}

fn accesses_pass_a_backlog_unless_a_fence_forbids_it() {
    let (mut site, ab, ba) = pair(BUDGET);
    let messages = || ba.handle().info().unwrap().unexpected_messages;
    for region in Exposed::both(ba.handle(), 8, Rights::all()) {
        let (remote, sends) = (region.import(&ab), flood_of_tags(&mut site, &ab, &ba));
        site.ok(remote.put(0, data(8)));
        site.ok(remote.get(0, blank(8)));
        assert!(messages() < COUNT, "the budget had to give way");
        ab.handle().fence();
        assert_eq!(site.ok(remote.get(0, blank(8))).1, payload(8));
        assert!(sends.iter().all(|sent| sent.is_done()), "it has passed the fence");
        (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
    }
}

fn a_close_outwaits_a_receiver_that_keeps_its_credit() {
    let (mut site, ab, ba) = pair(&[BUDGET[0], ("CLOSE_TIMEOUT", "500ms")]);
    let sends = flood_of_tags(&mut site, &ab, &ba);
    let closed = ab.close();
    (0..3).for_each(|_| outlast_a_stall(&mut site));
    (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
    site.all_ok(sends);
    site.ok(closed);
}

fn a_close_needs_no_receives_for_long_sends() {
    let (mut site, ab, ba) = pair(&[]);
    let (receiver, sends) = (ba.handle().clone(), [(); 3].map(|()| send(&ab, LARGE)));
    site.ok(ab.close());
    site.all_ok(sends);
    (0..3).for_each(|_| site.expect(&receiver, LARGE));
}

fn a_new_endpoint_leaves_the_order_of_a_backlog_alone() {
    let (mut site, ab, ba) = pair(BUDGET);
    let sends = flood_of_tags(&mut site, &ab, &ba);
    let _second = ab.handle().connect(&ba.handle().address().unwrap()).unwrap();
    let flushed = ab.flush();
    site.linger();
    assert!(!flushed.is_done(), "the flush has passed the backlog");
    (0..COUNT).for_each(|_| site.expect(ba.handle(), LEN));
    site.all_ok(sends);
    site.ok(flushed);
}

fn a_long_active_message_arrives_between_lone_completions() {
    needs_posix();
    let mut site = Site::new(&[BUDGET[0], ("TLS", "self,posix")]);
    let (a, b) = (site.add(), site.add());
    let ((ab, _ba), inbox) = (site.join(&a, &b), Inbox::open(&mut site, &b));
    let own = b.connect(&b.address().unwrap()).unwrap();
    site.ok(own.flush());
    let sent = ab.am_send(Am::new(ID).eager(), &[], data(4 << 20));
    let is_sent = |_| {
        let received = b.tag_recv(Tag(8), blank(8));
        drop(send(&own, 8));
        site.ok(received);
        sent.is_done()
    };
    assert!((0..100_000).any(is_sent), "its parts keep their credit");
    inbox.expect(&mut site, &[], 4 << 20);
}

fn a_peer_that_never_answered_is_owed_no_goodbye() {
    needs_peers();
    config().devices();
    let mut peer = Process::spawn(|link| {
        let mut site = Site::new(&[]);
        link.send(&site.add().address().unwrap());
        link.recv();
    });
    let (address, mut site) = (peer.link.recv(), Site::new(&[("CLOSE_TIMEOUT", "inf")]));
    peer.pause();
    let endpoint = site.add().connect(&address).unwrap();
    site.ok(endpoint.abort());
    // This would never return.
    drop(site);
    peer.kill();
}

fn needs_posix() {
    if config().base != "posix" {
        skip("one transport without buffers and timers of its own shows it");
    }
}

fn a_flood_stays_off_the_heap() {
    needs_posix();
    let ((mut site, ab, ba), before) = (pair(&[]), heap());
    (0..2000).for_each(|_| _ = site.ok(send(&ab, LEN)));
    site.until("16 MB", || (held(&ba) > 2000 * LEN).then_some(()));
    assert!(heap() < before + (1 << 20), "the heap grew by {}", heap() - before);
    (0..2000).for_each(|_| site.expect(ba.handle(), LEN));
}

fn a_flood_that_nobody_waits_for_lets_both_sides_sleep() {
    needs_posix();
    let (mut site, ab, ba) = pair(BUDGET);
    let _sends = flood_of_tags(&mut site, &ab, &ba);
    for side in [&ab, &ba] {
        let worker = site.worker(side.handle());
        let sleeps = |_| {
            while worker.progress() > 0 {}
            !worker.sleep(Some(Duration::from_millis(300))).unwrap()
        };
        assert!((0..30).any(sleeps), "something wakes the worker again and again");
    }
}

fn unreceived_messages_are_named_once() {
    let log = Log::new();
    let (mut site, ab, ba) = pair(&log.at("warn"));
    site.all_ok([send(&ab, 0x1a), send(&ab, 0x1a), ab.am_send(ID, &[], data(1))]);
    site.all_ok([send(&ab, 0x2b), send(&ab, 8)]);
    site.expect_as(ba.handle(), Tag(8).into(), 8);
    let sender = ba.info().unwrap().peer;
    drop(site);
    let wanted = format!(
        "4 messages that nobody has received: id 7 with no handler, tag 0x1a, tag 0x2b; from {sender}"
    );
    assert!(log.text().lines().count() == 1 && log.text().contains(&wanted), "{}", log.text());
}
