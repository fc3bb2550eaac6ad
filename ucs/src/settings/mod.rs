//! Typed `UCX_*` settings. `table` declares each one once, with its kind, default and help text.
//!
//! Reading takes three steps. `file` and the environment give entries, weakest first. `names` says
//! which setting each entry is for. The strongest entry of each setting is parsed by its `kind`,
//! so a bad value that something overrides does no harm.
//!
//! A value that does not parse is refused only where UCX would not start either. Otherwise the
//! nearest one takes its place, and it is among the [`Settings::unheeded`].

mod file;
mod host;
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

pub use file::filed;
pub use names::nearest;
use names::{Meaning, Spelling};
pub use table::Settings;
pub use value::{AsyncProgress, AtomicMode, ByPlace, Bytes, IpFamilies, NameList, RndvScheme};

use crate::{Error, Result, Status, log::one_line};

/// One row of the table of settings.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The name without its `UCX_` prefix.
    pub name: &'static str,
    /// The default, as a user would write it.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    set: fn(&mut Settings, &str) -> Result<(), String>,
    amend: fn(&str) -> Option<String>,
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
    /// The last value of each of those, by its plain name.
    ignored_values: BTreeMap<String, String>,
    warnings: Vec<Error>,
    /// The values that one transport has for itself.
    own: BTreeMap<Key, (Entry, Setting)>,
    /// Why a value was not taken as written, and the transports that cannot do without it.
    unheeded: BTreeMap<Key, (Error, &'static [&'static str])>,
}

/// A setting's name, and the one transport that a value is for.
type Key = (String, Option<&'static str>);

/// Settings are equal if their values are.
impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A name and a value as somebody wrote them.
#[derive(Clone, Debug)]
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

    /// An error about the value, of which `verdict` is said.
    fn verdict(&self, verdict: impl fmt::Display) -> Error {
        let name = match &self.source {
            Source::Environment(variable) => variable,
            _ => &self.name,
        };
        self.error(format_args!("{name}={} {verdict}", self.value))
    }

    fn unknown(&self, nearest: Option<&str>) -> Error {
        self.error(format_args!("{} is not a setting", self.name)).with_remedy(match nearest {
            Some(name) => format!("did you mean UCX_{name}?"),
            None => "`rucx info -f` lists the settings".into(),
        })
    }
}

