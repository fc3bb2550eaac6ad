//! The C entry points. Each has the name that `cuda.h` maps its function to, and trusts its caller's pointers.
#![allow(unsafe_code, non_snake_case)]

pub mod context;
pub mod control;
pub mod copy;
pub mod device;
pub mod event;
mod hookable;
pub mod ipc;
pub mod lookup;
pub mod memory;
pub mod nvml;
pub mod pointer;
pub mod pool;
pub mod stream;
#[cfg(test)]
mod tests;
pub mod vmm;

use crate::abi::Text;
use crate::error::{INVALID_VALUE, Result};
use crate::report::refuse;
use std::borrow::Cow;
use std::ffi::{CStr, c_char};

/// A caller's pointer to room for a result. Only C code and tests can make one.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Call this before anything is changed.
    fn check(&self) -> Result {
        if self.0.is_null() { Err(refuse!(INVALID_VALUE, "a pointer is null")) } else { Ok(()) }
    }

    fn set(&self, value: T) -> Result {
        self.check().map(|()| self.offer(value))
    }

    /// For a result that the caller need not want.
    fn offer(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller has passed room for a `T`.
            unsafe { self.0.write_unaligned(value) };
        }
    }

    /// For a `void *` whose type another argument gives.
    fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }

    fn at(&self, index: usize) -> Self {
        Self(if self.0.is_null() { self.0 } else { self.0.wrapping_add(index) })
    }
}

impl Out<c_char> {
    /// Cuts the text to fit `room`, with its terminator.
    fn set_text(&self, text: &str, room: i32) -> Result {
        let len = usize::try_from(room - 1).map_err(|_| INVALID_VALUE)?;
        let bytes = text.bytes().take(len).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| self.at(index).set(byte as c_char))
    }
}

/// A caller's pointer to arguments. Only C code and tests can make one.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    fn get(&self, index: usize) -> Result<T> {
        Out(self.0.cast_mut()).check()?;
        // SAFETY: the caller has passed an array that long, and each `T` here is plain numbers.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl In<c_char> {
    fn text(&self) -> Result<Cow<'_, str>> {
        let text: Text = self.0;
        // SAFETY: the caller has passed a C string.
        self.get(0).map(|_| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    }
}
