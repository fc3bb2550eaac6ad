//! Streams: ordered bytes between paired endpoints.

use ucs::{Error, Result, Span, Status};
use uct::{Flow, LocalKey, Refused};

use super::{
    Key, State,
    endpoint::{Endpoint, Holder, closed},
    line::Line,
    op::{Kind, Op, canceled, done_now, token, track},
    port::piece_of,
    pump::Step,
    wire::{self, Breach, read},
};
use crate::{
    flow::{AccountId, Held},
    raw::{Done, EndpointId, Posted, Source, Target, Ticket},
};

/// The room that a stream keeps when it has been read.
const KEEP: usize = 64 << 10;

/// Frames of up to this length are taken in batches even if no receive waits: a second copy costs
/// less than a progress call for each.
const SHORT_FRAME: usize = 256;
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
    /// Where they are held, if there are any.
    account: Option<AccountId>,
    /// Bytes that have been read and still count as held. None do once all are read.
    unreleased: usize,
    readers: Line<Reader>,
    /// Why no more will come.
    ended: Option<Error>,
    /// Whether it is in `State::readable`.
    listed: bool,
}

impl Stream {
    /// Marks bytes as read.
    #[inline(always)]
    fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.head));
            self.bytes.shrink_to((2 * self.bytes.len()).max(KEEP));
        }
    }

    fn take(&mut self, most: usize) -> Vec<u8> {
        if self.bytes.len() <= most {
            self.bytes.drain(..std::mem::take(&mut self.head));
            return std::mem::take(&mut self.bytes);
        }
        let piece = self.bytes[self.head..][..most.min(self.bytes.len() - self.head)].to_vec();
        self.advance(piece.len());
        piece
    }
}

