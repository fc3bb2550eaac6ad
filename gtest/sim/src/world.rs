//! One run: workers on the simulated network, their events, and the ending that must come.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    ops::Range,
    ptr::NonNull,
    time::Duration,
};

use ucp::{
    Config, Context, Settings,
    raw::{Access, AmMessage, Close, Done, Event, Mapping, Posted, Request, Ticket, Want, Worker},
};
use ucs::Clock;

use crate::{
    coverage::{Class, Counts},
    model::{self, Buffer, Kind, Model, Op},
    net::{Net, Shared},
    random::{Random, content},
    transport,
};

/// A region has a part for each endpoint that leads to it. The first holds the shared counter.
pub const PARTS: usize = 16;
/// Ticks within which a run must come to rest.
const PATIENCE: usize = 200_000;
/// Time within which all must be made good once the network is whole. It is far less than an
/// outage may last, so a death must be found out by a refusal.
const RECOVERY: Duration = Duration::from_secs(60);

/// What a seed stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Any transports, with faults that excuse the failures that follow them.
    Mixed,
    /// Small worlds, whose links are cut and whose devices go out. That excuses nothing.
    Failover,
}

/// What a worker waits for before it is destroyed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leaving {
    /// The closes of all its endpoints.
    Closes,
    /// Its own word that it may go.
    Goodbye,
}

pub struct Node {
    pub worker: Option<Worker>,
    pub id: u64,
    /// Its places in `Net::ports`.
    pub ports: Range<usize>,
    pub address: Vec<u8>,
    pub mapping: Mapping,
    pub region: Buffer,
    pub parts: usize,
    pub asleep: bool,
    pub leaving: Option<Leaving>,
    /// Its descriptor was not readable, and no call has been made since that could change that.
    is_quiet: Cell<bool>,
}

impl Node {
    /// Whether it has no reason to run.
    fn rests(&self, net: &Net) -> bool {
        let Some(worker) = &self.worker else { return true };
        if self.leaving == Some(Leaving::Goodbye) {
            // It polls in every tick.
            return net.ports[self.ports.clone()].iter().all(|port| port.inbox.is_empty());
        }
        self.asleep && !net.wakes(self.ports.clone()) && {
            self.is_quiet.update(|known| known || !worker.signal().wait(Some(Duration::ZERO)));
            self.is_quiet.get()
        }
    }
}

pub struct World {
    pub nodes: Vec<Node>,
    pub model: Model,
    pub random: Random,
    pub net: Shared,
    pub mode: Mode,
    pub faulty: bool,
    /// Many of its transfers are long enough for several rails, or to move a peer off datagrams.
    pub is_heavy: bool,
    config: Config,
    verbose: bool,
    history: u64,
}

/// What a run did.
#[derive(Debug, PartialEq, Eq)]
pub struct Summary {
    /// The workers that it had, those that replaced others included.
    pub workers: usize,
    /// The operations that it checked.
    pub operations: usize,
    /// The packets that the datagram transport sent again.
    pub resends: usize,
    /// The faults and recoveries that it had.
    pub counts: Counts,
    /// A digest of when and how each operation completed. A run with damaged frames has none: what
    /// damage does to a secret depends on the secret, which no seed fixes.
    pub history: Option<u64>,
}

/// Plays a seed, and with `verbose` prints each step. A violation panics.
pub fn play(mode: Mode, seed: u64, verbose: bool) -> Summary {
    let mut world = World::new(Random::new(seed), mode, verbose);
    let (random, is_heavy) = (&mut world.random, world.is_heavy);
    let (workers, acts) = match mode {
        Mode::Mixed if random.one_in(50) => (18 + random.below(4), 510 + random.below(250)),
        Mode::Mixed => (2 + random.below(4), 30 + random.below(250)),
        Mode::Failover if random.one_in(if is_heavy { 5 } else { 50 }) => {
            (3 + random.below(2), 30 + random.below(90))
        }
        Mode::Failover => (2, 6 + random.below(32)),
    };
    (0..workers).for_each(|_| world.add_node());
    let pace = 1 + world.random.below(6);
    for _ in 0..acts {
        world.act();
        for _ in 0..world.random.below(pace + 1) {
            world.tick(false);
        }
    }
    (mode == Mode::Failover).then(|| world.cut_at_last());
    let nobody_went = world.model.gone.is_empty();
    world.finish();
    let mut net = world.net.lock();
    net.coverage.count_if(Class::StrictSchedules, nobody_went && !world.model.has_trouble());
    let resends = net.pipes.iter().flatten().map(|pipe| pipe.resends).sum();
    let history = (!world.model.garbled).then_some(world.history);
    let (workers, operations) = (world.nodes.len(), world.model.ops.len());
    Summary { workers, operations, resends, counts: net.coverage.counts, history }
}

