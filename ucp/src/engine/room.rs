//! Which connections keep the memory of their empty queues, so that an idle peer holds none.

use std::collections::VecDeque;

use super::{Key, Table, conn::Conn};

/// More than most programs have peers that are busy at once.
const MOST: usize = 32;

/// The connections that may, oldest first.
#[derive(Default)]
pub struct Roomy(VecDeque<Key>);

impl Roomy {
    /// Lets a connection keep its queues' memory, in place of the one that has done so longest
    /// and has nothing queued.
    #[cold]
    pub(super) fn admit(&mut self, conns: &mut Table<Conn>, key: Key) {
        conns[key].is_roomy = true;
        self.0.push_back(key);
        // Two looks for each newcomer bring the list back to its length once the busy ones rest.
        for _ in 0..self.0.len().saturating_sub(MOST).min(2) {
            let Some(oldest) = self.0.pop_front() else { break };
            let Some(conn) = conns.get_mut(oldest) else { continue };
            if conn.has_queued() {
                self.0.push_back(oldest);
                continue;
            }
            conn.is_roomy = false;
            conn.notes.shrink_to_fit();
            conn.asks.shrink_to_fit();
            conn.ordered.shrink_to_fit();
            conn.starved.shrink_to(0);
            conn.bulk.shrink_to_fit();
            conn.offers.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_connections_and_the_busy_ones_keep_room() {
        let (mut conns, mut roomy) = (Table::default(), Roomy::default());
        for place in 0..3 * MOST {
            let key = conns.insert(Conn::new(None));
            conns[key].ordered.reserve(1024);
            conns[key].ordered.extend((place == 0).then_some(key));
            roomy.admit(&mut conns, key);
        }
        for (place, (_, conn)) in conns.iter().enumerate() {
            let keeps = place == 0 || place > 2 * MOST;
            if place != 2 * MOST {
                assert_eq!((conn.is_roomy, conn.ordered.capacity() >= 1024), (keeps, keeps));
            }
        }
    }
}
