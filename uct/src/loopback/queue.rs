//! The messages and events that a worker has sent to itself, in one buffer.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use ucs::{Span, SpanMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What precedes each payload.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Entry {
    pub ep: u32,
    pub len: u16,
    pub id: u8,
    /// Not 0 for the place of an event among the messages.
    pub is_event: u8,
}

/// Entries are appended, and the buffer starts over whenever it has been read to the end.
#[derive(Default)]
pub(super) struct Queue {
    bytes: Vec<MaybeUninit<u8>>,
    read: usize,
    written: usize,
}

fn size(entry: Entry) -> usize {
    size_of::<Entry>() + usize::from(entry.len).next_multiple_of(8)
}

impl Queue {
    /// The bytes in use.
    pub fn len(&self) -> usize {
        self.written
    }

    /// Appends an entry, and returns the room for its payload.
    #[inline(always)]
    pub fn push(&mut self, entry: Entry) -> SpanMut<'_> {
        let (start, end) = (self.written, self.written + size(entry));
        if end > self.bytes.len() {
            self.grow(end);
        }
        self.written = end;
        SpanMut::from(&mut self.bytes[start..end]).write(&entry).take(entry.len.into())
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.bytes.resize(len.next_power_of_two(), MaybeUninit::new(0));
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<(Entry, Span<'_>)> {
        let unread = &self.bytes[self.read..self.written];
        // SAFETY: the bytes are borrowed for as long as the span.
        let unread = unsafe { Span::from_raw(unread.as_ptr().cast(), unread.len()) };
        let (entry, rest) = unread.read::<Entry>()?;
        self.read += size(entry);
        if self.read == self.written {
            (self.read, self.written) = (0, 0);
        }
        Some((entry, rest.take(entry.len.into())))
    }
}
