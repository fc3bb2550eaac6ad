//! An open device. A process has one context and one protection domain on each, whatever number
//! of transports and workers use it, so that one registration serves them all.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int},
    io,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::{Path, PathBuf},
    ptr::{self, NonNull},
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering},
    },
};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use ucs::{Doorbell, Error, Fd, Result, Status, fork::Process};

use super::{
    ah::Handles,
    events::Subscribers,
    explain,
    library::{self, Verbs},
    sys,
};

const AMAZON: u32 = 0x1d0f;

/// Owns something that libibverbs allocated.
pub(crate) struct Object<T> {
    ptr: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: Process,
}

// SAFETY: libibverbs lets any thread use its objects, and locks them where needed.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes the result of a creating call, or the `errno` that it left. Broadcom's provider leaves
    /// none when it refuses a size, so callers that may meet that clear `errno` first.
    ///
    /// # Safety
    /// `ptr` is null or a new object that `destroy` releases.
    pub unsafe fn new(
        ptr: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let ptr = NonNull::new(ptr).ok_or_else(|| match nix::Error::last_raw() {
            0 => io::Error::from_raw_os_error(libc::EINVAL),
            errno => io::Error::from_raw_os_error(errno),
        })?;
        Ok(Self { ptr, destroy, process: Process::current() })
    }

    /// Valid for as long as `self`.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.ptr.as_ptr()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // In a forked child this would destroy the parent's object.
        if self.process.is_current() {
            // SAFETY: this is the last use.
            let errno = unsafe { (self.destroy)(self.as_ptr()) };
            if errno != 0 {
                ucs::log!(Debug, "cannot destroy a {}: {errno}", std::any::type_name::<T>());
            }
        }
    }
}

/// Checks a call that returns 0, an `errno`, or -1 with `errno` set.
pub(super) fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}

/// A descriptor that the library owns and closes. Only a forked child closes it for us.
pub(super) type LibraryFd = Fd<BorrowedFd<'static>>;

