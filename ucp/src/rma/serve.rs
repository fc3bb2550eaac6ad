//! The target's side of emulated puts, gets and atomics. Key, bounds and rights are checked for
//! every piece, since the region may be unmapped at any moment.

use std::collections::VecDeque;

use ucs::{Key, Span, SpanMut};
use uct::{Atomic, AtomicOp, Refused, Width};

use super::{bypass::Absence, gpu::Served};
use crate::{
    conn::{Net, OpId, Ports, Side, Step},
    memory::any_part_of,
    transfer::send_data,
    wire::{Amo, BULK_START, Get, Note, Place, Violation},
};

/// Answers leave in the order of their questions.
enum Answer {
    /// What is left of it.
    Get(Get),
    Flush(u64),
}

#[derive(Default)]
struct Client {
    answers: VecDeque<Answer>,
    /// A put or an atomic has been refused, and the next flush hears of that.
    was_refused: bool,
    absence: Absence,
    gpu: Option<Box<Served>>,
}

impl Client {
    #[cold]
    fn put_on_gpu(&mut self, net: &Net, place: Place, data: Span<'_>, is_last: bool) {
        self.was_refused |=
            !self.gpu.get_or_insert_default().put(&net.context, place, data, is_last);
    }
}

/// By connection.
#[derive(Default)]
pub struct Server(Side<Client>);

impl Server {
    /// `is_unattended` if the stand-in serves it for an owner that nothing would wake.
    #[inline]
    pub fn on_put(
        &mut self,
        net: &mut Net,
        conn: Key,
        place: Place,
        data: Span<'_>,
        is_unattended: bool,
    ) {
        let put =
            |window: &uct::Window| Some(window.target(place.address, data.len())?.copy_from(data));
        let client = self.0.entry(conn);
        if net.context.0.regions.with(place.region, put).is_none() {
            client.put_on_gpu(net, place, data, true);
        }
        client.absence.count_write(net, conn, is_unattended);
    }

    /// The same for a frame of a put that goes on.
    pub fn on_part(&mut self, net: &mut Net, conn: Key, place: Place, data: Span<'_>) {
        let client = self.0.entry(conn);
        client.put_on_gpu(net, place, data, false);
        client.absence.count_write(net, conn, false);
    }

    pub fn on_atomic(
        &mut self,
        net: &mut Net,
        conn: Key,
        amo: Amo,
        is_unattended: bool,
    ) -> Result<(), Violation> {
        let width =
            [Width::U32, Width::U64].into_iter().find(|it| it.bytes() == amo.width as usize);
        let (&op, width) =
            AtomicOp::ALL.get(amo.code as usize).zip(width).ok_or("an atomic of no known kind")?;
        let atomic = Atomic { op, width, value: amo.value, compare: amo.compare };
        match net.context.0.regions.atomic(amo.place.region, amo.place.address, atomic) {
            found if amo.op == 0 => {
                let client = self.0.entry(conn);
                client.was_refused |= found.is_none();
                client.absence.count_write(net, conn, is_unattended);
            }
            Some(found) => net.note(conn, Note::FETCHED, amo.op, found),
            None => net.note(conn, Note::REFUSED, amo.op, 0),
        }
        Ok(())
    }

    pub fn on_get(&mut self, net: &mut Net, conn: Key, get: Get) {
        self.0.entry(conn).answers.push_back(Answer::Get(get));
        net.queue_bulk(conn, OpId::ANSWER);
    }

    pub fn on_flush(&mut self, net: &mut Net, conn: Key, op: u64) {
        self.0.entry(conn).answers.push_back(Answer::Flush(op));
        net.queue_bulk(conn, OpId::ANSWER);
    }

    /// Sends the next frame of the connection's oldest answer.
    pub fn step(&mut self, net: &mut Net, ports: &mut Ports, conn: Key) -> Result<Step, Refused> {
        let (client, mut outlet) = (self.0.entry(conn), net.conns[conn].main_outlet(ports));
        let note = match client.answers.front_mut().ok_or(Refused::Invalid)? {
            Answer::Flush(op) => Some(Note::new(Note::FLUSHED, *op, client.was_refused.into())),
            Answer::Get(get) => {
                let (reply, left) = (get.reply, get.len as usize);
                let mut send = |data: Span<'_>| {
                    let most = outlet.room(BULK_START, data.len());
                    let fill = |room: SpanMut<'_>| _ = room.put(data);
                    send_data(&mut outlet, reply, any_part_of(most), fill)
                };
                let on_host =
                    |window: &uct::Window| window.source(get.place.address, left).map(&mut send);
                let served = net.context.0.regions.with(get.place.region, on_host).or_else(|| {
                    client.gpu.get_or_insert_default().get(&net.context, get.place, left, send)
                });
                match served.transpose()?.map(|count| count as u64) {
                    None => Some(Note::new(Note::REFUSED, get.reply.op, 0)),
                    Some(count) if count == get.len => None,
                    Some(count) => {
                        (get.place.address, get.len) = (get.place.address + count, get.len - count);
                        get.reply.offset = get.reply.offset.wrapping_add(count);
                        return Ok(Step::Again);
                    }
                }
            }
        };
        if let Some(note) = note {
            outlet.send_note(&note)?;
            client.was_refused &= note.kind != Note::FLUSHED;
        }
        client.answers.pop_front();
        if client.answers.is_empty() {
            client.answers.shrink_to(64);
        }
        Ok(Step::Done)
    }

    /// Ends the pause in which the stand-in has not told a peer that the owner is away.
    pub fn end_pause(&mut self, net: &mut Net, conn: Key) {
        if let Some(client) = self.0.get_mut(conn) {
            client.absence.end_pause(net, conn);
        }
    }

    pub fn end_conn(&mut self, conn: Key) {
        self.0.remove(conn);
    }
}
