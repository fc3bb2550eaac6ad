//! What has befallen a worker's connections: the counts and the last few incidents, for `rucx status`.

use std::{collections::VecDeque, fmt::Display, time::Duration};

use super::Parts;
use crate::{
    query,
    status::{Counters, Incident},
};

const KEPT: usize = 16;

/// What is worth an entry.
#[derive(Clone, Copy)]
pub enum Entry {
    ConnectFailed,
    PeerLost,
    LanesMoved,
}

#[derive(Default)]
pub struct Journal {
    /// Its traffic is that of the connections that have ended.
    counters: Counters,
    incidents: VecDeque<(Duration, Entry, String)>,
}

impl Parts {
    /// Counts an incident, and keeps it for a while. `text` names the peer.
    pub(super) fn record(&mut self, entry: Entry, text: impl Display) {
        self.journal.record(entry, self.net.context.clock().now(), text);
    }
}

impl Journal {
    pub fn count_connection(&mut self) {
        self.counters.connections_made += 1;
    }

    /// A connection that has carried this has ended.
    pub fn count_traffic(&mut self, traffic: query::Counters) {
        self.counters.traffic.add(traffic);
    }

    fn record(&mut self, entry: Entry, now: Duration, text: impl Display) {
        *match entry {
            Entry::ConnectFailed => &mut self.counters.connections_failed,
            Entry::PeerLost => &mut self.counters.peers_lost,
            Entry::LanesMoved => &mut self.counters.lane_moves,
        } += 1;
        if self.incidents.len() == KEPT {
            self.incidents.pop_front();
        }
        self.incidents.push_back((now, entry, text.to_string().chars().take(1000).collect()));
    }

    pub fn counters(&self) -> Counters {
        self.counters.clone()
    }

    pub fn history(&self, now: Duration) -> Vec<Incident> {
        let incident = |(time, entry, text): &(Duration, Entry, String)| Incident {
            seconds_ago: now.saturating_sub(*time).as_secs_f64(),
            text: text.clone(),
            is_loss: matches!(entry, Entry::PeerLost),
        };
        self.incidents.iter().map(incident).collect()
    }
}
