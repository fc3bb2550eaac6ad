//! Puts, gets, fence and flush.

use std::rc::Rc;

use ucp::{Atomic, Endpoint, Handle, Part, Region, RemoteRegion, Request, Rights, Status};

use super::atomic::has_atomics;
use super::site::{Site, allocated, blank, data, expose, is_lonely, mapped, pair, payload, sizes};
use crate::harness::{Buffer, assert_same, config, edges, pattern, scaled, source, target};

cases![
    put_and_get_move_every_size,
    a_region_serves_as_the_local_buffer,
    flush_proves_arrival,
    a_fence_orders_accesses,
    the_target_makes_no_call,
    accesses_wait_for_wireup,
    bounds_and_rights_are_checked,
    a_stale_key_reaches_nothing,
    a_key_is_checked_on_import,
    an_empty_region_works,
];

/// A region of either kind.
pub enum Exposed {
    Allocated(Region),
    Mapped(Region<Buffer>),
}

macro_rules! either {
    ($exposed:expr, $region:ident => $body:expr) => {
        match $exposed {
            Exposed::Allocated($region) => $body,
            Exposed::Mapped($region) => $body,
        }
    };
}

impl Exposed {
    /// Memory that rucx allocates, and ordinary memory.
    pub fn both(owner: &Handle, len: usize, rights: Rights) -> [Self; 2] {
        [
            Self::Allocated(allocated(owner.context(), len, rights)),
            Self::Mapped(Region::map(owner.context(), blank(len), rights).unwrap()),
        ]
    }

    pub fn key(&self) -> &[u8] {
        either!(self, region => region.key())
    }

    pub fn import(&self, user: &Endpoint) -> RemoteRegion {
        user.import(self.key()).unwrap()
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        either!(self, region => region.read(offset, &mut bytes)).unwrap();
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        either!(self, region => region.write(offset, bytes)).unwrap();
    }

    /// The word at `offset`, which nobody changes meanwhile.
    pub fn read_word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.read(offset, 8).try_into().unwrap())
    }

    pub fn word(&self) -> &std::sync::atomic::AtomicU64 {
        either!(self, region => region.atomic_u64(0)).unwrap()
    }
}

fn put_and_get_move_every_size() {
    for extra in [&[][..], &[("ZCOPY_THRESH", "1")], &[("ZCOPY_THRESH", "inf")]] {
        let (mut site, ab, ba) = pair(extra);
        // The thresholds of puts and gets are in no table: these are the transports' limits.
        let mut lengths = edges([96, 128, 220, 256, 512, 8192, 16_384], usize::MAX);
        lengths.extend(sizes(&ab));
        let room = lengths[lengths.len() - 1] + 16;
        for region in Exposed::both(ba.handle(), room, Rights::all()) {
            let remote = region.import(&ab);
            assert_eq!(remote.size(), room as u64);
            for &len in &lengths {
                let (offset, mut want) = (len % 7 + 1, vec![0xee; len + 16]);
                region.write(0, &want);
                site.ok(remote.put(offset as u64, data(len))).1.fill(0);
                site.ok(ab.flush());
                want[offset..offset + len].copy_from_slice(&payload(len));
                assert_same(&region.read(0, len + 16), &want, format_args!("a put of {len}"));
                let room = Part::new(target(vec![0xee; len + 16]), offset..offset + len);
                let got = site.ok(remote.get(offset as u64, room)).1.buf;
                assert_same(&got, &want, format_args!("a get of {len}"));
            }
        }
    }
}

fn a_region_serves_as_the_local_buffer() {
    const LEN: usize = 500_000;
    let (mut site, ab, ba) = pair(&[]);
    let local = Rc::new(expose(ab.handle(), 2 * LEN));
    for (seed, region) in (0..).zip(Exposed::both(ba.handle(), LEN, Rights::all())) {
        let (remote, mut back) = (region.import(&ab), vec![0; LEN]);
        local.write(0, &pattern(seed, LEN)).unwrap();
        site.ok(remote.put(0, Part::new(local.clone(), 0..LEN)));
        ab.handle().fence();
        site.ok(remote.get(0, Part::new(local.clone(), LEN..2 * LEN)));
        local.read(LEN, &mut back).unwrap();
        assert_same(&back, &pattern(seed, LEN), "the round trip");
    }
}

