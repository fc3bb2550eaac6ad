//! What only `rc_verbs` must get right: shared queues, stopped queue pairs, and scarce memory.

use std::time::{Duration, Instant};

use ucs::Status;
use uct::{Access, Caps, Identity, Refused};

use super::{
    buffer::Buffer,
    net::{End, Net},
    node::{Contact, Seen, State},
    op::{Call, Op},
    verbs::assert_says,
};
use crate::harness::{Patience, config, readable, scaled, set_faults, skip};

cases![
    stopping_many_full_endpoints_overruns_no_queue,
    idle_endpoints_starve_nobody,
    stalled_endpoints_starve_nobody,
    closing_under_traffic_leaks_no_buffer_or_queue,
    a_device_event_reaches_the_interface_that_it_concerns,
    a_receiver_that_is_not_ready_only_delays,
    a_broken_path_names_both_ends,
    a_port_that_goes_down_is_given_as_the_cause,
    a_queue_pair_error_fails_one_endpoint,
    little_locked_memory_is_enough,
    running_out_of_locked_memory_fails_only_the_new_endpoint,
    a_retry_count_out_of_range_is_named,
];

fn connections(count: usize) -> (Net, Vec<(End, End)>) {
    let (mut net, a, b) = Net::pair(Caps::empty());
    let ends = (0..count).map(|_| net.connect(a, b)).collect();
    (net, ends)
}

/// Sends short messages without progress until one is refused, and returns how many left.
fn fill_short(net: &mut Net, end: End, most: usize) -> usize {
    let mut send = || net[end].with(|iface| iface.am_short(end.ep, 1, 0, ucs::Span::EMPTY));
    (0..most).take_while(|_| send().is_ok()).count()
}

/// After an error every request completes, also those that asked for no completion.
fn stopping_many_full_endpoints_overruns_no_queue() {
    set_faults("");
    let (mut net, ends) = connections(200);
    set_faults("blackhole=rc");
    let posted: usize = ends.iter().map(|&(a, _)| fill_short(&mut net, a, 1000)).sum();
    assert!(posted > 2500, "only {posted} sends were accepted");
    for &(a, _) in &ends[1..] {
        net[a].close(a.ep);
    }
    // The flushes pile up while nobody polls.
    std::thread::sleep(Duration::from_millis(200));
    set_faults("");
    let (a, b) = net.connect(ends[0].0, ends[0].1);
    net.send(a, 0..300);
    net.expect(b, 0..300);
}

/// Each keeps sends that were not signalled, with their buffers and queue entries.
fn idle_endpoints_starve_nobody() {
    let (mut net, ends) = connections(scaled(400));
    for &(a, b) in &ends {
        net.send(a, [0, 1, 4, 7, 3]);
        net.expect(b, [0, 1, 4, 7, 3]);
    }
    for &(a, b) in [ends[0], ends[ends.len() - 1]].iter() {
        net.send(a, 0..400);
        net.expect(b, 0..400);
    }
}

/// Without progress no request is seen to complete, as toward a peer that is stopped or cut off.
fn stalled_endpoints_starve_nobody() {
    let (mut net, ends) = connections(scaled(400));
    let len = net.attr.limits.am_bcopy;
    for (number, &(a, _)) in ends.iter().enumerate() {
        let mut send = || net[a].with(|iface| iface.am_bcopy(a.ep, 1, len..=len, &mut |_| {}));
        let accepted = (0..1000).take_while(|_| send().is_ok()).count();
        assert!(accepted > 0, "{number} stalled endpoints have left the next one nothing");
        fill_short(&mut net, a, 1000);
    }
}

fn closing_under_traffic_leaks_no_buffer_or_queue() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    // Many times more messages are cut off than there are receive buffers.
    for _ in 0..scaled(300) {
        let (from, to) = net.connect(a, b);
        assert_eq!(fill_short(&mut net, from, 16), 16);
        net.send(a, 0..1);
        net[to].close(to.ep);
        net[from].close(from.ep);
        net.expect(b, 0..1);
        // The more ids are taken, the longer a slow device gets to let go of them.
        let highest = from.ep.0.max(to.ep.0);
        let until = Instant::now() + Duration::from_millis(2 << (highest / 2).min(9));
        net.until("time to pass", |_| (Instant::now() > until).then_some(()));
        // An id is free again only when its queue pair is destroyed.
        assert!(highest < 20, "{highest} endpoints existed at once");
    }
    net.send(a, 0..600);
    net.expect(b, 0..600);
}

