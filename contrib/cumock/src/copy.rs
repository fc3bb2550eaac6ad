//! Copies: finding the bytes behind their addresses, and moving them when their turn comes.
#![allow(unsafe_code)]

use crate::abi::*;
use crate::error::Result;
use crate::memory::{Allocation, Kind, Memory};
use crate::report::refuse;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Pageable,
    Pinned,
    Managed,
    Device,
}

/// One end of a copy.
pub struct Operand {
    pub place: Place,
    pub imported: bool,
    pub sync_memops: bool,
    addresses: Range<usize>,
    /// Where the bytes lie. Only virtual memory has more than the first piece.
    first: Range<usize>,
    rest: Vec<Range<usize>>,
    /// Holds the bytes of a source that has been read early.
    _staged: Vec<u8>,
}

impl Operand {
    /// Checks that `device` may read, or write, `len` bytes at `addr`.
    pub fn new(
        memory: &mut Memory,
        device: CUdevice,
        addr: usize,
        len: usize,
        write: bool,
    ) -> Result<Self> {
        let Some(end) = addr.checked_add(len).filter(|_| addr != 0) else {
            return Err(refuse!(INVALID_VALUE, "{len} bytes at {addr:#x} are no buffer"));
        };
        let mut operand = Self {
            place: Place::Pageable,
            imported: false,
            sync_memops: false,
            addresses: addr..end,
            first: addr..end,
            rest: Vec::new(),
            _staged: Vec::new(),
        };
        let Some(allocation) = memory.find(addr) else {
            if memory.is_dangling(addr) {
                return Err(refuse!(INVALID_VALUE, "device address {addr:#x} is not allocated"));
            }
            return Ok(operand);
        };
        let piece = |it: &Allocation| {
            let needed = if write {
                CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            } else {
                CU_MEM_ACCESS_FLAGS_PROT_READ
            };
            // The device that owns the memory can do the copy too.
            let by_owner = if it.origin.is_none() { memory.access(it, it.device) } else { 0 };
            if (memory.access(it, device) | by_owner) & needed != needed {
                let at = it.addr.max(addr);
                return Err(refuse!(
                    INVALID_VALUE,
                    "device {device} was given no such access to {at:#x}"
                ));
            }
            Ok(it.bytes + addr.saturating_sub(it.addr)..it.bytes + it.len.min(end - it.addr))
        };
        if end > allocation.range().end {
            let Some(mappings) = memory.mappings(addr, len) else {
                let (start, size) = (allocation.addr, allocation.len);
                return Err(refuse!(
                    INVALID_VALUE,
                    "{len} bytes at {addr:#x} run past the end of the {size} bytes at {start:#x}"
                ));
            };
            operand.rest = mappings[1..].iter().map(|it| piece(it)).collect::<Result<_>>()?;
        }
        operand.first = piece(allocation)?;
        operand.place = match allocation.kind {
            Kind::Pinned(_) | Kind::Registered => Place::Pinned,
            Kind::Managed(_) => Place::Managed,
            _ => Place::Device,
        };
        (operand.imported, operand.sync_memops) =
            (allocation.origin.is_some(), allocation.sync_memops);
        Ok(operand)
    }

    pub fn is_host(&self) -> bool {
        matches!(self.place, Place::Pageable | Place::Pinned)
    }

    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.addresses.start < range.end && range.start < self.addresses.end
    }

    pub fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        std::iter::once(&self.first).chain(&self.rest).cloned()
    }

    /// Reads the bytes now.
    pub fn staged(self) -> Self {
        let mut staged = Vec::<u8>::with_capacity(self.len());
        let start = staged.as_mut_ptr() as usize;
        let first = start..start + self.len();
        let copy =
            Self { addresses: first.clone(), first, rest: Vec::new(), _staged: staged, ..self };
        copy.fill_from(&self);
        copy
    }

    fn fill_from(&self, source: &Self) {
        let (mut sources, mut from) = (source.pieces(), 0..0);
        for mut to in self.pieces() {
            while !to.is_empty() {
                if from.is_empty() {
                    from = sources.next().expect("both ends have one length");
                }
                let len = to.len().min(from.len());
                // SAFETY: a transfer is cancelled before its allocations go. Host memory is the caller's promise.
                unsafe { std::ptr::copy(from.start as *const u8, to.start as *mut u8, len) };
                (from.start, to.start) = (from.start + len, to.start + len);
            }
        }
    }
}

/// What a stream does to memory.
pub enum Transfer {
    Copy {
        to: Operand,
        from: Operand,
    },
    Set {
        to: Operand,
        value: u8,
    },
    Write {
        to: Operand,
        value: u32,
    },
    /// Blocks its stream until an aligned word is equal to `value`, or has reached it.
    Await {
        at: Operand,
        value: u32,
        exactly: bool,
    },
    Cancelled,
}

impl Transfer {
    pub fn is_copy(&self) -> bool {
        matches!(self, Self::Copy { .. })
    }

    /// Says whether it is done.
    pub fn run(&self) -> bool {
        // SAFETY: the entry points have checked that the word is aligned and in an allocation, which outlasts the transfer.
        let word = |at: &Operand| unsafe { AtomicU32::from_ptr(at.first.start as *mut u32) };
        match self {
            Self::Copy { to, from } => to.fill_from(from),
            Self::Set { to, value } => to.pieces().for_each(|piece| {
                // SAFETY: a transfer is cancelled before its allocation goes.
                unsafe { std::ptr::write_bytes(piece.start as *mut u8, *value, piece.len()) }
            }),
            Self::Write { to, value } => word(to).store(*value, Ordering::SeqCst),
            Self::Await { at, value, exactly } => {
                let ahead = word(at).load(Ordering::SeqCst).wrapping_sub(*value) as i32;
                return ahead == 0 || (ahead > 0 && !exactly);
            }
            Self::Cancelled => {}
        }
        true
    }

    /// Cancels it if it touches the range, and says whether it did.
    pub fn cancel(&mut self, range: &Range<usize>) -> bool {
        let touches = match self {
            Self::Copy { to, from } => to.overlaps(range) || from.overlaps(range),
            Self::Set { to, .. } | Self::Write { to, .. } | Self::Await { at: to, .. } => {
                to.overlaps(range)
            }
            Self::Cancelled => false,
        };
        if touches {
            *self = Self::Cancelled;
        }
        touches
    }
}
