//! One-sided operations, and the flushes and fences that order them.
//!
//! An access takes the shortest of four paths: loads and stores on mapped memory, a copy between
//! the GPUs of one host, the lane's own operations, or messages that the target serves.
//!
//! A fence only marks the connection: the next access or message that could overtake what came
//! before is preceded by a barrier, a flush that holds up the queue. Where all of that is on a main
//! lane that has a fence of its own, the barrier posts that and waits for nothing.

mod access;
mod bypass;
mod doubt;
mod flush;
mod gpu;
mod lanes;
mod repeat;
mod serve;
mod share;
#[cfg(test)]
mod tests;
mod what;

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
    time::Duration,
};

use ucs::{Error, Key, Span, Status};
use uct::{Caps, Refused};
use wireup::Link;

pub use doubt::Writes;
pub use flush::Purpose;
pub use repeat::is_fault;
pub use serve::Server;
pub use what::What;

use crate::{
    conn::{Conn, Kind, Net, Op, OpId, Ops, Ports, Side},
    status::{self, Census, Request},
    wire::Place,
};

/// Requests that may wait for the peer's answer, which it has to hold until we take it.
const MAX_ASKED: usize = 1 << 16;

/// How an access that is not to mapped memory travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Path {
    Emulated,
    Native,
    /// Either way, over several rails. Nothing is ordered with it but by a flush.
    Striped,
}

/// What a connection has outstanding, by path.
#[derive(Debug, Default)]
struct Peer {
    /// Accesses and barriers that have gone through the queue and are not complete.
    queued: usize,
    is_fenced: bool,
    /// That fence needs no further barrier for what stays on the main lane.
    is_lane_fenced: bool,
    /// The lane has been given atomics without an answer since the last barrier.
    has_atomics: bool,
    /// A put that is striped or copied between GPUs has been posted since the last barrier. Messages
    /// follow it as if fenced, as they would on one lane.
    has_striped: bool,
    written: [u64; 3],
    flushed: [u64; 3],
    /// Gets and fetching atomics that wait for data.
    reading: [usize; 3],
    /// Accesses whose copies between GPUs have yet to end.
    copying: usize,
    /// When those last made the lane prove that the peer lives.
    probed_at: Duration,
    /// Each range of an access that is staged holds a clone.
    staged: Arc<()>,
    /// Flushes that the peer has not answered.
    flushing: usize,
    /// A refusal that no request could report, and that the next flush does.
    fault: Option<Error>,
    /// By rail, for a connection with a session.
    journals: Vec<Writes>,
    /// What those held that lost lanes could not vouch for.
    doubtful: Vec<doubt::Doubtful>,
    /// The main lane that has had the latest writes lands them before any later frame.
    has_ordered_writes: bool,
    /// The puts that wait for the target's word that they have landed, oldest first.
    unproven: VecDeque<OpId>,
    /// Replays whose end the peer has yet to answer.
    replays: usize,
    bypass: bypass::Bypass,
    sharing: share::Sharing,
}

impl Peer {
    #[inline]
    fn has_writes(&self) -> bool {
        self.written != self.flushed
    }

    #[inline]
    fn is_pending(&self, path: Path) -> bool {
        let path = path as usize;
        self.written[path] != self.flushed[path] || self.reading[path] > 0
    }

    /// Refuses a request that needs an answer while too many wait for theirs.
    #[inline]
    fn may_ask(&self) -> Result<(), Refused> {
        let asked = self.reading[Path::Emulated as usize] + self.flushing;
        (asked < MAX_ASKED).then_some(()).ok_or(Refused::Full)
    }

    /// Whether a fence would have anything to wait for.
    #[inline]
    fn has_unfinished(&self, conn: &Conn) -> bool {
        self.queued > 0 || self.has_writes() || conn.has_jobs()
    }

    /// The position of the write that a lane has just taken, before it is counted.
    #[inline]
    fn position(&mut self, conn: &Conn) -> doubt::Position {
        self.has_ordered_writes = conn.rails()[0].direct.contains(Caps::PUT_THEN_AM);
        doubt::Position { frames: conn.sent_on_main(), writes: self.written[Path::Native as usize] }
    }

    /// Keeps a copy of a write that a lane has taken without a token, if it may have to be repeated.
    #[inline]
    fn keep(&mut self, (conn, ports): (&Conn, &Ports), link: Link, place: Place, data: Span<'_>) {
        if conn.has_session() && ports.attr(link.iface).caps.contains(Caps::SEVER) {
            let (rail, position) = (conn.rail_of(link), self.position(conn));
            self.journals.resize_with(self.journals.len().max(rail + 1), Writes::default);
            let in_doubt = || ports.get(link.iface).map_or(0, |it| it.writes_in_doubt(link.ep));
            self.journals[rail].push((position, place), data, in_doubt);
        }
    }

    /// Whether a fence lies between earlier accesses and one on `path`, which is `None` for mapped
    /// memory and while it is not known.
    #[inline]
    fn needs_barrier(&mut self, conn: &Conn, path: Option<Path>) -> bool {
        self.is_fenced = self.is_fenced && self.has_unfinished(conn);
        self.is_fenced
            && !(self.is_lane_fenced && path.is_some())
            && (self.queued > 0
                || conn.has_jobs()
                || self.is_pending(Path::Striped)
                || match path {
                    Some(Path::Emulated) => self.is_pending(Path::Native),
                    Some(Path::Native) => {
                        let caps = conn.rails()[0].direct;
                        let follows_puts = caps.contains(Caps::FENCE) && !self.has_atomics;
                        self.is_pending(Path::Emulated)
                            || !(follows_puts || caps.contains(Caps::RMA_ORDERED))
                    }
                    _ => true,
                })
    }

