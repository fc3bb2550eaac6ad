//! Reading a socket: messages go to the sink, and the peer's puts, gets and atomics are served.
//!
//! Frames are read into the inbox, many at once. The payload of a put or a get that is not there
//! yet is read straight to where it belongs, unless it has to be decrypted and checked first.

use std::io;

use ucs::{Error, Result, Span, SpanMut, Status};

use super::{
    Common,
    conn::{Awaited, Conn, Expect},
    frame::{Extent, Frame, MAX_COPIED_GET, Malformed},
    outbox::Source,
    sys,
};
use crate::{
    EpId, Event, Flow, Sink,
    registry::{Table, refusal},
    socket::gone,
    tls::MAX_RECORD,
};

/// What one read asks for when nothing is known of what comes.
const READ: usize = 64 << 10;
/// What it asks for beyond a long payload, after which another one is likely.
const PEEK: usize = 512;
/// The most of one payload in one read.
const MAX_PIECE: usize = 4 << 20;
/// The most in one read of records.
const SEALED_READ: usize = 256 << 10;
/// Reads in one call, while each finds all that it asks for.
const MAX_READS: usize = 4;

impl Conn {
    /// Reads and delivers a bounded amount, and returns how many things it did: 0 only if nothing
    /// is left. An error comes after everything that arrived.
    #[inline]
    pub fn receive(&mut self, ep: EpId, common: &mut Common, sink: &mut dyn Sink) -> Result<usize> {
        let (mut count, mut reads_left) = (0, MAX_READS);
        loop {
            let reads = !std::mem::take(&mut self.backlog);
            if reads {
                let Some(filled) = self.read(common)? else { break };
                reads_left = if filled { reads_left - 1 } else { 0 };
            }
            count += self.deliver(ep, common, sink)?.max(reads.into());
            if self.backlog || reads_left == 0 {
                break;
            }
            self.inbox.release(&mut common.spares);
        }
        self.inbox.release(&mut common.spares);
        Ok(count)
    }

    /// `None` if nothing came, and otherwise whether there may be more.
    #[inline(always)]
    fn read(&mut self, common: &mut Common) -> Result<Option<bool>> {
        if self.sealed.is_some() {
            return self.read_sealed(common);
        }
        if self.inbox.len() > 0 || !matches!(self.expect, Expect::Frame) {
            return self.read_rest(common);
        }
        let read = sys::recv(&self.wire.socket, None, self.inbox.room(READ, &mut common.spares));
        Ok(self.check_read(read)?.inspect(|&count| self.inbox.commit(count)).map(|it| it == READ))
    }

    /// The same in the middle of a frame.
    #[inline(never)]
    fn read_rest(&mut self, common: &mut Common) -> Result<Option<bool>> {
        self.inbox.compact();
        let table = matches!(self.expect, Expect::Put(_)).then(|| common.registry.read());
        let direct = destination(self.expect, table.as_deref(), &mut self.awaited);
        let direct = direct.map(|room| room.take(MAX_PIECE));
        let direct_len = direct.as_ref().map_or(0, SpanMut::len);
        let beyond = match Frame::parse(self.inbox.bytes()) {
            _ if direct_len > 0 => PEEK,
            Ok(Some((Frame::Message { len, .. }, size))) if len > READ / 2 => {
                size + len - self.inbox.len() + PEEK
            }
            _ => READ,
        };
        let room = self.inbox.room(beyond, &mut common.spares);
        let read = sys::recv(&self.wire.socket, direct, room);
        let Some(count) = self.check_read(read)? else { return Ok(None) };
        self.advance(count.min(direct_len));
        self.inbox.commit(count.saturating_sub(direct_len));
        Ok(Some(count == direct_len + beyond))
    }

