//! Measures rucx's calls beside tonic's, between two processes on loopback.

mod grpc;
mod rounds;
mod rucx;
mod work;

use std::{io, net::SocketAddr, time::Duration};

use clap::{Parser, Subcommand, ValueEnum};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use tokio::runtime::{Builder, Runtime};

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Measures rucx's calls beside tonic's, between two processes on loopback.
#[derive(Parser)]
struct Args {
    /// Only the rows whose name contains this
    #[arg(default_value = "")]
    rows: String,
    /// How often each contestant runs each row
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long one run counts calls
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..))]
    millis: u64,
    #[command(subcommand)]
    side: Option<Side>,
}

/// One process of a run.
#[derive(Subcommand)]
enum Side {
    /// Prints its address, and serves until its input ends
    Serve { library: Library, scheduler: Scheduler },
    /// Prints the calls a second
    Call { library: Library, scheduler: Scheduler, server: SocketAddr, len: usize, tasks: usize },
}

#[derive(Clone, Copy, ValueEnum)]
enum Library {
    Tonic,
    Rucx,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scheduler {
    /// What `#[tokio::main]` gives: a thread for each CPU, which the kernel places
    Multi,
    /// One thread, on a CPU of its own
    Single,
}

impl Scheduler {
    /// `place` picks among the CPUs that the process may use.
    fn start(self, place: usize) -> Result<Runtime> {
        let Self::Single = self else { return Ok(Runtime::new()?) };
        let (allowed, mut own) = (sched_getaffinity(Pid::from_raw(0))?, CpuSet::new());
        let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        own.set(cpus.nth(place).ok_or("the benchmark needs two CPUs")?)?;
        sched_setaffinity(Pid::from_raw(0), &own)?;
        Ok(Builder::new_current_thread().enable_all().build()?)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    match args.side {
        None => rounds::compare(&args),
        Some(Side::Serve { library, scheduler }) => {
            let (runtime, at) = (scheduler.start(0)?, ([127, 0, 0, 1], 0).into());
            std::thread::spawn(|| {
                let _however_it_ends = io::copy(&mut io::stdin(), &mut io::sink());
                std::process::exit(0)
            });
            runtime.block_on(match library {
                Library::Tonic => runtime.spawn(grpc::serve(at)),
                Library::Rucx => runtime.spawn(rucx::serve(at)),
            })?
        }
        Some(Side::Call { library, scheduler, server, len, tasks }) => {
            let time = Duration::from_millis(args.millis);
            let rate = scheduler.start(1)?.block_on(async {
                match library {
                    Library::Tonic => {
                        work::measure(grpc::connect(server).await?, len, tasks, time).await
                    }
                    Library::Rucx => {
                        work::measure(rucx::connect(server).await?, len, tasks, time).await
                    }
                }
            })?;
            println!("{rate}");
            Ok(())
        }
    }
}
