//! What the verbs transports must get right on the vendors' adapters and their fabrics.
#![allow(unsafe_code)]

use ucs::{Span, Status};
use uct::{Access, Caps, Identity, Refused};

use super::{
    net::{End, Net},
    node::{Contact, State},
    verbs::assert_says,
};
use crate::harness::{Process, config, count, set_faults, skip};

cases![
    roce_takes_the_traffic_class_of_the_site,
    each_queue_pair_is_a_flow_of_its_own,
    the_newest_links_count_at_their_speed,
    only_memory_that_no_peer_writes_is_relaxed,
    workers_share_one_address_handle_for_a_peer,
    a_slow_neighbour_holds_up_no_other_peer,
    a_neighbour_that_never_answers_fails_its_endpoint_alone,
    a_full_device_names_its_limit_and_spares_what_is_connected,
    a_registration_over_the_devices_limit_names_it,
    credits_ride_on_answers,
];

fn is_rc() -> bool {
    config().transport == "rc_verbs"
}

fn is_roce() -> bool {
    !matches!(config().profile, Some("mlx5-ib" | "efa-p5"))
}

fn roce_takes_the_traffic_class_of_the_site() {
    let class = |settings| {
        let _pair = Net::new(Caps::empty(), settings, false).with_peer(false);
        count("traffic_class")
    };
    let mut expected = if is_roce() { 106 } else { 0 };
    if config().profile == Some("mlx5-roce") {
        set_faults("tclass=160");
        expected = 160;
    }
    assert_eq!(class(&[]), expected);
    if is_roce() {
        assert_eq!(class(&[("IB_TRAFFIC_CLASS", "8")]), 8);
    }
}

fn each_queue_pair_is_a_flow_of_its_own() {
    if !is_rc() || !is_roce() {
        skip("only RC on RoCE has flows");
    }
    let mut net = Net::new(Caps::empty(), &[], false);
    (0..4).for_each(|_| _ = net.connect(Net::FIRST, Net::FIRST));
    assert_eq!(count("flows"), 8);
}

fn the_newest_links_count_at_their_speed() {
    if config().name != "rc_verbs_mlx5_ib" {
        skip("one configuration is enough");
    }
    let gbit_s = |faults| {
        set_faults(faults);
        let mib_s = Net::new(Caps::empty(), &[], false).attr.cost.bandwidth_mib_s;
        (u64::from(mib_s) << 23).div_ceil(1_000_000_000)
    };
    assert_eq!([gbit_s("speed=400"), gbit_s("speed=800")], [400, 800]);
}

fn only_memory_that_no_peer_writes_is_relaxed() {
    let is_relaxed = |setting, access| {
        let net = Net::new(Caps::empty(), &[("IB_PCI_RELAXED_ORDERING", setting)], false);
        let (mut bytes, before) = ([0_u8; 64], count("relaxed_registrations"));
        // SAFETY: the registration ends first, and nobody has its key.
        drop(unsafe { net[Net::FIRST].md.register(bytes.as_mut_ptr(), 64, access) }.unwrap());
        count("relaxed_registrations") > before
    };
    let unwritten = Access::LOCAL_WRITE | Access::REMOTE_READ;
    assert!(is_relaxed("y", unwritten) && !is_relaxed("n", unwritten));
    assert!(!is_relaxed("y", Access::REMOTE_WRITE) && !is_relaxed("y", Access::REMOTE_ATOMIC));
    let is_connectx = config().profile.is_some_and(|profile| profile.starts_with("mlx5"));
    assert_eq!(is_relaxed("auto", unwritten), is_connectx && ucs::zen_family().is_some());
}

fn workers_share_one_address_handle_for_a_peer() {
    if is_rc() {
        skip("RC holds no address handles");
    }
    set_faults("ah=unique");
    let (mut net, a, b) = Net::pair(Caps::empty());
    let third = net.add(false);
    let (c, d) = net.connect(third, b);
    assert_eq!(count("address_handles"), 1);
    net.remove(a);
    net.send(c, 0..50);
    net.expect(d, 0..50);
}

