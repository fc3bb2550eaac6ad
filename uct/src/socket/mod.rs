//! Listening, calling and hanging up, for the transports that keep stream sockets.
//!
//! A [`Connector`] gives out endpoint ids and holds each socket until its greeting is checked.
//! Then the transport takes the socket, and hears from the connector only of its hang-up.
//! Its two halves, [`AcceptQueue`] and [`Dial`], serve the [connection manager](crate::cm) too.

mod accept;
mod call;
mod dial;
mod greeting;
mod handshake;
mod wire;

use std::{
    collections::VecDeque,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, OnceLock, PoisonError, Weak},
    time::Duration,
};

use slab::Slab;
use socket2::Socket;
use ucs::{
    Clock, Doorbell, Error, Fd, Interest, PerProcess, Poller, Ready, Result, Status, engine::Seat,
};
use zerocopy::IntoBytes;

use self::call::Calling;
pub(crate) use self::{
    accept::{AcceptQueue, MAX_EXPECTED, STRANGER_TIME},
    call::Call,
    dial::{Dial, Dialed, Route, limit_silence},
    greeting::{Greeting, Kind},
    handshake::{Channel, Fault, Handshake},
    wire::{Sets, Wire},
};
use crate::{
    EpId, Identity, Refused,
    tls::{FIRST_BYTE, Guard, Mode},
};

/// How many callers may be connected without having spoken.
const MAX_STRANGERS: usize = 64;

/// Tokens in the control set. Lower ones are endpoint ids.
const FIRST_LISTENER: u64 = Seat::TOKENS - 16;
/// For a descriptor of the transport's own. While that is readable, [`Step::Reminder`] comes.
pub(crate) const NEWS: u64 = FIRST_LISTENER - 1;

/// A descriptor to give up, so that a caller can be told that we have no other.
type Spare = Mutex<Option<Doorbell>>;
static SPARE: PerProcess<Weak<Spare>> = PerProcess::new();

fn spare() -> Result<Arc<Spare>> {
    let mut known = SPARE.lock();
    let make = || Doorbell::new().map(|bell| Arc::new(Mutex::new(Some(bell))));
    known.upgrade().map_or_else(make, Ok).inspect(|spare| *known = Arc::downgrade(spare))
}

/// A socket whose peer has proved itself.
pub(crate) struct Opened {
    pub ep: EpId,
    pub wire: Wire,
    pub channel: Channel,
    /// The words that came with its greeting.
    pub words: [u64; 2],
    /// The peer in words, if we called it.
    pub name: String,
}

impl Opened {
    fn answer(&mut self, greeting: Greeting) -> Result<()> {
        let bytes = self.channel.answer(greeting.as_bytes());
        self.wire.send_with(&bytes, &[]).map_err(|error| Error::os("answer a call", error))
    }
}

/// Which callers a connector takes.
pub(crate) struct Admission {
    /// Says which may speak in clear.
    pub mode: Mode,
    /// Answers those that speak TLS.
    pub guard: Option<Arc<Guard>>,
}

/// What the transport must act on.
pub(crate) enum Step {
    /// A peer calls. Answer with `welcome` or `refuse`.
    Called(Opened),
    /// Our call was welcomed.
    Answered(Opened),
    /// Our call failed.
    Failed(EpId, Error),
    /// The peer of an open socket has hung up, or it is ready for what [`Wire::attend`] asked.
    /// This repeats for as long as that holds.
    HungUp(EpId),
    /// The time given to `remind` has come.
    Reminder,
}

enum Line {
    Dialing(Box<Calling>),
    /// The accept queue has the socket.
    Stranger,
    /// The transport has the socket, or has been told of its failure.
    Taken,
}

pub(crate) struct Connector {
    identity: Identity,
    mode: Mode,
    sets: Arc<Sets>,
    queue: AcceptQueue<Arc<Sets>>,
    lines: Slab<Line>,
    steps: VecDeque<Step>,
    /// Reports of the control set that have yet to be served.
    ready: Vec<u64>,
    reminder: Option<Duration>,
    spare: Arc<Spare>,
}

