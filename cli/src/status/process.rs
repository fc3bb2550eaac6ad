//! What `/proc` says of a process. It costs the process nothing, and holds for a stopped one too.

use std::fs;

use ucp::status::{Answer, Traffic, Worker};
use ucs::{Error, Result, Status, log::one_line};

/// The variables in which launchers put a rank. Slurm's comes last, since it also numbers the
/// daemons of other launchers.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
/// How the file names of MPICH, and of the MPIs that are made from it, begin.
const MPICH: [&str; 3] = ["/libmpi.so.12", "/libmpich.so", "/libmpi_abi.so"];

pub struct Process {
    pub pid: u32,
    /// Its id in its own namespace, by which its peers know it.
    pub inner_pid: u32,
    pub program: String,
    pub rank: Option<Rank>,
    pub has_mpich: bool,
    /// Its MPICH passes messages within a host by itself.
    pub hides_local_traffic: bool,
    /// It has sent or received since it was asked a moment earlier.
    pub has_moved: bool,
    pub answer: Result<Answer>,
}

/// A place in `MPI_COMM_WORLD`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rank {
    pub number: u32,
    /// Equal for the ranks of one job on this host: who started them, and PMIx's name for the job.
    pub job: (u32, Option<String>),
}

fn read(pid: u32, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into()
}

/// A line of its `status`.
pub fn field(pid: u32, name: &str) -> Option<String> {
    let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into());
    read(pid, "status").lines().find_map(value)
}

/// The first letter of its state, unless it is gone.
pub fn state(pid: u32) -> Option<char> {
    field(pid, "State")?.chars().next()
}

/// Whether the name of a file that it has mapped holds one of these.
pub fn has_mapped(pid: u32, names: &[&str]) -> bool {
    let maps = read(pid, "maps");
    names.iter().any(|name| maps.contains(name))
}

fn variable<'a>(environment: &'a str, name: &str) -> Option<&'a str> {
    environment.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
}

fn rank(pid: u32) -> Option<Rank> {
    let environment = read(pid, "environ");
    let (name, value) =
        RANK_VARIABLES.into_iter().find_map(|it| Some((it, variable(&environment, it)?)))?;
    // Scripts may stand between a rank and its launcher.
    let parent = |pid: &u32| field(*pid, "PPid")?.parse().ok();
    let mut ancestors = std::iter::successors(parent(&pid), parent);
    let launcher = ancestors.find(|it| variable(&read(*it, "environ"), name) != Some(value));
    let job = (launcher.unwrap_or(0), variable(&environment, "PMIX_NAMESPACE").map(String::from));
    Some(Rank { number: value.parse().ok()?, job })
}

impl Process {
    /// One that has not answered yet.
    pub fn new(pid: u32) -> Self {
        let inner = field(pid, "NSpid").and_then(|it| it.split_whitespace().last()?.parse().ok());
        let has_mpich = has_mapped(pid, &MPICH);
        let is_all_ours = || {
            let environment = read(pid, "environ").to_uppercase();
            matches!(variable(&environment, "MPIR_CVAR_NOLOCAL"), Some("1" | "YES" | "TRUE" | "ON"))
        };
        Self {
            pid,
            inner_pid: inner.unwrap_or(pid),
            program: one_line(read(pid, "comm").trim_end_matches('\n')),
            rank: rank(pid),
            has_mpich,
            hides_local_traffic: has_mpich && !is_all_ours(),
            has_moved: false,
            answer: Err(Error::new(Status::TimedOut, "it has not been asked")),
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(state(self.pid), None | Some('Z' | 'X'))
    }

    pub fn workers(&self) -> &[Worker] {
        self.answer.as_ref().map_or(&[], |it| &it.workers)
    }

    /// What its workers have carried.
    pub fn traffic(&self) -> Vec<&Traffic> {
        self.workers().iter().map(|it| &it.counters.traffic).collect()
    }

    /// What the output calls it.
    pub fn name(&self) -> String {
        match &self.rank {
            Some(rank) => format!("rank {} (pid {})", rank.number, self.pid),
            None => format!("pid {}", self.pid),
        }
    }

    #[cfg(test)]
    pub fn invented(pid: u32, rank: Option<(u32, u32)>, workers: Vec<Worker>) -> Self {
        let rank = rank.map(|(launcher, number)| Rank { number, job: (launcher, None) });
        let answer = Ok(Answer { pid, workers, ..Answer::default() });
        let (program, (has_mpich, hides_local_traffic, has_moved)) = ("app".into(), <_>::default());
        Self {
            pid,
            inner_pid: pid,
            program,
            rank,
            has_mpich,
            hides_local_traffic,
            has_moved,
            answer,
        }
    }
}
