//! Answers to queries.

use std::{fmt::Write, time::Duration};

use ucs::{Error, Key, Result, Status};
use uct::Medium;
use wireup::{PeerKey, Plan, Role};

use super::Worker;
use crate::{
    conn::{Conn, Scheme, closed},
    event::EndpointId,
    memory::{RemoteKey, Resource},
    query::{Counters, EndpointInfo, EndpointState, LaneInfo, ProtocolRange, WorkerInfo},
};

impl Worker {
    pub fn id(&self) -> u64 {
        self.parts.own.identity.id
    }

    pub(super) fn resource(&self, port: u8) -> &Resource {
        &self.parts.net.context.0.domains[usize::from(port)].resource
    }

    pub fn address(&self, net_only: bool) -> Vec<u8> {
        let mut address = self.present_address();
        address.ifaces.retain(|it| !net_only || self.ports.attr(it.index).medium > Medium::Memory);
        address.pack()
    }

    pub fn info(&mut self) -> WorkerInfo {
        WorkerInfo {
            id: self.id(),
            resources: self
                .parts
                .own
                .ifaces
                .iter()
                .map(|it| self.resource(it.index).clone())
                .collect(),
            connections: self.parts.net.conns.peers(),
            unexpected_messages: self.parts.tags.count_unexpected(&mut self.parts.arrivals),
            unexpected_bytes: self.parts.net.flow.held(),
            retransmits: self
                .ports
                .indices()
                .filter_map(|it| Some(self.ports.get(it)?.retransmits()))
                .sum(),
        }
    }

    pub fn endpoint_info(&self, id: EndpointId) -> Result<EndpointInfo> {
        let (endpoint, peer) = (
            self.parts.net.endpoints.get(id.0).ok_or_else(closed)?,
            self.parts.registry.peer(id.0),
        );
        let conn = self.parts.net.conns.get(endpoint.conn());
        let (ready, plan) = (
            conn.filter(|it| it.is_established()),
            conn.and_then(|it| self.wiring.plan(it.peer()?.0)),
        );
        let (mut lanes, mut rejected) = (Vec::new(), Vec::new());
        if let Some((conn, plan)) = conn.zip(plan) {
            for (place, lane) in plan.lanes.iter().enumerate() {
                let (resource, is_idle) = (self.resource(lane.local), is_idle(conn, plan, place));
                let (transport, device) = (&resource.transport, &resource.device);
                let roles =
                    plan.roles(place).iter().filter(|role| !is_idle || **role != Role::Rndv);
                lanes.extend(roles.map(|&role| LaneInfo {
                    role,
                    transport: transport.clone(),
                    device: device.clone(),
                }));
                let why = "large messages are copied through the main lane (UCX_RNDV_SCHEME)";
                rejected.extend(is_idle.then(|| format!("{resource}: {why}")));
            }
        }
        let is_crowded = plan.is_some_and(|plan| !plan.is_paired(&self.parts.own));
        rejected.extend(
            peer.iter()
                .flat_map(|it| self.select(it, &[], is_crowded).rejected)
                .map(|it| it.to_string()),
        );
        Ok(EndpointInfo {
            state: match endpoint.failure() {
                Some(error) => EndpointState::Failed(error.clone()),
                None if ready.is_some() => EndpointState::Ready,
                None => EndpointState::Connecting,
            },
            peer: peer.map(ToString::to_string).unwrap_or_default(),
            lanes,
            protocols: ready.map(|conn| conn.protocols().ranges()).unwrap_or_default(),
            gpu_protocols: ready.map(|conn| self.gpu_protocols(conn)).unwrap_or_default(),
            rejected,
            counters: conn.map(|conn| self.counters(conn)).unwrap_or_default(),
            sockets: self.parts.registry.sockets(id.0),
        })
    }

    fn gpu_protocols(&self, conn: &Conn) -> Vec<ProtocolRange> {
        let shared = &self.parts.net.context.0;
        let reaches = shared.domains[usize::from(conn.main().iface)].seems_to_reach_gpus();
        if shared.gpu.allowed.copy { conn.protocols().gpu_ranges(reaches) } else { Vec::new() }
    }

