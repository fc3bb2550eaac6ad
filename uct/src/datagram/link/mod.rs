//! One connection over datagrams, as a state machine with no I/O and no clock.
//!
//! The caller feeds a [`Link`] packets and the time. After each input it takes the link's
//! outputs, in this order: [`take_opened`](Link::take_opened), [`pop_message`](Link::pop_message),
//! [`end`](Link::end), freed buffers, [`pop_resend`](Link::pop_resend),
//! [`pop_control`](Link::pop_control) and [`deadline`](Link::deadline).
//!
//! Only the sender keeps time. A receiver acknowledges in its own messages, and sends a status
//! when it sees a gap or is asked. A sender that hears nothing polls; the same poll is the answer
//! to a connect, the request behind a flush, and the keepalive.

mod congestion;
mod receiver;
mod rtt;
mod sender;
mod seq;
#[cfg(test)]
mod tests;
mod wire;

use std::time::Duration;

use receiver::{Held, Receiver};
use rtt::Rtt;
use sender::Sender;
pub use seq::{Seq, WINDOW};
use ucs::Span;
use wire::Poll;
pub use wire::{Control, Header, Hello, Kind, Route};

/// The shortest wait before a poll. Each one wakes the async thread, so it is short only on a
/// path that loses packets.
const PATIENCE: Duration = Duration::from_millis(8);
const PATIENCE_AFTER_LOSS: Duration = Duration::from_micros(500);
/// The first pause after a receiver had no buffer.
const BOUNCE_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// Tries before a peer is given up, however long ago it was heard: it may be we who were stopped.
const TRIES: u32 = 8;
/// How long a connect, or a message to a peer that answers, may be in vain. A stopped peer explains
/// neither for certain, and another path may be waiting for its turn.
const PATH_TIMEOUT: Duration = Duration::from_secs(30);
/// No header has this label.
const SHUT: u32 = 1;

/// What the links of one interface have in common.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The device delivers every packet or says that it did not, though in any order.
    pub reliable: bool,
    /// The most messages that a peer may have in flight toward us.
    pub window: u16,
    /// Silence that counts as death.
    pub timeout: Duration,
}

impl Config {
    /// The time after which a path counts as broken, though its peer may live.
    pub fn path_timeout(&self) -> Duration {
        if self.timeout == Duration::MAX { self.timeout } else { self.timeout.min(PATH_TIMEOUT) }
    }
}

/// Why a link ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// The peer closed its endpoint, or no longer knows it.
    Closed,
    /// The peer turned the connect down.
    Refused,
    /// The connect got no answer.
    Unanswered,
    /// The peer has stopped answering.
    Silent,
    /// The peer answers, but a message never arrives.
    Blocked,
    /// The device reported an error.
    Device,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Connecting,
    Open,
    Ended(End),
    /// Closed here, and telling the peer so.
    Closing,
    Gone,
}

/// One end of a connection. `T` stands for the buffer of a sent message.
pub struct Link<T> {
    /// The label of a message that can be delivered with no other work, or [`SHUT`].
    gate: u32,
    /// The label of our messages.
    label: u32,
    remote: Route,
    local: Route,
    pub tx: Sender<T>,
    rx: Receiver,
    state: State,
    config: Config,
    opened: bool,
    /// The peer is known to have left `Connecting`.
    confirmed: bool,
    owes_status: bool,
    /// A connect, poll or close is due, according to the state.
    owes_request: bool,
    /// The latest poll from the peer.
    polled: Poll,
    /// Our latest poll and when it left, until it is answered.
    polling: Option<(Poll, Duration)>,
    /// The messages before this one should be acknowledged without delay.
    urgent: Option<Seq>,
    rtt: Rtt,
    deadline: Option<Duration>,
    /// Resends wait for the deadline.
    paused: bool,
    /// When the peer last gave a sign of life, and `rx.expected` then.
    heard: (Duration, Seq),
    /// Deadlines that have passed since.
    unanswered: u32,
    /// When the first of them did.
    doubted: Duration,
    /// How long requests may go unanswered, however short the silence before them.
    patience: Duration,
    /// When a message last arrived at the peer or none was in flight, and `tx.acked` then.
    advanced: (Duration, Seq),
    /// Rounds of resends since.
    setbacks: u32,
    /// `tx.next` and `tx.acked` at the last deadline.
    seen: (Seq, Seq),
}

impl<T: Copy + Default> Link<T> {
    /// A link that asks a peer for a connection.
    pub fn connect(config: Config, local: Route, now: Duration) -> Self {
        Self {
            gate: SHUT,
            label: 0,
            remote: Route::default(),
            local,
            tx: Sender::new(),
            rx: Receiver::new(),
            state: State::Connecting,
            config,
            opened: false,
            confirmed: false,
            owes_status: false,
            owes_request: true,
            polled: Poll::NONE,
            polling: None,
            urgent: None,
            rtt: Rtt::default(),
            deadline: None,
            paused: false,
            heard: (now, Seq::FIRST),
            unanswered: 0,
            doubted: now,
            patience: Duration::MAX,
            advanced: (now, Seq::FIRST),
            setbacks: 0,
            seen: (Seq::FIRST, Seq::FIRST),
        }
    }

