//! Striping over several devices.

use ucp::{Endpoint, Protocol, Role};

use super::{
    site::{
        LARGE, Site, blank, context, data, mapped, needs_host_memory, needs_no_ipc, pair, payload,
        send, sizes,
    },
    spy::Spy,
};
use crate::harness::{assert_same, config, netns, skip, source};

cases![
    two_verbs_devices_share_a_transfer,
    rails_listed_in_opposite_order_are_agreed_on,
    long_accesses_on_two_verbs_devices_keep_their_order,
    two_veth_links_each_carry_a_fair_share,
    two_veth_links_share_a_copy_a_put_and_a_get,
];

fn rails(endpoint: &Endpoint) -> Vec<String> {
    let lanes = endpoint.info().unwrap().lanes.into_iter();
    let mut rails: Vec<_> = lanes.filter(|it| it.role == Role::Rndv).map(|it| it.device).collect();
    rails.sort();
    rails.dedup();
    rails
}

/// The devices for two rails of a verbs transport.
fn two_rails() -> String {
    let devices = config().devices();
    if config().profile.is_none() || devices.len() < 2 {
        skip("it has no two verbs devices");
    }
    let list = format!("lo,{}", devices[..2].join(","));
    let (_site, ab, _ba) = pair(&[("NET_DEVICES", &list)]);
    if ab.info().unwrap().protocols.pop().unwrap().protocol == Protocol::RendezvousCopy {
        skip("a transport without RDMA gets no further rails");
    }
    list
}

fn two_verbs_devices_share_a_transfer() {
    needs_no_ipc();
    let list = two_rails();
    for (most, scheme) in [(2, "auto"), (2, "get_zcopy"), (2, "put_zcopy"), (2, "am"), (1, "auto")]
    {
        let limit = most.to_string();
        let extra = [("NET_DEVICES", &*list), ("MAX_RNDV_RAILS", &limit), ("RNDV_SCHEME", scheme)];
        let (mut site, spy) = (Site::new(&extra), Spy::default());
        let (a, b) = (site.add_in(&spy.context(&extra)), site.add());
        let (ab, ba) = site.join(&a, &b);
        assert_eq!((rails(&ab).len(), rails(&ba).len()), (most, most), "{:?}", ab.info());
        for len in sizes(&ab).into_iter().chain([LARGE + 1]) {
            let sent = send(&ab, len);
            site.expect(&b, len);
            site.ok(sent);
        }
        let used = spy.account().made;
        // Nobody writes into a peer's GPU buffer, so that scheme copies.
        let copies = scheme == "am" || (scheme == "put_zcopy" && config().has_gpu());
        assert!(copies || rails(&ab).iter().all(|rail| used.contains(rail)), "{used:?}");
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

fn long_accesses_on_two_verbs_devices_keep_their_order() {
    let list = two_rails();
    let mut site = Site::new(&[("NET_DEVICES", &list), ("MAX_RNDV_RAILS", "2")]);
    let (a, b) = (site.add(), site.add());
    let (ab, _ba) = site.join(&a, &b);
    site.ok(ab.flush());
    assert_eq!(rails(&ab).len(), 2);
    let region = mapped(&b, blank(LARGE));
    let (remote, mut seen) = (ab.import(region.key()).unwrap(), vec![0; LARGE]);
    for round in 1..=3 {
        // A message behind a fence proves all of the put, on whichever rail it went.
        let put = remote.put(0, source(vec![round; LARGE]));
        a.fence();
        let sent = send(&ab, 8);
        site.expect(&b, 8);
        region.read(0, &mut seen).unwrap();
        assert_same(&seen, &vec![round; LARGE], "the put");
        site.ok(put);
        site.ok(sent);

        let put = remote.put(0, data(LARGE));
        a.fence();
        let got = site.wait(remote.get(0, blank(LARGE))).into_result().unwrap().1;
        assert_same(&got, &payload(LARGE), "the get");
        site.ok(put);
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

/// In both directions.
fn bytes_carried(link: &str) -> usize {
    let table = std::fs::read_to_string("/proc/net/dev").unwrap();
    let row = table.lines().find_map(|row| row.trim().strip_prefix(link)?.strip_prefix(':'));
    row.unwrap().split_whitespace().step_by(8).map(|it| it.parse::<usize>().unwrap()).sum()
}

fn two_veth_links_each_carry_a_fair_share() {
    const LEN: usize = 8 * LARGE;
    needs_no_ipc();
    if config().base != "tcp" {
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
    let shares = LINKS.map(|(name, _)| bytes_carried(name) as f64 / LEN as f64);
    println!("the links carried {shares:.2?} of the message");
    assert!(shares.iter().all(|share| (0.35..0.65).contains(share)));
    peer.link.send(b"counted");
    peer.join(|| site.step());
}

fn two_veth_links_share_a_copy_a_put_and_a_get() {
    const LEN: usize = 8 * LARGE;
    const COPYING: &[(&str, &str)] = &[OVER_LINKS[0], ("RNDV_SCHEME", "am")];
    needs_host_memory("GPU memory that is copied is packed in order, and so takes one rail");
    if config().base != "tcp" {
        skip("the links are for tcp over IPv4");
    }
    let mut peer = netns::second_host(&LINKS.map(|(name, _)| name), |link| {
        netns::become_second_host(link);
        raise_links(2);
        let (mut site, endpoint) = Site::over(link, COPYING);
        let region = mapped(endpoint.handle(), blank(LEN));
        link.send(region.key());
        site.ok(send(&endpoint, LEN));
        site.note(link);
    });
    raise_links(1);
    let (mut site, endpoint) = Site::over(&mut peer.link, COPYING);
    let remote = endpoint.import(&site.note(&mut peer.link)).unwrap();
    let mut is_shared = |what: &str, work: &mut dyn FnMut(&mut Site)| {
        let before = LINKS.map(|(name, _)| bytes_carried(name));
        work(&mut site);
        for ((name, _), before) in LINKS.into_iter().zip(before) {
            let share = (bytes_carried(name) - before) as f64 / LEN as f64;
            assert!((0.35..0.65).contains(&share), "{name} carried {share:.2} of the {what}");
        }
    };
    is_shared("copy", &mut |site| site.expect(endpoint.handle(), LEN));
    is_shared("put", &mut |site| {
        site.ok(remote.put(0, data(LEN)));
        site.ok(endpoint.flush());
    });
    is_shared("get", &mut |site| {
        let got = site.wait(remote.get(0, blank(LEN))).into_result().unwrap().1;
        assert_same(&got, &payload(LEN), "the get");
    });
    peer.link.send(b"counted");
    peer.join(|| site.step());
}
