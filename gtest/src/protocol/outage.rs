//! The only link between two hosts goes down, and comes back.

use std::time::{Duration, Instant};

use ucp::{Endpoint, Request, Tag};

use super::site::{Extra, Site, blank, send};
use crate::harness::{Link, assert_same, netns, pattern, source};

cases![endpoints_and_connects_outlast_an_outage];

const WIRE: Extra<'_> = &[("NET_DEVICES", "wire")];
/// With these, probes and checks come as often in 4 s as by default in 80 s.
const HASTY: Extra<'_> = &[("KEEPALIVE_INTERVAL", "1s"), ("TCP_USER_TIMEOUT", "45s")];
const LEN: usize = 32 << 20;

fn endpoints_and_connects_outlast_an_outage() {
    outlast(Duration::from_secs(4), HASTY, |link| far_host(link, HASTY));
}

fn plug_in(host: u8, extra: Extra<'_>) -> Site {
    netns::ip(&format!("address add 192.0.2.{host}/24 dev wire; link set wire up"));
    netns::await_carrier("wire");
    Site::new(&[WIRE, extra].concat())
}

/// Waits for longer than the kernel pauses between two resends.
#[track_caller]
fn ok<T, B>(site: &mut Site, on: &Endpoint, mut request: Request<T, B>) -> (T, B) {
    let done = site.worker(on.handle()).wait_timeout(&mut request, Duration::from_secs(130));
    done.expect("a request is stuck").into_result().unwrap()
}

pub fn far_host(link: &mut Link, extra: Extra<'_>) {
    netns::become_second_host(link);
    let mut site = plug_in(2, extra);
    let own = site.add();
    let (busy, _idle) = (site.meet(&own, link), site.meet(&own, link));
    link.send(&own.address().unwrap());
    // The other end is down now, so this one has no carrier.
    let late = own.connect(&link.recv()).unwrap();
    ok(&mut site, &late, send(&late, 3));
    let (_, got) = ok(&mut site, &busy, busy.stream_recv_all(blank(LEN)));
    assert_same(&got, &pattern(1, LEN), "the stream");
    for tag in [1, 2] {
        ok(&mut site, &busy, own.tag_recv(Tag(tag), blank(2)));
    }
    assert!(site.failures.borrow().is_empty(), "{:?}", site.failures.borrow());
    link.send(b"received");
    link.recv();
}

/// Takes the link down under a busy endpoint and an idle one, while each host makes a new one.
pub fn outlast(outage: Duration, extra: Extra<'_>, far_host: fn(&mut Link)) {
    let mut peer = netns::second_host(&["wire"], far_host);
    let mut site = plug_in(1, extra);
    let [first, second, caller, called] = [(); 4].map(|()| site.add());
    let (busy, idle) = (site.meet(&first, &mut peer.link), site.meet(&second, &mut peer.link));
    let address = peer.link.recv();
    let streamed = busy.stream_send(source(pattern(1, LEN)));
    site.step();
    netns::ip("link set wire down");
    assert!(!streamed.is_done());
    peer.link.send(&called.address().unwrap());
    let late = caller.connect(&address).unwrap();
    let greeted = send(&late, 2);
    std::thread::sleep(outage);
    netns::ip("link set wire up");

    ok(&mut site, &busy, streamed);
    ok(&mut site, &idle, send(&idle, 1));
    ok(&mut site, &late, greeted);
    site.note(&mut peer.link);
    site.expect(&called, 3);
    assert!(site.failures.borrow().is_empty(), "{:?}", site.failures.borrow());

    peer.kill();
    let killed = Instant::now();
    site.failure(&idle);
    println!("a kill was noticed after {:?}", killed.elapsed());
    assert!(killed.elapsed() < Duration::from_secs(5));
}