    /// The same for records. After a forged one, what came before is delivered and the next read fails.
    #[inline(never)]
    fn read_sealed(&mut self, common: &mut Common) -> Result<Option<bool>> {
        let Some(sealed) = self.sealed.as_mut().filter(|it| !it.is_forged()) else {
            return Err(self.forged());
        };
        let mut len = READ;
        if self.inbox.len() > 0 || self.expect != Expect::Frame {
            self.inbox.compact();
            let missing = match (self.expect, Frame::parse(self.inbox.bytes())) {
                (Expect::Put(Extent { len, .. }) | Expect::Data(len), _) => len,
                (_, Ok(Some((Frame::Message { len, .. }, size)))) => size + len - self.inbox.len(),
                _ => 0,
            };
            // What is read beyond a message has to be moved.
            len = (missing.min(SEALED_READ) + MAX_RECORD).max(READ);
        }
        let read = sealed.recv(&self.wire.socket, &mut self.inbox, len, &mut common.spares);
        if sealed.is_forged() {
            self.broken = Some(self.forged());
        }
        Ok(self.check_read(read)?.map(|count| count == len))
    }

    #[cold]
    fn forged(&self) -> Error {
        let cause =
            format!("a TLS record from {} was altered, repeated or lost on its way", self.name);
        Error::new(Status::ConnectionReset, cause)
    }

    #[inline(always)]
    fn check_read(&mut self, read: io::Result<Option<usize>>) -> Result<Option<usize>> {
        match read {
            Ok(count @ (None | Some(1..))) => Ok(count),
            ended => Err(self.read_error(ended.err())),
        }
    }

    /// With no `error`, the stream has ended.
    #[cold]
    fn read_error(&mut self, error: Option<io::Error>) -> Error {
        match error {
            Some(error) => self.liveness.explain(format_args!("receive from {}", self.name), error),
            None => self.broken.take().unwrap_or_else(|| gone(&self.name)),
        }
    }

    /// Notes that `count` bytes of the expected payload are in place.
    fn advance(&mut self, count: usize) {
        let left = match &mut self.expect {
            Expect::Frame => return,
            Expect::Put(to) => {
                to.advance(count);
                to.len
            }
            Expect::Data(left) => {
                if let Some(Awaited::Get { into, .. }) = self.awaited.front_mut() {
                    *into = std::mem::replace(into, SpanMut::from(&mut [0_u8; 0][..])).skip(count);
                }
                *left -= count;
                *left
            }
        };
        if left == 0 {
            self.expect = Expect::Frame;
        }
    }

    /// Acts on the whole frames in the inbox, and returns how many there were.
    #[inline(always)]
    fn deliver(&mut self, ep: EpId, common: &mut Common, sink: &mut dyn Sink) -> Result<usize> {
        let mut count = 0;
        loop {
            if !matches!(self.expect, Expect::Frame) && !self.copy_payload(common) {
                return Ok(count);
            }
            let bytes = self.inbox.bytes();
            match Frame::parse(bytes).map_err(|bad| self.blame(&bad))? {
                None => return Ok(count),
                Some((Frame::Message { id, len }, size)) => {
                    let Some(data) = bytes.get(size..size + len) else { return Ok(count) };
                    let flow = sink.am(ep, id, data.into());
                    self.inbox.consume(size + len);
                    if flow == Flow::Enough && self.inbox.len() > 0 {
                        self.backlog = true;
                        return Ok(count + 1);
                    }
                }
                Some((frame, size)) => {
                    self.inbox.consume(size);
                    self.serve(frame, common, sink).map_err(|bad| self.blame(&bad))?;
                }
            }
            count += 1;
        }
    }

    /// Takes what the inbox holds of the expected payload. True if that was all of it.
    #[inline(never)]
    fn copy_payload(&mut self, common: &Common) -> bool {
        let (Expect::Put(Extent { len, .. }) | Expect::Data(len)) = self.expect else {
            return true;
        };
        let data = Span::from(self.inbox.bytes()).take(len);
        let table = matches!(self.expect, Expect::Put(_)).then(|| common.registry.read());
        match destination(self.expect, table.as_deref(), &mut self.awaited) {
            Some(mut room) => _ = room.copy_from(data),
            None => {
                // What is left of it could lie within bounds, so spoil the key.
                self.expect = Expect::Put(Extent { key: 0, address: 0, len });
                self.refused = true;
            }
        }
        let count = data.len();
        self.inbox.consume(count);
        self.advance(count);
        count == len
    }

