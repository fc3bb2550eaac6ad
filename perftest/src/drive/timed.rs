//! The measuring loops. Their order of calls is that of `ucx_perftest`.

use std::ops::Range;

use ucs::Result;

use super::{Driver, End, Side};
use crate::catalog::Op;

/// The last byte of put number `n` in a ping-pong. A new buffer has 0 there.
#[inline(always)]
pub fn flag(n: u64) -> u8 {
    n as u8 | 0x80
}

impl<S: Side> Driver<'_, S> {
    #[inline(never)]
    pub(super) fn ping_pong(&mut self, range: Range<u64>) -> Result<()> {
        let (op, serves) = (self.job.params.test.op, self.job.end == End::Server);
        let last = self.buffers.local.flag();
        match (op.is_message(), serves) {
            (true, true) => range.into_iter().try_for_each(|n| {
                self.side.recv_now()?;
                self.side.send(0, n)
            }),
            (true, false) => range.into_iter().try_for_each(|n| {
                self.side.send(0, n)?;
                self.meter.tick()?;
                self.side.recv_now()
            }),
            (false, _) => range.into_iter().try_for_each(|n| {
                if serves {
                    self.watch(n)?;
                }
                last.set(flag(n))?;
                self.side.send(0, n)?;
                if serves { Ok(()) } else { self.meter.tick().and_then(|()| self.watch(n)) }
            }),
        }
    }

    /// Polls memory until the put or add number `n` has landed. No event marks that, so this
    /// never sleeps.
    #[inline(always)]
    pub(super) fn watch(&mut self, n: u64) -> Result<()> {
        let (params, exposed) = (self.job.params, &self.buffers.exposed);
        let (last, adds) = (exposed.flag(), params.test.op == Op::Add);
        let landed = || match adds {
            true => exposed.counter().map(|word| word == exposed.narrow(n + 1)),
            false => last.get().map(|byte| byte == flag(n)),
        };
        while !landed()? {
            let found = !params.flags.one_sided && self.side.progress()?;
            self.pace.polled(found)?;
        }
        self.pace.polled(true)
    }

    /// A round of messages ends when the receiver has said that it has them all.
    #[inline(never)]
    pub(super) fn flood(&mut self, range: Range<u64>) -> Result<()> {
        let Self { side, meter, job, .. } = self;
        let is_message = job.params.test.op.is_message();
        if job.end == End::Server {
            side.absorb(range.end - range.start)?;
            side.await_recvs()?;
            return side.ack();
        }
        let receives = is_message && job.end == End::Both;
        match receives {
            true => meter.repeat(range, |n| side.send(0, n).and_then(|()| side.recv(0)))?,
            false => side.flood(range, meter)?,
        }
        side.await_sends()?;
        match is_message {
            true if receives => side.await_recvs(),
            true => side.await_ack(),
            false => Ok(()),
        }
    }
}
