//! The receiving side of streams: ordered bytes between paired endpoints.

use std::{collections::VecDeque, ptr::NonNull};

use ucs::{Error, Key, Result, Span, Status};

use crate::{
    conn::{Holder, Net, Side, closed},
    event::{EndpointId, Events},
    flow::{AccountId, Held},
    memory::Target,
    request::{Done, Entry, List, Place, Posted, Request, Ticket, Waiting, canceled},
    status::{self, Census, Kind, WaitsFor},
};

/// The room that a stream keeps when it has been read.
const KEEP: usize = 64 << 10;
/// Frames of up to this length are taken in batches even if no receive waits: a second copy costs
/// less than a progress call for each.
const SHORT_FRAME: usize = 256;
/// A batch ends at this many unread bytes, so that a slow reader slows its sender.
const READ_AHEAD: usize = 4 << 10;

#[derive(Clone, Copy)]
struct Reading {
    unit: usize,
    got: usize,
}

impl Entry<Reading> {
    /// Takes whole units from `bytes`, or all of them if they do not complete one. Returns how many
    /// bytes it took, and whether it is finished.
    #[inline]
    fn take(&mut self, events: &mut Events, bytes: Span<'_>) -> (usize, bool) {
        let Reading { unit, got } = self.what;
        let reach = (got + bytes.len()).min(self.target.capacity());
        // A division is slow, and most receives want one unit, or units of one byte.
        let spare = if reach > unit && unit > 1 { reach % unit } else { 0 };
        let count = reach - spare - got;
        events.write(&mut self.target, got, bytes.take(count));
        self.what.got += count;
        (count, reach >= unit)
    }

    #[inline]
    fn done(self, error: Option<Error>) -> Done {
        Done::written(self.target, self.what.got, error)
    }
}

#[derive(Default)]
struct Stream {
    /// Unread from `head` on. Empty while a reader waits.
    bytes: Vec<u8>,
    head: usize,
    /// Where they are held, if there are any.
    account: Option<AccountId>,
    /// Bytes that have been read and still count as held. None do once all are read.
    unreleased: usize,
    readers: List<Reading>,
    /// Why no more will come.
    ended: Option<Error>,
    /// The peer has stopped in good order, so its end is no loss.
    is_whole: bool,
    /// Whether it is in `Streams::readable`.
    is_listed: bool,
}

impl Stream {
    #[inline]
    fn unread(&self) -> &[u8] {
        &self.bytes[self.head..]
    }

    /// Marks bytes as read.
    #[inline]
    fn advance(&mut self, net: &mut Net, count: usize) {
        self.head += count;
        if self.head > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.head));
            self.bytes.shrink_to((2 * self.bytes.len()).max(KEEP));
        }
        self.release(net, count);
    }

    /// Takes all that is unread. The caller [releases](Self::release) it.
    fn take_all(&mut self) -> Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.head));
        std::mem::take(&mut self.bytes)
    }

    #[inline]
    fn release(&mut self, net: &mut Net, count: usize) {
        self.unreleased += count;
        // Flow control need not hear of every short read.
        if (self.unreleased >= READ_AHEAD || self.unread().is_empty())
            && let (Some(account), count @ 1..) =
                (self.account, std::mem::take(&mut self.unreleased))
        {
            net.release(account, Held::Other, count);
        }
    }

    #[inline]
    fn end_reader(&mut self, net: &mut Net, error: Option<&Error>) -> Option<()> {
        let (ticket, reader) = self.readers.pop()?.into_parts();
        net.events.complete(ticket, reader.done(error.cloned()));
        Some(())
    }
}

/// By endpoint.
#[derive(Default)]
pub struct Streams {
    streams: Side<Stream>,
    /// Endpoints with bytes to report.
    readable: VecDeque<Key>,
}

impl Streams {
    /// The stream of an endpoint that the user may still read.
    #[inline]
    fn open(&mut self, net: &Net, id: EndpointId) -> Result<&mut Stream> {
        net.endpoints.get(id.0).filter(|it| !it.is_closing()).ok_or_else(closed)?;
        Ok(self.streams.entry(id.0))
    }

    pub fn has_readers(&self) -> bool {
        self.streams.values().any(|stream| !stream.readers.is_empty())
    }

    pub fn census(&self, net: &Net, census: &mut Census) {
        // Unless somebody has asked, it must not cost more with each idle stream.
        let streams = self.streams.iter().take(if census.room > 0 { usize::MAX } else { 1024 });
        let readers = streams.flat_map(|(key, it)| it.readers.iter().map(move |it| (key, it)));
        census.walk(
            readers,
            |(_, reader), now| reader.first_seen(now),
            |(endpoint, reader)| {
                let conn = net.endpoints.get(*endpoint).map_or(Key::NONE, |it| it.conn());
                let room = Some(reader.entry.target.capacity());
                (conn, status::Request::new(Kind::StreamReceive, WaitsFor::Message, room))
            },
        );
    }

