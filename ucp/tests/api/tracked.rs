//! Buffers that notice being used after the library has dropped them.
//!
//! A dropped buffer is overwritten and kept, so a late read sends the wrong bytes and a late write
//! shows in the audit. With `TEST_FREE_BUFFERS` set it is freed instead, for valgrind to watch.

use std::{cell::RefCell, rc::Rc};

/// What a live buffer holds, and so what every message must.
pub const LIVE: u8 = 0x11;
const DROPPED: u8 = 0xdd;

#[derive(Default)]
pub struct Ledger(Rc<RefCell<Vec<Vec<u8>>>>);

pub struct Tracked {
    bytes: Vec<u8>,
    graves: Rc<RefCell<Vec<Vec<u8>>>>,
}

impl Ledger {
    pub fn buffer(&self, len: usize) -> Box<Tracked> {
        Box::new(Tracked { bytes: vec![LIVE; len], graves: Rc::clone(&self.0) })
    }

    /// The buffers that have not been dropped.
    pub fn live(&self) -> usize {
        Rc::strong_count(&self.0) - 1
    }

    pub fn audit(&self) {
        for grave in self.0.take() {
            assert!(grave == vec![DROPPED; grave.len()], "a buffer was written after its drop");
        }
    }
}

pub fn assert_intact(bytes: &[u8]) {
    assert!(!bytes.contains(&DROPPED), "a buffer was read after its drop");
}

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsMut<[u8]> for Tracked {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.bytes.fill(DROPPED);
        if std::env::var_os("TEST_FREE_BUFFERS").is_none() {
            self.graves.borrow_mut().push(std::mem::take(&mut self.bytes));
        }
    }
}
