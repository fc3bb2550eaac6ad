//! The side that makes calls.

use std::{
    collections::BTreeMap,
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use ucs::{Error, Result, Status};

use super::{Method, Outcome, Payload};
use crate::{
    Endpoint, Fits, Handle, Local, Mode, Request, SendBuf,
    api::timer::Timer,
    raw::{self, EndpointId, Label},
};

/// The calls whose [`Reply`] has yet to yield. The endpoint is part of the key, so that no other
/// peer can answer.
#[derive(Default)]
pub(in crate::api) struct Calls {
    pub(super) open: BTreeMap<(EndpointId, u64), Open>,
    count: u64,
}

pub(super) struct Open {
    method: Method,
    stage: Stage,
    waker: Option<Waker>,
}

enum Stage {
    Unanswered,
    /// A long reply is on its way, and that transfer will tell how the call ends.
    Fetching,
    Ended(Result<Payload>),
}

impl Open {
    #[must_use]
    fn end(&mut self, result: Result<Payload>) -> Option<Waker> {
        self.stage = Stage::Ended(result);
        self.waker.take()
    }

    fn is_unanswered(&self) -> bool {
        matches!(self.stage, Stage::Unanswered)
    }
}

impl Calls {
    /// The worker has stopped. Returns whom to wake.
    pub fn end_all(&mut self, error: &Error) -> Vec<Waker> {
        let unanswered = self.open.values_mut().filter(|it| it.is_unanswered());
        unanswered.filter_map(|it| it.end(Err(error.clone()))).collect()
    }
}

/// The future of a [call](Endpoint::call), whose argument is a `B`.
///
/// It keeps its endpoint open. Dropping it gives the call up: an argument that has not left is
/// withdrawn, and a reply that comes later is discarded. The server may run the call all the same.
#[must_use = "a dropped call is given up"]
pub struct Reply<B, M: Mode = Local> {
    /// Until the argument has left.
    send: Option<Request<(), B, M>>,
    timer: Option<(Timer<M>, Duration)>,
    /// Until it has yielded.
    number: Option<u64>,
    endpoint: Endpoint<M>,
}

impl<M: Mode> Endpoint<M> {
    /// Sends `argument` to the peer's [handler](crate::Worker::on_call) of `method`, and yields the
    /// reply. Any number of calls may be open, and their replies come in any order.
    ///
    /// | It fails with | If |
    /// |---|---|
    /// | The endpoint's error | The endpoint fails, or either side closes it |
    /// | [`Rejected`](Status::Rejected) | The handler [fails](crate::Call::fail) the call. The cause is its text |
    /// | [`Canceled`](Status::Canceled), [`Panicked`](Status::Panicked) | The server drops the call unanswered, or does so in a panic |
    /// | [`Unsupported`](Status::Unsupported) | The server has no handler for the method |
    /// | [`ExceedsLimit`](Status::ExceedsLimit) | The argument or the reply is over the method's limit, or the server holds too many calls |
    pub fn call<B: SendBuf + Fits<M>>(&self, method: Method, argument: B) -> Reply<B, M> {
        let mut state = self.handle.state();
        state.calls.count += 1;
        let number = state.calls.count;
        let open = Open { method, stage: Stage::Unanswered, waker: None };
        state.calls.open.insert((self.id, number), open);
        let endpoint = self.handle.endpoint(&mut state, self.id, false);
        drop(state);
        let mut reply = Reply { send: None, timer: None, number: Some(number), endpoint };
        let header = number.to_le_bytes();
        reply.send = Some(self.send(Label::call(method.id), header[..].into(), argument));
        reply
    }

    /// Like [`call`](Self::call), but it fails with [`TimedOut`](Status::TimedOut) after `limit`.
    /// That needs no timer of the executor's.
    pub fn call_timeout<B: SendBuf + Fits<M>>(
        &self,
        method: Method,
        argument: B,
        limit: Duration,
    ) -> Reply<B, M> {
        let timer = self.handle.timer(limit);
        let mut reply = self.call(method, argument);
        reply.timer = Some((timer, limit));
        reply
    }
}

impl<M: Mode> Handle<M> {
    #[inline(never)]
    pub(in crate::api) fn on_answer(&self, message: &raw::AmMessage) {
        let Some((endpoint, number, text)) = self.unpack_call(message) else { return };
        let (key, len, mut state) = ((endpoint, number), message.len, self.state());
        let Some(open) = state.calls.open.get_mut(&key).filter(|it| it.is_unanswered()) else {
            drop(state);
            return self.drop_payload(message);
        };
        let result = match (Outcome(message.id), message.rendezvous) {
            (Outcome::REPLIED, _) if len > open.method.limit => Err(too_long(open.method, len)),
            (Outcome::REPLIED, None) => Ok(message.data().into()),
            (Outcome::REPLIED, Some(id)) => {
                open.stage = Stage::Fetching;
                drop(state);
                return self.fetch((endpoint, id), len, move |handle, result| {
                    let waker =
                        handle.state().calls.open.get_mut(&key).and_then(|it| it.end(result));
                    waker.into_iter().for_each(Waker::wake);
                });
            }
            (outcome, _) => Err(outcome.error(open.method, text)),
        };
        let waker = open.end(result);
        drop(state);
        self.drop_payload(message);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Fails the calls of an endpoint that have no answer yet.
    pub(in crate::api) fn end_calls(&self, id: EndpointId, error: impl Fn() -> Error) {
        let mut state = self.state();
        let its = state.calls.open.range_mut((id, 0)..=(id, u64::MAX)).map(|(_, open)| open);
        let wakers: Vec<_> =
            its.filter(|it| it.is_unanswered()).filter_map(|it| it.end(Err(error()))).collect();
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

#[cold]
fn too_long(Method { id, limit }: Method, len: usize) -> Error {
    let cause = format!("a reply of {len} bytes is over method {id}'s limit of {limit}");
    Error::new(Status::ExceedsLimit, cause).with_remedy("raise it with `Method::with_limit`")
}

impl<B, M: Mode> Reply<B, M> {
    /// Leaves nothing of the call, but for an argument that the peer may be reading.
    fn forget(&mut self) {
        if let Some(number) = self.number.take() {
            let Endpoint { handle, id } = &self.endpoint;
            let _dropped_outside = handle.state().calls.open.remove(&(*id, number));
        }
        if let Some(mut send) = self.send.take().filter(|send| !send.is_done()) {
            send.cancel();
        }
        self.timer = None;
    }

    fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<Result<Payload>> {
        let key = (self.endpoint.id, self.number.expect("the reply was taken already"));
        let (mut waker, mut state) = (Some(cx.waker().clone()), self.endpoint.handle.state());
        let open = state.calls.open.get_mut(&key).expect("only its future removes a call");
        if let Stage::Ended(result) = &mut open.stage {
            let result = mem::replace(result, Ok(Payload::default()));
            (self.number, _) = (None, state.calls.open.remove(&key));
            return Poll::Ready(result);
        }
        mem::swap(&mut open.waker, &mut waker);
        drop(state);
        if let Some(Poll::Ready(done)) = self.send.as_mut().map(|send| Pin::new(send).poll(cx)) {
            self.send = None;
            done.result?;
        }
        let Some((timer, limit)) = &mut self.timer else { return Poll::Pending };
        timer
            .poll(cx)
            .map(|()| Err(Error::new(Status::TimedOut, format!("no reply came within {limit:?}"))))
    }
}

impl<B, M: Mode> Future for Reply<B, M> {
    type Output = Result<Payload>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = self.poll_result(cx);
        if result.is_ready() {
            self.forget();
        }
        result
    }
}

impl<B, M: Mode> Unpin for Reply<B, M> {}

impl<B, M: Mode> Drop for Reply<B, M> {
    fn drop(&mut self) {
        self.forget();
    }
}

impl<B, M: Mode> fmt::Debug for Reply<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}
