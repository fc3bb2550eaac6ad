//! Two sessions on lanes that lose any tail of what they carry, at any moment.

use proptest::prelude::*;

use super::*;

/// A frame's id and bytes.
type Frame = (u8, Vec<u8>);

#[derive(Default)]
struct Side {
    spares: Spares,
    /// By rail: what is on its way here, and how much has come.
    inbox: Vec<VecDeque<Frame>>,
    delivered: Vec<u64>,
    /// What it has sent and taken of each stream. Stream 0 is ordered, and stays on the main rail.
    sent: [Vec<Frame>; 2],
    taken: [Vec<Frame>; 2],
}

struct Pair {
    sessions: [Session; 2],
    sides: [Side; 2],
    most: usize,
}

#[derive(Clone, Debug)]
enum Act {
    Send { side: usize, rail: usize, len: usize },
    Deliver { side: usize, rail: usize },
    Turn { side: usize, steps: usize },
    Credit(usize),
    Sweep(usize),
    Cut { rails: usize, most: usize },
}

impl Pair {
    fn new() -> Self {
        let mut pair =
            Self { sessions: [1, 1].map(Session::new), sides: Default::default(), most: 512 };
        pair.cut(2, 4000);
        pair
    }

    fn cut(&mut self, rails: usize, most: usize) {
        for (session, side) in self.sessions.iter_mut().zip(&mut self.sides) {
            session.lose(&side.delivered);
            session.link(rails);
            (side.inbox, side.delivered) = (vec![VecDeque::new(); rails], vec![0; rails]);
        }
        self.most = most;
    }

    fn post(&mut self, side: usize, rail: usize, (id, bytes): Frame) {
        let session = &mut self.sessions[side];
        if !session.log(rail).fits(bytes.len()) {
            session.grow(rail, bytes.len(), &mut self.sides[side].spares);
        }
        session.log(rail).push(id, bytes.len()).unwrap().copy_from_slice(&bytes);
        session.count_free(rail, bytes.len());
        self.sides[1 - side].inbox[rail].push_back((id, bytes));
    }

    fn send(&mut self, side: usize, rail: usize, len: usize) {
        if self.sessions[side].phase() != Phase::Up {
            return;
        }
        let rail = rail % self.sides[side].inbox.len();
        let (stream, id) = if rail == 0 { (0, wire::TAG) } else { (1, wire::DATA) };
        let sent = &mut self.sides[side].sent[stream];
        let number = (sent.len() as u32).to_le_bytes();
        let frame = (id, number.into_iter().cycle().take(4 + len).collect::<Vec<_>>());
        sent.push(frame.clone());
        match frame.1.len() > self.most {
            true => self.sessions[side].defer(frame.0, frame.1),
            false => self.post(side, rail, frame),
        }
    }

    fn turn(&mut self, side: usize, steps: usize) {
        let (session, [ours, theirs]) =
            (&mut self.sessions[side], self.sides.get_disjoint_mut([side, 1 - side]).unwrap());
        if session.phase() == Phase::Linked {
            session.settle();
        }
        session.trim(&mut ours.spares);
        let say = |rail: usize, word, numbers: &[u64]| {
            let words = [word as u64].into_iter().chain(numbers.iter().copied());
            theirs.inbox[rail]
                .push_back((wire::SESSION, words.flat_map(u64::to_le_bytes).collect()));
            Ok::<_, ()>(())
        };
        session.speak(&ours.delivered, say).unwrap();
        if session.arrived().is_some() {
            session.rewind(Vec::new(), &mut ours.spares);
        }
        for _ in 0..steps {
            let Some(Item::Frame(id, bytes)) = self.sessions[side].next(self.most) else { return };
            assert!(bytes.len() <= self.most);
            self.sessions[side].advance(bytes.len());
            self.post(side, 0, (id, bytes));
        }
    }

    /// False if nothing was on its way.
    fn deliver(&mut self, side: usize, rail: usize) -> bool {
        let (session, side) = (&mut self.sessions[side], &mut self.sides[side]);
        let rail = rail % side.inbox.len();
        let Some((id, bytes)) = side.inbox[rail].pop_front() else { return false };
        if id == wire::SESSION {
            let (word, numbers) = Word::read(bytes[..].into()).unwrap();
            session.hear(word, &numbers).unwrap();
            return true;
        }
        side.delivered[rail] += 1;
        let whole = match id {
            wire::PIECE => session.on_piece(bytes[..].into()).unwrap(),
            _ => Some((id, bytes)),
        };
        whole
            .into_iter()
            .for_each(|frame| side.taken[usize::from(frame.0 != wire::TAG)].push(frame));
        true
    }

