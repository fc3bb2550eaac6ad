//! Large sparse segments from which ranges are carved, so that a range costs no descriptor.
//!
//! ```text
//! 0                                                                    size
//! | an 8-byte mark for each range that is in use  | free | ... | 2 | 1 | 0 |
//! ```
//!
//! A range is handed out once, since a peer may keep it mapped for any time. Ranges descend, as
//! the addresses of new mappings do, which lets the kernel merge those of neighbours.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

use nix::{
    fcntl::{FallocateFlags, fallocate},
    sys::uio::{pread, pwrite},
};
use ucs::{Error, Fd, Result};

use super::segment;
use crate::host::digest;

/// Only pages in use take memory.
const SIZE: usize = 1 << 40;
const MARK: usize = 8;

/// The mark of a range in use. It also keeps a damaged key from reaching any other.
fn mark_of(offset: usize, len: usize) -> [u8; MARK] {
    (digest([0; 16], &[&offset.to_ne_bytes(), &len.to_ne_bytes()]) | 1).to_ne_bytes()
}

/// Hands out the ranges of one segment after another. A segment closes with its last range.
pub(super) struct Arena {
    /// The most ranges of one segment.
    ranges: usize,
    segment: Weak<Fd>,
    free: Range<usize>,
    used: usize,
}

/// Zeroed pages of a segment. Dropping it leaves them as they are.
pub(super) struct Extent {
    pub file: Arc<Fd>,
    pub offset: usize,
    /// Where its mark lies.
    pub mark: usize,
    len: usize,
}

impl Arena {
    pub fn new(ranges: usize) -> Self {
        Self { ranges, segment: Weak::new(), free: 0..0, used: 0 }
    }

    pub fn carve(&mut self, asked: usize) -> Result<Extent> {
        let page = segment::page_size();
        let len = asked.next_multiple_of(page);
        let has_room =
            len <= self.free.len() && self.used < self.ranges.min(self.free.start / MARK);
        let file = match self.segment.upgrade().filter(|_| has_room) {
            Some(file) => file,
            None => {
                let size = (SIZE.min(segment::largest()) / page * page).max(page + len);
                let file = Arc::new(segment::create(size)?);
                let marks =
                    (MARK * self.ranges.min(size / page)).next_multiple_of(page).min(size - len);
                (self.segment, self.free, self.used) = (Arc::downgrade(&file), marks..size, 0);
                file
            }
        };
        let (mark, offset) = (self.used * MARK, self.free.end - len);
        pwrite(&file, &mark_of(offset, asked), mark as _)
            .map_err(|errno| Error::os("create shared memory", errno))?;
        (self.used, self.free.end) = (self.used + 1, offset);
        Ok(Extent { file, offset, mark, len })
    }
}

impl Extent {
    /// Gives the memory of a part back. Whoever still maps it finds zeroes.
    pub fn discard(&self, at: usize, len: usize) {
        if !self.file.is_inherited() {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _freed_with_the_segment_otherwise =
                fallocate(&self.file, hole, (self.offset + at) as _, len as _);
        }
    }

    /// Gives all of its memory back, and takes its mark away.
    pub fn release(&self) {
        if !self.file.is_inherited() {
            let _its_page_exists = pwrite(&self.file, &[0; MARK], self.mark as _);
            self.discard(0, self.len);
        }
    }
}

/// Whether a segment, which may be a peer's, has this range in use.
pub(super) fn is_in_use(file: &Fd, mark: usize, offset: usize, len: usize) -> bool {
    let mut found = [0; MARK];
    pread(file, &mut found, mark as _) == Ok(MARK) && found == mark_of(offset, len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_range_is_handed_out_twice_and_a_full_segment_gets_a_successor() {
        let mut arena = Arena::new(3);
        let [first, second] = [5000, 1].map(|len| arena.carve(len).unwrap());
        second.release();
        let [third, fourth] = [1, 1].map(|len| arena.carve(len).unwrap());
        assert!(third.offset < second.offset && second.offset < first.offset);
        let in_use = [(&first, 5000), (&second, 1), (&third, 1)]
            .map(|(it, len)| is_in_use(&it.file, it.mark, it.offset, len));
        assert_eq!(in_use, [true, false, true]);
        assert!(!is_in_use(&third.file, third.mark, third.offset, 2));
        assert!(Arc::ptr_eq(&first.file, &third.file) && !Arc::ptr_eq(&first.file, &fourth.file));
    }
}
