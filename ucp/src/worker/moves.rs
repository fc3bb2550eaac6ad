//! Moving a connection between datagrams and paired lanes, such as UD and RC.
//!
//! A worker with many peers has paired lanes for only some. A peer on datagrams that turns busy
//! gets them, and if there is no room, an idle peer gives its own up. Wireup makes the new lanes
//! while the old ones carry on. Then both sides stop sending for a round trip, so that no frame on
//! a new lane overtakes one on an old lane:
//!
//! ```text
//! callee                              caller
//!   pauses         ask, old lane -->
//!              <-- yes, old lane        pauses, and switches
//!   switches       go, new lane  -->    closes the old lanes, and resumes
//! ```

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use ucs::{Error, Key, Status};
use uct::Caps;
use wireup::{Fabric, Link, NewLanes, PeerKey};
use zerocopy::IntoBytes;

use super::{Worker, journal::Entry};
use crate::{
    conn::{Bound, Due, Side, Task},
    wire::{self, Move},
};

/// A peer is busy if it sends two [lumps](crate::conn::Conn::watch) within this time.
const BUSY_WITHIN: Duration = Duration::from_secs(1);
/// It is idle if nothing has passed for this long.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// The first and the longest wait before a busy peer is tried again.
const RETRY: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(600)];
/// A peer that obeys leaves at most our question and one answer unread.
const MOST_UNSENT: usize = 2;

#[derive(Default)]
pub struct Moves {
    handovers: HashMap<Key, Handover>,
    /// For connections on datagrams that have sent a lump.
    busy: Side<Busy>,
    /// The connections that could give up paired lanes, with their activity and when that was read.
    paired: VecDeque<(Key, u64, Duration)>,
    /// The busy connection that has last lacked room.
    waiting: Option<Key>,
    /// How often the timer may yet look for an idle connection. It runs unless this is 0.
    looks_left: u8,
}

enum Handover {
    /// The caller has new lanes, and waits to be asked.
    Prepared(NewLanes),
    /// The callee waits for the answer. It has `None` if the new lanes have failed since.
    Asked(Option<NewLanes>),
    /// The caller has switched. It keeps the old links until the callee has all that they carry.
    Agreed(Vec<Link>),
}

#[derive(Default)]
struct Busy {
    last_lump: Option<Duration>,
    not_before: Duration,
    retry: Duration,
}

impl Moves {
    pub fn are_under_way(&self) -> bool {
        !self.handovers.is_empty()
    }
}

impl Worker {
    fn peer_of(&self, conn: Key) -> Option<PeerKey> {
        Some(self.parts.net.conns.get(conn)?.peer()?.0)
    }

    /// Prepares a connection that has just got its lanes for its next move, if it has a choice.
    pub(super) fn consider_moving(&mut self, key: Key) {
        let conn = &self.parts.net.conns[key];
        let Some((_, address)) = conn.peer().filter(|it| it.0.worker != self.parts.own.identity.id)
        else {
            return;
        };
        let attr = self.ports.attr(conn.main().iface);
        let is_paired = attr.caps.contains(Caps::CONNECT_TO_EP);
        // Suspicion passes, so it takes no choice away.
        let has_choice = attr.medium == uct::Medium::Rdma
            && (self.select_with(address, &[], &[], is_paired).plan)
                .is_ok_and(|plan| plan.is_paired(&self.parts.own) != is_paired);
        let (lump, net) = (32 * attr.limits.am_bcopy, &mut self.parts.net);
        net.conns[key].watch(&mut net.flow, if has_choice && !is_paired { lump } else { 0 });
        if has_choice && is_paired {
            let paired = &mut self.moves.paired;
            paired.push_back((key, net.conns[key].activity(), net.context.clock().now()));
            if paired.len() > 2 * net.conns.len() {
                paired.retain(|it| net.conns.get(it.0).is_some());
            }
        }
    }

    /// A connection on datagrams has received another lump.
    pub(super) fn on_busy(&mut self, conn: Key) {
        let Some(peer) = self.peer_of(conn) else { return };
        let (now, busy) = (self.parts.net.context.clock().now(), self.moves.busy.entry(conn));
        let is_busy = busy.last_lump.replace(now).is_some_and(|last| now - last < BUSY_WITHIN);
        if is_busy && now >= busy.not_before && !self.wiring.is_paired(peer) {
            busy.retry = (2 * busy.retry).clamp(RETRY[0], RETRY[1]);
            busy.not_before = now + busy.retry;
            self.with_wireup(|wireup, worker| wireup.want_move(worker, peer));
        }
    }

    /// Activity is read only now, so it may take two more looks to find a connection idle.
    pub(super) fn make_room_for(&mut self, conn: Key) {
        self.moves.waiting = Some(conn);
        if !self.make_room() && std::mem::replace(&mut self.moves.looks_left, 2) == 0 {
            self.parts.net.agenda.after(IDLE_AFTER, Due::Room);
        }
    }

