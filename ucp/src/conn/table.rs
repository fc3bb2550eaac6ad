//! The worker's connections: by key, by peer and by link, and those that need attention.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
    sync::Arc,
};

use foldhash::HashMap;
use ucs::{Clock, Key, Table};
use wireup::{Address, Link, PeerKey};

use super::{Conn, Job, OpId, queue::Queues};
use crate::session::Counts;

/// A power of two, so that finding a port takes no check.
const SLOTS: usize = wireup::MAX_IFACES.next_power_of_two();

/// So many connections keep the memory of their empty queues: more than most programs have peers
/// that are busy at once.
const WARM: usize = 32;

/// Whom a link's frames are for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Bound {
    /// Wireup.
    #[default]
    Not,
    /// Wireup, which has not yet heard from the peer that opened it.
    Stranger,
    To(Key),
    /// Nobody: its peer has broken the protocol.
    Deaf,
}

pub struct Conns {
    table: Table<Conn>,
    /// Counts progress calls in steps of 2. It is odd, so no mask of 0 gives it.
    turn: u32,
    /// Those with something queued, or in a burst.
    active: Vec<Key>,
    /// Those that a flush or a fence of the whole worker must look at.
    touched: Vec<Key>,
    /// Those that keep their queues' memory, oldest first.
    warm: VecDeque<Key>,
    by_peer: HashMap<PeerKey, Key>,
    /// By port and by the transport's endpoint, with the number of frames that have come.
    bound: [Vec<(Bound, u64)>; SLOTS],
    strangers: usize,
}

impl Default for Conns {
    fn default() -> Self {
        let (table, active, touched, warm, by_peer) = Default::default();
        let bound = std::array::from_fn(|_| Vec::new());
        Self { table, turn: 1, active, touched, warm, by_peer, bound, strangers: 0 }
    }
}

impl Conns {
    #[inline]
    pub fn get(&self, key: Key) -> Option<&Conn> {
        self.table.get(key)
    }

    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut Conn> {
        self.table.get_mut(key)
    }

    /// The connection, if it [admits](Conn::admits) `len` bytes now.
    #[inline]
    pub fn admitting(&mut self, key: Key, len: usize) -> Option<&mut Conn> {
        let conn = self.table.get_mut(key)?;
        conn.admits(len, self.turn).then_some(conn)
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn keys(&self, pick: impl FnMut(&Conn) -> bool) -> Vec<Key> {
        self.table.keys(pick)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &Conn)> {
        self.table.iter()
    }

    pub fn of_peer(&self, peer: PeerKey) -> Option<Key> {
        self.by_peer.get(&peer).copied()
    }

    /// How many lead to a peer. A worker's two ends of its connection to itself count as one.
    pub fn peers(&self) -> usize {
        self.by_peer.keys().filter(|peer| !peer.mirror).count()
    }

    /// The connection to a peer, made now if there is none.
    pub fn for_peer(&mut self, peer: PeerKey, address: &Arc<Address>) -> Key {
        let new = || self.table.insert(Conn::new(Some((peer, Arc::clone(address)))));
        *self.by_peer.entry(peer).or_insert_with(new)
    }

    /// One that holds an endpoint's operations until it has a real one.
    pub fn add_placeholder(&mut self) -> Key {
        self.table.insert(Conn::new(None))
    }

    /// Moves what such a one holds to the real one, and gives the operations.
    pub fn merge(&mut self, from: Key, to: Key) -> Vec<OpId> {
        self.touch(to);
        self.remove(from).map(|from| self.table[to].absorb(from)).unwrap_or_default()
    }

    pub fn remove(&mut self, key: Key) -> Option<Conn> {
        let conn = self.table.remove(key)?;
        if let Some((peer, _)) = conn.peer() {
            self.by_peer.remove(peer);
        }
        Some(conn)
    }

    #[inline]
    pub fn bound(&self, link: Link) -> Bound {
        let bound = &self.bound[usize::from(link.iface) % SLOTS];
        bound.get(link.ep.0 as usize).map(|it| it.0).unwrap_or_default()
    }

    /// Counts a frame, and gives its connection. `None` for a link that has none.
    #[inline]
    pub fn deliver(&mut self, link: Link) -> Option<Key> {
        let bound = &mut self.bound[usize::from(link.iface) % SLOTS];
        let (Bound::To(conn), frames) = bound.get_mut(link.ep.0 as usize)? else { return None };
        *frames += 1;
        Some(*conn)
    }

    /// Takes the last frame of a link out of its count.
    pub fn discount(&mut self, link: Link) {
        self.bound[usize::from(link.iface)][link.ep.0 as usize].1 -= 1;
    }

    /// How many frames each rail of a connection has delivered.
    pub fn delivered(&self, key: Key) -> Counts {
        let frames = |link: Link| self.bound[usize::from(link.iface)].get(link.ep.0 as usize);
        self.table[key]
            .rails()
            .iter()
            .map(|it| it.link.and_then(frames).map_or(0, |it| it.1))
            .collect()
    }

    pub fn bind(&mut self, link: Link, to: Bound) {
        let (bound, ep) = (&mut self.bound[usize::from(link.iface)], link.ep.0 as usize);
        bound.resize(bound.len().max(ep + 1), (Bound::Not, 0));
        self.strangers += usize::from(to == Bound::Stranger);
        self.strangers -=
            usize::from(std::mem::replace(&mut bound[ep], (to, 0)).0 == Bound::Stranger);
    }

    pub fn has_strangers(&self) -> bool {
        self.strangers > 0
    }

    /// Puts an operation of `len` bytes behind the connection's others. True if it may be held for
    /// a batch.
    #[inline]
    pub fn enqueue(&mut self, key: Key, job: Job, len: usize, clock: &Clock) -> bool {
        let conn = &mut self.table[key];
        conn.queues.push(job);
        let may_be_held = conn.hold(len, clock);
        if !(conn.is_active && conn.is_touched) {
            self.activate(key);
            self.touch(key);
        }
        may_be_held
    }

    pub fn begin_burst(&mut self, key: Key, clock: &Clock) {
        if self.table.get_mut(key).is_some_and(|conn| conn.begin_burst(clock)) {
            self.activate(key);
        }
    }

    /// It starts at 1, and changes with each progress call.
    pub fn turn(&self) -> u32 {
        self.turn
    }

    #[inline]
    pub fn next_turn(&mut self) {
        self.turn = self.turn.wrapping_add(2);
    }

    #[inline]
    pub(super) fn activate(&mut self, key: Key) {
        if let Some(conn) = self.table.get_mut(key).filter(|conn| !conn.is_active) {
            conn.is_active = true;
            self.active.push(key);
            if !conn.is_warm {
                self.warm_up(key);
            }
        }
    }

    #[inline]
    pub fn active(&self) -> &[Key] {
        &self.active
    }

    /// Keeps the connection at this place among the active ones, or puts another there and returns
    /// false. It has just `sent` so many frames.
    #[inline]
    pub fn stays_active(
        &mut self,
        place: usize,
        new_turn: bool,
        sent: usize,
        clock: &Clock,
    ) -> bool {
        let stays = self.table.get_mut(self.active[place]).is_some_and(|conn| {
            conn.is_active = conn.stays_active(new_turn, sent, clock);
            conn.is_active
        });
        if !stays {
            self.active.swap_remove(place);
        }
        stays
    }

    /// Lets a connection keep its queues' memory, in place of the idle one that has done so longest.
    #[cold]
    fn warm_up(&mut self, key: Key) {
        self.table[key].is_warm = true;
        self.warm.push_back(key);
        // Two looks for each newcomer bring the list back to its length once the busy ones rest.
        for _ in 0..self.warm.len().saturating_sub(WARM).min(2) {
            let Some(oldest) = self.warm.pop_front() else { break };
            match self.table.get_mut(oldest) {
                Some(conn) if conn.is_active || conn.has_queued() => self.warm.push_back(oldest),
                Some(conn) => (conn.is_warm, conn.queues) = (false, Queues::default()),
                None => {}
            }
        }
    }

    #[inline]
    pub fn touch(&mut self, key: Key) {
        if let Some(conn) = self.table.get_mut(key).filter(|conn| !conn.is_touched) {
            conn.is_touched = true;
            self.touched.push(key);
            if self.touched.len() > 2 * self.table.len() {
                self.retain_touched(|_, _| true);
            }
        }
    }

    #[inline]
    pub fn touched(&self) -> &[Key] {
        &self.touched
    }

    pub fn retain_touched(&mut self, mut keep: impl FnMut(Key, &mut Conn) -> bool) {
        self.touched.retain(|&key| {
            self.table.get_mut(key).is_some_and(|conn| {
                conn.is_touched = keep(key, conn);
                conn.is_touched
            })
        });
    }
}

impl Index<Key> for Conns {
    type Output = Conn;

