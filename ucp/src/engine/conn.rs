//! A connection: the lanes to one peer, what waits to leave on them, and how it comes and goes.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use smallvec::SmallVec;
use ucs::{Error, Status};
use uct::{Caps, EpId, Medium};
use wireup::{Address, Lane, Link, Parting, PeerKey, Plan};

use super::{
    Key, State,
    flush::Unflushed,
    port::Bound,
    protocols::Protocols,
    pump::Starved,
    receive::Incoming,
    wire::{Ask, Note},
};
use crate::{
    Counters,
    flow::{self, AccountId, Timing},
};

bitflags::bitflags! {
    /// Reasons why a send cannot go straight to the transport.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Detour: u8 {
        const CONNECTING = 1 << 0;
        /// Earlier operations wait in `ordered` or `starved`.
        const QUEUED = 1 << 1;
        /// The lane gains from batches, and sends have followed each other without progress.
        const BURST = 1 << 2;
        /// A message could overtake an access from before a fence.
        const FENCED = 1 << 3;
    }
}

/// A lane that carries data.
#[derive(Debug)]
pub struct Rail {
    pub lane: Lane,
    /// `None` while a lane without messages connects, and once it has failed.
    pub link: Option<Link>,
    /// What both ends can do, or nothing if their domains register no memory.
    pub direct: Caps,
    pub bandwidth: u32,
}

pub struct Conn {
    pub main: Link,
    pub detour: Detour,
    pub batches: bool,
    /// The turn in which a send last went straight to the transport.
    pub sent_in: u32,
    /// A payload below this is sent as one frame.
    pub single_below: usize,
    pub credit: flow::Sender,
    /// For what arrives, once it is ready.
    pub account: AccountId,
    pub counters: Counters,
    pub incoming: Incoming,

    /// Whether it is in `State::active`.
    pub scheduled: bool,
    /// Frames that answer the peer. They leave first, and so never wait for the peer's answers.
    pub notes: VecDeque<Note>,
    pub asks: VecDeque<(Ask, Vec<u8>)>,
    /// The user's operations, which leave in order unless they have to wait for credit.
    pub ordered: VecDeque<Key>,
    pub starved: Starved,
    /// Transfers that the peer has asked for, or whose offer was matched.
    pub bulk: VecDeque<Key>,
    /// A send that comes before this time belongs to the burst, and may be held.
    pub burst_until: Duration,
    pub held_bytes: usize,
    /// The transport had no room at the last try.
    pub stalled: bool,
    /// Whether it is in `State::roomy`.
    pub is_roomy: bool,
    /// Operations that refer to it.
    pub ops: usize,

    /// The main lane first.
    pub rails: SmallVec<[Rail; 2]>,
    pub protocols: Protocols,
    pub rma: Unflushed,
    /// Whether it is in `State::touched`.
    pub touched: bool,
    /// The peer has been seen to count on its offers being buffered.
    pub buffers_offers: bool,
    /// The peer's unmatched offers, by its id for them.
    pub offers: HashMap<u64, Key>,

    /// `None` for a connection that only holds one endpoint's operations until it has a real one.
    pub peer: Option<(PeerKey, Arc<Address>)>,
    /// Endpoints by their channel.
    pub channels: BTreeMap<u64, Key>,
    pub next_channel: u64,
    pub parting: Parting,
    /// An endpoint has closed, so the connection may be unused.
    pub may_part: bool,
    /// Endpoints that wait for the outcome of parting.
    pub waiting: Vec<Key>,
    pub peer_left: bool,
    pub said_goodbye: bool,
}

impl Conn {
    pub fn new(peer: Option<(PeerKey, Arc<Address>)>) -> Self {
        Self {
            main: Link { iface: 0, ep: EpId(u32::MAX) },
            detour: Detour::CONNECTING,
            batches: false,
            sent_in: 0,
            single_below: 0,
            credit: flow::Sender::default(),
            account: AccountId::NONE,
            counters: Counters::default(),
            incoming: Incoming::Nothing,
            scheduled: false,
            notes: VecDeque::new(),
            asks: VecDeque::new(),
            ordered: VecDeque::new(),
            starved: Starved::default(),
            bulk: VecDeque::new(),
            burst_until: Duration::ZERO,
            held_bytes: 0,
            stalled: false,
            is_roomy: false,
            ops: 0,
            rails: SmallVec::new(),
            protocols: Protocols::default(),
            rma: Unflushed::default(),
            touched: false,
            buffers_offers: false,
            offers: HashMap::default(),
            peer,
            channels: BTreeMap::new(),
            next_channel: 0,
            parting: Parting::default(),
            may_part: false,
            waiting: Vec::new(),
            peer_left: false,
            said_goodbye: false,
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        !self.detour.contains(Detour::CONNECTING)
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        self.notes.len() + self.asks.len() + self.ordered.len() + self.bulk.len() > 0
            || !self.starved.is_empty()
    }

    /// A tagged payload of this length or more is offered at the receiver's wish.
    pub fn eager_below(&self) -> usize {
        let is_asked = self.credit.wants_rendezvous() && self.protocols.is_automatic;
        if is_asked { flow::SHORT + 1 } else { usize::MAX }
    }

    #[inline(always)]
    pub fn count_sent(&mut self, len: usize) {
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += len as u64;
    }

    #[inline(always)]
    pub fn count_received(&mut self, len: usize) {
        self.counters.messages_received += 1;
        self.counters.bytes_received = self.counters.bytes_received.wrapping_add(len as u64);
    }
}

impl State {
    /// The connection to a peer, made now if there is none.
    pub(super) fn conn_to(&mut self, key: PeerKey, address: &Arc<Address>) -> Key {
        let Self { by_peer, conns, .. } = self;
        *by_peer
            .entry(key)
            .or_insert_with(|| conns.insert(Conn::new(Some((key, Arc::clone(address))))))
    }

