//! The kinds of value that settings take, and how each is read from text.

use std::{ops::RangeInclusive, time::Duration};

use crate::log::Level;

/// A value that can be read from text. The error says what to write instead.
pub(super) trait Value: Sized {
    fn parse(text: &str) -> Result<Self, String>;
}

/// A size in bytes; `inf` is `usize::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub usize);

/// A comma-separated list of names: `all`, the names to use, or `^` and the names to avoid.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameList {
    /// Whether the names are the ones to avoid. `all` avoids nothing.
    pub negated: bool,
    /// The names, in the order given.
    pub names: Vec<String>,
}

/// How a rendezvous moves its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RndvScheme {
    /// Whichever costs least.
    Auto,
    /// The receiver reads the sender's buffer, where a lane can.
    Get,
    /// The sender writes the receiver's buffer, where a lane can.
    Put,
    /// Pipelined copies through active messages.
    Copy,
}

/// What the async thread does for a worker whose owner is away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncProgress {
    /// It moves data too.
    All,
    /// It serves only wireup and liveness.
    Wireup,
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("use one of {}", names.join(", "))
    })
}

/// A non-negative number times the unit that follows it.
fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some(number * choose(unit, units).ok()?)
}

impl Value for Bytes {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_lowercase();
        let units = [("", 1.0), ("k", 1024.0), ("m", 1_048_576.0), ("g", 1_073_741_824.0)];
        match scaled(text.trim_end_matches('b').trim_end_matches('i'), &units) {
            _ if text == "inf" => Ok(Self(usize::MAX)),
            Some(bytes) if bytes < usize::MAX as f64 => Ok(Self(bytes as usize)),
            _ => Err("use a size such as 512, 8K, 1.5G or inf".into()),
        }
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let units = [("", 1.0), ("s", 1.0), ("m", 60.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)];
        let time = scaled(text, &units).and_then(|seconds| Self::try_from_secs_f64(seconds).ok());
        let time = time.or(text.eq_ignore_ascii_case("inf").then_some(Self::MAX));
        time.ok_or_else(|| "use a time such as 20s, 500ms or inf".into())
    }
}

impl Value for NameList {
    fn parse(text: &str) -> Result<Self, String> {
        let names = text.trim_start_matches('^').split(',').map(str::trim);
        let names: Vec<_> = names.filter(|name| !name.is_empty()).map(String::from).collect();
        Ok(match &names[..] {
            [all] if all == "all" && !text.starts_with('^') => {
                Self { negated: true, names: vec![] }
            }
            _ => Self { negated: text.starts_with('^'), names },
        })
    }
}

impl Value for RangeInclusive<u16> {
    fn parse(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = u16::parse(first.trim())?..=u16::parse(last.trim())?;
        if range.is_empty() { Err("put the lower port first".into()) } else { Ok(range) }
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

/// `None` is `auto`.
impl<T: Value> Value for Option<T> {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(None);
        }
        T::parse(text).map(Some).map_err(|wanted| format!("{wanted}, or auto"))
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                (text.strip_prefix("0x").map_or(text.parse(), |hex| Self::from_str_radix(hex, 16)))
                    .map_err(|_| format!("use a whole number from 0 to {}", Self::MAX))
            }
        }
    )*};
}
integers!(u8, u16, u32);

macro_rules! choices {
    ($($type:ty { $($name:literal => $value:expr),* })*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                choose(text, &[$(($name, $value)),*])
            }
        }
    )*};
}
choices! {
    bool { "y" => true, "n" => false, "yes" => true, "no" => false, "on" => true, "off" => false,
           "1" => true, "0" => false }
    Level { "fatal" => Self::Fatal, "error" => Self::Error, "warn" => Self::Warn,
            "diag" => Self::Info, "info" => Self::Info, "debug" => Self::Debug, "trace" => Self::Debug }
    RndvScheme { "auto" => Self::Auto, "get_zcopy" => Self::Get, "put_zcopy" => Self::Put,
                 "am" => Self::Copy }
    AsyncProgress { "all" => Self::All, "wireup" => Self::Wireup }
}

impl std::str::FromStr for Bytes {
    type Err = String;

    /// Reads a size as a setting would. The error says what to write instead.
    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text)
    }
}
