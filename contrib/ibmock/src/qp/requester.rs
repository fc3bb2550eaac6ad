//! The sending half of a QP: turning work into packets, retrying, and completing.
//!
//! RC sends in order, and after a refusal goes back to its oldest request. UD and SRD treat each request by itself.

use super::{Data, Qp};
use crate::abi::codes::{access, event, state, wc};
use crate::abi::{Handle, Wc};
use crate::adapter::Adapter;
use crate::cq::{Entry, Failure, Slots};
use crate::profile::mtu_bytes;
use crate::report::misuse;
use crate::wire::{FRAGMENT, Header, Op, Transport, Verdict};
use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// The `rnr_retry` that never gives up.
pub const UNLIMITED: u8 = 7;

/// A reordered request waits for up to this many later ones, but no longer than this.
const OVERTAKERS: u64 = 8;
const REORDER_DELAY: Duration = Duration::from_millis(1);

/// Caps on the wait between tries, so that tests need not sit out real timeouts: for a peer known to be gone, and for
/// one that may yet answer.
const GONE_DELAY: Duration = Duration::from_millis(10);
const SILENCE_DELAY: Duration = Duration::from_millis(250);
const SRD_TRIES: u32 = 3;

/// UD packets are lost once this much waits for a peer that has stopped reading.
const UD_BACKLOG: usize = 16 << 20;

pub struct Work {
    pub wr_id: u64,
    /// Of the next fragment. Its `attempt` is 0 until the first one leaves.
    pub header: Header,
    pub node: u16,
    pub ah: Handle,
    pub data: Data,
    pub signaled: bool,
    pub fenced: bool,
    /// Of the buffers when they were posted.
    pub fingerprint: Option<u64>,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    /// The dice have been thrown for it.
    judged: bool,
    lost: bool,
    doubled: bool,
    not_ready: u32,
    unanswered: u32,
    outcome: Option<Result<(), Failure>>,
}

struct Held {
    serial: u64,
    overtakers: u64,
    until: Instant,
}

#[derive(Default)]
pub struct SendQueue {
    /// Unfinished work, and finished work behind it. The first has the serial number `head`.
    work: VecDeque<Work>,
    head: u64,
    /// What is left to send, in order.
    ready: VecDeque<u64>,
    /// Datagrams held back, and SRD requests waiting for another try.
    reordered: Vec<Held>,
    retries: BTreeSet<(Instant, u64)>,
    /// When RC tries again.
    resume: Option<Instant>,
    /// Slots that no polled completion has given back.
    pub used: u32,
    /// Finished unsignalled requests, whose slots go with the next completion.
    unreported: u32,
    /// Nodes that have ever answered.
    answered: BTreeSet<u16>,
}

/// What a QP with more to send waits for, besides answers.
#[derive(Default)]
pub struct Pause {
    pub congested: bool,
    pub until: Option<Instant>,
}

enum Step {
    Sent,
    Congested,
    Refused(Verdict),
    Failed(Failure),
}

impl SendQueue {
    pub fn release(&mut self, slots: u32) {
        self.used = self.used.saturating_sub(slots);
    }

    fn unfinished(&mut self, serial: u64) -> Option<&mut Work> {
        self.work
            .get_mut(serial.checked_sub(self.head)? as usize)
            .filter(|work| work.progress.outcome.is_none())
    }

    fn serials(&self, wanted: impl Fn(&Work) -> bool) -> Vec<u64> {
        self.work
            .iter()
            .filter(|work| work.progress.outcome.is_none() && wanted(work))
            .map(|work| work.header.serial)
            .collect()
    }
}

impl Work {
    fn restart(&mut self) {
        (self.header.attempt, self.header.offset) = (0, 0);
    }
}

impl Qp {
    pub fn enqueue(&mut self, adapter: &mut Adapter, mut work: Work) {
        work.header.serial = self.sq.head + self.sq.work.len() as u64;
        if self.transport == Transport::Rc {
            work.header.ticket = self.attr.sq_psn.wrapping_add(work.header.serial as u32);
        }
        self.sq.ready.push_back(work.header.serial);
        self.sq.work.push_back(work);
        self.sq.used += 1;
        adapter.count_send();
        if self.state() == state::ERR {
            self.flush_sends(adapter);
        }
    }

    pub fn transmit(&mut self, adapter: &mut Adapter) -> Pause {
        let now = Instant::now();
        if self.transport == Transport::Rc {
            self.transmit_in_order(adapter, now)
        } else {
            self.transmit_datagrams(adapter, now)
        }
    }

