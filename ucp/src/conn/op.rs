//! What all operations in flight have in common: their names, and what they wait for.

use ucs::{Error, Key, Status, Table};
use uct::{Refused, Token};

use crate::{
    request::{Place, Ticket},
    status::{Census, Request, Timeline, WaitsFor},
};

/// Which part holds an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    Receive,
    Access,
    Flush,
    Run,
    /// The next of the answers that a peer's accesses wait for. It is in no table.
    Answer,
}

/// Names an operation in queues, in tokens and on the wire. It is never 0, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(pub u64);

impl OpId {
    pub const ANSWER: Self = Self((Kind::Answer as u64) << Self::SHIFT);
    /// The kind lies in the top bits of the key's index.
    const SHIFT: u32 = 29;

    #[inline]
    pub fn kind(self) -> Kind {
        match self.0 as u32 >> Self::SHIFT {
            0 => Kind::Send,
            1 => Kind::Receive,
            2 => Kind::Access,
            3 => Kind::Flush,
            4 => Kind::Run,
            _ => Kind::Answer,
        }
    }

    /// One more than that of the operation before it in its table.
    pub fn serial(self) -> usize {
        (self.0 >> 32) as usize
    }

    #[inline]
    pub fn token(self) -> Token {
        Token(self.0)
    }
}

/// What one step of the operation at the head of a queue has achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Something has left, and there is more.
    Again,
    /// The same, but it has taken so long that the transports are to be polled first.
    Yields,
    /// It leaves the queue.
    Done,
    /// It holds up the queue for now.
    Blocks,
}

/// Why a step has sent nothing.
#[derive(Debug)]
pub enum Halt {
    Refused(Refused),
    /// It has a generic datatype, and the owner is away.
    Owner,
    /// The receiver has to make room first.
    Window,
    /// Its generic datatype has failed, or a copy from its GPU.
    Failed(Error),
}

