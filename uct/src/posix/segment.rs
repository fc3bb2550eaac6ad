//! Sealed memory files and their mappings.
#![allow(unsafe_code)]

use std::{
    num::NonZeroUsize,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{self, AtomicU64, Ordering},
    },
};

use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
        resource::{Resource, getrlimit},
        stat::fstat,
        statfs::{TMPFS_MAGIC, fstatfs},
    },
    unistd::{SysconfVar, sysconf},
};
use ucs::{Error, Fd, Result, Span, SpanMut, Status};

use crate::Placement;

pub(super) fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |it| it as usize)
}

/// The longest file that this process may make. Growing one past that would raise a signal.
pub(super) fn largest() -> usize {
    getrlimit(Resource::RLIMIT_FSIZE).map_or(usize::MAX, |(limit, _)| limit as usize)
}

/// Makes a file of `len` zeroes whose size nobody can change.
pub(super) fn create(len: usize) -> Result<Fd> {
    if len > largest() {
        let cause = format!("{len} bytes of shared memory exceed the limit on file sizes");
        return Err(Error::new(Status::NoMemory, cause).with_remedy("raise it with `ulimit -f`"));
    }
    let failed = |errno| Error::os("create shared memory", errno);
    let file = memfd_create(c"rucx", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING);
    let file = Fd::new(file.map_err(failed)?);
    nix::unistd::ftruncate(&file, len as _).map_err(failed)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).map_err(failed)?;
    Ok(file)
}

/// A part of a file, mapped so that no access within it can fault.
pub(super) struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    /// Maps a file, which may be a peer's, if it has `len` bytes at `offset` and always will.
    pub fn new(file: &Fd, offset: usize, len: usize, at: Option<Placement>) -> Result<Self> {
        let sealed = fcntl(file, FcntlArg::F_GET_SEALS)
            .is_ok_and(|seals| seals & SealFlag::F_SEAL_SHRINK.bits() != 0);
        let sound = sealed
            && fstat(file).is_ok_and(|stat| stat.st_size as usize >= offset.saturating_add(len))
            && fstatfs(file).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC);
        let size = NonZeroUsize::new(len).filter(|_| sound).ok_or_else(|| {
            Error::new(Status::Protocol, format!("shared memory is not sealed at {len} bytes"))
        })?;
        let flags =
            MapFlags::MAP_SHARED | MapFlags::from_bits_retain(at.map_or(0, Placement::flag));
        let at = at.map(Placement::address);
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let offset = offset as libc::off_t;
        // SAFETY: it replaces nothing, unless the maker of the `Placement` vouched for that.
        let start =
            unsafe { mmap(at.and_then(NonZeroUsize::new), size, rights, flags, file, offset) };
        let in_use = || Error::new(Status::Busy, "the address for shared memory is in use");
        let start = start.map_err(|errno| match errno {
            nix::Error::EEXIST => in_use(),
            _ => Error::os(format_args!("map {len} bytes of shared memory"), errno),
        })?;
        let mapping = Self { start: start.as_ptr().expose_provenance(), len };
        // Old kernels, and valgrind, take the address as a hint.
        if at.is_some_and(|at| at != mapping.start) { Err(in_use()) } else { Ok(mapping) }
    }

    /// Zeroed pages that no other process needs to see.
    pub fn private(len: NonZeroUsize) -> Result<Self> {
        let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a fresh mapping replaces nothing.
        let start = unsafe { mmap_anonymous(None, len, rights, MapFlags::MAP_PRIVATE) }
            .map_err(|errno| Error::os(format_args!("map {len} bytes"), errno))?;
        Ok(Self { start: start.as_ptr().expose_provenance(), len: len.get() })
    }

    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.start().cast()) {
            // SAFETY: every view of the mapping keeps it alive.
            let _valid_arguments = unsafe { munmap(start, self.len) };
        }
    }
}

