//! Where the two ends run, and how a polling loop lets the other end have its core.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::resource::{UsageWho, getrusage},
    unistd::{Pid, SysconfVar, sysconf},
};
use ucs::Result;

use crate::{link::Link, params::usage};

/// The most empty polls between yields: some tens of microseconds on shared memory.
const MAX_SPINS: u32 = 1 << 14;
/// Whoever gives the core back within this time is polling too, rather than computing.
const POLITE: Duration = Duration::from_micros(500);

/// Confines this thread, and those that it starts, to `cpus` if there are any.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    let pinned = cpus.iter().try_for_each(|&cpu| set.set(cpu));
    match pinned.and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)) {
        Err(_) if !cpus.is_empty() => Err(usage(format!("-c {cpus:?} names no CPU to run on"))
            .with_remedy(format!("choose from {:?}", allowed()))),
        _ => Ok(()),
    }
}

fn allowed() -> Vec<usize> {
    let set = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect()
}

/// The CPUs that this thread may use, with one on each core before any core's second.
pub fn cores() -> Vec<usize> {
    let mut cpus = allowed();
    cpus.sort_by_cached_key(|cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        let siblings = fs::read_to_string(path).ok().and_then(|it| crate::numbers::cpus(&it).ok());
        siblings.and_then(|all| all.iter().position(|sibling| sibling == cpu))
    });
    cpus
}

/// CPUs for a client and a server on this host: the halves of `given`, or else a core for each
/// of their threads, or else none.
pub fn split(given: Option<&[usize]>, threads: usize) -> [Vec<usize>; 2] {
    if let Some(cpus) = given {
        return [cpus[..cpus.len().div_ceil(2)].into(), cpus[cpus.len() / 2..].into()];
    }
    match cores().get(..2 * threads) {
        Some(cpus) => split(Some(cpus), threads),
        None => Default::default(),
    }
}

/// Counts the empty polls of a wait. Now and then it yields the core and looks for a failure, and
/// it does so sooner when the other end turns out to share the core.
pub struct Pace<'a> {
    link: &'a Link,
    spins: u32,
    budget: u32,
    most: u32,
}

impl<'a> Pace<'a> {
    pub fn new(link: &'a Link) -> Self {
        let alone = sysconf(SysconfVar::_NPROCESSORS_ONLN) == Ok(Some(1));
        let most = if alone { 1 } else { MAX_SPINS };
        Self { link, spins: 0, budget: most, most }
    }

    /// Notes one poll, and whether it found anything.
    #[inline(always)]
    pub fn polled(&mut self, found: bool) -> Result<()> {
        self.spins = if found { 0 } else { self.spins + 1 };
        if self.spins < self.budget { Ok(()) } else { self.rest() }
    }

    #[cold]
    fn rest(&mut self) -> Result<()> {
        let switches =
            || getrusage(UsageWho::RUSAGE_THREAD).map(|it| it.involuntary_context_switches());
        let (before, start) = (switches(), Instant::now());
        thread::yield_now();
        let shared = start.elapsed() < POLITE && switches() != before;
        self.budget = if shared { self.budget / 4 } else { self.budget * 2 }.clamp(1, self.most);
        self.spins = 0;
        self.link.check()
    }
}
