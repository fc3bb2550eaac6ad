//! RDMA reads and writes, and flushes. The device completes them in any order, so a flush counts.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use ucs::{Error, Span, SpanMut, Status};

use super::{
    iface::{Datagram, Stage},
    link::{Route, Seq},
};
use crate::{
    EpId, Event, LocalKey, Posted, Refused, Remote, Token,
    direct::queue::Rdma,
    iface::closed,
    verbs::{self, Packet, sge, sys},
};

/// The most transfers in flight on one endpoint.
const TRANSFERS: u32 = 128;

/// A read or write in flight.
pub struct Transfer {
    direction: Rdma,
    owner: Route,
    /// Its number within the endpoint.
    serial: u64,
    token: Option<Token>,
    /// Its number among the endpoint's [`Writes`](super::outage::Writes), if it has no token.
    write: Option<u32>,
    /// The buffer through which it is copied, and where a read's bytes belong.
    copy: Option<(Packet, Option<SpanMut<'static>>)>,
}

struct Flush {
    token: Token,
    /// It waits for the messages and transfers before these.
    seq: Seq,
    serial: u64,
    unfinished: u32,
    fault: Option<Error>,
}

/// The flushes of one endpoint, and what they have to wait for.
#[derive(Default)]
pub struct Flushes {
    waiting: VecDeque<Flush>,
    posted: u64,
    unfinished: u32,
    /// A failed write that the next flush must report.
    fault: Option<Error>,
}

impl Flushes {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// How many transfers are in flight.
    pub fn transfers(&self) -> u32 {
        self.unfinished
    }

    /// The device has been stopped, and will finish none of them.
    pub fn forget_transfers(&mut self) {
        self.unfinished = 0;
    }

    /// Whether a new flush would have to wait for messages only.
    pub fn is_clean(&self) -> bool {
        !self.is_waiting() && self.unfinished == 0 && self.fault.is_none()
    }

    pub fn push(&mut self, token: Token, seq: Seq) {
        let (serial, unfinished, fault) = (self.posted, self.unfinished, self.fault.take());
        self.waiting.push_back(Flush { token, seq, serial, unfinished, fault });
    }

    fn on_finished(&mut self, serial: u64, mut unreported: Option<Error>) {
        self.unfinished -= 1;
        for flush in self.waiting.iter_mut().filter(|flush| serial < flush.serial) {
            flush.unfinished -= 1;
            flush.fault = flush.fault.take().or(unreported.take());
        }
        self.fault = self.fault.take().or(unreported);
    }

    /// Completes those that are done, now that every message before `acked` has arrived.
    pub fn finish(&mut self, acked: Seq, events: &mut VecDeque<Event>) {
        let done = |flush: &mut Flush| flush.unfinished == 0 && !acked.is_before(flush.seq);
        while let Some(Flush { token, fault, .. }) = self.waiting.pop_front_if(done) {
            events.push_back(Event::Completed(token, fault.map_or(Ok(0), Err)));
        }
    }

    pub fn fail(&mut self, error: &Error, events: &mut VecDeque<Event>) {
        let failed = |flush: Flush| Event::Completed(flush.token, Err(error.clone()));
        events.extend(self.waiting.drain(..).map(failed));
    }
}

impl<const RELIABLE: bool> Datagram<RELIABLE> {
    /// Checks a transfer of `len` bytes, and tells whether there is anything to move.
    fn may_transfer(&mut self, ep: EpId, len: usize, limit: usize) -> Result<bool, Refused> {
        let endpoint = self.endpoints.get(ep.0 as usize).ok_or(Refused::Invalid)?;
        if !RELIABLE || limit == 0 || len > limit {
            return Err(Refused::Invalid);
        }
        endpoint.check()?;
        let room = endpoint.flushes.unfinished < TRANSFERS && self.may_take_slot(ep);
        if room { Ok(len > 0) } else { Err(Refused::Full) }
    }

