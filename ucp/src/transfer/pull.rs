//! The receiver's side of a rendezvous by ranges, for buffers that are not registered as a whole.
//!
//! On each rail it asks for the next few ranges, and registers its own part of the first while
//! the sender does the same. It reads a range once both have, and then registers the next. A range
//! that the sender cannot register comes as data, and one that we cannot is read through the
//! transport's buffers. If the RTS had keys, there is nothing to ask for.
//!
//! Either side may stage a range of GPU memory in place of registering it.

use std::collections::VecDeque;

use ucs::Span;
use uct::{Access, Caps, Refused, Remote, Rkey};
use wireup::Link;

use super::{
    Plan, Ranges, Stripe,
    admission::GPU_RANGE,
    keys,
    ranges::{MAX_RANGE, rails_to_register},
};
use crate::{
    conn::{Conn, Op, OpId, Ports, Rail, RangeTokens, Scheme},
    memory::{Context, Target},
    wire::{self, Note, RangeKey, RangeRequest, Violation},
};

/// More answers than a window's worth from a sender that keeps to [`wire::MIN_KEYED`].
const MAX_ANSWERS: usize = 1 << 14;

/// The sender's answer for the bytes up to `end`.
struct Answer {
    end: usize,
    /// Their key, and the sender's address for offset 0. Without it they have come as data.
    from: Option<(Rkey, u64)>,
    needs_ack: bool,
}

struct Way {
    /// The rail's place.
    rail: usize,
    link: Link,
    ranges: Ranges,
    /// What lies before these offsets has been asked for, and answered.
    asked: usize,
    answered: usize,
    /// Those that have not been posted to their end.
    answers: VecDeque<Answer>,
    /// The ends of those that have, and for which the sender waits to hear.
    unacked: VecDeque<usize>,
}

/// What a step has achieved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pulled {
    Some,
    /// It has registered or released memory, which takes long.
    Slowly,
    /// Nothing can be done until an answer comes or a get ends.
    Nothing,
    All,
}

/// What a step works with.
pub struct Lane<'a> {
    pub context: &'a Context,
    pub ports: &'a mut Ports,
    pub conn: &'a mut Conn,
    pub tokens: &'a mut RangeTokens,
    pub op: &'a mut Op,
    pub target: &'a mut Target,
    /// The receive, and the sender's operation.
    pub id: OpId,
    pub send: u64,
}

pub struct Pull {
    plan: Plan<Way>,
    /// No other receive was under way when it began.
    is_alone: bool,
}

/// How a receive stands among its worker's others.
#[derive(Clone, Copy)]
pub struct Turn {
    /// It counts the receives.
    pub number: usize,
    /// How many are under way, with this one.
    pub among: usize,
}

impl Pull {
    /// Deals `len` bytes to the rails for which an RTS has `keys`, or with none to all that can
    /// read. `None` if that leaves no rail. With `is_on_gpu`, either end is GPU memory.
    pub fn new(
        context: &Context,
        conn: &Conn,
        keys: Span<'_>,
        (len, is_on_gpu): (usize, bool),
        turn: Turn,
    ) -> Option<Self> {
        let (rails, from) = (conn.rails(), conn.protocols().rendezvous_zcopy);
        let mut keyed: Vec<_> = keys::unpack(context, rails, (Scheme::Get, keys)).collect();
        let reads = |rail: &Rail| {
            rail.has_messages
                && rail.direct.contains(Caps::GET_ZCOPY | Caps::GET_BCOPY)
                && (is_on_gpu || context.0.domains[usize::from(rail.lane.local)].attr.pins)
        };
        let ways = rails.iter().enumerate().filter(|it| reads(it.1)).filter_map(|(place, rail)| {
            let (asked, answered, mut answers, unacked): (_, _, VecDeque<_>, _) =
                Default::default();
            let ranges = Ranges::new(rail.lane.local, Access::LOCAL_WRITE, from, rail.bandwidth);
            if !keys.is_empty() {
                let (_, _, key, base) =
                    keyed.swap_remove(keyed.iter().position(|it| it.0 == place)?);
                answers.push_back(Answer { end: 0, from: Some((key, base)), needs_ack: false });
            }
            let way =
                Way { rail: place, link: rail.link?, ranges, asked, answered, answers, unacked };
            Some((rail.bandwidth, way))
        });
        let (mut ways, is_alone): (Vec<_>, _) = (ways.collect(), turn.among == 1);
        let (all, speed) = (ways.len(), ways.first()?.0);
        let mut most = rails_to_register(context, rails, len, from);
        // Receives that follow each other fill equal rails by turns, and with fewer registrations.
        if !is_alone && ways.iter().all(|way| way.0 == speed) {
            most = most.min(all.div_ceil(turn.among).max(len.div_ceil(MAX_RANGE)));
            ways.rotate_left(turn.number % all * most % all);
        }
        let mut plan = Plan::new(len, ways.into_iter().take(most));
        for stripe in plan.stripes_mut() {
            stripe.way.ranges.cut(context, stripe.end - stripe.start, len, is_alone && !is_on_gpu);
            if is_on_gpu {
                stripe.way.ranges.limit(GPU_RANGE);
            }
            let known = stripe.way.answers.front_mut().map_or(stripe.start, |whole| {
                whole.end = stripe.end;
                whole.end
            });
            (stripe.way.asked, stripe.way.answered) = (known, known);
        }
        Some(Self { plan, is_alone })
    }

