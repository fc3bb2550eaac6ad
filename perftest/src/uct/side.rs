//! Posting a test's operation on a UCT interface.

use std::{
    cell::{Cell, OnceCell},
    ops::Range,
    os::fd::AsFd,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ucs::{Doorbell, Error, Result, Span, SpanMut, Status};
use uct::{
    Armed, Atomic, AtomicOp, EpId, Event, Identity, Iface, IfaceId, LocalKey, Peer, Posted,
    Refused, Remote, Rkey, Token, Width, Worker,
};

use super::choose::Choice;
use crate::{
    buffer::Buffers,
    catalog::{Op, Shape},
    cpu::Pace,
    drive::{Job, Side},
    meter::{Lane, Meter, Route},
    params::{Layout, MAX_UCT_HEADER},
};

const DATA: u8 = 0;
/// Carries the number of messages that the receiver has had.
const CREDIT: u8 = 1;
/// Carries nothing. It ends a round, or a batch of `--verify`.
const ACK: u8 = 2;
/// For an operation that fetches no word. Otherwise the token is the slot to fetch into.
const PLAIN: Token = Token(u64::MAX);
/// As in `ucx_perftest`, a sender that never has to wait still makes progress this often.
const SENDS_PER_PROGRESS: u64 = 16;

/// What the handlers have seen.
#[derive(Default)]
struct Seen {
    delivered: Cell<u64>,
    credited: Cell<u64>,
    acks: Cell<u64>,
    in_flight: Cell<usize>,
    connected: Cell<Option<EpId>>,
    accepted: Cell<Option<EpId>>,
    failure: OnceCell<Error>,
}

pub struct Uct<'a> {
    worker: Worker,
    iface: IfaceId,
    ep: EpId,
    op: Op,
    layout: Layout,
    window: usize,
    local_key: LocalKey,
    base: u64,
    key: Rkey,
    /// How far messages may run ahead of credits: without limit, except in `am_bw`.
    credits: u64,
    sent: u64,
    expected: u64,
    /// The number in our last credit.
    reported: u64,
    seen: Rc<Seen>,
    /// Rings when the link has news.
    bell: Arc<Doorbell>,
    pace: Pace<'a>,
    buffers: &'a Buffers,
    choice: &'a Choice,
    job: &'a Job<'a>,
}

impl<'a> Uct<'a> {
    pub fn new(
        job: &'a Job<'a>,
        choice: &'a Choice,
        buffers: &'a Rc<Buffers>,
        local_key: LocalKey,
    ) -> Result<Self> {
        let (params, seen) = (job.params, Rc::<Seen>::default());
        let mut worker = Worker::new(job.settings)?;
        let iface = worker.open(&*choice.md)?;
        install_handlers(&mut worker, job, &seen, buffers)?;
        let bell = Arc::new(Doorbell::new()?);
        let rope = Arc::clone(&bell);
        job.link.add_waker(move || rope.ring());
        let floods = (params.test.op, params.test.shape) == (Op::Am, Shape::Flood);
        Ok(Self {
            worker,
            iface,
            ep: EpId(0),
            op: params.test.op,
            layout: choice.layout,
            window: params.window,
            local_key,
            base: 0,
            key: Rkey::default(),
            credits: if floods { params.flags.credits.unwrap_or(127) } else { u64::MAX },
            sent: 0,
            expected: 0,
            reported: 0,
            seen,
            bell,
            pace: Pace::new(job.link),
            buffers,
            choice,
            job,
        })
    }

    pub fn identity(&self) -> &Identity {
        self.worker.identity()
    }

    pub fn with<R>(&mut self, call: impl FnOnce(&mut dyn Iface) -> R) -> Result<R> {
        self.worker.with(self.iface, call)
    }

