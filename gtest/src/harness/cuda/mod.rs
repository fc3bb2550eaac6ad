//! CUDA as an application uses it, on the mock or on a real driver.
//!
//! Cases fill and read GPU memory with these calls and not with those of rucx. They go through the
//! default stream, which waits for none of rucx's, so a request that ends early shows. No call
//! leaves a context current.
#![allow(unsafe_code)]

mod driver;
mod memory;

use std::{
    ffi::c_void,
    ptr::null_mut,
    sync::{Once, OnceLock, mpsc},
};

pub(super) use driver::symbol;
use driver::*;
pub use memory::{Memory, Pool};

use super::{patience, skip};

fn start() {
    static STARTED: Once = Once::new();
    // SAFETY: it takes no pointer.
    STARTED.call_once(|| unsafe { cuInit(0) });
}

/// The number of devices.
pub fn devices() -> u32 {
    let mut count = 0;
    start();
    // SAFETY: it writes one number.
    unsafe { cuDeviceGetCount(&mut count) };
    count as u32
}

pub fn needs_two_devices() {
    if devices() < 2 {
        skip("the host has only one GPU");
    }
}

/// Whether anything in this process has started the device's primary context.
pub fn is_started(device: u32) -> bool {
    let mut is_active = 0;
    start();
    // SAFETY: it writes two numbers.
    unsafe { cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active) };
    is_active != 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    handle: usize,
    device: u32,
}

impl Context {
    /// The device's primary context, which then lasts as long as the process.
    pub fn primary(device: u32) -> Self {
        static ALL: [OnceLock<Context>; 2] = [const { OnceLock::new() }; 2];
        *ALL[device as usize].get_or_init(|| {
            let mut handle = null_mut();
            start();
            // SAFETY: it writes one handle.
            unsafe { cuDevicePrimaryCtxRetain(&mut handle, device) };
            Self { handle: handle.expose_provenance(), device }
        })
    }

    /// A context beside the primary one.
    pub fn create(device: u32) -> Self {
        let mut handle = null_mut();
        start();
        // SAFETY: each writes one handle.
        unsafe {
            cuCtxCreate_v2(&mut handle, 0, device);
            cuCtxPopCurrent_v2(&mut handle);
        }
        Self { handle: handle.expose_provenance(), device }
    }

    /// Ends one that was created, and whose memory has been freed.
    pub fn destroy(self) {
        // SAFETY: a context lives until this call.
        unsafe { cuCtxDestroy_v2(self.handle()) }
    }

    /// Ends a primary one whose memory has been freed, and starts it again.
    pub fn reset(self) {
        // SAFETY: the second call writes one handle.
        unsafe {
            cuDevicePrimaryCtxReset_v2(self.device);
            cuDevicePrimaryCtxRetain(&mut null_mut(), self.device);
        }
    }

    /// Captures a graph while `work` runs, in the mode that restricts every thread. It panics if
    /// any of them has spoilt the graph.
    pub fn with_capture(self, work: impl FnOnce()) {
        const NON_BLOCKING: u32 = 1;
        const GLOBAL: u32 = 0;
        let (mut stream, mut graph) = (null_mut(), null_mut());
        // SAFETY: each handle is used between the calls that make and destroy it.
        self.with(|| unsafe {
            cuStreamCreate(&mut stream, NON_BLOCKING);
            cuStreamBeginCapture_v2(stream, GLOBAL);
            work();
            cuStreamEndCapture(stream, &mut graph);
            cuGraphDestroy(graph);
            cuStreamDestroy_v2(stream);
        });
    }

    fn handle(self) -> Handle {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Makes it this thread's current context while `work` runs, and checks that it still is.
    #[track_caller]
    pub fn with<R>(self, work: impl FnOnce() -> R) -> R {
        let mut popped = null_mut();
        // SAFETY: the context lives.
        unsafe { cuCtxPushCurrent_v2(self.handle()) };
        let value = work();
        // SAFETY: it writes one handle.
        unsafe { cuCtxPopCurrent_v2(&mut popped) };
        assert_eq!(popped, self.handle(), "the thread's current context has changed");
        value
    }

    /// Whether this thread has a current context.
    pub fn any_is_current() -> bool {
        let mut handle = null_mut();
        start();
        // SAFETY: it writes one handle.
        unsafe { cuCtxGetCurrent(&mut handle) };
        !handle.is_null()
    }

    /// One of its device's `CU_DEVICE_ATTRIBUTE_` values.
    fn attribute(self, attribute: i32) -> i32 {
        let mut value = 0;
        // SAFETY: it writes one number.
        unsafe { cuDeviceGetAttribute(&mut value, attribute, self.device) };
        value
    }

    /// Keeps the default stream busy while `work` runs, as a long kernel would, and checks that
    /// `work` does not wait for that.
    pub fn with_busy_default_stream(self, work: impl FnOnce()) {
        extern "C" fn wait(ended: *mut c_void) {
            // SAFETY: it is the box below, and the driver calls this once.
            let ended = unsafe { Box::from_raw(ended.cast::<mpsc::Receiver<()>>()) };
            let _told_or_timed_out = ended.recv_timeout(patience() / 2);
        }
        let (going_on, ended) = mpsc::channel::<()>();
        let ended = Box::into_raw(Box::new(ended)).cast();
        // SAFETY: the function makes no call of the driver.
        self.with(|| unsafe { cuLaunchHostFunc(DEFAULT_STREAM, wait, ended) });
        work();
        assert!(going_on.send(()).is_ok(), "something has waited for the default stream");
        // SAFETY: it takes no pointer.
        self.with(|| unsafe { cuStreamSynchronize(DEFAULT_STREAM) });
    }
}
