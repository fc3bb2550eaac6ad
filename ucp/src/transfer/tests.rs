#![allow(unsafe_code)]

use std::ptr::NonNull;

use ucs::{Result, Span};
use zerocopy::FromBytes;

use super::*;
use crate::{
    conn::{
        OpId, Step,
        rig::{Frame, Rig},
    },
    flow::{Grant, Part, cost},
    memory::{Packer, Target, Unpacker},
    request::{Request, leaked},
    wire::{Envelope, Label, Note, Rtr, SendEnds},
};

/// Elements of 24 bytes, which it packs and unpacks only whole. It counts them.
struct Elements(usize);

impl Packer for Elements {
    fn pack(&mut self, _: usize, room: &mut [u8]) -> Result<usize> {
        Ok(room.len() / 24 * 24)
    }
}

impl Unpacker for Elements {
    fn unpack(&mut self, offset: usize, data: Span<'_>) {
        assert_eq!((offset, data.len() % 24), (24 * self.0, 0));
        self.0 += data.len() / 24;
    }
}

/// A rendezvous whose RTS and RTR have crossed.
struct Pair {
    from: (Rig, Sends, OpId, &'static Request),
    to: (Rig, Receives, &'static Request),
}

impl Pair {
    fn new(rails: u8, source: Source, target: Target) -> Self {
        let (mut from, mut to, mut sends, mut receives) =
            (Rig::new(rails), Rig::new(rails), Sends::default(), Receives::default());
        let ((sent, ticket), (received, receive)) = (leaked(false), leaked(false));
        let (op, label) = (from.op(ticket), Label::tag(7, SendEnds::WhenFree));
        let id = sends.add(&mut from.net, op, label, Span::EMPTY, source);
        assert_eq!(sends.step(&mut from.net, &mut from.ports, id), Ok(Step::Done));
        let rts = Envelope::read_from_bytes(&from.sent()[0].2).unwrap();
        receives.accept(&mut to.net, to.conn, (&rts, Span::EMPTY), (receive, target));
        let rtr = Rtr::read_from_bytes(&to.sent()[0].2).unwrap();
        assert!(
            sends
                .on_rtr(&mut from.net, from.conn, Rtr { len: rtr.len + 1, ..rtr }, Span::EMPTY)
                .is_err()
        );
        sends.on_rtr(&mut from.net, from.conn, rtr, Span::EMPTY).unwrap();
        Self { from: (from, sends, id, sent), to: (to, receives, received) }
    }

    /// What the sender can send now.
    fn frames(&mut self) -> Vec<Frame> {
        let (rig, sends, id, _) = &mut self.from;
        while sends.step(&mut rig.net, &mut rig.ports, *id) == Ok(Step::Again) {}
        rig.sent()
    }

    fn deliver(&mut self, (_, id, bytes): &Frame) -> Result<(), &'static str> {
        let ((rig, receives, _), (head, rest)) =
            (&mut self.to, Data::read_from_prefix(bytes).unwrap());
        let rest = if *id == wire::BULK { &bytes[wire::BULK_START..] } else { rest };
        receives.on_data(&mut rig.net, rig.conn, head, rest.into())
    }
}

#[test]
fn a_copy_is_shared_by_the_rails_and_may_arrive_in_any_order() {
    let bytes: Vec<_> = (0..600_000).map(|it| (it % 251) as u8).collect();
    let room = vec![0; bytes.len()].leak();
    let (written, target) = (&raw const *room, Target::span(room.into()));
    let mut pair = Pair::new(2, Source::owned(bytes.clone()), target);
    let frames = pair.frames();
    let second = frames.iter().filter(|frame| frame.0 == 1).count();
    assert!(second.abs_diff(frames.len() / 2) <= 2 && pair.from.3.status() == Request::OK);
    frames.iter().rev().for_each(|frame| pair.deliver(frame).unwrap());
    // SAFETY: the receive has ended.
    assert!(pair.to.2.status() == Request::OK && unsafe { &*written } == bytes);
    assert!(pair.deliver(&frames[0]).is_err());
}

#[test]
fn a_generic_datatype_keeps_its_elements_whole_and_waits_for_each_owner_within_a_window() {
    let [packer, unpacker] = [0, 0].map(|it| NonNull::from(Box::leak(Box::new(Elements(it)))));
    let len = WINDOW / 8 * 24;
    // SAFETY: both are leaked, and read only between the calls.
    let mut pair =
        unsafe { Pair::new(2, Source::generic(packer, len), Target::generic(unpacker, len)) };
    // SAFETY: as above.
    let unpacked = || 24 * unsafe { unpacker.as_ref() }.0;
    pair.from.0.net.events.set_owner_away(true);
    assert!(pair.frames().is_empty() && pair.from.0.net.events.set_owner_away(false));
    while unpacked() < len {
        let before = unpacked();
        pair.to.0.net.events.set_owner_away(true);
        pair.frames().iter().for_each(|frame| pair.deliver(frame).unwrap());
        let (rig, receives, _) = &mut pair.to;
        assert!(unpacked() == before && rig.sent().is_empty());
        rig.net.events.set_owner_away(false);
        (0..rig.net.events.len()).for_each(|_| _ = rig.net.events.pop());
        assert!((1..WINDOW + 4096).contains(&(unpacked() - before)));
        receives.resume(&mut rig.net);
        for Note { about, value, .. } in
            rig.sent().iter().flat_map(|it| Note::read_from_bytes(&it.2))
        {
            let (rig, sends, ..) = &mut pair.from;
            sends.on_window(&mut rig.net, rig.conn, OpId(about), value);
        }
    }
    assert_eq!((pair.from.3.status(), pair.to.2.take().len), (Request::OK, len));
}

#[test]
fn a_run_sends_in_order_what_is_not_cancelled_and_has_credit() {
    let (mut rig, mut runs) = (Rig::new(1), Runs::default());
    let mut requests = Vec::new();
    let mut short = |tag| {
        let (request, ticket) = leaked(false);
        requests.push(request);
        Short::new(Label::tag(tag, SendEnds::WhenFree), Span::EMPTY, b"data"[..].into(), ticket)
    };
    let id = runs.add(&mut rig.net, rig.conn, rig.endpoint.0, short(0));
    (1..5).for_each(|tag| runs.open(id, rig.endpoint.0).unwrap().push(short(tag)));
    assert!(runs.open(id, ucs::Key::NONE).is_none());
    runs.cancel(&mut rig.net, id, 1);

    // This leaves credit for two.
    let conn = &mut rig.net.conns[rig.conn];
    conn.spend(1 << 30, Part::First);
    while conn.has_credit() {
        conn.spend(0, Part::First);
    }
    conn.add_credit(Grant { bytes: 2 * cost(12), rendezvous: false });
    assert_eq!(runs.step(&mut rig.net, &mut rig.ports, id, &mut 0), Ok(Step::Again));
    assert_eq!(rig.sent().iter().map(|frame| frame.2[0]).collect::<Vec<_>>(), [0, 2]);

    assert!(runs.op(id).unwrap().abort(Some(crate::request::canceled())));
    runs.complete(&mut rig.net, id);
    let ends = requests.iter().map(|it| (it.status() == Request::OK, it.has_extras()));
    let (sent, untouched, failed) = ((true, false), (false, false), (false, true));
    assert_eq!(ends.collect::<Vec<_>>(), [sent, untouched, sent, failed, failed]);
    assert!(rig.net.conns[rig.conn].ops() == 0 && rig.net.events.len() == 2);
}

#[test]
fn short_pieces_that_wait_for_the_owner_share_their_records() {
    let (mut events, unpacker) =
        (Events::default(), NonNull::from(Box::leak(Box::new(Elements(0)))));
    // SAFETY: it is leaked, and read only between the calls.
    let mut target = unsafe { Target::generic(unpacker, usize::MAX) };
    events.set_owner_away(true);
    (0..10_000).for_each(|it| events.write(&mut target, 24 * it, [0; 24][..].into()));
    assert!(events.len() < 100);
    (0..events.len()).for_each(|_| _ = events.pop());
    // SAFETY: as above.
    assert_eq!(unsafe { unpacker.as_ref() }.0, 10_000);
}
