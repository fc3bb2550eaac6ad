//! The handlers of a worker, and what they have seen.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use ucp::{AmId, AmMessage, Fits, Iov, Local, Mode, Request, Shared, Worker};
use ucs::{Error, Result, Status};

use super::{Entry, Piece};
use crate::{buffer::Buffer, catalog::Op, params::Params};

pub const AM: AmId = AmId(1);

enum Fetch<M: Mode> {
    Whole(Request<usize, Piece, M>),
    List(Request<usize, Iov<Entry>, M>),
}

/// One thread uses it. It is `Sync` only because the handlers of a shared worker must be `Send`.
pub struct Inbox<M: Mode> {
    /// What every active message has as its header.
    pub header: Vec<u8>,
    pub failure: OnceLock<Error>,
    arrived: AtomicU64,
    /// Whether `fetches` has any.
    fetching: AtomicBool,
    fetches: Mutex<VecDeque<Fetch<M>>>,
    /// The pieces of each slot.
    slots: Vec<Iov<Entry>>,
    /// Whether a payload that came with its header is copied out.
    copies: bool,
    verifies: bool,
}

/// A thread mode, with the handlers that fit it.
pub trait Handles: Mode {
    fn install(worker: &mut Worker<Self>, inbox: &Arc<Inbox<Self>>);
}

macro_rules! handles {
    ($($mode:ty),*) => {$(
        impl Handles for $mode {
            fn install(worker: &mut Worker<Self>, inbox: &Arc<Inbox<Self>>) {
                let (first, second) = (Arc::clone(inbox), Arc::clone(inbox));
                worker.on_am(AM, move |_, message| first.arrive(message));
                worker.on_error(move |_, error| _ = second.failure.set(error.clone()));
            }
        }
    )*};
}
handles!(Local, Shared);

impl<M: Mode> Inbox<M>
where
    Piece: Fits<M>,
    Iov<Entry>: Fits<M>,
{
    pub fn new(params: &Params, exposed: &Buffer) -> Self {
        let slots = if params.test.op == Op::Am { params.slots } else { 0 };
        Self {
            header: (0..params.flags.header.unwrap_or(0)).map(|at| (at % 251) as u8).collect(),
            failure: OnceLock::new(),
            arrived: AtomicU64::new(0),
            fetching: AtomicBool::new(false),
            fetches: Mutex::default(),
            slots: (0..slots).map(|slot| Entry::list(exposed, slot)).collect(),
            copies: params.flags.am_copy || params.flags.verify,
            verifies: params.flags.verify,
        }
    }

    /// The number of active messages whose handler has run.
    #[inline(always)]
    pub fn arrived(&self) -> u64 {
        self.arrived.load(Relaxed)
    }

    #[inline(always)]
    fn arrive(&self, message: AmMessage<'_, M>) {
        let n = self.arrived();
        self.arrived.store(n + 1, Relaxed);
        if self.copies || message.data().is_none() {
            self.fetch(n, message);
        }
    }

    fn fetch(&self, n: u64, message: AmMessage<'_, M>) {
        if self.verifies && message.header() != self.header {
            let cause = format!("message {n}: verification failed: its header has changed");
            _ = self.failure.set(Error::new(Status::Protocol, cause));
        }
        let Some(slot) = n.checked_rem(self.slots.len() as u64) else { return };
        let fetch = match &self.slots[slot as usize].0[..] {
            &[Entry::Host(piece)] => Fetch::Whole(message.receive(piece)),
            list => Fetch::List(message.receive(Iov(list.to_vec()))),
        };
        self.fetches().push_back(fetch);
        self.fetching.store(true, Relaxed);
    }

    fn fetches(&self) -> MutexGuard<'_, VecDeque<Fetch<M>>> {
        self.fetches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes out the fetches that have ended. True if none is left.
    #[inline(always)]
    pub fn settle(&self) -> Result<bool> {
        if self.fetching.load(Relaxed) { self.retire() } else { Ok(true) }
    }

    fn retire(&self) -> Result<bool> {
        let mut fetches = self.fetches();
        while let Some(result) = fetches.front_mut().and_then(|fetch| match fetch {
            Fetch::Whole(request) => request.try_take().map(|done| done.result),
            Fetch::List(request) => request.try_take().map(|done| done.result),
        }) {
            fetches.pop_front();
            result?;
        }
        self.fetching.store(!fetches.is_empty(), Relaxed);
        Ok(fetches.is_empty())
    }
}
