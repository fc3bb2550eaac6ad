//! The interface of both transports, and its send path.

use std::{
    collections::VecDeque,
    ops::RangeInclusive,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use slab::Slab;
use ucs::{Clock, Error, Result, Settings, Span, SpanMut, Status, Timer};
use zerocopy::IntoBytes;

use super::{
    connect::Admissions,
    inbox::{self, Inbox},
    link::{Config, Header, Hello, Kind, Link, WINDOW},
    outage::{Watchdog, Writes},
    outbox::{GROWTH, Outbox},
    rma::{Flushes, Transfer},
};
use crate::{
    Armed, Caps, Cost, EpId, Event, Identity, Iface, IfaceAttr, Limits, LocalKey, Medium, Peer,
    Posted, Refused, Remote, Sink, Token,
    direct::queue::{Address, BATCH, Destination, Queue, Rdma, Service, Sizes, UD_PREFIX},
    verbs::{self, Packet, Port, sys},
};

/// Slots of the receive queue: as many as are wanted, then fewer where memory cannot be locked.
const DEPTHS: [usize; 4] = [3072, 128, 32, 4];
/// With fewer than this the user is warned.
const FEW: usize = 64;
/// With so many bytes of send buffers in use, each endpoint is held to an equal share of them.
const SEND_BYTES: usize = 64 << 20;

/// How far an endpoint is in its user's eyes.
#[derive(Clone, Debug)]
pub enum Stage {
    InUse,
    /// [`Event::Failed`] is on its way, or has been given.
    Failed(Error),
    /// The link may still be telling the peer.
    Closed,
}

pub struct Endpoint {
    pub link: Link<Packet>,
    pub to: Destination,
    /// The peer, while `to` waits for a neighbour lookup.
    pub unresolved: Option<Address>,
    pub stage: Stage,
    /// The peer's host, process and address.
    pub peer: String,
    /// What a connect must say.
    pub hello: Option<Hello>,
    /// The device's word on why the link ended.
    pub fault: Option<Error>,
    pub flushes: Flushes,
    /// Whether it is in [`Datagram::timed`], and in [`Datagram::unsettled`].
    pub timed: bool,
    pub unsettled: bool,
    /// Whether it counts in [`Datagram::contenders`].
    pub contends: bool,
    /// Its packets without a message that a reliable device still has.
    pub controls: u32,
    /// Counts what else the device has told of: those packets, transfers and bounces.
    pub completions: u32,
    pub writes: Writes,
    /// What completes when the device has finished its transfers.
    pub severed: Option<Token>,
    /// Its user has set a patience.
    pub has_other_path: bool,
    pub watchdog: Option<Watchdog>,
}

impl Endpoint {
    /// Why it takes no operation, if it takes none.
    pub fn check(&self) -> Result<(), Refused> {
        match self.stage {
            Stage::Closed => Err(Refused::Invalid),
            _ if self.link.is_open() => Ok(()),
            _ if self.link.is_connecting() => Err(Refused::Full),
            _ => Err(Refused::Failed),
        }
    }
}

/// An interface of `srd` if `RELIABLE`, and otherwise of `ud_verbs`.
pub struct Datagram<const RELIABLE: bool> {
    // Dropped first, which stops the device.
    pub out: Outbox,
    pub inbox: Inbox,
    pub endpoints: Slab<Endpoint>,
    pub transfers: Slab<Transfer>,
    pub polled: [sys::Wc; BATCH],
    /// Completions in `polled` that `arm` found.
    pub stashed: usize,
    /// There may be something to do besides polling.
    pub attention: bool,
    /// `control` may have made room that the user has not tried yet.
    pub made_room: bool,
    pub events: VecDeque<Event>,
    /// Endpoints whose links have had input, or have output that found no room.
    pub unsettled: Vec<u32>,
    /// Endpoints whose links may have a deadline.
    pub timed: Vec<u32>,
    /// Endpoints that have wanted a slot since the last sweep, while those were scarce.
    pub contenders: usize,
    /// The process is about to end.
    exiting: bool,
    pub timer: Timer,
    pub clock: Clock,
    /// When to look for signs of life next, while there are endpoints.
    pub sweep: Option<Duration>,
    pub sweep_interval: Duration,
    /// Why the queue pair has stopped working, until that is dealt with.
    pub stalled: Option<Error>,
    /// Why no connection can be made any more.
    pub broken: Option<Error>,
    pub config: Config,
    pub admissions: Admissions,
    pub retransmits: u64,
    pub attr: IfaceAttr,
}

impl<const RELIABLE: bool> Datagram<RELIABLE> {
    pub const NAME: &str = if RELIABLE { super::SRD.name } else { super::UD.name };
    pub const PREFIX: usize = if RELIABLE { 0 } else { UD_PREFIX };
    const SERVICE: Service = if RELIABLE { Service::Srd } else { Service::Ud };

    pub fn open(port: &Arc<Port>, settings: &Settings, me: &Identity) -> Result<Box<dyn Iface>> {
        let mut opened = Self::new(port, settings, me, DEPTHS[0]);
        for &depth in &DEPTHS[1..] {
            if opened.as_ref().is_err_and(|error| error.status() == Status::NoMemory) {
                opened = Self::new(port, settings, me, depth);
            }
        }
        Ok(Box::new(opened?))
    }

    fn new(port: &Arc<Port>, settings: &Settings, me: &Identity, depth: usize) -> Result<Self> {
        if settings.ud_timeout < Duration::from_millis(10) {
            return Err(Error::new(Status::InvalidSetting, "UCX_UD_TIMEOUT is too short")
                .with_remedy("use 10ms or more, or inf"));
        }
        let sizes = Sizes::of(port, Self::SERVICE)?;
        let size = Self::PREFIX + sizes.message;
        let mut depth = depth.min(verbs::memlock_share() / size).max(4);
        let inbox = Inbox::new(&port.hca, size, depth.min(inbox::FIRST))?;
        if inbox.count() < inbox::FIRST {
            depth = inbox.count();
        }
        // A reliable send keeps its slot for a round trip, and longer if the peer is stalled.
        let sends = match depth.min(inbox::FOR_ONE_PEER) {
            count if !RELIABLE => count.max(16),
            count => count * if count == inbox::FOR_ONE_PEER { 8 } else { 4 },
        };
        let queue = Queue::new(port, Self::SERVICE, sends, depth)?;
        let timer = Timer::new()?;
        queue.events.listen()?;
        queue.events.watch(&timer)?;
        let window = (queue.receives / 2).clamp(1, WINDOW as usize) as u16;
        let patience = settings.keepalive_interval.min(settings.ud_timeout / 4);
        let mut iface = Self {
            attr: attributes(&queue, RELIABLE),
            admissions: Admissions::new(me, inbox.count() < FEW)?,
            out: Outbox::new(queue, inbox.count().div_ceil(8))?,
            inbox,
            endpoints: Slab::new(),
            transfers: Slab::new(),
            polled: Default::default(),
            stashed: 0,
            attention: false,
            made_room: false,
            events: VecDeque::new(),
            unsettled: Vec::new(),
            timed: Vec::new(),
            contenders: 0,
            exiting: false,
            timer,
            clock: Clock::default(),
            sweep: None,
            sweep_interval: patience.max(Duration::from_millis(1)),
            stalled: None,
            broken: None,
            config: Config { reliable: RELIABLE, window, timeout: settings.ud_timeout },
            retransmits: 0,
        };
        iface.post_receives()?;
        Ok(iface)
    }

    #[inline(always)]
    fn send(
        &mut self,
        (ep, id): (EpId, u8),
        len: usize,
        pack: impl FnOnce(SpanMut<'_>),
    ) -> Result<(), Refused> {
        let kind = self.make_way(ep)?;
        let Endpoint { link, to, .. } = &mut self.endpoints[ep.0 as usize];
        self.out.send::<RELIABLE>((link, to), (kind, id), len, pack);
        Ok(())
    }

    /// Finds a slot, a buffer and room in the window for one message, and gives its kind.
    #[inline(always)]
    fn make_way(&mut self, ep: EpId) -> Result<Kind, Refused> {
        let endpoint = self.endpoints.get(ep.0 as usize).ok_or(Refused::Invalid)?;
        if endpoint.link.tx.is_clear() && self.out.is_ready::<RELIABLE>() {
            Ok(Kind::Data)
        } else {
            self.admit(ep)
        }
    }

    #[inline(never)]
    fn admit(&mut self, ep: EpId) -> Result<Kind, Refused> {
        let endpoint = &mut self.endpoints[ep.0 as usize];
        endpoint.check()?;
        endpoint.link.catch_up();
        endpoint.link.tx.free_acked(|packet| self.out.messages.release(packet));
        let is_rationed = self.out.messages.in_use() >= self.ample_buffers();
        if is_rationed && !self.is_within_share(ep)
            || !self.may_take_slot(ep)
            || !self.find_buffer()
        {
            return Err(Refused::Full);
        }
        let endpoint = &mut self.endpoints[ep.0 as usize];
        let is_woken = endpoint.wake_watchdog(|| self.clock.now());
        let Endpoint { link, timed, .. } = endpoint;
        let kind =
            if link.tx.is_clear() { Some(Kind::Data) } else { link.admit(|| self.clock.now()) };
        if is_rationed && kind.is_some() {
            link.tx.admit_no_more();
        }
        if kind.is_none() && link.has_output() {
            self.settle(ep.0);
        } else if !*timed || is_woken {
            self.watch_deadline(ep.0);
        }
        kind.ok_or(Refused::Full)
    }

    fn ample_buffers(&self) -> usize {
        SEND_BYTES / self.out.queue.sizes.message
    }

    /// Whether `ep` may have one more of the scarce send buffers. If not, it asks for its own back.
    #[cold]
    fn is_within_share(&mut self, ep: EpId) -> bool {
        let share = (self.ample_buffers() / self.endpoints.len()).max(1);
        let link = &mut self.endpoints[ep.0 as usize].link;
        let is_within = (link.tx.next().since(link.tx.acked()) as usize) < share;
        if !is_within {
            link.hurry();
            self.settle(ep.0);
        }
        is_within
    }

    /// Whether there is a slot of the send queue for `ep`. A stalled peer keeps its slots, so once
    /// half are out, an endpoint may hold only a share of the rest.
    pub fn may_take_slot(&mut self, ep: EpId) -> bool {
        if !RELIABLE || self.out.is_ample::<RELIABLE>() {
            return self.out.has_slot();
        }
        let Endpoint { link, flushes, contends, .. } = &mut self.endpoints[ep.0 as usize];
        self.contenders += usize::from(!std::mem::replace(contends, true));
        let held = link.tx.next().since(link.tx.acked()) + flushes.transfers();
        self.out.has_slot() && held as usize <= verbs::share(self.out.free_slots(), self.contenders)
    }

    /// Makes sure that a buffer is free; if none can be, that one will come back soon.
    pub fn find_buffer(&mut self) -> bool {
        if self.out.messages.has_free() {
            return true;
        }
        for &slot in &self.timed {
            let link = &mut self.endpoints[slot as usize].link;
            link.catch_up();
            link.tx.free_acked(|packet| self.out.messages.release(packet));
        }
        if self.out.messages.has_free() {
            return true;
        }
        if self.out.messages.in_use() >= self.ample_buffers() {
            // What was admitted in better times must not take the new buffers.
            self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.link.tx.halt());
        }
        if self.out.messages.grow(GROWTH).is_ok() {
            return true;
        }
        for slot in self.timed.clone() {
            self.endpoints[slot as usize].link.hurry();
            self.unsettle(slot);
        }
        false
    }

    #[inline(never)]
    fn am_short_slowly(
        &mut self,
        to: (EpId, u8),
        header: u64,
        data: Span<'_>,
    ) -> Result<(), Refused> {
        if data.len() > self.attr.limits.am_short {
            return Err(Refused::Invalid);
        }
        self.send(to, 8 + data.len(), |out| _ = out.write(&header.to_le()).put(data))
    }
}

fn attributes(queue: &Queue, reliable: bool) -> IfaceAttr {
    let Sizes { message, read, write } = queue.sizes;
    let am_bcopy = message - size_of::<Header>();
    let mut caps = Caps::AM_SHORT | Caps::AM_BCOPY | Caps::BATCH;
    caps |= Caps::CONNECT_TO_IFACE | Caps::CB_SYNC | Caps::CB_ASYNC;
    caps.set(Caps::EVENT_RECV | Caps::EVENT_SEND, queue.cq.event_fd().is_some());
    caps.set(Caps::GET_BCOPY | Caps::GET_ZCOPY, read > 0);
    caps.set(Caps::PUT_BCOPY | Caps::PUT_ZCOPY | Caps::SEVER, write > 0);
    let limits = Limits {
        am_short: am_bcopy - 8,
        am_bcopy,
        put_bcopy: write.min(message),
        put_zcopy: write,
        get_bcopy: read.min(message),
        get_zcopy: read,
        ..Limits::default()
    };
    // UD ranks behind RC and SRD on their devices: every byte is copied, and acknowledged by hand.
    let latency = if queue.port.hca.efa.is_some() { 15_000 } else { 1_000 };
    let bandwidth = queue.port.bandwidth_mib_s();
    let cost = match reliable {
        true => Cost::new(latency, 80, bandwidth),
        false => Cost::new(latency + 500, 110, (bandwidth / 2).min(5_000)),
    };
    IfaceAttr { medium: Medium::Rdma, caps, limits, cost }
}

impl<const RELIABLE: bool> Iface for Datagram<RELIABLE> {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn address(&self) -> Vec<u8> {
        self.out.queue.address.as_bytes().into()
    }

    fn attachment(&self) -> Option<crate::Attachment> {
        Some(self.out.queue.port.attachment())
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        self.broken.clone().map_or(Ok(()), Err)?;
        let distance = self.out.queue.reach(&Address::parse(peer.address)?)?;
        // A connect can wait for a port that is down, but any other is better.
        Ok(if self.out.queue.events.outage().is_some() { u8::MAX } else { distance })
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        self.start_connect(peer).map_err(|error| error.context(peer.name))
    }

    fn close(&mut self, ep: EpId) {
        self.close_endpoint(ep.0);
    }

    fn sever(&mut self, ep: EpId, token: Token) -> Posted {
        self.sever_endpoint(ep.0, token)
    }

    fn writes_in_doubt(&self, ep: EpId) -> usize {
        self.endpoints.get(ep.0 as usize).map_or(0, |it| it.writes.in_doubt() as usize)
    }

    fn set_patience(&mut self, ep: EpId, patience: Duration) {
        self.limit_patience(ep.0, patience);
    }

    fn am_short(&mut self, ep: EpId, id: u8, header: u64, data: Span<'_>) -> Result<(), Refused> {
        // Up to this length, the copy needs no call and the packet fits any MTU.
        if let Some(Endpoint { link, to, .. }) = self.endpoints.get_mut(ep.0 as usize)
            && data.len() <= 32
            && link.tx.is_clear()
            && self.out.is_ready::<RELIABLE>()
        {
            let pack = |out: SpanMut<'_>| _ = out.write(&header.to_le()).put(data);
            self.out.send::<RELIABLE>((link, to), (Kind::Data, id), 8 + data.len(), pack);
            return Ok(());
        }
        self.am_short_slowly((ep, id), header, data)
    }

    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let chosen = self.attr.limits.am_bcopy.min(*len.end());
        if chosen < *len.start() {
            return Err(Refused::Invalid);
        }
        self.send((ep, id), chosen, pack).map(|()| chosen)
    }

    fn put_bcopy(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        self.put_copy(ep, data, to)
    }

    fn put_zcopy(
        &mut self,
        ep: EpId,
        data: Span<'static>,
        key: LocalKey,
        to: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.transfer_in_place(Rdma::Write, ep, (data.as_ptr(), data.len(), key), to, token)
    }

    fn get_bcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.get_copy(ep, into, from, token)
    }

    fn get_zcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        key: LocalKey,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.transfer_in_place(Rdma::Read, ep, (into.as_ptr(), into.len(), key), from, token)
    }

    fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused> {
        let endpoint = self.endpoints.get_mut(ep.0 as usize).ok_or(Refused::Invalid)?;
        endpoint.check()?;
        endpoint.link.catch_up();
        if endpoint.link.tx.is_idle() && endpoint.flushes.is_clean() {
            return Ok(Posted::Done(0));
        }
        endpoint.flushes.push(token, endpoint.link.tx.next());
        endpoint.link.hurry();
        self.settle(ep.0);
        Ok(Posted::Pending)
    }

    fn prepare_exit(&mut self, _: bool) -> bool {
        let (is_first, mut is_ready) = (!std::mem::replace(&mut self.exiting, true), true);
        for slot in self.slots() {
            let Endpoint { link, flushes, .. } = &mut self.endpoints[slot as usize];
            if link.is_open() {
                link.catch_up();
                is_ready &= link.tx.is_idle() && flushes.transfers() == 0;
                link.hurry();
                if is_first {
                    // The peer may be exiting too, and would wait for this in vain.
                    link.volunteer_status();
                }
                self.settle(slot);
            }
        }
        // On UD the device must have sent those. On SRD they may wait for a stopped peer.
        let has_spoken = RELIABLE || self.broken.is_some() || self.out.controls.is_idle();
        is_ready && has_spoken
    }

    fn cork(&mut self, _: EpId) {
        self.out.cork();
    }

    fn uncork(&mut self, _: EpId) {
        self.out.uncork();
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        self.turn(sink)
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.out.queue.events.as_fd())
    }

    fn control(&mut self, sink: &mut dyn Sink) {
        self.serve_timers_and_device(sink);
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.out.queue.cq.event_fd()
    }

    fn arm(&mut self, _: bool) -> Armed {
        self.ask_for_events()
    }

    fn retransmits(&self) -> u64 {
        self.retransmits
    }
}
