//! Listening, calling and hanging up, for the transports that keep stream sockets.
//!
//! A [`Switchboard`] gives out endpoint ids and holds each socket until its greeting is checked.
//! Then the transport takes the socket, and hears from the switchboard only of its hang-up.

mod dial;
mod greeting;
mod wire;

use std::{
    collections::VecDeque,
    io,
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

use self::{dial::Dial, greeting::MAGIC};
pub(crate) use self::{
    dial::{Call, PATIENCE, Route},
    greeting::{Greeting, Kind},
    wire::{Sets, Wire},
};
use crate::{EpId, Identity, Refused};

/// How many callers may be connected without having spoken, and for how long.
const MAX_STRANGERS: usize = 64;
const STRANGER_TIME: Duration = Duration::from_secs(10);
/// How long listeners rest when not even a refusal can be sent.
const REST: Duration = Duration::from_millis(100);

/// Tokens in the control set. Lower ones are endpoint ids.
const FIRST_LISTENER: u64 = Seat::TOKENS - 16;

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
    /// The words that came with its greeting.
    pub words: [u64; 2],
    /// The peer in words, if we called it.
    pub name: String,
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

/// A greeting on its way in.
struct Hearing {
    wire: Wire,
    bytes: [u8; size_of::<Greeting>()],
    len: usize,
}

impl Hearing {
    fn new(wire: Wire) -> Self {
        Self { wire, bytes: [0; _], len: 0 }
    }

    /// The greeting, once it is whole or cannot be ours.
    fn listen(&mut self) -> io::Result<Option<Greeting>> {
        match self.wire.recv_with(&mut self.bytes[self.len..], &mut Vec::new()) {
            Ok(0) => return Err(io::Error::from_raw_os_error(libc::ECONNRESET)),
            Ok(count) => self.len += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        let foreign = !MAGIC.starts_with(&self.bytes[..self.len.min(MAGIC.len())]);
        Ok((foreign || self.len == self.bytes.len()).then(|| zerocopy::transmute!(self.bytes)))
    }

    fn open(self, ep: EpId, words: [u64; 2], name: String) -> Opened {
        Opened { ep, wire: self.wire, words, name }
    }
}

enum Line {
    Dialing(Box<Dial>),
    Stranger(Box<Hearing>),
    /// The transport has the socket, or has been told of its failure.
    Taken,
}

pub(crate) struct Switchboard {
    identity: Identity,
    sets: Arc<Sets>,
    listeners: Vec<Fd<Socket>>,
    lines: Slab<Line>,
    /// Oldest first, each with its deadline.
    strangers: VecDeque<(EpId, Duration)>,
    steps: VecDeque<Step>,
    /// Reports of the control set that have yet to be served.
    ready: Vec<u64>,
    reminder: Option<Duration>,
    resting: bool,
    spare: Arc<Spare>,
}

impl Switchboard {
    /// Serves `listeners`, which must not block.
    pub fn new(identity: &Identity, listeners: Vec<Fd<Socket>>, seat: Seat) -> Result<Self> {
        let board = Self {
            identity: *identity,
            sets: Arc::new(Sets { control: seat, events: OnceLock::new() }),
            listeners,
            lines: Slab::new(),
            strangers: VecDeque::new(),
            steps: VecDeque::new(),
            ready: Vec::new(),
            reminder: None,
            resting: false,
            spare: spare()?,
        };
        for (listener, token) in board.listeners.iter().zip(FIRST_LISTENER..) {
            board.sets.control.add(listener, Interest::EPOLLIN, token)?;
        }
        Ok(board)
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
        let ep = EpId(self.lines.insert(Line::Dialing(Box::new(Dial::new(call)))) as u32);
        self.advance(ep);
        if !self.steps.is_empty() {
            self.fire_by(Duration::ZERO);
        }
        ep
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
            Some(Line::Stranger(_)) | None => Refused::Invalid,
        }
    }

    pub fn welcome(&self, wire: &Wire, words: [u64; 2]) -> Result<()> {
        let greeting = Greeting::new(Kind::Welcome, &self.identity, words);
        (wire.send_with(greeting.as_bytes(), &[])).map_err(|e| Error::os("answer a call", e))
    }

    /// Turns a call down for want of something that `error` names, and frees its id.
    pub fn refuse(&mut self, ep: EpId, wire: &Wire, error: &Error) {
        let greeting = Greeting::refusal(&self.identity, error);
        let _it_may_have_left = wire.send_with(greeting.as_bytes(), &[]);
        self.release(ep);
    }

    /// Frees an id, and gives up its call if that is still under way.
    pub fn release(&mut self, ep: EpId) {
        self.lines.try_remove(ep.0 as usize);
        // Another socket may get the id.
        self.ready.retain(|&token| token != u64::from(ep.0));
        self.strangers.retain(|&(stranger, _)| stranger != ep);
        self.steps.retain(|step| match step {
            Step::Called(opened) | Step::Answered(opened) => opened.ep != ep,
            Step::Failed(other, _) | Step::HungUp(other) => *other != ep,
            Step::Reminder => true,
        });
    }

    /// Asks for a [`Step::Reminder`], unless one is coming.
    #[inline]
    pub fn remind(&mut self, after: Duration) {
        if self.reminder.is_none() {
            let due = Clock::default().now().saturating_add(after);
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
                token @ FIRST_LISTENER.. => self.accept((token - FIRST_LISTENER) as usize),
                token => self.advance(EpId(token as u32)),
            }
        }
        self.steps.pop_front()
    }

    fn advance(&mut self, ep: EpId) {
        let Some(line) = self.lines.get_mut(ep.0 as usize) else { return };
        let step = match std::mem::replace(line, Line::Taken) {
            Line::Taken => Step::HungUp(ep),
            Line::Dialing(mut dial) => match dial.advance(ep, &self.sets) {
                Ok(Some(opened)) => Step::Answered(opened),
                Err(error) => Step::Failed(ep, error),
                Ok(None) => {
                    dial.due.inspect(|&due| self.sets.control.alarm().fire_by(due));
                    return *line = Line::Dialing(dial);
                }
            },
            Line::Stranger(mut hearing) => {
                let words = match hearing.listen() {
                    Ok(None) => return *line = Line::Stranger(hearing),
                    Ok(Some(greeting)) => greeting.check(Kind::Call, &self.identity),
                    Err(error) => {
                        return self.refuse(ep, &hearing.wire, &Error::os("take a call", error));
                    }
                };
                let Ok(words) = words else {
                    self.turn_away(&hearing.wire, 0);
                    return self.release(ep);
                };
                self.strangers.retain(|&(stranger, _)| stranger != ep);
                Step::Called(hearing.open(ep, words, String::new()))
            }
        };
        if let Step::Called(opened) | Step::Answered(opened) = &step {
            opened.wire.attend(Interest::empty());
        }
        self.steps.push_back(step);
    }

    fn accept(&mut self, listener: usize) {
        let flags = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let mut is_unix = false;
        let mut accept = |board: &Self| {
            Fd::open(|| {
                let (socket, from) = board.listeners[listener].accept4(flags)?;
                is_unix = from.is_unix();
                io::Result::Ok(socket)
            })
        };
        let ep = self.next_id();
        let socket = match accept(self) {
            Ok(accepted) => accepted,
            Err(error) => {
                let spare = Arc::clone(&self.spare);
                let mut spare = spare.lock().unwrap_or_else(PoisonError::into_inner);
                match error.raw_os_error() {
                    Some(libc::EAGAIN | libc::ECONNABORTED) => {}
                    Some(errno @ (libc::EMFILE | libc::ENFILE)) if spare.take().is_some() => {
                        if let Ok(socket) = accept(self) {
                            ucs::log!(Warn, "{}", Error::os("accept a connection", error));
                            self.turn_away(&Wire::new(socket, &self.sets, 0), errno);
                        }
                    }
                    _ => self.rest(true),
                }
                if spare.is_none() {
                    *spare = Doorbell::new().ok();
                }
                return;
            }
        };
        let wire = Wire::new(socket, &self.sets, ep.0.into());
        if is_unix && !wire.is_same_user() {
            return self.turn_away(&wire, libc::EACCES);
        }
        if self.sets.control.add(&wire, Interest::EPOLLIN, ep.0.into()).is_err() {
            return self.turn_away(&wire, libc::ENOMEM);
        }
        self.lines.insert(Line::Stranger(Box::new(Hearing::new(wire))));
        self.advance(ep);
        if let Some(Line::Stranger(_)) = self.lines.get(ep.0 as usize) {
            let deadline = Clock::default().now() + STRANGER_TIME;
            self.strangers.push_back((ep, deadline));
            self.fire_by(deadline);
            if self.strangers.len() > MAX_STRANGERS {
                self.release(self.strangers[0].0);
            }
        }
    }

    fn turn_away(&self, wire: &Wire, errno: i32) {
        let greeting = Greeting::new(Kind::Refusal, &self.identity, [errno as u64, 0]);
        let _it_may_have_left = wire.send_with(greeting.as_bytes(), &[]);
    }

    fn rest(&mut self, resting: bool) {
        self.resting = resting;
        let interest = if resting { Interest::empty() } else { Interest::EPOLLIN };
        for (listener, token) in self.listeners.iter().zip(FIRST_LISTENER..) {
            let _a_member = self.sets.control.modify(listener, interest, token);
        }
        if resting {
            self.fire_by(Clock::default().now() + REST);
        }
    }

    fn expire(&mut self) {
        let now = Clock::default().now();
        if self.resting {
            self.rest(false);
        }
        while let Some(&(ep, _)) = self.strangers.front().filter(|&&(_, due)| due <= now) {
            self.release(ep);
        }
        if self.reminder.take_if(|due| *due <= now).is_some() {
            self.steps.push_back(Step::Reminder);
        }
        let dials = self.lines.iter().filter_map(|(index, line)| match line {
            Line::Dialing(dial) => Some((EpId(index as u32), dial.due?)),
            _ => None,
        });
        for (ep, due) in dials.collect::<Vec<_>>() {
            if due <= now { self.advance(ep) } else { self.fire_by(due) }
        }
        for due in self.strangers.front().map(|&(_, due)| due).into_iter().chain(self.reminder) {
            self.fire_by(due);
        }
    }
}

/// The error for a peer that has hung up.
pub(crate) fn gone(peer: &str) -> Error {
    Error::new(Status::ConnectionReset, format!("{peer} closed the connection or died"))
}
