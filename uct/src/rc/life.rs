//! An endpoint from creation to the destruction of its queue pair.
//!
//! Failure and close take one way out. The queue pair goes to the error state, and a *marker* is
//! posted. When that completes, every message has been delivered and the device has let go of every
//! send, so tokens fail and the failure is reported. The queue pair is destroyed once its receive
//! buffers are back too, since some providers drop the completions of a destroyed one. With a
//! shared receive queue that is known from an event, followed by one more marker.

use ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

use super::{
    Endpoint, RcIface,
    receive::{FOR_CREDITS, LEAST_BUFFERS, Receiver},
    send::Action,
    window::Window,
    wire::{self, BUFFER, EpAddress, Kind, MAX_ENDPOINTS, NUMBER_MASK},
};
use crate::{
    Access, EpId, Event, Peer, Sink,
    iface::closed,
    verbs::{Buffers, DeviceEvent, no_path, refused, remote_flags, resolve, sys},
};

pub(super) enum Phase {
    New,
    Live,
    /// In the error state. Tokens wait for the marker.
    Stopping(Box<(Cause, Error)>, Drain),
    /// Only receive buffers are awaited, or nothing if the queue pair is gone.
    Stopped(Drain),
}

/// Where an error came from, from the least telling to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cause {
    Flushed,
    DeviceEvent,
    Completion,
    Call,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Drain {
    marker_in_flight: bool,
    /// The device has said that the queue pair takes no more shared buffers.
    last_receive: bool,
    /// The latest marker was posted after that.
    marker_is_last: bool,
}

impl Phase {
    fn drain(&mut self) -> Option<&mut Drain> {
        match self {
            Self::New | Self::Live => None,
            Self::Stopping(_, drain) | Self::Stopped(drain) => Some(drain),
        }
    }
}

impl RcIface {
    pub(super) fn new_endpoint(&mut self) -> Result<(EpId, Vec<u8>)> {
        if let Some(error) = &self.dead {
            return Err(error.clone());
        }
        self.destroy_forgotten();
        let (port, index) = (&self.events.port, self.eps.vacant_key());
        let receiver = match &self.shared {
            _ if index >= MAX_ENDPOINTS => return Err(self.too_many("close some")),
            Some(shared) => Receiver::shared(shared.window()),
            None if self.receive_room < LEAST_BUFFERS => {
                return Err(self.too_many(
                    "without a shared receive queue (UCX_RC_SRQ) its completion queue holds no \
                     more: close some, or use ud_verbs",
                ));
            }
            None => {
                // Later endpoints get smaller windows, so that there is room for many.
                let wanted =
                    self.tuning.own_window.min(self.receive_room / 256).max(2) + FOR_CREDITS;
                Receiver::with_buffers(Buffers::new(&port.hca, BUFFER, wanted, LEAST_BUFFERS)?)
            }
        };
        let srq = self.shared.as_ref().map(|shared| &shared.srq);
        let qp = self.tuning.create_qp(&self.events, &self.cq, srq, receiver.buffers())?;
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
        let address = EpAddress {
            qp: qp.number.into(),
            first_psn: (ucs::random::<u32>()? & NUMBER_MASK).into(),
            index: (index as u32).into(),
            window: receiver.window().into(),
            reads: self.tuning.reads_served,
        };
        self.receive_room -= receiver.buffers();
        self.by_number.insert(qp.number, index);
        self.eps.insert(Endpoint {
            qp: Some(qp),
            accepts: u32::MAX,
            immediate: 0,
            window: Window::default(),
            receiver,
            in_flight: Default::default(),
            phase: Phase::New,
            closed: false,
            first_psn: address.first_psn.get(),
            peer: "a peer not yet connected".into(),
        });
        Ok((EpId(index as u32), address.as_bytes().into()))
    }

    fn too_many(&self, remedy: &str) -> Error {
        let cause =
            format!("rc_verbs on {} has {} endpoints", self.events.port.name, self.eps.len());
        Error::new(Status::ExceedsLimit, cause).with_remedy(remedy)
    }

