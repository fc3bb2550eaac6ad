//! What a process tells `rucx status`. The answer travels as JSON, and its names are those that
//! `rucx status --json` shows.

mod census;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use census::{Census, Timeline};

/// It rises when an older `rucx status` would misread an answer, or a newer one an older answer.
pub const VERSION: u32 = 2;

/// A word that is written in hexadecimal, since many readers of JSON round long numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Hex(pub u64);

impl fmt::Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl From<Hex> for String {
    fn from(word: Hex) -> Self {
        word.to_string()
    }
}

impl TryFrom<String> for Hex {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(text.trim_start_matches("0x"), 16).map(Self)
    }
}

macro_rules! records {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        $item
    )*};
}

macro_rules! choices {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        $item
    )*};
}

records! {
    /// A whole answer.
    pub struct Answer {
        /// The process's id in its own namespace.
        pub pid: u32,
        /// Its host's name.
        pub host: String,
        /// The version of rucx in it.
        pub rucx: String,
        /// Its workers, oldest first.
        pub workers: Vec<Worker>,
    }

    /// One worker. Its lists may be cut short, and its totals are not.
    pub struct Worker {
        /// The random number by which its peers know it.
        pub id: Hex,
        /// What the program calls it.
        pub name: Option<String>,
        /// The bits of a tag that name its sender, if the program has said so.
        pub tag_sender_mask: Option<Hex>,
        /// What its owner does.
        pub owner: Owner,
        /// Why it has failed as a whole.
        pub failure: Option<String>,
        /// For how long the owner has made no progress call, at least.
        pub seconds_without_progress: f64,
        /// Its interfaces, as `transport/device`.
        pub resources: Vec<String>,
        /// What it holds now.
        pub totals: Totals,
        /// What it has done since it was made.
        pub counters: Counters,
        /// Its connections, those that matter to the other lists first.
        pub peers: Vec<Peer>,
        /// Its unfinished requests.
        pub requests: Vec<Request>,
        /// The oldest messages that nobody has asked for.
        pub unmatched: Vec<Unmatched>,
        /// The last things that have befallen its connections, oldest first.
        pub history: Vec<Incident>,
    }

    /// What a worker holds now.
    pub struct Totals {
        /// Connections that are up or being made.
        pub peers: u64,
        /// Unfinished requests. Short sends that wait together count as one.
        pub requests: u64,
        /// There are more posted receives than were counted among those.
        pub has_more_requests: bool,
        /// Messages that nobody has asked for.
        pub unmatched: u64,
        /// The bytes that count against the budget.
        pub unmatched_bytes: u64,
        /// `UCX_MAX_UNEXPECTED`.
        pub budget_bytes: u64,
        /// Completions, messages and failures that wait for a progress call.
        pub events: u64,
    }

    /// What a worker has done.
    pub struct Counters {
        /// With all peers, past and present.
        #[serde(flatten)]
        pub traffic: Traffic,
        /// Connections that have come about.
        pub connections_made: u64,
        /// Those that have not.
        pub connections_failed: u64,
        /// Connections that ended without the peer's goodbye.
        pub peers_lost: u64,
        /// Times that a connection took new lanes, by choice or after a failure.
        pub lane_moves: u64,
        /// Packets that its interfaces have sent again.
        pub retransmits: u64,
    }

    /// Tagged and active messages, and their bytes together with those of streams.
    pub struct Traffic {
        /// Messages that have started to leave.
        pub messages_sent: u64,
        /// Their bytes.
        pub bytes_sent: u64,
        /// Messages that have started to arrive.
        pub messages_received: u64,
        /// Their bytes.
        pub bytes_received: u64,
    }

    /// Another worker, as its address names it.
    pub struct PeerName {
        /// Its [`Worker::id`].
        pub worker: Hex,
        /// Its host.
        pub host: String,
        /// Its process, in that process's own namespace.
        pub pid: u32,
    }

    /// One connection.
    pub struct Peer {
        /// Where it leads.
        #[serde(flatten)]
        pub name: PeerName,
        /// Where it stands.
        pub state: PeerState,
        /// Its lanes, or those being tried.
        pub lanes: Vec<Lane>,
        /// The bytes that may still be sent to the peer.
        pub credit: i64,
        /// The bytes that the peer may still send.
        pub peer_credit: i64,
        /// The peer's bytes that nobody has asked for.
        pub unmatched_bytes: u64,
        /// Unfinished operations with it, whether they are listed or not.
        pub operations: u64,
        /// What it has carried.
        #[serde(flatten)]
        pub traffic: Traffic,
    }

    /// One lane.
    pub struct Lane {
        /// Our interface, as `transport/device`.
        pub resource: String,
        /// The peer's device.
        pub peer_device: String,
        /// What it is used for.
        pub roles: Vec<String>,
        /// Whether it is encrypted.
        pub encrypted: bool,
    }

    /// An unfinished request.
    pub struct Request {
        /// What it is.
        pub kind: Kind,
        /// What it waits for.
        pub waits_for: WaitsFor,
        /// Its tag.
        pub tag: Option<Hex>,
        /// The bits of the tag that a receive or a probe cares about.
        pub mask: Option<Hex>,
        /// The id of an active message.
        pub am_id: Option<u16>,
        /// The length of its payload, or of its buffer.
        pub bytes: Option<u64>,
        /// Further short sends that wait together with it.
        pub followers: u64,
        /// The other side, unless any may be.
        pub peer: Option<PeerName>,
        /// How long it has waited, at least.
        pub seconds: f64,
    }

    /// A message that nobody has asked for.
    pub struct Unmatched {
        /// The tag of a tagged one.
        pub tag: Option<Hex>,
        /// The id of an active one, which has no handler.
        pub am_id: Option<u16>,
        /// The length of its payload.
        pub bytes: u64,
        /// Its sender.
        pub peer: PeerName,
    }

    /// Something that has befallen a connection.
    pub struct Incident {
        /// When.
        pub seconds_ago: f64,
        /// What.
        pub text: String,
        /// Whether it was the loss of a peer.
        pub is_loss: bool,
    }
}

