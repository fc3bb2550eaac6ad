//! A case is a shell script, the status that it ends with, and what it must and must not print.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
};

use libtest_mimic::{Completion, Failed};

const RUCX: &str = env!("CARGO_BIN_EXE_rucx");
const UNSHARE: [&str; 6] = ["unshare", "-Urnmup", "--fork", "--kill-child", "--mount-proc", "--"];
const SKIPPED: i32 = 77;

/// `doctor` is patient, for a loaded machine. `hasty` is for cases that wait for a deadline.
const PRELUDE: &str = r#"
set -e
exec 2>&1
mock() { export LD_LIBRARY_PATH=$PWD/mock IBMOCK_DIR=$(mktemp -d) IBMOCK_PROFILE=$1 IBMOCK_FAULTS=$2; trap 'rm -rf "$IBMOCK_DIR"' EXIT; }
gpus() { export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$PWD/gpus CUMOCK_FAULTS=$1; }
need() { "$@" >/dev/null 2>&1 || { echo "this host cannot run: $*"; exit 77; }; }
doctor() { rucx doctor --timeout 30 "$@"; }
selftest() { rucx selftest --timeout 40 "$@" 2>/dev/null; }
hasty() { rucx doctor --timeout 3 "$@"; }
"#;

pub struct Case {
    pub name: &'static str,
    /// Whether it runs as root of namespaces of its own. Otherwise it may use only loopback.
    pub isolated: bool,
    pub script: &'static str,
    pub status: i32,
    /// Texts in which `*` is anything within a line. After `!`, one that must not appear.
    pub says: &'static [&'static str],
}

pub const CASE: Case = Case { name: "", isolated: false, script: "", status: 0, says: &[] };

fn appears(pattern: &str, output: &str) -> bool {
    let after = |line: String| {
        pattern.split('*').try_fold(&line[..], |rest, it| Some(rest.split_once(it)?.1)).is_some()
    };
    output.lines().any(|line| after(format!("^{line}$")))
}

impl Case {
    pub fn run(&self, group: &str) -> Result<Completion, Failed> {
        let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{group}-{}", self.name));
        let _usually_absent = fs::remove_dir_all(&home);
        fs::create_dir_all(home.join("mock"))?;
        let mock = Path::new(RUCX).with_file_name("libibmock.so");
        if !mock.exists() {
            return Err("the mock verbs library is missing; run `cargo build --workspace`".into());
        }
        symlink(&mock, home.join("mock/libibverbs.so.1"))?;
        symlink(&mock, home.join("mock/libefa.so.1"))?;
        fs::create_dir(home.join("gpus"))?;
        symlink(mock.with_file_name("libcumock.so"), home.join("gpus/libcuda.so.1"))?;
        symlink(RUCX, home.join("rucx"))?;
        symlink(RUCX, home.join("ucx_info"))?;

        let mut command = Command::new("timeout");
        let path = format!("{}:{}:/usr/sbin:/sbin", home.display(), env::var("PATH")?);
        command.arg("150").env_clear().env("PATH", &path).env("HOME", &home).current_dir(&home);
        let mut script = PRELUDE.to_owned();
        if self.isolated {
            let mut probe = Command::new(UNSHARE[0]);
            probe.args(&UNSHARE[1..]).args(["ip", "link"]).env("PATH", &path);
            if !probe.output().is_ok_and(|it| it.status.success()) {
                return Ok(Completion::ignored_with("needs `ip`, and namespaces from `unshare`"));
            }
            command.args(UNSHARE);
            script += "ip link set lo up\n";
            script += super::pair::PRELUDE;
        } else {
            let all = nix::net::if_::if_nameindex()?;
            let names = all.iter().map(|it| it.name().to_string_lossy()).filter(|it| it != "lo");
            command.env("UCX_NET_DEVICES", format!("^{}", Vec::from_iter(names).join(",")));
        }
        command
            .args(["sh", "-c", &(script + self.script)])
            .env("TESTS", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/explain"));
        let ended = command.stdin(Stdio::null()).output()?;
        let output = String::from_utf8_lossy(&ended.stdout);
        if ended.status.code() == Some(SKIPPED) {
            return Ok(Completion::ignored_with(output.lines().last().unwrap_or_default()));
        }
        let holds = |text: &&str| match text.strip_prefix('!') {
            Some(unwanted) => !appears(unwanted, &output),
            None => appears(text, &output),
        };
        let mut unmet = self
            .says
            .iter()
            .copied()
            .chain(["!ibmock: ", "!cumock: ", "!panicked"])
            .filter(|it| !holds(it));
        match (ended.status.code(), unmet.next()) {
            (_, Some(text)) => Err(format!("expected `{text}` of:\n{output}").into()),
            (Some(status), None) if status == self.status => Ok(Completion::Completed),
            _ => {
                Err(format!("expected status {}, not {}:\n{output}", self.status, ended.status)
                    .into())
            }
        }
    }
}
