//! Buffers in GPU memory. Their bytes are reached only by the driver's copies.
#![allow(unsafe_code)]

use std::{any::Any, fmt, ops::Range, rc::Rc, sync::Arc};

use smallvec::SmallVec;
use ucs::{Error, Result, Status};
use uct::gpu::{self, Gpus, MemoryKind, Piece, Pieces, Transfer};

use super::{Buf, BufMut};

/// Device or managed memory of a GPU, which any operation takes as its buffer.
///
/// It lends out no slices, so threads, operations and kernels may all use the same bytes at once.
/// `GpuBuf` and a `&`, `&mut`, `Box`, `Rc` or `Arc` of it are [`BufMut`], and a
/// [`Part`](crate::Part) picks a range.
///
/// rucx waits for no stream of yours. Let the kernels that use the bytes end before you post an
/// operation on them. Once a receive has ended, any stream sees its bytes.
///
/// ```no_run
/// # use ucp::{Context, GpuBuf, MemoryKind, Tag, Worker};
/// # let mut worker = Worker::new(&Context::from_env()?)?;
/// # let peer = worker.connect(&worker.address()?)?;
/// let receive = worker.tag_recv(Tag(1), GpuBuf::allocate(MemoryKind::Cuda, 0, 5)?);
/// worker.wait(peer.tag_send(Tag(1), GpuBuf::from_slice(MemoryKind::Cuda, 0, b"hello")?)).result?;
/// let (_, buf) = worker.wait(receive).into_result()?;
/// assert_eq!(buf.to_vec()?, b"hello");
/// # Ok::<(), ucp::Error>(())
/// ```
pub struct GpuBuf {
    /// First, since the owner may be all that keeps the driver's context alive.
    bytes: Located,
    _owner: Box<dyn Any + Send + Sync>,
}

impl GpuBuf {
    /// Allocates `len` zeroed bytes on the device with that number. This loads the driver, and uses
    /// the device's primary context, as the CUDA runtime does.
    pub fn allocate(kind: MemoryKind, device: u32, len: usize) -> Result<Self> {
        if kind == MemoryKind::Host {
            let error = Error::new(Status::InvalidParam, "a `GpuBuf` cannot be in host memory");
            return Err(error.with_remedy("choose another `MemoryKind`, or use a `Vec<u8>`"));
        }
        let gpus = Gpus::shared();
        let memory = gpus.allocate(kind, Some(device), len.max(1))?;
        let bytes = Located { kind, device, ..Located::find(memory.address(), len)? };
        Ok(Self { bytes, _owner: Box::new(memory) })
    }

    /// Allocates a copy of `data`.
    pub fn from_slice(kind: MemoryKind, device: u32, data: &[u8]) -> Result<Self> {
        let buf = Self::allocate(kind, device, data.len())?;
        buf.write(0, data).map(|()| buf)
    }

    /// Wraps `len` bytes that another library has allocated, and keeps `owner` until it is dropped.
    /// It fails unless all of them are GPU memory. With no bytes, it counts as memory of device 0.
    ///
    /// # Safety
    /// The bytes must stay allocated and writable for as long as `owner` lives, with no Rust
    /// reference to them alive.
    pub unsafe fn from_raw(
        start: *mut u8,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        Ok(Self { bytes: Located::find(start, len)?, _owner: Box::new(owner) })
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.bytes.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its kind of memory, which is never the host's.
    pub fn kind(&self) -> MemoryKind {
        self.bytes.kind
    }

    /// The number of its device in this process.
    pub fn device(&self) -> u32 {
        self.bytes.device
    }

    /// The first byte, for kernels. The processor must not read or write device memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.bytes.whole().as_ptr()
    }

    /// Copies the bytes at `offset` out, and waits for that.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.bytes.read(offset, out)
    }

    /// Copies `data` in at `offset`, and waits for that.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.bytes.write(offset, data)
    }

    /// Copies all the bytes out.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len()).map_err(|_| {
            Error::new(Status::NoMemory, format!("cannot allocate {} bytes", self.len()))
        })?;
        bytes.resize(self.len(), 0);
        self.read(0, &mut bytes).map(|()| bytes)
    }
}

macro_rules! gpu_buffers {
    ($is_shared:literal: $($holder:ty),*) => {$(
        // SAFETY: the bytes stay allocated while the `GpuBuf` lives, and no span of them is given.
        unsafe impl Buf for $holder {
            fn span(&self) -> *const [u8] {
                no_span()
            }

            #[inline]
            fn gpu_span(&self) -> Option<GpuSpan<'_>> {
                Some(self.bytes.whole())
            }
        }

        // SAFETY: as above, and they are writable.
        unsafe impl BufMut for $holder {
            fn span_mut(&mut self) -> *mut [u8] {
                no_span()
            }

            fn is_shared(&self) -> bool {
                $is_shared
            }
        }
    )*};
}

gpu_buffers!(false: GpuBuf, &mut GpuBuf, Box<GpuBuf>);
gpu_buffers!(true: &GpuBuf, Rc<GpuBuf>, Arc<GpuBuf>);

/// [`Buf::span`] promises bytes that the processor can read, and callers' own code relies on that.
#[cold]
pub(super) fn no_span() -> ! {
    panic!("GPU memory has no `span`; a type that wraps a `Buf` must pass on `gpu_span` too")
}

impl fmt::Debug for GpuBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GpuBuf").field(&self.bytes.whole()).finish()
    }
}

