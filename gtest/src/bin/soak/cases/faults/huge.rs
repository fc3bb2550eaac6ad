//! Transfers whose length does not fit 31 or 32 bits, and that no system call moves at once.

use ucp::{AmId, PackRange, Ranged, Region, Result, Rights, Tag, UnpackRange};

use crate::{
    cases::site::pair,
    harness::{assert_same, cap_memory, pattern, peak_resident},
};

cases![
    a_message_of_2_gib_and_a_byte,
    a_datatype_of_2_gib_takes_at_most_32_mib,
    every_operation_with_4_gib_and_a_byte
];

/// On the mock, the signs of life wait behind these reads, on a busy host for over the usual 30 s.
const PATIENT: &[(&str, &str)] = &[("UD_TIMEOUT", "10m")];

/// Marks among zeroes. The pages between them are never written, and so take no memory.
fn marked(len: usize) -> &'static [u8] {
    let mut data = vec![0; len];
    for at in (0..len - 8).step_by(100_003).chain([(1 << 31) - 7, len - 8]) {
        data[at..at + 8].copy_from_slice(&pattern(at as u64, 8));
    }
    data.leak()
}

/// Checks every byte, and spoils them all for the next transfer.
#[track_caller]
fn checked(mut room: Vec<u8>, data: &[u8], what: &str) -> Vec<u8> {
    assert_same(&room, data, what);
    room.fill(0xee);
    room
}

fn a_message_of_2_gib_and_a_byte() {
    const LEN: usize = (2 << 30) + 1;
    cap_memory(5 << 30);
    let ((mut site, ab, ba), data) = (pair(PATIENT), marked(LEN));
    let sent = ab.tag_send(Tag(1), data);
    let (info, room) = site.ok(ba.handle().tag_recv(Tag(1), vec![0xee; LEN]));
    assert_same(&room[..info.len], data, "the message");
    site.ok(sent);
}

/// So many bytes, of which each 4096th tells its page. They are stored nowhere.
struct Pages(usize);

fn page_starts(offset: usize, len: usize) -> impl Iterator<Item = usize> {
    (offset.next_multiple_of(4096)..offset + len).step_by(4096)
}

impl PackRange for Pages {
    fn packed_len(&self) -> usize {
        self.0
    }

    fn pack_range(&mut self, offset: usize, room: &mut [u8]) {
        page_starts(offset, room.len()).for_each(|at| room[at - offset] = (at / 4096 % 251) as u8);
    }
}

impl UnpackRange for Pages {
    fn capacity(&self) -> usize {
        usize::MAX
    }

    fn unpack_range(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert_eq!(std::mem::replace(&mut self.0, offset + bytes.len()), offset);
        assert!(
            page_starts(offset, bytes.len())
                .all(|at| bytes[at - offset] == (at / 4096 % 251) as u8)
        );
        Ok(())
    }
}

fn a_datatype_of_2_gib_takes_at_most_32_mib() {
    const LEN: usize = (2 << 30) + 1;
    let (mut site, ab, ba) = pair(PATIENT);
    site.passes(&ab, &ba);
    let (before, sent) = (peak_resident(), ab.tag_send(Tag(1), Ranged::new(Pages(LEN))));
    assert_eq!(site.ok(ba.handle().tag_recv(Tag(1), Ranged::new(Pages(0)))).1.0, LEN);
    site.ok(sent);
    let growth = peak_resident() - before;
    println!("the peak grew by {} KiB", growth >> 10);
    assert!(growth <= 32 << 20);
}

fn every_operation_with_4_gib_and_a_byte() {
    const LEN: usize = (4 << 30) + 1;
    cap_memory(9 << 30);
    let ((mut site, ab, ba), data) = (pair(PATIENT), marked(LEN));
    let (sent, to) = (ab.tag_send(Tag(1), data), ba.handle());
    let (info, room) = site.ok(to.tag_recv(Tag(1), vec![0xee; LEN]));
    assert_eq!(info.len, LEN);
    let room = checked(room, data, "the tagged message");

    let (tell, told) = std::sync::mpsc::channel();
    site.worker(to).on_am(AmId(1), move |_, message| tell.send(message.keep()).unwrap());
    let active = ab.am_send(AmId(1), &[], data);
    let message = site.until("an active message", || told.try_recv().ok());
    let room = checked(site.ok(message.receive(room)).1, data, "the active message");

    let (read, streamed) = (ba.stream_recv_all(room), ab.stream_send(data));
    let room = checked(site.ok(read).1, data, "the stream");

    let region = Region::map(to.context(), room, Rights::all()).unwrap();
    site.all_ok([sent, active, streamed, ab.import(region.key()).unwrap().put(0, data)]);
    site.ok(ab.flush());
    checked(region.unmap(), data, "the put");
}
