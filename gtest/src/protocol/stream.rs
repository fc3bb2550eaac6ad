//! Byte streams.

use super::site::{blank, data, each_protocol, mixed, needs_peers, pair, payload, sizes};
use crate::harness::{assert_same, scaled, source, target};

cases![
    a_send_fills_a_receive_at_every_size,
    bytes_keep_their_order_however_they_are_cut,
    a_receive_takes_what_is_here,
    endpoints_have_streams_of_their_own,
    a_stream_is_read_to_its_end_after_a_close,
];

fn a_send_fills_a_receive_at_every_size() {
    each_protocol(|site, ab, ba| {
        for len in sizes(ab).into_iter().skip(1) {
            let received = ba.stream_recv_all(blank(len));
            site.ok(ab.stream_send(data(len))).1.fill(0);
            let (got, room) = site.ok(received);
            assert_same(&room[..got], &payload(len), "the stream");
        }
    });
}

fn bytes_keep_their_order_however_they_are_cut() {
    let (mut site, ab, ba) = pair(&[]);
    let lengths = mixed(&ab, scaled(300));
    let want: Vec<_> = lengths.iter().flat_map(|&len| payload(len)).collect();
    let sends: Vec<_> = lengths.iter().map(|&len| ab.stream_send(data(len))).collect();
    let mut got = Vec::new();
    for (turn, &len) in lengths.iter().rev().cycle().enumerate() {
        let room = blank((len + 1).min(want.len() - got.len()));
        if room.is_empty() {
            break;
        }
        if turn % 11 == 10 {
            got.extend(ba.stream_take().unwrap());
            continue;
        }
        let all = turn % 2 == 0;
        let (len, room) =
            site.ok(if all { ba.stream_recv_all(room) } else { ba.stream_recv(room) });
        assert!(len == room.len() || (!all && len > 0));
        got.extend(&room[..len]);
    }
    assert_same(&got, &want, "the stream");
    site.all_ok(sends);
}

fn a_receive_takes_what_is_here() {
    let (mut site, ab, ba) = pair(&[]);
    let (some, all) = (ba.stream_recv(blank(100)), ba.stream_recv_all(blank(6)));
    site.all_ok([ab.stream_send(""), ab.stream_send("one")]);
    assert_eq!(site.ok(some).0, 3);
    site.ok(ab.stream_send("two"));
    site.linger();
    assert!(!all.is_done());
    site.ok(ab.stream_send("three"));
    assert_eq!(site.ok(all).1, b"twothr");
    assert_eq!(site.ok(ba.stream_recv_all(blank(2))).1, b"ee");
    assert!(ba.stream_take().unwrap().is_empty());
}

fn endpoints_have_streams_of_their_own() {
    let (mut site, ab, ba) = pair(&[]);
    let pairs: Vec<_> = (0..5).map(|_| site.join(ab.handle(), ba.handle())).collect();
    assert_eq!(ba.handle().stream_poll(), None);
    for index in [3, 0, 4] {
        site.ok(pairs[index].0.stream_send(source(vec![index as u8; 2])));
        let ready = site.until("a stream", || ba.handle().stream_poll());
        assert_eq!(ready, pairs[index].1);
        assert_eq!(site.ok(ready.stream_recv(target(vec![9]))).1, [index as u8]);
        assert_eq!(ba.handle().stream_poll(), Some(ready.clone()), "a byte is left");
        assert_eq!(ready.stream_take().unwrap(), [index as u8]);
        assert_eq!(ba.handle().stream_poll(), None);
    }
}

fn a_stream_is_read_to_its_end_after_a_close() {
    needs_peers();
    let (mut site, ab, ba) = pair(&[]);
    let sent = ab.stream_send(data(100_000));
    site.ok(ab.close());
    site.ok(sent);
    let first = site.ok(ba.stream_recv_all(blank(60_000))).1;
    let last = site.wait(ba.stream_recv_all(blank(60_000)));
    assert!(last.result.is_err());
    assert_same(
        &[&first[..], &last.buf[..last.partial.unwrap()]].concat(),
        &payload(100_000),
        "it all",
    );
    assert!(site.wait(ba.stream_recv(blank(1))).result.is_err());
}
