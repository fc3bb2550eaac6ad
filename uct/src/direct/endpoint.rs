//! The safe form of the direct path. It owns the registered memory, and so can keep that in place
//! for as long as the device may touch it.
#![allow(unsafe_code)]

use std::{ffi::c_int, ops::Range, os::fd::BorrowedFd, ptr, sync::Arc};

use slab::Slab;
use ucs::{Error, Result, Settings, Span, SpanMut, Status};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use super::queue::{Address, BATCH, Destination, Queue, Rdma, Service};
use crate::{
    Access, Armed, Refused,
    gpu::{self, Gpus, Pieces},
    verbs::{self, Port, Region, sge, sys},
};

const DEPTH: usize = 1024;
/// In the low half of a request's id: the rest indexes `operations`. Otherwise it is an inline
/// send, and the rest is its peer. The high half is the context.
const TRACKED: u32 = 1 << 31;

/// A peer of one [`Endpoint`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(u32);

/// Memory that one [`Endpoint`] has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionId(usize);

/// The key to a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RemoteRegion {
    address: U64,
    len: U64,
    rkey: U32,
}

impl RemoteRegion {
    /// Reads what [`Endpoint::key`] returned at the peer.
    pub fn parse(key: &[u8]) -> Result<Self> {
        Self::read_from_bytes(key).map_err(|_| {
            let (len, right) = (key.len(), size_of::<Self>());
            Error::new(Status::InvalidParam, format!("the key has {len} bytes, not {right}"))
        })
    }
}

/// The limits of an [`Endpoint`]. Sizes are in bytes, and 0 where the device lacks the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// [`Endpoint::send_inline`].
    pub inline: usize,
    /// [`Endpoint::send`].
    pub message: usize,
    /// [`Endpoint::read`].
    pub read: usize,
    /// [`Endpoint::write`].
    pub write: usize,
    /// How many sends, reads and writes may await their completion.
    pub sends: usize,
    /// How many receives may.
    pub receives: usize,
}

/// The end of an operation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The number that the operation was posted with.
    pub context: u32,
    /// The length of a received message, and 0 for anything else. A send or write has reached the
    /// peer's device. An error concerns this operation alone.
    pub result: Result<usize>,
}

struct Peer {
    to: Destination,
    name: Box<str>,
}

struct Registered {
    region: Region,
    start: usize,
    len: usize,
    /// Reached only through raw pointers while it is registered. Empty for GPU memory.
    bytes: Vec<u8>,
    writable: bool,
    operations: usize,
}

#[derive(Clone, Copy)]
enum Action {
    Receive,
    Send(PeerId),
    Rdma(Rdma, PeerId),
}

/// A queue on an EFA device.
///
/// Each operation takes a `context` of the caller's choice, and yields exactly one [`Completion`]
/// with it, in any order. [`Refused::Full`] lasts until a completion has been polled, and
/// [`Refused::Invalid`] means an unknown id, a range outside its region, a region without
/// [`Access::LOCAL_WRITE`] as a target, or a size over the [`Limits`]. A forked child must open its own.
pub struct Endpoint {
    // Dropped first, which stops the device.
    queue: Queue,
    peers: Vec<Peer>,
    free_sends: usize,
    free_receives: usize,
    polled: [sys::Wc; BATCH],
    unread: Range<usize>,
    regions: Slab<Registered>,
    operations: Slab<(Action, RegionId)>,
    /// `None` if the settings forbid GPU memory.
    gpus: Option<Arc<Gpus>>,
}

#[cold]
fn report_broken_queue() {
    let text = "a direct endpoint's completion queue has failed, so its operations will never end; \
                see `dmesg` for the device's fault, and open a new endpoint";
    ucs::log::once(ucs::log::Level::Error, text);
}

impl Endpoint {
    /// Opens the device of a direct [`Offer`](super::Offer).
    pub fn open(device: &str, settings: &Settings) -> Result<Self> {
        let queue = Queue::new(&Port::open(device, settings)?, Service::Direct, DEPTH, DEPTH)?;
        Ok(Self {
            free_sends: queue.sends,
            free_receives: queue.receives,
            queue,
            peers: Vec::new(),
            polled: Default::default(),
            unread: 0..0,
            regions: Slab::new(),
            operations: Slab::new(),
            gpus: (gpu::Allowed::new(settings).copy && settings.ib_gpu_direct_rdma)
                .then(Gpus::shared),
        })
    }

    /// What the device allows.
    pub fn limits(&self) -> Limits {
        let Queue { inline, sizes, sends, receives, .. } = self.queue;
        let (message, read, write) = (sizes.message, sizes.read, sizes.write);
        Limits { inline, message, read, write, sends, receives }
    }

