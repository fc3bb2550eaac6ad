//! The worker: progress, the dispatch of events, and the end of it all.

use std::{
    any::Any,
    fmt, mem,
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use ucs::{Error, Result};

use super::{
    AmId, AmMessage, Endpoint, Fits, Handle, Local, Mode, Shared, call::Methods,
    handle::worker_gone, sleep::Alarm, slots::Slot,
};
use crate::{
    Context,
    raw::{self, EndpointId, Event},
};

/// Drives communication, and runs handlers. It derefs to a [`Handle`], which posts operations.
///
/// A [`Local`] worker stays on its thread. A [`Shared`] one can move, and can be cloned so that
/// several threads may each wait on it. Different workers share no lock on the data path.
///
/// Dropping it (its last clone) leaves in good order, as [`close`](Self::close) does, and blocks
/// for that. Within a tokio runtime, a shared worker leaves the wait to the runtime's blocking pool.
pub struct Worker<M: Mode = Local> {
    pub(super) handle: Handle<M>,
    pub(super) alarm: Arc<Alarm>,
    /// Whether it may be among the state's sleepers.
    pub(super) armed: bool,
    /// In shared mode, the state's epoch at the last progress call.
    pub(super) seen: u64,
}

type AmHandler<M> = Box<dyn FnMut(&Handle<M>, AmMessage<'_, M>)>;
type ErrorHandler<M> = Box<dyn FnMut(&Endpoint<M>, &Error)>;

/// The handlers.
pub(super) struct Dispatcher<M: Mode> {
    am: Vec<Option<AmHandler<M>>>,
    error: Option<ErrorHandler<M>>,
    pub methods: Methods<M>,
}

impl<M: Mode> Default for Dispatcher<M> {
    fn default() -> Self {
        Self { am: Vec::new(), error: None, methods: Methods::default() }
    }
}

impl Worker {
    /// A worker for this thread, with an interface on each of the context's resources.
    pub fn new(context: &Context) -> Result<Self> {
        Self::open(context)
    }
}

impl Worker<Shared> {
    /// Like [`new`](Worker::new), for use from any thread.
    pub fn shared(context: &Context) -> Result<Self> {
        Self::open(context)
    }
}

impl Clone for Worker<Shared> {
    /// Another driver of the same worker. One at a time runs handlers. A handler must not hold
    /// one, which would keep the worker alive for ever.
    fn clone(&self) -> Self {
        self.another()
    }
}

impl<M: Mode> Worker<M> {
    /// [`new`](Worker::new) or [`shared`](Worker::shared), for code that is generic over the mode.
    pub fn open(context: &Context) -> Result<Self> {
        Handle::open(context).map(Self::driving)
    }

    fn driving(handle: Handle<M>) -> Self {
        Self { handle, alarm: Arc::default(), armed: false, seen: 0 }
    }

    pub(super) fn another(&self) -> Self {
        self.state().owners += 1;
        Self::driving(self.handle())
    }

    /// A handle for other tasks or threads to post with.
    pub fn handle(&self) -> Handle<M> {
        self.handle.clone()
    }

    /// Sets the handler for active messages with this id, in place of any earlier one. Messages
    /// that came before their id had one have waited, as unexpected tagged ones do, and reach it
    /// in the next progress call.
    ///
    /// A panic in the handler ends the connection to the sender of a message that has a
    /// [reply](AmMessage::reply) endpoint, and otherwise stops the worker. What that ends fails
    /// with [`Panicked`](crate::Status::Panicked), and the panic's message.
    pub fn on_am<F>(&mut self, id: AmId, handler: F)
    where
        F: FnMut(&Handle<M>, AmMessage<'_, M>) + Fits<M> + 'static,
    {
        self.assert_outside_handlers();
        let (index, mut handler) = (usize::from(id.0), Some(Box::new(handler) as AmHandler<M>));
        let table = &mut M::lock(&self.0.dispatcher).am;
        table.resize_with(table.len().max(index + 1), || None);
        mem::swap(&mut table[index], &mut handler);
        self.state().raw.iter().for_each(|raw| raw.handle(Some(id.0)));
    }

    /// Sets the handler that hears, once, of each endpoint that fails or whose peer leaves. The
    /// endpoint's own requests fail with or without it. A panic in it is logged, and has no other
    /// effect.
    pub fn on_error<F>(&mut self, handler: F)
    where
        F: FnMut(&Endpoint<M>, &Error) + Fits<M> + 'static,
    {
        self.assert_outside_handlers();
        let _earlier = M::lock(&self.0.dispatcher).error.replace(Box::new(handler));
    }

    /// Moves data, ends requests and runs handlers, without blocking. It returns 0 if nothing
    /// happened, or another thread is at it.
    #[inline]
    pub fn progress(&mut self) -> usize {
        if self.armed {
            self.disarm();
        }
        let handle = &self.handle;
        let Some(mut dispatcher) = M::try_lock(&handle.0.dispatcher) else {
            self.seen = handle.state().epoch;
            return 0;
        };
        let state = handle.state();
        if M::SHARED {
            self.seen = state.epoch;
        }
        let Some(raw) = &state.raw else { return 0 };
        let (count, has_events) = raw.progress();
        if count == 0 && state.blocked.is_empty() {
            return 0;
        }
        let has_blocked = !state.blocked.is_empty();
        drop(state);
        if has_blocked {
            handle.wake_unblocked();
            if count == 0 {
                return 0;
            }
        }
        let turn = M::SHARED.then(|| Turn::take(handle));
        if has_events && let Err(error) = dispatcher.run(handle) {
            drop((turn, dispatcher));
            self.stop(&error);
        }
        count
    }

    /// A worker that has another driver can get into a handler, where it would wait for itself.
    pub(super) fn assert_outside_handlers(&self) {
        let inside = match M::SHARED {
            true => self.0.dispatching.load(Relaxed) == this_thread(),
            false => M::try_lock(&self.0.dispatcher).is_none(),
        };
        assert!(!inside, "a handler may post through its `Handle`, but not use a `Worker`");
    }
}

impl<M: Mode> Dispatcher<M> {
    /// An error is the end of the worker.
    #[inline(never)]
    fn run(&mut self, handle: &Handle<M>) -> Result<()> {
        let mut handled = None;
        loop {
            let event = handle.state().raw.as_ref().and_then(|raw| raw.next_event(handled.take()));
            match event {
                None => return Ok(()),
                Some(Event::Done(request)) => {
                    let watchers = handle.state().slots.end(Slot(request));
                    watchers.notify();
                }
                Some(Event::Am(message)) => self.am(handle, handled.insert(message))?,
                Some(Event::Failed(failed)) => {
                    handle.end_calls(failed.0, || failed.1.clone());
                    self.failed(&handle.failed_endpoint(failed.0), &failed.1)
                }
                Some(Event::Call(message)) => self.methods.on_call(handle, handled.insert(message)),
                Some(Event::Answer(message)) => handle.on_answer(handled.insert(message)),
                Some(Event::Unanswered(end)) => handle.end_calls(end.0, || end.1.clone()),
                Some(Event::Reminder) => {
                    handle.wake_timers();
                    self.methods.go_on(handle);
                }
                Some(Event::Connect(call)) => handle.queue_caller(call.0, call.1),
            }
        }
    }

    #[inline]
    fn am(&mut self, handle: &Handle<M>, message: &raw::AmMessage) -> Result<()> {
        let handler =
            self.am[usize::from(message.id)].as_mut().expect("the engine keeps all others");
        let call = AssertUnwindSafe(|| handler(handle, AmMessage::new(handle, message)));
        catch_unwind(call).or_else(|panic| contain(handle, message.id, message.reply, panic))
    }

    #[cold]
    fn failed(&mut self, endpoint: &Endpoint<M>, error: &Error) {
        if let Some(handler) = &mut self.error
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| handler(endpoint, error)))
        {
            ucs::log!(Error, "{}", Error::panicked("the handler of `on_error`", panic));
        }
    }
}

/// A message was lost to its handler's panic, so its sender must not go on as if it was handled.
#[cold]
fn contain<M: Mode>(
    handle: &Handle<M>,
    id: u16,
    sender: Option<EndpointId>,
    panic: Box<dyn Any + Send>,
) -> Result<()> {
    let error = Error::panicked(format_args!("the handler of active message {id}"), panic);
    ucs::log!(Error, "{error}");
    let Some(sender) = sender else { return Err(error) };
    handle.state().raw()?.cut_off(sender, &error);
    Ok(())
}

/// One thread's turn at a shared worker's events. Its end wakes the others, even after a panic.
struct Turn<'a, M: Mode>(&'a Handle<M>);

impl<'a, M: Mode> Turn<'a, M> {
    fn take(handle: &'a Handle<M>) -> Self {
        handle.0.dispatching.store(this_thread(), Relaxed);
        Self(handle)
    }
}

impl<M: Mode> Drop for Turn<'_, M> {
    fn drop(&mut self) {
        self.0.0.dispatching.store(0, Relaxed);
        self.0.rouse();
    }
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl<M: Mode> Deref for Worker<M> {
    type Target = Handle<M>;

    #[inline(always)]
    fn deref(&self) -> &Handle<M> {
        &self.handle
    }
}

impl<M: Mode> Drop for Worker<M> {
    fn drop(&mut self) {
        self.disarm();
        let mut state = self.state();
        state.owners -= 1;
        let last = state.owners == 0;
        drop(state);
        if last {
            self.stop(&worker_gone());
        }
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("context", self.context()).finish_non_exhaustive()
    }
}