fn flush_proves_arrival() {
    const SLOT: usize = 40_000;
    let (mut site, ab, ba) = pair(&[]);
    let (third, count) = (site.add(), scaled(100));
    let (ac, _ca) = site.join(ab.handle(), &third);
    let [near, _] = Exposed::both(ba.handle(), count * SLOT, Rights::all());
    let [_, far] = Exposed::both(&third, count * SLOT, Rights::all());
    let remotes = [near.import(&ab), far.import(&ac)];
    for whole_worker in [false, true] {
        let len = |slot: usize| (slot * slot * 31 + usize::from(whole_worker)) % SLOT;
        let mut puts = Vec::new();
        for slot in 0..count {
            puts.extend(remotes.iter().map(|it| it.put((slot * SLOT) as u64, data(len(slot)))));
        }
        site.all_ok(if whole_worker {
            vec![ab.handle().flush()]
        } else {
            vec![ab.flush(), ac.flush()]
        });
        for (slot, region) in (0..count).rev().flat_map(|slot| [(slot, &near), (slot, &far)]) {
            assert_same(&region.read(slot * SLOT, len(slot)), &payload(len(slot)), slot);
        }
        assert!(puts.iter().all(Request::is_done), "a put outlasted the flush");
    }
}

fn a_fence_orders_accesses() {
    const LEN: usize = 100_000;
    let (mut site, ab, ba) = pair(&[]);
    for region in Exposed::both(ba.handle(), LEN, Rights::all()) {
        let (remote, own) = (region.import(&ab), ab.handle());
        let round = |seed| {
            let long = remote.put(0, source(pattern(seed, LEN)));
            own.fence();
            let short = remote.put(0, source(seed.to_ne_bytes().to_vec()));
            own.fence();
            let added = has_atomics(remote.kind()).then(|| remote.fetch(0, Atomic::Add(1000_u64)));
            own.fence();
            let read = remote.get(0, blank(LEN));
            own.fence();
            (seed, [long, short], added, read)
        };
        for (seed, puts, added, read) in (0..scaled(30) as u64).map(round).collect::<Vec<_>>() {
            site.all_ok(puts);
            let word = added.map_or(seed, |added| {
                assert_eq!(site.ok(added).0, seed);
                seed + 1000
            });
            let want = [&word.to_ne_bytes(), &pattern(seed, LEN)[8..]].concat();
            assert_same(&site.ok(read).1, &want, format_args!("round {seed}"));
        }
    }
}

fn the_target_makes_no_call() {
    const LEN: usize = 1 << 20;
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (_site, endpoint) = Site::over(link, &[]);
        for region in Exposed::both(endpoint.handle(), LEN, Rights::all()) {
            region.write(8, &pattern(1, LEN - 8));
            link.send(region.key());
            link.recv();
            let want = [&5_u64.to_ne_bytes(), &pattern(2, LEN - 8)[..]].concat();
            assert_same(&region.read(0, LEN), &want, "the target");
        }
    });
    for _ in 0..2 {
        let remote = endpoint.import(&site.note(&mut peer.link)).unwrap();
        assert_same(&site.ok(remote.get(8, blank(LEN - 8))).1, &pattern(1, LEN - 8), "a get");
        site.ok(remote.put(8, source(pattern(2, LEN - 8))));
        if has_atomics(remote.kind()) {
            assert_eq!(site.ok(remote.fetch(0, Atomic::Add(2_u64))).0, 0);
            site.ok(remote.update(0, Atomic::Xor(7_u64)));
        } else {
            site.ok(remote.put(0, source(5_u64.to_ne_bytes().to_vec())));
        }
        site.ok(endpoint.flush());
        peer.link.send(b"look now");
    }
    peer.join(|| site.step());
}

