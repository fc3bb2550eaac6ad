//! Streams: ordered bytes between paired endpoints.
//!
//! Bytes are sent eagerly. A receiver that is over its budget pulls instead: the sender goes on
//! only as far as a waiting receive needs.

use std::collections::VecDeque;

use ucs::{Error, Result, Span, Status};
use uct::{Flow, LocalKey, Refused};

use super::{
    Key, State,
    conn::Detour,
    endpoint::{Holder, closed},
    op::{Kind, Op, canceled, done_now, token, track},
    port::piece_of,
    pump::Step,
    wire::{self, Breach, Note, read},
};
use crate::raw::{Done, EndpointId, Posted, Source, Target, Ticket};

/// The least that one pull asks for.
const MIN_PULL: usize = 64 << 10;

/// Frames of up to this length are taken in batches even if no receive waits: a second copy costs
/// less than a progress call for each.
const SHORT_FRAME: u64 = 256;
/// A batch ends at this many unread bytes, so that a slow reader slows its sender.
const READ_AHEAD: usize = 4 << 10;

/// A stream send.
pub struct Append {
    source: Source,
    sent: usize,
}

struct Reader {
    ticket: Ticket,
    target: Target,
    unit: usize,
    got: usize,
}

#[derive(Default)]
pub struct Stream {
    /// Unread from `head` on. Empty while a reader waits.
    bytes: Vec<u8>,
    head: usize,
    readers: VecDeque<Reader>,
    received: u64,
    pulled: u64,
    /// Why no more will come.
    ended: Option<Error>,
    /// Whether it is in `State::readable`.
    listed: bool,

    sent: u64,
    /// How far a throttling peer has pulled.
    allowed: u64,
    /// Sends that wait for a pull.
    parked: Vec<Key>,
}

impl Reader {
    /// Takes whole units from `bytes`, or all of them if they do not complete one. Returns how many
    /// bytes it took, and whether it is finished.
    #[inline(always)]
    fn take(&mut self, bytes: Span<'_>) -> (usize, bool) {
        let reach = (self.got + bytes.len()).min(self.target.capacity());
        let finished = reach >= self.unit;
        // A division is slow, and most receives want one unit, or units of one byte.
        let spare = if reach > self.unit && self.unit > 1 { reach % self.unit } else { 0 };
        let count = reach - spare - self.got;
        self.target.write(self.got, bytes.take(count));
        self.got += count;
        (count, finished)
    }

    #[inline(always)]
    fn done(self, error: Option<Error>) -> Done {
        Done { len: self.got, staged: self.target.into_staged(), ..Done::new(self.ticket, error) }
    }
}

impl State {
    #[inline(always)]
    fn stream(&mut self, key: Key) -> Option<&mut Stream> {
        self.endpoints.get_mut(key)?.stream.as_deref_mut()
    }

    /// The stream of an endpoint that the user may still read.
    #[inline(always)]
    fn users_stream(&mut self, id: EndpointId) -> Result<&mut Stream> {
        let endpoint =
            self.endpoints.get_mut(id.0).filter(|it| it.closing.is_none()).ok_or_else(closed)?;
        Ok(endpoint.stream.get_or_insert_default())
    }

    #[inline(always)]
    pub fn stream_send_quick(&mut self, id: EndpointId, data: Span<'_>) -> bool {
        let Some(endpoint) = self.endpoints.get(id.0) else { return false };
        let (channel, len) = (endpoint.peer_channel(), data.len() as u64);
        let sent = endpoint.stream.as_ref().is_some_and(|stream| stream.parked.is_empty())
            && len > 0
            && self.send_quick(id, data.len(), |ports, conn| {
                (!conn.throttled).then_some(()).ok_or(Refused::Full)?;
                ports
                    .send_word(conn.main, wire::STREAM, channel, data)
                    .map(|()| conn.counters.bytes_sent += len)
            });
        if let Some(stream) = self.stream(id.0).filter(|_| sent) {
            stream.sent += len;
        }
        sent
    }

    pub fn stream_send(
        &mut self,
        id: EndpointId,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (conn, len) = (self.route(id)?, source.len());
        // The quick way needs the stream to exist.
        self.users_stream(id)?;
        if len == 0 || source.whole().is_some_and(|data| self.stream_send_quick(id, data)) {
            return done_now(ticket);
        }
        self.post(Op::new(Kind::Stream(Append { source, sent: 0 }), ticket, conn, id.0), len)
    }

