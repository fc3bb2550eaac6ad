//! Streams and events. Work runs as late as a program may expect: when its own stream has been queried often enough, or
//! is waited for, and then no further than was asked.

use crate::abi::*;
use crate::copy::Transfer;
use crate::error::{Result, STREAM_CAPTURE_IMPLICIT};
use crate::faults::Trigger;
use crate::report::refuse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

/// The moment when a stream has done so many pieces of work.
#[derive(Clone, Copy)]
pub struct Point {
    pub stream: CUstream,
    done: u64,
}

#[derive(Clone, Copy)]
pub enum HostFunction {
    Plain(extern "C" fn(usize), usize),
    /// It gets the stream as the caller named it, and runs after an error too.
    Callback(extern "C" fn(CUstream, CUresult, usize), CUstream, usize),
}

pub enum Work {
    Transfer(Transfer),
    Host(HostFunction),
    Wait(Point),
    Free(CUdeviceptr),
}

/// Why a stream moves.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Query,
    /// Nobody is asking, but a GPU would go on: a host function is waiting.
    Time,
    Wait,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Legacy,
    /// The default stream of the thread with that id.
    PerThread(usize),
    Blocking,
    NonBlocking,
}

#[derive(Clone, Copy)]
pub struct Capture {
    pub mode: u32,
    pub thread: usize,
    pub invalid: bool,
}

pub struct Stream {
    pub context: CUcontext,
    pub device: CUdevice,
    pub role: Role,
    pub capture: Option<Capture>,
    /// Each piece of work, with the number of queries after which it is due.
    queue: VecDeque<(u64, Work)>,
    done: u64,
    queries: u64,
    host_functions: usize,
    destroyed: bool,
}

pub struct Event {
    pub context: CUcontext,
    pub device: CUdevice,
    pub flags: u32,
    pub recorded: Option<(Point, std::time::Instant)>,
}

#[derive(Default)]
pub struct Streams {
    streams: BTreeMap<CUstream, Stream>,
    pub events: HashMap<CUevent, Event>,
    /// The sticky error of each context that has one.
    pub failed: HashMap<CUcontext, CUresult>,
    pub sticky: Option<Trigger>,
    /// Transfers run only when they are waited for.
    pub held: bool,
    /// Allocations whose turn to be freed has come.
    pub freed: Vec<CUdeviceptr>,
    dice: u64,
}

impl Streams {
    pub fn create(&mut self, handle: CUstream, context: CUcontext, device: CUdevice, role: Role) {
        let stream = Stream {
            context,
            device,
            role,
            capture: None,
            queue: VecDeque::new(),
            done: 0,
            queries: 0,
            host_functions: 0,
            destroyed: false,
        };
        self.streams.insert(handle, stream);
    }

    pub fn get(&mut self, handle: CUstream) -> Result<&mut Stream> {
        let unknown = || {
            refuse!(INVALID_HANDLE, "{handle:#x} is no stream, or it or its context was destroyed")
        };
        self.streams.get_mut(&handle).filter(|it| !it.destroyed).ok_or_else(unknown)
    }

    pub fn event(&mut self, handle: CUevent) -> Result<&mut Event> {
        self.events.get_mut(&handle).ok_or_else(|| {
            refuse!(INVALID_HANDLE, "{handle:#x} is no event, or it or its context was destroyed")
        })
    }

    pub fn with_role(&self, context: CUcontext, role: Role) -> Option<CUstream> {
        self.streams.iter().find(|(_, it)| it.context == context && it.role == role).map(|it| *it.0)
    }

    pub fn health(&self, context: CUcontext) -> Result {
        self.failed.get(&context).map_or(Ok(()), |&code| Err(code))
    }

    /// Its work still runs.
    pub fn destroy(&mut self, handle: CUstream) -> Result {
        self.get(handle)?.destroyed = true;
        self.advance(self.end(handle), Cause::Wait);
        Ok(())
    }

    pub fn forget_context(&mut self, context: CUcontext) {
        self.streams.retain(|_, it| it.context != context);
        self.events.retain(|_, it| it.context != context);
        self.failed.remove(&context);
    }

    pub fn end(&self, stream: CUstream) -> Point {
        let done = self.streams.get(&stream).map_or(0, |it| it.done + it.queue.len() as u64);
        Point { stream, done }
    }

