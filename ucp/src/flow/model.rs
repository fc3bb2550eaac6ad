//! Flow control against a model: ranks that run programs over ordered links, on seeded schedules.
//!
//! A program is made from one order of events that works if every short message can be buffered.
//! The scheduler then runs it in any other.

use std::collections::VecDeque;

use proptest::{
    prelude::*,
    test_runner::{RngAlgorithm, TestRng},
};

use super::*;

/// The most payload in one frame, and what a held message takes beside its payload.
const FRAME: usize = 16 << 10;
const RECORD: usize = 64;
/// What one peer can add past its window: the frame or the message that it had begun.
const OVERSHOOT: usize = OVERDRAFT + 2 * FRAME;

#[derive(Clone, Copy, Debug)]
struct Message {
    id: usize,
    len: usize,
    is_active: bool,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Send(usize, Message),
    Receive(usize),
    /// For the send or the receive of this message to complete.
    Sent(usize),
    Received(usize),
    /// For its handler to run, which takes no request.
    Handled(usize),
}

#[derive(Debug)]
enum Frame {
    Data { message: Message, len: usize, part: Part, is_last: bool },
    Rts(Message),
    Matched(usize),
    Grant(Grant),
    Blocked,
}

/// How far a message has got.
#[derive(Clone, Default)]
struct Fate {
    is_queued: bool,
    is_sent: bool,
    is_posted: bool,
    is_here: bool,
    is_offered: bool,
    is_done: bool,
    /// Its sender, and what it holds.
    held: Option<(usize, Held, usize)>,
}

#[derive(Default)]
struct Link {
    sender: Sender,
    /// Each with the bytes that have left, once it has begun.
    queue: VecDeque<(Message, Option<usize>)>,
    wire: VecDeque<Frame>,
    has_had_a_grant: bool,
}

struct Rank {
    receiver: Receiver<usize>,
    accounts: Vec<AccountId>,
    program: VecDeque<Step>,
    /// The active messages among its events, and the cost of their frames.
    events: (Vec<usize>, usize),
    /// The messages of its receives, and of its sends.
    posted: Vec<usize>,
    sending: Vec<usize>,
    is_timed: bool,
}

struct World {
    ranks: Vec<Rank>,
    /// By sender and receiver.
    links: Vec<Vec<Link>>,
    fates: Vec<Fate>,
    seed: u64,
    random: TestRng,
    steps_given: usize,
}

fn timing(seed: u64, sender: usize) -> Timing {
    if seed >> sender & 1 == 0 { Timing::Early } else { Timing::Late }
}

impl World {
    fn new(seed: u64, size: usize, budget: usize) -> Self {
        let rank = |_| {
            let mut receiver = Receiver::new(budget);
            let accounts = (0..size).map(|peer| receiver.open(peer, timing(seed, peer))).collect();
            let (program, events, posted, sending) = Default::default();
            Rank { receiver, accounts, program, events, posted, sending, is_timed: false }
        };
        let links = |_| (0..size).map(|_| Link::default()).collect();
        Self {
            ranks: (0..size).map(rank).collect(),
            links: (0..size).map(links).collect(),
            fates: Vec::new(),
            seed,
            random: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            steps_given: 0,
        }
    }

    fn below(&mut self, end: usize) -> usize {
        self.random.next_u64() as usize % end
    }

    fn post(&mut self, from: usize, to: usize, len: usize, is_active: bool) -> Message {
        let message = Message { id: self.fates.len(), len, is_active };
        self.fates.push(Fate::default());
        self.ranks[from].program.push_back(Step::Send(to, message));
        message
    }

    /// Bursts of sends, most of which are received much later and in any order.
    fn write_programs(&mut self) {
        let (size, mut open) = (self.ranks.len(), Vec::new());
        for _ in 0..1 + self.below(12) {
            let (from, to, blocks) = (self.below(size), self.below(size), self.below(2) == 0);
            let longest = [1, 100, SHORT + 1, SHORT + 1, 100_000, 1 << 20][self.below(6)];
            for _ in 0..1 + self.below((2_000_000 / longest).min(1000)) {
                let (len, is_active) = (self.below(longest), self.below(40) == 0);
                let message = self.post(from, to, len, is_active);
                if blocks && (len <= SHORT || is_active) {
                    self.ranks[from].program.push_back(Step::Sent(message.id));
                }
                open.push((from, to, message));
            }
            for _ in 0..self.below(open.len() + 1) / 4 {
                let place = self.below(open.len());
                self.write_receive(open.swap_remove(place));
            }
        }
        while !open.is_empty() {
            let place = self.below(open.len());
            self.write_receive(open.swap_remove(place));
        }
    }

