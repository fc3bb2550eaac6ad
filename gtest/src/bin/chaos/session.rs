//! One side of a session: connect, swap keys, play rounds until either side has had enough, close.
//!
//! After an error it still awaits every request, so its end proves that they have all ended.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::VecDeque,
    future::poll_fn,
    rc::Rc,
    task::Poll,
    time::Duration,
};

use ucp::{
    AmMessage, ConnectRequest, Endpoint, Error, Handle, MemoryKind, Protocol, Region, Result,
    Rights, Role, Status, Tag, TagMatch,
};

use super::{
    Random, buffer, memory,
    note::{Meeting, Outcome, Phase, Way},
    now,
    round::{LONG, Plan, REGION, Step},
};

/// The low bits of the tag that carries a key, or the end of a round.
const CONTROL: usize = 1 << 31;

/// Copies from a place in a region.
type Read<'a> = &'a dyn Fn(usize, &mut [u8]);

/// Its node polls it after anything has happened, so that nothing here needs a waker.
pub struct Session {
    pub terms: Meeting,
    pub handle: Handle,
    pub endpoint: OnceCell<Endpoint>,
    pub caller: Cell<Option<ConnectRequest>>,
    pub peer_is_gone: Cell<bool>,
    pub inbox: RefCell<VecDeque<AmMessage<'static>>>,
    /// What the error handler said.
    pub heard: OnceCell<Error>,
    pub phase: Cell<Phase>,
    pub round: Cell<u32>,
    pub last_round: Cell<Option<u32>>,
    /// The end of the present pause.
    pub alarm: Cell<Option<Duration>>,
    /// What the word in the peer's region must be.
    pub word: Cell<u64>,
    awaited: RefCell<Vec<String>>,
    outcome: RefCell<Outcome>,
}

async fn until<T>(mut check: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| check().map_or(Poll::Pending, Poll::Ready)).await
}

impl Session {
    pub fn new(terms: Meeting, handle: Handle) -> Self {
        Self {
            last_round: Cell::new(terms.rounds),
            terms,
            handle,
            endpoint: OnceCell::new(),
            caller: Cell::new(None),
            peer_is_gone: Cell::new(false),
            inbox: RefCell::default(),
            heard: OnceCell::new(),
            phase: Cell::new(Phase::Wireup),
            round: Cell::new(0),
            alarm: Cell::new(None),
            word: Cell::new(0),
            awaited: RefCell::default(),
            outcome: RefCell::default(),
        }
    }

    pub fn tag(&self, index: usize) -> Tag {
        Tag(u64::from(self.terms.id) << 32 | index as u64)
    }

    /// Any of the session's messages that a plan has.
    pub fn data(&self) -> TagMatch {
        TagMatch::masked(self.tag(0), !(CONTROL as u64 - 1))
    }

    /// Why the endpoint has failed, which the error handler may not have heard yet.
    pub fn failure(&self) -> Option<Error> {
        match self.endpoint.get()?.info().ok()?.state {
            ucp::EndpointState::Failed(error) => Some(error),
            _ => None,
        }
    }

    pub fn explain(&self) -> String {
        format!(
            "session {} ({:?} with {}) in {:?}, round {}: {:?}, heard {:?}, awaits {:?} on {:?}",
            self.terms.id,
            self.terms.way,
            self.terms.peer.pid,
            self.phase.get(),
            self.round.get(),
            self.outcome.borrow(),
            self.heard.get(),
            self.awaited.borrow(),
            self.endpoint.get().map(Endpoint::info),
        )
    }

    /// It calls `advance` after each change of phase.
    pub async fn run(self: Rc<Self>, advance: impl Fn()) -> Outcome {
        let enter = |phase| {
            self.phase.set(phase);
            advance();
        };
        match self.connect().await {
            Ok(endpoint) => {
                let endpoint = self.endpoint.get_or_init(|| endpoint);
                if let Err(error) = self.converse(endpoint, &enter).await {
                    self.fail(&error);
                    self.awaited.replace(vec!["the error handler".into()]);
                    until(|| self.heard.get()).await;
                }
                enter(Phase::Close);
                if !self.terms.keep {
                    self.awaited.replace(vec!["the close".into()]);
                    endpoint.clone().close().await.result.unwrap_or_else(|error| self.fail(&error));
                }
            }
            Err(error) => self.fail(&error),
        }
        Outcome { at: now(), ..self.outcome.take() }
    }

    fn fail(&self, error: &Error) {
        // Until a listener has introduced the two, an error names a socket address.
        let pid = self.terms.peer.pid.to_string();
        let is_named =
            ["server ", "the client at ", &pid].iter().any(|name| error.cause().contains(name));
        assert!(is_named && error.status() != Status::Canceled, "{error:?} in {}", self.explain());
        self.outcome.borrow_mut().error.get_or_insert_with(|| (error.to_string(), now()));
    }

