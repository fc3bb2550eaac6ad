//! Registering one stripe of a buffer a range at a time: ahead of the device, and within a window.
//! A range of GPU memory is registered already, or is staged.

use std::{collections::VecDeque, sync::Arc};

use uct::{Access, LocalKey, MdAttr, Memory};

use super::rails_for;
use crate::{
    conn::{Rail, Zcopy},
    memory::{self, Context, Reachable, Writer},
};

/// The longest range. A call to register then costs a few percent beside its pages.
pub const MAX_RANGE: usize = 4 << 20;
/// The ranges of a stripe that may be pinned at once: one that is being registered, one that
/// travels, and one whose end has yet to be heard of.
const WINDOW: usize = 3;
const PAGE: usize = 4096;

/// The address and length of contiguous bytes.
pub type Piece = (*const u8, usize);

/// Whether most of `len` bytes lie in pieces that a domain should reach in place. `piece` gives
/// the contiguous bytes from an offset on.
pub fn pays_in_place(
    (context, domain): (&Context, u8),
    (len, access, from): (usize, Access, Zcopy),
    mut piece: impl FnMut(usize) -> Piece,
) -> bool {
    let (mut offset, mut in_place) = (0, 0);
    while offset < len
        && let (address, count @ 1..) = piece(offset)
    {
        let count = count.min(len - offset);
        let is_mapped = || memory::mapped(context, domain, (address, count, access)).is_some();
        in_place +=
            if count >= from.fresh || (count >= from.lasting && is_mapped()) { count } else { 0 };
        offset += count;
    }
    in_place > len / 2
}

/// A registration for a piece, and whether it has been made for that alone. `None` if the piece
/// is to be copied. `before` runs if the device has to be asked, which takes long.
pub fn register_range(
    (context, domain): (&Context, u8),
    ((address, len), access, from): (Piece, Access, Zcopy),
    before: impl FnOnce(),
) -> Option<(Arc<Memory>, bool)> {
    let buffer = (address, len, access);
    if let Some(memory) = memory::mapped(context, domain, buffer) {
        return Some((memory, false));
    }
    // Dealing and cutting leave ranges somewhat shorter than the length that was found to pay.
    (len >= from.fresh / 2).then(before)?;
    Some((memory::register_once(context, domain, buffer)?, true))
}

/// The most of these rails for `len` bytes, if each has to register its share. Each rail more costs
/// a call, and shortens the way of the last share.
pub fn rails_to_register(context: &Context, rails: &[Rail], len: usize, from: Zcopy) -> usize {
    let call_ns = context.0.domains[usize::from(rails[0].lane.local)].attr.register_ns.max(1);
    let way_ns = (len as u128 * 1_000_000_000 / u128::from(rails[0].bandwidth.max(1))) >> 20;
    let best = (way_ns / u128::from(call_ns)).isqrt() as usize;
    let most = rails_for(len).min(len / from.fresh).min(best).max(1);
    // Each device's first path comes before any second one. All get the same number.
    let devices = 1 + rails[1..].iter().take_while(|it| it.lane != rails[0].lane).count();
    if most > devices { most - most % devices } else { most }
}

/// The length of the ranges of a stripe, in a transfer of `total` bytes. Each range more costs a
/// call. In return less is left that cannot overlap: the first registration or the last range's
/// way, whichever is shorter.
fn range_len(md: MdAttr, mib_s: u32, (stripe, total): (usize, usize), least: usize) -> usize {
    let exposed_ns_per_mib = md.register_ns_per_mib.min(1_000_000_000 / mib_s.max(1)).max(1);
    let square =
        ((total as u128 * u128::from(md.register_ns)) << 20) / u128::from(exposed_ns_per_mib);
    let best = (square.isqrt().min(MAX_RANGE as u128) as usize).max(least.clamp(PAGE, MAX_RANGE));
    let count = ((stripe + best / 2) / best).max(stripe.div_ceil(MAX_RANGE)).max(1);
    stripe.div_ceil(count).next_multiple_of(PAGE)
}

struct Range {
    end: usize,
    /// Without it, the range is copied.
    memory: Option<Arc<Memory>>,
    /// The bytes that were pinned for this range alone.
    pinned: usize,
    gpu: Option<Box<OnGpu>>,
}

struct OnGpu {
    bytes: Reachable,
    /// Whoever bounds the number of staged ranges counts them by this.
    _count: Option<Arc<()>>,
}

/// Offsets are those of the whole transfer.
pub struct Ranges {
    domain: u8,
    access: Access,
    from: Zcopy,
    mib_s: u32,
    len: usize,
    /// In order.
    held: VecDeque<Range>,
    pinned: usize,
    /// Where each operation starts that the device has not finished, in order.
    in_flight: VecDeque<usize>,
}

impl Ranges {
    /// For a rail of this speed. It has to be [cut](Self::cut) once its stripe is known.
    pub fn new(domain: u8, access: Access, from: Zcopy, mib_s: u32) -> Self {
        let (len, held, pinned, in_flight) = Default::default();
        Self { domain, access, from, mib_s, len, held, pinned, in_flight }
    }

