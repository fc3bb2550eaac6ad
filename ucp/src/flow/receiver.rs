//! The receiving side of all of a worker's connections.
//!
//! What has arrived and is not consumed takes room in its connection's window:
//!
//! | Data | Told by | Leaves the window |
//! |---|---|---|
//! | An active message on its way to its handler | `queue` | When the owner has `taken` its events |
//! | Anything that nobody has asked for | `hold` | On `release`, or when the owner `attend`s and the budget has room |
//!
//! So a worker holds at most its budget and one window for each peer, and only the windows while
//! its owner is away. A peer whose messages are consumed never waits for another's.

use std::mem::{replace, take};

use slab::Slab;

use super::{FIRST_WINDOW, Grant, Part};

/// The widest window. It is what Linux lets a TCP socket have in flight.
const MAX_WINDOW: usize = 4 << 20;
/// What the windows of the busy peers share, until each is down to `CROWDED_WINDOW`.
const ALL_WINDOWS: usize = 16 << 20;
const CROWDED_WINDOW: usize = 128 << 10;
/// Long payloads may fill one in this many parts of the budget.
const SHARE: usize = 8;

/// One connection's place in a [`Receiver`]. It lasts until that is closed and holds nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccountId(u32);

impl AccountId {
    /// For a connection on which nothing can arrive yet.
    pub const NONE: Self = Self(u32::MAX);
}

/// What is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Held {
    /// A tagged payload that its sender could be asked to send by rendezvous.
    Long,
    /// An active message that has no handler.
    Unhandled,
    Other,
}

/// When a sender gets more credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// When it has spent half of its window, so that it need never pause.
    Early,
    /// When all that it could send has arrived, at the price of a round trip for each window. This
    /// is for sockets: data that reaches one whose process has ended makes the kernel drop what
    /// that had left to send.
    Late,
}

/// A peer has sent a frame for which it had no credit.
#[derive(Debug, PartialEq, Eq)]
pub struct Overrun;

struct Account<P> {
    peer: P,
    is_open: bool,
    /// What the sender has left, once all that is in flight has arrived.
    credit: isize,
    window: usize,
    timing: Timing,
    /// What its next frame will be.
    next: Part,
    /// It has had no grant yet.
    is_new: bool,
    /// `Receiver::turns` when its window was last set.
    turn: usize,
    /// By [`Held`].
    held: [usize; 3],
    /// The part of those that lies in the window, and not in the budget.
    uncovered: usize,
    /// What it has queued, and in which of `Receiver::batch`.
    queued: (u64, usize),
    /// The sender has been asked for rendezvous.
    rendezvous: bool,
    /// It has no credit, and has said that more than unasked-for messages wait.
    is_urgent: bool,
    /// It has had no credit since the last [`Receiver::mark`].
    is_stale: bool,
    /// Whether it is in the lists of these names.
    is_due: bool,
    is_waiting: bool,
}

impl<P> Account<P> {
    fn queued(&self, batch: u64) -> usize {
        if self.queued.0 == batch { self.queued.1 } else { 0 }
    }

    /// The credit at which it may need more.
    fn low_mark(&self) -> isize {
        if self.timing == Timing::Early { (self.window / 2) as isize } else { 0 }
    }

    fn needs_credit(&self) -> bool {
        self.credit <= self.low_mark() && (self.timing == Timing::Early || self.is_starved())
    }

    fn is_starved(&self) -> bool {
        !self.next.fits(self.credit)
    }

    /// The credit that would fill its window, if that is worth a frame.
    fn gain(&self, batch: u64) -> Option<usize> {
        let free = self.window.saturating_sub(self.uncovered + self.queued(batch));
        let gain = free as isize - self.credit;
        (gain.min(free as isize) >= (self.window / 4) as isize).then_some(gain as usize)
    }
}

/// A limit that can give way, and that returns once it is no longer needed.
struct Limit {
    set: usize,
    now: usize,
}

impl Limit {
    fn new(set: usize) -> Self {
        Self { set, now: set }
    }

    /// A quarter at a time, so that any need is met in few steps and overshot by little.
    fn give_way(&mut self, used: usize) {
        let from = self.now.max(used);
        self.now = from.saturating_add((from / 4).max(MAX_WINDOW));
    }

    #[inline]
    fn ease(&mut self, used: impl FnOnce() -> usize) {
        if self.now != self.set && used() <= self.set / 2 {
            self.now = self.set;
        }
    }
}