    #[inline(never)]
    fn serve(
        &mut self,
        frame: Frame,
        common: &mut Common,
        sink: &mut dyn Sink,
    ) -> Result<(), Malformed> {
        let spares = &mut common.spares;
        let mut reply = None;
        match frame {
            Frame::Message { .. } | Frame::Padding(_) => {}
            Frame::Put(to) => self.expect = Expect::Put(to),
            Frame::Get(from) => {
                let table = common.registry.read();
                let data = table.window(from.key).and_then(|it| it.source(from.address, from.len));
                match data {
                    None => {}
                    Some(data) if from.len <= MAX_COPIED_GET => {
                        self.outbox.push(Frame::Data(from.len), from.len, spares).put(data);
                    }
                    Some(data) => {
                        self.outbox.align(8, data, spares);
                        self.outbox.push(Frame::Data(from.len), 0, spares);
                        self.outbox.lend(Source::Registered(from));
                    }
                }
                reply = Some(data.map(|_| 0));
            }
            Frame::Atomic { key, address, atomic, fetch } => {
                let table = common.registry.read();
                let earlier = table.window(key).and_then(|window| window.atomic(address, atomic));
                self.refused |= earlier.is_none() && !fetch;
                reply = fetch.then_some(earlier);
            }
            Frame::Flush => reply = Some((!std::mem::take(&mut self.refused)).then_some(0)),
            Frame::Ping => _ = self.wire.socket.set_tcp_quickack(true),
            Frame::Data(len) => match self.awaited.front() {
                Some(Awaited::Get { into, .. }) if into.len() == len => {
                    self.expect = Expect::Data(len);
                }
                _ => return Err(Malformed("data that no get asked for")),
            },
            Frame::Reply(value) => {
                let token = match self.awaited.front() {
                    Some(Awaited::Get { into, .. }) if value.is_some() && !into.is_empty() => {
                        return Err(Malformed("a reply to a get without its data"));
                    }
                    Some(&Awaited::Get { is_lazy, token, .. }) => {
                        self.lazy_gets -= usize::from(is_lazy);
                        token
                    }
                    Some(&Awaited::Other(token)) => token,
                    Some(Awaited::Receipt) => {
                        self.awaited.pop_front();
                        return Ok(());
                    }
                    None => return Err(Malformed("a reply to no request")),
                };
                self.awaited.pop_front();
                // A flush is reported after the payloads that it covers.
                common.events.drain(..).for_each(|event| sink.event(event));
                sink.event(Event::Completed(token, value.ok_or_else(|| refusal(&self.name))));
            }
        }
        if let Some(value) = reply {
            self.outbox.push(Frame::Reply(value), 0, &mut common.spares);
            if self.outbox.is_flooded() {
                return Err(Malformed("more requests than may be open"));
            }
        }
        Ok(())
    }

    #[cold]
    fn blame(&self, Malformed(what): &Malformed) -> Error {
        Error::new(Status::Protocol, format!("{} sent {what}", self.name))
    }
}

/// Where the rest of the expected payload belongs, unless that is refused.
fn destination<'a>(
    expect: Expect,
    table: Option<&'a Table>,
    awaited: &'a mut std::collections::VecDeque<Awaited>,
) -> Option<SpanMut<'a>> {
    match (expect, awaited.front_mut()) {
        (Expect::Put(to), _) => table?.window(to.key)?.target(to.address, to.len),
        (Expect::Data(_), Some(Awaited::Get { into, .. })) => Some(into.reborrow()),
        _ => None,
    }
}
