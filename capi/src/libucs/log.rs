//! The log, as programs share it: their lines go into ours, and their handlers see both.
//!
//! A program's macros compare a line's level with that of its component, and then call
//! `ucs_log_dispatch`. That shows the line to the pushed handlers, and last to the default one.
#![allow(unsafe_code, non_upper_case_globals)]

use std::{
    ffi::{CStr, CString},
    panic::Location,
    ptr,
    sync::atomic::{
        AtomicPtr, AtomicU32,
        Ordering::{Relaxed, SeqCst},
    },
};

use ucs::{
    Settings,
    log::{self, Level},
};

use super::names::LOG_LEVELS;
use crate::{abi::*, convert::string, status::call};

const FATAL: c_uint = 0;
const TRACE_POLL: c_uint = 11;
const PRINT: c_uint = 13;
const CONTINUE: c_int = 1;
/// UCX's number for each of our levels.
const LEVELS: [(Level, c_uint); 5] = [
    (Level::Fatal, FATAL),
    (Level::Error, 1),
    (Level::Warn, 2),
    (Level::Info, 4),
    (Level::Debug, 5),
];

/// `ucs_log_component_config_t`: who logs, and how much.
#[repr(C)]
pub struct Component {
    pub level: AtomicU32,
    pub name: [u8; 16],
    pub file_filter: *const c_char,
}

/// `ucs_global_opts_t`. Only its first member means anything here, and the rest is zero.
#[repr(C)]
struct GlobalOptions {
    log: Component,
    rest: [u64; 52],
}

// SAFETY: the level is atomic, and the pointer leads to a constant.
unsafe impl Sync for GlobalOptions {}

/// Nothing is read at load time, so the level starts by letting everything through. The first line
/// that is dispatched, or the first context, puts it right.
#[unsafe(no_mangle)]
static ucs_global_opts: GlobalOptions = GlobalOptions {
    log: Component {
        level: AtomicU32::new(TRACE_POLL),
        name: *b"UCX\0\0\0\0\0\0\0\0\0\0\0\0\0",
        file_filter: c"*".as_ptr(),
    },
    rest: [0; _],
};

unsafe extern "C" {
    safe static rucx_log_handlers: [AtomicPtr<c_void>; 32];
    fn rucx_log_offer(
        file: *const c_char,
        line: c_uint,
        function: *const c_char,
        level: c_uint,
        component: *const Component,
        format: *const c_char,
        ...
    ) -> bool;
    /// On x86-64 and on aarch64, a `va_list` is passed as a pointer.
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, arguments: *mut c_void) -> c_int;
}

/// Rust can neither define a variadic function nor export one from C, so each of these jumps to
/// `variadic.c` with the arguments untouched.
macro_rules! variadic {
    ($($name:ident => $body:ident;)*) => {$(
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            unsafe extern "C" {
                fn $body();
            }
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}", sym $body);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $body);
        }
    )*};
}

variadic! {
    ucs_log_dispatch => rucx_log_dispatch;
    ucs_fatal_error_format => rucx_fatal_error_format;
}

/// Lets programs' macros see `UCX_LOG_LEVEL`.
pub fn publish_log_level() {
    log::configure_early();
    let enabled = LEVELS.into_iter().rfind(|&(level, _)| log::is_enabled(level));
    ucs_global_opts.log.level.store(enabled.map_or(FATAL, |(_, number)| number), Relaxed);
}

/// Sets the level or the file of the process's log. The other settings belong to a context.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_global_opts_set_value(
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    // SAFETY: by the contract.
    let (name, value) =
        unsafe { (string(name).unwrap_or_default(), string(value).unwrap_or_default()) };
    let pin: fn(&Settings) = match name.as_str() {
        "LOG_LEVEL" => |settings| log::pin_level(settings.log_level),
        "LOG_FILE" => |settings| log::pin_file(&settings.log_file),
        _ => return UCS_ERR_NO_ELEM,
    };
    call("ucs_global_opts_set_value", || {
        let mut settings = Settings::default();
        settings.set(&name, &value)?;
        pin(&settings);
        publish_log_level();
        Ok(())
    })
}

