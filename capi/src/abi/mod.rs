//! The constants, structures and handles of the ABI, from which the header is generated.
#![allow(unsafe_code)]

#[macro_use]
mod constants;
mod types;

use std::{ops::Deref, ptr};

pub use constants::*;
pub use types::*;

/// `Some` of a field if its bit is in the structure's `field_mask`.
macro_rules! flagged {
    ($pointer:ident.$field:ident, $bit:ident) => {
        if (*$pointer).field_mask & $bit != 0 { Some((*$pointer).$field) } else { None }
    };
}

/// Sets a field, and only then computes its value, if its bit is in the structure's `field_mask`.
macro_rules! answer {
    ($pointer:ident.$field:ident, $bit:ident, $value:expr) => {
        if (*$pointer).field_mask & $bit != 0 {
            (*$pointer).$field = $value;
        }
    };
}

/// Ties the tag of a structure that C knows nothing of to what lies behind it. Each module does
/// so for its own.
pub trait Object {
    type Rust;
}

/// A pointer to one of our objects, as C holds it.
#[repr(transparent)]
pub struct Handle<T>(*mut T);

impl<T> Handle<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    pub fn from_c(pointer: *mut c_void) -> Self {
        Self(pointer.cast())
    }

    pub fn to_c(self) -> *mut c_void {
        self.0.cast()
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// A handle that is not null and leads nowhere.
    pub const fn dangling() -> Self {
        Self(ptr::dangling_mut())
    }

    pub fn is_dangling(self) -> bool {
        self.0 == ptr::dangling_mut()
    }
}

impl<T: Object> Handle<T> {
    pub fn new(value: T::Rust) -> Self {
        Self(Box::into_raw(Box::new(value)).cast())
    }

    /// Takes the object back, if there is one.
    ///
    /// # Safety
    /// No copy of the handle may be used afterwards.
    pub unsafe fn take(self) -> Option<Box<T::Rust>> {
        // SAFETY: `new` made it from a box.
        (!self.is_null()).then(|| unsafe { Box::from_raw(self.0.cast()) })
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T: Object> Deref for Handle<T> {
    type Target = T::Rust;

    #[inline]
    fn deref(&self) -> &T::Rust {
        // SAFETY: by the contract, C hands us only live handles.
        unsafe { &*self.0.cast() }
    }
}

macro_rules! handles {
    ($($name:ident = $tag:ident $(: $type:ty)?;)*) => {
        $(
            pub enum $tag {}
            pub type $name = Handle<$tag>;
            $(impl Object for $tag { type Rust = $type; })?
        )*
        /// Each handle's name in C, and the tag of the structure that it points to.
        #[cfg(test)]
        pub const HANDLES: &[(&str, &str)] = &[$((stringify!($name), stringify!($tag))),*];
    };
}

handles! {
    ucp_context_h = ucp_context;
    ucp_worker_h = ucp_worker;
    ucp_ep_h = ucp_ep;
    ucp_listener_h = ucp_listener;
    ucp_conn_request_h = ucp_conn_request: ucp::raw::Caller;
    ucp_mem_h = ucp_mem: ucp::raw::Mapping;
    ucp_rkey_h = ucp_rkey: ucp::raw::RemoteKey;
    ucp_tag_message_h = ucp_recv_desc: ucp::raw::MessageId;
}
