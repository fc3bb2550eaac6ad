//! The simulated network: ordered pipes with delay, which stall under loss and break under faults.
//! The messages of the datagram transport may cross a [`Pipe`] instead, which really loses them.
//!
//! Zero-copy buffers are read and written only on arrival, so a buffer that is given back too
//! early shows as wrong bytes.

mod faults;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use ucs::{Clock, Error, Span, SpanMut, Status};
use uct::{Atomic, EpId, Event, Token, Window};

pub use faults::{Outage, Trap};

use crate::{coverage::Coverage, pipe::Pipe, random::Random};

/// Far more ends than the calls of a run can ask for.
const MOST_ENDS: usize = 20_000;
/// The ids of frames, and one that is unknown.
pub const KINDS: usize = 24;

/// The kind of transport that an interface is modelled on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Ring,
    Nic,
    Socket,
    Datagram,
}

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
    pub shape: Shape,
    pub device: u8,
    /// Nothing ever crosses it.
    pub broken: bool,
    pub outage: Option<Outage>,
    /// How often its address has changed.
    pub renumbered: u8,
    pub alive: bool,
    pub inbox: VecDeque<Arrival>,
    /// Those that are not closed.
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
    pub patience: Option<Duration>,
    /// The latest writes without a token that are not known to have taken effect.
    pub in_doubt: usize,
    /// Those of them that have.
    unacked: usize,
    /// Completes once it has nothing in flight.
    severed: Option<Token>,
    /// Nothing that it sends will ever arrive.
    pub is_cut: bool,
    /// When it finds that out by itself.
    notices: Option<Duration>,
    /// Since when what it has in flight has gone unanswered.
    silent_since: Option<Duration>,
}

#[derive(Default)]
pub struct Net {
    pub random: Random,
    /// In ticks.
    pub now: u64,
    /// The workers' clock, which also times silences and outages.
    pub clock: Clock,
    pub ports: Vec<Port>,
    pub ends: Vec<End>,
    /// `None` if the datagram transport does without.
    pub pipes: Option<Vec<Pipe>>,
    pub regions: BTreeMap<u64, Window>,
    pub window: usize,
    pub delay: usize,
    /// One message in this many arrives damaged, as from a peer that breaks the protocol.
    pub garbles: Option<usize>,
    /// One registration in this many is refused.
    pub refuses: Option<usize>,
    /// The transport that is shaped like RC runs atomics itself.
    pub has_device_atomics: bool,
    /// Pairs of workers between which nothing moves for now.
    pub stalled: Vec<[u64; 2]>,
    pub traps: Vec<Trap>,
    /// A path has had a fault, so from now on it matters how long a broken port keeps a caller waiting.
    pub has_had_faults: bool,
    pub coverage: Coverage,
    pub verbose: bool,
}

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Net>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Net> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn lost(status: Status) -> Error {
    Error::new(status, "the simulated link is gone")
}

impl Net {
    pub fn add_end(&mut self, port: usize) -> usize {
        assert!(self.ends.len() < MOST_ENDS, "connections are made without end");
        self.ports[port].ends.push(self.ends.len());
        self.ends.push(End { port, ..End::default() });
        self.ends.len() - 1
    }

    fn port(&self, end: usize) -> &Port {
        &self.ports[self.ends[end].port]
    }

    fn pipe(&mut self, end: usize) -> Option<(&mut Pipe, usize)> {
        let (place, side) = self.ends[end].pipe?;
        Some((&mut self.pipes.as_mut()?[place], side))
    }

    /// Prints what befalls an end, if the run is verbose.
    fn say(&self, end: usize, what: impl FnOnce() -> String) {
        if self.verbose {
            let (Port { worker, shape, device, .. }, now) = (self.port(end), self.now);
            println!(
                "{now:>6}     end {end} of {:04x} on {shape:?}/{device} {}",
                worker >> 48,
                what()
            );
        }
    }

