//! What is measured, and against whom.

use std::fmt;

use perftest::plot::brief;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    Shm,
    Tcp,
    /// TCP between two network namespaces, which rucx encrypts and UCX does not.
    Veth,
    /// On the mock fabric, where only counts mean anything.
    Rc,
    Ud,
}

impl Medium {
    pub const TIMED: [Self; 2] = [Self::Shm, Self::Tcp];

    pub fn name(self) -> &'static str {
        ["shm", "tcp", "veth", "rc_verbs", "ud_verbs"][self as usize]
    }
}

/// The tests of `programs/apps.c`.
const SHAPES: [&str; 12] = [
    "call",
    "unexpected",
    "strided",
    "multi",
    "sync",
    "halo",
    "gets",
    "puts",
    "alltoall8",
    "crowded",
    "one_cpu",
    "rare_progress",
];

/// What runs a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// `rucx perftest` or `ucx_perftest`.
    Perftest,
    /// This one of `programs/`, on either library.
    Ucp(&'static str),
    /// `programs/mpi.c` on this MPI.
    Mpi(&'static str),
    /// LAMMPS on its Open MPI, with as many atoms as the size says.
    Lammps,
    /// The ping-pong that callgrind counts.
    Callgrind,
}

/// What a figure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Seconds,
    /// Seconds for one message of a flood or a shape, which are shown and compared as a rate.
    Rate,
    Bytes,
    Count,
    /// A ratio that the program has taken itself.
    Factor,
    Share,
}

/// One test at one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    pub medium: Medium,
    /// A name, and perhaps a variant: `tag_lat` or `tag_lat/sleep`.
    pub test: &'static str,
    pub size: usize,
}

impl Case {
    pub fn name(&self) -> &'static str {
        self.test.split_once('/').map_or(self.test, |it| it.0)
    }

    pub fn variant(&self) -> &'static str {
        self.test.split_once('/').map_or("", |it| it.1)
    }

    pub fn program(&self) -> Program {
        match (self.name(), self.variant()) {
            (_, mpi @ ("openmpi" | "mpich")) => Program::Mpi(mpi),
            (_, "c" | "touched") => Program::Ucp("messages"),
            ("idle_latency" | "idle_memory", _) => Program::Ucp("idle"),
            (name @ ("startup" | "threads" | "overlap" | "doorbells"), _) => Program::Ucp(name),
            (name, _) if SHAPES.contains(&name) => Program::Ucp("apps"),
            ("lammps", _) => Program::Lammps,
            ("instructions", _) => Program::Callgrind,
            _ => Program::Perftest,
        }
    }

    pub fn unit(&self) -> Unit {
        match self.name() {
            "idle_latency" | "threads" => Unit::Factor,
            "idle_memory" => Unit::Bytes,
            "overlap" => Unit::Share,
            "instructions" | "doorbells" => Unit::Count,
            "add_mr" | "ucp_add" => Unit::Rate,
            name if name.ends_with("_bw") || SHAPES.contains(&name) => Unit::Rate,
            _ => Unit::Seconds,
        }
    }

    /// Counts need one round, and what takes seconds to set up gets few.
    pub fn most_rounds(&self) -> usize {
        match self.name() {
            "idle_memory" | "instructions" | "doorbells" => 1,
            "idle_latency" | "alltoall16" | "overlap" | "lammps" | "one_cpu" => 3,
            _ if self.size >= 64 << 20 => 3,
            _ => usize::MAX,
        }
    }

    /// Whether its time depends on where the cores are, and it has two ends that neither sleep nor yield.
    pub fn polls(&self) -> bool {
        self.most_rounds() > 1
            && !["sleep", "mpich"].contains(&self.variant())
            && !["startup", "threads", "alltoall8", "alltoall16", "crowded", "one_cpu", "overlap"]
                .contains(&self.name())
    }

    pub fn is_ping_pong(&self) -> bool {
        self.name().ends_with("_lat")
    }

    pub fn is_uct(&self) -> bool {
        self.program() == Program::Perftest
            && !["tag_", "ucp_", "stream_"].iter().any(|prefix| self.test.starts_with(prefix))
    }

    /// A figure, in the unit that suits the case.
    pub fn show(&self, figure: f64) -> String {
        let (value, unit) = match self.unit() {
            Unit::Seconds if figure < 1e-6 => (figure * 1e9, " ns"),
            Unit::Seconds if figure < 1e-3 => (figure * 1e6, " µs"),
            Unit::Seconds => (figure * 1e3, " ms"),
            Unit::Rate if self.size < 256 => (1e-6 / figure, " M/s"),
            Unit::Rate => (self.size as f64 / figure / f64::from(1 << 30), " GiB/s"),
            Unit::Bytes => (figure / 1024.0, " KiB"),
            Unit::Factor => (figure, "x"),
            Unit::Count => return format!("{figure:.0}"),
            Unit::Share => return format!("{:.0}%", (figure * 100.0).floor()),
        };
        let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
        format!("{value:.decimals$}{unit}")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [self.medium.name(), self.name(), &brief(self.size), self.variant()];
        f.pad(words.join("/").trim_end_matches('/'))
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
    /// libfabric's providers shm and tcp
    Libfabric,
    /// Open MPI's own shared memory
    Sm,
    /// The machine with no library in the way
    Limit,
    /// The install that --before names
    #[value(skip)]
    Before,
}

impl Party {
    pub fn name(self) -> &'static str {
        ["rucx", "UCX", "UCX tuned", "libfabric", "Open MPI sm", "limit", "before"][self as usize]
    }
}
