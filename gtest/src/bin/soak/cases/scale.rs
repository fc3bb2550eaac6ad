//! Many processes, many endpoints, and many connections one after another.

use std::time::Instant;

use ucp::{Endpoint, Handle, Tag, Worker};

use super::{
    mib,
    site::{Site, context},
    sized, sleep_for,
};
use crate::harness::{
    Link, Process, assert_same, cap_memory, config, descriptors, heap, needs_descriptors, pattern,
    peak_resident, resident,
};

cases![processes_talk_all_to_all, one_worker_has_many_endpoints, connections_come_and_go];

fn processes() -> usize {
    sized(128, 12)
}

/// Sends a short and a long message to every other process, all at once.
fn rank(link: &mut Link) {
    let mut worker = Worker::new(&context(&[])).unwrap();
    link.send(&worker.address().unwrap());
    let addresses: Vec<_> = (0..processes()).map(|_| link.recv()).collect();
    let own = usize::from(link.recv()[0]);
    let others = || (0..processes()).filter(move |&other| other != own);
    let message = |from: usize, to: usize, len: usize| {
        let name = (from << 48 | to << 32 | len) as u64;
        (Tag(name), pattern(name, len))
    };
    let (mut endpoints, mut sends) = (Vec::new(), Vec::new());
    for other in others() {
        let endpoint = worker.connect(&addresses[other]).unwrap();
        for (tag, bytes) in [8, 40_000].map(|len| message(own, other, len)) {
            sends.push(endpoint.tag_send(tag, bytes));
        }
        endpoints.push(endpoint);
    }
    for (tag, bytes) in others().flat_map(|it| [8, 40_000].map(|len| message(it, own, len))) {
        let received = worker.tag_recv(tag, vec![0; bytes.len()]);
        assert_same(&sleep_for(&mut worker, received).1, &bytes, format_args!("{tag:x?}"));
    }
    sends.into_iter().for_each(|sent| _ = sleep_for(&mut worker, sent));
    for endpoint in &endpoints {
        let lanes = endpoint.info().unwrap().lanes;
        assert!(lanes.iter().any(|lane| lane.transport == config().transport), "{lanes:?}");
    }
    assert_eq!(worker.info().unwrap().connections, processes() - 1);
    link.send(
        format!("{} and {} descriptors", mib(peak_resident()), descriptors().len()).as_bytes(),
    );
    link.recv();
}

pub fn processes_talk_all_to_all() {
    cap_memory(512 << 20);
    let mut ranks: Vec<_> = (0..processes()).map(|_| Process::spawn(rank)).collect();
    let addresses: Vec<_> = ranks.iter_mut().map(|rank| rank.link.recv()).collect();
    for rank in &mut ranks {
        addresses.iter().for_each(|address| rank.link.send(address));
    }
    let start = Instant::now();
    (0..).zip(&mut ranks).for_each(|(number, rank)| rank.link.send(&[number]));
    let reports: Vec<_> = ranks.iter_mut().map(|rank| rank.link.recv()).collect();
    let (time, first) = (start.elapsed(), String::from_utf8_lossy(&reports[0]));
    println!("{} processes were done in {time:.1?}; the first had {first}", processes());
    ranks.iter_mut().for_each(|rank| rank.link.send(b"leave"));
    ranks.into_iter().for_each(|rank| rank.join(|| false));
}

const HOSTS: usize = 20;

/// The workers in each of the hub's peer processes, and the endpoints to each. A verbs worker pins
/// megabytes, so there the endpoints lead to fewer of them.
fn spokes() -> (usize, usize) {
    if config().profile.is_some() { (sized(5, 1), sized(100, 10)) } else { (sized(500, 10), 1) }
}

/// Has workers that return what comes on each stream from the hub.
fn host(link: &mut Link) {
    let (hub, context) = (link.recv(), context(&[]));
    let mut workers: Vec<_> = (0..spokes().0).map(|_| Worker::new(&context).unwrap()).collect();
    workers.iter().for_each(|worker| link.send(&worker.address().unwrap()));
    link.recv();
    let mut endpoints = Vec::new();
    for worker in &mut workers {
        for _ in 0..spokes().1 {
            let endpoint = worker.connect(&hub).unwrap();
            let word = sleep_for(worker, endpoint.stream_recv_all(vec![0; 8])).1;
            sleep_for(worker, endpoint.stream_send(word));
            endpoints.push(endpoint);
        }
    }
    link.recv();
}

