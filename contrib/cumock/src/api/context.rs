//! Primary and created contexts, and each thread's stack of them.

use super::Out;
use crate::abi::*;
use crate::context::primary;
use crate::counts::Count;
use crate::driver::{Current, Driver};
use crate::error::*;
use crate::process::{Locked, call};
use crate::report::refuse;
use crate::thread;
use std::ffi::{c_int, c_uint};

fn primary_of(driver: &Driver, device: CUdevice) -> Result<CUcontext> {
    driver.settings.gpu(device).map(|_| primary(device))
}

/// Null stands for the current context. Programs ask in order to learn whether there is one, so none is no misuse.
fn or_current(context: CUcontext) -> Result<CUcontext> {
    Some(context).filter(|&it| it != 0).or(thread::current()).ok_or(INVALID_CONTEXT)
}

fn drain(driver: &mut Locked, context: CUcontext) {
    for end in driver.streams.ends(|stream| stream.context == context) {
        driver.wait(end);
    }
    driver.settle();
}

fn destroy(driver: &mut Locked, context: CUcontext) -> Result {
    drain(driver, context);
    driver.end_context(context)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(out: Out<CUcontext>, device: CUdevice) -> CUresult {
    call("cuDevicePrimaryCtxRetain", |driver| {
        let context = primary_of(driver, device)?;
        out.set(context)?;
        let slot = driver.contexts.slot(context)?;
        slot.retained += 1;
        if slot.id == 0 { driver.start_context(context) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) -> CUresult {
    call("cuDevicePrimaryCtxRelease_v2", |driver| {
        let context = primary_of(driver, device)?;
        let slot = driver.contexts.slot(context)?;
        slot.retained = slot.retained.checked_sub(1).ok_or_else(|| {
            refuse!(INVALID_CONTEXT, "the primary context of device {device} is not retained")
        })?;
        if slot.retained == 0 { destroy(driver, context) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxReset_v2(device: CUdevice) -> CUresult {
    call("cuDevicePrimaryCtxReset_v2", |driver| destroy(driver, primary_of(driver, device)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxGetState(
    device: CUdevice,
    flags: Out<c_uint>,
    active: Out<c_int>,
) -> CUresult {
    call("cuDevicePrimaryCtxGetState", |driver| {
        let context = primary_of(driver, device)?;
        let slot = driver.contexts.slot(context)?;
        flags.set(slot.flags).and(active.set((slot.id != 0).into()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxSetFlags_v2(device: CUdevice, flags: c_uint) -> CUresult {
    call("cuDevicePrimaryCtxSetFlags_v2", |driver| {
        require(flags & !CU_CTX_FLAGS_MASK == 0, INVALID_VALUE)?;
        let context = primary_of(driver, device)?;
        driver.contexts.slot(context).map(|slot| slot.flags = flags)
    })
}

fn create(driver: &mut Driver, out: Out<CUcontext>, flags: c_uint, device: CUdevice) -> Result {
    require(flags & !CU_CTX_FLAGS_MASK == 0, INVALID_VALUE)?;
    driver.settings.gpu(device)?;
    let context = driver.contexts.vacancy(device, flags);
    out.set(context)?;
    thread::push(context)?;
    driver.start_context(context)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v2(out: Out<CUcontext>, flags: c_uint, device: CUdevice) -> CUresult {
    call("cuCtxCreate_v2", |driver| create(driver, out, flags, device))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v3(
    out: Out<CUcontext>,
    _affinities: Address,
    count: c_int,
    flags: c_uint,
    device: CUdevice,
) -> CUresult {
    call("cuCtxCreate_v3", |driver| {
        require(count == 0, NOT_SUPPORTED)?;
        create(driver, out, flags, device)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v4(
    out: Out<CUcontext>,
    _parameters: Address,
    flags: c_uint,
    device: CUdevice,
) -> CUresult {
    call("cuCtxCreate_v4", |driver| create(driver, out, flags, device))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxDestroy_v2(context: CUcontext) -> CUresult {
    call("cuCtxDestroy_v2", |driver| {
        if driver.contexts.get(context)?.primary {
            return Err(refuse!(INVALID_CONTEXT, "a primary context is released, not destroyed"));
        }
        if thread::current() == Some(context) {
            thread::pop();
        }
        destroy(driver, context)
    })
}

/// A primary context may be made current while it is not active. Only using it fails.
fn check_pushable(driver: &mut Driver, context: CUcontext) -> Result {
    if driver.contexts.slot(context)?.primary {
        Ok(())
    } else {
        driver.contexts.get(context).map(drop)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: CUcontext) -> CUresult {
    call("cuCtxPushCurrent_v2", |driver| {
        check_pushable(driver, context)?;
        thread::push(context)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPopCurrent_v2(out: Out<CUcontext>) -> CUresult {
    call("cuCtxPopCurrent_v2", |_| {
        let empty = || refuse!(INVALID_CONTEXT, "the thread's stack of contexts is empty");
        thread::pop().map(|context| out.offer(context)).ok_or_else(empty)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: CUcontext) -> CUresult {
    call("cuCtxSetCurrent", |driver| {
        if context != 0 {
            check_pushable(driver, context)?;
        }
        thread::pop();
        if context != 0 { thread::push(context) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(out: Out<CUcontext>) -> CUresult {
    call("cuCtxGetCurrent", |_| out.set(thread::current().unwrap_or(0)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice(out: Out<CUdevice>) -> CUresult {
    call("cuCtxGetDevice", |driver| out.set(driver.contexts.probe(or_current(0)?)?.device))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice_v2(out: Out<CUdevice>, context: CUcontext) -> CUresult {
    call("cuCtxGetDevice_v2", |driver| out.set(driver.contexts.probe(or_current(context)?)?.device))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetId(context: CUcontext, id: Out<u64>) -> CUresult {
    call("cuCtxGetId", |driver| id.set(driver.contexts.probe(or_current(context)?)?.id))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetApiVersion(context: CUcontext, version: Out<c_uint>) -> CUresult {
    call("cuCtxGetApiVersion", |driver| {
        driver.contexts.probe(or_current(context)?)?;
        version.set(3020)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetFlags(flags: Out<c_uint>) -> CUresult {
    call("cuCtxGetFlags", |driver| flags.set(driver.contexts.probe(or_current(0)?)?.flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetFlags(flags: c_uint) -> CUresult {
    call("cuCtxSetFlags", |driver| {
        require(flags & !CU_CTX_FLAGS_MASK == 0, INVALID_VALUE)?;
        let context = driver.current()?.context;
        driver.contexts.get(context).map(|slot| slot.flags = flags)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> CUresult {
    call("cuCtxGetStreamPriorityRange", |driver| {
        driver.current()?;
        least.offer(0);
        greatest.offer(-5);
        Ok(())
    })
}

fn synchronize(driver: &mut Locked, context: CUcontext) -> Result {
    let Current { context, device } =
        if context == 0 { driver.current() } else { driver.usable(context) }?;
    driver.counts.add(Count::ContextWaits, device, 1);
    let captured = driver.streams.invalidate(|stream, _| stream.context == context);
    require(!captured, STREAM_CAPTURE_UNSUPPORTED)?;
    drain(driver, context);
    driver.streams.health(context)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> CUresult {
    call("cuCtxSynchronize", |driver| synchronize(driver, 0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize_v2(context: CUcontext) -> CUresult {
    call("cuCtxSynchronize_v2", |driver| synchronize(driver, context))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) -> CUresult {
    call("cuCtxEnablePeerAccess", |driver| {
        require(flags == 0, INVALID_VALUE)?;
        let (current, possible) = (driver.current()?, driver.settings.faults.peer);
        let peer = driver.contexts.get(peer)?;
        require(possible && peer.device != current.device, PEER_ACCESS_UNSUPPORTED)?;
        let id = peer.id;
        let peers = &mut driver.contexts.get(current.context)?.peers;
        require(!peers.contains(&id), PEER_ACCESS_ALREADY_ENABLED).map(|()| peers.push(id))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxDisablePeerAccess(peer: CUcontext) -> CUresult {
    call("cuCtxDisablePeerAccess", |driver| {
        let (current, id) = (driver.current()?, driver.contexts.get(peer)?.id);
        let peers = &mut driver.contexts.get(current.context)?.peers;
        require(peers.contains(&id), PEER_ACCESS_NOT_ENABLED).map(|()| peers.retain(|&it| it != id))
    })
}