    /// Whether a message could overtake an access that it must follow.
    fn holds_messages(&self, conn: &Conn) -> bool {
        let needed =
            if self.has_atomics { Caps::RMA_ORDERED } else { Caps::empty() } | Caps::PUT_THEN_AM;
        let puts_lag = || {
            self.is_pending(Path::Striped)
                || (self.is_pending(Path::Native) && !conn.rails()[0].direct.contains(needed))
        };
        ((self.is_fenced && !self.is_lane_fenced) || self.has_striped)
            && (self.queued > 0 || puts_lag())
    }

    /// Lets messages leave at once again, if nothing holds them any more.
    #[inline]
    fn lift_fence(&mut self, conn: &mut Conn) {
        if conn.is_fenced() && !self.holds_messages(conn) {
            self.has_striped = false;
            conn.set_fenced(false);
        }
    }
}

fn refused() -> Error {
    Error::new(Status::RemoteAccess, "the peer has refused an access: its key is stale or wrong")
        .with_remedy("keep memory mapped for as long as peers use its key")
}

/// The initiator's side.
#[derive(Default)]
pub struct Rma {
    /// By connection.
    peers: Side<Peer>,
    accesses: Ops<lanes::Access, { Kind::Access as u8 }>,
    flushes: Ops<flush::Flush, { Kind::Flush as u8 }>,
    /// Unflushed writes died with a connection, and no flush of the worker has said so yet.
    lost_writes: Option<Error>,
    /// Answers may come for accesses that a worker that leaves has given up.
    has_abandoned: bool,
    /// The owner may let go of requests unread, so a flush reports their faults too.
    repeats_faults: bool,
}

impl Rma {
    pub fn repeat_faults(&mut self) {
        self.repeats_faults = true;
    }

    pub fn op(&mut self, id: OpId) -> Option<&mut Op> {
        let access = self.accesses.get(id).map(|(op, _)| op);
        access.or_else(|| self.flushes.get(id).map(|(op, _)| op))
    }

    pub fn ops(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.accesses.ops().chain(self.flushes.ops())
    }

    pub fn census(&mut self, census: &mut Census) {
        self.accesses.census(census, |op, access| {
            let kind = match access.what {
                What::Put(_) => status::Kind::Put,
                What::Get(_) => status::Kind::Get,
                What::Atomic { .. } => status::Kind::Atomic,
            };
            Request::new(kind, op.waits_for(), Some(access.what.needs().0))
        });
        self.flushes.census(census, |op, flush| flush.describe(op));
    }

    /// Whether a connection has writes that no flush has covered.
    pub fn has_writes(&self, conn: Key) -> bool {
        self.peers.get(conn).is_some_and(Peer::has_writes)
    }

    #[inline]
    pub fn fence(&mut self, net: &mut Net) {
        fence(Ordering::Release);
        if !net.conns.touched().is_empty() {
            net.conns.retain_touched(|key, conn| {
                let peer = self.peers.entry(key);
                (peer.is_fenced, peer.is_lane_fenced) = (peer.has_unfinished(conn), false);
                conn.set_fenced(peer.holds_messages(conn));
                self.needs_flush(key, conn)
            });
        }
    }

    /// Prepares a fenced connection for a message: with a barrier, if it still needs one.
    #[cold]
    pub fn order_message(&mut self, net: &mut Net, conn: Key) {
        if self.peers.entry(conn).holds_messages(&net.conns[conn]) {
            self.barrier(net, conn, true);
        }
        self.peers.entry(conn).lift_fence(&mut net.conns[conn]);
    }

    /// Has what a placeholder counted count for its real connection.
    pub fn merge(&mut self, from: Key, to: Key) {
        if let Some(old) = self.peers.remove(from) {
            let peer = self.peers.entry(to);
            (peer.queued, peer.is_fenced) =
                (peer.queued + old.queued, peer.is_fenced || old.is_fenced);
            peer.is_lane_fenced &= !old.is_fenced;
            peer.has_striped |= old.has_striped;
        }
    }

    /// A connection has ended. True if writes may have been lost with it.
    pub fn end_conn(&mut self, conn: Key, error: &Error) -> bool {
        let has_lost = self.peers.remove(conn).is_some_and(|peer| peer.has_writes());
        self.lost_writes = has_lost.then(|| error.clone()).or(self.lost_writes.take());
        has_lost
    }

    /// The target's stand-in has served so many writes.
    pub fn on_away(&mut self, conn: Key, served: u64) {
        self.peers.entry(conn).on_away(served);
    }

    /// Keeps a failure that no request can report for the connection's next flush.
    fn keep_fault(&mut self, net: &mut Net, conn: Key, error: Option<Error>) {
        if let Some(peer) = self.peers.get_mut(conn).filter(|_| error.is_some()) {
            peer.fault = error;
            net.conns.touch(conn);
        }
    }
}
