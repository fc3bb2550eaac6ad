//! The rings and the bell under loom, which tries every order that the memory model allows.

use std::{
    cell::UnsafeCell,
    sync::{Arc, atomic::Ordering},
};

use loom::{
    sync::atomic::{AtomicBool, AtomicU64, fence},
    thread,
};
use ucs::{Span, SpanMut};

use super::{
    bell::{self, Bell},
    ring::{FENCE, HALF, MAX_INLINE, RECORD, ROOM, Rings, START},
    segment::Shared,
    tests::{pair, try_receive, try_send},
};

/// Words are loom's atomics. Payload lies apart, and loom checks each slot of it for races.
struct Memory {
    words: Vec<(usize, AtomicU64)>,
    slots: Vec<loom::cell::UnsafeCell<()>>,
    bytes: Vec<UnsafeCell<u8>>,
}

#[allow(clippy::arc_with_non_send_sync)] // Loom's threads take turns on one real thread.
fn views(len: usize, stride: usize) -> [Arc<Memory>; 2] {
    let memory = Arc::new(Memory {
        words: (0..len).step_by(stride).map(|at| (at, AtomicU64::new(0))).collect(),
        slots: (0..len.div_ceil(32)).map(|_| loom::cell::UnsafeCell::new(())).collect(),
        bytes: (0..len).map(|_| UnsafeCell::new(0)).collect(),
    });
    [Arc::clone(&memory), memory]
}

impl Memory {
    fn word(&self, at: usize) -> &AtomicU64 {
        &self.words.iter().find(|(offset, _)| *offset == at).unwrap().1
    }

    fn locate(&self, at: usize, len: usize, touch: fn(&loom::cell::UnsafeCell<()>)) -> *mut u8 {
        self.slots[at / 32..(at + len).div_ceil(32)].iter().for_each(touch);
        UnsafeCell::raw_get(self.bytes[at..at + len].as_ptr())
    }
}

#[allow(unsafe_code)]
impl Shared for Arc<Memory> {
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.word(at).load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    fn update(&self, at: usize, change: impl Fn(u64) -> Option<u64>) -> u64 {
        let result = self.word(at).fetch_update(Ordering::AcqRel, Ordering::Acquire, change);
        result.unwrap_or_else(|old| old)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn read(&self, at: usize, len: usize) -> Span<'_> {
        // SAFETY: in bounds, and in cells.
        unsafe { Span::from_raw(self.locate(at, len, |slot| slot.with(drop)), len) }
    }

    fn write(&self, at: usize, len: usize) -> SpanMut<'_> {
        // SAFETY: as above.
        unsafe { SpanMut::from_raw(self.locate(at, len, |slot| slot.with_mut(drop)), len) }
    }
}

fn rings() -> [Rings<Arc<Memory>>; 2] {
    pair(views(HALF, 32), views(HALF, 32), START)
}

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 100_000;
    builder.check(model);
}

fn fill(writer: &mut Rings<Arc<Memory>>) {
    while try_send(writer, &[1; MAX_INLINE]) {}
}

#[test]
fn records_arrive_whole_and_in_order() {
    check(|| {
        let [mut writer, mut reader] = rings();
        let sent = [vec![1; 8], vec![2; 100]];
        let copy = sent.clone();
        let sender =
            thread::spawn(move || assert!(copy.iter().all(|it| try_send(&mut writer, it))));
        let mut received: Vec<_> = (0..2).filter_map(|_| try_receive(&mut reader)).collect();
        sender.join().unwrap();
        received.extend(std::iter::from_fn(|| try_receive(&mut reader)));
        assert_eq!(received, sent);
    });
}

#[test]
fn a_new_lap_overwrites_only_what_was_read() {
    check(|| {
        let [mut writer, mut reader] = rings();
        fill(&mut writer);
        let receiver = thread::spawn(move || {
            (0..2).for_each(|_| assert_eq!(try_receive(&mut reader).unwrap(), [1; MAX_INLINE]));
        });
        let was_sent = try_send(&mut writer, &[2; MAX_INLINE]);
        receiver.join().unwrap();
        assert!(was_sent || try_send(&mut writer, &[2; MAX_INLINE]));
    });
}

/// One side goes to sleep after posting `notice`, while the other does `act`.
fn sleep_races(
    [mut sleeper, mut other]: [Rings<Arc<Memory>>; 2],
    notice: u64,
    act: fn(&mut Rings<Arc<Memory>>),
    sees: fn(&mut Rings<Arc<Memory>>) -> bool,
) {
    let [ours, theirs] = views(bell::SIZE, 8).map(Bell);
    let woken = Arc::new(AtomicBool::new(false));
    let wake = Arc::clone(&woken);
    sleeper.withdraw(RECORD);
    let peer = thread::spawn(move || {
        act(&mut other);
        if other.has_notices() && other.take_notice(notice) {
            theirs.ring(3, || wake.store(true, Ordering::Relaxed));
        }
    });
    sleeper.ask(notice | FENCE);
    ours.sleep(1);
    let is_busy = ours.has_rung() || sees(&mut sleeper);
    peer.join().unwrap();
    assert!(is_busy || woken.load(Ordering::Relaxed), "the wakeup was lost");
}

#[test]
fn a_sleeper_sees_a_record_or_is_woken() {
    check(|| {
        sleep_races(rings(), RECORD, |it| assert!(try_send(it, b"!")), |it| it.peek().is_some())
    });
}

#[test]
fn a_sleeper_sees_room_or_is_woken() {
    check(|| {
        let mut rings = rings();
        fill(&mut rings[0]);
        let read_two = |it: &mut _| (0..2).for_each(|_| assert!(try_receive(it).is_some()));
        sleep_races(rings, ROOM, read_two, |it| it.find_room(MAX_INLINE));
    });
}

#[test]
fn a_flag_is_answered_or_still_rings() {
    check(|| {
        let [ours, theirs] = views(bell::SIZE, 8).map(Bell);
        ours.ring(1, || ());
        let peer = thread::spawn(move || theirs.ring(2, || ()));
        let mut flags = Vec::new();
        ours.answer(|flag| flags.push(flag));
        peer.join().unwrap();
        ours.answer(|flag| flags.push(flag));
        assert_eq!(flags, [1, 2]);
    });
}
