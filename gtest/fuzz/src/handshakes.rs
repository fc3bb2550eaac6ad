//! What is said on a new socket: the transports' greetings, and a listener's introductions.

use std::{
    net::Shutdown,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use rucx_sim::Random;
use ucp::{
    Config, Context,
    raw::{self, Worker},
};
use uct::{Event, Identity};

use crate::{
    assert_one_line,
    peer::{self, CALL, Subject, WELCOME, receive, send},
    rings,
};

/// The magic, version, kind and proof. The words behind them are the transport's.
const PROVEN: usize = 16;

/// Calls an interface, or answers its call, with a damaged greeting in pieces and any files.
pub fn greeting(mut random: Random) {
    let transport = random.pick(&["posix", "tcp"]);
    let (mut subject, other) = (Subject::new(transport), Identity::random().unwrap());
    let (words, answers) = ([(); 2].map(|()| random.word(&[])), random.one_in(2));
    let ((socket, mut preface), valid) = match answers {
        true => (subject.call(&other), peer::greeting(WELCOME, &other, words)),
        false => (subject.knock(), peer::greeting(CALL, &subject.identity, words)),
    };
    let mut bytes = valid.clone();
    if random.one_in(2) {
        random.damage(&mut bytes);
    }
    if !preface.is_empty() && random.one_in(4) {
        let place = random.below(preface.len() / 8) * 8;
        preface[place..][..8].copy_from_slice(&random.word(&[3, 4, 4096]).to_ne_bytes());
    }
    let files = if transport == "posix" { rings::any_files(&mut random) } else { Vec::new() };
    let fds: Vec<BorrowedFd<'_>> = files.iter().map(AsFd::as_fd).collect();
    // A hub hangs up on pieces.
    let (all, is_whole) =
        ([&preface[..], &bytes].concat(), !preface.is_empty() && !random.one_in(4));
    let mut cut = |len| if is_whole { len } else { random.below(len + 1) };
    let ((front, back), (early, late)) =
        (all.split_at(cut(all.len())), fds.split_at(cut(fds.len())));
    for (piece, files) in [(front, early), (back, late)] {
        send(&socket, piece, files);
        subject.step();
    }
    for file in &files {
        let _sealed = file.set_len(0);
    }
    for event in std::mem::take(&mut subject.heard.events) {
        match event {
            Event::Accepted(ep) | Event::Connected(ep) => {
                assert_eq!(bytes[..PROVEN], valid[..PROVEN], "a false greeting was believed");
                let _any_answer = subject.iface.am_short(ep, 0, 0, ucs::Span::EMPTY);
                subject.step();
            }
            Event::Failed(_, error) => assert_one_line(error),
            _ => {}
        }
    }
}

/// Stands between a worker and its own listener, and damages the introduction or the verdict.
pub fn listener(mut random: Random) {
    let mut settings = crate::quiet();
    // Inside TLS, no damage would get as far as these parsers.
    settings.set("TCP_ENCRYPT", "n").unwrap();
    let mut config = Config::new(settings);
    config.transports = rucx_sim::transports();
    let worker = Worker::new(&Context::new(config).unwrap()).unwrap();
    let drive = || {
        if worker.progress().0 == 0 && worker.arm().unwrap() {
            worker.signal().wait(Some(Duration::from_micros(50)));
        }
        while let Some(event) = worker.next_event(None) {
            if let raw::Event::Connect(request) = event {
                drop(worker.accept(request.1));
            }
        }
    };
    let hear = |what, socket: &socket2::Socket| {
        peer::until(what, || {
            drive();
            receive(socket).map(|(bytes, _)| bytes)
        })
    };
    let mut relay = |mut bytes, socket: &socket2::Socket| {
        if random.one_in(2) {
            random.damage_packed(&mut bytes);
        }
        let (front, back) = bytes.split_at(random.below(bytes.len() + 1));
        [front, back].into_iter().for_each(|piece| send(socket, piece, &[]));
        let _it_may_have_hung_up = socket.shutdown(Shutdown::Write);
    };

    let middle = peer::listen(&peer::loopback(0));
    let (_, server) = worker.listen(peer::loopback(0).as_socket().unwrap()).unwrap();
    worker.dial(middle.local_addr().unwrap().as_socket().unwrap(), None, 7, None).unwrap();
    let (client, server) = (peer::accept(&middle, drive), peer::dial(&server.into()));
    relay(hear("an introduction", &client), &server);
    relay(hear("a verdict or a hang-up", &server), &client);
    peer::until("the client to hang up", || {
        hear("its last bytes", &client).is_empty().then_some(())
    });
    // Before the listener in the middle, so that the worker never dials a port that is not ours.
    drop(worker);
}
