//! Links and peers that are away for a long time, under default settings.

use std::time::Duration;

use ucp::Tag;

use crate::{
    cases::{
        outage::{far_host, outlast},
        site::{Site, send},
    },
    harness::{config, skip},
};

cases![the_only_link_is_down_for_30_s, the_only_link_is_down_for_70_s, a_peer_is_stopped_for_70_s];

fn link_is_down_for(seconds: u64) {
    if config().transport != "tcp" {
        skip("has no link that a case can take down");
    }
    outlast(Duration::from_secs(seconds), &[], |link| far_host(link, &[]));
}

fn the_only_link_is_down_for_30_s() {
    link_is_down_for(30);
}

fn the_only_link_is_down_for_70_s() {
    link_is_down_for(70);
}

fn a_peer_is_stopped_for_70_s() {
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        link.recv();
        (0..1000).for_each(|len| site.expect(endpoint.handle(), len));
        site.ok(send(&endpoint, 1));
    });
    peer.pause();
    let sends: Vec<_> = (0..1000).map(|len| send(&endpoint, len)).collect();
    let answer = endpoint.handle().tag_recv(Tag(1), vec![0]);
    std::thread::sleep(Duration::from_secs(70));
    peer.resume();
    peer.link.send(b"go on");
    site.all_ok(sends);
    site.ok(answer);
    peer.join(|| site.step());
}
