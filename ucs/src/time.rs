//! Time as a duration since an arbitrary start, and a descriptor that waits for it.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use nix::{
    sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    time::ClockId,
};

use crate::{Error, Fd, Result};

/// The system's monotonic clock by default, or one that a simulation advances.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<AtomicU64>>);

impl Clock {
    /// A clock that stands still until [`advance`](Self::advance) is called on it or a clone.
    pub fn simulated() -> Self {
        Self(Some(Arc::default()))
    }

    /// Whether this is a simulated clock.
    pub fn is_simulated(&self) -> bool {
        self.0.is_some()
    }

    /// Moves a simulated clock forward.
    pub fn advance(&self, by: Duration) {
        if let Some(nanos) = &self.0 {
            nanos.fetch_add(by.as_nanos() as u64, Relaxed);
        }
    }

    /// The time now.
    #[inline]
    pub fn now(&self) -> Duration {
        match &self.0 {
            Some(nanos) => Duration::from_nanos(nanos.load(Relaxed)),
            None => ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from),
        }
    }
}

/// A descriptor that becomes readable at the earliest of the times that it was given.
#[derive(Debug)]
pub struct Timer {
    fd: Fd<TimerFd>,
    due: Option<Duration>,
}

impl Timer {
    /// A timer that is not running.
    pub fn new() -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let fd = TimerFd::new(timerfd::ClockId::CLOCK_MONOTONIC, flags)
            .map_err(|errno| Error::os("create a timer", errno))?;
        Ok(Self { fd: Fd::new(fd), due: None })
    }

    /// Fires no later than `time` on the system's [`Clock`].
    pub fn fire_by(&mut self, time: Duration) {
        if self.due.is_none_or(|due| time < due) {
            self.due = Some(time);
            // Zero would stop the timer, and the kernel refuses seconds that overflow.
            let time = time.clamp(Duration::from_nanos(1), Duration::from_secs(1 << 32));
            let absolute = TimerSetTimeFlags::TFD_TIMER_ABSTIME;
            let _valid_by_the_clamp = self.fd.set(Expiration::OneShot(time.into()), absolute);
        }
    }

    /// Whether it has fired. If so it stops, and later times must be given again.
    pub fn take(&mut self) -> bool {
        let fired = self.due.is_some() && nix::unistd::read(&self.fd, &mut [0; 8]).is_ok();
        if fired {
            self.due = None;
        }
        fired
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
