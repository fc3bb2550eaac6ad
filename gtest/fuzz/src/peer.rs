//! A real interface of `posix` or `tcp`, and the bare sockets with which a target plays its peer.
//! For `posix`, each socket is the trunk of another hub, with one line.

use std::{
    io::{ErrorKind, IoSlice, IoSliceMut},
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsRawFd, BorrowedFd},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{SockAddr, Socket, Type};
use ucs::Span;
use uct::{EpId, Event, Flow, Identity, Iface, Md, Sink};

pub const CALL: u8 = 1;
pub const WELCOME: u8 = 2;
/// A verb on a trunk. Those of a call and its answer are as above.
pub const WAKE: u8 = 4;
/// How long the kernel may take to carry something over loopback, on a machine under any load.
const PATIENCE: Duration = Duration::from_secs(20);

/// The memory domain of `self`, `posix`, `cma` or `tcp`, the last on loopback. `tcp_tls` encrypts.
pub fn domain(transport: &str) -> &'static dyn Md {
    static ALL: LazyLock<Vec<(&str, Arc<dyn Md>)>> = LazyLock::new(|| {
        let open = |(name, device): (&'static str, _)| {
            let (transport, mut settings) = (name.trim_end_matches("_tls"), crate::quiet());
            settings.tcp_encrypt = (transport != name).then_some(true);
            let component = uct::components().into_iter().find(|it| it.name() == transport);
            (name, component.unwrap().open(device, &settings).unwrap())
        };
        let in_memory = ["self", "posix", "cma"].map(|name| (name, "memory"));
        in_memory.into_iter().chain([("tcp", "lo"), ("tcp_tls", "lo")]).map(open).collect()
    });
    &*ALL.iter().find(|(name, _)| *name == transport).unwrap().1
}

/// Repeats `step` until it gives something.
pub fn until<T>(what: &str, mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    for round in 0.. {
        if let Some(found) = step() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        if round > 8 {
            std::thread::sleep(Duration::from_micros(50));
        }
    }
    unreachable!()
}

/// A socket that leaves nothing behind when it closes, and after `connect` never blocks.
pub fn dial(to: &SockAddr) -> Socket {
    let socket = Socket::new(to.domain(), Type::STREAM, None).unwrap();
    socket.connect(to).unwrap();
    tuned(socket)
}

fn tuned(socket: Socket) -> Socket {
    socket.set_nonblocking(true).unwrap();
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    let _only_tcp = socket.set_tcp_nodelay(true);
    socket
}

pub fn listen(at: &SockAddr) -> Socket {
    let socket = Socket::new(at.domain(), Type::STREAM.nonblocking(), None).unwrap();
    socket.bind(at).and_then(|()| socket.listen(1)).unwrap();
    socket
}

/// The first caller. `drive` lets it run meanwhile.
pub fn accept(listener: &Socket, mut drive: impl FnMut()) -> Socket {
    tuned(until("a call", || {
        drive();
        listener.accept().ok().map(|(socket, _)| socket)
    }))
}

pub fn loopback(port: u16) -> SockAddr {
    SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()
}

/// Where a hub of `posix` listens.
fn unix(hub: &Identity) -> SockAddr {
    SockAddr::unix(format!("\0rucx-{:016x}", hub.id)).unwrap()
}

