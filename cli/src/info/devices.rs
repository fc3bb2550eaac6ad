//! `-d`: each transport on each device, or why it cannot be used.

use serde_json::{Map, Value, json};
use ucs::{Error, Result, Settings, Status, settings::Bytes};
use uct::{Caps, Identity, Medium, Place};

use super::{Page, gpus};
use crate::{
    opened::{Opened, name},
    text::{apart_from, grouped, rate, wrapped},
};

/// More unusable devices than this with one reason share its line.
const FEW: usize = 4;

pub fn describe(page: &mut Page, settings: &Settings, only: Option<&str>) -> Result<()> {
    let mut settings = settings.clone();
    ["TLS", "NET_DEVICES", "SHM_DEVICES"].iter().try_for_each(|name| settings.set(name, "all"))?;
    let mut components = uct::components();
    let names = components.iter().map(|it| it.name());
    let names: Vec<_> = names.chain(gpus::TRANSPORTS.map(|it| it.0)).collect();
    let is_shown = |name: &str| only.is_none_or(|only| name.eq_ignore_ascii_case(only));
    let is_for_gpus = only.is_some_and(gpus::is_transport);
    components.retain(|it| is_shown(it.name()) || (is_for_gpus && it.medium() == Medium::Rdma));
    if let Some(only) = only.filter(|_| components.is_empty()) {
        let near = ucs::settings::nearest(only, names.iter().copied());
        let list = || format!("use one of {}", names.join(", "));
        return Err(Error::new(Status::InvalidParam, format!("-t {only} is not a transport"))
            .with_remedy(near.map_or_else(list, |near| format!("did you mean {near}?"))));
    }
    let (identity, mut usable, mut unusable) = (Identity::random()?, Vec::new(), Vec::new());
    let (all, mut adapters, mut working) =
        (uct::survey(&components, &settings)?, Vec::new(), Vec::new());
    for found in &all {
        match Opened::new(found, &settings, &identity) {
            opened if is_for_gpus => working.extend(opened.map(|_| found)),
            Ok(opened) => {
                working.push(found);
                usable.push(one(page, &opened, found.place.as_ref()));
                let row = found.place.iter().map(|place| (row(&opened, place), opened.transport));
                adapters.extend(row);
            }
            Err(error) => unusable.push((found.component.name(), found.device.clone(), error)),
        }
    }
    page.line("#");
    if !adapters.is_empty() {
        page.line(format_args!(
            "# {:<18} {:<9} {:<10} Transports",
            "RDMA device", "NUMA node", "Rate"
        ));
        for (row, transports) in grouped(adapters) {
            page.line(format_args!("# {row} {}", transports.join(", ")));
        }
        page.line("#");
    }
    unusable
        .extend(gpus::describe(page, &working, only).map(|error| ("cuda", String::new(), error)));
    let reasons = unusable.iter().map(|it| ((it.0, apart_from(&it.1, &it.2.to_string())), it));
    for (_, alike) in grouped(reasons) {
        let (each, rest) = alike.split_at(if alike.len() > FEW { 1 } else { alike.len() });
        for (transport, device, error) in each {
            page.line(format_args!("# Cannot use {}: {error}", name(transport, device)));
        }
        if !rest.is_empty() {
            let lines = wrapped("  likewise", rest.iter().map(|it| &*it.1));
            lines.iter().for_each(|line| page.line(format_args!("# {line}")));
        }
    }
    let unusable = unusable.iter().map(|(transport, device, error)| {
        let (cause, remedy) = (error.cause(), error.remedy());
        json!({ "transport": transport, "device": device, "cause": cause, "remedy": remedy })
    });
    let unusable: Vec<_> = unusable.collect();
    page.member("devices", usable);
    page.member("unusable", unusable);
    Ok(())
}

fn numa_node(place: &Place) -> String {
    let far = if place.is_near() { "" } else { " (far)" };
    place.numa_node.map_or("none".into(), |node| format!("{node}{far}"))
}

/// The rate of the link, which is more than one interface may reach.
fn link_mib_s(opened: &Opened, place: &Place) -> u64 {
    let known = Some(place.bandwidth_mib_s).filter(|&rate| rate > 0);
    known.unwrap_or(opened.iface.attr().cost.bandwidth_mib_s).into()
}