choices! {
    /// What a worker's owner does.
    pub enum Owner {
        /// It has just made a progress call.
        Progressing,
        /// It has armed the worker, to sleep on its descriptor.
        Asleep,
        /// It computes, is blocked elsewhere, or is in a callback.
        Away,
        /// It has been inside one call for so long that the worker could not be looked at.
        #[default]
        Inside,
        /// The worker has failed, and is not looked at.
        Failed,
    }

    /// Where a connection stands.
    pub enum PeerState {
        /// Wireup is under way.
        #[default]
        Connecting,
        /// It carries data.
        Ready,
        /// It is taking other lanes.
        Moving,
        /// It has lost its lanes, and looks for a path.
        Reconnecting,
        /// The peer has said goodbye.
        Leaving,
    }

    /// What a request is.
    #[allow(missing_docs, reason = "the names say it")]
    pub enum Kind {
        #[default]
        TagReceive,
        /// No request, but a probe that keeps finding nothing.
        TagProbe,
        TagSend,
        TagSendSync,
        AmSend,
        StreamSend,
        StreamReceive,
        /// A receive that has its message, and waits for the bytes.
        MatchedReceive,
        Put,
        Get,
        Atomic,
        Flush,
        Fence,
        Close,
        /// The worker is being destroyed.
        Goodbye,
    }

    /// What a request waits for.
    pub enum WaitsFor {
        /// The peer has to send.
        #[default]
        Message,
        /// The peer has to receive.
        Receive,
        /// The peer has to make room.
        Credit,
        /// Wireup has to finish.
        Connection,
        /// Earlier operations, or room in the transport.
        Turn,
        /// Its bytes, or the peer's answer, are on their way.
        Transfer,
    }
}

impl From<&wireup::Address> for PeerName {
    fn from(address: &wireup::Address) -> Self {
        Self { worker: Hex(address.identity.id), host: address.host.clone(), pid: address.process }
    }
}

impl Traffic {
    pub(crate) fn add(&mut self, more: crate::query::Counters) {
        self.messages_sent = self.messages_sent.wrapping_add(more.messages_sent);
        self.bytes_sent = self.bytes_sent.wrapping_add(more.bytes_sent);
        self.messages_received = self.messages_received.wrapping_add(more.messages_received);
        self.bytes_received = self.bytes_received.wrapping_add(more.bytes_received);
    }
}

impl Request {
    pub(crate) fn new(kind: Kind, waits_for: WaitsFor, bytes: Option<usize>) -> Self {
        Self { kind, waits_for, bytes: bytes.map(|it| it as u64), ..Self::default() }
    }
}
