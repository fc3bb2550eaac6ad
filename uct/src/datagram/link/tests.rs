//! Two links on a faulty network, in virtual time.

use std::collections::BTreeMap;

use proptest::prelude::*;
use ucs::SpanMut;
use zerocopy::IntoBytes;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);
const SWEEP: Duration = Duration::from_secs(7);
const LATENCY: Duration = Duration::from_micros(5);
const ROUTES: [Route; 2] = [Route { slot: 3, generation: 9 }, Route { slot: 0, generation: 1 }];

/// Chances are in percent.
#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    loss: u64,
    duplicate: u64,
    reorder: u64,
    drops_data: bool,
}

enum Arrival {
    Packet(Vec<u8>),
    /// A reliable device's word on a message: true if it arrived.
    Completion(Seq, bool),
}

#[derive(Default)]
struct Side {
    /// A buffer is the index of its message.
    link: Option<Link<u32>>,
    to_send: u32,
    sent: Vec<Vec<u8>>,
    freed: u32,
    received: u32,
    resends: u32,
    controls: u32,
}

struct Pair {
    config: Config,
    faults: Faults,
    seed: u64,
    now: Duration,
    sweep: Duration,
    sides: [Side; 2],
    network: BTreeMap<(Duration, u64), (usize, Arrival)>,
    packets: u64,
    lost_data: u32,
}

impl Pair {
    fn new(reliable: bool, window: u16, faults: Faults, seed: u64) -> Self {
        let config = Config { reliable, window, timeout: TIMEOUT };
        let mut sides: [Side; 2] = Default::default();
        sides[0].link = Some(Link::connect(config, ROUTES[0], Duration::ZERO));
        let (now, network) = Default::default();
        Self { config, faults, seed, now, sweep: SWEEP, sides, network, packets: 0, lost_data: 0 }
    }

    fn opened(faults: Faults) -> Self {
        let mut pair = Self::new(false, 256, Faults::default(), 1);
        pair.run_for(Duration::from_secs(1));
        assert!(pair.link(0).is_open() && pair.link(1).is_open());
        pair.faults = faults;
        pair
    }

    fn link(&mut self, side: usize) -> &mut Link<u32> {
        self.sides[side].link.as_mut().unwrap()
    }