    /// A link that grants `connect`.
    pub fn accept(config: Config, local: Route, connect: &Control, now: Duration) -> Self {
        let mut link = Self::connect(config, local, now);
        link.open(connect);
        link
    }

    fn open(&mut self, first: &Control) {
        (self.state, self.remote) = (State::Open, first.from);
        self.label = Header::label(self.remote, Kind::Data);
        self.tx.congestion.set_limit(first.window);
        self.set_gate();
    }

    fn set_gate(&mut self) {
        let plain = self.is_open() && self.rx.held().is_empty();
        self.gate = if plain { Header::label(self.local, Kind::Data) } else { SHUT };
    }

    pub fn local(&self) -> Route {
        self.local
    }

    pub fn is_connecting(&self) -> bool {
        self.state == State::Connecting
    }

    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// False if a request from the peer is best answered with a reset.
    pub fn is_in_touch(&self) -> bool {
        !matches!(self.state, State::Ended(_) | State::Gone)
    }

    fn was_open(&self) -> bool {
        self.remote != Route::default()
    }

    /// Whether it is closed, and has nothing more to tell the peer.
    pub fn is_gone(&self) -> bool {
        self.state == State::Gone
    }

    /// Why it has ended, until it is closed.
    pub fn end(&self) -> Option<End> {
        if let State::Ended(end) = self.state { Some(end) } else { None }
    }

    /// True once, when a connect has been granted.
    pub fn take_opened(&mut self) -> bool {
        std::mem::take(&mut self.opened)
    }

    /// When to call [`on_deadline`](Self::on_deadline).
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Admits a message for which `tx` is not clear, and gives its kind; `None` if it must wait.
    pub fn admit(&mut self, now: impl FnOnce() -> Duration) -> Option<Kind> {
        if !self.is_open() {
            return None;
        }
        if self.config.reliable {
            // A peer that is still connecting delivers nothing, and holds one window at most.
            let may = !self.tx.has_lost() && (self.confirmed || self.tx.next() == Seq::FIRST);
            return (may && self.tx.admit_all()).then_some(Kind::Data);
        }
        if self.deadline.is_none() {
            let now = now();
            self.advanced = (now, self.tx.acked());
            self.wait(now);
        }
        let ask = self.tx.admit();
        self.owes_request |= ask.is_none() && self.tx.needs_poll();
        ask.map(|ask| if ask { Kind::DataAndAsk } else { Kind::Data })
    }

    /// Numbers an admitted message, and keeps its buffer.
    #[inline(always)]
    pub fn send(&mut self, kind: Kind, id: u8, buffer: T) -> Header {
        let label = self.label | Header::label(Route::default(), kind);
        let header = Header::new(self.remote.slot, label, id, self.tx.next(), self.rx.expected);
        self.tx.push(buffer);
        header
    }

    /// Acts on the acknowledgements that came with the peer's messages.
    pub fn catch_up(&mut self) {
        self.tx.on_ack(self.tx.overheard);
        self.tx.overheard = self.tx.acked();
    }

    /// Asks for everything sent so far to be acknowledged without delay.
    pub fn hurry(&mut self) {
        if !self.config.reliable && !self.tx.is_idle() {
            self.urgent = Some(self.tx.next());
            self.owes_request |= self.polling.is_none();
        }
    }

    /// True if this is the next message, to be delivered now, and has no other consequence.
    #[inline(always)]
    pub fn on_plain_data(&mut self, header: &Header) -> bool {
        let plain = header.has_label(self.gate) && header.seq() == self.rx.expected;
        if plain {
            self.rx.expected = header.seq() + 1;
            self.tx.overheard = header.ack();
        }
        plain
    }

    /// Takes any message. True if it is the next one, to be delivered now.
    pub fn on_data(&mut self, header: &Header, data: Span<'_>) -> bool {
        if !self.is_open() && !self.is_connecting() {
            return false;
        }
        let in_order = self.is_open() && header.seq() == self.rx.expected;
        if in_order {
            self.rx.expected = header.seq() + 1;
        } else {
            self.rx.hold(header.seq(), header.id(), data);
        }
        self.tx.on_ack(header.ack());
        self.owes_status |= !self.config.reliable;
        self.set_gate();
        in_order
    }

    /// A message that came early, and whose turn it is now.
    pub fn pop_message(&mut self) -> Option<Held> {
        let held = if self.was_open() { self.rx.pop() } else { None };
        self.set_gate();
        held
    }

