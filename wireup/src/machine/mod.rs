//! The connection state machine.
//!
//! ```text
//! caller                                        callee
//!   connects the first lane
//!   request (plan, endpoint addresses)  ---->   joins endpoint-to-endpoint lanes
//!   joins or connects the other lanes   <----   reply (endpoint addresses), or refusal
//!   probe, on each other lane           ---->
//!                                       <----   echo, on that lane
//!   ready, on the main lane             ---->
//! ```
//! When a lane fails, the caller closes them all and starts again without it. If nobody answered
//! on the first lane, the peer may be dead, and each other pair of devices would take a timeout of
//! its own to say so. Scouts therefore call on all of them at once.
//!
//! A worker that gets a request gives up its own attempt, unless it has sent its request already
//! and has the lower id. A request that it does not take stands by until its link closes or the
//! present connection or attempt ends. That settles crossed connects, and also a peer that has
//! seen the old connection end before we have.
//!
//! A worker with many peers starts further ones on datagrams, and answers a request for paired lanes
//! with `crowded`. A *move* makes lanes of the other kind beside those of a connection that is up.
//! It runs like any attempt, under a key of its own. So does a *return* to lanes that had failed.

mod handshake;
mod moves;
mod resume;

use std::{collections::BTreeMap, sync::Arc};

use ucs::{Error, Result, Status};
use uct::{Caps, EpId};

use handshake::probe_proof;
pub use moves::NewLanes;

use crate::{
    Address, Failure, IfaceEntry, Lane, Plan,
    message::{Message, Request},
};

/// Requests of one peer that may stand by. More means that it is not following the protocol.
const MAX_STANDBY: usize = 16;

/// A transport endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    /// The index of its interface.
    pub iface: u8,
    /// The endpoint there.
    pub ep: EpId,
}

/// Names a connection. A worker's connection to itself has two ends, of which one is the mirror.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerKey {
    /// The peer's id.
    pub worker: u64,
    /// Whether this is the called end of a connection to oneself.
    pub mirror: bool,
    /// Whether it stands for the lanes that the connection is to move to.
    is_move: bool,
}

impl PeerKey {
    /// The connection that an endpoint to `address` uses.
    pub fn of(address: &Address) -> Self {
        Self { worker: address.identity.id, mirror: false, is_move: false }
    }

    /// The same connection's end that is, or is not, the mirror.
    pub fn with_mirror(self, mirror: bool) -> Self {
        Self { mirror, ..self }
    }

    fn with_move(self, is_move: bool) -> Self {
        Self { is_move, ..self }
    }
}

