//! Sizes, socket addresses and strings, in the forms that programs expect of UCX.
#![allow(unsafe_code)]

use std::{net::SocketAddr, slice};

use ucs::settings::Bytes;

use crate::{
    abi::*,
    convert::{self, write_string},
};

/// What `inf` and `auto` stand for, as a size or a count.
pub const INFINITE: usize = usize::MAX;
pub const AUTO: usize = usize::MAX - 1;

/// `inf` or `auto`, if `text` is one of them.
pub fn special(text: &str) -> Option<usize> {
    let is = |word: &str| text.eq_ignore_ascii_case(word);
    is("inf").then_some(INFINITE).or(is("auto").then_some(AUTO))
}

/// The integer with which `text` starts, and the rest.
pub fn leading_integer(text: &str, radix: u32) -> Option<(i128, &str)> {
    let text = text.trim_start();
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    let rest = digits.trim_start_matches(|c: char| c.is_digit(radix));
    Some((i128::from_str_radix(&text[..text.len() - rest.len()], radix).ok()?, rest))
}

/// A size such as `512`, `4k` or `16MB`. As in UCX, anything may follow the `B` of a unit,
/// and `-1` is the largest.
pub fn parse_size(text: &str) -> Option<usize> {
    special(text).or_else(|| {
        let (number, unit) = leading_integer(text, 10)?;
        let power = match unit.to_ascii_uppercase().as_bytes() {
            [] => 0,
            [letter] | [letter, b'B', ..] => b"BKMGT".iter().position(|it| it == letter)?,
            _ => return None,
        };
        let size = number.checked_mul(1 << (10 * power))?;
        usize::try_from(size.unsigned_abs()).is_ok().then_some(size as usize)
    })
}

pub fn show_size(size: usize) -> String {
    if size == AUTO { "auto".into() } else { Bytes(size).to_string() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_str_to_memunits(text: *const c_char, size: *mut usize) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        let parsed = convert::string(text).and_then(|text| parse_size(&text));
        parsed.map(|parsed| size.write(parsed)).map_or(UCS_ERR_INVALID_PARAM, |()| UCS_OK)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_memunits_to_str(size: usize, to: *mut c_char, room: usize) -> *mut c_char {
    // SAFETY: by the contract.
    unsafe { write_string(show_size(size), to, room) };
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_memunits_range_str(
    first: usize,
    last: usize,
    to: *mut c_char,
    room: usize,
) -> *const c_char {
    let end = if first == last { String::new() } else { format!("..{}", show_size(last)) };
    // SAFETY: by the contract.
    unsafe { write_string(show_size(first) + &end, to, room) };
    to
}

/// Copies as much as fits with a terminator. `from` needs none within `room` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_strncpy_safe(
    to: *mut c_char,
    from: *const c_char,
    room: usize,
) -> *mut c_char {
    // SAFETY: by the contract, and `strnlen` has read these bytes.
    unsafe {
        write_string(slice::from_raw_parts(from.cast::<u8>(), libc::strnlen(from, room)), to, room)
    };
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_str(
    address: *const sockaddr,
    to: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: by the contract.
    let text = match unsafe { convert::socket_address(address) } {
        Ok(SocketAddr::V4(it)) => it.to_string(),
        Ok(SocketAddr::V6(it)) => format!("{}%{:x}:{}", it.ip(), it.scope_id(), it.port()),
        Err(_) if address.is_null() => "<null>".into(),
        Err(_) => "<invalid address family>".into(),
    };
    // SAFETY: by the contract.
    unsafe { write_string(text, to, room) };
    to
}
