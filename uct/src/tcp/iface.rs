//! The interface: operations become frames, and progress serves the sockets that have work.

use std::{ops::RangeInclusive, os::fd::BorrowedFd, time::Duration};

use ucs::{Error, Interest, Ready, Result, Span, SpanMut, Status};

use super::{
    Common,
    address::Binding,
    conn::{Awaited, Conn},
    frame::{Extent, Frame},
    monitor::Monitor,
    outbox::Source,
    pace::Pace,
};
use crate::{
    Armed, Atomic, EpId, Event, Iface, IfaceAttr, Limits, LocalKey, Peer, Posted, Refused, Remote,
    Sink, Token,
    iface::closed,
    socket::{Call, Connector, Opened, Step},
};

/// Copying a payload this short costs less than a part of its own in the system call.
const MAX_COPIED: usize = 1024;
/// Puts a link that is down beyond any that is up. It is not ruled out, since it may be the only one.
const LINK_DOWN: u8 = 5;

pub(super) struct TcpIface {
    attr: IfaceAttr,
    /// By endpoint id.
    conns: Vec<Option<Box<Conn>>>,
    open: usize,
    common: Common,
    /// Endpoints that every progress call serves.
    pending: Vec<EpId>,
    pace: Pace,
    unwatched: Option<EpId>,
    corked: bool,
    /// The process is about to end, and the peers have been asked to acknowledge.
    exiting: bool,
    /// After a refusal: whether progress has done anything since.
    has_moved: Option<bool>,
    connector: Connector,
    monitor: Monitor,
    binding: Binding,
}

impl TcpIface {
    pub fn new(
        attr: IfaceAttr,
        common: Common,
        connector: Connector,
        monitor: Monitor,
        binding: Binding,
    ) -> Self {
        let (conns, pending, pace) = Default::default();
        Self {
            attr,
            conns,
            open: 0,
            common,
            pending,
            pace,
            unwatched: None,
            corked: false,
            exiting: false,
            has_moved: None,
            connector,
            monitor,
            binding,
        }
    }

    /// Lets `add` queue one operation, and writes it unless the endpoint is corked.
    #[inline(always)]
    fn post<T>(
        &mut self,
        ep: EpId,
        is_valid: bool,
        add: impl FnOnce(&mut Conn, &mut Common) -> Result<T, Refused>,
    ) -> Result<T, Refused> {
        let result = match self.conns.get_mut(ep.0 as usize) {
            _ if !is_valid => Err(Refused::Invalid),
            None | Some(None) => Err(self.connector.refusal(ep)),
            Some(Some(conn)) if conn.broken.is_some() => Err(Refused::Failed),
            Some(Some(conn)) if conn.outbox.is_full() => Err(Refused::Full),
            Some(Some(conn)) => {
                let result = add(conn, &mut self.common);
                if !self.corked || conn.outbox.is_full() {
                    self.send(ep);
                }
                result
            }
        };
        if matches!(result, Err(Refused::Full)) {
            self.has_moved = Some(false);
        }
        result
    }

    /// Like [`post`](Self::post), for an operation that is complete once `add` has copied it.
    #[inline(always)]
    fn post_copy<T>(
        &mut self,
        ep: EpId,
        is_valid: bool,
        add: impl FnOnce(&mut Conn, &mut Common) -> Result<T, Refused>,
    ) -> Result<T, Refused> {
        self.post(ep, is_valid, |conn, common| {
            if conn.blocked || (conn.outbox.is_too_long() && !conn.shorten_outbox(common)) {
                return Err(Refused::Full);
            }
            add(conn, common).inspect(|_| conn.outbox.owe())
        })
    }

    #[inline(always)]
    fn send(&mut self, ep: EpId) {
        let Some(Some(conn)) = self.conns.get_mut(ep.0 as usize) else { return };
        if !conn.blocked {
            conn.write(&mut self.common);
        }
        if conn.is_pending() && !self.pending.contains(&ep) {
            self.pending.push(ep);
        }
        self.pace.wake();
        self.monitor.sent(ep, conn, &mut self.connector);
    }

