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
const NOWHERE: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Links {
    /// The first `polled` are polled.
    links: Vec<Link>,
    polled: usize,
    /// By endpoint id: its index in `links`, or `NOWHERE`.
    places: Vec<u32>,
    /// Endpoints that have refused a send.
    stuck: Vec<EpId>,
    looks: usize,
    sleeps: u64,
    unsettled_until: Option<Duration>,
}

impl Links {
    #[inline(always)]
    fn place(&self, ep: EpId) -> Option<usize> {
        self.places.get(ep.0 as usize).map(|&it| it as usize).filter(|&it| it < self.links.len())
    }

    #[inline(always)]
    pub fn get(&mut self, ep: EpId) -> Option<&mut Link> {
        self.links.get_mut(*self.places.get(ep.0 as usize)? as usize)
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut()
    }

    #[inline(always)]
    pub fn polled(&mut self) -> &mut [Link] {
        &mut self.links[..self.polled]
    }

    pub fn insert(&mut self, link: Link) {
        let (ep, index) = (link.ep, link.ep.0 as usize);
        self.places.resize(self.places.len().max(index + 1), NOWHERE);
        self.places[index] = self.links.len() as u32;
        // A new ring asks for the bell, which may have rung before the link was here to hear it.
        let is_early = link.needs_service();
        self.links.push(link);
        if is_early {
            self.warm(ep);
        }
    }

    /// Leaves the polled links before it where they are.
    pub fn remove(&mut self, ep: EpId) -> Option<Link> {
        self.stuck.retain(|&other| other != ep);
        let mut place = self.place(ep)?;
        if place < self.polled {
            place = self.cool(place);
        }
        self.swap(place, self.links.len() - 1);
        self.places[ep.0 as usize] = NOWHERE;
        self.links.pop()
    }

    fn swap(&mut self, one: usize, other: usize) {
        self.links.swap(one, other);
        for place in [one, other] {
            self.places[self.links[place].ep.0 as usize] = place as u32;
        }
    }

    fn warm(&mut self, ep: EpId) {
        let Some(place) = self.place(ep) else { return };
        self.links[place].is_idle = false;
        if place >= self.polled {
            self.swap(place, self.polled);
            self.polled += 1;
        }
    }

    /// Stops polling a link, and returns its new place.
    fn cool(&mut self, place: usize) -> usize {
        self.polled -= 1;
        self.swap(place, self.polled);
        self.polled
    }

    /// Notes a refused send, so that `arm` waits for room.
    pub fn refuse(&mut self, ep: EpId) {
        if self.get(ep).is_some_and(Link::refuse) {
            self.stuck.push(ep);
        }
    }

    /// The link that is polled, if only one is.
    #[inline(always)]
    pub fn sole(&mut self) -> Option<&mut Link> {
        if self.polled != 1 {
            std::hint::cold_path();
            return None;
        }
        self.links.first_mut()
    }

    /// Brings the choice of polled links up to date, in a progress call.
    #[inline(always)]
    pub fn update(&mut self, home: &Home) {
        if home.bell.has_rung() {
            self.answer(home);
        }
        self.looks += self.polled;
        if self.looks >= SWEEP_EVERY {
            self.sweep();
        }
    }

    #[cold]
    fn answer(&mut self, home: &Home) {
        home.bell.answer(|flag| {
            (flag..self.places.len()).step_by(FLAGS).for_each(|ep| self.warm(EpId(ep as u32)));
        });
    }

    /// The last polled link stays, which costs little and spares its peer the bell.
    #[cold]
    fn sweep(&mut self) {
        self.looks = 0;
        for place in (0..self.polled).rev() {
            if self.polled == 1 {
                return;
            }
            let link = &mut self.links[place];
            let tail = link.rings.tail();
            if std::mem::replace(&mut link.swept_at, tail) != tail || link.needs_service() {
                link.is_idle = false;
            } else if std::mem::replace(&mut link.is_idle, true) {
                self.cool(place);
            } else {
                link.rings.ask(RECORD);
            }
        }
    }

    pub fn arm(&mut self, home: &Home, exact: bool) -> Armed {
        self.answer(home);
        let mut unsettled = false;
        let stuck = self.stuck.iter().map(|ep| self.places[ep.0 as usize] as usize);
        for place in (0..self.polled).chain(stuck) {
            unsettled |= self.links[place].arm(exact);
        }
        if unsettled {
            self.unsettled_until = Some(Clock::default().now() + SETTLE);
        }
        // Before the rings are looked at, or a store could arrive between the two.
        self.unsettled_until.take_if(|until| *until <= Clock::default().now());
        self.sleeps += 1;
        home.bell.sleep(self.sleeps);
        let mut busy = home.bell.has_rung();
        busy |= self.polled().iter().any(|link| link.rings.peek().is_some());
        self.stuck.retain(|ep| {
            let link = &mut self.links[self.places[ep.0 as usize] as usize];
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
