//! Back-pressure for senders that do not wait for each send.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    task::{Context, Poll, Waker},
};

use ucs::Result;

use super::{Endpoint, Handle, Mode, handle::State};
use crate::raw::EndpointId;

/// Unfinished operations on an endpoint that is still ready: enough to keep a lane busy.
const MOST_OPERATIONS: usize = 64;

/// Those who wait for room, by endpoint and in the order of their coming. Room can come about in
/// many ways, so every progress call looks.
#[derive(Default)]
pub(super) struct Blocked {
    waiting: BTreeMap<EndpointId, BTreeMap<u64, Waker>>,
    count: u64,
}

impl Blocked {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

impl State {
    fn has_room(&self, id: EndpointId) -> Result<bool> {
        self.raw()?.has_room(id, MOST_OPERATIONS)
    }
}

impl<M: Mode> Handle<M> {
    #[cold]
    pub(super) fn wake_unblocked(&self) {
        let mut state = self.state();
        let ids =
            state.blocked.waiting.keys().filter(|id| !matches!(state.has_room(**id), Ok(false)));
        let ids: Vec<_> = ids.copied().collect();
        let wakers: Vec<_> = ids.iter().filter_map(|id| state.blocked.waiting.remove(id)).collect();
        drop(state);
        wakers.into_iter().flat_map(BTreeMap::into_values).for_each(Waker::wake);
    }
}

impl<M: Mode> Endpoint<M> {
    /// Waits until a send would not pile up: the endpoint is connected, no send waits for credit or
    /// for its transport, and fewer than 64 operations are unfinished. It fails if the endpoint has.
    ///
    /// It reserves nothing, so dropping it loses nothing.
    ///
    /// ```
    /// # use ucp::{Context, Tag, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let (peer, handle) = (worker.connect(&worker.address()?)?, worker.handle());
    /// worker.block_on(async {
    ///     for line in ["one", "two"] {
    ///         peer.ready().await?;
    ///         drop(peer.tag_send(Tag(1), line));
    ///     }
    /// #   for _ in 0..2 { handle.tag_recv(Tag(1), vec![0; 3]).result().await?; }
    ///     peer.flush().await.result
    /// })?;
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub async fn ready(&self) -> Result<()> {
        let mut wait = RoomWait::new(self);
        poll_fn(|cx| wait.poll(cx)).await
    }
}

/// One task's place among the blocked.
pub(super) struct RoomWait<M: Mode> {
    handle: Handle<M>,
    id: EndpointId,
    number: Option<u64>,
}

impl<M: Mode> RoomWait<M> {
    pub fn new(endpoint: &Endpoint<M>) -> Self {
        Self { handle: endpoint.handle.clone(), id: endpoint.id, number: None }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // A sender whose peer keeps up must still let other tasks run.
        #[cfg(feature = "tokio")]
        std::task::ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        if self.handle.state().has_room(self.id)? {
            return Poll::Ready(Ok(()));
        }
        let (waker, mut state) = (cx.waker().clone(), self.handle.state());
        if state.has_room(self.id)? {
            return Poll::Ready(Ok(()));
        }
        let Blocked { waiting, count } = &mut state.blocked;
        *count += 1;
        let number = *self.number.get_or_insert(*count);
        let _dropped_outside = waiting.entry(self.id).or_default().insert(number, waker);
        drop(state);
        Poll::Pending
    }
}

impl<M: Mode> Drop for RoomWait<M> {
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let mut state = self.handle.state();
        let Some(wakers) = state.blocked.waiting.get_mut(&self.id) else { return };
        let _dropped_outside = wakers.remove(&number);
        if wakers.is_empty() {
            state.blocked.waiting.remove(&self.id);
        }
        drop(state);
    }
}
