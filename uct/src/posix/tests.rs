//! The rings and the bell against a model, and on real cores.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use proptest::prelude::*;

use super::{
    bell::{self, Bell},
    ring::{self, FENCE, HALF, MAX_INLINE, Payload, RECORD, Rings, START, VIEW},
    segment::{self, Mapping, Region, Shared},
};

/// Two laps before positions wrap.
const LATE: u32 = START.wrapping_sub(3 << 16);

fn regions<const SIZE: usize>() -> [Region<SIZE>; 2] {
    let mapping = Arc::new(Mapping::new(&segment::create(SIZE).unwrap(), 0, SIZE, None).unwrap());
    [(); 2].map(|()| Region::new(&mapping, 0))
}

/// Both sides of a pair, given two views of each half.
pub(super) fn pair<S: Shared>([a, b]: [S; 2], [c, d]: [S; 2], start: u32) -> [Rings<S>; 2] {
    ring::prepare(&a, start);
    ring::prepare(&c, start);
    [Rings::new(a, c, start), Rings::new(d, b, start)]
}

pub(super) fn try_send(rings: &mut Rings<impl Shared>, bytes: &[u8]) -> bool {
    let fits = rings.find_room(bytes.len());
    if fits {
        rings.push(bytes.len() as u8, bytes.len(), |room| _ = room.put(bytes.into()));
    }
    fits
}

pub(super) fn try_receive(rings: &mut Rings<impl Shared>) -> Option<Vec<u8>> {
    let record = rings.peek()?;
    rings.hear(record);
    let Payload::Inline(data) = rings.payload(record) else { panic!("not what was sent") };
    let bytes = data.to_vec();
    assert_eq!(record.id(), bytes.len() as u8);
    if rings.pop(record) {
        rings.report(0);
    }
    Some(bytes)
}

proptest! {
    #[test]
    fn a_ring_is_a_queue(steps in prop::collection::vec((0..4_u8, 0..=MAX_INLINE, 0..9_u32), 0..900)) {
        let [mut writer, mut reader] = pair(regions::<VIEW>(), regions(), LATE);
        let mut model = VecDeque::new();
        for (number, (action, len, shift)) in steps.into_iter().enumerate() {
            let bytes = vec![number as u8; len >> shift];
            if action == 0 {
                prop_assert_eq!(try_receive(&mut reader), model.pop_front());
            } else if action == 1 {
                // The next record is then an answer.
                prop_assert!(try_send(&mut reader, b"?") && try_receive(&mut writer).is_some());
            } else if try_send(&mut writer, &bytes) {
                model.push_back(bytes);
            } else {
                prop_assert!(!model.is_empty(), "a drained ring has room");
            }
        }
    }
}

#[test]
fn payload_never_passes_for_a_record() {
    for start in [START, LATE.wrapping_add(2 << 16)] {
        let [mut writer, mut reader] = pair(regions::<VIEW>(), regions(), start);
        // Every word looks like a record of the next lap at its own place.
        let next_lap = |index: u32| u64::from(start.wrapping_add((1 << 16) + 8 * index)) << 32;
        let forgery: Vec<_> = (1..128).flat_map(|index| next_lap(index).to_ne_bytes()).collect();
        for bytes in [&forgery[..]].into_iter().chain([&[][..]; HALF / 16]) {
            assert!(try_send(&mut writer, bytes));
            assert_eq!(try_receive(&mut reader).unwrap(), bytes);
            assert_eq!(try_receive(&mut reader), None);
        }
    }
}

/// Spins briefly, then yields, and fails the test if `check` never gives a value.
fn until<R>(what: &str, mut check: impl FnMut() -> Option<R>) -> R {
    let mut deadline = None;
    loop {
        if let Some(value) = (0..2000).find_map(|_| check()) {
            return value;
        }
        let now = Instant::now();
        assert!(now < *deadline.get_or_insert(now + Duration::from_secs(30)), "no {what}");
        thread::yield_now();
    }
}

/// Message numbers for a second, or at least a few thousand of them.
fn numbers() -> impl Iterator<Item = usize> {
    let end = Instant::now() + Duration::from_secs(1);
    (0_usize..).take_while(move |number| number < &3000 || number % 64 != 0 || Instant::now() < end)
}

fn numbered(number: usize) -> Vec<u8> {
    vec![number as u8; 1 + ((number * 7919 % MAX_INLINE) >> (number % 7))]
}

#[test]
fn a_stream_between_two_cores_stays_whole() {
    let [mut writer, mut reader] = pair(regions::<VIEW>(), regions(), LATE);
    let sender = thread::spawn(move || {
        for bytes in numbers().map(numbered).chain([vec![]]) {
            until("room", || try_send(&mut writer, &bytes).then_some(()));
        }
    });
    let messages = std::iter::repeat_with(|| until("message", || try_receive(&mut reader)));
    for (number, bytes) in messages.take_while(|bytes| !bytes.is_empty()).enumerate() {
        assert_eq!(bytes, numbered(number));
    }
    sender.join().unwrap();
}

#[test]
fn a_notice_that_races_with_a_record_loses_no_bell() {
    let [mut writer, mut reader] = pair(regions::<VIEW>(), regions(), START);
    let [ours, theirs] = regions::<{ bell::SIZE }>().map(Bell);
    let echo = thread::spawn(move || {
        while until("request", || try_receive(&mut writer)).len() == 1 {
            assert!(try_send(&mut writer, b"!"));
            if writer.has_notices() && writer.take_notice(RECORD) {
                theirs.ring(70, || ());
            }
        }
    });
    for number in numbers() {
        assert!(try_send(&mut reader, b"?"));
        (0..number % 64).for_each(|_| std::hint::spin_loop());
        ours.answer(|flag| assert_eq!(flag, 70));
        reader.ask(RECORD | FENCE);
        ours.sleep(number as u64 + 1);
        while reader.peek().is_none() {
            until("bell", || ours.has_rung().then_some(()));
            // It may be a late one for the last record, and have taken the notice down.
            ours.answer(drop);
            reader.ask(RECORD);
            ours.sleep(number as u64 + 1);
        }
        assert_eq!(try_receive(&mut reader).unwrap(), b"!");
    }
    assert!(try_send(&mut reader, b""));
    echo.join().unwrap();
}
