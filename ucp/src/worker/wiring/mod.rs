//! Runs wireup on the worker's interfaces, and begins and ends connections.
//!
//! | File | Job |
//! |---|---|
//! | here | Selecting and binding lanes, wireup's frames, and the end of a connection |
//! | `fabric` | What wireup asks of the worker, and tells it |
//! | `tasks` | The agenda's tasks, and links that are lost |

mod fabric;
mod tasks;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use smallvec::SmallVec;
use ucs::{Error, Key, SpanMut, Status};
use uct::{Caps, Medium, Peer, Refused};
use wireup::{
    Address, Fabric, Failure, IfaceEntry, Link, PeerKey, Plan, Rejection, Selection, Site,
    Suspects, Wireup,
};

use super::Worker;
use crate::{
    conn::{Bound, Rail},
    memory::any_part_of,
    wire,
};

/// Writes that are complete once a lane has taken them. Where that cannot say later which of them
/// have landed, a session sends them as frames.
const UNANSWERED: Caps =
    Caps::PUT_SHORT.union(Caps::PUT_BCOPY).union(Caps::ATOMIC_ALL).union(Caps::ATOMIC_BASIC);

pub struct Wiring {
    /// `None` while it runs.
    wireup: Option<Wireup>,
    /// What the context has not opened, and the interfaces that failed to open here.
    unused: Vec<Rejection>,
    suspects: Suspects,
    /// Frames of wireup and of moves, each with its id.
    unsent: VecDeque<(Link, u8, Vec<u8>)>,
    partial: BTreeMap<Link, Vec<u8>>,
    /// Links without messages, which wireup knows nothing of, with their connection.
    own: Vec<(Key, Link)>,
    /// When each peer that has not answered yet was first called.
    calls: BTreeMap<PeerKey, Duration>,
    /// The user has been told that a peer is being called again.
    has_warned: bool,
    /// Why the worker has failed as a whole.
    failure: Option<Error>,
}

impl Wiring {
    pub fn new(wireup: Wireup, unused: Vec<Rejection>) -> Self {
        let (suspects, unsent, partial, own, calls, has_warned, failure) = Default::default();
        Self {
            wireup: Some(wireup),
            unused,
            suspects,
            unsent,
            partial,
            own,
            calls,
            has_warned,
            failure,
        }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// How many words of moves wait for room on a link.
    pub fn unsent_words(&self, link: Link) -> usize {
        self.unsent.iter().filter(|it| (it.0, it.1) == (link, wire::MOVE)).count()
    }

    pub fn plan(&self, peer: PeerKey) -> Option<&Plan> {
        self.wireup.as_ref()?.plan(peer)
    }

    pub fn links(&self, peer: PeerKey) -> &[Option<Link>] {
        self.wireup.as_ref().map_or(&[], |wireup| wireup.links(peer))
    }

    pub fn is_paired(&self, peer: PeerKey) -> bool {
        self.wireup.as_ref().is_some_and(|wireup| wireup.is_paired(peer))
    }
}

pub fn shut_down() -> Error {
    Error::new(Status::Canceled, "the worker is being destroyed")
}

impl Worker {
    /// Whether some connection is being made.
    pub(super) fn is_wiring(&self) -> bool {
        self.parts.net.conns.has_strangers()
            || self.wiring.has_unsent()
            || self.moves.are_under_way()
            || self.wiring.wireup.as_ref().is_none_or(Wireup::is_busy)
    }

    pub(super) fn with_wireup(&mut self, run: impl FnOnce(&mut Wireup, &mut Self)) {
        let mut wireup = self.wiring.wireup.take().expect("wireup is not re-entered");
        run(&mut wireup, self);
        self.wiring.wireup = Some(wireup);
        self.parts.pace.survey_soon();
    }

    pub(super) fn select(
        &self,
        peer: &Address,
        failures: &[Failure],
        is_crowded: bool,
    ) -> Selection {
        let suspects = self.wiring.suspects.against(peer, self.parts.net.context.clock().now());
        self.select_with(peer, failures, &suspects, is_crowded)
    }

