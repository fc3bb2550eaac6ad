//! Two processes on hosts of their own that keep up checked traffic of every kind, while the case
//! breaks the network between them. The case itself makes no call of rucx.

use std::{
    cell::RefCell,
    collections::VecDeque,
    rc::Rc,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use ucp::{
    AmId, AmMessage, Atomic, Endpoint, Handle, Region, RemoteRegion, Request, Result, Status, Tag,
    TagMatch,
};

use super::{
    log::Log,
    site::{Extra, Site},
};
use crate::harness::{
    Link, Patience, Process, assert_same, pattern,
    switch::{Network, Switch},
};

pub const RAILS: [&str; 2] = ["rail0", "rail1"];

/// The payloads of one round: short, in fragments, by rendezvous, and over both rails.
const LENGTHS: [usize; 10] = [8, 0, 3000, 100, 70_000, 1, 1_100_000, 40, 9000, 9];
const PUTS: [usize; 3] = [24, 20_000, 300_000];
/// The region starts with two counters.
const COUNTERS: usize = 16;
const AM: AmId = AmId(1);

#[derive(Serialize, Deserialize)]
enum Order {
    /// With the other's address.
    Start(Vec<u8>),
    Report,
    /// Both end after the same round.
    Finish,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// How many have passed their checks.
    pub rounds: u64,
    pub longest_round: Duration,
    pub has_finished: bool,
    pub connections: usize,
    /// The devices of its lanes, the main one first.
    pub devices: Vec<String>,
    pub warnings: Vec<String>,
    /// When a request has failed, whether for a lost peer, and the error.
    pub failure: Option<(Duration, bool, String)>,
}

/// The time, which is the same for all processes.
pub fn now() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().unwrap().into()
}

pub struct Job {
    pub switch: Switch,
    pub hosts: [Network; 2],
    pub processes: [Option<Process>; 2],
    settings: Vec<(String, String)>,
}

impl Job {
    /// Traffic over so many [`RAILS`], each of which is the subnet 10.N.0.0/24.
    pub fn new(rails: usize, extra: Extra<'_>) -> Self {
        Self::wired(rails, extra).start()
    }

    /// The same network, with no process yet.
    pub fn wired(rails: usize, extra: Extra<'_>) -> Self {
        let (switch, hosts) = (Switch(Network::enter()), [(); 2].map(|()| Network::enter()));
        for (subnet, name) in (0..).zip(&RAILS[..rails]) {
            switch.add_rail(name, subnet, hosts.each_ref());
        }
        let devices = RAILS[..rails].join(",");
        let settings = [("NET_DEVICES", &*devices)].into_iter().chain(extra.iter().copied());
        let settings = settings.map(|(name, value)| (name.into(), value.into())).collect();
        Self { switch, hosts, processes: [None, None], settings }
    }

    pub fn start(mut self) -> Self {
        let addresses = [0, 1].map(|host| self.spawn(host));
        for (host, address) in [1, 0].into_iter().zip(addresses) {
            self.order(host, &Order::Start(address));
        }
        self.goes_on();
        self
    }

    /// Starts a worker that calls nobody yet, and gives its address.
    pub fn spawn(&mut self, host: usize) -> Vec<u8> {
        let mut process = self.hosts[host].inside(|| Process::spawn(Side::run));
        process.link.send(&serde_json::to_vec(&self.settings).unwrap());
        self.processes[host].insert(process).link.recv()
    }

    pub fn process(&mut self, host: usize) -> &mut Process {
        self.processes[host].as_mut().unwrap()
    }

    /// Returns the time just before.
    pub fn kill(&mut self, host: usize) -> Duration {
        let time = now();
        self.processes[host].take().unwrap().kill();
        time
    }

    fn order(&mut self, host: usize, order: &Order) {
        self.process(host).link.send(&serde_json::to_vec(order).unwrap());
    }

    pub fn report(&mut self, host: usize) -> Report {
        self.order(host, &Order::Report);
        serde_json::from_slice(&self.process(host).link.recv()).unwrap()
    }

    /// Asks one side until its report is `wanted`.
    #[track_caller]
    pub fn until(&mut self, host: usize, what: &str, wanted: impl Fn(&Report) -> bool) -> Report {
        let mut patience = Patience::new(what);
        loop {
            let report = self.report(host);
            if wanted(&report) {
                return report;
            }
            assert!(report.failure.is_none(), "while waiting for {what}: {report:#?}");
            sleep(Duration::from_millis(2));
            patience.note_with(false, || format!(": {report:#?}"));
        }
    }