    pub fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        let ep = self.with(|iface| iface.connect(peer))??;
        self.until(|side| side.seen.connected.get() == Some(ep)).map(|()| ep)
    }

    pub fn accept(&mut self) -> Result<EpId> {
        loop {
            match self.seen.accepted.get() {
                Some(ep) => return Ok(ep),
                None => self.turn()?,
            }
        }
    }

    /// Sets where operations go: the endpoint, and the other end's exposed buffer.
    pub fn aim(&mut self, ep: EpId, base: u64, key: Rkey) {
        (self.ep, self.base, self.key) = (ep, base, key);
    }

    #[inline(always)]
    fn until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        while !done(self) {
            self.turn()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn try_send(
        &mut self,
        (op, layout): (Op, Layout),
        slot: usize,
        n: u64,
    ) -> Result<Result<Posted, Refused>> {
        let Self { ep, local_key, buffers: Buffers { local, .. }, .. } = *self;
        let offset = if op.is_atomic() || slot == 0 { 0 } else { local.offset(slot) as u64 };
        let remote = Remote { address: self.base.wrapping_add(offset), key: &self.key };
        let (data, done) = (local.span(slot), |()| Posted::Done(0));
        self.worker.with(
            self.iface,
            #[inline(always)]
            |iface| match (op, layout) {
                (Op::Am, Layout::Short) => {
                    let (header, payload) = data.read().ok_or(Refused::Invalid)?;
                    iface.am_short(ep, DATA, u64::from_le(header), payload).map(done)
                }
                (Op::Am, Layout::Bcopy) => copy(iface, ep, DATA, data).map(done),
                (Op::Am, Layout::Zcopy) => {
                    let mut header = [0; MAX_UCT_HEADER];
                    let header = &mut header[..self.job.params.flags.header.unwrap_or(8)];
                    let payload = data.skip(SpanMut::from(&mut *header).copy_from(data));
                    iface.am_zcopy(ep, DATA, header, payload, local_key, PLAIN)
                }
                (Op::Put, Layout::Short) => iface.put_short(ep, data, remote).map(done),
                (Op::Put, Layout::Bcopy) => iface.put_bcopy(ep, data, remote).map(done),
                (Op::Put, Layout::Zcopy) => iface.put_zcopy(ep, data, local_key, remote, PLAIN),
                (Op::Get, Layout::Zcopy) => {
                    iface.get_zcopy(ep, local.span_mut(slot), local_key, remote, PLAIN)
                }
                (Op::Get, _) => iface.get_bcopy(ep, local.span_mut(slot), remote, PLAIN),
                _ => {
                    let width = if data.len() == 4 { Width::U32 } else { Width::U64 };
                    let atomic = match op {
                        Op::Swap => Atomic::new(AtomicOp::Swap, width, n + 1),
                        Op::CompareSwap => Atomic::compare_swap(width, n, n + 1),
                        _ => Atomic::new(AtomicOp::Add, width, 1),
                    };
                    let token = (op != Op::Add).then_some(Token(slot as u64));
                    let posted = iface.atomic(ep, atomic, remote, token)?;
                    if let (Posted::Done(word), Some(_)) = (posted, token) {
                        local.set_word(slot, word);
                    }
                    Ok(posted)
                }
            },
        )
    }

    /// With a constant `how`, only that operation's code is left.
    #[inline(always)]
    fn post(&mut self, how: (Op, Layout), slot: usize, n: u64) -> Result<()> {
        while self.seen.in_flight.get() >= self.window
            || how.0 == Op::Am && self.sent.wrapping_sub(self.seen.credited.get()) >= self.credits
        {
            self.turn()?;
        }
        let done = self.insist(
            #[inline(always)]
            |side| side.try_send(how, slot, n),
        )?;
        self.sent += 1;
        if !done || self.sent.is_multiple_of(SENDS_PER_PROGRESS) {
            self.progress()?;
        }
        Ok(())
    }

    /// Tries `post` until it is accepted. True if it has completed too.
    #[inline(always)]
    fn insist(
        &mut self,
        mut post: impl FnMut(&mut Self) -> Result<Result<Posted, Refused>>,
    ) -> Result<bool> {
        loop {
            match post(self)? {
                Ok(Posted::Done(_)) => return Ok(true),
                Ok(Posted::Pending) => {
                    self.seen.in_flight.update(|count| count + 1);
                    return Ok(false);
                }
                // Progress brings room, or the cause of the failure.
                Err(Refused::Full | Refused::Failed) => self.turn()?,
                Err(Refused::Invalid) => return Err(self.invalid()),
            }
        }
    }

    #[cold]
    fn invalid(&self) -> Error {
        let Choice { transport, device, .. } = self.choice;
        Error::new(Status::Unsupported, format!("{transport}/{device} refused the operation"))
    }

    fn sleep(&mut self) -> Result<()> {
        self.job.link.check()?;
        match self.worker.arm()? {
            Armed::Yes => {}
            Armed::Poll => return self.worker.wait(Some(Duration::from_millis(1))),
            Armed::Busy => return Ok(()),
        }
        let fds = [self.worker.as_fd(), self.bell.as_fd()];
        let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if poll(&mut fds, PollTimeout::NONE).is_ok() && fds[1].any() == Some(true) {
            self.bell.take();
        }
        Ok(())
    }

    /// Reports the messages delivered, if there is room now.
    fn credit(&mut self) -> Result<()> {
        let (ep, count) = (self.ep, self.seen.delivered.get());
        if self.with(|iface| copy(iface, ep, CREDIT, count.to_le_bytes()[..].into()))?.is_ok() {
            self.reported = count;
        }
        Ok(())
    }
}

#[inline(always)]
fn copy(iface: &mut dyn Iface, ep: EpId, id: u8, data: Span<'_>) -> Result<(), Refused> {
    iface.am_bcopy(ep, id, data.len()..=data.len(), &mut |room| _ = room.put(data)).map(drop)
}

