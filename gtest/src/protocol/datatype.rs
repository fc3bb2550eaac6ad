//! Lists of buffers, and values that are packed.

use std::time::Duration;

use ucp::{
    Error, Generic, Iov, Pack, PackRange, Ranged, Result, Rights, Status, Tag, Unpack, UnpackRange,
};

use super::{
    am::{ID, Inbox},
    rma::Exposed,
    site::{
        LARGE, blank, data, each_protocol, is_lonely, needs_peers, pair, payload, send, sizes,
        status,
    },
};
use crate::harness::{Buffer, assert_same, is_slow, source, target};

cases![
    lists_that_split_differently_carry_tags,
    lists_carry_active_messages_streams_and_rma,
    packed_values_carry_tags,
    packed_values_carry_active_messages_streams_and_rma,
    ranged_values_carry_tags,
    ranged_values_carry_active_messages_streams_and_rma,
    a_ranged_value_waits_for_owners_that_are_away_and_holds_up_no_access,
    ranged_sends_that_face_each_other_complete_unreceived,
    a_ranged_put_into_allocated_memory_is_packed_in_pieces,
    bytes_that_wait_to_be_unpacked_hold_up_no_other_receive,
    a_panic_in_a_ranged_value_fails_its_request,
    a_short_list_or_value_is_truncated,
    a_failure_to_unpack_fails_only_the_receive,
];

/// `bytes` in pieces of very different lengths, some of them empty.
fn split(mut bytes: &[u8], seed: usize, place: fn(Vec<u8>) -> Buffer) -> Iov<Buffer> {
    let mut pieces = vec![place(vec![])];
    for len in [1, 0, 7, 4099, 30, 66_000, 0, 900].into_iter().cycle().skip(seed) {
        pieces.push(place(bytes.split_off(..len.min(bytes.len())).unwrap().to_vec()));
        if bytes.is_empty() {
            break;
        }
    }
    Iov(pieces)
}

fn room(len: usize) -> Iov<Buffer> {
    split(&vec![0; len], 3, target)
}

/// Bytes that are stored backwards, and travel forwards.
struct Mirror {
    bytes: Vec<u8>,
    capacity: usize,
}

impl Mirror {
    fn of(len: usize) -> Generic<Self> {
        Generic(Self { bytes: payload(len).into_iter().rev().collect(), capacity: 0 })
    }

    fn room(capacity: usize) -> Generic<Self> {
        Generic(Self { bytes: vec![], capacity })
    }
}

impl Pack for Mirror {
    fn pack(&self) -> Vec<u8> {
        self.bytes.iter().rev().copied().collect()
    }
}

impl Unpack for Mirror {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn unpack(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.bytes = bytes.into_iter().rev().collect();
        Ok(())
    }
}

/// Bytes that move range by range, and only on the thread that made them.
struct Ranges {
    bytes: Vec<u8>,
    len: usize,
    packed: usize,
    /// A range that reaches past this panics.
    limit: usize,
    owner: std::thread::ThreadId,
}

impl Ranges {
    fn of(len: usize) -> Ranged<Self> {
        let mut value = Self::room(len);
        value.bytes = payload(len);
        value
    }

    fn room(len: usize) -> Ranged<Self> {
        let owner = std::thread::current().id();
        Ranged::new(Self { bytes: vec![], len, packed: 0, limit: usize::MAX, owner })
    }

    fn check(&self, end: usize) {
        assert!(end <= self.len && std::thread::current().id() == self.owner);
        if end > self.limit {
            // This panics without the hook that would end the case.
            std::panic::resume_unwind(Box::new("past the limit"));
        }
    }
}

impl PackRange for Ranges {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack_range(&mut self, offset: usize, room: &mut [u8]) {
        assert!(room.len() <= 1 << 20, "a range of {} bytes", room.len());
        assert_eq!(std::mem::replace(&mut self.packed, offset + room.len()), offset);
        self.check(self.packed);
        room.copy_from_slice(&self.bytes[offset..self.packed]);
    }
}