    /// What a peer hands to [`add_peer`](Self::add_peer). Whoever has it can send here.
    pub fn address(&self) -> Vec<u8> {
        self.queue.address.as_bytes().into()
    }

    /// Makes a peer known, with no traffic. `name` is its host and process, for error messages.
    /// Reads and writes work only once each side has added the other.
    pub fn add_peer(&mut self, address: &[u8], name: &str) -> Result<PeerId> {
        let address = Address::parse(address)?;
        let to = self.queue.destination(&address).map_err(|error| error.context(name))?;
        let to = to.expect("EFA looks up no neighbours");
        let id = u32::try_from(self.peers.len()).ok().filter(|id| id & TRACKED == 0);
        let id = id.ok_or_else(|| Error::new(Status::ExceedsLimit, "too many peers"))?;
        self.peers.push(Peer { to, name: format!("{name} ({address})").into() });
        Ok(PeerId(id))
    }

    /// Registers `bytes`, and keeps them until [`deregister`](Self::deregister).
    pub fn register(&mut self, mut bytes: Vec<u8>, access: Access) -> Result<RegionId> {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        self.check_rights(len, access)?;
        // SAFETY: `Registered` drops the region before the bytes, and makes no reference to them.
        let region = unsafe { Region::new(&self.queue.port.hca, start, len, access) }?;
        Ok(self.keep(region, (start, len), bytes, access))
    }

    /// Registers `len` bytes of a GPU's own memory, which the device then reaches by itself. It
    /// fails where the device cannot, since nothing is staged. Such a region has no
    /// [`bytes`](Self::bytes), and [`deregister`](Self::deregister) gives none back.
    ///
    /// # Safety
    /// The memory stays allocated until it is deregistered or the endpoint is dropped, and may be
    /// read and written as `access` allows.
    pub unsafe fn register_gpu(
        &mut self,
        address: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<RegionId> {
        self.check_rights(len, access)?;
        let gpus = self.gpus.as_ref().ok_or_else(|| {
            Error::new(Status::Unsupported, "the settings keep the adapter from GPU memory")
                .with_remedy("allow cuda_copy in UCX_TLS, and leave UCX_IB_GPU_DIRECT_RDMA on")
        })?;
        let mut pieces = Pieces::new();
        gpu::locate(address.addr(), len, &mut pieces)?;
        let allocation = pieces[0].allocation.ok_or_else(|| {
            Error::new(Status::InvalidParam, format!("{address:p} is no address on a GPU"))
                .with_remedy("give host memory to `register`")
        })?;
        // SAFETY: the caller's promise.
        let region = gpus.register_with((address.addr(), len), &allocation, |dmabuf| unsafe {
            Region::on_gpu(&self.queue.port.hca, address, len, dmabuf, access)
        })?;
        Ok(self.keep(region, (address, len), Vec::new(), access))
    }

    fn check_rights(&self, len: usize, access: Access) -> Result<()> {
        let Queue { port, sizes, .. } = &self.queue;
        if len == 0 {
            return Err(Error::new(Status::InvalidParam, "cannot register no bytes"));
        }
        if access.contains(Access::REMOTE_ATOMIC)
            || (access.contains(Access::REMOTE_READ) && sizes.read == 0)
            || (access.contains(Access::REMOTE_WRITE) && sizes.write == 0)
        {
            let cause = format!("{} cannot grant {access:?}", port.name);
            return Err(Error::new(Status::Unsupported, cause)
                .with_remedy("ask only for what its offer provides, or use the full path"));
        }
        Ok(())
    }

    fn keep(
        &mut self,
        region: Region,
        (start, len): (*mut u8, usize),
        bytes: Vec<u8>,
        access: Access,
    ) -> RegionId {
        let writable = access.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let start = start.expose_provenance();
        let registered = Registered { region, start, len, bytes, writable, operations: 0 };
        RegionId(self.regions.insert(registered))
    }

    /// Ends a registration and gives the bytes back. Its id may come to name another region.
    pub fn deregister(&mut self, region: RegionId) -> Result<Vec<u8>> {
        match self.registered(region)?.operations {
            0 => Ok(self.regions.remove(region.0).bytes),
            count => Err(Error::new(Status::Busy, format!("{count} operations use the region"))
                .with_remedy("poll until they have completed, or drop the endpoint")),
        }
    }

    fn registered(&self, region: RegionId) -> Result<&Registered> {
        let unknown = || Error::new(Status::InvalidParam, "the region is not registered here");
        self.regions.get(region.0).ok_or_else(unknown)
    }

    /// What a peer hands to [`RemoteRegion::parse`].
    pub fn key(&self, region: RegionId) -> Result<Vec<u8>> {
        let Registered { region, start, len, .. } = self.registered(region)?;
        let (address, len) = (*start as u64, *len as u64);
        let key =
            RemoteRegion { address: address.into(), len: len.into(), rkey: region.rkey.into() };
        Ok(key.as_bytes().into())
    }

    /// A region's bytes, to copy from; none if it is unknown. The device may be changing them.
    #[inline]
    pub fn bytes(&self, region: RegionId) -> Span<'_> {
        let Some(Registered { bytes, .. }) = self.regions.get(region.0) else { return Span::EMPTY };
        // SAFETY: the bytes stay while `self` is borrowed.
        unsafe { Span::from_raw(bytes.as_ptr(), bytes.len()) }
    }

