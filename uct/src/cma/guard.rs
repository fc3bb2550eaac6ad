//! Puts and gets that the target can revoke, although it takes no part in them.
//!
//! A writer names the guard in its [`Board`], reads the guard, writes if that is intact, and clears
//! its board. An owner spoils the guard, and then waits until no board of its [`Roster`] names it.
//! Each stores before it reads, so at least one sees the other. A writer that is not on the roster
//! would not be waited for, and does not write.
//!
//! A reader is not waited for. It reads the guard before and after the data, which count only if it
//! was intact both times.

use std::{
    mem::offset_of,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::SeqCst, fence},
    },
    time::Duration,
};

use nix::Error as Errno;
use ucs::{Result, Span, SpanMut, fork::Process};
use zerocopy::IntoBytes;

use super::copy::Target;

/// The longest roster that a writer reads.
const MAX_WRITERS: u64 = 1 << 16;

/// What an interface shows to other processes, which find it by its cookie.
#[repr(C)]
pub(super) struct Board {
    pub cookie: AtomicU64,
    /// The guard under which it is writing, or 0.
    writing: AtomicU64,
    /// The place of its domain's [`Roster::shown`].
    roster_at: u64,
}

/// The interfaces that a domain has connected to, for as long as they live.
#[derive(Default)]
pub(super) struct Roster {
    /// The address and length of the cookies.
    shown: [AtomicU64; 2],
    writers: Mutex<(Vec<Target>, Vec<u64>)>,
}

/// Allows puts and gets in a range until it is dropped.
pub(super) struct Guard {
    /// The secret, and the range's start and length.
    words: Box<[AtomicU64; 3]>,
    roster: Arc<Roster>,
    process: Process,
}

fn place<T>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

impl Target {
    fn words<const N: usize>(&self, at: u64) -> nix::Result<[u64; N]> {
        let mut words = [0; N];
        self.read(words.as_mut_bytes().into(), at).map(|()| words)
    }

    /// Fails unless the guard that `key` names is there, and covers `len` bytes at `address`.
    fn pass(&self, [guard_at, secret]: [u64; 2], address: u64, len: usize) -> nix::Result<()> {
        let [found, start, size] = self.words(guard_at)?;
        let room = size.checked_sub(address.wrapping_sub(start));
        let is_allowed = found == secret && room.is_some_and(|room| len as u64 <= room);
        is_allowed.then_some(()).ok_or(Errno::EFAULT)
    }

    /// Fills `into` from `from`, and fails unless the guard that `key` names covers that throughout.
    pub fn get(&self, key: [u64; 2], into: SpanMut<'_>, from: u64) -> nix::Result<()> {
        self.pass(key, from, into.len())?;
        Self { cookie_at: key[0], cookie: key[1], ..*self }.read(into, from)
    }

    /// The word at `offset` of its board.
    fn shows(&self, offset: usize) -> nix::Result<u64> {
        self.words(self.cookie_at.wrapping_add(offset as u64)).map(|[word]| word)
    }
}

impl Board {
    pub fn new(cookie: u64, roster: &Roster) -> Self {
        Self { cookie: cookie.into(), writing: 0.into(), roster_at: place(&roster.shown) }
    }

    /// Whether `target` would wait for our puts. Once true, it stays so.
    pub fn is_listed_by(&self, target: &Target) -> nix::Result<bool> {
        let roster_at = target.shows(offset_of!(Self, roster_at))?;
        let shown @ [at, len] = target.words(roster_at)?;
        let mut cookies = vec![0_u64; len.min(MAX_WRITERS) as usize];
        target.read(cookies.as_mut_bytes().into(), at)?;
        Ok(cookies.contains(&self.cookie.load(SeqCst)) && target.words(roster_at)? == shown)
    }

    /// Writes `data` at `to`, unless the guard that `key` names is gone or does not cover it.
    pub fn put(&self, target: &Target, key: [u64; 2], data: Span<'_>, to: u64) -> nix::Result<()> {
        self.writing.store(key[0], SeqCst);
        // Pairs with the fence in `Guard::drop`.
        fence(SeqCst);
        let written =
            target.pass(key, to, data.len()).and_then(|()| target.write_unchecked(data, to));
        self.writing.store(0, SeqCst);
        written
    }
}

