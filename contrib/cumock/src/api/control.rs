//! Calls of the mock's own, for tests and the mock adapter to find with `dlsym`.

use super::In;
use crate::error::INVALID_VALUE;
use crate::faults::Faults;
use crate::memory::Kind;
use crate::space::page_size;
use crate::{counts, process, report};
use std::ffi::{c_char, c_int};
use std::os::fd::IntoRawFd;

/// The count of that name. An unknown name aborts, since any value returned for it could pass a test.
#[unsafe(no_mangle)]
pub extern "C" fn cumock_count(name: In<c_char>) -> u64 {
    let name = name.text().unwrap_or_default();
    let count = process::lock().ok().and_then(|mut driver| counts::read(&mut driver, &name));
    count.unwrap_or_else(|| {
        report::print("error", format_args!("cumock_count: nothing is called \"{name}\""));
        std::process::abort()
    })
}

/// Starts `pinned_peak` anew from what is pinned now.
#[unsafe(no_mangle)]
pub extern "C" fn cumock_reset_peak() {
    if let Ok(mut driver) = process::lock() {
        driver.memory.reset_peak();
    }
}

/// Replaces this process's faults. Returns 0, or `EINVAL` after saying what is wrong with `text`.
#[unsafe(no_mangle)]
pub extern "C" fn cumock_set_faults(text: In<c_char>) -> c_int {
    let set = text.text().and_then(|text| {
        let faults = Faults::parse(&text).map_err(|why| {
            report::print("error", format_args!("{why}"));
            INVALID_VALUE
        })?;
        process::lock().map(|mut driver| driver.set_faults(faults))
    });
    if set.is_ok() { 0 } else { libc::EINVAL }
}

/// What the kernel's peer-memory module would find at `addr`: a dma-buf of the pages around the range, -1 for host
/// memory, or -2 for GPU memory that no adapter can pin.
#[unsafe(no_mangle)]
pub extern "C" fn cumock_peer_memory(addr: usize, len: usize) -> c_int {
    let Some(Ok(mut driver)) = process::is_running().then(process::lock) else { return -1 };
    let start = addr - addr % page_size();
    let Some(end) = addr.checked_add(len).and_then(|it| it.checked_next_multiple_of(page_size()))
    else {
        return -1;
    };
    match driver.memory.last_in(start..end).map(|it| &it.kind) {
        None | Some(Kind::Pinned(_) | Kind::Registered) => -1,
        _ if !driver.settings.faults.rdma => -2,
        _ => driver.dma_buf(start, end - start).map_or(-2, IntoRawFd::into_raw_fd),
    }
}