    /// Takes a packet that is addressed to this link, or a second copy of its connect.
    pub fn on_control(&mut self, control: &Control, now: Duration) {
        match (self.state, control.kind) {
            (State::Connecting, Kind::Refuse) => return self.fail(End::Refused),
            (State::Connecting, Kind::Reset) => return self.fail(End::Closed),
            (State::Connecting, Kind::Poll | Kind::Close) => {
                self.open(control);
                (self.opened, self.confirmed) = (true, true);
                (self.owes_request, self.deadline) = (false, None);
            }
            _ if control.from != self.remote => return,
            (State::Open, _) => {}
            (State::Closing, Kind::Reset | Kind::Close) => return self.leave(),
            (State::Closing, Kind::Poll | Kind::Connect) => return self.owes_request = true,
            _ => return,
        }
        (self.heard, self.unanswered) = ((now, self.rx.expected), 0);
        match control.kind {
            Kind::Connect => self.owes_request = true,
            Kind::Poll => {
                self.tx.on_ack(control.ack);
                if self.polled.round.is_before(control.poll.round) {
                    self.polled = control.poll;
                }
                self.owes_status = true;
            }
            Kind::Status => self.on_status(control, now),
            Kind::Close => {
                self.tx.on_ack(control.ack);
                self.fail(End::Closed);
            }
            Kind::Reset => self.fail(End::Closed),
            Kind::Data | Kind::DataAndAsk | Kind::Refuse => {}
        }
    }

    fn on_status(&mut self, status: &Control, now: Duration) {
        if let Some((_, sent)) = self.polling.take_if(|(poll, _)| *poll == status.poll) {
            self.rtt.sample(now.saturating_sub(sent));
        }
        self.confirmed = true;
        if self.config.reliable {
            return;
        }
        self.tx.on_status(status);
        self.note_advance(now);
        self.urgent.take_if(|urgent| !self.tx.acked().is_before(*urgent));
        if self.tx.has_lost() {
            self.setbacks += 1;
            self.deadline = None;
            self.wait(now);
        }
        // A poll behind a resend shows within a round trip whether that was lost too. Where that
        // keeps happening, the deadlines set the pace.
        let waiting = self.urgent.is_some() && self.polling.is_none();
        self.owes_request |= (self.tx.has_lost() || waiting) && self.setbacks < TRIES;
    }

    fn note_advance(&mut self, now: Duration) {
        if self.tx.is_idle() || self.advanced.1 != self.tx.acked() {
            (self.advanced, self.setbacks) = ((now, self.tx.acked()), 0);
        }
    }

    fn note_life(&mut self, now: Duration) {
        if self.heard.1 != self.rx.expected {
            (self.heard, self.unanswered) = ((now, self.rx.expected), 0);
        }
    }

    /// A reliable device reports that the peer had no buffer for a message.
    pub fn on_bounced(&mut self, seq: Seq, now: Duration) {
        self.tx.on_bounced(seq);
        if self.tx.has_lost() && !std::mem::replace(&mut self.paused, true) {
            self.note_advance(now);
            let pause = (BOUNCE_PAUSE * (1 << self.setbacks.min(9))).min(self.longest_wait());
            self.setbacks += 1;
            self.deadline = Some(now + pause);
        }
    }

    /// A reliable device has reached the peer's queue pair, or is still trying and will say if it
    /// cannot. The peer then lives, even if its process is stopped.
    pub fn on_vouched(&mut self, now: Duration) {
        if self.is_open() {
            self.heard.0 = now;
        }
    }

    /// Puts a request off until the next deadline, since a reliable device still has the last one.
    pub fn defer_request(&mut self, now: Duration) {
        if std::mem::take(&mut self.owes_request) {
            self.wait(now);
        }
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }

    pub fn set_patience(&mut self, patience: Duration) {
        self.patience = patience;
    }

    /// Sends a poll.
    pub fn ask_for_life(&mut self) {
        self.owes_request |= self.is_open();
    }

    /// Tells the peer what has arrived, unasked.
    pub fn volunteer_status(&mut self) {
        self.owes_status |= self.is_open() && !self.config.reliable;
    }

    /// Looks for signs of life. To be called at a steady `interval`, a fraction of the timeout.
    pub fn on_sweep(&mut self, now: Duration, interval: Duration) {
        self.note_life(now);
        self.catch_up();
        self.owes_request |= self.is_open() && now.saturating_sub(self.heard.0) >= interval / 2;
    }

