//! Ending a connection that neither side uses, while either may want it again at any moment.
//!
//! A side that has closed its last endpoint asks. A side that has asked or agreed starts nothing
//! new on the connection until it has ended or one of them has said no.

/// What the two sides tell each other, in order with their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, Default)]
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
            PartingWord::Yes(number) if !self.asking || number != self.questions => {
                PartingStep::Wait
            }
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
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    #[derive(Default)]
    struct Side {
        parting: Parting,
        endpoint: bool,
        /// Holds stream bytes from the peer that nobody has read.
        unread: bool,
        /// `None` is stream data.
        inbox: VecDeque<Option<PartingWord>>,
    }

    /// Delivers one item, and tells whether that ended the connection.
    fn deliver(me: &mut Side, peer: &mut Side) -> bool {
        match me.inbox.pop_front() {
            Some(Some(word)) => match me.parting.hear(word, !me.endpoint && !me.unread) {
                PartingStep::Wait => {}
                PartingStep::Say(answer) => peer.inbox.push_back(Some(answer)),
                PartingStep::End => return true,
            },
            Some(None) => me.unread = true,
            None => {}
        }
        false
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]
        #[test]
        fn ends_only_when_unused_and_never_hangs(moves in prop::collection::vec((any::<bool>(), 0..6_u8), 0..40)) {
            let [mut a, mut b] = [Side::default(), Side::default()];
            let drain = (0..200).map(|turn| (turn % 2 == 0, 5));
            for (first, action) in moves.into_iter().chain(drain) {
                let (me, peer) = if first { (&mut a, &mut b) } else { (&mut b, &mut a) };
                match action {
                    0 if !me.parting.is_under_way() => (me.endpoint, me.unread) = (true, false),
                    1 if me.endpoint => peer.inbox.push_back(None),
                    2 if me.endpoint => {
                        (me.endpoint, me.unread) = (false, false);
                        peer.inbox.extend(me.parting.ask().map(Some));
                    }
                    3.. if deliver(me, peer) => {
                        prop_assert!(!peer.endpoint && !peer.unread && !peer.inbox.contains(&None));
                        prop_assert!(peer.parting.is_under_way());
                        return Ok(());
                    }
                    _ => {}
                }
            }
            prop_assert!(!a.parting.is_under_way() && !b.parting.is_under_way());
        }
    }
}
