//! The simulated network: ordered pipes with delay, which stall under loss and break under faults.
//! The messages of the datagram transport cross a [`Pipe`] instead, which really loses them.
//!
//! Zero-copy buffers are read and written only on arrival, so a buffer that is given back too
//! early shows as wrong bytes.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use ucs::{Error, Span, SpanMut, Status};
use uct::{Atomic, EpId, Event, Token, Window};

use crate::{pipe::Pipe, random::Random};

/// Far more ends than the calls of a run can ask for.
const MOST_ENDS: usize = 20_000;
/// The ids of frames, and one that is unknown.
pub const KINDS: usize = 19;

pub enum Packet {
    Connect,
    Accepted,
    Message(u8, Vec<u8>, Span<'static>),
    /// The next message that the end's pipe delivers.
    Piped,
    Put(Vec<u8>, Span<'static>, [u64; 2]),
    Get(SpanMut<'static>, [u64; 2]),
    Atomic(Atomic, [u64; 2]),
    Flush,
    HangUp,
}

pub enum Arrival {
    Message(EpId, u8, Vec<u8>),
    Event(Event),
}

/// An interface.
pub struct Port {
    pub worker: u64,
    /// Nothing crosses it.
    pub broken: bool,
    /// Closing an endpoint tells the peer.
    pub hangs_up: bool,
    pub alive: bool,
    pub inbox: VecDeque<Arrival>,
    pub ends: Vec<usize>,
}

/// One end of a pipe. Its place in `Net::ends` is its id.
#[derive(Default)]
pub struct End {
    pub port: usize,
    pub other: Option<usize>,
    /// Its place in `Net::pipes`, and its side there.
    pub pipe: Option<(usize, usize)>,
    pub connected: bool,
    pub closed: bool,
    pub failed: bool,
    pub corked: bool,
    /// It has refused an operation since it last had room.
    pub refused: bool,
    /// Messages that have arrived at the peer but were not taken.
    pub untaken: usize,
    pub flying: VecDeque<(u64, Packet, Option<Token>)>,
}

#[derive(Default)]
pub struct Net {
    pub random: Random,
    pub now: u64,
    pub ports: Vec<Port>,
    pub ends: Vec<End>,
    pub pipes: Vec<Pipe>,
    pub regions: BTreeMap<u64, Window>,
    pub window: usize,
    pub delay: usize,
    /// One message in this many arrives damaged, as from a peer that breaks the protocol.
    pub garbles: Option<usize>,
    /// One registration in this many is refused.
    pub refuses: Option<usize>,
    /// Pairs of workers between which nothing moves for now.
    pub stalled: Vec<[u64; 2]>,
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Net>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Net> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn lost() -> Error {
    Error::new(Status::ConnectionReset, "the simulated link is gone")
}

impl Net {
    pub fn add_end(&mut self, port: usize) -> usize {
        assert!(self.ends.len() < MOST_ENDS, "connections are made without end");
        self.ports[port].ends.push(self.ends.len());
        self.ends.push(End { port, ..End::default() });
        self.ends.len() - 1
    }

    fn tell(&mut self, end: usize, event: Event) {
        self.ports[self.ends[end].port].inbox.push_back(Arrival::Event(event));
    }

    pub fn has_room(&self, end: usize) -> bool {
        let end = &self.ends[end];
        end.connected && end.flying.len() + end.untaken < self.window
    }

    pub fn launch(&mut self, end: usize, packet: Packet, token: Option<Token>) {
        let packet = match (self.ends[end].pipe, packet) {
            (Some((pipe, side)), Packet::Message(id, bytes, _)) => {
                self.pipes[pipe].send(side, (id, bytes));
                Packet::Piped
            }
            (_, packet) => packet,
        };
        // A lost packet is sent again, and holds up those behind it.
        let delay = self.random.below(self.delay) * if self.random.one_in(40) { 30 } else { 1 };
        self.ends[end].flying.push_back((self.now + delay as u64, packet, token));
    }

    /// Drops what an end has in flight from the first packet on that `doomed` picks.
    pub fn ground(&mut self, end: usize, doomed: impl Fn(&Option<Token>) -> bool) {
        let flying = &mut self.ends[end].flying;
        let first = flying.iter().position(|(_, _, token)| doomed(token)).unwrap_or(flying.len());
        for token in flying.split_off(first).into_iter().flat_map(|(_, _, token)| token) {
            self.tell(end, Event::Completed(token, Err(lost())));
        }
    }

    pub fn fail(&mut self, end: usize) {
        if !self.ends[end].closed && !std::mem::replace(&mut self.ends[end].failed, true) {
            self.ground(end, |_| true);
            self.tell(end, Event::Failed(EpId(end as u32), lost()));
        }
    }

    pub fn close(&mut self, end: usize) {
        // What was not flushed may or may not arrive.
        let all = self.random.one_in(2);
        self.ground(end, |token| all || token.is_some());
        self.ends[end].closed = true;
        let port = &mut self.ports[self.ends[end].port];
        let id = EpId(end as u32);
        port.inbox.retain(|arrival| match arrival {
            Arrival::Message(ep, ..)
            | Arrival::Event(Event::Connected(ep) | Event::Accepted(ep) | Event::Failed(ep, _)) => {
                *ep != id
            }
            Arrival::Event(_) => true,
        });
        let hangs_up = port.hangs_up;
        if let Some(other) = self.ends[end].other {
            self.ends[other].untaken = 0;
            if hangs_up {
                self.launch(end, Packet::HangUp, None);
            }
        }
    }

    fn workers(&self, end: usize) -> Option<[u64; 2]> {
        let mut pair =
            [end, self.ends[end].other?].map(|end| self.ports[self.ends[end].port].worker);
        pair.sort_unstable();
        Some(pair)
    }

    /// Breaks every pipe between two workers, the lower id first.
    pub fn cut(&mut self, pair: [u64; 2]) {
        for end in 0..self.ends.len() {
            if self.workers(end) == Some(pair) {
                self.fail(end);
            }
        }
    }

    /// Moves time on, and tells whether anything is still in flight.
    pub fn advance(&mut self, by: u64) -> bool {
        self.now += by;
        for end in 0..self.ends.len() {
            if self.ends[end].flying.is_empty() {
                continue;
            }
            let stalled = self.workers(end).is_some_and(|pair| self.stalled.contains(&pair));
            if let Some((pipe, _)) = self.ends[end].pipe.filter(|_| by > 0 && self.awaits_pipe(end))
            {
                let pipe = &mut self.pipes[pipe];
                if stalled {
                    pipe.partition();
                } else {
                    assert!(pipe.step(&mut self.random), "a lost message is never sent again");
                }
            }
            while self.ends[end].flying.front().is_some_and(|(due, ..)| *due <= self.now)
                && !stalled
                && !self.awaits_pipe(end)
            {
                self.arrive(end);
            }
        }
        self.ends.iter().any(|end| !end.flying.is_empty())
    }

    /// Whether what an end has in flight waits for a message that its pipe has not delivered.
    fn awaits_pipe(&mut self, end: usize) -> bool {
        let End { pipe: Some((pipe, side)), flying, .. } = &self.ends[end] else { return false };
        matches!(flying.front(), Some((_, Packet::Piped, _)))
            && self.pipes[*pipe].delivered(1 - side).is_empty()
    }

    fn deliver(&mut self, [end, other]: [usize; 2], mut kind: u8, mut bytes: Vec<u8>) {
        if self.garbles.is_some_and(|count| self.random.one_in(count)) {
            match self.random.below(6) {
                0 => kind = self.random.below(KINDS) as u8,
                _ => self.random.damage(&mut bytes),
            }
        }
        self.ends[end].untaken += 1;
        let arrival = Arrival::Message(EpId(other as u32), kind, bytes);
        self.ports[self.ends[other].port].inbox.push_back(arrival);
    }

    fn arrive(&mut self, end: usize) {
        let works = |end: &End| {
            !end.closed && !end.failed && self.ports[end.port].alive && !self.ports[end.port].broken
        };
        let other = self.ends[end]
            .other
            .filter(|&other| works(&self.ends[other]) && !self.ports[self.ends[end].port].broken);
        let Some(other) = other else {
            // Sending to a closed socket fails no sooner than its hang-up arrives.
            if self.ends[end]
                .other
                .is_some_and(|other| self.ends[other].closed && !self.ends[other].flying.is_empty())
            {
                self.ends[end].flying[0].0 = self.now + 1;
                self.ends[end].closed.then(|| self.ground(end, |_| true));
                return;
            }
            self.ground(end, |_| true);
            return self.fail(end);
        };
        let Some((_, packet, token)) = self.ends[end].flying.pop_front() else { return };
        let id = EpId(other as u32);
        let regions = &self.regions;
        let region = |key| regions.get(key);
        let value = match packet {
            Packet::Connect => {
                self.ends[other].connected = true;
                self.tell(other, Event::Accepted(id));
                return self.launch(other, Packet::Accepted, None);
            }
            Packet::Accepted => {
                self.ends[other].connected = true;
                return self.tell(other, Event::Connected(id));
            }
            Packet::HangUp if self.ends[other].connected || self.ends[end].connected => {
                return self.fail(other);
            }
            Packet::HangUp | Packet::Flush => Some(0),
            Packet::Message(kind, mut bytes, rest) => {
                rest.append_to(&mut bytes);
                self.deliver([end, other], kind, bytes);
                Some(0)
            }
            Packet::Piped => {
                let (pipe, side) = self.ends[end].pipe.unwrap();
                let (kind, bytes) = self.pipes[pipe].delivered(1 - side).pop_front().unwrap();
                return self.deliver([end, other], kind, bytes);
            }
            Packet::Put(mut bytes, rest, [key, address]) => {
                rest.append_to(&mut bytes);
                region(&key)
                    .and_then(|it| it.target(address, bytes.len()))
                    .map(|mut room| room.copy_from(bytes[..].into()) as u64)
            }
            Packet::Get(mut room, [key, address]) => region(&key)
                .and_then(|it| it.source(address, room.len()))
                .map(|data| room.copy_from(data) as u64),
            Packet::Atomic(atomic, [key, address]) => {
                region(&key).and_then(|it| it.atomic(address, atomic))
            }
        };
        if let Some(token) = token {
            self.tell(end, Event::Completed(token, value.ok_or_else(lost)));
        }
        if value.is_none() {
            self.fail(end);
        }
    }

    /// Whether the descriptor of a sleeping worker with these ports would be readable.
    pub fn wakes(&self, ports: Range<usize>) -> bool {
        let has_room =
            |&id: &usize| self.ends[id].refused && !self.ends[id].closed && self.has_room(id);
        self.ports[ports]
            .iter()
            .any(|port| !port.inbox.is_empty() || port.ends.iter().any(has_room))
    }
}
