//! Four transports on the simulated network, shaped like shared memory, a socket, RC and UD.
#![allow(unsafe_code)]

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use ucs::{Error, Result, Settings, Span, SpanMut, Status};
use uct::{
    Access, Armed, Atomic, Caps, Component, Cost, Device, EpId, Flow, Identity, Iface, IfaceAttr,
    LocalKey, Md, MdAttr, Medium, Memory, Peer, Posted, Refused, Remote, Rkey, Sink, Token, Window,
};

use crate::{
    net::{Arrival, Packet, Port, Shape, Shared},
    pipe::Pipe,
};

/// Transports on a network of their own, on which time stands still. They reach nothing real.
pub fn transports() -> Vec<Arc<dyn Component>> {
    let net = Shared::default();
    net.lock().delay = 1;
    on(&net, || false)
}

/// The transports of `net`. For each, `is_broken` tells whether nothing crosses its first device.
pub fn on(net: &Shared, mut is_broken: impl FnMut() -> bool) -> Vec<Arc<dyn Component>> {
    let transport = |shape| -> Arc<dyn Component> {
        Arc::new(Transport { net: net.clone(), shape, first_is_broken: is_broken(), device: 0 })
    };
    [Shape::Ring, Shape::Nic, Shape::Socket, Shape::Datagram].map(transport).into()
}

/// A transport, and also each of its memory domains.
#[derive(Clone)]
struct Transport {
    net: Shared,
    shape: Shape,
    first_is_broken: bool,
    device: u8,
}

// SAFETY: a token completes only when no packet refers to its span any more.
unsafe impl Component for Transport {
    fn name(&self) -> &'static str {
        match self.shape {
            Shape::Ring => "ring",
            Shape::Nic => "nic",
            Shape::Socket => "socket",
            Shape::Datagram => "datagram",
        }
    }

    fn medium(&self) -> Medium {
        match self.shape {
            Shape::Ring => Medium::Memory,
            Shape::Nic | Shape::Datagram => Medium::Rdma,
            Shape::Socket => Medium::Socket,
        }
    }

    fn devices(&self, _: &Settings) -> Result<Vec<Device>> {
        Ok(["0", "1"].map(|name| Device::new(name, None)).into())
    }

    fn open(&self, device: &str, _: &Settings) -> Result<Arc<dyn Md>> {
        Ok(Arc::new(Self { device: u8::from(device == "1"), ..self.clone() }))
    }
}

struct Registration(Shared, u64);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.lock().regions.remove(&self.1);
    }
}

