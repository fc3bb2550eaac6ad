//! What lets a connection outlive its lanes. It does no I/O and reads no clock.
//!
//! Each side counts the frames that it has taken from each rail, and keeps a copy of those that it
//! has sent until it hears the peer's count. On new lanes both state their counts, and each sends
//! the rest again on the main lane, before anything else.
//!
//! ```text
//!          link           settle           the peer's counts, rewind          the backlog has left
//! Down ----------> Linked --------> Stating -------------------------> Replaying ------------------> Up
//!   ^-------------------------------- lose, in any phase ---------------------------------------------'
//! ```
//!
//! A frame that is sent again is a new frame of the main rail. So the counts never start again, and
//! a loss during the replay is like any other.
//!
//! | A count leaves | Because |
//! |---|---|
//! | With each grant of credit | The window then bounds the copies of messages |
//! | When asked, which a sender does after [`ASK_EVERY`] bytes that cost no credit | Nothing else bounds those |
//! | When our own log has filled a chunk | Traffic both ways then stays within the cache |
//! | When an idle sender asks, unless it has sent more since | Its log can go |
//!
//! So a socket's receiver that gets only messages sends nothing but its credit. A frame that reached
//! a sender that has just exited would make its kernel drop the rest.

mod log;
mod pieces;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use smallvec::SmallVec;
use ucs::Span;

pub use log::{Log, Spares};

use crate::wire::{self, Violation, Word};

const ASK_EVERY: usize = 256 << 10;
/// With this much in its logs, a sender waits for a count. Lanes hold less, and a window too.
const MAX_KEPT: usize = 32 << 20;

/// A number of frames for each rail that the connection has ever had.
pub type Counts = SmallVec<[u64; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has no lanes.
    Down,
    /// It has new ones, but transports may still hold buffers of the old.
    Linked,
    /// Our counts are due or have left, and we wait for the peer's.
    Stating,
    Replaying,
    Up,
}

/// What has to leave before anything new does.
#[derive(Debug, PartialEq, Eq)]
pub enum Item {
    /// Its id and its bytes.
    Frame(u8, Vec<u8>),
    /// An operation that sends its frames itself.
    Operation(u64),
}

/// What comes first lies on one cache line.
#[repr(C)]
pub struct Session {
    main: Log,
    others: Vec<Log>,
    phase: Phase,
    /// How many rails the present lanes have.
    rails: usize,
    backlog: VecDeque<Item>,
    /// How much of the first has left, if that is a run of pieces.
    offset: usize,
    /// The frames that we have taken from earlier lanes.
    taken: Counts,
    /// The peer has stated its counts on the present lanes, and on any.
    has_heard: bool,
    has_ever_heard: bool,
    has_ended: bool,
    may_trim: bool,
    owes_resume: bool,
    owes_count: bool,
    /// The peer wants a count if it has sent no more than so many frames in all.
    idle_peer: Option<u64>,
    /// The rails on which we are to ask, by bit, and the bytes that have left unasked.
    asks: u64,
    unasked: usize,
    /// How many frames had left at the last sweep, and whether we are to ask, or have.
    swept_at: u64,
    idle_ask: Option<bool>,
    pieces: pieces::Pieces,
}

impl Session {
    /// For a connection that has just got its first lanes.
    pub fn new(rails: usize) -> Self {
        let mut session = Self {
            main: Log::default(),
            others: Vec::new(),
            phase: Phase::Down,
            rails: 0,
            backlog: VecDeque::new(),
            offset: 0,
            taken: Counts::new(),
            has_heard: false,
            has_ever_heard: false,
            has_ended: false,
            may_trim: false,
            owes_resume: false,
            owes_count: false,
            idle_peer: None,
            asks: 0,
            unasked: 0,
            swept_at: 0,
            idle_ask: None,
            pieces: pieces::Pieces::default(),
        };
        session.link(rails);
        session
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Whether the peer has ever shown that it has this session too.
    pub fn has_ever_heard(&self) -> bool {
        self.has_ever_heard
    }

    /// Whether the peer has said that it hangs up for good.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn logs(&self) -> impl Iterator<Item = &Log> {
        [&self.main].into_iter().chain(&self.others)
    }

    #[inline]
    pub fn log(&mut self, rail: usize) -> &mut Log {
        if rail == 0 { &mut self.main } else { &mut self.others[rail - 1] }
    }

    /// How many frames have left on the main rail.
    #[inline]
    pub fn sent_on_main(&self) -> u64 {
        self.main.sent()
    }

    fn sent(&self) -> u64 {
        self.logs().map(Log::sent).sum()
    }