/// More warnings than this about names, or about the lines of files, would only hide the first.
const MOST_WARNINGS: usize = 20;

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
        let prefix = prefix.map(|prefix| format!("{prefix}_"));
        let (mut layers, mut prefixed) = (Vec::new(), Vec::new());
        for path in files {
            let entries = file::read(&path, &mut warnings)?.into_iter();
            let (marked, plain): (Vec<_>, _) = entries.partition(|it| it.name.contains("_UCX_"));
            let ours = |entry: Entry| {
                Some(Entry { name: entry.name.strip_prefix(prefix.as_ref()?)?.into(), ..entry })
            };
            prefixed.push(marked.into_iter().filter_map(ours).collect());
            layers.push(plain);
        }
        layers.push(variables(&environment, ""));
        layers.extend(prefixed);
        layers.extend(prefix.map(|prefix| variables(&environment, &prefix)));
        let mut settings = Self::from_layers(&layers)?;
        settings.origin.warnings.extend(warnings);
        Ok(settings)
    }

    fn from_layers(layers: &[Vec<Entry>]) -> Result<Self> {
        let mut settings = Self::default();
        let mut claims = Vec::new();
        for (depth, layer) in layers.iter().enumerate() {
            for entry in layer {
                claims.extend(settings.classify(entry).map(|spelling| (depth, spelling, entry)));
            }
        }
        claims.sort_by_key(|(depth, spelling, _)| (*depth, spelling.rank));
        let mut winners: Vec<(Spelling, &Entry)> = Vec::new();
        for (_, spelling, entry) in claims.into_iter().rev() {
            let beats = |(winner, _): &(Spelling, _)| {
                winner.setting.name == spelling.setting.name
                    && (winner.only.is_none() || winner.only == spelling.only)
            };
            if !winners.iter().any(beats) {
                winners.push((spelling, entry));
            }
        }
        for (spelling, entry) in winners.into_iter().rev() {
            settings.tolerate(spelling, entry)?;
        }
        Ok(settings)
    }

    /// The setting that `entry` is for, or else a note of it.
    fn classify(&mut self, entry: &Entry) -> Option<Spelling> {
        match names::meaning(&entry.name) {
            Meaning::Setting(spelling) => return Some(spelling),
            Meaning::Foreign => {
                self.origin.ignored.push(entry.name.clone());
                let key = (names::plain(&entry.name), None);
                self.origin.ignored_values.insert(key.0.clone(), kind::bare(&entry.value).into());
                self.origin.unheeded.remove(&key);
                if let Some(instead) = names::replacement(&entry.name, kind::bare(&entry.value)) {
                    let warning = entry.verdict("has no effect in rucx");
                    let warning = warning.with_remedy(format!("use {instead}"));
                    self.origin.unheeded.insert(key, (warning, &[]));
                }
            }
            Meaning::Unknown if self.origin.warnings.len() < MOST_WARNINGS => {
                self.origin.warnings.push(entry.unknown(names::suggest(&entry.name).as_deref()));
            }
            Meaning::Unknown | Meaning::Unrelated => {}
        }
        None
    }

    /// Takes the value of `entry`, or the nearest one.
    fn apply(&mut self, Spelling { setting, only, .. }: Spelling, entry: &Entry) -> Result<()> {
        let (text, mut tried, mut warning) = (kind::bare(&entry.value), self.clone(), None);
        if let Err(remedy) = (setting.set)(&mut tried, text) {
            match (setting.amend)(text).map(|nearest| (setting.set)(&mut tried, &nearest)) {
                Some(Ok(())) => {
                    let taken = format!("is taken as `{}`", setting.value(&tried));
                    warning = Some(entry.verdict(taken).with_remedy(remedy));
                }
                _ => return Err(entry.verdict("is not valid").with_remedy(remedy)),
            }
        }
        let key = (setting.name.to_owned(), only);
        if only.is_some() {
            let entry = Entry { value: setting.value(&tried), ..entry.clone() };
            self.origin.own.insert(key.clone(), (entry, *setting));
        } else {
            *self = tried;
            self.origin.sources.insert(setting.name, entry.source.clone());
            self.origin.own.retain(|(name, _), _| name != setting.name);
        }
        self.origin.unheeded.retain(|it, _| it.0 != key.0 || only.is_some() && it.1 != only);
        self.origin.unheeded.extend(warning.map(|warning| (key, (warning, &[][..]))));
        Ok(())
    }

    /// Like `apply`, but a bad value for a transport matters only where that is used, and for a
    /// few settings the default always serves.
    fn tolerate(&mut self, spelling: Spelling, entry: &Entry) -> Result<()> {
        const DISPENSABLE: [&str; 4] =
            ["LOG_LEVEL", "PROTO_INFO", "WARN_UNUSED_ENV_VARS", "TCP_AF_PRIO"];
        let Err(error) = self.apply(spelling, entry) else { return Ok(()) };
        let name = names::plain(&entry.name);
        let stops = match names::owners(&name) {
            _ if DISPENSABLE.contains(&spelling.setting.name) => &[],
            [] => return Err(error),
            // These transports are never used.
            _ if name.starts_with("DC_") || name.contains("_MLX5_") => &[],
            [own, ..] if spelling.only.is_some() => std::slice::from_ref(own),
            owners => owners,
        };
        self.origin.unheeded.insert((spelling.setting.name.into(), spelling.only), (error, stops));
        Ok(())
    }

    /// Sets one setting from text. The name may lack its `UCX_` prefix.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let entry = by_program(name, value);
        match names::meaning(name) {
            Meaning::Setting(spelling) => self.apply(spelling, &entry),
            _ => Err(entry.unknown(names::suggest(name).as_deref())),
        }
    }

    /// Like [`set`](Self::set), but it takes all that UCX does: the settings that only UCX has, a
    /// bad value for a transport that goes unused, and `*` for any part of a name.
    pub fn offer(&mut self, name: &str, value: &str) -> Result<()> {
        if name.contains('*') {
            let pattern = names::plain(name);
            let mut named = Self::TABLE.iter().filter(|it| names::fits(&pattern, it.name));
            return named.try_for_each(|setting| self.offer(setting.name, value));
        }
        let entry = by_program(name, value);
        match names::meaning(name) {
            Meaning::Setting(spelling) if !names::owners(spelling.setting.name).is_empty() => {
                self.tolerate(spelling, &entry)
            }
            Meaning::Foreign => {
                let text = kind::bare(value);
                if names::is_foreign_size(name) && !text.eq_ignore_ascii_case("auto") {
                    let refused = |remedy| entry.verdict("is not valid").with_remedy(remedy);
                    text.parse::<Bytes>().map_err(refused)?;
                }
                self.classify(&entry);
                Ok(())
            }
            _ => self.set(name, value),
        }
    }

    /// These settings as one transport sees them: `UCX_UD_SL` is the `UCX_IB_SL` of `ud_verbs`.
    #[must_use]
    pub fn of_transport(&self, transport: &str) -> Self {
        let mut settings = self.clone();
        for (_, (entry, setting)) in self.origin.own.iter().filter(|it| it.0.1 == Some(transport)) {
            (setting.set)(&mut settings, &entry.value).expect("a clean value reads back");
        }
        settings
    }

    /// The name, value and source of each setting that is for one transport alone.
    pub fn per_transport(&self) -> impl Iterator<Item = (&str, &str, &Source)> {
        self.origin
            .own
            .values()
            .map(|(entry, _)| (&entry.name[..], &entry.value[..], &entry.source))
    }

    /// The values that were not taken as they were written.
    pub fn unheeded(&self) -> impl Iterator<Item = &Error> {
        self.origin.unheeded.values().map(|(warning, _)| warning)
    }

    /// The one among them that `transport` cannot run without.
    pub fn refusal(&self, transport: &str) -> Option<&Error> {
        let mut all = self.origin.unheeded.values();
        all.find(|(_, stops)| stops.contains(&transport)).map(|(error, _)| error)
    }

    /// The settings of UCX that were given and mean nothing here.
    pub fn ignored(&self) -> &[String] {
        &self.origin.ignored
    }

    /// The name, without its prefix, and the strongest value of each of those.
    pub fn ignored_values(&self) -> impl Iterator<Item = (&str, &str)> {
        self.origin.ignored_values.iter().map(|(name, value)| (&name[..], &value[..]))
    }

    /// Misspelt names, and files or lines that could not be read.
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
