//! Striping over several devices.

use ucp::{Endpoint, Protocol, Role};

use super::{
    site::{LARGE, Site, context, send, sizes},
    spy::Spy,
};
use crate::harness::{config, netns, skip};

cases![
    two_verbs_devices_share_a_transfer,
    rails_listed_in_opposite_order_are_agreed_on,
    two_veth_links_each_carry_a_fair_share
];

fn rails(endpoint: &Endpoint) -> Vec<String> {
    let lanes = endpoint.info().unwrap().lanes.into_iter();
    let mut rails: Vec<_> = lanes.filter(|it| it.role == Role::Rndv).map(|it| it.device).collect();
    rails.sort();
    rails
}

fn two_verbs_devices_share_a_transfer() {
    let devices = config().devices();
    if config().profile.is_none() || devices.len() < 2 {
        skip("it has no two verbs devices");
    }
    let list = format!("lo,{}", devices[..2].join(","));
    for (most, scheme) in [(2, "auto"), (2, "get_zcopy"), (2, "put_zcopy"), (1, "auto")] {
        let limit = most.to_string();
        let extra = [("NET_DEVICES", &*list), ("MAX_RNDV_RAILS", &limit), ("RNDV_SCHEME", scheme)];
        let (mut site, spy) = (Site::new(&extra), Spy::default());
        let (a, b) = (site.add_in(&spy.context(&extra)), site.add());
        let (ab, ba) = site.join(&a, &b);
        if ab.info().unwrap().protocols.pop().unwrap().protocol == Protocol::RendezvousCopy {
            skip("no GET_ZCOPY, and copies take one lane");
        }
        assert_eq!((rails(&ab).len(), rails(&ba).len()), (most, most), "{:?}", ab.info());
        for len in sizes(&ab).into_iter().chain([LARGE + 1]) {
            let sent = send(&ab, len);
            site.expect(&b, len);
            site.ok(sent);
        }
        let used = spy.account().made;
        assert!(rails(&ab).iter().all(|rail| used.contains(rail)), "{used:?}");
    }
}

fn rails_listed_in_opposite_order_are_agreed_on() {
    let devices = config().devices();
    if config().profile.is_none() || devices.len() < 2 {
        skip("it has no two verbs devices");
    }
    for lead in 0..4 {
        let mut site = Site::new(&[]);
        let [a, b] = [[0, 1], [1, 0]].map(|[first, second]| {
            let list = format!("lo,{},{}", devices[first], devices[second]);
            site.add_in(&context(&[("NET_DEVICES", &list)]))
        });
        let ab = a.connect(&b.address().unwrap()).unwrap();
        (0..lead).for_each(|_| _ = site.step());
        let ba = b.connect(&a.address().unwrap()).unwrap();
        site.passes(&ab, &ba);
        site.passes(&ba, &ab);
        assert_eq!(ab.info().unwrap().lanes, ba.info().unwrap().lanes);
        assert_eq!([a, b].map(|it| it.info().unwrap().connections), [1, 1]);
    }
}

const LINKS: [(&str, &str); 2] = [("rail0", "192.0.2"), ("rail1", "198.51.100")];
const OVER_LINKS: &[(&str, &str)] = &[("NET_DEVICES", "rail0,rail1")];

/// Brings up this side's ends, and waits until the other side has done the same.
fn raise_links(host: u8) {
    for (name, subnet) in LINKS {
        netns::ip(&format!("address add {subnet}.{host}/24 dev {name}; link set {name} up"));
    }
    LINKS.iter().for_each(|(name, _)| netns::await_carrier(name));
}

fn bytes_received(link: &str) -> usize {
    let table = std::fs::read_to_string("/proc/net/dev").unwrap();
    let row = table.lines().find_map(|row| row.trim().strip_prefix(link)?.strip_prefix(':'));
    row.unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

fn two_veth_links_each_carry_a_fair_share() {
    const LEN: usize = 8 * LARGE;
    if config().name != "tcp" {
        skip("the links are for tcp over IPv4");
    }
    let mut peer = netns::second_host(&LINKS.map(|(name, _)| name), |link| {
        netns::become_second_host(link);
        raise_links(2);
        let (mut site, endpoint) = Site::over(link, OVER_LINKS);
        site.ok(send(&endpoint, LEN));
        // The links go with this namespace.
        site.note(link);
    });
    raise_links(1);
    let (mut site, endpoint) = Site::over(&mut peer.link, OVER_LINKS);
    assert_eq!(rails(&endpoint), ["rail0", "rail1"]);
    site.expect(endpoint.handle(), LEN);
    let shares = LINKS.map(|(name, _)| bytes_received(name) as f64 / LEN as f64);
    println!("the links carried {shares:.2?} of the message");
    assert!(shares.iter().all(|share| (0.35..0.65).contains(share)));
    peer.link.send(b"counted");
    peer.join(|| site.step());
}