    pub fn on_deadline(&mut self, now: Duration) {
        self.deadline = None;
        self.note_life(now);
        self.catch_up();
        self.note_advance(now);
        self.paused = false;
        let (next, acked) = std::mem::replace(&mut self.seen, (self.tx.next(), self.tx.acked()));
        let in_flight = !self.config.reliable && !self.tx.is_idle();
        let stalled = in_flight && (acked == self.tx.acked() || self.urgent.is_some());
        if self.unanswered == 0 {
            self.doubted = now;
        }
        let is_impatient = now.saturating_sub(self.doubted) >= self.patience;
        let is_silent = |time| {
            self.unanswered >= TRIES && (is_impatient || now.saturating_sub(self.heard.0) >= time)
        };
        let is_stuck = now.saturating_sub(self.advanced.0) >= self.config.path_timeout();
        match self.state {
            State::Connecting if is_silent(self.config.path_timeout()) => {
                self.fail(End::Unanswered);
            }
            State::Open if is_silent(self.config.timeout) => self.fail(End::Silent),
            State::Open if stalled && self.setbacks >= 2 * TRIES && is_stuck => {
                self.fail(End::Blocked);
            }
            State::Closing if self.unanswered >= TRIES => self.leave(),
            State::Ended(_) | State::Gone => {}
            State::Open if self.config.reliable && self.polling.is_none() => {}
            State::Open if !stalled && self.polling.is_none() => {
                if in_flight || next != self.tx.next() {
                    self.wait(now);
                } else {
                    // The next message starts the deadlines again.
                    self.tx.halt();
                }
            }
            _ => (self.unanswered, self.owes_request) = (self.unanswered + 1, true),
        }
    }

    /// Sets a deadline, unless there is one.
    fn wait(&mut self, now: Duration) {
        let floor = if self.tx.congestion.is_wary() { PATIENCE_AFTER_LOSS } else { PATIENCE };
        let doublings = self.unanswered + self.setbacks.saturating_sub(TRIES);
        let wait = self.rtt.timeout().max(floor) * (1 << doublings.min(10));
        self.deadline.get_or_insert(now + wait.min(self.longest_wait()));
    }

    fn longest_wait(&self) -> Duration {
        (self.config.timeout.min(self.patience) / (2 * TRIES))
            .clamp(PATIENCE_AFTER_LOSS, LONGEST_WAIT)
    }

    /// Whether `pop_resend` or `pop_control` has something.
    pub fn has_output(&self) -> bool {
        self.owes_request || self.owes_status && !self.is_connecting() || self.has_resend()
    }

    pub fn has_resend(&self) -> bool {
        self.tx.has_lost() && !self.paused && self.is_open()
    }

    /// A message to send again.
    pub fn pop_resend(&mut self) -> Option<T> {
        self.has_resend().then(|| self.tx.pop_lost())?
    }

    /// A packet to send.
    pub fn pop_control(&mut self, now: impl FnOnce() -> Duration) -> Option<Control> {
        if self.is_open() && std::mem::take(&mut self.owes_status) {
            return Some(self.control(Kind::Status, self.polled));
        }
        if !std::mem::take(&mut self.owes_request) {
            return None;
        }
        let (now, poll) = (now(), self.tx.poll());
        let kind = match self.state {
            State::Connecting => Kind::Connect,
            State::Open => Kind::Poll,
            State::Closing => Kind::Close,
            State::Ended(_) | State::Gone => return None,
        };
        self.polling = (kind == Kind::Poll).then_some((poll, now));
        self.wait(now);
        Some(self.control(kind, poll))
    }

    fn control(&self, kind: Kind, poll: Poll) -> Control {
        let (to, from, window) = (self.remote, self.local, self.config.window);
        Control { kind, to, from, ack: self.rx.expected, window, poll, held: self.rx.held() }
    }

    /// The packet that tells the peer of a close, if it needs telling.
    fn farewell(&self) -> Option<Control> {
        let knows = matches!(self.end(), Some(End::Closed | End::Refused)) || self.is_gone();
        (self.was_open() && !knows).then(|| self.control(Kind::Close, self.polled))
    }

    /// Ends it, unless it has ended.
    pub fn fail(&mut self, end: End) {
        match self.state {
            State::Connecting | State::Open => {
                self.catch_up();
                self.stop(State::Ended(end));
            }
            State::Closing => self.leave(),
            State::Ended(_) | State::Gone => {}
        }
    }

    /// Closes this end. The caller takes the buffers back with `tx.free_all`.
    pub fn close(&mut self) {
        let tell = self.farewell().is_some();
        self.rx.clear();
        self.stop(if tell { State::Closing } else { State::Gone });
        (self.owes_request, self.unanswered, self.setbacks) = (tell, 0, 0);
    }

    fn leave(&mut self) {
        self.stop(State::Gone);
    }

    fn stop(&mut self, state: State) {
        (self.state, self.gate, self.deadline) = (state, SHUT, None);
        (self.owes_request, self.owes_status) = (false, false);
        self.tx.halt();
    }
}