    pub(super) fn select_with(
        &self,
        peer: &Address,
        failures: &[Failure],
        suspects: &[Failure],
        is_crowded: bool,
    ) -> Selection {
        let name = peer.to_string();
        let reach = |local: u8, remote: &IfaceEntry| {
            let iface = self
                .ports
                .get(local)
                .ok_or_else(|| self.wiring.failure.clone().unwrap_or_else(shut_down))?;
            iface.reach(Peer { identity: &peer.identity, address: &remote.address, name: &name })
        };
        let (address, settings, unused) =
            (&*self.parts.own, self.parts.net.context.settings(), &self.wiring.unused[..]);
        let attr = &|local| *self.ports.attr(local);
        wireup::select(
            &Site { address, settings, unused, suspects, is_crowded, attr, reach: &reach },
            peer,
            failures,
        )
    }

    pub(super) fn call_again(&mut self, conn: Key) {
        self.call_suspended(conn);
        let conn = self.parts.net.conns.get(conn).filter(|conn| !conn.is_connected());
        if let Some((_, address)) = conn.and_then(|conn| conn.peer().cloned()) {
            self.with_wireup(|wireup, worker| wireup.want(worker, &address));
        }
    }

    /// Ends a connection, and with it everything that depends on it.
    pub(super) fn end_conn(&mut self, key: Key, error: &Error) {
        let Some(conn) = self.parts.net.conns.remove(key) else { return };
        if let Some(&(peer, _)) = conn.peer() {
            ucs::log!(Debug, "a connection has ended: {error}");
            self.log_traffic(&conn);
            self.parts.journal.count_traffic(conn.counters());
            self.forget_moves(key);
            self.parts.forget_history(key);
            if conn.has_session() {
                self.say_end(peer);
            }
            for (_, link) in self.wiring.own.extract_if(.., |it| it.0 == key).collect::<Vec<_>>() {
                Fabric::close(self, link);
            }
            self.with_wireup(|wireup, worker| wireup.end(worker, peer));
            self.wiring.calls.remove(&peer);
        }
        let parts = &mut self.parts;
        // A peer that has left in good order owes a flush nothing, unless it was written to.
        let is_harmless = !parts.rma.end_conn(key, error) && conn.peer_left();
        let waiting = parts.fail_channels(key, error, is_harmless);
        parts.server.end_conn(key);
        if let Some(it) = parts.ams.end_conn(key) {
            parts.arrivals.forget(&mut parts.net, it.0, None);
        }
        parts.arrivals.end_conn(&mut parts.net, key, &conn, error);
        parts.tags.prune(&mut parts.arrivals);
        conn.close(&mut self.ports, &mut parts.net.flow);
        if conn.ops() > 0 {
            parts.abort_all(|op| op.conn() == key, error, is_harmless);
        }
        waiting.into_iter().for_each(|endpoint| self.attach(endpoint));
    }

    /// Ends every connection and operation, and closes the interfaces for good.
    pub(super) fn end_everything(&mut self, error: &Error) {
        self.parts.registry.stop();
        for conn in self.parts.net.conns.keys(|_| true) {
            self.end_conn(conn, error);
        }
        self.ports.close();
        self.parts.net.copies.abandon();
        for op in self.parts.ops(|_| true) {
            self.parts.abort(op, Some(error.clone()));
            self.parts.complete(op);
        }
        self.do_tasks();
    }

    /// Fails the worker as a whole, or if it has failed already, what has been posted since.
    pub(super) fn fail_worker(&mut self, cause: &Error) {
        if self.wiring.failure.replace(cause.clone()).is_none() {
            self.ports.close();
            self.wiring.wireup.get_or_insert_with(|| Wireup::new(Arc::clone(&self.parts.own), 0));
        }
        self.parts.tags.end_receives(&mut self.parts.net, Some(cause));
        self.end_everything(cause);
    }

    /// Whether such lanes can lose frames while their peer lives.
    fn needs_session(&self, peer: &Address, plan: &Plan) -> bool {
        self.ports.attr(plan.lanes[plan.main()].local).medium > Medium::Memory
            && peer.identity.id != self.parts.own.identity.id
    }

    /// Drops all that names a link that has been closed.
    pub(super) fn forget_link(&mut self, link: Link) {
        self.parts.net.conns.bind(link, Bound::Not);
        self.parts.net.agenda.forget(link);
        self.wiring.unsent.retain(|(it, ..)| *it != link);
        self.wiring.partial.remove(&link);
    }