/// What the state machine acts through. No method may call it back.
pub trait Fabric {
    /// Selects lanes, as for a [crowded](crate::Site::is_crowded) site or not.
    fn plan(&mut self, peer: &Address, failures: &[Failure], is_crowded: bool) -> Result<Plan>;
    /// The same for a suspended connection, or with `is_return` for one that is away from its first
    /// lanes. That is an error unless there are better ones than it has.
    fn plan_again(&mut self, peer: &Address, failures: &[Failure], is_return: bool)
    -> Result<Plan>;
    /// Checks the peer's plan for either. The error comes with the place of a lane.
    fn vet(&mut self, key: PeerKey, plan: &Plan, is_return: bool) -> Result<(), (usize, Error)>;
    /// Starts to connect to an interface.
    fn connect(&mut self, lane: Lane, peer: &Address) -> Result<Link>;
    /// Makes an unconnected endpoint, and its address. A rail is a lane behind the main one.
    fn create(&mut self, lane: Lane, is_rail: bool) -> Result<(Link, Vec<u8>)>;
    /// Joins such an endpoint to the peer's.
    fn join(&mut self, link: Link, lane: Lane, peer: &Address, endpoint: &[u8]) -> Result<()>;
    /// Sends a message, in order with the others on that link.
    fn send(&mut self, link: Link, message: Vec<u8>);
    /// Closes a link. Nothing more may be reported for it.
    fn close(&mut self, link: Link);
    /// The connection is up, until [`Wireup::end`]. Lanes that carry no messages have no link:
    /// each side connects those by itself. `failures` are the lanes that were tried first.
    fn ready(
        &mut self,
        key: PeerKey,
        peer: &Arc<Address>,
        plan: &Plan,
        links: &[Option<Link>],
        failures: &[Failure],
    );
    /// The peer has left the lanes of a connection that is up, which is to be [suspended](Wireup::suspend).
    fn deserted(&mut self, key: PeerKey);
    /// A suspended connection has new lanes. `peer` is its peer's latest address.
    fn resumed(&mut self, key: PeerKey, peer: &Arc<Address>, plan: &Plan, links: &[Option<Link>]);
    /// Its peer is dead, or has ended it.
    fn gone(&mut self, key: PeerKey, error: Error);
    /// Whether nothing has passed on a suspended connection that is still wanted. Its peer may never
    /// have had it then, and `ready` can come a second time.
    fn may_start_afresh(&mut self, key: PeerKey) -> bool;
    /// The lanes of a move are up, until [`Wireup::commit_move`] or [`Wireup::cancel_move`].
    fn ready_to_move(&mut self, key: PeerKey, lanes: NewLanes);
    /// Those lanes have failed, and are closed.
    fn move_failed(&mut self, key: PeerKey);
    /// A busy peer cannot have paired lanes, because too many others have.
    fn lacks_room(&mut self, key: PeerKey);
    /// No lane is left to a peer that was wanted. `failures` are those that were tried.
    fn unreachable(&mut self, key: PeerKey, error: Error, failures: &[Failure]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// The caller waits for its first lane.
    Connecting,
    /// The caller waits for the reply.
    Requested,
    /// The caller waits for this many echoes.
    Probing(usize),
    /// The callee waits for probes, and then for the caller's word.
    Replied,
    /// The callee waits for the caller to hang up.
    Refused,
    Ready,
}

#[derive(Debug)]
struct Attempt {
    step: Step,
    number: u32,
    is_callee: bool,
    plan: Plan,
    links: Vec<Option<Link>>,
}

#[derive(Debug)]
struct Peer {
    address: Arc<Address>,
    wanted: bool,
    /// It has said so.
    is_crowded: bool,
    attempt: Option<Attempt>,
    failures: Vec<Failure>,
    standby: Vec<(Link, Box<Request>)>,
    /// Unanswered calls on lanes that may become the first. One that is answered hangs up.
    scouts: Vec<(Link, Lane)>,
    /// Set from when the connection is first up until it ends.
    session: Option<u64>,
    /// The peer's attempt that we have last answered.
    answered: Option<u32>,
    /// The lanes that the connection has had before.
    proven: Vec<Lane>,
    /// The move is a return.
    is_return: bool,
}

impl Peer {
    fn plan(
        &self,
        fabric: &mut impl Fabric,
        failures: &[Failure],
        is_crowded: bool,
    ) -> Result<Plan> {
        match self.session.is_some() || self.is_return {
            true => fabric.plan_again(&self.address, failures, self.is_return),
            false => fabric.plan(&self.address, failures, is_crowded),
        }
    }
}

/// How a lane gets its link.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    ToIface,
    ToEndpoint,
    Unlinked,
}

fn way(iface: Option<&IfaceEntry>) -> Option<Way> {
    Some(match iface?.caps {
        caps if !caps.contains(Caps::AM_BCOPY) => Way::Unlinked,
        caps if caps.contains(Caps::CONNECT_TO_IFACE) => Way::ToIface,
        _ => Way::ToEndpoint,
    })
}

/// A lane's place in the plan, and why it failed.
type Fault = (usize, Error);

/// Compares the numbers of one worker's attempts.
fn is_later(number: u32, than: u32) -> bool {
    number.wrapping_sub(than) as i32 > 0
}

fn out_of_turn() -> Error {
    Error::new(Status::Protocol, "the peer sent a wireup message out of turn")
}

/// All the connections of one worker.
#[derive(Debug)]
pub struct Wireup {
    own: Arc<Address>,
    peers: BTreeMap<PeerKey, Peer>,
    owners: BTreeMap<Link, PeerKey>,
    attempts: u32,
    /// The peers that have a session.
    sessions: usize,
    /// The attempts and connections whose main lane is paired.
    paired: usize,
    most_paired: usize,
    /// The user has been told that a move has failed.
    has_warned: bool,
}

impl Wireup {
    /// For the worker at `own`, which starts up to `most_paired` peers on paired lanes, and moves as
    /// many again to them.
    pub fn new(own: Arc<Address>, most_paired: usize) -> Self {
        let (peers, owners) = Default::default();
        Self {
            own,
            peers,
            owners,
            attempts: 0,
            sessions: 0,
            paired: 0,
            most_paired,
            has_warned: false,
        }
    }

    /// The worker's interfaces have other addresses now.
    pub fn set_address(&mut self, own: Arc<Address>) {
        self.own = own;
    }

    /// Whether some connection is still being made, or moved.
    pub fn is_busy(&self) -> bool {
        self.peers.len() > self.sessions
    }

