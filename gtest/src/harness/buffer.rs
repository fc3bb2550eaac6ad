//! The buffers of cases, which lie where the configuration says.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ucp::{Buf, BufMut, GpuBuf, GpuSpan, MemoryKind};

use super::{
    config,
    cuda::{Context, Memory},
};

/// Bytes on the host or on a GPU. Either way a case reads them as a slice.
pub enum Buffer {
    Host(Vec<u8>),
    Gpu(Box<OnGpu>),
}

pub struct OnGpu {
    buf: GpuBuf,
    /// An empty buffer has none.
    memory: Option<Arc<Memory>>,
    /// The copy that has been lent out as a slice.
    seen: OnceLock<Vec<u8>>,
}

static ON_HOST: AtomicBool = AtomicBool::new(false);

/// Makes [`source`] and [`target`] give host memory from now on, as they must in a forked child.
pub fn keep_to_the_host() {
    ON_HOST.store(true, Relaxed);
}

fn configured(side: usize, bytes: Vec<u8>) -> Buffer {
    Buffer::new(if ON_HOST.load(Relaxed) { MemoryKind::Host } else { config().kinds[side] }, bytes)
}

/// A buffer to send from.
pub fn source(bytes: Vec<u8>) -> Buffer {
    configured(0, bytes)
}

/// A buffer to receive into.
pub fn target(bytes: Vec<u8>) -> Buffer {
    configured(1, bytes)
}

impl Buffer {
    /// On the first device, if it is not on the host.
    pub fn new(kind: MemoryKind, bytes: Vec<u8>) -> Self {
        let allocate = match kind {
            MemoryKind::Host => return Self::Host(bytes),
            MemoryKind::CudaManaged => Memory::managed,
            _ => Memory::device,
        };
        if bytes.is_empty() {
            let buf = GpuBuf::allocate(kind, 0, 0).unwrap();
            return Self::Gpu(Box::new(OnGpu { buf, memory: None, seen: OnceLock::new() }));
        }
        let memory = allocate(Context::primary(0), bytes.len());
        memory.write(&bytes);
        Self::over(&Arc::new(memory))
    }

    /// All of some GPU memory, as it is mapped now.
    pub fn over(memory: &Arc<Memory>) -> Self {
        // SAFETY: the owner keeps the bytes allocated.
        let buf = unsafe { GpuBuf::from_raw(memory.as_ptr(), memory.size(), memory.clone()) };
        let (buf, memory) = (buf.unwrap(), Some(memory.clone()));
        Self::Gpu(Box::new(OnGpu { buf, memory, seen: OnceLock::new() }))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Gpu(gpu) => gpu.buf.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn fill(&mut self, byte: u8) {
        match self {
            Self::Host(bytes) => bytes.fill(byte),
            Self::Gpu(gpu) => {
                gpu.seen.take();
                gpu.memory.iter().for_each(|memory| memory.write(&vec![byte; memory.size()]));
            }
        }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self::Host(Vec::new())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Host(bytes) => bytes,
            Self::Gpu(gpu) => {
                gpu.seen.get_or_init(|| gpu.memory.as_deref().map_or(vec![], Memory::read))
            }
        }
    }
}

impl<T: AsRef<[u8]>> PartialEq<T> for Buffer {
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

// SAFETY: each call goes on to a buffer that keeps the rules.
unsafe impl Buf for Buffer {
    fn span(&self) -> *const [u8] {
        match self {
            Self::Host(bytes) => bytes.span(),
            Self::Gpu(gpu) => gpu.buf.span(),
        }
    }

    fn gpu_span(&self) -> Option<GpuSpan<'_>> {
        let Self::Gpu(gpu) = self else { return None };
        assert!(gpu.seen.get().is_none(), "a buffer that was read must be filled to be used again");
        gpu.buf.gpu_span()
    }
}

// SAFETY: as above.
unsafe impl BufMut for Buffer {
    fn span_mut(&mut self) -> *mut [u8] {
        match self {
            Self::Host(bytes) => bytes.span_mut(),
            Self::Gpu(gpu) => gpu.buf.span_mut(),
        }
    }
}