    fn transmit_in_order(&mut self, adapter: &mut Adapter, now: Instant) -> Pause {
        self.sq.resume.take_if(|time| *time <= now);
        while self.sq.resume.is_none()
            && let Some(&serial) = self.sq.ready.front()
        {
            // A request that has failed stops the queue until those ahead of it finish.
            let Some(fenced) = self.sq.unfinished(serial).map(|work| work.fenced) else {
                break;
            };
            if fenced
                && self
                    .sq
                    .work
                    .iter()
                    .take((serial - self.sq.head) as usize)
                    .any(|work| work.header.op.fetches())
            {
                break;
            }
            self.judge(adapter, serial, now);
            match self.send(adapter, serial) {
                Step::Sent => drop(self.sq.ready.pop_front()),
                Step::Congested => {
                    return Pause { congested: true, until: None };
                }
                Step::Failed(failure) => self.finish(adapter, serial, Err(failure)),
                Step::Refused(verdict) if serial == self.sq.head => {
                    self.refused(adapter, serial, verdict, 0)
                }
                Step::Refused(_) => break,
            }
        }
        Pause { congested: false, until: self.sq.resume }
    }

    fn transmit_datagrams(&mut self, adapter: &mut Adapter, now: Instant) -> Pause {
        let sq = &mut self.sq;
        sq.ready
            .extend(sq.reordered.extract_if(.., |held| held.until <= now).map(|held| held.serial));
        sq.ready
            .extend(sq.retries.extract_if(..=(now, u64::MAX), |_| true).map(|(_, serial)| serial));
        let mut waiting = VecDeque::new();
        while let Some(serial) = self.sq.ready.pop_front() {
            if self.judge(adapter, serial, now) {
                continue;
            }
            match self.send(adapter, serial) {
                Step::Congested => {
                    waiting.push_back(serial);
                    continue;
                }
                Step::Failed(failure) => self.finish(adapter, serial, Err(failure)),
                _ if self.transport == Transport::Ud => self.finish(adapter, serial, Ok(())),
                Step::Refused(verdict) => self.refused(adapter, serial, verdict, 0),
                Step::Sent => {}
            }
            let sq = &mut self.sq;
            sq.reordered.iter_mut().for_each(|held| held.overtakers -= 1);
            for held in sq.reordered.extract_if(.., |held| held.overtakers == 0) {
                sq.ready.push_front(held.serial);
            }
        }
        let congested = !waiting.is_empty();
        self.sq.ready.append(&mut waiting);
        let until = self
            .sq
            .reordered
            .iter()
            .map(|held| held.until)
            .chain(self.sq.retries.first().map(|retry| retry.0))
            .min();
        Pause { congested, until }
    }

    /// Throws the dice for a request, once and in posting order. Returns whether it is now held back.
    fn judge(&mut self, adapter: &mut Adapter, serial: u64, now: Instant) -> bool {
        let Some(work) = self.sq.unfinished(serial).filter(|work| !work.progress.judged) else {
            return false;
        };
        let (faults, dice) = (adapter.settings.faults(self.device), &mut self.send_dice);
        work.progress.judged = true;
        if dice.chance(faults.qp_error) {
            self.raise(adapter, event::QP_FATAL);
            self.fail(adapter);
            return false;
        }
        if self.transport == Transport::Ud {
            (work.progress.lost, work.progress.doubled) =
                (dice.chance(faults.loss), dice.chance(faults.dup));
        }
        let held = self.transport != Transport::Rc && dice.chance(faults.reorder);
        if held {
            self.sq.reordered.push(Held {
                serial,
                overtakers: 1 + dice.roll() % OVERTAKERS,
                until: now + REORDER_DELAY,
            });
        }
        held
    }

