//! Fences on a lane that has its own, and so waits no round trip for them.

use ucp::Atomic;

use super::atomic::needs_adapter_atomics;
use super::site::{LARGE, Site, blank, data, mapped, needs_no_ipc, pair, payload, send};
use crate::harness::{Link, assert_same, count, scaled, source};

cases![
    fenced_operations_all_leave_before_the_peer_answers_one,
    nothing_overtakes_a_get_or_an_atomic_before_a_fence,
    a_fence_beside_a_striped_put_waits_for_every_rail,
];

const ONE_PATH: &[(&str, &str)] = &[("IB_NUM_PATHS", "1"), ("ATOMIC_MODE", "device")];

/// A stopped process of the mock answers nothing, so whatever leaves has waited for no answer.
fn fenced_operations_all_leave_before_the_peer_answers_one() {
    fn owner(link: &mut Link) {
        let (mut site, endpoint) = Site::over(link, ONE_PATH);
        let region = mapped(endpoint.handle(), blank(64));
        link.send(region.key());
        site.expect(endpoint.handle(), 8);
        let mut word = [0; 8];
        region.read(0, &mut word).unwrap();
        assert_eq!(u64::from_ne_bytes(word), 13);
        site.note(link);
    }
    needs_no_ipc();
    needs_adapter_atomics();
    let (mut site, endpoint, mut peer) =
        Site::with_process(&[ONE_PATH[0], ("RC_TIMEOUT", "10s")], owner);
    let (remote, own) = (endpoint.import(&site.note(&mut peer.link)).unwrap(), endpoint.handle());
    site.ok(endpoint.flush());
    peer.pause();
    let put = |value: u64| {
        let put = remote.put(0, source(value.to_ne_bytes().to_vec()));
        own.fence();
        put
    };
    let before = count("work_requests");
    let puts = [put(1), put(2)];
    let last = put(3);
    let added = remote.update(0, Atomic::Add(10_u64));
    own.fence();
    let sent = send(&endpoint, 8);
    // The fence behind the atomic has become an empty write.
    site.until("six requests", || (count("work_requests") - before == 6).then_some(()));
    peer.resume();
    site.all_ok(puts.into_iter().chain([last, sent]));
    site.all_ok([added, endpoint.flush()]);
    peer.link.send(b"done");
    peer.join(|| site.step());
}

fn nothing_overtakes_a_get_or_an_atomic_before_a_fence() {
    needs_adapter_atomics();
    const LEN: usize = 100_000;
    let (mut site, ab, ba) = pair(ONE_PATH);
    let region = mapped(ba.handle(), blank(LEN));
    let (remote, own) = (ab.import(region.key()).unwrap(), ab.handle());
    for round in 0..scaled(100) as u64 {
        let old = [&(2 * round).to_ne_bytes()[..], &[round as u8; LEN - 8]].concat();
        region.write(0, &old).unwrap();
        let got = remote.get(0, blank(LEN));
        own.fence();
        let added = remote.fetch(0, Atomic::Add(1_u64));
        own.fence();
        // This one is a message, which the target serves.
        let swapped = remote.fetch(0, Atomic::Swap(7_u64));
        let tail = remote.get(8, blank(LEN - 8));
        own.fence();
        let put = remote.put(8, source(vec![0xff; 64]));
        let again = remote.get(72, blank(LEN - 72));
        own.fence();
        let sent = send(&ab, 8);
        site.expect(ba.handle(), 8);
        region.write(0, &vec![0xee; LEN]).unwrap();
        assert_same(&site.ok(got).1, &old, "the first get");
        assert_eq!((site.ok(added).0, site.ok(swapped).0), (2 * round, 2 * round + 1));
        assert_same(&site.ok(tail).1, &old[8..], "the get before the put");
        assert_same(&site.ok(again).1, &old[72..], "the get before the message");
        site.all_ok([put, sent]);
    }
}

fn a_fence_beside_a_striped_put_waits_for_every_rail() {
    let (mut site, ab, ba) = pair(&[("IB_NUM_PATHS", "2")]);
    let region = mapped(ba.handle(), blank(LARGE));
    let (remote, own, end) = (ab.import(region.key()).unwrap(), ab.handle(), LARGE - 8);
    for round in 1..4 {
        // The end of a long access goes on the second rail, and the short ones on the first.
        let first = remote.put(end as u64, source(vec![round; 8]));
        own.fence();
        let early = remote.get(end as u64, blank(8));
        let long = remote.get(0, blank(LARGE));
        own.fence();
        let second = remote.put(0, data(LARGE));
        own.fence();
        let late = remote.get(end as u64, blank(8));
        assert_eq!([&site.ok(early).1, &site.ok(long).1[end..]], [[round; 8]; 2]);
        assert_eq!(site.ok(late).1, &payload(LARGE)[end..]);
        site.all_ok([first, second]);
    }
}