fn accesses_wait_for_wireup() {
    let mut site = Site::new(&[]);
    let owner = site.add();
    for region in Exposed::both(&owner, 100_008, Rights::all()) {
        let endpoint = site.add().connect(&owner.address().unwrap()).unwrap();
        let remote = region.import(&endpoint);
        let swaps = has_atomics(remote.kind());
        let put = remote.put(8, data(100_000));
        let swapped = swaps.then(|| remote.fetch(0, Atomic::Swap(3_u64)));
        site.ok(endpoint.flush());
        let want = [&(3 * u64::from(swaps)).to_ne_bytes()[..], &payload(100_000)].concat();
        assert_same(&region.read(0, 100_008), &want, "the target");
        assert!(put.is_done() && swapped.is_none_or(|it| it.is_done()));
    }
}

/// Checks that an access is refused, by its own request or by the flush after it.
#[track_caller]
pub fn assert_refused<T, B>(site: &mut Site, remote: &RemoteRegion, access: Request<T, B>) {
    let own = site.wait(access).result.map(drop);
    let error = own.and_then(|()| site.wait(remote.endpoint().flush()).result).unwrap_err();
    assert_eq!(error.status(), Status::RemoteAccess, "{error}");
}

fn bounds_and_rights_are_checked() {
    let (mut site, ab, ba) = pair(&[]);
    for region in Exposed::both(ba.handle(), 64, Rights::all()) {
        let remote = region.import(&ab);
        for (offset, len) in [(57, 8), (64, 1), (u64::MAX, 8), (0, 100_000)] {
            assert_refused(&mut site, &remote, remote.put(offset, source(vec![1; len])));
            assert_refused(&mut site, &remote, remote.get(offset, target(vec![1; len])));
        }
        assert_eq!(region.read(0, 64), [0; 64]);
    }
    for region in Exposed::both(ba.handle(), 64, Rights::READ) {
        let remote = region.import(&ab);
        assert_refused(&mut site, &remote, remote.put(0, source(vec![1; 8])));
        if has_atomics(remote.kind()) {
            assert_refused(&mut site, &remote, remote.update(0, Atomic::Add(1_u64)));
        }
        assert_eq!(site.ok(remote.get(0, target(vec![1; 64]))).1, [0; 64]);
    }
    for region in Exposed::both(ba.handle(), 64, Rights::WRITE) {
        let remote = region.import(&ab);
        assert_refused(&mut site, &remote, remote.get(0, target(vec![1; 8])));
        site.ok(remote.put(0, "allowed"));
        site.ok(ab.flush());
        assert_eq!(region.read(0, 7), b"allowed");
    }
}

fn a_stale_key_reaches_nothing() {
    for (len, writes) in [(8, true), (8, false), (200_000, true), (200_000, false)] {
        let (mut site, ab, ba) = pair(&[]);
        let region = mapped(ba.handle(), target(vec![2; len]));
        let remote = ab.import(region.key()).unwrap();
        site.ok(remote.get(0, blank(len)));
        // The same bytes under a new key must not revive the old one.
        let again = mapped(ba.handle(), region.unmap());
        if writes {
            assert_refused(&mut site, &remote, remote.put(0, source(vec![1; len])));
        } else {
            assert_refused(&mut site, &remote, remote.get(0, target(vec![1; len])));
        }
        assert_same(&again.unmap(), &vec![2; len], "memory behind a stale key");
        // A device that refuses an access takes its connection down.
        if config().profile.is_none() {
            site.passes(&ab, &ba);
        }
    }
}

fn a_key_is_checked_on_import() {
    let (mut site, ab, ba) = pair(&[]);
    for region in Exposed::both(ba.handle(), 64, Rights::all()) {
        for len in 0..region.key().len() {
            assert_eq!(ab.import(&region.key()[..len]).unwrap_err().status(), Status::InvalidParam);
        }
    }
    if !is_lonely() {
        let strangers = expose(&site.add(), 64);
        assert!(ab.import(strangers.key()).is_err(), "another context's key was taken");
    }
}

fn an_empty_region_works() {
    let (mut site, ab, ba) = pair(&[]);
    for region in Exposed::both(ba.handle(), 0, Rights::all()) {
        let remote = region.import(&ab);
        site.all_ok([remote.put(0, source(vec![])), remote.get(0, target(vec![]))]);
        assert_refused(&mut site, &remote, remote.put(0, "x"));
    }
}
