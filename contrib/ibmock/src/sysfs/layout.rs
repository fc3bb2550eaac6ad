//! Which files a host has, and what they say.
//!
//! Names and formats are those of Linux's `Documentation/ABI/stable/sysfs-class-infiniband`. The files on traffic
//! classes exist only under NVIDIA's own driver: `tc` and `qos` below.

use super::{Entry, Tree};
use crate::abi::codes::{gid_type, port};
use crate::address::guid;
use crate::profile::{Link, Slot, mtu_bytes};
use crate::settings::Settings;
use std::fmt::Display;
use std::ops::Range;

/// Processes share a tree, so it shows the addresses of this node.
const NODE: u16 = 1;

impl Tree {
    fn file(&mut self, directory: &str, name: impl Display, text: impl Display) {
        self.0.insert(format!("{directory}/{name}"), Entry::File(format!("{text}\n")));
    }

    fn link(&mut self, directory: &str, name: impl Display, target: &str) {
        self.0.insert(format!("{directory}/{name}"), Entry::Link(target.into()));
    }

    /// Lists a directory under `class`, and leads from it to its PCI function.
    fn member(&mut self, class: &str, name: &str, function: &str) -> String {
        let own = format!("{function}/{class}/{name}");
        self.link(&format!("class/{class}"), name, &own);
        self.link(&own, "device", function);
        own
    }
}

pub fn host(settings: &Settings) -> Tree {
    let mut tree = Tree::default();
    for index in 0..settings.profile.devices {
        let slot = (settings.profile.slot)(index);
        let functions: Vec<_> = (0..slot.interfaces.len().max(1))
            .map(|function| pci(&mut tree, settings, &slot, function))
            .collect();
        let interface = interfaces(&mut tree, settings, index, &slot, &functions);
        adapter(&mut tree, settings, index, &slot, &functions[0], interface.as_deref());
        if let Some(node) = slot.numa_node {
            let directory = format!("devices/system/node/node{node}");
            tree.file(&directory, "cpulist", list(processors(Some(node))));
            tree.file(&directory, "cpumap", mask(processors(Some(node))));
            tree.file(&directory, "distance", if node == 0 { "10 21" } else { "21 10" });
        }
    }
    gpus(&mut tree, settings);
    if settings.faults(0).peermem {
        tree.file("module/nvidia_peermem", "version", "580.65.06");
    }
    tree.file("class/infiniband_verbs", "abi_version", 6);
    tree
}

/// Node 0 has the lower half of this machine's processors, and node 1 the upper half.
fn processors(node: Option<u8>) -> Range<usize> {
    let count = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF);
    let count = count.ok().flatten().unwrap_or(1) as usize;
    match node {
        Some(0) => 0..(count / 2).max(1),
        Some(_) => count / 2..count,
        None => 0..count,
    }
}

fn list(Range { start, end }: Range<usize>) -> String {
    if start + 1 == end { start.to_string() } else { format!("{start}-{}", end - 1) }
}

/// Words of 32 bits, the highest first and no wider than it must be.
fn mask(set: Range<usize>) -> String {
    let all = processors(None).end;
    let word = |first: usize| {
        let bits: u32 =
            (0..32).filter(|bit| set.contains(&(first + bit))).map(|bit| 1 << bit).sum();
        format!("{bits:00$x}", (all - first).min(32).div_ceil(4))
    };
    (0..all).step_by(32).rev().map(word).collect::<Vec<_>>().join(",")
}

/// The mock driver's GPUs, at its default bus ids. One is beside the adapters of each host bridge, and there are at least
/// two.
fn gpus(tree: &mut Tree, settings: &Settings) {
    let mut slots: Vec<_> = (0..settings.profile.devices).map(settings.profile.slot).collect();
    slots.dedup_by_key(|slot| slot.path[0].0);
    for (gpu, beside) in (0..).zip(slots.iter().cycle().take(slots.len().max(2))) {
        let shared = beside.path.len().saturating_sub(2);
        let own = [(beside.path[shared].0, 0x10 + gpu), (0xe0 + gpu, 0)];
        let path = [&beside.path[..shared], &own].concat();
        let slot = Slot { path, numa_node: beside.numa_node, ..Slot::default() };
        let path = pci_function(tree, &slot, 0, "0x030200");
        tree.file(&path, "vendor", "0x10de");
    }
}

