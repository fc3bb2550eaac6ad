//! The calls on a worker. Each enters the engine, and leaves before it returns.

use std::{
    net::SocketAddr,
    num::NonZeroU8,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use ucs::{
    Doorbell, Error, Interest, Poller, Result, Span, SpanMut,
    engine::{Engine, Entered, Watched},
};
use uct::Atomic;

use super::{
    AmSend, Caller, Cancel, Canceled, Close, Done, EndpointId, Events, ListenerId, MessageId,
    Posted, Probed, RemoteKey, SendEnds, Source, Target, Ticket, Want, linger::Linger,
};
use crate::{Context, EndpointInfo, WorkerInfo, engine::State};

/// Wakes and waits for a worker from any thread, without entering it.
#[derive(Debug)]
pub struct Signal {
    events: Arc<Poller>,
    bell: Doorbell,
    /// Spares `arm` a system call. It is set after the bell rings, so a ring is never left behind.
    rung: AtomicBool,
}

impl Signal {
    /// Makes the descriptor readable, and the next [`Worker::arm`] return false.
    pub fn signal(&self) {
        self.bell.ring();
        self.rung.store(true, SeqCst);
    }

    /// After a successful [`Worker::arm`], sleeps until there may be work. False if `limit` passed.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        self.events.wait(limit)
    }

    pub(crate) fn take(&self) -> bool {
        self.rung.load(SeqCst) && self.rung.swap(false, SeqCst) && self.bell.take()
    }
}

impl AsFd for Signal {
    /// The descriptor that [`Worker::arm`] is about.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// A worker. It is `Send` but not `Sync`: threads share one through a mutex.
///
/// Dropping it without [`shutdown`](Self::shutdown) stops all access to buffers at once, and is a
/// death in the eyes of its peers.
pub struct Worker {
    engine: Engine<State>,
    signal: Arc<Signal>,
    context: Context,
    linger: Linger,
}

impl Worker {
    /// Opens an interface on each of the context's resources.
    pub fn new(context: &Context) -> Result<Self> {
        let watched = Watched::new()?;
        let (events, bell) = (Arc::clone(&watched.events), Doorbell::new()?);
        events.add(&bell, Interest::EPOLLIN, 0)?;
        let signal = Arc::new(Signal { events, bell, rung: AtomicBool::new(false) });
        let state = State::new(context, watched.clone(), Arc::clone(&signal))?;
        let engine = Engine::new(state, (!context.clock().is_simulated()).then_some(watched))?;
        if !context.clock().is_simulated() {
            engine.before_exit(State::prepare_exit);
        }
        Ok(Self { engine, signal, context: context.clone(), linger: Linger::default() })
    }

    /// Its descriptor, for sleeping and waking.
    pub fn signal(&self) -> &Arc<Signal> {
        &self.signal
    }

    /// Its packed address, with `net_only` less what reaches only this host.
    pub fn address(&self, net_only: bool) -> Result<Vec<u8>> {
        Ok(self.engine.enter()?.address(net_only))
    }

    /// Its interfaces and counters.
    pub fn info(&self) -> Result<WorkerInfo> {
        Ok(self.settled()?.info())
    }

    /// Moves data, and returns 0 only if nothing happened. If `events` is empty, everything that
    /// waits for the owner is moved into it.
    pub fn progress(&self, events: &mut Events) -> usize {
        let (count, lone) = self.poll(events);
        lone.inspect(|&lone| events.hold_lone(lone));
        count
    }

    /// Like [`progress`](Self::progress), but if the only event is a success with nothing staged,
    /// returns its ticket, value and length instead. That is what a ping-pong waits for.
    #[inline(always)]
    pub fn poll(&self, events: &mut Events) -> (usize, Option<(Ticket, u64, usize)>) {
        let Ok(mut state) = self.engine.enter() else { return (0, None) };
        let ticked = state.note_progress();
        state.progress(ticked, events)
    }

    /// Polls for a moment before a sleep of at most `limit`, as long as that has paid lately. True
    /// if there is work now, or a signal came. No other thread may make progress meanwhile.
    pub fn linger(&self, limit: Option<Duration>) -> bool {
        self.linger.poll(limit, || {
            self.engine.enter().is_ok_and(|mut state| {
                let ticked = state.note_progress();
                state.finds_work(ticked)
            })
        })
    }

