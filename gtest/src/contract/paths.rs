//! What `tcp` tells of a path that is lost, between two hosts on a switch.

use std::{
    fs,
    time::{Duration, Instant},
};

use ucs::{Error, Status};
use uct::{EpId, Identity, Iface, Refused};

use super::node::{Contact, Seen, State};
use crate::harness::{
    Patience, config, descriptors, forbid_netlink_groups, readable, skip,
    switch::{Network, Switch},
};

cases![
    only_patience_makes_a_link_that_is_down_fail_an_endpoint,
    a_link_that_is_down_is_far_and_fails_a_patient_call,
    silence_fails_patient_senders_callers_and_idlers,
    a_closed_window_is_alive_until_its_link_goes_silent,
    the_only_path_resumes_soon_after_an_outage,
    an_interface_follows_its_address,
    a_former_address_serves_when_it_is_back,
    without_a_watch_a_call_finds_the_new_address,
    only_a_refusal_is_unreachable,
    a_process_has_one_watch,
];

const PATIENCE: Duration = Duration::from_millis(300);
const NEAR: usize = 0;
const FAR: usize = 1;

struct Host {
    network: Network,
    iface: Box<dyn Iface>,
    identity: Identity,
    seen: Seen,
}

/// An endpoint, after the index of its host.
type End = (usize, EpId);

struct Pair {
    switch: Switch,
    hosts: [Host; 2],
}

fn open(settings: &[(&str, &str)]) -> (Box<dyn Iface>, Identity) {
    let md = config().component().open("wire", &config().settings(settings)).unwrap();
    let identity = Identity::random().unwrap();
    (md.open_iface(&identity).unwrap(), identity)
}

impl Pair {
    fn new(settings: &[(&str, &str)]) -> Self {
        Self::after(settings, |_, _| {})
    }

    /// `prepare` gets each host and its number before that has an interface.
    fn after(settings: &[(&str, &str)], prepare: impl Fn(&Network, u8)) -> Self {
        let (switch, networks) = (Switch(Network::enter()), [(); 2].map(|()| Network::enter()));
        switch.add_rail("wire", 1, networks.each_ref());
        networks.iter().zip(1..).for_each(|(network, number)| prepare(network, number));
        let hosts = networks.map(|network| {
            let (iface, identity) = network.inside(|| open(settings));
            Host { network, iface, identity, seen: Seen::default() }
        });
        Self { switch, hosts }
    }

    /// Drives the hosts with these indices until `check` gives a value.
    #[track_caller]
    fn drive<R>(&mut self, who: &[usize], mut check: impl FnMut(&mut Self) -> Option<R>) -> R {
        let mut patience = Patience::new("an endpoint");
        loop {
            if let Some(value) = check(self) {
                return value;
            }
            let mut count = 0;
            for &index in who {
                let Host { network, iface, seen, .. } = &mut self.hosts[index];
                if readable(iface.control_fd().unwrap(), Duration::ZERO) {
                    network.inside(|| iface.control(seen));
                }
                count += iface.progress(seen);
            }
            patience.note(count > 0);
        }
    }

    #[track_caller]
    fn until<R>(&mut self, check: impl FnMut(&mut Self) -> Option<R>) -> R {
        self.drive(&[NEAR, FAR], check)
    }

    fn pass(&mut self, who: &[usize], time: Duration) {
        let end = Instant::now() + time;
        self.drive(who, |_| (Instant::now() > end).then_some(()));
    }

    fn contact(&self, host: usize) -> Contact {
        Contact { identity: self.hosts[host].identity, address: self.hosts[host].iface.address() }
    }

    fn call(&mut self, from: usize, to: &Contact) -> End {
        let Host { network, iface, seen, .. } = &mut self.hosts[from];
        let ep = network.inside(|| iface.connect(to.peer())).unwrap();
        seen.add(ep, State::Connecting);
        (from, ep)
    }

    #[track_caller]
    fn connect_to(&mut self, from: usize, to: &Contact) -> [End; 2] {
        let caller = self.call(from, to);
        let state = self
            .until(|it| Some(it.state(caller)).filter(|state| !matches!(state, State::Connecting)));
        assert!(matches!(state, State::Open), "{state:?}");
        [caller, (1 - from, self.until(|it| it.hosts[1 - from].seen.accepted.pop_front()))]
    }

