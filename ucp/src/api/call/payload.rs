//! The memory of arguments and replies.
//!
//! The C library gives long buffers back to the kernel as soon as a few are free, and faulting
//! them in again takes about as long as their transfer. So a worker keeps some for the next.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    fmt, mem,
    ops::Deref,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use crate::{Buf, raw::EndpointId};

/// The most memory that a worker keeps, and in how many buffers.
const MOST_BYTES: usize = 16 << 20;
const MOST_BUFFERS: usize = 64;

/// The argument of a call, or its reply. It derefs to the bytes, can be sent on, and converts to a
/// `Vec<u8>` or to `Bytes` without a copy.
#[derive(Default)]
pub struct Payload {
    bytes: Vec<u8>,
    /// Where a long one goes when it is dropped, and whose bytes it holds.
    home: Option<(Weak<Mutex<Kept>>, EndpointId)>,
}

/// The newest first.
type Kept = VecDeque<(EndpointId, Vec<u8>)>;

#[derive(Clone, Default)]
pub(in crate::api) struct Spares(Arc<Mutex<Kept>>);

impl Spares {
    /// Room for `len` bytes from `peer`. Only the peer's word will say that it has been filled, so
    /// it holds nothing but zeroes and that peer's own bytes.
    pub fn room(&self, peer: EndpointId, len: usize) -> Vec<u8> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |(_, it): &(_, Vec<u8>)| (len..=len.saturating_mul(2)).contains(&it.capacity());
        let spare = kept.iter().position(fits).and_then(|place| kept.remove(place));
        drop(kept);
        let Some((owner, mut room)) = spare else { return vec![0; len] };
        if owner != peer {
            room.clear();
        }
        room.resize(len, 0);
        room
    }

    /// The payload in such room.
    pub fn filled(&self, peer: EndpointId, bytes: Vec<u8>) -> Payload {
        Payload { bytes, home: Some((Arc::downgrade(&self.0), peer)) }
    }
}

impl Drop for Payload {
    #[inline]
    fn drop(&mut self) {
        let Some((home, peer)) = self.home.take() else { return };
        if let Some(home) = home.upgrade().filter(|_| self.bytes.capacity() <= MOST_BYTES) {
            let mut kept = home.lock().unwrap_or_else(PoisonError::into_inner);
            kept.push_front((peer, mem::take(&mut self.bytes)));
            let bytes = |kept: &Kept| kept.iter().map(|it| it.1.capacity()).sum::<usize>();
            while kept.len() > MOST_BUFFERS || bytes(&kept) > MOST_BYTES {
                kept.pop_back();
            }
        }
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Payload {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

// SAFETY: the bytes are those of a vector, which nothing changes before the drop.
unsafe impl Buf for Payload {
    #[inline]
    fn span(&self) -> *const [u8] {
        self.bytes.span()
    }
}

impl From<&[u8]> for Payload {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self { bytes: bytes.to_vec(), home: None }
    }
}

impl From<Payload> for Vec<u8> {
    fn from(mut payload: Payload) -> Self {
        payload.home = None;
        mem::take(&mut payload.bytes)
    }
}

#[cfg(feature = "bytes")]
impl From<Payload> for bytes::Bytes {
    fn from(payload: Payload) -> Self {
        Self::from_owner(payload)
    }
}

impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for Payload {
    fn eq(&self, other: &T) -> bool {
        self.bytes == other.as_ref()
    }
}

impl Eq for Payload {}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b\"{}\"", self.escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use ucs::Key;

    use super::*;

    #[test]
    fn memory_is_used_again_within_a_bound_and_never_shows_another_peers_bytes() {
        let (spares, [a, b]) = (Spares::default(), [1, 2].map(|it| EndpointId(Key::from_bits(it))));
        for (next, expected) in [(a, [7; 6]), (b, [0; 6])] {
            let start = spares.filled(a, vec![7; 8]).as_ptr();
            let room = spares.room(next, 6);
            assert_eq!((room.as_ptr(), &room[..]), (start, &expected[..]));
        }
        for (len, most) in [(1, MOST_BUFFERS), (MOST_BYTES / 4, 4), (MOST_BYTES + 1, 4)] {
            (0..100).for_each(|_| drop(spares.filled(a, Vec::with_capacity(len))));
            assert_eq!(spares.0.lock().unwrap().len(), most);
        }
    }
}
