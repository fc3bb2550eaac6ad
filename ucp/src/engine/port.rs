//! The worker's interfaces, one for each domain of its context that would open.

use std::ops::RangeInclusive;

use ucs::{
    Error, Interest, Result, Span, SpanMut, Status,
    engine::{Seat, Watched},
};
use uct::{Armed, Identity, Iface, IfaceAttr, Refused, Usage};
use wireup::{IfaceEntry, Link, Rejection};
use zerocopy::{Immutable, IntoBytes};

use super::{
    Key,
    wire::{self, Note},
};
use crate::Context;

/// Whom a transport endpoint's frames are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Bound {
    /// Wireup.
    #[default]
    Not,
    /// Wireup, which has not yet heard from the peer that opened it.
    Stranger,
    To(Key),
    /// Nobody: its peer has broken the protocol.
    Deaf,
}

pub struct Port {
    pub attr: IfaceAttr,
    /// By endpoint.
    pub bound: Vec<Bound>,
    /// Lanes that carry data on it.
    pub lanes: usize,
    /// Why it did not open, unless its device just lacks what the transport needs.
    pub missed: Option<Rejection>,
}

/// What a message needs of a port.
#[derive(Default)]
pub struct Slot {
    /// `None` if it did not open, and while it delivers.
    pub iface: Option<Box<dyn Iface>>,
    am_short: usize,
}

/// A power of two, so that finding a slot takes no load and no check.
const SLOTS: usize = wireup::MAX_IFACES.next_power_of_two();

pub struct Ports(pub Vec<Port>, [Slot; SLOTS]);

