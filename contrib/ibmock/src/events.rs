//! A queue of events behind a descriptor that is readable exactly while the queue holds one.

use nix::sys::eventfd::{EfdFlags, EventFd};
use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};

pub struct EventQueue<T> {
    signal: EventFd,
    events: VecDeque<T>,
}

impl<T> EventQueue<T> {
    /// The descriptor blocks until the caller says otherwise, as the kernel's do.
    pub fn new() -> nix::Result<Self> {
        Ok(Self { signal: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?, events: VecDeque::new() })
    }

    pub fn fd(&self) -> RawFd {
        self.signal.as_raw_fd()
    }

    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
        let _ = self.signal.write(1);
    }

    pub fn pop(&mut self) -> Option<T> {
        self.change(VecDeque::pop_front)
    }

    pub fn discard(&mut self, unwanted: impl Fn(&T) -> bool) {
        self.change(|events| events.retain(|event| !unwanted(event)));
    }

    fn change<R>(&mut self, remove: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let signalled = !self.events.is_empty();
        let result = remove(&mut self.events);
        if signalled && self.events.is_empty() {
            let _ = self.signal.read();
        }
        result
    }
}