/// With a shared receive queue, only an event tells a target that its queue pair has stopped.
fn a_device_event_reaches_the_interface_that_it_concerns() {
    if config().name == "rc_verbs_no_srq" {
        skip("its own receives fail, and a device need raise no event besides");
    }
    let (mut net, a, b) = Net::pair(Caps::PUT_BCOPY);
    let bystander = net.add(false);
    let (c, d) = net.connect(bystander, b);
    let (target, local) = (net.targets(a, b, 64, Access::REMOTE_READ).remove(0), Buffer::plain(8));
    net.call(a, Op::PutBcopy, &Call::rma(&local, 0..8, target.at(0))).unwrap();
    // The others share the context, and read its events first.
    let others = |net: &mut Net| net[a].step() | net[c].step();
    let error = net.drive("the initiator to fail", others, |net| net.failed(a));
    assert_eq!(error.status(), Status::RemoteAccess);
    assert_says(&error, &["RDMA write", Contact::NAME, "key"]);
    net.drive("the target's doorbell", others, |net| {
        net[b].with(|iface| readable(iface.control_fd().unwrap(), Duration::ZERO)).then_some(())
    });
    let error = net.failure(b);
    assert!(error.to_string().contains(Contact::NAME), "{error}");
    net.send(c, 0..50);
    net.expect(d, 0..50);
}

fn a_receiver_that_is_not_ready_only_delays() {
    set_faults("rnr=0.2,seed=3");
    let (mut net, a, b) = Net::pair(Caps::empty());
    net.send(a, 0..400);
    net.expect(b, 0..400);
}

fn a_broken_path_names_both_ends() {
    set_faults("blackhole=rc");
    let (mut net, a, _) =
        Net::new(Caps::empty(), &[("RC_TIMEOUT", "10ms")], false).with_peer(false);
    net.send(a, 0..1);
    let error = net.failure(a);
    assert_eq!(error.status(), Status::TimedOut);
    assert_says(
        &error,
        &["send", &config().devices()[0], Contact::NAME, "GID", "retries exceeded"],
    );
    assert_eq!(net.try_send(a, 0), Err(Refused::Failed));
}

fn a_port_that_goes_down_is_given_as_the_cause() {
    let (mut net, a, b) =
        Net::new(Caps::empty(), &[("RC_TIMEOUT", "10ms")], false).with_peer(false);
    set_faults("port=down");
    net.send(a, 0..1);
    assert_says(&net.failure(a), &["is DOWN"]);
    set_faults("");
    let (a, b) = net.connect(a, b);
    net.send(a, 0..50);
    net.expect(b, 0..50);
}

fn a_queue_pair_error_fails_one_endpoint() {
    let (mut net, ends) = connections(2);
    let [(a, _), (c, d)] = ends[..] else { unreachable!() };
    set_faults("qp_error=1");
    net.send(a, 2..3);
    let error = net.failure(a);
    assert!(error.to_string().contains("device stopped the queue pair"), "{error}");
    assert!(net.seen(a).in_flight.is_empty(), "a token outlived its endpoint's failure");
    set_faults("");
    net.send(c, 0..300);
    net.expect(d, 0..300);
}

/// One interface that talks to itself, since the budget is for the whole process.
fn little_locked_memory_is_enough() {
    for budget in ["100k", "300k", "1m", "3m"] {
        set_faults(&format!("memlock={budget}"));
        let md =
            config().component().open(&config().devices()[0], &config().settings(&[])).unwrap();
        let identity = Identity::random().unwrap();
        let mut iface =
            md.open_iface(&identity).unwrap_or_else(|error| panic!("{budget}: {error}"));
        let contact = Contact { identity, address: iface.address() };
        let (ep, address) = iface.create_ep().unwrap_or_else(|error| panic!("{budget}: {error}"));
        iface.connect_ep(ep, contact.peer(), &address).unwrap();
        let (mut seen, mut sent) = (Seen::default(), 0_u8);
        seen.add(ep, State::Open);
        let mut patience = Patience::new("200 messages");
        while seen.messages.len() < 200 {
            let mut pack = |room: ucs::SpanMut<'_>| _ = room.put([sent; 8000][..].into());
            if sent < 200 && iface.am_bcopy(ep, 0, 8000..=8000, &mut pack).is_ok() {
                sent += 1;
            }
            patience.note(iface.progress(&mut seen) > 0);
        }
        assert!(seen.messages.iter().zip(0..).all(|(message, n)| message.data == [n; 8000]));
    }
}

fn running_out_of_locked_memory_fails_only_the_new_endpoint() {
    let (mut net, a, b) = Net::pair(Caps::empty());
    set_faults("memlock=64k");
    let error = net[a].with(|iface| iface.create_ep()).unwrap_err();
    assert_eq!(error.status(), Status::NoMemory);
    assert_says(&error, &["memlock"]);
    net.send(a, 0..50);
    net.expect(b, 0..50);
    set_faults("");
    net.connect(a, b);
}

fn a_retry_count_out_of_range_is_named() {
    let mut settings = config().settings(&[]);
    settings.rc_retry_count = 8;
    let md = config().component().open(&config().devices()[0], &settings).unwrap();
    let error = md.open_iface(&Identity::random().unwrap()).err().unwrap();
    assert_eq!(error.status(), Status::InvalidSetting);
    assert_says(&error, &["UCX_RC_RETRY_COUNT=8"]);
}
