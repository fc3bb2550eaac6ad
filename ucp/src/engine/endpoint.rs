//! Endpoints: numbered channels on a connection.
//!
//! Channels made from a worker address count up from 0 on each side, which pairs them. A client
//! draws a random even number with the top bit set, and its server takes the next one. Two endpoints
//! of one worker that are paired with each other are numbered likewise.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use ucs::{Error, Result, Status};
use wireup::{Address, PeerKey};

use super::{
    Key, State,
    close::Closing,
    conn::{Conn, Detour},
    deadline::{Deadline, Due},
    op::canceled,
    stream::Stream,
    wire::Note,
};
use crate::raw::{EndpointId, Queued};

/// Marks the channels that a listener has introduced.
pub const INTRODUCED: u64 = 1 << 63;
/// Channels on one connection, past which a peer that opens another is cut off.
const MAX_CHANNELS: usize = 1 << 20;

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
    pub route: Key,
    pub conn: Key,
    pub channel: u64,
    pub holder: Holder,
    /// It was made from the worker's own address, to be paired with another such.
    is_twin: bool,
    pub peer: Option<Arc<Address>>,
    pub ops: usize,
    pub stream: Option<Box<Stream>>,
    pub connect_by: Option<Deadline>,
    pub closing: Option<Box<Closing>>,
    pub failure: Option<Error>,
    /// It failed because the peer left in good order, and nothing was lost.
    pub harmless: bool,
    pub sockets: Option<Box<(SocketAddr, SocketAddr)>>,
}

impl Endpoint {
    /// The peer's number for the other end.
    pub fn peer_channel(&self) -> u64 {
        self.channel ^ (self.channel >> 63)
    }

    /// Whether a listener introduced it, so that it ends with the endpoint that it is paired with.
    pub fn is_introduced(&self) -> bool {
        self.channel & INTRODUCED != 0 && !self.is_twin
    }
}

#[cold]
pub fn closed() -> Error {
    Error::new(Status::InvalidParam, "the endpoint is closed")
}

impl State {
    /// The connection on which an endpoint's operations go, or why it takes none.
    #[inline]
    pub(super) fn route(&self, id: EndpointId) -> Result<Key> {
        match self.endpoints.get(id.0) {
            Some(endpoint) if endpoint.route != Key::NONE => Ok(endpoint.route),
            Some(Endpoint { failure: Some(error), closing: None, .. }) => Err(error.clone()),
            _ => Err(closed()),
        }
    }

    /// The connection that has the channels for what arrives on `conn`.
    #[inline]
    pub(super) fn home(&self, conn: Key) -> Key {
        match self.conns[conn].peer {
            Some((PeerKey { worker, mirror: true }, _)) => {
                self.by_peer.get(&PeerKey { worker, mirror: false }).copied().unwrap_or(conn)
            }
            _ => conn,
        }
    }

    fn add_endpoint(&mut self, conn: Key, channel: u64, holder: Holder) -> Key {
        let key = self.endpoints.insert(Endpoint {
            route: conn,
            conn,
            channel,
            holder,
            is_twin: false,
            peer: self.conns[conn].peer.as_ref().map(|(_, address)| Arc::clone(address)),
            ops: 0,
            stream: None,
            connect_by: None,
            closing: None,
            failure: None,
            harmless: false,
            sockets: None,
        });
        self.conns[conn].channels.insert(channel, key);
        key
    }

    /// A user's endpoint that collects operations until it is attached to its peer's connection.
    pub(super) fn unattached_endpoint(&mut self, channel: u64, limit: Option<Duration>) -> Key {
        let conn = self.conns.insert(Conn::new(None));
        let key = self.add_endpoint(conn, channel, Holder::User);
        self.endpoints[key].connect_by = limit.map(|limit| self.after(limit, Due::Connect(key)));
        key
    }

    pub fn connect(&mut self, address: &[u8], limit: Option<Duration>) -> Result<EndpointId> {
        let address = Arc::new(Address::unpack(address)?);
        match self.by_peer.get(&PeerKey::of(&address)).map(|&conn| &mut self.conns[conn]) {
            None => drop(self.select(&address, &[]).plan?),
            Some(Conn { peer: Some((_, known)), .. }) if known.identity != address.identity => {
                return Err(Error::new(Status::InvalidParam, "the worker address is damaged"));
            }
            Some(conn) => {
                if let Some(&opened) = conn.channels.get(&conn.next_channel).filter(|it| {
                    !conn.parting.is_under_way() && self.endpoints[**it].route != Key::NONE
                }) {
                    conn.next_channel += 1;
                    self.endpoints[opened].holder = Holder::User;
                    self.note_readable(opened);
                    return Ok(EndpointId(opened));
                }
            }
        }
        let key = self.unattached_endpoint(0, limit);
        self.introduce(key, address);
        Ok(EndpointId(key))
    }

