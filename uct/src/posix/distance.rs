//! Whether a peer's core shares its last cache with ours, which decides how to copy toward it.
//!
//! The kernel's topology cannot tell, since a host moves virtual cores as it likes. The time that it
//! takes to read a line which the peer has written can.

use std::time::Duration;

/// A line takes 20 to 70 ns within a cache of AMD's, and over 110 ns from another.
const FAR: Duration = Duration::from_nanos(90);
/// Chunks lent between two readings, which then take under a hundredth of the time.
const PERIOD: u8 = 16;
/// The readings in a row that prove a peer far: an interrupt or an eviction can make one long.
const PROOF_OF_FAR: u8 = 2;
/// The same for near. The processor has fetched up to two lines in three before they are timed. It
/// learns to fetch most if every loan reads one, so these readings stay a period apart.
const PROOF_OF_NEAR: u8 = 16;

#[derive(Default)]
pub(super) struct Distance {
    is_far: bool,
    until_reading: u8,
    /// The readings in a row that have said otherwise.
    doubts: u8,
}

impl Distance {
    /// Counts a loan, and returns whether the peer is far. `read` times a line, if it has a new one.
    pub fn is_far(&mut self, read: impl FnOnce() -> Option<Duration>) -> bool {
        if self.until_reading > 0 {
            self.until_reading -= 1;
        } else if let Some(time) = read() {
            self.doubts += 1;
            let proof = if self.is_far { PROOF_OF_NEAR } else { PROOF_OF_FAR };
            if (time >= FAR) == self.is_far || self.doubts == proof {
                *self = Self { is_far: time >= FAR, until_reading: PERIOD, doubts: 0 };
            } else if self.is_far {
                self.until_reading = PERIOD;
            }
        }
        self.is_far
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_of_readings_changes_the_distance() {
        // 0 stands for no new line.
        let readings =
            [&[30, 900, 30, 900, 30, 130, 0, 150][..], &[10; 15], &[130], &[30; 16]].concat();
        let (mut distance, mut readings) = (Distance::default(), readings.into_iter());
        let mut changes = vec![(false, readings.len())];
        while readings.len() > 0 {
            let read = || readings.next().filter(|&nanos| nanos > 0).map(Duration::from_nanos);
            changes.push((distance.is_far(read), readings.len()));
        }
        let loans_while_far = changes.iter().filter(|(is_far, _)| *is_far).count();
        assert_eq!(loans_while_far, 32 * usize::from(PERIOD + 1), "each reading waits a period");
        changes.dedup_by_key(|(is_far, _)| *is_far);
        assert_eq!(changes, [(false, 40), (true, 32), (false, 0)]);
    }
}
