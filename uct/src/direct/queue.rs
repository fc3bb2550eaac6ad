//! One datagram queue pair with its completion queue: the raw form of the direct path.
//!
//! It builds work requests and nothing else. Its user counts the free slots, and keeps buffers in
//! place until they complete.
#![allow(unsafe_code)]

use std::{collections::HashMap, ffi::c_int, fmt, io, ptr, sync::Arc, task::Poll};

use ucs::{Error, Result, Status};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U32},
};

use crate::verbs::{self, Ah, Cq, Events, Neighbours, Port, PortAddress, Qp, Scarce, sys};

/// The most completions in one poll, and receives in one post.
pub(crate) const BATCH: usize = 16;
/// The most sends that share a doorbell.
const BURST: usize = 64;
/// What precedes a received UD packet, with a route header or without.
pub(crate) const UD_PREFIX: usize = 40;
/// Larger inline sends would grow every entry of the send queue, for no gain.
const INLINE: [u32; 3] = [128, 96, 64];
/// Few, as libfabric has it: a device that retries holds up other traffic to the same host.
const RNR_RETRIES: u8 = 3;

/// What a queue is for. Only queues of one kind can talk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    /// Unreliable datagrams.
    Ud,
    /// Reliable datagrams, which a receiver without a buffer bounces.
    Srd,
    /// Reliable datagrams, which wait for a buffer.
    Direct,
}

/// How peers find a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Address {
    service: u8,
    port: PortAddress,
    number: U32,
    /// Random, so that the device drops packets for an earlier queue of the same number, and those
    /// of anyone who lacks this address.
    qkey: U32,
    max_message: U16,
}

impl Address {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::read_from_bytes(bytes).map_err(|_| {
            let (len, right) = (bytes.len(), size_of::<Self>());
            Error::new(Status::InvalidParam, format!("the address has {len} bytes, not {right}"))
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, QP {:#x}", self.port, self.number.get())
    }
}

/// One queue's hold on an address handle, which other queues may share.
struct Handle(Arc<Ah>);

/// A peer's queue, as a send names it.
#[derive(Clone)]
pub(crate) struct Destination {
    target: sys::UdTarget,
    _ah: Option<Arc<Handle>>,
}

impl Destination {
    /// Stands for a peer whose neighbour lookup has not ended. No send may name it.
    pub fn unresolved() -> Self {
        Self { target: sys::UdTarget::default(), _ah: None }
    }
}

// SAFETY: the only pointer is that of the handle, which any thread may use.
unsafe impl Send for Destination {}

/// What a device can do with one service. A size is 0 where it lacks the operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub message: usize,
    pub read: usize,
    pub write: usize,
}

impl Sizes {
    pub fn of(port: &Port, service: Service) -> Result<Self> {
        if service == Service::Ud {
            return Ok(Self { message: port.address.mtu(), read: 0, write: 0 });
        }
        let efa = port.hca.efa.ok_or_else(|| {
            Error::new(Status::Unsupported, format!("{} is no EFA, and so has no SRD", port.name))
        })?;
        let rdma = |bit| if efa.device_caps & bit != 0 { efa.max_rdma_size as usize } else { 0 };
        Ok(Self {
            message: port.attr.max_msg_sz.min(u16::MAX.into()) as usize,
            read: rdma(sys::EFADV_DEVICE_ATTR_CAPS_RDMA_READ),
            write: rdma(sys::EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
        })
    }
}

/// The direction of an RDMA operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rdma {
    Read,
    Write,
}

impl Rdma {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "RDMA read",
            Self::Write => "RDMA write",
        }
    }
}

#[derive(Clone, Copy)]
struct Request {
    wr: sys::SendWr,
    sge: sys::Sge,
}

impl Request {
    #[inline(always)]
    fn fill(&mut self, to: &Destination, data: sys::Sge, flags: u32, id: u64) {
        self.wr.wr.ud = to.target;
        self.sge = data;
        (self.wr.wr_id, self.wr.send_flags) = (id, flags);
        self.wr.sg_list = &raw mut self.sge;
    }
}

