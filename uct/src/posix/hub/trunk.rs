//! The one socket between the hubs of two processes, and the messages on it.
//!
//! ```text
//! 0      8      16       24     32         64
//! | verb | line | worker | home | greeting |      in the host's byte order
//! ```

use std::{
    collections::{HashMap, HashSet, VecDeque},
    io,
    os::fd::BorrowedFd,
    sync::{Arc, Weak},
};

use ucs::{Error, Fd, Interest, Result};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{
    EpId,
    posix::{home::Home, segment::Mapping},
    socket::{Greeting, Wire},
};

/// Asks `worker` for a line. It carries the segment in which the caller's home starts at `home`.
pub const CALL: u64 = 1;
/// A welcome, with the segment of the called worker's home and the pair's, or a refusal.
pub const ANSWER: u64 = 2;
/// The sender's end of the line reads and writes no more, or never was.
pub const HANG_UP: u64 = 3;
/// The receiver's end of the line sleeps, and could not be woken directly.
pub const WAKE: u64 = 4;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Message {
    pub verb: u64,
    /// The caller's name for the line.
    pub line: u64,
    pub worker: u64,
    pub home: u64,
    /// Its words are the sender's endpoint and worker.
    pub greeting: Greeting,
}

impl Message {
    pub fn new(verb: u64, line: u64) -> Self {
        Self { verb, line, ..Self::new_zeroed() }
    }
}

/// Why a message has not been sent.
pub enum Unsent {
    /// The socket is full or not open. The connector will report it.
    Later,
    /// This user has too many descriptors in flight, and no event tells when that ends.
    Crowded,
}

pub(super) enum Heard {
    /// With its descriptors, unless this process has no room for them.
    Message(Message, Result<Vec<Fd>>),
    Nothing,
    End,
}

pub(super) struct Trunk {
    /// Its id at the connector.
    pub id: EpId,
    /// `None` while it is being dialled.
    pub wire: Option<Wire>,
    pub lines: HashSet<u64>,
    /// Lines whose call or welcome has yet to be sent. They hold no descriptor meanwhile.
    pub greetings: VecDeque<u64>,
    /// Messages without descriptors, which need not wait for those with some.
    notes: VecDeque<Message>,
    is_full: bool,
    /// The homes of the peer's workers that are mapped here, by their offset and worker.
    homes: HashMap<(u64, u64), Weak<Mapping>>,
}

impl Trunk {
    pub fn new(id: EpId) -> Self {
        let (lines, greetings, notes, homes) = Default::default();
        Self { id, wire: None, lines, greetings, notes, is_full: false, homes }
    }

    /// Sends a message now. To a peer that has hung up, which is heard later, it counts as sent.
    pub fn send(&mut self, message: &Message, files: &[BorrowedFd<'_>]) -> Result<(), Unsent> {
        let wire = self.wire.as_ref().filter(|_| !self.is_full).ok_or(Unsent::Later)?;
        let Err(error) = wire.send_with(message.as_bytes(), files) else { return Ok(()) };
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Ok(()),
            io::ErrorKind::WouldBlock => {
                self.is_full = true;
                wire.attend(Interest::EPOLLIN | Interest::EPOLLOUT);
                Err(Unsent::Later)
            }
            _ => Err(Unsent::Crowded),
        }
    }

    pub fn can_send(&self) -> bool {
        self.wire.is_some() && !self.is_full
    }

    /// Lets the next message find out whether there is room again.
    pub fn retry(&mut self) {
        if std::mem::take(&mut self.is_full) {
            self.wire.iter().for_each(|wire| wire.attend(Interest::EPOLLIN));
        }
    }

    pub fn queue(&mut self, note: Message) {
        self.notes.push_back(note);
    }

    pub fn send_notes(&mut self) -> Result<(), Unsent> {
        while let Some(note) = self.notes.pop_front() {
            self.send(&note, &[]).inspect_err(|_| self.notes.push_front(note))?;
        }
        Ok(())
    }

    pub fn receive(&self) -> Heard {
        let Some(wire) = &self.wire else { return Heard::Nothing };
        let (mut message, mut files) = (Message::new_zeroed(), Vec::new());
        match wire.recv_with(message.as_mut_bytes(), &mut files) {
            Ok(len) if len == size_of::<Message>() => Heard::Message(message, Ok(files)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Heard::Nothing,
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                Heard::Message(message, Err(Error::os("take a peer's shared memory", error)))
            }
            // Messages are sent whole.
            _ => Heard::End,
        }
    }

    /// The home of one of the peer's workers, mapped once however many lines lead there.
    pub fn home(&mut self, worker: u64, file: &Fd, offset: u64) -> Result<Home> {
        if let Some(mapping) = self.homes.get(&(offset, worker)).and_then(Weak::upgrade) {
            return Ok(Home::new(&mapping));
        }
        let mapping = Home::map(file, offset as usize)?;
        self.homes.retain(|_, mapping| mapping.strong_count() > 0);
        self.homes.insert((offset, worker), Arc::downgrade(&mapping));
        Ok(Home::new(&mapping))
    }
}
