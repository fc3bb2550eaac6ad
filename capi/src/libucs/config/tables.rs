//! Filling, changing, copying and freeing the structure that a table describes.
//!
//! A structure holds a value in every field or in none: a call that fails leaves it as it was.

use std::ffi::{CStr, CString};

use ucs::{Error, Result};

use super::{Argument, Field, Slot, Table, text, variable};
use crate::{
    abi::*,
    convert::write_string,
    status::{invalid, refuse},
};

/// `ucs_config_global_list_entry_t`: a table and the prefix of its names.
#[repr(C)]
struct Entry {
    title: *const c_char,
    prefix: *const c_char,
    table: Table,
    size: usize,
    links: [*mut c_void; 2],
    flags: u8,
}

const LOADED: u8 = 1;

/// One of the names by which a value can be set.
struct Spelling {
    name: String,
    field: &'static Field,
    slot: Slot,
}

/// Every name in `table`, the most general first. The fields of an inner table go by its own
/// prefix, unless `is_inherited`, and then by that of the outer one.
fn spellings(
    table: Table,
    options: Slot,
    prefix: Option<&str>,
    is_inherited: bool,
) -> Vec<Spelling> {
    let mut all = Vec::new();
    for (field, slot) in table.fields(options) {
        let Some(inner) = field.table() else {
            all.push(Spelling {
                name: format!("{}{}", prefix.unwrap_or(""), field.name()),
                field,
                slot,
            });
            continue;
        };
        if !is_inherited {
            all.extend(spellings(inner, slot, Some(&field.name()), false));
        }
        if prefix.is_some() {
            all.extend(spellings(inner, slot, prefix, true));
        }
    }
    all
}

fn not_valid(name: &str, value: &CStr, field: &Field) -> Error {
    let cause = format!("{name}={} is not valid", value.to_string_lossy());
    invalid(cause).with_remedy(format!("its syntax is {}", field.kind.syntax()))
}

impl Spelling {
    /// Replaces the value. Only its type knows how large it is, so the old one is kept as text.
    ///
    /// # Safety
    /// The slot holds a value.
    unsafe fn set(&self, prefix: &str, value: &CStr) -> Result<()> {
        let kind = &self.field.kind;
        // SAFETY: passed on from the caller.
        unsafe {
            let old = kind.show(self.slot);
            kind.release(self.slot);
            if kind.read(value, self.slot) {
                return Ok(());
            }
            let default = || {
                !self.field.is_alias() && kind.read(CStr::from_ptr(self.field.default), self.slot)
            };
            assert!(
                kind.read(&old, self.slot) || default(),
                "{} cannot read what it wrote",
                self.name
            );
        }
        Err(not_valid(&format!("{prefix}{}", self.name), value, self.field))
    }
}

/// Gives every field a value with `make`. If that fails for one, it releases the earlier ones.
///
/// # Safety
/// `options` has room for the table's values, and holds none.
unsafe fn build(
    table: Table,
    options: Slot,
    make: impl Fn(&Field, Slot) -> Result<()>,
) -> Result<()> {
    for (made, (field, slot)) in table.values(options).enumerate() {
        // SAFETY: these have been made.
        let undo = |(field, slot): (&Field, Slot)| unsafe { field.kind.release(slot) };
        make(field, slot).inspect_err(|_| table.values(options).take(made).for_each(undo))?;
    }
    Ok(())
}

/// The default of an inner table is a list of changes to its own defaults.
///
/// # Safety
/// As for [`build`].
unsafe fn set_defaults(table: Table, options: Slot) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe {
        build(table, options, |field, slot| {
            let default = CStr::from_ptr(field.default);
            field.table().map_or(Ok(()), |inner| set_defaults(inner, slot))?;
            if field.kind.read(default, slot) {
                return Ok(());
            }
            field.table().inspect(|&inner| ucs_config_parser_release_opts(slot, inner));
            Err(not_valid(&format!("the default {}", field.name()), default, field))
        })
    }
}

