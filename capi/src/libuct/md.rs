//! Memory domains. One stands for all the usable devices of a transport.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};

use ucs::{Error, Result, Settings, Status};
use uct::{Access, Component, Device, Md, Medium, Memory};

use super::{
    abi::*,
    component::{array, give, settings, transport},
};
use crate::{
    abi::*,
    convert::string,
    libucs::names::{Text, table},
    status::{self, call, invalid, refuse, unsupported},
};

const HOST: u64 = 1 << UCS_MEMORY_TYPE_HOST;

#[unsafe(no_mangle)]
#[allow(non_upper_case_globals)]
static uct_device_type_names: [Text; 4] =
    table(&[c"network", c"intra-node", c"accelerator", c"loopback"]);

pub struct Domain {
    transport: Arc<dyn Component>,
    settings: Settings,
    devices: Vec<Device>,
    /// Opening a device can take tens of milliseconds, and most callers want only the names.
    opened: OnceLock<Vec<Arc<dyn Md>>>,
}

impl Object for uct_md {
    type Rust = Domain;
}

impl Domain {
    fn new(transport: Arc<dyn Component>, settings: Settings) -> Self {
        // The program may have no context yet, or never make one.
        ucs::log::configure_early();
        let left_out = |why: &Error| ucs::log!(Info, "{} is not listed: {why}", transport.name());
        let mut devices = transport.devices(&settings).inspect_err(left_out).unwrap_or_default();
        devices.retain(|device| device.fault.as_ref().inspect(|why| left_out(why)).is_none());
        Self { transport, settings, devices, opened: OnceLock::new() }
    }

    /// Checks the name of its transport.
    pub fn serves(&self, name: Option<String>) -> Result<()> {
        let (own, name) = (self.transport.name(), name.unwrap_or_default());
        if own == name {
            return Ok(());
        }
        Err(Error::new(
            Status::NoDevice,
            format!("the component {own} has nothing called {name:?}"),
        )
        .with_remedy(format!("its memory domain and its transport are both called {own}")))
    }

    /// Opens one of its devices anew.
    pub fn open(&self, device: &str, settings: &Settings) -> Result<Arc<dyn Md>> {
        self.transport.open(device, settings)
    }

    fn opened(&self) -> &[Arc<dyn Md>] {
        let open = |device: &Device| {
            let opened = self.open(&device.name, &self.settings);
            opened.inspect_err(|why| ucs::log!(Info, "cannot open {}: {why}", device.name)).ok()
        };
        self.opened.get_or_init(|| self.devices.iter().filter_map(open).collect())
    }

    fn registers(&self) -> bool {
        self.opened().iter().any(|md| md.attr().registers)
    }

    /// The processors near any of its devices.
    fn local_cpus(&self) -> ucs_cpu_set_t {
        const BITS: usize = ucs_cpu_mask_t::BITS as usize;
        let mut ucs_bits = [0; 16];
        for device in &self.devices {
            match device.place.as_ref().filter(|place| !place.cpus.is_empty()) {
                None => ucs_bits.fill(!0),
                Some(place) => (place.cpus.iter().filter(|&&cpu| cpu < 16 * BITS))
                    .for_each(|cpu| ucs_bits[cpu / BITS] |= 1 << (cpu % BITS)),
            }
        }
        ucs_cpu_set_t { ucs_bits }
    }
}

/// Opens a component's memory domain, which finds its devices. As in UCX, `UCX_TLS` and the lists
/// of devices apply only to UCP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_open(
    component: uct_component_h,
    md_name: *const c_char,
    config: *const uct_md_config_t,
    md_p: *mut uct_md_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("uct_md_open", || unsafe {
        let domain = Domain::new(transport(component)?, settings(config)?);
        domain.serves(string(md_name))?;
        md_p.write(Handle::new(domain));
        Ok(())
    })
}

/// Closes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_close(md: uct_md_h) {
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { md.take() });
}

