//! One connected endpoint: what it has sent, and what it waits for.

use std::{collections::VecDeque, io, time::Duration};

use socket2::Socket;
use ucs::{Error, Interest, SpanMut};

use super::{
    Common,
    buffer::Buffer,
    frame::{Extent, Frame, MAX_AWAITED, MAX_COPIED_GET},
    liveness::Liveness,
    outbox::{MAX_OWED, Outbox, Outlet},
    sealed::Sealed,
    sys,
};
use crate::{
    Event, Posted, Refused, Token,
    socket::Wire,
    tls::{MAX_RECORD, Session},
};

/// The send buffer that any user may ask for, under the default `net.core.wmem_max` of old.
const GRANTED_BUFFER: usize = 416 << 10;

/// A request whose `Reply` has not come.
pub(super) enum Awaited {
    /// `into` is the part that has not come. A get `is_lazy` if the target does not copy at once.
    Get {
        into: SpanMut<'static>,
        is_lazy: bool,
        token: Token,
    },
    Other(Token),
    /// The flush before an exit, where the kernel does not tell what was acknowledged.
    Receipt,
}

/// What the next bytes from the socket are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expect {
    Frame,
    Put(Extent),
    /// This many for the oldest get.
    Data(usize),
}

pub(super) struct Conn {
    pub wire: Wire,
    pub sealed: Option<Box<Sealed>>,
    pub name: String,

    pub outbox: Outbox,
    /// The socket did not take everything, or only into its reserve, and is watched for room.
    pub blocked: bool,
    /// Unless it is blocked, it is read without asking epoll, and not watched.
    pub unwatched: bool,
    /// Why writing failed. What has arrived is delivered before the endpoint fails.
    pub broken: Option<Error>,
    pub awaited: VecDeque<Awaited>,
    pub lazy_gets: usize,
    /// A put or an atomic without a reply was sent since the last `Flush`.
    unconfirmed: bool,
    /// Flushes that wait for the peer's kernel to acknowledge up to a place in the stream.
    flushes: VecDeque<(u64, Token)>,
    /// How much of the stream is known to be acknowledged, or needs no flush.
    flushed: u64,
    /// Whether a receipt has been asked for.
    wants_receipt: bool,
    pub liveness: Liveness,
    /// The size of the kernel's send buffer when room was last set aside in it.
    send_buffer: usize,

    pub inbox: Buffer,
    pub expect: Expect,
    /// The sink has had enough, and the inbox may hold whole frames.
    pub backlog: bool,
    /// We refused one of the peer's puts or atomics, which its next `Flush` learns.
    pub refused: bool,
}

impl Conn {
    pub fn new(wire: Wire, session: Option<Session>, name: String) -> Self {
        let mut conn = Self {
            liveness: Liveness::new(&wire.socket),
            wire,
            sealed: session.map(|it| Sealed::new(it).into()),
            name,
            outbox: Outbox::default(),
            blocked: false,
            unwatched: false,
            broken: None,
            awaited: VecDeque::new(),
            lazy_gets: 0,
            unconfirmed: false,
            flushes: VecDeque::new(),
            flushed: 0,
            wants_receipt: false,
            send_buffer: 0,
            inbox: Buffer::default(),
            expect: Expect::Frame,
            backlog: false,
            refused: false,
        };
        conn.reserve_room();
        conn
    }

    /// Keeps the kernel's send buffer, which grows by itself, from filling up with unsent bytes.
    /// The room that is left is the reserve for completed operations.
    fn reserve_room(&mut self) {
        let size = self.wire.socket.send_buffer_size().unwrap_or(0).max(GRANTED_BUFFER);
        if size != std::mem::replace(&mut self.send_buffer, size) {
            // The kernel counts its own overhead, and overshoots the mark by up to one packet.
            let unsent = size - size / 16 - MAX_OWED - (64 << 10);
            // The last of what is owed may share a record with more.
            let unsent = unsent - if self.sealed.is_some() { MAX_RECORD } else { 0 };
            let _exit_waits_otherwise = self.wire.socket.set_tcp_notsent_lowat(unsent as u32);
        }
    }

