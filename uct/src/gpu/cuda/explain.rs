//! The driver's error codes, with a cause and a remedy.

use std::{ffi::CStr, ptr};

use ucs::{Error, Result, Status};

use super::{Cuda, sys::*};

impl Cuda {
    #[inline]
    pub(super) fn check(&self, call: &str, code: CUresult) -> Result<()> {
        if code == CUDA_SUCCESS { Ok(()) } else { Err(self.error(call, code)) }
    }

    #[cold]
    pub(super) fn error(&self, call: &str, code: CUresult) -> Error {
        let mut name = ptr::null();
        // SAFETY: the driver gives a static string, or none.
        let name = unsafe {
            let is_known = (self.api.cuGetErrorName)(code, &mut name) == CUDA_SUCCESS;
            (is_known && !name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy())
        };
        let name = name.unwrap_or_else(|| format!("CUDA error {code}").into());
        let call = call.trim_end_matches("_v2");
        let (status, remedy) = advice(call, code);
        Error::new(status, format!("{call} failed with {name}")).with_remedy(remedy)
    }
}

fn advice(call: &str, code: CUresult) -> (Status, &'static str) {
    use Status::*;
    let is_ipc = ["Ipc", "Import", "Export"].iter().any(|it| call.contains(it));
    match code {
        CUDA_ERROR_OUT_OF_MEMORY if call.contains("Host") => {
            (NoMemory, "free some of the host's memory, or pin less of it")
        }
        CUDA_ERROR_OUT_OF_MEMORY => (NoMemory, "free some of the GPU's memory"),
        CUDA_ERROR_NOT_INITIALIZED => {
            (NoDevice, "initialise CUDA first, in a process that was not forked after its use")
        }
        CUDA_ERROR_DEINITIALIZED => (NoDevice, "finish GPU transfers before the process exits"),
        CUDA_ERROR_STUB_LIBRARY => (NoDevice, "take the toolkit's stubs out of LD_LIBRARY_PATH"),
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_INVALID_DEVICE => {
            (NoDevice, "check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows the GPU")
        }
        CUDA_ERROR_DEVICE_UNAVAILABLE => {
            (NoDevice, "another process may have the GPU to itself: check its compute mode")
        }
        CUDA_ERROR_SYSTEM_NOT_READY => (NoDevice, "start nvidia-fabricmanager"),
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            (NoDevice, "use the libcuda.so.1 that came with the kernel's NVIDIA module")
        }
        CUDA_ERROR_ALREADY_MAPPED => {
            (Busy, "destroy the keys to the memory that the peer had there before")
        }
        CUDA_ERROR_PEER_ACCESS_UNSUPPORTED | CUDA_ERROR_TOO_MANY_PEERS => {
            (Unsupported, "use GPUs that `nvidia-smi topo -p2p r` shows as joined")
        }
        CUDA_ERROR_NOT_PERMITTED if is_ipc => {
            (Unsupported, "give both processes the same IMEX channel")
        }
        CUDA_ERROR_OPERATING_SYSTEM => (Io, "check `ulimit -n`, and the container's rights"),
        _ if is_ipc => (
            Unsupported,
            "both processes must see both GPUs, and containers must share /dev/shm and their \
             process ids",
        ),
        CUDA_ERROR_NOT_SUPPORTED | CUDA_ERROR_NOT_PERMITTED => {
            (Unsupported, "this GPU or its driver lacks the feature: see `rucx doctor`")
        }
        CUDA_ERROR_INVALID_CONTEXT
        | CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUDA_ERROR_INVALID_HANDLE => {
            (InvalidParam, "keep a buffer's context until its requests have completed")
        }
        CUDA_ERROR_INVALID_VALUE => {
            (InvalidParam, "check that the buffer is still allocated, and that its GPU has access")
        }
        _ => {
            (Io, "a kernel or a copy may have faulted, which ends the context: see `dmesg` for Xid")
        }
    }
}
