//! The things that users and the network do, chosen by chance.

use std::time::Duration;

use ucp::raw::{
    Atomic, AtomicOp, Canceled, Close, Done, Label, Posted, SendEnds, Span, Ticket, Want, Width,
};

use crate::{
    model::{Endpoint, Kind, Op, tag_of},
    random::content,
    world::{Mode, PARTS, World},
};

/// How a call ends that needs no ticket.
fn at_once(ticket: Ticket) -> ucp::Result<Posted> {
    Ok(ticket.done_now(Done::default()))
}

/// What `atomic` leaves in a word that held `old`.
fn outcome(atomic: Atomic, old: u64) -> u64 {
    match atomic.op {
        AtomicOp::Add => old.wrapping_add(atomic.value),
        AtomicOp::And => old & atomic.value,
        AtomicOp::Or => old | atomic.value,
        AtomicOp::Xor => old ^ atomic.value,
        AtomicOp::CompareSwap if old != atomic.compare => old,
        AtomicOp::Swap | AtomicOp::CompareSwap => atomic.value,
    }
}

impl World {
    pub fn act(&mut self) {
        let staying = (0..self.nodes.len())
            .filter(|&it| self.nodes[it].worker.is_some() && self.nodes[it].leaving.is_none());
        let Some(node) = self.random.among(staying) else { return self.add_node() };
        let own =
            self.model.endpoints.iter().enumerate().filter(|(_, it)| it.from == node && it.open);
        let Some(endpoint) = self.random.among(own.map(|(number, _)| number)) else {
            return self.connect(node);
        };
        match self.random.below(if self.mode == Mode::Failover { 130 } else { 100 }) {
            0..25 => {
                for _ in 0..self.random.pick(&[1, 1, 1, 3, 12]) {
                    self.tag_send(endpoint);
                }
            }
            25..48 => {
                for _ in 0..self.random.pick(&[1, 1, 1, 3, 12]) {
                    self.tag_recv(node);
                }
            }
            48..56 => self.am_send(endpoint),
            56..66 => self.stream(endpoint),
            66..80 | 100..108 => {
                for _ in 0..self.random.pick(&[1, 1, 2, 5]) {
                    self.access(endpoint);
                }
                match self.random.below(6) {
                    0 => self.flush(endpoint),
                    1 => self.am_send(endpoint),
                    _ => {}
                }
            }
            80..85 => self.flush(endpoint),
            85..90 => self.cancel(node),
            90..94 => self.connect(node),
            94..98 => self.close(endpoint, Close::Flush, None),
            108.. => self.path_fault(endpoint),
            _ if self.faulty => self.fault(endpoint),
            _ => {}
        }
    }

    fn size(&mut self) -> usize {
        if self.is_heavy && self.random.one_in(6) {
            return 10_000 + self.random.below(80_000);
        }
        let most = if self.mode == Mode::Mixed && self.random.one_in(100) {
            90_000
        } else {
            self.random.pick(&[1, 30, 30, 600, 3000])
        };
        self.random.below(most)
    }

    fn split(&mut self, len: usize) -> Option<usize> {
        self.random.one_in(5).then(|| self.random.below(len + 1))
    }

    /// A time limit that often passes.
    pub fn limit(&mut self) -> Duration {
        Duration::from_micros(self.random.pick(&[0, 10, 60, 400]))
    }

    fn connect(&mut self, from: usize) {
        let mut to = self.random.below(self.nodes.len());
        // A worker's connection to itself crosses no network.
        if to == from && self.mode == Mode::Failover {
            to = (to + 1) % self.nodes.len();
        }
        let limit = (self.faulty && self.random.one_in(20)).then(|| self.limit());
        if limit.is_some() {
            self.model.trouble(from, to);
        }
        let (address, key) =
            (self.nodes[to].address.clone(), self.nodes[to].mapping.key().to_vec());
        self.connect_with([from, to], &address, &key, limit);
    }