impl Md for Transport {
    fn attr(&self) -> MdAttr {
        let mut attr = MdAttr::default();
        (attr.registers, attr.checks_keys) =
            (matches!(self.shape, Shape::Nic | Shape::Socket), true);
        attr.pins = self.shape == Shape::Nic;
        // So that a few thousand bytes are worth registering, and in several ranges.
        (attr.register_ns, attr.register_ns_per_mib) = (100, 60_000);
        attr
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        let mut attr = IfaceAttr::default();
        let rma = Caps::PUT_SHORT
            | Caps::PUT_BCOPY
            | Caps::PUT_ZCOPY
            | Caps::GET_BCOPY
            | Caps::GET_ZCOPY
            | Caps::PUT_THEN_AM;
        let atomics = Caps::ATOMIC_ALL | Caps::ATOMIC_CPU | Caps::RMA_ORDERED;
        attr.caps = Caps::AM_SHORT
            | Caps::AM_BCOPY
            | match self.shape {
                Shape::Ring => Caps::CONNECT_TO_IFACE | Caps::CB_ASYNC,
                Shape::Datagram => Caps::CONNECT_TO_IFACE | Caps::CB_ASYNC | Caps::BATCH,
                Shape::Nic => Caps::CONNECT_TO_EP | Caps::BATCH | Caps::FENCE | Caps::SEVER | rma,
                Shape::Socket => {
                    Caps::CONNECT_TO_IFACE
                        | Caps::CB_ASYNC
                        | Caps::BATCH
                        | Caps::AM_ZCOPY
                        | rma
                        | atomics
                }
            };
        if self.shape == Shape::Nic && self.net.lock().has_device_atomics {
            attr.caps |= Caps::ATOMIC_ALL | Caps::ATOMIC_CPU;
        }
        (attr.medium, attr.cost) =
            (self.medium(), Cost::new(100, 10, 1000 + 2000 * u32::from(self.device == 0)));
        let limits = &mut attr.limits;
        // They differ, so that a frame may be too long for the lane on which it is replayed.
        limits.am_bcopy = match (self.shape, self.device) {
            (Shape::Ring | Shape::Datagram, _) => 512,
            (Shape::Nic, 0) => 900,
            (Shape::Nic, _) => 640,
            (Shape::Socket, _) => 1100,
        };
        (limits.am_short, limits.am_zcopy) = (24, 1500);
        (limits.put_short, limits.put_bcopy, limits.get_bcopy) = (16, 200, 200);
        (limits.put_zcopy, limits.get_zcopy) = (30_000, 30_000);
        let mut net = self.net.lock();
        net.ports.push(Port {
            worker: identity.id,
            shape: self.shape,
            device: self.device,
            broken: self.first_is_broken && self.device == 0,
            outage: None,
            renumbered: 0,
            alive: true,
            inbox: Default::default(),
            ends: Vec::new(),
        });
        Ok(Box::new(Interface {
            net: self.net.clone(),
            attr,
            port: net.ports.len() - 1,
            device: self.device,
            shape: self.shape,
        }))
    }

    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        let mut net = self.net.lock();
        if self.shape == Shape::Nic && net.refuses.is_some_and(|count| net.random.one_in(count)) {
            return Err(Error::new(Status::NoMemory, "the simulated device registers no more"));
        }
        let key = net.random.any();
        // SAFETY: the window leaves the table when the registration is dropped.
        net.regions
            .insert(key, unsafe { Window::new(address.addr() as u64, address, len, access, None) });
        Ok(Memory::new(
            address,
            len,
            LocalKey(key),
            &key.to_le_bytes(),
            Registration(self.net.clone(), key),
        ))
    }

    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        Ok(Rkey { words: [number(key) as u64, 0], window: None })
    }
}

fn number(bytes: &[u8]) -> usize {
    bytes.first_chunk().map_or(usize::MAX, |bytes| usize::from_le_bytes(*bytes))
}

fn nowhere() -> Error {
    Error::new(Status::InvalidParam, "no such address")
}

struct Interface {
    net: Shared,
    attr: IfaceAttr,
    port: usize,
    device: u8,
    shape: Shape,
}

impl Interface {
    /// Launches the packet that `make` gives, if the operation is within `limit` and there is room.
    fn post(
        &self,
        ep: EpId,
        [len, limit]: [usize; 2],
        token: Option<Token>,
        make: impl FnOnce() -> Packet,
    ) -> Result<Posted, Refused> {
        let (mut net, end) = (self.net.lock(), ep.0 as usize);
        assert!(
            len <= limit && !net.ends[end].closed && net.ends[end].port == self.port,
            "a bad post"
        );
        net.ends[end].refused = !net.has_room(end);
        match &net.ends[end] {
            end if end.failed => return Err(Refused::Failed),
            end if end.refused => return Err(Refused::Full),
            _ => net.launch(end, make(), token),
        }
        Ok(token.map_or(Posted::Done(0), |_| Posted::Pending))
    }