    /// The ends of the busy streams that `wanted` picks.
    pub fn ends(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<Point> {
        let busy = self.streams.iter().filter(|(_, it)| !it.queue.is_empty() && wanted(it));
        busy.map(|(&handle, _)| self.end(handle)).collect()
    }

    /// Makes what comes next in a stream wait as the legacy default stream demands, and returns the stream's end.
    pub fn join(&mut self, handle: CUstream) -> Result<Point> {
        let Stream { context, role, .. } = *self.get(handle)?;
        let blocks = |other: &Stream| {
            other.context == context
                && other.role != Role::NonBlocking
                && (role == Role::Legacy) != (other.role == Role::Legacy)
        };
        if role == Role::Legacy && self.invalidate(|stream, _| blocks(stream)) {
            return Err(STREAM_CAPTURE_IMPLICIT);
        }
        if role != Role::NonBlocking {
            for point in self.ends(blocks) {
                self.get(handle)?.queue.push_back((0, Work::Wait(point)));
            }
        }
        Ok(self.end(handle))
    }

    /// Spoils the captures that `hit` picks, and says whether there were any.
    pub fn invalidate(&mut self, hit: impl Fn(&Stream, Capture) -> bool) -> bool {
        let mut any = false;
        for stream in self.streams.values_mut() {
            if let Some(capture) = stream.capture.filter(|&capture| hit(stream, capture)) {
                (stream.capture, any) = (Some(Capture { invalid: true, ..capture }), true);
            }
        }
        any
    }

    /// Queues work that is due after `delay` to twice as many queries. A stream under capture drops it.
    pub fn submit(&mut self, handle: CUstream, work: Work, delay: u64) -> Result {
        self.join(handle)?;
        self.dice = self.dice.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        let delay = delay + (self.dice >> 33) % (delay + 1);
        let stream = self.get(handle)?;
        if stream.capture.is_none() {
            stream.host_functions += usize::from(matches!(work, Work::Host(_)));
            stream.queue.push_back((stream.queries + delay, work));
        }
        Ok(())
    }

    /// Runs work up to `goal`, and says whether it got there.
    pub fn advance(&mut self, goal: Point, cause: Cause) -> bool {
        self.streams.entry(goal.stream).and_modify(|stream| stream.queries += 1);
        loop {
            let Some(stream) = self.streams.get_mut(&goal.stream) else { return true };
            if stream.destroyed && stream.queue.is_empty() {
                self.streams.remove(&goal.stream);
                return true;
            }
            let Some((due, work)) = stream.queue.front().filter(|_| stream.done < goal.done) else {
                return true;
            };
            let failed = self.failed.contains_key(&stream.context);
            match work {
                Work::Host(_) => return false,
                Work::Free(addr) => self.freed.push(*addr),
                _ if failed => {}
                _ if cause == Cause::Query && stream.queries <= *due => return false,
                Work::Transfer(_) if self.held && cause != Cause::Wait => return false,
                Work::Transfer(transfer) => {
                    let sticky = self.sticky.as_mut().filter(|_| transfer.is_copy());
                    if let Some(code) = sticky.and_then(Trigger::strikes) {
                        self.failed.insert(stream.context, code);
                    } else if !transfer.run() {
                        return false;
                    }
                }
                &Work::Wait(other) => {
                    if !self.advance(other, cause) {
                        return false;
                    }
                }
            }
            self.finish(goal.stream);
        }
    }

    /// Counts a stream's first piece of work as done.
    pub fn finish(&mut self, handle: CUstream) {
        if let Some(stream) = self.streams.get_mut(&handle)
            && let Some((_, work)) = stream.queue.pop_front()
        {
            stream.done += 1;
            stream.host_functions -= usize::from(matches!(work, Work::Host(_)));
            if stream.destroyed && stream.queue.is_empty() {
                self.streams.remove(&handle);
            }
        }
    }

    pub fn has_host_functions(&self) -> bool {
        self.streams.values().any(|stream| stream.host_functions != 0)
    }

    /// Runs what stands before some host function, and returns that function. `finish` must follow its call.
    pub fn next_host_function(&mut self) -> Option<(CUstream, HostFunction, Result)> {
        self.ends(|stream| stream.host_functions != 0).into_iter().find_map(|end| {
            self.advance(end, Cause::Time);
            let stream = self.streams.get(&end.stream)?;
            let (_, Work::Host(function)) = stream.queue.front()? else { return None };
            Some((end.stream, *function, self.health(stream.context)))
        })
    }

    /// Drops the transfers that touch a range of addresses, and says whether one of them was still to run.
    pub fn cancel(&mut self, range: Range<usize>) -> bool {
        let mut any = false;
        for stream in self.streams.values_mut() {
            for (_, work) in &mut stream.queue {
                if let Work::Transfer(transfer) = work {
                    any |= transfer.cancel(&range) && !self.failed.contains_key(&stream.context);
                }
            }
        }
        any
    }

    pub fn created(&self, device: CUdevice) -> usize {
        let created = |it: &Stream| matches!(it.role, Role::Blocking | Role::NonBlocking);
        self.streams
            .values()
            .filter(|it| it.device == device && !it.destroyed && created(it))
            .count()
    }

    pub fn pending_copies(&self, device: CUdevice) -> usize {
        let streams = self.streams.values().filter(|it| it.device == device);
        let is_copy = |work: &Work| matches!(work, Work::Transfer(it) if it.is_copy());
        streams.flat_map(|it| &it.queue).filter(|(_, work)| is_copy(work)).count()
    }
}
