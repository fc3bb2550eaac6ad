//! `rucx status`: asks running processes what they wait for.
//!
//! `ask` gets the answers and makes their text harmless, and `process` adds what `/proc` knows.
//! `tags` and `waits` interpret them. `text`, `json` and `prometheus` print them.

mod ask;
mod json;
mod process;
mod prometheus;
mod tags;
mod text;
mod waits;

use std::{
    io::{ErrorKind, IsTerminal, Write},
    process::ExitCode,
    time::Duration,
};

use ucs::{Error, Result};

use self::process::Process;

/// The arguments of `rucx status`.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  rucx status 4242\n  rucx status --all --watch\n  \
    rucx status --all --prometheus")]
pub struct Args {
    /// The processes to ask
    #[arg(value_name = "PID", required_unless_present = "all", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Ask every process of yours on this host that has a worker
    #[arg(short, long, conflicts_with = "pids")]
    all: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print the counters in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    /// Ask again and again, until the processes that were named have ended
    #[arg(short, long)]
    watch: bool,
    /// The pause between two rounds of --watch
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    interval: Duration,
    /// How long to wait for an answer
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    timeout: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    time.filter(|it| !it.is_zero()).ok_or("give a number of seconds above 0, such as 0.5")
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let clears = args.watch && !args.json && std::io::stdout().is_terminal();
    loop {
        let processes = match args.all {
            true => ask::everybody(args.timeout)?,
            false => ask::these(&args.pids, args.timeout),
        };
        let output = match args {
            Args { json: true, .. } => json::render(&processes, args.watch),
            Args { prometheus: true, .. } => prometheus::render(&processes),
            _ if clears => format!("\x1b[H\x1b[2J{}", text::render(&processes)),
            _ => text::render(&processes) + if args.watch { "\n" } else { "" },
        };
        match std::io::stdout().write_all(output.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
            written => written.map_err(|error| Error::os("write the output", error))?,
        }
        let errors = Vec::from_iter(processes.iter().filter_map(|it| it.answer.as_ref().err()));
        for error in &errors {
            let _nowhere_else = writeln!(std::io::stderr(), "rucx: {error}");
        }
        if !args.watch || (!args.all && processes.iter().all(Process::has_ended)) {
            return Ok(if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        std::thread::sleep(args.interval);
    }
}
