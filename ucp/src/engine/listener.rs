//! Client and server. A listener's socket only swaps addresses and the verdict; wireup follows.
//!
//! ```text
//! client: prefix | channel u64 | client id u64 | worker address
//! server: prefix | its worker address, or nothing for a rejection
//! ```

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, Socket, Type};
use ucs::{Error, Fd, Interest, Result, Status};
use wireup::{Address, Kind, PREFIX, Reader, Writer};

use super::{
    Key, State,
    deadline::{Deadline, Due},
    endpoint::INTRODUCED,
    table::Table,
    wire::Note,
};
use crate::raw::{ConnectRequest, EndpointId, ListenerId, Queued};

/// Tokens in the control set from here on are keys of sockets.
pub const FIRST_TOKEN: u64 = 1 << 32;
/// Accepted sockets that have not introduced themselves. Past it, the oldest is dropped.
const MAX_STRANGERS: usize = 512;
/// The time that each of them has.
const STRANGER_TIME: Duration = Duration::from_secs(10);
/// Clients that wait for the application's verdict. Further ones stay in the kernel's backlog.
const MAX_CALLERS: usize = 4096;
/// The pause after that, or after `accept` has run out of something.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A full backlog drops a connect, and the kernel repeats those of a crowd in step and ever more
/// rarely. So a client starts afresh this often, after waits that double from about the first.
const REDIALS: u32 = 9;
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// The least time for which a server's host may be silent toward one socket.
const PATIENCE: Duration = Duration::from_secs(20);
/// The kernel counts it in milliseconds, in an `int`.
const LONGEST_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// What a client's socket is watched for until its hello has left.
const CALLING: Interest = Interest::EPOLLIN.union(Interest::EPOLLOUT);

enum Part {
    Listener { warned: bool },
    Stranger { listener: Key },
    Client { endpoint: Key, call: Call, unsent: Vec<u8>, dials: u32, again: Option<Again> },
}

/// Whom a client calls, and from where if it has chosen that.
#[derive(Clone, Copy)]
struct Call {
    server: SocketAddr,
    local: Option<SocketAddr>,
}

/// A client's hello, for one more call if the server hangs up at this time or later. It has then
/// taken the client for a stranger, because one of the two was stopped.
struct Again(Vec<u8>, Duration);

struct Guest {
    socket: Fd<Socket>,
    part: Part,
    heard: Vec<u8>,
    deadline: Option<Deadline>,
}

#[derive(Default)]
pub struct Lobby {
    guests: Table<Guest>,
    strangers: usize,
    /// Each [`Caller`] holds a clone.
    callers: Arc<()>,
    /// Clients that wait for a verdict, by channel.
    pub dialing: HashMap<u64, Key>,
    /// The second of two endpoints of this worker to each other, until the user asks for it.
    pub twin: Option<Key>,
}

/// A client that waits for a verdict. Dropping it rejects it.
#[derive(Debug)]
pub struct Caller {
    socket: Option<Fd<Socket>>,
    address: Arc<Address>,
    channel: u64,
    client_id: u64,
    sockets: (SocketAddr, SocketAddr),
    _counted: Arc<()>,
}

impl Caller {
    /// Where it calls from.
    pub fn client_address(&self) -> SocketAddr {
        self.sockets.1
    }

    /// The number that it gave when it dialled.
    pub fn client_id(&self) -> u64 {
        self.client_id
    }

    fn tell(&mut self, own: Option<&Address>) -> Result<()> {
        let Some(socket) = self.socket.take().filter(|socket| !socket.is_inherited()) else {
            return Ok(());
        };
        let mut verdict = Writer::new(Kind::Introduction);
        verdict.raw(&own.map(Address::pack).unwrap_or_default());
        // The first write on a socket fits its buffer, or the client has gone.
        let mut unsent = verdict.finish();
        let sent = write(&socket, &mut unsent)
            .and(unsent.is_empty().then_some(()).ok_or(ErrorKind::WriteZero.into()));
        sent.map_err(|error| {
            Error::os(format_args!("answer the client at {}", self.sockets.1), error)
        })
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        let _nobody_to_tell = self.tell(None);
    }
}