    #[track_caller]
    fn connect(&mut self, from: usize) -> [End; 2] {
        self.connect_to(from, &self.contact(1 - from))
    }

    fn state(&self, (host, ep): End) -> State {
        self.hosts[host].seen.eps[&ep].clone()
    }

    fn give_patience(&mut self, (host, ep): End) -> End {
        self.hosts[host].iface.set_patience(ep, PATIENCE);
        (host, ep)
    }

    fn send(&mut self, (host, ep): End) -> Result<(), Refused> {
        self.hosts[host].iface.am_short(ep, 1, 0, [7; 8000][..].into())
    }

    #[track_caller]
    fn receive(&mut self, (host, ep): End) {
        let message = self.until(|it| it.hosts[host].seen.messages.pop_front());
        assert_eq!((message.ep, &message.data[8..]), (ep, &[7; 8000][..]));
    }

    #[track_caller]
    fn passes(&mut self, [from, to]: [End; 2]) {
        self.send(from).unwrap();
        self.receive(to);
    }

    /// Only that endpoint's host is driven.
    #[track_caller]
    fn fails(&mut self, end: End, status: Status) -> Error {
        let error = self.drive(&[end.0], |it| match it.state(end) {
            State::Failed(error) => Some(error),
            _ => None,
        });
        assert_eq!(error.status(), status, "{error}");
        error
    }

    fn ip(&self, host: usize, commands: &str) {
        self.hosts[host].network.ip(commands);
    }

    /// Waits until the near host's interface gives an address other than that of `old`.
    fn moved_from(&mut self, old: &Contact) -> Contact {
        self.until(|it| Some(it.contact(NEAR)).filter(|new| new.address != old.address))
    }
}

const ONLY_IPV4: &[(&str, &str)] = &[("TCP_AF_PRIO", "inet")];

fn needs_a_limit_on_resend_pauses() {
    if !fs::exists("/proc/sys/net/ipv4/tcp_rto_max_ms").unwrap() {
        skip("the kernel has no TCP_RTO_MAX_MS");
    }
}

fn only_patience_makes_a_link_that_is_down_fail_an_endpoint() {
    let mut pair = Pair::new(ONLY_IPV4);
    for cause in ["wire has no carrier", "wire is down"] {
        let ([caller, _], [_, called]) = (pair.connect(NEAR), pair.connect(FAR));
        let ([late, _], plain) = (pair.connect(NEAR), pair.connect(NEAR));
        let patient = [caller, called].map(|end| pair.give_patience(end));
        match cause {
            "wire is down" => pair.ip(NEAR, "link set wire down"),
            _ => pair.switch.set_cable("wire", 1, false),
        }
        for end in patient {
            assert_eq!(pair.fails(end, Status::NoDevice).cause(), cause);
        }
        pair.give_patience(late);
        pair.fails(late, Status::NoDevice);

        pair.send(plain[0]).unwrap();
        pair.switch.set_cable("wire", 1, true);
        pair.ip(NEAR, "link set wire up");
        pair.switch.await_forwarding("wire");
        // The interface has not read the good news yet.
        pair.hosts[NEAR].iface.set_patience(plain[0].1, Duration::from_secs(10));
        pair.receive(plain[1]);
        pair.passes(plain);
    }
}

fn a_link_that_is_down_is_far_and_fails_a_patient_call() {
    let mut pair = Pair::new(ONLY_IPV4);
    let far = pair.contact(FAR);
    let distance = |pair: &Pair| {
        let Host { network, iface, .. } = &pair.hosts[NEAR];
        network.inside(|| iface.reach(far.peer()).unwrap())
    };
    assert_eq!(distance(&pair), 0);
    pair.switch.silence("wire");
    let early = pair.call(NEAR, &far);
    pair.hosts[NEAR].iface.set_patience(early.1, Duration::from_secs(20));
    pair.switch.set_cable("wire", 1, false);
    pair.fails(early, Status::NoDevice);
    assert!(distance(&pair) > 4);
    for state in ["up", "down"] {
        pair.ip(NEAR, &format!("link set wire {state}"));
        let call = pair.call(NEAR, &far);
        pair.give_patience(call);
        pair.fails(call, Status::NoDevice);
    }
    let plain = pair.call(NEAR, &far);
    pair.fails(plain, Status::TimedOut);
}

