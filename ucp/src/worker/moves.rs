//! Moving a connection by choice: back to lanes that had failed, or between datagrams and paired
//! lanes, such as UD and RC.
//!
//! A worker with many peers has paired lanes for only some. A peer on datagrams that turns busy
//! gets them, and if there is no room, an idle peer gives its own up.
//!
//! Wireup makes the new lanes while the old ones carry on. Then each side stops sending, and waits
//! until its old lanes have finished every access, so that none is repeated or left in doubt. The
//! rest is a failover with lanes at hand:
//!
//! ```text
//! callee                                     caller
//!   pauses, drains    ask, old lane   -->      pauses, drains
//!   switches     <--  resume, new lane         switches
//! ```

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use ucs::{Error, Key, Status};
use uct::{Caps, Refused};
use wireup::{Link, NewLanes, PeerKey};
use zerocopy::IntoBytes;

use super::Worker;
use crate::{
    conn::{Due, Side, Task},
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
/// A rail with any of these may have accesses to finish.
const ONE_SIDED: Caps = Caps::GET_BCOPY.union(Caps::PUT_ZCOPY).union(Caps::SEVER);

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

struct Handover {
    lanes: NewLanes,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The caller waits to be asked.
    Prepared,
    /// So many of the old rails have been given their flush.
    Draining(usize),
    /// The callee waits for the caller to switch, or the caller is about to.
    Drained,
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

    /// Whether the peer has been asked to leave a connection's lanes.
    pub fn expects_hang_up(&self, conn: Key) -> bool {
        self.handovers.get(&conn).is_some_and(|it| it.stage == Stage::Drained)
    }

    /// The new lanes of a connection that leaves its old ones, if they are up.
    pub fn take_lanes(&mut self, conn: Key) -> Option<NewLanes> {
        self.handovers.remove(&conn).map(|it| it.lanes)
    }
}

impl Worker {
    pub(super) fn peer_of(&self, conn: Key) -> Option<PeerKey> {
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
            && !self.parts.failover.is_away(key)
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
        let may_move = !self.wiring.is_paired(peer) && !self.parts.failover.is_away(conn);
        if is_busy && now >= busy.not_before && may_move {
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
            if activity == seen && self.is_quiet(key) && !self.parts.failover.is_away(key) {
                self.with_wireup(|wireup, worker| wireup.want_move(worker, peer));
                return true;
            }
        }
        false
    }

    fn is_quiet(&self, conn: Key) -> bool {
        self.parts.net.conns[conn].ops() == 0 && !self.parts.rma.has_writes(conn)
    }

    /// A connection gives up its paired lanes only while it has no use for them.
    fn may_move(&self, key: Key, lanes: &NewLanes) -> bool {
        let conn = &self.parts.net.conns[key];
        let gives_up = !lanes.is_return && !lanes.plan.is_paired(&self.parts.own);
        conn.has_session()
            && conn.has_lanes()
            && !conn.peer_left()
            && (!gives_up || self.is_quiet(key))
    }

    fn say(&mut self, link: Link, word: u32, attempt: u32) {
        self.send_control(link, wire::MOVE, Move { word, attempt }.as_bytes().into());
    }

    /// Wireup has made new lanes.
    pub(super) fn on_new_lanes(&mut self, peer: PeerKey, lanes: NewLanes) {
        let Some(key) = self.parts.net.conns.of_peer(peer) else { return };
        if !self.parts.net.conns[key].has_session()
            || (lanes.is_callee && !self.may_move(key, &lanes))
        {
            return self.parts.net.agenda.push_first(Task::Stay(key));
        }
        let is_callee = lanes.is_callee;
        self.moves.handovers.insert(key, Handover { lanes, stage: Stage::Prepared });
        if is_callee {
            self.begin_draining(key);
        }
    }

    fn begin_draining(&mut self, key: Key) {
        self.moves.handovers.entry(key).and_modify(|it| it.stage = Stage::Draining(0));
        self.parts.net.conns[key].pause();
        self.parts.net.schedule(key);
    }

    /// Goes on draining a connection's old lanes, if it is about to move.
    pub(super) fn drain_for_move(&mut self, key: Key) {
        while let Some(Handover { stage: Stage::Draining(place), lanes }) =
            self.moves.handovers.get(&key)
        {
            let (place, number, is_callee) = (*place, lanes.number, lanes.is_callee);
            let conn = &self.parts.net.conns[key];
            let (main, rail) = (conn.main(), conn.rails().get(place).copied());
            let next = match rail.map(|it| it.link.filter(|_| it.direct.intersects(ONE_SIDED))) {
                Some(Some(link)) if self.flush_for_move(key, link).is_err() => return,
                Some(_) => Stage::Draining(place + 1),
                None if !self.parts.failover.has_no_tokens(key) => return,
                None if is_callee => {
                    self.say(main, Move::ASK, number);
                    Stage::Drained
                }
                None => {
                    self.parts.net.defer(Task::Switch(key));
                    Stage::Drained
                }
            };
            self.moves.handovers.entry(key).and_modify(|it| it.stage = next);
        }
    }

    fn flush_for_move(&mut self, key: Key, link: Link) -> Result<(), Refused> {
        self.post_for((key, None), |worker, token| {
            worker.ports.iface(link.iface)?.flush(link.ep, token)
        })
    }

    /// Moves a connection to its new lanes, if it still has them.
    pub(super) fn switch(&mut self, key: Key) {
        if self.moves.handovers.contains_key(&key) {
            self.leave_lanes(key, None);
        }
    }

    /// The new lanes have failed, or the peer has given them up.
    pub(super) fn on_new_lanes_lost(&mut self, peer: PeerKey) {
        self.parts.net.conns.of_peer(peer).inspect(|&key| self.go_on_as_before(key));
    }

    /// Closes the new lanes, and goes on over the old ones.
    pub(super) fn stay(&mut self, key: Key) {
        if let Some(peer) = self.peer_of(key) {
            self.with_wireup(|wireup, worker| wireup.cancel_move(worker, peer));
            self.go_on_as_before(key);
        }
    }

    /// If the peer has switched after all, the old lanes fail next.
    fn go_on_as_before(&mut self, key: Key) {
        if self.moves.handovers.remove(&key).is_some() {
            self.parts.net.conns[key].resume();
            self.parts.net.schedule(key);
            self.parts.pace.rouse();
        }
    }

    pub(super) fn on_move(&mut self, key: Key, Move { word, attempt }: Move) {
        let Some(conn) = self.parts.net.conns.get(key) else { return };
        // A word may be about lanes that have failed since.
        let handover = self.moves.handovers.get(&key).filter(|it| it.lanes.number == attempt);
        let (main, is_prepared) =
            (conn.main(), handover.is_some_and(|it| it.stage == Stage::Prepared));
        match word {
            Move::ASK
                if is_prepared && handover.is_some_and(|it| self.may_move(key, &it.lanes)) =>
            {
                self.begin_draining(key)
            }
            Move::ASK if !conn.has_lanes() => {}
            Move::ASK if self.wiring.unsent_words(main) < MOST_UNSENT => {
                self.say(main, Move::NO, attempt);
                is_prepared.then(|| self.stay(key));
            }
            Move::NO if handover.is_some_and(|it| it.lanes.is_callee) => self.stay(key),
            Move::NO => {}
            _ => {
                let error = Error::new(Status::Protocol, "it sent a word of a move out of turn");
                let error = conn.loss(&self.parts.net.context, main, error);
                self.lose_conn(key, &error);
            }
        }
    }

    /// A connection has new lanes, for whatever reason.
    pub(super) fn has_moved(&mut self, key: Key) {
        self.moves.busy.remove(key);
        self.consider_moving(key);
        if self.peer_of(key).is_some_and(|peer| !self.wiring.is_paired(peer))
            && let Some(next) = self.moves.waiting.take().and_then(|it| self.peer_of(it))
            && !self.wiring.is_paired(next)
        {
            self.with_wireup(|wireup, worker| wireup.want_move(worker, next));
        }
    }

    pub(super) fn forget_moves(&mut self, key: Key) {
        self.moves.handovers.remove(&key);
        self.moves.busy.remove(key);
    }
}
