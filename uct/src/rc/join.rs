//! Makes an endpoint, and connects it to its peer's.

use std::{cell::Cell, task::Poll};

use ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

use super::{
    Endpoint, RcIface,
    life::{Cause, Phase},
    open::SHALLOW,
    receive::{FOR_CREDITS, LEAST_BUFFERS, Receiver},
    window::Window,
    wire::{self, BUFFER, EpAddress, MAX_ENDPOINTS, NUMBER_MASK},
};
use crate::{
    Access, EpId, Peer,
    verbs::{
        Buffers, PortAddress, Qp, Scarce, exhausted, no_path, refused, remote_flags, resolve, sys,
    },
};

/// A connection that waits for a neighbour lookup.
pub(super) struct Resolving {
    place: PortAddress,
    remote: EpAddress,
    /// An operation was refused meanwhile, so its sender may be asleep.
    pub has_refused: Cell<bool>,
}

impl RcIface {
    pub(super) fn check_port(&self) -> Result<()> {
        self.dead.clone().or_else(|| self.events.outage()).map_or(Ok(()), Err)
    }

    pub(super) fn new_endpoint(&mut self, is_rail: bool) -> Result<(EpId, Vec<u8>)> {
        self.check_port()?;
        self.release_if_unused();
        if self.cq.entries() == 0 {
            return self.with_queues(|this| this.add_endpoint(true));
        }
        self.destroy_forgotten();
        // Deep queues are kept for main lanes, unless a shallow one would take too few messages.
        let share = if is_rail && self.shared.is_some() { 32 } else { 1 };
        let is_deep = self.deep < self.tuning.most_deep / share;
        match self.add_endpoint(is_deep) {
            Err(error) if is_deep && error.status() == Status::NoMemory => self.add_endpoint(false),
            result => result,
        }
    }

    fn add_endpoint(&mut self, is_deep: bool) -> Result<(EpId, Vec<u8>)> {
        let (index, receiver) = (self.eps.vacant_key(), self.new_receiver(is_deep)?);
        let qp = self.new_qp(is_deep, &receiver)?;
        let address = EpAddress {
            qp: qp.number.into(),
            first_psn: (ucs::random::<u32>()? & NUMBER_MASK).into(),
            index: (index as u32).into(),
            window: receiver.window().into(),
            reads: self.tuning.reads_served,
        };
        self.deep += usize::from(is_deep);
        self.receive_room -= receiver.buffers();
        self.by_number.insert(qp.number, index);
        self.eps.insert(Endpoint {
            qp: Some(qp),
            accepts: u32::MAX,
            immediate: 0,
            window: Window::default(),
            receiver,
            in_flight: Default::default(),
            writes: Default::default(),
            is_watched: false,
            timeout: None,
            severed: None,
            phase: Phase::New,
            closed: false,
            is_deep,
            first_psn: address.first_psn.get(),
            peer: "a peer not yet connected".into(),
        });
        Ok((EpId(index as u32), address.as_bytes().into()))
    }

    fn new_receiver(&self, is_deep: bool) -> Result<Receiver> {
        let too_many = |limit: String, remedy: &str| {
            let (name, count) = (&self.events.port.name, self.eps.len());
            let cause =
                format!("rc_verbs on {name} has {count} endpoints, which is all that {limit}");
            Err(Error::new(Status::ExceedsLimit, cause).with_remedy(remedy))
        };
        match &self.shared {
            _ if self.eps.vacant_key() >= MAX_ENDPOINTS => {
                too_many("its messages can name".into(), "close some")
            }
            Some(shared) => Ok(Receiver::shared(shared.window())),
            None if self.receive_room < LEAST_BUFFERS => too_many(
                format!("{} completions allow without a shared receive queue", self.cq.entries()),
                "close some, or use ud_verbs",
            ),
            None => {
                // A small completion queue must leave room for many.
                let window = self.tuning.own_window.min(self.receive_room / 256);
                let wanted = if is_deep { window.max(2) + FOR_CREDITS } else { LEAST_BUFFERS };
                Buffers::new(&self.events.port.hca, BUFFER, wanted, LEAST_BUFFERS)
                    .map(Receiver::with_buffers)
            }
        }
    }

    fn new_qp(&self, is_deep: bool, receiver: &Receiver) -> Result<Qp> {
        let (port, srq) = (&self.events.port, self.shared.as_ref().map(|shared| &shared.srq));
        let depth = if is_deep { self.tuning.depth } else { SHALLOW };
        let qp = (self.tuning.create_qp((&self.events, &self.cq, srq), depth, receiver.buffers()))
            .map_err(|error| exhausted(&port.hca, Scarce::QueuePair(depth as usize), error))?;
        let attr = sys::QpAttr {
            pkey_index: port.pkey_index,
            port_num: port.number,
            qp_access_flags: remote_flags(&port.hca, Access::all()),
            ..Default::default()
        };
        qp.modify(sys::QPS_INIT, attr, sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_ACCESS_FLAGS)
            .map_err(|error| {
                refused(format_args!("set up a queue pair on {}", port.name), error)
            })?;
        Ok(qp)
    }

