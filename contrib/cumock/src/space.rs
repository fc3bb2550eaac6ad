//! Mappings, and the addresses that device memory gets.
#![allow(unsafe_code)]

use crate::error::{OUT_OF_MEMORY, Result};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

/// The size of a GPU's page. Blocks and reservations are multiples of it.
pub const GRANULE: usize = 2 << 20;

/// Far from where the kernel puts mappings, so that a freed address stays free. The mock fabric knows it too.
const AREA: Range<usize> = 0x2000_0000_0000..0x3000_0000_0000;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn advise(addr: usize, len: usize, advice: i32) -> bool {
    let start = addr - addr % page_size();
    // SAFETY: none of the advice given in this module changes what memory holds.
    unsafe { libc::madvise(start as *mut _, len + (addr - start), advice) == 0 }
}

/// Whether the process may read, or write, the bytes. Protection is tried at both ends only.
pub fn is_accessible(addr: usize, len: usize, write: bool) -> bool {
    let populate = if write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // Kernels before 5.14 refuse the advice even for no bytes.
    addr.checked_add(len).is_some()
        && advise(addr, len, libc::MADV_NORMAL)
        && ([addr, addr + len - 1].iter().all(|&end| advise(end, 1, populate))
            || !advise(0, 0, populate))
}

pub fn is_in_area(addr: usize) -> bool {
    AREA.contains(&addr)
}

/// Pages that are unmapped when this is dropped.
pub struct Mapping {
    addr: usize,
    len: usize,
}

impl Mapping {
    fn new(hint: usize, len: usize, open: bool, file: Option<(&File, u64)>) -> Result<Self> {
        let protection = if open { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_NONE };
        let (flags, fd, offset) = match file {
            Some((file, offset)) => (libc::MAP_SHARED, file.as_raw_fd(), offset as libc::off_t),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1, 0),
        };
        // SAFETY: without `MAP_FIXED`, no mapping is replaced.
        let addr = unsafe { libc::mmap(hint as *mut _, len, protection, flags, fd, offset) };
        if addr == libc::MAP_FAILED {
            return Err(OUT_OF_MEMORY);
        }
        Ok(Self { addr: addr as usize, len })
    }

    pub fn of_host(len: usize) -> Result<Self> {
        Self::new(0, len, true, None)
    }

    /// A forked child does not get it, and so holds no device memory.
    pub fn of_file(file: &File, offset: u64, len: usize) -> Result<Self> {
        let mapping = Self::new(0, len, true, Some((file, offset)))?;
        advise(mapping.addr, len, libc::MADV_DONTFORK);
        Ok(mapping)
    }

    /// Cuts an aligned piece out of a longer mapping.
    fn aligned(len: usize, align: usize, open: bool) -> Result<Self> {
        let whole = Self::new(0, len.checked_add(align).ok_or(OUT_OF_MEMORY)?, open, None)?;
        let addr = whole.addr.next_multiple_of(align);
        let (start, end) = (whole.addr, whole.addr + whole.len);
        std::mem::forget(whole);
        drop(Self { addr: start, len: addr - start });
        drop(Self { addr: addr + len, len: end - addr - len });
        Ok(Self { addr, len })
    }

    pub fn addr(&self) -> usize {
        self.addr
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Fills part of an open mapping with junk. Of a huge part only the ends are filled, so the rest takes no memory.
    pub fn scramble(&self, offset: usize, len: usize) {
        const END: usize = 64 << 20;
        assert!(offset + len <= self.len);
        if len > 2 * END {
            self.scramble(offset, END);
            return self.scramble(offset + len - END, END);
        }
        if len >= GRANULE {
            advise(self.addr + offset, len, libc::MADV_POPULATE_WRITE);
        }
        // SAFETY: the bytes lie in the mapping, and no reference to them exists.
        unsafe { std::ptr::write_bytes((self.addr + offset) as *mut u8, 0xcd, len) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len != 0 {
            // SAFETY: the pages are this mapping's own.
            unsafe { libc::munmap(self.addr as *mut _, self.len) };
        }
    }
}

/// What addresses are wanted for. Each use gets its own freed addresses back.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    Device,
    Managed,
    Import,
    Reservation,
}

#[derive(Default)]
pub struct Space {
    used: usize,
    /// By use and length, the latest last.
    freed: HashMap<(Use, usize), Vec<usize>>,
}

impl Space {
    /// Only managed memory can be touched. `len` and `align` are multiples of `GRANULE`.
    pub fn take(&mut self, what: Use, len: usize, align: usize, wish: usize) -> Result<Mapping> {
        let open = what == Use::Managed;
        let at = |addr: usize| {
            let fits = addr != 0 && addr.is_multiple_of(align);
            fits.then(|| Mapping::new(addr, len, open, None).ok())?.filter(|it| it.addr == addr)
        };
        let mut freed = std::iter::from_fn(|| self.freed.get_mut(&(what, len))?.pop());
        if let Some(mapping) = at(wish).or_else(|| freed.find_map(at)) {
            return Ok(mapping);
        }
        // A program may have mapped something in the way, or wished for the same place.
        for _ in 0..8 {
            let addr = (AREA.start + self.used).next_multiple_of(align);
            let Some(end) = addr.checked_add(len).filter(|&end| end <= AREA.end) else { break };
            self.used = end - AREA.start;
            if let Some(mapping) = at(addr) {
                return Ok(mapping);
            }
        }
        Mapping::aligned(len, align, open)
    }

    pub fn give_back(&mut self, what: Use, mapping: Mapping) {
        self.freed.entry((what, mapping.len)).or_default().push(mapping.addr);
    }
}
