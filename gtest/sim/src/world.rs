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
    model::{self, Buffer, Kind, Model, Op},
    net::{Net, Shared},
    random::{Random, content},
    transport,
};

/// The bytes of a region that belong to one endpoint. The first part holds the shared counter.
pub const PART: usize = 1024;
pub const PARTS: usize = 16;
/// Ticks within which a run must come to rest.
const PATIENCE: usize = 200_000;

pub struct Node {
    pub worker: Option<Worker>,
    pub id: u64,
    /// Its places in `Net::ports`.
    ports: Range<usize>,
    pub address: Vec<u8>,
    pub mapping: Mapping,
    pub region: Buffer,
    pub parts: usize,
    pub asleep: bool,
    /// It has closed its endpoints, and is destroyed once that is done.
    pub leaving: bool,
    /// Its descriptor was not readable, and no call has been made since that could change that.
    is_quiet: Cell<bool>,
}

impl Node {
    /// Whether it has no reason to run.
    fn rests(&self, net: &Net) -> bool {
        let Some(worker) = &self.worker else { return true };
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
    pub faulty: bool,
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
    /// A digest of when and how each operation completed. A run with damaged frames has none: what
    /// damage does to a secret depends on the secret, which no seed fixes.
    pub history: Option<u64>,
}

/// Plays a seed, and with `verbose` prints each step. A violation panics.
pub fn play(seed: u64, verbose: bool) -> Summary {
    let mut world = World::new(Random::new(seed), verbose);
    let crowd = if world.random.one_in(50) { 16 } else { 0 };
    for _ in 0..2 + crowd + world.random.below(4) {
        world.add_node();
    }
    let pace = 1 + world.random.below(6);
    for _ in 0..30 + 30 * crowd + world.random.below(250) {
        world.act();
        for _ in 0..world.random.below(pace + 1) {
            world.tick(false);
        }
    }
    world.finish();
    let resends = world.net.lock().pipes.iter().map(|pipe| pipe.resends).sum();
    let history = (!world.model.garbled).then_some(world.history);
    Summary { workers: world.nodes.len(), operations: world.model.ops.len(), resends, history }
}

impl World {
    pub fn new(mut random: Random, verbose: bool) -> Self {
        let (net, mut settings) = (Shared::default(), Settings::default());
        for (name, values) in [
            (
                "TLS",
                &[
                    "ring",
                    "socket",
                    "nic,socket",
                    "nic,ring:aux",
                    "datagram",
                    "all",
                    "nic,datagram",
                    "^ring",
                ][..],
            ),
            ("RNDV_THRESH", &["1", "700", "2000", "auto"]),
            ("RNDV_SCHEME", &["auto", "auto", "get_zcopy", "put_zcopy", "am"]),
            ("ZCOPY_THRESH", &["100", "600", "auto"]),
            ("MAX_UNEXPECTED", &["0", "3000", "256M", "256M"]),
            ("RC_MAX_NUM_EPS", &["1", "1", "256"]),
            ("NUM_EPS", &["auto", "1000"]),
            ("CLOSE_TIMEOUT", &["inf"]),
            ("LOG_LEVEL", &[if verbose { "debug" } else { "fatal" }]),
        ] {
            let value = random.pick(values);
            settings.set(name, value).unwrap();
            verbose.then(|| println!("UCX_{name}={value}"));
        }
        let mut config = Config::new(settings);
        config.transports = transport::on(&net, || random.one_in(5));
        config.clock = Clock::simulated();
        let mut shared = net.lock();
        (shared.window, shared.delay) = (random.pick(&[1, 3, 8, 64]), random.pick(&[1, 3, 12]));
        shared.random = Random::new(random.any());
        shared.garbles = random.one_in(5).then(|| random.pick(&[10, 60]));
        shared.refuses = random.one_in(3).then(|| random.pick(&[2, 8]));
        let model = Model::new(shared.garbles.is_some());
        drop(shared);
        let faulty = random.one_in(2);
        Self { nodes: Vec::new(), model, random, net, faulty, config, verbose, history: 0 }
    }

    pub fn say(&self, what: impl FnOnce() -> String) {
        self.verbose.then(|| println!("{:>6} {}", self.net.lock().now, what()));
    }

