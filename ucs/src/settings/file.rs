//! `ucx.conf`: where it lies, and its INI syntax as editors and people write it.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, OsStr},
    fs::OpenOptions,
    io::{ErrorKind, Read},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use super::{
    Entry, MOST_WARNINGS, Source, host,
    kind::bare,
    names::{Meaning, meaning},
};
use crate::{Error, Result, Status};

const NAME: &str = "ucx.conf";
const LARGEST: u64 = 1 << 20;

/// The files that exist, weakest first.
pub(super) fn places(warnings: &mut Vec<Error>) -> Vec<PathBuf> {
    let directory = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let chosen = directory("UCX_CONFIG_DIR");
    if let Some(chosen) = chosen.as_ref().filter(|chosen| !chosen.join(NAME).exists()) {
        let cause = format!("UCX_CONFIG_DIR={} holds no {NAME}", chosen.display());
        let remedy = "name the directory in which the file lies, or unset it";
        warnings.push(Error::new(Status::InvalidSetting, cause).with_remedy(remedy));
    }
    let installed = own_file().and_then(|file| Some(file.parent()?.parent()?.join("etc/ucx")));
    let mut files: Vec<PathBuf> = Vec::new();
    for place in [Some("/etc/ucx".into()), installed, directory("HOME"), chosen, Some(".".into())] {
        let Some(file) = place.map(|place| place.join(NAME)) else { continue };
        if let Ok(real) = file.canonicalize() {
            files.retain(|earlier| earlier.canonicalize().is_ok_and(|it| it != real));
            files.push(file);
        }
    }
    files
}

/// Every name and value in every `ucx.conf`, weakest first, for libraries that keep their own
/// settings there. Reading [`Settings`](super::Settings) reports what is wrong with the files.
pub fn filed() -> Vec<(String, String)> {
    let files = places(&mut Vec::new());
    let entries = files.iter().flat_map(|path| read(path, &mut Vec::new()).unwrap_or_default());
    entries.map(|entry| (entry.name, entry.value)).collect()
}

/// The shared library or the program that holds this code.
fn own_file() -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and its name lives as long as this code is loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_file as *const libc::c_void, &mut info) != 0;
        (found && !info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))
    };
    let path = name.map(|name| Path::new(OsStr::from_bytes(name.to_bytes())));
    match path
        .filter(|path| path.file_name().is_some_and(|it| it.to_string_lossy().contains(".so")))
    {
        Some(library) => library.canonicalize().ok(),
        None => env::current_exe().ok(),
    }
}

pub(super) fn read(path: &Path, warnings: &mut Vec<Error>) -> Result<Vec<Entry>> {
    let mut bytes = Vec::new();
    // A pipe of this name must not hang the program.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    match file.and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes)) {
        Ok(len) if len as u64 > LARGEST => {
            let cause = format!("{} is larger than 1 MiB", path.display());
            Err(Error::new(Status::InvalidSetting, cause)
                .with_remedy("it cannot be a file of settings: move it away"))
        }
        Ok(_) => Ok(parse(path, &bytes, warnings)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => {
            let error = Error::os(format_args!("read {}", path.display()), error);
            warnings.push(error.with_remedy("make it a readable file, or move it away"));
            Ok(Vec::new())
        }
    }
}

/// A comment starts with `#` or `;` at the start of a line, or after a space outside quotes.
fn uncommented(line: &str) -> &str {
    let (mut quote, mut previous) = (None, ' ');
    for (at, c) in line.char_indices() {
        match c {
            '#' | ';' if quote.is_none() && previous.is_whitespace() => return &line[..at],
            '"' | '\'' if quote.is_none() && line[at + 1..].contains(c) => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        previous = c;
    }
    line
}

/// As in UCX, a line that sets nothing is passed over with a warning.
pub(super) fn parse(path: &Path, bytes: &[u8], warnings: &mut Vec<Error>) -> Vec<Entry> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let (mut entries, mut applies) = (Vec::<Entry>::new(), true);
    for (index, whole) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
        let line = uncommented(whole).trim();
        if line.starts_with('[') && line.contains(']') {
            applies = true;
        } else if applies && !line.is_empty() {
            let source = Source::File(path.into(), index + 1);
            let (name, value) = line.split_once(['=', ':']).unwrap_or(("", line));
            let name = bare(name.strip_prefix("export ").unwrap_or(name));
            let entry = Entry { name: name.into(), value: value.trim().into(), source };
            let continues = whole.starts_with(char::is_whitespace)
                && !line.contains('=')
                && !matches!(meaning(name), Meaning::Setting(_) | Meaning::Foreign);
            if let Some(holds) = host::condition(name, bare(value)) {
                applies = holds;
            } else if let Some(open) =
                entries.last_mut().filter(|it| continues && it.value.is_empty())
            {
                open.value = line.into();
            } else if !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_') {
                entries.push(entry);
            } else if warnings.len() < MOST_WARNINGS {
                let warning = entry.error(format_args!("`{line}` sets nothing"));
                warnings
                    .push(warning.with_remedy("write UCX_NAME=value, or start a comment with #"));
            }
        }
    }
    entries
}
