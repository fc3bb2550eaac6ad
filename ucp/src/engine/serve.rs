//! The target's side of emulated puts, gets and atomics. Key, bounds and rights are checked for
//! every piece, since the region may be unmapped at any moment.

use ucs::Span;
use uct::{Atomic, AtomicOp, Refused, Width};

use super::{
    Key, State,
    op::{Kind, Op},
    pump::Step,
    rendezvous::send_data,
    wire::{Amo, Breach, Data, Get, Note, Place, read},
};
use crate::raw::Ticket;

/// Answers that one peer may have waiting. One that obeys asks for far fewer at a time.
const MAX_ANSWERS: usize = 1 << 22;

/// An answer that leaves in order with the others.
pub enum Serve {
    Get { get: Get, sent: u64 },
    Flush { op: u64 },
}

impl State {
    pub(super) fn serve_put(&mut self, conn: Key, frame: Span<'_>) -> Result<(), Breach> {
        let (Place { region, address }, data) = read(frame)?;
        let put = self
            .context
            .0
            .regions
            .with(region, |window| Some(window.target(address, data.len())?.copy_from(data)));
        self.conns[conn].rma.refused_peer |= put.is_none();
        self.count_write(conn);
        Ok(())
    }

    pub(super) fn serve_atomic(&mut self, conn: Key, amo: Amo) -> Result<(), Breach> {
        let op = AtomicOp::ALL.get(amo.code as usize);
        let width =
            [Width::U32, Width::U64].into_iter().find(|width| width.bytes() == amo.width as usize);
        let (&op, width) = op.zip(width).ok_or("an atomic of no known kind")?;
        let atomic = Atomic { op, width, value: amo.value, compare: amo.compare };
        match self
            .context
            .0
            .regions
            .with(amo.place.region, |window| window.atomic(amo.place.address, atomic))
        {
            found if amo.op == 0 => {
                self.conns[conn].rma.refused_peer |= found.is_none();
                self.count_write(conn);
            }
            Some(found) => self.note(conn, Note::FETCHED, amo.op, found),
            None => self.note(conn, Note::REFUSED, amo.op, 0),
        }
        self.check_backlog(conn)
    }

    pub(super) fn serve_get(&mut self, conn: Key, get: Get) -> Result<(), Breach> {
        self.serve(conn, Serve::Get { get, sent: 0 })
    }

    pub(super) fn serve_flush(&mut self, conn: Key, op: u64) -> Result<(), Breach> {
        self.serve(conn, Serve::Flush { op })
    }

    fn serve(&mut self, conn: Key, serve: Serve) -> Result<(), Breach> {
        let key = self.add_op(Op::new(Kind::Serve(serve), Ticket::NONE, conn, Key::NONE));
        self.conns[conn].bulk.push_back(key);
        self.schedule(conn);
        self.check_backlog(conn)
    }

    pub(super) fn check_backlog(&self, conn: Key) -> Result<(), Breach> {
        let conn = &self.conns[conn];
        let within = conn.notes.len() + conn.bulk.len() <= MAX_ANSWERS;
        within.then_some(()).ok_or("over 4,194,304 requests without taking the answers")
    }

    pub(super) fn step_serve(&mut self, conn: Key, key: Key) -> Result<Step, Refused> {
        let conn = &mut self.conns[conn];
        let note = match &mut self.ops[key].kind {
            Kind::Serve(Serve::Get { get, sent }) => {
                let (header, left) =
                    (Data { op: get.op, offset: *sent }, (get.len - *sent) as usize);
                let served = self.context.0.regions.with(get.place.region, |window| {
                    let data = window.source(get.place.address.wrapping_add(*sent), left)?;
                    Some(send_data(&mut self.ports, conn.main, header, left, |room| {
                        _ = room.put(data)
                    }))
                });
                if let Some(count) = served {
                    *sent += count? as u64;
                    return Step::finished_if(*sent == get.len);
                }
                Note::new(Note::REFUSED, get.op, 0)
            }
            Kind::Serve(Serve::Flush { op }) => {
                Note::new(Note::FLUSHED, *op, conn.rma.refused_peer.into())
            }
            _ => return Err(Refused::Invalid),
        };
        self.ports.send_note(conn.main, &note)?;
        conn.rma.refused_peer &= note.kind != Note::FLUSHED;
        Ok(Step::Finished)
    }
}
