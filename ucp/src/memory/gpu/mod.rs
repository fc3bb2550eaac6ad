//! Buffers that lie wholly or partly in GPU memory, which the processor must not touch.
//!
//! A [`Reader`] and a [`Writer`] pass such a buffer through pinned memory in chunks, and keep a few
//! copies under way while the lane works on another chunk. They wait for a copy only when its
//! chunk is due, so the protocols above them see an ordinary source or target. Where an adapter
//! can reach the buffer itself, they hand out its ranges in place.

mod layout;
pub(crate) mod own;
mod reach;
mod reader;
mod staging;
mod writer;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use ucs::{Error, Result, Settings, Status};
use uct::gpu::{Allocation, Allowed, Export, Gpus};

pub(crate) use layout::{Layout, PeerCopy};
pub(crate) use reach::{Reachable, registered};
pub(crate) use reader::Reader;
pub(crate) use staging::{LONGEST_CHUNK, slot_size};
pub(crate) use writer::Writer;

/// What a context has for GPU memory.
pub(crate) struct Gpu {
    pub gpus: Arc<Gpus>,
    pub allowed: Allowed,
    pub host_id: u64,
    staging: staging::Staging,
    has_warned: AtomicBool,
}

impl Gpu {
    pub fn new(settings: &Settings) -> Self {
        let (gpus, allowed) = (Gpus::shared(), Allowed::new(settings));
        Self {
            gpus,
            allowed,
            host_id: uct::gpu::host_id(),
            staging: staging::Staging::default(),
            has_warned: false.into(),
        }
    }

    /// Fails if the settings forbid GPU memory.
    pub fn admit(&self) -> Result<()> {
        self.allowed.copy.then_some(()).ok_or_else(|| {
            Error::new(Status::Unsupported, "the buffer is in GPU memory, which UCX_TLS rules out")
                .with_remedy("take ^cuda and ^cuda_copy out of UCX_TLS")
        })
    }

    /// An export for each of the buffer's pieces, if all of them can be opened to local peers.
    pub fn export(&self, layout: &Layout) -> Option<Vec<Arc<Export>>> {
        (self.allowed.ipc && layout.is_resident()).then_some(())?;
        let export = |allocation: Option<Allocation>| {
            self.gpus.export(&allocation?).map_err(|error| self.warn_unshared(&error)).ok()
        };
        layout.pieces(0..layout.len()).map(|(_, piece)| export(piece.allocation)).collect()
    }

    /// Says once that GPU memory could not be shared within the host.
    pub fn warn_unshared(&self, error: &Error) {
        // The stand-in leaves alone what could keep it waiting, which is no lasting loss.
        if error.status() != Status::Busy && !self.has_warned.swap(true, Relaxed) {
            ucs::log!(Warn, "cuda_ipc is not used for some memory, which is slower: {error}");
        }
    }
}
