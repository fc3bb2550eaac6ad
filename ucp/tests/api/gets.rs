//! A get that has timed out writes no more, even to memory that others can see.

use std::{rc::Rc, time::Duration};

use ucp::{Part, Region, RemoteRegion, Status};

use crate::{common::with, pair::Pair};

const MOMENT: Duration = Duration::from_millis(5);

/// `test` gets a peer that serves gets only while it is driven, its ones, and zeroes to read into.
fn with_a_slow_peer(test: impl Fn(&mut Pair, &RemoteRegion, &Rc<Region>)) {
    for len in [8, 4 << 20] {
        with("tcp", &[("ASYNC_PROGRESS", "wireup")], |context| {
            let mut pair = Pair::new(context);
            let (ones, room) = (pair.b.expose(len).unwrap(), pair.a.expose(len).unwrap());
            ones.write(0, &vec![1; len]).unwrap();
            let remote = pair.to_b.import(ones.key()).unwrap();
            test(&mut pair, &remote, &Rc::new(room));
        });
    }
}

fn holds_only(region: &Region, byte: u8) -> bool {
    let mut bytes = vec![!byte; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes.iter().all(|it| *it == byte)
}

#[test]
fn a_get_with_a_limit_leaves_its_buffer_alone_and_keeps_the_endpoint() {
    with_a_slow_peer(|pair, remote, room| {
        let done = pair.a.block_on(remote.get_timeout(0, Rc::clone(room), MOMENT));
        assert_eq!(done.result.unwrap_err().status(), Status::TimedOut);
        drop(remote.get_timeout(0, Rc::clone(room), Duration::MAX));
        pair.settle();
        assert!(holds_only(room, 0));

        let beyond = pair.a.block_on(remote.get_timeout(1, done.buf, Duration::MAX));
        assert_eq!(beyond.result.unwrap_err().status(), Status::RemoteAccess);
        let get = remote.get_timeout(0, beyond.buf, Duration::MAX);
        pair.settle();
        pair.a.block_on(get).result.unwrap();
        assert!(holds_only(room, 1));
    });
}

#[test]
fn a_get_into_shared_memory_is_stopped_by_a_timeout_from_outside() {
    for by_tokio in [false, true] {
        with_a_slow_peer(|pair, remote, room| {
            let mut get = remote.get(0, Part::new(Rc::clone(room), 0..room.size()));
            if by_tokio {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
                let timed = async { tokio::time::timeout(MOMENT, get).await.is_err() };
                assert!(runtime.unwrap().block_on(timed));
            } else {
                assert!(pair.a.wait_timeout(&mut get, MOMENT).is_none());
                drop(get);
            }
            let error = pair.wait(pair.to_b.flush()).result.unwrap_err();
            assert!(error.to_string().contains("use `get_timeout`"), "{error}");
            pair.until(|_| Rc::strong_count(room) == 1);
            assert!(holds_only(room, 0));
        });
    }
}

#[test]
fn other_gets_go_on_when_they_are_dropped() {
    with_a_slow_peer(|pair, remote, room| {
        let mut into_its_own = remote.get(0, vec![0; room.size()]);
        assert!(pair.a.wait_timeout(&mut into_its_own, MOMENT).is_none());
        drop((into_its_own, remote.get(0, Rc::clone(room))));
        pair.settle();
        assert!(holds_only(room, 1));
    });
}
