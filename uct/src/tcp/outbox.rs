//! What waits to be written to one socket: copied bytes, with borrowed payloads between them.

use std::{collections::VecDeque, io};

use smallvec::SmallVec;
use socket2::Socket;
use ucs::{Span, SpanMut};

use super::{
    Common,
    buffer::{Buffer, Spares},
    frame::{Extent, Frame, MAX_AWAITED, MAX_COPIED_GET, REFUSED_AT},
    sealed::Sealed,
    sys::{self, MAX_PARTS},
};
use crate::{Event, Token};

/// While this much waits, operations are refused.
const MAX_COPIED: usize = 128 << 10;
/// The most that can wait ahead of the end of a completed operation.
pub(super) const MAX_OWED: usize = MAX_COPIED + super::MAX_BCOPY + 64;
const MAX_LOANS: usize = 32;
/// The most of one payload in one write, so that a call ends even if the peer keeps up.
const MAX_PIECE: usize = 4 << 20;

/// Stands in for memory whose registration ended in the middle of a get.
static ZEROES: [u8; 4096] = [0; _];

pub(super) enum Source {
    User(Span<'static>, Token),
    /// The answer to a get. Its `Reply` follows.
    Registered(Extent),
}

/// A socket, and its encryption if it has any.
pub(super) struct Outlet<'a>(pub &'a Socket, pub Option<&'a mut Sealed>);

impl Outlet<'_> {
    #[inline(always)]
    fn send(self, parts: &[Span<'_>], spares: &mut Spares) -> io::Result<usize> {
        match self {
            Self(socket, None) => sys::send(socket, parts),
            Self(socket, Some(sealed)) => sealed.send(socket, parts, spares),
        }
    }
}

struct Loan {
    /// How many copied bytes precede it, counted from the start of the stream.
    after: u64,
    source: Source,
}

#[derive(Default)]
pub(super) struct Outbox {
    copied: Buffer,
    copied_written: u64,
    /// What `copied_written` will be once every completed operation is written.
    owed_until: u64,
    loans: VecDeque<Loan>,
    /// Unwritten bytes of the user's loans.
    lent: usize,
    /// Bytes of either kind that the socket has taken.
    pub written: u64,
}

impl Source {
    fn len(&self) -> usize {
        match self {
            Self::User(span, _) => span.len(),
            Self::Registered(extent) => extent.len,
        }
    }
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.copied.len() == 0 && self.loans.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.copied.len() >= MAX_COPIED || self.loans.len() >= MAX_LOANS
    }

    /// Whether an operation that completes at once must wait, since the socket's reserve might
    /// not hold it.
    #[inline]
    pub fn is_too_long(&self) -> bool {
        self.copied.len() + self.lent >= MAX_COPIED
    }

    /// Notes that the latest operation counts as complete.
    #[inline]
    pub fn owe(&mut self) {
        self.owed_until = self.copied_written + self.copied.len() as u64;
    }

    /// Whether it holds bytes of a completed operation.
    pub fn owes(&self) -> bool {
        self.copied_written < self.owed_until
    }

    /// Whether it holds more replies than a peer may ask for.
    pub fn is_flooded(&self) -> bool {
        self.copied.len() > 2 * MAX_COPIED + MAX_AWAITED * (MAX_COPIED_GET + 64)
            || self.loans.len() > MAX_LOANS + MAX_AWAITED
    }

    /// What `written` will be once everything here is.
    pub fn end(&self) -> u64 {
        let lent: usize = self.loans.iter().map(|loan| loan.source.len()).sum();
        self.written + (self.copied.len() + lent) as u64
    }

    /// Adds a frame, and returns room for `len` bytes after it.
    #[inline(always)]
    pub fn push(&mut self, frame: Frame, len: usize, spares: &mut Spares) -> SpanMut<'_> {
        let words = frame.words();
        let room = self.copied.append(words.len() * 8 + len, spares).into();
        words.iter().fold(room, |room: SpanMut<'_>, word| room.write(&word.to_le()))
    }

