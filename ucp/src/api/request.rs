//! Requests: an operation together with the buffer that it uses.
//!
//! The buffer stays inside the request, as a `MaybeUninit` so that moving it asserts nothing about
//! its bytes. It is touched again only once the slot says that the engine has let go.
#![allow(unsafe_code)]

use std::{
    fmt,
    mem::{self, ManuallyDrop, MaybeUninit},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use ucs::{Error, Result, Span, Status};

use super::{
    Fits, Handle, Local, Mode, RecvBuf, SendBuf,
    datatype::{Datatype, Gather, Held, Scatter},
    handle::State,
    scope::Loan,
    slots::{Extras, Kind, Orphan, Stage},
};
use crate::raw::{self, Posted, Source, Target, Ticket, Want};

/// An operation that has been posted. It yields a `T`, and gives back the buffer `B`.
///
/// Get its [`Done`] from [`Worker::wait`](crate::Worker::wait), from [`try_take`](Self::try_take)
/// or by awaiting it. It advances only while somebody drives the worker.
///
/// Dropping it cancels a receive that has not matched, and loses the message of one that has; use
/// [`cancel`](Self::cancel) to tell which. Any other operation goes on. Either way the worker
/// frees the buffer when that is safe. Leaking a request leaks the buffer.
#[must_use = "a dropped request hides its error, and cancels a receive"]
pub struct Request<T = (), B = (), M: Mode = Local> {
    /// `drop` empties it, which leaves the compiler nothing to add there.
    place: ManuallyDrop<Place<M>>,
    convert: fn(u64, usize) -> T,
    unstage: fn(&mut B, Vec<u8>) -> Result<()>,
    /// Initialised unless `place` is `Taken`.
    buf: MaybeUninit<B>,
}

/// Where the result is.
enum Place<M: Mode> {
    Here(u64, usize),
    Slot(Handle<M>, Ticket),
    Taken,
}

/// The end of an operation. The buffer comes back on failure too.
#[derive(Debug)]
#[must_use = "the operation may have failed"]
#[non_exhaustive]
pub struct Done<T = (), B = ()> {
    /// What it yielded, or why it failed.
    pub result: Result<T>,
    /// The buffer that it was given.
    pub buf: B,
    /// What a receive got although it failed: the tag and the sender's length of a truncated
    /// message, or the count of the last bytes of a stream.
    pub partial: Option<T>,
}

impl<T, B> Done<T, B> {
    /// The result and the buffer, or just the error.
    #[inline]
    pub fn into_result(self) -> Result<(T, B)> {
        Ok((self.result?, self.buf))
    }
}

/// What [`Request::cancel`] achieved. The request still has to end, and gives its buffer back then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Canceled {
    /// It has had no effect, and has ended with [`Status::Canceled`].
    Now,
    /// The receiver has been asked to give the message up. The result tells whether it did.
    Asked,
    /// It is under way or has ended, and its result will be the usual one.
    TooLate,
}

impl<T, B, M: Mode> Request<T, B, M> {
    /// Whether it has ended. This makes no progress.
    #[inline]
    pub fn is_done(&self) -> bool {
        match &*self.place {
            Place::Slot(handle, ticket) => !handle.state().slots.get(*ticket).is_pending(),
            _ => true,
        }
    }

    /// Takes the result if it has ended, which works once. This makes no progress.
    #[inline(always)]
    pub fn try_take(&mut self) -> Option<Done<T, B>> {
        let (value, len) = match &*self.place {
            Place::Here(value, len) => (*value, *len),
            Place::Slot(handle, ticket) => {
                let mut state = handle.state();
                let slot = state.slots.get(*ticket);
                let (value, len) = (slot.value, slot.len);
                match slot.stage {
                    Stage::Done => state.slots.release(*ticket),
                    Stage::DoneWithExtras => {
                        let extras = mem::take(&mut slot.extras);
                        state.slots.release(*ticket);
                        drop(state);
                        // SAFETY: the operation has ended.
                        let buf = unsafe { self.take_buf() };
                        return Some(unusual(self.convert, self.unstage, value, len, extras, buf));
                    }
                    _ => return None,
                }
                (value, len)
            }
            Place::Taken => return None,
        };
        // SAFETY: the operation has ended.
        let buf = unsafe { self.take_buf() };
        Some(Done { result: Ok((self.convert)(value, len)), buf, partial: None })
    }

