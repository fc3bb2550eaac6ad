//! Opens an interface, and finds what its queue pairs can be. It keeps nothing of the device.

use std::{io, sync::Arc};

use ucs::{Error, Result, Settings, Status, Timer};

use super::{
    RcIface,
    receive::{FOR_CREDITS, LEAST_BUFFERS},
    send::{MAX_INLINE, Sender},
    window::Budget,
    wire::{self, BUFFER},
};
use crate::{
    Caps, Cost, Identity, Iface, IfaceAttr, Limits, Medium,
    verbs::{
        Cq, Events, Link, Pool, Port, Qp, Scarce, Srq, exhausted, memlock_share, sys,
        with_most_inline,
    },
};

/// How many endpoints at a time have deep queues, which pin up to 128 KiB each.
const DEEP_ENDPOINTS: usize = 512;
/// The send queue of the others. It takes 8 KiB on ConnectX, and 20 KiB on Broadcom and Intel.
pub(super) const SHALLOW: u32 = 12;

/// What all queue pairs of an interface have in common.
pub(super) struct Tuning {
    /// Slots of a deep send queue, and how many endpoints may have one.
    pub depth: u32,
    pub most_deep: usize,
    inline: u32,
    pub wants_srq: bool,
    /// Only a completion of its own would tell whether a put has landed.
    pub signals_puts: bool,
    /// The largest window of an endpoint with receive buffers of its own.
    pub own_window: usize,
    pub reads_served: u8,
    pub reads_issued: u8,
    /// Timeouts and retry counts.
    pub timers: sys::QpAttr,
}

impl Tuning {
    fn new(port: &Port, settings: &Settings) -> Result<Self> {
        let count = |name: &str, count: u8| match count {
            0..=7 => Ok(count),
            _ => Err(Error::new(Status::InvalidSetting, format!("{name}={count} is not valid"))
                .with_remedy("use 0 to 7")),
        };
        let device = &port.hca.attr;
        Ok(Self {
            depth: SHALLOW,
            most_deep: 0,
            inline: 0,
            wants_srq: settings.rc_srq,
            signals_puts: !port.hca.flushes_exactly(),
            own_window: 0,
            reads_served: device.max_qp_rd_atom.clamp(0, 16) as u8,
            reads_issued: device.max_qp_init_rd_atom.clamp(0, 16) as u8,
            timers: sys::QpAttr {
                timeout: wire::timeout_code(settings.rc_timeout),
                retry_cnt: count("UCX_RC_RETRY_COUNT", settings.rc_retry_count)?,
                min_rnr_timer: wire::rnr_code(settings.rc_rnr_timeout),
                rnr_retry: count("UCX_RC_RNR_RETRY_COUNT", settings.rc_rnr_retry_count)?,
                ..Default::default()
            },
        })
    }

    /// Sizes the queue pairs for an interface with so many send buffers.
    pub fn fit(&mut self, port: &Port, sends: usize) {
        let most = (port.hca.attr.max_qp_wr.max(0) as usize).max(SHALLOW as usize);
        let depth = (2 * sends).clamp(SHALLOW as usize, most);
        self.own_window = (sends / 4).min(most - FOR_CREDITS);
        self.most_deep = (memlock_share() / (256 * depth)).min(DEEP_ENDPOINTS);
        self.depth = depth as u32;
    }

    /// A queue pair with that many slots for sends, and for receives if it has no `srq`.
    pub fn create_qp(
        &self,
        (events, cq, srq): (&Events, &Cq, Option<&Srq>),
        sends: u32,
        receives: usize,
    ) -> io::Result<Qp> {
        let cap = sys::QpCap {
            max_send_wr: sends,
            max_recv_wr: receives as u32,
            max_send_sge: events.port.hca.attr.max_sge.clamp(1, 2) as u32,
            max_recv_sge: srq.is_none().into(),
            max_inline_data: self.inline,
        };
        Qp::new(events, sys::QPT_RC, cq, srq, cap)
    }

    /// Makes a queue pair with the first inline limit among `sizes` that works, and destroys it.
    /// Returns its completion queue, released.
    fn probe(&mut self, events: &Events, sizes: &[u32]) -> Result<Cq> {
        let mut cq = Cq::new(events, SHALLOW as usize + LEAST_BUFFERS)?;
        let create = |inline| {
            self.inline = inline;
            self.create_qp((events, &cq, None), SHALLOW, LEAST_BUFFERS)
        };
        with_most_inline(sizes, create).map_err(|error| no_qp(&events.port, error))?;
        cq.release();
        Ok(cq)
    }
}

