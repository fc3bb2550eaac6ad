//! Thread modes.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use ucp::{AmId, Atomic, Context, Endpoint, Request, Shared, Tag, Worker};
use ucs::engine::TICK;

use super::site::{blank, context, data, is_lonely, payload};
use crate::harness::{assert_same, patience, readable, scaled, target};

cases![
    threads_share_a_worker,
    another_threads_progress_leaves_a_sleeper_armed,
    a_worker_moves_between_threads,
    each_thread_has_a_worker_of_one_context,
];

const THREADS: u64 = 4;

#[track_caller]
fn ok<T, B, M: ucp::Mode>(worker: &mut Worker<M>, mut request: Request<T, B, M>) -> (T, B) {
    let done = worker.wait_timeout(&mut request, patience()).expect("a request never ended");
    done.into_result().unwrap()
}

/// Two workers with an endpoint to each other, or one twice.
fn shared_pair(context: &Context) -> [(Worker<Shared>, Endpoint<Shared>); 2] {
    let a = Worker::shared(context).unwrap();
    let b = if is_lonely() { a.clone() } else { Worker::shared(context).unwrap() };
    let [ab, ba] = [(&a, &b), (&b, &a)].map(|(from, to)| from.connect(&to.address().unwrap()));
    [(a, ab.unwrap()), (b, ba.unwrap())]
}

fn length(round: usize) -> usize {
    if round % 20 == 7 { 200_000 + round } else { round * 31 % 3000 }
}

fn threads_share_a_worker() {
    let [(a, ab), (mut b, ba)] = shared_pair(&context(&[]));
    let (handled, rounds) = (Arc::new(AtomicUsize::new(0)), scaled(200));
    let count = handled.clone();
    b.on_am(AmId(0), move |_, message| _ = count.fetch_add(message.data_len(), SeqCst));
    // Few lanes have atomics on GPU memory, so this is on the host whatever the buffers.
    let counter = b.expose(8).unwrap();
    let remote = ab.import(counter.key()).unwrap();
    thread::scope(|scope| {
        for id in 0..THREADS {
            let (mut a, mut b, ab, ba, remote) = (a.clone(), b.clone(), &ab, &ba, &remote);
            scope.spawn(move || {
                for round in 0..rounds {
                    ok(&mut a, ab.am_send(AmId(0), &[], "1"));
                    ok(&mut a, remote.fetch(0, Atomic::Add(1_u64)));
                    ok(&mut a, ab.tag_send(Tag(id), data(length(round))));
                }
                ok(&mut a, ab.handle().tag_recv(Tag(THREADS + id), target(vec![])));
            });
            scope.spawn(move || {
                for len in (0..rounds).map(length) {
                    let (_, room) = ok(&mut b, ba.handle().tag_recv(Tag(id), blank(len)));
                    assert_same(&room, &payload(len), "a message");
                }
                ok(&mut b, ba.tag_send(Tag(THREADS + id), ""));
            });
        }
    });
    b.progress();
    assert_eq!(handled.load(SeqCst), THREADS as usize * rounds);
    assert_eq!(counter.atomic_u64(0).unwrap().load(SeqCst), THREADS * rounds as u64);
}

fn another_threads_progress_leaves_a_sleeper_armed() {
    super::site::needs_peers();
    let [(mut a, ab), (mut sleeper, ba)] = shared_pair(&context(&[]));
    ok(&mut a, ab.flush());
    ok(&mut sleeper, ba.flush());
    let (received, mut other) = (sleeper.tag_recv(Tag(1), blank(4)), sleeper.clone());
    // Lets the last of wireup pass, which would wake the sleeper too.
    thread::sleep(25 * TICK);
    while sleeper.progress() > 0 || !sleeper.arm().unwrap() || other.progress() > 0 {}
    ok(&mut a, ab.tag_send(Tag(1), "ping"));
    // The stand-in takes the message, and with it the transport's event.
    thread::sleep(25 * TICK);
    assert!(readable(sleeper.signal(), patience()), "the wakeup was lost");
    ok(&mut sleeper, received);
}

fn a_worker_moves_between_threads() {
    let [(mut a, ab), (mut b, _ba)] = shared_pair(&context(&[]));
    for len in (0..scaled(50)).map(|round| length(round * 3 + 1)) {
        let post = || (ab.tag_send(Tag(1), data(len)), b.tag_recv(Tag(1), blank(len)));
        let (sent, received) = thread::scope(|scope| scope.spawn(post).join().unwrap());
        thread::scope(|scope| {
            scope.spawn(|| ok(&mut a, sent));
            scope.spawn(|| assert_same(&ok(&mut b, received).1, &payload(len), "a message"));
        });
    }
}

fn each_thread_has_a_worker_of_one_context() {
    let (context, rounds) = (context(&[]), scaled(200));
    let addresses = [const { std::sync::OnceLock::new() }; THREADS as usize];
    let finished = std::sync::Barrier::new(THREADS as usize);
    let ring = |index: usize| {
        let mut worker = Worker::new(&context).unwrap();
        addresses[index].set(worker.address().unwrap()).unwrap();
        let next = if is_lonely() { index } else { (index + 1) % addresses.len() };
        let endpoint = worker.connect(addresses[next].wait()).unwrap();
        for len in (0..rounds).map(length) {
            let sent = endpoint.tag_send(Tag(1), data(len));
            let received = worker.tag_recv(Tag(1), blank(len));
            assert_same(&ok(&mut worker, received).1, &payload(len), "a message");
            ok(&mut worker, sent);
        }
        finished.wait();
    };
    thread::scope(|scope| {
        (0..addresses.len()).for_each(|index| _ = scope.spawn(move || ring(index)));
    });
}
