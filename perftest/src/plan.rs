//! The list of tests that a command line asks for, through batch files and sweeps. All of it is
//! checked before any of it runs, and a line that cannot run is left out with its reason.

use std::{collections::BTreeSet, fs::File, io::Read, path::Path};

use clap::{Args as _, FromArgMatches};
use ucs::{Error, Result};

use crate::{
    args::{Args, Flags},
    numbers,
    params::{Params, drop_misplaced, usage},
};

const MAX_FILE: u64 = 1 << 20;
const MAX_STEPS: usize = 100_000;
/// What `--local` runs when no test is named.
const TOUR: [&str; 2] = ["tag_lat", "tag_bw"];
const TOUR_SIZES: [usize; 7] = [8, 256, 4 << 10, 16 << 10, 64 << 10, 1 << 20, 4 << 20];
/// The length of each point of a sweep, unless one is given.
const SWEEP_SECONDS: f64 = 0.2;

#[derive(Debug)]
pub struct Step {
    /// Its name in each batch file.
    pub names: Vec<String>,
    /// Whether it is one size among several.
    pub swept: bool,
    pub params: Params,
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Why each other line of the batch files cannot run.
    pub skipped: Vec<Error>,
    /// The flags that mean nothing to a test that they were given for.
    pub ignored: BTreeSet<String>,
}

/// A line of a batch file, or the lines of several files combined.
#[derive(Clone, Default)]
struct Line {
    names: Vec<String>,
    places: Vec<String>,
    flags: Flags,
}

pub fn plan(args: &Args) -> Result<Plan> {
    let mut plan = Plan::default();
    let given = Line { flags: args.flags.clone(), ..Line::default() };
    let mut lines = vec![given.clone()];
    if args.flags.test.is_none() && args.batch.is_empty() && args.local {
        lines = Vec::from(TOUR.map(|test| {
            let (test, sizes) = (Some(test.into()), Some(TOUR_SIZES.into()));
            let flags = Flags { test, sizes, ..Flags::default() }.overridden(&given.flags);
            Line { flags, ..Line::default() }
        }));
    }
    let too_many = || usage(format!("the batch files and sizes make over {MAX_STEPS} tests"));
    for path in &args.batch {
        let inner = read(path, &mut plan.skipped)?;
        if lines.len() * inner.len() > MAX_STEPS {
            return Err(too_many());
        }
        let combine = |outer: &Line, inner: &Line| Line {
            names: [&outer.names[..], &inner.names].concat(),
            places: [&outer.places[..], &inner.places].concat(),
            flags: outer.flags.overridden(&inner.flags),
        };
        lines = lines.iter().flat_map(|outer| inner.iter().map(|it| combine(outer, it))).collect();
    }
    for Line { names, places, mut flags } in lines {
        plan.ignored.extend(drop_misplaced(&mut flags));
        let sweep = flags.sizes.take();
        let swept = sweep.is_some();
        if swept && flags.iterations.is_none() {
            flags.seconds.get_or_insert(SWEEP_SECONDS);
        }
        let each = |sizes: Vec<usize>| sizes.into_iter().map(|size| Some(vec![size])).collect();
        for size in sweep.map_or_else(|| vec![flags.size.clone()], each) {
            match Params::new(Flags { size, ..flags.clone() }) {
                Ok(params) => plan.steps.push(Step { names: names.clone(), swept, params }),
                Err(error) if places.is_empty() => return Err(error),
                Err(error) => {
                    plan.skipped
                        .push(error.context(places.join(" with ")).context(names.join("/")));
                }
            }
        }
        if plan.steps.len() + plan.skipped.len() > MAX_STEPS {
            return Err(too_many());
        }
    }
    match plan.skipped.first() {
        Some(reason) if plan.steps.is_empty() => Err(reason.clone().context("no line can run")),
        _ => Ok(plan),
    }
}

fn read(path: &Path, skipped: &mut Vec<Error>) -> Result<Vec<Line>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    (File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)))
        .map_err(|error| usage(format!("cannot read the batch file {name}: {error}")))?;
    if bytes.len() as u64 > MAX_FILE {
        let most = numbers::brief(MAX_FILE as usize);
        return Err(usage(format!("the batch file {name} is larger than {most}")));
    }
    let lines = parse(&bytes, &name.to_string(), skipped)?;
    if lines.is_empty() && skipped.is_empty() {
        return Err(usage(format!("the batch file {name} has no test"))
            .with_remedy("write one on each line, such as `small -t tag_lat -s 8`"));
    }
    Ok(lines)
}

fn parse(bytes: &[u8], file: &str, skipped: &mut Vec<Error>) -> Result<Vec<Line>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let command = clap::Command::new("").disable_help_flag(true).args_override_self(true);
    let mut command = Flags::augment_args(command);
    let mut lines = Vec::new();
    for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let words: Vec<_> = words.map(|word| word.trim_matches(['"', '\''])).collect();
        let Some(&name) = words.first() else { continue };
        let place = format!("{file} line {}", index + 1);
        if name.starts_with('-') || name.contains(char::is_control) {
            return Err(usage(format!("{place}: the first word must be a name for the test")));
        }
        let matches = command.try_get_matches_from_mut(&words);
        match matches.and_then(|it| Flags::from_arg_matches(&it)) {
            Ok(flags) => lines.push(Line { names: vec![name.into()], places: vec![place], flags }),
            Err(error) => {
                let error = error.to_string();
                let first = error.lines().next().unwrap_or_default().trim_start_matches("error: ");
                skipped.push(usage(format!("{name}: {place}: {first}")));
            }
        }
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Vec<(Vec<String>, Flags)> {
        let lines = parse(bytes, "file", &mut vec![]).unwrap();
        lines.into_iter().map(|line| (line.names, line.flags)).collect()
    }

    #[test]
    fn a_batch_file_reads_the_same_however_it_was_saved() {
        let clean = "café -t tag_lat -s 8\nbig -t tag_bw -s 65536 -n 1000\n";
        let expected = read(clean.as_bytes());
        assert_eq!(expected[1].1.size, Some(vec![65536]));
        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let typed =
            "# title\n\n café\t-t \"tag_lat\" -s8 # why\rbig -t tag_bw\u{a0}-s 64K -n 1,000";
        for bytes in [
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into_bytes(),
            [b"# caf\xe9\n", clean.as_bytes()].concat(),
            Vec::from(typed),
        ] {
            assert_eq!(read(&bytes), expected, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn a_later_line_overrides_only_what_it_gives() {
        let lines = read(b"a -t tag_lat --sizes 1..4 -n 5 -C\nb -s 64\nc -t tag_lat -s 64 -n 5 -C");
        assert_eq!(lines[0].1.overridden(&lines[1].1), lines[2].1);
    }
}