/// `P` is the caller's name for a peer.
pub struct Receiver<P> {
    accounts: Slab<Account<P>>,
    budget: Limit,
    /// For [`Held::Long`].
    share: Limit,
    /// By [`Held`].
    held: [usize; 3],
    /// Counts the times that a window was set. Those between two of one account tell how many
    /// peers are busy.
    turns: usize,
    /// Counts the times that the owner has taken its events.
    batch: u64,
    /// Messages that the owner has taken, and has had to put aside.
    backlog: usize,
    /// Accounts that may have a grant.
    due: Vec<AccountId>,
    /// Accounts that need one, and have no room for it.
    waiting: Vec<AccountId>,
    /// Some of those would gain from the budget, or from the owner's taking its events.
    waits_for_budget: bool,
    waits_for_batch: bool,
    /// Accounts that have been asked for rendezvous.
    demoted: Vec<AccountId>,
    /// What was held, and the backlog, at the last [`mark`](Self::mark).
    marked: (usize, usize),
}

impl<P> Receiver<P> {
    pub fn new(budget: usize) -> Self {
        Self {
            accounts: Slab::new(),
            budget: Limit::new(budget),
            share: Limit::new(budget / SHARE),
            held: [0; 3],
            turns: 0,
            batch: 0,
            backlog: 0,
            due: Vec::new(),
            waiting: Vec::new(),
            waits_for_budget: false,
            waits_for_batch: false,
            demoted: Vec::new(),
            marked: (0, 0),
        }
    }

    /// Opens an account for a new connection, whose first grant is then due.
    pub fn open(&mut self, peer: P, timing: Timing) -> AccountId {
        let id = AccountId(self.accounts.insert(Account {
            peer,
            is_open: true,
            credit: FIRST_WINDOW as isize,
            window: FIRST_WINDOW,
            timing,
            next: Part::First,
            is_new: true,
            // Nobody knows yet which peers will be busy.
            turn: self.turns.wrapping_sub(self.accounts.len()),
            held: [0; 3],
            uncovered: 0,
            queued: (0, 0),
            rendezvous: false,
            is_urgent: false,
            is_stale: false,
            is_due: true,
            is_waiting: false,
        }) as u32);
        self.due.push(id);
        id
    }

    /// The connection has moved to other lanes. This holds from its next grant on.
    pub fn set_timing(&mut self, id: AccountId, timing: Timing) {
        self.accounts[id.0 as usize].timing = timing;
    }

    /// The connection has ended. What it holds can still be released.
    pub fn close(&mut self, id: AccountId) {
        let Some(account) = self.accounts.get_mut(id.0 as usize) else { return };
        account.is_open = false;
        for (is_listed, list) in [
            (account.is_due, &mut self.due),
            (account.is_waiting, &mut self.waiting),
            (account.rendezvous, &mut self.demoted),
        ] {
            if is_listed {
                list.retain(|other| *other != id);
            }
        }
        self.consider(id);
    }

    pub fn peer(&self, id: AccountId) -> &P {
        &self.accounts[id.0 as usize].peer
    }

    /// The credit of an account's sender as far as this has heard, and the bytes held for it.
    pub fn standing(&self, id: AccountId) -> (isize, usize) {
        self.accounts.get(id.0 as usize).map_or((0, 0), |it| (it.credit, it.held.iter().sum()))
    }

    /// All that is held.
    #[inline]
    pub fn held(&self) -> usize {
        self.held.iter().sum()
    }

    /// The cost that may arrive before this has to hear of it.
    pub fn slack(&self, id: AccountId) -> usize {
        let account = &self.accounts[id.0 as usize];
        (account.credit - account.low_mark() - 1).max(0) as usize
    }

    /// Frames have arrived: one of any cost, or several within the [`slack`](Self::slack).
    #[inline]
    pub fn arrive(&mut self, id: AccountId, cost: usize, part: Part) -> Result<(), Overrun> {
        let account = &mut self.accounts[id.0 as usize];
        if !part.fits(account.credit) {
            return Err(Overrun);
        }
        account.credit -= cost as isize;
        if account.needs_credit() {
            self.consider(id);
        }
        Ok(())
    }

    /// A message in several frames has begun, or has ended.
    #[inline]
    pub fn expect(&mut self, id: AccountId, next: Part) {
        self.accounts[id.0 as usize].next = next;
        self.consider(id);
    }

