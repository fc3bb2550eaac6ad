//! Acts on what links want: frees, resends, requests, deadlines, and the report of an end.

use std::time::Duration;

use ucs::{Error, Status};

use super::{
    iface::{Datagram, Endpoint, Stage},
    link::{Config, End, Link},
    outbox::Outbox,
};
use crate::{
    EpId, Event,
    verbs::{Packet, Port},
};

impl<const RELIABLE: bool> Datagram<RELIABLE> {
    /// Has an endpoint settled at the end of this turn, which lets one status answer many packets.
    pub fn unsettle(&mut self, slot: u32) {
        if !std::mem::replace(&mut self.endpoints[slot as usize].unsettled, true) {
            self.unsettled.push(slot);
        }
        self.attention = true;
    }

    pub fn settle_all(&mut self) {
        let count = self.unsettled.len();
        for index in 0..count {
            let slot = self.unsettled[index];
            self.endpoints[slot as usize].unsettled = false;
            self.settle(slot);
        }
        self.unsettled.drain(..count);
    }

    pub fn settle(&mut self, slot: u32) {
        let Self { out, events, .. } = self;
        let endpoint = &mut self.endpoints[slot as usize];
        if endpoint.unresolved.is_some() {
            endpoint.resolve(out, self.clock.now());
        }
        endpoint.link.tx.free_acked(|packet| out.messages.release(packet));
        endpoint.flushes.finish(endpoint.link.tx.acked(), events);
        if let (Stage::InUse, Some(end)) = (&endpoint.stage, endpoint.link.end()) {
            let error = explain(end, endpoint, &out.queue.port, self.config);
            let error = error.context(Self::NAME);
            endpoint.link.tx.free_all(|packet| out.messages.release(packet));
            endpoint.flushes.fail(&error, events);
            events.push_back(Event::Failed(EpId(slot), error.clone()));
            (endpoint.stage, endpoint.watchdog) = (Stage::Failed(error), None);
        }
        if let Some(token) = endpoint.severed.take_if(|_| endpoint.flushes.transfers() == 0) {
            events.push_back(Event::Completed(token, Ok(endpoint.writes.in_doubt().into())));
        }
        self.attention |= !events.is_empty();

        let route = endpoint.link.local();
        while out.has_slot()
            && let Some(packet) = endpoint.link.pop_resend()
        {
            out.resend(packet, &endpoint.to, route);
            self.retransmits += 1;
        }
        while endpoint.link.has_output()
            && out.make_ready_for_control()
            && let Some(control) = endpoint.link.pop_control(|| self.clock.now())
        {
            let tail =
                self.admissions.tail(control.kind, &out.queue.address, endpoint.hello.as_ref());
            out.send_control(&control, &tail, &endpoint.to, route);
            endpoint.controls += u32::from(RELIABLE);
            endpoint.wake_watchdog(|| self.clock.now());
        }

        if endpoint.link.has_output() {
            self.unsettle(slot);
        } else if endpoint.link.is_gone() && !endpoint.unsettled && endpoint.severed.is_none() {
            if self.endpoints.remove(slot as usize).timed {
                self.timed.retain(|&other| other != slot);
            }
            return;
        }
        self.watch_deadline(slot);
    }

    pub fn watch_deadline(&mut self, slot: u32) {
        let endpoint = &mut self.endpoints[slot as usize];
        let look = endpoint.watchdog.as_ref().and_then(|dog| dog.due);
        if let Some(deadline) = endpoint.link.deadline().into_iter().chain(look).min() {
            self.timer.fire_by(deadline);
            if !std::mem::replace(&mut endpoint.timed, true) {
                self.timed.push(slot);
            }
        }
    }

    /// Keeps the sweeps going for as long as there are endpoints.
    pub fn plan_sweep(&mut self, now: Duration) {
        if !self.endpoints.is_empty() {
            let due = *self.sweep.get_or_insert(now.saturating_add(self.sweep_interval));
            self.timer.fire_by(due);
        }
    }

