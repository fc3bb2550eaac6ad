//! Who waits for whom, and the cycles in that.

use std::collections::{BTreeMap, HashMap};

use ucp::status::{Hex, PeerName, Request, Worker};

use super::{process::Process, tags::Layout};

/// Shorter waits are those of a job that runs, and make no cycle.
pub const LASTING: f64 = 1.0;

/// Whom a request waits for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// A process that was asked, by its place.
    Asked(usize),
    /// Another, in words.
    Other(String),
}

/// The longest wait of one process for another.
pub struct Wait<'a> {
    pub from: usize,
    pub to: Party,
    /// What it takes for the request to be meant for that party, unless that is certain.
    pub proviso: Option<&'static str>,
    pub layout: Layout,
    pub request: &'a Request,
    /// How many other listed requests wait for the same party.
    pub others: u64,
}

/// The processes that were asked.
pub struct Job<'a> {
    pub processes: &'a [Process],
    by_worker: HashMap<Hex, usize>,
    host: String,
}

impl<'a> Job<'a> {
    pub fn new(processes: &'a [Process]) -> Self {
        let mut by_worker = HashMap::new();
        for (place, process) in processes.iter().enumerate() {
            by_worker.extend(process.workers().iter().map(|it| (it.id, place)));
        }
        Self { processes, by_worker, host: ucs::log::host_name() }
    }

    pub fn party(&self, peer: &PeerName) -> Party {
        // One that has not answered has named no worker.
        let is_it = |it: &Process| it.inner_pid == peer.pid && it.answer.is_err();
        let silent = || self.processes.iter().position(is_it).filter(|_| peer.host == self.host);
        let place = self.by_worker.get(&peer.worker).copied().or_else(silent);
        place.map_or_else(|| Party::Other(format!("{}:{}", peer.host, peer.pid)), Party::Asked)
    }

    pub fn name(&self, party: &Party) -> String {
        match party {
            Party::Asked(place) => self.processes[*place].name(),
            Party::Other(name) => name.clone(),
        }
    }

    /// Whom a request of a process waits for, if anybody in particular, and with what proviso.
    pub fn awaited(
        &self,
        process: &Process,
        worker: &Worker,
        request: &Request,
    ) -> Option<(Party, Option<&'static str>)> {
        if let Some(peer) = &request.peer {
            return Some((self.party(peer), None));
        }
        let envelope = Layout::of(process, worker).read(request.tag, request.mask);
        // A rank that seems to wait for itself has a communicator that numbers them differently.
        let own = process.rank.as_ref().map(|it| it.number);
        let envelope = envelope.filter(|it| it.communicator == 0 || it.source != own);
        let Some((source, communicator)) =
            envelope.and_then(|it| Some((it.source?, it.communicator)))
        else {
            let only = worker.peers.first().filter(|_| worker.totals.peers == 1);
            let only = only.filter(|_| request.mask.is_some())?;
            return Some((self.party(&only.name), Some("if its only peer is the sender")));
        };
        let job = process.rank.as_ref().map(|it| &it.job);
        let is_it = |it: &Process| {
            it.rank.as_ref().is_some_and(|it| it.number == source && Some(&it.job) == job)
        };
        let place = self.processes.iter().position(is_it);
        let party = place.map_or_else(|| Party::Other(format!("rank {source}")), Party::Asked);
        let proviso = "if that communicator numbers its ranks as MPI_COMM_WORLD does";
        Some((party, (communicator != 0).then_some(proviso)))
    }

    pub fn waits(&self) -> Vec<Wait<'a>> {
        let mut longest = BTreeMap::<_, Wait<'a>>::new();
        let weight = |it: &Wait<'_>| {
            (it.request.seconds >= LASTING, it.proviso.is_none(), it.request.seconds)
        };
        for (from, process) in self.processes.iter().enumerate() {
            for worker in process.workers() {
                let layout = Layout::of(process, worker);
                for request in &worker.requests {
                    let Some((to, proviso)) = self.awaited(process, worker, request) else {
                        continue;
                    };
                    let key = (from, to.clone());
                    let wait = Wait { from, to, proviso, layout, request, others: 0 };
                    let wait = match longest.remove(&key) {
                        None => wait,
                        Some(known) => {
                            let others = known.others + 1;
                            Wait {
                                others,
                                ..if weight(&wait) > weight(&known) { wait } else { known }
                            }
                        }
                    };
                    longest.insert(key, wait);
                }
            }
        }
        longest.into_values().collect()
    }
}

/// Cycles of lasting waits that have no process in common, each as the places of its waits.
pub fn cycles(processes: usize, waits: &[Wait<'_>]) -> Vec<Vec<usize>> {
    let mut untried = vec![Vec::new(); processes];
    for (place, wait) in waits.iter().enumerate().rev().filter(|it| it.1.request.seconds >= LASTING)
    {
        if let Party::Asked(to) = wait.to {
            untried[wait.from].push((place, to));
        }
    }
    let mut cycles = Vec::new();
    for start in 0..processes {
        // Each wait is followed once: one that has led nowhere will do no better later.
        let (mut path, mut at) = (Vec::<usize>::new(), start);
        loop {
            if let Some((place, to)) = untried[at].pop() {
                path.push(place);
                at = to;
                if let Some(first) = path.iter().position(|it| waits[*it].from == to) {
                    let cycle = path.split_off(first);
                    cycle.iter().for_each(|it| untried[waits[*it].from].clear());
                    cycles.push(cycle);
                }
            } else if let Some(last) = path.pop() {
                at = waits[last].from;
            } else {
                break;
            }
        }
    }
    cycles
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank of Open MPI that has waited for those others for so long.
    fn rank(launcher: u32, number: u32, sources: &[u64], seconds: f64) -> Process {
        let mask = Some(Hex(u64::MAX));
        let receive =
            |it: &u64| Request { tag: Some(Hex(it << 20)), mask, seconds, ..<_>::default() };
        let (requests, pid) = (sources.iter().map(receive).collect(), launcher + number);
        let tag_sender_mask = Some(Hex(0x8000_00ff_ffff_ffff));
        let worker = Worker { id: Hex(pid.into()), tag_sender_mask, requests, ..Worker::default() };
        Process::invented(pid, Some((launcher, number)), vec![worker])
    }

    fn pids_in_cycles(processes: &[Process]) -> Vec<Vec<u32>> {
        let waits = Job::new(processes).waits();
        let pids =
            |cycle: Vec<usize>| cycle.iter().map(|it| processes[waits[*it].from].pid).collect();
        cycles(processes.len(), &waits).into_iter().map(pids).collect()
    }

    #[test]
    fn a_cycle_is_named_without_those_that_only_wait_for_it() {
        let sources: [&[u64]; 6] = [&[1], &[2, 3], &[], &[4], &[1, 9], &[5]];
        let ranks = Vec::from_iter((0..).zip(sources).map(|(it, from)| rank(100, it, from, 5.0)));
        assert_eq!(pids_in_cycles(&ranks), [vec![101, 103, 104], vec![105]]);
    }

    #[test]
    fn neither_short_waits_nor_the_ranks_of_two_jobs_make_a_cycle() {
        assert!(pids_in_cycles(&[rank(100, 0, &[1], 5.0), rank(100, 1, &[0], 0.1)]).is_empty());
        assert!(pids_in_cycles(&[rank(100, 0, &[1], 5.0), rank(200, 1, &[0], 5.0)]).is_empty());
        assert_eq!(
            pids_in_cycles(&[rank(100, 0, &[1], 5.0), rank(100, 1, &[0], 5.0)]),
            [[100, 101]]
        );
    }
}
