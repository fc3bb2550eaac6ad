//! What was asked for and what came of it, and the rules that the two must obey.
#![allow(unsafe_code)]

use std::{cell::Cell, collections::BTreeSet};

use ucp::{
    Status,
    raw::{Done, EndpointId, RemoteKey, Source, Span, SpanMut, Target, Want},
};

use crate::random::content;

/// Memory that the engine may hold. It stays allocated for the whole run.
#[derive(Default)]
pub struct Buffer(Box<[Cell<u8>]>);

impl Buffer {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(bytes.into_iter().map(Cell::new).collect())
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr().cast::<u8>().cast_mut()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.iter().map(Cell::get).collect()
    }

    fn room(&self) -> SpanMut<'static> {
        // SAFETY: the cells outlive every worker, and may be written through a shared reference.
        unsafe { SpanMut::from_raw(self.as_ptr(), self.0.len()) }
    }

    /// The whole as one span, or as two that meet at `split`.
    pub fn source(&self, split: Option<usize>) -> Source {
        // SAFETY: as in `room`.
        let span = unsafe { Span::from_raw(self.as_ptr(), self.0.len()) };
        split.map_or(Source::span(span), |at| Source::list(vec![span.take(at), span.skip(at)]))
    }

    pub fn target(&self, split: Option<usize>) -> Target {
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
    /// It is the first of its pair, and so carries their stream.
    pub streams: bool,
    pub stream_sent: usize,
    pub stream_received: usize,
    pub key: Option<RemoteKey>,
    /// Where its own part of the peer's region starts, and what that holds once all is done.
    pub part: usize,
    pub shadow: Vec<u8>,
    pub last_access: usize,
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
    Swap(u64),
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

    fn is_troubled(&self, a: usize, b: usize) -> bool {
        self.garbled || self.troubled.contains(&[a.min(b), a.max(b)])
    }

    /// Whether operations on an endpoint have an excuse to fail.
    pub fn may_fail(&self, endpoint: usize) -> bool {
        let Endpoint { from, to, .. } = self.endpoints[endpoint];
        self.is_troubled(from, to) || self.gone.contains(&from) || self.gone.contains(&to)
    }

    fn has_excuse(&self, id: usize, done: &Done) -> bool {
        let op = &self.ops[id];
        let canceled = done.error.as_ref().is_some_and(|error| error.status() == Status::Canceled);
        let on_worker =
            |endpoint: usize| self.endpoints[endpoint].from == op.worker && self.may_fail(endpoint);
        (canceled && (op.may_cancel || self.gone.contains(&op.worker)))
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
        let op = &mut self.ops[id];
        assert!(
            op.worker == worker && op.outcome.replace((ok, count)).is_none(),
            "operation {id} completed twice"
        );
        let (bytes, endpoint) = (op.buffer.bytes(), op.endpoint);
        op.buffer.0.iter().for_each(|cell| cell.set(POISON));
        let intact = endpoint.is_some_and(|it| !self.may_fail(it));
        match self.ops[id].kind.clone() {
            _ if self.garbled => {}
            Kind::StreamRecv { unit } => {
                let endpoint = &mut self.endpoints[endpoint.unwrap()];
                assert!(
                    !ok || (done.len > 0 && done.len.is_multiple_of(unit)),
                    "receive {id} got {}",
                    done.len
                );
                assert!(
                    bytes[..done.len] == content(endpoint.to, endpoint.stream_received, done.len),
                    "stream bytes of {id}"
                );
                endpoint.stream_received += done.len;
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
            Kind::Fetch(message) => self.check_payload(message, &bytes, done, truncated),
            Kind::Get(expected) => {
                assert!(!intact || bytes == expected, "get {id} read wrong bytes")
            }
            Kind::Swap(expected) => {
                assert!(!intact || done.value == expected, "swap {id} found a wrong value")
            }
            _ => {}
        }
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

    /// The rules that can be checked only when everything has been delivered.
    pub fn check_whole(&self) {
        let takes = |by: usize, tag: u64| matches!(self.ops[by].kind, Kind::Recv(want) if (want.tag ^ tag) & want.mask == 0);
        for (id, op) in self.ops.iter().enumerate() {
            let untouched =
                op.outcome.is_none() || op.buffer.0.iter().all(|cell| cell.get() == POISON);
            assert!(untouched, "the buffer of {id} was written after it completed");
            let (Kind::Tag { .. } | Kind::Am { .. }, Some(endpoint)) = (&op.kind, op.endpoint)
            else {
                continue;
            };
            let Endpoint { from, to, .. } = self.endpoints[endpoint];
            match (op.outcome, op.received_by) {
                (Some((true, _)), None) => assert!(
                    self.is_troubled(from, to) || self.gone.contains(&to),
                    "message {id} was lost"
                ),
                (Some((false, _)), Some(_)) => {
                    assert!(self.may_fail(endpoint), "message {id} was cancelled, and came")
                }
                _ => {}
            }
            let (&Kind::Tag { tag, sync, .. }, Some(by)) = (&op.kind, op.received_by) else {
                continue;
            };
            assert!(
                !sync || op.outcome.is_none_or(|(ok, when)| !ok || when > by),
                "send {id} did not wait for its receive"
            );
            for (other, earlier) in self.ops.iter().enumerate() {
                if let (Kind::Tag { tag, .. }, Some(later)) = (&earlier.kind, earlier.received_by) {
                    let overtaken = other < id
                        && earlier.endpoint == op.endpoint
                        && later > by
                        && takes(by, *tag);
                    assert!(!overtaken, "message {id} overtook {other}");
                }
                let passed_over = other < by
                    && earlier.worker == to
                    && earlier.outcome.is_none()
                    && takes(other, tag)
                    && !self.gone.contains(&to);
                assert!(!passed_over, "message {id} passed over receive {other}");
            }
        }
    }
}
