//! Long transfers of memory that is not registered, and is registered a range at a time.

use ucp::{Iov, Region, Rights, Tag};

use super::{
    registration::{Watched, assert_even, shares},
    site::{LARGE, Site, needs_host_memory, payload, send},
    spy::Spy,
};
use crate::harness::{Link, Process, assert_same, config};

cases![
    what_is_pinned_does_not_grow_with_the_length,
    each_byte_is_registered_once_with_the_device_that_carries_it,
    messages_that_follow_each_other_take_the_devices_by_turns,
    a_range_that_is_refused_is_copied,
    a_copy_is_shared_by_the_devices,
    a_mapped_side_needs_no_ranges_from_the_other,
    long_pieces_of_a_list_travel_in_place,
    an_unmatched_send_pins_nothing,
    many_unmatched_sends_pin_only_a_few,
    the_stand_ins_move_every_range,
    a_forced_close_releases_every_range,
    a_peers_death_releases_every_range,
];

/// Three ranges of the longest kind.
const WINDOW: usize = 12 << 20;
const ONE_PATH: &[(&str, &str)] = &[("IB_NUM_PATHS", "1")];

fn needs_ranges() {
    needs_host_memory("GPU memory is registered by whole allocations");
}

impl Watched {
    fn message(&mut self, len: usize) {
        let sent = send(&self.ab, len);
        self.site.expect(self.ba.handle(), len);
        self.site.ok(sent);
    }

    /// Puts `len` bytes from one unregistered buffer, and gets them into another.
    fn put_and_get(&mut self, len: usize) {
        let region = Region::map(self.ba.handle().context(), vec![0; len], Rights::all()).unwrap();
        let remote = self.ab.import(region.key()).unwrap();
        self.site.ok(remote.put(0, payload(len)));
        self.site.ok(self.ab.flush());
        assert_same(&self.site.ok(remote.get(0, vec![0; len])).1, &payload(len), "the get");
    }

    fn pinned(&self) -> [usize; 2] {
        self.spies.each_ref().map(|spy| spy.account().bytes)
    }
}

fn what_is_pinned_does_not_grow_with_the_length() {
    needs_ranges();
    let (mut it, len) = (Watched::new(ONE_PATH), 3 * WINDOW + 12_345);
    it.message(len);
    assert!((1..=WINDOW).contains(&it.spies[1].account().peak));
    it.put_and_get(len);
    let account = it.spies[0].account();
    assert!(account.peak <= WINDOW && account.total == 3 * len && it.pinned() == [0, 0]);
}

fn each_byte_is_registered_once_with_the_device_that_carries_it() {
    needs_ranges();
    let ((mut it, devices), len) = (Watched::on_rails(4), 5 * LARGE + 1);
    assert_even(&shares(&devices, len, || it.message(len)), "a message");
    assert_eq!(it.spies.each_ref().map(|spy| spy.account().total), [len; 2]);
    assert_even(&shares(&devices, 2 * len, || it.put_and_get(len)), "a put and a get");
    let account = it.spies[0].account();
    assert!(account.total == 3 * len && devices.iter().all(|it| account.made.contains(it)));
}

fn messages_that_follow_each_other_take_the_devices_by_turns() {
    const COUNT: usize = 24;
    needs_ranges();
    let ((mut it, devices), len) = (Watched::on_rails(4), LARGE / 4);
    let b = it.ba.handle().clone();
    let shares = shares(&devices, COUNT * len, || {
        let received: Vec<_> =
            (0..COUNT).map(|_| b.tag_recv(Tag(len as u64), vec![0; len])).collect();
        let sent: Vec<_> = vec![payload(len); COUNT]
            .into_iter()
            .map(|bytes| it.ab.tag_send(Tag(len as u64), bytes))
            .collect();
        received
            .into_iter()
            .for_each(|room| assert_same(&it.site.ok(room).1, &payload(len), "a message"));
        it.site.all_ok(sent);
    });
    assert!(shares.iter().all(|share| share * devices.len() as f64 > 0.5), "{shares:.2?}");
    assert!(it.spies.iter().all(|spy| spy.account().made.len() < 3 * COUNT / 2));
}

