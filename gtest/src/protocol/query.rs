//! What workers and endpoints tell about themselves.

use std::time::Instant;

use ucp::{Protocol, Tag};

use super::{
    am::{ID, Inbox},
    site::{LARGE, blank, data, each_protocol, is_rendezvous, pair, protocols, send, sizes},
};
use crate::harness::{config, skip};

cases![
    the_protocol_table_is_what_messages_follow,
    the_rendezvous_threshold_is_obeyed,
    counters_add_up,
    unexpected_messages_are_counted,
    resent_packets_are_counted,
    an_endpoint_names_its_peer,
];

fn the_protocol_table_is_what_messages_follow() {
    each_protocol(|site, ab, ba| {
        // The table follows once an adapter has refused GPU memory.
        if config().has_gpu() {
            site.passes(ab, ba);
        }
        let table = protocols(ab);
        assert_eq!(table[0].from, 0);
        assert!(
            table.windows(2).all(|it| it[0].from < it[1].from && it[0].protocol != it[1].protocol)
        );
        let (long, short): (Vec<_>, _) =
            sizes(ab).into_iter().partition(|&it| is_rendezvous(ab, it));
        let (buffers, start): (Vec<_>, _) =
            (long.iter().map(|&len| data(len)).collect(), Instant::now());
        let waiting: Vec<_> =
            buffers.into_iter().map(|it| ab.tag_send(Tag(it.len() as u64), it)).collect();
        site.all_ok(short.iter().map(|&len| send(ab, len)));
        site.linger();
        // After 100 ms the receiver fetches what UCX would have buffered, and a GPU may be that slow.
        let is_late = || config().has_gpu() && start.elapsed().as_millis() >= 100;
        assert!(waiting.iter().all(|sent| !sent.is_done()) || is_late());
        long.into_iter().chain(short).for_each(|len| site.expect(ba.handle(), len));
        site.all_ok(waiting);
    });
}

fn the_rendezvous_threshold_is_obeyed() {
    let (_site, ab, _ba) = pair(&[]);
    assert_eq!(ab.info().unwrap().protocols[0].protocol, Protocol::Short);
    assert!(is_rendezvous(&ab, LARGE));
    for threshold in [1, 1000, 3_000_000] {
        let (_site, ab, _ba) = pair(&[("RNDV_THRESH", &threshold.to_string())]);
        assert_eq!([threshold - 1, threshold].map(|len| is_rendezvous(&ab, len)), [false, true]);
    }
}

fn counters_add_up() {
    let (mut site, ab, ba) = pair(&[]);
    let (inbox, lengths) = (Inbox::open(&mut site, ba.handle()), sizes(&ab));
    for &len in &lengths {
        let sends = [send(&ab, len), ab.am_send(ID, b"header", data(len))];
        site.expect(ba.handle(), len);
        inbox.expect(&mut site, b"header", len);
        site.all_ok(sends);
    }
    site.ok(ab.stream_send("hello"));
    site.ok(ba.stream_recv_all(blank(5)));
    let want = (2 * lengths.len() as u64, 2 * lengths.iter().sum::<usize>() as u64 + 5);
    let [sender, receiver] = [ab, ba].map(|endpoint| endpoint.info().unwrap().counters);
    assert_eq!((sender.messages_sent, sender.bytes_sent), want);
    assert_eq!((receiver.messages_received, receiver.bytes_received), want);
}

fn unexpected_messages_are_counted() {
    let (mut site, ab, ba) = pair(&[]);
    let depth = || ba.handle().info().map(|it| (it.unexpected_messages, it.unexpected_bytes));
    let sends = [100, 200, LARGE].map(|len| send(&ab, len));
    site.until("a probe", || ba.handle().tag_probe(Tag(LARGE as u64)));
    let (messages, bytes) = depth().unwrap();
    assert!(messages == 3 && (300..2000).contains(&bytes), "{messages} messages, {bytes} bytes");
    [100, 200, LARGE].into_iter().for_each(|len| site.expect(ba.handle(), len));
    site.all_ok(sends);
    assert_eq!(depth().unwrap(), (0, 0));
}

fn resent_packets_are_counted() {
    if !config().faults.contains("loss") {
        skip("nothing is lost here");
    }
    let (mut site, ab, ba) = pair(&[]);
    site.passes(&ab, &ba);
    assert!(ab.handle().info().unwrap().retransmits > 0);
}

fn an_endpoint_names_its_peer() {
    let (_site, ab, _ba) = pair(&[]);
    let (peer, own) = (ab.info().unwrap().peer, ab.handle().info().unwrap());
    assert!(peer.contains(&std::process::id().to_string()), "{peer}");
    assert!(own.resources.iter().any(|resource| resource.transport == config().transport));
}
