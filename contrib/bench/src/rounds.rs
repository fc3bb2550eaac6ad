//! The method: contestants take turns in short rounds, and are compared round by round, so that a
//! machine whose speed drifts favours nobody.

use std::collections::BTreeMap;

use crate::{
    Result,
    case::{Case, Medium, Party, Unit},
    contestant::Contestant,
    cores,
    limits::line_time,
    stage::{Stage, TOO_LONG},
};

/// The failures after which a contestant leaves a case.
const MAX_FAILURES: usize = 2;
/// The hangs after which a peer leaves a medium, so that it cannot use up everybody's time.
const MAX_HANGS: usize = 4;
/// How often a round starts again because the cores have moved.
const MAX_REPLAYS: usize = 5;

pub type Hangs = BTreeMap<(Contestant, Medium), usize>;

/// The median of some figures, with their quartiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)? as f64;
        let [low, median, high] = [0.25, 0.5, 0.75].map(|fraction| {
            let place: f64 = last * fraction;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        });
        Some(Self { low, median, high })
    }

    pub fn as_ratio(&self) -> String {
        format!("{:.2}x ({:.2}–{:.2})", self.median, self.low, self.high)
    }
}

struct Runner {
    who: Contestant,
    /// The iterations that should fill a turn.
    count: u64,
    /// By round.
    figures: Vec<Result<f64, String>>,
}

impl Runner {
    fn new(who: Contestant, case: &Case, length: f64) -> Self {
        let guess = match case.medium {
            Medium::Shm if !case.is_ping_pong() => 20e-9 + case.size as f64 / 20e9,
            Medium::Shm => 100e-9 + case.size as f64 / 10e9,
            _ => 5e-6 + case.size as f64 / 2e9,
        };
        Self { who, count: filling(length, case, guess), figures: Vec::new() }
    }

    fn failures(&self) -> impl Iterator<Item = &String> {
        self.figures.iter().filter_map(|figure| figure.as_ref().err())
    }

    fn spread(&self) -> Option<Spread> {
        Spread::of(self.figures.iter().flatten().copied())
    }

    fn take_turn(&mut self, stage: &Stage, case: &Case, hangs: &mut usize) -> Result<f64, String> {
        if let Some(why) = self.failures().nth(MAX_FAILURES - 1) {
            return Err(why.clone());
        }
        if *hangs >= MAX_HANGS && self.who != Contestant::Rucx {
            return Err("it hung too often in other cases".into());
        }
        loop {
            let figure = self.who.run(stage, case, self.count).map_err(|error| {
                eprintln!("{:?} failed in {case}: {error}", self.who);
                *hangs += usize::from(error.to_string().starts_with(TOO_LONG));
                error.to_string()
            })?;
            let ran = std::mem::replace(&mut self.count, filling(stage.length, case, figure));
            // A run that was far too short has served only to find the count.
            if !self.who.needs_count(case) || ran >= self.count / 2 {
                return Ok(figure);
            }
        }
    }
}

/// How many iterations of `time` per message take `length` seconds.
fn filling(length: f64, case: &Case, time: f64) -> u64 {
    let legs = if case.is_ping_pong() { 2.0 } else { 1.0 };
    ((length / legs / time) as u64).clamp(2, 1 << 30)
}

/// A case, and its rounds so far.
pub struct Contest {
    pub case: Case,
    pub rounds: usize,
    /// The seconds that a cache line took between the cores, by round, if the case polls.
    pub lines: Vec<f64>,
    parties: Vec<Party>,
    runners: Vec<Runner>,
}

impl Contest {
    pub fn new(case: Case) -> Self {
        Self { case, rounds: 0, lines: Vec::new(), parties: Vec::new(), runners: Vec::new() }
    }

    /// Lets `party` take part, if it can, with turns of `length` seconds.
    pub fn admit(&mut self, party: Party, length: f64) {
        for who in Contestant::all(party, &self.case) {
            if !self.parties.contains(&party) {
                self.parties.push(party);
            }
            if self.runners.iter().all(|runner| runner.who != who) {
                self.runners.push(Runner::new(who, &self.case, length));
            }
        }
    }

    pub fn play_round(&mut self, stage: &Stage, hangs: &mut Hangs) -> Result<()> {
        let mut replays = MAX_REPLAYS;
        'round: loop {
            let settled = self.case.polls().then(|| cores::settle(stage.cpus, &stage.line));
            let (settled, mut figures) = (settled.transpose()?, Vec::new());
            for runner in &mut self.runners {
                let hangs = hangs.entry((runner.who, self.case.medium)).or_default();
                let has_failed = runner.failures().next().is_some();
                let figure = runner.take_turn(stage, &self.case, hangs);
                // A first failure must be kept.
                replays = if figure.is_err() && !has_failed { 0 } else { replays };
                figures.push(figure);
                if let Some((_, before)) = settled
                    && replays > 0
                    && cores::have_moved(before, line_time(stage.cpus)?)
                {
                    replays -= 1;
                    continue 'round;
                }
            }
            self.runners.iter_mut().zip(figures).for_each(|(it, new)| it.figures.push(new));
            self.lines.extend(settled.map(|(_, line)| line));
            break;
        }
        self.runners.reverse();
        self.rounds += 1;
        Ok(())
    }

    pub fn parties(&self) -> &[Party] {
        &self.parties
    }

    /// The fastest of those that stand for `party`.
    fn runner(&self, party: Party) -> Option<&Runner> {
        let members = Contestant::all(party, &self.case);
        let median = |runner: &Runner| runner.spread().map_or(f64::MAX, |it| it.median);
        let runners = self.runners.iter().filter(|runner| members.contains(&runner.who));
        let fastest = runners.min_by(|a, b| median(a).total_cmp(&median(b)));
        fastest.filter(|_| self.parties.contains(&party))
    }

    /// Why `party` failed, if it did in any round.
    pub fn failure(&self, party: Party) -> Option<&str> {
        self.runner(party)?.failures().next().map(String::as_str)
    }

    pub fn figure(&self, party: Party) -> Option<Spread> {
        self.runner(party)?.spread()
    }

    /// rucx over `party`, in the rounds that both finished.
    pub fn ratio(&self, party: Party) -> Option<Spread> {
        let rounds = self.runner(Party::Rucx)?.figures.iter().zip(&self.runner(party)?.figures);
        Spread::of(rounds.filter_map(|round| match (round, self.case.unit()) {
            (_, Unit::Factor | Unit::Share) => None,
            ((Ok(ours), Ok(theirs)), Unit::Rate) => Some(theirs / ours),
            ((Ok(ours), Ok(theirs)), _) => Some(ours / theirs),
            _ => None,
        }))
    }

    /// One whose rounds gave these figures. A NaN stands for a failure.
    #[cfg(test)]
    pub fn of(case: Case, all: &[(Party, &[f64])]) -> Self {
        let mut contest = Self::new(case);
        for &(party, figures) in all {
            contest.admit(party, 1.0);
            let figure = |&it: &f64| if it.is_nan() { Err("it failed".into()) } else { Ok(it) };
            contest.runners.last_mut().unwrap().figures = figures.iter().map(figure).collect();
        }
        contest
    }
}