    /// Whether it has work that no event on its socket announces.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.has_work() || !self.flushes.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.backlog || self.broken.is_some()
    }

    /// Writes what waits, and returns whether any of it went.
    #[inline(always)]
    pub fn write(&mut self, common: &mut Common) -> bool {
        !self.outbox.is_empty() && self.broken.is_none() && self.write_outbox(common)
    }

    #[inline(always)]
    fn write_once(&mut self, common: &mut Common) -> io::Result<usize> {
        self.outbox.write(Outlet(&self.wire.socket, self.sealed.as_deref_mut()), common)
    }

    #[inline(never)]
    fn write_outbox(&mut self, common: &mut Common) -> bool {
        match self.write_once(common) {
            Ok(count) if self.blocked != self.outbox.is_empty() => count != 0,
            written => self.follow_write(written, common),
        }
    }

    /// A write has failed, filled the socket, or ended the wait for room.
    #[inline(never)]
    fn follow_write(&mut self, mut written: io::Result<usize>, common: &mut Common) -> bool {
        if self.blocked == self.outbox.is_empty() {
            self.blocked = !self.blocked;
            self.rewatch();
            if self.blocked {
                written = written.and_then(|count| Ok(count + self.use_reserve(common)?));
            }
        }
        let failed = |error| self.liveness.explain(format_args!("send to {}", self.name), error);
        written.map_err(|error| self.broken = Some(failed(error))) != Ok(0)
    }

    /// Writes completed operations past the mark at which the socket counts as full, so that they
    /// outlive a process that ends without running our code.
    #[cold]
    fn use_reserve(&mut self, common: &mut Common) -> io::Result<usize> {
        let mut written = 0;
        if self.outbox.owes() && self.wire.socket.set_tcp_notsent_lowat(u32::MAX).is_ok() {
            self.send_buffer = 0;
            while self.outbox.owes()
                && let count @ 1.. = self.write_once(common)?
            {
                written += count;
            }
        }
        self.reserve_room();
        Ok(written)
    }

    /// The socket has room again. Returns whether nothing but its reserve had kept it blocked.
    pub fn unblock(&mut self) -> bool {
        let was_blocked = self.blocked && self.outbox.is_empty();
        if was_blocked {
            self.blocked = false;
            self.rewatch();
        }
        was_blocked
    }

    /// Writes the loans that hold up an operation, and returns whether that was enough.
    #[inline(never)]
    pub fn shorten_outbox(&mut self, common: &mut Common) -> bool {
        self.write(common) && !self.blocked
    }

    pub fn rewatch(&self) {
        self.wire.rewatch(match (self.blocked, self.unwatched) {
            (true, _) => Interest::EPOLLIN | Interest::EPOLLOUT,
            (false, true) => Interest::empty(),
            (false, false) => Interest::EPOLLIN,
        });
    }

    /// Admits an operation that changes the target's memory. It must not overtake a get whose
    /// bytes the target has yet to read.
    pub fn admit_write(&mut self) -> Result<(), Refused> {
        if self.lazy_gets > 0 {
            return Err(Refused::Full);
        }
        self.unconfirmed = true;
        Ok(())
    }

    /// Admits a request, whose frame the caller then pushes.
    pub fn admit(&mut self, awaited: Awaited) -> Result<Posted, Refused> {
        if self.awaited.len() == MAX_AWAITED {
            return Err(Refused::Full);
        }
        self.awaited.push_back(awaited);
        Ok(Posted::Pending)
    }

    pub fn admit_get(&mut self, into: SpanMut<'static>, token: Token) -> Result<Posted, Refused> {
        let is_lazy = into.len() > MAX_COPIED_GET;
        let posted = self.admit(Awaited::Get { into, is_lazy, token })?;
        self.lazy_gets += usize::from(is_lazy);
        Ok(posted)
    }

    pub fn flush(&mut self, token: Token, common: &mut Common) -> Result<Posted, Refused> {
        if self.unconfirmed || !self.awaited.is_empty() {
            return self.flush_by_reply(token, common);
        }
        let end = self.outbox.end();
        let is_first = self.flushes.is_empty();
        if is_first && end != self.flushed {
            match self.acknowledged() {
                None => return self.flush_by_reply(token, common),
                Some(acknowledged) if acknowledged >= end => self.flushed = end,
                Some(_) => {}
            }
        }
        if is_first && end == self.flushed {
            return Ok(Posted::Done(0));
        }
        self.flushes.push_back((end, token));
        if end != self.flushed {
            self.ping(common);
            self.flushed = self.outbox.end();
            self.sealed.iter_mut().for_each(|sealed| sealed.follow(self.flushed));
        }
        Ok(Posted::Pending)
    }

    fn flush_by_reply(&mut self, token: Token, common: &mut Common) -> Result<Posted, Refused> {
        self.admit(Awaited::Other(token))?;
        self.unconfirmed = false;
        self.outbox.push(Frame::Flush, 0, &mut common.spares);
        Ok(Posted::Pending)
    }

    /// Has the peer itself say that it has everything, if our kernel does not tell and it has not
    /// been asked before. Returns whether that leaves something to send.
    pub fn ask_for_receipt(&mut self, common: &mut Common) -> bool {
        let asks = !self.wants_receipt
            && self.acknowledged().is_none()
            && self.admit(Awaited::Receipt).is_ok();
        if asks {
            self.wants_receipt = true;
            self.outbox.push(Frame::Flush, 0, &mut common.spares);
        }
        asks
    }

    /// Unasked, the peer's kernel may hold its acknowledgement back for 40 ms.
    pub fn ping(&mut self, common: &mut Common) {
        self.outbox.push(Frame::Ping, 0, &mut common.spares);
    }

    /// Whether the peer's kernel has every completed operation, or never will.
    pub fn is_delivered(&self) -> bool {
        let has_all = || match sys::unacknowledged(&self.wire.socket) {
            Some(count) => count == 0,
            None => {
                self.wants_receipt && !self.awaited.iter().any(|it| matches!(it, Awaited::Receipt))
            }
        };
        self.broken.is_some() || (!self.outbox.owes() && has_all())
    }

    /// Makes the socket take the rest of the completed operations. False if it has not.
    fn write_owed(&mut self, common: &mut Common) -> bool {
        let lifts: [fn(&Socket) -> io::Result<()>; 2] = [
            |socket| socket.set_tcp_notsent_lowat(u32::MAX),
            // This comes second, since it shrinks a buffer that has grown past what users may ask.
            |socket| socket.set_send_buffer_size(i32::MAX as usize / 2),
        ];
        for lift in lifts {
            while self.outbox.owes() && lift(&self.wire.socket).is_ok() && self.write(common) {}
        }
        !self.outbox.owes()
    }

    /// Leaves the completed operations to the kernel, which goes on sending after the close. False
    /// if it cannot be trusted with them. After true, the endpoint must [`end`](Self::end).
    pub fn hand_over(&mut self, common: &mut Common) -> bool {
        // If this path has gone silent, another can take over.
        let may_move = self.liveness.has_patience() && sys::silence(&self.wire.socket).is_some();
        !may_move && self.write_owed(common) && sys::ignore_input(&self.wire.socket)
    }

    fn acknowledged(&mut self) -> Option<u64> {
        let missing = sys::unacknowledged(&self.wire.socket)?;
        let in_clear = self.outbox.written.saturating_sub(missing);
        Some(self.sealed.as_mut().map_or(in_clear, |sealed| sealed.acknowledged(missing)))
    }

    #[inline(always)]
    pub fn complete_flushes(&mut self, common: &mut Common) {
        if !self.flushes.is_empty() {
            self.complete_acknowledged(common);
        }
    }

    #[inline(never)]
    fn complete_acknowledged(&mut self, common: &mut Common) {
        let acknowledged = self.acknowledged().unwrap_or(0);
        while let Some((_, token)) = self.flushes.pop_front_if(|(end, _)| *end <= acknowledged) {
            common.events.push_back(Event::Completed(token, Ok(0)));
        }
    }

    /// Gives the path up. What is unsent must not reach the peer if it comes back.
    pub fn abort(&mut self, error: Error) {
        let _it_lingers_otherwise = self.wire.socket.set_linger(Some(Duration::ZERO));
        self.broken.get_or_insert(error);
    }

    /// Closes the socket, and fails every token that is left.
    pub fn end(mut self, error: &Error, common: &mut Common) {
        if !self.is_delivered() {
            self.write_owed(common);
            sys::ignore_input(&self.wire.socket);
        }
        self.complete_flushes(common);
        let awaited = self.awaited.iter().filter_map(|awaited| match *awaited {
            Awaited::Get { token, .. } | Awaited::Other(token) => Some(token),
            Awaited::Receipt => None,
        });
        let flushes = self.flushes.iter().map(|&(_, token)| token);
        let tokens = self.outbox.tokens().chain(awaited).chain(flushes);
        common.events.extend(tokens.map(|token| Event::Completed(token, Err(error.clone()))));
        sys::discard_input(&self.wire.socket);
    }
}
