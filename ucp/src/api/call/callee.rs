//! The side that answers calls.
//!
//! A call counts against its endpoint from its arrival until its answer has left, and so does its
//! reply. So one client can neither fill the server's memory nor hold up another.

use std::{
    collections::VecDeque,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use foldhash::HashMap;
use ucs::Error;

use super::{MAX_TEXT, Method, Outcome, Payload};
use crate::{
    Endpoint, Fits, Handle, Local, Mode, SendBuf, Worker,
    api::{handle::State, slots::Kind},
    raw::{self, EndpointId, Label, MessageId},
};

/// The memory that a call takes beside its argument.
const RECORD: usize = 256;
/// An endpoint's long arguments may fill one in this many parts of `UCX_MAX_UNEXPECTED`, and so may
/// its replies.
const SHARE: usize = 4;

/// A call that has arrived, with all of its argument. It can move to another task, and be answered
/// at any later time. Dropping it fails the caller with [`Canceled`](crate::Status::Canceled).
pub struct Call<M: Mode = Local> {
    argument: Payload,
    debt: Debt<M>,
}

/// What is known of a call from its arrival on.
#[derive(Clone, Copy)]
struct Entry {
    endpoint: EndpointId,
    number: u64,
    method: u16,
    /// What it adds to the account's fields of these names.
    short: usize,
    long: usize,
    replies: usize,
}

/// The duty to answer. Dropping it settles the account, and tells the caller if nothing else has.
struct Debt<M: Mode> {
    entry: Entry,
    is_paid: bool,
    caller: Endpoint<M>,
}

/// The bytes that one endpoint's calls take.
#[derive(Default)]
pub(super) struct Account {
    /// Records, and arguments that came along. Past its limit, calls are refused.
    short: usize,
    /// Arguments that have been asked for. Past its limit, others stay at the caller.
    long: usize,
    waiting: VecDeque<(Entry, MessageId)>,
    /// Replies that have not left. Past its limit, no call reaches its handler.
    replies: usize,
    arrived: VecDeque<(Entry, Payload)>,
}

#[derive(Default)]
pub(in crate::api) struct Callers {
    pub(super) accounts: HashMap<EndpointId, Account>,
    /// Accounts that may have room for a waiting call.
    due: Vec<EndpointId>,
}

type Handler<M> = Box<dyn FnMut(Call<M>)>;

/// The handlers, each with its limit.
pub(in crate::api) struct Methods<M: Mode>(HashMap<u16, (usize, Handler<M>)>);

impl<M: Mode> Default for Methods<M> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<M: Mode> Worker<M> {
    /// Sets the handler for [calls](Endpoint::call) of `method`, in place of any earlier one. A
    /// call that comes before its handler fails, so set them all before the worker runs.
    ///
    /// The handler runs inside [`progress`](Self::progress), so it should hand slow work to a task.
    /// A short call may overtake a long one. A panic is logged, and fails only that call.
    ///
    /// ```
    /// # use ucp::{Context, Method, Worker};
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// const SHOUT: Method = Method::new(1);
    ///
    /// let mut worker = Worker::shared(&Context::from_env()?)?;
    /// worker.on_call(SHOUT, |call| {
    ///     tokio::spawn(async move {
    ///         let loud = call.argument().to_ascii_uppercase();
    ///         call.reply(loud);
    ///     });
    /// });
    /// let server = worker.serve("127.0.0.1:0")?;
    /// tokio::spawn(worker.run());
    ///
    /// let peer = worker.dial(server.address())?;
    /// assert_eq!(peer.call(SHOUT, "hello").await?, b"HELLO");
    /// # Ok(()) }
    /// ```
    pub fn on_call(&mut self, method: Method, handler: impl FnMut(Call<M>) + Fits<M> + 'static) {
        self.assert_outside_handlers();
        let entry = (method.limit, Box::new(handler) as Handler<M>);
        let _earlier = M::lock(&self.0.dispatcher).methods.0.insert(method.id, entry);
    }
}

impl<M: Mode> Methods<M> {
    #[inline(never)]
    pub fn on_call(&mut self, handle: &Handle<M>, message: &raw::AmMessage) {
        let Some((endpoint, number, _)) = handle.unpack_call(message) else { return };
        let (method, len, short) = (message.id, message.len, RECORD + message.data().len());
        let (entry, mut state) =
            (Entry { endpoint, number, method, short, long: 0, replies: 0 }, handle.state());
        let account = state.callers.accounts.entry(endpoint).or_default();
        let is_full = account.short > handle.context().settings().max_unexpected.0;
        account.short += short;
        let (outcome, text) = match (self.0.get(&method), message.rendezvous) {
            (None, _) => (Outcome::NO_HANDLER, String::new()),
            (Some((limit, _)), _) if len > *limit => {
                (Outcome::TOO_LONG, format!("{len} bytes are over its limit of {limit}"))
            }
            _ if is_full => (Outcome::OVERLOADED, String::new()),
            (_, None) if account.replies > handle.share() || !account.arrived.is_empty() => {
                return account.arrived.push_back((entry, message.data().into()));
            }
            (_, None) => {
                let debt = handle.debt(&mut state, entry);
                drop(state);
                return self.run(Call { argument: message.data().into(), debt });
            }
            (_, Some(id)) => {
                account.waiting.push_back((Entry { long: len, ..entry }, id));
                drop(state);
                return handle.fetch_waiting(endpoint);
            }
        };
        let debt = handle.debt(&mut state, entry);
        drop(state);
        handle.drop_payload(message);
        debt.refuse(outcome, &text);
    }

    /// Takes the steps that have come due outside the dispatcher.
    pub fn go_on(&mut self, handle: &Handle<M>) {
        let due = std::mem::take(&mut handle.state().callers.due);
        for endpoint in due {
            handle.fetch_waiting(endpoint);
            while let Some(call) = handle.next_arrived(endpoint) {
                self.run(call);
            }
        }
    }

    fn run(&mut self, call: Call<M>) {
        let id = call.debt.entry.method;
        let (_, handler) = self.0.get_mut(&id).expect("no handler is ever removed");
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| handler(call))) {
            ucs::log!(
                Error,
                "{}",
                Error::panicked(format_args!("the handler of method {id}"), panic)
            );
        }
    }
}

