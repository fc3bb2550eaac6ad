//! Handlers of active messages, in both of UCX's forms.
//!
//! The older form knows no rendezvous. When one arrives for it, we fetch the payload first, and
//! later messages wait behind it to keep their order.
//!
//! A message that has no handler waits likewise, until the next progress call. A program may set
//! the handler for an answer only once its request has completed, and the async thread can put
//! both into one batch.
//!
//! Messages also wait while too many handlers run inside each other. As long as any wait, their
//! senders get no credit for more.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ptr,
    time::{Duration, Instant},
};

use ucp::raw::{AmData, AmMessage, EndpointId, MessageId};
use ucs::Result;

use crate::{
    abi::*,
    am::{self, check_id},
    descriptor::Descriptor,
    endpoint,
    operation::Options,
    request::Kind,
    status::{self, call, invalid, required},
    worker::Worker,
};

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
enum Function {
    Older(ucp_am_callback_t),
    Newer(ucp_am_recv_callback_t),
}

#[derive(Clone, Copy)]
struct Handler {
    function: Function,
    arg: *mut c_void,
    /// It may keep every payload.
    keeps: bool,
    worker: ucp_worker_h,
}

enum Payload {
    Here(Vec<u8>),
    Offered(MessageId, usize),
    /// The engine is filling it.
    Coming(Vec<u8>),
}

struct Held {
    id: u16,
    header: Vec<u8>,
    payload: Payload,
    reply: Option<EndpointId>,
}

pub struct Inbox {
    handlers: RefCell<Vec<Option<Handler>>>,
    alignment: usize,
    /// Only the first can be `Coming`.
    held: RefCell<VecDeque<Held>>,
    /// They stay until [`resume`].
    paused: Cell<bool>,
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
        let alignment = alignment.max(LENT_ALIGNMENT);
        Ok(Self {
            handlers: RefCell::default(),
            alignment,
            held: RefCell::default(),
            paused: Cell::new(false),
            depth: Cell::new(0),
            most_depth: Cell::new(DEPTH),
            innermost: Cell::new(ptr::null()),
            too_deep_since: Cell::new(None),
        })
    }

    /// Whether a progress call has held messages to [`resume`].
    pub fn has_waiting(&self) -> bool {
        let is_here = |first: &Held| !matches!(first.payload, Payload::Coming(_));
        self.paused.get() || self.held.borrow().front().is_some_and(is_here)
    }

    /// The length of the payload at `data`, if a running handler was given it without a descriptor.
    pub fn lent_at(&self, data: *mut c_void) -> Option<usize> {
        // SAFETY: `run` unlinks each before it leaves the stack.
        let follow = |running: *const Running| unsafe { running.as_ref() };
        let mut all = std::iter::successors(follow(self.innermost.get()), |it| follow(it.outer));
        all.find(|running| running.lent.0 == data.cast()).map(|running| running.lent.1)
    }

    #[inline(always)]
    fn is_too_deep(&self) -> bool {
        self.depth.get() >= self.most_depth.get()
    }

    /// Runs a handler, which must not be too deep.
    #[inline(always)]
    fn run<R>(&self, lent: (*const u8, usize), handler: impl FnOnce() -> R) -> R {
        let (depth, running) = (self.depth.get(), Running { lent, outer: self.innermost.get() });
        self.innermost.set(&running);
        self.depth.set(depth + 1);
        let result = handler();
        self.depth.set(depth);
        self.innermost.set(running.outer);
        result
    }

    #[inline(always)]
    fn handler(&self, id: u16) -> Option<Handler> {
        *self.handlers.borrow().get(usize::from(id))?
    }
}

fn set(worker: ucp_worker_h, id: u16, function: Function, arg: *mut c_void, flags: u32) {
    let _lock = worker.lock();
    let mut handlers = worker.inbox.handlers.borrow_mut();
    let len = handlers.len().max(usize::from(id) + 1);
    handlers.resize(len, None);
    let keeps = flags & UCP_AM_FLAG_PERSISTENT_DATA != 0;
    let given = matches!(function, Function::Older(Some(_)) | Function::Newer(Some(_)));
    handlers[usize::from(id)] = given.then_some(Handler { function, arg, keeps, worker });
}

