//! The kinds of setting: how each is read from text, written back, and described.

use std::{collections::BTreeMap, fmt::Display, ops::RangeInclusive, time::Duration};

use super::{AsyncProgress, AtomicMode, ByPlace, Bytes, IpFamilies, NameList, RndvScheme, nearest};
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

    /// For a `text` that does not parse although UCX takes it, the nearest one that does no harm.
    /// UCX's parsers stop at the first character that they do not know, and check few ranges.
    fn amend(&self, _text: &str) -> Option<String> {
        None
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

/// The whole number with which `text` starts, and the rest. A negative one wraps around, as in C.
fn leading(text: &str) -> Option<(u64, &str)> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let rest = unsigned.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = Some(&unsigned[..unsigned.len() - rest.len()]).filter(|it| !it.is_empty())?;
    let number = digits.parse().unwrap_or(u64::MAX);
    Some((if text.starts_with('-') { number.wrapping_neg() } else { number }, rest))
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

    fn amend(&self, text: &str) -> Option<String> {
        let text = word(text);
        let (number, unit) = leading(&text)?;
        let power = match unit.as_bytes() {
            [] => 0,
            [letter] | [letter, b'b', ..] => b"bkmgt".iter().position(|it| it == letter)?,
            _ => return None,
        };
        let bytes = number.saturating_mul(1 << (10 * power));
        Some(if bytes > i64::MAX as u64 { "inf".into() } else { bytes.to_string() })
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

const YEAR: Duration = Duration::from_hours(365 * 24);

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
        (self.0..=YEAR).contains(&time).then_some(time)
    }

    fn amend(&self, text: &str) -> Option<String> {
        let text = word(text);
        let units = [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0)];
        let unit = units.into_iter().find_map(|(unit, size)| {
            let (number, rest) = text.split_once(unit)?;
            (unit.len() == 2 || rest.is_empty()).then_some((number, size))
        });
        let (number, size) = unit.unwrap_or((&text, 1.0));
        let seconds = size * number.parse().ok().or(whole(number).map(|it| it as f64))?;
        Some(match Duration::try_from_secs_f64(seconds) {
            _ if seconds > YEAR.as_secs_f64() => "inf".into(),
            Ok(time) if !time.is_zero() => self.show(&time.max(self.0)),
            // The shortest time would take healthy peers for dead.
            _ => "auto".into(),
        })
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

/// What UCX makes of `text` where it wants a whole number.
fn count(text: &str) -> Option<u64> {
    let text = word(text);
    whole(&text).or(is_endless(&text).then_some(u64::MAX)).or(leading(&text).map(|it| it.0))
}

/// A number of tries or devices, of which the `most` is the nearest to any greater one.
pub(super) struct Count {
    most: u8,
    /// Whether the most is as good as no limit.
    endless: bool,
}

pub(super) const RAILS: Count = Count { most: 64, endless: true };
pub(super) const PATHS: Count = Count { most: 8, endless: true };
pub(super) const RETRIES: Count = Count { most: 7, endless: false };
pub(super) const ENDLESS_RETRIES: Count = Count { most: 7, endless: true };

impl Kind for Count {
    type Value = u8;

    fn parse(&self, text: &str) -> Option<u8> {
        UpTo(self.most)
            .parse(text)
            .or((self.endless && is_endless(&word(text))).then_some(self.most))
    }

    fn amend(&self, text: &str) -> Option<String> {
        Some(count(text)?.min(self.most.into()).to_string())
    }

    fn show(&self, value: &u8) -> String {
        value.to_string()
    }

    fn syntax(&self) -> String {
        UpTo(self.most).syntax() + if self.endless { ", or inf" } else { "" }
    }
}

/// A number of peers.
pub(super) struct Many;

impl Kind for Many {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        UpTo(usize::MAX).parse(text).or(is_endless(&word(text)).then_some(usize::MAX))
    }

    fn amend(&self, text: &str) -> Option<String> {
        Some(self.show(&usize::try_from(count(text)?).unwrap_or(usize::MAX)))
    }

    fn show(&self, value: &usize) -> String {
        if *value == usize::MAX { "inf".into() } else { value.to_string() }
    }

    fn syntax(&self) -> String {
        "a whole number, or inf".into()
    }

    fn words(&self) -> Vec<&'static str> {
        vec!["inf"]
    }
}

