//! Deterministic simulation: the real protocol, wireup and resend code over simulated transports in
//! virtual time, with delay, loss, cut links, outages,
//! crashes, restarts and damaged frames, held to a model.
//!
//! [`play`] runs a seed. In [`script`], a fuzzer's input makes the choices instead.

mod act;
mod coverage;
mod faults;
mod model;
mod net;
mod pipe;
mod random;
pub mod script;
mod transport;
mod world;

pub use coverage::Counts;
pub use random::Random;
pub use transport::transports;
pub use world::{Mode, Summary, play};
