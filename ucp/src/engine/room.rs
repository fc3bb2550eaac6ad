//! Which connections keep the memory of their empty queues, so that an idle peer holds none.

use std::collections::VecDeque;

use super::{Key, conn::Conn, table::Table};

/// More than most programs have peers that are busy at once.
const MOST: usize = 32;

/// The connections that may, oldest first.
#[derive(Default)]
pub struct Roomy(VecDeque<Key>);

impl Roomy {
    /// Lets a connection keep its queues' memory, in place of the one that has done so longest.
    #[cold]
    pub(super) fn admit(&mut self, conns: &mut Table<Conn>, key: Key) {
        conns[key].is_roomy = true;
        self.0.push_back(key);
        if self.0.len() > MOST
            && let Some(conn) = self.0.pop_front().and_then(|oldest| conns.get_mut(oldest))
        {
            conn.is_roomy = false;
            conn.notes.shrink_to_fit();
            conn.asks.shrink_to_fit();
            conn.ordered.shrink_to_fit();
            conn.bulk.shrink_to_fit();
            conn.offers.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_connections_keep_room_and_none_loses_what_it_has_queued() {
        let (mut conns, mut roomy) = (Table::default(), Roomy::default());
        for _ in 0..3 * MOST {
            let key = conns.insert(Conn::new(None));
            conns[key].ordered.reserve(1024);
            conns[key].ordered.push_back(key);
            roomy.admit(&mut conns, key);
        }
        for (place, (key, conn)) in conns.iter().enumerate() {
            let is_late = place >= 2 * MOST;
            assert_eq!((conn.is_roomy, conn.ordered.capacity() >= 1024), (is_late, is_late));
            assert_eq!(conn.ordered, [key]);
        }
    }
}
