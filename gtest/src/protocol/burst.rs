//! Sends that follow each other with no progress call, which some lanes hold for a batch.

use ucp::{Canceled, Endpoint, Request, Status, Tag, TagMatch};

use super::{
    am::{ID, Inbox},
    site::{LARGE, data, needs_eager_tags, needs_peers, pair, send, status},
};
use crate::harness::{Buffer, scaled};

cases![
    a_burst_leaves_with_no_call_at_all,
    other_sends_keep_their_place_in_a_burst,
    active_messages_in_a_burst_keep_their_order,
    a_flush_or_a_close_covers_a_burst,
    a_cancel_takes_one_send_out_of_a_burst,
    each_send_of_a_burst_ends_with_its_endpoint,
];

const COUNT: usize = 40;

/// Sends `0..COUNT` bytes. The payloads are made first, so that the calls come close together.
fn burst(endpoint: &Endpoint) -> Vec<Request<(), Buffer>> {
    let payloads: Vec<_> = (0..COUNT).map(data).collect();
    payloads.into_iter().map(|it| endpoint.tag_send(Tag(it.len() as u64), it)).collect()
}

fn a_burst_leaves_with_no_call_at_all() {
    needs_peers();
    let (mut site, ab, ba) = pair(&[]);
    let _absent = site.take(ab.handle());
    for burst in [1, 3, scaled(5000)] {
        let _sends: Vec<_> = (0..burst).map(|it| send(&ab, it % 100)).collect();
        (0..burst).for_each(|it| site.expect(ba.handle(), it % 100));
    }
    let _sent = send(&ab, LARGE);
    site.expect(ba.handle(), LARGE);
}

fn other_sends_keep_their_place_in_a_burst() {
    let (mut site, ab, ba) = pair(&[]);
    let (second, _its_pair) = site.join(ab.handle(), ba.handle());
    let others: [(usize, &dyn Fn(Buffer) -> _); 3] = [
        (LARGE, &|bytes| ab.tag_send(Tag(LARGE as u64), bytes)),
        (50, &|bytes| ab.tag_send_sync(Tag(50), bytes)),
        (60, &|bytes| second.tag_send(Tag(60), bytes)),
    ];
    for (len, other) in others {
        let bytes = data(len);
        let (before, between, after) = (burst(&ab), other(bytes), burst(&ab));
        (0..COUNT).chain([len]).chain(0..COUNT).for_each(|len| site.expect(ba.handle(), len));
        site.all_ok(before.into_iter().chain([between]).chain(after));
    }
}

fn active_messages_in_a_burst_keep_their_order() {
    let (mut site, ab, ba) = pair(&[]);
    let inbox = Inbox::open(&mut site, ba.handle());
    let header = |len: usize| if len == COUNT / 2 { &b"header"[..] } else { &[] };
    let payloads: Vec<_> = (0..COUNT).map(data).collect();
    let sends: Vec<_> =
        payloads.into_iter().map(|it| ab.am_send(ID, header(it.len()), it)).collect();
    (0..COUNT).for_each(|len| assert!(inbox.expect(&mut site, header(len), len)));
    site.all_ok(sends);
    let (sent, received) = (ab.info().unwrap().counters, ba.info().unwrap().counters);
    let expected = (COUNT as u64, (0..COUNT as u64).sum());
    assert_eq!((sent.messages_sent, sent.bytes_sent), expected);
    assert_eq!((received.messages_received, received.bytes_received), expected);
}

fn a_flush_or_a_close_covers_a_burst() {
    needs_eager_tags();
    needs_peers();
    let ends: [fn(Endpoint) -> Request; 3] =
        [|it| it.flush(), |it| it.handle().flush(), Endpoint::close];
    for end in ends {
        let (mut site, ab, ba) = pair(&[]);
        let sends = burst(&ab);
        site.ok(end(ab.clone()));
        assert!(sends.iter().all(Request::is_done));
        site.all_ok(sends);
        (0..COUNT).for_each(|len| site.expect(ba.handle(), len));
    }
}

fn a_cancel_takes_one_send_out_of_a_burst() {
    needs_eager_tags();
    let (mut site, ab, ba) = pair(&[]);
    let mut sends = burst(&ab);
    let mut chosen = sends.remove(COUNT - 2);
    let is_gone = chosen.cancel() == Canceled::Now;
    println!("it was still held: {is_gone}");
    let outcome = site.wait(chosen).result.map_err(|error| error.status());
    assert_eq!(outcome, if is_gone { Err(Status::Canceled) } else { Ok(()) });
    site.all_ok(sends);
    let lens = (0..COUNT).filter(|&len| len != COUNT - 2 || !is_gone);
    lens.for_each(|len| site.expect(ba.handle(), len));
    assert_eq!(ba.handle().tag_probe(TagMatch::ANY), None);
}

fn each_send_of_a_burst_ends_with_its_endpoint() {
    needs_peers();
    let (mut site, ab, ba) = pair(&[]);
    let sends = burst(&ab);
    site.ok(ab.abort());
    assert!(sends.iter().all(Request::is_done));
    for (len, sent) in sends.into_iter().enumerate() {
        match site.wait(sent) {
            done if done.result.is_ok() => site.expect(ba.handle(), len),
            done => assert_eq!(status(done), Status::Canceled),
        }
    }
}