    /// The lanes that are in use or being tried.
    pub fn plan(&self, key: PeerKey) -> Option<&Plan> {
        Some(&self.peers.get(&key)?.attempt.as_ref()?.plan)
    }

    /// Asks for a connection. Unless it is up already, `ready` or `unreachable` follows.
    pub fn want(&mut self, fabric: &mut impl Fabric, address: &Arc<Address>) {
        let key = PeerKey::of(address);
        let peer = self.peer(key, address);
        peer.wanted = true;
        if peer.attempt.is_none() {
            self.go_on(fabric, key);
        }
    }

    /// Closes a connection, or gives up making it.
    pub fn end(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        self.forget_session(key);
        self.give_up(fabric, key);
        self.cancel_move(fabric, key);
    }

    fn give_up(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        if let Some(peer) = self.peers.get_mut(&key) {
            (peer.wanted, peer.is_crowded, peer.is_return) = (false, false, false);
            peer.failures.clear();
            self.recall_scouts(fabric, key);
            self.abandon(fabric, key);
            self.go_on(fabric, key);
        }
    }

    /// A link from [`Fabric::connect`] is up.
    pub fn connected(&mut self, fabric: &mut impl Fabric, link: Link) {
        let Some((key, attempt, place)) = self.find(link) else {
            if self.take_scout(link).is_some() {
                self.owners.remove(&link);
                fabric.close(link);
            }
            return;
        };
        match attempt.step {
            Step::Connecting => {
                let result = self.request(fabric, key, link);
                self.settle(fabric, key, result);
            }
            Step::Probing(_) => {
                let attempt = attempt.number;
                self.probe(fabric, link, attempt, place);
            }
            _ => {}
        }
    }

    /// A link of a connection that is not ready has failed.
    pub fn failed(&mut self, fabric: &mut impl Fabric, link: Link, error: Error) {
        if let Some((key, attempt, place)) = self.find(link) {
            let lane = attempt.plan.lanes[place];
            return match (attempt.step, place) {
                (Step::Connecting, _) if self.proves_death(key, lane, &error) => {
                    self.mourn(fabric, key, error)
                }
                // Hanging up would make the caller blame the first lane.
                (Step::Replied, 1..) => self.refuse(fabric, key, (place, error)),
                (Step::Refused, 1..) => {}
                (Step::Ready, _) if key.is_move => {
                    fabric.move_failed(key.with_move(false));
                    self.give_up(fabric, key)
                }
                _ => self.settle(fabric, key, Err((place, error))),
            };
        }
        if let Some((peer, lane)) = self.take_scout(link) {
            peer.failures.push(Failure { lane, error: error.clone() });
            if self.proves_death(self.owners[&link], lane, &error) {
                self.mourn(fabric, self.owners[&link], error);
            }
        }
        if let Some(peer) = self.owners.remove(&link).and_then(|key| self.peers.get_mut(&key)) {
            peer.standby.retain(|(other, _)| *other != link);
        }
        fabric.close(link);
    }

    /// Data has come on a link. That is as good as the caller's `ready`, which it may overtake.
    pub fn data(&mut self, fabric: &mut impl Fabric, link: Link) {
        self.message(fabric, link, &Message::Ready.pack());
    }

