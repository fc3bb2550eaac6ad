//! What was asked for and what came of it, and the rules that the two must obey.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet},
    ptr::NonNull,
};

use ucp::{
    Status,
    raw::{
        EndpointId, Packer, Probed, RemoteKey, Request, Source, Span, SpanMut, Target, Unpacker,
        Want,
    },
};

use crate::random::content;

/// How an operation has ended.
#[derive(Debug)]
pub struct Done {
    pub error: Option<ucp::Error>,
    pub value: u64,
    pub len: usize,
}

impl Done {
    pub fn is_unknown_atomic(&self) -> bool {
        self.error.as_ref().is_some_and(|it| it.cause().contains("may or may not have run"))
    }
}

/// An operation's request and bytes. As a generic datatype, it packs whole elements of 3 bytes.
#[repr(C)]
struct Lent {
    request: Request,
    id: usize,
    bytes: *mut [u8],
    /// Where the next range must start.
    next: usize,
}

impl Packer for Lent {
    fn pack(&mut self, offset: usize, room: &mut [u8]) -> ucp::Result<usize> {
        let left = self.bytes.len() - offset;
        let count = if room.len() < left { room.len() / 3 * 3 } else { left };
        assert_eq!(std::mem::replace(&mut self.next, offset + count), offset);
        // SAFETY: the bytes outlive every worker.
        room[..count].copy_from_slice(unsafe { &(&*self.bytes)[offset..][..count] });
        Ok(count)
    }
}

impl Unpacker for Lent {
    fn unpack(&mut self, offset: usize, data: Span<'_>) {
        assert_eq!(std::mem::replace(&mut self.next, offset + data.len()), offset);
        // SAFETY: as above.
        unsafe { &mut (&mut *self.bytes)[offset..][..data.len()] }.copy_from_slice(&data.to_vec());
    }
}

/// Memory that the engine may hold. It stays allocated for the whole run.
pub struct Buffer(*mut [u8], NonNull<Lent>);

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: both came from boxes, and every worker is gone.
        drop(unsafe { (Box::from_raw(self.0), Box::from_raw(self.1.as_ptr())) });
    }
}

/// Takes the result of a request that has ended, and gives the number of its operation.
pub fn result(request: NonNull<Request>) -> (usize, Done) {
    // SAFETY: every request is the start of a `Lent`.
    let Lent { request, id, .. } = unsafe { request.cast().as_ref() };
    let done = request.take();
    request.set_status(Request::OK);
    (*id, Done { error: done.error().cloned(), value: done.value, len: done.len })
}

impl Buffer {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self::of(0, bytes)
    }

    /// For the operation with this number.
    pub fn of(id: usize, bytes: Vec<u8>) -> Self {
        let bytes = Box::into_raw(bytes.into_boxed_slice());
        Self(
            bytes,
            Box::leak(Box::new(Lent { request: Request::new(true), id, bytes, next: 0 })).into(),
        )
    }

    pub fn request(&self) -> NonNull<Request> {
        self.1.cast()
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.0.cast()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.span().to_vec()
    }

    fn poison(&self) -> Vec<u8> {
        vec![POISON; self.0.len()]
    }

    pub fn room(&self) -> SpanMut<'static> {
        // SAFETY: the bytes outlive every worker, and nothing makes a reference to them.
        unsafe { SpanMut::from_raw(self.as_ptr(), self.0.len()) }
    }

    pub fn span(&self) -> Span<'static> {
        // SAFETY: as in `room`.
        unsafe { Span::from_raw(self.as_ptr(), self.0.len()) }
    }

    /// The whole as one span, as two that meet at an even `split`, or as a generic datatype.
    pub fn source(&self, split: Option<usize>) -> Source {
        let span = self.span();
        match split {
            None => Source::span(span),
            // SAFETY: it is one operation's, and outlives every worker.
            Some(at) if at % 2 == 1 => unsafe { Source::generic(self.1, span.len()) },
            Some(at) => Source::list(vec![span.take(at), span.skip(at)]),
        }
    }

    pub fn target(&self, split: Option<usize>) -> Target {
        if split.is_some_and(|at| at % 2 == 1) {
            // SAFETY: as in `source`.
            return unsafe { Target::generic(self.1, self.0.len()) };
        }
        split.map_or(Target::span(self.room()), |at| {
            Target::list(vec![self.room().take(at), self.room().skip(at)])
        })
    }
}

