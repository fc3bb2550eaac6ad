//! A process's whole state, and the rules that span its parts.

use crate::abi::*;
use crate::context::Contexts;
use crate::counts::{Count, Counts};
use crate::error::*;
use crate::faults::Faults;
use crate::memory::Memory;
use crate::report::{misuse, refuse};
use crate::settings::Settings;
use crate::stream::{Role, Streams, Work};
use crate::thread;

pub struct Driver {
    pub settings: Settings,
    pub counts: Counts,
    pub contexts: Contexts,
    pub memory: Memory,
    pub streams: Streams,
    /// The thread for host functions is running.
    pub has_thread: bool,
    last_handle: usize,
}

/// A context that is active and has not failed.
#[derive(Clone, Copy)]
pub struct Current {
    pub context: CUcontext,
    pub device: CUdevice,
}

impl Driver {
    pub fn new(settings: Settings) -> Self {
        let mut streams = Streams::default();
        (streams.sticky, streams.held) = (settings.faults.sticky, settings.faults.held);
        Self {
            contexts: Contexts::new(settings.visible.len()),
            settings,
            counts: Counts::default(),
            memory: Memory::default(),
            streams,
            has_thread: false,
            last_handle: 0xcafe_0000_0000,
        }
    }

    pub fn set_faults(&mut self, faults: Faults) {
        (self.streams.sticky, self.streams.held) = (faults.sticky, faults.held);
        self.settings.faults = faults;
    }

    /// No handle but a context's is given out twice, and none can be followed as a pointer.
    pub fn new_handle(&mut self) -> usize {
        self.last_handle += 0x10;
        self.last_handle
    }

    pub fn current(&mut self) -> Result<Current> {
        let missing = || refuse!(INVALID_CONTEXT, "the thread has no current context");
        self.usable(thread::current().ok_or_else(missing)?)
    }

    pub fn usable(&mut self, context: CUcontext) -> Result<Current> {
        let device = self.contexts.get(context)?.device;
        self.streams.health(context).map(|()| Current { context, device })
    }

    pub fn start_context(&mut self, context: CUcontext) -> Result {
        let id = self.contexts.next_id();
        let slot = self.contexts.slot(context)?;
        slot.id = id;
        self.counts.add(Count::ContextsStarted, slot.device, 1);
        Ok(())
    }

    /// Its streams, events and memory go with it. Pooled and virtual memory stay.
    pub fn end_context(&mut self, context: CUcontext) -> Result {
        let slot = self.contexts.slot(context)?;
        (slot.id, slot.peers) = (0, Vec::new());
        self.streams.forget_context(context);
        let own = self.memory.iter().filter(|it| it.context == context);
        for addr in own.map(|it| it.addr).collect::<Vec<_>>() {
            self.release(addr);
        }
        Ok(())
    }

    /// Frees, closes, unmaps or unregisters the allocation that starts at `addr`.
    pub fn release(&mut self, addr: usize) {
        let Some(range) = self.memory.find(addr).map(|it| it.range()) else { return };
        if self.streams.cancel(range.clone()) {
            misuse!("a copy that uses the {} bytes at {addr:#x} is still pending", range.len());
        }
        self.memory.remove(addr);
    }

    /// Frees what streams have come to.
    pub fn settle(&mut self) {
        while let Some(addr) = self.streams.freed.pop() {
            self.release(addr);
        }
    }

    /// The stream that a caller means, and its context. A default stream is the current context's.
    pub fn stream(&mut self, named: CUstream) -> Result<(CUstream, Current)> {
        let role = match named {
            0 | CU_STREAM_LEGACY => Role::Legacy,
            CU_STREAM_PER_THREAD => Role::PerThread(thread::id()),
            _ => {
                let context = self.streams.get(named)?.context;
                return Ok((named, self.usable(context)?));
            }
        };
        let current @ Current { context, device } = self.current()?;
        self.counts.add(Count::DefaultStreamUses, device, 1);
        let stream = self.streams.with_role(context, role).unwrap_or_else(|| {
            let handle = self.new_handle();
            self.streams.create(handle, context, device, role);
            handle
        });
        Ok((stream, current))
    }

    /// As `stream`, for work that the driver does in the current context.
    pub fn current_stream(&mut self, named: CUstream) -> Result<(CUstream, Current)> {
        let (current, (stream, own)) = (self.current()?.context, self.stream(named)?);
        if own.context != current {
            return Err(refuse!(
                INVALID_HANDLE,
                "stream {named:#x} belongs to context {:#x}, and {current:#x} is current",
                own.context
            ));
        }
        Ok((stream, own))
    }

    pub fn submit(&mut self, stream: CUstream, work: Work) -> Result {
        self.streams.submit(stream, work, self.settings.delay())
    }

    /// Fails a call that is unsafe while a stream is being captured, and spoils the capture.
    pub fn outside_capture(&mut self) -> Result {
        let mode = thread::CAPTURE_MODE.get();
        let forbidden = mode != CU_STREAM_CAPTURE_MODE_RELAXED
            && self.streams.invalidate(|_, capture| match capture.thread == thread::id() {
                true => capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED,
                false => [mode, capture.mode] == [CU_STREAM_CAPTURE_MODE_GLOBAL; 2],
            });
        require(!forbidden, STREAM_CAPTURE_UNSUPPORTED)
    }

    /// The ordinal in a location, which must be a device's.
    pub fn located(&self, location: CUmemLocation) -> Result<CUdevice> {
        require(location.r#type != 0, INVALID_VALUE)?;
        require(location.r#type == CU_MEM_LOCATION_TYPE_DEVICE, NOT_SUPPORTED)?;
        self.settings.gpu(location.id).map(|_| location.id)
    }
}
