//! Services shared by every layer of rucx: errors, settings, logging, byte spans, descriptors,
//! and the engine lock with the async thread that borrows it.
//!
//! The errors, settings, spans, [`Fd`] and [`engine::Armed`] are a stable interface. The rest
//! serves rucx's own crates.

mod copier;
mod copy;
pub mod engine;
mod error;
mod fd;
pub mod fork;
pub mod log;
pub mod mailbox;
mod per_process;
mod poll;
mod random;
pub mod settings;
mod span;
mod table;
mod time;

#[doc(hidden)]
pub use copier::Copier;
#[doc(hidden)]
pub use copy::zen_family;
pub use error::{Error, Result, Status};
pub use fd::Fd;
pub use per_process::PerProcess;
pub use poll::{Doorbell, Interest, Poller, Ready};
pub use random::random;
pub use settings::Settings;
pub use span::{Span, SpanMut};
pub use table::{Key, Table};
pub use time::{Clock, Timer};
