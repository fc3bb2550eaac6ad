//! Accesses that have GPU memory at either end: what their initiator and their target do otherwise.

use std::{ops::Range, sync::Arc, time::Duration};

use ucs::{Error, Key, Result, Span, Status};
use uct::{Access as Rights, Refused, Width, gpu::MemoryKind};

use super::{Peer, What};
use crate::{
    conn::{Halt, Net, Op, OpId},
    memory::{self, Context, Reader, RemoteKey, Writer},
    transfer::Ranges,
    wire::{Note, Place},
};

/// The ranges that one connection's accesses may have staged. They are posted in order, and end
/// without their target's owner, so waiting for one is safe.
const MAX_STAGED: usize = 16;
const PROBE_EVERY: Duration = Duration::from_millis(100);

/// Refuses an atomic on a key to GPU memory, unless the peer can run it.
#[cold]
pub fn check_atomic(what: &What, key: &RemoteKey) -> Result<()> {
    let What::Atomic { atomic, .. } = what else { return Ok(()) };
    let (cause, remedy) = match key.kind() {
        _ if key.has_atomics(atomic.width) => return Ok(()),
        MemoryKind::CudaManaged => (
            "the peer's GPU shares no managed memory with processors while it runs, so that has no atomics",
            "keep the word in host memory",
        ),
        _ if key.has_atomics(Width::U64) => {
            ("an adapter has only 64-bit atomics on GPU memory", "use a 64-bit word")
        }
        _ => (
            "atomics on GPU memory need an adapter that has registered it, and its owner has none",
            "keep the word in host memory, or give the owner rc_verbs with GPUDirect RDMA",
        ),
    };
    Err(Error::new(Status::Unsupported, cause).with_remedy(remedy))
}

/// Posts an access as copies between GPUs. False if the peer's memory cannot be mapped, or is our
/// own and has been unmapped.
#[cold]
pub fn copy(
    net: &mut Net,
    (op, id): (&mut Op, OpId),
    what: &mut What,
    (key, address): (&RemoteKey, u64),
) -> bool {
    let (gpu, is_put) = (&net.context.0.gpu, matches!(what, What::Put(_)));
    let copies = what.on_gpu().and_then(|layout| {
        key.copies(&gpu.gpus, (layout, is_put), address).map_err(|it| gpu.warn_unshared(&it)).ok()
    });
    let Some(copies) = copies else { return false };
    let is_in_place = copies.iter().any(|it| it.import.is_in_place());
    let post = || {
        op.start();
        net.post_copies((op, id), copies);
    };
    if is_in_place {
        return memory::while_mapped(key.0.region, post);
    }
    post();
    true
}

/// Such copies go on succeeding after the peer has died, and an idle RDMA lane learns of a death
/// late. So they send a frame now and then.
pub(super) fn probe(net: &mut Net, conn: Key, peer: &mut Peer) {
    let now = net.context.clock().now();
    if !net.conns[conn].protocols().shows_hang_ups && now >= peer.probed_at + PROBE_EVERY {
        peer.probed_at = now;
        net.note(conn, Note::NOTHING, 0, 0);
    }
}

/// Makes the start of `wanted` ready for the lane, in place or staged.
pub fn extend(
    ranges: &mut Ranges,
    what: &mut What,
    (lane, wanted): ((&Context, u8), Range<usize>),
    staged: &Arc<()>,
) -> Result<(), Halt> {
    if Arc::strong_count(staged) > MAX_STAGED {
        return Err(Refused::Full.into());
    }
    let bytes = match what {
        What::Put(source) => {
            source.as_gpu().ok_or(Refused::Invalid)?.reach(lane, wanted, Rights::empty())?
        }
        _ => what.writer().ok_or(Refused::Invalid)?.reach(lane, wanted),
    };
    ranges.extend_gpu(bytes, Some(staged));
    Ok(())
}

/// The put and the get of one peer that are being served from GPU memory. Each has the place at
/// which it goes on, and the offset of that. Copies start only while the region is held, and
/// unmapping it waits for them.
#[derive(Default)]
pub struct Served {
    put: Option<(Place, usize, Writer)>,
    get: Option<(Place, usize, Reader)>,
}

fn after(place: Place, len: usize) -> Place {
    Place { address: place.address + len as u64, ..place }
}

fn report(error: Error) {
    ucs::log::once(ucs::log::Level::Error, format_args!("a peer's access is refused: {error}"));
}

impl Served {
    /// Takes a frame of a put. All of it is in the region after the last. False for a refusal.
    pub fn put(&mut self, context: &Context, place: Place, data: Span<'_>, is_last: bool) -> bool {
        let (open, wanted) = (
            self.put.take().filter(|it| it.0 == place),
            (place.address, data.len(), Rights::REMOTE_WRITE),
        );
        let written = context.0.regions.with_gpu(place.region, wanted, |layout| {
            let (_, offset, mut writer) =
                open.unwrap_or_else(|| (place, 0, Writer::new(&context.0.gpu, layout)));
            writer.write(offset, data);
            if is_last {
                return writer.finish().map_err(report).is_ok();
            }
            self.put = Some((after(place, data.len()), offset + data.len(), writer));
            true
        });
        written == Some(true)
    }

    /// Has `send` take some of the `left` bytes of a get, and gives its answer. `None` for a refusal.
    pub fn get(
        &mut self,
        context: &Context,
        place: Place,
        left: usize,
        send: impl FnOnce(Span<'_>) -> Result<usize, Refused>,
    ) -> Option<Result<usize, Refused>> {
        let (open, wanted) = (self.get.take(), (place.address, left, Rights::REMOTE_READ));
        (left > 0).then_some(())?;
        context.0.regions.with_gpu(place.region, wanted, |layout| {
            let (_, offset, mut reader) = open
                .unwrap_or_else(|| (place, 0, Reader::new(&context.0.gpu, layout.slice(0..left))));
            reader.prepare(offset).map_err(report).ok()?;
            let sent = send(reader.piece(offset));
            let count = sent.unwrap_or(0);
            self.get = (count < left).then(|| (after(place, count), offset + count, reader));
            Some(sent)
        })?
    }
}
