//! Lane selection and addresses, on invented devices.

mod common;

use std::time::Duration;

use common::{address, select_with};
use proptest::prelude::*;
use ucs::{Error, Status};
use wireup::{Address, Affinity, Failure, Lane, Selection, Suspects};

fn select(own: &Address, peer: &Address, failures: &[Failure]) -> Selection {
    select_with(own, peer, failures, &[], false)
}

#[test]
fn lanes_are_chosen_by_role() {
    for (ours, theirs, expected) in [
        ("tcp/a shm/m copy/m", "copy/m shm/m tcp/a", "am:shm/m rndv:copy/m"),
        ("tcp/a rc/x", "tcp/a rc/x", "aux:tcp/a am:rc/x"),
        ("rc/x tcp/a:aux", "rc/x tcp/a", "aux:tcp/a am:rc/x"),
        ("rc/x ud/x", "rc/x ud/x", "aux:ud/x am:rc/x"),
        ("rc/x ud/x tcp/a", "rc/x ud/x tcp/a", "aux:tcp/a am:rc/x"),
        ("rc/x shm/m:aux", "rc/x shm/m", "aux:shm/m am:rc/x"),
        ("tcp/a ud/x", "tcp/a ud/x", "am:ud/x"),
        ("tcp/a rc/x", "tcp/a rc/y", "am:tcp/a"),
        ("tcp/a tcp/b tcp/c", "tcp/c tcp/b tcp/a", "am:tcp/a rndv:tcp/b"),
        ("tcp/lo tcp/a", "tcp/lo tcp/a", "am:tcp/lo"),
        ("rc/x rc/y tcp/a", "rc/y rc/x tcp/a", "aux:tcp/a am:rc/x rndv:rc/y"),
    ] {
        let (own, peer) = (address(1, ours), address(2, theirs));
        let plan = select(&own, &peer, &[]).plan.unwrap();
        let name = |(place, lane): (usize, &wireup::Lane)| {
            assert_eq!(
                own.iface(lane.local).unwrap().device,
                peer.iface(lane.remote).unwrap().device
            );
            format!("{}:{}", plan.roles(place)[0], own.iface(lane.local).unwrap())
        };
        assert_eq!(plan.lanes.iter().enumerate().map(name).collect::<Vec<_>>().join(" "), expected);
    }
}

/// The lanes as pairs of indices.
fn pairs(selection: Selection) -> Vec<(u8, u8)> {
    selection.plan.unwrap().lanes.iter().map(|it| (it.local, it.remote)).collect()
}

fn failure(local: u8, remote: u8) -> Failure {
    Failure { lane: Lane { local, remote }, error: Error::new(Status::TimedOut, "silence") }
}

#[test]
fn speed_outranks_a_shared_subnet() {
    let [mut own, mut peer] = [1, 2].map(|id| address(id, "tcp/a rc/x rc/routed-y"));
    assert_eq!(pairs(select(&own, &peer, &[])), [(0, 0), (1, 1)]);
    (own.ifaces[2].bandwidth_mib_s, peer.ifaces[2].bandwidth_mib_s) = (1600, 1600);
    assert_eq!(pairs(select(&own, &peer, &[])), [(0, 0), (2, 2)]);
}

#[test]
fn each_side_uses_its_near_device_until_that_fails() {
    let [mut own, mut peer] = [1, 2].map(|id| address(id, "tcp/a rc/0x rc/1x"));
    assert_eq!(pairs(select(&own, &peer, &[])), [(0, 0), (1, 1), (2, 2)]);
    (own.ifaces[2].affinity, peer.ifaces[1].affinity) = (Affinity::Far, Affinity::Far);
    assert_eq!(pairs(select(&own, &peer, &[])), [(0, 0), (1, 2), (2, 1)]);
    assert_eq!(pairs(select(&own, &peer, &[failure(1, 2)])), [(0, 0), (1, 1), (2, 2)]);
}

#[test]
fn the_common_device_serves_only_when_the_chosen_ones_fail() {
    let (own, mut peer) = (address(1, "tcp/a rc/0x rc/2x"), address(2, "tcp/a rc/1x rc/3x rc/0x"));
    peer.ifaces[3].affinity = Affinity::Reserve;
    assert_eq!(pairs(select(&own, &peer, &[])), [(0, 0), (1, 1), (2, 2)]);
    assert_eq!(pairs(select(&own, &peer, &[failure(1, 1)])), [(0, 0), (1, 3)]);
}

