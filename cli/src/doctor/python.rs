//! Which UCX a Python program would load. Wheels carry their own, which no `ldd` of Python shows.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ucs::{Error, Result, Status};

use super::{Finding, Level, Report};
use crate::run::{inspect::find, is_ours, python::is_python};

/// The paths that `python.py` prints.
fn ask(python: &Path, library: Option<&Path>) -> Result<Vec<PathBuf>> {
    let mut command = Command::new(python);
    command.args(["-c", include_str!("python.py")]).args(library).stdin(Stdio::null());
    let output = (command.output())
        .map_err(|error| Error::os(format_args!("run {}", python.display()), error))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let cause = format!("{} fails: {}", python.display(), said.lines().last().unwrap_or(""));
        return Err(Error::new(Status::Io, cause));
    }
    let paths = output.stdout.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

/// Opens each `libucp` of the program's packages in a Python of its own, and says what that gives.
pub fn check(python: &Path, program: &Path, report: &mut Report) {
    let (subject, found) = (program.display(), |level, cause| Finding::new(level, "python", cause));
    let carried = match ask(python, None) {
        Ok(carried) => carried,
        Err(error) => return report.add(Finding::of(Level::Warning, "python", &error)),
    };
    if carried.is_empty() {
        report.add(found(Level::Note, format!("no package of {} carries a UCX", python.display())));
    }
    for library in carried {
        let (mapped, asked) = (ask(python, Some(&library)), library.display());
        let split = |paths: Vec<_>| paths.into_iter().partition(|it: &PathBuf| is_ours(it));
        report.add(match mapped.map(split) {
            Ok::<(Vec<_>, Vec<_>), _>((ours, theirs)) => match (ours.first(), theirs.first()) {
                (Some(ours), None) => {
                    let ours = ours.display();
                    found(Level::Ok, format!("{subject} loads rucx, {ours}, in place of {asked}"))
                }
                (Some(_), Some(_)) => {
                    let cause = format!("{subject} calls rucx, but also loads {asked}");
                    found(Level::Warning, cause).fix("use `rucx run` without --preload")
                }
                (None, _) => {
                    let start = if is_python(program) || find(program.as_os_str()).is_some() {
                        subject.to_string()
                    } else {
                        format!("python3 {subject}")
                    };
                    found(Level::Warning, format!("{subject} would load UCX and not rucx: {asked}"))
                        .fix(format!("start it as `rucx run {start}`"))
                }
            },
            Err(error) => Finding::of(Level::Warning, "python", &error.context(asked)),
        });
    }
}
