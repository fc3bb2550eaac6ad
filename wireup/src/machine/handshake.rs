//! The steps of one attempt, from the request to `ready`.

use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::{
    Attempt, Fabric, Fault, Link, MAX_STANDBY, NewLanes, Peer, PeerKey, Step, Way, Wireup,
    out_of_turn, resume::session_of, way,
};
use crate::{
    Address, Lane, Plan,
    message::{Message, Request},
};

/// Ties a probe to the caller, whose id alone is public.
pub(super) fn probe_proof(caller: &Address, callee: u64, attempt: u32, lane: u8) -> u64 {
    caller.identity.proof(&[b"probe", &callee.to_le_bytes(), &attempt.to_le_bytes(), &[lane]])
}

impl Wireup {
    /// Makes the endpoints of the endpoint-to-endpoint lanes, and returns each lane's address.
    fn create(&mut self, fabric: &mut impl Fabric, key: PeerKey) -> Result<Vec<Vec<u8>>, Fault> {
        let mut endpoints = Vec::new();
        let main = self.plan(key).map_or(0, Plan::main);
        for (place, lane, way) in self.lanes(key) {
            endpoints.push(Vec::new());
            if way == Some(Way::ToEndpoint) {
                let is_rail = place > main;
                let (link, address) =
                    fabric.create(lane, is_rail).map_err(|error| (place, error))?;
                self.adopt(key, place, link);
                endpoints[place] = address;
            }
        }
        Ok(endpoints)
    }

    fn join(
        &mut self,
        fabric: &mut impl Fabric,
        key: PeerKey,
        endpoints: &[Vec<u8>],
    ) -> Result<(), Fault> {
        for (place, lane, _) in self.lanes(key).into_iter().skip(1) {
            if let Some(link) = self.link(key, place) {
                let endpoint = endpoints.get(place).ok_or_else(|| (0, out_of_turn()))?;
                let joined = fabric.join(link, lane, &self.peers[&key].address, endpoint);
                joined.map_err(|error| (place, error))?;
            }
        }
        Ok(())
    }

    pub(super) fn request(
        &mut self,
        fabric: &mut impl Fabric,
        key: PeerKey,
        link: Link,
    ) -> Result<(), Fault> {
        let endpoints = self.create(fabric, key)?;
        let attempt = self.advance(key, Step::Requested);
        if let Some(plan) = self.plan(key).cloned() {
            let (peer, from) = (&self.peers[&key], Address::clone(&self.own));
            let (is_move, insists) = (key.is_move, peer.is_crowded || !peer.failures.is_empty());
            let (is_return, answered) = (peer.is_return, peer.answered);
            let session = self.peers.get(&key.with_move(false)).and_then(|it| it.session);
            let request = Request {
                attempt,
                is_move,
                insists,
                is_return,
                session,
                answered,
                plan,
                endpoints,
                from,
            };
            fabric.send(link, Message::Request(Box::new(request)).pack());
        }
        Ok(())
    }

    pub(super) fn offered(&mut self, fabric: &mut impl Fabric, link: Link, request: Box<Request>) {
        let (own, worker) = (self.own.identity.id, request.from.identity.id);
        let key = PeerKey { worker, mirror: worker == own, is_move: request.is_move };
        if key.is_move && (key.mirror || !self.peers.contains_key(&key.with_move(false))) {
            return fabric.close(link);
        }
        let peer = self.peer(key, &Arc::new(request.from.clone()));
        if peer.standby.len() == MAX_STANDBY {
            return fabric.close(link);
        }
        let step = peer.attempt.as_ref().map(|attempt| attempt.step);
        let coming = peer.attempt.as_ref().map(|it| session_of(it.number, worker, own));
        let is_early = !key.is_move && peer.session.is_none() && request.session == coming;
        // A peer that starts anew waits until we have learnt that the old connection is over.
        let is_due = key.is_move || request.session == peer.session;
        let supersedes =
            is_due && !key.is_move && peer.session.is_some() && self.is_superseded(key, &request);
        let yields = match step {
            None => true,
            Some(Step::Connecting) => is_due,
            Some(Step::Requested) => supersedes || (is_due && own > worker),
            Some(Step::Ready) => false,
            // The call has overtaken `ready`. Its session is about to be denied, so it must not come about.
            Some(Step::Replied) if is_early => true,
            Some(_) => supersedes,
        };
        self.peers.entry(key).and_modify(|peer| peer.standby.push((link, request)));
        self.owners.insert(link, key);
        self.turn_away_strays(fabric, key);
        if yields {
            self.abandon(fabric, key);
            self.go_on(fabric, key);
        } else if supersedes {
            fabric.deserted(key);
        }
    }

