//! One-sided access to a peer's memory.

use std::{fmt, future::poll_fn, pin::Pin, task::Poll, time::Duration};

use ucs::{Error, Result, Status};

use super::{
    Done, Endpoint, Fits, Local, Mode, RecvBuf, Request, SendBuf, datatype::Scatter, slots::Kind,
};
use crate::{
    MemoryKind,
    raw::{self, AtomicOp, RemoteKey, Width},
};

/// A peer's [`Region`](crate::Region). The peer need make no call for any access to it.
///
/// An access outside its bounds or rights, or after the peer has dropped it, fails with
/// [`RemoteAccess`](crate::Status::RemoteAccess); memory that is mapped here stays valid instead.
/// Accesses are ordered only by [`fence`](crate::Handle::fence) and [`flush`](Endpoint::flush).
pub struct RemoteRegion<M: Mode = Local> {
    endpoint: Endpoint<M>,
    key: RemoteKey,
}

/// An atomic operation on an aligned `u32` or `u64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Adds, wrapping.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Stores the value.
    Swap(W),
    /// Stores `new` if the word equals `current`.
    CompareSwap {
        /// What the word must be.
        current: W,
        /// What it then becomes.
        new: W,
    },
}

/// `u32` or `u64`. The items of its sealing supertrait are not a stable API.
pub trait Word: Bits {}

impl Word for u32 {}
impl Word for u64 {}

pub trait Bits: Copy + Into<u64> {
    const WIDTH: Width;
    fn narrow(value: u64) -> Self;
}

impl Bits for u32 {
    const WIDTH: Width = Width::U32;
    fn narrow(value: u64) -> Self {
        value as u32
    }
}

impl Bits for u64 {
    const WIDTH: Width = Width::U64;
    fn narrow(value: u64) -> Self {
        value
    }
}

impl<W: Word> Atomic<W> {
    #[inline(always)]
    fn raw(self) -> raw::Atomic {
        let (op, value) = match self {
            Self::Add(value) => (AtomicOp::Add, value),
            Self::And(value) => (AtomicOp::And, value),
            Self::Or(value) => (AtomicOp::Or, value),
            Self::Xor(value) => (AtomicOp::Xor, value),
            Self::Swap(value) => (AtomicOp::Swap, value),
            Self::CompareSwap { current, new } => {
                return raw::Atomic::compare_swap(W::WIDTH, current.into(), new.into());
            }
        };
        raw::Atomic::new(op, W::WIDTH, value.into())
    }
}

impl<M: Mode> Endpoint<M> {
    /// Unpacks the [key](crate::Region::key) of a region, and checks that it is the peer's.
    ///
    /// ```
    /// # use ucp::{Atomic, Context, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let peer = worker.connect(&worker.address()?)?;
    /// # let region = worker.expose(64)?;
    /// # let key = region.key();
    /// let remote = peer.import(key)?;
    /// worker.wait(remote.put(8, "hello")).result?;
    /// worker.fence();
    /// assert_eq!(worker.wait(remote.fetch(0, Atomic::Add(1_u64))).result?, 0);
    /// assert_eq!(worker.wait(remote.get(8, vec![0; 5])).buf, b"hello");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn import(&self, key: &[u8]) -> Result<RemoteRegion<M>> {
        let key = self.handle.state().raw()?.import(self.id, key)?;
        Ok(RemoteRegion { endpoint: self.clone(), key })
    }
}

impl<M: Mode> RemoteRegion<M> {
    /// The endpoint that it is reached through, and keeps open.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// The number of bytes.
    pub fn size(&self) -> u64 {
        self.key.size()
    }

    /// Its kind of memory.
    pub fn kind(&self) -> MemoryKind {
        self.key.kind()
    }

    /// Writes `buf` at `offset`. Its end frees the buffer. A flush proves that the bytes have
    /// arrived, and reports a refusal that came too late for this request.
    #[inline(always)]
    pub fn put<B: SendBuf + Fits<M>>(&self, offset: u64, buf: B) -> Request<(), B, M> {
        let (id, to) = (self.endpoint.id, self.address(offset));
        self.endpoint.handle.send(
            Kind::On(id),
            buf,
            #[inline(always)]
            |raw, bytes| raw.put_now(id, &self.key, to, bytes),
            move |raw, source, ticket| raw.put(id, &self.key, to, source, ticket),
        )
    }