    /// A message from [`Fabric::send`] has come on a link of a connection that is not ready.
    pub fn message(&mut self, fabric: &mut impl Fabric, link: Link, packed: &[u8]) {
        let message = match Message::unpack(packed) {
            Ok(message) => message,
            Err(error) => return self.failed(fabric, link, error),
        };
        let own = self.own.identity.id;
        let known = self.owners.contains_key(&link);
        let found = self.find(link).map(|(key, attempt, place)| (key, attempt.step, place));
        match (message, found) {
            (Message::Request(request), _) if !known => self.offered(fabric, link, request),
            (Message::Probe { worker, attempt, lane, is_move, proof }, _) => {
                let key = PeerKey { worker, mirror: worker == own, is_move };
                let is_proved = |it: &Peer| probe_proof(&it.address, own, attempt, lane) == proof;
                let is_proved = self.peers.get(&key).is_some_and(is_proved);
                let slot = (self
                    .attempt(key)
                    .filter(|it| is_proved && it.step == Step::Replied && it.number == attempt))
                .and_then(|attempt| attempt.links.get_mut(usize::from(lane)))
                .filter(|slot| if known { **slot == Some(link) } else { slot.is_none() });
                let Some(slot) = slot else { return self.failed(fabric, link, out_of_turn()) };
                *slot = Some(link);
                self.owners.insert(link, key);
                fabric.send(link, Message::Echo.pack());
            }
            (Message::Reply { endpoints }, Some((key, Step::Requested, 0))) => {
                let result = self.build(fabric, key, &endpoints);
                self.settle(fabric, key, result);
            }
            (
                Message::Refusal { lane, is_shortage, cause },
                Some((key, Step::Requested | Step::Probing(_), 0)),
            ) => {
                let status = if is_shortage { Status::ExceedsLimit } else { Status::Unreachable };
                let error = Error::new(status, format!("at the peer: {cause}"));
                self.settle(fabric, key, Err((lane.into(), error)));
            }
            (Message::Crowded, Some((key, Step::Requested, 0))) if key.is_move => {
                self.give_up(fabric, key)
            }
            (Message::Crowded, Some((key, Step::Requested, 0))) if !self.peers[&key].is_crowded => {
                self.peers.entry(key).and_modify(|peer| peer.is_crowded = true);
                self.abandon(fabric, key);
                self.go_on(fabric, key);
            }
            (Message::Gone, Some((key, Step::Requested, 0)))
                if self.peers[&key].session.is_some() =>
            {
                self.on_gone(fabric, key)
            }
            (Message::Echo, Some((key, Step::Probing(left), 1..))) => {
                self.probed(fabric, key, left - 1)
            }
            (Message::Ready, Some((key, Step::Replied, _))) if self.is_linked(key) => {
                self.finish(fabric, key)
            }
            // It has crossed our refusal, which the caller no longer reads.
            (Message::Ready, Some((key, Step::Refused, _))) => {
                self.settle(fabric, key, Err((0, out_of_turn())))
            }
            _ => self.failed(fabric, link, out_of_turn()),
        }
    }

    fn peer(&mut self, key: PeerKey, address: &Arc<Address>) -> &mut Peer {
        self.peers.entry(key).or_insert_with(|| Peer {
            address: Arc::clone(address),
            wanted: false,
            is_crowded: false,
            attempt: None,
            failures: Vec::new(),
            standby: Vec::new(),
            scouts: Vec::new(),
            session: None,
            answered: None,
            proven: Vec::new(),
            is_return: false,
        })
    }

    fn attempt(&mut self, key: PeerKey) -> Option<&mut Attempt> {
        self.peers.get_mut(&key)?.attempt.as_mut()
    }

    /// The attempt that a link belongs to, and its place there.
    fn find(&mut self, link: Link) -> Option<(PeerKey, &mut Attempt, usize)> {
        let key = *self.owners.get(&link)?;
        let attempt = self.attempt(key)?;
        let place = attempt.links.iter().position(|it| *it == Some(link))?;
        Some((key, attempt, place))
    }

    /// The present attempt's lanes, each with its place and way.
    fn lanes(&self, key: PeerKey) -> Vec<(usize, Lane, Option<Way>)> {
        let lanes = self.plan(key).into_iter().flat_map(|plan| &plan.lanes).enumerate();
        lanes.map(|(place, &lane)| (place, lane, way(self.own.iface(lane.local)))).collect()
    }

    fn link(&self, key: PeerKey, place: usize) -> Option<Link> {
        self.peers.get(&key)?.attempt.as_ref()?.links[place]
    }

    fn is_linked(&self, key: PeerKey) -> bool {
        let linked =
            |&(place, _, way)| self.link(key, place).is_some() != (way == Some(Way::Unlinked));
        self.lanes(key).iter().all(linked)
    }

    fn adopt(&mut self, key: PeerKey, place: usize, link: Link) {
        self.owners.insert(link, key);
        if let Some(attempt) = self.attempt(key) {
            attempt.links[place] = Some(link);
        }
    }

    fn advance(&mut self, key: PeerKey, step: Step) -> u32 {
        self.attempt(key).map_or(0, |attempt| {
            attempt.step = step;
            attempt.number
        })
    }

    fn begin(&mut self, key: PeerKey, step: Step, number: u32, plan: Plan) {
        if let Some(peer) = self.peers.get_mut(&key) {
            self.paired += usize::from(plan.is_paired(&self.own));
            let (is_callee, links) = (step == Step::Replied, vec![None; plan.lanes.len()]);
            if is_callee && peer.answered.is_none_or(|last| is_later(number, last)) {
                peer.answered = Some(number);
            }
            peer.attempt = Some(Attempt { step, number, is_callee, plan, links });
        }
    }

    fn abandon(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        self.release(key).into_iter().for_each(|link| fabric.close(link));
    }