    pub(super) fn answer(
        &mut self,
        fabric: &mut impl Fabric,
        key: PeerKey,
        link: Link,
        request: Request,
    ) {
        let Request { attempt, is_move, insists, session, plan, endpoints: theirs, from, .. } =
            request;
        let (present, is_return) = (key.with_move(false), is_move && request.is_return);
        let is_again = is_return || (session.is_some() && !is_move);
        let is_stale = is_move
            && (!self.is_up(present)
                || self.peers[&present].session != session
                || (!is_return && self.is_paired(present) == plan.is_paired(&self.own)));
        let lacks_room = plan.is_paired(&self.own)
            && !is_again
            && match is_move {
                true => !self.has_room_to_move(),
                false => {
                    !insists
                        && self.paired >= self.most_paired
                        && fabric.plan(&from, &[], true).is_ok_and(|it| !it.is_paired(&self.own))
                }
            };
        let misfit = plan.lanes.iter().enumerate().position(|(place, lane)| {
            let (Some(local), Some(remote)) = (self.own.iface(lane.local), from.iface(lane.remote))
            else {
                return true;
            };
            local.transport != remote.transport
                || (place == 0
                    && (lane.local != link.iface || way(Some(local)) != Some(Way::ToIface)))
                || (place == plan.main() && way(Some(local)) == Some(Way::Unlinked))
        });
        if let Some(peer) = self.peers.get_mut(&key) {
            peer.address = Arc::new(from);
            // Our own move gives way to one of another kind.
            peer.wanted &= std::mem::replace(&mut peer.is_return, is_return) == is_return;
        }
        let fit = match misfit {
            Some(place) => Err((place, Error::new(Status::Protocol, "it has no such interface"))),
            None if !is_stale && session.is_some() => fabric.vet(present, &plan, is_return),
            None => Ok(()),
        };
        self.begin(key, Step::Replied, attempt, plan);
        self.adopt(key, 0, link);
        if lacks_room || is_stale {
            self.advance(key, Step::Refused);
            fabric.send(link, Message::Crowded.pack());
            return if is_move && !is_stale {
                fabric.lacks_room(present)
            };
        }
        let built = fit
            .and_then(|()| self.create(fabric, key))
            .and_then(|ours| self.join(fabric, key, &theirs).map(|()| ours));
        match built {
            Ok(endpoints) => fabric.send(link, Message::Reply { endpoints }.pack()),
            Err(fault) => self.refuse(fabric, key, fault),
        }
    }

    pub(super) fn refuse(&mut self, fabric: &mut impl Fabric, key: PeerKey, (place, error): Fault) {
        self.advance(key, Step::Refused);
        if let Some(first) = self.link(key, 0) {
            let is_shortage = matches!(error.status(), Status::NoMemory | Status::ExceedsLimit);
            let refusal =
                Message::Refusal { lane: place as u8, is_shortage, cause: error.to_string() };
            fabric.send(first, refusal.pack());
        }
    }

    /// After the reply, connects and probes every lane but the first.
    pub(super) fn build(
        &mut self,
        fabric: &mut impl Fabric,
        key: PeerKey,
        endpoints: &[Vec<u8>],
    ) -> Result<(), Fault> {
        self.join(fabric, key, endpoints)?;
        let (attempt, mut probes) = (self.advance(key, Step::Probing(0)), 0);
        for (place, lane, way) in self.lanes(key).into_iter().skip(1) {
            if let Some(link) = self.link(key, place) {
                self.probe(fabric, link, attempt, place);
            } else if way == Some(Way::ToIface) {
                let link = fabric
                    .connect(lane, &self.peers[&key].address)
                    .map_err(|error| (place, error))?;
                self.adopt(key, place, link);
            }
            probes += usize::from(way != Some(Way::Unlinked));
        }
        self.probed(fabric, key, probes);
        Ok(())
    }

    pub(super) fn probe(&self, fabric: &mut impl Fabric, link: Link, attempt: u32, place: usize) {
        let (worker, lane) = (self.own.identity.id, place as u8);
        let PeerKey { worker: callee, is_move, .. } = self.owners[&link];
        let proof = probe_proof(&self.own, callee, attempt, lane);
        fabric.send(link, Message::Probe { worker, attempt, lane, is_move, proof }.pack());
    }

    pub(super) fn probed(&mut self, fabric: &mut impl Fabric, key: PeerKey, left: usize) {
        self.advance(key, Step::Probing(left.max(1)));
        let main = self.plan(key).and_then(|plan| self.link(key, plan.main()));
        if let (0, Some(main)) = (left, main) {
            fabric.send(main, Message::Ready.pack());
            self.finish(fabric, key);
        }
    }

    pub(super) fn finish(&mut self, fabric: &mut impl Fabric, key: PeerKey) {
        self.advance(key, Step::Ready);
        self.recall_scouts(fabric, key);
        let Some(Peer {
            address,
            attempt: Some(attempt),
            failures,
            wanted,
            session,
            is_return,
            ..
        }) = self.peers.get_mut(&key)
        else {
            return;
        };
        let (failures, Attempt { number, is_callee, .. }) = (std::mem::take(failures), &*attempt);
        let (number, is_callee, is_return) = (*number, *is_callee, *is_return);
        if key.is_move {
            *wanted = false;
            let (plan, links, peer) =
                (attempt.plan.clone(), attempt.links.clone(), address.clone());
            let lanes = NewLanes { peer, plan, links, number, is_callee, is_return, failures };
            return fabric.ready_to_move(key.with_move(false), lanes);
        } else if session.is_some() {
            return fabric.resumed(key, address, &attempt.plan, &attempt.links);
        }
        let ids = [self.own.identity.id, key.worker];
        *session =
            Some(session_of(number, ids[usize::from(is_callee)], ids[usize::from(!is_callee)]));
        self.sessions += 1;
        let name =
            |lane: Lane| self.own.iface(lane.local).map(ToString::to_string).unwrap_or_default();
        if !failures.is_empty() {
            let causes: Vec<_> =
                failures.iter().map(|it| format!("{} ({})", name(it.lane), it.error)).collect();
            let main = name(attempt.plan.lanes[attempt.plan.main()]);
            ucs::log!(Warn, "using {main} to reach {address}, without {}", causes.join(", or "));
        }
        fabric.ready(key, address, &attempt.plan, &attempt.links, &failures);
    }
}
