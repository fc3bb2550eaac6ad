//! Events.

use super::Out;
use super::stream::reach;
use crate::abi::*;
use crate::driver::Current;
use crate::error::*;
use crate::process::{Locked, call};
use crate::report::refuse;
use crate::stream::Event;
use std::ffi::c_uint;
use std::time::Instant;

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(out: Out<CUevent>, flags: c_uint) -> CUresult {
    call("cuEventCreate", |driver| {
        let Current { context, device } = driver.current()?;
        let both = flags & (CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
        require(flags < 8 && both != CU_EVENT_INTERPROCESS, INVALID_VALUE)?;
        let handle = driver.new_handle();
        out.set(handle)?;
        driver.streams.events.insert(handle, Event { context, device, flags, recorded: None });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: CUevent) -> CUresult {
    call("cuEventDestroy_v2", |driver| {
        driver.streams.event(event)?;
        driver.streams.events.remove(&event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: CUevent, stream: CUstream) -> CUresult {
    call("cuEventRecord", |driver| {
        let (stream, own) = driver.stream(stream)?;
        if driver.streams.event(event)?.context != own.context {
            return Err(refuse!(INVALID_HANDLE, "the event and the stream are of two contexts"));
        }
        let end = driver.streams.join(stream)?;
        driver.streams.event(event).map(|event| event.recorded = Some((end, Instant::now())))
    })
}

fn reach_event(driver: &mut Locked, event: CUevent, wait: bool) -> Result {
    let Event { context, recorded, .. } = *driver.streams.event(event)?;
    driver.outside_capture()?;
    match recorded {
        Some((point, _)) => reach(driver, point, context, wait),
        None => driver.streams.health(context),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: CUevent) -> CUresult {
    call("cuEventQuery", |driver| reach_event(driver, event, false))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: CUevent) -> CUresult {
    call("cuEventSynchronize", |driver| reach_event(driver, event, true))
}

/// The time between the calls that recorded the events, which says nothing about the work.
fn elapsed(driver: &mut Locked, out: Out<f32>, start: CUevent, end: CUevent) -> Result {
    let mut time = |event| {
        let Event { flags, recorded, .. } = *driver.streams.event(event)?;
        let (_, time) =
            recorded.filter(|_| flags & CU_EVENT_DISABLE_TIMING == 0).ok_or(INVALID_HANDLE)?;
        reach_event(driver, event, false).map(|()| time)
    };
    let (start, end) = (time(start)?, time(end)?);
    out.set(end.saturating_duration_since(start).as_secs_f32() * 1e3)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(out: Out<f32>, start: CUevent, end: CUevent) -> CUresult {
    call("cuEventElapsedTime", |driver| elapsed(driver, out, start, end))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime_v2(out: Out<f32>, start: CUevent, end: CUevent) -> CUresult {
    call("cuEventElapsedTime_v2", |driver| elapsed(driver, out, start, end))
}