pub struct Endpoint {
    pub from: usize,
    pub to: usize,
    pub id: EndpointId,
    pub open: bool,
    /// Its owner has been told so.
    pub has_failed: bool,
    /// It is the first of its pair, and so carries their stream.
    pub streams: bool,
    pub stream_sent: usize,
    pub stream_received: usize,
    pub key: Option<RemoteKey>,
    /// Where its own part of the peer's region starts, and what that holds once all is done.
    pub part: usize,
    pub shadow: Vec<u8>,
    pub last_access: usize,
    /// The latest flush or close that has succeeded for it.
    pub flushed: usize,
    pub last_am: Option<usize>,
}

/// Each operation is named by its place in `Model::ops`, which also fixes its content.
#[derive(Clone, Debug)]
pub enum Kind {
    Tag {
        tag: u64,
        len: usize,
        sync: bool,
    },
    Am {
        header: usize,
        len: usize,
        fenced: bool,
    },
    Recv(Want),
    /// Of the payload of that active message.
    Fetch(usize),
    StreamSend,
    StreamRecv {
        unit: usize,
    },
    Put,
    Get(Vec<u8>),
    /// It must find this value.
    Atomic(u64),
    Add,
    Flush,
    Close {
        forced: bool,
    },
}

pub struct Op {
    pub worker: usize,
    pub endpoint: Option<usize>,
    pub kind: Kind,
    pub buffer: Buffer,
    /// Whether it succeeded, and the number of operations at that time.
    pub outcome: Option<(bool, usize)>,
    pub may_cancel: bool,
    pub may_time_out: bool,
    /// For a message, the operation that got it.
    pub received_by: Option<usize>,
}

#[derive(Default)]
pub struct Model {
    pub endpoints: Vec<Endpoint>,
    pub ops: Vec<Op>,
    /// Pairs of workers between which a fault may have lost anything.
    troubled: BTreeSet<[usize; 2]>,
    /// Workers that have crashed or left.
    pub gone: BTreeSet<usize>,
    /// Those that have crashed.
    pub dead: BTreeSet<usize>,
    /// Devices run atomics, and so a cut may leave the outcome of one unknown.
    pub has_device_atomics: bool,
    /// For each worker that has been told of that, the number of operations at the latest time.
    doubts: BTreeMap<usize, usize>,
    /// Frames are damaged, so all that holds is that each operation completes once and for good.
    pub garbled: bool,
}

const POISON: u8 = 0xDD;

pub fn tag_of(op: usize, sender: usize, class: u64) -> u64 {
    (op as u64) << 32 | (sender as u64) << 8 | class
}

impl Model {
    pub fn new(garbled: bool) -> Self {
        Self { garbled, ..Self::default() }
    }

    pub fn trouble(&mut self, a: usize, b: usize) {
        self.troubled.insert([a.min(b), a.max(b)]);
    }

    pub fn has_trouble(&self) -> bool {
        !self.troubled.is_empty()
    }

    fn is_troubled(&self, a: usize, b: usize) -> bool {
        self.garbled || self.troubled.contains(&[a.min(b), a.max(b)])
    }

    /// Whether operations on an endpoint have an excuse to fail.
    pub fn may_fail(&self, endpoint: usize) -> bool {
        let Endpoint { from, to, .. } = self.endpoints[endpoint];
        self.is_troubled(from, to) || self.gone.contains(&from) || self.gone.contains(&to)
    }

    /// Whether an addition must have been made by the end.
    pub fn is_certain(&self, add: usize, endpoint: usize) -> bool {
        let Endpoint { from, flushed, .. } = self.endpoints[endpoint];
        let is_confirmed = add < flushed && self.doubts.get(&from).is_none_or(|last| add >= *last);
        is_confirmed || !(self.has_device_atomics || self.may_fail(endpoint))
    }