    /// Posts a frame with `header` and `payload`, which is lent until `token` completes.
    #[inline]
    fn post_lent(
        &mut self,
        ep: EpId,
        is_valid: bool,
        (frame, header): (Frame, &[u8]),
        payload: Span<'static>,
        token: Token,
    ) -> Result<Posted, Refused> {
        let add = |conn: &mut Conn, common: &mut Common| {
            if let Frame::Put(_) = frame {
                conn.admit_write()?;
            }
            conn.outbox.align(frame.words().len() * 8 + header.len(), payload, &mut common.spares);
            let copied = if payload.len() <= MAX_COPIED { payload.len() } else { 0 };
            let room = conn.outbox.push(frame, header.len() + copied, &mut common.spares);
            room.put(header.into()).put(payload);
            if payload.len() > MAX_COPIED {
                conn.outbox.lend(Source::User(payload, token));
            }
            Ok(Posted::Done(0))
        };
        if payload.len() <= MAX_COPIED {
            return self.post_copy(ep, is_valid, add);
        }
        self.post(ep, is_valid, add)?;
        // Loans complete in order, so this one has if none is left.
        let lent = |conn: &Conn| conn.outbox.tokens().next().is_some();
        if self.conns[ep.0 as usize].as_deref().is_some_and(lent) {
            return Ok(Posted::Pending);
        }
        self.common.events.pop_back();
        Ok(Posted::Done(0))
    }

    /// Reads and writes one socket, and returns how many things that did.
    #[inline]
    fn serve(&mut self, ep: EpId, is_readable: bool, sink: &mut dyn Sink) -> usize {
        let Some(Some(conn)) = self.conns.get_mut(ep.0 as usize) else { return 0 };
        let mut received = Ok(0);
        if is_readable || conn.has_work() {
            received = conn.receive(ep, &mut self.common, sink);
        }
        let mut count = match received {
            Ok(0) if let Some(error) = conn.broken.take() => return self.fail(ep, error, sink),
            Ok(count) => count,
            Err(error) => return self.fail(ep, error, sink),
        };
        if conn.write(&mut self.common) {
            self.monitor.sent(ep, conn, &mut self.connector);
            count += 1;
        }
        conn.complete_flushes(&mut self.common);
        if conn.is_pending() && !self.pending.contains(&ep) {
            self.pending.push(ep);
        }
        count
    }

    #[cold]
    fn fail(&mut self, ep: EpId, error: Error, sink: &mut dyn Sink) -> usize {
        self.end(ep, &error);
        self.report(sink);
        sink.event(Event::Failed(ep, error));
        1
    }

    fn end(&mut self, ep: EpId, error: &Error) {
        if let Some(conn) = self.conns.get_mut(ep.0 as usize).and_then(Option::take) {
            conn.end(error, &mut self.common);
            self.open -= 1;
            self.pace.reset();
        }
    }

    /// Delivers the completions that were queued.
    #[inline]
    fn report(&mut self, sink: &mut dyn Sink) -> usize {
        let count = self.common.events.len();
        while let Some(event) = self.common.events.pop_front() {
            sink.event(event);
        }
        count
    }

    fn adopt(&mut self, Opened { ep, wire, channel, .. }: Opened, name: String) {
        let index = ep.0 as usize;
        self.conns.resize_with(self.conns.len().max(index + 1), || None);
        let conn = Box::new(Conn::new(wire, channel.into_session(), name));
        self.monitor.adopt(ep, self.conns[index].insert(conn), &mut self.connector);
        self.open += 1;
        self.pace.reset();
    }

    /// Delivers everything from a socket on which nothing more will come.
    fn drain_socket(&mut self, ep: EpId, sink: &mut dyn Sink) {
        while self.serve(ep, true, sink) > 0 {}
    }

    fn review_paths(&mut self, sink: &mut dyn Sink) {
        for ep in self.monitor.review(&mut self.conns, &mut self.connector, &mut self.binding) {
            self.drain_socket(ep, sink);
        }
    }

    /// Has epoll watch every socket but the one that the pace leaves unwatched.
    #[inline]
    fn follow_pace(&mut self) {
        let unwatched = self.pace.unwatched();
        if unwatched != self.unwatched {
            for ep in std::mem::replace(&mut self.unwatched, unwatched).into_iter().chain(unwatched)
            {
                if let Some(Some(conn)) = self.conns.get_mut(ep.0 as usize) {
                    conn.unwatched = unwatched == Some(ep);
                    conn.rewatch();
                }
            }
        }
    }

    #[inline(never)]
    fn serve_pending(&mut self, sink: &mut dyn Sink) -> usize {
        let mut count = 0;
        for index in 0..self.pending.len() {
            count += self.serve(self.pending[index], false, sink);
        }
        let conn = |ep: EpId| self.conns.get(ep.0 as usize)?.as_deref();
        self.pending.retain(|&ep| conn(ep).is_some_and(Conn::is_pending));
        count
    }

    /// Serves the sockets that epoll reports.
    #[inline(never)]
    fn serve_ready(&mut self, had_backlog: bool, sink: &mut dyn Sink) -> usize {
        let mut count = 0;
        for ready in self.connector.events(&mut [Ready::empty(); 16]) {
            let ep = EpId(ready.data() as u32);
            self.pace.reported(ep);
            if let Some(Some(conn)) = self.conns.get_mut(ep.0 as usize) {
                count += usize::from(ready.events().contains(Interest::EPOLLOUT) && conn.unblock());
            }
            if !(had_backlog && self.pending.contains(&ep)) {
                count += self.serve(ep, ready.events() != Interest::EPOLLOUT, sink);
            }
        }
        count
    }

