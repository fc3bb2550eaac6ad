//! Endpoints: numbered channels on a connection.
//!
//! Channels made from a worker address count up from 0 on each side, which pairs them. A client
//! draws a random even number with the top bit set, and its server takes the next one. Two endpoints
//! of one worker that are paired with each other are numbered likewise.

use std::ops::Index;

use ucs::{Error, Key, Result, Status, Table};

use super::Conns;
use crate::event::EndpointId;

/// Marks the channels that a listener has introduced.
pub const INTRODUCED: u64 = 1 << 63;

/// The number that the peer has for a channel.
#[inline]
pub fn other_end(channel: u64) -> u64 {
    channel ^ (channel >> 63)
}

/// Who knows of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// Only the peer, whose stream has begun.
    Nobody,
    /// The user got it to reply on.
    Replier,
    /// The user made it.
    User,
}

pub struct Endpoint {
    /// `conn` while it takes operations, and otherwise no connection.
    route: Key,
    conn: Key,
    channel: u64,
    ops: usize,
    holder: Holder,
    is_closing: bool,
    failure: Option<Error>,
}

impl Endpoint {
    #[inline]
    pub fn route(&self) -> Key {
        self.route
    }

    pub fn conn(&self) -> Key {
        self.conn
    }

    pub fn channel(&self) -> u64 {
        self.channel
    }

    /// The peer's number for the other end.
    #[inline]
    pub fn peer_channel(&self) -> u64 {
        other_end(self.channel)
    }

    pub fn ops(&self) -> usize {
        self.ops
    }

    pub fn has_ops(&self) -> bool {
        self.ops > 0
    }

    #[inline]
    pub fn holder(&self) -> Holder {
        self.holder
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }
}

#[cold]
pub fn closed() -> Error {
    Error::new(Status::InvalidParam, "the endpoint is closed")
}

#[derive(Default)]
pub struct Endpoints(Table<Endpoint>);

impl Endpoints {
    #[inline]
    pub fn get(&self, key: Key) -> Option<&Endpoint> {
        self.0.get(key)
    }

    /// The connection on which an endpoint's operations go, or why it takes none.
    #[inline]
    pub fn route(&self, id: EndpointId) -> Result<Key> {
        match self.0.get(id.0) {
            Some(endpoint) if endpoint.route != Key::NONE => Ok(endpoint.route),
            Some(Endpoint { failure: Some(error), is_closing: false, .. }) => Err(error.clone()),
            _ => Err(closed()),
        }
    }

    pub fn add(&mut self, conns: &mut Conns, conn: Key, channel: u64, holder: Holder) -> Key {
        conns[conn].endpoints += 1;
        let (ops, is_closing, failure) = Default::default();
        self.0.insert(Endpoint { route: conn, conn, channel, ops, holder, is_closing, failure })
    }

    /// Gives an endpoint another channel, on the same connection or another.
    pub fn rebind(&mut self, conns: &mut Conns, key: Key, conn: Key, channel: u64) {
        let endpoint = &mut self.0[key];
        conns[conn].endpoints += usize::from(endpoint.conn != conn);
        endpoint.route = if endpoint.route == Key::NONE { Key::NONE } else { conn };
        (endpoint.conn, endpoint.channel) = (conn, channel);
    }

    #[inline]
    pub fn set_holder(&mut self, key: Key, holder: Holder) {
        if let Some(endpoint) = self.0.get_mut(key) {
            endpoint.holder = holder;
        }
    }

    /// False if it is gone, or has failed before.
    pub fn fail(&mut self, key: Key, error: &Error) -> bool {
        let endpoint = self.0.get_mut(key).filter(|it| it.failure.is_none());
        endpoint.map(|it| (it.route, it.failure) = (Key::NONE, Some(error.clone()))).is_some()
    }

    /// Has it take no more operations.
    pub fn close(&mut self, key: Key) -> Result<&Endpoint> {
        let endpoint = self.0.get_mut(key).filter(|it| !it.is_closing).ok_or_else(closed)?;
        (endpoint.route, endpoint.is_closing) = (Key::NONE, true);
        Ok(endpoint)
    }

    pub fn remove(&mut self, conns: &mut Conns, key: Key) -> Option<Endpoint> {
        let endpoint = self.0.remove(key)?;
        if let Some(conn) = conns.get_mut(endpoint.conn) {
            (conn.endpoints, conn.may_be_unused) = (conn.endpoints - 1, true);
        }
        Some(endpoint)
    }

    #[inline]
    pub(super) fn begin(&mut self, key: Key) {
        if let Some(endpoint) = self.0.get_mut(key) {
            endpoint.ops += 1;
        }
    }

    /// True if a close has waited for that operation.
    #[inline]
    pub(super) fn end(&mut self, key: Key) -> bool {
        self.0.get_mut(key).is_some_and(|endpoint| {
            endpoint.ops -= 1;
            endpoint.is_closing && endpoint.ops == 0
        })
    }
}

impl Index<Key> for Endpoints {
    type Output = Endpoint;

    #[inline]
    fn index(&self, key: Key) -> &Endpoint {
        &self.0[key]
    }
}
