//! Finding out whether a link runs faster if it avoids lines of which both sides have a copy.
//!
//! Between far cores, some processors take two fifths longer to pass on such a line, and ignore a
//! request to fetch it for writing. Elsewhere avoiding them only costs time. So now and then both
//! ways are timed, each over the same number of reports of the tail.

use std::time::Duration;

/// Reports from one contest to the next.
const PERIOD: u16 = 1024;
/// A contest times the way in use, gives the other over a lap to take effect, and times that.
const SWITCH: u16 = 16;
const SETTLED: u16 = SWITCH + 8;
const VERDICT: u16 = SETTLED + SWITCH;

#[derive(Default)]
pub(super) struct Contest {
    avoids: bool,
    reports: u16,
    since: Duration,
    /// The time with such lines, and without them.
    times: [Duration; 2],
}

impl Contest {
    /// Counts a report, and returns whether to avoid them until the next.
    pub fn next(&mut self, now: impl FnOnce() -> Duration) -> bool {
        let report = self.reports;
        self.reports = (report + 1) % PERIOD;
        match report {
            0 | SETTLED => self.since = now(),
            SWITCH | VERDICT => {
                self.times[usize::from(self.avoids)] = now().saturating_sub(self.since);
                let [plain, avoiding] = self.times;
                let pays = avoiding < plain - plain / 32;
                self.avoids = if report == SWITCH { !self.avoids } else { pays };
            }
            _ => {}
        }
        self.avoids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a period that avoids them, after one to adapt. A report takes 100 ns, or `nanos`
    /// if the lap before it did.
    fn share(contest: &mut Contest, nanos: u64) -> f64 {
        let (mut now, mut avoided) = (Duration::ZERO, vec![contest.avoids; 6]);
        for _ in 0..2 * PERIOD {
            now += Duration::from_nanos(if avoided[avoided.len() - 6] { nanos } else { 100 });
            avoided.push(contest.next(|| now));
        }
        avoided.iter().rev().take(PERIOD.into()).filter(|&&it| it).count() as f64
            / f64::from(PERIOD)
    }

    #[test]
    fn shared_lines_are_avoided_only_while_that_pays() {
        let mut contest = Contest::default();
        for (nanos, pays) in [(60, true), (110, false), (92, true), (98, false), (100, false)] {
            let share = share(&mut contest, nanos);
            assert!(if pays { share > 0.97 } else { share < 0.03 }, "{nanos} ns: {share}");
        }
    }
}
