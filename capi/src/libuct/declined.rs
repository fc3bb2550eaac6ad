//! UCT's data path. Our header leaves it out, but Open MPI 5 needs its names to load, and a program
//! that was built against UCX may call it without looking at the flags.
#![allow(unsafe_code)]

use crate::{
    abi::*,
    status::{refuse, unsupported},
};

fn decline(name: &str) -> ucs_status_t {
    refuse(unsupported("UCT's data path").context(name).with_remedy("use UCP"))
}

/// These ignore their arguments, which the caller removes.
macro_rules! declined {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ucs_status_t {
            decline(stringify!($name))
        }
    )*};
}

// `uct_ep_destroy` returns nothing, and no endpoint exists that it could be given.
declined! {
    uct_md_mkey_pack uct_rkey_unpack uct_rkey_release
    uct_iface_get_address uct_iface_get_device_address uct_iface_set_am_handler
    uct_iface_event_fd_get uct_iface_event_arm
    uct_ep_create uct_ep_get_address uct_ep_connect_to_ep uct_ep_destroy
}

/// The table at the start of an interface, through which UCX's inline functions call.
pub type Operations = [extern "C" fn() -> c_int; 50];

/// The place of `iface_progress`, which returns a count where the others return a status.
const PROGRESS: usize = 42;

pub fn operations() -> Operations {
    extern "C" fn operation() -> c_int {
        decline("an operation on an interface").into()
    }
    extern "C" fn progress() -> c_int {
        0
    }
    let mut table: Operations = [operation; _];
    table[PROGRESS] = progress;
    table
}