    fn roll(&mut self) -> u64 {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 33) % 100
    }

    fn schedule(&mut self, not_before: Duration, to: usize, arrival: Arrival) -> Duration {
        let delay = if self.roll() < self.faults.reorder { self.roll() as u32 } else { 1 };
        let time = not_before + LATENCY * delay.max(1);
        self.packets += 1;
        self.network.insert((time, self.packets), (to, arrival));
        time
    }

    fn transmit(&mut self, from: usize, packet: Vec<u8>) {
        let (header, _) = Span::from(&packet[..]).read::<Header>().unwrap();
        let is_data = matches!(header.kind(), Some(Kind::Data | Kind::DataAndAsk));
        let lost = self.roll() < self.faults.loss || (is_data && self.faults.drops_data);
        self.lost_data += u32::from(lost && is_data);
        let mut time = self.now;
        if !lost {
            if !self.config.reliable && self.roll() < self.faults.duplicate {
                self.schedule(time, 1 - from, Arrival::Packet(packet.clone()));
            }
            time = self.schedule(time, 1 - from, Arrival::Packet(packet));
        }
        if self.config.reliable && is_data {
            self.schedule(time, from, Arrival::Completion(header.seq(), !lost));
        }
    }

    fn transmit_control(&mut self, from: usize, control: Control) {
        let mut packet = vec![0; Control::SIZE];
        assert!(control.write(SpanMut::from(&mut packet[..])).is_empty());
        self.sides[from].controls += 1;
        self.transmit(from, packet);
    }

    fn arrive(&mut self, to: usize, arrival: Arrival) {
        let (now, side) = (self.now, &mut self.sides[to]);
        let packet = match arrival {
            Arrival::Packet(packet) => packet,
            Arrival::Completion(seq, true) => return self.link(to).tx.on_arrived(seq),
            Arrival::Completion(seq, false) => return self.link(to).on_bounced(seq, now),
        };
        let (header, rest) = Span::from(&packet[..]).read::<Header>().unwrap();
        match (&mut side.link, Control::read(&header, rest)) {
            (Some(link), None) => {
                let is_next = link.on_plain_data(&header) || link.on_data(&header, rest);
                if is_next {
                    assert_eq!(rest.to_vec(), side.received.to_le_bytes());
                    side.received += 1;
                }
            }
            (Some(link), Some((control, _))) if !link.is_gone() => {
                link.on_control(&control, now);
                if control.kind == Kind::Close {
                    self.transmit_control(to, control.answer(Kind::Reset));
                }
            }
            (None, Some((control, _))) => {
                side.link = Some(Link::accept(self.config, ROUTES[1], &control, now));
            }
            (_, Some((control, _))) if matches!(control.kind, Kind::Poll | Kind::Close) => {
                self.transmit_control(to, control.answer(Kind::Reset));
            }
            _ => {}
        }
    }

    fn serve(&mut self, index: usize) {
        let (now, side) = (self.now, &mut self.sides[index]);
        let Some(link) = &mut side.link else { return };
        while let Some(held) = link.pop_message() {
            assert_eq!((held.id, &held.data[..]), (7, &side.received.to_le_bytes()[..]));
            side.received += 1;
        }
        link.catch_up();
        link.tx.free_acked(|buffer| {
            assert_eq!(buffer, side.freed);
            side.freed += 1;
        });
        let mut out = Vec::new();
        while let Some(buffer) = link.pop_resend() {
            side.resends += 1;
            out.push(side.sent[buffer as usize].clone());
        }
        while side.to_send > 0 {
            let kind = if link.tx.is_clear() { Some(Kind::Data) } else { link.admit(|| now) };
            let (Some(kind), buffer) = (kind, side.sent.len() as u32) else { break };
            side.sent.push([link.send(kind, 7, buffer).as_bytes(), &buffer.to_le_bytes()].concat());
            out.push(side.sent[buffer as usize].clone());
            side.to_send -= 1;
            assert!(buffer - side.freed < self.config.window.into());
        }
        out.into_iter().for_each(|packet| self.transmit(index, packet));
        while let Some(control) = self.link(index).pop_control(|| now) {
            self.transmit_control(index, control);
        }
    }

    /// Runs until `done`, and returns how long that took, or else `limit`.
    fn run(&mut self, limit: Duration, done: impl Fn(&mut Self) -> bool) -> Duration {
        let (start, end) = (self.now, self.now + limit);
        for _step in 0..1_000_000 {
            (0..2).for_each(|side| self.serve(side));
            if done(self) || self.now == end {
                return self.now - start;
            }
            let deadlines = self.sides.iter().filter_map(|side| side.link.as_ref()?.deadline());
            let arrival = self.network.keys().next().map(|&(time, _)| time);
            self.now = deadlines.chain(arrival).fold(end.min(self.sweep), Duration::min);
            if arrival == Some(self.now) {
                let (_, (to, arrival)) = self.network.pop_first().unwrap();
                self.arrive(to, arrival);
                continue;
            }
            for link in self.sides.iter_mut().filter_map(|side| side.link.as_mut()) {
                if link.deadline() == Some(self.now) {
                    link.on_deadline(self.now);
                }
                if self.sweep == self.now {
                    link.on_sweep(self.now, SWEEP);
                }
            }
            self.sweep += SWEEP * u32::from(self.sweep == self.now);
        }
        panic!("the links never come to rest");
    }

    fn run_for(&mut self, time: Duration) {
        self.run(time, |_| false);
    }

    /// Sends that many messages each way, until all are acknowledged.
    fn exchange(&mut self, counts: [u32; 2]) -> Duration {
        let totals = [0, 1].map(|side| self.sides[side].sent.len() as u32 + counts[side]);
        (self.sides[0].to_send, self.sides[1].to_send) = counts.into();
        let time = self.run(10 * TIMEOUT, |pair| [0, 1].map(|i| pair.sides[i].freed) == totals);
        assert_eq!([self.sides[1].received, self.sides[0].received], totals);
        assert_eq!([self.sides[0].freed, self.sides[1].freed], totals);
        time
    }
}

proptest! {
    #[test]
    fn messages_arrive_once_and_in_order_and_a_close_is_noticed(
        reliable: bool,
        seed: u64,
        window in prop_oneof![1..9_u16, Just(256)],
        (loss, duplicate, reorder) in (0..30_u64, 0..30_u64, 0..80_u64),
        bursts in prop::collection::vec([1..400_u32, 0..400], 1..4),
        closer in 0..2_usize,
    ) {
        let faults = Faults { loss, duplicate, reorder, drops_data: false };
        let mut pair = Pair::new(reliable, window, faults, seed);
        for counts in bursts {
            pair.exchange(counts);
            pair.run_for(Duration::from_millis(seed % 20_000));
        }
        pair.link(closer).close();
        pair.run_for(TIMEOUT);
        prop_assert!(pair.link(closer).is_gone());
        prop_assert_eq!(pair.link(1 - closer).end(), Some(End::Closed));
    }

    #[test]
    fn only_what_was_lost_is_resent(seed: u64, loss in 0..30_u64, duplicate in 0..30_u64) {
        let mut pair = Pair::opened(Faults { loss, duplicate, ..Faults::default() });
        pair.seed = seed;
        pair.exchange([1000, 300]);
        prop_assert_eq!(pair.sides[0].resends + pair.sides[1].resends, pair.lost_data);
    }

    #[test]
    fn no_packet_breaks_a_link(
        packets in prop::collection::vec((0..9_u8, any::<[u8; 4]>(), any::<[u64; 4]>()), 1..60),
    ) {
        let mut pair = Pair::opened(Faults { loss: 100, ..Faults::default() });
        pair.sides[0].to_send = 1000;
        for (kind, near, held) in packets {
            let near = near.map(|step| Seq::FIRST + i32::from(step.cast_signed()).cast_unsigned());
            let label = Header::label(ROUTES[0], Kind::Data) | u32::from(kind) << 8;
            let header = Header::new(0, label, 7, near[0], near[1]);
            let (now, link) = (pair.now, pair.link(0));
            let poll = Poll { round: near[2], sent: near[3] };
            let control = link.control(Kind::Status, poll).answer(Kind::Status);
            let control = Control { ack: near[1], held: seq::SeqSet(held), ..control };
            match header.kind() {
                Some(Kind::Data | Kind::DataAndAsk) | None => {
                    link.on_data(&header, Span::EMPTY);
                    while link.pop_message().is_some() {}
                }
                Some(Kind::Close | Kind::Reset) => {}
                Some(kind) => link.on_control(&Control { kind, ..control }, now),
            }
            pair.run_for(LATENCY);
            prop_assert!(pair.sides[0].freed as usize <= pair.sides[0].sent.len());
        }
    }
}