    /// Chooses the ranges for a stripe of this length, in a transfer of `total` bytes. Unless that
    /// `is_alone`, others travel while it registers, and the longest ranges are the best.
    pub fn cut(&mut self, context: &Context, stripe: usize, total: usize, is_alone: bool) {
        let md = context.0.domains[usize::from(self.domain)].attr;
        let least = if is_alone { self.from.fresh } else { MAX_RANGE };
        self.len = range_len(md, self.mib_s, (stripe, total), least);
    }

    /// Makes ranges no longer than this.
    pub fn limit(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The length of a range.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The bytes that may be pinned at once.
    pub fn window(&self) -> usize {
        WINDOW * self.len
    }

    /// How many bytes from `offset` on are ready to travel, and their key unless they are copied.
    pub fn ready(&self, offset: usize) -> Option<(usize, Option<LocalKey>)> {
        let range = self.held.back().filter(|range| range.end > offset)?;
        Some((range.end - offset, range.memory.as_ref().map(|memory| memory.local_key())))
    }

    pub fn has_room(&self) -> bool {
        self.pinned + self.len <= self.window()
    }

    /// Makes the start of `piece`, which lies at `offset`, ready. True if it has asked the device,
    /// and so has run `before`.
    pub fn extend(
        &mut self,
        context: &Context,
        (offset, (address, len)): (usize, Piece),
        before: impl FnOnce(),
    ) -> bool {
        let (len, mut has_asked) = (len.min(self.len), false);
        let found = register_range(
            (context, self.domain),
            ((address, len), self.access, self.from),
            || {
                has_asked = true;
                before();
            },
        );
        let pinned = if matches!(found, Some((_, true))) { len } else { 0 };
        self.pinned += pinned;
        let memory = found.map(|it| it.0);
        self.held.push_back(Range { end: offset + len, memory, pinned, gpu: None });
        has_asked
    }

    /// Adds the next range of a GPU buffer. If that is staged, it holds a clone of `count`.
    pub fn extend_gpu(&mut self, bytes: Reachable, count: Option<&Arc<()>>) {
        let pinned = if bytes.is_staged() { bytes.range.len() } else { 0 };
        let (end, memory, _count) =
            (bytes.range.end, bytes.memory.clone(), count.filter(|_| pinned > 0).cloned());
        self.pinned += pinned;
        self.held.push_back(Range {
            end,
            memory,
            pinned,
            gpu: Some(OnGpu { bytes, _count }.into()),
        });
    }

    /// The range that is ready, if it is of a GPU buffer.
    #[inline]
    pub fn on_gpu(&self) -> Option<&Reachable> {
        Some(&self.held.back()?.gpu.as_ref()?.bytes)
    }

    /// The device has an operation that starts at `offset`.
    pub fn on_posted(&mut self, offset: usize) {
        self.in_flight.push_back(offset);
    }

    /// It has finished such an operation, if that is this stripe's.
    pub fn on_finished(&mut self, offset: usize) {
        if let Ok(place) = self.in_flight.binary_search(&offset) {
            self.in_flight.remove(place);
        }
    }

    /// The offset before which the device is done, if all before `next` has been posted.
    pub fn finished(&self, next: usize) -> usize {
        self.in_flight.front().copied().unwrap_or(next)
    }

    /// Lets go of the ranges that the device is done with. True if any were pinned, and then
    /// `before` has run first. Those that were staged for a `target` go on to its GPU.
    pub fn release(
        &mut self,
        next: usize,
        mut target: Option<&mut Writer>,
        mut before: impl FnMut(),
    ) -> bool {
        let (finished, was_pinned) = (self.finished(next), self.pinned);
        while let Some(range) = self.held.pop_front_if(|range| range.end <= finished) {
            (range.pinned > 0).then(&mut before);
            self.pinned -= range.pinned;
            if let Some((range, target)) = range.gpu.zip(target.as_mut()) {
                target.settle(range.bytes);
            }
        }
        self.pinned < was_pinned
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn md(register_ns: u32, register_ns_per_mib: u32) -> MdAttr {
        let mut md = MdAttr::default();
        (md.register_ns, md.register_ns_per_mib) = (register_ns, register_ns_per_mib);
        md
    }

    #[test]
    fn ranges_are_few_where_a_call_is_dear_and_many_where_it_is_cheap() {
        let count = |md, len: usize| len.div_ceil(range_len(md, 47_000, (len, len), 1));
        assert_eq!(
            [1 << 20, 4 << 20, 1 << 30].map(|len| count(md(16_000, 60_000), len)),
            [1, 2, 256]
        );
        assert_eq!(count(md(1_000, 60_000), 4 << 20), 9);
    }

    proptest! {
        #[test]
        fn no_cost_or_length_gives_a_range_beyond_its_bounds(
            costs in any::<[u32; 3]>(),
            stripe in 1..isize::MAX as usize,
            least in any::<usize>(),
        ) {
            let len = range_len(md(costs[0], costs[1]), costs[2], (stripe, stripe), least);
            prop_assert!((PAGE..=MAX_RANGE).contains(&len) && len.is_multiple_of(PAGE));
        }
    }
}
