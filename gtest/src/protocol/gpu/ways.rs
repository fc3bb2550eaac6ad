//! Each way is taken where it should be, and costs what it should.

use std::{rc::Rc, sync::Arc};

use ucp::{MemoryKind, Part, Protocol, Tag, TagMatch};

use super::{Copied, LONG, Way, carry, lane_way, needs, partner::Partner, way};
use crate::{
    harness::{
        Buffer, assert_same, config,
        cuda::{Context, Memory},
        cumock, edges, pattern, source,
    },
    protocol::{
        am::{ID, Inbox},
        site::{LARGE, Site, blank, data, is_rendezvous, mapped, pair, payload, protocols, send},
    },
};

cases![
    the_table_names_the_way,
    messages_follow_the_table_on_both_sides_of_each_threshold,
    messages_and_accesses_between_processes_take_the_way,
    active_messages_take_the_way,
    managed_memory_is_always_staged,
    a_host_buffer_at_one_end_costs_at_most_one_copy,
    a_long_unexpected_message_is_copied_only_when_it_is_received,
    scattered_gets_are_batched,
];

fn the_table_names_the_way() {
    let (mut site, ab, ba) = pair(&[]);
    // A refusal shows only when a buffer is first registered.
    site.passes(&ab, &ba);
    let table: Vec<_> = protocols(&ab).iter().map(|it| it.protocol).collect();
    let long = match way() {
        Way::Ipc => Protocol::RendezvousIpc,
        // A real adapter may not reach the GPU.
        Way::Direct if config().is_mock() || table[1] != Protocol::RendezvousStaged => {
            Protocol::RendezvousGpuDirect
        }
        _ => Protocol::RendezvousStaged,
    };
    assert_eq!(table, [Protocol::EagerStaged, long]);
    assert_eq!([1, 8192].map(|len| is_rendezvous(&ab, len)), [way() == Way::Ipc; 2]);
    assert!(long == Protocol::RendezvousStaged || is_rendezvous(&ab, 8193));
}

fn messages_follow_the_table_on_both_sides_of_each_threshold() {
    for extra in [&[][..], &[("RNDV_THRESH", "300000")]] {
        let (mut site, ab, ba) = pair(extra);
        // Beside the table's, these are the lengths of staged chunks.
        let marks = protocols(&ab).into_iter().map(|it| it.from).chain([1 << 16, 1 << 18, 2 << 20]);
        for len in edges(marks, usize::MAX) {
            let way = if is_rendezvous(&ab, len) { way() } else { Way::Staged };
            carry(&mut site, [&ab, &ba], data(len), blank(len)).assert_is(way, len, "a message");
        }
    }
}

fn messages_and_accesses_between_processes_take_the_way() {
    let mut partner = Partner::new(&[]);
    for len in [100_001, LONG] {
        let memory = Arc::new(Memory::device(Context::primary(0), len));
        partner.trade_by(way(), len as u64, || Buffer::over(&memory));
    }
}

fn active_messages_take_the_way() {
    let (mut site, ab, ba) = pair(&[]);
    let (inbox, from, to) = (Inbox::open(&mut site, ba.handle()), data(LONG), blank(LONG));
    let (to, copied) = Copied::during(|| {
        let sent = ab.am_send(ID, b"header", from);
        let fetched = inbox.next(&mut site).receive(to);
        site.ok(sent);
        site.ok(fetched).1
    });
    copied.assert_is(way(), LONG, "an active message");
    assert_same(&to, &payload(LONG), "the payload");
}

fn managed_memory_is_always_staged() {
    let (mut site, ab, ba) = pair(&[]);
    let managed = |bytes| Buffer::new(MemoryKind::CudaManaged, bytes);
    for len in [8, LONG] {
        let (from, to) = (managed(payload(len)), managed(vec![0; len]));
        carry(&mut site, [&ab, &ba], from, to).assert_is(Way::Staged, len, "a message");
        let (region, to) = (mapped(ba.handle(), managed(payload(len))), managed(vec![0; len]));
        let remote = ab.import(region.key()).unwrap();
        assert_eq!([region.kind(), remote.kind()], [MemoryKind::CudaManaged; 2]);
        let (to, copied) = Copied::during(|| site.ok(remote.get(0, to)).1);
        copied.assert_is(Way::Staged, len, "a get");
        assert_same(&to, &payload(len), "the get");
    }
}

