//! Host, device and managed memory, against each other and within one list.
#![allow(unsafe_code)]

use ucp::{Endpoint, GpuBuf, Iov, MemoryKind, Part, Region, Rights, Status, Tag};

use super::{KINDS, LONG};
use crate::{
    harness::{
        Buffer, assert_same,
        cuda::{Context, Memory},
    },
    protocol::{
        am::{ID, Inbox},
        datatype::joined,
        site::{Site, mapped, pair, payload},
    },
};

cases![
    every_pair_of_kinds_carries_every_operation,
    every_pair_of_kinds_is_truncated_within_its_room,
    a_list_may_mix_kinds,
    a_region_knows_its_kind,
    the_buffers_that_rucx_allocates_carry_messages,
];

fn each_pair(mut case: impl FnMut(&mut Site, [&Endpoint; 2], [MemoryKind; 2])) {
    let (mut site, ab, ba) = pair(&[]);
    for kinds in KINDS.into_iter().flat_map(|from| KINDS.map(|to| [from, to])) {
        println!("{kinds:?}");
        case(&mut site, [&ab, &ba], kinds);
    }
}

fn every_pair_of_kinds_carries_every_operation() {
    each_pair(|site, [ab, ba], [from, to]| {
        let (inbox, b) = (Inbox::open(site, ba.handle()), ba.handle());
        for len in [1, 8193, 1_100_000] {
            let want = payload(len);
            let (data, blank) =
                (|| Buffer::new(from, want.clone()), || Buffer::new(to, vec![0; len]));
            let expected = b.tag_recv(Tag(1), blank());
            let sends = [
                ab.tag_send(Tag(1), data()),
                ab.tag_send_sync(Tag(2), data()),
                ab.am_send(ID, &[], data()),
                ab.stream_send(data()),
            ];
            assert_same(&site.ok(expected).1, &want, "an expected message");
            site.until("a probe", || b.tag_probe(Tag(2)));
            assert_same(&site.ok(b.tag_recv(Tag(2), blank())).1, &want, "an unexpected message");
            let fetched = inbox.next(site).receive(blank());
            assert_same(&site.ok(fetched).1, &want, "an active message");
            assert_same(&site.ok(ba.stream_recv_all(blank())).1, &want, "a stream");
            site.all_ok(sends);

            let [written, read] = [blank(), data()].map(|it| mapped(b, it));
            site.ok(ab.import(written.key()).unwrap().put(0, data()));
            site.ok(ab.flush());
            assert_same(&written.unmap(), &want, "a put");
            assert_same(&site.ok(ab.import(read.key()).unwrap().get(0, blank())).1, &want, "a get");
        }
    });
}

fn every_pair_of_kinds_is_truncated_within_its_room() {
    each_pair(|site, [ab, ba], [from, to]| {
        for (len, room) in [(100, 99), (20_000, 0), (20_000, 3), (1_300_000, 1_100_001)] {
            let sent = ab.tag_send(Tag(1), Buffer::new(from, payload(len)));
            let part = Part::new(Buffer::new(to, vec![0xee; len + 5]), 5..5 + room);
            let done = site.wait(ba.handle().tag_recv(Tag(1), part));
            assert_eq!(done.result.unwrap_err().status(), Status::Truncated);
            let want = [&[0xee; 5], &payload(len)[..room], &vec![0xee; len - room]].concat();
            assert_same(&done.buf.buf, &want, format_args!("{room} bytes of room for {len}"));
            site.ok(sent);
        }
    });
}

/// `bytes` in pieces that take the kinds by turns.
fn mixed_list(mut bytes: &[u8], seed: usize) -> Iov<Buffer> {
    let lengths = [3, 700_001, 0, 5000, 1 << 20, 40, 90_000].into_iter().cycle().skip(seed);
    let pieces = lengths.zip(KINDS.into_iter().cycle().skip(seed)).map_while(|(len, kind)| {
        let piece = (!bytes.is_empty()).then(|| bytes.split_off(..len.min(bytes.len())))??;
        Some(Buffer::new(kind, piece.to_vec()))
    });
    Iov(pieces.collect())
}

fn a_list_may_mix_kinds() {
    let (mut site, ab, ba) = pair(&[]);
    for (seed, len) in [(5, 100), (3, 8000), (2, 100_000), (0, LONG), (1, LONG)] {
        let want = payload(len);
        let (data, blank) = (|| mixed_list(&want, seed), || mixed_list(&vec![0; len], seed + 2));
        let sends = [ab.tag_send(Tag(1), data()), ab.stream_send(data())];
        assert_same(&joined(site.ok(ba.handle().tag_recv(Tag(1), blank())).1), &want, "a message");
        assert_same(&joined(site.ok(ba.stream_recv_all(blank())).1), &want, "a stream");
        site.all_ok(sends);
        for kind in [MemoryKind::Cuda, MemoryKind::Host] {
            let region = mapped(ba.handle(), Buffer::new(kind, vec![0; len]));
            let remote = ab.import(region.key()).unwrap();
            site.ok(remote.put(0, data()));
            site.ok(ab.flush());
            assert_same(&joined(site.ok(remote.get(0, blank())).1), &want, "a get");
            assert_same(&region.unmap(), &want, "a put");
        }
    }
}

fn a_region_knows_its_kind() {
    let (mut site, ab, ba) = pair(&[]);
    let context = ba.handle().context();
    assert_eq!(context.memory_kinds(), KINDS);
    for kind in KINDS {
        let allocated = Region::allocate_on(context, kind, 0, 5000, Rights::all()).unwrap();
        let remote = ab.import(allocated.key()).unwrap();
        let mapped = mapped(ba.handle(), Buffer::new(kind, vec![0; 8]));
        assert_eq!([allocated.kind(), remote.kind(), mapped.kind()], [kind; 3]);
        assert_eq!(site.ok(remote.get(0, vec![1; 5000])).1, [0; 5000]);
        assert_eq!(allocated.atomic_u32(0).is_ok(), kind == MemoryKind::Host);
    }
    let pinned = Memory::pinned(Context::primary(0), 4096);
    // SAFETY: nothing else uses the bytes, and the region goes first.
    let bytes: &mut [u8] = unsafe { std::slice::from_raw_parts_mut(pinned.as_ptr(), 4096) };
    assert_eq!(Region::map(context, bytes, Rights::all()).unwrap().kind(), MemoryKind::Host);
}

fn the_buffers_that_rucx_allocates_carry_messages() {
    let (mut site, ab, ba) = pair(&[]);
    for (kind, len) in
        [(MemoryKind::Cuda, 8), (MemoryKind::Cuda, LONG), (MemoryKind::CudaManaged, LONG)]
    {
        let sent = ab.tag_send(Tag(1), GpuBuf::from_slice(kind, 0, &payload(len)).unwrap());
        let room = GpuBuf::allocate(kind, 0, len + 9).unwrap();
        let room = site.ok(ba.handle().tag_recv(Tag(1), room)).1;
        assert_eq!((room.kind(), room.device()), (kind, 0));
        assert_same(&room.to_vec().unwrap(), &[&payload(len)[..], &[0; 9]].concat(), "the room");
        site.ok(sent);
    }
}
