//! The safe API: a skin over [`raw::Worker`](crate::raw::Worker) that owns the buffers, and runs
//! user code (handlers, wakers, destructors) only while it holds no worker state.

mod am;
mod buffer;
mod call;
mod datatype;
mod dial;
mod driver;
mod endpoint;
mod gpu;
mod handle;
#[cfg(feature = "tokio")]
mod io;
mod listener;
mod mode;
mod ranged;
mod ready;
mod region;
mod request;
mod rma;
mod scope;
mod sleep;
mod slots;
mod stop;
mod stream;
mod tag;
mod timer;
mod words;
mod worker;

#[cfg(doctest)]
mod misuse;

pub use am::{Am, AmId, AmMessage};
pub use buffer::{Buf, BufMut, Part};
pub use call::{Call, Method, Payload, Reply};
pub use datatype::{Generic, Iov, Pack, RecvBuf, SendBuf, Unpack};
pub use dial::HostPort;
pub use endpoint::Endpoint;
pub use gpu::{GpuBuf, GpuSpan};
pub use handle::Handle;
#[cfg(feature = "tokio")]
pub use io::Stream;
pub use listener::{ConnectRequest, Listener, Server};
pub use mode::{Fits, Local, Mode, Shared};
pub use ranged::{PackRange, Ranged, UnpackRange};
pub use region::{Region, Rights};
pub use request::{Canceled, Done, Request};
pub use rma::{Atomic, RemoteRegion, Word};
pub use scope::{Lent, Scope};
pub use sleep::Signal;
pub use tag::{Tag, TagInfo, TagMatch, TagMessage, TrySendError};
pub use worker::Worker;
