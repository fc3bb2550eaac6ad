//! Where the programs are, and how a child is started: pinned, under a time limit, and with only
//! the settings that it is given.

use std::{
    env,
    ffi::OsStr,
    fs,
    net::{Ipv4Addr, TcpListener},
    ops::RangeInclusive,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::Result;

/// How the error of a child that was stopped for its time begins.
pub const TOO_LONG: &str = "it took too long";
/// Variables that would change what is measured.
const CLEARED: [&str; 8] = ["UCX_", "FI_", "OMPI_", "PRTE_", "MPIR_", "MPICH_", "IBMOCK_", "LD_"];

pub struct Stage {
    /// The folder that `prepare.sh` has filled.
    pub kit: PathBuf,
    /// The prefix of another install of rucx.
    pub before: Option<PathBuf>,
    /// Settings for rucx alone.
    pub settings: String,
    /// For a client and a server.
    pub cpus: [usize; 2],
    /// The seconds that a cache line may take between them.
    pub line: RangeInclusive<f64>,
    /// The seconds of one turn.
    pub length: f64,
    /// A child that takes this long has hung.
    pub patience: Duration,
}

/// Confines this thread, and whatever it starts, to `cpus`.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    (cpus.iter().try_for_each(|&cpu| set.set(cpu)))
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &set))
        .map_err(|errno| format!("cannot run on CPUs {cpus:?}: {errno}").into())
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

impl Stage {
    /// A file of the kit.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let path = self.kit.join(name);
        match path.exists() {
            true => Ok(path),
            false => Err(format!("the kit has no {name}, which `make bench` installs").into()),
        }
    }

    /// `settings` are words such as `UCX_TLS=tcp`.
    pub fn command(&self, program: impl AsRef<OsStr>, settings: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "-k", "1", &self.patience.as_secs().to_string()]);
        for (name, _) in env::vars_os() {
            if CLEARED.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command.envs(settings.split_whitespace().filter_map(|setting| setting.split_once('=')));
        command.arg(program).stdin(Stdio::null());
        command
    }

    /// Runs a command that pins its own ends, and returns what it printed.
    pub fn output(&self, command: &mut Command) -> Result<String> {
        pin(&self.cpus)?;
        self.finish(command)
    }

    /// Starts a server, and then its client, whose output it returns.
    pub fn pair(&self, port: u16, [mut client, mut server]: [Command; 2]) -> Result<String> {
        pin(&self.cpus[1..])?;
        let mut server = Server(server.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        pin(&self.cpus[..1])?;
        // A server that has ended leaves it to the client to say what is wrong.
        while !is_listening(port) && server.0.try_wait()?.is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        let output = self.finish(client.arg("127.0.0.1"))?;
        server.0.wait()?;
        Ok(output)
    }

    fn finish(&self, command: &mut Command) -> Result<String> {
        let (start, output) = (Instant::now(), command.output()?);
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        if output.status.success() {
            return Ok(out.into());
        }
        if start.elapsed() >= self.patience {
            return Err(format!("{TOO_LONG}: --patience is {:?}", self.patience).into());
        }
        let mut lines = out.lines().chain(err.lines());
        let said = lines.find_map(|line| Some(line.split_once("ERROR ")?.1));
        let said = said.or(err.lines().find(|line| line.contains(char::is_alphabetic)));
        Err(format!("{} ({})", said.unwrap_or("no message").trim(), output.status).into())
    }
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

/// Asks the kernel, since a server takes the first connection for its client.
fn is_listening(port: u16) -> bool {
    let address = format!(":{port:04X}");
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().flat_map(fs::read_to_string).any(|table| {
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()).any(
            |fields| matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(&address)),
        )
    })
}
