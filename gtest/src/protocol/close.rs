//! Closing endpoints and dropping workers.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use ucp::{Iov, Part, Region, Rights, SendBuf, Status, Tag, TagMatch};

use super::{
    rma::Exposed,
    site::{
        LARGE, Site, blank, data, each_protocol, eager_data, expose, mapped, mixed, needs_peers,
        pair, payload, send, status,
    },
    sleep::ALONE,
};
use crate::harness::{Buffer, Process, assert_same, config, descriptors, pattern, scaled};

cases![
    a_flushing_close_finishes_what_was_posted,
    a_forced_close_cancels_and_gives_buffers_back,
    a_forced_close_does_not_wait_for_the_peers_user,
    a_receive_never_has_what_a_mapped_buffer_holds_after_its_send,
    a_close_leaves_other_endpoints_alone,
    both_sides_close_at_once,
    an_endpoint_closes_before_it_is_ready,
    the_last_messages_reach_a_late_receiver,
    a_process_may_exit_as_soon_as_it_has_closed,
    workers_leave_in_any_order,
    nothing_is_left_behind,
];

fn a_flushing_close_finishes_what_was_posted() {
    let (mut site, ab, ba) = pair(&[]);
    let (lengths, to) = (mixed(&ab, scaled(100)), ba.handle());
    let regions = Exposed::both(to, 300_000, Rights::all());
    let mut posted: Vec<_> = lengths.iter().map(|&len| send(&ab, len)).collect();
    let remotes = regions.each_ref().map(|region| region.import(&ab));
    posted.extend(remotes.iter().map(|remote| remote.put(0, data(300_000))));
    let closed = ab.close();
    lengths.into_iter().for_each(|len| site.expect(to, len));
    site.ok(closed);
    assert!(posted.iter().all(|request| request.is_done()));
    site.all_ok(posted);
    regions.iter().for_each(|it| assert_same(&it.read(0, 300_000), &payload(300_000), "a put"));
}

fn a_forced_close_cancels_and_gives_buffers_back() {
    each_protocol(|site, ab, ba| {
        for steps in [0, 1, 2, 5] {
            let (near, _far) = site.join(ab.handle(), ba.handle());
            let tag = Tag(1 << 40 | steps);
            let mut received = ba.handle().tag_recv(tag, blank(LARGE));
            let (sent, read) = (near.tag_send(tag, data(LARGE)), near.stream_recv(blank(1)));
            let unheard = near.tag_send_sync(Tag(2 << 40), "unheard");
            (0..steps).for_each(|_| _ = site.step());
            site.ok(near.abort());
            assert_eq!(
                [status(site.wait(unheard)), status(site.wait(read))],
                [Status::Canceled; 2]
            );
            let mut sent = site.wait(sent);
            sent.buf.fill(0);
            site.passes(ab, ba);
            received.cancel();
            // Whatever is reported as received was read before the buffer went back.
            let received = site.wait(received);
            assert!(received.result.is_ok() || sent.result.is_err(), "{:?}", received.result);
            if received.result.is_ok() {
                assert_same(&received.buf, &payload(LARGE), "a message that beat the close");
            }
        }
    });
}

fn a_forced_close_does_not_wait_for_the_peers_user() {
    let (mut site, ab, ba) = pair(&[]);
    let (near, _far) = site.join(ab.handle(), ba.handle());
    let sends = [send(&near, LARGE), near.tag_send_sync(Tag(5), eager_data(5))];
    site.until("a probe", || ba.handle().tag_probe(Tag(5)));
    let claimed = ba.handle().tag_claim(TagMatch::ANY).unwrap();
    site.ok(near.abort());
    assert_eq!(sends.map(|sent| status(site.wait(sent))), [Status::Canceled; 2]);
    assert_eq!(status(site.wait(claimed.receive(blank(LARGE)))), Status::ConnectionReset);
    site.expect(ba.handle(), 5);
    site.passes(&ab, &ba);
}

/// Its key outlives the send. The receiver has no room for the hang-up, and so reads before it hears.
fn a_receive_never_has_what_a_mapped_buffer_holds_after_its_send() {
    const LEN: usize = 1 << 20;
    fn give_up<B: SendBuf + 'static>(is_posted_early: bool, shape: fn(Rc<Region<Buffer>>) -> B) {
        let (mut site, ab, ba) = pair(&[&config().impatient(), ALONE].concat());
        let (from, to) = (Rc::new(mapped(ab.handle(), data(LEN))), ba.handle());
        let sent = ab.tag_send(Tag(1), shape(from.clone()));
        site.until("the RTS", || to.tag_probe(Tag(1)));
        let receive = || to.tag_recv(Tag(1), blank(LEN));
        let (early, idle) = (is_posted_early.then(receive), site.take(to));
        site.linger();
        let _flood: Vec<_> = (0..600).map(|_| ab.tag_send(Tag(2), "no room")).collect();
        site.linger();
        site.ok(ab.clone().abort());
        drop(site.wait(sent));
        site.linger();
        from.write(0, &vec![0; LEN]).unwrap();
        let sender = site.take(ab.handle());
        site.put(idle);
        let mut received = early.unwrap_or_else(receive);
        site.linger();
        site.put(sender);
        received.cancel();
        let received = site.wait(received);
        if received.result.is_ok() {
            assert_same(&received.buf, &payload(LEN), "a message that beat the close");
        }
    }
    needs_peers();
    // The key of one piece comes with the RTS, and those of a list on request.
    give_up(false, |whole| whole);
    give_up(true, |whole| {
        Iov([0..LEN / 2, LEN / 2..LEN].map(|it| Part::new(whole.clone(), it)).into())
    });
}

