//! Where an interface listens, how its sockets are set up, and the routes from there to a peer.
//!
//! ```text
//! address:   | network: u64 | listener | listener, if there is a second | terms of privacy |
//! listener:  | length of the IP address: u8 | port: u16 | IP address |
//!        or  | that length + 0x80: u8 | port: u16 | count: u8 | so many IP addresses |
//! ```
//!
//! The second form is that of an interface for many devices, which listens on any address.

mod follow;

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt::IpBindAddressNoPort};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use ucs::{
    Error, Fd, Result, Status,
    settings::{Bytes, IpFamilies},
};

use super::{
    device::{Net, is_link_local},
    liveness::MAX_PROBES,
    privacy::{Privacy, Terms},
};
use crate::{
    Peer,
    room::SHARED_ADDRESS,
    socket::{Route, limit_silence},
};

/// The kernel's longest pause before a keepalive probe, in seconds.
const MAX_PAUSE: u64 = i16::MAX as u64;
/// Marks a listener with a list of addresses.
const LIST: u8 = 0x80;
/// The most routes to one interface that are tried.
const MAX_ROUTES: usize = 4;

/// A distance, our address and the peer's.
type Way = (u8, IpAddr, SocketAddr);

/// What the interfaces on one device have in common.
#[derive(Clone)]
pub(super) struct DeviceConfig {
    pub device: String,
    pub index: u32,
    pub nets: Vec<Net>,
    /// Whether `nets` are those of many devices.
    pub is_shared: bool,
    /// Those devices, in the order of `nets`.
    pub members: Arc<[String]>,
    pub families: IpFamilies,
    /// See [`Host::network`](crate::host::Host::network).
    pub network: u64,
    pub privacy: Privacy,
    pub ports: RangeInclusive<u16>,
    pub keepalive: Duration,
    /// How long a peer's host may be silent.
    pub outage_limit: Duration,
    pub send_buffer: Option<Bytes>,
    pub receive_buffer: Option<Bytes>,
}

pub(super) struct Binding {
    config: Arc<DeviceConfig>,
    /// At most one of each family.
    listening: Vec<SocketAddr>,
    /// Every listener that is open, in the connector's order. Some may be on former addresses.
    bound: Vec<SocketAddr>,
}

