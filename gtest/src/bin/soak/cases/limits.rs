//! A peer that goes past each of the large limits in `docs/security.md`, under a cap on memory.

use ucp::{Am, AmId, Atomic, Endpoint, Region, Rights, Status, Tag};

use super::site::Site;
use crate::harness::{Process, cap_memory, full_scale, skip};

cases![
    too_many_messages_fail_their_sender,
    too_many_bytes_past_the_budget_fail_their_sender,
    too_many_unread_answers_fail_their_asker,
    too_many_channels_fail_their_opener,
];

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

fn too_many_messages_fail_their_sender() {
    needs_full_scale();
    cap_memory(2 << 30);
    let (site, endpoint, peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        while site.wait(endpoint.tag_send(Tag(1), "")).result.is_ok() {}
    });
    is_cut_off(site, &endpoint, peer, "16,777,216");
}

/// No budget holds back the header of an active message.
fn too_many_bytes_past_the_budget_fail_their_sender() {
    needs_full_scale();
    cap_memory(3 << 30);
    let (mut site, endpoint, mut peer) = Site::with_process(&[("MAX_UNEXPECTED", "1M")], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        link.recv();
        while site.wait(endpoint.am_send(AmId(1), &[0; Am::MAX_HEADER], "")).result.is_ok() {}
        link.send(b"refused");
    });
    site.worker(endpoint.handle()).on_am(AmId(1), |_, _| ());
    peer.link.send(b"the owner is away");
    peer.link.recv();
    is_cut_off(site, &endpoint, peer, "UCX_MAX_UNEXPECTED");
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
