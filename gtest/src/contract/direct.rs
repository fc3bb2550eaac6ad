//! The direct path, on the devices that `srd` runs on.

use std::time::Duration;

use ucs::{Span, Status};
use uct::{
    Access, Armed, Refused,
    direct::{self, Completion, Endpoint, Need, Path, PeerId, RegionId, RemoteRegion},
};

use crate::harness::{Patience, assert_same, config, pattern, readable, scaled, skip};

cases![
    offers_put_the_direct_path_first_where_it_is_enough,
    messages_of_every_size_arrive,
    a_message_waits_for_its_receive,
    a_full_queue_refuses_and_completes_each_send_once,
    reads_and_writes_move_the_right_bytes,
    misuse_is_refused,
    a_failure_is_explained_and_spares_other_peers,
    an_armed_endpoint_wakes_its_owner,
];

fn open() -> Endpoint {
    Endpoint::open(&config().devices()[0], &config().settings(&[])).unwrap()
}

/// Two endpoints, each with its name for the other.
pub(super) fn pair() -> [(Endpoint, PeerId); 2] {
    let (mut a, mut b) = (open(), open());
    let peers = [a.add_peer(&b.address(), "bee"), b.add_peer(&a.address(), "ay")];
    let [to_b, to_a] = peers.map(Result::unwrap);
    [(a, to_b), (b, to_a)]
}

fn region(endpoint: &mut Endpoint, bytes: Vec<u8>) -> RegionId {
    endpoint.register(bytes, Access::LOCAL_WRITE).unwrap()
}

#[track_caller]
fn wait(endpoint: &mut Endpoint) -> Completion {
    let mut patience = Patience::new("a completion");
    loop {
        match endpoint.poll() {
            Some(completion) => return completion,
            None => patience.note(false),
        }
    }
}

#[track_caller]
pub(super) fn finish(endpoint: &mut Endpoint, context: u32) -> usize {
    let completion = wait(endpoint);
    assert_eq!(completion.context, context);
    completion.result.unwrap()
}

fn offers_put_the_direct_path_first_where_it_is_enough() {
    let devices = config().devices();
    let allowed = format!("lo,{}", devices.join(","));
    let settings = config().settings(&[("TLS", "all"), ("NET_DEVICES", &allowed)]);
    let narrow = direct::query(Need::MSG, &config().settings(&[])).unwrap();
    assert_eq!(Vec::from_iter(narrow.iter().map(|it| it.path)), [Path::Direct, Path::Full]);
    let direct = |need| {
        let offers = direct::query(need, &settings).unwrap();
        assert!(offers.is_sorted_by_key(|offer| offer.path));
        assert!(offers.iter().all(|offer| offer.provides.contains(need)));
        assert!(offers.iter().any(|offer| offer.path == Path::Full && offer.transport == "srd"));
        assert!(offers.iter().all(|offer| !["cma", "self"].contains(&offer.transport)));
        offers.into_iter().filter(|offer| offer.path == Path::Direct).collect::<Vec<_>>()
    };
    let limits = open().limits();
    let offers = direct(Need::MSG);
    assert!(offers.iter().map(|offer| &offer.device).eq(&devices));
    assert_eq!((offers[0].max_message, offers[0].max_rma), (limits.message, limits.read));
    assert_eq!(direct(Need::MSG | Need::RMA).len(), devices.len() * limits.write.min(1));
    for need in [Need::TAG, Need::ORDER, Need::ATOMIC, Need::LARGE] {
        assert_eq!(direct(Need::MSG | need), []);
    }
}

fn messages_of_every_size_arrive() {
    let [(mut a, to_b), (mut b, _)] = pair();
    let (limits, data) = (a.limits(), pattern(1, 10_000));
    let (from, into) = (region(&mut a, data.clone()), region(&mut b, vec![0; 10_000]));
    let inline = (0..=limits.inline).map(|len| (true, len));
    for (inline, len) in inline.chain([0, 1, 33, 4096, limits.message].map(|len| (false, len))) {
        b.bytes_mut(into).copy_from(Span::from(&[0; 10_000][..]));
        b.receive(into, 3..10_000, u32::MAX).unwrap();
        match inline {
            true => a.send_inline(to_b, &data[5..5 + len], u32::MAX - 1).unwrap(),
            false => a.send(to_b, from, 5..5 + len, u32::MAX - 1).unwrap(),
        }
        assert_eq!((finish(&mut a, u32::MAX - 1), finish(&mut b, u32::MAX)), (0, len));
        let want = [&[0; 3], &data[5..5 + len], &[0]].concat();
        assert_same(&b.bytes(into).take(len + 4).to_vec(), &want, len);
    }
    assert_eq!(a.deregister(from).unwrap(), data);
}

fn a_message_waits_for_its_receive() {
    let [(mut a, to_b), (mut b, _)] = pair();
    a.send_inline(to_b, b"early", 1).unwrap();
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(2));
        assert!(a.poll().is_none());
    }
    let into = region(&mut b, vec![0; 8]);
    b.receive(into, 0..8, 2).unwrap();
    assert_eq!((finish(&mut a, 1), finish(&mut b, 2)), (0, 5));
}