impl From<Refused> for Halt {
    fn from(refused: Refused) -> Self {
        Self::Refused(refused)
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// It has ended when `waits` and `tokens` are both 0. The methods that can bring that about return
/// true then, and the part that holds it completes it.
pub struct Op {
    ticket: Ticket,
    conn: Key,
    /// The endpoint whose close waits for it.
    endpoint: Key,
    /// Its place in a queue, and each answer that it needs.
    waits: u32,
    /// What it has in flight in transports, which may still touch its buffer.
    tokens: u32,
    /// Some of it has left, so it cannot simply be dropped.
    started: bool,
    /// It waits only for its tokens.
    aborted: bool,
    /// A token has failed with its link, and it waits to hear what becomes of the connection.
    stranded: bool,
    error: Option<Error>,
}

impl Op {
    /// An operation that waits for one thing.
    #[inline]
    pub fn new(ticket: Ticket, conn: Key, endpoint: Key) -> Self {
        let (started, aborted, stranded) = (false, false, false);
        Self {
            ticket,
            conn,
            endpoint,
            waits: 1,
            tokens: 0,
            started,
            aborted,
            stranded,
            error: None,
        }
    }

    #[inline]
    pub fn conn(&self) -> Key {
        self.conn
    }

    #[inline]
    pub fn endpoint(&self) -> Key {
        self.endpoint
    }

    #[inline]
    pub fn has_started(&self) -> bool {
        self.started
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted
    }

    pub fn has_tokens(&self) -> bool {
        self.tokens > 0
    }

    /// What it waits for, as far as that shows here.
    pub fn waits_for(&self) -> WaitsFor {
        if self.started { WaitsFor::Transfer } else { WaitsFor::Turn }
    }

    #[inline]
    pub fn start(&mut self) {
        self.started = true;
    }

    pub fn move_to(&mut self, conn: Key) {
        self.conn = conn;
    }

    /// Returns the ticket that it had.
    pub fn replace_ticket(&mut self, id: OpId, ticket: Ticket) -> Ticket {
        ticket.set_place(Place::Op(id.0));
        std::mem::replace(&mut self.ticket, ticket)
    }

    /// It waits for one more thing.
    #[inline]
    pub fn expect(&mut self) {
        self.waits += 1;
    }

    /// It will end with this error, unless it has one.
    pub fn fail(&mut self, error: Option<Error>) {
        self.error = self.error.take().or(error);
    }

    pub fn take_error(&mut self) -> Option<Error> {
        self.error.take()
    }

    /// One of the things that it waits for has happened.
    #[inline]
    #[must_use]
    pub fn release(&mut self) -> bool {
        self.waits -= 1;
        self.has_ended()
    }

    /// Stops it. It ends as soon as the transports have let go.
    #[must_use]
    pub fn abort(&mut self, error: Option<Error>) -> bool {
        if !self.aborted {
            (self.aborted, self.waits, self.error) = (true, 0, error);
        }
        self.has_ended()
    }

    /// Counts what a transport has accepted, unless it is done: then this gives its value.
    #[inline]
    pub fn track(&mut self, posted: Result<uct::Posted, Refused>) -> Result<Option<u64>, Refused> {
        let uct::Posted::Done(value) = posted? else {
            self.tokens += 1;
            return Ok(None);
        };
        Ok(Some(value))
    }

    /// A token has come back. An error that is not the operation's own is its link's, and is
    /// returned. The operation is stranded then, until its connection ends or has new lanes.
    pub fn untrack(&mut self, error: Option<Error>) -> Result<bool, Error> {
        self.tokens -= 1;
        match error.filter(|_| !self.aborted) {
            Some(error) if error.status() == Status::RemoteAccess => self.error = Some(error),
            Some(error) => {
                self.strand();
                return Err(error);
            }
            None => {}
        }
        Ok(self.has_ended())
    }

    pub fn strand(&mut self) {
        self.waits += u32::from(!std::mem::replace(&mut self.stranded, true));
    }

    pub fn is_stranded(&self) -> bool {
        self.stranded
    }

    /// Whether it was stranded. If so, the caller has to [release](Self::release) it once.
    pub fn refloat(&mut self) -> bool {
        std::mem::take(&mut self.stranded)
    }

    #[inline]
    fn has_ended(&self) -> bool {
        self.waits | self.tokens == 0
    }

    #[inline]
    pub(super) fn take_outcome(&mut self) -> (Ticket, Option<Error>) {
        (std::mem::take(&mut self.ticket), self.error.take())
    }
}

/// Tokens that tell not only whose work has ended, but also at which offset that starts.
#[derive(Default)]
pub struct RangeTokens(Table<(OpId, usize)>);

impl RangeTokens {
    /// Those of no [`Kind`].
    const BITS: u64 = 7 << OpId::SHIFT;

    /// Like [`Op::track`], for what `post` posts. True if its token will come back.
    pub fn track(
        &mut self,
        (op, id): (&mut Op, OpId),
        offset: usize,
        post: impl FnOnce(Token) -> Result<uct::Posted, Refused>,
    ) -> Result<bool, Refused> {
        let is_pending = op.track(post(Token(self.0.next_key().bits() | Self::BITS)))?.is_none();
        is_pending.then(|| self.0.insert((id, offset)));
        Ok(is_pending)
    }

    /// The operation and the offset, if the token is one of these.
    #[inline]
    pub fn take(&mut self, token: Token) -> Option<(OpId, usize)> {
        self.0.remove(Key::from_bits(token.0 ^ Self::BITS))
    }
}

/// The operations of one [`Kind`], each with its part's own state.
pub struct Ops<T, const KIND: u8>(Table<(Op, T)>, Timeline);

impl<T, const KIND: u8> Default for Ops<T, KIND> {
    fn default() -> Self {
        Self(Table::default(), Timeline::default())
    }
}

impl<T, const KIND: u8> Ops<T, KIND> {
    const BITS: u64 = (KIND as u64) << OpId::SHIFT;

    /// An id of another kind gives an index that no table reaches.
    #[inline]
    fn key(id: OpId) -> Key {
        Key::from_bits(id.0 ^ Self::BITS)
    }

    /// The id that the next will get.
    #[inline]
    pub fn next_id(&self) -> OpId {
        OpId(self.0.next_key().bits() | Self::BITS)
    }

    /// `state` is built in its place.
    #[inline(always)]
    pub fn add(&mut self, op: Op, state: impl FnOnce() -> T) -> OpId {
        let id = self.next_id();
        op.ticket.set_place(Place::Op(id.0));
        self.0.insert_with(move || (op, state()));
        id
    }

    #[inline]
    pub fn get(&mut self, id: OpId) -> Option<(&mut Op, &mut T)> {
        self.0.get_mut(Self::key(id)).map(|(op, state)| (op, state))
    }

    /// The same, unless it has been aborted.
    #[inline]
    pub fn live(&mut self, id: OpId) -> Option<(&mut Op, &mut T)> {
        self.get(id).filter(|(op, _)| !op.aborted)
    }

    /// The live operation that a frame from `conn` names.
    #[inline]
    pub fn named(&mut self, conn: Key, id: OpId) -> Option<(&mut Op, &mut T)> {
        self.live(id).filter(|(op, _)| op.conn == conn)
    }

    #[inline]
    pub fn remove(&mut self, id: OpId) -> Option<(Op, T)> {
        self.0.remove(Self::key(id))
    }

    /// Drops it where it lies.
    #[inline]
    pub fn discard(&mut self, id: OpId) {
        self.0.discard(Self::key(id));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (OpId, &Op, &T)> {
        self.0.iter().map(|(key, (op, state))| (OpId(key.bits() | Self::BITS), op, state))
    }

    /// Counts them all, and describes as many as the census has room for.
    pub fn census(&mut self, census: &mut Census, describe: impl Fn(&Op, &T) -> Request) {
        if self.0.is_empty() {
            return self.1 = Timeline::default();
        }
        self.1.mark(self.next_id().serial() as u32, census.now);
        census.total += self.count();
        for (id, op, state) in self.iter().take(census.room.min(self.count())) {
            let since = self.1.first_seen(id.serial() as u32).unwrap_or(census.now);
            census.list(op.conn, since, describe(op, state));
        }
    }

    /// The live ones that belong to a connection, oldest first.
    pub fn of(&self, conn: Key) -> Vec<OpId> {
        let ours = self.ops().filter(|(_, op)| op.conn == conn && !op.aborted);
        let (mut ids, next): (Vec<_>, _) = (ours.map(|it| it.0).collect(), self.next_id().serial());
        ids.sort_unstable_by_key(|id| id.serial().wrapping_sub(next) as u32);
        ids
    }

    pub fn ops(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.iter().map(|(id, op, _)| (id, op))
    }
}