    /// # Safety
    /// The buffer must not have been taken, and the engine must have let go of it.
    #[inline(always)]
    unsafe fn take_buf(&mut self) -> B {
        *self.place = Place::Taken;
        // SAFETY: it was initialised, and is now marked as taken.
        unsafe { self.buf.assume_init_read() }
    }

    /// Tries to end it early. That works for a receive that has not matched, a send that is still
    /// queued, a rendezvous send that no receive has matched, and the flush of an endpoint.
    ///
    /// ```
    /// # use ucp::{Canceled, Context, Status, Tag, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// let mut request = worker.tag_recv(Tag(1), vec![0; 8]);
    /// assert_eq!(request.cancel(), Canceled::Now);
    /// let done = worker.wait(request);
    /// assert_eq!((done.result.unwrap_err().status(), done.buf.len()), (Status::Canceled, 8));
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn cancel(&mut self) -> Canceled {
        match &*self.place {
            Place::Slot(handle, ticket) => handle.cancel(*ticket, |_| true),
            _ => Canceled::TooLate,
        }
    }

    pub(super) fn assert_not_taken(&self) {
        assert!(
            !matches!(*self.place, Place::Taken),
            "the result of this request was taken already"
        );
    }

    /// Whether the worker behind `handle` is the one that will end it.
    pub(super) fn is_on(&self, handle: &Handle<M>) -> bool {
        !matches!(&*self.place, Place::Slot(own, _) if own.key() != handle.key())
    }
}

#[cold]
fn unusual<T, B>(
    convert: fn(u64, usize) -> T,
    unstage: fn(&mut B, Vec<u8>) -> Result<()>,
    value: u64,
    len: usize,
    Extras { error, staged }: Extras,
    mut buf: B,
) -> Done<T, B> {
    let got_some =
        error.as_ref().is_none_or(|error| error.status() == Status::Truncated || len > 0);
    let refused = staged.filter(|_| got_some).and_then(|bytes| unstage(&mut buf, bytes).err());
    match error.or(refused) {
        None => Done { result: Ok(convert(value, len)), buf, partial: None },
        Some(error) => {
            Done { result: Err(error), buf, partial: got_some.then(|| convert(value, len)) }
        }
    }
}

impl<T, B, M: Mode> Future for Request<T, B, M> {
    type Output = Done<T, B>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Done<T, B>> {
        loop {
            if let Some(done) = self.try_take() {
                return Poll::Ready(done);
            }
            self.assert_not_taken();
            if let Place::Slot(handle, ticket) = &*self.place {
                let mut waker = Some(cx.waker().clone());
                let mut state = handle.state();
                let slot = state.slots.get(*ticket);
                if slot.is_pending() {
                    slot.stage = Stage::Watched;
                    mem::swap(&mut slot.watchers.waker, &mut waker);
                    return Poll::Pending;
                }
            }
        }
    }
}

impl<T, B, M: Mode> Unpin for Request<T, B, M> {}

impl<T, B, M: Mode> Drop for Request<T, B, M> {
    #[inline(always)]
    fn drop(&mut self) {
        match mem::replace(&mut *self.place, Place::Taken) {
            Place::Taken => {}
            // SAFETY: it was initialised, and the engine has let go of it.
            Place::Here(..) => unsafe { self.buf.assume_init_drop() },
            Place::Slot(handle, ticket) => {
                Parked(mem::replace(&mut self.buf, MaybeUninit::uninit())).leave(handle, ticket)
            }
        }
    }
}

/// An initialised buffer that the engine may still be using.
struct Parked<B>(MaybeUninit<B>);

impl<B> Parked<B> {
    #[inline(never)]
    fn leave<M: Mode>(self, handle: Handle<M>, ticket: Ticket) {
        let orphan: Option<Box<dyn Orphan + '_>> =
            if mem::needs_drop::<B>() { Some(Box::new(self)) } else { None };
        // SAFETY: `B` is `'static`, or lent to a scope that lasts until the slot drops it.
        let orphan = unsafe {
            mem::transmute::<Option<Box<dyn Orphan + '_>>, Option<Box<dyn Orphan>>>(orphan)
        };
        abandon(handle, ticket, orphan);
    }
}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        if mem::needs_drop::<B>() {
            // SAFETY: it is initialised, and its slot keeps it until the operation has ended.
            unsafe { self.0.assume_init_drop() }
        }
    }
}

