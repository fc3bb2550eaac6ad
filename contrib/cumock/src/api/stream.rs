//! Streams, host functions, and as much of graph capture as shows what disturbs it.

use super::{In, Out};
use crate::abi::*;
use crate::counts::Count;
use crate::driver::{Current, Driver};
use crate::error::*;
use crate::process::{Locked, call};
use crate::stream::{Capture, Cause, HostFunction, Point, Role, Work};
use crate::thread;
use std::ffi::{c_int, c_uint};

fn create(driver: &mut Driver, out: Out<CUstream>, flags: c_uint) -> Result {
    let Current { context, device } = driver.current()?;
    require(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE)?;
    let (handle, role) =
        (driver.new_handle(), if flags == 0 { Role::Blocking } else { Role::NonBlocking });
    out.set(handle).map(|()| driver.streams.create(handle, context, device, role))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(out: Out<CUstream>, flags: c_uint) -> CUresult {
    call("cuStreamCreate", |driver| create(driver, out, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreateWithPriority(
    out: Out<CUstream>,
    flags: c_uint,
    _priority: c_int,
) -> CUresult {
    call("cuStreamCreateWithPriority", |driver| create(driver, out, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: CUstream) -> CUresult {
    call("cuStreamDestroy_v2", |driver| driver.streams.destroy(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetCtx(stream: CUstream, out: Out<CUcontext>) -> CUresult {
    call("cuStreamGetCtx", |driver| out.set(driver.stream(stream)?.1.context))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetFlags(stream: CUstream, flags: Out<c_uint>) -> CUresult {
    call("cuStreamGetFlags", |driver| {
        let (stream, _) = driver.stream(stream)?;
        flags.set((driver.streams.get(stream)?.role == Role::NonBlocking).into())
    })
}

/// Waits for a point, or asks once whether it has been reached.
pub fn reach(driver: &mut Locked, goal: Point, context: CUcontext, wait: bool) -> Result {
    if wait {
        driver.wait(goal);
    }
    let reached = driver.streams.advance(goal, Cause::Query);
    driver.streams.health(context).and(require(reached, NOT_READY))
}

fn reach_end(driver: &mut Locked, stream: CUstream, wait: bool) -> Result {
    let (stream, own) = driver.stream(stream)?;
    if let Some(capture) = &mut driver.streams.get(stream)?.capture {
        capture.invalid = true;
        return Err(STREAM_CAPTURE_UNSUPPORTED);
    }
    driver.outside_capture()?;
    // Only the legacy stream answers for others.
    let end = match driver.streams.get(stream)?.role {
        Role::Legacy => driver.streams.join(stream)?,
        _ => driver.streams.end(stream),
    };
    reach(driver, end, own.context, wait)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: CUstream) -> CUresult {
    call("cuStreamQuery", |driver| reach_end(driver, stream, false))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: CUstream) -> CUresult {
    call("cuStreamSynchronize", |driver| reach_end(driver, stream, true))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> CUresult {
    call("cuStreamWaitEvent", |driver| {
        let (stream, _) = driver.stream(stream)?;
        require(flags == 0, INVALID_VALUE)?;
        let recorded = driver.streams.event(event)?.recorded;
        recorded.map_or(Ok(()), |(point, _)| driver.submit(stream, Work::Wait(point)))
    })
}

fn launch(driver: &mut Locked, stream: CUstream, function: Option<HostFunction>) -> Result {
    let (function, (stream, own)) = (function.ok_or(INVALID_VALUE)?, driver.stream(stream)?);
    driver.counts.add(Count::HostFunctions, own.device, 1);
    driver.start_thread()?;
    driver.submit(stream, Work::Host(function))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLaunchHostFunc(
    stream: CUstream,
    function: CUhostFn,
    data: Address,
) -> CUresult {
    call("cuLaunchHostFunc", |driver| {
        launch(driver, stream, function.map(|it| HostFunction::Plain(it, data)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamAddCallback(
    stream: CUstream,
    function: CUstreamCallback,
    data: Address,
    flags: c_uint,
) -> CUresult {
    call("cuStreamAddCallback", |driver| {
        require(flags == 0, INVALID_VALUE)?;
        launch(driver, stream, function.map(|it| HostFunction::Callback(it, stream, data)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Out<c_uint>) -> CUresult {
    call("cuThreadExchangeStreamCaptureMode", |_| {
        let wanted = In(mode.0).get(0)?;
        require(wanted <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE)?;
        mode.set(thread::CAPTURE_MODE.replace(wanted))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint) -> CUresult {
    call("cuStreamBeginCapture_v2", |driver| {
        require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE)?;
        let (stream, _) = driver.stream(stream)?;
        let stream = driver.streams.get(stream)?;
        require(stream.role != Role::Legacy, STREAM_CAPTURE_UNSUPPORTED)?;
        require(stream.capture.is_none(), ILLEGAL_STATE)?;
        stream.capture = Some(Capture { mode, thread: thread::id(), invalid: false });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: CUstream, status: Out<c_uint>) -> CUresult {
    call("cuStreamIsCapturing", |driver| {
        let (stream, _) = driver.stream(stream)?;
        status.set(driver.streams.get(stream)?.capture.map_or(0, |it| 1 + u32::from(it.invalid)))
    })
}

/// The graph is empty, and cannot be launched.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: CUstream, graph: Out<CUgraph>) -> CUresult {
    call("cuStreamEndCapture", |driver| {
        let (stream, _) = driver.stream(stream)?;
        let capture = driver.streams.get(stream)?.capture.take().ok_or(ILLEGAL_STATE)?;
        graph.offer(if capture.invalid { 0 } else { driver.new_handle() });
        require(!capture.invalid, STREAM_CAPTURE_INVALIDATED)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: CUgraph) -> CUresult {
    call("cuGraphDestroy", |_| require(graph != 0, INVALID_VALUE))
}
