//! Sleeping until there is work.

use std::time::{Duration, Instant};

use ucp::{Endpoint, Request, Tag, Worker};

use super::site::{LARGE, Site, blank, needs_peers, pair, payload, send};
use crate::harness::{
    Link, assert_same, config, cpu_time, full_scale, is_slow, patience, readable, scaled, skip,
    wakeups,
};

cases![
    ping_pongs_with_jitter_lose_no_wakeup,
    long_transfers_wake_both_sides,
    an_arrival_makes_the_descriptor_readable,
    a_signal_ends_a_sleep,
    an_idle_sleeper_uses_no_processor,
];

/// Waits without ever polling, so that each wait goes through `arm`.
#[track_caller]
pub fn doze<T, B>(worker: &mut Worker, mut request: Request<T, B>, jitter: usize) -> (T, B) {
    loop {
        if let Some(done) = request.try_take() {
            return done.into_result().unwrap();
        }
        if worker.progress() == 0 {
            (0..jitter).for_each(|_| std::hint::spin_loop());
            assert!(worker.sleep(Some(patience())).unwrap(), "a wakeup was lost");
        }
    }
}

/// With the stand-in off, nothing makes up for a wakeup that a transport loses.
pub const ALONE: &[(&str, &str)] = &[("ASYNC_PROGRESS", "wireup")];

fn rounds() -> usize {
    if full_scale() { 1_000_000 } else { scaled(2000) }
}

/// Plays the rounds, half of them without the stand-in.
fn ping_pong(link: &mut Link, first: bool) {
    for extra in [&[], ALONE] {
        let (mut site, endpoint) = Site::over(link, extra);
        let worker = site.worker(endpoint.handle());
        for round in 0..rounds() / 2 {
            let (tag, jitter) = (Tag(round as u64), round * if first { 37 } else { 53 } % 400);
            if first {
                doze(worker, endpoint.tag_send(tag, b"ping"), jitter);
            }
            doze(worker, endpoint.handle().tag_recv(tag, blank(4)), jitter);
            (0..round * 11 % 300).for_each(|_| std::hint::spin_loop());
            if !first {
                doze(worker, endpoint.tag_send(tag, b"pong"), jitter);
            }
        }
        link.send(b"done");
        site.note(link);
    }
}

fn ping_pongs_with_jitter_lose_no_wakeup() {
    needs_peers();
    config().devices();
    let mut peer = crate::harness::Process::spawn(|link| ping_pong(link, false));
    ping_pong(&mut peer.link, true);
    peer.join(|| false);
}

/// Sends more than any queue holds, and receives as much.
fn trade(site: &mut Site, endpoint: &Endpoint, link: &mut Link) {
    let lengths = || (0..scaled(1000)).map(|_| 2000).chain([LARGE, 100_000]);
    let sends: Vec<_> = lengths().map(|len| send(endpoint, len)).collect();
    let worker = site.worker(endpoint.handle());
    for len in lengths() {
        let received = endpoint.handle().tag_recv(Tag(len as u64), blank(len));
        assert_same(&doze(worker, received, 0).1, &payload(len), "a message");
    }
    sends.into_iter().for_each(|sent| drop(doze(worker, sent, 0)));
    doze(worker, endpoint.flush(), 0);
    link.send(b"done");
    site.note(link);
}

fn long_transfers_wake_both_sides() {
    let (mut site, endpoint, mut peer) = Site::with_process(ALONE, |link| {
        let (mut site, endpoint) = Site::over(link, ALONE);
        trade(&mut site, &endpoint, link);
    });
    trade(&mut site, &endpoint, &mut peer.link);
    peer.join(|| site.step());
}

fn an_arrival_makes_the_descriptor_readable() {
    needs_peers();
    let (mut site, ab, ba) = pair(&[]);
    let mut sleeper = site.take(ba.handle());
    // After the longer pauses the stand-in has met the message first.
    for pause in [0, 0, 20, 100, 0] {
        let received = sleeper.tag_recv(Tag(8), blank(8));
        site.until("a quiet worker", || {
            (sleeper.progress() == 0 && sleeper.arm().unwrap()).then_some(())
        });
        site.ok(send(&ab, 8));
        std::thread::sleep(Duration::from_millis(pause));
        assert!(readable(sleeper.signal(), patience()));
        doze(&mut sleeper, received, 0);
    }
}

fn a_signal_ends_a_sleep() {
    let (mut site, ab, _ba) = pair(&[]);
    site.linger();
    let (worker, signal) = (site.worker(ab.handle()), ab.handle().signal());
    signal.wake();
    assert!(!worker.arm().unwrap(), "a signal that came first was lost");
    for round in 0..scaled(200) {
        let signal = signal.clone();
        let waker = std::thread::spawn(move || signal.wake());
        (0..round * 20).for_each(|_| std::hint::spin_loop());
        assert!(worker.sleep(Some(patience())).unwrap());
        waker.join().unwrap();
        worker.progress();
        worker.arm().unwrap();
    }
}

fn an_idle_sleeper_uses_no_processor() {
    if is_slow() {
        skip("processor time means nothing here");
    }
    let (mut site, endpoint, _peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        site.expect(endpoint.handle(), 8);
        link.recv();
    });
    site.ok(send(&endpoint, 8));
    let worker = site.worker(endpoint.handle());
    // Gives the share of a core, and the wakeups of all threads.
    let mut idle = |time: Duration| {
        let (start, used, woken) = (Instant::now(), cpu_time(), wakeups());
        while let Some(left) = time.checked_sub(start.elapsed()) {
            if worker.progress() == 0 {
                worker.sleep(Some(left)).unwrap();
            }
        }
        ((cpu_time() - used).div_duration_f64(start.elapsed()), wakeups() - woken)
    };
    idle(Duration::from_millis(300));
    let seconds = if full_scale() { 30 } else { 2 };
    let (share, woken) = idle(Duration::from_secs(seconds));
    println!("an idle worker used {:.3}% of a core, and woke {woken} times", share * 100.0);
    // The async thread ticks 250 times a second, for a moment after the last call. A device that
    // raises no events keeps it ticking, and is polled on a timer.
    let is_polled = config().profile == Some("efa-gen1");
    assert!(woken < if is_polled { 600 * seconds } else { 100 });
    // What a wakeup costs is up to the machine, so a short window can show only that nothing spins.
    assert!(share < if full_scale() && !is_polled { 0.001 } else { 0.25 });
}
