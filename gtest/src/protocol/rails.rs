//! Striping over several devices.

use std::process::Command;

use ucp::{Endpoint, Protocol, Role};

use super::{
    site::{LARGE, Site, send, sizes},
    spy::Spy,
};
use crate::harness::{Process, config, netns, skip};

cases![two_verbs_devices_share_a_transfer, two_veth_links_each_carry_a_fair_share];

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

const LINKS: [(&str, &str); 2] = [("rail0", "192.0.2"), ("rail1", "198.51.100")];
const OVER_LINKS: &[(&str, &str)] = &[("NET_DEVICES", "rail0,rail1")];

fn ip(arguments: &str) -> Result<(), String> {
    let output = Command::new("ip").args(arguments.split(' ')).output();
    match output.map_err(|error| format!("cannot run ip: {error}"))? {
        output if output.status.success() => Ok(()),
        output => {
            Err(format!("ip {arguments}: {}", String::from_utf8_lossy(&output.stderr).trim()))
        }
    }
}

/// Brings up this side's ends, and waits until the other side has done the same.
fn raise_links(host: u8) {
    for (name, subnet) in LINKS {
        ip(&format!("address add {subnet}.{host}/24 dev {name}")).unwrap();
        ip(&format!("link set {name} up")).unwrap();
    }
    let running = |name| {
        let mut all = nix::ifaddrs::getifaddrs().unwrap();
        let flag = nix::net::if_::InterfaceFlags::IFF_RUNNING;
        all.any(|it| it.interface_name == name && it.flags.contains(flag))
    };
    Site::new(&[("TLS", "tcp")])
        .until("carrier", || LINKS.iter().all(|it| running(it.0)).then_some(()));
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
    netns::enter().unwrap_or_else(|why| skip(why));
    let mut peer = Process::spawn(|link| {
        netns::enter().unwrap();
        link.send(b"moved");
        link.recv();
        raise_links(2);
        let (mut site, endpoint) = Site::over(link, OVER_LINKS);
        site.ok(send(&endpoint, LEN));
        // The links go with this namespace.
        site.note(link);
    });
    peer.link.recv();
    for (name, _) in LINKS {
        if let Err(why) =
            ip(&format!("link add {name} type veth peer name {name} netns {}", peer.pid()))
        {
            peer.kill();
            skip(why);
        }
    }
    peer.link.send(b"linked");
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