    /// What has arrived waits among the owner's events.
    #[inline]
    pub fn queue(&mut self, id: AccountId, cost: usize) {
        let account = &mut self.accounts[id.0 as usize];
        account.queued = (self.batch, account.queued(self.batch) + cost);
        self.waits_for_batch |= account.is_waiting;
    }

    /// What has arrived takes this much memory until somebody asks for it.
    #[inline]
    pub fn hold(&mut self, id: AccountId, what: Held, bytes: usize) {
        let account = &mut self.accounts[id.0 as usize];
        account.held[what as usize] += bytes;
        account.uncovered += bytes;
        self.held[what as usize] += bytes;
        self.waits_for_budget |= account.is_waiting;
    }

    /// Undoes [`hold`](Self::hold).
    #[inline]
    pub fn release(&mut self, id: AccountId, what: Held, bytes: usize) {
        let account = &mut self.accounts[id.0 as usize];
        account.held[what as usize] -= bytes;
        // Messages tend to be received oldest first, and the oldest are those in the budget.
        account.uncovered = account.uncovered.min(account.held.iter().sum());
        self.held[what as usize] -= bytes;
        if account.is_waiting || !account.is_open {
            self.consider(id);
        }
        self.budget.ease(|| self.held.iter().sum());
        if what == Held::Long {
            self.share.ease(|| self.held[Held::Long as usize]);
            self.promote();
        }
    }

    /// Puts an account into the list that it belongs in, or drops one that is of no more use.
    fn consider(&mut self, id: AccountId) {
        let account = &mut self.accounts[id.0 as usize];
        if !account.is_open {
            if account.held == [0; 3] {
                self.accounts.remove(id.0 as usize);
            }
        } else if !account.needs_credit() {
        } else if account.gain(self.batch).is_some() {
            self.due.extend((!replace(&mut account.is_due, true)).then_some(id));
        } else {
            self.waiting.extend((!replace(&mut account.is_waiting, true)).then_some(id));
            self.waits_for_budget |= account.uncovered > 0;
            self.waits_for_batch |= account.queued(self.batch) > 0;
        }
    }

    /// Looks at the waiting accounts again, with `cover` after moving their data into the budget.
    #[cold]
    fn reconsider(&mut self, cover: bool) {
        (self.waits_for_budget, self.waits_for_batch) = (false, false);
        for id in take(&mut self.waiting) {
            let account = &mut self.accounts[id.0 as usize];
            account.is_waiting = false;
            account.uncovered = if cover { 0 } else { account.uncovered };
            self.consider(id);
        }
    }

    /// Lets long payloads be eager again, once half of their share is free.
    fn promote(&mut self) {
        if !self.demoted.is_empty() && self.held[Held::Long as usize] <= self.share.now / 2 {
            for id in &self.demoted {
                let account = &mut self.accounts[id.0 as usize];
                self.due.extend((!replace(&mut account.is_due, true)).then_some(*id));
            }
        }
    }

    /// Whether [`grant`](Self::grant) may give something.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The next grant, which the caller must send.
    pub fn grant(&mut self) -> Option<(AccountId, Grant)> {
        let long = self.held[Held::Long as usize];
        if long <= self.share.now / 2 {
            self.promote();
            self.demoted.clear();
        }
        while let Some(id) = self.due.pop() {
            let account = &mut self.accounts[id.0 as usize];
            self.turns = self.turns.wrapping_add(1);
            let busy = self.turns.wrapping_sub(replace(&mut account.turn, self.turns));
            let window = (ALL_WINDOWS / busy.max(1)).clamp(CROWDED_WINDOW, MAX_WINDOW);
            account.window = window.min(self.budget.set).max(FIRST_WINDOW);
            account.is_due = false;

            let is_over = long > self.share.now && account.held[Held::Long as usize] > 0;
            let rendezvous = is_over || (account.rendezvous && long > self.share.now / 2);
            let has_changed = replace(&mut account.rendezvous, rendezvous) != rendezvous;
            self.demoted.extend((has_changed && rendezvous).then_some(id));
            let is_needed = take(&mut account.is_new) || account.needs_credit();
            let bytes = account.gain(self.batch).filter(|_| is_needed).unwrap_or(0);
            account.credit += bytes as isize;
            let is_grant = bytes > 0 || has_changed;
            account.is_stale &= bytes == 0;
            // After any grant, a sender that is still blocked says so again.
            account.is_urgent &= !is_grant;
            self.consider(id);
            if is_grant {
                return Some((id, Grant { bytes, rendezvous }));
            }
        }
        None
    }

