//! Logging. Events go to the application's `tracing` subscriber if it has one, and otherwise to
//! standard error or `UCX_LOG_FILE` under `UCX_LOG_LEVEL`. rucx installs no subscriber.
//!
//! The C library shares this log with its callers: it writes their lines with [`write()`], and shows
//! ours to their handlers through [`divert`].

use std::{
    collections::BTreeSet,
    fmt::{self, Write as _},
    fs::OpenOptions,
    io::Write as _,
    panic::Location,
    sync::{
        Mutex, OnceLock, RwLock,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
    time::SystemTime,
};

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use tracing::{dispatcher, subscriber::NoSubscriber};

use crate::Settings;

/// How much is logged, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// Nothing.
    Fatal,
    /// Failures that no call can return.
    Error,
    /// Things that work worse than they should.
    Warn,
    /// Choices made: lanes and protocols.
    Info,
    /// Steps of set-up and wireup.
    Debug,
}

/// Sees a line and where it came from, and says whether it has dealt with it.
pub type Diversion = fn(Level, &Location<'_>, &str) -> bool;

static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static FILE: RwLock<String> = RwLock::new(String::new());
static IS_CONFIGURED: AtomicBool = AtomicBool::new(false);
/// Whether the program has chosen these for the process, whatever its contexts' settings say.
static IS_LEVEL_PINNED: AtomicBool = AtomicBool::new(false);
static IS_FILE_PINNED: AtomicBool = AtomicBool::new(false);
static DIVERSION: OnceLock<Diversion> = OnceLock::new();

/// Applies the log settings to the whole process, and reports the settings that have no effect.
pub fn configure(settings: &Settings) {
    apply(settings);
    if settings.warn_unused_env_vars {
        settings.warnings().iter().for_each(|warning| once(Level::Warn, warning));
    }
    settings.unheeded().for_each(|warning| once(Level::Warn, warning));
    if !settings.ignored().is_empty() {
        once(Level::Info, format!("no effect in rucx: {}", settings.ignored().join(", ")));
    }
}

fn apply(settings: &Settings) {
    if !IS_LEVEL_PINNED.load(Relaxed) {
        LEVEL.store(settings.log_level as u8, Relaxed);
    }
    if !IS_FILE_PINNED.load(Relaxed) {
        set_file(&settings.log_file);
    }
    IS_CONFIGURED.store(true, Relaxed);
}

fn set_file(name: &str) {
    if let Ok(mut file) = FILE.write() {
        *file = settled(name.strip_prefix("file:").unwrap_or(name));
    }
}

/// Takes the level and the file from the environment, if no context has set them yet.
pub fn configure_early() {
    if !IS_CONFIGURED.load(Relaxed) {
        // The first context reports what is wrong with the settings.
        apply(&Settings::from_env().unwrap_or_default());
    }
}

/// Sets the level, for later contexts too.
pub fn pin_level(level: Level) {
    IS_LEVEL_PINNED.store(true, Relaxed);
    LEVEL.store(level as u8, Relaxed);
}

/// Sets the file as `UCX_LOG_FILE` does, for later contexts too.
pub fn pin_file(name: &str) {
    IS_FILE_PINNED.store(true, Relaxed);
    set_file(name);
}

/// Whether `UCX_LOG_LEVEL` lets lines of this level through.
pub fn is_enabled(level: Level) -> bool {
    level as u8 <= LEVEL.load(Relaxed)
}

/// Shows each line to `diversion` before it is written. A process has only one: the first.
pub fn divert(diversion: Diversion) {
    DIVERSION.get_or_init(|| diversion);
}

/// The name of the log with the parts filled in that must not change from line to line, or that
/// come from the environment. The async thread writes lines too, and `getenv` crashes if the
/// application calls `setenv` meanwhile.
#[allow(unsafe_code)]
fn settled(name: &str) -> String {
    static START: OnceLock<[u8; 20]> = OnceLock::new();
    let start = || {
        let mut text = [0; 20];
        // SAFETY: zeros are a valid `tm`, and `strftime` writes no more than the room that it is given.
        unsafe {
            let mut now: libc::tm = std::mem::zeroed();
            libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut now);
            libc::strftime(text.as_mut_ptr().cast(), text.len(), c"%F-%H-%M-%S".as_ptr(), &now);
        }
        text
    };
    let user = std::env::var("USER").unwrap_or_else(|_| nix::unistd::getuid().to_string());
    let mut name = name.replace("%i", &nix::unistd::geteuid().to_string()).replace("%u", &user);
    if name.contains("%t") {
        name = name.replace("%t", &String::from_utf8_lossy(&START.get_or_init(start)[..19]));
    }
    if name.contains("%c") {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let first = (0..CpuSet::count()).find(|&cpu| allowed.is_set(cpu) == Ok(true));
        name = name.replace("%c", &format!("{:02}", first.unwrap_or(0)));
    }
    name
}

