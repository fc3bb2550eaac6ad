//! Runs wireup on the worker's interfaces, opens the connections that come of it, and ends them
//! when their links are lost.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use smallvec::SmallVec;
use ucs::{Error, Key, Result, SpanMut, Status};
use uct::{Caps, Iface, Medium, Peer, Refused};
use wireup::{
    Address, Fabric, Failure, IfaceEntry, Lane, Link, NewLanes, PeerKey, Plan, Rejection,
    Selection, Site, Suspects, Wireup,
};

use super::{Worker, journal::Entry};
use crate::{
    conn::{Bound, Due, OpId, Rail, Scheme, Task},
    memory::any_part_of,
    wire,
};

/// Polls after which a lane that still delivers is taken to be busy with other peers.
const MAX_DRAIN: usize = 4096;
/// The pause before a peer that no path has reached is called again.
const CALL_PAUSE: Duration = Duration::from_secs(1);
/// How long a plain TCP connect waits for a silent host.
const CONNECT_LIMIT: Duration = Duration::from_secs(127);

/// Writes that are complete once a lane has taken them. Where that cannot say later which of them
/// have landed, a session sends them as frames.
const UNANSWERED: Caps =
    Caps::PUT_SHORT.union(Caps::PUT_BCOPY).union(Caps::ATOMIC_ALL).union(Caps::ATOMIC_BASIC);

pub struct Wiring {
    /// `None` while it runs.
    wireup: Option<Wireup>,
    /// What the context has not opened, and the interfaces that failed to open here.
    unused: Vec<Rejection>,
    suspects: Suspects,
    /// Frames of wireup and of moves, each with its id.
    unsent: VecDeque<(Link, u8, Vec<u8>)>,
    partial: BTreeMap<Link, Vec<u8>>,
    /// Links without messages, which wireup knows nothing of, with their connection.
    own: Vec<(Key, Link)>,
    /// When each peer that has not answered yet was first called.
    calls: BTreeMap<PeerKey, Duration>,
    /// The user has been told that a peer is being called again.
    has_warned: bool,
    /// Why the worker has failed as a whole.
    failure: Option<Error>,
}

impl Wiring {
    pub fn new(wireup: Wireup, unused: Vec<Rejection>) -> Self {
        let (suspects, unsent, partial, own, calls, has_warned, failure) = Default::default();
        Self {
            wireup: Some(wireup),
            unused,
            suspects,
            unsent,
            partial,
            own,
            calls,
            has_warned,
            failure,
        }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// How many words of moves wait for room on a link.
    pub fn unsent_words(&self, link: Link) -> usize {
        self.unsent.iter().filter(|it| (it.0, it.1) == (link, wire::MOVE)).count()
    }

    pub fn plan(&self, peer: PeerKey) -> Option<&Plan> {
        self.wireup.as_ref()?.plan(peer)
    }

    pub fn links(&self, peer: PeerKey) -> &[Option<Link>] {
        self.wireup.as_ref().map_or(&[], |wireup| wireup.links(peer))
    }

    pub fn is_paired(&self, peer: PeerKey) -> bool {
        self.wireup.as_ref().is_some_and(|wireup| wireup.is_paired(peer))
    }
}

pub fn shut_down() -> Error {
    Error::new(Status::Canceled, "the worker is being destroyed")
}

impl Worker {
    /// Whether some connection is being made.
    pub(super) fn is_wiring(&self) -> bool {
        self.parts.net.conns.has_strangers()
            || self.wiring.has_unsent()
            || self.moves.are_under_way()
            || self.wiring.wireup.as_ref().is_none_or(Wireup::is_busy)
    }

    pub(super) fn with_wireup(&mut self, run: impl FnOnce(&mut Wireup, &mut Self)) {
        let mut wireup = self.wiring.wireup.take().expect("wireup is not re-entered");
        run(&mut wireup, self);
        self.wiring.wireup = Some(wireup);
        self.parts.pace.survey_soon();
    }

    pub(super) fn select(
        &self,
        peer: &Address,
        failures: &[Failure],
        is_crowded: bool,
    ) -> Selection {
        let suspects = self.wiring.suspects.against(peer, self.parts.net.context.clock().now());
        self.select_with(peer, failures, &suspects, is_crowded)
    }