    pub fn on_timer(&mut self) {
        let now = self.clock.now();
        while let Some(slot) = self.timed.pop() {
            let endpoint = &mut self.endpoints[slot as usize];
            endpoint.timed = false;
            if endpoint.link.deadline().is_some_and(|deadline| deadline <= now) {
                endpoint.on_time(now, |link| link.on_deadline(now));
            }
            endpoint.look_for_silence(now, &self.out.queue.port.name);
            self.unsettle(slot);
        }
        if self.sweep.take_if(|due| *due <= now).is_some() {
            self.contenders = 0;
            for slot in self.slots() {
                let endpoint = &mut self.endpoints[slot as usize];
                endpoint.contends = false;
                endpoint.on_time(now, |link| link.on_sweep(now, self.sweep_interval));
                self.unsettle(slot);
            }
        }
        self.plan_sweep(now);
    }
}

impl Endpoint {
    /// Asks for the outcome of its neighbour lookup. Until that comes, the link's connects count as
    /// lost, and so its deadlines bring it back here.
    #[cold]
    fn resolve(&mut self, out: &mut Outbox, now: Duration) {
        let Some(address) = self.unresolved else { return };
        if self.link.is_connecting() {
            match out.destination(&address) {
                Ok(Some(to)) => return (self.to, self.unresolved) = (to, None),
                Ok(None) => {}
                Err(error) => self.fail(error.context(&self.peer)),
            }
        }
        while self.link.pop_control(|| now).is_some() {}
    }

    /// Lets `act` tell the link the time. Requests must not pile up in the send queue behind one
    /// that the device is still trying to deliver.
    fn on_time(&mut self, now: Duration, act: impl FnOnce(&mut Link<Packet>)) {
        if self.controls == 0 {
            return act(&mut self.link);
        }
        self.link.on_vouched(now);
        act(&mut self.link);
        self.link.defer_request(now);
    }
}

#[cold]
fn explain(end: End, endpoint: &Endpoint, port: &Port, config: Config) -> Error {
    let patience = endpoint.link.patience();
    let [timeout, path_timeout] =
        [config.timeout, config.path_timeout()].map(|it| it.min(patience));
    let (peer, name, host) = (&endpoint.peer, &port.name, ucs::log::host_name());
    let here = format!("{name} on {host} ({})", port.address);
    let path = "check the links between the two ports; on RoCE, UDP port 4791 must be open, and on \
                EFA the security group must allow all traffic to and from itself";
    let error = |status, cause| Error::new(status, cause);
    let silence = |status, cause: String, remedy: String| match port.fault() {
        Some(fault) if endpoint.has_other_path => fault.context(cause),
        Some(fault) => fault.context(cause).with_status(status),
        None => error(status, cause).with_remedy(remedy),
    };
    match (end, &endpoint.fault) {
        // The device, or a neighbour lookup, gives up long before the only path counts as lost.
        (End::Device, Some(fault))
            if fault.status() == Status::TimedOut && !endpoint.has_other_path =>
        {
            fault.clone().with_status(Status::ConnectionReset)
        }
        (End::Device, Some(fault)) => fault.clone(),
        (End::Closed | End::Device, _) => {
            error(Status::ConnectionReset, format!("{peer} has closed the connection"))
        }
        (End::Refused, _) => error(Status::Unreachable, format!("{peer} refused the connection"))
            .with_remedy("the address is damaged, or is that of a worker that has gone"),
        (End::Unanswered, _) => silence(
            Status::TimedOut,
            format!("{peer} did not answer a connect from {here} within {path_timeout:?}"),
            format!("if its process is still running, {path}"),
        ),
        (End::Silent, _) => silence(
            Status::TimedOut,
            format!("{here} has heard nothing from {peer} for {timeout:?}: it has probably gone"),
            format!("if it was only stopped, raise UCX_UD_TIMEOUT; otherwise {path}"),
        ),
        (End::Blocked, _) => {
            let cause = format!("{peer} answers {here}, but a message never reaches it");
            error(Status::TimedOut, cause).with_remedy(format!(
                "every link and switch between them must carry packets of {} bytes and their headers",
                port.address.mtu()
            ))
        }
    }
}