    pub fn estimate(&self, id: EndpointId, len: usize) -> Result<Duration> {
        self.parts.net.endpoints.get(id.0).ok_or_else(closed)?;
        let unknown = || Error::new(Status::Unreachable, "the server has not answered yet");
        let plan =
            self.select(self.parts.registry.peer(id.0).ok_or_else(unknown)?, &[], false).plan?;
        let cost = self.ports.attr(plan.lanes[plan.main()].local).cost;
        let start = u64::from(cost.latency_ns) + u64::from(cost.overhead_ns);
        let seconds = len as f64 / f64::from(cost.bandwidth_mib_s.max(1)) / f64::from(1 << 20);
        Ok(Duration::from_nanos(start) + Duration::from_secs_f64(seconds))
    }

    pub fn check_key(&self, id: EndpointId, key: &RemoteKey) -> Result<()> {
        self.parts.net.endpoints.route(id)?;
        let Some(peer) = self.parts.registry.peer(id.0).filter(|it| it.context != key.0.context)
        else {
            return Ok(());
        };
        let cause =
            format!("the key is not from this endpoint's peer {peer}, or from before it restarted");
        Err(Error::new(Status::InvalidParam, cause))
    }

    pub(super) fn counters(&self, conn: &Conn) -> Counters {
        let (conns, sent) = (&self.parts.net.conns, conn.counters());
        let mirror = conn.peer().and_then(|(peer, _)| conns.of_peer(peer.with_mirror(true)));
        let received = mirror.map_or(sent, |mirror| conns[mirror].counters());
        Counters { messages_sent: sent.messages_sent, bytes_sent: sent.bytes_sent, ..received }
    }

    /// Shows what a connection that ends has carried, and so that a program did run on rucx.
    pub(super) fn log_traffic(&self, conn: &Conn) {
        if let (Some((PeerKey { mirror: false, .. }, peer)), Some(main)) =
            (conn.peer(), conn.rails().first())
        {
            ucs::log!(
                Info,
                "traffic with {peer} over {}: {}",
                self.resource(main.lane.local),
                self.counters(conn)
            );
        }
    }

    /// Reports a new connection's lanes and protocols, as `UCX_PROTO_INFO` and the log level ask.
    pub(super) fn announce(&self, key: Key, plan: &Plan, what: &str) {
        let (conn, context) = (&self.parts.net.conns[key], &self.parts.net.context);
        let Some((PeerKey { mirror: false, .. }, peer)) = conn.peer() else { return };
        // A device that failed to open is worth a warning only once a peer has to do with less.
        let medium = self.ports.attr(conn.main().iface).medium;
        for port in self.ports.indices().filter(|&it| context.0.domains.medium(it.into()) <= medium)
        {
            if let Some(failure) = self.ports.missed(port) {
                ucs::log::once(ucs::log::Level::Warn, format_args!("doing without {failure}"));
            }
        }
        let mut text = format!("{what} {peer} over");
        for (place, lane) in plan.lanes.iter().enumerate().filter(|it| !is_idle(conn, plan, it.0)) {
            let _infallible =
                write!(text, " {} ({})", self.resource(lane.local), plan.roles(place)[0]);
        }
        if !context.settings().proto_info {
            return ucs::log!(Info, "{text}");
        }
        for range in conn.protocols().ranges() {
            let _infallible = write!(text, "\n  from {:>8} bytes: {}", range.from, range.protocol);
        }
        let has_driver = context.memory_kinds().len() > 1;
        for ProtocolRange { from, protocol } in
            self.gpu_protocols(conn).iter().filter(|_| has_driver)
        {
            let _infallible = write!(text, "\n  from {from:>8} bytes on a GPU: {protocol}");
        }
        let _closed_output =
            std::io::Write::write_all(&mut std::io::stdout(), format!("rucx: {text}\n").as_bytes());
    }
}

/// Whether the lane at `place` is a rail that no protocol uses: it carries no copies.
pub(super) fn is_idle(conn: &Conn, plan: &Plan, place: usize) -> bool {
    let rail = place.checked_sub(plan.main()).and_then(|place| conn.rails().get(place));
    rail.is_some_and(|rail| !rail.has_messages) && conn.protocols().scheme == Scheme::Copy
}