impl World {
    pub fn new(mut random: Random, mode: Mode, verbose: bool) -> Self {
        let (net, mut settings) = (Shared::default(), Settings::default());
        let is_mixed = mode == Mode::Mixed;
        let networks =
            ["socket", "nic,socket", "nic,ring:aux", "datagram", "nic,datagram", "^ring"];
        let others: &[_] =
            if is_mixed { &["ring", "all"] } else { &["nic,socket", "nic,socket:aux"] };
        let (transports, peers) =
            (random.pick(&[&networks, others].concat()), random.pick(&["auto", "1000"]));
        let may_move = peers != "auto" && matches!(transports, "nic,datagram" | "^ring");
        let is_heavy = random.one_in(if may_move { 8 } else { 80 });
        for (name, values) in [
            ("TLS", &[transports][..]),
            ("RNDV_THRESH", &["1", "700", "2000", "auto"]),
            ("RNDV_SCHEME", &["auto", "auto", "get_zcopy", "put_zcopy", "am"]),
            ("ZCOPY_THRESH", &["100", "600", "auto"]),
            ("MAX_UNEXPECTED", &["0", "3000", "256M", "256M"]),
            ("RC_MAX_NUM_EPS", &["1", "1", "256"]),
            ("NUM_EPS", &[peers]),
            ("CLOSE_TIMEOUT", &["inf"]),
            ("LOG_LEVEL", &[if verbose { "debug" } else { "fatal" }]),
        ] {
            let value = random.pick(values);
            settings.set(name, value).unwrap();
            verbose.then(|| println!("UCX_{name}={value}"));
        }
        let mut config = Config::new(settings);
        config.transports = transport::on(&net, || random.one_in(if is_mixed { 5 } else { 20 }));
        config.clock = Clock::simulated();
        let mut shared = net.lock();
        (shared.window, shared.delay) = (random.pick(&[1, 3, 8, 64]), random.pick(&[1, 3, 12]));
        shared.random = Random::new(random.any());
        (shared.clock, shared.verbose) = (config.clock.clone(), verbose);
        shared.pipes = is_mixed.then(Vec::new);
        shared.garbles = (is_mixed && random.one_in(5)).then(|| random.pick(&[10, 60]));
        shared.refuses = random.one_in(3).then(|| random.pick(&[2, 8]));
        shared.has_device_atomics = !is_mixed && random.one_in(4);
        let mut model = Model::new(shared.garbles.is_some());
        model.has_device_atomics = shared.has_device_atomics;
        drop(shared);
        let faulty = random.one_in(if is_mixed { 2 } else { 3 });
        let nodes = Vec::new();
        Self { nodes, model, random, net, mode, faulty, is_heavy, config, verbose, history: 0 }
    }

    /// The size of each part of a region.
    pub fn part(&self) -> usize {
        if self.is_heavy { 70_000 } else { 1024 }
    }

    pub fn say(&self, what: impl FnOnce() -> String) {
        self.verbose.then(|| println!("{:>6} {}", self.net.lock().now, what()));
    }

    pub fn add_node(&mut self) {
        let secret = u128::from(self.net.lock().random.any()).to_le_bytes();
        let id = uct::Identity::of(secret).id;
        self.say(|| format!("worker {} is {:04x}", self.nodes.len(), id >> 48));
        self.config.worker_secret = Some(secret);
        let first_port = self.net.lock().ports.len();
        let context = Context::new(self.config.clone()).unwrap();
        let len = self.part() * PARTS;
        let (worker, region) = (Worker::new(&context).unwrap(), Buffer::new(vec![0; len]));
        // SAFETY: the node drops the mapping before the region, and makes no reference to it.
        let mapping =
            unsafe { Mapping::new(&context, region.as_ptr(), len, Access::all()) }.unwrap();
        let address = worker.address(false).unwrap();
        self.nodes.push(Node {
            worker: Some(worker),
            id,
            ports: first_port..self.net.lock().ports.len(),
            address,
            mapping,
            region,
            parts: 1,
            asleep: false,
            leaving: None,
            is_quiet: Cell::new(false),
        });
    }

