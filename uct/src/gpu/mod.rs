//! Memory that the processor must not touch: finding out which it is, copying it, and opening it to
//! a local peer or an adapter. A GPU's driver is loaded at run time.
#![allow(unsafe_code, unused_variables, clippy::missing_safety_doc)]

use std::{any::Any, sync::Arc};

use smallvec::SmallVec;
use ucs::{Error, Result, Settings, Status};

use crate::{Access, Md, Memory};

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

/// The context of a driver in which an allocation is worked on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner(u64);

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

/// True if `address` is known to be the host's without asking a driver.
#[inline(always)]
pub fn is_surely_host(address: usize) -> bool {
    true
}

/// Appends the pieces of `len` bytes at `address`: none if `len` is 0. It fails if the bytes start
/// in GPU memory and run past its end.
pub fn locate(address: usize, len: usize, pieces: &mut Pieces) -> Result<()> {
    pieces.extend((len > 0).then_some(Piece { address, len, allocation: None }));
    Ok(())
}

/// One copy. Either address may be the host's.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The first byte that is written.
    pub to: usize,
    /// The first byte that is read.
    pub from: usize,
    /// The number of bytes, above 0.
    pub len: usize,
}

/// One of a context's queues of copies. Each runs in order, and beside the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Into pinned memory.
    ToHost,
    /// Out of it.
    FromHost,
    /// Between devices, or within one. Successive batches may run at the same time.
    Peer,
}

/// Copies that have started. Dropping it waits for their end.
pub struct Pending(());

impl Pending {
    /// Their outcome, if they have ended.
    pub fn poll(&mut self) -> Option<Result<()>> {
        Some(Err(absent()))
    }

    /// Waits for that.
    pub fn wait(self) -> Result<()> {
        Err(absent())
    }
}

/// The most bytes of an [`Export`].
pub const MAX_EXPORT: usize = 200;

/// An allocation, opened to the processes of this host for as long as this lives.
pub struct Export(Vec<u8>);

impl Export {
    /// What a peer hands to [`Gpus::import`].
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A peer's allocation, mapped into a context of this process.
pub struct Import(());

impl Import {
    /// Where `len` bytes at the peer's `address` lie here, if they are within the allocation.
    pub fn locate(&self, address: u64, len: usize) -> Option<usize> {
        None
    }
}

/// A number that processes share if they might import each other's allocations.
pub fn host_id() -> u64 {
    crate::host::Host::current().id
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
        Self { copy: true, ipc: true }
    }
}

/// The process's queues and caches for GPUs. They are made on demand, and end with the last clone.
pub struct Gpus(());

fn absent() -> Error {
    Error::new(Status::NoDevice, "no GPU driver is loaded")
}

impl Gpus {
    /// The one that the process has, or a new one. This loads no driver, and calls none.
    pub fn shared() -> Arc<Self> {
        Arc::new(Self(()))
    }

    /// The kinds of GPU memory that this host has a driver for.
    pub fn kinds(&self) -> Vec<MemoryKind> {
        Vec::new()
    }

    /// Allocates `len` zeroed bytes, with `len` above 0: on that device, or else in the thread's
    /// current context.
    pub fn allocate(&self, kind: MemoryKind, device: Option<u32>, len: usize) -> Result<Memory> {
        Err(absent())
    }

    /// Pins host pages for copies with any device, until the result is dropped.
    pub unsafe fn pin(
        &self,
        owner: Owner,
        address: usize,
        len: usize,
    ) -> Result<Box<dyn Any + Send + Sync>> {
        Err(absent())
    }

    /// Copies, and waits for that. Host memory need not be pinned.
    pub unsafe fn copy(&self, owner: Owner, transfers: &[Transfer]) -> Result<()> {
        Err(absent())
    }

    /// Starts copies that do not depend on each other. Host memory is pinned. After an error, none
    /// is under way.
    pub unsafe fn start(
        &self,
        owner: Owner,
        queue: Queue,
        transfers: &[Transfer],
    ) -> Result<Pending> {
        Err(absent())
    }

    /// Waits for all that has been started in a context's queues to and from the host.
    pub fn drain(&self, owner: Owner) {}

    /// Opens an allocation to local peers. This is cheap after the first time, also if it fails.
    pub fn export(&self, allocation: &Allocation) -> Result<Arc<Export>> {
        Err(absent())
    }

    /// Maps what a peer or this process has exported, for copies in `owner`. The bytes are
    /// untrusted. This is cheap after the first time, also if it fails.
    pub fn import(&self, owner: Owner, export: &[u8]) -> Result<Arc<Import>> {
        Err(absent())
    }

    /// Registers GPU memory with a domain that [reaches it](crate::MdAttr::reaches_gpus). The
    /// result names bytes by their addresses on the device, and covers at least those asked for.
    pub unsafe fn register(
        &self,
        md: &dyn Md,
        (address, len): (usize, usize),
        allocation: &Allocation,
        access: Access,
    ) -> Result<Memory> {
        Err(absent())
    }
}

/// A domain's registrations for single transfers. Each lasts until its allocation is freed.
pub struct Registrations(());

impl Registrations {
    /// An empty cache that holds up to `max_bytes`.
    pub fn new(gpus: &Arc<Gpus>, md: &Arc<dyn Md>, max_bytes: usize) -> Self {
        Self(())
    }

    /// Like [`Gpus::register`], but cheap after the first time, also if it fails. `access` lets no
    /// peer write.
    pub unsafe fn get(
        &self,
        (address, len): (usize, usize),
        allocation: &Allocation,
        access: Access,
    ) -> Result<Arc<Memory>> {
        Err(absent())
    }
}
