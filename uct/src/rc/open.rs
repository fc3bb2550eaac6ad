//! Opens an interface, with sizes that the device and the limit on locked memory allow.

use std::{io, sync::Arc};

use ucs::{Error, Result, Settings, Status};

use super::{
    RcIface,
    receive::{FOR_CREDITS, LEAST_BUFFERS, Shared},
    send::{MAX_INLINE, Sender},
    window::Budget,
    wire::{self, BUFFER},
};
use crate::{
    Caps, Cost, Identity, Iface, IfaceAttr, Limits, Medium,
    verbs::{Cq, Events, Link, Pool, Port, Qp, Srq, memlock_remedy, memlock_share, refused, sys},
};

/// Send buffers. Every other size follows from their number.
const SENDS: usize = 128;
pub(super) const LEAST_SENDS: usize = 2;

/// What all queue pairs of an interface have in common.
pub(super) struct Tuning {
    depth: u32,
    inline: u32,
    /// The largest window of an endpoint with receive buffers of its own.
    pub own_window: usize,
    pub reads_served: u8,
    pub reads_issued: u8,
    /// Timeouts and retry counts.
    pub timers: sys::QpAttr,
}

impl Tuning {
    fn new(port: &Port, settings: &Settings, sends: usize) -> Result<Self> {
        let count = |name: &str, count: u8| match count {
            0..=7 => Ok(count),
            _ => Err(Error::new(Status::InvalidSetting, format!("{name}={count} is not valid"))
                .with_remedy("use 0 to 7")),
        };
        let device = &port.hca.attr;
        let most = device.max_qp_wr.max(LEAST_BUFFERS as i32) as usize;
        Ok(Self {
            depth: (2 * sends).max(16).min(most) as u32,
            inline: 0,
            own_window: (sends / 4).min(most - FOR_CREDITS),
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

    pub fn create_qp(
        &self,
        events: &Events,
        cq: &Cq,
        srq: Option<&Srq>,
        receives: usize,
    ) -> Result<Qp> {
        let cap = sys::QpCap {
            max_send_wr: self.depth,
            max_recv_wr: receives as u32,
            max_send_sge: 2,
            max_recv_sge: srq.is_none().into(),
            max_inline_data: self.inline,
        };
        Qp::new(events, sys::QPT_RC, cq, srq, cap).map_err(|error| no_qp(&events.port, error))
    }

    /// Finds the inline limit, which no attribute reports.
    fn probe(&mut self, events: &Events, cq: &Cq, srq: Option<&Srq>) -> Result<()> {
        let mut sizes = [MAX_INLINE as u32, 96, 64, 32, 0].into_iter().peekable();
        while let Some(inline) = sizes.next() {
            self.inline = inline;
            match self.create_qp(events, cq, srq, if srq.is_some() { 0 } else { LEAST_BUFFERS }) {
                Err(error) if error.status() == Status::Unsupported && sizes.peek().is_some() => {}
                result => return result.map(drop),
            }
        }
        Ok(())
    }
}

fn no_qp(port: &Port, error: io::Error) -> Error {
    let (name, limit) = (&port.name, port.hca.attr.max_qp);
    match error.raw_os_error() {
        Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSYS) => {
            Error::new(Status::Unsupported, format!("{name} refuses RC queue pairs: {error}"))
                .with_remedy("use ud_verbs on it")
        }
        _ => {
            refused(format_args!("create a queue pair on {name}, which has at most {limit}"), error)
        }
    }
}

pub(super) fn check(port: &Arc<Port>) -> Result<()> {
    if port.link == Link::Efa {
        let cause = format!("{} is an EFA device, which has no RC", port.name);
        return Err(Error::new(Status::Unsupported, cause).with_remedy("use srd on it"));
    }
    let events = Events::new(port)?;
    let tuning = Tuning::new(port, &Settings::default(), LEAST_SENDS)?;
    tuning.create_qp(&events, &Cq::new(&events, 1)?, None, 1).map(drop)
}

pub(super) fn iface(port: &Arc<Port>, settings: &Settings, _: &Identity) -> Result<Box<dyn Iface>> {
    let mut sends = (memlock_share() / (4 * BUFFER)).clamp(LEAST_SENDS, SENDS);
    loop {
        match with_sends(port, settings, sends) {
            Err(error) if error.status() == Status::NoMemory && sends > LEAST_SENDS => {
                sends = (sends / 4).max(LEAST_SENDS);
            }
            result => return Ok(Box::new(result?)),
        }
    }
}

fn with_sends(port: &Arc<Port>, settings: &Settings, sends: usize) -> Result<RcIface> {
    let (hca, events) = (&port.hca, Events::new(port)?);
    events.listen()?;
    let mut tuning = Tuning::new(port, settings, sends)?;
    let buffers = Pool::new(hca, BUFFER, sends, sends)?;
    let most = hca.attr.max_cqe.max(0) as usize;
    let receives = (4 * sends).min(most / 4);
    let least = if sends == LEAST_SENDS { LEAST_BUFFERS } else { receives };
    let shared = if settings.rc_srq { Shared::new(&events, receives, least)? } else { None };

    // One less than a power of two, to which devices round up after adding one.
    let is_small = shared.is_some() && sends < SENDS;
    let wanted = sends * if is_small { 64 } else { 256 } / if sends < 8 { 4 } else { 1 };
    let cq = Cq::new(&events, (wanted - 1).min(most))?;
    let for_receives = shared.as_ref().map_or(cq.entries() / 8 * 7, Shared::buffers);
    tuning.probe(&events, &cq, shared.as_ref().map(|shared| &shared.srq))?;

    // The usual limit of 8 MiB leaves enough for a window of 30 messages, and is no fault.
    let shortage = (sends < SENDS / 8).then(|| {
        let (name, remedy) = (&port.name, memlock_remedy());
        format!(
            "rc_verbs on {name} is slower with {sends} send buffers instead of {SENDS}; {remedy}"
        )
    });
    Ok(RcIface {
        attr: attributes(port, &cq, tuning.inline as usize),
        eps: Default::default(),
        by_number: Default::default(),
        sender: Sender::new(buffers, sends == SENDS, tuning.inline as usize),
        budget: Budget::new((cq.entries() - for_receives) as u32),
        receive_room: if shared.is_some() { 0 } else { for_receives },
        shared,
        cq,
        polled: Default::default(),
        unread: 0..0,
        pending: vec![],
        slow_path: true,
        events,
        tuning,
        shortage,
        dead: None,
    })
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
        | Caps::BATCH;
    caps.set(Caps::EVENT_RECV | Caps::EVENT_SEND, cq.event_fd().is_some());
    caps.set(Caps::ATOMIC_BASIC, port.hca.attr.atomic_cap != sys::ATOMIC_NONE);
    caps.set(Caps::ATOMIC_CPU, port.hca.attr.atomic_cap == sys::ATOMIC_GLOB);
    // Where little or nothing goes inline, short operations go through a buffer.
    let (short, long) = (inline.max(64), port.attr.max_msg_sz.min(1 << 30) as usize);
    let limits = Limits {
        am_short: short - size_of::<u64>(),
        am_bcopy: BUFFER,
        am_zcopy: BUFFER,
        put_short: short,
        put_bcopy: BUFFER,
        put_zcopy: long,
        get_bcopy: BUFFER,
        get_zcopy: long,
    };
    IfaceAttr {
        medium: Medium::Rdma,
        caps,
        limits,
        cost: Cost::new(900, 75, port.bandwidth_mib_s()),
    }
}