    /// Like [`connect`](Self::connect), but pairs every two endpoints to this worker itself.
    pub fn connect_in_pairs(&mut self, address: &[u8]) -> Result<EndpointId> {
        let peer = Arc::new(Address::unpack(address)?);
        if peer.identity != self.own.identity {
            return self.connect(address, None);
        }
        let is_open = |key: &Key| self.endpoints.get(*key).is_some_and(|it| it.route != Key::NONE);
        if let Some(second) = self.lobby.twin.take().filter(is_open) {
            self.endpoints[second].holder = Holder::User;
            self.note_readable(second);
            return Ok(EndpointId(second));
        }
        self.select(&peer, &[]).plan?;
        let channel = ucs::random::<u64>()? | INTRODUCED;
        let [first, second] = [channel, channel ^ 1].map(|channel| {
            let key = self.unattached_endpoint(channel, None);
            self.endpoints[key].is_twin = true;
            self.introduce(key, Arc::clone(&peer));
            key
        });
        self.endpoints.get_mut(second).into_iter().for_each(|it| it.holder = Holder::Nobody);
        self.lobby.twin = Some(second);
        Ok(EndpointId(first))
    }

    /// Tells an unattached endpoint who its peer is.
    pub(super) fn introduce(&mut self, key: Key, peer: Arc<Address>) {
        self.endpoints[key].peer = Some(peer);
        self.attach(key);
        self.follow_up();
        self.pace.rouse();
    }

    /// Moves an unattached endpoint to its peer's connection, and starts wireup if that is new.
    pub(super) fn attach(&mut self, key: Key) {
        let unattached =
            |it: &&Endpoint| self.conns.get(it.conn).is_some_and(|conn| conn.peer.is_none());
        let Some(address) =
            self.endpoints.get(key).filter(unattached).and_then(|it| it.peer.clone())
        else {
            return;
        };
        let conn = self.conn_to(PeerKey::of(&address), &address);
        if self.conns[conn].parting.is_under_way() {
            // Its peer may use the channel before this side knows that the connection stays.
            let channel = self.endpoints[key].channel;
            self.lobby.dialing.extend((channel & INTRODUCED != 0).then_some((channel, key)));
            return self.conns[conn].waiting.push(key);
        }
        self.move_endpoint(key, conn);
        if !self.conns[conn].is_ready() {
            self.with_wireup(|wireup, state| wireup.want(state, &address));
        }
    }

    /// Attaches the endpoints that wait for the outcome of a parting, as far as the one that gets
    /// the channel `last`.
    pub(super) fn end_waiting(&mut self, conn: Key, last: u64) {
        for key in std::mem::take(&mut self.conns[conn].waiting) {
            let own = self.endpoints.get(key).and_then(|it| self.conns.get(it.conn));
            if self.conns[conn].next_channel > last {
                self.conns[conn].waiting.push(key);
            } else if own.is_some_and(|own| own.peer.is_none()) {
                self.move_endpoint(key, conn);
            }
        }
    }

    fn move_endpoint(&mut self, key: Key, to: Key) {
        let endpoint = &mut self.endpoints[key];
        let Some(mut old) = self.conns.remove(endpoint.conn) else { return };
        self.lobby.dialing.remove(&endpoint.channel);
        let conn = &mut self.conns[to];
        if endpoint.channel & INTRODUCED == 0 {
            endpoint.channel = conn.next_channel;
            conn.next_channel += 1;
        }
        endpoint.conn = to;
        endpoint.route = if endpoint.closing.is_some() { Key::NONE } else { to };
        endpoint.peer = conn.peer.as_ref().map(|(_, address)| Arc::clone(address));
        if conn.is_ready() {
            self.deadlines.cancel(endpoint.connect_by.take());
        }
        for op in &old.ordered {
            self.ops.get_mut(*op).into_iter().for_each(|op| op.conn = to);
        }
        conn.ops += old.ops;
        conn.rma.queued += old.rma.queued;
        conn.rma.fenced |= old.rma.fenced;
        conn.notes.append(&mut old.notes);
        conn.ordered.append(&mut old.ordered);
        if !conn.ordered.is_empty() {
            conn.detour.insert(Detour::QUEUED);
        }
        if let Some(opened) = conn.channels.insert(endpoint.channel, key) {
            // The peer opened the channel while this endpoint waited. If the user has that one as
            // well, it lives on under a number that pairs with nothing.
            let spare = opened.bits() >> 1 | INTRODUCED >> 1;
            conn.channels.insert(spare, opened);
            self.endpoints[opened].channel = spare;
            self.take_over_stream(key, opened);
            if self.endpoints[opened].holder == Holder::Nobody {
                self.remove_endpoint(opened);
            }
        }
        self.touch(to);
        self.schedule(to);
    }

