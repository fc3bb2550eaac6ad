//! Runs wireup on the worker's interfaces, and handles the loss of links.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    task::Waker,
    time::Duration,
};

use ucs::{Error, Result, Span, Status};
use uct::{Caps, Iface, Medium, Peer, Refused};
use wireup::{
    Address, Fabric, Failure, IfaceEntry, Lane, Link, PeerKey, Plan, Selection, Site, Wireup,
};

use super::{
    Key, State,
    deadline::Due,
    port::{Bound, piece_of},
    wire::{self, Breach},
};

/// Polls after which a lane that still delivers is taken to be busy with other peers.
const MAX_DRAIN: usize = 4096;
/// The pause before a peer that no path has reached is called again.
const CALL_PAUSE: Duration = Duration::from_secs(1);
/// How long a plain TCP connect waits for a silent host.
const CONNECT_LIMIT: Duration = Duration::from_secs(127);
/// How long `exit` waits for a peer before transports leave what they can to the kernel.
const EXIT_GRACE: Duration = Duration::from_millis(250);

/// Work that arose while a transport was delivering, and that needs to call one.
pub enum Chore {
    Connected(Link),
    /// A frame on a link that no connection has yet.
    Frame(Link, u8, Vec<u8>),
    /// All the gets of a rendezvous receive have ended.
    Fetched(Key),
    End(Key, Error),
}

pub struct Links {
    /// `None` while it runs.
    wireup: Option<Wireup>,
    pub chores: VecDeque<Chore>,
    pub lost: VecDeque<(Link, Error)>,
    outbox: VecDeque<(Link, Vec<u8>)>,
    partial: BTreeMap<Link, Vec<u8>>,
    /// Links without messages, which wireup knows nothing of, with their connection.
    pub own: Vec<(Key, Link)>,
    strangers: usize,
    /// When each peer that has not answered yet was first called.
    calls: BTreeMap<PeerKey, Duration>,
    /// The user has been told that a peer is being called again.
    has_warned: bool,
    /// Why the worker has failed as a whole.
    failure: Option<Error>,
}

impl Links {
    pub fn new(own: &Arc<Address>) -> Self {
        Self {
            wireup: Some(Wireup::new(Arc::clone(own))),
            chores: VecDeque::new(),
            lost: VecDeque::new(),
            outbox: VecDeque::new(),
            partial: BTreeMap::new(),
            own: Vec::new(),
            strangers: 0,
            calls: BTreeMap::new(),
            has_warned: false,
            failure: None,
        }
    }

    /// Whether some connection is being made.
    pub fn is_busy(&self) -> bool {
        self.strangers > 0
            || !self.outbox.is_empty()
            || self.wireup.as_ref().is_none_or(Wireup::is_busy)
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        !(self.chores.is_empty() && self.lost.is_empty() && self.outbox.is_empty())
    }

    pub fn plan(&self, peer: PeerKey) -> Option<&Plan> {
        self.wireup.as_ref()?.plan(peer)
    }
}

impl State {
    pub(super) fn chore(&mut self, chore: Chore) {
        self.links.chores.push_back(chore);
        self.pace.has_work = true;
    }

    pub(super) fn link_lost(&mut self, link: Link, error: Error) {
        self.links.lost.push_back((link, error));
        self.pace.has_work = true;
    }

    pub(super) fn with_wireup(&mut self, run: impl FnOnce(&mut Wireup, &mut Self)) {
        let mut wireup = self.links.wireup.take().expect("wireup is not re-entered");
        run(&mut wireup, self);
        self.links.wireup = Some(wireup);
        self.pace.survey_soon();
    }

    pub(super) fn select(&self, peer: &Address, failures: &[Failure]) -> Selection {
        let name = peer.to_string();
        let reach = |local: u8, remote: &IfaceEntry| {
            let iface = self.ports.get(local);
            let iface =
                iface.ok_or_else(|| self.links.failure.clone().unwrap_or_else(shut_down))?;
            iface.reach(Peer { identity: &peer.identity, address: &remote.address, name: &name })
        };
        let (address, settings, unused) = (&*self.own, self.context.settings(), &self.unused[..]);
        let site = Site {
            address,
            settings,
            unused,
            attr: &|local| *self.ports.attr(local),
            reach: &reach,
        };
        wireup::select(&site, peer, failures)
    }

