//! Buffers and datatypes, the context with its open devices, memory that peers can reach, keys to
//! theirs, registrations for transfers, buffers on GPUs, and the pool for unexpected messages.

mod adapter;
mod cache;
mod context;
mod domains;
mod gpu;
mod key;
mod list;
mod mapping;
mod pool;
mod regions;
mod source;
mod target;
mod unmaps;

pub(crate) use cache::{lasting, mapped, register_once};
pub use context::{Config, Context};
pub use domains::Resource;
pub(crate) use domains::Taken;
pub(crate) use gpu::{
    LONGEST_CHUNK, Layout, PeerCopy, Reachable, Reader, Writer, own::while_mapped, registered,
    slot_size,
};
pub use key::RemoteKey;
pub use mapping::Mapping;
pub(crate) use pool::{Block, Pool};
pub(crate) use source::{PIECE, any_part_of};
pub use source::{Packer, Source};
pub(crate) use target::Unpacking;
pub use target::{Target, Unpacker};
pub use unmaps::{are_reported as unmaps_are_reported, distrust_unmap_reports};
pub use unmaps::{trust_unmap_reports, unmapped};

/// A buffer's address and length, and the access that a transfer needs.
pub(crate) type Buffer = (*const u8, usize, uct::Access);
