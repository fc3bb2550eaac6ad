//! Receives that wait, linked through their own requests.

use std::{marker::PhantomData, mem::MaybeUninit, ptr::NonNull, time::Duration};

use super::{Place, Request, Ticket};
use crate::memory::Target;

/// What a waiting receive holds. `T` tells its owner what it waits for, in up to three words.
#[repr(C)]
pub struct Entry<T> {
    pub target: Target,
    pub what: T,
}

/// A receive that has its entry, and is in no list.
pub struct Waiting<T>(NonNull<Request>, PhantomData<T>);

type Link = Option<NonNull<Request>>;

/// # Safety
/// The request is pending, and nothing else uses its entry, which is an `Entry<T>` or is about to be.
#[inline]
unsafe fn entry<T>(request: NonNull<Request>) -> *mut Entry<T> {
    const { assert!(size_of::<T>() <= 24 && align_of::<T>() <= 8) };
    // SAFETY: passed on from the caller.
    unsafe { request.as_ref() }.entry.get().cast()
}

impl<T: Copy> Waiting<T> {
    #[inline]
    pub fn new(ticket: Ticket, place: Place, what: T, target: Target) -> Self {
        ticket.set_place(place);
        let request = ticket.0.expect("a receive that waits has a request");
        // SAFETY: we hold the ticket.
        unsafe { entry::<T>(request).write(Entry { target, what }) };
        Self(request, PhantomData)
    }

    pub fn what(&mut self) -> &mut T {
        // SAFETY: we hold the request, and `new` wrote the entry.
        unsafe { &mut (*entry::<T>(self.0)).what }
    }

    /// The caller completes the request, or gives it another place.
    #[inline]
    pub fn into_parts(self) -> (Ticket, Entry<T>) {
        let ticket = Ticket(Some(self.0));
        ticket.set_place(Place::Nowhere);
        // SAFETY: as above, and the entry is read only this once.
        (ticket, unsafe { entry::<T>(self.0).read() })
    }
}

/// A receive in a list, to look at.
pub struct Listed<'a, T> {
    pub entry: &'a Entry<T>,
    request: &'a Request,
}

impl<T> Listed<'_, T> {
    /// When this was first asked. The time is kept in the result, which is 0 until the request ends.
    pub fn first_seen(&self, now: Duration) -> Duration {
        let result = &self.request.result;
        if result.get()[0] == 0 {
            result.set([now.as_nanos() as u64, 0]);
        }
        Duration::from_nanos(result.get()[0])
    }
}

/// Dropping it touches none of its requests, which their owners may have freed.
pub struct List<T> {
    first: Link,
    last: Link,
    entries: PhantomData<T>,
}

// SAFETY: it holds tickets and entries, which are `Send`.
unsafe impl<T: Send> Send for List<T> {}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { first: None, last: None, entries: PhantomData }
    }
}

impl<T: Copy> List<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[inline]
    pub fn push(&mut self, Waiting(request, _): Waiting<T>) {
        let link = |to: Link| MaybeUninit::new(to);
        // SAFETY: the list holds the tickets of its requests.
        unsafe {
            request.as_ref().previous.set(link(self.last));
            request.as_ref().next.set(link(None));
            match self.last.replace(request) {
                Some(last) => last.as_ref().next.set(link(Some(request))),
                None => self.first = Some(request),
            }
        }
    }

    #[inline]
    pub fn front(&mut self) -> Option<&mut Entry<T>> {
        // SAFETY: the list holds the request, and is borrowed for as long as the entry.
        self.first.map(|first| unsafe { &mut *entry(first) })
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = Listed<'_, T>> {
        // SAFETY: the list holds its requests, each with its entry and its links, and is borrowed.
        unsafe {
            std::iter::successors(self.first, |it| it.as_ref().next.get().assume_init())
                .map(|it| Listed { entry: &*entry(it), request: it.as_ref() })
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Waiting<T>> {
        // SAFETY: it is in this list, with nothing before it.
        self.first.map(|first| unsafe { self.unlink(first, None) })
    }

    /// Removes the first that `is_it` accepts among the `most` oldest. The error tells whether
    /// there are more.
    pub fn take(&mut self, most: usize, is_it: impl Fn(&T) -> bool) -> Result<Waiting<T>, bool> {
        let mut next = self.first;
        for _ in 0..most {
            let request = next.ok_or(false)?;
            // SAFETY: it is in this list, so it has its entry and its links.
            unsafe {
                if is_it(&(*entry::<T>(request)).what) {
                    return Ok(self.remove(request));
                }
                next = request.as_ref().next.get().assume_init();
            }
        }
        Err(next.is_some())
    }

    /// What a request waits for.
    ///
    /// # Safety
    /// It is in a list of this type.
    pub unsafe fn what(request: NonNull<Request>) -> T {
        // SAFETY: passed on from the caller.
        unsafe { (*entry::<T>(request)).what }
    }

    /// # Safety
    /// The request is in this list.
    pub unsafe fn remove(&mut self, request: NonNull<Request>) -> Waiting<T> {
        // SAFETY: so it has its links.
        unsafe { self.unlink(request, request.as_ref().previous.get().assume_init()) }
    }

    /// # Safety
    /// The request is in this list, after `previous`.
    #[inline]
    unsafe fn unlink(&mut self, request: NonNull<Request>, previous: Link) -> Waiting<T> {
        // SAFETY: so are its neighbours.
        unsafe {
            let next = request.as_ref().next.get().assume_init();
            match previous {
                Some(previous) => previous.as_ref().next.set(MaybeUninit::new(next)),
                None => self.first = next,
            }
            match next {
                Some(next) => next.as_ref().previous.set(MaybeUninit::new(previous)),
                None => self.last = previous,
            }
        }
        Waiting(request, PhantomData)
    }
}
