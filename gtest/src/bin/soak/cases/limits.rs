//! A peer that goes past each of the large limits in `docs/faults.md`, under a cap on memory.

use ucp::{Atomic, Endpoint, Region, Rights, Status};

use super::site::Site;
use crate::harness::{Process, cap_memory, full_scale, skip};

cases![millions_of_unanswered_requests_wait_their_turn, too_many_channels_fail_their_opener,];

fn needs_full_scale() {
    if !full_scale() {
        skip("it takes gigabytes, so only a full run has it");
    }
}

/// Checks that the peer alone is cut off, with the limit as the cause.
fn is_cut_off(mut site: Site, endpoint: &Endpoint, peer: Process, limit: &str) {
    let error = site.failure(endpoint);
    println!("{error}");
    assert!(error.status() == Status::Protocol && error.to_string().contains(limit));
    peer.kill();
    let other = site.add();
    let (near, far) = site.join(endpoint.handle(), &other);
    site.passes(&far, &near);
}

fn millions_of_unanswered_requests_wait_their_turn() {
    const COUNT: u64 = 5_000_000;
    needs_full_scale();
    cap_memory(4 << 30);
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        // With no stand-in and no progress call, nobody reads the answers.
        let (mut site, endpoint) = Site::over(link, &[("ASYNC_PROGRESS", "wireup")]);
        let remote = endpoint.import(&link.recv()).unwrap();
        (0..COUNT).for_each(|_| drop(remote.fetch(0, Atomic::Add(1_u64))));
        assert_eq!(site.ok(remote.fetch(0, Atomic::Add(0_u64))).0, COUNT);
        link.send(b"done");
    });
    let region = Region::map(endpoint.handle().context(), vec![0; 8], Rights::all()).unwrap();
    peer.link.send(region.key());
    site.note(&mut peer.link);
    peer.join(|| site.step());
}

fn too_many_channels_fail_their_opener() {
    needs_full_scale();
    cap_memory(2 << 30);
    let (site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (_site, endpoint) = Site::over(link, &[]);
        let (own, address) = (endpoint.handle(), link.recv());
        let open = || own.connect(&address).ok().inspect(|it| drop(it.stream_send("x")));
        let _open: Vec<_> = std::iter::from_fn(open).take(1_100_000).collect();
        link.recv();
    });
    peer.link.send(&endpoint.handle().address().unwrap());
    is_cut_off(site, &endpoint, peer, "1,048,576");
}
