//! `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL`: operations that end within their call, or do nothing.
#![allow(unsafe_code)]

use std::ptr;

use ucp::raw::Span;
use ucs::{Result, Status};

use crate::{abi::*, operation::Options, request::Kind, status};

impl Options {
    /// What a send or a put returns, after `send` has been tried on its bytes.
    ///
    /// # Safety
    /// The buffer keeps the contract.
    #[inline(never)]
    pub unsafe fn send_now(
        self,
        worker: ucp_worker_h,
        buffer: *const c_void,
        count: usize,
        send: impl FnOnce(Span<'static>) -> Result<bool>,
    ) -> ucs_status_ptr_t {
        // SAFETY: passed on from the caller.
        match unsafe { self.quick(buffer, count) }.map(send) {
            Some(Ok(true)) => ptr::null_mut(),
            Some(Err(error)) if error.status() != Status::ExceedsLimit => {
                self.refuse(worker, Kind::Plain, error)
            }
            _ => status::pointer(UCS_ERR_NO_RESOURCE),
        }
    }
}
