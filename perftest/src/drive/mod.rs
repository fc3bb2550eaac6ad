//! Takes one thread of one end through a test, on whichever layer.
//!
//! A test is a series of rounds: some to warm up, then those that count. The client announces
//! each over the link, and the clock runs only once the server is ready. Iterations are numbered
//! from 0 across all rounds.

mod timed;
mod verified;

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use ucs::{Error, Result, Settings, Status, log::one_line};

use crate::{
    buffer::Buffers,
    catalog::Shape,
    cpu::Pace,
    link::{Link, Message},
    meter::{Measured, Meter, Route},
    params::{Length, Params},
    report::Report,
};

const WARMUP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It sends first, and keeps the time.
    Client,
    Server,
    /// With `-l`.
    Both,
}

/// What one thread of one end has to do.
pub struct Job<'a> {
    pub params: &'a Params,
    pub settings: &'a Settings,
    pub link: &'a Link,
    pub end: End,
    /// Whether the other end is on this host.
    pub near: bool,
    pub thread: usize,
    /// Threads that are still warming up.
    pub warming: &'a AtomicUsize,
    /// The server has none.
    pub report: Option<&'a Report>,
}

/// A connected end, on which the test's operation can be posted. Every wait makes progress, and
/// fails when the link does.
pub trait Side {
    /// Posts iteration `n` once the window has room. It goes from `slot` of the local buffer to
    /// the same slot of the other end's exposed buffer, or for a get the other way. An atomic
    /// takes the first exposed word from `n` to `n + 1`, and fetches into the local `slot`.
    fn send(&mut self, slot: usize, n: u64) -> Result<()>;
    /// Sends each of `range` from slot 0. A layer overrides this to choose its operation once,
    /// outside the loop.
    fn flood(&mut self, range: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        meter.repeat(range, |n| self.send(0, n))
    }
    /// Asks for the next message in `slot` of the exposed buffer, once the window has room.
    fn recv(&mut self, slot: usize) -> Result<()>;

    /// Receives one message of a ping-pong.
    #[inline(always)]
    fn recv_now(&mut self) -> Result<()> {
        self.recv(0)?;
        self.await_recvs()
    }

    /// Receives `count` messages of a flood.
    fn absorb(&mut self, count: u64) -> Result<()> {
        (0..count).try_for_each(|_| self.recv(0))
    }

    /// Waits until everything posted has completed here.
    fn await_sends(&mut self) -> Result<()>;
    /// Waits for every message that was asked for.
    fn await_recvs(&mut self) -> Result<()>;
    /// Waits until everything posted has taken effect.
    fn flush(&mut self) -> Result<()>;
    /// Tells the sender of messages that all have been received.
    fn ack(&mut self) -> Result<()>;
    fn await_ack(&mut self) -> Result<()>;
    /// Makes progress once. True if anything happened.
    fn progress(&mut self) -> Result<bool>;
    /// One turn of a wait: progress, and if there was none, sleep or a count towards yielding.
    fn turn(&mut self) -> Result<()>;
    fn route(&mut self) -> Result<Route>;
}

struct Driver<'a, S> {
    side: &'a mut S,
    buffers: &'a Buffers,
    job: &'a Job<'a>,
    meter: Meter<'a>,
    pace: Pace<'a>,
    /// The first iteration of the next round.
    next: u64,
    /// The first iteration whose effect on the exposed buffer has not been verified.
    audited: u64,
}

impl Job<'_> {
    /// `ours`, unless the same step has failed at the other end.
    pub fn at_both_ends<T>(&self, ours: Result<T>) -> Result<Result<T>> {
        let theirs = self.link.swap(self.thread, ours.as_ref().err().map(Error::to_string))?;
        let failure = theirs.map(|reason| {
            let tidy = reason.lines().map(one_line).collect::<Vec<_>>().join("\n");
            Error::new(Status::Unsupported, tidy).context("at the other end")
        });
        Ok(ours.and_then(|ours| failure.map_or(Ok(ours), Err)))
    }

    /// Runs the test on `side`. The server's result is empty.
    pub fn drive(&self, side: &mut impl Side, buffers: &Buffers) -> Result<Measured> {
        let (meter, pace) = (Meter::new(self), Pace::new(self.link));
        let mut driver = Driver { side, buffers, job: self, meter, pace, next: 0, audited: 0 };
        let result = (driver.prepare())
            .and_then(|()| if self.end == End::Server { driver.follow() } else { driver.lead() });
        // The other end must hear the cause before it sees the worker go.
        result.map_err(|error| self.link.fail(error))
    }
}

