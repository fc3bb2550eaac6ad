//! Typed `UCX_*` settings. `table` declares each one once, with its kind, default and help text.
//!
//! Reading takes three steps. `file` and the environment give entries, weakest first. `names` says
//! which setting each entry is for. The strongest entry of each setting is parsed by its `kind`,
//! so a bad value that something overrides does no harm.

mod file;
mod kind;
mod names;
mod table;
#[cfg(test)]
mod tests;
mod value;

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use names::Meaning;
pub use names::nearest;
pub use table::Settings;
pub use value::{AsyncProgress, ByPlace, Bytes, NameList, RndvScheme};

use crate::{Error, Result, Status, log::one_line};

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
    show: fn(&Settings) -> String,
    syntax: fn() -> String,
}

impl Setting {
    /// The values that it takes, in words.
    pub fn syntax(&self) -> String {
        (self.syntax)()
    }

    /// Its value in `settings`, in a clean form that reads back the same.
    pub fn value(&self, settings: &Settings) -> String {
        (self.show)(settings)
    }

    /// Where its value in `settings` came from.
    pub fn source<'a>(&self, settings: &'a Settings) -> &'a Source {
        settings.origin.sources.get(self.name).unwrap_or(&Source::Default)
    }
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nobody gave one.
    Default,
    /// This line of this file.
    File(PathBuf, usize),
    /// This environment variable.
    Environment(String),
    /// A call of [`Settings::set`].
    Program,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Environment(name) => write!(f, "environment ({name})"),
            Self::Program => f.write_str("program"),
        }
    }
}

/// What reading found besides values.
#[derive(Clone, Debug, Default)]
struct Origin {
    sources: BTreeMap<&'static str, Source>,
    ignored: Vec<String>,
    warnings: Vec<Error>,
}

/// Settings are equal if their values are.
impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A name and a value as somebody wrote them.
struct Entry {
    name: String,
    value: String,
    source: Source,
}

impl Entry {
    fn error(&self, cause: impl fmt::Display) -> Error {
        let error = Error::new(Status::InvalidSetting, brief(&one_line(cause)));
        if let Source::File(..) = self.source { error.context(&self.source) } else { error }
    }

    fn unknown(&self, nearest: Option<&str>) -> Error {
        self.error(format_args!("{} is not a setting", self.name)).with_remedy(match nearest {
            Some(name) => format!("did you mean UCX_{name}?"),
            None => "`rucx info -f` lists the settings".into(),
        })
    }
}

/// Keeps the two ends of a text that is too long to quote.
fn brief(text: &str) -> String {
    let chars: Vec<char> = text.chars().collect();
    match chars.len() {
        0..=240 => text.into(),
        len => chars[..160].iter().chain(&['.'; 3]).chain(&chars[len - 40..]).collect(),
    }
}

/// The variables `PREFIXUCX_*`. Upper case comes last, so that it wins.
fn variables(all: &[(String, String)], prefix: &str) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (variable, value) in all {
        let Some(name) = variable.strip_prefix(prefix) else { continue };
        // Scripts keep their own things in lower-case variables.
        let ours = || matches!(names::meaning(name), Meaning::Setting(..));
        if name.starts_with("UCX_") || (name.to_uppercase().starts_with("UCX_") && ours()) {
            let source = Source::Environment(variable.clone());
            entries.push(Entry { name: name.into(), value: value.clone(), source });
        }
    }
    entries.sort_by(|a, b| b.name.cmp(&a.name));
    entries
}

impl Settings {
    /// The defaults, overridden by each `ucx.conf` and then by the environment.
    pub fn from_env() -> Result<Self> {
        Self::read_with(None, None)
    }

    /// Like [`from_env`](Self::from_env), but `PREFIX_UCX_NAME` wins over `UCX_NAME`, and `file`,
    /// if it exists, wins over every `ucx.conf`.
    pub fn read_with(prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment: Vec<_> =
            std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        let mut warnings = Vec::new();
        let mut files = file::places(&mut warnings);
        files.extend(file.map(Path::to_path_buf));
        let mut layers = Vec::new();
        for path in files {
            layers.push(file::read(&path, &mut warnings)?);
        }
        layers.push(variables(&environment, ""));
        layers.extend(prefix.map(|prefix| variables(&environment, &format!("{prefix}_"))));
        let mut settings = Self::from_layers(&layers)?;
        settings.origin.warnings.extend(warnings);
        Ok(settings)
    }

    fn from_layers(layers: &[Vec<Entry>]) -> Result<Self> {
        let mut settings = Self::default();
        let mut winners = BTreeMap::new();
        for (depth, layer) in layers.iter().enumerate() {
            for entry in layer {
                let Some((setting, rank)) = settings.classify(entry) else { continue };
                let claim = ((depth, rank), setting, entry);
                let winner = winners.entry(setting.name).or_insert(claim);
                if claim.0 >= winner.0 {
                    *winner = claim;
                }
            }
        }
        winners.into_values().try_for_each(|(_, setting, entry)| settings.apply(setting, entry))?;
        Ok(settings)
    }

    /// The setting that `entry` is for, or else a note of it.
    fn classify(&mut self, entry: &Entry) -> Option<(&'static Setting, usize)> {
        const MOST_WARNINGS: usize = 20;
        match names::meaning(&entry.name) {
            Meaning::Setting(setting, rank) => return Some((setting, rank)),
            Meaning::Foreign => self.origin.ignored.push(entry.name.clone()),
            Meaning::Unknown if self.origin.warnings.len() < MOST_WARNINGS => {
                self.origin.warnings.push(entry.unknown(names::suggest(&entry.name).as_deref()));
            }
            Meaning::Unknown | Meaning::Unrelated => {}
        }
        None
    }

    fn apply(&mut self, setting: &Setting, entry: &Entry) -> Result<()> {
        (setting.set)(self, kind::bare(&entry.value)).map_err(|remedy| {
            let name = match &entry.source {
                Source::Environment(variable) => variable,
                _ => &entry.name,
            };
            entry.error(format_args!("{name}={} is not valid", entry.value)).with_remedy(remedy)
        })?;
        self.origin.sources.insert(setting.name, entry.source.clone());
        Ok(())
    }

    /// Sets one setting from text. The name may lack its `UCX_` prefix.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let entry = by_program(name, value);
        match names::meaning(name) {
            Meaning::Setting(setting, _) => self.apply(setting, &entry),
            _ => Err(entry.unknown(names::suggest(name).as_deref())),
        }
    }

    /// Like [`set`](Self::set), but a name that is no setting is only noted, as in the environment.
    pub fn offer(&mut self, name: &str, value: &str) -> Result<()> {
        let entry = by_program(name, value);
        self.classify(&entry).map_or(Ok(()), |(setting, _)| self.apply(setting, &entry))
    }

    /// The settings of UCX that were given and mean nothing here.
    pub fn ignored(&self) -> &[String] {
        &self.origin.ignored
    }

    /// Misspelt names, and files that could not be read.
    pub fn warnings(&self) -> &[Error] {
        &self.origin.warnings
    }
}

fn by_program(name: &str, value: &str) -> Entry {
    Entry {
        name: format!("UCX_{}", names::plain(name)),
        value: value.into(),
        source: Source::Program,
    }
}