fn a_range_that_is_refused_is_copied() {
    needs_ranges();
    let (mut it, len) = (Watched::new(&[("LOG_LEVEL", "error"), ONE_PATH[0]]), 3 * LARGE);
    for refused in [[&[0][..], &[]], [&[], &[1]], [&[1, 2], &[0, 1]]] {
        let before = it.spies.each_ref().map(|spy| spy.account().total);
        (0..2).for_each(|side| it.spies[side].refuse(refused[side].iter().copied()));
        it.message(len);
        for side in 0..2 {
            let registered = it.spies[side].account().total - before[side];
            assert!(
                registered > 0 && (registered < len || refused[side].is_empty()),
                "{refused:?}"
            );
        }
    }
    it.spies[0].refuse([1, 3]);
    it.put_and_get(len);
    assert_eq!(it.pinned(), [0, 0]);
}

fn a_copy_is_shared_by_the_devices() {
    needs_ranges();
    let devices = &config().devices()[..2];
    let mut it = Watched::new(&[
        ("NET_DEVICES", &format!("lo,{}", devices.join(","))),
        ("RNDV_SCHEME", "am"),
    ]);
    // There is no upper bound, since what a slow receiver turns away is sent again.
    let shares = shares(devices, LARGE, || it.message(LARGE));
    assert!(shares.iter().all(|&share| share > 0.45), "{shares:.2?}");
    assert!(it.spies.iter().all(|spy| spy.account().made.is_empty()));
}

fn a_mapped_side_needs_no_ranges_from_the_other() {
    needs_ranges();
    let mut it = Watched::new(&[("ASYNC_PROGRESS", "wireup")]);
    let (a, b) = (it.ab.handle().clone(), it.ba.handle().clone());
    let from = std::rc::Rc::new(Region::map(a.context(), payload(LARGE), Rights::READ).unwrap());
    // One is too short to be worth registering.
    for len in [LARGE, 100_000] {
        let sent = it.ab.tag_send(Tag(1), ucp::Part::new(from.clone(), 0..len));
        it.site.until("the RTS", || b.tag_probe(Tag(1)).map(drop));
        // On SRD the sender has to confirm that its send has outlived the read.
        let idle = (config().transport != "srd").then(|| it.site.take(&a));
        let got = it.site.ok(b.tag_recv(Tag(1), vec![0; len])).1;
        assert_same(&got, &payload(LARGE)[..len], "what an idle sender has sent");
        idle.into_iter().for_each(|worker| _ = it.site.put(worker));
        it.site.ok(sent);
    }
    assert_eq!(it.spies.each_ref().map(|spy| spy.account().total), [LARGE; 2]);

    let (sent, to) =
        (send(&it.ab, LARGE), Region::map(b.context(), vec![0; LARGE], Rights::empty()).unwrap());
    let to = it.site.ok(b.tag_recv(Tag(LARGE as u64), to)).1;
    it.site.ok(sent);
    assert_same(&to.unmap(), &payload(LARGE), "the message");
    assert_eq!(it.spies.each_ref().map(|spy| spy.account().total), [2 * LARGE; 2]);
}

fn long_pieces_of_a_list_travel_in_place() {
    needs_ranges();
    let (mut it, bytes) = (Watched::new(&[]), payload(LARGE));
    let list = |bytes: &[u8], cuts: &[usize]| {
        Iov(cuts.windows(2).map(|it| bytes[it[0]..it[1]].to_vec()).collect())
    };
    let sent = it.ab.tag_send(Tag(1), list(&bytes, &[0, 5, 5, 1_500_000, 1_503_000, LARGE]));
    let room = list(&vec![0; LARGE], &[0, 2_600_001, 2_600_100, LARGE - 1, LARGE]);
    let got = it.site.ok(it.ba.handle().tag_recv(Tag(1), room)).1;
    it.site.ok(sent);
    assert_same(&got.0.concat(), &bytes, "the list");
    assert!(it.spies.iter().all(|spy| (LARGE * 9 / 10..LARGE).contains(&spy.account().total)));
}

