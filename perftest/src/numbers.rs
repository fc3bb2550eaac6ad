//! Counts, sizes and lists of them, as people write them. Each error says what to write instead.

use ucs::settings::Bytes;

/// The value of one flag, which clap would otherwise take for a repeated flag.
pub type List = Vec<usize>;

/// The most entries that a list may expand to.
pub const MAX_LIST: usize = 1 << 16;

pub fn real(text: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite());
    number.ok_or_else(|| "use a number such as 99.9".into())
}

pub fn count(text: &str) -> Result<u64, String> {
    let mut groups = text.trim().split([',', '_']);
    let grouped = groups.next().is_some_and(|it| !it.is_empty()) && groups.all(|it| it.len() == 3);
    let digits = text.trim().replace([',', '_'], "");
    let power = || {
        let number = real(&digits).ok().filter(|_| digits.contains(['e', 'E']))?;
        (number.fract() == 0.0 && (0.0..1e19).contains(&number)).then_some(number as u64)
    };
    (digits.parse().ok().or_else(power).filter(|_| grouped))
        .ok_or_else(|| "use a whole number such as 1000 or 1e6".into())
}

pub fn size(text: &str) -> Result<usize, String> {
    let text = text.trim();
    // 1.024 is a thousand and twenty-four in much of the world, and no whole number elsewhere.
    let fraction = text.contains('.') && !text.contains(['k', 'K', 'm', 'M', 'g', 'G']);
    match text.parse() {
        Ok(Bytes(size)) if size < usize::MAX && !fraction => Ok(size),
        _ => Err("use a size such as 512, 8K or 1.5M".into()),
    }
}

/// The entries of a comma-separated list, each of which `expand` may turn into several.
fn list(text: &str, expand: impl Fn(&str) -> Result<List, String>) -> Result<List, String> {
    let mut all = List::new();
    for entry in text.trim().trim_end_matches(',').split(',') {
        all.extend(expand(entry.trim())?);
        if all.len() > MAX_LIST {
            return Err(format!("list at most {MAX_LIST} entries"));
        }
    }
    Ok(all)
}

/// `16,48,8K`, where `1024:16` is sixteen pieces of 1024 bytes.
pub fn pieces(text: &str) -> Result<List, String> {
    list(text, |entry| {
        if entry.len() > 1 && entry.starts_with('0') && !entry.contains(['.', ':']) {
            return Err("a comma separates pieces: write 1000, not 1,000".into());
        }
        let (piece, times) = entry.split_once(':').unwrap_or((entry, "1"));
        match usize::try_from(count(times)?) {
            Ok(times @ 1..=MAX_LIST) => Ok(vec![size(piece)?; times]),
            _ => Err(format!("repeat a piece 1 to {MAX_LIST} times")),
        }
    })
}

/// `0,100,4K`, where `8..1M` doubles from one size and ends on the other.
pub fn sweep(text: &str) -> Result<List, String> {
    list(text, |entry| {
        let (first, last) = entry.split_once("..").unwrap_or((entry, entry));
        let (first, last) = (size(first)?, size(last.trim_start_matches('='))?);
        if first > last {
            return Err("put the smaller size first".into());
        }
        let next = |&size: &usize| (size < last).then(|| size.saturating_mul(2).clamp(1, last));
        Ok(std::iter::successors(Some(first), next).collect())
    })
}

/// `0,2`, where `4-7` is four CPUs.
pub fn cpus(text: &str) -> Result<List, String> {
    list(text, |entry| {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        match (first.parse::<u16>(), last.parse::<u16>()) {
            (Ok(first), Ok(last)) if first <= last => Ok((first..=last).map(usize::from).collect()),
            _ => Err("use CPU numbers such as 0,2 or 4-7".into()),
        }
    })
}

/// A size in the shortest exact form that `size` reads.
pub fn brief(size: usize) -> String {
    let unit = [(30, "G"), (20, "M"), (10, "K")]
        .into_iter()
        .find(|&(shift, _)| size != 0 && size.trailing_zeros() >= shift);
    unit.map_or_else(|| size.to_string(), |(shift, unit)| format!("{}{unit}", size >> shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand() {
        assert_eq!(pieces("16, 1K:2,"), Ok(vec![16, 1024, 1024]));
        assert_eq!(sweep("0..5,1.5KiB"), Ok(vec![0, 1, 2, 4, 5, 1536]));
        assert_eq!(cpus("0,4-6"), Ok(vec![0, 4, 5, 6]));
        assert_eq!(["1,000", "1_000", "1e3"].map(count), [Ok(1000), Ok(1000), Ok(1000)]);
        assert_eq!([0, 1000, 2048, 3 << 20].map(brief), ["0", "1000", "2K", "3M"]);
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        for text in ["", "-1", "1,5", "1.000", "1e30", "ten"] {
            assert!(count(text).is_err(), "-n {text}");
        }
        for text in ["", "-8", "inf", "1,000", "1.024", "8:0", "8:99999", "8,,8", "1:65536,1"] {
            assert!(pieces(text).is_err(), "-s {text}");
        }
        assert!(sweep("1M..8").is_err() && cpus("3-1").is_err() && real("nan").is_err());
    }
}
