//! The worker's part of the answer to `rucx status`, and the censuses from which it knows ages.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use foldhash::HashSet;
use ucs::{Error, Key};

use super::{Parts, Worker, info::is_idle};
use crate::{
    conn::Conn,
    flow::AccountId,
    status::{
        self, Census, Hex, Kind, Lane, Owner, Peer, PeerName, PeerState, Request, Totals, Traffic,
        Unmatched, WaitsFor,
    },
    tag::Want,
};

/// The async thread ticks a little longer than this before it rests, so none misses a request.
const TICKS_PER_CENSUS: u8 = 12;
/// An owner that has made a progress call or a probe within this time is still at it.
const LATELY: Duration = Duration::from_millis(500);

/// Where a report is ordered, and where the thread that gets into the worker leaves it.
#[derive(Default)]
pub struct Order {
    /// How many requests of each sort to list, and a quarter of how many peers.
    pub room: usize,
    pub report: Option<status::Worker>,
}

#[derive(Clone, Default)]
pub struct Tray(Arc<Mutex<Order>>);

impl Tray {
    pub fn lock(&self) -> MutexGuard<'_, Order> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the censuses have seen of the owner.
pub struct Lookout {
    tray: Tray,
    ticks: u8,
    /// The count of progress calls, and when it was first seen.
    turn: (u32, Duration),
    /// What a probe has looked for in vain since the last census.
    missed: Option<Want>,
    /// The same, with the first and the last census that found it so.
    probing: Option<(Want, Duration, Duration)>,
}

impl Lookout {
    pub fn new(now: Duration) -> Self {
        Self { tray: Tray::default(), ticks: 0, turn: (1, now), missed: None, probing: None }
    }

    #[inline]
    pub fn has_missed(&mut self, want: Want) {
        self.missed = Some(want);
    }

    fn census(&mut self, census: &mut Census, turn: u32) {
        let now = census.now;
        if turn != self.turn.0 {
            self.turn = (turn, now);
        }
        self.probing.take_if(|(_, _, last)| now - *last > LATELY);
        if let Some(want) = self.missed.take() {
            let since = self.probing.filter(|it| it.0 == want).map_or(now, |it| it.1);
            self.probing = Some((want, since, now));
        }
        if let Some((want, since, _)) = self.probing.filter(|_| census.room > 0) {
            let (tag, mask) = (Some(Hex(want.tag)), Some(Hex(want.mask)));
            let probe = Request::new(Kind::TagProbe, WaitsFor::Message, None);
            census.list(Key::NONE, since, Request { tag, mask, ..probe });
            census.total += 1;
        }
    }
}

impl Parts {
    /// The async thread has ticked.
    pub(super) fn tick(&mut self) {
        self.lookout.ticks = (self.lookout.ticks + 1) % TICKS_PER_CENSUS;
        if self.lookout.ticks == 0 {
            self.census(0);
        }
    }

    #[cold]
    fn census(&mut self, room: usize) -> Census {
        let mut census = Census::new(self.net.context.clock().now(), room);
        self.lookout.census(&mut census, self.net.conns.turn());
        self.tags.census(&mut census);
        self.streams.census(&self.net, &mut census);
        self.sends.census(&mut census);
        self.runs.census(&mut census);
        self.receives.census(&mut census);
        self.rma.census(&mut census);
        census
    }

    /// The oldest of the messages that nobody has asked for, each with its connection.
    fn unmatched(&self, room: usize) -> Vec<(Key, Unmatched)> {
        let message = |tag, am_id, len: usize, account: AccountId| {
            let (conn, address) = self.net.flow.peer(account);
            (*conn, Unmatched { tag, am_id, bytes: len as u64, peer: (&**address).into() })
        };
        let tagged = self.tags.unexpected(&self.arrivals).take(room);
        let active = self.ams.unhandled().take(room);
        (tagged.map(|(tag, account, len)| message(Some(Hex(tag)), None, len, account)))
            .chain(active.map(|(id, account, len)| message(None, Some(id), len, account)))
            .collect()
    }
}

/// What an operation that has not begun to leave waits for.
fn obstacle(conn: &Conn, kind: Kind) -> WaitsFor {
    let needs_credit = !matches!(kind, Kind::Put | Kind::Get | Kind::Atomic);
    if !conn.has_lanes() {
        WaitsFor::Connection
    } else if needs_credit && !conn.has_credit() {
        WaitsFor::Credit
    } else {
        WaitsFor::Turn
    }
}

impl Worker {
    pub fn tray(&self) -> Tray {
        self.parts.lookout.tray.clone()
    }

