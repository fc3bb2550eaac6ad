//! What the device reports: arrivals, finished sends, and failures.
#![allow(unsafe_code)]

use ucs::{Error, Result, Span, Status};

use super::{
    iface::{Datagram, Endpoint},
    inbox::Inbox,
    link::{End, Header, Kind, Route},
    outbox::{split, tag},
};
use crate::{
    Armed, EpId, Event, Sink,
    direct::queue::BATCH,
    verbs::{self, DeviceEvent, Packet, sys},
};

impl<const RELIABLE: bool> Datagram<RELIABLE> {
    /// One turn of progress.
    #[inline(always)]
    pub fn turn(&mut self, sink: &mut dyn Sink) -> usize {
        if self.attention || self.out.errno != 0 {
            return self.attentive_turn(sink);
        }
        match self.out.queue.cq.poll(&mut self.polled) {
            0 => 0,
            count => self.complete(count, sink),
        }
    }

    #[inline(never)]
    fn attentive_turn(&mut self, sink: &mut dyn Sink) -> usize {
        let count = self.poll();
        self.complete(count, sink) + usize::from(std::mem::take(&mut self.made_room))
    }

    fn poll(&mut self) -> i32 {
        match std::mem::take(&mut self.stashed) {
            _ if self.broken.is_some() => 0,
            0 => self.out.queue.cq.poll(&mut self.polled),
            stashed => stashed as i32,
        }
    }

    #[inline(always)]
    fn complete(&mut self, count: i32, sink: &mut dyn Sink) -> usize {
        let count = self.handle_polled(count, sink);
        if self.attention || self.out.errno != 0 { count + self.attend(sink) } else { count }
    }

    #[inline(always)]
    fn handle_polled(&mut self, count: i32, sink: &mut dyn Sink) -> usize {
        let Ok(count) = usize::try_from(count) else { return self.on_broken_cq() };
        for index in 0..count {
            let wc = &self.polled[index % BATCH];
            let (id, (tag, number)) = (wc.wr_id, split(wc.wr_id));
            if wc.status != sys::WC_SUCCESS {
                self.on_error(index);
            } else if tag == tag::RECEIVE {
                // SAFETY: it is a receive that succeeded, and its buffer goes back after use.
                unsafe {
                    self.on_packet(Inbox::packet(wc, Self::PREFIX), sink);
                    self.out.errno |= self.inbox.give_back(id, count, &mut self.out.queue);
                }
            } else {
                self.on_sent(tag, number);
            }
        }
        count
    }

    #[inline(always)]
    fn on_packet(&mut self, packet: Span<'_>, sink: &mut dyn Sink) {
        if let Some((header, data)) = packet.read::<Header>()
            && let Some(endpoint) = self.endpoints.get_mut(header.to().slot as usize)
            && endpoint.link.on_plain_data(&header)
        {
            sink.am(EpId(header.to().slot), header.id(), data);
        } else {
            self.on_other_packet(packet, sink);
        }
    }

    #[inline(never)]
    fn on_other_packet(&mut self, packet: Span<'_>, sink: &mut dyn Sink) {
        let Some((header, rest)) = packet.read::<Header>() else { return };
        if !matches!(header.kind(), Some(Kind::Data | Kind::DataAndAsk)) {
            return self.on_control(&header, rest, sink);
        }
        let route = header.to();
        let Some(endpoint) = self.find(route) else { return };
        if endpoint.link.on_data(&header, rest) {
            sink.am(EpId(route.slot), header.id(), rest);
        }
        self.deliver_held(route.slot, sink);
    }

    /// Reports that a link has opened, and the messages whose turn has come.
    pub fn deliver_held(&mut self, slot: u32, sink: &mut dyn Sink) {
        let link = &mut self.endpoints[slot as usize].link;
        if link.take_opened() {
            sink.event(Event::Connected(EpId(slot)));
        }
        while let Some(held) = link.pop_message() {
            sink.am(EpId(slot), held.id, Span::from(&held.data[..]));
        }
        self.unsettle(slot);
    }

