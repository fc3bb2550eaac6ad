//! Prints a program's settings in the form of a file that sets them, as `ucc_info -c` does.

use super::{Field, Slot, Table, text, variable};
use crate::{abi::*, convert::print};

struct Printer<'a> {
    flags: ucs_config_print_flags_t,
    /// What each variable starts with, such as `UCC_`.
    prefix: &'a str,
    /// Only the variables whose names contain it are printed.
    filter: &'a str,
}

/// The field that `alias` is another name for, in `table` or in a table inside it.
fn original(table: Table, options: Slot, alias: Slot) -> Option<&'static Field> {
    table.values(options).find_map(|(field, slot)| match field.table() {
        Some(inner) => original(inner, slot, alias),
        None => (slot == alias).then_some(field),
    })
}

impl Printer<'_> {
    /// `prefixes` are those of the tables that lead here, the outermost first.
    ///
    /// # Safety
    /// `options` holds the table's values.
    unsafe fn table(&self, table: Table, options: Slot, prefixes: &[&str]) -> Vec<u8> {
        // SAFETY: passed on from the caller.
        let describe = |(field, slot): (&Field, Slot)| unsafe {
            let name = field.name();
            match field.table() {
                Some(inner) if prefixes.last() == Some(&&*name) => {
                    self.table(inner, slot, prefixes)
                }
                Some(inner) => self.table(inner, slot, &[prefixes, &[&name]].concat()),
                None if !field.is_alias() => self.field(&name, field, slot, prefixes),
                None => original(table, options, slot)
                    .filter(|_| self.flags & UCS_CONFIG_PRINT_HIDDEN != 0)
                    .map_or(Vec::new(), |field| self.field(&name, field, slot, prefixes)),
            }
        };
        table.fields(options).flat_map(describe).collect()
    }

    /// # Safety
    /// `slot` holds the field's value.
    unsafe fn field(&self, name: &str, field: &Field, slot: Slot, prefixes: &[&str]) -> Vec<u8> {
        let under = |table_prefix: &str, name: &str| format!("{}{table_prefix}{name}", self.prefix);
        let full_name = under(prefixes[0], name);
        if !full_name.contains(self.filter) {
            return Vec::new();
        }
        // SAFETY: passed on from the caller.
        let (value, doc) = unsafe { (field.kind.show(slot), text(field.doc)) };
        let is_muted =
            self.flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 && variable(&full_name).is_none();
        let start = format!("{}{full_name}=", if is_muted { "# " } else { "" });
        let line = [start.as_bytes(), value.as_bytes(), b"\n"].concat();
        if self.flags & UCS_CONFIG_PRINT_DOC == 0 {
            return line;
        }
        let mut about: String =
            doc.split('\n').chain([""]).map(|line| format!("# {line}\n")).collect();
        about += &format!("#\n# syntax:    {}\n", field.kind.syntax());
        if name != field.name() {
            about += &format!("# alias of:  {}\n", under(prefixes[0], &field.name()));
        }
        if prefixes.len() > 1 {
            let general: Vec<_> = prefixes[1..].iter().map(|it| under(it, name)).collect();
            about += &format!("# inherits:  {}\n", general.join(", "));
        }
        [b"#\n", about.as_bytes(), b"#\n", &line, b"\n"].concat()
    }
}

#[unsafe(no_mangle)]
#[allow(clippy::too_many_arguments)] // They are UCX's.
unsafe extern "C" fn ucs_config_parser_print_opts(
    stream: *mut FILE,
    title: *const c_char,
    options: Slot,
    table: Table,
    table_prefix: *const c_char,
    prefix: *const c_char,
    flags: ucs_config_print_flags_t,
    filter: *const c_char,
) {
    // SAFETY: by the contract.
    unsafe {
        let printer = Printer { flags, prefix: &text(prefix), filter: &text(filter) };
        let body = (flags & UCS_CONFIG_PRINT_CONFIG != 0)
            .then(|| printer.table(table, options, &[&text(table_prefix)]));
        if flags & UCS_CONFIG_PRINT_HEADER != 0 && body.as_deref() != Some(&[]) {
            print(stream, &format!("#\n# {}\n#\n\n", text(title)));
        }
        let body = body.unwrap_or_default();
        libc::fwrite(body.as_ptr().cast(), 1, body.len(), stream);
    }
}
