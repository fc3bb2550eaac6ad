//! What a worker, its handles, its endpoints and its requests share.
#![allow(unsafe_code)]

use std::{
    fmt, mem,
    ops::DerefMut,
    sync::{Arc, atomic::AtomicUsize},
    task::Waker,
    time::Duration,
};

use foldhash::HashMap;
use smallvec::SmallVec;
use ucs::{Error, Result, Status};

use super::{
    Canceled, Endpoint, Local, Mode, Request, Shared, Signal,
    call::{Callers, Calls, Spares},
    endpoint::Users,
    listener::Backlog,
    ready::Blocked,
    slots::{Kind, Own, Slot, Slots},
    timer::Timers,
    worker::Dispatcher,
};
use crate::{
    Context, WorkerInfo,
    raw::{self, EndpointId, ListenerId},
};

/// Posts operations on a [`Worker`](crate::Worker), but cannot drive it. Clones are cheap.
///
/// Once the worker is dropped, operations fail with [`Status::Canceled`].
pub struct Handle<M: Mode = Local>(pub(super) M::Counted<Core<M>>);

// SAFETY: it is an `Arc` of mutexes, and every buffer and handler in them was `Fits<Shared>`.
unsafe impl Send for Handle<Shared> {}
// SAFETY: as above.
unsafe impl Sync for Handle<Shared> {}

pub(super) struct Core<M: Mode> {
    /// No user code runs under it, but for the methods of a `Ranged` value.
    state: M::Lock<State>,
    /// Held by the one thread that drains events, and taken before `state`.
    pub dispatcher: M::Lock<Dispatcher<M>>,
    /// In shared mode, the thread that is running handlers.
    pub dispatching: AtomicUsize,
    context: Context,
    pub signal: Signal,
    pub spares: Spares,
}

pub(super) struct State {
    /// `None` once the worker has stopped. It is first, so that it goes before any buffer.
    pub raw: Option<raw::Worker>,
    /// Why it has stopped.
    pub failure: Option<Error>,
    pub slots: Slots,
    /// Those who have armed the worker, each under a key of its own.
    pub sleepers: SmallVec<[(usize, Waker); 1]>,
    /// Counts the times that something has changed which a thread may have been waiting for.
    pub epoch: u64,
    pub endpoints: HashMap<EndpointId, Users>,
    pub listeners: HashMap<ListenerId, Backlog>,
    pub calls: Calls,
    pub callers: Callers,
    pub timers: Timers,
    pub blocked: Blocked,
    /// The clones of the `Worker`, and the futures that run it.
    pub owners: usize,
}

impl State {
    pub fn raw(&self) -> Result<&raw::Worker> {
        self.raw.as_ref().ok_or_else(|| self.stopped())
    }

    /// The error of every call on a worker that has stopped.
    #[cold]
    pub fn stopped(&self) -> Error {
        self.failure.clone().unwrap_or_else(worker_gone)
    }
}

#[cold]
pub(super) fn worker_gone() -> Error {
    Error::new(Status::Canceled, "the worker has been dropped")
}

impl<M: Mode> Handle<M> {
    pub(super) fn open(context: &Context) -> Result<Self> {
        let raw = raw::Worker::new(context)?;
        raw.handle(None);
        let signal = Signal(Arc::clone(raw.signal()));
        let state = State {
            raw: Some(raw),
            failure: None,
            slots: Slots::new(),
            sleepers: SmallVec::new(),
            epoch: 0,
            endpoints: HashMap::default(),
            listeners: HashMap::default(),
            calls: Calls::default(),
            callers: Callers::default(),
            timers: Timers::default(),
            blocked: Blocked::default(),
            owners: 1,
        };
        let core = Core {
            state: state.into(),
            dispatcher: Dispatcher::default().into(),
            dispatching: AtomicUsize::new(0),
            context: context.clone(),
            signal,
            spares: Spares::default(),
        };
        Ok(Self(core.into()))
    }

