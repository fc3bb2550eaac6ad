//! The protocol layer of rucx: tags, active messages, RMA, atomics and streams, over shared
//! memory, TCP and RDMA, from safe Rust.
//!
//! ```
//! use ucp::{Context, Tag, Worker};
//!
//! let mut worker = Worker::new(&Context::from_env()?)?;
//! // A peer's address would come from another process. This worker talks to itself.
//! let peer = worker.connect(&worker.address()?)?;
//!
//! let receive = worker.tag_recv(Tag(1), vec![0; 64]);
//! worker.wait(peer.tag_send(Tag(1), "hello")).result?;
//! let (info, buf) = worker.wait(receive).into_result()?;
//! assert_eq!(&buf[..info.len], b"hello");
//! # Ok::<(), ucp::Error>(())
//! ```
//!
//! # The parts
//!
//! - A [`Context`] opens the transports that the `UCX_*` [`Settings`] allow.
//! - A [`Worker`] drives communication and runs handlers, and its [`Handle`]s post operations.
//!   It is [`Local`] to a thread, or [`Shared`].
//! - An [`Endpoint`] leads to another worker, found by its [address](Handle::connect) or through
//!   a [`Listener`]. It carries [tagged messages](Endpoint::tag_send),
//!   [active messages](Endpoint::am_send) and a [byte stream](Endpoint::stream_send).
//! - A [call](Endpoint::call) is a request with its reply, which a [handler](Worker::on_call) gives.
//! - A [`Region`] opens memory to peers, where it is a [`RemoteRegion`] for puts, gets and atomics.
//!
//! # Requests
//!
//! An operation is posted when it is called, so call order is message order. It returns a
//! [`Request`], which owns the buffer until the operation ends and may be dropped or leaked at any
//! point. To use borrowed buffers, open a [`scope`](Worker::scope).
//!
//! Block on a request with [`Worker::wait`], poll it between calls of [`Worker::progress`], or
//! await it while a task [runs](Worker::run) the worker.
//!
//! # Features
//!
//! Both are on by default. `bytes` lets `Bytes` and `BytesMut` be buffers. `tokio` adds
//! `Endpoint::stream` and `Worker::run_on_tokio`, and keeps a worker's drop off a runtime's threads.

// From the bottom up: each uses only those before it. `docs/architecture.md` has their jobs.
mod wire;

mod flow;
mod session;

mod memory;

mod query;

#[doc(hidden)]
pub mod status;

mod request;

mod event;

mod conn;

mod transfer;

mod am;
mod rma;
mod stream;
mod tag;

mod worker;

pub mod raw;

mod api;

pub use api::*;
pub use memory::{Config, Context, Resource};
pub use query::{
    Counters, EndpointInfo, EndpointState, LaneInfo, Protocol, ProtocolRange, Role, WorkerInfo,
};
pub use ucs::{Error, Result, Settings, Status};
pub use uct::gpu::MemoryKind;