impl<S: Side> Driver<'_, S> {
    fn lead(&mut self) -> Result<Measured> {
        let Job { params, link, thread, warming, report, .. } = *self.job;
        self.side.flush()?;
        let route = self.side.route()?;
        if let Some(report) = report {
            report.connected(params, &route)?;
        }

        let warmup = match params.length {
            Length::Iterations(_) => WARMUP,
            Length::Time(time) => WARMUP.min(time / 4),
        };
        self.run_for(warmup, params.warmup)?;
        warming.fetch_sub(1, Relaxed);
        while warming.load(Relaxed) > 0 {
            link.check()?;
            thread::yield_now();
        }

        self.meter.restart();
        match params.length {
            Length::Iterations(count) => self.measure(count).map(drop)?,
            Length::Time(time) => self.run_for(time, u64::MAX)?,
        }
        let route = self.side.route()?;
        if self.job.end == End::Client {
            link.send(thread, &Message::End)?;
            link.recv(thread)?;
        }
        Ok(Measured { route, ..self.meter.read() })
    }

    /// Runs growing rounds until `time` is nearly spent, or `most` iterations are.
    fn run_for(&mut self, time: Duration, most: u64) -> Result<()> {
        let (first, mut count) = (self.next, self.next / 2 + 1);
        while self.next - first < most {
            let spent = self.measure(count.min(most - (self.next - first)))?;
            if spent >= time.mul_f64(0.9) {
                break;
            }
            let fit = (self.next - first) as f64 * (time - spent).div_duration_f64(spent);
            count = (fit as u64).clamp(1, count.saturating_mul(8));
        }
        Ok(())
    }

    /// Runs one round, and returns the time on the meter.
    fn measure(&mut self, count: u64) -> Result<Duration> {
        self.ask(&Message::Round(count))?;
        self.meter.resume();
        self.round(count)?;
        let spent = self.meter.pause();
        self.ask(&Message::Done).map(|()| spent)
    }

    /// Sends `message` to the server, and makes progress until it is ready.
    fn ask(&mut self, message: &Message) -> Result<()> {
        if self.job.end == End::Both {
            return Ok(());
        }
        self.job.link.send(self.job.thread, message)?;
        match self.await_mail()? {
            Message::Ready => Ok(()),
            _ => Err(self.job.link.confused()),
        }
    }

    fn await_mail(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.job.link.try_recv(self.job.thread)? {
                return Ok(message);
            }
            self.side.turn()?;
        }
    }

    fn follow(&mut self) -> Result<Measured> {
        let Job { params, link, thread, .. } = *self.job;
        let passive = !params.test.op.is_message() && params.test.shape != Shape::PingPong;
        loop {
            let idle = passive && params.flags.one_sided;
            let message = if idle { link.recv(thread)? } else { self.await_mail()? };
            if let Message::Audit(end) = message {
                self.audit(end)?;
            }
            link.send(thread, &Message::Ready)?;
            match message {
                Message::Round(count) if !passive => self.round(count)?,
                Message::Round(_) | Message::Audit(_) | Message::Done => {}
                Message::End => return Ok(Measured::default()),
                _ => return Err(link.confused()),
            }
        }
    }

    fn round(&mut self, count: u64) -> Result<()> {
        let range: Range<u64> = self.next..self.next.saturating_add(count);
        self.next = range.end;
        match (self.job.params.test.shape, self.job.params.flags.verify) {
            (Shape::PingPong, false) => self.ping_pong(range),
            (Shape::PingPong, true) => self.verified_ping_pong(range),
            (_, false) => self.flood(range),
            (_, true) => self.verified_flood(range),
        }?;
        self.side.flush()
    }
}