    pub fn add_node(&mut self) {
        let id = self.net.lock().random.any();
        self.config.worker_id = Some(id);
        let first_port = self.net.lock().ports.len();
        let context = Context::new(self.config.clone()).unwrap();
        let (worker, region) = (Worker::new(&context).unwrap(), Buffer::new(vec![0; PART * PARTS]));
        // SAFETY: the node drops the mapping before the region, and makes no reference to it.
        let mapping =
            unsafe { Mapping::new(&context, region.as_ptr(), PART * PARTS, Access::all()) }
                .unwrap();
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
            leaving: false,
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
        self.model.complete(worker, id, &done);
        let op = &self.model.ops[id];
        if !matches!(op.kind, Kind::Flush | Kind::Close { forced: false }) || done.error.is_some() {
            return;
        }
        for (number, it) in self.model.endpoints.iter().enumerate() {
            let covered = op.endpoint.map_or(it.from == worker && it.open, |only| only == number);
            if covered && it.last_access < id && !self.model.may_fail(number) {
                let found = &self.nodes[it.to].region.bytes()[it.part..][..it.shadow.len()];
                assert!(
                    found == it.shadow,
                    "flush {id} completed before the writes of endpoint {number}"
                );
            }
        }
    }

    fn active_message(&mut self, worker: usize, message: &AmMessage) {
        if self.model.garbled {
            if let Some(message) = message.rendezvous {
                self.worker(worker).discard(message);
            }
            return;
        }
        let id = usize::from(message.id);
        let Op { kind: Kind::Am { header, len }, endpoint: Some(endpoint), .. } =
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
        if self.nodes[node].rests(&self.net.lock()) {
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
                        let was_lent = error.cause().contains("has closed its endpoint");
                        assert!(
                            self.model.may_fail(endpoint) || was_lent,
                            "endpoint {endpoint} failed: {error}"
                        );
                        self.model.trouble(node, self.model.endpoints[endpoint].to);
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
        if self.nodes[node].leaving && !self.model.ops.iter().any(is_closing) {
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
        self.net.lock().advance(1);
        for node in 0..self.nodes.len() {
            if all || self.random.one_in(2) {
                let may_spin = !all && !self.random.one_in(8);
                self.progress(node, may_spin);
            }
        }
        let mut net = self.net.lock();
        let flying = net.advance(0);
        all && !flying && self.nodes.iter().all(|node| node.rests(&net))
    }

    pub fn settle(&mut self) {
        assert!((0..PATIENCE).any(|_| self.tick(true)), "the workers never come to rest");
    }

    /// Heals the network, receives all that was sent, and expects everything to end.
    pub fn finish(&mut self) {
        self.net.lock().stalled.clear();
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            // Budgets give way to the probes below, by timers that wake no sleeper here.
            for _ in 0..2 {
                self.config.clock.advance(Duration::from_millis(150));
                self.nodes.iter_mut().for_each(|node| node.asleep = false);
                self.settle();
            }
            let count = self.model.ops.len();
            for node in 0..self.nodes.len() {
                let any = Want { tag: 0, mask: 0 };
                while let Some(found) =
                    self.nodes[node].worker.as_ref().and_then(|it| it.tag_probe(any, false))
                {
                    self.recv(node, any, found.len.min(100_000));
                }
            }
            for endpoint in 0..self.model.endpoints.len() {
                self.read_rest_of_stream(endpoint);
            }
            quiet_rounds = if count == self.model.ops.len() { quiet_rounds + 1 } else { 0 };
        }
        for (id, op) in self.model.ops.iter().enumerate().filter(|(_, op)| op.outcome.is_none()) {
            let may_wait =
                matches!(op.kind, Kind::Recv(_) | Kind::StreamRecv { .. }) || self.model.garbled;
            assert!(
                may_wait || self.nodes[op.worker].worker.is_none(),
                "operation {id} hangs: {:?}",
                op.kind
            );
        }
        self.model.check_whole();
        if !self.model.garbled {
            self.check_counters();
        }
        for node in 0..self.nodes.len() {
            if self.nodes[node].worker.is_some() {
                self.destroy(node);
            }
        }
    }

    fn check_counters(&self) {
        for (number, node) in self.nodes.iter().enumerate() {
            let adds = self.model.ops.iter().filter(|op| matches!(op.kind, Kind::Add));
            let adds: Vec<_> = adds
                .flat_map(|op| op.endpoint)
                .filter(|it| self.model.endpoints[*it].to == number)
                .collect();
            let certain = adds.iter().filter(|it| !self.model.may_fail(**it)).count();
            let sum = usize::from_le_bytes(node.region.bytes()[..8].try_into().unwrap());
            assert!(
                (certain..=adds.len()).contains(&sum),
                "the counter of worker {number} is {sum}"
            );
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // Workers go first, since they may hold any buffer.
        self.nodes.iter_mut().for_each(|node| node.worker = None);
    }
}
