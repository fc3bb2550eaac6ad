//! What a user needs to carry on over another path: an early verdict on this one, and the count of
//! the writes that it may have lost.

use std::time::Duration;

use ucs::{Clock, Error};

use super::{
    RcIface,
    life::{Cause, Phase},
    window::Flush,
    wire,
};
use crate::{Posted, Token};

/// How long a put may go without a completion behind it. A device that dies tells nothing more, and
/// all such puts are then in doubt.
const UNCONFIRMED: Duration = Duration::from_millis(100);

impl RcIface {
    pub(super) fn sever_endpoint(&mut self, index: usize, token: Token) -> Posted {
        let Some(ep) = self.eps.get_mut(index).filter(|ep| !ep.closed) else {
            return Posted::Done(0);
        };
        let mut posted = Posted::Done(ep.writes.in_doubt() as u64);
        if matches!(ep.phase, Phase::Live | Phase::Stopping(..)) && ep.window.was_opened() {
            (ep.severed, posted) = (Some(token), Posted::Pending);
        }
        self.close_endpoint(index);
        posted
    }

    /// Only the device can tell silence from a receiver that is not ready, so its retries are fitted
    /// to `patience`. They are fixed when the queue pair connects.
    pub(super) fn limit_patience(&mut self, index: usize, patience: Duration) {
        let Some(ep) = self.eps.get_mut(index).filter(|ep| !ep.closed) else { return };
        // The code rounds up to a power of two, and an adapter may wait longer still.
        let tries = u32::from(self.tuning.timers.retry_cnt) + 1;
        ep.timeout = Some(wire::timeout_code(patience / (2 * tries)));
        if let Some(error) = self.events.outage() {
            self.lose_path(index, &error);
        }
    }

    pub(super) fn on_port_event(&mut self) {
        let moved = self.events.follow_port();
        let Some(error) = moved.clone().or_else(|| self.events.outage()) else { return };
        for index in self.by_number.values().copied().collect::<Vec<_>>() {
            if moved.is_some() || self.eps[index].timeout.is_some() {
                self.lose_path(index, &error);
            }
        }
    }

    fn lose_path(&mut self, index: usize, error: &Error) {
        self.stop(index, Cause::DeviceEvent, |this| this.in_context(index, error.clone()));
    }

    /// Has the endpoint's puts confirmed soon, even if nothing follows them.
    #[cold]
    pub(super) fn watch_writes(&mut self, index: usize) {
        self.eps[index].is_watched = true;
        self.watched.push(index);
        self.timer.fire_by(Clock::default().now() + UNCONFIRMED);
    }

    pub(super) fn confirm_writes(&mut self) {
        for index in std::mem::take(&mut self.watched) {
            let Some(ep) = self.eps.get_mut(index) else { continue };
            ep.is_watched = false;
            if matches!(ep.phase, Phase::Live)
                && ep.writes.in_doubt() > 0
                && ep.window.flush() == Flush::AfterAnother
                && !self.ask_for_completion(index)
            {
                self.watch_writes(index);
            }
        }
    }
}
