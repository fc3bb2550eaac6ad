//! A row's figures, and the verdicts that rest on them.

use std::{collections::BTreeMap, env, fmt::Debug, time::Duration};

use super::{
    census::Census,
    fate::Blow,
    note::{Outcome, Phase},
};

#[derive(Default)]
pub struct Tally {
    operations: u64,
    bytes: u64,
    /// For each victim, the time from its fate to the end of the last request.
    victims: BTreeMap<(Blow, Phase), Vec<Duration>>,
    late: usize,
}

impl Tally {
    pub fn add_traffic(&mut self, outcome: &Outcome) {
        self.operations += outcome.operations;
        self.bytes += outcome.bytes;
    }

    pub fn add_victim(&mut self, blow: Blow, phase: Phase, took: Duration) {
        self.victims.entry((blow, phase)).or_default().push(took);
    }

    /// `SOAK_SLACK` adds seconds to each limit, for a machine that may be starved.
    pub fn check_time(&mut self, took: Duration, limit: Duration, what: impl Debug) {
        let slack = env::var("SOAK_SLACK").map_or(0, |seconds| seconds.parse().unwrap());
        if took > limit + Duration::from_secs(slack) {
            println!(
                "late: {took:.2?} where {limit:.2?} is promised: {:.500}",
                format!("{what:?}")
            );
            self.late += 1;
        }
    }

    pub fn conclude(mut self) {
        for ((blow, phase), times) in &mut self.victims {
            times.sort();
            let (median, most) = (times[times.len() / 2], times[times.len() - 1]);
            print!("{:5} x {blow:?} in {phase:?}", times.len());
            match blow {
                Blow::None | Blow::Stop => println!(": no error"),
                _ => println!(": all requests ended in {median:.1?} (median), {most:.1?} (most)"),
            }
        }
        println!("{} operations with {} MiB, all verified", self.operations, self.bytes >> 20);
        assert!(self.operations > 0, "there was no traffic");
        assert_eq!(self.late, 0, "requests ended late");
    }
}

/// Queues and pools grow to the most that was ever needed at once, so the first half of the counts
/// is for warming up. `counts` has a census of each survivor after each stage.
pub fn check_growth(counts: &[Vec<Census>], may_grow: bool) {
    const HEAP: usize = 512 << 10;
    const RESIDENT: usize = 4 << 20;
    for survivor in 0..counts[0].len() {
        let all: Vec<_> = counts.iter().map(|count| &count[survivor]).collect();
        let series = |of: fn(&Census) -> usize| Vec::from_iter(all.iter().map(|it| of(it) >> 10));
        println!("survivor {survivor}");
        println!("  descriptors: {:?}", Vec::from_iter(all.iter().map(|it| it.descriptors)));
        println!("  heap in KiB: {:?}", series(|it| it.heap));
        println!("  resident in KiB: {:?}", series(|it| it.resident));
        let (half, last) = (all[all.len() / 2], all[all.len() - 1]);
        let is_flat = last.heap <= half.heap + HEAP && last.resident <= half.resident + RESIDENT;
        assert!(is_flat || may_grow, "survivor {survivor} has grown");
    }
}