    /// # Safety
    /// `may_transfer` has allowed it, and `local` stays in place until it completes.
    unsafe fn post(
        &mut self,
        (direction, ep): (Rdma, EpId),
        (local, remote): (sys::Sge, Remote<'_>),
        token: Option<Token>,
        copy: Option<(Packet, Option<SpanMut<'static>>)>,
    ) {
        let endpoint = &mut self.endpoints[ep.0 as usize];
        let (owner, serial) = (endpoint.link.local(), endpoint.flushes.posted);
        endpoint.flushes.posted += 1;
        endpoint.flushes.unfinished += 1;
        let write = token.is_none().then(|| endpoint.writes.add());
        let index =
            self.transfers.insert(Transfer { direction, owner, serial, token, write, copy });
        // SAFETY: the caller's promise.
        unsafe { self.out.rdma(direction, &endpoint.to, local, remote, index as u32) };
        if endpoint.wake_watchdog(|| self.clock.now()) {
            self.watch_deadline(ep.0);
        }
    }

    /// Moves the bytes of a span with a static lifetime.
    pub fn transfer_in_place(
        &mut self,
        direction: Rdma,
        ep: EpId,
        (start, len, key): (*const u8, usize, LocalKey),
        remote: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        let limits = &self.attr.limits;
        let limit = if direction == Rdma::Read { limits.get_zcopy } else { limits.put_zcopy };
        if !self.may_transfer(ep, len, limit)? {
            return Ok(Posted::Done(0));
        }
        // SAFETY: whoever made the span keeps it in place until the token completes.
        unsafe {
            self.post((direction, ep), (sge(start, len, key.0 as u32), remote), Some(token), None)
        };
        Ok(Posted::Pending)
    }

    pub fn put_copy(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        let has_bytes = self.may_transfer(ep, data.len(), self.attr.limits.put_bcopy)?;
        let writes = &mut self.endpoints[ep.0 as usize].writes;
        if !writes.has_room() {
            return Err(Refused::Full);
        } else if !has_bytes {
            let number = writes.add();
            writes.land(number);
        } else {
            self.find_buffer().then_some(()).ok_or(Refused::Full)?;
            let (packet, slot) = self.out.messages.take(data.len());
            slot.bytes().copy_from(data);
            let local = slot.sge();
            // SAFETY: the transfer keeps the packet.
            unsafe { self.post((Rdma::Write, ep), (local, to), None, Some((packet, None))) };
        }
        Ok(())
    }

    pub fn get_copy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        if !self.may_transfer(ep, into.len(), self.attr.limits.get_bcopy)? {
            return Ok(Posted::Done(0));
        }
        self.find_buffer().then_some(()).ok_or(Refused::Full)?;
        let (packet, slot) = self.out.messages.take(into.len());
        let local = slot.sge();
        // SAFETY: the transfer keeps the packet.
        unsafe {
            self.post((Rdma::Read, ep), (local, from), Some(token), Some((packet, Some(into))))
        };
        Ok(Posted::Pending)
    }

    /// The device has finished transfer `index`, with success or with the completion `failure`.
    pub fn on_transferred(&mut self, index: u32, failure: Option<&sys::Wc>) {
        let transfer = self.transfers.remove(index as usize);
        let Route { slot, .. } = transfer.owner;
        let found = self.endpoints.get_mut(slot as usize);
        let Some(endpoint) = found.filter(|it| it.link.local() == transfer.owner) else {
            return self.end_transfer(transfer, Err(closed()));
        };
        let (port, name) = (&self.out.queue.port, transfer.direction.name());
        let fault = failure.map(|wc| {
            let fault = verbs::failed_completion(port, wc, name, &endpoint.peer);
            // The one queue pair has stopped, and the interface with it.
            let is_flushed = wc.status == sys::WC_WR_FLUSH_ERR;
            if is_flushed { fault.with_status(Status::NoDevice) } else { fault }
        });
        // A bad key, or a device without the operation, says nothing against the connection.
        let is_fatal =
            |it: &Error| !matches!(it.status(), Status::RemoteAccess | Status::Unsupported);
        if let Some(fault) = fault.clone().filter(is_fatal) {
            endpoint.fail(fault);
        }
        // A refused write is over too, if a flush can still tell of it.
        let is_over = fault.is_none() || endpoint.link.is_open();
        if let Some(number) = transfer.write.filter(|_| is_over) {
            endpoint.writes.land(number);
        }
        endpoint.completions = endpoint.completions.wrapping_add(1);
        let unreported = fault.clone().filter(|fault| transfer.token.is_none() || is_fatal(fault));
        endpoint.flushes.on_finished(transfer.serial, unreported);
        let result = match (&endpoint.stage, fault) {
            (Stage::Closed, _) => Err(closed()),
            (_, Some(fault)) => Err(fault),
            (Stage::Failed(error), None) => Err(error.clone()),
            (Stage::InUse, None) => Ok(0),
        };
        if endpoint.flushes.is_waiting() || failure.is_some() || endpoint.severed.is_some() {
            self.unsettle(slot);
        }
        self.end_transfer(transfer, result);
    }

    fn end_transfer(&mut self, transfer: Transfer, result: Result<u64, Error>) {
        if let Some((packet, into)) = transfer.copy {
            if let Some(mut into) = into.filter(|_| result.is_ok()) {
                into.copy_from(self.out.messages.slot(packet).filled());
            }
            self.out.messages.release(packet);
        }
        if let Some(token) = transfer.token {
            self.events.push_back(Event::Completed(token, result));
            self.attention = true;
        }
    }

    /// Fails every transfer, once the device has been stopped.
    pub fn abandon_transfers(&mut self, why: &Error) {
        for (_, transfer) in std::mem::take(&mut self.transfers) {
            self.end_transfer(transfer, Err(why.clone()));
        }
    }
}
