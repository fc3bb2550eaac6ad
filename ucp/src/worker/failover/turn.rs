//! A session's turn in the pump, which comes before its connection's queues have theirs.

use std::time::Duration;

use ucs::Key;
use uct::Refused;

use super::super::Worker;
use crate::{
    conn::{Due, OpId, Step},
    session::{Item, Phase, Session},
    wire,
};

/// Frames of a replay in one turn, so that arrivals and other peers get theirs.
const REPLAY_STEPS: usize = 512;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

impl Worker {
    /// Goes as far as the session can, and adds its steps to `count`. It may leave the lane corked.
    pub(in crate::worker) fn take_turn(
        &mut self,
        key: Key,
        count: &mut usize,
    ) -> Result<(), Refused> {
        self.drain_for_move(key);
        let phase = self.parts.net.conns[key].session().map_or(Phase::Down, Session::phase);
        if phase == Phase::Down || (phase == Phase::Linked && !self.settle_old_lanes(key)) {
            return Ok(());
        }
        let conn = &mut self.parts.net.conns[key];
        conn.with_session(|it| it.trim(self.ports.spares()));
        conn.cork(&mut self.ports, true);
        self.say_words(key)?;
        if let Some(arrived) = self.parts.net.conns[key].session().and_then(Session::arrived) {
            self.rewind(key, arrived);
            *count += 1;
            // A count must not lag behind its credit: by then, the peer may have sent and exited.
            self.say_words(key)?;
        }
        self.replay(key, count)
    }

    /// Lets the peer go on, once the transports have let go of all that the old lanes had.
    fn settle_old_lanes(&mut self, key: Key) -> bool {
        let parts = &mut self.parts;
        while let Some(&op) = parts.failover.outage(key).and_then(|it| it.busy.last())
            && !parts.op(op).is_some_and(|op| op.has_tokens())
        {
            let outage = parts.failover.histories.get_mut(key).and_then(|it| it.outage.as_mut());
            outage.and_then(|it| it.busy.pop());
        }
        if let Some(outage) = parts.failover.outage(key) {
            if !outage.busy.is_empty() || !parts.failover.has_no_tokens(key) {
                // Their ports may have no lanes any more.
                parts.pace.survey_soon();
                return false;
            } else if parts.net.conns[key].ops() > 0 {
                parts.sends.rewind(&mut parts.net, key);
                parts.receives.rewind(&mut parts.net, key);
            }
        }
        parts.net.conns[key].with_session(Session::settle).is_some()
    }

    fn say_words(&mut self, key: Key) -> Result<(), Refused> {
        let (conns, ports) = (&mut self.parts.net.conns, &mut self.ports);
        let (delivered, conn) = (conns.delivered(key), &mut conns[key]);
        let links: smallvec::SmallVec<[_; 4]> = conn.rails().iter().map(|it| it.link).collect();
        let say = |rail: usize, word, numbers: &[u64]| match links[rail] {
            Some(link) => ports.send_word(link, word, numbers),
            None => Ok(()),
        };
        conn.with_session(|it| it.speak(&delivered, say)).unwrap_or(Ok(()))
    }

    /// Fills the backlog. So many frames of the main rail have `arrived`.
    fn rewind(&mut self, key: Key, arrived: u64) {
        let parts = &mut self.parts;
        let (mut repeats, mut last) = (Vec::new(), None);
        if parts.failover.outage(key).is_some() {
            repeats = parts.rma.rewind(&mut parts.net, key, arrived);
            last = parts.rma.end_replay(key);
        }
        self.end_outage(key, arrived);
        self.parts.net.conns[key].with_session(|session| {
            session.rewind(repeats, self.ports.spares());
            last.into_iter().for_each(|frame| session.defer(wire::NOTE, frame));
        });
        self.parts.pace.rouse();
    }

    fn replay(&mut self, key: Key, count: &mut usize) -> Result<(), Refused> {
        let most = self.ports.attr(self.parts.net.conns[key].main().iface).limits.am_bcopy;
        for _ in 0..REPLAY_STEPS {
            let conn = &mut self.parts.net.conns[key];
            let sent = match conn.with_session(|it| it.next(most)).flatten() {
                None => break,
                Some(Item::Frame(id, bytes)) => {
                    conn.main_outlet(&mut self.ports).send_whole(id, &(), bytes[..].into())?;
                    Some(bytes.len())
                }
                Some(Item::Operation(op)) => {
                    (self.step(key, OpId(op), count)? == Step::Done).then_some(0)
                }
            };
            sent.and_then(|len| self.parts.net.conns[key].with_session(|it| it.advance(len)));
            *count += 1;
        }
        Ok(())
    }

    /// Has the logs swept, if one has grown.
    #[inline]
    pub(in crate::worker) fn mind_logs(&mut self) {
        if std::mem::take(&mut self.ports.spares().has_grown)
            && !std::mem::replace(&mut self.parts.failover.is_sweeping, true)
        {
            self.parts.net.agenda.after(SWEEP_EVERY, Due::Sweep);
        }
    }

    /// Has the idle connections that keep copies ask their peers for a count.
    pub(in crate::worker) fn sweep_logs(&mut self) {
        let (net, mut goes_on) = (&mut self.parts.net, false);
        for key in net.conns.keys(|it| it.has_session()) {
            goes_on |= net.conns[key].with_session(Session::sweep) == Some(true);
            if net.conns[key].needs_turn() {
                net.schedule(key);
            }
        }
        self.parts.failover.is_sweeping = goes_on;
        if goes_on {
            net.agenda.after(SWEEP_EVERY, Due::Sweep);
        } else {
            self.ports.spares().clear();
        }
    }
}
