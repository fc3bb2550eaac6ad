//! The one kind of request. The C API and the Rust API each put it at the start of their own
//! record, and a receive that waits is its own entry in a [`List`].
//!
//! An owner starts a request and gives the engine its [`Ticket`]. A success completes in place, on
//! whichever thread moves the data. Only a request that is [watched](Request::new), or that has
//! failed or staged bytes, becomes an event, and stays pending until its owner sets its status.
#![allow(unsafe_code)]

mod list;
mod pool;

use std::{
    cell::{Cell, UnsafeCell},
    mem::MaybeUninit,
    ptr::NonNull,
    sync::atomic::{
        AtomicI8,
        Ordering::{Acquire, Release},
    },
};

use ucs::{Error, Key, Span, Status};

pub(crate) use list::{Entry, List, Listed, Waiting};
pub use pool::Pool;

use crate::memory::Target;

/// The end of an operation.
#[derive(Debug, Default)]
pub struct Done {
    /// The sender's tag of a tag receive, the word that an atomic fetched, or the code with which
    /// a send was refused.
    pub value: u64,
    /// The sender's length of a received message, or the bytes that a stream receive got.
    pub len: usize,
    /// What a plain success lacks.
    pub extras: Option<Box<Extras>>,
}

/// The uncommon parts of a [`Done`].
#[derive(Debug, Default)]
pub struct Extras {
    /// Why it failed. A truncated receive has filled its buffer, and has a value and a length too.
    pub error: Option<Error>,
    /// What a [staged](Target::staged) target received.
    pub staged: Option<Vec<u8>>,
}

impl Done {
    /// An end that brings nothing but its outcome.
    #[inline]
    pub fn new(error: Option<Error>) -> Self {
        Self::with(0, 0, error, None)
    }

    #[inline]
    pub(crate) fn with(
        value: u64,
        len: usize,
        error: Option<Error>,
        staged: Option<Vec<u8>>,
    ) -> Self {
        let is_plain = error.is_none() && staged.is_none();
        Self { value, len, extras: (!is_plain).then(|| Box::new(Extras { error, staged })) }
    }

    /// The end of an operation that has given its target `len` bytes.
    #[inline(always)]
    pub(crate) fn written(target: Target, len: usize, error: Option<Error>) -> Self {
        #[inline(never)]
        fn finish(target: Target, len: usize, error: Option<Error>) -> Done {
            match target.finish() {
                Ok(staged) => Done::with(0, len, error, staged),
                Err(failure) => Done::new(Some(failure)),
            }
        }
        if target.whole().is_some() {
            Self::with(0, len, error, None)
        } else {
            finish(target, len, error)
        }
    }

    /// The end of a receive whose target has been given what fits of `len` bytes.
    #[inline(always)]
    pub(crate) fn received(target: Target, value: u64, len: usize) -> Self {
        #[inline(never)]
        fn extras(target: Target, len: usize) -> Option<Box<Extras>> {
            let capacity = target.capacity();
            let cause = || format!("a message of {len} bytes came for a buffer of {capacity}");
            let error = (len > capacity).then(|| Error::new(Status::Truncated, cause()));
            Done::written(target, 0, error).extras
        }
        let fits = target.whole().is_some_and(|room| len <= room.len());
        Self { value, len, extras: if fits { None } else { extras(target, len) } }
    }

    /// Receives bytes that the owner holds already.
    #[inline(always)]
    pub fn filling(mut target: Target, value: u64, data: Span<'_>) -> Self {
        target.write(0, data);
        Self::received(target, value, data.len())
    }

    /// Why it failed.
    pub fn error(&self) -> Option<&Error> {
        self.extras.as_ref()?.error.as_ref()
    }
}

/// The error of an operation that was cancelled.
pub fn canceled() -> Error {
    Error::new(Status::Canceled, "the operation was cancelled")
}

/// How far an operation got within its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Posted {
    /// It has ended, well or badly. Its request holds the result, and the engine has let go of it.
    Done,
    /// It completes later.
    Pending,
}

/// Where the engine holds a request, and so where a cancel finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Nowhere,
    /// Among the tag receives.
    Posted,
    /// Among the receives from this endpoint's stream.
    Stream(Key),
    /// In the operation with this id.
    Op(u64),
    /// The message with this number in the run with this id.
    Run(u32, u64),
    /// It has ended, and waits among the events.
    Events,
}

/// An operation, from the call that posts it until its owner has seen the result.
///
/// While it is pending, everything but its status is guarded by the engine's lock.
#[repr(C)]
pub struct Request {
    /// In the layout of C's `ucp_tag_recv_info_t`. See also [`Listed::first_seen`].
    result: Cell<[u64; 2]>,
    /// Stored last with `Release`, for an owner that reads it outside the engine.
    status: AtomicI8,
    watched: Cell<bool>,
    place: Cell<Place>,
    extras: Cell<Option<Box<Extras>>>,
    /// These have values while it is in a list, and `next` also while it is in a pool.
    previous: Cell<MaybeUninit<Option<NonNull<Request>>>>,
    next: Cell<MaybeUninit<Option<NonNull<Request>>>>,
    entry: UnsafeCell<MaybeUninit<Entry<[u64; 3]>>>,
}

impl Request {
    /// The status of a success. Statuses other than these two are the owner's own.
    pub const OK: i8 = 0;
    /// The status until it ends.
    pub const PENDING: i8 = 1;

