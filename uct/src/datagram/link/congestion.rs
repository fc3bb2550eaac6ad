//! How many messages may be in flight: additive increase, multiplicative decrease.

use super::seq::{Seq, WINDOW};

const INITIAL: u32 = 16;
/// Enough that the messages behind a lost one reveal it without a timeout.
const MINIMUM: u32 = 4;

pub struct Congestion {
    window: u32,
    /// The most that the receiver wants.
    limit: u32,
    /// Below this the window doubles with each round trip.
    threshold: u32,
    /// Acknowledged messages that have not widened the window yet.
    earned: u32,
    /// Losses before this message belong to a congestion that has been answered.
    answered: Option<Seq>,
}

impl Congestion {
    pub fn new() -> Self {
        Self { window: INITIAL, limit: WINDOW, threshold: WINDOW, earned: 0, answered: None }
    }

    pub fn set_limit(&mut self, limit: u16) {
        self.limit = u32::from(limit).clamp(1, WINDOW);
    }

    pub fn limit(&self) -> u32 {
        self.limit
    }

    pub fn window(&self) -> u32 {
        self.window.min(self.limit)
    }

    /// Whether the window has yet to recover from a loss.
    pub fn is_wary(&self) -> bool {
        self.threshold < WINDOW && self.window < self.limit
    }

    /// `count` more messages are acknowledged, which makes all before `acked`.
    pub fn on_acked(&mut self, count: u32, acked: Seq) {
        self.answered.take_if(|answered| !acked.is_before(*answered));
        if self.window < self.threshold {
            self.window += count;
        } else {
            self.earned += count;
            if self.earned >= self.window {
                self.earned -= self.window;
                self.window += 1;
            }
        }
        self.window = self.window.min(self.limit.max(MINIMUM));
    }

    /// `lost` is lost, and `next` is the first message not yet sent.
    pub fn on_loss(&mut self, lost: Seq, next: Seq) {
        if self.answered.is_none_or(|answered| !lost.is_before(answered)) {
            self.window = (self.window() * 7 / 10).max(MINIMUM);
            (self.threshold, self.earned, self.answered) = (self.window, 0, Some(next));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_doubles_shrinks_once_per_flight_and_then_creeps() {
        let (mut congestion, first) = (Congestion::new(), Seq::FIRST);
        congestion.set_limit(100);
        for (count, window) in [(16, 32), (32, 64), (64, 100)] {
            congestion.on_acked(count, first);
            assert_eq!(congestion.window(), window);
        }
        congestion.on_loss(first, first + 100);
        congestion.on_loss(first + 99, first + 100);
        assert_eq!((congestion.window(), congestion.is_wary()), (70, true));
        congestion.on_acked(100, first + 100);
        assert_eq!(congestion.window(), 71);
        for flight in 1..20 {
            congestion.on_loss(first + 100 * flight, first + 100 * (flight + 1));
        }
        assert_eq!(congestion.window(), MINIMUM);
    }
}
