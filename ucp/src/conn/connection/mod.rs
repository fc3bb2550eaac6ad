//! A connection: the lanes to one peer, its credit, and the gate through which messages leave.

mod lasting;

use std::{sync::Arc, time::Duration};

use smallvec::SmallVec;
use ucs::{Clock, Error, Key, Span, SpanMut, Status};
use uct::{Caps, EpId, Medium, Refused};
use wireup::{Address, Lane, Link, PeerKey};

use super::{Class, Flow, OpId, Ports, Protocols, Queue, queue::Queues};
use crate::{
    flow::{self, AccountId, Grant, Overrun, Part, Timing},
    memory::{self, Context},
    query::Counters,
    session::Session,
    wire::{self, Head, Note, Violation},
};

pub use lasting::Spare;

/// Sends this close together are a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// A batch leaves when it has this many bytes, each message counting for at least a 256th.
const BATCH_BYTES: usize = 128 << 10;
/// Answers that one peer may have waiting. One that obeys asks for far fewer at a time.
const MAX_ANSWERS: usize = 1 << 22;

bitflags::bitflags! {
    /// What keeps a send from going straight to the transport.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct Obstacles: u8 {
        const CONNECTING = 1 << 0;
        /// Earlier operations wait.
        const QUEUED = 1 << 1;
        /// The lane gains from batches, and sends have followed each other without progress.
        const BURST = 1 << 2;
        /// A message could overtake an access that it must follow.
        const FENCED = 1 << 3;
        /// It is moving to other lanes.
        const PAUSED = 1 << 4;
        /// Its session is not up, or waits for a count.
        const SUSPENDED = 1 << 5;
        /// Its session has something to do, which comes first.
        const TURN = 1 << 6;
    }
}

/// A lane that carries data.
#[derive(Clone, Copy, Debug)]
pub struct Rail {
    pub lane: Lane,
    /// `None` while a lane without messages connects, and once it has failed.
    pub link: Option<Link>,
    pub has_messages: bool,
    /// What both ends can do, or nothing if their domains register no memory.
    pub direct: Caps,
    pub bandwidth: u32,
}

/// What a short message needs comes first, and lies on two cache lines.
#[repr(C)]
pub struct Conn {
    /// Fewer bytes than this may leave at once. It is 0 while there is any obstacle.
    limit: usize,
    /// A payload below this makes a short frame. It is 0 where frames are logged.
    short_below: usize,
    main: Link,
    /// The turn in which a send last left at once, under a mask that is 0 unless the lane batches.
    sent_in: u32,
    batch_mask: u32,
    credit: flow::Sender,
    counters: Counters,
    /// For what arrives, once it is ready.
    account: AccountId,
    /// The cost that may arrive before flow control has to hear of it: now, and at first.
    slack: (usize, usize),
    /// What is missing of the body that is arriving.
    body_left: usize,

    session: Option<Box<Session>>,
    /// What `short_below` would be without that.
    kept_short_below: usize,
    /// A payload below this is sent as one frame.
    single_below: usize,
    obstacles: Obstacles,
    /// What the next frame of a message of ours will be.
    next_part: Part,
    is_corked: bool,
    /// The transport had no room at the last try.
    is_stalled: bool,
    /// A send that comes before this time belongs to the burst, and may be held.
    burst_until: Duration,
    held_bytes: usize,
    /// The cost of arrivals after which the worker hears of them, or 0; and how much is missing.
    lump: (u32, u32),
    pub(super) queues: Queues,
    /// Whether it is in the lists of [`Conns`](super::Conns).
    pub(super) is_active: bool,
    pub(super) is_touched: bool,
    pub(super) is_warm: bool,
    /// The operations and the endpoints that refer to it.
    pub(super) ops: usize,
    pub(super) endpoints: usize,
    /// An endpoint has closed.
    pub(super) may_be_unused: bool,
    /// The main lane first.
    rails: SmallVec<[Rail; 2]>,
    protocols: Protocols,
    /// `None` for a connection that only holds one endpoint's operations until it has a real one.
    peer: Option<(PeerKey, Arc<Address>)>,
    peer_left: bool,
    spare: Spare,
}

