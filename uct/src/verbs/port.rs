//! A usable port with the `UCX_IB_*` settings applied, and the address by which peers know it.
#![allow(unsafe_code)]

use std::{
    fmt,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use ucs::{Error, Result, Settings, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, little_endian::U16};

use super::{
    Ah, Hca, explain, gid,
    sys::{self, Gid, GidEntry},
};

const FULL_MEMBER: u16 = 0x8000;
/// DSCP 26, able to take congestion marks: what sites map to their lossless queue, as UCX uses it.
const ROCE_TRAFFIC_CLASS: u8 = 106;

/// The kind of network. Only ports of one kind can talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    InfiniBand,
    RoceV1,
    RoceV2,
    Efa,
}

impl Link {
    pub fn is_roce(self) -> bool {
        matches!(self, Self::RoceV1 | Self::RoceV2)
    }

    fn describe(code: u8) -> &'static str {
        ["InfiniBand", "RoCE v1", "RoCE v2", "EFA"].get(usize::from(code)).unwrap_or(&"unknown")
    }
}

/// What a peer needs to reach a port: 23 bytes, to embed in an interface's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct PortAddress {
    pub gid: [u8; 16],
    pub lid: U16,
    pkey: U16,
    link: u8,
    /// The active MTU, in the code of `ibv_mtu`.
    mtu: u8,
    needs_grh: u8,
}

impl PortAddress {
    /// The active MTU, in the code of `ibv_mtu`.
    pub fn mtu_code(&self) -> u32 {
        u32::from(self.mtu).clamp(sys::MTU_256, sys::MTU_4096)
    }

    /// The active MTU in bytes.
    pub fn mtu(&self) -> usize {
        128 << self.mtu_code()
    }

    fn ip(&self) -> IpAddr {
        Gid(self.gid).ip()
    }

    /// 0 if `peer` is within our first `prefix` bits, 1 if a router lies between.
    pub fn distance(&self, prefix: u32, peer: &Self) -> Result<u8> {
        let no_path = |cause: String, remedy: &str| {
            Err(Error::new(Status::Unreachable, cause).with_remedy(remedy))
        };
        let (ours, theirs) = (self.pkey.get(), peer.pkey.get());
        if self.link != peer.link {
            let [ours, theirs] = [self.link, peer.link].map(Link::describe);
            no_path(
                format!("this port is on {ours} and the peer's on {theirs}"),
                "choose ports of one kind with UCX_NET_DEVICES and UCX_IB_GID_INDEX",
            )
        } else if (ours ^ theirs) & !FULL_MEMBER != 0 || (ours | theirs) & FULL_MEMBER == 0 {
            no_path(
                format!("partition key {ours:#x} cannot talk to the peer's {theirs:#x}"),
                "set UCX_IB_PKEY to one partition, of which at least one side is a full member",
            )
        } else if self.link == Link::RoceV2 as u8 && self.ip().is_ipv4() != peer.ip().is_ipv4() {
            no_path(
                format!("{} and the peer's {} are of different IP versions", self.ip(), peer.ip()),
                "give both links an address of one version, or set UCX_IB_GID_INDEX",
            )
        } else {
            let differ = u128::from_be_bytes(self.gid) ^ u128::from_be_bytes(peer.gid);
            Ok((differ.leading_zeros() < prefix).into())
        }
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lid.get() {
            0 => write!(f, "GID {}", self.ip()),
            lid => write!(f, "LID {lid}, GID {}", self.ip()),
        }
    }
}

/// A port, as it was when it was last found active.
#[derive(Clone)]
pub(crate) struct Port {
    pub hca: Arc<Hca>,
    /// Like `mlx5_0:1`.
    pub name: String,
    pub number: u8,
    /// As it was when the port was opened.
    pub attr: sys::PortAttr,
    pub link: Link,
    pub address: PortAddress,
    pub pkey_index: u16,
    /// Whether registrations are to ask for relaxed ordering, where that breaks no promise.
    pub(super) relaxes: bool,
    gid_index: u8,
    /// The user has chosen that index.
    is_index_fixed: bool,
    /// The leading bits of a GID that name its subnet.
    prefix: u32,
    service_level: u8,
    traffic_class: u8,
}

impl Port {
    /// Opens the port `name`, such as `mlx5_0:1`.
    pub fn open(name: &str, settings: &Settings) -> Result<Arc<Self>> {
        let parts = name.rsplit_once(':').and_then(|(hca, port)| Some((hca, port.parse().ok()?)));
        let (hca, number) = parts.ok_or_else(|| {
            Error::new(Status::NoDevice, format!("{name} is not the name of an RDMA port"))
                .with_remedy("write the device and port, as in mlx5_0:1")
        })?;
        Self::new(Hca::open(hca)?, number, settings)
    }

