//! Workers that one thread drives together, and the steps that cases share.

use std::{
    cell::RefCell,
    fmt::Debug,
    rc::Rc,
    time::{Duration, Instant},
};

use ucp::{
    Config, Context, Done, Endpoint, Error, Handle, MemoryKind, Protocol, ProtocolRange, Region,
    Request, Rights, Settings, Status, Tag, TagMatch, Worker,
};

use crate::harness::{
    Buffer, Link, Patience, Process, assert_same, config, edges, is_slow, pattern, skip, source,
    target,
};

/// Settings on top of the configuration's, without their `UCX_` prefix.
pub type Extra<'a> = &'a [(&'a str, &'a str)];

/// A size that only a rendezvous carries, and that no transport moves in one turn.
pub const LARGE: usize = 1 << 22;

pub struct Site {
    workers: Vec<Worker>,
    settings: Settings,
    /// What the workers' error handlers have heard.
    pub failures: Rc<RefCell<Vec<(Endpoint, Error)>>>,
}

pub fn context(extra: Extra<'_>) -> Context {
    Context::new(Config::new(config().settings(extra))).unwrap()
}

/// Whether a worker can reach only itself.
pub fn is_lonely() -> bool {
    config().transport == "self"
}

/// Skips the case if there can be no second worker.
pub fn needs_peers() {
    if is_lonely() {
        skip("reaches only its own worker");
    }
}

/// Skips the case unless all of its buffers lie on the host.
pub fn needs_host_memory(reason: &str) {
    if config().has_gpu() {
        skip(reason);
    }
}

/// Skips a case that watches the lanes, if IPC would pass them by.
pub fn needs_no_ipc() {
    if config().has_ipc() {
        skip("IPC carries its transfers, and no lane");
    }
}

/// Whether a peer reaches [`mapped`] regions by IPC, which their owner cannot refuse or revoke.
pub fn peers_map_regions() -> bool {
    config().has_ipc() && config().kinds[1] == MemoryKind::Cuda
}

/// Whether even the shortest tagged messages from [`data`] go by rendezvous, as with IPC.
fn has_no_eager_tags() -> bool {
    config().has_ipc() && config().kinds[0] == MemoryKind::Cuda
}

pub fn needs_eager_tags() {
    if has_no_eager_tags() {
        skip("with IPC, every tagged message goes by rendezvous");
    }
}

/// Two workers with a ready endpoint each, or one with the same endpoint twice.
pub fn pair(extra: Extra<'_>) -> (Site, Endpoint, Endpoint) {
    let mut site = Site::new(extra);
    let (a, b) = (site.add(), site.add());
    let (ab, ba) = site.join(&a, &b);
    (site, ab, ba)
}

/// Two new processes that are joined to each other. Each role calls [`Site::over`].
pub fn two_processes(roles: [fn(&mut Link); 2]) -> [Process; 2] {
    needs_peers();
    config().devices();
    introduce(roles.map(Process::spawn))
}

/// Passes on the notes of two processes that call [`Site::over`].
pub fn introduce([mut a, mut b]: [Process; 2]) -> [Process; 2] {
    for _address_and_then_readiness in 0..2 {
        let notes = (a.link.recv(), b.link.recv());
        b.link.send(&notes.0);
        a.link.send(&notes.1);
    }
    [a, b]
}

/// Runs `case` with the default choice of protocols, and then with each family forced.
pub fn each_protocol(case: impl Fn(&mut Site, &Endpoint, &Endpoint)) {
    let mut tables = Vec::new();
    for extra in [
        &[][..],
        &[("RNDV_THRESH", "inf")],
        &[("RNDV_THRESH", "inf"), ("ZCOPY_THRESH", "100")],
        &[("RNDV_THRESH", "1"), ("RNDV_SCHEME", "am")],
        &[("RNDV_THRESH", "1"), ("RNDV_SCHEME", "get_zcopy")],
        &[("RNDV_THRESH", "1"), ("RNDV_SCHEME", "put_zcopy")],
    ] {
        let (mut site, ab, ba) = pair(extra);
        let table = protocols(&ab);
        if !tables.contains(&table) {
            println!("{extra:?}: {table:?}");
            case(&mut site, &ab, &ba);
            tables.push(table);
        }
    }
}

/// The table that messages from [`data`] follow. Managed memory has the host's thresholds.
pub fn protocols(endpoint: &Endpoint) -> Vec<ProtocolRange> {
    let info = endpoint.info().unwrap();
    if config().kinds[0] == MemoryKind::Cuda { info.gpu_protocols } else { info.protocols }
}