impl Conn {
    pub(super) fn new(peer: Option<(PeerKey, Arc<Address>)>) -> Self {
        Self {
            limit: 0,
            short_below: 0,
            main: Link { iface: 0, ep: EpId(u32::MAX) },
            sent_in: 0,
            batch_mask: 0,
            credit: flow::Sender::default(),
            counters: Counters::default(),
            account: AccountId::NONE,
            slack: (0, 0),
            body_left: 0,
            session: None,
            kept_short_below: 0,
            single_below: 0,
            obstacles: Obstacles::CONNECTING,
            next_part: Part::First,
            is_corked: false,
            is_stalled: false,
            burst_until: Duration::ZERO,
            held_bytes: 0,
            lump: (0, 0),
            queues: Queues::default(),
            is_active: false,
            is_touched: false,
            is_warm: false,
            ops: 0,
            endpoints: 0,
            may_be_unused: false,
            rails: SmallVec::new(),
            protocols: Protocols::default(),
            peer,
            peer_left: false,
            spare: Spare::default(),
        }
    }

    /// Wireup has finished, with these rails. `key` is the connection's own. It can finish once more
    /// for one on which nothing has passed.
    pub fn open(
        &mut self,
        (ports, flow, context): (&mut Ports, &mut Flow, &Context),
        (key, peer, address): (Key, PeerKey, &Arc<Address>),
        (rails, has_session): (SmallVec<[Rail; 2]>, bool),
    ) {
        self.peer = Some((peer, Arc::clone(address)));
        self.session = has_session.then(|| Session::new(rails.len()).into());
        self.set_rails(ports, context, rails);
        if self.account == AccountId::NONE {
            self.account = flow.open((key, Arc::clone(address)), self.credit_timing(ports));
        }
        self.set(Obstacles::CONNECTING, false);
        self.resume();
    }

    fn credit_timing(&self, ports: &Ports) -> Timing {
        let is_socket = ports.attr(self.main.iface).medium == Medium::Socket;
        if is_socket { Timing::Late } else { Timing::Early }
    }

    /// Takes these rails in place of any others. Nothing may be sent meanwhile.
    fn set_rails(&mut self, ports: &mut Ports, context: &Context, rails: SmallVec<[Rail; 2]>) {
        self.leave_rails(ports);
        rails.iter().for_each(|it| ports.count_lanes(it.lane.local, it.has_messages.into()));
        self.main = rails[0].link.expect("the main lane carries messages");
        let (attr, settings) = (ports.attr(self.main.iface), context.settings());
        let md = context.0.domains[usize::from(self.main.iface)].attr;
        let gpu = &context.0.gpu;
        let may_ipc =
            gpu.allowed.ipc && self.peer.as_ref().is_some_and(|it| it.1.kernel == gpu.host_id);
        let allows = (memory::unmaps_are_reported(), may_ipc);
        let same_host = self.peer.as_ref().is_some_and(|it| it.1.host == ucs::log::host_name());
        self.protocols = Protocols::new(attr, md, &rails, settings, allows, same_host);
        self.batch_mask = if attr.caps.contains(Caps::BATCH) { u32::MAX } else { 0 };
        (self.kept_short_below, self.rails) = (attr.limits.am_short + 1, rails);
        self.short_below = if self.has_session() { 0 } else { self.kept_short_below };
    }

    fn leave_rails(&self, ports: &mut Ports) {
        self.rails
            .iter()
            .for_each(|it| ports.count_lanes(it.lane.local, -isize::from(it.has_messages)));
    }

    /// Undoes [`open`](Self::open), if that has happened.
    pub fn close(&self, ports: &mut Ports, flow: &mut Flow) {
        self.leave_rails(ports);
        flow.close(self.account);
    }

    /// Stops all sending until [`resume`](Self::resume). What is posted meanwhile fits any lanes.
    pub fn pause(&mut self) {
        self.set(Obstacles::PAUSED, true);
        self.single_below = 0;
        self.heed_session();
    }

    pub fn resume(&mut self) {
        self.single_below = self.protocols.single_below().min(self.eager_below());
        self.set(Obstacles::PAUSED, false);
        self.heed_session();
    }

