//! An outgoing call: connect, greet, and try again while the peer is only crowded.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use socket2::{SockAddr, Socket};
use ucs::{Clock, Error, Fd, Interest, Result, Status};
use zerocopy::IntoBytes;

use super::{Greeting, Hearing, Kind, Opened, Sets, Wire};
use crate::{EpId, Identity};

/// How long a host may ignore connection requests before the next path gets its turn.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);
/// A crowded listener hangs up on callers that have not spoken yet, but not this often.
const MAX_HANG_UPS: u32 = 8;
/// How often to call again while the peer answers that it is busy: for about `PATIENCE` in all.
const MAX_WAITS: u32 = 160;

/// One way to a peer's listener.
pub(crate) struct Route {
    pub to: SockAddr,
    /// The destination in words.
    pub name: String,
    /// Makes the socket, bound and tuned.
    pub open: Box<dyn Fn() -> io::Result<Socket> + Send>,
}

/// What to say to whom.
pub(crate) struct Call {
    pub identity: Identity,
    pub name: String,
    /// Tried in order. There is at least one.
    pub routes: VecDeque<Route>,
    pub words: [u64; 2],
}

enum Stage {
    Pausing,
    Connecting(Wire),
    /// The peer's kernel has the call. Its process may take any time to answer.
    Greeted(Hearing),
}

pub(super) struct Dial {
    call: Call,
    stage: Stage,
    /// When to call `advance` even if the socket is quiet.
    pub due: Option<Duration>,
    started: Duration,
    attempts: u32,
    hang_ups: u32,
    waits: u32,
}

impl Dial {
    pub fn new(call: Call) -> Self {
        let started = Clock::default().now();
        Self { call, stage: Stage::Pausing, due: None, started, attempts: 0, hang_ups: 0, waits: 0 }
    }

    /// Goes as far as it can without waiting.
    pub fn advance(&mut self, ep: EpId, sets: &Arc<Sets>) -> Result<Option<Opened>> {
        loop {
            let error = match self.try_route(ep, sets) {
                Err(error) if error.status() == Status::Busy && self.waits < MAX_WAITS => {
                    self.waits += 1;
                    return Ok(self.pause(Clock::default().now(), 1 << self.waits.min(7)));
                }
                Err(error) => error,
                other => return other,
            };
            let route = self.call.routes.pop_front().map_or_else(String::new, |route| route.name);
            if self.call.routes.is_empty() {
                return Err(error.context(format_args!("{} at {route}", self.call.name)));
            }
            (self.started, self.attempts, self.hang_ups) = (Clock::default().now(), 0, 0);
        }
    }

    fn try_route(&mut self, ep: EpId, sets: &Arc<Sets>) -> Result<Option<Opened>> {
        let now = Clock::default().now();
        let route = &self.call.routes[0];
        let failed = |error| unanswered(error).unwrap_or_else(|error| Error::os("connect", error));
        let mut hearing = match std::mem::replace(&mut self.stage, Stage::Pausing) {
            Stage::Greeted(hearing) => hearing,
            Stage::Connecting(wire) => match self.greet(wire, ep, sets)? {
                Ok(hearing) => hearing,
                Err(wire) if self.due.is_some_and(|due| now < due) => {
                    self.stage = Stage::Connecting(wire);
                    return Ok(None);
                }
                // A full backlog drops the request, and the kernel would wait a second or more.
                Err(_) if now - self.started < PATIENCE => return Ok(self.pause(now, 0)),
                Err(_) => return Err(silence("its host does not answer")),
            },
            Stage::Pausing => {
                let socket =
                    Fd::open(&route.open).map_err(|error| Error::os("open a socket", error))?;
                let wire = Wire::new(socket, sets, ep.0.into());
                self.attempts += 1;
                match wire.socket.connect(&route.to) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        return Ok(self.pause(now, 1 << self.attempts.min(7)));
                    }
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        return Err(failed(io::Error::from_raw_os_error(libc::ECONNREFUSED)));
                    }
                    Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                        return Err(failed(error));
                    }
                    _ if route.to.is_unix() && !wire.is_same_user() => {
                        return Err(Error::new(Status::Unreachable, "it runs as another user"));
                    }
                    _ => sets.control.add(&wire, Interest::EPOLLOUT, ep.0.into())?,
                }
                match self.greet(wire, ep, sets)? {
                    Ok(hearing) => hearing,
                    Err(wire) => {
                        self.stage = Stage::Connecting(wire);
                        let wait =
                            |attempts: u32| now + Duration::from_millis(50 << attempts.min(6));
                        self.due =
                            Some((self.started + PATIENCE).clamp(wait(0), wait(self.attempts)));
                        return Ok(None);
                    }
                }
            }
        };
        self.due = None;
        match hearing.listen() {
            Ok(None) => self.stage = Stage::Greeted(hearing),
            Ok(Some(greeting)) => {
                let words = greeting.check(Kind::Welcome, &self.call.identity)?;
                return Ok(Some(hearing.open(ep, words, std::mem::take(&mut self.call.name))));
            }
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionReset
                    && self.hang_ups < MAX_HANG_UPS =>
            {
                self.hang_ups += 1;
                self.pause(now, 1 << self.hang_ups);
            }
            Err(error) => return Err(failed(error)),
        }
        Ok(None)
    }

    /// Gives the wire back if it is not connected yet.
    fn greet(&self, wire: Wire, ep: EpId, sets: &Sets) -> Result<Result<Hearing, Wire>> {
        let greeting = Greeting::new(Kind::Call, &self.call.identity, self.call.words);
        if let Err(error) = wire.send_with(greeting.as_bytes(), &[]) {
            match error.kind() {
                io::ErrorKind::WouldBlock => return Ok(Err(wire)),
                // It may have said why before it hung up.
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {}
                _ => return Err(unanswered(error).unwrap_or_else(|e| Error::os("connect", e))),
            }
        }
        sets.control.modify(&wire, Interest::EPOLLIN, ep.0.into())?;
        Ok(Ok(Hearing::new(wire)))
    }

    fn pause(&mut self, now: Duration, milliseconds: u64) -> Option<Opened> {
        // The clock's low digits keep callers that were turned away together from returning together.
        let jitter = u64::from(now.subsec_nanos()) % 1000;
        self.due = Some(now + Duration::from_micros(milliseconds * (500 + jitter)));
        None
    }
}

/// With this status, the layer above calls again if it has no other path.
fn silence(cause: impl Into<String>) -> Error {
    Error::new(Status::TimedOut, cause.into())
        .with_remedy("check the links, firewalls, UCX_NET_DEVICES and UCX_TCP_PORT_RANGE")
}

/// Explains the errors that a link gives while it is down, and returns any other.
fn unanswered(error: io::Error) -> Result<Error, io::Error> {
    use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable};
    match error.kind() {
        HostUnreachable | NetworkUnreachable | NetworkDown => {
            Ok(silence(format!("its host does not answer: {error}")))
        }
        _ => Err(error),
    }
}