fn row(opened: &Opened, place: &Place) -> String {
    format!("{:<18} {:<9} {:<10}", opened.device, numa_node(place), rate(link_mib_s(opened, place)))
}

fn one(page: &mut Page, opened: &Opened, place: Option<&Place>) -> Value {
    let Opened { transport, device, iface, .. } = opened;
    let (md, attr, attachment) = (opened.md.attr(), iface.attr(), iface.attachment());
    let (domain, kind) = match attr.medium {
        Medium::Loopback => (*transport, "loopback"),
        Medium::Memory => (*transport, "intra-node"),
        Medium::Rdma => (device.split(':').next().unwrap_or(device), "network"),
        _ => (*transport, "network"),
    };
    let component = if attr.medium == Medium::Rdma { "ib" } else { transport };
    page.line(format_args!("#\n# Memory domain: {domain}\n#     Component: {component}"));
    if md.allocates {
        page.field("allocate", "unlimited");
    }
    if md.registers {
        page.field("register", format_args!("unlimited, cost: {} nsec", md.register_ns));
    }
    page.line(format_args!("#\n#      Transport: {transport}\n#         Device: {device}"));
    page.line(format_args!("#           Type: {kind}"));
    if let Some(place) = &attachment {
        page.line(format_args!(
            "#        Address: {}\n#            MTU: {}",
            place.address, place.mtu
        ));
    }
    if let Some(place) = place {
        let (node, rate) = (numa_node(place), rate(link_mib_s(opened, place)));
        page.line(format_args!("#      NUMA node: {node}\n#           Rate: {rate}"));
    }
    page.line("#\n#      capabilities:");
    page.field("bandwidth", format_args!("0.00/ppn + {}.00 MB/sec", attr.cost.bandwidth_mib_s));
    page.field("latency", format_args!("{} nsec", attr.cost.latency_ns));
    page.field("overhead", format_args!("{} nsec", attr.cost.overhead_ns));
    let mut limits = Map::new();
    for (operation, limit) in [
        ("put_short", attr.limits.put_short),
        ("put_bcopy", attr.limits.put_bcopy),
        ("put_zcopy", attr.limits.put_zcopy),
        ("get_bcopy", attr.limits.get_bcopy),
        ("get_zcopy", attr.limits.get_zcopy),
        ("am_short", attr.limits.am_short),
        ("am_bcopy", attr.limits.am_bcopy),
        ("am_zcopy", attr.limits.am_zcopy),
    ] {
        match limit {
            0 => continue,
            _ if limit >= isize::MAX as usize => page.field(operation, "unlimited"),
            _ => page.field(operation, format_args!("<= {}", Bytes(limit))),
        }
        limits.insert(operation.into(), limit.into());
    }
    let (atomics, widths) = match attr.caps {
        caps if caps.contains(Caps::ATOMIC_ALL) => {
            ("add and or xor fadd fand for fxor swap cswap", "32, 64 bit")
        }
        caps if caps.contains(Caps::ATOMIC_BASIC) => ("add fadd cswap", "64 bit"),
        _ => ("", ""),
    };
    atomics.split_whitespace().for_each(|it| page.field(format_args!("atomic_{it}"), widths));
    let to_iface = attr.caps.contains(Caps::CONNECT_TO_IFACE);
    page.field("connection", if to_iface { "to iface" } else { "to ep" });
    page.field("iface address", format_args!("{} bytes", iface.address().len()));
    let flags: Vec<_> = attr.caps.iter_names().map(|(name, _)| name).collect();
    page.field("flags", flags.join(" "));
    json!({
        "transport": transport,
        "device": device,
        "type": kind,
        "address": attachment.as_ref().map(|it| &it.address),
        "mtu": attachment.as_ref().map(|it| it.mtu),
        "numa_node": place.and_then(|it| it.numa_node),
        "link_mib_s": place.map(|it| link_mib_s(opened, it)),
        "bandwidth_mib_s": attr.cost.bandwidth_mib_s,
        "latency_ns": attr.cost.latency_ns,
        "overhead_ns": attr.cost.overhead_ns,
        "limits": limits,
        "flags": flags,
    })
}
