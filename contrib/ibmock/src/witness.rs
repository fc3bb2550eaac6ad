//! Notices when registered memory is unmapped or replaced, after which hardware would go on using the old pages.
//!
//! The last page of each region is locked. The lock belongs to the mapping and goes with it, and `MADV_COLD`, otherwise
//! a harmless hint, fails with `EINVAL` exactly where it still holds. Where locking is refused, nothing is noticed.
#![allow(unsafe_code)]

use nix::errno::Errno;
use std::collections::BTreeMap;

/// Each locked page splits a mapping, and a process may have only so many.
const MAX_PAGES: usize = 2048;

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn advise(page: usize, len: usize, advice: i32) -> nix::Result<()> {
    // SAFETY: none of the advice given in this module changes what memory holds.
    Errno::result(unsafe { libc::madvise(page as *mut _, len, advice) }).map(drop)
}

fn is_locked(page: usize) -> bool {
    advise(page, 1, libc::MADV_COLD) == Err(Errno::EINVAL)
}

/// Whether the kernel could pin the pages from `first` to `last`. Protection is tried at both ends only, since touching
/// every page would make large regions slow.
pub fn can_pin(first: usize, last: usize, writable: bool) -> bool {
    let populate = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // Kernels before 5.14 refuse the advice even for no bytes.
    advise(first, last - first + 1, libc::MADV_NORMAL).is_ok()
        && ([first, last].iter().all(|&page| advise(page, 1, populate).is_ok())
            || advise(first, 0, populate).is_err())
}

/// One locking of one page, shared by the regions that end in it.
#[derive(Clone, Copy)]
pub struct Witness {
    page: usize,
    generation: u64,
}

#[derive(Default)]
pub struct Witnesses {
    /// The generation and the number of holders of each locked page.
    pages: BTreeMap<usize, (u64, u32)>,
    generation: u64,
}

impl Witnesses {
    pub fn place(&mut self, page: usize) -> Option<Witness> {
        if is_locked(page) {
            let (generation, holders) = self.pages.get_mut(&page)?;
            *holders += 1;
            return Some(Witness { page, generation: *generation });
        }
        self.pages.remove(&page);
        if self.pages.len() == MAX_PAGES {
            return None;
        }
        // SAFETY: locking does not change what memory holds.
        if unsafe { libc::mlock(page as *const _, 1) } != 0 || !is_locked(page) {
            return None;
        }
        self.generation += 1;
        self.pages.insert(page, (self.generation, 1));
        Some(Witness { page, generation: self.generation })
    }

    pub fn stands(&self, witness: Witness) -> bool {
        self.pages.get(&witness.page).is_some_and(|entry| entry.0 == witness.generation)
            && is_locked(witness.page)
    }

    pub fn remove(&mut self, witness: Witness) {
        let Some((_, holders)) =
            self.pages.get_mut(&witness.page).filter(|entry| entry.0 == witness.generation)
        else {
            return;
        };
        *holders -= 1;
        if *holders == 0 {
            self.pages.remove(&witness.page);
            // SAFETY: unlocking does not change what memory holds.
            unsafe { libc::munlock(witness.page as *const _, 1) };
        }
    }
}

/// Tells valgrind that our copy of a caller's bytes counts as initialised: a device may send padding too.
pub fn mark_defined(bytes: &[u8]) {
    const MAKE_MEM_DEFINED: usize = 0x4d43_0002;
    let _request = [MAKE_MEM_DEFINED, bytes.as_ptr() as usize, bytes.len(), 0, 0, 0];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: this is valgrind's client request. On a processor the rotations add up to none.
    unsafe {
        std::arch::asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx", in("rax") &_request, inout("rdx") 0usize => _);
    }
}
