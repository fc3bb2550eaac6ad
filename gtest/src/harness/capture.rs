//! Every packet in a network namespace that the case has made.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::sys::socket::{MsgFlags, recv};

use super::skip;

pub struct Capture {
    socket: OwnedFd,
    packets: Vec<Vec<u8>>,
}

impl Capture {
    /// Call it only after [`netns::enter`](super::netns::enter) has succeeded.
    pub fn start() -> Self {
        let every_protocol = (libc::ETH_P_ALL as u16).to_be().into();
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: it takes no pointer.
        let fd = nix::Error::result(unsafe { libc::socket(libc::AF_PACKET, kind, every_protocol) });
        let fd = fd.unwrap_or_else(|error| skip(format!("cannot open a packet socket: {error}")));
        // SAFETY: the kernel has just opened it for us.
        Self { socket: unsafe { OwnedFd::from_raw_fd(fd) }, packets: Vec::new() }
    }

    /// Takes the packets that have passed. The kernel keeps only some 200 KiB of them.
    pub fn collect(&mut self) {
        let mut room = vec![0; 1 << 17];
        while let Ok(len) = recv(self.socket.as_raw_fd(), &mut room, MsgFlags::empty()) {
            self.packets.push(room[..len].into());
        }
    }

    pub fn bytes(&self) -> usize {
        self.packets.iter().map(Vec::len).sum()
    }

    pub fn shows(&self, bytes: &[u8]) -> bool {
        self.packets.iter().any(|packet| packet.windows(bytes.len()).any(|it| it == bytes))
    }
}
