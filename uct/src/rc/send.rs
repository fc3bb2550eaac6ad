//! Builds and posts send requests.
//!
//! A short message within the quota goes through one ready-made request, and the provider copies
//! it straight from the caller. Everything else is staged, and leaves at once or at `uncork`.
#![allow(unsafe_code)]

use std::{io, ptr};

use ucs::{Span, SpanMut};

use super::{
    BATCH, Endpoint, RcIface,
    life::{Cause, Phase},
    pinned::Pinned,
    window::Flush,
    wire::{CREDIT, GRANT, Kind, Place},
};
use crate::{
    Atomic, AtomicOp, EpId, LocalKey, Posted, Refused, Remote, Token,
    verbs::{Packet, Pool, rkey, sge, sys},
};

/// The most that is sent inline: with it, a request of mlx5 fills four 64-byte blocks.
pub(super) const MAX_INLINE: usize = 220;
/// How many send buffers one registration adds.
const GROWTH: usize = 16;
/// Past so many, new send buffers are only for endpoints that await no completion.
const GENEROUS: usize = 512;
const NO_EP: EpId = EpId(u32::MAX);
const HEADER: usize = size_of::<u64>();
/// An empty list. Intel's provider reads its first entry all the same.
const NO_DATA: ([sys::Sge; 1], usize) = ([sys::Sge { addr: 0, length: 0, lkey: 0 }], 0);

#[repr(C)]
struct Request {
    wr: sys::SendWr,
    sges: [sys::Sge; 2],
    inline: [u8; MAX_INLINE],
}

impl Default for Request {
    fn default() -> Self {
        Self { wr: Default::default(), sges: Default::default(), inline: [0; MAX_INLINE] }
    }
}

/// The requests and send buffers of an interface.
pub(super) struct Sender {
    short: Pinned<Request>,
    /// Payloads shorter than this may use `short`. 0 while corked.
    short_below: usize,
    staged: Pinned<Request>,
    count: usize,
    /// The endpoint whose requests are held.
    corked: EpId,
    inline: usize,
    /// What `short_below` is without a cork.
    gathered_below: usize,
    buffers: Pool,
    /// With more free buffers than this, an unsignalled request may take one and keep it for good.
    ample: usize,
    /// How many free buffers an endpoint that awaits a completion must leave alone.
    kept: usize,
    /// False where locked memory is scarce.
    may_grow: bool,
}

/// An operation that holds a buffer or a token until request `sequence` has completed.
pub(super) struct InFlight {
    pub sequence: u32,
    pub token: Option<Token>,
    buffer: Option<Packet>,
    fetch: Fetch,
}

