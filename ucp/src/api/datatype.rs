//! Datatypes: what operations take, and how it becomes the engine's sources and targets.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::{Result, Span, SpanMut};
use uct::gpu::{Piece, Pieces};

use super::{Buf, BufMut, Lent, scope::Loan};
use crate::{
    Context,
    raw::{Source, Target},
};

/// What can be sent: a [`Buf`], an [`Iov`] of them, or a [`Generic`] or [`Ranged`](crate::Ranged)
/// value, which either borrows nothing or is [`Lent`] to a scope. The items of its sealing supertraits are not a stable API.
pub trait SendBuf: Held<Data: Gather> {}

impl<B: Held<Data: Gather>> SendBuf for B {}

/// What can be received into: a [`BufMut`], an [`Iov`] of them, or a [`Generic`] or
/// [`Ranged`](crate::Ranged) value, which either borrows nothing or is [`Lent`] to a scope. It is sealed as [`SendBuf`] is.
pub trait RecvBuf: Held<Data: Scatter> {}

impl<B: Held<Data: Scatter>> RecvBuf for B {}

/// Several buffers that act as one, laid end to end. The two sides need not split alike, and
/// the buffers may lie in different kinds of memory.
#[derive(Clone, Debug, Default)]
pub struct Iov<B>(pub Vec<B>);

/// A value that is packed and unpacked whole, through [`Pack`] and [`Unpack`].
///
/// `Generic(Vec::new())` receives a message of any length.
///
/// ```
/// # use ucp::{Context, Generic, Pack, Tag, Worker};
/// # let mut worker = Worker::new(&Context::from_env()?)?;
/// # let peer = worker.connect(&worker.address()?)?;
/// struct Point(u8, u8);
/// impl Pack for Point {
///     fn pack(&self) -> Vec<u8> {
///         vec![self.0, self.1]
///     }
/// }
/// worker.wait(peer.tag_send(Tag(1), Generic(Point(3, 4)))).result?;
/// let done = worker.wait(worker.tag_recv(Tag(1), Generic(Vec::new())));
/// assert_eq!(done.buf.0, [3, 4]);
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Generic<T>(pub T);

/// How a [`Generic`] value is sent.
pub trait Pack {
    /// The bytes to send. It is called once, within the call that posts the operation.
    fn pack(&self) -> Vec<u8>;
}

/// How a [`Generic`] value is received.
pub trait Unpack {
    /// The most bytes that it takes. A get and a stream receive of everything ask for this many.
    fn capacity(&self) -> usize;

    /// Takes in the bytes that came, when the request's result is taken. They are a peer's, so
    /// check them. An error fails the request.
    fn unpack(&mut self, bytes: Vec<u8>) -> Result<()>;
}

impl Unpack for Vec<u8> {
    fn capacity(&self) -> usize {
        usize::MAX
    }

    fn unpack(&mut self, bytes: Vec<u8>) -> Result<()> {
        *self = bytes;
        Ok(())
    }
}

/// Data whose bytes outlive any operation on it, even if its request is leaked.
pub trait Held {
    type Data: Datatype;

    fn data(&mut self) -> &mut Self::Data;

    /// The scope that must wait for the operation.
    #[inline]
    fn loan(&self) -> Option<&Arc<Loan>> {
        None
    }
}

/// Any datatype. It keeps [`Lent`] apart from what is `'static`.
pub trait Datatype {
    /// [`Buf::check`], for every buffer in it.
    #[inline]
    fn check_all(&self) -> Result<()> {
        Ok(())
    }
}

impl<B: Buf> Datatype for B {
    #[inline]
    fn check_all(&self) -> Result<()> {
        self.check()
    }
}

impl<B: Buf> Datatype for Iov<B> {
    fn check_all(&self) -> Result<()> {
        self.0.iter().try_for_each(B::check)
    }
}

impl<T> Datatype for Generic<T> {}

impl<D: Datatype + 'static> Held for D {
    type Data = D;

    #[inline]
    fn data(&mut self) -> &mut D {
        self
    }
}

impl<D: Datatype> Held for Lent<'_, D> {
    type Data = D;

    #[inline]
    fn data(&mut self) -> &mut D {
        self
    }

    #[inline]
    fn loan(&self) -> Option<&Arc<Loan>> {
        Some(self.loan)
    }
}

