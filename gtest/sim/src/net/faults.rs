//! What goes wrong on a path: a link is cut at any byte, or a device is out for a while.

use std::{ops::Range, time::Duration};

use ucs::{Span, Status};
use uct::EpId;

use super::{Arrival, End, Net, Packet, Shape, lost};
use crate::coverage::Class;

/// After this long a socket or a datagram link asks for a sign of life.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// Nothing crosses a port until some time.
#[derive(Clone, Copy, Debug)]
pub struct Outage {
    pub until: Duration,
    /// Its own host knows. Otherwise it is only silent.
    pub is_down: bool,
}

/// Cuts a link between two workers just as some packet is about to arrive.
#[derive(Clone, Copy)]
pub struct Trap {
    /// The lower id first.
    pub pair: [u64; 2],
    /// The packets that count, and how many of them get through.
    pub counts: fn(&Packet) -> bool,
    pub spared: usize,
    /// How many further traps follow, each for the recovery from the one before.
    pub repeats: usize,
}

impl Net {
    /// Breaks every pipe between two workers, the lower id first.
    pub fn cut_all(&mut self, pair: [u64; 2]) {
        for end in 0..self.ends.len() {
            if self.workers(end) == Some(pair) && !self.ends[end].closed {
                self.fail(end, Status::ConnectionReset);
            }
        }
    }

    /// Cuts one of the links between two workers, if they have any.
    pub fn cut_one(&mut self, pair: [u64; 2]) {
        let ends = (0..self.ends.len()).filter(|&it| self.may_cut(it, pair));
        let ends: Vec<_> = ends.collect();
        if let Some(end) = self.random.among(ends.into_iter()) {
            self.cut(end);
        }
    }

    /// Shared memory does not break while both workers live.
    fn may_cut(&self, end: usize, pair: [u64; 2]) -> bool {
        let End { closed, failed, is_cut, .. } = self.ends[end];
        !(closed || failed || is_cut)
            && self.port(end).shape != Shape::Ring
            && self.workers(end) == Some(pair)
    }

    /// Counts the packet that is about to arrive from `end`. True if a link has been cut for it.
    pub(super) fn springs_trap(&mut self, end: usize) -> bool {
        let packet = &self.ends[end].flying[0].1;
        let waits = |it: &Trap| (it.counts)(packet) && self.may_cut(end, it.pair);
        let Some(place) = self.traps.iter().position(waits) else { return false };
        if let Some(spared) = self.traps[place].spared.checked_sub(1) {
            self.traps[place].spared = spared;
            return false;
        }
        let trap = self.traps.swap_remove(place);
        if let Some(repeats) = trap.repeats.checked_sub(1) {
            let spared = self.random.below(24);
            self.traps.push(Trap { counts: |_| true, spared, repeats, ..trap });
        }
        if self.random.one_in(4) {
            self.cut_one(trap.pair)
        } else {
            self.cut(end)
        }
        true
    }

    /// Cuts a link for good. Each end finds out at once, soon, late, or only by sending.
    fn cut(&mut self, end: usize) {
        self.say(end, || "is cut".into());
        self.has_had_faults = true;
        let (shape, other) = (self.port(end).shape, self.ends[end].other);
        let flying = other.into_iter().chain([end]).flat_map(|it| &self.ends[it].flying);
        let [ours, theirs] = [end, other.unwrap_or(end)].map(|it| &self.ports[self.ends[it].port]);
        self.coverage.on_cut(ours, theirs, flying.map(|(_, packet, _)| packet));
        // Until it is joined, a queue pair is no part of the link.
        let other = other.filter(|&it| self.ends[it].other == Some(end));
        for end in other.into_iter().chain([end]) {
            if !self.is_silent(end) {
                self.land_unanswered(end);
            }
        }
        for end in other.into_iter().chain([end]) {
            if shape == Shape::Socket && self.random.one_in(2) {
                self.lose_untaken(end);
            }
            let late = self.random.pick(&[0, 0, 0, 10, 100, 1000]);
            let wait = match shape {
                _ if !self.random.one_in(5) => Some(Duration::from_micros(late)),
                Shape::Nic => None,
                _ => Some(KEEPALIVE),
            };
            // An end that has not been accepted is nobody's yet.
            let is_known = self.ends[end].connected || self.ends[end].other > Some(end);
            self.ends[end].is_cut = true;
            let is_open = !self.ends[end].closed;
            self.ends[end].notices =
                wait.filter(|_| is_known && is_open).map(|it| self.clock.now() + it);
        }
    }

    /// Lets the first packets of an end arrive, and the start of the next, but no word of that come
    /// back.
    fn land_unanswered(&mut self, end: usize) {
        let Some(other) = self.listener(end) else { return };
        let whole = self.random.pick(&[0, 0, 1, 2, 3, 8]);
        let mut has_got = false;
        for place in 0..self.ends[end].flying.len().min(whole + 1) {
            let (_, packet, token) = &mut self.ends[end].flying[place];
            // A fence holds back what follows until a get or an atomic has been answered.
            if matches!(packet, Packet::Piped) || (has_got && matches!(packet, Packet::Flush)) {
                return;
            }
            // What stays in its place goes unanswered.
            let (packet, token) = (std::mem::replace(packet, Packet::Flush), *token);
            let awaits_ack = self.awaits_ack(end, &packet, token);
            let (packet, class) = match packet {
                // The answer may be cut short, whatever comes of the packets behind the question.
                Packet::Get(room, from) => {
                    has_got = true;
                    let len = self.random.below(room.len() + 1);
                    (Packet::Get(room.take(len), from), Class::TornGets)
                }
                packet @ Packet::Atomic(..) if place < whole => {
                    has_got = true;
                    (packet, Class::LostAcks)
                }
                packet if place < whole => (packet, Class::LostAcks),
                Packet::Put(mut bytes, rest, to) => {
                    rest.append_to(&mut bytes);
                    bytes.truncate(self.random.below(bytes.len() + 1));
                    (Packet::Put(bytes, Span::EMPTY, to), Class::TornPuts)
                }
                packet => return self.ends[end].flying[place].1 = packet,
            };
            self.coverage.count(class);
            self.ends[end].unacked += usize::from(awaits_ack && place < whole);
            if self.land([end, other], packet).is_none() {
                return;
            }
        }
    }

