//! Measures rucx beside UCX, libfabric, Open MPI and the limits of the machine. `make bench` runs
//! it, after `prepare.sh` has gathered those in a kit.
//!
//! `tables` lists each `case` with its goal, `schedule` plays `rounds` of them, in which each
//! `contestant` runs once on the `stage`, and `output` writes what came of it.

mod case;
mod cliffs;
mod contestant;
mod cores;
mod goals;
mod limits;
mod output;
mod rounds;
mod schedule;
mod stage;
mod tables;

use std::{
    fs,
    io::{self, Write},
    path::{self, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::{CommandFactory, Parser, ValueEnum, error::ErrorKind, value_parser};

use case::Party;
use schedule::Schedule;
use stage::Stage;
use tables::Table;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Measures rucx beside UCX, libfabric, Open MPI and the limits of the machine
#[derive(Parser)]
#[command(disable_help_subcommand = true, args_conflicts_with_subcommands = true)]
struct Args {
    /// Measure only these cases, as in shm/tag_bw/8, or those with these words, as in tcp/1M
    filters: Vec<String>,
    /// Measure only these tables
    #[arg(long, value_delimiter = ',')]
    tables: Vec<Table>,
    /// Compare only with these
    #[arg(long, value_delimiter = ',')]
    against: Vec<Party>,
    /// The most turns that each contestant takes in a case
    #[arg(long, default_value_t = 9, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of one turn
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u16).range(1..=10_000))]
    millis: u16,
    /// Start no round after this long
    #[arg(long, default_value_t = 450)]
    seconds: u32,
    /// The seconds after which a child is taken to hang
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    patience: u32,
    /// The CPUs of the client and the server [default: two different cores]
    #[arg(long, num_args = 2, value_names = ["CLIENT", "SERVER"])]
    cpus: Vec<usize>,
    /// Play only while a cache line takes this long between them, and until then let them move
    #[arg(long, num_args = 2, value_names = ["LEAST_NS", "MOST_NS"])]
    line: Vec<u32>,
    /// Compare with another rucx too, which `make install` has put there
    #[arg(long, value_name = "PREFIX")]
    before: Option<PathBuf>,
    /// Give rucx a setting. Those in the environment reach nobody
    #[arg(long, value_name = "UCX_NAME=VALUE")]
    set: Vec<String>,
    /// What contrib/bench/prepare.sh has filled
    #[arg(long, value_name = "FOLDER", default_value = "target/bench/kit")]
    kit: PathBuf,
    /// Where to write TABLE.md, shm.svg and tcp.svg [default: beside the kit, unless filtered]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(clap::Subcommand)]
enum Child {
    #[command(hide = true)]
    Limit(limits::Run),
}

impl Args {
    /// The tables that are wanted, each with its columns.
    fn tables(&self) -> Vec<(Table, Vec<Party>)> {
        let wanted = |party: &Party| self.against.is_empty() || self.against.contains(party);
        let with_parties = |&table: &Table| {
            let others = table.columns().iter().copied().filter(wanted);
            let before = self.before.is_some().then_some(Party::Before);
            (table, [Party::Rucx].into_iter().chain(others).chain(before).collect())
        };
        let tables = if self.tables.is_empty() { Table::value_variants() } else { &self.tables };
        tables.iter().map(with_parties).collect()
    }

    fn stage(&self) -> Result<Stage> {
        let cpus = if self.cpus.is_empty() { perftest::cores() } else { self.cpus.clone() };
        let stage = Stage {
            kit: path::absolute(&self.kit)?,
            before: self.before.as_ref().map(path::absolute).transpose()?,
            settings: self.set.join(" "),
            cpus: *cpus.first_chunk().ok_or("the two ends need a CPU each")?,
            line: match self.line[..] {
                [least, most] => f64::from(least) / 1e9..=f64::from(most) / 1e9,
                _ => 0.0..=f64::INFINITY,
            },
            length: f64::from(self.millis) / 1e3,
            patience: Duration::from_secs(self.patience.into()),
        };
        if let Some(prefix) = stage.before.as_ref().filter(|it| !it.join("bin/rucx").exists()) {
            return Err(format!("--before: {} has no bin/rucx", prefix.display()).into());
        }
        stage.file("rucx/bin/rucx").map(|_| stage)
    }

    /// A look at a few cases must not replace the results of a whole run.
    fn out(&self) -> Option<PathBuf> {
        let is_whole = self.filters.is_empty() && self.against.is_empty();
        self.out.clone().or_else(|| is_whole.then(|| self.kit.with_file_name("results")))
    }
}

fn run(args: &Args) -> Result<()> {
    let (tables, stage, out) = (args.tables(), args.stage()?, args.out());
    let mut schedule =
        Schedule::new(&tables, &args.filters, stage.length).unwrap_or_else(|filter| {
            let message = format!("no case matches {filter}; names look like shm/tag_bw/64K");
            Args::command().error(ErrorKind::InvalidValue, message).exit()
        });
    let deadline = Instant::now() + Duration::from_secs(args.seconds.into());
    let (preamble, mut texts) = (output::preamble(&stage), Vec::new());
    out.iter().try_for_each(fs::create_dir_all)?;
    // The files are written after every pass, so that an interrupted run leaves its results.
    while schedule.play_pass(&stage, args.rounds.into(), deadline)? {
        let text =
            |(it, parties): &(_, Vec<_>)| Some((*it, output::table(*it, parties, &schedule)?));
        texts = tables.iter().filter_map(text).collect();
        let Some(folder) = &out else { continue };
        for (table, text) in &texts {
            let name = table.to_possible_value().expect("none is skipped");
            fs::write(
                folder.join(name.get_name()).with_extension("md"),
                format!("{preamble}{text}"),
            )?;
            if *table == Table::Sizes {
                output::plots(folder, &schedule)?;
            }
        }
    }
    let texts: String = texts.into_iter().map(|(_, text)| text).collect();
    write!(io::stdout(), "{preamble}{texts}")?;
    if let Some(folder) = out {
        eprintln!("\nThe tables and the plots are in {}", folder.display());
    }
    match schedule.failures() {
        0 => Ok(()),
        count => Err(format!("rucx failed in {count} of the cases").into()),
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    let result = match &args.child {
        Some(Child::Limit(limit)) => limit.time().map(|seconds| println!("figure {seconds}")),
        None => run(&args),
    };
    result.map_or_else(
        |error| {
            eprintln!("rucx-bench: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