/// Takes a message from the engine.
#[inline(never)]
pub fn arrived(worker: &Worker, message: AmMessage<'_>) {
    let AmMessage { id, header, data, reply } = message;
    let handler = worker.inbox.handler(id);
    let is_behind = !worker.inbox.held.borrow().is_empty() || worker.inbox.is_too_deep();
    if handler.is_none() || is_behind || must_fetch(handler, &data) {
        if handler.is_none() {
            pause(worker);
        }
        let payload = match data {
            AmData::Eager(bytes) => Payload::Here(bytes.into()),
            AmData::Rendezvous { message, len } => Payload::Offered(message, len),
        };
        worker.inbox.held.borrow_mut().push_back(Held {
            id,
            header: header.into(),
            payload,
            reply,
        });
        return advance(worker);
    }
    worker.queue.lend(|| deliver(worker, handler, AmMessage { id, header, data, reply }));
}

fn must_fetch(handler: Option<Handler>, data: &AmData<'_>) -> bool {
    matches!(
        (handler, data),
        (Some(Handler { function: Function::Older(_), .. }), AmData::Rendezvous { .. })
    )
}

#[inline]
fn deliver(worker: &Worker, handler: Option<Handler>, message: AmMessage<'_>) {
    let Some(handler) = handler else {
        if let AmData::Rendezvous { message, .. } = message.data {
            am::drop_offer(worker, message, UCS_ERR_INVALID_PARAM);
        }
        return ucs::log!(
            Warn,
            "an active message with id {} has no handler, and is dropped",
            message.id
        );
    };
    let reply_ep = message.reply.map_or(Handle::NULL, |id| endpoint::for_reply(handler.worker, id));
    let (header, header_len) = (message.header.as_ptr().cast(), message.header.len());
    let run = |data: *mut c_void, len: usize, flag: ucp_am_recv_attr_t| {
        let field = if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
        let param = ucp_am_recv_param_t { recv_attr: flag | field, reply_ep };
        let flags = if flag == 0 { 0 } else { UCP_CB_PARAM_FLAG_DATA };
        // SAFETY: the program gave the function for this.
        unsafe {
            match handler.function {
                Function::Older(call) => {
                    call.map(|call| call(handler.arg, data, len, reply_ep, flags))
                }
                Function::Newer(call) => {
                    call.map(|call| call(handler.arg, header, header_len, data, len, &param))
                }
            }
        }
        .unwrap_or(UCS_OK)
    };
    let (descriptor, flag) = match message.data {
        AmData::Eager(bytes)
            if !handler.keeps && bytes.as_ptr().addr() & (worker.inbox.alignment - 1) == 0 =>
        {
            let (start, len) = (bytes.as_ptr(), bytes.len());
            worker.inbox.run((start, len), || run(start.cast_mut().cast(), len, 0));
            return;
        }
        AmData::Eager(bytes) => {
            (Descriptor::holding(bytes, worker.inbox.alignment), UCP_AM_RECV_ATTR_FLAG_DATA)
        }
        AmData::Rendezvous { message, len } => {
            (Descriptor::offering(message, len), UCP_AM_RECV_ATTR_FLAG_RNDV)
        }
    };
    let offer = || descriptor.offer(|| run(descriptor.to_c(), descriptor.size(), flag));
    if let Some(status) = worker.inbox.run((ptr::null(), 0), offer) {
        // SAFETY: the handler has not kept it.
        unsafe { am::release(worker, descriptor, status) };
    }
}

/// Leaves the held messages to the next progress call.
fn pause(worker: &Worker) {
    worker.inbox.paused.set(true);
    worker.queue.come_back();
}

