//! Memory for messages that nobody has asked for yet.
//!
//! It is mapped here, apart from the application's heap, so that a flood's memory goes back to the
//! system when the flood has been received. Blocks of one size share a slab. A longer block has a
//! mapping of its own.

use memmap2::MmapMut;
use ucs::{Span, SpanMut};

const SLAB: usize = 1 << 20;
const LONGEST_SHARED: usize = SLAB / 2;
/// Empty slabs that are kept, so that steady traffic makes no system call.
const SPARE: usize = 4;
const NO_OFFSET: u32 = u32::MAX;

/// Bytes in a [`Pool`]. It must be given back to that.
#[derive(Debug, Default)]
pub struct Block {
    slab: u32,
    offset: u32,
    len: usize,
}

impl Block {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The memory that a block of `len` bytes takes: at most a quarter more.
    #[inline]
    pub fn size_for(len: usize) -> usize {
        if is_shared(len) { class_of(len).1 } else { len }
    }
}

#[inline]
fn is_shared(len: usize) -> bool {
    (1..=LONGEST_SHARED).contains(&len)
}

/// The number and the size of the class for `len` bytes. There are four for each power of two.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    let step = ((len - 1) | 127).ilog2() as usize - 2;
    let steps = ((len - 1) >> step) + 1;
    ((step - 4) * 8 + steps, steps << step)
}

struct Slab {
    bytes: MmapMut,
    /// Of its blocks.
    size: usize,
    blocks: usize,
    /// Where the part starts that has never been given out.
    fresh: usize,
    /// The block that came back last. Each such block starts with the offset of the one before.
    returned: u32,
}

impl Slab {
    #[inline]
    fn has_room(&self) -> bool {
        self.returned != NO_OFFSET || self.fresh + self.size <= SLAB
    }
}

#[inline]
fn link(block: &mut [u8]) -> &mut [u8; 4] {
    block.first_chunk_mut().expect("a block has 16 bytes or more")
}

#[derive(Default)]
pub struct Pool {
    slabs: slab::Slab<Slab>,
    /// By class, the slabs that have room.
    open: Vec<Vec<u32>>,
    spare: Vec<MmapMut>,
}

impl Pool {
    /// A block of `len` bytes that starts with `first`, or `None` if the system has no memory. Only
    /// what is written to a long one takes any.
    #[inline(always)]
    pub fn keep(&mut self, first: Span<'_>, len: usize) -> Option<Block> {
        if !is_shared(len) {
            return self.keep_apart(first, len).map(|slab| Block { slab, offset: 0, len });
        }
        let class = class_of(len).0;
        let number = match self.open.get(class).and_then(|open| open.last()) {
            Some(&number) => number,
            None => self.open_slab(len)?,
        };
        let slab = &mut self.slabs[number as usize];
        let is_fresh = slab.returned == NO_OFFSET;
        let offset = if is_fresh { slab.fresh as u32 } else { slab.returned };
        let block = &mut slab.bytes[offset as usize..];
        if is_fresh {
            slab.fresh += slab.size;
        } else {
            slab.returned = u32::from_ne_bytes(*link(block));
        }
        SpanMut::from(block).take(len).put(first);
        slab.blocks += 1;
        if !slab.has_room() {
            self.open[class].pop();
        }
        Some(Block { slab: number, offset, len })
    }

    #[inline(never)]
    fn keep_apart(&mut self, first: Span<'_>, len: usize) -> Option<u32> {
        if len == 0 {
            return Some(0);
        }
        let mut bytes = MmapMut::map_anon(len).ok()?;
        SpanMut::from(&mut bytes[..]).put(first);
        Some(self.add(bytes, len, 1))
    }

    fn add(&mut self, bytes: MmapMut, size: usize, blocks: usize) -> u32 {
        self.slabs.insert(Slab { bytes, size, blocks, fresh: 0, returned: NO_OFFSET }) as u32
    }

