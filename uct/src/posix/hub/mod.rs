//! What the interfaces of one process share: a listener, and one socket to each other process.
//!
//! The hub sets up and ends *lines*, each of which joins two endpoints. It tells an interface of
//! them by [`Notice`]s, and rings its alarm. No payload passes through it.

mod exchange;
mod member;
mod trunk;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use nix::unistd::{Uid, geteuid};
use ucs::{
    Interest, PerProcess, Result,
    engine::{Seat, Task},
    fork::Process,
};

pub(super) use self::{
    exchange::Exchange,
    member::{Notice, Opened},
};
use super::{arena::Extent, place::Place};
use crate::{Identity, socket::Connector};

/// So many interfaces also serve the hub in their own `control`, since with every core spinning
/// the async thread may have to wait for one. The kernel lets a socket wake only so many sets.
const HELPERS: usize = 2;

/// A process has more than one only if it changes its user, its network or `UCX_POSIX_DIR`.
static HUBS: PerProcess<Vec<(Place, Uid, Weak<Hub>)>> = PerProcess::new();

pub(super) struct Hub {
    pub id: u64,
    pub place: Place,
    task: Task,
    exchange: Arc<Mutex<Exchange>>,
    seat: Seat,
    process: Process,
}

/// A hub has no secret. It answers to its own user, and each call is proved to its worker.
fn identity(hub: u64) -> Identity {
    Identity { id: hub, secret: [0; 16] }
}

fn lock(exchange: &Mutex<Exchange>) -> MutexGuard<'_, Exchange> {
    exchange.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hub {
    /// The hub of this process for `place`, which lives for as long as somebody holds it.
    pub fn at(place: &Place) -> Result<Arc<Self>> {
        let (mut hubs, user) = (HUBS.lock(), geteuid());
        hubs.retain(|(.., hub)| hub.strong_count() > 0);
        let known = hubs.iter().filter(|(other, owner, _)| (other, *owner) == (place, user));
        if let Some(hub) = known.filter_map(|it| it.2.upgrade()).find(|it| !it.task.has_failed()) {
            return Ok(hub);
        }
        let id = ucs::random()?;
        let hub = Arc::new(Self::open(id, place).inspect_err(|_| place.remove(id))?);
        hubs.push((place.clone(), user, Arc::downgrade(&hub)));
        Ok(hub)
    }

    fn open(id: u64, place: &Place) -> Result<Self> {
        let seat = Seat::alone()?;
        let board = Connector::new(&identity(id), vec![place.listen(id)?], seat.clone())?;
        let exchange = Arc::new(Mutex::new(Exchange::new(id, place.clone(), board)));
        let served = Arc::clone(&exchange);
        let task = ucs::engine::watch(&seat, move || lock(&served).serve())?;
        Ok(Self { id, place: place.clone(), task, exchange, seat, process: Process::current() })
    }

    pub fn lock(&self) -> MutexGuard<'_, Exchange> {
        lock(&self.exchange)
    }

    /// Takes calls for a worker until it [leaves](Self::leave). True if `seat` is ready from
    /// now on when the hub has something to [serve](Exchange::serve).
    pub fn join(&self, worker: &Identity, seat: &Seat) -> bool {
        self.lock().admit(worker, Arc::clone(seat.alarm())) <= HELPERS
            && self.seat.control_fd().is_some_and(|fd| seat.add(fd, Interest::EPOLLIN, 0).is_ok())
    }

    /// Ends all lines of a worker, and returns where its home lies.
    pub fn leave(&self, worker: u64, seat: &Seat) -> Option<Arc<Extent>> {
        self.seat.control_fd().inspect(|fd| seat.remove(fd));
        self.lock().leave(worker)
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.place.remove(self.id);
            self.place.sweep();
        }
    }
}
