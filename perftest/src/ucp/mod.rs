//! The tests of the protocol layer, through its public API.
#![allow(unsafe_code)]

mod inbox;
mod side;
mod window;

use std::any::Any;

use ucp::{Buf, BufMut, Config, Context, Fits, Iov, Local, Region, Rights, Shared, Worker};
use ucs::Result;

use crate::{
    args::ThreadMode,
    buffer::{Buffer, Buffers},
    drive::Job,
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

    fn list(buffer: &Buffer, slot: usize) -> Iov<Self> {
        Iov(buffer.pieces(slot).map(|(_, piece)| Self::new(piece)).collect())
    }
}

pub fn run(job: &Job<'_>) -> Result<Measured> {
    let context = Context::new(Config::new(job.settings.clone()))?;
    let mut key = Vec::new();
    let allocate = |len| -> Result<(*mut u8, Box<dyn Any>)> {
        let region = Region::allocate(&context, len, Rights::all())?;
        key = region.key().to_vec();
        Ok((region.as_ptr(), Box::new(region)))
    };
    // SAFETY: a region is whole pages, and the worker ends within `connect`.
    let buffers = unsafe { Buffers::new(job.params, allocate)? };
    match job.params.flags.thread_mode {
        None | Some(ThreadMode::Single) => connect::<Local>(job, &context, &buffers, key),
        Some(_) => connect::<Shared>(job, &context, &buffers, key),
    }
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
    Iov<Piece>: Fits<M>,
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
