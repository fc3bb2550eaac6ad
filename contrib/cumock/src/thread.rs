//! What the driver keeps for each thread. None of it has a destructor, so calls from exit handlers still find it.

use crate::abi::{CU_STREAM_CAPTURE_MODE_GLOBAL, CUcontext};
use crate::error::Result;
use crate::report::refuse;
use std::cell::{Cell, RefCell};

/// Only a program that forgets to pop goes deeper.
const MAX_DEPTH: usize = 64;

thread_local! {
    /// The entry point that is running, for complaints.
    pub static CALL: Cell<&'static str> = const { Cell::new("") };
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
    static STACK: RefCell<[CUcontext; MAX_DEPTH]> = const { RefCell::new([0; MAX_DEPTH]) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Differs between threads that live at one time.
pub fn id() -> usize {
    DEPTH.with(|depth| depth.as_ptr() as usize)
}

pub fn depth() -> usize {
    DEPTH.get()
}

pub fn current() -> Option<CUcontext> {
    depth().checked_sub(1).map(|top| STACK.with_borrow(|stack| stack[top]))
}

pub fn push(context: CUcontext) -> Result {
    if depth() == MAX_DEPTH {
        return Err(refuse!(OUT_OF_MEMORY, "{MAX_DEPTH} contexts were pushed and never popped"));
    }
    STACK.with_borrow_mut(|stack| stack[depth()] = context);
    DEPTH.set(depth() + 1);
    Ok(())
}

pub fn pop() -> Option<CUcontext> {
    current().inspect(|_| DEPTH.set(depth() - 1))
}
