//! `cma`: the kernel copies straight between the memory of two processes on one host.
//!
//! It carries no messages, and the target takes no part. So nothing there checks a key: the
//! initiator holds itself to the bounds that the key states, or for a [`guard`]ed access to those
//! that it reads at the target.
#![allow(unsafe_code)]

mod copy;
mod guard;

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use nix::Error as Errno;
use slab::Slab;
use ucs::{Error, Result, Settings, Span, SpanMut, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    Access, Armed, Caps, Component, Cost, Device, EpId, Event, Identity, Iface, IfaceAttr, Limits,
    LocalKey, Md, MdAttr, Medium, Memory, Peer, Posted, Refused, Remote, Rkey, Sink, Token,
    host::Host, md::only_memory, registry::refusal, socket::gone,
};
use copy::Target;
use guard::{Board, Guard, Roster};

const ATTR: IfaceAttr = IfaceAttr {
    medium: Medium::Memory,
    caps: (Caps::PUT_ZCOPY.union(Caps::GET_ZCOPY))
        .union(Caps::CONNECT_TO_IFACE.union(Caps::RMA_ORDERED)),
    limits: Limits { put_short: 0, put_bcopy: 0, get_bcopy: 0, ..Limits::DIRECT },
    cost: Cost::new(1_000, 1_000, 10_000),
};

/// A key is two words: the address, and the rights above this many bits of length.
const LEN_BITS: u32 = 56;

/// Only the same host can use an address, so it has that host's byte order.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Address {
    host: u64,
    pids: u64,
    cookie_at: u64,
    pid: i32,
}

pub(crate) struct Cma;

// SAFETY: every copy ends within its call, and it allocates nothing.
unsafe impl Component for Cma {
    fn name(&self) -> &'static str {
        "cma"
    }

    fn medium(&self) -> Medium {
        Medium::Memory
    }

    fn devices(&self, _: &Settings) -> Result<Vec<Device>> {
        Ok(vec![Device::new("memory", None)])
    }

    fn open(&self, device: &str, _: &Settings) -> Result<Arc<dyn Md>> {
        only_memory(device)?;
        Ok(Arc::new(Domain { host: Host::current(), roster: Arc::default() }))
    }
}

struct Domain {
    host: Host,
    roster: Arc<Roster>,
}

fn cookie(identity: &Identity) -> u64 {
    identity.proof(&[b"cma", &identity.id.to_le_bytes()])
}

impl Md for Domain {
    fn attr(&self) -> MdAttr {
        MdAttr { registers: true, ..MdAttr::default() }
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        Ok(Box::new(CmaIface {
            host: self.host,
            board: Box::new(Board::new(cookie(identity), &self.roster)),
            roster: Arc::clone(&self.roster),
            peers: Slab::new(),
            events: VecDeque::new(),
        }))
    }

    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        let key = [address.addr() as u64, len as u64 | u64::from(access.bits()) << LEN_BITS];
        Ok(Memory::new(address, len, LocalKey::default(), key.as_bytes(), ()))
    }

    unsafe fn guard(&self, address: *mut u8, len: usize) -> Option<Memory> {
        let (guard, key) = Guard::new(&self.roster, address.expose_provenance(), len).ok()?;
        Some(Memory::new(address, len, LocalKey::default(), key.as_bytes(), guard))
    }

    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        let words = <[u64; 2]>::read_from_bytes(key)
            .map_err(|_| Error::new(Status::InvalidParam, "the cma key is malformed"))?;
        Ok(Rkey { words, window: None })
    }
}

fn covers(Remote { address, key }: Remote<'_>, len: usize, access: Access) -> bool {
    let [start, word] = key.words;
    let room = (word & ((1 << LEN_BITS) - 1)).checked_sub(address.wrapping_sub(start));
    room.is_some_and(|room| len as u64 <= room)
        && Access::from_bits_truncate((word >> LEN_BITS) as u8).contains(access)
}

fn explain(errno: Errno, peer: &str) -> Error {
    match errno {
        Errno::ESRCH => gone(peer),
        Errno::EFAULT => refusal(peer),
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS => {
            let cause = format!("the kernel forbids copying from and to {peer}: {errno}");
            Error::new(Status::Unsupported, cause).with_remedy(
                "set kernel.yama.ptrace_scope=0, give a container CAP_SYS_PTRACE, or set UCX_TLS=^cma",
            )
        }
        _ => Error::os(format_args!("copy from or to {peer}"), errno),
    }
}

struct Endpoint {
    target: Target,
    name: String,
    /// The peer has been seen to list us as a writer.
    is_listed: bool,
}

