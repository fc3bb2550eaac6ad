//! What only `posix` must get right: the shared pool, cold rings, and who may attach.

use std::{
    fs,
    io::{IoSlice, Read},
    os::{
        fd::AsRawFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    thread,
};

use nix::{
    sched::{CloneFlags, CpuSet, sched_getcpu, sched_setaffinity, unshare},
    sys::{
        resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit},
        socket::{ControlMessage, MsgFlags, sendmsg},
    },
    unistd::{Pid, Uid, seteuid, sethostname},
};
use ucs::{Span, Status};
use uct::{Access, Armed, Caps, Refused};

use super::{
    net::{End, Net},
    node::{Contact, State},
    socket::{assert_names, knock, socket_file},
};
use crate::harness::{Link, Process, assert_same, descriptors, netns, pattern, skip};

cases![
    peers_that_hold_every_chunk_only_slow_the_others,
    a_closed_endpoints_chunks_wait_for_their_reader,
    rings_that_went_cold_are_heard,
    a_sender_and_its_reader_on_one_cpu_take_turns,
    scribbling_fails_at_most_that_endpoint,
    a_directory_joins_two_network_namespaces_and_is_left_empty,
    another_host_name_is_another_host,
    another_user_cannot_attach,
    a_users_descriptors_in_flight_only_delay_a_connect,
    calls_that_cross_or_meet_a_close_leave_one_socket,
    more_calls_than_a_socket_holds_all_connect,
    a_sleeper_whose_socket_is_out_of_reach_still_wakes,
    a_worker_that_leaves_a_living_process_is_missed_after_its_last_message,
    the_key_of_a_released_allocation_maps_nothing,
];

/// Sends at least `least` bytes of `fill`, without progress.
fn bulk(net: &mut Net, end: End, least: usize, fill: u8) -> Result<usize, Refused> {
    let bytes = vec![fill; net.attr.limits.am_bcopy];
    net[end].with(|iface| {
        iface.am_bcopy(end.ep, 1, least..=usize::MAX, &mut |room| _ = room.put(bytes[..].into()))
    })
}

fn peers_that_hold_every_chunk_only_slow_the_others() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let (stopped, chunk) = (net.add(false), net.attr.limits.am_bcopy);
    let ends: Vec<_> = (0..100).map(|_| net.connect(a, stopped).0).collect();
    assert_eq!((0..).take_while(|_| bulk(&mut net, ends[0], 1, 0) == Ok(chunk)).count(), 16);
    assert_eq!(bulk(&mut net, ends[0], 1, 0), Err(Refused::Full), "a full pipeline just waits");
    for &end in &ends {
        while bulk(&mut net, end, chunk, 0).is_ok() {}
    }
    assert_eq!(bulk(&mut net, a, chunk, 0), Err(Refused::Full));
    assert_eq!(net[a].arm(), Armed::Poll);
    let len = bulk(&mut net, a, 512, 7).unwrap();
    assert!(len < chunk);
    net.remove(stopped);
    assert_eq!(net.recv(b).data, vec![7; len]);
    ends.iter().for_each(|&end| _ = net.failure(end));
    assert_eq!(bulk(&mut net, a, 512, 0), Ok(chunk));
}

fn a_closed_endpoints_chunks_wait_for_their_reader() {
    let (mut net, a, late) = Net::pair(Caps::empty());
    let other = net.add(false);
    let (c, d) = net.connect(a, other);
    let len = bulk(&mut net, a, 1, 1).unwrap();
    net[a].close(a.ep);
    for _ in 0..600 {
        bulk(&mut net, c, len, 2).unwrap();
        net[c].step();
        net[d].step();
        net.seen(d).messages.clear();
    }
    assert_same(&net.recv(late).data, &vec![1; len], "the last message");
    assert_eq!(net.failure(late).status(), Status::ConnectionReset);
}

fn rings_that_went_cold_are_heard() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let ends: Vec<_> = (0..70).map(|_| net.connect(a, b)).collect();
    // Each pause ends in another phase of cooling.
    for pause in [0, 300, 600, 900, 1500, 100_000] {
        for &(from, to) in &ends {
            net[from].with(|iface| iface.am_short(from.ep, 1, pause, Span::EMPTY)).unwrap();
            assert_eq!(net[to].progress(), 1);
            assert_eq!(net.recv(to).data, pause.to_le_bytes());
        }
        assert!((0..pause).all(|_| net[b].progress() == 0));
    }
}

