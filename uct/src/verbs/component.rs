//! The component and memory domain of a verbs transport, which differ only in their interfaces.
#![allow(unsafe_code)]

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use ucs::{Error, Result, Settings, Status};

use super::{
    Buffers, Hca, Port, Region, explain, memory,
    sysfs::{self, PortFiles},
};
use crate::{
    Access, Component, Device, Identity, Iface, Md, MdAttr, Medium, Memory, Rkey, gpu::DmaBuf,
    survey::excluded,
};

/// What one queue pair is taken to carry. UCX gives reads 38 GB/s on NDR and 35 GB/s on XDR.
const PATH_MIB_S: u32 = 35_000;

type OpenIface = fn(&Arc<Port>, &Settings, &Identity) -> Result<Box<dyn Iface>>;

/// A verbs transport.
#[derive(Clone, Copy)]
pub(crate) struct Transport {
    /// Its name in `UCX_TLS`.
    pub name: &'static str,
    /// Whether an active port can run it: [`Status::Unsupported`] if it is the wrong kind.
    pub check: fn(&Arc<Port>) -> Result<()>,
    /// The least memory that an interface must pin.
    pub least_pinned: usize,
    pub open_iface: OpenIface,
}

/// A transport as a component. Opening a device can take tens of milliseconds, so those that it
/// has opened to list them stay open for as long as it lives.
struct Listed {
    transport: Transport,
    open: Mutex<Vec<Arc<Hca>>>,
}

impl Transport {
    pub fn component(self) -> Arc<dyn Component> {
        Arc::new(Listed { transport: self, open: Mutex::default() })
    }

    /// The settings as this transport sees them.
    fn own(&self, settings: &Settings) -> Settings {
        let mut own = settings.of_transport(self.name);
        // Datagrams need this much for their headers to pay.
        let least = if self.name == "rc_verbs" { 0 } else { 1024 };
        own.ib_path_mtu = own.ib_path_mtu.map(|mtu| mtu.max(least));
        own
    }

    /// Why the port `name` is the wrong kind, as far as that shows while it is closed.
    fn misfit(&self, name: &str, is_efa: bool) -> Option<Error> {
        let misfit = |what| Error::new(Status::Unsupported, format!("{name} is {what}"));
        match (self.name, is_efa) {
            ("rc_verbs", true) => {
                Some(misfit("an EFA device, which has no RC").with_remedy("use srd on it"))
            }
            ("srd", false) => Some(misfit("no EFA, and so has no SRD")),
            _ => None,
        }
    }

    /// The ports of `listed` devices as sysfs shows them, each with its device and number. A fault
    /// is one that needs no opening.
    fn ports<'a>(
        &self,
        listed: &'a [(String, PathBuf)],
        settings: &Settings,
    ) -> Vec<(&'a str, u8, Device)> {
        let mut ports = Vec::new();
        for (hca, path) in listed {
            let numbers =
                Some(sysfs::ports(path)).filter(|it| !it.is_empty()).unwrap_or_else(|| {
                    (1..=Hca::open(hca).map_or(1, |hca| hca.attr.phys_port_cnt)).collect()
                });
            for number in numbers {
                let (name, files) = (format!("{hca}:{number}"), PortFiles::new(path, number));
                let place = files.place(settings);
                // Without a network, sysfs may be missing, and with it the sign of an EFA.
                let misfit = || place.network.as_ref().and(self.misfit(&name, files.is_efa()));
                let fault = files.fault(&name).or_else(misfit);
                ports.push((hca.as_str(), number, Device { name, fault, place: Some(place) }));
            }
        }
        ports
    }

    fn fault(&self, hca: &Arc<Hca>, number: u8, settings: &Settings) -> Result<()> {
        let checked = (self.check)(&Port::new(Arc::clone(hca), number, settings)?);
        if checked.as_ref().err().is_none_or(|error| error.status() == Status::NoMemory) {
            // This failure names the need as well as the limit.
            Buffers::new(hca, self.least_pinned, 1, 1)?;
        }
        checked
    }
}