fn write(socket: &Socket, unsent: &mut Vec<u8>) -> io::Result<()> {
    while !unsent.is_empty() {
        match socket.send_with_flags(unsent, MsgFlags::MSG_NOSIGNAL.bits()) {
            Ok(count) => drop(unsent.drain(..count)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Guest {
    /// Reads what has come, and tells whether that is a whole message.
    fn hear(&mut self) -> Result<bool> {
        loop {
            let whole = self
                .heard
                .first_chunk()
                .map_or(Ok(PREFIX), |prefix| wireup::packed_len(*prefix))?;
            let mut room = vec![0; whole - self.heard.len()];
            if room.is_empty() {
                return Ok(true);
            }
            match recv(self.socket.as_raw_fd(), &mut room, MsgFlags::empty()) {
                Ok(0) => {
                    return Err(Error::new(
                        Status::ConnectionReset,
                        "it hung up without a verdict",
                    ));
                }
                Ok(count) => self.heard.extend(&room[..count]),
                Err(nix::Error::EAGAIN) => return Ok(false),
                Err(errno) => return Err(Error::os("read from it", errno)),
            }
        }
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some((
            self.socket.local_addr().ok()?.as_socket()?,
            self.socket.peer_addr().ok()?.as_socket()?,
        ))
    }
}

fn open(address: SocketAddr) -> io::Result<Fd<Socket>> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None).map(Fd::new)
}

impl State {
    fn admit(&mut self, socket: Fd<Socket>, part: Part) -> Result<Key> {
        self.lobby.strangers += usize::from(matches!(part, Part::Stranger { .. }));
        let interest = if let Part::Client { .. } = part { CALLING } else { Interest::EPOLLIN };
        let key =
            self.lobby.guests.insert(Guest { socket, part, heard: Vec::new(), deadline: None });
        let watched =
            self.watched.control.add(&self.lobby.guests[key].socket, interest, key.bits());
        watched.map(|()| key).inspect_err(|_| drop(self.dismiss(key)))
    }

    fn watch_guest(&self, key: Key, interest: Interest) {
        let _a_member =
            self.watched.control.modify(&self.lobby.guests[key].socket, interest, key.bits());
    }

    fn dismiss(&mut self, key: Key) -> Option<Guest> {
        let guest = self.lobby.guests.remove(key)?;
        self.watched.control.remove(&guest.socket);
        self.deadlines.cancel(guest.deadline);
        self.lobby.strangers -= usize::from(matches!(guest.part, Part::Stranger { .. }));
        Some(guest)
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let bind = || -> io::Result<_> {
            let socket = open(address)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            socket.listen(i32::MAX)?;
            let bound = socket.local_addr()?.as_socket().unwrap_or(address);
            Ok((socket, bound))
        };
        let (socket, bound) =
            bind().map_err(|error| Error::os(format_args!("listen at {address}"), error))?;
        Ok((ListenerId(self.admit(socket, Part::Listener { warned: false })?), bound))
    }

    pub fn close_listener(&mut self, id: ListenerId) {
        self.dismiss(id.0);
        self.dismiss_all(|part| matches!(part, Part::Stranger { listener } if *listener == id.0));
    }

    pub(super) fn close_listeners(&mut self) {
        self.dismiss_all(|part| !matches!(part, Part::Client { .. }));
    }

    pub(super) fn close_lobby(&mut self) {
        self.dismiss_all(|_| true);
    }

    fn dismiss_all(&mut self, pick: impl Fn(&Part) -> bool) {
        for key in self.lobby.guests.keys(|guest| pick(&guest.part)) {
            self.dismiss(key);
        }
    }

    pub fn dial(
        &mut self,
        server: SocketAddr,
        local: Option<SocketAddr>,
        client_id: u64,
        limit: Option<Duration>,
    ) -> Result<EndpointId> {
        let deaf_from = self.context.clock().now() + STRANGER_TIME;
        let call = Call { server, local };
        let (socket, started) = self.start_call(call)?;
        let channel = (ucs::random::<u64>()? | INTRODUCED) & !1;
        let mut hello = Writer::new(Kind::Introduction);
        hello.u64(channel).u64(client_id).raw(&self.own.pack());
        let unsent = hello.finish();
        let again = Some(Again(unsent.clone(), deaf_from));
        let guest = self
            .admit(socket, Part::Client { endpoint: Key::NONE, call, unsent, dials: 1, again })?;
        let key = self.unattached_endpoint(channel, limit);
        self.lobby.dialing.insert(channel, key);
        if let Part::Client { endpoint, .. } = &mut self.lobby.guests[guest].part {
            *endpoint = key;
        }
        self.follow_call(guest, started);
        self.pace.rouse();
        Ok(EndpointId(key))
    }

    /// A new socket, and what its connect has said so far.
    fn start_call(&self, Call { server, local }: Call) -> Result<(Fd<Socket>, io::Result<()>)> {
        let socket = open(server).map_err(|error| Error::os("open a socket", error))?;
        if let Some(local) = local {
            (socket.set_reuse_address(true).and_then(|()| socket.bind(&local.into())))
                .map_err(|error| Error::os(format_args!("call {server} from {local}"), error))?;
        }
        let idle = self
            .context
            .settings()
            .keepalive_interval
            .clamp(Duration::from_secs(1), Duration::from_secs(32767));
        let probes = socket2::TcpKeepalive::new().with_time(idle);
        let interval = (idle / 4).max(Duration::from_secs(1));
        let _best_effort = socket.set_tcp_keepalive(&probes.with_interval(interval));
        // This ends the probes and an unacknowledged hello, and the connect unless the kernel gives
        // that up first. The kernel of a server that is only slow answers all three.
        let limit = self.context.settings().tcp_outage_limit().clamp(PATIENCE, LONGEST_TIMEOUT);
        let _best_effort = socket.set_tcp_user_timeout(Some(limit));
        let started = socket.connect(&server.into());
        Ok((socket, started))
    }

    fn follow_call(&mut self, key: Key, started: io::Result<()>) {
        match started {
            Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => {
                self.judged(key, Err(Error::os("connect", error)));
            }
            _ => self.serve_lobby(key.bits()),
        }
        if let Some((_, dials @ ..=REDIALS)) = self.unanswered_call(key) {
            let spread = 0.5 + f32::from(ucs::random::<u8>().unwrap_or(0)) / 256.0;
            let wait = (FIRST_WAIT * (1 << (dials - 1).min(5))).mul_f32(spread);
            self.lobby.guests[key].deadline = Some(self.after(wait, Due::Lobby(key)));
        }
    }

    /// A call that the server's host has not taken yet, and the number of tries. One from a chosen
    /// port can have no second socket, and is left to the kernel.
    fn unanswered_call(&self, key: Key) -> Option<(Call, u32)> {
        let guest = self.lobby.guests.get(key)?;
        match &guest.part {
            Part::Client { call, unsent, dials, .. }
                if call.local.is_none_or(|local| local.port() == 0)
                    && !unsent.is_empty()
                    && guest.socket.peer_addr().is_err() =>
            {
                Some((*call, *dials))
            }
            _ => None,
        }
    }

    /// Gives a client a new socket. If that fails, it goes on with the old one.
    fn redial(&mut self, key: Key) {
        self.serve_lobby(key.bits());
        let Some(Ok((socket, started))) =
            self.unanswered_call(key).map(|(call, _)| self.start_call(call))
        else {
            return;
        };
        if self.watched.control.add(&socket, CALLING, key.bits()).is_ok() {
            let guest = &mut self.lobby.guests[key];
            self.watched.control.remove(&guest.socket);
            guest.socket = socket;
            if let Part::Client { dials, .. } = &mut guest.part {
                *dials += 1;
            }
            self.follow_call(key, started);
        }
    }

    /// Starts afresh for a client on which the server has hung up, if that is worth it.
    fn call_again(&mut self, key: Key) -> Option<()> {
        let now = self.context.clock().now();
        let Part::Client { endpoint, call, again, .. } = &mut self.lobby.guests[key].part else {
            return None;
        };
        let (endpoint, call) = (*endpoint, *call);
        let Again(unsent, _) = again.take().filter(|again| again.1 <= now)?;
        let (socket, started) = self.start_call(call).ok()?;
        let part = Part::Client { endpoint, call, unsent, dials: 1, again: None };
        let next = self.admit(socket, part).ok()?;
        self.dismiss(key);
        self.endpoints.get_mut(endpoint).into_iter().for_each(|it| it.sockets = None);
        self.follow_call(next, started);
        Some(())
    }

    /// Drops the socket of a client whose endpoint has gone.
    pub(super) fn hang_up(&mut self, key: Key) {
        self.dismiss_all(|part| matches!(part, Part::Client { endpoint, .. } if *endpoint == key));
    }

    pub fn accept(&mut self, mut caller: Caller) -> Result<EndpointId> {
        self.select(&caller.address, &[]).plan?;
        caller.tell(Some(&self.own))?;
        let key = self.unattached_endpoint(caller.channel | INTRODUCED | 1, None);
        let endpoint = &mut self.endpoints[key];
        endpoint.sockets = Some(Box::new(caller.sockets));
        let (conn, channel) = (endpoint.conn, endpoint.peer_channel());
        self.note(conn, Note::OPEN, channel, 0);
        self.introduce(key, Arc::clone(&caller.address));
        Ok(EndpointId(key))
    }

    pub(super) fn lobby_is_due(&mut self, key: Key) {
        match self.lobby.guests.get(key).map(|guest| &guest.part) {
            Some(Part::Listener { .. }) => {
                self.watch_guest(key, Interest::EPOLLIN);
                self.accept_all(key);
            }
            Some(Part::Client { .. }) => self.redial(key),
            _ => drop(self.dismiss(key)),
        }
    }

    pub(super) fn serve_lobby(&mut self, token: u64) {
        let key = Key::from_bits(token);
        let Some(guest) = self.lobby.guests.get_mut(key) else { return };
        match &mut guest.part {
            Part::Listener { .. } => self.accept_all(key),
            Part::Stranger { listener } => {
                let listener = ListenerId(*listener);
                match guest.hear() {
                    Ok(false) => {}
                    heard => match self.end_introduction(key, heard) {
                        Ok(None) => {}
                        Ok(Some(caller)) => {
                            self.events.push(Queued::Connect(Box::new(ConnectRequest {
                                listener,
                                caller,
                            })));
                        }
                        Err(error) => {
                            ucs::log!(Debug, "a listener has dropped a stranger: {error}")
                        }
                    },
                }
            }
            Part::Client { endpoint, unsent, .. } => {
                let endpoint = self.endpoints.get_mut(*endpoint);
                let written =
                    write(&guest.socket, unsent).map_err(|error| Error::os("connect", error));
                let has_spoken = unsent.is_empty();
                if let Some(endpoint) = endpoint.filter(|it| it.sockets.is_none()) {
                    endpoint.sockets = guest.addresses().map(Box::new);
                }
                match written.and_then(|()| guest.hear()) {
                    Ok(false) if has_spoken => self.watch_guest(key, Interest::EPOLLIN),
                    Ok(false) => {}
                    heard => {
                        let verdict = heard.and_then(|_| verdict(&guest.heard));
                        let hung_up = |error: &Error| error.status() == Status::ConnectionReset;
                        if !verdict.as_ref().is_err_and(hung_up) || self.call_again(key).is_none() {
                            self.judged(key, verdict);
                        }
                    }
                }
            }
        }
    }

    /// Turns a stranger that has said all that it will into a caller, or drops it.
    fn end_introduction(&mut self, key: Key, heard: Result<bool>) -> Result<Option<Caller>> {
        let Some(guest) = self.dismiss(key) else { return Ok(None) };
        if heard.as_ref().is_err_and(|error| error.status() == Status::Unsupported) {
            // A rejection in our own version, so that the client can name both.
            let _it_may_have_left =
                write(&guest.socket, &mut Writer::new(Kind::Introduction).finish());
        }
        heard.and_then(|_| caller(guest, Arc::clone(&self.lobby.callers))).map(Some)
    }

    fn judged(&mut self, key: Key, verdict: Result<Address>) {
        let Some(Part::Client { endpoint, call: Call { server, .. }, .. }) =
            self.dismiss(key).map(|guest| guest.part)
        else {
            return;
        };
        let Some(channel) = self.endpoints.get(endpoint).map(|it| it.channel) else { return };
        match (self.lobby.dialing.remove(&channel), verdict) {
            (None, _) => {}
            (_, Ok(address)) => self.introduce(endpoint, Arc::new(address)),
            (_, Err(mut error)) => {
                if error.status() == Status::Unreachable {
                    error = error.with_remedy(
                        "check that the server listens there, and that no firewall is in the way",
                    );
                }
                self.give_up_connecting(endpoint, error.context(format_args!("server {server}")));
            }
        }
    }

    fn accept_all(&mut self, listener: Key) {
        loop {
            let Guest { socket, part: Part::Listener { warned }, .. } =
                &mut self.lobby.guests[listener]
            else {
                return;
            };
            let accepted = if Arc::strong_count(&self.lobby.callers) > MAX_CALLERS {
                Err(io::Error::other(format!("{MAX_CALLERS} are neither accepted nor rejected")))
            } else {
                socket.accept4(nix::libc::SOCK_CLOEXEC | nix::libc::SOCK_NONBLOCK)
            };
            let socket = match accepted {
                Ok((socket, _)) => Fd::new(socket),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    if !std::mem::replace(warned, true) {
                        ucs::log!(Warn, "clients have to wait: {}", Error::os("accept one", error));
                    }
                    self.watch_guest(listener, Interest::empty());
                    let again = Some(self.after(ACCEPT_PAUSE, Due::Lobby(listener)));
                    return self.deadlines.cancel(std::mem::replace(
                        &mut self.lobby.guests[listener].deadline,
                        again,
                    ));
                }
            };
            if self.lobby.strangers == MAX_STRANGERS {
                let strangers = self
                    .lobby
                    .guests
                    .iter()
                    .filter(|(_, it)| matches!(it.part, Part::Stranger { .. }));
                if let Some((oldest, _)) = strangers.min_by_key(|(_, guest)| guest.deadline) {
                    self.dismiss(oldest);
                }
            }
            if let Ok(key) = self.admit(socket, Part::Stranger { listener }) {
                self.lobby.guests[key].deadline = Some(self.after(STRANGER_TIME, Due::Lobby(key)));
                self.serve_lobby(key.bits());
            }
        }
    }
}

fn caller(guest: Guest, _counted: Arc<()>) -> Result<Caller> {
    let mut hello = Reader::new(Kind::Introduction, &guest.heard)?;
    let (channel, client_id, address) =
        (hello.u64()?, hello.u64()?, Arc::new(Address::unpack(hello.rest())?));
    let sockets =
        guest.addresses().ok_or_else(|| Error::new(Status::ConnectionReset, "it has hung up"))?;
    Ok(Caller { socket: Some(guest.socket), address, channel, client_id, sockets, _counted })
}

fn verdict(heard: &[u8]) -> Result<Address> {
    match Reader::new(Kind::Introduction, heard)?.rest() {
        [] => Err(Error::new(Status::Rejected, "it has rejected the connection")),
        address => Address::unpack(address),
    }
}
