//! A context's pinned memory, through which GPU buffers pass. It grows a slab at a time up to its
//! bound, and each slab is cut into slots of one size for as long as any of them is in use.
#![allow(unsafe_code)]

use std::{
    any::Any,
    num::NonZeroUsize,
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use ucs::{Result, Span, SpanMut};
use uct::{
    Access, Memory,
    gpu::{Gpus, Owner},
};

use crate::memory::{Context, mapping::private_pages, register_once};

const SLAB: usize = 4 << 20;
const MAX_SLABS: usize = 16;
/// Starting a copy and hearing of its end then cost about a twentieth of its time on PCIe 5.
pub const LONGEST_CHUNK: usize = 2 << 20;
/// At the ends of a pipeline, where nothing overlaps a copy.
pub const SHORT_CHUNK: usize = 256 << 10;
/// A slab has at most 64 slots.
const SLOTS: [usize; 4] = [64 << 10, SHORT_CHUNK, LONGEST_CHUNK / 2, LONGEST_CHUNK];

/// The pinned memory that a chunk of `len` bytes takes.
pub fn slot_size(len: usize) -> usize {
    SLOTS.into_iter().find(|&size| len <= size).unwrap_or(len)
}

/// The fields drop in this order.
struct Slab {
    /// By domain. `None` if it was refused, which is not tried again.
    registrations: Mutex<Vec<(u8, Option<Arc<Memory>>)>>,
    _pin: Box<dyn Any + Send + Sync>,
    pages: Memory,
    /// The size of its slots, and those in use by bit.
    slots: Mutex<(usize, u64)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Slab {
    fn new(gpus: &Gpus, owner: Owner) -> Result<Self> {
        let pages = private_pages(const { NonZeroUsize::new(SLAB).unwrap() }, None)?;
        // SAFETY: the pages are dropped after the pin.
        let _pin = unsafe { gpus.pin(owner, pages.address().expose_provenance(), SLAB) }?;
        Ok(Self { registrations: Mutex::default(), _pin, pages, slots: Mutex::default() })
    }

    fn take(self: &Arc<Self>, size: usize) -> Option<Stage> {
        let (cut, used) = &mut *lock(&self.slots);
        let slot = used.trailing_ones() as usize;
        ((*used == 0 || *cut == size) && slot < SLAB / size).then_some(())?;
        (*cut, *used) = (size, *used | 1 << slot);
        let address = self.pages.address().addr() + slot * size;
        Some(Stage { address, len: size, home: Home::Slot(Arc::clone(self), slot) })
    }
}

#[derive(Default)]
pub(super) struct Staging(Mutex<Slabs>);

#[derive(Default)]
struct Slabs {
    all: Vec<Arc<Slab>>,
    /// The driver has refused to pin one.
    is_closed: bool,
}

impl Staging {
    /// Pinned room for `len` bytes, at most [`LONGEST_CHUNK`], if there is any.
    pub fn pinned(&self, gpus: &Gpus, owner: Owner, len: usize) -> Option<Stage> {
        let (mut slabs, size) = (lock(&self.0), slot_size(len));
        let found = slabs.all.iter().find_map(|slab| slab.take(size));
        if found.is_some() || slabs.is_closed || slabs.all.len() == MAX_SLABS {
            return found;
        }
        match Slab::new(gpus, owner) {
            Ok(slab) => {
                slabs.all.push(Arc::new(slab));
                slabs.all.last()?.take(size)
            }
            Err(error) => {
                ucs::log!(
                    Warn,
                    "GPU memory passes through unpinned memory, which is slower: {error}"
                );
                slabs.is_closed = true;
                None
            }
        }
    }

    /// The same, or else ordinary memory. So no transfer ever waits for another's slots.
    pub fn any(&self, gpus: &Gpus, owner: Owner, len: usize) -> Stage {
        self.pinned(gpus, owner, len).unwrap_or_else(|| {
            let mut bytes = vec![0; len];
            let address = bytes.as_mut_ptr().expose_provenance();
            Stage { address, len, home: Home::Heap { _bytes: bytes } }
        })
    }
}

/// Host memory for one chunk.
pub(super) struct Stage {
    address: usize,
    len: usize,
    home: Home,
}

enum Home {
    Slot(Arc<Slab>, usize),
    Heap { _bytes: Vec<u8> },
}

impl Stage {
    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_pinned(&self) -> bool {
        matches!(self.home, Home::Slot(..))
    }

    pub fn span(&self) -> Span<'_> {
        // SAFETY: the bytes are its own, and it makes no reference to them.
        unsafe { Span::from_raw(ptr::with_exposed_provenance(self.address), self.len) }
    }

    pub fn room(&mut self) -> SpanMut<'_> {
        // SAFETY: as above.
        unsafe { SpanMut::from_raw(ptr::with_exposed_provenance_mut(self.address), self.len) }
    }

    /// A registration with which a domain can write it and a peer read it, unless that would have
    /// to be pinned for this chunk alone.
    pub fn registration(&self, context: &Context, domain: u8) -> Option<Arc<Memory>> {
        let register = |address: *const u8, len| {
            register_once(
                context,
                domain,
                (address, len, Access::LOCAL_WRITE | Access::REMOTE_READ),
            )
        };
        if !context.0.domains[usize::from(domain)].attr.pins {
            return register(self.span().as_ptr(), self.len);
        }
        let Home::Slot(slab, _) = &self.home else { return None };
        let mut known = lock(&slab.registrations);
        if let Some((_, memory)) = known.iter().find(|it| it.0 == domain) {
            return memory.clone();
        }
        let memory = register(slab.pages.address(), SLAB);
        known.push((domain, memory.clone()));
        memory
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if let Home::Slot(slab, slot) = &self.home {
            lock(&slab.slots).1 &= !(1 << slot);
        }
    }
}
