//! Who keeps an endpoint open, and what results carry.

use std::{cell::RefCell, rc::Rc};

use ucp::{Am, AmId, Error, Generic, Region, Rights, Status, Tag, Unpack, Worker};

use crate::{
    common::{on, on_each_transport},
    pair::Pair,
};

#[test]
fn the_last_clone_closes_an_endpoint_after_its_sends() {
    on_each_transport(|context| {
        let Pair { a: _a, mut b, to_b, to_a } = Pair::new(context);
        let clone = to_b.clone();
        drop(to_b);
        drop(clone.stream_send("last"));
        drop(clone);
        let done = b.wait(to_a.stream_recv_all(vec![0; 9]));
        assert_eq!(done.result.unwrap_err().status(), Status::ConnectionReset);
        assert_eq!((done.partial, &done.buf[..4]), (Some(4), &b"last"[..]));
    });
}

#[test]
fn a_reply_endpoint_lasts_until_its_peer_leaves() {
    on_each_transport(|context| {
        let (mut server, mut client) =
            (Worker::new(context).unwrap(), Worker::new(context).unwrap());
        let (address, seen) = (server.address().unwrap(), Rc::new(RefCell::new(Vec::new())));
        let (replies, failures) = (Rc::clone(&seen), Rc::clone(&seen));
        server.on_am(AmId(0), move |_, call| {
            replies.borrow_mut().push(format!("{:?}", call.reply().unwrap()))
        });
        server.on_error(move |endpoint, _| failures.borrow_mut().push(format!("{endpoint:?}")));
        let mut serve_until = |count| {
            while seen.borrow().len() < count {
                server.sleep(None).unwrap();
                server.progress();
            }
        };
        let peer = client.connect(&address).unwrap();
        for count in 1..=2 {
            client.wait(peer.am_send(Am::new(AmId(0)).with_reply(), &[], "")).result.unwrap();
            serve_until(count);
        }
        drop(client);
        serve_until(3);
        assert!(seen.borrow().iter().all(|endpoint| *endpoint == seen.borrow()[0]));
    });
}

#[test]
fn a_failed_receive_tells_what_it_got() {
    struct Picky;
    impl Unpack for Picky {
        fn capacity(&self) -> usize {
            8
        }
        fn unpack(&mut self, _: Vec<u8>) -> ucp::Result<()> {
            Err(Error::new(Status::Protocol, "not to my taste"))
        }
    }
    on("posix", |context| {
        let mut pair = Pair::new(context);
        let _sent = [1, 2].map(|tag| pair.to_b.tag_send(Tag(tag), "hello"));
        let short = pair.wait(pair.b.tag_recv(Tag(1), vec![0; 2]));
        assert_eq!(short.result.unwrap_err().status(), Status::Truncated);
        assert_eq!(short.partial.map(|info| (info.tag, info.len)), Some((Tag(1), 5)));
        assert_eq!(short.buf, b"he");
        let picky = pair.wait(pair.b.tag_recv(Tag(2), Generic(Picky)));
        assert_eq!(picky.result.unwrap_err().status(), Status::Protocol);

        let results = Rc::new(RefCell::new(Vec::new()));
        let sink = Rc::clone(&results);
        pair.b
            .on_am(AmId(0), move |_, message| sink.borrow_mut().push(message.receive(vec![0; 2])));
        let _sent = [Am::eager, Am::rendezvous]
            .map(|how| pair.to_b.am_send(how(Am::new(AmId(0))), &[], "hello"));
        pair.until(|_| results.borrow().len() == 2);
        for request in results.take() {
            let done = pair.wait(request);
            assert_eq!(done.result.unwrap_err().status(), Status::Truncated);
            assert_eq!((done.partial, &done.buf[..]), (Some(5), &b"he"[..]));
        }
    });
}

#[test]
fn a_region_checks_bounds_and_alignment() {
    on("posix", |context| {
        let region = Region::allocate(context, 16, Rights::READ).unwrap();
        region.write(14, b"ok").unwrap();
        for (offset, len) in [(15, 2), (17, 0), (usize::MAX, 2)] {
            assert!(region.write(offset, &vec![0; len]).is_err());
            assert!(region.read(offset, &mut vec![0; len]).is_err());
        }
        assert!(region.atomic_u64(4).is_err() && region.atomic_u64(16).is_err());
        assert!(region.atomic_u32(12).is_ok() && region.atomic_u32(2).is_err());

        let mut pair = Pair::new(context);
        let remote = pair.to_b.import(region.key()).unwrap();
        assert_eq!(pair.wait(remote.get(14, vec![0; 2])).buf, b"ok");
        for offset in [15, u64::MAX, 0_u64.wrapping_sub(region.as_ptr() as u64)] {
            let outside = pair.wait(remote.get(offset, vec![0; 2])).result;
            assert_eq!(outside.unwrap_err().status(), Status::RemoteAccess);
        }
        assert_eq!(
            pair.wait(remote.put(0, "no")).result.unwrap_err().status(),
            Status::RemoteAccess
        );
    });
}