/// Lists a function and the bridges before it, and returns its directory.
fn pci_function(tree: &mut Tree, slot: &Slot, function: usize, class: &str) -> String {
    let mut path = format!("devices/pci0000:{:02x}", slot.path[0].0);
    for (step, (bus, device)) in slot.path.iter().enumerate() {
        let is_bridge = step + 1 < slot.path.len();
        let name = format!("0000:{bus:02x}:{device:02x}.{}", if is_bridge { 0 } else { function });
        path = format!("{path}/{name}");
        tree.link("bus/pci/devices", name, &path);
        tree.file(&path, "numa_node", slot.numa_node.map_or(-1, i32::from));
        tree.file(&path, "class", if is_bridge { "0x060400" } else { class });
    }
    path
}

/// Returns the directory of an adapter's function.
fn pci(tree: &mut Tree, settings: &Settings, slot: &Slot, function: usize) -> String {
    let profile = settings.profile;
    let class = if profile.link == Link::InfiniBand { "0x020700" } else { "0x020000" };
    let path = pci_function(tree, slot, function, class);
    tree.file(&path, "vendor", format_args!("{:#06x}", profile.pci_vendor));
    tree.file(&path, "device", format_args!("{:#06x}", profile.part));
    tree.file(&path, "local_cpulist", list(processors(slot.numa_node)));
    tree.file(&path, "local_cpus", mask(processors(slot.numa_node)));
    tree.file(&path, "current_link_speed", "32.0 GT/s PCIe");
    tree.file(&path, "current_link_width", 16);
    let driver = format!("bus/pci/drivers/{}", profile.driver);
    tree.link(&driver, path.rsplit('/').next().unwrap_or_default(), &path);
    tree.link(&path, "driver", &driver);
    path
}

/// Returns the name of the interface that has the port's addresses.
fn interfaces(
    tree: &mut Tree,
    settings: &Settings,
    index: u8,
    slot: &Slot,
    functions: &[String],
) -> Option<String> {
    let faults = settings.faults(index);
    let describe = |tree: &mut Tree, directory: &str, links: usize| {
        let up = faults.port == port::ACTIVE;
        // A frame must hold RoCE's headers as well.
        let mtu = match mtu_bytes(settings.mtu(index)) {
            1024 => 1500,
            4096 => 9000,
            payload => payload + 104,
        };
        tree.file(directory, "mtu", mtu);
        tree.file(directory, "speed", settings.speed(index).gbps as usize * 1000 * links);
        tree.file(directory, "operstate", if up { "up" } else { "down" });
        tree.file(directory, "carrier", u8::from(up));
        tree.file(directory, "type", 1);
    };
    let mut members = Vec::new();
    for (name, function) in slot.interfaces.iter().zip(functions) {
        let directory = tree.member("net", name, function);
        describe(tree, &directory, 1);
        if has_traffic_classes(settings) {
            qos(tree, &directory, faults.lossless);
        }
        members.push((name, directory));
    }
    if members.len() < 2 {
        return slot.interfaces.first().cloned();
    }
    // `drivers/net/bonding/bond_sysfs.c`, and `netdev_adjacent_sysfs_add` in `net/core/dev.c`.
    let (name, count) = (format!("bond{index}"), members.len());
    let bond = format!("devices/virtual/net/{name}");
    tree.link("class/net", &name, &bond);
    describe(tree, &bond, count);
    tree.file(&bond, "bonding/mode", "802.3ad 4");
    tree.file(&bond, "bonding/xmit_hash_policy", "layer3+4 1");
    tree.file(&bond, "bonding/ad_num_ports", count);
    tree.file(&bond, "bonding/slaves", slot.interfaces.join(" "));
    for (member, directory) in members {
        tree.link(&bond, format_args!("lower_{member}"), &directory);
        tree.link(&directory, format_args!("upper_{name}"), &bond);
        tree.link(&directory, "master", &bond);
    }
    Some(name)
}

fn has_traffic_classes(settings: &Settings) -> bool {
    settings.profile.link == Link::Ethernet && settings.profile.driver == "mlx5_core"
}

