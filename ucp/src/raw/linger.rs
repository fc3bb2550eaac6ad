//! Polling for a moment before a sleep.
//!
//! A wakeup takes so long that the waker falls asleep before the answer comes, and from then on
//! each message pays for one. A moment of polling ends that. Where it finds nothing, as when
//! messages are rare or the peer needs this core, it is tried less and less often.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// Longer than a wakeup, even in a virtual machine.
const MOMENT: Duration = Duration::from_micros(60);
/// The most sleeps that go without polling after it was in vain.
const MOST_SKIPS: u8 = 127;

#[derive(Default)]
pub(crate) struct Linger {
    skips_left: Cell<u8>,
    skips_next: Cell<u8>,
}

impl Linger {
    /// Polls `has_work` for a moment, at most `limit`, if that is worth a try. True if it said so.
    pub fn poll(&self, limit: Option<Duration>, mut has_work: impl FnMut() -> bool) -> bool {
        let Some(end) = self.begin(limit) else { return false };
        while !(0..8).any(|_| has_work()) {
            if Instant::now() >= end {
                return self.end(false);
            }
        }
        self.end(true)
    }

    /// For a caller with a loop of its own: until when to poll, if that is worth a try.
    pub fn begin(&self, limit: Option<Duration>) -> Option<Instant> {
        if let Some(left) = self.skips_left.get().checked_sub(1) {
            self.skips_left.set(left);
            return None;
        }
        Some(Instant::now() + limit.map_or(MOMENT, |limit| limit.min(MOMENT)))
    }

    /// Notes whether that `has_paid`, and returns the same.
    pub fn end(&self, has_paid: bool) -> bool {
        let skips = self.skips_next.get();
        self.skips_left.set(if has_paid { 0 } else { skips });
        self.skips_next.set(if has_paid { skips / 2 } else { (2 * skips + 1).min(MOST_SKIPS) });
        has_paid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of `sleeps` it polled.
    fn tries(linger: &Linger, sleeps: usize, finds: bool) -> usize {
        let polls = |_: &usize| {
            let is_due = linger.skips_left.get() == 0;
            linger.poll(None, || {
                assert!(is_due);
                finds
            });
            is_due
        };
        (0..sleeps).filter(polls).count()
    }

    #[test]
    fn polling_in_vain_becomes_rare_and_returns_when_it_pays() {
        let linger = Linger::default();
        assert_eq!(tries(&linger, 127, false), 7);
        assert_eq!(tries(&linger, 1280, false), 10);
        assert_eq!(tries(&linger, 1000, true), 1000);
    }
}
