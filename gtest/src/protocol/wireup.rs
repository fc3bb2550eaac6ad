//! Connecting by address.

use ucp::{Config, Context, EndpointState, Role, Status, Tag, Worker};

use super::site::{Site, blank, context, mixed, needs_peers, pair, send, status};
use crate::harness::{Process, config, patience, scaled, set_faults, skip, source, target};

cases![
    the_lanes_are_those_asked_for,
    order_holds_across_wireup,
    a_peer_that_makes_no_call_is_reached,
    rc_alone_asks_for_an_auxiliary_transport,
    rc_is_wired_up_by_any_auxiliary_transport,
    a_lane_that_carries_nothing_gives_way,
    crossed_connects_share_one_connection,
    everybody_connects_to_everybody_at_once,
    no_common_transport_is_explained,
    a_damaged_address_is_refused,
];

fn transports(endpoint: &ucp::Endpoint, role: Role) -> Vec<String> {
    let lanes = endpoint.info().unwrap().lanes.into_iter();
    let mut names =
        Vec::from_iter(lanes.filter(|lane| lane.role == role).map(|lane| lane.transport));
    // A fast or bonded port has a lane for each of its paths.
    names.dedup();
    names
}

fn needs_rc() {
    if config().transport != "rc_verbs" {
        skip("it needs no auxiliary lane");
    }
}

fn the_lanes_are_those_asked_for() {
    let (_site, ab, ba) = pair(&[]);
    for endpoint in [ab, ba] {
        assert!(matches!(endpoint.info().unwrap().state, EndpointState::Ready));
        let main = config().tls.split(',').next().unwrap();
        assert_eq!(transports(&endpoint, Role::Am), [main]);
        match config().transport {
            "cma" => assert!(transports(&endpoint, Role::Rndv).contains(&"cma".into())),
            "rc_verbs" => {
                assert_eq!(transports(&endpoint, Role::Aux), ["tcp"]);
                assert_eq!(transports(&endpoint, Role::Rndv), [main]);
                assert_eq!(transports(&endpoint, Role::Rma), [main]);
            }
            _ => {}
        }
    }
}

fn order_holds_across_wireup() {
    let (mut site, known, ba) = pair(&[]);
    let (sender, lengths) = (site.add(), mixed(&known, scaled(200)));
    let endpoint = sender.connect(&ba.handle().address().unwrap()).unwrap();
    let mut sends = Vec::new();
    for &len in &lengths {
        sends.push(send(&endpoint, len));
        site.step();
    }
    lengths.into_iter().for_each(|len| site.expect(ba.handle(), len));
    site.all_ok(sends);
}

fn a_peer_that_makes_no_call_is_reached() {
    needs_peers();
    let mut worker = Worker::new(&context(&[])).unwrap();
    let mut peer = Process::spawn(|link| {
        let mut site = Site::new(&[]);
        let own = site.add();
        link.send(&own.address().unwrap());
        link.recv();
        site.expect(&own, 8);
    });
    let endpoint = worker.connect(&peer.link.recv()).unwrap();
    worker.wait_timeout(&mut endpoint.flush(), patience()).unwrap().result.unwrap();
    assert!(matches!(endpoint.info().unwrap().state, EndpointState::Ready));
    assert_eq!(
        transports(&endpoint, Role::Am),
        config().tls.split(',').take(1).collect::<Vec<_>>()
    );
    worker.wait_timeout(&mut send(&endpoint, 8), patience()).unwrap().result.unwrap();
    peer.link.send(b"look now");
    peer.join(|| false);
}

fn rc_alone_asks_for_an_auxiliary_transport() {
    needs_rc();
    let attempt = || {
        let context = Context::new(Config::new(config().settings(&[("TLS", "rc_verbs")])))?;
        let (mut a, b) = (Worker::new(&context)?, Worker::new(&context)?);
        let endpoint = a.connect(&b.address()?)?;
        a.wait(endpoint.flush()).result
    };
    let text = attempt().unwrap_err().to_string();
    assert!(["auxiliary", "UCX_TLS", "tcp"].iter().all(|word| text.contains(word)), "{text}");
}

