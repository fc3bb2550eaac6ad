//! Receive queues, a QP's own or shared.

use super::Qp;
use crate::abi::codes::{event, state};
use crate::abi::{Handle, IbvSrq, Public, Sge, Wc};
use crate::adapter::Adapter;
use crate::cq::{Entry, Failure, Slots};
use crate::report::refuse;
use nix::errno::Errno;
use std::collections::VecDeque;

pub struct Receive {
    pub wr_id: u64,
    pub pd: Handle,
    pub list: Vec<Sge>,
}

pub struct ReceiveQueue {
    pub pd: Handle,
    pub max_wr: u32,
    pub max_sge: u32,
    posted: VecDeque<Receive>,
    /// Slots posted whose completions have not been polled.
    used: u32,
}

impl ReceiveQueue {
    pub fn new(pd: Handle, max_wr: u32, max_sge: u32) -> Self {
        Self { pd, max_wr, max_sge, posted: VecDeque::new(), used: 0 }
    }

    pub fn post(&mut self, wr_id: u64, list: &[Sge]) -> Result<(), Errno> {
        if list.len() > self.max_sge as usize {
            return Err(refuse!(
                EINVAL,
                "a receive has {} SGEs; its queue was made for {}",
                list.len(),
                self.max_sge
            ));
        }
        if self.used == self.max_wr {
            return Err(Errno::ENOMEM);
        }
        self.used += 1;
        self.posted.push_back(Receive {
            wr_id,
            pd: self.pd,
            list: list.iter().filter(|sge| sge.length > 0).copied().collect(),
        });
        Ok(())
    }

    pub fn take(&mut self) -> Option<Receive> {
        self.posted.pop_front()
    }

    pub fn put_back(&mut self, receive: Receive) {
        self.posted.push_front(receive);
    }

    pub fn release(&mut self) {
        self.used = self.used.saturating_sub(1);
    }
}

pub struct Srq {
    pub _public: Public<IbvSrq>,
    pub context: Handle,
    pub queue: ReceiveQueue,
    /// Falling below this many receives raises an event, once.
    pub limit: u32,
}

impl Qp {
    pub fn post_receive(
        &mut self,
        adapter: &mut Adapter,
        wr_id: u64,
        list: &[Sge],
    ) -> Result<(), Errno> {
        let number = self.number;
        if self.init.srq.non_null().is_some() {
            return Err(refuse!(
                EINVAL,
                "ibv_post_recv on QP {number:#x}, which takes its receives from an SRQ"
            ));
        }
        if self.state() == state::RESET {
            return Err(refuse!(
                EINVAL,
                "ibv_post_recv on QP {number:#x}, which is still in RESET"
            ));
        }
        if adapter.profile().is_efa() && self.attr.cur_qp_state == state::ERR {
            return Err(Errno::EINVAL);
        }
        self.rq.post(wr_id, list)?;
        if self.state() == state::ERR {
            self.fail(adapter);
        }
        Ok(())
    }

    pub(super) fn take_receive(&mut self, adapter: &mut Adapter) -> Option<Receive> {
        let handle = self.init.srq;
        let Some(srq) = adapter.srqs.get_mut(&handle) else {
            return self.rq.take();
        };
        let receive = srq.queue.take()?;
        if srq.queue.posted.len() < srq.limit as usize {
            srq.limit = 0;
            adapter.raise(self.context, event::SRQ_LIMIT_REACHED, handle);
        }
        Some(receive)
    }

    pub(super) fn complete_receive(&self, adapter: &mut Adapter, wc: Wc, solicited: bool) {
        let slots = self.init.srq.non_null().map_or(Slots::Receive, Slots::Shared);
        adapter.complete(
            self.init.recv_cq,
            Entry { wc, qp: self.public.handle(), slots },
            solicited,
        );
    }

    pub(super) fn fail_receive(&self, adapter: &mut Adapter, receive: &Receive, failure: Failure) {
        let wc = failure.completion(receive.wr_id, self.number, adapter.profile().is_efa());
        self.complete_receive(adapter, wc, false);
    }
}