/// A range of a [`GpuBuf`], or of a [`Region`](crate::Region) on a GPU: what [`Buf::gpu_span`] gives.
#[derive(Clone, Copy)]
pub struct GpuSpan<'a> {
    of: &'a Located,
    start: usize,
    len: usize,
}

impl<'a> GpuSpan<'a> {
    /// The number of bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first byte. The processor must not read or write device memory.
    pub fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// The bytes in `range`, unless that is reversed or ends past these.
    pub fn get(self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len).then(|| Self {
            start: self.start + range.start,
            len: range.len(),
            ..self
        })
    }

    /// Its share of each allocation that it touches.
    pub(super) fn pieces(self) -> impl Iterator<Item = Piece> + use<'a> {
        let (all, end) = (&self.of.pieces, self.start + self.len);
        let first = all.partition_point(|piece| piece.address + piece.len <= self.start);
        all[first..].iter().map_while(move |piece| {
            let address = piece.address.max(self.start);
            let len = end.min(piece.address + piece.len).saturating_sub(address);
            (len > 0).then_some(Piece { address, len, ..*piece })
        })
    }

    /// The same bytes, for a holder that keeps them allocated by other means.
    pub(super) fn detach(self) -> Located {
        let Self { of, start, len } = self;
        Located { gpus: Arc::clone(&of.gpus), pieces: self.pieces().collect(), start, len, ..*of }
    }
}

impl fmt::Debug for GpuSpan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Located { kind, device, .. } = self.of;
        write!(f, "{} bytes at {:#x}, {kind} on device {device}", self.len, self.start)
    }
}

/// Contiguous GPU memory, with what the driver has said of it, so that no operation asks again. Its
/// holder keeps it allocated.
pub(super) struct Located {
    gpus: Arc<Gpus>,
    /// One for each allocation, by address.
    pieces: Pieces,
    start: usize,
    len: usize,
    pub kind: MemoryKind,
    device: u32,
}

impl Located {
    pub fn find(start: *mut u8, len: usize) -> Result<Self> {
        let (start, mut pieces) = (start.expose_provenance(), Pieces::new());
        let is_range = start.checked_add(len).is_some();
        if is_range {
            gpu::locate(start, len, &mut pieces)?;
        }
        if !is_range || pieces.iter().any(|piece| piece.allocation.is_none()) {
            let cause = format!("{len} bytes at {start:#x} are not GPU memory");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let first = pieces.first().and_then(|piece| piece.allocation);
        let (kind, device) = first.map_or((MemoryKind::Cuda, 0), |it| (it.kind, it.device));
        Ok(Self { gpus: Gpus::shared(), pieces, start, len, kind, device })
    }

    #[inline]
    pub fn whole(&self) -> GpuSpan<'_> {
        GpuSpan { of: self, start: self.start, len: self.len }
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let host = (out.as_mut_ptr().expose_provenance(), out.len());
        // SAFETY: `out` is ours to write.
        unsafe { self.copy(offset, host, |gpu, host| (host, gpu)) }
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let host = (data.as_ptr().expose_provenance(), data.len());
        // SAFETY: `data` is only read.
        unsafe { self.copy(offset, host, |gpu, host| (gpu, host)) }
    }

    /// `order` puts a GPU's and the host's address as the target and the source.
    ///
    /// # Safety
    /// The host's bytes may be used that way.
    unsafe fn copy(
        &self,
        offset: usize,
        (host, len): (usize, usize),
        order: fn(usize, usize) -> (usize, usize),
    ) -> Result<()> {
        let span = offset.checked_add(len).and_then(|end| self.whole().get(offset..end));
        let span = span.ok_or_else(|| {
            let cause = format!("{len} bytes at offset {offset} lie outside {} bytes", self.len);
            Error::new(Status::InvalidParam, cause)
        })?;
        let owned = span.pieces().filter_map(|piece| Some((piece.allocation?.owner, piece)));
        let owned: SmallVec<[_; 1]> = owned.collect();
        owned.chunk_by(|a, b| a.0 == b.0).try_for_each(|run| {
            let transfers = run.iter().map(|&(_, Piece { address, len, .. })| {
                let (to, from) = order(address, host + (address - span.start));
                Transfer { to, from, len }
            });
            // SAFETY: the holder keeps our bytes allocated, and the caller vouches for the host's.
            unsafe { self.gpus.copy(run[0].0, &transfers.collect::<SmallVec<[_; 1]>>()) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_takes_its_share_of_each_allocation() {
        let piece = |address| Piece { address, len: 10, allocation: None };
        let (gpus, pieces) = (Gpus::shared(), [100, 110, 120].map(piece).into_iter().collect());
        let all = Located { gpus, pieces, start: 100, len: 30, kind: MemoryKind::Cuda, device: 0 };
        let shares = |range| {
            Some(Vec::from_iter(all.whole().get(range)?.pieces().map(|it| (it.address, it.len))))
        };
        assert_eq!(shares(0..30).unwrap(), [(100, 10), (110, 10), (120, 10)]);
        assert_eq!(shares(9..21).unwrap(), [(109, 1), (110, 10), (120, 1)]);
        assert_eq!(shares(10..20).unwrap(), [(110, 10)]);
        for empty in [0, 5, 10, 30] {
            assert_eq!(shares(empty..empty).unwrap(), []);
        }
        assert_eq!((shares(0..31), shares(Range { start: 2, end: 1 })), (None, None));
    }
}
