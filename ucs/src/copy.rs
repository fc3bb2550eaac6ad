//! Copying bytes, and finding out which way of doing so is the faster one here and now.
//!
//! On x86 a long copy is a string instruction, a loop of vectors, or a loop that streams them past
//! the caches. Into memory that a far core has read, the first is four times as fast as the second
//! on some processors, and on others only the third escapes the wait for each line, at eight times
//! the speed. Beside a near core the second may be twice as fast as either, and on some AMD
//! processors it is four times as fast as the first between addresses that are not aligned alike.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    mem::MaybeUninit,
    ptr,
    sync::atomic::{Ordering::SeqCst, fence},
    time::Instant,
};

/// From this length on, the way matters.
const LONG: usize = 2048;
/// Bytes between two contests. The losers' turns then cost a few hundredths of the time at worst.
const CONTEST_EVERY: usize = 16 << 20;
/// Before the first contest, while new pages still fault.
const WARM_UP: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    String,
    Vectors,
    Streaming,
}

impl Way {
    /// The order in which they take their turns in a contest.
    const ALL: [Self; 3] = [Self::Vectors, Self::String, Self::Streaming];

    /// What its time is multiplied by. Streaming also sends the reader to main memory.
    fn handicap(self) -> f32 {
        if self == Self::Streaming { 1.5 } else { 1.0 }
    }
}

thread_local! {
    /// Set while a [`Copier`] runs.
    static CHOSEN: Cell<Option<Way>> = const { Cell::new(None) };
}

/// Chooses how to copy toward one destination, by timing a copy of each kind now and then.
#[derive(Debug)]
pub struct Copier {
    way: Way,
    until_contest: usize,
    /// How many copies of the contest have been made, and the length of its first.
    turn: u8,
    first_len: u32,
    /// The way that leads it, and its cost for each byte.
    leader: (Way, f32),
    /// Another way has won the last contest. An interrupt can decide one, so it must win two.
    challenged: bool,
}

impl Default for Copier {
    fn default() -> Self {
        let (way, until_contest) = (Way::Vectors, WARM_UP);
        Self { way, until_contest, turn: 0, first_len: 0, leader: (way, 0.0), challenged: false }
    }
}

impl Copier {
    /// Runs `fill`, which copies `len` bytes through spans.
    #[inline(always)]
    pub fn run(&mut self, len: usize, fill: impl FnOnce()) {
        if len < LONG || cfg!(not(target_arch = "x86_64")) {
            return fill();
        }
        self.until_contest = self.until_contest.saturating_sub(len);
        let started = (self.until_contest == 0).then(settled_time);
        CHOSEN.set(Some(self.next_way()));
        fill();
        CHOSEN.set(None);
        if let Some(started) = started {
            self.judge(len, (settled_time() - started).as_nanos() as u64);
        }
    }

    #[inline]
    fn next_way(&self) -> Way {
        if self.until_contest == 0 { Way::ALL[usize::from(self.turn)] } else { self.way }
    }

    #[cold]
    fn judge(&mut self, len: usize, nanos: u64) {
        let (way, first_len) = (self.next_way(), self.first_len as usize);
        // The holder stays unless another is a fifth cheaper.
        let favour = if way == self.way { 0.8 } else { 1.0 };
        let cost = nanos as f32 / len as f32 * way.handicap() * favour;
        if self.turn == 0 {
            (self.first_len, self.leader) = (len as u32, (way, cost));
        } else if len.max(first_len) > 2 * len.min(first_len) {
            // Fixed costs would decide. Other copies soon will be more alike.
            return (self.turn, self.until_contest) = (0, CONTEST_EVERY / 32);
        } else if cost < self.leader.1 {
            self.leader = (way, cost);
        }
        self.turn = (self.turn + 1) % Way::ALL.len() as u8;
        if self.turn > 0 {
            return;
        }
        let won = self.leader.0 != self.way;
        if won && self.challenged {
            self.way = self.leader.0;
        }
        self.challenged = won && !self.challenged;
        self.until_contest = if self.challenged { 0 } else { CONTEST_EVERY };
    }
}

/// The time, once earlier stores have left the processor.
#[cold]
fn settled_time() -> Instant {
    fence(SeqCst);
    Instant::now()
}

/// `memmove`, with lengths up to 64 inline: the call costs more than copying a short message.
///
/// # Safety
/// `from` must be readable and `to` writable for `count` bytes.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, count: usize) {
    /// Moves `N..=2 * N` bytes as two blocks that may overlap.
    #[inline(always)]
    unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, count: usize) {
        type Block<const N: usize> = MaybeUninit<[u8; N]>;
        // SAFETY: both blocks lie within the first `count` bytes, and need no alignment.
        unsafe {
            let head = from.cast::<Block<N>>().read();
            let tail = from.add(count - N).cast::<Block<N>>().read();
            to.cast::<Block<N>>().write(head);
            to.add(count - N).cast::<Block<N>>().write(tail);
        }
    }
    // SAFETY: the caller vouches for `count` bytes, and each arm gets the lengths that it handles.
    unsafe {
        if count.wrapping_sub(8) <= 8 {
            ends::<8>(from, to, count);
        } else if count.wrapping_sub(16) <= 16 {
            ends::<16>(from, to, count);
        } else if count.wrapping_sub(4) <= 4 {
            ends::<4>(from, to, count);
        } else if count.wrapping_sub(32) <= 32 {
            ends::<32>(from, to, count);
        } else if count >= LONG {
            copy_long(from, to, count);
        } else if count > 64 {
            ptr::copy(from, to, count);
        } else if count >= 2 {
            ends::<2>(from, to, count);
        } else if count == 1 {
            ends::<1>(from, to, count);
        }
    }
}

