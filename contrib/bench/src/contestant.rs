//! Who stands for a party, and the command that runs one case once. All traffic is on loopback,
//! or between network namespaces that the command makes.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    Result,
    case::{Case, Medium, Party, Program},
    limits::Limit,
    stage::{Stage, free_port},
};

/// Has `unshare` give a command its own network, mounts and processes.
const UNSHARE: [&str; 3] = ["-rnpf", "--mount-proc", "--kill-child"];
/// Runs a job where it has only loopback, and ends all that it started. It gets its own /dev/shm,
/// where MPICH names files by process ids that are no longer unique.
const ALONE: &str = r#"ip link set lo up && mount -t tmpfs shm /dev/shm && TMPDIR=/dev/shm "$@""#;
/// Runs rank 0 of Open MPI on CPU `$1`, and rank 1 on `$2`.
const PINNED: &str =
    r#"cpu=$((OMPI_COMM_WORLD_RANK ? $2 : $1)) && shift 2 && exec taskset -c "$cpu" "$@""#;
/// Prints the instructions of one message of program `$1`, with the script `$2`.
const CALLGRIND: &str = r#"counts=$(mktemp) && trap 'rm -f "$counts"' EXIT &&
    said=$(timeout "$3" valgrind -q --tool=callgrind --fair-sched=yes --toggle-collect='*measured*' \
        --compress-strings=no --compress-pos=no --callgrind-out-file="$counts" "$1") &&
    messages=$(echo "$said" | sed -n 's/^\([0-9]*\) messages.*/\1/p') &&
    echo figure $(awk -v messages="$messages" -f "$2" "$counts")"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contestant {
    Rucx,
    Before,
    /// With these settings.
    Ucx(&'static str),
    Libfabric,
    Sm,
    Limit(Limit),
}

/// What chooses a medium, in both libraries.
pub fn settings_for(medium: Medium) -> &'static str {
    match medium {
        Medium::Shm => "UCX_NET_DEVICES=lo",
        Medium::Tcp => "UCX_NET_DEVICES=lo UCX_TLS=tcp",
        Medium::Veth => "UCX_NET_DEVICES=wire UCX_TLS=tcp",
        Medium::Rc => "UCX_NET_DEVICES=mock0:1 UCX_TLS=rc IBMOCK_PROFILE=ib",
        Medium::Ud => "UCX_NET_DEVICES=mock0:1 UCX_TLS=ud IBMOCK_PROFILE=ib",
    }
}

/// The settings under which UCX may be fastest.
fn tunings(case: &Case) -> &'static [&'static str] {
    const POSIX: &str = "UCX_TLS=posix";
    let is_application = [Program::Ucp("apps"), Program::Lammps].contains(&case.program());
    match (case.medium, case.size < 16 << 10) {
        _ if case.is_uct() => &[""],
        (Medium::Shm, _) if is_application => &["", POSIX],
        _ if is_application => &[""],
        (Medium::Shm, true) => &["", POSIX],
        (Medium::Shm, false) => {
            // With segments of 64 KiB it hangs.
            &["", POSIX, "UCX_TLS=posix UCX_RNDV_THRESH=inf UCX_MM_SEG_SIZE=32k"]
        }
        (Medium::Tcp, false) => {
            &["", "UCX_RNDV_THRESH=inf", "UCX_TCP_TX_SEG_SIZE=1m UCX_TCP_RX_SEG_SIZE=1m"]
        }
        _ => &[""],
    }
}

impl Contestant {
    /// Those that stand for `party`, if it can run `case`.
    pub fn all(party: Party, case: &Case) -> Vec<Self> {
        match party {
            Party::Rucx => vec![Self::Rucx],
            Party::Before => vec![Self::Before],
            // A thousand of its workers would need gigabytes.
            Party::Ucx if case.program() != Program::Ucp("idle") => vec![Self::Ucx("")],
            Party::Tuned => tunings(case).iter().copied().map(Self::Ucx).collect(),
            Party::Libfabric => vec![Self::Libfabric],
            Party::Sm if case.medium == Medium::Shm && case.variant() == "openmpi" => {
                vec![Self::Sm]
            }
            Party::Limit => Limit::all(case).into_iter().map(Self::Limit).collect(),
            _ => vec![],
        }
    }

