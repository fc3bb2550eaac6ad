//! The kinds of setting: how each is read from text, written back, and described.

use std::{fmt::Display, ops::RangeInclusive, time::Duration};

use super::{AsyncProgress, ByPlace, Bytes, NameList, RndvScheme, nearest};
use crate::log::Level;

pub(super) trait Kind {
    type Value;

    fn parse(&self, text: &str) -> Option<Self::Value>;

    fn show(&self, value: &Self::Value) -> String;

    /// What it takes, as the object of "use".
    fn syntax(&self) -> String;

    /// The words among its values.
    fn words(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Whether `text` asks for the default.
    fn is_default(&self, text: &str) -> bool {
        text.is_empty() || text.eq_ignore_ascii_case("auto")
    }

    /// The error says what to write instead.
    fn read(&self, text: &str) -> Result<Self::Value, String> {
        self.parse(text).ok_or_else(|| {
            let guess = nearest(text, self.words().into_iter().chain(["auto"]));
            let guess = guess.map(|word| format!("did you mean {word}? Otherwise "));
            format!("{}use {}", guess.unwrap_or_default(), self.syntax())
        })
    }
}

/// `text` without the spaces and quotes around it.
pub(super) fn bare(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'“”‘’".contains(c))
}

/// A value in lower case, without a trailing comma.
fn word(text: &str) -> String {
    bare(text.trim_end_matches([',', ';'])).to_lowercase()
}

/// A number without a sign, and the unit after it.
fn quantity(text: &str) -> Option<(f64, &str)> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let digits = number.trim().trim_start_matches('+');
    let value =
        digits.parse().ok().filter(|_| digits.starts_with(|c| matches!(c, '0'..='9' | '.')));
    Some((value?, &text[number.len()..]))
}

fn is_endless(text: &str) -> bool {
    ["inf", "infinity", "unlimited"].contains(&text)
}

pub(super) struct Size;

impl Kind for Size {
    type Value = Bytes;

    fn parse(&self, text: &str) -> Option<Bytes> {
        let text = word(text);
        if let Some(exact) = whole(&text).or(is_endless(&text).then_some(u64::MAX)) {
            return Some(Bytes(usize::try_from(exact).unwrap_or(usize::MAX)));
        }
        let (number, unit) = quantity(&text)?;
        let bare_unit = ["ib", "i", "bytes", "b"].into_iter().find_map(|it| unit.strip_suffix(it));
        let power =
            ["", "k", "m", "g", "t"].iter().position(|it| *it == bare_unit.unwrap_or(unit))?;
        // 1.000 is a thousand in much of the world, and a fraction of a byte is nothing anywhere.
        let grouped = text.split_once('.').is_some_and(|(_, rest)| rest.len() == 3);
        let unclear = power == 0 && (number.fract() != 0.0 || grouped && !text.contains('e'));
        let bytes = number * 1024f64.powi(power as i32);
        (!unclear && bytes < usize::MAX as f64).then_some(Bytes(bytes as usize))
    }

    fn show(&self, value: &Bytes) -> String {
        value.to_string()
    }

    fn syntax(&self) -> String {
        "a size from 0 to below 2^64 bytes, such as 512, 8K or 1.5G, or inf".into()
    }

    fn words(&self) -> Vec<&'static str> {
        vec!["inf"]
    }
}

/// A time from this least one up to a year, or `inf`.
pub(super) struct Time(pub Duration);

pub(super) const ANY_TIME: Time = Time(Duration::ZERO);

impl Kind for Time {
    type Value = Duration;

    fn parse(&self, text: &str) -> Option<Duration> {
        let text = word(text);
        if is_endless(&text) {
            return Some(Duration::MAX);
        }
        let (number, unit) = quantity(&text)?;
        let nanos = number
            * match unit {
                "ns" | "nsec" => 1.0,
                "us" | "usec" | "µs" | "μs" => 1e3,
                "ms" | "msec" => 1e6,
                "" | "s" | "sec" | "secs" | "seconds" => 1e9,
                "m" | "min" => 60e9,
                "h" => 3600e9,
                _ => return None,
            };
        let time = Duration::from_nanos(nanos.round() as u64);
        (self.0..=Duration::from_hours(365 * 24)).contains(&time).then_some(time)
    }

