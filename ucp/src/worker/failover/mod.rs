//! Carrying a connection across the loss of its lanes, and back to them.
//!
//! When one link fails, the connection leaves all of them, and both sides call again. Its session
//! then brings the two to where they were. A planned move takes the same way, once its new lanes
//! are up and the old ones are drained.
//!
//! | File | Job |
//! |---|---|
//! | here | Leaving lanes and taking new ones, and giving a peer up |
//! | `paths` | Which lanes to try, and how long to wait for each |
//! | `turn` | The session's part in the pump: its words, the replay, and the sweep of idle logs |

mod paths;
mod turn;

use std::{sync::Arc, time::Duration};

use ucs::{Error, Key, Status, Table};
use uct::{Caps, Medium, Posted, Token};
use wireup::{Address, Detour, Fabric, Failure, Link, PeerKey, Plan};

use super::{Parts, Worker, journal::Entry};
use crate::{
    conn::{Conn, Deadline, Due, OpId, Side, Task},
    rma::Writes,
    session::Phase,
    wire::Word,
};

/// The first and the longest pause before a peer is called again.
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// Lanes that fail sooner than this are not replaced without a pause.
const SHORT_LIVED: Duration = Duration::from_millis(20);
/// After this long, the user is told of an outage that goes on.
const LONG_OUTAGE: Duration = Duration::from_secs(10);
/// Fewer resumes than this without progress may be chance, however far apart.
const MIN_STUCK: u32 = 4;
/// Marks the tokens here. Those of operations never have this kind.
const TOKEN_BITS: u64 = OpId::ANSWER.0;

#[derive(Default)]
pub struct Failover {
    histories: Side<History>,
    /// For each token: its connection, and the rail and the journal whose fate it tells.
    tokens: Table<(Key, Option<(usize, Writes)>)>,
    /// How many connections have an outage.
    outages: usize,
    is_sweeping: bool,
}

/// What is kept of a connection from when it first leaves its lanes.
struct History {
    detour: Detour,
    outage: Option<Outage>,
    /// Its tokens that have yet to come back.
    tokens: usize,
    /// When its peer is called again, or its first lanes are tried.
    timer: Option<Deadline>,
    /// When its first lanes are tried next. Resuming on the same lanes does not put that off.
    return_at: Option<Duration>,
    /// When it last resumed.
    resumed_at: Option<Duration>,
    stuck: Option<Stuck>,
}

/// Frames wait that no new lanes have carried, as on a path that drops all long packets.
#[derive(Clone, Copy)]
struct Stuck {
    since: Duration,
    /// The peer's count, which has stayed the same through so many resumes.
    arrived: u64,
    resumes: u32,
}

/// It lasts from leaving lanes until the peer has stated its counts on others.
struct Outage {
    since: Duration,
    /// The first failure. A planned move has none.
    cause: Option<Error>,
    /// The lanes that it had, in words.
    from: String,
    /// The new lanes are to count as its first ones.
    is_rehoming: bool,
    /// The operations for which transports may still hold a buffer.
    busy: Vec<OpId>,
    pause: Duration,
    has_warned: bool,
}

impl Failover {
    pub fn has_outages(&self) -> bool {
        self.outages > 0
    }

    pub fn is_away(&self, conn: Key) -> bool {
        self.histories.get(conn).is_some_and(|it| it.detour.is_away())
    }

    /// Whether a connection is without lanes, or has just got new ones, after a failure.
    pub fn is_reconnecting(&self, conn: Key) -> bool {
        self.outage(conn).is_some_and(|it| it.cause.is_some())
    }

    /// Whether all that was posted with [`Worker::post_for`] has ended.
    pub fn has_no_tokens(&self, conn: Key) -> bool {
        self.histories.get(conn).is_none_or(|it| it.tokens == 0)
    }

    fn outage(&self, conn: Key) -> Option<&Outage> {
        self.histories.get(conn)?.outage.as_ref()
    }
}