    fn tell(&mut self, end: usize, event: Event) {
        self.ports[self.ends[end].port].inbox.push_back(Arrival::Event(event));
    }

    pub fn has_room(&self, end: usize) -> bool {
        let end = &self.ends[end];
        end.connected && end.flying.len() + end.untaken < self.window
    }

    pub fn launch(&mut self, end: usize, packet: Packet, token: Option<Token>) {
        let packet = match (self.pipe(end), packet) {
            (Some((pipe, side)), Packet::Message(id, bytes, _)) => {
                pipe.send(side, (id, bytes));
                Packet::Piped
            }
            (_, packet) => packet,
        };
        self.ends[end].in_doubt += usize::from(self.awaits_ack(end, &packet, token));
        // A lost packet is sent again, and holds up those behind it.
        let delay = self.random.below(self.delay) * if self.random.one_in(40) { 30 } else { 1 };
        self.ends[end].flying.push_back((self.now + delay as u64, packet, token));
    }

    /// Whether it is a write that only the count of those in doubt tells about.
    fn awaits_ack(&self, end: usize, packet: &Packet, token: Option<Token>) -> bool {
        matches!(
            (packet, token, self.port(end).shape),
            (Packet::Put(..) | Packet::Atomic(..), None, Shape::Nic)
        )
    }

    /// Drops what an end has in flight from the first packet on that `doomed` picks.
    fn ground(&mut self, end: usize, status: Status, doomed: impl Fn(&Option<Token>) -> bool) {
        let flying = &mut self.ends[end].flying;
        let first = flying.iter().position(|(_, _, token)| doomed(token)).unwrap_or(flying.len());
        for (_, packet, token) in flying.split_off(first) {
            self.coverage.on_lost(&packet);
            token.inspect(|token| self.tell(end, Event::Completed(*token, Err(lost(status)))));
        }
    }

    fn fail(&mut self, end: usize, status: Status) {
        self.ground(end, status, |_| true);
        if !self.ends[end].closed && !std::mem::replace(&mut self.ends[end].failed, true) {
            self.say(end, || format!("fails: {status:?}"));
            self.tell(end, Event::Failed(EpId(end as u32), lost(status)));
        }
    }

    pub fn close(&mut self, end: usize) {
        self.say(end, || "is closed".into());
        // What was not flushed may or may not arrive.
        let all = self.random.one_in(2);
        self.ground(end, Status::Canceled, |token| all || token.is_some());
        (self.ends[end].closed, self.ends[end].notices) = (true, None);
        let port = &mut self.ports[self.ends[end].port];
        let id = EpId(end as u32);
        port.ends.retain(|it| *it != end);
        port.inbox.retain(|arrival| match arrival {
            Arrival::Message(ep, ..)
            | Arrival::Event(Event::Connected(ep) | Event::Accepted(ep) | Event::Failed(ep, _)) => {
                *ep != id
            }
            Arrival::Event(_) => true,
        });
        let hangs_up = port.shape != Shape::Nic;
        if let Some(other) = self.ends[end].other {
            self.ends[other].untaken = 0;
            if hangs_up {
                self.launch(end, Packet::HangUp, None);
            }
        }
    }

    /// Closes an end, and gives its writes in doubt. With `None`, `token` completes with them later.
    pub fn sever(&mut self, end: usize, token: Token) -> Option<u64> {
        self.close(end);
        let is_over = self.ends[end].flying.is_empty() && self.random.one_in(2);
        self.ends[end].severed = (!is_over).then_some(token);
        is_over.then(|| self.final_doubt(end))
    }

    fn final_doubt(&mut self, end: usize) -> u64 {
        let End { in_doubt, unacked, .. } = self.ends[end];
        self.coverage.on_severed(in_doubt, unacked);
        self.say(end, || format!("has {in_doubt} writes in doubt, of which {unacked} have landed"));
        in_doubt as u64
    }

