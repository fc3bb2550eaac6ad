//! The machine that the environment describes.

use crate::abi::{CUdevice, CUuuid};
use crate::error::{INVALID_DEVICE, Result};
use crate::faults::Faults;
use std::fmt;
use std::ops::RangeInclusive;

pub const MAX_DEVICES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub struct BusId {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

impl BusId {
    /// Takes `domain:bus:device.function`, where the first and the last may be missing.
    pub fn parse(text: &str) -> Option<Self> {
        let numbers = text.strip_suffix(".0").unwrap_or(text).split(':');
        let numbers: Option<Vec<_>> = numbers.map(|it| u32::from_str_radix(it, 16).ok()).collect();
        match numbers?[..] {
            [domain, bus, device] => Some(Self { domain, bus, device }),
            [bus, device] => Some(Self { domain: 0, bus, device }),
            _ => None,
        }
    }
}

/// In capitals, as the driver has it. Sysfs has small letters.
impl fmt::Display for BusId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:04X}:{:02X}:{:02X}.0", self.domain, self.bus, self.device)
    }
}

pub struct Settings {
    pub version: i32,
    /// One for each GPU of the host, visible or not.
    pub bus_ids: Vec<BusId>,
    /// The GPU of each ordinal.
    pub visible: Vec<u8>,
    pub stats: Option<String>,
    pub faults: Faults,
    delay: u64,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.is_empty())
}

fn number(
    name: &str,
    default: u64,
    range: RangeInclusive<u64>,
) -> std::result::Result<u64, String> {
    let Some(text) = variable(name) else { return Ok(default) };
    let wrong = || format!("{name}: \"{text}\": expected {} to {}", range.start(), range.end());
    text.parse().ok().filter(|number| range.contains(number)).ok_or_else(wrong)
}

impl Settings {
    pub fn from_env() -> std::result::Result<Self, String> {
        let gpus = number("CUMOCK_DEVICES", 2, 0..=MAX_DEVICES as u64)? as u32;
        // The mock fabric's sysfs has these too.
        let mut bus_ids: Vec<_> =
            (0..gpus).map(|gpu| BusId { domain: 0, bus: 0xe0 + gpu, device: 0 }).collect();
        let given = variable("CUMOCK_PCI").unwrap_or_default();
        for (bus_id, text) in bus_ids.iter_mut().zip(given.split_terminator(',')) {
            *bus_id = BusId::parse(text)
                .ok_or(format!("CUMOCK_PCI: \"{text}\": expected a bus id such as 0000:1b:00.0"))?;
        }
        let mut settings = Self {
            version: number("CUMOCK_VERSION", 13000, 11000..=99999)? as i32,
            bus_ids,
            visible: (0..gpus as u8).collect(),
            stats: variable("CUMOCK_STATS"),
            faults: Faults::parse(&variable("CUMOCK_FAULTS").unwrap_or_default())?,
            delay: number("CUMOCK_DELAY", 2, 0..=u32::MAX.into())?,
        };
        if let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") {
            // The driver stops at the first entry that names no GPU.
            settings.visible = list.split(',').map_while(|it| settings.named(it.trim())).collect();
        }
        Ok(settings)
    }

    /// The GPU with that number, or the only one whose UUID starts so.
    fn named(&self, name: &str) -> Option<u8> {
        let digits = name.strip_prefix("GPU-").map(|digits| digits.replace('-', ""));
        let mut found = (0..self.bus_ids.len() as u8).filter(|&gpu| match &digits {
            Some(digits) => {
                format!("{:032x}", u128::from_be_bytes(self.uuid(gpu).bytes)).starts_with(digits)
            }
            None => name.parse() == Ok(gpu),
        });
        found.next().filter(|_| found.next().is_none())
    }

    pub fn uuid(&self, gpu: u8) -> CUuuid {
        let mut bytes = *b"....cumock-gpu..";
        bytes[..4].copy_from_slice(&[0xc0 + gpu, self.faults.host, 0, 0xff]);
        CUuuid { bytes }
    }

    pub fn gpu(&self, device: CUdevice) -> Result<u8> {
        self.visible.get(device as usize).copied().ok_or(INVALID_DEVICE)
    }

    pub fn ordinal(&self, gpu: u8) -> Option<CUdevice> {
        self.visible.iter().position(|&it| it == gpu).map(|index| index as CUdevice)
    }

    /// Whether `device` can map the memory of `gpu`.
    pub fn reaches(&self, device: CUdevice, gpu: u8) -> bool {
        self.gpu(device) == Ok(gpu) || self.faults.peer
    }

    pub fn delay(&self) -> u64 {
        self.faults.delay.unwrap_or(self.delay)
    }
}