/// Memory that two processes use at once, addressed in bytes. Loom models it in tests.
pub(super) trait Shared {
    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    /// Replaces a word by what `change` makes of it, if anything, and returns the old one.
    fn update(&self, at: usize, change: impl Fn(u64) -> Option<u64>) -> u64;
    /// A sequentially consistent fence.
    fn fence(&self);
    /// A hint, which may point anywhere.
    fn prefetch(&self, _at: usize) {}
    /// The same for a line that will be written.
    fn claim(&self, _at: usize) {}
    /// Keeps the processor from starting a later load early.
    fn hold_loads(&self) {}
    fn read(&self, at: usize, len: usize) -> Span<'_>;
    fn write(&self, at: usize, len: usize) -> SpanMut<'_>;
}

/// `SIZE` bytes of a mapping. The size is a constant so that checking bounds is nearly free.
#[derive(Clone)]
pub(super) struct Region<const SIZE: usize> {
    start: usize,
    _mapping: Arc<Mapping>,
}

impl<const SIZE: usize> Region<SIZE> {
    pub fn new(mapping: &Arc<Mapping>, at: usize) -> Self {
        assert!(at.is_multiple_of(8) && at + SIZE <= mapping.len);
        Self { start: mapping.start + at, _mapping: Arc::clone(mapping) }
    }

    /// Has the pages of a range made in one call, which spares a fault for each on both sides.
    pub fn populate(&self, at: usize, len: usize) {
        let start = self.bytes(at, len);
        let skew = start.addr() % page_size();
        // SAFETY: the pages are mapped, and this advice changes no byte.
        let _old_kernels_fault = unsafe {
            libc::madvise(start.wrapping_sub(skew).cast(), len + skew, libc::MADV_POPULATE_WRITE)
        };
    }

    #[inline(always)]
    fn bytes(&self, at: usize, len: usize) -> *mut u8 {
        assert!(len <= SIZE && at <= SIZE - len);
        std::ptr::with_exposed_provenance_mut(self.start + at)
    }

    #[inline(always)]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: in bounds, aligned, and mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.bytes(at & !7, 8).cast()) }
    }
}

impl<const SIZE: usize> Shared for Region<SIZE> {
    #[inline(always)]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    #[inline(always)]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    fn update(&self, at: usize, change: impl Fn(u64) -> Option<u64>) -> u64 {
        let result = self.word(at).fetch_update(Ordering::AcqRel, Ordering::Acquire, change);
        result.unwrap_or_else(|old| old)
    }

    fn fence(&self) {
        atomic::fence(Ordering::SeqCst);
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch(&self, at: usize) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(self.start + at)) }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn claim(&self, at: usize) {
        // SAFETY: as above. The intrinsic would fetch the line only for reading.
        unsafe {
            std::arch::asm!(
                "prefetchw [{}]",
                in(reg) self.start + at,
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn hold_loads(&self) {
        // SAFETY: every x86-64 has the instruction.
        unsafe { std::arch::x86_64::_mm_lfence() }
    }

    #[inline(always)]
    fn read(&self, at: usize, len: usize) -> Span<'_> {
        // SAFETY: in bounds, and mapped for as long as `self` lives.
        unsafe { Span::from_raw(self.bytes(at, len), len) }
    }

    #[inline(always)]
    fn write(&self, at: usize, len: usize) -> SpanMut<'_> {
        // SAFETY: as above, and nothing makes a reference to the bytes.
        unsafe { SpanMut::from_raw(self.bytes(at, len), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_only_a_sealed_file_that_holds_the_range() {
        let sealed = create(8192).unwrap();
        assert!(nix::unistd::ftruncate(&sealed, 0).is_err());
        assert!(Mapping::new(&sealed, 4096, 4096, None).is_ok());
        assert!(Mapping::new(&sealed, 4096, 8192, None).is_err());
        assert!(Mapping::new(&sealed, 0, 12288, None).is_err());
        let loose = Fd::new(memfd_create(c"loose", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        nix::unistd::ftruncate(&loose, 8192).unwrap();
        assert!(Mapping::new(&loose, 0, 8192, None).is_err());
    }
}
