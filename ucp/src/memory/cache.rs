//! Registrations for the buffers of single transfers.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ucs::{Error, Result};
use uct::{Access, Md, Memory, gpu::Registrations};

use super::{Buffer, Context, domains::Domain, unmaps};

/// Bounds the bookkeeping, and the device's table of keys.
const MAX_ENTRIES: usize = 4096;

/// Registrations of one domain, least recently used first out. Entries with the same access
/// never overlap. One that is thrown out lives on until its transfers end.
pub(crate) struct Cache {
    entries: Mutex<Entries>,
    warned: AtomicBool,
    /// Those of GPU memory, which need no reports of unmaps.
    gpus: OnceLock<Registrations>,
    has_refused_gpu: AtomicBool,
}

#[derive(Default)]
struct Entries {
    by_start: BTreeMap<(u8, usize), (Arc<Memory>, u64)>,
    by_use: BTreeMap<u64, (u8, usize)>,
    uses: u64,
    bytes: usize,
    max_bytes: usize,
    unmaps_seen: usize,
}

fn range_of(memory: &Memory) -> Range<usize> {
    memory.address().addr()..memory.address().addr() + memory.size()
}

impl Entries {
    fn remove(&mut self, key: (u8, usize)) {
        if let Some((memory, used)) = self.by_start.remove(&key) {
            self.by_use.remove(&used);
            self.bytes -= memory.size();
        }
    }

    /// Removes what overlaps `range`, and returns the range that covers them all.
    fn take_overlaps(&mut self, access: u8, mut range: Range<usize>) -> Range<usize> {
        let (start, end) = (range.start, range.end);
        while let Some((&key, (memory, _))) =
            self.by_start.range((access, 0)..(access, end)).next_back()
            && range_of(memory).end > start
        {
            range = range.start.min(key.1)..range.end.max(range_of(memory).end);
            self.remove(key);
        }
        range
    }

    fn forget_unmapped(&mut self) {
        let mut seen = self.unmaps_seen;
        unmaps::replay(&mut seen, |range| {
            for access in 0..=Access::all().bits() {
                self.take_overlaps(access, range.clone());
            }
        });
        self.unmaps_seen = seen;
    }

    fn insert(&mut self, access: u8, memory: &Arc<Memory>) {
        let key = (access, memory.address().addr());
        self.uses += 1;
        self.bytes += memory.size();
        self.by_start.insert(key, (Arc::clone(memory), self.uses));
        self.by_use.insert(self.uses, key);
        while (self.bytes > self.max_bytes || self.by_use.len() > MAX_ENTRIES)
            && let Some((_, &oldest)) = self.by_use.first_key_value()
        {
            self.remove(oldest);
        }
    }

    fn get(
        &mut self,
        wanted: Range<usize>,
        access: u8,
        register: impl Fn(Range<usize>) -> Result<Memory>,
    ) -> Result<Arc<Memory>> {
        self.forget_unmapped();
        let before = self.by_start.range((access, 0)..=(access, wanted.start)).next_back();
        let hit = before.filter(|(_, (memory, _))| range_of(memory).end >= wanted.end);
        let memory = if let Some((&key, (memory, _))) = hit {
            let memory = Arc::clone(memory);
            self.remove(key);
            memory
        } else {
            let merged = Some(self.take_overlaps(access, wanted.clone()));
            let merged = merged.filter(|it| it.len() <= self.max_bytes).unwrap_or(wanted.clone());
            Arc::new(register(merged).or_else(|_| {
                // What the cache holds may be all that stands in the way.
                (self.by_start, self.by_use, self.bytes) = Default::default();
                register(wanted)
            })?)
        };
        self.insert(access, &memory);
        Ok(memory)
    }
}

impl Cache {
    pub fn new(max_bytes: usize) -> Self {
        let entries = Mutex::new(Entries { max_bytes, ..Entries::default() });
        let (warned, gpus, has_refused_gpu) = Default::default();
        Self { entries, warned, gpus, has_refused_gpu }
    }

    pub fn of_gpus(&self, context: &Context, md: &Arc<dyn Md>) -> &Registrations {
        let max_bytes = context.settings().rcache_max_size.0;
        self.gpus.get_or_init(|| Registrations::new(&context.0.gpu.gpus, md, max_bytes))
    }
}

