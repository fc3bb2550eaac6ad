//! The queue pairs of a process, and the loop that moves their packets.

use crate::abi::Handle;
use crate::adapter::{Adapter, Table};
use crate::cq::{Entry, Slots};
use crate::fabric::{LISTENER, LOOPBACK, TIMER, Token};
use crate::fault_file::FaultFile;
use crate::qp::{self, Pause, Qp};
use crate::wire::{self, Garbled, Op, Verdict};
use nix::sys::epoll::EpollEvent;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// How long posted work waits for its owner to poll before the thread takes it up. The wait batches packets, and
/// leaves time for a buffer to be changed in flight.
const DOORBELL: Duration = Duration::from_micros(250);

/// Windows' worth of packets moved in one call, which bounds how long the lock is held.
const ROUNDS: usize = 16;

pub struct Nic {
    pub adapter: Adapter,
    pub qps: Table<Qp>,
    /// By device and QP number.
    pub numbers: BTreeMap<(u8, u32), Handle>,
    pub qps_made: u32,
    /// QPs that may have something to send now, when a connection has room, or at a given time.
    runnable: BTreeSet<Handle>,
    congested: BTreeSet<Handle>,
    sleeping: Table<Instant>,
    /// QPs that may hold back a peer's request.
    holding: BTreeSet<Handle>,
    fault_file: Option<FaultFile>,
    /// Buffers kept for their capacity.
    inbox: Vec<u8>,
    looped: Vec<u8>,
}

impl Nic {
    pub fn new(mut adapter: Adapter) -> Self {
        let mut fault_file = FaultFile::from_environment();
        fault_file.iter_mut().for_each(|file| file.look(&mut adapter));
        Self {
            adapter,
            fault_file,
            qps: Table::new(),
            numbers: BTreeMap::new(),
            qps_made: 0,
            runnable: BTreeSet::new(),
            congested: BTreeSet::new(),
            sleeping: Table::new(),
            holding: BTreeSet::new(),
            inbox: vec![0; 4 * wire::FRAGMENT as usize],
            looped: Vec::new(),
        }
    }

    pub fn ring_doorbell(&mut self, qp: Handle) {
        if self.runnable.insert(qp) {
            self.adapter.fabric.wake_within(DOORBELL);
        }
    }

    /// Sends what has been posted.
    pub fn run(&mut self) {
        if !self.runnable.is_empty() {
            self.transmit();
        }
    }

    /// Sends what has been posted, and carries out what has been held back.
    pub fn settle(&mut self) {
        self.run();
        self.release_held(true);
        self.run();
    }

    /// Those that want to linger are left to the timer, unless `all`.
    fn release_held(&mut self, all: bool) {
        self.holding.retain(|handle| {
            let Some(qp) = self.qps.get_mut(handle) else {
                return false;
            };
            if let Some(delay) = qp.lingers().filter(|_| !all) {
                self.adapter.fabric.wake_within(delay);
                return true;
            }
            qp.release(&mut self.adapter);
            self.runnable.insert(*handle);
            false
        });
    }

    /// Carries out all that a QP can send, however long that takes.
    pub fn run_to_rest(&mut self, qp: Handle) {
        self.runnable.insert(qp);
        while !(self.runnable.is_empty() && self.holding.is_empty()) {
            self.settle();
        }
    }

    fn transmit(&mut self) {
        for _ in 0..ROUNDS {
            while let Some(handle) = self.runnable.pop_first() {
                let Some(qp) = self.qps.get_mut(&handle) else {
                    continue;
                };
                let Pause { congested, until } = qp.transmit(&mut self.adapter);
                if congested {
                    self.congested.insert(handle);
                }
                if let Some(time) = until {
                    self.sleeping.insert(handle, time);
                    self.adapter.fabric.wake_within(time.saturating_duration_since(Instant::now()));
                }
            }
            if self.loop_back() | self.adapter.fabric.flush(|_| false) {
                self.runnable.append(&mut self.congested);
            }
            if self.runnable.is_empty() {
                return;
            }
        }
        self.adapter.fabric.wake_within(DOORBELL);
    }

    /// Delivers the packets that this process sent itself, and their answers. Returns whether there were any.
    fn loop_back(&mut self) -> bool {
        let mut moved = false;
        while let Some(connection) = self
            .adapter
            .fabric
            .connection(LOOPBACK)
            .filter(|connection| !connection.output.is_empty())
        {
            let mut packets =
                std::mem::replace(&mut connection.output, std::mem::take(&mut self.looped));
            let _ = self.deliver(LOOPBACK, &mut packets.as_slice());
            packets.clear();
            self.looped = packets;
            moved = true;
        }
        moved
    }