    async fn connect(&self) -> Result<Endpoint> {
        let Meeting { id, peer, way, .. } = &self.terms;
        let called = || match self.caller.take() {
            None if !self.peer_is_gone.get() => None,
            caller => Some(caller),
        };
        match way {
            Way::Dial => self.handle.dial_with(peer.listener, (*id).into(), None),
            Way::Accept if let Some(caller) = until(called).await => self.handle.accept(caller),
            // For a peer that never called, this tries an address that leads nowhere any more.
            Way::Accept | Way::Crossed => self.handle.connect(&peer.worker),
        }
    }

    async fn converse(&self, endpoint: &Endpoint, enter: &impl Fn(Phase)) -> Result<()> {
        let Meeting { seed, side, load, pause, .. } = self.terms;
        let mut random = Random::new(seed.rotate_left(32) ^ u64::from(side));
        // Local peers map the one kind, and reach the other as remote peers do.
        let (allocated, mapped);
        let (key, read): (_, Read<'_>) = if random.one_in(2) && memory() == MemoryKind::Host {
            allocated = self.handle.expose(REGION).unwrap();
            (allocated.key(), &|place, room| allocated.read(place, room).unwrap())
        } else {
            mapped =
                Region::map(self.handle.context(), buffer(vec![0; REGION]), Rights::all()).unwrap();
            (mapped.key(), &|place, room| mapped.read(place, room).unwrap())
        };
        let remote = endpoint.import(&self.swap(endpoint, key.to_vec()).await?)?;
        self.check_lanes(endpoint);
        self.outcome.borrow_mut().has_met = true;
        enter(Phase::Traffic(load));
        loop {
            let round = self.round.replace(self.round.get() + 1);
            let [own, theirs] = [side, 1 - side].map(|side| Plan::new(seed, side, round, load));
            let mut steps = own.send(self, &remote);
            if random.one_in(8) {
                // The node computes: the stand-in takes over, and messages come unexpected.
                std::thread::sleep(Duration::from_micros(random.below(10_000) as u64));
            }
            steps.extend(theirs.receive(self, &remote));
            self.finish(steps).await?;
            let is_last = self.last_round.get().is_some_and(|last| round >= last);
            let peers_last = self.swap(endpoint, vec![is_last.into()]).await? == [1];
            theirs.check_written(read);
            let (operations, bytes) = own.size();
            self.outcome.borrow_mut().operations += operations;
            self.outcome.borrow_mut().bytes += bytes;
            if is_last || peers_last {
                return Ok(());
            }
            let end = now() + pause * random.below(100) as u32 / 100;
            self.alarm.set(Some(end));
            until(|| (now() >= end).then_some(())).await;
            self.alarm.set(None);
        }
    }

    fn check_lanes(&self, endpoint: &Endpoint) {
        let info = endpoint.info().unwrap();
        // One that has failed has no lanes.
        if let Some(main) = info.lanes.iter().find(|lane| lane.role == Role::Am) {
            assert_eq!(main.transport, self.terms.lane, "{info:?}");
        }
        if let Some(range) = info.protocols.iter().rfind(|range| range.from <= LONG) {
            use Protocol::{RendezvousCopy, RendezvousGet, RendezvousPut};
            let is_rendezvous =
                matches!(range.protocol, RendezvousCopy | RendezvousGet | RendezvousPut);
            assert!(is_rendezvous, "{info:?}");
        }
    }

    /// Sends a few bytes, and receives the peer's.
    async fn swap(&self, endpoint: &Endpoint, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.awaited.replace(vec!["the peer's word".into()]);
        let sent = endpoint.tag_send(self.tag(CONTROL), bytes);
        let received = self.receive(self.tag(CONTROL).into(), 1024).await;
        sent.await.result.and(received.map(|(_, bytes)| bytes))
    }

    /// A tag receive belongs to the worker and outlives a peer, so this cancels it then.
    pub fn receive(
        &self,
        want: TagMatch,
        room: usize,
    ) -> impl Future<Output = Result<(Tag, Vec<u8>)>> {
        let mut request = self.handle.tag_recv(want, buffer(vec![0; room]));
        until(move || {
            if let Some(error) = self.heard.get()
                && request.cancel() == ucp::Canceled::Now
            {
                return Some(Err(error.clone()));
            }
            Some(
                request
                    .try_take()?
                    .into_result()
                    .map(|(info, bytes)| (info.tag, bytes[..info.len].to_vec())),
            )
        })
    }

    /// Awaits all of the steps, and gives the first error.
    async fn finish(&self, mut steps: Vec<Step<'_>>) -> Result<()> {
        let mut result = Ok(());
        poll_fn(|context| {
            let before = steps.len();
            steps.retain_mut(|(_, step)| match step.as_mut().poll(context) {
                Poll::Ready(Err(error)) => {
                    self.fail(&error);
                    result = result.clone().and(Err(error));
                    false
                }
                ended => ended.is_pending(),
            });
            if steps.len() < before && steps.len() < 8 {
                self.awaited.replace(steps.iter().map(|step| step.0.clone()).collect());
            }
            if steps.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        result
    }
}
