//! Reads the completion queue.
#![allow(unsafe_code)]

use ucs::{Error, Span, Status};

use super::{
    POLLED, RcIface,
    life::{Cause, Phase},
    window::is_reached,
    wire::{CREDIT, GRANT, Kind, Place},
};
use crate::{
    Armed, EpId, Event, Flow, Sink,
    verbs::{failed_completion, fatal, sys},
};

/// Whether `wc` is a successful receive. The two fields are neighbours, and compared as one word.
#[inline(always)]
fn is_arrival(wc: &sys::Wc) -> bool {
    let word = |status: u32, opcode: u32| u64::from(status) | u64::from(opcode) << 32;
    word(wc.status, wc.opcode) == word(sys::WC_SUCCESS, sys::WC_RECV)
}

impl RcIface {
    #[inline(always)]
    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        let count = self.cq.poll(&mut self.polled);
        if count == 1
            && let Some((ep, id, data)) = self.take_lone()
        {
            sink.am(ep, id, data);
            return 1;
        }
        match count {
            0 => 0,
            1.. => self.deliver(0, count as usize, sink),
            _ => self.cq_failed(sink),
        }
    }

    /// Takes the first of `polled` if it is a message that earns no grant and no refill. This is
    /// one turn of `deliver_from`, for a lone message, which then pays for no loop.
    #[inline(always)]
    fn take_lone(&mut self) -> Option<(EpId, u8, Span<'_>)> {
        let wc = &self.polled[0];
        let immediate = u32::from_le(wc.imm_data);
        let ep = self.eps.get_mut((immediate >> 8) as usize)?;
        if !is_arrival(wc) || ep.accepts != wc.qp_num || ep.receiver.countdown == 1 {
            return None;
        }
        let spare = match &mut self.shared {
            Some(shared) if shared.countdown <= 1 => return None,
            Some(shared) => {
                shared.countdown -= 1;
                &mut shared.spare
            }
            None => &mut ep.receiver.spare,
        };
        ep.receiver.countdown -= 1;
        // SAFETY: a receive on this queue pair came from the pool chosen here.
        Some((EpId(immediate >> 8), immediate as u8, unsafe { spare.push(wc) }))
    }

    #[cold]
    fn cq_failed(&mut self, sink: &mut dyn Sink) -> usize {
        self.take_device_events(sink);
        self.die(fatal(&self.events.port.hca, "a broken completion queue"), sink);
        1
    }

    /// Progress with leftovers, with pending requests, or without any queue pair to poll for.
    #[inline(never)]
    pub(super) fn progress_slowly(&mut self, sink: &mut dyn Sink) -> usize {
        if self.may_be_unused {
            self.release_if_unused();
        }
        if self.by_number.is_empty() { 0 } else { self.catch_up(sink) }
    }

    #[inline(never)]
    fn catch_up(&mut self, sink: &mut dyn Sink) -> usize {
        self.slow_path = false;
        let unread = std::mem::take(&mut self.unread);
        let done = self.post_pending(sink);
        done + match unread.is_empty() {
            _ if self.dead.is_some() => 0,
            true => self.poll(sink),
            false => self.deliver(unread.start, unread.end, sink),
        }
    }

    pub(super) fn ask_for_events(&mut self) -> Armed {
        let armed = if self.cq.arm() { Armed::Yes } else { Armed::Poll };
        if self.by_number.is_empty() {
            return armed;
        }
        if !self.slow_path {
            // A broken queue is left for `progress` to find again.
            let count = self.cq.poll(&mut self.polled);
            (self.unread, self.slow_path) = (0..count.max(0) as usize, count != 0);
        }
        if self.slow_path { Armed::Busy } else { armed }
    }

    /// Handles `polled[first..end]`, which is not empty.
    #[inline(always)]
    fn deliver(&mut self, first: usize, end: usize, sink: &mut dyn Sink) -> usize {
        match self.shared {
            Some(_) => self.deliver_from::<true>(first, end, sink),
            None => self.deliver_from::<false>(first, end, sink),
        }
    }

    #[inline(never)]
    fn deliver_from<const SHARED: bool>(
        &mut self,
        first: usize,
        end: usize,
        sink: &mut dyn Sink,
    ) -> usize {
        let mut next = first;
        loop {
            // SAFETY: `next` is below `end`, and a poll gives at most as many as there is room for.
            let wc = unsafe { self.polled.get_unchecked(next) };
            next += 1;
            let immediate = u32::from_le(wc.imm_data);
            // The credit or grant bit puts the index out of bounds.
            let index = (immediate >> 8) as usize;
            if is_arrival(wc)
                && let Some(ep) = self.eps.get_mut(index)
                && ep.accepts == wc.qp_num
            {
                // SAFETY: `SHARED` tells whether there is a shared pool, and a receive on this
                // queue pair came from the pool chosen here.
                let data = unsafe {
                    match SHARED {
                        true => self.shared.as_mut().unwrap_unchecked().spare.push(wc),
                        false => ep.receiver.spare.push(wc),
                    }
                };
                let flow = sink.am(EpId(index as u32), immediate as u8, data);
                ep.receiver.countdown -= 1;
                if ep.receiver.countdown == 0 {
                    self.earn_grant(index);
                }
                if next == end {
                    break;
                }
                if flow == Flow::Enough {
                    (self.unread, self.slow_path) = (next..end, true);
                    break;
                }
            } else {
                self.handle(next - 1, sink);
                if next == end || self.dead.is_some() {
                    break;
                }
            }
        }
        if SHARED && let Some(shared) = &mut self.shared {
            shared.countdown -= (next - first) as isize;
            if shared.countdown <= 0 {
                self.refill_shared(end, sink);
            }
        }
        next - first
    }

    #[cold]
    fn refill_shared(&mut self, polled: usize, sink: &mut dyn Sink) {
        let Some(shared) = &mut self.shared else { return };
        shared.grow_with_use(&self.events.port.hca, polled == POLLED, self.by_number.len());
        if let Err(error) = shared.refill() {
            let action = format!("post receives to {}", self.events.port.name);
            self.die(Error::os(action, error), sink);
        }
    }

    #[cold]
    fn earn_grant(&mut self, index: usize) {
        let ep = &mut self.eps[index];
        let live = ep.qp.as_ref().filter(|_| matches!(ep.phase, Phase::Live));
        match ep.receiver.next_step(live) {
            // The grant waits for the next message. The peer has half a window left, and if it uses
            // that up first, both grants go at once.
            Ok(()) if ep.window.has_answered() && ep.receiver.owed == 1 => {
                ep.window.return_quota(&mut self.budget);
            }
            Ok(()) => self.send_credits(index),
            Err(error) => self.post_failed(index, error),
        }
    }

    /// Any completion but a plain message to deliver.
    #[inline(never)]
    fn handle(&mut self, at: usize, sink: &mut dyn Sink) {
        let wc = self.polled[at];
        match Kind::of(wc.wr_id) {
            Some((kind, index, mut place))
                if wc.status == sys::WC_SUCCESS && kind != Kind::Marker =>
            {
                place.writes = place.writes.wrapping_add(kind.is_counted().into());
                self.completed(index, wc.qp_num, place, sink);
            }
            Some((kind, _, place)) => {
                let Some(&index) = self.by_number.get(&wc.qp_num) else { return };
                let ep = &mut self.eps[index];
                if kind.is_counted() {
                    ep.writes.lose_after(place.writes);
                }
                if kind == Kind::Marker {
                    ep.writes.finish(place.writes);
                    let sequence = ep.window.widen(place.sequence);
                    self.marker_returned(index, sequence, sink);
                } else {
                    self.request_failed(index, &wc, kind.name());
                }
            }
            None if self.take_granting(&wc, sink) => {}
            None => self.other_receive(&wc),
        }
    }

    /// Delivers `wc` if it is a message that carries a grant which the peer can owe.
    fn take_granting(&mut self, wc: &sys::Wc, sink: &mut dyn Sink) -> bool {
        let immediate = u32::from_le(wc.imm_data) ^ GRANT;
        let index = (immediate >> 8) as usize;
        let Some(ep) = self.eps.get_mut(index) else { return false };
        if !is_arrival(wc) || ep.accepts != wc.qp_num || !ep.window.grant(1) {
            return false;
        }
        let spare = self.shared.as_mut().map_or(&mut ep.receiver.spare, |shared| &mut shared.spare);
        // SAFETY: a receive on this queue pair came from the pool chosen here.
        sink.am(EpId(index as u32), immediate as u8, unsafe { spare.push(wc) });
        ep.receiver.countdown -= 1;
        if ep.receiver.countdown == 0 {
            self.earn_grant(index);
        }
        true
    }

    /// The signalled request at `place` has succeeded, and so have all before it.
    fn completed(&mut self, index: usize, number: u32, place: Place, sink: &mut dyn Sink) {
        let Some(ep) = self.eps.get_mut(index) else { return };
        if ep.qp.as_ref().is_none_or(|qp| qp.number != number) {
            return;
        }
        let sequence = ep.window.widen(place.sequence);
        ep.writes.finish(place.writes);
        ep.window.retire(sequence, &mut self.budget);
        while let Some(operation) =
            ep.in_flight.pop_front_if(|first| is_reached(first.sequence, sequence))
        {
            let token = operation.token;
            let value = self.sender.finish(operation, true);
            if let Some(token) = token {
                sink.event(Event::Completed(token, Ok(value)));
            }
        }
        self.slow_path |= !self.pending.is_empty();
    }

    #[cold]
    fn request_failed(&mut self, index: usize, wc: &sys::Wc, operation: &str) {
        let cause =
            if wc.status == sys::WC_WR_FLUSH_ERR { Cause::Flushed } else { Cause::Completion };
        self.stop(index, cause, |this| {
            failed_completion(&this.events.port, wc, operation, &this.eps[index].peer)
        });
    }

    /// Credits, or a receive that failed or that nobody wants.
    fn other_receive(&mut self, wc: &sys::Wc) {
        if let Some(shared) = &mut self.shared {
            // SAFETY: all receives come from the shared pool.
            unsafe { shared.spare.push(wc) };
        }
        let Some(&index) = self.by_number.get(&wc.qp_num) else { return };
        let (ep, immediate) = (&mut self.eps[index], u32::from_le(wc.imm_data));
        let is_credit = is_arrival(wc) && immediate & !0xff == CREDIT | (index as u32) << 8;
        if let (true, Phase::Live, Some(qp)) = (is_credit, &ep.phase, &ep.qp)
            && ep.window.grant(immediate & 0xff)
        {
            if self.shared.is_none()
                // SAFETY: without a shared pool, the receive came from this endpoint's.
                && let Err(error) = unsafe { ep.receiver.repost(wc, qp) }
            {
                self.post_failed(index, error);
            }
            return;
        }
        ep.receiver.discard();
        if wc.status != sys::WC_SUCCESS {
            self.request_failed(index, wc, "receive");
        } else if matches!(ep.phase, Phase::Live) {
            // Whatever follows a lost message would be out of order.
            ep.accepts = u32::MAX;
            let cause = format!("{} sent a malformed message or too many credits", ep.peer);
            self.stop(index, Cause::Call, |_| Error::new(Status::Protocol, cause));
        }
        self.destroy_if_drained(index);
    }
}