/// Starts to connect to another host, whose lookups are lost as `faults` say. A pair of local
/// endpoints comes with it.
fn start_slow_connect(faults: &str) -> (Net, Process, End, (End, End)) {
    if !is_roce() {
        skip("only RoCE looks neighbours up");
    }
    let mut peer = Process::spawn(|link| {
        let mut net = Net::new(Caps::empty(), &[], false);
        link.send(&net[Net::FIRST].contact.to_bytes());
        if is_rc() {
            let (end, address) = net.create_ep(Net::FIRST);
            link.send(&address);
            net.connect_ep(end, &Contact::from_bytes(&link.recv()), &link.recv());
            link.send(b"connected");
        }
        net.note(link);
    });
    let (mut net, a, b) = Net::pair(Caps::empty());
    let contact = Contact::from_bytes(&peer.link.recv());
    set_faults(faults);
    let slow = if is_rc() {
        let ((end, address), theirs) = (net.create_ep(a), peer.link.recv());
        peer.link.send(&net[a].contact.to_bytes());
        peer.link.send(&address);
        peer.link.recv();
        net.connect_ep(end, &contact, &theirs);
        end
    } else {
        net.start_connect(a, &contact).unwrap()
    };
    (net, peer, slow, (a, b))
}

fn a_slow_neighbour_holds_up_no_other_peer() {
    let (mut net, _peer, slow, (a, b)) = start_slow_connect("arp_loss=1,arp_wait=1000");
    // UD's only handle is that of the local pair.
    let now = (net.try_send(slow, 0), count("address_handles"));
    assert_eq!(now, (Err(Refused::Full), (!is_rc()).into()), "the connect waited for the lookup");
    set_faults("");
    net.send(a, 0..50);
    net.expect(b, 0..50);
    net.send(slow, 0..3);
    net.flush(slow);
}

fn a_neighbour_that_never_answers_fails_its_endpoint_alone() {
    let (mut net, _peer, slow, (a, b)) = start_slow_connect("arp_loss=1000,arp_wait=300");
    assert_eq!(net.try_send(slow, 0), Err(Refused::Full));
    let error = net.failure(slow);
    assert_eq!(error.status(), if is_rc() { Status::TimedOut } else { Status::ConnectionReset });
    assert_says(&error, &[Contact::NAME, "no path", "ping"]);
    net.send(a, 0..50);
    net.expect(b, 0..50);
    assert!(matches!(net.seen(a).eps[&a.ep], State::Open));
}

fn a_full_device_names_its_limit_and_spares_what_is_connected() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    set_faults(&format!("max_qp={}", count("queue_pairs")));
    let pinned = count("pinned_bytes");
    let mut errors = vec![net[a].md.open_iface(&Identity::random().unwrap()).err().unwrap()];
    if is_rc() {
        errors.push(net[a].with(|iface| iface.create_ep()).unwrap_err());
    }
    for error in errors {
        assert_eq!(error.status(), Status::ExceedsLimit, "{error}");
        assert_says(&error, &["no queue pair left, of the "]);
    }
    assert_eq!(count("pinned_bytes"), pinned);
    net.send(a, 0..50);
    net.expect(b, 0..50);
}

fn a_registration_over_the_devices_limit_names_it() {
    if config().profile != Some("bnxt") {
        skip("one profile with such a limit is enough");
    }
    let (net, mut byte) = (Net::new(Caps::empty(), &[], false), 0);
    // SAFETY: the registration fails, or else the case ends.
    let error = unsafe { net[Net::FIRST].md.register(&raw mut byte, 1 << 40, Access::empty()) };
    let error = error.unwrap_err();
    assert_eq!(error.status(), Status::ExceedsLimit);
    assert_says(&error, &[&format!("at most {}", 1_u64 << 39)]);
}

/// A ping-pong posts its messages and nothing else, as on UCX.
fn credits_ride_on_answers() {
    const ROUNDS: u64 = 400;
    if !is_rc() {
        skip("only RC has credits");
    }
    let (mut net, a, b) = Net::pair(Caps::AM_SHORT);
    let before = count("work_requests");
    for (from, to) in (0..ROUNDS).flat_map(|_| [(a, b), (b, a)]) {
        let send = |net: &mut Net| net[from].with(|it| it.am_short(from.ep, 1, 0, Span::EMPTY));
        net.until("room to send", |net| send(net).ok());
        net.recv(to);
    }
    assert_eq!(count("work_requests") - before, 2 * ROUNDS);
}
