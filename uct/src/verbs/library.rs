//! Loads libibverbs and libefa on first use, and never unloads them.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use libloading::Library;
use ucs::{Error, Result, Status};

use super::sys::*;

macro_rules! library {
    ($(#[$doc:meta])* $name:ident $file:literal {
        $($field:ident($($arg:ty),*) $(-> $result:ty)?;)*
    } optional {
        $($maybe:ident($($maybe_arg:ty),*) -> $maybe_result:ty;)*
    }) => {
        $(#[$doc])*
        pub(crate) struct $name {
            $(pub $field: unsafe extern "C" fn($($arg),*) $(-> $result)?,)*
            $(pub $maybe: Option<unsafe extern "C" fn($($maybe_arg),*) -> $maybe_result>,)*
        }

        impl $name {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: these are the library's own signatures, and it is leaked, so that its
                // functions stay valid.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new($file)?);
                    Ok(Self {
                        $($field: *library.get(stringify!($field).as_bytes())?,)*
                        $($maybe: library.get(stringify!($maybe).as_bytes()).ok().map(|f| *f),)*
                    })
                }
            }
        }
    };
}

library! {
    /// The functions of libibverbs.
    Verbs "libibverbs.so.1" {
        ibv_get_device_list(*mut c_int) -> *mut *mut Device;
        ibv_free_device_list(*mut *mut Device);
        ibv_open_device(*mut Device) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
        ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
        ibv_query_gid(*mut Context, u8, c_int, *mut Gid) -> c_int;
        ibv_query_pkey(*mut Context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        ibv_ack_async_event(*mut AsyncEvent);
        ibv_fork_init() -> c_int;
        ibv_alloc_pd(*mut Context) -> *mut Pd;
        ibv_dealloc_pd(*mut Pd) -> c_int;
        ibv_reg_mr(*mut Pd, *mut c_void, usize, u32) -> *mut Mr;
        ibv_dereg_mr(*mut Mr) -> c_int;
        ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
        ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
        ibv_create_cq(*mut Context, c_int, *mut c_void, *mut CompChannel, c_int) -> *mut Cq;
        ibv_destroy_cq(*mut Cq) -> c_int;
        ibv_get_cq_event(*mut CompChannel, *mut *mut Cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut Cq, u32);
        ibv_create_srq(*mut Pd, *mut SrqInitAttr) -> *mut Srq;
        ibv_destroy_srq(*mut Srq) -> c_int;
        ibv_create_qp(*mut Pd, *mut QpInitAttr) -> *mut Qp;
        ibv_modify_qp(*mut Qp, *mut QpAttr, u32) -> c_int;
        ibv_destroy_qp(*mut Qp) -> c_int;
        ibv_create_ah(*mut Pd, *mut AhAttr) -> *mut Ah;
        ibv_destroy_ah(*mut Ah) -> c_int;
    } optional {
        ibv_is_fork_initialized() -> u32;
        ibv_reg_mr_iova2(*mut Pd, *mut c_void, usize, u64, u32) -> *mut Mr;
        ibv_reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, c_int) -> *mut Mr;
        ibv_qp_to_qp_ex(*mut Qp) -> *mut QpEx;
        _ibv_query_gid_table(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
    }
}

library! {
    /// The functions of libefa.
    Efa "libefa.so.1" {
        efadv_query_device(*mut Context, *mut EfadvDeviceAttr, u32) -> c_int;
        efadv_create_qp_ex(*mut Context, *mut QpInitAttrEx, *mut EfadvQpInitAttr, u32) -> *mut Qp;
    } optional {}
}

fn missing(error: libloading::Error, packages: &str) -> Error {
    Error::new(Status::NoDevice, format!("cannot load {error}"))
        .with_remedy(format!("to use RDMA devices, install rdma-core ({packages})"))
}

/// libibverbs, made safe against `fork` where the kernel does not see to that.
pub(crate) fn verbs() -> Result<&'static Verbs> {
    static LOADED: OnceLock<Result<Verbs>> = OnceLock::new();
    let loaded = LOADED.get_or_init(|| {
        let verbs = Verbs::load().map_err(|error| {
            missing(error, "libibverbs1 and ibverbs-providers on Debian, libibverbs on RHEL")
        })?;
        // SAFETY: neither call takes arguments.
        let unsafe_to_fork = unsafe {
            verbs.ibv_is_fork_initialized.is_none_or(|status| status() != FORK_UNNEEDED)
                && (verbs.ibv_fork_init)() != 0
        };
        if unsafe_to_fork {
            ucs::log!(Info, "ibv_fork_init failed: set RDMAV_FORK_SAFE=1 if this process forks");
        }
        Ok(verbs)
    });
    loaded.as_ref().map_err(Error::clone)
}

/// libefa. Only EFA devices need it.
pub(crate) fn efa() -> Result<&'static Efa> {
    static LOADED: OnceLock<Result<Efa>> = OnceLock::new();
    let load = || Efa::load().map_err(|error| missing(error, "ibverbs-providers on Debian"));
    LOADED.get_or_init(load).as_ref().map_err(Error::clone)
}