/// A whole number from 0 to this.
pub(super) struct UpTo<T>(pub T);

impl<T: TryFrom<u64> + PartialOrd + Display> Kind for UpTo<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        T::try_from(whole(&word(text))?).ok().filter(|number| *number <= self.0)
    }

    /// These numbers are names, so the highest is no nearer to one out of range than the default.
    fn amend(&self, text: &str) -> Option<String> {
        let number = count(text)?.to_string();
        Some(if self.parse(&number).is_some() { number } else { "auto".into() })
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn syntax(&self) -> String {
        format!("a whole number from 0 to {}", self.0)
    }
}

/// Every tool prints these in hexadecimal, so `8001` is not a decimal number.
pub(super) struct PartitionKey;

impl Kind for PartitionKey {
    type Value = u16;

    fn parse(&self, text: &str) -> Option<u16> {
        let text = word(text);
        u16::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).ok()
    }

    fn amend(&self, text: &str) -> Option<String> {
        let text = word(text);
        text.strip_prefix("0x")?.split(|c: char| !c.is_ascii_hexdigit()).next().map(String::from)
    }

    fn show(&self, value: &u16) -> String {
        format!("{value:#x}")
    }

    fn syntax(&self) -> String {
        "a hexadecimal number from 0x0 to 0xffff".into()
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

    fn amend(&self, text: &str) -> Option<String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let [first, last] = [leading(bare(first))?.0, leading(bare(last))?.0];
        let (first, last) = (first.min(last), first.max(last).min(u16::MAX.into()));
        Some(if first <= last { format!("{first}-{last}") } else { "auto".into() })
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

/// Ranges make a list no longer than this.
const MOST_NAMES: usize = 4096;

impl Names {
    /// Whether `text` starts with `^`, and its entries.
    fn entries(&self, text: &str) -> (bool, Vec<String>) {
        let text = if *self == Self::Transports { text.to_lowercase() } else { text.into() };
        let negated = text.starts_with('^');
        let pieces = text.split(':').map(str::trim).collect::<Vec<_>>().join(":");
        let entries = pieces.split(|c: char| c == ',' || c == ';' || c.is_whitespace());
        let names =
            entries.map(|it| bare(if negated { bare(it).trim_start_matches('^') } else { it }));
        let names = names.filter(|name| !name.is_empty());
        (negated, names.flat_map(spread).take(MOST_NAMES + 1).collect())
    }
}

/// The names that an entry stands for: `mlx5_[0-1]:1` is `mlx5_0:1` and `mlx5_1:1`.
fn spread(entry: &str) -> Vec<String> {
    let range = || {
        let (start, rest) = entry.split_once('[')?;
        let (range, end) = rest.split_once(']').filter(|(_, end)| !end.contains('['))?;
        let (first, last) = range.split_once('-')?;
        let range =
            Some(first.parse::<u64>().ok()?..=last.parse().ok()?).filter(|it| !it.is_empty())?;
        Some(range.take(MOST_NAMES + 1).map(|it| format!("{start}{it}{end}")).collect())
    };
    range().unwrap_or_else(|| vec![entry.into()])
}

fn is_name(entry: &str) -> bool {
    !entry.contains(['^', '=']) && !entry.contains(char::is_control)
}

impl Kind for Names {
    type Value = NameList;

    fn parse(&self, text: &str) -> Option<NameList> {
        let (negated, names) = self.entries(text);
        match &names[..] {
            [all] if all.eq_ignore_ascii_case("all") => {
                (!negated).then(|| NameList { negated: true, names: vec![] })
            }
            _ if names.len() > MOST_NAMES || !names.iter().all(|it| is_name(it)) => None,
            _ => Some(NameList { negated, names }),
        }
    }

    /// To UCX, `^cuda` within a list is the name of nothing, and `^all` is `all`.
    fn amend(&self, text: &str) -> Option<String> {
        let (negated, mut names) = self.entries(text);
        names.truncate(MOST_NAMES);
        names.retain(|it| is_name(it) && !(negated && it.eq_ignore_ascii_case("all")));
        let is_lost = names.is_empty() && !negated && *self == Self::Transports;
        (!is_lost).then(|| NameList { negated, names }.to_string())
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

    fn amend(&self, text: &str) -> Option<String> {
        self.0.amend(text)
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

    /// Of several values for one place, UCX takes the last.
    fn amend(&self, text: &str) -> Option<String> {
        let (text, mut parts) = (word(text), BTreeMap::new());
        for part in text.split(',') {
            let (place, value) = part.split_at(part.find(':').map_or(0, |colon| colon + 1));
            let value = self.0.parse(value).map(|_| value.into()).or_else(|| self.0.amend(value));
            parts.insert(place, value.map(|value| format!("{place}{value}")));
        }
        Some(parts.into_values().collect::<Option<Vec<_>>>()?.join(","))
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
        let text = word(text).replace('-', "_").replace(", ", ",");
        let fits = |pattern| pattern == text || (pattern == "*" && text.contains('*'));
        self.0.iter().find(|(_, words)| words.split(' ').any(fits)).map(|choice| choice.0)
    }

    fn show(&self, value: &T) -> String {
        let words = self.0.iter().find(|choice| choice.0 == *value).map_or("", |choice| choice.1);
        words.split(' ').next().unwrap_or(words).into()
    }

    fn syntax(&self) -> String {
        let words: Vec<_> = self.0.iter().map(|choice| self.show(&choice.0)).collect();
        let between = if words.iter().any(|it| it.contains(',')) { "; " } else { ", " };
        format!("one of {}", words.join(between))
    }

    fn words(&self) -> Vec<&'static str> {
        self.0.iter().flat_map(|choice| choice.1.split(' ')).collect()
    }
}

pub(super) const SWITCH: Choice<bool> = Choice(&[(true, "y yes on 1 true"), (false, NO)]);
/// UCX also takes `used`, and patterns that pick operations.
pub(super) const SWITCH_OR_PATTERN: Choice<bool> =
    Choice(&[(true, "y yes on 1 true used *"), (false, NO)]);
/// UCX also takes `try`.
pub(super) const SWITCH_OR_AUTO: Choice<Option<bool>> =
    Choice(&[(None, "auto"), (Some(true), "y yes on 1 true try"), (Some(false), NO)]);
/// The same, where trying is all that `y` does.
pub(super) const SWITCH_OR_TRY: Choice<bool> =
    Choice(&[(true, "y yes on 1 true try"), (false, NO)]);
const NO: &str = "n no off 0 false";

pub(super) const LEVEL: Choice<Level> = Choice(&[
    (Level::Fatal, "fatal"),
    (Level::Error, "error"),
    (Level::Warn, "warn warning"),
    (Level::Info, "info diag"),
    (
        Level::Debug,
        "debug trace req data async func poll trace_req trace_data trace_async \
        trace_func trace_poll",
    ),
]);

pub(super) const SCHEME: Choice<RndvScheme> = Choice(&[
    (RndvScheme::Auto, "auto rkey_ptr"),
    (RndvScheme::Get, "get_zcopy get get_ppln"),
    (RndvScheme::Put, "put_zcopy put put_ppln"),
    (RndvScheme::Copy, "am"),
]);

pub(super) const FAMILIES: Choice<IpFamilies> = Choice(&[
    (IpFamilies::V4First, "inet,inet6"),
    (IpFamilies::V6First, "inet6,inet"),
    (IpFamilies::OnlyV4, "inet inet,inet"),
    (IpFamilies::OnlyV6, "inet6 inet6,inet6"),
]);

pub(super) const MTU: Choice<Option<u16>> = Choice(&[
    (None, "default"),
    (Some(512), "512"),
    (Some(1024), "1024"),
    (Some(2048), "2048"),
    (Some(4096), "4096"),
]);

pub(super) const ATOMICS: Choice<AtomicMode> = Choice(&[
    (AtomicMode::Cpu, "cpu"),
    (AtomicMode::Device, "device"),
    (AtomicMode::Guess, "guess"),
]);

pub(super) const PROGRESS: Choice<AsyncProgress> =
    Choice(&[(AsyncProgress::All, "all"), (AsyncProgress::Wireup, "wireup")]);
