//! Tagged messages.

use ucp::{Status, Tag, TagMatch, TrySendError};

use super::site::{
    Site, blank, data, each_protocol, is_rendezvous, mixed, pair, payload, send, sizes,
};
use crate::harness::{assert_same, pattern, scaled, source, target};

cases![
    an_expected_message_arrives_at_every_size,
    an_unexpected_message_arrives_at_every_size,
    a_long_message_is_truncated_at_every_size,
    order_holds_across_protocols_both_ways,
    masks_match_as_a_plain_list_does,
    senders_are_ordered_each_by_itself,
    a_synchronous_send_waits_for_its_match,
    a_claimed_message_is_out_of_matching,
    a_try_send_copies_or_refuses,
    a_completed_send_needs_no_further_call,
];

fn an_expected_message_arrives_at_every_size() {
    each_protocol(|site, ab, ba| {
        for len in sizes(ab) {
            let tag = Tag(u64::MAX - len as u64);
            let received = ba.handle().tag_recv(tag, blank(len));
            site.ok(ab.tag_send(tag, data(len))).1.fill(0);
            let (info, room) = site.ok(received);
            assert_eq!((info.tag, info.len), (tag, len));
            assert_same(&room, &payload(len), "the message");
        }
    });
}

fn an_unexpected_message_arrives_at_every_size() {
    each_protocol(|site, ab, ba| {
        for len in sizes(ab) {
            let mut sent = Some(send(ab, len));
            if !is_rendezvous(ab, len) && len % 2 == 0 {
                site.ok(sent.take().unwrap()).1.fill(0);
            }
            let info = site.until("a probe", || ba.handle().tag_probe(TagMatch::ANY));
            assert_eq!((info.tag, info.len), (Tag(len as u64), len));
            site.expect(ba.handle(), len);
            site.all_ok(sent);
            assert_eq!(ba.handle().tag_probe(TagMatch::ANY), None);
        }
    });
}

fn a_long_message_is_truncated_at_every_size() {
    each_protocol(|site, ab, ba| {
        for (turn, len) in sizes(ab).into_iter().skip(1).enumerate() {
            let (room, sent) = ([len - 1, 0, len / 2][turn % 3], send(ab, len));
            if turn % 2 == 0 {
                site.until("a probe", || ba.handle().tag_probe(TagMatch::ANY));
            }
            let part = ucp::Part::new(target(vec![0xee; len]), 0..room);
            let done = site.wait(ba.handle().tag_recv(TagMatch::ANY, part));
            assert_eq!(done.result.unwrap_err().status(), Status::Truncated);
            assert_eq!(done.partial.unwrap().len, len);
            let want = [&payload(len)[..room], &vec![0xee; len - room]].concat();
            assert_same(&done.buf.buf, &want, format_args!("{room} bytes of room"));
            site.ok(sent);
        }
        site.passes(ab, ba);
    });
}

fn order_holds_across_protocols_both_ways() {
    each_protocol(|site, ab, ba| {
        let lengths = mixed(ab, scaled(250));
        let post = |len: &usize| ba.handle().tag_recv(TagMatch::ANY, blank(*len));
        let expected: Vec<_> = lengths.iter().map(post).collect();
        let sends: Vec<_> = [ab, ba].map(|it| lengths.iter().map(|&len| send(it, len))).into();
        let sends: Vec<_> = sends.into_iter().flatten().collect();
        for (received, &len) in expected.into_iter().zip(&lengths) {
            let (info, room) = site.ok(received);
            assert_eq!(info.tag, Tag(len as u64));
            assert_same(&room, &payload(len), "a message");
            site.expect(ab.handle(), len);
        }
        site.all_ok(sends);
    });
}

fn masks_match_as_a_plain_list_does() {
    const MASKS: [u64; 8] = [u64::MAX, u64::MAX, 0, 0b0011, 0b1100, 0b0101, 0b1000, 1 << 63 | 1];
    let (mut site, ab, ba) = pair(&[]);
    let (mut posted, mut unexpected, mut arrived) = (Vec::new(), Vec::new(), 0);
    for (number, dice) in pattern(1, 2 * scaled(1500)).chunks(2).enumerate() {
        let tag = u64::from(dice[0] & 15) | u64::from(dice[0] >> 7) << 63;
        let (request, want) = if dice[1] & 8 == 0 {
            let mask = MASKS[usize::from(dice[1] & 7)];
            let request = ba.handle().tag_recv(TagMatch::masked(Tag(tag), mask), blank(8));
            let Some(at) = unexpected.iter().position(|&(sent, _)| (sent ^ tag) & mask == 0) else {
                posted.push((tag, mask, request));
                continue;
            };
            (request, unexpected.remove(at))
        } else {
            site.ok(ab.tag_send(Tag(tag), source(number.to_le_bytes().to_vec())));
            arrived += 1;
            let count = || ba.info().unwrap().counters.messages_received;
            site.until("an arrival", || (count() == arrived).then_some(()));
            let Some(at) = posted.iter().position(|(want, mask, _)| (want ^ tag) & mask == 0)
            else {
                unexpected.push((tag, number));
                continue;
            };
            (posted.remove(at).2, (tag, number))
        };
        let (info, room) = site.ok(request);
        assert_eq!((info.tag.0, usize::from_le_bytes(room[..].try_into().unwrap())), want);
    }
    assert!(posted.iter().all(|(.., request)| !request.is_done()));
    assert_eq!(ba.handle().info().unwrap().unexpected_messages, unexpected.len());
}