    /// A socket may copy a buffer into the kernel at once, and be done with it long before it arrives.
    fn post_in_place(
        &self,
        (ep, limit, token): (EpId, usize, Token),
        (header, data): (&[u8], Span<'static>),
        make: impl FnOnce(Vec<u8>, Span<'static>) -> Packet,
    ) -> Result<Posted, Refused> {
        let is_copied = self.shape == Shape::Socket && self.net.lock().random.one_in(2);
        let size = [header.len() + data.len(), limit];
        match is_copied {
            true => {
                self.post(ep, size, None, || make([header, &data.to_vec()].concat(), Span::EMPTY))
            }
            false => self.post(ep, size, Some(token), || make(header.into(), data)),
        }
    }

    fn check_local(&self, key: LocalKey, address: *const u8, len: usize) {
        let covers =
            |window: &Window| window.locate(address.addr() as u64, len, Access::empty()).is_some();
        let registered = self.net.lock().regions.get(&key.0).is_some_and(covers);
        assert!(registered || self.shape != Shape::Nic, "a buffer is not registered");
    }
}

fn place(remote: Remote<'_>) -> [u64; 2] {
    [remote.key.words[0], remote.address]
}

impl Iface for Interface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn address(&self) -> Vec<u8> {
        let renumbered = self.net.lock().ports[self.port].renumbered;
        [&self.port.to_le_bytes()[..], &[self.device, renumbered]].concat()
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        if self.shape == Shape::Socket {
            self.net.lock().check_up(self.port)?;
        }
        (peer.address.get(8) == Some(&self.device))
            .then_some(0)
            .ok_or_else(|| Error::new(Status::Unreachable, "another network"))
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        let net = &mut *self.net.lock();
        let present = net.ports.get(number(peer.address)).ok_or_else(nowhere)?.renumbered;
        net.check_up(self.port)?;
        let (ours, theirs) = (net.add_end(self.port), net.add_end(number(peer.address)));
        (net.ends[ours].other, net.ends[theirs].other) = (Some(theirs), Some(ours));
        net.ends[ours].is_cut = peer.address.get(9).is_some_and(|it| *it < present);
        if let Some(pipes) = net.pipes.as_mut().filter(|_| self.shape == Shape::Datagram) {
            let place = pipes.len();
            pipes.push(Pipe::new(&mut net.random));
            (net.ends[ours].pipe, net.ends[theirs].pipe) = (Some((place, 0)), Some((place, 1)));
        }
        net.launch(ours, Packet::Connect, None);
        Ok(EpId(ours as u32))
    }

    fn create_ep(&mut self) -> Result<(EpId, Vec<u8>)> {
        let mut net = self.net.lock();
        net.check_up(self.port)?;
        let end = net.add_end(self.port);
        Ok((EpId(end as u32), end.to_le_bytes().into()))
    }

    fn connect_ep(&mut self, ep: EpId, _: Peer<'_>, address: &[u8]) -> Result<()> {
        let mut net = self.net.lock();
        net.ends.get(number(address)).ok_or_else(nowhere)?;
        let end = &mut net.ends[ep.0 as usize];
        (end.other, end.connected) = (Some(number(address)), true);
        Ok(())
    }

    fn close(&mut self, ep: EpId) {
        let mut net = self.net.lock();
        assert!(!net.ends[ep.0 as usize].closed, "an endpoint was closed twice");
        net.close(ep.0 as usize);
    }

    fn sever(&mut self, ep: EpId, token: Token) -> Posted {
        if self.shape != Shape::Nic {
            self.close(ep);
            return Posted::Done(0);
        }
        let mut net = self.net.lock();
        assert!(!net.ends[ep.0 as usize].closed, "a closed endpoint was severed");
        net.sever(ep.0 as usize, token).map_or(Posted::Pending, Posted::Done)
    }

    fn writes_in_doubt(&self, ep: EpId) -> usize {
        self.net.lock().ends[ep.0 as usize].in_doubt
    }

    fn set_patience(&mut self, ep: EpId, patience: Duration) {
        self.net.lock().ends[ep.0 as usize].patience = Some(patience);
    }

    fn am_short(
        &mut self,
        ep: EpId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> Result<(), Refused> {
        let make = || {
            Packet::Message(
                id,
                [header.to_le_bytes().into(), payload.to_vec()].concat(),
                Span::EMPTY,
            )
        };
        self.post(ep, [payload.len(), self.attr.limits.am_short], None, make).map(drop)
    }

    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let (least, most) = len.into_inner();
        let len = self.net.lock().random.pick(&[least, least.midpoint(most), most, most]);
        let make = || {
            let mut bytes = vec![0xEE; len];
            pack(SpanMut::from(&mut bytes[..]));
            Packet::Message(id, bytes, Span::EMPTY)
        };
        self.post(ep, [least.max(most), most.min(self.attr.limits.am_bcopy)], None, make)
            .map(|_| len)
    }

    fn am_zcopy(
        &mut self,
        ep: EpId,
        id: u8,
        header: &[u8],
        payload: Span<'static>,
        _: LocalKey,
        token: Token,
    ) -> Result<Posted, Refused> {
        let make = |bytes, rest| Packet::Message(id, bytes, rest);
        self.post_in_place((ep, self.attr.limits.am_zcopy, token), (header, payload), make)
    }

    fn put_short(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        self.put_bcopy(ep, data, to)
    }

    fn put_bcopy(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        let make = || Packet::Put(data.to_vec(), Span::EMPTY, place(to));
        self.post(ep, [data.len(), self.attr.limits.put_bcopy], None, make).map(drop)
    }

    fn put_zcopy(
        &mut self,
        ep: EpId,
        data: Span<'static>,
        key: LocalKey,
        to: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.check_local(key, data.as_ptr(), data.len());
        let make = |bytes, rest| Packet::Put(bytes, rest, place(to));
        self.post_in_place((ep, self.attr.limits.put_zcopy, token), (&[], data), make)
    }

    fn get_bcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.post(ep, [into.len(), self.attr.limits.get_bcopy], Some(token), || {
            Packet::Get(into, place(from))
        })
    }

