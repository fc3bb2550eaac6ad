//! Ending a connection that neither side uses, while either may want it again at any moment.
//!
//! A side that has closed its last endpoint asks. A side that has asked or agreed starts nothing
//! new on the connection until it has ended or one of them has said no.

/// What the two sides tell each other, in order with their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PartingWord {
    /// May we part? Questions are numbered, because a no makes earlier ones void.
    Ask(u32),
    /// The answer to that question, from a side that has no use for the connection either.
    Yes(u32),
    /// The connection stays.
    No,
}

/// What to do about a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartingStep {
    /// Nothing.
    Wait,
    /// Answer.
    Say(PartingWord),
    /// Close the connection.
    End,
}

/// One side's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Parting {
    questions: u32,
    asking: bool,
    agreed: bool,
}

impl Parting {
    /// Whether new endpoints must wait for the outcome.
    pub fn is_under_way(self) -> bool {
        self.asking || self.agreed
    }

    /// For a side that has no use for the connection: the question, unless one is open.
    pub fn ask(&mut self) -> Option<PartingWord> {
        (!self.is_under_way()).then(|| {
            (self.questions, self.asking) = (self.questions.wrapping_add(1), true);
            PartingWord::Ask(self.questions)
        })
    }

    /// Takes the peer's word. `unused` tells whether this side has no use for the connection.
    pub fn hear(&mut self, word: PartingWord, unused: bool) -> PartingStep {
        match word {
            // A no has crossed the question, and the peer must hear that it waits in vain.
            PartingWord::Yes(_) if !self.asking => PartingStep::Say(PartingWord::No),
            PartingWord::Yes(number) if number != self.questions => PartingStep::Wait,
            PartingWord::Yes(_) if unused => PartingStep::End,
            PartingWord::Ask(number) if unused => {
                self.agreed = true;
                PartingStep::Say(PartingWord::Yes(number))
            }
            _ => {
                (self.asking, self.agreed) = (false, false);
                if word == PartingWord::No {
                    PartingStep::Wait
                } else {
                    PartingStep::Say(PartingWord::No)
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashSet, VecDeque};

    use super::*;

    /// How many endpoints each side opens, one after another.
    const OPENS: u8 = 4;

    #[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
    struct Side {
        parting: Parting,
        opened: u8,
        endpoint: bool,
        has_sent: bool,
        /// It has closed an endpoint, and not asked since.
        may_part: bool,
        /// Holds stream bytes from the peer that nobody has read.
        unread: bool,
        /// `None` is stream data.
        inbox: VecDeque<Option<PartingWord>>,
    }

    #[derive(Clone, Copy)]
    enum Move {
        Open,
        Send,
        Close,
        Deliver,
    }

    impl Side {
        fn is_unused(&self) -> bool {
            !self.endpoint && !self.unread
        }
    }

    /// The two sides after a move of the first, if it can be made and the connection stays.
    fn play([mut me, mut peer]: [Side; 2], action: Move) -> Option<[Side; 2]> {
        match action {
            Move::Open if !me.endpoint && !me.parting.is_under_way() && me.opened < OPENS => {
                (me.endpoint, me.unread, me.opened) = (true, false, me.opened + 1);
            }
            Move::Send if me.endpoint && !me.has_sent => {
                me.has_sent = true;
                peer.inbox.push_back(None);
            }
            Move::Close if me.endpoint => {
                (me.endpoint, me.has_sent, me.unread, me.may_part) = (false, false, false, true);
            }
            Move::Deliver => match me.inbox.pop_front()? {
                None => me.unread = true,
                Some(word) => match me.parting.hear(word, me.is_unused()) {
                    PartingStep::Wait => {}
                    PartingStep::Say(answer) => peer.inbox.push_back(Some(answer)),
                    PartingStep::End => {
                        let is_idle = peer.is_unused() && !peer.inbox.contains(&None);
                        assert!(is_idle && peer.parting.is_under_way(), "{me:?} left {peer:?}");
                        return None;
                    }
                },
            },
            _ => return None,
        }
        if me.may_part
            && me.is_unused()
            && let Some(word) = me.parting.ask()
        {
            me.may_part = false;
            peer.inbox.push_back(Some(word));
        }
        Some([me, peer])
    }

    #[test]
    fn in_every_order_it_ends_only_when_unused_and_never_hangs() {
        let (mut seen, mut open) = (HashSet::new(), vec![<[Side; 2]>::default()]);
        while let Some(sides) = open.pop() {
            if !seen.insert(sides.clone()) {
                continue;
            }
            let is_quiet = sides.iter().all(|side| side.inbox.is_empty());
            let waits = sides.iter().any(|side| side.parting.is_under_way());
            assert!(!(is_quiet && waits), "nothing more will come: {sides:?}");
            for action in [Move::Open, Move::Send, Move::Close, Move::Deliver] {
                open.extend(play(sides.clone(), action));
            }
            let [first, second] = sides;
            open.push([second, first]);
        }
        assert!(seen.len() > 10_000, "only {} states were reached", seen.len());
    }
}
