//! Sleeping, and the calls that block.
//!
//! Whoever arms the worker leaves a waker among its sleepers. Another thread's dispatch wakes them
//! all, because it may have ended what they wait for. Each blocked thread has a bell of its own,
//! so that no other thread can take its wakeup.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, ppoll};
use ucs::{Doorbell, Result};

use super::{Done, Mode, Request, Worker};
use crate::raw;

/// How long a blocking call polls before it sleeps: a few times what a sleep and a wakeup cost.
const SPIN: Duration = Duration::from_micros(100);
/// Idle progress calls between two looks at the clock.
const POLLS: u32 = 32;
/// The length of a sleep that some wakeups cannot end.
const NAP: Duration = Duration::from_millis(1);

/// A worker's descriptor, which becomes readable after [`Worker::arm`] when there is work, and a
/// way to wake the worker from any thread. Only poll the descriptor: never read it.
#[derive(Clone, Debug)]
pub struct Signal(pub(super) Arc<raw::Signal>);

impl Signal {
    /// Ends the worker's [`sleep`](Worker::sleep), or if it is awake its next one.
    pub fn wake(&self) {
        self.0.signal();
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Signal {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// Wakes one blocked thread. Each side sets its flag and then reads the other's.
#[derive(Default)]
pub(super) struct Alarm {
    rung: AtomicBool,
    asleep: AtomicBool,
    bell: OnceLock<Doorbell>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, SeqCst);
        if let (true, Some(bell)) = (self.asleep.load(SeqCst), self.bell.get()) {
            bell.ring();
        }
    }
}

impl Alarm {
    fn take(&self) -> bool {
        self.rung.load(SeqCst) && self.rung.swap(false, SeqCst)
    }

    /// Sleeps until it rings or `signal` is readable. False if `limit` passed first.
    fn sleep(&self, signal: &Signal, limit: Option<Duration>) -> bool {
        let bell = (self.bell.get())
            .or_else(|| Doorbell::new().ok().map(|bell| self.bell.get_or_init(|| bell)));
        let Some(bell) = bell else {
            // Out of descriptors, which must not keep anybody from waiting.
            return signal.0.wait(Some(limit.map_or(NAP, |limit| limit.min(NAP))))
                || limit.is_none_or(|limit| limit > NAP);
        };
        self.asleep.store(true, SeqCst);
        let mut fds = [signal.as_fd(), bell.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let limit = limit.map(|limit| limit.min(Duration::from_secs(i32::MAX as u64)).into());
        let woken = self.rung.load(SeqCst) || ppoll(&mut fds, limit, None) != Ok(0);
        self.asleep.store(false, SeqCst);
        if fds[1].any() == Some(true) {
            bell.take();
        }
        woken
    }
}

impl<M: Mode> Worker<M> {
    /// Drives the worker until `request` ends. It polls for a moment, and then sleeps.
    ///
    /// # Panics
    /// If the request's result was taken already.
    #[inline]
    pub fn wait<T, B>(&mut self, mut request: Request<T, B, M>) -> Done<T, B> {
        loop {
            if let Some(done) = request.try_take() {
                return done;
            }
            self.wait_for(&mut request, None);
        }
    }

    /// Like [`wait`](Self::wait), but after `limit` it returns `None` and the request goes on.
    pub fn wait_timeout<T, B>(
        &mut self,
        request: &mut Request<T, B, M>,
        limit: Duration,
    ) -> Option<Done<T, B>> {
        self.wait_for(request, Instant::now().checked_add(limit));
        request.note_wait();
        request.try_take()
    }

    #[inline(never)]
    fn wait_for<T, B>(&mut self, request: &mut Request<T, B, M>, end: Option<Instant>) {
        request.assert_not_taken();
        // Nothing wakes this worker for a request that another one ends.
        let longest_sleep = (!request.is_on(&self.handle)).then_some(NAP);
        self.drive_until(end, longest_sleep, || request.is_done());
    }

    /// Drives the worker until `future` is ready: an executor for programs that need no other.
    pub fn block_on<F: Future>(&mut self, future: F) -> F::Output {
        // Within a task of tokio's, nothing would renew the budget that its scheduler has given.
        #[cfg(feature = "tokio")]
        let future = tokio::task::unconstrained(future);
        let (alarm, mut future) = (Arc::clone(&self.alarm), pin!(future));
        let waker = Waker::from(Arc::clone(&alarm));
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            // A future that keeps waking itself must not starve the worker.
            self.progress();
            self.drive(None, None, &mut || alarm.take());
        }
    }

