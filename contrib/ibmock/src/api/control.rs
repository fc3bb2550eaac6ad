//! Calls of the mock's own, for tests to find with `dlsym`.

use super::code;
use crate::faults::Faults;
use crate::settings::Settings;
use crate::{counts, process, report};
use std::ffi::{CStr, c_char};

/// The count of that name. An unknown name aborts, since any value returned for it could pass a test.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibmock_count(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    count(&unsafe { CStr::from_ptr(name) }.to_string_lossy())
}

fn count(name: &str) -> u64 {
    counts::read(name).unwrap_or_else(|why| {
        report::print("error", format_args!("ibmock_count: {why}"));
        std::process::abort()
    })
}

/// How often this process has called `ibv_post_send` or `ibv_wr_complete`.
#[unsafe(no_mangle)]
pub extern "C" fn ibmock_doorbell_count() -> u64 {
    count("doorbells")
}

/// How many address handles this process holds.
#[unsafe(no_mangle)]
pub extern "C" fn ibmock_ah_count() -> u64 {
    count("address_handles")
}

/// Replaces this process's faults. Returns 0, or `EINVAL` after saying what is wrong with `text`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibmock_set_faults(text: *const c_char) -> i32 {
    // SAFETY: the caller passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let mut process = process::lock();
    let parse = |settings: &mut Settings| {
        Faults::parse(&text, settings.profile).map_err(|why| process::bad_setting(&why))
    };
    code(process.settings().and_then(parse).and_then(|faults| {
        let change = |settings: &mut Settings| settings.replace_faults(faults);
        if let Some(nic) = process.nic() {
            nic.run();
            nic.adapter.reconfigure(change);
            return Ok(());
        }
        let settings = process.settings()?;
        change(settings);
        settings.publish().map_err(|why| process::bad_setting(&why))
    }))
}

/// How many complaints of misuse this process has drawn.
#[unsafe(no_mangle)]
pub extern "C" fn ibmock_misuse_count() -> u64 {
    report::count()
}
