//! The two rings between a pair of workers. Each lies in one half of the pair's segment:
//!
//! ```text
//! 0      128      256       END       HALF
//! | tail | notice | records | overrun |
//!
//! record:  | len: u16 | id: u8 | flags: u8 | position: u32 | payload, or where it is pooled |
//! ```
//!
//! A position is a lap number above a 16-bit offset. A record is there when its first word holds
//! the position at which the reader stands, so a short message moves as one cache line. The
//! shortest records take a slot, half a line, unless they are `ALONE`, and longer ones end on a
//! line. A record that starts before `END` may run past it, and the next one starts a new lap.
//!
//! The reader writes `tail`, how far it has read, and `notice`, what it wants to be told. Nothing
//! that is loaded from the segment is trusted: each side keeps its own position.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    compiler_fence,
};

use ucs::{Span, SpanMut};

use super::segment::Shared;

pub(super) const HALF: usize = 12 << 10;
pub(super) const LINE: usize = 64;
pub(super) const SLOT: usize = 32;
/// The longest payload that a record holds.
pub(super) const MAX_INLINE: usize = 1024 - HEADER;
const HEADER: usize = 8;
const TAIL: usize = 0;
const NOTICE: usize = 128;
const FIRST: usize = 256;
const END: usize = HALF - (MAX_INLINE + HEADER);
const LAP: u32 = 1 << 16;
/// The first lap is 1, so that zeroes are no record.
pub(super) const START: u32 = LAP + FIRST as u32;
const POOLED: u64 = 1 << 24;
/// The slot after this short record stays empty.
const ALONE: u64 = 1 << 25;

/// The reader reports its tail after this many bytes of records, since each report takes a line
/// from a writer that waits. A pooled payload counts for a 32nd of its length.
const REPORT_AFTER: u32 = 2048;

/// Fetching this many bytes ahead raises the rate of short messages by more than half.
const LOOK_AHEAD: usize = 512;
/// A store waits for its line, and few can wait at once. Asking this many bytes ahead raises the
/// rate of short messages between far cores by half.
const CLAIM_AHEAD: u32 = 6 * LINE as u32;

/// A notice: ring my bell after the next record.
pub(super) const RECORD: u64 = 1;
/// A notice: ring my bell after the next report of your tail.
pub(super) const ROOM: u64 = 2;
/// A notice that asks for nothing, but makes the peer fence before it reads the others. Without a
/// fence it can miss a notice while its own store is still on the way.
pub(super) const FENCE: u64 = 4;

/// What the reader finds.
pub(super) enum Payload<'a> {
    Inline(Span<'a>),
    /// A place in the writer's pool, not checked yet.
    Pooled {
        at: usize,
        len: usize,
    },
    Malformed,
}

/// The first word of a record that has arrived.
#[derive(Clone, Copy)]
pub(super) struct Record(u64);

impl Record {
    pub fn id(self) -> u8 {
        (self.0 >> 16) as u8
    }

    fn len(self) -> usize {
        usize::from(self.0 as u16)
    }
}

/// One side's view of both rings.
pub(super) struct Rings<S> {
    outgoing: S,
    incoming: S,
    /// Where the next record goes.
    head: u32,
    /// One lap past the peer's tail, as last seen.
    limit: u32,
    /// Where the next record comes.
    tail: u32,
    reported: u32,
    unreported: u32,
    /// The head when records last began to arrive, and the size of the first.
    head_when_heard: u32,
    size_heard: u32,
    /// How often they have begun to arrive since we last spoke.
    unanswered: u8,
    /// The peer cannot reuse a chunk until the tail is reported.
    borrowed: bool,
    /// Whether a short answer goes `ALONE`, so that the next gets a line that was not just read.
    pub spreads_answers: bool,
}

fn offset(position: u32) -> usize {
    usize::from(position as u16)
}

#[inline(always)]
fn record_size(position: u32, len: usize) -> u32 {
    let skew = offset(position) % LINE;
    (if HEADER + len <= SLOT { SLOT } else { (skew + HEADER + len).next_multiple_of(LINE) - skew })
        as u32
}

#[inline(always)]
fn after(position: u32, size: u32) -> u32 {
    let next = position.wrapping_add(size);
    if offset(next) < END { next } else { (next & !(LAP - 1)).wrapping_add(LAP + FIRST as u32) }
}

/// Where the lines after the first lie in `size` bytes, as far as they are worth a hint.
#[inline(always)]
fn further_lines(size: u32) -> impl Iterator<Item = usize> {
    (1..size.min(CLAIM_AHEAD).div_ceil(LINE as u32) as usize).map(|line| line * LINE)
}

