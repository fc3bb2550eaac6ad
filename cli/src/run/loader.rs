//! Making the loader take rucx's libraries in place of UCX's.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use ucs::{Error, Result, Status};

/// With any of these left out, the loader would still bring in that part of the real UCX.
const LIBRARIES: [&str; 4] =
    ["lib/libucp.so.0", "lib/libuct.so.0", "lib/libucs.so.0", "lib/libucm.so.0"];
/// Built from `cli/audit`.
const AUDIT: &str = "lib/rucx/audit.so";

/// An installation of rucx.
pub struct Prefix<'a>(&'a Path);

impl<'a> Prefix<'a> {
    /// The one whose `bin` holds this program.
    pub fn of(rucx: &'a Path) -> Result<Self> {
        let prefix = rucx.ancestors().nth(2).unwrap_or(Path::new("/"));
        let libucp = prefix.join(LIBRARIES[0]);
        if libucp.is_file() && !is_ours(&libucp) {
            let cause = format!("the libucp in {}/lib is not rucx's", prefix.display());
            return Err(Error::new(Status::Unsupported, cause).with_remedy(
                "install rucx with `make install PREFIX=DIR`, in a directory without UCX",
            ));
        }
        let mut files = LIBRARIES.into_iter().chain([AUDIT]).map(|name| prefix.join(name));
        if let Some(missing) = files.find(|file| !file.is_file()) {
            return Err(Error::new(Status::Io, format!("{} is missing", missing.display()))
                .with_remedy("install rucx with `make install PREFIX=DIR`, and use DIR/bin/rucx"));
        }
        if prefix.to_string_lossy().contains([' ', ':']) {
            let cause = format!("the loader cannot be pointed to {}", prefix.display());
            return Err(Error::new(Status::Unsupported, cause)
                .with_remedy("install rucx under a path without spaces or colons"));
        }
        Ok(Self(prefix))
    }

    /// Has `command` and its children load our libraries whenever they ask for UCX's. False if
    /// the loader cannot do that well, and nothing was changed. Only this keeps a wheel's own UCX
    /// out, so it is worth its cost to a program that `is_python`, whose modules are bound at once.
    pub fn redirect(&self, command: &mut Command, is_python: impl FnOnce() -> bool) -> bool {
        let audit = self.0.join(AUDIT);
        // The loader passes over a longer name in silence.
        let works = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"))
            && (auditing_is_free() || is_python())
            && audit.as_os_str().len() < 255;
        if works {
            command.env("LD_AUDIT", extended("LD_AUDIT", &[AUDIT], [audit]));
        }
        works
    }

    /// Has `command` and all its children load our libraries, whether they use them or not.
    pub fn preload(&self, command: &mut Command) {
        let libraries = LIBRARIES.map(|name| self.0.join(name));
        command.env("LD_PRELOAD", extended("LD_PRELOAD", &LIBRARIES, libraries));
        match extended("LD_AUDIT", &[AUDIT], []) {
            theirs if theirs.is_empty() => command.env_remove("LD_AUDIT"),
            theirs => command.env("LD_AUDIT", theirs),
        };
        // AddressSanitizer insists on coming first, for fear of another `malloc`, which our libraries lack.
        let allow = "verify_asan_link_order=0";
        command.env("ASAN_OPTIONS", extended("ASAN_OPTIONS", &[allow], [allow.into()]));
    }
}

/// Whether a `libucp` is rucx's, by the advice in its error messages.
pub fn is_ours(library: &Path) -> bool {
    std::fs::read(library).is_ok_and(|bytes| bytes.windows(10).any(|it| it == b"`rucx info"))
}

/// The list in `variable`, less what an outer `rucx run` has added, and then `ours`. The user's own
/// libraries stay first, since sanitizers and profilers need that.
fn extended(variable: &str, earlier: &[&str], ours: impl IntoIterator<Item = PathBuf>) -> OsString {
    let before = env::var_os(variable).unwrap_or_default();
    let is_theirs = |it: &PathBuf| it != "" && !earlier.iter().any(|name| it.ends_with(name));
    env::join_paths(env::split_paths(&before).filter(is_theirs).chain(ours))
        .expect("no path has a colon")
}

/// Before glibc 2.35, any audit library sends every call between libraries through the loader.
fn auditing_is_free() -> bool {
    glibc_version() >= Some((2, 35)) || has_backported_auditing()
}

/// Red Hat's later builds of glibc 2.28 and 2.34 have the auditing of 2.35, which brought this function.
#[allow(unsafe_code)]
fn has_backported_auditing() -> bool {
    // SAFETY: the name is a C string, and the function is not called.
    !unsafe { nix::libc::dlsym(nix::libc::RTLD_DEFAULT, c"_dl_audit_preinit".as_ptr()) }.is_null()
}

#[allow(unsafe_code)]
fn glibc_version() -> Option<(u32, u32)> {
    #[cfg(not(target_env = "gnu"))]
    let version = c"";
    // SAFETY: it returns a static string.
    #[cfg(target_env = "gnu")]
    let version = unsafe { std::ffi::CStr::from_ptr(nix::libc::gnu_get_libc_version()) };
    let mut numbers = version.to_str().ok()?.split('.').map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}
