//! Errors as C sees them. A status cannot carry a cause, so the cause goes to the log.
#![allow(unsafe_code)]

use std::{cell::Cell, ptr};

use ucs::{Error, Result, Status};

use crate::abi::*;

pub fn of(error: &Error) -> ucs_status_t {
    match error.status() {
        Status::InvalidParam | Status::InvalidSetting => UCS_ERR_INVALID_PARAM,
        Status::Unsupported => UCS_ERR_UNSUPPORTED,
        Status::NoDevice => UCS_ERR_NO_DEVICE,
        Status::NoMemory => UCS_ERR_NO_MEMORY,
        Status::ExceedsLimit => UCS_ERR_EXCEEDS_LIMIT,
        Status::Busy => UCS_ERR_BUSY,
        Status::Unreachable => UCS_ERR_UNREACHABLE,
        Status::Rejected => UCS_ERR_REJECTED,
        Status::ConnectionReset => UCS_ERR_CONNECTION_RESET,
        Status::TimedOut => UCS_ERR_ENDPOINT_TIMEOUT,
        Status::Canceled => UCS_ERR_CANCELED,
        Status::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        Status::RemoteAccess => UCS_ERR_INVALID_ADDR,
        _ => UCS_ERR_IO_ERROR,
    }
}

#[inline(always)]
pub fn pointer(status: ucs_status_t) -> ucs_status_ptr_t {
    ptr::without_provenance_mut(status as usize)
}

/// The status in a status pointer, which for a request is `UCS_INPROGRESS`.
#[inline(always)]
pub fn of_pointer(pointer: ucs_status_ptr_t) -> ucs_status_t {
    match pointer.addr() as isize {
        status @ -100..=0 => status as ucs_status_t,
        _ => UCS_INPROGRESS,
    }
}

/// Logs why a call failed.
#[cold]
pub fn refuse(error: Error) -> ucs_status_t {
    ucs::log::configure_early();
    ucs::log!(Error, "{error}");
    of(&error)
}

/// Runs the body of the entry point `name`, and logs why it failed.
pub fn call(name: &str, body: impl FnOnce() -> Result<()>) -> ucs_status_t {
    body().map_or_else(|error| refuse(error.context(name)), |()| UCS_OK)
}

#[cold]
pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(Status::InvalidParam, cause)
}

#[cold]
pub fn unsupported(what: &str) -> Error {
    Error::new(Status::Unsupported, format!("rucx does not support {what}"))
}

/// A field that the call cannot do without.
pub fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| invalid(format!("{name} must be given, and named in field_mask")))
}

/// A status in words. Bindings match on them, so they are those of UCX.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    let text = match status {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"Operation in progress",
        UCS_ERR_NO_MESSAGE => c"No pending message",
        UCS_ERR_NO_RESOURCE => c"No resources are available to initiate the operation",
        UCS_ERR_IO_ERROR => c"Input/output error",
        UCS_ERR_NO_MEMORY => c"Out of memory",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"Destination is unreachable",
        UCS_ERR_INVALID_ADDR => c"Address not valid",
        UCS_ERR_NOT_IMPLEMENTED => c"Function not implemented",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_NO_PROGRESS => c"No progress",
        UCS_ERR_BUFFER_TOO_SMALL => c"Provided buffer is too small",
        UCS_ERR_NO_ELEM => c"No such element",
        UCS_ERR_SOME_CONNECTS_FAILED => c"Failed to connect some of the requested endpoints",
        UCS_ERR_NO_DEVICE => c"No such device",
        UCS_ERR_BUSY => c"Device is busy",
        UCS_ERR_CANCELED => c"Request canceled",
        UCS_ERR_SHMEM_SEGMENT => c"Shared memory error",
        UCS_ERR_ALREADY_EXISTS => c"Element already exists",
        UCS_ERR_OUT_OF_RANGE => c"Index out of range",
        UCS_ERR_TIMED_OUT => c"Operation timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"User-defined limit was reached",
        UCS_ERR_UNSUPPORTED => c"Unsupported operation",
        UCS_ERR_REJECTED => c"Operation rejected by remote peer",
        UCS_ERR_NOT_CONNECTED => c"Endpoint is not connected",
        UCS_ERR_CONNECTION_RESET => c"Connection reset by remote peer",
        UCS_ERR_ENDPOINT_TIMEOUT => c"Endpoint timeout",
        _ => return unknown(status),
    };
    text.as_ptr()
}

/// The text lasts until the thread's next call.
fn unknown(status: ucs_status_t) -> *const c_char {
    thread_local!(static TEXT: Cell<[c_char; 24]> = const { Cell::new([0; _]) });
    let text = TEXT.with(Cell::as_ptr).cast();
    // SAFETY: the size is the array's, and nothing refers to it.
    unsafe { libc::snprintf(text, 24, c"Unknown error %d".as_ptr(), c_int::from(status)) };
    text
}