fn a_sender_and_its_reader_on_one_cpu_take_turns() {
    const CHUNKS: usize = 4000;
    struct Ignore;
    impl uct::Sink for Ignore {
        fn am(&mut self, _: uct::EpId, _: u8, _: Span<'_>) -> uct::Flow {
            uct::Flow::More
        }
        fn event(&mut self, _: uct::Event) {}
    }
    /// The calls of `step` in vain, as a median over the waits, until it has moved every chunk.
    fn typical_wait(cpu: &CpuSet, mut step: impl FnMut() -> usize) -> usize {
        sched_setaffinity(Pid::from_raw(0), cpu).unwrap();
        let (mut waits, mut wait, mut moved) = (Vec::new(), 0, 0);
        while moved < CHUNKS {
            let count = step();
            moved += count;
            if count == 0 {
                wait += 1;
            } else if wait > 0 {
                waits.push(std::mem::take(&mut wait));
            }
        }
        waits.sort_unstable();
        waits.get(waits.len() / 2).copied().unwrap_or(0)
    }
    let (mut net, a, b) = Net::pair(Caps::empty());
    net.send(a, 0..1);
    net.expect(b, 0..1);
    let mut cpu = CpuSet::new();
    cpu.set(sched_getcpu().unwrap()).unwrap();
    let both = |sender: &mut dyn uct::Iface, reader: &mut dyn uct::Iface| {
        let send = || sender.am_bcopy(a.ep, 1, 1..=usize::MAX, &mut |_| ()).is_ok().into();
        thread::scope(|scope| {
            let sending = scope.spawn(|| typical_wait(&cpu, send));
            let reading = scope.spawn(|| typical_wait(&cpu, || reader.progress(&mut Ignore)));
            [sending, reading].map(|it| it.join().unwrap())
        })
    };
    let [from, to] = net.nodes([a, b]);
    let waits = from.with(|sender| to.with(|reader| both(sender, reader)));
    // Polling to the end of a time slice would take tens of thousands.
    assert!(waits.iter().all(|&wait| wait < 1000), "{waits:?} calls in vain");
}

fn scribbling_fails_at_most_that_endpoint() {
    /// A sink that reads whatever it is given.
    struct Anything(usize);
    impl uct::Sink for Anything {
        fn am(&mut self, _: uct::EpId, _: u8, data: Span<'_>) -> uct::Flow {
            std::hint::black_box(data.to_vec());
            uct::Flow::More
        }
        fn event(&mut self, event: uct::Event) {
            self.0 += usize::from(
                matches!(event, uct::Event::Failed(_, error) if error.status() == Status::Protocol),
            );
        }
    }
    let pair_segments = || -> Vec<u64> {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let ranges = maps.lines().filter(|line| line.contains("memfd:rucx")).map(|line| {
            let mut ends = line.split(['-', ' ']).map(|end| u64::from_str_radix(end, 16).unwrap());
            (ends.next().unwrap(), ends.next().unwrap())
        });
        ranges.filter(|(start, end)| end - start < 1 << 20).map(|(start, _)| start).collect()
    };
    let memory = fs::File::options().write(true).open("/proc/self/mem").unwrap();
    let (mut net, a, b) = Net::apart();
    let mut sink = Anything(0);
    for seed in 0..100 {
        net.until("closed endpoints to go", |_| (pair_segments().len() == 2).then_some(()));
        let known = pair_segments();
        let (c, d) = net.connect(a, b);
        let segment = pair_segments().into_iter().find(|start| !known.contains(start)).unwrap();
        // Noise, but each slot passes for a record of the first lap, and some are plausible.
        let mut noise = pattern(seed, 12 << 10);
        for (index, slot) in noise.chunks_mut(32).enumerate() {
            slot[4..8].copy_from_slice(&((1 << 16) + 32 * index as u32).to_ne_bytes());
            (slot[1], slot[11]) = (slot[1] >> (seed % 8), slot[11] & (seed % 2) as u8);
        }
        memory.write_all_at(&noise.repeat(2), segment).unwrap();
        for end in [c, d].repeat(20) {
            net[end].with(|iface| iface.progress(&mut sink));
            let _any_answer = (net[end].arm(), bulk(&mut net, end, 1, 0));
        }
        [c, d].iter().for_each(|&end| net[end].close(end.ep));
    }
    assert!(sink.0 > 50, "only {} endpoints failed", sink.0);
    net.send(a, 0..100);
    net.expect(b, 0..100);
}

fn in_directory(directory: &[u8]) -> Net {
    Net::new(Caps::empty(), &[("POSIX_DIR", str::from_utf8(directory).unwrap())], false)
}

