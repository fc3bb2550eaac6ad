//! Where transports deliver: each frame goes to the protocol that it belongs to.

use ucs::Span;
use uct::{EpId, Event, Flow, Sink};
use wireup::{Link, PartingWord};

use super::{
    Key, State,
    links::Chore,
    port::Bound,
    send::Answer,
    wire::{self, Breach, Note, read},
};
use crate::flow::{self, Part};

/// The link that last brought a message or stream bytes, and what has come on it since. Further ones
/// then need no look at their connection, which lies five dependent loads away.
pub struct Tally {
    link: Link,
    conn: Key,
    messages: u64,
    bytes: u64,
    /// The cost that could arrive before flow control has to hear of it, at first and now.
    slack: (usize, usize),
    /// The cost of the active messages that wait among the events.
    queued: usize,
}

impl Tally {
    pub const NONE: Self = Self {
        link: Link { iface: u8::MAX, ep: EpId(0) },
        conn: Key::NONE,
        messages: 0,
        bytes: 0,
        slack: (0, 0),
        queued: 0,
    };

    #[inline(always)]
    pub fn is_for(&self, conn: Key) -> bool {
        self.conn == conn
    }

    /// What is left of the slack after a frame of this length, if it covers that.
    #[inline(always)]
    fn slack_after(&self, frame: usize) -> Option<usize> {
        self.slack.1.checked_sub(flow::cost(frame))
    }

    /// Counts a frame's cost, if it can.
    #[inline(always)]
    pub fn charge(&mut self, conn: Key, frame: usize) -> bool {
        let slack = self.slack_after(frame).filter(|_| self.is_for(conn));
        slack.map(|slack| self.slack.1 = slack).is_some()
    }

    /// Counts a frame as waiting among the events, if it can.
    #[inline(always)]
    pub fn queue(&mut self, conn: Key, frame: usize) -> bool {
        self.is_for(conn).then(|| self.queued += flow::cost(frame)).is_some()
    }

    #[inline(always)]
    pub fn forget_queued(&mut self) {
        self.queued = 0;
    }
}

