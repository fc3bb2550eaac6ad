//! A stream socket that never blocks, raises no signal, and can carry descriptors.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    sync::{Arc, OnceLock, Weak},
};

use nix::sys::socket::{self, ControlMessage, MsgFlags, sockopt::PeerCredentials};
use socket2::Socket;
use ucs::{
    Fd, Interest, Poller, Result,
    engine::{Control, Seat},
};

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

/// Where a socket is watched for control work.
pub(crate) trait Set: Clone {
    fn add(&self, socket: &Socket, interest: Interest, token: u64) -> Result<()>;
    fn modify(&self, socket: &Socket, interest: Interest, token: u64);
    fn remove(&self, socket: &Socket);
}

impl Set for Arc<Sets> {
    fn add(&self, socket: &Socket, interest: Interest, token: u64) -> Result<()> {
        self.control.add(socket, interest, token)
    }

    fn modify(&self, socket: &Socket, interest: Interest, token: u64) {
        let _a_member = self.control.modify(socket, interest, token);
    }

    fn remove(&self, socket: &Socket) {
        self.control.remove(socket);
        self.events.get().inspect(|events| events.remove(socket));
    }
}

/// For a socket that may outlive its worker, and must not keep the worker's set open.
impl Set for Weak<Control> {
    fn add(&self, socket: &Socket, interest: Interest, token: u64) -> Result<()> {
        self.upgrade().map_or(Ok(()), |set| set.add(socket, interest, token))
    }

    fn modify(&self, socket: &Socket, interest: Interest, token: u64) {
        let _a_member = self.upgrade().map(|set| set.modify(socket, interest, token));
    }

    fn remove(&self, socket: &Socket) {
        self.upgrade().inspect(|set| set.remove(socket));
    }
}

/// A socket that leaves its sets when dropped. Closing alone would leave it there while a child
/// that is about to execute a program holds a copy.
#[derive(Debug)]
pub(crate) struct Wire<S: Set = Arc<Sets>> {
    pub socket: Fd<Socket>,
    sets: S,
    token: u64,
}

impl Wire {
    /// Joins the event set, under the endpoint's id.
    pub fn watch(&self, interest: Interest) -> Result<()> {
        self.sets.open_events()?.add(&self.socket, interest, self.token)
    }

    /// Changes what the event set reports.
    pub fn rewatch(&self, interest: Interest) {
        let _a_member =
            self.sets.events.get().map(|it| it.modify(&self.socket, interest, self.token));
    }

    /// Has the connector report these conditions as it does a hang-up.
    pub fn attend(&self, interest: Interest) {
        self.await_only(interest | Interest::EPOLLRDHUP);
    }
}

impl<S: Set> Wire<S> {
    pub fn new(socket: Fd<Socket>, sets: &S, token: u64) -> Self {
        Self { socket, sets: sets.clone(), token }
    }

    pub fn token(&self) -> u64 {
        self.token
    }

    /// Joins the control set.
    pub(super) fn join(&self, interest: Interest) -> Result<()> {
        self.sets.add(&self.socket, interest, self.token)
    }

    /// Changes what the control set reports.
    pub(super) fn await_only(&self, interest: Interest) {
        self.sets.modify(&self.socket, interest, self.token);
    }

    /// Leaves its sets, and stays open.
    pub fn leave(&self) {
        self.sets.remove(&self.socket);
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

impl<S: Set> Drop for Wire<S> {
    fn drop(&mut self) {
        if !self.socket.is_inherited() {
            self.leave();
        }
    }
}
