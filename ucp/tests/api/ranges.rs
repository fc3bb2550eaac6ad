//! A `Part` that leaves its buffer fails every operation, before that has any effect.

use std::{cell::RefCell, ops::Range, rc::Rc};

use ucp::{Am, AmId, Done, Iov, Part, Region, Request, Rights, Status, Tag, TagMatch};

use crate::{common::on, pair::Pair};

const BAD: [Range<usize>; 3] = [2..9, 7..7, Range { start: 3, end: 1 }];

/// Returns the buffer.
fn refused<T, B>(mut request: Request<T, B>) -> B {
    let Done { result, buf, partial, .. } = request.try_take().expect("it ends at once");
    let error = result.err().expect("it fails");
    assert_eq!((error.status(), partial.is_some()), (Status::InvalidParam, false));
    assert!(error.cause().contains("is not a range within a buffer of"), "{error}");
    buf
}

#[test]
fn a_part_outside_its_buffer_is_never_sent() {
    on("posix", |context| {
        let mut pair = Pair::new(context);
        let region = pair.b.expose(16).unwrap();
        let remote = pair.to_b.import(region.key()).unwrap();
        for range in BAD {
            let part = || Part::new("data", range.clone());
            refused(pair.to_b.tag_send(Tag(0), part()));
            refused(pair.to_b.tag_send_sync(Tag(0), part()));
            refused(pair.to_b.am_send(AmId(0), &[], part()));
            refused(pair.to_b.stream_send(part()));
            refused(remote.put(0, part()));
            refused(pair.to_b.tag_send(Tag(0), Part::new(part(), 0..0)));
            refused(pair.to_b.tag_send(Tag(0), Iov(vec![Part::new("good", 0..4), part()])));
            pair.a.scope(|scope| _ = refused(pair.to_b.tag_send(Tag(0), scope.lend(part()))));
        }
        let _sent = pair.to_b.tag_send(Tag(1), Part::new("data", 4..4));
        let first = pair.wait(pair.b.tag_recv(TagMatch::ANY, vec![0; 4])).result.unwrap();
        assert_eq!((first.tag, first.len), (Tag(1), 0));
    });
}

#[test]
fn a_part_outside_its_buffer_is_never_filled() {
    on("posix", |context| {
        let mut pair = Pair::new(context);
        let region = pair.b.expose(16).unwrap();
        let remote = pair.to_b.import(region.key()).unwrap();
        let kept = Rc::new(RefCell::new(Vec::new()));
        let sink = Rc::clone(&kept);
        pair.a.on_am(AmId(0), move |_, message| sink.borrow_mut().push(message.keep()));
        for range in BAD {
            let part = || Part::new(b"room".to_vec(), range.clone());
            drop((pair.to_a.stream_send("x"), pair.to_a.tag_send(Tag(0), "x")));
            let sent = [Am::eager, Am::rendezvous]
                .map(|how| pair.to_a.am_send(how(Am::new(AmId(0))), &[], "x"));
            pair.until(|_| kept.borrow().len() == 2);

            let mut parts = vec![
                refused(remote.get(0, part())),
                refused(pair.a.tag_recv(Tag(0), part())),
                refused(pair.a.tag_claim(Tag(0)).unwrap().receive(part())),
                refused(pair.to_b.stream_recv(part())),
                refused(pair.to_b.stream_recv_all(part())),
            ];
            parts.extend(refused(remote.get(0, Iov(vec![part()]))).0);
            parts.extend(kept.take().into_iter().map(|message| refused(message.receive(part()))));
            assert!(parts.iter().all(|part| part.buf == b"room"));
            sent.into_iter().for_each(|sent| pair.wait(sent).result.unwrap());
            assert_eq!(pair.to_b.stream_take().unwrap(), b"x");

            let mapped = Region::map(context, part(), Rights::all());
            assert_eq!(mapped.unwrap_err().status(), Status::InvalidParam);
        }
    });
}
