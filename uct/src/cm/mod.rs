//! The connection manager (in UCX, `sockcm`): clients find a server by its socket address.
//!
//! A client sends a hello over TCP and gets a verdict back, and then the socket closes. Both are
//! opaque messages, whose length a [`Framing`] reads from their first bytes. They travel inside TLS,
//! unless `UCX_TCP_ENCRYPT` is `n`.
//!
//! Nothing here blocks. The owner calls [`Cm::serve`] for each ready token of its control set from
//! [`Cm::FIRST_TOKEN`] on, and after that or [`Cm::dial`] calls [`Cm::poll`] until it is empty.

mod caller;
mod client;
mod hosts;
mod privacy;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use socket2::{Domain, Socket, Type};
use ucs::{
    Clock, Error, Fd, Result, Settings, Status,
    engine::{Alarm, Control},
};

pub use self::caller::Caller;
use self::{
    client::{Client, Timeouts},
    hosts::Host,
    privacy::{DISAGREEMENT, Privacy},
};
use crate::{
    socket::{AcceptQueue, Dial, Fault, Handshake, MAX_EXPECTED, Route, is_exposed},
    tls,
};

/// Accepted sockets that have sent no hello. Past it, the oldest is dropped.
const MAX_STRANGERS: usize = 512;
/// Clients in a TLS handshake, or waiting for a verdict. Further ones stay in the kernel's backlog.
const MAX_CALLERS: usize = MAX_EXPECTED;

/// How hellos and verdicts are delimited. None is longer than 60 KiB, or starts like a TLS record,
/// with a byte of 21 or 22.
#[derive(Clone, Debug)]
pub struct Framing {
    /// How many bytes of a message tell its length.
    pub prefix: usize,
    /// Gets those bytes, and gives the whole length. It must refuse a length that is absurd.
    pub len: fn(&[u8]) -> Result<usize>,
    /// The verdict for a dropped [`Caller`], and for a hello whose `len` fails with
    /// [`Status::Unsupported`].
    pub rejection: Vec<u8>,
}

impl Framing {
    /// How much to read of the message that starts with `heard`. A bad prefix ends it.
    fn wanted(&self, heard: &[u8]) -> usize {
        if matches!(heard, [21 | 22, ..]) {
            return 1;
        }
        heard.get(..self.prefix).and_then(|prefix| (self.len)(prefix).ok()).unwrap_or(self.prefix)
    }

    /// The message that was read, unless its prefix is bad.
    fn check(&self, heard: Vec<u8>) -> Result<Vec<u8>> {
        match heard[0] {
            21 | 22 => Err(tls::disagreement(true)),
            _ => (self.len)(&heard[..self.prefix]).map(|_| heard),
        }
    }
}

/// A listener of one [`Cm`], which never gives out an id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(u64);

/// What the owner of a [`Cm`] must act on. It has no `Debug`, since a verdict holds an address.
pub enum Notice {
    /// A client has sent its hello.
    Called(ListenerId, Caller),
    /// The server's host has taken a call. This comes again if the call has to be repeated.
    Reached {
        /// What [`Cm::dial`] was given.
        name: u64,
        /// The local address and the remote one.
        sockets: (SocketAddr, SocketAddr),
    },
    /// A call has ended.
    Verdict {
        /// What [`Cm::dial`] was given.
        name: u64,
        /// Whom it called. The error does not name it.
        server: String,
        /// The server's whole answer, which may be a rejection.
        verdict: Result<Vec<u8>>,
    },
}

/// The listeners and the calls of one worker.
pub struct Cm {
    control: Weak<Control>,
    /// A thread that looks up a name rings it too.
    alarm: Arc<Alarm>,
    clock: Clock,
    timeouts: Timeouts,
    privacy: Privacy,
    /// Each [`Caller`] holds a clone, which counts them.
    framing: Arc<Framing>,
    last_token: u64,
    queue: AcceptQueue<Weak<Control>>,
    /// Whether the log has said that clients have to wait.
    has_warned: bool,
    /// By token.
    clients: HashMap<u64, Client>,
    /// The calls by host name, under what [`Cm::dial_host`] was given.
    hosts: HashMap<u64, Host>,
    notices: VecDeque<Notice>,
}

