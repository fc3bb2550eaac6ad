//! Puts that go around a local target whose owner makes no progress calls.
//!
//! A put in the ring costs a copy, and one through the kernel two system calls. But if the target's
//! owner is away, the ring waits milliseconds for the stand-in. So a stand-in that has served writes
//! says so, and the initiator then puts through the kernel, up to a budget. When that is spent, the
//! ring shows whether the owner is still away.

use std::time::Duration;

use ucs::{Key, Span, engine::TICK};
use uct::Remote;
use wireup::Link;

use super::{Path, Peer};
use crate::{
    conn::{Conn, Due, Net, Ports, Rail},
    memory::RemoteKey,
    wire::Note,
};

/// The first budget, in lone puts. It doubles up to so many times while it turns out too small.
const BUDGET: u32 = 1024;
const DOUBLINGS: u32 = 6;
/// A put that follows another within this time is part of a flood, and counts as so many.
const FLOOD_GAP: Duration = Duration::from_nanos(500);
const FLOOD_COST: u32 = 64;
/// No more writes than this between two stretches of direct puts are no flood.
const FEW_WRITES: u64 = 4;
/// Longer puts would make one call too long.
const LONGEST: usize = 1 << 20;
/// After so many notes a stand-in pauses, since each wakes the initiator's.
const NOTES: u8 = 8;

/// The initiator's side.
#[derive(Debug, Default)]
pub struct Bypass {
    budget: u32,
    doublings: u32,
    /// How many of our emulated writes the target is known to have served.
    served: u64,
    /// Their number when the budget last ran out.
    spent_at: Option<u64>,
    last_put: Duration,
}

/// The target's side.
#[derive(Debug, Default)]
pub struct Absence {
    served: u64,
    notes: u8,
    /// The number of a write that the stand-in has served during a pause.
    untold: Option<u64>,
}

impl Bypass {
    #[inline]
    pub fn has_budget(&self) -> bool {
        self.budget > 0
    }

    /// The target's stand-in has served so many of our `written` writes.
    fn on_away(&mut self, served: u64, written: u64) {
        self.served = served;
        if self.budget == 0 && served == written {
            let was_short = self.spent_at.take().is_some_and(|at| written - at <= FEW_WRITES);
            self.doublings = if was_short { DOUBLINGS.min(self.doublings + 1) } else { 0 };
            self.budget = BUDGET << self.doublings;
        }
    }

    /// Charges a put that took from `start` to `end`.
    fn spend(&mut self, (start, end): (Duration, Duration), written: u64) {
        let gap = start.saturating_sub(std::mem::replace(&mut self.last_put, end));
        self.budget = self.budget.saturating_sub(if gap < FLOOD_GAP { FLOOD_COST } else { 1 });
        self.spent_at = (self.budget == 0).then_some(written);
    }
}

/// The rail on which the kernel copies.
fn direct_rail(conn: &Conn) -> Option<&Rail> {
    conn.rails().iter().find(|rail| rail.link.is_some() && !rail.has_messages)
}

/// The kernel's way to a key's memory.
pub(super) fn direct_way<'a>(conn: &Conn, key: &'a RemoteKey) -> Option<(Link, &'a uct::Rkey)> {
    direct_rail(conn).and_then(|rail| rail.link.zip(key.native(rail.lane.remote)))
}

impl Peer {
    /// Whether every write that has left has taken effect, though a refusal may be unreported.
    pub(super) fn are_writes_applied(&self) -> bool {
        let [emulated, native] = [Path::Emulated, Path::Native].map(|path| path as usize);
        self.written[native] == self.flushed[native]
            && [self.bypass.served, self.flushed[emulated]].contains(&self.written[emulated])
    }

    /// Writes `data` now, unless something earlier would be overtaken.
    #[inline(never)]
    pub(super) fn put_directly(
        &mut self,
        (net, ports, conn): (&Net, &mut Ports, Key),
        key: &RemoteKey,
        address: u64,
        data: Span<'_>,
    ) -> bool {
        let (conn, clock, written) =
            (&net.conns[conn], net.context.clock(), self.written[Path::Emulated as usize]);
        let way = direct_way(conn, key);
        let is_applied = self.queued == 0 && self.are_writes_applied();
        let is_clear = is_applied && !conn.has_jobs() && !conn.is_fenced() && data.len() <= LONGEST;
        let start = clock.now();
        let put = |(link, key): (Link, _)| {
            ports
                .iface(link.iface)
                .is_ok_and(|it| it.put_guarded(link.ep, data, Remote { address, key }))
        };
        if !(is_clear && way.is_some_and(put)) {
            // The ring delivers it or reports the refusal, and shows whether the owner is still away.
            self.bypass.budget = 0;
            return false;
        }
        self.bypass.spend((start, clock.now()), written);
        true
    }

    pub(super) fn on_away(&mut self, served: u64) {
        self.bypass.on_away(served, self.written[Path::Emulated as usize]);
    }
}

impl Absence {
    /// Counts a put, or an atomic without an answer, that has been served or refused.
    #[inline]
    pub fn count_write(&mut self, net: &mut Net, conn: Key, is_unattended: bool) {
        self.served += 1;
        if is_unattended {
            self.tell(net, conn);
        }
    }

    #[inline(never)]
    fn tell(&mut self, net: &mut Net, key: Key) {
        let conn = &mut net.conns[key];
        if let Some(note) = conn.last_note().filter(|note| note.kind == Note::AWAY) {
            note.value = self.served;
        } else if self.notes == NOTES {
            self.untold = Some(self.served);
        } else if direct_rail(conn).is_some() {
            self.notes += 1;
            if self.notes == NOTES {
                net.agenda.after(TICK, Due::Absence(key));
            }
            net.note(key, Note::AWAY, 0, self.served);
        }
    }

    pub fn end_pause(&mut self, net: &mut Net, conn: Key) {
        self.notes = 0;
        if self.untold.take() == Some(self.served) {
            self.tell(net, conn);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many puts that are `gap` apart go directly, after `written` writes through the ring.
    fn stretch(bypass: &mut Bypass, written: u64, gap: Duration) -> usize {
        bypass.on_away(written, written);
        let is_direct = |_: &u32| {
            let (has_budget, now) = (bypass.budget > 0, bypass.last_put + gap);
            has_budget.then(|| bypass.spend((now, now), written)).is_some()
        };
        (0..).take_while(is_direct).count()
    }

    #[test]
    fn the_budget_grows_while_the_target_stays_away_and_a_flood_ends_it() {
        let (mut bypass, lone) = (Bypass::default(), Duration::from_micros(2));
        bypass.on_away(1, 2);
        assert_eq!(bypass.budget, 0, "a write is still in the ring");
        let stretches = [2, 3, 4].map(|written| stretch(&mut bypass, written, lone));
        assert_eq!(stretches, [1024, 2048, 4096]);
        assert_eq!(stretch(&mut bypass, 1000, Duration::ZERO), 16);
    }
}
