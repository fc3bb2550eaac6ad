//! What becomes of a request once it is answered, or cannot be: another try, or a completion.

use super::send_queue::{SendQueue, Work};
use super::{Data, Qp};
use crate::abi::codes::wc;
use crate::abi::{Handle, Wc};
use crate::adapter::Adapter;
use crate::counts::{self, Event};
use crate::cq::{Entry, Failure, Slots};
use crate::model::Stage;
use crate::wire::{Header, Op, Transport, Verdict};
use std::time::{Duration, Instant};

/// The `rnr_retry` that never gives up.
pub const UNLIMITED: u8 = 7;

/// Caps on the wait between tries, so that tests need not sit out real timeouts: for a peer known to be gone, and for
/// one that may yet answer.
const GONE_DELAY: Duration = Duration::from_millis(10);
const SILENCE_DELAY: Duration = Duration::from_millis(250);
const SRD_TRIES: u32 = 3;

impl Qp {
    /// Returns whether there is more to send.
    pub fn take_answer(&mut self, adapter: &mut Adapter, answer: &Header, payload: &[u8]) -> bool {
        let serial = answer.serial;
        if adapter.is_dead(self.context) {
            return false;
        }
        let Some(work) =
            self.sq.unfinished(serial).filter(|work| work.header.attempt == answer.attempt)
        else {
            return false;
        };
        if adapter.settings.faults(self.device).acks_lost {
            // No responder here knows a second copy, so none may reach it.
            work.progress.lost = true;
            self.refused(adapter, serial, Verdict::Silence, 0);
            return true;
        }
        let node = work.node;
        match (answer.verdict, &work.data) {
            (Verdict::Accepted, Data::List(list))
                if !payload.is_empty()
                    && adapter
                        .memory
                        .scatter(self.pd, list, answer.offset as usize, payload)
                        .is_err() =>
            {
                self.finish(adapter, serial, Err(Failure::BAD_LKEY));
            }
            (Verdict::Accepted, _) if answer.is_last() && work.progress.stage != Stage::Free => {
                work.progress.stage = Stage::Accepted
            }
            (Verdict::Accepted, _) if answer.is_last() => self.finish(adapter, serial, Ok(())),
            (Verdict::Accepted, _) => {}
            (verdict, _) => self.refused(adapter, serial, verdict, answer.rnr_timer),
        }
        if self.transport == Transport::Srd && answer.verdict != Verdict::Silence {
            self.sq.answered.insert(node);
        }
        !self.sq.ready.is_empty() || answer.verdict != Verdict::Accepted
    }

    /// The connection to `node` has closed, so what was sent there gets no answer. Attempts after `written` never left,
    /// and may be meant for a process that has opened its devices anew.
    pub fn lose_node(&mut self, adapter: &mut Adapter, node: u16, written: u64) {
        if adapter.is_dead(self.context) {
            return;
        }
        let sent = self.sq.serials(|work| work.node == node && work.header.attempt != 0);
        for &serial in
            sent.iter().take(if self.transport == Transport::Rc { 1 } else { usize::MAX })
        {
            match self.sq.unfinished(serial) {
                Some(work) if self.transport == Transport::Srd && work.header.attempt > written => {
                    self.sq.retry(serial, Instant::now() + GONE_DELAY)
                }
                _ => self.refused(adapter, serial, Verdict::Gone, 0),
            }
        }
    }

    /// Fails the unfinished requests that use an address handle, and returns whether there were any.
    pub fn lose_ah(&mut self, adapter: &mut Adapter, ah: Handle) -> bool {
        let users = self.sq.serials(|work| work.ah == ah);
        users.iter().for_each(|&serial| self.finish(adapter, serial, Err(Failure::BAD_AH)));
        !users.is_empty()
    }

