//! The interface: connections, and the choice between ring and pool for each message.

use std::{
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

use ucs::{Copier, Error, Fd, Ready, Result, Span, SpanMut, Status, fork::Process};

use super::{
    home::{CHUNK, Chunks, Home},
    link::{BEST_INLINE, Link, Scribbled, Segments},
    links::Links,
    place::Place,
    ring::{HALF, MAX_INLINE, SLOT},
};
use crate::{
    Armed, Atomic, Caps, Cost, EpId, Event, Identity, Iface, IfaceAttr, Limits, LocalKey, Medium,
    Peer, Posted, Refused, Remote, Sink, Token, Window,
    socket::{Call, Opened, Step, Switchboard, gone},
};

/// Messages taken from one ring in one progress call.
const BATCH: usize = 64;

const ATTR: IfaceAttr = IfaceAttr {
    medium: Medium::Memory,
    caps: Caps::all().difference(Caps::AM_ZCOPY.union(Caps::CONNECT_TO_EP).union(Caps::BATCH)),
    limits: Limits { am_short: BEST_INLINE - 8, am_bcopy: CHUNK, ..Limits::DIRECT },
    cost: Cost::new(80, 10, 20_000),
};

pub(super) struct PosixIface {
    links: Links,
    /// Made with the first connection.
    home: Option<(Home, Arc<Fd>)>,
    chunks: Chunks,
    copier: Copier,
    /// Closed links whose peers have yet to read from our pool, until they hang up.
    closing: Vec<(EpId, Box<Link>)>,
    /// A send was refused for want of chunks that other peers hold.
    starved: bool,
    /// A put has come since the last get.
    put_unfenced: bool,
    board: Switchboard,
    place: Place,
    id: u64,
    process: Process,
}

impl PosixIface {
    pub fn open(identity: &Identity, place: Place) -> Result<Self> {
        let board = Switchboard::new(identity, vec![place.listen(identity.id)?]);
        Ok(Self {
            links: Links::default(),
            home: None,
            chunks: Chunks::default(),
            copier: Copier::default(),
            closing: Vec::new(),
            starved: false,
            put_unfenced: false,
            board: board.inspect_err(|_| place.remove(identity.id))?,
            place,
            id: identity.id,
            process: Process::current(),
        })
    }

    fn home_file(&mut self) -> Result<Arc<Fd>> {
        let (_, file) = match &mut self.home {
            Some(home) => home,
            none => none.insert(Home::create().map(|(home, file)| (home, Arc::new(file)))?),
        };
        Ok(Arc::clone(file))
    }

    fn welcome(&mut self, caller: &Opened) -> Result<Segments> {
        let [peer] = &caller.files[..] else { return Err(no_segments()) };
        let home = self.home_file()?;
        let (segments, pair) = Segments::create(peer)?;
        caller.wire.watch(Link::WAKEUPS)?;
        let words = [caller.ep.0.into(), self.id];
        self.board.welcome(&caller.wire, words, &[home.as_fd(), pair.as_fd()])?;
        Ok(segments)
    }

    fn join(&mut self, Opened { ep, wire, words, files, name }: Opened) -> Result<()> {
        let [peer, pair] = &files[..] else { return Err(no_segments()) };
        let segments = Segments::join(peer, pair).map_err(|error| error.context(&name))?;
        wire.watch(Link::WAKEUPS)?;
        self.links.insert(ep, Link::new(segments, wire, words, name));
        Ok(())
    }

    fn hung_up(&mut self, ep: EpId, sink: &mut dyn Sink) {
        if let Some(index) = self.closing.iter().position(|(closed, _)| *closed == ep) {
            self.closing.swap_remove(index).1.end(&mut self.chunks);
            self.board.release(ep);
        } else if let Some(mut link) = self.links.remove(ep) {
            // No more than a full ring, even if the peer goes on writing.
            (0..HALF / SLOT).all(|_| link.receive(ep, 1, false, sink).is_ok_and(|count| count > 0));
            self.place.remove_if_dead(link.peer_id);
            sink.event(Event::Failed(ep, gone(&link.name)));
            link.end(&mut self.chunks);
        }
    }

    #[cold]
    fn expel(&mut self, ep: EpId, sink: &mut dyn Sink) {
        if let Some(link) = self.links.remove(ep) {
            let cause = format!("{} wrote a malformed record to shared memory", link.name);
            sink.event(Event::Failed(ep, Error::new(Status::Protocol, cause)));
            link.end(&mut self.chunks);
        }
    }

    #[inline(always)]
    fn link(&mut self, ep: EpId) -> Result<&mut Link, Refused> {
        self.links.get(ep).ok_or_else(|| self.board.refusal(ep))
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

    /// Lends the link a new chunk. False if it holds none, and none is to be had.
    fn lend(&mut self, ep: EpId, len: usize) -> Result<bool, Refused> {
        let held = self.links.get(ep).map_or(0, |link| link.reclaim(&mut self.chunks));
        if held >= self.chunks.share() {
            return Err(self.full(ep));
        }
        self.chunks.ask(ep, len <= CHUNK / 2 || self.copier.fetches_lines());
        let chunk = self.chunks.reuse().or_else(|| {
            self.links.all().for_each(|link| _ = link.reclaim(&mut self.chunks));
            self.chunks.take(&self.home.as_ref()?.0)
        });
        match chunk {
            Some(chunk) => {
                self.copier.begin(chunk);
                self.link(ep)?.lend(chunk);
            }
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

fn no_segments() -> Error {
    Error::new(Status::Protocol, "the peer's greeting came without its shared memory")
}

impl Iface for PosixIface {
    fn attr(&self) -> &IfaceAttr {
        &ATTR
    }

    fn address(&self) -> Vec<u8> {
        self.place.address()
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        self.place.reach(peer).map(|()| 0)
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        self.place.reach(peer)?;
        let call = Call {
            identity: *peer.identity,
            name: peer.name.into(),
            routes: [self.place.route(peer.identity.id)?].into(),
            words: [self.board.next_id().0.into(), self.id],
            file: Some(self.home_file()?),
        };
        Ok(self.board.dial(call))
    }

    fn close(&mut self, ep: EpId) {
        if let Some(mut link) = self.links.remove(ep)
            && link.reclaim(&mut self.chunks) > 0
        {
            let _hung_up_already = link.wire.socket.shutdown(std::net::Shutdown::Write);
            self.closing.push((ep, link));
        } else if self.closing.iter().all(|(closed, _)| *closed != ep) {
            self.board.release(ep);
        }
    }

    fn am_short(&mut self, ep: EpId, id: u8, header: u64, data: Span<'_>) -> Result<(), Refused> {
        // The common cases have copies of their own, which the compiler makes free of calls.
        if let Some(link) = self.links.get(ep)
            && link.rings.has_room(0)
        {
            let (word, len) = (header.to_le(), 8 + data.len());
            match data.len() {
                8..=16 => link.send_inline(id, len, |room| _ = room.write(&word).put(data)),
                0 => link.send_inline(id, 8, |room| _ = room.write(&word)),
                _ => return self.send_short(ep, id, header, data),
            }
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
        let (least, mut len) = (*len.start(), Limits::longest(len, CHUNK)?);
        if !self.link(ep)?.prefers_ring(len) {
            if (self.with_room(ep, 0)?.chunk_has_room(len) || self.lend(ep, len)?)
                && let (Some(link), Some((home, _))) = (self.links.get(ep), &self.home)
            {
                link.send_pooled(home, &mut self.copier, id, len, pack);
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
        let Some((home, _)) = &self.home else { return 0 };
        self.links.update(home);
        let (mut count, mut index, is_alone) = (0, 0, self.links.polled.len() == 1);
        while let Some(&ep) = self.links.polled.get(index) {
            index += 1;
            if let Some(link) = self.links.get(ep) {
                count += link.receive(ep, BATCH, is_alone, sink).unwrap_or_else(|Scribbled| {
                    self.expel(ep, sink);
                    1
                });
            }
        }
        count
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.board.control_fd())
    }

    fn control(&mut self, sink: &mut dyn Sink) {
        while let Some(step) = self.board.step() {
            match step {
                Step::Called(caller) => match self.welcome(&caller) {
                    Ok(segments) => {
                        let Opened { ep, wire, words, .. } = caller;
                        let name = format!("worker {:016x} on this host", words[1]);
                        self.links.insert(ep, Link::new(segments, wire, words, name));
                        sink.event(Event::Accepted(ep));
                    }
                    Err(error) => self.board.refuse(caller.ep, &caller.wire, &error),
                },
                Step::Answered(opened) => {
                    let ep = opened.ep;
                    let joined = self.join(opened);
                    sink.event(
                        joined.map_or_else(|e| Event::Failed(ep, e), |()| Event::Connected(ep)),
                    );
                }
                Step::Failed(ep, error) => sink.event(Event::Failed(ep, error)),
                Step::HungUp(ep) => self.hung_up(ep, sink),
                Step::Reminder => {}
            }
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.board.events().as_fd())
    }

    fn arm(&mut self, exact: bool) -> Armed {
        let Some((home, _)) = &self.home else { return Armed::Yes };
        let mut room = [Ready::empty(); 32];
        loop {
            let woken = self.board.events().ready(&mut room);
            for ready in woken {
                self.links.get(EpId(ready.data() as u32)).map(Link::woken);
            }
            if woken.len() < 32 {
                break;
            }
        }
        let armed = self.links.arm(home, exact);
        if std::mem::take(&mut self.starved) { armed.max(Armed::Poll) } else { armed }
    }
}

impl Drop for PosixIface {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.place.remove(self.id);
            self.place.sweep();
        }
    }
}
