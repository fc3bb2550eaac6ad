//! Deterministic simulation: the real protocol, wireup and resend code over simulated transports in
//! virtual time, with delay, loss, partitions, crashes, restarts and damaged frames, held to a model.
//!
//! [`play`] runs a seed. In [`script`], a fuzzer's input makes the choices instead.

mod act;
mod model;
mod net;
mod pipe;
mod random;
pub mod script;
mod transport;
mod world;

pub use random::Random;
pub use transport::transports;
pub use world::{Summary, play};
