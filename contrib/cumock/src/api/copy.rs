//! Copies and fills. When each call returns follows "API synchronization behavior" in the driver's manual.

use super::{In, Out};
use crate::abi::*;
use crate::copy::{Operand, Place, Transfer};
use crate::counts::Count;
use crate::driver::{Current, Driver};
use crate::error::*;
use crate::process::{Locked, call};
use crate::report::{misuse, refuse};
use crate::stream::Work;
use std::ffi::c_uint;

/// What a function's name says of one end of its copy.
#[derive(Clone, Copy)]
enum End {
    Any(usize),
    Host(usize),
    Device(usize),
}

use End::{Any, Device, Host};

impl End {
    fn resolve(
        self,
        driver: &mut Driver,
        device: CUdevice,
        len: usize,
        write: bool,
    ) -> Result<Operand> {
        let (Any(addr) | Host(addr) | Device(addr)) = self;
        let operand = Operand::new(&mut driver.memory, device, addr, len, write)?;
        match (self, operand.place) {
            (Host(_), Place::Device) => Err(refuse!(INVALID_VALUE, "{addr:#x} is not host memory")),
            (Device(_), Place::Pageable) => {
                Err(refuse!(INVALID_VALUE, "{addr:#x} is not device memory"))
            }
            _ => Ok(operand),
        }
    }
}

/// Checks and counts a copy.
fn prepare(
    driver: &mut Driver,
    device: CUdevice,
    to: End,
    from: End,
    len: usize,
) -> Result<(Operand, Operand)> {
    let (to, from) =
        (to.resolve(driver, device, len, true)?, from.resolve(driver, device, len, false)?);
    if to.overlaps(from.addresses()) && to.addresses() != from.addresses() {
        misuse!("the source {:#x?} overlaps the destination", from.addresses());
    }
    let direction = match (from.is_host(), to.is_host()) {
        (true, true) => Count::BytesH2h,
        (true, false) => Count::BytesH2d,
        (false, true) => Count::BytesD2h,
        (false, false) => Count::BytesD2d,
    };
    let counts = &mut driver.counts;
    counts.add(Count::Copies, device, 1);
    counts.add(direction, device, len);
    counts.add(Count::BytesIpc, device, if to.imported || from.imported { len } else { 0 });
    counts.add(
        Count::PageableCopies,
        device,
        [to.place, from.place].contains(&Place::Pageable).into(),
    );
    Ok((to, from))
}

fn drain(driver: &mut Locked, stream: CUstream, context: CUcontext) -> Result {
    let end = driver.streams.join(stream)?;
    driver.wait(end);
    driver.streams.health(context)
}

/// Whether a call without `Async` waits even where the manual does not promise it.
fn always_waits(driver: &mut Driver, context: CUcontext, sync_memops: bool) -> Result<bool> {
    let by_context = driver.contexts.get(context)?.flags & CU_CTX_SYNC_MEMOPS != 0;
    Ok(!driver.settings.faults.late_sync || by_context || sync_memops)
}

/// Without a stream, it is one of the calls without `Async`.
fn copy(driver: &mut Locked, to: End, from: End, len: usize, named: Option<CUstream>) -> Result {
    /// The driver stages this much pageable memory without waiting for the stream.
    const SMALL: usize = 64 << 10;
    let (stream, Current { context, device }) = driver.current_stream(named.unwrap_or(0))?;
    if len == 0 {
        return Ok(());
    }
    let (to, mut from) = prepare(driver, device, to, from, len)?;
    let stages = named.is_none() || !driver.settings.faults.late_pageable;
    let waits = (to.is_host() && from.is_host())
        || (to.place == Place::Pageable && stages)
        || named.is_none()
            && (to.is_host()
                || from.place == Place::Pinned
                || [to.place, from.place].contains(&Place::Managed)
                || always_waits(driver, context, to.sync_memops || from.sync_memops)?);
    if from.place == Place::Pageable && stages && !waits {
        if named.is_none() || len > SMALL {
            drain(driver, stream, context)?;
        }
        from = from.staged();
    }
    driver.submit(stream, Work::Transfer(Transfer::Copy { to, from }))?;
    if waits { drain(driver, stream, context) } else { Ok(()) }
}

