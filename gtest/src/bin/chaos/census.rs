//! What a process holds.

use std::{collections::BTreeMap, fs};

use serde::{Deserialize, Serialize};
use ucp::Handle;

use crate::harness::{descriptors, heap};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Census {
    things: Things,
    pub descriptors: usize,
    timers: usize,
    epoll_sets: usize,
    /// Bytes that the allocator has handed out.
    pub heap: usize,
    pub resident: usize,
}

/// What must be the same before and after any number of peers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Things {
    /// By kind, without timers and epoll sets.
    descriptors: BTreeMap<String, usize>,
    shared_mappings: usize,
    threads: usize,
    connections: usize,
    unexpected_bytes: usize,
}

impl Census {
    pub fn take(worker: &Handle) -> Self {
        let heap = heap();
        let mut kinds = BTreeMap::new();
        for (_, target) in descriptors() {
            *kinds.entry(target.replace(|it: char| it.is_ascii_digit(), "")).or_default() += 1;
        }
        let descriptors = kinds.values().sum();
        let timers = kinds.remove("anon_inode:[timerfd]").unwrap_or(0);
        let epoll_sets = kinds.remove("anon_inode:[eventpoll]").unwrap_or(0);
        let [maps, status] = ["maps", "status"]
            .map(|name| fs::read_to_string(format!("/proc/self/{name}")).unwrap());
        let field = |name: &str| -> usize {
            let rest = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            rest.split_whitespace().next().unwrap().parse().unwrap()
        };
        // The mock GPU keeps freed memory for later.
        let is_shared = |line: &&str| {
            line.split(' ').nth(1).is_some_and(|it| it.ends_with('s')) && !line.contains("cumock")
        };
        let info = worker.info().unwrap();
        let things = Things {
            descriptors: kinds,
            shared_mappings: maps.lines().filter(is_shared).count(),
            threads: lasting_threads(),
            connections: info.connections,
            unexpected_bytes: info.unexpected_bytes,
        };
        let resident = (field("RssAnon:") + field("RssShmem:")) << 10;
        Self { things, descriptors, timers, epoll_sets, heap, resident }
    }

    /// A worker makes one timer only when it first has to nap. The TCP interface toward the victims
    /// makes its epoll set for its first endpoint.
    pub fn is_back_at(&self, first: &Self) -> bool {
        self.things == first.things
            && self.timers <= first.timers + 1
            && self.epoll_sets <= first.epoll_sets + 1
    }
}

/// The one that empties the caches of GPU memory comes and goes.
fn lasting_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| !name.starts_with("rucx-gpu-sweep")).count()
}
