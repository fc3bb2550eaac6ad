//! The interface: connections, and the choice between ring and pool for each message.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{
            Ordering::{Acquire, Release, SeqCst},
            fence,
        },
    },
};

use ucs::{Error, Result, Span, SpanMut, Status, engine::Seat, fork::Process};

use super::{
    home::{CHUNK, Chunks, Home},
    hub::{Hub, Notice, Opened},
    link::{BEST_INLINE, Link},
    links::Links,
    place::Place,
    ring::{HALF, MAX_INLINE, MAX_SHORT, SLOT},
    wake::WakeSocket,
};
use crate::{
    Armed, Atomic, Caps, Cost, EpId, Event, Identity, Iface, IfaceAttr, Limits, LocalKey, Medium,
    Peer, Posted, Refused, Remote, Sink, Token, Window, socket::gone,
};

const ATTR: IfaceAttr = IfaceAttr {
    medium: Medium::Memory,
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
    limits: Limits { am_short: BEST_INLINE - 8, am_bcopy: CHUNK, ..Limits::DIRECT },
    cost: Cost::new(80, 10, 20_000),
};

pub(super) struct PosixIface {
    links: Links,
    /// Made with the first connection.
    home: Option<Home>,
    chunks: Chunks,
    /// Closed links whose peers have yet to read from our pool, until they hang up.
    closing: Vec<Link>,
    /// A send was refused for want of chunks that other peers hold.
    starved: bool,
    /// A put has come since the last get.
    put_unfenced: bool,
    /// Why each endpoint that has no link cannot send.
    unlinked: HashMap<EpId, Refused>,
    socket: Arc<WakeSocket>,
    seat: Seat,
    helps_hub: bool,
    process: Process,
}

impl PosixIface {
    pub fn open(identity: &Identity, place: &Place, seat: Seat) -> Result<Self> {
        let socket = WakeSocket::open(Hub::at(place)?, identity.id)?;
        Ok(Self {
            links: Links::default(),
            home: None,
            chunks: Chunks::default(),
            closing: Vec::new(),
            starved: false,
            put_unfenced: false,
            unlinked: HashMap::new(),
            helps_hub: socket.hub.join(identity, &seat),
            socket,
            seat,
            process: Process::current(),
        })
    }

    fn adopt(&mut self, Opened { ep, home, segments, words, called }: Opened, sink: &mut dyn Sink) {
        sink.event(if called.is_some() { Event::Connected(ep) } else { Event::Accepted(ep) });
        let name = called.unwrap_or_else(|| format!("worker {:016x} on this host", words[1]));
        self.unlinked.remove(&ep);
        self.links.insert(Link::new(ep, segments, self.socket.toward(ep, words[1]), words, name));
        // Not before, or every sleep would pay for clearing a socket that no peer uses.
        if self.home.replace(home).is_none()
            && let Err(error) = self.seat.wake_on(&*self.socket)
        {
            self.fail(ep, |_| error, sink);
            self.home = None;
        }
    }

    fn hung_up(&mut self, ep: EpId, sink: &mut dyn Sink) {
        if let Some(index) = self.closing.iter().position(|link| link.ep == ep) {
            self.closing.swap_remove(index).end(&mut self.chunks);
            self.socket.hub.lock().release(self.socket.worker, ep);
        } else if let Some(link) = self.links.get(ep) {
            // No more than a full ring, even if the peer goes on writing.
            let mut count = 0;
            while count < HALF / SLOT
                && let Some(record) = link.poll()
            {
                count += link.receive(record, sink);
            }
            self.socket.hub.place.remove_if_dead(link.peer_id);
            self.fail(ep, gone, sink);
        }
    }

    #[cold]
    fn expel(&mut self, ep: EpId, sink: &mut dyn Sink) {
        let cause = |peer: &str| format!("{peer} wrote a malformed record to shared memory");
        self.fail(ep, |peer| Error::new(Status::Protocol, cause(peer)), sink);
    }

    /// Ends a link, with the error that `explain` makes from the name of its peer.
    fn fail(&mut self, ep: EpId, explain: impl FnOnce(&str) -> Error, sink: &mut dyn Sink) {
        if let Some(link) = self.links.remove(ep) {
            sink.event(Event::Failed(ep, explain(&link.name)));
            link.end(&mut self.chunks);
            self.unlinked.insert(ep, Refused::Failed);
            self.socket.hub.lock().hang_up(self.socket.worker, ep);
        }
    }

    #[inline(always)]
    fn link(&mut self, ep: EpId) -> Result<&mut Link, Refused> {
        self.links.get(ep).ok_or_else(|| refusal(&self.unlinked, ep))
    }

