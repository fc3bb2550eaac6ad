//! Devices, contexts and streams that belong to the application.

use std::{fs, mem::take, sync::Arc};

use ucp::Tag;

use super::{LONG, carry, partner::Partner, way};
use crate::{
    harness::{
        Buffer, assert_same, config,
        cuda::{self, Context, Memory},
        pattern,
    },
    protocol::site::{Site, blank, data, mapped, pair, payload},
};

cases![
    buffers_on_two_devices_reach_each_other,
    a_created_context_serves_and_may_be_destroyed,
    the_current_context_stays_as_it_was,
    no_context_is_started_on_a_device_that_is_not_used,
    nothing_waits_for_the_default_stream,
    host_buffers_load_no_driver,
];

fn filled(context: Context, bytes: &[u8]) -> Buffer {
    let memory = Arc::new(Memory::device(context, bytes.len()));
    memory.write(bytes);
    Buffer::over(&memory)
}

/// Moves short and long messages, a put and a get from one context's memory to another's.
fn exchange(site: &mut Site, [ab, ba]: [&ucp::Endpoint; 2], [from, to]: [Context; 2]) {
    for len in [8, LONG] {
        let (data, blank) = (|| filled(from, &payload(len)), || filled(to, &vec![0; len]));
        let copied = carry(site, [ab, ba], data(), blank());
        if len == LONG {
            copied.assert_is(way(), len, "a message");
        }
        let region = mapped(ba.handle(), blank());
        let remote = ab.import(region.key()).unwrap();
        site.ok(remote.put(0, data()));
        site.ok(ab.flush());
        let got = site.ok(remote.get(0, filled(from, &vec![0; len]))).1;
        assert_same(&got, &payload(len), "a put and a get");
    }
}

fn buffers_on_two_devices_reach_each_other() {
    cuda::needs_two_devices();
    let ([first, second], (mut site, ab, ba)) = ([0, 1].map(Context::primary), pair(&[]));
    for contexts in [[first, second], [second, first], [second, second]] {
        exchange(&mut site, [&ab, &ba], contexts);
    }
    // The partner's buffers are on the first.
    let memory = Arc::new(Memory::device(second, LONG));
    Partner::new(&[]).trade_by(way(), 1, || Buffer::over(&memory));
}

fn a_created_context_serves_and_may_be_destroyed() {
    let ((mut site, ab, ba), mut partner) = (pair(&[]), Partner::new(&[]));
    // A later one may get the handle of an earlier one.
    for seed in 0..2 {
        let contexts = [0, 0].map(Context::create);
        exchange(&mut site, [&ab, &ba], contexts);
        let memory = Arc::new(Memory::device(contexts[0], LONG));
        partner.trade_by(way(), seed, || Buffer::over(&memory));
        drop(memory);
        assert!(!cuda::is_started(0), "the primary context has been started");
        contexts.into_iter().for_each(Context::destroy);
    }
}

fn the_current_context_stays_as_it_was() {
    let (primary, other) = (Context::primary(0), Context::create(0));
    let all_of_it = || {
        let (mut site, ab, ba) = pair(&[]);
        exchange(&mut site, [&ab, &ba], [primary; 2]);
    };
    all_of_it();
    assert!(!Context::any_is_current());
    other.with(all_of_it);
    assert!(!Context::any_is_current());
}

fn no_context_is_started_on_a_device_that_is_not_used() {
    cuda::needs_two_devices();
    let ((mut site, ab, ba), mut partner) = (pair(&[]), Partner::new(&[]));
    assert!(ab.handle().context().memory_kinds().len() > 1);
    // The partner's buffers are on the first device, and so far this process has none.
    partner.trade(1, || Buffer::Host(pattern(1, LONG)));
    assert_eq!([0, 1].map(cuda::is_started), [false; 2]);
    let second = Context::primary(1);
    exchange(&mut site, [&ab, &ba], [second; 2]);
    let memory = Arc::new(Memory::device(second, LONG));
    partner.trade(2, || Buffer::over(&memory));
    assert_eq!([0, 1].map(cuda::is_started), [false, true]);
}

fn nothing_waits_for_the_default_stream() {
    let (mut site, ab, ba) = pair(&[]);
    let context = Context::primary(0);
    // A real driver may itself wait for the whole device when it first pins or maps memory.
    let rounds = if config().has_mock_gpu() { &[true][..] } else { &[false, true] };
    let mut all =
        [8, LONG].map(|len| (data(len), blank(len), mapped(ba.handle(), blank(len)), blank(len)));
    for &is_busy in rounds {
        let mut work = || {
            for (from, to, region, back) in &mut all {
                let remote = ab.import(region.key()).unwrap();
                let received = ba.handle().tag_recv(Tag(1), take(to));
                let sent = site.ok(ab.tag_send(Tag(1), take(from))).1;
                (*to, *from) = (site.ok(received).1, site.ok(remote.put(0, sent)).1);
                site.ok(ab.flush());
                *back = site.ok(remote.get(0, take(back))).1;
            }
        };
        if is_busy { context.with_busy_default_stream(work) } else { work() }
    }
    for (_, to, _, back) in &all {
        assert_same(to, &payload(to.len()), "the message");
        assert_same(back, &payload(to.len()), "the put and the get");
    }
}

fn host_buffers_load_no_driver() {
    let (mut site, ab, ba) = pair(&[]);
    let sent = ab.tag_send(Tag(1), payload(LONG));
    site.ok(ba.handle().tag_recv(Tag(1), vec![0; LONG]));
    site.ok(sent);
    let region = mapped(ba.handle(), Buffer::Host(payload(LONG)));
    site.ok(ab.import(region.key()).unwrap().get(0, vec![0; LONG]));
    let is_loaded = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        maps.contains("libcuda.so") || maps.contains("libcumock.so")
    };
    assert!(!is_loaded());
    // The application may load it later.
    site.passes(&ab, &ba);
    assert!(is_loaded());
}
