//! Copying bytes.
//!
//! On x86 a long copy is a string instruction, a loop of vectors, or a loop that streams them past
//! the caches. Into memory that a far core has read, the first is four times as fast as the second
//! on some processors, and on others only the third escapes the wait for each line, at eight times
//! the speed. Beside a near core the second may be twice as fast as either, and on some AMD
//! processors it is four times as fast as the first between addresses that are not aligned alike.
#![allow(unsafe_code)]

use std::{cell::Cell, mem::MaybeUninit, ptr};

/// From this length on, the way matters.
pub(crate) const LONG: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    String,
    Vectors,
    Streaming,
}

thread_local! {
    static CHOSEN: Cell<Option<Way>> = const { Cell::new(None) };
}

impl Way {
    pub const ALL: [Self; 3] = [Self::String, Self::Vectors, Self::Streaming];

    /// Makes the long copies of `fill` go this way.
    #[inline(always)]
    pub fn during(self, fill: impl FnOnce()) {
        CHOSEN.set(Some(self));
        fill();
        CHOSEN.set(None);
    }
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
}
