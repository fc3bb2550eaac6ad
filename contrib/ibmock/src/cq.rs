//! Completion queues and their channels.

use crate::abi::codes::{event, status};
use crate::abi::{Handle, IbvCompChannel, IbvCq, Public, Wc};
use crate::adapter::Adapter;
use crate::events::EventQueue;
use crate::report::misuse;
use std::collections::VecDeque;

pub struct Channel {
    pub _public: Public<IbvCompChannel>,
    pub context: Handle,
    pub events: EventQueue<Handle>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Armed {
    No,
    Solicited,
    All,
}

/// The queue slots that a completion gives back. As with real providers, that happens when it is polled.
#[derive(Clone, Copy)]
pub enum Slots {
    Send(u32),
    Receive,
    Shared(Handle),
}

pub struct Entry {
    pub wc: Wc,
    pub qp: Handle,
    pub slots: Slots,
}

pub struct Cq {
    pub public: Public<IbvCq>,
    pub context: Handle,
    pub channel: Handle,
    pub capacity: usize,
    pub entries: VecDeque<Entry>,
    pub armed: Armed,
    pub overrun: bool,
}

/// A status, and the vendor code that EFA gives with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Failure(pub u32, pub u32);

impl Failure {
    pub const FLUSHED: Self = Self(status::WR_FLUSH_ERR, 1);
    pub const BAD_AH: Self = Self(status::LOC_QP_OP_ERR, 4);
    pub const BAD_LKEY: Self = Self(status::LOC_PROT_ERR, 5);
    pub const TOO_LONG: Self = Self(status::LOC_LEN_ERR, 6);
    pub const REMOTE_ACCESS: Self = Self(status::REM_ACCESS_ERR, 7);
    pub const NO_SUCH_QP: Self = Self(status::REM_INV_RD_REQ_ERR, 9);
    pub const NOT_READY: Self = Self(status::RNR_RETRY_EXC_ERR, 10);
    pub const REMOTE_INVALID: Self = Self(status::REM_INV_REQ_ERR, 11);
    pub const WENT_SILENT: Self = Self(status::RESP_TIMEOUT_ERR, 13);
    pub const REMOTE_UNABLE: Self = Self(status::REM_OP_ERR, 14);
    pub const NEVER_ANSWERED: Self = Self(status::RESP_TIMEOUT_ERR, 15);
    pub const RETRIES_EXCEEDED: Self = Self(status::RETRY_EXC_ERR, 0);

    pub fn is_local(self) -> bool {
        [Self::BAD_AH, Self::BAD_LKEY, Self::TOO_LONG].contains(&self)
    }

    /// The completion, with junk in the fields that a failure leaves undefined.
    pub fn completion(self, wr_id: u64, qp_num: u32, efa: bool) -> Wc {
        const JUNK: u32 = 0x5a5a_5a5a;
        let vendor_err = if efa { self.1 } else { 0 };
        Wc {
            wr_id,
            status: self.0,
            vendor_err,
            qp_num,
            opcode: JUNK,
            byte_len: JUNK,
            imm_data: JUNK,
            src_qp: JUNK,
            ..Wc::default()
        }
    }
}

impl Adapter {
    pub fn complete(&mut self, handle: Handle, entry: Entry, solicited: bool) {
        let Some(cq) = self.cqs.get_mut(&handle).filter(|cq| !cq.overrun) else {
            return;
        };
        if cq.entries.len() == cq.capacity {
            misuse!(
                "CQ overrun: a completion of QP {:#x} found all {} entries in use",
                entry.wc.qp_num,
                cq.capacity
            );
            cq.overrun = true;
            let context = cq.context;
            return self.raise(context, event::CQ_ERR, handle);
        }
        let needed = if solicited || entry.wc.status != status::SUCCESS {
            Armed::Solicited
        } else {
            Armed::All
        };
        cq.entries.push_back(entry);
        if cq.armed >= needed
            && let Some(channel) = self.channels.get_mut(&cq.channel)
        {
            cq.armed = Armed::No;
            channel.events.push(handle);
        }
    }
}
