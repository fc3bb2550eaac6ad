//! A local peer of a live `posix` interface that writes anything anywhere in the three segments,
//! and tries to shrink them. The layout is that of `uct/src/posix`.

use std::{
    fs::File,
    os::{fd::AsFd, unix::fs::FileExt},
};

use nix::{
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};
use rucx_sim::Random;
use ucs::Span;
use uct::EpId;

use crate::peer::{Joined, Subject, WAKE, preface, send};

/// The sizes of a worker's home and of a pair's segment.
const SIZES: [u64; 2] = [POOL_AT + 256 * ((32 << 10) + 128), 2 * HALF + (5 << 10)];
/// The size of each ring.
const HALF: u64 = 12 << 10;

const SLOT: u64 = 32;
const LAP: u64 = 1 << 16;
/// Where records start in a ring, and how much of its end is only for overruns.
const FIRST: u64 = 256;
const OVERRUN: u64 = 1024;
const POOL_AT: u64 = 128 << 10;

fn memory_file(len: u64, seals: SealFlag) -> File {
    let file = File::from(memfd_create(c"fuzz", MFdFlags::MFD_ALLOW_SEALING).unwrap());
    file.set_len(len).unwrap();
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).unwrap();
    file
}

/// Files to pass for segments: right ones, and some that are unsealed, of another size, or a pipe.
pub fn any_files(random: &mut Random) -> Vec<File> {
    let count = random.pick(&[1, 2, 1, 2, 0, 3]);
    let file = |index: usize| match (SIZES[index % 2], random.below(8)) {
        (_, 0) => File::from(nix::unistd::pipe().unwrap().0),
        (len, 1) => memory_file(len, SealFlag::from_bits_truncate(random.below(32) as i32)),
        (len, 2) => memory_file(random.pick(&[0, 4096, len - 1, len + 1]), SealFlag::F_SEAL_SHRINK),
        (len, 3) => memory_file(len, SealFlag::empty()),
        (len, _) => memory_file(len, SealFlag::F_SEAL_SHRINK),
    };
    (0..count).map(file).collect()
}

/// The peer's end of the ring that it writes.
struct Writer<'a> {
    pair: &'a File,
    /// A lap above an offset.
    head: u64,
}

impl Writer<'_> {
    /// Publishes a record where the reader expects the next one.
    fn push(&mut self, len: u16, pooled: Option<u32>, payload: &[u8]) {
        let offset = self.head % LAP;
        let first = u64::from(len) | u64::from(pooled.is_some()) << 24 | self.head << 32;
        let place = pooled.unwrap_or_default().to_le_bytes();
        let record = [&first.to_le_bytes()[..], &place, payload].concat();
        self.pair.write_all_at(&record, HALF + offset).unwrap();
        let size = 8 + u64::from(len);
        let is_short = pooled.is_some() || size <= SLOT;
        let end = if is_short { offset + SLOT } else { (offset + size).next_multiple_of(64) };
        self.head += if end < HALF - OVERRUN { end } else { LAP + FIRST } - offset;
    }
}

fn send_from(subject: &mut Subject, ep: EpId, len: usize) -> bool {
    let bytes = vec![1; len];
    match len {
        0..=16 => subject.iface.am_short(ep, 0, 0, Span::from(&bytes[..])).is_ok(),
        _ => (subject.iface)
            .am_bcopy(ep, 0, len..=len, &mut |room| _ = room.put(bytes[..].into()))
            .is_ok(),
    }
}

pub fn scribble(mut random: Random) {
    let (mut subject, [home_len, pair_len]) = (Subject::new("posix"), SIZES);
    let ours = memory_file(home_len, SealFlag::F_SEAL_SHRINK);
    let Joined { socket, ep, line, files: theirs, home: home_at } = subject.join(&[ours.as_fd()]);
    let (home, pair) = (&theirs[0], &theirs[1]);
    assert_eq!(pair.metadata().unwrap().len(), pair_len);
    let ring_bell = |ep: EpId| {
        home.write_all_at(&(1_u64 << ep.0).to_le_bytes(), home_at + 256).unwrap();
        home.write_all_at(&[1], home_at).unwrap();
    };
    let (mut writer, pool) = (Writer { pair, head: LAP + FIRST }, home_len - POOL_AT);
    let Joined { socket: other_socket, ep: other, files: other_files, .. } =
        subject.join(&[ours.as_fd()]);

    for _ in 0..300 {
        // The rest of the home's segment belongs to other workers.
        let (file, start) = random.pick(&[(pair, 0), (pair, 0), (home, home_at), (&ours, 0)]);
        match random.below(16) {
            _ if !random.has_tape() => break,
            0..3 => {
                let len = random.pick(&[0, 24, 25, 56, 500, 1016]);
                (0..random.pick(&[1, 1, 9])).for_each(|_| writer.push(len, None, &[]));
            }
            3 => writer.push(random.word(&[1016]) as u16, None, &random.bytes(60)),
            4 => {
                let len = random.word(&[]) as u16;
                writer.push(len, Some(random.word(&[pool, pool - u64::from(len)]) as u32), &[]);
            }
            5..8 => {
                // The tail, notices and beacon of each ring, the bell, or a record.
                let field = random.pick(&[0, 0, 128, 192, FIRST, writer.head % LAP]);
                let at = field + random.pick(&[0, HALF]) + random.pick(&[0, 0, 0, 8, 32]);
                let lap = LAP * random.below(4) as u64 + FIRST + SLOT * random.below(400) as u64;
                let word = random.word(&[lap, lap << 32, writer.head, writer.head << 32]);
                file.write_all_at(&word.to_le_bytes(), start + at).unwrap();
            }
            8 => {
                let at = random.below(pair_len as usize - 40) as u64;
                file.write_all_at(&random.bytes(40), start + at).unwrap();
            }
            9 if random.one_in(2) => assert!(file.set_len(0).is_err(), "a segment has shrunk"),
            9 => {
                let hole =
                    FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                fallocate(file, hole, start as i64 + 4096 * random.below(6) as i64, 1 << 20)
                    .unwrap();
            }
            10 | 11 => {
                let len = random.pick(&[0, 8, 100, 1000, 5000, 32 << 10]);
                (0..random.pick(&[1, 1, 40])).all(|_| send_from(&mut subject, ep, len));
            }
            12 => {
                send(&socket, &[preface(WAKE, line, 0), vec![0; 32]].concat(), &[]);
                subject.iface.arm(random.one_in(2));
            }
            _ => {
                ring_bell(ep);
                subject.heard.wants_more = random.one_in(2);
                subject.step();
            }
        }
    }
    if random.one_in(2) {
        subject.iface.close(ep);
        drop(socket);
    } else {
        drop(socket);
        subject.see_off(ep);
    }

    // Its other peers are served as before.
    let before = subject.heard.messages;
    Writer { pair: &other_files[1], head: LAP + FIRST }.push(8, None, &[]);
    ring_bell(other);
    subject.step();
    assert_eq!(subject.heard.messages, before + 1, "another endpoint hears nothing");
    assert!(send_from(&mut subject, other, 32 << 10), "another endpoint cannot send");
    drop(other_socket);
}
