//! What rucx sets out to reach in a case, and whether it has.

use crate::{
    case::{Case, Party, Unit},
    rounds::{Contest, Spread},
};

#[derive(Clone, Copy)]
pub enum Goal {
    /// Against each of these, by more than the noise.
    NoSlower(&'static [Party]),
    /// Any one of these ratios: at least that in rate, or otherwise at most.
    Any(&'static [(Party, f64)]),
    /// Of rucx's own figure.
    AtMost(f64),
    AtLeast(f64),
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
        ["met", "level", "not measured", "**missed**"][self as usize]
    }

    pub fn from(is_met: Option<bool>) -> Self {
        is_met.map_or(Self::NotMeasured, |is_met| if is_met { Self::Met } else { Self::Missed })
    }
}

impl Goal {
    pub fn verdict(self, contest: &Contest) -> Verdict {
        let is_rate = contest.case.unit() == Unit::Rate;
        let reaches = |it: Spread, bound| it.median == bound || (it.median > bound) == is_rate;
        let judge = |party, bound| Verdict::from(contest.ratio(party).map(|it| reaches(it, bound)));
        let no_slower = |&party: &Party| match (judge(party, 1.0), contest.ratio(party)) {
            (Verdict::Missed, Some(it)) if (it.low..=it.high).contains(&1.0) => Verdict::Level,
            (verdict, _) => verdict,
        };
        let own = contest.figure(Party::Rucx).map(|it| it.median);
        let verdict = match self {
            _ if contest.failure(Party::Rucx).is_some() => Some(Verdict::Missed),
            Self::NoSlower(parties) => parties.iter().map(no_slower).max(),
            Self::Any(ways) => ways.iter().map(|&(party, bound)| judge(party, bound)).min(),
            Self::AtMost(bound) => Some(Verdict::from(own.map(|it| it <= bound))),
            Self::AtLeast(bound) => Some(Verdict::from(own.map(|it| it >= bound))),
        };
        verdict.unwrap_or(Verdict::NotMeasured)
    }

    pub fn describe(self, case: &Case) -> String {
        let sign = if case.unit() == Unit::Rate { '≥' } else { '≤' };
        let way = |(party, bound): &(Party, f64)| format!("{sign} {bound}x {}", party.name());
        match self {
            Self::NoSlower(_) => "no slower".into(),
            Self::Any(ways) => ways.iter().map(way).collect::<Vec<_>>().join(" or "),
            Self::AtMost(bound) => format!("≤ {}", case.show(bound)),
            Self::AtLeast(bound) => format!("≥ {}", case.show(bound)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Goal::*, Verdict::*, *};
    use crate::case::{Medium, Party::*};

    fn verdict(test: &'static str, goal: Goal, ours: &[f64], theirs: &[f64]) -> Verdict {
        let case = Case { medium: Medium::Shm, test, size: 8 };
        goal.verdict(&Contest::of(case, &[(Rucx, ours), (Ucx, theirs)]))
    }

    #[test]
    fn verdicts_follow_the_ratio_in_each_round() {
        let verdict = |test, goal, ours: [f64; 3]| verdict(test, goal, &ours, &[2.0, 20.0, 6.0]);
        let (halved, level, slow) = ([1.0, 10.0, 9.0], [1.0, 21.0, 9.0], [3.0, 21.0, 9.0]);
        assert_eq!(verdict("tag_bw", Any(&[(Limit, 0.8), (Ucx, 2.0)]), halved), Met);
        assert_eq!(verdict("tag_bw", Any(&[(Ucx, 2.1)]), halved), Missed);
        assert_eq!(verdict("tag_lat", Any(&[(Ucx, 0.5)]), halved), Met);
        assert_eq!(verdict("tag_lat", Any(&[(Ucx, 1.0)]), level), Missed);
        assert_eq!(verdict("tag_lat", NoSlower(&[Ucx]), level), Level);
        assert_eq!(verdict("tag_lat", NoSlower(&[Ucx]), slow), Missed);
        assert_eq!(verdict("tag_lat", NoSlower(&[Ucx, Tuned]), halved), NotMeasured);
        assert_eq!(verdict("threads", AtLeast(9.0), halved), Met);
        assert_eq!(verdict("startup", AtMost(8.0), halved), Missed);
    }

    #[test]
    fn a_peers_failure_costs_only_its_round_and_ours_is_a_miss() {
        let (goal, failed) = (Any(&[(Ucx, 0.5)]), f64::NAN);
        assert_eq!(verdict("tag_lat", goal, &[9.0, 1.0], &[failed, 2.0]), Met);
        assert_eq!(verdict("tag_lat", goal, &[1.0], &[failed]), NotMeasured);
        assert_eq!(verdict("tag_lat", goal, &[1.0, failed], &[2.0, 2.0]), Missed);
    }
}