    pub(super) fn select_with(
        &self,
        peer: &Address,
        failures: &[Failure],
        suspects: &[Failure],
        is_crowded: bool,
    ) -> Selection {
        let name = peer.to_string();
        let reach = |local: u8, remote: &IfaceEntry| {
            let iface = self
                .ports
                .get(local)
                .ok_or_else(|| self.wiring.failure.clone().unwrap_or_else(shut_down))?;
            iface.reach(Peer { identity: &peer.identity, address: &remote.address, name: &name })
        };
        let (address, settings, unused) =
            (&*self.parts.own, self.parts.net.context.settings(), &self.wiring.unused[..]);
        let attr = &|local| *self.ports.attr(local);
        wireup::select(
            &Site { address, settings, unused, suspects, is_crowded, attr, reach: &reach },
            peer,
            failures,
        )
    }

    /// Remembers which pairs of ports have reached a peer, and which have not.
    fn learn(&mut self, peer: &Address, plan: &Plan, failures: &[Failure]) {
        // A limit is met at once, and may be the peer's alone.
        let slow = failures.iter().filter(|it| {
            self.ports.attr(it.lane.local).medium == Medium::Rdma
                && matches!(
                    it.error.status(),
                    Status::TimedOut | Status::ConnectionReset | Status::Unreachable
                )
        });
        self.wiring.suspects.learn(peer, &plan.lanes, slow, self.parts.net.context.clock().now());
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

    /// How long to go on calling after this failure, which may be that of a link that is down.
    fn patience_for(&self, failure: &Failure) -> Duration {
        let (attr, settings) =
            (self.ports.attr(failure.lane.local), self.parts.net.context.settings());
        let is_silence = failure.error.status() == Status::TimedOut
            && attr.caps.contains(Caps::CONNECT_TO_IFACE);
        match attr.medium {
            Medium::Socket if is_silence => settings.tcp_outage_limit().min(CONNECT_LIMIT),
            Medium::Rdma if is_silence => settings.ud_timeout,
            _ => Duration::ZERO,
        }
    }

    pub(super) fn call_again(&mut self, conn: Key) {
        self.call_suspended(conn);
        let conn = self.parts.net.conns.get(conn).filter(|conn| !conn.is_connected());
        if let Some((_, address)) = conn.and_then(|conn| conn.peer().cloned()) {
            self.with_wireup(|wireup, worker| wireup.want(worker, &address));
        }
    }

    /// Ends a connection, and with it everything that depends on it.
    pub(super) fn end_conn(&mut self, key: Key, error: &Error) {
        let Some(conn) = self.parts.net.conns.remove(key) else { return };
        if let Some(&(peer, _)) = conn.peer() {
            ucs::log!(Debug, "a connection has ended: {error}");
            self.log_traffic(&conn);
            self.parts.journal.count_traffic(conn.counters());
            self.forget_moves(key);
            self.parts.forget_history(key);
            if conn.has_session() {
                self.say_end(peer);
            }
            for (_, link) in self.wiring.own.extract_if(.., |it| it.0 == key).collect::<Vec<_>>() {
                Fabric::close(self, link);
            }
            self.with_wireup(|wireup, worker| wireup.end(worker, peer));
            self.wiring.calls.remove(&peer);
        }
        let parts = &mut self.parts;
        // A peer that has left in good order owes a flush nothing, unless it was written to.
        let is_harmless = !parts.rma.end_conn(key, error) && conn.peer_left();
        let waiting = parts.fail_channels(key, error, is_harmless);
        parts.server.end_conn(key);
        if let Some(it) = parts.ams.end_conn(key) {
            parts.arrivals.forget(&mut parts.net, it.0, None);
        }
        parts.arrivals.end_conn(&mut parts.net, key, &conn, error);
        parts.tags.prune(&mut parts.arrivals);
        conn.close(&mut self.ports, &mut parts.net.flow);
        if conn.ops() > 0 {
            parts.abort_all(|op| op.conn() == key, error, is_harmless);
        }
        waiting.into_iter().for_each(|endpoint| self.attach(endpoint));
    }

    /// Ends every connection and operation, and closes the interfaces for good.
    pub(super) fn end_everything(&mut self, error: &Error) {
        self.parts.registry.stop();
        for conn in self.parts.net.conns.keys(|_| true) {
            self.end_conn(conn, error);
        }
        self.ports.close();
        self.parts.net.copies.abandon();
        for op in self.parts.ops(|_| true) {
            self.parts.abort(op, Some(error.clone()));
            self.parts.complete(op);
        }
        self.do_tasks();
    }

    /// Fails the worker as a whole, or if it has failed already, what has been posted since.
    pub(super) fn fail_worker(&mut self, cause: &Error) {
        if self.wiring.failure.replace(cause.clone()).is_none() {
            self.ports.close();
            self.wiring.wireup.get_or_insert_with(|| Wireup::new(Arc::clone(&self.parts.own), 0));
        }
        self.parts.tags.end_receives(&mut self.parts.net, Some(cause));
        self.end_everything(cause);
    }

    /// Does the agenda's tasks, and returns how many there were.
    #[inline(never)]
    pub(super) fn do_tasks(&mut self) -> usize {
        let mut count = self.do_plain_tasks();
        while let Some(link) = { self.parts.net.agenda.lost().next() } {
            // The peer's last words may lie in another lane.
            let conns = &self.parts.net.conns;
            let is_only_lane = |conn: Key| {
                conns[conn].rails().iter().all(|it| !it.has_messages || it.link == Some(link))
            };
            if !matches!(conns.bound(link), Bound::To(conn) if is_only_lane(conn)) {
                let _is_drained = (0..MAX_DRAIN).any(|_| self.drain() + self.do_plain_tasks() == 0);
            }
            self.parts
                .net
                .agenda
                .take_loss(link)
                .into_iter()
                .for_each(|error| self.lose(link, error));
            count += 1 + self.do_plain_tasks();
        }
        count
    }

    fn do_plain_tasks(&mut self) -> usize {
        let mut count = 0;
        while let Some(task) = self.parts.net.agenda.next_task() {
            let parts = &mut self.parts;
            match task {
                Task::Connected(link) => match parts.net.conns.bound(link) {
                    Bound::To(conn) => parts.net.conns[conn].set_link(link.iface, Some(link)),
                    _ => self.with_wireup(|wireup, worker| wireup.connected(worker, link)),
                },
                Task::Frame(link, id, bytes) => self.early_frame(link, id, bytes),
                Task::Fetched(op) => self.gets_have_ended(op),
                Task::Copying => parts.pace.poll_copies(),
                Task::Prefetched => {
                    parts.arrivals.take_prefetched(&mut parts.net, &mut parts.receives)
                }
                Task::Drained(endpoint) => parts.go_on_closing(endpoint),
                Task::Flushed(endpoint, error) => parts.finish_close(endpoint, error),
                Task::Idle(conn) => parts.disconnect_if_unused(conn),
                Task::Busy(conn) => self.on_busy(conn),
                Task::MakeRoom(conn) => self.make_room_for(conn),
                Task::Move(conn, step) => self.on_move(conn, step),
                Task::Stay(conn) => self.stay(conn),
                Task::Switch(conn) => self.switch(conn),
                Task::Stranded(conn, error) => self.on_stranded(conn, error),
                Task::End(conn, error) => self.end_conn(conn, &error),
            }
            count += 1;
        }
        self.send_unsent();
        count
    }

    /// Decides what the gets of a rendezvous are worth, now that they have all ended.
    fn gets_have_ended(&mut self, op: OpId) {
        let Some((main, link)) = self.parts.receives.links_of_gets(&self.parts.net, op) else {
            return;
        };
        let conn = self.parts.receives.op(op).map(|op| op.conn());
        let has_session = conn.is_some_and(|conn| self.parts.net.conns[conn].has_session());
        let domains = &self.parts.net.context.0.domains;
        let is_checked = link.is_some_and(|it| domains[usize::from(it.iface)].attr.checks_keys);
        let link = link.unwrap_or(main);
        if !is_checked {
            // Nothing kept the sender from reusing its buffer, but it hangs up before it does.
            self.control_port(main.iface);
        }
        let parts = &mut self.parts;
        // A session outlives the link, and a read that needs proof gets that by a ping.
        let is_lost = !has_session
            && parts.net.agenda.lost().any(|lost| lost == main || (is_checked && lost == link));
        let fault =
            parts.receives.finish_gets(&mut parts.net, op, is_checked || !is_lost, !is_lost);
        if let Some(error) = fault.filter(|_| !is_checked && link != main)
            && let Bound::To(conn) = parts.net.conns.bound(main)
        {
            self.give_up_rail(conn, link, &error);
        }
    }

    fn lose(&mut self, link: Link, error: Error) {
        match self.parts.net.conns.bound(link) {
            Bound::To(conn) if self.wiring.own.contains(&(conn, link)) => {
                self.give_up_rail(conn, link, &error)
            }
            Bound::To(conn) if self.main_lane_will_explain(conn, link) => {}
            Bound::To(conn) => self.lose_link(conn, link, error),
            Bound::Deaf => {}
            Bound::Not | Bound::Stranger => {
                self.with_wireup(|wireup, worker| wireup.failed(worker, link, error))
            }
        }
    }

    /// A device that refuses an access stops both ends of its lane, and the peer then hangs up.
    /// That can be seen before the lane has said why. A lane that has failed refuses any frame,
    /// and one that has not is about to be closed.
    fn main_lane_will_explain(&mut self, key: Key, lost: Link) -> bool {
        let conn = &self.parts.net.conns[key];
        let is_affected = (conn.ops() > 0 || self.parts.rma.has_writes(key)) && !conn.peer_left();
        is_affected
            && conn.main() != lost
            && self.ports.send(conn.main(), wire::WIREUP, &(), 0..=0, |_| ())
                == Err(Refused::Failed)
    }

    /// Stops using a lane without messages. The main lane copies instead.
    fn give_up_rail(&mut self, conn: Key, link: Link, error: &Error) {
        let net = &mut self.parts.net;
        // A peer that has gone is not a slow one.
        if error.status() != Status::ConnectionReset
            && net.conns[conn].protocols().scheme == Scheme::Get
        {
            net.context.0.domains[usize::from(link.iface)].warn_unregistered(error);
        }
        net.conns[conn].set_link(link.iface, None);
    }

    /// Whether such lanes can lose frames while their peer lives.
    fn needs_session(&self, peer: &Address, plan: &Plan) -> bool {
        self.ports.attr(plan.lanes[plan.main()].local).medium > Medium::Memory
            && peer.identity.id != self.parts.own.identity.id
    }

    /// Drops all that names a link that has been closed.
    pub(super) fn forget_link(&mut self, link: Link) {
        self.parts.net.conns.bind(link, Bound::Not);
        self.parts.net.agenda.forget(link);
        self.wiring.unsent.retain(|(it, ..)| *it != link);
        self.wiring.partial.remove(&link);
    }

    /// Gives a connection the links of `plan`, and returns its rails.
    pub(super) fn bind_rails(
        &mut self,
        key: Key,
        address: &Address,
        plan: &Plan,
        links: &[Option<Link>],
    ) -> SmallVec<[Rail; 2]> {
        let has_session = self.needs_session(address, plan);
        let mut rails = SmallVec::new();
        for (place, (&lane, &link)) in plan.lanes.iter().zip(links).enumerate() {
            let own = link.is_none().then(|| Fabric::connect(self, lane, address).ok()).flatten();
            self.wiring.own.extend(own.map(|link| (key, link)));
            if let Some(link) = link.or(own) {
                self.parts.net.conns.bind(link, Bound::To(key));
            }
            if place >= plan.main() {
                let (attr, remote) = (self.ports.attr(lane.local), address.iface(lane.remote));
                let (caps, bandwidth) =
                    remote.map_or((Caps::empty(), 0), |it| (it.caps, it.bandwidth_mib_s));
                let registers =
                    self.parts.net.context.0.domains[usize::from(lane.local)].attr.registers;
                let mut direct = if registers { attr.caps & caps } else { Caps::empty() };
                if has_session && !direct.contains(Caps::SEVER) {
                    direct -= UNANSWERED;
                }
                if direct.contains(Caps::GET_ZCOPY) {
                    self.parts.net.context.0.domains[usize::from(lane.local)].put_to_use();
                }
                let ours = self.parts.own.iface(lane.local).map_or(0, |it| it.bandwidth_mib_s);
                let paths = plan.lanes.iter().filter(|it| **it == lane).count() as u32;
                let bandwidth = (bandwidth.min(ours) / paths).max(1);
                rails.push(Rail { lane, link, has_messages: link.is_some(), direct, bandwidth });
            }
        }
        rails
    }

    fn early_frame(&mut self, link: Link, id: u8, bytes: Vec<u8>) {
        if id != wire::WIREUP
            && matches!(self.parts.net.conns.bound(link), Bound::Not | Bound::Stranger)
        {
            let mut moved = None;
            self.with_wireup(|wireup, worker| {
                if wireup.moving_to(link).is_none() {
                    wireup.data(worker, link);
                }
                moved = wireup.moving_to(link);
            });
            // The peer has switched to the lanes of a move.
            moved
                .and_then(|peer| self.parts.net.conns.of_peer(peer))
                .inspect(|&it| self.switch(it));
        }
        match self.parts.net.conns.bound(link) {
            Bound::To(_) => self.parts.replay(link, id, bytes[..].into()),
            Bound::Not | Bound::Stranger if id == wire::WIREUP => {
                let mut message = self.wiring.partial.remove(&link).unwrap_or_default();
                message.extend(bytes);
                let len = message.first_chunk().map(|prefix| wireup::packed_len(*prefix));
                if len.is_none_or(|len| len.is_ok_and(|len| message.len() < len)) {
                    self.wiring.partial.insert(link, message);
                } else {
                    self.parts.net.conns.bind(link, Bound::Not);
                    self.with_wireup(|wireup, worker| wireup.message(worker, link, &message));
                }
            }
            _ => {}
        }
    }

    /// Sends a frame that needs no credit and no connection, in order with the others of its link.
    pub(super) fn send_control(&mut self, link: Link, id: u8, bytes: Vec<u8>) {
        self.wiring.unsent.push_back((link, id, bytes));
        self.send_unsent();
    }

    fn send_unsent(&mut self) {
        let mut full = Vec::new();
        self.wiring.unsent.retain_mut(|(link, id, rest)| {
            while !rest.is_empty() && !full.contains(link) {
                let fill = |room: SpanMut<'_>| _ = room.put(rest[..].into());
                let len = if *id == wire::WIREUP {
                    any_part_of(rest.len())
                } else {
                    rest.len()..=rest.len()
                };
                match self.ports.send(*link, *id, &(), len, fill) {
                    Ok(count) => drop(rest.drain(..count)),
                    Err(Refused::Full) => full.push(*link),
                    Err(_) => rest.clear(),
                }
            }
            !rest.is_empty()
        });
    }
}

impl Fabric for Worker {
    fn plan(&mut self, peer: &Address, failures: &[Failure], is_crowded: bool) -> Result<Plan> {
        let (net, key) = (&self.parts.net, PeerKey::of(peer));
        if net.conns.of_peer(key).is_some_and(|conn| !net.conns[conn].is_connected()) {
            self.wiring.calls.entry(key).or_insert(net.context.clock().now());
        }
        self.select(peer, failures, is_crowded).plan
    }

