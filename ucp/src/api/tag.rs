//! Tagged messages.

use std::fmt;

use ucs::{Error, Result, Span};

use super::{Endpoint, Fits, Handle, Local, Mode, RecvBuf, Request, SendBuf, slots::Kind};
use crate::raw::{self, Label, MessageId, Posted, SendEnds, Target, Ticket, Want};

/// The label by which a receive chooses a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(pub u64);

/// Which tags a receive takes. A [`Tag`] converts to a match for itself alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagMatch(Want);

impl TagMatch {
    /// Every tag.
    pub const ANY: Self = Self::masked(Tag(0), 0);

    /// The tags that equal `tag` in the bits that `mask` has set.
    #[inline]
    pub const fn masked(tag: Tag, mask: u64) -> Self {
        Self(Want { tag: tag.0 & mask, mask })
    }
}

impl From<Tag> for TagMatch {
    #[inline]
    fn from(tag: Tag) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// What a tagged message was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagInfo {
    /// The sender's tag.
    pub tag: Tag,
    /// The sender's length in bytes.
    pub len: usize,
}

#[inline]
fn tag_info(tag: u64, len: usize) -> TagInfo {
    TagInfo { tag: Tag(tag), len }
}

/// Why [`Endpoint::try_tag_send`] sent nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum TrySendError {
    /// There is no room, or no connection yet. Try again after a progress call.
    Full,
    /// The endpoint has failed, or the message is too long for one frame.
    Failed(Error),
}

impl fmt::Display for TrySendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("the endpoint has no room now; make progress and try again"),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for TrySendError {}

impl<M: Mode> Endpoint<M> {
    /// Sends a message. Those of one endpoint match in the order sent. Its end frees the buffer,
    /// and the message then needs no further call; a long one waits for its receive.
    #[inline(always)]
    pub fn tag_send<B: SendBuf + Fits<M>>(&self, tag: Tag, buf: B) -> Request<(), B, M> {
        self.send(Label::tag(tag.0, SendEnds::WhenFree), Span::EMPTY, buf)
    }

    /// Like [`tag_send`](Self::tag_send), but it ends only once a receive has matched it.
    pub fn tag_send_sync<B: SendBuf + Fits<M>>(&self, tag: Tag, buf: B) -> Request<(), B, M> {
        self.send(Label::tag(tag.0, SendEnds::WhenMatched), Span::EMPTY, buf)
    }

    /// Copies and sends a short message now, or refuses it. It is never held for a batch.
    #[inline]
    pub fn try_tag_send(&self, tag: Tag, data: &[u8]) -> Result<(), TrySendError> {
        let label = Label::tag(tag.0, SendEnds::WhenFree);
        match self
            .handle
            .state()
            .raw()
            .and_then(|raw| raw.try_send(self.id, label, Span::EMPTY, data.into()))
        {
            Ok(true) => Ok(()),
            Ok(false) => Err(TrySendError::Full),
            Err(error) => Err(TrySendError::Failed(error)),
        }
    }
}

#[inline(never)]
fn match_or_post(raw: &raw::Worker, want: Want, target: Target, ticket: Ticket) -> Result<Posted> {
    raw.tag_recv(want, target, ticket)
}

impl<M: Mode> Handle<M> {
    /// Receives the earliest message that `want` takes, from any peer. One that is too long fills
    /// the buffer, and fails with [`Truncated`](crate::Status::Truncated).
    #[inline(always)]
    pub fn tag_recv<B: RecvBuf + Fits<M>>(
        &self,
        want: impl Into<TagMatch>,
        buf: B,
    ) -> Request<TagInfo, B, M> {
        let TagMatch(want) = want.into();
        self.receive(
            Kind::TagRecv,
            buf,
            tag_info,
            #[inline(always)]
            |raw, target, mut ticket| {
                let start = || Some(std::mem::take(&mut ticket));
                if target.whole().is_some_and(|room| raw.tag_post(want, room, start)) {
                    return Ok(Posted::Pending);
                }
                match_or_post(raw, want, target, ticket)
            },
        )
    }

    /// Looks at the message that a receive would get now. This makes no progress.
    pub fn tag_probe(&self, want: impl Into<TagMatch>) -> Option<TagInfo> {
        let TagMatch(want) = want.into();
        let found = self.state().raw.as_ref()?.tag_probe(want, false)?;
        Some(tag_info(found.tag, found.len))
    }

    /// Like [`tag_probe`](Self::tag_probe), but it takes the message, so no receive can match it.
    ///
    /// ```
    /// # use ucp::{Context, Tag, TagMatch, Worker};
    /// # let mut worker = Worker::new(&Context::from_env()?)?;
    /// # let peer = worker.connect(&worker.address()?)?;
    /// # let _sent = peer.tag_send(Tag(7), "of unknown length");
    /// let message = loop {
    ///     worker.progress();
    ///     if let Some(message) = worker.tag_claim(TagMatch::ANY) {
    ///         break message;
    ///     }
    /// };
    /// let room = vec![0; message.info().len];
    /// assert_eq!(worker.wait(message.receive(room)).buf, b"of unknown length");
    /// # Ok::<(), ucp::Error>(())
    /// ```
    pub fn tag_claim(&self, want: impl Into<TagMatch>) -> Option<TagMessage<M>> {
        let TagMatch(want) = want.into();
        let found = self.state().raw.as_ref()?.tag_probe(want, true)?;
        let info = tag_info(found.tag, found.len);
        Some(TagMessage { handle: self.clone(), id: found.claimed, info })
    }
}

/// A message that [`Handle::tag_claim`] took. Dropping it discards it, and its send ends as usual.
#[derive(Debug)]
pub struct TagMessage<M: Mode = Local> {
    handle: Handle<M>,
    id: Option<MessageId>,
    info: TagInfo,
}

impl<M: Mode> TagMessage<M> {
    /// Its tag and length.
    pub fn info(&self) -> TagInfo {
        self.info
    }

    /// Receives it, as [`Handle::tag_recv`] would.
    pub fn receive<B: RecvBuf + Fits<M>>(mut self, buf: B) -> Request<TagInfo, B, M> {
        self.handle.receive(Kind::Other, buf, tag_info, |raw, target, ticket| {
            raw.receive(self.id.take().expect("it was claimed"), target, ticket)
        })
    }
}

impl<M: Mode> Drop for TagMessage<M> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.handle.discard(id);
        }
    }
}
