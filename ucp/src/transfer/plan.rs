//! Dealing the bytes of a transfer to rails, by their speed. It does no I/O.

use smallvec::SmallVec;
use uct::Refused;

use crate::conn::Halt;

/// A rail gets no less of a transfer than this.
const MIN_STRIPE: usize = 32 << 10;
const PAGE: usize = 4096;

/// The most rails that are worth using for `len` bytes.
#[inline]
pub fn rails_for(len: usize) -> usize {
    (len / MIN_STRIPE).max(1)
}

/// One rail's range of a transfer. `W` is the way in which it travels.
#[derive(Debug)]
pub struct Stripe<W> {
    pub way: W,
    pub start: usize,
    /// Everything before it has been posted.
    pub next: usize,
    pub end: usize,
    is_done: bool,
}

impl<W> Stripe<W> {
    #[inline]
    pub fn left(&self) -> usize {
        self.end - self.next
    }

    /// Counts bytes as posted. True if they were the last.
    #[inline]
    pub fn advance(&mut self, count: usize) -> bool {
        self.next += count;
        self.next == self.end
    }
}

/// Stripes that cover a transfer without overlap, or none if there is no way.
#[derive(Debug)]
pub struct Plan<W>(SmallVec<[Stripe<W>; 1]>);

impl<W> Default for Plan<W> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<W> Plan<W> {
    /// Deals `len` bytes to the first of `ways`, each of which comes with its speed.
    pub fn new(len: usize, ways: impl Iterator<Item = (u32, W)>) -> Self {
        let mut plan = Self::default();
        ways.take(rails_for(len)).for_each(|(speed, way)| plan.add(speed, way));
        plan.deal(len);
        plan
    }

    /// Adds a way, before the [deal](Self::deal).
    #[inline(always)]
    pub fn add(&mut self, speed: u32, way: W) {
        // `end` holds the speed until the shares are known.
        self.0.push(Stripe { way, start: 0, next: 0, end: speed as usize, is_done: false });
    }

    #[inline]
    pub fn deal(&mut self, len: usize) {
        match &mut self.0[..] {
            [only] => only.end = len,
            _ => self.share(len),
        }
    }

    #[inline(never)]
    fn share(&mut self, len: usize) {
        let total: u128 = self.0.iter().map(|stripe| stripe.end as u128).sum();
        let (mut speed, mut start) = (0, 0);
        for stripe in &mut self.0 {
            speed += stripe.end as u128;
            let end = ((len as u128 * speed / total) as usize).next_multiple_of(PAGE).min(len);
            (stripe.start, stripe.next, stripe.end, start) = (start, start, end, end);
        }
        self.0.retain(|stripe| stripe.start < stripe.end);
    }

    #[inline]
    pub fn stripes(&self) -> &[Stripe<W>] {
        &self.0
    }

    pub fn stripes_mut(&mut self) -> &mut [Stripe<W>] {
        &mut self.0
    }

    pub fn is_done(&self) -> bool {
        self.0.iter().all(|stripe| stripe.is_done)
    }

    /// Takes one `step` on each unfinished stripe, which says whether that is done now. True once
    /// all are. A full rail holds up only its own stripe.
    #[inline]
    pub fn step(
        &mut self,
        mut step: impl FnMut(&mut Stripe<W>) -> Result<bool, Halt>,
    ) -> Result<bool, Halt> {
        let (mut refusal, mut has_moved, mut are_done) = (Refused::Full, false, true);
        for stripe in self.0.iter_mut().filter(|stripe| !stripe.is_done) {
            match step(stripe) {
                Ok(is_done) => (stripe.is_done, has_moved) = (is_done, true),
                Err(Halt::Refused(it @ (Refused::Full | Refused::Failed))) => refusal = it,
                Err(halt) => return Err(halt),
            }
            are_done &= stripe.is_done;
        }
        if has_moved { Ok(are_done) } else { Err(refusal.into()) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn stripes_cover_every_byte_once_in_proportion_to_speed(
            len in 1..1_usize << 33,
            speeds in prop::collection::vec(1..400_000_u32, 1..6),
        ) {
            let (plan, mut next) = (Plan::new(len, speeds.iter().map(|&it| (it, it))), 0);
            let total: f64 = speeds.iter().take(rails_for(len)).map(|&it| f64::from(it)).sum();
            for stripe in plan.stripes() {
                prop_assert_eq!(std::mem::replace(&mut next, stripe.end), stripe.start);
                let share = len as f64 * f64::from(stripe.way) / total;
                prop_assert!((stripe.left() as f64 - share).abs() <= 2.0 * PAGE as f64);
            }
            prop_assert_eq!(next, len);
        }
    }

    #[test]
    fn a_full_rail_holds_up_only_its_own_stripe() {
        let mut plan = Plan::new(1 << 20, [(1, "open"), (1, "full")].into_iter());
        let step = |stripe: &mut Stripe<_>| match stripe.way {
            "open" => Ok(stripe.advance(stripe.left())),
            _ => Err(Refused::Full.into()),
        };
        assert!(matches!(plan.step(step), Ok(false)));
        assert!(matches!(plan.step(step), Err(Halt::Refused(Refused::Full))));
        assert!(matches!(plan.step(|stripe| Ok(stripe.advance(1 << 19))), Ok(true)));
    }
}
