//! Typed `UCX_*` settings. `table` declares each one once, with its default and help text.

mod table;
mod value;

pub use table::Settings;
pub use value::{AsyncProgress, Bytes, NameList, RndvScheme};

use crate::{Error, Result, Status};

/// One row of the table of settings.
#[derive(Clone, Copy)]
pub struct Setting {
    /// The name without its `UCX_` prefix.
    pub name: &'static str,
    /// The default, as a user would write it.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    set: fn(&mut Settings, &str) -> Result<(), String>,
}

impl Settings {
    /// The defaults, overridden by the environment.
    pub fn from_env() -> Result<Self> {
        Self::read(None)
    }

    /// Like [`from_env`](Self::from_env), but `PREFIX_UCX_NAME` wins over `UCX_NAME`.
    pub fn read(prefix: Option<&str>) -> Result<Self> {
        let mut settings = Self::default();
        for Setting { name, .. } in Self::TABLE {
            let prefixed =
                prefix.and_then(|prefix| std::env::var(format!("{prefix}_UCX_{name}")).ok());
            if let Some(value) = prefixed.or_else(|| std::env::var(format!("UCX_{name}")).ok()) {
                settings.set(name, &value)?;
            }
        }
        Ok(settings)
    }

    /// Sets one setting from text. The name may lack its `UCX_` prefix.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = name.strip_prefix("UCX_").unwrap_or(name);
        let invalid = |cause| Error::new(Status::InvalidSetting, cause);
        let setting = (Self::TABLE.iter().find(|setting| setting.name == name))
            .ok_or_else(|| invalid(format!("UCX_{name} is not a setting")))?;
        (setting.set)(self, value.trim()).map_err(|wanted| {
            invalid(format!("UCX_{name}={value} is not valid")).with_remedy(wanted)
        })
    }
}
