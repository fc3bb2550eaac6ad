//! `rucx run`: executes a program so that it loads rucx in place of UCX, and its MPI selects it.

pub mod inspect;

use std::{
    env,
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use ucs::{Error, Result, Status};

/// With any of these left out, the loader would still bring in that part of the real UCX.
const LIBRARIES: [&str; 4] = ["libucp.so.0", "libuct.so.0", "libucs.so.0", "libucm.so.0"];

/// What makes each MPI use UCX, with the other names under which a user may have set the same.
const SETTINGS: [(&str, &str, &[&str]); 8] = [
    ("OMPI_MCA_pml", "ucx", &[]),
    // Only `sm` can make the windows of `MPI_Win_allocate_shared`.
    ("OMPI_MCA_osc", "ucx,sm", &[]),
    ("OMPI_MCA_spml", "ucx", &[]),
    // Left alone, Open MPI takes UCX only on Mellanox devices.
    ("OMPI_MCA_opal_common_ucx_tls", "any", &["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"]),
    (
        "OMPI_MCA_opal_common_ucx_devices",
        "any",
        &["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"],
    ),
    // Its reports of unmapped memory make it safe to cache registrations.
    ("OMPI_MCA_opal_common_ucx_opal_mem_hooks", "1", &["OMPI_MCA_pml_ucx_opal_mem_hooks"]),
    ("MPIR_CVAR_CH4_NETMOD", "ucx", &["MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"]),
    // Left alone, MPICH takes UCX only between hosts.
    ("MPIR_CVAR_NOLOCAL", "1", &["MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"]),
];

/// What the launchers of Open MPI 4 and 5 put before every rank, on any host and also when it is
/// spawned. They forward no `LD_PRELOAD`, and a list of variables would clash with a user's `-x`.
const AGENTS: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

/// Where launchers put a process's rank.
const RANKS: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"];

/// The arguments of `rucx run`.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  mpirun -n 4 rucx run ./app\n  rucx run mpirun -n 4 ./app")]
pub struct Args {
    /// The program and its arguments: an MPI program, its launcher, or anything that uses UCX
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Becomes the program, and so returns only if that fails.
pub fn run(args: &Args) -> Result<ExitCode> {
    let rucx = env::current_exe().map_err(|error| Error::os("find this program's path", error))?;
    let (program, arguments) = args.command.split_first().expect("one word is required");
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", preload(&libraries(&rucx)?));
    for (name, value, synonyms) in SETTINGS {
        if synonyms.iter().chain([&name]).all(|name| env::var_os(name).is_none()) {
            command.env(name, value);
        }
    }
    let rank = RANKS.into_iter().find_map(env::var_os);
    if rank.is_none() {
        for name in AGENTS {
            command.env(name, agent(&rucx, env::var_os(name)));
        }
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

/// Whether a `libucp` is rucx's, by the advice in its error messages.
pub fn is_ours(library: &Path) -> bool {
    std::fs::read(library).is_ok_and(|bytes| bytes.windows(10).any(|it| it == b"`rucx info"))
}

/// Our libraries, in the `lib` beside this program's `bin`.
fn libraries(rucx: &Path) -> Result<[PathBuf; 4]> {
    let prefix = rucx.ancestors().nth(2).unwrap_or(Path::new("/"));
    let libraries = LIBRARIES.map(|name| prefix.join("lib").join(name));
    if let Some(missing) = libraries.iter().find(|library| !library.is_file()) {
        return Err(Error::new(Status::Io, format!("{} is missing", missing.display()))
            .with_remedy("install rucx with `make install PREFIX=DIR`, and use DIR/bin/rucx"));
    }
    if !is_ours(&prefix.join("lib/libucp.so.0")) {
        let cause = format!("the libucp in {}/lib is not rucx's", prefix.display());
        return Err(Error::new(Status::Unsupported, cause).with_remedy(
            "install rucx with `make install PREFIX=DIR`, in a directory without UCX",
        ));
    }
    if prefix.to_string_lossy().contains([' ', ':']) {
        let cause = format!("the loader cannot preload from {}", prefix.display());
        return Err(Error::new(Status::Unsupported, cause)
            .with_remedy("install rucx under a path without spaces or colons"));
    }
    Ok(libraries)
}

/// The user's own preloads stay first, since sanitizers and profilers need that.
fn preload(libraries: &[PathBuf]) -> OsString {
    let before = env::var_os("LD_PRELOAD").unwrap_or_default();
    let theirs = env::split_paths(&before).filter(|it| it != "" && !libraries.contains(it));
    env::join_paths(theirs.chain(libraries.iter().cloned())).expect("no path has a colon")
}

/// `rucx run`, followed by the user's own agent.
fn agent(rucx: &Path, theirs: Option<OsString>) -> OsString {
    let mut ours = OsString::from(rucx);
    ours.push(" run");
    match theirs {
        Some(theirs) if theirs.as_encoded_bytes().starts_with(ours.as_encoded_bytes()) => theirs,
        Some(theirs) => [ours, theirs].join(" ".as_ref()),
        None => ours,
    }
}
