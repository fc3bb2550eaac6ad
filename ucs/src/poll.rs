//! Waiting for descriptors.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, ppoll},
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout},
        eventfd::{EfdFlags, EventFd},
    },
};

use crate::{Error, Fd, Result};

/// The conditions that a [`Poller`] reports.
pub type Interest = nix::sys::epoll::EpollFlags;
/// One report of a [`Poller`]: `data()` is the token, `events()` the conditions.
pub type Ready = EpollEvent;

#[derive(Debug)]
struct Set(Epoll);

impl AsFd for Set {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

/// A set of descriptors. Its own descriptor is readable while a member is ready.
#[derive(Debug)]
pub struct Poller(Fd<Set>);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        let set = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|errno| Error::os("create an epoll set", errno))?;
        Ok(Self(Fd::new(Set(set))))
    }

    /// Adds `fd`, to be reported under `token`.
    pub fn add(&self, fd: impl AsFd, interest: Interest, token: u64) -> Result<()> {
        (self.0.0.add(fd, EpollEvent::new(interest, token)))
            .map_err(|errno| Error::os("watch a descriptor", errno))
    }

    /// Changes what is reported for `fd`.
    pub fn modify(&self, fd: impl AsFd, interest: Interest, token: u64) -> Result<()> {
        (self.0.0.modify(fd, &mut EpollEvent::new(interest, token)))
            .map_err(|errno| Error::os("watch a descriptor", errno))
    }

    /// Removes `fd`, if it is a member.
    pub fn remove(&self, fd: impl AsFd) {
        let _not_a_member = self.0.0.delete(fd);
    }

    /// The members that are ready now, as many as `room` holds.
    #[inline]
    pub fn ready<'a>(&self, room: &'a mut [Ready]) -> &'a [Ready] {
        let count = self.0.0.wait(room, EpollTimeout::ZERO).unwrap_or(0);
        &room[..count]
    }

    /// Sleeps until a member is ready, a signal arrives or `limit` passes; false for the last.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let Some(limit) = limit else {
            let _interrupted = self.0.0.wait(&mut [Ready::empty()], EpollTimeout::NONE);
            return true;
        };
        let limit = limit.min(Duration::from_secs(i32::MAX as u64));
        ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], Some(limit.into()), None)
            != Ok(0)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// A descriptor that any thread can make readable.
#[derive(Debug)]
pub struct Doorbell(Fd<EventFd>);

impl Doorbell {
    /// A silent doorbell.
    pub fn new() -> Result<Self> {
        let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| Error::os("create an eventfd", errno))?;
        Ok(Self(Fd::new(fd)))
    }

    /// Makes the descriptor readable. Does nothing in a forked child.
    pub fn ring(&self) {
        if !self.0.is_inherited() {
            let _already_ringing = self.0.write(1);
        }
    }

    /// Silences it, and tells whether it had rung.
    pub fn take(&self) -> bool {
        !self.0.is_inherited() && self.0.read().is_ok()
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
