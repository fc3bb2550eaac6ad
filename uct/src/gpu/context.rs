//! The application's GPU contexts that rucx has worked in, and the streams that it has there.
//!
//! The application may destroy or reset a context, and get another at the same address. To hand the
//! driver anything of a dead one is undefined, so each has a marker that ends with it.

use std::{
    hash::{Hash, Hasher},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use ucs::{Error, Result, Status, fork::Process};

use super::{
    copy::Streams,
    detect,
    driver::{CaptureMode, Driver, Marker, RawContext},
};

/// The context of a driver in which an allocation is worked on.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// 0 for memory that belongs to a device, and to no context.
    context: usize,
    /// That device. Otherwise the id of an allocation, whose life proves that of the context.
    detail: u64,
}

impl Owner {
    pub(super) fn context(context: RawContext, allocation: u64) -> Self {
        Self { context: context.0, detail: allocation }
    }

    pub(super) fn device(device: u32) -> Self {
        Self { context: 0, detail: device.into() }
    }

    fn as_device(self) -> Option<u32> {
        (self.context == 0).then_some(self.detail as u32)
    }
}

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        (self.context, self.as_device()) == (other.context, other.as_device())
    }
}

impl Eq for Owner {}

impl Hash for Owner {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.context, self.as_device()).hash(state);
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One life of a context.
pub(super) struct Context {
    pub driver: &'static dyn Driver,
    pub device: u32,
    /// No other context of the process has it.
    pub serial: u64,
    pub streams: Mutex<Streams>,
    raw: RawContext,
    marker: Marker,
    /// Allocations that have been seen in it. While one of them is in use, nobody need ask.
    witnesses: [AtomicU64; 256],
    /// Whether it is a primary context that we have retained.
    is_retained: AtomicBool,
    /// Whether it serves the memory of its device that has no context.
    serves_device: AtomicBool,
    process: Process,
}