    fn workers(&self, end: usize) -> Option<[u64; 2]> {
        let mut pair = [end, self.ends[end].other?].map(|end| self.port(end).worker);
        pair.sort_unstable();
        Some(pair)
    }

    /// Moves time on by a tick.
    pub fn advance(&mut self) {
        self.now += 1;
        self.end_outages();
        for end in 0..self.ends.len() {
            let End { flying, severed, notices, patience, closed, .. } = &self.ends[end];
            let may_fail = notices.is_some() || (patience.is_some() && self.has_had_faults);
            if !flying.is_empty() || severed.is_some() || (may_fail && !closed) {
                self.advance_end(end);
            }
        }
    }

    /// Whether anything is in flight that will arrive in some ticks.
    pub fn is_flying(&self) -> bool {
        (0..self.ends.len()).any(|end| {
            let End { flying, severed, .. } = &self.ends[end];
            if flying.is_empty() { severed.is_some() } else { !self.is_silent(end) }
        })
    }

    fn advance_end(&mut self, end: usize) {
        self.watch_silence(end);
        if self.ends[end].flying.is_empty() {
            if let Some(token) = self.ends[end].severed.take() {
                let count = self.final_doubt(end);
                self.tell(end, Event::Completed(token, Ok(count)));
            }
            return;
        }
        let stalled = self.workers(end).is_some_and(|pair| self.stalled.contains(&pair));
        if self.awaits_pipe(end) {
            let (place, _) = self.ends[end].pipe.unwrap();
            let pipe = &mut self.pipes.as_mut().unwrap()[place];
            if stalled {
                pipe.partition();
            } else {
                assert!(pipe.step(&mut self.random), "a lost message is never sent again");
            }
        }
        while self.ends[end].flying.front().is_some_and(|(due, ..)| *due <= self.now)
            && !stalled
            && !self.awaits_pipe(end)
            && !self.is_silent(end)
            && !self.springs_trap(end)
        {
            self.arrive(end);
        }
    }

    /// Whether what an end has in flight waits for a message that its pipe has not delivered.
    fn awaits_pipe(&mut self, end: usize) -> bool {
        matches!(self.ends[end].flying.front(), Some((_, Packet::Piped, _)))
            && self.pipe(end).is_some_and(|(pipe, side)| pipe.delivered(1 - side).is_empty())
    }

    fn deliver(&mut self, [end, other]: [usize; 2], mut kind: u8, mut bytes: Vec<u8>) {
        if self.garbles.is_some_and(|count| self.random.one_in(count)) {
            match self.random.below(6) {
                0 => kind = self.random.below(KINDS) as u8,
                _ => self.random.damage(&mut bytes),
            }
        }
        self.say(end, || {
            let words = bytes.as_chunks().0.iter().take(4).map(|word| u64::from_le_bytes(*word));
            let words: Vec<_> = words.collect();
            format!("has sent frame {kind} of {} bytes to end {other}: {words:x?}", bytes.len())
        });
        let [from, to] = [end, other].map(|end| &self.ports[self.ends[end].port]);
        self.coverage.on_frame(from, to, kind, &bytes);
        self.ends[end].untaken += 1;
        let arrival = Arrival::Message(EpId(other as u32), kind, bytes);
        self.ports[self.ends[other].port].inbox.push_back(arrival);
    }

    /// The other end, if it is there to take what `end` sends.
    fn listener(&self, end: usize) -> Option<usize> {
        self.ends[end].other.filter(|&other| {
            let (End { closed, failed, .. }, port) = (&self.ends[other], self.port(other));
            !closed && !failed && port.alive && !port.broken && !self.port(end).broken
        })
    }

