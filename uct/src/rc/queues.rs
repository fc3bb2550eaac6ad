//! The queues and buffers that an interface's endpoints share. They come with the first endpoint, in
//! sizes that the device and the limit on locked memory allow, and go with the last.

use ucs::{Result, Status};

use super::{
    Endpoint, RcIface,
    life::Phase,
    receive::{LEAST_BUFFERS, Shared},
    window::Budget,
    wire::BUFFER,
};
use crate::verbs::{Pool, memlock_remedy, memlock_share};

/// Send buffers. Every other size follows from their number.
pub(super) const SENDS: usize = 128;
pub(super) const LEAST_SENDS: usize = 2;
/// The most buffers of a shared receive queue: 24 MiB.
const MOST_RECEIVES: usize = 3072;

impl RcIface {
    /// Makes the shared queues, and the `first` endpoint on them.
    pub(super) fn with_queues<T>(&mut self, first: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        let mut sends = (memlock_share() / (4 * BUFFER)).clamp(LEAST_SENDS, SENDS);
        loop {
            let made = self.make_queues(sends).and_then(|()| first(self));
            match made.inspect_err(|_| self.release_queues()) {
                Err(error) if error.status() == Status::NoMemory && sends > LEAST_SENDS => {
                    sends = (sends / 4).max(LEAST_SENDS);
                }
                result => return result,
            }
        }
    }

    fn make_queues(&mut self, sends: usize) -> Result<()> {
        let port = &self.events.port;
        self.tuning.fit(port, sends);
        self.sender.set_buffers(Pool::new(&port.hca, BUFFER, sends, sends)?, sends == SENDS);
        let entries = port.hca.attr.max_cqe.max(0) as usize;
        if self.tuning.wants_srq {
            let most = if sends == SENDS { MOST_RECEIVES } else { 4 * sends }.min(entries / 4);
            let first = (sends * 3 / 2).max(LEAST_BUFFERS);
            self.shared = Shared::new(&self.events, first, most)?;
        }
        if self.shared.is_none() {
            // Each has 274 KiB of receive buffers besides.
            self.tuning.most_deep /= 2;
        }
        // One less than a power of two, to which devices round up after adding one.
        let wanted = match (&self.shared, sends) {
            (_, ..8) => sends * if self.shared.is_some() { 16 } else { 64 },
            (Some(_), ..SENDS) => sends * 64,
            (None, SENDS) => sends * 512,
            _ => sends * 256,
        };
        self.cq.remake(&self.events, (wanted - 1).min(entries))?;
        let for_receives = self.shared.as_ref().map_or(self.cq.entries() / 8 * 7, Shared::most);
        self.budget = Budget::new((self.cq.entries() - for_receives) as u32);
        self.receive_room = if self.shared.is_some() { 0 } else { for_receives };
        // The usual limit of 8 MiB leaves enough for a window of 30 messages, and is no fault.
        self.shortage = (sends < SENDS / 8).then(|| {
            let (name, remedy) = (&port.name, memlock_remedy());
            format!("rc_verbs on {name} is slower with {sends} send buffers instead of {SENDS}; {remedy}")
        });
        Ok(())
    }

    /// Gives everything back to the device, if nobody is to hear of any queue pair again. None needs
    /// draining then. No completion may be in the course of being handled.
    pub(super) fn release_if_unused(&mut self) {
        self.may_be_unused = false;
        let is_finished = |ep: &Endpoint| {
            matches!(ep.phase, Phase::Stopped(_))
                || ep.closed
                    && ep.severed.is_none()
                    && ep.in_flight.iter().all(|operation| operation.token.is_none())
        };
        if self.cq.entries() > 0 && self.by_number.values().all(|&it| is_finished(&self.eps[it])) {
            for index in self.by_number.values().copied().collect::<Vec<_>>() {
                self.destroy(index);
            }
            self.release_queues();
        }
    }

    fn release_queues(&mut self) {
        self.shared = None;
        self.cq.release();
        self.sender.set_buffers(Pool::empty(&self.events.port.hca, BUFFER), false);
        self.pending.clear();
        (self.unread, self.slow_path, self.may_be_unused) = (0..0, true, false);
    }
}
