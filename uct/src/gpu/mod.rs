//! Memory that the processor must not touch: finding out which it is, copying it, and opening it to
//! a local peer or an adapter. A GPU's driver is loaded at run time.
//!
//! `cuda` implements the `driver` trait, and nothing else here names a vendor's call. [`locate`]
//! tells the pieces of a buffer, and [`Gpus`] works on them.
#![allow(unsafe_code)]

mod broker;
mod cache;
mod context;
mod copy;
mod cuda;
mod detect;
mod driver;
mod export;
mod import;
mod info;
mod memory;
mod register;
mod sweep;
pub(crate) mod wire;

use std::{
    fmt,
    sync::{Arc, Weak},
};

use smallvec::SmallVec;
use ucs::{PerProcess, Settings};

pub use context::Owner;
pub use copy::{Pending, Queue, Transfer};
pub use detect::{is_absent, is_installed, is_surely_host, locate};
pub use export::{Export, MAX_EXPORT};
pub use import::Import;
pub use info::{Distance, DriverInfo, GpuInfo, devices, driver, has_peer_memory};
pub(crate) use info::{current_device, has_peer_memory_in};
pub use register::{DmaBuf, Registrations};

use crate::{Usage, usage};

/// The one vendor that there is a driver for.
const VENDOR: &driver::Vendor = &cuda::VENDOR;

/// Where a buffer's bytes lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Memory that the processor reaches, pinned or not.
    #[default]
    Host,
    /// A CUDA device's own memory.
    Cuda,
    /// Memory that CUDA moves between the host and its devices.
    CudaManaged,
}

/// The name that UCX's tools have for it.
impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::CudaManaged => "cuda-managed",
        })
    }
}

/// How GPU memory was allocated, which decides how it is shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// In a context.
    Ordinary,
    /// In a context, to be moved between the host and the devices.
    Managed,
    /// From a pool, in stream order.
    Pooled,
    /// As one mapping in a range of addresses that the application has reserved.
    Virtual,
}

/// Contiguous GPU memory that is freed, exported and registered as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// Never [`MemoryKind::Host`].
    pub kind: MemoryKind,
    /// The device's number in this process.
    pub device: u32,
    /// Its context.
    pub owner: Owner,
    /// Its first byte.
    pub start: usize,
    /// The number of bytes.
    pub len: usize,
    /// No later allocation of this process has it again.
    pub id: u64,
    pub(crate) origin: Origin,
}

impl Allocation {
    /// Whether processors may touch it at any time, though slowly.
    pub fn admits_processors(&self) -> bool {
        self.kind == MemoryKind::CudaManaged
            && detect::driver().is_ok_and(|driver| driver.shares_managed(self.device))
    }
}

/// Contiguous bytes in one allocation, or on the host.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// The first byte.
    pub address: usize,
    /// The number of bytes.
    pub len: usize,
    /// `None` on the host.
    pub allocation: Option<Allocation>,
}

/// Pieces, laid end to end.
pub type Pieces = SmallVec<[Piece; 1]>;

/// A number that processes share if they may have the same GPUs, also from different containers.
pub fn host_id() -> u64 {
    crate::host::Host::current().kernel
}

/// What `UCX_TLS` allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowed {
    /// GPU buffers at all. Only a list that avoids `cuda_copy` by name forbids them.
    pub copy: bool,
    /// Copies between the GPU memory of local processes.
    pub ipc: bool,
}

impl Allowed {
    /// Reads the settings.
    pub fn new(settings: &Settings) -> Self {
        let allows = |name| usage(&settings.tls, name).contains(Usage::DATA);
        let copy = !settings.tls.negated || allows("cuda_copy");
        Self { copy, ipc: copy && allows("cuda_ipc") }
    }
}

/// The process's queues and caches for GPUs. They are made on demand, and end with the last clone.
///
/// A call that takes an [`Owner`] needs that of an allocation that has not been freed.
pub struct Gpus {
    /// The first to be dropped, so that its thread has let go of the caches.
    sweeper: sweep::Sweeper,
    exports: Arc<export::Exports>,
    imports: Arc<import::Imports>,
    contexts: Arc<context::Contexts>,
}

impl Gpus {
    /// The one that the process has, or a new one. This neither loads a driver nor starts one.
    ///
    /// If the thread has a current context, its synchronous copies end before they return from now
    /// on. On the first transfer that would come too late, and could deadlock with a launch.
    pub fn shared() -> Arc<Self> {
        static SHARED: PerProcess<Weak<Gpus>> = PerProcess::new();
        detect::probe();
        if let Ok(driver) = detect::driver()
            && driver.current().is_ok_and(|context| context.is_some())
        {
            // SAFETY: the context is current.
            unsafe { driver.order_context() };
        }
        let mut known = SHARED.lock();
        known.upgrade().unwrap_or_else(|| {
            let fresh = Arc::new(Self {
                sweeper: sweep::Sweeper::default(),
                exports: Arc::default(),
                imports: Arc::default(),
                contexts: Arc::default(),
            });
            *known = Arc::downgrade(&fresh);
            fresh
        })
    }

    /// The kinds of GPU memory that this host has a driver for.
    pub fn kinds(&self) -> Vec<MemoryKind> {
        if is_installed() { VENDOR.kinds.into() } else { Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ucx_tls_decides_on_copies_and_ipc() {
        for (tls, copy, ipc) in [
            ("all", true, true),
            ("tcp,sm", true, false),
            ("tcp,cuda", true, true),
            ("tcp,cuda_copy,gdr_copy", true, false),
            ("rc,CUDA_IPC", true, true),
            ("^tcp,gdr_copy", true, true),
            ("^cuda_ipc", true, false),
            ("^cuda_copy", false, false),
            ("^cuda", false, false),
        ] {
            let mut settings = Settings::default();
            settings.set("TLS", tls).unwrap();
            assert_eq!(Allowed::new(&settings), Allowed { copy, ipc }, "{tls}");
        }
    }
}
