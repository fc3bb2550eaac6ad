//! Making endpoints: from a worker's address, or through a listener. A listener's socket only swaps
//! addresses and the verdict, and wireup follows.
//!
//! ```text
//! client: prefix | channel u64 | client id u64 | worker address
//! server: prefix | its worker address, or nothing for a rejection
//! ```

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use ucs::{Error, Key, Result, Status};
use uct::cm::{self, Cm, ListenerId, Notice};
use wireup::{Address, Kind, PeerKey, Reader, Writer};

use super::super::Worker;
use crate::{
    conn::{Due, Holder, INTRODUCED},
    event::{Caller, EndpointId, Event},
    wire::Note,
};

impl Worker {
    /// A user's endpoint that collects operations until it is attached to its peer's connection.
    fn unattached_endpoint(&mut self, channel: u64, limit: Option<Duration>) -> Key {
        let (conn, parts) = (self.parts.net.conns.add_placeholder(), &mut self.parts);
        let key = parts.add_endpoint(conn, channel, Holder::User);
        parts.registry.lives.entry(key).connect_by =
            limit.map(|it| parts.net.agenda.after(it, Due::Connect(key)));
        key
    }

    /// Gives the user an endpoint that exists already, unless it takes no more operations.
    fn adopt(&mut self, key: Key) -> Option<EndpointId> {
        let parts = &mut self.parts;
        parts.net.endpoints.route(EndpointId(key)).ok()?;
        parts.net.endpoints.set_holder(key, Holder::User);
        parts.streams.list(&parts.net, key);
        Some(EndpointId(key))
    }

    pub fn connect(&mut self, address: &[u8], limit: Option<Duration>) -> Result<EndpointId> {
        let address = Arc::new(Address::unpack(address)?);
        match self.parts.net.conns.of_peer(PeerKey::of(&address)) {
            None => drop(self.select(&address, &[], false).plan?),
            Some(conn) => {
                let channels = self.parts.registry.channels.entry(conn);
                let opened = channels
                    .by_number
                    .get(&channels.next)
                    .filter(|_| !channels.disconnect.is_under_way());
                if let Some(id) = opened.copied().and_then(|key| self.adopt(key)) {
                    self.parts.registry.channels.entry(conn).next += 1;
                    return Ok(id);
                }
            }
        }
        let key = self.unattached_endpoint(0, limit);
        Ok(self.introduce(key, address))
    }

    /// Like [`connect`](Self::connect), but pairs every two endpoints to this worker itself.
    pub fn connect_in_pairs(&mut self, address: &[u8]) -> Result<EndpointId> {
        let peer = Arc::new(Address::unpack(address)?);
        if peer.identity != self.parts.own.identity {
            return self.connect(address, None);
        } else if let Some(second) = self.parts.registry.twin.take().and_then(|key| self.adopt(key))
        {
            return Ok(second);
        }
        self.select(&peer, &[], false).plan?;
        let channel = ucs::random::<u64>()? | INTRODUCED;
        let [first, second] = [channel, channel ^ 1].map(|channel| {
            let key = self.unattached_endpoint(channel, None);
            self.parts.registry.lives.entry(key).is_twin = true;
            self.introduce(key, Arc::clone(&peer))
        });
        self.parts.net.endpoints.set_holder(second.0, Holder::Nobody);
        self.parts.registry.twin = Some(second.0);
        Ok(first)
    }

    /// Tells an unattached endpoint who its peer is.
    fn introduce(&mut self, key: Key, peer: Arc<Address>) -> EndpointId {
        self.parts.registry.lives.entry(key).peer = Some(peer);
        self.attach(key);
        self.follow_up();
        self.parts.pace.rouse();
        EndpointId(key)
    }

    /// Moves an unattached endpoint to its peer's connection, and starts wireup if that is new.
    pub(in crate::worker) fn attach(&mut self, key: Key) {
        let parts = &mut self.parts;
        let Some(address) = parts.registry.peer(key).filter(|_| parts.is_unattached(key)).cloned()
        else {
            return;
        };
        let conn = parts.net.conns.for_peer(PeerKey::of(&address), &address);
        let (channels, channel) =
            (parts.registry.channels.entry(conn), parts.net.endpoints[key].channel());
        if channels.disconnect.is_under_way() {
            // Its peer may use the channel before this side knows that the connection stays.
            parts.registry.dialing.extend((channel & INTRODUCED != 0).then_some((channel, key)));
            return channels.waiting.push(key);
        }
        parts.move_endpoint(key, conn);
        if !parts.net.conns[conn].is_connected() {
            self.with_wireup(|wireup, worker| wireup.want(worker, &address));
        }
    }

