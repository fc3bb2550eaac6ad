//! The part of `-d` that is about GPUs. A host without a driver has none.

use serde_json::{Value, json};
use ucs::{Error, Result};
use uct::{Found, gpu};

use super::Page;
use crate::gpus::Nearest;

/// UCX's names for the ways of GPU memory, each with its memory domain. Scripts look for them.
pub const TRANSPORTS: [(&str, &str); 2] = [("cuda_copy", "cuda_cpy"), ("cuda_ipc", "cuda_ipc")];

/// Gives why the driver cannot be used, if that is so and worth saying.
pub fn describe(page: &mut Page, adapters: &[&Found], only: Option<&str>) -> Option<Error> {
    page.member("gpus", Vec::<Value>::new());
    let is_asked = only.is_some_and(is_transport);
    let is_wanted = is_asked || (only.is_none() && gpu::is_installed());
    is_wanted.then(|| list(page, adapters, only).err()).flatten()
}

pub fn is_transport(name: &str) -> bool {
    TRANSPORTS.iter().any(|it| it.0.eq_ignore_ascii_case(name))
}

fn list(page: &mut Page, adapters: &[&Found], only: Option<&str>) -> Result<()> {
    let (gpus, driver) = (gpu::devices()?, gpu::driver()?);
    for (transport, domain) in TRANSPORTS {
        if only.is_none_or(|only| only.eq_ignore_ascii_case(transport)) {
            page.line(format_args!("# Memory domain: {domain}\n#     Component: {domain}"));
            page.line(format_args!("#\n#      Transport: {transport}\n#         Device: cuda\n#"));
        }
    }
    let version = format!("{}.{}", driver.version.0, driver.version.1);
    page.line(format_args!("# {} {version} driver: {}\n#", driver.name, driver.file.display()));
    let row = |cells: [&str; 5]| {
        let [number, address, memory, model, nearest] = cells;
        format!("# {number:<4} {address:<13} {memory:<8} {model:<24} {nearest}")
    };
    page.line(row(["GPU", "PCI address", "Memory", "Model", "Nearest adapters"]));
    let mut members = Vec::new();
    for gpu in &gpus {
        let nearest = Nearest::to(gpu, adapters.iter().copied());
        let memory = format!("{:.0} GiB", gpu.memory as f64 / f64::from(1 << 30));
        let number = gpu.number.to_string();
        page.line(row([&number, &gpu.pci_address, &memory, &gpu.name, &nearest.to_string()]));
        members.push(json!({
            "number": gpu.number,
            "name": gpu.name,
            "uuid": gpu.uuid,
            "pci_address": gpu.pci_address,
            "memory_bytes": gpu.memory,
            "dmabuf": gpu.has_dmabuf,
            "gpudirect": gpu.has_gpudirect,
            "nearest_adapters": nearest.distance.map_or(Vec::new(), |_| nearest.devices()),
            "distance": nearest.distance.map(|it| it.to_string()),
        }));
    }
    page.line("#");
    page.member("gpus", members);
    page.member("gpu_driver", json!({ "name": driver.name, "version": version, "file": driver.file.display().to_string() }));
    Ok(())
}