/// Logs a line unless this process has done so before. It is for set-up, which MPI repeats.
#[cold]
#[track_caller]
pub fn once(level: Level, text: impl fmt::Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // In a forked child the lock may be held by a thread that is gone.
    if SAID.try_lock().map_or(true, |mut said| said.insert(text.to_string())) {
        emit(level, format_args!("{text}"));
    }
}

/// The name of this host.
pub fn host_name() -> String {
    nix::unistd::gethostname()
        .map_or_else(|_| "unknown".into(), |name| name.to_string_lossy().into())
}

/// `text` with control characters escaped, so that a peer's words cannot forge a line.
pub fn one_line(text: impl fmt::Display) -> String {
    text.to_string().chars().fold(String::new(), |mut line, c| {
        // Some viewers also break lines at U+2028 and U+2029, and reorder text after the others.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
        line
    })
}

/// Logs one line. [`log!`](crate::log!) is the short way to call this.
#[cold]
#[track_caller]
pub fn emit(level: Level, text: fmt::Arguments<'_>) {
    if dispatcher::get_default(|current| !current.is::<NoSubscriber>()) {
        match level {
            Level::Fatal | Level::Error => tracing::error!(target: "rucx", "{}", one_line(text)),
            Level::Warn => tracing::warn!(target: "rucx", "{}", one_line(text)),
            Level::Info => tracing::info!(target: "rucx", "{}", one_line(text)),
            Level::Debug => tracing::debug!(target: "rucx", "{}", one_line(text)),
        }
    } else if is_enabled(level) {
        let (text, place) = (one_line(text), Location::caller());
        if !DIVERSION.get().is_some_and(|diversion| diversion(level, place, &text)) {
            let level = format!("{level:?}").to_uppercase();
            write_or("stderr", format_args!("rucx {level:5} {text}"));
        }
    }
}

/// Writes a caller's line to the log, whatever the level, after the time and the process. Without
/// `UCX_LOG_FILE` it goes to standard output, where UCX puts it.
pub fn write(text: fmt::Arguments<'_>) {
    write_or("stdout", text);
}

fn write_or(default: &str, text: fmt::Arguments<'_>) {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let (host, pid) = (one_line(host_name()), std::process::id());
    let mut line = format!("[{}.{:06}] [{host}:{pid}] ", time.as_secs(), time.subsec_micros());
    let _infallible = writeln!(line, "{}", one_line(text));
    let path = FILE.read().map(|path| path.clone()).unwrap_or_default();
    let written = match if path.is_empty() { default } else { &path } {
        "stderr" => false,
        "stdout" => std::io::stdout().write_all(line.as_bytes()).is_ok(),
        _ => {
            let program = std::env::current_exe().unwrap_or_default();
            let path = (path.replace("%p", &pid.to_string()).replace("%h", &host))
                .replace("%e", &program.file_name().unwrap_or_default().to_string_lossy());
            let file = OpenOptions::new().create(true).append(true).open(path);
            file.and_then(|mut file| file.write_all(line.as_bytes())).is_ok()
        }
    };
    if !written {
        let _nowhere_else = std::io::stderr().write_all(line.as_bytes());
    }
}

/// Logs a formatted line at a [`Level`](crate::log::Level): `log!(Warn, "{device} is down")`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($text:tt)+) => {
        $crate::log::emit($crate::log::Level::$level, format_args!($($text)+))
    };
}

#[cfg(test)]
mod tests {
    #[test]
    fn foreign_text_stays_on_one_line() {
        assert_eq!(super::one_line("a\nb\x1b[2J"), "a\\nb\\u{1b}[2J");
        assert_eq!(super::one_line("é\u{2028}\u{202e}"), "é\\u{2028}\\u{202e}");
    }
}
