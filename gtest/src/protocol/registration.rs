//! Mapped memory is registered once with each device, whatever it is then used for.

use std::rc::Rc;

use ucp::{Context, Endpoint, Iov, MemoryKind, Part, Region, Rights, Tag};

use super::{
    am::{ID, Inbox},
    site::{Extra, LARGE, Site, blank, context, data, mapped, payload},
    spy::Spy,
};
use crate::harness::{Buffer, assert_same, config, count, scaled, set_faults, skip};

cases![
    the_transports_of_one_device_share_a_registration,
    a_device_that_opens_later_registers_a_region_when_it_is_needed,
    a_thousand_gets_between_mapped_regions_register_nothing,
    no_use_of_a_mapped_buffer_registers_it_again,
    a_region_that_peers_may_only_write_is_registered_once_more_to_be_sent,
    a_long_message_between_mapped_regions_takes_the_fewest_requests,
    a_stream_of_messages_takes_a_ports_paths_by_turns,
    mapped_transfers_are_shared_by_four_devices,
];

fn needs_registered_buffers() {
    if config().kinds.contains(&MemoryKind::CudaManaged)
        || !config().gpu_faults.is_empty()
        || config().has_ipc()
    {
        skip("no adapter carries its buffers");
    }
}

/// How often this process has registered the kind of memory that it receives into.
fn registrations() -> u64 {
    count(if config().kinds[1] == MemoryKind::Host { "reg_mr" } else { "reg_dmabuf_mr" })
}

/// Two joined workers whose registrations are watched.
pub struct Watched {
    pub site: Site,
    pub spies: [Spy; 2],
    pub ab: Endpoint,
    pub ba: Endpoint,
}

impl Watched {
    pub fn new(extra: Extra<'_>) -> Self {
        needs_registered_buffers();
        let (mut site, spies) = (Site::new(extra), [Spy::default(), Spy::default()]);
        let [a, b] = [0, 1].map(|side| site.add_in(&spies[side].context(extra)));
        let (ab, ba) = site.join(&a, &b);
        Self { site, spies, ab, ba }
    }

    /// The same on up to `most` devices, with their names.
    pub fn on_rails(most: usize) -> (Self, Vec<String>) {
        let mut devices = config().devices();
        devices.truncate(most);
        let (list, rails) = (format!("lo,{}", devices.join(",")), devices.len().to_string());
        // With no stand-in, what is under way at once does not depend on timing.
        let extra =
            [("NET_DEVICES", &*list), ("MAX_RNDV_RAILS", &rails), ("ASYNC_PROGRESS", "wireup")];
        (Self::new(&extra), devices)
    }

    /// A side with GPU memory also registers what it stages in, which does not count.
    fn made(&self) -> [usize; 2] {
        [0, 1].map(|side| match (self.spies[side].account(), config().kinds[side]) {
            (account, MemoryKind::Host) => account.made.len(),
            (account, _) => account.on_gpus,
        })
    }

    /// A region on each side. The first holds a payload.
    fn regions(&self, len: usize, rights: Rights) -> [Rc<Region<Buffer>>; 2] {
        [(&self.ab, data(len)), (&self.ba, blank(len))].map(|(own, bytes)| {
            Rc::new(Region::map(own.handle().context(), bytes, rights).unwrap())
        })
    }
}

fn content<B>(region: &Region<B>) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// What each device has sent or read while `work` ran, as a share of `len`.
pub fn shares(devices: &[String], len: usize, work: impl FnOnce()) -> Vec<f64> {
    let sent = |device: &String| count(&format!("bytes_sent/{}", device.trim_end_matches(":1")));
    let before: Vec<_> = devices.iter().map(sent).collect();
    work();
    devices.iter().zip(before).map(|(it, before)| (sent(it) - before) as f64 / len as f64).collect()
}

#[track_caller]
pub fn assert_even(shares: &[f64], what: &str) {
    let is_fair = |share: &f64| (share * shares.len() as f64 - 1.0).abs() < 0.1;
    assert!(shares.len() > 1 && shares.iter().all(is_fair), "{what}: {shares:.2?}");
}

fn the_transports_of_one_device_share_a_registration() {
    needs_registered_buffers();
    let context: Context = context(&[("TLS", &format!("{},ud_verbs", config().transport))]);
    assert_eq!(context.resources().count(), 2);
    let before = registrations();
    let region = Region::map(&context, blank(LARGE), Rights::all()).unwrap();
    assert!(!region.key().is_empty());
    assert_eq!(registrations() - before, 1);
}