    pub(super) fn step_stream(&mut self, conn: Key, key: Key) -> Result<Step, Refused> {
        let (conn, op) = (&mut self.conns[conn], &mut self.ops[key]);
        let endpoint = &mut self.endpoints[op.endpoint];
        let (channel, stream) = (endpoint.peer_channel(), endpoint.stream.get_or_insert_default());
        let Kind::Stream(Append { source, sent }) = &mut op.kind else {
            return Err(Refused::Invalid);
        };
        let allowed = if conn.throttled {
            stream.allowed.saturating_sub(stream.sent) as usize
        } else {
            usize::MAX
        };
        if allowed == 0 || !stream.parked.is_empty() {
            stream.parked.push(key);
            return Ok(Step::Parked);
        }
        let (link, left) = (conn.main, (source.len() - *sent).min(allowed));
        let count = if let Some(data) =
            source.whole().filter(|_| left >= conn.protocols.eager_zcopy)
        {
            let data =
                data.skip(*sent).take(left.min(self.ports.attr(link.iface).limits.am_zcopy - 8));
            let (iface, header) = (self.ports.iface(link.iface)?, channel.to_le_bytes());
            track(
                &mut op.tokens,
                iface.am_zcopy(
                    link.ep,
                    wire::STREAM,
                    &header,
                    data,
                    LocalKey::default(),
                    token(key),
                ),
            )?;
            data.len()
        } else {
            self.ports.send(link, wire::STREAM, &channel, piece_of(left), |room| {
                source.read(*sent, room)
            })?
        };
        op.started = true;
        *sent += count;
        stream.sent += count as u64;
        conn.counters.bytes_sent += count as u64;
        Step::finished_if(*sent == source.len())
    }

    pub(super) fn on_pull(&mut self, conn: Key, channel: u64, allowed: u64) {
        if let Some(key) = self.channel(conn, channel, false) {
            let stream = self.endpoints[key].stream.get_or_insert_default();
            stream.allowed = stream.allowed.max(allowed);
            self.resume_stream(key);
        }
    }

    /// Puts an endpoint's parked sends back where they were: ahead of its later ones.
    pub(super) fn resume_stream(&mut self, key: Key) {
        let parked =
            self.stream(key).map(|stream| std::mem::take(&mut stream.parked)).unwrap_or_default();
        let conn_key = self.endpoints[key].conn;
        if let Some(conn) = self.conns.get_mut(conn_key).filter(|_| !parked.is_empty()) {
            parked.into_iter().rev().for_each(|op| conn.ordered.push_front(op));
            conn.detour.insert(Detour::QUEUED);
            self.schedule(conn_key);
        }
    }

    /// Lets a throttled sender go on if a receive waits for it.
    #[inline(always)]
    pub(super) fn pull(&mut self, key: Key) {
        if self.budget.exceeded {
            self.pull_past_budget(key);
        }
    }

    #[cold]
    fn pull_past_budget(&mut self, key: Key) {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        let (conn, channel) = (endpoint.conn, endpoint.peer_channel());
        let Some(stream) = endpoint.stream.as_deref_mut() else { return };
        let Some(reader) = stream.readers.front().filter(|_| stream.pulled <= stream.received)
        else {
            return;
        };
        let pulled =
            stream.received.saturating_add((reader.unit - reader.got).max(MIN_PULL) as u64);
        stream.pulled = pulled;
        self.note(conn, Note::PULL, channel, pulled);
    }

    pub(super) fn on_stream(&mut self, conn: Key, frame: Span<'_>) -> Result<Flow, Breach> {
        let (channel, mut bytes) = read::<u64>(frame)?;
        let len = bytes.len() as u64;
        let counters = &mut self.conns[conn].counters;
        counters.bytes_received = counters.bytes_received.wrapping_add(len);
        let open =
            self.channel(conn, channel, false).filter(|key| self.endpoints[*key].closing.is_none());
        let Some(key) = open else {
            // Nobody will read or pull, and the sender must not wait for that.
            if self.conns[conn].throttling {
                self.note(conn, Note::PULL, channel ^ (channel >> 63), u64::MAX);
            }
            return Ok(Flow::More);
        };
        let (mut stream, mut has_served) =
            (self.endpoints[key].stream.take().unwrap_or_default(), false);
        stream.received += len;
        while let Some(reader) = stream.readers.front_mut().filter(|_| !bytes.is_empty()) {
            let (count, finished) = reader.take(bytes);
            bytes = bytes.skip(count);
            if let Some(reader) = stream.readers.pop_front_if(|_| finished) {
                self.report(reader.done(None));
                has_served = true;
            }
        }
        bytes.append_to(&mut stream.bytes);
        let unread = stream.bytes.len() - stream.head;
        let is_enough = if len > SHORT_FRAME { has_served } else { unread >= READ_AHEAD };
        let stops = is_enough && stream.readers.is_empty() && !self.pace.draining;
        self.endpoints[key].stream = Some(stream);
        self.pull(key);
        if !bytes.is_empty() {
            self.note_readable(key);
            self.charge(conn, bytes.len())?;
        }
        Ok(if stops { Flow::Enough } else { Flow::More })
    }

