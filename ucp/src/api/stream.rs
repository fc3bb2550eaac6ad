//! Byte streams between paired endpoints.

use ucs::{Result, Span};

use super::{Endpoint, Fits, Handle, Mode, RecvBuf, Request, SendBuf, slots::Kind};
use crate::raw::Label;

impl<M: Mode> Endpoint<M> {
    /// Appends bytes to the stream toward the paired endpoint. Its end frees the buffer.
    #[inline]
    pub fn stream_send<B: SendBuf + Fits<M>>(&self, buf: B) -> Request<(), B, M> {
        self.send(Label::STREAM, Span::EMPTY, buf)
    }

    /// Receives at least one byte from the paired endpoint, and yields how many. It fails once
    /// the stream has ended and all of it has been read.
    #[inline]
    pub fn stream_recv<B: RecvBuf + Fits<M>>(&self, buf: B) -> Request<usize, B, M> {
        self.stream_fill(buf, false)
    }

    /// Like [`stream_recv`](Self::stream_recv), but it waits until the buffer is full. If the
    /// stream ends first, [`Done::partial`](crate::Done::partial) tells how much came.
    #[inline]
    pub fn stream_recv_all<B: RecvBuf + Fits<M>>(&self, buf: B) -> Request<usize, B, M> {
        self.stream_fill(buf, true)
    }

    #[inline]
    fn stream_fill<B: RecvBuf + Fits<M>>(&self, buf: B, all: bool) -> Request<usize, B, M> {
        self.handle.receive(
            Kind::StreamRecv(self.id),
            buf,
            |_, len| len,
            |raw, target, ticket| {
                let unit = if all { target.capacity().max(1) } else { 1 };
                raw.stream_recv(self.id, target, unit, ticket)
            },
        )
    }

    /// Takes the stream bytes that are here, which may be none. This makes no progress.
    pub fn stream_take(&self) -> Result<Vec<u8>> {
        self.handle.state().raw()?.stream_take(self.id, usize::MAX)
    }
}

impl<M: Mode> Handle<M> {
    /// The next endpoint that has unread stream bytes. It is reported again when more arrive, or
    /// after a receive that leaves some. This makes no progress.
    pub fn stream_poll(&self) -> Option<Endpoint<M>> {
        let mut state = self.state();
        let id = state.raw.as_ref()?.stream_poll()?;
        Some(self.endpoint(&mut state, id, false))
    }
}