    /// Makes an endpoint from what is given as the address and the key of worker `to`.
    pub fn connect_with(
        &mut self,
        [from, to]: [usize; 2],
        address: &[u8],
        key: &[u8],
        limit: Option<Duration>,
    ) {
        let id = match self.worker(from).connect(address, limit) {
            Err(_) if self.model.garbled => return,
            Err(_) if self.net.lock().is_down(self.nodes[from].ports.clone()) => return,
            id => id.unwrap(),
        };
        self.say(|| {
            format!("endpoint {} goes from worker {from} to {to}", self.model.endpoints.len())
        });
        let part = self.nodes[to].parts;
        let key = (part < PARTS).then(|| self.worker(from).import(id, key).ok()).flatten();
        self.nodes[to].parts += 1;
        self.model.endpoints.push(Endpoint {
            from,
            to,
            id,
            open: true,
            has_failed: false,
            streams: !self.model.endpoints.iter().any(|it| (it.from, it.to) == (from, to)),
            stream_sent: 0,
            stream_received: 0,
            part: part % PARTS * self.part(),
            shadow: vec![0; if key.is_some() { self.part() } else { 0 }],
            key,
            last_access: 0,
            flushed: 0,
            last_am: None,
        });
    }

    fn tag_send(&mut self, endpoint: usize) {
        let (Endpoint { from, id, .. }, op) =
            (&self.model.endpoints[endpoint], self.model.ops.len());
        let (from, id, len, sync) = (*from, *id, self.size(), self.random.one_in(8));
        let (tag, split, way) = (
            tag_of(op, from, 1 + self.random.below(3) as u64),
            self.split(len),
            self.random.below(6),
        );
        self.post(
            from,
            Some(endpoint),
            Kind::Tag { tag, len, sync },
            content(op, 0, len),
            |it, data, ticket| {
                let free = if way == 4 { SendEnds::Soon } else { SendEnds::WhenFree };
                let label = Label::tag(tag, if sync { SendEnds::WhenMatched } else { free });
                match way {
                    0 if it.try_send(id, label, Span::EMPTY, data.span()).unwrap_or(false) => {
                        at_once(ticket)
                    }
                    1..4 if it.send_now(id, label, Span::EMPTY, data.span()) => at_once(ticket),
                    _ => it.send(id, label, Span::EMPTY, data.source(split), ticket),
                }
            },
        );
    }

    fn tag_recv(&mut self, node: usize) {
        let tag = tag_of(0, self.random.below(self.nodes.len()), 1 + self.random.below(3) as u64);
        let want = Want { tag, mask: self.random.pick(&[0, 3, 0xff00, 0xffff]) };
        let room = if self.random.one_in(4) { self.size() } else { 3000 };
        let probe = self.random.pick(&[None, None, None, Some(false), Some(true)]);
        let found = probe.and_then(|claim| self.worker(node).tag_probe(want, claim));
        found.inspect(|found| self.model.check_probe(want, *found));
        match found.filter(|found| found.claimed.is_some()) {
            Some(found) => self.post(
                node,
                None,
                Kind::Recv(want),
                vec![0; found.len.min(100_000)],
                |it, room, ticket| it.receive(found.claimed.unwrap(), room.target(None), ticket),
            ),
            None => self.recv(node, want, room),
        }
    }

    pub fn recv(&mut self, node: usize, want: Want, room: usize) {
        let split = self.split(room);
        self.post(node, None, Kind::Recv(want), vec![0; room], |it, room, ticket| {
            it.tag_recv(want, room.target(split), ticket)
        });
    }

    fn am_send(&mut self, endpoint: usize) {
        let (Endpoint { from, id, .. }, op) =
            (&self.model.endpoints[endpoint], self.model.ops.len());
        let (from, id, len, header) =
            (*from, *id, self.size(), self.random.pick(&[0, 0, 9, 16, 1200]));
        let (bytes, rendezvous) =
            (content(op + 1, 0, header), self.random.pick(&[None, None, Some(true), Some(false)]));
        let (label, head) =
            (Label::am(op as u16, self.random.one_in(5), rendezvous), bytes[..].into());
        let (split, quick, fenced) =
            (self.split(len), self.random.one_in(2), self.random.one_in(2));
        fenced.then(|| self.worker(from).fence());
        self.post(
            from,
            Some(endpoint),
            Kind::Am { header, len, fenced },
            content(op, 0, len),
            |it, data, ticket| match quick && it.send_now(id, label, head, data.span()) {
                true => at_once(ticket),
                false => it.send(id, label, head, data.source(split), ticket),
            },
        );
    }

