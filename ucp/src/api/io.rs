//! An endpoint's stream as tokio's `AsyncRead` and `AsyncWrite`.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use ucs::Span;

use super::{Endpoint, Local, Mode, Request, ready::RoomWait, slots::Kind};
use crate::raw::Label;

/// The most bytes that one write copies.
const LONGEST_WRITE: usize = 256 << 10;

/// The streams to and from a paired endpoint, for use like a `TcpStream`.
///
/// It holds no bytes of its own, so a read or a write can be dropped at any point, and so can the
/// `Stream`. To read and write from two tasks, give each its own.
///
/// A read gives 0 once the peer has shut its side down, or has closed its endpoint or its worker in
/// good order. If the peer aborts or dies, the read fails. A write waits as
/// [`ready`](Endpoint::ready) does. Shutting down ends only this direction.
///
/// ```
/// # use ucp::{Context, Worker};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let worker = Worker::shared(&Context::from_env()?)?;
/// # tokio::spawn(worker.run());
/// # let mut listener = worker.listen(([127, 0, 0, 1], 0).into())?;
/// # let client = worker.dial(listener.address())?;
/// # let server = worker.accept(listener.incoming().await?)?;
///
/// tokio::io::copy(&mut &b"hello"[..], &mut client.stream()).await?;
/// client.stream().shutdown().await?;
///
/// let mut text = String::new();
/// server.stream().read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(()) }
/// ```
pub struct Stream<M: Mode = Local> {
    readable: Option<Request<(), (), M>>,
    room: RoomWait<M>,
    flush: Option<Request<(), (), M>>,
    endpoint: Endpoint<M>,
}

impl<M: Mode> Endpoint<M> {
    /// Its streams, as `AsyncRead` and `AsyncWrite`. That keeps it open, as a clone does.
    pub fn stream(&self) -> Stream<M> {
        Stream { readable: None, room: RoomWait::new(self), flush: None, endpoint: self.clone() }
    }
}

impl<M: Mode> Stream<M> {
    /// The endpoint that it belongs to.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }
}

impl<M: Mode> Unpin for Stream<M> {}

impl<M: Mode> AsyncRead for Stream<M> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        let Self { readable, endpoint: Endpoint { handle, id }, .. } = self.get_mut();
        while buf.remaining() > 0 {
            let take = |bytes: &[u8]| {
                let count = bytes.len().min(buf.remaining());
                buf.put_slice(&bytes[..count]);
                count
            };
            if handle.state().raw()?.stream_read(*id, take)?.is_some() {
                break;
            }
            let watch = || {
                handle.start(Kind::StreamRecv(*id), |_, _| (), |raw, it| raw.stream_watch(*id, it))
            };
            let _the_next_read_tells =
                ready!(Pin::new(readable.get_or_insert_with(watch)).poll(cx));
            *readable = None;
        }
        Poll::Ready(Ok(()))
    }
}

impl<M: Mode> AsyncWrite for Stream<M> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { room, flush, endpoint, .. } = self.get_mut();
        // One that was given up would not cover these bytes.
        *flush = None;
        if endpoint.handle.state().endpoints[&endpoint.id].has_ended_stream {
            let cause = "the stream has been shut down";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, cause)));
        }
        ready!(room.poll(cx))?;
        let (bytes, state) = (&bytes[..bytes.len().min(LONGEST_WRITE)], endpoint.handle.state());
        if !state.raw()?.send_now(endpoint.id, Label::STREAM, Span::EMPTY, bytes.into()) {
            drop(state);
            // A later failure is the endpoint's, which the next write or flush reports.
            endpoint
                .send(Label::STREAM, Span::EMPTY, bytes.to_vec())
                .try_take()
                .map_or(Ok(()), |done| done.result)?;
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { flush, endpoint, .. } = self.get_mut();
        let done = ready!(Pin::new(flush.get_or_insert_with(|| endpoint.flush())).poll(cx));
        *flush = None;
        Poll::Ready(Ok(done.result?))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.endpoint.handle.state();
        let users = state.endpoints.get_mut(&self.endpoint.id).expect("every clone is counted");
        let is_first = !std::mem::replace(&mut users.has_ended_stream, true);
        drop(state);
        if is_first {
            self.flush = None;
            let _the_flush_tells = self.endpoint.send(Label::STREAM_END, Span::EMPTY, Vec::new());
        }
        self.poll_flush(cx)
    }
}

impl<M: Mode> fmt::Debug for Stream<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.endpoint).finish()
    }
}