/// A datagram queue pair, ready to send. Once it is dropped, the device touches no buffer.
pub(crate) struct Queue {
    qp: Qp,
    lone: Request,
    batch: Box<[Request; BURST]>,
    batched: usize,
    extended: Option<ptr::NonNull<sys::QpEx>>,
    /// A handle stays for as long as a send may name it.
    handles: HashMap<PortAddress, Arc<Handle>>,
    /// Those that lead from an earlier address of the port.
    former_handles: Vec<Arc<Handle>>,
    neighbours: Neighbours,
    pub cq: Cq,
    pub events: Events,
    pub port: Arc<Port>,
    pub address: Address,
    pub sizes: Sizes,
    /// The most bytes of an inline send.
    pub inline: usize,
    /// How many sends and RDMA operations, and how many receives, may be outstanding.
    pub sends: usize,
    pub receives: usize,
    service: Service,
}

// SAFETY: the pointers are to its own parts, or are stale and set again before use.
unsafe impl Send for Queue {}

impl Queue {
    /// A queue with that many slots, or as many as the device allows.
    pub fn new(port: &Arc<Port>, service: Service, sends: usize, receives: usize) -> Result<Self> {
        let (hca, sizes) = (&port.hca, Sizes::of(port, service)?);
        // EFA takes no more than the power of two below what it reports.
        let most = 1 << hca.attr.max_qp_wr.min(hca.attr.max_cqe / 2).max(1).ilog2();
        let (sends, receives) = (sends.min(most), receives.min(most));
        let events = Events::new(port)?;
        let port = &Arc::clone(&events.port);
        let cq = Cq::new(&events, sends + receives)?;
        let create = |max_inline_data| {
            let (max_send_wr, max_recv_wr) = (sends as u32, receives as u32);
            let (max_send_sge, max_recv_sge) = (1, 1);
            let cap = sys::QpCap {
                max_send_wr,
                max_recv_wr,
                max_send_sge,
                max_recv_sge,
                max_inline_data,
            };
            if service == Service::Ud {
                return Qp::new(&events, sys::QPT_UD, &cq, None, cap);
            }
            let read = if sizes.read > 0 { sys::QP_EX_WITH_RDMA_READ } else { 0 };
            let write = if sizes.write > 0 { sys::QP_EX_WITH_RDMA_WRITE } else { 0 };
            Qp::new_srd(&events, &cq, cap, sys::QP_EX_WITH_SEND | read | write)
        };
        // Only EFA states its inline limit; the others refuse what is over it.
        let qp = match hca.efa {
            Some(efa) => create(efa.inline_buf_size.into()),
            None => verbs::with_most_inline(&INLINE, create).map(|(_, qp)| qp),
        };
        let kind = if service == Service::Ud { "UD" } else { "SRD" };
        let qp = qp.map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL | libc::EOPNOTSUPP | libc::ENOSYS) => {
                let cause = format!("{} refuses {kind} queue pairs: {error}", port.name);
                Error::new(Status::Unsupported, cause).with_remedy("use another transport on it")
            }
            _ => verbs::exhausted(hca, Scarce::QueuePair(sends + receives / 4), error),
        })?;
        let address = Address {
            service: service as u8,
            port: port.address,
            number: qp.number.into(),
            // Keys with the top bit are privileged.
            qkey: (ucs::random::<u32>()? >> 1).into(),
            max_message: (sizes.message as u16).into(),
        };
        let wr = sys::SendWr { num_sge: 1, opcode: sys::WR_SEND, ..Default::default() };
        let lone = Request { wr, sge: sys::Sge::default() };
        let queue = Self {
            extended: (service != Service::Ud).then(|| qp.extended()).flatten(),
            inline: qp.cap.max_inline_data as usize,
            qp,
            lone,
            batch: Box::new([lone; _]),
            batched: 0,
            handles: HashMap::new(),
            former_handles: Vec::new(),
            neighbours: Neighbours::default(),
            cq,
            events,
            port: Arc::clone(port),
            address,
            sizes,
            sends,
            receives,
            service,
        };
        queue.start()?;
        Ok(queue)
    }

    /// Makes a new or stopped queue ready to send.
    pub fn start(&self) -> Result<()> {
        let attr = sys::QpAttr {
            pkey_index: self.port.pkey_index,
            port_num: self.port.number,
            qkey: self.address.qkey.get(),
            rnr_retry: RNR_RETRIES,
            ..Default::default()
        };
        [
            (sys::QPS_INIT, sys::QP_PKEY_INDEX | sys::QP_PORT | sys::QP_QKEY),
            (sys::QPS_RTR, 0),
            (sys::QPS_RTS, sys::QP_SQ_PSN | if self.bounces() { sys::QP_RNR_RETRY } else { 0 }),
        ]
        .into_iter()
        .try_for_each(|(state, mask)| self.qp.modify(state, attr, mask))
        .map_err(|error| Error::os(format_args!("start a queue pair on {}", self.port.name), error))
    }

    /// Whether the device reports a receiver that has no buffer, instead of waiting for one.
    pub fn bounces(&self) -> bool {
        let caps = self.port.hca.efa.map_or(0, |efa| efa.device_caps);
        self.service == Service::Srd && caps & sys::EFADV_DEVICE_ATTR_CAPS_RNR_RETRY != 0
    }

    /// As [`Events::follow_port`]. After a move, peers get new address handles.
    pub fn follow_port(&mut self) -> Option<Error> {
        let moved = self.events.follow_port()?;
        (self.port, self.address.port) = (self.events.port.clone(), self.events.port.address);
        self.former_handles.extend(self.handles.drain().map(|(_, ah)| ah));
        Some(moved)
    }

    /// Takes every buffer back from the device. What was outstanding need not complete.
    pub fn stop(&mut self) {
        const RESET: u32 = 0;
        self.batched = 0;
        let _a_lost_device_touches_nothing = self.qp.modify(RESET, sys::QpAttr::default(), 0);
    }

    /// How far away `peer` is, or why it cannot be reached.
    pub fn reach(&self, peer: &Address) -> Result<u8> {
        if peer.service != self.address.service {
            return Err(Error::new(Status::InvalidParam, "the address is of another transport"));
        }
        let distance = self.port.reach(&peer.port)?;
        let (name, ours, theirs) = (&self.port.name, self.sizes.message, peer.max_message.get());
        if ours != usize::from(theirs) {
            let cause = format!("{name} has packets of {ours} bytes, and the peer of {theirs}");
            return Err(
                Error::new(Status::Unreachable, cause).with_remedy("give both links one MTU")
            );
        }
        Ok(distance)
    }

    /// The way to `peer`. Holding it also lets that peer aim RDMA at us. Only on RoCE can it be
    /// `None`, while a neighbour lookup goes on.
    pub fn destination(&mut self, peer: &Address) -> Result<Option<Destination>> {
        self.reach(peer)?;
        let ah = match self.handles.get(&peer.port) {
            Some(ah) => Arc::clone(ah),
            None => match self.neighbours.handle(&self.events, &peer.port) {
                Poll::Ready(ah) => Arc::new(Handle(ah?)),
                Poll::Pending => return Ok(None),
            },
        };
        self.handles.insert(peer.port, Arc::clone(&ah));
        let (remote_qpn, remote_qkey) = (peer.number.get(), peer.qkey.get());
        Ok(Some(Destination {
            target: sys::UdTarget { ah: ah.0.as_ptr(), remote_qpn, remote_qkey },
            _ah: Some(ah),
        }))
    }

    /// Releases the address handles that no [`Destination`] holds.
    ///
    /// # Safety
    /// No send or RDMA operation is outstanding.
    pub unsafe fn release_handles(&mut self) {
        self.handles.retain(|_, ah| Arc::strong_count(ah) > 1);
        self.former_handles.retain(|ah| Arc::strong_count(ah) > 1);
    }

    /// Posts a send, and returns 0 or an `errno`.
    ///
    /// # Safety
    /// `to` comes from this queue. `data` is readable, and unless it is inline it stays in place
    /// and registered until the send completes.
    #[inline(always)]
    pub unsafe fn send(&mut self, to: &Destination, data: sys::Sge, flags: u32, id: u64) -> c_int {
        self.lone.fill(to, data, flags, id);
        // SAFETY: the request is whole, and the caller vouches for what it names.
        unsafe { self.qp.post_send(&raw mut self.lone.wr) }
    }

    /// Like [`send`](Self::send), but the post may wait for [`ring`](Self::ring).
    ///
    /// # Safety
    /// As for `send`, and inline data stays in place until the post.
    #[inline(always)]
    pub unsafe fn queue(&mut self, to: &Destination, data: sys::Sge, flags: u32, id: u64) -> c_int {
        self.batch[self.batched % BURST].fill(to, data, flags, id);
        self.batched += 1;
        if self.batched == BURST { self.ring() } else { 0 }
    }

    /// Posts the queued sends with one doorbell, and returns 0 or an `errno`.
    pub fn ring(&mut self) -> c_int {
        let mut list = ptr::null_mut();
        for request in self.batch[..std::mem::take(&mut self.batched)].iter_mut().rev() {
            (request.wr.next, request.wr.sg_list) = (list, &raw mut request.sge);
            list = &raw mut request.wr;
        }
        // SAFETY: the requests are whole, and the callers of `queue` vouched for what they name.
        if list.is_null() { 0 } else { unsafe { self.qp.post_send(list) } }
    }

    /// Posts a signalled RDMA operation on the peer's bytes at `(rkey, address)`, and returns 0 or
    /// an `errno`.
    ///
    /// # Safety
    /// [`sizes`](Self::sizes) allows it, and `to` comes from this queue. `local` stays in place and
    /// registered until the operation completes.
    #[inline]
    pub unsafe fn rdma(
        &mut self,
        direction: Rdma,
        to: &Destination,
        local: sys::Sge,
        (rkey, address): (u32, u64),
        id: u64,
    ) -> c_int {
        let Some(qp) = self.extended.map(ptr::NonNull::as_ptr) else { return libc::EOPNOTSUPP };
        // SAFETY: these are the queue pair's own builders, called in the order of ibv_wr_post(3).
        unsafe {
            let build =
                if direction == Rdma::Read { (*qp).wr_rdma_read } else { (*qp).wr_rdma_write };
            let (Some(start), Some(build), Some(set_sge), Some(set_peer), Some(complete)) =
                ((*qp).wr_start, build, (*qp).wr_set_sge, (*qp).wr_set_ud_addr, (*qp).wr_complete)
            else {
                return libc::EOPNOTSUPP;
            };
            start(qp);
            ((*qp).wr_id, (*qp).wr_flags) = (id, sys::SEND_SIGNALED);
            build(qp, rkey, address);
            set_sge(qp, local.lkey, local.addr, local.length);
            set_peer(qp, to.target.ah, to.target.remote_qpn, to.target.remote_qkey);
            complete(qp)
        }
    }

    /// Posts a list of receives, and returns 0 or an `errno`.
    ///
    /// # Safety
    /// The list is well formed, and its buffers are the device's until they complete.
    #[inline(always)]
    pub unsafe fn receive(&mut self, list: *mut sys::RecvWr) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { self.qp.post_recv(list) }
    }

    /// The error of a post that returned `errno`.
    #[cold]
    pub fn refusal(&self, errno: c_int) -> Error {
        let error = io::Error::from_raw_os_error(errno.abs());
        Error::new(Status::Io, format!("{} refused a work request: {error}", self.port.name))
            .with_remedy(verbs::DRIVER_LOG)
    }
}
