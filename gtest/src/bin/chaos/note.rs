//! What the conductor and a node tell each other, outside the transports under test.

use std::{
    io::{ErrorKind, Read, Write},
    net::SocketAddr,
    os::unix::net::UnixStream,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{census::Census, fate::Fate, round::Load};
use crate::harness::readable;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Start these sessions, and meet this fate on the way.
    Meet(Vec<Meeting>, Option<Fate>),
    /// The peer of this session may never call.
    Gone(u32),
    /// End this session after two more rounds.
    Finish(u32),
    Count,
    /// Print what each session waits for, and fail.
    Explain,
    Quit,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Hello(Card),
    Entered(Phase),
    /// The fate strikes at this time.
    Doomed(Duration),
    Ended(u32, Outcome),
    Counted(Census),
}

/// How to reach a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub pid: u32,
    pub worker: Vec<u8>,
    pub listener: SocketAddr,
}

/// One side's terms for a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meeting {
    pub id: u32,
    pub seed: u64,
    /// 0 or 1.
    pub side: u8,
    pub peer: Card,
    pub way: Way,
    pub load: Load,
    /// The transport that must carry it.
    pub lane: String,
    /// When this side asks for the end.
    pub rounds: Option<u32>,
    /// The longest pause between two rounds.
    pub pause: Duration,
    /// Whether to leave the endpoint open until the worker is destroyed.
    pub keep: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    /// Both connect to the other's worker address.
    Crossed,
    Dial,
    Accept,
}

/// What a victim is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    Wireup,
    Traffic(Load),
    Close,
    /// Its worker is destroyed.
    Left,
}

/// How a session went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The operations of the rounds that were completed, and their bytes.
    pub operations: u64,
    pub bytes: u64,
    /// Whether it got past wireup.
    pub has_met: bool,
    /// The first error, and when it came.
    pub error: Option<(String, Duration)>,
    /// When the last request had ended.
    pub at: Duration,
}

/// One end of a socket that carries a note on each line.
pub struct Line {
    pub socket: UnixStream,
    unread: Vec<u8>,
    pub closed: bool,
}

impl Line {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Vec::new(), closed: false }
    }

    /// A note to the dead is lost, which the next `recv` reveals.
    pub fn send(&self, note: &impl Serialize) {
        let line = serde_json::to_string(note).unwrap() + "\n";
        let _lost = (&self.socket).write_all(line.as_bytes());
    }

    /// The next note, unless the other end hangs up or is silent for `limit`.
    pub fn recv<T: DeserializeOwned>(&mut self, limit: Duration) -> Option<T> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Some(serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap());
            }
            if self.closed || !readable(&self.socket, limit) {
                return None;
            }
            let mut room = [0; 4096];
            match self.socket.read(&mut room) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => self.closed = true,
                Ok(len) => self.unread.extend(&room[..len]),
            }
        }
    }
}
