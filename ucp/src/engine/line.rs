//! A queue from which any entry can be cancelled in amortised constant time.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::raw::Ticket;

/// Entries at each end that a cancel looks at before it uses the index.
const SCAN: usize = 8;

/// A cancel leaves a hole, until holes are the majority. Neither end is one.
pub struct Line<T> {
    entries: VecDeque<Option<(Ticket, T)>>,
    holes: usize,
    /// Only a cancel deep inside makes it, so that pushing and popping cost nothing more.
    index: Option<Box<Index>>,
}

/// Positions count from where the front was when it was made.
#[derive(Default)]
struct Index {
    front: usize,
    /// Everything before this position is in `positions`, along with entries that have left.
    end: usize,
    positions: HashMap<Ticket, usize>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), holes: 0, index: None }
    }
}

impl<T> Line<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn push(&mut self, ticket: Ticket, value: T) {
        // Most lines never hold a second.
        self.entries.reserve_exact(usize::from(self.entries.capacity() == 0));
        self.entries.push_back(Some((ticket, value)));
    }

    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.entries.front()?.as_ref().map(|(_, value)| value)
    }

    #[inline]
    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.entries.front_mut()?.as_mut().map(|(_, value)| value)
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let (_, value) = self.entries.pop_front()??;
        if self.holes > 0 || self.index.is_some() {
            self.trim(1);
        }
        Some(value)
    }

    pub fn cancel(&mut self, ticket: Ticket) -> Option<T> {
        let len = self.entries.len();
        let mut ends = (0..SCAN.min(len)).flat_map(|place| [place, len - 1 - place]);
        let place = match ends.find(|&place| self.holds(place, ticket)) {
            None if len > 2 * SCAN => self.look_up(ticket)?,
            place => place?,
        };
        let (_, value) = self.entries[place].take()?;
        self.holes += 1;
        self.trim(0);
        Some(value)
    }

    fn holds(&self, place: usize, ticket: Ticket) -> bool {
        matches!(self.entries.get(place), Some(Some((it, _))) if *it == ticket)
    }

    fn look_up(&mut self, ticket: Ticket) -> Option<usize> {
        let Index { front, end, positions } = &mut **self.index.get_or_insert_default();
        let known = end.saturating_sub(*front);
        for (entry, position) in self.entries.range(known..).zip(*front + known..) {
            positions.extend(entry.as_ref().map(|(ticket, _)| (*ticket, position)));
        }
        *end = *front + self.entries.len();
        let place = positions.remove(&ticket)?.checked_sub(*front)?;
        self.holds(place, ticket).then_some(place)
    }

    /// Drops the holes at both ends, after `popped` entries have left the front.
    #[cold]
    fn trim(&mut self, mut popped: usize) {
        while self.entries.pop_front_if(|entry| entry.is_none()).is_some() {
            (self.holes, popped) = (self.holes - 1, popped + 1);
        }
        while self.entries.pop_back_if(|entry| entry.is_none()).is_some() {
            self.holes -= 1;
        }
        let len = self.entries.len();
        if let Some(index) = &mut self.index {
            index.front += popped;
            index.end = index.end.min(index.front + len);
        }
        if self.holes > len / 2
            || self.index.as_ref().is_some_and(|it| it.positions.len() > 2 * len)
        {
            self.entries.retain(Option::is_some);
            (self.holes, self.index) = (0, None);
        }
    }

    pub fn into_values(self) -> impl Iterator<Item = T> {
        self.entries.into_iter().flatten().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_acts_as_a_list_whose_tickets_are_used_again(
            moves in prop::collection::vec((0..8_u8, 0..200_usize), 0..2000),
        ) {
            let (mut line, mut model) = (Line::default(), VecDeque::<(Ticket, usize)>::new());
            for (value, (kind, ticket)) in moves.into_iter().enumerate() {
                let ticket = Ticket(ticket);
                let place = model.iter().position(|(it, _)| *it == ticket);
                match kind {
                    0 => prop_assert_eq!(line.pop(), model.pop_front().map(|it| it.1)),
                    1..4 => {
                        let expected = place.and_then(|place| model.remove(place));
                        prop_assert_eq!(line.cancel(ticket), expected.map(|it| it.1));
                    }
                    _ if place.is_some() => {}
                    _ => {
                        line.push(ticket, value);
                        model.push_back((ticket, value));
                    }
                }
                prop_assert_eq!(line.front(), model.front().map(|it| &it.1));
                prop_assert!(line.entries.len() <= 2 * model.len() + 1);
            }
        }
    }
}
