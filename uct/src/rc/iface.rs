//! The transport contract: checks each operation against the limits, and hands it on.
#![allow(unsafe_code)]

use std::{
    ops::RangeInclusive,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use ucs::{Result, Span, SpanMut};
use zerocopy::IntoBytes;

use super::{
    RcIface,
    send::Action,
    wire::{self, BUFFER, Kind},
};
use crate::{
    Armed, Atomic, AtomicOp, Caps, EpId, Iface, IfaceAttr, LocalKey, Peer, Posted, Refused, Remote,
    Sink, Token, Width,
};

#[inline(always)]
fn within(len: usize, limit: usize) -> Result<(), Refused> {
    if len <= limit { Ok(()) } else { Err(Refused::Invalid) }
}

impl RcIface {
    #[inline(never)]
    fn hold_short(
        &mut self,
        ep: EpId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> Result<(), Refused> {
        if self.hold_within_quota(ep, id, header, payload) {
            return Ok(());
        }
        self.stage_short(ep, id, header, payload)
    }

    #[inline(never)]
    fn stage_short(
        &mut self,
        ep: EpId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> Result<(), Refused> {
        within(payload.len(), self.attr.limits.am_short)?;
        self.send_copy(ep, Action::Message(id.into()), size_of::<u64>() + payload.len(), |room| {
            room.write(&header.to_le_bytes()).put(payload);
        })
    }
}

impl Iface for RcIface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn address(&self) -> Vec<u8> {
        self.events.port.address.as_bytes().into()
    }

    fn attachment(&self) -> Option<crate::Attachment> {
        Some(self.events.port.attachment())
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        self.check_port()?;
        self.events.port.reach(&wire::port_address(peer.address)?)
    }

    fn create_ep(&mut self) -> Result<(EpId, Vec<u8>)> {
        self.new_endpoint(false)
    }

    fn create_rail(&mut self) -> Result<(EpId, Vec<u8>)> {
        self.new_endpoint(true)
    }

    fn connect_ep(&mut self, ep: EpId, peer: Peer<'_>, address: &[u8]) -> Result<()> {
        self.join(ep, peer, address)
    }

    fn close(&mut self, ep: EpId) {
        self.close_endpoint(ep.0 as usize);
        self.release_if_unused();
    }

    fn sever(&mut self, ep: EpId, token: Token) -> Posted {
        let posted = self.sever_endpoint(ep.0 as usize, token);
        self.release_if_unused();
        posted
    }

    fn writes_in_doubt(&self, ep: EpId) -> usize {
        self.eps.get(ep.0 as usize).map_or(0, |ep| ep.writes.in_doubt())
    }

    fn set_patience(&mut self, ep: EpId, patience: Duration) {
        self.limit_patience(ep.0 as usize, patience);
    }

    fn am_short(
        &mut self,
        ep: EpId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> Result<(), Refused> {
        match self.send_within_quota(ep, id, header, payload) {
            Some(result) => result,
            None => self.hold_short(ep, id, header, payload),
        }
    }

    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let chosen = BUFFER.min(*len.end());
        within(*len.start(), chosen)?;
        self.send_copy(ep, Action::Message(id.into()), chosen, pack).map(|()| chosen)
    }

    fn am_zcopy(
        &mut self,
        ep: EpId,
        id: u8,
        header: &[u8],
        payload: Span<'static>,
        key: LocalKey,
        token: Token,
    ) -> Result<Posted, Refused> {
        within(header.len().saturating_add(payload.len()), self.attr.limits.am_zcopy)?;
        self.send_in_place(ep, Action::Message(id.into()), header, payload, key, token)
    }

    fn put_short(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        within(data.len(), self.attr.limits.put_short)?;
        self.put_bcopy(ep, data, to)
    }

    fn put_bcopy(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        within(data.len(), BUFFER)?;
        self.send_copy(ep, Action::Put(to), data.len(), |room| _ = room.put(data))
    }

    fn put_zcopy(
        &mut self,
        ep: EpId,
        data: Span<'static>,
        key: LocalKey,
        to: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        within(data.len(), self.attr.limits.put_zcopy)?;
        self.send_in_place(ep, Action::Write(to), &[], data, key, token)
    }

    fn get_bcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        within(into.len(), self.attr.limits.get_bcopy)?;
        self.fetch(ep, Action::Read(from), Some(into), Some(token))
    }

    fn get_zcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        key: LocalKey,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        within(into.len(), self.attr.limits.get_zcopy)?;
        // SAFETY: the same bytes, of which only the address and length are used.
        let place = unsafe { Span::from_raw(into.as_ptr(), into.len()) };
        self.send_in_place(ep, Action::Read(from), &[], place, key, token)
    }

    fn atomic(
        &mut self,
        ep: EpId,
        atomic: Atomic,
        at: Remote<'_>,
        token: Option<Token>,
    ) -> Result<Posted, Refused> {
        let offered = self.attr.caps.contains(Caps::ATOMIC_BASIC)
            && matches!(
                (atomic.op, atomic.width),
                (AtomicOp::Add | AtomicOp::CompareSwap, Width::U64)
            );
        if !offered || !at.address.is_multiple_of(8) {
            return Err(Refused::Invalid);
        }
        let kind = if token.is_some() { Kind::Atomic } else { Kind::Update };
        self.fetch(ep, Action::Atomic(at, atomic, kind), None, token)
    }

    fn fence(&mut self, ep: EpId) -> Result<(), Refused> {
        self.send_fence(ep)
    }

    fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused> {
        self.send_flush(ep, token)
    }

    fn prepare_exit(&mut self, _: bool) -> bool {
        self.flush_all()
    }

    fn cork(&mut self, ep: EpId) {
        self.sender.set_corked(Some(ep));
    }

    fn uncork(&mut self, ep: EpId) {
        self.sender.set_corked(None);
        self.post_staged(ep.0 as usize);
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        if self.slow_path { self.progress_slowly(sink) } else { self.poll(sink) }
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn control(&mut self, sink: &mut dyn Sink) {
        self.serve_device(sink);
        self.join_resolved();
        if self.timer.take() {
            self.confirm_writes();
        }
        if !self.pending.is_empty() {
            self.progress(sink);
        }
        if self.may_be_unused {
            self.release_if_unused();
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.cq.event_fd()
    }

    fn arm(&mut self, _exact: bool) -> Armed {
        self.ask_for_events()
    }
}
