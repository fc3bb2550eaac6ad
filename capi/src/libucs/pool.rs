//! Pools of equal objects, carved from chunks that the program allocates. The program does the locking.
//!
//! ```text
//! chunk:   | Chunk | padding | element | element | ...
//! element: | link | object | padding |
//! ```
//! The link of a free element leads to the next free one, and that of a lent one to its pool.
#![allow(unsafe_code)]

use std::{ffi::CStr, iter, ptr};

use ucs::Result;

use crate::{
    abi::*,
    convert::no_memory,
    status::{call, invalid, ucs_status_string},
};

const LINK: usize = size_of::<Link>();
const UNLIMITED: c_uint = c_uint::MAX;

/// `ucs_mpool_elem_t`.
#[repr(C)]
union Link {
    next: *mut Link,
    pool: *mut Pool,
}

/// `ucs_mpool_chunk_t`. A chunk has only the alignment that its allocator gave it.
#[repr(C)]
struct Chunk {
    next: *mut Chunk,
    elements: *mut Link,
    count: c_uint,
}

/// `ucs_mpool_t`.
#[repr(C)]
struct Pool {
    free: *mut Link,
    data: *mut Data,
}

/// `ucs_mpool_data_t`, which UCC reads. The program's private bytes follow it.
#[repr(C)]
struct Data {
    /// This and `align_offset` count the link.
    element_size: usize,
    alignment: usize,
    align_offset: usize,
    grow_factor: f64,
    max_chunk_size: usize,
    per_chunk: c_uint,
    /// How many more elements may be made.
    quota: c_uint,
    /// Whether a failure to grow must not be logged.
    is_malloc_safe: c_int,
    unused: *mut c_void,
    chunks: *mut Chunk,
    ops: *const Ops,
    name: *mut c_char,
}

/// The start of `ucs_mpool_ops_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Ops {
    allocate: Option<unsafe extern "C" fn(*mut Pool, *mut usize, *mut *mut Chunk) -> ucs_status_t>,
    release: Option<unsafe extern "C" fn(*mut Pool, *mut Chunk)>,
    init: Option<unsafe extern "C" fn(*mut Pool, *mut c_void, *mut Chunk)>,
    cleanup: Option<unsafe extern "C" fn(*mut Pool, *mut c_void)>,
}

/// `ucs_mpool_params_t`.
#[repr(C)]
struct Params {
    private_size: usize,
    object_size: usize,
    align_offset: usize,
    alignment: usize,
    is_malloc_safe: c_int,
    per_chunk: c_uint,
    max_chunk_size: usize,
    max_objects: c_uint,
    grow_factor: f64,
    ops: Option<&'static Ops>,
    name: *const c_char,
}

impl Params {
    fn check(&self) -> Result<()> {
        let least = self
            .object_size
            .checked_add(LINK)
            .and_then(|it| it.checked_next_multiple_of(self.alignment));
        let least =
            least.and_then(|it| it.checked_add(self.alignment)?.checked_add(size_of::<Chunk>()));
        let rules = [
            (self.object_size != 0, "elem_size must not be 0"),
            (self.align_offset <= self.object_size, "align_offset must not exceed elem_size"),
            (self.alignment.is_power_of_two(), "alignment must be a power of two"),
            (
                (1..=self.max_objects).contains(&self.per_chunk),
                "elems_per_chunk must be from 1 to max_elems",
            ),
            (self.grow_factor >= 1.0, "grow_factor must be at least 1"),
            (
                self.ops.is_some_and(|it| it.allocate.is_some() && it.release.is_some()),
                "ops must have chunk_alloc and chunk_release",
            ),
            (
                least.is_some_and(|it| it <= self.max_chunk_size),
                "max_chunk_size must hold one element",
            ),
            (!self.name.is_null(), "name must not be NULL"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(invalid(rule)))
    }
}

impl Data {
    fn stride(&self) -> usize {
        self.element_size.next_multiple_of(self.alignment)
    }

    fn next_chunk_size(&self) -> usize {
        let elements = self.stride().saturating_mul(self.per_chunk.min(self.quota) as usize);
        elements.saturating_add(size_of::<Chunk>() + self.alignment).min(self.max_chunk_size)
    }

