//! The tests of the protocol layer, through its public API.
#![allow(unsafe_code)]

mod inbox;
mod side;
mod window;

use std::{any::Any, sync::Arc};

use ucp::{
    Buf, BufMut, Config, Context, Fits, GpuSpan, Iov, Local, MemoryKind, Part, Region, Rights,
    Shared, Worker,
};
use ucs::Result;

use crate::{
    args::ThreadMode,
    buffer::{Buffer, Buffers, Pages},
    drive::Job,
    memory,
    meter::Measured,
};
use inbox::{Handles, Inbox};
use side::Ucp;

/// Bytes in one of the [`Buffers`]. Like an `Rc<Region>`, it may be in many requests at once.
#[derive(Clone, Copy)]
struct Piece(*mut [u8]);

// SAFETY: the bytes belong to no thread.
unsafe impl Send for Piece {}
// SAFETY: as above.
unsafe impl Sync for Piece {}

// SAFETY: the buffers are initialised, and outlive the worker and so every operation.
unsafe impl Buf for Piece {
    #[inline(always)]
    fn span(&self) -> *const [u8] {
        self.0
    }
}

// SAFETY: as above, and no reference to them is ever made.
unsafe impl BufMut for Piece {
    #[inline(always)]
    fn span_mut(&mut self) -> *mut [u8] {
        self.0
    }
}

impl Piece {
    #[inline(always)]
    fn new(span: ucs::SpanMut<'static>) -> Self {
        Self(std::ptr::slice_from_raw_parts_mut(span.as_ptr(), span.len()))
    }

    #[inline(always)]
    fn whole(buffer: &Buffer, slot: usize) -> Self {
        Self::new(buffer.span_mut(slot))
    }
}

/// A piece of a message that is not [simple](crate::params::Params::simple).
#[derive(Clone)]
enum Entry {
    Host(Piece),
    Gpu(Part<Arc<Region>>),
}

impl Entry {
    fn list(buffer: &Buffer, slot: usize) -> Iov<Self> {
        Iov(match buffer.parts(slot) {
            Some(parts) => parts.map(Self::Gpu).collect(),
            None => buffer.pieces(slot).map(|(_, piece)| Self::Host(Piece::new(piece))).collect(),
        })
    }
}

// SAFETY: each variant is such a buffer.
unsafe impl Buf for Entry {
    #[inline]
    fn span(&self) -> *const [u8] {
        match self {
            Self::Host(piece) => piece.span(),
            Self::Gpu(part) => part.span(),
        }
    }

    #[inline]
    fn gpu_span(&self) -> Option<GpuSpan<'_>> {
        if let Self::Gpu(part) = self { part.gpu_span() } else { None }
    }
}

// SAFETY: as above, and the span of either may be written.
unsafe impl BufMut for Entry {
    #[inline]
    fn span_mut(&mut self) -> *mut [u8] {
        self.span().cast_mut()
    }
}

pub fn run(job: &Job<'_>) -> Result<Result<Measured>> {
    let device = match memory::agree(job)? {
        Ok(device) => device,
        Err(reason) => return Ok(Err(reason)),
    };
    let context = Context::new(Config::new(job.settings.clone()))?;
    let mut regions = Vec::new();
    let allocate = |len| -> Result<(*mut u8, Box<dyn Any>)> {
        let kind = job.params.memory[regions.len()];
        let region = Arc::new(Region::allocate_on(&context, kind, device, len, Rights::all())?);
        regions.push(Arc::clone(&region));
        match kind {
            MemoryKind::Host => Ok((region.as_ptr(), Box::new(region))),
            _ => Pages::new(len).map(|mirror| (mirror.start(), Box::new(mirror) as _)),
        }
    };
    // SAFETY: both are whole pages of the host's, and the worker ends within `connect`.
    let mut buffers = unsafe { Buffers::new(job.params, allocate)? };
    let key = regions[1].key().to_vec();
    for (buffer, region) in [&mut buffers.local, &mut buffers.exposed].into_iter().zip(regions) {
        buffer.gpu = Some(region).filter(|region| region.kind() != MemoryKind::Host);
    }
    match job.params.flags.thread_mode {
        None | Some(ThreadMode::Single) => connect::<Local>(job, &context, &buffers, key),
        Some(_) => connect::<Shared>(job, &context, &buffers, key),
    }
    .map(Ok)
}

/// `key` is that of the exposed buffer.
fn connect<M: Handles>(
    job: &Job<'_>,
    context: &Context,
    buffers: &Buffers,
    key: Vec<u8>,
) -> Result<Measured>
where
    Piece: Fits<M>,
    Iov<Entry>: Fits<M>,
{
    let mut worker = Worker::<M>::open(context)?;
    let inbox = Inbox::new(job.params, &buffers.exposed).into();
    M::install(&mut worker, &inbox);
    let signal = worker.signal();
    job.link.add_waker(move || signal.wake());
    let (address, key) = job.link.swap(job.thread, (worker.address()?, key))?;
    let endpoint = worker.connect(&address)?;
    let remote = endpoint.import(&key)?;
    job.drive(&mut Ucp::new(job, buffers, worker, remote, &inbox), buffers)
}
