//! Calls: a request, and the one answer that ends it.
//!
//! ```text
//! call:   id = method  | header: number u64       | payload: the argument
//! answer: id = outcome | header: number u64, text | payload: the reply
//! ```
//!
//! A worker never gives two calls the same number, so a late answer finds nothing and is dropped.
//! Every call is answered once, unless its endpoint ends first, which ends the call too.

mod callee;
mod caller;
mod payload;
#[cfg(test)]
mod tests;

pub use callee::Call;
pub(super) use callee::{Callers, Methods};
pub(super) use caller::Calls;
pub use caller::Reply;
pub use payload::Payload;
pub(super) use payload::Spares;
use ucs::{Error, Result, Status};

use super::{Handle, Mode, slots::Kind};
use crate::raw::{self, EndpointId, MessageId};

/// The longest text of a failure, in bytes.
const MAX_TEXT: usize = 1024;

/// Selects the handler of a call. Methods have numbers of their own, apart from active messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Method {
    id: u16,
    limit: usize,
}

impl Method {
    /// The method `id`, whose argument and reply may each have 64 MiB.
    pub const fn new(id: u16) -> Self {
        Self { id, limit: 64 << 20 }
    }

    /// The same method with another limit. A server refuses a longer argument, and a caller a
    /// longer reply, without fetching it.
    pub const fn with_limit(self, bytes: usize) -> Self {
        Self { limit: bytes, ..self }
    }
}

/// How a server has ended a call.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Outcome(u16);

impl Outcome {
    const REPLIED: Self = Self(0);
    const FAILED: Self = Self(1);
    const DROPPED: Self = Self(2);
    const PANICKED: Self = Self(3);
    const NO_HANDLER: Self = Self(4);
    const TOO_LONG: Self = Self(5);
    const OVERLOADED: Self = Self(6);

    /// What a caller makes of any but a reply. `text` is the peer's.
    #[cold]
    fn error(self, method: Method, text: &[u8]) -> Error {
        let mut shown = String::new();
        for letter in String::from_utf8_lossy(&text[..text.len().min(MAX_TEXT)]).chars() {
            match letter {
                '"' | '\'' | '\\' => shown.push(letter),
                _ => shown.extend(letter.escape_debug()),
            }
        }
        let (status, what, remedy) = match self {
            Self::FAILED => return Error::new(Status::Rejected, shown),
            Self::DROPPED => (Status::Canceled, "has not answered a call of", None),
            Self::PANICKED => (Status::Panicked, "has panicked in a call of", None),
            Self::NO_HANDLER => (
                Status::Unsupported,
                "has no handler for",
                Some("set one with `on_call` before the server runs"),
            ),
            Self::TOO_LONG => (
                Status::ExceedsLimit,
                "refuses so long an argument to",
                Some("raise the server's limit with `Method::with_limit`"),
            ),
            Self::OVERLOADED => (
                Status::ExceedsLimit,
                "holds too many of this endpoint's calls to take one of",
                Some("make fewer at a time, or raise the server's UCX_MAX_UNEXPECTED"),
            ),
            _ => (Status::Protocol, "has given an unknown answer to", None),
        };
        let colon = if shown.is_empty() { "" } else { ": " };
        let error =
            Error::new(status, format!("the server {what} method {}{colon}{shown}", method.id));
        remedy.into_iter().fold(error, Error::with_remedy)
    }
}

impl<M: Mode> Handle<M> {
    /// The endpoint, the number and the text of a call or an answer. Without them its sender is
    /// cut off.
    fn unpack_call<'a>(&self, message: &'a raw::AmMessage) -> Option<(EndpointId, u64, &'a [u8])> {
        let endpoint = message.reply.expect("the engine drops those that have none");
        let Some((number, text)) = message.header().split_first_chunk() else {
            self.drop_payload(message);
            let error =
                Error::new(Status::Protocol, "the peer sent a call or an answer with no number");
            self.state().raw.iter().for_each(|raw| raw.cut_off(endpoint, &error));
            return None;
        };
        Some((endpoint, u64::from_le_bytes(*number), text))
    }

    fn drop_payload(&self, message: &raw::AmMessage) {
        message.rendezvous.into_iter().for_each(|id| self.discard(id));
    }

    /// Brings a payload that is still at `peer`.
    fn fetch(
        &self,
        (peer, id): (EndpointId, MessageId),
        len: usize,
        next: impl FnOnce(&Self, Result<Payload>) + 'static,
    ) {
        let post = |raw: &raw::Worker, target, ticket| raw.receive(id, target, ticket);
        let (handle, room) = (self.clone(), self.0.spares.room(peer, len));
        self.receive(Kind::Other, room, |_, _| (), post).then(move |done| {
            next(&handle, done.result.map(|()| handle.0.spares.filled(peer, done.buf)));
        });
    }
}
