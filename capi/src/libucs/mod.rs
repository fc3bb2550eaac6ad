//! The services of `libucs` and `libucm` that programs use beside UCP. Layouts are UCX 1.22's.

mod absent;
mod allocation;
mod log;
pub mod names;
mod text;
mod unmaps;

pub use log::publish_log_level;
