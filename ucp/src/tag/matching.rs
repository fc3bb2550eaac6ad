//! The two queues of tag matching.
//!
//! Both look at their oldest few entries first, which finds nearly every match without hashing.
//! Only when that fails do they index what they hold, by each mask in use, so that a match costs
//! amortised constant time at any depth.

use std::{collections::hash_map::Entry, hash::BuildHasher, hint::black_box, ptr::NonNull};

use foldhash::{HashMap, fast::RandomState};
use ucs::SpanMut;

use crate::{
    memory::Target,
    request::{Entry as Receive, List, Listed, Place, Request, Ticket, Waiting},
};

/// Entries that are looked at before an index is used.
const SCAN: usize = 8;
/// Masks by which unexpected messages are indexed at one time. MPI uses four; further ones scan.
const MAX_INDEXES: usize = 6;
/// Entries for which an empty queue keeps its memory.
const KEEP: usize = 4096;

/// Which tags a receive takes: those that equal `tag` in the bits that `mask` has set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Want {
    /// The wanted bits.
    pub tag: u64,
    /// The bits that count.
    pub mask: u64,
}

#[inline]
fn takes(want: Want, tag: u64) -> bool {
    (want.tag ^ tag) & want.mask == 0
}

/// What a receive wants, and once it is indexed, its number in posting order from 1.
type Posting = (Want, u64);

/// Receives that wait for a message. Each is its own request.
#[derive(Default)]
pub struct PostedQueue {
    /// Younger than everything in `groups`.
    recent: List<Posting>,
    groups: Vec<Group>,
    numbered: u64,
}

/// The receives with one mask, by their masked tag.
struct Group {
    mask: u64,
    buckets: HashMap<u64, List<Posting>>,
}

impl PostedQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.groups.is_empty()
    }

    #[inline]
    pub fn push(&mut self, want: Want, ticket: Ticket, target: Target) {
        self.recent.push(Waiting::new(ticket, Place::Posted, (want, 0), target));
    }

    /// Removes the oldest receive, if it takes `tag` and has room for `len` bytes in one piece.
    #[inline(always)]
    pub fn take_oldest(&mut self, tag: u64, len: usize) -> Option<(Ticket, SpanMut<'static>)> {
        let oldest =
            self.recent.front().filter(|it| takes(it.what.0, tag) && self.groups.is_empty());
        let room = oldest?.target.whole().filter(|room| len <= room.len())?;
        let (ticket, receive) = self.recent.pop()?.into_parts();
        // A target in one piece owns nothing.
        std::mem::forget(receive);
        Some((ticket, room))
    }

    /// Removes the earliest receive that takes `tag`.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<(Ticket, Target)> {
        let found = if self.is_empty() { None } else { self.search(tag) };
        found.map(Waiting::into_parts).map(|(ticket, Receive { target, .. })| (ticket, target))
    }

    #[inline(never)]
    fn search(&mut self, tag: u64) -> Option<Waiting<Posting>> {
        (!self.groups.is_empty()).then(|| self.take_indexed(tag)).flatten().or_else(|| {
            match self.recent.take(SCAN, |it| takes(it.0, tag)) {
                Err(true) => {
                    self.index_recent();
                    self.take_indexed(tag)
                }
                found => found.ok(),
            }
        })
    }

    fn index_recent(&mut self) {
        while let Some(mut receive) = self.recent.pop() {
            self.numbered += 1;
            receive.what().1 = self.numbered;
            let Want { tag, mask } = receive.what().0;
            let group = self.groups.iter().position(|it| it.mask == mask).unwrap_or_else(|| {
                self.groups.push(Group { mask, buckets: HashMap::default() });
                self.groups.len() - 1
            });
            self.groups[group].buckets.entry(tag & mask).or_default().push(receive);
        }
    }

    fn take_indexed(&mut self, tag: u64) -> Option<Waiting<Posting>> {
        let oldest = |(place, group): (usize, &mut Group)| {
            Some((group.buckets.get_mut(&(tag & group.mask))?.front()?.what.1, place))
        };
        let (_, group) = self.groups.iter_mut().enumerate().filter_map(oldest).min()?;
        self.remove_indexed(group, tag, List::pop)
    }

    fn remove_indexed(
        &mut self,
        group: usize,
        tag: u64,
        remove: impl FnOnce(&mut List<Posting>) -> Option<Waiting<Posting>>,
    ) -> Option<Waiting<Posting>> {
        let Group { mask, buckets } = &mut self.groups[group];
        let Entry::Occupied(mut bucket) = buckets.entry(tag & *mask) else { return None };
        let receive = remove(bucket.get_mut());
        if bucket.get().is_empty() {
            bucket.remove();
        }
        if buckets.is_empty() {
            self.groups.swap_remove(group);
        }
        receive
    }

    /// Removes a receive, and leaves its request to the caller.
    ///
    /// # Safety
    /// It was pushed here, and its place is still `Posted`.
    #[allow(unsafe_code)]
    pub unsafe fn cancel(&mut self, request: NonNull<Request>) {
        // SAFETY: so it is in the list that its entry leads to.
        let removed = unsafe {
            match List::<Posting>::what(request) {
                (_, 0) => Some(self.recent.remove(request)),
                (want, _) => {
                    (self.groups.iter().position(|it| it.mask == want.mask)).and_then(|it| {
                        self.remove_indexed(it, want.tag, |it| Some(it.remove(request)))
                    })
                }
            }
        };
        removed.map(Waiting::into_parts);
    }

    /// Every receive. Those that are indexed are the older ones, and come first in no order.
    pub fn iter(&self) -> impl Iterator<Item = Listed<'_, Posting>> {
        let indexed = self.groups.iter().flat_map(|group| group.buckets.values());
        indexed.chain([&self.recent]).flat_map(List::iter)
    }

    /// Removes every receive.
    pub fn drain(&mut self) -> Vec<Ticket> {
        let indexed = self.groups.drain(..).flat_map(|group| group.buckets.into_values());
        let lists = indexed.chain([std::mem::take(&mut self.recent)]);
        let all = lists.flat_map(|mut list| std::iter::from_fn(move || list.pop()));
        all.map(|receive| receive.into_parts().0).collect()
    }
}

