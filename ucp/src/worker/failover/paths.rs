//! The paths to a connection's peer: which to try, and how long to wait for each.

use std::{sync::Arc, time::Duration};

use ucs::{Error, Key, Result, Status};
use uct::{Medium, Usage};
use wireup::{Address, Failure, Lane, Link, PeerKey, Plan};

use super::super::Worker;
use crate::conn::{Due, Spare};

/// How long a host may be silent on one path while there is another. A lost packet is sent again
/// three times within that.
const PATIENCE: Duration = Duration::from_secs(2);

impl Worker {
    /// How long a connection may be without a path.
    pub(super) fn outage_limit(&self, key: Key) -> Duration {
        let home = self.parts.failover.histories.get(key).map(|it| it.detour.home());
        let is_socket = |lane: &Lane| self.ports.attr(lane.local).medium == Medium::Socket;
        let settings = self.parts.net.context.settings();
        match home.is_some_and(|plan| plan.lanes.iter().any(is_socket)) {
            true => settings.tcp_outage_limit(),
            false => settings.ud_timeout,
        }
    }

    /// The lanes of a plan that carry data, in words.
    pub(super) fn name_lanes(&self, plan: &Plan) -> String {
        let mut names: Vec<String> = Vec::new();
        for lane in &plan.lanes[plan.main()..] {
            let name = self.resource(lane.local).to_string();
            names.extend((!names.contains(&name)).then_some(name));
        }
        names.join(" and ")
    }

    /// Like [`select_with`](Self::select_with), for a connection with a session. Shared memory has
    /// failed that one already, or it would not need any.
    fn select_lossy(
        &self,
        peer: &Address,
        (failures, suspects): (&[Failure], &[Failure]),
        is_crowded: bool,
    ) -> Result<Plan> {
        let mut failures = failures.to_vec();
        let is_local = |index: u8| self.ports.attr(index).medium <= Medium::Memory;
        for ours in self.parts.own.ifaces.iter().filter(|it| is_local(it.index)) {
            let theirs = peer.ifaces.iter().filter(|it| it.transport == ours.transport);
            failures.extend(theirs.filter(|it| (it.usage & ours.usage).contains(Usage::DATA)).map(
                |it| {
                    let error = Error::new(Status::Unsupported, "a connection cannot move to it");
                    Failure { lane: Lane { local: ours.index, remote: it.index }, error }
                },
            ));
        }
        self.select_with(peer, &failures, suspects, is_crowded).plan
    }

    fn has_path_without(&self, peer: &Address, lane: Lane) -> bool {
        let failure = Failure { lane, error: Error::new(Status::Busy, "it is left out") };
        self.select_lossy(peer, (&[failure], &[]), false).is_ok()
    }

    /// Has the links of a connection fail soon, where it could do without them.
    pub(in crate::worker) fn set_patience(
        &mut self,
        key: Key,
        plan: &Plan,
        links: &[Option<Link>],
    ) {
        let conn = &self.parts.net.conns[key];
        let Some((_, peer)) = conn.peer().filter(|_| conn.has_session()) else { return };
        let is_spare = |place: usize| self.has_path_without(peer, plan.lanes[place]);
        // A path that is down now still counts.
        let spare = Spare {
            aux: plan.has_aux && is_spare(0),
            rails: conn.spare().rails || self.parts.failover.is_away(key) || is_spare(plan.main()),
        };
        self.parts.net.conns[key].set_spare(spare);
        for &link in links.iter().flatten() {
            if self.parts.net.conns[key].can_do_without(link) {
                self.limit_patience(link);
            }
        }
    }

    /// The same for a link that wireup has just made, if that is for a connection with a history.
    pub(in crate::worker) fn set_first_patience(&mut self, link: Link, lane: Lane, peer: &Address) {
        let Some(key) = self.parts.net.conns.of_peer(PeerKey::of(peer)) else { return };
        let Some(history) = self.parts.failover.histories.get(key) else { return };
        let is_rail = self.parts.net.conns[key].spare().rails && !history.detour.home().has_aux;
        if is_rail || self.has_path_without(peer, lane) {
            self.limit_patience(link);
        }
    }

