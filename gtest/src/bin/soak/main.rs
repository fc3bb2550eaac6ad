//! The soak's cases on limits and scale. They run as those of `gtest` do, and `docs/testing.md` is
//! the manual.

#[macro_use]
#[path = "../../harness/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "gtest uses the rest")]
mod harness;

mod cases;

fn main() -> std::process::ExitCode {
    harness::main(cases::SUITES)
}
