//! Short messages that have to wait: for a batch, for credit or for room. Each is one frame, and
//! needs no state of its own, so those that follow each other on an endpoint share one operation.

use ucs::{Key, Span};
use uct::Refused;

use super::send::describe;
use crate::{
    conn::{Kind, Net, Op, OpId, Ops, Ports, Step},
    request::{Done, Place, Ticket},
    status::{Census, Request, WaitsFor},
    wire::Label,
};

/// The most messages that a run takes in all.
const LONGEST: usize = 256;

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

pub struct Run {
    id: OpId,
    /// One that has left or has been cancelled has no ticket. Those from `end` on are blanks, which
    /// let a message be built in its place.
    messages: Vec<Short>,
    /// None before this place has a ticket.
    next: usize,
    end: usize,
}

#[derive(Default)]
pub struct Runs {
    ops: Ops<Run, { Kind::Run as u8 }>,
    /// The memory of the last that has ended.
    spare: Vec<Short>,
}

impl Runs {
    pub fn op(&mut self, id: OpId) -> Option<&mut Op> {
        self.ops.get(id).map(|(op, _)| op)
    }

    pub fn ops(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.ops.ops()
    }

    /// A run is listed as its first message.
    pub fn census(&mut self, census: &mut Census) {
        self.ops.census(census, |_, run| {
            let first = &run.messages[run.next.min(run.end - 1)];
            let followers = (run.end - run.next).saturating_sub(1) as u64;
            Request { followers, ..describe(first.label, first.data.len(), WaitsFor::Turn) }
        });
    }

    /// The run with this id, if it can take another of the endpoint's messages.
    #[inline(always)]
    pub fn open(&mut self, id: OpId, endpoint: Key) -> Option<&mut Run> {
        let (op, run) = self.ops.live(id)?;
        (op.endpoint() == endpoint && run.end < LONGEST).then_some(run)
    }

    /// Begins a run, which the caller queues.
    pub fn add(&mut self, net: &mut Net, conn: Key, endpoint: Key, first: Short) -> OpId {
        net.begin(conn, endpoint);
        let mut run = Run {
            id: self.ops.next_id(),
            messages: std::mem::take(&mut self.spare),
            next: 0,
            end: 0,
        };
        run.push(first);
        self.ops.add(Op::new(Ticket::NONE, conn, endpoint), || run)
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
        for message in &mut run.messages[run.next..run.end] {
            if !conn.has_credit() {
                return Ok(Step::Again);
            } else if !message.ticket.is_none() {
                let head = message.label.head(message.header[..].into(), channel, 0);
                let sent = conn.send(ports, head, message.data);
                if sent == Err(Refused::Invalid) {
                    conn.send_in_pieces(head, message.data)?;
                } else {
                    sent?;
                }
                net.events.complete(std::mem::take(&mut message.ticket), Done::default());
                *count += 1;
                sent.map_err(|_| Refused::Full)?;
            }
            run.next += 1;
        }
        self.complete(net, id);
        // The caller counts this step.
        *count = count.saturating_sub(1);
        Ok(Step::Done)
    }

    /// Takes out the message with this number, and leaves its request to the caller.
    pub fn cancel(&mut self, net: &mut Net, id: OpId, number: u32) {
        let (_, run) = self.ops.get(id).expect("its message has not left");
        std::mem::take(&mut run.messages[number as usize].ticket).set_place(Place::Nowhere);
        run.next +=
            run.messages[run.next..run.end].iter().take_while(|it| it.ticket.is_none()).count();
        if run.next == run.end {
            self.complete(net, id);
        }
    }

    /// Ends a run, and with its error the messages that are left.
    pub fn complete(&mut self, net: &mut Net, id: OpId) {
        let Some((mut op, mut run)) = self.ops.remove(id) else { return };
        let (_, error) = net.end(&mut op);
        for message in &mut run.messages[..run.end] {
            message.header = Box::default();
            if !message.ticket.is_none() {
                net.events.complete(std::mem::take(&mut message.ticket), Done::new(error.clone()));
            }
        }
        self.spare = run.messages;
    }
}

impl Run {
    /// The message must have a request.
    #[inline(always)]
    pub fn push(&mut self, message: Short) {
        if self.end >= self.messages.len() {
            self.grow();
        }
        message.ticket.set_place(Place::Run(self.end as u32, self.id.0));
        self.messages[self.end] = message;
        self.end += 1;
    }

    #[cold]
    fn grow(&mut self) {
        self.messages.push(Short::new(Label::STREAM, Span::EMPTY, Span::EMPTY, Ticket::NONE));
    }
}