    /// A pending request. If it is `watched`, its end becomes an event even if it is a success.
    #[inline]
    pub fn new(watched: bool) -> Self {
        Self {
            result: Cell::new([0; 2]),
            status: AtomicI8::new(Self::PENDING),
            watched: Cell::new(watched),
            place: Cell::new(Place::Nowhere),
            extras: Cell::new(None),
            previous: Cell::new(MaybeUninit::uninit()),
            next: Cell::new(MaybeUninit::uninit()),
            entry: UnsafeCell::new(MaybeUninit::uninit()),
        }
    }

    /// Makes a [`new`](Self::new) one in place, with no store to what is not used yet.
    ///
    /// # Safety
    /// There is room for it, which nothing else uses.
    #[inline(always)]
    pub unsafe fn start(at: NonNull<Self>, watched: bool) {
        let at = at.as_ptr();
        // SAFETY: passed on from the caller. The other fields may hold anything.
        unsafe {
            (&raw mut (*at).result).write(Cell::new([0; 2]));
            (&raw mut (*at).status).write(AtomicI8::new(Self::PENDING));
            (&raw mut (*at).watched).write(Cell::new(watched));
            (&raw mut (*at).place).write(Cell::new(Place::Nowhere));
            (&raw mut (*at).extras).write(Cell::new(None));
        }
    }

    /// Any thread may ask.
    #[inline]
    pub fn status(&self) -> i8 {
        self.status.load(Acquire)
    }

    /// For the owner, once the engine has let go.
    #[inline]
    pub fn set_status(&self, status: i8) {
        self.status.store(status, Release);
    }

    /// The value and the length, once it has ended.
    #[inline]
    pub fn result(&self) -> &Cell<[u64; 2]> {
        &self.result
    }

    /// Whether the result is more than those.
    #[inline]
    pub fn has_extras(&self) -> bool {
        // SAFETY: nothing else runs while it is read.
        unsafe { (*self.extras.as_ptr()).is_some() }
    }

    /// Takes the result, once it has ended.
    #[inline]
    pub fn take(&self) -> Done {
        let [value, len] = self.result.get();
        Done { value, len: len as usize, extras: self.extras.take() }
    }

    /// Stores the result of a request that the engine does not hold, and leaves its status alone.
    #[inline]
    pub fn store(&self, Done { value, len, extras }: Done) {
        self.result.set([value, len as u64]);
        if extras.is_some() {
            self.extras.set(extras);
        }
    }

    /// Frees what it holds as an entry of a list, if its worker has stopped with it there.
    fn leave_list(&self) {
        if let Place::Posted | Place::Stream(_) = self.place.replace(Place::Nowhere) {
            // SAFETY: in those places it has an entry, and the list is gone.
            unsafe { (&raw mut (*(*self.entry.get()).as_mut_ptr()).target).drop_in_place() }
        }
    }

    /// False if it has ended already.
    pub(crate) fn watch(&self) -> bool {
        self.watched.set(true);
        self.status() == Self::PENDING
    }

    pub(crate) fn place(&self) -> Place {
        if self.status() == Self::PENDING { self.place.get() } else { Place::Nowhere }
    }
}

/// The engine's right and duty to complete a request, once.
#[derive(Debug, Default)]
pub struct Ticket(Option<NonNull<Request>>);

// SAFETY: the request is reached only under the engine's lock, but for its atomic status.
unsafe impl Send for Ticket {}

impl Ticket {
    /// For an operation whose end nobody wants to hear of.
    pub const NONE: Self = Self(None);

    /// # Safety
    /// The request is pending, and has no other ticket. It stays in place until it has ended, and
    /// its owner reads nothing of it but the status until then.
    #[inline]
    pub unsafe fn new(request: NonNull<Request>) -> Self {
        Self(Some(request))
    }

    /// Whether it is [`NONE`](Self::NONE).
    #[inline]
    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    /// The request, as the owner gave it.
    #[inline]
    pub fn as_ptr(&self) -> Option<NonNull<Request>> {
        self.0
    }

    #[inline]
    fn request(&self) -> Option<&Request> {
        // SAFETY: it stays for as long as it has a ticket.
        self.0.map(|request| unsafe { request.as_ref() })
    }

    #[inline]
    pub(crate) fn set_place(&self, place: Place) {
        if let Some(request) = self.request() {
            request.place.set(place);
        }
    }

    /// Ends the operation within its call.
    #[inline]
    pub fn done_now(self, done: Done) -> Posted {
        if let Some(request) = self.request() {
            request.store(done);
        }
        Posted::Done
    }

    /// Stores the result, and completes the request unless the owner has to hear of it, or `may`
    /// is false. Then the ticket comes back, to be queued.
    #[inline(always)]
    pub(crate) fn end(self, done: Done, may: bool) -> Result<bool, Self> {
        let Some(request) = self.request() else { return Ok(false) };
        let is_plain = done.extras.is_none();
        request.store(done);
        if is_plain && may && !request.watched.get() {
            request.set_status(Request::OK);
            return Ok(true);
        }
        request.place.set(Place::Events);
        Err(self)
    }
}

#[cfg(test)]
pub(crate) fn leaked(watched: bool) -> (&'static Request, Ticket) {
    let request = Box::leak(Box::new(Request::new(watched)));
    (request, Ticket(Some(NonNull::from(&*request))))
}
