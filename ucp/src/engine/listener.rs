//! Client and server. A listener's socket only swaps addresses and the verdict; wireup follows.
//!
//! ```text
//! client: prefix | channel u64 | client id u64 | worker address
//! server: prefix | its worker address, or nothing for a rejection
//! ```

use std::{net::SocketAddr, sync::Arc, time::Duration};

use foldhash::HashMap;
use ucs::{Error, Result, Status, engine::Watched};
use uct::cm::{self, Cm, Framing, Notice};
use wireup::{Address, Kind, PREFIX, Reader, Writer};

use super::{Key, State, endpoint::INTRODUCED, wire::Note};
use crate::{
    Context,
    raw::{ConnectRequest, EndpointId, ListenerId, Queued},
};

pub struct Lobby {
    pub cm: Cm,
    /// Clients that wait for a verdict, by channel.
    pub dialing: HashMap<u64, Key>,
    /// The second of two endpoints of this worker to each other, until the user asks for it.
    pub twin: Option<Key>,
}

impl Lobby {
    pub fn new(context: &Context, watched: &Watched) -> Self {
        let framing = Framing {
            prefix: PREFIX,
            len: |prefix| wireup::packed_len(prefix.try_into().expect("a whole prefix")),
            rejection: Writer::new(Kind::Introduction).finish(),
        };
        let control = Arc::clone(&watched.control);
        let cm = Cm::new(control, context.settings(), context.clock().clone(), framing);
        Self { cm, dialing: HashMap::default(), twin: None }
    }
}

/// A client that waits for a verdict. Dropping it rejects it.
#[derive(Debug)]
pub struct Caller {
    socket: cm::Caller,
    address: Arc<Address>,
    channel: u64,
    client_id: u64,
}

impl Caller {
    fn new(socket: cm::Caller) -> Result<Self> {
        let mut hello = Reader::new(Kind::Introduction, socket.hello())?;
        let (channel, client_id) = (hello.u64()?, hello.u64()?);
        let address = Arc::new(Address::unpack(hello.rest())?);
        Ok(Self { socket, address, channel, client_id })
    }

    /// Where it calls from.
    pub fn client_address(&self) -> SocketAddr {
        self.socket.sockets().1
    }

    /// The number that it gave when it dialled.
    pub fn client_id(&self) -> u64 {
        self.client_id
    }
}

impl State {
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        self.lobby.cm.listen(address).map(|(id, bound)| (ListenerId(id), bound))
    }

    pub fn close_listener(&mut self, id: ListenerId) {
        self.lobby.cm.close_listener(id.0);
    }

    pub fn dial(
        &mut self,
        server: SocketAddr,
        local: Option<SocketAddr>,
        client_id: u64,
        limit: Option<Duration>,
    ) -> Result<EndpointId> {
        let channel = (ucs::random::<u64>()? | INTRODUCED) & !1;
        let mut hello = Writer::new(Kind::Introduction);
        hello.u64(channel).u64(client_id).raw(&self.own.pack());
        self.lobby.cm.dial(self.endpoints.next_key().bits(), server, local, hello.finish())?;
        let key = self.unattached_endpoint(channel, limit);
        self.lobby.dialing.insert(channel, key);
        self.take_notices();
        self.pace.rouse();
        Ok(EndpointId(key))
    }

    pub fn accept(&mut self, caller: Caller) -> Result<EndpointId> {
        self.select(&caller.address, &[]).plan?;
        let (sockets, mut verdict) = (caller.socket.sockets(), Writer::new(Kind::Introduction));
        verdict.raw(&self.own.pack());
        caller.socket.accept(verdict.finish())?;
        let key = self.unattached_endpoint(caller.channel | INTRODUCED | 1, None);
        let endpoint = &mut self.endpoints[key];
        endpoint.sockets = Some(Box::new(sockets));
        let (conn, channel) = (endpoint.conn, endpoint.peer_channel());
        self.note(conn, Note::OPEN, channel, 0);
        self.introduce(key, caller.address);
        Ok(EndpointId(key))
    }

    pub(super) fn serve_lobby(&mut self, token: u64) {
        self.lobby.cm.serve(token);
        self.take_notices();
    }

    fn take_notices(&mut self) {
        while let Some(notice) = self.lobby.cm.poll() {
            match notice {
                Notice::Called(id, socket) => match Caller::new(socket) {
                    Ok(caller) => {
                        let request = ConnectRequest { listener: ListenerId(id), caller };
                        self.events.push(Queued::Connect(Box::new(request)));
                    }
                    Err(error) => ucs::log!(Debug, "a listener has dropped a stranger: {error}"),
                },
                Notice::Reached { name, sockets } => {
                    if let Some(endpoint) = self.endpoints.get_mut(Key::from_bits(name)) {
                        endpoint.sockets = Some(Box::new(sockets));
                    }
                }
                Notice::Verdict { name, server, verdict: heard } => {
                    self.judged(Key::from_bits(name), server, heard.and_then(|it| verdict(&it)));
                }
            }
        }
    }

    fn judged(&mut self, endpoint: Key, server: SocketAddr, verdict: Result<Address>) {
        let Some(channel) = self.endpoints.get(endpoint).map(|it| it.channel) else { return };
        match (self.lobby.dialing.remove(&channel), verdict) {
            (None, _) => {}
            (_, Ok(address)) => self.introduce(endpoint, Arc::new(address)),
            (_, Err(error)) => {
                self.give_up_connecting(endpoint, error.context(format_args!("server {server}")));
            }
        }
    }
}

fn verdict(heard: &[u8]) -> Result<Address> {
    match Reader::new(Kind::Introduction, heard)?.rest() {
        [] => Err(Error::new(Status::Rejected, "it has rejected the connection")),
        address => Address::unpack(address),
    }
}
