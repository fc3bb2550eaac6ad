//! What the environment chose, and what each port looks like as a result. It outlasts the open devices.

use crate::abi::codes::port;
use crate::abi::{GidEntry, Handle, IbvDevice, PortAttr, Public};
use crate::adapter::unknown;
use crate::address::Port;
use crate::faults::Faults;
use crate::profile::{Link, Profile, Speed};
use crate::sysfs::Tree;
use nix::errno::Errno;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use zerocopy::FromZeros;

/// Where the devices' files are said to be if they have none.
const NO_SYSFS: &CStr = c"/sys";

pub struct Settings {
    pub profile: &'static Profile,
    /// A device has the first group of faults that applies to it.
    pub faults: Vec<Faults>,
    pub devices: Vec<Public<IbvDevice>>,
    /// Sends posted since the faults were set.
    pub sends: u64,
    /// One of those has stopped its QP.
    pub has_stopped_qp: bool,
    pub has_registered: bool,
    pub fork_prepared: bool,
    /// Each root that sysfs has had, the present one last. Callers may still point to the others.
    roots: Vec<CString>,
}

impl Settings {
    pub fn from_environment() -> Result<Self, String> {
        let variable = |name| {
            std::env::var_os(name)
                .map(|value| value.to_string_lossy().into_owned())
                .filter(|value| !value.is_empty())
        };
        if let Some(action) =
            variable("IBMOCK_MISUSE").filter(|action| action != "abort" && action != "print")
        {
            return Err(format!("IBMOCK_MISUSE: \"{action}\": expected print or abort"));
        }
        let profile = Profile::named(variable("IBMOCK_PROFILE").as_deref().unwrap_or("efa"))?;
        let mut settings = Self {
            profile,
            faults: Faults::parse(&variable("IBMOCK_FAULTS").unwrap_or_default(), profile)?,
            devices: (0..profile.devices).map(|index| describe(profile, index)).collect(),
            sends: 0,
            has_stopped_qp: false,
            has_registered: false,
            fork_prepared: false,
            roots: Vec::new(),
        };
        settings.publish().map(|()| settings)
    }

    /// Points the devices to a sysfs that shows the faults now in force.
    pub fn publish(&mut self) -> Result<(), String> {
        const REMEDY: &str = "set TMPDIR to another directory, or add sysfs=none to IBMOCK_FAULTS";
        let root = if self.faults.iter().any(|faults| faults.no_sysfs) {
            NO_SYSFS.into()
        } else {
            let tree = Tree::of(self);
            if self.sysfs().to_bytes().ends_with(tree.digest().as_bytes()) {
                return Ok(());
            }
            let root = tree.write().map_err(|error| {
                format!("cannot write sysfs files in {:?}: {error}; {REMEDY}", std::env::temp_dir())
            })?;
            CString::new(root.as_os_str().as_bytes()).unwrap_or_default()
        };
        if root.count_bytes() > 200 {
            return Err(format!("{root:?} is too long for the root of sysfs; {REMEDY}"));
        }
        let known = self.roots.iter().position(|known| *known == root);
        let root = known.map_or(root, |index| self.roots.remove(index));
        for (index, device) in (0..).zip(&mut self.devices) {
            let path = |tail: String| [root.to_bytes(), tail.as_bytes()].concat();
            let name = (self.profile.slot)(index).name;
            device.with(|device| {
                put(&mut device.dev_path, path(format!("/class/infiniband_verbs/uverbs{index}")));
                put(&mut device.ibdev_path, path(format!("/class/infiniband/{name}")));
            });
        }
        self.roots.push(root);
        Ok(())
    }

    pub fn replace_faults(&mut self, faults: Vec<Faults>) {
        (self.faults, self.sends, self.has_stopped_qp) = (faults, 0, false);
    }

    pub fn sysfs(&self) -> &CStr {
        self.roots.last().map_or(NO_SYSFS, CString::as_c_str)
    }

    /// The faults now in force on a device.
    pub fn faults(&self, device: u8) -> &Faults {
        let applies = |faults: &&Faults| {
            self.sends >= faults.after && faults.device.is_none_or(|only| only == device)
        };
        self.faults.iter().find(applies).unwrap_or(&Faults::NONE)
    }