fn a_device_that_opens_later_registers_a_region_when_it_is_needed() {
    needs_registered_buffers();
    let (devices, spy) = (config().devices(), Spy::default());
    let list = format!("lo,{}", devices.join(","));
    let extra = [("NET_DEVICES", &*list), ("MAX_RNDV_RAILS", "1"), ("LOG_LEVEL", "error")];
    let context = spy.context(&extra);
    let region = Region::map(&context, data(LARGE), Rights::all()).unwrap();
    let (old_key, early) = (region.key(), spy.account().made);
    if early.len() == devices.len() {
        skip("every device is open from the start");
    }
    let is_early = |(_, device): &(usize, &String)| early.contains(device);
    let faults =
        devices.iter().enumerate().filter(is_early).map(|it| format!("device={},max_qp=0", it.0));
    set_faults(&faults.collect::<Vec<_>>().join(";"));
    let mut site = Site::new(&extra);
    let (a, b) = (site.add_in(&context), site.add());
    let (_ab, ba) = site.join(&a, &b);
    assert_eq!(spy.account().made, early, "opening registers nothing");
    for key in [old_key, region.key(), region.key()] {
        let got = site.ok(ba.import(key).unwrap().get(0, blank(LARGE))).1;
        assert_same(&got, &payload(LARGE), "the region");
    }
    let mut made = spy.account().made;
    let later = made.split_off(early.len());
    assert!(region.key().len() > old_key.len() && !later.is_empty());
    assert!(
        later
            .iter()
            .all(|it| !made.contains(it) && later.iter().filter(|other| *other == it).count() == 1)
    );
}

fn a_thousand_gets_between_mapped_regions_register_nothing() {
    let mut it = Watched::new(&[]);
    let [theirs, ours] = it.regions(1 << 20, Rights::all());
    let (remote, before) = (it.ba.import(theirs.key()).unwrap(), registrations());
    for turn in 0..scaled(1000) {
        let (at, len) = (turn * 100, if turn % 50 == 0 { 900_000 } else { 8 + turn * 37 });
        it.site.ok(remote.get(at as u64, Part::new(ours.clone(), at..at + len)));
    }
    assert_eq!(registrations() - before, 0);
    assert_same(&content(&ours)[..900_000], &payload(1 << 20)[..900_000], "the gets");
}

fn no_use_of_a_mapped_buffer_registers_it_again() {
    const LEN: usize = 2 << 20;
    for rights in [Rights::all(), Rights::READ, Rights::empty()] {
        let mut it = Watched::new(&[]);
        let [from, to] = it.regions(LEN, rights);
        let sink = mapped(it.ba.handle(), blank(LEN));
        let (remote, inbox) =
            (it.ab.import(sink.key()).unwrap(), Inbox::open(&mut it.site, it.ba.handle()));
        let (made, range) = (it.made(), 1001..LEN - 77);
        let inner = |region: &Rc<Region<_>>| Part::new(region.clone(), range.clone());
        let pieces = |region: &Rc<Region<_>>, cut: usize| {
            Iov([range.start..cut, cut..cut + 9, cut + 9..range.end]
                .map(|it| Part::new(region.clone(), it))
                .into())
        };
        let (Watched { site, ab, ba, .. }, want) = (&mut it, &payload(LEN)[range.clone()]);
        let check = |region: &Region<_>, what: &str| {
            assert_same(&content(region)[range.clone()], want, what);
            region.write(0, &vec![0; LEN]).unwrap();
        };

        let sent = [ab.tag_send(Tag(1), inner(&from))];
        site.ok(ba.handle().tag_recv(Tag(1), inner(&to)));
        site.all_ok(sent);
        check(&to, "a tagged message");

        // Lists are read in place: a copy would take hundreds of frames.
        let requests = count("work_requests");
        let sent = [ab.tag_send(Tag(1), pieces(&from, 700_000))];
        site.ok(ba.handle().tag_recv(Tag(1), pieces(&to, 1_300_000)));
        site.all_ok(sent);
        check(&to, "a list");
        assert!(count("work_requests") - requests < 50);

        let sent = [ab.am_send(ID, &[], inner(&from))];
        let message = inbox.next(site);
        site.ok(message.receive(inner(&to)));
        site.all_ok(sent);
        check(&to, "an active message");

        let sent = [ab.stream_send(inner(&from))];
        site.ok(ba.stream_recv_all(inner(&to)));
        site.all_ok(sent);
        check(&to, "a stream");

        site.ok(remote.put(1001, pieces(&from, 50_000)));
        site.ok(ab.flush());
        from.write(0, &vec![0; LEN]).unwrap();
        site.ok(remote.get(1001, pieces(&from, 900_000)));
        site.ok(remote.put(1001, inner(&from)));
        check(&from, "a put and a get");
        assert_eq!(it.made(), made, "{rights:?}");
    }
}