    /// A region's bytes, to copy to. An operation in flight carries old bytes, new ones or a mix.
    #[inline]
    pub fn bytes_mut(&mut self, region: RegionId) -> SpanMut<'_> {
        match self.regions.get_mut(region.0) {
            // SAFETY: the bytes stay while `self` is borrowed, and there is no reference to them.
            Some(it) => unsafe { SpanMut::from_raw(it.bytes.as_mut_ptr(), it.bytes.len()) },
            None => SpanMut::from(&mut [0_u8; 0][..]),
        }
    }

    /// Sends a copy of a few bytes, which need not be registered.
    #[inline(always)]
    pub fn send_inline(&mut self, peer: PeerId, data: &[u8], context: u32) -> Result<(), Refused> {
        let to = self.peers.get(peer.0 as usize).filter(|_| data.len() <= self.queue.inline);
        let to = &to.ok_or(Refused::Invalid)?.to;
        self.free_sends = self.free_sends.checked_sub(1).ok_or(Refused::Full)?;
        let (data, id) = (sge(data.as_ptr(), data.len(), 0), id(context, peer.0));
        // SAFETY: the data is copied during the call.
        match unsafe { self.queue.send(to, data, sys::SEND_SIGNALED | sys::SEND_INLINE, id) } {
            0 => Ok(()),
            errno => {
                self.free_sends += 1;
                Err(self.refused(errno))
            }
        }
    }

    /// Sends part of a region. The message waits, without limit, for the peer to post a receive.
    #[inline]
    pub fn send(
        &mut self,
        peer: PeerId,
        region: RegionId,
        range: Range<usize>,
        context: u32,
    ) -> Result<(), Refused> {
        self.post(Action::Send(peer), region, range, (0, 0), context)
    }

    /// Takes one message from any peer into part of a region. Receives are used in the order
    /// posted, and a message that does not fit fails.
    #[inline]
    pub fn receive(
        &mut self,
        region: RegionId,
        range: Range<usize>,
        context: u32,
    ) -> Result<(), Refused> {
        self.post(Action::Receive, region, range, (0, 0), context)
    }

    /// Writes part of a region to `offset` in the peer's.
    #[inline]
    pub fn write(
        &mut self,
        peer: PeerId,
        (region, range): (RegionId, Range<usize>),
        (remote, offset): (&RemoteRegion, u64),
        context: u32,
    ) -> Result<(), Refused> {
        let at = locate(remote, offset, range.len())?;
        self.post(Action::Rdma(Rdma::Write, peer), region, range, at, context)
    }

    /// Fills part of a region from `offset` in the peer's.
    #[inline]
    pub fn read(
        &mut self,
        peer: PeerId,
        (region, range): (RegionId, Range<usize>),
        (remote, offset): (&RemoteRegion, u64),
        context: u32,
    ) -> Result<(), Refused> {
        let at = locate(remote, offset, range.len())?;
        self.post(Action::Rdma(Rdma::Read, peer), region, range, at, context)
    }

    #[inline(always)]
    fn post(
        &mut self,
        action: Action,
        region: RegionId,
        range: Range<usize>,
        remote: (u32, u64),
        context: u32,
    ) -> Result<(), Refused> {
        let registered = self.regions.get_mut(region.0).ok_or(Refused::Invalid)?;
        let (sizes, len) = (self.queue.sizes, range.len());
        let (limit, writes, free) = match action {
            Action::Receive => (usize::MAX, true, &mut self.free_receives),
            Action::Send(_) => (sizes.message, false, &mut self.free_sends),
            Action::Rdma(Rdma::Write, _) => (sizes.write, false, &mut self.free_sends),
            Action::Rdma(Rdma::Read, _) => (sizes.read, true, &mut self.free_sends),
        };
        let inside = range.start <= range.end && range.end <= registered.len;
        if !inside || limit == 0 || len > limit || (writes && !registered.writable) {
            return Err(Refused::Invalid);
        }
        let left = free.checked_sub(1).ok_or(Refused::Full)?;
        let start = ptr::with_exposed_provenance(registered.start + range.start);
        let len = if let Action::Receive = action { len.min(sizes.message) } else { len };
        let mut local = sge(start, len, registered.region.lkey);
        let wr_id = id(context, TRACKED | self.operations.vacant_key() as u32);
        let to = |peer: PeerId| self.peers.get(peer.0 as usize).ok_or(Refused::Invalid);
        // SAFETY: the bytes lie within the region, which stays until its operations are polled.
        let errno = unsafe {
            match action {
                Action::Send(peer) => {
                    self.queue.send(&to(peer)?.to, local, sys::SEND_SIGNALED, wr_id)
                }
                Action::Rdma(way, peer) => {
                    self.queue.rdma(way, &to(peer)?.to, local, remote, wr_id)
                }
                Action::Receive => {
                    let (next, sg_list) = (ptr::null_mut(), &raw mut local);
                    self.queue.receive(&mut sys::RecvWr { wr_id, next, sg_list, num_sge: 1 })
                }
            }
        };
        if errno != 0 {
            return Err(self.refused(errno));
        }
        *free = left;
        registered.operations += 1;
        self.operations.insert((action, region));
        Ok(())
    }

    #[cold]
    fn refused(&self, errno: c_int) -> Refused {
        ucs::log!(Error, "{}", self.queue.refusal(errno));
        Refused::Failed
    }

    /// The next completion, if there is one.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        let index = match self.unread.next() {
            Some(index) => index % BATCH,
            None => {
                let count = self.queue.cq.poll(&mut self.polled);
                if count <= 0 {
                    if count < 0 {
                        report_broken_queue();
                    }
                    return None;
                }
                self.unread = 1..count as usize;
                0
            }
        };
        let wc = &self.polled[index];
        let context = (wc.wr_id >> 32) as u32;
        let result = if wc.wr_id as u32 & TRACKED == 0 && wc.status == sys::WC_SUCCESS {
            self.free_sends += 1;
            Ok(0)
        } else {
            self.finish(index)
        };
        Some(Completion { context, result })
    }

    fn finish(&mut self, index: usize) -> Result<usize> {
        let wc = &self.polled[index % BATCH];
        let mut action = Action::Send(PeerId(wc.wr_id as u32));
        if wc.wr_id as u32 & TRACKED != 0 {
            let region;
            (action, region) = self.operations.remove((wc.wr_id as u32 & !TRACKED) as usize);
            self.regions[region.0].operations -= 1;
        }
        let (free, len, operation, peer) = match action {
            Action::Receive => (&mut self.free_receives, wc.byte_len, "receive", None),
            Action::Send(peer) => (&mut self.free_sends, 0, "send", Some(peer)),
            Action::Rdma(way, peer) => (&mut self.free_sends, 0, way.name(), Some(peer)),
        };
        *free += 1;
        if wc.status == sys::WC_SUCCESS {
            return Ok(len as usize);
        }
        let peer = peer.map_or("a peer", |peer| &self.peers[peer.0 as usize].name);
        Err(verbs::failed_completion(&self.queue.port, wc, operation, peer))
    }

    /// The descriptor that [`arm`](Self::arm) is about, if the device has completion events.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.queue.cq.event_fd()
    }

    /// Asks that the next completion make the event descriptor readable.
    pub fn arm(&mut self) -> Armed {
        let armed = if self.queue.cq.arm() { Armed::Yes } else { Armed::Poll };
        if self.unread.is_empty() {
            self.unread = 0..self.queue.cq.poll(&mut self.polled).max(0) as usize;
        }
        if self.unread.is_empty() { armed } else { Armed::Busy }
    }
}

#[inline(always)]
fn id(context: u32, low: u32) -> u64 {
    u64::from(context) << 32 | u64::from(low)
}

#[inline]
fn locate(remote: &RemoteRegion, offset: u64, len: usize) -> Result<(u32, u64), Refused> {
    let room = remote.len.get().checked_sub(offset).filter(|&room| room >= len as u64);
    room.map(|_| (remote.rkey.get(), remote.address.get().wrapping_add(offset)))
        .ok_or(Refused::Invalid)
}
