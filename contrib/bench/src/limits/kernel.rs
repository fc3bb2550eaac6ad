//! The limits that go through the kernel: its copy between processes, and a socket.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
};

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev},
    unistd::Pid,
};

use super::{Channel, ring};

/// The ends swap their buffers' addresses, copy half each, and say when they have.
pub struct Split(ring::End, Pid);

pub fn split_pair() -> [Split; 2] {
    ring::pair(8, 8, false).map(|end| Split(end, Pid::this()))
}

impl Split {
    fn swap(&mut self, ours: usize) -> io::Result<usize> {
        let mut theirs = [0; _];
        self.0.send(&ours.to_ne_bytes())?;
        self.0.recv(&mut theirs).map(|()| usize::from_ne_bytes(theirs))
    }

    /// Fails at both ends if the copy failed at either.
    fn finish(&mut self, copied: nix::Result<usize>) -> io::Result<()> {
        match self.swap(copied.err().map_or(0, |errno| errno as usize))? {
            0 => Ok(copied.map(drop)?),
            errno => Err(io::Error::from_raw_os_error(errno as i32)),
        }
    }
}

impl Channel for Split {
    fn send(&mut self, data: &[u8]) -> io::Result<()> {
        let (half, base) = (&data[..data.len() / 2], self.swap(data.as_ptr().expose_provenance())?);
        let there = [RemoteIoVec { base, len: half.len() }];
        self.finish(process_vm_writev(self.1, &[IoSlice::new(half)], &there))
    }

    fn recv(&mut self, room: &mut [u8]) -> io::Result<()> {
        let (first, second) = room.split_at_mut(room.len() / 2);
        let base = self.swap(first.as_mut_ptr().expose_provenance())? + first.len();
        let there = [RemoteIoVec { base, len: second.len() }];
        self.finish(process_vm_readv(self.1, &mut [IoSliceMut::new(second)], &there))
    }
}

/// A socket that never sleeps.
pub struct Socket(TcpStream);

pub fn socket_pair() -> io::Result<[Socket; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let ends = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for end in &ends {
        end.set_nodelay(true)?;
        end.set_nonblocking(true)?;
    }
    Ok(ends.map(Socket))
}

/// Calls `step` with the bytes moved so far, until there are `len`.
fn repeat(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Channel for Socket {
    fn send(&mut self, data: &[u8]) -> io::Result<()> {
        repeat(data.len(), |done| self.0.write(&data[done..]))
    }

    fn recv(&mut self, room: &mut [u8]) -> io::Result<()> {
        repeat(room.len(), |done| self.0.read(&mut room[done..]))
    }
}