fn a_host_buffer_at_one_end_costs_at_most_one_copy() {
    let (mut site, ab, ba) = pair(&[]);
    let (once, none) = (LONG as u64, Copied::default());
    let down = carry(&mut site, [&ab, &ba], data(LONG), Buffer::Host(vec![0; LONG]));
    let up = carry(&mut site, [&ab, &ba], Buffer::Host(payload(LONG)), blank(LONG));
    if lane_way() == Way::Direct || !config().has_mock_gpu() {
        assert_eq!([down, up], [none; 2]);
    } else {
        assert_eq!(
            [down, up],
            [Copied { to_host: once, ..none }, Copied { from_host: once, ..none }]
        );
    }
}

fn a_long_unexpected_message_is_copied_only_when_it_is_received() {
    const COUNT: usize = 4;
    /// A receiver may fetch a shorter one early, since UCX would have buffered it.
    const LEN: usize = LARGE + 1;
    let (mut site, ab, ba) = pair(&[]);
    let (buffers, b) = ([(); COUNT].map(|()| data(LEN)), ba.handle());
    let (sends, copied) = Copied::during(|| {
        let sends = buffers.map(|it| ab.tag_send(Tag(LEN as u64), it));
        site.until("every RTS", || (b.info().unwrap().unexpected_messages == COUNT).then_some(()));
        site.linger();
        sends
    });
    // A sender may stage the start of one while it waits.
    assert!(
        copied.to_host <= LEN as u64 && copied.from_host + copied.on_devices == 0,
        "{copied:?}"
    );
    let held = b.info().unwrap().unexpected_bytes;
    assert!(held < 8192, "the receiver holds {held} bytes");
    assert!(sends.iter().all(|it| !it.is_done()));
    (0..COUNT).for_each(|_| site.expect(b, LEN));
    site.all_ok(sends);
    site.ok(send(&ab, 8));
    site.expect(b, 8);
    assert_eq!(b.tag_probe(TagMatch::ANY), None);
}

fn scattered_gets_are_batched() {
    const COUNT: usize = 1000;
    const BLOCK: usize = 64 << 10;
    /// The blocks of the owner, each of which is read several times.
    const BLOCKS: usize = 101;
    needs(Way::Ipc);
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        let region = mapped(endpoint.handle(), source(pattern(1, BLOCKS * BLOCK)));
        link.send(region.key());
        site.note(link);
    });
    let (bytes, place) = (pattern(1, BLOCKS * BLOCK), |it: usize| it * 37 % BLOCKS * BLOCK);
    let room = Rc::new(mapped(endpoint.handle(), blank(COUNT * BLOCK)));
    let remote = endpoint.import(&site.note(&mut peer.link)).unwrap();
    let get = |it: usize| {
        remote.get(place(it) as u64, Part::new(room.clone(), it * BLOCK..(it + 1) * BLOCK))
    };
    site.ok(get(0));
    let calls = || match config().has_mock_gpu() {
        true => cumock::count("cuMemcpyAsync") + cumock::count("cuMemcpyBatchAsync"),
        false => 0,
    };
    let before = calls();
    let ((), copied) = Copied::during(|| site.all_ok((0..COUNT).map(get).collect::<Vec<_>>()));
    copied.assert_is(Way::Ipc, COUNT * BLOCK, "the gets");
    println!("{COUNT} gets took {} calls that copy", calls() - before);
    assert!(calls() - before < COUNT as u64 / 10);
    let got = Rc::into_inner(room).unwrap().unmap();
    for (number, block) in got.chunks(BLOCK).enumerate() {
        assert_same(block, &bytes[place(number)..][..BLOCK], number);
    }
}
