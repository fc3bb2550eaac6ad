//! Received data that the program may keep. C knows it by the address of its first byte.
//!
//! ```text
//! | padding | Header | bytes |
//!                    ^ what C holds
//! ```
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    cell::Cell,
    ptr::NonNull,
};

use ucp::raw::{MessageId, Span};

use crate::abi::*;

struct Header {
    layout: Layout,
    len: usize,
    /// The message, for as long as its bytes are still at the sender.
    remote: Cell<Option<MessageId>>,
    /// A handler is running on it, and frees it afterwards if it has been used up.
    in_handler: Cell<bool>,
    used_up: Cell<bool>,
}

#[derive(Clone, Copy)]
pub struct Descriptor(NonNull<u8>);

impl Descriptor {
    /// A copy of `bytes`. `align` is a power of two, and at least 16.
    pub fn holding(bytes: &[u8], align: usize) -> Self {
        Self::new(bytes, align, bytes.len(), None)
    }

    /// Stands for `len` bytes that are still at the sender.
    pub fn remote_of(message: MessageId, len: usize) -> Self {
        Self::new(&[], 16, len, Some(message))
    }

    fn new(bytes: &[u8], align: usize, len: usize, remote: Option<MessageId>) -> Self {
        let offset = size_of::<Header>().next_multiple_of(align);
        let layout =
            Layout::from_size_align(offset + bytes.len(), align).expect("the bytes fit in memory");
        let (remote, in_handler, used_up) = (Cell::new(remote), Cell::new(false), Cell::new(false));
        // SAFETY: the layout has room for the bytes at `offset`, and for the header before them.
        unsafe {
            let start = NonNull::new(alloc::alloc(layout));
            let data = start.unwrap_or_else(|| alloc::handle_alloc_error(layout)).add(offset);
            data.cast::<Header>().sub(1).write(Header { layout, len, remote, in_handler, used_up });
            data.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Self(data)
        }
    }

    /// # Safety
    /// `data` came from [`to_c`](Self::to_c), and has not been used up.
    pub unsafe fn from_c(data: *mut c_void) -> Self {
        // SAFETY: so it is not null.
        Self(unsafe { NonNull::new_unchecked(data.cast()) })
    }

    pub fn to_c(self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    fn header(&self) -> &Header {
        // SAFETY: `new` put it there.
        unsafe { self.0.cast::<Header>().sub(1).as_ref() }
    }

    pub fn size(self) -> usize {
        self.header().len
    }

    pub fn remote(self) -> Option<MessageId> {
        self.header().remote.get()
    }

    /// The bytes that it holds.
    pub fn span(&self) -> Span<'_> {
        let len = if self.remote().is_some() { 0 } else { self.size() };
        // SAFETY: `new` copied that many.
        unsafe { Span::from_raw(self.0.as_ptr(), len) }
    }

    /// Runs a handler on it. Gives the handler's status if it is still there, and was not kept.
    pub fn lend(self, handler: impl FnOnce() -> ucs_status_t) -> Option<ucs_status_t> {
        self.header().in_handler.set(true);
        let status = handler();
        self.header().in_handler.set(false);
        let used_up = self.header().used_up.get();
        if used_up {
            // SAFETY: the program has let go of it, and so has the handler.
            unsafe { self.use_up() };
        }
        (!used_up && status != UCS_INPROGRESS).then_some(status)
    }

    /// Frees it, or leaves that to [`lend`](Self::lend).
    ///
    /// # Safety
    /// This is its last use.
    pub unsafe fn use_up(self) {
        if self.header().in_handler.get() {
            return self.header().used_up.set(true);
        }
        let layout = self.header().layout;
        let offset = size_of::<Header>().next_multiple_of(layout.align());
        // SAFETY: this undoes `new`.
        unsafe { alloc::dealloc(self.0.as_ptr().sub(offset), layout) }
    }
}
