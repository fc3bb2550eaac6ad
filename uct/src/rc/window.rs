//! What an endpoint may post, and which requests are signalled. No I/O.
//!
//! A request needs a slot in its send queue and an entry in the shared completion queue, signalled
//! or not, since after an error all of them complete. A message also needs a credit from the peer.
//! Each signalled request reserves all three for a *quota* of unsignalled ones, so that the usual
//! send checks one number. Those keep their entries until a later signalled one completes, which
//! on an idle endpoint is never: quotas therefore come only from the queue's upper half.

use crate::verbs::share;

/// At least one request in so many is signalled.
const PERIOD: u32 = 32;
/// A request's id has room for 16 bits of its number.
const MOST_SLOTS: u32 = 1 << 15;
/// Entries that only markers may take, so that endpoints can always be stopped.
const FOR_MARKERS: u32 = 4;

/// The entries of the completion queue that sends may use.
pub(super) struct Budget {
    free: u32,
    half: u32,
    /// Endpoints that await a completion.
    waiting: usize,
}

impl Budget {
    pub fn new(entries: u32) -> Self {
        Self { free: entries, half: entries / 2, waiting: 0 }
    }
}

/// One endpoint's account. Sequence numbers count requests, and wrap.
#[derive(Default)]
pub(super) struct Window {
    quota: u32,
    /// Credits outside the quota.
    credits: u32,
    /// The last request posted, plus the quota.
    reserved: u32,
    signalled: u32,
    retired: u32,
    /// The last request that a flush need not wait for.
    settled: u32,
    /// Slots of the send queue, less one for a marker.
    depth: u32,
    /// What one grant adds.
    step: u32,
    /// The last request before the peer's latest grant was earned.
    at_grant: u32,
}

/// How a flush can complete.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Flush {
    Now,
    /// With the last request, which is signalled.
    WithLast,
    /// Only with a further signalled request.
    AfterAnother,
}

impl Window {
    /// For a send queue of `slots`, and a peer that takes `window` messages.
    pub fn new(slots: u32, window: u32) -> Self {
        // Close to the limit, so that every connection of some length tests wrapping.
        let start = u32::MAX - 100;
        let (reserved, signalled, retired, settled) = (start, start, start, start);
        let (credits, depth, step) = (window, slots.min(MOST_SLOTS) - 1, window / 2);
        Self {
            quota: 0,
            credits,
            reserved,
            signalled,
            retired,
            settled,
            depth,
            step,
            at_grant: start,
        }
    }

    /// False for the default, which admits nothing.
    pub fn was_opened(&self) -> bool {
        self.step > 0
    }

    /// The number of the last request.
    #[inline]
    pub fn posted(&self) -> u32 {
        self.reserved.wrapping_sub(self.quota)
    }

    /// The number of the request in flight whose number ends in these bits.
    #[inline]
    pub fn widen(&self, low: u16) -> u32 {
        self.retired.wrapping_add(low.wrapping_sub(self.retired as u16).into())
    }

    /// Whether a signalled request is in flight.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
        self.signalled != self.retired
    }

    /// Admits a request that is not signalled.
    #[inline(always)]
    pub fn take_unsignalled(&mut self, is_message: bool) -> bool {
        let Some(quota) = self.quota.checked_sub(1) else { return false };
        self.quota = quota;
        self.credits += u32::from(!is_message);
        true
    }

    /// Admits a signalled request, and renews the quota.
    #[inline]
    pub fn take_signalled(&mut self, is_message: bool, budget: &mut Budget) -> bool {
        self.return_quota(budget);
        let held = self.reserved.wrapping_sub(self.retired);
        let slots = self.depth.saturating_sub(held);
        // Stalled peers must leave entries for the others.
        let is_greedy = budget.free <= budget.half
            && held as usize > share(budget.free as usize, budget.waiting)
            && self.awaits_completion();
        if slots == 0 || is_greedy || budget.free <= FOR_MARKERS || self.credits < is_message.into()
        {
            return false;
        }
        self.credits -= u32::from(is_message);
        self.signal(budget);
        let share = budget.free.saturating_sub(budget.half) / 16;
        self.quota = (PERIOD - 1).min(self.depth / 2).min(slots - 1).min(self.credits).min(share);
        self.credits -= self.quota;
        self.reserved = self.reserved.wrapping_add(self.quota);
        budget.free -= self.quota;
        true
    }

    /// Admits a signalled credit message, for which no flush waits.
    pub fn take_for_credits(&mut self, budget: &mut Budget) -> bool {
        let was_settled = self.settled == self.posted();
        let admitted = self.take_signalled(false, budget);
        if was_settled {
            self.settled = self.posted();
        }
        admitted
    }

    /// Admits a marker after [`stop`](Self::stop), if no other is in flight.
    pub fn take_marker(&mut self, budget: &mut Budget) -> bool {
        let admitted = budget.free > 0;
        if admitted {
            self.signal(budget);
        }
        admitted
    }

    fn signal(&mut self, budget: &mut Budget) {
        budget.free -= 1;
        budget.waiting += usize::from(!self.awaits_completion());
        self.reserved = self.reserved.wrapping_add(1);
        self.signalled = self.reserved;
    }

    /// Makes the next request a signalled one.
    #[inline]
    pub fn return_quota(&mut self, budget: &mut Budget) {
        self.reserved = self.posted();
        self.credits += self.quota;
        budget.free += std::mem::take(&mut self.quota);
    }

    /// Admits nothing but markers from now on.
    pub fn stop(&mut self, budget: &mut Budget) {
        self.return_quota(budget);
        self.depth = 0;
    }

    /// Frees what the requests up to `sequence` held.
    #[inline]
    pub fn retire(&mut self, sequence: u32, budget: &mut Budget) {
        budget.free += sequence.wrapping_sub(self.retired);
        budget.waiting -= usize::from(self.awaits_completion() && sequence == self.signalled);
        self.retired = sequence;
        if !is_reached(sequence, self.settled) {
            self.settled = sequence;
        }
    }

    /// Takes grants from the peer; false if that is more than it can owe. Requests that are not
    /// messages do not change the total of quota and credits.
    pub fn grant(&mut self, grants: u32) -> bool {
        self.credits += grants * self.step;
        self.credits + self.quota <= 2 * self.step
    }

    /// Whether traffic runs both ways, so that a grant can wait for a message. It is asked once
    /// for each grant that the peer earns.
    pub fn has_answered(&mut self) -> bool {
        let (posted, least) = (self.posted(), (self.step / 2).max(2));
        posted.wrapping_sub(std::mem::replace(&mut self.at_grant, posted)) >= least
    }

    pub fn flush(&self) -> Flush {
        match self.posted() {
            last if last == self.settled => Flush::Now,
            last if last == self.signalled => Flush::WithLast,
            _ => Flush::AfterAnother,
        }
    }
}

