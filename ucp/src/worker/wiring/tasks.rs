//! What a poll has put off until its transport is free again: tasks, and links that are lost.

use ucs::{Error, Key, Status};
use uct::Refused;
use wireup::Link;

use crate::{
    conn::{Bound, OpId, Scheme, Task},
    wire,
    worker::Worker,
};

/// Polls after which a lane that still delivers is taken to be busy with other peers.
const MAX_DRAIN: usize = 4096;

impl Worker {
    /// Does the agenda's tasks, and returns how many there were.
    #[inline(never)]
    pub(in crate::worker) fn do_tasks(&mut self) -> usize {
        let mut count = self.do_plain_tasks();
        while let Some(link) = { self.parts.net.agenda.lost().next() } {
            // The peer's last words may lie in another lane.
            let conns = &self.parts.net.conns;
            let is_only_lane = |conn: Key| {
                conns[conn].rails().iter().all(|it| !it.has_messages || it.link == Some(link))
            };
            if !matches!(conns.bound(link), Bound::To(conn) if is_only_lane(conn)) {
                let _is_drained = (0..MAX_DRAIN).any(|_| self.drain() + self.do_plain_tasks() == 0);
            }
            self.parts
                .net
                .agenda
                .take_loss(link)
                .into_iter()
                .for_each(|error| self.lose(link, error));
            count += 1 + self.do_plain_tasks();
        }
        count
    }

    fn do_plain_tasks(&mut self) -> usize {
        let mut count = 0;
        while let Some(task) = self.parts.net.agenda.next_task() {
            let parts = &mut self.parts;
            match task {
                Task::Connected(link) => match parts.net.conns.bound(link) {
                    Bound::To(conn) => parts.net.conns[conn].set_link(link.iface, Some(link)),
                    _ => self.with_wireup(|wireup, worker| wireup.connected(worker, link)),
                },
                Task::Frame(link, id, bytes) => self.early_frame(link, id, bytes),
                Task::Fetched(op) => self.gets_have_ended(op),
                Task::Copying => parts.pace.poll_copies(),
                Task::Prefetched => {
                    parts.arrivals.take_prefetched(&mut parts.net, &mut parts.receives)
                }
                Task::Drained(endpoint) => parts.go_on_closing(endpoint),
                Task::Flushed(endpoint, error) => parts.finish_close(endpoint, error),
                Task::Idle(conn) => parts.disconnect_if_unused(conn),
                Task::Busy(conn) => self.on_busy(conn),
                Task::MakeRoom(conn) => self.make_room_for(conn),
                Task::Move(conn, step) => self.on_move(conn, step),
                Task::Stay(conn) => self.stay(conn),
                Task::Switch(conn) => self.switch(conn),
                Task::Stranded(conn, error) => self.on_stranded(conn, error),
                Task::End(conn, error) => self.end_conn(conn, &error),
            }
            count += 1;
        }
        self.send_unsent();
        count
    }

    /// Decides what the gets of a rendezvous are worth, now that they have all ended.
    fn gets_have_ended(&mut self, op: OpId) {
        let Some((main, link)) = self.parts.receives.links_of_gets(&self.parts.net, op) else {
            return;
        };
        let conn = self.parts.receives.op(op).map(|op| op.conn());
        let has_session = conn.is_some_and(|conn| self.parts.net.conns[conn].has_session());
        let domains = &self.parts.net.context.0.domains;
        let is_checked = link.is_some_and(|it| domains[usize::from(it.iface)].attr.checks_keys);
        let link = link.unwrap_or(main);
        if !is_checked {
            // Nothing kept the sender from reusing its buffer, but it hangs up before it does.
            self.control_port(main.iface);
        }
        let parts = &mut self.parts;
        // A session outlives the link, and a read that needs proof gets that by a ping.
        let is_lost = !has_session
            && parts.net.agenda.lost().any(|lost| lost == main || (is_checked && lost == link));
        let fault =
            parts.receives.finish_gets(&mut parts.net, op, is_checked || !is_lost, !is_lost);
        if let Some(error) = fault.filter(|_| !is_checked && link != main)
            && let Bound::To(conn) = parts.net.conns.bound(main)
        {
            self.give_up_rail(conn, link, &error);
        }
    }

    fn lose(&mut self, link: Link, error: Error) {
        match self.parts.net.conns.bound(link) {
            Bound::To(conn) if self.wiring.own.contains(&(conn, link)) => {
                self.give_up_rail(conn, link, &error)
            }
            Bound::To(conn) if self.main_lane_will_explain(conn, link) => {}
            Bound::To(conn) => self.lose_link(conn, link, error),
            Bound::Deaf => {}
            Bound::Not | Bound::Stranger => {
                self.with_wireup(|wireup, worker| wireup.failed(worker, link, error))
            }
        }
    }

    /// A device that refuses an access stops both ends of its lane, and the peer then hangs up.
    /// That can be seen before the lane has said why. A lane that has failed refuses any frame,
    /// and one that has not is about to be closed.
    fn main_lane_will_explain(&mut self, key: Key, lost: Link) -> bool {
        let conn = &self.parts.net.conns[key];
        let is_affected = (conn.ops() > 0 || self.parts.rma.has_writes(key)) && !conn.peer_left();
        is_affected
            && conn.main() != lost
            && self.ports.send(conn.main(), wire::WIREUP, &(), 0..=0, |_| ())
                == Err(Refused::Failed)
    }

    /// Stops using a lane without messages. The main lane copies instead.
    fn give_up_rail(&mut self, conn: Key, link: Link, error: &Error) {
        let net = &mut self.parts.net;
        // A peer that has gone is not a slow one.
        if error.status() != Status::ConnectionReset
            && net.conns[conn].protocols().scheme == Scheme::Get
        {
            net.context.0.domains[usize::from(link.iface)].warn_unregistered(error);
        }
        net.conns[conn].set_link(link.iface, None);
    }
}
