//! The faults of a run, chosen by chance: those that excuse failures, and those that must be survived.

use std::time::Duration;

use ucp::raw::Close;

use crate::{
    coverage::{Class, MOVE, PIECE, SESSION, WIREUP, is_parting},
    model::Endpoint,
    net::{Outage, Packet, Shape, Trap},
    world::{Leaving, Mode, World},
};

/// What a trap may wait for.
const BAITS: [fn(&Packet) -> bool; 10] = [
    |_| true,
    |_| true,
    |it| matches!(it, Packet::Put(..)),
    |it| matches!(it, Packet::Get(..) | Packet::Atomic(..)),
    |it| matches!(it, Packet::Flush),
    |it| matches!(it, Packet::Connect | Packet::Accepted | Packet::Message(WIREUP, ..)),
    |it| matches!(it, Packet::Message(SESSION, ..)),
    |it| matches!(it, Packet::Message(MOVE, ..)),
    |it| matches!(it, Packet::Message(PIECE, ..)),
    is_parting,
];

impl World {
    pub fn pair(&self, endpoint: usize) -> [u64; 2] {
        let Endpoint { from, to, .. } = self.model.endpoints[endpoint];
        let [from, to] = [from, to].map(|node| self.nodes[node].id);
        [from.min(to), from.max(to)]
    }

    /// Something that an endpoint must survive, or the time that it takes to.
    pub fn path_fault(&mut self, endpoint: usize) {
        let (pair, random) = (self.pair(endpoint), &mut self.random);
        match random.below(11) {
            0 => self.net.lock().cut_one(pair),
            1..5 => {
                let (counts, most) = (random.pick(&BAITS), random.pick(&[1, 3, 6, 30]));
                let (spared, repeats) = (random.below(most), random.pick(&[0, 0, 1, 1, 4]));
                self.net.lock().traps.push(Trap { pair, counts, spared, repeats });
            }
            5 if random.one_in(4) => {
                let Endpoint { from, to, .. } = self.model.endpoints[endpoint];
                let node = random.pick(&[from, to]);
                self.say(|| format!("worker {node} gets another address"));
                self.net.lock().renumber(self.nodes[node].ports.clone());
            }
            5 | 6 => self.outage(endpoint),
            _ => {
                let time = Duration::from_millis(random.pick(&[200, 1100, 2100, 2100, 8000]));
                self.wait(time);
                (0..self.random.below(40)).for_each(|_| _ = self.tick(false));
            }
        }
    }

    /// Goes on until the schedule has had a cut, unless its workers make no more links.
    pub fn cut_at_last(&mut self) {
        for _ in 0..200 {
            if self.net.lock().coverage.has_had(Class::Cuts) {
                return;
            }
            match self.random.among(0..self.model.endpoints.len()) {
                Some(endpoint) if self.random.one_in(2) => {
                    self.net.lock().cut_one(self.pair(endpoint))
                }
                _ => self.act(),
            }
            self.tick(false);
        }
    }

    /// Takes out a worker's first device, its second, a transport or everything.
    fn outage(&mut self, endpoint: usize) {
        let (Endpoint { from, to, .. }, random) =
            (&self.model.endpoints[endpoint], &mut self.random);
        let node = random.pick(&[*from, *to]);
        let shape = random.pick(&[None, None, Some(Shape::Nic), Some(Shape::Socket)]);
        let device = random.pick(&[Some(0), Some(0), Some(0), Some(1), None, None]);
        let time = Duration::from_millis(random.pick(&[1, 1500, 3000, 5000, 12_000]));
        let until = self.net.lock().clock.now() + time;
        let outage = Outage { until, is_down: random.one_in(2) };
        self.say(|| format!("worker {node} has {outage:?} on {shape:?} of device {device:?}"));
        let is_hit = |its_shape, its_device| {
            shape.is_none_or(|it| it == its_shape) && device.is_none_or(|it| it == its_device)
        };
        self.net.lock().take_out(self.nodes[node].ports.clone(), is_hit, outage);
    }

    pub fn fault(&mut self, endpoint: usize) {
        let (Endpoint { from, to, .. }, pair) =
            (&self.model.endpoints[endpoint], self.pair(endpoint));
        let (from, to) = (*from, *to);
        let choice = match self.mode {
            Mode::Mixed => self.random.below(6),
            Mode::Failover => self.random.pick(&[3, 4, 4, 5, 5]),
        };
        self.say(|| format!("fault {choice} between workers {from} and {to}"));
        match choice {
            0 => self.net.lock().stalled.push(pair),
            1 => self.net.lock().stalled.clear(),
            2 => {
                self.model.trouble(from, to);
                self.net.lock().cut_all(pair);
            }
            3 => {
                self.model.trouble(from, to);
                let (how, limit) = (self.random.pick(&[Close::Force, Close::Flush]), self.limit());
                self.close(endpoint, how, Some(limit));
            }
            4 => {
                (0..self.nodes.len()).for_each(|other| self.model.trouble(from, other));
                self.model.gone.insert(from);
                self.model.dead.insert(from);
                self.net.lock().coverage.count(Class::Deaths);
                self.nodes[from].worker = None;
                self.add_node();
            }
            _ if self.random.one_in(2) => {
                self.model.gone.insert(from);
                (self.nodes[from].leaving, self.nodes[from].asleep) =
                    (Some(Leaving::Goodbye), false);
                self.add_node();
            }
            _ => {
                for number in 0..self.model.endpoints.len() {
                    if self.model.endpoints[number].from == from
                        && self.model.endpoints[number].open
                    {
                        self.close(number, Close::Flush, None);
                    }
                }
                (self.nodes[from].leaving, self.nodes[from].asleep) =
                    (Some(Leaving::Closes), false);
                self.add_node();
            }
        }
    }
}
