//! Rounds of every kind of operation in both directions, which notice whatever is lost, repeated or
//! out of order.

use std::time::{Duration, Instant};

use ucp::{Atomic, Endpoint, Region, RemoteRegion, Request, Tag, TagMatch};

use super::{
    am::{ID, Inbox},
    site::{Site, blank, data, mapped},
};
use crate::harness::{Buffer, Patience, assert_same, config, pattern, source};

/// The lengths of a round's tagged messages, active messages and pieces of the stream.
const LENGTHS: [usize; 7] = [0, 40, 9000, 3, 30_000, 700, 300_000];
/// The start of a region is written with so many short puts of 8 bytes.
const WORDS: usize = 40;

/// What one end keeps.
struct Side {
    inbox: Inbox,
    /// What the peer puts into and gets from, and the word to which it adds.
    own: [Region<Buffer>; 2],
    theirs: [RemoteRegion; 2],
}

/// What one end has posted in a round.
struct Posted {
    /// The gets before the puts and behind them.
    gets: [Request<(), Buffer>; 2],
    fetched: Vec<Request<u64, ()>>,
    updated: Vec<Request<(), ()>>,
    sent: Vec<Request<(), Buffer>>,
}

pub struct Duplex {
    pub ends: [Endpoint; 2],
    sides: [Side; 2],
    round: u64,
    pub site: Site,
}

impl Duplex {
    /// The size of a region.
    pub const LONG: usize = 600_000;

    pub fn new(mut site: Site, ends: [Endpoint; 2]) -> Self {
        let regions = ends.each_ref().map(|end| {
            [mapped(end.handle(), source(Self::reused(0))), mapped(end.handle(), blank(8))]
        });
        let import =
            |at: usize| regions[1 - at].each_ref().map(|it| ends[at].import(it.key()).unwrap());
        let (mut remotes, mut regions) = ([0, 1].map(import).into_iter(), regions.into_iter());
        let sides = ends.each_ref().map(|end| Side {
            inbox: Inbox::open(&mut site, end.handle()),
            own: regions.next().unwrap(),
            theirs: remotes.next().unwrap(),
        });
        Self { ends, sides, round: 0, site }
    }

    /// What a region's owner has written to it before a round.
    fn reused(round: u64) -> Vec<u8> {
        pattern(2 * round, Self::LONG)
    }

    /// What the puts of a round write.
    fn written(round: u64) -> Vec<u8> {
        pattern(2 * round + 1, Self::LONG)
    }

    /// On Broadcom and in GPU memory an adapter runs atomics, and those do not outlive their lane.
    fn adds() -> u64 {
        if config().has_gpu() || config().profile == Some("bnxt") { 0 } else { 3 }
    }

    pub fn play(&mut self) {
        self.play_around(|| {});
    }

    /// Plays at least one round, and on until both ends meet `is_enough`.
    #[track_caller]
    pub fn play_until(&mut self, mut is_enough: impl FnMut(&Endpoint) -> bool) {
        let mut patience = Patience::new("rounds to be enough");
        loop {
            let start = Instant::now();
            self.play();
            if self.ends.iter().all(&mut is_enough) {
                return;
            }
            patience.note(false);
            // It may be a timer that the case waits for, and other cases need the processor.
            std::thread::sleep(start.elapsed().min(Duration::from_millis(50)));
        }
    }

    /// Plays a round, and calls `midway` once all of it is posted.
    pub fn play_around(&mut self, midway: impl FnOnce()) {
        let posted = [0, 1].map(|from| self.post(from));
        self.site.step();
        midway();
        (0..2).for_each(|to| self.reuse_region(to));
        (0..2).for_each(|to| self.receive(to));
        posted.into_iter().for_each(|posted| self.finish(posted));
        assert!(self.site.failures.borrow().is_empty(), "{:?}", self.site.failures.borrow());
        self.round += 1;
    }

    fn post(&self, from: usize) -> Posted {
        let (end, [region, word], round) = (&self.ends[from], &self.sides[from].theirs, self.round);
        let (bytes, fence) = (Self::written(round), || end.handle().fence());
        let put = |at: usize, bytes: &[u8]| region.put(at as u64, source(bytes.to_vec()));
        let before = region.get(0, blank(Self::LONG));
        fence();
        let mut sent = vec![put(0, &[0xee; 8 * WORDS + 2000])];
        fence();
        sent.extend((0..WORDS).map(|it| put(8 * it, &bytes[8 * it..][..8])));
        sent.push(put(8 * WORDS, &bytes[8 * WORDS..]));
        let fetched = (0..Self::adds()).map(|_| word.fetch(0, Atomic::Add(1_u64))).collect();
        let updated = (0..Self::adds()).map(|_| word.update(0, Atomic::Add(1_u64 << 32))).collect();
        fence();
        let behind = region.get(0, blank(Self::LONG));
        fence();
        sent.push(end.tag_send(Tag(round), data(1)));
        for (place, len) in (0..).zip(LENGTHS) {
            let bytes = || source(pattern(round + place, len));
            sent.push(end.tag_send(Tag(round + place), bytes()));
            sent.push(end.am_send(ID, &(round + place).to_le_bytes(), data(len)));
            sent.push(end.stream_send(bytes()));
        }
        Posted { gets: [before, behind], fetched, updated, sent }
    }

    /// Takes the message behind the accesses, and overwrites what they have left. A put that came
    /// again would show in the next round.
    fn reuse_region(&mut self, to: usize) {
        let (info, _) = self.site.ok(self.ends[to].handle().tag_recv(TagMatch::ANY, blank(1)));
        assert_eq!((info.tag, info.len), (Tag(self.round), 1));
        let ([region, word], mut seen) = (&self.sides[to].own, vec![0; Self::LONG]);
        region.read(0, &mut seen).unwrap();
        assert_same(&seen, &Self::written(self.round), "the puts before a fence");
        region.write(0, &Self::reused(self.round + 1)).unwrap();
        word.read(0, &mut seen[..8]).unwrap();
        let adds = (self.round + 1) * Self::adds();
        assert_eq!(seen[..8], (adds << 32 | adds).to_ne_bytes(), "the atomics before a fence");
    }

    fn receive(&mut self, to: usize) {
        let (site, end) = (&mut self.site, &self.ends[to]);
        for (number, len) in (self.round..).zip(LENGTHS) {
            let (info, room) = site.ok(end.handle().tag_recv(TagMatch::ANY, blank(len)));
            assert_eq!((info.tag, info.len), (Tag(number), len));
            assert_same(&room, &pattern(number, len), "a tagged message");
            self.sides[to].inbox.expect(site, &number.to_le_bytes(), len);
            if len > 0 {
                let (_, room) = site.ok(end.stream_recv_all(blank(len)));
                assert_same(&room, &pattern(number, len), "the stream");
            }
        }
    }

    fn finish(&mut self, Posted { gets: [before, behind], fetched, updated, sent }: Posted) {
        let (site, round) = (&mut self.site, self.round);
        assert_same(&site.ok(before).1, &Self::reused(round), "the get before the puts");
        assert_same(&site.ok(behind).1, &Self::written(round), "the get behind the puts");
        let mut seen: Vec<_> = fetched.into_iter().map(|it| site.ok(it).0 % (1 << 32)).collect();
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(round * Self::adds()..(round + 1) * Self::adds()));
        site.all_ok(updated);
        site.all_ok(sent);
    }
}
