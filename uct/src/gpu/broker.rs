//! Hands descriptors of pooled and virtual memory to the local peers that ask for them.
//!
//! A peer sends an export to an abstract datagram socket, and gets a new descriptor or the words of
//! an error. So an export holds no descriptor, and a peer needs no right to trace us, which
//! `pidfd_getfd` would. Both sides must run as one user.

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::socket::{
        self, ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, UnixCredentials, sockopt,
    },
};
use socket2::{Domain, SockAddr, Socket, Type};
use ucs::{Error, Fd, Result, Status, engine::Thread, fork::Pause};
use zerocopy::IntoBytes;

use super::{
    context::Contexts,
    detect,
    wire::{Record, Signer},
};

/// How long to wait for a peer's broker, which answers at once unless its process is stopped.
const PATIENCE: Duration = Duration::from_secs(1);
/// The most that the kernel passes in one message. With less room, some would be left open.
const MOST_DESCRIPTORS: usize = 253;

fn address(name: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rucx/gpu/{name:016x}"))
}

/// A socket that learns who sends to it.
fn open(name: u64) -> io::Result<Fd<Socket>> {
    let socket = Fd::open(|| Socket::new(Domain::UNIX, Type::DGRAM, None))?;
    socket::setsockopt(&socket, sockopt::PassCred, &true)?;
    socket.bind(&address(name)?)?;
    Ok(socket)
}

struct Datagram {
    bytes: Vec<u8>,
    sender: Option<UnixAddr>,
    descriptors: Vec<Fd>,
}

/// Another user's datagram counts as none. An answer that is never read would fill our send buffer.
fn receive(socket: &Socket, takes_descriptors: bool) -> nix::Result<Datagram> {
    let mut bytes = vec![0; 512];
    let mut control = match takes_descriptors {
        true => nix::cmsg_space!(UnixCredentials, [RawFd; MOST_DESCRIPTORS]),
        false => nix::cmsg_space!(UnixCredentials),
    };
    let mut room = [IoSliceMut::new(&mut bytes)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_DONTWAIT;
    let _no_fork = Pause::begin();
    let message = socket::recvmsg(socket.as_raw_fd(), &mut room, Some(&mut control), flags)?;
    let (mut is_same_user, mut descriptors) = (false, Vec::new());
    // The list is cut short if we can open no more, or take none.
    for item in message.cmsgs().map_err(|_| Errno::EMFILE)? {
        match item {
            ControlMessageOwned::ScmCredentials(sender) => {
                is_same_user = sender.uid() == nix::unistd::getuid().as_raw();
            }
            ControlMessageOwned::ScmRights(numbers) => {
                // SAFETY: the kernel has just opened these descriptors for us.
                let own = |number| Fd::new(unsafe { OwnedFd::from_raw_fd(number) });
                descriptors.extend(numbers.into_iter().map(own));
            }
            _ => {}
        }
    }
    let (len, sender) = (message.bytes, message.address);
    bytes.truncate(len);
    is_same_user.then_some(Datagram { bytes, sender, descriptors }).ok_or(Errno::EAGAIN)
}

/// Waits until there is something to receive, or a signal comes.
fn wait(socket: &Socket, limit: Option<Duration>) {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    let limit = PollTimeout::from(limit.map(|limit| limit.as_millis() as u16 + 1));
    let _the_caller_looks = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], limit);
}

/// The socket and its thread, which end with this.
pub(super) struct Broker {
    pub name: u64,
    shared: Arc<(Fd<Socket>, AtomicBool)>,
    thread: Option<Thread>,
}

impl Broker {
    pub fn start(contexts: &Arc<Contexts>) -> Result<Self> {
        let name = ucs::random()?;
        let socket = open(name).map_err(|error| Error::os("open a socket for GPU peers", error))?;
        let shared = Arc::new((socket, AtomicBool::new(false)));
        let (theirs, contexts) = (Arc::clone(&shared), Arc::clone(contexts));
        let thread = Thread::spawn(c"rucx-gpu-ipc", move || {
            let (socket, must_stop) = &*theirs;
            while !must_stop.load(SeqCst) {
                match receive(socket, false) {
                    Ok(request) => answer(socket, &request, &contexts),
                    Err(_) => wait(socket, None),
                }
            }
        })?;
        Ok(Self { name, shared, thread: Some(thread) })
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let (socket, must_stop) = &*self.shared;
        if socket.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        must_stop.store(true, SeqCst);
        let wake = |own| socket.send_to_with_flags(&[0], &own, libc::MSG_DONTWAIT);
        let _a_full_queue_wakes_it_too = address(self.name).and_then(wake);
    }
}

fn answer(socket: &Socket, request: &Datagram, contexts: &Contexts) {
    let Some(sender) = &request.sender else { return };
    let (text, descriptor) = match descriptor_for(request, contexts) {
        // gVisor sends no empty datagram.
        Ok(descriptor) => ("+".into(), Some(descriptor)),
        Err(error) => (error.to_string(), None),
    };
    let number = descriptor.as_ref().map(|it| it.as_raw_fd());
    let rights = number.is_some().then_some(ControlMessage::ScmRights(number.as_slice()));
    let (text, flags) = ([IoSlice::new(text.as_bytes())], MsgFlags::MSG_DONTWAIT);
    let _the_peer_gives_up =
        socket::sendmsg(socket.as_raw_fd(), &text, rights.as_slice(), flags, Some(sender));
}

fn descriptor_for(request: &Datagram, contexts: &Contexts) -> Result<Fd> {
    let refuse = |cause| Error::new(Status::RemoteAccess, cause);
    let record = Record::parse(&request.bytes)?;
    if !Signer::current()?.has_signed(&record) || record.broker().is_none() {
        return Err(refuse("it has made no such export"));
    }
    let find = || {
        detect::find(record.start.get() as usize, record.id.get())
            .ok_or_else(|| refuse("it has freed the memory"))
    };
    let allocation = find()?;
    // SAFETY: the context is current, and the driver refuses an address that has just been freed.
    let export = |driver: &dyn super::driver::Driver| unsafe { driver.descriptor(&allocation) };
    let descriptor = contexts.of(allocation.owner)?.run(|driver| Fd::open(|| export(driver)))?;
    // The application may have put other memory there meanwhile.
    find().map(|_| descriptor)
}

/// Gets a descriptor for `record` from the broker `name`.
pub(super) fn fetch(name: u64, record: &Record) -> Result<Fd> {
    let (deadline, own_name) = (Instant::now() + PATIENCE, ucs::random()?);
    let ask = || {
        let socket = open(own_name)?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.connect(&address(name)?)?;
        let mut is_sent = false;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if !is_sent {
                match socket.send_with_flags(record.as_bytes(), libc::MSG_NOSIGNAL) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    sent => is_sent = sent.map(|_| true)?,
                }
            }
            wait(&socket, Some(left));
            match receive(&socket, true) {
                Err(Errno::EAGAIN) => {}
                received => return Ok(received?),
            }
        }
        Err(io::Error::from(Errno::ETIMEDOUT))
    };
    let mut answer = ask().map_err(|error| {
        let error = Error::os("get a descriptor from the exporter", error);
        match error.status() {
            Status::Unreachable => error.with_remedy("it must run in the same network namespace"),
            Status::TimedOut => error.with_remedy("it must be running, and as the same user"),
            _ => error,
        }
    })?;
    answer.descriptors.pop().ok_or_else(|| {
        let reason = ucs::log::one_line(String::from_utf8_lossy(&answer.bytes));
        Error::new(Status::RemoteAccess, format!("the exporter gives no descriptor: {reason}"))
    })
}
