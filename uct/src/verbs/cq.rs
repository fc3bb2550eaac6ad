//! Completion queues, with a channel to sleep on where the device has them.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use ucs::Result;

use super::{
    Events, Hca, Object, explain,
    hca::{LibraryFd, event_fd},
    sys,
};

struct Channel {
    fd: LibraryFd,
    object: Object<sys::CompChannel>,
}

/// What queue pairs keep alive.
pub(super) struct Shared {
    object: Object<sys::Cq>,
    channel: Option<Channel>,
    hca: Arc<Hca>,
}

/// A completion queue. One more completion than [`entries`](Self::entries) destroys it, and after
/// an error every posted request completes, signalled or not.
pub(crate) struct Cq {
    raw: *mut sys::Cq,
    poll: sys::PollCq,
    pub(super) shared: Arc<Shared>,
}

// SAFETY: `raw` is the pointer that `shared` owns, and any thread may use that.
unsafe impl Send for Cq {}

impl Cq {
    /// A queue of at least `entries`, which must be within the device's `max_cqe`.
    pub fn new(events: &Events, entries: usize) -> Result<Self> {
        let hca = &events.port.hca;
        let create = |channel: Option<Channel>| {
            let link = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.object.as_ptr());
            // SAFETY: the context and the channel outlive the queue.
            let object = unsafe {
                let raw = (hca.verbs.ibv_create_cq)(
                    hca.context(),
                    entries as c_int,
                    events.tag(),
                    link,
                    0,
                );
                Object::new(raw, hca.verbs.ibv_destroy_cq)?
            };
            let (raw, poll) = (object.as_ptr(), hca.op(|ops| ops.poll_cq)?);
            Ok(Self {
                raw,
                poll,
                shared: Arc::new(Shared { object, channel, hca: Arc::clone(hca) }),
            })
        };
        // No attribute tells whether a device has completion events.
        let lacks_events = |error: &io::Error| {
            matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL))
        };
        (Channel::new(hca).and_then(|channel| create(Some(channel))))
            .or_else(|error| if lacks_events(&error) { create(None) } else { Err(error) })
            .map_err(|error| {
                let action =
                    format_args!("create a queue of {entries} completions on {}", hca.name);
                explain::refused(action, error)
            })
    }

    pub fn as_ptr(&self) -> *mut sys::Cq {
        self.raw
    }

    /// How many completions it holds.
    pub fn entries(&self) -> usize {
        // SAFETY: the queue is alive, and never resized.
        unsafe { (*self.raw).cqe as usize }
    }

    /// Fills the front of `room`, and returns how far. A negative number means a broken queue.
    #[inline(always)]
    pub fn poll(&self, room: &mut [sys::Wc]) -> c_int {
        // SAFETY: the provider writes at most that many entries.
        unsafe { (self.poll)(self.raw, room.len() as c_int, room.as_mut_ptr()) }
    }

    /// The descriptor that [`arm`](Self::arm) is about, if the device has completion events.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared.channel.as_ref().map(|channel| channel.fd.as_fd())
    }

    /// Clears old events and asks for one at the next completion; false if none will come.
    /// Completions that are queued already raise none, so poll afterwards.
    pub fn arm(&self) -> bool {
        let Shared { channel: Some(channel), hca, .. } = &*self.shared else { return false };
        let Ok(notify) = hca.op(|ops| ops.req_notify_cq) else { return false };
        let (mut cq, mut tag) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel does not block, and serves this queue alone.
        unsafe {
            while (hca.verbs.ibv_get_cq_event)(channel.object.as_ptr(), &mut cq, &mut tag) == 0 {
                (hca.verbs.ibv_ack_cq_events)(cq, 1);
            }
            notify(self.shared.object.as_ptr(), 0) == 0
        }
    }
}

impl Channel {
    fn new(hca: &Hca) -> io::Result<Self> {
        // SAFETY: the context outlives the channel, and the channel its descriptor.
        unsafe {
            let raw = (hca.verbs.ibv_create_comp_channel)(hca.context());
            let object = Object::new(raw, hca.verbs.ibv_destroy_comp_channel)?;
            Ok(Self { fd: event_fd((*raw).fd)?, object })
        }
    }
}