    #[inline(never)]
    fn poll(&mut self, sink: &mut dyn Sink) -> usize {
        // Frames that were left over come first, and alone: the caller asked for a pause.
        let mut count = if self.pending.is_empty() { 0 } else { self.serve_pending(sink) };
        self.follow_pace();
        let conn = |ep: EpId| self.conns.get(ep.0 as usize)?.as_deref();
        // Epoll reports room only when there is enough of it to be worth a write.
        let hot = self.pace.hot(self.open).filter(|&ep| conn(ep).is_some_and(|it| !it.blocked));
        if let Some(ep) = hot {
            if count == 0 {
                count = self.serve(ep, true, sink);
                if count > 0 {
                    self.pace.reported(ep);
                }
            }
        } else if self.open > 0 {
            count += self.serve_ready(count > 0, sink);
        }
        count += self.report(sink);
        self.pace.polled(count + self.pending.len());
        if count > 0 {
            self.has_moved = self.has_moved.map(|_| true);
        }
        count
    }
}

impl Iface for TcpIface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn address(&self) -> Vec<u8> {
        self.binding.address()
    }

    fn attachment(&self) -> Option<crate::Attachment> {
        Some(self.binding.attachment())
    }

    fn reach(&self, peer: Peer<'_>) -> Result<u8> {
        let detour = if self.monitor.link_fault().is_some() { LINK_DOWN } else { 0 };
        self.binding.reach(peer).map(|distance| distance + detour)
    }

    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        let routes = self.binding.routes(peer)?;
        self.monitor.called(&mut self.connector);
        let (identity, name) = (*peer.identity, peer.name.into());
        Ok(self.connector.dial(Call { identity, name, routes, words: [0; 2] }))
    }

    fn is_encrypted(&self, ep: EpId) -> bool {
        matches!(self.conns.get(ep.0 as usize), Some(Some(conn)) if conn.sealed.is_some())
    }

    fn close(&mut self, ep: EpId) {
        self.end(ep, &closed());
        self.common.events.retain(|event| !matches!(event, Event::Failed(it, _) if *it == ep));
        self.monitor.close(ep);
        self.connector.release(ep);
    }

    fn set_patience(&mut self, ep: EpId, patience: Duration) {
        let conn = self.conns.get_mut(ep.0 as usize).and_then(Option::as_deref_mut);
        self.monitor.set_patience((ep, conn), patience, &mut self.connector);
    }

    fn am_short(&mut self, ep: EpId, id: u8, header: u64, data: Span<'_>) -> Result<(), Refused> {
        self.post_copy(ep, data.len() <= self.attr.limits.am_short, |conn, common| {
            let len = 8 + data.len();
            let room = conn.outbox.push(Frame::Message { id, len }, len, &mut common.spares);
            room.write(&header.to_le()).put(data);
            Ok(())
        })
    }

    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        let len = Limits::longest(len, self.attr.limits.am_bcopy)?;
        self.post_copy(ep, true, |conn, common| {
            pack(conn.outbox.push(Frame::Message { id, len }, len, &mut common.spares));
            Ok(len)
        })
    }

    fn am_zcopy(
        &mut self,
        ep: EpId,
        id: u8,
        header: &[u8],
        payload: Span<'static>,
        _: LocalKey,
        token: Token,
    ) -> Result<Posted, Refused> {
        let len = header.len() + payload.len();
        let is_valid = len <= self.attr.limits.am_zcopy && header.len() <= MAX_COPIED;
        self.post_lent(ep, is_valid, (Frame::Message { id, len }, header), payload, token)
    }

    fn put_short(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        self.put_bcopy(ep, data, to)
    }

    fn put_bcopy(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        self.post_copy(ep, data.len() <= self.attr.limits.put_bcopy, |conn, common| {
            conn.admit_write()?;
            let frame = Frame::Put(Extent::new(to, data.len()));
            conn.outbox.push(frame, data.len(), &mut common.spares).put(data);
            Ok(())
        })
    }

    fn put_zcopy(
        &mut self,
        ep: EpId,
        data: Span<'static>,
        _: LocalKey,
        to: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        let frame = Frame::Put(Extent::new(to, data.len()));
        self.post_lent(ep, data.len() <= self.attr.limits.put_zcopy, (frame, &[]), data, token)
    }

    fn get_bcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        let from = Extent::new(from, into.len());
        self.post(ep, from.len <= self.attr.limits.get_bcopy, |conn, common| {
            let posted = conn.admit_get(into, token)?;
            conn.outbox.push(Frame::Get(from), 0, &mut common.spares);
            Ok(posted)
        })
    }

    fn get_zcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        _: LocalKey,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        self.get_bcopy(ep, into, from, token)
    }

    fn atomic(
        &mut self,
        ep: EpId,
        atomic: Atomic,
        at: Remote<'_>,
        token: Option<Token>,
    ) -> Result<Posted, Refused> {
        self.post_copy(ep, true, |conn, common| {
            conn.admit_write()?;
            let posted = token.map_or(Ok(Posted::Done(0)), |it| conn.admit(Awaited::Other(it)))?;
            let (Extent { key, address, .. }, fetch) = (Extent::new(at, 0), token.is_some());
            conn.outbox.push(Frame::Atomic { key, address, atomic, fetch }, 0, &mut common.spares);
            Ok(posted)
        })
    }

    fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused> {
        self.post(ep, true, |conn, common| conn.flush(token, common))
    }

    fn prepare_exit(&mut self, is_urgent: bool) -> bool {
        let (is_first, mut is_ready) = (!std::mem::replace(&mut self.exiting, true), true);
        for ep in (0..self.conns.len() as u32).map(EpId) {
            let conn = self.conns[ep.0 as usize].as_mut();
            let Some(conn) = conn.filter(|conn| !conn.is_delivered()) else { continue };
            if is_urgent && conn.hand_over(&mut self.common) {
                let error = Error::new(Status::Canceled, "this process is exiting");
                self.end(ep, &error);
                self.common.events.push_back(Event::Failed(ep, error));
                continue;
            }
            if conn.ask_for_receipt(&mut self.common) {
                self.send(ep);
            } else if is_first {
                conn.ping(&mut self.common);
                self.send(ep);
            }
            is_ready = false;
        }
        is_ready
    }

    fn cork(&mut self, _: EpId) {
        self.corked = true;
    }

    fn uncork(&mut self, ep: EpId) {
        self.corked = false;
        self.send(ep);
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> usize {
        if (self.open == 0 && self.common.events.is_empty()) || self.pace.skips() {
            return 0;
        }
        self.poll(sink)
    }

    fn drain(&mut self, sink: &mut dyn Sink) -> usize {
        self.pace.reset();
        self.progress(sink)
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        self.connector.control_fd()
    }

    fn control(&mut self, sink: &mut dyn Sink) {
        // The caller may be standing in for an owner that polls no more.
        self.pace.watch_all();
        self.follow_pace();
        while let Some(step) =
            self.connector.step().or_else(|| self.monitor.has_news().then_some(Step::Reminder))
        {
            match step {
                Step::Called(mut caller) => {
                    let ep = caller.ep;
                    let welcomed = (caller.wire.watch(Interest::EPOLLIN))
                        .and_then(|()| self.connector.welcome(&mut caller, [0; 2]));
                    if let Err(error) = welcomed {
                        self.connector.refuse(caller, &error);
                        continue;
                    }
                    let name = Binding::name_of(&caller.wire.socket);
                    self.adopt(caller, name);
                    sink.event(Event::Accepted(ep));
                }
                Step::Answered(mut opened) => match opened.wire.watch(Interest::EPOLLIN) {
                    Ok(()) => {
                        // From now on it would also end a peer that only does not read.
                        let _as_it_was_set = opened.wire.socket.set_tcp_user_timeout(None);
                        sink.event(Event::Connected(opened.ep));
                        let name = std::mem::take(&mut opened.name);
                        self.adopt(opened, name);
                    }
                    Err(error) => sink.event(Event::Failed(opened.ep, error)),
                },
                Step::Failed(ep, error) => {
                    sink.event(Event::Failed(ep, self.monitor.call_failed(ep, error)))
                }
                Step::HungUp(ep) => self.drain_socket(ep, sink),
                Step::Reminder => self.review_paths(sink),
            }
        }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.connector.event_fd()
    }

    fn arm(&mut self, _: bool) -> Armed {
        if self.open == 1 {
            self.pace.wake();
            self.pace.watch_all();
        } else {
            self.pace.reset();
        }
        self.follow_pace();
        let conn = |ep: &EpId| self.conns[ep.0 as usize].as_deref();
        if self.has_moved.take_if(|has_moved| *has_moved).is_some()
            || !self.common.events.is_empty()
            || self.pending.iter().filter_map(conn).any(Conn::has_work)
            || (self.open > 0 && !self.connector.events(&mut [Ready::empty()]).is_empty())
        {
            Armed::Busy
        } else if self.pending.iter().filter_map(conn).any(Conn::is_pending) {
            // No event announces an acknowledgement.
            Armed::Poll
        } else {
            Armed::Yes
        }
    }
}