    fn plan_again(
        &mut self,
        peer: &Address,
        failures: &[Failure],
        is_return: bool,
    ) -> Result<Plan> {
        self.plan_detour(peer, failures, is_return)
    }

    fn vet(&mut self, peer: PeerKey, plan: &Plan, is_return: bool) -> Result<(), (usize, Error)> {
        let conn = self.parts.net.conns.of_peer(peer);
        conn.map_or(Ok(()), |conn| self.vet_detour(conn, plan, is_return))
    }

    fn connect(&mut self, lane: Lane, peer: &Address) -> Result<Link> {
        let ep = self.toward(lane, peer, |iface, peer| iface.connect(peer))?;
        let link = Link { iface: lane.local, ep };
        self.set_first_patience(link, lane, peer);
        Ok(link)
    }

    fn create(&mut self, lane: Lane, is_rail: bool) -> Result<(Link, Vec<u8>)> {
        let iface = self.ports.iface(lane.local).map_err(|_| shut_down())?;
        let (ep, address) = if is_rail { iface.create_rail() } else { iface.create_ep() }?;
        Ok((Link { iface: lane.local, ep }, address))
    }

    fn join(&mut self, link: Link, lane: Lane, peer: &Address, endpoint: &[u8]) -> Result<()> {
        self.set_joining_patience(link, lane, peer);
        self.toward(lane, peer, |iface, peer| iface.connect_ep(link.ep, peer, endpoint))
    }

