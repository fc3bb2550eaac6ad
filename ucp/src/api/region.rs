//! Memory of this process that peers can reach.
#![allow(unsafe_code)]

use std::{
    fmt,
    mem::MaybeUninit,
    ptr,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering, fence},
    },
};

use ucs::{Error, Result, Status};

use super::{
    Buf, BufMut, GpuSpan, Handle, Mode,
    gpu::{Located, no_span},
    words::Words,
};
use crate::{
    Context, MemoryKind,
    raw::{Access, Mapping},
};

bitflags::bitflags! {
    /// What peers may do to a [`Region`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Rights: u8 {
        /// Get from it.
        const READ = Access::REMOTE_READ.bits();
        /// Put to it.
        const WRITE = Access::REMOTE_WRITE.bits();
        /// Run atomics on it.
        const ATOMIC = Access::REMOTE_ATOMIC.bits();
    }
}

impl Rights {
    fn access(self) -> Access {
        Access::from_bits_truncate(self.bits()) | Access::LOCAL_WRITE
    }
}

/// Memory that peers with its [`key`](Self::key) can reach through any worker of its context,
/// until it is dropped. `B` is the buffer that it [maps](Self::map), if it was not allocated.
///
/// A peer may be writing at any time, so it offers copies and atomics, and no slices. It is also a
/// buffer that is registered already: `Region`, `&Region`, `Rc<Region>` and `Arc<Region>` are
/// [`BufMut`], and a [`Part`](crate::Part) picks a range. Threads, operations and peers may all use
/// the same bytes at once, and each byte then has a value that one of them wrote.
///
/// It may lie on a GPU: [allocate](Self::allocate_on) it there, or map a [`GpuBuf`](crate::GpuBuf).
pub struct Region<B = ()> {
    /// First, so that peers lose their access before the buffer goes.
    mapping: Mapping,
    /// The same bytes, if the processor must not touch them.
    gpu: Option<Box<Located>>,
    owner: Owner<B>,
}

/// A buffer that is not touched, not even by being moved, until it is unwrapped or dropped.
struct Owner<B>(MaybeUninit<B>);

// SAFETY: a shared reference gives no access to the buffer.
unsafe impl<B> Sync for Owner<B> {}

impl<B> Drop for Owner<B> {
    fn drop(&mut self) {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_drop() }
    }
}

impl<M: Mode> Handle<M> {
    /// [Allocates](Region::allocate) a region with all rights.
    pub fn expose(&self, len: usize) -> Result<Region> {
        Region::allocate(self.context(), len, Rights::all())
    }
}

impl Region {
    /// Allocates `len` zeroed bytes. Peers on this host map them, and then reach them by plain
    /// loads and stores.
    pub fn allocate(context: &Context, len: usize, rights: Rights) -> Result<Self> {
        let mapping = Mapping::allocate(context, len, None, rights.access())?;
        Ok(Self { mapping, gpu: None, owner: Owner(MaybeUninit::new(())) })
    }

    /// Allocates `len` zeroed bytes of that kind of memory, on the device with that number. Host
    /// memory has no device, and is [allocated](Self::allocate) as usual.
    pub fn allocate_on(
        context: &Context,
        kind: MemoryKind,
        device: u32,
        len: usize,
        rights: Rights,
    ) -> Result<Self> {
        if kind == MemoryKind::Host {
            return Self::allocate(context, len, rights);
        }
        let mapping = Mapping::allocate_on(context, kind, Some(device), len, rights.access())?;
        let mut gpu = Located::find(mapping.address(), len)?;
        gpu.kind = kind;
        Ok(Self { mapping, gpu: Some(gpu.into()), owner: Owner(MaybeUninit::new(())) })
    }
}

impl<B: BufMut + 'static> Region<B> {
    /// Opens an ordinary buffer to peers.
    ///
    /// ```
    /// # use ucp::{Context, Region, Rights, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let peer = worker.connect(&worker.address()?)?;
    /// let region = Region::map(worker.context(), b"hello".to_vec(), Rights::WRITE)?;
    /// let remote = peer.import(region.key())?;
    /// worker.wait(remote.put(0, "j")).result?;
    /// worker.wait(peer.flush()).result?;
    /// assert_eq!(region.unmap(), b"jello");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn map(context: &Context, buf: B, rights: Rights) -> Result<Self> {
        buf.check()?;
        let mut owner = Owner(MaybeUninit::new(buf));
        // SAFETY: it was just initialised.
        let buf = unsafe { owner.0.assume_init_mut() };
        let (bytes, gpu) = match buf.gpu_span() {
            Some(span) => (
                ptr::slice_from_raw_parts_mut(span.as_ptr(), span.len()),
                Some(span.detach().into()),
            ),
            None => (buf.span_mut(), None),
        };
        // SAFETY: `BufMut` keeps the bytes in place and unreferenced while the buffer is left
        // alone, which it is until the mapping has gone.
        let mapping = unsafe { Mapping::new(context, bytes.cast(), bytes.len(), rights.access()) }?;
        Ok(Self { mapping, gpu, owner })
    }

    /// Ends the peers' access, and gives the buffer back.
    pub fn unmap(self) -> B {
        let Self { mapping, gpu, owner } = self;
        drop((mapping, gpu));
        // SAFETY: it is initialised, and is not dropped here.
        unsafe { std::mem::ManuallyDrop::new(owner).0.assume_init_read() }
    }
}

