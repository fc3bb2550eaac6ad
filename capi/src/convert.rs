//! Strings, socket addresses and packed bytes, between C and Rust.
#![allow(unsafe_code)]

use std::{alloc, ffi::CStr, net::SocketAddr, ptr, slice};

use socket2::{SockAddr, SockAddrStorage};
use ucp::raw::{self, Width};
use ucs::{Error, Result, Status};

use crate::{abi::*, status::invalid};

pub type Name = [c_char; UCP_ENTITY_NAME_MAX];

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: passed on from the caller.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

/// Writes as much of `text` as fits in `size` bytes, with its terminator.
///
/// # Safety
/// `size` bytes at `to` are writable.
pub unsafe fn write_string(text: impl AsRef<[u8]>, to: *mut c_char, size: usize) {
    if let Some(room) = size.checked_sub(1) {
        let text = text.as_ref();
        let len = text.len().min(room);
        // SAFETY: `len` is less than `size`.
        unsafe {
            to.copy_from(text.as_ptr().cast(), len);
            to.add(len).write(0);
        }
    }
}

/// The name that the caller gave an object, or else `default`.
///
/// # Safety
/// `given` is null or a C string.
pub unsafe fn name(given: Option<*const c_char>, default: &str) -> Name {
    let mut name = [0; _];
    // SAFETY: the caller vouches for `given`, and the size is the array's.
    unsafe {
        let given = given.filter(|given| !given.is_null()).map(|given| CStr::from_ptr(given));
        let text = given.map_or(default.as_bytes(), CStr::to_bytes);
        write_string(text, name.as_mut_ptr(), name.len());
    }
    name
}

pub fn text(name: &Name) -> String {
    let bytes: Vec<_> = name.iter().take_while(|&&it| it != 0).map(|&it| it as u8).collect();
    String::from_utf8_lossy(&bytes).into()
}

/// A name as one line of text.
pub fn shown(name: &Name) -> String {
    text(name).escape_debug().to_string()
}

/// # Safety
/// `stream` is open for writing.
pub unsafe fn print(stream: *mut FILE, text: &str) {
    // SAFETY: passed on from the caller.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
}

/// # Safety
/// `address` is null, or as long as its family needs.
pub unsafe fn socket_address(address: *const sockaddr) -> Result<SocketAddr> {
    let wrong = || invalid("the socket address is neither IPv4 nor IPv6");
    // SAFETY: the family decides how many bytes are copied, and so which ones count.
    unsafe {
        let len = match (!address.is_null()).then(|| c_int::from((*address).sa_family)) {
            Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
            Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
            _ => return Err(wrong()),
        };
        let mut storage = SockAddrStorage::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(address.cast(), len);
        SockAddr::new(storage, len as socklen_t).as_socket().ok_or_else(wrong)
    }
}

pub fn storage(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: the storage wraps exactly this type.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}

/// A worker address or a key, which C passes without a length.
///
/// # Safety
/// `start` is null, or leads to all that was packed.
pub unsafe fn packed<'a>(start: *const c_void) -> Result<&'a [u8]> {
    if start.is_null() {
        return Err(invalid("the packed address or key is NULL"));
    }
    // SAFETY: the prefix needs no alignment, and tells the length.
    unsafe {
        let len = raw::packed_len(start.cast::<[u8; _]>().read())?;
        Ok(slice::from_raw_parts(start.cast(), len))
    }
}

/// A copy of `bytes` for `free` to release, padded with zeros to `at_least`.
pub fn allocated(bytes: &[u8], at_least: usize) -> Result<*mut c_void> {
    // SAFETY: the copy fits the allocation.
    unsafe {
        let copy = libc::calloc(1, bytes.len().max(at_least));
        if copy.is_null() {
            return Err(no_memory(bytes.len()));
        }
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        Ok(copy)
    }
}

/// `len` zeroes that take memory only once they are written, or `None` if they cannot be had.
pub fn zeroes(len: usize) -> Option<Vec<u8>> {
    let layout = alloc::Layout::array::<u8>(len.max(1)).ok()?;
    // SAFETY: the layout is not empty, and is that of a vector with this capacity.
    unsafe {
        let start = ptr::NonNull::new(alloc::alloc_zeroed(layout))?;
        Some(Vec::from_raw_parts(start.as_ptr(), len, layout.size()))
    }
}

/// # Safety
/// `from` leads to a word of that width.
#[inline]
pub unsafe fn load(from: *const c_void, width: Width) -> u64 {
    // SAFETY: passed on from the caller.
    unsafe {
        match width {
            Width::U32 => from.cast::<u32>().read_unaligned().into(),
            Width::U64 => from.cast::<u64>().read_unaligned(),
        }
    }
}

/// # Safety
/// `to` leads to room for a word of that width.
#[inline]
pub unsafe fn store(to: *mut c_void, width: Width, value: u64) {
    // SAFETY: passed on from the caller.
    unsafe {
        match width {
            Width::U32 => to.cast::<u32>().write_unaligned(value as u32),
            Width::U64 => to.cast::<u64>().write_unaligned(value),
        }
    }
}

#[cold]
pub fn no_memory(len: usize) -> Error {
    Error::new(Status::NoMemory, format!("cannot allocate {len} bytes"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn room_for_a_peers_length_is_zeroed_or_refused() {
        drop(std::hint::black_box(vec![7_u8; 5000]));
        assert_eq!(super::zeroes(5000), Some(vec![0; 5000]));
        assert_eq!(super::zeroes(0), Some(Vec::new()));
        assert_eq!(super::zeroes(std::hint::black_box(usize::MAX)), None);
    }
}
