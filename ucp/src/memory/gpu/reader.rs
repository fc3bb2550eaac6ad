//! Reading a GPU buffer a chunk at a time, ahead of the lane.
#![allow(unsafe_code)]

use std::{ops::Range, sync::Arc};

use ucs::{Result, Span};
use uct::{Access, gpu::Queue};

use super::{
    Gpu, LONGEST_CHUNK, Layout, Reachable,
    layout::Started,
    staging::{SHORT_CHUNK, Stage},
};
use crate::memory::Context;

/// The chunks that are copied while the lane has one.
const AHEAD: usize = 2;

/// The fields drop in this order, so no copy outlives its stage.
struct Chunk {
    started: Started,
    stage: Arc<Stage>,
    range: Range<usize>,
}

/// Several stripes may be read by turns, each in order. Dropping it waits for its copies.
pub struct Reader {
    chunks: Vec<Chunk>,
    pub layout: Layout,
    gpu: Arc<Gpu>,
}

impl Reader {
    pub fn new(gpu: &Arc<Gpu>, layout: Layout) -> Self {
        Self { chunks: Vec::new(), layout, gpu: Arc::clone(gpu) }
    }

    fn find(&self, offset: usize) -> Option<usize> {
        self.chunks.iter().position(|chunk| chunk.range.contains(&offset))
    }

    /// The chunk at the start of `wanted`. The first is short, and so are all of a short buffer's,
    /// so that the lane can start sooner.
    fn cut(&self, wanted: Range<usize>) -> Range<usize> {
        let len = match self.layout.len() / LONGEST_CHUNK {
            _ if wanted.start == 0 => SHORT_CHUNK,
            0..2 => SHORT_CHUNK,
            2..8 => LONGEST_CHUNK / 2,
            _ => LONGEST_CHUNK,
        };
        wanted.start..wanted.end.min(wanted.start + len)
    }

    /// Starts to copy a chunk, or with `waits` copies it.
    fn add(&mut self, range: Range<usize>, stage: Stage, waits: bool) -> Result<()> {
        let (copy, may_start) =
            ((range.clone(), stage.address(), Queue::ToHost), stage.is_pinned());
        let mut chunk = Chunk { started: Started::new(), stage: Arc::new(stage), range };
        let started = (may_start && !waits).then_some(&mut chunk.started);
        // SAFETY: the stage has room for the range, and the chunk keeps it until the copies end.
        unsafe { self.layout.copy(&self.gpu.gpus, copy, started) }?;
        self.chunks.push(chunk);
        Ok(())
    }

    /// Has the first few chunks of `wanted` on their way, as far as there is pinned memory.
    pub fn prefetch(&mut self, mut wanted: Range<usize>) -> Result<()> {
        for _ in 0..AHEAD {
            if wanted.is_empty() {
                break;
            } else if let Some(place) = self.find(wanted.start) {
                wanted.start = self.chunks[place].range.end;
                continue;
            }
            let (range, Gpu { gpus, staging, .. }) = (self.cut(wanted.clone()), &*self.gpu);
            let Some(stage) = staging.pinned(gpus, self.layout.owner(), range.len()) else { break };
            wanted.start = range.end;
            self.add(range, stage, false)?;
        }
        Ok(())
    }

    /// Makes the start of `wanted` readable, and gives its chunk. The one before it goes.
    fn load(&mut self, wanted: Range<usize>) -> Result<&Chunk> {
        self.chunks.retain(|chunk| chunk.range.end != wanted.start);
        if self.find(wanted.start).is_none() {
            let (range, Gpu { gpus, staging, .. }) = (self.cut(wanted.clone()), &*self.gpu);
            let stage = staging.any(gpus, self.layout.owner(), range.len());
            self.add(range.clone(), stage, range == wanted)?;
        }
        let place = self.find(wanted.start).expect("it has just been added");
        if !self.chunks[place].started.is_empty() {
            self.prefetch(self.chunks[place].range.end..wanted.end)?;
            self.chunks[place].started.drain(..).try_for_each(|pending| pending.wait())?;
        }
        Ok(&self.chunks[place])
    }

    /// Makes some bytes from `offset` on readable, and gives their number.
    pub fn prepare(&mut self, offset: usize) -> Result<usize> {
        Ok(self.load(offset..self.layout.len())?.range.end - offset)
    }

    /// Those bytes.
    pub fn piece(&self, offset: usize) -> Span<'_> {
        self.find(offset).map(|place| &self.chunks[place]).map_or(Span::EMPTY, |chunk| {
            chunk.stage.span().take(chunk.range.len()).skip(offset - chunk.range.start)
        })
    }

    /// The start of `wanted`, for a domain's device or with `access` a peer to read.
    pub fn reach(
        &mut self,
        lane: (&Context, u8),
        wanted: Range<usize>,
        access: Access,
    ) -> Result<Reachable> {
        let is_loaded = self.find(wanted.start).is_some();
        let in_place = || Reachable::in_place(lane, &self.layout, wanted.clone(), access);
        if let Some(found) = (!is_loaded).then(in_place).flatten() {
            return Ok(found);
        }
        let Chunk { stage, range, .. } = self.load(wanted.clone())?;
        let (stage, end) =
            ((Arc::clone(stage), wanted.start - range.start), range.end.min(wanted.end));
        self.chunks.retain(|chunk| chunk.range.end != end);
        Ok(Reachable::staged(lane, wanted.start..end, stage))
    }
}