    fn stream(&mut self, endpoint: usize) {
        let Endpoint { from, id, streams: true, stream_sent, .. } = self.model.endpoints[endpoint]
        else {
            return;
        };
        let len = self.size();
        let split = self.split(len);
        if self.random.one_in(2) {
            self.model.endpoints[endpoint].stream_sent += len;
            self.post(
                from,
                Some(endpoint),
                Kind::StreamSend,
                content(from, stream_sent, len),
                |it, data, ticket| {
                    it.send(id, Label::STREAM, Span::EMPTY, data.source(split), ticket)
                },
            );
        } else if !self.is_reading(endpoint) {
            match self.random.pick(&[Some(1), Some(4), Some(len + 4), None]) {
                Some(unit) => self.stream_recv(endpoint, len + 4, unit),
                None => {
                    let bytes = self.worker(from).stream_take(id, usize::MAX).unwrap_or_default();
                    self.model.read_stream(endpoint, &bytes);
                }
            }
        }
    }

    fn is_reading(&self, endpoint: usize) -> bool {
        let reads =
            |op: &Op| op.endpoint == Some(endpoint) && matches!(op.kind, Kind::StreamRecv { .. });
        self.model.ops.iter().any(|op| reads(op) && op.outcome.is_none())
    }

    fn stream_recv(&mut self, endpoint: usize, room: usize, unit: usize) {
        let Endpoint { from, id, .. } = self.model.endpoints[endpoint];
        self.post(
            from,
            Some(endpoint),
            Kind::StreamRecv { unit },
            vec![0; room],
            |it, room, ticket| it.stream_recv(id, room.target(None), unit, ticket),
        );
    }

    /// The open endpoint that is certain to get this one's stream.
    pub fn stream_reader(&self, endpoint: usize) -> Option<usize> {
        let Endpoint { from, to, streams, .. } = self.model.endpoints[endpoint];
        let reader = self.model.endpoints.iter().position(|it| (it.from, it.to) == (to, from))?;
        (streams && self.model.endpoints[reader].open && !self.model.may_fail(endpoint))
            .then_some(reader)
    }

    /// Whether a receive waits for bytes of this endpoint's stream that have been sent.
    pub fn stream_is_short(&self, endpoint: usize) -> bool {
        self.stream_reader(endpoint).is_some_and(|reader| {
            let left = self.model.endpoints[endpoint].stream_sent
                - self.model.endpoints[reader].stream_received;
            self.model.ops.iter().any(|op| {
                matches!(op.kind, Kind::StreamRecv { unit: 1 } if left > 0)
                    && (op.endpoint, op.outcome) == (Some(reader), None)
            })
        })
    }

    pub fn read_rest_of_stream(&mut self, endpoint: usize) {
        let Some(reader) = self.stream_reader(endpoint).filter(|it| !self.is_reading(*it)) else {
            return;
        };
        let left = self.model.endpoints[endpoint].stream_sent
            - self.model.endpoints[reader].stream_received;
        let has_ended = |op: &Op| {
            op.endpoint == Some(reader)
                && matches!(op.kind, Kind::StreamRecv { unit: 1 })
                && op.outcome.is_some_and(|(ok, _)| !ok)
        };
        if left > 0 {
            assert!(
                !self.model.ops.iter().any(has_ended),
                "the stream of endpoint {endpoint} lost {left} bytes"
            );
            self.stream_recv(reader, left, 1);
        }
    }