    #[inline(always)]
    pub fn find(&mut self, route: Route) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(route.slot as usize).filter(|it| it.link.local() == route)
    }

    #[inline(never)]
    fn on_sent(&mut self, tag: u64, index: u32) {
        self.out.on_completed(tag);
        let packet = Packet(index);
        match tag {
            tag::CONTROL => {
                let route = self.out.controls.slot(packet).owner.0;
                self.out.controls.on_completed(packet);
                return self.on_control_sent(route);
            }
            tag::RDMA => return self.on_transferred(index, None),
            _ => {}
        }
        let (route, seq) = self.out.messages.slot(packet).owner;
        self.out.messages.on_completed(packet);
        if RELIABLE
            && let Some(endpoint) = self.endpoints.get_mut(route.slot as usize)
            && endpoint.link.local() == route
        {
            endpoint.link.tx.on_arrived(seq);
            endpoint.link.tx.free_acked(|packet| self.out.messages.release(packet));
            if endpoint.flushes.is_waiting() {
                self.unsettle(route.slot);
            }
        }
    }

    /// The device has finished with a packet that had no message.
    fn on_control_sent(&mut self, route: Route) {
        if RELIABLE {
            let now = self.clock.now();
            if let Some(endpoint) = self.find(route) {
                endpoint.controls -= 1;
                endpoint.completions = endpoint.completions.wrapping_add(1);
                endpoint.link.on_vouched(now);
            }
        }
    }

    #[cold]
    fn on_error(&mut self, index: usize) {
        let wc = self.polled[index];
        let (tag, number) = split(wc.wr_id);
        let flushed = wc.status == sys::WC_WR_FLUSH_ERR;
        // Outside EFA, any failed send stops the send queue.
        if flushed || self.out.queue.port.hca.efa.is_none() {
            let operation = if tag == tag::RECEIVE { "receive" } else { "send" };
            self.stall(|port| verbs::failed_completion(port, &wc, operation, "its peers"));
        }
        let pool = match tag {
            tag::UNSIGNALLED => return,
            tag::RECEIVE if flushed => return,
            tag::RECEIVE => {
                // SAFETY: it is a receive that has completed.
                self.out.errno |= unsafe { self.inbox.give_back(wc.wr_id, 1, &mut self.out.queue) };
                return;
            }
            tag::RDMA => {
                self.out.on_completed(tag);
                return self.on_transferred(number, Some(&wc));
            }
            tag::CONTROL => &mut self.out.controls,
            _ => &mut self.out.messages,
        };
        let (route, seq) = pool.slot(Packet(number)).owner;
        pool.on_completed(Packet(number));
        self.out.on_completed(tag);
        if tag == tag::CONTROL {
            self.on_control_sent(route);
        }
        let (now, port) = (self.clock.now(), self.out.queue.port.clone());
        let Some(endpoint) = self.find(route).filter(|_| !flushed) else { return };
        match wc.status {
            // The link repeats its requests by itself.
            sys::WC_RNR_RETRY_EXC_ERR if tag == tag::CONTROL => {}
            sys::WC_RNR_RETRY_EXC_ERR => {
                endpoint.completions = endpoint.completions.wrapping_add(1);
                endpoint.link.on_bounced(seq, now);
            }
            _ => endpoint.fail(verbs::failed_completion(&port, &wc, "send", &endpoint.peer)),
        }
        self.unsettle(route.slot);
    }

    #[cold]
    fn on_broken_cq(&mut self) -> usize {
        self.break_down(&verbs::fatal(&self.out.queue.port.hca, "a broken completion queue"));
        0
    }

    fn stall(&mut self, why: impl FnOnce(&verbs::Port) -> Error) {
        self.stalled.get_or_insert_with(|| why(&self.out.queue.port));
        self.attention = true;
    }

    /// Does what has been put off, and returns how many events that gave.
    #[inline(never)]
    fn attend(&mut self, sink: &mut dyn Sink) -> usize {
        if self.out.errno != 0 {
            let refusal = self.out.queue.refusal(self.out.errno);
            self.stall(|_| refusal);
        }
        if self.stalled.is_some() {
            self.drain(sink);
            self.restart();
        }
        self.settle_all();
        let count = self.events.len();
        self.events.drain(..).for_each(|event| sink.event(event));
        self.attention = !self.unsettled.is_empty() || self.broken.is_some();
        count
    }

    /// Handles what the completion queue holds now, and returns how much that was.
    fn drain(&mut self, sink: &mut dyn Sink) -> usize {
        let mut total = 0;
        while total < self.out.queue.cq.entries() {
            let count = self.poll();
            match self.handle_polled(count, sink) {
                0 => break,
                count => total += count,
            }
        }
        total
    }

    /// Revives a queue pair that has stopped. To the links of UD that is only some lost packets;
    /// those of SRD cannot learn what arrived.
    #[cold]
    fn restart(&mut self) {
        let Some(why) = self.stalled.take() else { return };
        // EFA's provider forgets its requests at a reset, but keeps their completions. Polling
        // those, or posting again, would corrupt its table of request ids.
        if RELIABLE || self.broken.is_some() || self.out.queue.port.hca.efa.is_some() {
            return self.break_down(&why);
        }
        ucs::log!(Info, "{} restarts its queue pair: {why}", Self::NAME);
        self.out.stop();
        while self.out.queue.cq.poll(&mut self.polled) > 0 {}
        if let Err(error) = self.out.queue.start().and_then(|()| self.post_receives()) {
            self.break_down(&error.context(why.cause()));
        }
    }

    /// Gives a new or restarted queue pair its buffers.
    pub fn post_receives(&mut self) -> Result<()> {
        // SAFETY: the queue has none of them, and is dropped first.
        match unsafe { self.inbox.fill(&mut self.out.queue) } {
            0 => Ok(()),
            errno => Err(self.out.queue.refusal(errno)),
        }
    }

    /// Stops the device for good, and fails every endpoint and token.
    #[cold]
    fn break_down(&mut self, why: &Error) {
        let why = &why.clone().with_status(Status::NoDevice);
        self.out.stop();
        (self.broken, self.stalled, self.attention) = (Some(why.clone()), None, true);
        self.abandon_transfers(why);
        for slot in self.slots() {
            let endpoint = &mut self.endpoints[slot as usize];
            endpoint.flushes.forget_transfers();
            endpoint.fail(why.clone().context(&endpoint.peer));
            self.unsettle(slot);
        }
    }

    pub fn slots(&self) -> Vec<u32> {
        self.endpoints.iter().map(|(slot, _)| slot as u32).collect()
    }

    pub fn serve_timers_and_device(&mut self, sink: &mut dyn Sink) {
        let (events, due) = (self.out.queue.events.take(), self.timer.take());
        if events.is_empty() && !due {
            return;
        }
        // What has arrived comes before any verdict.
        self.made_room |= self.drain(sink) > 0;
        for event in events {
            match event {
                DeviceEvent::Fatal(why) => self.break_down(&why),
                DeviceEvent::QpFailed(_, why) => self.stall(|port| why.context(&port.name)),
                DeviceEvent::Port => self.on_port_event(),
                DeviceEvent::LastReceive(_) => {}
            }
        }
        if due {
            self.on_timer();
        }
        self.attend(sink);
        self.attention |= self.made_room;
    }

    pub fn ask_for_events(&mut self) -> Armed {
        self.settle_all();
        let armed = if self.out.queue.cq.arm() { Armed::Yes } else { Armed::Poll };
        let found = self.poll();
        self.stashed = found.max(0) as usize;
        let failing = self.stalled.is_some() || self.out.errno != 0;
        if found != 0 || failing || self.made_room || !self.events.is_empty() {
            self.attention = true;
            return Armed::Busy;
        }
        armed
    }
}

impl Endpoint {
    /// Ends the link for a reason that the device gave.
    pub fn fail(&mut self, why: Error) {
        self.fault.get_or_insert(why);
        self.link.fail(End::Device);
    }
}