    pub fn first_link(&self) -> Link {
        self.plan.stripes()[0].way.link
    }

    /// The stripe that awaits an answer for these bytes next.
    fn awaiting(&mut self, offset: u64, len: u64) -> Result<&mut Way, Violation> {
        let awaits = |way: &&mut Way| {
            way.answered as u64 == offset && (1..=(way.asked - way.answered) as u64).contains(&len)
        };
        let way = self.plan.stripes_mut().iter_mut().map(|stripe| &mut stripe.way).find(awaits);
        way.filter(|way| way.answers.len() + way.unacked.len() < MAX_ANSWERS)
            .ok_or("a range that was not asked for")
    }

    pub fn on_key(
        &mut self,
        context: &Context,
        range: RangeKey,
        key: Span<'_>,
    ) -> Result<(), Violation> {
        // The ATS releases the end too, and only a lone sender has nothing to do until then.
        let end = range.offset.wrapping_add(range.len) as usize;
        let is_end = self.plan.stripes().iter().any(|stripe| stripe.end == end);
        let needs_ack = range.needs_ack != 0 && (self.is_alone || !is_end);
        let way = self.awaiting(range.offset, range.len)?;
        let key = context.0.domains[usize::from(way.link.iface)].md.unpack(&key.to_vec());
        let from = (
            key.map_err(|_| "a range with a malformed key")?,
            range.address.wrapping_sub(range.offset),
        );
        way.answered += range.len as usize;
        way.answers.push_back(Answer { end: way.answered, from: Some(from), needs_ack });
        Ok(())
    }

    /// Bytes have come as data, which the caller then writes.
    pub fn on_data(&mut self, offset: u64, len: usize) -> Result<(), Violation> {
        let way = self.awaiting(offset, len as u64)?;
        way.answered += len;
        way.answers.pop_back_if(|last| last.from.is_none());
        way.answers.push_back(Answer { end: way.answered, from: None, needs_ack: false });
        Ok(())
    }

    /// The get that starts at `offset` has ended.
    pub fn on_finished(&mut self, offset: usize) {
        self.plan.stripes_mut().iter_mut().for_each(|stripe| stripe.way.ranges.on_finished(offset));
    }

