//! Memory that peers can reach, keys to theirs, registrations for transfers, and the pool for
//! unexpected messages.

mod cache;
mod key;
mod mapping;
mod pool;
mod unmaps;

pub(crate) use cache::{Cache, register};
pub use key::RemoteKey;
pub use mapping::Mapping;
pub(crate) use mapping::{RegionId, Regions};
pub(crate) use pool::{Block, Pool};
pub(crate) use unmaps::are_reported as unmaps_are_reported;
pub use unmaps::{trust_unmap_reports, unmapped};
