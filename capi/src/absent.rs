//! What rucx does not offer, but must name so that programs load: the UCT C API, which Open MPI 5
//! links for its `uct` BTL, and the internals of `libucs` that UCC imports.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ptr;

use crate::{
    abi::*,
    services::{Text, table},
    status::{refuse, unsupported},
};

const UCT: &str = "the UCT C API";
const UCC: &str = "the internals of libucs that UCC needs";

fn decline(name: &str, what: &str) -> ucs_status_t {
    let remedy = if what == UCC { "turn UCC off" } else { "use UCP" };
    refuse(unsupported(what).context(name).with_remedy(remedy))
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
    uct_component_query uct_worker_create ucs_async_context_create
    uct_md_open uct_md_query uct_md_config_read uct_md_iface_config_read uct_md_query_tl_resources
    uct_md_mem_reg uct_md_mem_dereg uct_md_mkey_pack uct_rkey_unpack uct_rkey_release
    uct_iface_open uct_iface_query uct_iface_get_address uct_iface_get_device_address
    uct_iface_set_am_handler uct_ep_create uct_ep_get_address uct_ep_connect_to_ep
}

fatal! { UCT:
    uct_config_release uct_release_tl_resource_list uct_worker_destroy ucs_async_context_destroy
    uct_md_close uct_iface_close uct_ep_destroy
}

declined! { UCC:
    ucs_config_parser_fill_opts ucs_config_parser_set_value ucs_mpool_init ucs_profile_init
    ucs_str_to_memunits
    ucs_config_clone_allow_list ucs_config_clone_array ucs_config_clone_int
    ucs_config_clone_log_comp ucs_config_clone_string ucs_config_clone_table ucs_config_clone_uint
    ucs_config_clone_ulong
}

fatal! { UCC:
    ucs_config_sscanf_allow_list ucs_config_sscanf_array ucs_config_sscanf_bitmap
    ucs_config_sscanf_bool ucs_config_sscanf_enum ucs_config_sscanf_memunits
    ucs_config_sscanf_string ucs_config_sscanf_table ucs_config_sscanf_uint ucs_config_sscanf_ulong
    ucs_config_sscanf_ulunits
    ucs_config_sprintf_allow_list ucs_config_sprintf_array ucs_config_sprintf_bitmap
    ucs_config_sprintf_bool ucs_config_sprintf_enum ucs_config_sprintf_memunits
    ucs_config_sprintf_string ucs_config_sprintf_uint ucs_config_sprintf_ulong
    ucs_config_sprintf_ulunits
    ucs_config_help_allow_list ucs_config_help_array ucs_config_help_bitmap ucs_config_help_enum
    ucs_config_help_generic ucs_config_help_table ucs_config_doc_nop
    ucs_config_release_allow_list ucs_config_release_array ucs_config_release_nop
    ucs_config_release_string ucs_config_release_table
    ucs_config_parser_print_opts ucs_config_parser_release_opts
    ucs_mpool_cleanup ucs_mpool_get ucs_mpool_put ucs_mpool_params_reset ucs_mpool_hugetlb_malloc
    ucs_mpool_hugetlb_free
    ucs_get_system_id ucs_memunits_range_str ucs_memunits_to_str ucs_profile_cleanup
    ucs_spinlock_destroy ucs_recursive_spinlock_destroy ucs_strncpy_safe
}

// UCC's tables hold the addresses of these.
#[unsafe(no_mangle)]
static void_class: [Text; 5] = table(&[]);
#[unsafe(no_mangle)]
static ucs_config_array_string: [Text; 8] = table(&[]);
#[unsafe(no_mangle)]
static ucs_log_level_names: [Text; 14] = table(&[]);
#[unsafe(no_mangle)]
static ucs_profile_mode_names: [Text; 3] = table(&[]);