    /// Whether a sender waits for the owner to [`attend`](Self::attend), or to take its events.
    #[inline]
    pub fn wants_owner(&self) -> bool {
        (self.waits_for_budget && self.held() <= self.budget.now)
            || (self.waits_for_batch && self.backlog == 0)
    }

    /// The owner is making progress, so what it has not asked for may draw on the budget.
    #[inline]
    pub fn attend(&mut self) {
        if self.waits_for_budget && self.held() <= self.budget.now {
            self.reconsider(true);
        }
    }

    /// The owner has taken all that was queued. False if that still counts, for its backlog.
    #[inline]
    pub fn taken(&mut self) -> bool {
        if self.backlog == 0 {
            self.next_batch();
        }
        self.backlog == 0
    }

    #[inline]
    fn next_batch(&mut self) {
        self.batch += 1;
        if self.waits_for_batch {
            self.reconsider(false);
        }
    }

    /// The owner has put aside this many messages that it cannot handle yet.
    pub fn set_backlog(&mut self, messages: usize) {
        self.backlog = messages;
    }

    /// A sender [says](super::Sender::blocks) that its lack of credit holds back more than
    /// messages that nobody has asked for.
    pub fn blocked(&mut self, id: AccountId) {
        let account = &mut self.accounts[id.0 as usize];
        // Otherwise a grant is on its way.
        account.is_urgent = !Part::First.fits(account.credit);
    }

    fn starved(&self) -> impl Iterator<Item = &Account<P>> {
        let waiting = self.waiting.iter().map(|id| &self.accounts[id.0 as usize]);
        waiting.filter(|account| account.is_starved())
    }

    /// Whether the budget keeps something from an owner that wants it.
    fn budget_stalls(&self, account: &Account<P>, owner_waits: bool) -> bool {
        // A flood of active messages that have no handler must not argue for more of them.
        let is_urgent = account.is_urgent && self.held[Held::Unhandled as usize] < self.held() / 2;
        account.uncovered > 0 && self.held() > self.budget.now && (owner_waits || is_urgent)
    }

    fn backlog_stalls(&self, account: &Account<P>, owner_waits: bool) -> bool {
        self.backlog > 0 && account.queued(self.batch) > 0 && owner_waits
    }

    /// Whether any sender is short of credit.
    #[inline]
    pub fn is_pressed(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether a sender waits for room in the budget.
    pub fn is_spent(&self) -> bool {
        self.starved().any(|account| self.budget_stalls(account, true))
    }

    /// Whether it would give way if nothing moved. The owner waits if it has unfinished requests,
    /// or probes. The caller then [marks](Self::mark), and after a while asks it to give way.
    pub fn is_stalled(&self, owner_waits: bool) -> bool {
        let stalls =
            |it| self.budget_stalls(it, owner_waits) || self.backlog_stalls(it, owner_waits);
        self.starved().any(stalls)
    }

    /// Notes how things stand, to tell later whether anything has moved.
    pub fn mark(&mut self) {
        self.marked = (self.held(), self.backlog);
        for id in &self.waiting {
            let account = &mut self.accounts[id.0 as usize];
            account.is_stale = account.is_starved();
        }
    }

    /// Gives way by one step, if a sender has been stalled since the mark and the owner has made
    /// no room. Traffic that only passes through does not count. True if the budget has grown.
    pub fn give_way(&mut self, owner_waits: bool) -> bool {
        let stale = || self.starved().filter(|account| account.is_stale);
        let budget =
            self.held() >= self.marked.0 && stale().any(|it| self.budget_stalls(it, owner_waits));
        if self.backlog >= self.marked.1 && stale().any(|it| self.backlog_stalls(it, owner_waits)) {
            self.next_batch();
        }
        if budget {
            self.budget.give_way(self.held());
        }
        budget
    }

    /// Whether a long payload that its sender expects to be buffered fits the share, or else
    /// leaves as much of the budget to short ones.
    pub fn has_room_for_long(&self, bytes: usize) -> bool {
        self.held[Held::Long as usize].saturating_add(bytes) <= self.share.now
            || self.held().saturating_add(bytes) <= self.budget.set - self.share.set
    }

    /// Lets the share of long payloads give way by one step. True if it is now past the budget.
    pub fn widen_share(&mut self) -> bool {
        self.share.give_way(self.held[Held::Long as usize]);
        self.share.now > self.budget.set
    }
}
