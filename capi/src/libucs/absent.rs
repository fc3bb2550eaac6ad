//! The internals of `libucs` that UCC imports.
#![allow(unsafe_code, non_upper_case_globals)]

use crate::{
    abi::*,
    libucs::names::{Text, table},
    status::{refuse, unsupported},
};

const UCC: &str = "the internals of libucs that UCC needs";

fn decline(name: &str, what: &str) -> ucs_status_t {
    let remedy = "turn UCC off";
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

declined! { UCC:
    ucs_config_parser_fill_opts ucs_config_parser_set_value ucs_mpool_init ucs_profile_init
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
    ucs_get_system_id ucs_profile_cleanup
    ucs_spinlock_destroy ucs_recursive_spinlock_destroy
}

// UCC's tables hold the addresses of these.
#[unsafe(no_mangle)]
static void_class: [Text; 5] = table(&[]);
#[unsafe(no_mangle)]
static ucs_config_array_string: [Text; 8] = table(&[]);
#[unsafe(no_mangle)]
static ucs_profile_mode_names: [Text; 3] = table(&[]);
