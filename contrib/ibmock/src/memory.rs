//! Memory regions, and every access to a caller's buffers.
#![allow(unsafe_code)]

use crate::abi::codes::access;
use crate::abi::{Handle, IbvMr, Public, Sge};
use crate::gpu::{self, DmaBuf};
use crate::report::misuse;
use crate::witness::{self, Witness, Witnesses};
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

/// A key is a region's number and then one of these, so that one kind does not pass for the other.
const LKEY: u32 = 0x11;
const RKEY: u32 = 0x77;

pub struct Region {
    _public: Public<IbvMr>,
    pub pd: Handle,
    addr: usize,
    len: u64,
    iova: u64,
    access: u32,
    witness: Option<Witness>,
    /// `addr` lies in this, if the memory is a GPU's.
    gpu: Option<DmaBuf>,
    /// The turn in which the witness was last asked.
    checked: u64,
}

#[derive(Default)]
pub struct Memory {
    pub regions: BTreeMap<u32, Region>,
    numbers: BTreeMap<Handle, u32>,
    witnesses: Witnesses,
    pub last_number: u32,
    /// Counts entries to the library. Asking a witness is a system call, so it is done once in each.
    pub turn: u64,
}

/// Registered bytes, valid until the library's lock is released.
#[derive(Clone, Copy)]
pub struct Span {
    addr: usize,
    len: usize,
}

