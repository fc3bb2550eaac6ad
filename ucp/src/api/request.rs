//! Requests: an operation together with the buffer that it uses.
//!
//! The buffer stays inside the request, as a `MaybeUninit` so that moving it asserts nothing about
//! its bytes. It is touched again only once the slot says that the engine has let go.
#![allow(unsafe_code)]

use std::{
    fmt,
    future::poll_fn,
    mem::{self, ManuallyDrop, MaybeUninit},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use ucs::{Error, Result, Span, Status};

use super::{
    Handle, Local, Mode, RecvBuf, SendBuf,
    datatype::{Datatype, Gather, Held, Scatter},
    handle::State,
    scope::Loan,
    slots::{Kind, Orphan, Slot},
};
use crate::raw::{self, Extras, Posted, Source, Target, Ticket};

/// An operation that has been posted. It yields a `T`, and gives back the buffer `B`.
///
/// Get its [`Done`] from [`Worker::wait`](crate::Worker::wait), from [`try_take`](Self::try_take)
/// or by awaiting it. It advances only while somebody drives the worker.
///
/// Dropping it cancels a receive that has not matched, and loses the message of one that has; use
/// [`cancel`](Self::cancel) to tell which. Any other operation goes on. Either way the worker
/// frees the buffer when that is safe. Leaking a request leaks the buffer.
/// A [get](crate::RemoteRegion::get) into shared memory has a rule of its own.
///
/// To lose no message in `select!` or under a timeout, keep the request and await `&mut request`.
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
    Slot(Handle<M>, Slot),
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
        !matches!(&*self.place, Place::Slot(_, slot) if slot.is_pending())
    }

    /// Takes the result if it has ended, which works once. This makes no progress.
    #[inline(always)]
    pub fn try_take(&mut self) -> Option<Done<T, B>> {
        let raw::Done { value, len, extras } = match &*self.place {
            &Place::Here(value, len) => raw::Done { value, len, extras: None },
            Place::Slot(handle, slot) if !slot.is_pending() => handle.state().slots.release(*slot),
            _ => return None,
        };
        *self.place = Place::Taken;
        // SAFETY: it was initialised and is now marked as taken, and the engine has let go of it.
        let buf = unsafe { self.buf.assume_init_read() };
        Some(match extras {
            None => Done { result: Ok((self.convert)(value, len)), buf, partial: None },
            Some(extras) => unusual(self.convert, self.unstage, value, len, *extras, buf),
        })
    }

    /// A future of the result and the buffer, or just the error, for use with `?`.
    ///
    /// ```
    /// # use ucp::{Context, Tag, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let (peer, handle) = (worker.connect(&worker.address()?)?, worker.handle());
    /// worker.block_on(async {
    ///     peer.tag_send(Tag(1), "hello").result().await?;
    ///     let (info, buf) = handle.tag_recv(Tag(1), vec![0; 64]).result().await?;
    ///     assert_eq!(&buf[..info.len], b"hello");
    ///     std::io::Result::Ok(())
    /// })?;
    /// # std::io::Result::Ok(())
    /// ```
    pub fn result(mut self) -> impl Future<Output = Result<(T, B)>> + Unpin {
        poll_fn(move |cx| Pin::new(&mut self).poll(cx).map(Done::into_result))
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
            Place::Slot(handle, slot) => handle.cancel(*slot, |_| true),
            _ => Canceled::TooLate,
        }
    }

    /// Gives its end to `next`: now, or from whoever ends it. `next` must fit the worker's mode.
    #[inline]
    pub(super) fn then(mut self, next: impl FnOnce(Done<T, B>) + 'static)
    where
        Self: 'static,
    {
        let pending = match &*self.place {
            Place::Slot(handle, slot) => Some((handle.clone(), *slot)),
            _ => None,
        };
        let then = move || next(self.try_take().expect("it has ended"));
        if let Some((handle, slot)) = pending {
            let mut state = handle.state();
            if state.watch(slot) {
                return state.slots.own(slot).watchers.then = Some(Box::new(then));
            }
        }
        then();
    }

    /// Somebody has waited for it in vain.
    pub(super) fn note_wait(&self) {
        if let Place::Slot(handle, slot) = &*self.place {
            handle.state().slots.own(*slot).kind.note_wait();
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
            if let Place::Slot(handle, slot) = &*self.place {
                let mut waker = Some(cx.waker().clone());
                let mut state = handle.state();
                if state.watch(*slot) {
                    let own = state.slots.own(*slot);
                    own.kind.note_wait();
                    mem::swap(&mut own.watchers.waker, &mut waker);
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
            Place::Slot(handle, slot) => {
                Parked(mem::replace(&mut self.buf, MaybeUninit::uninit())).leave(handle, slot)
            }
        }
    }
}

/// An initialised buffer that the engine may still be using.
struct Parked<B>(MaybeUninit<B>);

impl<B> Parked<B> {
    #[inline(never)]
    fn leave<M: Mode>(self, handle: Handle<M>, slot: Slot) {
        let orphan: Box<dyn Orphan + '_> =
            if mem::needs_drop::<B>() { Box::new(self) } else { Box::new(()) };
        // SAFETY: `B` is `'static`, or lent to a scope that lasts until the slot drops it.
        abandon(handle, slot, unsafe {
            mem::transmute::<Box<dyn Orphan + '_>, Box<dyn Orphan>>(orphan)
        });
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
fn abandon<M: Mode>(handle: Handle<M>, slot: Slot, orphan: Box<dyn Orphan>) {
    let mut orphan = ManuallyDrop::new(Some(orphan));
    handle.cancel(slot, |own| {
        matches!(own.kind, Kind::TagRecv | Kind::StreamRecv(_) | Kind::AwaitedGet(_))
    });
    let mut state = handle.state();
    if state.watch(slot) {
        state.slots.own(slot).watchers.orphan = orphan.take();
        if let (Kind::AwaitedGet(id), Some(raw)) = (state.slots.own(slot).kind, &state.raw) {
            // No transport can stop one read alone, and the caller may use the memory again now.
            let error =
                Error::new(Status::Canceled, "a get into shared memory was given up under way");
            raw.cut_off(id, &error.with_remedy("to keep the connection, use `get_timeout`"));
        }
    } else {
        state.slots.release(slot);
        drop(state);
        drop(orphan.take());
    }
}

impl<T, B, M: Mode> fmt::Debug for Request<T, B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("done", &self.is_done()).finish_non_exhaustive()
    }
}

impl<T, B, M: Mode> Request<T, B, M> {
    #[inline]
    fn new(place: Place<M>, convert: fn(u64, usize) -> T, buf: MaybeUninit<B>) -> Self {
        Self { place: ManuallyDrop::new(place), convert, unstage: |_, _| Ok(()), buf }
    }
}

impl<M: Mode> Handle<M> {
    /// Posts an operation that has no buffer.
    #[inline]
    pub(super) fn start<T>(
        &self,
        kind: Kind,
        convert: fn(u64, usize) -> T,
        post: impl FnOnce(&raw::Worker, Ticket) -> Result<Posted>,
    ) -> Request<T, (), M> {
        Request::new(self.post(kind, None, post), convert, MaybeUninit::new(()))
    }

    /// Sends `buf` through `now` if that takes it, and otherwise through `post`. Here and in
    /// [`receive`](Self::receive), the caller sees to it that `buf` [fits](super::Fits) the mode.
    #[inline(always)]
    pub(super) fn send<B: SendBuf>(
        &self,
        kind: Kind,
        mut buf: B,
        now: impl FnOnce(&raw::Worker, Span<'_>) -> bool,
        post: impl FnOnce(&raw::Worker, Source, Ticket) -> Result<Posted>,
    ) -> Request<(), B, M> {
        if let Err(error) = buf.data().check_all() {
            return self.refuse(error, buf, |_, _| ());
        } else if let Some(bytes) = buf.data().whole()
            && let Some(raw) = &self.state().raw
            && now(raw, bytes)
        {
            return Request::new(Place::Here(0, 0), |_, _| (), MaybeUninit::new(buf));
        }
        let (loan, mut buf) = (buf.loan().cloned(), MaybeUninit::new(buf));
        // SAFETY: the request leaves the buffer alone until the end, and `Held` covers a leak.
        let source = match unsafe { buf.assume_init_mut().data().source(self.context()) } {
            Ok(source) => source,
            // SAFETY: it is initialised, and nothing points into it.
            Err(error) => return self.refuse(error, unsafe { buf.assume_init() }, |_, _| ()),
        };
        let slot = self.post_send(kind, loan, |raw, ticket| post(raw, source, ticket));
        Request::new(
            slot.map_or(Place::Here(0, 0), |it| Place::Slot(self.clone(), it)),
            |_, _| (),
            buf,
        )
    }

    /// Gives the slot, if the send needs one. More than a word would come back through the stack.
    #[inline(never)]
    fn post_send(
        &self,
        kind: Kind,
        loan: Option<Arc<Loan>>,
        post: impl FnOnce(&raw::Worker, Ticket) -> Result<Posted>,
    ) -> Option<Slot> {
        self.post_in_slot(kind, loan, post).err()
    }

    /// Posts an operation that fills `buf`.
    #[inline(always)]
    pub(super) fn receive<T, B: RecvBuf>(
        &self,
        kind: Kind,
        mut buf: B,
        convert: fn(u64, usize) -> T,
        post: impl FnOnce(&raw::Worker, Target, Ticket) -> Result<Posted>,
    ) -> Request<T, B, M> {
        if let Err(error) = buf.data().check_all() {
            return self.refuse(error, buf, convert);
        }
        let (loan, mut buf) = (buf.loan().cloned(), MaybeUninit::new(buf));
        // SAFETY: as in `send`.
        let target = match unsafe { buf.assume_init_mut().data().target(self.context()) } {
            Ok(target) => target,
            // SAFETY: as in `send`.
            Err(error) => return self.refuse(error, unsafe { buf.assume_init() }, convert),
        };
        let place = self.post(
            kind,
            loan,
            #[inline(always)]
            |raw, ticket| post(raw, target, ticket),
        );
        Request { place: ManuallyDrop::new(place), convert, unstage: unstage::<B>, buf }
    }

    /// Fills `buf` with bytes that are here already, which needs no worker.
    pub(super) fn deliver<B: RecvBuf>(&self, bytes: &[u8], mut buf: B) -> Request<usize, B, M> {
        if let Err(error) = buf.data().check_all() {
            return self.refuse(error, buf, |_, len| len);
        }
        // SAFETY: the target is gone before the buffer is used again.
        let place = match unsafe { buf.data().target(self.context()) } {
            Ok(target) => self.ended(raw::Done::filling(target, 0, bytes.into())),
            Err(error) => return self.refuse(error, buf, |_, len| len),
        };
        Request {
            place: ManuallyDrop::new(place),
            convert: |_, len| len,
            unstage: unstage::<B>,
            buf: MaybeUninit::new(buf),
        }
    }

    /// How many bytes `buf` takes.
    pub(super) fn capacity_of(&self, buf: &mut impl RecvBuf) -> Result<usize> {
        buf.data().check_all()?;
        // SAFETY: the target is gone before the buffer is used again.
        Ok(unsafe { buf.data().target(self.context()) }?.capacity())
    }

    /// A request that has failed before it was posted.
    #[cold]
    fn refuse<T, B>(&self, error: Error, buf: B, convert: fn(u64, usize) -> T) -> Request<T, B, M> {
        Request::new(self.ended(raw::Done::new(Some(error))), convert, MaybeUninit::new(buf))
    }

    fn ended(&self, done: raw::Done) -> Place<M> {
        let mut state = self.state();
        let (slot, ticket) = state.slots.start(Kind::Other, None);
        let posted = ticket.done_now(done);
        self.place(state.settle(slot, Ok(posted)))
    }

    #[inline(always)]
    fn post(
        &self,
        kind: Kind,
        loan: Option<Arc<Loan>>,
        post: impl FnOnce(&raw::Worker, Ticket) -> Result<Posted>,
    ) -> Place<M> {
        self.place(self.post_in_slot(kind, loan, post))
    }

    #[inline]
    fn place(&self, outcome: Result<(u64, usize), Slot>) -> Place<M> {
        outcome.map_or_else(
            |slot| Place::Slot(self.clone(), slot),
            |(value, len)| Place::Here(value, len),
        )
    }

    /// Gives the value and the length of a plain success, and otherwise the slot.
    #[inline(always)]
    fn post_in_slot(
        &self,
        kind: Kind,
        loan: Option<Arc<Loan>>,
        post: impl FnOnce(&raw::Worker, Ticket) -> Result<Posted>,
    ) -> Result<(u64, usize), Slot> {
        let mut state = self.state();
        let is_ours = loan.as_ref().is_none_or(|loan| loan.worker == self.key());
        let (slot, ticket) = state.slots.start(kind, loan);
        let posted = match &state.raw {
            Some(raw) if is_ours => post(raw, ticket),
            _ => Err(state.refusal()),
        };
        state.settle(slot, posted)
    }
}

impl State {
    /// Records how a call has left the operation in `slot`.
    #[inline(always)]
    fn settle(&mut self, slot: Slot, posted: Result<Posted>) -> Result<(u64, usize), Slot> {
        match posted {
            Ok(Posted::Pending) => return Err(slot),
            Ok(Posted::Done) => {}
            Err(error) => slot.request().store(raw::Done::new(Some(error))),
        }
        self.slots.own(slot).watchers.loan = None;
        slot.request().set_status(raw::Request::OK);
        if slot.request().has_extras() {
            return Err(slot);
        }
        let raw::Done { value, len, .. } = self.slots.release(slot);
        Ok((value, len))
    }

    /// Has an operation's end become an event. False if it has ended.
    fn watch(&self, slot: Slot) -> bool {
        slot.is_pending() && self.raw.as_ref().is_none_or(|raw| raw.watch(slot.request()))
    }

    #[cold]
    fn refusal(&self) -> Error {
        if self.raw.is_none() {
            return self.stopped();
        }
        Error::new(Status::InvalidParam, "the buffer is lent to a scope of another worker")
            .with_remedy("open a scope on the worker that does the operation")
    }
}

fn unstage<B: Held<Data: Scatter>>(buf: &mut B, bytes: Vec<u8>) -> Result<()> {
    buf.data().unstage(bytes)
}
