//! Large sparse segments from which ranges are carved, so that a range costs no descriptor.
//!
//! ```text
//! 0                                                                    size
//! | one byte for each range: 1 while it is in use | free | ... | 2 | 1 | 0 |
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

/// Only pages in use take memory. A process that keeps one range of each segment, and so its
/// descriptor, has allocated a petabyte by the time that it holds a thousand.
const SIZE: usize = 1 << 40;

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
    /// The place of the byte that tells whether it is in use.
    pub mark: usize,
    len: usize,
}

impl Arena {
    pub fn new(ranges: usize) -> Self {
        Self { ranges, segment: Weak::new(), free: 0..0, used: 0 }
    }

    pub fn carve(&mut self, len: usize) -> Result<Extent> {
        let page = segment::page_size();
        let len = len.next_multiple_of(page);
        let has_room = len <= self.free.len() && self.used < self.ranges.min(self.free.start);
        let file = match self.segment.upgrade().filter(|_| has_room) {
            Some(file) => file,
            None => {
                let size = (SIZE.min(segment::largest()) / page * page).max(page + len);
                let file = Arc::new(segment::create(size)?);
                let marks = self.ranges.min(size / page).next_multiple_of(page).min(size - len);
                (self.segment, self.free, self.used) = (Arc::downgrade(&file), marks..size, 0);
                file
            }
        };
        let mark = self.used;
        pwrite(&file, &[1], mark as _).map_err(|errno| Error::os("create shared memory", errno))?;
        (self.used, self.free.end) = (mark + 1, self.free.end - len);
        Ok(Extent { file, offset: self.free.end, mark, len })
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

    /// Gives all of its memory back, and tells later users of its mark.
    pub fn release(&self) {
        if !self.file.is_inherited() {
            let _its_page_exists = pwrite(&self.file, &[0], self.mark as _);
            self.discard(0, self.len);
        }
    }
}

/// Whether the range of a segment, which may be a peer's, has not been released.
pub(super) fn is_in_use(file: &Fd, mark: u64) -> bool {
    let mut byte = [0];
    pread(file, &mut byte, mark as _) == Ok(1) && byte == [1]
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
        let in_use = [&first, &second, &third].map(|it| is_in_use(&first.file, it.mark as u64));
        assert_eq!(in_use, [true, false, true]);
        assert!(Arc::ptr_eq(&first.file, &third.file) && !Arc::ptr_eq(&first.file, &fourth.file));
    }
}
