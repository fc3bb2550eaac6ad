//! Posting a test's operation on a UCP endpoint.

use std::ops::Range;

use ucp::{
    Atomic, Endpoint, Fits, Iov, MemoryKind, Mode, RecvBuf, RemoteRegion, Request, SendBuf, Tag,
    TagInfo, TagMatch, Word, Worker,
};
use ucs::Result;

use super::{
    Entry, Piece,
    inbox::{AM, Inbox},
    window::Window,
};
use crate::{
    args::StreamMode,
    buffer::Buffers,
    catalog::Op,
    cpu::Pace,
    drive::{Job, Side},
    meter::{Lane, Meter, Route},
};

const DATA: Tag = Tag(1);
const ACK: Tag = Tag(2);

pub struct Ucp<'a, M: Mode> {
    op: Op,
    window: usize,
    /// Whether both buffers are contiguous host memory, and receives need nothing before them.
    plain: bool,
    sleeps: bool,
    want: TagMatch,
    sends: Window<'a, (), M>,
    recvs: Window<'a, TagInfo, M>,
    /// Active messages that have been asked for.
    expected: u64,
    /// With `-r recv_data`, stream bytes that have been taken and how many of them are used up.
    taken: (Vec<u8>, usize),
    endpoint: Endpoint<M>,
    remote: RemoteRegion<M>,
    worker: Worker<M>,
    inbox: &'a Inbox<M>,
    pace: Pace<'a>,
    buffers: &'a Buffers,
    job: &'a Job<'a>,
}

