//! Senders that end without closing anything.
#![allow(unsafe_code)]

use std::time::Duration;

use ucp::{Iov, Tag, TagMatch};

use super::site::{Site, blank, needs_eager_tags, send, two_processes};
use crate::harness::{Link, assert_same, config, netns, pattern, scaled, skip, source};

cases![
    completed_sends_outlive_their_sender,
    a_stopped_receiver_gets_every_completed_send,
    an_unprivileged_sender_waits_for_a_stopped_receiver,
    completed_sends_outlive_a_sender_that_runs_no_exit_code,
    a_long_list_outlives_a_sender_that_runs_no_exit_code,
];

const LEN: usize = 1000;

fn completed_sends_outlive_their_sender() {
    let (mut site, endpoint, peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        site.all_ok((0..scaled(300)).map(|len| send(&endpoint, len)).collect::<Vec<_>>());
        std::process::exit(0);
    });
    peer.join(|| false);
    (0..scaled(300)).for_each(|len| site.expect(endpoint.handle(), len));
}

/// Sends until a send stays open, tells how many have completed, and ends.
fn flood_and(end: fn() -> !, link: &mut Link) {
    let (mut site, endpoint) = Site::over(link, &[]);
    link.recv();
    let worker = site.worker(endpoint.handle());
    let completes = |number: &u64| {
        let mut sent = endpoint.tag_send(Tag(*number), source(pattern(*number, LEN)));
        let done = worker.wait_timeout(&mut sent, Duration::from_millis(200));
        std::mem::forget(sent);
        done.map(|done| done.result.unwrap()).is_some()
    };
    link.send(&(0..).take_while(completes).count().to_le_bytes());
    end();
}

fn flood_and_exit(link: &mut Link) {
    flood_and(|| std::process::exit(0), link);
}

fn receive<const ANSWERS: bool>(link: &mut Link) {
    let (mut site, endpoint) = Site::over(link, &[]);
    let count = usize::from_le_bytes(link.recv().try_into().unwrap());
    for number in 0..count as u64 {
        if ANSWERS && number % 50 == 0 {
            // Bytes that reach a closed socket must not make its kernel discard its own.
            drop(send(&endpoint, 8));
        }
        let (info, got) = site.ok(endpoint.handle().tag_recv(TagMatch::ANY, blank(LEN)));
        assert_eq!(info.tag, Tag(number));
        assert_same(&got, &pattern(number, LEN), "a completed send");
    }
}

/// Stops a receiver while `sender` floods it and exits. It goes on once the sender is gone, or
/// else while that still waits.
fn with_stopped_receiver(sender: fn(&mut Link), receiver: fn(&mut Link), waits: bool) {
    needs_eager_tags();
    let [mut sender, mut receiver] = two_processes([sender, receiver]);
    receiver.pause();
    sender.link.send(b"go");
    let count = sender.link.recv();
    assert_ne!(count, 0_usize.to_le_bytes());
    receiver.link.send(&count);
    if waits {
        std::thread::sleep(Duration::from_millis(500));
        receiver.resume();
    }
    sender.join(|| false);
    receiver.resume();
    receiver.join(|| false);
}

fn a_stopped_receiver_gets_every_completed_send() {
    // In a network of its own, a case has every right.
    let may_filter = config().base != "tcp" || netns::enter().is_ok();
    with_stopped_receiver(
        flood_and_exit,
        receive::<true>,
        config().profile.is_some() || !may_filter,
    );
}

fn an_unprivileged_sender_waits_for_a_stopped_receiver() {
    if config().transport != "tcp" {
        skip("needs no privilege");
    }
    let sender = |link: &mut Link| {
        const VERSION_3: u32 = 0x2008_0522;
        let (mut this_thread, no_capability) = ([VERSION_3, 0], [0_u32; 6]);
        // SAFETY: the arrays have the layouts that capset(2) gives for this version.
        let status = unsafe { libc::syscall(libc::SYS_capset, &mut this_thread, &no_capability) };
        assert_eq!(status, 0);
        flood_and_exit(link);
    };
    with_stopped_receiver(sender, receive::<true>, true);
}

fn completed_sends_outlive_a_sender_that_runs_no_exit_code() {
    if config().profile.is_some() {
        skip("an adapter's queues end with the process");
    }
    // SAFETY: `_exit` has no precondition.
    let sender = |link: &mut Link| flood_and(|| unsafe { libc::_exit(0) }, link);
    with_stopped_receiver(sender, receive::<false>, false);
}

fn a_long_list_outlives_a_sender_that_runs_no_exit_code() {
    const PART: usize = 3 << 20;
    if config().profile.is_some() {
        skip("an adapter's queues end with the process");
    }
    let (mut site, endpoint, peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        let parts = Iov(vec![source(pattern(0, PART)), source(pattern(1, PART))]);
        site.ok(endpoint.tag_send(Tag(0), parts));
        // SAFETY: `_exit` has no precondition.
        unsafe { libc::_exit(0) }
    });
    let (_, got) = site.ok(endpoint.handle().tag_recv(TagMatch::ANY, blank(2 * PART)));
    assert_same(&got, &[pattern(0, PART), pattern(1, PART)].concat(), "a completed send");
    peer.join(|| false);
}
