//! Memory that peers can reach, keys to theirs, and registrations for transfers.

mod cache;
mod heap;
mod key;
mod mapping;
mod unmaps;

pub(crate) use cache::{Cache, register};
pub(crate) use heap::trim_heap;
pub use key::RemoteKey;
pub use mapping::Mapping;
pub(crate) use mapping::{RegionId, Regions};
pub(crate) use unmaps::are_reported as unmaps_are_reported;
pub use unmaps::{trust_unmap_reports, unmapped};
