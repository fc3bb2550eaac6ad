//! Telling a stall from a pause: whether the program waits, and the timers of [flow control](crate::flow).

use std::{mem::replace, sync::Arc, time::Duration};

use super::{State, deadline::Due};

/// How long nothing must have moved before a limit gives way.
const STALL: Duration = Duration::from_millis(100);
/// While the program waits for nothing, a spent budget is looked at this often.
const PATROL: Duration = Duration::from_secs(1);
const PATROLS_BEFORE_WARNING: u32 = 10;

#[derive(Default)]
pub struct Watch {
    /// While the timer runs, whether the owner was here and waiting when it began.
    timed: Option<bool>,
    /// The owner has looked for a message in vain, under pressure and since the last timer.
    pub has_probed: bool,
    /// Every progress call is a wait.
    always_waits: bool,
    /// A clone of the context's `receivers`, while this worker has posted receives.
    is_receiving: Option<Arc<()>>,
    /// While a patrol is due, what was held at the last one.
    patrolled: Option<usize>,
    /// How many in a row have found the same.
    patrols: u32,
    has_given_way: bool,
}

impl State {
    pub fn always_wait(&mut self) {
        self.watch.always_waits = true;
    }

    /// Lets the context's other workers know whether this one has posted receives.
    pub(super) fn show_receives(&mut self) {
        if self.posted.is_empty() == self.watch.is_receiving.is_some() {
            let receivers = &self.context.0.receivers;
            self.watch.is_receiving = (!self.posted.is_empty()).then(|| Arc::clone(receivers));
        }
    }

    /// Whether the owner has unfinished requests or probes, or has receives on another worker.
    fn owner_waits(&self) -> bool {
        let own = usize::from(self.watch.is_receiving.is_some());
        self.watch.always_waits
            || self.watch.has_probed
            || !self.posted.is_empty()
            || Arc::strong_count(&self.context.0.receivers) > 1 + own
            || self.ops.iter().any(|(_, op)| op.is_owners())
            || self.endpoints.iter().any(|(_, endpoint)| endpoint.is_being_read())
    }

    /// Starts a timer if a limit of ours may be what a peer waits for. Only a limit that gives way
    /// wakes the owner.
    #[inline]
    pub(super) fn watch_for_stall(&mut self, owner_is_here: bool) {
        if !self.flow.is_pressed() && !self.offers.any() {
            self.watch.has_probed = false;
        } else if self.watch.timed.is_none() {
            self.watch_closely(owner_is_here);
        }
    }

    #[cold]
    fn watch_closely(&mut self, owner_is_here: bool) {
        let waits = owner_is_here && self.owner_waits();
        if self.flow.is_stalled(waits) | self.mark_offers(waits) {
            self.flow.mark();
            self.watch.timed = Some(waits);
            self.after(STALL, Due::Stall);
        } else if self.watch.patrolled.is_none() {
            self.patrol();
        }
    }

    pub(super) fn stall_is_due(&mut self) {
        let waits = self.watch.timed.take() == Some(true) && self.owner_waits();
        self.watch.has_probed = false;
        self.settle_tally();
        if (self.flow.give_way(waits) | self.buffer_stale_offers(waits))
            && !replace(&mut self.watch.has_given_way, true)
        {
            ucs::log!(
                Warn,
                "messages that nobody has received fill the {} bytes of UCX_MAX_UNEXPECTED, and \
                 the program waits for something behind them, so it now takes more memory; receive \
                 sooner, or raise that setting",
                self.context.settings().max_unexpected.0
            );
        }
        self.pace.has_work = true;
    }

    /// Looks after senders that the budget holds back while nobody waits. A program that waits for
    /// them by other means would otherwise hang in silence.
    pub(super) fn patrol(&mut self) {
        let before = self.watch.patrolled.take();
        if self.context.clock().is_simulated() || !(self.flow.is_spent() || self.offers_lack_room())
        {
            return;
        }
        let held = self.flow.held();
        if self.watch.patrols < PATROLS_BEFORE_WARNING {
            self.watch.patrols = if before == Some(held) { self.watch.patrols + 1 } else { 0 };
            if self.watch.patrols == PATROLS_BEFORE_WARNING {
                ucs::log!(
                    Warn,
                    "senders have waited for {:?}, since messages that nobody has received fill the \
                     {} bytes of UCX_MAX_UNEXPECTED; if the program will receive them only after \
                     those sends, post a receive or raise that setting",
                    PATROL * PATROLS_BEFORE_WARNING,
                    self.context.settings().max_unexpected.0
                );
            }
        }
        self.watch.patrolled = Some(held);
        self.after(PATROL, Due::Patrol);
        // Another worker may have begun to wait while this one's owner sleeps.
        self.watch_for_stall(self.pace.armed);
    }
}