    pub(super) fn room_is_due(&mut self) {
        self.moves.looks_left -= 1;
        if self.moves.waiting.is_none() || self.make_room() {
            self.moves.looks_left = 0;
        } else if self.moves.looks_left > 0 {
            self.parts.net.agenda.after(IDLE_AFTER, Due::Room);
        } else {
            self.moves.waiting = None;
        }
    }

    /// Starts to move the paired connection that has been idle longest. False if there is none.
    fn make_room(&mut self) -> bool {
        let now = self.parts.net.context.clock().now();
        while let Some((key, seen, _)) =
            self.moves.paired.pop_front_if(|it| now - it.2 >= IDLE_AFTER)
        {
            let Some(peer) = self.peer_of(key).filter(|peer| self.wiring.is_paired(*peer)) else {
                continue;
            };
            let activity = self.parts.net.conns[key].activity();
            self.moves.paired.push_back((key, activity, now));
            if activity == seen && self.is_quiet(key) {
                self.with_wireup(|wireup, worker| wireup.want_move(worker, peer));
                return true;
            }
        }
        false
    }

    fn is_quiet(&self, conn: Key) -> bool {
        self.parts.net.conns[conn].ops() == 0 && !self.parts.rma.has_writes(conn)
    }

    /// Whether all that is under way can go on over `lanes`. Frames can, but not what a device does.
    fn may_move(&self, key: Key, lanes: &NewLanes) -> bool {
        let conn = &self.parts.net.conns[key];
        let [old, new] = [conn.main().iface, lanes.plan.lanes[lanes.plan.main()].local]
            .map(|port| self.ports.attr(port));
        let has_only_frames = conn
            .rails()
            .iter()
            .all(|rail| !rail.direct.intersects(Caps::GET_ZCOPY | Caps::PUT_ZCOPY));
        conn.is_ready()
            && !conn.peer_left()
            && new.medium == old.medium
            && (self.is_quiet(key)
                || (has_only_frames
                    && new.limits.am_bcopy >= old.limits.am_bcopy
                    && !self.parts.rma.is_closing(key)))
    }

    fn say(&mut self, link: Link, word: u32, attempt: u32) {
        self.send_control(link, wire::MOVE, Move { word, attempt }.as_bytes().into());
    }

    /// Wireup has made new lanes.
    pub(super) fn on_new_lanes(&mut self, peer: PeerKey, lanes: NewLanes) {
        let Some(key) = self.parts.net.conns.of_peer(peer) else { return };
        if self.moves.handovers.contains_key(&key) || !self.may_move(key, &lanes) && lanes.is_callee
        {
            self.parts.net.agenda.push_first(Task::Stay(key));
        } else if lanes.is_callee {
            self.parts.net.conns[key].pause();
            self.say(self.parts.net.conns[key].main(), Move::ASK, lanes.number);
            self.moves.handovers.insert(key, Handover::Asked(Some(lanes)));
        } else {
            self.moves.handovers.insert(key, Handover::Prepared(lanes));
        }
    }

    /// The new lanes have failed, or the peer has given them up.
    pub(super) fn on_new_lanes_lost(&mut self, peer: PeerKey) {
        let Some(key) = self.parts.net.conns.of_peer(peer) else { return };
        match self.moves.handovers.get_mut(&key) {
            Some(Handover::Asked(lanes)) => *lanes = None,
            Some(Handover::Prepared(_)) => drop(self.moves.handovers.remove(&key)),
            Some(Handover::Agreed(_)) | None => {}
        }
    }

    /// Closes the new lanes, and goes on over the old ones.
    pub(super) fn stay(&mut self, key: Key) {
        if let Some(peer) = self.peer_of(key) {
            self.with_wireup(|wireup, worker| wireup.cancel_move(worker, peer));
        }
    }