fn a_close_leaves_other_endpoints_alone() {
    needs_peers();
    let (mut site, ab, ba) = pair(&[]);
    let unmatched = ba.handle().tag_recv(Tag(1), blank(1));
    for round in 0..scaled(40) {
        let (near, far) = site.join(ab.handle(), ba.handle());
        site.ok(if round % 2 == 0 { near.close() } else { near.abort() });
        assert_eq!(status(site.wait(far.stream_recv(blank(1)))), Status::ConnectionReset);
        // Made from an address, it leads to the whole worker, which is still there.
        site.ok(send(&far, 8));
        site.expect(ab.handle(), 8);
        site.ok(far.close());
    }
    site.passes(&ab, &ba);
    site.ok(send(&ab, 1));
    site.ok(unmatched);
}

fn both_sides_close_at_once() {
    needs_peers();
    let mut site = Site::new(&[]);
    let (a, b) = (site.add(), site.add());
    for steps in 0..scaled(20) {
        let (ab, ba) = site.join(&a, &b);
        site.all_ok([send(&ab, 100), send(&ba, 100)]);
        let first = ab.close();
        (0..steps % 5).for_each(|_| _ = site.step());
        site.all_ok([first, ba.close()]);
        site.expect(&a, 100);
        site.expect(&b, 100);
    }
}

fn an_endpoint_closes_before_it_is_ready() {
    let mut site = Site::new(&[]);
    let server = site.add();
    for round in 0..scaled(12).max(3) {
        let endpoint = site.add().connect(&server.address().unwrap()).unwrap();
        (0..round / 3).for_each(|_| _ = site.step());
        if round % 3 == 0 {
            site.ok(endpoint.abort());
        } else if round % 3 == 1 {
            site.ok(endpoint.close());
        } else {
            let sent = send(&endpoint, round);
            site.ok(endpoint.close());
            site.ok(sent);
            site.expect(&server, round);
        }
    }
}

fn the_last_messages_reach_a_late_receiver() {
    let (mut site, endpoint, peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        site.all_ok((0..scaled(1000)).map(|len| send(&endpoint, len)));
    });
    // Bytes that the other side never reads must not make its kernel discard its own.
    drop((0..50).map(|_| send(&endpoint, 100)).collect::<Vec<_>>());
    peer.join(|| false);
    (0..scaled(1000)).for_each(|len| site.expect(endpoint.handle(), len));
    assert_eq!(endpoint.handle().tag_probe(TagMatch::ANY), None);
}

fn a_process_may_exit_as_soon_as_it_has_closed() {
    let (mut site, endpoint, peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        (0..scaled(200)).for_each(|len| drop(send(&endpoint, len)));
        site.ok(endpoint.close());
        std::process::exit(0);
    });
    peer.join(|| false);
    (0..scaled(200)).for_each(|len| site.expect(endpoint.handle(), len));
}

fn workers_leave_in_any_order() {
    needs_peers();
    config().devices();
    for round in 0..scaled(3) as u64 {
        let mut peers = [(); 4].map(|()| {
            Process::spawn(|link| {
                // On datagrams, only silence tells of a peer that left before it was reached.
                let mut site = Site::new(&config().impatient());
                let own = site.add();
                link.send(&own.address().unwrap());
                let endpoints = [(); 4].map(|()| own.connect(&link.recv()));
                let dice = link.recv();
                for (endpoint, die) in endpoints.iter().flatten().zip(&dice) {
                    (0..die % 3).for_each(|_| drop(send(endpoint, 1000)));
                }
                (0..dice[4]).for_each(|_| _ = site.step());
                std::thread::sleep(Duration::from_micros(u64::from(dice[5]) * 20));
                let (start, limit) = (Instant::now(), own.context().settings().close_timeout);
                drop((endpoints, site));
                assert!(start.elapsed() < limit, "leaving took until UCX_CLOSE_TIMEOUT");
            })
        });
        let addresses = peers.each_mut().map(|peer| peer.link.recv());
        for (seed, peer) in (4 * round..).zip(&mut peers) {
            addresses.iter().for_each(|address| peer.link.send(address));
            peer.link.send(&pattern(seed, 6));
        }
        peers.into_iter().for_each(|peer| peer.join(|| false));
    }
}

fn nothing_is_left_behind() {
    let footprint = || {
        let (mut site, ab, ba) = pair(&[]);
        site.passes(&ab, &ba);
        let region = expose(ba.handle(), 4096);
        site.ok(ab.import(region.key()).unwrap().get(0, blank(8)));
        drop((site, ab, ba, region));
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_ours = |line: &&str| line.contains("memfd:") && !line.contains("cumock");
        (descriptors().len(), maps.lines().filter(is_ours).count())
    };
    let first = footprint();
    assert_eq!([(); 3].map(|()| footprint())[2], first, "descriptors and shared mappings");
    assert_eq!(first.1, 0);
}
