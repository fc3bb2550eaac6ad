//! The sender's side of a rendezvous by ranges. It registers each range that the receiver asks
//! for with the device of that rail, sends the key, and releases the range when it has been read.
//! GPU memory that the device cannot reach is staged, and the key is that of its stage.

use std::{collections::VecDeque, sync::Arc};

use ucs::Span;
use uct::{Access, Memory};
use wireup::Link;

use super::{ranges::register_range, send_data};
use crate::{
    conn::{Conn, Halt, Ports, Rail, Step},
    memory::{Context, Reachable, Reader, Source, any_part_of},
    wire::{self, Data, RangeKey, RangeRequest, Violation},
};

/// More requests than a receiver's windows hold on any number of rails.
const MAX_REQUESTS: usize = 1024;

/// What is left of a request.
struct Request {
    link: Link,
    next: usize,
    end: usize,
}

/// The contiguous bytes up to `end` that leave next.
struct Next {
    end: usize,
    /// Their registration, and whether it is theirs alone. Without one they leave as data.
    memory: Option<(Arc<Memory>, bool)>,
    gpu: Option<Reachable>,
}

impl Next {
    /// The start of a request for GPU memory. The request after it is on its way meanwhile.
    fn on_gpu(
        context: &Context,
        reader: &mut Reader,
        requests: &VecDeque<Request>,
    ) -> ucs::Result<Self> {
        let Request { link, next, end } = requests[0];
        let bytes = reader.reach((context, link.iface), next..end, Access::REMOTE_READ)?;
        if let Some(later) = requests.get(1).filter(|_| bytes.is_staged() && bytes.range.end == end)
        {
            reader.prefetch(later.next..later.end)?;
        }
        let may_have_key = bytes.range.len() >= wire::MIN_KEYED || bytes.range.end == end;
        let memory =
            bytes.memory.clone().filter(|_| may_have_key).map(|it| (it, bytes.is_staged()));
        Ok(Self { end: bytes.range.end, memory, gpu: Some(bytes) })
    }
}

/// It is in the connection's queue of transfers exactly while it is not idle.
#[derive(Default)]
pub struct Lender {
    receive: u64,
    requests: VecDeque<Request>,
    /// The bytes that have been asked for.
    asked: usize,
    next: Option<Next>,
    /// The ranges that have been registered or staged, until they are read.
    pinned: Vec<Next>,
    /// The registrations of mapped memory whose keys have left.
    mapped: Vec<Arc<Memory>>,
}

impl Lender {
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Takes a request for some of the `len` bytes of the payload.
    pub fn on_request(
        &mut self,
        rails: &[Rail],
        len: usize,
        request: RangeRequest,
    ) -> Result<(), Violation> {
        let (next, count) = (request.offset as usize, request.len as usize);
        let is_within = (1..=len - self.asked).contains(&count) && next <= len - count;
        let rail = rails.get(request.rail as usize).filter(|rail| rail.has_messages);
        let link = rail
            .and_then(|rail| rail.link)
            .filter(|_| is_within && self.requests.len() < MAX_REQUESTS);
        let link = link.ok_or("a request for a range that fits no RTS")?;
        self.requests.push_back(Request { link, next, end: next + count });
        (self.receive, self.asked) = (request.receive, self.asked + count);
        Ok(())
    }

    /// The lanes are gone. A receiver that has asked for anything will ask for a copy instead.
    pub fn forget_requests(&mut self) {
        (self.requests, self.next) = (VecDeque::new(), None);
    }

    /// The receiver has read the range that ends here.
    pub fn on_ack(&mut self, end: u64) {
        self.pinned.retain(|range| range.end as u64 != end);
    }

    /// Sends the next key, or the next frame of a range that has none.
    pub fn step(
        &mut self,
        (context, ports, conn): (&Context, &mut Ports, &mut Conn),
        source: &mut Source,
    ) -> Result<Step, Halt> {
        if let Some(reader) = source.as_gpu().filter(|_| self.next.is_none())
            && !self.is_idle()
        {
            self.next = Some(Next::on_gpu(context, reader, &self.requests)?);
        }
        let Some(request) = self.requests.front_mut() else { return Ok(Step::Done) };
        let (link, offset, mut is_slow) = (request.link, request.next, false);
        let piece = match self.next.as_ref().and_then(|next| next.gpu.as_ref()) {
            Some(bytes) => bytes.span(offset),
            None => source.lasting_piece(offset).take(request.end - offset),
        };
        let next = self.next.get_or_insert_with(|| {
            let (end, from) = (offset + piece.len(), conn.protocols().rendezvous_zcopy);
            let range = ((piece.as_ptr(), piece.len()), Access::REMOTE_READ, from);
            let before = || {
                is_slow = true;
                conn.cork(ports, false);
            };
            let may_have_key = piece.len() >= wire::MIN_KEYED || end == request.end;
            Next {
                end,
                memory: may_have_key
                    .then(|| register_range((context, link.iface), range, before))
                    .flatten(),
                gpu: None,
            }
        });
        let mut outlet = conn.outlet(ports, link).perishing(true);
        if let Some((memory, is_own)) = &next.memory {
            let range = RangeKey {
                receive: self.receive,
                offset: offset as u64,
                len: piece.len() as u64,
                address: piece.as_ptr().addr() as u64,
                needs_ack: (*is_own).into(),
            };
            outlet.send_whole(wire::RANGE_KEY, &range, Span::from(memory.key()))?;
            request.next = next.end;
        } else {
            let len = any_part_of(outlet.room(wire::BULK_START, piece.len()));
            let head = Data { op: self.receive, offset: offset as u64 };
            request.next += send_data(&mut outlet, head, len, |room| _ = room.put(piece))?;
        }
        match self.next.take_if(|next| next.end == request.next) {
            Some(range @ Next { memory: Some((_, true)), .. }) => {
                is_slow |= range.gpu.is_some();
                self.pinned.push(range)
            }
            Some(Next { memory: Some((memory, false)), .. })
                if !self.mapped.iter().rev().take(8).any(|it| Arc::ptr_eq(it, &memory)) =>
            {
                self.mapped.push(memory)
            }
            _ => {}
        }
        self.requests.pop_front_if(|request| request.next == request.end);
        Ok(match (self.is_idle(), is_slow) {
            (true, _) => Step::Done,
            (_, true) => Step::Yields,
            _ => Step::Again,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conn::rig::Rig;

    #[test]
    fn requests_stay_within_the_payload_its_rails_and_their_number() {
        let (rig, mut lender) = (Rig::new(2), Lender::default());
        let mut ask = |offset, len, rail| {
            let request = RangeRequest { offset, len, rail, ..RangeRequest::default() };
            lender.on_request(rig.net.conns[rig.conn].rails(), 5000, request).is_ok()
        };
        for (offset, len, rail) in
            [(0, 0, 0), (0, 5001, 0), (4001, 1000, 0), (u64::MAX, 2, 0), (0, 1, 2)]
        {
            assert!(!ask(offset, len, rail), "{len} bytes at {offset} on rail {rail}");
        }
        assert!(ask(2000, 3000, 1) && !ask(0, 2001, 0), "all together cover it once");
        assert_eq!((0..2000).filter(|&offset| ask(offset, 1, 0)).count(), MAX_REQUESTS - 1);
    }
}