impl UnpackRange for Ranges {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack_range(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert_eq!(offset, self.bytes.len());
        self.check(offset + bytes.len());
        self.bytes.extend(bytes);
        Ok(())
    }
}

/// Sends and receives each size with the datatype on one side, on the other and on both.
macro_rules! carries_tags {
    ($data:expr, $room:expr, $bytes:expr) => {
        each_protocol(|site, ab, ba| {
            for len in sizes(ab) {
                let (tag, to) = (Tag(len as u64), ba.handle());
                let expected = to.tag_recv(tag, $room(len));
                let sends = [ab.tag_send(tag, $data(len)), ab.tag_send(tag, $data(len))];
                let plain = send(ab, len);
                assert_same(&$bytes(site.ok(expected).1), &payload(len), "the first");
                site.expect(to, len);
                site.until("a probe", || to.tag_probe(tag));
                let (info, got) = site.ok(to.tag_recv(tag, $room(len)));
                assert_same(&$bytes(got)[..info.len], &payload(len), "the third");
                site.all_ok(sends);
                site.ok(plain);
            }
        })
    };
}

macro_rules! carries_the_rest {
    ($data:expr, $room:expr, $bytes:expr) => {{
        let (mut site, ab, ba) = pair(&[]);
        let inbox = Inbox::open(&mut site, ba.handle());
        for len in sizes(&ab).into_iter().skip(1) {
            let sends = [ab.am_send(ID, b"header", $data(len)), ab.stream_send($data(len))];
            let fetched = inbox.next(&mut site).receive($room(len));
            assert_same(&$bytes(site.ok(fetched).1), &payload(len), "an active message");
            let read = ba.stream_recv_all($room(len));
            assert_same(&$bytes(site.ok(read).1), &payload(len), "a stream");
            site.all_ok(sends);
            for region in Exposed::both(ba.handle(), len, Rights::all()) {
                let remote = region.import(&ab);
                site.ok(remote.put(0, $data(len)));
                site.ok(ab.flush());
                assert_same(&region.read(0, len), &payload(len), "a put");
                assert_same(&$bytes(site.ok(remote.get(0, $room(len))).1), &payload(len), "a get");
            }
        }
    }};
}

fn list(len: usize) -> Iov<Buffer> {
    split(&payload(len), 0, source)
}

pub fn joined(list: Iov<Buffer>) -> Vec<u8> {
    list.0.iter().map(|piece| &piece[..]).collect::<Vec<_>>().concat()
}

fn packed(value: Generic<Mirror>) -> Vec<u8> {
    value.0.pack()
}

fn lists_that_split_differently_carry_tags() {
    carries_tags!(list, room, joined);
}

fn lists_carry_active_messages_streams_and_rma() {
    carries_the_rest!(list, room, joined);
}

fn packed_values_carry_tags() {
    carries_tags!(Mirror::of, Mirror::room, packed);
}

fn packed_values_carry_active_messages_streams_and_rma() {
    carries_the_rest!(Mirror::of, Mirror::room, packed);
}

fn ranges(value: Ranged<Ranges>) -> Vec<u8> {
    value.into_inner().bytes
}

fn ranged_values_carry_tags() {
    carries_tags!(Ranges::of, Ranges::room, ranges);
}

fn ranged_values_carry_active_messages_streams_and_rma() {
    carries_the_rest!(Ranges::of, Ranges::room, ranges);
}

fn a_ranged_value_waits_for_owners_that_are_away_and_holds_up_no_access() {
    let ((mut site, ab, ba), len) = (pair(&[]), if is_slow() { LARGE } else { 5 * LARGE });
    let [_, region] = Exposed::both(ab.handle(), 8, Rights::all());
    let remote = region.import(&ba);
    let received = ba.handle().tag_recv(Tag(1), Ranges::room(len));
    let sent = ab.tag_send(Tag(1), Ranges::of(len));
    for (away, asks) in [(&ab, true), (&ba, false)].into_iter().filter(|_| !is_lonely()) {
        let worker = site.take(away.handle());
        site.linger();
        std::thread::sleep(Duration::from_millis(20));
        asks.then(|| site.ok(remote.get(0, blank(8))));
        assert!(!received.is_done());
        site.put(worker);
    }
    assert_same(&ranges(site.ok(received).1), &payload(len), "the message");
    site.ok(sent);
}

