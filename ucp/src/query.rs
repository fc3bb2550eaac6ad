//! What a worker and its endpoints can tell about themselves.

use std::{fmt, net::SocketAddr};

use ucs::Error;
pub use wireup::Role;

use crate::memory::Resource;

/// A worker's interfaces and counters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// A random number that names it.
    pub id: u64,
    /// The resources on which it has an interface.
    pub resources: Vec<Resource>,
    /// Connections that are up or being made.
    pub connections: usize,
    /// Tagged messages that no receive has matched yet.
    pub unexpected_messages: usize,
    /// Bytes that count against `UCX_MAX_UNEXPECTED`: payloads, and a record for each message.
    pub unexpected_bytes: usize,
    /// Packets that its interfaces have had to send again.
    pub retransmits: u64,
}

/// Where an endpoint stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum EndpointState {
    /// Wireup is under way. Operations wait in order.
    Connecting,
    /// It carries data.
    Ready,
    /// It has failed for good.
    Failed(Error),
}

/// An endpoint's state, lanes, protocols and counters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointInfo {
    /// Where it stands.
    pub state: EndpointState,
    /// The peer's host and process.
    pub peer: String,
    /// One entry for each role of each lane. While connecting, the lanes being tried.
    pub lanes: Vec<LaneInfo>,
    /// The protocol of a contiguous tagged message by size, in rising order from 0.
    pub protocols: Vec<ProtocolRange>,
    /// The same from one GPU's memory to another's, as long as the memory allows it. Empty if
    /// `UCX_TLS` rules that out.
    pub gpu_protocols: Vec<ProtocolRange>,
    /// Each candidate that is not a lane, with the reason.
    pub rejected: Vec<String>,
    /// Traffic with the peer, over all endpoints to it.
    pub counters: Counters,
    /// The local and remote socket addresses, if a listener introduced the two.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
}

/// One role of one lane.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneInfo {
    /// What it is used for.
    pub role: Role,
    /// Its transport, such as `tcp`.
    pub transport: String,
    /// Its local device, such as `eth0`.
    pub device: String,
}

/// How a message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// In one short frame.
    Short,
    /// Copied into one frame.
    Eager,
    /// Copied into several frames.
    Fragmented,
    /// In frames sent straight from the user's buffer.
    EagerZeroCopy,
    /// Announced by an RTS, and then copied in a pipeline.
    RendezvousCopy,
    /// Announced by an RTS, and then read by the receiver.
    RendezvousGet,
    /// Announced by an RTS, and then written by the sender.
    RendezvousPut,
    /// Copied from the GPU to the host, sent in frames, and copied to the peer's GPU.
    EagerStaged,
    /// Announced by an RTS, and then passed through pinned memory on both hosts, in a pipeline.
    RendezvousStaged,
    /// Announced by an RTS, and then copied from GPU to GPU by a receiver on the same host.
    RendezvousIpc,
    /// Announced by an RTS, and then read from GPU to GPU by the receiver's adapter.
    RendezvousGpuDirect,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Short => "eager short",
            Self::Eager => "eager copy",
            Self::Fragmented => "eager fragmented copy",
            Self::EagerZeroCopy => "eager zero-copy",
            Self::RendezvousCopy => "rendezvous pipelined copy",
            Self::RendezvousGet => "rendezvous zero-copy read",
            Self::RendezvousPut => "rendezvous zero-copy write",
            Self::EagerStaged => "eager, staged on the host (cuda_copy)",
            Self::RendezvousStaged => "rendezvous, staged in pinned memory (cuda_copy)",
            Self::RendezvousIpc => "rendezvous, GPU to GPU (cuda_ipc)",
            Self::RendezvousGpuDirect => "rendezvous zero-copy read, straight from the adapter",
        })
    }
}

/// The protocol from one size up to the start of the next range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProtocolRange {
    /// The smallest size in bytes.
    pub from: usize,
    /// The protocol.
    pub protocol: Protocol,
}

/// Tagged and active messages, and their payload bytes together with those of streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages that have started to leave.
    pub messages_sent: u64,
    /// Messages that have started to arrive.
    pub messages_received: u64,
    /// The bytes of the former.
    pub bytes_sent: u64,
    /// The bytes of the latter.
    pub bytes_received: u64,
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sent {} messages ({} bytes), ", self.messages_sent, self.bytes_sent)?;
        write!(f, "received {} ({} bytes)", self.messages_received, self.bytes_received)
    }
}
