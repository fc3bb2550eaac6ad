//! The facts about this host on which a section of `ucx.conf` may depend, under UCX's names.
#![allow(unsafe_code)]

use std::{ffi::CString, fs, io::Read};

/// Generations of x86 processors, by family and models.
const GENERATIONS: &[(&str, u32, &[u32])] = &[
    ("Nehalem", 6, &[26, 30, 31, 46]),
    ("Westmere", 6, &[37, 44, 47]),
    ("SandyBridge", 6, &[42, 45]),
    ("IvyBridge", 6, &[58, 62]),
    ("Haswell", 6, &[60, 63, 69, 70]),
    ("Broadwell", 6, &[61, 71, 79, 86]),
    ("Skylake", 6, &[78, 85, 94]),
    ("Icelake", 6, &[106, 108, 126]),
    ("Emerald Rapids", 6, &[207]),
    ("Naples", 23, &[1]),
    ("Rome", 23, &[49]),
    ("Milan", 25, &[0, 1]),
    ("Genoa", 25, &[17, 144]),
];

/// Whether the line `name=pattern` holds here, if it is a condition.
pub(super) fn condition(name: &str, pattern: &str) -> Option<bool> {
    let fact = match name.to_lowercase().as_str() {
        "product name" => fs::read_to_string("/sys/devices/virtual/dmi/id/product_name").ok(),
        "cpu vendor" => vendor(&first_processor()).map(String::from),
        "cpu model" => generation(&first_processor()).map(String::from),
        _ => return None,
    };
    let fact = fact.as_deref().map_or("unknown", str::trim);
    Some(CString::new(pattern).ok().zip(CString::new(fact).ok()).is_some_and(|(pattern, fact)| {
        // SAFETY: both are C strings.
        unsafe { libc::fnmatch(pattern.as_ptr(), fact.as_ptr(), libc::FNM_CASEFOLD) == 0 }
    }))
}

/// The start of `/proc/cpuinfo`. The kernel takes long over the whole.
fn first_processor() -> String {
    let mut start = String::new();
    let _unknown =
        fs::File::open("/proc/cpuinfo").and_then(|file| file.take(256).read_to_string(&mut start));
    start
}

fn vendor(info: &str) -> Option<&'static str> {
    ["Intel", "AMD"].into_iter().find(|it| info.contains(it))
}

fn generation(info: &str) -> Option<&'static str> {
    let number = |key: &str| -> Option<u32> {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == key)?.1.trim().parse().ok()
    };
    let (family, model) = (number("cpu family")?, number("model")?);
    let known = GENERATIONS.iter().find(|it| it.1 == family && it.2.contains(&model));
    known.map(|it| it.0).or((family == 26).then_some("Turin"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_has_the_name_that_ucx_gives_it() {
        let info = "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\nmodel name\t: EPYC";
        assert_eq!((vendor(info), generation(info)), (Some("AMD"), Some("Milan")));
        assert_eq!(generation("cpu family: 6\nmodel: 1"), None);
    }
}
