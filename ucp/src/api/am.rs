//! Active messages.

use std::{borrow::Cow, fmt};

use super::{Endpoint, Fits, Handle, Local, Mode, RecvBuf, Request, SendBuf, slots::Kind};
use crate::raw::{self, EndpointId, Label, MessageId};

/// Selects the handler of an active message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AmId(pub u16);

/// How an active message is sent. An [`AmId`] converts to the default way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Am {
    id: AmId,
    reply: bool,
    rendezvous: Option<bool>,
}

impl Am {
    /// The longest header, in bytes.
    pub const MAX_HEADER: usize = raw::MAX_AM_HEADER;

    /// For the handler `id`, with the protocol chosen by size.
    pub const fn new(id: AmId) -> Self {
        Self { id, reply: false, rendezvous: None }
    }

    /// Gives the receiver an endpoint to [reply](AmMessage::reply) on.
    pub const fn with_reply(self) -> Self {
        Self { reply: true, ..self }
    }

    /// Sends the payload along, at any size.
    pub const fn eager(self) -> Self {
        Self { rendezvous: Some(false), ..self }
    }

    /// Leaves the payload here until the receiver asks for it.
    pub const fn rendezvous(self) -> Self {
        Self { rendezvous: Some(true), ..self }
    }
}

impl From<AmId> for Am {
    #[inline]
    fn from(id: AmId) -> Self {
        Self::new(id)
    }
}

impl<M: Mode> Endpoint<M> {
    /// Sends a header, which is copied now, and a payload to the peer's handler. Those of one
    /// endpoint are handled in the order sent. Its end frees the buffer.
    ///
    /// ```
    /// # use ucp::{Am, AmId, Context, Tag, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let peer = worker.connect(&worker.address()?)?;
    /// const SHOUT: AmId = AmId(1);
    /// worker.on_am(SHOUT, |_, message| {
    ///     if let (Some(client), Some(text)) = (message.reply(), message.data()) {
    ///         drop(client.tag_send(Tag(0), text.to_ascii_uppercase()));
    ///     }
    /// });
    /// worker.wait(peer.am_send(Am::new(SHOUT).with_reply(), &[], "hello")).result?;
    /// assert_eq!(worker.wait(worker.tag_recv(Tag(0), vec![0; 5])).buf, b"HELLO");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    #[inline(always)]
    pub fn am_send<B: SendBuf + Fits<M>>(
        &self,
        how: impl Into<Am>,
        header: &[u8],
        buf: B,
    ) -> Request<(), B, M> {
        let Am { id, reply, rendezvous } = how.into();
        self.send(Label::am(id.0, reply, rendezvous), header.into(), buf)
    }
}

/// An active message, lent to its handler until it is [kept](Self::keep).
///
/// A short payload is [here](Self::data), and a long one still at the sender. Either can be
/// [received](Self::receive). Dropping the message discards it, and its send ends as usual.
pub struct AmMessage<'a, M: Mode = Local> {
    handle: Cow<'a, Handle<M>>,
    id: AmId,
    header: Cow<'a, [u8]>,
    data: Cow<'a, [u8]>,
    len: usize,
    remote: Option<MessageId>,
    reply: Option<EndpointId>,
}

impl<'a, M: Mode> AmMessage<'a, M> {
    #[inline(always)]
    pub(super) fn new(handle: &'a Handle<M>, message: &'a raw::AmMessage) -> Self {
        let raw::AmMessage { id, len, rendezvous: remote, reply, .. } = *message;
        let (handle, header, data) =
            (Cow::Borrowed(handle), message.header().into(), message.data().into());
        Self { handle, id: AmId(id), header, data, len, remote, reply }
    }

    /// The id that it was sent with.
    pub fn id(&self) -> AmId {
        self.id
    }

    /// The header.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// The length of the payload, wherever that is. It is the peer's word: bound it before
    /// allocating that much.
    pub fn data_len(&self) -> usize {
        self.len
    }

    /// The payload, or `None` if it is still at the sender.
    pub fn data(&self) -> Option<&[u8]> {
        self.remote.is_none().then_some(&self.data)
    }

    /// An endpoint to the sender, if that sent it [`with_reply`](Am::with_reply).
    pub fn reply(&self) -> Option<Endpoint<M>> {
        self.reply.map(|id| self.handle.endpoint(&mut self.handle.state(), id, false))
    }

    /// Copies what is here, so that the message can outlive its handler.
    pub fn keep(mut self) -> AmMessage<'static, M> {
        AmMessage {
            handle: Cow::Owned(Handle::clone(&self.handle)),
            id: self.id,
            header: std::mem::take(&mut self.header).into_owned().into(),
            data: std::mem::take(&mut self.data).into_owned().into(),
            len: self.len,
            remote: self.remote.take(),
            reply: self.reply,
        }
    }

    /// Copies or fetches the payload into `buf`, and yields its length. One that is too long fills
    /// the buffer, and fails with [`Truncated`](crate::Status::Truncated).
    pub fn receive<B: RecvBuf + Fits<M>>(mut self, buf: B) -> Request<usize, B, M> {
        let Some(id) = self.remote else { return self.handle.deliver(&self.data, buf) };
        self.handle.receive(
            Kind::Other,
            buf,
            |_, len| len,
            |raw, target, ticket| {
                self.remote = None;
                raw.receive(id, target, ticket)
            },
        )
    }
}

impl<M: Mode> Drop for AmMessage<'_, M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(id) = self.remote {
            self.handle.discard(id);
        }
    }
}

impl<M: Mode> fmt::Debug for AmMessage<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("AmMessage");
        out.field("id", &self.id).field("data_len", &self.len).finish_non_exhaustive()
    }
}
