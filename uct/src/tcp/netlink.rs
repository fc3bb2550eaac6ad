//! Hears from the kernel that a link or an address has changed.
//!
//! A process has one netlink socket, which is in the control set of each of its workers. Whoever
//! reads it first tells the interfaces concerned, and one listing of the host serves them all.

use std::{
    io::{self, Read},
    os::fd::AsRawFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use nix::sys::socket::{NetlinkAddr, bind};
use slab::Slab;
use socket2::{Domain, Socket, Type};
use ucs::{Fd, Interest, PerProcess, engine::Seat, settings::IpFamilies};

use super::device::Interface;
use crate::{host::Host, socket::NEWS};

/// Where the messages about links and those about addresses both have the interface's index.
const INDEX_AT: usize = size_of::<libc::nlmsghdr>() + 4;

/// One for each network namespace in which the process has opened an interface.
static WATCHES: PerProcess<Vec<Weak<Watch>>> = PerProcess::new();

struct Watch {
    network: u64,
    socket: Fd<Socket>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    subscribers: Slab<Subscriber>,
    /// The host's interfaces, unless anything has changed since they were listed.
    listing: Option<(IpFamilies, Arc<[Interface]>)>,
}

struct Subscriber {
    seat: Seat,
    /// The index of the one interface that it cares about.
    only: Option<u32>,
    has_news: bool,
    /// Whether the socket is in its worker's control set under this seat's token.
    has_joined: bool,
}

impl Watch {
    fn open(network: u64) -> io::Result<Self> {
        let (domain, route) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_ROUTE.into());
        let socket = Fd::open(|| Socket::new(domain, Type::DGRAM.nonblocking(), Some(route)))?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        Ok(Self { network, socket, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads all that the kernel has sent. A message only says where to look, so its start suffices.
    fn read(&self) -> MutexGuard<'_, State> {
        let (mut state, mut start) = (self.state(), [0; INDEX_AT + 4]);
        loop {
            let (index, goes_on) = match (&*self.socket).read(&mut start) {
                Ok(_) => (start.last_chunk().copied().map(u32::from_ne_bytes), true),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return state,
                // Messages were lost.
                Err(error) => (None, error.raw_os_error() == Some(libc::ENOBUFS)),
            };
            state.listing = None;
            for (_, subscriber) in &mut state.subscribers {
                let is_concerned = subscriber.only.zip(index).is_none_or(|(own, it)| own == it);
                if is_concerned && !std::mem::replace(&mut subscriber.has_news, true) {
                    subscriber.seat.alarm().ring();
                }
            }
            if !goes_on {
                return state;
            }
        }
    }
}

/// An interface's share of the watch. News makes its seat report [`NEWS`], or rings its alarm.
pub(super) struct Subscription {
    watch: Arc<Watch>,
    key: usize,
}

impl Subscription {
    /// `None` where the kernel does not tell, as in some sandboxes.
    pub fn new(network: u64, seat: &Seat) -> Option<Self> {
        let mut watches = WATCHES.lock();
        watches.retain(|it| it.strong_count() > 0);
        let known = watches.iter().filter_map(Weak::upgrade).find(|it| it.network == network);
        let watch = known.or_else(|| {
            let failed = |error: &_| ucs::log!(Debug, "cannot watch the links: {error}");
            let watch = Arc::new(Watch::open(network).inspect_err(failed).ok()?);
            watches.push(Arc::downgrade(&watch));
            Some(watch)
        })?;
        let mut state = watch.state();
        let has_joined = !state.subscribers.iter().any(|(_, it)| it.seat.shares_set(seat));
        if has_joined {
            seat.add(&watch.socket, Interest::EPOLLIN, NEWS).ok()?;
        }
        let subscriber = Subscriber { seat: seat.clone(), only: None, has_news: false, has_joined };
        let key = state.subscribers.insert(subscriber);
        drop(state);
        Some(Self { watch, key })
    }

    /// Whether anything has changed since the last call.
    pub fn take_news(&self) -> bool {
        std::mem::take(&mut self.watch.read().subscribers[self.key].has_news)
    }

    /// Whether another subscriber has read news for this one.
    pub fn was_told(&self) -> bool {
        self.watch.state().subscribers[self.key].has_news
    }

    /// The host's interfaces. From now on only changes to the one that `pick` finds there are news,
    /// or any if it finds none.
    pub fn list(
        &self,
        families: IpFamilies,
        pick: impl FnOnce(&[Interface]) -> Option<u32>,
    ) -> Option<Arc<[Interface]>> {
        let mut state = self.watch.read();
        if state.listing.as_ref().is_none_or(|(listed, _)| *listed != families) {
            state.listing = Some((families, list(self.watch.network, families)?));
        }
        let (_, all) = state.listing.clone()?;
        state.subscribers[self.key].only = pick(&all);
        Some(all)
    }
}

/// The interfaces of `network`. `None` without a free descriptor, or on a thread that is elsewhere.
pub(super) fn list(network: u64, families: IpFamilies) -> Option<Arc<[Interface]>> {
    (Host::current().network == network).then(|| Interface::all(families).ok())?.map(Arc::from)
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.watch.socket.is_inherited() {
            return;
        }
        let (socket, mut state) = (&self.watch.socket, self.watch.state());
        let Subscriber { seat, has_joined, .. } = state.subscribers.remove(self.key);
        if has_joined {
            seat.remove(socket);
            let heir = state.subscribers.iter_mut().find(|(_, it)| it.seat.shares_set(&seat));
            if let Some((_, heir)) = heir {
                heir.has_joined = heir.seat.add(socket, Interest::EPOLLIN, NEWS).is_ok();
            }
        }
    }
}