/// Keeps a context current on this thread.
pub(super) struct Entered(Option<&'static dyn Driver>);

impl Entered {
    /// # Safety
    /// `raw` is alive.
    unsafe fn new(driver: &'static dyn Driver, raw: RawContext) -> Result<Self> {
        if driver.current()? == Some(raw) {
            return Ok(Self(None));
        }
        // SAFETY: the caller's promise.
        unsafe { driver.push(raw) }.map(|()| Self(Some(driver)))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: `new` has pushed a context on this thread.
        self.0.inspect(|driver| unsafe { driver.pop() });
    }
}

/// Lets this thread wait and allocate while the application captures a graph.
pub(super) struct Unrestricted(&'static dyn Driver, Option<CaptureMode>);

impl Unrestricted {
    pub fn new(driver: &'static dyn Driver) -> Self {
        Self(driver, driver.relax())
    }
}

impl Drop for Unrestricted {
    fn drop(&mut self) {
        self.1.inspect(|&mode| self.0.restore(mode));
    }
}

impl Context {
    /// # Safety
    /// `raw` is alive.
    unsafe fn new(driver: &'static dyn Driver, raw: RawContext) -> Result<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        // SAFETY: the caller's promise.
        let _guards = (unsafe { Entered::new(driver, raw) }?, Unrestricted::new(driver));
        let device = driver.current_device()?;
        // SAFETY: the context is current.
        let marker = unsafe {
            driver.order_context();
            driver.mark()?
        };
        detect::note_use();
        Ok(Self {
            driver,
            device,
            serial: SERIALS.fetch_add(1, Relaxed),
            streams: Mutex::default(),
            raw,
            marker,
            witnesses: [const { AtomicU64::new(0) }; _],
            is_retained: AtomicBool::new(false),
            serves_device: AtomicBool::new(false),
            process: Process::current(),
        })
    }

    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub fn is_alive(&self) -> bool {
        !self.is_inherited() && self.driver.is_marked(self.marker)
    }

    /// The same, for a caller who knows that the allocation `id` is alive at this context's address.
    fn is_alive_with(&self, id: u64) -> bool {
        let slot = &self.witnesses[id as usize % self.witnesses.len()];
        if id != 0 && slot.load(Relaxed) == id {
            return true;
        }
        self.is_alive() && {
            slot.store(id, Relaxed);
            true
        }
    }

    /// Makes it current, for calls that only queue work. The caller has just got it from
    /// [`Contexts`].
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: `Contexts` gives only living contexts.
        unsafe { Entered::new(self.driver, self.raw) }
    }

    /// The same for any call.
    pub fn run<T>(&self, work: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        let _guards = (self.enter()?, Unrestricted::new(self.driver));
        work(self.driver)
    }

    /// Runs `release` in the context, unless its end has released everything.
    pub fn release(&self, release: impl FnOnce(&dyn Driver)) {
        if self.is_alive() {
            let _nothing_can_be_done = self.run(|driver| {
                release(driver);
                Ok(())
            });
        }
    }

    /// The same for what outlives a context, and needs none for its release.
    pub fn release_anyway(&self, release: impl FnOnce(&dyn Driver)) {
        if !self.is_inherited() {
            let _guards = (self.is_alive().then(|| self.enter()), Unrestricted::new(self.driver));
            release(self.driver);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        // SAFETY: they were made in this context, and nothing uses them any more.
        self.release(|driver| unsafe {
            lock(&self.streams).destroy(driver);
            driver.unmark(self.marker);
        });
        if self.is_retained.load(Relaxed) {
            let _guard = Unrestricted::new(self.driver);
            // SAFETY: we have retained it, and a reset leaves that count alone.
            unsafe { self.driver.release_primary(self.device) };
        }
    }
}

/// All of them. Each call returns a context that is alive.
pub(super) struct Contexts {
    known: Mutex<Vec<Arc<Context>>>,
    process: Process,
}

impl Default for Contexts {
    fn default() -> Self {
        Self { known: Mutex::default(), process: Process::current() }
    }
}

impl Contexts {
    /// A forked child must take none of the locks that it has inherited.
    pub fn check_process(&self) -> Result<()> {
        if self.process.is_current() {
            return Ok(());
        }
        Err(Error::new(Status::InvalidParam, "the GPU queues were made before fork")
            .with_remedy("a child process must create its own context"))
    }

    fn find(&self, fits: impl Fn(&Context) -> bool) -> Option<Arc<Context>> {
        self.check_process().ok()?;
        lock(&self.known).iter().rfind(|it| fits(it)).cloned()
    }

    pub fn living(&self) -> Vec<Arc<Context>> {
        let mut all = self.check_process().map(|()| lock(&self.known).clone()).unwrap_or_default();
        all.retain(|it| it.is_alive());
        all
    }

    fn last_of(&self, owner: Owner) -> Option<Arc<Context>> {
        match owner.as_device() {
            Some(device) => self.find(|it| it.device == device && it.serves_device.load(Relaxed)),
            None => self.find(|it| it.raw.0 == owner.context),
        }
    }

    /// The context that has served `owner`, whose allocation may have been freed.
    pub fn used_by(&self, owner: Owner) -> Option<Arc<Context>> {
        self.last_of(owner).filter(|it| it.is_alive())
    }

    /// The context for `owner`, whose allocation is alive.
    pub fn of(&self, owner: Owner) -> Result<Arc<Context>> {
        let Some(device) = owner.as_device() else {
            let known = self.last_of(owner).filter(|it| it.is_alive_with(owner.detail));
            // SAFETY: an allocation does not outlive its context.
            return known.map_or_else(|| unsafe { self.adopt(RawContext(owner.context)) }, Ok);
        };
        // The choice lasts, so that one owner's copies stay in order whichever thread starts them.
        match self.last_of(owner) {
            Some(chosen) if chosen.is_alive() => return Ok(chosen),
            Some(dead) => dead.serves_device.store(false, Relaxed),
            None => self.check_process()?,
        }
        let is_current = detect::driver()?.current_device().is_ok_and(|it| it == device);
        let chosen = if is_current { self.current() } else { self.primary(device) }?;
        let known = lock(&self.known);
        let other = known.iter().find(|it| it.device == device && it.serves_device.load(Relaxed));
        let other = other.cloned();
        chosen.serves_device.fetch_or(other.is_none(), Relaxed);
        drop(known);
        Ok(other.unwrap_or(chosen))
    }

    /// The calling thread's.
    pub fn current(&self) -> Result<Arc<Context>> {
        let driver = detect::driver()?;
        let raw = driver.current_device().and_then(|_| driver.current()).ok().flatten();
        let raw = raw.ok_or_else(|| {
            Error::new(Status::NoDevice, "this thread has no current GPU context")
                .with_remedy("make one current first, as cudaSetDevice does, or name a device")
        })?;
        // SAFETY: the driver has just named its device.
        unsafe { self.adopt(raw) }
    }

    /// The primary context of a device, which this starts if need be.
    pub fn primary(&self, device: u32) -> Result<Arc<Context>> {
        let known = self.find(|it| it.device == device && it.is_retained.load(Relaxed));
        if let Some(known) = known.filter(|it| it.is_alive()) {
            return Ok(known);
        }
        let driver = detect::driver()?;
        let _guard = Unrestricted::new(driver);
        let raw = driver.retain_primary(device)?;
        // SAFETY: it is retained.
        let context = unsafe { self.adopt(raw) };
        if !context.as_ref().is_ok_and(|it| !it.is_retained.swap(true, Relaxed)) {
            // SAFETY: nobody has taken over the count from above.
            unsafe { driver.release_primary(device) };
        }
        context
    }

    /// # Safety
    /// `raw` is alive.
    #[cold]
    unsafe fn adopt(&self, raw: RawContext) -> Result<Arc<Context>> {
        self.check_process()?;
        let mut all = lock(&self.known).clone();
        let dead: Vec<_> = all.extract_if(.., |it| !it.is_alive()).collect();
        lock(&self.known).retain(|it| dead.iter().all(|dead| dead.serial != it.serial));
        if let Some(known) = all.iter().find(|it| it.raw == raw) {
            return Ok(Arc::clone(known));
        }
        // SAFETY: the caller's promise.
        let fresh = Arc::new(unsafe { Context::new(detect::driver()?, raw) }?);
        let mut known = lock(&self.known);
        // Another thread may have been faster.
        let first = known.iter().find(|it| it.raw == raw).cloned();
        known.extend(first.is_none().then(|| Arc::clone(&fresh)));
        drop(known);
        Ok(first.unwrap_or(fresh))
    }
}