    pub fn stream_recv(
        &mut self,
        id: EndpointId,
        target: Target,
        unit: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (stream, capacity) = (self.users_stream(id)?, target.capacity());
        if capacity == 0 {
            return Ok(Posted::Done(Reader { ticket, target, unit, got: 0 }.done(None)));
        }
        if !(1..=capacity).contains(&unit) {
            let cause = format!("a buffer of {capacity} bytes holds no unit of {unit}");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let mut reader = Reader { ticket, target, unit, got: 0 };
        let (count, finished) = reader.take(stream.bytes[stream.head..].into());
        stream.head += count;
        if stream.head > stream.bytes.len() / 2 {
            stream.bytes.drain(..std::mem::take(&mut stream.head));
            stream.bytes.shrink_to((2 * stream.bytes.len()).max(MIN_PULL));
        }
        let posted = if finished || stream.ended.is_some() {
            Posted::Done(reader.done(stream.ended.clone().filter(|_| !finished)))
        } else {
            stream.readers.push_back(reader);
            Posted::Pending
        };
        self.after_reading(id.0, count);
        Ok(posted)
    }

    pub fn stream_take(&mut self, id: EndpointId) -> Result<Vec<u8>> {
        let stream = self.users_stream(id)?;
        let mut bytes = std::mem::take(&mut stream.bytes);
        bytes.drain(..std::mem::take(&mut stream.head));
        if let Some(error) = stream.ended.as_ref().filter(|_| bytes.is_empty()) {
            return Err(error.clone());
        }
        self.after_reading(id.0, bytes.len());
        Ok(bytes)
    }

    #[inline(always)]
    fn after_reading(&mut self, key: Key, count: usize) {
        self.refund(count);
        self.note_readable(key);
        self.pull(key);
        if self.pace.has_work {
            self.follow_up();
            self.pace.rouse();
        }
    }

    pub(super) fn has_unread(&self, key: Key) -> bool {
        let stream = self.endpoints.get(key).and_then(|endpoint| endpoint.stream.as_ref());
        stream.is_some_and(|stream| stream.head < stream.bytes.len())
    }

    pub(super) fn note_readable(&mut self, key: Key) {
        if self.has_unread(key)
            && self.endpoints[key].holder == Holder::User
            && self.stream(key).is_some_and(|stream| !std::mem::replace(&mut stream.listed, true))
        {
            self.readable.push_back(key);
        }
    }

    pub fn stream_poll(&mut self) -> Option<EndpointId> {
        loop {
            let key = self.readable.pop_front()?;
            self.stream(key).into_iter().for_each(|stream| stream.listed = false);
            if self.has_unread(key) {
                return Some(EndpointId(key));
            }
        }
    }

    pub(super) fn cancel_stream_recv(&mut self, key: Key, ticket: Ticket) -> bool {
        let Some(Stream { readers, .. }) = self.stream(key) else { return false };
        let place = readers.iter().position(|reader| reader.ticket == ticket && reader.got == 0);
        place.and_then(|place| readers.remove(place)).is_some()
    }

    /// No more bytes will come. Those that are here can still be read.
    pub(super) fn end_stream(&mut self, key: Key, error: &Error) {
        let stream = self.endpoints[key].stream.get_or_insert_default();
        stream.ended.get_or_insert_with(|| error.clone());
        stream.allowed = u64::MAX;
        for reader in std::mem::take(&mut stream.readers) {
            self.report(reader.done(Some(error.clone())));
        }
        self.resume_stream(key);
    }

    /// Gives up reading: cancels the receives and frees the bytes.
    pub(super) fn drop_stream(&mut self, key: Key) {
        let Some(stream) = self.stream(key) else { return };
        let (readers, listed) =
            (std::mem::take(&mut stream.readers), std::mem::take(&mut stream.listed));
        let unread = std::mem::take(&mut stream.bytes).len() - std::mem::take(&mut stream.head);
        self.refund(unread);
        if listed {
            self.readable.retain(|other| *other != key);
        }
        for reader in readers {
            self.report(reader.done(Some(canceled())));
        }
    }

    /// Moves the unread bytes that came for `from` before `to` was given its channel. The user may
    /// hold `from` to reply on, and its stream ends here.
    pub(super) fn take_over_stream(&mut self, to: Key, from: Key) {
        let mut frame = self.endpoints[to].channel.to_le_bytes().to_vec();
        let old = self.endpoints[from].stream.get_or_insert_default();
        let unread = std::mem::take(&mut old.bytes).split_off(std::mem::take(&mut old.head));
        let (allowed, ended) = (old.allowed, old.ended.clone());
        let read = old.received - unread.len() as u64;
        let cause = "the stream has passed to the endpoint that was made from the peer's address";
        self.end_stream(from, &Error::new(Status::Canceled, cause));
        let new = self.endpoints[to].stream.get_or_insert_default();
        (new.allowed, new.received) = (allowed, read);
        self.refund(unread.len());
        frame.extend(unread);
        let _within_its_limits_before = self.on_stream(self.endpoints[to].conn, frame[..].into());
        ended.inspect(|error| self.end_stream(to, error));
    }
}
