//! The `rucx` command. Invoked as `ucx_perftest` or `ucx_info`, it is that one subcommand.

mod doctor;
mod gpus;
mod info;
mod link;
mod manual;
mod opened;
mod run;
mod selftest;
mod status;
mod text;

use std::{env, ffi::OsString, io::Write, path::Path, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use ucs::{Result, Status};

/// UCX-style communication over shared memory, TCP and RDMA
#[derive(Parser)]
#[command(name = "rucx", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, bandwidth and message rate
    Perftest(Box<perftest::Args>),
    /// Show the devices, the settings, and the lanes and protocols of an endpoint
    Info(info::Args),
    /// Run an MPI or UCX program on rucx
    Run(run::Args),
    /// Show what running processes wait for, with their peers and counters
    Status(status::Args),
    /// Check this host, or the paths to another, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Test each device of this host, or of two, and print a report to send in
    Selftest(selftest::Args),
    /// Print a script that makes a shell complete this command
    Completions(manual::Completions),
    /// Write the man pages
    Man(manual::Man),
}

impl Command {
    /// An error is printed and decides the exit status.
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Perftest(args) => perftest::run(&args).map(|()| ExitCode::SUCCESS),
            Self::Info(args) => info::run(&args).map(|()| ExitCode::SUCCESS),
            Self::Run(args) => run::run(&args),
            Self::Status(args) => status::run(&args),
            Self::Doctor(args) => doctor::run(&args),
            Self::Selftest(args) => selftest::run(&args),
            Self::Completions(args) => args.run().map(|()| ExitCode::SUCCESS),
            Self::Man(args) => args.run().map(|()| ExitCode::SUCCESS),
        }
    }
}

/// The programs of UCX that this one stands in for, with their subcommands.
const ALIASES: [(&str, &str); 2] = [("ucx_perftest", "perftest"), ("ucx_info", "info")];

/// Returns the name by which we were called, and what to do. Wrong usage exits with status 2.
fn parse(mut words: Vec<OsString>) -> (&'static str, Command) {
    let program = words.first().and_then(|path| Path::new(path).file_name());
    let alias = ALIASES.into_iter().find(|&(name, _)| program.is_some_and(|it| it == name));
    let mut cli = Cli::command();
    if let Some((name, subcommand)) = alias {
        words.insert(1, subcommand.into());
        cli = cli.mut_subcommands(|it| it.bin_name(name));
    }
    let parsed = Cli::from_arg_matches(&cli.get_matches_from(words));
    (alias.map_or("rucx", |(name, _)| name), parsed.unwrap_or_else(|error| error.exit()).command)
}

/// Writes to standard output. A reader that has seen enough, as `head` has, is no failure.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(ucs::Error::os("write the output", error))
        }
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    let (name, command) = parse(env::args_os().collect());
    let quiet = matches!(&command, Command::Perftest(args) if args.is_quiet());
    command.run().unwrap_or_else(|error| {
        if !quiet {
            let _nowhere_else = writeln!(std::io::stderr(), "{name}: {error}");
        }
        match error.status() {
            Status::InvalidParam | Status::InvalidSetting => ExitCode::from(2),
            _ => ExitCode::FAILURE,
        }
    })
}
