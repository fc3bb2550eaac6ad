//! Shell completions and man pages, made from the definition of the command line.

use std::{fs, path::PathBuf};

use clap::CommandFactory;
use clap_complete::Shell;
use ucs::{Error, Result};

use crate::Cli;

/// The arguments of `rucx completions`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(rucx completions bash)")]
pub struct Completions {
    /// The shell that will read them
    shell: Shell,
}

/// The arguments of `rucx man`.
#[derive(clap::Args)]
pub struct Man {
    /// Where to write them, such as ~/.local/share/man/man1
    directory: PathBuf,
}

impl Completions {
    pub fn run(&self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "rucx", &mut script);
        crate::print(&String::from_utf8_lossy(&script))
    }
}

impl Man {
    pub fn run(&self) -> Result<()> {
        fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.directory))
            .map_err(|error| {
                Error::os(format_args!("write to {}", self.directory.display()), error)
            })
    }
}