fn install_handlers(
    worker: &mut Worker,
    job: &Job<'_>,
    shared: &Rc<Seen>,
    buffers: &Rc<Buffers>,
) -> Result<()> {
    let (seen, kept) = (Rc::clone(shared), job.params.flags.verify.then(|| Rc::clone(buffers)));
    let slots = job.params.slots as u64;
    worker.on_am(DATA, move |message| {
        let n = seen.delivered.replace(seen.delivered.get() + 1);
        match &kept {
            Some(buffers) => _ = buffers.exposed.span_mut((n % slots) as usize).put(message.data),
            // As in `ucx_perftest`, the handler reads the first byte and no more.
            None => _ = std::hint::black_box(message.data.read::<u8>().map_or(0, |it| it.0)),
        }
    })?;
    let seen = Rc::clone(shared);
    worker.on_am(CREDIT, move |message| {
        seen.credited.set(message.data.read().map_or(0, |(count, _)| u64::from_le(count)));
    })?;
    let seen = Rc::clone(shared);
    worker.on_am(ACK, move |_| seen.acks.update(|count| count + 1))?;
    let (seen, buffers) = (Rc::clone(shared), Rc::clone(buffers));
    worker.on_event(move |_, event| match event {
        Event::Connected(ep) => seen.connected.set(Some(ep)),
        Event::Accepted(ep) => seen.accepted.set(Some(ep)),
        Event::Failed(_, error) | Event::Completed(_, Err(error)) => _ = seen.failure.set(error),
        Event::Completed(token, Ok(word)) => {
            seen.in_flight.update(|count| count - 1);
            if token != PLAIN {
                buffers.local.set_word(token.0 as usize, word);
            }
        }
        _ => {}
    });
    Ok(())
}

impl Side for Uct<'_> {
    #[inline(always)]
    fn send(&mut self, slot: usize, n: u64) -> Result<()> {
        match (self.op, self.layout) {
            (Op::Am, Layout::Short) => self.post((Op::Am, Layout::Short), slot, n),
            how => self.post(how, slot, n),
        }
    }

    fn flood(&mut self, range: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        macro_rules! one_loop_each {
            ($($op:ident $layout:ident),*) => {
                match (self.op, self.layout) {
                    $((Op::$op, Layout::$layout) => {
                        meter.repeat(range, move |n| self.post((Op::$op, Layout::$layout), 0, n))
                    })*
                    how => meter.repeat(range, move |n| self.post(how, 0, n)),
                }
            };
        }
        one_loop_each!(Am Short, Put Short, Get Bcopy, Add Short, FetchAdd Short, Swap Short, CompareSwap Short)
    }

    #[inline(always)]
    fn recv(&mut self, _: usize) -> Result<()> {
        self.expected += 1;
        self.until(|side| side.expected <= side.seen.delivered.get().saturating_add(side.credits))
    }

    fn await_sends(&mut self) -> Result<()> {
        self.until(|side| side.seen.in_flight.get() == 0)
    }

    #[inline(always)]
    fn await_recvs(&mut self) -> Result<()> {
        self.until(|side| side.seen.delivered.get() >= side.expected)
    }

    fn flush(&mut self) -> Result<()> {
        let ep = self.ep;
        self.insist(|side| side.with(|iface| iface.flush(ep, PLAIN)))?;
        self.await_sends()
    }

    fn ack(&mut self) -> Result<()> {
        let ep = self.ep;
        let post = |iface: &mut dyn Iface| copy(iface, ep, ACK, Span::EMPTY);
        self.insist(|side| Ok(side.with(post)?.map(|()| Posted::Done(0)))).map(drop)
    }

    fn await_ack(&mut self) -> Result<()> {
        self.until(|side| side.seen.acks.get() > 0)?;
        self.seen.acks.update(|count| count - 1);
        Ok(())
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<bool> {
        let count = self.worker.progress()?;
        if self.seen.delivered.get() - self.reported > self.credits / 2 {
            self.credit()?;
        }
        self.seen.failure.get().map_or(Ok(count > 0), |error| Err(error.clone()))
    }

    fn turn(&mut self) -> Result<()> {
        let found = self.progress()?;
        if !found && self.job.params.sleep {
            return self.sleep();
        }
        self.pace.polled(found)
    }

    fn route(&mut self) -> Result<Route> {
        let role = match self.op {
            Op::Am => "am",
            Op::Put | Op::Get => "rma",
            _ => "amo",
        };
        let Choice { transport, device, layout, .. } = self.choice;
        let lane =
            Lane { role: role.into(), transport: (*transport).into(), device: device.clone() };
        Ok(Route { lanes: vec![lane], protocol: layout.name().into() })
    }
}
