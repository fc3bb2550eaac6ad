//! What two cores can do with no library in the way. Each limit moves a message from one private
//! buffer to another, between two pinned threads, and does nothing else.

mod kernel;
mod ring;

use std::{hint::black_box, io, thread, time::Instant};

use clap::ValueEnum;

use crate::{
    Result,
    case::{Case, Medium},
    rounds::Spread,
    stage::pin,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Limit {
    /// A ring in shared memory with slots of at most 8 KiB, which both ends copy at once.
    Ring,
    /// The same with 32 KiB.
    WideRing,
    /// Each end moves half of the message with one kernel copy.
    SplitCopy,
    /// A socket, to which short messages are written one window at a time.
    Socket,
}

/// One end of a bare channel.
trait Channel: Send + 'static {
    fn send(&mut self, data: &[u8]) -> io::Result<()>;
    fn recv(&mut self, room: &mut [u8]) -> io::Result<()>;
}

/// The window of `tag_bw`, and the bytes that a message needs for its tag and length on a stream.
const WINDOW: usize = 32;
const FRAME: usize = 16;

impl Limit {
    /// The ways that may be the fastest for `case`.
    pub fn all(case: &Case) -> Vec<Self> {
        let fits = ["tag_lat", "tag_bw", "ucp_am_bw"].contains(&case.test);
        match case.medium {
            Medium::Tcp if fits => vec![Self::Socket],
            Medium::Shm if fits && case.size <= 8 << 10 => vec![Self::Ring],
            Medium::Shm if fits => vec![Self::Ring, Self::WideRing, Self::SplitCopy],
            _ => vec![],
        }
    }

    /// The arguments with which this program measures it.
    pub fn arguments(self, [client, server]: [usize; 2], case: &Case, count: u64) -> Vec<String> {
        let way = self.to_possible_value().expect("none is skipped");
        let (way, size, turns) = (way.get_name(), case.size, case.is_ping_pong());
        let line = format!("limit {way} {size} {turns} {count} {client} {server}");
        line.split(' ').map(String::from).collect()
    }
}

/// One run of a limit. It has a process of its own, which a time limit can end.
#[derive(clap::Args)]
pub struct Run {
    way: Limit,
    size: usize,
    #[arg(action = clap::ArgAction::Set)]
    turns: bool,
    count: u64,
    client: usize,
    server: usize,
}

impl Run {
    /// The seconds for one message.
    pub fn time(&self) -> Result<f64> {
        let (&Self { size, turns, count, .. }, cpus) = (self, [self.client, self.server]);
        match self.way {
            Limit::Ring => time(ring::pair(size, 8 << 10, turns), cpus, size, turns, count),
            Limit::WideRing => time(ring::pair(size, 32 << 10, turns), cpus, size, turns, count),
            Limit::SplitCopy => time(kernel::split_pair(), cpus, size, turns, count),
            Limit::Socket => {
                let batch = if turns { 1 } else { ((1 << 20) / size.max(1)).clamp(1, WINDOW) };
                let (len, count) = ((size + FRAME) * batch, count.div_ceil(batch as u64));
                Ok(time(kernel::socket_pair()?, cpus, len, turns, count)? / batch as f64)
            }
        }
    }
}

/// The seconds that a cache line takes from one core to the other: the median of a few tries.
pub fn line_time(cpus: [usize; 2]) -> Result<f64> {
    let times = [(); 3].map(|()| time(ring::pair(8, 8, true), cpus, 8, true, 1000));
    Ok(Spread::of(times.into_iter().collect::<Result<Vec<_>>>()?).map_or(0.0, |it| it.median))
}

/// With `turns` a ping-pong, and otherwise a flood that ends with a short reply.
fn time<C: Channel>(
    ends: [C; 2],
    cpus: [usize; 2],
    size: usize,
    turns: bool,
    count: u64,
) -> Result<f64> {
    let play = move |mut end: C, serves: bool| -> Result<f64> {
        let mut memory = [(); 2].map(|()| vec![black_box(1_u8); size + 4096]);
        let [from, to] = memory.each_mut().map(|bytes| {
            let start = bytes.as_ptr().align_offset(4096);
            &mut bytes[start..start + size]
        });
        let mut round = |count| {
            let start = Instant::now();
            // A constant length lets the compiler make the shortest copies inline.
            match size {
                8 => exchange(&mut end, &from[..8], &mut to[..8], serves, turns, count),
                _ => exchange(&mut end, from, to, serves, turns, count),
            }
            .map(|()| start.elapsed().as_secs_f64())
        };
        round(2 * count)?;
        Ok(round(count)? / count as f64 / if turns { 2.0 } else { 1.0 })
    };
    let [client, server] = ends;
    pin(&cpus[1..])?;
    let server = thread::spawn(move || play(server, true));
    pin(&cpus[..1])?;
    let result = play(client, false)?;
    server.join().map_err(|_| "the other thread panicked")?.and(Ok(result))
}

#[inline(always)]
fn exchange(
    end: &mut impl Channel,
    from: &[u8],
    to: &mut [u8],
    serves: bool,
    turns: bool,
    count: u64,
) -> io::Result<()> {
    for _ in 0..count {
        if !serves {
            end.send(from)?;
        }
        if serves || turns {
            end.recv(to)?;
            black_box(to.as_ptr());
        }
        if serves && turns {
            end.send(from)?;
        }
    }
    match (turns, serves) {
        (true, _) => Ok(()),
        (false, true) => end.send(&from[..from.len().min(1)]),
        (false, false) => end.recv(&mut to[..from.len().min(1)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carries([mut first, mut second]: [impl Channel; 2], size: usize) {
        let message = |n: usize| (0..size).map(|at| (at % 251 + n) as u8).collect::<Vec<_>>();
        thread::scope(|scope| {
            scope.spawn(|| (0..40).for_each(|n| first.send(&message(n)).unwrap()));
            let mut receive = || {
                let mut room = vec![0; size];
                second.recv(&mut room).map(|()| room).unwrap()
            };
            let wrong = (0..40).filter(|&n| receive() != message(n)).count();
            assert_eq!(wrong, 0, "of 40 messages of {size} bytes");
        });
    }

    #[test]
    fn every_limit_really_moves_the_bytes() {
        for size in [0, 8, 57, 100_001] {
            carries(ring::pair(size, 32 << 10, false), size);
            carries(kernel::socket_pair().unwrap(), size);
        }
        carries(kernel::split_pair(), 100_001);
    }
}
