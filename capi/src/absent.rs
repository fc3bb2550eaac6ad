//! What rucx does not offer, but must name so that programs load: the UCT C API, which Open MPI 5
//! links for its `uct` BTL.
#![allow(unsafe_code)]

use std::ptr;

use crate::{
    abi::*,
    status::{refuse, unsupported},
};

const UCT: &str = "the UCT C API";

fn decline(name: &str, what: &str) -> ucs_status_t {
    refuse(unsupported(what).context(name).with_remedy("use UCP"))
}

/// Functions that return a status. They ignore their arguments, which the caller removes.
macro_rules! declined {
    ($what:ident: $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ucs_status_t {
            decline(stringify!($name), $what)
        }
    )*};
}

/// Functions that have no way to return an error.
macro_rules! fatal {
    ($what:ident: $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ! {
            decline(stringify!($name), $what);
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(1) }
        }
    )*};
}

/// An empty list, on which Open MPI turns its `uct` BTL off.
#[unsafe(no_mangle)]
unsafe extern "C" fn uct_query_components(
    components: *mut *mut c_void,
    count: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { (*components, *count) = (ptr::null_mut(), 0) };
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn uct_release_component_list(_components: *mut c_void) {}

declined! { UCT:
    uct_component_query uct_worker_create
    uct_md_open uct_md_query uct_md_config_read uct_md_iface_config_read uct_md_query_tl_resources
    uct_md_mem_reg uct_md_mem_dereg uct_md_mkey_pack uct_rkey_unpack uct_rkey_release
    uct_iface_open uct_iface_query uct_iface_get_address uct_iface_get_device_address
    uct_iface_set_am_handler uct_ep_create uct_ep_get_address uct_ep_connect_to_ep
}

fatal! { UCT:
    uct_config_release uct_release_tl_resource_list uct_worker_destroy
    uct_md_close uct_iface_close uct_ep_destroy
}
