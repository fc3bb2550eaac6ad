//! How the client and the server find each other.

use std::{
    env,
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, TcpKeepalive, Type};
use ucs::{Error, Result, Status};

use crate::{params::usage, report::say};

/// The server says this first, so that the client never writes to some other program.
const GREETING: &[u8] = b"rucx perftest 1\n";
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a client keeps calling, for scripts that start both ends together.
const RETRY: Duration = Duration::from_secs(2);

pub struct Peer {
    pub socket: Socket,
    /// What errors call it.
    pub name: String,
    pub on_this_host: bool,
}

/// The server of `--local`. It does not outlive this value.
pub struct Spawned(Child);

impl Spawned {
    pub fn wait(mut self) -> Result<()> {
        match self.0.wait().map_err(|error| Error::os("wait for the local server", error))? {
            status if status.success() => Ok(()),
            status => Err(Error::new(Status::Io, format!("the local server ended with {status}"))),
        }
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        let _already_gone = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts this program again as the server, on the CPUs to which this thread is confined.
pub fn spawn() -> Result<(Peer, Spawned)> {
    let start = || {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        command.arg0("rucx").args(["perftest", "-q", "--spawned"]).stdin(OwnedFd::from(theirs));
        let (child, name) = (Spawned(command.spawn()?), "the local server".into());
        io::Result::Ok((Peer { socket: ours.into(), name, on_this_host: true }, child))
    };
    start().map_err(|error| Error::os("start the local server", error))
}

/// The client that started this process.
pub fn parent() -> Result<Peer> {
    let socket = io::stdin().as_fd().try_clone_to_owned();
    let socket = socket.map_err(|error| Error::os("use standard input", error))?.into();
    Ok(Peer { socket, name: "the client".into(), on_this_host: true })
}

pub fn accept(port: u16, only_v6: bool) -> Result<Peer> {
    let listen = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if ip.is_ipv6() {
            socket.set_only_v6(only_v6)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(1)?;
        let port = socket.local_addr()?.as_socket().map_or(port, |bound| bound.port());
        io::Result::Ok((socket, port))
    };
    let (listener, bound) = listen(Ipv6Addr::UNSPECIFIED.into())
        .or_else(|error| if only_v6 { Err(error) } else { listen(Ipv4Addr::UNSPECIFIED.into()) })
        .map_err(|error| {
            Error::os(format_args!("listen on port {port}"), error)
                .with_remedy("choose another with -p at both ends")
        })?;
    if port == 0 {
        say(format_args!("Listening on port {bound}"))?;
    }
    say("Waiting for connection...")?;
    let (socket, _) = listener.accept().map_err(|error| Error::os("accept a client", error))?;
    let (peer, address) = greet(socket, true)?;
    say(format_args!("Accepted connection from {address}"))?;
    Ok(peer)
}

pub fn connect(host: &str, port: u16, only_v6: bool) -> Result<Peer> {
    let found = (host.trim_matches(['[', ']']), port).to_socket_addrs().map_err(|error| {
        usage(format!("cannot find the server {host}: {error}"))
            .with_remedy("give a host name or an IP address, and the port with -p")
    })?;
    let mut addresses: Vec<_> = found.filter(|address| address.is_ipv6() || !only_v6).collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    let start = Instant::now();
    let mut failure = usage(format!("the server {host} has no IPv6 address, which -6 needs"));
    while !addresses.is_empty() && start.elapsed() < RETRY {
        for &address in &addresses {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None);
            match socket.and_then(|it| it.connect_timeout(&address.into(), PATIENCE).map(|()| it)) {
                Ok(socket) => return greet(socket, false).map(|(peer, _)| peer),
                Err(error) => {
                    failure = Error::os(format_args!("reach a server at {address}"), error)
                        .with_remedy("start `rucx perftest` there first, or use --local here");
                }
            }
        }
        thread::sleep(Duration::from_millis(20));
    }
    Err(failure)
}

/// Makes sure that rucx is at the other end, and that the loss of its host will be noticed.
fn greet(mut socket: Socket, is_server: bool) -> Result<(Peer, SocketAddr)> {
    let prepare = || {
        socket.set_tcp_nodelay(true)?;
        let probes = TcpKeepalive::new().with_time(PATIENCE).with_interval(PATIENCE);
        socket.set_tcp_keepalive(&probes.with_retries(3))?;
        socket.set_tcp_user_timeout(Some(4 * PATIENCE))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let ends = socket.local_addr()?.as_socket().zip(socket.peer_addr()?.as_socket());
        ends.ok_or(io::Error::from(io::ErrorKind::NotConnected))
    };
    let (ours, theirs) = prepare().map_err(|error| Error::os("set up the connection", error))?;
    let address = SocketAddr::new(theirs.ip().to_canonical(), theirs.port());
    let name = format!("the {} at {address}", if is_server { "client" } else { "server" });
    let mut exchange = || {
        let mut heard = [0; GREETING.len()];
        if is_server {
            socket.write_all(GREETING)?;
        }
        socket.read_exact(&mut heard)?;
        if !is_server && heard == GREETING {
            socket.write_all(GREETING)?;
        }
        socket.set_read_timeout(None).map(|()| heard == GREETING)
    };
    if !exchange().unwrap_or(false) {
        let cause = format!("{name} does not answer as this version of `rucx perftest` does");
        return Err(Error::new(Status::Protocol, cause)
            .with_remedy("run rucx at both ends: it cannot talk to UCX's own ucx_perftest"));
    }
    let on_this_host = address.ip().is_loopback() || ours.ip() == theirs.ip();
    Ok((Peer { socket, name, on_this_host }, address))
}
