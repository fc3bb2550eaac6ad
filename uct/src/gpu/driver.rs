//! What rucx needs of a GPU vendor's driver: its calls, with no cache and no policy.

use std::{
    ffi::CStr,
    os::fd::{BorrowedFd, OwnedFd},
};

use libloading::Library;
use ucs::Result;

use super::{Allocation, DriverInfo, GpuInfo, MemoryKind, Transfer};

/// How a vendor's driver is found.
pub(super) struct Vendor {
    /// The name by which programs load it.
    pub library: &'static CStr,
    /// Files of which one exists if its kernel module runs.
    pub device_files: &'static [&'static str],
    /// The kernel modules that let adapters register its memory by address.
    pub peer_memory_modules: &'static [&'static str],
    pub kinds: &'static [MemoryKind],
    /// What to do if the library is missing.
    pub remedy: &'static str,
    /// Looks up the functions of the library, and calls none.
    pub bind: fn(&Library) -> Result<Box<dyn Driver>>,
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) struct $name(pub usize);
    )*};
}

handles! {
    /// A context, which the application may destroy at any time between its transfers.
    RawContext,
    /// A queue of work in a context.
    Stream,
    /// A point in a stream.
    Event,
    /// A pool of memory.
    Pool,
    /// Which calls a thread may make while a graph is being captured.
    CaptureMode,
}

/// Something that ends with its context, and can be asked about afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Marker {
    pub address: usize,
    pub id: u64,
}

/// Bytes that only the driver reads.
pub(super) type Opaque = [u8; 64];

pub(super) type Uuid = [u8; 16];

/// What another process needs to map an allocation.
pub(super) struct Sharing {
    /// Names an ordinary allocation, or a pool or a mapping that is shared over a fabric. Without
    /// it, the importer needs a [descriptor](Driver::descriptor).
    pub handle: Option<Opaque>,
    /// The pool of a pooled allocation, and its place there.
    pub pooled: Option<(Pool, Opaque)>,
}

/// Another process's pool or physical memory.
#[derive(Clone, Copy)]
pub(super) enum Shared<'a> {
    Descriptor(BorrowedFd<'a>),
    Fabric(&'a Opaque),
}

/// A loaded driver. What releases something cannot fail, since nothing could be done about it.
///
/// # Safety
/// Each `unsafe` method needs handles and addresses that this driver has given, and that neither
/// their release nor the end of their context has made void. All but those for contexts, and those
/// that ask or wait for an event, need that context to be the thread's current one.
#[allow(clippy::missing_safety_doc, reason = "the trait states it once for all")]
pub(super) trait Driver: Send + Sync {
    fn info(&self) -> Result<DriverInfo>;
    /// Initialises the driver, which starts no context.
    fn init(&self) -> Result<()>;
    fn device_count(&self) -> Result<u32>;
    fn device(&self, device: u32) -> Result<GpuInfo>;
    fn uuid(&self, device: u32) -> Result<Uuid>;
    /// Whether `device` can map the memory of `peer`.
    fn reaches(&self, device: u32, peer: u32) -> bool;
    /// Whether processors may touch managed memory while `device` runs a kernel.
    fn shares_managed(&self, device: u32) -> bool;

    /// The allocation at `address`, or `None` on the host. It needs no context.
    fn query(&self, address: usize) -> Result<Option<Allocation>>;

    /// The calling thread's context.
    fn current(&self) -> Result<Option<RawContext>>;
    /// The device of that context, if it is alive.
    fn current_device(&self) -> Result<u32>;
    /// Starts the context that all libraries share on a device, or keeps it alive.
    fn retain_primary(&self, device: u32) -> Result<RawContext>;
    unsafe fn release_primary(&self, device: u32);
    unsafe fn push(&self, context: RawContext) -> Result<()>;
    unsafe fn pop(&self);
    /// Lets the thread make any call without spoiling a graph that is being captured. It returns
    /// what to [`restore`](Self::restore).
    fn relax(&self) -> Option<CaptureMode>;
    fn restore(&self, mode: CaptureMode);
    /// Makes the application's synchronous copies end before they return, in the whole context if
    /// the driver can. Our streams and an adapter would otherwise overtake them.
    unsafe fn order_context(&self);
    /// The same for one allocation.
    unsafe fn order_allocation(&self, allocation: &Allocation);
    unsafe fn mark(&self) -> Result<Marker>;
    /// Whether the context that made `marker` is alive.
    fn is_marked(&self, marker: Marker) -> bool;
    unsafe fn unmark(&self, marker: Marker);

    unsafe fn allocate(&self, kind: MemoryKind, len: usize) -> Result<usize>;
    /// Also closes what [`open_pooled`](Self::open_pooled) has opened.
    unsafe fn free(&self, address: usize);
    unsafe fn pin(&self, address: usize, len: usize) -> Result<()>;
    unsafe fn unpin(&self, address: usize);

    /// A stream that does not wait for the default one.
    unsafe fn create_stream(&self) -> Result<Stream>;
    unsafe fn destroy_stream(&self, stream: Stream);
    unsafe fn zero(&self, stream: Stream, address: usize, len: usize) -> Result<()>;
    /// Queues independent copies. After an error, some of them may be under way.
    unsafe fn copy(&self, stream: Stream, transfers: &[Transfer]) -> Result<()>;
    unsafe fn wait_for_stream(&self, stream: Stream) -> Result<()>;
    unsafe fn create_event(&self) -> Result<Event>;
    unsafe fn destroy_event(&self, event: Event);
    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()>;
    unsafe fn has_happened(&self, event: Event) -> Result<bool>;
    unsafe fn wait_for_event(&self, event: Event) -> Result<()>;

    /// It holds nothing afterwards. The error says why this memory cannot be shared.
    unsafe fn share(&self, allocation: &Allocation) -> Result<Sharing>;
    /// A new descriptor for an allocation's pool, or for its physical memory.
    unsafe fn descriptor(&self, allocation: &Allocation) -> Result<OwnedFd>;
    /// Each of the calls that open memory fails unless it has `len` bytes.
    unsafe fn open_ordinary(&self, handle: &Opaque, len: usize) -> Result<usize>;
    unsafe fn close_ordinary(&self, address: usize);
    unsafe fn open_pool(&self, shared: Shared<'_>, device: u32) -> Result<Pool>;
    unsafe fn close_pool(&self, pool: Pool);
    unsafe fn open_pooled(&self, pool: Pool, place: &Opaque, len: usize) -> Result<usize>;
    unsafe fn open_virtual(&self, shared: Shared<'_>, len: usize, device: u32) -> Result<usize>;
    unsafe fn close_virtual(&self, address: usize, len: usize);

    /// A dma-buf for whole pages on `device`.
    unsafe fn dmabuf(&self, device: u32, address: usize, len: usize) -> Result<OwnedFd>;
}
