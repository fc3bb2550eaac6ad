//! The side of the process that is asked.

use std::{
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::{FileExt, OpenOptionsExt},
    },
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::memfd::{MFdFlags, memfd_create};
use tokio::time::sleep;

use super::{BEGUN, HEAD, NAME, WRITTEN};
use crate::{
    Error, Fd, Result,
    engine::{Task, register},
    fork::Pause,
};

/// How long an answer may take to come together.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(1);
/// The rest after an answer, so that askers cannot keep the async thread busy.
const REST: Duration = Duration::from_millis(50);

/// Which try at an answer this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    /// Somebody has just asked.
    First,
    /// The last try gave nothing.
    Again,
    /// The same, and this one must answer with what it has.
    Last,
}

struct Bell(Fd<File>);

impl Bell {
    /// One descriptor for both ends of a pipe, which so never hangs up.
    fn new() -> io::Result<Self> {
        let _no_fork = Pause::begin();
        let (reader, _writer) = io::pipe()?;
        let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
        let both = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
        Ok(Self(Fd::new(both?)))
    }

    fn has_rung(&self) -> bool {
        (&*self.0).read(&mut [0; 4096]).is_ok()
    }
}

impl AsRawFd for Bell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Opens this process's mailbox, until the task is dropped. When somebody asks, the async thread
/// calls `answer` until it gives one. It must not block.
pub fn serve(
    version: u32,
    mut answer: impl FnMut(Round) -> Option<Vec<u8>> + Send + 'static,
) -> Result<Task> {
    let bell = Bell::new().map_err(|error| Error::os("open a pipe through /proc", error))?;
    let name = format!("{NAME}{version}-{}", bell.as_raw_fd());
    let letter = Fd::open(|| memfd_create(name.as_str(), MFdFlags::MFD_CLOEXEC).map(File::from))
        .map_err(|errno| Error::os("create a memory file", errno))?;
    Task::start(|_| async move {
        let Ok(bell) = register(Arc::new(bell)) else { return };
        let mut number = 0_u64;
        while let Ok(mut ready) = bell.readable().await {
            if !bell.get_ref().has_rung() {
                ready.clear_ready();
                continue;
            }
            number += 1;
            let mut written = letter.write_all_at(&number.to_le_bytes(), BEGUN);
            let (start, mut round) = (Instant::now(), Round::First);
            while written.is_ok() {
                if let Some(bytes) = answer(round) {
                    written = write(&letter, number, &bytes);
                    break;
                }
                sleep(RETRY).await;
                round = if start.elapsed() < PATIENCE { Round::Again } else { Round::Last };
            }
            if let Err(error) = written {
                crate::log::once(crate::log::Level::Warn, Error::os("answer `rucx status`", error));
            }
            sleep(REST).await;
        }
    })
}

fn write(letter: &File, number: u64, answer: &[u8]) -> io::Result<()> {
    let len = answer.len() as u64;
    letter.write_all_at(&[0, len].map(u64::to_le_bytes).concat(), WRITTEN)?;
    letter.set_len(HEAD + len)?;
    letter.write_all_at(answer, HEAD)?;
    letter.write_all_at(&number.to_le_bytes(), WRITTEN)
}