    pub fn seed(&self) -> u64 {
        self.faults.iter().find_map(|faults| faults.seed).unwrap_or(1)
    }

    pub fn device(&self, handle: Handle) -> Result<u8, Errno> {
        self.index_of(handle).ok_or_else(|| unknown("device", handle))
    }

    pub fn index_of(&self, handle: Handle) -> Option<u8> {
        self.devices.iter().position(|device| device.handle() == handle).map(|index| index as u8)
    }

    pub fn speed(&self, device: u8) -> Speed {
        let gbps = self.faults(device).gbps.unwrap_or(self.profile.gbps);
        Speed::of(gbps).expect("a speed is checked when it is set")
    }

    /// An `ibv_mtu`.
    pub fn mtu(&self, device: u8) -> u32 {
        self.faults(device).mtu.unwrap_or(self.profile.mtu)
    }

    pub fn subnet(&self, device: u8) -> u8 {
        self.faults(device).subnet.of(device)
    }

    /// Packets pass only between ports for which this is equal. Only Ethernet has routers between subnets.
    pub fn island(&self, device: u8) -> [u8; 2] {
        let subnet = if self.profile.link == Link::InfiniBand { self.subnet(device) } else { 0 };
        [self.faults(device).fabric.of(device), subnet]
    }

    pub fn is_old_irdma(&self, device: u8) -> bool {
        self.profile.old_irdma && !self.faults(device).new_provider
    }

    pub fn gids(&self, node: u16, device: u8) -> Vec<GidEntry> {
        let faults = self.faults(device);
        let gids =
            Port { node, device }.gids(self.profile, self.subnet(device), faults.sparse_gids);
        if faults.no_gids { Vec::new() } else { gids }
    }

    pub fn port_attr(&self, node: u16, device: u8) -> PortAttr {
        let (profile, speed, mut attr) = (self.profile, self.speed(device), PortAttr::new_zeroed());
        attr.state = self.faults(device).port;
        // Polling, or link up.
        attr.phys_state = if attr.state == port::DOWN { 2 } else { 5 };
        (attr.max_mtu, attr.active_mtu, attr.max_msg_sz) =
            (5, self.mtu(device), profile.max_message);
        (attr.gid_tbl_len, attr.pkey_tbl_len, attr.max_vl_num) = (profile.gid_table_len, 1, 1);
        attr.active_width = if speed.lanes == 1 { 1 } else { 2 };
        // The old field stops at NDR: `copy_port_attr_to_resp` in Linux's `drivers/infiniband/core`.
        (attr.active_speed, attr.active_speed_ex) = (speed.code.min(128) as u8, speed.code);
        match profile.link {
            Link::Efa => {}
            Link::Ethernet => {
                // IP_BASED_GIDS, and GRH_REQUIRED.
                (attr.link_layer, attr.port_cap_flags, attr.flags) = (2, 1 << 26, 1);
                attr.lid = profile.ethernet_lid;
            }
            Link::InfiniBand if attr.state == port::ACTIVE => {
                (attr.link_layer, attr.lid, attr.sm_lid) = (1, Port { node, device }.lid(), 1)
            }
            Link::InfiniBand => attr.link_layer = 1,
        }
        attr
    }
}

/// Makes `text` the C string in `field`.
pub fn put(field: &mut [u8], text: impl AsRef<[u8]>) {
    let (head, rest) = field.split_at_mut(text.as_ref().len());
    head.copy_from_slice(text.as_ref());
    rest.fill(0);
}

fn describe(profile: &Profile, index: u8) -> Public<IbvDevice> {
    Public::new(|device: &mut IbvDevice| {
        // EFA's node and transport types are "unspecified"; the others are InfiniBand channel adapters.
        (device.node_type, device.transport_type) = if profile.is_efa() { (7, 4) } else { (1, 0) };
        put(&mut device.name, (profile.slot)(index).name);
        put(&mut device.dev_name, format!("uverbs{index}"));
    })
}