    /// Ends a link whose next packet has found nobody.
    fn bounce(&mut self, end: usize) {
        let other = self.ends[end].other;
        let is_broken = other.into_iter().chain([end]).any(|it| self.port(it).broken);
        let is_connect = matches!(self.ends[end].flying[0].1, Packet::Connect);
        // Sending to a closed socket fails no sooner than its hang-up arrives.
        let is_hanging_up = other.is_some_and(|it| {
            self.ends[it].closed && !self.ends[it].flying.is_empty() && !self.is_silent(it)
        });
        let shape = self.port(end).shape;
        match shape {
            _ if is_hanging_up && !self.ends[end].closed => {
                self.ends[end].flying[0].0 = self.now + 1
            }
            _ if is_broken && self.has_had_faults => self.ends[end].is_cut = true,
            _ if is_broken => self.fail(end, Status::TimedOut),
            _ if is_connect => self.fail(end, Status::Unreachable),
            // A queue pair that is gone says nothing, and the wait for that may have been short.
            Shape::Nic if self.random.one_in(4) => self.fail(end, Status::TimedOut),
            Shape::Nic => self.ends[end].is_cut = true,
            _ => self.fail(end, Status::ConnectionReset),
        }
    }

    fn arrive(&mut self, end: usize) {
        let Some(other) = self.listener(end) else { return self.bounce(end) };
        self.ends[end].silent_since = None;
        let Some((_, packet, token)) = self.ends[end].flying.pop_front() else { return };
        self.ends[end].unacked += usize::from(self.awaits_ack(end, &packet, token));
        let value = self.land([end, other], packet);
        if value.is_some() && (token.is_some() || self.random.one_in(2)) {
            let End { in_doubt, unacked, .. } = &mut self.ends[end];
            *in_doubt -= std::mem::take(unacked);
        }
        if let Some(token) = token {
            let result = value.ok_or_else(|| lost(Status::RemoteAccess));
            self.tell(end, Event::Completed(token, result));
        }
        if value.is_none() {
            self.fail(end, Status::RemoteAccess);
        }
    }

    /// Lets a packet take effect at the `other` end. `None` if it is refused there.
    fn land(&mut self, [end, other]: [usize; 2], packet: Packet) -> Option<u64> {
        let id = EpId(other as u32);
        match packet {
            Packet::Connect => {
                self.ends[other].connected = true;
                self.tell(other, Event::Accepted(id));
                self.launch(other, Packet::Accepted, None);
            }
            Packet::Accepted => {
                self.ends[other].connected = true;
                self.tell(other, Event::Connected(id));
            }
            Packet::HangUp if self.ends[other].connected || self.ends[end].connected => {
                self.fail(other, Status::ConnectionReset)
            }
            Packet::HangUp | Packet::Flush => {}
            Packet::Message(kind, mut bytes, rest) => {
                rest.append_to(&mut bytes);
                self.deliver([end, other], kind, bytes);
            }
            Packet::Piped => {
                let (pipe, side) = self.pipe(end).unwrap();
                let (kind, bytes) = pipe.delivered(1 - side).pop_front().unwrap();
                self.deliver([end, other], kind, bytes);
            }
            Packet::Put(mut bytes, rest, [key, address]) => {
                rest.append_to(&mut bytes);
                self.say(end, || format!("has put {} bytes", bytes.len()));
                self.regions.get(&key)?.target(address, bytes.len())?.copy_from(bytes[..].into());
            }
            Packet::Get(mut room, [key, address]) => {
                self.say(end, || format!("has got {} bytes", room.len()));
                room.copy_from(self.regions.get(&key)?.source(address, room.len())?);
            }
            Packet::Atomic(atomic, [key, address]) => {
                return self.regions.get(&key)?.atomic(address, atomic);
            }
        }
        Some(0)
    }

    /// Whether the descriptor of a sleeping worker with these ports would be readable.
    pub fn wakes(&self, ports: Range<usize>) -> bool {
        let has_room = |&id: &usize| self.ends[id].refused && self.has_room(id);
        self.ports[ports]
            .iter()
            .any(|port| !port.inbox.is_empty() || port.ends.iter().any(has_room))
    }
}
