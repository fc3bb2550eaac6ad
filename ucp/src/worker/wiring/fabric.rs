//! The worker as wireup sees it: links that it can make, and news of connections.

use std::{sync::Arc, time::Duration};

use ucs::{Error, Result, Status};
use uct::{Caps, Iface, Medium, Peer};
use wireup::{Address, Fabric, Failure, Lane, Link, NewLanes, PeerKey, Plan};

use super::shut_down;
use crate::{
    conn::{Due, Task},
    wire,
    worker::{Worker, journal::Entry},
};

/// The pause before a peer that no path has reached is called again.
const CALL_PAUSE: Duration = Duration::from_secs(1);
/// How long a plain TCP connect waits for a silent host.
const CONNECT_LIMIT: Duration = Duration::from_secs(127);

impl Worker {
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