    /// The endpoint for a channel that a frame names. One that the user has yet to make is opened,
    /// and with `reopen` so is one that the user has closed.
    #[inline]
    pub(super) fn channel(&mut self, conn: Key, channel: u64, reopen: bool) -> Option<Key> {
        let known = self.conns[self.home(conn)].channels.get(&channel).copied();
        known.or_else(|| self.new_channel(conn, channel, reopen))
    }

    #[cold]
    fn new_channel(&mut self, conn: Key, channel: u64, reopen: bool) -> Option<Key> {
        let home = self.home(conn);
        let it = &self.conns[home];
        if channel & INTRODUCED != 0 {
            // The server's first words may come before its verdict does.
            let key = self.lobby.dialing.remove(&channel)?;
            self.endpoints
                .get(key)
                .filter(|it| self.conns.get(it.conn).is_some_and(|conn| conn.peer.is_none()))?;
            self.move_endpoint(key, home);
            return Some(key);
        }
        if !reopen && channel < it.next_channel {
            return None;
        }
        // The peer uses the connection, so it stays, and the user may have made this endpoint.
        self.end_waiting(home, channel);
        let it = &self.conns[home];
        if let Some(&key) = it.channels.get(&channel) {
            return Some(key);
        }
        if it.channels.len() >= MAX_CHANNELS {
            let link = self.conns[conn].main;
            self.breach(conn, link, "data for another endpoint, while it had 1,048,576");
            return None;
        }
        Some(self.add_endpoint(home, channel, Holder::Nobody))
    }

    pub(super) fn reply_endpoint(&mut self, conn: Key, channel: u64) -> Option<Key> {
        let key = self.channel(conn, channel, true)?;
        let endpoint = &mut self.endpoints[key];
        if endpoint.holder == Holder::Nobody {
            endpoint.holder = Holder::Replier;
        }
        endpoint.closing.is_none().then_some(key)
    }

    pub(super) fn on_open(&mut self, conn: Key, channel: u64) {
        if self.channel(conn, channel | INTRODUCED, false).is_none() {
            self.note(conn, Note::CLOSE, channel ^ 1, 0);
        }
    }

    /// Marks an endpoint as failed, and tells whoever holds it. Its operations are left alone.
    pub(super) fn fail_endpoint(&mut self, key: Key, error: &Error, harmless: bool) {
        let Some(endpoint) = self.endpoints.get_mut(key).filter(|it| it.failure.is_none()) else {
            return;
        };
        (endpoint.route, endpoint.failure, endpoint.harmless) =
            (Key::NONE, Some(error.clone()), harmless);
        self.deadlines.cancel(endpoint.connect_by.take());
        let (holder, pending) = (endpoint.holder, endpoint.ops > 0);
        if let Some(closing) = &mut endpoint.closing {
            // That the peer has left is no fault of a close with nothing more to send.
            if pending || error.status() != Status::ConnectionReset {
                closing.error.get_or_insert_with(|| error.clone());
            }
            return;
        }
        self.end_stream(key, error);
        match holder {
            Holder::Nobody => self.remove_endpoint(key),
            _ => self.events.push(Queued::Failed(EndpointId(key), error.clone())),
        }
    }

    /// Fails an endpoint that is not connected yet, and everything posted on it.
    pub(super) fn give_up_connecting(&mut self, key: Key, error: Error) {
        let Some(conn) = self.endpoints.get(key).map(|endpoint| endpoint.conn) else { return };
        self.fail_endpoint(key, &error, false);
        self.abort_ops(|op| op.endpoint == key, &error, false);
        let is_dead = |key: &Key| self.endpoints.get(*key).is_none_or(|it| it.failure.is_some());
        if self
            .conns
            .get(conn)
            .is_some_and(|it| !it.is_ready() && it.channels.values().all(is_dead))
        {
            self.end_conn(conn, &error);
        }
    }

    /// Forgets an endpoint that has no operations.
    pub(super) fn remove_endpoint(&mut self, key: Key) {
        self.drop_stream(key);
        let Some(endpoint) = self.endpoints.remove(key) else { return };
        self.deadlines.cancel(endpoint.connect_by);
        if self.lobby.dialing.remove(&endpoint.channel).is_some() {
            self.lobby.cm.hang_up(key.bits());
        }
        if let Some(conn) = self.conns.get_mut(endpoint.conn) {
            conn.channels.remove(&endpoint.channel);
            conn.may_part = true;
            if !conn.is_ready() && conn.channels.is_empty() {
                // A flush of the worker must not wait for a connection that nobody wants.
                self.abort_ops(|op| op.conn == endpoint.conn, &canceled(), true);
            }
            self.part_if_unused(endpoint.conn);
        }
    }
}