/// What a completed operation has fetched.
enum Fetch {
    Nothing,
    /// Bytes that lie where they belong, and not in its buffer.
    InPlace,
    Word,
    Bytes(SpanMut<'static>),
}

/// What a request does, apart from its local memory.
#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    /// With its id, and perhaps a grant.
    Message(u32),
    /// A write of a copy.
    Put(Remote<'a>),
    Write(Remote<'a>),
    Read(Remote<'a>),
    /// With [`Kind::Atomic`] or [`Kind::Update`].
    Atomic(Remote<'a>, Atomic, Kind),
    Credits(u8),
    /// An empty write, which needs no key and no buffer at the peer.
    Empty(Kind),
}

impl Sender {
    /// Unless the device `gathers` inline data, a short message is copied behind its header.
    pub fn new(buffers: Pool, inline: usize, gathers: bool) -> Self {
        let (short, staged) = (Pinned::<Request>::new(1), Pinned::<Request>::new(BATCH));
        for request in (0..BATCH).map(|index| staged.at(index)).chain([short.at(0)]) {
            // SAFETY: the indices are in bounds.
            unsafe {
                (*request).sges[0] = sge((&raw const (*request).inline).cast(), HEADER, 0);
                (*request).wr = sys::SendWr {
                    wr_id: Kind::Send.id(0, Place::default()),
                    sg_list: (&raw mut (*request).sges).cast(),
                    num_sge: 2,
                    opcode: sys::WR_SEND_WITH_IMM,
                    send_flags: sys::SEND_INLINE,
                    ..Default::default()
                };
            }
        }
        let mut sender = Self {
            short,
            short_below: 0,
            staged,
            count: 0,
            corked: NO_EP,
            inline,
            gathered_below: if gathers { (inline + 1).saturating_sub(HEADER) } else { 0 },
            buffers,
            ample: 0,
            kept: 0,
            may_grow: false,
        };
        sender.set_corked(None);
        sender
    }

    /// Replaces the buffers, of which the device must have none.
    pub fn set_buffers(&mut self, buffers: Pool, may_grow: bool) {
        (self.ample, self.may_grow) = (buffers.free_count().div_ceil(2), may_grow);
        (self.buffers, self.kept) = (buffers, 0);
    }

    #[inline]
    pub fn set_corked(&mut self, ep: Option<EpId>) {
        self.corked = ep.unwrap_or(NO_EP);
        self.short_below = if ep.is_some() { 0 } else { self.gathered_below };
    }

    /// Frees the buffer of an operation that the device has let go of, and returns its result.
    #[inline]
    pub fn finish(&mut self, operation: InFlight, succeeded: bool) -> u64 {
        let Some(buffer) = operation.buffer else { return 0 };
        let data = self.buffers.slot(buffer).filled();
        let mut value = 0;
        match operation.fetch {
            Fetch::Word if succeeded => value = data.read().map_or(0, |(word, _)| word),
            Fetch::Bytes(mut into) if succeeded => _ = into.copy_from(data),
            _ => {}
        }
        self.buffers.release(buffer);
        value
    }

    /// Whether there is a buffer for a signalled request of `ep`. A stalled peer must leave some to
    /// the others, so an endpoint that awaits a completion may hold only as many as are free. For
    /// one that awaits none, nothing but this request will free its buffers.
    #[inline(always)]
    fn can_spare(&mut self, ep: &Endpoint) -> bool {
        if ep.window.awaits_completion() {
            return ep.in_flight.len() + self.kept < self.buffers.free_count();
        }
        self.buffers.has_free() || self.grow()
    }

    /// Each stalled peer costs a buffer, but many of them no more than that.
    #[cold]
    fn grow(&mut self) -> bool {
        self.kept = if self.buffers.in_use() >= GENEROUS { GROWTH } else { 0 };
        self.may_grow = self.may_grow && self.buffers.grow(GROWTH).is_ok();
        self.may_grow
    }

    /// Takes a buffer that `admit` has found free, as the first `len` bytes of a request.
    #[inline]
    fn take_buffer(&mut self, len: usize) -> (Option<Packet>, sys::Sge, SpanMut<'_>) {
        let (buffer, slot) = self.buffers.take(len);
        (Some(buffer), slot.sge(), slot.bytes())
    }

    /// The inline room of the next request to be staged.
    #[inline]
    fn inline_room(&mut self, len: usize) -> (Option<Packet>, sys::Sge, SpanMut<'_>) {
        // SAFETY: `count` is below `BATCH` between calls, and `len` is within `inline`.
        let room = unsafe {
            SpanMut::from_raw((&raw mut (*self.staged.at(self.count)).inline).cast(), len)
        };
        (None, sge(room.as_ptr(), len, 0), room)
    }

    /// Stages the request that the endpoint's window has just admitted, with the first `count`
    /// of `sges`.
    #[inline(always)]
    fn stage<const N: usize>(
        &mut self,
        index: usize,
        ep: &mut Endpoint,
        action: Action<'_>,
        flags: u32,
        (sges, count): ([sys::Sge; N], usize),
    ) {
        const { assert!(N > 0, "the first entry must be overwritten: see `NO_DATA`") };
        let request = self.staged.at(self.count);
        // SAFETY: `count` is below `BATCH`, and nobody else is using the requests.
        let wr = unsafe {
            if self.count > 0 {
                (*self.staged.at(self.count - 1)).wr.next = request.cast();
            }
            (&mut (*request).sges)[..N].copy_from_slice(&sges);
            &mut (*request).wr
        };
        self.count += 1;
        let rdma = |at: Remote<'_>| sys::Target {
            rdma: sys::RdmaTarget { remote_addr: at.address, rkey: rkey(at) },
        };
        let kind;
        (kind, wr.opcode) = match action {
            Action::Message(id) => {
                wr.imm_data = (ep.immediate | id).to_le();
                (Kind::Send, sys::WR_SEND_WITH_IMM)
            }
            Action::Credits(grants) => {
                wr.imm_data = (CREDIT | ep.immediate | u32::from(grants)).to_le();
                (Kind::Send, sys::WR_SEND_WITH_IMM)
            }
            Action::Put(to) => {
                wr.wr = rdma(to);
                (Kind::Put, sys::WR_RDMA_WRITE)
            }
            Action::Write(to) => {
                wr.wr = rdma(to);
                (Kind::Write, sys::WR_RDMA_WRITE)
            }
            Action::Read(from) => {
                wr.wr = rdma(from);
                (Kind::Read, sys::WR_RDMA_READ)
            }
            Action::Atomic(at, Atomic { op, value, compare, .. }, kind) => {
                let (opcode, compare_add, swap) = match op {
                    AtomicOp::CompareSwap => (sys::WR_ATOMIC_CMP_AND_SWP, compare, value),
                    _ => (sys::WR_ATOMIC_FETCH_AND_ADD, value, 0),
                };
                wr.wr.atomic = sys::AtomicTarget {
                    remote_addr: at.address,
                    compare_add,
                    swap,
                    rkey: rkey(at),
                };
                (kind, opcode)
            }
            Action::Empty(kind) => {
                wr.wr.rdma = sys::RdmaTarget::default();
                (kind, sys::WR_RDMA_WRITE)
            }
        };
        let place = Place { sequence: ep.window.posted() as u16, writes: ep.writes.posted() };
        wr.wr_id = kind.id(index, place);
        if kind.is_counted() {
            ep.writes.add();
        }
        (wr.next, wr.num_sge, wr.send_flags) = (ptr::null_mut(), count as i32, flags);
    }

    /// Posts what is staged.
    #[inline]
    fn post(&mut self, ep: &mut Endpoint) -> io::Result<()> {
        let (1.., Some(qp)) = (std::mem::take(&mut self.count), &ep.qp) else { return Ok(()) };
        // SAFETY: `stage` built the list. Its buffers are inline, or held by `in_flight`.
        match unsafe { qp.post_send(self.staged.at(0).cast()) } {
            0 => Ok(()),
            errno => Err(self.refused(ep, errno)),
        }
    }

    /// No completion will tell of what the device has refused.
    #[cold]
    fn refused(&self, ep: &mut Endpoint, errno: i32) -> io::Error {
        // SAFETY: nobody else is using the requests.
        if let Some((_, _, first)) = Kind::of(unsafe { (*self.staged.at(0)).wr.wr_id }) {
            ep.writes.lose_after(first.writes);
        }
        io::Error::from_raw_os_error(errno.abs())
    }
}

impl Endpoint {
    #[cold]
    fn refusal(&self) -> Refused {
        match &self.phase {
            _ if self.closed => Refused::Invalid,
            Phase::Resolving(wait) => {
                wait.has_refused.set(true);
                Refused::Full
            }
            Phase::New | Phase::Live => Refused::Full,
            _ => Refused::Failed,
        }
    }

    #[inline]
    fn hold(&mut self, token: Option<Token>, buffer: Option<Packet>, fetch: Fetch) {
        self.in_flight.push_back(InFlight { sequence: self.window.posted(), token, buffer, fetch });
    }
}

impl RcIface {
    /// Sends a short message if that needs no bookkeeping but the quota.
    #[inline(always)]
    pub(super) fn send_within_quota(
        &mut self,
        id: EpId,
        am: u8,
        header: u64,
        payload: Span<'_>,
    ) -> Option<Result<(), Refused>> {
        let ep = self.eps.get_mut(id.0 as usize)?;
        let qp = ep.qp.as_ref()?;
        if payload.len() >= self.sender.short_below || !ep.window.take_unsignalled(true) {
            return None;
        }
        let request = self.sender.short.at(0);
        // SAFETY: nobody else is using the request, and the provider copies inline data at once.
        let errno = unsafe {
            (&raw mut (*request).inline).cast::<[u8; HEADER]>().write(header.to_le_bytes());
            (*request).sges[1].addr = payload.as_ptr().expose_provenance() as u64;
            (*request).sges[1].length = payload.len() as u32;
            (*request).wr.imm_data = (ep.immediate | u32::from(am)).to_le();
            qp.post_send(request.cast())
        };
        if errno != 0 {
            self.post_failed(id.0 as usize, io::Error::from_raw_os_error(errno.abs()));
            return Some(Err(Refused::Failed));
        }
        Some(Ok(()))
    }

    /// Stages a short message behind a cork, if that needs no bookkeeping but the quota.
    #[inline(always)]
    pub(super) fn hold_within_quota(
        &mut self,
        id: EpId,
        am: u8,
        header: u64,
        payload: Span<'_>,
    ) -> bool {
        let (sender, len) = (&mut self.sender, HEADER + payload.len());
        let Some(ep) = self.eps.get_mut(id.0 as usize) else { return false };
        if sender.corked != id || len > sender.inline || !ep.window.take_unsignalled(true) {
            return false;
        }
        let (_, sge, room) = sender.inline_room(len);
        room.write(&header.to_le_bytes()).put(payload);
        sender.stage(id.0 as usize, ep, Action::Message(am.into()), sys::SEND_INLINE, ([sge], 1));
        self.submit(id);
        true
    }

    /// Finds room for a request, and returns the endpoint, the sender and the request's flags. A
    /// signalled message takes a grant along, if one is owed.
    #[inline(always)]
    fn admit(
        &mut self,
        id: EpId,
        action: &mut Action<'_>,
        buffered: bool,
        signalled: bool,
    ) -> Result<(&mut Endpoint, &mut Sender, u32), Refused> {
        // One list goes to one queue pair, and a connection may have several on this interface.
        if self.sender.corked != id && self.sender.count > 0 {
            self.post_staged(self.sender.corked.0 as usize);
        }
        let ep = self.eps.get_mut(id.0 as usize).ok_or(Refused::Invalid)?;
        let (is_message, sender) = (matches!(action, Action::Message(_)), &mut self.sender);
        let is_ample = !buffered || sender.buffers.free_count() > sender.ample;
        if !signalled && is_ample && ep.window.take_unsignalled(is_message) {
            Ok((ep, sender, 0))
        } else if (!buffered || sender.can_spare(ep))
            && ep.window.take_signalled(is_message, &mut self.budget)
        {
            if let (Action::Message(label), 1..) = (action, ep.receiver.owed) {
                ep.receiver.owed -= 1;
                *label |= GRANT;
            }
            Ok((ep, sender, sys::SEND_SIGNALED))
        } else {
            Err(ep.refusal())
        }
    }

    /// Posts what is staged, unless it may wait for more.
    #[inline(always)]
    fn submit(&mut self, id: EpId) {
        if self.sender.corked != id || self.sender.count == BATCH {
            self.post_staged(id.0 as usize);
        }
    }

    /// If the device refuses, the endpoint fails, and with it the operations just accepted.
    #[inline(never)]
    pub(super) fn post_staged(&mut self, index: usize) {
        if let Some(Err(error)) = self.eps.get_mut(index).map(|ep| self.sender.post(ep)) {
            self.post_failed(index, error);
        }
    }

    #[cold]
    pub(super) fn post_failed(&mut self, index: usize, error: io::Error) {
        let (port, peer) = (&self.events.port.name, &self.eps[index].peer);
        let error = ucs::Error::os(format_args!("post a request for {peer} to {port}"), error);
        self.stop(index, Cause::Call, |_| error);
    }

    /// Sends or writes `len` bytes, at most a buffer's, that `fill` copies into place.
    #[inline(always)]
    pub(super) fn send_copy(
        &mut self,
        id: EpId,
        mut action: Action<'_>,
        len: usize,
        fill: impl FnOnce(SpanMut<'_>),
    ) -> Result<(), Refused> {
        let buffered = len > self.sender.inline;
        let is_put = matches!(action, Action::Put(_));
        let signalled = is_put && self.tuning.signals_puts;
        let (ep, sender, mut flags) = self.admit(id, &mut action, buffered, signalled)?;
        let (buffer, sge, room) =
            if buffered { sender.take_buffer(len) } else { sender.inline_room(len) };
        fill(room);
        if buffered {
            ep.hold(None, buffer, Fetch::Nothing);
        } else {
            flags |= sys::SEND_INLINE;
        }
        sender.stage(id.0 as usize, ep, action, flags, ([sge], usize::from(len > 0)));
        if is_put && !ep.is_watched && !signalled {
            self.watch_writes(id.0 as usize);
        }
        self.submit(id);
        Ok(())
    }

    /// Sends, writes or reads registered memory, after a copy of `header`.
    pub(super) fn send_in_place(
        &mut self,
        id: EpId,
        mut action: Action<'_>,
        header: &[u8],
        data: Span<'static>,
        key: LocalKey,
        token: Token,
    ) -> Result<Posted, Refused> {
        let (ep, sender, flags) = self.admit(id, &mut action, !header.is_empty(), true)?;
        // An entry of length 0 means 2 GiB to some devices.
        let (mut sges, mut count, mut buffer) = ([sys::Sge::default(); 2], 0, None);
        if !header.is_empty() {
            let room;
            (buffer, sges[0], room) = sender.take_buffer(header.len());
            room.put(header.into());
            count = 1;
        }
        if !data.is_empty() {
            sges[count] = sge(data.as_ptr(), data.len(), key.0 as u32);
            count += 1;
        }
        let fetch = if let Action::Read(_) = action { Fetch::InPlace } else { Fetch::Nothing };
        ep.hold(Some(token), buffer, fetch);
        sender.stage(id.0 as usize, ep, action, flags, (sges, count));
        self.submit(id);
        Ok(Posted::Pending)
    }

    /// Reads through a buffer: at most a buffer's bytes `into` memory, or else an atomic's word.
    pub(super) fn fetch(
        &mut self,
        id: EpId,
        mut action: Action<'_>,
        into: Option<SpanMut<'static>>,
        token: Option<Token>,
    ) -> Result<Posted, Refused> {
        let (ep, sender, flags) = self.admit(id, &mut action, true, true)?;
        let len = into.as_ref().map_or(size_of::<u64>(), SpanMut::len);
        let (buffer, sge, _) = sender.take_buffer(len);
        ep.hold(token, buffer, into.map_or(Fetch::Word, Fetch::Bytes));
        sender.stage(id.0 as usize, ep, action, flags, ([sge], usize::from(len > 0)));
        self.submit(id);
        Ok(if token.is_some() { Posted::Pending } else { Posted::Done(0) })
    }

    /// A queue pair executes in order, except that a request may overtake a read or an atomic. An
    /// empty write that waits for those holds back all behind it.
    pub(super) fn send_fence(&mut self, id: EpId) -> Result<(), Refused> {
        let ep = self.eps.get(id.0 as usize).ok_or(Refused::Invalid)?;
        if !matches!(ep.phase, Phase::Live) {
            return Err(ep.refusal());
        } else if ep.in_flight.iter().rev().any(|it| !matches!(it.fetch, Fetch::Nothing)) {
            let mut action = Action::Empty(Kind::Flush);
            let (ep, sender, flags) = self.admit(id, &mut action, false, false)?;
            sender.stage(id.0 as usize, ep, action, flags | sys::SEND_FENCE, NO_DATA);
            self.submit(id);
        }
        Ok(())
    }

    pub(super) fn send_flush(&mut self, id: EpId, token: Token) -> Result<Posted, Refused> {
        let ep = self.eps.get_mut(id.0 as usize).ok_or(Refused::Invalid)?;
        match ep.window.flush() {
            _ if !matches!(ep.phase, Phase::Live) => return Err(ep.refusal()),
            Flush::Now => return Ok(Posted::Done(0)),
            Flush::WithLast => ep.hold(Some(token), None, Fetch::Nothing),
            Flush::AfterAnother => {
                let action = Action::Empty(Kind::Flush);
                return self.send_in_place(id, action, &[], Span::EMPTY, LocalKey(0), token);
            }
        }
        Ok(Posted::Pending)
    }

    /// Whether the peers' devices have every request. Where no completion would tell, asks for one.
    pub(super) fn flush_all(&mut self) -> bool {
        let is_behind =
            |ep: &Endpoint| matches!(ep.phase, Phase::Live) && ep.window.flush() != Flush::Now;
        let behind: Vec<_> =
            self.eps.iter().filter(|(_, ep)| is_behind(ep)).map(|(index, _)| index).collect();
        for &index in &behind {
            if self.eps[index].window.flush() == Flush::AfterAnother {
                self.ask_for_completion(index);
            }
        }
        behind.is_empty()
    }

    /// Posts an empty signalled write. False if there is no room for it.
    pub(super) fn ask_for_completion(&mut self, index: usize) -> bool {
        let has_room = self.eps[index].window.take_signalled(false, &mut self.budget);
        if has_room && let Err(error) = self.send_own(index, Action::Empty(Kind::Flush)) {
            self.post_failed(index, error);
        }
        has_room
    }

    /// Posts an empty signalled request of our own, which the endpoint's window has admitted.
    pub(super) fn send_own(&mut self, index: usize, action: Action<'_>) -> io::Result<()> {
        let ep = &mut self.eps[index];
        self.sender.stage(index, ep, action, sys::SEND_SIGNALED, NO_DATA);
        self.sender.post(ep)
    }
}
