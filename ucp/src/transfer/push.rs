//! The sender's side of a rendezvous after its RTR: puts if that has keys, and otherwise data frames.

use std::sync::Arc;

use ucs::Span;
use uct::Access;
use wireup::Link;

use super::{
    Plan, Stripe,
    keys::{self, Pins, Way},
    send_data,
};
use crate::{
    conn::{Conn, Halt, Op, OpId, Ports, Scheme},
    event::Events,
    memory::{Context, Source},
    wire::{self, Data, Note, Rtr},
};

/// A copied payload is cut no finer than this by choice.
const MIN_PIECE: usize = 8 << 10;

pub struct Push {
    receive: u64,
    plan: Plan<Way>,
    /// No piece starts at or past it.
    window: usize,
    /// It has left the queue, until the window moves.
    is_paused: bool,
    /// It ends with the lanes, and the send waits for an ATS.
    perishes: bool,
}

/// What a step of a send works with.
pub struct Lane<'a> {
    pub ports: &'a mut Ports,
    pub conn: &'a mut Conn,
    pub events: &'a Events,
    pub op: &'a mut Op,
    pub id: OpId,
    /// The receiver's number for the endpoint.
    pub channel: u64,
    pub early: &'a Arc<()>,
}

impl Push {
    pub fn new(
        (context, conn): (&Context, &Conn),
        source: &Source,
        (rtr, keys): (Rtr, Span<'_>),
        pins: &mut Pins,
    ) -> Self {
        let (len, rails) = (rtr.len as usize, conn.rails());
        let mut plan = source.whole().map_or_else(Plan::default, |data| {
            let buffer = (data.as_ptr(), len, Access::empty());
            keys::plan(context, rails, (Scheme::Put, keys), (buffer, None), pins)
        });
        if plan.stripes().is_empty() {
            let most = if rtr.window != 0 || source.is_packed() { 1 } else { usize::MAX };
            let rails = rails.iter().filter(|rail| rail.has_messages).take(most);
            plan = Plan::new(
                len,
                rails.filter_map(|it| Some((it.bandwidth, Way { link: it.link?, direct: None }))),
            );
        }
        let window = if rtr.window == 0 { usize::MAX } else { rtr.window as usize };
        let perishes = conn.has_session() && !keys.is_empty();
        Self { receive: rtr.receive, plan, window, is_paused: false, perishes }
    }

    pub fn perishes(&self) -> bool {
        self.perishes
    }

    /// Whether all of it has left.
    pub fn is_done(&self) -> bool {
        self.plan.is_done()
    }

    pub fn pause(&mut self) {
        self.is_paused = true;
    }

    /// True if it had paused, and is to be queued again.
    pub fn move_window(&mut self, window: usize) -> bool {
        self.window = window;
        std::mem::take(&mut self.is_paused)
    }

    pub fn relink(&mut self, link: Link) {
        self.plan.stripes_mut().iter_mut().for_each(|it| it.way.link = link);
    }

    /// Sends the next range on each rail. True if those were the last.
    pub fn step(&mut self, source: &mut Source, lane: Lane<'_>) -> Result<bool, Halt> {
        let (Lane { ports, conn, events, op, id, .. }, receive) = (lane, self.receive);
        let perishes = self.perishes;
        self.plan.step(|stripe: &mut Stripe<Way>| {
            let (link, len) = (stripe.way.link, stripe.end - stripe.start);
            let count = match (stripe.direct(), source.whole()) {
                (Some(_), _) if stripe.left() == 0 => {
                    let note = Note::new(Note::ATP, receive, len as u64);
                    conn.outlet(ports, link).perishing(perishes).send_note(&note)?;
                    return Ok(true);
                }
                (Some((local, to)), Some(data)) => {
                    let most = stripe.left().min(ports.attr(link.iface).limits.put_zcopy);
                    let (data, iface) =
                        (data.skip(stripe.next).take(most), ports.iface(link.iface)?);
                    op.track(iface.put_zcopy(link.ep, data, local, to, id.token()))?;
                    most
                }
                _ if stripe.next >= self.window => return Err(Halt::Window),
                _ => {
                    // With no transfer behind it, short pieces let the receiver start and finish sooner.
                    let is_alone = conn.ops() == 1 && !source.is_packed();
                    let most =
                        if is_alone { (len / 8).max(1).next_multiple_of(MIN_PIECE) } else { len };
                    let head = Data { op: receive, offset: stripe.next as u64 };
                    let mut outlet = conn.outlet(ports, link).perishing(perishes);
                    let most = outlet.room(wire::BULK_START, most.min(stripe.left()));
                    let len = source
                        .prepare(stripe.next, most, events.owner_is_here())?
                        .ok_or(Halt::Owner)?;
                    send_data(&mut outlet, head, len, |room| source.read(stripe.next, room))?
                }
            };
            Ok(stripe.advance(count) && stripe.way.direct.is_none())
        })
    }
}