/// Sends what the socket takes, if its peer is still there.
pub fn send(socket: &Socket, bytes: &[u8], files: &[BorrowedFd<'_>]) {
    let files: Vec<_> = files.iter().map(AsRawFd::as_raw_fd).collect();
    let rights: Vec<_> =
        (!files.is_empty()).then_some(ControlMessage::ScmRights(&files)).into_iter().collect();
    let (fd, bytes) = (socket.as_raw_fd(), [IoSlice::new(bytes)]);
    let _it_may_have_hung_up = sendmsg::<()>(fd, &bytes, &rights, MsgFlags::MSG_NOSIGNAL, None);
}

/// Bytes and files that have come: none after a hang-up, and `None` if they have yet to come.
pub fn receive(socket: &Socket) -> Option<(Vec<u8>, Vec<std::fs::File>)> {
    let (mut bytes, mut control) = (vec![0; 16 << 10], nix::cmsg_space!([i32; 2]));
    let mut room = [IoSliceMut::new(&mut bytes)];
    let (len, rights) =
        match recvmsg::<()>(socket.as_raw_fd(), &mut room, Some(&mut control), MsgFlags::empty()) {
            Ok(message) => (message.bytes, message.cmsgs().unwrap().next()),
            Err(errno) if std::io::Error::from(errno).kind() == ErrorKind::WouldBlock => {
                return None;
            }
            Err(_) => (0, None),
        };
    bytes.truncate(len);
    let Some(ControlMessageOwned::ScmRights(fds)) = rights else {
        return Some((bytes, Vec::new()));
    };
    #[allow(unsafe_code)]
    // SAFETY: the kernel has just opened these descriptors for us.
    let own = |fd| unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) };
    Some((bytes, fds.into_iter().map(own).collect()))
}

/// A greeting for the worker `called`, as `docs/wire.md` lays it out.
#[allow(deprecated)] // It is the hash that the format names.
pub fn greeting(kind: u8, called: &Identity, words: [u64; 2]) -> Vec<u8> {
    use std::hash::{Hasher, SipHasher};
    let halves = called.secret.as_chunks().0;
    let mut proof =
        SipHasher::new_with_keys(u64::from_le_bytes(halves[0]), u64::from_le_bytes(halves[1]));
    proof.write(&[&[kind], &called.id.to_le_bytes()[..]].concat());
    let words = [proof.finish(), words[0], words[1]].map(u64::to_le_bytes);
    [b"rucx\x04\0", &[kind, 0][..], words.as_flattened()].concat()
}

/// What precedes a greeting on a trunk, as `docs/wire.md` lays it out.
pub fn preface(verb: u8, line: u64, worker: u64) -> Vec<u8> {
    [verb.into(), line, worker, 0].map(u64::to_ne_bytes).concat()
}

fn word(bytes: &[u8], index: usize) -> u64 {
    u64::from_ne_bytes(bytes.as_chunks().0[index])
}

fn hub(id: u64) -> Identity {
    Identity { id, secret: [0; 16] }
}

/// An endpoint that the subject has accepted.
pub struct Joined {
    pub socket: Socket,
    pub ep: EpId,
    /// On a trunk: the line's name, the welcome's files, and where the home lies in the first.
    pub line: u64,
    pub files: Vec<std::fs::File>,
    pub home: u64,
}

/// What an interface has reported. Messages are read in full and dropped.
#[derive(Default)]
pub struct Heard {
    pub messages: usize,
    pub events: Vec<Event>,
    pub wants_more: bool,
}

impl Sink for Heard {
    fn am(&mut self, _: EpId, _: u8, data: Span<'_>) -> Flow {
        std::hint::black_box(data.to_vec());
        self.messages += 1;
        if self.wants_more { Flow::More } else { Flow::Enough }
    }

    fn event(&mut self, event: Event) {
        self.events.push(event);
    }
}

/// The interface under test.
pub struct Subject {
    pub identity: Identity,
    pub iface: Box<dyn Iface>,
    pub heard: Heard,
    is_tcp: bool,
}

impl Subject {
    /// Where a TCP address has the port of its IPv4 listener, which comes first.
    const PORT: std::ops::Range<usize> = 9..11;
    /// How many bytes at its end tell of encryption.
    const TERMS: usize = 17;
    /// Where a `posix` address has the id of its hub.
    const HUB: std::ops::Range<usize> = 16..24;

    pub fn new(transport: &str) -> Self {
        let identity = Identity::random().unwrap();
        let iface = domain(transport).open_iface(&identity).unwrap();
        Self { identity, iface, heard: Heard::default(), is_tcp: transport.starts_with("tcp") }
    }