/// # Safety
/// As for [`copy`], with `count` at least 64.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, count: usize) {
    // The C library knows best what to do with overlaps, and with more than a cache holds.
    #[cfg(target_arch = "x86_64")]
    if count <= (1 << 20).min(from.addr().abs_diff(to.addr())) {
        // Only AMD has SSE4a.
        let skewed = || (from.addr() ^ to.addr()) & 63 != 0 && is_x86_feature_detected!("sse4a");
        // SAFETY: the caller vouches for `count` bytes, and the two ranges do not overlap.
        unsafe {
            match CHOSEN.get().or_else(|| skewed().then_some(Way::Vectors)) {
                Some(Way::String) => return x86::by_string(from, to, count),
                Some(Way::Vectors) if is_x86_feature_detected!("avx2") => {
                    return x86::by_vectors(from, to, count);
                }
                Some(Way::Streaming) => return x86::by_streaming(from, to, count),
                _ => {}
            }
        }
    }
    // SAFETY: the caller vouches for `count` bytes.
    unsafe { ptr::copy(from, to, count) }
}

/// These functions need what [`copy_long`] does, and ranges that do not overlap.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::{
        arch::{
            asm,
            x86_64::{__m256i, _mm_sfence},
        },
        mem::MaybeUninit,
    };

    /// Its stores may pass each other, but no later store passes them.
    pub unsafe fn by_string(from: *const u8, to: *mut u8, count: usize) {
        // SAFETY: it moves `count` bytes upward, since the direction flag is clear between calls.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") count => _,
                options(nostack, preserves_flags),
            );
        }
    }

    #[target_feature(enable = "avx2")]
    pub unsafe fn by_vectors(from: *const u8, to: *mut u8, count: usize) {
        type Half = MaybeUninit<__m256i>;
        // SAFETY: every line that is moved lies within the first `count` bytes.
        let line = |at: usize| unsafe {
            let (from, to) = (from.add(at).cast::<Half>(), to.add(at).cast::<Half>());
            let (low, high) = (from.read_unaligned(), from.add(1).read_unaligned());
            to.write_unaligned(low);
            to.add(1).write_unaligned(high);
        };
        line(0);
        (64 - to.addr() % 64..count - 64).step_by(64).for_each(line);
        line(count - 64);
    }

    /// No line gets both kinds of store, which would flush it twice.
    pub unsafe fn by_streaming(from: *const u8, to: *mut u8, count: usize) {
        let start = to.addr().wrapping_neg() % 64;
        let end = count - (count - start) % 64;
        // SAFETY: all of it lies within the first `count` bytes, and the lines are aligned. The
        // fence puts the streamed stores before any later one.
        unsafe {
            to.copy_from_nonoverlapping(from, start);
            to.add(end).copy_from_nonoverlapping(from.add(end), count - end);
            for at in (start..end).step_by(64) {
                // Not intrinsics, since the bytes may be uninitialised.
                asm!(
                    ".irp at, 0, 16, 32, 48",
                    r"movdqu {part}, [{from} + \at]",
                    r"movntdq [{to} + \at], {part}",
                    ".endr",
                    from = in(reg) from.add(at),
                    to = in(reg) to.add(at),
                    part = out(xmm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SpanMut;

    #[test]
    fn long_copies_are_exact_in_every_way_and_at_every_alignment() {
        let from: Vec<u8> = (0..2300).map(|index| (index % 251 + 1) as u8).collect();
        for way in Way::ALL.map(Some).into_iter().chain([None]) {
            CHOSEN.set(way);
            for (start, len) in (0..65).flat_map(|start| (2047..2115).map(move |len| (start, len)))
            {
                let mut to = vec![0_u8; 2300];
                SpanMut::from(&mut to[start..start + len]).copy_from(from[..].into());
                assert_eq!(to[start..start + len], from[..len]);
                assert!(to[..start].iter().chain(&to[start + len..]).all(|&byte| byte == 0));
            }
        }
    }

    /// Holds contests until the copier rests, where a copy takes what `nanos` says.
    fn contest(copier: &mut Copier, mut nanos: impl FnMut(Way) -> u64) -> Way {
        copier.until_contest = 0;
        while copier.until_contest == 0 {
            copier.judge(LONG, nanos(copier.next_way()));
        }
        copier.next_way()
    }

    #[test]
    fn the_faster_way_takes_over_but_not_through_one_slow_copy() {
        let copier = &mut Copier::default();
        for fast in [Way::String, Way::Streaming, Way::Vectors, Way::Vectors, Way::String] {
            assert_eq!(contest(copier, |way| if way == fast { 100 } else { 200 }), fast);
        }
        let mut interrupted = [200, 9000, 200, 200, 100, 200].into_iter();
        assert_eq!(contest(copier, |_| interrupted.next().unwrap()), Way::String);
        assert_eq!(
            contest(copier, |way| if way == Way::Streaming { 70 } else { 100 }),
            Way::String
        );
        assert_eq!(contest(copier, |way| if way == Way::String { 100 } else { 90 }), Way::String);
    }
}
