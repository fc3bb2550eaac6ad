//! The first message in each direction on a new socket, in clear or inside TLS.

use std::{io, mem, sync::Arc};

use ucs::{Error, Interest, Status};

use super::wire::{Set, Wire};
use crate::tls::{self, Guard, Session, Trust};

/// Tells from the start of a message how long it is at least. With that many bytes, it is whole.
pub(crate) type Len<'a> = &'a dyn Fn(&[u8]) -> usize;

/// Where a handshake has failed.
pub(crate) enum Fault {
    Open(io::Error),
    Connect(io::Error),
    Read(io::Error),
    /// A call inside TLS was answered with these bytes, which anybody may have sent.
    Clear(Vec<u8>),
    Other(Error),
}

/// The encryption of a socket, if it has any, and the bytes that have yet to be sent.
#[derive(Default)]
pub(crate) struct Channel {
    tls: Option<Box<tls::Handshake>>,
    unsent: Vec<u8>,
}

impl Channel {
    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// The bytes that answer the peer's hello with `message`.
    pub fn answer(&mut self, message: &[u8]) -> Vec<u8> {
        match &mut self.tls {
            Some(tls) => tls.say(message, &mut self.unsent),
            None => self.unsent.extend(message),
        }
        mem::take(&mut self.unsent)
    }

    /// What encrypts the socket from now on.
    pub fn into_session(self) -> Option<Session> {
        self.tls.map(|tls| tls.finish())
    }
}

pub(crate) struct Handshake<S: Set> {
    pub wire: Wire<S>,
    pub heard: Vec<u8>,
    pub channel: Channel,
    /// For a callee that takes TLS, until the first byte tells what the caller speaks.
    guard: Option<Arc<Guard>>,
    /// The kernel has taken some of our bytes, so the peer's host has taken the connect.
    pub(super) has_sent: bool,
    has_read: bool,
    awaits_room: bool,
}

impl<S: Set> Handshake<S> {
    /// The callee's side. The socket is watched for input.
    pub(super) fn answer(wire: Wire<S>, guard: Option<Arc<Guard>>) -> Self {
        let (heard, channel) = Default::default();
        Self { wire, heard, channel, guard, has_sent: false, has_read: false, awaits_room: false }
    }

    /// The caller's side. The socket is watched for input and room.
    pub(super) fn call(wire: Wire<S>, trust: Option<&Trust>, hello: &[u8]) -> Result<Self, Fault> {
        let mut this = Self { awaits_room: true, ..Self::answer(wire, None) };
        let Channel { tls, unsent } = &mut this.channel;
        match trust {
            Some(trust) => {
                *tls =
                    Some(tls::Handshake::call(trust, hello, unsent).map_err(Fault::Other)?.into());
            }
            None => unsent.extend(hello),
        }
        Ok(this)
    }

    /// See [`tls::Handshake::is_expected`].
    pub(super) fn is_expected(&self) -> bool {
        self.channel.tls.as_ref().is_some_and(|tls| tls.is_expected())
    }

    /// Sends what the socket takes.
    pub(super) fn send(&mut self) -> Result<(), Fault> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
        let unsent = &mut self.channel.unsent;
        while !unsent.is_empty() {
            match self.wire.socket.send_with_flags(unsent, libc::MSG_NOSIGNAL) {
                Ok(count) => _ = unsent.drain(..count),
                Err(error) if error.kind() == WouldBlock => break,
                // It may have said why before it hung up.
                Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                    unsent.clear()
                }
                Err(error) => return Err(Fault::Connect(error)),
            }
            self.has_sent = true;
        }
        if self.awaits_room == unsent.is_empty() {
            self.awaits_room = !self.awaits_room;
            let room = if self.awaits_room { Interest::EPOLLOUT } else { Interest::empty() };
            self.wire.await_only(Interest::EPOLLIN | room);
        }
        Ok(())
    }

    /// Reads what has come, but nothing that follows the message, and tells whether that is whole.
    pub(super) fn hear(&mut self, len: Len<'_>) -> Result<bool, Fault> {
        while let missing @ 1.. = len(&self.heard).saturating_sub(self.heard.len()) {
            self.send()?;
            let mut room = vec![0; self.channel.tls.as_ref().map_or(missing, |tls| tls.wanted())];
            match self.wire.recv_with(&mut room, &mut Vec::new()) {
                Ok(0) => return Err(Fault::Read(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => self.take(&room[..count])?,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(Fault::Read(error)),
            }
        }
        if self.channel.tls.as_ref().is_some_and(|tls| !tls.is_settled()) {
            let cause = "more came than its hello, before the answer";
            return Err(Fault::Other(Error::new(Status::ConnectionReset, cause)));
        }
        self.heard.truncate(len(&self.heard));
        Ok(true)
    }

    fn take(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        let Channel { tls, unsent } = &mut self.channel;
        if !mem::replace(&mut self.has_read, true) {
            match (bytes[0] == tls::FIRST_BYTE, self.guard.take()) {
                (true, Some(guard)) => {
                    *tls = Some(tls::Handshake::answer(&guard).map_err(Fault::Other)?.into());
                }
                (false, _) if tls.is_some() => return Err(Fault::Clear(bytes.into())),
                _ => {}
            }
        }
        let Some(tls) = tls else {
            self.heard.extend(bytes);
            return Ok(());
        };
        tls.receive(bytes, &mut self.heard, unsent).map_err(|error| {
            let _the_refusal_may_be_lost = self.send();
            Fault::Other(error)
        })
    }
}