    fn toward<T>(
        &mut self,
        lane: Lane,
        peer: &Address,
        act: impl FnOnce(&mut dyn Iface, Peer<'_>) -> Result<T>,
    ) -> Result<T> {
        let address = peer.iface(lane.remote).map_or(&[][..], |iface| &iface.address);
        let iface = self.ports.iface(lane.local).map_err(|_| shut_down())?;
        act(iface, Peer { identity: &peer.identity, address, name: &peer.to_string() })
    }

    pub(super) fn connect_link(&mut self, lane: Lane, peer: &Address) -> Result<Link> {
        Ok(Link {
            iface: lane.local,
            ep: self.toward(lane, peer, |iface, peer| iface.connect(peer))?,
        })
    }

    pub(super) fn bind(&mut self, link: Link, to: Bound) {
        self.settle_tally();
        self.links.strangers += usize::from(to == Bound::Stranger);
        self.links.strangers -= usize::from(self.ports.bind(link, to) == Bound::Stranger);
    }

    /// Closes every link of a connection.
    pub(super) fn close_links(&mut self, conn: Key, peer: PeerKey) {
        for (_, link) in
            self.links.own.extract_if(.., |(owner, _)| *owner == conn).collect::<Vec<_>>()
        {
            Fabric::close(self, link);
        }
        self.with_wireup(|wireup, state| wireup.end(state, peer));
        self.links.calls.remove(&peer);
    }

    /// How long to go on calling after this failure, which may be that of a link that is down.
    fn patience_for(&self, failure: &Failure) -> Duration {
        let (attr, settings) = (self.ports.attr(failure.lane.local), self.context.settings());
        let is_silence = failure.error.status() == Status::TimedOut
            && attr.caps.contains(Caps::CONNECT_TO_IFACE);
        match attr.medium {
            Medium::Socket if is_silence => settings.tcp_outage_limit().min(CONNECT_LIMIT),
            Medium::Rdma if is_silence => settings.ud_timeout,
            _ => Duration::ZERO,
        }
    }

    pub(super) fn call_peer_again(&mut self, conn: Key) {
        let conn = self.conns.get(conn).filter(|conn| !conn.is_ready());
        if let Some((_, address)) = conn.and_then(|conn| conn.peer.clone()) {
            self.with_wireup(|wireup, state| wireup.want(state, &address));
        }
    }

    /// One round of delivering the completed sends of a process that has called `exit`. True when
    /// there is nothing more to wait for.
    pub fn prepare_exit(&mut self, waited: Duration) -> bool {
        let limit = self.context.settings().close_timeout;
        let (is_urgent, mut waiting) = (waited >= EXIT_GRACE.min(limit), None);
        for port in 0..self.ports.0.len() {
            if self.ports.iface(port as u8).is_ok_and(|iface| !iface.prepare_exit(is_urgent)) {
                waiting = Some(port);
            }
        }
        match waiting {
            None => return true,
            Some(port) if waited >= limit => {
                ucs::log!(
                    Warn,
                    "exiting, though a peer on {} has not taken all that was sent to it within \
                     {limit:?}; if it is only stopped, raise UCX_CLOSE_TIMEOUT",
                    self.context.0.domains[port].resource
                );
                return true;
            }
            Some(_) => {}
        }
        ucs::engine::Driven::control(self);
        self.work();
        false
    }

    /// Ends every connection and operation, and closes the interfaces for good.
    pub(super) fn end_everything(&mut self, error: &Error) {
        self.lobby.cm.close_all();
        for endpoint in self.endpoints.keys(|_| true) {
            self.endpoints[endpoint].peer = None;
        }
        for conn in self.conns.keys(|_| true) {
            self.end_conn(conn, error);
        }
        self.ports.close();
        self.links.chores.clear();
        self.links.lost.clear();
        for op in self.ops.keys(|_| true) {
            self.abort(op, Some(error.clone()));
            self.complete(op);
        }
        self.cancel_receives(error);
    }

    /// Fails the worker as a whole, or if it has failed already, what has been posted since.
    pub(super) fn fail_worker(&mut self, cause: &Error) {
        if self.links.failure.replace(cause.clone()).is_none() {
            // First what needs no consistent state, which a panic may not have left.
            self.watched.waker.iter().for_each(Waker::wake_by_ref);
            self.ports.close();
            self.cancel_receives(cause);
            self.links.wireup.get_or_insert_with(|| Wireup::new(Arc::clone(&self.own)));
        }
        self.end_everything(cause);
    }

    /// Stops listening to a peer that has broken the protocol, and has its connection ended.
    #[cold]
    pub(super) fn breach(&mut self, conn: Key, link: Link, breach: Breach) {
        let error =
            self.loss(conn, link, Error::new(Status::Protocol, format!("it sent {breach}")));
        // There may be no endpoint here to fail, and the peer sees only a hang-up.
        if !self.context.clock().is_simulated() {
            ucs::log!(Warn, "{error}");
        }
        self.bind(link, Bound::Deaf);
        self.chore(Chore::End(conn, error));
    }

    /// Does the chores, and returns how many there were.
    #[inline(never)]
    pub(super) fn do_chores(&mut self) -> usize {
        let mut count = self.do_plain_chores();
        while let Some(&(link, _)) = self.links.lost.front() {
            // The peer's last words may lie in another lane.
            let is_only_lane = |conn: Key| {
                let conn = &self.conns[conn];
                let talks = |rail: &&super::conn::Rail| rail.direct.contains(Caps::AM_BCOPY);
                conn.main == link && conn.rails[1..].iter().find(talks).is_none()
            };
            if !matches!(self.ports.bound(link), Bound::To(conn) if is_only_lane(conn)) {
                self.pace.draining = true;
                let _drained =
                    (0..MAX_DRAIN).find(|_| self.drain_every_port() + self.do_plain_chores() == 0);
                self.pace.draining = false;
            }
            if let Some((link, error)) = self.links.lost.pop_front_if(|(first, _)| *first == link) {
                self.lose(link, error);
            }
            count += 1 + self.do_plain_chores();
        }
        count
    }

    fn do_plain_chores(&mut self) -> usize {
        let mut count = 0;
        while let Some(chore) = self.links.chores.pop_front() {
            count += 1;
            match chore {
                Chore::Connected(link) => self.connected(link),
                Chore::Frame(link, id, bytes) => self.early_frame(link, id, bytes),
                Chore::Fetched(op) => self.fetched(op),
                Chore::End(conn, error) => self.end_conn(conn, &error),
            }
        }
        self.send_outbox();
        count
    }

    fn connected(&mut self, link: Link) {
        if let Bound::To(conn) = self.ports.bound(link) {
            let rails = self.conns[conn].rails.iter_mut();
            rails
                .filter(|rail| rail.lane.local == link.iface)
                .for_each(|rail| rail.link = Some(link));
        } else {
            self.with_wireup(|wireup, state| wireup.connected(state, link));
        }
    }

    fn lose(&mut self, link: Link, error: Error) {
        match self.ports.bound(link) {
            Bound::To(conn) if self.links.own.contains(&(conn, link)) => {
                self.give_up_rail(conn, link, &error)
            }
            Bound::To(conn) if self.main_lane_will_explain(conn, link) => {}
            Bound::To(conn) => self.end_conn(conn, &self.loss(conn, link, error)),
            Bound::Deaf => {}
            Bound::Not | Bound::Stranger => {
                self.with_wireup(|wireup, state| wireup.failed(state, link, error))
            }
        }
    }

    /// A device that refuses an access stops both ends of its lane, and the peer then hangs up.
    /// That can be seen before the lane has said why. A lane that has failed refuses any frame,
    /// and one that has not is about to be closed.
    fn main_lane_will_explain(&mut self, conn: Key, lost: Link) -> bool {
        let conn = &self.conns[conn];
        let is_affected = (conn.ops > 0 || conn.rma.has_writes()) && !conn.peer_left;
        is_affected
            && conn.main != lost
            && self.ports.send(conn.main, wire::WIREUP, &(), 0..=0, |_| ()) == Err(Refused::Failed)
    }

    /// Stops using a lane without messages. The main lane copies instead.
    pub(super) fn give_up_rail(&mut self, conn: Key, link: Link, error: &Error) {
        let domain = &self.context.0.domains[usize::from(link.iface)];
        // A peer that has gone is not a slow one.
        let is_alive = error.status() != Status::ConnectionReset;
        if is_alive && self.conns[conn].protocols.scheme == super::protocols::Scheme::Get {
            domain.warn_unregistered(error);
        }
        let rails = self.conns[conn].rails.iter_mut();
        rails.filter(|rail| rail.link == Some(link)).for_each(|rail| rail.link = None);
    }

    fn early_frame(&mut self, link: Link, id: u8, bytes: Vec<u8>) {
        if id != wire::WIREUP && matches!(self.ports.bound(link), Bound::Not | Bound::Stranger) {
            self.with_wireup(|wireup, state| wireup.data(state, link));
        }
        match self.ports.bound(link) {
            Bound::To(conn) => drop(self.frame(conn, link, id, Span::from(&bytes[..]))),
            Bound::Not | Bound::Stranger if id == wire::WIREUP => {
                let mut message = self.links.partial.remove(&link).unwrap_or_default();
                message.extend(bytes);
                let len = message.first_chunk().map(|prefix| wireup::packed_len(*prefix));
                if len.is_none_or(|len| len.is_ok_and(|len| message.len() < len)) {
                    self.links.partial.insert(link, message);
                } else {
                    self.bind(link, Bound::Not);
                    self.with_wireup(|wireup, state| wireup.message(state, link, &message));
                }
            }
            _ => {}
        }
    }

    fn send_outbox(&mut self) {
        let (ports, mut full) = (&mut self.ports, Vec::new());
        self.links.outbox.retain_mut(|(link, rest)| {
            while !rest.is_empty() && !full.contains(link) {
                let fill = |room: ucs::SpanMut<'_>| _ = room.put(rest[..].into());
                match ports.send(*link, wire::WIREUP, &(), piece_of(rest.len()), fill) {
                    Ok(count) => drop(rest.drain(..count)),
                    Err(Refused::Full) => full.push(*link),
                    Err(_) => rest.clear(),
                }
            }
            !rest.is_empty()
        });
    }
}

pub fn shut_down() -> Error {
    Error::new(Status::Canceled, "the worker is being destroyed")
}

impl Fabric for State {
    fn plan(&mut self, peer: &Address, failures: &[Failure]) -> Result<Plan> {
        let now = self.context.clock().now();
        self.links.calls.entry(PeerKey::of(peer)).or_insert(now);
        self.select(peer, failures).plan
    }

