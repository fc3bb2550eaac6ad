//! Reasons why a program would not use rucx, as far as they show before it runs.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

/// Names of the main library of Open MPI, of MPICH and its relatives, and of OpenSHMEM.
const MPI_LIBRARIES: [&str; 4] = ["libmpi.so", "libmpich.so", "libmpi_abi.so", "liboshmem.so"];

/// One line for each reason. A launcher is no obstacle: each rank's own `rucx run` looks, or for
/// MPICH's launcher, which starts none, we look at its arguments.
pub fn obstacles(command: &[OsString]) -> Vec<String> {
    let Some(program) = find(&command[0]) else { return Vec::new() };
    let hydra = fs::canonicalize(&program).is_ok_and(|it| it.to_string_lossy().contains("hydra"));
    let arguments = command[1..].iter().filter(|_| hydra).filter_map(|word| find(word));
    [program].into_iter().chain(arguments).filter_map(|program| obstacle(&program)).collect()
}

pub fn find(word: &OsStr) -> Option<PathBuf> {
    let runs =
        |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
    if word.as_encoded_bytes().contains(&b'/') {
        return Some(word.into()).filter(runs);
    }
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(word)).find(runs)
}

/// What `ldd` says of `file`, with nothing preloaded.
fn ldd(file: &Path) -> Option<Output> {
    Command::new("ldd").arg(file).env_remove("LD_PRELOAD").env("LC_ALL", "C").output().ok()
}

/// The path in the line `name => path (address)` of such a listing, which may be `not found`. A
/// library that our audit library has redirected is listed by its path alone.
fn listed_path<'a>(listing: &'a str, name: &str) -> Option<&'a Path> {
    listing.lines().find_map(|line| {
        let line = line.trim_start().rsplit_once(" (").map_or(line.trim_start(), |it| it.0);
        let (asked, path) = line.split_once(" => ").unwrap_or((line, line));
        asked.rsplit('/').next()?.starts_with(name).then_some(Path::new(path))
    })
}

/// Where the loader finds the library `name` for `file`.
pub fn dependency(file: &Path, name: &str) -> Option<PathBuf> {
    let listed = ldd(file)?;
    let listing = String::from_utf8_lossy(&listed.stdout);
    let path = listed_path(&listing, name)?;
    (path != Path::new("not found")).then(|| path.to_path_buf())
}

fn obstacle(program: &Path) -> Option<String> {
    let mut magic = [0; 4];
    File::open(program).and_then(|mut file| file.read_exact(&mut magic)).ok()?;
    if &magic != b"\x7fELF" {
        return None;
    }
    let listed = ldd(program)?;
    let (name, listing) = (program.display(), String::from_utf8_lossy(&listed.stdout));
    if listing.contains("statically linked")
        || String::from_utf8_lossy(&listed.stderr).contains("not a dynamic")
    {
        return Some(format!(
            "{name} is linked statically, so it cannot load rucx; link it dynamically"
        ));
    }
    let path_of = |wanted: &str| listed_path(&listing, wanted);
    let mpi = MPI_LIBRARIES.into_iter().find_map(path_of).filter(|path| path.is_absolute())?;
    let open_mpi = path_of("libopen-pal").is_some() || path_of("libopen-rte").is_some();
    if path_of("libucp.so").is_none() && !(open_mpi && component(mpi).is_some()) {
        return Some(format!(
            "{name} uses {}, which was built without UCX and cannot use rucx; use an MPI built with UCX",
            mpi.display()
        ));
    }
    let setting = if open_mpi { "OMPI_MCA_pml" } else { "MPIR_CVAR_CH4_NETMOD" };
    let choice = env::var(setting).ok()?;
    let named = choice.trim_start_matches('^').split(',').any(|it| it.eq_ignore_ascii_case("ucx"));
    (named == choice.starts_with('^') && !choice.is_empty()).then(|| {
        format!("{setting}={choice} keeps {name} from using rucx; leave it unset, or set it to ucx")
    })
}

/// The UCX component of Open MPI, where that is a file of its own in any of the usual places.
pub fn component(mpi: &Path) -> Option<PathBuf> {
    let mpi = fs::canonicalize(mpi).unwrap_or_else(|_| mpi.into());
    let beside = ["openmpi", "openmpi/lib/openmpi3"].map(|dir| mpi.with_file_name(dir));
    let chosen = env::var_os("OMPI_MCA_mca_base_component_path").unwrap_or_default();
    env::split_paths(&chosen)
        .chain(beside)
        .map(|dir| dir.join("mca_pml_ucx.so"))
        .find(|it| it.exists())
}
