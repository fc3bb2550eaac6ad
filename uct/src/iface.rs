//! The contract between a transport and its user.

use std::{ops::RangeInclusive, os::fd::BorrowedFd, time::Duration};

use ucs::{Error, Result, Span, SpanMut, Status};

use crate::{Armed, Atomic, Attachment, IfaceAttr, LocalKey, Posted, Refused, Remote};

/// Who a worker is. It is part of the worker's address, and new for every worker.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    /// Names the worker in public. It is a hash of the secret, so only those who hold that can
    /// claim it.
    pub id: u64,
    /// What a peer must show to connect.
    pub secret: [u8; 16],
}

impl Identity {
    /// A new identity.
    pub fn random() -> Result<Self> {
        ucs::random().map(Self::of)
    }

    /// The identity that has this secret.
    pub fn of(secret: [u8; 16]) -> Self {
        let hash = ring::digest::digest(&ring::digest::SHA256, &secret);
        let id = hash.as_ref().first_chunk().expect("it has 32 bytes");
        Self { id: u64::from_le_bytes(*id), secret }
    }

    /// Shows that whoever says `statement` holds the secret, and does not give that away.
    pub fn proof(&self, statement: &[&[u8]]) -> u64 {
        crate::host::digest(self.secret, statement)
    }
}

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "worker {:016x}", self.id)
    }
}

/// An interface of the same transport at another worker, or at this one.
#[derive(Clone, Copy, Debug)]
pub struct Peer<'a> {
    /// The worker.
    pub identity: &'a Identity,
    /// What its [`Iface::address`] returned. Untrusted.
    pub address: &'a [u8],
    /// Its host and process in words, for error messages.
    pub name: &'a str,
}

/// An endpoint of one interface. Ids are small, like indices, and reused only after `close`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EpId(pub u32);

/// The caller's name for an operation in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// Something that happened on an interface, other than a message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// An endpoint from [`Iface::connect`] can send now.
    Connected(EpId),
    /// A peer that knows this worker's identity has connected. The endpoint can send at once, and
    /// this event comes before its first message.
    Accepted(EpId),
    /// The endpoint could not connect, or its peer closed it or died. This comes once, after
    /// every message that reached this host. The endpoint must still be closed.
    ///
    /// The status says whether another call is worthwhile:
    ///
    /// | Status | Meaning |
    /// |---|---|
    /// | `Unreachable` | The peer's host says that the worker is not there, or another answers |
    /// | `TimedOut` | The host has been silent for the endpoint's [patience](Iface::set_patience), or for the transport's own limit |
    /// | `NoDevice` | Our own link, port, address or device is gone |
    /// | `Protocol`, `RemoteAccess` | One side has broken the rules |
    /// | Any other | This endpoint has broken, and the path may be fine |
    Failed(EpId, Error),
    /// The operation has ended, and the transport has let go of its buffer. An atomic gives the
    /// word's earlier value, anything else 0.
    Completed(Token, Result<u64>),
}

/// Whether a [`Sink`] wants more messages in this call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Go on.
    More,
    /// A hint to leave the rest for the next call, when the user may have posted buffers for it.
    Enough,
}

/// Takes what an interface delivers. It cannot call the interface back.
pub trait Sink {
    /// A whole message. For `am_short` and `am_zcopy`, `data` starts with the header.
    fn am(&mut self, ep: EpId, id: u8, data: Span<'_>) -> Flow;
    /// Anything else.
    fn event(&mut self, event: Event);
}

/// One worker's use of one device.
///
/// **Endpoints** are two-way. Messages on one arrive exactly once and in order, or it fails.
///
/// **Calls** come from one thread at a time, which may be the async thread, and never block. An
/// operation that is accepted needs nothing further but `progress` and `control`.
///
/// **Tokens** complete exactly once, also when their endpoint fails or is closed, and only when
/// no device or kernel can touch the buffer any more. Dropping the interface stops all access.
///
/// **Remote faults.** A put, get or atomic that the target refuses fails its own token with
/// [`Status::RemoteAccess`]; if it has none, or has completed, it fails the next flush. Where the
/// device allows nothing finer, the endpoint fails instead.
#[allow(unused_variables)]
pub trait Iface: Send {
    /// What it can do. This never changes.
    fn attr(&self) -> &IfaceAttr;

    /// What peers need to reach it: at most 128 bytes, and as few as possible. It follows the
    /// device if that gets another address.
    fn address(&self) -> Vec<u8>;

    /// Where it sits on its network, for people. `None` if it is on none.
    fn attachment(&self) -> Option<Attachment> {
        None
    }

