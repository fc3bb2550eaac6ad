//! A peer that goes past each of the large limits in `docs/security.md`, under a cap on memory.

use ucp::{Atomic, Endpoint, Region, Rights, Status};

use super::site::Site;
use crate::harness::{Process, cap_memory, full_scale, skip};

cases![too_many_unread_answers_fail_their_asker, too_many_channels_fail_their_opener,];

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

fn too_many_unread_answers_fail_their_asker() {
    needs_full_scale();
    cap_memory(4 << 30);
    let (site, endpoint, mut peer) = Site::with_process(&[], |link| {
        // With no stand-in and no progress call, nobody reads the answers.
        let (_site, endpoint) = Site::over(link, &[("ASYNC_PROGRESS", "wireup")]);
        let remote = endpoint.import(&link.recv()).unwrap();
        for _ in 0..5_000_000 {
            drop(remote.fetch(0, Atomic::Add(1_u64)));
        }
        link.recv();
    });
    let region = Region::map(endpoint.handle().context(), vec![0; 8], Rights::all()).unwrap();
    peer.link.send(region.key());
    is_cut_off(site, &endpoint, peer, "4,194,304");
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