    fn write_receive(
        &mut self,
        (from, to, Message { id, is_active, .. }): (usize, usize, Message),
    ) {
        let steps: &[_] =
            if is_active { &[Step::Handled(id)] } else { &[Step::Receive(id), Step::Received(id)] };
        self.ranks[to].program.extend(steps);
        self.ranks[from].program.push_back(Step::Sent(id));
    }

    /// Sends what there is credit for.
    fn pump(&mut self, from: usize, to: usize) -> bool {
        let link = &mut self.links[from][to];
        let before = link.wire.len();
        while let Some((message, sent)) = link.queue.front_mut() {
            let (message, part) = (*message, sent.map_or(Part::First, |_| Part::Rest));
            if !link.sender.may_send(part) {
                break;
            }
            let is_long = message.len > SHORT && !message.is_active;
            if part == Part::First && is_long && link.sender.wants_rendezvous() {
                link.sender.spend(0);
                link.wire.push_back(Frame::Rts(message));
                link.queue.pop_front();
                continue;
            }
            let len = FRAME.min(message.len - sent.unwrap_or(0));
            let is_last = *sent.insert(sent.unwrap_or(0) + len) == message.len;
            link.sender.spend(len);
            link.wire.push_back(Frame::Data { message, len, part, is_last });
            self.fates[message.id].is_sent = link.queue.pop_front_if(|_| is_last).is_some();
        }
        if link.queue.iter().any(|(message, _)| message.is_active) && link.sender.blocks() {
            link.wire.push_back(Frame::Blocked);
        }
        link.wire.len() > before
    }

    /// What the stand-in would do with the next frame of a link.
    fn deliver(&mut self, from: usize, to: usize) -> bool {
        let Some(frame) = self.links[from][to].wire.pop_front() else { return false };
        let Rank { receiver, accounts, events, .. } = &mut self.ranks[to];
        let (message, len, part, is_last) = match frame {
            Frame::Data { message, len, part, is_last } => (message, len, part, is_last),
            Frame::Rts(message) => {
                self.fates[message.id].is_offered = true;
                (Message { len: 0, ..message }, 0, Part::First, true)
            }
            Frame::Matched(id) => return !std::mem::replace(&mut self.fates[id].is_sent, true),
            Frame::Grant(grant) => return (self.links[to][from].sender.add(grant), true).1,
            Frame::Blocked => return (receiver.blocked(accounts[from]), true).1,
        };
        assert_eq!(receiver.arrive(accounts[from], cost(len), part), Ok(()), "a peer is cut off");
        receiver.expect(accounts[from], if is_last { Part::First } else { Part::Rest });
        let fate = &mut self.fates[message.id];
        fate.is_here = is_last;
        if message.is_active {
            receiver.queue(accounts[from], cost(len));
            events.0.extend(is_last.then_some(message.id));
            events.1 += cost(len);
        } else if fate.is_posted {
            self.complete(from, to, message.id);
        } else {
            let what = if message.len > SHORT { Held::Long } else { Held::Other };
            let bytes = len + if part == Part::First { RECORD } else { 0 };
            receiver.hold(accounts[from], what, bytes);
            fate.held.get_or_insert((from, what, 0)).2 += bytes;
        }
        true
    }

    fn complete(&mut self, from: usize, to: usize, id: usize) {
        let fate = &mut self.fates[id];
        fate.is_done = fate.is_here;
        if fate.is_offered {
            self.links[to][from].wire.push_back(Frame::Matched(id));
        }
    }

