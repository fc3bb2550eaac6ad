//! Contexts. A primary context keeps its handle when it is reset, and a destroyed context's handle is used again, so only
//! the id tells one context from a later one.

use crate::abi::{CUcontext, CUdevice};
use crate::error::{CONTEXT_IS_DESTROYED, Result};
use crate::report::refuse;

const FIRST_HANDLE: usize = 0xc0de_0000_0000;
const STEP: usize = 0x100;

#[derive(Default)]
pub struct Context {
    pub device: CUdevice,
    /// Zero unless it is active.
    pub id: u64,
    pub flags: u32,
    pub primary: bool,
    pub retained: u32,
    /// The ids of the contexts whose memory it may access.
    pub peers: Vec<u64>,
}

pub struct Contexts {
    /// The primary ones come first, by ordinal.
    slots: Vec<Context>,
    last_id: u64,
}

pub fn primary(device: CUdevice) -> CUcontext {
    FIRST_HANDLE + device as usize * STEP
}

impl Contexts {
    pub fn new(devices: usize) -> Self {
        let slot = |device| Context { device, primary: true, ..Context::default() };
        Self { slots: (0..devices as CUdevice).map(slot).collect(), last_id: 0 }
    }

    /// Finds a context, whether or not it is active.
    pub fn slot(&mut self, handle: CUcontext) -> Result<&mut Context> {
        let index = handle.checked_sub(FIRST_HANDLE).filter(|it| it.is_multiple_of(STEP));
        let slot = index.and_then(|index| self.slots.get_mut(index / STEP));
        slot.ok_or_else(|| refuse!(INVALID_CONTEXT, "{handle:#x} is no context"))
    }

    /// For calls that programs use to learn whether a context still lives.
    pub fn probe(&mut self, handle: CUcontext) -> Result<&mut Context> {
        Some(self.slot(handle)?).filter(|it| it.id != 0).ok_or(CONTEXT_IS_DESTROYED)
    }

    pub fn get(&mut self, handle: CUcontext) -> Result<&mut Context> {
        let destroyed = || refuse!(CONTEXT_IS_DESTROYED, "context {handle:#x} was destroyed");
        Some(self.slot(handle)?).filter(|it| it.id != 0).ok_or_else(destroyed)
    }

    /// Returns the handle of a context that is yet to be started.
    pub fn vacancy(&mut self, device: CUdevice, flags: u32) -> CUcontext {
        let vacant = self.slots.iter().position(|it| !it.primary && it.id == 0);
        let index = vacant.unwrap_or_else(|| {
            self.slots.push(Context::default());
            self.slots.len() - 1
        });
        self.slots[index] = Context { device, flags, ..Context::default() };
        FIRST_HANDLE + index * STEP
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn active(&self, device: CUdevice) -> usize {
        self.slots.iter().filter(|it| it.device == device && it.id != 0).count()
    }
}
