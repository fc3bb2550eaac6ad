//! The method: contestants take turns in short rounds, and are compared round by round, so that a
//! machine whose speed drifts favours nobody.

use std::{collections::BTreeMap, fmt};

use crate::{
    Result,
    case::{Case, Medium, Party},
    contestant::{Contestant, Stage},
};

/// For each party, the seconds per message in each round, or why it has none.
pub struct Timings(BTreeMap<Party, Result<Vec<f64>, String>>);

/// The median of some ratios, with their quartiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}x ({:.2}-{:.2})", self.median, self.low, self.high)
    }
}

fn quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = (sorted.len() - 1) as f64 * fraction;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

struct Runner {
    who: Contestant,
    /// The iterations that should fill a round.
    count: u64,
    times: Result<Vec<f64>, String>,
}

impl Runner {
    fn new(who: Contestant, case: &Case, length: f64) -> Self {
        let guess = match case.medium {
            Medium::Shm => 100e-9 + case.size as f64 / 10e9,
            Medium::Tcp => 5e-6 + case.size as f64 / 2e9,
        };
        Self { who, count: filling(length, case, guess), times: Ok(Vec::new()) }
    }

    fn take_turn(&mut self, stage: &Stage, case: &Case, length: f64) {
        while let Ok(times) = &mut self.times {
            match self.who.run(stage, case, self.count) {
                Ok(time) => {
                    let ran = std::mem::replace(&mut self.count, filling(length, case, time));
                    // A run that was far too short has served only to find the count.
                    if ran >= self.count / 3 {
                        return times.push(time);
                    }
                }
                Err(error) => self.times = Err(error.to_string()),
            }
        }
    }
}

/// How many iterations of `time` per message take `length` seconds.
fn filling(length: f64, case: &Case, time: f64) -> u64 {
    let legs = if case.is_ping_pong() { 2.0 } else { 1.0 };
    ((length / legs / time) as u64).clamp(4, 1 << 30)
}

impl Timings {
    /// Runs `rounds` rounds, in which each contestant gets about `length` seconds.
    pub fn measure(
        stage: &Stage,
        case: &Case,
        parties: &[Party],
        rounds: u32,
        length: f64,
    ) -> Self {
        let mut runners: Vec<Runner> = Vec::new();
        for who in parties.iter().flat_map(|&party| Contestant::all(party, case)) {
            if runners.iter().all(|runner| runner.who != who) {
                runners.push(Runner::new(who, case, length));
            }
        }
        for _ in 0..rounds {
            runners.iter_mut().for_each(|runner| runner.take_turn(stage, case, length));
            runners.reverse();
        }
        let median =
            |runner: &&Runner| runner.times.as_ref().map_or(f64::MAX, |it| quantile(it, 0.5));
        let fastest = |&party: &Party| {
            let members = Contestant::all(party, case);
            let members = runners.iter().filter(|runner| members.contains(&runner.who));
            Some((party, members.min_by(|a, b| median(a).total_cmp(&median(b)))?.times.clone()))
        };
        Self(parties.iter().filter_map(fastest).collect())
    }

    pub fn parties(&self) -> impl Iterator<Item = Party> {
        self.0.keys().copied()
    }

    pub fn failure(&self, party: Party) -> Option<&str> {
        self.0.get(&party)?.as_ref().err().map(String::as_str)
    }

    /// The median seconds per message.
    pub fn time(&self, party: Party) -> Option<f64> {
        Some(quantile(self.0.get(&party)?.as_ref().ok()?, 0.5))
    }

    /// rucx over `party`: in time for a latency, and otherwise in rate.
    pub fn ratio(&self, case: &Case, party: Party) -> Option<Ratio> {
        let [ours, theirs] = [Party::Rucx, party].map(|it| self.0.get(&it)?.as_ref().ok());
        let divide = |(ours, theirs)| if case.is_latency() { ours / theirs } else { theirs / ours };
        let ratios: Vec<f64> = ours?.iter().zip(theirs?).map(divide).collect();
        let [low, median, high] = [0.25, 0.5, 0.75].map(|fraction| quantile(&ratios, fraction));
        Some(Ratio { low, median, high })
    }
}

#[cfg(test)]
impl Timings {
    pub fn of(all: &[(Party, &[f64])]) -> Self {
        Self(all.iter().map(|&(party, times)| (party, Ok(times.to_vec()))).collect())
    }
}