/// Lets the messages go that an earlier progress call has paused. False if it cannot yet.
#[cold]
pub fn resume(worker: &Worker) -> bool {
    let inbox = &worker.inbox;
    let since = inbox.too_deep_since.take();
    if inbox.is_too_deep() {
        let since = since.unwrap_or_else(Instant::now);
        if since.elapsed() < STALL {
            inbox.too_deep_since.set(Some(since));
            return false;
        }
        inbox.most_depth.set(2 * inbox.depth.get());
    } else if inbox.depth.get() == 0 {
        inbox.most_depth.set(DEPTH);
    }
    inbox.paused.set(false);
    advance(worker);
    true
}

/// Delivers held messages up to the first whose payload has yet to come.
#[cold]
fn advance(worker: &Worker) {
    let held = &worker.inbox.held;
    if worker.inbox.is_too_deep() {
        pause(worker);
    }
    let is_due = |first: &mut Held| {
        !worker.inbox.paused.get() && !matches!(first.payload, Payload::Coming(_))
    };
    let next = || {
        let first = held.borrow_mut().pop_front_if(is_due);
        worker.raw.set_backlog(held.borrow().len());
        first
    };
    while let Some(first) = next() {
        // Its handler may make progress until a later one has run.
        worker.queue.come_back();
        let handler = worker.inbox.handler(first.id);
        let data = match first.payload {
            Payload::Offered(message, len) => AmData::Rendezvous { message, len },
            Payload::Here(ref bytes) | Payload::Coming(ref bytes) => AmData::Eager(bytes),
        };
        match (handler, &data) {
            (Some(older), &AmData::Rendezvous { message, len }) if must_fetch(handler, &data) => {
                fetch(older.worker, first, message, len);
            }
            _ => deliver(
                worker,
                handler,
                AmMessage { id: first.id, header: &first.header, data, reply: first.reply },
            ),
        }
    }
}

fn fetch(worker: ucp_worker_h, first: Held, message: MessageId, len: usize) {
    // Zeroed, since a peer can claim to have written what it has not.
    let Some(mut room) = crate::convert::zeroes(len) else {
        am::drop_offer(&worker, message, UCS_ERR_NO_MEMORY);
        status::refuse(crate::convert::no_memory(len).context("an active message is dropped"));
        return;
    };
    let buffer = room.as_mut_ptr().cast();
    worker.inbox.held.borrow_mut().push_front(Held { payload: Payload::Coming(room), ..first });
    let mut param = ucp_request_param_t::none();
    param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    param.cb.recv_am = Some(fetched);
    param.user_data = ptr::from_ref::<Worker>(&worker).cast_mut().cast();
    // SAFETY: the room is held until `fetched` runs, or until the engine has stopped.
    unsafe {
        let request = Options::new(&param).with_request().receive(
            worker,
            Kind::Bytes,
            buffer,
            len,
            |target, _, ticket| worker.raw.receive(message, target, ticket),
        );
        crate::request::ucp_request_release(request);
    }
}

unsafe extern "C" fn fetched(
    _request: *mut c_void,
    status: ucs_status_t,
    len: usize,
    worker: *mut c_void,
) {
    // SAFETY: `fetch` gave its worker, which is making progress.
    let worker = unsafe { &*worker.cast::<Worker>() };
    let first = worker.inbox.held.borrow_mut().pop_front();
    if let (UCS_OK, Some(Held { id, header, payload: Payload::Coming(mut bytes), reply })) =
        (status, first)
    {
        bytes.truncate(len);
        worker.inbox.held.borrow_mut().push_front(Held {
            id,
            header,
            payload: Payload::Here(bytes),
            reply,
        });
    }
    advance(worker);
}

/// Sets the handler of an id from 0 to 65535, or with a NULL `cb` removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_worker_set_am_recv_handler", || unsafe {
        let id = check_id(required(flagged!(param.id, UCP_AM_HANDLER_PARAM_FIELD_ID), "id")?)?;
        let function = required(flagged!(param.cb, UCP_AM_HANDLER_PARAM_FIELD_CB), "cb")?;
        let arg = flagged!(param.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        let flags = flagged!(param.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        set(worker, id, Function::Newer(function), arg, flags);
        Ok(())
    })
}

/// The older form of `ucp_worker_set_am_recv_handler`, whose handler always gets the payload.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    set(worker, id, Function::Older(cb), arg, flags);
    UCS_OK
}