    pub fn has_unread(&self, key: Key) -> bool {
        self.streams.get(key).is_some_and(|stream| !stream.unread().is_empty())
    }

    /// Gives bytes to the receives that wait, and keeps the rest. True if further ones had better
    /// stay in the transport for now.
    #[inline]
    pub fn on_bytes(
        &mut self,
        net: &mut Net,
        key: Key,
        account: AccountId,
        mut bytes: Span<'_>,
    ) -> bool {
        let (stream, is_short, mut has_served) =
            (self.streams.entry(key), bytes.len() <= SHORT_FRAME, false);
        while let Some(reader) = stream.readers.front().filter(|_| !bytes.is_empty()) {
            let (count, is_finished) = reader.take(&mut net.events, bytes);
            bytes = bytes.skip(count);
            has_served |= is_finished && stream.end_reader(net, None).is_some();
        }
        if !bytes.is_empty() {
            // A worker's connection to itself has two ends, and either may bring them.
            let unread_at = stream.account.filter(|_| !stream.unread().is_empty());
            let account = *stream.account.insert(unread_at.unwrap_or(account));
            net.flow.hold(account, Held::Other, bytes.len());
            bytes.append_to(&mut stream.bytes);
        }
        let is_enough = if is_short { stream.unread().len() >= READ_AHEAD } else { has_served };
        let is_enough = is_enough && stream.readers.is_empty();
        if !bytes.is_empty() {
            self.list(net, key);
        }
        is_enough
    }

    /// Whether a receive of whole units would end within its call.
    pub fn is_ready(&mut self, net: &Net, id: EndpointId, unit: usize) -> bool {
        self.open(net, id).map_or(true, |it| it.unread().len() >= unit || it.ended.is_some())
    }

