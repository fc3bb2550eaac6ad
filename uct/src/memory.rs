//! Registered memory, and the keys to a peer's.
#![allow(unsafe_code)]

use std::{any::Any, fmt, sync::Arc};

use nix::sys::mman::MapFlags;
use smallvec::SmallVec;
use ucs::{Span, SpanMut};

use crate::{Atomic, Width};

bitflags::bitflags! {
    /// What a registration allows, besides local reads.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// The local device may write it, as a get does.
        const LOCAL_WRITE = 1 << 0;
        /// Peers may get from it.
        const REMOTE_READ = 1 << 1;
        /// Peers may put to it.
        const REMOTE_WRITE = 1 << 2;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
    }
}

/// Names a registration to the device that made it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalKey(pub u64);

/// The page at which an allocation must start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    address: usize,
    replaces: bool,
}

impl Placement {
    /// The allocation fails if anything is mapped in its way.
    pub fn free(address: usize) -> Self {
        Self { address, replaces: false }
    }

    /// The allocation replaces what is mapped in its way, with no moment at which another thread
    /// could take the place.
    ///
    /// # Safety
    /// Nothing may use the pages that the allocation will cover.
    pub unsafe fn over(address: usize) -> Self {
        Self { address, replaces: true }
    }

    /// The first byte.
    pub fn address(self) -> usize {
        self.address
    }

    /// The flag that tells `mmap` this.
    pub fn flag(self) -> std::ffi::c_int {
        let flag = if self.replaces { MapFlags::MAP_FIXED } else { MapFlags::MAP_FIXED_NOREPLACE };
        flag.bits()
    }
}

/// A registration or an allocation. Dropping it releases it.
pub struct Memory {
    address: usize,
    len: usize,
    local: LocalKey,
    key: SmallVec<[u8; 24]>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Memory {
    /// For transports: `key` has at most 96 bytes, and dropping `owner` releases the memory.
    pub fn new(
        address: *mut u8,
        len: usize,
        local: LocalKey,
        key: &[u8],
        owner: impl Any + Send + Sync,
    ) -> Self {
        let address = address.expose_provenance();
        Self { address, len, local, key: key.into(), _owner: Box::new(owner) }
    }

    /// The first byte. Peers name bytes by their address in this process.
    pub fn address(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The key for local buffers within it.
    pub fn local_key(&self) -> LocalKey {
        self.local
    }

    /// The bytes that a peer hands to [`Md::unpack`](crate::Md::unpack).
    pub fn key(&self) -> &[u8] {
        &self.key
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes at {:#x})", self.len, self.address)
    }
}

/// An unpacked key.
#[derive(Clone, Debug, Default)]
pub struct Rkey {
    /// Whatever the transport needs to name the memory.
    pub words: [u64; 2],
    /// The memory itself, if unpacking mapped it.
    pub window: Option<Window>,
}

/// Memory that others access too, named by its owner's addresses. Every access is checked
/// against its bounds and rights.
#[derive(Clone)]
pub struct Window {
    base: u64,
    local: usize,
    len: usize,
    access: Access,
    _owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl Window {
    /// A view of `len` bytes at `local`, which their owner knows at `base`.
    ///
    /// # Safety
    /// The bytes must stay mapped as `access` requires, with no reference to them alive, for as
    /// long as the window or a clone is used. `owner` lives that long.
    pub unsafe fn new(
        base: u64,
        local: *mut u8,
        len: usize,
        access: Access,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Self {
        Self { base, local: local.expose_provenance(), len, access, _owner: owner }
    }

    /// Where `len` bytes at `address` lie in this process, if they are inside and allow `access`.
    #[inline]
    pub fn locate(&self, address: u64, len: usize, access: Access) -> Option<*mut u8> {
        let offset = usize::try_from(address.wrapping_sub(self.base)).ok()?;
        (len <= self.len.checked_sub(offset)? && self.access.contains(access))
            .then(|| std::ptr::with_exposed_provenance_mut(self.local + offset))
    }

    /// The bytes that a get reads.
    #[inline]
    pub fn source(&self, address: u64, len: usize) -> Option<Span<'_>> {
        let ptr = self.locate(address, len, Access::REMOTE_READ)?;
        // SAFETY: in bounds, and readable by the promise made in `new`.
        Some(unsafe { Span::from_raw(ptr, len) })
    }

    /// The bytes that a put writes.
    #[inline]
    pub fn target(&self, address: u64, len: usize) -> Option<SpanMut<'_>> {
        let ptr = self.locate(address, len, Access::REMOTE_WRITE)?;
        // SAFETY: in bounds, and writable by the promise made in `new`.
        Some(unsafe { SpanMut::from_raw(ptr, len) })
    }

    /// Runs an atomic on an aligned word, and returns its earlier value.
    #[inline]
    pub fn atomic(&self, address: u64, atomic: Atomic) -> Option<u64> {
        use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

        use crate::AtomicOp::*;

        let bytes = atomic.width.bytes();
        let ptr = self.locate(address, bytes, Access::REMOTE_ATOMIC)?;
        if ptr.addr() & (bytes - 1) != 0 {
            return None;
        }
        macro_rules! apply {
            ($word:ty) => {{
                // SAFETY: in bounds, aligned and writable, as checked above.
                let word = unsafe { <$word>::from_ptr(ptr.cast()) };
                let value = atomic.value as _;
                match atomic.op {
                    Add => word.fetch_add(value, SeqCst),
                    And => word.fetch_and(value, SeqCst),
                    Or => word.fetch_or(value, SeqCst),
                    Xor => word.fetch_xor(value, SeqCst),
                    Swap => word.swap(value, SeqCst),
                    CompareSwap => {
                        (word.compare_exchange(atomic.compare as _, value, SeqCst, SeqCst))
                            .unwrap_or_else(|found| found)
                    }
                }
            }};
        }
        Some(match atomic.width {
            Width::U32 => apply!(AtomicU32).into(),
            Width::U64 => apply!(AtomicU64),
        })
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} bytes at {:#x}, {:?})", self.len, self.base, self.access)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AtomicOp;

    #[test]
    fn a_window_checks_bounds_rights_and_alignment() {
        let mut words = [5_u64; 2];
        let access = Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        // SAFETY: `words` outlives the window and is not touched meanwhile.
        let window = unsafe { Window::new(1000, words.as_mut_ptr().cast(), 16, access, None) };
        assert!(window.source(1000, 16).is_some() && window.source(1016, 0).is_some());
        for (address, len) in [(999, 1), (1001, 16), (1017, 0), (1008, usize::MAX)] {
            assert!(window.source(address, len).is_none(), "{len} bytes at {address}");
        }
        assert!(window.target(1000, 1).is_none());
        let add = Atomic::new(AtomicOp::Add, Width::U64, 2);
        assert_eq!([1008, 1008, 1004].map(|at| window.atomic(at, add)), [Some(5), Some(7), None]);
    }
}
