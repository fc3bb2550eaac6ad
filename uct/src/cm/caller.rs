//! A client as its server sees it, between the hello and the verdict.

use std::{
    fmt,
    io::ErrorKind,
    net::SocketAddr,
    sync::{Arc, Weak},
};

use ucs::{Error, Result, Status, engine::Control};

use super::Framing;
use crate::socket::{Channel, Wire, addresses};

/// A client that waits for a verdict. Dropping it rejects it.
///
/// It needs its [`Cm`](super::Cm) no more, so any thread may judge it at any time.
pub struct Caller {
    /// `None` once it is judged.
    wire: Option<Wire<Weak<Control>>>,
    channel: Channel,
    hello: Vec<u8>,
    sockets: (SocketAddr, SocketAddr),
    framing: Arc<Framing>,
}

impl Caller {
    pub(super) fn new(
        wire: Wire<Weak<Control>>,
        channel: Channel,
        hello: Vec<u8>,
        framing: &Arc<Framing>,
    ) -> Result<Self> {
        let sockets = addresses(&wire.socket)
            .ok_or_else(|| Error::new(Status::ConnectionReset, "it has hung up"))?;
        wire.leave();
        Ok(Self { wire: Some(wire), channel, hello, sockets, framing: Arc::clone(framing) })
    }

    /// What it has sent, with the prefix. Untrusted.
    pub fn hello(&self) -> &[u8] {
        &self.hello
    }

    /// The local address, and the one that it calls from.
    pub fn sockets(&self) -> (SocketAddr, SocketAddr) {
        self.sockets
    }

    /// Sends `verdict`, and closes the socket.
    pub fn accept(mut self, verdict: Vec<u8>) -> Result<()> {
        self.tell(&verdict)
    }

    fn tell(&mut self, verdict: &[u8]) -> Result<()> {
        let Some(wire) = self.wire.take().filter(|wire| !wire.socket.is_inherited()) else {
            return Ok(());
        };
        let verdict = self.channel.answer(verdict);
        // The first long write on a socket fits its buffer, or the client has gone.
        let error = match wire.socket.send_with_flags(&verdict, libc::MSG_NOSIGNAL) {
            Ok(count) if count == verdict.len() => return Ok(()),
            Ok(_) => ErrorKind::WriteZero.into(),
            Err(error) => error,
        };
        Err(Error::os(format_args!("answer the client at {}", self.sockets.1), error))
    }
}

/// It leaves out the hello, which holds the client's secret.
impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the client at {}", self.sockets.1)
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        let _nobody_to_tell = self.tell(&Arc::clone(&self.framing).rejection);
    }
}
