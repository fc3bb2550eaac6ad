//! Ending a connection that neither side uses, while either may want it again at any moment.
//!
//! A side that has closed its last endpoint asks. A side that has asked or agreed starts nothing
//! new on the connection until it has ended or one of them has said no.

/// What the two sides tell each other, in order with their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DisconnectMessage {
    /// May we disconnect? Questions are numbered, because a no makes earlier ones void.
    Request(u32),
    /// The answer to that question, from a side that has no use for the connection either.
    Ack(u32),
    /// The connection stays.
    Nak,
}

/// What to do about a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DisconnectStep {
    /// Nothing.
    Wait,
    /// Answer.
    Say(DisconnectMessage),
    /// Close the connection.
    End,
}

/// One side's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Disconnect {
    questions: u32,
    asking: bool,
    agreed: bool,
}

impl Disconnect {
    /// Whether new endpoints must wait for the outcome.
    pub fn is_under_way(self) -> bool {
        self.asking || self.agreed
    }

    /// For a side that has no use for the connection: the question, unless one is open.
    pub fn request(&mut self) -> Option<DisconnectMessage> {
        (!self.is_under_way()).then(|| {
            (self.questions, self.asking) = (self.questions.wrapping_add(1), true);
            DisconnectMessage::Request(self.questions)
        })
    }

    /// Takes the peer's word. `unused` tells whether this side has no use for the connection.
    pub fn hear(&mut self, word: DisconnectMessage, unused: bool) -> DisconnectStep {
        match word {
            // A no has crossed the question, and the peer must hear that it waits in vain.
            DisconnectMessage::Ack(_) if !self.asking => {
                DisconnectStep::Say(DisconnectMessage::Nak)
            }
            DisconnectMessage::Ack(number) if number != self.questions => DisconnectStep::Wait,
            DisconnectMessage::Ack(_) if unused => DisconnectStep::End,
            DisconnectMessage::Request(number) if unused => {
                self.agreed = true;
                DisconnectStep::Say(DisconnectMessage::Ack(number))
            }
            _ => {
                (self.asking, self.agreed) = (false, false);
                if word == DisconnectMessage::Nak {
                    DisconnectStep::Wait
                } else {
                    DisconnectStep::Say(DisconnectMessage::Nak)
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
        disconnect: Disconnect,
        opened: u8,
        endpoint: bool,
        has_sent: bool,
        /// It has closed an endpoint, and not asked since.
        may_request: bool,
        /// Holds stream bytes from the peer that nobody has read.
        unread: bool,
        /// `None` is stream data.
        inbox: VecDeque<Option<DisconnectMessage>>,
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
            Move::Open if !me.endpoint && !me.disconnect.is_under_way() && me.opened < OPENS => {
                (me.endpoint, me.unread, me.opened) = (true, false, me.opened + 1);
            }
            Move::Send if me.endpoint && !me.has_sent => {
                me.has_sent = true;
                peer.inbox.push_back(None);
            }
            Move::Close if me.endpoint => {
                (me.endpoint, me.has_sent, me.unread, me.may_request) = (false, false, false, true);
            }
            Move::Deliver => match me.inbox.pop_front()? {
                None => me.unread = true,
                Some(word) => match me.disconnect.hear(word, me.is_unused()) {
                    DisconnectStep::Wait => {}
                    DisconnectStep::Say(answer) => peer.inbox.push_back(Some(answer)),
                    DisconnectStep::End => {
                        let is_idle = peer.is_unused() && !peer.inbox.contains(&None);
                        assert!(is_idle && peer.disconnect.is_under_way(), "{me:?} left {peer:?}");
                        return None;
                    }
                },
            },
            _ => return None,
        }
        if me.may_request
            && me.is_unused()
            && let Some(word) = me.disconnect.request()
        {
            me.may_request = false;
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
            let waits = sides.iter().any(|side| side.disconnect.is_under_way());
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