    #[inline]
    fn set(&mut self, obstacle: Obstacles, is_there: bool) {
        self.obstacles.set(obstacle, is_there);
        self.limit = if self.obstacles.is_empty() { self.single_below } else { 0 };
    }

    /// Whether it can send.
    #[inline]
    pub fn is_ready(&self) -> bool {
        !self.obstacles.intersects(Obstacles::CONNECTING | Obstacles::PAUSED | Obstacles::SUSPENDED)
    }

    /// Whether wireup has finished.
    #[inline]
    pub fn is_connected(&self) -> bool {
        !self.obstacles.contains(Obstacles::CONNECTING)
    }

    /// Stops all sending, until it is ended.
    pub fn halt(&mut self) {
        self.set(Obstacles::CONNECTING, true);
    }

    #[inline]
    pub fn main(&self) -> Link {
        self.main
    }

    #[inline]
    pub fn rails(&self) -> &[Rail] {
        &self.rails
    }

    /// Gives a rail without messages its link, or takes that away.
    pub fn set_link(&mut self, port: u8, link: Option<Link>) {
        self.rails.iter_mut().filter(|it| it.lane.local == port).for_each(|it| it.link = link);
    }

    #[inline]
    pub fn protocols(&self) -> &Protocols {
        &self.protocols
    }

    pub fn peer(&self) -> Option<&(PeerKey, Arc<Address>)> {
        self.peer.as_ref()
    }

    #[inline]
    pub fn account(&self) -> AccountId {
        self.account
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// What we may still send, and what the peer may.
    pub fn credits(&self, flow: &Flow) -> (isize, isize) {
        let unsettled = (self.slack.1 - self.slack.0) as isize;
        (self.credit.credit(), flow.standing(self.account).0 - unsettled)
    }

    /// Whether the peer has shown that its end is open too. Its first act there is to grant credit.
    pub fn has_heard(&self) -> bool {
        let Counters { messages_received, bytes_received, .. } = self.counters;
        self.credit.has_had_grant() || messages_received > 0 || bytes_received > 0
    }

    /// A number that changes when anything is sent or received.
    pub fn activity(&self) -> u64 {
        let Counters { bytes_sent, bytes_received, messages_sent, messages_received, .. } =
            self.counters;
        let counts = [bytes_sent, bytes_received, messages_sent, messages_received];
        counts.into_iter().fold(self.sent_in.into(), u64::wrapping_add)
    }

    pub fn ops(&self) -> usize {
        self.ops
    }

    pub fn has_endpoints(&self) -> bool {
        self.endpoints > 0
    }

    /// Whether nothing refers to it, and no message is half here.
    pub fn is_unused(&self) -> bool {
        self.endpoints == 0 && self.ops == 0 && self.body_left == 0
    }

    /// Whether an endpoint has closed since this was last cleared.
    pub fn may_be_unused(&mut self) -> &mut bool {
        &mut self.may_be_unused
    }

    /// Whether the peer has said goodbye.
    pub fn peer_left(&self) -> bool {
        self.peer_left
    }

    pub fn set_peer_left(&mut self) {
        self.peer_left = true;
    }

    /// The error for the failure of one of its links.
    pub fn loss(&self, context: &Context, link: Link, error: Error) -> Error {
        self.lost_peer(error.context(&context.0.domains[usize::from(link.iface)].resource))
    }

    /// The same for a cause that starts with the link's name.
    pub fn lost_peer(&self, cause: Error) -> Error {
        let peer = self.peer.as_ref().map(|(_, address)| address.to_string()).unwrap_or_default();
        let (status, text) = match self.peer_left {
            true => (Status::ConnectionReset, format!("peer {peer} has destroyed its worker")),
            false => (cause.status(), format!("lost peer {peer} on {}", cause.cause())),
        };
        let remedy = cause.remedy().filter(|_| !self.peer_left);
        remedy.into_iter().fold(Error::new(status, text), Error::with_remedy)
    }
}

/// Sending.
impl Conn {
    /// Whether a frame with `len` bytes behind its first word may leave now, ahead of the queues.
    /// On a lane that gains from batches, only one may between two progress calls.
    #[inline]
    pub fn admits(&mut self, len: usize, turn: u32) -> bool {
        len < self.limit && std::mem::replace(&mut self.sent_in, turn & self.batch_mask) != turn
    }

