//! Reads a port's GID table and ranks its entries by content. Indices differ from host to host,
//! and tables have holes, above all in containers.
#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr};

use super::{
    Hca,
    sys::{self, Gid, GidEntry},
};

impl Gid {
    /// The IP address that a RoCE GID stands for. Other GIDs are written like IPv6 addresses.
    pub(crate) fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// The kind of that address, from the most useful to the least.
    pub(super) fn scope(self) -> u8 {
        match self.ip() {
            IpAddr::V4(ip) if !ip.is_link_local() => 0,
            IpAddr::V6(ip) if !ip.is_unicast_link_local() => 1,
            IpAddr::V4(_) => 2,
            IpAddr::V6(_) => 3,
        }
    }
}

/// The port's entries that an address vector can name, best first.
pub(super) fn ranked(hca: &Hca, port: u8, attr: &sys::PortAttr) -> Vec<GidEntry> {
    let slots = attr.gid_tbl_len.max(0) as usize;
    let mut entries = whole_table(hca, slots).unwrap_or_else(|| slot_by_slot(hca, port, attr));
    entries.retain(|entry| entry.port_num == port.into());
    rank(entries)
}

fn rank(mut entries: Vec<GidEntry>) -> Vec<GidEntry> {
    entries.retain(|entry| entry.gid.0[8..] != [0; 8] && entry.gid_index <= u8::MAX.into());
    entries.sort_by_key(|entry| {
        let scope = if entry.gid_type == sys::GID_TYPE_IB { 0 } else { entry.gid.scope() };
        (entry.gid_type != sys::GID_TYPE_ROCE_V2, scope, entry.gid_index)
    });
    entries
}

/// One call for all ports, since rdma-core 32.
fn whole_table(hca: &Hca, slots: usize) -> Option<Vec<GidEntry>> {
    let query = hca.verbs._ibv_query_gid_table?;
    // The kernel refuses a buffer of 64 KiB or more.
    let room = (slots * usize::from(hca.attr.phys_port_cnt)).clamp(1, 2047);
    let mut entries = vec![GidEntry::default(); room];
    // SAFETY: the call writes at most `room` entries of the size given.
    let count =
        unsafe { query(hca.context(), entries.as_mut_ptr(), room, 0, size_of::<GidEntry>()) };
    entries.truncate(usize::try_from(count).ok()?);
    Some(entries)
}

fn slot_by_slot(hca: &Hca, port: u8, attr: &sys::PortAttr) -> Vec<GidEntry> {
    let read = |index: i32| {
        let mut gid = Gid::default();
        // SAFETY: the call writes one GID.
        let result = unsafe { (hca.verbs.ibv_query_gid)(hca.context(), port, index, &mut gid) };
        (result == 0 && gid != Gid::default()).then(|| {
            let file = hca.sysfs.join(format!("ports/{port}/gid_attrs/types/{index}"));
            let gid_type = match std::fs::read_to_string(file) {
                _ if u32::from(attr.link_layer) != sys::LINK_LAYER_ETHERNET => sys::GID_TYPE_IB,
                Ok(kind) if kind.contains("v2") => sys::GID_TYPE_ROCE_V2,
                _ => sys::GID_TYPE_ROCE_V1,
            };
            let (gid_index, port_num) = (index as u32, port.into());
            GidEntry { gid, gid_index, port_num, gid_type, ndev_ifindex: 0 }
        })
    };
    (0..attr.gid_tbl_len.min(256)).filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_decides_and_holes_are_skipped() {
        let (v1, v2) = (sys::GID_TYPE_ROCE_V1, sys::GID_TYPE_ROCE_V2);
        let table = [
            (0, "::", v2),
            (1, "fe80::1", v1),
            (2, "fe80::1", v2),
            (3, "fe80::", v2),
            (4, "::ffff:169.254.0.1", v2),
            (5, "::ffff:192.0.2.1", v1),
            (7, "2001:db8::1", v2),
            (9, "::ffff:192.0.2.1", v2),
            (300, "::ffff:192.0.2.9", v2),
        ];
        let entries = table.map(|(gid_index, text, gid_type)| {
            let gid = Gid(text.parse::<Ipv6Addr>().unwrap().octets());
            GidEntry { gid, gid_index, gid_type, ..Default::default() }
        });
        let order: Vec<_> = rank(entries.into()).iter().map(|entry| entry.gid_index).collect();
        assert_eq!(order, [9, 7, 4, 2, 5, 1]);
    }
}