#[test]
fn a_stream_needs_few_statuses_and_no_deadline() {
    let mut pair = Pair::opened(Faults::default());
    pair.sides[0].to_send = 10_000;
    let time = pair.run(TIMEOUT, |pair| pair.sides[1].received == 10_000);
    assert!(time < LATENCY * 2 * 60, "{time:?}");
    assert!(pair.sides[1].controls < 10_000 / 25, "{}", pair.sides[1].controls);
}

#[test]
fn a_ping_pong_needs_no_other_packet() {
    let mut pair = Pair::opened(Faults::default());
    let before = pair.packets;
    for turn in 0..10_000 {
        pair.sides[turn % 2].to_send = 1;
        pair.run_for(LATENCY);
    }
    assert_eq!((pair.sides[0].received, pair.packets - before), (5000, 10_000));
}

#[test]
fn most_losses_are_repaired_without_a_deadline() {
    let mut pair = Pair::opened(Faults { loss: 5, ..Faults::default() });
    let time = pair.exchange([10_000, 0]);
    assert!(pair.lost_data > 400 && time < PATIENCE_AFTER_LOSS * pair.lost_data / 4, "{time:?}");
}

#[test]
fn hurrying_takes_one_round_trip() {
    let mut pair = Pair::opened(Faults::default());
    pair.sides[0].to_send = 1;
    pair.serve(0);
    pair.link(0).hurry();
    assert_eq!(pair.run(TIMEOUT, |pair| pair.sides[0].freed == 1), 2 * LATENCY);
}

#[test]
fn the_wait_follows_the_round_trip() {
    let mut rtt = Rtt::default();
    for millis in [40, 2, 20] {
        let time = Duration::from_millis(millis);
        (0..100).for_each(|_| rtt.sample(time));
        assert!((time.mul_f32(0.99)..time.mul_f32(1.01)).contains(&rtt.timeout()));
    }
}

#[test]
fn an_idle_link_has_no_deadline_and_lives_on() {
    let mut pair = Pair::opened(Faults::default());
    pair.exchange([5, 5]);
    pair.run_for(Duration::from_secs(1));
    assert_eq!([0, 1].map(|side| pair.link(side).deadline()), [None; 2]);
    let before = pair.packets;
    pair.run_for(SWEEP * 100);
    assert!(pair.link(0).is_open() && pair.link(1).is_open());
    assert!(pair.packets - before <= 400);
}

#[test]
fn silence_is_death_whether_idle_sending_or_connecting() {
    let cut = Faults { loss: 100, ..Faults::default() };
    let mut sending = Pair::opened(cut);
    sending.sides[0].to_send = 100;
    let cases = [
        (Pair::opened(cut), End::Silent),
        (sending, End::Silent),
        (Pair::new(false, 256, cut, 1), End::Unanswered),
    ];
    for (mut pair, end) in cases {
        pair.run(2 * TIMEOUT, |pair| pair.link(0).end().is_some());
        assert_eq!(pair.link(0).end(), Some(end));
        assert!((TIMEOUT..TIMEOUT + Duration::from_secs(1)).contains(&pair.now), "{:?}", pair.now);
    }
}

#[test]
fn a_process_that_was_stopped_asks_before_it_judges() {
    let mut pair = Pair::opened(Faults::default());
    pair.sides[0].to_send = 1;
    pair.serve(0);
    pair.now += 10 * TIMEOUT;
    let now = pair.now;
    pair.link(0).on_deadline(now);
    assert_eq!(pair.link(0).pop_control(|| now).map(|control| control.kind), Some(Kind::Poll));
}

#[test]
fn a_path_that_passes_only_small_packets_fails_without_a_storm() {
    let mut pair = Pair::opened(Faults { drops_data: true, ..Faults::default() });
    pair.sides[0].to_send = 1;
    pair.run_for(TIMEOUT + Duration::from_secs(1));
    assert_eq!(pair.link(0).end(), Some(End::Blocked));
    assert!(pair.sides[0].resends < 100, "{}", pair.sides[0].resends);
}