/// Writes a line to `UCX_LOG_FILE`, and ends the process after a fatal one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_default_handler(
    file: *const c_char,
    line: c_uint,
    function: *const c_char,
    level: c_uint,
    component: *const Component,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_int {
    let mut formatted = ptr::null_mut();
    // SAFETY: by the contract. It comes first, since `%m` reads `errno`.
    let is_formatted = unsafe { vasprintf(&mut formatted, format, arguments) } >= 0;
    let text = if is_formatted { formatted.cast_const() } else { format };
    if ucs_global_opts.log.level.load(Relaxed) == TRACE_POLL {
        publish_log_level();
    }
    // SAFETY: by the contract, and `vasprintf` has allocated its text.
    unsafe {
        let component = component.as_ref().unwrap_or(&ucs_global_opts.log);
        if level == FATAL {
            ucs_fatal_error_message(file, line, function, text);
        } else if level <= component.level.load(Relaxed) || level == PRINT {
            write(file, line, component, level, text);
        }
        if is_formatted {
            libc::free(formatted.cast());
        }
    }
    CONTINUE
}

/// # Safety
/// `file` and `text` are null or C strings.
unsafe fn write(
    file: *const c_char,
    line: c_uint,
    by: &Component,
    level: c_uint,
    text: *const c_char,
) {
    // SAFETY: passed on from the caller.
    let (path, text) =
        unsafe { (string(file).unwrap_or_default(), string(text).unwrap_or_default()) };
    let file = path.rsplit('/').next().unwrap_or_default();
    let name = CStr::from_bytes_until_nul(&by.name).unwrap_or_default().to_string_lossy();
    let level = LOG_LEVELS.get(level as usize).copied().unwrap_or_default().to_string_lossy();
    for text in text.lines().filter(|text| !text.is_empty()) {
        log::write(format_args!("{file}:{line} {name:4} {level:5} {text}"));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_fatal_error_message(
    file: *const c_char,
    line: c_uint,
    _function: *const c_char,
    text: *const c_char,
) -> ! {
    log::configure_early();
    // SAFETY: by the contract.
    unsafe { write(file, line, &ucs_global_opts.log, FATAL, text) };
    std::process::abort()
}

/// Adds a handler, which any thread may then call. It sees each line before the older ones do.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_push_handler(handler: *mut c_void) {
    publish_log_level();
    log::divert(offer);
    let take = |slot: &AtomicPtr<_>| {
        slot.compare_exchange(ptr::null_mut(), handler, SeqCst, SeqCst).is_ok()
    };
    if !rucx_log_handlers.iter().any(take) {
        say!(
            Error,
            "ucs_log_push_handler: the log has {} handlers already; pop one first",
            rucx_log_handlers.len()
        );
    }
}

/// Removes the newest handler. The default one stays.
#[unsafe(no_mangle)]
extern "C" fn ucs_log_pop_handler() {
    rucx_log_handlers.iter().rfind(|slot| !slot.swap(ptr::null_mut(), SeqCst).is_null());
}

/// Shows one of our own lines to the pushed handlers.
fn offer(level: Level, place: &Location<'_>, text: &str) -> bool {
    let number = LEVELS.into_iter().find(|it| it.0 == level).map_or(FATAL, |it| it.1);
    let [file, text] = [place.file(), text].map(|it| CString::new(it).unwrap_or_default());
    let (component, format) = (&ucs_global_opts.log, c"%s".as_ptr());
    // SAFETY: the format fits its argument, and the program vouches for its handlers.
    unsafe {
        rucx_log_offer(
            file.as_ptr(),
            place.line(),
            c"rucx".as_ptr(),
            number,
            component,
            format,
            text.as_ptr(),
        )
    }
}

/// Asks that the library handle no signals, which it never does.
#[unsafe(no_mangle)]
extern "C" fn ucs_debug_disable_signals() {}
