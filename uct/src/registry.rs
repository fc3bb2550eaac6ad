//! Registrations for transports where the target's own processor serves puts, gets and atomics.
#![allow(unsafe_code)]

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use ucs::{Error, Result, Status, fork::Process};

use crate::{Access, LocalKey, MdAttr, Memory, Rkey, Window};

/// The registrations of one memory domain.
#[derive(Clone, Default)]
pub(crate) struct Registry(Arc<RwLock<Table>>);

#[derive(Default)]
pub(crate) struct Table {
    windows: foldhash::HashMap<u64, Window>,
    /// Keys are a keyed hash of a counter: unguessable, and made without a system call.
    secret: RandomState,
    made: u64,
}

struct Registration {
    registry: Registry,
    key: u64,
    process: Process,
}

impl Table {
    pub fn window(&self, key: u64) -> Option<&Window> {
        self.windows.get(&key)
    }
}

impl Registry {
    pub fn attr() -> MdAttr {
        MdAttr { registers: true, checks_keys: true, register_ns: 80, ..MdAttr::default() }
    }

    /// # Safety
    /// As for [`Md::register`](crate::Md::register).
    pub unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Memory {
        // SAFETY: by the caller's promise, since the window is used only under the lock that
        // dropping the registration takes.
        let window = unsafe { Window::new(address.addr() as u64, address, len, access, None) };
        let mut table = self.write();
        table.made += 1;
        let key = table.secret.hash_one(table.made);
        table.windows.insert(key, window);
        let owner = Registration { registry: self.clone(), key, process: Process::current() };
        Memory::new(address, len, LocalKey::default(), &key.to_le_bytes(), owner)
    }

    /// The key for [`Table::window`] is the first word.
    pub fn unpack(key: &[u8]) -> Result<Rkey> {
        let key = key.try_into().map_err(|_| {
            Error::new(Status::InvalidParam, format!("a remote key has 8 bytes, not {}", key.len()))
        })?;
        Ok(Rkey { words: [u64::from_le_bytes(key), 0], window: None })
    }

    /// No registration ends while the result is held.
    pub fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that is gone.
        if self.process.is_current() {
            self.registry.write().windows.remove(&self.key);
        }
    }
}

/// The error for an access that the target turned down.
#[cold]
pub(crate) fn refusal(peer: &str) -> Error {
    Error::new(Status::RemoteAccess, format!("{peer} refused a put, get or atomic")).with_remedy(
        "check that the memory is still registered, and that the key covers and allows the access",
    )
}
