//! One connected endpoint: its rings, and the chunks that its peer holds.

use std::{collections::VecDeque, num::NonZeroUsize, sync::Arc, thread, time::Instant};

use ucs::{Copier, Fd, Result, SpanMut};

use super::{
    distance::Distance,
    home::{CHUNK, Chunks, Home, POOL},
    ring::{
        self, FENCE, HALF, LINE, MAX_INLINE, Payload, RECORD, ROOM, Record, Rings, START, VIEW,
        YIELD,
    },
    segment::{self, Mapping, Region, Shared},
    wake::PeerWaker,
};
use crate::{EpId, Flow, Sink};

/// Messages up to this length always go through the ring.
pub(super) const BEST_INLINE: usize = 6 * LINE - 8;
/// Reports of the tail, with no exact `arm` among them, after which the peer may stop fencing.
const FENCED_REPORTS: u8 = 8;
/// Messages taken from one ring in one progress call.
const BATCH: usize = 64;

bitflags::bitflags! {
    /// What a link has to do besides delivering records.
    #[derive(Clone, Copy)]
    struct Chores: u8 {
        /// The peer cannot reuse a chunk until the tail is reported.
        const REPORT = 1;
        /// The peer has asked for our CPU.
        const YIELD = 2;
        /// The peer wrote something that no version of it would.
        const EXPEL = 4;
    }
}

fn current_cpu() -> u32 {
    nix::sched::sched_getcpu().map_or(u32::MAX, |cpu| cpu as u32)
}

/// The mapped segments of a link that is not running yet.
pub(super) struct Segments {
    rings: Rings<Region<VIEW>>,
    peer: Home,
}

impl Segments {
    const PAIR: NonZeroUsize = NonZeroUsize::new(HALF + VIEW).unwrap();

    /// For the side that was called. It makes the pair's segment.
    pub fn create(peer: Home) -> Result<(Self, Fd)> {
        let pair = segment::create(Self::PAIR.get())?;
        let [first, second] = Self::prepared(Mapping::new(&pair, 0, Self::PAIR.get(), None)?);
        Ok((Self { rings: Rings::new(first, second, START), peer }, pair))
    }

    /// For the caller.
    pub fn join(peer: Home, pair: &Fd) -> Result<Self> {
        let [first, second] = Self::halves(Mapping::new(pair, 0, Self::PAIR.get(), None)?);
        Ok(Self { rings: Rings::new(second, first, START), peer })
    }

    /// For both sides: those that lead to each of the two homes.
    pub fn within_process([one, other]: [Home; 2]) -> Result<[Self; 2]> {
        let [first, second] = Self::prepared(Mapping::private(Self::PAIR)?);
        let to_one = Self { rings: Rings::new(first.clone(), second.clone(), START), peer: one };
        Ok([to_one, Self { rings: Rings::new(second, first, START), peer: other }])
    }

    fn halves(pair: Mapping) -> [Region<VIEW>; 2] {
        let mapping = Arc::new(pair);
        [0, HALF].map(|at| Region::new(&mapping, at))
    }

    fn prepared(pair: Mapping) -> [Region<VIEW>; 2] {
        let halves = Self::halves(pair);
        halves.iter().for_each(|half| ring::prepare(half, START));
        halves
    }
}

/// A chunk of our pool that the peer may read until its tail reaches `until`.
struct Loan {
    chunk: u32,
    until: u32,
}

pub(super) struct Link {
    pub ep: EpId,
    pub rings: Rings<Region<VIEW>>,
    peer: Home,
    /// The peer's id for this endpoint.
    peer_ep: usize,
    pub peer_id: u64,
    pub name: String,
    waker: Box<PeerWaker>,
    /// Oldest first. Messages are packed one after another into the last, up to `filled`.
    loans: VecDeque<Loan>,
    filled: usize,
    copier: Copier,
    distance: Distance,
    /// The peer's tail when a send was last refused.
    pub stuck_at: Option<u32>,
    /// While this is above 0, the `FENCE` notice is up.
    fenced: u8,
    /// Whether the tail has stood at `swept_at` for a whole sweep.
    pub is_idle: bool,
    pub swept_at: u32,
    /// The last poll found nothing.
    was_empty: bool,
    chores: Chores,
}

