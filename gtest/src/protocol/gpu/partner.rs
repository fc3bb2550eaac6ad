//! A peer in another process, which moves its own device buffers as it is told.

use serde::{Deserialize, Serialize};
use ucp::{Endpoint, Region, Tag};

use super::{Copied, Way, inject};
use crate::{
    harness::{Buffer, Link, Process, assert_same, config, cumock, pattern},
    protocol::site::{Extra, Site, blank, mapped},
};

/// The bytes that move are the [`pattern`] of a seed.
#[derive(Serialize, Deserialize)]
enum Order {
    Send { seed: u64, len: usize },
    Receive { seed: u64, len: usize },
    Put { seed: u64, key: Vec<u8> },
    Get { seed: u64, key: Vec<u8> },
    Inject(String),
    Count(String),
}

fn obey(link: &mut Link) {
    let settings: Vec<(String, String)> = serde_json::from_slice(&link.recv()).unwrap();
    let extra: Vec<_> = settings.iter().map(|(name, value)| (&**name, &**value)).collect();
    let (mut site, endpoint) = Site::over(link, &extra);
    let bytes = |seed, len| Buffer::new(config().kinds[0], pattern(seed, len));
    loop {
        let check = |seed, (room, copied): (Buffer, Copied)| {
            assert_same(&room, &pattern(seed, room.len()), "what the partner has got");
            serde_json::to_vec(&copied)
        };
        let answer = match serde_json::from_slice(&site.note(link)).unwrap() {
            Order::Send { seed, len } => {
                let from = bytes(seed, len);
                check(seed, Copied::during(|| site.ok(endpoint.tag_send(Tag(1), from)).1))
            }
            Order::Receive { seed, len } => {
                let (to, own) = (blank(len), endpoint.handle());
                link.send(b"ready");
                check(seed, Copied::during(|| site.ok(own.tag_recv(Tag(1), to)).1))
            }
            Order::Put { seed, key } => {
                let remote = endpoint.import(&key).unwrap();
                let from = bytes(seed, remote.size() as usize);
                let put = || {
                    let from = site.ok(remote.put(0, from)).1;
                    site.ok(endpoint.flush());
                    from
                };
                check(seed, Copied::during(put))
            }
            Order::Get { seed, key } => {
                let remote = endpoint.import(&key).unwrap();
                let to = blank(remote.size() as usize);
                check(seed, Copied::during(|| site.ok(remote.get(0, to)).1))
            }
            Order::Inject(faults) => serde_json::to_vec(&inject(&faults)),
            Order::Count(name) => serde_json::to_vec(&cumock::count(&name)),
        };
        link.send(&answer.unwrap());
    }
}

/// Each transfer gives what both processes have copied for it.
pub(super) struct Partner {
    pub site: Site,
    pub endpoint: Endpoint,
    process: Process,
}

impl Partner {
    pub fn new(extra: Extra<'_>) -> Self {
        Self::with_settings(extra, extra)
    }

    pub fn with_settings(own: Extra<'_>, theirs: Extra<'_>) -> Self {
        config().devices();
        let mut process = Process::spawn(obey);
        process.link.send(&serde_json::to_vec(theirs).unwrap());
        let (site, endpoint) = Site::over(&mut process.link, own);
        Self { site, endpoint, process }
    }

    fn order(&mut self, order: &Order) {
        self.process.link.send(&serde_json::to_vec(order).unwrap());
    }

    fn answer<T: for<'a> Deserialize<'a>>(&mut self) -> T {
        serde_json::from_slice(&self.site.note(&mut self.process.link)).unwrap()
    }

    /// Runs this side's part, and waits for the other's.
    fn both<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> (R, Copied) {
        let ((value, theirs), own) = Copied::during(|| (work(self), self.answer::<Copied>()));
        (value, own + theirs)
    }

    /// Sends a buffer that holds the pattern of `seed`.
    pub fn send(&mut self, from: Buffer, seed: u64) -> Copied {
        self.order(&Order::Receive { seed, len: from.len() });
        self.site.note(&mut self.process.link);
        self.both(|it| it.site.ok(it.endpoint.tag_send(Tag(1), from))).1
    }

    /// Receives that pattern, and checks it.
    pub fn receive(&mut self, to: Buffer, seed: u64) -> Copied {
        let (to, copied) = self.both(|it| {
            it.order(&Order::Send { seed, len: to.len() });
            it.site.ok(it.endpoint.handle().tag_recv(Tag(1), to)).1
        });
        assert_same(&to, &pattern(seed, to.len()), "what the partner has sent");
        copied
    }

    /// Has the partner fill a region with that pattern.
    pub fn puts<B>(&mut self, region: &Region<B>, seed: u64) -> Copied {
        self.both(|it| it.order(&Order::Put { seed, key: region.key().into() })).1
    }

    /// Has the partner read that pattern from a region.
    pub fn gets<B>(&mut self, region: &Region<B>, seed: u64) -> Copied {
        self.both(|it| it.order(&Order::Get { seed, key: region.key().into() })).1
    }

    /// Moves new bytes in and out of the memory that `buffer` gives, by messages and then by a put
    /// and a get. The result has what was copied for each of the four.
    pub fn trade(&mut self, seed: u64, buffer: impl Fn() -> Buffer) -> [Copied; 4] {
        let (received, sent) = (self.receive(buffer(), seed), self.send(buffer(), seed));
        let region = mapped(self.endpoint.handle(), buffer());
        let (put, got) = (self.puts(&region, !seed), self.gets(&region, !seed));
        let bytes = region.unmap();
        assert_same(&bytes, &pattern(!seed, bytes.len()), "what the partner has put");
        [received, sent, put, got]
    }

    /// The same, and checks that each of them has gone in that way.
    #[track_caller]
    pub fn trade_by(&mut self, way: Way, seed: u64, buffer: impl Fn() -> Buffer) {
        let (len, names) = (buffer().len(), ["a receive", "a send", "a put", "a get"]);
        for (copied, what) in self.trade(seed, buffer).into_iter().zip(names) {
            copied.assert_is(way, len, what);
        }
    }

    /// Adds to the faults of the partner's driver.
    pub fn inject(&mut self, faults: &str) {
        self.order(&Order::Inject(faults.into()));
        self.answer()
    }

    /// One of the counts of the partner's driver.
    pub fn count(&mut self, name: &str) -> u64 {
        self.order(&Order::Count(name.into()));
        self.answer()
    }
}