struct CmaIface {
    host: Host,
    board: Box<Board>,
    roster: Arc<Roster>,
    /// `None` once it has failed.
    peers: Slab<Option<Endpoint>>,
    events: VecDeque<Event>,
}

impl CmaIface {
    fn target(&self, peer: Peer<'_>) -> Result<Target> {
        let Address { host, pids, cookie_at, pid } = Address::read_from_bytes(peer.address)
            .map_err(|_| Error::new(Status::InvalidParam, "the cma address is malformed"))?;
        let why = if host != self.host.id {
            "is on another host"
        } else if pids != self.host.pids || pids == 0 {
            "is not known to share our pid namespace"
        } else {
            return Ok(Target { pid, cookie_at, cookie: cookie(peer.identity) });
        };
        Err(Error::new(Status::Unreachable, format!("{} {why}", peer.name)))
    }

    fn run(
        &mut self,
        ep: EpId,
        token: Token,
        copy: impl FnOnce(&Target) -> nix::Result<()>,
    ) -> Result<Posted, Refused> {
        let peer = self.peers.get_mut(ep.0 as usize).ok_or(Refused::Invalid)?;
        let Endpoint { target, name, .. } = peer.as_ref().ok_or(Refused::Failed)?;
        let Err(errno) = copy(target) else { return Ok(Posted::Done(0)) };
        let error = explain(errno, name);
        self.events.push_back(Event::Completed(token, Err(error.clone())));
        if errno == Errno::ESRCH {
            *peer = None;
            self.events.push_back(Event::Failed(ep, error));
        }
        Ok(Posted::Pending)
    }
}

impl Iface for CmaIface {
    fn attr(&self) -> &IfaceAttr {
        &ATTR
    }

    fn address(&self) -> Vec<u8> {
        let cookie_at = std::ptr::from_ref(&*self.board).expose_provenance() as u64;
        let pid = std::process::id() as i32;
        Address { host: self.host.id, pids: self.host.pids, cookie_at, pid }.as_bytes().into()
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        self.target(peer).map(|_| 0)
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        let target = self.target(peer)?;
        let proof = target.check();
        let endpoint = proof.ok().map(|()| {
            self.roster.add(target);
            Endpoint { target, name: peer.name.into(), is_listed: false }
        });
        let ep = EpId(self.peers.insert(endpoint) as u32);
        self.events.push_back(match proof {
            Ok(()) => Event::Connected(ep),
            Err(errno) => Event::Failed(ep, explain(errno, peer.name)),
        });
        Ok(ep)
    }

    fn close(&mut self, ep: EpId) {
        self.peers.try_remove(ep.0 as usize);
        (self.events)
            .retain(|it| !matches!(it, Event::Connected(of) | Event::Failed(of, _) if *of == ep));
    }

    fn put_zcopy(
        &mut self,
        ep: EpId,
        data: Span<'static>,
        _: LocalKey,
        to: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        let allowed = covers(to, data.len(), Access::REMOTE_WRITE);
        self.run(
            ep,
            token,
            |it| if allowed { it.write(data, to.address) } else { Err(Errno::EFAULT) },
        )
    }

    fn put_guarded(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> bool {
        let Some(Some(Endpoint { target, is_listed, .. })) = self.peers.get_mut(ep.0 as usize)
        else {
            return false;
        };
        *is_listed = *is_listed || self.board.is_listed_by(target) == Ok(true);
        *is_listed && self.board.put(target, to.key.words, data, to.address).is_ok()
    }

    fn get_guarded(&mut self, ep: EpId, into: SpanMut<'_>, from: Remote<'_>) -> bool {
        let peer = self.peers.get(ep.0 as usize).and_then(Option::as_ref);
        peer.is_some_and(|it| it.target.get(from.key.words, into, from.address).is_ok())
    }

    fn get_zcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        _: LocalKey,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        let allowed = covers(from, into.len(), Access::REMOTE_READ);
        self.run(
            ep,
            token,
            |it| if allowed { it.read(into, from.address) } else { Err(Errno::EFAULT) },
        )
    }

    fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused> {
        self.run(ep, token, |_| Ok(()))
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        let count = self.events.len();
        while let Some(event) = self.events.pop_front() {
            sink.event(event);
        }
        count
    }

    fn arm(&mut self, _: bool) -> Armed {
        if self.events.is_empty() { Armed::Yes } else { Armed::Busy }
    }
}

impl Drop for CmaIface {
    fn drop(&mut self) {
        // Volatile, or the compiler could drop a store to memory that is about to be freed.
        let spoiled = !self.board.cookie.load(SeqCst);
        // SAFETY: the box is alive, and ours alone.
        unsafe { self.board.cookie.as_ptr().write_volatile(spoiled) };
    }
}