    /// The link, if its ring has room for `len` bytes.
    #[inline(always)]
    fn with_room(&mut self, ep: EpId, len: usize) -> Result<&mut Link, Refused> {
        if self.link(ep)?.rings.find_room(len) { self.link(ep) } else { Err(self.full(ep)) }
    }

    #[cold]
    fn full(&mut self, ep: EpId) -> Refused {
        self.links.refuse(ep);
        Refused::Full
    }

    #[inline(never)]
    fn send_short(&mut self, ep: EpId, id: u8, header: u64, data: Span<'_>) -> Result<(), Refused> {
        if data.len() > ATTR.limits.am_short {
            return Err(Refused::Invalid);
        }
        let len = 8 + data.len();
        self.with_room(ep, len)?
            .send_inline(id, len, |room| _ = room.write(&header.to_le()).put(data));
        Ok(())
    }

    #[inline(never)]
    fn send_packed(
        &mut self,
        ep: EpId,
        id: u8,
        [least, mut len]: [usize; 2],
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        if !self.link(ep)?.prefers_ring(len) {
            if (self.with_room(ep, 0)?.chunk_has_room(len) || self.lend(ep, len)?)
                && let (Some(link), Some(home)) = (self.links.get(ep), &self.home)
            {
                link.send_pooled(home, id, len, pack);
                return Ok(len);
            }
            len = len.min(MAX_INLINE);
            if least > len {
                self.starved = true;
                return Err(Refused::Full);
            }
        }
        self.with_room(ep, len)?.send_inline(id, len, pack);
        Ok(len)
    }

    /// Serves every link that is polled.
    #[inline(never)]
    fn serve(&mut self, sink: &mut dyn Sink) -> usize {
        self.home.iter().for_each(|home| self.links.update(home));
        let mut count = 0;
        for place in (0..self.links.polled().len()).rev() {
            let link = &mut self.links.polled()[place];
            let delivered = link.poll().map_or(0, |record| link.receive(record, sink));
            count += delivered;
            if link.has_chores() {
                if link.is_scribbled() {
                    let ep = link.ep;
                    self.expel(ep, sink);
                } else if delivered == 0 {
                    link.do_chores();
                }
            }
        }
        count
    }

    /// Lends the link a new chunk. False if it holds none, and none is to be had.
    fn lend(&mut self, ep: EpId, len: usize) -> Result<bool, Refused> {
        let fetches_lines = self.link(ep)?.choose_copier().fetches_lines();
        let held = self.links.get(ep).map_or(0, |link| link.reclaim(&mut self.chunks));
        if held >= self.chunks.share() {
            return Err(self.full(ep));
        }
        self.chunks.ask(ep, len <= CHUNK / 2 || fetches_lines);
        let chunk = self.chunks.reuse().or_else(|| {
            self.links.all().for_each(|link| _ = link.reclaim(&mut self.chunks));
            self.chunks.take(self.home.as_ref()?)
        });
        match chunk {
            Some(chunk) => self.link(ep)?.lend(chunk),
            None if held > 0 => return Err(self.full(ep)),
            None => {}
        }
        Ok(chunk.is_some())
    }

    fn window<'a>(&mut self, ep: EpId, remote: Remote<'a>) -> Result<&'a Window, Refused> {
        self.link(ep)?;
        remote.key.window.as_ref().ok_or(Refused::Invalid)
    }
}

#[cold]
#[inline(never)]
fn refusal(unlinked: &HashMap<EpId, Refused>, ep: EpId) -> Refused {
    unlinked.get(&ep).copied().unwrap_or(Refused::Invalid)
}

impl Iface for PosixIface {
    fn attr(&self) -> &IfaceAttr {
        &ATTR
    }

    fn address(&self) -> Vec<u8> {
        self.socket.hub.place.address(self.socket.hub.id)
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        self.socket.hub.place.reach(peer).map(|_| 0)
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        let WakeSocket { hub, worker, .. } = &*self.socket;
        let theirs = hub.place.reach(peer)?;
        let ep = hub.lock().call(*worker, theirs, *peer.identity, peer.name.into())?;
        self.unlinked.insert(ep, Refused::Full);
        Ok(ep)
    }

    fn close(&mut self, ep: EpId) {
        let WakeSocket { hub, worker, .. } = &*self.socket;
        let mut link = self.links.remove(ep);
        if let Some(link) = link.take_if(|link| link.reclaim(&mut self.chunks) > 0) {
            hub.lock().hang_up(*worker, ep);
            self.closing.push(link);
        } else if link.is_some() || self.unlinked.remove(&ep).is_some() {
            hub.lock().release(*worker, ep);
        }
    }

