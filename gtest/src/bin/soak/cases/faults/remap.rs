//! New pages at one address, sent again and again while the registration cache is on.
#![allow(unsafe_code)]

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use ucp::{Protocol, Tag, raw};

use crate::{
    cases::{site::pair, sized},
    harness::{cap_memory, resident},
};

cases![each_cycle_sends_the_new_bytes_and_nothing_grows];

const LEN: usize = 8192;

fn each_cycle_sends_the_new_bytes_and_nothing_grows() {
    cap_memory(1 << 30);
    // SAFETY: the pages that are sent are reported before they are replaced, and `room` stays.
    unsafe { raw::trust_unmap_reports() };
    let (mut site, ab, ba) = pair(&[("RNDV_THRESH", "8K"), ("RNDV_SCHEME", "get_zcopy")]);
    let last = ab.info().unwrap().protocols.pop().unwrap();
    assert_eq!((last.from, last.protocol), (LEN, Protocol::RendezvousGet));
    let (mut at, mut room, cycles) = (None, vec![0; LEN], sized(1_000_000, 3000));
    let [early, late] = [0..cycles / 5, cycles / 5..cycles].map(|numbers| {
        for number in numbers {
            let flags = at.map_or(MapFlags::empty(), |_| MapFlags::MAP_FIXED);
            let (flags, rights) =
                (flags | MapFlags::MAP_PRIVATE, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
            // SAFETY: the pages are new, or replace those of a send that has ended.
            let pages: &'static mut [u8] = unsafe {
                let start = mmap_anonymous(at, LEN.try_into().unwrap(), rights, flags).unwrap();
                at = Some(start.addr());
                std::slice::from_raw_parts_mut(start.as_ptr().cast(), LEN)
            };
            pages.as_chunks_mut().0.fill(number.to_le_bytes());
            let sent = ab.tag_send(Tag(1), &*pages);
            room = site.ok(ba.handle().tag_recv(Tag(1), std::mem::take(&mut room))).1;
            let pages = site.ok(sent).1;
            assert!(room == pages, "cycle {number} sent old bytes");
            raw::unmapped(pages.as_ptr().addr(), LEN);
        }
        resident()
    });
    println!("{cycles} cycles: {} KiB after a fifth, {} KiB at the end", early >> 10, late >> 10);
    assert!(late <= early + sized(256 << 10, 8 << 20));
}
