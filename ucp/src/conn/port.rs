//! The worker's interfaces, on the domains that it has chosen from its context.

use std::ops::{Range, RangeInclusive};

use ucs::{Error, Result, Span, SpanMut, Status, engine::Watched};
use uct::{Armed, Caps, Identity, Iface, IfaceAttr, Ifaces, Refused, Usage};
use wireup::{IfaceEntry, Link, Rejection};
use zerocopy::{Immutable, IntoBytes};

use crate::{
    memory::{Context, Taken},
    session::Spares,
    wire::{self, Word},
};

#[derive(Default)]
struct Port {
    attr: IfaceAttr,
    /// Lanes that carry messages on it.
    lanes: usize,
    /// Why it did not open, unless its device just lacks what the transport needs, or another
    /// has taken its place.
    missed: Option<Rejection>,
}

pub struct Ports {
    ifaces: Ifaces,
    ports: Vec<Port>,
    spares: Spares,
}

impl Ports {
    pub fn open(
        context: &Context,
        identity: &Identity,
        watched: &Watched,
        unused: &mut Vec<Rejection>,
    ) -> Result<(Self, Vec<IfaceEntry>)> {
        let (domains, mut entries, mut failures) = (&context.0.domains, Vec::new(), Vec::new());
        let mut ports: Vec<_> = (0..domains.len()).map(|_| Port::default()).collect();
        let (mut ifaces, mut vacancies) = (Ifaces::new(watched.clone()), Vec::new());
        // A key that has been handed out covers only the devices that were open then.
        let open_first = !context.0.regions.is_empty();
        domains.choose(context.settings(), open_first, |choice| {
            let (index, found) = (choice.index, choice.found);
            let (transport, device) = (found.component.name(), found.device.clone());
            let group = found.network().map(|network| (transport, network.clone()));
            let opened = (choice.domain.as_ref().map_err(Error::clone))
                .and_then(|domain| Ok((domain, ifaces.open(index, &*domain.md, identity)?)));
            let (domain, iface) = match opened {
                Ok(opened) => opened,
                Err(error) => {
                    let failure = Rejection::new(transport, &device, &error);
                    ports[index].missed =
                        (error.status() != Status::Unsupported).then(|| failure.clone());
                    vacancies.extend(group.map(|group| (group, index)));
                    failures.push((failure, error.status()));
                    return if error.status() == Status::NoMemory {
                        Taken::Never
                    } else {
                        Taken::No
                    };
                }
            };
            for (_, replaced) in vacancies.extract_if(.., |it| Some(&it.0) == group.as_ref()) {
                ports[replaced].missed = None;
            }
            let attr = *iface.attr();
            ports[index].attr = attr;
            let link_mib_s = found.place.as_ref().map_or(0, |place| place.bandwidth_mib_s);
            entries.push(IfaceEntry {
                index: index as u8,
                transport: transport.into(),
                device,
                usage: domain.usage,
                checks_keys: domain.attr.registers && domain.attr.checks_keys,
                affinity: choice.affinity,
                paths: if attr.caps.contains(Caps::CONNECT_TO_EP) { domain.md.paths() } else { 1 },
                caps: attr.caps,
                bandwidth_mib_s: attr.cost.bandwidth_mib_s.max(link_mib_s),
                address: iface.address(),
            });
            if attr.caps.contains(Caps::GET_ZCOPY) { Taken::AsRail } else { Taken::Alone }
        });
        unused.extend(failures.iter().map(|(failure, _)| failure.clone()));
        if !entries.iter().any(|entry| entry.usage.contains(Usage::DATA)) {
            let status = failures.first().map_or(Status::NoDevice, |(_, status)| *status);
            return Err(Error::new(
                status,
                format!("no interface opens{}", Rejection::list(&*unused)),
            ));
        }
        Ok((Self { ifaces, ports, spares: Spares::default() }, entries))
    }

    pub fn indices(&self) -> Range<u8> {
        0..self.ports.len() as u8
    }

    pub fn get(&self, index: u8) -> Option<&dyn Iface> {
        self.ifaces.get(index.into())
    }

    #[inline]
    pub fn iface(&mut self, index: u8) -> Result<&mut (dyn Iface + 'static), Refused> {
        self.ifaces.get_mut(index.into()).ok_or(Refused::Failed)
    }

    #[inline]
    pub fn attr(&self, index: u8) -> &IfaceAttr {
        &self.ports[usize::from(index)].attr
    }

    /// The memory for the copies of what is sent here.
    #[inline]
    pub fn spares(&mut self) -> &mut Spares {
        &mut self.spares
    }

    pub fn missed(&self, index: u8) -> Option<&Rejection> {
        self.ports[usize::from(index)].missed.as_ref()
    }

    /// The ports that have lanes, by bit.
    pub fn in_use(&self) -> u64 {
        self.ports.iter().enumerate().map(|(index, it)| u64::from(it.lanes > 0) << index).sum()
    }

    /// Counts lanes that begin or end.
    pub(super) fn count_lanes(&mut self, index: u8, change: isize) {
        let lanes = &mut self.ports[usize::from(index)].lanes;
        *lanes = lanes.strict_add_signed(change);
    }

    /// Asks the ports whose bit is set for events.
    pub fn arm(&mut self, exact: bool, ports: u64) -> Armed {
        self.ifaces.arm(exact, |index| ports >> index & 1 != 0)
    }

    pub fn close(&mut self) {
        self.ifaces.close();
    }

    /// Sends a frame that no session counts: `head`, and as many bytes within `len` as there is room
    /// for, which `fill` writes. Returns how many that was.
    pub fn send<H: IntoBytes + Immutable>(
        &mut self,
        link: Link,
        id: u8,
        head: &H,
        len: RangeInclusive<usize>,
        mut fill: impl FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let most = size_of::<H>().saturating_add(*len.end());
        let len = size_of::<H>() + len.start()..=most.min(self.attr(link.iface).limits.am_bcopy);
        let mut pack = |room: SpanMut<'_>| fill(room.write(head));
        Ok(self.iface(link.iface)?.am_bcopy(link.ep, id, len, &mut pack)? - size_of::<H>())
    }

    pub fn send_word(&mut self, link: Link, word: Word, numbers: &[u64]) -> Result<(), Refused> {
        let bytes = Span::from(numbers.as_bytes());
        let len = bytes.len()..=bytes.len();
        self.send(link, wire::SESSION, &(word as u64), len, |room| _ = room.put(bytes)).map(drop)
    }
}
