//! Waking a worker that sleeps, by an empty datagram to a socket that it has for nothing else.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
};

use socket2::{SockAddr, Socket};
use ucs::{Fd, Result};

use super::hub::Hub;
use crate::EpId;

/// A worker's socket, on which it is woken and from which it wakes its peers.
pub(super) struct WakeSocket {
    socket: Fd<Socket>,
    pub hub: Arc<Hub>,
    pub worker: u64,
}

impl WakeSocket {
    pub fn open(hub: Arc<Hub>, worker: u64) -> Result<Arc<Self>> {
        let socket = hub.place.bind_datagrams(worker)?;
        // A datagram counts against its sender until it is read, which a busy peer may never do.
        let _the_hub_serves_otherwise = socket.set_send_buffer_size(1 << 20);
        Ok(Arc::new(Self { socket, hub, worker }))
    }

    /// Reads the datagrams that have come. Any that a flood leaves behind only end a sleep early.
    pub fn clear(&self) {
        const BATCH: usize = 16;
        // SAFETY: zeroes are a valid C structure, and one with no room for anything.
        let mut room: [libc::mmsghdr; BATCH] = unsafe { std::mem::zeroed() };
        let (fd, room) = (self.socket.as_raw_fd(), room.as_mut_ptr());
        // SAFETY: there are that many headers, and they point nowhere.
        let read = || unsafe { libc::recvmmsg(fd, room, BATCH as _, 0, std::ptr::null_mut()) };
        let _is_empty = (0..64).any(|_| read() < BATCH as _);
    }

    /// The way to wake the worker `peer`, to which `ep` leads.
    pub fn toward(self: &Arc<Self>, ep: EpId, peer: u64) -> Box<PeerWaker> {
        Box::new(PeerWaker { from: Arc::clone(self), to: self.hub.place.socket(peer).ok(), ep })
    }
}

impl AsFd for WakeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub(super) struct PeerWaker {
    from: Arc<WakeSocket>,
    to: Option<SockAddr>,
    ep: EpId,
}

impl PeerWaker {
    pub fn wake(&self) {
        let WakeSocket { socket, hub, worker } = &*self.from;
        let send = |to| socket.send_to_with_flags(&[], to, libc::MSG_NOSIGNAL);
        // Either socket may be full, or somebody may have removed the peer's file.
        if self.to.as_ref().is_none_or(|to| send(to).is_err()) {
            hub.lock().wake_peer(*worker, self.ep);
        }
    }
}