    /// Whether it must be told its iterations. The others fill a turn by themselves.
    pub fn needs_count(self, case: &Case) -> bool {
        case.program() == Program::Perftest && self != Self::Libfabric
    }

    /// Runs it once, and returns its figure. A time is for one message: one way, in a ping-pong.
    pub fn run(self, stage: &Stage, case: &Case, count: u64) -> Result<f64> {
        let own = match self {
            Self::Rucx => &stage.settings,
            Self::Ucx(settings) => settings,
            _ => "",
        };
        let settings = &format!("{} {own}", settings_for(case.medium));
        let mut command = match (self, case.program()) {
            (Self::Limit(limit), _) => {
                let mut command = stage.command(env::current_exe()?, "");
                command.args(limit.arguments(stage.cpus, case, count));
                command
            }
            (Self::Libfabric, _) => libfabric(stage, case)?,
            (_, Program::Perftest) => return self.perftest(stage, settings, case, count),
            (_, Program::Mpi(mpi)) => {
                let mut command = self.mpi(stage, settings, case, mpi)?;
                command.arg(stage.file(&format!("programs/{mpi}"))?).args(arguments(stage, case));
                command
            }
            (_, Program::Lammps) => {
                let mut command = self.mpi(stage, settings, case, "lammps")?;
                command.args(["sh", "-c", PINNED, "sh"]).args(stage.cpus.map(|it| it.to_string()));
                command.arg(stage.file("lammps/bin/lmp")?).env("OMP_NUM_THREADS", "1");
                command.args(["-log", "none", "-nocite", "-var", "atoms", &case.size.to_string()]);
                command.arg("-in").arg(stage.file("programs/melt.lmp")?);
                command
            }
            (_, Program::Ucp(name)) => {
                let program = stage.file(&format!("programs/{name}"))?;
                let mut command = self.on_library(stage, settings, case, &program)?;
                command.args(arguments(stage, case));
                command
            }
            (_, Program::Callgrind) => {
                let mut command = self.on_library(stage, settings, case, "sh".as_ref())?;
                command.args(["-c", CALLGRIND, "sh"]);
                command.args([stage.file("programs/tagged")?, stage.file("programs/count.awk")?]);
                command.arg(stage.patience.as_secs().to_string());
                command
            }
        };
        let output = stage.output(&mut command)?;
        let figure = |line: &str| line.strip_prefix("figure ")?.split(' ').next()?.parse().ok();
        let figure = output.lines().find_map(figure).filter(|it: &f64| it.is_finite());
        figure.ok_or_else(|| format!("it printed no result: {output}").into())
    }

    /// A file of this contestant's install.
    fn file(self, stage: &Stage, name: &str) -> Result<PathBuf> {
        match (self, &stage.before) {
            (Self::Ucx(_), _) => stage.file(&format!("ucx/{name}")),
            (Self::Before, Some(prefix)) => Ok(prefix.join(name)),
            _ => stage.file(&format!("rucx/{name}")),
        }
    }

    /// A command for which the loader finds this contestant's library, and the mock for verbs.
    fn on_library(self, stage: &Stage, settings: &str, case: &Case, it: &Path) -> Result<Command> {
        let mut paths = vec![self.file(stage, "lib")?];
        let mut command = stage.command(it, settings);
        if !Medium::TIMED.contains(&case.medium) {
            // UCX's RPATH outranks LD_LIBRARY_PATH, and leads to the real libibverbs.
            let preload = [stage.file("mock/libibverbs.so.1")?, stage.file("mock/nodes.so")?];
            command.env("LD_PRELOAD", env::join_paths(preload)?);
            paths.insert(0, stage.file("mock")?);
        }
        command.env("LD_LIBRARY_PATH", env::join_paths(paths)?);
        Ok(command)
    }

