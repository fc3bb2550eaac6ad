//! GPU memory that rucx allocates, and host memory that it pins.

use std::{any::Any, ptr, sync::Arc};

use ucs::{Error, Result, Status};

use super::{Gpus, MemoryKind, Owner, VENDOR, context::Context, copy::run_and_wait, detect};
use crate::{LocalKey, Memory};

struct Allocated(Arc<Context>, usize);

impl Drop for Allocated {
    fn drop(&mut self) {
        // SAFETY: it was allocated in this context.
        self.0.release(|driver| unsafe { driver.free(self.1) });
    }
}

struct Pinned(Arc<Context>, usize);

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it was pinned in this context.
        self.0.release(|driver| unsafe { driver.unpin(self.1) });
    }
}

impl Gpus {
    /// Allocates `len` zeroed bytes, with `len` above 0: on that device, or else in the thread's
    /// current context. To name a device loads the driver, and starts the device's primary context.
    pub fn allocate(&self, kind: MemoryKind, device: Option<u32>, len: usize) -> Result<Memory> {
        let allocate = || {
            if !VENDOR.kinds.contains(&kind) || len == 0 {
                return Err(Error::new(Status::InvalidParam, "a GPU has no such memory"));
            }
            let context = match device {
                Some(device) => self.open_device(device),
                None => self.contexts.current(),
            }?;
            // SAFETY: the context is current.
            let address = context.run(|driver| unsafe { driver.allocate(kind, len) })?;
            let allocated = Allocated(context, address);
            // SAFETY: the bytes and the stream are of the current context.
            run_and_wait(&allocated.0, |driver, to| unsafe { driver.zero(to, address, len) })?;
            let address = ptr::with_exposed_provenance_mut(address);
            Ok(Memory::new(address, len, LocalKey::default(), &[], allocated))
        };
        allocate()
            .map_err(|it| it.context(format_args!("cannot allocate {len} bytes of {kind} memory")))
    }

    fn open_device(&self, device: u32) -> Result<Arc<Context>> {
        let driver = detect::load()?;
        driver.init()?;
        let count = driver.device_count()?;
        if device >= count {
            let cause = format!("there is no GPU {device}, since this process sees {count}");
            return Err(Error::new(Status::NoDevice, cause)
                .with_remedy("they count from 0, among those that CUDA_VISIBLE_DEVICES names"));
        }
        self.contexts.primary(device)
    }

    /// Pins host pages for copies with any device, until the result is dropped. If the owner's
    /// context ends before that, copies still work, but block their caller.
    ///
    /// # Safety
    /// The pages stay mapped until the result is dropped, and no copy uses them after that. `owner`
    /// is that of an allocation that has not been freed.
    pub unsafe fn pin(
        &self,
        owner: Owner,
        address: usize,
        len: usize,
    ) -> Result<Box<dyn Any + Send + Sync>> {
        let context = self.contexts.of(owner)?;
        // SAFETY: the context is current; the caller vouches for the pages.
        context.run(|driver| unsafe { driver.pin(address, len) })?;
        Ok(Box::new(Pinned(context, address)))
    }
}