/// Makes a zeroed half ready for a reader and a writer at `start`.
pub(super) fn prepare(half: &impl Shared, start: u32) {
    half.store(TAIL, start.into(), Relaxed);
    half.store(NOTICE, RECORD | FENCE, Relaxed);
}

impl<S: Shared> Rings<S> {
    pub fn new(outgoing: S, incoming: S, start: u32) -> Self {
        Self {
            outgoing,
            incoming,
            head: start,
            limit: start.wrapping_add(LAP),
            tail: start,
            reported: start,
            unreported: 0,
            head_when_heard: start,
            size_heard: 0,
            unanswered: 0,
            borrowed: false,
            spreads_answers: false,
        }
    }

    /// Whether a record of `len` bytes is known to fit.
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        self.limit.wrapping_sub(self.head) >= record_size(self.head, len)
    }

    /// Whether it fits, if need be after a look at the peer's tail.
    #[inline(always)]
    pub fn find_room(&mut self, len: usize) -> bool {
        self.has_room(len) || {
            self.refresh();
            self.has_room(len)
        }
    }

    /// Looks at the peer's tail, and returns it.
    pub fn refresh(&mut self) -> u32 {
        // Acquire: pairs with `report`, after which the peer reads none of those bytes again.
        let tail = self.outgoing.load(TAIL, Acquire) as u32;
        if self.head.wrapping_sub(tail) <= LAP {
            self.limit = tail.wrapping_add(LAP);
        }
        self.peer_tail()
    }

    /// The peer's tail, as last seen.
    pub fn peer_tail(&self) -> u32 {
        self.limit.wrapping_sub(LAP)
    }

    /// Whether the peer is known to have read up to `position`, an earlier value of the head.
    pub fn is_read(&self, position: u32) -> bool {
        self.head.wrapping_sub(position) >= self.head.wrapping_sub(self.peer_tail())
    }

    /// Sends a record of at most `MAX_INLINE` bytes, for which there is room.
    #[inline(always)]
    pub fn push(&mut self, id: u8, len: usize, pack: impl FnOnce(SpanMut<'_>)) {
        self.publish(len as u64 | u64::from(id) << 16, len, pack);
    }

    /// Sends a record that points into the pool, and returns the position after it.
    #[inline]
    pub fn push_pooled(&mut self, id: u8, at: usize, len: usize) -> u32 {
        let word = len as u64 | u64::from(id) << 16 | POOLED;
        self.publish(word, 4, |room| _ = room.write(&(at as u32)));
        self.head
    }

    #[inline(always)]
    fn publish(&mut self, mut word: u64, len: usize, pack: impl FnOnce(SpanMut<'_>)) {
        let (head, mut size) = (self.head, record_size(self.head, len));
        if self.spreads_answers {
            std::hint::cold_path();
            if head == self.head_when_heard
                && size as usize == SLOT
                && offset(head).is_multiple_of(LINE)
                && self.limit.wrapping_sub(head) as usize >= LINE
            {
                (word, size) = (word | ALONE, LINE as u32);
            }
        }
        // With another store between these two, the reader often takes the line in the meantime.
        pack(self.outgoing.write(offset(head) + HEADER, len));
        // Release: pairs with `peek`.
        self.outgoing.store(offset(head), word | u64::from(head) << 32, Release);
        self.head = after(head, size);
        // Only free lines, and none that the reader may `listen` to.
        if (HEADER + len <= SLOT || head.wrapping_sub(self.head_when_heard) >= CLAIM_AHEAD)
            && self.limit.wrapping_sub(head) > 2 * CLAIM_AHEAD
        {
            self.claim(offset(head) + CLAIM_AHEAD as usize, record_size(head, len));
        }
    }

    #[inline(always)]
    fn claim(&self, at: usize, size: u32) {
        self.outgoing.claim(at);
        further_lines(size).for_each(|line| self.outgoing.claim(at + line));
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        let word = self.incoming.load(offset(self.tail), Acquire);
        ((word >> 32) as u32 == self.tail).then_some(Record(word))
    }

    #[inline(always)]
    pub fn payload(&self, record: Record) -> Payload<'_> {
        let (at, len) = (offset(self.tail) + HEADER, record.len());
        if record.0 & POOLED != 0 {
            let at = self.incoming.read(at, 4).read::<u32>().map_or(0, |(at, _)| at);
            Payload::Pooled { at: at as usize, len }
        } else if len <= MAX_INLINE {
            Payload::Inline(self.incoming.read(at, len))
        } else {
            Payload::Malformed
        }
    }

    /// Steps past a well-formed record. True if it is time to `report`.
    #[inline(always)]
    pub fn pop(&mut self, record: Record) -> bool {
        let mut size = SLOT as u32;
        if record.0 & POOLED != 0 {
            self.unreported += record.len() as u32 / 32;
            self.borrowed = true;
        } else if record.len() > SLOT - HEADER {
            size = record_size(self.tail, record.len());
            self.scrub(size);
        }
        // A skipped slot does not count, so that a contest compares equal numbers of records.
        self.unreported += size;
        if record.0 & ALONE != 0 {
            std::hint::cold_path();
            size = LINE as u32;
            self.scrub(size);
        }
        self.tail = after(self.tail, size);
        self.unreported >= REPORT_AFTER
    }

    /// Erases payload, or an old record, that would pass for a record on the next lap. The lines
    /// were just read, and there is almost never any, so this costs less than clearing every slot.
    fn scrub(&self, size: u32) {
        let mut position = self.tail.wrapping_add(LAP);
        for _ in 1..size / SLOT as u32 {
            position += SLOT as u32;
            if (self.incoming.load(offset(position), Relaxed) >> 32) as u32 == position {
                self.incoming.store(offset(position), 0, Relaxed);
            }
        }
    }

    /// Starts to fetch what follows `record` at a distance. Only for a reader that is behind: it
    /// would otherwise take lines from the writer just before they are written.
    #[inline(always)]
    pub fn look_ahead(&self, record: Record) {
        let at = offset(self.tail) + LOOK_AHEAD;
        self.incoming.prefetch(at);
        if record.len() > LINE - HEADER {
            self.incoming.prefetch(at + LINE);
        }
    }

    /// Notes the first of some records. If we spoke since the last ones we will probably answer at
    /// the same length, so the lines for that can travel while the record is dealt with.
    #[inline(always)]
    pub fn hear(&mut self, record: Record) {
        let said = self.head.wrapping_sub(self.head_when_heard);
        if said == 0 {
            self.unanswered = self.unanswered.saturating_add(1);
        } else {
            // A lone record back, such as credit, does not end a flood.
            self.unanswered = if self.unanswered == u8::MAX { u8::MAX - 4 } else { 0 };
            self.claim(offset(self.head), said);
            self.head_when_heard = self.head;
            let len = if record.0 & POOLED == 0 { record.len() } else { 0 };
            self.size_heard = (HEADER + len) as u32;
        }
    }

    /// Whether records have only come, and hardly any gone, for long.
    #[inline(always)]
    pub fn is_one_way(&self) -> bool {
        self.unanswered == u8::MAX && self.head == self.head_when_heard
    }

    /// While an answer is due, polls every line that it will probably take. They then come at
    /// once, instead of after the first.
    #[inline(always)]
    pub fn listen(&self) {
        if self.size_heard as usize > LINE && self.head != self.head_when_heard {
            let at = offset(self.tail);
            further_lines(self.size_heard).for_each(|line| self.incoming.prefetch(at + line));
        }
    }

    /// Whether to `report` now that the ring is empty.
    #[inline(always)]
    pub fn has_borrowed(&self) -> bool {
        self.borrowed
    }

    pub fn tail(&self) -> u32 {
        self.tail
    }

    /// Writes to each line that was read since the last report, so that the peer has no copy.
    pub fn wipe(&self) {
        let (from, to) = (offset(self.reported), offset(self.tail));
        let parts = if from <= to { [from..to, 0..0] } else { [from..END, FIRST..to] };
        for part in parts {
            part.step_by(LINE).for_each(|at| self.incoming.store(at, 0, Relaxed));
        }
    }

    pub fn report(&mut self) {
        (self.reported, self.unreported, self.borrowed) = (self.tail, 0, false);
        self.incoming.store(TAIL, self.tail.into(), Release);
    }

    /// Posts notices. Fence, then look at the rings: what is not there yet rings the bell, if the
    /// notice word has not been 0 lately.
    pub fn ask(&self, notices: u64) {
        self.incoming.update(NOTICE, |old| (old & notices != notices).then_some(old | notices));
    }

    pub fn withdraw(&self, notices: u64) {
        self.incoming.update(NOTICE, |old| Some(old & !notices));
    }

    /// Whether to call `take_notice` after a push or a report.
    #[inline(always)]
    pub fn has_notices(&self) -> bool {
        compiler_fence(SeqCst);
        self.outgoing.load(NOTICE, Relaxed) != 0
    }

    /// Takes a notice down. True if it was there, and so the bell must be rung.
    pub fn take_notice(&self, notice: u64) -> bool {
        // Pairs with the peer's fence after `ask`.
        self.outgoing.fence();
        let old = self.outgoing.update(NOTICE, |old| (old & notice != 0).then_some(old & !notice));
        old & notice != 0
    }
}
