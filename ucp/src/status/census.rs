//! A look at the requests that wait, and their ages.
//!
//! No request reads a clock. Instead the worker takes a census about every 50 ms, and a request's
//! age runs from the first one that found it. So an age is never more than the truth.

use std::time::Duration;

use ucs::Key;

use super::Request;

/// What each part that holds requests fills in.
pub struct Census {
    pub now: Duration,
    /// How many of each sort to describe. It is 0 when nobody has asked.
    pub room: usize,
    /// Each with its connection, if it has one.
    pub found: Vec<(Key, Request)>,
    pub total: usize,
    /// Some were not counted.
    pub has_more: bool,
}

impl Census {
    /// The most requests of one sort that are described. Of the receives that wait in lists, only
    /// so many get an age.
    pub const LISTED: usize = 256;
    /// The most of those that are counted, since that takes a walk.
    const COUNTED: usize = 1 << 14;

    pub fn new(now: Duration, room: usize) -> Self {
        Self { now, room, found: Vec::new(), total: 0, has_more: false }
    }

    /// Lists a request that was first seen at `since`.
    pub fn list(&mut self, conn: Key, since: Duration, request: Request) {
        let seconds = self.now.saturating_sub(since).as_secs_f64();
        self.found.push((conn, Request { seconds, ..request }));
    }

    /// Goes through receives that wait in lists. `first_seen` tells when one was, which may be now.
    pub fn walk<T>(
        &mut self,
        mut receives: impl Iterator<Item = T>,
        first_seen: impl Fn(&T, Duration) -> Duration,
        describe: impl Fn(&T) -> (Key, Request),
    ) {
        for (place, receive) in receives.by_ref().take(Self::LISTED).enumerate() {
            let since = first_seen(&receive, self.now);
            if place < self.room {
                let (conn, request) = describe(&receive);
                self.list(conn, since, request);
            }
            self.total += 1;
        }
        if self.room > 0 {
            self.total += receives.by_ref().take(Self::COUNTED - Self::LISTED).count();
            self.has_more |= receives.next().is_some();
        }
    }
}

/// When operations that are numbered in order were first seen.
#[derive(Default)]
pub struct Timeline {
    /// Oldest first: the number of the next operation, and when that was so.
    marks: Vec<(u64, Duration)>,
}

impl Timeline {
    /// Thinning leaves fewer than this, even after years.
    const LONGEST: usize = 512;

    /// The next operation will have this number, which wraps.
    pub fn mark(&mut self, next: u32, now: Duration) {
        let last = self.marks.last().map_or(1 << 32, |it| it.0);
        let next = last + u64::from(next.wrapping_sub(last as u32));
        if next > last || self.marks.is_empty() {
            self.marks.push((next, now));
        }
        if self.marks.len() >= Self::LONGEST {
            self.thin(now);
        }
    }

    /// Drops each mark whose operations lose at most an eighth of their age to the next one.
    fn thin(&mut self, now: Duration) {
        let mut kept = 1;
        for place in 1..self.marks.len() {
            let before = self.marks[kept - 1].1;
            if self.marks.get(place + 1).is_none_or(|next| next.1 - before > (now - next.1) / 8) {
                self.marks[kept] = self.marks[place];
                kept += 1;
            }
        }
        self.marks.truncate(kept);
    }

    /// When the latest operation with this number was first seen. It began before the last mark.
    pub fn first_seen(&self, number: u32) -> Option<Duration> {
        let last = self.marks.last()?.0;
        let number = last - u64::from((last as u32).wrapping_sub(number));
        Some(self.marks.get(self.marks.partition_point(|it| it.0 <= number))?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_is_never_too_high_and_at_most_an_eighth_too_low_in_bounded_memory() {
        const STEP: Duration = Duration::from_millis(50);
        let (mut timeline, first, marks) = (Timeline::default(), u32::MAX - 5000, 2_000_000);
        for step in 1..=marks {
            timeline.mark(first.wrapping_add(10 * step), STEP * step);
            assert!(timeline.marks.len() < Timeline::LONGEST);
        }
        for step in (1..=marks).rev().step_by(997).chain([1]) {
            let seen = timeline.first_seen(first.wrapping_add(10 * step - 1)).unwrap();
            let (age, truth) = (STEP * marks - seen, STEP * (marks - step));
            assert!(age <= truth && age >= truth - truth / 8, "{age:?} for {truth:?}");
        }
    }

    #[test]
    fn an_endless_list_is_cut_short_and_a_census_for_nobody_lists_nothing() {
        let walk = |room| {
            let mut census = Census::new(Duration::from_secs(9), room);
            let describe = |_: &u64| (Key::NONE, Request::default());
            census.walk(0.., |_, _| Duration::from_secs(2), describe);
            census
        };
        let asked = walk(3);
        assert_eq!((asked.total, asked.has_more, asked.found.len()), (1 << 14, true, 3));
        assert_eq!(asked.found[0].1.seconds, 7.0);
        assert_eq!((walk(0).total, walk(0).found.len()), (Census::LISTED, 0));
    }
}