    fn get_zcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        key: LocalKey,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.check_local(key, into.as_ptr(), into.len());
        self.post(ep, [into.len(), self.attr.limits.get_zcopy], Some(token), || {
            Packet::Get(into, place(from))
        })
    }

    fn atomic(
        &mut self,
        ep: EpId,
        atomic: Atomic,
        at: Remote<'_>,
        token: Option<Token>,
    ) -> Result<Posted, Refused> {
        self.post(ep, [0, 0], token, || Packet::Atomic(atomic, place(at)))
    }

    fn fence(&mut self, ep: EpId) -> Result<(), Refused> {
        self.post(ep, [0, 0], None, || Packet::Flush).map(drop)
    }

    fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused> {
        self.post(ep, [0, 0], Some(token), || Packet::Flush)
    }

    fn cork(&mut self, ep: EpId) {
        assert!(!std::mem::replace(&mut self.net.lock().ends[ep.0 as usize].corked, true));
    }

    fn uncork(&mut self, ep: EpId) {
        assert!(std::mem::take(&mut self.net.lock().ends[ep.0 as usize].corked));
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        for count in 0..6 {
            let mut net = self.net.lock();
            match net.ports[self.port].inbox.pop_front() {
                None => return count,
                Some(Arrival::Event(event)) => {
                    drop(net);
                    sink.event(event);
                }
                Some(Arrival::Message(ep, id, bytes)) => {
                    if let Some(sender) = net.ends[ep.0 as usize].other {
                        net.ends[sender].untaken = net.ends[sender].untaken.saturating_sub(1);
                    }
                    drop(net);
                    if sink.am(ep, id, bytes[..].into()) == Flow::Enough {
                        return count + 1;
                    }
                }
            }
        }
        6
    }

    fn control(&mut self, sink: &mut dyn Sink) {
        if self.net.lock().ports[self.port]
            .inbox
            .front()
            .is_some_and(|it| matches!(it, Arrival::Event(_)))
        {
            self.progress(sink);
        }
    }

    fn arm(&mut self, _: bool) -> Armed {
        let mut net = self.net.lock();
        let mut busy = !net.ports[self.port].inbox.is_empty();
        for place in 0..net.ports[self.port].ends.len() {
            let end = net.ports[self.port].ends[place];
            if net.has_room(end) {
                busy |= std::mem::take(&mut net.ends[end].refused);
            }
        }
        if busy { Armed::Busy } else { Armed::Yes }
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        let mut net = self.net.lock();
        net.ports[self.port].ends.clone().into_iter().for_each(|end| net.close(end));
        net.ports[self.port].alive = false;
    }
}
