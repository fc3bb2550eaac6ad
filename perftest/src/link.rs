//! The side channel between client and server: lines of JSON on a socket, which a thread reads so
//! that a measuring loop has only a flag to look at.

use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Read, Write},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::Socket;
use ucs::{Error, Result, Status, log::one_line};

use crate::args::Flags;

const MAX_LINE: u64 = 2 << 20;
/// Each thread waits for an answer before it sends more than a few messages.
const MAX_MAIL: usize = 2048;
/// How long a failed transfer waits to hear the cause from the other end.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// Starts a test.
    Test(Box<Flags>),
    /// An address or a key.
    Value(serde_json::Value),
    /// The client is about to run this many iterations.
    Round(u64),
    /// The client has flushed every iteration before this one.
    Audit(u64),
    /// The client has finished the round.
    Done,
    /// Ends the test, or between tests the session.
    End,
    /// The server's answer to each of the last four, within a test.
    Ready,
    Failed(String),
    /// Asks whether the other end still lives. Its reading thread answers [`Self::Here`].
    Knock,
    Here,
}

type Waker = Box<dyn Fn() + Send>;

#[derive(Default)]
struct Mailbox {
    /// Each message with the thread that it is for.
    mail: VecDeque<(usize, Message)>,
    wakers: Vec<Waker>,
    /// How many knocks the other end has answered.
    answers: usize,
}

/// Without a socket, the link of a process that talks to itself.
#[derive(Default)]
pub struct Link {
    socket: Option<Mutex<Socket>>,
    /// What errors call the other end.
    peer: String,
    mailbox: Mutex<Mailbox>,
    /// The number of messages in the mailbox, as a hint.
    waiting: AtomicUsize,
    changed: Condvar,
    failure: OnceLock<Error>,
}

impl Link {
    pub fn new(socket: Socket, peer: String) -> Result<Arc<Self>> {
        let reader = socket.try_clone().map_err(|error| Error::os("copy a socket", error))?;
        let link = Arc::new(Self { socket: Some(Mutex::new(socket)), peer, ..Self::default() });
        let shared = Arc::clone(&link);
        (thread::Builder::new().spawn(move || shared.stop(shared.read(BufReader::new(reader)))))
            .map_err(|error| Error::os("start a thread", error))?;
        Ok(link)
    }

    /// Fills the mailbox, and returns why that ended.
    fn read(&self, mut socket: impl BufRead) -> Error {
        loop {
            let mut line = Vec::new();
            if !matches!(socket.by_ref().take(MAX_LINE).read_until(b'\n', &mut line), Ok(1..)) {
                return self.gone();
            }
            match serde_json::from_slice(&line) {
                Ok((_, Message::Failed(cause))) => {
                    // Indenting keeps the peer's words from passing for lines of ours.
                    let lines: Vec<_> = cause.lines().map(|it| one_line(it.trim_start())).collect();
                    return Error::new(Status::Io, lines.join("\n  ")).context(&self.peer);
                }
                Ok((_, Message::Knock)) => drop(self.send(0, &Message::Here)),
                Ok((_, Message::Here)) => {
                    self.mailbox().answers += 1;
                    self.changed.notify_all();
                }
                Ok(mail) if self.waiting.fetch_add(1, Relaxed) < MAX_MAIL => {
                    self.mailbox().mail.push_back(mail);
                    self.wake();
                }
                _ => return self.confused(),
            }
        }
    }

    fn gone(&self) -> Error {
        Error::new(Status::ConnectionReset, format!("{} went away during the test", self.peer))
    }

    /// The error for a message that makes no sense here.
    pub fn confused(&self) -> Error {
        Error::new(Status::Protocol, format!("{} sent something unexpected", self.peer))
            .with_remedy("run the same version of rucx at both ends")
    }

    fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake(&self) {
        self.mailbox().wakers.iter().for_each(|wake| wake());
        self.changed.notify_all();
    }

    /// Has `wake` called for each message and on failure, until the test ends.
    pub fn add_waker(&self, wake: impl Fn() + Send + 'static) {
        self.mailbox().wakers.push(Box::new(wake));
    }

    pub fn clear_wakers(&self) {
        self.mailbox().wakers.clear();
    }

    fn stop(&self, error: Error) {
        let _the_first_stands = self.failure.set(error);
        self.wake();
    }

    /// Stops every thread at both ends, and returns the first cause.
    pub fn fail(&self, error: Error) -> Error {
        if error.status() != Status::Canceled && self.socket.is_some() {
            self.await_cause(error.status() == Status::ConnectionReset);
        }
        if self.failure.set(error.clone()).is_ok() {
            let _may_be_gone = self.send(0, &Message::Failed(error.to_string()));
            self.wake();
        }
        self.check().err().unwrap_or(error)
    }

    /// Gives the other end time to fail first. Its death shows as any kind of error while lanes
    /// and keys are set up, so it must answer a knock. After a `reset` it owes a reason.
    fn await_cause(&self, reset: bool) {
        let before = self.mailbox().answers;
        let _may_be_gone = self.send(0, &Message::Knock);
        let unexplained =
            |it: &mut Mailbox| self.failure.get().is_none() && (reset || it.answers == before);
        drop(self.changed.wait_timeout_while(self.mailbox(), GRACE, unexplained));
    }

    /// An error once either end has failed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn send(&self, thread: usize, message: &Message) -> Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        let line = serde_json::json!((thread, message)).to_string() + "\n";
        let mut socket = socket.lock().unwrap_or_else(PoisonError::into_inner);
        socket.write_all(line.as_bytes()).map_err(|_| self.gone())
    }

    fn take(&self, mailbox: &mut Mailbox, thread: usize) -> Result<Option<Message>> {
        let Some(index) = mailbox.mail.iter().position(|&(to, _)| to == thread) else {
            return self.check().map(|()| None);
        };
        self.waiting.fetch_sub(1, Relaxed);
        Ok(mailbox.mail.remove(index).map(|(_, message)| message))
    }

    #[inline]
    pub fn try_recv(&self, thread: usize) -> Result<Option<Message>> {
        if self.waiting.load(Relaxed) == 0 && self.failure.get().is_none() {
            return Ok(None);
        }
        self.take(&mut self.mailbox(), thread)
    }

    pub fn recv(&self, thread: usize) -> Result<Message> {
        let mut mailbox = self.mailbox();
        loop {
            if let Some(message) = self.take(&mut mailbox, thread)? {
                return Ok(message);
            }
            mailbox = self.changed.wait(mailbox).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Gives `ours` to the same thread at the other end, and returns what it gave.
    pub fn swap<T: Serialize + DeserializeOwned>(&self, thread: usize, ours: T) -> Result<T> {
        if self.socket.is_none() {
            return Ok(ours);
        }
        self.send(thread, &Message::Value(serde_json::json!(ours)))?;
        match self.recv(thread)? {
            Message::Value(theirs) => serde_json::from_value(theirs).map_err(|_| self.confused()),
            _ => Err(self.confused()),
        }
    }
}
