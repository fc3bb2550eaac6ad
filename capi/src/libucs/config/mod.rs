//! The parser behind a program's own settings, such as UCC's `UCC_*`.
//!
//! The program declares a table of [`Field`]s, and a structure that holds their values. Each field
//! names the functions of its type: ours, in `scalars` and `lists`, or the program's own. A field
//! may be a whole table, whose fields then have a name under either table's prefix. `tables` fills
//! such a structure, and `print` shows it. Strings and arrays come from `malloc`, since programs free them.
#![allow(unsafe_code)]

mod lists;
mod print;
mod scalars;
mod tables;

use std::{borrow::Cow, env, ffi::CStr, ffi::CString, os::unix::ffi::OsStringExt, sync::OnceLock};

use crate::abi::*;

/// What a type needs to know besides, such as the names of an enumeration.
type Argument = *const c_void;
/// Where a value of some type lies.
type Slot = *mut c_void;

/// `ucs_config_parser_t`: a type of value. Whoever has a reference to one vouches for its functions.
#[repr(C)]
struct Type {
    read: unsafe extern "C" fn(*const c_char, Slot, Argument) -> c_int,
    /// Only a table has none.
    write: Option<unsafe extern "C" fn(*mut c_char, usize, Slot, Argument) -> c_int>,
    clone: unsafe extern "C" fn(Slot, Slot, Argument) -> ucs_status_t,
    release: unsafe extern "C" fn(Slot, Argument),
    help: unsafe extern "C" fn(*mut c_char, usize, Argument),
    doc: extern "C" fn(*mut c_void, Argument),
    argument: Argument,
}

// SAFETY: a type is constant.
unsafe impl Sync for Type {}

impl Type {
    /// # Safety
    /// `slot` has room for a value of this type, and holds none.
    unsafe fn read(&self, text: &CStr, slot: Slot) -> bool {
        // SAFETY: passed on from the caller.
        unsafe { (self.read)(text.as_ptr(), slot, self.argument) == 1 }
    }

    /// # Safety
    /// `slot` holds a value of this type.
    unsafe fn show(&self, slot: Slot) -> CString {
        let Some(write) = self.write else { return CString::default() };
        // SAFETY: passed on from the caller.
        whole(|to, room| _ = unsafe { write(to, room, slot, self.argument) })
    }

    /// # Safety
    /// `slot` holds a value of this type, and afterwards none.
    unsafe fn release(&self, slot: Slot) {
        // SAFETY: passed on from the caller.
        unsafe { (self.release)(slot, self.argument) }
    }

    /// The values that it takes, in words.
    fn syntax(&self) -> String {
        // SAFETY: the room is there.
        whole(|to, room| unsafe { (self.help)(to, room, self.argument) }).to_string_lossy().into()
    }
}

/// All of a text that `write` cuts to the room that it is given.
fn whole(write: impl Fn(*mut c_char, usize)) -> CString {
    let mut room = 1024;
    loop {
        let mut buffer = vec![0_u8; room + 1];
        write(buffer.as_mut_ptr().cast(), room);
        match CStr::from_bytes_until_nul(&buffer) {
            Ok(text) if text.count_bytes() < room - 1 => return text.into(),
            _ => room *= 4,
        }
    }
}

/// `ucs_config_field_t`.
#[repr(C)]
struct Field {
    name: *const c_char,
    /// NULL makes the field another name for the one at the same offset.
    default: *const c_char,
    doc: *const c_char,
    offset: usize,
    kind: Type,
}

/// The first field of a table, which ends with one that has no name.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Table(*const Field);

impl Table {
    /// Each field, and where its value lies in `options`. Deprecated fields have none, and are left out.
    fn fields(self, options: Slot) -> impl Iterator<Item = (&'static Field, Slot)> {
        // SAFETY: by the contract, since only C makes tables. The last field is only partly there.
        let field = move |index| unsafe {
            let field = self.0.add(index);
            (!(*field).name.is_null()).then(|| &*field)
        };
        let current = (0..).map_while(field).filter(|field| field.offset != usize::MAX);
        current.map(move |field| (field, options.wrapping_byte_add(field.offset)))
    }

    /// The same without the aliases, so that each value comes once.
    fn values(self, options: Slot) -> impl Iterator<Item = (&'static Field, Slot)> {
        self.fields(options).filter(|(field, _)| !field.is_alias())
    }
}

impl Field {
    fn name(&self) -> Cow<'_, str> {
        // SAFETY: by the contract.
        unsafe { text(self.name) }
    }

    fn is_alias(&self) -> bool {
        self.default.is_null()
    }

    fn table(&self) -> Option<Table> {
        self.kind.write.is_none().then_some(Table(self.kind.argument.cast()))
    }
}

/// # Safety
/// `text` is null, which counts as empty, or a C string that lasts.
unsafe fn text<'a>(text: *const c_char) -> Cow<'a, str> {
    // SAFETY: passed on from the caller.
    if text.is_null() { "".into() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy() }
}

/// The value of a variable in the environment, or else in `ucx.conf`.
fn variable(name: &str) -> Option<CString> {
    static FILED: OnceLock<Vec<(String, String)>> = OnceLock::new();
    let filed = || FILED.get_or_init(ucs::settings::filed).iter().rfind(|it| it.0 == name);
    let value = env::var_os(name).or_else(|| Some(filed()?.1.clone().into()))?;
    CString::new(value.into_vec()).ok()
}

/// For a type that has nothing to add to a field's description.
#[unsafe(no_mangle)]
extern "C" fn ucs_config_doc_nop(_text: *mut c_void, _: Argument) {}

/// For a type that owns no memory.
#[unsafe(no_mangle)]
extern "C" fn ucs_config_release_nop(_slot: Slot, _: Argument) {}

/// For a type whose argument is its syntax.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_config_help_generic(to: *mut c_char, room: usize, syntax: Argument) {
    // SAFETY: by the contract.
    unsafe { crate::convert::write_string(&*text(syntax.cast()), to, room) }
}
