//! The types of value that own no memory: numbers, switches and words. They take all that UCX takes.

use std::{borrow::Cow, ptr};

use super::{Argument, Slot, text};
use crate::{
    abi::*,
    convert::write_string,
    libucs::{
        log::Component,
        text::{AUTO, INFINITE, leading_integer, parse_size, show_size, special},
    },
};

/// A type's `read`: it stores the value of the text, and returns 1 if there is one.
macro_rules! readers {
    ($($name:ident($text:ident $(, $names:ident)?) -> $type:ty = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(from: *const c_char, to: *mut $type, _argument: Argument) -> c_int {
            // SAFETY: by the contract.
            let ($text, $($names)?) = unsafe { (text(from), $({ let $names = names(_argument); $names })?) };
            let $text = $text.trim();
            // SAFETY: by the contract.
            $value.map(|value| unsafe { to.write(value) }).is_some().into()
        }
    )*};
}

/// A type's `write`: it prints as much of the value as fits.
macro_rules! writers {
    ($($name:ident($value:ident: $type:ty $(, $names:ident)?) = $text:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(to: *mut c_char, room: usize, &$value: &$type, _argument: Argument) -> c_int {
            // SAFETY: by the contract.
            unsafe {
                $(let $names = names(_argument);)?
                write_string($text.as_bytes(), to, room);
            }
            1
        }
    )*};
}

/// A type's `clone`.
macro_rules! copiers {
    ($($name:ident: $type:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(from: Slot, to: Slot, _: Argument) -> ucs_status_t {
            // SAFETY: by the contract.
            unsafe { ptr::copy(from.cast::<$type>(), to.cast(), 1) };
            UCS_OK
        }
    )*};
}

readers! {
    ucs_config_sscanf_int(text) -> c_uint = signed(text);
    ucs_config_sscanf_uint(text) -> c_uint =
        (special(text) == Some(INFINITE)).then_some(c_uint::MAX).or_else(|| Some(unsigned(text, 32)? as _));
    ucs_config_sscanf_ulong(text) -> usize = unsigned(text, 64);
    ucs_config_sscanf_ulunits(text) -> usize = special(text).or_else(|| unsigned(text, 64));
    ucs_config_sscanf_memunits(text) -> usize = parse_size(text);
    ucs_config_sscanf_bool(text) -> c_int = switch(text, &[]);
    ucs_config_sscanf_ternary(text) -> c_int = switch(text, &["try maybe"]);
    ucs_config_sscanf_ternary_auto(text) -> c_int = switch(text, &["try maybe", "auto"]);
    ucs_config_sscanf_on_off_auto(text) -> c_int = switch(text, &["try maybe auto"]);
    ucs_config_sscanf_enum(text, names) -> c_uint = position(&names, text);
    ucs_config_sscanf_bitmap(text, names) -> u64 = (text.split(',').filter(|word| !word.is_empty()))
        .try_fold(0, |bits, word| Some(bits | 1_u64.checked_shl(position(&names, word.trim())?)?));
}

writers! {
    ucs_config_sprintf_int(value: c_int) = value.to_string();
    ucs_config_sprintf_uint(value: c_uint) = if value == c_uint::MAX { "inf".into() } else { value.to_string() };
    ucs_config_sprintf_ulong(value: usize) = value.to_string();
    ucs_config_sprintf_ulunits(value: usize) = if value >= AUTO { show_size(value) } else { value.to_string() };
    ucs_config_sprintf_memunits(value: usize) = show_size(value);
    ucs_config_sprintf_bool(value: c_int) = if value == 0 { "n" } else { "y" };
    ucs_config_sprintf_ternary_auto(value: c_uint) = word(&["n", "y", "try", "auto"], value);
    ucs_config_sprintf_on_off_auto(value: c_uint) = word(&["off", "on", "auto"], value);
    ucs_config_sprintf_enum(value: c_uint, names) = word(&names, value);
    ucs_config_sprintf_bitmap(bits: u64, names) =
        (0..64).zip(names).filter_map(|(bit, name)| (bits >> bit & 1 != 0).then_some(name)).collect::<Vec<_>>().join(",");
}

copiers! {
    ucs_config_clone_int: c_int;
    ucs_config_clone_uint: c_uint;
    ucs_config_clone_ulong: c_ulong;
    ucs_config_clone_log_comp: [u8; std::mem::offset_of!(Component, name) + 16];
}

/// UCX reads as far as the digits go, and keeps the low bits. So do we, but with a warning.
fn taken(text: &str, number: i128, rest: &str, bits: u32) -> usize {
    let kept = number as usize & usize::MAX >> (usize::BITS - bits);
    if !rest.is_empty() || number.unsigned_abs() >> bits != 0 {
        let remedy = format!("use a whole number of at most {bits} bits, with no unit");
        let warning =
            format_args!("`{text}` in a setting of the program is taken as {kept}; {remedy}");
        ucs::log::configure_early();
        ucs::log::once(ucs::log::Level::Warn, warning);
    }
    kept
}

fn unsigned(text: &str, bits: u32) -> Option<usize> {
    leading_integer(text, 10).map(|(number, rest)| taken(text, number, rest, bits))
}

/// As in C, `0x` starts a hexadecimal number and `0` an octal one.
fn signed(text: &str) -> Option<c_uint> {
    let plain = text.to_ascii_lowercase().replacen("0x", "0", 1);
    let radix = match text.trim_start_matches(['+', '-']).as_bytes() {
        [b'0', b'x' | b'X', ..] => 16,
        [b'0', ..] => 8,
        _ => 10,
    };
    let digits = if radix == 16 { &plain } else { text };
    leading_integer(digits, radix).map(|(number, rest)| taken(text, number, rest, 32) as c_uint)
}

/// 0 for no and 1 for yes. Each entry of `further` has the spellings of the next number.
fn switch(text: &str, further: &[&str]) -> Option<c_int> {
    let mut all = ["n no off 0", "y yes on 1"].iter().chain(further);
    all.position(|words| words.split(' ').any(|it| it.eq_ignore_ascii_case(text))).map(|it| it as _)
}

fn position(names: &[Cow<'_, str>], word: &str) -> Option<c_uint> {
    names.iter().position(|name| name.eq_ignore_ascii_case(word)).map(|it| it as _)
}

fn word(words: &[impl ToString], value: c_uint) -> String {
    words.get(value as usize).map_or(value.to_string(), ToString::to_string)
}

/// # Safety
/// `list` is an array of C strings that ends with NULL.
unsafe fn names<'a>(list: Argument) -> Vec<Cow<'a, str>> {
    // SAFETY: passed on from the caller.
    unsafe {
        let all = (0..).map(|index| *list.cast::<*const c_char>().add(index));
        all.take_while(|name| !name.is_null()).map(|name| text(name)).collect()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_help_enum(to: *mut c_char, room: usize, list: Argument) {
    // SAFETY: by the contract.
    unsafe { write_string(format!("[{}]", names(list).join("|")), to, room) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_help_bitmap(to: *mut c_char, room: usize, list: Argument) {
    // SAFETY: by the contract.
    unsafe {
        write_string(format!("comma-separated list of: [{}]", names(list).join("|")), to, room)
    }
}