    pub(super) fn join(&mut self, id: EpId, peer: Peer<'_>, address: &[u8]) -> Result<()> {
        let (place, remote) = (wire::port_address(peer.address)?, EpAddress::parse(address)?);
        self.events.port.reach(&place)?;
        let index = id.0 as usize;
        let Some(ep @ Endpoint { phase: Phase::New, qp: Some(_), .. }) = self.eps.get_mut(index)
        else {
            let cause = "the endpoint is unknown, or has been connected before";
            return self.check_port().and(Err(Error::new(Status::InvalidParam, cause)));
        };
        ep.peer = format!("{} ({place}, QP {:#x})", peer.name, remote.qp.get()).into();
        match self.neighbours.look_up(&self.events, &place) {
            Poll::Ready(found) => self.connect_qp(index, &place, &remote, found.map(drop)),
            Poll::Pending => {
                let has_refused = Cell::new(false);
                ep.phase = Phase::Resolving(Box::new(Resolving { place, remote, has_refused }));
                self.resolving.push(index);
                Ok(())
            }
        }
    }

    /// Connects or fails the endpoints whose lookups have ended.
    pub(super) fn join_resolved(&mut self) {
        for index in std::mem::take(&mut self.resolving) {
            let Some(Phase::Resolving(wait)) = self.eps.get(index).map(|ep| &ep.phase) else {
                continue;
            };
            let (place, remote, has_refused) = (wait.place, wait.remote, wait.has_refused.get());
            let Poll::Ready(found) = self.neighbours.look_up(&self.events, &place) else {
                self.resolving.push(index);
                continue;
            };
            if let Err(error) = self.connect_qp(index, &place, &remote, found.map(drop)) {
                self.stop(index, Cause::Call, |_| error);
            } else if has_refused {
                // That is the event which tells of room.
                self.ask_for_completion(index);
            }
        }
    }

    fn connect_qp(
        &mut self,
        index: usize,
        place: &PortAddress,
        remote: &EpAddress,
        lookup: Result<()>,
    ) -> Result<()> {
        let (port, tuning, ep) = (&self.events.port, &self.tuning, &mut self.eps[index]);
        let qp = ep.qp.as_ref().expect("an endpoint that may connect has a queue pair");
        self.flow = self.flow.wrapping_add(1);
        // Code 0 stands for no limit.
        let timeouts = [Some(tuning.timers.timeout), ep.timeout].into_iter().flatten();
        let attr = sys::QpAttr {
            timeout: timeouts.filter(|&code| code != 0).min().unwrap_or(0),
            ah_attr: port.flow_to(place, self.flow),
            path_mtu: port.address.mtu_code().min(place.mtu_code()),
            dest_qp_num: remote.qp.get(),
            rq_psn: remote.first_psn.get(),
            sq_psn: ep.first_psn,
            max_dest_rd_atomic: tuning.reads_served,
            max_rd_atomic: tuning.reads_issued.min(remote.reads),
            ..tuning.timers
        };
        let to_receive = sys::QP_AV
            | sys::QP_PATH_MTU
            | sys::QP_DEST_QPN
            | sys::QP_RQ_PSN
            | sys::QP_MAX_DEST_RD_ATOMIC
            | sys::QP_MIN_RNR_TIMER;
        let to_send = sys::QP_SQ_PSN
            | sys::QP_MAX_QP_RD_ATOMIC
            | sys::QP_RETRY_CNT
            | sys::QP_RNR_RETRY
            | sys::QP_TIMEOUT;
        let start_receiving = |()| {
            resolve(|| qp.modify(sys::QPS_RTR, attr, to_receive))
                .map_err(|error| no_path(port, place, &error))
        };
        (lookup.and_then(start_receiving))
            .map_err(|error| port.fault().unwrap_or(error).context(&ep.peer))?;
        ep.window = Window::new(qp.cap.max_send_wr, remote.window.get().into());
        (ep.accepts, ep.immediate, ep.phase) = (qp.number, remote.index.get() << 8, Phase::Live);
        // The queue pair can receive by now, so a failure must take the usual way out.
        if let Err(error) =
            ep.receiver.start(qp).and_then(|()| qp.modify(sys::QPS_RTS, attr, to_send))
        {
            let error = refused(format_args!("connect {} to {}", port.name, ep.peer), error);
            self.stop(index, Cause::Call, |_| error.clone());
            return Err(error);
        }
        if let Some(shortage) = self.shortage.take() {
            ucs::log::once(ucs::log::Level::Warn, shortage);
        }
        Ok(())
    }
}
