//! The one lock, the way into every call, the thread for host functions, and what happens at a fork and at exit.
#![allow(unsafe_code)]

use crate::abi::CUresult;
use crate::api::lookup;
use crate::driver::Driver;
use crate::error::*;
use crate::report::{self, refuse};
use crate::settings::Settings;
use crate::stream::{Cause, HostFunction, Point};
use crate::{counts, thread};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long the thread for host functions, and a wait for it, sleep between looks.
const NAP: Duration = Duration::from_micros(50);

/// What every call fails with, or 0 between `cuInit` and exit.
static STATE: AtomicU32 = AtomicU32::new(NOT_INITIALIZED);
/// The process that has called `cuInit` has forked, and this is the child.
const FORKED: u32 = u32::MAX;

static DRIVER: LazyLock<Option<Mutex<Driver>>> = LazyLock::new(|| {
    let settings =
        Settings::from_env().map_err(|why| report::print("error", format_args!("{why}")));
    settings.ok().map(|settings| Mutex::new(Driver::new(settings)))
});

/// The driver, locked except during a wait.
pub struct Locked(Option<MutexGuard<'static, Driver>>);

impl Deref for Locked {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.0.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Driver {
        self.0.as_mut().expect("the lock is held")
    }
}

/// Fails if the settings are bad.
pub fn lock() -> Result<Locked> {
    let driver = DRIVER.as_ref().ok_or(INVALID_VALUE)?;
    Ok(Locked(Some(driver.lock().unwrap_or_else(PoisonError::into_inner))))
}

impl Locked {
    fn unlocked(&mut self, action: impl FnOnce()) {
        self.0 = None;
        action();
        *self = lock().expect("the settings were good");
    }

    pub fn wait(&mut self, goal: Point) {
        while !self.streams.advance(goal, Cause::Wait) {
            self.unlocked(|| std::thread::sleep(NAP));
        }
    }

    /// Starts the thread for host functions, unless it runs. It ends when none is left.
    pub fn start_thread(&mut self) -> Result {
        if !self.has_thread {
            let builder = std::thread::Builder::new().name("cumock".into());
            builder.spawn(run_host_functions).map_err(|_| OPERATING_SYSTEM)?;
            self.has_thread = true;
        }
        Ok(())
    }
}

fn run_host_functions() {
    thread::IN_HOST_FUNCTION.set(true);
    thread::CALL.set("a stream");
    std::thread::sleep(NAP);
    let Ok(mut driver) = lock() else { return };
    while driver.streams.has_host_functions() && STATE.load(Ordering::Relaxed) == 0 {
        let next = driver.streams.next_host_function();
        driver.settle();
        driver.unlocked(|| match next {
            Some((_, HostFunction::Plain(function, data), Ok(()))) => function(data),
            Some((_, HostFunction::Plain(..), Err(_))) => {}
            Some((_, HostFunction::Callback(function, named, data), health)) => {
                function(named, code(health), data)
            }
            None => std::thread::sleep(NAP),
        });
        if let Some((stream, ..)) = next {
            driver.streams.finish(stream);
        }
    }
    driver.has_thread = false;
}

pub fn code(result: Result) -> CUresult {
    result.err().unwrap_or(0)
}

/// Runs an entry point that works before `cuInit`.
pub fn call_early(symbol: &'static str, body: impl FnOnce(&mut Locked) -> Result) -> CUresult {
    // A thread that held the lock at the fork is not here to release it.
    if STATE.load(Ordering::Relaxed) == FORKED {
        return NOT_INITIALIZED;
    }
    thread::CALL.set(symbol);
    code(lock().and_then(|mut driver| {
        driver.counts.call(symbol);
        if thread::IN_HOST_FUNCTION.get() {
            return Err(refuse!(NOT_PERMITTED, "a host function must not call the driver"));
        }
        let version = driver.settings.version;
        if version < lookup::NEWEST && version < lookup::since(symbol) {
            return Err(refuse!(NOT_SUPPORTED, "a driver of version {version} has no such symbol"));
        }
        driver.settings.faults.strikes(symbol).map_or(Ok(()), Err)?;
        let result = body(&mut driver);
        driver.settle();
        result
    }))
}

/// Runs an entry point.
pub fn call(symbol: &'static str, body: impl FnOnce(&mut Locked) -> Result) -> CUresult {
    call_early(symbol, |driver| match STATE.load(Ordering::Relaxed) {
        0 => body(driver),
        state => Err(state),
    })
}

pub fn is_running() -> bool {
    STATE.load(Ordering::Relaxed) == 0
}

/// The caller holds the lock.
pub fn initialize() -> Result {
    extern "C" fn in_child() {
        STATE.store(FORKED, Ordering::Relaxed);
    }
    match STATE.load(Ordering::Relaxed) {
        NOT_INITIALIZED => STATE.store(0, Ordering::Relaxed),
        state => return require(state == 0, state),
    }
    // SAFETY: the library is never unloaded, so both handlers stay.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    }
    Ok(())
}

/// Exit handlers that were registered before `cuInit` run after this one, and find the driver gone.
extern "C" fn at_exit() {
    if STATE.compare_exchange(0, DEINITIALIZED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        && let Ok(mut driver) = lock()
        && let Some(path) = &driver.settings.stats
    {
        let path = path.replace("%p", &std::process::id().to_string());
        if let Err(why) = std::fs::write(&path, counts::all(&mut driver)) {
            report::print("error", format_args!("CUMOCK_STATS: cannot write {path}: {why}"));
        }
    }
}