    /// Emits as many fragments of a request as its connection has room for. Only now are its buffers read.
    fn send(&mut self, adapter: &mut Adapter, serial: u64) -> Step {
        let (profile, number) = (adapter.profile(), self.number);
        let Some(work) = self.sq.unfinished(serial) else {
            return Step::Sent;
        };
        let (op, header) = (work.header.op, &mut work.header);
        let limit = match (self.transport, op) {
            (Transport::Ud, _) => mtu_bytes(profile.mtu),
            (_, Op::Send) => profile.max_message,
            _ => profile.max_rdma,
        };
        if header.total > limit {
            misuse!(
                "a {op:?} of {} bytes on QP {number:#x} exceeds the device's limit of {limit}",
                header.total
            );
            return Step::Failed(Failure::TOO_LONG);
        }
        let needs = if op.fetches() { access::LOCAL_WRITE } else { 0 };
        if let Data::List(list) = &work.data
            && adapter.memory.local(self.pd, list, needs, 0, 0, drop).is_err()
        {
            return Step::Failed(Failure::BAD_LKEY);
        }
        if work.progress.lost || !adapter.settings.faults(self.device).passes(self.transport) {
            return Step::Refused(Verdict::Silence);
        }
        let Some(connection) = adapter.fabric.towards(work.node) else {
            return Step::Refused(Verdict::Gone);
        };
        if self.transport == Transport::Ud && connection.output.len() > UD_BACKLOG {
            return Step::Refused(Verdict::Silence);
        }
        loop {
            if self.transport != Transport::Ud && connection.is_congested() {
                return Step::Congested;
            }
            if header.attempt == 0 {
                adapter.last_attempt += 1;
                header.attempt = adapter.last_attempt;
            }
            header.len = FRAGMENT.min(header.total - header.offset);
            header.payload = if op.fetches() { 0 } else { header.len };
            let output = &mut connection.output;
            let start = output.len();
            output.extend_from_slice(header.as_bytes());
            match &work.data {
                Data::Inline(bytes) => output.extend_from_slice(bytes),
                Data::List(list) => {
                    let (offset, len) = (header.offset as usize, header.payload as usize);
                    if adapter
                        .memory
                        .local(self.pd, list, needs, offset, len, |span| span.append_to(output))
                        .is_err()
                    {
                        output.truncate(start);
                        return Step::Failed(Failure::BAD_LKEY);
                    }
                    if header.is_last()
                        && work.fingerprint.is_some()
                        && work.fingerprint != adapter.memory.fingerprint(self.pd, list)
                    {
                        misuse!(
                            "buffer changed in flight: the {op:?} of {} bytes with wr_id {:#x} on QP {number:#x}",
                            header.total,
                            work.wr_id
                        );
                        work.fingerprint = None;
                    }
                }
            }
            if work.progress.doubled {
                output.extend_from_within(start..);
            }
            if op == Op::Read {
                connection.awaited += header.len as usize;
            }
            if header.is_last() {
                return Step::Sent;
            }
            header.offset += header.len;
        }
    }

    /// Returns whether there is more to send.
    pub fn take_answer(&mut self, adapter: &mut Adapter, answer: &Header, payload: &[u8]) -> bool {
        let serial = answer.serial;
        let Some(work) =
            self.sq.unfinished(serial).filter(|work| work.header.attempt == answer.attempt)
        else {
            return false;
        };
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
            (Verdict::Accepted, _) if answer.is_last() => self.finish(adapter, serial, Ok(())),
            (Verdict::Accepted, _) => {}
            (verdict, _) => self.refused(adapter, serial, verdict, answer.rnr_timer),
        }
        if self.transport == Transport::Srd && answer.verdict != Verdict::Silence {
            self.sq.answered.insert(node);
        }
        !self.sq.ready.is_empty() || answer.verdict != Verdict::Accepted
    }

    /// The connection to `node` has closed, so what was sent there gets no answer.
    pub fn lose_node(&mut self, adapter: &mut Adapter, node: u16) {
        let sent = self.sq.serials(|work| work.node == node && work.header.attempt != 0);
        for &serial in
            sent.iter().take(if self.transport == Transport::Rc { 1 } else { usize::MAX })
        {
            self.refused(adapter, serial, Verdict::Gone, 0);
        }
    }

    /// Fails the unfinished requests that use an address handle, and returns whether there were any.
    pub fn lose_ah(&mut self, adapter: &mut Adapter, ah: Handle) -> bool {
        let users = self.sq.serials(|work| work.ah == ah);
        users.iter().for_each(|&serial| self.finish(adapter, serial, Err(Failure::BAD_AH)));
        !users.is_empty()
    }

    /// Schedules another try, or fails the request.
    fn refused(&mut self, adapter: &mut Adapter, serial: u64, verdict: Verdict, rnr_timer: u8) {
        let (attr, rc) = (&self.attr, self.transport == Transport::Rc);
        let Some(work) = self.sq.unfinished(serial) else {
            return;
        };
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
            Ok(delay) => {
                sq.unfinished(serial).into_iter().for_each(Work::restart);
                sq.ready.retain(|&other| other != serial);
                sq.retries.insert((Instant::now() + delay, serial));
            }
        }
    }

    /// EFA reports a request as soon as it finishes. Other devices report in posting order.
    fn finish(&mut self, adapter: &mut Adapter, serial: u64, outcome: Result<(), Failure>) {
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
        self.sq.unreported += 1;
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
            Ok(()) if !work.signaled => return,
            Ok(()) => {
                Wc { wr_id: work.wr_id, opcode, byte_len, qp_num: self.number, ..Wc::default() }
            }
            Err(failure) => failure.completion(work.wr_id, self.number, efa),
        };
        let slots = Slots::Send(std::mem::take(&mut self.sq.unreported));
        adapter.complete(self.init.send_cq, Entry { wc, qp: self.public.handle(), slots }, false);
    }

    pub(super) fn flush_sends(&mut self, adapter: &mut Adapter) {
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
