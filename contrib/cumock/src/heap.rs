//! The GPU's memory: one sparse file for each process, so that allocations cost no descriptors.
//!
//! ```text
//! | a byte for each buffer id: 1 while it is exported | label, bytes | label, bytes | ...
//! ```
//!
//! Whoever else uses a store holds a read lock on it, which belongs to the open file and so lasts as long as a descriptor
//! or a mapping does. A store that is freed meanwhile lingers, as on a GPU. No offset is used for a second shared store.
#![allow(unsafe_code)]

use crate::error::{OPERATING_SYSTEM, OUT_OF_MEMORY, Result};
use crate::space::Mapping;
use nix::fcntl::{FallocateFlags, FcntlArg, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::collections::VecDeque;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

const FIRST_STORE: u64 = 1 << 32;
/// The room for a label. It is a whole page on every processor.
pub const LABEL: u64 = 64 << 10;
/// Freed stores are kept up to so many bytes, since faulting pages in is slow.
const MAX_SPARE: usize = 256 << 20;
const NAME: &str = "cumock-heap-";

/// A piece of some process's heap, mapped here.
pub struct Store {
    /// Of its label.
    pub offset: u64,
    pub view: Mapping,
    /// Somebody else may know of it.
    pub shared: bool,
    pub imported: bool,
}

#[derive(Default)]
pub struct Heap {
    file: Option<(File, u64)>,
    used: u64,
    spare: Vec<Store>,
    lingering: VecDeque<(u64, usize)>,
}

fn lock_of(kind: i32, offset: u64) -> libc::flock {
    // SAFETY: the structure is plain numbers.
    let zero: libc::flock = unsafe { std::mem::zeroed() };
    libc::flock { l_type: kind as i16, l_start: offset as libc::off_t, l_len: 1, ..zero }
}

impl Heap {
    /// The file, and the random number in its name.
    pub fn file(&mut self) -> Result<(&File, u64)> {
        if self.file.is_none() {
            let nonce = RandomState::new().hash_one(std::process::id());
            let fd = memfd_create(format!("{NAME}{nonce:x}").as_str(), MFdFlags::MFD_CLOEXEC);
            self.file = Some((fd.map_err(|_| OPERATING_SYSTEM)?.into(), nonce));
        }
        self.file.as_ref().map(|(file, nonce)| (file, *nonce)).ok_or(OPERATING_SYSTEM)
    }

    pub fn take(&mut self, len: usize) -> Result<Store> {
        if let Some(index) = self.spare.iter().rposition(|store| store.view.len() == len) {
            return Ok(self.spare.remove(index));
        }
        let offset = FIRST_STORE + self.used;
        let end = offset + LABEL + (len as u64).next_multiple_of(LABEL);
        let (file, _) = self.file()?;
        file.set_len(end).map_err(|_| OUT_OF_MEMORY)?;
        let view = Mapping::of_file(file, offset + LABEL, len)?;
        self.used = end - FIRST_STORE;
        Ok(Store { offset, view, shared: false, imported: false })
    }

    pub fn give_back(&mut self, store: Store) {
        if store.imported {
            return;
        }
        if store.shared {
            self.lingering.push_front((store.offset, store.view.len()));
            // Each look walks the kernel's list of all the locks.
            return self.sweep(4);
        }
        self.spare.push(store);
        while self.spare.len() > 64
            || self.spare.iter().map(|store| store.view.len()).sum::<usize>() > MAX_SPARE
        {
            let oldest = self.spare.remove(0);
            self.erase(oldest.offset, oldest.view.len());
        }
    }

    /// Zeroes a store and its label, and gives their pages back to the kernel.
    pub fn erase(&self, offset: u64, len: usize) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let Some((file, _)) = &self.file {
            let _ = fallocate(file, flags, offset as i64, (LABEL + len as u64) as i64);
        }
    }

    /// Looks at so many lingering stores, in turn, and erases those that nobody holds.
    fn sweep(&mut self, looks: usize) {
        let Some((file, _)) = &self.file else { return };
        for _ in 0..looks.min(self.lingering.len()) {
            let Some((offset, len)) = self.lingering.pop_front() else { return };
            let mut lock = lock_of(libc::F_WRLCK, offset);
            let _ = fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock));
            if i32::from(lock.l_type) == libc::F_UNLCK {
                self.erase(offset, len);
            } else {
                self.lingering.push_back((offset, len));
            }
        }
    }

    pub fn lingering_bytes(&mut self) -> usize {
        self.sweep(usize::MAX);
        self.lingering.iter().map(|(_, len)| len).sum()
    }

    pub fn mark_exported(&mut self, buffer_id: u64, exported: bool) -> Result {
        let written = self.file()?.0.write_all_at(&[exported.into()], buffer_id % FIRST_STORE);
        written.map_err(|_| OUT_OF_MEMORY)
    }

    pub fn write_label(&mut self, store: &mut Store, words: &[u64]) -> Result {
        store.shared = true;
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        self.file()?.0.write_all_at(&bytes, store.offset).map_err(|_| OUT_OF_MEMORY)
    }

    /// A new open file whose position is at a label, and which holds some stores. Opening it again through `/proc`
    /// loses the position, so it must be passed on as the driver's descriptors must.
    pub fn descriptor(&mut self, label: u64, held: &[u64]) -> Result<File> {
        let mut own = Foreign::of_descriptor(self.file()?.0.as_raw_fd()).ok_or(OPERATING_SYSTEM)?;
        own.file.seek(SeekFrom::Start(label)).map_err(|_| OPERATING_SYSTEM)?;
        held.iter().try_for_each(|&store| own.hold(store))?;
        Ok(own.file)
    }
}

