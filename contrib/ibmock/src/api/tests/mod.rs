//! Tests of what Soft-RoCE cannot vouch for: EFA, faults, complaints and processes. They use the C entry points.
//!
//! The library's state is per process, so each test runs itself again in a child with its own settings.

mod counts;
mod efa;
mod faults;
mod gpu;
mod misuse;
mod model;
mod order;
mod processes;
mod profiles;
mod rig;

use std::io::Read;
use std::process::{Command, Stdio};

/// Runs `body` under a profile and faults. It must draw one complaint for each of `complaints`, with those words, and no more.
fn isolated(profile: &str, faults: &str, complaints: &[&str], body: impl FnOnce()) {
    let case = format!("{profile} {faults}");
    if let Ok(wanted) = std::env::var("IBMOCK_TEST_CASE") {
        if wanted == case {
            nix::unistd::alarm::set(120);
            body();
            assert_eq!(super::control::ibmock_misuse_count(), complaints.len() as u64);
            eprintln!("finished");
        }
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .envs([
            ("IBMOCK_TEST_CASE", &*case),
            ("IBMOCK_PROFILE", profile),
            ("IBMOCK_FAULTS", faults),
        ])
        .env_remove("IBMOCK_MISUSE")
        .env_remove("IBMOCK_DIR")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = String::new();
    child.stderr.take().unwrap().read_to_string(&mut output).unwrap();
    assert!(child.wait().unwrap().success() && output.contains("finished"), "{case}:\n{output}");
    let heard: Vec<_> = output.lines().filter(|line| line.starts_with("ibmock: misuse:")).collect();
    assert!(
        heard.len() == complaints.len()
            && heard.iter().zip(complaints).all(|(line, words)| line.contains(words)),
        "{output}"
    );
}

#[test]
fn the_versioned_library_exports_every_entry_point() {
    let sources = [
        include_str!("../control.rs"),
        include_str!("../cq.rs"),
        include_str!("../device.rs"),
        include_str!("../domain.rs"),
        include_str!("../efa.rs"),
        include_str!("../events.rs"),
        include_str!("../model.rs"),
        include_str!("../names.rs"),
        include_str!("../qp.rs"),
    ];
    let exported: Vec<_> = include_str!("../../../exports.txt").split_whitespace().collect();
    let items = sources.iter().flat_map(|source| source.split("#[unsafe(no_mangle)]\npub").skip(1));
    let names: Vec<_> =
        items.map(|item| item.split('(').next().unwrap().rsplit(' ').next().unwrap()).collect();
    assert!(names.len() > 50);
    assert_eq!(names.into_iter().find(|name| !exported.contains(name)), None);
}
