//! The one source of chance in a run.

/// SplitMix64.
#[derive(Default)]
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Damages a frame where its fields are, with the values that are likeliest to do harm.
    pub fn garble(&mut self, kind: &mut u8, bytes: &mut Vec<u8>) {
        let place = self.below(bytes.len().min(56) + 1);
        let any = self.next() as u8;
        match (self.below(6), bytes.get_mut(place)) {
            (0, _) => *kind = self.below(14) as u8,
            (1, _) => bytes.truncate(place),
            (2, Some(byte)) => *byte = byte.wrapping_add(self.pick(&[1, 255])),
            (3, _) => bytes.iter_mut().skip(place & !7).take(8).for_each(|byte| *byte = 0xff),
            (_, Some(byte)) => *byte = self.pick(&[0, 1, 0x80, any]),
            (_, None) => bytes.push(any),
        }
    }

    /// One of `items`, if there are any.
    pub fn among<T: Copy>(&mut self, items: impl Iterator<Item = T>) -> Option<T> {
        let items: Vec<_> = items.collect();
        (!items.is_empty()).then(|| self.pick(&items))
    }
}

/// The bytes from `offset` on of the content that `id` names.
pub fn content(id: usize, offset: usize, len: usize) -> Vec<u8> {
    (offset..offset + len)
        .map(|at| (at as u8).wrapping_mul(31) ^ (at >> 8) as u8 ^ (id * 37) as u8)
        .collect()
}
