//! Unguessable bytes, for identities, secrets and keys.
#![allow(unsafe_code)]

use std::io;

use zerocopy::{FromBytes, IntoBytes};

use crate::{Error, Result};

/// A value drawn from the kernel's random source.
pub fn random<T: FromBytes + IntoBytes>() -> Result<T> {
    let mut value = T::new_zeroed();
    let mut rest = value.as_mut_bytes();
    while !rest.is_empty() {
        // SAFETY: the kernel writes at most `rest.len()` bytes.
        match usize::try_from(unsafe { libc::getrandom(rest.as_mut_ptr().cast(), rest.len(), 0) }) {
            Ok(count) => rest = &mut rest[count..],
            Err(_) if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            Err(_) => return Err(Error::os("get random bytes", io::Error::last_os_error())),
        }
    }
    Ok(value)
}
