//! How a peer draws a worker's attention to a ring that it does not poll.
//!
//! ```text
//! 0         128     256                    SIZE
//! | summary | sleep | 64 words of 64 flags |
//! ```
//!
//! Endpoint `n` has flag `n % FLAGS`, and the summary has a bit for each word of flags. While
//! `sleep` is not 0, it numbers a sleep from which the worker must be woken through a socket.

use std::sync::atomic::Ordering::Relaxed;

use super::segment::Shared;

pub(super) const SIZE: usize = WORDS + 64 * 8;
pub(super) const FLAGS: usize = 64 * 64;
const SUMMARY: usize = 0;
const SLEEP: usize = 128;
const WORDS: usize = 256;

#[derive(Clone)]
pub(super) struct Bell<S>(pub S);

impl<S: Shared> Bell<S> {
    /// Raises an endpoint's flag, and calls `wake` if the worker sleeps.
    pub fn ring(&self, ep: usize, wake: impl FnOnce()) {
        let (word, bit) = (ep % FLAGS / 64, ep % 64);
        self.0.update(WORDS + word * 8, |flags| Some(flags | 1 << bit));
        self.0.update(SUMMARY, |words| Some(words | 1 << word));
        // Pairs with the fence in `sleep`.
        self.0.fence();
        let sleep = self.0.load(SLEEP, Relaxed);
        if sleep != 0 {
            // In this order, a peer that is stopped in between keeps nobody else from waking it.
            wake();
            self.0.update(SLEEP, |now| (now == sleep).then_some(0));
        }
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.0.load(SUMMARY, Relaxed) != 0
    }

    /// Lowers every raised flag, and passes its number on.
    pub fn answer(&self, mut each: impl FnMut(usize)) {
        for word in ones(self.0.update(SUMMARY, |_| Some(0))) {
            ones(self.0.update(WORDS + word * 8, |_| Some(0)))
                .for_each(|bit| each(word * 64 + bit));
        }
    }

    /// Starts a sleep with a number not used before, and fences.
    pub fn sleep(&self, number: u64) {
        self.0.update(SLEEP, |_| Some(number));
        self.0.fence();
    }
}

fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        bit
    })
}
