//! Copying to and from another process, which is checked to be the same one every time.
#![allow(unsafe_code)]

use nix::{Error as Errno, Result};
use ucs::{Span, SpanMut};

/// The kernel cuts a longer copy short anyway.
const MAX_PIECE: usize = 1 << 30;

/// A process that holds `cookie` at `cookie_at` for as long as its interface is open. Pids are
/// reused, so that is the only proof of who is behind one.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub pid: libc::pid_t,
    pub cookie_at: u64,
    pub cookie: u64,
}

fn part(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(address), iov_len: len }
}

/// Repeats `copy`, given the bytes done and those to do next, until `len` bytes have moved.
fn whole(len: usize, mut copy: impl FnMut(usize, usize) -> Result<usize>) -> Result<()> {
    let mut done = 0;
    while done < len {
        match copy(done, MAX_PIECE.min(len - done))? {
            0 => return Err(Errno::EFAULT),
            count => done += count,
        }
    }
    Ok(())
}

impl Target {
    /// Fails with `ESRCH` if the interface is gone.
    pub fn check(&self) -> Result<()> {
        self.read_piece(SpanMut::from(&mut [0_u8; 0][..]), 0).map(drop)
    }

    /// Reads the cookie last, in the same call: if it is still there, so was the data.
    fn read_piece(&self, into: SpanMut<'_>, from: u64) -> Result<usize> {
        let (mut found, len) = (!self.cookie, into.len());
        let local = [
            part(into.as_ptr().expose_provenance(), len),
            part((&raw mut found).expose_provenance(), 8),
        ];
        let remote = [part(from as usize, len), part(self.cookie_at as usize, 8)];
        // SAFETY: the kernel writes only to `into` and `found`.
        let count =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        match Errno::result(count).map(|count| count as usize) {
            Ok(count) if count == len + 8 && found == self.cookie => Ok(len),
            Ok(count) if count < len => self.check().map(|()| count),
            Err(Errno::EFAULT) if len > 0 => self.check().and(Err(Errno::EFAULT)),
            Ok(_) | Err(Errno::EFAULT) => Err(Errno::ESRCH),
            Err(errno) => Err(errno),
        }
    }

    pub fn read(&self, mut into: SpanMut<'_>, from: u64) -> Result<()> {
        whole(into.len(), |done, len| {
            self.read_piece(into.reborrow().skip(done).take(len), from.wrapping_add(done as u64))
        })
    }

    pub fn write(&self, data: Span<'_>, to: u64) -> Result<()> {
        whole(data.len(), |done, len| {
            self.check()?;
            self.write_unchecked(data.skip(done).take(len), to.wrapping_add(done as u64))?;
            Ok(len)
        })
    }

    /// Writes without a look at the cookie, for a caller that has just read from the process.
    pub fn write_unchecked(&self, data: Span<'_>, to: u64) -> Result<()> {
        whole(data.len(), |done, len| {
            let local = part(data.skip(done).as_ptr().expose_provenance(), len);
            let remote = part((to as usize).wrapping_add(done), len);
            // SAFETY: the kernel only reads `data`, and writes to registered memory.
            let count = unsafe { libc::process_vm_writev(self.pid, &local, 1, &remote, 1, 0) };
            Errno::result(count).map(|count| count as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_copies_are_continued_and_a_stalled_one_fails() {
        let mut calls = Vec::new();
        let halves = |done, len: usize| {
            calls.push((done, len));
            Ok(len.div_ceil(2))
        };
        assert_eq!(whole(4, halves), Ok(()));
        assert_eq!(calls, [(0, 4), (2, 2), (3, 1)]);
        assert_eq!(whole(4, |done, _| Ok(usize::from(done == 0))), Err(Errno::EFAULT));
        assert_eq!(whole((4 << 30) + 1, |_, len| Ok(len * usize::from(len <= MAX_PIECE))), Ok(()));
    }

    #[test]
    fn a_process_without_the_cookie_is_neither_read_nor_written() {
        let (cookie, mut data) = (7_u64, [1_u8; 8]);
        let cookie_at = (&raw const cookie).expose_provenance() as u64;
        let at = (&raw mut data).expose_provenance() as u64;
        let right = Target { pid: std::process::id() as _, cookie_at, cookie };
        let wrong = Target { cookie: 8, ..right };
        let mut copy = [0_u8; 8];
        assert_eq!(wrong.write([2_u8; 8][..].into(), at), Err(Errno::ESRCH));
        assert_eq!(wrong.read(copy[..].as_mut().into(), at), Err(Errno::ESRCH));
        assert_eq!(right.read(copy[..].as_mut().into(), 8), Err(Errno::EFAULT));
        assert_eq!((right.read(copy[..].as_mut().into(), at), copy), (Ok(()), [1; 8]));
    }
}