fn ranged_sends_that_face_each_other_complete_unreceived() {
    let ((mut site, ab, ba), len) = (pair(&[]), 550 << 10);
    let sends = [&ab, &ba].map(|from| from.tag_send(Tag(len as u64), Ranges::of(len)));
    site.all_ok(sends);
    site.expect(ab.handle(), len);
    site.expect(ba.handle(), len);
}

fn a_ranged_put_into_allocated_memory_is_packed_in_pieces() {
    let ((mut site, ab, ba), len) = (pair(&[]), 3 << 20);
    let [region, _] = Exposed::both(ba.handle(), len, Rights::all());
    site.ok(region.import(&ab).put(0, Ranges::of(len)));
    site.ok(ab.flush());
    assert_same(&region.read(0, len), &payload(len), "the put");
}

fn bytes_that_wait_to_be_unpacked_hold_up_no_other_receive() {
    needs_peers();
    let ((mut site, ab, ba), len) = (pair(&[]), 5 << 20);
    site.passes(&ab, &ba);
    let ranged = ba.handle().tag_recv(Tag(8), Ranges::room(8));
    let plain = ba.stream_recv_all(blank(len));
    let away = site.take(ba.handle());
    site.ok(send(&ab, 8));
    site.ok(ab.stream_send(data(len)));
    site.put(away);
    assert_same(&ranges(site.ok(ranged).1), &payload(8), "the message");
    assert_same(&site.ok(plain).1, &payload(len), "the stream");
}

fn a_panic_in_a_ranged_value_fails_its_request() {
    let (mut site, ab, ba) = pair(&[]);
    let limited = |mut value: Ranged<Ranges>| {
        value.limit = value.len / 2;
        value
    };
    assert_eq!(status(site.wait(ab.tag_send(Tag(1), limited(Ranges::of(100))))), Status::Panicked);
    let sent = send(&ab, LARGE);
    let received = ba.handle().tag_recv(Tag(LARGE as u64), limited(Ranges::room(LARGE)));
    assert_eq!(status(site.wait(received)), Status::Panicked);
    site.ok(sent);
    site.passes(&ab, &ba);

    // Half of this one has left, so its receiver must not go on waiting for the rest.
    let received = ba.handle().tag_recv(Tag(2), blank(LARGE));
    assert_eq!(
        status(site.wait(ab.tag_send(Tag(2), limited(Ranges::of(LARGE))))),
        Status::Panicked
    );
    assert!(site.wait(received).result.is_err());
}

fn a_short_list_or_value_is_truncated() {
    each_protocol(|site, ab, ba| {
        for len in [10, 9000, 200_000] {
            let sends = [send(ab, len), send(ab, len)];
            let done = site.wait(ba.handle().tag_recv(Tag(len as u64), room(len / 2)));
            assert_same(&joined(done.buf), &payload(len)[..len / 2], "the start");
            assert_eq!(done.result.unwrap_err().status(), Status::Truncated);
            let received = ba.handle().tag_recv(Tag(len as u64), Mirror::room(len / 2));
            assert_eq!(status(site.wait(received)), Status::Truncated);
            site.all_ok(sends);
        }
    });
}

fn a_failure_to_unpack_fails_only_the_receive() {
    struct Picky;
    impl Unpack for Picky {
        fn capacity(&self) -> usize {
            usize::MAX
        }

        fn unpack(&mut self, _: Vec<u8>) -> Result<()> {
            Err(Error::new(Status::Protocol, "not to my taste"))
        }
    }
    let (mut site, ab, ba) = pair(&[]);
    let sent = send(&ab, 300_000);
    let received = ba.handle().tag_recv(Tag(300_000), Generic(Picky));
    assert_eq!(status(site.wait(received)), Status::Protocol);
    site.ok(sent);
    site.passes(&ab, &ba);
}
