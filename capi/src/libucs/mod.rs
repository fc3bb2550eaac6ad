//! The services of `libucs` and `libucm` that programs use beside UCP. Layouts are UCX 1.22's.

/// Logs a line. These services may be used before any context has set the log up.
macro_rules! say {
    ($($line:tt)+) => {{
        ucs::log::configure_early();
        ucs::log!($($line)+)
    }};
}

mod allocation;
mod class;
mod config;
mod log;
pub mod names;
mod page_table;
mod pool;
mod profile;
mod system;
mod text;
mod unmaps;

pub use log::publish_log_level;
