//! What rucx takes from the process that it lives in, and gives back.
#![allow(unsafe_code)]

use std::{
    fs,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    sync::{Arc, mpsc},
    time::Duration,
};

use nix::sys::{
    resource::{Resource, setrlimit},
    socket::{SockType, getsockopt, sockopt},
    wait::{WaitStatus, waitpid},
};
use ucp::{Config, Context, Handle, Region, Result, Rights, Settings, Status, Tag, Worker};
use ucs::Doorbell;
use uct::{
    Armed, Component, Device, EpId, Identity, Iface, IfaceAttr, Md, MdAttr, Medium, Peer, Posted,
    Refused, Sink, Token,
};

use super::{
    host::forked,
    site::{LARGE, Site, blank, context, expose, needs_host_memory, pair, send},
};
use crate::harness::{
    Link, Process, config, descriptors, is_slow, netns, patience, readable, scaled, skip, source,
};

cases![
    sixty_four_workers_all_to_all_take_fewer_descriptors_than_on_ucx,
    two_processes_need_one_socket_however_many_workers_they_have,
    an_unused_link_costs_a_worker_only_its_listeners,
    thousands_of_regions_fit_in_the_usual_descriptors,
    a_freed_region_gives_its_memory_back,
    a_destroyed_worker_gives_its_pool_back,
    a_fork_while_threads_start_and_end_leaves_the_child_free,
    a_fork_while_sockets_open_and_close_leaves_the_child_none,
    a_panic_of_the_async_thread_fails_every_worker,
];

/// What UCX 1.22 takes for each worker where there is only loopback.
const UCX_PER_WORKER: usize = 6;
const LOCAL: &[(&str, &str)] = &[("TLS", "self,posix,cma,tcp")];

fn needs_shared_memory() {
    if config().transport != "posix" {
        skip("it shares no memory");
    }
}

/// Has each of `own` send a message to each address, and take one for each.
fn trade_with_all(site: &mut Site, own: &[Handle], addresses: &[Vec<u8>]) -> Vec<ucp::Endpoint> {
    let pairs = own.iter().flat_map(|from| addresses.iter().map(move |to| (from, to)));
    let endpoints: Vec<_> = pairs.map(|(from, to)| from.connect(to).unwrap()).collect();
    site.all_ok(endpoints.iter().map(|endpoint| send(endpoint, 8)).collect::<Vec<_>>());
    endpoints.iter().for_each(|endpoint| site.expect(endpoint.handle(), 8));
    endpoints
}

fn sixty_four_workers_all_to_all_take_fewer_descriptors_than_on_ucx() {
    needs_shared_memory();
    allow_the_usual_descriptors();
    let (before, count) = (descriptors().len(), if is_slow() { 16 } else { 64 });
    let mut site = Site::new(LOCAL);
    let workers: Vec<_> = (0..count).map(|_| site.add()).collect();
    let addresses: Vec<_> = workers.iter().map(|it| it.address().unwrap()).collect();
    let _endpoints = trade_with_all(&mut site, &workers, &addresses);
    let taken = descriptors().len() - before;
    println!("they take {taken} descriptors");
    assert!(taken <= count * UCX_PER_WORKER, "{taken}");
}

fn two_processes_need_one_socket_however_many_workers_they_have() {
    fn meet(link: &mut Link) -> (Site, Vec<ucp::Endpoint>) {
        let sockets = || descriptors().iter().filter(|it| it.1.starts_with("socket:")).count();
        let mut site = Site::new(LOCAL);
        let workers: Vec<_> = (0..8).map(|_| site.add()).collect();
        let before = sockets();
        workers.iter().for_each(|worker| link.send(&worker.address().unwrap()));
        let addresses: Vec<_> = workers.iter().map(|_| link.recv()).collect();
        let endpoints = trade_with_all(&mut site, &workers, &addresses);
        site.until("one socket", || (sockets() == before + 1).then_some(()));
        link.send(b"counted");
        site.note(link);
        (site, endpoints)
    }
    needs_shared_memory();
    let mut peer = Process::spawn(|link| {
        let _connected = meet(link);
        link.recv();
    });
    let (mut site, endpoints) = meet(&mut peer.link);
    peer.kill();
    endpoints.iter().for_each(|endpoint| _ = site.failure(endpoint));
}

