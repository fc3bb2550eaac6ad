//! The time to wait for an answer, from the measured round trips (RFC 6298).

use std::time::Duration;

/// A peer that computes answers late, which says nothing about the network.
const LONGEST_SAMPLE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Rtt {
    /// The smoothed round trip and its mean deviation.
    estimate: Option<(Duration, Duration)>,
}

impl Rtt {
    pub fn sample(&mut self, time: Duration) {
        let time = time.min(LONGEST_SAMPLE);
        self.estimate = Some(self.estimate.map_or((time, time / 2), |(mean, deviation)| {
            ((mean * 7 + time) / 8, (deviation * 3 + mean.abs_diff(time)) / 4)
        }));
    }

    /// Zero before the first sample.
    pub fn timeout(&self) -> Duration {
        self.estimate.map_or(Duration::ZERO, |(mean, deviation)| mean + deviation * 4)
    }
}