/// Both sides of each change of protocol on `endpoint`, and of the sizes that buffers often have.
pub fn sizes(endpoint: &Endpoint) -> Vec<usize> {
    let table = protocols(endpoint);
    let common = [1, 32, 4096, 1 << 16, if is_slow() { 1 << 17 } else { 600_000 }];
    edges(table.iter().map(|range| range.from).chain(common), 2 * LARGE)
}

pub fn is_rendezvous(endpoint: &Endpoint, len: usize) -> bool {
    let table = protocols(endpoint);
    let protocol = table.iter().rfind(|range| range.from <= len).unwrap().protocol;
    matches!(
        protocol,
        Protocol::RendezvousCopy
            | Protocol::RendezvousGet
            | Protocol::RendezvousPut
            | Protocol::RendezvousStaged
            | Protocol::RendezvousIpc
            | Protocol::RendezvousGpuDirect
    )
}

/// The status of an operation that must have failed.
#[track_caller]
pub fn status<T: Debug, B>(done: Done<T, B>) -> Status {
    done.result.unwrap_err().status()
}

impl Site {
    pub fn new(extra: Extra<'_>) -> Self {
        Self { workers: vec![], settings: config().settings(extra), failures: Rc::default() }
    }

    /// Adds a worker in a context of its own, unless the first can reach only itself.
    pub fn add(&mut self) -> Handle {
        if let Some(only) = self.workers.first().filter(|_| is_lonely()) {
            return only.handle();
        }
        self.add_in(&Context::new(Config::new(self.settings.clone())).unwrap())
    }

    pub fn add_in(&mut self, context: &Context) -> Handle {
        let (mut worker, failures) = (Worker::new(context).unwrap(), self.failures.clone());
        worker.on_error(move |endpoint, error| {
            let mut failures = failures.borrow_mut();
            assert!(failures.iter().all(|(it, _)| it != endpoint), "a second report: {error}");
            failures.push((endpoint.clone(), error.clone()));
        });
        self.put(worker)
    }

    /// Drives a worker from now on.
    pub fn put(&mut self, worker: Worker) -> Handle {
        self.workers.push(worker);
        self.workers[self.workers.len() - 1].handle()
    }

    fn index(&self, handle: &Handle) -> usize {
        let id = handle.info().unwrap().id;
        self.workers.iter().position(|worker| worker.info().unwrap().id == id).unwrap()
    }

    pub fn worker(&mut self, handle: &Handle) -> &mut Worker {
        let index = self.index(handle);
        &mut self.workers[index]
    }

    /// Stops driving a worker, and hands it over.
    pub fn take(&mut self, handle: &Handle) -> Worker {
        self.workers.remove(self.index(handle))
    }

    /// Makes a pair of endpoints, and waits until they are ready.
    pub fn join(&mut self, a: &Handle, b: &Handle) -> (Endpoint, Endpoint) {
        let ab = a.connect(&b.address().unwrap()).unwrap();
        let ba = if is_lonely() { ab.clone() } else { b.connect(&a.address().unwrap()).unwrap() };
        self.ok(ab.flush());
        self.ok(ba.flush());
        (ab, ba)
    }

    /// Joins `own` to the worker of the process behind `link`, which does the same.
    pub fn meet(&mut self, own: &Handle, link: &mut Link) -> Endpoint {
        link.send(&own.address().unwrap());
        let endpoint = own.connect(&self.note(link)).unwrap();
        self.ok(endpoint.flush());
        link.send(b"ready");
        self.note(link);
        endpoint
    }

    /// A new worker, joined to that of the process behind `link`.
    pub fn over(link: &mut Link, extra: Extra<'_>) -> (Self, Endpoint) {
        let mut site = Self::new(extra);
        let own = site.add();
        let endpoint = site.meet(&own, link);
        (site, endpoint)
    }

    /// A new worker, joined to that of a new process, whose `role` calls [`over`](Self::over).
    pub fn with_process(extra: Extra<'_>, role: fn(&mut Link)) -> (Self, Endpoint, Process) {
        needs_peers();
        config().devices();
        let mut peer = Process::spawn(role);
        let (site, endpoint) = Self::over(&mut peer.link, extra);
        (site, endpoint, peer)
    }

    pub fn step(&mut self) -> bool {
        self.workers.iter_mut().map(Worker::progress).sum::<usize>() > 0
    }

    /// Drives every worker until `check` gives a value.
    #[track_caller]
    pub fn until<R>(&mut self, what: &str, mut check: impl FnMut() -> Option<R>) -> R {
        let mut patience = Patience::new(what);
        loop {
            if let Some(value) = check() {
                return value;
            }
            patience.note(self.step());
        }
    }