    /// Whether its main lane gains from batches.
    #[inline]
    pub fn batches(&self) -> bool {
        self.batch_mask != 0
    }

    /// Has the next frame leave as if it were alone. False if something else is in its way.
    pub fn leave_burst(&mut self) -> bool {
        self.sent_in = 0;
        self.set(Obstacles::BURST, false);
        self.obstacles.is_empty()
    }

    /// A tagged payload of this length or more goes by rendezvous at the receiver's wish.
    #[inline]
    pub fn eager_below(&self) -> usize {
        let is_asked = self.credit.wants_rendezvous() && self.protocols.is_automatic;
        if is_asked { flow::SHORT + 1 } else { usize::MAX }
    }

    /// A payload below this is sent as one frame.
    #[inline]
    pub fn single_below(&self) -> usize {
        self.single_below
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        self.credit.may_send(Part::First)
    }

    pub fn add_credit(&mut self, grant: Grant) {
        self.credit.add(grant);
        if !self.obstacles.contains(Obstacles::PAUSED) {
            self.resume();
        }
    }

    /// Whether the receiver is to be told now that more than unasked-for messages wait for credit.
    pub fn is_newly_blocked(&mut self) -> bool {
        self.credit.blocks()
    }

    /// Sends a whole message as one frame, if there is credit.
    #[inline(always)]
    pub fn send(
        &mut self,
        ports: &mut Ports,
        head: Head<'_>,
        data: Span<'_>,
    ) -> Result<(), Refused> {
        let len = 8 + head.rest_len() + data.len();
        if !self.has_credit() {
            return Err(Refused::Full);
        } else if head.rest_len() == 0 && data.len() < self.short_below {
            ports.iface(self.main.iface)?.am_short(self.main.ep, head.id, head.word, data)?;
        } else if head.rest_len() == 0 && data.len() < self.kept_short_below {
            self.send_short_and_keep(ports, head.id, head.word, data)?;
        } else {
            self.send_copy(ports, head.id, head.word, head.second, head.header, data)?;
        }
        self.credit.spend(len);
        self.count_sent(u64::from(head.id != wire::STREAM), data.len());
        Ok(())
    }

    /// It takes the head apart, so that no caller has to keep one in memory.
    #[inline(never)]
    fn send_copy(
        &mut self,
        ports: &mut Ports,
        id: u8,
        word: u64,
        second: Option<u64>,
        header: Span<'_>,
        data: Span<'_>,
    ) -> Result<(), Refused> {
        let head = Head { id, word, second, header };
        let len = 8 + head.rest_len() + data.len();
        if len - 8 >= self.protocols.frame_below {
            return Err(Refused::Invalid);
        }
        let mut pack = move |room: SpanMut<'_>| _ = head.write(room).put(data);
        self.main_outlet(ports).send_packed(id, len..=len, &mut pack).map(drop)
    }

    /// Another frame of `len` bytes that costs credit has left, and the `next` is known.
    pub fn spend(&mut self, len: usize, next: Part) {
        self.credit.spend(len);
        self.next_part = next;
    }

    #[inline]
    pub fn count_sent(&mut self, messages: u64, len: usize) {
        self.counters.messages_sent += messages;
        self.counters.bytes_sent += len as u64;
    }

    #[inline]
    pub fn is_fenced(&self) -> bool {
        self.obstacles.contains(Obstacles::FENCED)
    }

    pub fn set_fenced(&mut self, is_fenced: bool) {
        self.set(Obstacles::FENCED, is_fenced);
    }

    /// Whether any operation of the user's waits in its queues.
    #[inline]
    pub fn has_jobs(&self) -> bool {
        self.obstacles.contains(Obstacles::QUEUED)
    }

    /// Whether a new send would wait for more than the end of a batch.
    pub fn is_backed_up(&self) -> bool {
        !self.is_connected()
            || (self.has_jobs()
                && (self.has(Queue::Starved) || self.is_stalled || !self.is_ready()))
    }

    #[inline]
    pub fn has(&self, queue: Queue) -> bool {
        self.queues.has(queue)
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queues.is_empty()
    }

