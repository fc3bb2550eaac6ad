//! Every test moves the right bytes, under every flag that changes how.

use crate::command::{batch, json, serve, start};

const SIZED: &str = "am_lat am_bw put_lat put_bw get get_bw tag_lat tag_bw tag_sync_lat \
    tag_sync_bw ucp_put_lat ucp_put_bw ucp_get stream_lat stream_bw ucp_am_lat ucp_am_bw";
const ATOMIC: &str = "add_lat add_mr fadd swap cswap ucp_add ucp_fadd ucp_swap ucp_cswap";

/// Runs every test at a few sizes, and checks that its data takes one of `transports`.
fn every_test(name: &str, words: &str, transports: &[&str]) {
    let sized = SIZED.split_whitespace().map(|test| {
        let sizes = if test.starts_with("am_") { "1,8,500" } else { "1,5000,300K" };
        format!("{test} -t {test} --sizes {sizes}")
    });
    let atomic = ATOMIC.split_whitespace().map(|test| format!("{test} -t {test} --sizes 4,8"));
    let results = json(&format!("{words} -n 40 -w 1 {}", batch(name, sized.chain(atomic))));
    assert_eq!(results.len(), 17 * 3 + 9 * 2);
    for result in results {
        let lanes = result["lanes"].as_array().unwrap();
        let allowed =
            |lane: &serde_json::Value| transports.iter().any(|it| lane["transport"] == *it);
        assert!(!lanes.is_empty() && lanes.iter().all(allowed), "{result}");
        assert_eq!(result["iterations"], 40, "{result}");
    }
}

macro_rules! every_test {
    ($($name:ident: $words:literal on $($transport:literal)+;)*) => {$(
        #[test]
        fn $name() {
            every_test(stringify!($name), $words, &[$($transport),+]);
        }
    )*};
}

every_test! {
    all_verify_on_shared_memory: "UCX_TLS=posix,cma --local --verify" on "posix" "cma";
    all_verify_asleep_on_shared_memory: "UCX_TLS=posix,cma --local --verify -E sleep" on "posix" "cma";
    all_verify_on_tcp: "UCX_TLS=tcp --local --verify" on "tcp";
    all_verify_asleep_on_tcp: "UCX_TLS=tcp --local --verify -E sleep" on "tcp";
    all_verify_within_one_process: "UCX_TLS=self -l --verify" on "self";
    all_run_unverified: "UCX_TLS=posix --local" on "posix";
    all_run_unverified_within_one_process: "UCX_TLS=self -l" on "self";
}

#[test]
fn each_variation_verifies() {
    let variations = [
        "tag_lat -s 0",
        "tag_bw -s 0",
        "tag_bw -s 16M -n 3",
        "tag_bw -O 1",
        "tag_bw -O 100 -n 300",
        "tag_bw -C -U -s 100K",
        "tag_lat -C -U -e -I -z -m host,host",
        "tag_lat -T 3",
        "tag_bw -T 2 -M multi -E sleep",
        "tag_bw -D iov -s 3,0,70000,5",
        "tag_lat -D contig,iov -s 100:7 -i 4K",
        "stream_bw -D iov,iov -s 9,3000 -i 4K",
        "stream_bw -r recv_data -s 777",
        "stream_lat -r recv_data -s 100K",
        "ucp_am_bw -H 100 -y -D iov,iov -s 50K:3",
        "ucp_am_lat -H 8192 -s 0 -M serialized",
        "ucp_put_lat -D iov -s 8,9 -i 64",
        "ucp_put_bw -o -s 100K",
        "ucp_get -o -O 8 -D iov -s 8,9",
        "ucp_fadd -o -O 8",
        "am_bw -W 1 -D bcopy -A thread_mutex",
        "am_bw -n 1000",
        "put_bw -D bcopy -o",
        "put_lat -D zcopy -s 100",
        "get_bw -D zcopy -s 100",
    ];
    let lines = variations.iter().enumerate().map(|(index, flags)| format!("{index} -t {flags}"));
    let file = batch("variations", lines);
    for tls in ["posix,cma", "tcp"] {
        let results = json(&format!("UCX_TLS={tls} --local --verify -n 40 -w 1 {file}"));
        assert_eq!(results.len(), variations.len());
    }
}

#[test]
fn a_client_drives_a_server_that_was_given_no_test() {
    let (server, port) = serve("");
    let results = json(&format!("localhost -p {port} -t tag_bw --sizes 8,1M -n 20 -w 1 --verify"));
    assert_eq!(results.iter().map(|it| &it["size"]).collect::<Vec<_>>(), [8, 1 << 20]);
    let said = server.wait().succeeds().join("\n");
    assert!(said.contains("tag match bandwidth") && said.contains("| Message size: 1048576 "));
}

#[test]
fn the_main_command_sweeps_latency_and_bandwidth() {
    let out = start("--local").wait().succeeds();
    assert!(out[0].starts_with("Lanes: am posix/memory"), "{out:#?}");
    let rows: Vec<_> = out.iter().filter(|line| line.starts_with(char::is_numeric)).collect();
    assert!(rows.len() == 14 && rows[13].starts_with("4M "), "{out:#?}");
    for title in ["tag_lat", "tag_bw"] {
        assert_eq!(out.iter().filter(|line| line.contains(title)).count(), 1, "{out:#?}");
    }
}

#[test]
fn both_ends_can_share_one_core() {
    let cpu = perftest::cores().pop().unwrap();
    assert_eq!(json(&format!("--local -c {cpu} -t tag_lat -n 1000 -w 1"))[0]["iterations"], 1000);
}