    /// Does the most urgent kind of work that there is: what keeps the sender and the link busy
    /// comes before our own registrations, and those before releases.
    pub fn step(&mut self, mut lane: Lane<'_>) -> Result<Pulled, Refused> {
        let (stripes, mut has_moved, mut refusal) = (self.plan.stripes_mut(), false, None);
        for stripe in stripes.iter_mut() {
            if let Some(writer) = lane.target.as_gpu() {
                stripe.way.ranges.release(stripe.next, Some(writer), || ());
            }
            for work in [tell, get] {
                match work(stripe, &mut lane) {
                    Ok(has_posted) => has_moved |= has_posted,
                    Err(Refused::Invalid) => return Err(Refused::Invalid),
                    Err(refused) => refusal = Some(refused),
                }
            }
        }
        if has_moved {
            return Ok(Pulled::Some);
        }
        let Lane { context, ports, conn, target, op, .. } = lane;
        let mut uncork = || _ = conn.cork(ports, false);
        let is_due = |stripe: &&mut Stripe<Way>| {
            let ranges = &stripe.way.ranges;
            stripe.left() > 0 && ranges.ready(stripe.next).is_none() && ranges.has_room()
        };
        // A key is on its way for a range that is ready, whose get must not wait behind a slow call.
        let awaits_key = stripes
            .iter()
            .any(|it| it.way.ranges.ready(it.next).is_some() && it.way.answers.is_empty());
        let due = stripes.iter_mut().filter(is_due).min_by_key(|it| it.next - it.start);
        if let Some(stripe) = due.filter(|_| !awaits_key && target.as_gpu().is_none()) {
            let room = target.piece(stripe.next).ok_or(Refused::Invalid)?.take(stripe.left());
            let piece = (stripe.next, (room.as_ptr().cast_const(), room.len()));
            let is_slow = stripe.way.ranges.extend(context, piece, uncork);
            return Ok(if is_slow { Pulled::Slowly } else { Pulled::Some });
        } else if !awaits_key
            && stripes.iter_mut().any(|it| it.way.ranges.release(it.next, None, &mut uncork))
        {
            return Ok(Pulled::Slowly);
        }
        let is_done = !op.has_tokens() && stripes.iter().all(|stripe| stripe.left() == 0);
        refusal.map_or(Ok(if is_done { Pulled::All } else { Pulled::Nothing }), Err)
    }
}

/// Acknowledges a range that has been read, or asks for another. False if neither is due.
fn tell(stripe: &mut Stripe<Way>, lane: &mut Lane<'_>) -> Result<bool, Refused> {
    let (way, mut outlet) = (&mut stripe.way, lane.conn.main_outlet(lane.ports).perishing(true));
    let (finished, window) = (way.ranges.finished(stripe.next), way.ranges.window());
    let len = way.ranges.len().min(stripe.end - way.asked);
    if let Some(&end) = way.unacked.front().filter(|&&end| end <= finished) {
        outlet.send_note(&Note::new(Note::RANGE_ACK, lane.send, end as u64))?;
        way.unacked.pop_front();
    } else if len > 0 && way.asked + len - finished <= window {
        let (offset, rail) = (way.asked as u64, way.rail as u64);
        let request =
            RangeRequest { send: lane.send, receive: lane.id.0, offset, len: len as u64, rail };
        outlet.send_whole(wire::RANGE_REQUEST, &request, Span::EMPTY)?;
        way.asked += len;
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// Reads the next bytes, or steps over those that have come as data. False if none are ready.
fn get(stripe: &mut Stripe<Way>, lane: &mut Lane<'_>) -> Result<bool, Refused> {
    let (Way { link, ranges, answers, unacked, .. }, offset) = (&mut stripe.way, stripe.next);
    let Some(answer) = answers.front() else { return Ok(false) };
    let mut count = answer.end - offset;
    if let Some((key, base)) = &answer.from {
        // A staged range must lie within one answer, since all of it is copied to the GPU.
        if let Some(writer) = lane.target.as_gpu()
            && ranges.ready(offset).is_none()
            && ranges.has_room()
        {
            ranges.extend_gpu(writer.reach((lane.context, link.iface), offset..answer.end), None);
        }
        let Some((ready, local)) = ranges.ready(offset) else { return Ok(false) };
        let (limits, iface) = (lane.ports.attr(link.iface).limits, lane.ports.iface(link.iface)?);
        let most = if local.is_some() { limits.get_zcopy } else { limits.get_bcopy };
        count = count.min(ready).min(most);
        let room = ranges.on_gpu().map(|it| it.room(offset)).or_else(|| lane.target.piece(offset));
        let room = room.ok_or(Refused::Invalid)?.take(count);
        let from = Remote { address: base.wrapping_add(offset as u64), key };
        let is_pending = lane.tokens.track((lane.op, lane.id), offset, |token| match local {
            Some(local) => iface.get_zcopy(link.ep, room, local, from, token),
            None => iface.get_bcopy(link.ep, room, from, token),
        })?;
        is_pending.then(|| ranges.on_posted(offset));
    }
    stripe.next += count;
    let posted = answers.pop_front_if(|answer| answer.end == offset + count);
    unacked.extend(posted.filter(|answer| answer.needs_ack).map(|answer| answer.end));
    Ok(true)
}
