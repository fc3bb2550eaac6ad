//! Finding, aborting and cancelling an operation in whichever part holds it.

use std::ptr::NonNull;

use ucs::{Error, Key, Result};

use super::{Parts, Worker};
use crate::{
    conn::{Kind, Op, OpId, Task},
    request::{Place, Request, Ticket, canceled},
};

/// What a cancel achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Canceled {
    /// The operation has had no effect, and the engine has let go of its request without a result.
    Now,
    /// The receiver has been asked to give the message up. The completion tells whether it did.
    Asked,
    /// The operation is under way or has ended.
    TooLate,
}

impl Parts {
    pub(super) fn op(&mut self, id: OpId) -> Option<&mut Op> {
        match id.kind() {
            Kind::Send => self.sends.op(id),
            Kind::Receive => self.receives.op(id),
            Kind::Run => self.runs.op(id),
            _ => self.rma.op(id),
        }
    }

    pub(super) fn ops(&self, pick: impl Fn(&Op) -> bool) -> Vec<OpId> {
        let all = self
            .sends
            .ops()
            .chain(self.runs.ops())
            .chain(self.receives.ops())
            .chain(self.rma.ops());
        all.filter(|(_, op)| pick(op)).map(|(id, _)| id).collect()
    }

    /// Reports an operation, whatever it still waits for.
    pub(super) fn complete(&mut self, id: OpId) {
        match id.kind() {
            Kind::Send => self.sends.complete(&mut self.net, id),
            Kind::Receive => self.receives.complete(&mut self.net, id),
            Kind::Run => self.runs.complete(&mut self.net, id),
            Kind::Access => self.rma.complete_access(&mut self.net, id),
            Kind::Flush | Kind::Answer => self.rma.complete_flush(&mut self.net, id),
        }
    }

    /// Stops an operation. It completes as soon as the transports have let go.
    pub(super) fn abort(&mut self, id: OpId, error: Option<Error>) {
        if self.op(id).is_some_and(|op| op.abort(error)) {
            self.complete(id);
        }
    }

    /// Aborts the operations that `pick` accepts, flushes last. With `is_harmless`, flushes succeed
    /// if nothing else was lost.
    pub(super) fn abort_all(
        &mut self,
        pick: impl Fn(&Op) -> bool,
        error: &Error,
        mut is_harmless: bool,
    ) {
        for id in self.ops(pick) {
            let is_flush = id.kind() == Kind::Flush;
            is_harmless &= is_flush || self.op(id).is_none_or(|op| op.endpoint() == Key::NONE);
            self.abort(id, (!is_flush || !is_harmless).then(|| error.clone()));
        }
    }

    /// A transport has finished with one of an operation's tokens.
    pub(super) fn on_token(&mut self, mut id: OpId, result: Result<u64>) {
        if let Some((owner, offset)) = self.net.range_tokens.take(id.token()) {
            id = owner;
            match id.kind() {
                Kind::Receive => self.receives.on_range_finished(id, offset),
                _ => self.rma.on_range_finished(id, offset, result.is_ok()),
            }
        }
        match result {
            _ if id.kind() == Kind::Answer => return self.on_failover_token(id.token(), result),
            _ if id.kind() == Kind::Receive => {
                return self.receives.on_token(&mut self.net, id, result.err());
            }
            Ok(value) => self.rma.on_value(id, value),
            Err(_) => {}
        }
        let Some(op) = self.op(id) else { return };
        match (op.conn(), op.untrack(result.err())) {
            (_, Ok(true)) => self.complete(id),
            (_, Ok(false)) => {}
            (conn, Err(error)) => self.net.defer(Task::Stranded(conn, error)),
        }
    }

    /// Reports the copies between GPUs that have ended, and returns their number.
    #[inline(never)]
    pub(super) fn poll_copies(&mut self) -> usize {
        let mut count = 0;
        while let Some((result, ops)) = self.net.copies.poll() {
            for id in ops {
                let error = result.clone().err();
                match id.kind() {
                    Kind::Receive => self.receives.on_token(&mut self.net, id, error),
                    _ => self.rma.on_copied(&mut self.net, id, error),
                }
                count += 1;
            }
        }
        count
    }

    /// Ends an operation if nothing of it has left, or else asks for its RTS back. With
    /// `is_closing` its endpoint is going, and it stops waiting for the peer's user too.
    pub(super) fn recall(&mut self, id: OpId, is_closing: bool) -> Canceled {
        let Some(op) = self.op(id).filter(|op| !op.is_aborted() && id.kind() != Kind::Receive)
        else {
            return Canceled::TooLate;
        };
        if op.has_started() {
            let is_asked = self.sends.recall(&mut self.net, id, is_closing);
            return if is_asked { Canceled::Asked } else { Canceled::TooLate };
        } else if !is_closing {
            op.replace_ticket(id, Ticket::NONE).set_place(Place::Nowhere);
        }
        match id.kind() {
            Kind::Flush => self.rma.give_up_flush(&mut self.net, id, canceled()),
            _ => self.abort(id, Some(canceled())),
        }
        Canceled::Now
    }
}

impl Worker {
    /// # Safety
    /// The request has been posted on this worker, and its owner has not reused it.
    #[allow(unsafe_code)]
    pub unsafe fn cancel(&mut self, request: NonNull<Request>, only_tag_receive: bool) -> Canceled {
        let parts = &mut self.parts;
        // SAFETY: it is valid, and the place that it names is one of ours.
        let outcome = unsafe {
            match request.as_ref().place() {
                Place::Posted => {
                    parts.tags.cancel(request);
                    return Canceled::Now;
                }
                _ if only_tag_receive => return Canceled::TooLate,
                Place::Stream(key) if parts.streams.cancel(key, request) => return Canceled::Now,
                Place::Run(number, id) => {
                    parts.runs.cancel(&mut parts.net, OpId(id), number);
                    Canceled::Now
                }
                Place::Op(id)
                    if parts.op(OpId(id)).is_some_and(|op| op.endpoint() != Key::NONE) =>
                {
                    parts.recall(OpId(id), false)
                }
                _ => return Canceled::TooLate,
            }
        };
        self.follow_up();
        self.parts.pace.rouse();
        outcome
    }
}
