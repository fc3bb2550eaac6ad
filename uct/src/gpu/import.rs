//! Peers' allocations, mapped into our contexts.
//!
//! A mapping keeps its memory alive after the peer has freed it, so one that is idle is closed.
//! Closing may wait for the device. The sweeper does it, unless the mapping is in a new one's way.

use std::{
    os::fd::AsFd,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use ucs::{Error, Result, Status, engine::is_async_thread};

use super::{
    Gpus, Origin, Owner, broker,
    cache::{Cache, IDLE_SWEEPS},
    context::{Context, lock},
    detect,
    driver::{Driver, Pool, Shared},
    sweep::{Sweep, Sweeper},
    wire::{Record, Signer},
};

/// A peer may free each buffer as soon as it has sent it. So of its allocations that have been opened
/// only once, idle ones stay mapped only up to this many bytes, and the newest.
const MOST_UNPROVEN: usize = 64 << 20;

/// How long the async thread waits for the sweeper to close a mapping.
const PATIENCE: Duration = Duration::from_millis(100);

/// A peer's allocation, mapped into a context of this process.
pub struct Import {
    /// Its first byte at the peer.
    start: u64,
    len: usize,
    /// Its first byte here.
    local: usize,
    /// `None` if the memory is our own.
    mapping: Option<Arc<Mapping>>,
    /// Whether it has come again after it was closed.
    is_proven: bool,
}

/// Dropping it closes it.
struct Mapping {
    local: usize,
    len: usize,
    kind: Kind,
}

enum Kind {
    Ordinary(Arc<Context>),
    Pooled(Arc<ImportedPool>),
    Virtual(Arc<Context>),
}

impl Import {
    /// Where `len` bytes at the peer's `address` lie here, if they are within the allocation.
    pub fn locate(&self, address: u64, len: usize) -> Option<usize> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        (len <= self.len.checked_sub(offset)?).then(|| self.local + offset)
    }

    /// Whether the memory is this process's own. Nothing then keeps its owner from freeing it.
    pub fn is_in_place(&self) -> bool {
        self.mapping.is_none()
    }

    fn new(record: &Record, local: usize, mapping: Option<Arc<Mapping>>) -> Self {
        Self {
            start: record.start.get(),
            len: record.len.get() as usize,
            local,
            mapping,
            is_proven: false,
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { local, len, .. } = *self;
        // SAFETY: each is closed as it was opened. Only an ordinary one needs its context, and the
        // others outlive it.
        unsafe {
            match &self.kind {
                Kind::Ordinary(context) => context.release(|it| it.close_ordinary(local)),
                Kind::Pooled(pool) => pool.context.release_anyway(|it| it.free(local)),
                Kind::Virtual(context) => context.release_anyway(|it| it.close_virtual(local, len)),
            }
        }
    }
}

struct ImportedPool {
    context: Arc<Context>,
    pool: Pool,
}

impl Drop for ImportedPool {
    fn drop(&mut self) {
        // SAFETY: we have opened it, and nothing from it is left.
        self.context.release_anyway(|driver| unsafe { driver.close_pool(self.pool) });
    }
}

/// With the tag, only a peer that has seen an export gets its mapping.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    process: u64,
    start: u64,
    end: u64,
    id: u64,
    tag: u64,
    context: u64,
}

/// The context, the exporter, and its name for a pool.
type PoolKey = (u64, u64, u32);

#[derive(Default)]
pub(super) struct Imports {
    cache: Cache<Key, Import>,
    /// What has been opened before.
    seen: Cache<Key, ()>,
    /// Every mapping, so that no import is the last to hold its own.
    open: Mutex<Vec<(Key, Arc<Mapping>)>>,
    pools: Mutex<Vec<(PoolKey, Weak<ImportedPool>)>>,
    /// The brokers that have not answered, so that a stopped peer costs one wait.
    silent: Cache<u64, ()>,
    /// Held while the sweeper closes mappings that have left the cache.
    closing: Mutex<()>,
    /// Whether the async thread has waited in vain for that.
    is_held_up: AtomicBool,
}

