//! What the simulator and the fuzzer need of TLS and of the verbs transports, with no device.
//! Not an API.
#![doc(hidden)]

use ucs::Result;

pub use crate::datagram::link::{Config, Control, Header, Kind, Link, Route, Seq};
use crate::direct::queue::Address;
pub use crate::tls::internals::TlsEnd;

/// The parsers of verbs addresses and of exports. Those of RC join it in `rc::wire`.
pub struct Parsers;

impl Parsers {
    /// Reads the address of a datagram queue, and gives it in words.
    pub fn queue_name(address: &[u8]) -> Result<String> {
        Ok(Address::parse(address)?.to_string())
    }

    /// Reads an export of GPU memory, and gives its start and length.
    pub fn export_range(export: &[u8]) -> Result<(u64, u64)> {
        crate::gpu::wire::Record::parse(export).map(|it| (it.start.get(), it.len.get()))
    }
}
