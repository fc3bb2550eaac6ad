//! The verbs transports and the direct path, on the mock fabric.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::command::{RUCX, batch, json, start, start_as};

/// A fabric of one test's own.
struct Mock {
    folder: PathBuf,
    /// The variables that choose it.
    words: String,
}

impl Mock {
    fn new(test: &str, profile: &str) -> Self {
        let library = Path::new(RUCX).with_file_name("libibmock.so");
        assert!(library.exists(), "the mock is missing; run `cargo build --workspace`");
        // The paths of its sockets must be short.
        let folder = env::temp_dir().join(format!("rucx-{}-{test}-{profile}", std::process::id()));
        fs::create_dir(&folder).unwrap();
        for name in ["libibverbs.so.1", "libefa.so.1"] {
            symlink(&library, folder.join(name)).unwrap();
        }
        let devices = if profile.starts_with("efa") { "rdmap0:1,rdmap1:1" } else { "mock0:1" };
        let words = format!(
            "LD_LIBRARY_PATH={0} IBMOCK_DIR={0} IBMOCK_PROFILE={profile} UCX_NET_DEVICES=lo,{devices}",
            folder.display()
        );
        Self { folder, words }
    }

    /// Runs perftest, and gives the transports of the lanes in `role`.
    #[track_caller]
    fn lanes(&self, words: &str, role: &str) -> Vec<String> {
        let results = json(&format!("{} -n 40 -w 1 {words}", self.words));
        let lanes = results.iter().flat_map(|result| result["lanes"].as_array().unwrap());
        let transport = |lane: &Value| lane["transport"].as_str().unwrap().to_owned();
        let mut found: Vec<_> = lanes.filter(|lane| lane["role"] == role).map(transport).collect();
        found.dedup();
        found
    }

    fn info(&self, words: &str) -> crate::command::Ended {
        start_as(Command::new(RUCX), &format!("{} info {words}", self.words)).wait()
    }

    fn listed(&self, words: &str, member: &str) -> Vec<Value> {
        let text = self.info(&format!("--json {words}")).succeeds().concat();
        serde_json::from_str::<Value>(&text).unwrap()[member].as_array().unwrap().clone()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let _nothing_to_do_about_it = fs::remove_dir_all(&self.folder);
    }
}

const EFA: [&str; 2] = ["efa", "efa-gen1"];

#[test]
fn tags_cross_both_generations_of_efa() {
    for mock in EFA.map(|profile| Mock::new("tags", profile)) {
        for (name, transport) in [("srd", "srd"), ("efa", "srd"), ("ud", "ud_verbs")] {
            for how in ["-l", "--local --verify", "--local --verify -E sleep"] {
                let words = format!("UCX_TLS={name} -t tag_bw --sizes 8,20K,300K {how}");
                assert_eq!(mock.lanes(&words, "am"), [transport], "{words}");
            }
        }
    }
}

#[test]
fn the_protocols_verify_under_faults() {
    let tests = ["tag_sync_lat", "ucp_am_bw", "stream_bw", "ucp_put_bw", "ucp_get"];
    let lines = tests.map(|test| format!("{test} -t {test} --sizes 8,100K"));
    let tests = batch("faults", lines.into_iter().chain(["ucp_fadd -t ucp_fadd".into()]));
    for (transport, profile, faults) in [
        ("ud_verbs", "ib", "loss=0.05,dup=0.05,reorder=0.2"),
        ("srd", "efa", "reorder=0.5,rnr=0.2"),
        ("srd", "efa-gen1", "reorder=0.5"),
    ] {
        let words = format!("IBMOCK_FAULTS={faults} UCX_TLS={transport} --local --verify {tests}");
        assert_eq!(Mock::new("faults", profile).lanes(&words, "am"), [transport]);
    }
}

#[test]
fn rc_connects_through_ud_or_without_it_through_tcp() {
    for (profile, tls, aux) in [("ib", "rc", "ud_verbs"), ("rc-only", "rc_verbs,tcp", "tcp")] {
        let mock = Mock::new("rc", profile);
        let words = format!("UCX_TLS={tls} -t tag_bw --sizes 8,300K --local --verify");
        assert_eq!([mock.lanes(&words, "aux"), mock.lanes(&words, "am")], [[aux], ["rc_verbs"]]);
    }
}

#[test]
fn the_direct_tests_verify_where_the_device_allows() {
    let [efa, gen1] = EFA.map(|profile| Mock::new("direct", profile));
    for how in ["-l", "--local", "--local --verify -E sleep"] {
        let words = |test| format!("IBMOCK_FAULTS=reorder=0.3 -t {test} --sizes 8,8000 {how}");
        for (mock, test) in [(&efa, "direct_lat"), (&efa, "direct_bw"), (&gen1, "direct_bw")] {
            assert_eq!(mock.lanes(&words(test), "am"), ["srd"]);
        }
        assert_eq!(efa.lanes(&words("direct_put_bw"), "rma"), ["srd"]);
    }
    let run = |mock: &Mock, words| start(&format!("{} -l {words}", mock.words)).wait();
    run(&efa, "-t direct_bw -s 9000").fails(2, "at most 8928 bytes");
    run(&gen1, "-t direct_put_bw").fails(1, "rucx info --need write");
}

#[test]
fn info_shows_both_transports_on_both_devices_and_the_offers() {
    for profile in EFA {
        let mock = Mock::new("info", profile);
        let devices = mock.listed("-d", "devices");
        for (transport, device) in ["srd", "ud_verbs"]
            .into_iter()
            .flat_map(|transport| ["rdmap0:1", "rdmap1:1"].map(|device| (transport, device)))
        {
            assert!(
                devices.iter().any(|it| it["transport"] == transport && it["device"] == device)
            );
        }
        for (need, direct) in
            [("msg", 2), ("msg,rma", 2 * usize::from(profile == "efa")), ("tag", 0)]
        {
            let offers = mock.listed(&format!("--need {need}"), "offers");
            let (first, rest) = offers.split_at(direct);
            assert!(first.iter().all(|it| it["path"] == "direct" && it["max_message"] == 8928));
            assert!(!rest.is_empty() && rest.iter().all(|it| it["path"] == "full"), "{rest:?}");
        }
        let lines = mock.info("--need msg").succeeds();
        assert!(lines.iter().any(|it| it.contains("direct") && it.contains("srd/rdmap1:1")));
        mock.info("--need tags").fails(2, "use msg,");
    }
}

#[test]
fn ucxs_names_for_the_verbs_transports_work() {
    let mock = Mock::new("aliases", "ib");
    for (alias, transport) in [("rc_mlx5", "rc_verbs"), ("dc_mlx5", "rc_verbs"), ("ud", "ud_verbs")]
    {
        let words = format!("{} --local -n 10 -w 1 -t am_lat -x {alias} -d mock0:1", mock.words);
        assert_eq!(json(&words)[0]["lanes"][0]["transport"], transport);
    }
}
