//! `IBMOCK_FAULTS_FILE`: faults that another process sets, by renaming a file onto that name.

use crate::adapter::Adapter;
use crate::faults::Faults;
use crate::report;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(10);

pub struct FaultFile {
    path: PathBuf,
    /// What the file held when it was last read.
    text: Option<String>,
    due: Instant,
}

impl FaultFile {
    pub fn from_environment() -> Option<Self> {
        let path = std::env::var_os("IBMOCK_FAULTS_FILE").filter(|path| !path.is_empty())?;
        Some(Self { path: path.into(), text: None, due: Instant::now() })
    }

    /// Applies the file if it has changed, and has the timer ring for the next look.
    pub fn look(&mut self, adapter: &mut Adapter) {
        let now = Instant::now();
        if self.due <= now {
            self.due = now + INTERVAL;
            if let Ok(text) = std::fs::read_to_string(&self.path)
                && self.text.as_ref() != Some(&text)
            {
                match Faults::parse(self.text.insert(text), adapter.profile()) {
                    Ok(faults) => adapter.reconfigure(|settings| settings.replace_faults(faults)),
                    Err(why) => report::print("error", format_args!("{:?}: {why}", self.path)),
                }
            }
        }
        adapter.fabric.wake_within(self.due - now);
    }
}
