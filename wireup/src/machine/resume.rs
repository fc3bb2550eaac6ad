//! New lanes for a connection that has lost its own.
//!
//! A connection is named by its *session*, which is the attempt that first made it. Both sides call
//! again with that name, and crossed calls are settled as ever. A worker that has no such session
//! says `gone`, so a peer that has ended the connection or restarted is never taken for its former self.

use ucs::{Error, Status};

use super::{Fabric, Link, PeerKey, Step, Wireup, is_later};
use crate::{
    Lane,
    message::{Message, Request},
};

/// The name that an attempt gives to its connection. It is never 0.
pub(super) fn session_of(number: u32, caller: u64, callee: u64) -> u64 {
    u64::from(number) << 2 | u64::from(caller < callee) << 1 | 1
}

impl Wireup {
    /// The links of a connection that is up, by their places in its plan.
    pub fn links(&self, key: PeerKey) -> &[Option<Link>] {
        let attempt = self.peers.get(&key).and_then(|it| it.attempt.as_ref());
        attempt.filter(|it| it.step == Step::Ready).map_or(&[], |it| &it.links)
    }

    /// Takes a connection off its lanes, and returns their links for the caller to close. It then
    /// waits for [`resume`](Self::resume) or [`commit_move`](Self::commit_move).
    pub fn suspend(&mut self, key: PeerKey) -> Vec<Link> {
        let lanes = self.plan(key).map(|plan| plan.lanes.clone()).unwrap_or_default();
        if let Some(peer) = self.peers.get_mut(&key) {
            peer.wanted = false;
            peer.proven.retain(|lane| !lanes.contains(lane));
            peer.proven.extend(lanes);
        }
        self.release(key)
    }

    /// Answers a suspended connection's peer if that has called, and otherwise, with `calls`, tries
    /// each path once. [`Fabric::resumed`] follows, or `unreachable`, or `gone`.
    pub fn resume(&mut self, fabric: &mut impl Fabric, key: PeerKey, calls: bool) {
        self.cancel_move(fabric, key);
        let Some(peer) = self.peers.get_mut(&key) else { return };
        peer.wanted |= calls;
        if peer.attempt.is_none() {
            self.go_on(fabric, key);
        }
    }

    /// Whether a request shows that the peer has given up our present attempt, or our lanes.
    pub(super) fn is_superseded(&self, key: PeerKey, request: &Request) -> bool {
        let attempt = self.peers.get(&key).and_then(|it| it.attempt.as_ref());
        attempt.is_some_and(|it| match it.is_callee {
            true => is_later(request.attempt, it.number),
            false => request.answered == Some(it.number),
        })
    }

    /// Turns away the calls for a session that is not ours. The caller hangs up.
    pub(super) fn turn_away_strays(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        let Some(peer) = self.peers.get_mut(&key).filter(|_| !key.is_move) else { return };
        let is_stray =
            |request: &Request| request.session.is_some_and(|it| Some(it) != peer.session);
        for (link, _) in peer.standby.extract_if(.., |it| is_stray(&it.1)) {
            self.owners.remove(&link);
            fabric.send(link, Message::Gone.pack());
        }
    }

    /// Whether a call that has failed so proves the death of a suspended connection's peer. Only a
    /// lane that has led to that peer can: another may lead to some other host.
    pub(super) fn proves_death(&self, key: PeerKey, lane: Lane, error: &Error) -> bool {
        error.status() == Status::Unreachable
            && self.peers.get(&key).is_some_and(|it| it.proven.contains(&lane))
    }

    /// The peer does not have our session.
    pub(super) fn on_gone(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        if !fabric.may_start_afresh(key) {
            let error = Error::new(Status::ConnectionReset, "it has ended the connection");
            return self.mourn(fabric, key, error);
        }
        self.abandon(fabric, key);
        self.forget_session(key);
        self.go_on(fabric, key);
    }

    /// Calls no more, until the connection is [ended](Self::end).
    pub(super) fn mourn(&mut self, fabric: &mut impl Fabric, key: PeerKey, error: Error) {
        self.peers.entry(key).and_modify(|peer| peer.wanted = false);
        self.recall_scouts(fabric, key);
        self.abandon(fabric, key);
        fabric.gone(key, error);
    }

    pub(super) fn forget_session(&mut self, key: PeerKey) {
        if let Some(peer) = self.peers.get_mut(&key) {
            self.sessions -= usize::from(peer.session.take().is_some());
            peer.proven = Vec::new();
        }
    }
}
