//! A slab whose keys are not reused, so that a stale or forged one finds nothing.
//!
//! Unlike the crate `slab`, it lets a value be built and dropped in its slot. Moving an operation
//! through the stack makes a load wait for every earlier store, a ring's among them.
#![allow(unsafe_code)]

use std::mem;

/// Names a value in a [`Table`]: a serial number above the index of its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(u64);

impl Key {
    /// In no table.
    pub const NONE: Self = Self(u64::MAX);

    /// The key as a wire id or a token. It is at least 2³².
    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    /// Undoes [`bits`](Self::bits). Any number will do.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The number of its slot. It is small, and is reused.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// The key shares a cache line with the start of the value.
#[repr(C)]
struct Slot<T> {
    /// In a free slot, the index of the next free one. No key that leads here equals that.
    key: Key,
    value: Option<T>,
}

/// Values by [`Key`].
pub struct Table<T> {
    slots: Vec<Slot<T>>,
    /// The first free slot, which is one past the end if there is none.
    free: u32,
    len: usize,
    /// That of the next key. It is never 0.
    serial: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        // Starting near the end makes every test cross the wrap.
        Self { slots: Vec::new(), free: 0, len: 0, serial: u32::MAX - 8 }
    }
}

impl<T> Table<T> {
    /// The key that the next value will get.
    #[inline]
    pub fn next_key(&self) -> Key {
        Key(u64::from(self.serial) << 32 | u64::from(self.free))
    }

    /// Adds a value.
    #[inline]
    pub fn insert(&mut self, value: T) -> Key {
        self.insert_with(|| value)
    }

    /// The same, for a value that the compiler would otherwise build on the stack.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> Key {
        // With nothing to drop in a panic, what it has captured needs no address.
        let (key, make) = (self.next_key(), mem::ManuallyDrop::new(make));
        if key.index() >= self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[key.index()];
        mem::forget(slot.value.replace(mem::ManuallyDrop::into_inner(make)()));
        self.free = mem::replace(&mut slot.key, key).0 as u32;
        (self.serial, self.len) = (self.serial.wrapping_add(1).max(1), self.len + 1);
        key
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.push(Slot { key: Key(u64::from(self.free) + 1), value: None });
    }

    /// The value, unless it has been removed.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        if key.index() >= self.slots.len() || self.slots[key.index()].key != key {
            return None;
        }
        // SAFETY: a free slot's key has another index, so this one has a value.
        Some(unsafe { self.slots[key.index()].value.as_ref().unwrap_unchecked() })
    }

    /// The same, to change it.
    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        if key.index() >= self.slots.len() || self.slots[key.index()].key != key {
            return None;
        }
        // SAFETY: as in `get`.
        Some(unsafe { self.slots[key.index()].value.as_mut().unwrap_unchecked() })
    }

    /// Takes a value out.
    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.vacate(key, Option::take)?
    }

    /// Drops a value where it lies.
    #[inline]
    pub fn discard(&mut self, key: Key) {
        self.vacate(key, |value| *value = None);
    }

    #[inline]
    fn vacate<R>(&mut self, key: Key, empty: impl FnOnce(&mut Option<T>) -> R) -> Option<R> {
        let slot = self.slots.get_mut(key.index()).filter(|slot| slot.key == key)?;
        slot.key = Key(mem::replace(&mut self.free, key.index() as u32).into());
        let result = empty(&mut slot.value);
        self.len -= 1;
        if self.len == 0 && self.slots.capacity() > 4096 {
            (self.slots, self.free) = (Vec::new(), 0);
        }
        Some(result)
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Every value with its key.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.key, slot.value.as_ref()?)))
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
                prop_assert!((0..64).all(|forged| table.get(Key::from_bits(forged)).is_none()));
                prop_assert!(stale.iter().all(|key| table.remove(*key).is_none()));
                prop_assert_eq!((table.len(), table.iter().count()), (live.len(), live.len()));
            }
        }
    }
}
