//! Which UCX an MPI program would load, as the loader sees it in this environment.

use std::{
    env,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::Command,
};

use ucs::{Error, Result, Status};

use super::{Finding, Level, Report, python};
use crate::run::{
    inspect::{component, dependency, find, obstacles},
    python::interpreter,
};

pub fn check(program: Option<&Path>, report: &mut Report) -> Result<()> {
    // These tools link their MPI's library, which the launchers do not.
    let tool = || ["ompi_info", "mpichversion"].iter().find_map(|name| find(name.as_ref()));
    let (path, subject) = match program {
        Some(program) => {
            let path = find(program.as_os_str())
                .or_else(|| find(Path::new(".").join(program).as_os_str()));
            if let Some(python) = interpreter(path.as_deref().unwrap_or(program)) {
                python::check(&python, program, report);
                return Ok(());
            }
            let cause = format!("--program {} is no program", program.display());
            let missing = Error::new(Status::InvalidParam, cause)
                .with_remedy("give the path of an executable");
            (path.ok_or(missing)?, program.display().to_string())
        }
        None => match tool() {
            Some(tool) => (tool.clone(), format!("the MPI of {}", tool.display())),
            None => return Ok(()),
        },
    };
    if let Err(error) = Command::new("ldd").arg("--version").output() {
        let error = Error::os(format_args!("run ldd to check {subject}"), error);
        report.add(Finding::of(Level::Note, "mpi", &error));
        return Ok(());
    }
    // Having an MPI installed is no fault of a host.
    let level = |asked| if program.is_some() { asked } else { Level::Note };
    for obstacle in obstacles(&[path.clone().into()]) {
        let (cause, remedy) = obstacle.split_once("; ").unwrap_or((&obstacle, "see `rucx run -h`"));
        report.add(Finding::new(level(Level::Failure), "mpi", cause).fix(remedy));
    }
    report.add(match ucx_of(&path) {
        Some(library) if crate::run::is_ours(&library) => {
            Finding::new(Level::Ok, "mpi", format!("{subject} loads rucx, {}", library.display()))
        }
        Some(library) => {
            let cause = format!("{subject} would load UCX and not rucx: {}", library.display());
            let program = program.map_or("./app".into(), |_| subject);
            Finding::new(level(Level::Warning), "mpi", cause)
                .fix(format!("start it as `mpirun -n 2 rucx run {program}`"))
        }
        None if is_script(&path) => Finding::new(
            Level::Note,
            "mpi",
            format!("{subject} is a script, which was not looked into"),
        )
        .fix("give --program the program that it starts"),
        None => Finding::new(Level::Note, "mpi", format!("{subject} is not linked with UCX")),
    });
    Ok(())
}

fn is_script(path: &Path) -> bool {
    let mut start = [0; 2];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && &start == b"#!"
}

/// The `libucp` of a program, or of the component that its Open MPI would open.
fn ucx_of(program: &Path) -> Option<PathBuf> {
    let preloaded = env::var("LD_PRELOAD").unwrap_or_default();
    let preloaded = preloaded.split([':', ' ']).find(|it| it.contains("libucp.so"));
    let linked = dependency(program, "libucp.so")
        .or_else(|| dependency(program, "libucp-"))
        .or_else(|| dependency(&component(&dependency(program, "libmpi.so")?)?, "libucp.so"))?;
    Some(preloaded.map_or(linked, PathBuf::from))
}
