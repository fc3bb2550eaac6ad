//! A bounded map of shared things that are slow to make, and of failures to make them.
//!
//! Making and dropping an entry calls a driver, so neither happens under the lock.

use std::{
    collections::BTreeMap,
    ops::RangeBounds,
    sync::{Arc, Mutex},
};

use ucs::Result;

use super::context::lock;

/// After so many sweeps, a failure is forgotten, and an entry that nobody has used is idle.
pub(super) const IDLE_SWEEPS: u32 = 6;
/// A KV cache in PyTorch's expandable segments has about as many mappings.
const MOST_ENTRIES: usize = 4096;

pub(super) struct Entry<V> {
    pub value: Result<Arc<V>>,
    /// The sweeps since its last use, or since the failure.
    pub age: u32,
}

impl<V> Entry<V> {
    pub fn is_held(&self) -> bool {
        self.value.as_ref().is_ok_and(|value| Arc::strong_count(value) > 1)
    }
}

pub(super) struct Cache<K, V>(Mutex<BTreeMap<K, Entry<V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord + Copy, V> Cache<K, V> {
    pub fn get(&self, key: &K) -> Option<Result<Arc<V>>> {
        let mut entries = lock(&self.0);
        let entry = entries.get_mut(key)?;
        if entry.value.is_ok() {
            entry.age = 0;
        }
        Some(entry.value.clone())
    }

    pub fn insert(&self, key: K, value: Result<V>) -> Result<Arc<V>> {
        let value = value.map(Arc::new);
        let mut entries = lock(&self.0);
        let replaced = entries.insert(key, Entry { value: value.clone(), age: 0 });
        let is_full = entries.len() > MOST_ENTRIES;
        drop(entries);
        drop(replaced);
        if is_full {
            // With room to spare, so that the next ones need not search.
            self.trim(MOST_ENTRIES - MOST_ENTRIES / 16, |_, _| 1);
        }
        value
    }

    /// Drops entries until their weights add up to no more than `most`: first the oldest of those
    /// that nobody holds. One that is held lives on with its holder.
    pub fn trim(&self, most: usize, weight: impl Fn(&K, &Entry<V>) -> usize) {
        let mut entries = lock(&self.0);
        let total: u128 = entries.iter().map(|(key, it)| weight(key, it) as u128).sum();
        let Some(mut excess) = total.checked_sub(most as u128).filter(|&it| it > 0) else { return };
        let mut order: Vec<_> = (entries.iter())
            .filter(|(key, it)| weight(key, it) > 0)
            .map(|(key, it)| (it.is_held(), !it.age, *key, weight(key, it)))
            .collect();
        order.sort_unstable();
        let mut dropped = Vec::new();
        for (.., key, weight) in order {
            dropped.extend(entries.remove(&key));
            excess = excess.saturating_sub(weight as u128);
            if excess == 0 {
                break;
            }
        }
        drop(entries);
    }

    /// Drops the entries within `range` that `fit`, and returns whether there were any.
    pub fn remove(&self, range: impl RangeBounds<K>, fit: impl Fn(&K, &Entry<V>) -> bool) -> bool {
        let dropped: Vec<_> = lock(&self.0).extract_if(range, |key, it| fit(key, it)).collect();
        !dropped.is_empty()
    }

    /// Counts a sweep, forgets old failures, and returns the keys of what is left, with each age.
    pub fn age(&self) -> Vec<(K, u32)> {
        let mut entries = lock(&self.0);
        entries.retain(|_, entry| {
            entry.age = if entry.is_held() { 0 } else { entry.age.saturating_add(1) };
            entry.value.is_ok() || entry.age <= IDLE_SWEEPS
        });
        entries.iter().map(|(key, entry)| (*key, entry.age)).collect()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use ucs::{Error, Status};

    use super::*;

    #[test]
    fn a_full_cache_drops_the_oldest_that_nobody_holds() {
        let cache = Cache::default();
        let held = cache.insert(0, Ok(()));
        let [old, used] = [1, 2].map(|key| Arc::downgrade(&cache.insert(key, Ok(())).unwrap()));
        (3..1000).for_each(|key| drop(cache.insert(key, Ok(()))));
        cache.age();
        cache.get(&2);
        (1000..=MOST_ENTRIES).for_each(|key| drop(cache.insert(key, Ok(()))));
        assert_eq!((old.strong_count(), used.strong_count()), (0, 1));
        assert!(Arc::ptr_eq(&held.unwrap(), &cache.get(&0).unwrap().unwrap()));
        assert!(cache.age().len() < MOST_ENTRIES);
    }

    #[test]
    fn a_failure_is_forgotten_however_often_it_is_asked_for() {
        let cache = Cache::<u8, ()>::default();
        cache.insert(1, Err(Error::new(Status::Io, "no"))).unwrap_err();
        for _ in 0..=IDLE_SWEEPS {
            assert!(cache.get(&1).unwrap().is_err());
            cache.age();
        }
        assert!(cache.is_empty());
    }
}
