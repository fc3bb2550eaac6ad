//! Allocations that peers map through `/proc`, with no connection and no help from their owner.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    fs::File,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    sync::Arc,
};

use nix::{
    sys::stat::fstat,
    unistd::{SysconfVar, sysconf},
};
use ucs::{Error, Fd, PerProcess, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    arena::{self, Arena, Extent},
    segment::Mapping,
};
use crate::{Access, LocalKey, Memory, Placement, Rkey, Window, host::Host};

/// By the rights of their ranges, since a key to one range opens its whole segment.
static ARENAS: PerProcess<HashMap<Access, Arena>> = PerProcess::new();
/// The most allocations of one segment. Their marks outlive them, and take 2 MiB.
const RANGES: usize = 1 << 18;

struct Allocation(Extent);

impl Drop for Allocation {
    fn drop(&mut self) {
        self.0.release();
    }
}

/// Only the same host can use a key, so it has that host's byte order.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Key {
    host: u64,
    pids: u64,
    inode: u64,
    address: u64,
    len: u64,
    device: u32,
    pid: u32,
    fd: u32,
    access: u32,
    offset: u64,
    mark: u64,
}

pub(super) fn allocate(
    host: &Host,
    len: usize,
    at: Option<Placement>,
    access: Access,
) -> Result<Memory> {
    let [page, pages] = [SysconfVar::PAGE_SIZE, SysconfVar::_PHYS_PAGES]
        .map(|name| sysconf(name).ok().flatten().map_or(usize::MAX, |value| value as usize));
    if len == 0 || at.map(Placement::address).is_some_and(|at| at == 0 || !at.is_multiple_of(page))
    {
        return Err(Error::new(
            Status::InvalidParam,
            "an allocation needs a size, and starts a page",
        ));
    }
    // The kernel would agree to any size, and kill the process when it runs out.
    if len / page >= pages {
        return Err(Error::new(Status::NoMemory, format!("this host has less than {len} bytes")));
    }
    let extent = ARENAS.lock().entry(access).or_insert_with(|| Arena::new(RANGES)).carve(len)?;
    let allocation = Allocation(extent);
    let Extent { ref file, offset, mark, .. } = allocation.0;
    let mapping = Mapping::new(file, offset, len, at)?;
    let stat = fstat(file).map_err(|errno| Error::os("inspect shared memory", errno))?;
    let key = Key {
        host: host.id,
        pids: host.pids,
        inode: stat.st_ino,
        address: mapping.start().addr() as u64,
        len: len as u64,
        offset: offset as u64,
        mark: mark as u64,
        device: stat.st_dev as u32,
        pid: std::process::id(),
        fd: file.as_raw_fd() as u32,
        access: access.bits().into(),
    };
    Ok(Memory::new(
        mapping.start(),
        len,
        LocalKey::default(),
        key.as_bytes(),
        (mapping, allocation),
    ))
}

pub(super) fn unpack(host: &Host, key: &[u8]) -> Result<Rkey> {
    let key = Key::read_from_bytes(key)
        .map_err(|_| Error::new(Status::InvalidParam, "the posix key is malformed"))?;
    if (key.host, key.pids) != (host.id, host.pids) {
        let cause = "the memory is on another host, or in another pid namespace";
        return Err(Error::new(Status::Unreachable, cause));
    }
    let stale = || Error::new(Status::RemoteAccess, "the key's memory has been released");
    let failed = |error: std::io::Error| match error.kind() {
        std::io::ErrorKind::NotFound => stale(),
        _ => Error::os(format_args!("open the memory of process {}", key.pid), error),
    };
    // The descriptor may stand for anything by now, and opening a device or a pipe has effects.
    // So take a handle that opens nothing, check it, and open what was checked.
    let path = format!("/proc/{}/fd/{}", key.pid, key.fd);
    let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path);
    let handle = Fd::new(handle.map_err(failed)?);
    let found = handle.metadata().map_err(failed)?;
    if !found.is_file() || (found.ino(), found.dev() as u32) != (key.inode, key.device) {
        return Err(stale());
    }
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let file = File::options().read(true).write(true).open(path).map_err(failed)?;
    let (file, len) = (Fd::new(OwnedFd::from(file)), key.len as usize);
    if !arena::is_in_use(&file, key.mark as usize, key.offset as usize, len) {
        return Err(stale());
    }
    let mapping = Arc::new(Mapping::new(&file, key.offset as usize, len, None)?);
    let access = Access::from_bits_truncate(key.access as u8);
    // SAFETY: the window keeps the mapping alive, and nothing makes a reference to its bytes.
    let window = unsafe { Window::new(key.address, mapping.start(), len, access, Some(mapping)) };
    Ok(Rkey { words: [0; 2], window: Some(window) })
}
