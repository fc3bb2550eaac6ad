//! The constants, structures and handles of UCT's queries, from which their header is generated.
#![allow(dead_code)] // Some exist for the header alone.

use crate::abi::*;

/// The size of a component's name, with its terminator.
pub const UCT_COMPONENT_NAME_MAX: usize = 16;
/// That of a memory domain's.
pub const UCT_MD_NAME_MAX: usize = 16;
/// That of a transport's.
pub const UCT_TL_NAME_MAX: usize = 10;
/// That of a device's.
pub const UCT_DEVICE_NAME_MAX: usize = 32;
/// The number that every device has, since rucx numbers none.
pub const UCS_SYS_DEVICE_ID_UNKNOWN: ucs_sys_device_t = 255;

handles! {
    uct_component_h = uct_component;
    uct_md_h = uct_md;
    uct_worker_h = uct_worker;
    uct_iface_h = uct_iface;
}

enumerations! {
    /// Fields of `uct_component_attr_t`.
    uct_component_attr_field: u64 {
        UCT_COMPONENT_ATTR_FIELD_NAME = 1 << 0,
        UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = 1 << 1,
        UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = 1 << 2,
        UCT_COMPONENT_ATTR_FIELD_FLAGS = 1 << 3,
    }
    /// Flags of a component. None has any.
    uct_component_flags: u64 {
        UCT_COMPONENT_FLAG_CM = 1 << 0,
        UCT_COMPONENT_FLAG_RKEY_PTR = 1 << 1,
    }
    /// What a device reaches.
    uct_device_type_t: u32 {
        UCT_DEVICE_TYPE_NET = 0,
        UCT_DEVICE_TYPE_SHM = 1,
        UCT_DEVICE_TYPE_ACC = 2,
        UCT_DEVICE_TYPE_SELF = 3,
        UCT_DEVICE_TYPE_LAST = 4,
    }
    /// Flags of a memory domain. It may have `REG` and `NEED_MEMH`.
    uct_md_flags: u64 {
        UCT_MD_FLAG_ALLOC = 1 << 0,
        UCT_MD_FLAG_REG = 1 << 1,
        UCT_MD_FLAG_NEED_MEMH = 1 << 2,
        UCT_MD_FLAG_NEED_RKEY = 1 << 3,
        UCT_MD_FLAG_ADVISE = 1 << 4,
        UCT_MD_FLAG_FIXED = 1 << 5,
        UCT_MD_FLAG_RKEY_PTR = 1 << 6,
        UCT_MD_FLAG_SOCKADDR = 1 << 7,
        UCT_MD_FLAG_INVALIDATE = 1 << 8,
        UCT_MD_FLAG_EXPORTED_MKEY = 1 << 9,
        UCT_MD_FLAG_REG_DMABUF = 1 << 10,
    }
    /// Flags of `uct_md_mem_reg`.
    uct_md_mem_flags: u32 {
        UCT_MD_MEM_FLAG_HIDE_ERRORS = 1 << 3,
        UCT_MD_MEM_ACCESS_REMOTE_PUT = 1 << 5,
        UCT_MD_MEM_ACCESS_REMOTE_GET = 1 << 6,
        UCT_MD_MEM_ACCESS_REMOTE_ATOMIC = 1 << 7,
        UCT_MD_MEM_ACCESS_LOCAL_READ = 1 << 8,
        UCT_MD_MEM_ACCESS_LOCAL_WRITE = 1 << 9,
        UCT_MD_MEM_ACCESS_RMA = 0b11011 << 5,
        UCT_MD_MEM_ACCESS_ALL = 0b11111 << 5,
    }
    /// Fields of `uct_iface_params_t`.
    uct_iface_params_field: u64 {
        UCT_IFACE_PARAM_FIELD_CPU_MASK = 1 << 0,
        UCT_IFACE_PARAM_FIELD_OPEN_MODE = 1 << 1,
        UCT_IFACE_PARAM_FIELD_DEVICE = 1 << 2,
        UCT_IFACE_PARAM_FIELD_STATS_ROOT = 1 << 4,
        UCT_IFACE_PARAM_FIELD_RX_HEADROOM = 1 << 5,
    }
    /// What an interface is opened on.
    uct_iface_open_mode: u64 {
        UCT_IFACE_OPEN_MODE_DEVICE = 1 << 0,
    }
    /// The numbers of the bits in `uct_iface_atomic_caps_t`.
    uct_atomic_op_t: u32 {
        UCT_ATOMIC_OP_ADD = 0,
        UCT_ATOMIC_OP_AND = 1,
        UCT_ATOMIC_OP_OR = 2,
        UCT_ATOMIC_OP_XOR = 3,
        UCT_ATOMIC_OP_SWAP = 4,
        UCT_ATOMIC_OP_CSWAP = 5,
        UCT_ATOMIC_OP_LAST = 6,
    }
}

/// A device's number in the host.
pub type ucs_sys_device_t = u8;
/// A registration.
pub type uct_mem_h = *mut c_void;

/// Settings for a memory domain.
pub struct uct_md_config_t;
/// Settings for an interface.
pub struct uct_iface_config_t;

/// `c + m * x`.
#[repr(C)]
pub struct ucs_linear_func_t {
    pub c: f64,
    pub m: f64,
}

