//! Finding out which [`Way`] of filling a pool's blocks is the fastest here and now.
//!
//! What a copy costs depends on where the block's last use has left its lines. So in a contest
//! each way gets a block of its own, fills it once, and is timed when that block comes round again.

use std::{
    sync::atomic::{Ordering::SeqCst, fence},
    time::Instant,
};

use crate::copy::{LONG, Way};

/// Bytes between two contests. The losers' turns then cost a few hundredths of the time at worst.
const CONTEST_EVERY: usize = 32 << 20;
/// A contest is given up if one of its blocks has not come back within this many others.
const PATIENCE: u32 = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trial {
    Waiting,
    Priming(u32),
    Due(u32),
    Timed { len: usize, nanos: u64 },
}

/// Chooses how to copy into the blocks of one pool.
#[derive(Debug)]
pub struct Copier {
    way: Way,
    until_contest: usize,
    /// In the order of [`Way::ALL`].
    trials: [Trial; 3],
    blocks_seen: u32,
}

impl Default for Copier {
    fn default() -> Self {
        Self { way: Way::String, until_contest: 0, trials: [Trial::Waiting; 3], blocks_seen: 0 }
    }
}

impl Copier {
    /// It leaves copies below this length to plain stores.
    pub const LONG: usize = LONG;

    /// Runs `fill`, which copies `len` bytes into a buffer of `whole` through spans. Caches would
    /// not keep a huge one, and going past them spares reading it first.
    #[inline(always)]
    pub fn fill_part(whole: usize, len: usize, fill: impl FnOnce()) {
        if whole >= 16 << 20 && len >= 16 << 10 { Way::Streaming.during(fill) } else { fill() }
    }

    /// Whether its copies fetch each line before they write it.
    pub fn fetches_lines(&self) -> bool {
        self.way == Way::Vectors
    }

    /// Notes that `block` is about to be filled afresh.
    #[inline]
    pub fn begin(&mut self, block: u32) {
        if self.until_contest == 0 {
            self.enrol(block);
        }
    }

    /// Runs `fill`, which copies `len` bytes into `block` through spans.
    #[inline(always)]
    pub fn run(&mut self, block: u32, len: usize, fill: impl FnOnce()) {
        if len < LONG || cfg!(not(target_arch = "x86_64")) {
            return fill();
        }
        let (way, timed) = self.choose(block, len);
        let started = timed.map(|trial| (trial, settled_time()));
        way.during(fill);
        if let Some((trial, started)) = started {
            self.record(trial, len, (settled_time() - started).as_nanos() as u64);
        }
    }

    #[cold]
    fn enrol(&mut self, block: u32) {
        self.blocks_seen += 1;
        let is_its = |it: &&mut Trial| [Trial::Priming(block), Trial::Due(block)].contains(it);
        if self.blocks_seen > PATIENCE {
            self.end_contest(CONTEST_EVERY / 32);
        } else if let Some(trial) = self.trials.iter_mut().find(is_its) {
            *trial = Trial::Due(block);
        } else if let Some(trial) = self.trials.iter_mut().find(|it| **it == Trial::Waiting) {
            *trial = Trial::Priming(block);
        }
    }

    /// The way for a copy, and the trial for which it is to be timed.
    #[inline]
    fn choose(&mut self, block: u32, len: usize) -> (Way, Option<usize>) {
        if self.until_contest > 0 {
            self.until_contest = self.until_contest.saturating_sub(len);
            return (self.way, None);
        }
        let entry = |(index, trial): (usize, &Trial)| match *trial {
            Trial::Priming(its) if its == block => Some((Way::ALL[index], None)),
            Trial::Due(its) if its == block => Some((Way::ALL[index], Some(index))),
            _ => None,
        };
        self.trials.iter().enumerate().find_map(entry).unwrap_or((self.way, None))
    }

    #[cold]
    fn record(&mut self, trial: usize, len: usize, nanos: u64) {
        self.trials[trial] = Trial::Timed { len, nanos };
        let mut best = (self.way, f64::INFINITY);
        for (way, trial) in Way::ALL.into_iter().zip(self.trials) {
            let Trial::Timed { len: its_len, nanos } = trial else { return };
            if len.max(its_len) > 2 * len.min(its_len) {
                // Fixed costs would decide. Other copies soon will be more alike.
                return self.end_contest(CONTEST_EVERY / 32);
            }
            // Streaming also sends the reader to main memory, and a change must be worth it.
            let handicap = if way == Way::Streaming { 1.5 } else { 1.0 };
            let favour = if way == self.way { 0.8 } else { 1.0 };
            let cost = nanos as f64 / its_len as f64 * handicap * favour;
            best = if cost < best.1 { (way, cost) } else { best };
        }
        // An interrupt can decide a contest, so a new winner is put to the test at once.
        let is_new = std::mem::replace(&mut self.way, best.0) != best.0;
        self.end_contest(if is_new { 0 } else { CONTEST_EVERY });
    }

    fn end_contest(&mut self, until_contest: usize) {
        *self = Self { way: self.way, until_contest, ..Self::default() };
    }
}

/// The time, once earlier stores have left the processor.
#[cold]
fn settled_time() -> Instant {
    fence(SeqCst);
    Instant::now()
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCK: usize = 32 << 10;

    /// A copier, and the way in which each block was last filled.
    #[derive(Default)]
    struct Pool(Copier, Vec<Way>);

    impl Pool {
        /// Goes round 100 blocks for four contests. `nanos` gets a copy's way and the one before.
        /// Returns the share of the last half that went the way `expected`.
        fn share(&mut self, expected: Way, nanos: impl Fn(Way, Way) -> u64) -> f64 {
            self.1.resize(100, Way::String);
            let (copies, mut count) = (4 * CONTEST_EVERY / BLOCK, 0);
            for copy in 0..copies {
                let block = copy % self.1.len();
                self.0.begin(block as u32);
                let (way, timed) = self.0.choose(block as u32, BLOCK);
                let before = std::mem::replace(&mut self.1[block], way);
                if let Some(trial) = timed {
                    self.0.record(trial, BLOCK, nanos(way, before));
                }
                count += usize::from(copy >= copies / 2 && way == expected);
            }
            count as f64 / (copies / 2) as f64
        }
    }

    #[test]
    fn the_fastest_way_takes_over_even_if_its_first_copy_is_slow() {
        let mut pool = Pool::default();
        for fast in [Way::Vectors, Way::Streaming, Way::String, Way::Streaming, Way::Vectors] {
            let nanos = |way, before| match (way == fast, way == before) {
                (true, true) => 100,
                (true, false) => 900,
                _ => 300,
            };
            assert!(pool.share(fast, nanos) > 0.99, "{fast:?}");
        }
    }

    #[test]
    fn a_slight_gain_changes_nothing() {
        let nanos = |way, _| match way {
            Way::String => 100,
            Way::Vectors => 90,
            Way::Streaming => 60,
        };
        assert!(Pool::default().share(Way::String, nanos) > 0.99);
    }

    #[test]
    fn a_block_that_never_returns_does_not_end_all_contests() {
        let mut pool = Pool::default();
        pool.0.begin(1000);
        assert!(pool.share(Way::Vectors, |way, _| if way == Way::Vectors { 1 } else { 9 }) > 0.99);
    }
}
