//! Short messages that have to wait: for a batch, for credit or for room. Each is one frame, and
//! needs no state of its own, so those that follow each other on an endpoint share one operation.

use std::collections::VecDeque;

use ucs::{Key, Span};
use uct::Refused;

use crate::{
    conn::{Kind, Net, Op, OpId, Ops, Ports, Step},
    request::{Done, Place, Ticket},
    wire::Label,
};

/// The most messages that a run takes in all.
const LONGEST: u32 = 256;

pub struct Short {
    label: Label,
    header: Box<[u8]>,
    data: Span<'static>,
    ticket: Ticket,
}

impl Short {
    #[inline]
    pub fn new(label: Label, header: Span<'_>, data: Span<'static>, ticket: Ticket) -> Self {
        let header = if header.is_empty() { Box::default() } else { header.to_vec().into() };
        Self { label, header, data, ticket }
    }
}

#[derive(Default)]
struct Run {
    /// One that has been cancelled has no ticket.
    messages: VecDeque<Short>,
    /// How many it has taken.
    taken: u32,
}

#[derive(Default)]
pub struct Runs {
    ops: Ops<Run, { Kind::Run as u8 }>,
    /// The memory of the last that has ended.
    spare: VecDeque<Short>,
}

impl Runs {
    pub fn op(&mut self, id: OpId) -> Option<&mut Op> {
        self.ops.get(id).map(|(op, _)| op)
    }

    pub fn ops(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.ops.ops()
    }

    /// Adds a message that has a request to the run `last`, if that can take it. Otherwise it
    /// begins a run, which the caller queues.
    #[inline(always)]
    pub fn add(
        &mut self,
        net: &mut Net,
        (conn, endpoint): (Key, Key),
        last: Option<OpId>,
        message: Short,
    ) -> Option<OpId> {
        let takes_it =
            |(op, run): &(&mut Op, &mut Run)| op.endpoint() == endpoint && run.taken < LONGEST;
        if let Some((id, (_, run))) =
            last.zip(last.and_then(|id| self.ops.live(id)).filter(takes_it))
        {
            run.push(id, message);
            return None;
        }
        Some(self.begin(net, Op::new(Ticket::NONE, conn, endpoint), message))
    }

    #[inline(never)]
    fn begin(&mut self, net: &mut Net, op: Op, message: Short) -> OpId {
        net.begin(op.conn(), op.endpoint());
        let id = self.ops.add(op, || Run { messages: std::mem::take(&mut self.spare), taken: 0 });
        self.ops.get(id).into_iter().zip([message]).for_each(|((_, run), it)| run.push(id, it));
        id
    }

    /// Sends as many as there is credit and room for, and adds them to `count`.
    pub fn step(
        &mut self,
        net: &mut Net,
        ports: &mut Ports,
        id: OpId,
        count: &mut usize,
    ) -> Result<Step, Refused> {
        let Some((op, run)) = self.ops.live(id) else { return Ok(Step::Done) };
        let (conn, channel) =
            (&mut net.conns[op.conn()], net.endpoints[op.endpoint()].peer_channel());
        while let Some(message) = run.messages.front_mut() {
            if !conn.has_credit() {
                return Ok(Step::Again);
            } else if !message.ticket.is_none() {
                conn.send(
                    ports,
                    message.label.head(message.header[..].into(), channel, 0),
                    message.data,
                )?;
                net.events.complete(std::mem::take(&mut message.ticket), Done::default());
                *count += 1;
            }
            run.messages.pop_front();
        }
        self.complete(net, id);
        // The caller counts this step.
        *count = count.saturating_sub(1);
        Ok(Step::Done)
    }

    /// Takes out the message with this number, and leaves its request to the caller.
    pub fn cancel(&mut self, net: &mut Net, id: OpId, number: u32) {
        let (_, run) = self.ops.get(id).expect("its message has not left");
        let place = run.messages.len() - (run.taken - number) as usize;
        std::mem::take(&mut run.messages[place].ticket).set_place(Place::Nowhere);
        while run.messages.pop_front_if(|message| message.ticket.is_none()).is_some() {}
        if run.messages.is_empty() {
            self.complete(net, id);
        }
    }

    /// Ends a run, and with its error the messages that are left.
    pub fn complete(&mut self, net: &mut Net, id: OpId) {
        let Some((mut op, mut run)) = self.ops.remove(id) else { return };
        let (_, error) = net.end(&mut op);
        run.messages
            .drain(..)
            .for_each(|it| net.events.complete(it.ticket, Done::new(error.clone())));
        self.spare = run.messages;
    }
}

impl Run {
    #[inline(always)]
    fn push(&mut self, id: OpId, message: Short) {
        message.ticket.set_place(Place::Run(self.taken, id.0));
        self.messages.push_back(message);
        self.taken += 1;
    }
}