    /// A reset discards what a socket has not handed over, from any message on.
    fn lose_untaken(&mut self, end: usize) {
        let End { port, failed: false, .. } = self.ends[end] else { return };
        let (mut kept, id) = (self.random.below(3), EpId(end as u32));
        self.ports[port].inbox.retain(|arrival| match arrival {
            Arrival::Message(ep, ..) if *ep == id && kept == 0 => {
                self.coverage.count(Class::LostAtHost);
                false
            }
            Arrival::Message(ep, ..) if *ep == id => {
                kept -= 1;
                true
            }
            _ => true,
        });
    }

    /// Takes those of `ports` out that `is_hit` picks by their shape and device.
    pub fn take_out(
        &mut self,
        ports: Range<usize>,
        is_hit: impl Fn(Shape, u8) -> bool,
        outage: Outage,
    ) {
        let hit = |port: &usize| {
            let port = &self.ports[*port];
            port.shape != Shape::Ring && port.outage.is_none() && is_hit(port.shape, port.device)
        };
        for port in ports.filter(hit).collect::<Vec<_>>() {
            // A device does not go out between two packets only.
            for end in self.ports[port].ends.clone() {
                if self.ports[port].shape == Shape::Nic
                    && self.workers(end).is_some_and(|pair| self.may_cut(end, pair))
                    && self.random.one_in(4)
                {
                    self.cut(end);
                }
            }
            self.ports[port].outage = Some(outage);
        }
        self.has_had_faults = true;
        self.coverage.count(if outage.is_down { Class::DevicesDown } else { Class::DevicesSilent });
    }

    /// Gives the first socket device among `ports` another address. The old one is silent for good.
    pub fn renumber(&mut self, mut ports: Range<usize>) {
        let is_first =
            |it: &usize| (self.ports[*it].shape, self.ports[*it].device) == (Shape::Socket, 0);
        let Some(port) = ports.find(is_first) else { return };
        for end in self.ports[port].ends.clone() {
            if self.workers(end).is_some_and(|pair| self.may_cut(end, pair)) {
                self.cut(end);
            }
        }
        self.ports[port].renumbered += 1;
        self.has_had_faults = true;
        self.coverage.count(Class::AddressChanges);
    }

    pub(super) fn end_outages(&mut self) {
        let now = self.clock.now();
        self.ports.iter_mut().for_each(|port| _ = port.outage.take_if(|it| it.until <= now));
    }

    /// Whether what an end sends goes unanswered for now.
    pub(super) fn is_silent(&self, end: usize) -> bool {
        let End { is_cut, other, .. } = self.ends[end];
        is_cut || other.into_iter().chain([end]).any(|it| self.port(it).outage.is_some())
    }

    /// Whether only the passing of time will end an outage or a silence. A connection that cannot get
    /// back to its first lanes tries them for ever, which does not count.
    pub fn is_waiting(&self) -> bool {
        let is_try = |end: &End| !end.connected && end.patience.is_some();
        self.ports.iter().any(|port| port.outage.is_some())
            || self
                .ends
                .iter()
                .any(|end| end.notices.is_some() || !(end.flying.is_empty() || is_try(end)))
    }

    /// Fails an end that has found out that its path is gone.
    pub(super) fn watch_silence(&mut self, end: usize) {
        let End { closed, failed, patience, is_cut, notices, .. } = self.ends[end];
        if closed || failed {
            self.ends[end].notices = None;
            // Only a hang-up outlasts an outage, and a severed end waits for none.
            if is_cut || (self.ends[end].severed.is_some() && self.is_silent(end)) {
                self.ground(end, Status::Canceled, |_| true);
            }
            return;
        } else if !self.is_silent(end) {
            return self.ends[end].silent_since = None;
        }
        let (now, port) = (self.clock.now(), self.port(end));
        let limit = Duration::from_secs(match port.shape {
            Shape::Nic => 7,
            Shape::Datagram => 300,
            Shape::Ring | Shape::Socket if self.ends[end].connected => 900,
            Shape::Ring | Shape::Socket => 127,
        });
        let is_down = port.outage.is_some_and(|it| it.is_down);
        let it = &mut self.ends[end];
        let since = (!it.flying.is_empty()).then(|| *it.silent_since.get_or_insert(now));
        if notices.is_some_and(|when| when <= now) {
            self.fail(end, Status::ConnectionReset);
        } else if is_down && patience.is_some() {
            self.fail(end, Status::NoDevice);
        } else if since.is_some_and(|since| now - since >= patience.unwrap_or(limit).min(limit)) {
            self.fail(end, Status::TimedOut);
        }
    }

    /// The error of a call that needs a port whose device is down.
    pub fn check_up(&self, port: usize) -> ucs::Result<()> {
        if self.is_down(port..port + 1) { Err(lost(Status::NoDevice)) } else { Ok(()) }
    }

    /// Whether the device of any of these ports is down.
    pub fn is_down(&self, ports: Range<usize>) -> bool {
        self.ports[ports].iter().any(|port| port.outage.is_some_and(|it| it.is_down))
    }
}
