//! Puts into and gets from the ordinary memory of a local peer that makes no calls.

use std::{fs::File, os::unix::fs::FileExt};

use ucp::{Atomic, Endpoint, Region, RemoteRegion, Rights, Status};

use super::site::{Site, needs_host_memory};
use crate::harness::{Link, Process, assert_same, pattern};

cases![
    a_put_needs_nothing_of_a_peer_that_only_watches,
    puts_keep_their_order_whichever_way_they_go,
    a_flood_goes_through_the_ring,
    a_stale_key_is_refused,
    a_batch_of_gets_goes_on_while_the_peer_has_no_processor,
];

const LEN: usize = 100_000;

struct Watched {
    site: Site,
    endpoint: Endpoint,
    peer: Process,
    remote: RemoteRegion,
    address: u64,
}

fn watch(link: &mut Link) {
    let (_site, endpoint) = Site::over(link, &[]);
    let memory = vec![0_u8; LEN];
    link.send(&memory.as_ptr().addr().to_le_bytes());
    let region = Region::map(endpoint.handle().context(), memory, Rights::all()).unwrap();
    link.send(region.key());
    link.recv();
    let _kept = region.unmap();
    link.send(b"unmapped");
    link.recv();
}

impl Watched {
    /// A peer whose memory the last put has reached by itself.
    fn new() -> Self {
        needs_host_memory("the kernel copies only between host buffers");
        let (site, endpoint, mut peer) = Site::with_process(&[], watch);
        let address = u64::from_le_bytes(peer.link.recv().try_into().unwrap());
        let remote = endpoint.import(&peer.link.recv()).unwrap();
        let mut watched = Self { site, endpoint, peer, remote, address };
        watched.await_bypass();
        watched
    }

    fn await_bypass(&mut self) {
        let is_direct = (1..200).any(|value| {
            self.site.linger();
            self.peer.pause();
            self.put(value);
            let has_landed = self.word() == value;
            self.peer.resume();
            has_landed
        });
        assert!(is_direct, "every put waits for the peer's process");
    }

    fn put(&mut self, value: u64) {
        self.site.ok(self.remote.put(0, value.to_ne_bytes().to_vec()));
    }

    fn read(&self, into: &mut [u8]) {
        let memory = File::open(format!("/proc/{}/mem", self.peer.pid())).unwrap();
        memory.read_exact_at(into, self.address).unwrap();
    }

    fn word(&self) -> u64 {
        let mut word = [0; 8];
        self.read(&mut word);
        u64::from_ne_bytes(word)
    }
}

fn a_put_needs_nothing_of_a_peer_that_only_watches() {
    let mut it = Watched::new();
    it.peer.pause();
    for len in [8, 9, 4096, LEN] {
        it.site.ok(it.remote.put(0, pattern(len as u64, len)));
        it.endpoint.handle().fence();
        let mut found = vec![0; len];
        it.read(&mut found);
        assert_same(&found, &pattern(len as u64, len), "a put");
    }
    it.peer.resume();
}

fn puts_keep_their_order_whichever_way_they_go() {
    let mut it = Watched::new();
    for fetches in [false, true] {
        it.put(1000);
        it.peer.pause();
        // These wait in the ring, and the put behind them must not get there first.
        let read = fetches.then(|| it.remote.get(0, vec![0; 8]));
        let added = (!fetches).then(|| it.remote.update(0, Atomic::Add(5_u64)));
        let put = it.remote.put(0, 2000_u64.to_ne_bytes().to_vec());
        it.site.linger();
        assert_eq!(it.word(), 1000);
        it.peer.resume();
        it.site.all_ok(added);
        it.site.ok(put);
        it.site.ok(it.endpoint.flush());
        assert!(read.is_none_or(|read| it.site.ok(read).1 == 1000_u64.to_ne_bytes()));
        assert_eq!(it.word(), 2000);
        it.await_bypass();
    }
}

fn a_flood_goes_through_the_ring() {
    let mut it = Watched::new();
    it.peer.pause();
    let values = 1000..3000_u64;
    let puts: Vec<_> = values.map(|value| it.remote.put(0, value.to_ne_bytes().to_vec())).collect();
    assert!((1000..2999).contains(&it.word()), "each put took system calls");
    it.peer.resume();
    it.site.all_ok(puts);
    it.site.ok(it.endpoint.flush());
    assert_eq!(it.word(), 2999);
}

fn a_stale_key_is_refused() {
    let mut it = Watched::new();
    it.put(1000);
    it.site.ok(it.endpoint.flush());
    it.peer.link.send(b"unmap");
    it.peer.link.recv();
    it.put(2000);
    let flushed = it.site.wait(it.endpoint.flush()).result;
    assert_eq!((flushed.unwrap_err().status(), it.word()), (Status::RemoteAccess, 1000));
}

fn a_batch_of_gets_goes_on_while_the_peer_has_no_processor() {
    let (mut it, bytes) = (Watched::new(), pattern(7, LEN));
    it.site.ok(it.remote.put(0, bytes.clone()));
    it.site.ok(it.endpoint.flush());
    it.peer.pause();
    let mut gets: Vec<_> = (0..100).map(|at| it.remote.get(at as u64, vec![0; LEN - at])).collect();
    it.site.until("the last get ends", || gets[99].is_done().then_some(()));
    assert!(!gets[0].is_done(), "the peer was asked for nothing");

    // A get behind a put stays there, since the put waits in the ring.
    let put = it.remote.put(100, vec![9; 8]);
    let behind = it.remote.get(100, vec![0; LEN - 100]);
    it.site.linger();
    it.peer.resume();
    for (at, get) in gets.drain(..).enumerate() {
        assert_same(&it.site.ok(get).1[108 - at..], &bytes[108..], "a get");
    }
    it.site.ok(put);
    assert_eq!(it.site.ok(behind).1[..8], [9; 8]);

    it.site.ok(it.endpoint.flush());
    it.peer.link.send(b"unmap");
    it.peer.link.recv();
    it.peer.pause();
    let stale: Vec<_> = (0..40).map(|_| it.remote.get(0, vec![0; LEN])).collect();
    it.site.linger();
    it.peer.resume();
    for done in stale.into_iter().map(|get| it.site.wait(get)) {
        assert_eq!(done.result.unwrap_err().status(), Status::RemoteAccess);
        assert!(done.buf.iter().all(|&byte| byte == 0));
    }
}
