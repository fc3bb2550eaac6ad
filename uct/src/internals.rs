//! What the simulator and the fuzzer need of the verbs transports, with no device. Not an API.
#![doc(hidden)]

use ucs::Result;

pub use crate::datagram::link::{Config, Control, Header, Kind, Link, Route, Seq};
use crate::direct::queue::Address;

/// The parsers of verbs addresses. Those of RC join it in `rc::wire`.
pub struct Parsers;

impl Parsers {
    /// Reads the address of a datagram queue, and gives it in words.
    pub fn queue_name(address: &[u8]) -> Result<String> {
        Ok(Address::parse(address)?.to_string())
    }
}