impl Ports {
    pub fn open(
        context: &Context,
        identity: &Identity,
        watched: &Watched,
        unused: &mut Vec<Rejection>,
    ) -> Result<(Self, Vec<IfaceEntry>)> {
        let (mut ports, mut entries, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        let mut slots = std::array::from_fn(|_| Slot::default());
        for (index, domain) in context.0.domains.iter().enumerate() {
            let seat = Seat::new(watched, index as u8);
            let opened = domain.md.open_seated(identity, seat).and_then(|iface| {
                let (readable, token) = (Interest::EPOLLIN, index as u64);
                iface.control_fd().map_or(Ok(()), |fd| watched.control.add(fd, readable, token))?;
                iface.event_fd().map_or(Ok(()), |fd| watched.events.add(fd, readable, token))?;
                Ok(iface)
            });
            let (transport, device) =
                (domain.resource.transport.clone(), domain.resource.device.clone());
            let attr = opened.as_ref().map(|iface| *iface.attr()).unwrap_or_default();
            let mut missed = None;
            match &opened {
                Ok(iface) => entries.push(IfaceEntry {
                    index: index as u8,
                    transport,
                    device,
                    usage: domain.usage,
                    checks_keys: domain.attr.registers && domain.attr.checks_keys,
                    caps: attr.caps,
                    bandwidth_mib_s: attr.cost.bandwidth_mib_s,
                    address: iface.address(),
                }),
                Err(error) => {
                    let failure = Rejection::new(&transport, &device, error);
                    missed = (error.status() != Status::Unsupported).then(|| failure.clone());
                    failures.push((failure, error.status()))
                }
            }
            slots[index] = Slot { iface: opened.ok(), am_short: attr.limits.am_short };
            ports.push(Port { attr, bound: Vec::new(), lanes: 0, missed });
        }
        unused.extend(failures.iter().map(|(failure, _)| failure.clone()));
        if !entries.iter().any(|entry| entry.usage.contains(Usage::DATA)) {
            let status = failures.first().map_or(Status::NoDevice, |(_, status)| *status);
            return Err(Error::new(
                status,
                format!("no interface opens{}", Rejection::list(&*unused)),
            ));
        }
        Ok((Self(ports, slots), entries))
    }

    #[inline(always)]
    pub fn slot(&mut self, index: u8) -> &mut Slot {
        &mut self.1[usize::from(index) % SLOTS]
    }

    pub fn get(&self, index: u8) -> Option<&dyn Iface> {
        self.1[usize::from(index) % SLOTS].iface.as_deref()
    }

    #[inline(always)]
    pub fn iface(&mut self, index: u8) -> Result<&mut dyn Iface, Refused> {
        match &mut self.slot(index).iface {
            Some(iface) => Ok(&mut **iface),
            None => Err(Refused::Failed),
        }
    }

    /// Asks the interfaces of the ports that `pick` accepts for events.
    pub fn arm(&mut self, exact: bool, pick: impl Fn(&Port) -> bool) -> Armed {
        let picked = self.0.iter().zip(&mut self.1).filter(|(port, _)| pick(port));
        let ifaces = picked.filter_map(|(_, slot)| slot.iface.as_mut());
        ifaces.map(|iface| iface.arm(exact)).max().unwrap_or(Armed::Yes)
    }

    pub fn close(&mut self) {
        self.1.fill_with(Slot::default);
    }

    #[inline]
    pub fn attr(&self, index: u8) -> &IfaceAttr {
        &self.0[usize::from(index)].attr
    }

    #[inline(always)]
    pub fn bound(&self, link: Link) -> Bound {
        self.0[usize::from(link.iface)].bound.get(link.ep.0 as usize).copied().unwrap_or_default()
    }

    /// Returns whom the link was bound to before.
    pub fn bind(&mut self, link: Link, to: Bound) -> Bound {
        let (bound, ep) = (&mut self.0[usize::from(link.iface)].bound, link.ep.0 as usize);
        bound.resize(bound.len().max(ep + 1), Bound::Not);
        std::mem::replace(&mut bound[ep], to)
    }

    /// Sends a frame of `header` and as many bytes within `len` as there is room for, which `fill`
    /// writes. Returns how many that was.
    #[inline(always)]
    pub fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        link: Link,
        id: u8,
        header: &H,
        len: RangeInclusive<usize>,
        mut fill: impl FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let header = header.as_bytes();
        let most =
            self.attr(link.iface).limits.am_bcopy.min(header.len().saturating_add(*len.end()));
        let least = header.len() + len.start();
        let mut pack = |room: SpanMut<'_>| fill(room.put(header.into()));
        Ok(self.iface(link.iface)?.am_bcopy(link.ep, id, least..=most, &mut pack)? - header.len())
    }

    /// Sends a frame of `header` and all of `bytes`.
    #[inline(always)]
    pub fn send_whole<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        link: Link,
        id: u8,
        header: &H,
        bytes: Span<'_>,
    ) -> Result<(), Refused> {
        self.send(link, id, header, bytes.len()..=bytes.len(), |room| _ = room.put(bytes)).map(drop)
    }

    /// Like [`send_whole`](Self::send_whole), as a short message if it can be one.
    #[inline(always)]
    pub fn send_word(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        bytes: Span<'_>,
    ) -> Result<(), Refused> {
        match self.slot(link.iface) {
            Slot { iface: Some(iface), am_short } if bytes.len() <= *am_short => {
                iface.am_short(link.ep, id, word, bytes)
            }
            _ => self.send_long_word(link, id, word, bytes),
        }
    }

    #[inline]
    pub fn send_note(&mut self, link: Link, note: &Note) -> Result<(), Refused> {
        self.send_word(link, wire::NOTE, note.kind, note.as_bytes()[8..].into())
    }

    #[inline(never)]
    fn send_long_word(
        &mut self,
        link: Link,
        id: u8,
        word: u64,
        bytes: Span<'_>,
    ) -> Result<(), Refused> {
        self.send_whole(link, id, &word, bytes)
    }
}

/// The lengths to offer for the next piece of `left` bytes: not so few that frames get silly.
#[inline]
pub fn piece_of(left: usize) -> RangeInclusive<usize> {
    left.min(256)..=left
}