fn a_directory_joins_two_network_namespaces_and_is_left_empty() {
    let mut net = Net::new(Caps::empty(), &[], false);
    let elsewhere = net[Net::FIRST].contact.clone();
    netns::enter().unwrap_or_else(|why| skip(why));
    let here = net.add(false);
    assert_names(&net.start_connect(here, &elsewhere).unwrap_err(), &["UCX_POSIX_DIR"]);

    let directory = std::env::temp_dir().join(format!("rucx-test-{}", std::process::id()));
    fs::create_dir(&directory).unwrap();
    let mut peer = Process::spawn(|link: &mut Link| {
        netns::enter().unwrap();
        let mut net = in_directory(&link.recv());
        let end = net.connect_over(link, true);
        net.send(end, 0..50);
        net.note(link);
    });
    peer.link.send(directory.as_os_str().as_encoded_bytes());
    let mut net = in_directory(directory.as_os_str().as_encoded_bytes());
    let end = net.connect_over(&mut peer.link, false);
    net.expect(end, 0..50);
    peer.kill();
    net.failure(end);
    drop(net);
    fs::remove_dir(&directory).expect("no socket is left");
}

fn another_host_name_is_another_host() {
    let mut net = Net::new(Caps::empty(), &[], false);
    let elsewhere = net[Net::FIRST].contact.clone();
    unshare(CloneFlags::CLONE_NEWUTS).unwrap_or_else(|errno| skip(errno));
    sethostname("another-host").unwrap();
    let here = net.add(false);
    assert_names(&net.start_connect(here, &elsewhere).unwrap_err(), &["another host"]);
}

fn another_user_cannot_attach() {
    let mut net = Net::new(Caps::empty(), &[], false);
    let contact = net[Net::FIRST].contact.clone();
    seteuid(Uid::from_raw(54321)).unwrap_or_else(|_| skip("only root can be another user"));
    let a = net.add(false);
    let (call, mut stranger) = (net.start_connect(a, &contact).unwrap(), knock(&contact));
    seteuid(Uid::from_raw(0)).unwrap();
    assert_names(&net.connected(call).unwrap_err(), &["another user"]);
    net.linger();
    let mut refusal = Vec::new();
    stranger.read_to_end(&mut refusal).unwrap();
    assert_eq!(refusal[16], libc::EACCES as u8);
}

/// Keeps more descriptors in flight than this process may have, until the result is dropped.
fn clog() -> (UnixStream, UnixStream) {
    let ((near, far), null) = (UnixStream::pair().unwrap(), fs::File::open("/dev/null").unwrap());
    let copies = [null.as_raw_fd(); 250];
    let (byte, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&copies)]);
    let send = || sendmsg::<()>(near.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None);
    if [send(), send()] != [Ok(1), Err(nix::Error::ETOOMANYREFS)] {
        skip("the limit on descriptors in flight cannot be reached on demand");
    }
    (near, far)
}

fn a_users_descriptors_in_flight_only_delay_a_connect() {
    let mut peer = Process::spawn(|link: &mut Link| {
        setrlimit(RLIMIT_NOFILE, 200, getrlimit(RLIMIT_NOFILE).unwrap().1).unwrap();
        let _only_root_is_exempt = seteuid(Uid::from_raw(54321));
        let mut net = Net::new(Caps::empty(), &[], false);
        net.connect_over(link, false);
        link.send(&net[Net::FIRST].contact.to_bytes());
        net.note(link);
    });
    let _only_root_is_exempt = seteuid(Uid::from_raw(54321));
    setrlimit(RLIMIT_NOFILE, 200, getrlimit(RLIMIT_NOFILE).unwrap().1).unwrap();
    let mut net = Net::new(Caps::empty(), &[], false);
    let a = net.connect_over(&mut peer.link, true);
    let contact = Contact::from_bytes(&peer.link.recv());
    // First the call cannot leave, and then its answer.
    for early in [true, false] {
        peer.pause();
        let before = early.then(clog);
        let call = net.start_connect(a, &contact).unwrap();
        let clog = before.unwrap_or_else(clog);
        peer.resume();
        net.linger();
        assert!(matches!(net.seen(a).eps[&call.ep], State::Connecting));
        drop(clog);
        net.connected(call).unwrap();
    }
}

fn sockets() -> usize {
    descriptors().iter().filter(|(_, what)| what.starts_with("socket:")).count()
}

fn calls_that_cross_or_meet_a_close_leave_one_socket() {
    let (mut net, a, b) = Net::apart();
    let (with_one, contacts) = (sockets(), [a, b].map(|end| net[end].contact.clone()));
    let mut open = vec![a, b];
    for round in 0..200 {
        // The calls meet a socket that is about to close, or none.
        open.drain(..).for_each(|end| net[end].close(end.ep));
        if round % 3 == 0 {
            net.until("the unused socket to close", |_| (sockets() == with_one - 2).then_some(()));
        }
        let calls = [(a, 1), (b, 0)].map(|(from, to)| net.start_connect(from, &contacts[to]));
        for (call, to) in calls.into_iter().zip([b, a]) {
            let (from, to) = (net.connected(call.unwrap()).unwrap(), net.accepted(to));
            net.send(from, [round]);
            net.expect(to, [round]);
            open.extend([from, to]);
        }
        net.until("one socket", |_| (sockets() == with_one).then_some(()));
    }
}

