//! Measures rucx beside UCX, libfabric and the limits of the machine. `make bench` runs it.

mod case;
mod contestant;
mod goals;
mod limits;
mod output;
mod rounds;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    io::{self, Write},
    path::PathBuf,
    process::{Command, ExitCode},
};

use clap::{CommandFactory, Parser, ValueEnum, error::ErrorKind};

use case::{Case, Party};
use contestant::Stage;
use goals::Table;
use rounds::Timings;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Measures rucx beside UCX, libfabric and the limits of the machine
#[derive(Parser)]
struct Args {
    /// Measure only the cases that one of these matches: shm/tag_bw/8, tcp/1M or tag_lat
    filters: Vec<String>,
    /// Print only these tables
    #[arg(long, value_delimiter = ',')]
    tables: Vec<Table>,
    /// Compare only with these
    #[arg(long, value_delimiter = ',')]
    against: Vec<Party>,
    /// Turns that each contestant takes
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of one turn
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    millis: u32,
    /// The CPUs of the client and the server [default: two different cores]
    #[arg(long, num_args = 2, value_names = ["CLIENT", "SERVER"])]
    cpus: Vec<usize>,
    /// The rucx to measure [default: the one beside this program]
    #[arg(long, value_name = "PROGRAM")]
    rucx: Option<PathBuf>,
    /// Compare with another build of rucx too
    #[arg(long, value_name = "PROGRAM")]
    before: Option<PathBuf>,
    /// Give rucx a setting. Those in the environment reach nobody
    #[arg(long, value_name = "UCX_NAME=VALUE")]
    set: Vec<String>,
    /// UCX's benchmark
    #[arg(long, value_name = "PROGRAM", default_value = "ucx_perftest")]
    ucx: PathBuf,
    /// Where to put shm.svg and tcp.svg
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
}

impl Args {
    fn tables(&self) -> &[Table] {
        if self.tables.is_empty() { Table::value_variants() } else { &self.tables }
    }

    fn parties(&self, table: Table) -> Vec<Party> {
        let wanted = |party: &Party| self.against.is_empty() || self.against.contains(party);
        let others = table.columns().iter().copied().filter(wanted);
        let before = self.before.is_some().then_some(Party::Before);
        [Party::Rucx].into_iter().chain(others).chain(before).collect()
    }

    /// Each case to measure, with the parties that any table wants for it.
    fn plan(&self) -> BTreeMap<Case, BTreeSet<Party>> {
        let mut plan = BTreeMap::<_, BTreeSet<_>>::new();
        for &table in self.tables() {
            for case in table.rows().into_iter().map(|row| row.case) {
                if self.filters.is_empty() || self.filters.iter().any(|it| case.matches(it)) {
                    plan.entry(case).or_default().extend(self.parties(table));
                }
            }
        }
        if let Some(filter) =
            self.filters.iter().find(|it| !plan.keys().any(|case| case.matches(it)))
        {
            let message = format!("no case matches {filter}; names look like shm/tag_bw/64K");
            Self::command().error(ErrorKind::InvalidValue, message).exit();
        }
        plan
    }

    fn stage(&self) -> Result<Stage> {
        let cpus = if self.cpus.is_empty() { perftest::cores() } else { self.cpus.clone() };
        Ok(Stage {
            rucx: self.rucx.clone().unwrap_or(env::current_exe()?.with_file_name("rucx")),
            before: self.before.clone(),
            ucx: self.ucx.clone(),
            settings: self.set.clone(),
            cpus: *cpus.first_chunk().ok_or("the two ends need a CPU each")?,
        })
    }
}

/// The machine, the peers' versions and the method.
fn preamble(args: &Args, stage: &Stage) -> String {
    let after = |text: &str, label: &str| {
        let line = text.lines().find(|line| line.contains(label))?;
        Some(line.split_once([':', '='])?.1.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let version = |program: PathBuf, flag, label| {
        let output = Command::new(program).arg(flag).output().ok();
        let version = output.and_then(|it| after(&String::from_utf8_lossy(&it.stdout), label));
        version.unwrap_or_else(|| "(version unknown)".into())
    };
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    format!(
        "{}, CPUs {:?}, Linux {}; UCX {}; libfabric {}.\n\
         {} rounds of {} ms. Each ratio is rucx over the other, in time for a latency and \
         otherwise in rate:\nthe median over the rounds, with its quartiles.",
        after(&read("/proc/cpuinfo"), "model name").unwrap_or_else(|| env::consts::ARCH.into()),
        stage.cpus,
        read("/proc/sys/kernel/osrelease").trim(),
        version(stage.ucx.with_file_name("ucx_info"), "-v", "ersion"),
        version("fi_info".into(), "--version", "libfabric"),
        args.rounds,
        args.millis,
    )
}

fn run(args: &Args) -> Result<()> {
    let (plan, stage, mut out) = (args.plan(), args.stage()?, io::stdout());
    writeln!(out, "{}", preamble(args, &stage))?;
    let (mut results, length) = (output::Results::new(), f64::from(args.millis) / 1e3);
    for (index, (case, parties)) in plan.iter().enumerate() {
        let parties = Vec::from_iter(parties.iter().copied());
        let timings = Timings::measure(&stage, case, &parties, args.rounds, length);
        writeln!(
            io::stderr(),
            "{:3}/{} {}",
            index + 1,
            plan.len(),
            output::summary(case, &timings)
        )?;
        results.insert(*case, timings);
    }
    let tables =
        args.tables().iter().filter_map(|&it| output::table(it, &args.parties(it), &results));
    tables.into_iter().try_for_each(|text| writeln!(out, "{text}"))?;
    for file in args.plots.as_ref().map_or(Ok(vec![]), |folder| output::plots(folder, &results))? {
        writeln!(out, "\nPlot: {file}")?;
    }
    match results.values().filter(|timings| timings.failure(Party::Rucx).is_some()).count() {
        0 => Ok(()),
        count => Err(format!("rucx could not run {count} of the cases").into()),
    }
}

fn main() -> ExitCode {
    run(&Args::parse()).map_or_else(
        |error| {
            eprintln!("rucx-bench: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
