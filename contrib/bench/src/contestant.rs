//! Running one contestant once, with its two ends pinned and all traffic on loopback.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    Result,
    case::{Case, Medium, Party},
    limits::Limit,
};

/// A run that takes this many seconds has hung.
const PATIENCE: &str = "30";

/// The programs, and the CPUs for a client and a server.
pub struct Stage {
    pub rucx: PathBuf,
    pub before: Option<PathBuf>,
    pub ucx: PathBuf,
    /// Settings for rucx alone.
    pub settings: Vec<String>,
    pub cpus: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contestant {
    Rucx,
    Before,
    /// With these settings.
    Ucx(&'static str),
    /// With these flags.
    Libfabric(&'static str),
    Limit(Limit),
}

impl Contestant {
    /// Those that stand for `party`, if it can run `case`.
    pub fn all(party: Party, case: &Case) -> Vec<Self> {
        match (party, case.medium) {
            (Party::Rucx, _) => vec![Self::Rucx],
            (Party::Before, _) => vec![Self::Before],
            (Party::Ucx, _) => vec![Self::Ucx("")],
            (Party::Tuned, medium) => {
                let (any_size, large) = match medium {
                    Medium::Shm => {
                        ("UCX_TLS=posix", "UCX_TLS=posix UCX_RNDV_THRESH=inf UCX_MM_SEG_SIZE=64k")
                    }
                    Medium::Tcp => {
                        ("UCX_RNDV_THRESH=inf", "UCX_TCP_TX_SEG_SIZE=1m UCX_TCP_RX_SEG_SIZE=1m")
                    }
                };
                let count =
                    if case.size < 16 << 10 { 1 + usize::from(medium == Medium::Shm) } else { 3 };
                ["", any_size, large][..count].iter().copied().map(Self::Ucx).collect()
            }
            // fi_pingpong is libfabric's only packaged benchmark.
            (Party::Libfabric, _) if case.test != "tag_lat" || case.sleep => vec![],
            (Party::Libfabric, Medium::Shm) => vec![Self::Libfabric("-p shm -e rdm -m tagged")],
            // A tagged TCP endpoint would connect while the clock runs.
            (Party::Libfabric, Medium::Tcp) => vec![Self::Libfabric("-p tcp -e msg")],
            (Party::Limit, _) => Limit::all(case).into_iter().map(Self::Limit).collect(),
        }
    }

    /// Runs `count` iterations, and returns the seconds for one message: one way, in a ping-pong.
    pub fn run(self, stage: &Stage, case: &Case, count: u64) -> Result<f64> {
        match self {
            Self::Rucx => perftest(stage, &stage.rucx, &stage.settings.join(" "), case, count),
            Self::Before => {
                perftest(stage, stage.before.as_ref().ok_or("no --before")?, "", case, count)
            }
            Self::Ucx(settings) => perftest(stage, &stage.ucx, settings, case, count),
            Self::Libfabric(provider) => libfabric(stage, provider, case, count),
            Self::Limit(limit) => limit.run(stage.cpus, case, count),
        }
    }
}

/// Confines this thread, and whatever it starts, to `cpu`.
pub fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    (set.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)))
        .map_err(|errno| format!("cannot run on CPU {cpu}: {errno}").into())
}

/// A command under a time limit, with `settings` as its only `UCX_` variables.
fn command(program: &Path, settings: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "-k", "1", PATIENCE]).arg(program);
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("UCX_")) {
        command.env_remove(name);
    }
    command.envs(settings.split_whitespace().filter_map(|setting| setting.split_once('=')));
    command.stdin(Stdio::null());
    command
}

/// Both ucx_perftest and rucx get the same flags, as a server and a client.
fn perftest(stage: &Stage, program: &Path, settings: &str, case: &Case, count: u64) -> Result<f64> {
    let (tls, uct) = match case.medium {
        Medium::Shm => ("", "-x posix -d memory"),
        Medium::Tcp => ("UCX_TLS=tcp", "-x tcp -d lo"),
    };
    let (port, Case { test, size, .. }) = (free_port()?, case);
    let mut flags = format!("-p {port} -t {test} -s {size} -n {count} -w {} -f -v", count / 4 + 1);
    if case.is_uct() {
        // The first layout that UCX has for the operation.
        let layout = match (case.medium, &test[..3]) {
            (Medium::Tcp, "put" | "get") => "zcopy",
            (_, "get") => "bcopy",
            _ => "short",
        };
        flags += &format!(" {uct} -D {layout}");
    }
    if case.sleep {
        flags += " -E sleep";
    }
    let end = |_| {
        let mut command = command(program, &format!("UCX_NET_DEVICES=lo {tls} {settings}"));
        command.args((program != stage.ucx).then_some("perftest")).args(flags.split(' '));
        command
    };
    let output = pair(stage, port, end)?;
    let row =
        |line: &str| line.split(',').map(|it| it.trim().parse().ok()).collect::<Option<Vec<f64>>>();
    match output.lines().rev().find_map(row).as_deref() {
        // Each column is rounded, so take the one that has more digits.
        Some(&[_, _, _, micros, _, _, _, rate]) => {
            Ok(if micros > 30.0 { micros / 1e6 } else { 1.0 / rate })
        }
        _ => Err(format!("it printed no result: {output}").into()),
    }
}

fn libfabric(stage: &Stage, provider: &str, case: &Case, count: u64) -> Result<f64> {
    // It has no warm-up, so it gets longer to make up for a cold start.
    let (port, size, count) = (free_port()?, case.size, 3 * count);
    let end = |serves| {
        let flag = if serves { "-B" } else { "-P" };
        let flags = format!("{provider} -S {size} -I {count} {flag} {port}");
        let mut command = command(Path::new("fi_pingpong"), "FI_TCP_IFACE=lo");
        command.args(flags.split(' '));
        command
    };
    let output = pair(stage, port, end)?;
    let mut columns = output.lines().last().unwrap_or_default().split_whitespace();
    let micros = columns.nth(6).and_then(|it| it.parse::<f64>().ok()).filter(|&it| it > 0.0);
    Ok(micros.ok_or_else(|| format!("it printed no result: {output}"))? / 1e6)
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            let _may_have_ended = kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM);
            let _nothing_to_add = self.0.wait();
        }
    }
}

/// Starts `end(true)` as the server, and then `end(false)` as its client, whose output it returns.
fn pair(stage: &Stage, port: u16, end: impl Fn(bool) -> Command) -> Result<String> {
    pin(stage.cpus[1])?;
    let mut server = Server(end(true).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
    pin(stage.cpus[0])?;
    // A server that has ended leaves it to the client to say what is wrong.
    while !is_listening(port) && server.0.try_wait()?.is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    let output = end(false).arg("127.0.0.1").output()?;
    let (out, err) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    if !output.status.success() {
        let said = out.lines().find_map(|line| Some(line.split_once("ERROR ")?.1));
        let said = said.or(err.lines().last()).unwrap_or("no message");
        return Err(format!("{} ({})", said.trim(), output.status).into());
    }
    server.0.wait()?;
    Ok(out.into())
}

/// Asks the kernel, since a server takes the first connection for its client.
fn is_listening(port: u16) -> bool {
    let address = format!(":{port:04X}");
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().flat_map(fs::read_to_string).any(|table| {
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()).any(
            |fields| matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(&address)),
        )
    })
}