impl<'a, M: Mode> Ucp<'a, M>
where
    Piece: Fits<M>,
    Iov<Entry>: Fits<M>,
{
    pub fn new(
        job: &'a Job<'a>,
        buffers: &'a Buffers,
        worker: Worker<M>,
        remote: RemoteRegion<M>,
        inbox: &'a Inbox<M>,
    ) -> Self {
        let params = job.params;
        Self {
            op: params.test.op,
            window: params.window,
            plain: params.simple == [true; 2] && !params.flags.unexpected,
            sleeps: params.sleep,
            want: if params.flags.wildcard { TagMatch::ANY } else { DATA.into() },
            sends: Window::new(),
            recvs: Window::new(),
            expected: 0,
            taken: Default::default(),
            endpoint: remote.endpoint().clone(),
            remote,
            worker,
            inbox,
            pace: Pace::new(job.link),
            buffers,
            job,
        }
    }

    #[inline(always)]
    fn until(&mut self, mut done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        while !done(self)? {
            self.turn()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn finish<T, B>(&mut self, mut request: Request<T, B, M>) -> Result<()> {
        loop {
            match request.try_take() {
                Some(done) => return done.result.map(drop),
                None => self.turn()?,
            }
        }
    }

    /// Waits until fewer than `limit` sends are in flight.
    #[inline(never)]
    fn shrink_sends(&mut self, limit: usize) -> Result<()> {
        while !self.sends.shrink_below(limit)? {
            self.turn()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn shrink_recvs(&mut self, limit: usize) -> Result<()> {
        while !self.recvs.shrink_below(limit)? {
            self.turn()?;
        }
        Ok(())
    }

    /// Sends `piece`, which is all of `slot`. With a constant `op`, only its own code is left.
    #[inline(always)]
    fn post(&mut self, op: Op, piece: Piece, slot: usize, n: u64) -> Result<()> {
        if self.sends.len() >= self.window {
            self.shrink_sends(self.window)?;
        }
        match op.is_atomic() {
            true if piece.0.len() == 4 => self.atomic(op, slot, n, |word| word as u32),
            true => self.atomic(op, slot, n, |word| word),
            false => self.sends.add(self.transfer(op, slot, piece)),
        }
    }

    #[inline(never)]
    fn send_other(&mut self, slot: usize, n: u64) -> Result<()> {
        let local = &self.buffers.local;
        if self.job.params.simple[0] || self.op.is_atomic() {
            return self.post(self.op, Piece::whole(local, slot), slot, n);
        }
        self.shrink_sends(self.window)?;
        self.sends.add_other(self.transfer(self.op, slot, Entry::list(local, slot)), drop)
    }

    #[inline(always)]
    fn transfer<B>(&self, op: Op, slot: usize, buf: B) -> Request<(), B, M>
    where
        B: SendBuf + RecvBuf + Fits<M>,
    {
        let offset = || if slot == 0 { 0 } else { self.buffers.exposed.offset(slot) as u64 };
        match op {
            Op::Tag => self.endpoint.tag_send(DATA, buf),
            Op::TagSync => self.endpoint.tag_send_sync(DATA, buf),
            Op::Am => self.endpoint.am_send(AM, &self.inbox.header, buf),
            Op::Stream => self.endpoint.stream_send(buf),
            Op::Put => self.remote.put(offset(), buf),
            _ => self.remote.get(offset(), buf),
        }
    }

    #[inline(always)]
    fn atomic<W: Word + 'a>(
        &mut self,
        op: Op,
        slot: usize,
        n: u64,
        word: fn(u64) -> W,
    ) -> Result<()> {
        let atomic = match op {
            Op::Add => {
                return self.sends.add_other(self.remote.update(0, Atomic::Add(word(1))), drop);
            }
            Op::Swap => Atomic::Swap(word(n + 1)),
            Op::CompareSwap => Atomic::CompareSwap { current: word(n), new: word(n + 1) },
            _ => Atomic::Add(word(1)),
        };
        let local = &self.buffers.local;
        let keep = move |fetched: W| local.set_word(slot, fetched.into());
        self.sends.add_other(self.remote.fetch(0, atomic), keep)
    }

    #[inline(never)]
    fn recv_other(&mut self, slot: usize) -> Result<()> {
        let (params, exposed) = (self.job.params, &self.buffers.exposed);
        if params.flags.stream_mode == Some(StreamMode::RecvData) {
            return self.take_from_stream(slot);
        }
        self.shrink_recvs(self.window)?;
        if params.flags.unexpected {
            self.until(|side| Ok(side.worker.tag_probe(side.want).is_some()))?;
        }
        let (whole, list) = (|| Piece::whole(exposed, slot), || Entry::list(exposed, slot));
        match (self.op, !params.simple[1]) {
            // A stream is read one message at a time, whatever the window.
            (Op::Stream, false) => self.finish(self.endpoint.stream_recv_all(whole())),
            (Op::Stream, true) => self.finish(self.endpoint.stream_recv_all(list())),
            (_, false) => self.recvs.add(self.worker.tag_recv(self.want, whole())),
            (_, true) => self.recvs.add_other(self.worker.tag_recv(self.want, list()), drop),
        }
    }

    /// Takes one message's worth of bytes, and copies them only to verify them.
    fn take_from_stream(&mut self, slot: usize) -> Result<()> {
        for (_, mut room) in self.buffers.exposed.pieces(slot) {
            while !room.is_empty() {
                self.until(|side| {
                    if side.taken.1 == side.taken.0.len() {
                        side.taken = (side.endpoint.stream_take()?, 0);
                    }
                    Ok(!side.taken.0.is_empty())
                })?;
                let bytes = &self.taken.0[self.taken.1..];
                let count = bytes.len().min(room.len());
                if self.job.params.flags.verify {
                    room.copy_from(bytes.into());
                }
                (self.taken.1, room) = (self.taken.1 + count, room.skip(count));
            }
        }
        let exposed = &self.buffers.exposed;
        if self.job.params.flags.verify { exposed.upload(exposed.extent(slot)) } else { Ok(()) }
    }

    fn nothing(&self) -> Piece {
        Piece::new(self.buffers.local.span_mut(0).take(0))
    }
}

impl<M: Mode> Side for Ucp<'_, M>
where
    Piece: Fits<M>,
    Iov<Entry>: Fits<M>,
{
    #[inline(always)]
    fn send(&mut self, slot: usize, n: u64) -> Result<()> {
        match self.op {
            Op::Tag if self.plain => {
                self.post(Op::Tag, Piece::whole(&self.buffers.local, slot), slot, n)
            }
            Op::Am if self.plain => {
                self.post(Op::Am, Piece::whole(&self.buffers.local, slot), slot, n)
            }
            _ => self.send_other(slot, n),
        }
    }

    fn flood(&mut self, range: Range<u64>, meter: &mut Meter<'_>) -> Result<()> {
        let piece = Piece::whole(&self.buffers.local, 0);
        macro_rules! one_loop_each {
            ($($op:ident)*) => {
                match self.op {
                    _ if !self.job.params.simple[0] => meter.repeat(range, |n| self.send_other(0, n)),
                    $(Op::$op => meter.repeat(range, move |n| self.post(Op::$op, piece, 0, n)),)*
                }
            };
        }
        one_loop_each!(Am Tag TagSync Stream Put Get Add FetchAdd Swap CompareSwap)
    }

    #[inline(always)]
    fn recv(&mut self, slot: usize) -> Result<()> {
        match self.op {
            Op::Tag | Op::TagSync if self.plain => {
                self.shrink_recvs(self.window)?;
                let room = Piece::whole(&self.buffers.exposed, slot);
                self.recvs.add(self.worker.tag_recv(self.want, room))
            }
            Op::Am => {
                self.expected += 1;
                self.inbox.settle()?;
                self.until(|side| Ok(side.expected <= side.inbox.arrived() + side.window as u64))
            }
            _ => self.recv_other(slot),
        }
    }

    #[inline(always)]
    fn recv_now(&mut self) -> Result<()> {
        if self.plain && matches!(self.op, Op::Tag | Op::TagSync) {
            let room = Piece::whole(&self.buffers.exposed, 0);
            return self.finish(self.worker.tag_recv(self.want, room));
        }
        self.recv(0)?;
        self.await_recvs()
    }

    /// Tags keep their window in an array, and repost each receive as it ends.
    fn absorb(&mut self, count: u64) -> Result<()> {
        if !(self.plain && matches!(self.op, Op::Tag | Op::TagSync)) {
            return (0..count).try_for_each(|_| self.recv(0));
        }
        let (worker, want, room) =
            (self.worker.handle(), self.want, Piece::whole(&self.buffers.exposed, 0));
        let depth = count.min(self.window as u64);
        let mut window: Vec<_> = (0..depth).map(|_| worker.tag_recv(want, room)).collect();
        let mut left = count;
        while left > 0 {
            for request in window.iter_mut().take(left as usize) {
                loop {
                    match request.try_take() {
                        Some(done) => break done.result.map(drop)?,
                        None => self.turn()?,
                    }
                }
                if left > depth {
                    std::mem::forget(std::mem::replace(request, worker.tag_recv(want, room)));
                }
                left -= 1;
            }
        }
        Ok(())
    }

    fn await_sends(&mut self) -> Result<()> {
        self.shrink_sends(1)
    }

    #[inline(always)]
    fn await_recvs(&mut self) -> Result<()> {
        match self.op {
            Op::Am => {
                self.until(|side| Ok(side.inbox.arrived() >= side.expected && side.inbox.settle()?))
            }
            _ => self.shrink_recvs(1),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.await_sends()?;
        self.finish(self.endpoint.flush())
    }

    fn ack(&mut self) -> Result<()> {
        self.finish(self.endpoint.tag_send(ACK, self.nothing()))
    }

    fn await_ack(&mut self) -> Result<()> {
        self.finish(self.worker.tag_recv(ACK, self.nothing()))
    }

    #[inline(always)]
    fn progress(&mut self) -> Result<bool> {
        let found = self.worker.progress() > 0;
        self.inbox.failure.get().map_or(Ok(found), |error| Err(error.clone()))
    }

    #[inline(always)]
    fn turn(&mut self) -> Result<()> {
        let found = self.progress()?;
        if !found && self.sleeps {
            self.job.link.check()?;
            return self.worker.sleep(None).map(drop);
        }
        self.pace.polled(found)
    }

    fn route(&mut self) -> Result<Route> {
        let (info, size) = (self.endpoint.info()?, self.job.params.size);
        let lanes = info.lanes.into_iter().map(|lane| Lane {
            role: lane.role.to_string(),
            transport: lane.transport,
            device: lane.device,
        });
        let protocols = match self.job.params.memory {
            [MemoryKind::Host, MemoryKind::Host] => &info.protocols[..],
            [MemoryKind::Cuda, MemoryKind::Cuda] => &info.gpu_protocols,
            _ => &[],
        };
        let range = protocols.iter().rfind(|range| range.from <= size);
        let protocol = range.filter(|_| self.op == Op::Tag && !self.job.params.iov[0]);
        let protocol = protocol.map(|range| range.protocol.to_string()).unwrap_or_default();
        Ok(Route { lanes: lanes.collect(), protocol })
    }
}
