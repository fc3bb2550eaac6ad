//! Progress, which turns the engine's events into callbacks, and sleeping until there is some.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell, UnsafeCell},
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd},
};

use ucp::raw::{Event, Events, Ticket};

use crate::{
    abi::*, am_receive, endpoint, listener, operation::Options, request::Request, worker::Worker,
};

/// What waits to be reported to the program.
#[derive(Default)]
pub struct Queue {
    /// Borrowed only for single calls, so a callback may make progress too.
    events: UnsafeCell<Events>,
    /// Operations that ended within their call, but whose callback may not run there.
    deferred: RefCell<VecDeque<(Request, ucs_status_t)>>,
    /// `deferred` may hold something, or active messages may be paused.
    has_deferred: Cell<bool>,
    /// A handler is reading a message that lies in `events`.
    lending: Cell<bool>,
    /// Batches that were set aside for that reason, innermost last.
    lent: RefCell<Vec<Events>>,
    armed: Cell<bool>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        // SAFETY: the worker is ours, and nothing else borrows the batch between calls.
        unsafe { (*self.events.get()).is_empty() && !self.has_deferred.get() }
    }

    /// Gives the next progress call something to report.
    pub fn come_back(&self) {
        self.has_deferred.set(true);
    }

    /// Runs a handler, and keeps the current message in place even if the handler makes progress.
    #[inline(always)]
    pub fn lend<R>(&self, handler: impl FnOnce() -> R) -> R {
        self.lending.set(true);
        let result = handler();
        if !self.lending.replace(false) {
            self.lent.borrow_mut().pop();
        }
        result
    }

    #[cold]
    fn set_aside(&self) {
        // SAFETY: as in `is_empty`. Moving the batch leaves its bytes where they are.
        let events = unsafe { &mut *self.events.get() };
        let rest = events.split_off();
        self.lent.borrow_mut().push(std::mem::replace(events, rest));
        self.lending.set(false);
    }
}

impl Worker {
    /// Makes a later progress call complete `request`.
    pub fn defer(&self, request: Request, status: ucs_status_t) {
        self.queue.deferred.borrow_mut().push_back((request, status));
        self.queue.has_deferred.set(true);
        if self.queue.armed.take() {
            self.signal.signal();
        }
    }

    /// Completes the chosen requests among those that the engine has ended, and leaves the rest.
    pub fn report_only(&self, chosen: impl Fn(Request) -> bool) {
        // SAFETY: every ticket is a request, which stays until it completes.
        let request = |ticket| unsafe { Request::from_ticket(ticket) };
        let chosen = |ticket| chosen(request(ticket));
        // SAFETY: the worker is ours, and no borrow of the batch lasts across a callback.
        let earlier = unsafe { (*self.queue.events.get()).withdraw(chosen) };
        for done in earlier.into_iter().chain(self.raw.withdraw(chosen)) {
            let request = request(done.ticket);
            request.complete(request.absorb(done));
        }
    }

    /// The options for a flush or a close, which must not end before completions that wait here.
    #[inline(always)]
    pub fn after_queued(&self, options: Options) -> Options {
        if self.queue.is_empty() { options } else { options.with_request() }
    }

    #[inline(always)]
    fn progress(&self) -> usize {
        if self.queue.lending.get() {
            self.queue.set_aside();
        }
        // SAFETY: the worker is ours, and the engine runs none of the program's code.
        let (count, lone) = self.raw.poll(unsafe { &mut *self.queue.events.get() });
        if let Some((ticket, value, len)) = lone {
            // SAFETY: every ticket is a request that has not ended.
            unsafe { Request::from_ticket(ticket) }.succeed(value, len);
        }
        if self.queue.is_empty() { count } else { count + self.report() }
    }

    #[inline(never)]
    fn report(&self) -> usize {
        let has_held = self.queue.has_deferred.get() && self.inbox.has_waiting();
        let mut count = usize::from(has_held && am_receive::resume(self));
        // SAFETY: the worker is ours, and no borrow lasts across a callback.
        while let Some((ticket, value, len)) = unsafe { (*self.queue.events.get()).pop_plain() } {
            // SAFETY: every ticket is a request that has not ended.
            unsafe { Request::from_ticket(ticket) }.succeed(value, len);
        }
        // SAFETY: the worker is ours. Only a message refers into the batch, and `lend` guards it.
        while let Some(event) = unsafe { (*self.queue.events.get()).pop() } {
            count += 1;
            match event {
                Event::Done(done) if done.ticket == Ticket::NONE => {
                    done.error.inspect(|error| _ = self.failure(error));
                }
                Event::Done(done) => {
                    // SAFETY: every other ticket is a request, which stays until it completes.
                    let request = unsafe { Request::from_ticket(done.ticket) };
                    request.complete(request.absorb(done));
                }
                Event::Am(message) => am_receive::arrived(self, message),
                Event::Failed(id, error) => endpoint::failed(self, id, &error),
                Event::Connect(request) => listener::called(self, request),
            }
        }
        if self.queue.has_deferred.get() { count + self.report_deferred() } else { count }
    }

    /// Leaves what the callbacks defer in turn to the next call, so that this one ends.
    #[cold]
    fn report_deferred(&self) -> usize {
        let next = || self.queue.deferred.borrow_mut().pop_front();
        let waiting = self.queue.deferred.borrow().len();
        let count =
            (0..waiting).map_while(|_| next()).map(|(it, status)| it.complete(status)).count();
        self.queue
            .has_deferred
            .set(!self.queue.deferred.borrow().is_empty() || self.inbox.has_waiting());
        count
    }
}

/// Moves data and runs callbacks. It returns 0 if nothing happened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    worker.locked(
        #[inline(always)]
        move || worker.progress() as c_uint,
    )
}

/// Gives the descriptor that becomes readable after `ucp_worker_arm` when there is work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { fd.write(worker.signal.as_fd().as_raw_fd()) };
    UCS_OK
}

/// Asks for the descriptor to become readable when there is work. `UCS_ERR_BUSY` means that there
/// is work now: make progress, and ask again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    let _lock = worker.lock();
    if !worker.queue.is_empty() {
        return UCS_ERR_BUSY;
    }
    worker.queue.armed.set(true);
    match worker.raw.arm() {
        Ok(true) => UCS_OK,
        Ok(false) => UCS_ERR_BUSY,
        Err(error) => worker.failure(&error),
    }
}

/// Sleeps until there may be work, or until `ucp_worker_signal`. While messages come in quick
/// succession it polls for up to 60 microseconds first, except in `UCS_THREAD_MODE_MULTI`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    if !worker.is_shared() && worker.queue.is_empty() && worker.raw.linger(None) {
        return UCS_OK;
    }
    // SAFETY: by the contract.
    match unsafe { ucp_worker_arm(worker) } {
        UCS_OK => _ = worker.signal.wait(None),
        UCS_ERR_BUSY => {}
        failure => return failure,
    }
    UCS_OK
}

/// Pauses for a moment in a loop that watches `address`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_wait_mem(_worker: ucp_worker_h, _address: *mut c_void) {
    std::hint::spin_loop();
}

/// Wakes a worker. Any thread may call it, in any thread mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    worker.signal.signal();
    UCS_OK
}
