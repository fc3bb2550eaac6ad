//! The loops of `--verify`. A flood goes in batches of one message for each slot, and each batch
//! is checked before the next may overwrite it.

use std::ops::Range;

use ucs::Result;

use super::{Driver, End, Side, timed::flag};
use crate::{
    catalog::Op,
    link::Message,
    pattern::{check, expect, fill},
};

impl<S: Side> Driver<'_, S> {
    /// Gives gets something to find.
    pub(super) fn prepare(&self) -> Result<()> {
        let params = self.job.params;
        if params.flags.verify && params.test.op == Op::Get {
            let exposed = &self.buffers.exposed;
            (0..params.slots).try_for_each(|slot| fill(exposed, slot, params.size, slot as u64))?;
        }
        Ok(())
    }

    pub(super) fn verified_ping_pong(&mut self, range: Range<u64>) -> Result<()> {
        // The reply differs from the message, so that an echo of our own bytes is noticed.
        let reply = u64::from(self.job.end != End::Both) << 62;
        for n in range {
            if self.job.end == End::Server {
                self.pong(n, n)?;
                self.ping(n, n ^ reply)?;
            } else {
                self.ping(n, n)?;
                self.meter.tick()?;
                self.pong(n, n ^ reply)?;
            }
        }
        Ok(())
    }

    fn ping(&mut self, n: u64, seed: u64) -> Result<()> {
        let (params, local) = (self.job.params, &self.buffers.local);
        self.side.await_sends()?;
        if params.test.op == Op::Put {
            // The bytes of one put land in any order, so the flag changes only in a second put.
            fill(local, 0, params.size - 1, seed)?;
            self.side.send(0, n)?;
            self.side.flush()?;
            local.flag().set(flag(n))?;
            self.side.send(0, n)?;
            return self.side.flush();
        }
        fill(local, 0, params.size, seed)?;
        self.side.send(0, n)
    }

    fn pong(&mut self, n: u64, seed: u64) -> Result<()> {
        let params = self.job.params;
        let len = match params.test.op {
            Op::Add => return self.watch(n),
            Op::Put => self.watch(n).map(|()| params.size - 1)?,
            _ => self.side.recv(0).and_then(|()| self.side.await_recvs()).map(|()| params.size)?,
        };
        check(&self.buffers.exposed, 0, len, seed).map_err(|it| it.context(format!("message {n}")))
    }

    pub(super) fn verified_flood(&mut self, range: Range<u64>) -> Result<()> {
        let slots = self.job.params.slots;
        (range.clone().step_by(slots))
            .try_for_each(|first| self.batch(first..range.end.min(first + slots as u64)))
    }

    fn batch(&mut self, range: Range<u64>) -> Result<()> {
        let (params, end, local) = (self.job.params, self.job.end, &self.buffers.local);
        let (op, size) = (params.test.op, params.size);
        let slot = |n| (n % params.slots as u64) as usize;
        for n in range.clone() {
            if end != End::Server {
                // What a get or an atomic must replace is something that it will not fetch.
                fill(local, slot(n), size, if op == Op::Get { n | 1 << 62 } else { n })?;
                self.side.send(slot(n), n)?;
                self.meter.tick()?;
            }
            if end != End::Client && op.is_message() {
                self.side.recv(slot(n))?;
            }
        }
        self.side.await_sends()?;
        match (op.is_message(), end) {
            (true, End::Client) => return self.side.await_ack(),
            (true, _) => {
                self.side.await_recvs()?;
                self.audit(range.end)?;
                return if end == End::Server { self.side.ack() } else { Ok(()) };
            }
            (false, _) => self.side.flush()?,
        }
        range.clone().try_for_each(|n| match op {
            Op::Put | Op::Add => Ok(()),
            Op::Get => check(local, slot(n), size, slot(n) as u64),
            _ => expect("a fetched word", local.word(slot(n)), local.narrow(n)),
        })?;
        match end {
            _ if op == Op::Get => Ok(()),
            End::Both => self.audit(range.end),
            _ => self.ask(&Message::Audit(range.end)),
        }
    }

    /// Checks what the iterations up to `end` have left in the exposed buffer.
    pub(super) fn audit(&mut self, end: u64) -> Result<()> {
        let (params, exposed) = (self.job.params, &self.buffers.exposed);
        if params.test.op.is_atomic() {
            return expect(
                "the word that atomics count in",
                exposed.counter()?,
                exposed.narrow(end),
            );
        }
        let start = std::mem::replace(&mut self.audited, end);
        if end.wrapping_sub(start) > params.slots as u64 {
            return Err(self.job.link.confused());
        }
        (start..end).try_for_each(|n| {
            check(exposed, (n % params.slots as u64) as usize, params.size, n)
                .map_err(|error| error.context(format!("message {n}")))
        })
    }
}
