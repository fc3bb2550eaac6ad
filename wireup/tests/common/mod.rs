//! Invented devices.

use ucs::{Error, Settings, Status};
use uct::{Caps, Cost, Identity, IfaceAttr, Medium, Usage};
use wireup::{Address, Affinity, Failure, IfaceEntry, Selection, Site};

fn attr(transport: &str) -> IfaceAttr {
    let messages = Caps::AM_SHORT | Caps::AM_BCOPY;
    let by_itself = messages | Caps::CONNECT_TO_IFACE | Caps::CB_ASYNC;
    let mut attr = IfaceAttr::default();
    (attr.medium, attr.caps, attr.cost) = match transport {
        "shm" => (Medium::Memory, by_itself, Cost::new(100, 10, 20_000)),
        "copy" => {
            (Medium::Memory, Caps::GET_ZCOPY | Caps::CONNECT_TO_IFACE, Cost::new(500, 500, 10_000))
        }
        "rc" => (
            Medium::Rdma,
            messages | Caps::CONNECT_TO_EP | Caps::GET_ZCOPY,
            Cost::new(9000, 50, 100),
        ),
        "ud" => (Medium::Rdma, by_itself, Cost::new(900, 50, 100)),
        _ => (Medium::Socket, by_itself | Caps::GET_ZCOPY, Cost::new(5000, 2000, 10_000)),
    };
    attr
}

/// A worker with interfaces written as `transport/device`, each perhaps followed by `:aux`.
/// Devices reach each other if their names end alike.
pub fn address(id: u64, ifaces: &str) -> Address {
    let entry = |(index, name): (usize, &str)| {
        let (name, usage) =
            name.strip_suffix(":aux").map_or((name, Usage::all()), |it| (it, Usage::AUX));
        let (transport, device) = name.split_once('/').unwrap();
        let IfaceAttr { caps, cost, .. } = attr(transport);
        IfaceEntry {
            index: index as u8,
            transport: transport.into(),
            device: device.into(),
            usage,
            checks_keys: transport != "copy",
            affinity: Affinity::Near,
            paths: 1,
            caps,
            bandwidth_mib_s: cost.bandwidth_mib_s,
            address: vec![*device.as_bytes().last().unwrap()],
        }
    };
    let (identity, ifaces) =
        (Identity::of([id as u8; 16]), ifaces.split(' ').enumerate().map(entry));
    Address {
        identity,
        context: id,
        process: 1,
        is_crowded: false,
        kernel: 0,
        host: format!("host{id}"),
        ifaces: ifaces.collect(),
    }
}

pub fn select_with(
    own: &Address,
    peer: &Address,
    failures: &[Failure],
    suspects: &[Failure],
    is_crowded: bool,
) -> Selection {
    let reach = |local: u8, remote: &IfaceEntry| {
        let joined = own.iface(local).unwrap().address == remote.address;
        joined
            .then_some(u8::from(remote.device.starts_with("routed")))
            .ok_or_else(|| Error::new(Status::Unreachable, "another network"))
    };
    let attr = |local: u8| attr(&own.iface(local).unwrap().transport);
    let site = Site {
        address: own,
        settings: &Settings::default(),
        unused: &[],
        suspects,
        is_crowded,
        attr: &attr,
        reach: &reach,
    };
    wireup::select(&site, peer, failures)
}
