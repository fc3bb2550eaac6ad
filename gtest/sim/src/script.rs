//! Runs in which a fuzzer's input makes every choice, and puts bad bytes before live workers.
//!
//! Whatever the bytes, no worker may panic or fail to come to rest, each operation must complete
//! once, and no buffer may be touched after that.

use uct::EpId;

use crate::{
    Mode, Random,
    coverage::WIREUP,
    net::{Arrival, KINDS},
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
        match world.random.below(16) {
            _ if !world.random.has_tape() => break,
            0..5 => world.act(),
            5..9 => (0..=world.random.below(8)).for_each(|_| _ = world.tick(true)),
            9..14 => intercept(&mut world, &mut seen),
            _ => forge(&mut world, &seen),
        }
    }
    world.finish();
}

/// Runs until frames have arrived that no worker has taken, notes them, and may damage one.
fn intercept(world: &mut World, seen: &mut Vec<Frame>) {
    for _ in 0..20 {
        let mut net = world.net.lock();
        net.advance(1);
        let arrivals = net.ports.iter_mut().flat_map(|port| &mut port.inbox);
        let mut frames: Vec<_> = arrivals
            .filter_map(|arrival| match arrival {
                Arrival::Message(ep, kind, bytes) => Some((*ep, kind, bytes)),
                Arrival::Event(_) => None,
            })
            .collect();
        if !frames.is_empty() {
            seen.extend(frames.iter().map(|(ep, kind, bytes)| (*ep, **kind, bytes.to_vec())));
            let (_, kind, bytes) = frames.swap_remove(world.random.below(frames.len()));
            match world.random.below(8) {
                0..4 => {}
                4 => *kind = world.random.below(KINDS) as u8,
                _ if *kind == WIREUP => world.random.damage_packed(bytes),
                _ => world.random.damage(bytes),
            }
            drop(net);
            world.tick(true);
            return;
        }
        drop(net);
        world.tick(true);
    }
}

/// Adds a frame that nobody sent: an earlier one, or one made of the words of earlier ones.
fn forge(world: &mut World, seen: &[Frame]) {
    let (random, mut net) = (&mut world.random, world.net.lock());
    let live = (0..net.ends.len())
        .filter(|&it| net.ends[it].connected && !net.ends[it].closed && !net.ends[it].failed);
    let Some(mut end) = random.among(live.clone()) else { return };
    let (kind, bytes) = match random.among(seen.iter()).filter(|_| random.one_in(2)) {
        Some((ep, kind, bytes)) => {
            let mut bytes = bytes.clone();
            if random.one_in(2) {
                random.damage(&mut bytes);
            }
            end = live.into_iter().find(|&it| it == ep.0 as usize).unwrap_or(end);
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
    let port = net.ends[end].port;
    net.ports[port].inbox.push_back(Arrival::Message(EpId(end as u32), kind, bytes));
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
