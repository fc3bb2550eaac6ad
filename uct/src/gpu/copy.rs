//! Copies, on streams of our own that wait for none of the application's.

use std::sync::Arc;

use ucs::Result;

use super::{
    Gpus, Owner,
    context::{Context, Unrestricted, lock},
    detect,
    driver::{Driver, Event, Stream},
};

/// How many batches between devices may run at once. A GPU has a few copy engines.
const PEER_STREAMS: usize = 4;

/// One copy. Either address may be the host's.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The first byte that is written.
    pub to: usize,
    /// The first byte that is read.
    pub from: usize,
    /// The number of bytes, above 0.
    pub len: usize,
}

/// One of a context's queues of copies. Each runs in order, and beside the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Into pinned memory.
    ToHost,
    /// Out of it.
    FromHost,
    /// Between devices, or within one. Successive batches may run at the same time.
    Peer,
}

/// A context's streams and events, each made on first use.
#[derive(Default)]
pub(super) struct Streams {
    /// To the host, from it, and then those for peers.
    queues: [Option<Stream>; 2 + PEER_STREAMS],
    peer_turn: usize,
    /// Empty ones, for callers who wait. Each takes its own, and so waits for nobody else.
    spare: Vec<Stream>,
    events: Vec<Event>,
}

impl Streams {
    fn index(&mut self, queue: Queue) -> usize {
        match queue {
            Queue::ToHost => 0,
            Queue::FromHost => 1,
            Queue::Peer => {
                self.peer_turn = (self.peer_turn + 1) % PEER_STREAMS;
                2 + self.peer_turn
            }
        }
    }

    /// # Safety
    /// Their context is current, and they are not used again.
    pub unsafe fn destroy(&self, driver: &dyn Driver) {
        // SAFETY: the caller's promise.
        unsafe {
            self.events.iter().for_each(|&event| driver.destroy_event(event));
            let streams = self.queues.iter().flatten().chain(&self.spare);
            streams.for_each(|&stream| driver.destroy_stream(stream));
        }
    }
}

/// Lets `queue` put work on an empty stream, and waits for that, also after an error.
pub(super) fn run_and_wait(
    context: &Context,
    queue: impl FnOnce(&dyn Driver, Stream) -> Result<()>,
) -> Result<()> {
    context.run(|driver| {
        let spare = lock(&context.streams).spare.pop();
        // SAFETY: the context is current.
        let stream = spare.map_or_else(|| unsafe { driver.create_stream() }, Ok)?;
        let queued = queue(driver, stream);
        // SAFETY: the stream is of this context.
        let ended = unsafe { driver.wait_for_stream(stream) };
        lock(&context.streams).spare.push(stream);
        queued.and(ended)
    })
}

/// Copies that have started. Dropping it waits for their end.
pub struct Pending {
    context: Arc<Context>,
    event: Event,
    outcome: Option<Result<()>>,
}

impl Pending {
    /// Their outcome, if they have ended.
    pub fn poll(&mut self) -> Option<Result<()>> {
        // SAFETY: the event is ours, and its context outlives the copies by the promise of `start`.
        self.settle(|driver, event| unsafe { driver.has_happened(event) })
    }

    /// Waits for that.
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: as in `poll`.
        let wait = |driver: &dyn Driver, event| unsafe { driver.wait_for_event(event) };
        self.settle(|driver, event| wait(driver, event).map(|()| true)).unwrap_or(Ok(()))
    }

    fn settle(&mut self, ask: impl Fn(&dyn Driver, Event) -> Result<bool>) -> Option<Result<()>> {
        if self.outcome.is_none() {
            if self.context.is_inherited() {
                return Some(Err(detect::forked()));
            }
            let _guard = Unrestricted::new(self.context.driver);
            self.outcome = match ask(self.context.driver, self.event) {
                Ok(false) => return None,
                ended => Some(ended.map(drop)),
            };
            lock(&self.context.streams).events.push(self.event);
        }
        self.outcome.clone()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        // A worker may be torn down after the application has reset its device.
        if self.outcome.is_none() && self.context.is_alive() {
            let _nobody_asks = self.finish();
        }
    }
}

impl Gpus {
    /// Copies, and waits for that. Host memory need not be pinned.
    ///
    /// # Safety
    /// Each transfer names bytes that may be read and bytes that may be written, and none depends
    /// on another. `owner` is that of an allocation that has not been freed.
    pub unsafe fn copy(&self, owner: Owner, transfers: &[Transfer]) -> Result<()> {
        if transfers.is_empty() {
            return Ok(());
        }
        // SAFETY: the stream is of the current context; the caller vouches for the addresses.
        run_and_wait(&*self.contexts.of(owner)?, |driver, stream| unsafe {
            driver.copy(stream, transfers)
        })
    }

    /// Starts copies that do not depend on each other. Host memory is pinned. After an error, none
    /// is under way.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), until the result has told of their end or has been dropped.
    pub unsafe fn start(
        &self,
        owner: Owner,
        queue: Queue,
        transfers: &[Transfer],
    ) -> Result<Pending> {
        let context = self.contexts.of(owner)?;
        let (driver, _entered) = (context.driver, context.enter()?);
        let mut streams = lock(&context.streams);
        let (index, event) = (streams.index(queue), streams.events.pop());
        let stream = streams.queues[index];
        drop(streams);
        // SAFETY: the context is current, and the stream and the event are its own. The caller
        // vouches for the addresses.
        unsafe {
            let event = event.map_or_else(|| driver.create_event(), Ok)?;
            let stream = stream.map_or_else(|| open_queue(&context, index), Ok);
            let started = stream.and_then(|stream| {
                let queued = driver.copy(stream, transfers);
                queued.and_then(|()| driver.record(event, stream)).inspect_err(|_| {
                    let _guard = Unrestricted::new(driver);
                    let _the_first_error_tells = driver.wait_for_stream(stream);
                })
            });
            started.inspect_err(|_| lock(&context.streams).events.push(event))?;
            Ok(Pending { context, event, outcome: None })
        }
    }

    /// Waits for all that has been started in a context's queues to and from the host. The owner's
    /// allocation may have been freed.
    pub fn drain(&self, owner: Owner) {
        self.contexts.used_by(owner).inspect(|context| wait_for_queues(context, 0..2));
    }

    /// Waits for all that has been started between devices, in any context.
    pub fn drain_peers(&self) {
        self.contexts.living().iter().for_each(|it| wait_for_queues(it, 2..2 + PEER_STREAMS));
    }
}

fn wait_for_queues(context: &Context, indices: std::ops::Range<usize>) {
    let queues = lock(&context.streams).queues;
    for &stream in queues[indices].iter().flatten() {
        // SAFETY: the stream is of the current context.
        let _each_pending_tells_of_its_own =
            context.run(|it| unsafe { it.wait_for_stream(stream) });
    }
}

/// # Safety
/// `context` is current.
#[cold]
unsafe fn open_queue(context: &Context, index: usize) -> Result<Stream> {
    // SAFETY: the caller's promise.
    let fresh = unsafe { context.driver.create_stream() }?;
    let mut streams = lock(&context.streams);
    let stream = *streams.queues[index].get_or_insert(fresh);
    // Another thread may have been faster.
    streams.spare.extend((stream != fresh).then_some(fresh));
    Ok(stream)
}
