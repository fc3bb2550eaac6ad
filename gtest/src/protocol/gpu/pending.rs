//! Sleeping, staying away and giving up while copies are under way. Whoever gets a buffer back
//! frees it at once, and the mock complains if a copy still uses it.

use std::sync::Arc;

use ucp::{Endpoint, Request, Status, Tag, TagMatch};

use super::{LONG, Way, inject, needs, slow_copies, way};
use crate::{
    harness::{
        Buffer, Link, assert_same, config,
        cuda::{Context, Memory},
        cumock,
    },
    protocol::{
        site::{Site, blank, data, mapped, pair, payload, send},
        sleep::{ALONE, doze},
    },
};

cases![
    the_end_of_a_copy_wakes_a_sleeper,
    the_stand_in_sees_copies_to_their_end,
    a_cancel_gives_the_buffer_back_after_its_copies,
    a_forced_close_gives_buffers_back_after_their_copies,
    a_dropped_worker_gives_buffers_back_after_their_copies,
    a_receive_from_a_buffer_that_has_gone_back_does_not_succeed,
];

fn the_end_of_a_copy_wakes_a_sleeper() {
    fn trade(site: &mut Site, endpoint: &Endpoint, link: &mut Link) {
        let (own, region) = (endpoint.handle(), mapped(endpoint.handle(), data(LONG)));
        link.send(region.key());
        let remote = endpoint.import(&site.note(link)).unwrap();
        let worker = site.worker(own);
        slow_copies();
        assert_same(&doze(worker, remote.get(0, blank(LONG)), 0).1, &payload(LONG), "the get");
        doze(worker, remote.put(0, data(LONG)), 0);
        doze(worker, endpoint.flush(), 0);
        for len in [LONG, 20_000, 8] {
            let (sent, received) = (send(endpoint, len), own.tag_recv(TagMatch::ANY, blank(len)));
            assert_same(&doze(worker, received, 0).1, &payload(len), "a message");
            doze(worker, sent, 0);
        }
        link.send(b"done");
        site.note(link);
    }
    let (mut site, endpoint, mut peer) = Site::with_process(ALONE, |link| {
        let (mut site, endpoint) = Site::over(link, ALONE);
        trade(&mut site, &endpoint, link);
    });
    trade(&mut site, &endpoint, &mut peer.link);
    peer.join(|| site.step());
}

fn the_stand_in_sees_copies_to_their_end() {
    let (mut site, ab, ba) = pair(&[]);
    let (region, b) = (mapped(ab.handle(), blank(LONG)), ba.handle());
    let remote = ba.import(region.key()).unwrap();
    slow_copies();
    let (received, put) = (b.tag_recv(TagMatch::ANY, blank(LONG)), remote.put(0, data(LONG)));
    b.fence();
    let told = ba.tag_send(Tag(2), "put");
    let away = site.take(b);
    // The first ends only when the receiver has the bytes, and the second behind the put.
    site.ok(send(&ab, LONG));
    site.ok(ab.handle().tag_recv(Tag(2), vec![0; 3]));
    assert_same(&region.unmap(), &payload(LONG), "the put");
    site.put(away);
    assert_same(&site.ok(received).1, &payload(LONG), "the message");
    site.ok(put);
    site.ok(told);
}

fn a_cancel_gives_the_buffer_back_after_its_copies() {
    let (mut site, ab, ba) = pair(&[]);
    slow_copies();
    for steps in [0, 1, 2, 4, 8] {
        for is_posted in [false, true] {
            let (room, mut sent) = (blank(LONG), send(&ab, LONG));
            let mut received = is_posted.then(|| ba.handle().tag_recv(TagMatch::ANY, room));
            (0..steps).for_each(|_| _ = site.step());
            sent.cancel();
            let outcome = site.wait(sent).result.map_err(|error| error.status());
            assert!(
                outcome == Err(Status::Canceled) || (is_posted && outcome.is_ok()),
                "{outcome:?}"
            );
            received.iter_mut().for_each(|it| _ = it.cancel());
            if let Some(done) = received.map(|it| site.wait(it)) {
                assert_eq!(done.result.is_ok(), outcome.is_ok(), "{:?}", done.result);
                assert!(outcome.is_err() || done.buf == payload(LONG));
            }
        }
    }
    site.passes(&ab, &ba);
}

