//! The one source of chance in a run.

use std::sync::LazyLock;

/// The values that are likeliest to do harm in a length, an offset or an index.
const EDGES: [u64; 12] = [
    0,
    1,
    0xff,
    0xffff,
    0x1_0000,
    0x7fff_ffff,
    0xffff_ffff,
    1 << 32,
    (1 << 48) - 1,
    (1 << 63) - 1,
    1 << 63,
    u64::MAX,
];

/// Choices that follow a tape for as long as there is one, and SplitMix64 from then on.
#[derive(Default)]
pub struct Random {
    state: u64,
    tape: std::vec::IntoIter<u8>,
}

impl Random {
    /// The choices of a seed.
    pub fn new(seed: u64) -> Self {
        Self { state: seed, ..Self::default() }
    }

    /// The choices that a fuzzer's input spells out. Most take one byte.
    pub fn following(tape: &[u8]) -> Self {
        Self { state: 0, tape: Vec::from(tape).into_iter() }
    }

    /// Whether some of the tape is left.
    pub fn has_tape(&self) -> bool {
        self.tape.len() > 0
    }

    fn take(&mut self, bytes: usize) -> u64 {
        if self.has_tape() {
            let bytes = self.tape.by_ref().take(bytes).enumerate();
            return bytes.map(|(at, byte)| u64::from(byte) << (8 * at)).sum();
        }
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Any number.
    pub fn any(&mut self) -> u64 {
        self.take(8)
    }

    /// A number below `bound`, which is not 0.
    pub fn below(&mut self, bound: usize) -> usize {
        let bits = usize::BITS - (bound - 1).leading_zeros();
        (self.take(bits.div_ceil(8) as usize) % bound as u64) as usize
    }

    /// True once in `count` times.
    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of `items`, if there are any.
    pub fn among<T: Copy>(&mut self, items: impl Iterator<Item = T>) -> Option<T> {
        let items: Vec<_> = items.collect();
        (!items.is_empty()).then(|| self.pick(&items))
    }

    /// Up to `most` bytes.
    pub fn bytes(&mut self, most: usize) -> Vec<u8> {
        (0..self.below(most + 1)).map(|_| self.take(1) as u8).collect()
    }

    /// A value for a field: a small one, one at or near an edge or one of `known`, or any.
    pub fn word(&mut self, known: &[u64]) -> u64 {
        let near = match self.below(8) {
            0..2 => return self.below(24) as u64,
            2 => return self.any(),
            3..7 if !known.is_empty() => self.pick(known),
            _ => self.pick(&EDGES),
        };
        if self.one_in(3) { near.wrapping_add_signed(self.below(33) as i64 - 16) } else { near }
    }

    /// Makes a few changes to bytes that were valid, mostly near the front, where fields are.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..self.pick(&[1, 1, 2, 5]) {
            let reach = if self.one_in(3) { bytes.len() } else { bytes.len().min(63) };
            let at = self.below(reach + 1);
            let end = bytes.len().min(at + self.pick(&[1, 2, 4, 8, 40]));
            match self.below(10) {
                0 => bytes.truncate(at),
                1 => drop(bytes.drain(at..end)),
                2 => drop(bytes.splice(at..at, self.bytes(40))),
                3 if bytes.len() <= 1 << 16 => bytes.extend_from_within(at..),
                4 | 5 => {
                    let step = self.pick(&[1, 255, 2, 254, 16, 128]);
                    bytes[at..].iter_mut().take(1).for_each(|it| *it = it.wrapping_add(step));
                }
                choice => {
                    let field = if choice < 8 { at..end } else { at & !7..bytes.len() };
                    let word = self.word(&[]).to_le_bytes();
                    bytes[field].iter_mut().zip(word).for_each(|(byte, new)| *byte = new);
                }
            }
        }
    }

    /// Damages an address, a key or a handshake, and mostly mends the length in its prefix.
    pub fn damage_packed(&mut self, bytes: &mut Vec<u8>) {
        self.damage(bytes);
        let len = (bytes.len() as u16).to_le_bytes();
        if let Some(field) = bytes.get_mut(3..5).filter(|_| self.below(8) != 7) {
            field.copy_from_slice(&len);
        }
    }
}

/// The bytes from `offset` on of the content that `id` names: a stretch of one ring of noise.
pub fn content(id: usize, offset: usize, len: usize) -> Vec<u8> {
    const PRIME: usize = 100_003;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = Random::default();
        (0..PRIME).map(|_| random.any() as u8).collect()
    });
    let (mut bytes, mut at) = (Vec::with_capacity(len), (id * 7919 + offset) % PRIME);
    while bytes.len() < len {
        bytes.extend_from_slice(&NOISE[at..PRIME.min(at + len - bytes.len())]);
        at = 0;
    }
    bytes
}
