//! What has happened in this process, and what it holds now.

use crate::abi::CUdevice;
use crate::api::lookup;
use crate::driver::Driver;
use crate::memory::{Allocation, Kind};
use crate::settings::MAX_DEVICES;
use crate::{report, thread};
use std::collections::HashMap;

#[derive(Clone, Copy)]
pub enum Count {
    Copies,
    BytesH2d,
    BytesD2h,
    BytesD2d,
    BytesH2h,
    BytesIpc,
    PageableCopies,
    ContextsStarted,
    HostFunctions,
    DefaultStreamUses,
    ContextWaits,
    ImplicitWaits,
}

/// In the order of `Count`.
const TOTALS: [&str; 12] = [
    "copies",
    "bytes_h2d",
    "bytes_d2h",
    "bytes_d2d",
    "bytes_h2h",
    "bytes_ipc",
    "pageable_copies",
    "contexts_started",
    "host_functions",
    "default_stream_uses",
    "context_waits",
    "implicit_waits",
];

const BY_DEVICE: [&str; 7] = [
    "pinned_bytes",
    "device_bytes",
    "ipc_mappings",
    "streams",
    "events",
    "contexts",
    "pending_copies",
];

const BY_PROCESS: [&str; 5] =
    ["calls", "pinned_peak", "lingering_bytes", "context_depth", "misuses"];

#[derive(Default)]
pub struct Counts {
    calls: HashMap<&'static str, u64>,
    totals: [[u64; TOTALS.len()]; MAX_DEVICES],
}

impl Counts {
    pub fn call(&mut self, symbol: &'static str) {
        *self.calls.entry(symbol).or_default() += 1;
    }

    pub fn add(&mut self, count: Count, device: CUdevice, amount: usize) {
        self.totals[device as usize][count as usize] += amount as u64;
    }

    fn calls_of(&self, name: &str) -> u64 {
        let named = |symbol: &str| symbol == name || lookup::stem(symbol) == name;
        self.calls.iter().filter(|(symbol, _)| named(symbol)).map(|(_, calls)| calls).sum()
    }
}

fn of_device(driver: &Driver, name: &str, device: CUdevice) -> Option<u64> {
    if let Some(index) = TOTALS.iter().position(|&it| it == name) {
        return Some(driver.counts.totals[device as usize][index]);
    }
    let memory = || driver.memory.iter().filter(|it| it.device == device);
    let is_opened = |it: &&Allocation| it.origin.is_some();
    Some(match name {
        "pinned_bytes" => memory().filter(|it| it.is_host()).map(|it| it.len).sum(),
        "device_bytes" => {
            let own = |it: &&Allocation| !it.is_host() && !is_opened(it);
            let unmapped = |it: &&Allocation| !matches!(it.kind, Kind::Mapped { .. });
            let allocated: usize = memory().filter(own).filter(unmapped).map(|it| it.len).sum();
            allocated + driver.memory.created_bytes(device)
        }
        "ipc_mappings" => memory().filter(is_opened).count(),
        "streams" => driver.streams.created(device),
        "events" => driver.streams.events.values().filter(|it| it.device == device).count(),
        "contexts" => driver.contexts.active(device),
        "pending_copies" => driver.streams.pending_copies(device),
        _ => return None,
    } as u64)
}

/// The count of that name, which may end in `/` and a device's ordinal.
pub fn read(driver: &mut Driver, name: &str) -> Option<u64> {
    if let Some((name, device)) = name.split_once('/') {
        let device = device.parse().ok().filter(|&it| driver.settings.gpu(it).is_ok())?;
        return of_device(driver, name, device);
    }
    Some(match name {
        "calls" => driver.counts.calls.values().sum(),
        "pinned_peak" => driver.memory.pinned_peak as u64,
        "lingering_bytes" => driver.memory.heap.lingering_bytes() as u64,
        "context_depth" => thread::depth() as u64,
        "misuses" => report::count(),
        _ if lookup::exists(name) => driver.counts.calls_of(name),
        _ => {
            let devices = 0..driver.settings.visible.len().max(1) as CUdevice;
            return devices.map(|device| of_device(driver, name, device)).sum();
        }
    })
}

/// Every count, and the calls of each function that was called, as lines of a name and a number.
pub fn all(driver: &mut Driver) -> String {
    let mut called: Vec<_> = driver.counts.calls.keys().map(|it| lookup::stem(it)).collect();
    called.sort_unstable();
    called.dedup();
    let names = BY_PROCESS.into_iter().chain(TOTALS).chain(BY_DEVICE).chain(called);
    names.filter_map(|name| Some(format!("{name} {}\n", read(driver, name)?))).collect()
}