    #[inline]
    pub(super) fn note(&mut self, key: Key, kind: u64, about: u64, value: u64) {
        if let Some(conn) = self.conns.get_mut(key) {
            conn.notes.push_back(Note::new(kind, about, value));
            self.schedule(key);
        }
    }

    pub(super) fn ask(&mut self, key: Key, ask: Ask, exposure: Vec<u8>) {
        self.conns[key].asks.push_back((ask, exposure));
        self.schedule(key);
    }

    /// Wireup has finished.
    pub(super) fn open_conn(
        &mut self,
        peer: PeerKey,
        address: &Arc<Address>,
        plan: &Plan,
        links: &[Option<Link>],
    ) {
        let key = self.conn_to(peer, address);
        let mut rails = SmallVec::<[Rail; 2]>::new();
        for (place, (&lane, &link)) in plan.lanes.iter().zip(links).enumerate() {
            let own_link =
                if link.is_none() { self.connect_link(lane, address).ok() } else { None };
            if let Some(link) = link.or(own_link) {
                self.bind(link, Bound::To(key));
            }
            if place >= plan.main() {
                let (attr, remote) = (self.ports.attr(lane.local), address.iface(lane.remote));
                let (caps, bandwidth) =
                    remote.map_or((Caps::empty(), 0), |it| (it.caps, it.bandwidth_mib_s));
                let registers = self.context.0.domains[usize::from(lane.local)].attr.registers;
                let direct = if registers { attr.caps & caps } else { Caps::empty() };
                rails.push(Rail {
                    lane,
                    link,
                    direct,
                    bandwidth: bandwidth.min(attr.cost.bandwidth_mib_s).max(1),
                });
                self.ports.0[usize::from(lane.local)].lanes += usize::from(link.is_some());
            }
            if let Some(link) = own_link {
                self.links.own.push((key, link));
            }
        }
        let conn = &mut self.conns[key];
        conn.main = rails[0].link.expect("the main lane carries messages");
        let (attr, settings) = (self.ports.attr(conn.main.iface), self.context.settings());
        let md = self.context.0.domains[usize::from(conn.main.iface)].attr;
        let (cached, same_host) =
            (crate::memory::unmaps_are_reported(), address.host == ucs::log::host_name());
        conn.protocols = Protocols::new(attr, md, &rails, settings, cached, same_host);
        conn.single_below = conn.protocols.single_below();
        let timing = if attr.medium == Medium::Socket { Timing::Late } else { Timing::Early };
        conn.account = self.flow.open((key, Arc::clone(address)), timing);
        conn.batches = attr.caps.contains(Caps::BATCH);
        conn.rails = rails;
        conn.peer = Some((peer, Arc::clone(address)));
        conn.detour.remove(Detour::CONNECTING);
        for endpoint in conn.channels.values() {
            self.deadlines.cancel(self.endpoints[*endpoint].connect_by.take());
        }
        self.announce(key, plan);
        self.pace.survey_soon();
        self.schedule(key);
        self.part_if_unused(key);
    }

    /// Ends a connection, and with it everything that depends on it. It calls transports.
    pub(super) fn end_conn(&mut self, key: Key, error: &Error) {
        self.settle_tally();
        let Some(conn) = self.conns.remove(key) else { return };
        if let Some((peer, _)) = conn.peer {
            ucs::log!(Debug, "a connection has ended: {error}");
            self.log_traffic(&conn);
            self.by_peer.remove(&peer);
            for rail in conn.rails.iter().filter(|rail| rail.link.is_some()) {
                let port = &mut self.ports.0[usize::from(rail.lane.local)];
                port.lanes -= usize::from(port.attr.caps.contains(Caps::AM_BCOPY));
            }
            self.close_links(key, peer);
        }
        if conn.rma.has_writes() {
            self.lost_writes = Some(error.clone());
        }
        // A peer that has left in good order owes a flush nothing, unless it was written to.
        let harmless = conn.peer_left && !conn.rma.has_writes();
        for endpoint in conn.channels.values() {
            self.fail_endpoint(*endpoint, error, harmless);
        }
        self.drop_arrivals(&conn, error);
        self.flow.close(conn.account);
        if conn.ops > 0 {
            self.abort_ops(|op| op.conn == key, error, harmless);
        }
        for endpoint in conn.waiting {
            self.attach(endpoint);
        }
    }

    /// The error for a link of a ready connection that has failed.
    pub(super) fn loss(&self, key: Key, link: Link, error: Error) -> Error {
        let conn = &self.conns[key];
        let peer = conn.peer.as_ref().map(|(_, address)| address.to_string()).unwrap_or_default();
        if conn.peer_left {
            return Error::new(
                Status::ConnectionReset,
                format!("peer {peer} has destroyed its worker"),
            );
        }
        let resource = &self.context.0.domains[usize::from(link.iface)].resource;
        error.context(format_args!("lost peer {peer} on {resource}"))
    }
}
