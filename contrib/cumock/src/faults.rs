//! The faults of `CUMOCK_FAULTS`.

use crate::abi::{CU_MEM_HANDLE_TYPE_FABRIC, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUresult};
use crate::api::lookup;
use crate::error;

/// An error, and which of the coming events it strikes.
#[derive(Clone, Copy)]
pub struct Trigger {
    code: CUresult,
    first: u64,
    last: u64,
    seen: u64,
}

impl Trigger {
    /// Takes `CODE`, `CODE@N` or `CODE@N+`.
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (code, when) = text.split_once('@').unwrap_or((text, "1+"));
        let code = error::parse(code).ok_or("an error such as OUT_OF_MEMORY, or its number")?;
        let first = when.trim_end_matches('+').parse().ok().filter(|&first| first > 0);
        let first = first.ok_or("@N or @N+ after the error, counting from 1")?;
        Ok(Self { code, first, last: if when.ends_with('+') { u64::MAX } else { first }, seen: 0 })
    }

    pub fn strikes(&mut self) -> Option<CUresult> {
        self.seen += 1;
        (self.first..=self.last).contains(&self.seen).then_some(self.code)
    }
}

pub struct Faults {
    calls: Vec<(String, Trigger)>,
    /// Strikes copies as they run.
    pub sticky: Option<Trigger>,
    pub held: bool,
    pub peer: bool,
    pub dmabuf: bool,
    pub rdma: bool,
    pub pools: bool,
    pub vmm: bool,
    pub fabric: bool,
    pub ordered_writes: bool,
    /// Calls without `Async` return as early as the manual lets them.
    pub late_sync: bool,
    /// Pageable memory is copied as late as pinned memory.
    pub late_pageable: bool,
    /// Of each GPU, in bytes.
    pub memory: usize,
    pub delay: Option<u64>,
    pub host: u8,
}

impl Faults {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut faults = Self {
            calls: Vec::new(),
            sticky: None,
            held: false,
            peer: true,
            dmabuf: true,
            rdma: true,
            pools: true,
            vmm: true,
            fabric: false,
            ordered_writes: true,
            late_sync: false,
            late_pageable: false,
            memory: 80 << 30,
            delay: None,
            host: 0,
        };
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, value) = item.split_once('=').unwrap_or((item, ""));
            faults
                .set(name, value)
                .map_err(|wanted| format!("CUMOCK_FAULTS: \"{item}\": expected {wanted}"))?;
        }
        Ok(faults)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        match (name, value) {
            ("sticky", _) => self.sticky = Some(Trigger::parse(value)?),
            ("copies", "held") => self.held = true,
            ("copies", _) => return Err("held"),
            ("peer", "none") => self.peer = false,
            ("dmabuf", "none") => self.dmabuf = false,
            ("rdma", "none") => (self.rdma, self.dmabuf) = (false, false),
            ("pools", "none") => self.pools = false,
            ("vmm", "none") => self.vmm = false,
            ("peer" | "dmabuf" | "rdma" | "pools" | "vmm", _) => return Err("none"),
            ("fabric", "yes") => self.fabric = true,
            ("fabric", _) => return Err("yes"),
            ("writes", "unordered") => self.ordered_writes = false,
            ("writes", _) => return Err("unordered"),
            ("sync", "late") => self.late_sync = true,
            ("pageable", "late") => self.late_pageable = true,
            ("sync" | "pageable", _) => return Err("late"),
            ("memory", _) => self.memory = size(value).ok_or("a size such as 64m or 2g")?,
            ("delay", _) => {
                self.delay = Some(value.parse::<u32>().map_err(|_| "a whole number")?.into())
            }
            ("host", _) => self.host = value.parse().map_err(|_| "0 to 255")?,
            _ if lookup::exists(name) => {
                self.calls.push((lookup::stem(name).into(), Trigger::parse(value)?))
            }
            _ => {
                return Err(
                    "a function of the driver, or one of sticky, copies, peer, dmabuf, rdma, pools, vmm, fabric, writes, sync, pageable, memory, delay, host",
                );
            }
        }
        Ok(())
    }

    /// The error that this call of `symbol` is to fail with.
    pub fn strikes(&mut self, symbol: &str) -> Option<CUresult> {
        let named = self.calls.iter_mut().filter(|(name, _)| name == lookup::stem(symbol));
        named.fold(None, |code, (_, trigger)| code.or(trigger.strikes()))
    }

    /// The kinds of shareable handle on offer.
    pub fn handle_types(&self) -> u32 {
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            | if self.fabric { CU_MEM_HANDLE_TYPE_FABRIC } else { 0 }
    }
}

fn size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[digits.len()..];
    let power = ["", "k", "m", "g"].iter().position(|it| it.eq_ignore_ascii_case(unit))?;
    digits.parse::<usize>().ok()?.checked_mul(1 << (10 * power))
}