/// Leaves a slot and its buffer to the worker.
fn abandon<M: Mode>(handle: Handle<M>, ticket: Ticket, orphan: Option<Box<dyn Orphan>>) {
    let mut orphan = ManuallyDrop::new(orphan);
    let receives = |kind| matches!(kind, Kind::TagRecv(_) | Kind::StreamRecv(_));
    handle.cancel(ticket, |slot| receives(slot.kind));
    let mut state = handle.state();
    let slot = state.slots.get(ticket);
    if slot.is_pending() {
        (slot.stage, slot.watchers.orphan) = (Stage::Orphaned, orphan.take());
    } else {
        slot.extras = Extras::default();
        state.slots.release(ticket);
        drop(state);
        drop(orphan.take());
    }
}

impl<T, B, M: Mode> fmt::Debug for Request<T, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("done", &self.is_done()).finish_non_exhaustive()
    }
}

impl<M: Mode> Handle<M> {
    /// Posts an operation that has no buffer.
    #[inline(always)]
    pub(super) fn start<T>(
        &self,
        kind: Kind,
        convert: fn(u64, usize) -> T,
        post: impl FnOnce(&raw::Worker, Ticket) -> Posted,
    ) -> Request<T, (), M> {
        let place = self.post(kind, None, post);
        Request {
            place: ManuallyDrop::new(place),
            convert,
            unstage: |_, _| Ok(()),
            buf: MaybeUninit::new(()),
        }
    }