    /// The last note in its queue.
    pub fn last_note(&mut self) -> Option<&mut Note> {
        self.queues.notes.back_mut()
    }

    /// Whether a frame with `len` bytes behind its first word could be sent whatever happens
    /// meanwhile, and no fence stands in its way.
    #[inline]
    pub fn takes_short(&self, len: usize) -> bool {
        len < self.single_below.min(flow::SHORT) && !self.is_fenced()
    }

    /// The operation that was queued last, if it is of this class. It may have ended since.
    #[inline]
    pub fn last_job(&self, class: Class) -> Option<OpId> {
        self.queues.last().filter(|job| job.class == class).map(|job| job.op)
    }

    /// Counts `len` more bytes in its queues. True if they may wait for others to join them in a batch.
    #[inline(always)]
    pub fn hold(&mut self, len: usize, clock: &Clock) -> bool {
        let had_jobs = self.has_jobs();
        (self.obstacles, self.limit) = (self.obstacles | Obstacles::QUEUED, 0);
        self.held_bytes += len.clamp(BATCH_BYTES / 256, BATCH_BYTES);
        self.obstacles.contains(Obstacles::BURST)
            && (self.held_bytes < BATCH_BYTES || self.is_stalled)
            && (had_jobs || clock.now() < self.burst_until)
    }

    /// Takes over from the connection that has held an endpoint's operations, and gives those.
    pub(super) fn absorb(&mut self, other: Self) -> Vec<OpId> {
        self.ops += other.ops;
        self.set(other.obstacles - Obstacles::CONNECTING, true);
        self.queues.append(other.queues)
    }

    /// Whether an operation of this class could take a step, as far as credit goes.
    #[inline]
    pub fn can_afford(&self, class: Class) -> bool {
        !matches!(class, Class::Message { .. }) || self.has_credit()
    }

    /// Begins a round of sending, with the notes and the RTRs. It ends with [`rest`](Self::rest).
    #[inline]
    pub fn send_answers(&mut self, ports: &mut Ports, count: &mut usize) -> Result<(), Refused> {
        self.cork(ports, true);
        while let Some(&note) = self.queues.notes.front() {
            self.main_outlet(ports).send_note(&note)?;
            self.queues.notes.pop_front();
            *count += 1;
        }
        while let Some((rtr, keys)) = self.queues.rtrs.pop_front() {
            let mut outlet = self.main_outlet(ports).perishing(!keys.is_empty());
            (outlet.send_whole(wire::RTR, &rtr, keys[..].into()))
                .inspect_err(|_| self.queues.rtrs.push_front((rtr, keys)))?;
            *count += 1;
        }
        Ok(())
    }

    /// The operation of a queue whose turn it is. It stays there until it is [popped](Self::pop).
    #[inline(always)]
    pub fn next(&mut self, queue: Queue, is_live: impl FnMut(OpId) -> bool) -> Option<OpId> {
        self.queues.next(queue, (&self.credit, self.next_part), is_live)
    }

    #[inline]
    pub fn pop(&mut self, queue: Queue) {
        self.queues.pop(queue);
    }

    /// Ends a round of sending. True if the receiver is to be told that its credit blocks us.
    #[inline]
    pub fn rest(&mut self, ports: &mut Ports, is_stalled: bool) -> bool {
        self.cork(ports, false);
        (self.held_bytes, self.is_stalled) = (0, is_stalled);
        if self.has_jobs() && !self.queues.has_jobs() {
            self.set(Obstacles::QUEUED, false);
            self.queues.shrink_to(1024);
        }
        self.queues.has_urgent() && self.credit.blocks()
    }

    /// Has frames on the main lane share a system call or a doorbell. Returns whether they did.
    #[inline]
    pub fn cork(&mut self, ports: &mut Ports, corked: bool) -> bool {
        let was_corked = self.is_corked;
        if self.batches()
            && corked != was_corked
            && let Ok(iface) = ports.iface(self.main.iface)
        {
            if corked {
                iface.cork(self.main.ep)
            } else {
                iface.uncork(self.main.ep)
            }
            self.is_corked = corked;
        }
        was_corked
    }

    /// Counts a send of the user's. True if it waits for credit, and should look for some.
    pub fn should_look_for_credit(&mut self) -> bool {
        self.queues.should_look_for_credit()
    }

