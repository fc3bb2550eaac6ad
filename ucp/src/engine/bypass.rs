//! Puts that go around a local target whose owner makes no progress calls.
//!
//! A put in the ring costs a copy, and one through the kernel two system calls. But if the target's
//! owner is away, the ring waits milliseconds for the stand-in. So a stand-in that has served writes
//! says so, and the initiator then puts through the kernel, up to a budget. When that is spent, the
//! ring shows whether the owner is still away.

use std::time::Duration;

use ucs::{Span, engine::TICK};
use uct::{Caps, Remote};
use wireup::Link;

use super::{Key, State, conn::Rail, deadline::Due, wire::Note};
use crate::raw::{EndpointId, RemoteKey};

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
    pub fn served(&self) -> u64 {
        self.served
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
fn direct_rail(rails: &[Rail]) -> Option<&Rail> {
    rails.iter().skip(1).find(|rail| rail.link.is_some() && !rail.direct.contains(Caps::AM_BCOPY))
}

impl State {
    /// Writes `data` now, if the target is away and nothing earlier would be overtaken.
    #[inline(always)]
    pub(super) fn bypass(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        to: u64,
        data: Span<'_>,
    ) -> bool {
        let conn = self.endpoints.get(id.0).map_or(Key::NONE, |endpoint| endpoint.route);
        self.conns.get(conn).is_some_and(|conn| conn.rma.bypass.budget > 0)
            && self.put_directly(conn, key, to, data)
    }

    #[inline(never)]
    fn put_directly(&mut self, conn: Key, key: &RemoteKey, address: u64, data: Span<'_>) -> bool {
        let (conn, clock) = (&mut self.conns[conn], self.context.clock());
        let rail = direct_rail(&conn.rails);
        let way = rail.and_then(|rail| rail.link.zip(key.native(rail.lane.remote)));
        let is_clear = conn.detour.is_empty() && conn.rma.is_applied() && data.len() <= LONGEST;
        let start = clock.now();
        let put = |(link, key): (Link, _)| {
            let iface = self.ports.iface(link.iface);
            iface.is_ok_and(|iface| iface.put_guarded(link.ep, data, Remote { address, key }))
        };
        if !(is_clear && way.is_some_and(put)) {
            // The ring delivers it or reports the refusal, and shows whether the owner is still away.
            conn.rma.bypass.budget = 0;
            return false;
        }
        let written = conn.rma.emulated_writes();
        conn.rma.bypass.spend((start, clock.now()), written);
        true
    }

    pub(super) fn on_away(&mut self, conn: Key, served: u64) {
        let rma = &mut self.conns[conn].rma;
        rma.bypass.on_away(served, rma.emulated_writes());
    }

    /// Counts a put, or an atomic without an answer, that has been served or refused.
    #[inline(always)]
    pub(super) fn count_write(&mut self, conn: Key) {
        self.conns[conn].rma.absence.served += 1;
        // An owner that sleeps on its descriptor is woken by the ring, and would not be otherwise.
        if self.pace.draining && !self.pace.armed {
            self.tell_absence(conn);
        }
    }

    #[inline(never)]
    fn tell_absence(&mut self, key: Key) {
        let conn = &mut self.conns[key];
        let absence = &mut conn.rma.absence;
        let served = absence.served;
        if let Some(note) = conn.notes.back_mut().filter(|note| note.kind == Note::AWAY) {
            note.value = served;
        } else if absence.notes == NOTES {
            absence.untold = Some(served);
        } else if direct_rail(&conn.rails).is_some() {
            absence.notes += 1;
            if absence.notes == NOTES {
                self.after(TICK, Due::Absence(key));
            }
            self.note(key, Note::AWAY, 0, served);
        }
    }

    /// Ends a stand-in's pause.
    pub(super) fn absence_is_due(&mut self, key: Key) {
        let Some(absence) = self.conns.get_mut(key).map(|conn| &mut conn.rma.absence) else {
            return;
        };
        absence.notes = 0;
        if absence.untold.take() == Some(absence.served) {
            self.tell_absence(key);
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
