//! System calls on a connected socket. Spans go to the kernel without becoming references.
#![allow(unsafe_code)]

use std::{io, os::fd::AsRawFd, time::Duration};

use smallvec::SmallVec;
use socket2::{SockFilter, Socket};
use ucs::{Span, SpanMut};

/// How many spans one `send` takes.
pub(super) const MAX_PARTS: usize = 64;

/// The count that a call returned, or `None` if it would have had to wait.
#[inline]
fn moved(count: isize) -> io::Result<Option<usize>> {
    usize::try_from(count).map(Some).or_else(|_| match nix::Error::last() {
        nix::Error::EAGAIN | nix::Error::EINTR => Ok(None),
        errno => Err(errno.into()),
    })
}

fn message(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes are a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    message
}

fn part(start: *const u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }
}

/// Writes as much as the socket takes.
#[inline(always)]
pub(super) fn send(socket: &Socket, parts: &[Span<'_>]) -> io::Result<usize> {
    let fd = socket.as_raw_fd();
    let count = if let [only] = parts {
        // SAFETY: a span is readable.
        unsafe { libc::send(fd, only.as_ptr().cast(), only.len(), libc::MSG_NOSIGNAL) }
    } else {
        let mut parts: SmallVec<[_; MAX_PARTS]> =
            parts.iter().map(|span| part(span.as_ptr(), span.len())).collect();
        // SAFETY: as above, for each part.
        unsafe { libc::sendmsg(fd, &message(&mut parts), libc::MSG_NOSIGNAL) }
    };
    Ok(moved(count)?.unwrap_or(0))
}

/// Fills `first` and then `rest`, which is not empty. `Some(0)` is the end of the stream.
#[inline]
pub(super) fn recv(
    socket: &Socket,
    first: Option<SpanMut<'_>>,
    rest: &mut [u8],
) -> io::Result<Option<usize>> {
    let fd = socket.as_raw_fd();
    moved(match first {
        // SAFETY: the slice is writable.
        None => unsafe { libc::recv(fd, rest.as_mut_ptr().cast(), rest.len(), 0) },
        Some(first) => {
            let mut parts =
                [part(first.as_ptr(), first.len()), part(rest.as_mut_ptr(), rest.len())];
            // SAFETY: so is the span.
            unsafe { libc::recvmsg(fd, &mut message(&mut parts), 0) }
        }
    })
}

/// Throws away what has arrived. Closing with unread bytes would throw away the unsent ones.
pub(super) fn discard_input(socket: &Socket) {
    const ROOM: usize = 16 << 10;
    // With `MSG_TRUNC` TCP writes nothing, but valgrind reports a call that has no buffer.
    let mut room = std::mem::MaybeUninit::<[u8; ROOM]>::uninit();
    let flags = libc::MSG_TRUNC | libc::MSG_DONTWAIT;
    for _ in 0..(1 << 30) / ROOM {
        // SAFETY: the buffer has that size.
        let count =
            unsafe { libc::recv(socket.as_raw_fd(), room.as_mut_ptr().cast(), ROOM, flags) };
        if count < ROOM as isize {
            break;
        }
    }
}

/// Has the kernel cut the data off whatever arrives from now on, and heed only acknowledgements.
/// Data that reaches a closed socket resets it, which throws away its unsent bytes.
///
/// False if that is refused: recent kernels ask for `CAP_NET_ADMIN`.
pub(super) fn ignore_input(socket: &Socket) -> bool {
    // "Keep one byte", which TCP rounds up to its header.
    let keep_header = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 1);
    socket.attach_filter(&[keep_header]).is_ok()
}

/// How many of the bytes written the peer's kernel has not acknowledged. gVisor does not tell.
pub(super) fn unacknowledged(socket: &Socket) -> Option<u64> {
    let mut count: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    (result == 0).then_some(count as u64)
}

/// The peer's kernel owes an answer to a segment or a probe.
pub(super) struct Silence {
    pub since_answer: Duration,
    /// A segment has gone unanswered, and was sent again.
    pub is_resending: bool,
}

pub(super) fn silence(socket: &Socket) -> Option<Silence> {
    // SAFETY: all zeroes are a valid `tcp_info`, and the kernel writes at most `size` bytes.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut size = size_of_val(&info) as libc::socklen_t;
        let (fd, room) = (socket.as_raw_fd(), (&raw mut info).cast());
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, room, &raw mut size);
        info
    };
    let resent = info.tcpi_unacked > 0 && info.tcpi_last_data_sent <= info.tcpi_last_ack_recv;
    (resent || info.tcpi_probes > 0).then(|| Silence {
        since_answer: Duration::from_millis(info.tcpi_last_ack_recv.into()),
        is_resending: info.tcpi_unacked > 0 && info.tcpi_retransmits > 0,
    })
}

/// Bounds the pause between two resends or probes, to 1 s at least. False before Linux 6.15.
pub(super) fn limit_pause(socket: &Socket, longest: Duration) -> bool {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let (fd, value) = (socket.as_raw_fd(), longest.as_millis() as libc::c_int);
    let (place, size) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads one `int`.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, place, size) == 0 }
}

/// The MTU of an interface. Unlike `/sys`, this follows the caller's network namespace.
pub(super) fn mtu(device: &str) -> Option<usize> {
    let socket = ucs::Fd::new(std::os::unix::net::UnixDatagram::unbound().ok()?);
    // SAFETY: zeros are a valid `ifreq`, and the call fills in its MTU.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        name.zip(device.bytes()).for_each(|(slot, byte)| *slot = byte as _);
        let found = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) == 0;
        usize::try_from(request.ifr_ifru.ifru_mtu).ok().filter(|_| found)
    }
}
