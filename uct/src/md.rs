//! Transports, their devices, and memory domains.
#![allow(unsafe_code)] // Declarations only.

use std::sync::Arc;

use ucs::{Error, Result, Settings, Status, engine::Seat};

use crate::{Access, Identity, Iface, Medium, Memory, Place, Placement, Rkey, gpu::DmaBuf};

/// A transport.
///
/// # Safety
/// The layers above are safe only if the domains and interfaces that it opens keep their word about
/// memory. An allocation is as long as was asked, and lives as long as its [`Memory`]. No span is
/// used after its token has completed or its interface is dropped, and no registered byte after its
/// registration is dropped.
pub unsafe trait Component: Send + Sync {
    /// Its name in `UCX_TLS`.
    fn name(&self) -> &'static str;

    /// What it runs on.
    fn medium(&self) -> Medium;

    /// Its devices on this host, usable or not. This is cheap, and silent.
    ///
    /// An error says why there are none, such as a missing library.
    fn devices(&self, settings: &Settings) -> Result<Vec<Device>>;

    /// Opens a usable device.
    fn open(&self, device: &str, settings: &Settings) -> Result<Arc<dyn Md>>;
}

/// A device that a transport found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// Its name in `UCX_NET_DEVICES`, such as `eth0` or `mlx5_0:1`.
    pub name: String,
    /// Why it cannot be used, with the remedy.
    pub fault: Option<Error>,
    /// Where it lies in the host, if that matters.
    pub place: Option<Place>,
}

impl Device {
    /// A device, with the reason if it cannot be used.
    pub fn new(name: impl Into<String>, fault: Option<Error>) -> Self {
        Self { name: name.into(), fault, place: None }
    }
}

/// What a memory domain can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MdAttr {
    /// [`Md::register`] works.
    pub registers: bool,
    /// [`Md::allocate`] works, and peers that unpack the key get a [`Window`](crate::Window).
    pub allocates: bool,
    /// Registering pins pages, and zero-copy operations need the [`LocalKey`](crate::LocalKey)
    /// of their local buffer. Otherwise the default key serves for any memory.
    pub pins: bool,
    /// Peers can reach only what a key covers, and only while it is registered. Without this a
    /// domain is fit only for transfers that the target confirms afterwards.
    pub checks_keys: bool,
    /// Its device may be able to reach GPU memory, once that is [registered](crate::gpu::Gpus::register).
    pub reaches_gpus: bool,
    /// Open domains of one process that have the same value take each other's registrations.
    pub adapter: Option<usize>,
    /// Nominal time to register and release a small buffer.
    pub register_ns: u32,
    /// Nominal time that each further MiB adds.
    pub register_ns_per_mib: u32,
}

/// An open device: the scope of registrations, shared by any number of workers and threads.
pub trait Md: Send + Sync {
    /// What it can do.
    fn attr(&self) -> MdAttr;

    /// How many connections to one peer it takes to fill its link.
    fn paths(&self) -> u8 {
        1
    }

    /// Opens an interface for the worker `identity`. Only peers that know it can connect.
    fn open_iface(&self, identity: &Identity) -> Result<Box<dyn Iface>>;

    /// Like [`open_iface`](Self::open_iface), for a worker whose descriptor sets the interface may
    /// join through `seat` instead of making its own. It is not a stable API.
    #[doc(hidden)]
    fn open_seated(&self, identity: &Identity, seat: Seat) -> Result<Box<dyn Iface>> {
        let _ = seat;
        self.open_iface(identity)
    }

    /// Registers `len` bytes at `address`, with `len` above 0. Once the result is dropped, no
    /// peer touches them any more.
    ///
    /// # Safety
    /// The bytes must stay mapped while operations use the registration, and with
    /// [`Access::REMOTE_WRITE`] or [`Access::REMOTE_ATOMIC`] no reference to them may be alive
    /// while a peer holds the key.
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Memory> {
        let _ = (address, len, access);
        Err(Error::new(Status::Unsupported, "this transport registers no memory"))
    }

    /// Registers `len` bytes at a GPU's `address`: from the dma-buf if there is one, and otherwise
    /// as peer memory. Call it through [`Gpus::register`](crate::gpu::Gpus::register).
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn register_gpu(
        &self,
        address: usize,
        len: usize,
        dmabuf: Option<DmaBuf<'_>>,
        access: Access,
    ) -> Result<Memory> {
        let _ = (address, len, dmabuf, access);
        Err(Error::new(Status::Unsupported, "this transport reaches no GPU memory"))
    }

    /// Opens `len` bytes at `address` to [`Iface::put_guarded`] and [`Iface::get_guarded`], in a
    /// domain that does not check keys otherwise. Dropping the result waits for the puts under way,
    /// fails the gets under way, and refuses later ones.
    ///
    /// # Safety
    /// As for [`register`](Self::register) with [`Access::REMOTE_WRITE`].
    unsafe fn guard(&self, address: *mut u8, len: usize) -> Option<Memory> {
        let _ = (address, len);
        None
    }

    /// Allocates `len` zeroed bytes, with `len` above 0, that peers can map. With `at` they lie at
    /// exactly that place.
    fn allocate(&self, len: usize, at: Option<Placement>, access: Access) -> Result<Memory> {
        let _ = (len, at, access);
        Err(Error::new(Status::Unsupported, "this transport allocates no memory"))
    }

    /// Reads a key that the same transport made at a peer, on any of its devices. It needs no
    /// connection, and takes the bytes as untrusted.
    fn unpack(&self, key: &[u8]) -> Result<Rkey> {
        let _ = key;
        Err(Error::new(Status::Unsupported, "this transport has no remote keys"))
    }
}

/// Checks the device name of a transport that runs on memory alone.
pub(crate) fn only_memory(device: &str) -> Result<()> {
    if device == "memory" {
        return Ok(());
    }
    Err(Error::new(Status::NoDevice, format!("this transport has no device {device}"))
        .with_remedy("its only device is `memory`"))
}
