//! Two hosts, each a network namespace, that must find their one working path with no settings.

use std::net::SocketAddr;

use super::site::{Extra, LARGE, Site, send};
use crate::harness::{Link, netns};

cases![decoy_interfaces_are_passed_over, a_link_with_only_ipv6_serves];

/// Every interface there is one that the case has made.
const NO_SETTINGS: Extra<'_> = &[("TLS", "self,sm,tcp"), ("NET_DEVICES", "all")];

/// Meets the other host by address and through a listener, and checks that `wire` carries the data.
fn talk(link: &mut Link, server: &str, listens: bool) {
    netns::await_carrier("wire");
    let (mut site, by_address) = Site::over(link, NO_SETTINGS);
    let (own, server) = (by_address.handle().clone(), server.parse::<SocketAddr>().unwrap());
    let introduced = if listens {
        let listener = own.listen(server).unwrap();
        link.send(b"listening");
        own.accept(site.until("a client", || listener.try_incoming())).unwrap()
    } else {
        site.note(link);
        own.dial(server).unwrap()
    };
    for endpoint in [&by_address, &introduced] {
        let sent = send(endpoint, LARGE);
        site.expect(&own, LARGE);
        site.ok(sent);
        let lanes = endpoint.info().unwrap().lanes;
        assert!(!lanes.is_empty() && lanes.iter().all(|it| it.device == "wire"), "{lanes:?}");
    }
    link.send(b"done");
    site.note(link);
}

/// A bridge with the same address on both hosts, and a subnet whose link has no carrier.
fn among_decoys(link: &mut Link, host: u8) {
    netns::ip(&format!(
        "link add bridge0 type veth peer name inner; address add 172.17.0.1/16 dev bridge0;
         link set bridge0 up; link set inner up;
         link add dark type veth peer name unplugged; address add 10.0.0.{host}/24 dev dark;
         link set dark up; address add 192.0.2.{host}/24 dev wire; link set wire up"
    ));
    netns::await_carrier("bridge0");
    talk(link, "192.0.2.1:7000", host == 1);
}

fn decoy_interfaces_are_passed_over() {
    let mut peer = netns::second_host(&["wire"], |link| {
        netns::become_second_host(link);
        among_decoys(link, 2);
    });
    among_decoys(&mut peer.link, 1);
    peer.join(|| false);
}

fn without_ipv4(link: &mut Link, host: u8) {
    netns::ip(&format!(
        "-4 address flush dev lo; address add fd01::{host}/64 dev wire nodad; link set wire up"
    ));
    talk(link, "[fd01::1]:7000", host == 1);
}

fn a_link_with_only_ipv6_serves() {
    let mut peer = netns::second_host(&["wire"], |link| {
        netns::become_second_host(link);
        without_ipv4(link, 2);
    });
    without_ipv4(&mut peer.link, 1);
    peer.join(|| false);
}
