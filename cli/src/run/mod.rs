//! `rucx run`: executes a program so that it loads rucx in place of UCX, and its MPI selects it.

pub mod inspect;
mod loader;
pub mod python;

use std::{
    env,
    ffi::{OsStr, OsString},
    io::ErrorKind,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

use ucs::{Error, Result};

use loader::Prefix;
pub use loader::is_ours;

/// What makes each MPI use UCX, with the other names under which a user may have set the same.
/// Nothing else belongs here: how an MPI treats windows or its own host shows to programs.
const SETTINGS: [(&str, &str, &[&str]); 5] = [
    ("OMPI_MCA_pml", "ucx", &[]),
    ("OMPI_MCA_spml", "ucx", &[]),
    // Left alone, Open MPI takes UCX only on Mellanox devices.
    ("OMPI_MCA_opal_common_ucx_tls", "any", &["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"]),
    (
        "OMPI_MCA_opal_common_ucx_devices",
        "any",
        &["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"],
    ),
    ("MPIR_CVAR_CH4_NETMOD", "ucx", &["MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"]),
];

/// What the launchers of Open MPI 4 and 5 put before every rank, on any host and also when it is
/// spawned. They forward no `LD_AUDIT`, and a list of variables would clash with a user's `-x`.
const AGENTS: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

/// Tells the audit library in a rank to pass rucx on to the ranks that it spawns.
const SPAWN_AGENT: &str = "RUCX_SPAWN_AGENT";
/// Keeps an absolute path the same when some directory is put before it.
const TO_ROOT: &str = "/../../../../../../../../../../../../../../../../../../../../../../../..";

/// Where launchers put a process's rank.
const RANKS: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"];

/// The arguments of `rucx run`.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  mpirun -n 4 rucx run ./app\n  rucx run mpirun -n 4 ./app")]
pub struct Args {
    /// Load rucx into every process with LD_PRELOAD, as is done anyway on an old glibc
    #[arg(long)]
    preload: bool,
    /// The program and its arguments: an MPI program, its launcher, or anything that uses UCX
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Becomes the program, and so returns only if that fails.
pub fn run(args: &Args) -> Result<ExitCode> {
    let rucx = env::current_exe().map_err(|error| Error::os("find this program's path", error))?;
    let (program, arguments) = args.command.split_first().expect("one word is required");
    let (prefix, mut command) = (Prefix::of(&rucx)?, Command::new(in_spawn_path(program)));
    command.args(arguments);
    let is_python = || inspect::find(program).and_then(|it| python::interpreter(&it)).is_some();
    if args.preload || !prefix.redirect(&mut command, is_python) {
        prefix.preload(&mut command);
    }
    for (name, value, synonyms) in SETTINGS {
        if synonyms.iter().chain([&name]).all(|name| env::var_os(name).is_none()) {
            command.env(name, value);
        }
    }
    let rank = RANKS.into_iter().find_map(env::var_os);
    if rank.is_none() {
        for name in AGENTS {
            command.env(name, agent(&rucx, args.preload, env::var_os(name)));
        }
    } else {
        command.env(SPAWN_AGENT, [TO_ROOT.as_ref(), rucx.as_os_str()].join("".as_ref()));
    }
    // One rank speaks for all.
    if rank.is_none_or(|rank| rank == "0") {
        inspect::obstacles(&args.command)
            .iter()
            .for_each(|line| eprintln!("rucx: warning: {line}"));
    }
    let error = command.exec();
    let remedy = match error.kind() {
        ErrorKind::NotFound => "give its path, such as ./app, or put it on PATH",
        _ => "check that it is an executable for this host",
    };
    Err(Error::os(format_args!("run {}", program.display()), error).with_remedy(remedy))
}

/// The program that a rank under MPICH has spawned. Its launcher puts the directory of the info key
/// `path` before our name, and it is meant for the program's.
fn in_spawn_path(program: &OsStr) -> OsString {
    let own_name = env::args_os().next().unwrap_or_default();
    match own_name.to_string_lossy().split_once(TO_ROOT) {
        Some((directory, _)) => [directory.as_ref(), program].join("".as_ref()),
        None => program.into(),
    }
}

/// `rucx run`, followed by the user's own agent.
fn agent(rucx: &Path, preload: bool, theirs: Option<OsString>) -> OsString {
    let mut ours = OsString::from(rucx);
    ours.push(if preload { " run --preload" } else { " run" });
    match theirs {
        Some(theirs) if theirs.as_encoded_bytes().starts_with(ours.as_encoded_bytes()) => theirs,
        Some(theirs) => [ours, theirs].join(" ".as_ref()),
        None => ours,
    }
}
