//! A slab whose keys are not reused, so that a stale or forged one finds nothing.
//!
//! Unlike the crate `slab`, it lets a value be built and dropped in its slot. Moving an operation
//! through the stack makes a load wait for every earlier store, a ring's among them.
#![allow(unsafe_code)]

use std::{
    mem::{self, ManuallyDrop},
    num::NonZeroU32,
};

/// Names one value of a [`Table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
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

    /// A small number that no other value in the table has now. Later ones may get it.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// The reverse of [`bits`](Self::bits). Any number will do.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        NonZeroU32::new((bits >> 32) as u32)
            .map_or(Self::NONE, |serial| Self { serial, index: bits as u32 })
    }
}

struct Slot<T> {
    /// 0 unless there is a value.
    serial: u32,
    /// In a free slot, the next free one.
    next: u32,
    value: Option<T>,
}

/// Values, each under a [`Key`] that the table chooses.
pub struct Table<T> {
    slots: Vec<Slot<T>>,
    /// The first free slot, which is one past the end if there is none.
    free: u32,
    len: usize,
    serial: NonZeroU32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        // Starting near the end makes every test cross the wrap.
        let serial = const { NonZeroU32::new(u32::MAX - 9).unwrap() };
        Self { slots: Vec::new(), free: 0, len: 0, serial }
    }
}

impl<T> Table<T> {
    /// The key that the next value will get.
    #[inline(always)]
    pub fn next_key(&self) -> Key {
        Key { serial: self.serial.checked_add(1).unwrap_or(NonZeroU32::MIN), index: self.free }
    }

    /// Adds a value.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Key {
        // With nothing to drop in a panic, the value needs no address.
        let value = ManuallyDrop::new(value);
        self.insert_with(|| ManuallyDrop::into_inner(value))
    }

    /// For a value that the compiler would otherwise build on the stack.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> Key {
        let key = self.next_key();
        if key.index as usize == self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[key.index as usize];
        mem::forget(slot.value.replace(make()));
        (self.free, slot.serial) = (slot.next, key.serial.get());
        (self.serial, self.len) = (key.serial, self.len + 1);
        key
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.push(Slot { serial: 0, next: self.free + 1, value: None });
    }

    /// The value, unless it has been removed.
    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&T> {
        let slot = self.slots.get(key.index as usize).filter(|it| it.serial == key.serial.get())?;
        // SAFETY: no key's serial is 0, so the slot has a value.
        Some(unsafe { slot.value.as_ref().unwrap_unchecked() })
    }

    /// The same, to change it.
    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let slot =
            self.slots.get_mut(key.index as usize).filter(|it| it.serial == key.serial.get())?;
        // SAFETY: as in `get`.
        Some(unsafe { slot.value.as_mut().unwrap_unchecked() })
    }

    /// Takes a value out.
    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.vacate(key, Option::take)?
    }

    /// Drops a value where it lies.
    #[inline(always)]
    pub fn discard(&mut self, key: Key) {
        self.vacate(key, |value| *value = None);
    }

    #[inline(always)]
    fn vacate<R>(&mut self, key: Key, empty: impl FnOnce(&mut Option<T>) -> R) -> Option<R> {
        self.get(key)?;
        let slot = &mut self.slots[key.index as usize];
        (slot.serial, slot.next) = (0, mem::replace(&mut self.free, key.index));
        let result = empty(&mut slot.value);
        self.len -= 1;
        if self.len == 0 && self.slots.capacity() > 4096 {
            (self.slots, self.free) = (Vec::new(), 0);
        }
        Some(result)
    }

    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Every value with its key, in the order of their indices.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().zip(0..).filter_map(|(slot, index)| {
            let value = slot.value.as_ref()?;
            Some((Key { serial: NonZeroU32::new(slot.serial)?, index }, value))
        })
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
        self.get(key).expect("the key is not stale")
    }
}

impl<T> std::ops::IndexMut<Key> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.get_mut(key).expect("the key is not stale")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_key_finds_its_own_value_until_that_is_gone(moves: Vec<(u8, prop::sample::Index)>) {
            let (mut table, mut live, mut stale) = (Table::default(), Vec::new(), vec![Key::NONE]);
            for (value, (action, pick)) in moves.into_iter().enumerate() {
                if action % 4 < 2 || live.is_empty() {
                    live.push((table.next_key(), value));
                    prop_assert_eq!(table.insert(value), live[live.len() - 1].0);
                } else {
                    let (key, value) = live.swap_remove(pick.index(live.len()));
                    match action % 2 {
                        0 => prop_assert_eq!(table.remove(key), Some(value)),
                        _ => table.discard(key),
                    }
                    stale.push(key);
                }
                prop_assert!(live.iter().all(|(key, value)| table.get(*key) == Some(value)));
                prop_assert!(stale.iter().all(|key| table.remove(*key).is_none()));
                prop_assert_eq!((table.len(), table.iter().count()), (live.len(), live.len()));
            }
        }
    }
}
