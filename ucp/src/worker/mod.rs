//! The worker: it owns the parts, polls the transports, and passes frames and calls between them.
//! It knows no protocol's inside, and runs no user code but a generic datatype's, for its owner.
//!
//! | File | Job |
//! |---|---|
//! | `post` | The owner's operations: at once, or through a connection's queue |
//! | `pump` | Moving those queues into transports |
//! | `progress` | Polling, arming and standing in |
//! | `dispatch` | Giving each frame to its protocol |
//! | `calls` | Finding the endpoint of a call or an answer, or refusing it |
//! | `ops` | Finding, aborting and cancelling an operation in whichever part holds it |
//! | `wiring` | Running wireup, and the beginning and the end of connections |
//! | `failover` | Carrying connections across the loss of their lanes |
//! | `moves` | Moving connections by choice: between datagrams and paired lanes, and back from a failover |
//! | `endpoints` | The life of endpoints |
//! | `stall` | The timers of flow control |
//! | `info` | Answers to queries |
//! | `report`, `journal` | The answer to `rucx status`, and the incidents that it tells of |

mod calls;
mod dispatch;
mod endpoints;
mod failover;
mod info;
mod journal;
mod moves;
mod ops;
mod post;
mod progress;
mod pump;
mod report;
mod stall;
mod wiring;

use std::sync::Arc;

use ucs::{Result, engine::Watched};
use uct::Identity;
use wireup::{Address, Wireup};

pub use endpoints::Close;
pub use ops::Canceled;
pub use progress::Signal;
pub use report::Tray;

use crate::{
    am::Ams,
    conn::{Net, Ports},
    memory::Context,
    rma::{Rma, Server},
    stream::Streams,
    tag::Tags,
    transfer::{Arrivals, Prefetch, Receives, Runs, Sends},
};

/// The token of the agenda's alarm in the control set, above those of the interfaces.
const ALARM: u64 = 1 << 8;

pub struct Worker {
    parts: Parts,
    ports: Ports,
    wiring: wiring::Wiring,
    moves: moves::Moves,
}

/// All that a transport delivers into, while it is borrowed from the ports.
#[repr(C)]
struct Parts {
    pace: progress::Pace,
    tags: Tags,
    net: Net,
    ams: Ams,
    streams: Streams,
    runs: Runs,
    sends: Sends,
    receives: Receives,
    arrivals: Arrivals,
    prefetch: Prefetch,
    rma: Rma,
    server: Server,
    registry: endpoints::Registry,
    watch: stall::Watch,
    own: Arc<Address>,
    lookout: report::Lookout,
    journal: journal::Journal,
    failover: failover::Failover,
}

impl Worker {
    pub fn new(context: &Context, mut watched: Watched, signal: Arc<Signal>) -> Result<Self> {
        watched.waker = Some(Arc::clone(&signal).into());
        let identity = Identity::of(context.0.worker_secret.map_or_else(ucs::random, Ok)?);
        let mut unused = context.0.unused.clone();
        let (ports, ifaces) = Ports::open(context, &identity, &watched, &mut unused)?;
        let (process, host) = (std::process::id(), ucs::log::host_name());
        let most_paired = context.settings().rc_max_num_eps;
        let is_crowded = context.settings().num_eps.is_some_and(|peers| peers > most_paired);
        let own = Arc::new(Address {
            identity,
            context: context.0.id,
            process,
            is_crowded,
            kernel: context.0.gpu.host_id,
            host,
            ifaces,
        });
        let wiring = wiring::Wiring::new(Wireup::new(Arc::clone(&own), most_paired), unused);
        let parts = Parts {
            net: Net::new(context, watched.control.alarm(ALARM)),
            registry: endpoints::Registry::new(context, &watched),
            pace: progress::Pace::new(signal, watched),
            tags: Tags::default(),
            ams: Ams::default(),
            streams: Streams::default(),
            runs: Runs::default(),
            sends: Sends::default(),
            receives: Receives::default(),
            arrivals: Arrivals::default(),
            prefetch: Prefetch::default(),
            rma: Rma::default(),
            server: Server::default(),
            watch: stall::Watch::default(),
            own,
            lookout: report::Lookout::new(context.clock().now()),
            journal: journal::Journal::default(),
            failover: failover::Failover::default(),
        };
        Ok(Self { parts, ports, wiring, moves: moves::Moves::default() })
    }
}