fn an_unused_link_costs_a_worker_only_its_listeners() {
    needs_shared_memory();
    netns::enter().unwrap_or_else(|why| skip(why));
    let cost = || {
        let context = context(&[LOCAL[0], ("NET_DEVICES", "all")]);
        let (_first, before) = (Worker::new(&context).unwrap(), descriptors().len());
        let _second = Worker::new(&context).unwrap();
        (context.resources().count(), descriptors().len() - before)
    };
    let (resources, alone) = cost();
    netns::ip("link add v0 type veth peer name v1; link set v0 up; link set v1 up");
    netns::ip("address add 10.1.0.1/24 dev v0; address add 10.2.0.1/24 dev v1");
    ["v0", "v1"].into_iter().for_each(netns::await_carrier);
    let (more, linked) = cost();
    // One for each IP family.
    assert!(more == resources + 2 && linked <= alone + 2 * 2, "{alone} became {linked}");
}

fn allow_the_usual_descriptors() {
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap_or_else(|errno| skip(errno));
}

fn thousands_of_regions_fit_in_the_usual_descriptors() {
    allow_the_usual_descriptors();
    let (mut site, ab, ba) = pair(&[]);
    let make = |number: usize| expose(ba.handle(), 8 + number % 3 * 4096);
    let regions: Vec<_> = (0..scaled(3000)).map(make).collect();
    for (number, region) in regions.iter().enumerate() {
        site.ok(ab.import(region.key()).unwrap().put(0, source(number.to_le_bytes().to_vec())));
    }
    site.ok(ab.flush());
    for (number, region) in regions.iter().enumerate() {
        let mut word = [0; 8];
        region.read(0, &mut word).unwrap();
        assert_eq!(word, number.to_le_bytes());
    }
}

/// The bytes that each segment of shared memory takes.
fn segments() -> Vec<u64> {
    let segments = descriptors()
        .into_iter()
        .filter(|(_, what)| what.contains("memfd:") && !what.contains("rucx-status"));
    segments
        .map(|(fd, _)| fs::metadata(format!("/proc/self/fd/{fd}")).unwrap().blocks() * 512)
        .collect()
}

fn a_freed_region_gives_its_memory_back() {
    const LEN: usize = 16 << 20;
    needs_host_memory("its regions are in shared memory");
    needs_shared_memory();
    let context = context(&[]);
    let allocate = |len, rights| Region::allocate(&context, len, rights).unwrap();
    let (kept, freed) = (allocate(8, Rights::all()), allocate(LEN, Rights::all()));
    freed.write(0, &vec![1; LEN]).unwrap();
    assert!(matches!(segments()[..], [bytes] if bytes >= LEN as u64), "{:?}", segments());
    drop(freed);
    assert!(segments()[0] < LEN as u64 / 2);
    let with_other_rights = allocate(8, Rights::READ);
    assert_eq!(segments().len(), 2);
    drop((kept, with_other_rights));
    assert_eq!(segments(), [0_u64; 0]);
}

fn a_destroyed_worker_gives_its_pool_back() {
    needs_host_memory("it measures shared memory, of which the mock GPU has some too");
    needs_shared_memory();
    let (mut site, ab, ba) = pair(&[]);
    let sent = send(&ab, LARGE);
    site.expect(ba.handle(), LARGE);
    site.ok(sent);
    let taken = || segments().iter().sum::<u64>();
    let before = taken();
    drop(site.take(ab.handle()));
    assert!(before > 1 << 20 && taken() < before / 2, "{before} became {}", taken());
}

fn a_fork_while_sockets_open_and_close_leaves_the_child_none() {
    // Those of other kinds, with which devices and routes are looked up, hide no death.
    let streams = || {
        let is_stream = |&(fd, _): &(i32, String)| {
            // SAFETY: no other thread runs meanwhile, and the kernel checks the number.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            getsockopt(&fd, sockopt::SockType) == Ok(SockType::Stream)
        };
        descriptors().into_iter().filter(is_stream).count()
    };
    let (before, (going_on, ended)) = (streams(), mpsc::channel::<()>());
    let churn = std::thread::spawn(move || {
        while ended.try_recv() == Err(mpsc::TryRecvError::Empty) {
            pair(&[]);
        }
    });
    for _ in 0..scaled(500) {
        let child = forked(|| assert_eq!(streams(), before));
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    }
    drop(going_on);
    churn.join().unwrap();
}

