//! A slab whose keys are not reused, so that a stale or forged one finds nothing.

use std::num::NonZeroU32;

use slab::Slab;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Key {
    serial: NonZeroU32,
    index: u32,
}

impl Key {
    /// In no table.
    pub const NONE: Self = Self { serial: NonZeroU32::MAX, index: u32::MAX };

    /// The key as a wire id or a token. It is never 0.
    #[inline]
    pub fn bits(self) -> u64 {
        u64::from(self.serial.get()) << 32 | u64::from(self.index)
    }

    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        NonZeroU32::new((bits >> 32) as u32)
            .map_or(Self::NONE, |serial| Self { serial, index: bits as u32 })
    }
}

pub(super) struct Table<T> {
    slots: Slab<(NonZeroU32, T)>,
    serial: NonZeroU32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        // Starting near the end makes every test cross the wrap.
        Self { slots: Slab::new(), serial: const { NonZeroU32::new(u32::MAX - 9).unwrap() } }
    }
}

impl<T> Table<T> {
    /// The key that the next value will get.
    #[inline(always)]
    pub fn next_key(&self) -> Key {
        let serial = self.serial.checked_add(1).unwrap_or(NonZeroU32::MIN);
        Key { serial, index: self.slots.vacant_key() as u32 }
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Key {
        let key = self.next_key();
        self.serial = key.serial;
        self.slots.insert((key.serial, value));
        key
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.slots.get(key.index as usize).filter(|slot| slot.0 == key.serial).map(|slot| &slot.1)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.slots
            .get_mut(key.index as usize)
            .filter(|slot| slot.0 == key.serial)
            .map(|slot| &mut slot.1)
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        let (_, value) = self.slots.remove(key.index as usize);
        if self.slots.is_empty() && self.slots.capacity() > 4096 {
            self.slots = Slab::new();
        }
        Some(value)
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots
            .iter()
            .map(|(index, (serial, value))| (Key { serial: *serial, index: index as u32 }, value))
    }

    /// The keys of the values that `pick` accepts.
    pub fn keys(&self, mut pick: impl FnMut(&T) -> bool) -> Vec<Key> {
        self.iter().filter(|(_, value)| pick(value)).map(|(key, _)| key).collect()
    }
}

impl<T> std::ops::Index<Key> for Table<T> {
    type Output = T;
    #[inline(always)]
    fn index(&self, key: Key) -> &T {
        self.get(key).expect("the engine holds no stale key here")
    }
}

impl<T> std::ops::IndexMut<Key> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.get_mut(key).expect("the engine holds no stale key here")
    }
}
