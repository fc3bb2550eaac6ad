//! The memory of the mock GPU driver, `contrib/cumock`, as an adapter reaches it.
//!
//! Its dma-buf is an open file whose position is at a label: the word `cumockDB`, a number of extents, and the offset and
//! length of each extent in that file. The driver zeroes the label when the memory leaves its addresses.
#![allow(unsafe_code)]

use crate::report::refuse;
use nix::errno::Errno;
use std::fs::File;
use std::io::Seek;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::FileExt;

const MAGIC: u64 = u64::from_ne_bytes(*b"cumockDB");

/// Where the driver puts its addresses, unless something is in the way.
const AREA: Range<usize> = 0x2000_0000_0000..0x3000_0000_0000;

/// Pages that are unmapped when this is dropped.
struct Pages(Range<usize>);

impl Pages {
    /// Maps a file over some of our own pages, or anywhere if `addr` is 0.
    fn map(addr: usize, len: usize, file: Option<(&File, u64)>) -> Result<usize, Errno> {
        let fixed = if addr == 0 { 0 } else { libc::MAP_FIXED };
        let (protection, flags, fd, offset) = match file {
            Some((file, offset)) => {
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), offset)
            }
            None => (libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
        };
        // SAFETY: a fixed address lies in pages that the caller has just mapped. A child has no use for them.
        unsafe {
            let addr = libc::mmap(addr as _, len, protection, flags | fixed, fd, offset as _);
            if addr == libc::MAP_FAILED {
                return Err(Errno::ENOMEM);
            }
            libc::madvise(addr, len, libc::MADV_DONTFORK);
            Ok(addr as usize)
        }
    }

    fn new(len: usize, file: Option<(&File, u64)>) -> Result<Self, Errno> {
        Self::map(0, len, file).map(|addr| Self(addr..addr + len))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours.
        unsafe { libc::munmap(self.0.start as *mut _, self.0.len()) };
    }
}

/// A dma-buf's bytes, mapped in one piece. The mappings keep the memory alive.
pub struct DmaBuf {
    bytes: Pages,
    label: Pages,
}

impl DmaBuf {
    /// The descriptor stays the caller's.
    pub fn attach(fd: RawFd) -> Result<Self, Errno> {
        // SAFETY: this only makes a descriptor.
        let copy = Errno::result(unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) })?;
        // SAFETY: the copy is ours alone.
        Self::of_file(unsafe { File::from_raw_fd(copy) })
    }

    fn of_file(mut file: File) -> Result<Self, Errno> {
        let label = file.stream_position().map_err(|_| Errno::EINVAL)?;
        let pair = |index: u64| {
            let mut words = [[0; 8]; 2];
            let read = file.read_exact_at(words.as_flattened_mut(), label + 16 * index);
            read.map(|()| words.map(u64::from_ne_bytes)).map_err(|_| Errno::EINVAL)
        };
        let Ok([MAGIC, count]) = pair(0) else {
            return Err(refuse!(EINVAL, "the descriptor is no dma-buf, or its memory was freed"));
        };
        let extents: Vec<_> = (1..=count).map(pair).collect::<Result<_, _>>()?;
        let bytes = Pages::new(extents.iter().map(|&[_, len]| len as usize).sum(), None)?;
        extents.into_iter().try_fold(bytes.0.start, |addr, [offset, len]| {
            Pages::map(addr, len as usize, Some((&file, offset))).map(|_| addr + len as usize)
        })?;
        Ok(Self { bytes, label: Pages::new(8, Some((&file, label)))? })
    }

    /// Where a part of it is mapped.
    pub fn find(&self, offset: usize, len: usize) -> Option<usize> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.bytes.0.len());
        (fits && len != 0).then(|| self.bytes.0.start + offset)
    }

    /// Whether the program's addresses still lead to this memory.
    pub fn stands(&self) -> bool {
        // SAFETY: the label is mapped and aligned.
        unsafe { (self.label.0.start as *const u64).read_volatile() == MAGIC }
    }
}

/// Whether `addr` may be the GPU's even if the processor can touch it, as managed memory is.
pub fn may_own(addr: usize) -> bool {
    AREA.contains(&addr)
}

/// Asks the driver, if it is loaded, for the pages around a range, as a peer-memory module does. `None` is host memory.
pub fn peer_memory(addr: usize, len: usize) -> Option<Result<DmaBuf, Errno>> {
    // SAFETY: nothing new is loaded. The driver is never unloaded, and its function has this type.
    let fd = unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let function =
            (!driver.is_null()).then(|| libc::dlsym(driver, c"cumock_peer_memory".as_ptr()))?;
        libc::dlclose(driver);
        let function: Option<extern "C" fn(usize, usize) -> RawFd> = std::mem::transmute(function);
        function?(addr, len)
    };
    match fd {
        -1 => None,
        // SAFETY: the driver has made the descriptor for us.
        0.. => Some(DmaBuf::of_file(unsafe { File::from_raw_fd(fd) })),
        _ => Some(Err(Errno::EFAULT)),
    }
}
