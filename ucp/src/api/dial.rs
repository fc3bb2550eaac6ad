//! Calling a server by its address or its name.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6},
    time::Duration,
};

use ucs::{Error, Result, Status};

use super::{Endpoint, Handle, Mode};

/// Where a server listens. It converts from a socket address, from a host and a port, and from text
/// such as `"cache-3:7000"` or `"[::1]:7000"`.
#[derive(Clone, Debug)]
pub struct HostPort(Result<Place>);

#[derive(Clone, Debug, PartialEq)]
enum Place {
    Address(SocketAddr),
    Name(String, u16),
}

impl<M: Mode> Handle<M> {
    /// Like [`connect`](Self::connect), to the worker that accepts at a [`Listener`](crate::Listener).
    /// The socket only introduces the two: data takes the best lanes that they have.
    ///
    /// It does not wait for a host name either. Another thread looks that up, and its addresses
    /// are called in turn. If none answers, the endpoint fails.
    ///
    /// ```no_run
    /// # use ucp::{Context, Tag, Worker};
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let worker = Worker::shared(&Context::from_env()?)?;
    /// # tokio::spawn(worker.run());
    /// let peer = worker.dial("cache-3:7000")?;
    /// peer.ready().await?;
    /// # Ok(()) }
    /// ```
    pub fn dial(&self, server: impl Into<HostPort>) -> Result<Endpoint<M>> {
        self.dial_with(server, 0, None)
    }

    /// Like [`dial`](Self::dial), with a number for the server to see and a time limit.
    pub fn dial_with(
        &self,
        server: impl Into<HostPort>,
        client_id: u64,
        limit: Option<Duration>,
    ) -> Result<Endpoint<M>> {
        let place = server.into().0?;
        self.own_endpoint(|raw| match place {
            Place::Address(server) => raw.dial(server, None, client_id, limit),
            Place::Name(host, port) => raw.dial_host((&host, port), client_id, limit),
        })
    }
}

fn malformed(text: &str, fault: &str) -> HostPort {
    let error = Error::new(Status::InvalidParam, format!("the server {text:?} {fault}"));
    HostPort(Err(error.with_remedy("write it like cache-3:7000, 10.0.0.3:7000 or [::1]:7000")))
}

impl From<&str> for HostPort {
    fn from(text: &str) -> Self {
        match (text.trim().parse::<SocketAddr>(), text.trim().rsplit_once(':')) {
            (Ok(address), _) => address.into(),
            _ if text.contains("://") => malformed(text, "is a URL"),
            (_, None) => malformed(text, "has no port"),
            (_, Some((host, _))) if host.contains(':') && !host.starts_with('[') => {
                malformed(text, "has an IPv6 address without brackets")
            }
            (_, Some((host, port))) => match port.parse() {
                Ok(port) => (host, port).into(),
                Err(_) => malformed(text, "has no port from 0 to 65535"),
            },
        }
    }
}

impl From<(&str, u16)> for HostPort {
    fn from((text, port): (&str, u16)) -> Self {
        let host = text.trim().trim_start_matches('[').trim_end_matches(']');
        match host.parse::<IpAddr>() {
            Ok(ip) => (ip, port).into(),
            Err(_) if host.is_empty() => malformed(&format!(":{port}"), "has no host"),
            Err(_) => Self(Ok(Place::Name(host.into(), port))),
        }
    }
}

impl From<(String, u16)> for HostPort {
    fn from((host, port): (String, u16)) -> Self {
        (&*host, port).into()
    }
}

impl From<String> for HostPort {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for HostPort {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

macro_rules! addresses {
    ($($address:ty),*) => {$(
        impl From<$address> for HostPort {
            fn from(address: $address) -> Self {
                Self(Ok(Place::Address(address.into())))
            }
        }
    )*};
}

addresses!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));
addresses!(([u8; 4], u16), ([u16; 8], u16), ([u8; 16], u16));

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_gives_an_address_a_name_or_its_fault() {
        let place = |text: &str| HostPort::from(text).0;
        assert_eq!(place(" cache-3:7000\r\n").unwrap(), Place::Name("cache-3".into(), 7000));
        assert_eq!(place("[fe80::1%eth0]:1").unwrap(), Place::Name("fe80::1%eth0".into(), 1));
        for text in ["10.0.0.3:7000", "[::1]:7000"] {
            assert_eq!(place(text).unwrap(), Place::Address(text.parse().unwrap()));
        }
        assert_eq!(
            HostPort::from(([10, 0, 0, 3], 7000)).0.unwrap(),
            place("10.0.0.3:7000").unwrap()
        );
        for (text, fault) in [
            ("cache-3", "has no port"),
            ("cache-3:70000", "65535"),
            ("[::1]", "65535"),
            (":7000", "has no host"),
            ("::1:7000", "brackets"),
            ("http://cache-3:7000", "URL"),
        ] {
            assert!(place(text).unwrap_err().cause().contains(fault), "{text}");
        }
    }
}