fn silence_fails_patient_senders_callers_and_idlers() {
    let mut pair = Pair::new(&[("KEEPALIVE_INTERVAL", "1s"), ("TCP_USER_TIMEOUT", "900s")]);
    let ([sender, _], [idler, _]) = (pair.connect(NEAR), pair.connect(NEAR));
    let (plain, far) = (pair.connect(NEAR), pair.contact(FAR));
    let greeter = pair.call(NEAR, &far);
    for end in [sender, idler, greeter] {
        pair.give_patience(end);
    }
    // The far host answers for its process, which takes no call.
    pair.pass(&[NEAR], 2 * PATIENCE);
    assert!(matches!(pair.state(greeter), State::Connecting));

    pair.switch.silence("wire");
    let (start, caller) = (Instant::now(), pair.call(NEAR, &far));
    pair.give_patience(caller);
    pair.send(sender).unwrap();
    pair.send(plain[0]).unwrap();
    pair.fails(sender, Status::TimedOut);
    assert!(start.elapsed() >= PATIENCE, "the time for which it was idle has counted");
    for end in [caller, idler, greeter] {
        pair.fails(end, Status::TimedOut);
    }
    assert!(start.elapsed() < Duration::from_secs(15), "patience has made no difference");
    pair.switch.restore("wire");
    pair.receive(plain[1]);
}

fn a_closed_window_is_alive_until_its_link_goes_silent() {
    needs_a_limit_on_resend_pauses();
    let mut pair = Pair::new(&[("KEEPALIVE_INTERVAL", "inf")]);
    let [sender, _] = pair.connect(NEAR);
    // The peer's kernel answers at most two probes a second.
    pair.hosts[NEAR].iface.set_patience(sender.1, Duration::from_millis(1200));
    for _ in 0..25 {
        while pair.send(sender).is_ok() {}
        pair.pass(&[NEAR], Duration::from_millis(100));
    }
    assert!(matches!(pair.state(sender), State::Open), "{:?}", pair.state(sender));
    pair.switch.silence("wire");
    pair.fails(sender, Status::TimedOut);
}

/// By itself, the kernel would resend after 6.5 s and then after 13 s.
fn the_only_path_resumes_soon_after_an_outage() {
    needs_a_limit_on_resend_pauses();
    let mut pair = Pair::new(&[("KEEPALIVE_INTERVAL", "1s"), ("TCP_USER_TIMEOUT", "900s")]);
    let ends = [NEAR, FAR].map(|host| pair.connect(host));
    // One sender loses its packets on the way, and the other has no route.
    pair.ip(FAR, "link set wire down");
    let start = Instant::now();
    ends.iter().for_each(|[from, _]| pair.send(*from).unwrap());
    pair.pass(&[NEAR, FAR], Duration::from_secs(7));
    pair.ip(FAR, "link set wire up");
    ends.iter().for_each(|[_, to]| pair.receive(*to));
    assert!(start.elapsed() < Duration::from_secs(12), "{:?}", start.elapsed());
}

fn an_interface_follows_its_address() {
    let mut pair = Pair::new(ONLY_IPV4);
    let mut open = Vec::new();
    for old in [1, 11, 12, 13, 14, 15] {
        let (contact, new) = (pair.contact(NEAR), old.max(10) + 1);
        let ([caller, _], [_, called]) = (pair.connect(NEAR), pair.connect(FAR));
        pair.give_patience(caller);
        pair.ip(NEAR, &format!("address del 10.1.0.{old}/24 dev wire"));
        pair.fails(caller, Status::NoDevice);
        pair.fails(called, Status::NoDevice);
        let homeless = pair.call(NEAR, &pair.contact(FAR));
        pair.fails(homeless, Status::TimedOut);
        pair.ip(NEAR, &format!("address add 10.1.0.{new}/24 dev wire"));
        assert_eq!(pair.moved_from(&contact).address[11..15], [10, 1, 0, new]);
        // The far host keeps its two sockets.
        open.push(descriptors().len() - 2 * open.len());
    }
    assert_eq!(open[3], open[5], "former listeners pile up");
    for from in [NEAR, FAR] {
        let ends = pair.connect(from);
        pair.passes(ends);
    }
}