    /// Schedules another try, or fails the request.
    pub(super) fn refused(
        &mut self,
        adapter: &mut Adapter,
        serial: u64,
        verdict: Verdict,
        rnr_timer: u8,
    ) {
        let (attr, rc) = (&self.attr, self.transport == Transport::Rc);
        let Some(work) = self.sq.unfinished(serial) else {
            return;
        };
        counts::add(Event::Refusal, self.device, 1);
        let (progress, node) = (&mut work.progress, work.node);
        let delay = match verdict {
            Verdict::NotReady => {
                progress.not_ready += 1;
                let allowed =
                    attr.rnr_retry == UNLIMITED || progress.not_ready <= attr.rnr_retry.into();
                // Backing off keeps a sender that waits for ever from spinning.
                let back_off = Duration::from_micros(50 << progress.not_ready.min(8));
                allowed
                    .then(|| if rc { back_off.max(rnr_delay(rnr_timer)) } else { back_off })
                    .ok_or(Failure::NOT_READY)
            }
            Verdict::Silence | Verdict::Gone if rc => {
                progress.unanswered += 1;
                let cap = if verdict == Verdict::Gone { GONE_DELAY } else { SILENCE_DELAY };
                match attr.timeout {
                    0 => Ok(SILENCE_DELAY),
                    _ if progress.unanswered > attr.retry_cnt.into() => {
                        Err(Failure::RETRIES_EXCEEDED)
                    }
                    exponent => Ok(cap.min(Duration::from_nanos(4096 << exponent))),
                }
            }
            Verdict::Silence => {
                progress.unanswered += 1;
                if progress.unanswered < SRD_TRIES {
                    Ok(SILENCE_DELAY)
                } else if self.sq.answered.contains(&node) {
                    Err(Failure::WENT_SILENT)
                } else {
                    Err(Failure::NEVER_ANSWERED)
                }
            }
            Verdict::Gone => Err(Failure::NO_SUCH_QP),
            Verdict::BadAccess => Err(Failure::REMOTE_ACCESS),
            Verdict::Unable => Err(Failure::REMOTE_UNABLE),
            Verdict::BadRequest | Verdict::Request | Verdict::Accepted => {
                Err(Failure::REMOTE_INVALID)
            }
        };
        let sq = &mut self.sq;
        match delay {
            Err(failure) => self.finish(adapter, serial, Err(failure)),
            Ok(delay) if rc => {
                sq.work.iter_mut().for_each(Work::restart);
                sq.ready = sq.work.iter().map(|work| work.header.serial).collect();
                sq.resume = Some(Instant::now() + delay);
            }
            Ok(delay) => sq.retry(serial, Instant::now() + delay),
        }
    }

    /// EFA reports a request as soon as it finishes. Other devices report in posting order.
    pub fn finish(&mut self, adapter: &mut Adapter, serial: u64, outcome: Result<(), Failure>) {
        let Some(work) = self.sq.unfinished(serial) else {
            return;
        };
        work.progress.outcome = Some(outcome);
        let efa = adapter.profile().is_efa();
        let mut fatal = efa && outcome.is_err_and(Failure::is_local);
        if efa {
            self.report(adapter, (serial - self.sq.head) as usize, outcome);
        }
        while !fatal
            && let Some(outcome) = self.sq.work.front().and_then(|work| work.progress.outcome)
        {
            if !efa {
                self.report(adapter, 0, outcome);
                fatal = outcome.is_err();
            }
            self.sq.work.pop_front();
            self.sq.head += 1;
        }
        if fatal {
            self.fail(adapter);
        }
    }

    fn report(&mut self, adapter: &mut Adapter, index: usize, outcome: Result<(), Failure>) {
        let (work, efa) = (&self.sq.work[index], adapter.profile().is_efa());
        let opcode = match work.header.op {
            Op::Send => wc::SEND,
            Op::Write => wc::RDMA_WRITE,
            Op::Read if efa => wc::SEND,
            Op::Read => wc::RDMA_READ,
            Op::CompareSwap => wc::COMP_SWAP,
            Op::FetchAdd => wc::FETCH_ADD,
        };
        let byte_len = if work.header.op.fetches() && !efa { work.header.total } else { 0 };
        let wc = match outcome {
            Ok(()) if !work.signaled => return self.sq.unreported.push(work.wr_id),
            Ok(()) => {
                Wc { wr_id: work.wr_id, opcode, byte_len, qp_num: self.number, ..Wc::default() }
            }
            Err(failure) => failure.completion(work.wr_id, self.number, efa),
        };
        if outcome.is_err() {
            self.flush_unreported(adapter);
        }
        let slots = Slots::Send(1 + self.sq.unreported.drain(..).len() as u32);
        adapter.complete(self.init.send_cq, Entry { wc, qp: self.public.handle(), slots }, false);
    }

    /// `bnxt_re_poll_flush_wcs` and `irdma_uk_cq_poll_cmpl` in rdma-core flush all that no completion has covered.
    fn flush_unreported(&mut self, adapter: &mut Adapter) {
        if matches!(adapter.profile().driver, "bnxt_en" | "ice") {
            for wr_id in std::mem::take(&mut self.sq.unreported) {
                let wc = Failure::FLUSHED.completion(wr_id, self.number, false);
                let entry = Entry { wc, qp: self.public.handle(), slots: Slots::Send(1) };
                adapter.complete(self.init.send_cq, entry, false);
            }
        }
    }

    pub(super) fn flush_sends(&mut self, adapter: &mut Adapter) {
        self.flush_unreported(adapter);
        let efa = adapter.profile().is_efa();
        for index in 0..self.sq.work.len() {
            if !efa || self.sq.work[index].progress.outcome.is_none() {
                self.report(adapter, index, Err(Failure::FLUSHED));
            }
        }
        self.sq = SendQueue {
            head: self.sq.head + self.sq.work.len() as u64,
            used: self.sq.used,
            ..SendQueue::default()
        };
    }
}

/// The wait that a `min_rnr_timer` stands for: 10, 20, 30, 40, 60, 80, 120 microseconds and so on, with 0 the longest.
fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(match u64::from(code & 31) {
        0 => 655_360,
        1 => 10,
        code => (20 + code % 2 * 10) << (code / 2 - 1),
    })
}
