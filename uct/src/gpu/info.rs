//! The host's GPUs, and how far each lies from an adapter.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use ucs::Result;

use super::{VENDOR, detect};
use crate::Place;

/// A GPU's driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The name of its interface, such as `CUDA`.
    pub name: &'static str,
    /// The newest version of that interface that it has, such as 12.8.
    pub version: (u32, u32),
    /// The library that was loaded.
    pub file: PathBuf,
}

/// A GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its number in this process.
    pub number: u32,
    /// Its model.
    pub name: String,
    /// Its name in every process, as the vendor's tools show it.
    pub uuid: String,
    /// As sysfs spells it, such as `0000:3b:00.0`.
    pub pci_address: String,
    /// Its memory in bytes.
    pub memory: usize,
    /// Whether its memory can be handed to an adapter as a dma-buf.
    pub has_dmabuf: bool,
    /// Whether an adapter can reach it as [peer memory](has_peer_memory).
    pub has_gpudirect: bool,
}

/// What a GPU and an adapter have in common, from nearest to farthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// Their traffic stays below a PCIe switch.
    Switch,
    /// It passes one host bridge.
    HostBridge,
    /// It passes between the host bridges of one NUMA node.
    Node,
    /// It passes between NUMA nodes.
    Far,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Switch => "same PCIe switch",
            Self::HostBridge => "same host bridge",
            Self::Node => "same NUMA node",
            Self::Far => "another NUMA node",
        })
    }
}

impl GpuInfo {
    /// How far it lies from an adapter, if sysfs shows both.
    pub fn distance(&self, adapter: &Place) -> Option<Distance> {
        distance(&self.pci_address, &adapter.sysfs)
    }
}

/// `adapter` is a directory such as `/sys/class/infiniband/mlx5_0`.
fn distance(pci_address: &str, adapter: &Path) -> Option<Distance> {
    let gpu = adapter.ancestors().nth(3)?.join("bus/pci/devices").join(pci_address);
    let paths = [gpu.canonicalize().ok()?, adapter.join("device").canonicalize().ok()?];
    // Such a path has a host bridge like `pci0000:3a`, one of its root ports, and then switches.
    let shared = paths[0].iter().zip(&paths[1]).take_while(|(a, b)| a == b);
    let names: Vec<_> = shared.map(|(name, _)| name.to_string_lossy()).collect();
    let below = names.iter().rev().position(|name| name.starts_with("pci") && name.contains(':'));
    let [gpu, adapter] = paths.map(|path| std::fs::read(path.join("numa_node")).ok());
    Some(match below {
        Some(0) => Distance::HostBridge,
        Some(_) => Distance::Switch,
        None if gpu == adapter => Distance::Node,
        None => Distance::Far,
    })
}

/// The driver. This loads it.
pub fn driver() -> Result<DriverInfo> {
    detect::load()?.info()
}

/// The GPUs that this process sees. This loads and initialises the driver, and starts no context.
pub fn devices() -> Result<Vec<GpuInfo>> {
    let driver = detect::load()?;
    driver.init()?;
    (0..driver.device_count()?).map(|number| driver.device(number)).collect()
}

/// Whether the kernel has a module by which adapters register GPU memory without a dma-buf.
pub fn has_peer_memory() -> bool {
    has_peer_memory_in(Path::new("/sys"))
}

pub(crate) fn has_peer_memory_in(sysfs: &Path) -> bool {
    VENDOR.peer_memory_modules.iter().any(|name| sysfs.join("module").join(name).exists())
}

/// The GPU of the calling thread's current context. This loads and starts nothing.
pub(crate) fn current_device() -> Option<GpuInfo> {
    let driver = detect::driver().ok()?;
    driver.current().ok()??;
    driver.device(driver.current_device().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn distance_follows_the_pci_tree_and_then_the_nodes() {
        let root = std::env::temp_dir().join(format!("rucx-pci-{}", std::process::id()));
        let add = |link: &str, path: &str, node: &str| {
            let (link, path) = (root.join(link), root.join("devices").join(path));
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            fs::create_dir_all(&path).unwrap();
            fs::write(path.join("numa_node"), node).unwrap();
            symlink(path, link).unwrap();
        };
        add("bus/pci/devices/gpu", "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/gpu", "0");
        let found = [
            ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:04.0/a", "0"),
            ("pci0000:10/0000:10:02.0/b", "0"),
            ("pci0000:40/0000:40:01.0/c", "0"),
            ("pci0000:80/0000:80:01.0/d", "1"),
        ]
        .map(|(path, node)| {
            let adapter = format!("class/infiniband/{}", &path[path.len() - 1..]);
            add(&format!("{adapter}/device"), path, node);
            distance("gpu", &root.join(adapter))
        });
        let unknown = distance("other", &root.join("class/infiniband/a"));
        fs::remove_dir_all(&root).unwrap();

        use Distance::*;
        assert_eq!((found, unknown), ([Switch, HostBridge, Node, Far].map(Some), None));
    }
}
