//! The driver's error codes. Each is `CUDA_ERROR_` and its name in `cuda.h`.

use crate::abi::CUresult;
use std::ffi::CStr;

pub type Result<T = ()> = std::result::Result<T, CUresult>;

const fn terminated(text: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("a name has a zero in it"),
    }
}

macro_rules! errors {
    ($($name:ident = $code:literal $text:literal,)*) => {
        $(pub const $name: CUresult = $code;)*

        /// Each code, with its name and its description.
        pub const ALL: &[(CUresult, &CStr, &CStr)] = &[
            (0, c"CUDA_SUCCESS", c"no error"),
            $(($name, terminated(concat!("CUDA_ERROR_", stringify!($name), "\0")), $text),)*
        ];
    };
}

errors! {
    INVALID_VALUE = 1 c"invalid argument",
    OUT_OF_MEMORY = 2 c"out of memory",
    NOT_INITIALIZED = 3 c"initialization error",
    DEINITIALIZED = 4 c"driver shutting down",
    STUB_LIBRARY = 34 c"CUDA driver is a stub library",
    DEVICE_UNAVAILABLE = 46 c"CUDA-capable device(s) is/are busy or unavailable",
    NO_DEVICE = 100 c"no CUDA-capable device is detected",
    INVALID_DEVICE = 101 c"invalid device ordinal",
    INVALID_CONTEXT = 201 c"invalid device context",
    MAP_FAILED = 205 c"mapping of buffer object failed",
    ALREADY_MAPPED = 208 c"resource already mapped",
    ECC_UNCORRECTABLE = 214 c"uncorrectable ECC error encountered",
    PEER_ACCESS_UNSUPPORTED = 217 c"peer access is not supported between these two devices",
    NVLINK_UNCORRECTABLE = 220 c"uncorrectable NVLink error detected during the execution",
    OPERATING_SYSTEM = 304 c"OS call failed or operation not supported on this OS",
    INVALID_HANDLE = 400 c"invalid resource handle",
    ILLEGAL_STATE = 401 c"the operation cannot be performed in the present state",
    NOT_FOUND = 500 c"named symbol not found",
    NOT_READY = 600 c"device not ready",
    ILLEGAL_ADDRESS = 700 c"an illegal memory access was encountered",
    PEER_ACCESS_ALREADY_ENABLED = 704 c"peer access is already enabled",
    PEER_ACCESS_NOT_ENABLED = 705 c"peer access has not been enabled",
    CONTEXT_IS_DESTROYED = 709 c"context is destroyed",
    TOO_MANY_PEERS = 711 c"peer mapping resources exhausted",
    HOST_MEMORY_ALREADY_REGISTERED = 712 c"part or all of the requested memory range is already mapped",
    HOST_MEMORY_NOT_REGISTERED = 713 c"pointer does not correspond to a registered memory region",
    LAUNCH_FAILED = 719 c"unspecified launch failure",
    NOT_PERMITTED = 800 c"operation not permitted",
    NOT_SUPPORTED = 801 c"operation not supported",
    SYSTEM_NOT_READY = 802 c"system not yet initialized",
    SYSTEM_DRIVER_MISMATCH = 803 c"system has unsupported display driver / cuda driver combination",
    STREAM_CAPTURE_UNSUPPORTED = 900 c"operation not permitted when stream is capturing",
    STREAM_CAPTURE_INVALIDATED = 901 c"operation failed due to a previous error during capture",
    STREAM_CAPTURE_IMPLICIT = 906 c"operation would make the legacy stream depend on a capturing blocking stream",
    UNKNOWN = 999 c"unknown error",
}

/// The code of a name, with or without its prefix, or of a number.
pub fn parse(text: &str) -> Option<CUresult> {
    let name = format!("CUDA_ERROR_{}", text.trim_start_matches("CUDA_ERROR_"));
    let known = ALL.iter().find(|entry| entry.1.to_bytes() == name.as_bytes());
    known.map(|entry| entry.0).or(text.parse().ok()).filter(|&code| code != 0)
}

/// Fails with `code` unless `condition` holds.
pub fn require(condition: bool, code: CUresult) -> Result {
    if condition { Ok(()) } else { Err(code) }
}
