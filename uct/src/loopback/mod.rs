//! `self`: a worker's connections to itself.
//!
//! Messages and events wait in one queue until `progress`. Puts, gets and atomics happen within
//! the call, after their key is checked.
#![allow(unsafe_code)]

mod queue;

use std::{
    collections::VecDeque,
    ops::RangeInclusive,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    task::Waker,
};

use slab::Slab;
use ucs::{Doorbell, Error, Result, Settings, Span, SpanMut, Status, engine::Seat};

use crate::{
    Access, Armed, Atomic, Caps, Component, Cost, Device, EpId, Event, Flow, Identity, Iface,
    IfaceAttr, Limits, LocalKey, Md, MdAttr, Medium, Memory, Peer, Posted, Refused, Remote, Rkey,
    Sink, Token, Window,
    md::only_memory,
    registry::{Registry, refusal},
};
use queue::{Entry, Queue};

/// Sends are refused once this much is queued, which keeps the queue in the cache.
const MAX_QUEUED: usize = 128 << 10;
const MAX_MESSAGE: usize = (32 << 10) + 128;

const ATTR: IfaceAttr = IfaceAttr {
    medium: Medium::Loopback,
    caps: Caps::of([
        Caps::AM_SHORT,
        Caps::AM_BCOPY,
        Caps::CPU_RMA,
        Caps::CONNECT_TO_IFACE,
        Caps::CB_SYNC,
        Caps::CB_ASYNC,
        Caps::EVENT_RECV,
        Caps::EVENT_SEND,
    ]),
    limits: Limits { am_short: 8192, am_bcopy: MAX_MESSAGE, ..Limits::DIRECT },
    cost: Cost::new(10, 5, 25_000),
};

pub(crate) struct Loopback;

// SAFETY: every access ends within its call, under the lock of the registry.
unsafe impl Component for Loopback {
    fn name(&self) -> &'static str {
        "self"
    }

    fn medium(&self) -> Medium {
        Medium::Loopback
    }

    fn devices(&self, _: &Settings) -> Result<Vec<Device>> {
        Ok(vec![Device::new("memory", None)])
    }

    fn open(&self, device: &str, _: &Settings) -> Result<Arc<dyn Md>> {
        only_memory(device)?;
        Ok(Arc::new(Domain(Registry::default())))
    }
}

struct Domain(Registry);

impl Md for Domain {
    fn attr(&self) -> MdAttr {
        Registry::attr()
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        self.open_seated(identity, Seat::alone()?)
    }

    fn open_seated(&self, identity: &Identity, seat: Seat) -> Result<Box<dyn Iface>> {
        Ok(Box::new(SelfIface {
            identity: *identity,
            registry: self.0.clone(),
            ends: Slab::new(),
            queue: Queue::default(),
            notes: VecDeque::new(),
            armed: false,
            refused: false,
            events: seat.waker().is_none().then(Doorbell::new).transpose()?,
            seat,
        }))
    }

    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { self.0.register(address, len, access) })
    }

    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        Registry::unpack(key)
    }
}

#[derive(Clone, Copy)]
enum End {
    /// `fault`: a refused access waits for the next flush.
    Open {
        peer: EpId,
        fault: bool,
    },
    Failed,
    /// The id is kept until nothing in the queue can name it.
    Closed,
}

/// What stands in the queue besides messages.
enum Note {
    Event(Event),
    Forget,
}

struct SelfIface {
    identity: Identity,
    registry: Registry,
    ends: Slab<End>,
    queue: Queue,
    notes: VecDeque<Note>,
    armed: bool,
    /// A send was refused since the last `arm`.
    refused: bool,
    seat: Seat,
    /// Only without a worker to wake.
    events: Option<Doorbell>,
}

impl SelfIface {
    #[inline(always)]
    fn peer(&self, ep: EpId) -> Result<EpId, Refused> {
        match self.ends.get(ep.0 as usize) {
            Some(End::Open { peer, .. }) => Ok(*peer),
            Some(End::Failed) => Err(Refused::Failed),
            _ => Err(Refused::Invalid),
        }
    }

