//! Looks for sizes at which rucx's bandwidth drops. The sweep is fine enough to cross each switch
//! of protocol in a step of its own, wherever a release puts them.

use perftest::plot::brief;

use crate::{
    Result, case::Medium, contestant::settings_for, goals::Verdict, rounds::Spread, stage::Stage,
};

/// A step must keep this share of the bandwidth.
const FLOOR: f64 = 0.8;
/// The steps to show.
const WORST: usize = 3;

/// Four to an octave, from 16 B to 4 MiB.
fn sizes() -> Vec<usize> {
    let all = (2..=20).flat_map(|shift| (4..8).map(move |quarters| quarters << shift));
    all.take_while(|&size| size <= 4 << 20).collect()
}

pub struct Sweep {
    pub medium: Medium,
    /// The bandwidth at each size.
    pub rounds: Vec<Result<Vec<f64>, String>>,
}

impl Sweep {
    pub fn play_round(&mut self, stage: &Stage) {
        self.rounds.push(self.run(stage).map_err(|error| error.to_string()));
    }

    fn run(&self, stage: &Stage) -> Result<Vec<f64>> {
        let list = sizes().iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let ([client, server], seconds) = (stage.cpus, stage.length / 3.0);
        let flags = format!("--local -c {client},{server} --sizes {list} --seconds {seconds}");
        let settings = format!("{} {}", settings_for(self.medium), stage.settings);
        let mut command = stage.command(stage.file("rucx/bin/rucx")?, &settings);
        command.args(["perftest", "-t", "tag_bw", "--json"]).args(flags.split(' '));
        let bandwidth = |line: &str| {
            serde_json::from_str::<serde_json::Value>(line).ok()?["bandwidth_mib_s"].as_f64()
        };
        let found: Vec<_> = stage.output(&mut command)?.lines().filter_map(bandwidth).collect();
        (found.len() == sizes().len()).then_some(found).ok_or("it left sizes out".into())
    }

    pub fn failure(&self) -> Option<&str> {
        self.rounds.iter().find_map(|round| round.as_ref().err()).map(String::as_str)
    }

    /// For the worst steps: the name, what it keeps of the bandwidth, the goal and the verdict.
    pub fn rows(&self) -> Vec<(Vec<String>, Verdict)> {
        let sizes = sizes();
        let kept =
            |at: usize| Spread::of(self.rounds.iter().flatten().map(|it| it[at] / it[at - 1]));
        let mut steps: Vec<_> = (1..sizes.len()).filter_map(|at| Some((at, kept(at)?))).collect();
        steps.sort_by(|a, b| a.1.median.total_cmp(&b.1.median));
        let row = |(at, kept): (usize, Spread)| {
            let (from, to) = (brief(sizes[at - 1]), brief(sizes[at]));
            let name = format!("{}, from {from} to {to}", self.medium.name());
            let verdict = Verdict::from(Some(kept.median >= FLOOR));
            (vec![name, kept.as_ratio(), format!("≥ {FLOOR}x")], verdict)
        };
        steps.into_iter().take(WORST).map(row).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_in_every_round_is_a_cliff_and_one_in_a_single_round_is_not() {
        let round = |dip| {
            let bandwidth = |&size: &usize| match size {
                _ if size == dip => 0.1,
                ..8192 => 2.0,
                _ => 1.0,
            };
            Ok(sizes().iter().map(bandwidth).collect())
        };
        let rows = Sweep { medium: Medium::Shm, rounds: [64, 128, 256].map(round).into() }.rows();
        assert_eq!((&*rows[0].0[0], rows[0].1), ("shm, from 7K to 8K", Verdict::Missed));
        assert_eq!(rows[1].1, Verdict::Met);
    }
}