    fn send(&mut self, link: Link, message: Vec<u8>) {
        self.send_control(link, wire::WIREUP, message);
    }

    fn close(&mut self, link: Link) {
        if let Ok(iface) = self.ports.iface(link.iface) {
            iface.close(link.ep);
        }
        self.forget_link(link);
    }

    fn ready(
        &mut self,
        peer: PeerKey,
        address: &Arc<Address>,
        plan: &Plan,
        links: &[Option<Link>],
        failures: &[Failure],
    ) {
        self.wiring.calls.remove(&peer);
        self.learn(address, plan, failures);
        let is_rdma = |lane: Lane| self.ports.attr(lane.local).medium == Medium::Rdma;
        if !is_rdma(plan.lanes[plan.main()])
            && failures.iter().any(|it| is_rdma(it.lane))
            && self.parts.net.context.0.domains.has_spares()
        {
            let advice = "this host has RDMA ports that were not tried; if they lead to other fabrics, choose among them with UCX_NET_DEVICES, or raise UCX_MAX_RNDV_RAILS";
            ucs::log::once(ucs::log::Level::Warn, advice);
        }
        let key = self.parts.net.conns.for_peer(peer, address);
        let rails = (self.bind_rails(key, address, plan, links), self.needs_session(address, plan));
        let net = &mut self.parts.net;
        net.conns[key].open(
            (&mut self.ports, &mut net.flow, &net.context),
            (key, peer, address),
            rails,
        );
        net.schedule(key);
        self.set_patience(key, plan, links);
        self.consider_moving(key);
        self.announce(key, plan, "connected to");
        if !peer.mirror {
            self.parts.journal.count_connection();
        }
        self.parts.channels_are_ready(key);
    }

