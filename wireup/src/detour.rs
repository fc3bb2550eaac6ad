//! Which lanes a connection takes after a loss, and when it tries for its first ones again.

use std::{cmp::Reverse, time::Duration};

use ucs::Status;
use uct::Medium;

use crate::{Address, Failure, Lane, Plan};

/// The first wait before the way home is tried, and the longest while that is only still broken.
const WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];
/// The longest wait for a path that flaps.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
/// A path that fails again within this time of its return has flapped.
const PROBATION: Duration = Duration::from_secs(300);
/// For so long after a lane has failed, a peer that proposes it is taken not to know that yet.
const NEWS: Duration = Duration::from_secs(1);

/// The history of a connection that has lost lanes. Its *home* is the plan that it had before.
#[derive(Debug)]
pub struct Detour {
    home: Plan,
    /// The lanes that it has, or last had.
    present: Plan,
    /// The lanes whose path has failed, and has not worked since.
    shunned: Vec<(Failure, Duration)>,
    /// The wait after the latest failure of a path, and before the next try.
    penalty: Duration,
    wait: Duration,
    /// When it last got nearer home.
    returned_at: Option<Duration>,
}

impl Detour {
    /// For a connection that is still on `home`.
    pub fn new(home: Plan) -> Self {
        let (present, penalty, wait) = (home.clone(), WAITS[0], WAITS[0]);
        Self { home, present, shunned: Vec::new(), penalty, wait, returned_at: None }
    }

    /// Its first lanes.
    pub fn home(&self) -> &Plan {
        &self.home
    }

    /// The lanes that it has, or last had.
    pub fn present(&self) -> &Plan {
        &self.present
    }

    /// Whether it has other lanes than its first.
    pub fn is_away(&self) -> bool {
        self.present != self.home
    }

    /// A lane has failed. Unless its path is to blame, the next try takes it again.
    pub fn on_failure(&mut self, failure: Failure, now: Duration) {
        if matches!(
            failure.error.status(),
            Status::TimedOut | Status::NoDevice | Status::Unreachable
        ) {
            self.shunned.retain(|it| it.0.lane != failure.lane);
            self.shunned.push((failure, now));
        }
    }

    /// The present lanes, if nothing speaks against trying those first.
    pub fn first_choice(&self) -> Option<&Plan> {
        let is_clear = self.shunned.iter().all(|it| !self.present.lanes.contains(&it.0.lane));
        is_clear.then_some(&self.present)
    }

    /// The lanes to try last. Either end of a path may have failed, so these are all that share a
    /// device with a shunned one. Those that have worked since do not count.
    pub fn suspects(&self, own: &Address, peer: &Address) -> Vec<Failure> {
        let mut suspects = Vec::new();
        for (Failure { lane, error }, _) in &self.shunned {
            let Some((ours, theirs)) = own.iface(lane.local).zip(peer.iface(lane.remote)) else {
                continue;
            };
            let pairs = own.ifaces.iter().flat_map(|a| peer.ifaces.iter().map(move |b| (a, b)));
            let near = pairs
                .filter(|(a, b)| a.transport == b.transport)
                .filter(|(a, b)| a.device == ours.device || b.device == theirs.device)
                .map(|(a, b)| Lane { local: a.index, remote: b.index })
                .filter(|it| it == lane || !self.works(*it));
            suspects.extend(near.map(|lane| Failure { lane, error: error.clone() }));
        }
        suspects
    }

    fn works(&self, lane: Lane) -> bool {
        self.first_choice().is_some_and(|plan| plan.lanes.contains(&lane))
    }

    /// The failure of a lane, if that is so recent that the peer cannot know of it.
    pub fn news_of(&self, lane: Lane, now: Duration) -> Option<&Failure> {
        self.shunned.iter().find(|it| it.0.lane == lane && now - it.1 < NEWS).map(|it| &it.0)
    }

