//! A worker's copies between its GPU memory and that of local peers. Each ends like a transport's
//! token. Those that are posted while others run wait for the next poll, and then start as a batch.

use std::{collections::VecDeque, sync::Arc};

use ucs::Result;
use uct::gpu::{Gpus, Import, Owner, Pending, Queue, Transfer};

use super::OpId;
use crate::memory::PeerCopy;

/// A batch starts when it has this many copies, or bytes: the device should not wait for more.
const BATCH_COPIES: usize = 256;
const BATCH_BYTES: usize = 4 << 20;

/// For each copy, its operation and the memory that it needs.
type Holders = Vec<(OpId, Arc<Import>)>;

struct Batch {
    owner: Owner,
    transfers: Vec<Transfer>,
    holders: Holders,
    bytes: usize,
}

/// Dropping it waits for those that have started, and drops the others.
pub struct Copies {
    open: Option<Batch>,
    started: VecDeque<(Result<Pending>, Holders)>,
    gpus: Arc<Gpus>,
}

impl Copies {
    pub fn new(gpus: &Arc<Gpus>) -> Self {
        Self { open: None, started: VecDeque::new(), gpus: Arc::clone(gpus) }
    }

    /// No batch is open without one that has started.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.started.is_empty()
    }

    /// The operation must count each as a token.
    pub(super) fn post(&mut self, id: OpId, copies: Vec<PeerCopy>) {
        // Nothing keeps our own process's memory for a later start.
        let is_in_place = copies.iter().any(|it| it.import.is_in_place());
        for PeerCopy { owner, transfer, import } in copies {
            if self.open.as_ref().is_some_and(|batch| batch.owner != owner) {
                self.start();
            }
            let (transfers, holders, bytes) = Default::default();
            let batch = self.open.get_or_insert(Batch { owner, transfers, holders, bytes });
            batch.transfers.push(transfer);
            batch.holders.push((id, import));
            batch.bytes += transfer.len;
            if batch.transfers.len() >= BATCH_COPIES || batch.bytes >= BATCH_BYTES {
                self.start();
            }
        }
        if self.is_idle() || is_in_place {
            self.start();
        }
    }

    #[allow(unsafe_code)]
    fn start(&mut self) {
        if let Some(Batch { owner, transfers, holders, .. }) = self.open.take() {
            // SAFETY: an operation keeps its buffer until its tokens are back, and the holders
            // keep the peer's memory mapped.
            let pending = unsafe { self.gpus.start(owner, Queue::Peer, &transfers) };
            self.started.push_back((pending, holders));
        }
    }

    /// Starts what waits. If the oldest batch has ended, gives its outcome, and an operation for
    /// each of its copies.
    pub fn poll(&mut self) -> Option<(Result<()>, impl Iterator<Item = OpId> + use<>)> {
        self.start();
        let result = match &mut self.started.front_mut()?.0 {
            Ok(pending) => pending.poll()?,
            Err(error) => Err(error.clone()),
        };
        Some((result, self.started.pop_front()?.1.into_iter().map(|(id, _)| id)))
    }

    /// Gives up all of them, for a worker that ends every operation. No buffer is touched afterwards.
    pub fn abandon(&mut self) {
        self.open = None;
        self.started.clear();
    }
}