fn senders_are_ordered_each_by_itself() {
    let (mut site, ab, ba) = pair(&[]);
    let (lengths, mut senders) = (mixed(&ab, scaled(150)), vec![ab.clone()]);
    // Two share a connection.
    for worker in [ab.handle().clone(), site.add(), site.add()] {
        senders.push(worker.connect(&ba.handle().address().unwrap()).unwrap());
    }
    let mut sends = Vec::new();
    for &len in &lengths {
        let tagged = (0..).zip(&senders);
        sends.extend(tagged.map(|(tag, sender)| sender.tag_send(Tag(tag), data(len))));
    }
    let mut next = [0; 4];
    for _ in 0..sends.len() {
        let message = site.until("a message", || ba.handle().tag_claim(TagMatch::ANY));
        let (info, room) = (message.info(), blank(message.info().len));
        let turn = &mut next[info.tag.0 as usize];
        assert_same(&site.ok(message.receive(room)).1, &payload(lengths[*turn]), *turn);
        *turn += 1;
    }
    site.all_ok(sends);
}

fn a_synchronous_send_waits_for_its_match() {
    each_protocol(|site, ab, ba| {
        let post = |&len: &usize| ab.tag_send_sync(Tag(len as u64), data(len));
        let lengths = sizes(ab);
        let mut sends: Vec<_> = lengths.iter().map(post).collect();
        let last = Tag(lengths[lengths.len() - 1] as u64);
        site.until("a probe", || ba.handle().tag_probe(last));
        site.linger();
        for &len in lengths.iter().rev() {
            assert!(sends.iter().all(|sent| !sent.is_done()), "a send ended before its match");
            site.expect_as(ba.handle(), Tag(len as u64).into(), len);
            site.ok(sends.pop().unwrap());
        }
        for len in lengths {
            let received = ba.handle().tag_recv(TagMatch::ANY, blank(len));
            site.ok(post(&len));
            assert_same(&site.ok(received).1, &payload(len), "the message");
        }
    });
}

fn a_claimed_message_is_out_of_matching() {
    each_protocol(|site, ab, ba| {
        for len in sizes(ab) {
            let sends = [send(ab, len), send(ab, len), send(ab, 5)];
            let mut claim = || site.until("a claim", || ba.handle().tag_claim(TagMatch::ANY));
            let (kept, dropped) = (claim(), claim());
            site.expect(ba.handle(), 5);
            drop(dropped);
            assert_eq!(kept.info().len, len);
            assert_same(&site.ok(kept.receive(blank(len))).1, &payload(len), "a claimed message");
            site.all_ok(sends);
        }
    });
}

fn a_try_send_copies_or_refuses() {
    let (mut site, ab, ba) = pair(&[]);
    let lengths = (0..scaled(3000)).map(|it| it * 7 % 400);
    for len in lengths.clone() {
        site.until("room", || match ab.try_tag_send(Tag(len as u64), &payload(len)) {
            Err(TrySendError::Full) => None,
            sent => Some(sent),
        })
        .unwrap();
    }
    lengths.for_each(|len| site.expect(ba.handle(), len));
    let refused = ab.try_tag_send(Tag(0), &vec![0; 1 << 28]);
    assert!(
        matches!(refused, Err(TrySendError::Failed(it)) if it.status() == Status::ExceedsLimit)
    );
    site.passes(&ab, &ba);
}

fn a_completed_send_needs_no_further_call() {
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        while let Ok(len) = link.recv().try_into() {
            site.ok(send(&endpoint, usize::from_le_bytes(len)));
        }
    });
    for len in sizes(&endpoint) {
        peer.link.send(&len.to_le_bytes());
        site.expect(endpoint.handle(), len);
    }
    peer.link.send(&[]);
    peer.join(|| site.step());
}