    fn settle(&mut self) {
        for _ in 0..10_000 {
            (0..2).for_each(|side| self.turn(side, 64));
            let moved = (0..6).filter(|at| self.deliver(at % 2, at / 2)).count();
            if moved == 0 && self.sessions.iter().all(|it| !it.needs_turn()) {
                return;
            }
        }
        panic!("it never comes to rest");
    }
}

fn acts() -> impl Strategy<Value = Vec<Act>> {
    let len = prop_oneof![8 => 0..40_usize, 3 => 0..3000_usize, 1 => 0..300_000_usize];
    let one = prop_oneof![
        12 => (0..2_usize, 0..3_usize, len).prop_map(|(side, rail, len)| Act::Send { side, rail, len }),
        16 => (0..2_usize, 0..3_usize).prop_map(|(side, rail)| Act::Deliver { side, rail }),
        12 => (0..2_usize, 0..9_usize).prop_map(|(side, steps)| Act::Turn { side, steps }),
        2 => (0..2_usize).prop_map(Act::Credit),
        2 => (0..2_usize).prop_map(Act::Sweep),
        1 => (1..4_usize, prop::sample::select(&[512, 4000, 400_000][..]))
            .prop_map(|(rails, most)| Act::Cut { rails, most }),
    ];
    prop::collection::vec(one, 0..400)
}

proptest! {
    #[test]
    fn every_frame_arrives_once_and_those_of_the_main_rail_in_order(acts in acts()) {
        let mut pair = Pair::new();
        for act in acts {
            match act {
                Act::Send { side, rail, len } => pair.send(side, rail, len),
                Act::Deliver { side, rail } => _ = pair.deliver(side, rail),
                Act::Turn { side, steps } => pair.turn(side, steps),
                Act::Credit(side) => pair.sessions[side].count_with_credit(),
                Act::Sweep(side) => _ = pair.sessions[side].sweep(),
                Act::Cut { rails, most } => pair.cut(rails, most),
            }
        }
        for _ in 0..3 {
            pair.settle();
            pair.sessions.iter_mut().for_each(|it| _ = it.sweep());
        }
        for side in 0..2 {
            let (sent, mut taken) = (&pair.sides[side].sent, pair.sides[1 - side].taken.clone());
            taken[1].sort_by_key(|(_, bytes)| u32::from_le_bytes(*bytes.first_chunk().unwrap()));
            prop_assert!(*sent == taken);
            prop_assert!(pair.sessions[side].kept() <= 3 << 10, "an idle session keeps little");
        }
    }
}

fn up() -> Pair {
    let mut pair = Pair::new();
    pair.settle();
    pair
}

#[test]
fn a_peer_that_never_counts_stops_its_sender_at_a_bound() {
    let mut pair = up();
    pair.most = usize::MAX;
    while !pair.sessions[0].is_full() {
        pair.send(0, 0, 100_000);
    }
    assert!(pair.sessions[0].kept() < MAX_KEPT + (1 << 20));
    pair.settle();
    assert!(!pair.sessions[0].is_full());
}

#[test]
fn an_idle_senders_question_is_void_once_it_has_sent_more() {
    for (sends_more, is_answered) in [(false, true), (true, false)] {
        let mut pair = up();
        (0..10).for_each(|_| pair.send(0, 0, 1000));
        assert!(pair.sessions[0].sweep() && pair.sessions[0].sweep());
        pair.turn(0, 1);
        sends_more.then(|| pair.send(0, 0, 8));
        while pair.deliver(1, 0) {}
        pair.turn(1, 1);
        assert_eq!(pair.deliver(0, 0), is_answered);
    }
}

#[test]
fn counts_and_pieces_that_cannot_be_are_refused() {
    let mut pair = up();
    (0..3).for_each(|_| pair.send(0, 0, 8));
    let session = &mut pair.sessions[0];
    session.hear(Word::Count, &[2]).unwrap();
    for counts in [&[1][..], &[4], &[], &[2, 1], &[2, 0, 1]] {
        assert!(session.hear(Word::Count, counts).is_err(), "{counts:?}");
    }
    assert!(session.hear(Word::Resume, &[3]).is_err());
    for piece in
        [&[wire::TAG, 1, 0, 0, 0, 7, 7][..], &[wire::SESSION, 0, 0, 0, 0], &[0, 0, 0, 0, 2]]
    {
        assert!(Session::new(1).on_piece(piece.into()).is_err(), "{piece:?}");
    }
}
