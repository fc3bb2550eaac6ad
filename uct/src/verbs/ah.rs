//! Address handles. Making one may wait for a neighbour lookup, and devices have few.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    io,
    sync::{Arc, MutexGuard, PoisonError, Weak},
};

use ucs::{Error, Status};

use super::{Hca, Link, Object, Port, PortAddress, explain::means_full, sys};

/// The way to one port. It must outlive every send that names it.
pub(crate) struct Ah {
    object: Object<sys::Ah>,
    /// Dropped after the handle is destroyed.
    listing: Listing,
}

/// What tells two paths from one device apart.
type Key = (sys::Gid, u16, [u8; 5]);

/// The handles of a protection domain, which all workers and transports of the process share.
pub(super) type Handles = HashMap<Key, Weak<Ah>>;

fn lock(hca: &Hca) -> MutexGuard<'_, Handles> {
    hca.handles.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A handle's place among the [`Handles`], if it has one.
struct Listing(Arc<Hca>, Option<Key>);

impl Drop for Listing {
    fn drop(&mut self) {
        if let Some(key) = self.1.filter(|_| !self.0.is_inherited()) {
            lock(&self.0).remove(&key);
        }
    }
}

/// The handle listed under `key`, or else the table, in which that key is free.
fn find<'a>(hca: &'a Hca, key: &Key) -> Result<Arc<Ah>, MutexGuard<'a, Handles>> {
    loop {
        let handles = lock(hca);
        match handles.get(key).map(Weak::upgrade) {
            None => return Err(handles),
            Some(Some(ah)) => return Ok(ah),
            // Another thread is destroying it, and EFA may refuse a second one until that is done.
            Some(None) => drop(handles),
        }
        std::thread::yield_now();
    }
}

fn key(port: &Port, peer: &PortAddress) -> Key {
    let sys::AhAttr { grh, dlid, sl, is_global, port_num, .. } = port.path_to(peer);
    match port.link {
        // The device reads nothing else.
        Link::Efa => (grh.dgid, 0, [0; 5]),
        _ => (grh.dgid, dlid, [sl, is_global, port_num, grh.sgid_index, grh.traffic_class]),
    }
}

impl Ah {
    /// The handle from `port` to `peer`, if the process has one.
    pub(super) fn existing(port: &Port, peer: &PortAddress) -> Option<Arc<Self>> {
        find(&port.hca, &key(port, peer)).ok()
    }

    /// The handle from `port` to `peer`, which is made if need be. On RoCE that may take a second.
    pub(super) fn shared(port: &Port, peer: &PortAddress) -> io::Result<Arc<Self>> {
        let (key, create) = (key(port, peer), || Self::create(&port.hca, port.path_to(peer)));
        let mut made = None;
        loop {
            let mut handles = match find(&port.hca, &key) {
                Ok(ah) => return Ok(ah),
                Err(handles) => handles,
            };
            if made.is_none() && port.link.is_roce() {
                // Other workers must not wait for this lookup.
                drop(handles);
                made = Some(create()?);
                continue;
            }
            let mut ah = made.map_or_else(create, Ok)?;
            ah.listing.1 = Some(key);
            let ah = Arc::new(ah);
            handles.insert(key, Arc::downgrade(&ah));
            return Ok(ah);
        }
    }

    /// Why [`shared`](Self::shared) failed. That concerns this peer alone.
    pub(super) fn explain(port: &Port, peer: &PortAddress, error: &io::Error) -> Error {
        if error.raw_os_error() != Some(libc::ENOMEM) && !means_full(error) {
            return no_path(port, peer, error);
        }
        let (name, limit) = (&port.name, port.hca.attr.max_ah);
        Error::new(Status::ExceedsLimit, format!("{name} has used its {limit} address handles"))
            .with_remedy("close endpoints, or talk to fewer hosts through one device")
    }

    pub(super) fn create(hca: &Arc<Hca>, mut path: sys::AhAttr) -> io::Result<Self> {
        let verbs = hca.verbs;
        // SAFETY: the protection domain outlives the handle.
        let object = unsafe {
            Object::new((verbs.ibv_create_ah)(hca.pd(), &mut path), verbs.ibv_destroy_ah)
        }?;
        Ok(Self { object, listing: Listing(Arc::clone(hca), None) })
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut sys::Ah {
        self.object.as_ptr()
    }
}

/// Makes a call that looks up a neighbour on RoCE. The kernel waits a second for the answer, which is
/// when it would ask again, so one lost packet fails the call.
pub(crate) fn resolve<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    const RETRIES: usize = 2;
    for _ in 0..RETRIES {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
            result => return result,
        }
    }
    call()
}

/// The device refused the path to `peer`.
pub(crate) fn no_path(port: &Port, peer: &PortAddress, error: &io::Error) -> Error {
    let cause = format!("{} ({}) has no path to {peer}: {error}", port.name, port.address);
    let status =
        if error.kind() == io::ErrorKind::TimedOut { Status::TimedOut } else { Status::Io };
    Error::new(status, cause).with_remedy(match port.link {
        Link::Efa => "EFA reaches only instances in the same availability zone",
        Link::InfiniBand => "check with `ibstat` that both ports are active in one subnet",
        Link::RoceV1 | Link::RoceV2 => {
            "check that the two addresses can ping each other, or choose others with \
             UCX_NET_DEVICES and UCX_IB_GID_INDEX"
        }
    })
}