    fn deserted(&mut self, peer: PeerKey) {
        let net = &mut self.parts.net;
        if let Some(main) = net.conns.of_peer(peer).map(|conn| net.conns[conn].main()) {
            net.link_lost(main, Error::new(Status::ConnectionReset, "the peer has lost a lane"));
        }
    }

    fn resumed(
        &mut self,
        peer: PeerKey,
        address: &Arc<Address>,
        plan: &Plan,
        links: &[Option<Link>],
    ) {
        self.parts.net.conns.of_peer(peer).inspect(|&it| self.take_lanes(it, address, plan, links));
    }

    fn gone(&mut self, peer: PeerKey, error: Error) {
        self.parts.net.conns.of_peer(peer).inspect(|&conn| self.give_up_peer(conn, error));
    }

    fn may_start_afresh(&mut self, peer: PeerKey) -> bool {
        self.parts.net.conns.of_peer(peer).is_some_and(|conn| self.start_afresh(conn))
    }

    fn ready_to_move(&mut self, peer: PeerKey, lanes: NewLanes) {
        self.learn(&lanes.peer, &lanes.plan, &lanes.failures);
        self.on_new_lanes(peer, lanes);
    }

    fn move_failed(&mut self, peer: PeerKey) {
        self.on_new_lanes_lost(peer);
    }

    fn lacks_room(&mut self, peer: PeerKey) {
        let conn = self.parts.net.conns.of_peer(peer);
        conn.into_iter().for_each(|conn| self.parts.net.defer(Task::MakeRoom(conn)));
    }

    fn unreachable(&mut self, key: PeerKey, error: Error, failures: &[Failure]) {
        let conn = self.parts.net.conns.of_peer(key);
        let Some(conn) = conn.filter(|&conn| !self.wait_for_path(conn, failures)) else { return };
        let limit = failures.iter().map(|it| self.patience_for(it)).min().unwrap_or_default();
        let net = &mut self.parts.net;
        let waited = self.wiring.calls.get(&key).map(|&first| net.context.clock().now() - first);
        if waited.is_none_or(|waited| waited + CALL_PAUSE >= limit) {
            net.agenda.push_first(Task::End(conn, error.clone()));
            return self.parts.record(Entry::ConnectFailed, error);
        } else if !std::mem::replace(&mut self.wiring.has_warned, true) {
            ucs::log!(Warn, "calling again, in case a link is down: {}", failures[0].error);
        }
        net.agenda.after(CALL_PAUSE, Due::Call(conn));
    }
}
