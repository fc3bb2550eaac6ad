//! A connection's side of its session: logging what leaves, and leaving lanes for others.

use std::sync::Arc;

use smallvec::SmallVec;
use ucs::Span;
use uct::{EpId, Refused};
use wireup::{Address, Link};

use super::{Conn, Obstacles, Rail};
use crate::{
    conn::{Flow, OpId, Ports},
    memory::Context,
    session::{Log, Phase, Session, Spares},
    wire::{self, Head},
};

/// For which of a connection's lanes there is another path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spare {
    pub aux: bool,
    pub rails: bool,
}

impl Conn {
    pub fn spare(&self) -> Spare {
        self.spare
    }

    pub fn set_spare(&mut self, spare: Spare) {
        self.spare = spare;
    }

    /// Whether there is another path for one of its links.
    pub fn can_do_without(&self, link: Link) -> bool {
        let is_rail = self.rails.iter().any(|rail| rail.link == Some(link));
        if is_rail { self.spare.rails } else { self.spare.aux }
    }

    /// Whether it outlives its lanes.
    #[inline]
    pub fn has_session(&self) -> bool {
        self.session.is_some()
    }

    #[inline]
    pub fn session(&self) -> Option<&Session> {
        self.session.as_deref()
    }

    /// Whether it has been up on both sides.
    pub fn is_established(&self) -> bool {
        self.is_connected() && self.session().is_none_or(Session::has_ever_heard)
    }

    /// Whether it is up now, and not about to move.
    pub fn has_lanes(&self) -> bool {
        !self.obstacles.intersects(Obstacles::CONNECTING | Obstacles::PAUSED)
            && self.session().is_none_or(|it| matches!(it.phase(), Phase::Replaying | Phase::Up))
    }

    /// Runs `change` on its session, and lets that hold up or release the sends.
    pub fn with_session<R>(&mut self, change: impl FnOnce(&mut Session) -> R) -> Option<R> {
        let result = change(self.session.as_mut()?);
        self.heed_session();
        Some(result)
    }

    pub(super) fn heed_session(&mut self) {
        let is_paused = self.obstacles.contains(Obstacles::PAUSED);
        let (is_suspended, needs_turn) = self.session().map_or((false, false), |it| {
            (it.phase() != Phase::Up || it.is_full(), it.needs_turn() || is_paused)
        });
        self.set(Obstacles::SUSPENDED, is_suspended);
        self.set(Obstacles::TURN, needs_turn);
    }

    /// Whether its session, or its move, has something to do.
    #[inline]
    pub fn needs_turn(&self) -> bool {
        self.obstacles.contains(Obstacles::TURN)
    }

    /// How many frames have left on its main rail, where those are counted.
    #[inline]
    pub fn sent_on_main(&self) -> u64 {
        self.session().map_or(0, Session::sent_on_main)
    }

    /// The place of the rail with this link.
    #[inline]
    pub fn rail_of(&self, link: Link) -> usize {
        let other = || self.rails.iter().position(|rail| rail.link == Some(link));
        if link == self.main { 0 } else { other().expect("plans follow their connection's lanes") }
    }

    /// A rail's log, into which a frame of `len` bytes fits.
    #[inline]
    pub(in crate::conn) fn log_with_room(
        &mut self,
        rail: usize,
        len: usize,
        spares: &mut Spares,
    ) -> &mut Log {
        if self.session.as_mut().is_some_and(|it| !it.log(rail).fits(len)) {
            std::hint::cold_path();
            self.with_session(|it| it.grow(rail, len, spares));
        }
        self.session.as_mut().expect("only a session has logs").log(rail)
    }

    /// A frame of `len` bytes has gone into a rail's log.
    #[inline]
    pub(in crate::conn) fn count_kept(&mut self, rail: usize, id: u8, len: usize) {
        let session = self.session.as_mut().filter(|_| !wire::costs_credit(id));
        if session.is_some_and(|it| it.count_free(rail, 8 + len)) {
            self.heed_session();
        }
    }

    #[inline(never)]
    pub(super) fn send_short_and_keep(
        &mut self,
        ports: &mut Ports,
        id: u8,
        word: u64,
        data: Span<'_>,
    ) -> Result<(), Refused> {
        ports.iface(self.main.iface)?.am_short(self.main.ep, id, word, data)?;
        match self.session.as_mut().and_then(|it| it.log(0).push_short(id, word, data.len())) {
            Some(room) => _ = ucs::SpanMut::from(room).put(data),
            None => self.keep_in_new_chunk(ports, id, word, data),
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn keep_in_new_chunk(&mut self, ports: &mut Ports, id: u8, word: u64, data: Span<'_>) {
        let log = self.log_with_room(0, 8 + data.len(), ports.spares());
        if let Some(room) = log.push_short(id, word, data.len()) {
            ucs::SpanMut::from(room).put(data);
        }
    }

    /// Takes a message that was meant to be one frame, but is too long for the lanes that it has
    /// moved to. Nothing else leaves before it has.
    #[cold]
    pub fn send_in_pieces(&mut self, head: Head<'_>, data: Span<'_>) -> Result<(), Refused> {
        let mut frame = vec![0; 8 + head.rest_len() + data.len()];
        head.write(frame[..].as_mut().into()).put(data);
        let len = frame.len();
        self.with_session(|it| it.defer(head.id, frame)).ok_or(Refused::Invalid)?;
        self.spend(len, self.next_part);
        self.count_sent(u64::from(head.id != wire::STREAM), data.len());
        Ok(())
    }

    /// Leaves its lanes, which have `delivered` so many frames. Their ports are still polled.
    pub fn suspend(&mut self, delivered: &[u64]) {
        self.main.ep = EpId(u32::MAX);
        self.rails.iter_mut().flat_map(|it| &mut it.link).for_each(|it| it.ep = self.main.ep);
        self.with_session(|it| it.lose(delivered));
        self.resume();
    }

    /// Takes new lanes, to the peer at this address.
    pub fn relink(
        &mut self,
        (ports, flow, context): (&mut Ports, &mut Flow, &Context),
        address: &Arc<Address>,
        rails: SmallVec<[Rail; 2]>,
    ) {
        self.peer.iter_mut().for_each(|it| it.1 = Arc::clone(address));
        self.with_session(|it| it.link(rails.len()));
        self.set_rails(ports, context, rails);
        flow.set_timing(self.account, self.credit_timing(ports));
        self.resume();
    }

    /// Drops the queued RTRs that have keys, and takes these transfers out of the queue.
    pub fn forget_keyed(&mut self, is_keyed: impl Fn(OpId) -> bool) {
        self.queues.forget_keyed(is_keyed);
    }
}
