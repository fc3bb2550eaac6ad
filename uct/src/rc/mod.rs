//! `rc_verbs`: one reliable connected queue pair for each endpoint. It needs nothing but RC from
//! the device; the two sides swap their endpoint addresses over some other transport.
//!
//! All sends and receives of an interface complete on one queue. `window` decides what may be
//! posted and signalled, `send` posts, `receive` owns the receive buffers, `progress` reads the
//! completions, `join` makes and connects an endpoint, and `life` takes it on to the destruction of
//! its queue pair. `queues` makes what the endpoints share, for as long as there are any. `outage`
//! and `doubt` serve a user who moves to another path.

mod doubt;
mod iface;
mod join;
mod life;
mod open;
mod outage;
mod pinned;
mod progress;
mod queues;
mod receive;
mod send;
mod window;
mod wire;

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;
use ucs::{Error, Timer};

use crate::{
    IfaceAttr, Token,
    verbs::{Cq, Events, Neighbours, Qp, Transport, sys},
};

pub(crate) const RC_VERBS: Transport = Transport {
    name: "rc_verbs",
    check: open::check,
    least_pinned: (queues::LEAST_SENDS + receive::LEAST_BUFFERS) * wire::BUFFER,
    open_iface: open::iface,
};

/// The most requests given in one post.
const BATCH: usize = 64;
/// The most completions taken in one poll.
const POLLED: usize = 16;

struct RcIface {
    attr: IfaceAttr,
    /// Dropped first: after that the device touches no buffer.
    eps: Slab<Endpoint>,
    /// The endpoint of each existing queue pair.
    by_number: HashMap<u32, usize>,
    sender: send::Sender,
    budget: window::Budget,
    /// The shared receive queue, if one is used.
    shared: Option<receive::Shared>,
    /// Without one: entries of the completion queue that new endpoints' receives may claim.
    receive_room: usize,
    /// Endpoints that have deep queues.
    deep: usize,
    cq: Cq,
    polled: [sys::Wc; POLLED],
    /// The part of `polled` that has not been handled.
    unread: std::ops::Range<usize>,
    /// Endpoints that have a request of their own to post: credits, or a marker.
    pending: Vec<usize>,
    /// Whether `progress` has anything to do but poll.
    slow_path: bool,
    /// An endpoint has finished, and may have been the last.
    may_be_unused: bool,
    neighbours: Neighbours,
    /// Endpoints that wait for one of those lookups.
    resolving: Vec<usize>,
    /// Endpoints that have made a put since `timer` was set.
    watched: Vec<usize>,
    timer: Timer,
    /// Counts the queue pairs that were connected, from a random start.
    flow: u32,
    events: Events,
    tuning: open::Tuning,
    /// A warning for the first connection.
    shortage: Option<String>,
    /// Why the whole interface has stopped.
    dead: Option<Error>,
}

struct Endpoint {
    /// `None` once it is destroyed.
    qp: Option<Qp>,
    /// The queue pair's number while its messages are delivered, and otherwise no valid number.
    accepts: u32,
    /// The immediate data of a message to the peer, less its id.
    immediate: u32,
    window: window::Window,
    receiver: receive::Receiver,
    /// Posted operations that hold a buffer or a token, oldest first.
    in_flight: VecDeque<send::InFlight>,
    writes: doubt::Writes,
    /// Whether it is in [`RcIface::watched`].
    is_watched: bool,
    /// The code of the timeout that fits its patience, if it was given any.
    timeout: Option<u8>,
    /// What completes when its queue pair has been drained.
    severed: Option<Token>,
    phase: life::Phase,
    /// The user has closed it, and hears no more of it.
    closed: bool,
    is_deep: bool,
    first_psn: u32,
    /// The peer in words.
    peer: Box<str>,
}