    /// The same for any link that is about to be joined, since that fixes a queue pair's timeouts.
    pub(in crate::worker) fn set_joining_patience(
        &mut self,
        link: Link,
        lane: Lane,
        peer: &Address,
    ) {
        let conns = &self.parts.net.conns;
        let has_spare =
            conns.of_peer(PeerKey::of(peer)).is_some_and(|key| conns[key].spare().rails);
        if has_spare || self.has_path_without(peer, lane) {
            self.limit_patience(link);
        }
    }

    fn limit_patience(&mut self, link: Link) {
        if let Ok(iface) = self.ports.iface(link.iface) {
            iface.set_patience(link.ep, PATIENCE);
        }
    }

    pub(super) fn is_nearer_home(&self, key: Key, plan: &Plan) -> bool {
        let medium = |lane: Lane| self.ports.attr(lane.local).medium;
        self.parts.failover.histories.get(key).is_some_and(|it| it.detour.is_nearer(plan, medium))
    }

    /// The lanes for a suspended connection's next call, or for its return.
    pub(in crate::worker) fn plan_detour(
        &self,
        peer: &Address,
        failures: &[Failure],
        is_return: bool,
    ) -> Result<Plan> {
        let none = || Error::new(Status::Unreachable, "there are no better lanes");
        let key = self.parts.net.conns.of_peer(PeerKey::of(peer)).ok_or_else(none)?;
        let detour = &self.parts.failover.histories.get(key).ok_or_else(none)?.detour;
        let first = if is_return { Some(detour.home()) } else { detour.first_choice() };
        let plan = match first.filter(|_| failures.is_empty()) {
            Some(plan) => plan.clone(),
            None => {
                let own = &self.parts.own;
                let suspects = if is_return { Vec::new() } else { detour.suspects(own, peer) };
                self.select_lossy(peer, (failures, &suspects), !detour.home().is_paired(own))?
            }
        };
        (!is_return || self.is_nearer_home(key, &plan)).then_some(plan).ok_or_else(none)
    }

    /// Checks the lanes that the peer proposes for either, or for a move.
    pub(in crate::worker) fn vet_detour(
        &self,
        key: Key,
        plan: &Plan,
        is_return: bool,
    ) -> Result<(), (usize, Error)> {
        let is_local = self.ports.attr(plan.lanes[plan.main()].local).medium <= Medium::Memory;
        if is_local || (is_return && !self.is_nearer_home(key, plan)) {
            return Err((plan.main(), Error::new(Status::Unsupported, "it will not move there")));
        }
        let Some(history) = self.parts.failover.histories.get(key) else { return Ok(()) };
        let now = self.parts.net.context.clock().now();
        // The first lane has just carried the request.
        let news =
            |(place, lane): (usize, &Lane)| Some((place, history.detour.news_of(*lane, now)?));
        let failed = plan.lanes.iter().enumerate().skip(1).find_map(news);
        failed.map_or(Ok(()), |(place, failure)| Err((place, failure.error.clone())))
    }

    /// Tries for a connection's first lanes, and again later unless it gets them.
    pub(in crate::worker) fn try_return(&mut self, key: Key) {
        let Some(history) = self.parts.failover.histories.get_mut(key) else { return };
        let wait = history.detour.next_wait();
        history.return_at = Some(self.parts.net.context.clock().now() + wait);
        self.parts.set_timer(key, Some((wait, Due::Return(key))));
        if let Some(peer) = self.peer_of(key).filter(|_| !self.parts.net.conns[key].peer_left()) {
            self.refresh_address();
            self.with_wireup(|wireup, worker| wireup.want_return(worker, peer));
        }
    }

    /// The worker's address, with those that its interfaces have now.
    pub(in crate::worker) fn present_address(&self) -> Address {
        let mut address = Address::clone(&self.parts.own);
        for entry in &mut address.ifaces {
            self.ports.get(entry.index).inspect(|iface| entry.address = iface.address());
        }
        address
    }

    /// Has wireup tell peers that address.
    pub(super) fn refresh_address(&mut self) {
        let address = self.present_address();
        if address != *self.parts.own {
            self.parts.own = Arc::new(address);
            self.with_wireup(|wireup, worker| wireup.set_address(Arc::clone(&worker.parts.own)));
        }
    }
}