    fn show(&self, value: &Duration) -> String {
        let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "us")];
        let nanos = value.as_nanos();
        match units.into_iter().find(|(size, _)| nanos.is_multiple_of(*size)) {
            _ if *value == Duration::MAX => "inf".into(),
            Some((size, unit)) => format!("{}{unit}", nanos / size),
            None => format!("{nanos}ns"),
        }
    }

    fn syntax(&self) -> String {
        format!("a time from {} to a year, such as 20s or 500ms, or inf", self.show(&self.0))
    }

    fn words(&self) -> Vec<&'static str> {
        vec!["inf"]
    }
}

fn whole(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

/// A whole number from 0 to this.
pub(super) struct UpTo<T>(pub T);

impl<T: TryFrom<u64> + PartialOrd + Display> Kind for UpTo<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        T::try_from(whole(&word(text))?).ok().filter(|number| *number <= self.0)
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn syntax(&self) -> String {
        format!("a whole number from 0 to {}", self.0)
    }
}

/// Every tool prints these in hexadecimal, so `8001` must not be taken for a decimal number.
pub(super) struct PartitionKey;

impl Kind for PartitionKey {
    type Value = u16;

    fn parse(&self, text: &str) -> Option<u16> {
        UpTo(u16::MAX).parse(text).filter(|_| word(text).starts_with("0x"))
    }

    fn show(&self, value: &u16) -> String {
        format!("{value:#x}")
    }

    fn syntax(&self) -> String {
        "a hexadecimal number from 0x0 to 0xffff, with its 0x".into()
    }
}

pub(super) struct Ports;

impl Kind for Ports {
    type Value = RangeInclusive<u16>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        let ends = ["-", "–", "..", ":"].into_iter().find_map(|dash| text.split_once(dash));
        let (first, last) = ends.unwrap_or((text, text));
        let range = UpTo(u16::MAX).parse(first)?..=UpTo(u16::MAX).parse(last)?;
        (!range.is_empty()).then_some(range)
    }

    fn show(&self, value: &Self::Value) -> String {
        match value.clone().into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        }
    }

    fn syntax(&self) -> String {
        "a port or a range from 0 to 65535, the lower first, such as 50000-50999".into()
    }
}

pub(super) struct Text;

impl Kind for Text {
    type Value = String;

    fn parse(&self, text: &str) -> Option<String> {
        Some(text.into())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn syntax(&self) -> String {
        "a path".into()
    }
}

#[derive(PartialEq)]
pub(super) enum Names {
    Transports,
    /// An empty list allows none.
    Devices,
}

impl Kind for Names {
    type Value = NameList;

    fn parse(&self, text: &str) -> Option<NameList> {
        let text = if *self == Self::Transports { text.to_lowercase() } else { text.into() };
        let negated = text.starts_with('^');
        let pieces: Vec<_> = text.split(':').map(str::trim).collect();
        let mut names = Vec::new();
        for entry in pieces.join(":").split(|c: char| c == ',' || c == ';' || c.is_whitespace()) {
            let name = bare(if negated { bare(entry).trim_start_matches('^') } else { entry });
            if name.contains(['^', '=']) || name.contains(char::is_control) {
                return None;
            }
            names.extend((!name.is_empty()).then(|| name.to_owned()));
        }
        match &names[..] {
            [all] if all.eq_ignore_ascii_case("all") && !negated => {
                Some(NameList { negated: true, names: vec![] })
            }
            _ => Some(NameList { negated, names }),
        }
    }

    fn show(&self, value: &NameList) -> String {
        value.to_string()
    }

    fn syntax(&self) -> String {
        "all, names between commas, or ^ and then only names to avoid".into()
    }