    pub(super) fn new(hca: Arc<Hca>, number: u8, settings: &Settings) -> Result<Arc<Self>> {
        let name = format!("{}:{number}", hca.name);
        let attr = hca.query_port(number)?;
        if let Some(fault) = explain::port_state(&name, &attr, hca.efa.is_some()) {
            return Err(fault);
        }
        let service_level = settings.ib_sl.unwrap_or(0);
        if service_level > 15 {
            let cause = format!("UCX_IB_SL={service_level} is not valid");
            return Err(Error::new(Status::InvalidSetting, cause).with_remedy("use 0 to 15"));
        }
        let entry = choose_gid(&hca, number, &attr, settings.ib_gid_index)
            .map_err(|error| error.context(&name))?;
        let link = match entry.gid_type {
            _ if hca.efa.is_some() => Link::Efa,
            _ if u32::from(attr.link_layer) != sys::LINK_LAYER_ETHERNET => Link::InfiniBand,
            sys::GID_TYPE_ROCE_V2 => Link::RoceV2,
            _ => Link::RoceV1,
        };
        let (pkey_index, pkey) = match link {
            Link::InfiniBand => choose_pkey(&hca, number, &attr, settings.ib_pkey)
                .map_err(|error| error.context(&name))?,
            _ => (0, u16::MAX),
        };
        let needs_grh = link != Link::InfiniBand
            || settings.ib_is_global
            || u32::from(attr.flags) & sys::QPF_GRH_REQUIRED != 0;
        let chosen_mtu = settings.ib_path_mtu.filter(|_| link != Link::Efa);
        let most_mtu = chosen_mtu.map_or(u8::MAX, |bytes| (bytes / 128).max(2).ilog2() as u8);
        let address = PortAddress {
            gid: entry.gid.0,
            lid: attr.lid.into(),
            pkey: pkey.into(),
            link: link as u8,
            mtu: most_mtu.min(attr.active_mtu as u8),
            needs_grh: needs_grh.into(),
        };
        let prefix = match link {
            Link::Efa => 0,
            Link::InfiniBand => 64,
            Link::RoceV1 | Link::RoceV2 => subnet_prefix(entry.gid.ip()),
        };
        let traffic_class = settings.ib_traffic_class.unwrap_or_else(|| match link {
            Link::RoceV2 => site_traffic_class(&hca, number).unwrap_or(ROCE_TRAFFIC_CLASS),
            _ => 0,
        });
        let relaxes =
            settings.ib_pci_relaxed_ordering.unwrap_or_else(|| hca.prefers_relaxed_ordering());
        Ok(Arc::new(Self {
            hca,
            name,
            number,
            attr,
            link,
            address,
            pkey_index,
            relaxes,
            gid_index: entry.gid_index as u8,
            is_index_fixed: settings.ib_gid_index.is_some(),
            prefix,
            service_level,
            traffic_class,
        }))
    }

    /// The answer of [`Iface::reach`](crate::Iface::reach) for a peer at `peer`.
    pub fn reach(&self, peer: &PortAddress) -> Result<u8> {
        self.address.distance(self.prefix, peer)
    }

    pub fn attachment(&self) -> crate::Attachment {
        let (link, index) = (Link::describe(self.link as u8), self.gid_index);
        let address = format!("{}, index {index}, on {link}", self.address);
        crate::Attachment { address, mtu: self.address.mtu(), adapter: Some(self.adapter()) }
    }

    /// The path to `peer`, for an address handle or a connected queue pair.
    pub fn path_to(&self, peer: &PortAddress) -> sys::AhAttr {
        let global =
            self.address.needs_grh | peer.needs_grh != 0 || self.address.gid[..8] != peer.gid[..8];
        let mut path = sys::AhAttr {
            dlid: peer.lid.get(),
            sl: self.service_level,
            port_num: self.number,
            ..Default::default()
        };
        if global {
            path.is_global = 1;
            path.grh = route(Gid(peer.gid), self.gid_index, self.traffic_class);
        }
        path
    }

    /// The same for the queue pair with the serial number `flow`. RoCE v2 takes the UDP source port
    /// from the low 14 bits of the label, and bonds and switches choose a link by that port.
    pub fn flow_to(&self, peer: &PortAddress, flow: u32) -> sys::AhAttr {
        let mut path = self.path_to(peer);
        if self.link == Link::RoceV2 {
            // 0 leaves the choice to the driver, which in older kernels gives all the same port.
            path.grh.flow_label = 1 + flow % ((1 << 14) - 1);
        }
        path
    }

