//! What becomes of a connection's accesses when it has lost its lanes.
//!
//! Those that travelled as frames are the session's business. What a lane was doing by itself is
//! repeated as frames, in its place among the others, so it needs no key to the new lanes. A flush
//! ends the replay, and no new access leaves before its answer.

use ucs::{Error, Key, Status};
use zerocopy::IntoBytes;

use super::{
    Rma, What,
    doubt::{Doubtful, Position, Writes},
};
use crate::{
    conn::{Net, Op, OpId},
    session::Item,
    wire::{self, Note},
};

/// What the flush at the end of a replay is about. No operation has that id.
pub const REPLAY: OpId = OpId(0);

const UNKNOWN_OUTCOME: &str =
    "a lane has failed while the peer's adapter had an atomic, which may or may not have run";

/// Whether a flush has failed for the sake of an access, and not because its peer is gone.
pub fn is_fault(error: &Error) -> bool {
    error.status() == Status::RemoteAccess || error.cause() == UNKNOWN_OUTCOME
}

fn unknown_outcome() -> Error {
    Error::new(Status::Io, UNKNOWN_OUTCOME).with_remedy(
        "read the word to find out, or have processors run atomics (UCX_ATOMIC_MODE=cpu)",
    )
}

impl Rma {
    /// Takes out the journal of a rail that is being given up, unless it is empty.
    pub fn take_writes(&mut self, conn: Key, rail: usize) -> Option<Writes> {
        let writes = self.peers.get_mut(conn)?.journals.get_mut(rail)?;
        Some(std::mem::take(writes)).filter(|it| !it.is_empty())
    }

    /// The rail has said that the last `count` of those may not have taken effect.
    pub fn doubt(&mut self, conn: Key, rail: usize, writes: Writes, count: usize) {
        if let Some(peer) = self.peers.get_mut(conn) {
            peer.doubtful.extend(writes.into_last(count, rail));
        }
    }

    /// The target has answered the ping behind a put. That may be of lanes that have been lost since.
    pub fn on_pong(&mut self, net: &mut Net, conn: Key, id: OpId) {
        if let Some((op, access)) = self.accesses.named(conn, id).filter(|it| it.1.unproven > 0) {
            access.unproven -= 1;
            if op.release() {
                self.complete_access(net, id);
            }
        }
        self.prove_puts(net, conn, 0);
    }

    /// A flush has shown that so many of the lanes' writes have `landed`. None of those may be
    /// repeated now, although their pongs are still on their way: the flush frees their buffers.
    pub(super) fn prove_puts(&mut self, net: &mut Net, conn: Key, landed: u64) {
        while let Some(peer) = self.peers.get_mut(conn)
            && let Some(&id) = peer.unproven.front()
        {
            let open = self.accesses.get(id).filter(|it| it.1.unproven > 0);
            if open.as_ref().is_some_and(|it| it.1.posted_at.is_some_and(|at| at.writes >= landed))
            {
                return;
            }
            peer.unproven.pop_front();
            if let Some((op, access)) = open
                && (0..std::mem::take(&mut access.unproven)).any(|_| op.release())
            {
                self.complete_access(net, id);
            }
        }
    }

    /// Readies a connection's accesses for its new lanes, on whose main one so many frames have
    /// `arrived` before. Gives what is to be repeated, each with the number of frames before it.
    pub fn rewind(&mut self, net: &mut Net, conn: Key, arrived: u64) -> Vec<(u64, Item)> {
        let Some(peer) = self.peers.get_mut(conn) else { return Vec::new() };
        // On such a lane, a write has landed if a frame behind it has arrived.
        let is_ordered = peer.has_ordered_writes;
        let has_landed = |it: Position| is_ordered && it.frames < arrived;
        let (mut repeats, mut ended) = (Vec::new(), Vec::new());
        for Doubtful { position, rail, place, bytes } in std::mem::take(&mut peer.doubtful) {
            if rail == 0 && has_landed(position) {
            } else if bytes.is_empty() {
                peer.fault = Some(unknown_outcome());
            } else {
                repeats
                    .push((position, Item::Frame(wire::PUT, [place.as_bytes(), &bytes].concat())));
            }
        }
        peer.unproven.clear();
        for id in self.accesses.of(conn) {
            let Some((op, access)) = self.accesses.get(id) else { continue };
            for _ in 0..std::mem::take(&mut access.unproven) {
                op.strand();
                let _it_is_stranded = op.release();
            }
            let (is_stranded, main) = (op.refloat(), net.conns[conn].main());
            let is_alone = access.plan.stripes().len() == 1;
            let is_repeated = match (&access.what, access.posted_at) {
                _ if !op.has_started() => {
                    access.plan = Default::default();
                    false
                }
                _ if !access.is_native() => {
                    access.plan.stripes_mut().iter_mut().for_each(|it| it.way.link = main);
                    false
                }
                (What::Atomic { .. }, _) => {
                    op.fail(is_stranded.then(unknown_outcome));
                    false
                }
                (What::Put(_), Some(position)) if is_alone && has_landed(position) => false,
                (_, posted_at) => {
                    if let Some(path) = access.reading.take() {
                        peer.reading[path as usize] -= 1;
                    }
                    access.go_on_as_frames(main);
                    repeats.extend(posted_at.map(|it| (it, Item::Operation(id.0))));
                    posted_at.is_some()
                }
            };
            // One that is repeated waits for its place in the backlog instead.
            ended.extend((is_stranded && !is_repeated && op.release()).then_some(id));
        }
        ended.into_iter().for_each(|id| self.complete_access(net, id));
        if !repeats.is_empty() {
            self.hold_flushes(conn);
        }
        repeats.sort_by_key(|it| it.0);
        repeats.into_iter().map(|(position, item)| (position.frames, item)).collect()
    }

    /// The frame that ends a connection's replay, if any access or flush rests on that.
    pub fn end_replay(&mut self, conn: Key) -> Option<Vec<u8>> {
        let is_open = |op: &Op| op.conn() == conn && op.is_stranded();
        let has_flushes = self.flushes.ops().any(|(_, op)| is_open(op));
        let peer = self.peers.get_mut(conn);
        peer.filter(|it| has_flushes || it.queued > 0 || it.has_writes())?.replays += 1;
        Some(Note::new(Note::FLUSH, REPLAY.0, 0).as_bytes().into())
    }

    /// The peer has served all that was sent again. So the flushes that the old lanes left are done.
    pub(super) fn on_replayed(&mut self, net: &mut Net, conn: Key, fault: Option<Error>) {
        let Some(peer) = self.peers.get_mut(conn).filter(|it| it.replays > 0) else { return };
        (peer.replays, peer.fault) = (peer.replays - 1, peer.fault.take().or(fault));
        if peer.replays > 0 {
            return;
        }
        (peer.flushed, peer.has_atomics) = (peer.written, false);
        peer.lift_fence(&mut net.conns[conn]);
        net.conns.touch(conn);
        net.schedule(conn);
        for id in self.flushes.of(conn) {
            if self.flushes.get(id).is_some_and(|(op, _)| op.refloat() && op.release()) {
                self.complete_flush(net, id);
            }
        }
    }
}