/// Lists its usable devices. `UCX_LOG_LEVEL=info` shows why any other is left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query_tl_resources(
    md: uct_md_h,
    resources_p: *mut *mut uct_tl_resource_desc_t,
    num_resources_p: *mut c_uint,
) -> ucs_status_t {
    let describe = |device: &Device| uct_tl_resource_desc_t {
        tl_name: array(md.transport.name()),
        dev_name: array(&device.name),
        dev_type: match md.transport.medium() {
            Medium::Loopback => UCT_DEVICE_TYPE_SELF,
            Medium::Memory => UCT_DEVICE_TYPE_SHM,
            _ => UCT_DEVICE_TYPE_NET,
        },
        sys_device: UCS_SYS_DEVICE_ID_UNKNOWN,
    };
    let resources = md.devices.iter().map(describe).collect();
    // SAFETY: by the contract.
    call("uct_md_query_tl_resources", || unsafe { give(resources, resources_p, num_resources_p) })
}

/// Frees that list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_release_tl_resource_list(resources: *mut uct_tl_resource_desc_t) {
    // SAFETY: `give` allocated it.
    unsafe { libc::free(resources.cast()) }
}

/// Tells facts about a memory domain. The cost is that of registering with all of its devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query(md: uct_md_h, md_attr: *mut uct_md_attr_t) -> ucs_status_t {
    let (attrs, registers) = (|| md.opened().iter().map(|it| it.attr()), md.registers());
    let only_if = |condition, bits: u64| if condition { bits } else { 0 };
    let attr = uct_md_attr_t {
        cap: uct_md_caps_t {
            max_alloc: 0,
            max_reg: if registers { isize::MAX as usize } else { 0 },
            flags: only_if(registers, UCT_MD_FLAG_REG)
                | only_if(attrs().any(|it| it.pins), UCT_MD_FLAG_NEED_MEMH),
            reg_mem_types: only_if(registers, HOST),
            detect_mem_types: 0,
            alloc_mem_types: 0,
            access_mem_types: HOST,
        },
        reg_cost: ucs_linear_func_t {
            c: attrs().map(|it| f64::from(it.register_ns) / 1e9).sum(),
            m: attrs().map(|it| f64::from(it.register_ns_per_mib) / 1e9 / 1_048_576.0).sum(),
        },
        component_name: array(md.transport.name()),
        rkey_packed_size: 0,
        local_cpus: md.local_cpus(),
    };
    // SAFETY: by the contract.
    unsafe { md_attr.write(attr) };
    UCS_OK
}

/// Registers host memory with each of its devices, which shows whether they can and at what cost.
/// No call gives a peer the key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_mem_reg(
    md: uct_md_h,
    address: *mut c_void,
    length: usize,
    flags: c_uint,
    memh_p: *mut uct_mem_h,
) -> ucs_status_t {
    let access = [
        (UCT_MD_MEM_ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
        (UCT_MD_MEM_ACCESS_REMOTE_GET, Access::REMOTE_READ),
        (UCT_MD_MEM_ACCESS_REMOTE_PUT, Access::REMOTE_WRITE | Access::LOCAL_WRITE),
        (UCT_MD_MEM_ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC | Access::LOCAL_WRITE),
    ];
    let access = access.into_iter().filter(|it| flags & it.0 != 0).map(|it| it.1).collect();
    let registered: Result<Vec<Memory>> = if !md.registers() {
        Err(unsupported(&format!("registering memory with {} here", md.transport.name())))
    } else if address.is_null() || length == 0 {
        Err(invalid("the address is NULL, or the length is 0"))
    } else {
        // SAFETY: no operation can use the registration, and no peer gets its key.
        md.opened()
            .iter()
            .map(|it| unsafe { it.register(address.cast(), length, access) })
            .collect()
    };
    match registered {
        // SAFETY: by the contract.
        Ok(all) => unsafe { memh_p.write(Box::into_raw(Box::new(all)).cast()) },
        Err(error) if flags & UCT_MD_MEM_FLAG_HIDE_ERRORS != 0 => return status::of(&error),
        Err(error) => return refuse(error.context("uct_md_mem_reg")),
    }
    UCS_OK
}

/// Ends a registration.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_mem_dereg(_md: uct_md_h, memh: uct_mem_h) -> ucs_status_t {
    if memh.is_null() {
        return refuse(invalid("uct_md_mem_dereg: the registration is NULL"));
    }
    // SAFETY: `uct_md_mem_reg` made it from a box.
    drop(unsafe { Box::from_raw(memh.cast::<Vec<Memory>>()) });
    UCS_OK
}