fn a_former_address_serves_when_it_is_back() {
    let mut pair = Pair::after(&[("TCP_AF_PRIO", "inet6")], |network, number| {
        network.ip(&format!("address add fd01::{number}/64 dev wire nodad"));
    });
    let (first, [caller, _]) = (pair.contact(NEAR), pair.connect(NEAR));
    // That takes its IPv6 addresses.
    pair.ip(NEAR, "link set wire down");
    pair.fails(caller, Status::NoDevice);
    pair.ip(NEAR, "link set wire up; address add fd01::7/64 dev wire nodad");
    pair.switch.await_forwarding("wire");
    pair.until(|it| it.contact(NEAR).address.get(26).filter(|&&last| last == 7).copied());
    let ends = pair.connect(FAR);
    pair.passes(ends);

    pair.ip(NEAR, "address add fd01::1/64 dev wire nodad; address del fd01::7/64 dev wire");
    // The near process has not heard of that yet, and its host must not refuse the call.
    let call = pair.call(FAR, &first);
    pair.pass(&[FAR], PATIENCE);
    assert!(matches!(pair.state(call), State::Connecting), "{:?}", pair.state(call));
    pair.until(|it| matches!(it.state(call), State::Open).then_some(()));
    assert_eq!(pair.contact(NEAR).address, first.address);
}

fn without_a_watch_a_call_finds_the_new_address() {
    forbid_netlink_groups();
    let mut pair = Pair::new(ONLY_IPV4);
    let (old, [caller, _]) = (pair.contact(NEAR), pair.connect(NEAR));
    pair.ip(NEAR, "address del 10.1.0.1/24 dev wire; address add 10.1.0.9/24 dev wire");
    assert_eq!(watches(&pair), 0);
    let call = pair.call(NEAR, &pair.contact(FAR));
    pair.fails(call, Status::TimedOut);
    pair.fails(caller, Status::NoDevice);
    pair.moved_from(&old);
    let ends = pair.connect(NEAR);
    pair.passes(ends);
}

fn only_a_refusal_is_unreachable() {
    let mut pair = Pair::new(&[]);
    let (far, ends) = (pair.contact(FAR), pair.connect(NEAR));
    assert_eq!(pair.hosts[NEAR].network.reset(""), 1);
    for end in ends {
        pair.fails(end, Status::ConnectionReset);
    }
    let greeter = pair.call(NEAR, &far);
    pair.pass(&[NEAR], PATIENCE / 10);
    assert_eq!(pair.hosts[FAR].network.reset(""), 1);
    pair.until(|it| matches!(it.state(greeter), State::Open).then_some(()));

    // The nearest route refuses, and the other leads nowhere.
    let host = &mut pair.hosts[FAR];
    (host.iface, host.identity) = host.network.inside(|| open(&[]));
    pair.ip(FAR, "-6 address flush dev wire");
    let call = pair.call(NEAR, &far);
    pair.give_patience(call);
    pair.fails(call, Status::Unreachable);

    // Nobody answers for the address, which the kernel reports as "no route to host".
    pair.switch.silence("wire");
    let hasten = || fs::write("/proc/sys/net/ipv4/neigh/wire/retrans_time_ms", "10").unwrap();
    pair.hosts[NEAR].network.inside(hasten);
    pair.ip(NEAR, "neighbour flush dev wire; -6 address flush dev wire");
    let call = pair.call(NEAR, &far);
    pair.fails(call, Status::TimedOut);
}

/// How many netlink sockets of the near host listen for changes.
fn watches(pair: &Pair) -> usize {
    let read = || fs::read_to_string("/proc/thread-self/net/netlink").unwrap();
    let table = pair.hosts[NEAR].network.inside(read);
    table.lines().skip(1).filter(|line| line.split_whitespace().nth(3) != Some("00000000")).count()
}

fn a_process_has_one_watch() {
    let mut pair = Pair::new(ONLY_IPV4);
    let (mut other, _) = pair.hosts[NEAR].network.inside(|| open(ONLY_IPV4));
    assert_eq!(watches(&pair), 1);
    let [caller, _] = pair.connect(NEAR);
    pair.give_patience(caller);
    pair.ip(NEAR, "link set wire down");
    // One interface reads the news, and tells the other.
    pair.hosts[NEAR].network.inside(|| other.control(&mut Seen::default()));
    pair.fails(caller, Status::NoDevice);

    drop(other);
    let md = config().component().open("lo", &config().settings(&[])).unwrap();
    pair.hosts[NEAR].iface = md.open_iface(&Identity::random().unwrap()).unwrap();
    assert_eq!(watches(&pair), 0);
}