    fn has_excuse(&self, id: usize, done: &Done) -> bool {
        let op = &self.ops[id];
        let status = done.error.as_ref().map(ucp::Error::status);
        let canceled = status == Some(Status::Canceled);
        let on_worker =
            |endpoint: usize| self.endpoints[endpoint].from == op.worker && self.may_fail(endpoint);
        (canceled && (op.may_cancel || self.gone.contains(&op.worker)))
            || (self.has_device_atomics
                && done.is_unknown_atomic()
                && matches!(op.kind, Kind::Add | Kind::Flush | Kind::Close { .. }))
            || (op.may_time_out && status == Some(Status::TimedOut))
            || match (&op.kind, op.endpoint) {
                (Kind::StreamRecv { .. }, _) => true,
                (Kind::Recv(_), _) => self.ops[(done.value >> 32) as usize]
                    .endpoint
                    .is_some_and(|it| self.may_fail(it)),
                (Kind::Fetch(message), _) => {
                    self.ops[*message].endpoint.is_some_and(|it| self.may_fail(it))
                }
                (_, Some(endpoint)) => self.may_fail(endpoint),
                (_, None) => (0..self.endpoints.len()).any(on_worker),
            }
    }

    /// Records that `receiver` has got the message `id`.
    pub fn deliver(&mut self, id: usize, receiver: usize, by: usize) {
        let message = &mut self.ops[id];
        assert_eq!(
            self.endpoints[message.endpoint.unwrap()].to,
            receiver,
            "message {id} went astray"
        );
        assert!(message.received_by.replace(by).is_none(), "message {id} came twice");
    }

    pub fn complete(&mut self, worker: usize, id: usize, done: &Done) {
        let truncated =
            done.error.as_ref().is_some_and(|error| error.status() == Status::Truncated);
        let (ok, count) = (done.error.is_none() || truncated, self.ops.len());
        assert!(
            ok || self.garbled || self.has_excuse(id, done),
            "operation {id} failed for no reason: {done:?}"
        );
        self.doubts.extend(done.is_unknown_atomic().then_some((worker, count)));
        let op = &mut self.ops[id];
        assert!(
            op.worker == worker && op.outcome.replace((ok, count)).is_none(),
            "operation {id} completed twice"
        );
        let (bytes, endpoint) = (op.buffer.bytes(), op.endpoint);
        op.buffer.room().copy_from(op.buffer.poison()[..].into());
        let intact = endpoint.is_some_and(|it| !self.may_fail(it));
        match self.ops[id].kind.clone() {
            _ if self.garbled => {}
            Kind::StreamRecv { unit } => {
                assert!(
                    !ok || (done.len > 0 && done.len.is_multiple_of(unit)),
                    "receive {id} got {}",
                    done.len
                );
                self.read_stream(endpoint.unwrap(), &bytes[..done.len]);
            }
            Kind::Recv(want) if done.error.is_none() || done.value != 0 => {
                let message = (done.value >> 32) as usize;
                assert_eq!(
                    done.value & want.mask,
                    want.tag & want.mask,
                    "receive {id} got a foreign tag"
                );
                self.deliver(message, worker, id);
                ok.then(|| self.check_payload(message, &bytes, done, truncated));
            }
            _ if !ok => {}
            // The program may now reuse the buffers of puts whose requests it has not kept.
            Kind::Flush if intact => {
                let is_open = |it: &Op| it.outcome.is_none() && it.endpoint == endpoint;
                let mut open = self.ops[..id].iter().filter(|it| is_open(it));
                assert!(!open.any(|it| matches!(it.kind, Kind::Put)), "a put outlasts flush {id}");
            }
            Kind::Fetch(message) => self.check_payload(message, &bytes, done, truncated),
            Kind::Get(expected) => {
                assert!(!intact || bytes == expected, "get {id} read wrong bytes")
            }
            Kind::Atomic(expected) => {
                assert!(!intact || done.value == expected, "atomic {id} found a wrong value")
            }
            _ => {}
        }
    }

    /// Records bytes that an endpoint has got from its stream.
    pub fn read_stream(&mut self, endpoint: usize, bytes: &[u8]) {
        let it = &mut self.endpoints[endpoint];
        assert!(
            self.garbled || bytes == content(it.to, it.stream_received, bytes.len()),
            "the stream bytes of endpoint {endpoint}"
        );
        it.stream_received += bytes.len();
    }

    /// Checks what a probe for `want` has found.
    pub fn check_probe(&self, want: Want, found: Probed) {
        let sent = self.ops.get((found.tag >> 32) as usize).filter(|op| op.received_by.is_none());
        let is_true = matches!(sent, Some(&Op { kind: Kind::Tag { tag, len, .. }, .. }) if (tag, len) == (found.tag, found.len));
        assert!((found.tag ^ want.tag) & want.mask == 0 && (is_true || self.garbled), "{found:?}");
    }