/// Messages that wait for a receive. Removal leaves a hole, until holes are the majority.
pub struct UnexpectedQueue<T> {
    entries: Vec<(u64, Option<T>)>,
    /// Everything before it is a hole, and it is none.
    head: usize,
    live: usize,
    indexes: Vec<Index>,
}

/// Rings of the entries with equal masked tags, in which the youngest leads to the oldest. It covers
/// the first `next.len()` entries, and drops holes as it meets them.
///
/// A hole keeps its tag, so the table needs neither keys nor removal. That makes it a quarter of
/// the size of a map, and a deep queue's speed is set by cache misses.
struct Index {
    mask: u64,
    hasher: RandomState,
    /// Open addressing, at most half full. Each is 0, or one more than the youngest of a ring, below
    /// bits of its hash that spare most looks at other rings.
    slots: Vec<u32>,
    next: Vec<u32>,
}

impl Index {
    fn hash(&self, tag: u64) -> usize {
        self.hasher.hash_one(tag & self.mask) as u32 as usize
    }

    /// The slot for `tag`, and the youngest entry there.
    fn slot<T>(&self, entries: &[(u64, T)], tag: u64) -> (usize, Option<usize>) {
        let (hash, low) = (self.hash(tag), self.slots.len() - 1);
        let mut slot = hash & low;
        loop {
            let word = self.slots[slot] as usize;
            let Some(last) = (word & low).checked_sub(1) else { return (slot, None) };
            if (word ^ hash) & !low == 0 && (entries[last].0 ^ tag) & self.mask == 0 {
                return (slot, Some(last));
            }
            slot = (slot + 1) & low;
        }
    }

    fn catch_up<T>(&mut self, entries: &[(u64, Option<T>)]) {
        if self.slots.len() < 2 * entries.len() {
            self.slots = vec![0; (2 * entries.len()).next_power_of_two()];
            self.next.clear();
        }
        let (low, fresh) = (self.slots.len() - 1, &entries[self.next.len()..]);
        self.next.reserve(fresh.len());
        for batch in fresh.chunks(32) {
            // With no branch on what they load, these miss the cache together.
            black_box(batch.iter().fold(0, |all, it| all | self.slots[self.hash(it.0) & low]));
            for (tag, message) in batch {
                let place = self.next.len();
                self.next.push(place as u32);
                if message.is_some() {
                    let (slot, last) = self.slot(entries, *tag);
                    self.next.swap(place, last.unwrap_or(place));
                    self.slots[slot] = (self.hash(*tag) & !low | (place + 1)) as u32;
                }
            }
        }
    }

    fn oldest<T>(&mut self, entries: &[(u64, Option<T>)], tag: u64) -> Option<usize> {
        let last = self.slot(entries, tag).1?;
        loop {
            let first = self.next[last] as usize;
            if entries[first].1.is_some() {
                return Some(first);
            } else if first == last {
                return None;
            }
            self.next[last] = self.next[first];
        }
    }
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), head: 0, live: 0, indexes: Vec::new() }
    }
}