    /// Waits until whole rounds have passed from now, and gives the longest of any so far.
    #[track_caller]
    pub fn goes_on(&mut self) -> Duration {
        let goal = self.report(0).rounds + 3;
        let first = self.until(0, "traffic to go on", |it| it.rounds >= goal);
        first.longest_round.max(self.report(1).longest_round)
    }

    /// Waits until the traffic goes on over exactly these devices.
    #[track_caller]
    pub fn goes_over(&mut self, devices: &[&str]) -> Duration {
        self.until(0, &format!("the lanes {devices:?}"), |it| it.devices == devices);
        self.goes_on()
    }

    /// When one side has learnt that its peer is dead.
    #[track_caller]
    pub fn loses_peer(&mut self, host: usize) -> Duration {
        let report = self.until(host, "a loss", |it| it.failure.is_some());
        let (time, is_loss, error) = report.failure.unwrap();
        assert!(is_loss, "{error}");
        time
    }

    /// Ends the traffic, after which nothing more may arrive.
    #[track_caller]
    pub fn finish(mut self) -> [Report; 2] {
        self.order(0, &Order::Finish);
        let reports = [0, 1].map(|host| self.until(host, "the last round", |it| it.has_finished));
        assert_eq!(reports[0].rounds, reports[1].rounds);
        reports
    }
}

/// One of the two processes.
struct Side<'a> {
    site: Site,
    own: Handle,
    link: &'a mut Link,
    log: Log,
    peer: Option<Endpoint>,
    inbox: Rc<RefCell<VecDeque<AmMessage<'static>>>>,
    /// Payloads are cut from this.
    source: Rc<[u8]>,
    report: Report,
    must_finish: bool,
}

