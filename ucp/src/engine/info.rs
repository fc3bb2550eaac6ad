//! Answers to queries.

use std::{fmt::Write, time::Duration};

use ucs::{Error, Result, Status};
use uct::Medium;
use wireup::{Address, Role};

use super::{Key, State, conn::Conn, endpoint::closed, protocols::Scheme};
use crate::{EndpointInfo, EndpointState, LaneInfo, WorkerInfo, raw::EndpointId};

impl State {
    pub fn address(&self, net_only: bool) -> Vec<u8> {
        let mut address = Address::clone(&self.own);
        address
            .ifaces
            .retain(|iface| !net_only || self.ports.attr(iface.index).medium > Medium::Memory);
        address.pack()
    }

    pub fn info(&self) -> WorkerInfo {
        let domain = |index: u8| self.context.0.domains[usize::from(index)].resource.clone();
        WorkerInfo {
            id: self.own.identity.id,
            resources: self.own.ifaces.iter().map(|iface| domain(iface.index)).collect(),
            connections: self.by_peer.keys().filter(|peer| !peer.mirror).count(),
            unexpected_messages: self.unexpected.len() - self.forgotten,
            unexpected_bytes: self.flow.held(),
            retransmits: (0..self.ports.0.len() as u8)
                .filter_map(|port| self.ports.get(port))
                .map(|it| it.retransmits())
                .sum(),
        }
    }

    pub fn endpoint_info(&mut self, id: EndpointId) -> Result<EndpointInfo> {
        self.settle_tally();
        let endpoint = self.endpoints.get(id.0).ok_or_else(closed)?;
        let conn = self.conns.get(endpoint.conn);
        let ready = conn.filter(|conn| conn.is_ready());
        let rejected = endpoint.peer.iter().flat_map(|peer| self.select(peer, &[]).rejected);
        Ok(EndpointInfo {
            state: match &endpoint.failure {
                Some(error) => EndpointState::Failed(error.clone()),
                None if ready.is_some() => EndpointState::Ready,
                None => EndpointState::Connecting,
            },
            peer: endpoint.peer.as_ref().map(ToString::to_string).unwrap_or_default(),
            lanes: conn.map(|conn| self.lanes(conn)).unwrap_or_default(),
            protocols: ready.map(|conn| conn.protocols.ranges()).unwrap_or_default(),
            rejected: (ready.into_iter().flat_map(|conn| self.idle_lanes(conn)))
                .chain(rejected.map(|rejection| rejection.to_string()))
                .collect(),
            counters: conn.map(|conn| self.counters(conn)).unwrap_or_default(),
            sockets: endpoint.sockets.as_deref().copied(),
        })
    }

    pub fn estimate(&self, id: EndpointId, len: usize) -> Result<Duration> {
        let peer = self.endpoints.get(id.0).ok_or_else(closed)?.peer.as_ref();
        let unknown = || Error::new(Status::Unreachable, "the server has not answered yet");
        let plan = self.select(peer.ok_or_else(unknown)?, &[]).plan?;
        let cost = self.ports.attr(plan.lanes[plan.main()].local).cost;
        let start = u64::from(cost.latency_ns) + u64::from(cost.overhead_ns);
        let seconds = len as f64 / f64::from(cost.bandwidth_mib_s.max(1)) / f64::from(1 << 20);
        Ok(Duration::from_nanos(start) + Duration::from_secs_f64(seconds))
    }

    fn counters(&self, conn: &Conn) -> crate::Counters {
        let mirror = conn
            .peer
            .as_ref()
            .and_then(|(peer, _)| self.by_peer.get(&wireup::PeerKey { mirror: true, ..*peer }));
        let received = mirror.map_or(conn.counters, |mirror| self.conns[*mirror].counters);
        crate::Counters {
            messages_sent: conn.counters.messages_sent,
            bytes_sent: conn.counters.bytes_sent,
            ..received
        }
    }

    fn lanes(&self, conn: &Conn) -> Vec<LaneInfo> {
        let Some(plan) = conn.peer.as_ref().and_then(|(peer, _)| self.links.plan(*peer)) else {
            return Vec::new();
        };
        let mut lanes = Vec::new();
        for (place, lane) in plan.lanes.iter().enumerate() {
            let crate::Resource { transport, device } =
                &self.context.0.domains[usize::from(lane.local)].resource;
            let idle = is_idle(conn, plan, place);
            let roles = plan.roles(place).iter().filter(|role| !idle || **role != Role::Rndv);
            lanes.extend(roles.map(|&role| LaneInfo {
                role,
                transport: transport.clone(),
                device: device.clone(),
            }));
        }
        lanes
    }

    /// The lanes that are connected and carry nothing, each with the reason.
    fn idle_lanes(&self, conn: &Conn) -> Vec<String> {
        let Some(plan) = conn.peer.as_ref().and_then(|(peer, _)| self.links.plan(*peer)) else {
            return Vec::new();
        };
        let idle = plan.lanes.iter().enumerate().filter(|it| is_idle(conn, plan, it.0));
        idle.map(|(_, lane)| {
            let resource = &self.context.0.domains[usize::from(lane.local)].resource;
            format!("{resource}: large messages are copied through the main lane (UCX_RNDV_SCHEME)")
        })
        .collect()
    }

    /// Shows what a connection that ends has carried, and so that a program did run on rucx.
    pub(super) fn log_traffic(&self, conn: &Conn) {
        let Some((wireup::PeerKey { mirror: false, .. }, peer)) = &conn.peer else { return };
        if let Some(main) = conn.rails.first() {
            let resource = &self.context.0.domains[usize::from(main.lane.local)].resource;
            ucs::log!(Info, "traffic with {peer} over {resource}: {}", self.counters(conn));
        }
    }

    /// Reports a new connection's lanes and protocols, as `UCX_PROTO_INFO` and the log level ask.
    pub(super) fn announce(&self, key: Key, plan: &wireup::Plan) {
        let conn = &self.conns[key];
        let Some((wireup::PeerKey { mirror: false, .. }, peer)) = &conn.peer else { return };
        // A device that failed to open is worth a warning only once a peer has to do with less.
        let medium = self.ports.attr(conn.main.iface).medium;
        for (port, domain) in self.ports.0.iter().zip(&self.context.0.domains) {
            if let Some(failure) = port.missed.as_ref().filter(|_| domain.medium <= medium) {
                ucs::log::once(ucs::log::Level::Warn, format_args!("doing without {failure}"));
            }
        }
        let mut text = format!("connected to {peer} over");
        for (place, lane) in plan.lanes.iter().enumerate().filter(|it| !is_idle(conn, plan, it.0)) {
            let resource = &self.context.0.domains[usize::from(lane.local)].resource;
            let _infallible = write!(text, " {resource} ({})", plan.roles(place)[0]);
        }
        if self.context.settings().proto_info {
            for range in conn.protocols.ranges() {
                let _infallible =
                    write!(text, "\n  from {:>8} bytes: {}", range.from, range.protocol);
            }
            let _closed_output = std::io::Write::write_all(
                &mut std::io::stdout(),
                format!("rucx: {text}\n").as_bytes(),
            );
        } else {
            ucs::log!(Info, "{text}");
        }
    }
}

/// Whether the lane at `place` is a rail that no protocol uses: copies take the main lane alone.
fn is_idle(conn: &Conn, plan: &wireup::Plan, place: usize) -> bool {
    conn.is_ready() && place > plan.main() && conn.protocols.scheme == Scheme::Copy
}