    /// Asks for the descriptor to become readable when there is work. False if there is work now,
    /// or a signal came: make progress, and ask again.
    pub fn arm(&self) -> Result<bool> {
        self.engine.enter()?.arm()
    }

    /// Leaves in good order: blocks until what was sent has reached each peer's host, that peer is
    /// dead, or `UCX_CLOSE_TIMEOUT` passes. Then ends every other operation as cancelled, and
    /// returns the last events. The worker is useless afterwards.
    pub fn shutdown(&self) -> Events {
        let limit = self.context.settings().close_timeout;
        let (clock, mut pause) = (self.context.clock(), Duration::from_micros(50));
        let end = clock.now().saturating_add(limit);
        while self.settled().is_ok_and(|mut state| {
            state.note_progress();
            !state.leave() && clock.now() < end && !clock.is_simulated()
        }) {
            if self.engine.enter().is_ok_and(|mut state| state.arm_quietly()) {
                self.signal.wait(Some(pause));
                pause = (pause * 2).min(Duration::from_millis(10));
            }
        }
        self.engine.enter().map(|mut state| state.stop()).unwrap_or_default()
    }

    /// Makes an endpoint to the worker at `address`, without waiting for it. The n-th endpoint to
    /// a peer is paired with the peer's n-th to us. It fails unless it is ready within `limit`.
    pub fn connect(&self, address: &[u8], limit: Option<Duration>) -> Result<EndpointId> {
        self.engine.enter()?.connect(address, limit)
    }

    /// Like [`connect`](Self::connect), but an endpoint to this worker itself is paired with the
    /// next such, and not with itself.
    pub fn connect_in_pairs(&self, address: &[u8]) -> Result<EndpointId> {
        self.engine.enter()?.connect_in_pairs(address)
    }

    /// Makes an endpoint to the worker that listens at `server`, which is told `client_id`. It calls
    /// from `local`, or else from where the route to the server says.
    pub fn dial(
        &self,
        server: SocketAddr,
        local: Option<SocketAddr>,
        client_id: u64,
        limit: Option<Duration>,
    ) -> Result<EndpointId> {
        self.engine.enter()?.dial(server, local, client_id, limit)
    }

    /// Listens at `address`, and returns the address with the port that it got.
    pub fn listen(&self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.engine.enter()?.listen(address)
    }

    /// Stops listening. Callers that were reported already can still be accepted.
    pub fn close_listener(&self, listener: ListenerId) {
        if let Ok(mut state) = self.engine.enter() {
            state.close_listener(listener);
        }
    }

    /// Accepts a client, which may have called a listener of any worker.
    pub fn accept(&self, caller: Caller) -> Result<EndpointId> {
        self.engine.enter()?.accept(caller)
    }

    /// An endpoint's state, lanes, protocols and counters.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Result<EndpointInfo> {
        self.settled()?.endpoint_info(endpoint)
    }

    /// The time of one message of `len` bytes, by the nominal figures of the endpoint's main lane.
    pub fn estimate(&self, endpoint: EndpointId, len: usize) -> Result<Duration> {
        self.engine.enter()?.estimate(endpoint, len)
    }

