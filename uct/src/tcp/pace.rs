//! Which system call, if any, a progress call makes.

use std::time::Duration;

use ucs::Clock;

use crate::EpId;

/// After this many arrivals on one socket alone, it is read without asking epoll first.
const HOT_AFTER: u8 = 4;
/// The other sockets are then looked at once in this many calls.
const OTHERS_EVERY: u32 = 16;
/// After this many more with no sleep among them, epoll stops watching it, which spares each
/// packet a twentieth of its time.
const UNWATCH_AFTER: u8 = 64;
/// After this many polls in vain, a caller that spins is spared most of them: it is probably busy
/// with another transport, where one system call takes longer than a message.
const BACK_OFF_AFTER: u32 = 2048;
const MAX_SKIPPED: u32 = 63;
/// Calls are skipped only while that leaves less than this between two polls.
const MAX_GAP: Duration = Duration::from_micros(10);

#[derive(Default)]
pub(super) struct Pace {
    /// The socket that last had data, and how often in a row.
    last: Option<(EpId, u8)>,
    polls: u32,
    in_vain: u32,
    skip: u32,
    skipped: u32,
    polled_at: Duration,
}

impl Pace {
    /// Whether this call should do nothing.
    #[inline(always)]
    pub fn skips(&mut self) -> bool {
        let skips = self.skip > 0;
        self.skip -= u32::from(skips);
        skips
    }

    /// The one socket to read in this call, instead of asking epoll.
    #[inline]
    pub fn hot(&mut self, sockets: usize) -> Option<EpId> {
        self.polls = self.polls.wrapping_add(1);
        let (ep, streak) = self.last?;
        let is_hot = streak >= HOT_AFTER && self.in_vain < BACK_OFF_AFTER;
        (is_hot && (sockets == 1 || !self.polls.is_multiple_of(OTHERS_EVERY))).then_some(ep)
    }

    /// The socket that epoll need not watch, since it is read anyway.
    #[inline]
    pub fn unwatched(&self) -> Option<EpId> {
        let (ep, streak) = self.last?;
        (streak == HOT_AFTER + UNWATCH_AFTER && self.in_vain < BACK_OFF_AFTER).then_some(ep)
    }

    /// Notes that a socket had something.
    #[inline]
    pub fn reported(&mut self, ep: EpId) {
        let streak = self.last.filter(|&(last, _)| last == ep).map_or(0, |(_, streak)| streak);
        self.last = Some((ep, (HOT_AFTER + UNWATCH_AFTER).min(streak + 1)));
    }

    /// Ends a poll that did `count` things.
    #[inline]
    pub fn polled(&mut self, count: usize) {
        self.in_vain = if count > 0 { 0 } else { BACK_OFF_AFTER.min(self.in_vain + 1) };
        if self.in_vain == BACK_OFF_AFTER {
            let now = Clock::default().now();
            let spins = now - std::mem::replace(&mut self.polled_at, now) < MAX_GAP;
            self.skipped = if spins { MAX_SKIPPED.min(2 * self.skipped + 1) } else { 0 };
            self.skip = self.skipped;
        }
    }

    /// Something is likely to happen soon.
    #[inline(always)]
    pub fn wake(&mut self) {
        (self.in_vain, self.skip) = (0, 0);
    }

    /// Every socket must be watched, though one may stay hot.
    pub fn watch_all(&mut self) {
        self.last = self.last.map(|(ep, streak)| (ep, streak.min(HOT_AFTER)));
    }

    /// The next call must ask epoll.
    pub fn reset(&mut self) {
        self.wake();
        self.last = None;
    }
}