impl Imports {
    #[cold]
    fn make(
        &self,
        context: &Arc<Context>,
        record: &Record,
        key: Key,
        sweeper: &Sweeper,
    ) -> Result<Import> {
        let of_peer = Key { process: key.process, ..Key::default() }..Key {
            process: key.process,
            start: u64::MAX,
            ..Key::default()
        };
        // The peer has freed what lay there before, and the driver may refuse to map both.
        let is_stale = |it: &Key| {
            it.process == key.process && it.id != key.id && it.start < key.end && key.start < it.end
        };
        self.cache.remove(of_peer.clone(), |it, _| is_stale(it));
        self.cache.trim(MOST_UNPROVEN, |it, entry| match &entry.value {
            Ok(idle) if it.process == key.process && !idle.is_proven && !entry.is_held() => {
                idle.len
            }
            _ => 0,
        });
        if record.origin() != Origin::Virtual && lock(&self.open).iter().any(|it| is_stale(&it.0)) {
            self.make_way(sweeper, is_stale)?;
        }
        if !context.is_alive() {
            return Err(Error::new(Status::InvalidParam, "the GPU context has been destroyed"));
        }
        check_peer_access(context, record)?;
        let mapping = Arc::new(self.open(context, record).or_else(|error| {
            if !matches!(error.status(), Status::Busy | Status::NoMemory) {
                return Err(error);
            }
            // A stale mapping may be on its way out, or hold a block that small allocations share.
            self.cache.remove(of_peer, |_, it| it.value.is_ok() && !it.is_held());
            self.make_way(sweeper, |it| it.process == key.process)?;
            self.open(context, record)
        })?);
        lock(&self.open).push((key, Arc::clone(&mapping)));
        let is_proven = self.seen.get(&key).is_some();
        self.seen.insert(key, Ok(()))?;
        Ok(Import { is_proven, ..Import::new(record, mapping.local, Some(mapping)) })
    }

