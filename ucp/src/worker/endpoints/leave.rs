//! The end of a worker, or of its process: what was sent reaches each peer's host first.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashSet;
use ucs::{
    Error, Key,
    engine::{Driven, end_process},
};

use super::{
    super::{Parts, Worker, journal::Entry, wiring::shut_down},
    close::GRACE,
};
use crate::{
    conn::{Conn, Due, Op, Task},
    event::Events,
    request::Ticket,
    rma::Purpose,
    session::Session,
    wire::Note,
};

/// How long `exit` waits for a peer before transports leave what they can to the kernel.
const EXIT_GRACE: Duration = Duration::from_millis(250);
/// How many times `UCX_CLOSE_TIMEOUT` a worker that leaves waits out an outage: two minutes by default.
const OUTAGE_FACTOR: u32 = 12;
/// The status with which `UCX_EXIT_ON_PEER_LOSS` ends a process: `EX_UNAVAILABLE`.
const PEER_LOST: u8 = 69;

impl Parts {
    /// Queues a goodbye for each peer that has yet to get one.
    fn say_goodbye(&mut self) {
        let conns = &self.net.conns;
        for conn in conns.keys(|it| !it.peer_left() && (it.is_connected() || it.has_queued())) {
            if !self.is_to_self(conn)
                && !std::mem::replace(
                    &mut self.registry.channels.entry(conn).has_said_goodbye,
                    true,
                )
            {
                let op = Op::new(Ticket::NONE, conn, Key::NONE);
                self.rma.queue_flush(&mut self.net, op, Purpose::Goodbye);
            }
        }
    }

    /// Ends the operations that have a generic datatype to pack, and the messages that could leave
    /// only after them.
    fn abandon_generic(&mut self) {
        let (mut doomed, conns): (Vec<_>, HashSet<_>) = self.sends.unpacked().unzip();
        let waiting = self.sends.ops().chain(self.runs.ops()).filter(|it| !it.1.has_started());
        doomed.extend(waiting.filter(|it| conns.contains(&it.1.conn())).map(|it| it.0));
        for op in doomed.into_iter().chain(self.rma.abandon_generic()) {
            self.abort(op, Some(shut_down()));
        }
    }
}

impl Worker {
    /// One round of leaving in good order. True when nothing is left to wait for.
    pub fn leave(&mut self) -> bool {
        let parts = &mut self.parts;
        parts.registry.is_leaving = true;
        parts.registry.cm.close_listeners();
        if parts.net.events.owner_is_here() {
            // The program may have taken down what its datatypes would touch.
            parts.net.events.set_owner_away(true);
            parts.abandon_generic();
        }
        parts.say_goodbye();
        self.work_while_leaving(true);
        // A peer that has connected meanwhile would take the hang-up for a death.
        self.parts.say_goodbye();
        !self.parts.rma.is_saying_goodbye()
    }

    /// What counts against `UCX_CLOSE_TIMEOUT` of the time that a worker has `waited` to leave. The
    /// count starts again after an outage, while only this worker has completed sends.
    pub fn less_outages(&mut self, waited: Duration) -> Duration {
        let Parts { net, registry, failover, .. } = &mut self.parts;
        let most = net.context.settings().close_timeout.saturating_mul(OUTAGE_FACTOR);
        let has_undelivered = |conn: &Conn| conn.session().is_some_and(Session::has_undelivered);
        if failover.has_outages() && net.conns.iter().any(|it| has_undelivered(it.1)) {
            registry.excused = waited.min(most);
        }
        waited.saturating_sub(registry.excused)
    }

    /// Ends everything, and returns the events that are left. Unless it `ends_receives`, the
    /// requests of posted tag receives are not touched.
    pub fn stop(&mut self, ends_receives: bool) -> Events {
        self.parts.warn_of_unreceived();
        self.end_everything(&shut_down());
        self.parts.tags.end_receives(&mut self.parts.net, ends_receives.then(shut_down).as_ref());
        std::mem::take(&mut self.parts.net.events)
    }