impl Sink for State {
    fn am(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow {
        // For these the compiler can see that no call is left but the last, and saves no register.
        if data.len() <= 8 + 64 {
            return self.deliver(ep, id, data);
        }
        self.deliver_long(ep, id, data)
    }

    fn event(&mut self, event: Event) {
        let iface = self.pace.delivering;
        let link = |ep| Link { iface, ep };
        match event {
            Event::Completed(token, result) => self.completed(Key::from_bits(token.0), result),
            Event::Connected(ep) => self.chore(Chore::Connected(link(ep))),
            Event::Accepted(ep) => self.bind(link(ep), Bound::Stranger),
            Event::Failed(ep, error) => self.link_lost(link(ep), error),
            _ => {}
        }
    }
}

impl State {
    #[inline(always)]
    fn deliver(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow {
        if id == wire::TAG
            && let Some((tag, payload)) = data.read()
            && self.tally.link == (Link { iface: self.pace.delivering, ep })
            && let Some(slack) = self.tally.slack_after(data.len())
            && let Some(flow) = self.match_in_place(tag, payload)
        {
            self.tally.slack.1 = slack;
            self.tally.messages += 1;
            self.tally.bytes += payload.len() as u64;
            return flow;
        }
        if id == wire::AM
            && self.tally.link == (Link { iface: self.pace.delivering, ep })
            && let Some(slack) = self.tally.slack_after(data.len())
        {
            self.tally.slack.1 = slack;
            return self.further_am(data);
        }
        self.any_frame(ep, id, data)
    }

    #[inline(never)]
    fn further_am(&mut self, frame: Span<'_>) -> Flow {
        match self.on_am(self.tally.conn, frame) {
            Ok(len) => {
                self.tally.messages += 1;
                self.tally.bytes += len as u64;
            }
            Err(breach) => self.breach(self.tally.conn, self.tally.link, breach),
        }
        Flow::More
    }

    #[inline(never)]
    fn deliver_long(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow {
        self.deliver(ep, id, data)
    }

    /// Adds the tally to its connection's counters and account, and forgets its link.
    pub(super) fn settle_tally(&mut self) {
        let tally = std::mem::replace(&mut self.tally, Tally::NONE);
        if let Some(conn) = self.conns.get_mut(tally.conn) {
            conn.counters.messages_received += tally.messages;
            conn.counters.bytes_received = conn.counters.bytes_received.wrapping_add(tally.bytes);
            self.flow.queue(conn.account, tally.queued);
            if let cost @ 1.. = tally.slack.0 - tally.slack.1 {
                let _within_the_slack = self.flow.arrive(conn.account, cost, Part::First);
            }
        }
    }

    #[inline(never)]
    fn any_frame(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow {
        let link = Link { iface: self.pace.delivering, ep };
        match self.ports.bound(link) {
            Bound::To(conn) => {
                if matches!(id, wire::TAG | wire::SYNC | wire::AM | wire::STREAM)
                    && self.tally.link != link
                {
                    self.settle_tally();
                    let slack = self.flow.slack(self.conns[conn].account);
                    self.tally = Tally { link, conn, slack: (slack, slack), ..Tally::NONE };
                }
                return self.frame(conn, link, id, data);
            }
            Bound::Deaf => {}
            Bound::Not | Bound::Stranger => self.chore(Chore::Frame(link, id, data.to_vec())),
        }
        Flow::Enough
    }

    #[inline(always)]
    pub(super) fn frame(&mut self, conn: Key, link: Link, id: u8, frame: Span<'_>) -> Flow {
        self.dispatch(conn, id, frame).unwrap_or_else(|breach| {
            self.breach(conn, link, breach);
            Flow::More
        })
    }

    #[inline(always)]
    fn dispatch(&mut self, conn: Key, id: u8, frame: Span<'_>) -> Result<Flow, Breach> {
        match id {
            wire::MORE => self.charge(conn, frame.len(), Part::Rest)?,
            wire::TAG | wire::SYNC | wire::AM | wire::FIRST | wire::STREAM => {
                self.charge(conn, frame.len(), Part::First)?
            }
            _ => {}
        }
        match id {
            wire::TAG => return read(frame).and_then(|(tag, rest)| self.on_tag(conn, tag, rest)),
            wire::SYNC => return self.on_sync(conn, frame),
            wire::AM => self.on_am(conn, frame).map(|len| self.conns[conn].count_received(len))?,
            wire::FIRST => {
                let flow = read(frame).and_then(|(it, rest)| self.on_first(conn, it, rest))?;
                self.note_next_part(conn, Part::First);
                return Ok(flow);
            }
            wire::MORE => {
                self.on_more(conn, frame)?;
                self.note_next_part(conn, Part::Rest);
            }
            wire::STREAM => return self.on_stream(conn, frame),
            wire::ASK => self.on_ask(conn, frame)?,
            wire::DATA => {
                self.on_data(conn, read(frame)?.0, frame.skip(size_of::<wire::Data>()))?
            }
            wire::BULK => self.on_data(conn, read(frame)?.0, frame.skip(wire::BULK_START))?,
            wire::PUT => self.serve_put(conn, frame)?,
            wire::GET => self.serve_get(conn, read(frame)?.0)?,
            wire::ATOMIC => self.serve_atomic(conn, read(frame)?.0)?,
            wire::NOTE => self.on_note(conn, read(frame)?.0)?,
            // The caller's last word, overtaken by its data; or the news of a lane that failed late.
            wire::WIREUP => {}
            _ => return Err("a frame of no known kind"),
        }
        Ok(Flow::More)
    }

    fn on_note(&mut self, conn: Key, Note { kind, about, value }: Note) -> Result<(), Breach> {
        match kind {
            Note::TAKEN => return self.on_taken(conn, about, Answer::Taken(value as u8)),
            Note::WITHDRAWN => return self.on_taken(conn, about, Answer::Withdrawn),
            Note::WROTE => return self.on_wrote(conn, about, value),
            Note::WITHDRAW => self.on_withdraw(conn, about, value != 0),
            Note::BUFFER => self.on_buffer(conn, about),
            Note::CREDIT => self.on_credit(conn, about, value != 0),
            Note::BLOCKED => self.on_blocked(conn),
            Note::OPEN => self.on_open(conn, about),
            Note::CLOSE => self.on_close(conn, about),
            Note::GOODBYE => self.on_goodbye(conn),
            Note::NOTHING => {}
            Note::FLUSH => return self.serve_flush(conn, about),
            Note::FLUSHED => self.on_flushed(conn, about, value != 0),
            Note::AWAY => self.on_away(conn, value),
            Note::FETCHED => return self.on_fetched(conn, about, Some(value)),
            Note::REFUSED => return self.on_fetched(conn, about, None),
            Note::PART => self.on_parting(conn, PartingWord::Ask(value as u32)),
            Note::PART_YES => self.on_parting(conn, PartingWord::Yes(value as u32)),
            Note::PART_NO => self.on_parting(conn, PartingWord::No),
            _ => return Err("a note of no known kind"),
        }
        self.check_backlog(conn)
    }
}
