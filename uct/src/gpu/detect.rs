//! Whether the process has a GPU driver, and which memory lies at an address.
//!
//! The application may load the driver at any time, and rucx never loads it unasked. What the
//! driver says of an address is never kept, since nothing tells us when memory is freed.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    mem::{ManuallyDrop, MaybeUninit},
    path::Path,
    ptr,
    sync::{
        OnceLock,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

use libloading::{Library, os::unix};
use ucs::{
    Error, Result, Status,
    fork::{Pause, Process},
};

use super::{Allocation, Origin, Piece, Pieces, VENDOR, driver::Driver};

/// Whether the last probe has found a driver, loaded or not. It is true before the first.
static MAY_HAVE_DRIVER: AtomicBool = AtomicBool::new(true);
/// How many libraries the process had ever loaded before the last probe.
static PROBED_AT: AtomicU64 = AtomicU64::new(0);
static DRIVER: OnceLock<Result<Box<dyn Driver>>> = OnceLock::new();
/// The process that has seen GPU memory. A driver that was in use is of no use to a forked child.
static USER: OnceLock<Process> = OnceLock::new();

/// True if the host is known to have no driver. Unlike [`is_surely_host`] it makes no call.
#[inline(always)]
pub fn is_absent() -> bool {
    !MAY_HAVE_DRIVER.load(Relaxed)
}

/// True if `address` is known to be the host's without asking a driver.
#[inline(always)]
pub fn is_surely_host(address: usize) -> bool {
    is_absent() || is_host_beside_driver(address)
}

#[cold]
#[inline(never)]
fn is_host_beside_driver(address: usize) -> bool {
    is_in_heap(address) || is_in_stack(address) || loaded().is_none()
}

/// Appends the pieces of `len` bytes at `address`: none if `len` is 0. It fails if the bytes start
/// in GPU memory and run past its end.
pub fn locate(address: usize, len: usize, pieces: &mut Pieces) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    let is_host = MAY_HAVE_DRIVER.load(Relaxed) && (is_in_heap(address) || is_in_stack(address));
    let Some(mut allocation) = (if is_host { None } else { query(address)? }) else {
        pieces.push(Piece { address, len, allocation: None });
        return Ok(());
    };
    let (before, mut done) = (pieces.len(), 0);
    loop {
        let (at, end) = (address + done, allocation.start + allocation.len);
        let count = (len - done).min(end - at);
        pieces.push(Piece { address: at, len: count, allocation: Some(allocation) });
        done += count;
        if done == len {
            return Ok(());
        }
        let is_virtual = |it: &Allocation| it.origin == Origin::Virtual;
        let next = is_virtual(&allocation).then(|| query(end).ok().flatten()).flatten();
        let Some(next) = next.filter(is_virtual) else {
            pieces.truncate(before);
            let kind = allocation.kind;
            let cause = format!(
                "the buffer of {len} bytes at {address:#x} runs past the end of its {kind} memory, \
                 which has {done} of them"
            );
            return Err(Error::new(Status::InvalidParam, cause).with_remedy(
                "check its length, and give each allocation an iov entry of its own",
            ));
        };
        allocation = next;
    }
}

fn query(address: usize) -> Result<Option<Allocation>> {
    let Some(driver) = loaded() else { return Ok(None) };
    match driver.as_ref().map_err(Error::clone).and_then(|driver| driver.query(address)) {
        Ok(None) => Ok(None),
        Ok(found) => {
            note_use();
            Ok(found)
        }
        // A driver that has failed or shut down must not stop the host's buffers.
        Err(_) if is_readable(address) => Ok(None),
        Err(error) => Err(error.context(format_args!("the buffer at {address:#x}"))),
    }
}

/// Whether the allocation that had `id` still lies at `start`.
pub(super) fn find(start: usize, id: u64) -> Option<Allocation> {
    let found = loaded()?.as_ref().ok()?.query(start).ok()??;
    (found.start == start && found.id == id).then_some(found)
}

pub(super) fn note_use() {
    USER.get_or_init(Process::current);
}

fn is_inherited() -> bool {
    USER.get().is_some_and(|process| !process.is_current())
}

/// The driver, if the process has loaded it.
fn loaded() -> Option<&'static Result<Box<dyn Driver>>> {
    // Acquire pairs with the store in `probe`, so that a driver that it has found shows.
    if DRIVER.get().is_none() && PROBED_AT.load(Acquire) != libraries_loaded() {
        probe();
    }
    DRIVER.get().filter(|_| !is_inherited())
}

/// The driver that the application has loaded.
pub(super) fn driver() -> Result<&'static dyn Driver> {
    match loaded() {
        Some(driver) => driver.as_deref().map_err(Error::clone),
        None if is_inherited() => Err(forked()),
        None => Err(Error::new(Status::NoDevice, "this process has loaded no GPU driver")
            .with_remedy("make a GPU context current first, or name a device")),
    }
}

pub(super) fn forked() -> Error {
    Error::new(Status::NoDevice, "this process was forked from one that uses GPUs")
        .with_remedy("start it with exec, or fork before the first use of a GPU")
}

/// The driver, which this loads if the application has not.
pub(super) fn load() -> Result<&'static dyn Driver> {
    if DRIVER.get().is_none() {
        let library = open(0).map_err(|error| {
            Error::new(Status::NoDevice, format!("cannot load {error}")).with_remedy(VENDOR.remedy)
        })?;
        adopt(library);
    }
    driver()
}

