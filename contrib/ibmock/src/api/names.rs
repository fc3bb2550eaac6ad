//! Words for codes, reading sysfs, and the calls that no mock device supports but that programs try.

use super::{code, minus_one};
use crate::process;
use nix::errno::Errno;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

fn pick(names: &[&'static CStr], code: u32) -> *const c_char {
    names.get(code as usize).unwrap_or(&c"unknown").as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"success",
        c"local length error",
        c"local QP operation error",
        c"local EE context operation error",
        c"local protection error",
        c"Work Request Flushed Error",
        c"memory management operation error",
        c"bad response error",
        c"local access error",
        c"remote invalid request error",
        c"remote access error",
        c"remote operation error",
        c"transport retry counter exceeded",
        c"RNR retry counter exceeded",
        c"local RDD violation error",
        c"remote invalid RD request",
        c"aborted error",
        c"invalid EE context number",
        c"invalid EE context state",
        c"fatal error",
        c"response timeout error",
        c"general error",
    ];
    pick(NAMES, status)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_event_type_str(event: u32) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"CQ error",
        c"local work queue catastrophic error",
        c"invalid request local work queue error",
        c"local access violation work queue error",
        c"communication established",
        c"send queue drained",
        c"path migrated",
        c"path migration request error",
        c"local catastrophic error",
        c"port active",
        c"port error",
        c"LID change",
        c"P_Key change",
        c"SM change",
        c"SRQ catastrophic error",
        c"SRQ limit reached",
        c"last WQE reached",
        c"client reregistration",
        c"GID table change",
    ];
    pick(NAMES, event)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_node_type_str(node_type: u32) -> *const c_char {
    match node_type {
        1 => c"InfiniBand channel adapter",
        7 => c"unspecified",
        _ => c"unknown",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_port_state_str(state: u32) -> *const c_char {
    pick(&[c"no state change (NOP)", c"down", c"init", c"armed", c"active"], state)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    process::lock().settings().map_or(c"/sys".as_ptr(), |settings| settings.sysfs().as_ptr())
}

/// Returns the length of the text, without its last newline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_read_sysfs_file(
    directory: *const c_char,
    file: *const c_char,
    out: *mut u8,
    room: usize,
) -> i32 {
    // SAFETY: the C caller passes two strings.
    let parts = [directory, file].map(|part| unsafe { CStr::from_ptr(part) }.to_bytes());
    let read = std::fs::read(OsStr::from_bytes(&parts.join(&b'/')));
    let length =
        read.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(0))).and_then(|text| {
            let text = text.strip_suffix(b"\n").unwrap_or(&text);
            // SAFETY: the C caller has `room` bytes.
            unsafe { super::answer(text, text.len() + 1, out, room as u32) }
                .map(|()| text.len() as i32)
        });
    length.unwrap_or_else(|error| minus_one(Err(error)))
}

macro_rules! unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            code(Err(Errno::EOPNOTSUPP))
        }
    )*};
}

unsupported!(ibv_query_ece ibv_set_ece ibv_query_port_speed ibv_resize_cq ibv_attach_mcast ibv_detach_mcast);
