//! Runs in which a fuzzer's input makes every choice, and puts bad bytes before live workers.
//!
//! Whatever the bytes, no worker may panic or fail to come to rest, each operation must complete
//! once, and no buffer may be touched after that.

use uct::EpId;

use crate::{
    Mode, Random,
    coverage::{MOVE, PIECE, SESSION, WIREUP},
    net::{Arrival, KINDS, Net},
    pipe::Pipe,
    world::World,
};

const MOST_STEPS: usize = 200;

/// A frame as it reached an end of the network.
type Frame = (EpId, u8, Vec<u8>);

fn two_workers(random: Random) -> World {
    let mut world = World::new(random, Mode::Mixed, std::env::var_os("SIM_VERBOSE").is_some());
    world.model.garbled = true;
    world.net.lock().garbles = None;
    (0..2).for_each(|_| world.add_node());
    world
}

fn introduce(
    world: &mut World,
    [from, to]: [usize; 2],
    spoil: impl FnOnce(&mut Random, [&mut Vec<u8>; 2]),
) {
    let peer = &world.nodes[to];
    let (mut address, mut key) = (peer.address.clone(), peer.mapping.key().to_vec());
    spoil(&mut world.random, [&mut address, &mut key]);
    world.connect_with([from, to], &address, &key, None);
}

/// Connects to a damaged worker address, which `inspect` sees first, and uses the endpoint.
pub fn address(random: Random, inspect: impl FnOnce(&[u8])) {
    let mut world = two_workers(random);
    introduce(&mut world, [0, 1], |random, [address, _]| {
        random.damage_packed(address);
        inspect(address);
    });
    (0..world.random.below(4)).for_each(|_| world.act());
    world.finish();
}

/// Imports a damaged key, and runs puts, gets and atomics with it.
pub fn key(random: Random) {
    let mut world = two_workers(random);
    introduce(&mut world, [0, 1], |random, [_, key]| random.damage_packed(key));
    for _ in 0..world.random.below(8) * world.model.endpoints.len() {
        world.access(0);
        world.tick(true);
    }
    world.finish();
}

/// Damages, repeats and forges frames from the first wireup message on.
pub fn wireup(random: Random) {
    meddle(two_workers(random));
}

/// The same between workers that are connected already.
pub fn frames(random: Random) {
    let mut world = two_workers(random);
    [[0, 1], [1, 0]].into_iter().for_each(|pair| introduce(&mut world, pair, |_, _| {}));
    world.settle();
    meddle(world);
}

fn meddle(mut world: World) {
    let mut seen = Vec::new();
    for _ in 0..MOST_STEPS {
        match world.random.below(22) {
            _ if !world.random.has_tape() => break,
            0..5 => world.act(),
            5..9 => (0..=world.random.below(8)).for_each(|_| _ = world.tick(true)),
            9..14 => intercept(&mut world, &mut seen),
            14 | 15 => forge(&mut world, &seen),
            16..18 => forge_session(&mut world, &seen),
            18 | 19 => meddle_in_recovery(&mut world, &mut seen),
            _ => (world.random.among(0..world.model.endpoints.len()).into_iter())
                .for_each(|endpoint| world.path_fault(endpoint)),
        }
    }
    world.finish();
}

/// Cuts a link, and tampers with some of what follows: the calls, the counts and the replay.
fn meddle_in_recovery(world: &mut World, seen: &mut Vec<Frame>) {
    let Some(endpoint) = world.random.among(0..world.model.endpoints.len()) else { return };
    world.net.lock().cut_one(world.pair(endpoint));
    for _ in 0..world.random.below(16) {
        match world.random.below(8) {
            0..5 => _ = await_frames(world, seen),
            5 => intercept(world, seen),
            6 => forge_session(world, seen),
            _ => forge(world, seen),
        }
        world.tick(true);
    }
}

/// Runs until frames have arrived that no worker has taken, notes them, and returns how many.
fn await_frames(world: &mut World, seen: &mut Vec<Frame>) -> usize {
    let before = seen.len();
    for _ in 0..20 {
        let mut net = world.net.lock();
        net.advance();
        seen.extend(untaken(&mut net).map(|(ep, kind, bytes)| (ep, *kind, bytes.clone())));
        drop(net);
        if seen.len() > before {
            break;
        }
        world.tick(true);
    }
    seen.len() - before
}

fn untaken(net: &mut Net) -> impl Iterator<Item = (EpId, &mut u8, &mut Vec<u8>)> {
    net.ports.iter_mut().flat_map(|port| &mut port.inbox).filter_map(|arrival| match arrival {
        Arrival::Message(ep, kind, bytes) => Some((*ep, kind, bytes)),
        Arrival::Event(_) => None,
    })
}

/// May damage one of the next frames.
fn intercept(world: &mut World, seen: &mut Vec<Frame>) {
    let count = await_frames(world, seen);
    let (random, mut net) = (&mut world.random, world.net.lock());
    if let Some((_, kind, bytes)) = untaken(&mut net).nth(random.below(count.max(1))) {
        match random.below(8) {
            0..4 => {}
            4 => *kind = random.below(KINDS) as u8,
            5 | 6 if *kind == SESSION && bytes.len() >= 16 => {
                let counts = bytes[8..].as_chunks_mut().0;
                let count = &mut counts[random.below(counts.len())];
                *count = near(random, u64::from_le_bytes(*count)).to_le_bytes();
            }
            _ if *kind == WIREUP => random.damage_packed(bytes),
            _ => random.damage(bytes),
        }
    }
    drop(net);
    world.tick(true);
}

