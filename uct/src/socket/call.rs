//! A transport's call: each route in turn, and again while the peer is only crowded or busy.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

use super::{Dial, Dialed, Fault, Greeting, Handshake, Kind, Opened, Route, Sets};
use crate::{EpId, Identity};

/// A crowded listener hangs up on callers that have not spoken yet, but not this often.
const MAX_HANG_UPS: u32 = 8;
/// How often to call again while the peer answers that it is busy: for about 20 s in all.
const MAX_WAITS: u32 = 160;

/// What to say to whom.
pub(crate) struct Call {
    pub identity: Identity,
    pub name: String,
    /// Tried in order. There is at least one.
    pub routes: VecDeque<Route>,
    pub words: [u64; 2],
}

pub(super) struct Calling {
    call: Call,
    pub dial: Dial<Arc<Sets>>,
    hang_ups: u32,
    waits: u32,
    /// Whether it has moved on from the nearest route, and if that was refused, how.
    refusal: Option<Option<Error>>,
}

impl Calling {
    pub fn new(mut call: Call, ep: EpId, sets: &Arc<Sets>, now: Duration) -> Self {
        let hello = Greeting::new(Kind::Call, &call.identity, call.words).as_bytes().to_vec();
        let route = call.routes.pop_front().expect("a call has a route");
        let dial = Dial::new(route, hello, sets, ep.0.into(), now);
        Self { call, dial, hang_ups: 0, waits: 0, refusal: None }
    }

    /// The routes that are left share `patience`.
    pub fn set_patience(&mut self, patience: Duration, now: Duration) {
        self.dial.set_patience(patience / (1 + self.call.routes.len() as u32), now);
    }

    /// Goes as far as it can without waiting.
    pub fn advance(&mut self, ep: EpId, now: Duration) -> Result<Option<Opened>> {
        loop {
            let error = match self.try_route(ep, now) {
                Err(error) if error.status() == Status::Busy && self.waits < MAX_WAITS => {
                    self.waits += 1;
                    self.dial.pause(now, self.waits);
                    return Ok(None);
                }
                Err(error) => error,
                other => return other,
            };
            let error =
                error.context(format_args!("{} at {}", self.call.name, self.dial.route.name));
            let is_refusal = error.status() == Status::Unreachable;
            let refusal = self.refusal.get_or_insert_with(|| is_refusal.then(|| error.clone()));
            let Some(route) = self.call.routes.pop_front() else {
                // Silence on a further route does not outweigh the word of the peer's host.
                let is_silence = error.status() == Status::TimedOut;
                return Err(refusal.take().filter(|_| is_silence).unwrap_or(error));
            };
            (self.dial.route, self.hang_ups) = (route, 0);
            self.dial.restart(now);
        }
    }

    fn try_route(&mut self, ep: EpId, now: Duration) -> Result<Option<Opened>> {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        match self.dial.advance(now, &Greeting::len) {
            Ok(Dialed::Waiting) => Ok(None),
            Ok(Dialed::Silent) => Err(silence("its host does not answer")),
            Ok(Dialed::Answered(Handshake { wire, heard, channel, .. })) => {
                let words = Greeting::parse(&heard).check(Kind::Welcome, &self.call.identity)?;
                let name = std::mem::take(&mut self.call.name);
                Ok(Some(Opened { ep, wire, channel, words, name }))
            }
            Err(Fault::Read(error)) if matches!(error.kind(), ConnectionReset | UnexpectedEof) => {
                self.call_again(now, explain(io::Error::from_raw_os_error(libc::ECONNRESET)))
            }
            Err(Fault::Open(error)) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                Err(silence("our own address is gone, or still tentative"))
            }
            Err(Fault::Open(error)) => Err(Error::os("open a socket", error)),
            Err(Fault::Connect(error) | Fault::Read(error)) => Err(explain(error)),
            Err(Fault::Clear(heard)) => {
                self.call_again(now, Greeting::in_clear(&heard, &self.call.identity))
            }
            Err(Fault::Other(error)) => self.call_again(now, error),
        }
    }

    /// Pauses after a hang-up or a damaged handshake. Any other error, or one too many, is returned.
    fn call_again(&mut self, now: Duration, error: Error) -> Result<Option<Opened>> {
        if error.status() != Status::ConnectionReset || self.hang_ups == MAX_HANG_UPS {
            return Err(error);
        }
        self.hang_ups += 1;
        self.dial.pause(now, self.hang_ups);
        Ok(None)
    }
}

/// With this status, the layer above calls again if it has no other path.
fn silence(cause: impl Into<String>) -> Error {
    Error::new(Status::TimedOut, cause.into())
        .with_remedy("check the links, firewalls, UCX_NET_DEVICES and UCX_TCP_PORT_RANGE")
}

/// A link that is down counts as silence.
fn explain(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EHOSTUNREACH | libc::EHOSTDOWN | libc::ENETUNREACH | libc::ENETDOWN) => {
            silence(format!("its host does not answer: {error}"))
        }
        _ => Error::os("connect", error),
    }
}
