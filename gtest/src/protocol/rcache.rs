//! Registering the buffers of large transfers, with and without a host that reports unmaps.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use ucp::{Endpoint, Protocol, Tag, raw};

use super::{
    site::{Extra, Site, needs_host_memory, send},
    spy::Spy,
};
use crate::harness::{assert_same, pattern, scaled, set_faults, skip};

cases![
    without_reports_nothing_stays_registered,
    with_reports_a_buffer_is_registered_once,
    new_pages_at_an_old_address_are_sent_without_reports,
    new_pages_at_an_old_address_are_sent_with_reports,
    the_cache_is_bounded_and_drops_the_least_recently_used,
    a_buffer_beyond_the_bound_is_not_cached_and_evicts_nothing,
    a_buffer_that_cannot_be_registered_is_copied,
];

const LEN: usize = 1 << 18;

/// A sender whose registrations are watched, and a receiver that reads its buffers.
struct Rig {
    site: Site,
    spy: Spy,
    ab: Endpoint,
    ba: Endpoint,
    /// Never freed, since nobody would report that.
    room: Vec<u8>,
}

/// Fresh pages full of `seed`'s pattern, in place of those at `old`.
fn map(old: Option<&'static [u8]>, seed: usize) -> &'static [u8] {
    let at = old.and_then(|old| NonZeroUsize::new(old.as_ptr().addr()));
    let flags = MapFlags::MAP_PRIVATE | at.map_or(MapFlags::empty(), |_| MapFlags::MAP_FIXED);
    let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the pages are new, or replace some of this module's that are not used again.
    let pages = unsafe {
        let start = mmap_anonymous(at, LEN.try_into().unwrap(), rights, flags).unwrap();
        std::slice::from_raw_parts_mut(start.as_ptr().cast(), LEN)
    };
    pages.copy_from_slice(&pattern(seed as u64, LEN));
    pages
}

impl Rig {
    fn new(reports: bool, extra: Extra<'_>) -> Self {
        needs_host_memory("GPU memory has a cache of its own, which `gpu::` tests");
        if reports {
            // SAFETY: these cases transfer only pages whose replacement they report.
            unsafe { raw::trust_unmap_reports() };
        }
        let extra = [&[("RNDV_THRESH", "64K"), ("RNDV_SCHEME", "get_zcopy")], extra].concat();
        let (mut site, spy) = (Site::new(&extra), Spy::default());
        let (a, b) = (site.add_in(&spy.context(&extra)), site.add());
        let (ab, ba) = site.join(&a, &b);
        if ab.info().unwrap().protocols.pop().unwrap().protocol != Protocol::RendezvousGet {
            skip("no GET_ZCOPY");
        }
        Self { site, spy, ab, ba, room: vec![0; LEN] }
    }

    /// Sends the pages, and tells whether that took a new registration.
    fn send(&mut self, pages: &'static [u8], seed: usize) -> bool {
        let before = self.spy.account().made.len();
        let sent = self.ab.tag_send(Tag(1), pages);
        let received = self.ba.handle().tag_recv(Tag(1), std::mem::take(&mut self.room));
        self.room = self.site.ok(received).1;
        self.site.ok(sent);
        assert_same(&self.room, &pattern(seed as u64, LEN), "the message");
        self.spy.account().made.len() > before
    }
}

fn without_reports_nothing_stays_registered() {
    let (mut rig, pages) = (Rig::new(false, &[]), map(None, 0));
    for _ in 0..3 {
        assert!(rig.send(pages, 0));
        assert_eq!(rig.spy.account().bytes, 0);
    }
}

fn with_reports_a_buffer_is_registered_once() {
    let (mut rig, pages) = (Rig::new(true, &[]), map(None, 0));
    assert_eq!([(); 3].map(|()| rig.send(pages, 0)), [true, false, false]);
}

fn sends_new_pages(reports: bool) {
    let (mut rig, mut pages) = (Rig::new(reports, &[]), map(None, 0));
    for seed in 0..scaled(100) {
        assert!(rig.send(pages, seed));
        assert!(rig.spy.account().bytes <= LEN);
        if reports {
            raw::unmapped(pages.as_ptr().addr(), LEN);
        }
        pages = map(Some(pages), seed + 1);
    }
}

fn new_pages_at_an_old_address_are_sent_without_reports() {
    sends_new_pages(false);
}

fn new_pages_at_an_old_address_are_sent_with_reports() {
    sends_new_pages(true);
}

fn the_cache_is_bounded_and_drops_the_least_recently_used() {
    let mut rig = Rig::new(true, &[("RCACHE_MAX_SIZE", &(2 * LEN).to_string())]);
    let buffers = [0, 1, 2].map(|seed| map(None, seed));
    for (seed, misses) in [(0, true), (1, true), (0, false), (2, true), (0, false), (1, true)] {
        assert_eq!(rig.send(buffers[seed], seed), misses, "buffer {seed}");
        assert!(rig.spy.account().bytes <= 2 * LEN);
    }
}

fn a_buffer_beyond_the_bound_is_not_cached_and_evicts_nothing() {
    assert_eq!(ucp::Settings::default().rcache_max_size.0, usize::MAX, "by default none is");
    let mut rig = Rig::new(true, &[("RCACHE_MAX_SIZE", &LEN.to_string())]);
    let pages = map(None, 0);
    assert!(rig.send(pages, 0));
    let sent = send(&rig.ab, 2 * LEN);
    rig.site.expect(rig.ba.handle(), 2 * LEN);
    rig.site.ok(sent);
    assert!(rig.spy.account().bytes == LEN && !rig.send(pages, 0));
}

fn a_buffer_that_cannot_be_registered_is_copied() {
    let (mut rig, pages) = (Rig::new(false, &[]), map(None, 0));
    set_faults("memlock=64k");
    assert!(!rig.send(pages, 0));
    set_faults("");
    assert!(rig.send(pages, 0));
}
