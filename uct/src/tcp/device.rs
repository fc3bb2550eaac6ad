//! The host's network interfaces.

use std::{fs, net::IpAddr, path::Path};

use nix::{
    ifaddrs::getifaddrs,
    net::if_::{InterfaceFlags, if_nametoindex},
    sys::socket::SockaddrStorage,
};
use ucs::{Error, Result, Status, settings::IpFamilies};

use crate::Cost;

/// One address of an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Net {
    pub ip: IpAddr,
    pub mask: IpAddr,
}

impl Net {
    pub fn contains(self, ip: IpAddr) -> bool {
        ip.is_ipv4() == self.ip.is_ipv4() && (bits(ip) ^ bits(self.ip)) & bits(self.mask) == 0
    }

    /// Lower is tried first.
    pub fn rank(self, families: IpFamilies) -> impl Ord + use<> {
        (families.rank(self.ip), is_link_local(self.ip))
    }

    /// Whether it is an address of the same kind.
    pub fn can_replace(self, old: Self) -> bool {
        self.ip.is_ipv4() == old.ip.is_ipv4() && is_link_local(self.ip) == is_link_local(old.ip)
    }
}

fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// Whether an address means something on one link only.
pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

pub(super) struct Interface {
    pub name: String,
    flags: InterfaceFlags,
    /// The preferred family first, and in each the link-local ones last.
    pub nets: Vec<Net>,
    /// Whether it has addresses, and none of a family that may be used.
    barred: bool,
}

impl Interface {
    pub fn all(families: IpFamilies) -> Result<Vec<Self>> {
        let ip = |address: Option<SockaddrStorage>| -> Option<IpAddr> {
            let v4 = address?.as_sockaddr_in().map(|address| address.ip().into());
            v4.or(address?.as_sockaddr_in6().map(|address| address.ip().into()))
        };
        let mut all: Vec<Self> = Vec::new();
        for found in getifaddrs().map_err(|errno| Error::os("list network interfaces", errno))? {
            let name = found.interface_name;
            let index = all.iter().position(|known| known.name == name).unwrap_or_else(|| {
                all.push(Self { name, flags: found.flags, nets: Vec::new(), barred: false });
                all.len() - 1
            });
            let nets = &mut all[index].nets;
            nets.extend(
                ip(found.address).zip(ip(found.netmask)).map(|(ip, mask)| Net { ip, mask }),
            );
        }
        for Self { nets, barred, .. } in &mut all {
            *barred = !nets.is_empty() && nets.iter().all(|net| families.rank(net.ip).is_none());
            nets.retain(|net| families.rank(net.ip).is_some());
            nets.sort_by_key(|net| net.rank(families));
        }
        Ok(all)
    }

    /// Lower is more likely to lead to peers: loopback, hardware, and last a link with no address
    /// that can be routed to.
    pub fn rank(&self) -> impl Ord + use<> {
        (
            !self.flags.contains(InterfaceFlags::IFF_LOOPBACK),
            self.routable().is_none(),
            !Path::new("/sys/class/net").join(&self.name).join("device").exists(),
        )
    }

    pub fn routable(&self) -> Option<Net> {
        self.nets.iter().copied().find(|net| !is_link_local(net.ip))
    }

    /// Why it cannot be used.
    pub fn fault(&self) -> Option<Error> {
        let name = &self.name;
        let (cause, remedy) = if !self.flags.contains(InterfaceFlags::IFF_UP) {
            ("is down", format!("bring it up with `ip link set {name} up`"))
        } else if !self.flags.intersects(InterfaceFlags::IFF_RUNNING | InterfaceFlags::IFF_LOWER_UP)
        {
            ("has no carrier", "check its cable, or the other end of its link".into())
        } else if self.barred {
            ("has no address of the family in UCX_TCP_AF_PRIO", "use inet,inet6".into())
        } else if self.nets.is_empty() {
            ("has no IP address", format!("give it one with `ip address add ... dev {name}`"))
        } else {
            return None;
        };
        Some(Error::new(Status::NoDevice, format!("{name} {cause}")).with_remedy(remedy))
    }

    pub fn index(&self) -> u32 {
        if_nametoindex(self.name.as_str()).unwrap_or(0)
    }

    pub fn cost(&self) -> Cost {
        if self.flags.contains(InterfaceFlags::IFF_LOOPBACK) {
            return Cost::new(8_000, 2_000, 5_000);
        }
        let speed = fs::read_to_string(format!("/sys/class/net/{}/speed", self.name));
        let megabits = speed.ok().and_then(|text| text.trim().parse::<u32>().ok());
        // A virtual interface often states no speed, and one stream fills no fast link.
        let megabits = megabits.filter(|&speed| speed > 0).unwrap_or(10_000).min(40_000);
        Cost::new(15_000, 2_000, (megabits * 112).div_ceil(1000))
    }
}