    pub fn worker(&self, node: usize) -> &Worker {
        self.nodes[node].is_quiet.set(false);
        self.nodes[node].worker.as_ref().unwrap()
    }

    /// Records an operation, and has `post` start it.
    pub fn post(
        &mut self,
        worker: usize,
        endpoint: Option<usize>,
        kind: Kind,
        bytes: Vec<u8>,
        post: impl FnOnce(&Worker, &Buffer, Ticket) -> ucp::Result<Posted>,
    ) {
        let id = self.model.ops.len();
        self.say(|| {
            format!(
                "worker {worker} posts {id} on {endpoint:?}: {:.70} with {} bytes",
                format!("{kind:?}"),
                bytes.len()
            )
        });
        let buffer = Buffer::of(id, bytes);
        let request = buffer.request();
        self.model.ops.push(Op {
            worker,
            endpoint,
            kind,
            buffer,
            outcome: None,
            may_cancel: false,
            may_time_out: false,
            received_by: None,
        });
        // SAFETY: the request is new, and outlives every worker.
        match post(self.worker(worker), &self.model.ops[id].buffer, unsafe { Ticket::new(request) })
        {
            Ok(Posted::Pending) => {}
            Ok(Posted::Done) => self.done(worker, request),
            Err(error) => self.fail(worker, request, error),
        }
    }

    /// Ends a request that the engine does not hold.
    pub fn fail(&mut self, worker: usize, request: NonNull<Request>, error: ucp::Error) {
        // SAFETY: it outlives every worker.
        unsafe { request.as_ref() }.store(Done::new(Some(error)));
        self.done(worker, request);
    }

    fn done(&mut self, worker: usize, request: NonNull<Request>) {
        let (id, done) = model::result(request);
        self.say(|| {
            format!(
                "worker {worker} completes {id}: {:#x}, {} bytes, {:?}",
                done.value, done.len, done.error
            )
        });
        // Order within a tick does not count: a worker that ends cancels its receives in any.
        let outcome = (self.net.lock().now, id, done.len, done.error.is_some());
        self.history ^= BuildHasherDefault::<DefaultHasher>::default().hash_one(outcome);
        done.error
            .iter()
            .for_each(|it| self.excuse_first_call(worker, self.model.ops[id].endpoint, it));
        self.model.complete(worker, id, &done);
        self.net.lock().coverage.count_if(Class::UnknownAtomics, done.is_unknown_atomic());
        let op = &self.model.ops[id];
        if !matches!(op.kind, Kind::Flush | Kind::Close { forced: false }) || done.error.is_some() {
            return;
        }
        let only = op.endpoint;
        for number in 0..self.model.endpoints.len() {
            let it = &self.model.endpoints[number];
            if only.map_or(it.from == worker && it.open, |only| only == number) {
                if !self.model.may_fail(number) {
                    self.model.endpoints[number].flushed = id.max(it.flushed);
                }
                self.reuse_part(number, id);
            }
        }
    }

    /// A connection that has never been up tries each lane only once, so faults may keep it from
    /// coming about. A flush of the worker has no endpoint, and does not say whose that was.
    fn excuse_first_call(&mut self, worker: usize, endpoint: Option<usize>, error: &ucp::Error) {
        if error.cause().starts_with("no lane reaches") && self.net.lock().has_had_faults {
            let only = endpoint.map(|it| self.model.endpoints[it].to);
            let peers = (0..self.nodes.len()).filter(|peer| only.is_none_or(|it| it == *peer));
            let peers: Vec<_> = peers.filter(|it| !self.model.gone.contains(it)).collect();
            peers.into_iter().for_each(|peer| self.model.trouble(worker, peer));
        }
    }

    /// The operation `by` has proved that an endpoint's earlier accesses are over. Unless it has made
    /// later ones, its peer checks the memory and overwrites it, which shows any access that is repeated.
    fn reuse_part(&mut self, endpoint: usize, by: usize) {
        if self.model.endpoints[endpoint].last_access < by && !self.model.may_fail(endpoint) {
            assert!(
                self.has_landed(endpoint),
                "{by} came before the writes of endpoint {endpoint}"
            );
            let it = &mut self.model.endpoints[endpoint];
            it.shadow = content(by, 1, it.shadow.len());
            self.nodes[it.to].region.room().skip(it.part).copy_from(it.shadow[..].into());
        }
    }

