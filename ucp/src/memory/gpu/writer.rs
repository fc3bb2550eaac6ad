//! Writing a GPU buffer a chunk at a time, behind the lane.
#![allow(unsafe_code)]

use std::{collections::VecDeque, ops::Range, sync::Arc};

use ucs::{Error, Result, Span};
use uct::{Access, gpu::Queue};

use super::{
    Gpu, LONGEST_CHUNK, Layout, Reachable,
    layout::Started,
    staging::{SHORT_CHUNK, Stage},
};
use crate::memory::Context;

/// Nothing overlaps the copy of the last one, and a writer does not know which that is.
const CHUNK: usize = LONGEST_CHUNK / 2;
/// The chunks that may be on their way to the GPU at once.
const BEHIND: usize = 3;
/// A first write of up to this length needs no stage: a driver sends so few bytes with the command.
const INLINE: usize = 4 << 10;

/// The bytes are in the buffer only after [`finish`](Self::finish), which also reports the first
/// failure. Dropping it waits for its copies.
pub struct Writer {
    /// In each, the copies drop before their stage.
    started: VecDeque<(Started, Arc<Stage>)>,
    /// The chunk that is being filled, with the offsets that it has so far.
    open: Option<(Stage, Range<usize>)>,
    written: usize,
    error: Option<Error>,
    pub layout: Layout,
    gpu: Arc<Gpu>,
}

impl Writer {
    pub fn new(gpu: &Arc<Gpu>, layout: Layout) -> Self {
        let (started, open, written, error) = Default::default();
        Self { started, open, written, error, layout, gpu: Arc::clone(gpu) }
    }

    fn note(&mut self, result: Result<()>) {
        self.error = self.error.take().or(result.err());
    }

    /// Waits until no more than `most` chunks are on their way.
    fn retire(&mut self, most: usize) {
        while self.started.len() > most
            && let Some((started, _stage)) = self.started.pop_front()
        {
            started.into_iter().for_each(|pending| self.note(pending.wait()));
        }
    }

    /// Copies host bytes to `offset`, behind all others, and waits for that.
    fn copy_now(&mut self, offset: usize, data: Span<'_>) {
        self.retire(0);
        let copy =
            (offset..offset + data.len(), data.as_ptr().expose_provenance(), Queue::FromHost);
        // SAFETY: the span has those bytes, and outlasts the call.
        let result = unsafe { self.layout.copy(&self.gpu.gpus, copy, None) };
        self.note(result);
    }

    /// Starts to copy the front of a stage to `range`.
    fn store(&mut self, stage: Arc<Stage>, range: Range<usize>) {
        if !stage.is_pinned() {
            return self.copy_now(range.start, stage.span().take(range.len()));
        }
        self.retire(BEHIND - 1);
        let copy = (range, stage.address(), Queue::FromHost);
        let mut started = Started::new();
        // SAFETY: the stage is pinned, and is kept with its copies.
        let result = unsafe { self.layout.copy(&self.gpu.gpus, copy, Some(&mut started)) };
        self.started.push_back((started, stage));
        self.note(result);
    }

    /// Room for the chunk at `offset`. The first ones are short, so that little is left to copy
    /// when a short message ends.
    fn stage(&self, offset: usize, end: usize) -> Stage {
        let most = if self.written < CHUNK { SHORT_CHUNK } else { CHUNK };
        self.gpu.staging.any(&self.gpu.gpus, self.layout.owner(), most.min(end - offset))
    }

    /// Takes what fits of `data`, for `offset`.
    pub fn write(&mut self, mut offset: usize, data: Span<'_>) {
        let mut data = data.take(self.layout.len().saturating_sub(offset));
        if self.written == 0 && (1..=INLINE).contains(&data.len()) {
            self.written = data.len();
            return self.copy_now(offset, data);
        }
        while !data.is_empty() && self.error.is_none() {
            if let Some((stage, range)) = self.open.take_if(|(_, range)| range.end != offset) {
                self.store(stage.into(), range);
            }
            let open = self.open.take();
            let (mut stage, mut range) =
                open.unwrap_or_else(|| (self.stage(offset, self.layout.len()), offset..offset));
            let count = stage.room().skip(range.len()).copy_from(data);
            (offset, data, self.written) = (offset + count, data.skip(count), self.written + count);
            range.end = offset;
            if range.len() == stage.len() {
                self.store(stage.into(), range);
            } else {
                self.open = Some((stage, range));
            }
        }
    }

    /// Room for the start of `wanted`, for a domain's device to write. It comes back through
    /// [`settle`](Self::settle).
    pub fn reach(&mut self, lane: (&Context, u8), wanted: Range<usize>) -> Reachable {
        let in_place = Reachable::in_place(lane, &self.layout, wanted.clone(), Access::LOCAL_WRITE);
        in_place.unwrap_or_else(|| {
            let stage = self.stage(wanted.start, wanted.end);
            let range = wanted.start..wanted.end.min(wanted.start + stage.len());
            self.written += range.len();
            Reachable::staged(lane, range, (stage.into(), 0))
        })
    }

    /// The device has filled all of such a range.
    pub fn settle(&mut self, Reachable { range, stage, .. }: Reachable) {
        if let Some(stage) = stage {
            self.store(stage, range);
        }
    }

    /// Waits until all that was written is in the buffer.
    pub fn finish(&mut self) -> Result<()> {
        match self.open.take() {
            Some((stage, range)) if self.started.is_empty() => {
                self.copy_now(range.start, stage.span().take(range.len()))
            }
            Some((stage, range)) => self.store(stage.into(), range),
            None => {}
        }
        self.retire(0);
        self.written = 0;
        self.error.take().map_or(Ok(()), Err)
    }
}