    /// A launcher, which lacks only its program. The settings of `rucx run` serve rucx and UCX, and
    /// only the library differs. Left alone, MPICH would use neither within a host.
    fn mpi(self, stage: &Stage, settings: &str, case: &Case, mpi: &str) -> Result<Command> {
        let settings = settings.replace("UCX_TLS=", "UCX_TLS=self,")
            + " OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 MPIR_CVAR_NOLOCAL=1";
        let mut command = stage.command("unshare", &settings);
        command.args(UNSHARE).args(["sh", "-c", ALONE, "sh"]);
        let (ranks, yields) = if case.name() == "alltoall16" { (16, 1) } else { (2, 0) };
        let path = if self == Self::Sm { "btl self,sm --mca pml ob1" } else { "btl self" };
        let flags = match mpi {
            "mpich" => format!("-n {ranks}"),
            _ => format!(
                "-n {ranks} --oversubscribe --bind-to none --mca mpi_yield_when_idle {yields} \
                 --mca {path}"
            ),
        };
        command.arg(stage.file(&format!("{mpi}/bin/mpiexec"))?).args(flags.split(' '));
        if let Self::Ucx(_) = self {
            command.arg(stage.file("rucx/bin/rucx")?);
            command.args(["run", "env", "-u", "LD_AUDIT", "-u", "LD_PRELOAD"]);
        } else if self != Self::Sm {
            command.arg(self.file(stage, "bin/rucx")?).arg("run");
        }
        Ok(command)
    }

    /// Both ucx_perftest and rucx get the same flags, as a server and a client.
    fn perftest(self, stage: &Stage, settings: &str, case: &Case, count: u64) -> Result<f64> {
        let (program, subcommand) = match self {
            Self::Ucx(_) => (self.file(stage, "bin/ucx_perftest")?, None),
            _ => (self.file(stage, "bin/rucx")?, Some(OsStr::new("perftest"))),
        };
        // In a process with threads, rucx takes a mutex for each call of its first 15 to 25 ms.
        let (port, test, size, warmup) = (free_port()?, case.name(), case.size, 2 * count);
        let mut flags = format!("-p {port} -t {test} -s {size} -n {count} -w {warmup} -f -v");
        if case.is_uct() {
            // The first layout that UCX has for the operation.
            flags += match (case.medium, &test[..3]) {
                (Medium::Tcp, "put" | "get") => " -x tcp -d lo -D zcopy",
                (Medium::Tcp, _) => " -x tcp -d lo -D short",
                (_, "get") => " -x posix -d memory -D bcopy",
                _ => " -x posix -d memory -D short",
            };
        }
        if case.variant() == "sleep" {
            flags += " -E sleep";
        }
        let output = if case.medium == Medium::Veth {
            let mut command = stage.command("unshare", settings);
            command.args(UNSHARE).arg(stage.file("programs/two-hosts.sh")?);
            command.args(stage.cpus.map(|cpu| cpu.to_string())).arg(port.to_string());
            stage.output(command.arg(program).args(subcommand).args(flags.split(' ')))?
        } else {
            let ends = [(); 2].map(|()| {
                let mut command = stage.command(&program, settings);
                command.args(subcommand).args(flags.split(' '));
                command
            });
            stage.pair(port, ends)?
        };
        let row = |line: &str| line.split(',').map(|it| it.trim().parse().ok()).collect();
        match output.lines().rev().find_map::<Vec<f64>, _>(row).as_deref() {
            // Each column is rounded, so take the one that has more digits.
            Some(&[_, _, _, micros, ..]) if micros > 30.0 && micros.is_finite() => Ok(micros / 1e6),
            Some(&[_, _, _, _, _, _, _, rate]) if rate.is_normal() => Ok(1.0 / rate),
            _ => Err(format!("it printed no result: {output}").into()),
        }
    }
}

/// What each of `programs/` takes.
fn arguments(stage: &Stage, case: &Case) -> [String; 5] {
    let [client, server] = stage.cpus.map(|cpu| cpu.to_string());
    [case.test.into(), case.size.to_string(), (stage.length * 1e3).to_string(), client, server]
}

fn libfabric(stage: &Stage, case: &Case) -> Result<Command> {
    let settings = format!("FI_PROVIDER={} FI_TCP_IFACE=lo", case.medium.name());
    let mut command = stage.command(stage.file("programs/fabric")?, &settings);
    command.env("LD_LIBRARY_PATH", stage.kit.join("libfabric/lib")).args(arguments(stage, case));
    Ok(command)
}