    /// Fails an endpoint that is not connected yet, and everything posted on it.
    pub(in crate::worker) fn give_up_connecting(&mut self, key: Key, error: Error) {
        let parts = &mut self.parts;
        let Some(conn) = parts.net.endpoints.get(key).map(|endpoint| endpoint.conn()) else {
            return;
        };
        parts.fail_endpoint(key, &error, false);
        parts.abort_all(|op| op.endpoint() == key, &error, false);
        let has_failed =
            |key: &Key| parts.net.endpoints.get(*key).is_none_or(|it| it.failure().is_some());
        if parts.net.conns.get(conn).is_some_and(|it| !it.is_connected())
            && parts
                .registry
                .channels
                .get(conn)
                .is_none_or(|it| it.by_number.values().all(has_failed))
        {
            self.end_conn(conn, &error);
        }
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.parts.registry.cm.listen(address)
    }

    pub fn close_listener(&mut self, id: ListenerId) {
        self.parts.registry.cm.close_listener(id);
    }

    pub fn dial(
        &mut self,
        server: SocketAddr,
        local: Option<SocketAddr>,
        client_id: u64,
        limit: Option<Duration>,
    ) -> Result<EndpointId> {
        self.dial_by(client_id, limit, |cm, name, hello| cm.dial(name, server, local, hello))
    }

    pub fn dial_host(
        &mut self,
        (host, port): (&str, u16),
        client_id: u64,
        limit: Option<Duration>,
    ) -> Result<EndpointId> {
        let (shown, server) = (format!("{}:{port}", host.escape_debug()), (host.to_owned(), port));
        let look_up = move || server.to_socket_addrs().map(Iterator::collect);
        self.dial_by(client_id, limit, |cm, name, hello| cm.dial_host(name, shown, look_up, hello))
    }

    fn dial_by(
        &mut self,
        client_id: u64,
        limit: Option<Duration>,
        call: impl FnOnce(&mut Cm, u64, Vec<u8>) -> Result<()>,
    ) -> Result<EndpointId> {
        let (channel, mut hello) =
            ((ucs::random::<u64>()? | INTRODUCED) & !1, Writer::new(Kind::Introduction));
        hello.u64(channel).u64(client_id).raw(&self.address(false));
        let key = self.unattached_endpoint(channel, limit);
        let dialled = call(&mut self.parts.registry.cm, key.bits(), hello.finish());
        dialled.inspect_err(|_| self.parts.remove_endpoint(key))?;
        self.parts.registry.dialing.insert(channel, key);
        self.take_notices();
        self.parts.pace.rouse();
        Ok(EndpointId(key))
    }

    pub fn accept(&mut self, caller: Caller) -> Result<EndpointId> {
        self.select(&caller.address, &[], false).plan?;
        let (sockets, mut verdict) = (caller.socket.sockets(), Writer::new(Kind::Introduction));
        verdict.raw(&self.address(false));
        caller.socket.accept(verdict.finish())?;
        let (key, parts) =
            (self.unattached_endpoint(caller.channel | INTRODUCED | 1, None), &mut self.parts);
        parts.registry.lives.entry(key).sockets = Some(Box::new(sockets));
        parts.net.note(
            parts.net.endpoints[key].conn(),
            Note::OPEN,
            parts.net.endpoints[key].peer_channel(),
            0,
        );
        Ok(self.introduce(key, caller.address))
    }

    pub(in crate::worker) fn serve_sockets(&mut self, token: u64) {
        self.parts.registry.cm.serve(token);
        self.take_notices();
    }

    fn take_notices(&mut self) {
        while let Some(notice) = self.parts.registry.cm.poll() {
            let (net, registry) = (&mut self.parts.net, &mut self.parts.registry);
            match notice {
                Notice::Called(listener, socket) => match caller(socket) {
                    Ok(caller) => net.events.push(Event::Connect(Box::new((listener, caller)))),
                    Err(error) => ucs::log!(Debug, "a listener has dropped a stranger: {error}"),
                },
                Notice::Reached { name, sockets } => registry
                    .lives
                    .get_mut(Key::from_bits(name))
                    .into_iter()
                    .for_each(|it| it.sockets = Some(sockets.into())),
                Notice::Verdict { name, server, verdict } => {
                    let key = Key::from_bits(name);
                    let is_awaited = net
                        .endpoints
                        .get(key)
                        .and_then(|it| registry.dialing.remove(&it.channel()))
                        .is_some();
                    match verdict.and_then(|it| server_address(&it)) {
                        _ if !is_awaited => {}
                        Ok(address) => drop(self.introduce(key, Arc::new(address))),
                        Err(error) => self.give_up_connecting(
                            key,
                            error.context(format_args!("server {server}")),
                        ),
                    }
                }
            }
        }
    }
}

fn caller(socket: cm::Caller) -> Result<Caller> {
    let mut hello = Reader::new(Kind::Introduction, socket.hello())?;
    let (channel, client_id, address) =
        (hello.u64()?, hello.u64()?, Address::unpack(hello.rest())?);
    Ok(Caller { socket, address: Arc::new(address), channel, client_id })
}

fn server_address(verdict: &[u8]) -> Result<Address> {
    match Reader::new(Kind::Introduction, verdict)?.rest() {
        [] => Err(Error::new(Status::Rejected, "it has rejected the connection")),
        address => Address::unpack(address),
    }
}
