//! A worker, for using transports without the protocol layer.
//!
//! It owns interfaces, hands their messages and events to handlers, retries operations that found
//! no room, and sleeps. The async thread serves connects and timers at all times, and moves data
//! on [`Caps::CB_ASYNC`](crate::Caps::CB_ASYNC) interfaces while the owner is away.

mod pending;
mod state;

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use ucs::{
    Error, Interest, Poller, Result, Settings, Span, Status,
    engine::{Engine, Watched},
};

use crate::{Armed, EpId, Event, Identity, Iface, Md, Refused};
use pending::Pending;
use state::{Handlers, State};

/// How long [`Worker::wait`] sleeps when some interface raises no events.
const POLL: Duration = Duration::from_micros(200);

/// An interface of one [`Worker`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IfaceId(usize);

/// A message, lent for the length of a handler.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Message<'a> {
    /// The interface on which it arrived.
    pub iface: IfaceId,
    /// The endpoint on which it arrived.
    pub ep: EpId,
    /// Its bytes, which start with the header of a short or zero-copy send.
    pub data: Span<'a>,
}

/// Interfaces under one identity, with their handlers. It belongs to one thread.
///
/// Handlers and operations run inside the worker, where the async thread cannot serve it: keep
/// them short.
pub struct Worker {
    engine: Engine<State>,
    identity: Identity,
    handlers: Handlers,
    pending: Pending,
    wakeup: Poller,
}

impl Worker {
    /// A worker with a new identity and no interfaces.
    pub fn new(settings: &Settings) -> Result<Self> {
        let watched = Watched::new()?;
        let state = State::new(settings, watched.clone())?;
        let wakeup = Poller::new()?;
        wakeup.add(&*watched.events, Interest::EPOLLIN, 0)?;
        wakeup.add(state.doorbell(), Interest::EPOLLIN, 0)?;
        Ok(Self {
            engine: Engine::new(state, Some(watched))?,
            identity: Identity::random()?,
            handlers: Handlers::default(),
            pending: Pending::default(),
            wakeup,
        })
    }

    /// What peers need, besides an interface's address, to connect.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Opens an interface on `md`.
    pub fn open(&mut self, md: &dyn Md) -> Result<IfaceId> {
        self.engine.enter()?.open(md, &self.identity)
    }

    /// Calls an interface: to query it, connect or post. Leave its `progress`, `control`, `arm`
    /// and `close` to the worker.
    #[inline(always)]
    pub fn with<R>(&mut self, id: IfaceId, call: impl FnOnce(&mut dyn Iface) -> R) -> Result<R> {
        Ok(call(self.engine.enter()?.iface(id).ok_or_else(unknown)?))
    }

    /// Runs `op`, which posts one operation on `ep`: now, unless earlier ones given here still
    /// wait. While it returns [`Refused::Full`], `progress` runs it again, in order.
    #[inline]
    pub fn post(
        &mut self,
        id: IfaceId,
        ep: EpId,
        mut op: impl FnMut(&mut dyn Iface) -> Result<(), Refused> + 'static,
    ) -> Result<()> {
        if self.pending.count(id, ep) > 0 || self.with(id, &mut op)? == Err(Refused::Full) {
            self.pending.push(id, ep, Box::new(op));
        }
        Ok(())
    }

    /// How many operations from [`post`](Self::post) still wait on `ep`.
    pub fn pending(&self, id: IfaceId, ep: EpId) -> usize {
        self.pending.count(id, ep)
    }

    /// Closes an endpoint. Its waiting operations and undelivered messages are dropped.
    pub fn close(&mut self, id: IfaceId, ep: EpId) -> Result<()> {
        self.pending.forget(id, ep);
        self.engine.enter()?.close(id, ep).ok_or_else(unknown)
    }

    /// Sets the handler of messages with `id`. It runs only in [`progress`](Self::progress).
    /// A message that has no handler by then is dropped with a warning.
    pub fn on_am(&mut self, id: u8, handler: impl FnMut(Message<'_>) + 'static) -> Result<()> {
        let _dropped_outside = self.engine.enter()?.set_async(id, None);
        self.handlers.am[usize::from(id)] = Some(Box::new(handler));
        Ok(())
    }

    /// Like [`on_am`](Self::on_am), but on a `CB_ASYNC` interface the handler also runs while the
    /// owner makes no call. It then runs on the async thread, which it must not block, and may
    /// overtake messages and events that wait for the owner.
    pub fn on_am_async(
        &mut self,
        id: u8,
        handler: impl FnMut(Message<'_>) + Send + 'static,
    ) -> Result<()> {
        let _dropped_outside = self.engine.enter()?.set_async(id, Some(Box::new(handler)));
        self.handlers.am[usize::from(id)] = None;
        Ok(())
    }

    /// Sets the handler of events. It runs only in [`progress`](Self::progress), in order with
    /// messages. Without one, failures are logged.
    pub fn on_event(&mut self, handler: impl FnMut(IfaceId, Event) + 'static) {
        self.handlers.event = Some(Box::new(handler));
    }

    /// Moves data, runs handlers and retries waiting operations. Returns how many things it did.
    #[inline]
    pub fn progress(&mut self) -> Result<usize> {
        let mut state = self.engine.enter()?;
        state.note_progress();
        let mut count = state.progress(&mut self.handlers);
        if !self.pending.is_empty() {
            count += self.pending.retry(&mut state);
        }
        Ok(count)
    }

    /// Asks that whatever happens next makes the worker's descriptor readable. Any other call on
    /// the worker ends the request.
    pub fn arm(&mut self) -> Result<Armed> {
        let mut state = self.engine.enter()?;
        // Room may have come since the last retry, and its event is about to be cleared.
        if self.pending.retry(&mut state) > 0 {
            return Ok(Armed::Busy);
        }
        Ok(state.arm())
    }

    /// Sleeps until `progress` may have work, or for `limit`. It can return early.
    pub fn wait(&mut self, limit: Option<Duration>) -> Result<()> {
        match self.arm()? {
            Armed::Yes => self.wakeup.wait(limit),
            Armed::Poll => self.wakeup.wait(Some(limit.map_or(POLL, |limit| limit.min(POLL)))),
            Armed::Busy => true,
        };
        Ok(())
    }
}

/// The descriptor that [`Worker::arm`] is about.
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.identity.fmt(f)
    }
}

#[cold]
fn unknown() -> Error {
    Error::new(Status::InvalidParam, "that interface belongs to another worker")
}
