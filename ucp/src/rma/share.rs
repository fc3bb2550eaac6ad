//! Long gets from a local peer, shared between the peer's processor and ours.
//!
//! Through the ring two processors copy at once, which is fastest while the target has one. On a
//! crowded host it may have none, and then each ring's worth waits for a time slice. So the target
//! is asked for only a window of bytes. The gets behind it wait their turn for as long as answers
//! come. Whenever a progress call has brought none, the kernel copies the next get for us.
//! After a long silence it copies the rest of the batch, whose end would otherwise wait for another.

use std::ops::{Range, RangeInclusive};

use ucs::{Key, SpanMut};
use uct::Remote;

use super::{Peer, bypass::direct_way};
use crate::{
    conn::{Net, Ports},
    memory::RemoteKey,
};

/// It keeps the target busy while we copy. It fits in its ring, so that neither side has to yield.
const WINDOW: usize = 256 << 10;
/// Once we have copied so much without an answer, the target is asked for nothing until we have
/// copied that much more. The start takes longer than a sleeper needs to wake.
const ALONE: Range<usize> = 2 << 20..128 << 20;
/// A shorter get is not worth two system calls, and a longer one would make a progress call too long.
const LENGTHS: RangeInclusive<usize> = 16 << 10..=4 << 20;

/// What becomes of the get at the head of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    /// The target is asked for it.
    Theirs,
    /// It stays there until the ring has been polled.
    Waits,
    /// We copy it.
    Ours,
}

#[derive(Debug, Default)]
pub struct Sharing {
    /// The bytes of such gets that the target has been asked for.
    asked: usize,
    /// What we have copied since the last answer that came in time.
    copied: usize,
    /// An answer has come since the last look.
    has_heard: bool,
    /// The owner's progress call in which that was.
    turn: u32,
}

impl Sharing {
    /// The stand-in has no `turn`, and polls between any two of its looks.
    fn next(&mut self, turn: Option<u32>, len: usize) -> Share {
        let is_alone = ALONE.contains(&self.copied);
        if self.asked < WINDOW && !is_alone {
            self.copied = 0;
            return Share::Theirs;
        }
        let has_polled = turn.is_none_or(|turn| std::mem::replace(&mut self.turn, turn) != turn);
        if !has_polled || (std::mem::take(&mut self.has_heard) && !is_alone) {
            return Share::Waits;
        }
        self.copied += len;
        Share::Ours
    }

    #[inline]
    pub fn on_data(&mut self) {
        self.has_heard = true;
    }

    /// An access has ended, of which the window counts `len` bytes. It may be its batch's last.
    #[inline]
    pub fn on_end(&mut self, len: usize, is_last: bool) {
        self.asked -= len;
        if is_last {
            self.copied = 0;
        }
    }
}

impl Peer {
    /// Decides on a get, and fills its `room` if it is ours. Also gives what the window counts of it.
    #[inline]
    pub(super) fn share(
        &mut self,
        (net, ports, conn): (&Net, &mut Ports, Key),
        (key, address): (&RemoteKey, u64),
        room: SpanMut<'_>,
    ) -> (Share, usize) {
        let (len, turn) = (room.len(), net.events.owner_is_here().then(|| net.conns.turn()));
        let way = LENGTHS.contains(&len).then(|| direct_way(&net.conns[conn], key)).flatten();
        // The ring keeps it behind earlier writes.
        let Some((link, key)) = way.filter(|_| !self.is_fenced && self.are_writes_applied()) else {
            return (Share::Theirs, 0);
        };
        let from = Remote { address, key };
        let copy = || ports.iface(link.iface).is_ok_and(|it| it.get_guarded(link.ep, room, from));
        let share = self.sharing.next(turn, len);
        if share == Share::Waits || (share == Share::Ours && copy()) {
            return (share, 0);
        }
        // The ring also reports why a copy has failed.
        self.sharing.asked += len;
        (Share::Theirs, len)
    }
}

#[cfg(test)]
mod tests {
    use super::{Share::*, *};

    fn full() -> Sharing {
        Sharing { asked: WINDOW, ..Sharing::default() }
    }

    #[test]
    fn we_copy_only_behind_a_full_window_and_after_a_poll_without_answers() {
        let mut sharing = full();
        assert_eq!([1, 1, 3].map(|turn| sharing.next(Some(turn), 1)), [Ours, Waits, Ours]);
        sharing.on_data();
        assert_eq!([3, 5, 7].map(|turn| sharing.next(Some(turn), 1)), [Waits, Waits, Ours]);
        sharing.on_data();
        assert_eq!([None; 3].map(|turn| sharing.next(turn, 1)), [Waits, Ours, Ours]);
        sharing.on_end(1, false);
        assert_eq!(sharing.next(Some(7), 1), Theirs);
    }

    #[test]
    fn a_target_that_was_long_silent_is_spared_until_the_batch_ends_or_for_a_stretch() {
        for ends in [false, true] {
            let mut sharing = full();
            assert_eq!(sharing.next(None, ALONE.start), Ours);
            sharing.on_data();
            sharing.on_end(WINDOW, false);
            assert_eq!(sharing.next(None, if ends { 1 } else { ALONE.len() }), Ours);
            sharing.on_end(0, ends);
            assert_eq!(sharing.next(None, 1), Theirs);
        }
    }
}
