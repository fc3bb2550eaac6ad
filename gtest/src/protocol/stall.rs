//! Peers that are stopped in mid-transfer, beside a healthy one.

use ucp::Tag;

use super::site::{LARGE, Site, blank, data, needs_eager_tags};
use crate::harness::{Link, Process, config};

cases![stopped_peers_do_not_hold_up_a_healthy_one];

const STOPPED: usize = 20;
const WARM_UP: usize = 600;
const FLOOD: usize = 1000;

fn receive_a_flood(link: &mut Link) {
    let (mut site, endpoint) = Site::over(link, &[]);
    for count in [WARM_UP, FLOOD] {
        let receives = (0..count).map(|_| endpoint.handle().tag_recv(Tag(1), blank(8)));
        site.all_ok(receives.collect::<Vec<_>>());
        link.send(b"received");
        link.recv();
    }
}

fn stopped_peers_do_not_hold_up_a_healthy_one() {
    needs_eager_tags();
    config().devices();
    let mut peers = [(); STOPPED].map(|()| Process::spawn(receive_a_flood));
    let mut site = Site::new(&[]);
    let own = site.add();
    let endpoints = peers.each_mut().map(|peer| site.meet(&own, &mut peer.link));
    let mut sends = Vec::new();
    for (peer, endpoint) in peers.iter_mut().zip(&endpoints) {
        // This opens any window that starts small.
        site.all_ok((0..WARM_UP).map(|_| endpoint.tag_send(Tag(1), data(8))));
        site.note(&mut peer.link);
        peer.pause();
        sends.extend((0..FLOOD).map(|_| endpoint.tag_send(Tag(1), data(8))));
    }
    site.linger();

    let healthy = site.add();
    let (near, far) = site.join(&own, &healthy);
    site.passes(&near, &far);
    site.passes(&far, &near);
    let sent = near.tag_send(Tag(LARGE as u64), data(LARGE));
    site.expect(&healthy, LARGE);
    site.ok(sent);

    for peer in &mut peers {
        peer.resume();
        peer.link.send(b"go on");
    }
    site.all_ok(sends);
    for mut peer in peers {
        site.note(&mut peer.link);
    }
}