    /// Lets the sends that follow soon be held, if the lane gains from that.
    pub(super) fn begin_burst(&mut self, clock: &Clock) -> bool {
        if self.batches() {
            self.set(Obstacles::BURST, true);
            self.burst_until = clock.now() + BURST_GAP;
        }
        self.batches()
    }

    /// Whether it needs another look. In a new turn, a burst ends unless it has just `sent` a batch.
    #[inline]
    pub(super) fn stays_active(&mut self, new_turn: bool, sent: usize, clock: &Clock) -> bool {
        if new_turn && self.obstacles.contains(Obstacles::BURST) {
            if sent > 1 { _ = self.begin_burst(clock) } else { self.set(Obstacles::BURST, false) }
        }
        (self.is_ready() && (self.has_queued() || self.obstacles.contains(Obstacles::BURST)))
            || self.needs_turn()
    }
}

/// Receiving.
impl Conn {
    /// Takes the cost of a frame of `len` bytes from the peer's credit, if it is far from spent.
    #[inline]
    pub fn charge_slack(&mut self, len: usize) -> bool {
        self.slack.0.checked_sub(flow::cost(len)).map(|slack| self.slack.0 = slack).is_some()
    }

    /// The same in any case.
    pub(super) fn charge(
        &mut self,
        flow: &mut Flow,
        len: usize,
        part: Part,
    ) -> Result<(), Violation> {
        self.settle_credit(flow);
        let charged = flow.arrive(self.account, flow::cost(len), part);
        let lump = if self.lump.0 == 0 { usize::MAX } else { self.lump.0 as usize };
        let slack = flow.slack(self.account).min(lump);
        self.slack = (slack, slack);
        charged.map_err(|Overrun| "a message for which it had no credit")
    }

    /// Tells flow control of all that has arrived.
    pub fn settle_credit(&mut self, flow: &mut Flow) {
        let (left, first) = std::mem::take(&mut self.slack);
        if left < first {
            let _within_the_slack = flow.arrive(self.account, first - left, Part::First);
            self.lump.1 = (self.lump.1 as usize).saturating_sub(first - left) as u32;
        }
    }

    /// Has the worker told each time that frames of this cost have arrived, or with 0 never. The
    /// slack is cut to that, so a short message pays nothing for it.
    pub fn watch(&mut self, flow: &mut Flow, lump: usize) {
        self.settle_credit(flow);
        self.lump = (lump as u32, lump as u32);
    }

    #[inline]
    pub(super) fn completes_lump(&mut self, cost: usize) -> bool {
        let (whole, missing) = self.lump;
        let is_complete = whole > 0 && cost >= missing as usize;
        self.lump.1 = if is_complete { whole } else { missing.saturating_sub(cost as u32) };
        is_complete
    }

    #[inline]
    pub fn count_received(&mut self, messages: u64, len: usize) {
        self.counters.messages_received += messages;
        self.counters.bytes_received = self.counters.bytes_received.wrapping_add(len as u64);
    }

    /// A message has begun, and `left` bytes of its body follow in further frames.
    pub fn begin_body(&mut self, flow: &mut Flow, left: usize) -> Result<(), Violation> {
        if std::mem::replace(&mut self.body_left, left) > 0 {
            return Err("a message before the end of the last one");
        } else if left > 0 {
            self.settle_credit(flow);
            flow.expect(self.account, Part::Rest);
        }
        Ok(())
    }

    /// Counts such a frame. True if it is the last.
    pub fn continue_body(&mut self, flow: &mut Flow, len: usize) -> Result<bool, Violation> {
        let left = self.body_left.checked_sub(len).filter(|_| self.body_left > 0);
        self.body_left = left.ok_or("more of a message than it had announced")?;
        if self.body_left == 0 {
            self.settle_credit(flow);
            flow.expect(self.account, Part::First);
        }
        Ok(self.body_left == 0)
    }

    pub fn check_answers(&self) -> Result<(), Violation> {
        let is_within = self.queues.answers() <= MAX_ANSWERS;
        is_within.then_some(()).ok_or("over 4,194,304 requests without taking the answers")
    }
}
