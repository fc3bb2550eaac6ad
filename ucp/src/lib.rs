//! The protocol layer of rucx: tags, active messages, RMA, atomics and streams.

mod context;
mod engine;
mod memory;
mod query;
pub mod raw;

pub use context::{Config, Context, Resource};
pub use query::{
    Counters, EndpointInfo, EndpointState, LaneInfo, Protocol, ProtocolRange, Role, WorkerInfo,
};
pub use ucs::{Error, Result, Settings, Status};