impl Domain {
    /// Says once that memory could not be registered, and that copying takes over.
    pub fn warn_unregistered(&self, error: &Error) {
        if !self.cache.warned.swap(true, Relaxed) {
            ucs::log!(Warn, "{}: data is copied instead, which is slower: {error}", self.resource);
        }
    }

    /// The same for GPU memory.
    pub fn warn_gpu_unregistered(&self, error: &Error) {
        if !self.cache.has_refused_gpu.swap(true, Relaxed) {
            let resource = &self.resource;
            ucs::log!(
                Warn,
                "{resource}: GPU memory is staged on the host, which is slower: {error}"
            );
        }
    }

    /// Whether its device reaches GPU memory, as far as anybody has tried.
    pub fn seems_to_reach_gpus(&self) -> bool {
        self.attr.reaches_gpus && !self.cache.has_refused_gpu.load(Relaxed)
    }
}

/// The registration in `domain` of a mapped region that holds a buffer, if there is one.
pub(crate) fn mapped(context: &Context, domain: u8, buffer: Buffer) -> Option<Arc<Memory>> {
    let index = usize::from(domain);
    context.0.regions.covering((index, &context.0.domains[index]), buffer)
}

/// A registration in `domain` for all of an operation's buffer, unless that would pin it for this
/// operation alone: the buffer is mapped, or can be cached, or the domain pins nothing.
pub(crate) fn lasting(context: &Context, domain: u8, buffer: Buffer) -> Option<Arc<Memory>> {
    let ((address, len, access), it) = (buffer, &context.0.domains[usize::from(domain)]);
    if !it.attr.pins {
        return register_once(context, domain, buffer);
    }
    mapped(context, domain, buffer).or_else(|| {
        // A peer's right to write must end with its transfer, so that is never cached.
        (unmaps::are_reported() && !access.contains(Access::REMOTE_WRITE)).then_some(())?;
        let mut entries = it.cache.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let start = address.expose_provenance();
        (len <= entries.max_bytes).then_some(())?;
        entries.get(start..start + len, access.bits(), |range| register(it, range, access)).ok()
    })
}

/// A new registration in `domain`, or `None` if the operation must copy.
pub(crate) fn register_once(context: &Context, domain: u8, buffer: Buffer) -> Option<Arc<Memory>> {
    let (domain, start) = (&context.0.domains[usize::from(domain)], buffer.0.expose_provenance());
    let registered = register(domain, start..start + buffer.1, buffer.2);
    registered.map(Arc::new).map_err(|error| domain.warn_unregistered(&error)).ok()
}

fn register(domain: &Domain, range: Range<usize>, access: Access) -> Result<Memory> {
    let address = std::ptr::with_exposed_provenance_mut(range.start);
    // SAFETY: an operation holds its buffer while it uses the registration, and a cached one is
    // forgotten when any of its bytes are unmapped.
    unsafe { domain.md.register(address, range.len(), access) }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn hits_merges_evicts_and_forgets_what_was_unmapped() {
        let mut cache = Entries { max_bytes: 300, ..Entries::default() };
        let made = RefCell::new(Vec::new());
        let mut get = |range| {
            let register = |range: Range<usize>| {
                made.borrow_mut().push(range.clone());
                let address = std::ptr::without_provenance_mut(range.start);
                Ok(Memory::new(address, range.len(), uct::LocalKey(0), &[], ()))
            };
            cache.get(range, 0, register).unwrap();
            made.borrow_mut().pop()
        };
        assert_eq!(get(100..200), Some(100..200));
        assert_eq!(get(120..180), None);
        assert_eq!(get(150..250), Some(100..250));
        assert_eq!(get(500..600), Some(500..600));
        assert_eq!(get(100..250), None);
        assert_eq!(get(700..800), Some(700..800), "this evicts 500..600");
        assert_eq!(get(100..250), None);
        assert_eq!(get(500..600), Some(500..600));
        unmaps::unmapped(599, 1);
        assert_eq!((get(500..510), get(100..250)), (Some(500..510), None));
        (0..1000).for_each(|_| unmaps::unmapped(9000, 1));
        assert_eq!(get(100..250), Some(100..250), "missed reports empty the cache");
        assert_eq!((get(200..450), get(200..450)), (Some(200..450), None), "no entry outgrows it");
    }
}