impl Parts {
    /// One of the tokens here has come back.
    #[cold]
    pub(super) fn on_failover_token(&mut self, token: Token, result: ucs::Result<u64>) {
        let key = Key::from_bits(token.0 ^ TOKEN_BITS);
        let Some((conn, journal)) = self.failover.tokens.remove(key) else { return };
        if let Some(history) = self.failover.histories.get_mut(conn) {
            history.tokens -= 1;
        }
        if let Some((rail, writes)) = journal {
            self.rma.doubt(conn, rail, writes, result.map_or(usize::MAX, |it| it as usize));
        }
    }

    /// Forgets what has befallen a connection.
    pub(super) fn forget_history(&mut self, conn: Key) {
        if let Some(history) = self.failover.histories.remove(conn) {
            self.failover.outages -= usize::from(history.outage.is_some());
            self.net.agenda.cancel(history.timer);
        }
    }

    fn set_timer(&mut self, conn: Key, due: Option<(Duration, Due)>) {
        if let Some(history) = self.failover.histories.get_mut(conn) {
            let timer = due.map(|(after, due)| self.net.agenda.after(after, due));
            self.net.agenda.cancel(std::mem::replace(&mut history.timer, timer));
        }
    }
}

impl Worker {
    /// The history of a connection that has one, or has lanes.
    fn history(&mut self, key: Key) -> &mut History {
        let histories = &self.parts.failover.histories;
        if histories.get(key).is_none() {
            let plan = self.peer_of(key).and_then(|peer| self.wiring.plan(peer));
            let detour = Detour::new(plan.expect("it has lanes").clone());
            let (outage, tokens, timer, return_at, resumed_at, stuck) = Default::default();
            let history = History { detour, outage, tokens, timer, return_at, resumed_at, stuck };
            self.parts.failover.histories.insert(key, history);
        }
        self.parts.failover.histories.get_mut(key).expect("it is there")
    }

    /// Has `post` give a transport something to do, for whose end a connection's move then waits.
    pub(super) fn post_for<E>(
        &mut self,
        (key, journal): (Key, Option<(usize, Writes)>),
        post: impl FnOnce(&mut Self, Token) -> Result<Posted, E>,
    ) -> Result<(), E> {
        let token = Token(self.parts.failover.tokens.insert((key, journal)).bits() | TOKEN_BITS);
        self.history(key).tokens += 1;
        match post(self, token) {
            Ok(Posted::Pending) => {}
            Ok(Posted::Done(value)) => self.parts.on_failover_token(token, Ok(value)),
            Err(refusal) => {
                self.parts.on_failover_token(token, Ok(u64::MAX));
                return Err(refusal);
            }
        }
        Ok(())
    }

    /// A link of a connection has failed.
    pub(super) fn lose_link(&mut self, key: Key, link: Link, error: Error) {
        let Some(peer) = self.peer_of(key) else { return };
        let (net, links) = (&self.parts.net, self.wiring.links(peer));
        let others = net.agenda.losses().map(|(link, error)| (link, error.clone()));
        let losses: Vec<_> = ([(link, error)].into_iter().chain(others))
            .filter_map(|(link, error)| {
                Some((links.iter().position(|it| *it == Some(link))?, link, error))
            })
            .collect();
        // Once one side has left its lanes, the other sees hang-ups on those that still work.
        let telling = losses.iter().find(|it| self.is_fatal(key, it.1, &it.2));
        let is_fatal = telling.is_some();
        let telling = telling.or(losses.iter().find(|it| it.2.status() != Status::ConnectionReset));
        let Some((_, link, cause)) = telling.or(losses.first()).cloned() else { return };
        if is_fatal {
            let error = net.conns[key].loss(&net.context, link, cause);
            return self.lose_conn(key, &error);
        }
        let (cause, now) = (cause.context(self.resource(link.iface)), net.context.clock().now());
        if self.moves.expects_hang_up(key) && cause.status() == Status::ConnectionReset {
            return self.leave_lanes(key, None);
        }
        for (place, _, error) in losses {
            let detour = &mut self.history(key).detour;
            detour.on_failure(Failure { lane: detour.present().lanes[place], error }, now);
        }
        self.leave_lanes(key, Some(cause));
    }