impl Endpoint {
    /// Whether a stream receive waits.
    pub fn is_being_read(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| !stream.readers.is_empty())
    }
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
        len > 0
            && self.send_quick(id, data.len(), |ports, conn| {
                (conn.send_word(ports, wire::STREAM, channel, data))
                    .map(|()| conn.counters.bytes_sent += len)
            })
    }

    pub fn stream_send(
        &mut self,
        id: EndpointId,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (conn, len) = (self.route(id)?, source.len());
        if len == 0 || source.whole().is_some_and(|data| self.stream_send_quick(id, data)) {
            return done_now(ticket);
        }
        let append = Kind::Stream(Append { source, sent: 0 });
        self.post_message(Op::new(append, ticket, conn, id.0), len)
    }

    pub(super) fn step_stream(&mut self, conn: Key, key: Key) -> Result<Step, Refused> {
        let (conn, op) = (&mut self.conns[conn], &mut self.ops[key]);
        let channel = self.endpoints[op.endpoint].peer_channel();
        let Kind::Stream(Append { source, sent }) = &mut op.kind else {
            return Err(Refused::Invalid);
        };
        let (link, left) = (conn.main, source.len() - *sent);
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
        conn.credit.spend(8 + count);
        conn.counters.bytes_sent += count as u64;
        Step::finished_if(*sent == source.len())
    }

    pub(super) fn on_stream(&mut self, conn: Key, frame: Span<'_>) -> Result<Flow, Breach> {
        let (channel, bytes) = read::<u64>(frame)?;
        let it = &mut self.conns[conn];
        it.counters.bytes_received = it.counters.bytes_received.wrapping_add(bytes.len() as u64);
        let account = it.account;
        let open =
            self.channel(conn, channel, false).filter(|key| self.endpoints[*key].closing.is_none());
        Ok(open.map_or(Flow::More, |key| self.feed_stream(key, account, bytes)))
    }

    /// Gives bytes to the receives that wait, and keeps the rest.
    #[inline(always)]
    fn feed_stream(&mut self, key: Key, account: AccountId, mut bytes: Span<'_>) -> Flow {
        let is_short = bytes.len() <= SHORT_FRAME;
        let (mut stream, mut has_served) =
            (self.endpoints[key].stream.take().unwrap_or_default(), false);
        while let Some(reader) = stream.readers.front_mut().filter(|_| !bytes.is_empty()) {
            let (count, finished) = reader.take(bytes);
            bytes = bytes.skip(count);
            if let Some(reader) = finished.then(|| stream.readers.pop()).flatten() {
                self.report(reader.done(None));
                has_served = true;
            }
        }
        if !bytes.is_empty() {
            // A worker's connection to itself has two ends, and either may bring them.
            let unread_at = stream.account.filter(|_| stream.head < stream.bytes.len());
            let account = *stream.account.insert(unread_at.unwrap_or(account));
            self.flow.hold(account, Held::Other, bytes.len());
            bytes.append_to(&mut stream.bytes);
        }
        let unread = stream.bytes.len() - stream.head;
        let is_enough = if is_short { unread >= READ_AHEAD } else { has_served };
        let stops = is_enough && stream.readers.is_empty() && !self.pace.draining;
        self.endpoints[key].stream = Some(stream);
        if !bytes.is_empty() {
            self.note_readable(key);
        }
        if stops { Flow::Enough } else { Flow::More }
    }

    /// Whether a receive of whole units would end within its call.
    pub fn stream_is_ready(&mut self, id: EndpointId, unit: usize) -> bool {
        let is_ready = self.users_stream(id).map_or(true, |stream| {
            stream.bytes.len() - stream.head >= unit || stream.ended.is_some()
        });
        self.watch.has_probed |= !is_ready;
        is_ready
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
        stream.advance(count);
        let posted = if finished || stream.ended.is_some() {
            Posted::Done(reader.done(stream.ended.clone().filter(|_| !finished)))
        } else {
            stream.readers.push(ticket, reader);
            Posted::Pending
        };
        self.after_reading(id.0, count);
        Ok(posted)
    }

    pub fn stream_take(&mut self, id: EndpointId, most: usize) -> Result<Vec<u8>> {
        let stream = self.users_stream(id)?;
        let bytes = stream.take(most);
        if let Some(error) = stream.ended.as_ref().filter(|_| bytes.is_empty()) {
            return Err(error.clone());
        }
        self.watch.has_probed |= bytes.is_empty();
        self.after_reading(id.0, bytes.len());
        Ok(bytes)
    }

    #[inline(always)]
    fn after_reading(&mut self, key: Key, count: usize) {
        self.release_unread(key, count);
        self.note_readable(key);
        self.follow_up_for_owner();
    }

    #[inline(always)]
    fn release_unread(&mut self, key: Key, count: usize) {
        let Some(stream) = self.stream(key) else { return };
        stream.unreleased += count;
        // Flow control need not hear of every short read.
        if (stream.unreleased >= READ_AHEAD || stream.head == stream.bytes.len())
            && let (Some(account), count @ 1..) =
                (stream.account, std::mem::take(&mut stream.unreleased))
        {
            self.release_held(account, Held::Other, count);
        }
    }

    pub(super) fn has_unread(&self, key: Key) -> bool {
        let stream = self.endpoints.get(key).and_then(|endpoint| endpoint.stream.as_ref());
        stream.is_some_and(|stream| stream.head < stream.bytes.len())
    }

    pub fn note_readable(&mut self, key: Key) {
        if self.has_unread(key)
            && self.endpoints[key].holder == Holder::User
            && self.stream(key).is_some_and(|stream| !std::mem::replace(&mut stream.listed, true))
        {
            self.readable.push_back(key);
        }
    }

    pub fn stream_poll(&mut self) -> Option<EndpointId> {
        loop {
            self.watch.has_probed |= self.readable.is_empty();
            let key = self.readable.pop_front()?;
            self.stream(key).into_iter().for_each(|stream| stream.listed = false);
            if self.has_unread(key) {
                return Some(EndpointId(key));
            }
        }
    }

    pub(super) fn cancel_stream_recv(&mut self, key: Key, ticket: Ticket) -> bool {
        let Some(Stream { readers, .. }) = self.stream(key) else { return false };
        let has_begun = readers.front().is_some_and(|it| it.ticket == ticket && it.got > 0);
        !has_begun && readers.cancel(ticket).is_some()
    }

    /// No more bytes will come. Those that are here can still be read.
    pub(super) fn end_stream(&mut self, key: Key, error: &Error) {
        let stream = self.endpoints[key].stream.get_or_insert_default();
        stream.ended.get_or_insert_with(|| error.clone());
        for reader in std::mem::take(&mut stream.readers).into_values() {
            self.report(reader.done(Some(error.clone())));
        }
    }

    /// Gives up reading: cancels the receives and frees the bytes.
    pub(super) fn drop_stream(&mut self, key: Key) {
        let Some(stream) = self.stream(key) else { return };
        let (readers, listed) =
            (std::mem::take(&mut stream.readers), std::mem::take(&mut stream.listed));
        let unread = std::mem::take(&mut stream.bytes).len() - std::mem::take(&mut stream.head);
        self.release_unread(key, unread);
        if listed {
            self.readable.retain(|other| *other != key);
        }
        for reader in readers.into_values() {
            self.report(reader.done(Some(canceled())));
        }
    }

    /// Moves the unread bytes that came for `from` before `to` was given its channel. The user may
    /// hold `from` to reply on, and its stream ends here.
    pub(super) fn take_over_stream(&mut self, to: Key, from: Key) {
        let old = self.endpoints[from].stream.get_or_insert_default();
        let unread = std::mem::take(&mut old.bytes).split_off(std::mem::take(&mut old.head));
        let (account, ended) = (old.account, old.ended.clone());
        let cause = "the stream has passed to the endpoint that was made from the peer's address";
        self.end_stream(from, &Error::new(Status::Canceled, cause));
        if let Some(account) = account.filter(|_| self.endpoints[to].closing.is_none()) {
            self.feed_stream(to, account, unread[..].into());
        }
        self.release_unread(from, unread.len());
        ended.inspect(|error| self.end_stream(to, error));
    }
}
