//! Keeps a chain of receives off the stack.
//!
//! A program may post the next receive from the callback of the last. While messages wait, each
//! receive ends within its call, and the callback runs one frame deeper: called by us, or by the
//! program when it sees NULL. We know nothing of the latter's calls, so we watch the stack itself.

use std::{cell::Cell, ptr};

/// The bytes of stack that a chain may take.
const ROOM: usize = 32 << 10;
/// Fewer steps down than this are no chain, but calls from a deep function or another thread.
const STEPS: u32 = 16;

#[derive(Default)]
pub struct Nesting {
    /// The highest and the latest place on the stack at which a receive has ended at once.
    top: Cell<usize>,
    latest: Cell<usize>,
    /// How often the place has been lower than the one before, since the top.
    steps: Cell<u32>,
    /// A completion has been put off, and later ones must not overtake it.
    unwinding: Cell<bool>,
}

impl Nesting {
    /// Whether a receive that has ended within its call should wait for progress to report it.
    #[inline(always)]
    pub fn is_too_deep(&self, others_wait: impl FnOnce() -> bool) -> bool {
        let marker = 0_u8;
        let here = ptr::from_ref(&marker).addr();
        if here >= self.top.get() {
            self.top.set(here);
            self.steps.set(0);
        } else if here < self.latest.get() {
            self.steps.update(|steps| steps.saturating_add(1));
        }
        self.latest.set(here);
        let too_deep = (self.steps.get() >= STEPS && self.top.get() - here > ROOM)
            || (self.unwinding.get() && others_wait());
        if too_deep {
            self.top.set(0);
        }
        self.unwinding.set(too_deep);
        too_deep
    }
}
