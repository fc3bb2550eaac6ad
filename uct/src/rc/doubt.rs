//! Which of an endpoint's copying puts and tokenless atomics are known to have landed. No I/O.
//!
//! Each request's id holds the number of such *writes* before it. A queue pair completes in order,
//! and reports every request that fails. So once a request has completed, each write before it has
//! either landed or been reported as lost.

/// One endpoint's account. The numbers wrap.
#[derive(Default)]
pub(super) struct Writes {
    posted: u16,
    /// The device has finished with so many.
    finished: u16,
    /// How many came before the first that failed.
    first_lost: Option<u16>,
}

impl Writes {
    #[inline(always)]
    pub fn posted(&self) -> u16 {
        self.posted
    }

    #[inline(always)]
    pub fn add(&mut self) {
        self.posted = self.posted.wrapping_add(1);
    }

    /// The device has finished with the first `count`.
    #[inline]
    pub fn finish(&mut self, count: u16) {
        self.finished = count;
    }

    /// Those after the first `count` may have been lost.
    pub fn lose_after(&mut self, count: u16) {
        if self.first_lost.is_none_or(|first| self.since(first) < self.since(count)) {
            self.first_lost = Some(count);
        }
    }

    pub fn in_doubt(&self) -> usize {
        self.since(self.finished).max(self.first_lost.map_or(0, |first| self.since(first))).into()
    }

    fn since(&self, count: u16) -> u16 {
        self.posted.wrapping_sub(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_loss_counts_across_a_wrap() {
        let start = u16::MAX - 2;
        let mut writes = Writes { posted: start, finished: start, first_lost: None };
        (0..10).for_each(|_| writes.add());
        writes.finish(start + 1);
        assert_eq!(writes.in_doubt(), 9);
        // A refused post is known before the failures of earlier ones.
        [8, 2, 3].into_iter().for_each(|count| writes.lose_after(start.wrapping_add(count)));
        writes.finish(writes.posted());
        assert_eq!(writes.in_doubt(), 8);
    }
}