    /// How far away `peer` seems, without any traffic: 0 for the same host or subnet, more for a
    /// worse path. The error says why there is none.
    fn reach(&self, peer: Peer<'_>) -> Result<u8>;

    /// Starts to connect; [`Event::Connected`] or [`Event::Failed`] follows. Until then sends are
    /// refused as [`Refused::Full`]. On an interface without messages only this side gets an
    /// endpoint.
    fn connect(&mut self, peer: Peer<'_>) -> Result<EpId> {
        Err(Error::new(Status::Unsupported, "this transport connects only endpoint to endpoint"))
    }

    /// Makes an unconnected endpoint, and its address of at most 64 bytes.
    fn create_ep(&mut self) -> Result<(EpId, Vec<u8>)> {
        Err(Error::new(Status::Unsupported, "this transport connects only to interfaces"))
    }

    /// The same for a further lane to a peer. It will carry only parts of long transfers, so
    /// short queues may serve.
    fn create_rail(&mut self) -> Result<(EpId, Vec<u8>)> {
        self.create_ep()
    }

    /// Joins `ep` to the peer's endpoint at `address`. It receives from now on, and may send
    /// once the peer has made the same call. No event reports success.
    fn connect_ep(&mut self, ep: EpId, peer: Peer<'_>, address: &[u8]) -> Result<()> {
        Err(Error::new(Status::Unsupported, "this transport connects only to interfaces"))
    }

    /// Ends an endpoint at once. What was not flushed may be lost, and unfinished tokens fail.
    /// Nothing more is reported for `ep`. With `CONNECT_TO_IFACE`, the peer's end fails.
    fn close(&mut self, ep: EpId);

    /// Like `close`. It completes once nothing of `ep` can take effect any more, and gives
    /// [`writes_in_doubt`](Self::writes_in_doubt) as closely as the device has told by then.
    fn sever(&mut self, ep: EpId, token: Token) -> Posted {
        self.close(ep);
        Posted::Done(0)
    }

    /// Whether what passes on `ep` is encrypted.
    fn is_encrypted(&self, ep: EpId) -> bool {
        false
    }

    /// How many of the latest `put_short`, `put_bcopy` and tokenless `atomic` calls that `ep` has
    /// accepted may not have taken effect. All before them have.
    fn writes_in_doubt(&self, ep: EpId) -> usize {
        0
    }

    /// Says that the user has another path to the peer. From now on `ep` fails as soon as our own
    /// link is down, or once the peer's host has left a connect or data unanswered for `patience`.
    /// A process that is only slow or stopped costs no patience where its host answers for it.
    ///
    /// An RC queue pair takes its timeouts when it connects, so call this before `connect_ep`.
    fn set_patience(&mut self, ep: EpId, patience: Duration) {}

    /// Sends `header`, in little-endian order, and a copy of `payload`.
    fn am_short(
        &mut self,
        ep: EpId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> Result<(), Refused> {
        Err(Refused::Invalid)
    }

    /// Sends a message that `pack` writes in place, and returns its length. The transport picks
    /// the length within `len`, as long as it has room for; `pack` must fill all of it.
    fn am_bcopy(
        &mut self,
        ep: EpId,
        id: u8,
        len: RangeInclusive<usize>,
        pack: &mut dyn FnMut(SpanMut<'_>),
    ) -> Result<usize, Refused> {
        Err(Refused::Invalid)
    }

    /// Sends a copy of `header`, and `payload` from where it lies. Completion frees the buffer.
    fn am_zcopy(
        &mut self,
        ep: EpId,
        id: u8,
        header: &[u8],
        payload: Span<'static>,
        key: LocalKey,
        token: Token,
    ) -> Result<Posted, Refused> {
        Err(Refused::Invalid)
    }

    /// Writes a copy of a few bytes.
    fn put_short(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        Err(Refused::Invalid)
    }

    /// Writes a copy of `data`.
    fn put_bcopy(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
        Err(Refused::Invalid)
    }

    /// Writes `data` from where it lies. Completion frees the buffer; only a flush proves arrival.
    fn put_zcopy(
        &mut self,
        ep: EpId,
        data: Span<'static>,
        key: LocalKey,
        to: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        Err(Refused::Invalid)
    }

    /// Writes `data` within the call, with a key from [`Md::guard`](crate::Md::guard). After false
    /// any part of it may have been written, and the caller must find another way.
    fn put_guarded(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> bool {
        false
    }

    /// Fills `into` within the call, with a key from [`Md::guard`](crate::Md::guard). After false
    /// any part of it may have been filled, and the caller must find another way.
    fn get_guarded(&mut self, ep: EpId, into: SpanMut<'_>, from: Remote<'_>) -> bool {
        false
    }

    /// Reads into memory that need not be registered.
    fn get_bcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        Err(Refused::Invalid)
    }

    /// Reads straight into `into`.
    fn get_zcopy(
        &mut self,
        ep: EpId,
        into: SpanMut<'static>,
        key: LocalKey,
        from: Remote<'_>,
        token: Token,
    ) -> Result<Posted, Refused> {
        Err(Refused::Invalid)
    }

    /// Runs an atomic. Without a token nothing is fetched, and the result is `Done(0)`.
    fn atomic(
        &mut self,
        ep: EpId,
        atomic: Atomic,
        at: Remote<'_>,
        token: Option<Token>,
    ) -> Result<Posted, Refused> {
        Err(Refused::Invalid)
    }

    /// Makes the puts, gets, atomics and messages that follow on `ep` take effect after every
    /// earlier put, get and atomic on it. The caller waits for nothing.
    fn fence(&mut self, ep: EpId) -> Result<(), Refused> {
        Err(Refused::Invalid)
    }

    /// Completes when every earlier put, get and atomic has taken effect, and every earlier
    /// message would be delivered even if this process died. For messages it waits only for the
    /// peer's host, where a kernel or device can answer for a stopped process.
    fn flush(&mut self, ep: EpId, token: Token) -> Result<Posted, Refused>;

    /// Prepares for the end of the process. True if every operation that has completed would take
    /// effect even if that came now; until then the caller makes progress, and asks again.
    ///
    /// With `is_urgent` it has waited long for a peer, and an endpoint may fail if that is the price
    /// of leaving the rest to the kernel.
    fn prepare_exit(&mut self, is_urgent: bool) -> bool {
        true
    }

    /// Lets the operations that follow on `ep` wait for `uncork`, which comes before any other call
    /// but a send, a put or a get. Outside such a pair, each operation leaves at once if it can.
    fn cork(&mut self, ep: EpId) {}

    /// Sends what `cork` held.
    fn uncork(&mut self, ep: EpId) {}

    /// Moves a bounded amount of data, and returns how many things it did. With nothing to do it
    /// must be cheap, however many idle endpoints there are.
    fn progress(&mut self, sink: &mut dyn Sink) -> usize;

    /// Like `progress`, but it looks everywhere and skips nothing: 0 means that nothing which has
    /// reached this host is undelivered. A transport whose `progress` paces itself overrides it.
    fn drain(&mut self, sink: &mut dyn Sink) -> usize {
        self.progress(sink)
    }

    /// Readable when [`control`](Self::control) has work. Data must not make it readable.
    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Serves connects, accepts, handshakes, hang-ups, timers and device events, until the control
    /// descriptor is no longer readable. It may deliver anything that `progress` does.
    fn control(&mut self, sink: &mut dyn Sink) {}

    /// The descriptor that [`arm`](Self::arm) is about.
    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Clears old events and asks for the next: an arrival, a completion, or room on an endpoint
    /// that refused an operation or holds unsent bytes.
    ///
    /// With `exact`, the caller will sleep without limit, and no wakeup may be lost from this
    /// call on. Otherwise it arms again some milliseconds later, which may make up for one.
    fn arm(&mut self, exact: bool) -> Armed;

    /// How many packets it has had to send again.
    fn retransmits(&self) -> u64 {
        0
    }
}

/// The error of a token whose endpoint was closed.
pub(crate) fn closed() -> Error {
    Error::new(Status::Canceled, "the endpoint was closed")
}

/// The remaining puts and gets of an interface whose `put_short` and `get_bcopy` take any size.
macro_rules! copies_serve_for_zcopy {
    () => {
        fn put_bcopy(&mut self, ep: EpId, data: Span<'_>, to: Remote<'_>) -> Result<(), Refused> {
            self.put_short(ep, data, to)
        }

        fn put_zcopy(
            &mut self,
            ep: EpId,
            data: Span<'static>,
            _: LocalKey,
            to: Remote<'_>,
            _: Token,
        ) -> Result<Posted, Refused> {
            self.put_short(ep, data, to).map(|()| Posted::Done(0))
        }

        fn get_zcopy(
            &mut self,
            ep: EpId,
            into: SpanMut<'static>,
            _: LocalKey,
            from: Remote<'_>,
            token: Token,
        ) -> Result<Posted, Refused> {
            self.get_bcopy(ep, into, from, token)
        }
    };
}
pub(crate) use copies_serve_for_zcopy;
