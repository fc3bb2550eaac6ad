//! The rows of the tables: each is a case, and what rucx sets out to reach in it.

use std::fmt;

use crate::{
    case::{
        Case, Medium,
        Party::{self, Libfabric, Limit, Tuned, Ucx},
    },
    rounds::Timings,
};

const K: usize = 1 << 10;
const M: usize = 1 << 20;
const SIZES: [usize; 13] =
    [0, 8, 64, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M];
const TESTS: &str = "am_lat put_lat add_lat get fadd swap cswap am_bw put_bw get_bw add_mr \
    tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_put_lat ucp_put_bw ucp_get ucp_add ucp_fadd \
    ucp_swap ucp_cswap stream_lat stream_bw ucp_am_lat ucp_am_bw";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Table {
    /// Tag latency, rate and bandwidth against UCX's defaults
    Headline,
    /// Every test of perftest against UCX's
    Tests,
    /// Every size against UCX's best settings and libfabric
    Sizes,
    /// The targets for speed
    Targets,
}

pub enum Goal {
    /// Against each of these, by more than the noise.
    NoSlower(&'static [Party]),
    /// Any one of these ratios: at most that in time, or at least that in rate.
    Any(&'static [(Party, f64)]),
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Met,
    /// The median is slower, but the quartiles take in 1.
    Level,
    NotMeasured,
    Missed,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        ["met", "met within the noise", "not measured", "MISSED"][self as usize]
    }
}

pub struct Row {
    pub case: Case,
    pub goal: Goal,
}

impl Row {
    pub fn verdict(&self, timings: &Timings) -> Verdict {
        let case = &self.case;
        let reaches =
            |ratio, bound| if case.is_latency() { ratio <= bound } else { ratio >= bound };
        let judge = |party, bound, allow_noise| match timings.ratio(case, party) {
            _ if timings.failure(Party::Rucx).is_some() => Verdict::Missed,
            None => Verdict::NotMeasured,
            Some(it) if reaches(it.median, bound) => Verdict::Met,
            Some(it) if allow_noise && (it.low..=it.high).contains(&bound) => Verdict::Level,
            Some(_) => Verdict::Missed,
        };
        let verdict = match self.goal {
            Goal::NoSlower(parties) => parties.iter().map(|&it| judge(it, 1.0, true)).max(),
            Goal::Any(ways) => ways.iter().map(|&(it, bound)| judge(it, bound, false)).min(),
        };
        verdict.unwrap_or(Verdict::NotMeasured)
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Any(ways) = self else { return f.write_str("no slower") };
        let ways = ways.iter().map(|(party, bound)| format!("{bound}x {}", party.name()));
        f.write_str(&ways.collect::<Vec<_>>().join(" or "))
    }
}

impl Table {
    pub fn columns(self) -> &'static [Party] {
        match self {
            Self::Headline | Self::Targets => &[Ucx, Limit],
            Self::Tests => &[Ucx],
            Self::Sizes => &[Ucx, Tuned, Libfabric, Limit],
        }
    }

    pub fn rows(self) -> Vec<Row> {
        Medium::ALL.into_iter().flat_map(|medium| self.rows_on(medium)).collect()
    }

    fn rows_on(self, medium: Medium) -> Vec<Row> {
        const LEVEL: &[(Party, f64)] = &[];
        let mut rows = Vec::new();
        // The goals are for shared memory and for TCP.
        let mut add =
            |tests: &'static str, sizes: &[usize], goals: [&'static [(Party, f64)]; 2]| {
                for test in tests.split_whitespace() {
                    let (test, sleep) =
                        test.strip_suffix("/sleep").map_or((test, false), |it| (it, true));
                    rows.extend(sizes.iter().map(|&size| Row {
                        case: Case { sleep, ..Case::new(medium, test, size) },
                        goal: match (goals[medium as usize], self, test) {
                            ([], Self::Sizes, "tag_lat") => Goal::NoSlower(&[Tuned, Libfabric]),
                            ([], Self::Sizes, _) => Goal::NoSlower(&[Tuned]),
                            ([], ..) => Goal::NoSlower(&[Ucx]),
                            (ways, ..) => Goal::Any(ways),
                        },
                    }));
                }
            };
        match self {
            Self::Headline => {
                add("tag_lat", &[8], [LEVEL; 2]);
                add("tag_bw", &[8], [&[(Ucx, 1.5)], &[(Ucx, 5.0)]]);
                add("tag_bw", &[64 * K, M][medium as usize..], [&[(Ucx, 2.0)]; 2]);
            }
            Self::Tests => add(TESTS, &[8], [LEVEL; 2]),
            Self::Sizes => add("tag_lat tag_bw", &SIZES, [LEVEL; 2]),
            Self::Targets => {
                add("tag_lat", &[8], [&[(Ucx, 0.85), (Limit, 1.15)], &[(Limit, 1.1)]]);
                add("tag_bw ucp_am_bw", &[8], [&[(Ucx, 3.0)], &[(Ucx, 15.0), (Limit, 0.7)]]);
                add("tag_bw", &[256, K, 4 * K], [&[(Ucx, 1.5), (Limit, 0.85)], &[(Ucx, 5.0)]]);
                add(
                    "tag_bw",
                    &[64 * K, 256 * K, M, 4 * M, 16 * M],
                    [&[(Limit, 0.85)], &[(Limit, 0.9)]],
                );
                add("tag_lat", &[64 * K, 256 * K, M], [&[(Ucx, 0.5)]; 2]);
                add("ucp_put_lat ucp_get ucp_fadd ucp_swap ucp_cswap", &[8], [LEVEL; 2]);
                add("ucp_put_bw ucp_add", &[8], [LEVEL, &[(Ucx, 1.5)]]);
                add("tag_lat/sleep", &[8], [&[(Ucx, 0.8)]; 2]);
            }
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verdicts_follow_the_ratio_in_each_round() {
        let verdict = |test, goal, ours: &[f64]| {
            let timings = Timings::of(&[(Party::Rucx, ours), (Ucx, &[2.0, 20.0, 6.0])]);
            Row { case: Case::new(Medium::Shm, test, 8), goal }.verdict(&timings)
        };
        let (halved, level, slow) = ([1.0, 10.0, 9.0], [1.0, 21.0, 9.0], [3.0, 21.0, 9.0]);
        assert_eq!(
            verdict("tag_bw", Goal::Any(&[(Limit, 0.8), (Ucx, 2.0)]), &halved),
            Verdict::Met
        );
        assert_eq!(verdict("tag_bw", Goal::Any(&[(Ucx, 2.1)]), &halved), Verdict::Missed);
        assert_eq!(verdict("tag_lat", Goal::Any(&[(Ucx, 0.5)]), &halved), Verdict::Met);
        assert_eq!(verdict("tag_lat", Goal::Any(&[(Ucx, 1.0)]), &level), Verdict::Missed);
        assert_eq!(verdict("tag_lat", Goal::NoSlower(&[Ucx]), &level), Verdict::Level);
        assert_eq!(verdict("tag_lat", Goal::NoSlower(&[Ucx]), &slow), Verdict::Missed);
        assert_eq!(
            verdict("tag_lat", Goal::NoSlower(&[Ucx, Tuned]), &halved),
            Verdict::NotMeasured
        );
    }
}