    #[inline(always)]
    fn push(&mut self, entry: Entry) -> SpanMut<'_> {
        if self.armed {
            self.wake();
        }
        self.queue.push(entry)
    }

    #[cold]
    fn wake(&mut self) {
        self.armed = false;
        self.events.iter().for_each(Doorbell::ring);
        self.seat.waker().into_iter().for_each(Waker::wake_by_ref);
    }

    #[inline(always)]
    fn send(&mut self, ep: EpId, id: u8, len: usize) -> Result<SpanMut<'_>, Refused> {
        let peer = self.peer(ep)?;
        if self.queue.len() >= MAX_QUEUED {
            self.refused = true;
            return Err(Refused::Full);
        }
        Ok(self.push(Entry { ep: peer.0, len: len as u16, id, is_event: 0 }))
    }

    fn note(&mut self, ep: EpId, note: Note) {
        self.notes.push_back(note);
        self.push(Entry { ep: ep.0, len: 0, id: 0, is_event: 1 });
    }

    #[cold]
    fn deliver_note(&mut self, ep: usize, sink: &mut dyn Sink) {
        match (self.notes.pop_front(), self.ends[ep]) {
            (Some(Note::Forget), _) => _ = self.ends.remove(ep),
            (Some(Note::Event(event @ Event::Completed(..))), _)
            | (Some(Note::Event(event)), End::Open { .. } | End::Failed) => sink.event(event),
            _ => {}
        }
    }

    /// Runs `access` on the memory behind a key. A refusal fails `token`, or else the next flush.
    #[inline]
    fn access(
        &mut self,
        ep: EpId,
        remote: Remote<'_>,
        token: Option<Token>,
        access: impl FnOnce(&Window) -> Option<u64>,
    ) -> Result<Posted, Refused> {
        let peer = self.peer(ep)?;
        let result = self.registry.read().window(remote.key.words[0]).and_then(access);
        Ok(match (result, token) {
            (Some(value), Some(_)) => Posted::Done(value),
            (Some(_), None) => Posted::Done(0),
            (None, Some(token)) => self.fail(ep, token),
            (None, None) => {
                self.ends[ep.0 as usize] = End::Open { peer, fault: true };
                Posted::Done(0)
            }
        })
    }

    fn fail(&mut self, ep: EpId, token: Token) -> Posted {
        self.note(ep, Note::Event(Event::Completed(token, Err(refusal("this worker")))));
        Posted::Pending
    }
}

impl Iface for SelfIface {
    fn attr(&self) -> &IfaceAttr {
        &ATTR
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        if *peer.identity == self.identity && peer.address.is_empty() {
            return Ok(0);
        }
        Err(Error::new(Status::Unreachable, format!("{} is another worker", peer.name)))
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        self.reach(peer)?;
        let [near, far] = [(); 2].map(|()| EpId(self.ends.insert(End::Failed) as u32));
        self.ends[near.0 as usize] = End::Open { peer: far, fault: false };
        self.ends[far.0 as usize] = End::Open { peer: near, fault: false };
        self.note(far, Note::Event(Event::Accepted(far)));
        self.note(near, Note::Event(Event::Connected(near)));
        self.seat.alarm().ring();
        Ok(near)
    }

    fn close(&mut self, ep: EpId) {
        match self.peer(ep) {
            Ok(peer) => {
                self.ends[peer.0 as usize] = End::Failed;
                let error = Error::new(Status::ConnectionReset, "this worker closed the other end");
                self.note(peer, Note::Event(Event::Failed(peer, error)));
                self.seat.alarm().ring();
            }
            Err(Refused::Failed) => {}
            Err(_) => return,
        }
        self.ends[ep.0 as usize] = End::Closed;
        self.note(ep, Note::Forget);
    }

    fn am_short(&mut self, ep: EpId, id: u8, header: u64, data: Span<'_>) -> Result<(), Refused> {
        if data.len() > ATTR.limits.am_short {
            return Err(Refused::Invalid);
        }
        self.send(ep, id, 8 + data.len())?.write(&header.to_le()).put(data);
        Ok(())
    }

    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let len = Limits::longest(len, MAX_MESSAGE)?;
        pack(self.send(ep, id, len)?);
        Ok(len)
    }

    fn put_short(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        let put =
            |window: &Window| Some(window.target(to.address, data.len())?.copy_from(data) as u64);
        self.access(ep, to, None, put).map(drop)
    }

    fn get_bcopy(
        &mut self,
        ep: EpId,
        mut into: SpanMut<'static>,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.access(ep, from, Some(token), |window| {
            into.copy_from(window.source(from.address, into.len())?);
            Some(0)
        })
    }

    crate::iface::copies_serve_for_zcopy!();

    fn atomic(
        &mut self,
        ep: EpId,
        atomic: Atomic,
        at: Remote<'_>,
        token: Option<Token>,
    ) -> Result<Posted, Refused> {
        self.access(ep, at, token, |window| window.atomic(at.address, atomic))
    }

    fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused> {
        let open = End::Open { peer: self.peer(ep)?, fault: false };
        Ok(match std::mem::replace(&mut self.ends[ep.0 as usize], open) {
            End::Open { fault: true, .. } => self.fail(ep, token),
            _ => Posted::Done(0),
        })
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        let mut count = 0;
        while self.queue.len() != 0
            && let Some((entry, data)) = self.queue.pop()
        {
            count += 1;
            if entry.is_event != 0 {
                self.deliver_note(entry.ep as usize, sink);
            } else if !matches!(self.ends[entry.ep as usize], End::Closed)
                && sink.am(EpId(entry.ep), entry.id, data) == Flow::Enough
            {
                break;
            }
        }
        count
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        self.seat.control_fd()
    }

    fn control(&mut self, sink: &mut dyn Sink) {
        self.seat.alarm().take();
        while !self.notes.is_empty() {
            self.progress(sink);
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    fn arm(&mut self, _: bool) -> Armed {
        if std::mem::take(&mut self.refused) || self.queue.len() != 0 {
            return Armed::Busy;
        }
        if let (false, Some(events)) = (std::mem::replace(&mut self.armed, true), &self.events) {
            events.take();
        }
        Armed::Yes
    }
}
