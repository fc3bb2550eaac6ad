//! Tables in Markdown, and plots in SVG.

use std::{collections::BTreeMap, fs, path::Path};

use clap::ValueEnum;
use perftest::plot::{self, Panel};

use crate::{
    Result,
    case::{Case, Medium, Party},
    goals::{Table, Verdict},
    rounds::Timings,
};

pub type Results = BTreeMap<Case, Timings>;

/// A party's figure, and the ratio of rucx to it.
fn cell(case: &Case, timings: &Timings, party: Party) -> String {
    let ratio = timings.ratio(case, party).filter(|_| party != Party::Rucx);
    match (timings.time(party), ratio) {
        (Some(time), Some(ratio)) => format!("{}, {ratio}", case.show(time)),
        (Some(time), None) => case.show(time),
        (None, _) if timings.failure(party).is_some() => "cannot run".into(),
        (None, _) => String::new(),
    }
}

/// The line that shows progress.
pub fn summary(case: &Case, timings: &Timings) -> String {
    let describe = |party: Party| match timings.failure(party) {
        Some(why) => format!("{} cannot run: {why}", party.name()),
        None => format!("{} {}", party.name(), cell(case, timings, party)),
    };
    format!("{case:20} {}", timings.parties().map(describe).collect::<Vec<_>>().join(" | "))
}

/// The rows of `table` that were measured, if any were.
pub fn table(table: Table, parties: &[Party], results: &Results) -> Option<String> {
    let names = parties.iter().map(|party| party.name());
    let head = ["case"].into_iter().chain(names).chain(["goal", "verdict"]).map(String::from);
    let (mut lines, mut verdicts) =
        (vec![head.collect::<Vec<_>>()], BTreeMap::<Verdict, u32>::new());
    for row in table.rows() {
        let Some(timings) = results.get(&row.case) else { continue };
        let (mut line, verdict) = (vec![row.case.to_string()], row.verdict(timings));
        line.extend(parties.iter().map(|&party| cell(&row.case, timings, party)));
        line.extend([row.goal.to_string(), verdict.name().into()]);
        lines.push(line);
        *verdicts.entry(verdict).or_default() += 1;
    }
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..lines[0].len()).map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let mut text = format!("\n## {}\n\n", table.to_possible_value()?.get_help()?);
    for line in lines {
        text.extend(line.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} ")));
        text += "|\n";
    }
    let tally: Vec<_> =
        verdicts.iter().map(|(it, count)| format!("{count} {}", it.name())).collect();
    (!tally.is_empty()).then(|| format!("{text}\n{}", tally.join(", ")))
}

/// Draws each medium on which a test was measured at several sizes, and returns the files.
pub fn plots(folder: &Path, results: &Results) -> Result<Vec<String>> {
    let mut written = Vec::new();
    for medium in Medium::ALL {
        let name = ["Shared memory", "TCP on loopback"][medium as usize];
        let mut panels = [
            Panel::new(format!("{name}: tag latency"), "microseconds, one way"),
            Panel::new(format!("{name}: tag bandwidth"), "MiB/s"),
        ];
        let rows = Table::Sizes.rows().into_iter().filter(|row| row.case.medium == medium);
        let measured: Vec<_> = rows.filter_map(|row| results.get_key_value(&row.case)).collect();
        // A line that is in only one panel comes last, so that the others keep their colours.
        for party in [Party::Rucx, Party::Ucx, Party::Tuned, Party::Limit, Party::Libfabric] {
            for (case, timings) in &measured {
                let Some(time) = timings.time(party) else { continue };
                match case.is_latency() {
                    true => panels[0].add(party.name(), case.size, time * 1e6),
                    false => panels[1].add(
                        party.name(),
                        case.size,
                        case.size as f64 / time / 1_048_576.0,
                    ),
                }
            }
        }
        if measured.len() > 2 {
            let path = folder.join(format!("{}.svg", medium.name()));
            fs::create_dir_all(folder)?;
            plot::write(&path, &panels)?;
            written.push(path.display().to_string());
        }
    }
    Ok(written)
}