fn one_worker_has_many_endpoints() {
    let (workers, each) = spokes();
    let count = HOSTS * workers * each;
    cap_memory(1 << 30);
    needs_descriptors(30 * workers + 200);
    // Of so many hang-ups at once, datagrams lose some. An unused connection then ends by timeout.
    let mut hub = Worker::new(&context(&[("UD_TIMEOUT", "15s")])).unwrap();
    let mut hosts = [(); HOSTS].map(|()| Process::spawn(host));
    hosts.iter_mut().for_each(|host| host.link.send(&hub.address().unwrap()));
    let addresses_of = |host: &mut Process| (0..workers).map(|_| host.link.recv()).collect();
    let addresses: Vec<Vec<_>> = hosts.iter_mut().map(addresses_of).collect();
    let (start, before, files) = (Instant::now(), resident(), descriptors().len());

    let all = addresses.iter().flatten().flat_map(|it| std::iter::repeat_n(it, each));
    let endpoints: Vec<_> = all.map(|address| hub.connect(address).unwrap()).collect();
    let post = |(number, endpoint): (usize, &Endpoint)| {
        (endpoint.stream_send(number.to_le_bytes().to_vec()), endpoint.stream_recv_all(vec![0; 8]))
    };
    let requests: Vec<_> = endpoints.iter().enumerate().map(post).collect();
    hosts.iter_mut().for_each(|host| host.link.send(b"answer"));
    for (number, (sent, answer)) in requests.into_iter().enumerate() {
        sleep_for(&mut hub, sent);
        assert_eq!(sleep_for(&mut hub, answer).1, number.to_le_bytes());
    }
    assert_eq!((endpoints.len(), hub.info().unwrap().connections), (count, HOSTS * workers));
    let (grown, files) = (resident() - before, descriptors().len() - files);
    println!(
        "{count} endpoints to {} workers answered in {:.1?}",
        HOSTS * workers,
        start.elapsed()
    );
    println!("they took {} and {files} descriptors", mib(grown));

    let closes: Vec<_> = endpoints.into_iter().map(Endpoint::close).collect();
    closes.into_iter().for_each(|closed| sleep_for(&mut hub, closed).0);
    hosts.iter_mut().for_each(|host| host.link.send(b"leave"));
    hosts.into_iter().for_each(|host| host.join(|| hub.progress() > 0));
    let (mut site, own) = (Site::new(&[]), hub.handle());
    site.put(hub);
    site.until("the connections to end", || (own.info().unwrap().connections == 0).then_some(()));
}

/// Both ends are in this process. In each round every client makes a new connection to the server,
/// by address or through its listener, sends on it and closes it.
fn connections_come_and_go() {
    cap_memory(2 << 30);
    let (mut site, rounds) = (Site::new(&[]), sized(2000, 20));
    let (server, clients) =
        (site.add(), (0..sized(50, 10)).map(|_| site.add()).collect::<Vec<_>>());
    let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let cycle = |site: &mut Site, round: usize| {
        let (address, dials) = (server.address().unwrap(), round % 2 == 1);
        let connect =
            |it: &Handle| if dials { it.dial(listener.address()) } else { it.connect(&address) };
        let near: Vec<_> = clients.iter().map(|it| connect(it).unwrap()).collect();
        let sends: Vec<_> = (0..)
            .zip(&near)
            .map(|(tag, it)| it.tag_send(Tag(tag), round.to_le_bytes().to_vec()))
            .collect();
        let accept = |_| server.accept(site.until("a client", || listener.try_incoming())).unwrap();
        let far: Vec<_> = near.iter().filter(|_| dials).map(accept).collect();
        for (tag, sent) in (0..).zip(sends) {
            assert_eq!(site.ok(server.tag_recv(Tag(tag), vec![0; 8])).1, round.to_le_bytes());
            site.ok(sent);
        }
        let close = if round % 8 < 6 { Endpoint::close } else { Endpoint::abort };
        site.all_ok(near.into_iter().map(close).collect::<Vec<_>>());
        site.all_ok(far.into_iter().map(Endpoint::close).collect::<Vec<_>>());
        for worker in clients.iter().chain([&server]) {
            site.until("connections to end", || {
                (worker.info().unwrap().connections == 0).then_some(())
            });
        }
        site.failures.borrow_mut().clear();
    };
    let (start, cycles) = (Instant::now(), rounds * clients.len());
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    let [early, late] = [0..rounds / 2, rounds / 2..rounds].map(|numbers| {
        numbers.for_each(|round| cycle(&mut site, round));
        // A transport may keep a socket until it has seen the other side hang up.
        (0..20).for_each(|_| site.linger());
        (heap(), resident(), descriptors().len(), mappings())
    });
    println!("{cycles} cycles in {:.1?}", start.elapsed());
    for (when, (heap, bytes, files, mappings)) in [("half way", early), ("at the end", late)] {
        let (heap, bytes) = (heap >> 10, bytes >> 10);
        println!(
            "{when}: {heap} KiB of heap, {bytes} KiB resident, {files} descriptors, {mappings} shared mappings"
        );
    }
    // Pools are still filling, and so is each datagram interface's list of its last 1,024 connects.
    assert!(late.0 <= early.0 + sized(2 << 20, 32 << 20), "the heap has grown");
    // How much of a pooled buffer is resident depends on where the allocator has found it.
    assert!(late.1 <= early.1 + sized(16 << 20, 32 << 20), "the resident set has grown");
    site.until("descriptors and mappings to be as few as half way", || {
        (descriptors().len() <= early.2 && mappings() <= early.3).then_some(())
    });
}