    /// The bytes that are kept.
    pub fn kept(&self) -> usize {
        self.logs().map(Log::bytes).sum()
    }

    /// Whether nothing may be sent until the peer has counted some.
    pub fn is_full(&self) -> bool {
        self.logs().map(Log::full_bytes).sum::<usize>() > MAX_KEPT
    }

    /// Whether frames may be lost that only new lanes would bring to the peer.
    pub fn has_undelivered(&self) -> bool {
        self.phase != Phase::Up && (self.kept() > 0 || !self.backlog.is_empty())
    }

    /// Makes a frame of `len` bytes fit a rail's log.
    #[cold]
    pub fn grow(&mut self, rail: usize, len: usize, spares: &mut Spares) {
        self.owes_count |= self.log(rail).grow(len, spares);
        if self.is_full() {
            self.asks = (1 << self.rails) - 1;
        }
    }

    /// A frame of `len` bytes that costs no credit has left. True if it is time to ask.
    #[inline]
    pub fn count_free(&mut self, rail: usize, len: usize) -> bool {
        self.unasked += len;
        let is_due = self.unasked >= ASK_EVERY;
        if is_due {
            (self.asks, self.unasked) = (self.asks | 1 << rail, 0);
        }
        is_due
    }

    /// Credit is about to leave.
    pub fn count_with_credit(&mut self) {
        self.owes_count = true;
    }

    /// Call it now and then, for as long as it returns true. A log that is at rest then goes.
    pub fn sweep(&mut self) -> bool {
        let (sent, is_large) = (self.sent(), self.logs().any(Log::is_large));
        if std::mem::replace(&mut self.swept_at, sent) != sent {
            self.idle_ask = None;
            return is_large;
        }
        (0..self.taken.len()).for_each(|rail| self.log(rail).rest());
        if is_large && self.phase == Phase::Up {
            self.idle_ask.get_or_insert(true);
        }
        is_large
    }

    /// Whether there is more to do than wait for the peer, or for lanes.
    pub fn needs_turn(&self) -> bool {
        let has_words = self.owes_count
            || self.may_trim
            || self.asks != 0
            || self.idle_peer.is_some()
            || self.idle_ask == Some(true);
        match self.phase {
            Phase::Down => false,
            Phase::Linked => true,
            Phase::Stating => self.owes_resume || self.has_heard,
            Phase::Replaying => has_words || !self.is_full(),
            Phase::Up => has_words,
        }
    }

    /// Our counts, if the present lanes have delivered so many.
    pub fn counts(&self, delivered: &[u64]) -> Counts {
        let now = delivered.iter().chain(std::iter::repeat(&0));
        self.taken.iter().zip(now).map(|(before, now)| before + now).collect()
    }

    /// Has `say` send the words that are due, each on a rail and with its numbers.
    pub fn speak<E>(
        &mut self,
        delivered: &[u64],
        mut say: impl FnMut(usize, Word, &[u64]) -> Result<(), E>,
    ) -> Result<(), E> {
        let counts = self.counts(delivered);
        if self.owes_resume {
            say(0, Word::Resume, &counts)?;
            (self.owes_resume, self.owes_count) = (false, false);
        } else if !matches!(self.phase, Phase::Replaying | Phase::Up) {
            return Ok(());
        }
        self.owes_count |= self.idle_peer.take() == Some(counts.iter().sum());
        if self.owes_count {
            say(0, Word::Count, &counts)?;
            self.owes_count = false;
        }
        while self.asks != 0 {
            say(self.asks.trailing_zeros() as usize, Word::Ask, &[])?;
            self.asks &= self.asks - 1;
        }
        if self.idle_ask == Some(true) {
            say(0, Word::Idle, &[self.sent()])?;
            self.idle_ask = Some(false);
        }
        Ok(())
    }

    /// Takes a word of the peer's.
    pub fn hear(&mut self, word: Word, numbers: &[u64]) -> Result<(), Violation> {
        match (word, numbers) {
            (Word::End, _) => self.has_ended = true,
            (Word::Ask, _) => self.owes_count = true,
            (Word::Idle, &[sent]) => self.idle_peer = Some(sent),
            (Word::Resume, _) if !self.has_heard && self.phase != Phase::Down => {
                self.take_counts(numbers)?;
                (self.has_heard, self.has_ever_heard) = (true, true);
            }
            (Word::Count, _) if self.has_heard => self.take_counts(numbers)?,
            _ => return Err("a word of its session out of turn"),
        }
        Ok(())
    }

