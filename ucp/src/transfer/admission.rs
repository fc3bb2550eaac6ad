//! The order in which a connection's receives by ranges begin, if either end is GPU memory.
//!
//! Each may take staging memory at both ends, and a sender stages whatever it is asked for. So the
//! receiver lets only a few be under way. Those never wait for the ones behind them.

use std::collections::VecDeque;

use crate::{
    conn::OpId,
    memory::{LONGEST_CHUNK, slot_size},
};

/// The longest range of such a receive.
pub const GPU_RANGE: usize = LONGEST_CHUNK;
/// What one connection may have staged. It leaves a context room for traffic in both directions.
const BUDGET: usize = 24 << 20;

/// The most that a receive of `len` bytes stages at once: two rails have three ranges each.
fn share(len: usize) -> usize {
    slot_size(len).min(6 * GPU_RANGE)
}

#[derive(Default)]
pub struct Admission {
    used: usize,
    /// Each with its length.
    waiting: VecDeque<(OpId, usize)>,
}

impl Admission {
    pub fn push(&mut self, id: OpId, len: usize) {
        self.waiting.push_back((id, len));
    }

    /// The next that may begin now.
    pub fn admit(&mut self) -> Option<OpId> {
        let (id, len) = self.waiting.pop_front_if(|it| self.used + share(it.1) <= BUDGET)?;
        self.used += share(len);
        Some(id)
    }

    /// One that had begun has ended.
    pub fn release(&mut self, len: usize) {
        self.used -= share(len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receives_begin_in_order_as_the_budget_allows_and_any_length_fits() {
        let mut admission = Admission::default();
        for (id, len) in (0..).zip([usize::MAX, 1 << 30, 9000, 9000]) {
            admission.push(OpId(id), len);
        }
        let admitted = |it: &mut Admission| -> Vec<_> {
            std::iter::from_fn(|| it.admit()).map(|id| id.0).collect()
        };
        assert_eq!(admitted(&mut admission), [0, 1]);
        admission.release(1 << 30);
        assert_eq!(admitted(&mut admission), [2, 3]);
    }
}
