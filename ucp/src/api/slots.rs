//! Where pending operations wait for their results. A slot's index is its operation's ticket.

use std::{mem, sync::Arc, task::Waker};

use ucs::Error;

use super::scope::Loan;
use crate::raw::{self, Cancel, EndpointId, Ticket, Want};

/// The kind of a pending operation, as far as cancelling needs it.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    TagRecv(Want),
    StreamRecv(EndpointId),
    /// A send, an RMA operation or a flush.
    On(EndpointId),
    Other,
}

impl Kind {
    pub fn cancel(self) -> Option<Cancel> {
        match self {
            Self::TagRecv(want) => Some(Cancel::TagRecv(want)),
            Self::StreamRecv(endpoint) | Self::On(endpoint) => Some(Cancel::On(endpoint)),
            Self::Other => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// In the engine, and nobody needs to be told of its end.
    Pending,
    /// In the engine, with something in its [`Watchers`].
    Watched,
    /// In the engine, and its request is gone.
    Orphaned,
    /// Ended with just a value and a length.
    Done,
    /// Ended with something in its [`Extras`].
    DoneWithExtras,
    Free,
}

/// A buffer of any type, kept only to be dropped.
pub(super) trait Orphan {}

impl<T> Orphan for T {}

/// What must be let go when an operation ends. That runs user code, so it is done outside the lock.
#[derive(Default)]
pub(super) struct Watchers {
    pub waker: Option<Waker>,
    pub orphan: Option<Box<dyn Orphan>>,
    /// Dropped after the orphan, which may borrow from what the scope protects.
    pub loan: Option<Arc<Loan>>,
}

impl Watchers {
    pub fn notify(mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// The uncommon parts of a result.
#[derive(Default)]
pub(super) struct Extras {
    pub error: Option<Error>,
    pub staged: Option<Vec<u8>>,
}

pub(super) struct Slot {
    pub stage: Stage,
    pub kind: Kind,
    pub value: u64,
    /// In a free slot, the next free one.
    pub len: usize,
    pub watchers: Watchers,
    pub extras: Extras,
}

impl Slot {
    #[inline]
    pub fn is_pending(&self) -> bool {
        matches!(self.stage, Stage::Pending | Stage::Watched | Stage::Orphaned)
    }
}

/// Slot 0 is never used, since it would be [`Ticket::NONE`].
pub(super) struct Slots {
    slots: Vec<Slot>,
    /// The first free slot, which is one past the end if there is none.
    free: usize,
}

impl Slots {
    pub fn new() -> Self {
        let mut slots = Self { slots: Vec::new(), free: 1 };
        slots.grow();
        slots
    }

    /// The ticket that the next [`occupy`](Self::occupy) will use.
    #[inline(always)]
    pub fn next(&self) -> Ticket {
        Ticket(self.free)
    }

    #[inline(always)]
    pub fn occupy(&mut self, kind: Kind) -> &mut Slot {
        if self.free >= self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[self.free];
        (self.free, slot.stage, slot.kind) = (slot.len, Stage::Pending, kind);
        slot
    }

    #[cold]
    fn grow(&mut self) {
        let (watchers, extras) = Default::default();
        let len = self.slots.len() + 1;
        self.slots.push(Slot {
            stage: Stage::Free,
            kind: Kind::Other,
            value: 0,
            len,
            watchers,
            extras,
        });
    }

    #[inline(always)]
    pub fn get(&mut self, ticket: Ticket) -> &mut Slot {
        &mut self.slots[ticket.0]
    }

    #[inline(always)]
    pub fn release(&mut self, ticket: Ticket) {
        let slot = &mut self.slots[ticket.0];
        (slot.stage, slot.len) = (Stage::Free, mem::replace(&mut self.free, ticket.0));
    }

    /// Records the most common kind of end. If it returns false, go on to [`end`](Self::end).
    #[inline(always)]
    pub fn end_plainly(&mut self, ticket: Ticket, value: u64, len: usize) -> bool {
        let Some(slot @ Slot { stage: Stage::Pending, .. }) = self.slots.get_mut(ticket.0) else {
            return false;
        };
        (slot.stage, slot.value, slot.len) = (Stage::Done, value, len);
        true
    }

    pub fn end(&mut self, done: raw::Done) -> Watchers {
        let raw::Done { ticket, error, value, len, staged } = done;
        let slot = self.get(ticket);
        let watchers = mem::take(&mut slot.watchers);
        match slot.stage {
            Stage::Pending | Stage::Watched => {
                let plain = error.is_none() && staged.is_none();
                slot.stage = if plain { Stage::Done } else { Stage::DoneWithExtras };
                (slot.value, slot.len) = (value, len);
                slot.extras = Extras { error, staged: staged.map(|bytes| *bytes) };
            }
            Stage::Orphaned => self.release(ticket),
            _ => assert_eq!(ticket, Ticket::NONE, "an operation ended twice"),
        }
        watchers
    }

    pub fn pending(&self) -> impl Iterator<Item = (Ticket, &Slot)> {
        let numbered = self.slots.iter().enumerate().map(|(index, slot)| (Ticket(index), slot));
        numbered.filter(|(_, slot)| slot.is_pending())
    }
}
