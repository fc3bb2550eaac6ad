//! `posix`: shared memory between the processes of one user on one host.
//!
//! Messages travel through a pair's [`ring`]s, with long payloads in the sender's pool ([`home`]).
//! One Unix socket per pair of processes passes the segments and reveals a death ([`hub`]), and
//! each worker has one on which to [`wake`]. Puts, gets and atomics are loads and stores on mapped
//! [`memory`].

mod arena;
mod bell;
mod distance;
mod home;
mod hub;
mod iface;
mod link;
mod links;
mod memory;
#[cfg(all(test, loom))]
mod model;
mod place;
mod ring;
mod segment;
#[cfg(test)]
mod tests;
mod wake;

use std::sync::Arc;

use ucs::{Result, Settings, engine::Seat};

use crate::{
    Access, Component, Device, Identity, Iface, Md, MdAttr, Medium, Memory, Rkey, host::Host,
    md::only_memory,
};
use place::Place;

pub(crate) struct Posix;

#[allow(unsafe_code)]
// SAFETY: every access ends within its call, and an allocation owns its mapping.
unsafe impl Component for Posix {
    fn name(&self) -> &'static str {
        "posix"
    }

    fn medium(&self) -> Medium {
        Medium::Memory
    }

    fn devices(&self, _: &Settings) -> Result<Vec<Device>> {
        Ok(vec![Device::new("memory", None)])
    }

    fn open(&self, device: &str, settings: &Settings) -> Result<Arc<dyn Md>> {
        only_memory(device)?;
        let host = Host::current();
        Ok(Arc::new(Domain { place: Place::new(&host, &settings.posix_dir), host }))
    }
}

struct Domain {
    host: Host,
    place: Place,
}

impl Md for Domain {
    fn attr(&self) -> MdAttr {
        MdAttr { allocates: true, checks_keys: true, ..MdAttr::default() }
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        self.open_seated(identity, Seat::alone()?)
    }

    fn open_seated(&self, identity: &Identity, seat: Seat) -> Result<Box<dyn Iface>> {
        Ok(Box::new(iface::PosixIface::open(identity, &self.place, seat)?))
    }

    fn allocate(&self, len: usize, at: Option<crate::Placement>, access: Access) -> Result<Memory> {
        memory::allocate(&self.host, len, at, access)
    }

    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        memory::unpack(&self.host, key)
    }
}
