//! Threads, operations and peers that use the same bytes of a region at once.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use ucp::{Part, Region, Rights, Tag};

use crate::{
    common::{on, on_each_transport},
    pair::Pair,
};

/// Repeats `action` for a moment, while another thread repeats `rival`, each with its round.
fn race(rival: impl Fn(u8) + Sync, mut action: impl FnMut(u8)) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (stopped, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|threads| {
        let _stop = Stop(&stopped);
        threads.spawn(|| (0..=255).cycle().take_while(|_| !stopped.load(Relaxed)).for_each(&rival));
        while start.elapsed() < Duration::from_millis(200) {
            (0..=255).for_each(&mut action);
        }
    });
}

#[test]
fn a_read_never_sees_half_of_a_word_that_is_written() {
    on("posix", |context| {
        for len in [13, 27, 200] {
            let region = Region::allocate(context, 256, Rights::all()).unwrap();
            let mut seen = vec![0; len];
            race(
                |round| region.write(0, &[round; 256][..len]).unwrap(),
                |_| {
                    region.read(0, &mut seen).unwrap();
                    let whole = |word: &[u8]| word.iter().all(|byte| *byte == word[0]);
                    assert!(seen.chunks(8).all(whole), "{seen:?}");
                },
            );
        }
    });
}

#[test]
fn writes_to_neighbouring_bytes_do_not_undo_each_other() {
    on("posix", |context| {
        let region = Region::allocate(context, 8, Rights::all()).unwrap();
        let write = |offset, round| {
            let mut back = [0; 3];
            region.write(offset, &[round; 3]).unwrap();
            region.read(offset, &mut back).unwrap();
            assert_eq!(back, [round; 3]);
        };
        race(|round| write(1, round), |round| write(4, round));
    });
}

#[test]
fn a_region_that_is_being_written_can_be_sent_and_received_into() {
    const LEN: usize = 5000;
    on_each_transport(|context| {
        let mut pair = Pair::new(context);
        let region = Arc::new(Region::map(context, vec![0x11; 2 * LEN], Rights::all()).unwrap());
        let remote = pair.to_b.import(region.key()).unwrap();
        let part = |range| Part::new(Arc::clone(&region), range);
        race(
            |round| region.write(0, &[0x11 << (round % 2); 2 * LEN]).unwrap(),
            |round| {
                let len = [1, 7, 12, 30, 60, 500, LEN][usize::from(round % 7)];
                let sent = pair.to_b.tag_send(Tag(0), part(0..len));
                pair.wait(pair.b.tag_recv(Tag(0), part(LEN..2 * LEN))).result.unwrap();
                pair.wait(sent).result.unwrap();
                let got = pair.wait(remote.get(LEN as u64, vec![0; len])).into_result().unwrap().1;
                assert!(got.iter().all(|byte| [0x11, 0x22].contains(byte)), "{got:?}");
            },
        );
    });
}