    fn is_default(&self, text: &str) -> bool {
        self.parse(text).filter(|list| !list.negated).is_some_and(|list| match &list.names[..] {
            [] => *self == Self::Transports,
            [only] => only.eq_ignore_ascii_case("auto"),
            _ => false,
        })
    }
}

/// `auto`, which is `None`, or the inner kind.
pub(super) struct Auto<K>(pub K);

impl<K: Kind> Kind for Auto<K> {
    type Value = Option<K::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        if word(text) == "auto" { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn show(&self, value: &Self::Value) -> String {
        value.as_ref().map_or("auto".into(), |value| self.0.show(value))
    }

    fn syntax(&self) -> String {
        format!("{}, or auto", self.0.syntax())
    }

    fn words(&self) -> Vec<&'static str> {
        self.0.words()
    }
}

/// One value of the inner kind, or `intra:VALUE,inter:VALUE`, where a part left out is `auto`.
pub(super) struct PerPlace<K>(pub K);

impl<K: Kind<Value: Copy + PartialEq>> Kind for PerPlace<K> {
    type Value = ByPlace<K::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        let (mut intra, mut inter, mut both) = (None, None, None);
        for part in word(text).split(',') {
            let (place, value) = part.split_once(':').unwrap_or(("", part));
            let slot = match place.trim() {
                "intra" => &mut intra,
                "inter" => &mut inter,
                "" => &mut both,
                _ => return None,
            };
            // `1,024` is not two values.
            if slot.replace(self.0.parse(value)?).is_some() {
                return None;
            }
        }
        let rest = both.or_else(|| self.0.parse("auto"));
        Some(ByPlace { intra: intra.or(rest)?, inter: inter.or(rest)? })
    }

    fn show(&self, ByPlace { intra, inter }: &Self::Value) -> String {
        match intra == inter {
            true => self.0.show(intra),
            false => format!("intra:{},inter:{}", self.0.show(intra), self.0.show(inter)),
        }
    }

    fn syntax(&self) -> String {
        format!("{}; or two as intra:8K,inter:64K", self.0.syntax())
    }

    fn words(&self) -> Vec<&'static str> {
        self.0.words()
    }
}

/// One of several values. Each has its words, of which the first is the clean one.
pub(super) struct Choice<T: 'static>(&'static [(T, &'static str)]);

impl<T: Copy + PartialEq> Kind for Choice<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        let text = word(text).replace('-', "_");
        let fits = |pattern| pattern == text || (pattern == "*" && text.contains('*'));
        self.0.iter().find(|(_, words)| words.split(' ').any(fits)).map(|choice| choice.0)
    }

    fn show(&self, value: &T) -> String {
        let words = self.0.iter().find(|choice| choice.0 == *value).map_or("", |choice| choice.1);
        words.split(' ').next().unwrap_or(words).into()
    }

    fn syntax(&self) -> String {
        let words: Vec<_> = self.0.iter().map(|choice| self.show(&choice.0)).collect();
        format!("one of {}", words.join(", "))
    }

    fn words(&self) -> Vec<&'static str> {
        self.0.iter().flat_map(|choice| choice.1.split(' ')).collect()
    }
}

pub(super) const SWITCH: Choice<bool> = Choice(&[(true, "y yes on 1 true"), (false, NO)]);
/// UCX also takes `used`, and patterns that pick operations.
pub(super) const SWITCH_OR_PATTERN: Choice<bool> =
    Choice(&[(true, "y yes on 1 true used *"), (false, NO)]);
const NO: &str = "n no off 0 false";

pub(super) const LEVEL: Choice<Level> = Choice(&[
    (Level::Fatal, "fatal"),
    (Level::Error, "error"),
    (Level::Warn, "warn warning"),
    (Level::Info, "info diag"),
    (Level::Debug, "debug trace req data async func poll"),
]);

pub(super) const SCHEME: Choice<RndvScheme> = Choice(&[
    (RndvScheme::Auto, "auto rkey_ptr"),
    (RndvScheme::Get, "get_zcopy get get_ppln"),
    (RndvScheme::Put, "put_zcopy put put_ppln"),
    (RndvScheme::Copy, "am"),
]);

pub(super) const PROGRESS: Choice<AsyncProgress> =
    Choice(&[(AsyncProgress::All, "all"), (AsyncProgress::Wireup, "wireup")]);