/// Whether this host has a GPU driver. This does not load it.
pub fn is_installed() -> bool {
    probe();
    MAY_HAVE_DRIVER.load(Relaxed)
}

pub(super) fn probe() {
    if DRIVER.get().is_some() {
        return;
    }
    let count = libraries_loaded();
    match open(libc::RTLD_NOLOAD) {
        Ok(library) => adopt(library),
        Err(error) => {
            // The loader gives no reason if it has found the file. And the application may know of
            // a place where the loader does not look.
            let is_installed = matches!(error, libloading::Error::DlOpenUnknown)
                || VENDOR.device_files.iter().any(|file| Path::new(file).exists());
            MAY_HAVE_DRIVER.swap(is_installed, AcqRel);
            // Another thread may have adopted one meanwhile.
            MAY_HAVE_DRIVER.fetch_or(DRIVER.get().is_some(), Relaxed);
        }
    }
    PROBED_AT.store(count, Release);
}

fn open(flags: c_int) -> Result<Library, libloading::Error> {
    let name = VENDOR.library.to_string_lossy();
    // SAFETY: a driver's constructors are fit to run in any process.
    unsafe { unix::Library::open(Some(&*name), libc::RTLD_LAZY | flags) }.map(Library::from)
}

fn adopt(library: Library) {
    // It is never closed, so that its functions stay valid. They are looked up first, because
    // that takes the loader's lock, which a thread that waits for the cell may hold.
    let _another_thread_was_first = DRIVER.set((VENDOR.bind)(&ManuallyDrop::new(library)));
    // Release pairs with the swap in `probe`.
    MAY_HAVE_DRIVER.store(true, Release);
}

/// A count that rises whenever a library is loaded.
fn libraries_loaded() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the pointer that it was given below.
        unsafe { to.cast::<u64>().write((*info).dlpi_adds) };
        1
    }
    // A child that was forked meanwhile would find the loader's lock taken for good.
    let _no_fork = Pause::begin();
    let mut count = 0_u64;
    // SAFETY: the callback writes only `count`.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

/// Whether `address` lies below the program break, in the mapping that ends there.
fn is_in_heap(address: usize) -> bool {
    static START: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: with no increment, it only reads the break.
    let end = unsafe { libc::sbrk(0) }.addr();
    if address >= end || end == usize::MAX {
        return false;
    }
    if START.load(Relaxed) == 0 {
        let maps = std::fs::read(Path::new("/proc/self/maps")).unwrap_or_default();
        START
            .store(mapping_start(&String::from_utf8_lossy(&maps), end - 1).unwrap_or(end), Relaxed);
    }
    address >= START.load(Relaxed)
}

fn mapping_start(maps: &str, address: usize) -> Option<usize> {
    maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then_some(range.start)
    })
}

/// Whether `address` lies in the frame of one of the callers.
fn is_in_stack(address: usize) -> bool {
    /// The main thread's limit may be so large that other mappings come to lie within it.
    const DEEPEST: usize = 64 << 20;
    thread_local!(static STACK: Cell<Option<(usize, usize)>> = const { Cell::new(None) });
    let here = (&raw const address).addr();
    if address.wrapping_sub(here) > DEEPEST {
        return false;
    }
    let (bottom, top) = STACK.get().unwrap_or_else(own_stack);
    STACK.set(Some((bottom, top)));
    // A coroutine runs on a stack that is not the thread's.
    here >= bottom.max(top.saturating_sub(DEEPEST)) && address < top
}

fn own_stack() -> (usize, usize) {
    let (mut attr, mut bottom, mut size) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only if the first call has made them.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attr.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attr.as_ptr(), &mut bottom, &mut size);
            libc::pthread_attr_destroy(attr.as_mut_ptr());
        }
    }
    (bottom.addr(), bottom.addr() + size)
}

/// False if the kernel says that the processor cannot read the byte at `address`.
#[cold]
fn is_readable(address: usize) -> bool {
    use nix::sys::uio::{RemoteIoVec, process_vm_readv};
    let (mut byte, from) = ([0], [RemoteIoVec { base: address, len: 1 }]);
    let to = &mut [std::io::IoSliceMut::new(&mut byte)];
    process_vm_readv(nix::unistd::getpid(), to, &from) != Err(nix::Error::EFAULT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_frames_of_callers_count_as_the_stack() {
        let (local, boxed) = (0_u8, Box::new(0_u8));
        assert!(std::hint::black_box(is_in_stack as fn(usize) -> bool)((&raw const local).addr()));
        assert!(!is_in_stack((&raw const *boxed).addr()));
        assert!(!is_in_stack(own_stack().1));
    }

    #[test]
    fn the_heap_starts_with_its_mapping() {
        let maps = "00400000-00401000 r-xp 0 fe:00 1 /bin/a\n01000000-01200000 rw-p 0 0:0 0 [heap]";
        assert_eq!(mapping_start(maps, 0x11f_ffff), Some(0x100_0000));
        assert_eq!(mapping_start(maps, 0x120_0000), None);
        // Device memory can lie at low addresses.
        assert!(!is_in_heap(0x1000) && !is_in_heap(usize::MAX));
    }

    #[test]
    fn the_kernel_tells_what_the_processor_can_read() {
        assert!(is_readable((&raw const DRIVER).addr()) && !is_readable(8));
    }
}
