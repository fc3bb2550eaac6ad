//! Where a host's devices lie, and in which order a worker wants them.
//!
//! Faster devices come first, and one on another socket counts as half as fast. Then those of the
//! worker's own NUMA node do. Among equals, each context starts at another device, so that the ranks
//! of a host spread out with no help from a launcher. For a thread that has a current GPU context,
//! that GPU's place counts instead of the thread's own.

use std::{cmp::Reverse, path::PathBuf};

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use socket2::{Domain, SockAddr, Socket, Type};
use ucs::Fd;

use crate::{
    Found,
    gpu::{self, Distance, GpuInfo},
};

/// More contexts than this on one host take their turns by process id.
const MOST_TURNS: usize = 4096;

/// What the kernel tells of a device without its being opened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// Its directory in sysfs.
    pub sysfs: PathBuf,
    /// Its NUMA node, if the host has those.
    pub numa_node: Option<u32>,
    /// The processors of that node. If none are known, all count as near.
    pub cpus: Vec<usize>,
    /// Those of its socket, which may have several nodes. They are near it too.
    pub socket_cpus: Vec<usize>,
    /// The nominal rate of its link, or 0.
    pub bandwidth_mib_s: u32,
    /// Its network, if more devices lead there than a worker takes. Such a device is listed
    /// without being opened, so it may yet turn out to be unusable.
    pub network: Option<Network>,
}

impl Place {
    /// Whether the calling thread may run on a processor that is near it.
    pub fn is_near(&self) -> bool {
        self.is_near_to(&own_cpus())
    }

    fn is_near_to(&self, cpus: &[usize]) -> bool {
        self.is_local_to(cpus) || overlap(&self.socket_cpus, cpus)
    }

    fn is_local_to(&self, cpus: &[usize]) -> bool {
        self.cpus.is_empty() || overlap(&self.cpus, cpus)
    }
}

fn overlap(cpus: &[usize], sorted: &[usize]) -> bool {
    cpus.iter().any(|cpu| sorted.binary_search(cpu).is_ok())
}

/// What devices have in common that can stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Network {
    /// The kind of link, and its subnet.
    pub name: String,
    /// Whether each of its devices reaches every other. Fabrics that are not joined may still
    /// have the same subnet.
    pub is_whole: bool,
}

fn own_cpus() -> Vec<usize> {
    let set = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect()
}

/// What a worker's devices should lie near to.
struct Home {
    cpus: Vec<usize>,
    gpu: Option<GpuInfo>,
}

impl Home {
    /// That of the calling thread. A driver is asked only if there are `devices` to choose from.
    fn current(devices: &[(&str, &Place)]) -> Self {
        Self { cpus: own_cpus(), gpu: (devices.len() > 1).then(gpu::current_device).flatten() }
    }

    /// Lower is better.
    fn class(&self, place: &Place) -> (Reverse<u32>, Distance, bool) {
        let cpus = &self.cpus;
        let distance = (self.gpu.as_ref().and_then(|gpu| gpu.distance(place)))
            .unwrap_or(if place.is_near_to(cpus) { Distance::Node } else { Distance::Far });
        let speed = place.bandwidth_mib_s >> u8::from(distance == Distance::Far);
        (Reverse(speed), distance, !place.is_local_to(cpus))
    }
}

/// A context's turn among those on its host that want the same devices.
pub struct Locality {
    turn: usize,
    rails: usize,
    /// An abstract socket whose name holds the turn. The kernel frees it however the process ends.
    _claim: Option<Fd<Socket>>,
}

impl Locality {
    /// Takes the first free turn, for workers that use up to `rails` devices. It notes the
    /// calling thread's order in `all`, for [`fit`](crate::fit).
    pub fn claim(all: &mut [Found], rails: u8) -> Self {
        let devices = placed(all.iter());
        let home = Home::current(&devices);
        let best = devices.iter().map(|(_, place)| home.class(place)).min();
        let mut equals = devices.iter().filter(|(_, place)| Some(home.class(place)) == best);
        let claim = equals.next().filter(|_| equals.next().is_some()).map(|it| first_free(it.0));
        let (turn, claim) = match claim {
            Some(Some((turn, socket))) => (turn, Some(socket)),
            Some(None) => (std::process::id() as usize, None),
            None => (0, None),
        };
        let this = Self { turn, rails: rails.max(1).into(), _claim: claim };
        for (rank, index) in this.order(all.iter()).into_iter().enumerate() {
            // The first device of a network is the one that all workers have in common.
            let network = all[index].network().filter(|it| !it.is_whole);
            let is_first = network.is_some()
                && all[..index].iter().all(|it| {
                    it.network() != network || it.device == all[index].device || it.usage.is_err()
                });
            all[index].rank = if is_first { 0 } else { rank };
        }
        this
    }

