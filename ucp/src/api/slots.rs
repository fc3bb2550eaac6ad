//! The records of pending operations: the engine's request, and what its end must let go.
#![allow(unsafe_code)]

use std::{alloc::Layout, mem, ptr::NonNull, sync::Arc, task::Waker};

use super::scope::Loan;
use crate::raw::{self, EndpointId, Pool, Request, Ticket};

/// The kind of a pending operation, as far as giving it up needs it.
#[derive(Clone, Copy, Default)]
pub(super) enum Kind {
    TagRecv,
    StreamRecv(EndpointId),
    /// A send, an RMA operation or a flush.
    On(EndpointId),
    /// A get into memory that others can see.
    SharedGet(EndpointId),
    /// The same, once somebody has waited for it. To drop it then is to give it up.
    AwaitedGet(EndpointId),
    #[default]
    Other,
}

impl Kind {
    pub fn endpoint(self) -> Option<EndpointId> {
        match self {
            Self::StreamRecv(id) | Self::On(id) | Self::SharedGet(id) | Self::AwaitedGet(id) => {
                Some(id)
            }
            Self::TagRecv | Self::Other => None,
        }
    }

    #[inline]
    pub fn note_wait(&mut self) {
        if let Self::SharedGet(id) = *self {
            *self = Self::AwaitedGet(id);
        }
    }
}

/// A buffer of any type, kept only to be dropped.
pub(super) trait Orphan {}

impl<T> Orphan for T {}

/// What must be let go when an operation ends. That runs user code, so it is done outside the lock.
#[derive(Default)]
pub(super) struct Watchers {
    pub waker: Option<Waker>,
    /// What follows an operation that the API has posted for itself.
    pub then: Option<Box<dyn FnOnce()>>,
    /// The buffer, once the user has dropped the request.
    pub orphan: Option<Box<dyn Orphan>>,
    /// Dropped after the orphan, which may borrow from what the scope protects.
    pub loan: Option<Arc<Loan>>,
}

impl Watchers {
    pub fn notify(mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        } else if let Some(then) = self.then.take() {
            then();
        }
    }
}

#[repr(C)]
struct Record {
    request: Request,
    own: Own,
}

#[derive(Default)]
pub(super) struct Own {
    pub kind: Kind,
    pub watchers: Watchers,
}

/// A record in use. Whoever has one also keeps the worker's [`Slots`] alive.
#[derive(Clone, Copy)]
pub(super) struct Slot(pub NonNull<Request>);

// SAFETY: all but the atomic status is reached under the worker's lock.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

impl Slot {
    #[inline]
    pub fn request(&self) -> &Request {
        // SAFETY: records last as long as their pool.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn is_pending(self) -> bool {
        self.request().status() == Request::PENDING
    }
}

pub(super) struct Slots(Pool);

impl Slots {
    pub fn new() -> Self {
        Self(Pool::new(Layout::new::<Record>()))
    }

    #[inline]
    pub fn start(&mut self, kind: Kind, loan: Option<Arc<Loan>>) -> (Slot, Ticket) {
        // SAFETY: a record has room for both parts, and this one is nobody's until it is released.
        unsafe {
            let slot = Slot(self.0.take(|it| own_of(it).write(Own::default())));
            Request::start(slot.0, loan.is_some());
            self.own(slot).kind = kind;
            if loan.is_some() {
                self.own(slot).watchers.loan = loan;
            }
            (slot, Ticket::new(slot.0))
        }
    }

    #[inline]
    pub fn own(&mut self, slot: Slot) -> &mut Own {
        // SAFETY: `start` has initialised it, and only this reaches it.
        unsafe { &mut *own_of(slot.0) }
    }

    /// Frees the slot of an operation that has ended, and gives its result.
    #[inline]
    pub fn release(&mut self, slot: Slot) -> raw::Done {
        let done = slot.request().take();
        // SAFETY: the engine has let go of it, and the caller does so now.
        unsafe { self.0.give(slot.0) };
        done
    }

    /// Marks the end of an operation whose request holds its result.
    pub fn end(&mut self, slot: Slot) -> Watchers {
        let watchers = mem::take(&mut self.own(slot).watchers);
        slot.request().set_status(Request::OK);
        if watchers.orphan.is_some() {
            self.release(slot);
        }
        watchers
    }

    /// Every slot, in use or not.
    pub fn all(&self) -> impl Iterator<Item = Slot> + use<> {
        self.0.all().into_iter().map(Slot)
    }
}

#[inline]
fn own_of(request: NonNull<Request>) -> *mut Own {
    request.as_ptr().wrapping_byte_add(mem::offset_of!(Record, own)).cast()
}