/// Each priority has a receive buffer, and a lossless buffer has a threshold at which it pauses the sender:
/// `mlx5e_show_prio2buffer` and `mlx5e_show_buffer_size` in the driver's `en_sysfs.c`.
fn qos(tree: &mut Tree, interface: &str, lossless: Option<u8>) {
    let buffer = |priority| format!("\n{priority}\t\t{}", u8::from(lossless == Some(priority)));
    let buffers: String = (0..8).map(buffer).collect();
    tree.file(interface, "qos/prio2buffer", format_args!("Priority\tBuffer{buffers}"));
    let size = |buffer| match buffer {
        0 => "\n0\t130944\t0\t\t0".into(),
        1 if lossless.is_some() => "\n1\t130944\t87040\t\t77824".into(),
        _ => format!("\n{buffer}\t0\t0\t\t0"),
    };
    let spare = if lossless.is_some() { 0 } else { 130_944 };
    let head = format!("Port buffer size = 261888\nSpare buffer size = {spare}");
    let sizes: String = (0..8).map(size).collect();
    let text = format!("{head}\nBuffer\tSize\txoff_threshold\txon_threshold{sizes}");
    tree.file(interface, "qos/buffer_size", text);
}

fn adapter(
    tree: &mut Tree,
    settings: &Settings,
    index: u8,
    slot: &Slot,
    function: &str,
    interface: Option<&str>,
) {
    let (profile, attr) = (settings.profile, settings.port_attr(NODE, index));
    let node = tree.member("infiniband_verbs", &format!("uverbs{index}"), function);
    tree.file(&node, "ibdev", &slot.name);
    tree.file(&node, "dev", format_args!("231:{}", 192 + u32::from(index)));

    let own = tree.member("infiniband", &slot.name, function);
    tree.file(&own, "fw_ver", profile.firmware);
    tree.file(&own, "node_type", if profile.is_efa() { "7: unspecified" } else { "1: CA" });
    tree.file(&own, "node_guid", grouped(&guid(index).to_ne_bytes()));
    if has_traffic_classes(settings) {
        // `traffic_class_show`, as UCX's `uct_ib_device_query_roce_tclass` reads it.
        let class = settings.faults(index).tclass.map(|class| format!("Global tclass={class}\n"));
        tree.0.insert(format!("{own}/tc/1/traffic_class"), Entry::File(class.unwrap_or_default()));
    }

    let (port, speed) = (format!("{own}/ports/1"), settings.speed(index));
    let (state, physical) = match attr.state {
        port::DOWN => ("DOWN", "Polling"),
        port::INIT => ("INIT", "LinkUp"),
        _ => ("ACTIVE", "LinkUp"),
    };
    tree.file(&port, "state", format_args!("{}: {state}", attr.state));
    tree.file(&port, "phys_state", format_args!("{}: {physical}", attr.phys_state));
    tree.file(
        &port,
        "rate",
        format_args!("{} Gb/sec ({}X {})", speed.gbps, speed.lanes, speed.name),
    );
    tree.file(
        &port,
        "link_layer",
        ["Unknown", "InfiniBand", "Ethernet"][usize::from(attr.link_layer)],
    );
    tree.file(&port, "lid", format_args!("{:#x}", attr.lid));
    tree.file(&port, "sm_lid", format_args!("{:#x}", attr.sm_lid));
    tree.file(&port, "pkeys/0", "0xffff");
    tree.file(&port, "gids/0", grouped(&[0; 16]));
    for entry in settings.gids(NODE, index) {
        let place = entry.gid_index;
        let kind = if entry.gid_type == gid_type::ROCE_V2 { "RoCE v2" } else { "IB/RoCE v1" };
        tree.file(&port, format_args!("gids/{place}"), grouped(&entry.gid));
        tree.file(&port, format_args!("gid_attrs/types/{place}"), kind);
        if let Some(interface) = interface {
            tree.file(&port, format_args!("gid_attrs/ndevs/{place}"), interface);
        }
    }
}

fn grouped(bytes: &[u8]) -> String {
    let pairs = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    pairs.collect::<Vec<_>>().join(":")
}