    #[cold]
    fn open_slab(&mut self, len: usize) -> Option<u32> {
        let (class, size) = class_of(len);
        let bytes = self.spare.pop().or_else(|| MmapMut::map_anon(SLAB).ok())?;
        let number = self.add(bytes, size, 0);
        self.open.resize_with(self.open.len().max(class + 1), Vec::new);
        self.open[class].push(number);
        Some(number)
    }

    #[inline]
    pub fn bytes(&mut self, block: &Block) -> &mut [u8] {
        if block.len == 0 {
            return &mut [];
        }
        &mut self.slabs[block.slab as usize].bytes[block.offset as usize..][..block.len]
    }

    /// Frees a block once `read` has seen its bytes, and returns the memory that it took.
    #[inline(always)]
    pub fn give_back(&mut self, block: Block, read: impl FnOnce(Span<'_>)) -> usize {
        if block.len == 0 {
            return 0;
        }
        let slab = &mut self.slabs[block.slab as usize];
        let (size, had_room) = (slab.size, slab.has_room());
        let bytes = &mut slab.bytes[block.offset as usize..];
        read(Span::from(&*bytes).take(block.len));
        *link(bytes) = std::mem::replace(&mut slab.returned, block.offset).to_ne_bytes();
        slab.blocks -= 1;
        if slab.blocks == 0 || !had_room {
            self.relist(block.slab, had_room);
        }
        size
    }

    /// A slab has become empty, or has room again.
    #[cold]
    fn relist(&mut self, number: u32, is_open: bool) {
        let Slab { size, blocks, .. } = self.slabs[number as usize];
        if !is_shared(size) {
            return drop(self.slabs.remove(number as usize));
        }
        let open = &mut self.open[class_of(size).0];
        open.extend((!is_open).then_some(number));
        if blocks == 0 {
            let place = open.iter().rposition(|it| *it == number);
            open.swap_remove(place.expect("a slab with room is open"));
            let empty = self.slabs.remove(number as usize).bytes;
            self.spare.extend((self.spare.len() < SPARE).then_some(empty));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn blocks_keep_their_bytes_and_all_but_the_spare_slabs_are_unmapped(
            moves in prop::collection::vec((0..21_u32, any::<u32>(), any::<bool>()), 0..300),
        ) {
            let (mut pool, mut blocks) = (Pool::default(), Vec::<(Block, u8)>::new());
            let check = |pool: &mut Pool, (block, mark): (Block, u8)| {
                assert!(pool.bytes(&block).iter().all(|byte| *byte == mark));
                pool.give_back(block, |_| ());
            };
            for (number, (power, dice, frees)) in moves.into_iter().enumerate() {
                let len = dice as usize % (1 << power);
                prop_assert!((len..=len + len / 4 + 16).contains(&Block::size_for(len)));
                let block = pool.keep(Span::EMPTY, len).unwrap();
                pool.bytes(&block).fill(number as u8);
                blocks.push((block, number as u8));
                if frees {
                    check(&mut pool, blocks.swap_remove(dice as usize % blocks.len()));
                }
            }
            blocks.into_iter().for_each(|block| check(&mut pool, block));
            prop_assert!(pool.slabs.is_empty() && pool.spare.len() <= SPARE);
        }
    }

    #[test]
    fn a_block_that_stays_does_not_keep_the_room_of_those_that_pass() {
        let (mut pool, mut kept) = (Pool::default(), Vec::new());
        for _ in 0..1000 {
            let mut passing: Vec<_> =
                (0..100).map(|_| pool.keep(Span::EMPTY, 100).unwrap()).collect();
            kept.push(passing.pop());
            passing.into_iter().for_each(|block| _ = pool.give_back(block, |_| ()));
        }
        assert_eq!(pool.slabs.len(), 1);
    }

    #[test]
    fn an_absurd_length_is_refused() {
        assert!(Pool::default().keep(Span::EMPTY, isize::MAX as usize).is_none());
    }
}