impl<M: Mode> Handle<M> {
    fn debt(&self, state: &mut State, entry: Entry) -> Debt<M> {
        Debt { entry, is_paid: false, caller: self.endpoint(state, entry.endpoint, false) }
    }

    fn share(&self) -> usize {
        self.context().settings().max_unexpected.0 / SHARE
    }

    /// An endpoint's oldest call that is here in full, if its account has room for a reply.
    fn next_arrived(&self, endpoint: EndpointId) -> Option<Call<M>> {
        let mut state = self.state();
        let Account { replies, arrived, .. } = state.callers.accounts.get_mut(&endpoint)?;
        let (entry, argument) = arrived.pop_front_if(|_| *replies <= self.share())?;
        Some(Call { argument, debt: self.debt(&mut state, entry) })
    }

    /// Asks for the long arguments for which an endpoint's account has room, and for at least one.
    fn fetch_waiting(&self, endpoint: EndpointId) {
        let share = self.share();
        loop {
            let mut state = self.state();
            let Some(Account { long, waiting, .. }) = state.callers.accounts.get_mut(&endpoint)
            else {
                return;
            };
            let fits =
                |(it, _): &mut (Entry, _)| *long == 0 || long.saturating_add(it.long) <= share;
            let Some((entry, id)) = waiting.pop_front_if(fits) else { return };
            *long += entry.long;
            drop(state);
            self.fetch((endpoint, id), entry.long, move |handle, result| {
                let mut state = handle.state();
                match result
                    .and_then(|argument| state.raw().map(|raw| (raw.remind_now(), argument)))
                {
                    Ok(((), argument)) => {
                        let Callers { accounts, due } = &mut state.callers;
                        let account = accounts.get_mut(&endpoint).expect("it holds this call");
                        account.arrived.push_back((entry, argument));
                        due.push(endpoint);
                    }
                    Err(error) => {
                        let debt = handle.debt(&mut state, entry);
                        drop(state);
                        debt.refuse(Outcome::DROPPED, error.cause());
                    }
                }
            });
        }
    }
}

