//! Scopes: operations on borrowed buffers.
//!
//! Each pending operation on a lent buffer holds a clone of its scope's [`Loan`] in its slot, which
//! does not depend on the request. The scope returns only when it holds the last one.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc,
        atomic::{Ordering::Acquire, fence},
    },
    time::Duration,
};

use super::{Canceled, Done, Handle, Local, Mode, Request, Worker, slots::Own};
use crate::raw::Close;

#[derive(Debug)]
pub struct Loan {
    /// The only worker that the scope drives.
    pub(super) worker: usize,
}

/// Lets operations use buffers that are borrowed for `'env`. See [`Worker::scope`].
pub struct Scope<'scope, 'env: 'scope, M: Mode = Local> {
    worker: &'scope mut Worker<M>,
    loan: &'scope Arc<Loan>,
    invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// A borrowed buffer that any operation of a [`Scope`]'s worker takes. It derefs to the buffer.
#[derive(Debug)]
pub struct Lent<'scope, B> {
    buf: B,
    pub(super) loan: &'scope Arc<Loan>,
    /// Otherwise a buffer with a shorter life could be assigned through `DerefMut`.
    invariant: PhantomData<fn(B) -> B>,
}

impl<M: Mode> Worker<M> {
    /// Runs `body`, in which buffers that are [lent](Scope::lend) may borrow from the caller. It
    /// returns when every operation on them has ended, even those whose requests were leaked.
    ///
    /// If `body` panics, or a destructor that the worker runs, those operations are cancelled first, and the endpoints of
    /// any that cannot be are closed by force.
    ///
    /// ```
    /// # use ucp::{Context, Tag, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let peer = worker.connect(&worker.address()?)?;
    /// let (text, mut room) = (*b"hello", [0; 5]);
    /// worker.scope(|scope| {
    ///     let sent = peer.tag_send(Tag(1), scope.lend(&text));
    ///     scope.wait(scope.tag_recv(Tag(1), scope.lend(&mut room))).result?;
    ///     scope.wait(sent).result
    /// })?;
    /// assert_eq!(room, text);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn scope<'env, R>(
        &mut self,
        body: impl for<'scope> FnOnce(&mut Scope<'scope, 'env, M>) -> R,
    ) -> R {
        self.assert_outside_handlers();
        let loan = Arc::new(Loan { worker: self.key() });
        let mut outcome = catch_unwind(AssertUnwindSafe(|| {
            body(&mut Scope { worker: self, loan: &loan, invariant: PhantomData })
        }));
        // Nothing that a panic carries may be dropped before the end: it could panic in turn.
        let mut later = Vec::new();
        while Arc::strong_count(&loan) > 1 {
            let failed = outcome.is_err() || !later.is_empty();
            later.extend(catch_unwind(AssertUnwindSafe(|| self.call_in(&loan, failed))).err());
        }
        // Pairs with the release in the drop of each clone.
        fence(Acquire);
        if outcome.is_ok() && !later.is_empty() {
            outcome = Err(later.swap_remove(0));
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn call_in(&mut self, loan: &Arc<Loan>, by_force: bool) {
        if by_force {
            let ours =
                |own: &Own| own.watchers.loan.as_ref().is_some_and(|it| Arc::ptr_eq(it, loan));
            let all = self.state().slots.all();
            for slot in all {
                let kind = Some(&*self.state().slots.own(slot))
                    .filter(|own| ours(own))
                    .map(|own| own.kind);
                if let Some(kind) = kind
                    && self.cancel(slot, ours) != Canceled::Now
                    && let Some(endpoint) = kind.endpoint()
                {
                    let _may_be_closed = self.close_endpoint(endpoint, Close::Force, None);
                }
            }
        }
        self.drive_until(None, None, || Arc::strong_count(loan) == 1);
    }
}

impl<'scope, 'env, M: Mode> Scope<'scope, 'env, M> {
    /// Wraps a borrowing buffer, [`Iov`](crate::Iov) or [`Generic`](crate::Generic) value so that
    /// operations take it.
    #[inline]
    pub fn lend<B: 'env>(&self, buf: B) -> Lent<'scope, B> {
        Lent { buf, loan: self.loan, invariant: PhantomData }
    }

    /// As [`Worker::progress`].
    #[inline]
    pub fn progress(&mut self) -> usize {
        self.worker.progress()
    }

    /// As [`Worker::wait`].
    #[inline]
    pub fn wait<T, B>(&mut self, request: Request<T, B, M>) -> Done<T, B> {
        self.worker.wait(request)
    }

    /// As [`Worker::wait_timeout`].
    pub fn wait_timeout<T, B>(
        &mut self,
        request: &mut Request<T, B, M>,
        limit: Duration,
    ) -> Option<Done<T, B>> {
        self.worker.wait_timeout(request, limit)
    }
}

impl<M: Mode> Deref for Scope<'_, '_, M> {
    type Target = Handle<M>;

    #[inline]
    fn deref(&self) -> &Handle<M> {
        self.worker
    }
}

impl<M: Mode> fmt::Debug for Scope<'_, '_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(self.worker).finish()
    }
}

impl<B> Lent<'_, B> {
    /// The buffer.
    pub fn into_inner(self) -> B {
        self.buf
    }
}

impl<B> Deref for Lent<'_, B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.buf
    }
}

impl<B> DerefMut for Lent<'_, B> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.buf
    }
}
