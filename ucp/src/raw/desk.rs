//! The process's answer to `rucx status`: it knows every worker, and collects their reports.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use ucs::{
    PerProcess,
    engine::{Task, Visitor},
    fork::Process,
    mailbox::{self, Round},
};

use crate::{
    status::{self, Answer, Census, Hex, Owner},
    worker::{Tray, Worker as State},
};

/// The entries of each sort that all workers together may list, unless each has only the fewest.
const ROOM: usize = 4096;
const LEAST_ROOM: usize = 4;

static DESK: PerProcess<Weak<Desk>> = PerProcess::new();

/// It lives for as long as the process has a worker.
struct Desk {
    workers: Arc<Mutex<Workers>>,
    _mailbox: Option<Task>,
    process: Process,
}

/// In the order in which they were made.
type Workers = BTreeMap<u64, Known>;

struct Known {
    id: u64,
    name: Option<String>,
    tag_sender_mask: Option<u64>,
    visitor: Visitor<State>,
    tray: Tray,
    /// It has been asked for the answer that is being collected.
    is_asked: bool,
}

/// A worker's place in the answers, until this is dropped.
pub(super) struct Listing(Arc<Desk>, u64);

fn lock(workers: &Mutex<Workers>) -> MutexGuard<'_, Workers> {
    workers.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Desk {
    fn open() -> Self {
        let workers = Arc::<Mutex<Workers>>::default();
        let served = Arc::clone(&workers);
        let mailbox = mailbox::serve(status::VERSION, move |round| {
            let workers = collect(&mut lock(&served), round)?;
            let (host, rucx) = (ucs::log::host_name(), env!("CARGO_PKG_VERSION").into());
            let answer = Answer { pid: std::process::id(), host, rucx, workers };
            Some(serde_json::to_vec(&answer).unwrap_or_default())
        });
        // A job that can run without it must not fail for it. `rucx status` names this line.
        let mailbox = mailbox.inspect_err(|it| ucs::log!(Info, "`rucx status` cannot ask: {it}"));
        Self { workers, _mailbox: mailbox.ok(), process: Process::current() }
    }
}

/// Every worker's report, once all are in or there is no more time.
fn collect(workers: &mut Workers, round: Round) -> Option<Vec<status::Worker>> {
    let room = (ROOM / workers.len().max(1)).clamp(LEAST_ROOM, Census::LISTED);
    let mut is_whole = true;
    for known in workers.values_mut() {
        if !std::mem::replace(&mut known.is_asked, true) {
            let mut order = known.tray.lock();
            (order.room, order.report) = (room, None);
        }
        if known.tray.lock().report.is_none()
            && let Err(error) = known.visitor.ask()
        {
            let (owner, failure) = (Owner::Failed, Some(error.to_string()));
            known.tray.lock().report =
                Some(status::Worker { owner, failure, ..Default::default() });
        }
        is_whole &= known.tray.lock().report.is_some();
    }
    let report = |known: &mut Known| {
        known.is_asked = false;
        status::Worker {
            id: Hex(known.id),
            name: known.name.clone(),
            tag_sender_mask: known.tag_sender_mask.map(Hex),
            ..known.tray.lock().report.take().unwrap_or_default()
        }
    };
    (is_whole || round == Round::Last).then(|| workers.values_mut().map(report).collect())
}

impl Listing {
    pub fn new(id: u64, visitor: Visitor<State>, tray: Tray) -> Self {
        let mut shared = DESK.lock();
        let desk = shared.upgrade().unwrap_or_else(|| Arc::new(Desk::open()));
        *shared = Arc::downgrade(&desk);
        let mut workers = lock(&desk.workers);
        let number = workers.last_key_value().map_or(0, |(last, _)| last + 1);
        let (name, tag_sender_mask, is_asked) = Default::default();
        workers.insert(number, Known { id, name, tag_sender_mask, visitor, tray, is_asked });
        drop(workers);
        Self(desk, number)
    }

    pub fn describe(&self, name: Option<String>, tag_sender_mask: Option<u64>) {
        if let Some(known) = lock(&self.0.workers).get_mut(&self.1) {
            (known.name, known.tag_sender_mask) = (name, tag_sender_mask);
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if self.0.process.is_current() {
            lock(&self.0.workers).remove(&self.1);
        }
    }
}
