//! Memory for messages that nobody has asked for yet.
//!
//! It is mapped here, apart from the application's heap, so that a flood's memory goes back to the
//! system when the flood has been received. Blocks of one size share a slab. A longer block has a
//! mapping of its own.

use memmap2::MmapMut;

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
        if len > LONGEST_SHARED { len } else { class_of(len).1 }
    }
}

/// The number and the size of the class for `len` bytes. There are four for each power of two.
#[inline]
fn class_of(len: usize) -> (usize, usize) {
    let power = len.next_power_of_two().max(128).ilog2() as usize;
    let steps = (len + (1 << (power - 3)) - 1) >> (power - 3);
    ((power - 7) * 8 + steps, steps << (power - 3))
}

struct Slab {
    bytes: MmapMut,
    blocks: usize,
    /// Where the part starts that has never been given out.
    fresh: usize,
    /// The block that came back last. Each such block starts with the offset of the one before.
    returned: u32,
}

impl Slab {
    fn has_room(&self, size: usize) -> bool {
        self.returned != NO_OFFSET || self.fresh + size <= SLAB
    }

    fn link(&mut self, offset: u32) -> &mut [u8; 4] {
        self.bytes[offset as usize..].first_chunk_mut().expect("a block has 16 bytes or more")
    }
}

#[derive(Default)]
pub struct Pool {
    slabs: slab::Slab<Slab>,
    /// By class, the slabs that have room.
    open: Vec<Vec<u32>>,
    spare: Vec<MmapMut>,
}

impl Pool {
    /// A block with any contents, or `None` if the system has no memory. Only what is written
    /// to a long one takes any.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Block> {
        if len == 0 {
            return Some(Block::default());
        } else if len > LONGEST_SHARED {
            return Some(Block { slab: self.add(MmapMut::map_anon(len).ok()?), offset: 0, len });
        }
        let (class, size) = class_of(len);
        let number = match self.open.get(class).and_then(|open| open.last()) {
            Some(&number) => number,
            None => self.open_slab(class)?,
        };
        let slab = &mut self.slabs[number as usize];
        let mut offset = slab.returned;
        if offset == NO_OFFSET {
            offset = slab.fresh as u32;
            slab.fresh += size;
        } else {
            slab.returned = u32::from_ne_bytes(*slab.link(offset));
        }
        slab.blocks += 1;
        if !slab.has_room(size) {
            self.open[class].pop();
        }
        Some(Block { slab: number, offset, len })
    }

    fn add(&mut self, bytes: MmapMut) -> u32 {
        self.slabs.insert(Slab { bytes, blocks: 0, fresh: 0, returned: NO_OFFSET }) as u32
    }

    fn open_slab(&mut self, class: usize) -> Option<u32> {
        let bytes = self.spare.pop().or_else(|| MmapMut::map_anon(SLAB).ok())?;
        let number = self.add(bytes);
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

    /// Returns the memory that the block took.
    #[inline]
    pub fn give_back(&mut self, block: Block) -> usize {
        if block.len == 0 || block.len > LONGEST_SHARED {
            self.slabs.try_remove(if block.len == 0 { usize::MAX } else { block.slab as usize });
            return block.len;
        }
        let ((class, size), slab) = (class_of(block.len), &mut self.slabs[block.slab as usize]);
        if !slab.has_room(size) {
            self.open[class].push(block.slab);
        }
        *slab.link(block.offset) = slab.returned.to_ne_bytes();
        (slab.returned, slab.blocks) = (block.offset, slab.blocks - 1);
        if slab.blocks == 0 {
            self.retire(class, block.slab);
        }
        size
    }

    fn retire(&mut self, class: usize, number: u32) {
        let open = &mut self.open[class];
        let place = open.iter().rposition(|it| *it == number);
        open.swap_remove(place.expect("a slab with room is open"));
        let empty = self.slabs.remove(number as usize).bytes;
        self.spare.extend((self.spare.len() < SPARE).then_some(empty));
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
                pool.give_back(block);
            };
            for (number, (power, dice, frees)) in moves.into_iter().enumerate() {
                let len = dice as usize % (1 << power);
                prop_assert!((len..=len + len / 4 + 16).contains(&Block::size_for(len)));
                let block = pool.take(len).unwrap();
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
            let mut passing: Vec<_> = (0..100).map(|_| pool.take(100).unwrap()).collect();
            kept.push(passing.pop());
            passing.into_iter().for_each(|block| _ = pool.give_back(block));
        }
        assert_eq!(pool.slabs.len(), 1);
    }

    #[test]
    fn an_absurd_length_is_refused() {
        assert!(Pool::default().take(isize::MAX as usize).is_none());
    }
}