    pub fn step(&mut self) {
        self.iface.control(&mut self.heard);
        self.iface.progress(&mut self.heard);
    }

    /// Runs it until `step` gives something.
    pub fn until<T>(&mut self, what: &str, mut step: impl FnMut(&Heard) -> Option<T>) -> T {
        until(what, || {
            self.step();
            step(&self.heard)
        })
    }

    /// A socket that is connected to it, and what must precede a call there.
    pub fn knock(&mut self) -> (Socket, Vec<u8>) {
        let address = self.iface.address();
        if self.is_tcp {
            let port = u16::from_le_bytes(address[Self::PORT].try_into().unwrap());
            return (dial(&loopback(port)), Vec::new());
        }
        let theirs = hub(u64::from_le_bytes(address[Self::HUB].try_into().unwrap()));
        let (socket, ours) = (dial(&unix(&theirs)), ucs::random().unwrap());
        send(&socket, &greeting(CALL, &theirs, [ours, 0]), &[]);
        self.until("the hub's welcome", |_| receive(&socket));
        (socket, preface(CALL, ours, self.identity.id))
    }

    /// Its TCP address, changed to lead only to `listener`.
    pub fn address_at(&self, listener: &Socket) -> Vec<u8> {
        let (mut address, at) = (self.iface.address(), listener.local_addr().unwrap().as_socket());
        address[Self::PORT].copy_from_slice(&at.unwrap().port().to_le_bytes());
        address.drain(Self::PORT.end + 4..address.len() - Self::TERMS);
        address
    }

    /// Has it call the worker `called`. Returns the socket that plays that part, and what must
    /// precede a welcome there.
    pub fn call(&mut self, called: &Identity) -> (Socket, Vec<u8>) {
        let ours = hub(ucs::random().unwrap());
        let listener = listen(&if self.is_tcp { loopback(0) } else { unix(&ours) });
        let mut address = self.iface.address();
        if self.is_tcp {
            address = self.address_at(&listener);
        } else {
            address[Self::HUB].copy_from_slice(&ours.id.to_le_bytes());
        }
        self.iface.connect(uct::Peer { identity: called, address: &address, name: "x" }).unwrap();
        let socket = accept(&listener, || self.step());
        if self.is_tcp {
            return (socket, Vec::new());
        }
        self.until("the hub's call", |_| receive(&socket));
        send(&socket, &greeting(WELCOME, &ours, [0; 2]), &[]);
        let (call, _) = self.until("the worker's call", |_| receive(&socket));
        (socket, preface(WELCOME, word(&call, 1), called.id))
    }

    /// Calls it properly.
    pub fn join(&mut self, files: &[BorrowedFd<'_>]) -> Joined {
        let (socket, preface) = self.knock();
        send(&socket, &[preface, greeting(CALL, &self.identity, [0; 2])].concat(), files);
        let (welcome, files) = self.until("a welcome", |_| receive(&socket));
        self.until("an accept", |heard| {
            matches!(heard.events.last(), Some(Event::Accepted(_))).then_some(())
        });
        let Some(Event::Accepted(ep)) = self.heard.events.pop() else { unreachable!() };
        Joined { socket, ep, line: word(&welcome, 1), files, home: word(&welcome, 3) }
    }

    /// Runs it until `ep`, whose peer has hung up, has failed, which it must do once. Closes it.
    pub fn see_off(&mut self, ep: EpId) {
        let failures = |heard: &Heard| {
            heard.events.iter().filter(|it| matches!(it, Event::Failed(it, _) if *it == ep)).count()
        };
        self.until("the endpoint to fail", |heard| (failures(heard) > 0).then_some(()));
        self.step();
        assert_eq!(failures(&self.heard), 1);
        self.iface.close(ep);
        self.step();
    }
}