/// A heap that has been opened anew, and so has locks of its own.
pub struct Foreign {
    file: File,
    pub nonce: u64,
}

impl Foreign {
    /// Opens nothing but a heap.
    fn open(path: &str) -> Option<Self> {
        let target = std::fs::read_link(path).ok()?;
        let nonce = target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(NAME)?;
        let nonce = u64::from_str_radix(nonce.split(' ').next()?, 16).ok()?;
        Some(Self { file: File::options().read(true).write(true).open(path).ok()?, nonce })
    }

    pub fn of_process(pid: u32, fd: u32, nonce: u64) -> Option<Self> {
        Self::open(&format!("/proc/{pid}/fd/{fd}")).filter(|heap| heap.nonce == nonce)
    }

    pub fn of_descriptor(fd: RawFd) -> Option<Self> {
        Self::open(&format!("/proc/thread-self/fd/{fd}"))
    }

    /// Where a descriptor from `Heap::descriptor` has its label.
    pub fn position(fd: RawFd) -> Option<u64> {
        // SAFETY: this moves nothing, whatever `fd` is.
        let position = unsafe { libc::lseek(fd, 0, libc::SEEK_CUR) };
        u64::try_from(position).ok().filter(|&position| position >= FIRST_STORE)
    }

    pub fn again(&self) -> Option<Self> {
        Self::of_descriptor(self.file.as_raw_fd())
    }

    pub fn hold(&self, store: u64) -> Result {
        let lock = lock_of(libc::F_RDLCK, store);
        fcntl(&self.file, FcntlArg::F_OFD_SETLK(&lock)).map(drop).map_err(|_| OPERATING_SYSTEM)
    }

    pub fn is_exported(&self, buffer_id: u64) -> bool {
        let mut mark = [0];
        self.file.read_exact_at(&mut mark, buffer_id % FIRST_STORE).is_ok() && mark == [1]
    }

    pub fn read_label<const N: usize>(&self, store: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.file.read_exact_at(words.as_flattened_mut(), store).ok()?;
        Some(words.map(u64::from_ne_bytes))
    }

    /// The mapping keeps the locks.
    pub fn map(self, offset: u64, len: usize) -> Result<Store> {
        let view = Mapping::of_file(&self.file, offset + LABEL, len)?;
        Ok(Store { offset, view, shared: true, imported: true })
    }
}