fn a_fork_while_threads_start_and_end_leaves_the_child_free() {
    let context = context(&[]);
    for _ in 0..scaled(100) {
        let _with_a_new_thread = Worker::new(&context).unwrap();
        let child = forked(|| {
            nix::unistd::alarm::set(patience().as_secs() as u32);
            std::thread::spawn(|| ()).join().unwrap();
        });
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    }
}

/// A transport that panics when its bell rings.
#[derive(Clone)]
struct Faulty(Arc<Doorbell>, IfaceAttr);

// SAFETY: it touches no memory.
unsafe impl Component for Faulty {
    fn name(&self) -> &'static str {
        "self"
    }

    fn medium(&self) -> Medium {
        Medium::Loopback
    }

    fn devices(&self, _: &Settings) -> Result<Vec<Device>> {
        Ok(vec![Device::new("memory", None)])
    }

    fn open(&self, _: &str, _: &Settings) -> Result<Arc<dyn Md>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Md for Faulty {
    fn attr(&self) -> MdAttr {
        MdAttr::default()
    }

    fn open_iface(&self, _: &Identity) -> Result<Box<dyn Iface>> {
        Ok(Box::new(self.clone()))
    }
}

impl Iface for Faulty {
    fn attr(&self) -> &IfaceAttr {
        &self.1
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _: Peer<'_>) -> Result<u8> {
        Err(ucp::Error::new(Status::Unreachable, "it reaches nobody"))
    }

    fn close(&mut self, _: EpId) {}

    fn flush(&mut self, _: EpId, _: Token) -> Result<Posted, Refused> {
        Err(Refused::Invalid)
    }

    fn progress(&mut self, _: &mut dyn Sink) -> usize {
        0
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn control(&mut self, _: &mut dyn Sink) {
        if self.0.take() {
            // The harness would end the case at a plain panic.
            std::panic::resume_unwind(Box::new("the bell has rung"));
        }
    }

    fn arm(&mut self, _: bool) -> Armed {
        Armed::Yes
    }
}

fn a_panic_of_the_async_thread_fails_every_worker() {
    let (mut site, ab, ba) = pair(&[]);
    let bell = Arc::new(Doorbell::new().unwrap());
    let mut faulty = Config::new(config().settings(LOCAL));
    faulty.transports.retain(|transport| transport.name() != "self");
    faulty.transports.push(Arc::new(Faulty(Arc::clone(&bell), IfaceAttr::default())));
    let culprit = site.add_in(&Context::new(faulty).unwrap());

    let sent = send(&ab, LARGE);
    let receive = |at: &Handle| at.tag_recv(Tag(1), blank(8));
    let waiting = [&culprit, ab.handle(), ba.handle()].map(receive);
    let (address, sleeper) = (ba.handle().address().unwrap(), site.add());
    site.linger();
    let mut asleep = site.take(&sleeper);
    while asleep.progress() > 0 || !asleep.arm().unwrap() {}
    assert!(!readable(sleeper.signal(), Duration::ZERO));

    bell.ring();
    assert!(readable(sleeper.signal(), patience()), "a sleeper was not woken");
    site.put(asleep);
    let names_the_cause = |error: ucp::Error| {
        assert!(error.cause().contains("async thread panicked: the bell has rung"), "{error}");
    };
    waiting.into_iter().for_each(|it| names_the_cause(site.wait(it).result.unwrap_err()));
    // Its peer may be the first to fail, and hang up.
    site.wait(sent).result.unwrap_err();
    site.failure(&ab);
    names_the_cause(site.wait(receive(&sleeper)).result.unwrap_err());
    names_the_cause(sleeper.connect(&address).unwrap_err());

    let (mut site, ab, ba) = pair(&[]);
    site.passes(&ab, &ba);
}