    /// Either side may know of a rail that the other never had. Nothing has crossed that.
    fn take_counts(&mut self, counts: &[u64]) -> Result<(), Violation> {
        let count = |rail: usize| counts.get(rail).copied().unwrap_or(0);
        let is_sound = self.logs().enumerate().all(|(rail, log)| log.allows(count(rail)))
            && counts.iter().skip(self.taken.len()).all(|&count| count == 0);
        is_sound.then_some(()).ok_or("a count that does not fit the frames sent")?;
        (0..self.taken.len()).for_each(|rail| self.log(rail).set_counted(count(rail)));
        self.may_trim = true;
        Ok(())
    }

    /// Frees the copies of what the peer has counted.
    pub fn trim(&mut self, spares: &mut Spares) {
        if std::mem::take(&mut self.may_trim) {
            (0..self.taken.len()).for_each(|rail| self.log(rail).trim(spares));
        }
    }

    /// Takes a `PIECE` frame, and after a frame's last gives its id and bytes.
    pub fn on_piece(&mut self, part: Span<'_>) -> Result<Option<(u8, Vec<u8>)>, Violation> {
        self.pieces.add(part)
    }

    /// The lanes are gone, and have delivered so many frames.
    pub fn lose(&mut self, delivered: &[u64]) {
        (self.taken, self.phase, self.has_heard) = (self.counts(delivered), Phase::Down, false);
        (self.owes_resume, self.asks, self.idle_peer, self.idle_ask) = (false, 0, None, None);
    }

    /// There are new lanes, with so many rails.
    pub fn link(&mut self, rails: usize) {
        self.taken.resize(self.taken.len().max(rails), 0);
        self.others.resize_with(self.taken.len() - 1, Log::default);
        (self.phase, self.rails) = (Phase::Linked, rails);
    }

    /// Nothing of the old lanes is left, and so the peer may go on.
    pub fn settle(&mut self) {
        (self.phase, self.owes_resume) = (Phase::Stating, true);
    }

    /// If both sides have stated their counts: how many frames of the main rail have arrived.
    pub fn arrived(&self) -> Option<u64> {
        let is_due = self.phase == Phase::Stating && self.has_heard && !self.owes_resume;
        is_due.then(|| self.main.counted())
    }

    /// Puts the frames that have not arrived into the backlog. Each of `repeats` comes with the
    /// number of frames that had left before it on the main rail, and takes its place among those.
    pub fn rewind(&mut self, repeats: Vec<(u64, Item)>, spares: &mut Spares) {
        if let Some(Item::Frame(_, bytes)) = self.backlog.front_mut() {
            bytes.drain(..std::mem::take(&mut self.offset));
        }
        let (earlier, mut repeats) =
            (std::mem::take(&mut self.backlog), repeats.into_iter().peekable());
        for (number, id, bytes) in self.main.rewind(spares) {
            let before = std::iter::from_fn(|| repeats.next_if(|it| it.0 <= number));
            self.backlog.extend(before.map(|it| it.1).chain([Item::Frame(id, bytes)]));
        }
        self.backlog.extend(repeats.map(|it| it.1).chain(earlier));
        // They come last, so as not to part the pieces of a frame.
        let others = self.others.iter_mut().flat_map(|log| log.rewind(spares));
        self.backlog.extend(others.map(|(_, id, bytes)| Item::Frame(id, bytes)));
        self.phase = Phase::Replaying;
    }

    /// Adds a frame to the backlog. Everything else then waits for that.
    pub fn defer(&mut self, id: u8, frame: Vec<u8>) {
        self.backlog.push_back(Item::Frame(id, frame));
        self.phase = Phase::Replaying;
    }

    /// What is to leave next, on a lane whose frames have up to `most` bytes. After the last, the
    /// session is up.
    pub fn next(&mut self, most: usize) -> Option<Item> {
        if self.phase != Phase::Replaying || self.is_full() {
            return None;
        }
        match self.backlog.front_mut() {
            None => {
                (self.phase, self.backlog) = (Phase::Up, VecDeque::new());
                None
            }
            Some(Item::Operation(id)) => Some(Item::Operation(*id)),
            Some(Item::Frame(id, bytes)) => {
                if bytes.len() > most && *id != wire::PIECE {
                    (*id, *bytes) = (wire::PIECE, pieces::wrap(*id, bytes));
                }
                Some(Item::Frame(*id, bytes[self.offset..].iter().take(most).copied().collect()))
            }
        }
    }

    /// That has left: a frame of `len` bytes, or all of an operation.
    pub fn advance(&mut self, len: usize) {
        self.offset += len;
        if !matches!(self.backlog.front(), Some(Item::Frame(_, bytes)) if self.offset < bytes.len())
        {
            self.backlog.pop_front();
            self.offset = 0;
        }
    }
}
