//! The sockets between processes, and the timer. Nothing here blocks, except `leave`.
//!
//! A node listens under its number. Requests travel on a connection that the requester made, and answers return on the
//! same one. Packets for the node itself go through a connection that has no socket.

use crate::address::MAX_NODE;
use crate::profile::Link;
use crate::witness::mark_defined;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{
    self, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Names a connection, and is its key in the epoll set.
pub type Token = u64;
pub const LOOPBACK: Token = 0;
pub const LISTENER: Token = 1;
pub const TIMER: Token = 2;

/// Bytes that may wait on a connection, unsent or asked for, before large transfers pause.
const WINDOW: usize = 256 << 10;

#[derive(Default)]
pub struct Connection {
    socket: Option<OwnedFd>,
    /// The node that this end dialled.
    peer: Option<u16>,
    pub output: Vec<u8>,
    /// The start of a packet whose end has not come.
    pub partial: Vec<u8>,
    /// Bytes of RDMA reads asked for and not yet answered.
    pub awaited: usize,
    /// The latest attempt put into `output`, and the latest of which the socket may have taken anything.
    pub queued: u64,
    written: u64,
    /// The socket is full, and epoll watches for room.
    full: bool,
}

impl Connection {
    pub fn is_congested(&self) -> bool {
        self.output.len() + self.awaited >= WINDOW
    }

    /// Reads what has arrived; `None` at the end of the stream.
    pub fn receive(&self, into: &mut [u8]) -> Option<usize> {
        match socket::recv(self.socket.as_ref()?.as_raw_fd(), into, MsgFlags::MSG_DONTWAIT) {
            Err(Errno::EAGAIN | Errno::EINTR) => Some(0),
            Ok(0) | Err(_) => None,
            Ok(count) => Some(count),
        }
    }
}

pub struct Fabric {
    pub node: u16,
    pub epoll: Arc<Epoll>,
    names: Names,
    listener: UnixListener,
    timer: TimerFd,
    alarm: Option<Instant>,
    connections: BTreeMap<Token, Connection>,
    dialled: BTreeMap<u16, Token>,
    last_token: Token,
}

/// Where nodes listen: in a directory, or else in the abstract namespace.
struct Names {
    directory: Option<File>,
    link: Link,
}

impl Names {
    fn name(&self, node: u16) -> String {
        let link = self.link;
        match &self.directory {
            // A socket's path is limited to 108 bytes, and the directory's may be longer.
            Some(directory) => format!("/proc/self/fd/{}/{link:?}-{node}", directory.as_raw_fd()),
            None => format!("ibmock-{}-{link:?}-{node}", nix::unistd::geteuid()),
        }
    }

    fn socket(&self, node: u16) -> nix::Result<(OwnedFd, UnixAddr)> {
        let address = match self.directory {
            Some(_) => UnixAddr::new(self.name(node).as_str()),
            None => UnixAddr::new_abstract(self.name(node).as_bytes()),
        }?;
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        Ok((socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?, address))
    }

    /// Claims the first free node, counting from `start`.
    fn claim(&self, start: u32) -> nix::Result<(u16, OwnedFd)> {
        for step in 0..u32::from(MAX_NODE) {
            let node = ((start + step) % u32::from(MAX_NODE)) as u16 + 1;
            let (listener, address) = self.socket(node)?;
            match socket::bind(listener.as_raw_fd(), &address) {
                Err(Errno::EADDRINUSE) => {}
                bound => {
                    return bound
                        .and(socket::listen(&listener, Backlog::MAXCONN))
                        .map(|()| (node, listener));
                }
            }
        }
        Err(Errno::EADDRINUSE)
    }
}

impl Fabric {
    /// Joins as the node that the process id suggests, so a process that closes its devices finds the same addresses again.
    pub fn join(directory: Option<&Path>, link: Link) -> io::Result<Self> {
        let directory = directory
            .map(|path| std::fs::create_dir_all(path).and_then(|()| File::open(path)))
            .transpose()?;
        let names = Names { directory, link };
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        )?;
        let (node, listener) = names.claim(std::process::id())?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, TIMER))?;
        Ok(Self {
            node,
            epoll: Arc::new(epoll),
            names,
            listener: listener.into(),
            timer,
            alarm: None,
            connections: BTreeMap::from([(LOOPBACK, Connection::default())]),
            dialled: BTreeMap::from([(node, LOOPBACK)]),
            last_token: TIMER,
        })
    }

    pub fn connection(&mut self, token: Token) -> Option<&mut Connection> {
        self.connections.get_mut(&token)
    }

    /// The connection for requests to `node`; `None` if nobody listens there.
    pub fn towards(&mut self, node: u16) -> Option<&mut Connection> {
        if !self.dialled.contains_key(&node) {
            let (socket, address) =
                self.names.socket(node).inspect_err(|error| trouble(error)).ok()?;
            socket::connect(socket.as_raw_fd(), &address).ok()?;
            let token = self.adopt(socket, Some(node))?;
            self.dialled.insert(node, token);
        }
        self.connections.get_mut(&self.dialled[&node])
    }

    pub fn accept(&mut self) {
        loop {
            match self.listener.accept() {
                Ok((socket, _)) => drop(self.adopt(socket.into(), None)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    // The listener stays readable. Hear of it again only when someone else dials.
                    trouble(&error);
                    let _ = self.epoll.modify(
                        &self.listener,
                        &mut EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, LISTENER),
                    );
                    return;
                }
            }
        }
    }

    fn adopt(&mut self, socket: OwnedFd, peer: Option<u16>) -> Option<Token> {
        // Abstract sockets have no permissions, and a peer can reach registered memory.
        if socket::getsockopt(&socket, sockopt::PeerCredentials).ok()?.uid()
            != nix::unistd::geteuid().as_raw()
        {
            return None;
        }
        let _ = socket::setsockopt(&socket, sockopt::SndBuf, &(2 * WINDOW));
        self.last_token += 1;
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, self.last_token)).ok()?;
        self.connections.insert(
            self.last_token,
            Connection { socket: Some(socket), peer, ..Connection::default() },
        );
        Some(self.last_token)
    }

    /// Drops a connection. If requests of ours went there, returns the node and the last attempt that may have reached it.
    pub fn hang_up(&mut self, token: Token) -> Option<(u16, u64)> {
        let connection = self.connections.remove(&token)?;
        let _ = self.epoll.delete(connection.socket?);
        let node = connection.peer?;
        self.dialled.remove(&node);
        Some((node, connection.written))
    }

    /// Writes what the sockets will take, and returns whether they took anything. `roomy` may no longer be full.
    pub fn flush(&mut self, roomy: impl Fn(Token) -> bool) -> bool {
        let mut moved = false;
        for (&token, connection) in &mut self.connections {
            let Some(socket) = &connection.socket else {
                continue;
            };
            if connection.output.is_empty() || (connection.full && !roomy(token)) {
                continue;
            }
            mark_defined(&connection.output);
            let sent = match socket::send(
                socket.as_raw_fd(),
                &connection.output,
                MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
            ) {
                Ok(sent) => {
                    connection.written = connection.queued;
                    sent
                }
                Err(Errno::EAGAIN | Errno::EINTR | Errno::ENOBUFS | Errno::ENOMEM) => 0,
                // The reader meets the end of the stream once it has the peer's last answers.
                Err(_) => connection.output.len(),
            };
            connection.output.drain(..sent);
            moved |= sent > 0;
            let full = !connection.output.is_empty();
            if std::mem::replace(&mut connection.full, full) != full {
                let room = if full { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
                let _ = self
                    .epoll
                    .modify(socket, &mut EpollEvent::new(EpollFlags::EPOLLIN | room, token));
            }
        }
        moved
    }

    /// Hands queued packets to the kernel before leaving, since their senders have seen them complete. Gives up on
    /// peers that take nothing for a second.
    pub fn leave(&mut self) {
        loop {
            self.flush(|_| true);
            let full = self.connections.values().filter(|connection| connection.full);
            let mut sockets: Vec<_> = full
                .filter_map(|c| Some(PollFd::new(c.socket.as_ref()?.as_fd(), PollFlags::POLLOUT)))
                .collect();
            if sockets.is_empty() || poll(&mut sockets, 1000u16) == Ok(0) {
                break;
            }
        }
        if self.names.directory.is_some() {
            let _ = std::fs::remove_file(self.names.name(self.node));
        }
    }

    /// Makes `TIMER` ready within `delay`.
    pub fn wake_within(&mut self, delay: Duration) {
        // Zero would disarm the timer.
        let delay = delay.max(Duration::from_nanos(1));
        let time = Instant::now() + delay;
        if self.alarm.is_none_or(|alarm| time < alarm) {
            self.alarm = Some(time);
            let _ = self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty());
        }
    }

    pub fn clear_timer(&mut self) {
        self.alarm = None;
        let _ = self.timer.unset();
    }

    /// Closes the sockets, and keeps only a timer that has rung, to wake whoever waits on the epoll set.
    pub fn into_alarm(mut self) -> TimerFd {
        self.wake_within(Duration::ZERO);
        self.timer
    }
}

fn trouble(error: &dyn std::fmt::Display) {
    crate::report::print(
        "error",
        format_args!("cannot open a socket to a peer: {error}; see `ulimit -n`"),
    );
}