impl DeviceConfig {
    fn at(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(v6) if is_link_local(ip) => {
                SocketAddrV6::new(v6, port, 0, self.index).into()
            }
            _ => (ip, port).into(),
        }
    }

    /// A socket with our options, which those that it accepts inherit.
    fn socket(&self, at: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(at), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        let size = |Bytes(size)| size.min(i32::MAX as usize);
        self.send_buffer.map_or(Ok(()), |it| socket.set_send_buffer_size(size(it)))?;
        self.receive_buffer.map_or(Ok(()), |it| socket.set_recv_buffer_size(size(it)))?;
        if at.ip() == Ipv6Addr::UNSPECIFIED {
            socket.set_only_v6(true)?;
        }
        self.keep_alive(&socket)?;
        if at.ip().is_loopback() {
            // There is no congestion here, and an algorithm that paces only slows us down.
            let _the_default_serves = socket.set_tcp_congestion(b"reno");
        }
        Ok(socket)
    }

    /// Has the kernel probe an idle socket, and end it at the outage limit.
    pub fn keep_alive(&self, socket: &Socket) -> io::Result<()> {
        if self.keepalive != Duration::MAX {
            let limit = self.outage_limit.as_secs();
            let idle = self.keepalive.as_secs().min(limit / 2).clamp(1, MAX_PAUSE);
            // The probes go on until the limit.
            let probing = limit.saturating_sub(idle);
            let pause = idle.div_ceil(4).max(probing.div_ceil(MAX_PROBES)).min(MAX_PAUSE);
            let probes = (TcpKeepalive::new().with_time(Duration::from_secs(idle)))
                .with_interval(Duration::from_secs(pause))
                .with_retries(probing.div_ceil(pause).clamp(2, MAX_PROBES) as u32);
            socket.set_tcp_keepalive(&probes)?;
        }
        Ok(())
    }

    /// What to bind in order to be reached at `ip`.
    fn to_bind(&self, ip: IpAddr) -> IpAddr {
        match ip {
            IpAddr::V4(_) if self.is_shared => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) if self.is_shared => Ipv6Addr::UNSPECIFIED.into(),
            _ => ip,
        }
    }

    fn listen(&self, ip: IpAddr) -> io::Result<(Fd<Socket>, SocketAddr)> {
        for port in self.ports.clone() {
            let at = self.at(ip, port);
            let socket = Fd::open(|| self.socket(at))?;
            // A fixed port may be held by the connections of an earlier run.
            socket.set_reuse_address(port != 0)?;
            match socket.bind(&at.into()).and_then(|()| socket.listen(i32::MAX)) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) => return Err(error),
                Ok(()) => {
                    let at = socket.local_addr()?.as_socket().unwrap_or(at);
                    return Ok((socket, at));
                }
            }
        }
        Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
    }

    /// How far `to` is from `from`, by the routing table alone.
    fn distance(&self, from: IpAddr, to: IpAddr, same_network: bool) -> Result<u8, String> {
        let is_near = self.nets.iter().any(|net| net.contains(to)) && !is_link_local(to);
        if same_network && !is_link_local(from) && !is_link_local(to) {
            return Ok(if is_near { u8::from(!to.is_loopback()) } else { 2 });
        }
        if from.is_loopback() || to.is_loopback() {
            return Err("loopback reaches only its own host and network namespace".into());
        }
        // Connecting a datagram socket sends nothing.
        let source = || -> io::Result<_> {
            let to = self.at(to, 9);
            let probe = Fd::new(Socket::new(Domain::for_address(to), Type::DGRAM, None)?);
            probe.connect(&to.into())?;
            Ok(probe.local_addr()?.as_socket().map(|source| source.ip()))
        };
        let source = match source() {
            // The device's own subnet lacks a route only while the link is down.
            Err(error) if is_near && error.kind() == io::ErrorKind::NetworkUnreachable => None,
            source => source.map_err(|error| format!("there is no route to {to}: {error}"))?,
        };
        match source {
            Some(source) if source == to && !same_network => {
                Err(format!("{to} is an address of this host too"))
            }
            _ if is_near => Ok(0),
            _ if is_link_local(from) && !is_link_local(to) => {
                Err(format!("{from} is link-local, and {to} is not"))
            }
            // Nothing tells whether two link-local addresses are on the same link.
            _ if is_link_local(to) => Ok(3),
            Some(source) if self.nets.iter().any(|net| net.ip == source) => Ok(1),
            _ => Ok(4),
        }
    }
}

