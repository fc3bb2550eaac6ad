//! The calling side of a handshake: connect, send a hello, and read the answer.
//!
//! A full backlog drops a connect, and the kernel repeats those of a crowd in step and ever more
//! rarely. So a connect that is not answered starts afresh, after waits that double.

use std::{io, time::Duration};

use socket2::{SockAddr, Socket, TcpKeepalive};
use ucs::{Error, Fd, Interest, Status};

use super::{
    handshake::{Fault, Handshake, Len},
    wire::{Set, Wire},
};
use crate::tls::Trust;

/// How long a host may ignore connects before it counts as silent.
const PATIENCE: Duration = Duration::from_secs(20);
/// The kernel counts it in milliseconds, in an `int`.
const LONGEST_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// One way to a peer's listener.
pub(crate) struct Route {
    pub to: SockAddr,
    /// The destination in words.
    pub name: String,
    /// Makes the socket, bound and tuned.
    pub open: Box<dyn Fn() -> io::Result<Socket> + Send>,
    /// Whom to accept inside TLS. With `None` the call is in clear.
    pub trust: Option<Trust>,
}

/// Has the kernel end a call whose hello or probes stay unacknowledged for `outage_limit`. The
/// kernel of a peer that is only slow answers both.
pub(crate) fn limit_silence(socket: &Socket, outage_limit: Duration) {
    let limit = outage_limit.clamp(PATIENCE, LONGEST_TIMEOUT);
    let _best_effort = socket.set_tcp_user_timeout(Some(limit));
}

/// The same for a caller that has another path. It also probes while it waits for the answer.
fn probe_closely(socket: &Socket, patience: Duration) {
    let second = Duration::from_secs(1);
    if socket.keepalive().unwrap_or(false) {
        let probes = TcpKeepalive::new().with_time(second).with_interval(second);
        let _best_effort = socket.set_tcp_keepalive(&probes);
    }
    let _best_effort = socket.set_tcp_user_timeout(Some(patience.max(second)));
}

/// How far a [`Dial`] has come.
pub(crate) enum Dialed<S: Set> {
    Waiting,
    /// The host has taken no connect for [`PATIENCE`]. The kernel goes on with the last one.
    Silent,
    Answered(Handshake<S>),
}

pub(crate) struct Dial<S: Set> {
    pub route: Route,
    hello: Vec<u8>,
    set: S,
    token: u64,
    /// `None` in a pause.
    handshake: Option<Handshake<S>>,
    due: Option<Duration>,
    redial_until: Duration,
    /// What the caller has set in place of [`PATIENCE`] and the outage limit.
    patience: Option<Duration>,
    attempts: u32,
}

impl<S: Set> Dial<S> {
    /// It opens no socket until it is advanced.
    pub fn new(route: Route, hello: Vec<u8>, set: &S, token: u64, now: Duration) -> Self {
        let (set, redial_until) = (set.clone(), now + PATIENCE);
        let (handshake, due, patience) = (None, None, None);
        Self { route, hello, set, token, handshake, due, redial_until, patience, attempts: 0 }
    }

    /// When to call `advance` even if the socket is quiet.
    pub fn due(&self) -> Option<Duration> {
        self.due
    }

    /// The socket, once the peer's host has taken the connect.
    pub fn connected(&self) -> Option<&Socket> {
        self.handshake.as_ref().filter(|it| it.has_sent).map(|it| &*it.wire.socket)
    }

    pub fn socket(&self) -> Option<&Socket> {
        self.handshake.as_ref().map(|it| &*it.wire.socket)
    }

    /// From now on, the peer's host may leave a connect or the hello unanswered only for this long.
    pub fn set_patience(&mut self, patience: Duration, now: Duration) {
        let patience = patience.clamp(Duration::from_millis(1), PATIENCE);
        (self.patience, self.redial_until) =
            (Some(patience), self.redial_until.min(now + patience));
        self.due = self.due.map(|due| due.min(self.redial_until));
        self.socket().inspect(|socket| probe_closely(socket, patience));
    }

    /// Hangs up, and is as new.
    pub fn restart(&mut self, now: Duration) {
        (self.handshake, self.redial_until, self.attempts) =
            (None, now + self.patience.unwrap_or(PATIENCE), 0);
    }

    /// Hangs up, and calls again after a time that doubles with `round`.
    pub fn pause(&mut self, now: Duration, round: u32) {
        (self.handshake, self.due) = (None, Some(now + spread(now, 1 << round.min(7))));
    }

    /// Goes as far as it can without waiting. After a fault or an answer it has no socket.
    pub fn advance(&mut self, now: Duration, len: Len<'_>) -> Result<Dialed<S>, Fault> {
        let mut handshake = match self.handshake.take() {
            Some(handshake) => handshake,
            None => {
                let socket = Fd::open(&self.route.open).map_err(Fault::Open)?;
                return self.connect(socket, now, len);
            }
        };
        handshake.send()?;
        let mut dialed = Dialed::Waiting;
        if handshake.has_sent {
            // The peer's host has taken the connect, and its process may take any time to answer.
            self.due = None;
            if handshake.hear(len)? {
                return Ok(Dialed::Answered(handshake));
            }
        } else if self.due.take_if(|due| *due <= now).is_some() {
            if now >= self.redial_until {
                dialed = Dialed::Silent;
            } else if let Ok(socket) = Fd::open(&self.route.open) {
                drop(handshake);
                return self.connect(socket, now, len);
            } else {
                self.due = Some(self.redial_until);
            }
        }
        self.handshake = Some(handshake);
        Ok(dialed)
    }

    fn connect(
        &mut self,
        socket: Fd<Socket>,
        now: Duration,
        len: Len<'_>,
    ) -> Result<Dialed<S>, Fault> {
        self.patience.inspect(|&patience| probe_closely(&socket, patience));
        let wire = Wire::new(socket, &self.set, self.token);
        self.attempts += 1;
        match wire.socket.connect(&self.route.to) {
            // The backlog of a Unix socket is full.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.pause(now, self.attempts);
                return Ok(Dialed::Waiting);
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Fault::Connect(io::Error::from_raw_os_error(libc::ECONNREFUSED)));
            }
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                return Err(Fault::Connect(error));
            }
            _ if self.route.to.is_unix() && !wire.is_same_user() => {
                return Err(Fault::Other(Error::new(
                    Status::Unreachable,
                    "it runs as another user",
                )));
            }
            _ => wire.join(Interest::EPOLLIN | Interest::EPOLLOUT).map_err(Fault::Other)?,
        }
        let wait = |attempts: u32| now + spread(now, 50 << attempts.min(6));
        self.due = Some(self.redial_until.clamp(wait(0), wait(self.attempts)));
        self.handshake = Some(Handshake::call(wire, self.route.trust.as_ref(), &self.hello)?);
        self.advance(now, len)
    }
}

/// About `milliseconds`. The clock's low digits keep a crowd of callers from returning together.
fn spread(now: Duration, milliseconds: u64) -> Duration {
    Duration::from_micros(milliseconds * (500 + u64::from(now.subsec_nanos()) % 1000))
}