fn no_qp(port: &Port, error: io::Error) -> Error {
    if let Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSYS) = error.raw_os_error() {
        let cause = format!("{} refuses RC queue pairs: {error}", port.name);
        return Error::new(Status::Unsupported, cause).with_remedy("use ud_verbs on it");
    }
    exhausted(&port.hca, Scarce::QueuePair(SHALLOW as usize), error)
}

pub(super) fn check(port: &Arc<Port>) -> Result<()> {
    if port.link == Link::Efa {
        let cause = format!("{} is an EFA device, which has no RC", port.name);
        return Err(Error::new(Status::Unsupported, cause).with_remedy("use srd on it"));
    }
    Tuning::new(port, &Settings::default())?.probe(&Events::new(port)?, &[]).map(drop)
}

pub(super) fn iface(port: &Arc<Port>, settings: &Settings, _: &Identity) -> Result<Box<dyn Iface>> {
    let (events, mut tuning) = (Events::new(port)?, Tuning::new(port, settings)?);
    let timer = Timer::new()?;
    events.listen()?;
    events.watch(&timer)?;
    let cq = tuning.probe(&events, &[MAX_INLINE as u32, 96, 64, 32])?;
    let (buffers, inline) = (Pool::empty(&port.hca, BUFFER), tuning.inline as usize);
    Ok(Box::new(RcIface {
        attr: attributes(port, &cq, inline),
        eps: Default::default(),
        by_number: Default::default(),
        sender: Sender::new(buffers, inline, port.hca.gathers_inline()),
        budget: Budget::new(0),
        shared: None,
        receive_room: 0,
        deep: 0,
        cq,
        polled: Default::default(),
        unread: 0..0,
        pending: vec![],
        slow_path: true,
        may_be_unused: false,
        neighbours: Default::default(),
        resolving: vec![],
        watched: vec![],
        timer,
        flow: ucs::random()?,
        events,
        tuning,
        shortage: None,
        dead: None,
    }))
}

fn attributes(port: &Port, cq: &Cq, inline: usize) -> IfaceAttr {
    let mut caps = Caps::AM_SHORT
        | Caps::AM_BCOPY
        | Caps::AM_ZCOPY
        | Caps::PUT_SHORT
        | Caps::PUT_BCOPY
        | Caps::PUT_ZCOPY
        | Caps::GET_BCOPY
        | Caps::GET_ZCOPY
        | Caps::CONNECT_TO_EP
        | Caps::CB_SYNC
        | Caps::PUT_THEN_AM
        | Caps::FENCE
        | Caps::SEVER
        | Caps::BATCH;
    caps.set(Caps::EVENT_RECV | Caps::EVENT_SEND, cq.event_fd().is_some());
    caps.set(Caps::ATOMIC_BASIC, port.hca.attr.atomic_cap != sys::ATOMIC_NONE);
    caps.set(Caps::ATOMIC_CPU, port.hca.attr.atomic_cap == sys::ATOMIC_GLOB);
    // Where little or nothing goes inline, short operations go through a buffer.
    let (short, long) = (inline.max(64), port.attr.max_msg_sz.min(1 << 30) as usize);
    let mut limits = Limits {
        am_short: short - size_of::<u64>(),
        am_bcopy: BUFFER,
        am_zcopy: BUFFER,
        put_short: short,
        put_bcopy: BUFFER,
        put_zcopy: long,
        get_bcopy: BUFFER,
        get_zcopy: long,
    };
    if port.hca.attr.max_sge < 2 {
        (caps, limits.am_zcopy) = (caps - Caps::AM_ZCOPY, 0);
    }
    if port.hca.attr.max_qp_init_rd_atom < 1 || port.hca.attr.max_qp_rd_atom < 1 {
        caps -= Caps::GET_BCOPY | Caps::GET_ZCOPY | Caps::ATOMIC_BASIC | Caps::ATOMIC_CPU;
        (limits.get_bcopy, limits.get_zcopy) = (0, 0);
    }
    IfaceAttr {
        medium: Medium::Rdma,
        caps,
        limits,
        cost: Cost::new(900, 75, port.bandwidth_mib_s()),
    }
}