fn a_full_queue_refuses_and_completes_each_send_once() {
    let [(mut a, to_b), (mut b, _)] = pair();
    let count = a.limits().sends.min(b.limits().receives);
    let into = region(&mut b, vec![0; 4 * count]);
    for _round in 0..2 {
        for index in 0..count {
            b.receive(into, 4 * index..4 * index + 4, 0).unwrap();
            a.send_inline(to_b, &(index as u32).to_be_bytes(), index as u32).unwrap();
        }
        assert_eq!(a.send_inline(to_b, b"", 0), Err(Refused::Full));
        assert_eq!(b.receive(into, 0..4, 0), Err(Refused::Full));
        let mut sent: Vec<_> = (0..count).map(|_| wait(&mut a).context).collect();
        (0..count).for_each(|_| assert_eq!(finish(&mut b, 0), 4));
        let bytes = b.bytes(into).to_vec();
        let mut got: Vec<_> =
            bytes.as_chunks().0.iter().map(|&it| u32::from_be_bytes(it)).collect();
        for numbers in [&mut sent, &mut got] {
            numbers.sort_unstable();
            assert!(numbers.iter().copied().eq(0..count as u32));
        }
    }
}

fn reads_and_writes_move_the_right_bytes() {
    let [(mut a, to_b), (mut b, _)] = pair();
    let (len, rights) = (scaled(3 << 20), Access::REMOTE_READ | Access::REMOTE_WRITE);
    if a.limits().write == 0 {
        assert_eq!(b.register(vec![0; 8], rights).unwrap_err().status(), Status::Unsupported);
        skip("the device has no RDMA write");
    }
    let (data, target) = (pattern(2, len), b.register(vec![0; len + 2], rights).unwrap());
    let key = RemoteRegion::parse(&b.key(target).unwrap()).unwrap();
    let (from, into) = (region(&mut a, data.clone()), region(&mut a, vec![9; len + 2]));
    a.write(to_b, (from, 0..len), (&key, 1), 1).unwrap();
    assert_eq!(a.deregister(from).unwrap_err().status(), Status::Busy);
    finish(&mut a, 1);
    a.read(to_b, (into, 0..len + 2), (&key, 0), 2).unwrap();
    finish(&mut a, 2);
    let want = [&[0], &data[..], &[0]].concat();
    assert_same(&a.bytes(into).to_vec(), &want, "what was read back");
    assert_eq!(a.write(to_b, (from, 0..len), (&key, 3), 3), Err(Refused::Invalid));
    assert_eq!(a.read(to_b, (into, 0..1), (&key, u64::MAX), 3), Err(Refused::Invalid));
    assert_same(&b.deregister(target).unwrap(), &want, "what was written");
    a.read(to_b, (into, 0..8), (&key, 0), 4).unwrap();
    assert_eq!(wait(&mut a).result.unwrap_err().status(), Status::RemoteAccess);
}

fn misuse_is_refused() {
    let [(mut a, to_b), (mut b, _)] = pair();
    let limits = a.limits();
    let size = limits.message + 1;
    let fixed = a.register(vec![0; size], Access::empty()).unwrap();
    let gone = region(&mut a, vec![0; 8]);
    a.deregister(gone).unwrap();
    let stranger = b.add_peer(&a.address(), "again").unwrap();
    let refusals = [
        a.send_inline(to_b, &vec![0; limits.inline + 1], 0),
        a.send_inline(stranger, b"", 0),
        a.send(stranger, fixed, 0..1, 0),
        a.send(to_b, fixed, 0..size, 0),
        a.send(to_b, fixed, size..size + 1, 0),
        a.send(to_b, fixed, size..limits.message, 0),
        a.send(to_b, gone, 0..1, 0),
        a.receive(fixed, 0..8, 0),
    ];
    assert_eq!(refusals, [Err(Refused::Invalid); 8]);
    assert!(a.poll().is_none() && a.bytes(gone).is_empty() && a.key(gone).is_err());
    assert!(a.deregister(gone).is_err() && a.deregister(fixed).is_ok());
    assert!(a.register(vec![], Access::empty()).is_err());
    assert!(a.register(vec![0; 8], Access::REMOTE_ATOMIC).is_err());
    assert!(a.add_peer(&b.address()[1..], "cut").is_err() && RemoteRegion::parse(b"cut").is_err());
}

fn a_failure_is_explained_and_spares_other_peers() {
    let [(mut a, to_b), (mut b, _)] = pair();
    let to_gone = a.add_peer(&open().address(), "the-departed").unwrap();
    a.send_inline(to_gone, b"anyone?", 1).unwrap();
    let text = wait(&mut a).result.unwrap_err().to_string();
    let host = ucs::log::host_name();
    for word in ["send", "the-departed (GID", &host, "vendor code 9", "has probably gone"] {
        assert!(text.contains(word), "{word:?} is missing from: {text}");
    }
    let into = region(&mut b, vec![0; 8]);
    b.receive(into, 0..8, 2).unwrap();
    a.send_inline(to_b, b"still", 3).unwrap();
    assert_eq!((finish(&mut a, 3), finish(&mut b, 2)), (0, 5));
}

fn an_armed_endpoint_wakes_its_owner() {
    let [(mut a, to_b), (mut b, _)] = pair();
    let into = region(&mut b, vec![0; 8]);
    b.receive(into, 0..8, 1).unwrap();
    assert_eq!(b.arm(), if b.event_fd().is_some() { Armed::Yes } else { Armed::Poll });
    a.send_inline(to_b, b"wake", 2).unwrap();
    finish(&mut a, 2);
    assert!(b.event_fd().is_none_or(|fd| readable(fd, Duration::from_secs(20))));
    assert_eq!((b.arm(), finish(&mut b, 1)), (Armed::Busy, 4));
}