fn more_calls_than_a_socket_holds_all_connect() {
    let mut peer = Process::spawn(|link: &mut Link| {
        let mut net = Net::new(Caps::empty(), &[], false);
        net.connect_over(link, false);
        link.send(&net[Net::FIRST].contact.to_bytes());
        net.note(link);
    });
    let mut net = Net::new(Caps::empty(), &[], false);
    let a = net.connect_over(&mut peer.link, true);
    let (contact, before) = (Contact::from_bytes(&peer.link.recv()), descriptors().len());
    peer.pause();
    let calls: Vec<_> = (0..700).map(|_| net.start_connect(a, &contact).unwrap()).collect();
    assert_eq!(descriptors().len(), before);
    peer.resume();
    calls.iter().for_each(|&call| _ = net.connected(call).unwrap());
    assert_eq!(descriptors().len(), before);
    peer.kill();
    calls.iter().for_each(|&call| _ = net.failure(call));
}

fn a_sleeper_whose_socket_is_out_of_reach_still_wakes() {
    let (mut net, a, b) = Net::apart();
    fs::remove_file(socket_file(&net[b].contact, net[b].contact.identity.id)).unwrap();
    for number in 0..20 {
        net.until("a sleep", |net| {
            (net[b].arm() == Armed::Yes && !net[b].wants_control()).then_some(())
        });
        net.try_send(a, number).unwrap();
        net.drive("a wakeup", |_| false, |net| net[b].wants_control().then_some(()));
        net.expect(b, [number]);
    }
}

fn a_worker_that_leaves_a_living_process_is_missed_after_its_last_message() {
    let mut peer = Process::spawn(|link: &mut Link| {
        let mut net = Net::new(Caps::empty(), &[], false);
        let leaving = net.connect_over(link, false);
        let (staying, contact) = (net.add(false), Contact::from_bytes(&link.recv()));
        let staying = net.start_connect(staying, &contact).unwrap();
        net.connected(staying).unwrap();
        link.send(&net[leaving].contact.to_bytes());
        bulk(&mut net, leaving, 1, 9).unwrap();
        net.remove(leaving);
        link.send(b"left");
        net.send(staying, 0..10);
        net.note(link);
    });
    let mut net = Net::new(Caps::empty(), &[], false);
    let left = net.connect_over(&mut peer.link, true);
    peer.link.send(&net[left].contact.to_bytes());
    let (contact, _left) = (Contact::from_bytes(&peer.link.recv()), peer.link.recv());
    assert_same(&net.recv(left).data, &vec![9; net.attr.limits.am_bcopy], "the last message");
    assert_eq!(net.failure(left).status(), Status::ConnectionReset);
    let call = net.start_connect(left, &contact).unwrap();
    assert_eq!(net.connected(call).unwrap_err().status(), Status::Unreachable);
    let stayed = net.accepted(left);
    net.expect(stayed, 0..10);
}

fn the_key_of_a_released_allocation_maps_nothing() {
    let net = Net::new(Caps::empty(), &[], false);
    let md = &*net[Net::FIRST].md;
    let key = md.allocate(4096, None, Access::all()).unwrap().key().to_vec();
    assert_eq!(md.unpack(&key).unwrap_err().status(), Status::RemoteAccess);
    let _with_the_same_descriptor = md.allocate(4096, None, Access::all()).unwrap();
    assert_eq!(md.unpack(&key).unwrap_err().status(), Status::RemoteAccess);

    // Now its segment stays, and a peer that had mapped it must not reach what comes next.
    let released = md.allocate(4096, None, Access::all()).unwrap();
    let (key, address) = (released.key().to_vec(), released.address().addr() as u64);
    let window = md.unpack(&key).unwrap().window.unwrap();
    drop(released);
    assert_eq!(md.unpack(&key).unwrap_err().status(), Status::RemoteAccess);
    let next = md.allocate(4096, None, Access::all()).unwrap();
    window.target(address, 8).unwrap().copy_from(Span::from(&[1; 8][..]));
    let window = md.unpack(next.key()).unwrap().window.unwrap();
    assert_eq!(window.source(next.address().addr() as u64, 8).unwrap().to_vec(), [0; 8]);
}
