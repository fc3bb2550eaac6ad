//! A flood of sends, many times the budget, at a receiver that posts nothing.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use ucp::{Tag, TagMatch};

use super::{
    mib,
    site::{Extra, Site},
    sized, sleep_for,
};
use crate::harness::{Link, assert_same, cap_memory, pattern, peak_resident, resident};

cases![a_flood_stays_within_the_budget];

const LEN: usize = 4096;
/// What a sender can add past the budget: its window, and the frame that overdraws it.
const WINDOW: usize = (4 << 20) + 2 * LEN;
/// What the receiver may keep for later use: a transport's buffers, and 4 MiB of the pool.
const KEPT: usize = 12 << 20;
/// The sends take turns with this many buffers.
const BUFFERS: usize = 61;

fn budget() -> usize {
    sized(64 << 20, 8 << 20)
}

fn count() -> usize {
    sized(10 << 30, 128 << 20) / LEN
}

fn buffers() -> Vec<&'static [u8]> {
    (0..BUFFERS).map(|seed| &*pattern(seed as u64, LEN).leak()).collect()
}

/// Posts everything before it makes a progress call.
fn flood(link: &mut Link) {
    let ((mut site, endpoint), buffers) = (Site::over(link, &[]), buffers());
    site.note(link);
    let post = |number| endpoint.tag_send(Tag(number as u64), buffers[number % BUFFERS]);
    let sends: Vec<_> = (0..count()).map(post).collect();
    let worker = site.worker(endpoint.handle());
    sends.into_iter().for_each(|sent| _ = sleep_for(worker, sent));
    site.note(link);
}

fn a_flood_stays_within_the_budget() {
    cap_memory(sized(3 << 30, 1 << 30));
    let (budget, count, buffers) = (budget(), count(), buffers());
    let extra: Extra<'_> = &[("MAX_UNEXPECTED", &budget.to_string())];
    let (mut site, endpoint, mut peer) = Site::with_process(extra, flood);
    let (own, before) = (endpoint.handle(), resident());
    peer.link.send(b"go");
    let held = || own.info().unwrap().unexpected_bytes;
    site.until("the budget to be spent", || (held() > budget).then_some(()));
    let end = Instant::now() + Duration::from_millis(sized(3000, 500) as u64);
    site.until("time to pass", || (Instant::now() > end).then_some(()));
    let (held, grown) = (held(), peak_resident() - before);
    println!("{count} messages, {} in all, under a budget of {}", mib(count * LEN), mib(budget));
    println!("it holds {}, and grew by {}", mib(held), mib(grown));
    assert!(held <= budget + WINDOW && grown <= held + KEPT);

    let (worker, mut window) = (site.worker(own), VecDeque::new());
    for number in 0..count {
        while window.len() < 64.min(count - number) {
            window.push_back(own.tag_recv(TagMatch::ANY, vec![0; LEN]));
        }
        let (info, room) = sleep_for(worker, window.pop_front().unwrap());
        assert_eq!((info.tag, info.len), (Tag(number as u64), LEN), "the order");
        assert_same(&room, buffers[number % BUFFERS], format_args!("message {number}"));
    }
    site.until("the memory to be given back", || (resident() <= before + KEPT).then_some(()));
    let kept = resident().saturating_sub(before);
    println!("all arrived in order, and {} is left", mib(kept));
    assert_eq!(own.info().unwrap().unexpected_bytes, 0);
    peer.link.send(b"done");
    peer.join(|| site.step());
}