    fn connect(&mut self, lane: Lane, peer: &Address) -> Result<Link> {
        self.connect_link(lane, peer)
    }

    fn create(&mut self, lane: Lane) -> Result<(Link, Vec<u8>)> {
        let (ep, address) = self.ports.iface(lane.local).map_err(|_| shut_down())?.create_ep()?;
        Ok((Link { iface: lane.local, ep }, address))
    }

    fn join(&mut self, link: Link, lane: Lane, peer: &Address, endpoint: &[u8]) -> Result<()> {
        self.toward(lane, peer, |iface, peer| iface.connect_ep(link.ep, peer, endpoint))
    }

    fn send(&mut self, link: Link, message: Vec<u8>) {
        self.links.outbox.push_back((link, message));
        self.send_outbox();
    }

    fn close(&mut self, link: Link) {
        if let Ok(iface) = self.ports.iface(link.iface) {
            iface.close(link.ep);
        }
        // The transport may hand out the id again, so nothing may be left that names it.
        self.bind(link, Bound::Not);
        let Links { chores, lost, outbox, partial, .. } = &mut self.links;
        chores.retain(
            |chore| !matches!(chore, Chore::Connected(it) | Chore::Frame(it, ..) if *it == link),
        );
        lost.retain(|(it, _)| *it != link);
        outbox.retain(|(it, _)| *it != link);
        partial.remove(&link);
    }

    fn ready(&mut self, key: PeerKey, peer: &Arc<Address>, plan: &Plan, links: &[Option<Link>]) {
        self.links.calls.remove(&key);
        self.open_conn(key, peer, plan, links);
    }

    fn unreachable(&mut self, key: PeerKey, error: Error, failures: &[Failure]) {
        let Some(&conn) = self.by_peer.get(&key) else { return };
        let limit = failures.iter().map(|it| self.patience_for(it)).min().unwrap_or_default();
        let waited = self.links.calls.get(&key).map(|&first| self.context.clock().now() - first);
        if waited.is_none_or(|waited| waited + CALL_PAUSE >= limit) {
            return self.links.chores.push_front(Chore::End(conn, error));
        }
        if !std::mem::replace(&mut self.links.has_warned, true) {
            ucs::log!(Warn, "calling again, in case a link is down: {}", failures[0].error);
        }
        self.after(CALL_PAUSE, Due::Call(conn));
    }
}
