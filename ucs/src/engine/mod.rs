//! A worker's state, shared between its owner and the process's async thread.
//!
//! The owner [enters](Engine::enter) for each call, at the price of two plain stores and two loads,
//! and leaves before any user code runs. The async thread borrows the state for two jobs:
//!
//! - [`Driven::control`], whenever a descriptor or an alarm in [`Watched::control`] is ready;
//! - [`Driven::stand_in`], once the owner has made no progress call for a [`TICK`], and then
//!   whenever a descriptor in [`Watched::events`] is ready. While the owner is active, that set
//!   is not watched, so data never wakes the thread.
//!
//! If the thread panics, each engine that it serves [fails](Driven::fail).

mod biased;
mod control;
mod exit;
mod lock;
mod thread;
mod watch;

use std::{cell::Cell, marker::PhantomData, sync::Arc, task::Waker, time::Duration};

pub use biased::{BiasedGuard, BiasedLock};
pub use control::{Alarm, Control, Seat};
pub use exit::end_process;
pub(crate) use exit::forget as forget_engines;
pub use lock::Entered;
pub(crate) use thread::forget as forget_thread;
pub use thread::{Task, Thread, is_async_thread};
pub(crate) use watch::register;
pub use watch::watch;

use crate::{Error, Poller, Result};
use lock::{Lock, Owner};

/// How often the async thread checks on an active owner. It steps in within two ticks.
pub const TICK: Duration = Duration::from_millis(4);

/// State that the async thread can work on. No method may block or run user code.
pub trait Driven: Send + 'static {
    /// Serves connects, accepts, handshakes, hang-ups and timers until none is ready.
    fn control(&mut self);
    /// Moves a bounded amount of data for the absent owner, then asks for events.
    fn stand_in(&mut self) -> Armed;
    /// A [`TICK`] has passed in which the owner made no progress call. This comes 16 times after the
    /// last sign of work, and then no more.
    fn tick(&mut self) {}
    /// A [`Visitor`] has asked.
    fn report(&mut self) {}
    /// The async thread has failed, perhaps within one of the other methods. Ends all work with
    /// `cause`, and wakes the owner. This is called again whenever the owner enters, and unless it
    /// returns true the owner gets `cause` instead of the state.
    fn fail(&mut self, _cause: &Error) -> bool {
        false
    }
}

/// The answer to a request for events, from best to worst for a sleeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Armed {
    /// Whatever happens next makes the event descriptor readable.
    Yes,
    /// Some things raise no event: look again after a short sleep.
    Poll,
    /// There is work now: make progress, then ask again.
    Busy,
}

/// The descriptor sets through which an engine calls the async thread.
#[derive(Clone, Debug)]
pub struct Watched {
    /// Ready when [`Driven::control`] has work.
    pub control: Arc<Control>,
    /// Ready when data has arrived or can leave, after events were asked for.
    pub events: Arc<Poller>,
    /// Makes `events` ready, for an interface that has a [`Seat`] and no descriptor.
    pub waker: Option<Waker>,
}

impl Watched {
    /// Two empty sets.
    pub fn new() -> Result<Self> {
        let (control, events) = (Control::new()?, Arc::new(Poller::new()?));
        Ok(Self { control, events, waker: None })
    }
}

/// The owner's handle. It is `Send` but not `Sync`: put it in a mutex to share it.
pub struct Engine<T: Driven> {
    owner: Owner<T>,
    watcher: Option<Task>,
    one_owner: PhantomData<Cell<()>>,
}

impl<T: Driven> Engine<T> {
    /// An engine that the async thread serves, or with `None` one that only its owner touches.
    pub fn new(state: T, watched: Option<Watched>) -> Result<Self> {
        let owner = Owner::new(Lock::new(state)?);
        let mut engine = Self { owner, watcher: None, one_owner: PhantomData };
        if let Some(watched) = watched {
            engine.watcher = Some(watch::start(Arc::clone(&engine.owner.lock), watched)?);
        }
        Ok(engine)
    }

    /// If the process calls `exit` while this engine lives, `round` runs again and again until it
    /// returns true. It is told how long that has taken so far, and must not block.
    pub fn before_exit(&self, round: fn(&mut T, Duration) -> bool) {
        exit::register(&self.owner.lock, round);
    }

    /// For the async thread to ask for reports with.
    pub fn visitor(&self) -> Visitor<T> {
        Visitor(Arc::clone(&self.owner.lock))
    }

    /// Enters the state. Fails in a forked child, and for an owner that is inside already.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn enter(&self) -> Result<Entered<'_, T>> {
        // SAFETY: `Engine` is neither `Sync` nor `Clone`, so one thread at a time gets here.
        unsafe { self.owner.enter() }.ok_or_else(|| self.owner.lock.refusal())
    }

    /// Enters the state if that takes no call, which spares the caller saving its registers.
    /// After `None` it goes on to [`enter`](Self::enter).
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn try_enter(&self) -> Option<Entered<'_, T>> {
        // SAFETY: as in `enter`.
        unsafe { self.owner.try_enter() }
    }
}

/// Asks an engine for reports, and never waits for its owner.
pub struct Visitor<T>(Arc<Lock<T>>);

impl<T: Driven> Visitor<T> {
    /// Has [`Driven::report`] run: now, or if the owner is inside, when it next enters. It may never
    /// do that, so ask until the report is there. The error is why the engine has failed.
    pub fn ask(&self) -> Result<()> {
        self.0.ask_for_report()
    }
}

impl<T: Driven> Drop for Engine<T> {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        exit::deregister(&self.owner.lock);
        // SAFETY: `&mut self` proves that the owner is outside, and it never enters again.
        if !unsafe { self.owner.lock.close() } {
            std::mem::forget(Arc::clone(&self.owner.lock));
        }
    }
}