// SAFETY: a token completes only after its work request, or once the queue pair has stopped.
unsafe impl Component for Listed {
    fn name(&self) -> &'static str {
        self.transport.name
    }

    fn medium(&self) -> Medium {
        Medium::Rdma
    }

    fn devices(&self, settings: &Settings) -> Result<Vec<Device>> {
        let (listed, settings) = (Hca::list(), &self.transport.own(settings));
        let ports = self.transport.ports(listed.as_deref().unwrap_or_default(), settings);
        let is_allowed = |it: &Device| excluded(settings, Medium::Rdma, &it.name).is_none();
        let network = |it: &Device| it.place.as_ref()?.network.clone();
        let usable =
            ports.iter().map(|port| &port.2).filter(|it| it.fault.is_none() && is_allowed(it));
        let networks: Vec<_> = usable.filter_map(network).collect();
        let (mut devices, mut open) = (vec![], vec![]);
        for (hca, number, mut device) in ports {
            let peers = networks.iter().filter(|it| Some(*it) == network(&device).as_ref()).count();
            // A worker takes all of so few, so their faults may as well show now.
            if peers <= settings.max_rndv_rails.max(1).into() {
                device.place.iter_mut().for_each(|place| place.network = None);
                if device.fault.is_none() && is_allowed(&device) {
                    let checked = Hca::open(hca).and_then(|hca| {
                        open.push(Arc::clone(&hca));
                        self.transport.fault(&hca, number, settings)
                    });
                    device.fault = checked.err();
                }
            }
            devices.push(device);
        }
        let names = listed.map(|all| all.into_iter().map(|(name, _)| name).collect());
        if let Ok(mut kept) = self.open.try_lock() {
            *kept = open;
        }
        devices.extend(hidden(Path::new("/"), &names));
        if devices.is_empty() {
            names?;
            return Err(Error::new(Status::NoDevice, "this host has no RDMA device").with_remedy(
                "if it has an adapter, load its driver; `rdma link add rxe0 type rxe netdev \
                 INTERFACE` makes one in software",
            ));
        }
        Ok(devices)
    }

    fn open(&self, device: &str, settings: &Settings) -> Result<Arc<dyn Md>> {
        let settings = self.transport.own(settings);
        let port = Port::open(device, &settings)?;
        let Transport { name, check, open_iface, .. } = self.transport;
        check(&port)?;
        let members = PortFiles::new(&port.hca.sysfs, port.number).bond_members();
        let for_rate = port.bandwidth_mib_s().div_ceil(PATH_MIB_S) as u8;
        let paths = settings.ib_num_paths.unwrap_or(members.max(for_rate)).max(1);
        let transfers = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let has_rdma = name != "ud_verbs" && memory::remote_flags(&port.hca, transfers) != 0;
        Ok(Arc::new(Domain { port, settings, open_iface, paths, has_rdma }))
    }
}

/// The devices that the kernel has and the library leaves out of its list, without a word.
fn hidden(root: &Path, listed: &Result<Vec<String>>) -> Vec<Device> {
    let entries = |path: &Path| std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut devices = vec![];
    for entry in entries(&root.join("sys/class/infiniband")) {
        let name = entry.file_name().to_string_lossy().into_owned();
        let fault = match listed {
            Ok(listed) if listed.contains(&name) => continue,
            Ok(_) => {
                let node = entries(&root.join("sys/class/infiniband_verbs")).find(|node| {
                    let owner = std::fs::read_to_string(node.path().join("ibdev"));
                    owner.is_ok_and(|owner| owner.trim() == name)
                });
                let file = node.map(|node| root.join("dev/infiniband").join(node.file_name()));
                explain::not_listed(&name, file.as_deref())
            }
            Err(error) => error.clone(),
        };
        devices.push(Device::new(format!("{name}:1"), Some(fault)));
    }
    devices.sort_by(|a, b| a.name.cmp(&b.name));
    devices
}

struct Domain {
    port: Arc<Port>,
    settings: Settings,
    open_iface: OpenIface,
    paths: u8,
    /// Whether its interfaces read or write memory by themselves.
    has_rdma: bool,
}

impl Md for Domain {
    fn attr(&self) -> MdAttr {
        MdAttr {
            reaches_gpus: self.has_rdma && self.settings.ib_gpu_direct_rdma,
            registers: true,
            allocates: false,
            pins: true,
            checks_keys: true,
            adapter: Some(Arc::as_ptr(&self.port.hca).addr()),
            // UCX's estimates, 16 µs and 0.06 ns a byte, and a quarter more for the release.
            register_ns: 20_000,
            register_ns_per_mib: 78_600,
        }
    }

    fn paths(&self) -> u8 {
        self.paths
    }

    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>> {
        (self.open_iface)(&self.port, &self.settings, identity)
    }

    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        // SAFETY: the caller's promise. Peer memory is registered just as the host's is.
        unsafe { self.register_gpu(address.expose_provenance(), len, None, access) }
    }

    unsafe fn register_gpu(
        &self,
        address: usize,
        len: usize,
        dmabuf: Option<DmaBuf<'_>>,
        access: Access,
    ) -> Result<Memory> {
        let Port { hca, relaxes, .. } = &*self.port;
        let address = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller's promise.
        Ok(unsafe { Region::ordered(hca, address, len, dmabuf, access, *relaxes) }?
            .into_memory(address, len))
    }

    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        memory::unpack(key)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_device_that_the_library_omits_is_explained() {
        let root = std::env::temp_dir().join(format!("rucx-sysfs-{}", std::process::id()));
        for name in ["a", "b", "c", "d"] {
            fs::create_dir_all(root.join("sys/class/infiniband").join(name)).unwrap();
        }
        for (node, name) in [("uverbs0", "b\n"), ("uverbs1", "c\n")] {
            let node = root.join("sys/class/infiniband_verbs").join(node);
            fs::create_dir_all(&node).unwrap();
            fs::write(node.join("ibdev"), name).unwrap();
        }
        fs::create_dir_all(root.join("dev/infiniband")).unwrap();
        fs::write(root.join("dev/infiniband/uverbs1"), "").unwrap();
        let found = hidden(&root, &Ok(vec!["d".into()]));
        let without_library = hidden(&root, &Err(Error::new(Status::NoDevice, "no library")));
        fs::remove_dir_all(&root).unwrap();

        assert_eq!(found.len(), 3);
        let expected = [("a:1", "ib_uverbs"), ("b:1", "--device"), ("c:1", "ibverbs-providers")];
        for (device, (name, remedy)) in found.iter().zip(expected) {
            assert_eq!(device.name, name);
            assert!(
                device.fault.as_ref().unwrap().remedy().unwrap().contains(remedy),
                "{device:?}"
            );
        }
        assert_eq!(without_library.len(), 4);
    }
}