/// Fills `options` from the defaults and the variables. Under the prefix `OMPI_UCC_`, the variables
/// `UCC_*` count too, and are weaker.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_parser_fill_opts(
    options: Slot,
    entry: *mut Entry,
    prefix: *const c_char,
    ignore_errors: c_int,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        let (table, own_prefix, prefix) =
            ((*entry).table, crate::convert::string((*entry).prefix), text(prefix));
        if let Err(error) = set_defaults(table, options) {
            return refuse(error);
        }
        let last_part = prefix.trim_end_matches('_').rfind('_').map(|at| &prefix[at + 1..]);
        let all = spellings(table, options, own_prefix.as_deref(), false);
        for (prefix, spelling) in last_part
            .into_iter()
            .chain([&*prefix])
            .flat_map(|prefix| all.iter().map(move |it| (prefix, it)))
        {
            let value = variable(&format!("{prefix}{}", spelling.name));
            let status = value
                .map_or(Ok(()), |it| spelling.set(prefix, &it))
                .map_or_else(refuse, |()| UCS_OK);
            if status != UCS_OK && ignore_errors == 0 {
                ucs_config_parser_release_opts(options, table);
                return status;
            }
        }
        (*entry).flags |= LOADED;
    }
    UCS_OK
}

/// Sets each field whose name fits the shell pattern `pattern`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_parser_set_value(
    options: Slot,
    table: Table,
    prefix: *const c_char,
    pattern: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        let mut named = spellings(table, options, crate::convert::string(prefix).as_deref(), false);
        named.retain(|it| {
            CString::new(&*it.name).is_ok_and(|name| libc::fnmatch(pattern, name.as_ptr(), 0) == 0)
        });
        // The value may be one that is about to be released.
        let value = CString::from(CStr::from_ptr(value));
        match named.iter().try_for_each(|it| it.set("", &value)) {
            Ok(()) if named.is_empty() => UCS_ERR_NO_ELEM,
            Ok(()) => UCS_OK,
            Err(error) => refuse(error),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_parser_release_opts(options: Slot, table: Table) {
    // SAFETY: by the contract.
    table.values(options).for_each(|(field, slot)| unsafe { field.kind.release(slot) });
}

/// Applies changes of the form `NAME=value;NAME=value`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_sscanf_table(
    changes: *const c_char,
    options: Slot,
    table: Table,
) -> c_int {
    let apply = |change: &str| {
        let (name, value) = change.split_once('=').filter(|(_, value)| !value.is_empty())?;
        let (name, value) = (CString::new(name).ok()?, CString::new(value).ok()?);
        // SAFETY: by the contract.
        let status = unsafe {
            ucs_config_parser_set_value(
                options,
                table,
                std::ptr::null(),
                name.as_ptr(),
                value.as_ptr(),
            )
        };
        (status == UCS_OK).then_some(())
    };
    // SAFETY: by the contract.
    unsafe { text(changes) }
        .split(';')
        .filter(|it| !it.is_empty())
        .try_for_each(apply)
        .is_some()
        .into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_clone_table(from: Slot, to: Slot, table: Table) -> ucs_status_t {
    // SAFETY: by the contract.
    let built = unsafe {
        build(table, to, |field, slot| {
            match (field.kind.clone)(from.byte_add(field.offset), slot, field.kind.argument) {
                UCS_OK => Ok(()),
                _ => Err(Error::new(
                    ucs::Status::NoMemory,
                    format!("cannot copy the setting {}", field.name()),
                )),
            }
        })
    };
    built.map_or_else(refuse, |()| UCS_OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_release_table(options: Slot, table: Table) {
    // SAFETY: by the contract.
    unsafe { ucs_config_parser_release_opts(options, table) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_help_table(to: *mut c_char, room: usize, _: Argument) {
    // SAFETY: by the contract.
    unsafe { write_string("NAME=value;NAME=value", to, room) }
}
