//! One connected endpoint: its rings, and the chunks that its peer holds.

use std::{
    collections::VecDeque,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use ucs::{Clock, Copier, Fd, Result, SpanMut};

use super::{
    contest::Contest,
    home::{CHUNK, Chunks, Home, POOL},
    ring::{self, FENCE, HALF, LINE, MAX_INLINE, Payload, RECORD, ROOM, Rings, START},
    segment::{self, Mapping, Region, Shared},
    wake::PeerWaker,
};
use crate::{EpId, Flow, Sink};

/// Messages up to this length always go through the ring.
pub(super) const BEST_INLINE: usize = 6 * LINE - 8;
/// Reports of the tail, with no exact `arm` among them, after which the peer may stop fencing.
const FENCED_REPORTS: u8 = 8;
const HEAD_START: Duration = Duration::from_micros(1);

/// The peer wrote something that no version of it would.
pub(super) struct Scribbled;

/// Waits a moment. A reader on the heels of a flood takes each line from the writer before it is
/// full, which between far cores costs a quarter of the rate.
#[inline(never)]
fn give_head_start() {
    let start = Instant::now();
    while start.elapsed() < HEAD_START {}
}

/// The mapped segments of a link that is not running yet.
pub(super) struct Segments {
    rings: Rings<Region<HALF>>,
    peer: Home,
}

impl Segments {
    const PAIR: NonZeroUsize = NonZeroUsize::new(2 * HALF).unwrap();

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

    fn halves(pair: Mapping) -> [Region<HALF>; 2] {
        let mapping = Arc::new(pair);
        [0, HALF].map(|at| Region::new(&mapping, at))
    }

    fn prepared(pair: Mapping) -> [Region<HALF>; 2] {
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
    pub rings: Rings<Region<HALF>>,
    peer: Home,
    /// The peer's id for this endpoint.
    peer_ep: usize,
    pub peer_id: u64,
    pub name: String,
    waker: Box<PeerWaker>,
    /// Oldest first. Messages are packed one after another into the last, up to `filled`.
    loans: VecDeque<Loan>,
    filled: usize,
    /// The peer's tail when a send was last refused.
    pub stuck_at: Option<u32>,
    /// While this is above 0, the `FENCE` notice is up.
    fenced: u8,
    /// For how many sweeps the tail has stood at `swept_at`; `None` if the ring is not polled.
    pub idle: Option<u8>,
    pub swept_at: u32,
    /// The last `receive` found nothing.
    was_empty: bool,
    contest: Contest,
}

impl Link {
    /// `words` are from the peer's greeting.
    pub fn new(segments: Segments, waker: Box<PeerWaker>, words: [u64; 2], name: String) -> Self {
        Self {
            rings: segments.rings,
            peer: segments.peer,
            peer_ep: words[0] as usize,
            peer_id: words[1],
            name,
            waker,
            loans: VecDeque::new(),
            filled: 0,
            stuck_at: None,
            fenced: FENCED_REPORTS,
            idle: None,
            swept_at: START,
            was_empty: false,
            contest: Contest::default(),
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

    pub fn lend(&mut self, chunk: u32) {
        self.loans.push_back(Loan { chunk, until: 0 });
        self.filled = 0;
    }

    /// Sends through the last chunk. It and the ring have room.
    #[inline]
    pub fn send_pooled(
        &mut self,
        home: &Home,
        copier: &mut Copier,
        id: u8,
        len: usize,
        pack: impl FnOnce(SpanMut<'_>),
    ) {
        let loan = self.loans.back_mut().expect("a chunk was lent");
        // It ends on a line. Behind any header, a payload of a round size then starts on one.
        self.filled += len.next_multiple_of(LINE);
        let at = loan.chunk as usize + self.filled - len;
        copier.run(loan.chunk, len, || pack(home.pool.write(at, len)));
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

    /// Whether `receive` has anything to do.
    #[inline(always)]
    pub fn needs_service(&self) -> bool {
        self.rings.peek().is_some() || self.rings.has_borrowed()
    }

    /// Delivers up to `limit` messages, and returns how many. `is_alone` if no other ring is polled.
    #[inline(always)]
    pub fn receive(
        &mut self,
        ep: EpId,
        limit: usize,
        is_alone: bool,
        sink: &mut dyn Sink,
    ) -> Result<usize, Scribbled> {
        let mut count = 0;
        while let Some(record) = self.rings.peek() {
            match count {
                0 => self.rings.hear(record),
                1 | 2 => {}
                _ => self.rings.look_ahead(record),
            }
            let data = match self.rings.payload(record) {
                Payload::Inline(data) => data,
                Payload::Pooled { at, len } if at <= POOL - len => self.peer.pool.read(at, len),
                _ => return Err(Scribbled),
            };
            let flow = sink.am(ep, record.id(), data);
            count += 1;
            if self.rings.pop(record) {
                self.report();
            }
            // What follows a lone record is a cache miss, for which its receiver must not wait.
            if flow == Flow::Enough || count == limit || self.was_empty {
                self.was_empty = false;
                return Ok(count);
            }
        }
        let has_caught_up = count == 0 && !self.was_empty;
        self.was_empty = count == 0;
        if has_caught_up && is_alone && self.rings.is_one_way() {
            give_head_start();
        }
        self.rings.listen();
        if self.rings.has_borrowed() {
            self.report();
        }
        Ok(count)
    }

    #[inline(never)]
    fn report(&mut self) {
        if !self.rings.has_borrowed() {
            let avoids = self.contest.next(|| Clock::default().now());
            self.rings.spreads_answers = avoids;
            // The answer to a lone record would wait behind those stores.
            if avoids && !self.was_empty {
                self.rings.wipe();
            }
        }
        self.rings.report();
        self.tell(ROOM);
        if self.fenced == 1 {
            self.rings.withdraw(FENCE);
        }
        self.fenced = self.fenced.saturating_sub(1);
    }

    /// Asks for the bell. True if the peer has to start fencing for `exact` to hold.
    pub fn arm(&mut self, exact: bool) -> bool {
        if self.rings.has_borrowed() {
            self.report();
        }
        let room = if self.stuck_at.is_some() { ROOM } else { 0 };
        self.rings.ask(RECORD | room | if exact { FENCE } else { 0 });
        exact && std::mem::replace(&mut self.fenced, FENCED_REPORTS) == 0
    }
}