    /// Leaves a report in the tray. Being asked must cost the program nothing, even by a fault here.
    pub(super) fn fill_order(&mut self) {
        let room = self.parts.lookout.tray.lock().room;
        let report = catch_unwind(AssertUnwindSafe(|| self.status(room))).unwrap_or_else(|panic| {
            let failure = Some(Error::panicked("its report", panic).to_string());
            status::Worker { owner: Owner::Failed, failure, ..status::Worker::default() }
        });
        self.parts.lookout.tray.lock().report = Some(report);
    }

    fn status(&mut self, room: usize) -> status::Worker {
        let (info, census) = (self.info(), self.parts.census(room));
        let (parts, conns) = (&self.parts, &self.parts.net.conns);
        let unmatched = parts.unmatched(room);
        let named: HashSet<Key> =
            census.found.iter().map(|it| it.0).chain(unmatched.iter().map(|it| it.0)).collect();
        let (mut counters, mut ranked) = (parts.journal.counters(), [const { Vec::new() }; 3]);
        counters.retransmits = info.retransmits;
        for (key, conn) in conns.iter() {
            counters.traffic.add(conn.counters());
            let rank = if named.contains(&key) { 0 } else { 1 + usize::from(conn.ops() == 0) };
            if ranked[rank].len() < 4 * room {
                ranked[rank].push(key);
            }
        }
        let request = |(conn, mut request): (Key, Request)| {
            if let Some(conn) = conns.get(conn) {
                request.peer = conn.peer().map(|(_, address)| (&**address).into());
                if request.waits_for == WaitsFor::Turn || !conn.is_established() {
                    request.waits_for = obstacle(conn, request.kind);
                }
            }
            request
        };
        let absence = census.now - parts.lookout.turn.1;
        status::Worker {
            owner: match () {
                () if parts.pace.is_armed() => Owner::Asleep,
                () if absence < LATELY && conns.turn() != 1 => Owner::Progressing,
                () => Owner::Away,
            },
            seconds_without_progress: absence.as_secs_f64(),
            resources: info.resources.iter().map(ToString::to_string).collect(),
            totals: Totals {
                peers: info.connections as u64,
                requests: census.total as u64,
                has_more_requests: census.has_more,
                unmatched: (info.unexpected_messages + parts.ams.count_unhandled()) as u64,
                unmatched_bytes: info.unexpected_bytes as u64,
                budget_bytes: parts.net.context.settings().max_unexpected.0 as u64,
                events: parts.net.events.len() as u64,
            },
            counters,
            peers: ranked.iter().flatten().filter_map(|it| self.peer(*it)).take(4 * room).collect(),
            history: parts.journal.history(census.now),
            requests: census.found.into_iter().map(request).collect(),
            unmatched: unmatched.into_iter().map(|it| it.1).collect(),
            ..status::Worker::default()
        }
    }

    fn peer(&self, key: Key) -> Option<Peer> {
        let (conn, is_reconnecting) =
            (&self.parts.net.conns[key], self.parts.failover.is_reconnecting(key));
        let (key, address) = conn.peer().filter(|(key, _)| !key.mirror)?;
        let mut lanes = Vec::new();
        if let Some(plan) = self.wiring.plan(*key) {
            let used = plan.lanes.iter().enumerate().filter(|it| !is_idle(conn, plan, it.0));
            lanes.extend(used.map(|(place, lane)| Lane {
                resource: self.resource(lane.local).to_string(),
                peer_device: address.iface(lane.remote).map_or("", |it| &it.device).into(),
                roles: plan.roles(place).iter().map(ToString::to_string).collect(),
                encrypted: self.wiring.links(*key).get(place).copied().flatten().is_some_and(
                    |link| self.ports.get(link.iface).is_some_and(|it| it.is_encrypted(link.ep)),
                ),
            }));
        }
        let (credit, peer_credit) = conn.credits(&self.parts.net.flow);
        let mut traffic = Traffic::default();
        traffic.add(self.counters(conn));
        Some(Peer {
            name: PeerName::from(&**address),
            state: match () {
                () if conn.peer_left() => PeerState::Leaving,
                () if is_reconnecting => PeerState::Reconnecting,
                () if conn.has_lanes() => PeerState::Ready,
                () if conn.is_established() => PeerState::Moving,
                () => PeerState::Connecting,
            },
            lanes,
            credit: credit as i64,
            peer_credit: peer_credit as i64,
            unmatched_bytes: self.parts.net.flow.standing(conn.account()).1 as u64,
            operations: conn.ops() as u64,
            traffic,
        })
    }
}