    /// Closes an endpoint, by force once `limit` passes (by default `UCX_CLOSE_TIMEOUT`). The id
    /// is spent at once. A peer that has left already is no error.
    pub fn close(
        &self,
        endpoint: EndpointId,
        how: Close,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Posted {
        self.post(ticket, |state| state.close(endpoint, how, limit, ticket))
    }

    /// Ends the connection to an endpoint's peer. Every endpoint on it fails with `error`, and the
    /// peer sees a hang-up.
    pub fn cut_off(&self, endpoint: EndpointId, error: &Error) {
        if let Ok(mut state) = self.settled() {
            state.cut_off(endpoint, error);
        }
    }

    /// The quick way to send, which needs no ticket. True if the message is sent and `data` free;
    /// otherwise nothing has happened, and the caller goes on to [`tag_send`](Self::tag_send).
    #[inline(always)]
    pub fn tag_send_quick(&self, endpoint: EndpointId, tag: u64, data: Span<'_>) -> bool {
        let Some(mut state) = self.engine.try_enter() else { return false };
        state.tag_send_quick(endpoint, tag, data)
    }

    /// Copies and sends a message now, never holding it for a batch. False if there is no room or
    /// no connection yet; `ExceedsLimit` if it is longer than the lane's longest frame.
    #[inline]
    pub fn try_tag_send(&self, endpoint: EndpointId, tag: u64, data: Span<'_>) -> Result<bool> {
        self.engine.enter()?.try_tag_send(endpoint, tag, data)
    }

    /// Like [`try_tag_send`](Self::try_tag_send), for an eager active message.
    pub fn try_am_send(
        &self,
        endpoint: EndpointId,
        am: AmSend<'_>,
        data: Span<'_>,
    ) -> Result<bool> {
        self.engine.enter()?.try_am_send(endpoint, am, data)
    }

    /// Like [`try_tag_send`](Self::try_tag_send), for stream bytes.
    pub fn try_stream_send(&self, endpoint: EndpointId, data: Span<'_>) -> Result<bool> {
        self.engine.enter()?.try_stream_send(endpoint, data)
    }

    /// Like [`try_tag_send`](Self::try_tag_send), for a put. It is false too for one that is too long.
    pub fn try_put(
        &self,
        endpoint: EndpointId,
        key: &RemoteKey,
        to: u64,
        data: Span<'_>,
    ) -> Result<bool> {
        self.engine.enter()?.try_put(endpoint, key, to, data)
    }

    /// Sends a tagged message.
    #[inline(always)]
    pub fn tag_send(
        &self,
        endpoint: EndpointId,
        tag: u64,
        source: Source,
        ends: SendEnds,
        ticket: Ticket,
    ) -> Posted {
        if let Some(data) = source.lent().filter(|_| ends != SendEnds::WhenMatched)
            && self
                .engine
                .try_enter()
                .is_some_and(|mut it| it.tag_send_held(endpoint, tag, data, ticket))
        {
            return Posted::Pending;
        }
        self.post(ticket, |state| state.tag_send(endpoint, tag, source, ends, ticket))
    }

    /// The quick way to post a receive. True if it is pending; otherwise nothing has happened, and
    /// the caller goes on to [`tag_recv`](Self::tag_recv).
    #[inline(always)]
    pub fn tag_recv_quick(&self, want: Want, room: SpanMut<'static>, ticket: Ticket) -> bool {
        let Some(mut state) = self.engine.try_enter() else { return false };
        state.tag_recv_quick(want, room, ticket)
    }

    /// Receives the earliest message that `want` takes.
    #[inline(always)]
    pub fn tag_recv(&self, want: Want, target: Target, ticket: Ticket) -> Posted {
        self.post(ticket, |state| state.tag_recv(want, target, ticket))
    }

    /// Looks for a message that a receive would get now, and with `claim` takes it out of matching.
    pub fn tag_probe(&self, want: Want, claim: bool) -> Option<Probed> {
        self.engine.enter().ok()?.tag_probe(want, claim)
    }

    /// Whether [`tag_recv`](Self::tag_recv) would end within its call.
    pub fn tag_is_ready(&self, want: Want) -> bool {
        self.engine.enter().map_or(true, |mut state| state.tag_is_ready(want))
    }

    /// Whether [`receive`](Self::receive) would end within its call.
    pub fn message_is_ready(&self, message: MessageId) -> bool {
        self.engine.enter().map_or(true, |state| state.message_is_ready(message))
    }

    /// Receives a claimed message, or the payload of a rendezvous active message.
    pub fn receive(&self, message: MessageId, target: Target, ticket: Ticket) -> Posted {
        self.post(ticket, |state| state.receive(message, target, ticket))
    }

    /// Drops such a message. Its sender completes as usual.
    pub fn discard(&self, message: MessageId) {
        let _nobody_waits = self.receive(message, Target::staged(0), Ticket::NONE);
    }

    /// Drops the payload of a rendezvous active message, and fails its send with `code` in
    /// [`Done::value`].
    pub fn refuse(&self, message: MessageId, code: NonZeroU8) {
        if let Ok(mut state) = self.settled() {
            state.refuse(message, code.get());
        }
    }

    /// From now on, an active message becomes an event only once its id is [handled](Self::handle).
    /// Until then it draws on the budget for unexpected messages.
    pub fn keep_unhandled(&self) {
        if let Ok(mut state) = self.engine.enter() {
            state.keep_unhandled();
        }
    }

    /// Says that an id has a handler.
    pub fn handle(&self, id: u16) {
        if let Ok(mut state) = self.engine.enter() {
            state.handle(id);
        }
    }

    /// Has every progress call count as a wait, for which `UCX_MAX_UNEXPECTED` gives way. This is
    /// for a caller that makes progress only while it waits, and not always for a request.
    pub fn always_wait(&self) -> Result<()> {
        self.engine.enter()?.always_wait();
        Ok(())
    }

    /// Says how many active messages the caller has taken and put aside. While there are any,
    /// their senders get no credit for further ones.
    pub fn set_backlog(&self, messages: usize) {
        if let Ok(mut state) = self.engine.enter() {
            state.set_backlog(messages);
        }
    }

    /// Like [`tag_send_quick`](Self::tag_send_quick), before [`am_send`](Self::am_send).
    #[inline(always)]
    pub fn am_send_quick(&self, endpoint: EndpointId, am: AmSend<'_>, data: Span<'_>) -> bool {
        let Some(mut state) = self.engine.try_enter() else { return false };
        state.am_send_quick(endpoint, am, data)
    }

    /// Sends an active message.
    #[inline(always)]
    pub fn am_send(
        &self,
        endpoint: EndpointId,
        am: AmSend<'_>,
        source: Source,
        ticket: Ticket,
    ) -> Posted {
        if let Some(data) = source.lent()
            && self
                .engine
                .try_enter()
                .is_some_and(|mut it| it.am_send_held(endpoint, am, data, ticket))
        {
            return Posted::Pending;
        }
        self.post(ticket, |state| state.am_send(endpoint, am, source, ticket))
    }

    /// Like [`tag_send_quick`](Self::tag_send_quick), before [`stream_send`](Self::stream_send).
    #[inline(always)]
    pub fn stream_send_quick(&self, endpoint: EndpointId, data: Span<'_>) -> bool {
        let Some(mut state) = self.engine.try_enter() else { return false };
        state.stream_send_quick(endpoint, data)
    }

    /// Appends bytes to the stream toward the paired endpoint.
    pub fn stream_send(&self, endpoint: EndpointId, source: Source, ticket: Ticket) -> Posted {
        self.post(ticket, |state| state.stream_send(endpoint, source, ticket))
    }

    /// Receives a multiple of `unit` bytes from the stream, at least one unit and as many as are
    /// here. A `unit` equal to the target's size waits for all. Once the stream has ended, it fails
    /// with `len` telling how much it got.
    pub fn stream_recv(
        &self,
        endpoint: EndpointId,
        target: Target,
        unit: usize,
        ticket: Ticket,
    ) -> Posted {
        self.post(ticket, |state| state.stream_recv(endpoint, target, unit, ticket))
    }

    /// Whether [`stream_recv`](Self::stream_recv) with this `unit` would end within its call.
    pub fn stream_is_ready(&self, endpoint: EndpointId, unit: usize) -> bool {
        self.engine.enter().map_or(true, |mut state| state.stream_is_ready(endpoint, unit))
    }

    /// Takes up to `most` of the stream bytes that are here, which may be none. It fails once the
    /// stream has ended.
    pub fn stream_take(&self, endpoint: EndpointId, most: usize) -> Result<Vec<u8>> {
        self.engine.enter()?.stream_take(endpoint, most)
    }

    /// The next endpoint that has unread stream bytes. It is reported again after more arrive, or
    /// after a receive that leaves some.
    pub fn stream_poll(&self) -> Option<EndpointId> {
        self.engine.enter().ok()?.stream_poll()
    }

    /// Has [`stream_poll`](Self::stream_poll) report an endpoint again, if it has unread bytes.
    pub fn stream_poll_again(&self, endpoint: EndpointId) {
        if let Ok(mut state) = self.engine.enter() {
            state.note_readable(endpoint.0);
        }
    }

    /// Unpacks a key, and checks that it is from the endpoint's peer.
    pub fn import(&self, endpoint: EndpointId, key: &[u8]) -> Result<RemoteKey> {
        let key = RemoteKey::unpack(&self.context, key)?;
        self.engine.enter()?.check_key(endpoint, &key)?;
        Ok(key)
    }

    /// Like [`tag_send_quick`](Self::tag_send_quick), before [`put`](Self::put).
    #[inline(always)]
    pub fn put_quick(
        &self,
        endpoint: EndpointId,
        key: &RemoteKey,
        to: u64,
        data: Span<'_>,
    ) -> bool {
        let Some(mut state) = self.engine.try_enter() else { return false };
        state.put_quick(endpoint, key, to, data)
    }

    /// Writes to the peer's address `to`. Completion frees the buffer; a flush proves arrival,
    /// and reports a refusal that came too late for this operation.
    pub fn put(
        &self,
        endpoint: EndpointId,
        key: &RemoteKey,
        to: u64,
        source: Source,
        ticket: Ticket,
    ) -> Posted {
        self.post(ticket, |state| state.put(endpoint, key, to, source, ticket))
    }

    /// Fills `target` from the peer's address `from`.
    #[inline]
    pub fn get(
        &self,
        endpoint: EndpointId,
        key: &RemoteKey,
        from: u64,
        target: Target,
        ticket: Ticket,
    ) -> Posted {
        self.post(ticket, |state| state.get(endpoint, key, from, target, ticket))
    }

    /// Runs an atomic at the peer's address `at`. With `fetch` it completes with the word's earlier
    /// value in [`Done::value`], and otherwise like a put.
    #[inline]
    pub fn atomic(
        &self,
        endpoint: EndpointId,
        key: &RemoteKey,
        at: u64,
        atomic: Atomic,
        fetch: bool,
        ticket: Ticket,
    ) -> Posted {
        self.post(ticket, |state| state.atomic(endpoint, key, at, atomic, fetch, ticket))
    }

    /// Whether [`atomic`](Self::atomic) would end within its call, as it can on mapped memory.
    pub fn atomic_is_ready(&self, endpoint: EndpointId, key: &RemoteKey) -> bool {
        self.settled().map_or(true, |mut state| state.atomic_is_ready(endpoint, key))
    }

    /// Makes later accesses and messages toward each peer wait for earlier accesses, and later
    /// accesses for earlier messages to leave.
    #[inline]
    pub fn fence(&self) {
        if let Ok(mut state) = self.settled() {
            state.fence();
        }
    }

    /// Completes when the endpoint, or with `None` every endpoint, is connected, earlier sends have
    /// left or are offered, and earlier puts, gets and atomics have taken effect. Their
    /// completions come first. It fails once `limit` passes.
    #[inline]
    pub fn flush(
        &self,
        endpoint: Option<EndpointId>,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Posted {
        self.post(ticket, |state| state.flush(endpoint, limit, ticket))
    }

    /// Turns an operation that has ended within its call into a pending one, whose completion
    /// follows those that wait.
    pub fn report_later(&self, done: Done) -> Posted {
        let Ok(mut state) = self.engine.enter() else { return Posted::Done(done) };
        state.report_later(done);
        Posted::Pending
    }

    /// Takes the chosen completions out of those that wait, in order.
    pub fn withdraw(&self, chosen: impl FnMut(Ticket) -> bool) -> Vec<Done> {
        self.engine.enter().map(|mut state| state.withdraw(chosen)).unwrap_or_default()
    }

    /// Tries to end a pending operation early.
    pub fn cancel(&self, what: Cancel, ticket: Ticket) -> Canceled {
        self.settled().map_or(Canceled::TooLate, |mut state| state.cancel(what, ticket))
    }

    /// Enters for a call that may look at operations, or add one.
    #[inline(always)]
    fn settled(&self) -> Result<Entered<'_, State>> {
        let mut state = self.engine.enter()?;
        state.settle_batch();
        Ok(state)
    }

    #[inline(always)]
    fn post(&self, ticket: Ticket, post: impl FnOnce(&mut State) -> Result<Posted>) -> Posted {
        // Taken apart, since loading it whole would wait for every earlier store.
        let error = match self.settled() {
            Ok(mut state) => match post(&mut state) {
                Ok(Posted::Pending) => return Posted::Pending,
                Ok(Posted::Done(done)) => return Posted::Done(done),
                Err(error) => error,
            },
            Err(error) => error,
        };
        Posted::Done(Done::new(ticket, Some(error)))
    }
}
