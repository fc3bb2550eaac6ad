//! Listening on a socket address.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    net::{SocketAddr, ToSocketAddrs},
    task::{Poll, Waker},
};

use ucs::{Error, Result, Status};

use super::{Endpoint, Handle, Local, Mode};
use crate::raw::{Caller, ListenerId};

/// Collects the clients that [dial](Handle::dial) a socket address, as its worker makes progress.
/// Dropping it rejects those that have not been taken.
///
/// ```
/// # use ucp::{Context, Worker};
/// # let mut worker = Worker::new(&Context::from_env()?)?;
/// let mut listener = worker.listen("127.0.0.1:0".parse().unwrap())?;
/// let client = worker.dial(listener.address())?;
/// let request = worker.block_on(listener.incoming())?;
/// let server = worker.accept(request)?;
///
/// worker.wait(client.stream_send("hello")).result?;
/// assert_eq!(worker.wait(server.stream_recv_all(vec![0; 5])).buf, b"hello");
/// # Ok::<(), ucp::Error>(())
/// ```
pub struct Listener<M: Mode = Local> {
    handle: Handle<M>,
    id: ListenerId,
    address: SocketAddr,
}

#[derive(Default)]
pub(super) struct Backlog {
    callers: VecDeque<Caller>,
    pub waker: Option<Waker>,
    accepts_all: bool,
}

/// Accepts every client at a socket address, until it is dropped. See [`Handle::serve`].
#[derive(Debug)]
#[must_use = "a dropped server takes no clients"]
pub struct Server<M: Mode = Local>(Listener<M>);

impl<M: Mode> Server<M> {
    /// The address that it listens at, with the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }
}

/// A client that waits for [`Handle::accept`], on any worker. Dropping it rejects it.
#[derive(Debug)]
pub struct ConnectRequest(Caller);

impl ConnectRequest {
    /// The socket address that it calls from.
    pub fn address(&self) -> SocketAddr {
        self.0.client_address()
    }

    /// The number that it gave to [`Handle::dial_with`].
    pub fn client_id(&self) -> u64 {
        self.0.client_id()
    }

    /// Turns it down: its endpoint fails with [`Rejected`](crate::Status::Rejected).
    pub fn reject(self) {}
}

impl<M: Mode> Handle<M> {
    /// Listens at `address`, whichever transports are in use. Port 0 picks a free one.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener<M>> {
        self.open_listener(address, false)
    }

    /// Listens at `address`, and accepts every client as the worker makes progress. The worker
    /// keeps each endpoint until its client leaves, so this is all that a service of
    /// [calls](crate::Worker::on_call) needs. A host name is looked up within this call.
    pub fn serve(&self, address: impl ToSocketAddrs) -> Result<Server<M>> {
        let invalid = |cause: &dyn fmt::Display| {
            Error::new(
                Status::InvalidParam,
                format!("cannot find the address to serve at: {cause}"),
            )
            .with_remedy("give an address of this host and a port, as in 0.0.0.0:7000")
        };
        let mut last = Err(invalid(&"the name has none"));
        for address in address.to_socket_addrs().map_err(|error| invalid(&error))? {
            last = last.or_else(|_| self.open_listener(address, true));
        }
        last.map(Server)
    }

    fn open_listener(&self, address: SocketAddr, accepts_all: bool) -> Result<Listener<M>> {
        let mut state = self.state();
        let (id, address) = state.raw()?.listen(address)?;
        state.listeners.insert(id, Backlog { accepts_all, ..Backlog::default() });
        Ok(Listener { handle: self.clone(), id, address })
    }

    /// Accepts a client, and returns the endpoint that is paired with the client's.
    pub fn accept(&self, request: ConnectRequest) -> Result<Endpoint<M>> {
        self.own_endpoint(|raw| raw.accept(request.0))
    }

    #[cold]
    pub(super) fn queue_caller(&self, listener: ListenerId, caller: Caller) {
        let mut state = self.state();
        let Some(backlog) = state.listeners.get_mut(&listener) else { return };
        if backlog.accepts_all {
            let (client, accepted) =
                (caller.client_address(), state.raw().and_then(|raw| raw.accept(caller)));
            drop(state);
            if let Err(error) = accepted {
                ucs::log!(Warn, "cannot accept the client at {client}: {error}");
            }
            return;
        }
        backlog.callers.push_back(caller);
        let waker = backlog.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<M: Mode> Listener<M> {
    /// The address that it listens at, with the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next client, if one is waiting. This makes no progress.
    pub fn try_incoming(&self) -> Option<ConnectRequest> {
        self.handle.state().listeners.get_mut(&self.id)?.callers.pop_front().map(ConnectRequest)
    }

    /// Waits for the next client, and fails if the worker stops. Dropping it loses no client.
    pub async fn incoming(&mut self) -> Result<ConnectRequest> {
        poll_fn(|cx| {
            let mut waker = Some(cx.waker().clone());
            let mut state = self.handle.state();
            let Some(backlog) = state.listeners.get_mut(&self.id) else {
                return Poll::Ready(Err(state.stopped()));
            };
            if let Some(caller) = backlog.callers.pop_front() {
                return Poll::Ready(Ok(ConnectRequest(caller)));
            }
            std::mem::swap(&mut backlog.waker, &mut waker);
            Poll::Pending
        })
        .await
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        let mut state = self.handle.state();
        if let Some(raw) = &state.raw {
            raw.close_listener(self.id);
        }
        let _dropped_outside = state.listeners.remove(&self.id);
        drop(state);
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