    fn has_landed(&self, endpoint: usize) -> bool {
        let it = &self.model.endpoints[endpoint];
        self.nodes[it.to].region.span().skip(it.part).take(it.shadow.len()).to_vec() == it.shadow
    }

    fn active_message(&mut self, worker: usize, message: &AmMessage) {
        if self.model.garbled {
            if let Some(message) = message.rendezvous {
                self.worker(worker).discard(message);
            }
            return;
        }
        let id = usize::from(message.id);
        let Op { kind: Kind::Am { header, len, fenced }, endpoint: Some(endpoint), .. } =
            self.model.ops[id]
        else {
            panic!("{id} is no message")
        };
        assert!(message.header() == content(id + 1, 0, header), "the header of message {id}");
        assert!(
            self.model.endpoints[endpoint].last_am.replace(id) < Some(id),
            "message {id} is out of order"
        );
        self.model.deliver(id, worker, id);
        fenced.then(|| self.reuse_part(endpoint, id));
        match message.rendezvous {
            None => assert!(message.data() == content(id, 0, len), "the bytes of message {id}"),
            Some(message) if self.random.one_in(4) => self.worker(worker).discard(message),
            Some(remote) => {
                let len = message.len;
                self.post(worker, None, Kind::Fetch(id), vec![0; len], |it, room, ticket| {
                    it.receive(remote, room.target(None), ticket)
                });
            }
        }
    }

    /// One progress call, unless the worker sleeps. It may go to sleep afterwards.
    fn progress(&mut self, node: usize, may_spin: bool) {
        if self.nodes[node].leaving == Some(Leaving::Goodbye) {
            let may_go = self.nodes[node].worker.as_ref().is_some_and(Worker::try_leave);
            return if may_go {
                self.destroy(node)
            };
        } else if self.nodes[node].rests(&self.net.lock()) {
            return;
        }
        let worker = self.worker(node);
        self.nodes[node].asleep = worker.progress().0 == 0 && !may_spin && worker.arm().unwrap();
        while let Some(event) = self.worker(node).next_event(None) {
            match event {
                Event::Done(request) => self.done(node, request),
                Event::Am(message) => self.active_message(node, &message),
                Event::Failed(failed) => match self
                    .model
                    .endpoints
                    .iter()
                    .position(|it| it.from == node && it.id == failed.0 && it.open)
                {
                    Some(endpoint) => {
                        let error = failed.1;
                        self.say(|| format!("endpoint {endpoint} fails: {error}"));
                        self.excuse_first_call(node, Some(endpoint), &error);
                        let was_lent = error.cause().contains("has closed its endpoint");
                        assert!(
                            self.model.may_fail(endpoint) || was_lent,
                            "endpoint {endpoint} failed: {error}"
                        );
                        self.model.endpoints[endpoint].has_failed = true;
                        if !self.model.may_fail(endpoint) {
                            self.model.trouble(node, self.model.endpoints[endpoint].to);
                        }
                    }
                    None => {
                        drop(self.worker(node).close(failed.0, Close::Flush, None, Ticket::NONE))
                    }
                },
                _ => unreachable!("nobody listens or calls"),
            }
        }
        let is_closing = |op: &Op| {
            op.worker == node && matches!(op.kind, Kind::Close { .. }) && op.outcome.is_none()
        };
        if self.nodes[node].leaving.is_some() && !self.model.ops.iter().any(is_closing) {
            self.destroy(node);
        }
    }

    fn destroy(&mut self, node: usize) {
        self.say(|| format!("worker {node} is destroyed"));
        self.model.gone.insert(node);
        for request in self.nodes[node].worker.take().unwrap().shutdown(true).withdraw(|_| true) {
            self.done(node, request);
        }
        let unfinished =
            self.model.ops.iter().position(|op| op.worker == node && op.outcome.is_none());
        assert_eq!(unfinished, None, "an operation never completed");
    }

    /// Moves time on and lets some workers run, or all. Tells whether everything is at rest.
    pub fn tick(&mut self, all: bool) -> bool {
        self.config.clock.advance(Duration::from_micros(3));
        self.net.lock().advance();
        for node in 0..self.nodes.len() {
            if all || self.random.one_in(2) {
                let may_spin = !all && !self.random.one_in(8);
                self.progress(node, may_spin);
            }
        }
        let net = self.net.lock();
        all && !net.is_flying() && self.nodes.iter().all(|node| node.rests(&net))
    }

