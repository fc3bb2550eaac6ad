//! The life of endpoints: making them, pairing them by channel, failing them and closing them.

mod channel;
mod close;
mod connect;
mod leave;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use foldhash::HashMap;
use ucs::{Error, Key, Status, engine::Watched};
use uct::cm::{Cm, Framing};
use wireup::{Address, Disconnect, Kind, PREFIX, Writer};

pub use close::Close;

use super::Parts;
use crate::{
    conn::{Deadline, Holder, INTRODUCED, Side},
    event::{EndpointId, Event},
    memory::Context,
    request::canceled,
};

/// What is known of an endpoint beside its route.
#[derive(Default)]
struct Life {
    peer: Option<Arc<Address>>,
    /// It was made from the worker's own address, to be paired with another such.
    is_twin: bool,
    connect_by: Option<Deadline>,
    /// It failed because the peer left in good order, and nothing was lost.
    is_harmless: bool,
    sockets: Option<Box<(SocketAddr, SocketAddr)>>,
    closing: Option<Box<close::Closing>>,
}

/// The endpoints of one connection.
#[derive(Default)]
struct Channels {
    by_number: BTreeMap<u64, Key>,
    next: u64,
    disconnect: Disconnect,
    /// Endpoints that wait for its outcome.
    waiting: Vec<Key>,
    has_said_goodbye: bool,
}

pub struct Registry {
    lives: Side<Life>,
    channels: Side<Channels>,
    cm: Cm,
    /// Clients that wait for a verdict, by channel.
    dialing: HashMap<u64, Key>,
    /// The second of two endpoints of this worker to each other, until the user asks for it.
    twin: Option<Key>,
    /// The endpoint that a handler was last given, which spares the next message a search.
    last_reply: Key,
    /// The worker is being destroyed, or its process is exiting.
    pub is_leaving: bool,
    /// How long it had been leaving when an outage last held it up.
    excused: Duration,
}

impl Registry {
    pub fn new(context: &Context, watched: &Watched) -> Self {
        let len = |prefix: &[u8]| wireup::packed_len(prefix.try_into().expect("a whole prefix"));
        let framing =
            Framing { prefix: PREFIX, len, rejection: Writer::new(Kind::Introduction).finish() };
        let cm = Cm::new(
            Arc::clone(&watched.control),
            context.settings(),
            context.clock().clone(),
            framing,
        );
        let (lives, channels, dialing, twin, excused) = Default::default();
        Self {
            lives,
            channels,
            cm,
            dialing,
            twin,
            last_reply: Key::NONE,
            is_leaving: false,
            excused,
        }
    }

    pub fn peer(&self, endpoint: Key) -> Option<&Arc<Address>> {
        self.lives.get(endpoint)?.peer.as_ref()
    }

    pub fn sockets(&self, endpoint: Key) -> Option<(SocketAddr, SocketAddr)> {
        self.lives.get(endpoint)?.sockets.as_deref().copied()
    }

    /// Closes every socket, and has no endpoint connect again.
    pub fn stop(&mut self) {
        self.cm.close_all();
        self.lives.values_mut().for_each(|life| life.peer = None);
    }
}

impl Parts {
    fn add_endpoint(&mut self, conn: Key, channel: u64, holder: Holder) -> Key {
        let key = self.net.endpoints.add(&mut self.net.conns, conn, channel, holder);
        self.registry.lives.entry(key).peer =
            self.net.conns[conn].peer().map(|it| Arc::clone(&it.1));
        self.registry.channels.entry(conn).by_number.insert(channel, key);
        key
    }

    /// Whether a listener introduced it, so that it ends with the endpoint that it is paired with.
    fn is_introduced(&mut self, key: Key) -> bool {
        self.net.endpoints[key].channel() & INTRODUCED != 0
            && !self.registry.lives.entry(key).is_twin
    }

    /// Whether it has failed only because its peer has left, with nothing outstanding.
    #[inline]
    pub(super) fn has_lost_nothing(&self, id: EndpointId) -> bool {
        self.net.endpoints.get(id.0).is_some_and(|it| it.failure().is_some() && !it.has_ops())
            && self.registry.lives.get(id.0).is_some_and(|life| life.is_harmless)
    }

    /// Marks an endpoint as failed, and tells whoever holds it. Its operations are left alone.
    fn fail_endpoint(&mut self, key: Key, error: &Error, is_harmless: bool) {
        if !self.net.endpoints.fail(key, error) {
            return;
        }
        let (life, endpoint) = (self.registry.lives.entry(key), &self.net.endpoints[key]);
        life.is_harmless = is_harmless;
        self.net.agenda.cancel(life.connect_by.take());
        match &mut life.closing {
            // That the peer has left is no fault of a close with nothing more to send.
            Some(_) if !endpoint.has_ops() && error.status() == Status::ConnectionReset => {}
            Some(closing) => closing.fail(error),
            None => {
                let holder = endpoint.holder();
                self.streams.end(&mut self.net, key, error);
                match holder {
                    Holder::Nobody => self.remove_endpoint(key),
                    _ => self
                        .net
                        .events
                        .push(Event::Failed(Box::new((EndpointId(key), error.clone())))),
                }
            }
        }
    }

    /// A connection is ready.
    pub(super) fn channels_are_ready(&mut self, conn: Key) {
        for endpoint in self.registry.channels.entry(conn).by_number.values() {
            self.net.agenda.cancel(self.registry.lives.entry(*endpoint).connect_by.take());
        }
        self.disconnect_if_unused(conn);
    }

    /// A connection has ended. Gives the endpoints that have waited for that.
    pub(super) fn fail_channels(
        &mut self,
        conn: Key,
        error: &Error,
        is_harmless: bool,
    ) -> Vec<Key> {
        let channels = self.registry.channels.remove(conn).unwrap_or_default();
        channels.by_number.into_values().for_each(|it| self.fail_endpoint(it, error, is_harmless));
        channels.waiting
    }

    /// Forgets an endpoint that has no operations.
    fn remove_endpoint(&mut self, key: Key) {
        self.streams.remove(&mut self.net, key);
        let Some(endpoint) = self.net.endpoints.remove(&mut self.net.conns, key) else { return };
        let (conn, registry) = (endpoint.conn(), &mut self.registry);
        self.net.agenda.cancel(registry.lives.remove(key).and_then(|life| life.connect_by));
        if registry.dialing.remove(&endpoint.channel()).is_some() {
            registry.cm.hang_up(key.bits());
        }
        if let Some(it) = registry.channels.get_mut(conn) {
            it.by_number.remove(&endpoint.channel());
        }
        if self
            .net
            .conns
            .get(conn)
            .is_some_and(|it| !it.is_connected() && !it.has_endpoints() && it.ops() > 0)
        {
            // A flush of the worker must not wait for a connection that nobody wants.
            self.abort_all(|op| op.conn() == conn, &canceled(), true);
        }
        self.disconnect_if_unused(conn);
    }
}