    /// Sends `buf` through `quick` if that takes it, and otherwise through `post`.
    #[inline(always)]
    pub(super) fn send<B: SendBuf + Fits<M>>(
        &self,
        kind: Kind,
        mut buf: B,
        quick: impl FnOnce(&raw::Worker, Span<'_>) -> bool,
        post: impl FnOnce(&raw::Worker, Source, Ticket) -> Posted,
    ) -> Request<(), B, M> {
        if let Err(error) = buf.data().check_all() {
            return self.refuse(error, buf, |_, _| ());
        }
        let sent = match buf.data().whole() {
            Some(bytes) => match &self.state().raw {
                Some(raw) => quick(raw, bytes),
                None => false,
            },
            None => false,
        };
        let (place, buf) = if sent {
            (Place::Here(0, 0), MaybeUninit::new(buf))
        } else {
            let (loan, mut buf) = (buf.loan().cloned(), MaybeUninit::new(buf));
            // SAFETY: the request leaves the buffer alone until the end, and `Held` covers a leak.
            let source = unsafe { buf.assume_init_mut().data().source() };
            match self.post_send(kind, loan, |raw, ticket| post(raw, source, ticket)) {
                Ticket::NONE => (Place::Here(0, 0), buf),
                ticket => (Place::Slot(self.clone(), ticket), buf),
            }
        };
        Request { place: ManuallyDrop::new(place), convert: |_, _| (), unstage: |_, _| Ok(()), buf }
    }

    /// Gives the slot, if the send needs one. More than a word would come back through the stack.
    #[inline(never)]
    fn post_send(
        &self,
        kind: Kind,
        loan: Option<Arc<Loan>>,
        post: impl FnOnce(&raw::Worker, Ticket) -> Posted,
    ) -> Ticket {
        match self.post(kind, loan, post) {
            Place::Slot(_, ticket) => ticket,
            _ => Ticket::NONE,
        }
    }

    /// Posts an operation that fills `buf`.
    #[inline(always)]
    pub(super) fn receive<T, B: RecvBuf + Fits<M>>(
        &self,
        kind: Kind,
        mut buf: B,
        convert: fn(u64, usize) -> T,
        post: impl FnOnce(&raw::Worker, Target, Ticket) -> Posted,
    ) -> Request<T, B, M> {
        if let Err(error) = buf.data().check_all() {
            return self.refuse(error, buf, convert);
        }
        let (loan, mut buf) = (buf.loan().cloned(), MaybeUninit::new(buf));
        // SAFETY: as in `send`.
        let target = unsafe { buf.assume_init_mut().data().target() };
        let place = self.post(
            kind,
            loan,
            #[inline(always)]
            |raw, ticket| post(raw, target, ticket),
        );
        Request { place: ManuallyDrop::new(place), convert, unstage: unstage::<B>, buf }
    }

    /// Starts a tag receive, by a path of its own if it only has to wait for its message.
    #[inline(always)]
    pub(super) fn receive_tag<T, B: RecvBuf + Fits<M>>(
        &self,
        want: Want,
        mut buf: B,
        convert: fn(u64, usize) -> T,
    ) -> Request<T, B, M> {
        if let Err(error) = buf.data().check_all() {
            return self.refuse(error, buf, convert);
        }
        let (is_lent, mut buf) = (buf.loan().is_some(), MaybeUninit::new(buf));
        // SAFETY: as in `send`.
        let room = unsafe { buf.assume_init_mut().data().room() }.filter(|_| !is_lent);
        let mut state = self.state();
        let ticket = state.slots.next();
        let place = if let (Some(room), Some(raw)) = (room, &state.raw)
            && raw.tag_recv_quick(want, room, ticket)
        {
            state.slots.occupy(Kind::TagRecv(want));
            Place::Slot(self.clone(), ticket)
        } else {
            drop(state);
            let place;
            (place, buf) = self.post_tag_recv(want, buf);
            place
        };
        Request { place: ManuallyDrop::new(place), convert, unstage: unstage::<B>, buf }
    }

    #[inline(never)]
    fn post_tag_recv<B: RecvBuf>(
        &self,
        want: Want,
        mut buf: MaybeUninit<B>,
    ) -> (Place<M>, MaybeUninit<B>) {
        // SAFETY: it is initialised, and otherwise as in `send`.
        let (loan, target) = unsafe {
            (buf.assume_init_ref().loan().cloned(), buf.assume_init_mut().data().target())
        };
        (
            self.post(Kind::TagRecv(want), loan, |raw, ticket| raw.tag_recv(want, target, ticket)),
            buf,
        )
    }

    /// Fills `buf` with bytes that are here already, which needs no worker.
    pub(super) fn deliver<B: RecvBuf>(&self, bytes: &[u8], mut buf: B) -> Request<usize, B, M> {
        if let Err(error) = buf.data().check_all() {
            return self.refuse(error, buf, |_, len| len);
        }
        // SAFETY: the target is gone before the buffer is used again.
        let done = unsafe { buf.data().target() }.fill(bytes.into(), Ticket::NONE);
        let place = self.ended(&mut self.state(), done);
        Request {
            place: ManuallyDrop::new(place),
            convert: |_, len| len,
            unstage: unstage::<B>,
            buf: MaybeUninit::new(buf),
        }
    }

    /// A request that has failed before it was posted.
    #[cold]
    fn refuse<T, B>(&self, error: Error, buf: B, convert: fn(u64, usize) -> T) -> Request<T, B, M> {
        let place = self.ended(&mut self.state(), raw::Done::new(Ticket::NONE, Some(error)));
        let (place, buf) = (ManuallyDrop::new(place), MaybeUninit::new(buf));
        Request { place, convert, unstage: |_, _| Ok(()), buf }
    }

    #[inline(always)]
    fn post(
        &self,
        kind: Kind,
        loan: Option<Arc<Loan>>,
        post: impl FnOnce(&raw::Worker, Ticket) -> Posted,
    ) -> Place<M> {
        let mut state = self.state();
        let ticket = state.slots.next();
        let posted = match &state.raw {
            Some(raw) if loan.as_ref().is_none_or(|loan| loan.worker == self.key()) => {
                post(raw, ticket)
            }
            _ => refusal(&state),
        };
        match posted {
            Posted::Done(done) => self.ended(&mut state, done),
            Posted::Pending => {
                let slot = state.slots.occupy(kind);
                if loan.is_some() {
                    (slot.stage, slot.watchers.loan) = (Stage::Watched, loan);
                }
                Place::Slot(self.clone(), ticket)
            }
        }
    }

    #[inline(always)]
    fn ended(&self, state: &mut State, done: raw::Done) -> Place<M> {
        if let raw::Done { error: None, staged: None, value, len, .. } = done {
            mem::forget(done);
            return Place::Here(value, len);
        }
        Place::Slot(self.clone(), park(state, done))
    }
}

fn unstage<B: Held<Data: Scatter>>(buf: &mut B, bytes: Vec<u8>) -> Result<()> {
    buf.data().unstage(bytes)
}

/// Puts a result that does not fit in its request into a slot.
#[cold]
fn park(state: &mut State, done: raw::Done) -> Ticket {
    let ticket = state.slots.next();
    state.slots.occupy(Kind::Other);
    state.slots.end(raw::Done { ticket, ..done });
    ticket
}

#[cold]
fn refusal(state: &State) -> Posted {
    let error = if state.raw.is_some() {
        Error::new(Status::InvalidParam, "the buffer is lent to a scope of another worker")
            .with_remedy("open a scope on the worker that does the operation")
    } else {
        state.stopped()
    };
    Posted::Done(raw::Done::new(Ticket::NONE, Some(error)))
}
