//! Which kind of lanes a connection starts on, and the lanes that it moves to.

use std::sync::Arc;

use super::{Fabric, Link, Peer, PeerKey, Step, Way, Wireup, way};
use crate::{Address, Failure, Plan};

/// The lanes that a connection can move to.
#[derive(Debug)]
pub struct NewLanes {
    /// The peer's latest address.
    pub peer: Arc<Address>,
    /// What they are.
    pub plan: Plan,
    /// Their links.
    pub links: Vec<Option<Link>>,
    /// The number of the attempt, which is the same on both sides.
    pub number: u32,
    /// Whether this side is the callee, which is the last to learn that they are up.
    pub is_callee: bool,
    /// Whether they lead back toward the connection's first lanes.
    pub is_return: bool,
    /// The lanes that were tried first.
    pub failures: Vec<Failure>,
}

impl Wireup {
    /// Whether the main lane that is in use or being tried is [paired](Plan::is_paired).
    pub fn is_paired(&self, key: PeerKey) -> bool {
        self.plan(key).is_some_and(|plan| plan.is_paired(&self.own))
    }

    /// Tries for lanes of the other kind for a connection that is up. If that fails, it stays as it is.
    pub fn want_move(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        if self.peers.contains_key(&key.with_move(true)) || !self.is_up(key) {
            return;
        } else if !self.is_paired(key) && !self.has_room_to_move() {
            return fabric.lacks_room(key);
        }
        self.start_move(fabric, key, false);
    }

    /// The same for lanes that are nearer to its first ones.
    pub fn want_return(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        if !self.peers.contains_key(&key.with_move(true)) && self.is_up(key) {
            self.start_move(fabric, key, true);
        }
    }

    fn start_move(&mut self, fabric: &mut impl Fabric, key: PeerKey, is_return: bool) {
        let address = Arc::clone(&self.peers[&key].address);
        let peer = self.peer(key.with_move(true), &address);
        (peer.wanted, peer.is_return) = (true, is_return);
        self.go_on(fabric, key.with_move(true));
    }

    /// The connection for whose move a link is ready.
    pub fn moving_to(&self, link: Link) -> Option<PeerKey> {
        let key = self.owners.get(&link).filter(|key| key.is_move && self.is_up(**key))?;
        Some(key.with_move(false))
    }

    /// Closes the lanes of a move, or gives up making them.
    pub fn cancel_move(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        self.give_up(fabric, key.with_move(true));
    }

    /// Gives a [suspended](Self::suspend) connection the lanes of its move.
    pub fn commit_move(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        let Some(moved) = self.peers.get_mut(&key.with_move(true)) else { return };
        let (attempt, address, answered) =
            (moved.attempt.take(), moved.address.clone(), moved.answered);
        self.owners
            .extend(attempt.iter().flat_map(|it| it.links.iter().flatten()).map(|it| (*it, key)));
        if let Some(peer) = self.peers.get_mut(&key) {
            let is_callee = attempt.as_ref().is_some_and(|it| it.is_callee);
            peer.answered = if is_callee { answered } else { peer.answered };
            (peer.attempt, peer.address) = (attempt, address);
        }
        self.give_up(fabric, key.with_move(true));
    }

    /// A move has run out of lanes. The first time that paired ones are to blame, the user is told.
    pub(super) fn warn_of_staying(&mut self, key: PeerKey) {
        let Some(peer) = self.peers.get(&key).filter(|_| !self.has_warned) else { return };
        let paired = peer.failures.iter().find_map(|Failure { lane, error }| {
            let iface = self.own.iface(lane.local)?;
            (way(Some(iface)) == Some(Way::ToEndpoint)).then_some((iface, error))
        });
        if let Some((iface, error)) = paired {
            self.has_warned = true;
            let peer = &peer.address;
            ucs::log!(Warn, "{peer} is busy, but has to do without {iface} for now: {error}");
        }
    }

    pub(super) fn is_up(&self, key: PeerKey) -> bool {
        self.peers
            .get(&key)
            .and_then(|it| it.attempt.as_ref())
            .is_some_and(|it| it.step == Step::Ready)
    }

    pub(super) fn has_room_to_move(&self) -> bool {
        self.paired < self.most_paired.saturating_mul(2)
    }

    /// Whether a new connection, or the move of one, should have datagrams.
    pub(super) fn is_crowded(&self, key: PeerKey) -> bool {
        let says_so = |peer: &Peer| peer.is_crowded || peer.address.is_crowded;
        match key.is_move {
            true => self.is_paired(key.with_move(false)),
            false => {
                self.own.is_crowded
                    || self.paired >= self.most_paired
                    || self.peers.get(&key).is_some_and(says_so)
            }
        }
    }
}
