//! As much of `libnvidia-ml.so.1` as UCX needs: it counts the GPUs, and finds no NVLink. `CUDA_VISIBLE_DEVICES` does not
//! apply here.
#![allow(non_camel_case_types)]

use super::Out;
use crate::abi::{Address, Text};
use crate::process;
use crate::settings::BusId;
use std::ffi::{c_char, c_int, c_uint};

pub const NVML_SUCCESS: c_uint = 0;
pub const NVML_ERROR_INVALID_ARGUMENT: c_uint = 2;
pub const NVML_ERROR_NOT_SUPPORTED: c_uint = 3;

#[repr(C)]
pub struct nvmlPciInfo_t {
    pub busIdLegacy: [c_char; 16],
    pub domain: c_uint,
    pub bus: c_uint,
    pub device: c_uint,
    pub pciDeviceId: c_uint,
    pub pciSubSystemId: c_uint,
    pub busId: [c_char; 32],
}

#[repr(C)]
pub struct nvmlFieldValue_t {
    pub fieldId: c_uint,
    pub scopeId: c_uint,
    pub timestamp: i64,
    pub latencyUsec: i64,
    pub valueType: c_uint,
    pub nvmlReturn: c_uint,
    pub value: u64,
}

/// A handle is a GPU's number plus one.
fn bus_id(handle: Address) -> Option<BusId> {
    process::lock().ok()?.settings.bus_ids.get(handle.checked_sub(1)?).copied()
}

fn status(done: Option<()>) -> c_uint {
    done.map_or(NVML_ERROR_INVALID_ARGUMENT, |()| NVML_SUCCESS)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> c_uint {
    status(process::lock().ok().map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> c_uint {
    NVML_SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(error: c_uint) -> Text {
    match error {
        NVML_SUCCESS => c"Success",
        NVML_ERROR_INVALID_ARGUMENT => c"Invalid Argument",
        NVML_ERROR_NOT_SUPPORTED => c"Not Supported",
        _ => c"Unknown Error",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: Out<c_uint>) -> c_uint {
    status(process::lock().and_then(|it| count.set(it.settings.bus_ids.len() as c_uint)).ok())
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: Out<Address>) -> c_uint {
    let handle = index as usize + 1;
    status(bus_id(handle).and_then(|_| out.set(handle).ok()))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPciInfo_v3(handle: Address, out: Out<nvmlPciInfo_t>) -> c_uint {
    fn padded<const N: usize>(text: &str) -> [c_char; N] {
        std::array::from_fn(|index| *text.as_bytes().get(index).unwrap_or(&0) as c_char)
    }
    status(bus_id(handle).and_then(|id @ BusId { domain, bus, device }| {
        let info = nvmlPciInfo_t {
            busIdLegacy: padded(&id.to_string()),
            domain,
            bus,
            device,
            pciDeviceId: 0x2330_10de,
            pciSubSystemId: 0,
            busId: padded(&format!("0000{id}")),
        };
        out.set(info).ok()
    }))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetFieldValues(
    handle: Address,
    count: c_int,
    fields: Out<nvmlFieldValue_t>,
) -> c_uint {
    let refuse = |index| {
        let field = fields.at(index).cast::<u8>();
        let answer = field.at(std::mem::offset_of!(nvmlFieldValue_t, nvmlReturn));
        answer.cast().set(NVML_ERROR_NOT_SUPPORTED).ok()
    };
    status(bus_id(handle).and_then(|_| (0..count.max(0) as usize).try_for_each(refuse)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(
    _handle: Address,
    _link: c_uint,
    _out: Out<nvmlPciInfo_t>,
) -> c_uint {
    NVML_ERROR_NOT_SUPPORTED
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGpuFabricInfoV(_handle: Address, _out: Address) -> c_uint {
    NVML_ERROR_NOT_SUPPORTED
}