    /// One round of delivering the completed sends of a process that has called `exit`. True when
    /// there is nothing more to wait for.
    pub fn prepare_exit(&mut self, waited: Duration) -> bool {
        self.parts.registry.is_leaving = true;
        let limit = self.parts.net.context.settings().close_timeout;
        // A lane that has just failed has nothing left to deliver, but its session may.
        self.control();
        let waited = self.less_outages(waited);
        let is_urgent = waited >= EXIT_GRACE.min(limit);
        let (context, ports) = (&self.parts.net.context, self.ports.indices());
        let waiting =
            ports.filter(|it| self.ports.iface(*it).is_ok_and(|it| !it.prepare_exit(is_urgent)));
        let conns = self.parts.net.conns.iter().map(|it| it.1);
        let suspended = conns.filter(|it| it.session().is_some_and(Session::has_undelivered));
        match waiting.chain(suspended.map(|it| it.main().iface)).max() {
            None => return true,
            Some(port) if waited >= limit => ucs::log!(
                Warn,
                "exiting, though a peer on {} has not taken all that was sent to it within \
                 {limit:?}; if it is only stopped, raise UCX_CLOSE_TIMEOUT",
                context.0.domains[usize::from(port)].resource
            ),
            Some(_) => self.work_while_leaving(false),
        }
        waited >= limit
    }
}

impl Parts {
    /// The peer is about to hang up. Over datagrams that news can be lost, so it has a deadline.
    pub(in crate::worker) fn on_goodbye(&mut self, conn: Key) {
        let net = &mut self.net;
        net.note(conn, Note::NOTHING, 0, 0);
        if !net.conns[conn].peer_left() {
            net.conns[conn].set_peer_left();
            let channels = self.registry.channels.get(conn).into_iter();
            channels
                .flat_map(|it| it.by_number.values())
                .for_each(|it| self.streams.set_whole(*it));
            net.agenda.after(net.context.settings().close_timeout.max(GRACE), Due::Goodbye(conn));
        }
    }

    /// Has a connection end with the next tasks, since its peer is dead, silent or at fault.
    #[cold]
    pub(in crate::worker) fn lose_peer(&mut self, key: Key, error: Error) {
        self.note_loss(key, &error);
        self.net.defer(Task::End(key, error));
    }

    /// A connection has failed. That is the loss of a peer, unless either side was leaving, both
    /// had agreed to part, or the peer never got as far as to owe us a goodbye.
    #[cold]
    pub(in crate::worker) fn note_loss(&mut self, key: Key, error: &Error) {
        let (conn, channels) = (&self.net.conns[key], self.registry.channels.get(key));
        let is_parting = channels.is_some_and(|it| it.disconnect.is_under_way());
        if self.registry.is_leaving || conn.peer_left() || is_parting || !conn.has_heard() {
            return;
        } else if self.net.context.settings().exit_on_peer_loss {
            ucs::log!(Fatal, "ending this process, as UCX_EXIT_ON_PEER_LOSS asks: {error}");
            end_process(PEER_LOST);
        }
        self.record(Entry::PeerLost, error);
    }

    pub(in crate::worker) fn goodbye_is_over(&mut self, key: Key) {
        let error =
            self.net.conns.get(key).map(|it| it.loss(&self.net.context, it.main(), shut_down()));
        if let Some(error) = error {
            self.net.defer(Task::End(key, error));
        }
    }

    /// Says which messages a worker that ends has never given to anybody.
    fn warn_of_unreceived(&self) {
        /// Of each, enough to find the mistake by.
        const SHOWN: usize = 4;
        let tagged =
            self.tags.unexpected(&self.arrivals).map(|(tag, account, _)| ((true, tag), account));
        let active = self.ams.unhandled().map(|(id, account, _)| ((false, id.into()), account));
        let (mut count, mut names, mut senders) = (0, BTreeSet::new(), Vec::new());
        for (name, account) in tagged.chain(active) {
            count += 1;
            names.extend((names.len() <= SHOWN).then_some(name));
            let peer = &self.net.flow.peer(account).1;
            senders.extend((senders.len() <= SHOWN && !senders.contains(&peer)).then_some(peer));
        }
        let list = |mut items: Vec<String>| {
            if let Some(last) = items.get_mut(SHOWN) {
                *last = "others".into();
            }
            items.join(", ")
        };
        let name = |(is_tag, word): (bool, u64)| match is_tag {
            true => format!("tag {word:#x}"),
            false => format!("id {word} with no handler"),
        };
        if count > 0 {
            ucs::log!(
                Warn,
                "a worker is destroyed with {count} message{} that nobody has received: {}; from {}",
                if count == 1 { "" } else { "s" },
                list(names.into_iter().map(name).collect()),
                list(senders.iter().map(ToString::to_string).collect()),
            );
        }
    }
}