impl Side<'_> {
    fn run(link: &mut Link) {
        let settings: Vec<(String, String)> = serde_json::from_slice(&link.recv()).unwrap();
        let (log, settings) = (Log::new(), settings.iter().map(|it| (&*it.0, &*it.1)));
        let mut site = Site::new(&settings.chain(log.at("warn")).collect::<Vec<_>>());
        let (own, inbox) = (site.add(), Rc::<RefCell<VecDeque<_>>>::default());
        let queue = Rc::clone(&inbox);
        site.worker(&own).on_am(AM, move |_, it| queue.borrow_mut().push_back(it.keep()));
        link.send(&own.address().unwrap());
        let (source, report) = (pattern(1, 2 << 20).into(), Report::default());
        let mut side =
            Side { site, own, link, log, peer: None, inbox, source, report, must_finish: false };
        let peer = side.until(|side| side.peer.clone());
        if let Err(error) = side.talk(&peer) {
            let is_loss = error.status() == Status::ConnectionReset;
            side.report.failure = Some((now(), is_loss, error.to_string()));
        }
        side.until(|_| None::<()>);
    }

    /// Waits without limit, and serves the case meanwhile.
    fn until<R>(&mut self, mut check: impl FnMut(&mut Self) -> Option<R>) -> R {
        loop {
            if let Some(value) = check(self) {
                return value;
            }
            if !self.site.step() {
                self.obey();
                sleep(Duration::from_micros(50));
            }
        }
    }

    fn obey(&mut self) {
        match self.link.has_note().then(|| serde_json::from_slice(&self.link.recv()).unwrap()) {
            None => {}
            Some(Order::Start(address)) => self.peer = Some(self.own.connect(&address).unwrap()),
            Some(Order::Finish) => self.must_finish = true,
            Some(Order::Report) => {
                let info = self.peer.as_ref().and_then(|it| it.info().ok());
                let lanes = info.into_iter().flat_map(|it| it.lanes);
                self.report.devices.clear();
                for device in lanes.map(|it| it.device) {
                    if !self.report.devices.contains(&device) {
                        self.report.devices.push(device);
                    }
                }
                self.report.connections = self.own.info().unwrap().connections;
                self.report.warnings = self.log.text().lines().map(String::from).collect();
                self.link.send(&serde_json::to_vec(&self.report).unwrap());
            }
        }
    }

    fn wait<T, B>(&mut self, mut request: Request<T, B>) -> Result<(T, B)> {
        let failures = Rc::clone(&self.site.failures);
        // A tagged receive outlives any peer.
        self.until(|_| {
            let lost = || Some(Err(failures.borrow().first()?.1.clone()));
            request.try_take().map(|done| done.into_result()).or_else(lost)
        })
    }

    fn talk(&mut self, peer: &Endpoint) -> Result<()> {
        let len = COUNTERS + PUTS.iter().sum::<usize>();
        let region = Region::map(self.own.context(), vec![0_u8; len], ucp::Rights::all())?;
        let sent = peer.tag_send(Tag(0), region.key().to_vec());
        let (info, key) = self.wait(self.own.tag_recv(Tag(0), vec![0_u8; 4096]))?;
        let remote = peer.import(&key[..info.len])?;
        self.wait(sent)?;
        loop {
            let start = Instant::now();
            let is_last = self.round(peer, &remote)?;
            self.report.rounds += 1;
            if self.report.rounds > 1 {
                self.report.longest_round = self.report.longest_round.max(start.elapsed());
            }
            self.obey();
            if is_last {
                break;
            }
        }
        self.site.linger();
        assert_eq!(self.own.info()?.unexpected_messages, 0, "a tagged message came twice");
        assert!(self.inbox.borrow().is_empty(), "an active message came twice");
        assert!(peer.stream_take()?.is_empty(), "the stream has bytes too many");
        self.report.has_finished = true;
        // The peer may still use the region.
        self.until(|_| None)
    }

    /// The bytes of the payload with this number.
    fn payload(&self, number: u64, len: usize) -> &[u8] {
        &self.source[number as usize * 61 % 100_003..][..len]
    }

    /// Everything of one round is in flight at once. Returns whether either side wants no more.
    fn round(&mut self, peer: &Endpoint, remote: &RemoteRegion) -> Result<bool> {
        let round = self.report.rounds;
        let messages = || (round * LENGTHS.len() as u64 + 1..).zip(LENGTHS);
        let (mut sends, mut fetches, mut gets) = (Vec::new(), Vec::new(), Vec::new());
        let mut updates = Vec::new();
        for (number, len) in messages() {
            sends.push(peer.tag_send(Tag(number), self.payload(number, len).to_vec()));
            let data = self.payload(number + 1, len / 2).to_vec();
            sends.push(peer.am_send(AM, &number.to_le_bytes(), data));
            sends.push(peer.stream_send(self.payload(number + 2, len / 4 + 1).to_vec()));
            fetches.push(remote.fetch(0, Atomic::Add(1_u64)));
            updates.push(remote.update(8, Atomic::Add(1_u64)));
        }
        let offset = |place: usize| (COUNTERS + PUTS[..place].iter().sum::<usize>()) as u64;
        for (place, len) in PUTS.into_iter().enumerate() {
            sends.push(remote.put(offset(place), self.payload(round, len).to_vec()));
        }
        self.own.fence();
        for (place, len) in PUTS.into_iter().enumerate() {
            gets.push(remote.get(offset(place), vec![0_u8; len]));
        }
        let (sum, is_last) = (remote.fetch(8, Atomic::Add(0_u64)), self.must_finish);
        sends.push(peer.tag_send(Tag(0), vec![u8::from(is_last)]));

        for (number, len) in messages() {
            let (info, got) = self.wait(self.own.tag_recv(TagMatch::ANY, vec![0_u8; len + 1]))?;
            assert_eq!((info.tag, info.len), (Tag(number), len));
            assert_same(&got[..len], self.payload(number, len), "a tagged message");

            let message = self.until(|side| {
                let lost = || Some(Err(side.site.failures.borrow().first()?.1.clone()));
                side.inbox.borrow_mut().pop_front().map(Ok).or_else(lost)
            })?;
            assert_eq!(message.header(), number.to_le_bytes());
            let (count, got) = self.wait(message.receive(vec![0_u8; len / 2 + 1]))?;
            assert_same(&got[..count], self.payload(number + 1, len / 2), "an active message");

            let (_, got) = self.wait(peer.stream_recv_all(vec![0_u8; len / 4 + 1]))?;
            assert_same(&got, self.payload(number + 2, len / 4 + 1), "the stream");
        }
        let (info, wish) = self.wait(self.own.tag_recv(TagMatch::ANY, vec![0_u8; 2]))?;
        assert_eq!((info.tag, info.len), (Tag(0), 1));
        for (fetch, (number, _)) in fetches.into_iter().zip(messages()) {
            assert_eq!(self.wait(fetch)?.0, number - 1, "a fetching atomic");
        }
        for (get, len) in gets.into_iter().zip(PUTS) {
            assert_same(&self.wait(get)?.1, self.payload(round, len), "what was put");
        }
        assert_eq!(self.wait(sum)?.0, (round + 1) * LENGTHS.len() as u64, "the posted atomics");
        sends.into_iter().try_for_each(|it| self.wait(it).map(drop))?;
        updates.into_iter().try_for_each(|it| self.wait(it).map(drop))?;
        self.wait(peer.flush())?;
        Ok(is_last || wish[0] == 1)
    }
}