impl<M: Mode> Call<M> {
    /// What the caller has sent.
    pub fn argument(&self) -> &[u8] {
        &self.argument
    }

    /// Takes the argument out, to keep it or send it on. That leaves an empty one.
    pub fn take_argument(&mut self) -> Payload {
        std::mem::take(&mut self.argument)
    }

    /// The endpoint to the caller, which tells one client from another.
    pub fn caller(&self) -> &Endpoint<M> {
        &self.debt.caller
    }

    /// Answers the call. The worker frees `reply` once that has left, or its caller has gone.
    pub fn reply<B: SendBuf + Fits<M> + 'static>(self, reply: B) {
        let (mut debt, label) = (self.debt, Label::answer(Outcome::REPLIED.0));
        let (header, mut len) = (debt.entry.number.to_le_bytes(), 0);
        let (Endpoint { handle, id }, header) = (&debt.caller, header[..].into());
        let send = handle.send(
            Kind::On(*id),
            reply,
            |raw, bytes| raw.send_now(*id, label, header, bytes),
            |raw, source, ticket| {
                len = source.len();
                raw.send(*id, label, header, source, ticket)
            },
        );
        if !send.is_done()
            && let Some(account) = handle.state().callers.accounts.get_mut(id)
        {
            account.replies += len;
            debt.entry.replies = len;
        }
        send.then(move |done| match done.result {
            Ok(()) => debt.settle(),
            Err(error) => debt.refuse(Outcome::DROPPED, error.cause()),
        });
    }

    /// Fails the caller with [`Rejected`](crate::Status::Rejected), whose cause is the first 1,024
    /// bytes of `why`.
    pub fn fail(self, why: impl fmt::Display) {
        self.debt.refuse(Outcome::FAILED, &why.to_string());
    }
}

impl<M: Mode> Debt<M> {
    fn settle(&mut self) {
        self.is_paid = true;
    }

    #[cold]
    fn refuse(mut self, outcome: Outcome, text: &str) {
        self.settle();
        self.tell(outcome, text).then(move |_| drop(self));
    }

    fn tell(&self, outcome: Outcome, text: &str) -> crate::Request<(), Vec<u8>, M> {
        let text = &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT)];
        let header = [&self.entry.number.to_le_bytes()[..], text].concat();
        self.caller.send(Label::answer(outcome.0), header[..].into(), Vec::new())
    }
}

impl<M: Mode> Drop for Debt<M> {
    fn drop(&mut self) {
        if !self.is_paid {
            // Another takes over, until the news has left.
            let heir = Self { entry: self.entry, is_paid: true, caller: self.caller.clone() };
            let is_panic = std::thread::panicking();
            return heir.refuse(if is_panic { Outcome::PANICKED } else { Outcome::DROPPED }, "");
        }
        let (Entry { endpoint, short, long, replies, .. }, mut state) =
            (self.entry, self.caller.handle.state());
        let State { raw: Some(raw), callers: Callers { accounts, due }, .. } = &mut *state else {
            return;
        };
        let account = accounts.get_mut(&endpoint).expect("it holds this call");
        (account.short, account.long) = (account.short - short, account.long - long);
        account.replies -= replies;
        if account.short == 0 {
            accounts.remove(&endpoint);
        } else if (long > 0 && !account.waiting.is_empty())
            || (replies > 0 && !account.arrived.is_empty())
        {
            due.push(endpoint);
            raw.remind_now();
        }
    }
}

impl<M: Mode> fmt::Debug for Call<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Call");
        out.field("method", &self.debt.entry.method).field("caller", self.caller());
        out.field("argument_len", &self.argument.len()).finish_non_exhaustive()
    }
}
