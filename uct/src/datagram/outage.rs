//! What a user needs to carry on over another path: an early verdict on this one, and the count of
//! the writes that it may have lost.

use std::time::Duration;

use ucs::{Error, Status};

use super::{
    iface::{Datagram, Endpoint, Stage},
    link::Seq,
};
use crate::{Posted, Token};

/// How often a [`Watchdog`] looks within its patience. It counts looks and not time, since it may be
/// this process that was stopped.
const LOOKS: u32 = 4;

/// Notices that a reliable device has stopped completing an endpoint's requests. A long transfer
/// explains that too, so it counts only while a poll is among them.
pub struct Watchdog {
    patience: Duration,
    /// When to look next, while anything is in flight.
    pub due: Option<Duration>,
    /// The messages and the other requests that had completed at the last look.
    seen: (Seq, u32),
    fruitless: u32,
}

impl Endpoint {
    /// To be called when it gives the device a request. True if that has set a deadline.
    #[inline]
    pub fn wake_watchdog(&mut self, now: impl FnOnce() -> Duration) -> bool {
        let Some(dog) = self.watchdog.as_mut().filter(|dog| dog.due.is_none()) else {
            return false;
        };
        dog.due = Some(now().saturating_add(dog.patience / LOOKS));
        (dog.seen, dog.fruitless) = ((self.link.tx.acked(), self.completions), 0);
        true
    }

    /// Lets the watchdog look, if that is due.
    pub fn look_for_silence(&mut self, now: Duration, port: &str) {
        let Some(dog) = &mut self.watchdog else { return };
        if dog.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        if self.link.tx.is_idle() && self.flushes.transfers() == 0 && self.controls == 0 {
            // The next message wakes it again.
            return self.link.tx.halt();
        }
        let seen = (self.link.tx.acked(), self.completions);
        if std::mem::replace(&mut dog.seen, seen) != seen {
            dog.fruitless = 0;
        } else if self.controls == 0 {
            dog.fruitless = 1;
            self.link.ask_for_life();
        } else {
            dog.fruitless += 1;
        }
        if dog.fruitless < LOOKS {
            dog.due = Some(now.saturating_add(dog.patience / LOOKS));
        } else {
            let (peer, patience) = (&self.peer, dog.patience);
            let cause = format!("the device of {peer} has not answered {port} for {patience:?}");
            self.fail(
                Error::new(Status::TimedOut, cause).with_remedy("check the links between the two"),
            );
        }
    }
}

/// Which of an endpoint's copying puts have landed. The device finishes them in any order.
#[derive(Default)]
pub struct Writes {
    posted: u32,
    /// So many have landed, with all before them.
    landed: u32,
    /// One bit for each later one, which is set if that has landed too.
    early: u128,
}

impl Writes {
    pub fn in_doubt(&self) -> u32 {
        self.posted.wrapping_sub(self.landed)
    }

    pub fn has_room(&self) -> bool {
        self.in_doubt() < u128::BITS
    }

    /// Numbers the next, for which there must be room.
    pub fn add(&mut self) -> u32 {
        let next = self.posted.wrapping_add(1);
        std::mem::replace(&mut self.posted, next)
    }

    pub fn land(&mut self, number: u32) {
        self.early |= 1 << number.wrapping_sub(self.landed);
        let count = self.early.trailing_ones();
        self.landed = self.landed.wrapping_add(count);
        self.early = self.early.unbounded_shr(count);
    }
}

impl<const RELIABLE: bool> Datagram<RELIABLE> {
    /// The token completes in `settle`, once the device has none of the endpoint's transfers.
    pub fn sever_endpoint(&mut self, slot: u32, token: Token) -> Posted {
        let Some(endpoint) = self.in_hand(slot) else { return Posted::Done(0) };
        let mut posted = Posted::Done(endpoint.writes.in_doubt().into());
        if endpoint.flushes.transfers() > 0 {
            (endpoint.severed, posted) = (Some(token), Posted::Pending);
        }
        self.close_endpoint(slot);
        posted
    }

    pub fn limit_patience(&mut self, slot: u32, patience: Duration) {
        let (now, outage) = (self.clock.now(), self.out.queue.events.outage());
        // Without that, a device that waits for a receive buffer would pass for a silent one.
        let is_watched = RELIABLE && self.out.queue.bounces();
        let Some(endpoint) = self.in_hand(slot) else { return };
        endpoint.has_other_path = true;
        if let Some(error) = outage {
            endpoint.fail(error.context(&endpoint.peer));
        } else if is_watched {
            let seen = (endpoint.link.tx.acked(), 0);
            endpoint.watchdog = Some(Watchdog { patience, due: None, seen, fruitless: 0 });
            endpoint.wake_watchdog(|| now);
        } else if !RELIABLE {
            endpoint.link.set_patience(patience);
        }
        self.settle(slot);
    }

    pub fn on_port_event(&mut self) {
        let moved = self.out.queue.follow_port();
        let Some(error) = moved.clone().or_else(|| self.out.queue.events.outage()) else { return };
        for slot in self.slots() {
            let endpoint = &mut self.endpoints[slot as usize];
            if moved.is_some() || endpoint.has_other_path {
                endpoint.fail(error.clone().context(&endpoint.peer));
                self.unsettle(slot);
            }
        }
    }

    /// The endpoint, unless its user has closed it.
    fn in_hand(&mut self, slot: u32) -> Option<&mut Endpoint> {
        self.endpoints.get_mut(slot as usize).filter(|it| !matches!(it.stage, Stage::Closed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_in_doubt_from_the_oldest_that_has_not_landed() {
        let start = u32::MAX - 5;
        let mut writes = Writes { posted: start, landed: start, early: 0 };
        let numbers: Vec<_> =
            std::iter::from_fn(|| writes.has_room().then(|| writes.add())).collect();
        numbers[1..].iter().rev().for_each(|&number| writes.land(number));
        assert_eq!(writes.in_doubt(), 128);
        writes.land(numbers[0]);
        let [first, _, third] = [(); 3].map(|()| writes.add());
        [third, first].into_iter().for_each(|number| writes.land(number));
        assert_eq!(writes.in_doubt(), 2);
    }
}