    /// The indices of `all`, as the calling thread wants them. Those with no place come first, as
    /// they are listed.
    pub fn order<'a>(&self, all: impl Iterator<Item = &'a Found> + Clone) -> Vec<usize> {
        let devices = placed(all.clone());
        let wanted = self.sort(&devices, &Home::current(&devices));
        let rank = |found: &Found| wanted.iter().position(|device| *device == found.device);
        let mut order: Vec<_> = all.map(rank).zip(0..).collect();
        order.sort_unstable();
        order.into_iter().map(|(_, index)| index).collect()
    }

    fn sort<'a>(&self, devices: &[(&'a str, &Place)], home: &Home) -> Vec<&'a str> {
        let mut devices: Vec<_> = devices.iter().map(|it| (it.0, home.class(it.1))).collect();
        devices.sort_by_key(|(_, class)| *class);
        let mut sorted = Vec::new();
        for equals in devices.chunk_by(|a, b| a.1 == b.1) {
            // Neighbours share a PCI switch, so a worker's rails lie as far apart as they can.
            let stride = (equals.len() / self.rails).max(1);
            let steps = (0..stride).flat_map(|first| (first..equals.len()).step_by(stride));
            sorted.extend(steps.map(|step| equals[(self.turn + step) % equals.len()].0));
        }
        sorted
    }
}

/// Each usable device that has a place, once.
fn placed<'a>(all: impl Iterator<Item = &'a Found>) -> Vec<(&'a str, &'a Place)> {
    let mut devices: Vec<(&str, &Place)> = Vec::new();
    for found in all.filter(|found| found.usage.is_ok()) {
        let is_new = devices.iter().all(|(name, _)| *name != found.device);
        devices.extend(found.place.as_ref().filter(|_| is_new).map(|it| (&*found.device, it)));
    }
    devices
}

fn first_free(device: &str) -> Option<(usize, Fd<Socket>)> {
    let socket = Fd::open(|| Socket::new(Domain::UNIX, Type::STREAM, None)).ok()?;
    let is_free = |turn: &usize| {
        SockAddr::unix(format!("\0rucx/turn/{device}/{turn}"))
            .and_then(|it| socket.bind(&it))
            .is_ok()
    };
    Some(((0..MOST_TURNS).find(is_free)?, socket))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order of devices that are each given as a processor and a rate. A socket has the even
    /// processors, or the odd ones.
    fn order(host: &[(usize, u32)], cpus: &[usize], turn: usize) -> String {
        let places: Vec<_> = (host.iter())
            .map(|&(cpu, bandwidth_mib_s)| Place {
                cpus: vec![cpu],
                socket_cpus: (cpu % 2..8).step_by(2).collect(),
                bandwidth_mib_s,
                ..Place::default()
            })
            .collect();
        let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
        let devices: Vec<_> = names.into_iter().zip(&places).collect();
        let home = Home { cpus: cpus.into(), gpu: None };
        Locality { turn, rails: 2, _claim: None }.sort(&devices, &home).concat()
    }

    #[test]
    fn near_devices_come_first_and_ranks_take_turns() {
        let host = [0, 0, 0, 0, 1, 1, 1, 1].map(|cpu| (cpu, 400));
        assert_eq!(order(&host, &[0], 0), "acbdegfh");
        assert_eq!(order(&host, &[1], 0), "egfhacbd");
        assert_eq!(
            [1, 2, 3, 4].map(|turn| order(&host, &[1], turn)[..2].to_owned()),
            ["fh", "ge", "hf", "eg"]
        );
        assert_eq!(order(&host, &[0, 1], 3), "dheafbgc");
    }

    #[test]
    fn a_node_without_devices_takes_those_of_its_socket() {
        let host = [1, 2, 0].map(|cpu| (cpu, 400));
        assert_eq!([0, 1].map(|turn| order(&host, &[4], turn)), ["bca", "cba"]);
        assert_eq!([0, 1].map(|turn| order(&host, &[0], turn)), ["cba", "cba"]);
    }

    #[test]
    fn a_far_device_must_be_more_than_twice_as_fast() {
        assert_eq!(order(&[(1, 400), (0, 200)], &[0], 0), "ba");
        assert_eq!(order(&[(0, 25), (1, 400)], &[0], 1), "ba");
    }

    #[test]
    fn a_turn_is_free_again_with_its_socket() {
        let device = format!("test{}", std::process::id());
        let [first, second] = [(); 2].map(|()| first_free(&device).unwrap());
        assert_eq!((first.0, second.0), (0, 1));
        drop(first);
        assert_eq!(first_free(&device).unwrap().0, 0);
    }
}