    pub fn settle(&mut self) {
        // One that says goodbye polls without a pause, and may only have found its lane full.
        let polls = |it: &Node| it.worker.is_some() && it.leaving == Some(Leaving::Goodbye);
        for _ in 0..if self.nodes.iter().any(polls) { 16 } else { 1 } {
            assert!((0..PATIENCE).any(|_| self.tick(true)), "the workers never come to rest");
        }
    }

    /// Moves the clock on. The timers that this passes wake no sleeper here, so it wakes them all.
    pub fn wait(&mut self, time: Duration) {
        self.config.clock.advance(time);
        self.say(|| format!("it is {:?}", self.config.clock.now()));
        self.nodes.iter_mut().for_each(|node| node.asleep = false);
    }

    /// Lets the network heal, receives all that was sent, and expects everything to end.
    pub fn finish(&mut self) {
        self.net.lock().stalled.clear();
        let (mut quiet_rounds, mut waited) = (0, Duration::ZERO);
        // Budgets give way to the probes below by timers, and so do workers that have lost a path.
        let mut pause = Duration::from_millis(150);
        while quiet_rounds < 2 {
            for _ in 0..2 {
                self.wait(pause);
                self.settle();
            }
            let count = self.model.ops.len();
            for node in 0..self.nodes.len() {
                let any = Want { tag: 0, mask: 0 };
                while let Some(found) = self.nodes[node]
                    .worker
                    .as_ref()
                    .filter(|_| self.nodes[node].leaving != Some(Leaving::Goodbye))
                    .and_then(|it| it.tag_probe(any, false))
                {
                    self.recv(node, any, found.len.min(100_000));
                }
            }
            for endpoint in 0..self.model.endpoints.len() {
                self.read_rest_of_stream(endpoint);
            }
            let is_waiting = self.net.lock().is_waiting();
            if count < self.model.ops.len() {
                quiet_rounds = 0;
            } else if is_waiting && !self.model.garbled {
                (quiet_rounds, pause) = (0, (2 * pause).min(RECOVERY / 16));
                waited = Duration::ZERO;
            } else if let Some(debt) = self.debt() {
                (quiet_rounds, pause) = (0, (2 * pause).min(RECOVERY / 16));
                waited += 2 * pause;
                assert!(waited < self.allowance(), "{debt}");
            } else {
                quiet_rounds += 1;
            }
            assert!(self.config.clock.now() < 60 * RECOVERY, "the network never comes to rest");
        }
        self.model.check_whole();
        for node in 0..self.nodes.len() {
            if self.nodes[node].worker.is_some() {
                self.destroy(node);
            }
        }
    }

    /// Only a path that has led to a worker proves its death. If it has left that address, its peers
    /// may have to wait out the outage limit.
    fn allowance(&self) -> Duration {
        let net = self.net.lock();
        let has_vanished = net.ports.iter().any(|port| port.renumbered > 0 && !port.alive);
        RECOVERY
            + if has_vanished { self.config.settings.tcp_outage_limit() } else { Duration::ZERO }
    }

    /// Something that is not yet as it must be in the end.
    fn debt(&self) -> Option<String> {
        if self.model.garbled {
            return None;
        }
        for endpoint in 0..self.model.endpoints.len() {
            if !self.model.may_fail(endpoint) && !self.has_landed(endpoint) {
                return Some(format!("the memory of endpoint {endpoint} is not as it was written"));
            } else if self.stream_is_short(endpoint) {
                return Some(format!("the stream of endpoint {endpoint} stands still"));
            }
        }
        for (number, node) in self.nodes.iter().enumerate() {
            let ops = self.model.ops.iter().enumerate();
            let adds: Vec<_> = ops
                .filter_map(|(id, op)| matches!(op.kind, Kind::Add).then_some((id, op.endpoint?)))
                .filter(|it| self.model.endpoints[it.1].to == number)
                .collect();
            let certain = adds.iter().filter(|it| self.model.is_certain(it.0, it.1)).count();
            let sum = usize::from_le_bytes(node.region.span().take(8).to_vec().try_into().unwrap());
            if !(certain..=adds.len()).contains(&sum) {
                return Some(format!("the counter of worker {number} is {sum}"));
            }
        }
        self.model.debt().or_else(|| self.model.passed_over())
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // Workers go first, since they may hold any buffer.
        self.nodes.iter_mut().for_each(|node| node.worker = None);
    }
}