    #[inline]
    pub fn receive(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        unit: usize,
        ticket: Ticket,
        target: Target,
    ) -> Result<Posted> {
        let (stream, capacity) = (self.open(net, id)?, target.capacity());
        let mut reader = Entry { target, what: Reading { unit, got: 0 } };
        if capacity == 0 {
            return Ok(ticket.done_now(reader.done(None)));
        } else if !(1..=capacity).contains(&unit) {
            let cause = format!("a buffer of {capacity} bytes holds no unit of {unit}");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let (count, is_finished) = reader.take(&mut net.events, stream.unread().into());
        stream.advance(net, count);
        let posted = if is_finished || stream.ended.is_some() {
            ticket.done_now(reader.done(stream.ended.as_ref().filter(|_| !is_finished).cloned()))
        } else {
            stream.readers.push(Waiting::new(
                ticket,
                Place::Stream(id.0),
                reader.what,
                reader.target,
            ));
            Posted::Pending
        };
        self.list(net, id.0);
        Ok(posted)
    }

    /// Takes up to `most` of the bytes that are here.
    pub fn take(&mut self, net: &mut Net, id: EndpointId, most: usize) -> Result<Vec<u8>> {
        let stream = self.open(net, id)?;
        if let Some(error) = stream.ended.as_ref().filter(|_| stream.unread().is_empty()) {
            return Err(error.clone());
        }
        let is_all = stream.bytes.len() <= most;
        let bytes = if is_all {
            stream.take_all()
        } else {
            Span::from(stream.unread()).take(most).to_vec()
        };
        if is_all {
            stream.release(net, bytes.len())
        } else {
            stream.advance(net, bytes.len())
        }
        self.list(net, id.0);
        Ok(bytes)
    }

    /// Shows the unread bytes to `take`, which says how many it has taken. That is 0 at the end of a
    /// whole stream, and `None` while there are none.
    pub fn read(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Result<Option<usize>> {
        let stream = self.open(net, id)?;
        if stream.unread().is_empty() {
            return match &stream.ended {
                Some(error) if !stream.is_whole => Err(error.clone()),
                ended => Ok(ended.as_ref().map(|_| 0)),
            };
        }
        let count = take(stream.unread());
        stream.advance(net, count);
        self.list(net, id.0);
        Ok(Some(count))
    }

    /// Posts a receive that takes nothing, and ends when there are bytes or the stream has ended.
    pub fn watch(&mut self, net: &Net, id: EndpointId, ticket: Ticket) -> Result<Posted> {
        let stream = self.open(net, id)?;
        if !stream.unread().is_empty() || stream.ended.is_some() {
            return Ok(ticket.done_now(Done::default()));
        }
        let (what, no_room) = (Reading { unit: 0, got: 0 }, <&mut [u8]>::default().into());
        stream.readers.push(Waiting::new(ticket, Place::Stream(id.0), what, Target::span(no_room)));
        Ok(Posted::Pending)
    }

    /// Has [`poll`](Self::poll) report an endpoint, if it is the user's and has unread bytes.
    #[inline]
    pub fn list(&mut self, net: &Net, key: Key) {
        if let Some(stream) =
            self.streams.get_mut(key).filter(|it| !it.is_listed && !it.unread().is_empty())
            && net.endpoints[key].holder() == Holder::User
        {
            stream.is_listed = true;
            self.readable.push_back(key);
        }
    }

    pub fn poll(&mut self) -> Option<EndpointId> {
        loop {
            let key = self.readable.pop_front()?;
            if let Some(stream) = self.streams.get_mut(key) {
                stream.is_listed = false;
            }
            if self.has_unread(key) {
                return Some(EndpointId(key));
            }
        }
    }

    /// Removes a receive unless it has bytes already.
    ///
    /// # Safety
    /// The request is one of this worker's, and its place is the stream of `key`.
    #[allow(unsafe_code)]
    pub unsafe fn cancel(&mut self, key: Key, request: NonNull<Request>) -> bool {
        // SAFETY: so it is among that stream's readers.
        unsafe {
            let stream =
                self.streams.get_mut(key).filter(|_| List::<Reading>::what(request).got == 0);
            stream.map(|stream| stream.readers.remove(request).into_parts()).is_some()
        }
    }

    /// All that the peer has sent is here, unless the stream has ended otherwise before.
    pub fn set_whole(&mut self, key: Key) {
        let stream = self.streams.entry(key);
        stream.is_whole |= stream.ended.is_none();
    }

    /// No more bytes will come. Those that are here can still be read.
    pub fn end(&mut self, net: &mut Net, key: Key, error: &Error) {
        let stream = self.streams.entry(key);
        stream.ended.get_or_insert_with(|| error.clone());
        while stream.end_reader(net, Some(error)).is_some() {}
    }

    /// Gives up reading: cancels the receives and frees the bytes.
    pub fn remove(&mut self, net: &mut Net, key: Key) {
        let Some(mut stream) = self.streams.remove(key) else { return };
        let (unread, error) = (stream.take_all().len(), canceled());
        stream.release(net, unread);
        if stream.is_listed {
            self.readable.retain(|other| *other != key);
        }
        while stream.end_reader(net, Some(&error)).is_some() {}
    }

    /// Moves the unread bytes that came for `from` before `to` was given its channel. The user may
    /// hold `from` to reply on, and its stream ends here.
    pub fn take_over(&mut self, net: &mut Net, to: Key, from: Key) {
        let old = self.streams.entry(from);
        let (unread, account, ended) = (old.take_all(), old.account, old.ended.clone());
        if std::mem::take(&mut old.is_whole) {
            self.set_whole(to);
        }
        let cause = "the stream has passed to the endpoint that was made from the peer's address";
        self.end(net, from, &Error::new(Status::Canceled, cause));
        if let Some(account) = account.filter(|_| !net.endpoints[to].is_closing()) {
            self.on_bytes(net, to, account, unread[..].into());
        }
        self.streams.entry(from).release(net, unread.len());
        if let Some(error) = ended {
            self.end(net, to, &error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{conn::rig::Rig, request::leaked};

    #[test]
    fn a_receive_takes_whole_units_and_the_rest_stays_held_until_it_is_read() {
        let (Rig { mut net, conn, endpoint, .. }, mut streams) = (Rig::new(1), Streams::default());
        let (account, (request, ticket)) = (net.conns[conn].account(), leaked(false));
        assert_eq!(
            streams.receive(&mut net, endpoint, 4, ticket, Target::staged(12)).unwrap(),
            Posted::Pending
        );
        streams.on_bytes(&mut net, endpoint.0, account, b"abc"[..].into());
        assert_eq!(net.events.len(), 0);
        streams.on_bytes(&mut net, endpoint.0, account, b"defghij"[..].into());
        assert_eq!(request.take().extras.unwrap().staged.unwrap(), b"abcdefgh");
        assert_eq!((streams.poll(), streams.poll(), net.flow.held()), (Some(endpoint), None, 2));
        streams.end(&mut net, endpoint.0, &canceled());
        assert_eq!(
            (streams.take(&mut net, endpoint, 9).unwrap(), net.flow.held()),
            (b"ij".into(), 0)
        );
        assert!(streams.take(&mut net, endpoint, 9).is_err());
    }
}
