//! The end of an endpoint, down to the destruction of its queue pair.
//!
//! Failure and close take one way out. The queue pair goes to the error state, and a *marker* is
//! posted. When that completes, every message has been delivered and the device has let go of every
//! send, so tokens fail and the failure is reported. The queue pair is destroyed once its receive
//! buffers are back too, since some providers drop the completions of a destroyed one. With a
//! shared receive queue that is known from an event, followed by one more marker.

use ucs::{Error, Status};

use super::{Endpoint, RcIface, join::Resolving, send::Action, wire::Kind};
use crate::{
    EpId, Event, Iface, Sink,
    iface::closed,
    verbs::{DeviceEvent, sys},
};

pub(super) enum Phase {
    New,
    Resolving(Box<Resolving>),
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
            Self::New | Self::Resolving(_) | Self::Live => None,
            Self::Stopping(_, drain) | Self::Stopped(drain) => Some(drain),
        }
    }
}

impl RcIface {
    pub(super) fn close_endpoint(&mut self, index: usize) {
        let Some(ep) = self.eps.get_mut(index).filter(|ep| !ep.closed) else { return };
        (ep.closed, ep.accepts) = (true, u32::MAX);
        if ep.qp.is_none() || matches!(ep.phase, Phase::New | Phase::Resolving(_)) {
            self.destroy(index);
        } else if matches!(ep.phase, Phase::Live) {
            self.stop(index, Cause::Call, |_| closed());
        }
    }

    /// Stops a live endpoint. Of several errors, the most telling is reported.
    #[cold]
    pub(super) fn stop(&mut self, index: usize, cause: Cause, error: impl FnOnce(&Self) -> Error) {
        let drain = match &self.eps[index].phase {
            Phase::New | Phase::Resolving(_) | Phase::Live => None,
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
        if !ep.window.was_opened() {
            // There is nothing to drain, and Broadcom's provider would divide by the unset MTU.
            return self.abandon(index, sink);
        }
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
        (self.may_be_unused, self.slow_path) = (true, true);
        (ep.phase, ep.accepts) = (Phase::Stopped(*drain), u32::MAX);
        for operation in std::mem::take(&mut ep.in_flight) {
            if let Some(token) = operation.token {
                sink.event(Event::Completed(token, Err(error.clone())));
            }
            self.sender.finish(operation, false);
        }
        if let Some(token) = ep.severed.take() {
            sink.event(Event::Completed(token, Ok(ep.writes.in_doubt() as u64)));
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
    pub(super) fn destroy_forgotten(&mut self) {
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
    pub(super) fn destroy(&mut self, index: usize) {
        self.destroy_qp(index);
        if self.eps[index].closed {
            self.eps.remove(index);
        }
    }

    fn destroy_qp(&mut self, index: usize) {
        let ep = &mut self.eps[index];
        if let Some(number) = ep.qp.take().map(|qp| qp.number) {
            self.by_number.remove(&number);
            self.events.forget(number);
            self.deep -= usize::from(ep.is_deep);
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

    /// Acts on the device's events. No completion may be in the course of being handled.
    pub(super) fn serve_device(&mut self, sink: &mut dyn Sink) {
        let events = self.events.take();
        if events.iter().any(|event| matches!(event, DeviceEvent::Fatal(_))) {
            // What it completed before it died still counts.
            let _all = (0..self.cq.entries()).any(|_| self.progress(sink) == 0);
        }
        self.act_on(events, sink);
    }

    pub(super) fn take_device_events(&mut self, sink: &mut dyn Sink) {
        self.act_on(self.events.take(), sink);
    }

    fn act_on(&mut self, events: Vec<DeviceEvent>, sink: &mut dyn Sink) {
        for event in events {
            match event {
                DeviceEvent::Port => self.on_port_event(),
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

    pub(super) fn in_context(&self, index: usize, error: Error) -> Error {
        let (port, peer) = (&self.events.port, &self.eps[index].peer);
        error
            .context(format_args!("the connection of {} ({}) with {peer}", port.name, port.address))
    }
}