impl Span {
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { addr: self.addr + offset, len }
    }

    pub fn addresses(self) -> std::ops::Range<usize> {
        self.addr..self.addr + self.len
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the span is registered, hence mapped, and `bytes` has room for it.
        unsafe {
            std::ptr::copy_nonoverlapping(
                self.addr as *const u8,
                bytes.as_mut_ptr().add(bytes.len()),
                self.len,
            );
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// Fills the span from the start of `bytes`. The last word lands last, since programs poll it.
    pub fn fill(self, bytes: &[u8]) {
        let (body, tail) = bytes[..self.len].split_at(self.len.saturating_sub(8));
        // SAFETY: the span is registered for writing, and `bytes` is our own copy.
        unsafe {
            std::ptr::copy_nonoverlapping(body.as_ptr(), self.addr as *mut u8, body.len());
            std::sync::atomic::fence(Ordering::Release);
            std::ptr::copy_nonoverlapping(
                tail.as_ptr(),
                (self.addr + body.len()) as *mut u8,
                tail.len(),
            );
        }
    }

    /// Applies `change` if the span is an aligned word.
    pub fn atomically(self, change: impl FnOnce(&AtomicU64) -> u64) -> Option<u64> {
        // SAFETY: the word is aligned and registered for writing.
        (self.len == 8 && self.addr.is_multiple_of(8))
            .then(|| change(unsafe { AtomicU64::from_ptr(self.addr as *mut u64) }))
    }

    /// Mixes every word of a span of up to 16 KiB into `hash`, and evenly spaced words of a longer one.
    fn mix_into(self, hash: &mut u64) {
        let mut mix =
            |word: u64| *hash = (hash.rotate_left(5) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let words = self.len / 8;
        for index in (0..words).step_by(if words <= 2048 { 1 } else { words / 256 }) {
            // SAFETY: the word lies in the span.
            mix(unsafe { (self.addr as *const u64).add(index).read_unaligned() });
        }
        for index in self.len.saturating_sub(8)..self.len {
            // SAFETY: the byte lies in the span.
            mix(unsafe { (self.addr as *const u8).add(index).read() }.into());
        }
    }
}

/// A local buffer was not usable. The complaint has been made.
pub struct BadBuffer;

/// The bytes of the pages that a region pins.
pub fn pinned_size(addr: usize, len: usize) -> u64 {
    let page = witness::page_size();
    (addr % page).saturating_add(len).div_ceil(page).saturating_mul(page) as u64
}

/// What a region is made of.
pub enum Pages {
    Host,
    /// With the region's offset in it.
    Gpu(DmaBuf, usize),
}

impl Pages {
    /// Finds the pages behind addresses, as `ibv_reg_mr` does. Only a peer-memory module finds a GPU's.
    pub fn at(addr: usize, len: usize, access: u32, peermem: bool) -> Result<Self, Errno> {
        let last =
            len.checked_sub(1).and_then(|last| addr.checked_add(last)).ok_or(Errno::EINVAL)?;
        let pinned =
            witness::can_pin(page_of(addr), page_of(last), access & access::LOCAL_WRITE != 0);
        let asked = !pinned || gpu::may_own(addr);
        match asked.then(|| gpu::peer_memory(addr, len)).flatten() {
            None if pinned => Ok(Self::Host),
            Some(found) if peermem => Ok(Self::Gpu(found?, addr - page_of(addr))),
            _ => Err(Errno::EFAULT),
        }
    }
}

fn page_of(addr: usize) -> usize {
    addr - addr % witness::page_size()
}

impl Memory {
    pub fn register(
        &mut self,
        (context, pd): (Handle, Handle),
        pages: Pages,
        addr: usize,
        len: usize,
        iova: u64,
        access: u32,
    ) -> Result<Handle, Errno> {
        let (mapped, witness, gpu) = match pages {
            Pages::Host => (addr, self.witnesses.place(page_of(addr + len - 1)), None),
            Pages::Gpu(gpu, offset) => {
                (gpu.find(offset, len).ok_or(Errno::EINVAL)?, None, Some(gpu))
            }
        };
        let number = loop {
            self.last_number = self.last_number % 0xff_ffff + 1;
            if !self.regions.contains_key(&self.last_number) {
                break self.last_number;
            }
        };
        let public = Public::new(|mr: &mut IbvMr| {
            (mr.context, mr.pd, mr.addr, mr.length) = (context, pd, addr, len);
            (mr.lkey, mr.rkey) = (number << 8 | LKEY, number << 8 | RKEY);
        });
        let handle = public.handle();
        self.regions.insert(
            number,
            Region {
                _public: public,
                pd,
                addr: mapped,
                len: len as u64,
                iova,
                access,
                witness,
                gpu,
                checked: 0,
            },
        );
        self.numbers.insert(handle, number);
        Ok(handle)
    }

    /// Returns the region's address and length.
    pub fn deregister(&mut self, handle: Handle) -> Option<(usize, usize)> {
        let region = self.regions.remove(&self.numbers.remove(&handle)?)?;
        if let Some(witness) = region.witness {
            self.witnesses.remove(witness);
        }
        Some((region.addr, region.len as usize))
    }

    pub fn pd_of(&self, handle: Handle) -> Option<Handle> {
        Some(self.regions[self.numbers.get(&handle)?].pd)
    }

    pub fn handles_in(&self, pd: Handle) -> Vec<Handle> {
        self.numbers
            .iter()
            .filter(|(_, number)| self.regions[number].pd == pd)
            .map(|(&handle, _)| handle)
            .collect()
    }

    pub fn handles_on_gpu(&self) -> impl Iterator<Item = Handle> {
        let on_gpu = self.numbers.iter().filter(|(_, number)| self.regions[number].gpu.is_some());
        on_gpu.map(|(&handle, _)| handle)
    }

    /// Whether a scatter list starts in GPU memory.
    pub fn starts_on_gpu(&self, list: &[Sge]) -> bool {
        let region = list.first().and_then(|sge| self.regions.get(&(sge.lkey >> 8)));
        region.is_some_and(|region| region.gpu.is_some())
    }

    fn find(
        &mut self,
        pd: Handle,
        key: u32,
        kind: u32,
        addr: u64,
        len: u32,
        needs: u32,
    ) -> Result<Span, &'static str> {
        let region = self
            .regions
            .get_mut(&(key >> 8))
            .filter(|_| key & 0xff == kind)
            .ok_or("the key is not, or is no longer, registered")?;
        if region.pd != pd {
            return Err("the key belongs to another protection domain");
        }
        if region.access & needs != needs {
            return Err("the region lacks IBV_ACCESS_LOCAL_WRITE");
        }
        let offset = addr
            .checked_sub(region.iova)
            .filter(|offset| offset.saturating_add(len.into()) <= region.len);
        let offset = offset.ok_or("the buffer lies outside the key's region")?;
        if region.checked != self.turn
            && (region.witness.is_some_and(|witness| !self.witnesses.stands(witness))
                || region.gpu.as_ref().is_some_and(|gpu| !gpu.stands()))
        {
            const STALE: &str =
                "stale registration: the memory was unmapped or replaced after ibv_reg_mr";
            if kind == RKEY {
                misuse!("a peer used rkey {key:#x} at {addr:#x}: {STALE}");
            }
            return Err(STALE);
        }
        region.checked = self.turn;
        Ok(Span { addr: region.addr + offset as usize, len: len as usize })
    }

    /// The flags that a key's region was registered with, or 0.
    pub fn access(&self, key: u32) -> u32 {
        self.regions.get(&(key >> 8)).map_or(0, |region| region.access)
    }

    /// The target of a peer's request. A bad key is the peer's mistake, and so no misuse here.
    pub fn remote(
        &mut self,
        pd: Handle,
        rkey: u32,
        addr: u64,
        len: u32,
        needs: u32,
    ) -> Option<Span> {
        self.find(pd, rkey, RKEY, addr, len, needs).ok()
    }

    /// Checks a whole scatter list, and visits the spans that hold `offset..offset + len` of it.
    pub fn local(
        &mut self,
        pd: Handle,
        list: &[Sge],
        needs: u32,
        mut offset: usize,
        mut len: usize,
        mut visit: impl FnMut(Span),
    ) -> Result<(), BadBuffer> {
        for &Sge { addr, length, lkey } in list {
            let span = self.find(pd, lkey, LKEY, addr, length, needs).map_err(|why| {
                misuse!(
                    "a work request uses {length} bytes at {addr:#x} with lkey {lkey:#x}: {why}"
                );
                BadBuffer
            })?;
            let skipped = offset.min(span.len);
            let taken = len.min(span.len - skipped);
            visit(span.part(skipped, taken));
            (offset, len) = (offset - skipped, len - taken);
        }
        Ok(())
    }

    pub fn scatter(
        &mut self,
        pd: Handle,
        list: &[Sge],
        offset: usize,
        mut bytes: &[u8],
    ) -> Result<(), BadBuffer> {
        self.local(pd, list, access::LOCAL_WRITE, offset, bytes.len(), |span| {
            span.fill(bytes);
            bytes = &bytes[span.len..];
        })
    }

    /// A hash of what the buffers hold, if they can be read.
    pub fn fingerprint(&mut self, pd: Handle, list: &[Sge]) -> Option<u64> {
        let mut hash = 0;
        for sge in list {
            self.find(pd, sge.lkey, LKEY, sge.addr, sge.length, 0).ok()?.mix_into(&mut hash);
        }
        let bytes = hash.to_ne_bytes();
        witness::mark_defined(&bytes);
        Some(u64::from_ne_bytes(*std::hint::black_box(&bytes)))
    }
}

pub fn total_length(list: &[Sge]) -> u64 {
    list.iter().map(|sge| u64::from(sge.length)).sum()
}
