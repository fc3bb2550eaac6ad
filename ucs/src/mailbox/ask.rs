//! The side of the asker, which trusts nothing that the other process shows it.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use nix::sys::statfs::{FsType, TMPFS_MAGIC, fstatfs};

use super::{BEGUN, HEAD, NAME, WRITTEN};

const PIPEFS_MAGIC: FsType = FsType(0x5049_5045);
/// Far more than an answer has.
const LONGEST: u64 = 64 << 20;

/// The mailbox of a process. It has one for each copy of rucx in it that has a worker.
#[derive(Debug)]
pub struct Mailbox {
    version: u32,
    letter: PathBuf,
    bell: PathBuf,
}

/// What has been asked.
#[derive(Debug)]
pub struct Question {
    letter: File,
    /// The answers up to this one were begun too early.
    stale: u64,
}

fn forged(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

/// Opens a descriptor of another process, unless it leads elsewhere than to that file system. Just
/// to open a device, or a file that is served by a process, may harm or block.
fn open(path: &Path, expected: FsType, to_write: bool) -> io::Result<File> {
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    let is_plain = expected != TMPFS_MAGIC || place.metadata()?.is_file();
    if fstatfs(&place)?.filesystem_type() != expected || !is_plain {
        return Err(forged("its descriptors are not those of a mailbox"));
    }
    let path = format!("/proc/self/fd/{}", place.as_raw_fd());
    File::options().read(!to_write).write(to_write).custom_flags(libc::O_NONBLOCK).open(path)
}

/// The word at `offset`, or 0 if the letter is not that long yet.
fn word(letter: &File, offset: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    letter.read_at(&mut bytes, offset)?;
    Ok(u64::from_le_bytes(bytes))
}

impl Mailbox {
    /// Those of a process. The error is the kernel's, if that is gone or is another user's.
    pub fn find(process: u32) -> io::Result<Vec<Self>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(format!("/proc/{process}/fd"))? {
            let letter = entry?.path();
            match fs::read_link(&letter) {
                Ok(target) => found.extend(Self::named(letter, &target)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    fn named(letter: PathBuf, target: &Path) -> Option<Self> {
        let name = target.to_str()?.strip_prefix("/memfd:")?.strip_prefix(NAME)?;
        let (version, bell) = name.split(' ').next()?.split_once('-')?;
        let bell = letter.with_file_name(bell.parse::<u32>().ok()?.to_string());
        Some(Self { version: version.parse().ok()?, letter, bell })
    }

    /// The version of its answers.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Rings, and does not wait.
    pub fn ask(&self) -> io::Result<Question> {
        let letter = open(&self.letter, TMPFS_MAGIC, false)?;
        let mut bell = open(&self.bell, PIPEFS_MAGIC, true)?;
        // Root must not be led to write into another user's pipe.
        if bell.metadata()?.uid() != letter.metadata()?.uid() {
            return Err(forged("its bell is another user's pipe"));
        }
        let stale = word(&letter, BEGUN)?;
        match bell.write(&[0]) {
            // A full bell is ringing.
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(Question { letter, stale }),
        }
    }
}

impl Question {
    /// The answer, if it has come.
    pub fn answer(&self) -> io::Result<Option<Vec<u8>>> {
        let number = word(&self.letter, WRITTEN)?;
        if number <= self.stale {
            return Ok(None);
        }
        let len = word(&self.letter, WRITTEN + 8)?;
        if len > LONGEST {
            return Err(forged("its answer is longer than 64 MiB"));
        }
        let mut answer = vec![0; len as usize];
        let read = self.letter.read_exact_at(&mut answer, HEAD);
        if word(&self.letter, WRITTEN)? != number {
            return Ok(None);
        }
        read.map(|()| Some(answer)).map_err(|_| forged("its answer is cut short"))
    }
}
