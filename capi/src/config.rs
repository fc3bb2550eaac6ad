//! Settings, as a C program reads, changes and prints them.
#![allow(unsafe_code)]

use std::path::PathBuf;

use ucs::{Settings, settings::Source};

use crate::{
    abi::*,
    convert::{print, string},
    status::{call, invalid},
};

/// Settings for a context.
pub struct ucp_config_t {
    pub(crate) settings: Settings,
}

impl ucp_config_t {
    fn describe(&self, title: &str, flags: ucs_config_print_flags_t) -> String {
        let mut text = String::new();
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            text += &format!("#\n# {title}\n#\n");
        }
        if flags & UCS_CONFIG_PRINT_CONFIG == 0 {
            return text;
        }
        for setting in Settings::TABLE {
            if flags & UCS_CONFIG_PRINT_DOC != 0 {
                text += &format!("\n# {}\n", setting.help.trim());
            }
            let is_default = *setting.source(&self.settings) == Source::Default;
            if is_default && flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 {
                text += "# ";
            }
            text += &format!("UCX_{}={}\n", setting.name, setting.value(&self.settings));
        }
        for (name, value) in self.settings.ignored_values() {
            if flags & UCS_CONFIG_PRINT_DOC != 0 {
                text += "\n# A setting of UCX that has no effect in rucx.\n";
            }
            text += &format!("UCX_{}={}\n", name.escape_debug(), value.escape_debug());
        }
        text
    }
}

/// Reads the settings: `PREFIX_UCX_NAME`, else `UCX_NAME`, else the file if it exists, else
/// `ucx.conf`. Both `env_prefix` and `filename` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_config_read", || unsafe {
        let file = string(filename).map(PathBuf::from);
        let settings = Settings::read_with(string(env_prefix).as_deref(), file.as_deref())?;
        config_p.write(Box::into_raw(Box::new(ucp_config_t { settings })));
        Ok(())
    })
}

/// Frees settings. Contexts that were made from them keep their own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_release(config: *mut ucp_config_t) {
    if !config.is_null() {
        // SAFETY: `ucp_config_read` made it from a box.
        drop(unsafe { Box::from_raw(config) });
    }
}

/// Changes one setting, named without `UCX_`. Settings of UCX that rucx lacks are ignored, and a
/// name that neither has gives `UCS_ERR_INVALID_PARAM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_config_modify", || unsafe {
        let pair = string(name).zip(string(value));
        let (name, value) = pair.ok_or_else(|| invalid("the name or the value is NULL"))?;
        (*config).settings.offer(&name, &value)
    })
}

/// Prints the settings, and then those that were given and that only UCX has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: ucs_config_print_flags_t,
) {
    // SAFETY: by the contract.
    unsafe { print(stream, &(*config).describe(&string(title).unwrap_or_default(), print_flags)) }
}
