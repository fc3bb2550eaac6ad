//! What the transports with a listener must get right: strangers, crowds and scarce descriptors.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{self, UnixStream},
    },
};

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use ucs::Span;

use super::{
    net::{Directory, Net},
    node::Contact,
};
use crate::harness::{config, descriptors, is_slow, netns, pattern, readable, skip};

cases![
    strangers_are_bounded_and_disturb_nothing,
    a_full_backlog_only_delays,
    running_out_of_descriptors_fails_only_that_connection,
    an_idle_peer_takes_little_memory,
];

#[track_caller]
pub fn assert_names(error: &ucs::Error, words: &[&str]) {
    assert!(words.iter().all(|word| error.to_string().contains(word)), "no {words:?} in: {error}");
}

/// Where a TCP interface on loopback listens.
pub fn tcp_listener(contact: &Contact) -> SocketAddr {
    let &[4, low, high, 127, 0, 0, 1, ..] = &contact.address[8..] else { panic!("not loopback") };
    ([127, 0, 0, 1], u16::from_le_bytes([low, high])).into()
}

/// A bare connection to the listener of one of the case's own interfaces.
pub fn knock(contact: &Contact) -> File {
    if config().transport == "tcp" {
        return OwnedFd::from(TcpStream::connect(tcp_listener(contact)).unwrap()).into();
    }
    let hub = u64::from_le_bytes(contact.address[16..].try_into().unwrap());
    let name = match socket_file(contact, hub) {
        file if file.exists() => net::SocketAddr::from_pathname(file),
        _ => net::SocketAddr::from_abstract_name(format!("rucx-{hub:016x}")),
    };
    OwnedFd::from(UnixStream::connect_addr(&name.unwrap()).unwrap()).into()
}

/// The socket of the hub or the worker of a node that is [apart](Net::apart).
pub fn socket_file(contact: &Contact, id: u64) -> std::path::PathBuf {
    let host = u32::from_le_bytes(contact.address[..4].try_into().unwrap());
    Directory::path().join(format!("rucx-{host:08x}-{id:016x}"))
}

/// Drives every node until one has hung up on `stranger`.
pub fn turned_away(net: &mut Net, mut stranger: File) {
    net.until("a hang-up", |_| {
        let has_news = readable(&stranger, std::time::Duration::ZERO);
        (has_news && stranger.read(&mut [0; 64]).unwrap_or(0) == 0).then_some(())
    });
}

fn strangers_are_bounded_and_disturb_nothing() {
    let (mut net, a, b) = Net::apart();
    let (contact, before) = (net[b].contact.clone(), descriptors().len());
    let forged = [&b"rucx\x02\x00\x01\x00"[..], &pattern(2, 24)].concat();
    for words in [&b"GET / HTTP/1.1\r\n\r\n"[..], &pattern(1, 500), &forged] {
        let mut stranger = knock(&contact);
        stranger.write_all(words).unwrap();
        turned_away(&mut net, stranger);
    }
    let mut silent = Vec::new();
    for number in 0..200 {
        silent.push(knock(&contact));
        net.send(a, [number]);
        net.expect(b, [number]);
    }
    net.linger();
    assert!(descriptors().len() <= before + silent.len() + 64);
    assert!(net.seen(b).accepted.is_empty());
    let newcomer = net.add(false);
    let (c, d) = net.connect(newcomer, b);
    net.send(c, 0..10);
    net.expect(d, 0..10);
}

fn a_full_backlog_only_delays() {
    netns::enter().unwrap_or_else(|why| skip(why));
    fs::write("/proc/sys/net/core/somaxconn", "2").unwrap_or_else(|error| skip(error));
    let (mut net, _, b) = Net::apart();
    let contact = net[b].contact.clone();
    let callers: Vec<_> = (0..16).map(|_| net.add(false)).collect();
    let calls: Vec<_> =
        callers.iter().map(|&it| net.start_connect(it, &contact).unwrap()).collect();
    for call in calls {
        net.connected(call).unwrap();
    }
    net.until("every accept", |net| (net.seen(b).accepted.len() == 16).then_some(()));
}

fn running_out_of_descriptors_fails_only_that_connection() {
    let (mut net, a, b) = Net::apart();
    let contact = net[b].contact.clone();
    let (soft, hard) = getrlimit(RLIMIT_NOFILE).unwrap();
    // The first has a socket to the peer's process already, and the second has not.
    for (spare, caller) in (0..6).flat_map(|spare| [(spare, Some(a)), (spare, None)]) {
        let caller = caller.unwrap_or_else(|| net.add(false));
        let highest = descriptors().iter().map(|&(number, _)| number as u64).max().unwrap();
        setrlimit(RLIMIT_NOFILE, highest + 8, hard).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.truncate(hoard.len() - spare);
        match net.start_connect(caller, &contact).and_then(|end| net.connected(end)) {
            Ok(end) => assert!(spare >= 2, "{end:?} came from nothing"),
            Err(error) => assert_names(&error, &["ulimit -n"]),
        }
        net.linger();
        assert!(!net[b].wants_control(), "the listener spins");
        setrlimit(RLIMIT_NOFILE, soft, hard).unwrap();
    }
    net.seen(b).accepted.clear();
    for (from, to) in [(a, b), net.connect(a, b)] {
        net.send(from, 0..10);
        net.expect(to, 0..10);
    }
}

fn an_idle_peer_takes_little_memory() {
    const PAIRS: usize = 200;
    if is_slow() {
        skip("the tools take memory too");
    }
    let resident_kib = || -> usize {
        let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        totals
            .split_whitespace()
            .skip_while(|&word| word != "Rss:")
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    };
    let (mut net, a, b) = Net::apart();
    let mut talk = |pairs| {
        for _ in 0..pairs {
            let (c, d) = net.connect(a, b);
            for (from, to) in [(c, d), (d, c)].repeat(40) {
                net[from].with(|it| it.am_short(from.ep, 1, 0, Span::from(&[0; 360][..]))).unwrap();
                net.recv(to);
            }
        }
    };
    talk(2);
    let before = resident_kib();
    talk(PAIRS);
    let each = resident_kib().saturating_sub(before) as f64 / (2 * PAIRS) as f64;
    eprintln!("an idle endpoint takes {each:.1} KiB");
    assert!(each <= if config().transport == "tcp" { 4.0 } else { 32.0 });
}