fn copy_peer(
    driver: &mut Locked,
    (to, to_context): (CUdeviceptr, CUcontext),
    (from, from_context): (CUdeviceptr, CUcontext),
    len: usize,
    named: Option<CUstream>,
) -> Result {
    driver.usable(to_context).and(driver.usable(from_context))?;
    copy(driver, Device(to), Device(from), len, named)
}

fn set(driver: &mut Locked, to: usize, value: u8, len: usize, named: Option<CUstream>) -> Result {
    let (stream, Current { context, device }) = driver.current_stream(named.unwrap_or(0))?;
    if len == 0 {
        return Ok(());
    }
    let to = Device(to).resolve(driver, device, len, true)?;
    let waits = named.is_none() && (to.is_host() || always_waits(driver, context, to.sync_memops)?);
    driver.submit(stream, Work::Transfer(Transfer::Set { to, value }))?;
    if waits { drain(driver, stream, context) } else { Ok(()) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpy(to: CUdeviceptr, from: CUdeviceptr, len: usize) -> CUresult {
    call("cuMemcpy", |driver| copy(driver, Any(to), Any(from), len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyAsync(
    to: CUdeviceptr,
    from: CUdeviceptr,
    len: usize,
    stream: CUstream,
) -> CUresult {
    call("cuMemcpyAsync", |driver| copy(driver, Any(to), Any(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyHtoD_v2(to: CUdeviceptr, from: Address, len: usize) -> CUresult {
    call("cuMemcpyHtoD_v2", |driver| copy(driver, Device(to), Host(from), len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyHtoDAsync_v2(
    to: CUdeviceptr,
    from: Address,
    len: usize,
    stream: CUstream,
) -> CUresult {
    call("cuMemcpyHtoDAsync_v2", |driver| copy(driver, Device(to), Host(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoH_v2(to: Address, from: CUdeviceptr, len: usize) -> CUresult {
    call("cuMemcpyDtoH_v2", |driver| copy(driver, Host(to), Device(from), len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoHAsync_v2(
    to: Address,
    from: CUdeviceptr,
    len: usize,
    stream: CUstream,
) -> CUresult {
    call("cuMemcpyDtoHAsync_v2", |driver| copy(driver, Host(to), Device(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoD_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize) -> CUresult {
    call("cuMemcpyDtoD_v2", |driver| copy(driver, Device(to), Device(from), len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(
    to: CUdeviceptr,
    from: CUdeviceptr,
    len: usize,
    stream: CUstream,
) -> CUresult {
    call("cuMemcpyDtoDAsync_v2", |driver| copy(driver, Device(to), Device(from), len, Some(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyPeer(
    to: CUdeviceptr,
    to_context: CUcontext,
    from: CUdeviceptr,
    from_context: CUcontext,
    len: usize,
) -> CUresult {
    call("cuMemcpyPeer", |driver| {
        copy_peer(driver, (to, to_context), (from, from_context), len, None)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyPeerAsync(
    to: CUdeviceptr,
    to_context: CUcontext,
    from: CUdeviceptr,
    from_context: CUcontext,
    len: usize,
    stream: CUstream,
) -> CUresult {
    call("cuMemcpyPeerAsync", |driver| {
        copy_peer(driver, (to, to_context), (from, from_context), len, Some(stream))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8_v2(to: CUdeviceptr, value: u8, len: usize) -> CUresult {
    call("cuMemsetD8_v2", |driver| set(driver, to, value, len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(
    to: CUdeviceptr,
    value: u8,
    len: usize,
    stream: CUstream,
) -> CUresult {
    call("cuMemsetD8Async", |driver| set(driver, to, value, len, Some(stream)))
}

struct Batch {
    to: In<CUdeviceptr>,
    from: In<CUdeviceptr>,
    lens: In<usize>,
    count: usize,
    attributes: In<CUmemcpyAttributes>,
    starts: In<usize>,
    groups: usize,
}

impl Batch {
    /// Each group's first copy and its order of access.
    fn groups(&self) -> Result<Vec<(usize, c_uint)>> {
        let group =
            |index| Ok((self.starts.get(index)?, self.attributes.get(index)?.srcAccessOrder));
        let groups: Vec<_> = (0..self.groups).map(group).collect::<Result<_>>()?;
        let orders = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM..=CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
        let valid = groups.first().is_some_and(|first| first.0 == 0)
            && groups.is_sorted_by(|one, next| one.0 < next.0)
            && groups.iter().all(|(start, order)| *start < self.count && orders.contains(order));
        valid.then_some(groups).ok_or_else(|| {
            refuse!(INVALID_VALUE, "the batch is empty, or its attributes do not cover it in order")
        })
    }

    /// Queues all of the copies or none. They run backwards, since the manual promises no order.
    fn submit(&self, driver: &mut Driver, named: CUstream, failed: Out<usize>) -> Result {
        failed.offer(usize::MAX);
        if named <= CU_STREAM_LEGACY {
            return Err(refuse!(INVALID_VALUE, "a batch cannot use the legacy default stream"));
        }
        let ((stream, own), groups) = (driver.current_stream(named)?, self.groups()?);
        let mut one = |index| {
            let (to, from, len) =
                (self.to.get(index)?, self.from.get(index)?, self.lens.get(index)?);
            if len == 0 {
                return Err(refuse!(INVALID_VALUE, "copy {index} of the batch is empty"));
            }
            let (to, from) = prepare(driver, own.device, Any(to), Any(from), len)?;
            let order = groups[groups.partition_point(|group| group.0 <= index) - 1].1;
            let early = order == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
            Ok(Transfer::Copy { to, from: if early { from.staged() } else { from } })
        };
        let copies = (0..self.count).map(|index| one(index).inspect_err(|_| failed.offer(index)));
        let copies: Vec<_> = copies.collect::<Result<_>>()?;
        copies.into_iter().rev().try_for_each(|copy| driver.submit(stream, Work::Transfer(copy)))
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyBatchAsync(
    to: In<CUdeviceptr>,
    from: In<CUdeviceptr>,
    lens: In<usize>,
    count: usize,
    attributes: In<CUmemcpyAttributes>,
    starts: In<usize>,
    groups: usize,
    failed: Out<usize>,
    stream: CUstream,
) -> CUresult {
    call("cuMemcpyBatchAsync", |driver| {
        Batch { to, from, lens, count, attributes, starts, groups }.submit(driver, stream, failed)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyBatchAsync_v2(
    to: In<CUdeviceptr>,
    from: In<CUdeviceptr>,
    lens: In<usize>,
    count: usize,
    attributes: In<CUmemcpyAttributes>,
    starts: In<usize>,
    groups: usize,
    stream: CUstream,
) -> CUresult {
    call("cuMemcpyBatchAsync_v2", |driver| {
        Batch { to, from, lens, count, attributes, starts, groups }.submit(
            driver,
            stream,
            Out(std::ptr::null_mut()),
        )
    })
}

fn word(
    driver: &mut Driver,
    named: CUstream,
    addr: usize,
    write: bool,
) -> Result<(CUstream, Operand)> {
    let (stream, own) = driver.current_stream(named)?;
    require(addr.is_multiple_of(4), INVALID_VALUE)?;
    Ok((stream, Device(addr).resolve(driver, own.device, 4, write)?))
}

/// With this a test can keep a stream busy, as a long kernel would.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitValue32_v2(
    stream: CUstream,
    addr: CUdeviceptr,
    value: u32,
    flags: c_uint,
) -> CUresult {
    call("cuStreamWaitValue32_v2", |driver| {
        require(
            [CU_STREAM_WAIT_VALUE_GEQ, CU_STREAM_WAIT_VALUE_EQ].contains(&flags),
            NOT_SUPPORTED,
        )?;
        let ((stream, at), exactly) =
            (word(driver, stream, addr, false)?, flags == CU_STREAM_WAIT_VALUE_EQ);
        driver.submit(stream, Work::Transfer(Transfer::Await { at, value, exactly }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWriteValue32_v2(
    stream: CUstream,
    addr: CUdeviceptr,
    value: u32,
    flags: c_uint,
) -> CUresult {
    call("cuStreamWriteValue32_v2", |driver| {
        require(flags <= 1, INVALID_VALUE)?;
        let (stream, to) = word(driver, stream, addr, true)?;
        driver.submit(stream, Work::Transfer(Transfer::Write { to, value }))
    })
}