    /// Whether such a failure of one of its links is the end of a connection.
    fn is_fatal(&self, key: Key, link: Link, error: &Error) -> bool {
        let conn = &self.parts.net.conns[key];
        let Some(session) = conn.session() else { return true };
        let attr = self.ports.attr(link.iface);
        let connects = attr.caps.contains(Caps::CONNECT_TO_IFACE);
        // An adapter says the same of a queue pair that has failed, so another path is asked first.
        let is_doubtful = attr.medium == Medium::Rdma && conn.can_do_without(link);
        match error.status() {
            Status::Unreachable if !is_doubtful => true,
            Status::Protocol | Status::RemoteAccess => true,
            // The process exits, and has left the link to the kernel.
            Status::Canceled if self.parts.registry.is_leaving => true,
            // The transport has waited as long as we would.
            Status::TimedOut if connects && !conn.can_do_without(link) => true,
            _ if conn.peer_left() && !self.parts.receives.any_from(key) => true,
            _ => session.has_ended(),
        }
    }

    /// Ends a connection whose peer is dead, silent or at fault.
    pub(super) fn lose_conn(&mut self, key: Key, error: &Error) {
        self.parts.note_loss(key, error);
        self.end_conn(key, error);
    }

    /// Spares the peer of a connection that ends the call by which it would find that out.
    pub(super) fn say_end(&mut self, peer: PeerKey) {
        let main = self.wiring.plan(peer).map_or(0, Plan::main);
        for &link in self.wiring.links(peer).iter().take(main + 1).flatten() {
            let _it_calls_otherwise = self.ports.send_word(link, Word::End, &[]);
        }
    }

    /// Takes a connection off its lanes. It goes on over those of its move, or else calls its peer.
    pub(super) fn leave_lanes(&mut self, key: Key, cause: Option<Error>) {
        let Some(peer) = self.peer_of(key) else { return };
        let (lanes, now) = (self.moves.take_lanes(key), self.parts.net.context.clock().now());
        let is_rehoming = lanes.as_ref().is_some_and(|it| !it.is_return);
        let present = self.history(key).detour.present().clone();
        let from = self.name_lanes(&present);
        self.sever_links(key, peer);
        let has_ops = self.parts.net.conns[key].ops() > 0;
        let busy = has_ops.then(|| self.parts.ops(|op| op.conn() == key && op.has_tokens()));
        self.parts.failover.outages += usize::from(self.parts.failover.outage(key).is_none());
        let history = self.history(key);
        let is_hasty = history.outage.as_ref().is_some_and(|it| it.cause.is_some())
            || history.resumed_at.is_some_and(|at| now - at < SHORT_LIVED);
        let outage = history.outage.get_or_insert_with(|| {
            let (cause, busy, has_warned) = Default::default();
            Outage { since: now, cause, from, is_rehoming, busy, pause: PAUSES[0], has_warned }
        });
        (outage.cause, outage.busy) = (outage.cause.take().or(cause), busy.unwrap_or_default());
        outage.is_rehoming = is_rehoming;
        self.parts.set_timer(key, is_hasty.then_some((PAUSES[0], Due::Call(key))));
        if let Some(lanes) = lanes {
            self.with_wireup(|wireup, worker| wireup.commit_move(worker, peer));
            return self.take_lanes(key, &lanes.peer, &lanes.plan, &lanes.links);
        }
        self.refresh_address();
        self.with_wireup(|wireup, worker| wireup.resume(worker, peer, !is_hasty));
    }

