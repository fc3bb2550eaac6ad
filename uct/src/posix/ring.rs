//! The two rings between a pair of workers. Each lies in one half of the pair's segment:
//!
//! ```text
//! 0      128      192      256       END       HALF
//! | tail | notice | beacon | records | overrun |
//!
//! record:  | len: u16 | id: u8 | flags: u8 | position: u32 | payload, or where it is pooled |
//! ```
//!
//! A position is a lap number above a 16-bit offset. A record is there when its first word holds
//! the position at which the reader stands, so a short message moves as one cache line. The
//! shortest records take a slot, half a line, and longer ones end on a line. A record that starts
//! before `END` may run past it, and the next one starts a new lap.
//!
//! The reader writes `tail`, how far it has read and on which CPU, and `notice`, what it wants of
//! the writer. Nothing that is loaded from the segment is trusted: each side keeps its own position.
//! `beacon` repeats the tail in a line that the writer reads only to time it.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    compiler_fence,
};

use ucs::{Span, SpanMut};

use super::segment::Shared;

pub(super) const HALF: usize = 12 << 10;
/// Offsets are masked to less than this.
const OFFSETS: usize = HALF.next_power_of_two();
/// A view of a half that is this long holds any record at any masked offset, so that its bounds
/// need no checks at run time. Nothing past `HALF` is touched through it.
pub(super) const VIEW: usize = OFFSETS + HEADER + MAX_INLINE;
pub(super) const LINE: usize = 64;
pub(super) const SLOT: usize = 32;
/// The longest payload that a record holds.
pub(super) const MAX_INLINE: usize = 1024 - HEADER;
/// The longest payload of a record that takes one slot.
pub(super) const MAX_SHORT: usize = SLOT - HEADER;
const HEADER: usize = 8;
const TAIL: usize = 0;
const NOTICE: usize = 128;
const BEACON: usize = 192;
const FIRST: usize = 256;
const END: usize = HALF - (MAX_INLINE + HEADER);
const LAP: u32 = 1 << 16;
/// The first lap is 1, so that zeroes are no record.
pub(super) const START: u32 = LAP + FIRST as u32;
const POOLED: u64 = 1 << 24;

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
/// A notice: I wait for room on your CPU, so yield it once you have read everything.
pub(super) const YIELD: u64 = 8;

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

    pub fn is_pooled(self) -> bool {
        self.0 & POOLED != 0
    }

    /// The length of its payload if that is in the record, and otherwise more than any such.
    fn inline_len(self) -> usize {
        (self.0 & (POOLED | 0xffff)) as usize
    }

    /// Whether it has all its payload in one slot.
    pub fn is_short(self) -> bool {
        self.inline_len() <= MAX_SHORT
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
    /// A record that ends before this place in the head's lap fits, does not end the lap, and has
    /// free lines ahead of it. So one comparison serves for all three.
    clear: u32,
    /// Where the next record comes.
    tail: u32,
    /// The place in the tail's lap from which to report: at its end, if not before.
    report_at: u32,
    /// The head when records last began to arrive.
    head_when_heard: u32,
}

fn offset(position: u32) -> usize {
    position as usize & (OFFSETS - SLOT)
}

/// The position `at` in the same lap.
fn in_lap(position: u32, at: usize) -> u32 {
    position & !(LAP - 1) | at as u32
}

/// Where a record ends. That may be past `END`.
#[inline(always)]
fn end_of(position: u32, len: usize) -> u32 {
    match len {
        ..=MAX_SHORT => position + SLOT as u32,
        _ => (position + (HEADER + len + LINE - 1) as u32) & !(LINE as u32 - 1),
    }
}

/// Where the record after one that ends at `end` starts.
fn next_after(end: u32) -> u32 {
    if offset(end) < END { end } else { in_lap(end, FIRST).wrapping_add(LAP) }
}