    /// A put, get or atomic behind a fence, so that its result is known.
    pub fn access(&mut self, endpoint: usize) {
        let (op, it) = (self.model.ops.len(), &mut self.model.endpoints[endpoint]);
        let (Some(key), from, id) = (it.key.clone(), it.from, it.id) else { return };
        let start = self.random.below(4) * 8;
        let len = self.random.pick(&[0, 8, 100, 300, it.shadow.len() - start]);
        let (address, shadow) =
            (key.address().wrapping_add((it.part + start) as u64), &mut it.shadow[start..]);
        let (split, quick) = (self.random.one_in(4).then_some(3 + op % 2), self.random.one_in(2));
        let mut atomic = Atomic::new(AtomicOp::Add, Width::U64, 1);
        it.last_access = op;
        let (kind, bytes) = match self.random.below(7) {
            0..2 => {
                shadow[..len].copy_from_slice(&content(op, 0, len));
                (Kind::Put, shadow[..len].into())
            }
            2..4 => (Kind::Get(shadow[..len].into()), vec![0; len]),
            4 => (Kind::Add, Vec::new()),
            // An unknown outcome would make the whole part unknown.
            _ if self.model.has_device_atomics => (Kind::Add, Vec::new()),
            _ => {
                let width = self.random.pick(&[Width::U32, Width::U64]);
                let word = &mut shadow[..width.bytes()];
                let old = word.iter().rfold(0, |old, byte| old << 8 | u64::from(*byte));
                let value =
                    (op as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - 8 * word.len());
                let compare = old ^ self.random.below(2) as u64;
                atomic = Atomic { op: self.random.pick(&AtomicOp::ALL), width, value, compare };
                word.copy_from_slice(&outcome(atomic, old).to_le_bytes()[..width.bytes()]);
                (Kind::Atomic(old), Vec::new())
            }
        };
        self.post(from, Some(endpoint), kind.clone(), bytes, |it, buffer, ticket| {
            it.fence();
            match kind {
                Kind::Put if quick && it.put_now(id, &key, address, buffer.span()) => {
                    at_once(ticket)
                }
                Kind::Put => it.put(id, &key, address, buffer.source(split), ticket),
                Kind::Get(_) => it.get(id, &key, address, buffer.target(split), ticket),
                Kind::Atomic(_) => it.atomic(id, (&key, address), atomic, true, ticket),
                _ => it.atomic(id, (&key, key.address()), atomic, quick, ticket),
            }
        });
    }

    fn flush(&mut self, endpoint: usize) {
        let (Endpoint { from, id, .. }, op) =
            (&self.model.endpoints[endpoint], self.model.ops.len());
        let (from, id, only) = (*from, *id, self.random.one_in(2).then_some(endpoint));
        let limit = self.random.one_in(4).then(|| self.limit());
        self.post(from, only, Kind::Flush, Vec::new(), |it, _, ticket| {
            it.flush(only.map(|_| id), limit, ticket)
        });
        self.model.ops[op].may_time_out = limit.is_some();
    }

    fn cancel(&mut self, node: usize) {
        let cancellable = |op: &Op| {
            matches!(op.kind, Kind::Recv(_) | Kind::Tag { .. } | Kind::Am { .. } | Kind::Flush)
        };
        let pending = self
            .model
            .ops
            .iter()
            .enumerate()
            .filter(|(_, op)| op.worker == node && op.outcome.is_none() && cancellable(op));
        let Some(id) = self.random.among(pending.map(|(id, _)| id)) else { return };
        let op = &mut self.model.ops[id];
        if !matches!(op.kind, Kind::Recv(_)) && op.endpoint.is_none() {
            return;
        }
        op.may_cancel = true;
        let request = op.buffer.request();
        #[allow(unsafe_code)]
        // SAFETY: it was posted on this worker.
        if unsafe { self.worker(node).cancel(request, false) } == Canceled::Now {
            self.fail(node, request, ucp::raw::canceled());
        }
    }

    pub fn close(&mut self, endpoint: usize, how: Close, limit: Option<Duration>) {
        let it = &mut self.model.endpoints[endpoint];
        it.open = false;
        let (from, id, kind) = (it.from, it.id, Kind::Close { forced: how == Close::Force });
        self.post(from, Some(endpoint), kind, Vec::new(), |it, _, ticket| {
            it.close(id, how, limit, ticket)
        });
    }
}
