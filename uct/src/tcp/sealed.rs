//! A connection's stream inside TLS records.
//!
//! Plain text counts as written only once its whole record is in the kernel. Until then the outbox
//! keeps it, so what is owed, lent or blocked means the same as in clear. Records are read into the
//! inbox and opened there, all whole ones at once, so nothing waits here that could be delivered.

use std::{collections::VecDeque, io};

use socket2::Socket;
use ucs::{Span, SpanMut};

use super::{
    buffer::{Buffer, Spares},
    sys,
};
use crate::tls::{Forged, MAX_PLAIN, Session, sealed_len};

/// The most records in one system call. The peer opens these while we seal the next.
const BATCH: usize = 8;

/// Places in the two streams at which a record ends.
#[derive(Clone, Copy, Default)]
struct Place {
    plain: u64,
    sealed: u64,
}

pub(super) struct Sealed {
    session: Session,
    /// Records of the start of the outbox, and where those end that are not wholly written.
    unsent: Buffer,
    ends: VecDeque<Place>,
    /// How much the socket has taken, and the end of the last whole record in that.
    sent: u64,
    written: Place,
    /// Up to which place in the plain text a flush waits, and the written records before that.
    flush_end: u64,
    unacknowledged: VecDeque<Place>,
    acknowledged: u64,
    /// The start of a record on its way in.
    partial: Buffer,
    is_forged: bool,
}

impl Sealed {
    pub fn new(session: Session) -> Self {
        let (unsent, ends, written, unacknowledged, partial) = Default::default();
        Self {
            session,
            unsent,
            ends,
            sent: 0,
            written,
            flush_end: 0,
            unacknowledged,
            acknowledged: 0,
            partial,
            is_forged: false,
        }
    }

    /// Like [`sys::send`]. `parts` start with the first byte that has not counted as written.
    #[inline(never)]
    pub fn send(
        &mut self,
        socket: &Socket,
        parts: &[Span<'_>],
        spares: &mut Spares,
    ) -> io::Result<usize> {
        let start = self.written.plain;
        let mut parts = Parts::new(parts);
        parts.skip(self.ends.back().map_or(0, |end| (end.plain - start) as usize));
        loop {
            if self.unsent.len() == 0 {
                self.unsent.compact();
                self.seal(&mut parts, spares);
            }
            let count = sys::send(socket, &[self.unsent.bytes().into()])?;
            self.unsent.consume(count);
            self.sent += count as u64;
            while let Some(end) = self.ends.pop_front_if(|end| end.sealed <= self.sent) {
                if self.written.plain < self.flush_end {
                    self.unacknowledged.push_back(end);
                }
                self.written = end;
            }
            if self.unsent.len() > 0 || parts.len == 0 {
                self.unsent.release(spares);
                return Ok((self.written.plain - start) as usize);
            }
        }
    }

    #[inline(always)]
    fn seal(&mut self, parts: &mut Parts<'_, '_>, spares: &mut Spares) {
        let mut end = self.written;
        // A short rest is not worth a system call of its own.
        while parts.len > 0 && (self.ends.len() < BATCH || parts.len < MAX_PLAIN) {
            let len = parts.len.min(MAX_PLAIN);
            let room = self.unsent.room(sealed_len(len), spares);
            let sealed = self.session.seal(room, len, |room| parts.fill(room.into()));
            self.unsent.commit(sealed);
            end = Place { plain: end.plain + len as u64, sealed: end.sealed + sealed as u64 };
            self.ends.push_back(end);
        }
    }

    /// Has [`acknowledged`](Self::acknowledged) follow the records up to `end`, which is not written.
    pub fn follow(&mut self, end: u64) {
        self.flush_end = end;
    }

    /// How much plain text the peer's kernel has in whole records, if it lacks `missing` bytes.
    pub fn acknowledged(&mut self, missing: u64) -> u64 {
        let sealed = self.sent.saturating_sub(missing);
        while let Some(end) = self.unacknowledged.pop_front_if(|end| end.sealed <= sealed) {
            self.acknowledged = end.plain;
        }
        if self.written.sealed <= sealed {
            self.acknowledged = self.written.plain;
        }
        self.acknowledged
    }

    /// Whether a record was not the peer's. Those before it are in the inbox.
    pub fn is_forged(&self) -> bool {
        self.is_forged
    }

    /// Reads up to `len` bytes, and adds the content of whole records to `inbox`. The result is that
    /// of [`sys::recv`].
    #[inline(always)]
    pub fn recv(
        &mut self,
        socket: &Socket,
        inbox: &mut Buffer,
        len: usize,
        spares: &mut Spares,
    ) -> io::Result<Option<usize>> {
        let held = self.partial.len();
        let room = inbox.room(held + len, spares);
        let read = sys::recv(socket, None, &mut room[held..])?;
        if let Some(count @ 1..) = read {
            let plain = self.open(&mut room[..held + count], spares);
            inbox.commit(plain);
        }
        Ok(read)
    }

    /// `bytes` has room for the partial record, and then what was read.
    #[inline(never)]
    fn open(&mut self, bytes: &mut [u8], spares: &mut Spares) -> usize {
        let held = self.partial.len();
        let mut plain = 0;
        let mut rest = held;
        if held == 0 || !Session::record_len(self.partial.bytes()).is_ok_and(|it| it > bytes.len())
        {
            bytes[..held].copy_from_slice(self.partial.bytes());
            self.partial.consume(held);
            self.partial.release(spares);
            let opened = self.session.open(bytes);
            self.is_forged = opened.rest == Err(Forged);
            (plain, rest) = (opened.plain, opened.rest.unwrap_or(bytes.len()));
        }
        if rest < bytes.len() {
            self.partial.append(bytes.len() - rest, spares).copy_from_slice(&bytes[rest..]);
        }
        plain
    }
}

/// What is left of some spans.
struct Parts<'a, 'b> {
    first: Span<'b>,
    others: std::slice::Iter<'a, Span<'b>>,
    len: usize,
}

impl<'a, 'b> Parts<'a, 'b> {
    #[inline(always)]
    fn new(parts: &'a [Span<'b>]) -> Self {
        Self {
            first: Span::EMPTY,
            others: parts.iter(),
            len: parts.iter().map(|it| it.len()).sum(),
        }
    }

    /// Takes up to `most` bytes that lie in one piece. Something is left.
    #[inline(always)]
    fn next(&mut self, most: usize) -> Span<'b> {
        while self.first.is_empty() {
            self.first = *self.others.next().expect("something is left");
        }
        let piece = self.first.take(most);
        (self.first, self.len) = (self.first.skip(piece.len()), self.len - piece.len());
        piece
    }

    #[inline(always)]
    fn skip(&mut self, mut count: usize) {
        while count > 0 && self.len > 0 {
            count -= self.next(count).len();
        }
    }

    #[inline(always)]
    fn fill(&mut self, mut room: SpanMut<'_>) {
        while !room.is_empty() {
            let piece = self.next(room.len());
            room = room.put(piece);
        }
    }
}
