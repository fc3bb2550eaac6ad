//! Allocations that local peers may map. An export holds neither memory nor a descriptor.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use ucs::{Error, Result, Status};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    Allocation, Gpus, Origin,
    broker::Broker,
    cache::{Cache, IDLE_SWEEPS},
    context::{Contexts, lock},
    detect,
    driver::Pool,
    sweep::Sweep,
    wire::{Record, Signer},
};

/// The most bytes of an [`Export`].
pub const MAX_EXPORT: usize = 200;
const _: () = assert!(size_of::<Record>() <= MAX_EXPORT);

/// An allocation, opened to the processes of this host for as long as this lives.
pub struct Export {
    record: Record,
    _broker: Option<Arc<Broker>>,
}

impl Export {
    /// What a peer hands to [`Gpus::import`].
    pub fn bytes(&self) -> &[u8] {
        self.record.as_bytes()
    }
}

/// An allocation's start and id.
type Key = (usize, u64);

#[derive(Default)]
pub(super) struct Exports {
    cache: Cache<Key, Export>,
    broker: Mutex<Weak<Broker>>,
    /// The pools that memory was exported from, each with its name and an allocation from it.
    pools: Mutex<Vec<(Pool, u32, Key)>>,
}

impl Exports {
    fn make(&self, contexts: &Arc<Contexts>, allocation: &Allocation) -> Result<Export> {
        let Allocation { start, len, id, device, origin, .. } = *allocation;
        if origin == Origin::Managed {
            return Err(Error::new(Status::Unsupported, "processes cannot share managed memory")
                .with_remedy("use device memory for the fastest transfers"));
        }
        still_alive(allocation)?;
        let context = contexts.of(allocation.owner)?;
        // SAFETY: the allocation is alive, and its context is current.
        let sharing = context.run(|driver| unsafe {
            driver.order_allocation(allocation);
            driver.share(allocation)
        })?;
        let mut record = Record::new_zeroed();
        (record.start, record.len) = ((start as u64).into(), (len as u64).into());
        (record.id, record.device) = (id.into(), context.driver.uuid(device)?);
        record.set_origin(origin);
        if let Some((pool, place)) = sharing.pooled {
            (record.pool, record.place) = (self.name_pool(pool, (start, id)).into(), place);
        }
        let broker = sharing.handle.is_none().then(|| self.broker(contexts)).transpose()?;
        record.handle = sharing.handle.unwrap_or(record.handle);
        broker.as_ref().inspect(|broker| record.set_broker(broker.name));
        Signer::current()?.sign(&mut record);
        Ok(Export { record, _broker: broker })
    }

    fn broker(&self, contexts: &Arc<Contexts>) -> Result<Arc<Broker>> {
        let mut known = lock(&self.broker);
        let broker = known.upgrade().map_or_else(|| Broker::start(contexts).map(Arc::new), Ok)?;
        *known = Arc::downgrade(&broker);
        Ok(broker)
    }

    /// A name that no other pool has. A new pool may get the handle of one that is gone, but none
    /// goes while memory from it is alive.
    fn name_pool(&self, pool: Pool, key: Key) -> u32 {
        static NAMES: AtomicU32 = AtomicU32::new(0);
        let known = lock(&self.pools).iter().find(|it| it.0 == pool).copied();
        let known = known.filter(|&(.., (start, id))| detect::find(start, id).is_some());
        known.map(|(_, name, _)| name).unwrap_or_else(|| {
            let (name, mut pools) = (NAMES.fetch_add(1, Relaxed), lock(&self.pools));
            pools.retain(|it| it.0 != pool);
            pools.push((pool, name, key));
            name
        })
    }
}

pub(super) fn still_alive(allocation: &Allocation) -> Result<()> {
    detect::find(allocation.start, allocation.id).map(drop).ok_or_else(|| {
        Error::new(Status::InvalidParam, "the memory has been freed")
            .with_remedy("keep a buffer until its requests have completed and it is unmapped")
    })
}

impl Sweep for Exports {
    fn sweep(&self) -> bool {
        for (key, age) in self.cache.age() {
            // One that is in use is alive, and none holds memory, so there is no hurry to ask.
            if age % IDLE_SWEEPS == 2 && detect::find(key.0, key.1).is_none() {
                self.cache.remove(key..=key, |_, _| true);
                lock(&self.pools).retain(|it| it.2 != key);
            }
        }
        !self.cache.is_empty()
    }
}

impl Gpus {
    /// Opens an allocation to local peers. This is cheap after the first time, also if it fails.
    pub fn export(&self, allocation: &Allocation) -> Result<Arc<Export>> {
        self.contexts.check_process()?;
        let Allocation { start, id, kind, .. } = *allocation;
        self.exports.cache.get(&(start, id)).unwrap_or_else(|| {
            let made = self.exports.make(&self.contexts, allocation).map_err(|error| {
                error.context(format_args!("cannot share the {kind} memory at {start:#x}"))
            });
            let export = self.exports.cache.insert((start, id), made);
            self.sweeper.watch(&self.exports);
            export
        })
    }
}