    /// Closes a connection's links, and has those that hold its puts say which have landed.
    fn sever_links(&mut self, key: Key, peer: PeerKey) {
        let (delivered, mut links) = (self.parts.net.conns.delivered(key), Vec::new());
        self.with_wireup(|wireup, _| links = wireup.suspend(peer));
        for link in links {
            let rail =
                self.parts.net.conns[key].rails().iter().position(|it| it.link == Some(link));
            let Some(journal) =
                rail.and_then(|it| Some((it, self.parts.rma.take_writes(key, it)?)))
            else {
                Fabric::close(self, link);
                continue;
            };
            let _all_are_in_doubt_then = self.post_for((key, Some(journal)), |worker, token| {
                worker.ports.iface(link.iface).map(|it| it.sever(link.ep, token))
            });
            self.forget_link(link);
        }
        self.parts.net.conns[key].suspend(&delivered);
    }

    /// Gives a suspended connection its new lanes.
    pub(super) fn take_lanes(
        &mut self,
        key: Key,
        address: &Arc<Address>,
        plan: &Plan,
        links: &[Option<Link>],
    ) {
        let is_setback = !self.is_nearer_home(key, plan);
        let now = self.parts.net.context.clock().now();
        let history = self.history(key);
        history.return_at.take_if(|_| plan != history.detour.present());
        history.detour.on_lanes(plan.clone(), is_setback, now);
        self.parts.set_timer(key, None);
        let (rails, net) = (self.bind_rails(key, address, plan, links), &mut self.parts.net);
        net.conns[key].relink((&mut self.ports, &mut net.flow, &net.context), address, rails);
        net.schedule(key);
        self.set_patience(key, plan, links);
    }

    /// The peer has stated its counts, by which so many frames of the main rail have `arrived`.
    fn end_outage(&mut self, key: Key, arrived: u64) {
        let (now, limit) = (self.parts.net.context.clock().now(), self.outage_limit(key));
        let is_waiting = self.parts.net.conns[key].sent_on_main() > arrived;
        let Some(history) = self.parts.failover.histories.get_mut(key) else { return };
        let Some(outage) = history.outage.take() else { return };
        self.parts.failover.outages -= 1;
        let plan = history.detour.present().clone();
        if outage.is_rehoming {
            history.detour = Detour::new(plan.clone());
        }
        let stuck = history.stuck.filter(|it| it.arrived == arrived);
        let stuck = stuck.unwrap_or(Stuck { since: now, arrived, resumes: 0 });
        history.stuck = is_waiting.then_some(Stuck { resumes: stuck.resumes + 1, ..stuck });
        if is_waiting && stuck.resumes >= MIN_STUCK && now - stuck.since >= limit {
            let cause = format!("its paths connect, but have carried no data for {limit:?}");
            let error = Error::new(Status::TimedOut, cause)
                .with_remedy("check that the hosts and switches agree on the MTU");
            return self.parts.lose_peer(key, self.parts.net.conns[key].lost_peer(error));
        }
        history.resumed_at = outage.cause.as_ref().map(|_| now);
        let wait = history.detour.is_away().then(|| {
            let due = history.return_at.get_or_insert_with(|| now + history.detour.next_wait());
            (due.saturating_sub(now), Due::Return(key))
        });
        self.parts.set_timer(key, wait);
        self.tell_of_move(key, &plan, &outage);
        self.has_moved(key);
    }

    fn tell_of_move(&mut self, key: Key, plan: &Plan, outage: &Outage) {
        let Some((_, peer)) = self.parts.net.conns[key].peer() else { return };
        let (from, to) = (&outage.from, self.name_lanes(plan));
        let pause = self.parts.net.context.clock().now() - outage.since;
        let text = match &outage.cause {
            Some(cause) if *from == to => {
                format!(
                    "resumed the connection to {peer} on {to} after {pause:.1?}: {}",
                    cause.cause()
                )
            }
            Some(cause) => format!(
                "moved the connection to {peer} from {from} onto {to} after {pause:.1?}: {}",
                cause.cause()
            ),
            None if outage.is_rehoming => format!("moved the connection to {peer} onto {to}"),
            None => format!("moved the connection to {peer} from {from} back onto {to}"),
        };
        if outage.cause.is_none() && outage.is_rehoming {
            self.announce(key, plan, "moved the connection to");
        } else {
            ucs::log!(Warn, "{text}");
        }
        self.parts.record(Entry::LanesMoved, text);
    }