impl Binding {
    /// Listens on the first usable address of each family. Loopback needs only one, since all
    /// its peers have the same.
    pub fn open(config: &Arc<DeviceConfig>) -> Result<(Self, Vec<Fd<Socket>>)> {
        let (mut listeners, mut listening, mut fault) = (vec![], Vec::<SocketAddr>::new(), None);
        for Net { ip, .. } in &config.nets {
            let covers = |at: &SocketAddr| {
                at.is_ipv4() == ip.is_ipv4() || (at.ip().is_loopback() && ip.is_loopback())
            };
            if !listening.iter().any(covers) {
                match config.listen(config.to_bind(*ip)) {
                    Ok((listener, at)) => _ = (listeners.push(listener), listening.push(at)),
                    Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                        fault = Some(Error::os(format_args!("listen on {ip}"), error));
                    }
                    Err(error) => return Err(explain(*ip, &config.ports, error)),
                }
            }
        }
        match fault {
            Some(fault) if listeners.is_empty() => Err(fault.with_remedy(format!(
                "check with `ip address show {}` that the address is not tentative",
                config.device
            ))),
            _ => Ok((
                Self { config: Arc::clone(config), bound: listening.clone(), listening },
                listeners,
            )),
        }
    }

    pub fn address(&self) -> Vec<u8> {
        let mut address = self.config.network.to_le_bytes().to_vec();
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let mut room = SHARED_ADDRESS;
        for at in &self.listening {
            let (ip, port) = (octets(at.ip()), at.port().to_le_bytes());
            if self.config.is_shared {
                let nets = self.config.nets.iter().filter(|net| net.ip.is_ipv4() == at.is_ipv4());
                let list: Vec<_> = nets.take(room / ip.len()).map(|net| octets(net.ip)).collect();
                room -= list.len() * ip.len();
                let head = [ip.len() as u8 | LIST, port[0], port[1], list.len() as u8];
                address.extend(head.into_iter().chain(list.concat()));
            } else {
                address.extend([&[ip.len() as u8][..], &port, &ip].concat());
            }
        }
        self.config.privacy.append_to(&mut address);
        address
    }

    pub fn attachment(&self) -> crate::Attachment {
        let addresses: Vec<_> = self.listening.iter().map(SocketAddr::to_string).collect();
        let mtu = super::sys::mtu(&self.config.device).unwrap_or(0);
        crate::Attachment::new(addresses.join(" and "), mtu)
    }

    /// The distance of the nearest way to `peer`.
    pub fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        self.ways(peer).map(|(_, ways)| ways[0].0)
    }

    /// The routes to `peer`, nearest first. It fails if the two sides disagree on encrypting that one.
    pub fn routes(&self, peer: Peer<'_>) -> Result<VecDeque<Route>> {
        let (terms, ways) = self.ways(peer)?;
        let mut routes = ways.into_iter().map(|(_, from, to)| -> Result<_> {
            let trust = self.config.privacy.trust((peer.identity, terms), from, to.ip());
            Ok(Route { trust: trust.map_err(|it| it.context(peer.name))?, ..self.route(from, to) })
        });
        let nearest = routes.next().transpose()?;
        Ok(nearest.into_iter().chain(routes.flatten()).collect())
    }

    /// At least one way to `peer`, nearest first.
    fn ways(&self, peer: Peer<'_>) -> Result<(Terms, Vec<Way>)> {
        let ((network, listeners), terms) = Terms::split(peer.address)
            .and_then(|(address, terms)| Some((parse(address)?, terms)))
            .ok_or_else(|| Error::new(Status::InvalidParam, "the TCP address is malformed"))?;
        let (mut found, mut why) = (Vec::new(), None);
        let (is_list, same_network) = (listeners.len() > 2, network == self.config.network);
        for (place, (ip, port)) in listeners.into_iter().enumerate() {
            let Some(own) = self.listening.iter().find(|at| at.is_ipv4() == ip.is_ipv4()) else {
                continue;
            };
            // The address that we listen on is known to work, and a newer one may be tentative.
            let near = self.config.nets.iter().filter(|net| net.contains(ip));
            let near = near.min_by_key(|net| net.ip != own.ip());
            // Asking for a route takes a socket. Of a list, only neighbours' addresses are worth it.
            let is_worth = near.is_some_and(|net| net.ip != ip) && found.len() < MAX_ROUTES;
            if is_list && place > 0 && !is_worth {
                continue;
            }
            let from = near.map_or(own.ip(), |net| net.ip);
            match self.config.distance(from, ip, same_network) {
                Ok(distance) => found.push((distance, from, self.config.at(ip, port))),
                Err(cause) => why = why.or(Some(cause)),
            }
        }
        found.sort_by_key(|&(distance, ..)| distance);
        if found.is_empty() {
            let why = why.unwrap_or_else(|| "one has only IPv4 and the other only IPv6".into());
            let device = if self.config.is_shared { "others" } else { &self.config.device };
            let cause = format!("{device} does not reach {}: {why}", peer.name);
            return Err(Error::new(Status::Unreachable, cause));
        }
        Ok((terms, found))
    }

    fn route(&self, from: IpAddr, to: SocketAddr) -> Route {
        let (config, from) = (Arc::clone(&self.config), self.config.at(from, 0));
        let open = move || {
            let socket = config.socket(from)?;
            // With the port chosen at `connect`, it has to be free only toward this peer.
            let _any_port_serves = setsockopt(&socket, IpBindAddressNoPort, &true);
            socket.bind(&from.into())?;
            // Keepalive rests while the greeting is unacknowledged.
            limit_silence(&socket, config.outage_limit);
            Ok(socket)
        };
        Route { to: to.into(), name: to.to_string(), open: Box::new(open), trust: None }
    }

    /// Names the peer of an accepted socket.
    pub fn name_of(socket: &Socket) -> String {
        let from = socket.peer_addr().ok().and_then(|from| from.as_socket());
        from.map_or_else(|| "the peer".into(), |from| format!("the peer at {from}"))
    }
}

