//! Telling a stall from a pause: whether the program waits, and the timers of flow control.

use std::{mem::replace, sync::Arc, time::Duration};

use super::{Parts, Worker};
use crate::conn::{Due, Net};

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
    has_probed: bool,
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

impl Watch {
    /// The owner has looked for a message. Returns `has_found`.
    pub fn has_looked(&mut self, has_found: bool) -> bool {
        self.has_probed |= !has_found;
        has_found
    }

    /// The owner has taken some of what was held.
    #[inline]
    pub fn has_received(&mut self, net: &Net) {
        self.has_probed = self.has_probed && net.flow.held() > 0;
    }
}

impl Worker {
    pub fn always_wait(&mut self) {
        self.parts.watch.always_waits = true;
    }
}

impl Parts {
    /// Lets the context's other workers know whether this one has posted receives.
    pub(super) fn show_receives(&mut self) {
        if self.tags.has_receives() != self.watch.is_receiving.is_some() {
            let receivers = &self.net.context.0.receivers;
            self.watch.is_receiving = self.tags.has_receives().then(|| Arc::clone(receivers));
        }
    }

    /// Whether the owner has unfinished requests or probes, or has receives on another worker.
    fn owner_waits(&self) -> bool {
        let own = usize::from(self.watch.is_receiving.is_some());
        self.watch.always_waits
            || self.watch.has_probed
            || self.tags.has_receives()
            || Arc::strong_count(&self.net.context.0.receivers) > 1 + own
            || self.sends.ops().chain(self.runs.ops()).chain(self.rma.ops()).next().is_some()
            || self.receives.any_posted()
            || self.streams.has_readers()
    }

    /// Starts a timer if a limit of ours may be what a peer waits for. Only a limit that gives way
    /// wakes the owner.
    pub(super) fn watch_for_stall(&mut self, owner_is_here: bool) {
        if !self.net.flow.is_pressed() && self.prefetch.is_idle() {
            self.watch.has_probed = false;
        } else if self.watch.timed.is_none() {
            let waits = owner_is_here && self.owner_waits();
            if self.net.flow.is_stalled(waits)
                | self.prefetch.start_timing(&self.net, &mut self.arrivals, waits)
            {
                self.net.flow.mark();
                self.watch.timed = Some(waits);
                self.net.agenda.after(STALL, Due::Stall);
            } else if self.watch.patrolled.is_none() {
                self.patrol();
            }
        }
    }

    pub(super) fn stall_is_due(&mut self) {
        let waits = self.watch.timed.take() == Some(true) && self.owner_waits();
        let Self { net, arrivals, receives, prefetch, watch, .. } = self;
        watch.has_probed = false;
        if (net.flow.give_way(waits) | prefetch.fetch_stale((net, arrivals, receives), waits))
            && !replace(&mut watch.has_given_way, true)
        {
            ucs::log!(
                Warn,
                "messages that nobody has received fill the {} bytes of UCX_MAX_UNEXPECTED, and \
                 the program waits for something behind them, so it now takes more memory; receive \
                 sooner, or raise that setting",
                net.context.settings().max_unexpected.0
            );
        }
        net.set_has_work(true);
    }

    /// Looks after senders that the budget holds back while nobody waits. A program that waits for
    /// them by other means would otherwise hang in silence.
    pub(super) fn patrol(&mut self) {
        let Self { net, arrivals, prefetch, watch, .. } = self;
        let (before, held) = (watch.patrolled.take(), net.flow.held());
        let is_spent = net.flow.is_spent() || prefetch.has_room(net, arrivals) == Some(false);
        if net.context.clock().is_simulated() || !is_spent {
            return;
        } else if watch.patrols < PATROLS_BEFORE_WARNING {
            watch.patrols = if before == Some(held) { watch.patrols + 1 } else { 0 };
            if watch.patrols == PATROLS_BEFORE_WARNING {
                ucs::log!(
                    Warn,
                    "senders have waited for {:?}, since messages that nobody has received fill the \
                     {} bytes of UCX_MAX_UNEXPECTED; if the program will receive them only after \
                     those sends, post a receive or raise that setting",
                    PATROL * PATROLS_BEFORE_WARNING,
                    net.context.settings().max_unexpected.0
                );
            }
        }
        watch.patrolled = Some(held);
        net.agenda.after(PATROL, Due::Patrol);
        // Another worker may have begun to wait while this one's owner sleeps.
        self.watch_for_stall(self.pace.is_armed());
    }
}
