//! The sending half of a QP: turning work into packets.
//!
//! RC sends in order, and after a refusal goes back to its oldest request. UD and SRD treat each request by itself.

use super::send_queue::{Held, Work};
use super::{Data, Qp};
use crate::abi::codes::{access, event, state};
use crate::adapter::Adapter;
use crate::counts::{self, Event};
use crate::cq::Failure;
use crate::model::{self, Stage};
use crate::profile::mtu_bytes;
use crate::report::misuse;
use crate::wire::{FRAGMENT, Op, Transport, Verdict};
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

/// A reordered request waits for up to this many later ones, but no longer than this.
const OVERTAKERS: u64 = 8;
const REORDER_DELAY: Duration = Duration::from_millis(1);

/// UD packets are lost once this much waits for a peer that has stopped reading.
const UD_BACKLOG: usize = 16 << 20;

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

impl Qp {
    pub fn enqueue(&mut self, adapter: &mut Adapter, mut work: Work) {
        work.header.serial = self.sq.head + self.sq.work.len() as u64;
        if self.transport == Transport::Rc {
            work.header.ticket = self.attr.sq_psn.wrapping_add(work.header.serial as u32);
        }
        counts::add(Event::WorkRequest, self.device, 1);
        counts::add(Event::ByteSent, self.device, work.header.total.into());
        let mtu = adapter.profile().mtu;
        model::post(&mut adapter.model, self, mtu, &mut work);
        if self.transport == Transport::Rc || work.progress.stage == Stage::Free {
            self.sq.ready.push_back(work.header.serial);
        }
        self.sq.work.push_back(work);
        self.sq.used += 1;
        adapter.count_send();
        if self.state() == state::ERR && !adapter.is_dead(self.context) {
            self.flush_sends(adapter);
        }
    }

    pub fn transmit(&mut self, adapter: &mut Adapter) -> Pause {
        let now = Instant::now();
        if adapter.is_dead(self.context) {
            Pause::default()
        } else if self.transport == Transport::Rc {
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
            let work = self.sq.unfinished(serial);
            let Some(fenced) = work
                .filter(|work| work.progress.stage != Stage::Travelling)
                .map(|work| work.fenced)
            else {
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
        if dice.chance(faults.qp_error) || (faults.one_qp_error && !adapter.settings.has_stopped_qp)
        {
            adapter.settings.has_stopped_qp = true;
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
            let overtakers = 1 + dice.roll() % OVERTAKERS;
            let until = now + REORDER_DELAY * overtakers as u32 / OVERTAKERS as u32;
            let place = self.sq.reordered.partition_point(|held| held.until <= until);
            self.sq.reordered.insert(place, Held { serial, overtakers, until });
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
            (Transport::Ud, _) => mtu_bytes(adapter.settings.mtu(self.device)),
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
                connection.queued = header.attempt;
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
}