    /// Asks for the [descriptor](crate::Handle::signal) to become readable when there is work. If
    /// it returns false there may be some already: make progress, and ask again.
    pub fn arm(&mut self) -> Result<bool> {
        self.arm_for(Waker::from(Arc::clone(&self.0.signal.0)))
    }

    /// Sleeps until there may be work for [`progress`](Self::progress), or a [`Signal::wake`].
    /// It returns false if `limit` passed first. While messages come in quick succession, a local
    /// worker polls for up to 60 µs first.
    ///
    /// ```
    /// # use ucp::{Context, Tag, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let peer = worker.connect(&worker.address()?)?;
    /// # let _sent = peer.tag_send(Tag(1), "hello");
    /// let request = worker.tag_recv(Tag(1), vec![0; 5]);
    /// while !request.is_done() {
    ///     if worker.progress() == 0 && !request.is_done() {
    ///         worker.sleep(None)?;
    ///     }
    /// }
    /// # assert_eq!(worker.wait(request).buf, b"hello");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn sleep(&mut self, limit: Option<Duration>) -> Result<bool> {
        let found = !M::SHARED && self.state().raw()?.linger(limit);
        let woken = if found { Ok(true) } else { self.doze(limit) };
        self.alarm.take();
        woken
    }

    fn doze(&mut self, limit: Option<Duration>) -> Result<bool> {
        if !self.arm_for(Waker::from(Arc::clone(&self.alarm)))? {
            return Ok(true);
        }
        let woken = self.alarm.sleep(&self.0.signal, limit);
        self.disarm();
        Ok(woken)
    }

    pub(super) fn arm_for(&mut self, waker: Waker) -> Result<bool> {
        if self.armed {
            self.disarm();
        }
        let mut state = self.handle.state();
        let missed = M::SHARED && std::mem::replace(&mut self.seen, state.epoch) != state.epoch;
        self.armed = !missed && state.raw()?.arm()?;
        if self.armed {
            state.sleepers.push((Arc::as_ptr(&self.alarm).addr(), waker));
        }
        Ok(self.armed)
    }

    #[cold]
    pub(super) fn disarm(&mut self) {
        self.armed = false;
        let mut state = self.handle.state();
        let key = Arc::as_ptr(&self.alarm).addr();
        let place = state.sleepers.iter().position(|sleeper| sleeper.0 == key);
        let _dropped_outside = place.map(|place| state.sleepers.swap_remove(place));
        drop(state);
    }

    /// Makes progress until `done`, or `end` has passed.
    #[inline]
    pub(super) fn drive_until(
        &mut self,
        end: Option<Instant>,
        longest_sleep: Option<Duration>,
        mut done: impl FnMut() -> bool,
    ) {
        for _ in 0..POLLS {
            if done() {
                return;
            }
            self.progress();
        }
        let alarm = Arc::clone(&self.alarm);
        self.drive(end, longest_sleep, &mut || {
            alarm.take();
            done()
        });
    }

    /// `done` must silence the alarm.
    fn drive(
        &mut self,
        end: Option<Instant>,
        longest_sleep: Option<Duration>,
        done: &mut dyn FnMut() -> bool,
    ) {
        self.assert_outside_handlers();
        let mut idle_since = None;
        loop {
            for _ in 0..POLLS {
                if done() {
                    return;
                }
                if self.progress() != 0 {
                    idle_since = None;
                }
            }
            let now = Instant::now();
            while now - *idle_since.get_or_insert(now) >= SPIN {
                let left = end.map(|end| end.saturating_duration_since(Instant::now()));
                if done() || left == Some(Duration::ZERO) {
                    return;
                }
                if self.doze(left.into_iter().chain(longest_sleep).min()).is_err() {
                    self.cannot_sleep();
                }
                if self.progress() != 0 {
                    idle_since = None;
                }
            }
            if end.is_some_and(|end| now >= end) {
                return;
            }
        }
    }

    /// In a forked child nothing will ever end by itself.
    #[cold]
    fn cannot_sleep(&mut self) {
        if let Err(error) = self.info() {
            self.stop(&error);
        }
        std::thread::sleep(NAP);
    }
}
