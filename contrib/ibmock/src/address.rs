//! LIDs and GIDs. Each spells out the process (the node) and the device that it belongs to, so routing needs no table.
//!
//! ```text
//! LID         node * 2 + device
//! link-local  fe80::2:0:<device>:<node>
//! IPv4        ::ffff:198.<18 + device>.<node, two bytes>      (the range set aside for benchmarks)
//! ```

use crate::abi::codes::gid_type;
use crate::abi::{AhAttr, Gid, GidEntry};
use crate::profile::{DEVICES, Link};
use crate::report::refuse;
use nix::errno::Errno;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// Nodes count from 1 to this, which keeps LIDs below the multicast range.
pub const MAX_NODE: u16 = 0x5fff;

/// The bytes ahead of a UD payload.
pub const GRH_LEN: usize = 40;

const LINK_LOCAL: [u8; 13] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0];
const IPV4: [u8; 13] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 198];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub node: u16,
    pub device: u8,
}

/// The network header that a packet would carry.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
pub enum Form {
    #[default]
    Lid,
    LinkLocal,
    MappedV1,
    Ipv4,
}

/// Where an address vector leads. Node 0 is nowhere.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub to: Port,
    pub form: Form,
}

impl Port {
    pub fn lid(self) -> u16 {
        self.node << 1 | u16::from(self.device)
    }

    fn gid(self, form: Form) -> Gid {
        let (prefix, first) = if form == Form::LinkLocal { (LINK_LOCAL, 0) } else { (IPV4, 18) };
        let mut gid = [first + self.device; 16];
        gid[..13].copy_from_slice(&prefix);
        gid[14..].copy_from_slice(&self.node.to_be_bytes());
        gid
    }

    fn of_gid(gid: &Gid) -> Option<Self> {
        let node = u16::from_be_bytes([gid[14], gid[15]]);
        (0..DEVICES).map(|device| Self { node, device }).find(|port| {
            (1..=MAX_NODE).contains(&node)
                && [Form::LinkLocal, Form::Ipv4].iter().any(|&form| port.gid(form) == *gid)
        })
    }

    /// The filled slots of this port's GID table.
    pub fn gids(self, link: Link, sparse: bool) -> Vec<GidEntry> {
        let entry = |gid_index, form, gid_type| GidEntry {
            gid: self.gid(form),
            gid_index,
            port_num: 1,
            gid_type,
            ndev_ifindex: 0,
        };
        if link != Link::Ethernet {
            return vec![entry(0, Form::LinkLocal, gid_type::IB)];
        }
        let slots = if sparse { [4, 5, 38, 201] } else { [0, 1, 2, 3] };
        vec![
            entry(slots[0], Form::LinkLocal, gid_type::ROCE_V1),
            entry(slots[1], Form::LinkLocal, gid_type::ROCE_V2),
            entry(slots[2], Form::MappedV1, gid_type::ROCE_V1),
            entry(slots[3], Form::Ipv4, gid_type::ROCE_V2),
        ]
    }
}

pub fn gid_table_len(link: Link) -> u32 {
    match link {
        Link::Efa => 1,
        Link::InfiniBand => 8,
        Link::Ethernet => 255,
    }
}

/// Checks an address vector against the sender's GID table.
pub fn resolve(link: Link, gids: &[GidEntry], attr: &AhAttr) -> Result<Route, Errno> {
    if attr.port_num != 1 {
        return Err(refuse!(
            EINVAL,
            "an address vector names port {}; the device has only port 1",
            attr.port_num
        ));
    }
    let by_lid = Port { node: attr.dlid >> 1, device: (attr.dlid & 1) as u8 };
    if attr.is_global == 0 {
        return match link {
            Link::InfiniBand => Ok(Route { to: by_lid, form: Form::Lid }),
            _ => Err(refuse!(
                EINVAL,
                "an address vector lacks is_global, which RoCE and EFA require"
            )),
        };
    }
    let index = u32::from(attr.grh.sgid_index);
    let Some(source) = gids.iter().find(|entry| entry.gid_index == index) else {
        return Err(refuse!(
            ENODATA,
            "an address vector has sgid_index {index}, which is an empty slot"
        ));
    };
    let mapped = |gid: &Gid| gid[..12] == IPV4[..12];
    if mapped(&source.gid) != mapped(&attr.grh.dgid) {
        return Err(Errno::EINVAL);
    }
    let form = match (mapped(&source.gid), source.gid_type) {
        (false, _) => Form::LinkLocal,
        (true, gid_type::ROCE_V2) => Form::Ipv4,
        (true, _) => Form::MappedV1,
    };
    let by_gid = Port::of_gid(&attr.grh.dgid);
    let to = match link {
        Link::Efa => by_gid.ok_or(Errno::EINVAL)?,
        Link::Ethernet => by_gid.ok_or(Errno::ETIMEDOUT)?,
        Link::InfiniBand => by_gid.filter(|&port| port == by_lid).unwrap_or_default(),
    };
    Ok(Route { to, form })
}

/// What a receiver finds ahead of a UD payload. Bytes that hardware leaves undefined are junk.
pub fn grh(from: Port, to: Port, form: Form, payload: usize) -> [u8; GRH_LEN] {
    let mut grh = [0xa5; GRH_LEN];
    let (source, destination) = (from.gid(form), to.gid(form));
    // The transport headers and the checksum count as payload.
    let length = payload.next_multiple_of(4) as u16 + 24;
    match form {
        Form::Lid => {}
        Form::LinkLocal | Form::MappedV1 => {
            let [high, low] = length.to_be_bytes();
            grh[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, 0x1b, 64]);
            grh[8..24].copy_from_slice(&source);
            grh[24..].copy_from_slice(&destination);
        }
        Form::Ipv4 => {
            let [high, low] = (length + 28).to_be_bytes();
            grh[20..32].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0x40, 0, 64, 17, 0, 0]);
            grh[32..36].copy_from_slice(&source[12..]);
            grh[36..].copy_from_slice(&destination[12..]);
            let sum: u32 =
                grh[20..].chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
            grh[30..32].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
        }
    }
    grh
}
