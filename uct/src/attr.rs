//! What an interface can do, up to which sizes, and at what cost.

use std::{ops::RangeInclusive, path::PathBuf};

use crate::Refused;

bitflags::bitflags! {
    /// Capabilities of an interface. Each operation flag stands for the [`Iface`](crate::Iface)
    /// method of that name.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Caps: u32 {
        /// `am_short`.
        const AM_SHORT = 1 << 0;
        /// `am_bcopy`.
        const AM_BCOPY = 1 << 1;
        /// `am_zcopy`.
        const AM_ZCOPY = 1 << 2;
        /// `put_short`.
        const PUT_SHORT = 1 << 3;
        /// `put_bcopy`.
        const PUT_BCOPY = 1 << 4;
        /// `put_zcopy`.
        const PUT_ZCOPY = 1 << 5;
        /// `get_bcopy`.
        const GET_BCOPY = 1 << 6;
        /// `get_zcopy`.
        const GET_ZCOPY = 1 << 7;
        /// `atomic`: every operation, in both widths.
        const ATOMIC_ALL = 1 << 8;
        /// `atomic`: at least 64-bit add and compare-and-swap.
        const ATOMIC_BASIC = 1 << 9;
        /// Its atomics are also atomic against those of the target's processors.
        const ATOMIC_CPU = 1 << 10;
        /// `connect`: an interface address is enough to connect.
        const CONNECT_TO_IFACE = 1 << 11;
        /// `create_ep` and `connect_ep`: both sides must first swap endpoint addresses.
        const CONNECT_TO_EP = 1 << 12;
        /// Messages are delivered in the owner's progress calls.
        const CB_SYNC = 1 << 13;
        /// Connections and messages are also served while the owner makes no call.
        const CB_ASYNC = 1 << 14;
        /// After `arm`, an arrival makes the event descriptor readable.
        const EVENT_RECV = 1 << 15;
        /// After `arm`, so does a completion, or room on an endpoint that was full.
        const EVENT_SEND = 1 << 16;
        /// A put is in the target's memory before a later message on its endpoint is delivered.
        const PUT_THEN_AM = 1 << 17;
        /// Puts, gets and atomics on one endpoint take effect in the order posted.
        const RMA_ORDERED = 1 << 18;
        /// Sends between `cork` and `uncork` share one system call or doorbell.
        const BATCH = 1 << 19;
        /// `fence`. Even without one, a put takes effect before any later put, get or atomic.
        const FENCE = 1 << 24;
        /// `sever` and `writes_in_doubt` count, and the completion of a `put_zcopy` proves its arrival.
        const SEVER = 1 << 25;
    }
}

impl Caps {
    /// What a transport has if the target's processors, or this one's, do its one-sided operations.
    pub(crate) const CPU_RMA: Self = Self::of([
        Self::PUT_SHORT,
        Self::PUT_BCOPY,
        Self::PUT_ZCOPY,
        Self::GET_BCOPY,
        Self::GET_ZCOPY,
        Self::ATOMIC_ALL,
        Self::ATOMIC_BASIC,
        Self::ATOMIC_CPU,
        Self::PUT_THEN_AM,
        Self::RMA_ORDERED,
    ]);

    /// The union of `list`, for a constant.
    pub(crate) const fn of<const N: usize>(list: [Self; N]) -> Self {
        let (mut all, mut index) = (Self::empty(), 0);
        while index < N {
            (all, index) = (all.union(list[index]), index + 1);
        }
        all
    }
}

/// What a transport runs on, from most to least preferred.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Medium {
    /// The worker's own memory.
    Loopback,
    /// The memory of one host.
    Memory,
    /// An RDMA device.
    Rdma,
    /// The kernel's network stack.
    #[default]
    Socket,
}

/// The largest size in bytes of each operation, or 0 without it. A message that one interface
/// sends is accepted by any interface that it can reach, whatever that one's limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Payload of `am_short`, not counting its 8-byte header.
    pub am_short: usize,
    /// `am_bcopy`; at least 512 on an interface that has it.
    pub am_bcopy: usize,
    /// Header and payload of `am_zcopy`. The header may have 64 bytes.
    pub am_zcopy: usize,
    /// `put_short`.
    pub put_short: usize,
    /// `put_bcopy`.
    pub put_bcopy: usize,
    /// `put_zcopy`.
    pub put_zcopy: usize,
    /// `get_bcopy`.
    pub get_bcopy: usize,
    /// `get_zcopy`.
    pub get_zcopy: usize,
}

impl Limits {
    /// The largest size that a buffer can have.
    pub(crate) const ANY: usize = isize::MAX as usize;

    /// No messages, and puts and gets of any size.
    pub(crate) const DIRECT: Self = Self {
        am_short: 0,
        am_bcopy: 0,
        am_zcopy: 0,
        put_short: Self::ANY,
        put_bcopy: Self::ANY,
        put_zcopy: Self::ANY,
        get_bcopy: Self::ANY,
        get_zcopy: Self::ANY,
    };

    /// The longest length within `wanted` that `limit` allows.
    #[inline]
    pub(crate) fn longest(wanted: RangeInclusive<usize>, limit: usize) -> Result<usize, Refused> {
        let len = limit.min(*wanted.end());
        if len >= *wanted.start() { Ok(len) } else { Err(Refused::Invalid) }
    }
}

/// Nominal figures, by which lanes are ranked and protocols chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// One-way time of a short message.
    pub latency_ns: u32,
    /// Processor time of one operation at the sender.
    pub overhead_ns: u32,
    /// Rate of a long transfer.
    pub bandwidth_mib_s: u32,
}

impl Cost {
    /// A cost from its three figures.
    pub const fn new(latency_ns: u32, overhead_ns: u32, bandwidth_mib_s: u32) -> Self {
        Self { latency_ns, overhead_ns, bandwidth_mib_s }
    }
}

/// An interface's place on its network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attachment {
    /// Its addresses, as the network's own tools write them.
    pub address: String,
    /// The largest packet of its link in bytes, or 0 if that is not known.
    pub mtu: usize,
    /// The RDMA adapter behind it, if there is one.
    pub adapter: Option<Adapter>,
}

/// An RDMA adapter's port, and how rucx uses it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adapter {
    /// The adapter's directory in sysfs.
    pub sysfs: PathBuf,
    /// The number of the port.
    pub port: u8,
    /// Its vendor's id and the part's, as verbs reports them.
    pub part: (u32, u32),
    /// The version of its firmware.
    pub firmware: String,
    /// The file from which libibverbs was loaded.
    pub library: Option<PathBuf>,
    /// The file that holds its provider.
    pub provider: Option<PathBuf>,
    /// The version of RoCE, if that is what it speaks.
    pub roce: Option<u8>,
    /// The slot of the GID that rucx uses.
    pub gid_index: u8,
    /// The port's MTU in bytes, before any setting.
    pub active_mtu: usize,
    /// The largest that it could have.
    pub max_mtu: usize,
    /// The traffic class that rucx asks for.
    pub traffic_class: u8,
    /// The service level that rucx asks for.
    pub service_level: u8,
}

impl Attachment {
    /// A place from its two parts.
    pub fn new(address: impl std::fmt::Display, mtu: usize) -> Self {
        Self { address: address.to_string(), mtu, adapter: None }
    }
}

/// Everything that the layers above know about an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IfaceAttr {
    /// What it runs on.
    pub medium: Medium,
    /// What it can do.
    pub caps: Caps,
    /// Up to which sizes.
    pub limits: Limits,
    /// At what cost.
    pub cost: Cost,
}
