//! What is measured, and against whom.

use std::fmt;

use perftest::plot::brief;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    Shm,
    Tcp,
}

impl Medium {
    pub const ALL: [Self; 2] = [Self::Shm, Self::Tcp];

    pub fn name(self) -> &'static str {
        ["shm", "tcp"][self as usize]
    }
}

/// One test of `perftest` at one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    pub medium: Medium,
    pub test: &'static str,
    pub size: usize,
    pub sleep: bool,
}

impl Case {
    pub fn new(medium: Medium, test: &'static str, size: usize) -> Self {
        Self { medium, test, size, sleep: false }
    }

    pub fn is_ping_pong(&self) -> bool {
        self.test.ends_with("_lat")
    }

    /// Whether it is judged by its time, rather than by its rate.
    pub fn is_latency(&self) -> bool {
        !(self.test.ends_with("_bw") || ["add_mr", "ucp_add"].contains(&self.test))
    }

    pub fn is_uct(&self) -> bool {
        !["tag_", "ucp_", "stream_"].iter().any(|prefix| self.test.starts_with(prefix))
    }

    /// Whether each word of `filter`, as in `shm/tag_bw`, is a word of the name.
    pub fn matches(&self, filter: &str) -> bool {
        let name = self.to_string();
        filter.split('/').all(|word| name.split('/').any(|it| it.eq_ignore_ascii_case(word)))
    }

    /// A time for one message, in the unit that suits the case.
    pub fn show(&self, seconds: f64) -> String {
        let (value, unit) = match self.size {
            _ if self.is_latency() && seconds < 1e-6 => (seconds * 1e9, "ns"),
            _ if self.is_latency() => (seconds * 1e6, "us"),
            ..256 => (1e-6 / seconds, "M/s"),
            size => (size as f64 / seconds / f64::from(1 << 30), "GiB/s"),
        };
        let decimals = (2 - value.log10().floor() as i32).clamp(0, 4) as usize;
        format!("{value:.decimals$} {unit}")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sleep = if self.sleep { "/sleep" } else { "" };
        f.pad(&format!("{}/{}/{}{sleep}", self.medium.name(), self.test, brief(self.size)))
    }
}

/// A column of the tables. Where several contestants stand for it, the fastest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Party {
    #[value(skip)]
    Rucx,
    /// UCX with its defaults
    Ucx,
    /// UCX with the best of several settings, its defaults among them
    Tuned,
    /// libfabric, for latency
    Libfabric,
    /// The machine with no library in the way
    Limit,
    /// The build that --before names
    #[value(skip)]
    Before,
}

impl Party {
    pub fn name(self) -> &'static str {
        ["rucx", "UCX", "UCX tuned", "libfabric", "limit", "before"][self as usize]
    }
}
