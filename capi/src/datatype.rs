//! Datatypes. A generic one is packed whole before its send is posted, and unpacked whole when
//! its receive is reported, so its functions never run inside the engine.
#![allow(unsafe_code)]

use std::{ptr, slice};

use ucp::raw::{Source, Span, SpanMut, Target};
use ucs::Result;

use crate::{
    abi::*,
    convert::no_memory,
    status::{call, invalid, required, unsupported},
};

/// Contiguous bytes.
pub const BYTES: ucp_datatype_t = 1 << UCP_DATATYPE_SHIFT;

/// Its alignment leaves the low bits of its address for the class.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Generic {
    context: *mut c_void,
    start_pack: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void,
    start_unpack: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void,
    packed_size: unsafe extern "C" fn(*mut c_void) -> usize,
    pack: unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> usize,
    unpack: unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> ucs_status_t,
    finish: unsafe extern "C" fn(*mut c_void),
}

/// A receive into a generic datatype, which the program may destroy meanwhile.
pub struct Unpack {
    generic: Generic,
    state: *mut c_void,
}

impl Unpack {
    /// Unpacks what a receive that ended with `status` got, and gives its final status.
    pub fn finish(self, bytes: &[u8], status: ucs_status_t) -> ucs_status_t {
        let mut unpacked = UCS_OK;
        // SAFETY: the state came from `start_unpack`, and this is its only use.
        unsafe {
            if !bytes.is_empty() {
                unpacked = (self.generic.unpack)(self.state, 0, bytes.as_ptr().cast(), bytes.len());
            }
            (self.generic.finish)(self.state);
        }
        if status == UCS_OK { unpacked } else { status }
    }
}

impl Generic {
    /// # Safety
    /// The buffer keeps the contract.
    unsafe fn packed(self, buffer: *const c_void, count: usize) -> Result<Vec<u8>> {
        // SAFETY: `pack` fills as many of the reserved bytes as it says.
        unsafe {
            let state = (self.start_pack)(self.context, buffer, count);
            let (len, mut bytes) = ((self.packed_size)(state), Vec::<u8>::new());
            let mut result = bytes.try_reserve_exact(len).map_err(|_| no_memory(len));
            while result.is_ok() && bytes.len() < len {
                let (offset, room) = (bytes.len(), len - bytes.len());
                match (self.pack)(state, offset, bytes.as_mut_ptr().add(offset).cast(), room) {
                    more if (1..=room).contains(&more) => bytes.set_len(offset + more),
                    more => {
                        result = Err(invalid(format!(
                            "a generic datatype packed {more} bytes when asked for its last {room}"
                        )))
                    }
                }
            }
            (self.finish)(state);
            result.map(|()| bytes)
        }
    }
}

enum Layout<'a> {
    Contiguous(usize),
    List(&'a [ucp_dt_iov_t]),
    Generic(Generic),
}

fn generic(datatype: ucp_datatype_t) -> Option<*mut Generic> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
        .then(|| ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize))
}