    /// Drives every worker for a while, so that what must not happen has its chance.
    pub fn linger(&mut self) {
        let (end, mut checks) = (Instant::now() + Duration::from_millis(15), 0);
        self.until("time to pass", || {
            // If the machine freezes, the time passes without a step.
            checks += 1;
            (checks > 8 && Instant::now() > end).then_some(())
        });
    }

    #[track_caller]
    pub fn note(&mut self, link: &mut Link) -> Vec<u8> {
        self.until("a note", || link.has_note().then(|| link.recv()))
    }

    #[track_caller]
    pub fn wait<T, B>(&mut self, mut request: Request<T, B>) -> Done<T, B> {
        self.until("a request", || request.try_take())
    }

    /// Waits for a request that must succeed.
    #[track_caller]
    pub fn ok<T, B>(&mut self, request: Request<T, B>) -> (T, B) {
        self.wait(request).into_result().unwrap()
    }

    #[track_caller]
    pub fn all_ok<T, B>(&mut self, requests: impl IntoIterator<Item = Request<T, B>>) {
        for request in requests {
            self.ok(request);
        }
    }

    /// What the error handler hears about `endpoint`.
    #[track_caller]
    pub fn failure(&mut self, endpoint: &Endpoint) -> Error {
        let failures = self.failures.clone();
        self.until("an endpoint to fail", || {
            failures.borrow().iter().find(|(it, _)| it == endpoint).map(|(_, error)| error.clone())
        })
    }

    /// Checks that what `want` takes next at `to` is the message that [`send`] made of `len`.
    #[track_caller]
    pub fn expect_as(&mut self, to: &Handle, want: TagMatch, len: usize) {
        let (info, room) = self.ok(to.tag_recv(want, target(vec![0xee; len + 1])));
        assert_eq!((info.tag, info.len, room[len]), (Tag(len as u64), len, 0xee));
        assert_same(&room[..len], &payload(len), "a tagged message");
    }

    /// Like [`expect_as`](Self::expect_as), for the earliest message of all.
    #[track_caller]
    pub fn expect(&mut self, to: &Handle, len: usize) {
        self.expect_as(to, TagMatch::ANY, len);
    }

    /// Checks that a short and a long message pass from one endpoint to the other's worker.
    #[track_caller]
    pub fn passes(&mut self, from: &Endpoint, to: &Endpoint) {
        for len in [8, 300_000] {
            let sent = send(from, len);
            self.expect_as(to.handle(), Tag(len as u64).into(), len);
            self.ok(sent);
        }
    }
}

/// The bytes of any test message of this length.
pub fn payload(len: usize) -> Vec<u8> {
    pattern(len as u64, len)
}

/// Those bytes, in a buffer to send from.
pub fn data(len: usize) -> Buffer {
    source(payload(len))
}

/// The same for a short tagged message that has to be eager. With IPC, that takes host memory.
pub fn eager_data(len: usize) -> Buffer {
    if has_no_eager_tags() { Buffer::Host(payload(len)) } else { data(len) }
}

/// Zeros, in a buffer to receive into.
pub fn blank(len: usize) -> Buffer {
    target(vec![0; len])
}

/// A region that rucx allocates where the buffers lie that cases send from.
pub fn allocated(context: &Context, len: usize, rights: Rights) -> Region {
    match config().kinds[0] {
        MemoryKind::Host => Region::allocate(context, len, rights).unwrap(),
        kind => Region::allocate_on(context, kind, 0, len, rights).unwrap(),
    }
}

/// The same, with all rights.
pub fn expose(owner: &Handle, len: usize) -> Region {
    allocated(owner.context(), len, Rights::all())
}

/// A buffer, opened to peers with all rights.
pub fn mapped(owner: &Handle, buffer: Buffer) -> Region<Buffer> {
    Region::map(owner.context(), buffer, Rights::all()).unwrap()
}

/// Sends `len` bytes, tagged with that length.
pub fn send(endpoint: &Endpoint, len: usize) -> Request<(), Buffer> {
    endpoint.tag_send(Tag(len as u64), data(len))
}

/// `count` lengths that hop between the protocols of `endpoint`, most of them short.
pub fn mixed(endpoint: &Endpoint, count: usize) -> Vec<usize> {
    let sizes = sizes(endpoint);
    let pick =
        |it: usize| if it % 5 == 2 { sizes[it / 5 * 7 % sizes.len()] } else { it * 13 % 200 };
    (0..count).map(pick).collect()
}
