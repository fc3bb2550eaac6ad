//! `ibv_modify_qp`: which attributes each change of state takes, and their ranges.

use super::Qp;
use crate::abi::QpAttr;
use crate::abi::codes::efa_cap;
use crate::abi::codes::mask::*;
use crate::abi::codes::state::{ERR, INIT, RESET, RTR, RTS};
use crate::adapter::Adapter;
use crate::report::refuse;
use crate::wire::Transport::{self, Rc, Srd};
use nix::errno::Errno;

/// The required and the optional attributes of a change, if it is allowed at all.
fn attributes(transport: Transport, from: u32, to: u32) -> Option<(u32, u32)> {
    let guard = if transport == Rc { ACCESS_FLAGS } else { QKEY };
    Some(match (from, to, transport) {
        (_, RESET, _) | (INIT.., ERR, _) => (0, 0),
        (RESET, INIT, _) => (PKEY_INDEX | PORT | guard, 0),
        (INIT, INIT, _) => (0, PKEY_INDEX | PORT | guard),
        (INIT, RTR, Rc) => (
            AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            PKEY_INDEX | guard,
        ),
        (INIT, RTR, _) => (0, PKEY_INDEX | guard),
        (RTR, RTS, Rc) => (
            SQ_PSN | MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY | TIMEOUT,
            CUR_STATE | MIN_RNR_TIMER | guard,
        ),
        (RTR, RTS, Srd) => (SQ_PSN, CUR_STATE | RNR_RETRY | guard),
        (RTR, RTS, _) => (SQ_PSN, CUR_STATE | guard),
        (RTS, RTS, Rc) => (0, CUR_STATE | MIN_RNR_TIMER | guard),
        (RTS, RTS, _) => (0, CUR_STATE | guard),
        _ => return None,
    })
}

fn state_name(state: u32) -> &'static str {
    ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"].get(state as usize).unwrap_or(&"no state")
}

impl Qp {
    /// Changes nothing if it fails.
    pub fn modify(
        &mut self,
        adapter: &mut Adapter,
        given: &QpAttr,
        mask: u32,
    ) -> Result<(), Errno> {
        adapter.device_of(self.context)?;
        let (profile, number, from) = (adapter.profile(), self.number, self.state());
        let to = if mask & STATE != 0 { given.qp_state } else { from };
        let change = format!(
            "ibv_modify_qp of QP {number:#x} from {} to {}",
            state_name(from),
            state_name(to)
        );
        let Some((required, optional)) = attributes(self.transport, from, to) else {
            // A QP can fail at any moment, so its owner is not to blame for missing that.
            return Err(if from == ERR {
                Errno::EINVAL
            } else {
                refuse!(EINVAL, "{change}: there is no such transition")
            });
        };
        let (missing, extra) = (required & !mask, mask & !(required | optional | STATE));
        if missing | extra != 0 {
            return Err(refuse!(
                EINVAL,
                "{change}: the mask lacks the bits {missing:#x} and must not have {extra:#x}"
            ));
        }
        if self.transport == Srd && mask & RNR_RETRY != 0 && !profile.has(efa_cap::RNR_RETRY) {
            return Err(Errno::EOPNOTSUPP);
        }
        let mut attr = self.attr;
        macro_rules! take {
            ($($bit:ident $field:ident $range:expr;)*) => {$(
                if mask & $bit != 0 {
                    if !$range.contains(&given.$field) {
                        return Err(refuse!(EINVAL, "{change}: {} is {}, outside {:?}", stringify!($field), given.$field, $range));
                    }
                    attr.$field = given.$field;
                }
            )*};
        }
        take! {
            PKEY_INDEX pkey_index 0..=0;
            PORT port_num 1..=1;
            QKEY qkey 0..=0x7fff_ffff;
            ACCESS_FLAGS qp_access_flags 0..=u32::MAX;
            PATH_MTU path_mtu 1..=adapter.settings.mtu(self.device);
            DEST_QPN dest_qp_num 0..=0xff_ffff;
            RQ_PSN rq_psn 0..=u32::MAX;
            SQ_PSN sq_psn 0..=u32::MAX;
            MAX_DEST_RD_ATOMIC max_dest_rd_atomic 0..=profile.max_rd_atomic;
            MAX_QP_RD_ATOMIC max_rd_atomic 0..=profile.max_rd_atomic;
            MIN_RNR_TIMER min_rnr_timer 0..=31;
            TIMEOUT timeout 0..=31;
            RETRY_CNT retry_cnt 0..=7;
            RNR_RETRY rnr_retry 0..=7;
        }
        if mask & AV != 0 {
            self.route = adapter.route(self.device, &given.ah_attr)?;
            attr.ah_attr = given.ah_attr;
        }
        if self.transport == Srd && from == RTR && mask & RNR_RETRY == 0 {
            attr.rnr_retry = super::outcome::UNLIMITED;
        }
        self.attr = attr;
        match to {
            RESET => self.reset(adapter),
            ERR => self.fail(adapter),
            _ => self.attr.qp_state = to,
        }
        self.publish_state();
        Ok(())
    }

    /// As with the real library, `ibv_qp.state` changes only when the QP is modified or queried.
    pub fn publish_state(&mut self) {
        let state = self.state();
        self.attr.cur_qp_state = state;
        self.public.with(|qp| qp.base.state = state);
    }
}
