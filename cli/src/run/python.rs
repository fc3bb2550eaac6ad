//! Telling Python programs, whose wheels may carry a UCX of their own.

use std::{
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::inspect::find;

pub fn is_python(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"))
}

/// The Python that runs `program`: itself, the one in its first lines, or for a plain `.py` file
/// the one on `PATH`. Where a path is long or has spaces, pip names it in the second line.
pub fn interpreter(program: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(program).ok()?.take(4096).read_to_end(&mut start).ok()?;
    if is_python(program) && program.extension().is_none_or(|it| it != "py") {
        return Some(program.into());
    }
    let start = String::from_utf8_lossy(&start);
    let mut lines = start.strip_prefix("#!").unwrap_or_default().lines();
    let first = lines.next().unwrap_or_default().split_whitespace();
    let second =
        lines.next().and_then(|line| line.strip_prefix("'''exec' ")?.split_once(" \"$0\""));
    let mut words = first.chain(second.map(|(path, _)| path.trim_matches(['"', '\''])));
    let named = words.find(|word| is_python(Path::new(word)));
    find(named.or(program.extension().filter(|it| *it == "py").map(|_| "python3"))?.as_ref())
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn a_script_names_its_python_as_pip_writes_it() {
        let dir = std::env::temp_dir().join(format!("rucx python {}", std::process::id()));
        let (python, script) = (dir.join("python3.11"), dir.join("tool"));
        fs::create_dir_all(&dir).unwrap();
        fs::write(&python, "").unwrap();
        fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
        let of = |text: &str| fs::write(&script, text).map(|()| interpreter(&script)).unwrap();
        let quoted = format!("#!/bin/sh\n'''exec' \"{}\" \"$0\" \"$@\"\n", python.display());
        assert_eq!(of(&quoted).as_ref(), Some(&python));
        assert_eq!(of("#!/usr/bin/env python3\r\n"), find("python3".as_ref()));
        assert_eq!(of("#!/bin/sh\npython3 job.py\n"), None);
        assert_eq!(interpreter(&python).as_ref(), Some(&python));
        fs::remove_dir_all(dir).unwrap();
    }
}
