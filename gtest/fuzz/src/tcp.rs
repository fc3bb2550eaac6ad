//! Frames on the socket of a live `tcp` endpoint, which has memory registered and requests open.
#![allow(unsafe_code)]

use rucx_sim::Random;
use ucs::SpanMut;
use uct::{Access, Atomic, AtomicOp, Event, Posted, Remote, Rkey, Token, Width};

use crate::peer::{Joined, Subject, domain, receive, send};

/// Longer than a get that is answered with a copy.
const SIZE: usize = 10_000;
const GUARD: u8 = 0xAA;
/// The lengths of our gets. The peer often names the same.
const LENGTHS: [usize; 4] = [0, 8, 100, SIZE];
const MOST_REQUESTS: usize = 8;

pub fn frames(mut random: Random) {
    // The region, then a buffer for each request, with as many bytes before and after each.
    let mut memory = vec![GUARD; SIZE * (2 * MOST_REQUESTS + 3)];
    let start = memory.as_mut_ptr();
    let part = |index: usize| start.wrapping_add(SIZE * (2 * index + 1));
    // SAFETY: the bytes are not looked at until the registration is dropped.
    let region = unsafe { domain("tcp").register(part(0), SIZE, Access::all()) }.unwrap();
    let (key, base) = (domain("tcp").unpack(region.key()).unwrap().words[0], part(0).addr() as u64);

    let mut subject = Subject::new("tcp");
    let Joined { socket, ep, .. } = subject.join(&[]);
    let (mut unsent, mut tokens) = (Vec::new(), Vec::new());
    for _ in 0..100 {
        match random.below(8) {
            _ if !random.has_tape() => break,
            0..4 => unsent.extend(frame(&mut random, key, base)),
            4 if tokens.len() < MOST_REQUESTS => {
                let token = Token(tokens.len() as u64);
                let at = Remote { address: 0, key: &Rkey::default() };
                // SAFETY: no other request has this part, and the interface is dropped first.
                let room =
                    unsafe { SpanMut::from_raw(part(tokens.len() + 1), random.pick(&LENGTHS)) };
                let add = Atomic::new(AtomicOp::Add, Width::U64, 1);
                let posted = match random.below(4) {
                    0 => subject.iface.flush(ep, token),
                    1 => subject.iface.atomic(ep, add, at, Some(token)),
                    _ => subject.iface.get_bcopy(ep, room, at, token),
                };
                tokens.extend((posted == Ok(Posted::Pending)).then_some(token));
            }
            5 => drop(receive(&socket)),
            choice => {
                let len = if choice == 6 { random.below(unsent.len() + 1) } else { unsent.len() };
                send(&socket, unsent.drain(..len).as_slice(), &[]);
                subject.heard.wants_more = random.one_in(2);
                subject.step();
            }
        }
    }
    send(&socket, &unsent, &[]);
    subject.step();
    drop(socket);
    subject.see_off(ep);

    let completed = subject.heard.events.iter().filter_map(|event| match event {
        Event::Completed(token, _) => Some(*token),
        _ => None,
    });
    let mut completed: Vec<_> = completed.collect();
    completed.sort_by_key(|token| token.0);
    assert_eq!(completed, tokens, "each request completes once");
    drop((subject, region));
    assert!(memory.chunks(SIZE).step_by(2).all(|it| it == [GUARD; SIZE]), "a write went astray");
}

/// A frame as `uct/src/tcp/frame.rs` lays it out, whose fields are often right.
fn frame(random: &mut Random, key: u64, base: u64) -> Vec<u8> {
    let kind = random.pick(&[1, 2, 2, 3, 3, 4, 5, 6, 7, 7, 8, 8, 9]);
    let len = random.word(&LENGTHS.map(|len| len as u64)) & (u64::MAX >> 16);
    let len = if random.one_in(2) { random.pick(&LENGTHS) as u64 } else { len };
    let detail = if kind == 8 {
        random.below(2) as u64
    } else {
        (random.below(6) | random.below(4) << 4) as u64
    };
    let mut words = vec![kind | detail << 8 | len << 16];
    match kind {
        2..=4 => words.extend([random.word(&[key]), random.word(&[base, base + SIZE as u64])]),
        8 => words.push(0),
        _ => {}
    }
    words.extend([1, 0].into_iter().filter(|_| kind == 4));
    let mut bytes: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    if matches!(kind, 1 | 2 | 7 | 9) {
        bytes.resize(bytes.len() + len.min(70_000) as usize, 1);
    }
    if random.below(8) == 7 {
        random.damage(&mut bytes);
    }
    bytes
}
