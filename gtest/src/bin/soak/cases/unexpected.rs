//! Very many short messages that wait, and are received youngest first.

use std::time::Duration;

use nix::time::ClockId;
use ucp::{Endpoint, Tag, TagMatch};

use super::{site::Site, sized};
use crate::harness::{Link, Process, cap_memory, full_scale, peak_resident, resident};

cases![under_a_full_mask, under_a_partial_mask, under_four_masks_by_turns];

/// As in MPI, a tag has fields: the message's number, its source and its communicator.
const SOURCE: u64 = 0xff_ffff << 8;
const COMMUNICATOR: u64 = 0xff;

fn tag(number: usize) -> Tag {
    Tag((number as u64) << 32 | (number as u64 % 1000) << 8 | 5)
}

fn sender(link: &mut Link) {
    let (mut site, endpoint) = Site::over(link, &[]);
    while let Ok(depth) = link.recv().try_into().map(usize::from_le_bytes) {
        for number in 0..depth {
            site.until("room", || endpoint.try_tag_send(tag(number), &number.to_le_bytes()).ok());
        }
    }
}

/// Has `depth` messages sent, and returns this thread's processor time for receiving each, in ns.
fn round(
    (site, endpoint, peer): &mut (Site, Endpoint, Process),
    depth: usize,
    masks: &[u64],
) -> f64 {
    let now = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    let own = endpoint.handle();
    peer.link.send(&depth.to_le_bytes());
    site.until("the messages", || (own.info().unwrap().unexpected_messages == depth).then_some(()));
    let (mut room, start) = (vec![0; 8], now());
    for (number, &mask) in (0..depth).rev().zip(masks.iter().cycle()) {
        let done = own.tag_recv(TagMatch::masked(tag(number), mask), room).try_take();
        let (info, filled) = done.expect("the message is here").into_result().unwrap();
        assert!(info.tag == tag(number) && filled == number.to_le_bytes(), "message {number}");
        room = filled;
    }
    (now() - start).as_nanos() as f64 / depth as f64
}

fn under(masks: &[u64]) {
    cap_memory(1 << 30);
    let (mut rig, deep) = (Site::with_process(&[], sender), sized(1_000_000, 60_000));
    let before = resident();
    round(&mut rig, deep, masks);
    let each = (peak_resident() - before) / deep;
    println!("{deep} messages took {each} B each at the peak, with their indexes");
    // A few huge pages would outweigh the quick form's messages.
    assert!(each <= 128 + if full_scale() { 0 } else { (4 << 20) / deep });
    if full_scale() {
        let mut pair = |_| [deep / 10, deep].map(|depth| round(&mut rig, depth, masks));
        let mut pairs: Vec<_> = (0..9).map(&mut pair).collect();
        pairs.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        let [least, median, most] = [0, 4, 8].map(|it| pairs[it][1] / pairs[it][0]);
        println!("a receive took {:.0?} ns at depths {} and {deep}", pairs[4], deep / 10);
        println!("the median ratio of 9 rounds is {median:.2} ({least:.2} to {most:.2})");
        assert!(median <= 3.0);
    }
    let (mut site, _endpoint, mut peer) = rig;
    peer.link.send(b"done");
    peer.join(|| site.step());
}

fn under_a_full_mask() {
    under(&[u64::MAX]);
}

fn under_a_partial_mask() {
    under(&[!SOURCE]);
}

fn under_four_masks_by_turns() {
    under(&[u64::MAX, !SOURCE, !COMMUNICATOR, !SOURCE & !COMMUNICATOR]);
}