impl Connector {
    /// Serves `listeners`, which must not block.
    pub fn new(identity: &Identity, listeners: Vec<Fd<Socket>>, seat: Seat) -> Result<Self> {
        let sets = Arc::new(Sets { control: seat, events: OnceLock::new() });
        let mut queue = AcceptQueue::new(&sets, MAX_STRANGERS);
        for (listener, token) in listeners.into_iter().zip(FIRST_LISTENER..) {
            queue.listen(listener, token)?;
        }
        let (lines, steps, ready, reminder) = Default::default();
        Ok(Self {
            identity: *identity,
            mode: Mode::Never,
            sets,
            queue,
            lines,
            steps,
            ready,
            reminder,
            spare: spare()?,
        })
    }

    /// Without this, every caller speaks in clear.
    pub fn with_admission(mut self, admission: Admission) -> Self {
        (self.mode, self.queue.guard) = (admission.mode, admission.guard);
        self
    }

    pub fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        self.sets.control.control_fd()
    }

    /// Makes the set that [`Wire::watch`] joins now, unless a worker will learn of it on first use.
    pub fn with_events(self) -> Result<Self> {
        self.control_fd().map(|_| self.sets.open_events()).transpose()?;
        Ok(self)
    }

    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.sets.events.get().map(Poller::as_fd)
    }

    /// The sockets that are ready for what they [watch](Wire::watch).
    #[inline]
    pub fn events<'a>(&self, room: &'a mut [Ready]) -> &'a [Ready] {
        self.sets.events.get().map_or(&[], |events| events.ready(room))
    }

    fn fire_by(&self, time: Duration) {
        self.sets.control.alarm().fire_by(time);
    }

    fn next_id(&self) -> EpId {
        EpId(self.lines.vacant_key() as u32)
    }

    pub fn dial(&mut self, call: Call) -> EpId {
        let ep = self.next_id();
        let calling = Calling::new(call, ep, &self.sets, Clock::default().now());
        self.lines.insert(Line::Dialing(Box::new(calling)));
        self.advance(ep);
        if !self.steps.is_empty() {
            self.fire_by(Duration::ZERO);
        }
        ep
    }

    /// Serves one more listener, in place of the one that had this number.
    pub fn listen(&mut self, number: usize, listener: Fd<Socket>) -> Result<()> {
        let token = FIRST_LISTENER + number as u64;
        self.queue.stop_listening(token);
        self.queue.listen(listener, token)
    }

    /// Has a call fail once the peer's host has been silent for `patience`, and gives its socket.
    pub fn set_patience(&mut self, ep: EpId, patience: Duration) -> Option<&Socket> {
        let Line::Dialing(calling) = self.lines.get_mut(ep.0 as usize)? else { return None };
        calling.set_patience(patience, Clock::default().now());
        calling.dial.due().inspect(|&due| self.sets.control.alarm().fire_by(due));
        calling.dial.socket()
    }

    /// The sockets of the calls that are under way.
    pub fn calls(&self) -> impl Iterator<Item = (EpId, &Socket)> {
        self.lines.iter().filter_map(|(index, line)| match line {
            Line::Dialing(calling) => Some((EpId(index as u32), calling.dial.socket()?)),
            _ => None,
        })
    }

    /// Fails one of those. Call it between two steps.
    pub fn abort(&mut self, ep: EpId, error: Error) {
        self.lines[ep.0 as usize] = Line::Taken;
        self.ready.retain(|&token| token != u64::from(ep.0));
        self.steps.push_back(Step::Failed(ep, error));
    }

    /// Why an endpoint for which the transport has no socket cannot send.
    #[cold]
    pub fn refusal(&self, ep: EpId) -> Refused {
        match self.lines.get(ep.0 as usize) {
            _ if self.steps.iter().any(|step| matches!(step, Step::Answered(o) if o.ep == ep)) => {
                Refused::Full
            }
            Some(Line::Dialing(_)) => Refused::Full,
            Some(Line::Taken) => Refused::Failed,
            Some(Line::Stranger) | None => Refused::Invalid,
        }
    }

    pub fn welcome(&self, caller: &mut Opened, words: [u64; 2]) -> Result<()> {
        caller.answer(Greeting::new(Kind::Welcome, &self.identity, words))
    }

    /// Turns a call down for want of something that `error` names, and frees its id.
    pub fn refuse(&mut self, mut caller: Opened, error: &Error) {
        let _it_may_have_left = caller.answer(Greeting::refusal(&self.identity, error));
        self.release(caller.ep);
    }

    /// Frees an id, and gives up its call if that is still under way.
    pub fn release(&mut self, ep: EpId) {
        self.lines.try_remove(ep.0 as usize);
        // Another socket may get the id.
        self.ready.retain(|&token| token != u64::from(ep.0));
        self.queue.forget(ep.0.into());
        self.steps.retain(|step| match step {
            Step::Called(opened) | Step::Answered(opened) => opened.ep != ep,
            Step::Failed(other, _) | Step::HungUp(other) => *other != ep,
            Step::Reminder => true,
        });
    }

    /// Asks for a [`Step::Reminder`], unless one is coming sooner.
    pub fn remind(&mut self, after: Duration) {
        self.remind_by(Clock::default().now().saturating_add(after));
    }

    /// The same, for a time on the system's clock.
    pub fn remind_by(&mut self, due: Duration) {
        if self.reminder.is_none_or(|coming| due < coming) {
            self.reminder = Some(due);
            self.fire_by(due);
        }
    }

    /// Serves the control set until the transport must act, or nothing is ready.
    pub fn step(&mut self) -> Option<Step> {
        while self.steps.is_empty() {
            if self.ready.is_empty() {
                if self.sets.control.alarm().take() {
                    self.expire();
                    continue;
                }
                self.ready = self.sets.control.ready();
                self.ready.reverse();
            }
            match self.ready.pop()? {
                token @ FIRST_LISTENER.. => self.accept(token),
                NEWS => return Some(Step::Reminder),
                token => self.advance(EpId(token as u32)),
            }
        }
        self.steps.pop_front()
    }

    fn advance(&mut self, ep: EpId) {
        let Some(line) = self.lines.get_mut(ep.0 as usize) else { return };
        let step = match line {
            Line::Taken => Step::HungUp(ep),
            Line::Dialing(calling) => match calling.advance(ep, Clock::default().now()) {
                Ok(Some(opened)) => Step::Answered(opened),
                Err(error) => Step::Failed(ep, error),
                Ok(None) => {
                    return calling.dial.due().into_iter().for_each(|due| self.fire_by(due));
                }
            },
            Line::Stranger => {
                let Some((stranger, result)) = self.queue.hear(ep.0.into(), &Greeting::len) else {
                    return;
                };
                let Some(caller) = self.screen(ep, stranger.handshake, result) else { return };
                Step::Called(caller)
            }
        };
        self.lines[ep.0 as usize] = Line::Taken;
        if let Step::Called(opened) | Step::Answered(opened) = &step {
            opened.wire.attend(Interest::empty());
        }
        self.steps.push_back(step);
    }

    /// Judges a stranger whose hello has ended. Unless it is a peer, its id is freed.
    fn screen(
        &mut self,
        ep: EpId,
        Handshake { wire, heard, channel, .. }: Handshake<Arc<Sets>>,
        result: Result<(), Fault>,
    ) -> Option<Opened> {
        let mut caller = Opened { ep, wire, channel, words: [0; 2], name: String::new() };
        let errno = match result.map(|()| Greeting::parse(&heard).check(Kind::Call, &self.identity))
        {
            Ok(Ok(_)) if is_exposed(self.mode, &caller.wire.socket, &caller.channel) => {
                libc::ENOKEY
            }
            Ok(Ok(words)) => return Some(Opened { words, ..caller }),
            // TLS gets this far only at a worker that has none. Other noise may be a caller's first
            // bytes, altered on their way, and a refusal would tell it that its peer has gone.
            Ok(Err(error)) if error.status() != Status::Protocol || heard[0] == FIRST_BYTE => 0,
            Err(Fault::Read(error)) => {
                self.refuse(caller, &Error::os("take a call", error));
                return None;
            }
            _ => {
                self.release(ep);
                return None;
            }
        };
        let refusal = Greeting::new(Kind::Refusal, &self.identity, [errno as u64, 0]);
        let _it_may_have_left = caller.answer(refusal);
        self.release(ep);
        None
    }

    fn accept(&mut self, listener: u64) {
        let (ep, now) = (self.next_id(), Clock::default().now());
        match self.queue.accept(listener, ep.0.into()) {
            Ok(None) => {}
            Ok(Some((wire, true))) if !wire.is_same_user() => self.turn_away(&wire, libc::EACCES),
            Ok(Some((wire, _))) => match self.queue.admit(wire, listener, now) {
                Ok(()) => {
                    self.lines.insert(Line::Stranger);
                    self.advance(ep);
                }
                Err(wire) => self.turn_away(&wire, libc::ENOMEM),
            },
            Err(error) => {
                let mut spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner);
                match error.raw_os_error() {
                    Some(errno @ (libc::EMFILE | libc::ENFILE)) if spare.take().is_some() => {
                        if let Ok(Some((wire, _))) = self.queue.accept(listener, 0) {
                            ucs::log!(Warn, "{}", Error::os("accept a connection", error));
                            self.turn_away(&wire, errno);
                        }
                    }
                    _ => self.queue.pause(now),
                }
                if spare.is_none() {
                    *spare = Doorbell::new().ok();
                }
            }
        }
        self.evict(now);
    }

    fn evict(&mut self, now: Duration) {
        while let Some(token) = self.queue.evict(now) {
            self.release(EpId(token as u32));
        }
        self.queue.due().inspect(|&due| self.fire_by(due));
    }

    fn turn_away(&self, wire: &Wire, errno: i32) {
        let greeting = Greeting::new(Kind::Refusal, &self.identity, [errno as u64, 0]);
        let _it_may_have_left = wire.send_with(greeting.as_bytes(), &[]);
    }

    fn expire(&mut self) {
        let now = Clock::default().now();
        self.queue.resume(now);
        self.evict(now);
        if self.reminder.take_if(|due| *due <= now).is_some() {
            self.steps.push_back(Step::Reminder);
        }
        let dials = self.lines.iter().filter_map(|(index, line)| match line {
            Line::Dialing(calling) => Some((EpId(index as u32), calling.dial.due()?)),
            _ => None,
        });
        for (ep, due) in dials.collect::<Vec<_>>() {
            if due <= now { self.advance(ep) } else { self.fire_by(due) }
        }
        self.reminder.inspect(|&due| self.fire_by(due));
    }
}

/// The local address and the remote one, while an IP socket is connected.
pub(crate) fn addresses(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    Some((socket.local_addr().ok()?.as_socket()?, socket.peer_addr().ok()?.as_socket()?))
}

/// Whether a caller speaks in clear where `mode` forbids that.
pub(crate) fn is_exposed(mode: Mode, socket: &Socket, channel: &Channel) -> bool {
    !channel.is_encrypted()
        && mode != Mode::Never
        && addresses(socket).is_none_or(|(own, peer)| mode.insists(own.ip(), peer.ip()))
}

/// The error for a peer that has hung up.
pub(crate) fn gone(peer: &str) -> Error {
    Error::new(Status::ConnectionReset, format!("{peer} closed the connection or died"))
}
