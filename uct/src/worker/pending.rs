//! Operations that wait for room, in one queue per endpoint.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::{IfaceId, state::State};
use crate::{EpId, Iface, Refused};

type Op = Box<dyn FnMut(&mut dyn Iface) -> Result<(), Refused>>;

/// Holds no empty queue.
#[derive(Default)]
pub(super) struct Pending(HashMap<(IfaceId, EpId), VecDeque<Op>>);

impl Pending {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn count(&self, id: IfaceId, ep: EpId) -> usize {
        self.0.get(&(id, ep)).map_or(0, VecDeque::len)
    }

    pub fn push(&mut self, id: IfaceId, ep: EpId, op: Op) {
        self.0.entry((id, ep)).or_default().push_back(op);
    }

    pub fn forget(&mut self, id: IfaceId, ep: EpId) {
        self.0.remove(&(id, ep));
    }

    /// Runs each queue until its endpoint is full, and returns how many operations left.
    pub fn retry(&mut self, state: &mut State) -> usize {
        let mut count = 0;
        self.0.retain(|&(id, _), queue| {
            let Some(iface) = state.iface(id) else { return false };
            while queue.front_mut().is_some_and(|op| op(iface) != Err(Refused::Full)) {
                queue.pop_front();
                count += 1;
            }
            !queue.is_empty()
        });
        count
    }
}