    /// Why the port cannot carry traffic now, if it cannot.
    pub fn fault(&self) -> Option<Error> {
        self.query().err()
    }

    /// Its present attributes, if it is active.
    fn query(&self) -> Result<sys::PortAttr> {
        if self.hca.is_lost.load(Relaxed) {
            return Err(explain::fatal(&self.hca, "a fatal error"));
        }
        let attr = (self.hca.query_port(self.number)).map_err(|error| {
            Error::new(Status::NoDevice, error.cause()).with_remedy(explain::DRIVER_LOG)
        })?;
        explain::port_state(&self.name, &attr, self.link == Link::Efa).map_or(Ok(attr), Err)
    }

    /// The same port with its present LID and GID, or why it cannot carry traffic. Only a GID of
    /// the same kind replaces one that has gone, since peers could reach no other.
    pub(super) fn present(self: &Arc<Self>) -> Result<Arc<Self>> {
        let (attr, old) = (self.query()?, Gid(self.address.gid));
        let mut entries = gid::ranked(&self.hca, self.number, &attr);
        entries.retain(|entry| match self.is_index_fixed {
            true => entry.gid_index == self.gid_index.into(),
            false => {
                (entry.gid_type == sys::GID_TYPE_ROCE_V2) == (self.link == Link::RoceV2)
                    && (!self.link.is_roce() || entry.gid.scope() == old.scope())
            }
        });
        let changes =
            |entry: &&GidEntry| (entry.gid != old, entry.gid_index != self.gid_index.into());
        let entry = entries.iter().min_by_key(changes).ok_or_else(|| {
            Error::new(Status::NoDevice, format!("port {} has lost GID {}", self.name, old.ip()))
                .with_remedy("give its network interface an IP address again (`ip address`)")
        })?;
        if changes(&entry) == (false, false) && attr.lid == self.address.lid.get() {
            return Ok(Arc::clone(self));
        }
        Ok(Arc::new(Self {
            address: PortAddress { gid: entry.gid.0, lid: attr.lid.into(), ..self.address },
            gid_index: entry.gid_index as u8,
            prefix: if self.link.is_roce() { subnet_prefix(entry.gid.ip()) } else { self.prefix },
            ..Self::clone(self)
        }))
    }

    /// The nominal data rate.
    pub fn bandwidth_mib_s(&self) -> u32 {
        data_rate_mib_s(&self.attr)
    }
}

fn data_rate_mib_s(attr: &sys::PortAttr) -> u32 {
    let lanes = match attr.active_width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    // The codes from XDR on do not fit the older field. An older library leaves the newer at 0.
    let lane_mbit_s: u32 = match attr.active_speed_ex.max(attr.active_speed.into()) {
        1 => 2_000,
        2 => 4_000,
        4 => 8_000,
        8 => 10_000,
        16 => 13_636,
        64 => 50_000,
        128 => 100_000,
        256.. => 200_000,
        _ => 25_000,
    };
    (u64::from(lanes * lane_mbit_s) * 125_000 / (1 << 20)) as u32
}

/// The traffic class that an administrator has set for the whole port, with NVIDIA's own driver.
fn site_traffic_class(hca: &Hca, port: u8) -> Option<u8> {
    let rules = std::fs::read_to_string(hca.sysfs.join(format!("tc/{port}/traffic_class"))).ok()?;
    rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
}

fn route(dgid: Gid, sgid_index: u8, traffic_class: u8) -> sys::GlobalRoute {
    sys::GlobalRoute { dgid, flow_label: 0, sgid_index, hop_limit: u8::MAX, traffic_class }
}

fn choose_gid(
    hca: &Arc<Hca>,
    port: u8,
    attr: &sys::PortAttr,
    index: Option<u16>,
) -> Result<GidEntry> {
    let entries = gid::ranked(hca, port, attr);
    let Some(&best) = entries.first() else {
        return Err(Error::new(Status::NoDevice, "the port has no usable GID").with_remedy(
            "give its network interface an IP address, in this network namespace (`ip address`)",
        ));
    };
    if let Some(index) = index {
        return entries.iter().find(|entry| entry.gid_index == index.into()).copied().ok_or_else(
            || {
                let list =
                    entries.iter().map(|entry| format!("{} ({})", entry.gid_index, entry.gid.ip()));
                Error::new(Status::InvalidSetting, format!("UCX_IB_GID_INDEX={index} names no GID"))
                    .with_remedy(format!(
                        "unset it, or use {}",
                        list.collect::<Vec<_>>().join(", ")
                    ))
            },
        );
    }
    // An entry that belongs to another network namespace is listed, but has no route.
    let has_route = |entry: &&GidEntry| {
        let grh = route(entry.gid, entry.gid_index as u8, 0);
        let path = sys::AhAttr { grh, is_global: 1, port_num: port, ..Default::default() };
        entry.gid_type == sys::GID_TYPE_IB || Ah::create(hca, path).is_ok()
    };
    Ok(entries.iter().find(has_route).copied().unwrap_or(best))
}