impl<B> Region<B> {
    /// What a peer needs to [import](crate::Endpoint::import) it. Whoever has the key has the rights.
    pub fn key(&self) -> &[u8] {
        self.mapping.key()
    }

    /// The number of bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    /// Its kind of memory.
    pub fn kind(&self) -> MemoryKind {
        self.gpu.as_ref().map_or(MemoryKind::Host, |gpu| gpu.kind)
    }

    /// The first byte. A reference made from it is sound only in host memory, and only while nobody
    /// writes the region.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.address()
    }

    /// Copies bytes out, by atomic loads of aligned 8-byte words. A word that is being written
    /// meanwhile may be old or new. On a GPU, the driver makes the copy, and words are not atomic.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.locate(offset, out.len(), 1)?;
        if let Some(gpu) = &self.gpu {
            return gpu.read(offset, out);
        }
        self.words().load(offset, out);
        // A caller may be polling for a flag that a peer puts after its data.
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies bytes in, changing each aligned 8-byte word atomically unless it is on a GPU.
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.locate(offset, data.len(), 1)?;
        if let Some(gpu) = &self.gpu {
            return gpu.write(offset, data);
        }
        // Keeps writes in order for a peer that polls, as `read` does.
        fence(Ordering::Release);
        self.words().store(offset, data);
        Ok(())
    }

    #[inline]
    fn words(&self) -> Words<'_> {
        // SAFETY: the bytes live as long as `self`, which lends out no slice of them. Both callers
        // have made sure that they are the host's.
        unsafe { Words::new(self.as_ptr(), self.size()) }
    }

    /// The aligned word at `offset`, which is atomic with respect to peers' atomics too. It is
    /// refused on a GPU, and where `UCX_ATOMIC_MODE` has given those to an adapter, since updates
    /// would be lost.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        self.check_on_host()?;
        if self.mapping.has_device_atomics() {
            let cause =
                "an adapter runs this region's 64-bit atomics, and the processor's would race";
            let remedy = "use an endpoint to this worker, or `read`, or set UCX_ATOMIC_MODE=cpu";
            return Err(Error::new(Status::Unsupported, cause).with_remedy(remedy));
        }
        // SAFETY: the word is aligned, and in the region for as long as `self` is borrowed.
        Ok(unsafe { AtomicU64::from_ptr(self.locate(offset, 8, 8)?.cast()) })
    }

    /// Like [`atomic_u64`](Self::atomic_u64). Processors always run the atomics of this width.
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32> {
        self.check_on_host()?;
        // SAFETY: as above.
        Ok(unsafe { AtomicU32::from_ptr(self.locate(offset, 4, 4)?.cast()) })
    }

    #[inline]
    fn check_on_host(&self) -> Result<()> {
        if self.gpu.is_none() {
            return Ok(());
        }
        let error =
            Error::new(Status::Unsupported, "the processor cannot run atomics in GPU memory");
        Err(error.with_remedy("use `read` and `write`, or keep the word in host memory"))
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize, align: usize) -> Result<*mut u8> {
        let (size, start) = (self.size(), self.as_ptr().wrapping_add(offset));
        let cause = if size.checked_sub(offset).is_none_or(|room| room < len) {
            format!("{len} bytes at offset {offset} lie outside a region of {size} bytes")
        } else if !start.addr().is_multiple_of(align) {
            format!("the word at offset {offset} is not aligned to {align} bytes")
        } else {
            return Ok(start);
        };
        Err(Error::new(Status::InvalidParam, cause))
    }
}

macro_rules! region_buffers {
    ($($holder:ty: $is_shared:literal),*) => {$(
        // SAFETY: the bytes stay in place while the region lives, and it gives only atomic access.
        unsafe impl<B> Buf for $holder {
            #[inline]
            fn span(&self) -> *const [u8] {
                if self.gpu.is_some() {
                    no_span();
                }
                ptr::slice_from_raw_parts(self.mapping.address(), self.size())
            }

            #[inline]
            fn gpu_span(&self) -> Option<GpuSpan<'_>> {
                self.gpu.as_deref().map(Located::whole)
            }
        }

        // SAFETY: as above.
        unsafe impl<B> BufMut for $holder {
            #[inline]
            fn span_mut(&mut self) -> *mut [u8] {
                self.span().cast_mut()
            }

            #[inline]
            fn is_shared(&self) -> bool {
                $is_shared
            }
        }
    )*};
}

region_buffers!(Region<B>: false, &Region<B>: true, Rc<Region<B>>: true, Arc<Region<B>>: true);

impl<B> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at {:p})", self.size(), self.as_ptr())
    }
}
