//! Endpoints: who holds them, and when they close.

use std::{
    fmt,
    hash::{Hash, Hasher},
    time::Duration,
};

use ucs::{Error, Result, Span, Status};

use super::{Handle, Local, Mode, Request, SendBuf, handle::State, slots::Kind};
use crate::{
    EndpointInfo,
    raw::{self, Close, EndpointId, Label, Ticket},
};

/// An ordered channel to another worker. Clones refer to the same one, and compare equal.
///
/// Dropping the last clone starts a [`close`](Self::close) that nobody waits for. An endpoint that
/// the worker made for replies stays open until its peer leaves.
pub struct Endpoint<M: Mode = Local> {
    pub(super) handle: Handle<M>,
    pub(super) id: EndpointId,
}

/// The clones of an endpoint. An open one that has none is the worker's own, made for replies.
#[derive(Default)]
pub(super) struct Users {
    count: usize,
    last_closes: bool,
    #[cfg(feature = "tokio")]
    pub has_ended_stream: bool,
}

impl<M: Mode> Handle<M> {
    pub(super) fn endpoint(
        &self,
        state: &mut State,
        id: EndpointId,
        last_closes: bool,
    ) -> Endpoint<M> {
        let users = state.endpoints.entry(id).or_default();
        users.count += 1;
        users.last_closes |= last_closes;
        Endpoint { handle: self.clone(), id }
    }

    pub(super) fn own_endpoint(
        &self,
        make: impl FnOnce(&raw::Worker) -> Result<EndpointId>,
    ) -> Result<Endpoint<M>> {
        let mut state = self.state();
        let id = make(state.raw()?)?;
        Ok(self.endpoint(&mut state, id, true))
    }

    #[cold]
    pub(super) fn failed_endpoint(&self, id: EndpointId) -> Endpoint<M> {
        self.endpoint(&mut self.state(), id, true)
    }

    pub(super) fn close_endpoint(
        &self,
        id: EndpointId,
        how: Close,
        limit: Option<Duration>,
    ) -> Request<(), (), M> {
        let post = |raw: &raw::Worker, ticket| raw.close(id, how, limit, ticket);
        let request = self.start(Kind::Other, |_, _| (), post);
        self.end_calls(id, || {
            Error::new(Status::Canceled, "the endpoint was closed before the reply")
        });
        request
    }
}

impl<M: Mode> Endpoint<M> {
    /// The worker that it belongs to.
    pub fn handle(&self) -> &Handle<M> {
        &self.handle
    }

    #[inline(always)]
    pub(super) fn send<B: SendBuf>(
        &self,
        label: Label,
        header: Span<'_>,
        buf: B,
    ) -> Request<(), B, M> {
        self.handle.send(
            Kind::On(self.id),
            buf,
            #[inline(always)]
            |raw, bytes| raw.send_now(self.id, label, header, bytes),
            move |raw, source, ticket| raw.send(self.id, label, header, source, ticket),
        )
    }

    /// Its state, lanes, protocols and counters.
    pub fn info(&self) -> Result<EndpointInfo> {
        self.handle.state().raw()?.endpoint_info(self.id)
    }

    /// Ends when the endpoint is connected, earlier sends have left or wait for their receive,
    /// and earlier puts, gets and atomics have taken effect. It fails if one of those was refused.
    #[inline]
    pub fn flush(&self) -> Request<(), (), M> {
        self.flush_within(None)
    }

    /// Like [`flush`](Self::flush), but it fails with [`TimedOut`](crate::Status::TimedOut) after
    /// `limit`.
    pub fn flush_timeout(&self, limit: Duration) -> Request<(), (), M> {
        self.flush_within(Some(limit))
    }

    #[inline]
    fn flush_within(&self, limit: Option<Duration>) -> Request<(), (), M> {
        let post = |raw: &raw::Worker, ticket| raw.flush(Some(self.id), limit, ticket);
        self.handle.start(Kind::On(self.id), |_, _| (), post)
    }

    /// Closes it, for every clone, once all that was posted on it has ended and reached the peer's
    /// host. After `UCX_CLOSE_TIMEOUT` it gives up, and closes by force. [Calls](Self::call) that
    /// still wait for their reply end at once, as cancelled.
    pub fn close(self) -> Request<(), (), M> {
        self.handle.close_endpoint(self.id, Close::Flush, None)
    }

    /// Like [`close`](Self::close), but it gives up after `limit`.
    pub fn close_timeout(self, limit: Duration) -> Request<(), (), M> {
        self.handle.close_endpoint(self.id, Close::Flush, Some(limit))
    }

    /// Closes it by force, for every clone. Unfinished operations end as cancelled.
    pub fn abort(self) -> Request<(), (), M> {
        self.handle.close_endpoint(self.id, Close::Force, None)
    }
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        self.handle.endpoint(&mut self.handle.state(), self.id, false)
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    fn drop(&mut self) {
        let mut state = self.handle.state();
        let users = state.endpoints.get_mut(&self.id).expect("every clone is counted");
        users.count -= 1;
        if users.count == 0
            && state.endpoints.remove(&self.id).is_some_and(|users| users.last_closes)
            && let Some(raw) = &state.raw
        {
            let _may_be_closed = raw.close(self.id, Close::Flush, None, Ticket::NONE);
        }
    }
}

impl<M: Mode> PartialEq for Endpoint<M> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && self.handle.key() == other.handle.key()
    }
}

impl<M: Mode> Eq for Endpoint<M> {}

impl<M: Mode> Hash for Endpoint<M> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id.0).finish()
    }
}