impl<T> UnexpectedQueue<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.live
    }

    #[inline(always)]
    pub fn push(&mut self, tag: u64, message: T) -> &mut T {
        self.live += 1;
        self.entries.push((tag, None));
        self.entries.last_mut().expect("it was just pushed").1.insert(message)
    }

    /// The place of the earliest message that `want` takes. It holds until the next removal.
    #[inline(always)]
    pub fn find(&mut self, want: Want) -> Option<usize> {
        let oldest = self.entries.get(self.head)?;
        if takes(want, oldest.0) { Some(self.head) } else { self.look_up(want) }
    }

    #[inline(never)]
    fn look_up(&mut self, want: Want) -> Option<usize> {
        let Self { entries, indexes, head, .. } = self;
        let hit = |(tag, message): &(u64, Option<T>)| takes(want, *tag) && message.is_some();
        let near = entries[*head..].iter().take(SCAN).position(hit);
        if near.is_some() || entries.len() - *head <= SCAN {
            return near.map(|place| *head + place);
        }
        if indexes.len() < MAX_INDEXES && indexes.iter().all(|index| index.mask != want.mask) {
            let (mask, hasher) = (want.mask, RandomState::default());
            indexes.push(Index { mask, hasher, slots: Vec::new(), next: Vec::new() });
        }
        let Some(index) = indexes.iter_mut().find(|it| it.mask == want.mask) else {
            return entries.iter().position(hit);
        };
        index.catch_up(entries);
        index.oldest(entries, want.tag)
    }

    /// The tag and message at a place from [`find`](Self::find).
    #[inline]
    pub fn get(&mut self, place: usize) -> Option<(u64, &mut T)> {
        let (tag, message) = self.entries.get_mut(place)?;
        Some((*tag, message.as_mut()?))
    }

    /// Every tag and message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries[self.head..]
            .iter()
            .filter_map(|(tag, message)| Some((*tag, message.as_ref()?)))
    }

    /// Drops the message at such a place.
    #[inline(always)]
    pub fn remove(&mut self, place: usize) {
        self.entries[place].1 = None;
        self.live -= 1;
        if self.live == 0 || (self.live < self.entries.len() / 4 && self.entries.len() > 256) {
            return self.retain(|_| true);
        }
        while self.entries[self.head].1.is_none() {
            self.head += 1;
        }
    }

    /// Closes the holes, and drops the messages that `keep` refuses.
    #[inline(never)]
    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.entries.truncate(if self.live == 0 { 0 } else { usize::MAX });
        self.entries.retain(|(_, message)| message.as_ref().is_some_and(&mut keep));
        self.entries.shrink_to(KEEP.max(2 * self.entries.len()));
        (self.head, self.live) = (0, self.entries.len());
        self.indexes.clear();
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum Move {
        Arrive(u64),
        Post(Want),
        Cancel(prop::sample::Index),
    }

    /// Runs of moves, so that both queues get deep; and more masks than there are indexes.
    fn moves() -> impl Strategy<Value = Vec<Move>> {
        let mask = prop_oneof![4 => Just(u64::MAX), 2 => Just(0x0f), 1 => Just(0), 3 => 0..64_u64];
        let want = (0..64_u64, mask).prop_map(|(tag, mask)| Want { tag, mask });
        let run = prop_oneof![
            prop::collection::vec((0..64_u64).prop_map(Move::Arrive), 1..400),
            prop::collection::vec(want.prop_map(Move::Post), 1..400),
            prop::collection::vec(any::<prop::sample::Index>().prop_map(Move::Cancel), 1..10),
        ];
        prop::collection::vec(run, 1..14).prop_map(|runs| runs.concat())
    }

    proptest! {
            #[test]
            fn both_queues_match_as_two_plain_lists_do(moves in moves()) {
                let (mut posted, mut unexpected) = (PostedQueue::default(), UnexpectedQueue::default());
                let (mut receives, mut messages) = (Vec::<(Want, NonNull<Request>)>::new(), Vec::<(u64, usize)>::new());
                for (id, step) in moves.into_iter().enumerate() {
                    match step {
                        Move::Arrive(tag) => {
                            let place = receives.iter().position(|(want, _)| tag & want.mask == want.tag & want.mask);
                            let found = posted.take_oldest(tag, 0).map(|it| it.0).or_else(|| Some(posted.take(tag)?.0));
                            let found = found.and_then(|ticket| ticket.as_ptr());
                            prop_assert_eq!(found, place.map(|place| receives.remove(place).1));
                            if place.is_none() {
                                unexpected.push(tag, id);
                                messages.push((tag, id));
                            }
                        }
                        Move::Post(want) => {
                            let place = messages.iter().position(|(tag, _)| tag & want.mask == want.tag & want.mask);
                            let at = unexpected.find(want);
                            let found = at.and_then(|at| unexpected.get(at).map(|(tag, id)| (tag, *id)));
    if let Some(at) = at { unexpected.remove(at); }
                            prop_assert_eq!(found, place.map(|place| messages.remove(place)));
                            if place.is_none() {
                                let (request, ticket) = crate::request::leaked(false);
                                posted.push(want, ticket, Target::span(<&mut [u8]>::default().into()));
                                receives.push((want, request.into()));
                            }
                        }
                        Move::Cancel(_) if receives.is_empty() => {}
                        Move::Cancel(which) => {
                            let (_, request) = receives.remove(which.index(receives.len()));
                            // SAFETY: the model says that it is there.
                            unsafe { posted.cancel(request) };
                        }
                    }
                    prop_assert_eq!((posted.is_empty(), unexpected.len()), (receives.is_empty(), messages.len()));
                }
            }
        }
}