    pub(super) fn join(&mut self, id: EpId, peer: Peer<'_>, address: &[u8]) -> Result<()> {
        let (port, tuning) = (&self.events.port, &self.tuning);
        let (place, remote) = (wire::port_address(peer.address)?, EpAddress::parse(address)?);
        port.reach(&place)?;
        let ep = self.eps.get_mut(id.0 as usize);
        let Some(ep @ Endpoint { phase: Phase::New, qp: Some(_), .. }) = ep else {
            let cause = "the endpoint is unknown, or has been connected before";
            return Err(self
                .dead
                .clone()
                .unwrap_or_else(|| Error::new(Status::InvalidParam, cause)));
        };
        let qp = ep.qp.as_ref().expect("matched above");
        let attr = sys::QpAttr {
            ah_attr: port.path_to(&place),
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
        resolve(|| qp.modify(sys::QPS_RTR, attr, to_receive)).map_err(|error| {
            port.fault().unwrap_or_else(|| no_path(port, &place, &error)).context(peer.name)
        })?;
        ep.peer = format!("{} ({place}, QP {:#x})", peer.name, remote.qp.get()).into();
        ep.window = Window::new(qp.cap.max_send_wr, remote.window.get().into());
        (ep.accepts, ep.immediate, ep.phase) = (qp.number, remote.index.get() << 8, Phase::Live);
        // The queue pair can receive by now, so a failure must take the usual way out.
        if let Err(error) =
            ep.receiver.start(qp).and_then(|()| qp.modify(sys::QPS_RTS, attr, to_send))
        {
            let error = refused(format_args!("connect {} to {}", port.name, ep.peer), error);
            self.stop(id.0 as usize, Cause::Call, |_| error.clone());
            return Err(error);
        }
        if let Some(shortage) = self.shortage.take() {
            ucs::log!(Warn, "{shortage}");
        }
        Ok(())
    }

    pub(super) fn close_endpoint(&mut self, index: usize) {
        let Some(ep) = self.eps.get_mut(index).filter(|ep| !ep.closed) else { return };
        (ep.closed, ep.accepts) = (true, u32::MAX);
        if ep.qp.is_none() || matches!(ep.phase, Phase::New) {
            self.destroy(index);
        } else if matches!(ep.phase, Phase::Live) {
            self.stop(index, Cause::Call, |_| closed());
        }
    }

    /// Stops a live endpoint. Of several errors, the most telling is reported.
    #[cold]
    pub(super) fn stop(&mut self, index: usize, cause: Cause, error: impl FnOnce(&Self) -> Error) {
        let drain = match &self.eps[index].phase {
            Phase::New | Phase::Live => None,
            Phase::Stopping(known, drain) if known.0 < cause => Some(*drain),
            _ => return,
        };
        let failure = Box::new((cause, error(self)));
        let ep = &mut self.eps[index];
        ep.phase = Phase::Stopping(failure, drain.unwrap_or_default());
        if drain.is_none() {
            ep.window.stop(&mut self.budget);
            self.add_pending(index);
            // If this fails, so does posting the marker, or else the marker is an ordinary write.
            let qp = self.eps[index].qp.as_ref();
            let _seen_later = qp.map(|qp| qp.modify(sys::QPS_ERR, Default::default(), 0));
        }
    }

    fn add_pending(&mut self, index: usize) {
        self.pending.push(index);
        self.slow_path = true;
    }

    /// Posts the credits and markers that are due. Those without room wait for a completion.
    pub(super) fn post_pending(&mut self, sink: &mut dyn Sink) -> usize {
        let pending = std::mem::take(&mut self.pending);
        let count = pending.len();
        for index in pending {
            match self.eps.get(index) {
                Some(Endpoint { phase: Phase::Live, .. }) => self.send_credits(index),
                Some(Endpoint { qp: Some(_), .. }) => self.send_marker(index, sink),
                _ => {}
            }
        }
        count.saturating_sub(self.pending.len())
    }

    pub(super) fn send_credits(&mut self, index: usize) {
        let ep = &mut self.eps[index];
        if ep.receiver.owed == 0 || !matches!(ep.phase, Phase::Live) {
            return;
        }
        if !ep.window.take_for_credits(&mut self.budget) {
            return self.pending.push(index);
        }
        let action = Action::Credits(std::mem::take(&mut ep.receiver.owed));
        if let Err(error) = self.send_own(index, action) {
            self.post_failed(index, error);
        }
    }

    fn send_marker(&mut self, index: usize, sink: &mut dyn Sink) {
        let ep = &mut self.eps[index];
        let Some(drain) = ep.phase.drain().filter(|drain| !drain.marker_in_flight) else { return };
        if !ep.window.take_marker(&mut self.budget) {
            return self.pending.push(index);
        }
        (drain.marker_in_flight, drain.marker_is_last) = (true, drain.last_receive);
        if self.send_own(index, Action::Empty(Kind::Marker)).is_err() {
            self.abandon(index, sink);
        }
    }

    #[cold]
    pub(super) fn marker_returned(&mut self, index: usize, sequence: u32, sink: &mut dyn Sink) {
        if matches!(&self.eps[index].phase, Phase::Stopping(known, _) if known.0 == Cause::Flushed)
        {
            // The reason for a bare flush may be waiting there.
            self.take_device_events(sink);
        }
        let Some(ep) = self.eps.get_mut(index).filter(|ep| ep.qp.is_some()) else { return };
        let Some(drain) = ep.phase.drain() else { return };
        drain.marker_in_flight = false;
        let needs_another = drain.last_receive && !drain.marker_is_last;
        ep.window.retire(sequence, &mut self.budget);
        self.slow_path |= !self.pending.is_empty();
        self.report(index, sink);
        if needs_another {
            self.add_pending(index);
        }
        self.destroy_if_drained(index);
    }

    /// Fails the tokens of a stopping endpoint, and then the endpoint.
    fn report(&mut self, index: usize, sink: &mut dyn Sink) {
        let ep = &mut self.eps[index];
        let Phase::Stopping(known, drain) = &ep.phase else { return };
        let error = known.1.clone();
        (ep.phase, ep.accepts) = (Phase::Stopped(*drain), u32::MAX);
        for operation in std::mem::take(&mut ep.in_flight) {
            if let Some(token) = operation.token {
                sink.event(Event::Completed(token, Err(error.clone())));
            }
            self.sender.finish(operation, false);
        }
        if !ep.closed {
            sink.event(Event::Failed(EpId(index as u32), error));
        }
    }

    pub(super) fn destroy_if_drained(&mut self, index: usize) {
        let ep = &self.eps[index];
        let Phase::Stopped(drain) = ep.phase else { return };
        let drained =
            if self.shared.is_some() { drain.marker_is_last } else { ep.receiver.is_drained() };
        if drained && !drain.marker_in_flight {
            self.destroy(index);
        }
    }

    /// Not every device announces the last receive, and it needs a call to `control` to be seen.
    /// Queue pairs must not pile up meanwhile.
    fn destroy_forgotten(&mut self) {
        let waits_for_event = |ep: &Endpoint| {
            ep.qp.is_some() && matches!(ep.phase, Phase::Stopped(Drain { last_receive: false, .. }))
        };
        if self.shared.is_some() && self.eps.len().is_multiple_of(32) {
            let forgotten = self.eps.iter().filter(|(_, ep)| waits_for_event(ep));
            for index in forgotten.map(|(index, _)| index).collect::<Vec<_>>() {
                self.destroy(index);
            }
        }
    }

    /// Destroys the queue pair, and frees the endpoint's id if it has been closed.
    fn destroy(&mut self, index: usize) {
        self.destroy_qp(index);
        if self.eps[index].closed {
            self.eps.remove(index);
        }
    }

    fn destroy_qp(&mut self, index: usize) {
        let ep = &mut self.eps[index];
        if let Some(number) = ep.qp.take().map(|qp| qp.number) {
            self.by_number.remove(&number);
            self.receive_room += ep.receiver.release();
            self.slow_path |= self.by_number.is_empty();
        }
    }

    /// The way out when no marker can complete. The requests keep their entries of the completion
    /// queue, where they may still lie.
    fn abandon(&mut self, index: usize, sink: &mut dyn Sink) {
        self.destroy_qp(index);
        self.report(index, sink);
        self.destroy(index);
    }

    /// Fails every endpoint, and the interface for good.
    #[cold]
    pub(super) fn die(&mut self, error: Error, sink: &mut dyn Sink) {
        let error = self.dead.get_or_insert(error).clone();
        for index in self.by_number.values().copied().collect::<Vec<_>>() {
            self.stop(index, Cause::Completion, |_| error.clone());
            self.abandon(index, sink);
        }
    }

    pub(super) fn take_device_events(&mut self, sink: &mut dyn Sink) {
        for event in self.events.take() {
            match event {
                DeviceEvent::Fatal(error) => self.die(error, sink),
                DeviceEvent::QpFailed(number, error) => {
                    let Some(&index) = self.by_number.get(&number) else { continue };
                    self.stop(index, Cause::DeviceEvent, |this| this.in_context(index, error));
                }
                DeviceEvent::LastReceive(number) => {
                    let Some(&index) = self.by_number.get(&number) else { continue };
                    // Only a queue pair in the error state raises it.
                    let error = Error::new(Status::ConnectionReset, "the queue pair has stopped");
                    self.stop(index, Cause::Flushed, |this| {
                        this.in_context(index, this.events.port.fault().unwrap_or(error))
                    });
                    if let Some(drain) = self.eps[index].phase.drain() {
                        drain.last_receive = true;
                    }
                    self.add_pending(index);
                }
            }
        }
    }

    fn in_context(&self, index: usize, error: Error) -> Error {
        let (port, peer) = (&self.events.port, &self.eps[index].peer);
        error
            .context(format_args!("the connection of {} ({}) with {peer}", port.name, port.address))
    }
}
