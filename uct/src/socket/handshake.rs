//! The first message on a new socket, on its way in.

use std::io;

use super::wire::{Set, Wire};

/// Tells from the start of a message how long it is at least. With that many bytes, it is whole.
pub(crate) type Len<'a> = &'a dyn Fn(&[u8]) -> usize;

pub(crate) struct Handshake<S: Set> {
    pub wire: Wire<S>,
    pub heard: Vec<u8>,
}

impl<S: Set> Handshake<S> {
    pub(super) fn new(wire: Wire<S>) -> Self {
        Self { wire, heard: Vec::new() }
    }

    /// Reads what has come, but nothing that follows the message, and tells whether that is whole.
    pub(super) fn hear(&mut self, len: Len<'_>) -> io::Result<bool> {
        while let missing @ 1.. = len(&self.heard).saturating_sub(self.heard.len()) {
            let mut room = vec![0; missing];
            match self.wire.recv_with(&mut room, &mut Vec::new()) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.heard.extend(&room[..count]),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}