    /// Pads the stream for a long payload that follows `before` more bytes.
    ///
    /// The kernel copies a write to the start of a page, with an instruction that on AMD processors
    /// runs four times slower if that moves the bytes up by a few places within their page. A bare
    /// header would do just that to every page-aligned buffer.
    pub fn align(&mut self, before: usize, payload: Span<'_>, spares: &mut Spares) {
        if payload.len() >= 32 << 10 {
            let len = 128 + payload.as_ptr().addr().wrapping_sub(8 + before) % 64;
            self.push(Frame::Padding(len as u8), len, spares).put(ZEROES[..].into());
        }
    }

    /// Adds a payload, not empty, that is read from where it lies.
    pub fn lend(&mut self, source: Source) {
        if let Source::User(span, _) = &source {
            self.lent += span.len();
        }
        self.loans
            .push_back(Loan { after: self.copied_written + self.copied.len() as u64, source });
    }

    /// Writes once, and returns how many bytes went. Finished loans complete their tokens.
    #[inline(always)]
    pub fn write(&mut self, to: Outlet<'_>, common: &mut Common) -> io::Result<usize> {
        let count = if self.loans.is_empty() {
            let count = to.send(&[self.copied.bytes().into()], &mut common.spares)?;
            self.consume_copied(count);
            count
        } else {
            self.write_with_loans(to, common)?
        };
        self.written += count as u64;
        self.copied.release(&mut common.spares);
        Ok(count)
    }

    #[inline(always)]
    fn consume_copied(&mut self, count: usize) {
        self.copied.consume(count);
        self.copied_written += count as u64;
    }

    #[inline(never)]
    fn write_with_loans(&mut self, to: Outlet<'_>, common: &mut Common) -> io::Result<usize> {
        let count = self.send_parts(to, common)?;
        let mut left = count;
        loop {
            let ahead = self.loans.front().map(|loan| (loan.after - self.copied_written) as usize);
            let copied = left.min(ahead.unwrap_or(left));
            self.consume_copied(copied);
            left -= copied;
            let Some(Loan { source, .. }) = self.loans.front_mut().filter(|_| left > 0) else {
                return Ok(count);
            };
            let lent = left.min(source.len());
            left -= lent;
            match source {
                Source::User(span, _) => (*span, self.lent) = (span.skip(lent), self.lent - lent),
                Source::Registered(extent) => extent.advance(lent),
            }
            if let Some(Loan { source: Source::User(_, token), .. }) =
                self.loans.pop_front_if(|loan| loan.source.len() == 0)
            {
                common.events.push_back(Event::Completed(token, Ok(0)));
            }
        }
    }

    fn send_parts(&mut self, to: Outlet<'_>, common: &mut Common) -> io::Result<usize> {
        let is_get = |loan: &Loan| matches!(loan.source, Source::Registered(_));
        let table = self.loans.iter().any(is_get).then(|| common.registry.read());
        let find = |from: Extent| table.as_ref()?.window(from.key)?.source(from.address, from.len);
        for loan in &self.loans {
            if matches!(loan.source, Source::Registered(from) if find(from).is_none()) {
                self.copied.bytes_mut()[(loan.after - self.copied_written) as usize + REFUSED_AT] =
                    1;
            }
        }
        let copied = Span::from(self.copied.bytes());
        let (mut parts, mut taken) = (SmallVec::<[_; MAX_PARTS]>::new(), 0);
        for loan in &self.loans {
            let after = (loan.after - self.copied_written) as usize;
            let payload = match loan.source {
                Source::User(span, _) => span,
                Source::Registered(from) => find(from).unwrap_or(ZEROES[..].into()),
            };
            let payload = payload.take(loan.source.len().min(MAX_PIECE));
            parts.extend([copied.take(after).skip(taken), payload]);
            taken = after;
            if payload.len() < loan.source.len() || parts.len() + 3 > MAX_PARTS {
                return to.send(&parts, &mut common.spares);
            }
        }
        parts.push(copied.skip(taken));
        to.send(&parts, &mut common.spares)
    }

    /// The tokens of the payloads that were not written.
    pub fn tokens(&self) -> impl Iterator<Item = Token> {
        self.loans.iter().filter_map(|loan| match loan.source {
            Source::User(_, token) => Some(token),
            Source::Registered(_) => None,
        })
    }
}