    /// The pause before a suspended connection's next call is over.
    pub(super) fn call_suspended(&mut self, key: Key) {
        let is_down = |conn: &Conn| conn.session().is_some_and(|it| it.phase() == Phase::Down);
        if let Some(peer) = self.peer_of(key).filter(|_| is_down(&self.parts.net.conns[key])) {
            self.refresh_address();
            self.with_wireup(|wireup, worker| wireup.resume(worker, peer, true));
        }
    }

    /// No path has led to a connection's peer. False unless it is a suspended one.
    pub(super) fn wait_for_path(&mut self, key: Key, failures: &[Failure]) -> bool {
        let (now, limit) = (self.parts.net.context.clock().now(), self.outage_limit(key));
        let history = self.parts.failover.histories.get_mut(key);
        let Some(outage) = history.and_then(|it| it.outage.as_mut()) else { return false };
        let (waited, pause) = (now - outage.since, outage.pause);
        outage.pause = PAUSES[1].min(2 * pause);
        let last = failures.first().map_or("no device reaches it", |it| it.error.cause());
        if waited >= limit {
            let cause = format!("no path has worked for {waited:.0?} ({last})");
            let remedy = "check the network, or raise UCX_TCP_USER_TIMEOUT or UCX_UD_TIMEOUT";
            self.give_up_peer(key, Error::new(Status::TimedOut, cause).with_remedy(remedy));
            return true;
        } else if waited >= LONG_OUTAGE
            && !std::mem::replace(&mut outage.has_warned, true)
            && let Some((_, peer)) = self.parts.net.conns[key].peer()
        {
            ucs::log!(Warn, "no path reaches {peer}; it is given up after {limit:?}: {last}");
        }
        self.parts.set_timer(key, Some((pause, Due::Call(key))));
        true
    }

    /// Ends a suspended connection, whose calls have ended in `verdict`.
    pub(super) fn give_up_peer(&mut self, key: Key, verdict: Error) {
        let first = self.parts.failover.outage(key).and_then(|it| it.cause.clone());
        let verdict = match verdict.status() {
            Status::TimedOut => verdict,
            _ => Error::new(Status::ConnectionReset, verdict.cause()),
        };
        let (conn, context) = (&self.parts.net.conns[key], &self.parts.net.context);
        let error = match first {
            Some(first)
                if first.status() == Status::ConnectionReset
                    && verdict.status() == first.status() =>
            {
                conn.lost_peer(first)
            }
            Some(first) => conn.lost_peer(verdict.context(first.cause())),
            None => conn.loss(context, conn.main(), verdict),
        };
        self.parts.set_timer(key, None);
        self.parts.note_loss(key, &error);
        self.parts.net.agenda.push_first(Task::End(key, error));
    }

    /// Whether a suspended connection has yet to carry anything, and is still wanted. If so, it
    /// counts as one that is being made.
    pub(super) fn start_afresh(&mut self, key: Key) -> bool {
        let conn = &self.parts.net.conns[key];
        let may = conn.has_endpoints() && conn.session().is_some_and(|it| !it.has_ever_heard());
        may.then(|| self.parts.forget_history(key)).is_some()
    }

    /// A token has failed. Its link will too, unless the transport has failed only that operation.
    pub(super) fn on_stranded(&mut self, key: Key, error: Error) {
        let Some(peer) = self.peer_of(key).filter(|_| self.parts.failover.outage(key).is_none())
        else {
            return;
        };
        let (links, net) = (self.wiring.links(peer), &mut self.parts.net);
        if !net.agenda.lost().any(|lost| links.contains(&Some(lost))) {
            net.link_lost(net.conns[key].main(), error);
        }
    }
}