    fn grant(&mut self, at: usize) -> bool {
        let mut has_granted = false;
        while let Some((account, grant)) = self.ranks[at].receiver.grant() {
            let peer = *self.ranks[at].receiver.peer(account);
            let back = &mut self.links[peer][at];
            let is_first = !std::mem::replace(&mut back.has_had_a_grant, true);
            if timing(self.seed, peer) == Timing::Late && grant.bytes > 0 && !is_first {
                let is_data = |frame: &Frame| matches!(frame, Frame::Data { .. });
                assert!(!back.wire.iter().any(is_data), "a late grant has crossed a message");
            }
            self.links[at][peer].wire.push_back(Frame::Grant(grant));
            has_granted = true;
        }
        has_granted
    }

    /// A progress call, and up to `most` steps of the program.
    fn run(&mut self, at: usize, most: usize) -> bool {
        let rank = &mut self.ranks[at];
        let has_moved = rank.receiver.wants_owner() || !rank.events.0.is_empty();
        std::mem::take(&mut rank.events).0.into_iter().for_each(|id| self.fates[id].is_done = true);
        rank.receiver.taken();
        rank.receiver.attend();
        (0..most).take_while(|_| self.step(at)).count() > 0 || has_moved
    }

    fn step(&mut self, at: usize) -> bool {
        let rank = &mut self.ranks[at];
        let is_over = |step: &mut Step| match *step {
            Step::Sent(id) => self.fates[id].is_sent,
            Step::Received(id) | Step::Handled(id) => self.fates[id].is_done,
            Step::Send(..) | Step::Receive(_) => true,
        };
        match rank.program.pop_front_if(is_over) {
            Some(Step::Send(to, message)) => {
                rank.sending.push(message.id);
                self.fates[message.id].is_queued = true;
                self.links[at][to].queue.push_back((message, None));
            }
            Some(Step::Receive(id)) => {
                rank.posted.push(id);
                self.fates[id].is_posted = true;
                if let Some((from, what, bytes)) = self.fates[id].held.take() {
                    rank.receiver.release(rank.accounts[from], what, bytes);
                    self.complete(from, at, id);
                }
            }
            step => return step.is_some(),
        }
        true
    }

    /// The timer of a rank.
    fn tick(&mut self, at: usize) -> bool {
        let rank = &mut self.ranks[at];
        rank.posted.retain(|id| self.fates.get(*id).is_none_or(|fate| !fate.is_done));
        rank.sending.retain(|id| !self.fates[*id].is_sent);
        // A program that waits for an active message that nobody has posted yet must probe.
        let probes =
            matches!(rank.program.front(), Some(Step::Handled(id)) if !self.fates[*id].is_queued);
        let waits = probes || !(rank.posted.is_empty() && rank.sending.is_empty());
        let was_timed = std::mem::take(&mut rank.is_timed);
        self.steps_given += usize::from(was_timed && rank.receiver.give_way(waits));
        rank.is_timed = rank.receiver.is_stalled(waits);
        rank.receiver.mark();
        was_timed || rank.is_timed
    }

    /// Schedules at random until nothing can move. The ranks in `away` make no call.
    fn schedule(&mut self, away: &[usize], mut check: impl FnMut(&Self)) {
        let size = self.ranks.len();
        loop {
            for _ in 0..50 {
                let (a, b, most) = (self.below(size), self.below(size), 1 << self.below(10));
                match self.below(16) {
                    0..4 => drop(self.pump(a, b)),
                    4..9 => drop((0..most).take_while(|_| self.deliver(a, b)).count()),
                    9..12 => drop(self.grant(a)),
                    _ if away.contains(&a) => {}
                    12 => drop(self.tick(a)),
                    _ => drop(self.run(a, most)),
                }
                check(self);
            }
            let mut moves = |a: usize| {
                (0..size).any(|b| self.pump(a, b) || self.deliver(a, b))
                    || self.grant(a)
                    || (!away.contains(&a) && self.run(a, 1))
            };
            if !(0..size).any(&mut moves) && !(0..size).any(|a| !away.contains(&a) && self.tick(a))
            {
                return;
            }
        }
    }

