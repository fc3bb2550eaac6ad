//! Tests that the mock is as strict as its manual says. They use the C entry points.
//!
//! The library's state is per process, so each test runs itself again in a child with its own settings.

mod contexts;
mod faults;
mod memory;
mod rig;
mod sharing;
mod streams;

use std::process::{Command, Output};

/// Runs `body` in a child with those variables. Only the parent gets a result.
fn in_child(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    let case = format!("{variables:?}");
    if let Ok(wanted) = std::env::var("CUMOCK_TEST_CASE") {
        if wanted == case {
            nix::unistd::alarm::set(60);
            body();
            std::process::exit(FINISHED);
        }
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("CU")) {
        command.env_remove(name);
    }
    Some(command.env("CUMOCK_TEST_CASE", case).envs(variables.to_vec()).output().unwrap())
}

/// Tells a body that has run from a test that was not found.
const FINISHED: i32 = 42;

/// `body` must draw one complaint for each of `complaints`, with those words, and no more.
fn isolated(variables: &[(&str, &str)], complaints: &[&str], body: impl FnOnce()) {
    let Some(output) = in_child(variables, body) else { return };
    let text = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(FINISHED), "{variables:?}:\n{text}");
    let heard: Vec<_> = text.lines().filter(|line| line.starts_with("cumock: ")).collect();
    assert!(
        heard.len() == complaints.len()
            && heard.iter().zip(complaints).all(|(line, words)| line.contains(words)),
        "{variables:?}:\n{text}"
    );
}