fn an_unmatched_send_pins_nothing() {
    needs_ranges();
    let mut it = Watched::new(&[]);
    let (mut sent, b) = (send(&it.ab, 2 * LARGE), it.ba.handle().clone());
    it.site.until("the RTS", || b.tag_probe(Tag(2 * LARGE as u64)).map(drop));
    sent.cancel();
    assert_eq!(it.site.wait(sent).result.unwrap_err().status(), ucp::Status::Canceled);
    assert!(it.spies[0].account().made.is_empty());
}

fn many_unmatched_sends_pin_only_a_few() {
    needs_ranges();
    let (mut it, len) = (Watched::new(ONE_PATH), LARGE / 4);
    for _ in 0..2 {
        let (sent, b): (Vec<_>, _) =
            ((0..20).map(|_| send(&it.ab, len)).collect(), it.ba.handle().clone());
        it.site.until("every RTS", || (b.info().unwrap().unexpected_messages == 20).then_some(()));
        assert_eq!(it.pinned(), [8 * len, 0]);
        (0..20).for_each(|_| it.site.expect(&b, len));
        it.site.all_ok(sent);
    }
}

fn the_stand_ins_move_every_range() {
    needs_ranges();
    let (mut it, len) = (Watched::new(ONE_PATH), WINDOW + LARGE);
    let mut received = it.ba.handle().tag_recv(Tag(len as u64), vec![0; len]);
    let sent = send(&it.ab, len);
    let is_done = |spy: &Spy| (spy.account().total, spy.account().bytes) == (len, 0);
    Site::new(&[]).until("both sides", || it.spies.iter().all(is_done).then_some(()));
    let got = it.site.until("the receive", || received.try_take()).into_result().unwrap().1;
    assert_same(&got, &payload(len), "the message");
    it.site.ok(sent);
}

fn a_forced_close_releases_every_range() {
    needs_ranges();
    for closes in 0..2 {
        let (mut it, len) =
            (Watched::new(&[("ASYNC_PROGRESS", "wireup"), ONE_PATH[0]]), 2 * WINDOW);
        let received = it.ba.handle().tag_recv(Tag(len as u64), vec![0; len]);
        let (sent, spies) = (send(&it.ab, len), it.spies.clone());
        it.site.until("a range", || spies.iter().all(|spy| spy.account().bytes > 0).then_some(()));
        // The other side stands still, so that the transfer cannot end first.
        let (closing, other) = if closes == 0 { (&it.ab, &it.ba) } else { (&it.ba, &it.ab) };
        let idle = it.site.take(other.handle());
        it.site.ok(closing.clone().abort());
        it.site.put(idle);
        let ends = (it.site.wait(sent).result.is_ok(), it.site.wait(received).result.is_ok());
        // A receive belongs to its worker, and outlives the endpoint.
        assert_eq!(ends, (closes == 1, closes == 1));
        assert_eq!(it.pinned(), [0, 0]);
    }
}

fn a_peers_death_releases_every_range() {
    const LEN: usize = 2 * WINDOW;
    /// Begins a transfer in each direction, and then stands still.
    fn peer(link: &mut Link) {
        let (extra, spy) = ([("ASYNC_PROGRESS", "wireup"), ONE_PATH[0]], Spy::default());
        let mut site = Site::new(&extra);
        let own = site.add_in(&spy.context(&extra));
        let endpoint = site.meet(&own, link);
        let _requests = (send(&endpoint, LEN), own.tag_recv(Tag(LEN as u64), vec![0; LEN]));
        site.until("ranges", || (spy.account().made.len() > 3).then_some(()));
        link.send(b"under way");
        link.recv();
    }
    needs_ranges();
    let (extra, spy) = ([&config().impatient()[..], ONE_PATH].concat(), Spy::default());
    let (mut site, mut peer) = (Site::new(&extra), Process::spawn(peer));
    let own = site.add_in(&spy.context(&extra));
    let endpoint = site.meet(&own, &mut peer.link);
    let (sent, received) = (send(&endpoint, LEN), own.tag_recv(Tag(LEN as u64), vec![0; LEN]));
    site.note(&mut peer.link);
    site.until("a range", || (spy.account().bytes > 0).then_some(()));
    peer.kill();
    assert!(site.wait(sent).result.is_err() && site.wait(received).result.is_err());
    assert_eq!(spy.account().bytes, 0);
}