/// Calls `hint` with the offset of each line but the first in `size` bytes, as far as is worth it.
#[inline(always)]
fn further_lines(size: usize, hint: impl Fn(usize)) {
    if size > LINE {
        hint(LINE);
    }
    if size > 2 * LINE {
        (2..size.min(HEADER + MAX_INLINE).div_ceil(LINE)).for_each(|line| hint(line * LINE));
    }
}

/// Makes a zeroed half ready for a reader and a writer at `start`.
pub(super) fn prepare(half: &impl Shared, start: u32) {
    half.store(TAIL, u64::from(start) | u64::from(u32::MAX) << 32, Relaxed);
    half.store(NOTICE, RECORD | FENCE, Relaxed);
}

impl<S: Shared> Rings<S> {
    pub fn new(outgoing: S, incoming: S, start: u32) -> Self {
        Self {
            outgoing,
            incoming,
            head: start,
            limit: start.wrapping_add(LAP),
            clear: start,
            tail: start,
            report_at: start + REPORT_AFTER,
            head_when_heard: start,
        }
    }

    /// Whether a record of at most `MAX_INLINE` bytes fits, with room to spare.
    #[inline(always)]
    pub fn is_clear(&self, len: usize) -> bool {
        end_of(self.head, len) < self.clear
    }

    /// Whether it fits, if need be after a look at the peer's tail.
    #[inline(always)]
    pub fn find_room(&mut self, len: usize) -> bool {
        self.is_clear(len) || self.find_last_room(len)
    }

    #[cold]
    fn find_last_room(&mut self, len: usize) -> bool {
        let size = end_of(self.head, len) - self.head;
        self.limit.wrapping_sub(self.head) >= size || {
            self.refresh();
            self.limit.wrapping_sub(self.head) >= size
        }
    }

    /// Looks at the peer's tail, and returns it.
    pub fn refresh(&mut self) -> u32 {
        // Acquire: pairs with `report`, after which the peer reads none of those bytes again.
        let tail = self.outgoing.load(TAIL, Acquire) as u32;
        if self.head.wrapping_sub(tail) <= LAP {
            self.limit = tail.wrapping_add(LAP);
            self.move_head(self.head);
        }
        self.peer_tail()
    }

    #[cold]
    fn move_head(&mut self, end: u32) {
        self.head = next_after(end);
        let free = self.limit.wrapping_sub(self.head).saturating_sub(2 * CLAIM_AHEAD);
        self.clear = in_lap(self.head, END.min(offset(self.head) + free as usize));
    }

    /// The peer's tail, as last seen.
    pub fn peer_tail(&self) -> u32 {
        self.limit.wrapping_sub(LAP)
    }

    /// The CPU on which the peer last reported its tail.
    pub fn peer_cpu(&self) -> u32 {
        (self.outgoing.load(TAIL, Relaxed) >> 32) as u32
    }

