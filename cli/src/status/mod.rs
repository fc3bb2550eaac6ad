//! `rucx status`: asks running processes what they wait for.
//!
//! `ask` gets the answers and makes their text harmless, and `process` adds what `/proc` knows.
//! `tags` and `waits` interpret them. `text` with `summary`, `json` and `prometheus` print them.

mod ask;
mod json;
mod process;
mod prometheus;
mod summary;
mod tags;
mod text;
mod waits;

use std::{
    collections::HashMap,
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
#[command(group = clap::ArgGroup::new("whom").args(["pids", "all"]).required(true))]
pub struct Args {
    /// The processes to ask
    #[arg(value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Ask every process of yours on this host that has a worker
    #[arg(short, long)]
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

/// Asks once, and after a cycle of waits again, to see whether messages still flow.
fn look(args: &Args) -> Result<Vec<Process>> {
    let ask = || match args.all {
        true => ask::everybody(args.timeout),
        false => Ok(ask::these(&args.pids, args.timeout)),
    };
    let first = ask()?;
    if args.prometheus || waits::cycles(first.len(), &waits::Job::new(&first).waits()).is_empty() {
        return Ok(first);
    }
    std::thread::sleep(Duration::from_millis(250));
    let before = HashMap::<_, _>::from_iter(first.iter().map(|it| (it.pid, it.traffic())));
    let mut second = ask()?;
    for process in &mut second {
        process.has_moved = before.get(&process.pid).is_some_and(|it| *it != process.traffic());
    }
    Ok(second)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let clears = args.watch && !args.json && std::io::stdout().is_terminal();
    let mut has_heard = false;
    loop {
        let processes = look(args)?;
        let have_ended = args.watch && !args.all && processes.iter().all(Process::has_ended);
        if have_ended && has_heard {
            return Ok(ExitCode::SUCCESS);
        }
        has_heard |= processes.iter().any(|it| it.answer.is_ok());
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
        if !args.watch || have_ended {
            return Ok(if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        std::thread::sleep(args.interval);
    }
}