    /// Gives a connection the links of `plan`, and returns its rails.
    pub(super) fn bind_rails(
        &mut self,
        key: Key,
        address: &Address,
        plan: &Plan,
        links: &[Option<Link>],
    ) -> SmallVec<[Rail; 2]> {
        let has_session = self.needs_session(address, plan);
        let mut rails = SmallVec::new();
        for (place, (&lane, &link)) in plan.lanes.iter().zip(links).enumerate() {
            let own = link.is_none().then(|| Fabric::connect(self, lane, address).ok()).flatten();
            self.wiring.own.extend(own.map(|link| (key, link)));
            if let Some(link) = link.or(own) {
                self.parts.net.conns.bind(link, Bound::To(key));
            }
            if place >= plan.main() {
                let (attr, remote) = (self.ports.attr(lane.local), address.iface(lane.remote));
                let (caps, bandwidth) =
                    remote.map_or((Caps::empty(), 0), |it| (it.caps, it.bandwidth_mib_s));
                let registers =
                    self.parts.net.context.0.domains[usize::from(lane.local)].attr.registers;
                let mut direct = if registers { attr.caps & caps } else { Caps::empty() };
                if has_session && !direct.contains(Caps::SEVER) {
                    direct -= UNANSWERED;
                }
                if direct.contains(Caps::GET_ZCOPY) {
                    self.parts.net.context.0.domains[usize::from(lane.local)].put_to_use();
                }
                let ours = self.parts.own.iface(lane.local).map_or(0, |it| it.bandwidth_mib_s);
                let paths = plan.lanes.iter().filter(|it| **it == lane).count() as u32;
                let bandwidth = (bandwidth.min(ours) / paths).max(1);
                rails.push(Rail { lane, link, has_messages: link.is_some(), direct, bandwidth });
            }
        }
        rails
    }

    fn early_frame(&mut self, link: Link, id: u8, bytes: Vec<u8>) {
        if id != wire::WIREUP
            && matches!(self.parts.net.conns.bound(link), Bound::Not | Bound::Stranger)
        {
            let mut moved = None;
            self.with_wireup(|wireup, worker| {
                if wireup.moving_to(link).is_none() {
                    wireup.data(worker, link);
                }
                moved = wireup.moving_to(link);
            });
            // The peer has switched to the lanes of a move.
            moved
                .and_then(|peer| self.parts.net.conns.of_peer(peer))
                .inspect(|&it| self.switch(it));
        }
        match self.parts.net.conns.bound(link) {
            Bound::To(_) => self.parts.replay(link, id, bytes[..].into()),
            Bound::Not | Bound::Stranger if id == wire::WIREUP => {
                let mut message = self.wiring.partial.remove(&link).unwrap_or_default();
                message.extend(bytes);
                let len = message.first_chunk().map(|prefix| wireup::packed_len(*prefix));
                if len.is_none_or(|len| len.is_ok_and(|len| message.len() < len)) {
                    self.wiring.partial.insert(link, message);
                } else {
                    self.parts.net.conns.bind(link, Bound::Not);
                    self.with_wireup(|wireup, worker| wireup.message(worker, link, &message));
                }
            }
            _ => {}
        }
    }

    /// Sends a frame that needs no credit and no connection, in order with the others of its link.
    pub(super) fn send_control(&mut self, link: Link, id: u8, bytes: Vec<u8>) {
        self.wiring.unsent.push_back((link, id, bytes));
        self.send_unsent();
    }

    fn send_unsent(&mut self) {
        let mut full = Vec::new();
        self.wiring.unsent.retain_mut(|(link, id, rest)| {
            while !rest.is_empty() && !full.contains(link) {
                let fill = |room: SpanMut<'_>| _ = room.put(rest[..].into());
                let len = if *id == wire::WIREUP {
                    any_part_of(rest.len())
                } else {
                    rest.len()..=rest.len()
                };
                match self.ports.send(*link, *id, &(), len, fill) {
                    Ok(count) => drop(rest.drain(..count)),
                    Err(Refused::Full) => full.push(*link),
                    Err(_) => rest.clear(),
                }
            }
            !rest.is_empty()
        });
    }
}