/// The index and value of the wanted partition key, or of the first with full membership.
fn choose_pkey(
    hca: &Hca,
    port: u8,
    attr: &sys::PortAttr,
    wanted: Option<u16>,
) -> Result<(u16, u16)> {
    let mut limited = None;
    for index in 0..attr.pkey_tbl_len {
        let mut pkey = 0;
        // SAFETY: the call writes one key.
        unsafe { (hca.verbs.ibv_query_pkey)(hca.context(), port, index.into(), &mut pkey) };
        let pkey = u16::from_be(pkey);
        let partition = pkey & !FULL_MEMBER;
        if partition != 0 && wanted.is_none_or(|wanted| wanted & !FULL_MEMBER == partition) {
            if pkey & FULL_MEMBER != 0 {
                return Ok((index, pkey));
            }
            limited.get_or_insert((index, pkey));
        }
    }
    limited.ok_or_else(|| match wanted {
        Some(pkey) => {
            Error::new(Status::InvalidSetting, format!("UCX_IB_PKEY={pkey:#x} is not in its table"))
                .with_remedy("unset it, or have the subnet manager add the port to that partition")
        }
        None => Error::new(Status::NoDevice, "the port is in no partition")
            .with_remedy("have the subnet manager add it to one"),
    })
}

/// The prefix length, as a GID, of the interface that holds `ip`.
pub(super) fn subnet_prefix(ip: IpAddr) -> u32 {
    let from_interface = nix::ifaddrs::getifaddrs().into_iter().flatten().find_map(|interface| {
        let (address, mask) = (interface.address?, interface.netmask?);
        match ip {
            IpAddr::V4(ip) => (address.as_sockaddr_in()?.ip() == ip)
                .then_some(96 + mask.as_sockaddr_in()?.ip().to_bits().count_ones()),
            IpAddr::V6(ip) => (address.as_sockaddr_in6()?.ip() == ip)
                .then_some(mask.as_sockaddr_in6()?.ip().to_bits().count_ones()),
        }
    });
    from_interface.unwrap_or(if ip.is_ipv4() { 96 + 24 } else { 64 })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(link: Link, gid: &str, pkey: u16) -> PortAddress {
        let gid = gid.parse::<std::net::Ipv6Addr>().unwrap().octets();
        PortAddress {
            gid,
            lid: 0.into(),
            pkey: pkey.into(),
            link: link as u8,
            mtu: 0,
            needs_grh: 1,
        }
    }

    #[test]
    fn the_extended_speed_counts_where_it_is_given() {
        let gbit_s = |active_speed, active_speed_ex| {
            let attr = sys::PortAttr {
                active_width: 2,
                active_speed,
                active_speed_ex,
                ..Default::default()
            };
            (u64::from(data_rate_mib_s(&attr)) << 23).div_ceil(1_000_000_000)
        };
        assert_eq!(
            [gbit_s(128, 0), gbit_s(128, 128), gbit_s(128, 256), gbit_s(0, 256)],
            [400, 400, 800, 800]
        );
    }

    #[test]
    fn reach_needs_one_network_and_prefers_one_subnet() {
        let roce = |gid| at(Link::RoceV2, gid, 0xffff);
        let ours = roce("::ffff:192.0.2.1");
        assert_eq!(ours.distance(120, &roce("::ffff:192.0.2.200")).unwrap(), 0);
        assert_eq!(ours.distance(120, &roce("::ffff:192.0.3.1")).unwrap(), 1);
        let why = |ours: PortAddress, peer| ours.distance(64, &peer).unwrap_err().to_string();
        assert!(why(ours, roce("2001:db8::1")).contains("IP versions"));
        let ib = |pkey| at(Link::InfiniBand, "fe80::1", pkey);
        assert!(why(ours, ib(0xffff)).contains("RoCE v2 and the peer's on InfiniBand"));
        assert_eq!(ib(0x8001).distance(64, &ib(1)).unwrap(), 0);
        assert!(why(ib(1), ib(1)).contains("full member"));
        assert!(why(ib(0x8001), ib(0x8002)).contains("UCX_IB_PKEY"));
    }
}
