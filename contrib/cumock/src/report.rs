//! Complaints of misuse.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

static COUNT: AtomicU64 = AtomicU64::new(0);

/// A caller in a loop could fill the disk otherwise.
const MAX_LINES: u64 = 100;

/// Prints one line in one write, so that processes sharing a pipe do not interleave.
pub fn print(kind: &str, text: std::fmt::Arguments<'_>) {
    let line = format!("cumock: {kind}: {text} (pid {})\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

#[cold]
pub fn complain(text: std::fmt::Arguments<'_>) {
    if COUNT.fetch_add(1, Ordering::Relaxed) < MAX_LINES {
        print("misuse", format_args!("{}: {text}", crate::thread::CALL.get()));
    }
    if std::env::var_os("CUMOCK_MISUSE").is_some_and(|action| action == "abort") {
        std::process::abort();
    }
}

pub fn count() -> u64 {
    COUNT.load(Ordering::Relaxed)
}

/// Reports something that no correct CUDA program does.
macro_rules! misuse {
    ($($text:tt)*) => { $crate::report::complain(format_args!($($text)*)) };
}

/// Reports misuse, and evaluates to the code that the call fails with.
macro_rules! refuse {
    ($code:ident, $($text:tt)*) => {{
        $crate::report::misuse!($($text)*);
        $crate::error::$code
    }};
}

pub(crate) use {misuse, refuse};
