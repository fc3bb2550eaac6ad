//! The end of a worker. Its engine first waits for the peers, which any thread can do for it. Then
//! the operations end, which runs user code, and so stays on the thread of a local worker.

use std::{
    future::poll_fn,
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Poll, Waker},
    thread,
};

use ucs::{Error, Result, Status};

use super::{Handle, Mode, Worker, slots::Slot};
use crate::raw;

impl<M: Mode> Worker<M> {
    /// Leaves in good order, for every clone, and blocks no thread for that. It ends when what was
    /// sent has reached each peer's host, or that peer is dead. After `UCX_CLOSE_TIMEOUT` it gives
    /// up, and fails with [`TimedOut`](Status::TimedOut).
    ///
    /// From this call on the worker takes no operation. Unfinished ones end as cancelled, and
    /// [`run`](Self::run) returns. Dropping the future is like dropping the worker.
    pub fn close(self) -> impl Future<Output = Result<()>> + use<M> {
        self.assert_outside_handlers();
        let limit = self.context().settings().close_timeout;
        let stop = self.begin_stop(&Error::new(Status::Canceled, "the worker has been closed"));
        let begun =
            stop.and_then(|stop| stop.0.iter().try_for_each(Last::leave_aside).map(|()| stop));
        async move {
            let stop = begun?;
            let departure = stop.0.as_ref().map(|last| Arc::clone(&last.departure));
            let departure = departure.expect("it is taken only by the drop");
            let is_delivered = poll_fn(|cx| {
                let mut outcome = lock(&departure.outcome);
                outcome.1 = Some(cx.waker().clone());
                outcome.0.map_or(Poll::Pending, Poll::Ready)
            });
            is_delivered.await.then_some(()).ok_or_else(|| {
                let cause = format!("a peer has not taken all that was sent within {limit:?}");
                Error::new(Status::TimedOut, cause)
                    .with_remedy("if it is only slow or stopped, raise UCX_CLOSE_TIMEOUT")
            })
        }
    }

    /// Stops the engine, and ends every operation.
    #[cold]
    pub(super) fn stop(&self, error: &Error) {
        let _may_have_stopped = self.begin_stop(error);
    }

    /// Only the first call succeeds.
    fn begin_stop(&self, error: &Error) -> Result<Stop<M>> {
        let mut state = self.state();
        let raw = state.raw.take().ok_or_else(|| state.stopped())?;
        state.failure = Some(error.clone());
        drop(state);
        let outcome = Mutex::new((raw.try_leave().then_some(true), None));
        let departure = Arc::new(Departure { raw: Mutex::new(Some(raw)), outcome });
        Ok(Stop(Some(Last { handle: self.handle(), error: error.clone(), departure })))
    }
}

/// An engine that is leaving.
struct Departure {
    raw: Mutex<Option<raw::Worker>>,
    /// Once it has left, whether its peers have everything; and who waits for that.
    outcome: Mutex<(Option<bool>, Option<Waker>)>,
}

impl Departure {
    fn is_over(&self) -> bool {
        lock(&self.outcome).0.is_some()
    }

    /// Blocks until it has left. Any number of threads may call this.
    fn wait(&self) {
        let raw = lock(&self.raw);
        let Some(leaving) = raw.as_ref().filter(|_| !self.is_over()) else { return };
        let is_delivered = leaving.leave();
        let (_, waker) = mem::replace(&mut *lock(&self.outcome), (Some(is_delivered), None));
        drop(raw);
        waker.into_iter().for_each(Waker::wake);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Dropping it finishes the stop: here, or on another thread if this one must not block.
struct Stop<M: Mode>(Option<Last<M>>);

#[cfg(feature = "tokio")]
impl<M: Mode> Drop for Stop<M> {
    fn drop(&mut self) {
        let any: &mut dyn std::any::Any = &mut self.0;
        if let Some(last) = any.downcast_mut::<Option<Last<super::Shared>>>()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && let Some(last) = last.take_if(|last| !last.departure.is_over())
        {
            // A runtime waits for its blocking pool when it ends. One that is ending already drops
            // the task under a lock, so this keeps a reference until that is released.
            let ours = Arc::new(last);
            let theirs = Arc::clone(&ours);
            runtime.spawn_blocking(move || theirs.departure.wait());
        }
    }
}

/// Dropping it waits for the departure, and ends every operation.
struct Last<M: Mode> {
    handle: Handle<M>,
    error: Error,
    departure: Arc<Departure>,
}

impl<M: Mode> Last<M> {
    fn leave_aside(&self) -> Result<()> {
        if !self.departure.is_over() {
            let departure = Arc::clone(&self.departure);
            let thread = thread::Builder::new().name("rucx-close".into());
            thread
                .spawn(move || departure.wait())
                .map_err(|error| Error::os("start a thread", error))?;
        }
        Ok(())
    }
}

impl<M: Mode> Drop for Last<M> {
    fn drop(&mut self) {
        let Self { handle, error, departure } = self;
        departure.wait();
        let raw = lock(&departure.raw).take();
        let last = raw.map(|raw| raw.stop(true).withdraw(|_| true)).unwrap_or_default();
        let _dispatcher = mem::take(&mut *M::lock(&handle.0.dispatcher));
        let (mut state, mut watchers) = (handle.state(), Vec::new());
        for slot in last.into_iter().map(Slot) {
            // The engine knows only that it was shut down.
            let mut done = slot.request().take();
            let own = done.extras.as_mut().and_then(|extras| extras.error.as_mut());
            own.filter(|it| it.status() == Status::Canceled)
                .into_iter()
                .for_each(|it| *it = error.clone());
            slot.request().store(done);
            watchers.push(state.slots.end(slot));
        }
        // Another thread may have begun to watch one that has then ended in place.
        for slot in state.slots.all() {
            if slot.is_pending() {
                slot.request().store(raw::Done::new(Some(error.clone())));
            }
            watchers.push(state.slots.end(slot));
        }
        let (listeners, callers) = (mem::take(&mut state.listeners), state.calls.end_all(error));
        state.callers = Default::default();
        drop(state);
        watchers.into_iter().for_each(|watchers| watchers.notify());
        let listeners = listeners.into_values().filter_map(|backlog| backlog.waker);
        listeners.chain(callers).for_each(Waker::wake);
        handle.wake_unblocked();
        handle.rouse();
    }
}