impl Cm {
    /// It uses only tokens from here on in the control set. This one is its alarm's.
    pub const FIRST_TOKEN: u64 = 1 << 32;

    /// A manager with no socket yet. It takes no descriptor.
    pub fn new(control: Arc<Control>, settings: &Settings, clock: Clock, framing: Framing) -> Self {
        let (alarm, control) = (control.alarm(Self::FIRST_TOKEN), Arc::downgrade(&control));
        Self {
            queue: AcceptQueue::new(&control, MAX_STRANGERS),
            control,
            alarm: Arc::new(alarm),
            clock,
            timeouts: Timeouts::new(settings),
            privacy: Privacy::new(settings),
            framing: Arc::new(framing),
            last_token: Self::FIRST_TOKEN,
            has_warned: false,
            clients: HashMap::default(),
            hosts: HashMap::default(),
            notices: VecDeque::new(),
        }
    }

    fn new_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    /// Listens at `address`, and gives the address that was bound.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        if self.queue.guard.is_none() {
            self.queue.guard = self.privacy.guard()?;
        }
        let bind = || -> io::Result<_> {
            let socket = Fd::open(|| open(address))?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            socket.listen(i32::MAX)?;
            let bound = socket.local_addr()?.as_socket().unwrap_or(address);
            Ok((socket, bound))
        };
        let (socket, bound) =
            bind().map_err(|error| Error::os(format_args!("listen at {address}"), error))?;
        let token = self.new_token();
        self.queue.listen(socket, token).map(|()| (ListenerId(token), bound))
    }

    /// Stops listening. Callers that were polled already can still be accepted.
    pub fn close_listener(&mut self, id: ListenerId) {
        self.queue.close(|token| token == id.0);
        self.notices.retain(|notice| !matches!(notice, Notice::Called(it, _) if *it == id));
    }

    /// Closes every listener. Calls from here go on.
    pub fn close_listeners(&mut self) {
        self.queue.close(|_| true);
        self.notices.retain(|notice| !matches!(notice, Notice::Called(..)));
    }

    /// Closes every socket, with no notice.
    pub fn close_all(&mut self) {
        self.close_listeners();
        self.clients.clear();
        self.hosts.clear();
        self.notices.clear();
    }

    /// Calls `server`, from `local` if that is given. One [`Notice::Verdict`] with `name` follows,
    /// unless this fails: then no socket could be opened or bound, or the key file is of no use.
    pub fn dial(
        &mut self,
        name: u64,
        server: SocketAddr,
        local: Option<SocketAddr>,
        hello: Vec<u8>,
    ) -> Result<()> {
        let route = Route { trust: self.privacy.trust()?, ..self.timeouts.route(server, local) };
        let (token, now) = (self.new_token(), self.clock.now());
        let dial = Dial::new(route, hello, &self.control, token, now);
        self.clients.insert(token, Client::new(name, server, local, dial, now));
        self.advance_client(token)?;
        if !self.notices.is_empty() {
            self.alarm.ring();
        }
        Ok(())
    }

    /// Gives up a call. Nothing more is reported for it.
    pub fn hang_up(&mut self, name: u64) {
        self.clients.retain(|_, client| client.name != name);
        self.hosts.remove(&name);
        self.notices.retain(|notice| match notice {
            Notice::Called(..) => true,
            Notice::Reached { name: it, .. } | Notice::Verdict { name: it, .. } => *it != name,
        });
    }

    /// Serves a token that the control set has reported. A stale one does no harm. Under a
    /// simulated clock, [`FIRST_TOKEN`](Self::FIRST_TOKEN) runs the timers.
    pub fn serve(&mut self, token: u64) {
        if token == Self::FIRST_TOKEN {
            self.expire();
        } else if self.clients.contains_key(&token) {
            self.serve_client(token);
        } else if self.queue.is_listener(token) {
            self.accept_all(token);
        } else {
            self.hear_stranger(token);
        }
        self.queue.due().inspect(|&due| self.alarm.fire_by(due));
    }

    /// The oldest notice.
    pub fn poll(&mut self) -> Option<Notice> {
        loop {
            match self.notices.pop_front()? {
                Notice::Verdict { name, server, verdict } if self.hosts.contains_key(&name) => {
                    if let last @ Some(_) = self.judge_address(name, &server, verdict) {
                        return last;
                    }
                }
                notice => return Some(notice),
            }
        }
    }

    fn expire(&mut self) {
        self.alarm.take();
        self.take_lookups();
        let now = self.clock.now();
        self.queue.resume(now);
        while self.queue.evict(now).is_some() {}
        let timers = self.clients.iter().filter_map(|(&token, it)| Some((token, it.due()?)));
        for (token, due) in timers.collect::<Vec<_>>() {
            if due <= now { self.serve_client(token) } else { self.alarm.fire_by(due) }
        }
    }

    fn serve_client(&mut self, token: u64) {
        let Client { name, server, .. } = self.clients[&token];
        if let Err(error) = self.advance_client(token) {
            let server = server.to_string();
            self.notices.push_back(Notice::Verdict { name, server, verdict: Err(error) });
        }
    }

    /// Fails if the client can get no socket.
    fn advance_client(&mut self, token: u64) -> Result<()> {
        let Some(client) = self.clients.get_mut(&token) else { return Ok(()) };
        let goes_on = client.advance(self.clock.now(), &self.framing, &mut self.notices);
        match goes_on {
            Ok(true) => _ = client.due().inspect(|&due| self.alarm.fire_by(due)),
            _ => _ = self.clients.remove(&token),
        }
        goes_on.map(drop)
    }

    fn accept_all(&mut self, listener: u64) {
        let now = self.clock.now();
        let error = loop {
            if Arc::strong_count(&self.framing) + self.queue.expected() > MAX_CALLERS {
                break io::Error::other(format!("{MAX_CALLERS} are neither accepted nor rejected"));
            }
            let token = self.new_token();
            match self.queue.accept(listener, token) {
                Ok(Some((wire, _))) => _ = self.queue.admit(wire, listener, now),
                Ok(None) => return,
                Err(error) => break error,
            }
            self.hear_stranger(token);
            self.queue.evict(now);
        };
        if !std::mem::replace(&mut self.has_warned, true) {
            ucs::log!(Warn, "clients have to wait: {}", Error::os("accept one", error));
        }
        self.queue.pause(now);
    }

    fn hear_stranger(&mut self, token: u64) {
        let Some((stranger, result)) = self.queue.hear(token, &|it| self.framing.wanted(it)) else {
            return;
        };
        let Handshake { wire, heard, mut channel, .. } = stranger.handshake;
        let is_tls = !channel.is_encrypted() && heard.first() == Some(&tls::FIRST_BYTE);
        let mut hello = result.map_err(explain).and_then(|()| self.framing.check(heard));
        if is_tls || (hello.is_ok() && is_exposed(self.privacy.mode(), &wire.socket, &channel)) {
            let _it_may_have_left = wire.send_with(&DISAGREEMENT, &[]);
            hello = Err(tls::disagreement(is_tls));
        } else if hello.as_ref().is_err_and(|error| error.status() == Status::Unsupported) {
            // A rejection in our own version lets the client name both.
            let _it_may_have_left = wire.send_with(&channel.answer(&self.framing.rejection), &[]);
        }
        match hello.and_then(|hello| Caller::new(wire, channel, hello, &self.framing)) {
            Ok(caller) => {
                self.notices.push_back(Notice::Called(ListenerId(stranger.listener), caller));
            }
            Err(error) => ucs::log!(Debug, "a listener has dropped a stranger: {error}"),
        }
    }
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

fn explain(fault: Fault) -> Error {
    match fault {
        Fault::Read(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Error::new(Status::ConnectionReset, "it hung up without a verdict")
        }
        Fault::Open(error) => Error::os("open a socket", error),
        Fault::Connect(error) => Error::os("connect", error),
        Fault::Read(error) => Error::os("read from it", error),
        Fault::Clear(heard) if heard == DISAGREEMENT => tls::disagreement(false)
            .with_remedy("this answer came in clear, so check the listener's setting; then give UCX_TCP_ENCRYPT the same value on both sides"),
        Fault::Clear(_) => Error::new(Status::Protocol, "what answered is not rucx"),
        Fault::Other(error) => error,
    }
}