fn rc_is_wired_up_by_any_auxiliary_transport() {
    needs_rc();
    for (tls, aux) in
        [("rc_verbs,tcp:aux", "tcp"), ("rc_verbs,posix:aux", "posix"), ("rc", "ud_verbs")]
    {
        if aux == "ud_verbs" && config().profile == Some("rc-only") {
            continue;
        }
        let (mut site, ab, ba) = pair(&[("TLS", tls)]);
        assert_eq!([Role::Am, Role::Aux].map(|role| transports(&ab, role)), [["rc_verbs"], [aux]]);
        site.passes(&ab, &ba);
    }
}

fn a_lane_that_carries_nothing_gives_way() {
    set_faults("blackhole=all");
    let tls = format!("{},tcp", config().transport);
    let (mut site, ab, ba) = pair(&[&config().impatient()[..], &[("TLS", &tls)]].concat());
    for endpoint in [&ab, &ba] {
        assert_eq!(transports(endpoint, Role::Am), ["tcp"]);
    }
    site.passes(&ab, &ba);
    site.passes(&ba, &ab);
}

fn crossed_connects_share_one_connection() {
    needs_peers();
    for lead in 0..scaled(20) {
        let mut site = Site::new(&[]);
        let (a, b) = (site.add(), site.add());
        let ab = a.connect(&b.address().unwrap()).unwrap();
        (0..lead).for_each(|_| _ = site.step());
        let ba = b.connect(&a.address().unwrap()).unwrap();
        let sends = [ab.stream_send("ping"), ba.stream_send("pong")];
        assert_eq!(site.ok(ba.stream_recv_all(blank(4))).1, b"ping");
        assert_eq!(site.ok(ab.stream_recv_all(blank(4))).1, b"pong");
        site.all_ok(sends);
        assert_eq!([a, b].map(|it| it.info().unwrap().connections), [1, 1]);
    }
}

fn everybody_connects_to_everybody_at_once() {
    let (mut site, count) = (Site::new(&[]), scaled(12).max(4));
    let workers: Vec<_> = (0..count).map(|_| site.add()).collect();
    let tag = |from: usize, to: usize| Tag((from * count + to) as u64);
    let pairs = || (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
    let mut endpoints = Vec::new();
    // Without `self`, a worker reaches itself as it does any peer.
    for (from, to) in pairs() {
        let endpoint = workers[from].connect(&workers[to].address().unwrap()).unwrap();
        endpoints.push((endpoint.tag_send(tag(from, to), source(vec![from as u8])), endpoint));
    }
    for (from, to) in pairs() {
        assert_eq!(
            site.ok(workers[to].tag_recv(tag(from, to), target(vec![0xff]))).1,
            [from as u8]
        );
    }
    site.all_ok(endpoints.into_iter().map(|(sent, _)| sent));
}

fn no_common_transport_is_explained() {
    let mut site = Site::new(&[]);
    let other = if config().tls.contains("posix") { "tcp" } else { "posix" };
    let (a, b) = (site.add(), site.add_in(&context(&[("TLS", other)])));
    let outcome = a.connect(&b.address().unwrap()).and_then(|it| site.wait(it.flush()).result);
    let error = outcome.unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    let text = error.to_string();
    assert!([config().transport, other, "UCX_TLS"].iter().all(|it| text.contains(it)), "{text}");
}

fn a_damaged_address_is_refused() {
    let (mut site, ab, ba) = pair(&[]);
    let address = ba.handle().address().unwrap();
    assert!(address.len() < 400, "an address of {} bytes", address.len());
    for len in 0..address.len() {
        let error = ab.handle().connect(&address[..len]).unwrap_err();
        assert_eq!(error.status(), Status::InvalidParam, "{error}");
    }
    site.passes(&ab, &ba);
    site.ok(ab.clone().close());
    assert_eq!(status(site.wait(send(&ab, 8))), Status::InvalidParam);
}
