//! `-m`, on the mock GPU driver, whose device memory faults if the processor touches it.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::json;

use crate::command::{RUCX, batch, json, serve, start};

/// The variable that makes a command find the mock.
fn mock(test: &str) -> String {
    let library = Path::new(RUCX).with_file_name("libcumock.so");
    assert!(library.exists(), "the mock is missing; run `cargo build --workspace`");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cumock-{test}"));
    let _usually_absent = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    symlink(library, folder.join("libcuda.so.1")).unwrap();
    format!("LD_LIBRARY_PATH={}", folder.display())
}

const TESTS: [&str; 15] = [
    "tag_lat",
    "tag_bw",
    "tag_sync_lat",
    "tag_sync_bw -U",
    "tag_bw -D iov,iov -s 3,0,9000 -i 10K",
    "ucp_am_lat",
    "ucp_am_bw -H 8",
    "ucp_am_bw -y -M multi -T 2",
    "stream_lat",
    "stream_bw",
    "stream_bw -r recv_data",
    "ucp_put_lat",
    "ucp_put_bw",
    "ucp_put_bw -o",
    "ucp_get",
];

fn every_test(name: &str, words: &str, memory: [&str; 2]) {
    let file = batch(name, TESTS.map(|test| format!("it -t {test}")));
    let flags = format!("{words} -m {} --sizes 1,100K -n 6 -w 1 {file}", memory.join(","));
    let results = json(&format!("{} {flags}", mock(name)));
    assert_eq!(results.len(), 2 * TESTS.len() - 1);
    assert!(results.iter().all(|it| it["memory"] == json!(memory)), "{results:#?}");
}

#[test]
fn every_test_verifies_between_gpus() {
    every_test("gpu-ipc", "UCX_TLS=posix,cuda --local --verify", ["cuda", "cuda"]);
    every_test("gpu-unverified", "UCX_TLS=self,cuda -l", ["cuda", "cuda"]);
}

#[test]
fn every_test_verifies_between_kinds_of_memory() {
    every_test("gpu-to-host", "UCX_TLS=tcp --local --verify", ["cuda", "host"]);
    every_test("gpu-from-host", "UCX_TLS=posix --local --verify", ["host", "cuda-managed"]);
}

#[test]
fn the_bytes_really_cross_between_the_gpus() {
    let (mock, stats) = (mock("counted"), crate::command::scratch("gpu-stats"));
    let (server, port) = serve(&format!("{mock} CUMOCK_STATS={}", stats.display()));
    let client = format!("{mock} 127.0.0.1 -p {port} -t tag_bw -s 1M -n 10 -w 0 -m CUDA -X");
    let out = start(&client).wait().succeeds();
    assert!(out.last().unwrap().contains("cuda_ipc"), "{out:#?}");
    assert!(server.wait().succeeds().iter().any(|line| line.contains("Recv memory:  cuda ")));
    let stats = fs::read_to_string(stats).unwrap();
    assert!(
        stats.lines().any(|it| it.contains("bytes_ipc") && it.ends_with("10485760")),
        "{stats}"
    );
}

#[test]
fn what_cannot_work_says_why() {
    let mock = mock("refusals");
    start(&format!("{mock} UCX_TLS=posix --local -t ucp_fadd -m cuda")).wait().fails(1, "atomic");
    assert_eq!(json(&format!("{mock} -l -t ucp_fadd -m cuda,host -n 9 -w 1 --verify")).len(), 1);
    start(&format!("{mock} UCX_TLS=^cuda -l -t tag_lat -m cuda")).wait().fails(1, "UCX_TLS");

    let (_server, port) = serve(&format!("{mock} CUDA_VISIBLE_DEVICES="));
    let file = batch("gpu-lacking", ["gpu -t tag_lat -m cuda", "host -t tag_lat"]);
    let ended = start(&format!("{mock} 127.0.0.1 -p {port} --json -n 10 -w 1 {file}")).wait();
    assert!(ended.err.contains("Skipped gpu: at the other end: -m cuda: "), "{ended:#?}");
    assert_eq!(ended.succeeds().len(), 1);
}
