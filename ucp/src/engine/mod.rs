//! The state of one worker, and every protocol that runs on it.
//!
//! An operation that cannot finish in its call becomes an `op::Op` in a queue of its
//! `conn::Conn`, and `pump` moves queues into transports. Transports deliver into `inbox`, which
//! may change any state but cannot call a transport: it schedules the connection or leaves a
//! chore, and `progress` sees to both. No user code runs in here.
//!
//! | Files | Job |
//! |---|---|
//! | `progress`, `port`, `deadline` | Polling, arming, standing in, timers |
//! | `links`, `conn`, `endpoint`, `close`, `listener` | Connections and their life |
//! | `wire`, `inbox`, `pump`, `batch`, `op`, `room` | Frames in, frames out, operations in flight |
//! | `protocols`, `send`, `immediate`, `receive`, `active`, `matching`, `rendezvous` | Tags and active messages |
//! | `credit`, `unexpected`, `buffering` | Flow control, and messages that nobody has asked for |
//! | `stream`, `rma`, `serve`, `bypass`, `flush` | Streams and one-sided operations |
//! | `info` | Answers to queries |
//! | `table`, `fifo`, `line` | Containers |

mod active;
mod batch;
mod buffering;
mod bypass;
mod close;
mod conn;
mod credit;
mod deadline;
mod endpoint;
mod flush;
mod immediate;
mod inbox;
mod info;
mod line;
mod links;
mod listener;
mod matching;
mod op;
mod port;
mod progress;
mod protocols;
mod pump;
mod receive;
mod rendezvous;
mod rma;
mod room;
mod send;
mod serve;
mod stall;
mod stream;
mod unexpected;
mod wire;

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;
use ucs::{Error, Result, engine::Watched};
use uct::Identity;
use wireup::{Address, PeerKey, Rejection};

pub use listener::Caller;
pub(crate) use op::canceled;
pub(crate) use ucs::Key;

use crate::{
    Context,
    memory::Pool,
    raw::{Done, Events, Queued, Signal, Ticket},
};
use ucs::Table;

pub(crate) struct State {
    context: Context,
    own: Arc<Address>,
    /// What the context has not opened, and the interfaces that failed to open here.
    unused: Vec<Rejection>,
    watched: Watched,

    ports: port::Ports,
    pace: progress::Pace,
    deadlines: deadline::Deadlines,
    links: links::Links,
    lobby: listener::Lobby,

    conns: Table<conn::Conn>,
    by_peer: HashMap<PeerKey, Key>,
    endpoints: Table<endpoint::Endpoint>,
    ops: Table<op::Op>,
    /// Operations by their ticket, from a cancel among many until most of them have ended.
    tickets: Option<HashMap<Ticket, Key>>,
    /// Connections with something queued, or in a burst.
    active: Vec<Key>,
    batch: batch::Batch,
    roomy: room::Roomy,
    /// Connections that a flush or fence of the whole worker must look at.
    touched: Vec<Key>,
    /// Unflushed writes died with a connection, and no flush of the worker has said so yet.
    lost_writes: Option<Error>,

    tally: inbox::Tally,
    posted: matching::PostedQueue<receive::Receive>,
    unexpected: matching::UnexpectedQueue<unexpected::Body>,
    arrivals: Table<unexpected::Arrival>,
    /// Entries of `unexpected` whose arrival is gone.
    forgotten: usize,
    offers: buffering::Offers,
    pool: Pool,
    handlers: active::Handlers,
    flow: credit::Receiver,
    watch: stall::Watch,
    /// Endpoints with stream bytes to report.
    readable: VecDeque<Key>,

    /// What waits for the owner.
    events: Events,
}

impl State {
    pub fn new(context: &Context, mut watched: Watched, signal: Arc<Signal>) -> Result<Self> {
        watched.waker = Some(Arc::clone(&signal).into());
        let (mut identity, mut unused) = (Identity::random()?, context.0.unused.clone());
        identity.id = context.0.worker_id.unwrap_or(identity.id);
        let (ports, ifaces) = port::Ports::open(context, &identity, &watched, &mut unused)?;
        let (process, host) = (std::process::id(), ucs::log::host_name());
        let own = Arc::new(Address { identity, context: context.0.id, process, host, ifaces });
        Ok(Self {
            context: context.clone(),
            unused,
            ports,
            pace: progress::Pace::new(signal),
            deadlines: deadline::Deadlines::new(&watched),
            links: links::Links::new(&own),
            lobby: listener::Lobby::new(context, &watched),
            conns: Table::default(),
            by_peer: HashMap::default(),
            endpoints: Table::default(),
            ops: Table::default(),
            tickets: None,
            active: Vec::new(),
            batch: batch::Batch::default(),
            roomy: room::Roomy::default(),
            touched: Vec::new(),
            lost_writes: None,
            tally: inbox::Tally::NONE,
            posted: matching::PostedQueue::default(),
            unexpected: matching::UnexpectedQueue::default(),
            arrivals: Table::default(),
            forgotten: 0,
            offers: buffering::Offers::default(),
            pool: Pool::default(),
            handlers: active::Handlers::default(),
            flow: credit::Receiver::new(context.settings().max_unexpected.0),
            watch: stall::Watch::default(),
            readable: VecDeque::new(),
            events: Events::default(),
            own,
            watched,
        })
    }

    /// Queues a completion for the owner.
    #[inline(always)]
    fn report(&mut self, done: Done) {
        match done {
            Done { ticket, value, len, error: None, staged: None } => {
                self.events.push_plain(ticket, value, len)
            }
            Done { ticket: Ticket::NONE, .. } => {}
            done => self.events.push(Queued::Done(done)),
        }
    }
}