    /// Forgets the present attempt, and returns its links.
    fn release(&mut self, key: PeerKey) -> Vec<Link> {
        let Some(attempt) = self.peers.get_mut(&key).and_then(|peer| peer.attempt.take()) else {
            return Vec::new();
        };
        self.paired -= usize::from(attempt.plan.is_paired(&self.own));
        attempt.links.into_iter().flatten().inspect(|link| _ = self.owners.remove(link)).collect()
    }

    /// On a fault, ends the attempt and goes on to the next.
    fn settle(&mut self, fabric: &mut impl Fabric, key: PeerKey, result: Result<(), Fault>) {
        let (Err((place, error)), Some(peer)) = (result, self.peers.get_mut(&key)) else { return };
        let is_unanswered =
            place == 0 && matches!(error.status(), Status::TimedOut | Status::Unreachable);
        if let Some(Attempt {
            step: Step::Connecting | Step::Requested | Step::Probing(_),
            plan,
            ..
        }) = &peer.attempt
        {
            peer.failures
                .push(Failure { lane: *plan.lanes.get(place).unwrap_or(&plan.lanes[0]), error });
        }
        self.abandon(fabric, key);
        if is_unanswered && !key.is_move {
            self.send_scouts(fabric, key);
        }
        self.go_on(fabric, key);
    }

    fn send_scouts(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        let is_crowded = self.is_crowded(key);
        let peer = self.peers.get_mut(&key).filter(|it| it.wanted && it.scouts.is_empty());
        let Some(peer) = peer else { return };
        let mut passed = peer.failures.clone();
        while let Ok(plan) = peer.plan(fabric, &passed, is_crowded) {
            let lane = plan.lanes[0];
            passed.push(Failure { lane, error: Error::new(Status::Busy, "it has a scout") });
            // If this fails, so will the attempt on that lane, and at once.
            if let Ok(link) = fabric.connect(lane, &peer.address) {
                peer.scouts.push((link, lane));
                self.owners.insert(link, key);
            }
        }
    }

    fn take_scout(&mut self, link: Link) -> Option<(&mut Peer, Lane)> {
        let peer = self.peers.get_mut(self.owners.get(&link)?)?;
        let (_, lane) = peer.scouts.extract_if(.., |(it, _)| *it == link).next()?;
        Some((peer, lane))
    }

    fn recall_scouts(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        for (link, _) in self.peers.get_mut(&key).into_iter().flat_map(|it| it.scouts.drain(..)) {
            self.owners.remove(&link);
            fabric.close(link);
        }
    }

    /// With no attempt under way: takes a waiting request, or calls, or forgets the peer. One that has
    /// a session is only left to rest.
    fn go_on(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        let is_crowded = self.is_crowded(key);
        let is_up = self.is_up(key.with_move(false));
        self.turn_away_strays(fabric, key);
        while let Some(peer) = self.peers.get_mut(&key) {
            let is_due = |it: &(Link, Box<Request>)| key.is_move || it.1.session == peer.session;
            if let Some(place) = peer.standby.iter().rposition(is_due) {
                let (link, request) = peer.standby.remove(place);
                return self.answer(fabric, key, link, *request);
            }
            let plan = match peer.wanted.then(|| peer.plan(fabric, &peer.failures, is_crowded)) {
                Some(Ok(plan)) if !key.is_move || (is_up && peer.is_return) => plan,
                Some(Ok(plan)) if is_up && plan.is_paired(&self.own) != is_crowded => plan,
                Some(Err(error)) if !key.is_move => {
                    fabric.unreachable(key, error, &peer.failures);
                    break;
                }
                Some(_) if !peer.is_return => {
                    self.warn_of_staying(key);
                    break;
                }
                _ => break,
            };
            let scout = peer.scouts.extract_if(.., |(_, lane)| *lane == plan.lanes[0]).next();
            match scout.map_or_else(|| fabric.connect(plan.lanes[0], &peer.address), |it| Ok(it.0))
            {
                Ok(link) => {
                    self.attempts = self.attempts.wrapping_add(1);
                    self.begin(key, Step::Connecting, self.attempts, plan);
                    return self.adopt(key, 0, link);
                }
                Err(error) => peer.failures.push(Failure { lane: plan.lanes[0], error }),
            }
        }
        self.recall_scouts(fabric, key);
        match self.peers.get_mut(&key).filter(|peer| peer.session.is_some()) {
            Some(peer) => (peer.wanted, peer.failures) = (false, Vec::new()),
            None => drop(self.peers.remove(&key)),
        }
    }
}