    fn am_short(&mut self, ep: EpId, id: u8, header: u64, data: Span<'_>) -> Result<(), Refused> {
        // A record of one slot is written with no call, and so with no registers to save.
        if data.len() <= MAX_SHORT - 8
            && let Some(link) = self.links.get(ep)
            && link.rings.is_clear(MAX_SHORT)
        {
            link.send_inline(id, 8 + data.len(), |room| _ = room.write(&header.to_le()).put(data));
            return Ok(());
        }
        self.send_short(ep, id, header, data)
    }

    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let (least, len) = (*len.start(), Limits::longest(len, CHUNK)?);
        let link = self.link(ep)?;
        if len <= BEST_INLINE && link.rings.is_clear(len) {
            link.send_inline(id, len, pack);
            return Ok(len);
        }
        self.send_packed(ep, id, [least, len], pack)
    }

    fn put_short(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        // Free on x86. Elsewhere a store could otherwise pass an earlier put or get.
        fence(Release);
        self.put_unfenced = true;
        let target = self.window(ep, to)?.target(to.address, data.len());
        target.map(|mut target| _ = target.copy_from(data)).ok_or(Refused::Invalid)
    }

    fn get_bcopy(
        &mut self,
        ep: EpId,
        mut into: SpanMut<'static>,
        from: Remote<'_>,
        _: Token,
    ) -> Result<Posted, Refused> {
        // A load could otherwise pass an earlier put's store, or an earlier get's load. Only the
        // first costs anything on x86.
        if self.put_unfenced {
            self.put_unfenced = false;
            fence(SeqCst);
        } else {
            fence(Acquire);
        }
        let source = self.window(ep, from)?.source(from.address, into.len());
        into.copy_from(source.ok_or(Refused::Invalid)?);
        Ok(Posted::Done(0))
    }

    crate::iface::copies_serve_for_zcopy!();

    fn atomic(
        &mut self,
        ep: EpId,
        atomic: Atomic,
        at: Remote<'_>,
        token: Option<Token>,
    ) -> Result<Posted, Refused> {
        let earlier = self.window(ep, at)?.atomic(at.address, atomic).ok_or(Refused::Invalid)?;
        Ok(Posted::Done(token.map_or(0, |_| earlier)))
    }

    fn flush(&mut self, ep: EpId, _: Token) -> Result<Posted, Refused> {
        fence(SeqCst);
        self.link(ep).map(|_| Posted::Done(0))
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        let Some(home) = &self.home else { return 0 };
        // With no loop and nothing after the calls, a poll of one ring saves no registers.
        if !home.bell.has_rung()
            && let Some(link) = self.links.sole()
            && !link.has_chores()
        {
            return link.poll().map_or(0, |record| link.receive(record, sink));
        }
        self.serve(sink)
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        self.seat.control_fd()
    }

    fn control(&mut self, sink: &mut dyn Sink) {
        let must_serve = self.helps_hub && !self.seat.ready().is_empty();
        let mut hub = self.socket.hub.lock();
        if must_serve {
            hub.serve();
        }
        let notices = hub.take_notices(self.socket.worker);
        drop(hub);
        for notice in notices {
            match notice {
                Notice::Opened(opened) => self.adopt(*opened, sink),
                Notice::Failed(ep, error) => {
                    self.unlinked.insert(ep, Refused::Failed);
                    sink.event(Event::Failed(ep, error));
                }
                Notice::HungUp(ep) => self.hung_up(ep, sink),
            }
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        // A worker is given it by `adopt`.
        self.seat.control_fd().map(|_| self.socket.as_fd())
    }

    fn arm(&mut self, exact: bool) -> Armed {
        if self.home.is_some() || self.event_fd().is_some() {
            self.socket.clear();
        }
        let Some(home) = &self.home else { return Armed::Yes };
        let armed = self.links.arm(home, exact);
        if std::mem::take(&mut self.starved) { armed.max(Armed::Poll) } else { armed }
    }
}

impl Drop for PosixIface {
    fn drop(&mut self) {
        if self.process.is_current() {
            let WakeSocket { hub, worker, .. } = &*self.socket;
            self.links
                .all()
                .chain(&mut self.closing)
                .for_each(|link| _ = link.reclaim(&mut self.chunks));
            hub.leave(*worker, &self.seat).inspect(|home| self.chunks.discard(home));
            hub.place.remove(*worker);
        }
    }
}