    /// Returns once the released mappings that `fit` are closed. The async thread leaves that to the
    /// sweeper, and gives up if the device holds it up.
    fn make_way(&self, sweeper: &Sweeper, fit: impl Fn(&Key) -> bool) -> Result<()> {
        if !is_async_thread() {
            drop(lock(&self.closing));
            self.close_released(fit);
            return Ok(());
        }
        sweeper.hurry();
        let is_released = |it: &(Key, Arc<Mapping>)| fit(&it.0) && Arc::strong_count(&it.1) == 1;
        let is_left = || lock(&self.open).iter().any(is_released);
        let since = Instant::now();
        while is_left() || self.closing.try_lock().is_err() {
            if self.is_held_up.load(Relaxed) || since.elapsed() > PATIENCE {
                self.is_held_up.store(true, Relaxed);
                return Err(Error::new(Status::Busy, "its earlier memory there is still mapped"));
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }

    /// Closes the mappings that `fit`, and that no import has any more.
    fn close_released(&self, fit: impl Fn(&Key) -> bool) {
        let is_released =
            |it: &mut (Key, Arc<Mapping>)| fit(&it.0) && Arc::strong_count(&it.1) == 1;
        let released: Vec<_> = lock(&self.open).extract_if(.., is_released).collect();
        drop(released);
    }

    fn open(&self, context: &Arc<Context>, record: &Record) -> Result<Mapping> {
        let (len, device) = (record.len.get() as usize, context.device);
        // SAFETY: the context is current for each call, and the driver checks the peer's handles.
        let (local, kind) = unsafe {
            match record.origin() {
                Origin::Virtual => (
                    self.open_shared(context, record, |it, from| {
                        it.open_virtual(from, len, device)
                    })?,
                    Kind::Virtual(Arc::clone(context)),
                ),
                Origin::Pooled => {
                    let pool = self.pool(context, record)?;
                    let local = context.run(|it| it.open_pooled(pool.pool, &record.place, len))?;
                    (local, Kind::Pooled(pool))
                }
                Origin::Ordinary | Origin::Managed => (
                    context.run(|it| it.open_ordinary(&record.handle, len))?,
                    Kind::Ordinary(Arc::clone(context)),
                ),
            }
        };
        Ok(Mapping { local, len, kind })
    }

    fn pool(&self, context: &Arc<Context>, record: &Record) -> Result<Arc<ImportedPool>> {
        let key = (context.serial, record.process.get(), record.pool.get());
        let known = lock(&self.pools).iter().filter(|it| it.0 == key).find_map(|it| it.1.upgrade());
        if let Some(known) = known {
            return Ok(known);
        }
        // SAFETY: the context is current, and the driver checks the peer's handle.
        let open =
            |it: &dyn Driver, from: Shared<'_>| unsafe { it.open_pool(from, context.device) };
        let pool = self.open_shared(context, record, open)?;
        let pool = Arc::new(ImportedPool { context: Arc::clone(context), pool });
        let mut pools = lock(&self.pools);
        pools.retain(|it| it.1.strong_count() > 0);
        pools.push((key, Arc::downgrade(&pool)));
        Ok(pool)
    }

    /// Runs `open` in the context, on the export's fabric handle or on a descriptor for it.
    fn open_shared<T>(
        &self,
        context: &Context,
        record: &Record,
        open: impl FnOnce(&dyn Driver, Shared<'_>) -> Result<T>,
    ) -> Result<T> {
        let Some(name) = record.broker() else {
            return context.run(|driver| open(driver, Shared::Fabric(&record.handle)));
        };
        self.silent.get(&name).transpose()?;
        let descriptor = broker::fetch(name, record).inspect_err(|error| {
            if error.status() == Status::TimedOut {
                let _the_same = self.silent.insert(name, Err(error.clone()));
            }
        })?;
        context.run(|driver| open(driver, Shared::Descriptor(descriptor.as_fd())))
    }
}

/// A device that this process cannot see may still be within reach, which only a try can tell.
fn check_peer_access(context: &Context, record: &Record) -> Result<()> {
    let Context { driver, device, .. } = *context;
    let is_theirs = |number: &u32| driver.uuid(*number).is_ok_and(|it| it == record.device);
    match (0..driver.device_count()?).find(is_theirs) {
        Some(peer) if peer != device && !driver.reaches(device, peer) => {
            let cause = format!("GPU {device} has no peer access to GPU {peer}");
            Err(Error::new(Status::Unsupported, cause)
                .with_remedy("use GPUs that `nvidia-smi topo -p2p r` shows as joined"))
        }
        _ => Ok(()),
    }
}

/// An export of this process, which a peer or our own worker has sent back.
fn in_place(signer: &Signer, record: &Record) -> Result<Import> {
    let start = record.start.get() as usize;
    if !signer.has_signed(record) {
        return Err(Error::new(Status::RemoteAccess, "this process has made no such export"));
    }
    if detect::find(start, record.id.get()).is_none() {
        return Err(Error::new(Status::RemoteAccess, "it has been freed"));
    }
    Ok(Import::new(record, start, None))
}

impl Sweep for Imports {
    fn sweep(&self) -> bool {
        self.silent.age();
        self.seen.age();
        self.cache.age();
        self.cache.remove(.., |_, it| it.age > IDLE_SWEEPS && !it.is_held());
        self.release();
        !self.cache.is_empty() || !self.silent.is_empty() || !lock(&self.open).is_empty()
    }

    fn release(&self) {
        let _closing = lock(&self.closing);
        self.close_released(|_| true);
        self.is_held_up.store(false, Relaxed);
    }
}

impl Gpus {
    /// Maps what a peer or this process has exported, for copies in `owner`. The bytes are
    /// untrusted. This is cheap after the first time, also if it fails.
    ///
    /// On the async thread it fails with [`Status::Busy`] if an old mapping is slow to close.
    pub fn import(&self, owner: Owner, export: &[u8]) -> Result<Arc<Import>> {
        let (record, signer) = (Record::parse(export)?, Signer::current()?);
        let start = record.start.get();
        let explain =
            |it: Error| it.context(format_args!("cannot map the peer's GPU memory at {start:#x}"));
        if record.host != signer.host {
            return Err(explain(Error::new(Status::Unreachable, "it is on another host")));
        }
        if record.process == signer.process {
            return in_place(&signer, &record).map(Arc::new).map_err(explain);
        }
        let context = self.contexts.of(owner).map_err(explain)?;
        let key = Key {
            process: record.process.get(),
            start,
            end: start + record.len.get(),
            id: record.id.get(),
            tag: record.tag.get(),
            context: context.serial,
        };
        self.imports.cache.get(&key).unwrap_or_else(|| {
            let made = self.imports.make(&context, &record, key, &self.sweeper).map_err(explain);
            let import = match made {
                Err(error) if error.status() == Status::Busy && is_async_thread() => Err(error),
                made => self.imports.cache.insert(key, made),
            };
            self.sweeper.watch(&self.imports);
            self.sweeper.hurry();
            import
        })
    }
}