    /// Acts on what epoll reported. Another thread may have acted on it already.
    pub fn serve(&mut self, events: &[EpollEvent]) {
        for event in events {
            match event.data() {
                LISTENER => self.adapter.fabric.accept(),
                TIMER => self.wake_sleepers(),
                token => self.receive(token),
            }
        }
        self.adapter.fabric.flush(|token| events.iter().any(|event| event.data() == token));
        self.runnable.append(&mut self.congested);
        self.run();
    }

    fn wake_sleepers(&mut self) {
        self.adapter.fabric.clear_timer();
        self.fault_file.iter_mut().for_each(|file| file.look(&mut self.adapter));
        self.release_held(false);
        let now = Instant::now();
        self.runnable
            .extend(self.sleeping.extract_if(.., |_, time| *time <= now).map(|(qp, _)| qp));
        if let Some(&next) = self.sleeping.values().min() {
            self.adapter.fabric.wake_within(next - now);
        }
    }

    fn receive(&mut self, token: Token) {
        let Some(connection) = self.adapter.fabric.connection(token) else {
            return;
        };
        let mut inbox = std::mem::take(&mut self.inbox);
        let held = connection.partial.len();
        inbox[..held].copy_from_slice(&connection.partial);
        let rest = connection.receive(&mut inbox[held..]).and_then(|count| {
            let mut bytes = &inbox[..held + count];
            self.deliver(token, &mut bytes).ok().map(|()| bytes)
        });
        if let (Some(rest), Some(connection)) = (rest, self.adapter.fabric.connection(token)) {
            rest.clone_into(&mut connection.partial);
        } else if let Some((node, written)) = self.adapter.fabric.hang_up(token) {
            for (&handle, qp) in &mut self.qps {
                qp.lose_node(&mut self.adapter, node, written);
                self.runnable.insert(handle);
            }
        }
        self.inbox = inbox;
    }

    /// Takes every whole packet off `bytes`.
    fn deliver(&mut self, token: Token, bytes: &mut &[u8]) -> Result<(), Garbled> {
        while let Some((header, payload)) = wire::take(bytes)? {
            if header.verdict == Verdict::Request {
                let mut qp = self
                    .numbers
                    .get(&(header.dst_device, header.dst_qpn))
                    .and_then(|handle| self.qps.get_mut(handle));
                qp::respond(qp.as_deref_mut(), &mut self.adapter, token, header, payload);
                self.holding.extend(qp.filter(|qp| qp.is_holding()).map(|qp| qp.public.handle()));
                continue;
            }
            if header.op == Op::Read
                && let Some(connection) = self.adapter.fabric.connection(token)
            {
                connection.awaited = connection.awaited.saturating_sub(header.len as usize);
            }
            let Some(&handle) = self.numbers.get(&(header.src_device, header.src_qpn)) else {
                continue;
            };
            if self
                .qps
                .get_mut(&handle)
                .is_some_and(|qp| qp.take_answer(&mut self.adapter, &header, payload))
            {
                self.runnable.insert(handle);
            }
        }
        self.release_held(false);
        Ok(())
    }

    /// Gives back the queue slots of a completion that has left its CQ.
    pub fn release(&mut self, entry: &Entry) {
        match (entry.slots, self.qps.get_mut(&entry.qp)) {
            (Slots::Shared(srq), _) => {
                self.adapter.srqs.get_mut(&srq).into_iter().for_each(|srq| srq.queue.release())
            }
            (Slots::Send(count), Some(qp)) => qp.sq.release(count),
            (Slots::Receive, Some(qp)) => qp.rq.release(),
            (_, None) => {}
        }
    }

    /// Cuts a QP's unpolled completions loose from it. They stay in their CQs only if `keep`.
    pub fn orphan_completions(&mut self, qp: Handle, keep: bool) {
        let Some(cqs) = self.qps.get(&qp).map(|qp| [qp.init.send_cq, qp.init.recv_cq]) else {
            return;
        };
        for cq in cqs {
            let Some(mut entries) =
                self.adapter.cqs.get_mut(&cq).map(|cq| std::mem::take(&mut cq.entries))
            else {
                continue;
            };
            entries.retain_mut(|entry| {
                if entry.qp != qp {
                    return true;
                }
                if !keep {
                    self.release(entry);
                }
                entry.qp = Handle::NULL;
                keep
            });
            self.adapter.cqs.entry(cq).and_modify(|cq| cq.entries = entries);
        }
    }
}
