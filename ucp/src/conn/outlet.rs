//! The way of a connection's frames into one of its lanes, past its session's log.

use std::ops::RangeInclusive;

use ucs::{Span, SpanMut};
use uct::{Limits, LocalKey, Posted, Refused, Token};
use wireup::Link;
use zerocopy::{Immutable, IntoBytes};

use super::{Conn, Ports};
use crate::wire::{self, Note};

pub struct Outlet<'a> {
    ports: &'a mut Ports,
    conn: &'a mut Conn,
    link: Link,
    perishes: bool,
}

impl Conn {
    /// For the rail with this link.
    #[inline]
    pub fn outlet<'a>(&'a mut self, ports: &'a mut Ports, link: Link) -> Outlet<'a> {
        Outlet { ports, conn: self, link, perishes: false }
    }

    /// For the main lane.
    #[inline]
    pub fn main_outlet<'a>(&'a mut self, ports: &'a mut Ports) -> Outlet<'a> {
        self.outlet(ports, self.main())
    }
}

impl Outlet<'_> {
    /// If so, its frames mean something only on these lanes, and are not sent again on others. Both
    /// sides start the transfer that they belong to afresh then.
    #[inline]
    pub fn perishing(self, perishes: bool) -> Self {
        Self { perishes, ..self }
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.ports.attr(self.link.iface).limits
    }

    /// The most of `left` bytes that fit behind a head of this size. A frame is cut after whole cache
    /// lines, between which copies run fastest.
    #[inline]
    pub fn room(&self, head: usize, left: usize) -> usize {
        let fits = self.limits().am_bcopy - head;
        if left > fits { fits & !63 } else { left }
    }

    /// Sends a frame of `head` and as many bytes within `len` as there is room for, which `fill`
    /// writes. Returns how many that was.
    #[inline]
    pub fn send<H: IntoBytes + Immutable>(
        &mut self,
        id: u8,
        head: &H,
        len: RangeInclusive<usize>,
        mut fill: impl FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let most = size_of::<H>().saturating_add(*len.end()).min(self.limits().am_bcopy);
        let len = size_of::<H>() + len.start()..=most;
        Ok(self.send_packed(id, len, &mut |room| fill(room.write(head)))? - size_of::<H>())
    }

    #[inline]
    pub(super) fn send_packed(
        &mut self,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        if self.conn.has_session() {
            return self.send_and_keep(id, len, pack);
        }
        self.ports.iface(self.link.iface)?.am_bcopy(self.link.ep, id, len, pack)
    }

    #[inline(never)]
    fn send_and_keep(
        &mut self,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let Self { ports, conn, link, perishes } = self;
        if *perishes {
            let sent = ports.iface(link.iface)?.am_bcopy(link.ep, id, len, pack)?;
            self.keep(id, 0, |_| ());
            return Ok(sent);
        }
        let rail = conn.rail_of(*link);
        let log = conn.log_with_room(rail, *len.end(), ports.spares());
        let mut pack_both = |room: SpanMut<'_>| {
            let copy = log.room(room.len());
            pack((&mut *copy).into());
            room.put((&*copy).into());
        };
        let sent = ports.iface(link.iface)?.am_bcopy(link.ep, id, len, &mut pack_both)?;
        log.commit(id, sent);
        conn.count_kept(rail, id, sent);
        Ok(sent)
    }

    /// Logs a frame of `len` bytes that has left, which `fill` writes once more.
    #[inline]
    fn keep(&mut self, id: u8, len: usize, fill: impl FnOnce(SpanMut<'_>)) {
        if self.conn.has_session() {
            let (rail, len) = (self.conn.rail_of(self.link), if self.perishes { 0 } else { len });
            let log = self.conn.log_with_room(rail, len, self.ports.spares());
            if self.perishes {
                log.skip();
            } else if let Some(room) = log.push(id, len) {
                fill(room.into());
            }
            self.conn.count_kept(rail, id, len);
        }
    }

    /// Sends a frame of `head` and all of `bytes`.
    #[inline]
    pub fn send_whole<H: IntoBytes + Immutable>(
        &mut self,
        id: u8,
        head: &H,
        bytes: Span<'_>,
    ) -> Result<(), Refused> {
        self.send(id, head, bytes.len()..=bytes.len(), |room| _ = room.put(bytes)).map(drop)
    }

    #[inline]
    pub fn send_note(&mut self, note: &Note) -> Result<(), Refused> {
        let rest = Span::from(&note.as_bytes()[8..]);
        if rest.len() > self.limits().am_short {
            return self.send_whole(wire::NOTE, note, Span::EMPTY);
        }
        self.ports.iface(self.link.iface)?.am_short(self.link.ep, wire::NOTE, note.kind, rest)?;
        self.keep(wire::NOTE, size_of::<Note>(), |room| _ = room.write(note));
        Ok(())
    }

    /// Sends `data` from where it lies. The log's copy is made while it travels.
    pub fn send_lent(
        &mut self,
        id: u8,
        head: &[u8],
        data: Span<'static>,
        token: Token,
    ) -> Result<Posted, Refused> {
        let iface = self.ports.iface(self.link.iface)?;
        let posted = iface.am_zcopy(self.link.ep, id, head, data, LocalKey::default(), token)?;
        self.keep(id, head.len() + data.len(), |room| _ = room.put(head.into()).put(data));
        Ok(posted)
    }
}