/// The size in bytes of `count` elements, if they are contiguous.
#[inline(always)]
pub fn contiguous(datatype: ucp_datatype_t, count: usize) -> Option<usize> {
    if datatype & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_CONTIG {
        return None;
    }
    count.checked_mul((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

/// # Safety
/// The arguments keep the contract, here and in the functions below.
unsafe fn layout<'a>(
    datatype: ucp_datatype_t,
    buffer: *const c_void,
    count: usize,
) -> Result<Layout<'a>> {
    if let Some(generic) = generic(datatype) {
        // SAFETY: `ucp_dt_create_generic` made it.
        return Ok(Layout::Generic(unsafe { *generic }));
    }
    match datatype & UCP_DATATYPE_CLASS_MASK {
        UCP_DATATYPE_CONTIG => (contiguous(datatype, count).map(Layout::Contiguous))
            .ok_or_else(|| invalid(format!("{count} elements do not fit in memory"))),
        UCP_DATATYPE_IOV if count == 0 => Ok(Layout::List(&[])),
        UCP_DATATYPE_IOV => {
            // SAFETY: the buffer of such a datatype is its list.
            Ok(Layout::List(unsafe { slice::from_raw_parts(buffer.cast(), count) }))
        }
        class => Err(unsupported(&format!("datatypes of class {class}"))),
    }
}

#[inline(always)]
pub unsafe fn source(
    datatype: ucp_datatype_t,
    buffer: *const c_void,
    count: usize,
) -> Result<Source> {
    // SAFETY: the buffers stay until the operation completes.
    unsafe {
        match contiguous(datatype, count) {
            Some(len) => Ok(Source::span(Span::from_raw(buffer.cast(), len))),
            None => any_source(layout(datatype, buffer, count)?, buffer, count),
        }
    }
}

unsafe fn any_source(layout: Layout<'_>, buffer: *const c_void, count: usize) -> Result<Source> {
    // SAFETY: as in `source`.
    Ok(unsafe {
        match layout {
            Layout::Contiguous(len) => Source::span(Span::from_raw(buffer.cast(), len)),
            Layout::List(list) => Source::list(
                list.iter().map(|it| Span::from_raw(it.buffer.cast(), it.length)).collect(),
            ),
            Layout::Generic(generic) => Source::owned(generic.packed(buffer, count)?),
        }
    })
}

/// The room for a receive, its size in bytes, and what is left to do afterwards.
pub type Room = (Target, usize, Option<Box<Unpack>>);

#[inline(always)]
pub unsafe fn target(datatype: ucp_datatype_t, buffer: *mut c_void, count: usize) -> Result<Room> {
    // SAFETY: the buffers are ours until the operation completes.
    unsafe {
        match contiguous(datatype, count) {
            Some(len) => Ok((Target::span(SpanMut::from_raw(buffer.cast(), len)), len, None)),
            None => Ok(any_target(layout(datatype, buffer, count)?, buffer, count)),
        }
    }
}

unsafe fn any_target(layout: Layout<'_>, buffer: *mut c_void, count: usize) -> Room {
    // SAFETY: as in `target`.
    unsafe {
        match layout {
            Layout::Contiguous(len) => {
                (Target::span(SpanMut::from_raw(buffer.cast(), len)), len, None)
            }
            Layout::List(list) => {
                let pieces = list.iter().map(|it| SpanMut::from_raw(it.buffer.cast(), it.length));
                (Target::list(pieces.collect()), total(list), None)
            }
            Layout::Generic(generic) => {
                let state = (generic.start_unpack)(generic.context, buffer, count);
                let len = (generic.packed_size)(state);
                (Target::staged(len), len, Some(Box::new(Unpack { generic, state })))
            }
        }
    }
}

/// The bytes that a receive into the buffer could take.
pub unsafe fn room(datatype: ucp_datatype_t, buffer: *mut c_void, count: usize) -> Result<usize> {
    // SAFETY: as in `target`.
    let (_, len, unpack) = unsafe { target(datatype, buffer, count)? };
    unpack.map(|unpack| unpack.finish(&[], UCS_ERR_CANCELED));
    Ok(len)
}

fn total(list: &[ucp_dt_iov_t]) -> usize {
    list.iter().map(|piece| piece.length).fold(0, usize::saturating_add)
}

/// Makes a generic datatype from a copy of `ops`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    let complete = |ops: ucp_generic_dt_ops_t| {
        Some(Generic {
            context,
            start_pack: ops.start_pack?,
            start_unpack: ops.start_unpack?,
            packed_size: ops.packed_size?,
            pack: ops.pack?,
            unpack: ops.unpack?,
            finish: ops.finish?,
        })
    };
    // SAFETY: by the contract.
    call("ucp_dt_create_generic", || unsafe {
        let generic = complete(*ops).ok_or_else(|| invalid("one of the six functions is NULL"))?;
        let address = Box::into_raw(Box::new(generic)).expose_provenance();
        datatype_p.write(address as u64 | UCP_DATATYPE_GENERIC);
        Ok(())
    })
}

/// Frees a datatype of any class. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    // SAFETY: `ucp_dt_create_generic` made it from a box.
    drop(generic(datatype).map(|generic| unsafe { Box::from_raw(generic) }));
}

/// Tells the packed size of `count` elements, by default of one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_dt_query", || unsafe {
        let count = flagged!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let buffer = match flagged!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER) {
            None if contiguous(datatype, 0).is_some() => ptr::null(),
            buffer => required(buffer, "buffer")?,
        };
        let size = match layout(datatype, buffer, count)? {
            Layout::Contiguous(len) => len,
            Layout::List(list) => total(list),
            Layout::Generic(generic) => {
                let state = (generic.start_pack)(generic.context, buffer, count);
                let len = (generic.packed_size)(state);
                (generic.finish)(state);
                len
            }
        };
        answer!(attr.packed_size, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, size);
        Ok(())
    })
}
