//! The real sequencing and resending of `ud_verbs` and `srd`, between two ends of a bad network.
//!
//! A pipe keeps its own time, which runs only while a message waits, and skips to the next deadline
//! when nothing is in flight.

use std::{collections::VecDeque, time::Duration};

use ucs::{Span, SpanMut};
use uct::internals::{Config, Control, Header, Kind, Link, Route, Seq};
use zerocopy::IntoBytes;

use crate::Random;

const STEP: Duration = Duration::from_micros(100);

/// A message's id and bytes.
pub type Message = (u8, Vec<u8>);

enum Flight {
    Packet(Vec<u8>),
    /// A reliable device's word on a message: true if it arrived.
    Verdict(Seq, bool),
}

#[derive(Default)]
struct Side {
    /// Its buffers are places in `buffers`.
    link: Option<Link<usize>>,
    unsent: VecDeque<Message>,
    /// Empty once the link has given it back.
    buffers: Vec<Vec<u8>>,
    delivered: VecDeque<Message>,
}

pub struct Pipe {
    config: Config,
    /// Chances in percent.
    loss: usize,
    disorder: usize,
    sides: [Side; 2],
    /// Each with its time of arrival and the side that gets it.
    flights: Vec<(Duration, usize, Flight)>,
    now: Duration,
    pub resends: usize,
}

impl Pipe {
    /// Side 0 connects to side 1.
    pub fn new(random: &mut Random) -> Self {
        let (reliable, window) = (random.one_in(3), random.pick(&[2, 8, 256]));
        let config = Config { reliable, window, timeout: Duration::from_secs(3600) };
        let mut sides: [Side; 2] = Default::default();
        let route = Route { slot: 1, generation: 1 };
        sides[0].link = Some(Link::connect(config, route, Duration::ZERO));
        let (loss, disorder) = (random.pick(&[0, 5, 25]), random.pick(&[0, 10, 50]));
        Self { config, loss, disorder, sides, flights: Vec::new(), now: Duration::ZERO, resends: 0 }
    }

    pub fn send(&mut self, side: usize, message: Message) {
        self.sides[side].unsent.push_back(message);
    }

    /// What has come for `side`, in the order in which its link delivered it.
    pub fn delivered(&mut self, side: usize) -> &mut VecDeque<Message> {
        &mut self.sides[side].delivered
    }

    pub fn link(&mut self, side: usize) -> Option<&mut Link<usize>> {
        self.sides[side].link.as_mut()
    }

    pub fn packets(&mut self) -> impl Iterator<Item = &mut Vec<u8>> {
        self.flights.iter_mut().filter_map(|(.., flight)| match flight {
            Flight::Packet(packet) => Some(packet),
            Flight::Verdict(..) => None,
        })
    }

    /// A partition loses what is in flight, unless the device is reliable.
    pub fn partition(&mut self) {
        self.flights.retain(|_| self.config.reliable);
    }

    /// False if there was nothing to wait for.
    pub fn step(&mut self, random: &mut Random) -> bool {
        (0..2).for_each(|side| self.serve(side, random));
        let links = self.sides.iter().flat_map(|side| &side.link);
        self.now = match links.filter_map(Link::deadline).min() {
            _ if !self.flights.is_empty() => self.now + STEP,
            Some(deadline) => self.now.max(deadline),
            None => return false,
        };
        let now = self.now;
        let due: Vec<_> = self.flights.extract_if(.., |(due, ..)| *due <= now).collect();
        for (_, to, flight) in due {
            match (flight, self.link(to)) {
                (Flight::Packet(packet), _) => self.arrive(to, packet[..].into()),
                (Flight::Verdict(seq, true), Some(link)) => link.tx.on_arrived(seq),
                (Flight::Verdict(seq, false), Some(link)) => link.on_bounced(seq, now),
                (Flight::Verdict(..), None) => unreachable!("only a link sends"),
            }
        }
        for link in self.sides.iter_mut().flat_map(|side| &mut side.link) {
            if link.deadline().is_some_and(|deadline| deadline <= now) {
                link.on_deadline(now);
            }
        }
        true
    }

    fn arrive(&mut self, to: usize, packet: Span<'_>) {
        let Some((header, rest)) = packet.read::<Header>() else { return };
        let Side { link, delivered, .. } = &mut self.sides[to];
        let is_data = matches!(header.kind(), Some(Kind::Data | Kind::DataAndAsk));
        match (link.as_mut(), Control::read(&header, rest).filter(|_| !is_data)) {
            (Some(link), Some((control, _))) => link.on_control(&control, self.now),
            (None, Some((control, _))) if control.kind == Kind::Connect => {
                let route = Route { slot: 2, generation: 2 };
                *link = Some(Link::accept(self.config, route, &control, self.now));
            }
            (Some(link), None) if is_data => {
                let is_next = link.on_plain_data(&header) || link.on_data(&header, rest);
                delivered.extend(is_next.then(|| (header.id(), rest.to_vec())));
            }
            _ => {}
        }
        while let Some(held) = link.as_mut().and_then(Link::pop_message) {
            delivered.push_back((held.id, held.data.to_vec()));
        }
    }

    fn serve(&mut self, side: usize, random: &mut Random) {
        let Side { link: Some(link), unsent, buffers, .. } = &mut self.sides[side] else { return };
        let now = self.now;
        link.catch_up();
        link.tx.free_acked(|buffer| {
            assert!(!std::mem::take(&mut buffers[buffer]).is_empty(), "a buffer was freed twice");
        });
        let mut out: Vec<_> = std::iter::from_fn(|| link.pop_resend()).collect();
        self.resends += out.len();
        while let Some((id, bytes)) = unsent.front()
            && let Some(kind) =
                link.tx.is_clear().then_some(Kind::Data).or_else(|| link.admit(|| now))
        {
            out.push(buffers.len());
            buffers.push([link.send(kind, *id, buffers.len()).as_bytes(), bytes].concat());
            unsent.pop_front();
        }
        let mut packets: Vec<_> = out.into_iter().map(|it| (buffers[it].clone(), true)).collect();
        while let Some(control) = link.pop_control(|| now) {
            let mut packet = vec![0; Control::SIZE];
            control.write(SpanMut::from(&mut packet[..]));
            packets.push((packet, false));
        }
        packets.into_iter().for_each(|(packet, is_data)| self.fly(side, packet, is_data, random));
    }

    fn fly(&mut self, from: usize, packet: Vec<u8>, is_data: bool, random: &mut Random) {
        let (header, _) =
            Span::from(&packet[..]).read::<Header>().expect("a freed buffer was sent again");
        let mut chance = |percent| random.below(100) < percent;
        let (lost, twice, late) = (chance(self.loss), chance(self.disorder), chance(self.disorder));
        let due = self.now + STEP * if late { 2 + random.below(8) as u32 } else { 1 };
        if self.config.reliable && is_data {
            self.flights.push((due + STEP, from, Flight::Verdict(header.seq(), !lost)));
        } else if !self.config.reliable && twice {
            self.flights.push((due + STEP * 3, 1 - from, Flight::Packet(packet.clone())));
        }
        if !lost {
            self.flights.push((due, 1 - from, Flight::Packet(packet)));
        }
    }
}