impl Roster {
    fn writers(&self) -> MutexGuard<'_, (Vec<Target>, Vec<u64>)> {
        self.writers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, writer: Target) {
        let (targets, cookies) = &mut *self.writers();
        if cookies.contains(&writer.cookie) {
            return;
        }
        self.shown[1].store(0, SeqCst);
        if targets.len() == targets.capacity() {
            targets.retain(|it| it.check() != Err(Errno::ESRCH));
            targets.reserve(targets.len());
            *cookies = targets.iter().map(|it| it.cookie).collect();
        }
        targets.push(writer);
        cookies.push(writer.cookie);
        self.shown[0].store(cookies.as_ptr().expose_provenance() as u64, SeqCst);
        self.shown[1].store(cookies.len() as u64, SeqCst);
    }
}

impl Guard {
    /// A guard for `len` bytes at `address`, and its key.
    pub fn new(roster: &Arc<Roster>, address: usize, len: usize) -> Result<(Self, [u64; 2])> {
        let secret = ucs::random::<u64>()? | 1;
        let words = Box::new([secret, address as u64, len as u64].map(AtomicU64::new));
        let key = [place(&*words), secret];
        Ok((Self { words, roster: Arc::clone(roster), process: Process::current() }, key))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        self.words[0].store(0, SeqCst);
        fence(SeqCst);
        // A copy, since connects must go on while this waits.
        let writers = self.roster.writers().0.clone();
        for writer in writers {
            let mut pause = Duration::from_micros(2);
            while writer.shows(offset_of!(Board, writing)) == Ok(place(&*self.words)) {
                std::thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(1));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    fn interface(cookie: u64, roster: &Roster) -> (Box<Board>, Target) {
        let board = Box::new(Board::new(cookie, roster));
        let target = Target { pid: std::process::id() as _, cookie_at: place(&*board), cookie };
        (board, target)
    }

    #[test]
    fn a_writer_finds_itself_on_a_roster_that_forgets_the_dead() {
        let roster = Roster::default();
        let ((_owner, owner), (board, writer)) = (interface(1, &roster), interface(2, &roster));
        assert_eq!(board.is_listed_by(&owner), Ok(false));
        roster.add(writer);
        (3..1000).for_each(|cookie| roster.add(Target { cookie, ..writer }));
        assert_eq!(board.is_listed_by(&owner), Ok(true));
        assert!(roster.writers().0.len() <= 8);
    }

    #[test]
    fn a_put_keeps_within_its_guard() {
        let (roster, word) = (Arc::default(), AtomicU64::new(0));
        let ((board, owner), at) = (interface(1, &roster), place(&word));
        let (_guard, key) = Guard::new(&roster, at as usize, 8).unwrap();
        let put = |key, to| board.put(&owner, key, [0xff_u8; 8][..].into(), to);
        for (key, to) in [(key, at + 1), (key, at - 1), ([key[0], !key[1]], at), ([8, 0], at)] {
            assert_eq!((put(key, to), word.load(SeqCst)), (Err(Errno::EFAULT), 0));
        }
        assert_eq!((put(key, at), word.load(SeqCst)), (Ok(()), u64::MAX));
    }

    #[test]
    fn a_get_keeps_within_its_guard_and_ends_with_it() {
        let (roster, word) = (Arc::default(), AtomicU64::new(7));
        let ((_board, owner), at) = (interface(1, &roster), place(&word));
        let (guard, key) = Guard::new(&roster, at as usize, 8).unwrap();
        let get = |key, from| {
            let mut got = 0_u64;
            (owner.get(key, got.as_mut_bytes().into(), from), got)
        };
        for (key, from) in [(key, at + 1), (key, at - 1), ([key[0], !key[1]], at), ([8, 0], at)] {
            assert_eq!(get(key, from), (Err(Errno::EFAULT), 0));
        }
        assert_eq!(get(key, at), (Ok(()), 7));
        drop(guard);
        assert_eq!(get(key, at), (Err(Errno::EFAULT), 0));
    }

    #[test]
    fn no_put_lands_once_its_guard_is_dropped() {
        let (roster, word) = (Arc::<Roster>::default(), AtomicU64::new(0));
        let ((_owner, owner), (board, writer)) = (interface(1, &roster), interface(2, &roster));
        roster.add(writer);
        for _ in 0..300 {
            let (guard, key) = Guard::new(&roster, place(&word) as usize, 8).unwrap();
            let has_begun = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while board.put(&owner, key, [1_u8; 8][..].into(), place(&word)).is_ok() {
                        has_begun.store(true, SeqCst);
                    }
                    assert!(has_begun.swap(true, SeqCst));
                });
                while !has_begun.load(SeqCst) {
                    std::thread::sleep(Duration::from_micros(10));
                }
                drop(guard);
                word.store(0, SeqCst);
            });
            assert_eq!(word.load(SeqCst), 0);
        }
    }
}