pub trait Gather {
    /// The bytes, if they are in one piece of host memory.
    #[inline]
    fn whole(&self) -> Option<Span<'_>> {
        None
    }

    /// # Safety
    /// `self` must be neither used nor dropped, nor its lifetime end, while the result is in use.
    unsafe fn source(&mut self, context: &Context) -> Result<Source>;
}

pub trait Scatter {
    /// # Safety
    /// As for [`Gather::source`].
    unsafe fn target(&mut self, context: &Context) -> Result<Target>;

    /// [`BufMut::is_shared`], for any buffer in it.
    #[inline]
    fn has_shared(&self) -> bool {
        false
    }

    /// Takes in what a staged target received.
    fn unstage(&mut self, _bytes: Vec<u8>) -> Result<()> {
        Ok(())
    }
}

/// # Safety
/// As for [`Gather::source`].
#[inline]
unsafe fn span<'a>(buf: &impl Buf) -> Span<'a> {
    let bytes = buf.span();
    // SAFETY: `Buf` keeps the bytes readable for as long as the caller promises.
    unsafe { Span::from_raw(bytes.cast(), bytes.len()) }
}

/// # Safety
/// As for [`Gather::source`].
#[inline]
unsafe fn span_mut<'a>(buf: &mut impl BufMut) -> SpanMut<'a> {
    let bytes = buf.span_mut();
    // SAFETY: `BufMut` keeps the bytes writable for as long as the caller promises.
    unsafe { SpanMut::from_raw(bytes.cast(), bytes.len()) }
}

/// The pieces of a list that has some GPU memory. `on_host` gives the bytes of each other buffer.
fn pieces<B: Buf>(bufs: &mut [B], on_host: impl Fn(&mut B) -> *const [u8]) -> Pieces {
    let mut pieces = Pieces::with_capacity(bufs.len());
    for buf in bufs {
        if let Some(span) = buf.gpu_span() {
            pieces.extend(span.pieces());
        } else {
            let bytes = on_host(buf);
            let (address, len) = (bytes.expose_provenance(), bytes.len());
            pieces.extend((len > 0).then_some(Piece { address, len, allocation: None }));
        }
    }
    pieces
}

impl<B: Buf> Gather for B {
    #[inline]
    fn whole(&self) -> Option<Span<'_>> {
        // SAFETY: the result borrows `self`.
        self.gpu_span().is_none().then(|| unsafe { span(self) })
    }

    #[inline]
    unsafe fn source(&mut self, context: &Context) -> Result<Source> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.gpu_span() {
                None => Ok(Source::span(span(self))),
                Some(bytes) => Source::pieces(context, bytes.pieces().collect()),
            }
        }
    }
}

impl<B: BufMut> Scatter for B {
    #[inline]
    fn has_shared(&self) -> bool {
        self.is_shared()
    }

    #[inline]
    unsafe fn target(&mut self, context: &Context) -> Result<Target> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.gpu_span() {
                None => Ok(Target::span(span_mut(self))),
                Some(room) => Target::pieces(context, room.pieces().collect()),
            }
        }
    }
}

impl<B: Buf> Gather for Iov<B> {
    #[inline]
    unsafe fn source(&mut self, context: &Context) -> Result<Source> {
        // SAFETY: passed on from the caller.
        unsafe {
            if self.0.iter().any(|buf| buf.gpu_span().is_some()) {
                return Source::pieces(context, pieces(&mut self.0, |buf| buf.span()));
            }
            Ok(Source::list(self.0.iter().map(|buf| span(buf)).collect()))
        }
    }
}

impl<B: BufMut> Scatter for Iov<B> {
    fn has_shared(&self) -> bool {
        self.0.iter().any(B::is_shared)
    }

    #[inline]
    unsafe fn target(&mut self, context: &Context) -> Result<Target> {
        // SAFETY: passed on from the caller.
        unsafe {
            if self.0.iter().any(|buf| buf.gpu_span().is_some()) {
                return Target::pieces(context, pieces(&mut self.0, |buf| buf.span_mut()));
            }
            Ok(Target::list(self.0.iter_mut().map(|buf| span_mut(buf)).collect()))
        }
    }
}

impl<T: Pack> Gather for Generic<T> {
    unsafe fn source(&mut self, _: &Context) -> Result<Source> {
        Ok(Source::owned(self.0.pack()))
    }
}

impl<T: Unpack> Scatter for Generic<T> {
    unsafe fn target(&mut self, _: &Context) -> Result<Target> {
        Ok(Target::staged(self.0.capacity()))
    }

    fn unstage(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.0.unpack(bytes)
    }
}
