//! Long gets from a local peer, shared between the peer's processor and ours.
//!
//! Through the ring two processors copy at once, which is fastest while the target has one. On a
//! crowded host it may have none, and then each ring's worth waits for a time slice. So the target
//! is asked for only a window of bytes. The gets behind it wait their turn for as long as answers
//! come. Once they stop, the kernel copies the next get for us.
//! After a long silence it copies the rest of the batch, whose end would otherwise wait for another.

use std::ops::{Range, RangeInclusive};

use ucs::{Key, SpanMut};
use uct::Remote;

use super::{Peer, bypass::direct_way};
use crate::{
    conn::{Net, Ports},
    memory::RemoteKey,
};

/// With this much asked for, the target never waits for us to ask for more.
const WINDOW: usize = 2 << 20;
/// So many polls without an answer take about as long as a copy of our own would.
const PATIENCE: u32 = 256;
/// Once we have copied so much without an answer, the target is asked for nothing until we have
/// copied that much more. The start takes longer than a sleeper needs to wake.
const ALONE: Range<usize> = 2 << 20..128 << 20;
/// The window for a target that has lately been silent for so long. It fits in the ring, so nobody has to yield.
const NARROW_WINDOW: usize = 256 << 10;
/// It stays narrow until the target has answered so much without such a silence.
const PROBATION: usize = 16 << 20;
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
    /// What we have copied since the target was last asked.
    copied: usize,
    /// The polls since the last answer, and the owner's progress call that made the last of them.
    silence: u32,
    turn: u32,
    /// The last look has ended in a copy.
    has_copied: bool,
    /// What the target has yet to answer before its window widens again.
    probation: usize,
}

impl Sharing {
    /// The stand-in has no `turn`. It polls after each look that waits, so one follows each copy.
    fn next(&mut self, turn: Option<u32>, len: usize) -> Share {
        let is_alone = ALONE.contains(&self.copied);
        if !is_alone && self.asked < if self.probation > 0 { NARROW_WINDOW } else { WINDOW } {
            (self.copied, self.probation) = (0, self.probation.saturating_sub(len));
            return Share::Theirs;
        }
        let has_copied = std::mem::take(&mut self.has_copied);
        let has_polled = turn.map_or(!has_copied, |it| std::mem::replace(&mut self.turn, it) != it);
        self.silence = self.silence.saturating_add(has_polled.into());
        if !has_polled || (self.silence < PATIENCE && !is_alone) {
            return Share::Waits;
        }
        (self.copied, self.has_copied) = (self.copied + len, true);
        if self.copied >= ALONE.start {
            self.probation = PROBATION;
        }
        Share::Ours
    }

    #[inline]
    pub fn on_data(&mut self) {
        self.silence = 0;
    }

    /// An access has ended, of which the window counts `len` bytes. It may be its batch's last.
    #[inline]
    pub fn on_end(&mut self, len: usize, is_last: bool) {
        self.asked -= len;
        if is_last {
            (self.copied, self.silence) = (0, 0);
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

    /// One whose target has been silent for all but the last poll of our patience.
    fn silent() -> Sharing {
        let mut sharing = Sharing { asked: WINDOW, ..Sharing::default() };
        assert!((1..PATIENCE).all(|_| sharing.next(None, 1) == Waits));
        sharing
    }

    #[test]
    fn we_copy_once_in_each_progress_call_of_a_silence() {
        let mut sharing = silent();
        assert_eq!([1, 1, 3].map(|turn| sharing.next(Some(turn), 1)), [Ours, Waits, Ours]);
        assert_eq!([None; 3].map(|turn| sharing.next(turn, 1)), [Waits, Ours, Waits]);
        sharing.on_data();
        assert_eq!(sharing.next(Some(5), 1), Waits);
    }

    #[test]
    fn a_long_silence_narrows_the_window_until_the_target_has_kept_up_for_a_while() {
        let mut sharing = silent();
        assert_eq!(sharing.next(None, ALONE.start), Ours);
        sharing.on_end(WINDOW - NARROW_WINDOW, true);
        assert_eq!(sharing.next(None, 1), Waits);
        sharing.on_end(1, false);
        assert_eq!(sharing.next(None, PROBATION), Theirs);
        sharing.asked = WINDOW - 1;
        assert_eq!(sharing.next(None, 1), Theirs);
    }

    #[test]
    fn a_target_that_was_long_silent_is_spared_until_the_batch_ends_or_for_a_stretch() {
        for ends in [false, true] {
            let mut sharing = silent();
            assert_eq!(sharing.next(None, ALONE.start), Ours);
            sharing.on_data();
            sharing.on_end(WINDOW, false);
            assert_eq!(sharing.next(Some(1), if ends { 1 } else { ALONE.len() }), Ours);
            sharing.on_end(0, ends);
            assert_eq!(sharing.next(None, 1), Theirs);
        }
    }
}
