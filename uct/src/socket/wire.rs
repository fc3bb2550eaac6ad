//! A stream socket that never blocks, raises no signal, and can carry descriptors.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    sync::{Arc, OnceLock},
};

use nix::sys::socket::{self, ControlMessage, MsgFlags, sockopt::PeerCredentials};
use socket2::Socket;
use ucs::{Fd, Interest, Poller, Result, engine::Seat};

/// The two descriptor sets of an interface.
pub(crate) struct Sets {
    pub control: Seat,
    /// Made on first use.
    pub events: OnceLock<Poller>,
}

impl Sets {
    pub fn open_events(&self) -> Result<&Poller> {
        if let Some(events) = self.events.get() {
            return Ok(events);
        }
        let events = Poller::new()?;
        self.control.wake_on(&events)?;
        Ok(self.events.get_or_init(|| events))
    }
}

/// A socket that leaves both sets when dropped. Closing alone would leave it there while a child
/// that is about to execute a program holds a copy.
pub(crate) struct Wire {
    pub socket: Fd<Socket>,
    sets: Arc<Sets>,
    token: u64,
}

impl Wire {
    pub(super) fn new(socket: Fd<Socket>, sets: &Arc<Sets>, token: u64) -> Self {
        Self { socket, sets: Arc::clone(sets), token }
    }

    /// Joins the event set, under the endpoint's id.
    pub fn watch(&self, interest: Interest) -> Result<()> {
        self.sets.open_events()?.add(&self.socket, interest, self.token)
    }

    /// Changes what the event set reports.
    pub fn rewatch(&self, interest: Interest) {
        let _a_member =
            self.sets.events.get().map(|it| it.modify(&self.socket, interest, self.token));
    }

    /// Has the switchboard report these conditions as it does a hang-up.
    pub fn attend(&self, interest: Interest) {
        let interest = interest | Interest::EPOLLRDHUP;
        let _a_member = self.sets.control.modify(&self.socket, interest, self.token);
    }

    /// Whether the peer of a Unix socket runs as the same user.
    pub(super) fn is_same_user(&self) -> bool {
        socket::getsockopt(&self.socket, PeerCredentials)
            .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
    }

    /// Sends bytes so few that a new socket, or a Unix one, takes them whole or not at all.
    pub fn send_with(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&files)];
        let rights = if files.is_empty() { &[][..] } else { &rights };
        let (fd, bytes) = (self.socket.as_raw_fd(), [IoSlice::new(bytes)]);
        socket::sendmsg::<()>(fd, &bytes, rights, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    /// Receives bytes, and up to two descriptors. `nix` would leak those of a truncated list.
    pub fn recv_with(&self, bytes: &mut [u8], files: &mut Vec<Fd>) -> io::Result<usize> {
        #[repr(C)]
        struct Rights(libc::cmsghdr, [libc::c_int; 2]);
        // SAFETY: both are C structures for which all zeroes are valid.
        let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
        let mut room = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut room, 1);
        message.msg_control = (&raw mut rights).cast();
        message.msg_controllen = size_of::<Rights>() as _;
        let fd = self.socket.as_raw_fd();
        // SAFETY: the message points to live buffers of the stated sizes.
        let count = unsafe { libc::recvmsg(fd, &raw mut message, libc::MSG_CMSG_CLOEXEC) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        let mut received = 0;
        if (rights.0.cmsg_level, rights.0.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            let len: usize = rights.0.cmsg_len as _;
            received = (len - size_of::<libc::cmsghdr>()) / 4;
            // SAFETY: the kernel has just opened these descriptors for us.
            let own = |&fd| Fd::new(unsafe { OwnedFd::from_raw_fd(fd) });
            files.extend(rights.1.iter().take(received).map(own));
        }
        if message.msg_flags & libc::MSG_CTRUNC != 0 && received < 2 {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        Ok(count)
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        if !self.socket.is_inherited() {
            self.sets.control.remove(&self.socket);
            self.sets.events.get().inspect(|events| events.remove(&self.socket));
        }
    }
}
