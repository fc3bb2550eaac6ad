//! Timing a test. Between laps, an iteration costs one decrement.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use serde::Serialize;
use ucs::Result;

use crate::{
    catalog::Shape,
    drive::{End, Job},
    params::Length,
};

/// Laps take in more iterations until they last this long, which hides the reading of the clock.
const LAP: Duration = Duration::from_micros(8);
const REFRESH: Duration = Duration::from_millis(100);
const ROW: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Lane {
    pub role: String,
    pub transport: String,
    pub device: String,
}

/// How the messages of a test travel.
#[derive(Clone, Debug, Default)]
pub struct Route {
    pub lanes: Vec<Lane>,
    pub protocol: String,
}

/// Times are in microseconds per message, and one way in a ping-pong.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub iterations: u64,
    /// The percentile of `-R`.
    pub ranked: f64,
    pub p50: f64,
    pub p99: f64,
    /// The mean since the last row that was printed.
    pub recent: f64,
    pub mean: f64,
    /// Messages per second.
    pub rate: f64,
    pub route: Route,
}

impl Measured {
    /// The result of several threads: their rates add up, and their times are averaged.
    pub fn combine(threads: &[Self]) -> Self {
        let sum = |field: fn(&Self) -> f64| threads.iter().map(field).sum::<f64>();
        let mean = |field| sum(field) / threads.len() as f64;
        Self {
            ranked: mean(|it| it.ranked),
            p50: mean(|it| it.p50),
            p99: mean(|it| it.p99),
            recent: mean(|it| it.recent),
            mean: mean(|it| it.mean),
            rate: sum(|it| it.rate),
            ..threads.first().cloned().unwrap_or_default()
        }
    }
}

pub struct Meter<'a> {
    /// Iterations to the end of this lap, out of `stride`.
    left: u64,
    stride: u64,
    /// Whether laps may grow. A ping-pong reads the clock for nothing while it awaits the reply.
    adapts: bool,
    /// Iterations before this lap.
    done: u64,
    start: Instant,
    lap: Instant,
    /// Whether the lap began within this round, and so makes a sample.
    whole: bool,
    /// Whether this is the test itself, whose progress is shown.
    shown: bool,
    /// When the last round ended.
    paused: Instant,
    refresh: Instant,
    row: (Instant, u64),
    /// Picoseconds per iteration, one sample for each lap.
    samples: Histogram<u64>,
    job: &'a Job<'a>,
}

impl<'a> Meter<'a> {
    pub fn new(job: &'a Job<'a>) -> Self {
        let now = Instant::now();
        Self {
            left: 1,
            stride: 1,
            adapts: job.params.test.shape != Shape::PingPong || job.end == End::Both,
            done: 0,
            start: now,
            lap: now,
            whole: false,
            shown: false,
            paused: now,
            refresh: now,
            row: (now, 0),
            samples: Histogram::new_with_max(1 << 52, 3).expect("the bounds are valid"),
            job,
        }
    }

    /// Forgets the warm-up.
    pub fn restart(&mut self) {
        self.samples.reset();
        (self.left, self.stride, self.done, self.shown) = (1, 1, 0, true);
        (self.start, self.row) = (self.paused, (self.paused, 0));
    }

    /// Starts a round. The time since the last one does not count.
    pub fn resume(&mut self) {
        (self.lap, self.whole) = (Instant::now(), false);
        let gap = self.lap - self.paused;
        (self.start, self.row.0) = (self.start + gap, self.row.0 + gap);
    }

    /// Ends a round, and returns the time of all rounds so far.
    pub fn pause(&mut self) -> Duration {
        self.paused = Instant::now();
        self.paused - self.start
    }

    /// Counts an iteration. It fails once the test has been interrupted.
    #[inline(always)]
    pub fn tick(&mut self) -> Result<()> {
        self.left -= 1;
        if self.left == 0 { self.end_lap() } else { Ok(()) }
    }

    /// Runs and counts each iteration of `range`. Each caller's loop is a function of its own.
    #[inline(never)]
    pub fn repeat(
        &mut self,
        range: Range<u64>,
        mut step: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        for n in range {
            step(n)?;
            self.tick()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn end_lap(&mut self) -> Result<()> {
        let now = Instant::now();
        let time = now - std::mem::replace(&mut self.lap, now);
        if std::mem::replace(&mut self.whole, true) {
            self.samples.saturating_record(time.as_nanos() as u64 * 1000 / self.stride);
        }
        self.done += self.stride;
        if self.adapts && time < LAP {
            self.stride *= 2;
        } else if time > 64 * LAP {
            self.stride = self.stride.div_ceil(2);
        }
        self.left = self.stride;
        if now >= self.refresh {
            self.show(now)?;
        }
        self.job.link.check()
    }

    #[cold]
    fn show(&mut self, now: Instant) -> Result<()> {
        self.refresh = now + REFRESH;
        let Some(report) = self.job.report.filter(|_| self.shown) else { return Ok(()) };
        let part = match self.job.params.length {
            Length::Iterations(count) => self.done as f64 / count as f64,
            Length::Time(time) => (now - self.start).div_duration_f64(time),
        };
        report.advance(self.job.thread, part);
        if now - self.row.0 >= ROW && part < 1.0 {
            report.interim(self.job.thread, self.job.params, &self.read_at(now))?;
            self.row = (now, self.done);
        }
        Ok(())
    }

    /// The figures of the rounds so far.
    pub fn read(&self) -> Measured {
        self.read_at(self.paused)
    }

    fn read_at(&self, now: Instant) -> Measured {
        let params = self.job.params;
        let legs = if params.test.shape == Shape::PingPong { 2.0 } else { 1.0 };
        let iterations = self.done + self.stride - self.left;
        let mean_since = |(then, done): (Instant, u64)| {
            (now - then).as_secs_f64() * 1e6 / (iterations - done).max(1) as f64 / legs
        };
        let mean = mean_since((self.start, 0));
        let percentile = |rank| match self.samples.is_empty() {
            true => mean,
            false => self.samples.value_at_percentile(rank) as f64 / 1e6 / legs,
        };
        Measured {
            iterations,
            ranked: percentile(params.rank),
            p50: percentile(50.0),
            p99: percentile(99.0),
            recent: mean_since(self.row),
            mean,
            rate: 1e6 / mean,
            route: Route::default(),
        }
    }
}
