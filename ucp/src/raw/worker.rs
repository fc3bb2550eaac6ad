//! The calls on a worker. Each enters the engine, and leaves before it returns.

use std::{net::SocketAddr, num::NonZeroU8, ptr::NonNull, sync::Arc, time::Duration};

use ucs::{
    Error, Result, Span, SpanMut,
    engine::{Engine, Watched},
};
use uct::Atomic;

use super::{
    AmMessage, Caller, Canceled, Close, EndpointId, Event, Events, Label, ListenerId, MessageId,
    Posted, Probed, RemoteKey, Request, Signal, Source, Target, Ticket, Want, desk::Listing,
    linger::Linger,
};
use crate::{
    conn::Deadline,
    memory::Context,
    query::{EndpointInfo, WorkerInfo},
    rma::What,
    worker::Worker as State,
};

/// A worker. It is `Send` but not `Sync`: threads share one through a mutex.
///
/// Dropping it without [`shutdown`](Self::shutdown) stops all access to buffers at once, and is a
/// death in the eyes of its peers.
pub struct Worker {
    /// It drops first, so that no answer waits for a worker that is gone.
    listing: Option<Listing>,
    engine: Engine<State>,
    signal: Arc<Signal>,
    context: Context,
    linger: Linger,
}

impl Worker {
    /// Opens an interface on each of the context's resources.
    pub fn new(context: &Context) -> Result<Self> {
        let watched = Watched::new()?;
        let signal = Arc::new(Signal::new(&watched)?);
        let state = State::new(context, watched.clone(), Arc::clone(&signal))?;
        let (id, tray) = (state.id(), state.tray());
        let engine = Engine::new(state, (!context.clock().is_simulated()).then_some(watched))?;
        let listing = (!context.clock().is_simulated()).then(|| {
            engine.before_exit(State::prepare_exit);
            Listing::new(id, engine.visitor(), tray)
        });
        Ok(Self { listing, engine, signal, context: context.clone(), linger: Linger::default() })
    }

    /// Tells `rucx status` its name, and the bits of its tags that name their sender.
    pub fn describe(&self, name: Option<String>, tag_sender_mask: Option<u64>) {
        self.listing.iter().for_each(|it| it.describe(name.clone(), tag_sender_mask));
    }