#[test]
fn a_bond_gets_a_lane_for_each_path_that_both_sides_have() {
    let [mut own, mut peer] = [1, 2].map(|id| address(id, "tcp/a rc/x rc/y"));
    (own.ifaces[1].paths, peer.ifaces[1].paths, own.ifaces[2].paths) = (4, 3, 2);
    assert_eq!(Address::unpack(&own.pack()).unwrap(), own);
    assert_eq!(pairs(select(&own, &peer, &[])), [(0, 0), (1, 1), (2, 2), (1, 1), (1, 1)]);
}

#[test]
fn a_crowd_gets_datagrams_and_keeps_its_sign_of_life() {
    for (ifaces, expected) in [
        ("tcp/a rc/x ud/x", &[(0, 0), (2, 2)][..]),
        ("rc/x ud/x", &[(1, 1)]),
        ("rc/x ud/x:aux", &[(1, 1), (0, 0)]),
        ("tcp/a rc/x", &[(0, 0), (1, 1)]),
        ("shm/m rc/x ud/x", &[(0, 0)]),
    ] {
        let [own, peer] = [1, 2].map(|id| address(id, ifaces));
        assert_eq!(pairs(select_with(&own, &peer, &[], &[], true)), expected, "{ifaces}");
    }
}

#[test]
fn a_pair_that_failed_is_tried_last_for_a_while() {
    let [own, b, c, d] = [1, 2, 3, 4].map(|id| address(id, "tcp/a rc/x rc/y"));
    let lanes = |suspects: &Suspects, peer, seconds| {
        let against = suspects.against(peer, Duration::from_secs(seconds));
        pairs(select_with(&own, peer, &[], &against, false))
    };
    let (all, fewer, mut suspects) =
        ([(0, 0), (1, 1), (2, 2)], [(0, 0), (2, 2)], Suspects::default());
    suspects.learn(&b, &[], [failure(1, 1)].iter(), Duration::ZERO);
    assert_eq!((lanes(&suspects, &b, 1), lanes(&suspects, &c, 1)), (fewer.into(), all.into()));
    suspects.learn(&c, &[], [failure(1, 1)].iter(), Duration::ZERO);
    assert_eq!((lanes(&suspects, &d, 1), lanes(&suspects, &d, 61)), (fewer.into(), all.into()));
    suspects.learn(&d, &[failure(1, 1).lane], [].iter(), Duration::ZERO);
    assert_eq!((lanes(&suspects, &b, 1), lanes(&suspects, &d, 1)), (fewer.into(), all.into()));
}

#[test]
fn without_a_lane_every_candidate_has_its_reason() {
    let own = address(1, "rc/x tcp/a copy/m shm/m");
    let error = select(&own, &address(2, "rc/x tcp/b copy/m"), &[]).plan.unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    for line in [
        "no lane reaches host2:1",
        "rc/x: it needs an auxiliary transport",
        "tcp/a to b: another network",
        "copy/m: it carries no messages",
        "shm/m: the peer does not offer it",
    ] {
        assert!(error.cause().contains(line), "{line} is not in: {error}");
    }
}

#[test]
fn foreign_addresses_are_refused_by_name() {
    let mut packed = address(1, "tcp/a").pack();
    packed[2] += 1;
    let error = Address::unpack(&packed).unwrap_err().to_string();
    assert!(error.contains("wire version 7, and this process 6"), "{error}");
    assert!(Address::unpack(&[0x20; 185]).unwrap_err().to_string().contains("UCX"));
}

#[test]
fn an_id_cannot_be_claimed_without_its_secret() {
    let mut forged = address(1, "tcp/a");
    forged.identity.id = address(2, "tcp/a").identity.id;
    assert!(Address::unpack(&forged.pack()).unwrap_err().to_string().contains("damaged"));
}

proptest! {
    #[test]
    fn a_damaged_address_is_refused_or_is_an_address(place: prop::sample::Index, byte: u8, cut: bool) {
        let whole = address(1, "tcp/a rc/x shm/m:aux");
        let mut packed = whole.pack();
        prop_assert_eq!(&Address::unpack(&packed).unwrap(), &whole);
        let place = place.index(packed.len());
        if cut {
            prop_assert!(Address::unpack(&packed[..place]).is_err());
        }
        packed[place] = byte;
        if let Ok(other) = Address::unpack(&packed) {
            prop_assert!(other.ifaces.len() <= 3 && !other.to_string().contains('\n'));
            select(&whole, &other, &[]);
        }
    }
}