    /// The peer's tail, from a line that nothing else reads. The load does not start early.
    pub fn beacon(&self) -> u32 {
        self.outgoing.hold_loads();
        self.outgoing.load(BEACON, Relaxed) as u32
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
    fn publish(&mut self, word: u64, len: usize, pack: impl FnOnce(SpanMut<'_>)) {
        let (head, end, is_clear) = (self.head, end_of(self.head, len), self.is_clear(len));
        // In a conversation, `hear` claims the lines of longer records.
        if is_clear && (len <= MAX_SHORT || head.wrapping_sub(self.head_when_heard) >= CLAIM_AHEAD)
        {
            self.claim(offset(head) + CLAIM_AHEAD as usize, end - head);
        }
        // With another store between these two, the reader often takes the line in the meantime.
        pack(self.outgoing.write(offset(head) + HEADER, len));
        // Release: pairs with `peek`.
        self.outgoing.store(offset(head), word | u64::from(head) << 32, Release);
        if is_clear { self.head = end } else { self.move_head(end) }
    }

    #[inline(always)]
    fn claim(&self, at: usize, size: u32) {
        self.outgoing.claim(at);
        further_lines(size as usize, |line| self.outgoing.claim(at + line));
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        let word = self.incoming.load(offset(self.tail), Acquire);
        ((word >> 32) as u32 == self.tail).then_some(Record(word))
    }

    #[inline(always)]
    pub fn payload(&self, record: Record) -> Payload<'_> {
        let at = offset(self.tail) + HEADER;
        if record.inline_len() <= MAX_INLINE {
            Payload::Inline(self.incoming.read(at, record.inline_len()))
        } else if record.is_pooled() {
            let at = self.incoming.read(at, 4).read::<u32>().map_or(0, |(at, _)| at);
            Payload::Pooled { at: at as usize, len: record.len() }
        } else {
            Payload::Malformed
        }
    }

    /// Steps past a well-formed record. If true, `report` must follow before any other call.
    #[inline(always)]
    pub fn pop(&mut self, record: Record) -> bool {
        if record.is_short() {
            self.tail += SLOT as u32;
        } else if record.is_pooled() {
            self.tail += SLOT as u32;
            self.report_at = self.report_at.saturating_sub(record.len() as u32 / 32);
        } else {
            let end = end_of(self.tail, record.len());
            self.scrub(end);
            self.tail = end;
        }
        self.tail >= self.report_at
    }

    /// Erases payload before `end` that would pass for a record on the next lap. The lines were
    /// just read, and there is almost never any, so this costs less than clearing every slot.
    #[inline(always)]
    fn scrub(&self, end: u32) {
        let mut position = self.tail + SLOT as u32;
        while position != end {
            if (self.incoming.load(offset(position), Relaxed) >> 32) as u32
                == position.wrapping_add(LAP)
            {
                std::hint::cold_path();
                self.incoming.store(offset(position), 0, Relaxed);
            }
            position += SLOT as u32;
        }
    }

    /// Starts to fetch what follows `record` at a distance. Only for a reader that is behind: it
    /// would otherwise take lines from the writer just before they are written.
    #[inline(always)]
    pub fn look_ahead(&self, record: Record) {
        let at = offset(self.tail) + LOOK_AHEAD;
        self.incoming.prefetch(at);
        self.fetch_rest(at, record);
    }

    /// Starts to fetch the lines after the first of a record like this one at `at`.
    #[inline(always)]
    fn fetch_rest(&self, at: usize, record: Record) {
        if !record.is_short() && !record.is_pooled() {
            let size = at % LINE + HEADER + record.len();
            further_lines(size, |line| self.incoming.prefetch(at + line));
        }
    }

    /// Notes the first of some records, so that lines can travel while its header is dealt with:
    /// the rest of it, and if we spoke since the last ones, those for an answer of the same length.
    ///
    /// Polling the rest before the record is there would take lines from its writer, and between
    /// near cores cost up to a quarter of the latency.
    #[inline(always)]
    pub fn hear(&mut self, record: Record) {
        self.fetch_rest(offset(self.tail), record);
        let said = self.head.wrapping_sub(self.head_when_heard);
        if said != 0 {
            self.claim(offset(self.head), said);
            self.head_when_heard = self.head;
        }
    }

    pub fn tail(&self) -> u32 {
        self.tail
    }

    /// Tells the peer how far we have read, and that we run on `cpu`.
    pub fn report(&mut self, cpu: u32) {
        self.tail = next_after(self.tail);
        self.report_at = (self.tail + REPORT_AFTER).min(in_lap(self.tail, END));
        self.incoming.store(TAIL, u64::from(self.tail) | u64::from(cpu) << 32, Release);
        self.incoming.store(BEACON, self.tail.into(), Relaxed);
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

    pub fn is_asked(&self, notice: u64) -> bool {
        self.outgoing.load(NOTICE, Relaxed) & notice != 0
    }

    /// Takes a notice down. True if it was there, and so the bell must be rung.
    pub fn take_notice(&self, notice: u64) -> bool {
        // Pairs with the peer's fence after `ask`.
        self.outgoing.fence();
        let old = self.outgoing.update(NOTICE, |old| (old & notice != 0).then_some(old & !notice));
        old & notice != 0
    }
}
