//! The cases of `docs/faults.md` that take too much time or memory for `gtest`, or need the tools.

pub mod huge;
pub mod pause;
pub mod remap;
pub mod storm;
pub mod tools;
