//! Tables in Markdown, and plots in SVG.

use std::{collections::BTreeMap, env, fs, path::Path};

use clap::ValueEnum;
use perftest::plot::{self, Panel};

use crate::{
    Result,
    case::{Medium, Party, Unit},
    cliffs::Sweep,
    goals::{Goal, Verdict},
    rounds::{Contest, Spread},
    schedule::Schedule,
    stage::Stage,
    tables::Table,
};

/// The machine, the peers' versions and the method.
pub fn preamble(stage: &Stage) -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpus = read("/proc/cpuinfo");
    let model =
        cpus.lines().find_map(|it| Some(it.strip_prefix("model name")?.split_once(": ")?.1));
    let version = |package: &str| {
        let records = fs::read_dir(stage.kit.join(package).join("conda-meta")).ok()?.flatten();
        records.map(|it| it.file_name().to_string_lossy().into_owned()).find_map(|name| {
            Some(name.strip_prefix(package)?.strip_prefix('-')?.split_once('-')?.0.to_owned())
        })
    };
    let [ucx, libfabric, openmpi, mpich] = ["ucx", "libfabric", "openmpi", "mpich"]
        .map(|package| version(package).unwrap_or_else(|| "(not conda-forge's)".into()));
    format!(
        "{}, CPUs {:?}, Linux {}; UCX {ucx}, libfabric {libfabric}, Open MPI {openmpi}, \
         MPICH {mpich}.\nTurns of {} ms. A ratio is rucx over the other, in rate for a rate and \
         otherwise in time or count:\nthe median over the rounds, with its quartiles.\n",
        model.unwrap_or(env::consts::ARCH),
        stage.cpus,
        read("/proc/sys/kernel/osrelease").trim(),
        stage.length * 1e3,
    )
}

/// A party's figure, and the ratio of rucx to it.
fn cell(contest: &Contest, party: Party) -> String {
    let ratio = contest.ratio(party).filter(|_| party != Party::Rucx);
    match (contest.figure(party).map(|it| contest.case.show(it.median)), ratio) {
        (Some(figure), Some(it)) if contest.rounds == 1 => format!("{figure}, {:.2}x", it.median),
        (Some(figure), Some(ratio)) => format!("{figure}, {}", ratio.as_ratio()),
        (Some(figure), None) => figure,
        (None, _) if contest.failure(party).is_some() => "fails".into(),
        (None, _) => String::new(),
    }
}

/// The line that shows progress.
pub fn summary(contest: &Contest) -> String {
    let describe = |&party: &Party| format!("{} {}", party.name(), cell(contest, party));
    let cells: Vec<_> = contest.parties().iter().map(describe).collect();
    format!("{:26} {}", contest.case, cells.join(" | "))
}

/// Columns that are empty throughout are left out.
fn markdown(head: &[&str], rows: Vec<(Vec<String>, Verdict)>) -> String {
    let mut tally = BTreeMap::<Verdict, u32>::new();
    let used: Vec<_> =
        (0..head.len()).filter(|&at| rows.iter().any(|it| !it.0[at].is_empty())).collect();
    let mut text: String = used.iter().map(|&at| format!("| {} ", head[at])).collect();
    text += &format!("| Verdict |\n{}|\n", "|---".repeat(used.len() + 1));
    for (cells, verdict) in rows {
        text.extend(used.iter().map(|&at| format!("| {} ", cells[at])));
        text += &format!("| {} |\n", verdict.name());
        *tally.entry(verdict).or_default() += 1;
    }
    let count = |(it, count): (Verdict, _)| format!("{count} {}", it.name().trim_matches('*'));
    format!("{text}\n{}", tally.into_iter().map(count).collect::<Vec<_>>().join(", "))
}

/// The rows of `table` that were asked for, if any were.
pub fn table(table: Table, parties: &[Party], schedule: &Schedule) -> Option<String> {
    let (mut head, mut rows) = (vec!["What", "Case"], Vec::new());
    let (mut rounds, mut failures, mut last_title) = (Vec::new(), String::new(), "");
    let mut lines = Vec::new();
    head.extend(parties.iter().map(|party| party.name()).chain(["Goal"]));
    for row in table.rows() {
        let Some(contest) = schedule.contest(&row.case) else { continue };
        let is_new = std::mem::replace(&mut last_title, row.title) != row.title;
        let mut cells = vec![if is_new { row.title } else { "" }.into(), format!("`{}`", row.case)];
        cells.extend(parties.iter().map(|&party| cell(contest, party)));
        // Where no ratio is judged, the spread that matters is that of rucx's own figure.
        if let (Goal::AtMost(_) | Goal::AtLeast(_), 2.., Some(own)) =
            (row.goal, contest.rounds, contest.figure(Party::Rucx))
        {
            cells[2] += &format!(" ({}–{})", row.case.show(own.low), row.case.show(own.high));
        }
        cells.push(row.goal.describe(&row.case));
        rows.push((cells, row.goal.verdict(contest)));
        rounds.push(contest.rounds);
        lines.extend(&contest.lines);
        for (party, why) in parties.iter().filter_map(|&it| Some((it, contest.failure(it)?))) {
            failures += &format!("\n- {} failed in `{}`: {why}", party.name(), row.case);
        }
    }
    if table == Table::Cliffs {
        head = vec!["The worst steps in size", "Bandwidth kept", "Goal"];
        rows = schedule.sweeps.iter().flat_map(Sweep::rows).collect();
        rounds = schedule.sweeps.iter().map(|sweep| sweep.rounds.len()).collect();
        let whys = schedule.sweeps.iter().filter_map(|it| Some((it.medium.name(), it.failure()?)));
        failures = whys.map(|(on, why)| format!("\n- rucx failed on {on}: {why}")).collect();
    }
    let rounds = match (rounds.iter().min()?, rounds.iter().max()?) {
        (least, most) if least == most => least.to_string(),
        (least, most) => format!("{least} to {most}"),
    };
    let title = table.to_possible_value()?.get_help()?.to_string();
    let line = Spread::of(lines.iter().map(|line: &f64| line * 1e9)).map_or(String::new(), |it| {
        format!(" A cache line took {:.0} ns ({:.0}–{:.0}).", it.median, it.low, it.high)
    });
    let text =
        format!("## {title}\n\n{}. Rounds: {rounds}.{line}\n{failures}", markdown(&head, rows));
    Some(format!("\n{}\n", text.trim_end()))
}

/// Draws each medium's latency and bandwidth against size.
pub fn plots(folder: &Path, schedule: &Schedule) -> Result<()> {
    for (medium, name) in Medium::TIMED.into_iter().zip(["Shared memory", "TCP on loopback"]) {
        let mut panels = [
            Panel::new(format!("{name}: latency"), "microseconds, one way"),
            Panel::new(format!("{name}: bandwidth"), "GiB/s"),
        ];
        let rows = Table::Sizes.rows().into_iter().filter(|row| row.case.medium == medium);
        let contests: Vec<_> = rows.filter_map(|row| schedule.contest(&row.case)).collect();
        for party in [Party::Rucx, Party::Ucx, Party::Tuned, Party::Libfabric, Party::Limit] {
            for contest in &contests {
                let Some(time) = contest.figure(party).map(|it| it.median) else { continue };
                let (size, name) = (contest.case.size, party.name());
                match contest.case.unit() {
                    Unit::Rate => {
                        panels[1].add(name, size, size as f64 / time / f64::from(1 << 30))
                    }
                    _ => panels[0].add(name, size, time * 1e6),
                }
            }
        }
        plot::write(&folder.join(format!("{}.svg", medium.name())), &panels)?;
    }
    Ok(())
}
