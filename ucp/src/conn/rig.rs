//! For the unit tests of protocols: a ready connection whose lanes only write down what is sent.
#![allow(unsafe_code)]

use std::{
    ops::RangeInclusive,
    sync::{Arc, Mutex},
};

use ucs::{Key, Result, Settings, SpanMut, engine::Watched};
use uct::{
    Armed, Caps, Component, Device, EpId, Identity, Iface, IfaceAttr, Md, MdAttr, Medium, Peer,
    Posted, Refused, Sink, Token,
};
use wireup::{Address, Lane, Link, PeerKey};

use super::{Holder, Net, Op, Ports, Rail};
use crate::{
    event::EndpointId,
    flow::Grant,
    memory::{Config, Context},
    request::Ticket,
};

/// The longest frame.
pub const FRAME: usize = 4096;

/// A frame's rail, id and bytes.
pub type Frame = (u8, u8, Vec<u8>);

pub struct Rig {
    pub net: Net,
    pub ports: Ports,
    pub conn: Key,
    pub endpoint: EndpointId,
    sent: Arc<Mutex<Vec<Frame>>>,
}

impl Rig {
    pub fn new(rails: u8) -> Self {
        let (mut attr, sent) = (IfaceAttr::default(), Arc::default());
        (attr.caps, attr.limits.am_bcopy) = (Caps::AM_BCOPY, FRAME);
        let transports = vec![Arc::new(Paper { rail: rails, attr, sent: Arc::clone(&sent) }) as _];
        let context =
            Context::new(Config { transports, ..Config::new(Settings::default()) }).unwrap();
        let (identity, watched) = (Identity::random().unwrap(), Watched::new().unwrap());
        let (mut ports, ifaces) = Ports::open(&context, &identity, &watched, &mut vec![]).unwrap();
        let peer = Arc::new(Address {
            identity,
            context: 0,
            process: 0,
            is_crowded: false,
            kernel: 0,
            host: "peer".into(),
            ifaces,
        });
        let mut net = Net::new(&context, watched.control.alarm(0));
        let conn = net.conns.for_peer(PeerKey::of(&peer), &peer);
        let rails = (0..rails).map(|iface| {
            let (lane, link) = (Lane { local: iface, remote: iface }, Link { iface, ep: EpId(0) });
            Rail { lane, link: Some(link), has_messages: true, direct: Caps::empty(), bandwidth: 1 }
        });
        let own = (&mut ports, &mut net.flow, &context);
        net.conns[conn].open(own, (conn, PeerKey::of(&peer), &peer), (rails.collect(), false));
        net.conns[conn].add_credit(Grant { bytes: 1 << 30, rendezvous: false });
        let endpoint = EndpointId(net.endpoints.add(&mut net.conns, conn, 0, Holder::User));
        Self { net, ports, conn, endpoint, sent }
    }

    pub fn op(&self, ticket: Ticket) -> Op {
        Op::new(ticket, self.conn, self.endpoint.0)
    }

    /// What has been sent since the last call, and then the notes and RTRs that were queued.
    pub fn sent(&mut self) -> Vec<Frame> {
        self.net.conns[self.conn].send_answers(&mut self.ports, &mut 0).unwrap();
        std::mem::take(&mut self.sent.lock().unwrap())
    }
}

/// The transport, with the number of its rails, and each of its domains and interfaces.
#[derive(Clone)]
struct Paper {
    rail: u8,
    attr: IfaceAttr,
    sent: Arc<Mutex<Vec<Frame>>>,
}

// SAFETY: it keeps no buffer.
unsafe impl Component for Paper {
    fn name(&self) -> &'static str {
        "paper"
    }

    fn medium(&self) -> Medium {
        self.attr.medium
    }

    fn devices(&self, _: &Settings) -> Result<Vec<Device>> {
        Ok((0..self.rail).map(|rail| Device::new(rail.to_string(), None)).collect())
    }

    fn open(&self, device: &str, _: &Settings) -> Result<Arc<dyn Md>> {
        Ok(Arc::new(Self { rail: device.parse().unwrap(), ..self.clone() }))
    }
}

impl Md for Paper {
    fn attr(&self) -> MdAttr {
        MdAttr::default()
    }

    fn open_iface(&self, _: &Identity) -> Result<Box<dyn Iface>> {
        Ok(Box::new(self.clone()))
    }
}

impl Iface for Paper {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _: Peer<'_>) -> Result<u8> {
        Ok(0)
    }

    fn close(&mut self, _: EpId) {}

    fn am_bcopy(
        &mut self,
        _: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let mut bytes = vec![0; *len.end()];
        pack(bytes[..].as_mut().into());
        self.sent.lock().unwrap().push((self.rail, id, bytes));
        Ok(*len.end())
    }

    fn flush(&mut self, _: EpId, _: Token) -> Result<Posted, Refused> {
        Ok(Posted::Done(0))
    }

    fn progress(&mut self, _: &mut dyn Sink) -> usize {
        0
    }

    fn arm(&mut self, _: bool) -> Armed {
        Armed::Yes
    }
}