/// A count that is a little off, or any.
fn near(random: &mut Random, count: u64) -> u64 {
    match random.below(4) {
        0 => random.word(&[count]),
        _ => count.wrapping_add_signed(random.below(7) as i64 - 3),
    }
}

fn live_ends(net: &Net) -> impl Iterator<Item = usize> + Clone {
    (0..net.ends.len())
        .filter(|&it| net.ends[it].connected && !net.ends[it].closed && !net.ends[it].failed)
}

fn inject(net: &mut Net, end: usize, kind: u8, bytes: Vec<u8>) {
    let port = net.ends[end].port;
    net.ports[port].inbox.push_back(Arrival::Message(EpId(end as u32), kind, bytes));
}

/// Adds frames that are well formed, but out of turn or untrue: a word of the session or of a move,
/// one of wireup's without fields, or an earlier frame in pieces.
fn forge_session(world: &mut World, seen: &[Frame]) {
    let (random, net) = (&mut world.random, &mut *world.net.lock());
    let Some(end) = random.among(live_ends(net)) else { return };
    let latest = |kind: u8| seen.iter().rev().find(|it| it.1 == kind).map_or(&[][..], |it| &it.2);
    match random.below(8) {
        0..3 => {
            let mut words = vec![random.below(6) as u64];
            let counts =
                latest(SESSION).as_chunks().0.iter().skip(1).map(|it| u64::from_le_bytes(*it));
            let counts = counts.chain(std::iter::repeat(0)).take(random.pick(&[0, 1, 1, 2, 3, 40]));
            words.extend(counts.map(|it| if random.one_in(2) { it } else { near(random, it) }));
            inject(net, end, SESSION, words.into_iter().flat_map(u64::to_le_bytes).collect());
        }
        3 => {
            let words = [random.below(4), random.below(8)].map(|it| (it as u32).to_le_bytes());
            inject(net, end, MOVE, words.concat());
        }
        4 => {
            // The magic and the version, then the length and the verb.
            let prefix = latest(WIREUP).iter().copied().take(3);
            inject(net, end, WIREUP, prefix.chain([6, 0, 5 + random.below(5) as u8]).collect());
        }
        _ => {
            let Some((_, kind, frame)) = random.among(seen.iter()) else { return };
            let len = if random.one_in(4) {
                near(random, frame.len() as u64)
            } else {
                frame.len() as u64
            };
            let kind = if random.one_in(4) { random.below(KINDS) as u8 } else { *kind };
            let mut rest = [&[kind][..], &(len as u32).to_le_bytes(), frame].concat();
            for _ in 0..random.below(3) {
                let piece = rest.drain(..random.below(rest.len() + 1)).collect();
                inject(net, end, PIECE, piece);
            }
            (!random.one_in(8)).then(|| inject(net, end, PIECE, rest));
        }
    }
}

/// Adds a frame that nobody sent: an earlier one, or one made of the words of earlier ones.
fn forge(world: &mut World, seen: &[Frame]) {
    let (random, net) = (&mut world.random, &mut *world.net.lock());
    let Some(mut end) = random.among(live_ends(net)) else { return };
    let (kind, bytes) = match random.among(seen.iter()).filter(|_| random.one_in(2)) {
        Some((ep, kind, bytes)) => {
            let mut bytes = bytes.clone();
            if random.one_in(2) {
                random.damage(&mut bytes);
            }
            end = live_ends(net).find(|&it| it == ep.0 as usize).unwrap_or(end);
            (*kind, bytes)
        }
        None => {
            let words = seen.iter().rev().take(8).flat_map(|it| it.2.as_chunks().0.iter().take(4));
            let known: Vec<_> = words.map(|word| u64::from_le_bytes(*word)).collect();
            let bytes = (0..random.below(9)).flat_map(|_| random.word(&known).to_le_bytes());
            let bytes = bytes.collect();
            (random.below(KINDS) as u8, bytes)
        }
    };
    inject(net, end, kind, bytes);
}

/// Damages the packets between two datagram links. Each buffer must be freed at most once, and
/// never sent after that.
pub fn datagrams(mut random: Random) {
    let mut weather = Random::new(random.below(256) as u64);
    let mut pipe = Pipe::new(&mut weather);
    for _ in 0..MOST_STEPS {
        let side = random.below(2);
        match random.below(32) {
            _ if !random.has_tape() => break,
            0..6 => (0..random.pick(&[1, 5, 300]))
                .for_each(|id| pipe.send(side, (id as u8, vec![7; 40]))),
            6..18 => (0..=random.below(8)).for_each(|_| _ = pipe.step(&mut weather)),
            18..28 => {
                let count = pipe.packets().count().max(1);
                let place = random.below(count);
                pipe.packets().skip(place).take(1).for_each(|packet| random.damage(packet));
            }
            28 | 29 => pipe.link(side).into_iter().for_each(|link| link.hurry()),
            30 => pipe.partition(),
            _ => pipe
                .link(side)
                .filter(|_| random.one_in(4))
                .into_iter()
                .for_each(|link| link.close()),
        }
    }
}
