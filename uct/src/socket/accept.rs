//! The listening side of a handshake: listeners, and the sockets whose hello has yet to come.
//!
//! Those are strangers. Their number and their time are limited, and the oldest goes first. Every
//! socket is known by its token in the control set.
//!
//! A TLS handshake takes two round trips, so a crowd of honest callers is in it together. Those that
//! [are expected](crate::tls::Handshake::is_expected) have a wider limit of their own.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use socket2::Socket;
use ucs::{Fd, Interest, Result};

use super::{
    handshake::{Fault, Handshake, Len},
    wire::{Set, Wire},
};
use crate::tls::Guard;

/// The time that a stranger has for its hello.
pub(crate) const STRANGER_TIME: Duration = Duration::from_secs(10);
/// The most that are expected, and in the middle of their handshakes.
pub(crate) const MAX_EXPECTED: usize = 4096;
/// How long listeners pause when no further socket can be taken.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Stranger<S: Set> {
    pub listener: u64,
    pub handshake: Handshake<S>,
    deadline: Duration,
}

pub(crate) struct AcceptQueue<S: Set> {
    set: S,
    listeners: Vec<Wire<S>>,
    /// Oldest first.
    strangers: VecDeque<Stranger<S>>,
    max_strangers: usize,
    /// With this, callers may speak TLS.
    pub guard: Option<Arc<Guard>>,
    paused_until: Option<Duration>,
}

impl<S: Set> AcceptQueue<S> {
    pub fn new(set: &S, max_strangers: usize) -> Self {
        let (listeners, strangers) = Default::default();
        Self {
            set: set.clone(),
            listeners,
            strangers,
            max_strangers,
            guard: None,
            paused_until: None,
        }
    }

    /// Serves `socket`, which listens and does not block.
    pub fn listen(&mut self, socket: Fd<Socket>, token: u64) -> Result<()> {
        let wire = Wire::new(socket, &self.set, token);
        wire.join(Interest::EPOLLIN).map(|()| self.listeners.push(wire))
    }

    pub fn is_listener(&self, token: u64) -> bool {
        self.listeners.iter().any(|it| it.token() == token)
    }

    /// Closes a listener. Its strangers stay.
    pub fn stop_listening(&mut self, token: u64) {
        self.listeners.retain(|it| it.token() != token);
    }

    /// Closes the listeners that `pick` accepts, and their strangers.
    pub fn close(&mut self, pick: impl Fn(u64) -> bool) {
        self.listeners.retain(|it| !pick(it.token()));
        self.strangers.retain(|it| !pick(it.listener));
    }

    /// The next socket in the kernel's backlog, which gets `token`, and whether it is a Unix one.
    pub fn accept(&self, listener: u64, token: u64) -> io::Result<Option<(Wire<S>, bool)>> {
        let Some(listener) = self.listeners.iter().find(|it| it.token() == listener) else {
            return Ok(None);
        };
        let mut is_unix = false;
        let accepted = Fd::open(|| {
            let (socket, from) =
                listener.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
            is_unix = from.is_unix();
            io::Result::Ok(socket)
        });
        match accepted {
            Ok(socket) => Ok(Some((Wire::new(socket, &self.set, token), is_unix))),
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ECONNABORTED)) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Waits for the hello on an accepted socket, or gives it back if it cannot be watched.
    pub fn admit(&mut self, wire: Wire<S>, listener: u64, now: Duration) -> Result<(), Wire<S>> {
        if wire.join(Interest::EPOLLIN).is_err() {
            return Err(wire);
        }
        let (handshake, deadline) =
            (Handshake::answer(wire, self.guard.clone()), now + STRANGER_TIME);
        self.strangers.push_back(Stranger { listener, handshake, deadline });
        Ok(())
    }

    /// Reads from a stranger, and gives it up once its hello is whole or its socket has failed.
    pub fn hear(&mut self, token: u64, len: Len<'_>) -> Option<(Stranger<S>, Result<(), Fault>)> {
        let place = self.strangers.iter().rposition(|it| it.handshake.wire.token() == token)?;
        match self.strangers[place].handshake.hear(len) {
            Ok(false) => None,
            heard => Some((self.strangers.remove(place)?, heard.map(drop))),
        }
    }

    /// Drops a stranger, if there is one with that token.
    pub fn forget(&mut self, token: u64) {
        self.strangers.retain(|it| it.handshake.wire.token() != token);
    }

    /// How many strangers are expected.
    pub fn expected(&self) -> usize {
        self.strangers.iter().filter(|it| it.handshake.is_expected()).count()
    }

    /// Drops a stranger that is late or one too many, and gives its token.
    pub fn evict(&mut self, now: Duration) -> Option<u64> {
        let place = match self.strangers.front()? {
            oldest if oldest.deadline <= now => 0,
            _ if self.strangers.len() <= self.max_strangers => return None,
            _ => {
                let expected = self.expected();
                let is_expected = expected > MAX_EXPECTED;
                if !is_expected && self.strangers.len() - expected <= self.max_strangers {
                    return None;
                }
                self.strangers.iter().position(|it| it.handshake.is_expected() == is_expected)?
            }
        };
        let oldest = self.strangers.remove(place)?;
        Some(oldest.handshake.wire.token())
    }

    /// Leaves callers in the kernel's backlog for a while.
    pub fn pause(&mut self, now: Duration) {
        self.paused_until = Some(now + PAUSE);
        self.listeners.iter().for_each(|it| it.await_only(Interest::empty()));
    }

    /// Ends a pause whose time is up.
    pub fn resume(&mut self, now: Duration) {
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.listeners.iter().for_each(|it| it.await_only(Interest::EPOLLIN));
        }
    }

    /// When to call `evict` and `resume`.
    pub fn due(&self) -> Option<Duration> {
        self.strangers.front().map(|it| it.deadline).into_iter().chain(self.paused_until).min()
    }
}