    /// Whether `plan` is nearer home than the present lanes are. Both sides judge that alike.
    pub fn is_nearer(&self, plan: &Plan, medium: impl Fn(Lane) -> Medium) -> bool {
        let main = |plan: &Plan| plan.lanes[plan.main()];
        let nearness = |plan: &Plan| {
            let shared = self.home.lanes.iter().filter(|it| plan.lanes.contains(it)).count();
            let medium = medium(main(plan)).max(medium(main(&self.home)));
            (Reverse(medium), main(plan) == main(&self.home), shared, *plan == self.home)
        };
        nearness(plan) > nearness(&self.present)
    }

    /// The connection has new lanes. They are further from home if `is_setback`.
    pub fn on_lanes(&mut self, plan: Plan, is_setback: bool, now: Duration) {
        self.shunned.retain(|it| !plan.lanes.contains(&it.0.lane));
        if plan != self.present && is_setback {
            let has_flapped = self.returned_at.take().is_some_and(|at| now - at < PROBATION);
            self.penalty = match has_flapped {
                true => LONGEST_WAIT.min(2 * self.penalty),
                false if self.is_away() => self.penalty,
                false => WAITS[0],
            };
            self.wait = self.penalty;
        } else if plan != self.present {
            self.returned_at = Some(now);
        }
        self.present = plan;
    }

    /// How long to wait before the next try for home.
    pub fn next_wait(&mut self) -> Duration {
        let next = (2 * self.wait).min(WAITS[1]);
        std::mem::replace(&mut self.wait, next)
    }
}

#[cfg(test)]
mod tests {
    use ucs::Error;

    use super::*;

    fn plan(lanes: &[u8]) -> Plan {
        Plan { lanes: lanes.iter().map(|&it| lane(it)).collect(), has_aux: false }
    }

    fn lane(index: u8) -> Lane {
        Lane { local: index, remote: index }
    }

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn a_path_that_flaps_is_tried_less_and_less_often_until_it_has_held() {
        let (mut detour, mut now) = (Detour::new(plan(&[0, 1])), Duration::ZERO);
        let mut fail_after = |holding: Duration| {
            now += holding;
            detour.on_lanes(plan(&[1]), true, now);
            let wait = detour.next_wait();
            now += wait;
            detour.on_lanes(plan(&[0, 1]), false, now);
            wait.as_secs()
        };
        let waits: Vec<_> = (0..11).map(|_| fail_after(seconds(3))).collect();
        assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(fail_after(PROBATION), 1);
    }

    #[test]
    fn a_path_that_stays_broken_is_tried_every_few_seconds() {
        let mut detour = Detour::new(plan(&[0, 1]));
        detour.on_lanes(plan(&[1]), true, Duration::ZERO);
        assert_eq!([(); 6].map(|()| detour.next_wait().as_secs()), [1, 2, 4, 8, 8, 8]);
    }

    #[test]
    fn only_a_failure_of_the_path_keeps_a_lane_from_the_first_try() {
        for (status, is_taken) in
            [(Status::ConnectionReset, true), (Status::TimedOut, false), (Status::NoDevice, false)]
        {
            let mut detour = Detour::new(plan(&[0, 1]));
            detour.on_failure(Failure { lane: lane(1), error: Error::new(status, "") }, seconds(5));
            assert_eq!(detour.first_choice().is_some(), is_taken);
            assert_eq!(detour.news_of(lane(1), seconds(5)).is_none(), is_taken);
            assert!(detour.news_of(lane(1), seconds(5) + NEWS).is_none());
        }
    }

    #[test]
    fn each_step_home_is_a_better_medium_or_more_of_the_first_lanes() {
        let medium = |lane: Lane| if lane.local < 3 { Medium::Rdma } else { Medium::Socket };
        let steps = [plan(&[3]), plan(&[2]), plan(&[1]), plan(&[0]), plan(&[0, 1])];
        for (place, present) in steps.iter().enumerate() {
            let mut detour = Detour::new(plan(&[0, 1]));
            detour.on_lanes(present.clone(), true, Duration::ZERO);
            for (other, plan) in steps.iter().enumerate() {
                assert_eq!(detour.is_nearer(plan, medium), other > place);
            }
        }
    }
}