    /// The context that the worker was made from.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The worker's descriptor, and a way to wake it from any thread.
    pub fn signal(&self) -> Signal {
        self.0.signal.clone()
    }

    /// The bytes that a peer needs to [`connect`](Self::connect) to this worker. They hold its
    /// secret: whoever has them may connect.
    pub fn address(&self) -> Result<Vec<u8>> {
        self.state().raw()?.address(false)
    }

    /// The worker's interfaces and counters.
    pub fn info(&self) -> Result<WorkerInfo> {
        self.state().raw()?.info()
    }

    /// Makes an endpoint to the worker at `address`, without waiting for it: operations queue in
    /// order until it is ready, and [`Endpoint::flush`] waits for that.
    ///
    /// The n-th endpoint to a peer is paired with that peer's n-th to this worker.
    pub fn connect(&self, address: &[u8]) -> Result<Endpoint<M>> {
        self.own_endpoint(|raw| raw.connect(address, None))
    }

    /// Like [`connect`](Self::connect), but the endpoint fails unless it is ready within `limit`.
    pub fn connect_timeout(&self, address: &[u8], limit: Duration) -> Result<Endpoint<M>> {
        self.own_endpoint(|raw| raw.connect(address, Some(limit)))
    }

    /// Makes later puts, gets, atomics and messages toward each peer take effect after earlier
    /// puts, gets and atomics.
    #[inline]
    pub fn fence(&self) {
        if let Some(raw) = &self.state().raw {
            raw.fence();
        }
    }

    /// [`Endpoint::flush`] for every endpoint.
    #[inline]
    pub fn flush(&self) -> Request<(), (), M> {
        self.start(Kind::Other, |_, _| (), |raw, ticket| raw.flush(None, None, ticket))
    }

    /// Like [`flush`](Self::flush), but it fails with [`Status::TimedOut`] after `limit`.
    pub fn flush_timeout(&self, limit: Duration) -> Request<(), (), M> {
        self.start(Kind::Other, |_, _| (), |raw, ticket| raw.flush(None, Some(limit), ticket))
    }

    #[inline(always)]
    pub(super) fn state(&self) -> impl DerefMut<Target = State> {
        M::lock(&self.0.state)
    }

    /// Tells this worker from all others that are alive.
    #[inline(always)]
    pub(super) fn key(&self) -> usize {
        std::ptr::from_ref::<Core<M>>(&self.0).addr()
    }

    /// Wakes whoever has armed the worker, and stops whoever is about to.
    #[cold]
    pub(super) fn rouse(&self) {
        let mut state = self.state();
        state.epoch += 1;
        let sleepers = mem::take(&mut state.sleepers);
        drop(state);
        sleepers.into_iter().for_each(|(_, waker)| waker.wake());
    }

    /// Cancels the operation in a slot, if it is pending and `chosen`.
    pub(super) fn cancel(&self, slot: Slot, chosen: impl FnOnce(&Own) -> bool) -> Canceled {
        let mut state = self.state();
        let is_chosen = slot.is_pending() && chosen(state.slots.own(slot));
        let Some(raw) = state.raw.as_ref().filter(|_| is_chosen) else { return Canceled::TooLate };
        // SAFETY: the slot is this worker's, and pending.
        let (canceled, watchers) = match unsafe { raw.cancel(slot.0, false) } {
            raw::Canceled::TooLate => return Canceled::TooLate,
            raw::Canceled::Asked => (Canceled::Asked, Default::default()),
            raw::Canceled::Now => {
                slot.request().store(raw::Done::new(Some(raw::canceled())));
                (Canceled::Now, state.slots.end(slot))
            }
        };
        drop(state);
        watchers.notify();
        self.rouse();
        canceled
    }

    /// Drops a message that has left matching.
    pub(super) fn discard(&self, message: raw::MessageId) {
        if let Some(raw) = &self.state().raw {
            raw.discard(message);
        }
    }
}

impl<M: Mode> Clone for Handle<M> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Mode> fmt::Debug for Handle<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("context", self.context()).finish_non_exhaustive()
    }
}