/// Adopts a descriptor from which events are read, and makes that non-blocking.
///
/// # Safety
/// `fd` stays open for as long as the result lives.
pub(super) unsafe fn event_fd(fd: c_int) -> io::Result<LibraryFd> {
    // SAFETY: the caller's promise.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let flags = OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL)?);
    fcntl(fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    Ok(Fd::new(fd))
}

/// Keeps a descriptor of a lost device from being ready for ever, which would make its watchers
/// spin. Its number stays, for the library to close, and leaves the sets that it was in.
pub(super) fn silence(fd: BorrowedFd<'_>) {
    if let Ok(quiet) = Doorbell::new() {
        // SAFETY: both descriptors are open, and stay so.
        unsafe { libc::dup3(quiet.as_fd().as_raw_fd(), fd.as_raw_fd(), libc::O_CLOEXEC) };
    }
}

/// An open device.
pub(crate) struct Hca {
    pub name: String,
    pub verbs: &'static Verbs,
    pub attr: sys::DeviceAttr,
    /// What an EFA adds, or `None` on any other device.
    pub efa: Option<sys::EfadvDeviceAttr>,
    pub(super) sysfs: PathBuf,
    pub(super) subscribers: Mutex<Subscribers>,
    pub(super) handles: Mutex<Handles>,
    /// How many this process holds.
    pub(super) registrations: AtomicUsize,
    /// It has reported a fatal error, and whoever needs it next must open it again.
    pub(super) is_lost: AtomicBool,
    /// A port has had an event, so what was found when it was opened may be out of date.
    pub(super) has_changed: AtomicBool,
    async_fd: LibraryFd,
    /// A child that kept this open would keep our queue pairs answering after our death.
    _command_fd: Option<LibraryFd>,
    pd: Object<sys::Pd>,
    context: Object<sys::Context>,
}

impl Hca {
    /// The devices that the library can see, each with its directory in sysfs.
    pub(super) fn list() -> Result<Vec<(String, PathBuf)>> {
        Ok(List::get()?.devices().map(|it| (text(&it.name), text(&it.ibdev_path).into())).collect())
    }

    /// Opens a device, or shares it if it is open.
    pub(super) fn open(name: &str) -> Result<Arc<Self>> {
        let mut open = open_devices().lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|hca| hca.strong_count() > 0);
        let serves = |hca: &Arc<Self>| hca.name == name && !hca.is_lost.load(Ordering::Relaxed);
        if let Some(hca) = open.iter().filter_map(Weak::upgrade).find(serves) {
            return Ok(hca);
        }
        let list = List::get()?;
        let device = list.devices().find(|device| text(&device.name) == name).ok_or_else(|| {
            Error::new(Status::NoDevice, format!("there is no RDMA device {name}"))
                .with_remedy("`rucx info -d` lists the devices")
        })?;
        let hca = Arc::new(Self::new(list.verbs, device)?);
        open.push(Arc::downgrade(&hca));
        Ok(hca)
    }

    fn new(verbs: &'static Verbs, device: &sys::Device) -> Result<Self> {
        let name = text(&device.name);
        if device.transport_type == sys::TRANSPORT_IWARP as c_int {
            let cause = format!("{name} is an iWARP device, which connects only through librdmacm");
            return Err(Error::new(Status::Unsupported, cause).with_remedy("use tcp on its link"));
        }
        let raw = ptr::from_ref(device).cast_mut();
        // SAFETY: the device comes from a list that is still alive.
        let context = unsafe { Object::new((verbs.ibv_open_device)(raw), verbs.ibv_close_device) }
            .map_err(|error| {
                let file = Path::new("/dev/infiniband").join(text(&device.dev_name));
                explain::cannot_open(&name, &file, error)
            })?;
        let failed = |action: &str, error| explain::refused(format_args!("{action} {name}"), error);
        let (raw, mut attr) = (context.as_ptr(), sys::DeviceAttr::default());
        // SAFETY: the context is open, and its descriptors are dropped before it.
        unsafe {
            check((verbs.ibv_query_device)(raw, &mut attr)).map_err(|e| failed("query", e))?;
            let mut efa = None;
            if attr.vendor_id == AMAZON {
                let (mut attr, size) = (Default::default(), size_of::<sys::EfadvDeviceAttr>());
                check((library::efa()?.efadv_query_device)(raw, &mut attr, size as u32))
                    .map_err(|e| failed("query", e))?;
                efa = Some(attr);
            }
            let pd = Object::new((verbs.ibv_alloc_pd)(raw), verbs.ibv_dealloc_pd)
                .map_err(|e| failed("make a protection domain on", e))?;
            let async_fd = event_fd((*raw).async_fd).map_err(|e| failed("watch", e))?;
            let command_fd = (*raw).cmd_fd;
            Ok(Self {
                name,
                verbs,
                attr,
                efa,
                sysfs: text(&device.ibdev_path).into(),
                subscribers: Mutex::default(),
                handles: Mutex::default(),
                is_lost: AtomicBool::new(false),
                has_changed: AtomicBool::new(false),
                registrations: AtomicUsize::new(0),
                async_fd,
                _command_fd: (command_fd > 2).then(|| Fd::new(BorrowedFd::borrow_raw(command_fd))),
                pd,
                context,
            })
        }
    }

    pub fn context(&self) -> *mut sys::Context {
        self.context.as_ptr()
    }

    pub fn pd(&self) -> *mut sys::Pd {
        self.pd.as_ptr()
    }

    pub(super) fn async_fd(&self) -> BorrowedFd<'_> {
        self.async_fd.as_fd()
    }

    /// True in a forked child, which must not use the device.
    pub fn is_inherited(&self) -> bool {
        self.async_fd.is_inherited()
    }

    /// One of the provider's functions for the data path.
    pub(super) fn op<F>(&self, pick: impl FnOnce(&sys::ContextOps) -> Option<F>) -> io::Result<F> {
        // SAFETY: the table is filled when the context opens, and never changes.
        pick(unsafe { &(*self.context()).ops })
            .ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
    }

    /// The present state of a port.
    pub(super) fn query_port(&self, number: u8) -> Result<sys::PortAttr> {
        let (context, mut attr) = (self.context(), sys::PortAttr::default());
        // SAFETY: the context is open. The extension is read only where it says that it exists.
        let result = unsafe {
            let extension =
                context.wrapping_byte_sub(std::mem::offset_of!(sys::VerbsContext, context));
            let extension = extension.cast::<sys::VerbsContext>();
            let extended = (*context).abi_compat.addr() == usize::MAX
                && (*extension).sz >= size_of::<sys::VerbsContext>();
            // Only the extended call is sure to fill in `flags`.
            match extended.then(|| (*extension).query_port).flatten() {
                Some(query) => query(context, number, &mut attr, size_of::<sys::PortAttr>()),
                None => (self.verbs.ibv_query_port)(context, number, &mut attr),
            }
        };
        check(result)
            .map_err(|error| Error::os(format_args!("query {}:{number}", self.name), error))?;
        Ok(attr)
    }
}