fn a_region_that_peers_may_only_write_is_registered_once_more_to_be_sent() {
    let mut it = Watched::new(&[]);
    let [from, to] = it.regions(LARGE, Rights::WRITE);
    for _ in 0..3 {
        let sent = it.ab.tag_send(Tag(1), from.clone());
        it.site.ok(it.ba.handle().tag_recv(Tag(1), to.clone()));
        it.site.ok(sent);
    }
    assert_eq!(it.made(), [2, 1]);
    assert_same(&content(&to), &payload(LARGE), "the message");
}

/// They are the RTS, the read and the ATS. SRD adds a ping and its answer.
fn a_long_message_between_mapped_regions_takes_the_fewest_requests() {
    let mut it = Watched::new(&[("IB_NUM_PATHS", "1")]);
    let [from, to] = it.regions(LARGE, Rights::all());
    let requests = (0..5).map(|_| {
        let (before, sent) = (count("work_requests"), it.ab.tag_send(Tag(1), from.clone()));
        it.site.ok(it.ba.handle().tag_recv(Tag(1), to.clone()));
        it.site.ok(sent);
        count("work_requests") - before
    });
    // Now and then there is credit to return.
    assert_eq!(requests.min(), Some(if config().transport == "srd" { 5 } else { 3 }));
}

fn a_stream_of_messages_takes_a_ports_paths_by_turns() {
    const COUNT: usize = 16;
    let extra = [("IB_NUM_PATHS", "2"), ("ASYNC_PROGRESS", "wireup"), ("RNDV_THRESH", "64k")];
    let mut it = Watched::new(&extra);
    let ([from, to], b) = (it.regions(LARGE, Rights::all()), it.ba.handle().clone());
    let part = |region: &Rc<Region<_>>, number| {
        Part::new(region.clone(), number * LARGE / COUNT..(number + 1) * LARGE / COUNT)
    };
    let sent: Vec<_> =
        (0..COUNT).map(|number| it.ab.tag_send(Tag(1), part(&from, number))).collect();
    it.site.until("every RTS", || (b.info().unwrap().unexpected_messages == COUNT).then_some(()));
    let before = count("work_requests");
    let received: Vec<_> = (0..COUNT).map(|number| b.tag_recv(Tag(1), part(&to, number))).collect();
    it.site.all_ok(received);
    it.site.all_ok(sent);
    // A read and an ATS for each, and on SRD a ping and its answer. Two reads would make one more.
    let each = (count("work_requests") - before) as f64 / COUNT as f64;
    assert_eq!(each.round(), if config().transport == "srd" { 4.0 } else { 2.0 }, "{each}");
    assert_same(&content(&to), &payload(LARGE), "the messages");
}

fn mapped_transfers_are_shared_by_four_devices() {
    let (mut it, devices) = Watched::on_rails(4);
    let [from, to] = it.regions(LARGE, Rights::all());
    let remote = it.ab.import(to.key()).unwrap();
    assert_eq!(it.made(), [devices.len(); 2]);
    let Watched { site, ab, ba, .. } = &mut it;
    let message = shares(&devices, LARGE, || {
        let sent = ab.tag_send(Tag(1), from.clone());
        site.ok(ba.handle().tag_recv(Tag(1), to.clone()));
        site.ok(sent);
    });
    // A message in GPU memory takes two of them.
    let used: Vec<_> = message.into_iter().filter(|&it| it > 0.01 || !config().has_gpu()).collect();
    assert_even(&used, "a message");
    assert_even(&shares(&devices, LARGE, || _ = site.ok(remote.put(0, from.clone()))), "a put");
    assert_even(&shares(&devices, LARGE, || _ = site.ok(remote.get(0, from.clone()))), "a get");
    assert_eq!(it.made(), [devices.len(); 2]);
    assert_same(&content(&to), &payload(LARGE), "the region");
}