/// With no stand-in, how far a transfer has come does not depend on timing.
fn hasty_pair() -> (Site, Endpoint, Endpoint) {
    pair(&[&config().impatient(), ALONE, &[("CLOSE_TIMEOUT", "300ms")]].concat())
}

fn filled(len: usize) -> Arc<Memory> {
    let memory = Memory::device(Context::primary(0), len);
    memory.write(&payload(len));
    Arc::new(memory)
}

/// Starts a send, a receive, a put and a get at one side, and has `end` give them up.
fn given_up(end: impl Fn(&mut Site, &Endpoint)) {
    slow_copies();
    let mut interrupted = 0;
    for steps in [1, 3, 9] {
        let (mut site, ab, ba) = hasty_pair();
        let region = mapped(ba.handle(), data(LONG));
        let remote = ab.import(region.key()).unwrap();
        let [theirs, put] = [(); 2].map(|()| data(LONG));
        let memory = filled(LONG);
        // Nothing stops a peer's copy by IPC, or its read over SRD, so there it outlasts its send.
        let is_kept = way() == Way::Ipc || config().transport == "srd";
        let (from, _kept) = (Buffer::over(&memory), is_kept.then_some(memory));
        let [to, their_room, got] = [(); 3].map(|()| blank(LONG));
        let far = (ba.tag_send(Tag(1), theirs), ba.handle().tag_recv(Tag(2), their_room));
        let received = ab.handle().tag_recv(Tag(1), to);
        let near = [ab.tag_send(Tag(2), from), remote.put(0, put), remote.get(0, got)];
        (0..steps).for_each(|_| _ = site.step());
        interrupted += near.iter().filter(|it| !it.is_done()).count();
        end(&mut site, &ab);
        near.into_iter().for_each(|it| drop(site.wait(it)));
        whole_or_failed(&mut site, received);
        whole_or_failed(&mut site, far.1);
        let mut sent = far.0;
        sent.cancel();
        drop(site.wait(sent));
        site.linger();
    }
    assert!(interrupted > 0, "everything had ended before");
    assert!(!config().has_mock_gpu() || cumock::count("pending_copies") == 0);
}

fn whole_or_failed<T>(site: &mut Site, mut received: Request<T, Buffer>) {
    received.cancel();
    let done = site.wait(received);
    if done.result.is_ok() {
        assert_same(&done.buf, &payload(LONG), "a message that came in time");
    }
}

fn a_forced_close_gives_buffers_back_after_their_copies() {
    given_up(|site, endpoint| drop(site.wait(endpoint.clone().abort())));
}

fn a_dropped_worker_gives_buffers_back_after_their_copies() {
    given_up(|site, endpoint| drop(site.take(endpoint.handle())));
}

/// The receiver's copy is held up, as by a busy GPU, for longer than the sender waits.
fn a_receive_from_a_buffer_that_has_gone_back_does_not_succeed() {
    needs(Way::Ipc);
    for is_dropped in [false, true] {
        let (mut site, ab, ba) = hasty_pair();
        let (memory, room) = (filled(LONG), blank(LONG));
        inject("copies=held");
        let (sent, received) =
            (ab.tag_send(Tag(1), Buffer::over(&memory)), ba.handle().tag_recv(Tag(1), room));
        site.until("the copy", || (cumock::count("pending_copies") > 0).then_some(()));
        let busy = site.take(ba.handle());
        if is_dropped {
            drop(site.take(ab.handle()));
        } else {
            drop(site.wait(ab.clone().abort()));
        }
        assert!(site.wait(sent).result.is_err());
        memory.write(&vec![0; LONG]);
        inject("");
        site.put(busy);
        let done = site.wait(received);
        assert!(done.result.is_err() || done.buf == payload(LONG), "other bytes were received");
    }
}
