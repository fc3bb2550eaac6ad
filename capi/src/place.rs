//! Which memory a buffer lies in: by the program's word, by its `memh`, or by asking the driver.
#![allow(unsafe_code)]

use ucp::{
    Context, MemoryKind,
    raw::{
        Done, Source, Span, Target, Width,
        gpu::{self, Piece, Pieces},
    },
};
use ucs::Result;

use crate::{abi::*, convert, status::unsupported};

/// The number that means "unknown" differs between UCX releases, so only those count that mean a
/// GPU in every release that has them.
#[inline(always)]
pub fn is_gpu(memory_type: ucs_memory_type_t) -> bool {
    matches!(
        memory_type,
        UCS_MEMORY_TYPE_CUDA
            ..=UCS_MEMORY_TYPE_ROCM_MANAGED
                | UCS_MEMORY_TYPE_ZE_DEVICE
                | UCS_MEMORY_TYPE_ZE_MANAGED
    )
}

/// The kind that a program has named, or `None` if that leaves it open.
pub fn kind_of(memory_type: ucs_memory_type_t) -> Result<Option<MemoryKind>> {
    let foreign = |what| Err(unsupported(what).with_remedy("copy the data to host memory first"));
    match memory_type {
        UCS_MEMORY_TYPE_HOST => Ok(Some(MemoryKind::Host)),
        UCS_MEMORY_TYPE_CUDA => Ok(Some(MemoryKind::Cuda)),
        UCS_MEMORY_TYPE_CUDA_MANAGED => Ok(Some(MemoryKind::CudaManaged)),
        UCS_MEMORY_TYPE_ROCM | UCS_MEMORY_TYPE_ROCM_MANAGED => foreign("ROCm memory"),
        UCS_MEMORY_TYPE_ZE_DEVICE | UCS_MEMORY_TYPE_ZE_MANAGED => foreign("Level Zero memory"),
        _ => Ok(None),
    }
}

/// The reverse.
pub fn type_of(kind: MemoryKind) -> ucs_memory_type_t {
    match kind {
        MemoryKind::Host => UCS_MEMORY_TYPE_HOST,
        MemoryKind::Cuda => UCS_MEMORY_TYPE_CUDA,
        MemoryKind::CudaManaged => UCS_MEMORY_TYPE_CUDA_MANAGED,
        _ => UCS_MEMORY_TYPE_UNKNOWN,
    }
}

/// The kind of the first piece that is not the host's.
pub fn kind_in(pieces: &[Piece]) -> MemoryKind {
    pieces.iter().find_map(|piece| piece.allocation).map_or(MemoryKind::Host, |it| it.kind)
}

/// Whether a buffer of that stated type is known to be the host's without asking anybody.
#[inline(always)]
pub fn is_surely_host(buffer: *const c_void, stated: Option<ucs_memory_type_t>) -> bool {
    match stated {
        Some(UCS_MEMORY_TYPE_HOST) => true,
        Some(other) if is_gpu(other) => false,
        _ => gpu::is_surely_host(buffer.addr()),
    }
}

/// What a call says about its buffers.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    pub memory_type: Option<ucs_memory_type_t>,
    pub memh: Option<ucp_mem_h>,
}

impl Hints {
    /// Takes every buffer for the host's.
    pub const HOST: Self = Self { memory_type: Some(UCS_MEMORY_TYPE_HOST), memh: None };

    /// Appends the pieces of a buffer. As in UCX, only a stated host type is taken on trust: the
    /// driver has to name the allocation of any other.
    pub fn locate(self, buffer: *const c_void, len: usize, pieces: &mut Pieces) -> Result<()> {
        let address = buffer.expose_provenance();
        if is_surely_host(buffer, self.memory_type) {
            pieces.extend((len > 0).then_some(Piece { address, len, allocation: None }));
            return Ok(());
        }
        self.memory_type.map(kind_of).transpose()?;
        if self.memh.is_some_and(|memh| !memh.is_null() && memh.locate(address, len, pieces)) {
            return Ok(());
        }
        gpu::locate(address, len, pieces)
    }

    /// The pieces of a buffer, unless all of it is the host's.
    pub fn on_gpu(self, buffer: *const c_void, len: usize) -> Result<Option<Pieces>> {
        let mut pieces = Pieces::new();
        self.locate(buffer, len, &mut pieces)?;
        Ok((kind_in(&pieces) != MemoryKind::Host).then_some(pieces))
    }
}

/// The operand or the reply buffer of an atomic.
#[derive(Clone, Copy)]
pub struct Word {
    pub at: *mut c_void,
    pub width: Width,
}

impl Word {
    /// Reads it from any kind of memory.
    ///
    /// # Safety
    /// It keeps the contract.
    #[inline(always)]
    pub unsafe fn load(self, context: &Context, stated: Option<ucs_memory_type_t>) -> Result<u64> {
        // SAFETY: passed on from the caller.
        unsafe {
            match is_surely_host(self.at, stated) {
                true => Ok(convert::load(self.at, self.width)),
                false => self.load_any(context, Hints { memory_type: stated, memh: None }),
            }
        }
    }

    #[cold]
    unsafe fn load_any(self, context: &Context, hints: Hints) -> Result<u64> {
        // SAFETY: passed on from the caller, and a copy has as many bytes as its source.
        unsafe {
            let Some(pieces) = hints.on_gpu(self.at, self.width.bytes())? else {
                return Ok(convert::load(self.at, self.width));
            };
            let bytes = Source::pieces(context, pieces)?.to_vec()?;
            Ok(convert::load(bytes.as_ptr().cast(), self.width))
        }
    }

    /// Writes it to any kind of memory.
    ///
    /// # Safety
    /// It keeps the contract.
    #[inline(always)]
    pub unsafe fn store(self, context: &Context, value: u64) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            if !is_surely_host(self.at, None) {
                return self.store_any(context, value);
            }
            convert::store(self.at, self.width, value);
        }
        Ok(())
    }

    #[cold]
    unsafe fn store_any(self, context: &Context, value: u64) -> Result<()> {
        // SAFETY: passed on from the caller, and `bytes` has room for either width.
        unsafe {
            let Some(pieces) = Hints::default().on_gpu(self.at, self.width.bytes())? else {
                convert::store(self.at, self.width, value);
                return Ok(());
            };
            let mut bytes = [0_u8; 8];
            convert::store(bytes.as_mut_ptr().cast(), self.width, value);
            let bytes = Span::from(&bytes[..self.width.bytes()]);
            let done = Done::filling(Target::pieces(context, pieces)?, 0, bytes);
            done.error().cloned().map_or(Ok(()), Err)
        }
    }
}
