//! The connected endpoints of an interface, and which of them are polled.
//!
//! A ring is polled while it carries messages. After one sweep without any it asks for the bell,
//! and after another it is dropped from the list. The time between the two lets a record that was
//! sent just as the notice went up arrive, although its sender did not fence.

use std::time::Duration;

use ucs::Clock;

use super::{bell::FLAGS, home::Home, link::Link, ring::RECORD};
use crate::{Armed, EpId};

/// Looks at a ring between two sweeps: about a tenth of a millisecond, or more.
const SWEEP_EVERY: usize = 1 << 15;
/// After this long, a store that a peer made without a fence has arrived.
const SETTLE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Links {
    /// By endpoint id.
    table: Vec<Option<Box<Link>>>,
    pub polled: Vec<EpId>,
    /// Endpoints that have refused a send.
    stuck: Vec<EpId>,
    looks: usize,
    sleeps: u64,
    unsettled_until: Option<Duration>,
}

impl Links {
    #[inline(always)]
    pub fn get(&mut self, ep: EpId) -> Option<&mut Link> {
        self.table.get_mut(ep.0 as usize)?.as_deref_mut()
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Link> {
        self.table.iter_mut().filter_map(Option::as_deref_mut)
    }

    pub fn insert(&mut self, ep: EpId, link: Link) {
        let index = ep.0 as usize;
        self.table.resize_with(self.table.len().max(index + 1), || None);
        // A new ring asks for the bell, which may have rung before the link was here to hear it.
        let is_early = link.needs_service();
        self.table[index] = Some(Box::new(link));
        if is_early {
            self.warm(ep);
        }
    }

    pub fn remove(&mut self, ep: EpId) -> Option<Box<Link>> {
        self.polled.retain(|&other| other != ep);
        self.stuck.retain(|&other| other != ep);
        self.table.get_mut(ep.0 as usize)?.take()
    }

    fn warm(&mut self, ep: EpId) {
        if self.get(ep).is_some_and(|link| link.idle.replace(0).is_none()) {
            self.polled.push(ep);
        }
    }

    /// Notes a refused send, so that `arm` waits for room.
    pub fn refuse(&mut self, ep: EpId) {
        if self.get(ep).is_some_and(|link| link.stuck_at.replace(link.rings.peer_tail()).is_none())
        {
            self.stuck.push(ep);
        }
    }

    /// Brings `polled` up to date, once in each progress call.
    #[inline(always)]
    pub fn update(&mut self, home: &Home) {
        if home.bell.has_rung() {
            self.answer(home);
        }
        if self.polled.len() > 1 {
            self.looks += self.polled.len();
            if self.looks >= SWEEP_EVERY {
                self.sweep();
            }
        }
    }

    #[cold]
    fn answer(&mut self, home: &Home) {
        home.bell.answer(|flag| {
            (flag..self.table.len()).step_by(FLAGS).for_each(|ep| self.warm(EpId(ep as u32)));
        });
    }

    #[cold]
    fn sweep(&mut self) {
        self.looks = 0;
        let mut left = self.polled.len();
        self.polled.retain(|ep| {
            let Some(link) = &mut self.table[ep.0 as usize] else { return false };
            let tail = link.rings.tail();
            if std::mem::replace(&mut link.swept_at, tail) != tail || link.needs_service() {
                link.idle = Some(0);
            } else if link.idle == Some(0) {
                link.rings.ask(RECORD);
                link.idle = Some(1);
            } else if left > 1 {
                left -= 1;
                link.idle = None;
            }
            link.idle.is_some()
        });
    }

    pub fn arm(&mut self, home: &Home, exact: bool) -> Armed {
        self.answer(home);
        let mut unsettled = false;
        for ep in self.polled.iter().chain(&self.stuck) {
            unsettled |= self.table[ep.0 as usize].as_mut().is_some_and(|link| link.arm(exact));
        }
        if unsettled {
            self.unsettled_until = Some(Clock::default().now() + SETTLE);
        }
        // Before the rings are looked at, or a store could arrive between the two.
        self.unsettled_until.take_if(|until| *until <= Clock::default().now());
        self.sleeps += 1;
        home.bell.sleep(self.sleeps);
        let mut busy = home.bell.has_rung();
        for ep in &self.polled {
            busy |= self.table[ep.0 as usize].as_ref().is_some_and(|l| l.rings.peek().is_some());
        }
        self.stuck.retain(|ep| {
            let Some(link) = &mut self.table[ep.0 as usize] else { return false };
            busy |= link.stuck_at.take_if(|tail| *tail != link.rings.refresh()).is_some();
            link.stuck_at.is_some()
        });
        match self.unsettled_until {
            _ if busy => Armed::Busy,
            Some(_) if exact => Armed::Poll,
            _ => Armed::Yes,
        }
    }
}