    pub(super) fn on_move(&mut self, key: Key, Move { word, attempt }: Move) {
        let Some(peer) = self.peer_of(key) else { return };
        let main = self.parts.net.conns[key].main();
        let may_ask = self.wiring.unsent_words(main) < MOST_UNSENT;
        match (word, self.moves.handovers.remove(&key)) {
            (Move::ASK, Some(Handover::Prepared(lanes)))
                if lanes.number == attempt && self.may_move(key, &lanes) =>
            {
                self.parts.net.conns[key].pause();
                self.say(main, Move::YES, attempt);
                let old = self.switch(key, peer, &lanes);
                self.moves.handovers.insert(key, Handover::Agreed(old));
            }
            (Move::ASK, Some(Handover::Prepared(_)) | None) if may_ask => {
                self.say(main, Move::NO, attempt);
                self.stay(key);
            }
            // It is about lanes that have failed since, and has crossed our question about others.
            (Move::ASK, Some(asked @ Handover::Asked(_))) if may_ask => {
                self.say(main, Move::NO, attempt);
                self.moves.handovers.insert(key, asked);
            }
            (Move::YES, Some(Handover::Asked(Some(lanes)))) => {
                let old = self.switch(key, peer, &lanes);
                self.say(self.parts.net.conns[key].main(), Move::GO, attempt);
                self.resume(key, old);
            }
            (Move::NO, Some(Handover::Asked(_))) => {
                self.stay(key);
                self.resume(key, Vec::new());
            }
            (Move::GO, Some(Handover::Agreed(old))) => self.resume(key, old),
            (word, handover) => {
                let error = match (word, &handover) {
                    (Move::YES, Some(Handover::Asked(None))) => Error::new(
                        Status::ConnectionReset,
                        "its new lanes failed as it moved to them",
                    ),
                    _ => Error::new(Status::Protocol, "it sent a word of a move out of turn"),
                };
                self.moves.handovers.extend(handover.map(|it| (key, it)));
                let error = self.parts.net.conns[key].loss(&self.parts.net.context, main, error);
                self.parts.note_loss(key, &error);
                self.end_conn(key, &error);
            }
        }
    }

    /// Gives a paused connection its new lanes, and returns the old links, which are still open.
    fn switch(&mut self, key: Key, peer: PeerKey, lanes: &NewLanes) -> Vec<Link> {
        let mut old = Vec::new();
        self.with_wireup(|wireup, worker| old = wireup.commit_move(worker, peer));
        old.iter().for_each(|link| self.parts.net.conns.bind(*link, Bound::Retired(key)));
        let rails = self.bind_rails(key, &lanes.plan, &lanes.links);
        let net = &mut self.parts.net;
        net.conns[key].set_rails(&mut self.ports, &net.context, rails);
        let main = net.conns[key].main();
        self.parts.sends.relink(key, main);
        self.parts.rma.relink(key, main);
        self.moves.busy.remove(key);
        self.consider_moving(key);
        self.announce(key, &lanes.plan, "moved the connection to");
        if let Some((_, address)) = self.parts.net.conns[key].peer() {
            let text =
                format!("moved the connection to {address} onto {}", self.resource(main.iface));
            self.parts.record(Entry::LanesMoved, text);
        }
        if !self.wiring.is_paired(peer)
            && let Some(next) = self.moves.waiting.take().and_then(|it| self.peer_of(it))
            && !self.wiring.is_paired(next)
        {
            self.with_wireup(|wireup, worker| wireup.want_move(worker, next));
        }
        old
    }

    fn resume(&mut self, key: Key, old: Vec<Link>) {
        old.into_iter().for_each(|link| Fabric::close(self, link));
        self.parts.net.conns[key].resume();
        self.parts.net.schedule(key);
        self.parts.pace.rouse();
    }

    /// Closes the links that a connection has left. If the callee has yet to get the answer, it
    /// takes that for the end of the connection.
    pub(super) fn close_retired(&mut self, key: Key) {
        if let Some(Handover::Agreed(old)) = self.moves.handovers.get_mut(&key) {
            std::mem::take(old).into_iter().for_each(|link| Fabric::close(self, link));
        }
    }

    pub(super) fn forget_moves(&mut self, key: Key) {
        self.close_retired(key);
        self.moves.handovers.remove(&key);
        self.moves.busy.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Instant};

    use ucs::{Settings, engine::Watched};

    use super::*;
    use crate::{Config, memory::Context, worker::Signal};

    #[test]
    fn a_peer_whose_move_breaks_off_is_lost() {
        let mut settings = Settings::default();
        settings.set("TLS", "posix").unwrap();
        let context = Context::new(Config::new(settings)).unwrap();
        let [mut ours, mut theirs] = [(); 2].map(|()| {
            let watched = Watched::new().unwrap();
            let signal = Arc::new(Signal::new(&watched).unwrap());
            Worker::new(&context, watched, signal).unwrap()
        });
        let endpoint = ours.connect(&theirs.address(false), None).unwrap();
        let (conn, start) = (ours.parts.net.endpoints[endpoint.0].conn(), Instant::now());
        while !ours.parts.net.conns[conn].has_heard() {
            for worker in [&mut ours, &mut theirs] {
                ucs::engine::Driven::control(worker);
                worker.progress(true);
            }
            assert!(start.elapsed() < Duration::from_secs(30));
        }
        ours.moves.handovers.insert(conn, Handover::Asked(None));
        ours.on_move(conn, Move { word: Move::YES, attempt: 0 });
        assert!(ours.parts.net.conns.get(conn).is_none());
        assert_eq!(ours.parts.journal.counters().peers_lost, 1);
    }
}
