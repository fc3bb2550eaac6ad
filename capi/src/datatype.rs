//! Datatypes. A generic one is packed and unpacked piece by piece, within the program's own calls.
#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    slice,
};

use ucp::{
    Context, MemoryKind,
    raw::{Packer, Source, Span, SpanMut, Target, Unpacker, gpu::Pieces},
};
use ucs::Result;

use crate::{
    abi::*,
    place::{self, Hints},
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

/// An operation's use of a generic datatype, which the program may destroy meanwhile.
pub struct State {
    generic: Generic,
    state: *mut c_void,
    /// The first failure of `unpack`.
    status: ucs_status_t,
}

/// The operation's request holds it, and the engine points to it until the operation ends.
pub type Started = Option<NonNull<State>>;

/// Ends the use of a datatype, for an operation that has ended with `status`. Gives its final status.
///
/// # Safety
/// The engine has let go of it, and this is its last use.
pub unsafe fn finish(started: NonNull<State>, status: ucs_status_t) -> ucs_status_t {
    // SAFETY: `Generic::start` made it from a box, with a state from the program.
    unsafe {
        let it = Box::from_raw(started.as_ptr());
        (it.generic.finish)(it.state);
        if status == UCS_OK { it.status } else { status }
    }
}

impl Packer for State {
    fn pack(&mut self, offset: usize, room: &mut [u8]) -> Result<usize> {
        // SAFETY: the state came from `start_pack`.
        Ok(unsafe { (self.generic.pack)(self.state, offset, room.as_mut_ptr().cast(), room.len()) })
    }
}

impl Unpacker for State {
    fn unpack(&mut self, offset: usize, data: Span<'_>) {
        if self.status == UCS_OK {
            // SAFETY: the state came from `start_unpack`.
            self.status = unsafe {
                (self.generic.unpack)(self.state, offset, data.as_ptr().cast(), data.len())
            };
        }
    }
}

impl Generic {
    /// Gives the packed size too.
    ///
    /// # Safety
    /// The state has just come from one of its `start_` functions.
    unsafe fn start(self, state: *mut c_void) -> (NonNull<State>, usize) {
        let started = Box::leak(Box::new(State { generic: self, state, status: UCS_OK }));
        // SAFETY: passed on from the caller.
        (started.into(), unsafe { (self.packed_size)(state) })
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
#[inline]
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
        UCP_DATATYPE_SGL => Err(invalid("only a put or a get takes the SGL datatype")
            .with_remedy("use ucp_dt_make_iov() for a message")),
        class => Err(unsupported(&format!("datatypes of class {class}"))),
    }
}

/// An operation's buffer, once it is known which memory it lies in.
pub struct Buffer<'a> {
    start: *mut c_void,
    count: usize,
    layout: Layout<'a>,
    /// All its bytes, if any are on a GPU.
    pieces: Option<Pieces>,
}

impl Buffer<'_> {
    /// A generic datatype's buffer is not looked at: only the program's own functions touch it.
    #[inline]
    pub unsafe fn find(
        datatype: ucp_datatype_t,
        (start, count): (*const c_void, usize),
        hints: Hints,
    ) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let layout = unsafe { layout(datatype, start, count) }?;
        let is_host = |it: &ucp_dt_iov_t| place::is_surely_host(it.buffer, hints.memory_type);
        let pieces = match layout {
            Layout::Contiguous(len) => hints.on_gpu(start, len)?,
            Layout::List(list) if !list.iter().all(is_host) => {
                let mut pieces = Pieces::with_capacity(list.len());
                list.iter().try_for_each(|it| hints.locate(it.buffer, it.length, &mut pieces))?;
                (place::kind_in(&pieces) != MemoryKind::Host).then_some(pieces)
            }
            _ => None,
        };
        Ok(Self { start: start.cast_mut(), count, layout, pieces })
    }

    pub fn kind(&self) -> MemoryKind {
        self.pieces.as_deref().map_or(MemoryKind::Host, place::kind_in)
    }

    /// Its length, if its datatype is contiguous.
    pub fn contiguous(&self) -> Option<usize> {
        if let Layout::Contiguous(len) = self.layout { Some(len) } else { None }
    }

    #[inline]
    pub unsafe fn source(self, context: &Context) -> Result<(Source, Started)> {
        let Self { start, count, layout, pieces } = self;
        // SAFETY: the buffers stay until the operation completes, and the request keeps the state.
        Ok(unsafe {
            let span = |start: *mut c_void, len| Span::from_raw(start.cast(), len);
            match (pieces, layout) {
                (Some(pieces), _) => (Source::pieces(context, pieces)?, None),
                (_, Layout::Contiguous(len)) => (Source::span(span(start, len)), None),
                (_, Layout::List(list)) => {
                    (Source::list(list.iter().map(|it| span(it.buffer, it.length)).collect()), None)
                }
                (_, Layout::Generic(generic)) => {
                    let (state, len) =
                        generic.start((generic.start_pack)(generic.context, start, count));
                    (Source::generic(state, len), Some(state))
                }
            }
        })
    }

    #[inline]
    pub unsafe fn target(self, context: &Context) -> Result<(Target, Started)> {
        let Self { start, count, layout, pieces } = self;
        // SAFETY: as in `source`.
        Ok(unsafe {
            let span = |start: *mut c_void, len| SpanMut::from_raw(start.cast(), len);
            match (pieces, layout) {
                (Some(pieces), _) => (Target::pieces(context, pieces)?, None),
                (_, Layout::Contiguous(len)) => (Target::span(span(start, len)), None),
                (_, Layout::List(list)) => {
                    (Target::list(list.iter().map(|it| span(it.buffer, it.length)).collect()), None)
                }
                (_, Layout::Generic(generic)) => {
                    let (state, len) =
                        generic.start((generic.start_unpack)(generic.context, start, count));
                    (Target::generic(state, len), Some(state))
                }
            }
        })
    }
}

/// The bytes that a receive into the buffer could take.
pub unsafe fn room(
    context: &Context,
    datatype: ucp_datatype_t,
    buffer: (*const c_void, usize),
) -> Result<usize> {
    // SAFETY: passed on from the caller. The target is not used, so its memory does not matter.
    unsafe {
        let (target, started) = Buffer::find(datatype, buffer, Hints::HOST)?.target(context)?;
        if let Some(started) = started {
            finish(started, UCS_ERR_CANCELED);
        }
        Ok(target.capacity())
    }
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
            Layout::List(list) => {
                list.iter().map(|piece| piece.length).fold(0, usize::saturating_add)
            }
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