fn text(chars: &[c_char]) -> String {
    let bytes: Vec<u8> = chars.iter().map(|&c| c as u8).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}

/// The devices that this process has open. A forked child starts a new table, since the lock of
/// the old one may be held by a thread that it lacks.
fn open_devices() -> &'static Mutex<Vec<Weak<Hca>>> {
    static TABLE: AtomicPtr<(Process, Mutex<Vec<Weak<Hca>>>)> = AtomicPtr::new(ptr::null_mut());
    loop {
        // Acquire pairs with the exchange below.
        let seen = TABLE.load(Ordering::Acquire);
        // SAFETY: a published table is never freed.
        if let Some((process, table)) = unsafe { seen.as_ref() }
            && process.is_current()
        {
            return table;
        }
        let mut fresh = ManuallyDrop::new(Box::new((Process::current(), Mutex::default())));
        if TABLE.compare_exchange(seen, &mut **fresh, Ordering::AcqRel, Ordering::Acquire).is_err()
        {
            drop(ManuallyDrop::into_inner(fresh));
        }
    }
}

/// The library's list of devices.
struct List {
    verbs: &'static Verbs,
    first: *mut *mut sys::Device,
    count: usize,
}

impl List {
    fn get() -> Result<Self> {
        let (verbs, mut count) = (library::verbs()?, 0);
        // SAFETY: the call writes only the count.
        let first = unsafe { (verbs.ibv_get_device_list)(&mut count) };
        let error = io::Error::last_os_error();
        match first.is_null() {
            false => Ok(Self { verbs, first, count: count.max(0) as usize }),
            // A kernel without RDMA support.
            true if error.raw_os_error() == Some(libc::ENOSYS) => {
                Ok(Self { verbs, first, count: 0 })
            }
            true => Err(Error::os("list the RDMA devices", error)),
        }
    }

    fn devices(&self) -> impl Iterator<Item = &sys::Device> {
        // SAFETY: the list holds `count` devices, which do not change until it is freed.
        (0..self.count).map(|index| unsafe { &**self.first.add(index) })
    }
}

impl Drop for List {
    fn drop(&mut self) {
        if !self.first.is_null() {
            // SAFETY: open contexts keep their own reference to their device.
            unsafe { (self.verbs.ibv_free_device_list)(self.first) }
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, poll};
    use ucs::{Interest, Poller};

    use super::*;

    #[test]
    fn a_silenced_descriptor_wakes_nobody() {
        let (poller, (reader, writer)) = (Poller::new().unwrap(), std::io::pipe().unwrap());
        poller.add(&reader, Interest::EPOLLIN, 0).unwrap();
        drop(writer);
        let is_ready = |fd| poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], 0_u8).unwrap() > 0;
        assert!(is_ready(poller.as_fd()));
        silence(reader.as_fd());
        assert!(!is_ready(reader.as_fd()));
        // A child that another test has forked may hold the pipe for a moment.
        assert!((0..10_000_000).any(|_| !is_ready(poller.as_fd())));
    }
}
