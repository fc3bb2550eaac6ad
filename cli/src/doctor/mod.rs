//! `rucx doctor`: checks this host, and then tries every path to a partner with real data.
//!
//! The partner is a second process here, or a doctor on another host. The two run the same steps
//! side by side, and compare notes over a [`Link`].

pub mod fabric;
mod gpu;
mod host;
mod job;
mod mpi;
mod paths;
mod python;
mod report;
mod trial;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use report::{Finding, Level, Report};
use ucs::{Result, Settings, Status};

use crate::link::{Link, Tool};

/// The arguments of `rucx doctor`.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  rucx doctor --ranks 2048 --program ./app
  rucx doctor --listen      # on one host,
  rucx doctor node1         # and then on another

The exit status is 1 only if what the settings or these flags ask for cannot work.")]
pub struct Args {
    /// Try every path to this host, on which `rucx doctor --listen` runs
    #[arg(conflicts_with = "listen")]
    host: Option<String>,
    /// Wait for `rucx doctor HOST` from another host
    #[arg(long)]
    listen: bool,
    /// The TCP port on which the two doctors meet
    #[arg(short, long, default_value_t = 13338)]
    port: u16,
    /// The number of processes in the job [default: from Slurm or the MPI launcher]
    #[arg(short = 'n', long, value_name = "COUNT")]
    ranks: Option<u32>,
    /// Check which UCX this program or Python script would load [default: the MPI on PATH]
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
    /// How long each step of a transfer may take
    #[arg(long, value_name = "SECONDS", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    timeout: u16,
    /// Print one JSON object, with every finding
    #[arg(long)]
    json: bool,
    /// Be the second process, with the link as standard input
    #[arg(long, hide = true)]
    partner: bool,
}

/// Prints the findings.
pub fn run(args: &Args) -> Result<ExitCode> {
    let mut report = Report::new(!args.json && !args.partner);
    let outcome = examine(args, &mut report);
    let wrong = [Status::InvalidSetting, Status::InvalidParam];
    let misset = outcome.as_ref().is_err_and(|error| wrong.contains(&error.status()));
    if let Err(error) = outcome {
        report.add(Finding::of(Level::Failure, if misset { "settings" } else { "doctor" }, &error));
    }
    if !args.partner {
        report.finish()?;
    }
    Ok(ExitCode::from(if misset { 2 } else { (report.count(Level::Failure) > 0).into() }))
}

/// The settings that differ from the defaults, and what is wrong with any, in words.
pub fn settings_findings(settings: &Settings) -> Vec<String> {
    let mut report = Report::new(false);
    host::check_settings(settings, &mut report);
    report.findings.iter().map(Finding::to_string).collect()
}

fn examine(args: &Args, report: &mut Report) -> Result<()> {
    let mut settings = Settings::from_env()?;
    // The library's warnings would repeat the findings.
    if settings.log_level == ucs::log::Level::Warn {
        settings.log_level = ucs::log::Level::Error;
    }
    ucs::log::configure(&settings);
    host::check_settings(&settings, report);
    let mut site = host::open(settings, report)?;
    let patience = Duration::from_secs(args.timeout.into());
    let mut gpus = gpu::find(&site.settings, report);
    if !args.partner {
        host::check_features(&site, report);
        gpu::check_each(&mut gpus, &site.settings, patience * 10, report)?;
        host::check_descriptors(args.ranks, report)?;
        mpi::check(args.program.as_deref(), report)?;
    }
    let link = match &args.host {
        Some(host) => Link::dial(Tool::DOCTOR, host, args.port, patience)?,
        None if args.listen => Link::accept(Tool::DOCTOR, args.port, patience)?,
        None if args.partner => Link::inherited(patience)?,
        None => {
            paths::check_loopback(&mut site, patience, report)?;
            Link::spawn(patience)?
        }
    };
    if paths::check(&mut site, &link, report)? {
        // Under a tight limit on locked memory, the job needs what these interfaces hold.
        site.opened.clear();
        let gpu = gpu::own(&gpus, &link).filter(|_| link.other_version.is_none());
        if !link.remote {
            gpu::check_ipc(gpu, &site.settings, &link, report)?;
        }
        job::check(site.settings, gpu, &link, report)?;
    }
    Ok(())
}