impl Link {
    /// `words` are from the peer's greeting.
    pub fn new(
        ep: EpId,
        segments: Segments,
        waker: Box<PeerWaker>,
        words: [u64; 2],
        name: String,
    ) -> Self {
        Self {
            ep,
            rings: segments.rings,
            peer: segments.peer,
            peer_ep: words[0] as usize,
            peer_id: words[1],
            name,
            waker,
            loans: VecDeque::new(),
            filled: 0,
            copier: Copier::toward(false),
            distance: Distance::default(),
            stuck_at: None,
            fenced: FENCED_REPORTS,
            is_idle: false,
            swept_at: START,
            was_empty: false,
            chores: Chores::empty(),
        }
    }

    /// Sends a record for which there is room.
    #[inline(always)]
    pub fn send_inline(&mut self, id: u8, len: usize, pack: impl FnOnce(SpanMut<'_>)) {
        self.rings.push(id, len, pack);
        self.tell(RECORD);
    }

    /// Whether a message goes inline. Long ones would soon fill the ring, but until they do it is
    /// the quicker way, and takes no chunk.
    #[inline]
    pub fn prefers_ring(&mut self, len: usize) -> bool {
        len <= BEST_INLINE
            || (len <= MAX_INLINE && self.loans.is_empty() && self.rings.find_room(len))
    }

    /// Whether the last chunk has room for `len` more bytes.
    pub fn chunk_has_room(&self, len: usize) -> bool {
        !self.loans.is_empty() && len <= CHUNK - self.filled
    }

    /// Chooses how to fill the next chunk. This comes before `reclaim`.
    pub fn choose_copier(&mut self) -> Copier {
        let time_beacon = || {
            let [before, start] = [(); 2].map(|()| Instant::now());
            let beacon = self.rings.beacon();
            let time = start.elapsed().saturating_sub(start - before);
            // One that is no newer than the known tail may have been prefetched with that.
            (!self.rings.is_read(beacon)).then_some(time)
        };
        if Copier::depends_on_distance() {
            self.copier = Copier::toward(self.distance.is_far(time_beacon));
        }
        self.copier
    }

    pub fn lend(&mut self, chunk: u32) {
        self.loans.push_back(Loan { chunk, until: 0 });
        self.filled = 0;
    }

    /// Sends through the last chunk. It and the ring have room.
    #[inline]
    pub fn send_pooled(&mut self, home: &Home, id: u8, len: usize, pack: impl FnOnce(SpanMut<'_>)) {
        let loan = self.loans.back_mut().expect("a chunk was lent");
        // It ends on a line. Behind any header, a payload of a round size then starts on one.
        self.filled += len.next_multiple_of(LINE);
        let at = loan.chunk as usize + self.filled - len;
        self.copier.run(len, || pack(home.pool.write(at, len)));
        loan.until = self.rings.push_pooled(id, at, len);
        self.tell(RECORD);
        // The next is probably alike. Of a long one, only the header's line would be fetched.
        if self.chunk_has_room(len) {
            let fetched = if len < Copier::LONG { len } else { 1 };
            (0..fetched).step_by(LINE).for_each(|line| home.pool.claim(at + len + line));
        }
    }

    /// Takes back the chunks that the peer has read, and returns how many it still holds.
    pub fn reclaim(&mut self, chunks: &mut Chunks) -> usize {
        if !self.loans.is_empty() {
            self.rings.refresh();
        }
        while let Some(loan) = self.loans.pop_front_if(|loan| self.rings.is_read(loan.until)) {
            chunks.give_back(loan.chunk);
        }
        self.loans.len()
    }

    /// Ends a link whose peer reads no more.
    pub fn end(mut self, chunks: &mut Chunks) {
        self.loans.drain(..).for_each(|loan| chunks.give_back(loan.chunk));
    }

    #[inline(always)]
    fn tell(&self, notice: u64) {
        if self.rings.has_notices() {
            self.ring_if_asked(notice);
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_if_asked(&self, notice: u64) {
        if self.rings.take_notice(notice) {
            self.peer.bell.ring(self.peer_ep, || self.waker.wake());
        }
    }

    /// Whether it has a record or a chore.
    pub fn needs_service(&self) -> bool {
        self.has_chores() || self.rings.peek().is_some()
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.chores.is_empty()
    }

    pub fn is_scribbled(&self) -> bool {
        self.chores.contains(Chores::EXPEL)
    }

    /// The next record, if it has come.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Record> {
        let record = self.rings.peek();
        if record.is_none() {
            self.was_empty = true;
        }
        record
    }

    /// Delivers `first`, which `poll` has found, and some that follow. Returns how many.
    #[inline(never)]
    pub fn receive(&mut self, first: Record, sink: &mut dyn Sink) -> usize {
        // Apart, a short record is spared the registers and the branches that longer ones need.
        if first.is_short() {
            self.receive_any(first, sink)
        } else {
            self.receive_long(first, sink)
        }
    }

    #[inline(never)]
    fn receive_long(&mut self, first: Record, sink: &mut dyn Sink) -> usize {
        self.receive_any(first, sink)
    }

    #[inline(always)]
    fn receive_any(&mut self, first: Record, sink: &mut dyn Sink) -> usize {
        self.rings.hear(first);
        // What follows a lone record is a cache miss, for which its receiver must not wait.
        if self.deliver(first, sink) == Flow::Enough || self.was_empty {
            self.was_empty = false;
            return 1;
        }
        self.rings.peek().map_or(1, |second| self.receive_more(second, sink))
    }

    #[inline(never)]
    fn receive_more(&mut self, mut record: Record, sink: &mut dyn Sink) -> usize {
        let mut count = 2;
        while self.deliver(record, sink) == Flow::More
            && count < BATCH
            && let Some(next) = self.rings.peek()
        {
            (record, count) = (next, count + 1);
            if count > 3 {
                self.rings.look_ahead(record);
            }
        }
        count
    }

    #[inline(always)]
    fn deliver(&mut self, record: Record, sink: &mut dyn Sink) -> Flow {
        let data = match self.rings.payload(record) {
            Payload::Inline(data) => data,
            Payload::Pooled { at, len } if at <= POOL - len => {
                self.chores |= Chores::REPORT;
                self.peer.pool.read(at, len)
            }
            _ => {
                std::hint::cold_path();
                self.chores |= Chores::EXPEL;
                return Flow::Enough;
            }
        };
        let flow = sink.am(self.ep, record.id(), data);
        if self.rings.pop(record) {
            self.report();
        }
        flow
    }

    /// For when the ring is empty.
    #[cold]
    pub fn do_chores(&mut self) {
        if self.chores.contains(Chores::REPORT) {
            self.report();
        }
        if self.chores.contains(Chores::YIELD) && self.rings.is_asked(YIELD) {
            thread::yield_now();
        } else {
            self.chores -= Chores::YIELD;
        }
    }

    #[cold]
    #[inline(never)]
    fn report(&mut self) {
        self.rings.report(current_cpu());
        self.chores -= Chores::REPORT;
        self.chores.set(Chores::YIELD, self.rings.is_asked(YIELD));
        self.tell(ROOM);
        if self.fenced == 1 {
            self.rings.withdraw(FENCE);
        }
        self.fenced = self.fenced.saturating_sub(1);
    }

    /// Notes a refused send. True if it is the first since `stuck_at` was cleared.
    ///
    /// A peer on this CPU cannot make room while we try again. If both sides polled to the end of
    /// their time slices, each pair of slices would move just one ring's worth. So they take turns.
    pub fn refuse(&mut self) -> bool {
        let earlier = self.stuck_at.replace(self.rings.peer_tail());
        if earlier == self.stuck_at && self.rings.peer_cpu() == current_cpu() {
            self.rings.ask(YIELD);
            thread::yield_now();
            self.rings.withdraw(YIELD);
        }
        earlier.is_none()
    }

    /// Asks for the bell. True if the peer has to start fencing for `exact` to hold.
    pub fn arm(&mut self, exact: bool) -> bool {
        if self.chores.contains(Chores::REPORT) {
            self.report();
        }
        let room = if self.stuck_at.is_some() { ROOM } else { 0 };
        self.rings.ask(RECORD | room | if exact { FENCE } else { 0 });
        exact && std::mem::replace(&mut self.fenced, FENCED_REPORTS) == 0
    }
}
