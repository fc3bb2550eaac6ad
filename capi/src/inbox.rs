//! A worker's handlers of active messages, those that are running, and the messages that wait.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ptr,
    time::{Duration, Instant},
};

use ucp::raw::AmMessage;
use ucs::Result;

use crate::{abi::*, status::invalid};

/// How the engine aligns the payloads that it lends.
const LENT_ALIGNMENT: usize = 16;
/// Handlers that may run inside each other. Under a flood, ones that make progress would otherwise
/// use up the stack.
const DEPTH: usize = 64;
/// An innermost handler that makes progress for this long may be waiting for a message, and
/// twice as many are allowed.
const STALL: Duration = Duration::from_millis(100);

/// A running handler. It lies on the stack.
struct Running {
    /// The payload that it was given without a descriptor, or null.
    lent: (*const u8, usize),
    outer: *const Running,
}

#[derive(Clone, Copy)]
pub enum Function {
    Older(ucp_am_callback_t),
    Newer(ucp_am_recv_callback_t),
}

#[derive(Clone, Copy)]
pub struct Handler {
    pub function: Function,
    pub arg: *mut c_void,
    /// It may keep every payload.
    pub keeps: bool,
}

pub struct Held {
    pub message: Box<AmMessage>,
    /// The payload of a rendezvous, for a handler of the older form.
    pub fetched: Option<Vec<u8>>,
    /// The engine is filling that.
    pub is_coming: bool,
}

pub struct Inbox {
    handlers: RefCell<Vec<Option<Handler>>>,
    alignment: usize,
    /// Only the first can be coming.
    pub held: RefCell<VecDeque<Held>>,
    /// They stay until the next progress call.
    is_paused: Cell<bool>,
    /// That call has to look at them.
    is_due: Cell<bool>,
    /// How many handlers are running.
    depth: Cell<usize>,
    most_depth: Cell<usize>,
    innermost: Cell<*const Running>,
    /// Since when the innermost has been refused further ones.
    too_deep_since: Cell<Option<Instant>>,
}

impl Inbox {
    pub fn new(alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() || alignment > 1 << 30 {
            return Err(invalid(format!(
                "an am_alignment of {alignment} is not a power of two up to 2^30"
            )));
        }
        let (handlers, held, is_paused, is_due, depth, too_deep_since) = Default::default();
        let (alignment, most_depth, innermost) =
            (alignment.max(LENT_ALIGNMENT), DEPTH.into(), ptr::null::<Running>().into());
        Ok(Self {
            handlers,
            alignment,
            held,
            is_paused,
            is_due,
            depth,
            most_depth,
            innermost,
            too_deep_since,
        })
    }

    pub fn alignment(&self) -> usize {
        self.alignment
    }

    #[inline]
    pub fn handler(&self, id: u16) -> Option<Handler> {
        *self.handlers.borrow().get(usize::from(id))?
    }

    pub fn set_handler(&self, id: u16, handler: Handler) {
        let mut handlers = self.handlers.borrow_mut();
        let len = handlers.len().max(usize::from(id) + 1);
        handlers.resize(len, None);
        let is_given =
            matches!(handler.function, Function::Older(Some(_)) | Function::Newer(Some(_)));
        handlers[usize::from(id)] = is_given.then_some(handler);
    }

    /// The length of the payload at `data`, if a running handler was given it without a descriptor.
    pub fn lent_at(&self, data: *mut c_void) -> Option<usize> {
        // SAFETY: `run` unlinks each before it leaves the stack.
        let follow = |running: *const Running| unsafe { running.as_ref() };
        let mut all = std::iter::successors(follow(self.innermost.get()), |it| follow(it.outer));
        all.find(|running| running.lent.0 == data.cast()).map(|running| running.lent.1)
    }

    /// Whether a new message has to wait.
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.held.borrow().is_empty() || self.is_too_deep()
    }

    #[inline]
    fn is_too_deep(&self) -> bool {
        self.depth.get() >= self.most_depth.get()
    }

    /// Runs a handler, which must not be too deep.
    #[inline]
    pub fn run<R>(&self, lent: (*const u8, usize), handler: impl FnOnce() -> R) -> R {
        let (depth, running) = (self.depth.get(), Running { lent, outer: self.innermost.get() });
        self.innermost.set(&running);
        self.depth.set(depth + 1);
        let result = handler();
        self.depth.set(depth);
        self.innermost.set(running.outer);
        result
    }

    /// Whether the next progress call has to [resume](Self::resume).
    #[inline]
    pub fn is_due(&self) -> bool {
        self.is_due.get()
    }

    /// Leaves the held messages to the next progress call.
    pub fn pause(&self) {
        self.is_paused.set(true);
        self.is_due.set(true);
    }

    /// Lets the held messages go. False if it cannot yet.
    pub fn resume(&self) -> bool {
        let since = self.too_deep_since.take();
        if self.is_too_deep() {
            let since = since.unwrap_or_else(Instant::now);
            if since.elapsed() < STALL {
                self.too_deep_since.set(Some(since));
                return false;
            }
            self.most_depth.set(2 * self.depth.get());
        } else if self.depth.get() == 0 {
            self.most_depth.set(DEPTH);
        }
        self.is_paused.set(false);
        true
    }

    /// The first held message, if its handler may run now.
    pub fn next(&self) -> Option<Held> {
        let mut held = self.held.borrow_mut();
        self.is_paused.update(|is_paused| is_paused || (self.is_too_deep() && !held.is_empty()));
        let first = held.pop_front_if(|first| !self.is_paused.get() && !first.is_coming);
        // Its handler may make progress until a later one has run.
        self.is_due.set(held.front().is_some_and(|it| !it.is_coming) || self.is_paused.get());
        first
    }
}
