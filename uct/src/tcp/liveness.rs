//! Whether the host at the other end of one socket still answers.
//!
//! The kernel's keepalive watches an idle socket, and rests while bytes are unacknowledged. From a
//! write until then, [`Liveness::check`] stands in for it. `TCP_USER_TIMEOUT` cannot: it also ends
//! a peer that only does not read.

use std::{io, net::IpAddr, time::Duration};

use nix::sys::socket::{
    setsockopt,
    sockopt::{TcpKeepCount, TcpKeepInterval},
};
use socket2::Socket;
use ucs::{Error, Status};

use super::sys;
use crate::socket::limit_silence;

const SECOND: Duration = Duration::from_secs(1);
/// By then the kernel pauses for about as long between two resends.
const LONGEST_INTERVAL: Duration = Duration::from_secs(4);
/// The kernel's own longest pause between two resends.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// The most keepalive probes that the kernel sends.
pub(super) const MAX_PROBES: u64 = 127;

/// What holds for the sockets of one interface that have no patience.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// How long a host must have been seen to owe an answer before it is given up.
    grace: Duration,
    outage_limit: Duration,
}

impl Timing {
    pub fn new(keepalive: Duration, outage_limit: Duration) -> Self {
        Self { grace: keepalive.min(outage_limit / 2).max(SECOND), outage_limit }
    }
}

pub(super) struct Liveness {
    /// Our address on this socket.
    pub local: Option<IpAddr>,
    /// When the next check is due.
    pub due: Option<Duration>,
    patience: Option<Duration>,
    /// Since when the host has been seen to owe an answer, and when it is given up.
    silent: Option<(Duration, Duration)>,
    /// The kernel resends every second, and leaves it to us to give up.
    is_hurried: bool,
}

impl Liveness {
    pub fn new(socket: &Socket) -> Self {
        let local = local_ip(socket);
        Self { local, due: None, patience: None, silent: None, is_hurried: false }
    }

    pub fn has_patience(&self) -> bool {
        self.patience.is_some()
    }

    pub fn set_patience(&mut self, socket: &Socket, patience: Duration) {
        self.hurry(socket, None);
        self.patience = Some(patience);
        // An idle socket ends when the probes of its first keepalive have had this long.
        let seconds = (patience.as_secs_f64().ceil() as u64).clamp(1, i16::MAX as u64);
        let pause = seconds.div_ceil(MAX_PROBES);
        let _the_outage_limit_holds = setsockopt(socket, TcpKeepInterval, &(pause as u32))
            .and_then(|()| setsockopt(socket, TcpKeepCount, &(seconds.div_ceil(pause) as u32)));
        // The probes of a closed window would thin out to one in two minutes.
        sys::limit_pause(socket, (patience / 4).clamp(SECOND, LONGEST_PAUSE));
    }

    /// When to check after a write or a check. Sockets share ticks, so that one wakeup serves them.
    pub fn next_check(&self, now: Duration, timing: Timing) -> Duration {
        let usual = timing.grace.min(LONGEST_INTERVAL);
        let interval = match self.patience {
            Some(patience) => (patience / 4).clamp(SECOND / 100, usual),
            None if self.silent.is_some() => SECOND,
            None => usual,
        };
        let tick =
            now + interval - Duration::from_nanos((now.as_nanos() % interval.as_nanos()) as u64);
        self.silent.map_or(tick, |(_, deadline)| tick.min(deadline))
    }

    /// Says whether another check must follow, or why the peer that `name` names is given up.
    pub fn check(
        &mut self,
        (socket, name): (&Socket, &str),
        now: Duration,
        timing: Timing,
    ) -> Result<bool, Error> {
        let is_waiting = sys::unacknowledged(socket).is_some_and(|count| count > 0);
        let silence = is_waiting.then(|| sys::silence(socket)).flatten();
        let before = self.silent.take();
        if let Some(sys::Silence { since_answer, .. }) = silence {
            // The last answer may be far older than the question, so first sight counts too.
            let answered = now.saturating_sub(since_answer);
            let since = before.map_or(now, |(since, _)| since).max(answered);
            let deadline = match self.patience {
                Some(patience) => since.saturating_add(patience),
                None => (since.saturating_add(timing.grace))
                    .max(answered.saturating_add(timing.outage_limit)),
            };
            if now >= deadline {
                let lasted = self.patience.unwrap_or(since_answer);
                let cause = format!("the host of {name} has been silent for {lasted:.0?}");
                return Err(self.timed_out(cause));
            }
            self.silent = Some((since, deadline));
        }
        if self.patience.is_none() {
            let is_resending = silence.as_ref().is_some_and(|it| it.is_resending);
            self.hurry(socket, is_resending.then_some(timing.outage_limit));
            if silence.is_some() && !is_resending {
                // Bytes that found no route wait for a timer that backs off too. This sends them now.
                let _the_timer_serves = socket.set_tcp_nodelay(true);
            }
        }
        Ok(is_waiting)
    }

    /// Has the kernel resend every second for at least `limit`, so that traffic resumes as soon as
    /// the path is back. It cannot stay so: the kernel would give up a closed window too early.
    fn hurry(&mut self, socket: &Socket, limit: Option<Duration>) {
        match limit {
            Some(limit) if !self.is_hurried => {
                self.is_hurried = sys::limit_pause(socket, SECOND);
                if self.is_hurried {
                    limit_silence(socket, limit.saturating_mul(2));
                }
            }
            None if std::mem::take(&mut self.is_hurried) => {
                sys::limit_pause(socket, LONGEST_PAUSE);
                let _as_it_was_set = socket.set_tcp_user_timeout(None);
            }
            _ => {}
        }
    }

    /// The error of a read or a write. When the kernel gives a silent host up, it reports whatever
    /// ICMP has said meanwhile, and none of that is the word of the peer's host.
    #[cold]
    pub fn explain(&self, action: std::fmt::Arguments<'_>, error: io::Error) -> Error {
        use libc::{ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ETIMEDOUT};
        match error.raw_os_error() {
            Some(ETIMEDOUT | EHOSTUNREACH | EHOSTDOWN | ENETUNREACH | ENETDOWN | ECONNREFUSED) => {
                self.timed_out(format!("cannot {action}: its host is silent: {error}"))
            }
            _ => Error::os(action, error),
        }
    }

    fn timed_out(&self, cause: String) -> Error {
        Error::new(Status::TimedOut, cause).with_remedy(match self.patience {
            Some(_) => "check the network",
            None => "check the network, or raise UCX_TCP_USER_TIMEOUT",
        })
    }
}

pub(super) fn local_ip(socket: &Socket) -> Option<IpAddr> {
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}
