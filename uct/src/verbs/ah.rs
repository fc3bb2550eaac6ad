//! Address handles. Making one may wait for a neighbour lookup, and devices have few.
#![allow(unsafe_code)]

use std::{io, sync::Arc};

use ucs::{Error, Result, Status};

use super::{Hca, Link, Object, Port, PortAddress, sys};

/// The way to one port. It must outlive every send that names it.
pub(crate) struct Ah {
    object: Object<sys::Ah>,
    _hca: Arc<Hca>,
}

impl Ah {
    /// A handle from `port` to `peer`. A failure concerns that peer alone.
    pub fn new(port: &Port, peer: &PortAddress) -> Result<Self> {
        resolve(|| Self::create(&port.hca, port.path_to(peer))).map_err(|error| {
            if error.raw_os_error() != Some(libc::ENOMEM) {
                return no_path(port, peer, &error);
            }
            let (name, limit) = (&port.name, port.hca.attr.max_ah);
            Error::new(Status::ExceedsLimit, format!("{name} has used its {limit} address handles"))
                .with_remedy("close endpoints, or talk to fewer hosts through one device")
        })
    }

    pub(super) fn create(hca: &Arc<Hca>, mut path: sys::AhAttr) -> io::Result<Self> {
        let verbs = hca.verbs;
        // SAFETY: the protection domain outlives the handle.
        let object = unsafe {
            Object::new((verbs.ibv_create_ah)(hca.pd(), &mut path), verbs.ibv_destroy_ah)
        }?;
        Ok(Self { object, _hca: Arc::clone(hca) })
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
    Error::new(Status::Unreachable, cause).with_remedy(match port.link {
        Link::Efa => "EFA reaches only instances in the same availability zone",
        Link::InfiniBand => "check with `ibstat` that both ports are active in one subnet",
        Link::RoceV1 | Link::RoceV2 => {
            "check that the two addresses can ping each other, or choose others with \
             UCX_NET_DEVICES and UCX_IB_GID_INDEX"
        }
    })
}