    /// Fills `buf` with the bytes at `offset`.
    ///
    /// If `buf` [is shared](crate::BufMut::is_shared), and the request is dropped after somebody has
    /// waited for it, as under a timeout, the get is stopped so that it writes no more. Once it is
    /// under way, that ends the connection. [`get_timeout`](Self::get_timeout) never does.
    #[inline]
    pub fn get<B: RecvBuf + Fits<M>>(&self, offset: u64, buf: B) -> Request<(), B, M> {
        self.read(offset, buf)
    }

    #[inline(always)]
    fn read<B: RecvBuf>(&self, offset: u64, mut buf: B) -> Request<(), B, M> {
        let (id, from) = (self.endpoint.id, self.address(offset));
        self.endpoint.handle.receive(
            if buf.data().has_shared() { Kind::SharedGet(id) } else { Kind::On(id) },
            buf,
            |_, _| (),
            |raw, target, ticket| raw.get(id, &self.key, from, target, ticket),
        )
    }

    /// Like [`get`](Self::get), but it fails with [`TimedOut`](Status::TimedOut) after `limit`.
    /// The bytes come into memory of its own, and are copied to `buf` once all are here. So after
    /// a timeout or a drop `buf` is as it was, and stays so.
    ///
    /// ```
    /// # use {std::time::Duration, ucp::{Context, Worker}};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let region = worker.expose(64)?;
    /// # let remote = worker.connect(&worker.address()?)?.import(region.key())?;
    /// # region.write(0, b"hello")?;
    /// let done = worker.block_on(remote.get_timeout(0, vec![0; 5], Duration::from_secs(60)));
    /// assert_eq!(done.into_result()?.1, b"hello");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn get_timeout<B: RecvBuf + Fits<M>>(
        &self,
        offset: u64,
        mut buf: B,
        limit: Duration,
    ) -> impl Future<Output = Done<(), B>> + use<B, M> {
        let (handle, from) = (self.endpoint.handle.clone(), self.address(offset));
        let (mut timer, read) = (handle.timer(limit), raw::Access::REMOTE_READ);
        let get = handle.capacity_of(&mut buf).and_then(|len| {
            self.key.check(from, len, read)?;
            Ok(self.read(offset, vec![0; len]))
        });
        let fetched = async move {
            let mut get = get?;
            poll_fn(move |cx| {
                if let Poll::Ready(done) = Pin::new(&mut get).poll(cx) {
                    return Poll::Ready(done.into_result());
                }
                timer.poll(cx).map(|()| {
                    get.cancel();
                    Err(Error::new(
                        Status::TimedOut,
                        format!("the get did not finish within {limit:?}"),
                    ))
                })
            })
            .await
        };
        async move {
            let Done { result, buf, .. } = match fetched.await {
                Ok(((), bytes)) => handle.deliver(&bytes, buf).await,
                Err(error) => Done { result: Err(error), buf, partial: None },
            };
            Done { result: result.map(drop), buf, partial: None }
        }
    }

    /// Runs an atomic on the word at `offset`, and yields the word's earlier value.
    #[inline]
    pub fn fetch<W: Word>(&self, offset: u64, atomic: Atomic<W>) -> Request<W, (), M> {
        self.atomic(offset, atomic.raw(), true, |value, _| W::narrow(value))
    }

    /// Like [`fetch`](Self::fetch), but it waits for no answer, and ends as a put does.
    #[inline]
    pub fn update<W: Word>(&self, offset: u64, atomic: Atomic<W>) -> Request<(), (), M> {
        self.atomic(offset, atomic.raw(), false, |_, _| ())
    }

    #[inline(always)]
    fn atomic<T>(
        &self,
        offset: u64,
        atomic: raw::Atomic,
        fetch: bool,
        convert: fn(u64, usize) -> T,
    ) -> Request<T, (), M> {
        let (id, at) = (self.endpoint.id, self.address(offset));
        self.endpoint.handle.start(Kind::On(id), convert, |raw, ticket| {
            raw.atomic(id, (&self.key, at), atomic, fetch, ticket)
        })
    }

    /// The key checks bounds by the same wrapping arithmetic.
    #[inline(always)]
    fn address(&self, offset: u64) -> u64 {
        self.key.address().wrapping_add(offset)
    }
}

impl<M: Mode> Clone for RemoteRegion<M> {
    fn clone(&self) -> Self {
        Self { endpoint: self.endpoint.clone(), key: self.key.clone() }
    }
}

impl<M: Mode> fmt::Debug for RemoteRegion<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteRegion({} bytes through {:?})", self.size(), self.endpoint)
    }
}