/// Whether request `sequence` is `last` or an earlier one.
#[inline]
pub(super) fn is_reached(sequence: u32, last: u32) -> bool {
    last.wrapping_sub(sequence) as i32 >= 0
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    /// A send queue and its peer: the number and signal of each request, and unanswered messages.
    #[derive(Default)]
    struct Model(VecDeque<(u32, bool)>, u32);

    impl Model {
        fn post(&mut self, window: &mut Window, is_message: bool, budget: &mut Budget) -> bool {
            let unsignalled = window.take_unsignalled(is_message);
            let admitted = unsignalled || window.take_signalled(is_message, budget);
            if admitted {
                self.0.push_back((window.posted(), !unsignalled));
                self.1 += u32::from(is_message);
            }
            admitted
        }

        fn complete(&mut self, window: &mut Window, budget: &mut Budget) -> bool {
            let Some(at) = self.0.iter().position(|&(_, signalled)| signalled) else {
                return false;
            };
            window.retire(self.0[at].0, budget);
            self.0.drain(..=at);
            true
        }

        fn answer(&mut self, window: &mut Window) {
            assert!(window.grant(self.1 / window.step));
            self.1 %= window.step;
        }
    }

    proptest! {
        #[test]
        fn no_queue_overflows_and_no_endpoint_starves(
            entries in 16_u32..2000,
            slots in 4_u32..80,
            step in 1_u32..40,
            moves in prop::collection::vec((0_usize..24, 0_u8..6, 1_usize..60), 0..400),
        ) {
            let mut budget = Budget::new(entries);
            let mut eps: Vec<_> = (0..24).map(|_| (Window::new(slots, 2 * step), Model::default())).collect();
            for (ep, action, times) in moves {
                let (window, model) = &mut eps[ep];
                for _ in 0..times {
                    match action {
                        0..=3 => _ = model.post(window, action > 0, &mut budget),
                        4 => _ = model.complete(window, &mut budget),
                        _ => model.answer(window),
                    }
                }
                prop_assert!(model.0.len() < slots as usize && model.1 <= 2 * step);
                prop_assert_eq!(window.flush() == Flush::Now, model.0.is_empty());
                prop_assert!(eps.iter().map(|(_, model)| model.0.len()).sum::<usize>() <= entries as usize);
            }
            for (window, model) in &mut eps {
                while model.complete(window, &mut budget) {}
                model.answer(window);
            }
            for (window, model) in &mut eps {
                prop_assert!(model.post(window, true, &mut budget));
                window.stop(&mut budget);
                prop_assert!(!model.post(window, false, &mut budget) && window.take_marker(&mut budget));
                window.retire(window.posted(), &mut budget);
            }
            prop_assert_eq!((budget.free, budget.waiting), (entries, 0));
        }
    }

    #[test]
    fn a_stream_signals_one_send_in_a_period() {
        let (mut budget, mut model) = (Budget::new(4096), Model::default());
        let mut window = Window::new(256, 128);
        while model.post(&mut window, true, &mut budget) {}
        assert_eq!((model.0.len(), model.0.iter().filter(|request| request.1).count()), (128, 4));
        assert!(window.grant(2) && !window.grant(1));
    }

    #[test]
    fn a_thousand_stalled_endpoints_leave_room_for_the_next() {
        let mut budget = Budget::new(32767 - 512);
        for stalled in 0..=1000 {
            let (mut window, mut model) = (Window::new(256, 128), Model::default());
            while model.post(&mut window, true, &mut budget) {}
            let least = if stalled < 100 { 128 } else { 2 };
            assert!(model.0.len() >= least, "{} after {stalled}", model.0.len());
        }
    }

    #[test]
    fn a_flush_does_not_wait_for_credits_alone() {
        let (mut budget, mut window) = (Budget::new(4096), Window::new(256, 128));
        assert!(window.take_for_credits(&mut budget));
        assert_eq!(window.flush(), Flush::Now);
        assert!(window.take_unsignalled(true));
        assert_eq!(window.flush(), Flush::AfterAnother);
        assert!(window.take_for_credits(&mut budget));
        assert_eq!(window.flush(), Flush::WithLast);
    }
}