    /// The context that it was made from.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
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
        Ok(self.engine.enter()?.info())
    }

    /// Moves data. Returns 0 only if nothing happened, and whether there are events to
    /// [take](Self::next_event).
    #[inline(always)]
    pub fn progress(&self) -> (usize, bool) {
        let Ok(mut state) = self.engine.enter() else { return (0, false) };
        let has_ticked = state.note_progress();
        state.progress(has_ticked)
    }

    /// The next of the events that were here at the end of the last progress call. It takes back an
    /// active message that has been `handled`, for its memory.
    #[inline(always)]
    pub fn next_event(&self, handled: Option<Box<AmMessage>>) -> Option<Event> {
        self.engine.enter().ok()?.next_event(handled)
    }

    /// Whether any event waits.
    pub fn has_events(&self) -> bool {
        self.engine.enter().is_ok_and(|state| state.has_events())
    }

    /// Polls for a moment before a sleep of at most `limit`, as long as that has paid lately. True
    /// if there is work now, or a signal came. No other thread may make progress meanwhile.
    pub fn linger(&self, limit: Option<Duration>) -> bool {
        self.linger.poll(limit, || {
            self.engine.enter().is_ok_and(|mut state| {
                let has_ticked = state.note_progress();
                state.finds_work(has_ticked)
            })
        })
    }

    /// Asks for the descriptor to become readable when there is work. False if there is work now,
    /// or a signal came: make progress, and ask again.
    pub fn arm(&self) -> Result<bool> {
        self.engine.enter()?.arm()
    }

    /// From now on, also wakes a sleeper each `period`, though there may be no work.
    pub fn wake_every(&self, period: Duration) {
        self.with(|state| state.wake_every(period));
    }

    /// Leaves in good order: blocks until what was sent has reached each peer's host, that peer is
    /// dead, or `UCX_CLOSE_TIMEOUT` passes. Then ends every other operation as cancelled, and
    /// returns the last events. The worker is useless afterwards. Unless it `ends_receives`, posted
    /// tag receives are only forgotten, and their requests may be gone.
    pub fn shutdown(&self, ends_receives: bool) -> Events {
        self.leave();
        self.stop(ends_receives)
    }

    /// One round of [`leave`](Self::leave), which does not block. True if nothing is left to do.
    pub fn try_leave(&self) -> bool {
        self.engine.enter().map_or(true, |mut state| {
            state.note_progress();
            state.leave()
        })
    }

    /// The half of [`shutdown`](Self::shutdown) that blocks. It runs none of the caller's code, and
    /// returns false if it has given up.
    pub fn leave(&self) -> bool {
        let limit = self.context.settings().close_timeout;
        let (clock, mut pause) = (self.context.clock(), Duration::from_micros(50));
        let start = clock.now();
        while !self.try_leave() {
            let waited = self.engine.enter().map(|mut it| it.less_outages(clock.now() - start));
            if !waited.is_ok_and(|it| it < limit) || clock.is_simulated() {
                return false;
            }
            if self.engine.enter().is_ok_and(|mut state| state.arm_quietly()) {
                self.signal.wait(Some(pause));
                pause = (pause * 2).min(Duration::from_millis(10));
            }
        }
        true
    }

    /// The other half.
    pub fn stop(&self, ends_receives: bool) -> Events {
        self.engine.enter().map(|mut state| state.stop(ends_receives)).unwrap_or_default()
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

    /// Like [`dial`](Self::dial), to the first address of `host` that answers. Another thread looks
    /// the name up.
    pub fn dial_host(
        &self,
        (host, port): (&str, u16),
        client_id: u64,
        limit: Option<Duration>,
    ) -> Result<EndpointId> {
        self.engine.enter()?.dial_host((host, port), client_id, limit)
    }

    /// Listens at `address`, and returns the address with the port that it got.
    pub fn listen(&self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.engine.enter()?.listen(address)
    }

    /// Stops listening. Callers that were reported already can still be accepted.
    pub fn close_listener(&self, listener: ListenerId) {
        self.with(|state| state.close_listener(listener));
    }

    /// Accepts a client, which may have called a listener of any worker.
    pub fn accept(&self, caller: Caller) -> Result<EndpointId> {
        self.engine.enter()?.accept(caller)
    }

    /// An endpoint's state, lanes, protocols and counters.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Result<EndpointInfo> {
        self.engine.enter()?.endpoint_info(endpoint)
    }

    /// The time of one message of `len` bytes, by the nominal figures of the endpoint's main lane.
    pub fn estimate(&self, endpoint: EndpointId, len: usize) -> Result<Duration> {
        self.engine.enter()?.estimate(endpoint, len)
    }

    /// Whether an endpoint is connected, has fewer than `most_ops` unfinished operations, and no
    /// send waits for credit or for its transport.
    pub fn has_room(&self, endpoint: EndpointId, most_ops: usize) -> Result<bool> {
        self.engine.enter()?.has_room(endpoint, most_ops)
    }

    /// Asks for an [`Event::Reminder`] after some time, in place of one that was asked for earlier.
    pub(crate) fn remind(&self, after: Duration, earlier: Option<Deadline>) -> Option<Deadline> {
        Some(self.engine.enter().ok()?.remind(after, earlier))
    }

    /// Asks for one in the next progress call.
    pub(crate) fn remind_now(&self) {
        self.with(|state| state.with_events(|events| events.push(Event::Reminder)));
    }

    /// Closes an endpoint, by force once `limit` passes (by default `UCX_CLOSE_TIMEOUT`). The id
    /// is spent at once. A peer that has left already is no error.
    pub fn close(
        &self,
        endpoint: EndpointId,
        how: Close,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.engine.enter()?.close(endpoint, how, limit, ticket)
    }

    /// Ends the connection to an endpoint's peer. Every endpoint on it fails with `error`, and the
    /// peer sees a hang-up.
    pub fn cut_off(&self, endpoint: EndpointId, error: &Error) {
        self.with(|state| state.cut_off(endpoint, error));
    }

    /// Sends a message if it can leave at once, which takes no request. Otherwise nothing has
    /// happened, and the caller goes on to [`send`](Self::send). Only an active message has a header.
    #[inline(always)]
    pub fn send_now(&self, to: EndpointId, label: Label, header: Span<'_>, data: Span<'_>) -> bool {
        let is_nothing = data.is_empty() && label.is_stream();
        !is_nothing
            && self.engine.try_enter().is_some_and(
                #[inline(always)]
                |mut it| it.send_now(to, label, header, data),
            )
    }

    /// Sends any message. The header is copied within the call.
    #[inline(always)]
    pub fn send(
        &self,
        to: EndpointId,
        label: Label,
        header: Span<'_>,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.engine.enter()?.send(to, label, header, source, ticket)
    }

    /// Like [`send_now`](Self::send_now), for a caller that will try again: it clears the way, and
    /// fails with `ExceedsLimit` if the message is longer than the lane's longest frame.
    pub fn try_send(
        &self,
        to: EndpointId,
        label: Label,
        header: Span<'_>,
        data: Span<'_>,
    ) -> Result<bool> {
        self.engine.enter()?.try_send(to, label, header, data)
    }

    /// Posts a receive into `room` if no message waits at all, and `start` gives it a request.
    /// Otherwise nothing has happened, and the caller goes on to [`tag_recv`](Self::tag_recv).
    #[inline(always)]
    pub fn tag_post(
        &self,
        want: Want,
        room: SpanMut<'static>,
        start: impl FnOnce() -> Option<Ticket>,
    ) -> bool {
        self.engine.try_enter().is_some_and(
            #[inline(always)]
            |mut it| it.tag_post(want, room, start),
        )
    }

    /// Receives the earliest message that `want` takes. The ticket is that of a request.
    #[inline(always)]
    pub fn tag_recv(&self, want: Want, target: Target, ticket: Ticket) -> Result<Posted> {
        self.engine.enter()?.tag_recv(want, target, ticket)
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
    pub fn receive(&self, message: MessageId, target: Target, ticket: Ticket) -> Result<Posted> {
        self.engine.enter()?.receive(message, target, ticket)
    }

    /// Drops such a message. Its sender completes as usual.
    pub fn discard(&self, message: MessageId) {
        let _nobody_waits = self.receive(message, Target::staged(0), Ticket::NONE);
    }

    /// Drops the payload of a rendezvous active message, and fails its send with `code` as its value.
    pub fn refuse(&self, message: MessageId, code: NonZeroU8) {
        self.with(|state| state.refuse(message, code.get()));
    }

    /// From now on, an active message becomes an event only once its id has been given here. Until
    /// then it draws on the budget for unexpected messages.
    pub fn handle(&self, id: Option<u16>) {
        self.with(|state| state.handle(id));
    }

    /// Has every progress call count as a wait, for which `UCX_MAX_UNEXPECTED` gives way. This is
    /// for a caller that makes progress only while it waits, and not always for a request.
    pub fn always_wait(&self) {
        self.with(State::always_wait);
    }

    /// Has the next flush fail too when a put, get or atomic is refused. This is for a caller that
    /// may let go of a request without reading it.
    pub fn repeat_faults(&self) {
        self.with(State::repeat_faults);
    }

    /// Says how many active messages the caller has taken and put aside. While there are any,
    /// their senders get no credit for further ones.
    pub fn set_backlog(&self, messages: usize) {
        self.with(|state| state.set_backlog(messages));
    }

    /// Receives a multiple of `unit` bytes from the stream, at least one unit and as many as are
    /// here. A `unit` equal to the target's size waits for all. Once the stream has ended, it fails
    /// with its length telling how much it got. The ticket is that of a request.
    #[inline]
    pub fn stream_recv(
        &self,
        from: EndpointId,
        target: Target,
        unit: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.engine.enter()?.stream_recv(from, target, unit, ticket)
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

    /// Shows the stream bytes that are here to `take`, which says how many it has taken. It gives
    /// `None` while there are none, and 0 once the peer has ended the stream in good order.
    pub fn stream_read(
        &self,
        endpoint: EndpointId,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Result<Option<usize>> {
        self.engine.enter()?.stream_read(endpoint, take)
    }

    /// Ends when the stream has unread bytes, or has ended. The ticket is that of a request.
    pub fn stream_watch(&self, endpoint: EndpointId, ticket: Ticket) -> Result<Posted> {
        self.engine.enter()?.stream_watch(endpoint, ticket)
    }

    /// The next endpoint that has unread stream bytes. It is reported again after more arrive, or
    /// after a receive that leaves some.
    pub fn stream_poll(&self) -> Option<EndpointId> {
        self.engine.enter().ok()?.stream_poll()
    }

    /// Has [`stream_poll`](Self::stream_poll) report an endpoint again, if it has unread bytes.
    pub fn stream_poll_again(&self, endpoint: EndpointId) {
        self.with(|state| state.stream_poll_again(endpoint));
    }

    /// Unpacks a key, and checks that it is from the endpoint's peer.
    pub fn import(&self, endpoint: EndpointId, key: &[u8]) -> Result<RemoteKey> {
        let key = RemoteKey::unpack(&self.context, key)?;
        self.engine.enter()?.check_key(endpoint, &key).map(|()| key)
    }

    /// Like [`send_now`](Self::send_now), before [`put`](Self::put).
    #[inline(always)]
    pub fn put_now(&self, id: EndpointId, key: &RemoteKey, to: u64, data: Span<'_>) -> bool {
        self.engine.try_enter().is_some_and(
            #[inline(always)]
            |mut it| it.put_now(id, key, to, data),
        )
    }

    /// Like [`try_send`](Self::try_send), for a put. It is false too for one that is too long.
    pub fn try_put(
        &self,
        id: EndpointId,
        key: &RemoteKey,
        to: u64,
        data: Span<'_>,
    ) -> Result<bool> {
        self.engine.enter()?.try_put(id, key, to, data)
    }

    /// Writes to the peer's address `to`. Completion frees the buffer; a flush proves arrival,
    /// and reports a refusal that came too late for this operation.
    pub fn put(
        &self,
        id: EndpointId,
        key: &RemoteKey,
        to: u64,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.engine.enter()?.access(id, key, to, What::Put(source), ticket)
    }

    /// Fills `target` from the peer's address `from`.
    #[inline]
    pub fn get(
        &self,
        id: EndpointId,
        key: &RemoteKey,
        from: u64,
        target: Target,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.engine.enter()?.access(id, key, from, What::Get(target), ticket)
    }

    /// Runs an atomic at the peer's address `at`. With `fetch` it completes with the word's earlier
    /// value, and otherwise like a put.
    #[inline]
    pub fn atomic(
        &self,
        id: EndpointId,
        (key, at): (&RemoteKey, u64),
        atomic: Atomic,
        fetch: bool,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.engine.enter()?.access(id, key, at, What::Atomic { atomic, fetch }, ticket)
    }

    /// Whether [`atomic`](Self::atomic) would end within its call, as it can on mapped memory.
    pub fn atomic_is_ready(
        &self,
        endpoint: EndpointId,
        key: &RemoteKey,
        width: uct::Width,
    ) -> bool {
        self.engine.enter().map_or(true, |mut state| state.atomic_is_ready(endpoint, key, width))
    }

    /// Makes later accesses and messages toward each peer wait for earlier accesses, and later
    /// accesses for earlier messages to leave.
    #[inline]
    pub fn fence(&self) {
        self.with(State::fence);
    }

    /// Completes when the endpoint, or with `None` every endpoint, is connected, earlier sends have
    /// left or sent their RTS, and earlier puts, gets and atomics have taken effect. Their
    /// completions come first. It fails once `limit` passes.
    #[inline]
    pub fn flush(
        &self,
        endpoint: Option<EndpointId>,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.engine.enter()?.flush(endpoint, limit, ticket)
    }

    /// Makes an event of a request that has ended within its call, and holds its result.
    pub fn report_later(&self, ticket: Ticket) -> Posted {
        let queued =
            self.engine.enter().map(|mut it| it.with_events(|events| events.report(ticket)));
        if queued.is_ok() { Posted::Pending } else { Posted::Done }
    }

    /// Takes the chosen requests out of the events, in order.
    pub fn withdraw(&self, chosen: impl Fn(NonNull<Request>) -> bool) -> Vec<NonNull<Request>> {
        self.engine
            .enter()
            .map(|mut it| it.with_events(|events| events.withdraw(chosen)))
            .unwrap_or_default()
    }

    /// Has the end of a request of this worker's become an event. False if it has ended in place.
    pub fn watch(&self, request: &Request) -> bool {
        let _inside_if_anybody_can_be = self.engine.enter();
        request.watch()
    }

    /// Tries to end an operation early, or with `only_tag_receive` one that waits for its message.
    ///
    /// # Safety
    /// The request has been posted on this worker, and has not been reused since.
    #[allow(unsafe_code)]
    pub unsafe fn cancel(&self, request: NonNull<Request>, only_tag_receive: bool) -> Canceled {
        // SAFETY: passed on from the caller.
        self.engine
            .enter()
            .map_or(Canceled::TooLate, |mut it| unsafe { it.cancel(request, only_tag_receive) })
    }

    /// For a call that has nothing to do if the worker cannot be entered.
    #[inline]
    fn with(&self, call: impl FnOnce(&mut State)) {
        if let Ok(mut state) = self.engine.enter() {
            call(&mut state);
        }
    }
}