fn explain(ip: IpAddr, ports: &RangeInclusive<u16>, error: io::Error) -> Error {
    let kind = error.kind();
    let error = Error::os(format_args!("listen on {ip}"), error);
    if !matches!(kind, io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied) {
        return error;
    }
    let (first, last) = (ports.start(), ports.end());
    error.with_remedy(format!("change UCX_TCP_PORT_RANGE={first}-{last}: each worker needs a port"))
}

fn parse(address: &[u8]) -> Option<(u64, Vec<(IpAddr, u16)>)> {
    let (network, mut rest) = address.split_first_chunk()?;
    let (mut listeners, mut families) = (Vec::new(), 0);
    while let Some((&[form, low, high], tail)) = rest.split_first_chunk() {
        let count;
        (count, rest) = if form & LIST == 0 { (&1, tail) } else { tail.split_first()? };
        for _ in 0..*count {
            let (ip, tail) = rest.split_at_checked((form & !LIST).into())?;
            let v4 = <[u8; 4]>::try_from(ip).map(IpAddr::from);
            let ip = v4.or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?;
            listeners.push((ip, u16::from_le_bytes([low, high])));
            rest = tail;
        }
        families += 1;
    }
    let is_sound = rest.is_empty() && families <= 2 && !listeners.is_empty();
    is_sound.then_some((u64::from_le_bytes(*network), listeners))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_host_is_given_up_at_the_outage_limit() {
        for (interval, timeout, seconds) in [
            ("20s", "auto", 900),
            ("60s", "0", 900),
            ("3600s", "auto", 7200),
            ("1s", "auto", 2),
            ("5s", "auto", 10),
            ("20s", "10s", 10),
            ("1s", "3600s", 3600),
        ] {
            let mut settings = ucs::Settings::default();
            settings.set("KEEPALIVE_INTERVAL", interval).unwrap();
            settings.set("TCP_USER_TIMEOUT", timeout).unwrap();
            let config = DeviceConfig {
                device: "lo".into(),
                index: 1,
                nets: vec![],
                is_shared: false,
                members: [].into(),
                families: settings.tcp_af_prio,
                send_buffer: None,
                receive_buffer: None,
                network: 0,
                privacy: Privacy::new(&settings).unwrap(),
                ports: 0..=0,
                keepalive: settings.keepalive_interval,
                outage_limit: settings.tcp_outage_limit(),
            };
            let binding = Binding { config: Arc::new(config), listening: vec![], bound: vec![] };
            let own = IpAddr::from(Ipv4Addr::LOCALHOST);
            let socket = (binding.route(own, (own, 0).into()).open)().unwrap();
            let probing =
                socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
            let (idle, limit) =
                (socket.tcp_keepalive_time().unwrap() + probing, Duration::from_secs(seconds));
            assert!((limit..=limit * 3 / 2).contains(&idle), "{idle:?} for {interval}, {timeout}");
            assert_eq!(
                socket.tcp_user_timeout().unwrap(),
                Some(limit.max(Duration::from_secs(20)))
            );
        }
    }
}