    /// Every other rank posts some megabytes for rank 0.
    fn write_flood(&mut self, is_active: bool) {
        let longest = [200, SHORT, 100_000][self.below(3)];
        for from in 1..self.ranks.len() {
            for _ in 0..(24_000_000 / longest).min(6000) {
                let len = self.below(longest);
                self.post(from, 0, len, is_active);
            }
        }
    }
}

fn budgets() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![0, 3000, 100_000, 1 << 20])
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn what_finishes_with_unlimited_buffering_finishes(
        seed: u64, size in 1..5_usize, budget in budgets(),
    ) {
        let mut world = World::new(seed, size, budget);
        world.write_programs();
        world.schedule(&[], |_| ());
        for rank in &world.ranks {
            prop_assert!(rank.program.is_empty(), "a deadlock at {:?}", rank.program[0]);
            prop_assert_eq!(rank.receiver.held(), 0);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..ProptestConfig::with_cases(24) })]

    #[test]
    fn a_receiver_that_waits_for_nothing_keeps_its_budget(
        seed: u64, size in 2..5_usize, budget in budgets(),
    ) {
        let mut world = World::new(seed, size, budget);
        world.write_flood(false);
        let most = budget + (size - 1) * (budget.max(FIRST_WINDOW) + OVERSHOOT);
        world.schedule(&[], |world| assert!(world.ranks[0].receiver.held() <= most));
        prop_assert_eq!(world.steps_given, 0);
        prop_assert!(world.ranks[0].receiver.held() > budget / 8);
    }

    #[test]
    fn an_owner_that_is_away_holds_only_the_windows(seed: u64, size in 2..4_usize, is_active: bool) {
        let mut world = World::new(seed, size, 256 << 20);
        world.write_flood(is_active);
        world.schedule(&[0], |world| {
            let held = world.ranks[0].receiver.held() + world.ranks[0].events.1;
            assert!(held <= (size - 1) * ((4 << 20) + OVERSHOOT), "{held} bytes");
        });
        world.schedule(&[], |_| ());
        prop_assert!(world.fates.iter().all(|fate| fate.is_here));
    }
}

/// A sender that has filled the budget and its window with messages of 1000 bytes.
fn starved(budget: usize) -> World {
    let mut world = World::new(1, 3, budget);
    (0..3 * budget / 1000).for_each(|_| _ = world.post(1, 0, 1000, false));
    world.schedule(&[], |_| ());
    assert!(!world.links[1][0].queue.is_empty());
    world
}

#[test]
fn an_active_message_gets_past_a_backlog_though_nobody_waits() {
    let mut world = starved(100_000);
    let message = world.post(1, 0, 8, true);
    world.schedule(&[], |_| ());
    assert!(world.fates[message.id].is_done && world.steps_given > 0);
}

#[test]
fn a_peer_whose_messages_are_received_does_not_wait_for_anothers_flood() {
    let mut world = starved(100_000);
    for _ in 0..1000 {
        let message = world.post(2, 0, SHORT, false);
        world.write_receive((2, 0, message));
    }
    while !world.ranks[0].program.is_empty() {
        let moves = [world.run(0, 9), world.run(2, 9), world.pump(2, 0), world.grant(0)];
        assert!(moves.contains(&true) | world.deliver(2, 0) | world.deliver(0, 2));
    }
}

#[test]
fn the_budget_stays_while_a_slow_receiver_makes_room() {
    let mut world = starved(1 << 20);
    world.ranks[0].posted.push(usize::MAX);
    for id in 0..500 {
        assert!(world.tick(0));
        world.ranks[0].program.push_back(Step::Receive(id));
        world.run(0, 1);
    }
    assert_eq!(world.steps_given, 0);
    (0..2).for_each(|_| _ = world.tick(0));
    assert_eq!(world.steps_given, 1);
}

#[test]
fn only_a_frame_without_credit_is_an_overrun() {
    let (mut receiver, mut sender) = (Receiver::new(0), Sender::default());
    let account = receiver.open((), Timing::Early);
    for part in [Part::First, Part::Rest] {
        while sender.may_send(part) {
            sender.spend(1000);
            assert_eq!(receiver.arrive(account, cost(1000), part), Ok(()));
        }
        assert_eq!(receiver.arrive(account, cost(0), part), Err(Overrun));
    }
}