/// A memory domain that can be opened.
#[repr(C)]
pub struct uct_md_resource_desc_t {
    pub md_name: [c_char; UCT_MD_NAME_MAX],
}

/// Facts about a component. The caller gives the room for `md_resources`.
#[repr(C)]
pub struct uct_component_attr_t {
    pub field_mask: u64,
    pub name: [c_char; UCT_COMPONENT_NAME_MAX],
    pub md_resource_count: c_uint,
    pub md_resources: *mut uct_md_resource_desc_t,
    pub flags: u64,
}

/// A transport on a device.
#[repr(C)]
pub struct uct_tl_resource_desc_t {
    pub tl_name: [c_char; UCT_TL_NAME_MAX],
    pub dev_name: [c_char; UCT_DEVICE_NAME_MAX],
    pub dev_type: uct_device_type_t,
    pub sys_device: ucs_sys_device_t,
}

/// What a memory domain can do. Each set of types has a bit for each `ucs_memory_type_t`.
#[repr(C)]
pub struct uct_md_caps_t {
    pub max_alloc: u64,
    pub max_reg: usize,
    pub flags: u64,
    pub reg_mem_types: u64,
    pub detect_mem_types: u64,
    pub alloc_mem_types: u64,
    pub access_mem_types: u64,
}

/// Facts about a memory domain. `reg_cost` gives seconds from bytes.
#[repr(C)]
pub struct uct_md_attr_t {
    pub cap: uct_md_caps_t,
    pub reg_cost: ucs_linear_func_t,
    pub component_name: [c_char; UCT_COMPONENT_NAME_MAX],
    pub rkey_packed_size: usize,
    pub local_cpus: ucs_cpu_set_t,
}

/// The names of a `uct_tl_resource_desc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct uct_iface_device_t {
    pub tl_name: *const c_char,
    pub dev_name: *const c_char,
}

/// What an interface is opened on.
#[repr(C)]
pub union uct_iface_mode_t {
    pub device: uct_iface_device_t,
    pub reserved: [u64; 5],
}

/// What an interface is made from. UCX's goes on with the callbacks of the data path.
#[repr(C)]
pub struct uct_iface_params_t {
    pub field_mask: u64,
    pub cpu_mask: ucs_cpu_set_t,
    pub open_mode: u64,
    pub mode: uct_iface_mode_t,
    pub stats_root: *mut c_void,
    pub rx_headroom: usize,
}

/// The limits of puts or of gets, in bytes.
#[repr(C)]
pub struct uct_iface_rma_caps_t {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_iov: usize,
}

/// The limits of active messages, in bytes.
#[repr(C)]
pub struct uct_iface_am_caps_t {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub min_zcopy: usize,
    pub max_zcopy: usize,
    pub opt_zcopy_align: usize,
    pub align_mtu: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

/// The limits of receives that a device matches.
#[repr(C)]
pub struct uct_iface_tag_recv_caps_t {
    pub min_recv: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
    pub max_outstanding: usize,
}

/// Those of eager sends to them.
#[repr(C)]
pub struct uct_iface_tag_eager_caps_t {
    pub max_short: usize,
    pub max_bcopy: usize,
    pub max_zcopy: usize,
    pub max_iov: usize,
}

/// Those of rendezvous with them.
#[repr(C)]
pub struct uct_iface_tag_rndv_caps_t {
    pub max_zcopy: usize,
    pub max_hdr: usize,
    pub max_iov: usize,
}

/// All are zero, because no transport of rucx matches tags.
#[repr(C)]
pub struct uct_iface_tag_caps_t {
    pub recv: uct_iface_tag_recv_caps_t,
    pub eager: uct_iface_tag_eager_caps_t,
    pub rndv: uct_iface_tag_rndv_caps_t,
}

/// The atomics that can be called, without a result and with one.
#[repr(C)]
pub struct uct_iface_atomic_caps_t {
    pub op_flags: u64,
    pub fop_flags: u64,
}

/// The limits are the transport's own. No flag of an operation is set, since none can be called.
#[repr(C)]
pub struct uct_iface_caps_t {
    pub put: uct_iface_rma_caps_t,
    pub get: uct_iface_rma_caps_t,
    pub am: uct_iface_am_caps_t,
    pub tag: uct_iface_tag_caps_t,
    pub atomic32: uct_iface_atomic_caps_t,
    pub atomic64: uct_iface_atomic_caps_t,
    pub flags: u64,
    pub event_flags: u64,
}

/// Bytes a second: for each process, and for all of a host's together.
#[repr(C)]
pub struct uct_ppn_bandwidth_t {
    pub dedicated: f64,
    pub shared: f64,
}

/// Facts about an interface. Times are in seconds, and nominal.
#[repr(C)]
pub struct uct_iface_attr_t {
    pub cap: uct_iface_caps_t,
    pub device_addr_len: usize,
    pub iface_addr_len: usize,
    pub ep_addr_len: usize,
    pub max_conn_priv: usize,
    pub listen_sockaddr: sockaddr_storage,
    pub overhead: f64,
    pub bandwidth: uct_ppn_bandwidth_t,
    pub latency: ucs_linear_func_t,
    pub priority: u8,
    pub max_num_eps: usize,
    pub dev_num_paths: c_uint,
    pub ctl_device: ucs_sys_device_t,
}