    fn name(&self) -> impl std::fmt::Display {
        // SAFETY: `ucs_mpool_init` has copied it.
        unsafe { CStr::from_ptr(self.name) }.to_string_lossy()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_mpool_params_reset(params: *mut Params) {
    let defaults = Params {
        private_size: 0,
        object_size: 0,
        align_offset: 0,
        alignment: 64,
        is_malloc_safe: 0,
        per_chunk: 128,
        max_chunk_size: 128 << 20,
        max_objects: UNLIMITED,
        grow_factor: 1.0,
        ops: None,
        name: c"".as_ptr(),
    };
    // SAFETY: by the contract.
    unsafe { params.write(defaults) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_mpool_init(params: &Params, pool: *mut Pool) -> ucs_status_t {
    // SAFETY: by the contract, and the allocation has room for `Data`.
    call("ucs_mpool_init", || unsafe {
        params.check()?;
        let size = params.private_size.saturating_add(size_of::<Data>());
        let (data, name) = (libc::malloc(size).cast::<Data>(), libc::strdup(params.name));
        if data.is_null() || name.is_null() {
            libc::free(data.cast());
            libc::free(name.cast());
            return Err(no_memory(size));
        }
        data.write(Data {
            element_size: LINK + params.object_size,
            alignment: params.alignment,
            align_offset: LINK + params.align_offset,
            grow_factor: params.grow_factor,
            max_chunk_size: params.max_chunk_size,
            per_chunk: params.per_chunk,
            quota: params.max_objects,
            is_malloc_safe: params.is_malloc_safe,
            unused: ptr::null_mut(),
            chunks: ptr::null_mut(),
            ops: params.ops.map_or(ptr::null(), ptr::from_ref),
            name,
        });
        pool.write(Pool { free: ptr::null_mut(), data });
        Ok(())
    })
}

/// Adds a chunk, unless the quota is spent or there is no memory.
///
/// # Safety
/// The pool is live. Callbacks may look at it, so nothing of it is borrowed across them.
#[cold]
unsafe fn grow(pool: *mut Pool) {
    // SAFETY: passed on from the caller. Only as many elements are made as fit in the chunk.
    unsafe {
        let (data, ops) = ((*pool).data, *(*(*pool).data).ops);
        let Some(allocate) = ops.allocate.filter(|_| (*data).quota != 0) else { return };
        let (mut size, mut chunk) = ((*data).next_chunk_size(), ptr::null_mut());
        let status = allocate(pool, &mut size, &mut chunk);
        if status != UCS_OK {
            if (*data).is_malloc_safe == 0 {
                let cause = CStr::from_ptr(ucs_status_string(status)).to_string_lossy();
                say!(Error, "the pool {} cannot grow by {size} bytes: {cause}", (*data).name());
            }
            return;
        }
        let aligned_part = chunk.addr() + size_of::<Chunk>() + (*data).align_offset;
        let start = size_of::<Chunk>() + aligned_part.wrapping_neg() % (*data).alignment;
        let stride = (*data).stride();
        let count = (size.saturating_sub(start) / stride).min((*data).quota as usize) as c_uint;
        let elements = chunk.byte_add(start).cast::<Link>();
        chunk.write_unaligned(Chunk { next: (*data).chunks, elements, count });
        (*data).chunks = chunk;
        if (*data).quota != UNLIMITED {
            (*data).quota -= count;
        }
        let grown = f64::from((*data).per_chunk.min(count)) * (*data).grow_factor;
        (*data).per_chunk = (grown.round() as c_uint).max(1);
        for link in (0..count as usize).map(|index| elements.byte_add(index * stride)) {
            if let Some(init) = ops.init {
                init(pool, link.add(1).cast(), chunk);
            }
            push(pool, link);
        }
    }
}

/// # Safety
/// The element belongs to the pool, and is not free.
unsafe fn push(pool: *mut Pool, link: *mut Link) {
    // SAFETY: passed on from the caller.
    unsafe {
        link.write_unaligned(Link { next: (*pool).free });
        (*pool).free = link;
    }
}

/// Lends the object that was returned last, or gives NULL if there is none and the pool cannot grow.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_mpool_get(pool: *mut Pool) -> *mut c_void {
    // SAFETY: by the contract.
    unsafe {
        if (*pool).free.is_null() {
            grow(pool);
        }
        let link = (*pool).free;
        if link.is_null() {
            return ptr::null_mut();
        }
        (*pool).free = link.read_unaligned().next;
        link.write_unaligned(Link { pool });
        link.add(1).cast()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_mpool_put(object: *mut Link) {
    // SAFETY: by the contract, a pool has lent it.
    unsafe { push(object.sub(1).read_unaligned().pool, object.sub(1)) }
}

/// Destroys the free objects, and releases every chunk.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_mpool_cleanup(pool: *mut Pool, check_leaks: c_int) {
    // SAFETY: by the contract. A chunk's successor is read before the chunk is released.
    unsafe {
        let (data, ops) = ((*pool).data, *(*(*pool).data).ops);
        let chunks = || {
            let some = |chunk: *mut Chunk| (!chunk.is_null()).then_some(chunk);
            iter::successors(some((*data).chunks), move |chunk| some(chunk.read_unaligned().next))
        };
        let mut lent: usize = chunks().map(|chunk| chunk.read_unaligned().count as usize).sum();
        while !(*pool).free.is_null() {
            let object = ucs_mpool_get(pool);
            ops.cleanup.inspect(|cleanup| cleanup(pool, object));
            lent = lent.saturating_sub(1);
        }
        if check_leaks != 0 && lent != 0 {
            say!(Warn, "the program did not return {lent} objects to its pool {}", (*data).name());
        }
        for chunk in chunks().collect::<Vec<_>>() {
            ops.release.inspect(|release| release(pool, chunk));
        }
        libc::free((*data).name.cast());
        libc::free(data.cast());
    }
}

/// Allocates a chunk. The name permits reserved huge pages, and rucx leaves those to the program.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_mpool_hugetlb_malloc(
    _pool: *mut Pool,
    size: *mut usize,
    chunk: *mut *mut c_void,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        chunk.write(libc::malloc(*size));
        if (*chunk).is_null() { UCS_ERR_NO_MEMORY } else { UCS_OK }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_mpool_hugetlb_free(_pool: *mut Pool, chunk: *mut c_void) {
    // SAFETY: by the contract.
    unsafe { libc::free(chunk) }
}