    #[inline]
    fn index(&self, key: Key) -> &Conn {
        &self.table[key]
    }
}

impl IndexMut<Key> for Conns {
    #[inline]
    fn index_mut(&mut self, key: Key) -> &mut Conn {
        &mut self.table[key]
    }
}

/// What a part above keeps for some of the connections, or of the endpoints. It holds a word for
/// each of the others.
pub struct Side<T>(Vec<Option<Box<(Key, T)>>>);

impl<T> Default for Side<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Side<T> {
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.0.get(key.index())?.as_ref().filter(|it| it.0 == key).map(|it| &it.1)
    }

    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.0.get_mut(key.index())?.as_mut().filter(|it| it.0 == key).map(|it| &mut it.1)
    }

    #[cold]
    pub fn insert(&mut self, key: Key, value: T) {
        self.0.resize_with(self.0.len().max(key.index() + 1), || None);
        self.0[key.index()] = Some(Box::new((key, value)));
    }

    /// The value for a live key, made now if there is none.
    #[inline]
    pub fn entry(&mut self, key: Key) -> &mut T
    where
        T: Default,
    {
        if self.get(key).is_none() {
            self.insert(key, T::default());
        }
        self.get_mut(key).expect("it is there")
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.0.get_mut(key.index())?.take_if(|it| it.0 == key).map(|it| it.1)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten().map(|it| &mut it.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.0.iter().flatten().map(|it| (it.0, &it.1))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().map(|it| &it.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Note;

    #[test]
    fn only_the_latest_connections_and_the_busy_ones_keep_their_memory() {
        let (mut conns, clock) = (Conns::default(), Clock::default());
        let keys = (0..3 * WARM).map(|place| {
            let key = conns.add_placeholder();
            conns[key].queues.notes.reserve(1024);
            conns[key].queues.notes.extend((place == 0).then(Note::default));
            conns.activate(key);
            assert!(!conns.stays_active(0, true, 0, &clock));
            key
        });
        for (place, key) in keys.collect::<Vec<_>>().into_iter().enumerate() {
            let has_memory = conns[key].queues.notes.capacity() >= 1024;
            assert!(has_memory == (place == 0 || place > 2 * WARM) || place == 2 * WARM);
        }
    }
}