    fn check_payload(&self, message: usize, bytes: &[u8], done: &Done, truncated: bool) {
        let (Kind::Tag { len, .. } | Kind::Am { len, .. }) = self.ops[message].kind else {
            panic!("{message} is no message")
        };
        assert_eq!(
            (done.len, truncated),
            (len, len > bytes.len()),
            "the length of message {message}"
        );
        let len = len.min(bytes.len());
        assert!(bytes[..len] == content(message, 0, len), "the bytes of message {message}");
    }

    /// Something that has yet to end, to arrive or to be reported.
    pub fn debt(&self) -> Option<String> {
        for (id, op) in self.ops.iter().enumerate().filter(|_| !self.garbled) {
            let is_owed = |endpoint: usize| {
                let Endpoint { from, to, .. } = self.endpoints[endpoint];
                op.received_by.is_none() && !self.is_troubled(from, to) && !self.gone.contains(&to)
            };
            match (&op.kind, op.outcome) {
                (Kind::Recv(_) | Kind::StreamRecv { .. }, _) => {}
                (kind, None) if !self.dead.contains(&op.worker) => {
                    return Some(format!("operation {id} hangs: {:.70}", format!("{kind:?}")));
                }
                (Kind::Tag { .. } | Kind::Am { .. }, Some((true, _)))
                    if op.endpoint.is_some_and(is_owed) =>
                {
                    return Some(format!("message {id} was lost"));
                }
                _ => {}
            }
        }
        let is_unaware = |it: &Endpoint| {
            it.open && !it.has_failed && self.dead.contains(&it.to) && !self.gone.contains(&it.from)
        };
        let unaware = self.endpoints.iter().position(is_unaware).filter(|_| !self.garbled);
        unaware.map(|it| format!("endpoint {it} was not told that its peer has died"))
    }

    fn takes(&self, by: usize, tag: u64) -> bool {
        matches!(self.ops[by].kind, Kind::Recv(want) if (want.tag ^ tag) & want.mask == 0)
    }

    /// A receive that still waits, although a later one has got a message that it would take. That
    /// is right only until the sender of its own message is known to be dead.
    pub fn passed_over(&self) -> Option<String> {
        let waits = |op: &Op| op.outcome.is_none() && !self.gone.contains(&op.worker);
        let waiting: Vec<_> = (0..self.ops.len()).filter(|&id| waits(&self.ops[id])).collect();
        self.ops.iter().enumerate().find_map(|(id, op)| {
            let Kind::Tag { tag, .. } = op.kind else { return None };
            let (to, by) = (self.endpoints[op.endpoint?].to, op.received_by?);
            let mut earlier = waiting.iter().take_while(|&&it| it < by);
            let other = earlier.find(|&&it| self.ops[it].worker == to && self.takes(it, tag))?;
            Some(format!("message {id} passed over receive {other}"))
        })
    }

    /// The rules that can be checked only when everything has been delivered.
    pub fn check_whole(&self) {
        // For each endpoint, its messages so far, each with its tag and its receive.
        let mut matched = vec![Vec::new(); self.endpoints.len()];
        for (id, op) in self.ops.iter().enumerate() {
            let untouched = op.outcome.is_none() || op.buffer.bytes() == op.buffer.poison();
            assert!(untouched, "the buffer of {id} was written after it completed");
            let (Kind::Tag { .. } | Kind::Am { .. }, Some(endpoint)) = (&op.kind, op.endpoint)
            else {
                continue;
            };
            if let (Some((false, _)), Some(_)) = (op.outcome, op.received_by) {
                assert!(self.may_fail(endpoint), "message {id} was cancelled, and came")
            }
            let (&Kind::Tag { tag, sync, .. }, Some(by)) = (&op.kind, op.received_by) else {
                continue;
            };
            assert!(
                !sync || op.outcome.is_none_or(|(ok, when)| !ok || when > by),
                "send {id} did not wait for its receive"
            );
            let earlier = &mut matched[endpoint];
            for &(other, tag, later) in earlier.iter() {
                assert!(later < by || !self.takes(by, tag), "message {id} overtook {other}");
            }
            earlier.push((id, tag, by));
        }
    }
}
