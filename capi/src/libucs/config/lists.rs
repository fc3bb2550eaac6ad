//! The types of value that own memory: strings, arrays, and lists of names to allow or to avoid.
#![allow(non_upper_case_globals)]

use std::{
    ffi::{CStr, CString},
    ptr,
};

use super::{Argument, Slot, Type, ucs_config_doc_nop, ucs_config_help_generic};
use crate::{abi::*, convert::write_string};

/// The modes of an allow list.
const ALL: c_uint = 0;
const ALLOW: c_uint = 1;
const NEGATE: c_uint = 2;

/// `ucs_config_array_t`: the type of an array's elements.
#[repr(C)]
struct Element {
    size: usize,
    kind: Type,
}

/// What `UCS_CONFIG_ARRAY_FIELD` declares.
#[repr(C)]
struct Array {
    start: Slot,
    count: c_uint,
    /// Always 0, since an array may have any length.
    is_truncated: c_uint,
}

/// `ucs_config_allow_list_t`.
#[repr(C)]
struct AllowList {
    names: Array,
    mode: c_uint,
}

#[unsafe(no_mangle)]
static ucs_config_array_string: Element = Element {
    size: size_of::<*mut c_char>(),
    kind: Type {
        read: ucs_config_sscanf_string,
        write: Some(ucs_config_sprintf_string),
        clone: ucs_config_clone_string,
        release: ucs_config_release_string,
        help: ucs_config_help_generic,
        doc: ucs_config_doc_nop,
        argument: c"string".as_ptr().cast(),
    },
};

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_sscanf_string(
    text: *const c_char,
    slot: Slot,
    _: Argument,
) -> c_int {
    // SAFETY: by the contract.
    unsafe {
        let copy = libc::strdup(text);
        slot.cast::<*mut c_char>().write(copy);
        (!copy.is_null()).into()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_sprintf_string(
    to: *mut c_char,
    room: usize,
    slot: Slot,
    _: Argument,
) -> c_int {
    // SAFETY: by the contract.
    unsafe { write_string(CStr::from_ptr(*slot.cast()).to_bytes(), to, room) };
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_clone_string(
    from: Slot,
    to: Slot,
    argument: Argument,
) -> ucs_status_t {
    // SAFETY: by the contract.
    match unsafe { ucs_config_sscanf_string(*from.cast(), to, argument) } {
        0 => UCS_ERR_NO_MEMORY,
        _ => UCS_OK,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_release_string(slot: Slot, _: Argument) {
    // SAFETY: by the contract.
    unsafe { libc::free(*slot.cast()) }
}

impl Array {
    const EMPTY: Self = Self { start: ptr::null_mut(), count: 0, is_truncated: 0 };

    fn slots(&self, element: &Element) -> impl Iterator<Item = Slot> {
        (0..self.count as usize).map(|index| self.start.wrapping_byte_add(index * element.size))
    }

    /// An array with an element for each of `items`, unless `make` fails for one.
    ///
    /// # Safety
    /// If `make` succeeds, it has put an element into the slot.
    unsafe fn of<T>(
        items: Vec<T>,
        element: &Element,
        make: impl Fn(T, Slot) -> bool,
    ) -> Option<Self> {
        let mut array = Self::EMPTY;
        if !items.is_empty() {
            // SAFETY: any size may be asked for.
            array.start =
                ptr::NonNull::new(unsafe { libc::calloc(items.len(), element.size) })?.as_ptr();
        }
        for item in items {
            if !make(item, array.start.wrapping_byte_add(array.count as usize * element.size)) {
                // SAFETY: the count covers only the elements that have been made.
                unsafe { ucs_config_release_array(&array, element) };
                return None;
            }
            array.count += 1;
        }
        Some(array)
    }

    fn parse(text: &[u8], element: &Element) -> Option<Self> {
        // SAFETY: the slots are new.
        unsafe {
            Self::of(words(text), element, |word, slot| {
                CString::new(word).is_ok_and(|word| element.kind.read(&word, slot))
            })
        }
    }

    /// # Safety
    /// The elements are of this type.
    unsafe fn show(&self, element: &Element) -> Vec<u8> {
        // SAFETY: passed on from the caller.
        let words = self.slots(element).map(|slot| unsafe { element.kind.show(slot) }.into_bytes());
        words.collect::<Vec<_>>().join(&b',')
    }
}

/// The parts between commas. A comma at the end starts no further one.
fn words(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&it| it == b',')
        .map(|word| word.strip_suffix(b",").unwrap_or(word))
        .collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_sscanf_array(
    text: *const c_char,
    to: *mut Array,
    element: &Element,
) -> c_int {
    // SAFETY: by the contract.
    unsafe {
        Array::parse(CStr::from_ptr(text).to_bytes(), element)
            .map(|it| to.write(it))
            .is_some()
            .into()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_sprintf_array(
    to: *mut c_char,
    room: usize,
    array: &Array,
    element: &Element,
) -> c_int {
    // SAFETY: by the contract.
    unsafe { write_string(array.show(element), to, room) };
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_clone_array(
    from: &Array,
    to: *mut Array,
    element: &Element,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        let clone = |from, to| (element.kind.clone)(from, to, element.kind.argument) == UCS_OK;
        let copy = Array::of(from.slots(element).collect(), element, clone);
        copy.map(|copy| to.write(copy)).map_or(UCS_ERR_NO_MEMORY, |()| UCS_OK)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_release_array(array: &Array, element: &Element) {
    // SAFETY: by the contract.
    unsafe {
        array.slots(element).for_each(|slot| element.kind.release(slot));
        libc::free(array.start);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_help_array(to: *mut c_char, room: usize, element: &Element) {
    // SAFETY: by the contract.
    unsafe { write_string(format!("comma-separated list of: {}", element.kind.syntax()), to, room) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_sscanf_allow_list(
    text: *const c_char,
    to: *mut AllowList,
    element: &Element,
) -> c_int {
    // SAFETY: by the contract.
    let text = unsafe { CStr::from_ptr(text) }.to_bytes();
    let (mode, text) = text.strip_prefix(b"^").map_or((ALLOW, text), |rest| (NEGATE, rest));
    let list = match words(text)[..] {
        [b"all"] => Some(AllowList { names: Array::EMPTY, mode: ALL }),
        [b"all", ..] => None,
        _ => Array::parse(text, element).map(|names| AllowList { names, mode }),
    };
    // SAFETY: by the contract.
    list.map(|list| unsafe { to.write(list) }).is_some().into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_sprintf_allow_list(
    to: *mut c_char,
    room: usize,
    list: &AllowList,
    element: &Element,
) -> c_int {
    // SAFETY: by the contract.
    unsafe {
        let text = match list.mode {
            ALL => b"all".into(),
            NEGATE => [b"^".into(), list.names.show(element)].concat(),
            _ => list.names.show(element),
        };
        write_string(text, to, room);
    }
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_clone_allow_list(
    from: &AllowList,
    to: *mut AllowList,
    element: &Element,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        (&raw mut (*to).mode).write(from.mode);
        ucs_config_clone_array(&from.names, &raw mut (*to).names, element)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_release_allow_list(list: &AllowList, element: &Element) {
    if list.mode != ALL {
        // SAFETY: by the contract.
        unsafe { ucs_config_release_array(&list.names, element) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_help_allow_list(to: *mut c_char, room: usize, element: &Element) {
    let syntax = format!(
        "\"all\", or those to use, or \"^\" and those to avoid, as a comma-separated list of: {}",
        element.kind.syntax()
    );
    // SAFETY: by the contract.
    unsafe { write_string(syntax, to, room) }
}
